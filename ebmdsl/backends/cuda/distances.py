"""Launching the kernels for pairwise squared distances, and their gradient, on the GPU.

`rows` and `columns` are arrays of points, [count, depth], and `scales` weights each coordinate of each column. A
*block* pairs a range of the rows with a range of the columns; a row of `blocks` is (first row, rows, first column,
columns). `operand` picks the gradient: for the rows (0), the columns (1) or the scales (2).
"""

from typing import Any

import numpy as np

from ebmdsl.backends.arrays import is_on_device
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.cuda.products import products_source
from ebmdsl.backends.interface import Array
from ebmdsl.backends.ops import firsts

# The gradient of distances takes one atomic addition for this many pairs.
_PAIRS_A_RUN = 64


class CudaDistances:
    """The methods of `Kernels` that launch distances.cuh."""

    dtype: np.dtype[Any]

    def distances(self, rows: Array, columns: Array, scales: Array | None, blocks: Array) -> Array:
        pairs = blocks[:, 1] * blocks[:, 3]
        out: Array = the_device().cupy.empty(int(pairs.sum()), self.dtype)
        self._each_of_blocks("distances", blocks, pairs, rows, columns, scales, out)
        return out

    def distances_backward(
        self, cotangent: Array, rows: Array, columns: Array, scales: Array | None, blocks: Array, operand: int
    ) -> Array:
        gradient: Array = the_device().cupy.zeros((columns if operand else rows).shape, self.dtype)
        lines, others = (blocks[:, 3], blocks[:, 1]) if operand else (blocks[:, 1], blocks[:, 3])
        items = lines * rows.shape[1] * -(-others // _PAIRS_A_RUN)
        more = cotangent, np.int32(operand), np.int64(_PAIRS_A_RUN), gradient
        self._each_of_blocks("distances_backward", blocks, items, rows, columns, scales, *more)
        return gradient

    def _each_of_blocks(self, name: str, blocks: Array, items: Array, rows: Array, *more: Any) -> None:
        """Launches the kernel `name` with `items[n]` threads for block n. `more` is its arguments after `rows`."""
        device, count = the_device(), int(items.sum())
        assert all(array.dtype == self.dtype for array in (rows, *more) if is_on_device(array))
        described = np.column_stack([blocks, firsts(blocks[:, 1] * blocks[:, 3]), firsts(items)])
        numbers = map(np.int64, (count, len(blocks), rows.shape[1]))
        device.launch_each(
            products_source(self.dtype), name, count, *numbers, device.put(described, np.int64), rows, *more
        )
