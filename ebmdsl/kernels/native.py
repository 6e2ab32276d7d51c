"""The C kernels, called through ctypes, which releases the GIL."""

import ctypes
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ebmdsl.kernels.interface import Array, ChainPass, Chains, Over, SparseProduct, aligned_empty, padded_width

_OVER = {"all": 0, "truth": 1, "wrong": 2}
# Products that `thin.h` does faster than BLAS: this many columns, and enough work to pay for the call.
_THIN_COLUMNS, _LEAST_THIN_WORK = range(12, 65), 1 << 20


class NativeKernels:
    name = "c"

    def __init__(self, dtype: np.dtype[Any], build: Callable[[str], ctypes.CDLL]) -> None:
        """`build` turns C source into a loaded library."""
        self._dtype = dtype
        self._build = build

    def chain_forward(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> ChainPass:
        library, width, record = self._open(chains, over)
        samples, positions = len(chains.starts) - 1, len(chains.unary)
        kept = None
        if differentiable and beta < math.inf and not (over == "truth" and (chains.given >= 0).all()):
            kept = aligned_empty((positions, 2 if over == "wrong" else 1, 2, width), self._dtype)
        methods, values = np.empty(samples, np.int8), np.empty(samples)
        path = np.zeros(positions, np.int32)
        state = (ctypes.c_double(beta), kept, methods, path)
        _call(library.ebm_chain_forward, record, *state, values)

        def backward(weights: Array, unary: Array, links: Array | None) -> None:
            assert differentiable and unary.shape == chains.unary.shape and len(weights) == samples
            assert links is None or links.shape == chains.links.shape
            outputs = [_checked(gradient, self._dtype) for gradient in (unary, links)]
            _call(library.ebm_chain_backward, record, *state, _checked(weights, np.float64), *outputs)

        return ChainPass(values, path, backward)

    def chain_best(self, chains: Chains, over: Over, count: int) -> tuple[Array, Array]:
        return self._paths(chains, over, math.inf, count, None)

    def chain_sample(self, chains: Chains, over: Over, beta: float, uniforms: Array) -> tuple[Array, Array]:
        return self._paths(chains, over, beta, len(uniforms), _checked(uniforms, np.float64))

    def matrix_product(self, a: Array, b: Array) -> Array:
        is_ours = a.ndim == 2 and a.dtype == b.dtype == self._dtype and a.size * b.shape[1] >= _LEAST_THIN_WORK
        if is_ours and len(a) < b.shape[1]:
            return self.matrix_product(b.T, a.T).T
        if not is_ours or b.shape[1] not in _THIN_COLUMNS:
            return np.asarray(a @ b)
        a, b = np.require(a, requirements="A"), np.require(b, requirements=["A", "C"])
        out = np.empty((len(a), b.shape[1]), self._dtype)
        left, right = (_record([*m.shape, *(step // m.itemsize for step in m.strides)], m) for m in (a, b))
        _call(self._build(products_source(self._dtype)).ebm_thin_product, left, right, out)
        return out

    def sparse_product(self, product: SparseProduct, wide: Array, entries: Array) -> Array:
        out = np.empty((len(product.wide_starts) - 1, product.columns), self._dtype)
        self._sparse("ebm_sparse_product", product, wide.shape[1], wide, entries, out)
        return out

    def sparse_product_backward(self, product: SparseProduct, seed: Array, wide: Array, entries: Array) -> None:
        self._sparse("ebm_sparse_product_backward", product, wide.shape[1], seed, wide, entries)

    def _paths(
        self, chains: Chains, over: Over, beta: float, count: int, uniforms: Array | None
    ) -> tuple[Array, Array]:
        library, _, record = self._open(chains, over)
        paths = np.zeros((count, len(chains.unary)), np.int32)
        energies = np.full((count, len(chains.starts) - 1), np.inf)
        arguments = (ctypes.c_double(beta), ctypes.c_int64(count), uniforms, paths, energies)
        _call(library.ebm_chain_paths, record, *arguments)
        return paths, energies

    def _open(self, chains: Chains, over: Over) -> tuple[ctypes.CDLL, int, Array]:
        labels = chains.unary.shape[1]
        width = chain_width(labels, self._dtype)
        record = _record(
            [len(chains.starts) - 1, labels, len(chains.links), _OVER[over]],
            _checked(chains.starts, np.int64),
            _checked(chains.unary, self._dtype),
            _checked(chains.links, self._dtype),
            _checked(chains.link_at, np.int32),
            _checked(chains.given, np.int32),
        )
        return self._build(chain_source(self._dtype, width)), width, record

    def _sparse(self, function: str, product: SparseProduct, stride: int, *arrays: Array) -> None:
        record = _record(
            [len(product.wide_starts) - 1, product.columns, stride, len(product.single_places)],
            _checked(product.wide_starts, np.int64),
            _checked(product.wide_rows, np.int32),
            _checked(product.wide_scales, self._dtype),
            _checked(product.single_places, np.int64),
            _checked(product.single_entries, np.int32),
            _checked(product.single_scales, self._dtype),
        )
        library = self._build(products_source(self._dtype))
        _call(getattr(library, function), record, *(_checked(array, self._dtype) for array in arrays))


@functools.cache
def chain_source(dtype: np.dtype[Any], width: int) -> str:
    return f"#define EBM_WIDTH {width}\n" + _specialised(dtype, "chain.h")


@functools.cache
def products_source(dtype: np.dtype[Any]) -> str:
    return _specialised(dtype, "sparse.h", "thin.h")


def _specialised(dtype: np.dtype[Any], *headers: str) -> str:
    """Some headers and all that they include, as one file."""
    seen: set[str] = set()

    def expand(name: str) -> str:
        if name in seen:
            return ""
        seen.add(name)
        text = Path(__file__).with_name(name).read_text(encoding="utf-8")
        return re.sub(r'#include "(.+)"\n', lambda match: expand(match[1]), text)

    return f"#define EBM_DOUBLE {int(dtype == np.float64)}\n\n{''.join(map(expand, headers))}"


def chain_width(labels: int, dtype: np.dtype[Any]) -> int:
    """The row width that kernels are built for. Long rows come in steps of eight lines, which fill the
    registers evenly and keep the number of builds small."""
    width, step = padded_width(labels, dtype), 8 * padded_width(1, dtype)
    return width if width <= step else -(-width // step) * step


def _checked(array: Array | None, dtype: Any) -> Array | None:
    assert array is None or (array.dtype == dtype and array.flags.c_contiguous)
    return array


def _address(array: Array | None) -> int:
    return 0 if array is None else int(array.ctypes.data)


def _record(numbers: list[int], *arrays: Array | None) -> Array:
    """A C struct of 64-bit numbers followed by pointers. The caller keeps the arrays alive."""
    return np.array([*numbers, *map(_address, arrays)], np.int64)


def _call(function: Any, *arguments: Any) -> None:
    converted = [ctypes.c_void_p(_address(a)) if isinstance(a, np.ndarray) else a for a in arguments]
    if function(*converted):
        raise MemoryError
