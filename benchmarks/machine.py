"""What one core can do at most, and how near a kernel comes to that.

    seconds = least_cpu_seconds(run_the_kernel)
    yield near_limit("Viterbi, 256 x 50 x 26", seconds, 2 * 256 * 49 * 26**2, "add/min")

An addition, a multiplication and a minimum each count as one operation, on `float32`.
"""

import ctypes
import functools
import time
from pathlib import Path

import numpy as np

from benchmarks.report import Finding
from ebmdsl.backends.build import build
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import aligned_empty

ARITHMETIC = {"multiply/add": "multiply_add", "add/min": "add_min"}
# Bytes to read over and over: they fit in that level of a usual processor, and not in the one before.
STORES = {"L1 cache": 16 << 10, "L2 cache": 192 << 10, "L3 cache": 4 << 20, "memory": 256 << 20}


def least_cpu_seconds(function, budget=0.2, calls=3):
    """The fastest of at least `calls` calls, by this thread's own clock, which other processes disturb least."""
    times = []
    while len(times) < calls or sum(times) < budget:
        start = time.thread_time()
        function()
        times.append(time.thread_time() - start)
    return min(times)


@functools.cache
def peak(limit):
    """Operations a second for a key of ARITHMETIC, or bytes read a second for one of STORES."""
    return _measure(limit)[0]


def _measure(limit):
    source = specialised(np.dtype(np.float32), "backends/vector.h") + Path(__file__).with_suffix(".c").read_text()
    loop = getattr(build(source), ARITHMETIC.get(limit, "read_through"))
    loop.restype = ctypes.c_double
    sink = np.array([0, 0.5, 1], np.float32)
    rounds = 1 << 20 if limit in ARITHMETIC else STORES["memory"] // STORES[limit]
    arguments = [ctypes.c_int64(rounds), sink.ctypes]
    if limit in STORES:
        memory = aligned_empty((STORES[limit] // 4,), np.float32)
        memory.fill(1)
        arguments += [memory.ctypes, ctypes.c_int64(memory.nbytes)]
    seconds = least_cpu_seconds(lambda: loop(*arguments), 0.05)
    return loop(*arguments) / seconds, seconds


def store_for(size):
    """The nearest of STORES that is known to hold this many bytes."""
    return next((name for name, room in STORES.items() if size <= 2 * room), "memory")


def near_limit(work, seconds, amount, limit):
    """A row for a kernel that did `amount` operations, or moved as many bytes, in `seconds` on one core."""
    rate = amount / seconds
    share = f"{rate / peak(limit):.0%} of one core's {_rate(peak(limit), limit)} for {limit}"
    return Finding(work, seconds, f"{_rate(rate, limit)}: {share}")


def _rate(rate, limit):
    return f"{rate / 1e9:.3g} {'Gop/s' if limit in ARITHMETIC else 'GB/s'}"


def machine(data, threads):
    for limit in (*ARITHMETIC, *STORES):
        rate, seconds = _measure(limit)
        yield Finding(f"One core's limit for {limit}", seconds, _rate(rate, limit))
