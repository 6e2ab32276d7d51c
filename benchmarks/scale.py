"""Ten times the data: CoNLL-2000 streamed and on Dask, and Tsukuba with ten times the pixels."""

import gzip
import itertools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

import ebmdsl
from benchmarks.report import Finding, in_fresh_process, peak_megabytes, require
from benchmarks.stereo import read_pair

MODELS = Path(__file__).parents[1] / "models"
ITERATIONS, SWEEPS, COPIES, COPIES_ON_DASK = 4, 10, 10, 4


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    value: float = 0  # the objective, or the energy
    iteration: float = 0  # the quickest one's seconds
    cpu_iteration: float = 0

    def __str__(self):
        return f"{self.cpu_seconds:.1f} s of CPU, {self.megabytes:.0f} MB"

    def beside(self, small):
        factors = (large / own for large, own in zip(self[:3], small[:3], strict=True))
        return "{}; {:.1f} times the time, {:.1f} the CPU time and {:.2f} the memory".format(self, *factors)


def quickest(times):
    return min(later - own for own, later in itertools.pairwise(times))


def scale(data, threads):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        shards = write_copies(data, folder)
        yield from training(shards, threads, folder / "m.safetensors")
        yield from prediction(shards, threads, folder / "m.safetensors")
        yield from cluster(shards, folder)
    yield from pixels(data, threads)


def write_copies(data, folder):
    text = gzip.decompress((data / "conll2000/train.txt.gz").read_bytes())
    paths = [folder / f"part-{copy}.txt" for copy in range(COPIES)]
    for path in paths:
        path.write_bytes(text)
    return paths


def _fit(paths, threads, keep, output=None, client=None, dtype="float32"):
    """`keep` is None for data in memory."""
    model = ebmdsl.compile(MODELS / "chunk.ebm", backend="c", dtype=dtype, threads=threads)
    start, cpu = time.perf_counter(), [time.process_time()]
    data = model.read(paths) if keep is None else model.stream(paths, keep=keep)
    history = model.fit(data, epochs=ITERATIONS, cluster=client, callback=lambda _: cpu.append(time.process_time()))
    spent = time.perf_counter() - start, time.process_time() - cpu[0], peak_megabytes()
    if output:
        model.save(output)
    return Run(*spent, history[-1]["objective"], quickest(record["seconds"] for record in history), quickest(cpu))


def _require_same_gradient(trained, shards, threads):
    model = ebmdsl.load(trained, dtype="float64", threads=threads)
    (one, expected), (many, gradients) = (model.loss_and_grad(paths) for paths in (shards[:1], shards))
    error = max(abs(many - one), *(np.abs(gradients[name] - expected[name]).max() for name in expected))
    require(error < 1e-10, f"in float64, the copies change the objective or its gradient by {error}")


def training(shards, threads, output):
    in_fresh_process(_fit, shards[:1], threads, None, output)  # builds the kernels
    # Sums in float32 round differently on more data, and L-BFGS magnifies that. It also starts on a subset, which the
    # copies change. So one copy and ten must agree at the same parameters, and in float64 so must whole runs on the
    # same data.
    in_fresh_process(_require_same_gradient, output, shards, threads)
    held, streamed = (in_fresh_process(_fit, shards, threads, keep, None, None, "float64").value for keep in (None, 0))
    require(abs(streamed / held - 1) < 1e-8, f"the objectives {held} and, streamed, {streamed} in float64")
    for way, keep in {"in memory": None, "streamed": 0}.items():
        small, large = (in_fresh_process(_fit, paths, threads, keep, output) for paths in (shards[:1], shards))
        here, _ = ebmdsl.load(output).loss_and_grad(shards[0])
        require(abs(large.value / here - 1) < 1e-5, f"the objectives {here} and {large.value} at the same parameters")
        yield Finding(f"CoNLL-2000 1x, {way}: {ITERATIONS} iterations", small.seconds, str(small))
        yield Finding(f"CoNLL-2000 {COPIES}x, {way}: {ITERATIONS} iterations", large.seconds, large.beside(small))
        result = f"{large.cpu_iteration:.2f} s of CPU; objective {large.value:.6f}"
        yield Finding(f"CoNLL-2000 {COPIES}x, {way}: one iteration", large.iteration, result)


def _command(*words):
    start = time.perf_counter()
    _, status, usage = os.wait4(subprocess.Popen([sys.executable, "-m", "ebmdsl", *map(str, words)]).pid, 0)
    require(status == 0, f"ebmdsl {words[0]} failed")
    return Run(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def prediction(shards, threads, trained):
    joined, outputs = trained.with_name("joined.conll"), [trained.with_name(f"{size}.conll") for size in "ab"]
    joined.write_bytes(b"".join(path.read_bytes() for path in shards))
    options = ["--threads", threads] if threads else []
    small, large = (
        in_fresh_process(_command, "predict", trained, "--data", path, "-o", output, *options)
        for path, output in zip((shards[0], joined), outputs, strict=True)
    )
    require(outputs[1].read_bytes() == outputs[0].read_bytes() * COPIES, "the copies have different answers")
    yield Finding("CoNLL-2000 1x, `ebmdsl predict`", small.seconds, str(small))
    yield Finding(f"CoNLL-2000 {COPIES}x, `ebmdsl predict`", large.seconds, large.beside(small))


def _round(client, megabytes):
    """A step on two samples, with so many parameters that their travel is all that takes time."""
    count = max(round(megabytes * 2**20 / 4), 1)
    source = f"input i : {count}\noutput y : 2\nparam w[{count}]\nfactor f: w[i] * y\nloss perceptron()"
    model, times = ebmdsl.compile(source=source, backend="c", threads=1), {}
    for where in (None, client):
        with warnings.catch_warnings(action="ignore"):
            history = model.fit([{"i": 0, "y": 0}] * 2, epochs=30, batch_size=2, cluster=where)
        times[where] = quickest(record["seconds"] for record in history)
    return times[client] - times[None]


def cluster(shards, folder):
    import distributed

    model = ebmdsl.load(trained := folder / "m.safetensors")
    megabytes = sum(model.params.stored(name)[1].nbytes for name in model.params) / 2**20
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, local_directory=folder, **local) as workers,
        distributed.Client(workers) as client,
    ):
        empty, full = _round(client, 0), _round(client, megabytes)
        yield Finding("A Dask round on 2 workers, with nothing to send", empty, "")
        rate = f"{4 * megabytes / (full - empty):.0f} MB/s, counting both ways to both workers"
        yield Finding("A Dask round on 2 workers, with CoNLL-2000's gradient", full, f"{megabytes:.2f} MB at {rate}")
        some = shards[:COPIES_ON_DASK]
        alone, shared = in_fresh_process(_fit, some, 1, np.inf), _fit(some, None, np.inf, trained, client)
    # At the same parameters, since two runs in float32 drift apart, as they do on different numbers of threads.
    here, _ = ebmdsl.load(trained).loss_and_grad(shards[0])
    require(abs(shared.value / here - 1) < 1e-5, f"the objectives {here} and, on Dask, {shared.value}")
    for way, own in {"one thread": alone, "2 Dask workers of one thread": shared}.items():
        result = f"objective {own.value:.6f}; {own.seconds:.1f} s for reading and {ITERATIONS} iterations"
        result += f"; one process finds {here:.6f} at these parameters" * (own is shared)
        yield Finding(f"CoNLL-2000 {COPIES_ON_DASK}x, {way}: one iteration", own.iteration, result)


def _match(data, threads, factor):
    pair = read_pair(data)
    model = ebmdsl.compile(MODELS / "stereo.ebm", "c", threads=threads, inference=ebmdsl.Inference(iterations=SWEEPS))
    model.predict([{name: image[:30, :30] for name, image in pair.items()}])
    pair = {name: np.tile(image, (2, factor // 2, 1)) if factor > 1 else image for name, image in pair.items()}
    start, cpu = time.perf_counter(), time.process_time()
    (answer,) = model.predict([pair])
    return Run(time.perf_counter() - start, time.process_time() - cpu, peak_megabytes(), answer.energy)


def pixels(data, threads):
    """The large pair is the small one tiled, so that disparities keep their range. Each time is a median."""
    runs = [[in_fresh_process(_match, data, threads, factor) for factor in (1, COPIES)] for _ in range(7)]
    small, large = (sorted(own)[len(own) // 2] for own in zip(*runs, strict=True))
    require(abs(large.value / (COPIES * small.value) - 1) < 0.05, f"the energies {small.value} and {large.value}")
    yield Finding(f"Tsukuba 1x, {SWEEPS} sweeps", small.seconds, str(small))
    yield Finding(f"Tsukuba {COPIES}x the pixels, {SWEEPS} sweeps", large.seconds, large.beside(small))
