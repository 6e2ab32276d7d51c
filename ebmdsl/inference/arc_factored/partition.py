"""Lawler's partition: the configurations other than some reference, split by the first item that departs from it.

That gives the set `wrong` without subtracting one sum from another, and the n best one after another. It works on one
sample. A *table* is [items, columns, labels], and a configuration gives each item a column and a label.
"""

import heapq
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import soft_minimum
from ebmdsl.inference.arc_factored.algorithms import Algorithms, Sums
from ebmdsl.inference.arc_factored.labels import LabelSums
from ebmdsl.inference.arc_factored.matrices import Matrices

_MOST_ENTRIES = 1 << 20  # in the matrices of the parts that are solved at once


class Configuration(NamedTuple):
    """One sample's choices, and their energy."""

    energy: float
    columns: Array
    labels: Array


class Partition:
    """Part i has the items before i agree with the reference, item i disagree, and the later ones do either."""

    def __init__(self, algorithms: Algorithms, table: Array, agrees: Array, beta: float, first: int = 0) -> None:
        """`agrees` marks the entries of the table that agree. The parts before `first` are left out."""
        self._algorithms, self._beta, self._items = algorithms, beta, np.arange(len(table))
        # A part takes each item's row from one of three tables: agreeing, disagreeing, and free.
        self._tables = np.concatenate([np.where(agrees, table, np.inf), np.where(agrees, np.inf, table), table])
        self._arcs = LabelSums(self._tables, beta)
        can_depart = self._arcs.energies[len(table) : 2 * len(table)].min(1, initial=np.inf) < np.inf
        self._parts = first + np.flatnonzero(can_depart[first:])

    def _chunks(self) -> Iterator[tuple[Array, Array, Matrices]]:
        """Some parts at a time: their numbers, their rows [parts, items] of the three tables, and their matrices."""
        items = len(self._items)
        step = max(_MOST_ENTRIES // max(items * self._tables.shape[1], 1), 1)
        for start in range(0, len(self._parts), step):
            check_cancelled()
            parts = self._parts[start : start + step]
            rows = (1 + np.sign(self._items - parts[:, None])) * items + self._items
            yield parts, rows, Matrices.of_stack(self._arcs.energies[rows].astype(np.float64, copy=False))

    def minima(self) -> Iterator[tuple[int, Configuration]]:
        """Each part that is not empty, with its best configuration. Beta must be inf."""
        for parts, rows, matrices in self._chunks():
            values, columns = self._algorithms.best(matrices)
            columns = columns.reshape(rows.shape)
            labels = self._tables[rows, columns].argmin(2)
            for n in np.flatnonzero(values < np.inf).tolist():
                yield int(parts[n]), Configuration(float(values[n]), columns[n], labels[n])

    def sums(self, wants_marginals: bool) -> Sums:
        """The soft minimum over all parts, as that of one sample. Its marginals are shaped like the table."""
        beta, masses = self._beta, np.zeros(self._tables.shape[:2])
        value, bound, exact, converged = math.inf, math.inf, True, True
        for _, rows, matrices in self._chunks():
            found = self._algorithms.sums(matrices, beta, wants_marginals)
            values = np.append(found.values, value)
            value, bound = (float(soft_minimum(each, beta, 0)) for each in (values, np.append(found.bounds, bound)))
            exact, converged = exact and bool(found.exact.all()), converged and bool(found.converged.all())
            if found.marginals is not None and value < math.inf:
                shares = np.exp(beta * (values.min() - values))
                shares /= shares.sum()
                masses *= shares[-1]
                np.add.at(masses, rows, found.marginals.reshape(*rows.shape, -1) * shares[:-1, None, None])
        marginals = np.sum(np.split(self._arcs.spread(masses), 3), 0) if wants_marginals else None
        return Sums(np.array([value]), marginals, np.array([bound]), np.array([exact]), np.array([converged]))


def next_best(algorithms: Algorithms, table: Array, best: Configuration) -> Iterator[Configuration]:
    """The other configurations of finite energy, in order. Each takes up to one minimum for every item."""
    items, order = np.arange(len(table)), itertools.count()
    # A part fixes the items before its first, and bars that one from some columns and labels.
    heap: list[tuple[float, int, Configuration, int, list[tuple[int, int]]]] = []
    found, first, barred = best, 0, list[tuple[int, int]]()
    while True:
        left, agrees = table.copy(), np.zeros(table.shape, bool)
        agrees[items, found.columns, found.labels] = True
        for column, label in barred:
            left[first, column, label] = np.inf
        for item, child in Partition(algorithms, left, agrees, math.inf, first).minima():
            own = [*(barred if item == first else ()), (found.columns[item], found.labels[item])]
            heapq.heappush(heap, (child.energy, next(order), child, item, own))
        if not heap:
            return
        _, _, found, first, barred = heapq.heappop(heap)
        yield found
