"""Two factorisations of a sparse, positive definite Hessian that is block diagonal over the samples of a batch.

The Hessian is that of a quadratic energy, with a row for each real element. A *product* of two elements in the energy
*joins* their rows: it gives them an entry off the diagonal.
"""

import abc
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee
from scipy.sparse.linalg import splu

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.inference.continuous.hessian import condition_numbers, first_iterate

_LEAST_BLOCK = 64  # rows in a dense block; smaller blocks would spend their time in Python
_RIDGE = 4e-16  # a share of the diagonal, added to it so that a singular sample fails only in its own condition number
# SuperLU keeps several dense columns for each one of a panel, so its default of 20 spends much time on clearing them.
_SUPERLU_OPTIONS: dict[str, Any] = {"panel_size": 4, "relax": 4, "options": {"SymmetricMode": True}}

Entries = tuple[Array, Array, Array]  # rows, columns and values; repeated ones add up


class Factorisation(abc.ABC):
    """`segment_ids` are the samples of the Hessian's rows, in order. `megabytes` limits the dense blocks."""

    diagonal: Array  # of the Hessian
    pivots: Array  # those of a sample multiply to its determinant
    is_broken: Array  # for each row, whether elimination failed there

    def __init__(self, segment_ids: Array, megabytes: float) -> None:
        self._row_samples, self._megabytes, self._shape = segment_ids, megabytes, (len(segment_ids), len(segment_ids))

    @abc.abstractmethod
    def solve(self, vectors: Array) -> Array:
        """The inverse of the Hessian times these."""

    @abc.abstractmethod
    def correlated(self, noise: Array) -> Array:
        """Turns columns of standard normal numbers into ones whose covariance is the inverse of the Hessian."""

    @abc.abstractmethod
    def _links(self) -> Any:
        """A sparse matrix with a positive entry for each pair of rows that a product joins."""

    @abc.abstractmethod
    def _backward_blocks(self, order: Array, blocks: list[slice]) -> Iterator[tuple[Array, Array]]:
        """From the last block to the first: its covariance given the next one, and minus the transposed coefficients
        of its regression on the next one."""

    def conditions(self, samples: int) -> Array:
        """For each sample, about how much the factorisation magnifies rounding errors; inf where it failed."""
        sizes = np.bincount(self._row_samples, minlength=samples)
        growth = condition_numbers(self.solve, self.diagonal, sizes, first_iterate(sizes))
        return np.where(np.bincount(self._row_samples, self.is_broken, samples) > 0, np.inf, growth)

    def inverse_at(self, rows: Array, columns: Array) -> Array:
        """Entries of the inverse that are on the diagonal, or that a product joins.

        In an order that makes the Hessian a band, it is tridiagonal in blocks. Two passes then give those blocks of
        its inverse, in time linear in a chain's length.
        """
        order, band = self._band
        if not band:
            return np.asarray(np.where(rows == columns, 1 / self.pivots[rows], 0))
        ranks, width, found = np.argsort(order), max(band, _LEAST_BLOCK), np.zeros(len(rows))
        early, late = np.sort([ranks[rows], ranks[columns]], 0)
        blocks = [slice(start, start + width) for start in range(0, len(ranks), width)]
        by_block = np.argsort(early // width, kind="stable")
        starts, after = ops.starts(np.bincount(early // width, minlength=len(blocks))), np.zeros((0, 0))
        steps = zip(reversed(range(len(blocks))), self._backward_blocks(order, blocks), strict=True)
        for number, (conditional, gain) in steps:
            below = -after @ gain
            after, asked = conditional - gain.T @ below, by_block[starts[number] : starts[number + 1]]
            found[asked] = np.vstack([after, below])[late[asked] - number * width, early[asked] - number * width]
        return found

    @functools.cached_property
    def _band(self) -> tuple[Array, int]:
        """An order of the rows that keeps each sample's together, and the Hessian's bandwidth in that order."""
        links = sparse.coo_array(self._links())
        narrow = reverse_cuthill_mckee(sparse.csr_array(links))
        orders = [np.arange(len(self._row_samples)), narrow[np.argsort(self._row_samples[narrow], kind="stable")]]
        bands = [int(np.abs(ranks[links.row] - ranks[links.col]).max(initial=0)) for ranks in map(np.argsort, orders)]
        size, band = len(self._row_samples), min(bands)
        if band and (megabytes := 8 * size * min(max(band, _LEAST_BLOCK), size) / 2**20) > self._megabytes:
            problem = f"the covariances of this quadratic energy need {megabytes:.0f} MB"
            raise PlanError([Diagnostic(problem, None, "allow inference more memory")])
        return orders[int(np.argmin(bands))], band


class Cholesky(Factorisation):
    """Of the Hessian itself, from the multiple of each product of two elements in the energy."""

    def __init__(self, products: Entries, segment_ids: Array, megabytes: float) -> None:
        super().__init__(segment_ids, megabytes)
        self._rows, self._columns, values = products
        half = sparse.csc_array((values, (self._rows, self._columns)), shape=self._shape)
        self.diagonal = np.abs(2 * half.diagonal())
        self._hessian: Any = sparse.csc_array(half + half.T + sparse.diags_array(_RIDGE * self.diagonal + 1e-300))
        self._factors = splu(self._hessian, "MMD_AT_PLUS_A", diag_pivot_thresh=0, **_SUPERLU_OPTIONS)
        self.pivots = self._factors.U.diagonal()[self._factors.perm_c]
        self.is_broken = ~(self.pivots > 0) | (self.diagonal == 0) | (self._factors.perm_r != self._factors.perm_c)

    def solve(self, vectors: Array) -> Array:
        return np.asarray(self._factors.solve(vectors))

    def correlated(self, noise: Array) -> Array:
        order, scaled = self._factors.perm_c, np.empty(noise.shape)
        scaled[order] = noise * np.sqrt(self.pivots)[:, None]
        return self.solve((self._factors.L @ scaled)[order])

    def _links(self) -> Any:
        return sparse.csr_array((np.ones(len(self._rows)), (self._rows, self._columns)), shape=self._shape)

    def _backward_blocks(self, order: Array, blocks: list[slice]) -> Iterator[tuple[Array, Array]]:
        matrix, inverses, links = sparse.csr_array(self._hessian)[order][:, order], list[Array](), []
        for number, block in enumerate(blocks):
            schur = matrix[block, block].toarray()
            if number:
                links.append(matrix[block, blocks[number - 1]])
                schur -= links[-1] @ (links[-1] @ inverses[-1]).T
            inverses.append(np.linalg.inv(schur))
        links.append(np.zeros((0, len(inverses[-1]))))
        while inverses:
            check_cancelled()
            conditional = inverses.pop()
            yield conditional, links.pop() @ conditional


class BandedQR(Factorisation):
    """Of a Jacobian J whose J'J is the Hessian. It never forms that product, in which a weight of 1e16 would round a
    weight of 1 away, and so loses only half as many digits as `Cholesky`."""

    def __init__(self, jacobian: Entries, segment_ids: Array, megabytes: float) -> None:
        super().__init__(segment_ids, megabytes)
        rows, columns, values = jacobian
        distinct, rows = np.unique(rows, return_inverse=True)
        matrix = sparse.csr_array((values, (rows, columns)), shape=(len(distinct), len(segment_ids)))
        self._pattern = sparse.csr_array((np.ones(len(rows)), (rows, columns)), shape=matrix.shape)
        self.diagonal = matrix.power(2).sum(0)
        self.is_broken = self.diagonal == 0
        self._order, band = self._band
        ridge = sparse.diags_array(_RIDGE * np.sqrt(self.diagonal) + self.is_broken)
        matrix = sparse.csr_array(sparse.vstack([matrix, ridge]))[:, self._order]
        triangle = _upper_triangle(matrix, ops.starts(np.bincount(segment_ids)), band)
        # A pivot that overflowed or vanished must fail its own sample only, and SuperLU would refuse them all.
        triangle.data[~np.isfinite(triangle.data)] = 0
        is_lost = triangle.diagonal() == 0
        self.is_broken |= self._in_own_order(is_lost) > 0
        self._triangle: Any = sparse.csr_array(triangle + sparse.diags_array(is_lost * 1.0))
        self._factors = splu(sparse.csc_array(self._triangle), "NATURAL", diag_pivot_thresh=0)
        self.pivots = self._in_own_order(self._triangle.diagonal() ** 2)

    def _in_own_order(self, banded: Array) -> Array:
        """Moves rows from the band's order back to the caller's."""
        rows = np.empty(banded.shape)
        rows[self._order] = banded
        return rows

    def conditions(self, samples: int) -> Array:
        return np.sqrt(super().conditions(samples))

    def solve(self, vectors: Array) -> Array:
        return self.correlated(self._factors.solve(vectors[self._order], "T"))

    def correlated(self, noise: Array) -> Array:
        return self._in_own_order(self._factors.solve(noise))

    def _links(self) -> Any:
        return self._pattern.T @ self._pattern

    def _backward_blocks(self, order: Array, blocks: list[slice]) -> Iterator[tuple[Array, Array]]:
        for block in reversed(blocks):
            rows = self._triangle[block, block.start : 2 * block.stop - block.start].toarray()
            inverse = np.linalg.inv(rows[:, : len(rows)])
            yield inverse @ inverse.T, (inverse @ rows[:, len(rows) :]).T


def _upper_triangle(matrix: Any, starts: Array, band: int) -> Any:
    """The R of the QR decomposition of a sparse matrix whose rows each reach at most `band` columns past their first.

    `starts` cuts the columns into runs that no row joins. Each run is done alone, a block of columns at a time.
    """
    matrix.eliminate_zeros()
    matrix = matrix[np.flatnonzero(np.diff(matrix.indptr))]
    firsts = np.minimum.reduceat(matrix.indices, matrix.indptr[:-1])
    order, width = np.argsort(firsts, kind="stable"), max(band, _LEAST_BLOCK)
    matrix, firsts, pieces = matrix[order], firsts[order], []
    for begin, end in itertools.pairwise(starts.tolist()):
        carried = np.zeros((0, 0))
        for start in range(begin, end, width):
            check_cancelled()
            count = min(width, end - start)
            fresh = slice(*np.searchsorted(firsts, [start, start + count]))
            block = matrix[fresh, start : min(start + count + band, end)].toarray()
            block = np.vstack([np.pad(carried, [(0, 0), (0, block.shape[1] - carried.shape[1])]), block])
            # Householder's method keeps the digits of light rows if the heavy ones come first.
            triangle: Any = np.linalg.qr(block[np.argsort(-np.abs(block).max(1), kind="stable")], "r")
            rows, columns = np.nonzero(np.tril(triangle[:count], band))
            pieces.append((triangle[rows, columns], start + rows, start + columns))
            carried = triangle[count:, count:]
    values, rows, columns = map(np.concatenate, zip(*pieces, strict=True))
    return sparse.csr_array((values, (rows, columns)), shape=(matrix.shape[1],) * 2)
