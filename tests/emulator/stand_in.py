"""The module that stands in for CuPy, with a small device like a Turing GPU."""

import functools
from types import ModuleType

import numpy as np

from emulator import errors, launch, memory, ufuncs
from emulator.array import ndarray
from emulator.functions import FUNCTIONS
from emulator.state import settings

PROCESSORS, CUDA_VERSION = 2, 12090
_SHARED_WITH_NUMPY = """
    bool_ broadcast_shapes dtype finfo float16 float32 float64 floating iinfo inf int8 int16 int32 int64 integer intp
    issubdtype nan newaxis pi uint8 uint16 uint32 uint64
"""


class Module(ModuleType):
    def __getattr__(self, name):
        raise AttributeError(f"{self.__name__}.{name} is not in the stand-in; if CuPy has it, add it in tests/emulator")


class Device:
    id, compute_capability = 0, "75"

    def __init__(self, device=None):
        if device not in (None, 0):
            raise ValueError("there is only device 0")

    def __eq__(self, other):
        return isinstance(other, Device)

    @property
    def attributes(self):
        return {
            "MultiProcessorCount": PROCESSORS,
            "MaxThreadsPerBlock": launch.MOST_THREADS,
            "MaxThreadsPerMultiProcessor": launch.MOST_THREADS,
            "MaxSharedMemoryPerBlock": launch.SHARED_BYTES,
            "MaxSharedMemoryPerBlockOptin": launch.OPT_IN_SHARED_BYTES,
            "MaxSharedMemoryPerMultiprocessor": launch.OPT_IN_SHARED_BYTES,
            "WarpSize": launch.WARP,
        }

    def synchronize(self):
        """A launch has finished when it returns."""


class MemoryPool:
    """It keeps no freed blocks."""

    def used_bytes(self):
        return memory.arena().used_bytes

    def total_bytes(self):
        return self.used_bytes()

    def free_bytes(self):
        return 0

    def get_limit(self):
        return settings.pool_limit

    def set_limit(self, size=None):
        settings.pool_limit = size or 0

    def free_all_blocks(self):
        """There are none."""


def _properties(device):
    return {
        "name": b"Emulated GPU",
        "major": 7,
        "minor": 5,
        "totalGlobalMem": settings.capacity,
        "multiProcessorCount": PROCESSORS,
    }


NAMES = {
    **FUNCTIONS,
    **{name: ufuncs.ufunc(name) for name in ufuncs.NAMES.split()},
    **{name: getattr(np, name) for name in _SHARED_WITH_NUMPY.split()},
    "__version__": "14.0.0",
    "ndarray": ndarray,
    "ufunc": ufuncs.ufunc,
    "RawKernel": launch.RawKernel,
    "get_default_memory_pool": functools.cache(lambda: MemoryPool()),
    "cuda.Device": Device,
    "cuda.MemoryPool": MemoryPool,
    "cuda.compiler.CompileException": errors.CompileException,
    "cuda.memory.OutOfMemoryError": errors.OutOfMemoryError,
    "cuda.cublas": Module("cupy.cuda.cublas"),
    "cuda.nvrtc.getSupportedArchs": lambda: (50, 60, 70, 75, 80, 90),
    "cuda.nvrtc.getVersion": lambda: (12, 9),
    "cuda.runtime.CUDARuntimeError": errors.CUDARuntimeError,
    "cuda.runtime.deviceSynchronize": lambda: None,
    "cuda.runtime.driverGetVersion": lambda: CUDA_VERSION,
    "cuda.runtime.runtimeGetVersion": lambda: CUDA_VERSION,
    "cuda.runtime.getDevice": lambda: 0,
    "cuda.runtime.getDeviceCount": lambda: 1,
    "cuda.runtime.getDeviceProperties": _properties,
    "cuda.runtime.memGetInfo": lambda: (max(0, settings.capacity - memory.arena().used_bytes), settings.capacity),
}


def _assembled():
    root = Module("cupy")
    for name, value in NAMES.items():
        *path, last = name.split(".")
        module = root
        for part in path:
            module = vars(module).setdefault(part, Module(f"{module.__name__}.{part}"))
        setattr(module, last, value)
    return root


cupy = _assembled()
