"""Building C with the system's compiler, through a cache, and choosing a back end."""

import contextlib
import ctypes
import functools
import os
import platform
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ebmdsl.backends import c_compiler, cache, interrupts
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Kernels
from ebmdsl.backends.interrupts import POLL_SECONDS, check_cancelled
from ebmdsl.backends.native import NativeKernels
from ebmdsl.errors import BackendError, UsageError, unknown_choice, warn

_loaded: dict[str, ctypes.CDLL] = {}  # by source text
_building: dict[str, threading.Lock] = {}  # so that threads which need one library start one compiler
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_building.clear)


def choose_kernels(backend: str, dtype: np.dtype[Any]) -> Kernels:
    """The back end "c", "cuda" or "numpy"; for "auto", C if it builds, and otherwise NumPy with a warning.

    It builds an empty library now, so that a compiler which does not work is known before any data is read. Raises
    UsageError for another name, and BackendError if "c" cannot be built.
    """
    if backend == "cuda":
        from ebmdsl.backends.cuda.kernels import CudaKernels  # which starts CUDA only on first use

        return CudaKernels(dtype, choose_kernels("auto", dtype))
    if backend not in ("auto", "c", "numpy"):
        raise UsageError(unknown_choice("back end", backend, ("auto", "c", "cuda", "numpy")))
    if backend != "numpy":
        try:
            build(_empty_source())
            return NativeKernels(dtype, build)
        except BackendError as error:
            if backend == "c":
                raise
            _say_once(f"using the much slower NumPy back end, because {error}")
    from ebmdsl.backends.reference import ReferenceKernels

    return ReferenceKernels(dtype)


_say_once = functools.cache(warn)


@functools.cache
def _empty_source() -> str:
    """What every kernel starts with. It tests the compiler, its vector extensions and the C library's headers."""
    return specialised(np.dtype(np.float32), "backends/vector.h")


def build(source: str, flags: Sequence[str] = ()) -> ctypes.CDLL:
    """The loaded library for some C source, compiled only if no cache has it. Raises BackendError on failure."""
    while source not in _loaded:
        check_cancelled()
        if (lock := _building.setdefault(source, threading.Lock())).acquire(timeout=POLL_SECONDS):
            try:
                if source not in _loaded:
                    _loaded[source] = interrupts.connect(_build(source, flags))
            finally:
                lock.release()
    return _loaded[source]


def _build(source: str, flags: Sequence[str]) -> ctypes.CDLL:
    compiler = c_compiler.find()
    target = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    extra = c_compiler.words_of("EBMDSL_CFLAGS")
    command = [*compiler, "-O2", target, "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC", *flags, *extra]
    entry = cache.entry(".so", source, *command, c_compiler.identity(compiler), _processor())
    try:
        return _load(cache.kept(entry, lambda: c_compiler.compiled(source, command)), entry)
    except OSError as error:
        raise BackendError(f"the kernels could not be built or loaded: {error}") from None


def _load(library: bytes, entry: Path | None) -> ctypes.CDLL:
    """Loads the cache's file; or a temporary copy of `library`, if that file is absent or may not be run."""
    with contextlib.suppress(OSError):
        if cache.read_whole(entry) is not None:
            return ctypes.CDLL(str(entry))
    import tempfile

    # Windows cannot remove a library that is loaded.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        (copy := Path(scratch, "kernels.so")).write_bytes(library)
        return ctypes.CDLL(str(copy))


@functools.cache
def _processor() -> str:
    """A cache key for the instruction set, since the build is for this processor alone."""
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8", errors="replace") as lines:
            return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())
    except OSError:
        return platform.machine() + platform.node()
