"""The extremes of many arrays on the device at once, so that the host waits once and not twice for each."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.cuda.device import WARP, block_size, the_device
from ebmdsl.backends.cuda.products import products_source
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import Extremes

_ARRAYS_A_LAUNCH = 8  # mirrors `find_extremes` in extremes.cuh
_THREADS, _ENTRIES_A_THREAD, _BLOCKS_A_PROCESSOR = 256, 32, 4


def extremes_on_device(arrays: Sequence[Array]) -> list[Extremes]:
    """The `Extremes` of each of some real arrays on the device. There must be at least one."""
    device, order = the_device(), sorted(range(len(arrays)), key=lambda n: arrays[n].itemsize)
    shares = -(-max(1, *(array.size for array in arrays)) // _ENTRIES_A_THREAD)
    threads = block_size(shares, _THREADS)
    blocks = min(-(-shares // threads), _BLOCKS_A_PROCESSOR * device.processors)
    found = device.cupy.empty((len(arrays), blocks * threads // WARP, 4), np.float64)
    first = 0
    while first < len(order):
        dtype = arrays[order[first]].dtype
        group = [_dense(arrays[n]) for n in order[first : first + _ARRAYS_A_LAUNCH] if arrays[n].dtype == dtype]
        arguments: list[Any] = [argument for array in group for argument in (array, np.int64(array.size))]
        arguments += [None, np.int64(0)] * (_ARRAYS_A_LAUNCH - len(group))
        arguments += [np.int32(blocks), found[first:]]
        device.launch(products_source(dtype), "find_extremes", len(group) * blocks, threads, *arguments)
        first += len(group)
    partial = found.get()[np.argsort(order)]
    minima, maxima = partial.min(1).tolist(), partial.max(1).tolist()
    return [Extremes(lows[0], highs[1], lows[2], highs[3]) for lows, highs in zip(minima, maxima, strict=True)]


def _dense(array: Array) -> Array:
    """The same entries, in any order, as a contiguous array. A transpose needs no copy."""
    if array.flags.c_contiguous:
        return array
    by_stride = array.transpose(sorted(range(array.ndim), key=lambda axis: -array.strides[axis]))
    return the_device().cupy.ascontiguousarray(by_stride)  # type: ignore[no-any-return]
