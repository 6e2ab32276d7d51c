"""Dense and sparse products on the device.

A sparse product is a sparse matrix of features times a parameter. A feature with many weights has a dense row of them
in `wide`; the others' are *single* `entries`. Both parts, forward and backward, are computed as *runs*: lists of rows
that are added up into one target row. A `cotangent` is the gradient for the product's result.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.cuda.device import WARP, the_device
from ebmdsl.backends.cuda.runs import once_for_each, runs_by_target, segment_ids
from ebmdsl.backends.interface import Array, EntryProduct, SparseProduct

# A frequent feature's gradient takes one atomic addition for this many uses.
_LONGEST_RUN = 128


class _Sums(NamedTuple):
    """The structure that `sum_runs` in products.cu takes."""

    starts: Array  # [runs + 1], into `sources`
    targets: Array | None  # [runs]: the row that each adds to; with None, run r replaces row r
    sources: Array  # the rows to add up
    scales: Array | None  # a multiple for each of those; None for 1


class CudaProducts:
    """The methods of `Kernels` that multiply: by cuBLAS, or by products.cu for sparse features."""

    dtype: np.dtype[Any]

    def matrix_product(self, a: Array, b: Array) -> Array:
        return the_device().cupy.matmul(a, b)  # type: ignore[no-any-return]

    def sparse_product(self, product: SparseProduct, wide: Array, entries: Array) -> Array:
        rows, singles = _forward_sums(product)
        out: Array = the_device().cupy.empty((len(rows.starts) - 1, product.columns), self.dtype)
        self._sum(rows, product.columns, wide, wide.shape[1], out, product.columns)
        self._sum(singles, 1, entries, 1, out, 1)
        return out

    def sparse_product_backward(self, product: SparseProduct, cotangent: Array, wide: Array, entries: Array) -> None:
        rows, singles = _backward_sums(product)
        self._sum(rows, product.columns, cotangent, product.columns, wide, wide.shape[1])
        self._sum(singles, 1, cotangent, 1, entries, 1)

    def reach_entries(self, product: EntryProduct, cotangent: Array, sums: Array, marks: Array) -> Array:
        device, (rows, width) = the_device(), cotangent.shape
        assert cotangent.dtype == sums.dtype == self.dtype and marks.dtype == bool
        claims = device.cupy.empty(sums.size, np.int32)  # only what is reached is touched, so it needs no clearing
        reached: Array = device.cupy.empty(min(sums.size, len(product.features) * width), np.int64)
        count = device.cupy.zeros(1, np.uint64)
        arguments = (
            *map(np.int64, (rows, width, product.step)),
            device.fixed(product.starts, np.int64),
            device.fixed(product.features, np.int32),
            device.fixed(product.scales, self.dtype),
            device.fixed(product.firsts, np.int64),
            device.fixed(product.entries, np.int64),
            device.fixed(product.columns, np.int32),
            *(cotangent, sums, marks, claims),
        )
        for listed in (None, reached):
            device.launch_each(products_source(self.dtype), "reach_entries", rows * WARP, *arguments, listed, count)
        return reached[: int(count.get()[0])]

    def _sum(self, sums: _Sums, columns: int, source: Array, source_stride: int, out: Array, out_stride: int) -> None:
        device, runs = the_device(), len(sums.starts) - 1
        assert source.dtype == out.dtype == self.dtype
        if not runs:
            return
        device.launch_each(
            products_source(self.dtype),
            "sum_runs",
            runs * columns,
            *map(np.int64, (runs, columns)),
            *(device.fixed(indices, np.int64) for indices in (sums.starts, sums.targets, sums.sources)),
            device.fixed(sums.scales, self.dtype),
            *(source, np.int64(source_stride), out, np.int64(out_stride)),
        )


@functools.cache
def products_source(dtype: np.dtype[Any]) -> str:
    """The CUDA of the array operations."""
    return specialised(dtype, "backends/cuda/products.cu", "backends/cuda/extremes.cuh")


@once_for_each
def _forward_sums(product: SparseProduct) -> tuple[_Sums, _Sums]:
    """The runs for the wide rows and for the single entries.

    Each target has just one run, and so one order of addition: energies and ties are the same every time.
    """
    rows = _Sums(product.wide_starts, None, product.wide_rows.astype(np.int64), product.wide_scales)
    longest = len(product.single_places) + 1
    return rows, _sorted_sums(product.single_places, product.single_entries, product.single_scales, longest)


@once_for_each
def _backward_sums(product: SparseProduct) -> tuple[_Sums, _Sums]:
    return (
        _sorted_sums(product.wide_rows, segment_ids(product.wide_starts), product.wide_scales, _LONGEST_RUN),
        _sorted_sums(product.single_entries, product.single_places, product.single_scales, _LONGEST_RUN),
    )


def _sorted_sums(targets: Array, rows: Array, scales: Array | None, longest: int) -> _Sums:
    """The runs, of at most `longest` rows, that add `rows[n]` times `scales[n]` to `targets[n]`."""
    runs = runs_by_target(targets, longest)
    sorted_scales = None if scales is None else scales.take(runs.terms)
    return _Sums(runs.starts, runs.targets, rows.take(runs.terms).astype(np.int64), sorted_scales)
