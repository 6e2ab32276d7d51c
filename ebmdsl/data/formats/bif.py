"""Bayesian networks in the interchange format BIF."""

import collections
import itertools
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebmdsl import files
from ebmdsl.backends.interface import Array
from ebmdsl.data.formats.factors import FactorList, energies_of
from ebmdsl.errors import DataError, UsageError, unknown_choice

_QUOTED = r'"[^"\n]*"'
_COMMENT = re.compile(rf"({_QUOTED})|//.*|/\*(?s:.*?)(?:\*/|\Z)")
_KEYWORD = re.compile(r"\s*(\w+|\S|\Z)")
_BEFORE_PUNCTUATION = re.compile(rf"(?:{_QUOTED}|[^{{}};])*+")
_PROPERTY = re.compile(rf"(?:{_QUOTED}|[^;])*+")
# Names are free text, such as `<5`, `very young` or the interval `(0, 5]`.
_BETWEEN_COMMAS = re.compile(rf"(?:{_QUOTED}|[(\[][^()\[\]]*[)\]]|[^,|])++")
_WORD = re.compile(rf"{_QUOTED}|[^\s,|]+")
_TYPE = re.compile(r"\s*discrete\s*\[\s*([0-9]{1,18})\s*\]\s*", re.IGNORECASE)
_NUMBER = re.compile(r"[^\s,]+")
_PLAIN_NAME = re.compile(r"(?:(?!//|/\*)[^\s,|;{}()\[\]])+")  # one that needs no quotes
_MAX_ENTRIES = 1 << 26  # of one table; all together may have four times as many


class _Statement(NamedTuple):
    kind: str  # the keyword
    text: str  # what follows the keyword
    start: int  # of that text, in the file


def read(path: files.PathLike) -> FactorList:
    """The network's variables and conditional probability tables. Raises a DataError that names the line of a fault."""
    return _Reader(path).network()


def write(network: FactorList, name: str, digits: int) -> str:
    """The text of a Bayesian network that has names, with probabilities of so many significant digits."""
    names, states = list(map(_written, network.names)), [list(map(_written, each)) for each in network.states]
    for listed in (names, *states):
        if repeated := [text for text, count in collections.Counter(listed).items() if count > 1]:
            raise UsageError(f"BIF needs distinct names, and two would be written as {repeated[0]:.40}")
    lines = [f"network {_written(name)} {{", "}"]
    for variable, values in zip(names, states, strict=True):
        lines += [f"variable {variable} {{", f"  type discrete [ {len(values)} ] {{ {', '.join(values)} }};", "}"]
    for factor, child in enumerate(network.children):
        parents, table = network.conditional(factor)
        given = f" | {', '.join(names[parent] for parent in parents)}" if parents else ""
        lines.append(f"probability ( {names[child]}{given} ) {{")
        settings = itertools.product(*(states[parent] for parent in parents))
        for setting, row in zip(settings, np.exp(-table).reshape(-1, table.shape[-1]), strict=True):
            start = f"({', '.join(setting)})" if parents else "table"
            lines.append(f"  {start} {', '.join(f'{probability:.{digits}g}' for probability in row)};")
        lines.append("}")
    return "\n".join([*lines, ""])


def _written(name: str) -> str:
    if '"' in name or not name.isprintable():
        raise UsageError(f"BIF has no way to write the name {name!r:.40}")
    return name if _PLAIN_NAME.fullmatch(name) else f'"{name}"'


def _without_comments(text: str) -> str:
    """The text without its comments. Every line keeps its number."""
    return _COMMENT.sub(lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)


def _name(text: str) -> str:
    bare = text.strip()
    return bare[1:-1] if re.fullmatch(_QUOTED, bare) else " ".join(bare.split())


def _names(text: str, count: int) -> list[str]:
    """Commas separate the names of a list. Spaces do too, if the list would otherwise be short of `count`."""
    names = [_name(item) for item in _BETWEEN_COMMAS.findall(text) if item.strip()]
    words = [] if len(names) >= count else [_name(word) for word in _WORD.findall(text)]
    return words if len(words) == count else names


class _Reader:
    """A recursive-descent parser of one file."""

    def __init__(self, path: files.PathLike) -> None:
        self._path, self._text = path, _without_comments(files.read_text(path))
        self._at = self._entries = 0  # the position in the text, and the number of table entries so far
        self._states: dict[str, list[str]] = {}  # each variable's values
        # For each variable, its scope (itself and then its parents) and its table of -log probabilities.
        self._tables: dict[str, tuple[list[str], Array]] = {}

    def _where(self, position: int) -> str:
        return f"{self._path}:{self._text.rstrip().count(chr(10), 0, position) + 1}"

    def _error(self, position: int, problem: str) -> DataError:
        return DataError(f"{self._where(position)}: {problem}")

    def _take(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self._text, self._at)
        assert match, "each pattern matches an empty text"
        self._at = match.end()
        return match[0]

    def _keyword(self, *allowed: str) -> str:
        """Consumes the next word or symbol, which must be `allowed`; "" stands for the end of the file."""
        word = self._take(_KEYWORD).strip()
        if word.lower() not in allowed:
            expected = " or ".join(repr(choice) for choice in allowed if choice)
            raise self._error(self._at, f"expected {expected}, not {word!r:.40}" if word else "the file ends too soon")
        return word.lower()

    def _until(self, end: str, pattern: re.Pattern[str] = _BEFORE_PUNCTUATION) -> str:
        """Consumes the text that `pattern` matches and the symbol `end` after it, and returns that text."""
        text = self._take(pattern)
        self._keyword(end)
        return text

    def _keywords(self, *kinds: str) -> Iterator[str]:
        """The first word of each statement, up to the block's closing brace. Properties are skipped."""
        while (kind := self._keyword(*kinds, "property", ";", "}")) != "}":
            if kind == "property":
                self._until(";", _PROPERTY)
            elif kind != ";":
                yield kind

    def network(self) -> FactorList:
        blocks = []  # of probabilities, which may come before their variables
        while kind := self._keyword("network", "variable", "probability", ""):
            head = self._statement(kind, "{")
            if kind == "network":
                list(self._keywords())
            elif kind == "variable":
                self._variable(head)
            else:
                rows = [self._statement(word, ";") for word in self._keywords("table", "default", "(")]
                blocks.append((head, rows, self._at))
        if not self._states:
            raise DataError(f"{self._path}: this file declares no variable")
        for head, rows, end in blocks:
            scope = self._scope(head)
            self._tables[scope[0]] = scope, self._table(scope, rows, end)
        for name in self._states:
            if name not in self._tables:
                raise DataError(f"{self._path}: the variable {name!r} has no probability block")
        numbers = {name: number for number, name in enumerate(self._states)}
        scopes = [[numbers[name] for name in scope] for scope, _ in self._tables.values()]
        states, tables = list(self._states.values()), [table for _, table in self._tables.values()]
        return FactorList(list(map(len, states)), scopes, tables, list(numbers), states, [scope[0] for scope in scopes])

    def _statement(self, kind: str, end: str) -> _Statement:
        start = self._at
        return _Statement(kind, self._until(end), start)

    def _variable(self, head: _Statement) -> None:
        name, states = _name(head.text), list[str]()
        if name in self._states:
            raise self._error(head.start, f"the variable {name!r} is declared twice")
        for _ in self._keywords("type"):
            if not (declared := _TYPE.fullmatch(self._until("{"))):
                raise self._error(self._at, f"the type of {name!r} must be as in 'discrete [ 2 ]'")
            states = _names(self._until("}"), count := int(declared[1]))
            if count != len(states) or len(set(states)) < len(states):
                problem = f"{name!r} should have {count} different states, but lists {', '.join(map(repr, states))}"
                raise self._error(self._at, problem)
        if not states:
            raise self._error(self._at, f"the variable {name!r} has no states")
        self._states[name] = states

    def _scope(self, head: _Statement) -> list[str]:
        """The block's variable, and then its parents."""
        text = head.text.strip()
        if not (text.startswith("(") and text.endswith(")")):
            raise self._error(head.start, "a probability block starts as in 'probability ( child | parent ) {'")
        scope = []
        for item in _BETWEEN_COMMAS.findall(text[1:-1]):
            is_one = _name(item) in self._states
            scope += [self._declared(_name(word), head) for word in ([item] if is_one else _WORD.findall(item))]
        if not scope or len(set(scope)) < len(scope):
            raise self._error(head.start, "a probability block names its variable, and each parent once")
        entries = math.prod(len(self._states[name]) for name in scope)
        self._entries += entries  # a default row fills a table of any size
        if scope[0] in self._tables:
            raise self._error(head.start, f"{scope[0]!r} already has a probability block")
        if entries > _MAX_ENTRIES or len(scope) > 40:
            problem = f"the table of {scope[0]!r} has more than {_MAX_ENTRIES:,} entries, or 40 variables"
            raise self._error(head.start, problem)
        if self._entries > 4 * _MAX_ENTRIES:
            problem = f"with that of {scope[0]!r}, the tables have more than {4 * _MAX_ENTRIES:,} entries"
            raise self._error(head.start, problem)
        return scope

    def _declared(self, name: str, head: _Statement) -> str:
        """The variable of this name. As in pgmpy, the case need not match."""
        found = [name] if name in self._states else [known for known in self._states if known.lower() == name.lower()]
        if len(found) != 1:
            raise self._error(head.start, unknown_choice("variable", name, self._states))
        return found[0]

    def _table(self, scope: list[str], rows: list[_Statement], end: int) -> Array:
        """A block's -log probabilities, with an axis for each of `scope`. `end` is the block's end, for messages."""
        shape = [len(self._states[name]) for name in scope]
        table, default = np.full(shape, np.nan), np.full(shape[0], np.nan)
        for kind, text, start in rows:
            if kind == "table":  # the variable itself changes slowest
                table[...] = self._energies(text, start, table.size).reshape(shape)
            elif kind == "default":
                default = self._energies(text, start, shape[0])
            else:
                states, _, numbers = text.rpartition(")")
                row: tuple[slice | int, ...] = (slice(None), *self._parent_states(scope[1:], states, start))
                if not np.isnan(table[row]).all():
                    raise self._error(start, "these states of the parents already have a row")
                table[row] = self._energies(numbers, start + len(states) + 1, shape[0])
        table = np.where(np.isnan(table), default.reshape(-1, *[1] * (len(shape) - 1)), table)
        if np.isnan(table).any():
            gap = np.unravel_index(np.isnan(table).argmax(), shape)
            states = ", ".join(self._states[name][place] for name, place in zip(scope[1:], gap[1:], strict=True))
            raise self._error(end, f"the table of {scope[0]!r} has no row for ({states})")
        return table

    def _parent_states(self, parents: list[str], text: str, start: int) -> list[int]:
        states = _names(text, len(parents))
        if len(states) != len(parents):
            raise self._error(start, f"this row names {len(states)} states, for {len(parents)} parents")
        for parent, state in zip(parents, states, strict=True):
            if state not in self._states[parent]:
                raise self._error(start, unknown_choice(f"state of {parent}", state, self._states[parent]))
        return [self._states[parent].index(state) for parent, state in zip(parents, states, strict=True)]

    def _energies(self, text: str, start: int, count: int) -> Array:
        words = _NUMBER.findall(text)
        if len(words) != count:
            raise self._error(start + len(text), f"expected {count} probabilities, not {len(words)}")
        return energies_of(words, lambda place: self._where(start + list(_NUMBER.finditer(text))[place].start()))
