"""The minimum of a convex quadratic plus absolute values of affine functions, within bounds and linear constraints, by
a primal-dual interior-point method. Descent stalls on such energies, at the kinks and along the constraints.

A *kink* is one such absolute value. The *surface* is the energy as a function of the real elements y of all samples,
and `products` has the multiple of each product of two of them. `chosen` and `served` are masks of samples.
"""

import math
from typing import Any

import numpy as np
from scipy import sparse

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.continuous.estimate import UNBOUNDED_BELOW, Divergence
from ebmdsl.inference.continuous.factorisation import Cholesky
from ebmdsl.inference.continuous.space import farthest, precision, rounding
from ebmdsl.inference.continuous.surface import Surface
from ebmdsl.program.program import Piecewise, Tables

_ITERATIONS, _TOLERANCE = 100, 1e-12  # the tolerance is a share of the first duality gap
_LENIENCY = 1e4  # times the tolerance, for a sample whose factorisation fails just short of it
_FINEST = 1e-18  # times the tolerance: the gap at which even a point that still shrinks towards 0 has converged
_UNBOUNDED = 1e9  # times the size of the start, at which a point has run away
_FEWER_DIGITS = 9  # significant ones, to which a point is rounded that misses an equality
# A row over n elements puts n * n entries into the matrix to factorise. This bounds those of a sample's long rows.
_SHORT_ROW, _MOST_FILL = 32, 2e7
_TO_THE_EDGE, _LEAST_CENTRING = 0.995, 0.01  # the share of the longest step to take, and of the gap to leave


class QuadraticProgram:
    """For each sample, the least of y'Hy / 2 + g'y + the sum of a cost for each row of Jy + c.

    A row of a kink costs its absolute value. A row of a constraint or a bound costs nothing, but must not be negative.
    Each row is the difference of two positive `parts`, each with a positive dual variable. Only a kink uses the second
    part; for any other row it stays 0.
    """

    def __init__(self, surface: Surface, products: Tables, piecewise: Piecewise | None, chosen: Array) -> None:
        self._surface, self._space, self.served = surface, surface.space, chosen
        space, region, size = surface.space, surface.region, len(surface.space.segment_ids)
        first, second, values = self._finite(products)
        half = sparse.csr_array((surface.parts[0][1] * values, (first, second)), shape=(size, size))
        self._hessian: Any = half + half.T
        self._is_free = region.is_free & self.served[space.segment_ids]
        self._linear = None  # g, which is needed only with pieces
        # J and c: the rows of the kinks, of the constraints, of the lower bounds, and of the upper ones.
        blocks, kink_count = [], 0
        if piecewise:
            elements, values = self._finite(piecewise.linear)[-2:]
            self._linear = np.bincount(elements, values, size)
            blocks.append(self._affine_rows(piecewise.kink_slopes, piecewise.kink_constants))
            matrix, constants = self._affine_rows(piecewise.constraint_slopes, piecewise.constraint_constants)
            scales = 1 / np.sqrt(matrix.power(2).sum(1))
            blocks.append((sparse.diags_array(scales) @ matrix, scales * constants))
            kink_count = len(blocks[0][1])
        identity = sparse.eye_array(size, format="csr")
        for sign, bound in ((1, space.low), (-1, space.high)):
            bounded = np.flatnonzero(self._is_free & np.isfinite(bound))
            blocks.append((sign * identity[bounded], -sign * bound[bounded]))
        self._rows: Any = sparse.csr_array(sparse.vstack([matrix for matrix, _ in blocks]))
        self._constants = np.concatenate([constants for _, constants in blocks])
        self._is_kink = np.arange(len(self._constants)) < kink_count
        self._row_samples = space.segment_ids[self._rows.indices[self._rows.indptr[:-1]]]
        lengths = np.diff(self._rows.indptr).astype(float)
        fill = np.bincount(self._row_samples, lengths**2 * (lengths > _SHORT_ROW), len(chosen))
        self.served = self.served & (fill <= _MOST_FILL)
        is_kept = self.served[self._row_samples]
        self._rows, self._constants = self._rows[is_kept], self._constants[is_kept]
        self._is_kink, self._row_samples = self._is_kink[is_kept], self._row_samples[is_kept]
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

    def _affine_rows(self, slopes: Tables, constants: Tables) -> tuple[Any, Array]:
        """The sparse J and the c of some affine functions, without those that no free element changes."""
        *rows, columns, values = self._finite(slopes)
        distinct, numbers = np.unique(rows[0] if rows else columns, return_inverse=True)
        matrix = sparse.csr_array((values, (numbers, columns)), shape=(len(distinct), len(self._space.segment_ids)))
        found = self._surface.coefficients(constants)
        is_known = np.isin(found.rows, distinct)
        totals = np.bincount(np.searchsorted(distinct, found.rows[is_known]), found.values[is_known], len(distinct))
        used = np.flatnonzero((abs(matrix) @ self._is_free > 0) & np.isfinite(totals))
        return matrix[used], totals[used]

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
        """The quadratic part's gradient. Without pieces it comes from the energy as written, which has more digits."""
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
        gaps += self._mean(np.minimum(heights, 0) ** 2 * ~is_kink) * curvatures / np.maximum(space.sizes, 1)
        gaps, slacks = (
            np.where(gaps > 0, gaps, 1)[segment_ids],
            1e-3 * self._mean(np.abs(heights) * ~is_kink)[segment_ids],
        )
        slacks = np.abs(heights) + np.where(slacks > 0, slacks, 1)
        parts = np.where(is_kink, np.maximum([heights, -heights], 0) + gaps, [slacks, 0 * slacks])
        return point, parts, np.where(is_kink, 1, gaps / slacks) * np.ones((2, 1))

    def widths(self, point: Array, beta: float) -> Array:
        """About how far each element can move from the point before the energy rises by 1 / beta, constraints apart."""
        slopes = np.abs(self._slopes(point[:, 0])) + abs(self._rows).T @ self._is_kink
        inverses = np.sqrt(beta * self._hessian.diagonal()) + beta * slopes / 2
        widest = (self._space.high - self._space.low) / 2
        return np.asarray(np.minimum(np.where(inverses > 0, 1 / inverses, 1), widest))[:, None]

    def solve(self) -> tuple[Array, Array]:
        """The minimum [elements, 1], and the samples for which the method has converged to it.

        Rounding may put a point on the wrong side of a constraint. Such a sample is solved again with a margin. If its
        constraints leave no room for one, the point is rounded to fewer digits.
        """
        space, (first, converged) = self._space, self._solve(self.served, self._constants)
        if self._linear is None:
            return first, converged
        point, is_outside = first, self.served & ~self._is_allowed(first)
        if (self.served & ~converged).any():
            Divergence.check(space, self.served & ~converged & self._has_run_away(first[:, 0]), UNBOUNDED_BELOW)
        magnitudes = abs(self._rows) @ np.abs(first[:, 0]) + np.abs(self._constants)
        magnitudes = np.maximum(magnitudes, self._mean(magnitudes * ~self._is_kink)[self._row_samples] / 100)
        for margin in (*sorted({2 * np.finfo(float).eps, _TOLERANCE, 2 * rounding(space)}), None):
            if not (wanted := converged & is_outside).any():
                break
            if margin:
                other, found = self._solve(wanted, self._constants - margin * magnitudes * ~self._is_kink)
            else:
                units = (
                    10 ** (np.ceil(np.log10(space.total(np.abs(first)) + 1e-100)) - _FEWER_DIGITS)[space.segment_ids]
                )
                other, found = self._surface.region.clipped(np.round(first / units) / (1 / units)), wanted
            found = found & self._is_allowed(other)
            point, is_outside = np.where(found[space.segment_ids, None], other, point), is_outside & ~found
        return point, converged & ~is_outside

    def _has_run_away(self, point: Array) -> Array:
        """For each sample, whether the point is far along a ray that the constraints allow and the energy falls on."""
        space, heights = self._space, self._rows @ point
        size, scale = (
            space.total(np.abs(point)),
            space.total(np.abs(self._start()[0])) + self._mean(abs(self._constants)),
        )
        misses = self._mean(np.maximum(-heights, 0) * ~self._is_kink)
        kinks = np.bincount(self._row_samples, np.abs(heights) * self._is_kink, len(size))
        falls = space.total(point * self._slopes(point / 2)) + kinks < 0
        return np.asarray((size > _UNBOUNDED * (scale + 1)) & (misses < size / _UNBOUNDED) & falls)

    def _is_allowed(self, point: Array) -> Array:
        """For each sample, whether the energy is finite there. A sample whose run broke down is read at its origin."""
        is_sane = np.abs(point) < farthest(self._space)
        values = self._surface.values(np.where(is_sane, point, self._surface.region.origin))
        return np.asarray((values < np.inf) & ~self._space.any(~is_sane))[:, 0]

    def _solve(self, chosen: Array, constants: Array) -> tuple[Array, Array]:
        """The same, for some samples and with this c. Each step is Mehrotra's predictor and corrector."""
        space, rows, segment_ids, options = self._space, self._rows, self._row_samples, self._space.batch.inference
        (point, parts, duals), exists = self._start(), np.array([np.ones_like(self._is_kink), self._is_kink])
        gaps = self._mean((parts * duals).sum(0))
        target, least_movement = (options.tolerance or _TOLERANCE) * gaps, options.tolerance or precision(space)
        infeasibility, running = gaps.copy(), chosen & (gaps > 0)
        first_size = space.total(np.abs(point)) + self._mean(parts[0] * ~self._is_kink)
        movement = np.zeros(len(chosen))
        for _ in range(options.iterations or _ITERATIONS):
            check_cancelled()
            if not running.any():
                break
            weights = 1 / (parts / duals).sum(0)
            factors, is_broken = self._factorised(self._hessian + rows.T @ sparse.diags_array(weights) @ rows, running)
            running &= ~is_broken
            multipliers = np.where(self._is_kink, (duals[1] - duals[0]) / 2, -duals[0])
            slopes, heights = self._slopes(point) + rows.T @ multipliers, rows @ point + constants
            goal = np.zeros(parts.shape)  # for the product of each part and its dual
            for is_predictor in (True, False):
                misfits = heights - goal[0] / duals[0] + goal[1] / duals[1]
                is_moving = self._is_free & running[space.segment_ids]
                step = -factors.solve(np.where(is_moving, slopes + rows.T @ (weights * misfits), 0))
                dual_steps = np.array([[-1], [1]]) * weights * (misfits + rows @ step) * exists
                part_steps = (goal - parts * (duals + dual_steps)) / duals
                shrinking = np.zeros(len(running))
                np.maximum.at(shrinking, segment_ids, np.fmax(-dual_steps / duals, -part_steps / parts).max(0))
                lengths = np.minimum(_TO_THE_EDGE / shrinking.clip(_TO_THE_EDGE), 1)
                new_parts, new_duals = (
                    parts + lengths[segment_ids] * part_steps,
                    duals + lengths[segment_ids] * dual_steps,
                )
                if is_predictor:
                    centring = np.clip((self._mean((new_parts * new_duals).sum(0)) / gaps) ** 3, _LEAST_CENTRING, 1)
                    each = centring * gaps / self._mean(exists.sum(0))
                    goal = (each[segment_ids] - lengths[segment_ids] * part_steps * dual_steps) * exists
            running &= np.isfinite(shrinking)
            point = np.where(running[space.segment_ids], point + lengths[space.segment_ids] * step, point)
            parts, duals = np.where(running[segment_ids], [new_parts, new_duals], [parts, duals])
            gaps, infeasibility = self._mean((parts * duals).sum(0)), infeasibility * np.where(running, 1 - lengths, 1)
            errors, movement = np.maximum(gaps, infeasibility), np.where(running, space.total(np.abs(step)), movement)
            # Heavy kinks make the first gap so large that a share of it says little about the point.
            is_settled = (movement <= least_movement * space.total(np.abs(point))) | (errors <= _FINEST * target)
            running &= (errors > target) | ~is_settled
        is_still = movement <= math.sqrt(least_movement) * (first_size + space.total(np.abs(point)))
        converged = chosen & is_still & (np.maximum(gaps, infeasibility) < _LENIENCY * target)
        # A program with no minimum can close its gap too, but its slopes stay unbalanced.
        multipliers = np.where(self._is_kink, (duals[1] - duals[0]) / 2, -duals[0])
        if self._linear is not None:
            terms = abs(self._hessian) @ np.abs(point) + np.abs(self._linear) + abs(rows).T @ np.abs(multipliers)
            residuals = np.abs(self._slopes(point) + rows.T @ multipliers) * self._is_free
            converged &= space.total(residuals) <= math.sqrt(least_movement) * space.total(terms)
        return self._surface.region.clipped(point[:, None]), converged
