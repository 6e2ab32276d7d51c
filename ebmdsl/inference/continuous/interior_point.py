"""The minimum of a convex quadratic plus absolute values of affine functions, within bounds, by a primal-dual
interior-point method. Descent stalls on such energies, at the kinks and along the bounds.

A *kink* is one such absolute value. The *surface* is the energy as a function of the real elements y of all samples,
and `products` has the multiple of each product of two of them. `chosen` and `served` are masks of samples.
"""

from typing import Any

import numpy as np
from scipy import sparse

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.continuous.factorisation import Cholesky
from ebmdsl.inference.continuous.surface import Surface
from ebmdsl.program.program import Kinks, Tables

_ITERATIONS, _TOLERANCE = 100, 1e-12  # the tolerance is a share of the first duality gap
_LENIENCY = 1e4  # times the tolerance, for a sample whose factorisation fails just short of it
_CENTRING, _TO_THE_EDGE = 0.1, 0.995  # the share of the gap that a step aims to leave, and of the longest step


class QuadraticProgram:
    """For each sample, the least of y'Hy / 2 + g'y + the sum of a cost for each row of Jy + c.

    A row of a kink costs its absolute value. A row of a bound costs nothing, but must not be negative. Each row is the
    difference of two positive `parts`, each with a positive dual variable; a bound's second part stays 0.
    """

    def __init__(self, surface: Surface, products: Tables, kinks: Kinks | None, chosen: Array) -> None:
        self._surface, self._space, self.served = surface, surface.space, chosen
        space, region, size = surface.space, surface.region, len(surface.space.segment_ids)
        first, second, values = self._finite(products)
        half = sparse.csr_array((surface.parts[0][1] * values, (first, second)), shape=(size, size))
        self._hessian: Any = half + half.T
        matrix, constants = self._kink_rows(kinks) if kinks else (sparse.csr_array((0, size)), np.zeros(0))
        self._is_free = region.is_free & self.served[space.segment_ids]
        self._linear = None  # g, which is needed only with kinks
        if kinks:  # what is left of the slopes, at a point that lies on no kink
            point = region.origin[:, 0] + np.sin(1 + ops.ordinals(space.sizes) ** 2.0) * self._is_free
            self._linear = surface.values_and_slopes(point[:, None])[1][:, 0] - self._hessian @ point
            self._linear -= matrix.T @ np.sign(matrix @ point + constants)
        used = np.flatnonzero(abs(matrix) @ self._is_free)
        lows, highs = (np.flatnonzero(self._is_free & np.isfinite(bound)) for bound in (space.low, space.high))
        identity = sparse.eye_array(size, format="csr")
        # J and c: the rows of the kinks, then of the lower bounds, then of the upper ones.
        self._rows: Any = sparse.csr_array(sparse.vstack([matrix[used], identity[lows], -identity[highs]]))
        self._constants = np.concatenate([constants[used], -space.low[lows], space.high[highs]])
        self._is_kink = np.arange(len(self._constants)) < len(used)
        self._row_samples = space.segment_ids[self._rows.indices[self._rows.indptr[:-1]]]
        ridge = sparse.diags_array(1e-9 * np.abs(self._hessian.diagonal()) + 1e-100)
        self.served = self.served & ~self._factorised(self._hessian + ridge, self.served)[1]  # it must be convex

    def _finite(self, source: Tables) -> list[Array]:
        """The elements and values of some coefficients. A sample with one that is not finite is not served."""
        if not source.terms:
            return [np.zeros(0, np.int64)] * 3
        found = self._surface.coefficients(source)
        is_present, is_finite = np.min(found.elements, 0) >= 0, np.isfinite(found.values)
        self.served = self.served.copy()
        self.served[self._space.segment_ids[found.elements[0][is_present & ~is_finite]]] = False
        rows = [found.rows] if len(found.rows) else []
        return [array[is_present & is_finite] for array in (*rows, *found.elements, found.values)]

    def _kink_rows(self, kinks: Kinks) -> tuple[Any, Array]:
        """The sparse J and the c of the kinks."""
        *rows, columns, values = self._finite(kinks.slopes)
        distinct, numbers = np.unique(rows[0] if rows else columns, return_inverse=True)
        matrix = sparse.csr_array((values, (numbers, columns)), shape=(len(distinct), len(self._space.segment_ids)))
        constants = self._surface.coefficients(kinks.constants)
        is_known = np.isin(constants.rows, distinct)
        places = np.searchsorted(distinct, constants.rows[is_known])
        return matrix, np.nan_to_num(np.bincount(places, constants.values[is_known], len(distinct)))

    def _factorised(self, matrix: Any, chosen: Array) -> tuple[Cholesky, Array]:
        """Factorises the matrix, with the identity for all but the chosen samples' free elements. Also returns the mask
        of the samples for which that failed."""
        space, entries = self._space, sparse.coo_array(matrix)
        is_active = self._is_free & chosen[space.segment_ids]
        kept, others = is_active[entries.row] & is_active[entries.col], np.flatnonzero(~is_active)
        rows, columns = (np.append(ends[kept], others) for ends in (entries.row, entries.col))
        factors = Cholesky(
            (rows, columns, np.append(entries.data[kept], np.ones(len(others))) / 2), space.segment_ids, 0
        )
        return factors, space.any(factors.is_broken)

    def _slopes(self, point: Array) -> Array:
        """The quadratic part's gradient. Without kinks it comes from the energy as written, which has more digits."""
        if self._linear is None:
            return self._surface.values_and_slopes(point[:, None])[1][:, 0]
        return np.asarray(self._hessian @ point + self._linear)

    def _mean(self, by_row: Array) -> Array:
        """For each sample, the mean over its rows."""
        count = len(self.served)
        return np.asarray(
            np.bincount(self._row_samples, by_row, count) / np.bincount(self._row_samples, None, count).clip(1)
        )

    def _start(self) -> tuple[Array, Array, Array]:
        """A point, parts and duals that have the problem's own place and scale.

        The point is near the minimum of the quadratic alone. The kinks, squared, decide what that leaves open.
        """
        space, region, is_kink, segment_ids = self._space, self._surface.region, self._is_kink, self._row_samples
        squares = self._rows[is_kink].T @ self._rows[is_kink]
        curvatures, kinkiness = space.total(self._hessian.diagonal()), space.total(squares.diagonal())
        weights = sparse.diags_array(
            np.where(curvatures * kinkiness > 0, 1e-3 * curvatures / kinkiness, 1)[space.segment_ids]
        )
        matrix = self._hessian + weights @ squares
        ridge = sparse.diags_array(1e-6 * matrix.diagonal() + (matrix.diagonal() == 0))
        factors, point = self._factorised(matrix + ridge, self.served)[0], region.origin[:, 0].copy()
        for _ in range(3):
            slopes = self._slopes(point) + weights @ (self._rows.T @ (is_kink * (self._rows @ point + self._constants)))
            point -= factors.solve(np.where(self._is_free & self.served[space.segment_ids], slopes, 0))
        heights, inside = self._rows @ point + self._constants, region.clipped(point[:, None])[:, 0]
        clipping = space.total(np.abs((inside - point) * self._slopes(inside))) / np.maximum(space.sizes, 1)
        gaps = self._mean(np.abs(heights) * is_kink) + clipping
        gaps, slacks = (
            np.where(gaps > 0, gaps, 1)[segment_ids],
            1e-3 * self._mean(np.abs(heights) * ~is_kink)[segment_ids],
        )
        slacks = np.abs(heights) + np.where(slacks > 0, slacks, 1)
        parts = np.where(is_kink, np.maximum([heights, -heights], 0) + gaps, [slacks, 0 * slacks])
        return point, parts, np.where(is_kink, 1, gaps / slacks) * np.ones((2, 1))

    def solve(self) -> tuple[Array, Array]:
        """The minimum [elements, 1], and the samples for which the method has converged to it."""
        space, rows, segment_ids, is_kink = self._space, self._rows, self._row_samples, self._is_kink
        (point, parts, duals), exists = self._start(), np.array([np.ones_like(is_kink), is_kink])
        gaps = self._mean((parts * duals).sum(0))
        target = (space.batch.inference.tolerance or _TOLERANCE) * gaps
        infeasibility, running = gaps.copy(), self.served & (gaps > 0)
        for _ in range(space.batch.inference.iterations or _ITERATIONS):
            check_cancelled()
            if not running.any():
                break
            weights, goal = 1 / (parts / duals).sum(0), _CENTRING * gaps[segment_ids] * exists
            factors, is_broken = self._factorised(self._hessian + rows.T @ sparse.diags_array(weights) @ rows, running)
            running &= ~is_broken
            misfits = rows @ point + self._constants - goal[0] / duals[0] + goal[1] / duals[1]
            multipliers = np.where(is_kink, (duals[1] - duals[0]) / 2, -duals[0])
            is_moving = self._is_free & running[space.segment_ids]
            step = -factors.solve(
                np.where(is_moving, self._slopes(point) + rows.T @ (multipliers + weights * misfits), 0)
            )
            dual_steps = np.array([[-1], [1]]) * weights * (misfits + rows @ step) * exists
            part_steps = (goal - parts * (duals + dual_steps)) / duals
            shrinking = np.zeros(len(running))
            np.maximum.at(shrinking, segment_ids, np.fmax(-dual_steps / duals, -part_steps / parts).max(0))
            running &= np.isfinite(shrinking)
            lengths = np.minimum(_TO_THE_EDGE / shrinking.clip(_TO_THE_EDGE), 1)
            point = np.where(running[space.segment_ids], point + lengths[space.segment_ids] * step, point)
            parts = np.where(running[segment_ids], parts + lengths[segment_ids] * part_steps, parts)
            duals = np.where(running[segment_ids], duals + lengths[segment_ids] * dual_steps, duals)
            gaps, infeasibility = self._mean((parts * duals).sum(0)), infeasibility * np.where(running, 1 - lengths, 1)
            running &= np.maximum(gaps, infeasibility) > target
        return self._surface.region.clipped(point[:, None]), self.served & (
            np.maximum(gaps, infeasibility) < _LENIENCY * target
        )
