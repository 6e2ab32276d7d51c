"""How time and memory grow when one axis gets ten times as long, and how soon a job past a limit is refused."""

import os
import time
import warnings

import ebmdsl
from benchmarks.growth.jobs import JOBS, TOO_LARGE
from benchmarks.machine import least_cpu_seconds
from benchmarks.report import Finding, duration, in_fresh_process, peak_megabytes

FACTOR = 10


def growth(data, threads):
    for title, job in JOBS.items():
        for axis, (usual, power) in job.axes.items():
            (short, small), (long, large) = in_fresh_process(_costs, title, axis)
            result = f"{long / short:,.1f} times {duration(short)}, for {FACTOR**power:,} times the steps"
            work = f"{title}, from {usual:,} to {FACTOR * usual:,} {axis.replace('_', ' ')}"
            yield Finding(work, long, f"{result}; {small:.0f} MB to {large:.0f} MB")
    for title in TOO_LARGE:
        seconds, megabytes, error = in_fresh_process(_refusal, title)
        yield Finding(f"Refusing {title}", seconds, f"`{error}`, in {megabytes:.0f} MB")


def _costs(title, axis):
    """Seconds and peak megabytes at the usual size, and at the larger one."""
    # Otherwise only the larger job would reach generated code, which would hide some of its growth.
    os.environ["EBMDSL_GENERATE"] = "always"
    warnings.simplefilter("ignore", ebmdsl.EbmWarning)
    job, costs = JOBS[title], []
    for factor in (1, FACTOR):
        run = job.make(**{name: usual * (factor if name == axis else 1) for name, (usual, _) in job.axes.items()})
        run()  # builds the code
        costs.append((least_cpu_seconds(run, 0.2, calls=1), peak_megabytes()))
    return costs


def _refusal(title):
    start = time.perf_counter()
    try:
        TOO_LARGE[title]()()
    except ebmdsl.EbmError as error:
        return time.perf_counter() - start, peak_megabytes(), type(error).__name__
    raise SystemExit(f"{title} was not refused")
