"""The module that stands in for CuPy, with a small device like a Turing GPU."""

import functools
from types import ModuleType

from tests.support.emulator import errors, launch, memory, ufuncs
from tests.support.emulator.array import ndarray
from tests.support.emulator.functions import FUNCTIONS
from tests.support.emulator.state import counters, settings

PROCESSORS, CUDA_VERSION = 2, 12090


class Module(ModuleType):
    def __getattr__(self, name):
        raise AttributeError(f"{self.__name__}.{name} is not in the stand-in; see tests/support/emulator/CALLS.md")


class Device:
    compute_capability = "75"

    def __init__(self):
        self.id, self._outer = settings.current_device, []

    def __enter__(self):
        self._outer.append(settings.current_device)
        settings.current_device = self.id
        return self

    def __exit__(self, *exception):
        settings.current_device = self._outer.pop()

    @property
    def attributes(self):
        return {"MultiProcessorCount": PROCESSORS, "MaxSharedMemoryPerBlockOptin": launch.OPT_IN_SHARED_BYTES}

    def synchronize(self):
        """A launch has finished when it returns."""
        counters.synchronisations += 1


class MemoryPool:
    """It keeps no freed blocks."""

    def used_bytes(self):
        return memory.arena().used_bytes

    def free_bytes(self):
        return 0

    def get_limit(self):
        return settings.pool_limit

    def free_all_blocks(self):
        """There are none."""


def _properties(device):
    return {"name": b"Emulated GPU", "major": 7, "minor": 5, "totalGlobalMem": settings.capacity}


NAMES = {
    **FUNCTIONS,
    **{name: ufuncs.ufunc(name) for name in ufuncs.NAMES.split()},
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
    "cuda.runtime.driverGetVersion": lambda: CUDA_VERSION,
    "cuda.runtime.runtimeGetVersion": lambda: CUDA_VERSION,
    "cuda.runtime.getDeviceCount": lambda: 1,
    "cuda.runtime.getDeviceProperties": _properties,
    "cuda.runtime.memGetInfo": lambda: (max(0, settings.capacity - memory.arena().used_bytes), settings.capacity),
}


def offered():
    """Each name with its value, and so for the members of classes."""
    for name, value in NAMES.items():
        yield name, value
        if isinstance(value, type) and value.__module__.startswith("tests.support.emulator"):
            for member, own in vars(value).items():
                is_protocol = (
                    (callable(own) or isinstance(own, property)) and member.startswith("__") and member != "__init__"
                )
                if is_protocol or not member.startswith("_"):
                    yield f"{name}.{member}", own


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
