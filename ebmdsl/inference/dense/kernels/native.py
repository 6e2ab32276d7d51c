"""The operations of reference.py that repay a call into C; and the structs of route.h, for the native call."""

import functools
import math
from typing import Any

import numpy as np

from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import DOUBLE, INT64, REAL, UINT64, Function, In, Library, Out, Packed, Struct
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.backends.native import MATRIX
from ebmdsl.inference.dense.kernels.reference import FEW_VALUES, VALUES, DenseKernels

# Smaller work stays with NumPy, so that a small model builds nothing.
LEAST_ENTRIES, LEAST_PRODUCT_WORK = 1 << 13, 1 << 21
_FEWEST_ROWS = 16  # that repay packing the other operand of a product
_MOST_SINGLE_ROWS = 3  # so few rows go one at a time, since BLAS would first pack the whole matrix for them

_PRODUCT = Function("ebm_dense_sparse_product", left=MATRIX, right=MATRIX, out=Out(REAL), is_done=Out(np.int64))
_DRAW = Function(
    "ebm_dense_draw",
    energies=In(REAL),
    rows=INT64,
    width=INT64,
    count=INT64,
    beta=DOUBLE,
    bits=In(np.uint32),
    beliefs=Out(REAL),
)

# route.h
METHODS = ("closed_form", "mean_field", "local", "anneal", "markov_chain", "conditionals")
UNCONVERGED, BEATEN = 1, 2


def _fields(kind: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), kind)


ARRAY_VARIABLE = Struct("ArrayVariable", **_fields(INT64, "elements width first is_output order"))
ARRAY_TERM = Struct(
    "ArrayTerm",
    **_fields(INT64, "arity first second varies_by_sample turns places rank factors is_symmetric has_diagonal"),
)
QUERY_ROUTE = Struct("QueryRoute", **_fields(INT64, "method has_ceiling start steps"), labels=UINT64)
ROUTE = Struct(
    "DenseRoute",
    **_fields(INT64, "variable_count term_count sample_count threads"),
    **_fields(INT64, "mean_field_sweeps annealing_sweeps annealing_chains descent_sweeps"),
    seed=UINT64,
    **_fields(DOUBLE, "damping tolerance cooling near_zero_beta rounding"),
    variables=In(ARRAY_VARIABLE),
    terms=In(ARRAY_TERM),
    queries=In(QUERY_ROUTE),
    indices=In(np.int64),
    factors=In(REAL),
    keys=Out(np.uint64, optional=True),
    notes=Out(np.int8),
)


@functools.cache
def dense_source(dtype: np.dtype[Any]) -> str:
    """The C of all the kernels."""
    return specialised(dtype, "inference/dense/kernels/matrices.h", "inference/dense/kernels/elements.h")


@functools.cache
def library(dtype: np.dtype[Any]) -> Library:
    """The kernels, which are built at their first call."""
    return Library(functools.partial(dense_source, dtype), dtype, build)


class NativeDenseKernels(DenseKernels):
    """`DenseKernels` for the C back end."""

    def __init__(self, backend: Kernels) -> None:
        super().__init__(backend)
        self._library = library(self.dtype)

    def product(self, left: Array, right: Array) -> Array:
        if (
            len(left) >= _FEWEST_ROWS
            and right.shape[1] >= _FEWEST_ROWS
            and left.size * right.shape[1] >= LEAST_PRODUCT_WORK
        ):
            out, is_done = np.empty((len(left), right.shape[1]), self.dtype), np.zeros(1, np.int64)
            self._library.call(_PRODUCT, self._strided(left), self._strided(right), out, is_done)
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
        return self._library.pack(MATRIX, **fields, at=matrix)

    def draw(self, energies: Array, beta: float, bits: Array) -> Array:
        samples, chains = max(len(energies), len(bits)), max(energies.shape[1], bits.shape[1])
        *_, width, elements = shape = (samples, chains, *energies.shape[VALUES:])
        if math.prod(shape) < LEAST_ENTRIES or width > FEW_VALUES or energies.dtype != self.dtype:
            return super().draw(energies, beta, bits)
        energies = np.ascontiguousarray(np.broadcast_to(energies, shape))
        bits = np.ascontiguousarray(np.broadcast_to(bits, (samples, chains, elements)))
        beliefs = np.empty(shape, self.dtype)
        self._library.call(_DRAW, energies, samples * chains, width, elements, beta, bits, beliefs)
        return beliefs
