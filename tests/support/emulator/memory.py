"""Device memory: an arena that this process and the device process both map."""

import ctypes
import functools
import gc
import math
import mmap
import os
import threading
import weakref
from collections import defaultdict
from types import SimpleNamespace

import numpy as np

from tests.support.emulator.errors import OutOfMemoryError, require_unforked
from tests.support.emulator.state import counters, settings

DEVICE_ADDRESS, ARENA_BYTES = 0x4000_0000_0000, 16 << 30  # only what is touched takes memory
GARBAGE = 0x7FFD_A5A5  # NaN as a float32 and, twice over, as a float64; a wild index as an integer
_UNIT = 512  # CuPy's pool rounds up to this
_CLOSE_ON_EXEC = 1


class Arena:
    def __init__(self):
        # Through libc, since a Python built for old systems, as conda's is, lacks os.memfd_create.
        self.file, self.owner = ctypes.CDLL(None).memfd_create(b"device memory", _CLOSE_ON_EXEC), os.getpid()
        os.ftruncate(self.file, ARENA_BYTES)
        self.words = np.frombuffer(mmap.mmap(self.file, ARENA_BYTES), np.uint32)
        self.host_address = self.words.ctypes.data
        self.end = 1 << 16
        self.used_bytes = 0
        self.spare = defaultdict(list)
        self.exposed = weakref.WeakValueDictionary()  # allocations whose address any kernel may have been told
        self.lock = threading.RLock()

    def take(self, size):
        require_unforked(self.owner)
        limit = min(settings.capacity, settings.pool_limit or settings.capacity)
        if self.used_bytes + size > limit:
            gc.collect()  # as CuPy does
            if self.used_bytes + size > limit:
                raise OutOfMemoryError(size, self.used_bytes)
        with self.lock:
            self.used_bytes += size
            counters.peak_bytes = max(counters.peak_bytes, self.used_bytes)
            if spare := self.spare[size.bit_length()]:
                return spare.pop()
            offset, self.end = self.end, self.end + (2 << size.bit_length())  # at least half of it is a red zone
            assert self.end < ARENA_BYTES
            return offset

    def release(self, offset, size):
        with self.lock:
            self.used_bytes -= size
            self.spare[size.bit_length()].append(offset)


arena = functools.cache(Arena)


class Allocation:
    """The `base` of NumPy arrays in the arena. It returns its memory when the last of them goes."""

    size = 0

    def __init__(self, shape, dtype):
        self.arena, self.nbytes = arena(), math.prod(shape) * dtype.itemsize
        size = -(-self.nbytes // _UNIT) * _UNIT
        self.offset = self.arena.take(size) if size else 0
        self.size = size
        start = self.arena.host_address + self.offset
        self.__array_interface__ = {"version": 3, "shape": shape, "typestr": dtype.str, "data": (start, False)}

    def __del__(self):
        if self.size:
            self.arena.release(self.offset, self.size)

    def expose(self):
        if self.size:
            self.arena.exposed[self.offset] = self


def allocation_of(values):
    """None for an array that is not in the arena."""
    while values is not None and type(values) is not Allocation:
        values = getattr(values, "base", None)
    return values


def device_address(values):
    """As in CuPy, an array that was made empty has a null pointer."""
    if not allocation_of(values).size:
        return 0
    try:
        address = ctypes.addressof(ctypes.c_char.from_buffer(values))
    except (TypeError, ValueError):  # it is strided or empty
        address = values.ctypes.data
    return address - arena().host_address + DEVICE_ADDRESS


def _allocate(shape, dtype):
    if dtype.kind not in "biufc":
        raise ValueError(f"Unsupported dtype {dtype}")
    return np.asarray(Allocation(shape, dtype))


def uninitialised(shape, dtype):
    values = _allocate(shape, dtype)
    first = values.base.offset // 4
    arena().words[first : first + values.base.size // 4] = GARBAGE
    return values


def stored(values, keep_layout=False):
    """A copy in the arena, in C order unless the layout is kept."""
    if keep_layout and not values.flags.c_contiguous:
        axes = np.argsort([-abs(stride) for stride in values.strides], kind="stable")
        return stored(values.transpose(axes)).transpose(np.argsort(axes))
    copy = _allocate(values.shape, values.dtype)
    copy[...] = values
    return copy


def described(interface, owner):
    """A view of what a `__cuda_array_interface__` describes. It keeps the owner alive."""
    offset = interface["data"][0] - DEVICE_ADDRESS
    shape, dtype = interface["shape"], np.dtype(interface["typestr"])
    if not math.prod(shape):
        return _allocate(shape, dtype)
    for allocation in arena().exposed.values():
        if 0 <= offset - allocation.offset < allocation.nbytes:
            on_host = interface | {"data": (arena().host_address + offset, False)}
            return np.asarray(SimpleNamespace(__array_interface__=on_host, base=allocation, owner=owner))
    raise ValueError("the pointer is not to device memory")
