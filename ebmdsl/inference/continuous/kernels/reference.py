"""The kernels for banded matrices in NumPy and LAPACK; interface.py documents them."""

import numpy as np
from scipy.linalg import lapack

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.continuous.kernels.interface import BandKernels, Systems


class ReferenceBandKernels(BandKernels):
    """LAPACK sees all the matrices as one, which is block diagonal."""

    def factorise(self, band: Array, starts: Array) -> tuple[Array, Array]:
        sizes, identity = np.diff(starts), np.eye(1, band.shape[1])
        has_failed = ops.segment_sum((~np.isfinite(band)).sum(1), sizes) > 0
        band[has_failed.repeat(sizes)] = identity
        factor, first, window = band.copy(), 0, len(sizes)
        while first < len(sizes):
            check_cancelled()
            rows = slice(starts[first], starts[last := min(first + window, len(sizes))])
            part, failure = lapack.dpbtrf(band[rows].T, lower=1)
            factor[rows] = part.T
            if failure:  # LAPACK stops there. A short window keeps many failures from costing quadratic time.
                last, window = int(np.searchsorted(starts, rows.start + failure)), 1
                factor[starts[last - 1] : starts[last]], has_failed[last - 1] = identity, True
            first, window = last, 2 * window
        return factor, has_failed

    def solve(self, factor: Array, starts: Array, systems: Systems, vectors: Array, is_half: bool = False) -> Array:
        sizes, solved = np.diff(starts)[systems.matrices], np.zeros(vectors.shape)
        rows = starts[systems.matrices].repeat(sizes) + ops.ordinals(sizes)
        places = systems.firsts.repeat(sizes) + systems.order[rows]
        triangle, columns = factor[rows].T, vectors[places]
        if not columns.size:
            return solved
        # Between two systems LAPACK multiplies by 0, which would carry a NaN from one to the other.
        is_lost = (ops.segment_sum(~np.isfinite(columns) * 1, sizes) > 0).repeat(sizes, 0)
        columns[is_lost] = 0
        if not is_half:
            columns, _ = lapack.dtbtrs(triangle, columns, "L", "N")
        columns, _ = lapack.dtbtrs(triangle, columns, "L", "T")
        solved[places] = np.where(is_lost, np.nan, columns)
        return solved

    def invert(self, factor: Array, starts: Array) -> Array:
        """Takahashi's recurrence, from the last row to the first, on all the matrices side by side."""
        inverse, sizes, reach = np.zeros(factor.shape), np.diff(starts), factor.shape[1] - 1
        ends, window = starts[1:], np.zeros((len(sizes), reach + 1, reach + 1))  # the inverse among the next rows
        for step in range(1, ops.longest(sizes) + 1):
            check_cancelled()
            if not (is_left := sizes >= step).all():
                sizes, ends, window = sizes[is_left], ends[is_left], window[is_left]
            column = factor[ends - step]
            ratios, window[:, 1:, 1:] = column[:, 1:] / column[:, :1], window[:, :-1, :-1].copy()
            window[:, 0, 1:] = window[:, 1:, 0] = -np.einsum("mik,mk->mi", window[:, 1:, 1:], ratios)
            window[:, 0, 0] = column[:, 0] ** -2 - np.einsum("mk,mk->m", window[:, 0, 1:], ratios)
            inverse[ends - step] = window[:, 0]
        return inverse
