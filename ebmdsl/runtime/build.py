"""Building C with the system's compiler, through a cache, and choosing a back end."""

import ctypes
import functools
import importlib.util
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from ebmdsl.errors import BackendError, UsageError, unknown_choice, warn
from ebmdsl.kernels.interface import Kernels
from ebmdsl.kernels.native import NativeKernels, products_source
from ebmdsl.kernels.reference import ReferenceKernels
from ebmdsl.runtime import cache

_REMEDY = "install gcc or clang, or ebmdsl's extra [cc] (pip install ziglang), or name a compiler in CC"
_loaded: dict[str, ctypes.CDLL] = {}


def choose_kernels(backend: str, dtype: np.dtype[Any]) -> Kernels:
    """Builds the smallest kernels now, so that a compiler which does not work is known before any data."""
    if backend == "cuda":
        from ebmdsl.kernels.cuda.kernels import CudaKernels  # which starts CUDA only on first use

        return CudaKernels(dtype, choose_kernels("auto", dtype))
    if backend not in ("auto", "c", "numpy"):
        raise UsageError(unknown_choice("back end", backend, ("auto", "c", "cuda", "numpy")))
    if backend != "numpy":
        try:
            build(products_source(dtype))
            return NativeKernels(dtype, build)
        except BackendError as error:
            if backend == "c":
                raise
            _say_once(f"using the much slower NumPy back end, because {error}")
    return ReferenceKernels()


_say_once = functools.cache(warn)


def build(source: str) -> ctypes.CDLL:
    if source not in _loaded:
        _loaded[source] = _build(source)
    return _loaded[source]


def _build(source: str) -> ctypes.CDLL:
    compiler = find_compiler()
    target = "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native"
    extra = shlex.split(os.environ.get("EBMDSL_CFLAGS", ""))
    command = [*compiler, "-O2", target, "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC", *extra]
    cached = cache.entry(".so", source, *command, compiler_version(compiler), _processor())
    folder = cached.parent if cached else None
    if cached and (library := _load_whole(cached)):
        return library
    is_writable = folder is not None and os.access(folder, os.W_OK)
    try:
        with tempfile.TemporaryDirectory(dir=folder if is_writable else None) as scratch:
            unit, built = Path(scratch, "kernels.c"), Path(scratch, "kernels.so")
            unit.write_text(source, encoding="utf-8")
            _run([*command, str(unit), "-o", str(built), "-lm"])
            built.write_bytes(cache.sealed(built.read_bytes()))
            return ctypes.CDLL(str(built.replace(cached) if cached and is_writable else built))
    except OSError as error:
        raise BackendError(f"the kernels could not be built or loaded: {error}") from None


def _load_whole(path: Path) -> ctypes.CDLL | None:
    try:
        return None if cache.read_whole(path) is None else ctypes.CDLL(str(path))
    except OSError:
        return None


def find_compiler() -> tuple[str, ...]:
    if named := shlex.split(os.environ.get("CC", "")):
        if not shutil.which(named[0]):
            raise BackendError(f"the C compiler that CC names, '{named[0]}', was not found; {_REMEDY}")
        return tuple(named)
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return (name,)
    if importlib.util.find_spec("ziglang"):
        return (sys.executable, "-m", "ziglang", "cc")
    raise BackendError(f"no C compiler was found; {_REMEDY}")


def _run(command: list[str]) -> str:
    try:
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", stdin=subprocess.DEVNULL)
    except OSError as error:
        raise BackendError(f"the C compiler '{command[0]}' does not run ({error.strerror}); {_REMEDY}") from None
    if result.returncode:
        output = "\n".join(result.stderr.strip().splitlines()[:8])
        raise BackendError(f"the C compiler '{command[0]}' failed; {_REMEDY}\n{output}".strip())
    return result.stdout


@functools.cache
def compiler_version(compiler: tuple[str, ...]) -> str:
    return _run([*compiler, "--version"])


@functools.cache
def _processor() -> str:
    try:
        with Path("/proc/cpuinfo").open(encoding="utf-8", errors="replace") as lines:
            return next((line for line in lines if line.startswith(("flags", "Features"))), platform.node())
    except OSError:
        return platform.machine() + platform.node()
