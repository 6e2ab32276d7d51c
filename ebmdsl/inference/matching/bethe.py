"""Bethe's approximation of a permanent, by belief propagation.

Each arc is a binary variable. An item's factor lets it take exactly one, and a column's at most one. The Bethe free
energy of this graph is convex, and its minimum is never below the true free energy. Messages are energies, at beta = 1.
"""

from typing import NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import soft_minimum

ITERATIONS, TOLERANCE = 1000, 1e-6
# An arc whose energy is this far above the best matching's is as good as forbidden.
_NEGLIGIBLE = 200


class Estimate(NamedTuple):
    """The result for one matrix."""

    value: float
    bound: float  # below the true value
    marginals: Array
    has_converged: bool


def _soft_minima(energies: Array) -> tuple[Array, Array, Array]:
    """In each row: the soft minimum, each entry's probability, and the soft minimum of all the other entries."""
    rows, top = np.arange(len(energies)), energies.argmin(1)
    others = energies.copy()
    others[rows, top] = np.inf
    least, second = energies[rows, top], others.min(1)
    np.exp(np.subtract(second[:, None], others, out=others), out=others)
    without_top = second - np.log(others.sum(1))
    totals = -np.logaddexp(-least, -without_top)
    chances = others * np.exp(totals - second)[:, None]  # at most a half each, so nothing cancels below
    np.subtract(totals[:, None], np.log1p(-chances), out=others)
    chances[rows, top], others[rows, top] = np.exp(totals - least), without_top
    return totals, chances, others


def bethe(energies: Array, minimum: float, iterations: int, tolerance: float) -> Estimate:
    """For a matrix of two columns or more, with no negative energy. `minimum` is that of its best matching."""
    items, columns = energies.shape
    finite = np.minimum(energies, minimum + _NEGLIGIBLE + items * np.log(columns))
    to_items, beliefs = np.zeros_like(finite), np.zeros_like(finite)
    to_columns = np.zeros((columns, items + (columns > items)))  # a last entry of 0 leaves the column empty
    for _ in range(iterations):
        check_cancelled()
        before, (_, beliefs, others) = beliefs, _soft_minima(finite + to_items)
        to_columns[:, :items] = (finite - others).T
        of_columns, _, others = _soft_minima(to_columns)
        to_items = -others[:, :items].T
        if has_converged := max(beliefs.sum(0).max() - 1, np.abs(beliefs - before).max()) <= tolerance:
            break
    of_arcs = np.logaddexp(0, -to_items - to_columns[:, :items].T)
    value = soft_minimum(finite + to_items, 1, 1).sum() + of_columns.sum() + of_arcs.sum()
    # Let the items share columns, but charge a price for each use of one.
    bound = min(soft_minimum(finite - of_columns, 1, 1).sum() + of_columns.sum(), minimum)
    return Estimate(min(max(value, bound), minimum), bound, np.where(energies < np.inf, beliefs, 0), has_converged)
