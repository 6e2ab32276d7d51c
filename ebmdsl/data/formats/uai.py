"""The formats of the UAI inference competitions: models, evidence and queries."""

import math
import re
from collections.abc import Mapping, Sequence

import numpy as np

from ebmdsl import files
from ebmdsl.backends.interface import Array
from ebmdsl.data.formats.factors import FactorList, adds_up, energies_of
from ebmdsl.errors import DataError, warn

MAX_VALUES = 1 << 24
# exp(-energy) leaves the range of a float beyond this.
LARGEST_PLAIN_ENERGY = 700
_SETTLE_ORDER = "say which is right, with --table-order {} or --table-order standard"
# pyAgrum's comments: a variable's name, three spaces after each scope of a BAYES file; and one in a MARKOV file.
_PYAGRUM_SCOPE = re.compile(r"^(?:\d+ ){2,}  # \S", re.MULTILINE)
_PYAGRUM_COUNT = "# nbr Nodes"


class _Words:
    """A cursor over a file's words, without its comments. `at` is the next word's index; messages use `what`."""

    def __init__(self, path: files.PathLike) -> None:
        self.with_comments = files.read_text(path)
        self._path, self._text = path, re.sub("#.*", "", self.with_comments)
        self.words, self.at = self._text.split(), 0

    def where(self, place: int) -> str:
        counts = np.cumsum([len(line.split()) for line in self._text.rstrip().split("\n")])
        return f"{self._path}:{min(int(np.searchsorted(counts, place, 'right')) + 1, len(counts))}"

    def take(self, count: int, what: str) -> list[str]:
        if self.at + count > len(self.words):
            raise DataError(f"{self.where(len(self.words))}: the file ends too soon, at {what}")
        self.at += count
        return self.words[self.at - count : self.at]

    def integer(self, what: str, low: int = 0, high: int = 2**62) -> int:
        (word,) = self.take(1, what)
        if not (word.isascii() and word.isdigit() and len(word) < 19 and low <= int(word) <= high):
            wanted = "a whole number" if high == 2**62 else f"from {low} to {high}" if low < high else low
            raise DataError(f"{self.where(self.at - 1)}: {what} must be {wanted}, not {word!r:.40}")
        return int(word)

    def energies(self, count: int, what: str) -> Array:
        return energies_of(self.take(count, what), lambda place: self.where(self.at - count + place))

    def finish(self, what: str) -> None:
        if self.at < len(self.words):
            raise DataError(f"{self.where(self.at)}: {self.words[self.at]!r:.40} follows {what}")


def read(path: files.PathLike, order: str | None = None) -> FactorList:
    """Reads a MARKOV or BAYES model, and renormalises no table. Raises a DataError that names the line of a fault.

    `order` is one of `reading.TABLE_ORDERS`. By default it is inferred from the file, where that shows it.
    """
    text = _Words(path)
    if (kind := text.take(1, "its first word")[0]).upper() not in ("MARKOV", "BAYES"):
        raise DataError(f"{text.where(0)}: a UAI model starts with MARKOV or BAYES, not {kind!r:.40}")
    variables = range(text.integer("the number of variables"))
    counts = [text.integer(f"the number of values of variable {v}", 1, MAX_VALUES) for v in variables]
    scopes = []
    for factor in range(text.integer("the number of factors")):
        slots = range(text.integer(f"the number of variables of factor {factor}"))
        scopes.append([text.integer(f"a variable of factor {factor}", 0, len(counts) - 1) for _ in slots])
    entries, starts = [], []
    for factor, scope in enumerate(scopes):
        size = math.prod(counts[v] for v in scope)
        if size > 2**62:
            raise DataError(f"{text.where(text.at)}: by its scope, table {factor} has more entries than any file holds")
        text.integer(f"the number of entries of table {factor}, by its scope,", size, size)
        starts.append(text.at)
        entries.append(text.energies(size, f"table {factor}"))
    text.finish("the last table")
    is_bayes = kind.upper() == "BAYES"
    if order is None and _has_pyagrum_comments(text.with_comments, len(scopes)):
        order = _pyagrum_order(text, scopes, is_bayes, starts)
    elif order is None and is_bayes and all(scopes):
        order = _order_by_sums(text, [counts[scope[-1]] for scope in scopes], entries, starts)
    children = [scope[-1] for scope in scopes] if is_bayes and all(scopes) else []
    scopes = [[v for v in _slowest_first(scope, is_bayes, order) if counts[v] > 1] for scope in scopes]
    tables = [flat.reshape([counts[v] for v in scope]) for flat, scope in zip(entries, scopes, strict=True)]
    return FactorList(counts, scopes, tables, children=children)


def _slowest_first(scope: list[int], is_bayes: bool, order: str | None) -> list[int]:
    """The variables of a table's axes. In a BAYES file, a scope lists the parents and then the child."""
    if order == "pyagrum":
        return scope[-2::-1] + scope[-1:] if is_bayes else sorted(scope, reverse=True)
    return scope[::-1] if order == "pgmpy" and is_bayes else scope


def _has_pyagrum_comments(text: str, factors: int) -> bool:
    return "#" in text and (_PYAGRUM_COUNT in text or len(_PYAGRUM_SCOPE.findall(text)) == factors)


def _pyagrum_order(text: _Words, scopes: Sequence[list[int]], is_bayes: bool, starts: Sequence[int]) -> str:
    """Returns "pyagrum", and warns if that changes any table. `starts` has each table's first word."""
    changed = next((n for n, scope in enumerate(scopes) if _slowest_first(scope, is_bayes, "pyagrum") != scope), None)
    if changed is not None:
        warn(
            f"{text.where(starts[changed])}: by its comments, pyAgrum wrote this file, so table {changed} and the "
            f"others are read in pyAgrum's order and not the format's; {_SETTLE_ORDER.format('pyagrum')}"
        )
    return "pyagrum"


def _order_by_sums(text: _Words, states: Sequence[int], entries: Sequence[Array], starts: Sequence[int]) -> str:
    """The order in which a BAYES file's conditional probabilities add up to 1.

    `states` has the number of states of each table's child. A table that has absorbed evidence adds up in no order.
    """
    tables = list(zip(entries, states, strict=True))
    odd = next((n for n, (flat, count) in enumerate(tables) if not adds_up(flat.reshape(-1, count), 1)), None)
    if odd is None or not all(adds_up(flat.reshape(count, -1), 0) for flat, count in tables):
        return "standard"
    warn(
        f"{text.where(starts[odd])}: the probabilities of table {odd} add up to 1 only if its scope's first variable "
        f"changes fastest, as pgmpy writes it, so all tables are read that way; {_SETTLE_ORDER.format('pgmpy')}"
    )
    return "pgmpy"


def read_evidence(path: files.PathLike, counts: Array) -> dict[int, int]:
    """The observed value of each variable in an evidence file. `counts` has each variable's number of values.

    It reads the form of 2014, `n variable value ...`, and that of 2010, which starts with the number of samples.
    """
    text, evidence = _Words(path), dict[int, int]()
    if text.words and len(text.words) % 2 == 0:
        text.integer("with an even number of words, the first counts the samples, and", 1, 1)
    for _ in range(text.integer("the number of observations") if text.words else 0):
        variable = text.integer("an observed variable", 0, len(counts) - 1)
        value = text.integer(f"the value of variable {variable}", 0, counts[variable] - 1)
        if evidence.setdefault(variable, value) != value:
            raise DataError(f"{text.where(text.at - 1)}: variable {variable} is observed twice, with different values")
    text.finish(f"the last of the {len(evidence)} observations; a file holds the evidence of one sample")
    return evidence


def read_query(path: files.PathLike, variables: int) -> list[int]:
    """The variables that a query file lists, for a model with this many `variables`."""
    text = _Words(path)
    query = [text.integer("a query variable", 0, variables - 1) for _ in range(text.integer("the number of variables"))]
    text.finish("the last query variable")
    return query


def write(graph: FactorList) -> tuple[str, float]:
    """The text of a MARKOV file, and the shift: an energy is the shift minus the log of the product of its tables."""
    lines = ["MARKOV", str(len(graph.counts)), " ".join(map(str, graph.counts)), str(len(graph.scopes))]
    # Each scope is listed in falling order, which pyAgrum assumes whatever the file says.
    lines += [" ".join(map(str, [len(scope), *sorted(scope, reverse=True)])) for scope in graph.scopes]
    shifts = [float(table.min()) if table.min() < np.inf else 0.0 for table in graph.tables]
    for scope, table, shift in zip(graph.scopes, graph.tables, shifts, strict=True):
        energies = (table - shift).transpose(np.argsort(scope)[::-1]) if scope else table - shift
        lines += ["", str(table.size), " ".join(map(_weight, energies.reshape(-1).tolist()))]
    return "\n".join(lines) + "\n", math.fsum(shifts)


def _weight(energy: float) -> str:
    """The text of exp(-energy), even where that is too small for a float."""
    if energy <= LARGEST_PLAIN_ENERGY or energy == math.inf:
        return f"{math.exp(-energy):.17g}"
    exponent, fraction = divmod(-energy / math.log(10), 1)
    return f"{10**fraction:.15g}e{max(int(exponent), 1 - 10**15)}"


def write_evidence(evidence: Mapping[int, int]) -> str:
    """The text of an evidence file, from the observed value of each variable."""
    return " ".join(map(str, [len(evidence), *(number for pair in evidence.items() for number in pair)])) + "\n"
