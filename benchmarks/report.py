"""Timing two sides, and the table of results."""

import importlib
import multiprocessing
import os
import resource
import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    work: str  # unique, and the same in every run: it finds the row in docs/benchmarks.md
    peer: str
    peer_seconds: float
    our_seconds: float
    agreement: str  # what both sides found

    @property
    def ratio(self):
        return f"{self.peer_seconds / self.our_seconds:.1f}"

    def __str__(self):
        times = " | ".join(duration(seconds) for seconds in (self.peer_seconds, self.our_seconds))
        return f"| {self.work} | {self.peer} | {times} | {self.ratio} | {self.agreement} |"


@dataclass(frozen=True)
class Finding:
    """A row with no peer to time."""

    work: str
    our_seconds: float
    result: str

    def __str__(self):
        return f"| {self.work} | | | {duration(self.our_seconds)} | | {self.result} |"


TURN_SECONDS = 0.15
HEADER = "| Work | Peer | Its time | ebmdsl | Ratio | Answers: the peer's, ours |\n|---|---|---|---|---|---|"


def duration(seconds):
    return f"{seconds:.2f} s" if seconds >= 0.5 else f"{1000 * seconds:.3g} ms"


def side_by_side(theirs, ours, rounds=5):
    """Median seconds a call. The two take turns, so that a slow spell of the machine hits both."""
    times = {theirs: [], ours: []}
    for _ in range(rounds):
        for function, samples in times.items():
            time.sleep(0.1)  # until the other side's threads stop spinning
            if not samples or samples[-1] < TURN_SECONDS:  # a long call warms the caches by itself
                function()
            stop = time.perf_counter() + TURN_SECONDS
            while (start := time.perf_counter()) < stop:
                function()
                samples.append(time.perf_counter() - start)
    return statistics.median(times[theirs]), statistics.median(times[ours])


def measure(module, name, data, threads):
    """Print and return a benchmark's rows. The process must not have imported NumPy, which reads the limit once."""
    if threads:
        os.environ.update(dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads)))
    rows = []
    for row in getattr(importlib.import_module(module), name)(data, threads):
        print(row, flush=True)
        rows.append(row)
    return rows


def in_fresh_process(function, *arguments):
    """It has no plans cached, and its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(function, *arguments).result()


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def require(condition, problem):
    if not condition:
        raise SystemExit(f"the two sides disagree: {problem}")
