"""What the emulator raises: its own findings, and the errors that CuPy has."""

import os

_INITIALIZATION_ERROR = 3


class KernelFault(Exception):
    """A kernel did what a GPU would punish with a crash, a hang or a wrong answer."""


class LaunchError(Exception):
    """A launch whose arguments or sizes do not fit the kernel or the device."""


class CompileException(Exception):
    pass


class CUDARuntimeError(RuntimeError):
    def __init__(self, status):
        super().__init__(f"CUDA error {status}")
        self.status = status


def require_unforked(owner):
    if os.getpid() != owner:
        raise CUDARuntimeError(_INITIALIZATION_ERROR)


class OutOfMemoryError(MemoryError):
    def __init__(self, size, total, limit=0):
        super().__init__(f"Out of memory allocating {size:,} bytes (allocated so far: {total:,} bytes).")
