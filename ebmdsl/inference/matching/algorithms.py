"""Matchings: the minimum by SciPy's assignment solver, and sums that are exact while the matrix is small.

An item is *forced* if it has one column left once the other forced items have theirs, as one with a given label is.
Only the items that are not, with the columns that they can take, count towards the size.
"""

from __future__ import annotations  # or they would import numpy.random

from collections.abc import Sequence

import numpy as np
from scipy.optimize import linear_sum_assignment

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.errors import UsageError
from ebmdsl.inference.arc_factored.algorithms import Algorithms, Sums
from ebmdsl.inference.arc_factored.matrices import Matrices, Normalised
from ebmdsl.inference.matching import bethe, subsets, swaps
from ebmdsl.program.options import Inference

# The limit on `subsets.steps` unless exact inference is asked for; 16 items with 16 columns just meet it.
_MOST_STEPS = 1 << 20
_BYTES_OF_A_STEP = 16


def most_steps(options: Inference) -> int:
    """The most steps that an exact sum may take under these options."""
    fitting = int(options.megabytes * 1e6 / _BYTES_OF_A_STEP)
    return {"exact": fitting, "loopy": 0}.get(options.method, min(fitting, _MOST_STEPS))


class Matchings(Algorithms):
    """The same on every back end."""

    approximate_sums, approximate_draws = "the Bethe permanent", "a Metropolis chain of swaps"

    def __init__(self, options: Inference) -> None:
        self._options, self._most_steps = options, most_steps(options)

    def best(self, matrices: Matrices) -> tuple[Array, Array]:
        values, columns = np.full(matrices.samples, np.inf), np.zeros(len(matrices.energies), np.int64)
        for sample in np.flatnonzero(matrices.items <= matrices.columns).tolist():
            check_cancelled()
            energies = matrices.matrix(sample)
            try:
                items, found = linear_sum_assignment(energies)
            except ValueError:  # every matching has an arc of infinite energy
                continue
            values[sample], columns[matrices.rows(sample)] = energies[items, found].sum(), found
        return values, columns

    def _normalised(self, matrices: Matrices, beta: float) -> tuple[Normalised, Array, Array, Array]:
        """The samples that have a matching: their matrices, their numbers and rows, and their best columns."""
        minima, columns = self.best(matrices)
        possible, rows = matrices.select(is_possible := minima < np.inf)
        return Normalised.of(possible, beta, minima[is_possible]), np.flatnonzero(is_possible), rows, columns[rows]

    def _is_small(self, items: int, columns: int) -> bool:
        return subsets.steps(items, columns) <= self._most_steps

    def _is_exact(self, items: int, columns: int) -> bool:
        """The same for what is left without the forced items. Raises a UsageError if it has to be, and is not."""
        if self._options.method == "exact" and not self._is_small(items, columns):
            raise UsageError(
                f"exact sums over the matchings of {items} items to {columns} values need more than "
                f"{self._options.megabytes:g} MB; raise `memory`, or let inference be 'auto'"
            )
        return self._is_small(items, columns)

    def sums(self, matrices: Matrices, beta: float, wants_marginals: bool) -> Sums:
        normalised, samples, rows, best = self._normalised(matrices, beta)
        found = self._sums(normalised.matrices, best, wants_marginals)
        values, bounds = np.full((2, matrices.samples), np.inf)
        exact, converged = np.ones((2, matrices.samples), bool)
        values[samples], bounds[samples] = normalised.restored(found.values), normalised.restored(found.bounds)
        exact[samples], converged[samples] = found.exact, found.converged
        marginals = np.zeros_like(matrices.energies) if wants_marginals else None
        if marginals is not None:
            marginals[rows] = found.marginals
        return Sums(values, marginals, bounds, exact, converged)

    def _sums(self, matrices: Matrices, best: Array, wants_marginals: bool) -> Sums:
        """At beta = 1, where `best` has the columns of the best matchings."""
        (values, bounds), marginals = np.zeros((2, matrices.samples)), np.zeros_like(matrices.energies)
        exact, converged = np.ones((2, matrices.samples), bool)
        for samples, rows, stack in matrices.stacks():
            _, items, columns = stack.shape
            if self._is_small(items, columns):
                step = max(_MOST_STEPS // subsets.steps(items, columns), 1)
                for part in (slice(first, first + step) for first in range(0, len(samples), step)):
                    values[samples[part]], found = subsets.exact_sums(stack[part], wants_marginals)
                    marginals[rows[part], :columns] = 0 if found is None else found
                continue
            for sample, own_rows, energies in zip(samples, rows, stack, strict=True):
                is_free, open_columns = _unforced(energies)
                paid = energies[np.arange(items), best[own_rows]]
                estimate, exact[sample] = self._estimate(energies[is_free][:, open_columns], paid[is_free].sum())
                values[sample], bounds[sample] = paid[~is_free].sum() + np.array([estimate.value, estimate.bound])
                marginals[own_rows[~is_free], best[own_rows[~is_free]]] = 1
                marginals[np.ix_(own_rows[is_free], open_columns)] = estimate.marginals
                converged[sample] = estimate.has_converged
        return Sums(values, marginals, np.where(exact, values, bounds), exact, converged)

    def _estimate(self, energies: Array, minimum: float) -> tuple[bethe.Estimate, bool]:
        """The sum for one matrix with no forced item, and whether it is exact."""
        if not len(energies):
            return bethe.Estimate(0, 0, energies, True), True
        if self._is_exact(*energies.shape):
            (value,), marginals = subsets.exact_sums(energies[None], True)
            assert marginals is not None
            return bethe.Estimate(value, value, marginals[0], True), True
        tolerance = bethe.TOLERANCE if self._options.tolerance is None else self._options.tolerance
        return bethe.bethe(energies, minimum, self._options.iterations or bethe.ITERATIONS, tolerance), False

    def draw(
        self, matrices: Matrices, beta: float, count: int, streams: Sequence[np.random.Generator]
    ) -> tuple[Array, Array]:
        drawn, exact = np.zeros((count, len(matrices.energies)), np.int64), np.ones(matrices.samples, bool)
        normalised, samples, rows, best = self._normalised(matrices, beta)
        drawn[:, rows] = best
        for number, sample in enumerate(samples.tolist()):
            energies, own = normalised.matrices.matrix(number), drawn[:, matrices.rows(sample)]
            is_free, open_columns = _unforced(energies)
            if not len(free := energies[is_free][:, open_columns]):
                continue
            exact[sample] = self._is_exact(*free.shape)
            if exact[sample]:
                own[:, is_free] = open_columns[subsets.exact_draws(free, count, streams[sample])]
            else:
                start, sweeps = open_columns.searchsorted(own[0, is_free]), self._options.iterations or swaps.SWEEPS
                own[:, is_free] = open_columns[swaps.chain_draws(free, start, count, sweeps, streams[sample])]
        return drawn, exact

    def why_invalid(self, given: Sequence[int], columns: int) -> str | None:
        if len(given) > columns:
            return f"is no matching: it has {len(given)} items, and only {columns} values to give them"
        holders: dict[int, int] = {}
        for item, column in enumerate(given):
            if column >= 0 and holders.setdefault(column, item) != item:
                return f"is no matching: its elements {holders[column]} and {item} have the same value"
        return None


def _unforced(energies: Array) -> tuple[Array, Array]:
    """Whether each item is not forced, and the columns that those can take. The matrix must have a matching."""
    is_open, is_free = energies < np.inf, np.ones(len(energies), bool)
    while (is_forced := is_open.sum(1) == 1).any():
        check_cancelled()
        is_open[:, is_open[is_forced].argmax(1)] = False
        is_free &= ~is_forced
    return is_free, np.flatnonzero(is_open.any(0))
