"""`cupy.RawKernel`, which checks what a GPU would refuse or misread."""

import functools
from collections import Counter

import numpy as np

from tests.support.emulator import build, memory
from tests.support.emulator.array import ndarray
from tests.support.emulator.errors import LaunchError
from tests.support.emulator.process import device_process
from tests.support.emulator.state import counters, settings

ORDERS = ("forward", "reverse", "shuffle")
WARP, MOST_THREADS, MOST_BLOCKS = 32, 1024, 2**31 - 1
SHARED_BYTES, OPT_IN_SHARED_BYTES = 48 << 10, 64 << 10
_BYTES = {"b1", "i1", "u1"}

turns = Counter()  # each kernel goes through the orders by itself, whatever is launched in between
_library = functools.cache(build.library)


class RawKernel:
    def __init__(self, code, name, options=()):
        if not isinstance(options, tuple):
            raise TypeError("options must be a tuple")
        self.code, self.name, self.options = code, name, options
        self._opted_in = None

    @property
    def max_dynamic_shared_size_bytes(self):
        """A GPU starts at 48 kB less the static shared memory. That is known here only as the kernel runs, so this is
        the least that it could be."""
        if self._opted_in is not None:
            return self._opted_in
        return 0 if "__shared__" in self.code.replace("extern __shared__", "") else SHARED_BYTES

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, size):
        if size > OPT_IN_SHARED_BYTES:
            raise LaunchError(f"kernel {self.name}: {size} bytes of shared memory are more than the device has")
        self._opted_in = size

    def __call__(self, grid, block, args, *, shared_mem=0):
        self._require(settings.current_device == 0, "its arrays are not on the current device")
        library, arena = _library(self.code), memory.arena()
        with device_process.lock:
            kernel = device_process.load(library, self.name)
            blocks, threads = self._sizes(grid, block, kernel.most_threads)
            static_room = self._static_room(shared_mem)
            words, ranges = self._arguments(args, kernel.parameters)
            for allocation in arena.exposed.values():
                ranges += [memory.DEVICE_ADDRESS + allocation.offset, allocation.nbytes]
            turn, is_cycling = turns[self.name], settings.order is None
            turns[self.name] += 1
            counters.kernels[self.name] += 1
            counters.grids.append((self.name, blocks, threads))
            order = turn % len(ORDERS) if is_cycling else ORDERS.index(settings.order)
            head = [kernel.handle, blocks, threads, shared_mem, static_room, order, is_cycling]
            head += [(settings.seed << 32) + turn, int(1000 * settings.kernel_seconds), arena.end, len(ranges) // 2]
            device_process.launch(library, self.name, head + words + ranges)

    def _require(self, condition, problem):
        if not condition:
            raise LaunchError(f"kernel {self.name}: {problem}")

    def _sizes(self, grid, block, most_threads):
        self._require(len(grid) == len(block) == 1, "only grids and blocks with one axis are emulated")
        (blocks,), (threads,) = grid, block
        self._require(0 < blocks <= MOST_BLOCKS, f"a grid of {blocks} blocks")
        most = min(most_threads, MOST_THREADS)
        self._require(0 < threads <= most, f"a block of {threads} threads, where {most} is the limit")
        self._require(threads % WARP == 0, f"a block of {threads} threads is not whole warps")
        return blocks, threads

    def _static_room(self, dynamic):
        limit = SHARED_BYTES if self._opted_in is None else self._opted_in
        self._require(0 <= dynamic <= limit, f"{dynamic} bytes of shared memory, where {limit} is the limit")
        return SHARED_BYTES - dynamic if self._opted_in is None else min(SHARED_BYTES, OPT_IN_SHARED_BYTES - limit)

    def _arguments(self, arguments, parameters):
        """Each as a 64-bit word, and the start and size of each array."""
        self._require(len(arguments) == len(parameters), f"{len(arguments)} arguments for {len(parameters)} parameters")
        words, ranges = [], []
        for position, (argument, (is_pointer, code)) in enumerate(zip(arguments, parameters, strict=True)):
            if not _fits(argument, is_pointer, code):
                wanted = "any type" if code[0] == "?" else np.dtype(code).name
                raise LaunchError(
                    f"kernel {self.name}: argument {position} (from 0) must be a "
                    f"{'contiguous device array' if is_pointer else 'NumPy scalar'} of {wanted}, not "
                    f"{type(argument).__module__}.{type(argument).__name__} {getattr(argument, 'dtype', '')}"
                )
            if argument is None:
                words.append(0)
            elif is_pointer:
                words.append(memory.device_address(argument._values))
                ranges += [words[-1], argument.nbytes] if argument.size else []
            else:
                words.append(int.from_bytes(argument.tobytes(), "little"))
        return words, ranges


def _fits(argument, is_pointer, code):
    if not is_pointer:
        return isinstance(argument, np.generic) and argument.dtype.str[1:] == code
    if not isinstance(argument, ndarray):
        return argument is None
    given = argument.dtype.str[1:]
    return argument.flags.c_contiguous and (code in (given, "?0") or {given, code} <= _BYTES)
