"""Squared distances between all pairs of rows and columns, for generated code.

`rows` and `columns` are two sets of points, with coordinates along the last axis. Without `counts`, every row meets
every column, and the columns may have any leading axes. Otherwise `counts` is two arrays, of each sample's number of
rows and of columns, which meet only each other. `scales` weights each coordinate of each column, and is a plain float
where there are no weights.
"""

import math
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array, Kernels


def _operands(kernels: Kernels, rows: Array, columns: Array, scales: Any, counts: tuple[Array, ...]) -> list[Any]:
    """The arguments of `Kernels.distances`. A row of `blocks` is (first row, rows, first column, columns)."""

    def matrix(array: Array) -> Array:
        rows = math.prod(array.shape[:-1])
        return kernels.arrays.ascontiguousarray(array).reshape(rows, array.shape[-1])  # type: ignore[no-any-return]

    heights, widths = counts or (np.array([len(rows)]), np.array([math.prod(columns.shape[:-1])]))
    blocks = np.column_stack([ops.firsts(heights), heights, ops.firsts(widths), widths])
    return [matrix(rows), matrix(columns), None if isinstance(scales, float) else matrix(scales), blocks]


def distances(kernels: Kernels, rows: Array, columns: Array, scales: Any, *counts: Array) -> Array:
    """sum(scales * (row - column) ** 2) for each pair: [rows, *leading axes of columns], or flat with `counts`."""
    found = kernels.distances(*_operands(kernels, rows, columns, scales, counts))
    return found if counts else found.reshape(len(rows), *columns.shape[:-1])


def distances_backward(
    kernels: Kernels, operand: int, cotangent: Array, rows: Array, columns: Array, scales: Any, *counts: Array
) -> Array:
    """The gradient of `distances` for the rows (`operand` 0), the columns (1) or the scales (2)."""
    cotangent, operands = kernels.arrays.ascontiguousarray(cotangent), _operands(kernels, rows, columns, scales, counts)
    found = kernels.distances_backward(cotangent.reshape(-1), *operands, operand)  # type: ignore[call-arg]
    return found.reshape((columns if operand else rows).shape)
