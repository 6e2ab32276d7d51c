"""Bayesian networks in the interchange format BIF."""

import math
import re
from collections.abc import Iterator

import numpy as np

from ebmdsl import files
from ebmdsl.errors import DataError, unknown_choice
from ebmdsl.formats.factors import FactorList, energies_of
from ebmdsl.kernels.interface import Array

# A state's name is anything without a separator, such as `<5`, `12+` or `Asy/Patch`.
_TOKEN = re.compile(r'//.*|/\*(?s:.*?)(?:\*/|\Z)|"[^"\n]*"|[{}()\[\];|,]|[^\s{}()\[\];|,"]+|"')
_MOST_ENTRIES = 1 << 26


def read(path: files.PathLike) -> FactorList:
    return _Reader(path).network()


class _Reader:
    def __init__(self, path: files.PathLike) -> None:
        self._path, self._text = path, files.read_text(path)
        self._tokens = [token for token in _TOKEN.finditer(self._text) if not token[0].startswith(("//", "/*"))]
        self._at = self._entries = 0
        self._states: dict[str, list[str]] = {}
        self._tables: dict[str, tuple[list[str], Array]] = {}

    def _where(self, token: int) -> str:
        start = self._tokens[min(token, len(self._tokens) - 1)].start() if self._tokens else 0
        return f"{self._path}:{self._text.count(chr(10), 0, start) + 1}"

    def _fault(self, problem: str) -> DataError:
        return DataError(f"{self._where(self._at - 1)}: {problem}")

    def _next(self, *allowed: str) -> str:
        if self._at == len(self._tokens):
            raise self._fault("the file ends too soon")
        word, self._at = self._tokens[self._at][0], self._at + 1
        if allowed and word.lower() not in allowed:
            raise self._fault(f"expected {' or '.join(map(repr, allowed))}, not {word!r:.40}")
        return word.lower() if allowed else word.strip('"')

    def _until(self, end: str) -> dict[int, str]:
        """The words of a list, by their places among the tokens."""
        words = {}
        while (word := self._next()) != end or self._tokens[self._at - 1][0] != end:
            if self._tokens[self._at - 1][0] in ("{", "}", ";"):
                raise self._fault(f"expected {end!r} before {word!r}")
            if self._tokens[self._at - 1][0] not in (",", "|"):
                words[self._at - 1] = word
        return words

    def _statements(self, *kinds: str) -> Iterator[str]:
        """The first word of each statement in braces."""
        while (kind := self._next(*kinds, "property", "}")) != "}":
            if kind != "property":
                yield kind
            while kind == "property" and self._next() != ";":
                pass

    def network(self) -> FactorList:
        while self._at < len(self._tokens):
            kind = self._next("network", "variable", "probability")
            if kind == "network":
                self._until("{")
                list(self._statements())
            elif kind == "variable":
                self._variable()
            else:
                self._probability()
        if not self._states:
            raise DataError(f"{self._path}: this file declares no variable")
        for name in self._states:
            if name not in self._tables:
                raise DataError(f"{self._path}: the variable {name!r} has no probability block")
        numbers = {name: number for number, name in enumerate(self._states)}
        scopes = [[numbers[name] for name in scope] for scope, _ in self._tables.values()]
        states, tables = list(self._states.values()), [table for _, table in self._tables.values()]
        return FactorList(list(map(len, states)), scopes, tables, list(numbers), states)

    def _variable(self) -> None:
        name, states = self._next(), list[str]()
        if name in self._states:
            raise self._fault(f"the variable {name!r} is declared twice")
        self._next("{")
        for _ in self._statements("type"):
            self._next("discrete")
            self._next("[")
            count = " ".join(self._until("]").values())
            self._next("{")
            states = list(self._until("}").values())
            if count != str(len(states)) or len(set(states)) < len(states):
                raise self._fault(f"{name!r} should have {count} different states, but lists {', '.join(states)}")
            self._next(";")
        if not states:
            raise self._fault(f"the variable {name!r} has no states")
        self._states[name] = states

    def _probability(self) -> None:
        self._next("(")
        scope = list(self._until(")").values())
        for name in scope or [""]:
            if name not in self._states:
                raise self._fault(unknown_choice("variable", name, self._states))
        shape = [len(self._states[name]) for name in scope]
        if scope[0] in self._tables:
            raise self._fault(f"{scope[0]!r} already has a probability block")
        if math.prod(shape) > _MOST_ENTRIES or len(shape) > 40:
            raise self._fault(f"the table of {scope[0]!r} has more than {_MOST_ENTRIES:,} entries, or 40 variables")
        self._entries += math.prod(shape)  # a default row fills a table of any size
        if self._entries > 4 * _MOST_ENTRIES:
            raise self._fault(f"with that of {scope[0]!r}, the tables have more than {4 * _MOST_ENTRIES:,} entries")
        table, default = np.full(shape, np.nan), np.full(shape[0], np.nan)
        self._next("{")
        for kind in self._statements("table", "default", "("):
            if kind == "table":  # the variable itself changes slowest
                table[...] = self._energies(table.size).reshape(shape)
            elif kind == "default":
                default = self._energies(shape[0])
            else:
                row: tuple[slice | int, ...] = (slice(None), *self._parent_states(scope[1:]))
                if not np.isnan(table[row]).all():
                    raise self._fault("these states of the parents already have a row")
                table[row] = self._energies(shape[0])
        table = np.where(np.isnan(table), default.reshape(-1, *[1] * (len(shape) - 1)), table)
        for gap in np.argwhere(np.isnan(table))[:1]:
            states = ", ".join(self._states[name][place] for name, place in zip(scope[1:], gap[1:], strict=True))
            raise self._fault(f"the table of {scope[0]!r} has no row for ({states})")
        self._tables[scope[0]] = scope, table

    def _parent_states(self, parents: list[str]) -> list[int]:
        states = list(self._until(")").values())
        if len(states) != len(parents):
            raise self._fault(f"this row names {len(states)} states, for {len(parents)} parents")
        for parent, state in zip(parents, states, strict=True):
            if state not in self._states[parent]:
                raise self._fault(unknown_choice(f"state of {parent}", state, self._states[parent]))
        return [self._states[parent].index(state) for parent, state in zip(parents, states, strict=True)]

    def _energies(self, count: int) -> Array:
        words = self._until(";")
        if len(words) != count:
            raise self._fault(f"expected {count} probabilities, not {len(words)}")
        return energies_of(list(words.values()), lambda place: self._where(list(words)[place]))
