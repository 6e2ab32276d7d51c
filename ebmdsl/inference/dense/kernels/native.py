"""The array operations of dense models in C, for the arrays that repay a call; reference.py documents them."""

import functools
import math
import operator
from typing import Any

import numpy as np

from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import DOUBLE, INT64, REAL, Function, In, Library, Out, Packed, Struct
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.inference.dense.kernels.reference import FEW_VALUES, VALUES, DenseKernels

# Smaller work stays with NumPy, so that a small model builds nothing.
LEAST_ENTRIES, LEAST_PRODUCT_WORK = 1 << 13, 1 << 21
# Skipping zeros pays if at most this share of the entries is not 0, and enough rows share the packed operand.
_MOST_NONZERO_SHARE, _FEWEST_ROWS = 0.35, 16
_MOST_SINGLE_ROWS = 3  # so few rows go one at a time, since BLAS would first pack the whole matrix for them

_STRIDED = Struct("Strided", rows=INT64, columns=INT64, row_step=INT64, column_step=INT64, at=In(REAL, strided=True))
_PRODUCT = Function(
    "ebm_dense_sparse_product", left=_STRIDED, right=_STRIDED, most=INT64, out=Out(REAL), is_done=Out(np.int64)
)
_PAIR_TABLES = Struct("PairTables", row_step=INT64, column_step=INT64, value_step=INT64, at=In(REAL, strided=True))
_ADD_TRANSPOSE = Function("ebm_dense_add_transpose", tables=_PAIR_TABLES, out=_PAIR_TABLES, count=INT64, width=INT64)

_ENERGIES = Struct("Energies", rows=INT64, width=INT64, elements=INT64, row_step=INT64, at=In(REAL))
_MEANS = Function("ebm_dense_means", energies=_ENERGIES, beliefs=In(REAL), means=Out(np.float64))
_SOFT_MINIMA = Function("ebm_dense_soft_minima", energies=_ENERGIES, beta=DOUBLE, minima=Out(REAL), beliefs=Out(REAL))
_DRAW = Function("ebm_dense_draw", energies=_ENERGIES, beta=DOUBLE, bits=In(np.uint32), beliefs=Out(REAL))


@functools.cache
def dense_source(dtype: np.dtype[Any]) -> str:
    """The C of all the kernels."""
    return specialised(dtype, "inference/dense/kernels/matrices.h", "inference/dense/kernels/elements.h")


class NativeDenseKernels(DenseKernels):
    """`DenseKernels` for the C back end."""

    def __init__(self, backend: Kernels) -> None:
        super().__init__(backend)
        self._library = Library(functools.partial(dense_source, self.dtype), self.dtype, build)

    def product(self, left: Array, right: Array) -> Array:
        if (
            len(left) >= _FEWEST_ROWS
            and right.shape[1] >= _FEWEST_ROWS
            and left.size * right.shape[1] >= LEAST_PRODUCT_WORK
        ):
            out, is_done = np.empty((len(left), right.shape[1]), self.dtype), np.zeros(1, np.int64)
            most = int(_MOST_NONZERO_SHARE * left.size)
            self._library.call(_PRODUCT, self._strided(left), self._strided(right), most, out, is_done)
            if is_done[0]:
                return out
        if len(left) <= _MOST_SINGLE_ROWS:
            return np.asarray(left[:, None] @ right)[:, 0]
        return super().product(left, right)

    def _strided(self, matrix: Array) -> Packed:
        if matrix.itemsize not in matrix.strides or not matrix.flags.aligned:
            matrix = matrix.copy()
        (rows, columns), (row_step, column_step) = matrix.shape, (step // matrix.itemsize for step in matrix.strides)
        fields = {"rows": rows, "columns": columns, "row_step": row_step, "column_step": column_step}
        return self._library.pack(_STRIDED, **fields, at=matrix)

    def add_transpose(self, tables: Array, out: Array) -> None:
        if tables[0].size < LEAST_ENTRIES or tables.strides[-1] != tables.itemsize:
            super().add_transpose(tables, out)
            return
        for pair in zip(tables, out, strict=True):
            self._library.call(_ADD_TRANSPOSE, *map(self._pair_tables, pair), tables.shape[1], tables.shape[3])

    def _pair_tables(self, tables: Array) -> Packed:
        row_step, column_step, value_step = (step // tables.itemsize for step in tables.strides[:3])
        steps = {"row_step": row_step, "column_step": column_step, "value_step": value_step}
        return self._library.pack(_PAIR_TABLES, **steps, at=tables)

    def _packed(self, energies: Array, shape: tuple[int, ...]) -> Packed | None:
        """The energies as rows, for each sample and chain of this shape; None if C does not take them."""
        *leading, width, elements = shape
        if math.prod(shape) < LEAST_ENTRIES or width > FEW_VALUES or energies.dtype != self.dtype:
            return None
        is_shared = energies.shape == (1, 1, width, elements)
        rows = np.ascontiguousarray(
            energies if is_shared or energies.shape == shape else np.broadcast_to(energies, shape)
        )
        sizes = {"rows": math.prod(leading), "width": width, "elements": elements}
        return self._library.pack(_ENERGIES, **sizes, row_step=0 if is_shared else width * elements, at=rows)

    def means(self, energies: Array, beliefs: Array) -> Array:
        is_whole = beliefs.flags.c_contiguous and all(map(operator.le, energies.shape, beliefs.shape))
        if not is_whole or (packed := self._packed(energies, beliefs.shape)) is None:
            return super().means(energies, beliefs)
        self._library.call(_MEANS, packed, beliefs, means := np.empty(beliefs.shape[:2]))
        return means

    def soft_minima(self, energies: Array, beta: float) -> tuple[Array, Array]:
        if beta == math.inf or (packed := self._packed(energies, energies.shape)) is None:
            return super().soft_minima(energies, beta)
        minima, beliefs = np.empty(energies[:, :, :1].shape, self.dtype), np.empty(energies.shape, self.dtype)
        self._library.call(_SOFT_MINIMA, packed, beta, minima, beliefs)
        return minima, beliefs

    def draw(self, energies: Array, beta: float, bits: Array) -> Array:
        samples, chains = max(len(energies), len(bits)), max(energies.shape[1], bits.shape[1])
        shape = (samples, chains, *energies.shape[VALUES:])
        if (packed := self._packed(energies, shape)) is None:
            return super().draw(energies, beta, bits)
        bits = bits if bits.shape[:2] == shape[:2] else np.broadcast_to(bits, (samples, chains, shape[3]))
        self._library.call(_DRAW, packed, beta, np.ascontiguousarray(bits), beliefs := np.empty(shape, self.dtype))
        return beliefs
