"""The C kernels for chains and products. The others are imported when a model needs them."""

from __future__ import annotations

import ctypes
import functools
import math
from typing import TYPE_CHECKING, Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.c_calls import Build, call, checked, record, row_width, specialised
from ebmdsl.backends.interface import (
    Array,
    ChainPass,
    Chains,
    EntryProduct,
    Kernels,
    Over,
    SparseProduct,
    aligned_empty,
)

if TYPE_CHECKING:
    from ebmdsl.backends.convolution.arrays import ArrayConvolutions
    from ebmdsl.inference.graph.kernels.interface import GraphKernels
    from ebmdsl.inference.lattice.kernels.interface import LatticeKernels

_OVER = {"all": 0, "truth": 1, "wrong": 2}
# Products that `thin.h` does faster than BLAS: this many rows or columns, and enough work to pay for the call.
_THIN_SIDES, _LEAST_THIN_WORK = range(12, 65), 1 << 20
# Skipping zeros pays where about this many rows, spread evenly, have at most this share of other entries.
_ROWS_LOOKED_AT, _MOSTLY_ZERO = 32, 0.33


class NativeKernels:
    name = "c"
    arrays: Any = np

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype = dtype
        self._build = build

    @functools.cached_property
    def windows(self) -> ArrayConvolutions:
        from ebmdsl.backends.convolution.native import NativeConvolutions

        return NativeConvolutions(self._dtype, self._build)

    @functools.cached_property
    def graphs(self) -> GraphKernels:
        from ebmdsl.inference.graph.kernels.native import NativeGraphKernels

        return NativeGraphKernels(self._dtype, self._build)

    @functools.cached_property
    def lattices(self) -> LatticeKernels:
        from ebmdsl.inference.lattice.kernels.native import NativeLatticeKernels

        return NativeLatticeKernels(self._dtype, self._build)

    @property
    def host(self) -> Kernels:
        return self

    @functools.cached_property
    def in_float64(self) -> Kernels:
        return self if self._dtype == np.float64 else NativeKernels(np.dtype(np.float64), self._build)

    def place(self, array: Any) -> Array:
        return to_host(array)

    def chain_forward(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> ChainPass:
        library, described = self._open(chains, over)
        samples, positions = len(chains.starts) - 1, len(chains.unary)
        kept = None
        if differentiable and beta < math.inf and not (over == "truth" and (chains.given >= 0).all()):
            call(library.ebm_chain_room, described, ctypes.c_double(beta), ctypes.byref(room := ctypes.c_int64()))
            kept = aligned_empty((room.value,), np.uint8)
        methods, values = np.empty(samples, np.int8), np.empty(samples)
        path = np.zeros(positions, np.int32)
        state = (ctypes.c_double(beta), kept, methods, path)
        call(library.ebm_chain_forward, described, *state, values)

        def backward(weights: Array, unary: Array, links: Array | None) -> None:
            assert differentiable and unary.shape == chains.unary.shape and len(weights) == samples
            assert links is None or links.shape == chains.links.shape
            outputs = [checked(gradient, self._dtype) for gradient in (unary, links)]
            call(library.ebm_chain_backward, described, *state, checked(weights, np.float64), *outputs)

        return ChainPass(values, path, backward)

    def chain_best(self, chains: Chains, over: Over, count: int) -> tuple[Array, Array]:
        return self._paths(chains, over, math.inf, count, None)

    def chain_sample(self, chains: Chains, over: Over, beta: float, uniforms: Array) -> tuple[Array, Array]:
        return self._paths(chains, over, beta, len(uniforms), checked(uniforms, np.float64))

    def matrix_product(self, a: Array, b: Array) -> Array:
        is_ours = a.ndim == 2 and a.dtype == b.dtype == self._dtype and a.size * b.shape[1] >= _LEAST_THIN_WORK
        if is_ours and len(a) < b.shape[1] and not b.flags.c_contiguous:
            return self.matrix_product(b.T, a.T).T
        if not is_ours or min(len(a), b.shape[1]) not in _THIN_SIDES:
            return np.asarray(a @ b)
        if (skipping := self._skipping_zeros(a, b)) is not None:
            return skipping
        a, b = np.require(a, requirements="A"), np.require(b, requirements=["A", "C"])
        out = np.empty((len(a), b.shape[1]), self._dtype)
        left, right = (record([*m.shape, *(step // m.itemsize for step in m.strides)], m) for m in (a, b))
        call(self._build(products_source(self._dtype)).ebm_thin_product, left, right, out)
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
        out = np.empty((large.shape[is_backward], other.shape[1]), self._dtype)
        small, tall = (out, other) if is_backward else (other, out)
        described = record([*large.shape, other.shape[1], is_backward], large, small, tall)
        call(self._build(products_source(self._dtype)).ebm_mostly_zero_product, described, is_finite)
        return None if not is_finite[0] else out.T if large is b else out

    def split_product(self, whole: EntryProduct, form_of: Array, columns: int) -> SparseProduct:
        library, counts = self._build(products_source(self._dtype)), np.zeros(2, np.int64)
        described, forms = self._entry_record(whole, len(whole.starts) - 1, columns), np.empty_like(whole.features)
        call(library.ebm_look_up_forms, described, checked(form_of, np.int32), forms, counts)
        wide, singles = counts.tolist()

        def room(count: int, dtype: Any) -> Array:
            return np.empty(count + 1, dtype)[:count]  # the kernel writes one more

        product = SparseProduct(
            columns,
            np.zeros(len(whole.starts), np.int64),
            room(wide, np.int32),
            None if whole.scales is None else room(wide, self._dtype),
            room(singles, np.int64),
            room(singles, np.int32),
            None if whole.scales is None else room(singles, self._dtype),
        )
        call(library.ebm_split_uses, described, forms, self._sparse_record(product, 0))
        return product

    def sparse_product(self, product: SparseProduct, wide: Array, entries: Array) -> Array:
        out = np.empty((len(product.wide_starts) - 1, product.columns), self._dtype)
        self._sparse("ebm_sparse_product", product, wide.shape[1], wide, entries, out)
        return out

    def sparse_product_backward(self, product: SparseProduct, seed: Array, wide: Array, entries: Array) -> None:
        self._sparse("ebm_sparse_product_backward", product, wide.shape[1], seed, wide, entries)

    def reach_entries(self, product: EntryProduct, seed: Array, sums: Array, marks: Array) -> Array:
        described = self._entry_record(product, *seed.shape)
        reached, count = np.empty(min(sums.size, len(product.features) * seed.shape[1]), np.int64), ctypes.c_int64()
        arrays = (checked(seed, self._dtype), checked(sums, self._dtype), checked(marks, bool), reached)
        call(self._build(products_source(self._dtype)).ebm_reach_entries, described, *arrays, ctypes.byref(count))
        return reached[: count.value]

    def _paths(
        self, chains: Chains, over: Over, beta: float, count: int, uniforms: Array | None
    ) -> tuple[Array, Array]:
        library, described = self._open(chains, over)
        paths = np.zeros((count, len(chains.unary)), np.int32)
        energies = np.full((count, len(chains.starts) - 1), np.inf)
        arguments = (ctypes.c_double(beta), ctypes.c_int64(count), uniforms, paths, energies)
        call(library.ebm_chain_paths, described, *arguments)
        return paths, energies

    def _open(self, chains: Chains, over: Over) -> tuple[ctypes.CDLL, Array]:
        labels = chains.unary.shape[1]
        described = record(
            [len(chains.starts) - 1, labels, len(chains.links), _OVER[over]],
            checked(chains.starts, np.int64),
            checked(chains.unary, self._dtype),
            checked(chains.links, self._dtype),
            checked(chains.link_at, np.int32),
            checked(chains.given, np.int32),
        )
        return self._build(chain_source(self._dtype, row_width(labels, self._dtype))), described

    def _entry_record(self, product: EntryProduct, rows: int, width: int) -> Array:
        return record(
            [rows, width, product.step],
            checked(product.starts, np.int64),
            checked(product.features, np.int32),
            checked(product.scales, self._dtype),
            checked(product.firsts, np.int64),
            checked(product.entries, np.int64),
            checked(product.columns, np.int32),
        )

    def _sparse_record(self, product: SparseProduct, stride: int) -> Array:
        return record(
            [len(product.wide_starts) - 1, product.columns, stride, len(product.single_places)],
            checked(product.wide_starts, np.int64),
            checked(product.wide_rows, np.int32),
            checked(product.wide_scales, self._dtype),
            checked(product.single_places, np.int64),
            checked(product.single_entries, np.int32),
            checked(product.single_scales, self._dtype),
        )

    def _sparse(self, function: str, product: SparseProduct, stride: int, *arrays: Array) -> None:
        library, described = self._build(products_source(self._dtype)), self._sparse_record(product, stride)
        call(getattr(library, function), described, *(checked(array, self._dtype) for array in arrays))


@functools.cache
def chain_source(dtype: np.dtype[Any], width: int) -> str:
    return f"#define EBM_WIDTH {width}\n" + specialised(dtype, "inference/chain/kernels/chain.h")


@functools.cache
def products_source(dtype: np.dtype[Any]) -> str:
    return specialised(dtype, "backends/sparse.h", "backends/thin.h", "backends/mostly_zero.h")
