"""Importing CuPy and finding a device, with the remedy for each way in which that fails."""

import importlib
import os
from collections.abc import Callable
from typing import Any

from ebmdsl.errors import BackendError

_OLDEST_CUPY = 14
_OLDEST_GPU = 60  # atomicAdd of float64 came with sm_60
# Of cudaError_t.
_OUT_OF_MEMORY, _INITIALIZATION_ERROR, _STUB_LIBRARY, _INSUFFICIENT_DRIVER, _NO_DEVICE = 2, 3, 34, 35, 100

_FOLDER = "in ebmdsl's source folder"
_INSTALL = f'{_FOLDER}, run pip install ".[cuda12]", or ".[cuda13]" if nvidia-smi shows CUDA 13 or later'
_NO_DRIVER = "the CUDA back end found no NVIDIA driver; install one (nvidia-smi must run), or choose the C back end"
_NO_MEMORY = "the GPU has too little free memory to start CUDA; nvidia-smi lists the programs that hold it"
_FORKED = (
    "CUDA cannot be used in a process that was forked after CUDA started; "
    'start workers with multiprocessing.get_context("spawn"), or fork before the first use of the GPU'
)

_started_in: int | None = None  # the id of the process that started CUDA, to detect a fork


def start_cupy() -> Any:
    """CuPy, once it has run a kernel on its current device."""
    global _started_in
    if _started_in not in (None, os.getpid()):
        raise BackendError(_FORKED)
    cupy = _import_cupy()
    runtime = cupy.cuda.runtime
    try:
        _check_driver(runtime)
        if not runtime.getDeviceCount():
            raise runtime.CUDARuntimeError(_NO_DEVICE)
        _started_in = os.getpid()
        _require(cupy, "NVRTC", lambda: cupy.cuda.nvrtc.getVersion())
        _require(cupy, "cuBLAS", lambda: cupy.cuda.cublas)
        _check_architecture(cupy)
        _require(cupy, "CUDA's headers", lambda: cupy.ones(1))  # CuPy compiles its own kernels with them
    except runtime.CUDARuntimeError as error:
        raise BackendError(_explained(error, runtime)) from error
    except MemoryError as error:
        raise BackendError(_NO_MEMORY) from error
    return cupy


def _import_cupy() -> Any:
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "cupy":
            raise BackendError(f"the CUDA back end needs CuPy, which is not installed; {_INSTALL}") from None
        raise BackendError(
            f"CuPy is installed but fails to load ({_gist(error)}); uninstall it, and {_INSTALL}"
        ) from error
    if int(cupy.__version__.split(".")[0]) < _OLDEST_CUPY:
        raise BackendError(
            f"ebmdsl needs CuPy {_OLDEST_CUPY} or later, not {cupy.__version__}; uninstall it, and {_INSTALL}"
        )
    return cupy


def _check_driver(runtime: Any) -> None:
    """CUDA has one error for a missing driver and an old one. A driver runs every runtime of its own major version."""
    driver = runtime.driverGetVersion()
    if not driver:
        raise BackendError(_NO_DRIVER)
    if driver // 1000 < runtime.runtimeGetVersion() // 1000:
        raise BackendError(_old_driver(runtime))


def _old_driver(runtime: Any) -> str:
    driver, needed = runtime.driverGetVersion(), runtime.runtimeGetVersion()
    has, needs = (f"CUDA {version // 1000}.{version % 1000 // 10}" for version in (driver, needed))
    instead = f", or {_switch_to_cuda12(runtime)}" if 12 == driver // 1000 < needed // 1000 else ""
    return f"the NVIDIA driver is for {has}, but CuPy was built for {needs}; update the driver{instead}"


def _switch_to_cuda12(runtime: Any) -> str:
    return f'uninstall cupy-cuda{runtime.runtimeGetVersion() // 1000}x and, {_FOLDER}, run pip install ".[cuda12]"'


def _check_architecture(cupy: Any) -> None:
    architecture = int(cupy.cuda.Device().compute_capability)
    if architecture < _OLDEST_GPU:
        raise BackendError(
            f"the GPU is sm_{architecture}, and the CUDA back end needs sm_{_OLDEST_GPU}; choose the C back end"
        )
    if architecture < min(cupy.cuda.nvrtc.getSupportedArchs()):
        raise BackendError(
            f"the GPU is sm_{architecture}, too old for this CUDA; {_switch_to_cuda12(cupy.cuda.runtime)}"
        )


def _require(cupy: Any, part: str, use: Callable[[], object]) -> None:
    """CuPy loads each part of CUDA on first use, and each fails with another type of error."""
    try:
        use()
    except (cupy.cuda.runtime.CUDARuntimeError, MemoryError):
        raise
    except Exception as error:
        extra = f"cuda{cupy.cuda.runtime.runtimeGetVersion() // 1000}"
        raise BackendError(
            f'CuPy cannot use {part} ({_gist(error)}); {_FOLDER}, run pip install ".[{extra}]", '
            "which brings CUDA's libraries"
        ) from error


def _explained(error: Any, runtime: Any) -> str:
    if error.status == _INSUFFICIENT_DRIVER:
        return _old_driver(runtime)
    if error.status == _NO_DEVICE:
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            return f"the NVIDIA driver shows no GPU with CUDA_VISIBLE_DEVICES={visible!r}; change or unset it"
        return "the NVIDIA driver shows no GPU; see whether nvidia-smi lists one, and start a container with --gpus all"
    if error.status == _INITIALIZATION_ERROR:  # another library may have started CUDA before a fork
        return f"CUDA failed to start ({error}). {_FORKED}"
    known = {_STUB_LIBRARY: _NO_DRIVER, _OUT_OF_MEMORY: _NO_MEMORY}
    return known.get(error.status, f"CUDA failed to start ({error}); see whether nvidia-smi runs and lists a free GPU")


def _gist(error: Exception) -> str:
    """The last line with words in it: CuPy puts a banner before the cause."""
    return next((line.strip() for line in reversed(str(error).splitlines()) if line.strip("= ")), type(error).__name__)
