"""The GPU: starting it through CuPy, and launching kernels on it."""

import functools
import math
import os
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import device_copy, is_on_device
from ebmdsl.backends.cuda.start import start_cupy
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled

WARP = 32
STATIC_SHARED_BYTES = 48 << 10  # a kernel must ask for any more
NVRTC_OPTIONS = ("--std=c++17",)
_THREADS, _BLOCKS_A_PROCESSOR = 256, 32  # for `launch_each`: threads a block, and most blocks a multiprocessor


def block_size(items: float, most: int) -> int:
    """The threads of a block that shares so many items: whole warps, at least one, and up to `most` threads."""
    return min(max(math.ceil(items / WARP), 1) * WARP, most)


class Device:
    """CuPy's current device. Making one starts CUDA, after which a forked process cannot use it."""

    def __init__(self) -> None:
        self.cupy = start_cupy()
        attributes = self.cupy.cuda.Device().attributes
        self.processors: int = attributes["MultiProcessorCount"]
        self._kernel = functools.cache(self._compiled)

    @property
    def free_bytes(self) -> int:
        """The memory that we could still allocate, within any limit of CuPy's pool."""
        pool = self.cupy.get_default_memory_pool()
        free = self.cupy.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
        return int(min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free)

    @property
    def is_crowded(self) -> bool:
        """Whether our arrays take over two thirds of the memory that is available to us."""
        return bool(self.cupy.get_default_memory_pool().used_bytes() > 2 * self.free_bytes)

    def put(self, array: Array, dtype: Any) -> Array:
        """A contiguous copy of a host array on the device."""
        return self.cupy.asarray(np.ascontiguousarray(array, dtype))  # type: ignore[no-any-return]

    def fixed(self, array: Array | None, dtype: Any) -> Array | None:
        """The device's cached copy of a host array that never changes; None for None."""
        assert array is None or array.dtype == dtype
        return device_copy(array)  # type: ignore[no-any-return]

    def launch(
        self,
        source: str,
        name: str,
        blocks: int,
        threads: int,
        *arguments: Any,
        shared: int = 0,
        options: tuple[str, ...] = (),
    ) -> None:
        """Launches the kernel `name` of `source`, which is compiled on first use, with `shared` bytes of shared memory.

        Each argument is a contiguous device array, None for a null pointer, or a NumPy scalar of the parameter's exact
        type. `options` are further ones for NVRTC.
        """
        check_cancelled()
        for argument in arguments:  # CuPy would pass the others as they are, to be misread
            assert argument.flags.c_contiguous if is_on_device(argument) else isinstance(argument, np.generic | None)
        if not blocks:
            return
        kernel = self._kernel(source, name, options)
        if shared > STATIC_SHARED_BYTES // 2 and shared > kernel.max_dynamic_shared_size_bytes:
            kernel.max_dynamic_shared_size_bytes = shared
        kernel((blocks,), (threads,), arguments, shared_mem=shared)

    def launch_each(self, source: str, name: str, count: int, *arguments: Any, threads: int | None = None) -> None:
        """Launches a kernel that goes through `count` items in a grid-stride loop (FOR_EACH)."""
        threads = threads or _THREADS
        blocks = min(math.ceil(count / threads), _BLOCKS_A_PROCESSOR * self.processors)
        self.launch(source, name, blocks, threads, *arguments)

    def _compiled(self, source: str, name: str, options: tuple[str, ...]) -> Any:
        return self.cupy.RawKernel(source, name, options=(*NVRTC_OPTIONS, *options))


the_device = functools.cache(Device)
if hasattr(os, "register_at_fork"):  # so that a child is told why it cannot use the device
    os.register_at_fork(after_in_child=the_device.cache_clear)
