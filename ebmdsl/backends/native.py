"""The C back end's array operations: matrix and sparse products, distances and normalising."""

import ctypes
import functools
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.c_calls import Build, call, checked, record, specialised
from ebmdsl.backends.interface import (
    Array,
    EntryProduct,
    Kernels,
    SparseProduct,
)

# Products that `thin.h` does faster than BLAS: this many rows or columns, and enough work to pay for the call.
_THIN_SIDES, _LEAST_THIN_WORK = range(12, 65), 1 << 20
# Skipping zeros pays where about this many rows, spread evenly, have at most this share of other entries.
_ROWS_LOOKED_AT, _MOSTLY_ZERO = 32, 0.33


class NativeKernels:
    name = "c"
    arrays: Any = np

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self.dtype = dtype
        self._build = build

    @property
    def host(self) -> Kernels:
        return self

    @functools.cached_property
    def in_float64(self) -> Kernels:
        return self if self.dtype == np.float64 else NativeKernels(np.dtype(np.float64), self._build)

    def place(self, array: Any) -> Array:
        return to_host(array)

    def matrix_product(self, a: Array, b: Array) -> Array:
        is_ours = a.ndim == 2 and a.dtype == b.dtype == self.dtype and a.size * b.shape[1] >= _LEAST_THIN_WORK
        if is_ours and len(a) < b.shape[1] and not b.flags.c_contiguous:
            return self.matrix_product(b.T, a.T).T
        if not is_ours or min(len(a), b.shape[1]) not in _THIN_SIDES:
            return np.asarray(a @ b)
        if (skipping := self._skipping_zeros(a, b)) is not None:
            return skipping
        a, b = np.require(a, requirements="A"), np.require(b, requirements=["A", "C"])
        out = np.empty((len(a), b.shape[1]), self.dtype)
        left, right = (record([*m.shape, *(step // m.itemsize for step in m.strides)], m) for m in (a, b))
        call(self._build(products_source(self.dtype)).ebm_thin_product, left, right, out)
        return out

    def _skipping_zeros(self, a: Array, b: Array) -> Array | None:
        """For inputs times weights, and for that product's gradient either way round."""
        if len(a) > a.shape[1]:
            large, other, is_backward = a, b, False
        else:
            (large, other), is_backward = (a.T, b) if len(a) > b.shape[1] else (b, a.T), True
        looked_at = large[:: len(large) // _ROWS_LOOKED_AT + 1]
        if not large.flags.carray or np.count_nonzero(looked_at) > _MOSTLY_ZERO * looked_at.size:
            return None
        other, is_finite = np.require(other, requirements=["A", "C"]), np.zeros(1, np.int64)
        out = np.empty((large.shape[is_backward], other.shape[1]), self.dtype)
        small, tall = (out, other) if is_backward else (other, out)
        described = record([*large.shape, other.shape[1], is_backward], large, small, tall)
        call(self._build(products_source(self.dtype)).ebm_mostly_zero_product, described, is_finite)
        return None if not is_finite[0] else out.T if large is b else out

    def split_product(self, whole: EntryProduct, form_of: Array, columns: int) -> SparseProduct:
        library, counts = self._build(products_source(self.dtype)), np.zeros(2, np.int64)
        described, forms = self._entry_record(whole, len(whole.starts) - 1, columns), np.empty_like(whole.features)
        call(library.ebm_look_up_forms, described, checked(form_of, np.int32), forms, counts)
        wide, singles = counts.tolist()

        def room(count: int, dtype: Any) -> Array:
            return np.empty(count + 1, dtype)[:count]  # the kernel writes one more

        product = SparseProduct(
            columns,
            np.zeros(len(whole.starts), np.int64),
            room(wide, np.int32),
            None if whole.scales is None else room(wide, self.dtype),
            room(singles, np.int64),
            room(singles, np.int32),
            None if whole.scales is None else room(singles, self.dtype),
        )
        call(library.ebm_split_uses, described, forms, self._sparse_record(product, 0))
        return product

    def sparse_product(self, product: SparseProduct, wide: Array, entries: Array) -> Array:
        out = np.empty((len(product.wide_starts) - 1, product.columns), self.dtype)
        self._sparse("ebm_sparse_product", product, wide.shape[1], wide, entries, out)
        return out

    def sparse_product_backward(self, product: SparseProduct, seed: Array, wide: Array, entries: Array) -> None:
        self._sparse("ebm_sparse_product_backward", product, wide.shape[1], seed, wide, entries)

    def reach_entries(self, product: EntryProduct, seed: Array, sums: Array, marks: Array) -> Array:
        described = self._entry_record(product, *seed.shape)
        reached, count = np.empty(min(sums.size, len(product.features) * seed.shape[1]), np.int64), ctypes.c_int64()
        arrays = (checked(seed, self.dtype), checked(sums, self.dtype), checked(marks, bool), reached)
        call(self._build(products_source(self.dtype)).ebm_reach_entries, described, *arrays, ctypes.byref(count))
        return reached[: count.value]

    def _pairs(self, rows: Array, columns: Array, scales: Array | None, blocks: Array) -> Array:
        reals = (checked(array, self.dtype) for array in (rows, columns, scales))
        return record([len(blocks), rows.shape[1]], *reals, checked(blocks, np.int64))

    def distances(self, rows: Array, columns: Array, scales: Array | None, blocks: Array) -> Array:
        out = np.empty(int(blocks[:, 1] @ blocks[:, 3]), self.dtype)
        call(self._build(fused_source(self.dtype)).ebm_distances, self._pairs(rows, columns, scales, blocks), out)
        return out

    def distances_backward(
        self, seed: Array, rows: Array, columns: Array, scales: Array | None, blocks: Array, operand: int
    ) -> Array:
        gradient, pairs = np.zeros_like(columns if operand else rows), self._pairs(rows, columns, scales, blocks)
        call(
            self._build(fused_source(self.dtype)).ebm_distances_backward,
            pairs,
            checked(seed, self.dtype),
            ctypes.c_int64(operand),
            gradient,
        )
        return gradient

    def normalised(self, scores: Array) -> Array:
        out = np.empty_like(scores)
        call(
            self._build(fused_source(self.dtype)).ebm_normalise,
            checked(scores, self.dtype),
            *map(ctypes.c_int64, scores.shape),
            out,
        )
        return out

    def normalised_backward(self, seed: Array, energies: Array) -> Array:
        assert seed.shape == energies.shape
        out, shape = np.empty_like(seed), map(ctypes.c_int64, seed.shape)
        call(
            self._build(fused_source(self.dtype)).ebm_normalise_backward,
            checked(seed, self.dtype),
            checked(energies, self.dtype),
            *shape,
            out,
        )
        return out

    def _entry_record(self, product: EntryProduct, rows: int, width: int) -> Array:
        return record(
            [rows, width, product.step],
            checked(product.starts, np.int64),
            checked(product.features, np.int32),
            checked(product.scales, self.dtype),
            checked(product.firsts, np.int64),
            checked(product.entries, np.int64),
            checked(product.columns, np.int32),
        )

    def _sparse_record(self, product: SparseProduct, stride: int) -> Array:
        return record(
            [len(product.wide_starts) - 1, product.columns, stride, len(product.single_places)],
            checked(product.wide_starts, np.int64),
            checked(product.wide_rows, np.int32),
            checked(product.wide_scales, self.dtype),
            checked(product.single_places, np.int64),
            checked(product.single_entries, np.int32),
            checked(product.single_scales, self.dtype),
        )

    def _sparse(self, function: str, product: SparseProduct, stride: int, *arrays: Array) -> None:
        library, described = self._build(products_source(self.dtype)), self._sparse_record(product, stride)
        call(getattr(library, function), described, *(checked(array, self.dtype) for array in arrays))


@functools.cache
def products_source(dtype: np.dtype[Any]) -> str:
    return specialised(dtype, "backends/sparse.h", "backends/thin.h", "backends/mostly_zero.h")


@functools.cache
def fused_source(dtype: np.dtype[Any]) -> str:
    """The C of distances and normalising. Few models use them, so they are built apart from the products."""
    return specialised(dtype, "backends/distances.h", "backends/normalising.h")
