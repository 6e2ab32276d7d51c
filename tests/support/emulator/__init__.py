"""Runs ebmdsl's CUDA source on the CPU, through the real launch code. It needs Linux, and g++ 12 or later.

A test takes the fixture `cuda`, which makes a stand-in the module `cupy` and gives `the_device()`. Under `pytest --gpu`
it gives the real one. A test that only makes sense here also takes the fixture `emulator`, which is this package:

    def test_something(cuda, emulator):
        with emulator.thread_order("reverse"):     # or "forward", or "shuffle" with a seed; all of `emulator.ORDERS`
            cuda.launch(source, "name", blocks, threads, array, np.int32(3))
        emulator.settings.capacity = 1 << 20       # beyond it, OutOfMemoryError
        emulator.counters.reset()
        ...
        assert emulator.counters.launches == 1 and emulator.counters.calls < 5 and emulator.counters.waits == 1

The fixture `any_backend` gives "c", "numpy" and "cuda" in turn, and takes `cuda` for the last.
state.py lists the settings and counters; each test starts with fresh ones.

Kernels (cuda.h is the CUDA that there is) are built with AddressSanitizer and parts of UBSan, and run in a child
process. Builds are kept in $EBMDSL_EMULATOR_CACHE, or else in the temporary folder. Each thread runs until it has to
wait. Unless an order is chosen, the order of threads changes from block to block and from launch to launch.

    LaunchError   arguments that differ from the parameters in number or type; too many threads; too much dynamic
                  shared memory
    KernelFault   access outside the arrays that were passed (a slice is only itself, until `.data.ptr` is read), or
                  outside shared or local arrays; misalignment; signed overflow; a barrier or warp operation that
                  not all threads reach; too much static shared memory; an endless loop

Shared memory and `cupy.empty` start as NaN, or as huge integers. An array with no entries is a null pointer.

The stand-in (array.py, ufuncs.py, functions.py, stand_in.py) offers the part of CuPy that CALLS.md lists, and refuses
the rest. audit.py holds it against the installed CuPy. As there, reductions give arrays with no axes, index arrays
wrap, a scatter to one place twice need not keep the last value, and nothing warns. Host arrays that CuPy would copy
silently are counted.

What it cannot show: speed; a race that needs a thread to be interrupted, such as `+=` in place of `atomicAdd`, or
blocks to overlap, such as a missing `__threadfence`; the last bits that fused multiply-adds and `__expf` change; a
block that needs too many registers.
"""

import contextlib
import sys

from tests.support.emulator import launch
from tests.support.emulator.errors import CompileException, KernelFault, LaunchError
from tests.support.emulator.launch import ORDERS
from tests.support.emulator.stand_in import cupy
from tests.support.emulator.state import counters, settings

__all__ = [
    "ORDERS",
    "CompileException",
    "KernelFault",
    "LaunchError",
    "counters",
    "cupy",
    "installed",
    "settings",
    "thread_order",
]


@contextlib.contextmanager
def installed():
    """Makes `import cupy` give the stand-in, in its first state."""
    settings.__init__()
    counters.reset()
    launch.turns.clear()
    before = sys.modules.get("cupy")
    sys.modules["cupy"] = cupy
    try:
        yield cupy
    finally:
        sys.modules.pop("cupy", None)
        if before:
            sys.modules["cupy"] = before


@contextlib.contextmanager
def thread_order(order, seed=0):
    """Runs blocks, warps and lanes in one of `ORDERS`."""
    assert order in ORDERS
    before = settings.order, settings.seed
    settings.order, settings.seed = order, seed
    try:
        yield
    finally:
        settings.order, settings.seed = before
