"""A Hessian that is a narrow band, as that of a Gaussian chain or of a few elements is. Samples that have the same
matrix share one factorisation.

An *element* is one number of a real variable, and a *surface* is the energy as a function of those. Its `form`
lists the multiple of each *product* of two elements. A sum of squares also has a *Jacobian* J, with a row for each
square, whose J'J is the Hessian. kernels/interface.py describes the storage of a band.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import linalg, ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.hessian import Hessian, condition_numbers, first_iterate
from ebmdsl.inference.continuous.kernels import band_kernels
from ebmdsl.inference.continuous.kernels.interface import Systems
from ebmdsl.inference.continuous.space import rounding
from ebmdsl.inference.continuous.surface import Coefficients, Surface
from ebmdsl.inference.tables import Cotangents
from ebmdsl.program.program import ClosedForm

# A row costs the square of the width. Beyond this, sparse Cholesky and LAPACK's dense blocks are faster.
WIDEST_BAND = 64


@dataclass(frozen=True)
class BandPattern:
    """Where each product goes in the bands. No parameter affects it."""

    listed: Array | None  # the samples whose products are computed, one for each matrix; None for all
    matrices: Array  # [samples]: each one's matrix
    starts: Array  # [matrices + 1]: each one's first row
    order: Array  # [rows]: each one's element, counted within its sample
    width: int  # the diagonal, and the entries below it
    slots: Array  # [products]: each one's flat index in the band; the band's size if it has a fixed element

    @functools.cached_property
    def sizes(self) -> Array:
        """Each matrix's number of rows."""
        return np.diff(self.starts)

    @functools.cached_property
    def inverse_iteration(self) -> tuple[Systems, Array]:
        """A system for each matrix, on vectors that are in the band's own order; and a vector to start from."""
        systems = Systems(np.arange(len(self.sizes)), self.starts[:-1], ops.ordinals(self.sizes))
        return systems, first_iterate(self.sizes)


def banded(surface: Surface, form: ClosedForm) -> tuple[BandPattern, Coefficients] | None:
    """The pattern of the Hessian over the free elements, and the multiples of its products; None if no order that is
    tried makes it a narrow band that fits in memory."""
    key = BandPattern, form, np.packbits(surface.region.is_free).tobytes()
    if key in surface.kept:
        pattern: BandPattern | None = surface.kept[key]
        return (pattern, surface.coefficients(form.tables, pattern.listed)) if pattern else None
    firsts, matrices = surface.distinct_hessians(form)
    listed = firsts if len(firsts) < len(matrices) else None
    products = surface.coefficients(form.tables, listed)
    pattern = surface.kept[key] = _pattern(surface, products, firsts, matrices)
    return (pattern, products) if pattern else None


def _pattern(surface: Surface, products: Coefficients, samples: Array, matrices: Array) -> BandPattern | None:
    """`samples` has one that stands for each matrix."""
    space = surface.space
    firsts = space.starts[samples].repeat(space.sizes[samples])
    elements = firsts + ops.ordinals(space.sizes[samples])
    is_free = surface.region.is_free[elements]
    for order in space.elimination_orders(samples):
        free = elements[is_free] if order is None else elements[order[is_free[order]]]
        # Each element's row in the band, or -1. The last entry serves the element -1, which the surface lacks.
        rows = np.full(len(space.segment_ids) + 1, -1, np.min_scalar_type(-1 - len(free)))
        rows[free] = np.arange(len(free))
        first, second = (rows.take(ends) for ends in products.elements)
        columns = np.minimum(first, second)
        offsets = (np.maximum(first, second) - np.maximum(columns, 0)) * (columns >= 0)
        width = int(offsets.max(initial=0)) + 1
        if width <= WIDEST_BAND and 8 * len(free) * width / 2**20 <= space.batch.inference.megabytes:
            break
    else:
        return None
    slots = columns.astype(np.int64)
    slots *= width
    slots += offsets
    slots[columns < 0] = len(free) * width
    starts, listed = ops.starts(surface.region.dimensions[samples]), samples if len(samples) < len(matrices) else None
    return BandPattern(listed, matrices, starts, free - firsts[is_free], width, slots)


class _BandFactor(Hessian):
    """A Hessian as L L', where `factor` is the band of the triangular L. `order` has each of its rows' element."""

    def __init__(self, surface: Surface, pattern: BandPattern, factor: Array, order: Array, served: Array) -> None:
        self._space, self._kernels = surface.space, band_kernels(surface.space.batch.kernels)
        self._pattern, self._factor, self.served = pattern, factor, served
        self._systems = Systems(pattern.matrices[served], self._space.starts[:-1][served], order)

    def solve(self, vectors: Array) -> Array:
        return self._kernels.solve(self._factor, self._pattern.starts, self._systems, vectors)

    def correlated(self, noise: Array) -> Array:
        return self._kernels.solve(self._factor, self._pattern.starts, self._systems, noise, is_half=True)

    def log_determinants(self) -> Array:
        return np.asarray(
            2 * ops.segment_sum(np.log(np.abs(self._factor[:, 0])), self._pattern.sizes)[self._pattern.matrices]
        )

    @functools.cached_property
    def _inverse(self) -> Array:
        return self._kernels.invert(self._factor, self._pattern.starts)

    def inverse_diagonal(self) -> Array:
        pattern, sizes = self._pattern, self._space.sizes
        listed_sizes = sizes if pattern.listed is None else sizes[pattern.listed]
        firsts, diagonals = ops.firsts(listed_sizes), np.zeros(listed_sizes.sum())
        diagonals[firsts.repeat(pattern.sizes) + self._systems.order] = np.nan_to_num(
            self._inverse[:, 0], nan=np.inf, posinf=np.inf
        )
        if len(firsts) == 1:
            return np.tile(diagonals, len(sizes))
        return np.asarray(diagonals[firsts[pattern.matrices].repeat(sizes) + ops.ordinals(sizes)])

    def _by_row(self, weights: Array) -> Array:
        """For each row of the band, the sum of the weights of the served samples that have its matrix."""
        sizes = self._pattern.sizes
        return np.bincount(self._pattern.matrices, weights * self.served, len(sizes)).repeat(sizes)


class BandedHessian(_BandFactor):
    """It serves the `chosen` samples whose Cholesky factorisation has a relative error of at most `largest_error`."""

    def __init__(
        self, surface: Surface, pattern: BandPattern, products: Coefficients, chosen: Array, largest_error: float
    ) -> None:
        self._products, self._scale = products, surface.parts[0][1]
        kernels, size = band_kernels(surface.space.batch.kernels), len(pattern.order) * pattern.width
        sums = np.bincount(pattern.slots, products.values, size + 1)[:size].reshape(-1, pattern.width)
        band = sums * (self._scale * (1 + np.eye(1, pattern.width)))  # the second derivative of a square is 2
        diagonal, (systems, start) = np.abs(band[:, 0]), pattern.inverse_iteration
        factor, has_failed = kernels.factorise(band, pattern.starts)

        def solve(vector: Array) -> Array:
            return kernels.solve(factor, pattern.starts, systems, vector[:, None])[:, 0]

        conditions = np.where(has_failed, np.inf, condition_numbers(solve, diagonal, pattern.sizes, start))
        errors = conditions[pattern.matrices] * rounding(surface.space)
        super().__init__(surface, pattern, factor, pattern.order, chosen & (errors <= largest_error))
        self.error = float(errors[self.served].max(initial=0))

    def cotangents(self, weights: Array) -> Cotangents:
        weighted = ops.times(self._scale * self._by_row(weights)[:, None], self._inverse)
        return self._products.cotangents(np.append(weighted, 0).take(self._pattern.slots))


class TriangularHessian(_BandFactor):
    """J'J for a square, block triangular Jacobian J, which a model has if its squares give elements from earlier ones.

    A *block* is some squares that give as many elements together, as under a full covariance. With the elements in
    reverse order and each block rotated into a triangle, J' is the factor already. So the determinant and its gradient
    keep their digits at any condition number, as where unstable dynamics make the variance grow exponentially along a
    chain. It serves the `chosen` samples that have such a J.
    """

    def __init__(self, surface: Surface, pattern: BandPattern, jacobian: Coefficients, chosen: Array) -> None:
        self._jacobian, self.error = jacobian, rounding(surface.space)
        space, sizes, size, width = surface.space, pattern.sizes, len(pattern.order), pattern.width
        lasts = (pattern.starts[1:] - 1).repeat(sizes)  # for each row, its matrix's last
        backwards = lasts - ops.ordinals(sizes)
        firsts = space.starts[:-1] if pattern.listed is None else space.starts[pattern.listed]
        rows = np.full(len(space.segment_ids) + 1, size)  # each element's row in the band; `size` if it is not free
        rows[firsts.repeat(sizes) + pattern.order] = backwards
        rows, of_entry = rows[jacobian.elements[0]], np.unique(jacobian.rows, return_inverse=True)[1]
        leading, places = _blocks(of_entry, rows, size)
        # Each square's column in the factor. Surplus squares collide within their own matrix.
        columns = np.minimum(leading + np.minimum(places, width - 1), np.append(lasts, size)[leading])
        self._slots = np.where(rows < size, columns[of_entry] * width + rows - leading[of_entry], size * width)
        self._root = np.sqrt(surface.parts[0][1])
        factor = self._root * np.bincount(self._slots, jacobian.values, size * width + 1)[:-1].reshape(size, -1)
        is_sound = (np.bincount(columns, minlength=size + 1)[:-1] == 1) & np.isfinite(factor).all(1)
        is_sound = (ops.segment_sum(~is_sound * 1, sizes) == 0).repeat(sizes)
        is_sound &= self._triangulate(factor, np.bincount(leading, minlength=size + 1)[:-1] * is_sound)
        has_failed = ops.segment_sum(~is_sound * 1, sizes) > 0
        factor[has_failed.repeat(sizes)] = np.eye(1, width)
        super().__init__(surface, pattern, factor, pattern.order[backwards], chosen & ~has_failed[pattern.matrices])

    def _triangulate(self, factor: Array, counts: Array) -> Array:
        """Rotates each block of the band in place, by QR. `counts` has a block's size at its first row, and else 0.

        Returns the mask of the rows whose block is well conditioned.
        """
        is_regular, width = np.zeros(len(factor), bool), factor.shape[1]
        self._slopes = np.zeros(factor.shape)  # of the log determinant, for J's entries
        self._rotations = np.zeros((len(factor), max(counts.max(initial=0), 1)))  # each row's multiples of the squares
        self._places = np.zeros(len(factor), np.int64)  # each row's within its block
        for count in np.unique(counts[counts > 0]).tolist():
            rows = np.flatnonzero(counts == count)[:, None] + np.arange(count)
            blocks = factor[rows]
            inverses, (rotations, triangles) = linalg.inverse(blocks[..., :count]), np.linalg.qr(blocks)
            conditions = (np.abs(inverses).max(2) * np.abs(blocks[..., :count]).max(1)).max(1, keepdims=True)
            is_regular[rows], self._places[rows] = conditions < self.error**-0.4, np.arange(count)
            self._slopes[rows, :count] = np.nan_to_num(inverses).transpose(0, 2, 1)
            self._rotations[rows, :count], factor[rows] = rotations.transpose(0, 2, 1), 0
            for place in range(count):
                factor[rows[:, place], : width - place] = triangles[:, place, place:]
        return is_regular

    def root(self, jacobian: Coefficients, residuals: Coefficients) -> Array | None:
        """The point [elements, 1] at which J x + c is 0, by substitution; None if some square reads no element.

        The arguments are J and c for every sample. The served samples must have no fixed element.
        """
        space, pattern = self._space, self._pattern
        sizes = np.where(self.served, space.sizes, 0)
        rows = pattern.starts[pattern.matrices].repeat(sizes) + ops.ordinals(sizes)
        elements = space.starts[:-1].repeat(sizes) + self._systems.order[rows]  # in the order of the factors' rows
        ranks = np.full(len(space.segment_ids) + 1, size := len(elements))
        ranks[elements] = np.arange(size)
        is_read = jacobian.elements[0] >= 0
        squares, of_entry = np.unique(jacobian.rows[is_read], return_inverse=True)
        is_set = residuals.values != 0
        if not np.isin(residuals.rows[is_set], squares).all():
            return None
        columns = np.minimum(np.add(*_blocks(of_entry, ranks[jacobian.elements[0][is_read]], size)), size)
        of_residual, constants = columns[np.searchsorted(squares, residuals.rows[is_set])], np.zeros(len(ranks) - 1)
        by_square = np.bincount(of_residual, residuals.values[is_set], size + 1)
        in_block = (np.arange(size) - self._places[rows])[:, None] + np.arange(self._rotations.shape[1])
        constants[elements] = ops.times(self._rotations[rows], by_square[np.minimum(in_block, size)]).sum(1)
        return self.correlated(-self._root * constants[:, None])

    def cotangents(self, weights: Array) -> Cotangents:
        """Half the log determinant is the sum of those of J's diagonal blocks."""
        weighted = self._root * self._by_row(weights)[:, None] * self._slopes
        return self._jacobian.cotangents(np.append(weighted, 0).take(self._slots))


def _blocks(squares: Array, rows: Array, size: int) -> tuple[Array, Array]:
    """For each square: the first row that it reads, or `size` for none; and its place among the squares with that row.

    The arguments have the square and the row of each entry of a Jacobian.
    """
    leading = np.full(squares.max(initial=-1) + 1, size)
    np.minimum.at(leading, squares, rows)
    places = np.empty_like(leading)
    places[np.argsort(leading, kind="stable")] = ops.ordinals(np.bincount(leading))
    return leading, places
