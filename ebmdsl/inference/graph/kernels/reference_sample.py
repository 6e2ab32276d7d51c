"""One sample's factor graph, for the NumPy versions of the methods that sweep over its variables in turn.

Variables (`v`) and factors keep their numbers in the batch. A *row* has a number for each label of one variable.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.graph.kernels.interface import Graphs

# What a broken hard constraint costs where labels must be chosen all the same.
PENALTY = 1e26


@dataclass(frozen=True, eq=False)
class Factor:
    """A factor with its table in float64, which has an axis for each variable of `scope`."""

    number: int
    scope: Sequence[int]
    table: Array

    @functools.cached_property
    def finite(self) -> Array:
        """The table's finite entries, or a single 0 if it has none."""
        entries = self.table[self.table < np.inf]
        return entries if len(entries) else np.zeros(1)

    def along(self, v: int, row: Array) -> Array:
        """A row of one variable, shaped to broadcast against the table."""
        return row.reshape([-1 if other == v else 1 for other in self.scope])

    def other_axes(self, v: int) -> tuple[int, ...]:
        """The table's axes, but for that of variable `v`."""
        return tuple(axis for axis, other in enumerate(self.scope) if other != v)

    def row(self, v: int, labels: Array) -> Array:
        """Its energies for one variable, where the others have their labels."""
        return np.asarray(self.table[tuple(slice(None) if other == v else labels[other] for other in self.scope)])


class Sample:
    """A sample's factors and unary energies. `unary`, `factors_of` and `rank` list the variables breadth first.

    A variable with a label of 0 or more in `fixed` is clamped: its other unary energies are inf.
    """

    def __init__(self, graphs: Graphs, fixed: Array, sample: int) -> None:
        structure = graphs.structure
        numbers = range(*structure.factor_starts[sample : sample + 2])
        self.factors = [Factor(number, structure.scope(number), graphs.table(number)) for number in numbers]
        factors_of: dict[int, list[Factor]] = {v: [] for v in range(*structure.starts[sample : sample + 2])}
        for factor in self.factors:
            check_cancelled()
            for v in factor.scope:
                factors_of[v].append(factor)
        self.rank: dict[int, int] = {}  # each variable's position in a sweep
        components = 0
        for start in factors_of:
            queue = [] if start in self.rank else [start]
            components += len(queue)
            for v in queue:
                check_cancelled()
                if v not in self.rank:
                    self.rank[v] = len(self.rank)
                    queue += [other for factor in factors_of[v] for other in factor.scope]
        self.factors_of = {v: factors_of[v] for v in self.rank}
        self.unary = {v: graphs.energies[graphs.unary_entries(v)].astype(np.float64) for v in self.rank}
        for v, row in self.unary.items():
            row[(fixed[v] >= 0) & (np.arange(len(row)) != fixed[v])] = np.inf
        slots = sum(len(factor.scope) for factor in self.factors)
        ranges = [spread for factor in self.factors if (spread := np.ptp(factor.finite))]
        self.facts = (  # the fields of `Facts`: is_forest, has_inf, scale and floor
            slots == len(self.unary) + len(self.factors) - components,
            any(np.isinf(factor.table).any() for factor in self.factors),
            np.exp(np.log(ranges).mean()) if ranges else 1.0,
            sum(unary.min() for unary in self.unary.values()) + sum(factor.finite.min() for factor in self.factors),
        )

    def has_earlier(self, factor: Factor, v: int, is_backward: bool = False) -> bool:
        """Whether a sweep meets another of the factor's variables before this one."""
        return (max if is_backward else min)(factor.scope, key=self.rank.__getitem__) != v

    def sweep(self, is_backward: bool) -> list[int]:
        """The variables in the order in which a sweep visits them."""
        return list(reversed(self.rank) if is_backward else self.rank)
