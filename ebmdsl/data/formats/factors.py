"""What a UAI or BIF file holds, and reading the numbers in one."""

import decimal
import graphlib
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.errors import DataError

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,15})?", re.ASCII)
_ROUNDING = 0.011  # of the sum of a row of probabilities
_SMALLEST_NORMAL = float(np.finfo(np.float64).tiny)


@dataclass(frozen=True)
class FactorList:
    """A factor graph, in which a configuration's unnormalised probability is the product of exp(-table).

    `counts` has each variable's number of values, and `scopes` each factor's variables.
    """

    counts: Sequence[int]
    scopes: Sequence[Sequence[int]]
    tables: Sequence[Array]  # energies, with an axis for each variable of the scope
    names: Sequence[str] = ()  # of the variables, where the format has them
    states: Sequence[Sequence[str]] = ()  # likewise, the names of each variable's values
    children: Sequence[int] = ()  # where the file calls its tables conditional, the variable that each is about

    def conditional(self, factor: int) -> tuple[list[int], Array]:
        """A conditional table's parents, and its energies with the child's axis last."""
        scope, table, child = list(self.scopes[factor]), self.tables[factor], self.children[factor]
        if child not in scope:  # it has one value
            return scope, table[..., None]
        return [v for v in scope if v != child], np.moveaxis(table, scope.index(child), -1)

    @property
    def is_bayesian(self) -> bool:
        """Whether each variable has one conditional table, whose rows add up to 1, and the arcs form no cycle."""
        if not self.children or sorted(self.children) != list(range(len(self.counts))):
            return False
        conditionals = list(map(self.conditional, range(len(self.children))))
        try:
            graphlib.TopologicalSorter({c: p for c, (p, _) in zip(self.children, conditionals, strict=True)}).prepare()
        except graphlib.CycleError:
            return False
        is_distinct = all(len(set(scope)) == len(scope) for scope in self.scopes)
        return is_distinct and all(adds_up(table, -1) for _, table in conditionals)


def adds_up(energies: Array, axis: int) -> bool:
    """Whether these are the energies of probabilities that add up to 1 along the axis, but for rounding."""
    with np.errstate(over="ignore"):
        return bool((abs(np.exp(-energies).sum(axis) - 1) <= _ROUNDING).all())


def energies_of(words: Sequence[str], where: Callable[[int], str]) -> Array:
    """The negative logarithms of weights written as text, even of those beyond the range of a float.

    `where(index)` names a word's line, for the DataError that a bad one raises.
    """
    try:
        weights = np.array(words, np.float64)
    except ValueError:
        weights = np.full(len(words), np.nan)
    is_plain = (weights >= _SMALLEST_NORMAL) & (weights < np.inf)
    energies, known = -np.log(np.where(is_plain, weights, 1)), dict[str, float]()
    for place in np.flatnonzero(~is_plain).tolist():
        if (word := words[place]) not in known:
            if not _NUMBER.fullmatch(word) or decimal.Decimal(word) < 0:
                raise DataError(f"{where(place)}: a table holds weights, which are numbers from 0 up; not {word!r:.40}")
            mantissa, _, exponent = word.lower().partition("e")
            known[word] = -float(decimal.Decimal(mantissa).ln()) - int(exponent or 0) * math.log(10)
        energies[place] = known[word]
    return np.asarray(energies)
