import argparse
import multiprocessing
import os
import sys
import time
import traceback
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

from benchmarks import tables
from benchmarks.catalogue import ALL_CORES, BENCHMARKS, ONE_THREAD
from benchmarks.report import HEADER, measure


def main(arguments=None):
    options = _parse(arguments)
    print(HEADER, flush=True)
    problems = []

    def record(name, runs):
        rows = {threads: run for threads, run in runs.items() if isinstance(run, list)}
        problems.extend(f"{name} failed: {run}" for threads, run in runs.items() if threads not in rows)
        if options.write:
            problems.extend(tables.write(rows.get(ALL_CORES, []), rows.get(ONE_THREAD, []), tables.PAGE))

    def run(name):
        settings = [options.threads] if options.threads else BENCHMARKS[name].threads
        return {threads: _rows_or_failure(name, options.data, threads) for threads in settings}

    alone = [name for name in options.only if BENCHMARKS[name].needs_idle_machine or options.threads not in (None, 1)]
    together = [name for name in options.only if name not in alone]
    # Each benchmark is written at once, so a run that is interrupted keeps what it has measured.
    for name in alone:
        record(name, run(name))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, runs in zip(together, pool.map(run, together), strict=True):
            record(name, runs)
    if problems:
        raise SystemExit("\n".join(problems))


def _parse(arguments):
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description="Time ebmdsl beside its peers.")
    parser.add_argument("data", type=Path, help="the folder of data sets; see docs/benchmarks.md")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS), metavar="NAME")
    parser.add_argument("--threads", type=int, help="default: all cores, one thread or both, as the tables need")
    parser.add_argument("--write", action="store_true", help="put the figures into the tables of docs/benchmarks.md")
    options = parser.parse_args(arguments)
    if not options.data.is_dir():
        parser.error(f"there is no folder {options.data}")
    if options.write and options.threads not in (None, 1):
        parser.error("the tables have figures for all cores and for one thread, so --write takes only --threads 1")
    return options


def _rows_or_failure(name, data, threads):
    """Each run has a process of its own, because a peer's threads and memory would disturb the next."""
    start = time.perf_counter()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        future = pool.submit(measure, BENCHMARKS[name].module, name, data, threads)
        outcome = future.exception() or future.result()
    if isinstance(outcome, Exception):  # a disagreement is a SystemExit, and needs only its message
        traceback.print_exception(outcome)
    print(f"{name}, threads {threads or 'unlimited'}: {time.perf_counter() - start:.0f} s", file=sys.stderr, flush=True)
    return outcome


if __name__ == "__main__":
    main()
