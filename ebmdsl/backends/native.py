"""The C back end's array operations: matrix and sparse products.

It declares the structs and functions of the C headers beside it, and calls them. interface.py documents the methods. A
*thin* product has few rows or few columns. In a sparse product of features and weights, a *use* is one feature in one
row. Its *form* says whether the feature has a dense (*wide*) row of weights, or a few *single* entries.
"""

import functools
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.c_calls import INT64, REAL, Build, Function, In, Library, Out, Packed, Struct
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array, EntryProduct, Kernels, SparseProduct

# Products that `matrix_product.h` takes from BLAS: this many rows or columns, and enough work to pay for the call.
_THIN_SIDES, _LEAST_THIN_WORK = range(12, 65), 1 << 20

MATRIX = Struct("Matrix", rows=INT64, columns=INT64, row_step=INT64, column_step=INT64, at=In(REAL, strided=True))
_MATRIX_PRODUCT = Function("ebm_matrix_product", left=MATRIX, right=MATRIX, out=Out(REAL))

_SPARSE = Struct(  # `_SPLIT_USES` fills the arrays
    "SparseProduct",
    rows=INT64,
    columns=INT64,
    stride=INT64,
    singles=INT64,
    wide_starts=In(np.int64),
    wide_rows=In(np.int32),
    wide_scales=In(REAL, optional=True),
    single_places=In(np.int64),
    single_entries=In(np.int32),
    single_scales=In(REAL, optional=True),
)
_ENTRIES = Struct(
    "EntryProduct",
    rows=INT64,
    width=INT64,
    step=INT64,
    starts=In(np.int64),
    features=In(np.int32),
    scales=In(REAL, optional=True),
    firsts=In(np.int64, optional=True),
    entries=In(np.int64),
    columns=In(np.int32, optional=True),
)
_SPARSE_PRODUCT = Function("ebm_sparse_product", product=_SPARSE, wide=In(REAL), entries=In(REAL), sums=Out(REAL))
_SPARSE_BACKWARD = Function(
    "ebm_sparse_product_backward", product=_SPARSE, cotangent=In(REAL), wide=Out(REAL), entries=Out(REAL)
)
_LOOK_UP_FORMS = Function(
    "ebm_look_up_forms", whole=_ENTRIES, form_of=In(np.int32), forms=Out(np.int32), counts=Out(np.int64)
)
_SPLIT_USES = Function("ebm_split_uses", whole=_ENTRIES, forms=In(np.int32), split=_SPARSE)
_REACH_ENTRIES = Function(
    "ebm_reach_entries",
    product=_ENTRIES,
    cotangent=In(REAL),
    sums=Out(REAL),
    marks=Out(bool),
    reached=Out(np.int64),
    count=Out(np.int64),
)


@functools.cache
def products_source(dtype: np.dtype[Any]) -> str:
    """The C of the sparse and dense matrix products."""
    return specialised(dtype, "backends/sparse.h", "backends/matrix_product.h")


class NativeKernels(Kernels):
    """`Kernels` in C."""

    name = "c"
    arrays: Any = np

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self.dtype, self._build = dtype, build
        self._products = Library(functools.partial(products_source, dtype), dtype, build, [[_MATRIX_PRODUCT]])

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
        if not is_ours or min(len(a), b.shape[1]) not in _THIN_SIDES:
            return np.asarray(a @ b)
        a, b = np.require(a, requirements="A"), np.require(b, requirements="A")
        out = np.empty((len(a), b.shape[1]), self.dtype)
        self._products.call(_MATRIX_PRODUCT, self._pack_matrix(a), self._pack_matrix(b), out)
        return out

    def split_product(self, whole: EntryProduct, form_of: Array, columns: int) -> SparseProduct:
        packed = self._pack_entries(whole, len(whole.starts) - 1, columns)
        forms, counts = np.empty_like(whole.features), np.zeros(2, np.int64)
        self._products.call(_LOOK_UP_FORMS, packed, form_of, forms, counts)
        wide, singles = counts.tolist()

        def allocate(count: int, dtype: Any) -> Array:
            return np.empty(count + 1, dtype)[:count]  # the kernel writes one more

        product = SparseProduct(
            columns,
            np.zeros(len(whole.starts), np.int64),
            allocate(wide, np.int32),
            None if whole.scales is None else allocate(wide, self.dtype),
            allocate(singles, np.int64),
            allocate(singles, np.int32),
            None if whole.scales is None else allocate(singles, self.dtype),
        )
        self._products.call(_SPLIT_USES, packed, forms, self._pack_sparse(product, 0))
        return product

    def sparse_product(self, product: SparseProduct, wide: Array, entries: Array) -> Array:
        out = np.empty((len(product.wide_starts) - 1, product.columns), self.dtype)
        self._products.call(_SPARSE_PRODUCT, self._pack_sparse(product, wide.shape[1]), wide, entries, out)
        return out

    def sparse_product_backward(self, product: SparseProduct, cotangent: Array, wide: Array, entries: Array) -> None:
        self._products.call(_SPARSE_BACKWARD, self._pack_sparse(product, wide.shape[1]), cotangent, wide, entries)

    def reach_entries(self, product: EntryProduct, cotangent: Array, sums: Array, marks: Array) -> Array:
        reached = np.empty(min(sums.size, len(product.features) * cotangent.shape[1]), np.int64)
        packed, count = self._pack_entries(product, *cotangent.shape), np.zeros(1, np.int64)
        self._products.call(_REACH_ENTRIES, packed, cotangent, sums, marks, reached, count)
        return reached[: count[0]]

    def _pack_matrix(self, matrix: Array) -> Packed:
        (rows, columns), (row_step, column_step) = matrix.shape, (step // matrix.itemsize for step in matrix.strides)
        return self._products.pack(
            MATRIX, rows=rows, columns=columns, row_step=row_step, column_step=column_step, at=matrix
        )

    def _pack_entries(self, product: EntryProduct, rows: int, width: int) -> Packed:
        return self._products.pack(
            _ENTRIES,
            rows=rows,
            width=width,
            step=product.step,
            starts=product.starts,
            features=product.features,
            scales=product.scales,
            firsts=product.firsts,
            entries=product.entries,
            columns=product.columns,
        )

    def _pack_sparse(self, product: SparseProduct, stride: int) -> Packed:
        return self._products.pack(
            _SPARSE,
            rows=len(product.wide_starts) - 1,
            columns=product.columns,
            stride=stride,
            singles=len(product.single_places),
            wide_starts=product.wide_starts,
            wide_rows=product.wide_rows,
            wide_scales=product.wide_scales,
            single_places=product.single_places,
            single_entries=product.single_entries,
            single_scales=product.single_scales,
        )
