"""Auxiliary variables, which make each factor a function of one sum whose summands each read one variable.

One stands for the value of a summand of several variables, or for that of a whole sum. Its *definition* is a factor
whose energy is 0 where it has that value, and inf elsewhere. A term is a part of a rule, and an instance is one place
where it applies.
"""

from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.wiring import distinct_rows
from ebmdsl.inference.layout import Instances, Layout, Summands

_MOST_ENTRIES = 1 << 24  # in the definitions' tables of one kind of summand, or in the messages of one sum's definition


class TooLargeError(Exception):
    """A definition would take too much memory."""


class Addends(NamedTuple):
    """Summands that each read one variable, or none."""

    factors: Array  # the factor whose sum each belongs to
    variables: Array | None
    table: Array  # [summands, labels]; with one column if they read no variable


class SumFactors(NamedTuple):
    """Factors whose tables have an axis for each of the `variables`, and then one for the sum of any `addends`.

    That sum is taken modulo `modulus`; or, if that is 0, less the summands' minima.
    """

    shape: tuple[int, ...]
    variables: list[Array]  # for each axis, each factor's variable
    addends: list[Addends]
    modulus: int = 0


class Definitions(NamedTuple):
    """The factors that define some auxiliary variables, one for each."""

    defined: Array
    factors: SumFactors
    table_at: Array  # where each one's table starts in `tables`
    tables: Array  # flat
    labels: Array  # for the entry that a factor reads while its variable has the label 0: the label that is right


class Rewriter:
    """Rewrites the terms of one sample, and collects their auxiliary variables, numbered after those of `layout`."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self.counts = layout.counts  # each variable's number of values
        self.definitions: list[Definitions] = []  # each reads only variables that are defined before it

    def factors(self, instances: Instances, shape: tuple[int, ...]) -> SumFactors:
        """A factor for each instance of a term whose tables have this shape. Raises `TooLargeError`."""
        variables = [self._layout.positions_of(instances, slot) for slot in range(len(instances.elements))]
        for kinds, total in zip(instances.sums, instances.term.sums, strict=False):
            addends = [each for kind in kinds if kind.table.size for each in self._addends(kind, total.modulus)]
            is_last = len(variables) + 1 == len(shape)
            # A factor cannot add a variable both before its total wraps around and after.
            if is_last and not (total.modulus and self._overlap(addends, variables, total.modulus)):
                return SumFactors(shape, variables, addends, total.modulus)
            variables.append(self._define_sum(addends, instances.count, shape[len(variables)], total.modulus))
        return SumFactors(shape, variables, [])

    def _overlap(self, addends: list[Addends], variables: list[Array], modulus: int) -> bool:
        """Whether some factor's remainder depends on one of that factor's `variables`."""
        return any(
            ((axis[each.factors] == each.variables) & ((each.table - each.table[:, :1]) % modulus).any(1)).any()
            for each in addends
            for axis in variables
            if each.variables is not None
        )

    def _new_variables(self, counts: Array) -> Array:
        self.counts = np.concatenate([self.counts, counts])
        return np.arange(len(self.counts) - len(counts), len(self.counts))

    def _addends(self, kind: Summands, modulus: int) -> list[Addends]:
        """The same summands. One of several variables reads a new variable, whose label is the rank of its value."""
        sample, flat = np.zeros_like(kind.instances), kind.table.reshape(len(kind.table), -1).astype(np.int64)
        read = [self._layout.locate(name, sample, at) for name, at in zip(kind.variables, kind.elements, strict=True)]
        if len(read) < 2:
            return [Addends(kind.instances, read[0] if read else None, flat)]
        flat = flat % modulus if modulus else flat
        varies = (flat != flat[:, :1]).any(1)
        constants = [] if varies.all() else [Addends(kind.instances[~varies], None, flat[~varies, :1])]
        if not varies.any():
            return constants
        ranks, values = _ranked(flat[varies])
        firsts, kinds = distinct_rows(ranks)
        if (size := values.shape[1] * ranks.shape[1]) * len(firsts) > _MOST_ENTRIES:
            raise TooLargeError
        defined, labels = self._new_variables(ranks.max(1) + 1), ranks[firsts, None].repeat(values.shape[1], 1)
        factors = SumFactors((values.shape[1], *kind.table.shape[1:]), [defined, *(each[varies] for each in read)], [])
        tables = np.where(labels == np.arange(values.shape[1])[:, None], 0, np.inf)
        self.definitions.append(Definitions(defined, factors, kinds * size, tables.reshape(-1), labels.reshape(-1)))
        return [*constants, Addends(kind.instances[varies], defined, values)]

    def _define_sum(self, addends: list[Addends], count: int, width: int, modulus: int) -> Array:
        """A new variable for each of `count` sums with up to `width` values. Its definition subtracts it from that."""
        if width * (width + sum(len(each.factors) for each in addends)) > _MOST_ENTRIES:
            raise TooLargeError
        counts = np.full(count, modulus or 1)
        for each in () if modulus else addends:
            counts += ops.sum_of_minima(each.factors, np.ptp(each.table, 1), count)
        # Totals cannot be negative, so the difference is shifted by `zero`.
        zero, labels, defined = 0 if modulus else width - 1, np.arange(width), self._new_variables(counts)
        negated = Addends(np.arange(count), defined, np.broadcast_to(zero - labels, (count, width)))
        differences = np.arange(-zero, width)
        factors = SumFactors(differences.shape, [], [*addends, negated], modulus)
        tables = np.where(differences, np.inf, 0)
        self.definitions.append(Definitions(defined, factors, np.zeros(count, np.int64), tables, differences))
        return defined


def _ranked(rows: Array) -> tuple[Array, Array]:
    """Each entry's rank among its row's distinct values; and those values in order, padded with the largest."""
    order = rows.argsort(1)
    ascending, ranks = np.take_along_axis(rows, order, 1), np.empty_like(order)
    steps = (np.diff(ascending, prepend=ascending[:, :1]) > 0).cumsum(1)
    np.put_along_axis(ranks, order, steps, 1)
    values = ascending[:, -1:].repeat(steps.max() + 1, 1)
    np.put_along_axis(values, steps, ascending, 1)
    return ranks, values
