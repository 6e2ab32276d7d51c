"""A quadratic energy: its minimum, and its Gaussian's free energy and covariance, through one sparse factorisation
for the whole batch."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime import ops
from ebmdsl.runtime.continuous.space import by_element
from ebmdsl.runtime.continuous.surface import Surface
from ebmdsl.runtime.tables import Evaluated, Seeds

_LEAST_BLOCK = 64  # smaller ones would leave the time to Python
# A ridge keeps a singular sample from stopping the others, and a pivot this small shows it.
_RIDGE, _FLAT = 4e-16, 1e-11


class Gaussian:
    """A `Spread`, over the free elements of the chosen samples whose Hessian is positive definite."""

    def __init__(self, surface: Surface, products: Evaluated, scale: float, chosen: Array) -> None:
        """`products` holds the multiple of each product of two elements in the energy, before `scale`."""
        self._surface, self._products, self._scale = surface, products, scale
        space = self._space = surface.space
        self._pairs = [
            [space.locate(name, own.samples, at) for name, at in zip(own.term.variables, own.elements, strict=True)]
            for own in products.terms
        ]
        self._ends = [_joined([pair[slot] for pair in self._pairs]) for slot in (0, 1)]
        self.served = chosen
        while (is_bent := self._factorise()).any():
            self.served = self.served & ~is_bent

    def _factorise(self) -> Array:
        """Returns the samples that turn out not to be positive definite."""
        from scipy import sparse  # slow to import
        from scipy.sparse.linalg import splu

        space = self._space
        self._free = np.flatnonzero(self._surface.region.is_free & self.served[space.owners])
        self._number = np.full(len(space.owners), -1)
        self._number[self._free] = np.arange(size := len(self._free))
        if not size:
            return np.zeros_like(self.served)
        rows, columns = (ops.gather(self._number, end) for end in self._ends)
        entries = self._scale * _joined([to_host(table.values) for table in self._products.tables]).astype(np.float64)
        used = (rows >= 0) & (columns >= 0)
        if (is_odd := used & ~np.isfinite(entries)).any():
            return np.asarray(np.bincount(space.owners[self._free[rows[is_odd]]], minlength=len(self.served)) > 0)
        half = sparse.csc_array((entries[used], (rows[used], columns[used])), shape=(size, size))
        diagonal = np.abs(2 * half.diagonal())
        self._hessian: Any = sparse.csc_array(half + half.T + sparse.diags_array(_RIDGE * diagonal + 1e-300))
        self._factors = splu(self._hessian, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True})
        self._pivots = self._factors.U.diagonal()[self._factors.perm_c]
        is_flat = ~(self._pivots > (_FLAT + 8 * np.finfo(space.batch.dtype).eps) * diagonal) | (diagonal == 0)
        is_flat |= self._factors.perm_r != self._factors.perm_c
        return np.asarray(np.bincount(space.owners[self._free[is_flat]], minlength=len(self.served)) > 0)

    def mean(self) -> Array:
        """By Newton's step, which is exact; a second one takes up the rounding of the first."""
        point = self._surface.region.origin.copy()
        for _ in range(2 * bool(len(self._free))):
            point[self._free] -= self._factors.solve(self._surface.values_and_slopes(point)[1][self._free])
        return point

    def free_energy_gain(self) -> Array:
        """What the free energy adds to the least energy."""
        beta, logarithms = self._surface.beta, np.zeros(len(self._number))
        if len(self._free):
            logarithms[self._free] = np.log(beta * self._pivots / (2 * math.pi))
        return self._space.total(logarithms) / (2 * beta)

    def variances(self) -> Array:
        elements = np.arange(len(self._number))
        return self._covariances(elements, elements)

    def covariance(self, sample: int) -> Array:
        numbers = self._number[slice(*self._space.starts[sample : sample + 2])]
        free, matrix = np.flatnonzero(numbers >= 0), np.zeros((len(numbers),) * 2)
        if len(free):
            own = slice(numbers[free[0]], numbers[free[-1]] + 1)
            matrix[np.ix_(free, free)] = np.linalg.inv(self._hessian[own, own].toarray()) / self._surface.beta
        return matrix

    def offsets(self, streams: Sequence[np.random.Generator], count: int) -> Array:
        noise, offsets = (
            by_element(self._space, streams, "standard_normal", count),
            np.zeros((len(self._number), count)),
        )
        if len(self._free):
            order, scaled = self._factors.perm_c, np.empty((len(self._free), count))
            scaled[order] = noise[self._free] * np.sqrt(self._pivots / self._surface.beta)[:, None]
            offsets[self._free] = self._factors.solve((self._factors.L @ scaled)[order])
        return offsets

    def seeds(self, weights: Array) -> Seeds:
        """The gradient of the free energy for a product's multiple is the covariance of its two elements."""
        parts = np.split(self._covariances(*self._ends), np.cumsum([pair[0].size for pair in self._pairs]))
        seeds = [
            self._space.batch.real(self._scale * weights[own.samples] * part.reshape(own.samples.shape))
            for own, part in zip(self._products.terms, parts, strict=False)
        ]
        return [(self._products, seeds)]

    def _covariances(self, first: Array, second: Array) -> Array:
        """Of pairs of elements that are equal or that a product joins.

        In an order that makes the Hessian a band, it is tridiagonal in blocks. Two passes then give those blocks of
        its inverse, in time linear in a chain's length.
        """
        rows, columns, found = ops.gather(self._number, first), ops.gather(self._number, second), np.zeros(len(first))
        if not len(wanted := np.flatnonzero((rows >= 0) & (columns >= 0))):
            return found
        ranks, matrix, width = self._banded
        early, late = np.sort([ranks[rows[wanted]], ranks[columns[wanted]]], 0)
        blocks = [slice(start, start + width) for start in range(0, len(ranks), width)]
        inverses: list[Array] = []
        for number, block in enumerate(blocks):
            own = matrix[block, block].toarray()
            if number:
                link = matrix[block, blocks[number - 1]]
                own -= link @ (link @ inverses[-1]).T
            inverses.append(np.linalg.inv(own))
        order = np.argsort(early // width, kind="stable")
        starts, after = ops.starts(np.bincount(early // width, minlength=len(blocks))), np.zeros((0, 0))
        for number in reversed(range(len(blocks))):
            own = inverses.pop()
            gain = matrix[blocks[number + 1], blocks[number]] @ own if len(after) else np.zeros((0, len(own)))
            below = -after @ gain
            after, asked = own - gain.T @ below, order[starts[number] : starts[number + 1]]
            found[wanted[asked]] = np.vstack([after, below])[
                late[asked] - number * width, early[asked] - number * width
            ]
        return found / self._surface.beta

    @functools.cached_property
    def _banded(self) -> tuple[Array, Any, int]:
        """Each free element's rank in that order, the Hessian in it, and the width of a block."""
        from scipy import sparse
        from scipy.sparse.csgraph import reverse_cuthill_mckee

        rows, columns = (ops.gather(self._number, end) for end in self._ends)
        rows, columns = rows[used := (rows >= 0) & (columns >= 0)], columns[used]
        links = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=self._hessian.shape)
        orders = [np.arange(len(self._free)), reverse_cuthill_mckee(links)]
        widths = [int(np.abs((ranks := np.argsort(own))[rows] - ranks[columns]).max(initial=0)) for own in orders]
        order, width = orders[int(np.argmin(widths))], max(min(widths), _LEAST_BLOCK)
        if (
            megabytes := 8 * len(order) * min(width, len(order)) / 2**20
        ) > self._surface.space.batch.inference.megabytes:
            problem = f"the covariances of this quadratic energy need {megabytes:.0f} MB"
            raise PlanError([Diagnostic(problem, None, "allow inference more memory")])
        return np.argsort(order), sparse.csr_array(self._hessian)[order][:, order], width


def _joined(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int64), *(np.ravel(array) for array in arrays)])
