"""Ctrl-C inside a kernel, among threads and during a build. test_sanitizers.py interrupts every kernel part way."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import ebmdsl
from ebmdsl.backends import build
from ebmdsl.backends.threads import run_each

RING = """
output y[300] : 3
factor ring for t in 300: y[t] * (y[t] == y[(t+1) % 300]) + 0.1 * (y[t] == 0)
"""
# A fifth of these sweeps come first, in one call of a kernel, and would take hours.
ENDLESS = ebmdsl.Inference("gibbs", iterations=2**30)
# Says when it first finds itself inside a kernel, and is otherwise the command.
COMMAND = """
import signal
from ebmdsl.cli.main import main

def report(number, frame):
    if frame.f_code.co_name == "_poll":
        signal.setitimer(signal.ITIMER_PROF, 0)
        print("inside", flush=True)

signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits "ignore"
signal.signal(signal.SIGPROF, report)
signal.setitimer(signal.ITIMER_PROF, 0.01, 0.01)
main()
"""


@contextlib.contextmanager
def handling(handler):
    """Sends a signal every 10 ms."""
    before = signal.signal(signal.SIGALRM, lambda number, frame: handler(frame))
    signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)


@contextlib.contextmanager
def interrupted_when(is_time):
    def handler(frame):
        if is_time(frame):
            signal.setitimer(signal.ITIMER_REAL, 0)
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), handling(handler):
        yield


def is_in_kernel(frame):
    return frame.f_code.co_name == "_poll"


@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")
def test_a_kernel_goes_on_until_a_handler_raises_and_leaves_the_model_usable():
    model, visits = ebmdsl.compile(source=RING, backend="c", inference=ENDLESS), []
    before = model.predict([{}])
    with interrupted_when(lambda frame: visits.append(is_in_kernel(frame)) or sum(visits) == 3):
        model.marginals([{}])
    assert model.predict([{}]) == before


def endless_sweeps(backend):
    model = ebmdsl.compile(source=RING, backend=backend, inference=ENDLESS)
    return lambda: model.marginals([{}])


def endless_langevin_steps():
    source, method = (
        "output y : real[3]\nfactor f for i in 3: y[i] ** 4",
        ebmdsl.Inference("langevin", iterations=2**22),
    )
    model = ebmdsl.compile(source=source, backend="numpy", inference=method)
    return lambda: model.sample([{}], n=1)


def endless_items():
    return lambda: run_each(lambda _: time.sleep(0), range(2**40), threads=1)


def endless_on_more_threads():
    """The worker only waits, for a worker of its own."""
    action = endless_sweeps("c")
    return lambda: run_each(lambda is_endless: is_endless and action(), [False, True], threads=2)


@pytest.mark.parametrize(
    "prepare",
    [
        pytest.param(lambda: endless_sweeps("c"), id="c"),
        pytest.param(lambda: endless_sweeps("numpy"), id="numpy"),
        endless_langevin_steps,
        endless_items,
        endless_on_more_threads,
    ],
)
def test_threads_end_with_a_caller_that_waits_for_them(prepare):
    action, started, ended = prepare(), [], threading.Semaphore(0)

    def work(is_endless):
        if is_endless:
            try:
                started.append(time.process_time())
                action()
            finally:
                ended.release()

    with interrupted_when(lambda _: len(started) == 2 and time.process_time() > started[1] + 0.2):
        run_each(work, [False, True, True], threads=3)
    assert ended.acquire(timeout=60) and ended.acquire(timeout=60)
    assert run_each(abs, [-1, -2, -3], threads=3) == [1, 2, 3]


def test_a_build_ends_the_compiler_and_all_that_it_started(tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    (compiler := tmp_path / "cc").write_text(f"#!/bin/sh\n(touch {tmp_path}/started; exec sleep 600) > {pipe} &\nwait")
    compiler.chmod(0o700)
    monkeypatch.setenv("CC", str(compiler))
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        with interrupted_when(lambda _: (tmp_path / "started").exists()):
            build.build("int never_built;")
        os.set_blocking(reader.fileno(), True)
        assert reader.read() == b""  # which waits for as long as `sleep` holds the pipe


def test_a_command_exits_with_130_and_no_traceback(tmp_path):
    Path(tmp_path, "ring.ebm").write_text(RING)
    Path(tmp_path, "one.jsonl").write_text("{}\n")
    line = f"predict ring.ebm --data one.jsonl --marginals --inference gibbs --iterations {2**30} -o out.jsonl"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", COMMAND, *line.split()], cwd=tmp_path, **pipes) as process:
        first = process.stdout.readline()
        process.send_signal(signal.SIGINT)
        assert (first, process.stderr.read(), process.wait()) == ("inside\n", "", 130)
    assert not (tmp_path / "out.jsonl").exists()
