"""A Hessian of any pattern, through one sparse factorisation for the whole batch.

An *element* is one number of a real variable, and a *surface* is the energy as a function of those. `products` has the
multiple of each product of two elements, and `jacobian` the entries of a matrix J whose J'J is the Hessian.
"""

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.continuous.factorisation import BandedQR, Cholesky, Entries, Factorisation
from ebmdsl.inference.continuous.hessian import Hessian
from ebmdsl.inference.continuous.space import rounding
from ebmdsl.inference.continuous.surface import Coefficients, Surface
from ebmdsl.inference.tables import Cotangents


class SparseHessian(Hessian):
    """It serves the `chosen` samples whose factorisation has a relative error of at most `largest_error`.

    It factorises the `jacobian` if there is one, and otherwise the Hessian itself.
    """

    def __init__(
        self,
        surface: Surface,
        products: Coefficients,
        jacobian: Coefficients | None,
        chosen: Array,
        largest_error: float,
    ) -> None:
        self._surface, self._space, self._products, self._jacobian = surface, surface.space, products, jacobian
        self._scale, self.served = surface.parts[0][1], chosen
        self._factors: Factorisation
        while (is_refused := (errors := self._factorise()) > largest_error).any():
            check_cancelled()
            self.served = self.served & ~is_refused
        self.error = float(errors.max())

    def _factorise(self) -> Array:
        """Returns each sample's relative error: inf where the Hessian is not positive definite."""
        space = self._space
        self._free = np.flatnonzero(self._surface.region.is_free & self.served[space.segment_ids])
        # Each element's row in the matrix, or -1; the last entry serves the element -1, which the surface lacks.
        self._number = np.full(len(space.segment_ids) + 1, -1)
        self._number[self._free] = np.arange(len(self._free))
        if not len(self._free):
            return np.zeros(len(self.served))
        segment_ids, entries = space.segment_ids[self._free], self._entries()
        if (is_odd := ~np.isfinite(entries[2])).any():
            return np.where(np.bincount(segment_ids[entries[1][is_odd]], minlength=len(self.served)), np.inf, 0)
        self._factors = (BandedQR if self._jacobian else Cholesky)(
            entries, segment_ids, space.batch.inference.megabytes
        )
        return self._factors.conditions(len(self.served)) * rounding(space)

    def _entries(self) -> Entries:
        """Those of the matrix to factorise that belong to free elements."""
        if self._jacobian:
            rows, columns = self._jacobian.rows, self._number[self._jacobian.elements[0]]
            values = np.sqrt(self._scale) * self._jacobian.values
        else:
            rows, columns = (self._number[elements] for elements in self._products.elements)
            values = self._scale * self._products.values
        used = (rows >= 0) & (columns >= 0)
        return rows[used], columns[used], values[used]

    def solve(self, vectors: Array) -> Array:
        solved = np.zeros(vectors.shape)
        solved[self._free] = self._factors.solve(vectors[self._free])
        return solved

    def correlated(self, noise: Array) -> Array:
        offsets = np.zeros(noise.shape)
        offsets[self._free] = self._factors.correlated(noise[self._free])
        return offsets

    def log_determinants(self) -> Array:
        return np.bincount(self._space.segment_ids[self._free], np.log(self._factors.pivots), len(self.served))

    def inverse_diagonal(self) -> Array:
        elements = np.arange(len(self._space.segment_ids))
        return self._inverse_at(elements, elements)

    def cotangents(self, weights: Array) -> Cotangents:
        first, second = self._products.elements
        by_product = ops.gather(weights[self._space.segment_ids], first)
        return self._products.cotangents(self._scale * by_product * self._inverse_at(first, second))

    def _inverse_at(self, first: Array, second: Array) -> Array:
        """For pairs of elements that are equal or that a product joins."""
        rows, columns, found = self._number[first], self._number[second], np.zeros(len(first))
        wanted = (rows >= 0) & (columns >= 0)
        found[wanted] = self._factors.inverse_at(rows[wanted], columns[wanted])
        return found
