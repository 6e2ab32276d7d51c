"""python -m tests.support.fuzz SECONDS [TARGET...]: searches each target in turn with atheris.

An input that shows a new kind of fault goes to tests/support/fuzz/found/, where test_fuzz.py replays it.
The target `weights` is the loader of standalone C, which runs under the sanitizers with a mutator of its own.
"""

import contextlib
import hashlib
import importlib
import io
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path

import atheris

FOUND = Path(__file__).parent / "found"
MOST_SECONDS, MOST_BYTES = 4, 4 << 30
MUTATIONS_A_RUN = 2000


class TooSlow(BaseException):
    pass


def _too_slow(*_):
    raise TooSlow


def search(name, seconds, folder):
    from tests.support.fuzz.mutation import mutated
    from tests.support.fuzz.targets import TARGETS

    target, corpus, kinds, outcomes = TARGETS[name], folder / name, set(), []
    corpus.mkdir()
    seeds = target.seeds()
    for number, seed in enumerate(seeds):
        (corpus / str(number)).write_bytes(seed)
    target.run(seeds[0], folder)  # imports and builds
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    signal.signal(signal.SIGVTALRM, _too_slow)
    end = time.process_time() + seconds

    def mutate(content, longest, seed):
        chance = random.Random(seed)
        if chance.random() < (0.15 if target.is_text else 0.8):
            return atheris.Mutate(content, longest)
        return mutated(content if chance.random() < 0.6 else chance.choice(seeds), chance.choice(seeds), chance)[
            :longest
        ]

    def run(content):
        signal.setitimer(signal.ITIMER_VIRTUAL, MOST_SECONDS)
        try:
            outcomes.append(target.run(content, folder))
        except (Exception, TooSlow) as error:  # the search goes on, to find the others too
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if "/ebmdsl/" in frame.filename]
            place = f"{frames[-1].filename.rpartition('/ebmdsl/')[2]}:{frames[-1].lineno}" if frames else "the target"
            if (kind := (type(error), place)) not in kinds:
                kinds.add(kind)
                (path := FOUND / f"{name}-{hashlib.sha256(content).hexdigest()[:8]}").write_bytes(content)
                print(f"  {path.name}: {error!r:.120} in {place}", flush=True)
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        if time.process_time() > end:
            print(f"{name}: {len(outcomes)} runs, {sum(outcomes)} accepted, {len(kinds)} kinds of fault", flush=True)
            os._exit(bool(kinds))

    options = ["-verbosity=0", "-timeout=120", "-max_len=8192", "-len_control=0", "-rss_limit_mb=0"]
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # libFuzzer and libtiff talk much
    atheris.Setup([name, *options, f"-artifact_prefix={FOUND}/{name}-", str(corpus)], run, custom_mutator=mutate)
    atheris.Fuzz()


def search_weights(name, seconds, folder):
    from tests.support.standalone_stress import reader, stress_command, tagger

    for make in (tagger, reader):
        command, runs, loaded = stress_command(make(), folder / make.__name__), 0, 0
        end = time.monotonic() + seconds / 2
        while not runs or time.monotonic() < end:
            seed = int(os.environ.get("EBMDSL_FUZZ_SEED") or random.SystemRandom().getrandbits(32))
            done = subprocess.run([*command, str(MUTATIONS_A_RUN), str(seed)], stdout=subprocess.PIPE, check=False)
            if done.returncode:
                sys.exit(f"{name}: the {make.__name__} ended with status {done.returncode}; EBMDSL_FUZZ_SEED={seed}")
            runs, loaded = runs + MUTATIONS_A_RUN, loaded + int(done.stdout)
        print(f"{name}: {runs} runs of the {make.__name__}, {loaded} accepted, no fault", flush=True)


def main(seconds, *names):
    FOUND.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["EBMDSL_CACHE"] = f"{folder}/cache"  # each variant of a model would leave an entry
        with contextlib.redirect_stderr(io.StringIO()), atheris.instrument_imports(include=["ebmdsl"]):
            for module in ("model", "network", "compiler.driver"):  # which ebmdsl would import too late
                importlib.import_module(f"ebmdsl.{module}")
            from tests.support.fuzz.targets import TARGETS
        statuses = []
        for name in names or [*TARGETS, "weights"]:  # libFuzzer never returns, so each has a process
            process = multiprocessing.get_context("fork").Process(
                target=search_weights if name == "weights" else search, args=(name, float(seconds), Path(folder))
            )
            process.start()
            process.join()
            statuses.append(process.exitcode)
            if process.exitcode not in (0, 1):
                print(f"{name}: the process died with status {process.exitcode}")
    sys.exit(any(statuses))


main(*sys.argv[1:])
