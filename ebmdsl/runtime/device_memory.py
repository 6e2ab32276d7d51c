"""Running blocks within a GPU's memory, and reporting when that or the host's runs out.

A *block* is a run of samples that are solved together, and it keeps its data on the device. When that fills up, the
blocks *take turns*: each evicts the others before it runs. When one does not fit alone, the blocks are halved.
"""

import functools
import gc
import sys
import types
from collections.abc import Callable, MutableSequence
from typing import TYPE_CHECKING, ParamSpec, TypeVar

from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.threads import run_each
from ebmdsl.errors import BackendError, OutOfMemoryError
from ebmdsl.runtime.residency import clear_device

if TYPE_CHECKING:
    from ebmdsl.runtime.block import Block

Result = TypeVar("Result")
Class = TypeVar("Class", bound=type)
Arguments = ParamSpec("Arguments")
Blocks = MutableSequence["Block"]

_REMEDY = "free the device, use float32 or a smaller model, or use the back end 'c'"
# Loading a kernel, its local memory and cuBLAS all take memory outside CuPy's pool, and fail in their own ways.
# cuBLAS says that it is not initialised when it has no room to start.
# So these are the status codes, by CuPy's type of error, that mean a full device.
_FULL_STATUSES = {"CUDADriverError": (2,), "CUDARuntimeError": (2,), "CUBLASError": (1, 3)}


def _is_device_full(error: Exception) -> bool:
    if isinstance(error, MemoryError):
        return "cupy" in sys.modules and isinstance(error, sys.modules["cupy"].cuda.memory.OutOfMemoryError)
    return getattr(error, "status", None) in _FULL_STATUSES.get(type(error).__name__, ())


def retry_on_oom(blocks: Blocks, attempt: Callable[[], Result]) -> Result:
    """Call `attempt` until it fits in the device's memory: first with eviction, and then with ever smaller blocks.

    `blocks` is changed in place between the calls. Raises BackendError if a single sample does not fit.
    """
    while True:
        try:
            return attempt()
        except (MemoryError, RuntimeError) as error:
            if not _is_device_full(error):
                raise
            reason = str(error)
        clear_device()
        gc.collect()  # the failed attempt's arrays may be held in cycles
        the_device().cupy.get_default_memory_pool().free_all_blocks()  # only the pool itself can use what it keeps
        if all(block.takes_turns for block in blocks):
            if all(block.batch.count == 1 for block in blocks):
                raise BackendError(f"the GPU has too little memory for one sample at a time ({reason}); {_REMEDY}")
            blocks[:] = [half for block in blocks for half in block.halves()]
        for block in blocks:
            block.takes_turns = True


def each_block(work: Callable[["Block"], Result], blocks: Blocks, threads: int) -> list[Result]:
    """`work` of each block, in order, on several threads and with `retry_on_oom`."""
    return retry_on_oom(blocks, lambda: run_each(work, blocks, threads))


def reports_full_memory(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Makes a public function raise an EbmError when the host or the device runs out of memory."""

    @functools.wraps(function)
    def reporting(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except (MemoryError, RuntimeError) as error:
            if _is_device_full(error):
                raise BackendError(f"the GPU has too little memory for this model ({error}); {_REMEDY}") from None
            if isinstance(error, RuntimeError | OutOfMemoryError):
                raise
            detail = f" ({error})" if str(error) else ""
            raise OutOfMemoryError(f"there is not enough memory for this model and data{detail}") from None

    return reporting


def methods_report_full_memory(cls: Class) -> Class:
    """Applies `reports_full_memory` to each public method that the class defines."""
    for name, member in list(vars(cls).items()):
        if isinstance(member, types.FunctionType) and not name.startswith("_"):
            setattr(cls, name, reports_full_memory(member))
    return cls
