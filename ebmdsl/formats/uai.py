"""The formats of the UAI inference competitions: models, evidence and queries."""

import math
import re
from collections.abc import Mapping

import numpy as np

from ebmdsl import files
from ebmdsl.errors import DataError
from ebmdsl.formats.factors import FactorList, energies_of
from ebmdsl.kernels.interface import Array

MOST_VALUES = 1 << 24
# exp(-energy) leaves the range of a float beyond this.
LARGEST_PLAIN_ENERGY = 700


class _Words:
    def __init__(self, path: files.PathLike) -> None:
        self._path, self._text = path, re.sub("#.*", "", files.read_text(path))
        self.words, self.at = self._text.split(), 0

    def where(self, place: int) -> str:
        counts = np.cumsum([len(line.split()) for line in self._text.rstrip().split("\n")])
        return f"{self._path}:{min(int(np.searchsorted(counts, place, 'right')) + 1, len(counts))}"

    def take(self, count: int, what: str) -> list[str]:
        if self.at + count > len(self.words):
            raise DataError(f"{self.where(len(self.words))}: the file ends too soon, at {what}")
        self.at += count
        return self.words[self.at - count : self.at]

    def whole(self, what: str, least: int = 0, most: int = 2**62) -> int:
        (word,) = self.take(1, what)
        if not (word.isascii() and word.isdigit() and len(word) < 19 and least <= int(word) <= most):
            wanted = "a whole number" if most == 2**62 else f"from {least} to {most}" if least < most else least
            raise DataError(f"{self.where(self.at - 1)}: {what} must be {wanted}, not {word!r:.40}")
        return int(word)

    def energies(self, count: int, what: str) -> Array:
        return energies_of(self.take(count, what), lambda place: self.where(self.at - count + place))

    def finish(self, what: str) -> None:
        if self.at < len(self.words):
            raise DataError(f"{self.where(self.at)}: {self.words[self.at]!r:.40} follows {what}")


def read(path: files.PathLike) -> FactorList:
    """A BAYES file's tables are taken as they are, like a MARKOV one's."""
    text = _Words(path)
    if (kind := text.take(1, "its first word")[0]).upper() not in ("MARKOV", "BAYES"):
        raise DataError(f"{text.where(0)}: a UAI model starts with MARKOV or BAYES, not {kind!r:.40}")
    variables = range(text.whole("the number of variables"))
    counts = [text.whole(f"the number of values of variable {v}", 1, MOST_VALUES) for v in variables]
    scopes = []
    for factor in range(text.whole("the number of factors")):
        slots = range(text.whole(f"the number of variables of factor {factor}"))
        scopes.append([text.whole(f"a variable of factor {factor}", 0, len(counts) - 1) for _ in slots])
    tables = []
    for factor, scope in enumerate(scopes):
        size = math.prod(counts[v] for v in scope)
        if size > 2**62:
            raise DataError(f"{text.where(text.at)}: by its scope, table {factor} has more entries than any file holds")
        text.whole(f"the number of entries of table {factor}, by its scope,", size, size)
        energies = text.energies(size, f"table {factor}")
        scope[:] = [v for v in scope if counts[v] > 1]
        tables.append(energies.reshape([counts[v] for v in scope]))
    text.finish("the last table")
    return FactorList(counts, scopes, tables)


def read_evidence(path: files.PathLike, counts: Array) -> dict[int, int]:
    """The 2014 form, `n variable value ...`; or that of 2010, which starts with the number of samples."""
    text, evidence = _Words(path), dict[int, int]()
    if text.words and len(text.words) % 2 == 0:
        text.whole("with an even number of words, the first counts the samples, and", 1, 1)
    for _ in range(text.whole("the number of observations") if text.words else 0):
        variable = text.whole("an observed variable", 0, len(counts) - 1)
        value = text.whole(f"the value of variable {variable}", 0, counts[variable] - 1)
        if evidence.setdefault(variable, value) != value:
            raise DataError(f"{text.where(text.at - 1)}: variable {variable} is observed twice, with different values")
    text.finish(f"the last of the {len(evidence)} observations; a file holds the evidence of one sample")
    return evidence


def read_query(path: files.PathLike, variables: int) -> list[int]:
    text = _Words(path)
    query = [text.whole("a query variable", 0, variables - 1) for _ in range(text.whole("the number of variables"))]
    text.finish("the last query variable")
    return query


def write(graph: FactorList) -> tuple[str, float]:
    """The text, and the shift: an energy is the shift minus the logarithm of the product of the file's tables."""
    lines = ["MARKOV", str(len(graph.counts)), " ".join(map(str, graph.counts)), str(len(graph.scopes))]
    lines += [" ".join(map(str, [len(scope), *scope])) for scope in graph.scopes]
    shifts = [float(table.min()) if table.min() < np.inf else 0.0 for table in graph.tables]
    for table, shift in zip(graph.tables, shifts, strict=True):
        lines += ["", str(table.size), " ".join(map(_weight, (table - shift).reshape(-1).tolist()))]
    return "\n".join(lines) + "\n", math.fsum(shifts)


def _weight(energy: float) -> str:
    if energy <= LARGEST_PLAIN_ENERGY or energy == math.inf:
        return f"{math.exp(-energy):.17g}"
    exponent, fraction = divmod(-energy / math.log(10), 1)
    return f"{10**fraction:.15g}e{max(int(exponent), 1 - 10**15)}"


def write_evidence(evidence: Mapping[int, int]) -> str:
    return " ".join(map(str, [len(evidence), *(number for pair in evidence.items() for number in pair)])) + "\n"
