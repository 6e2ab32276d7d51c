"""`ebmdsl predict` on one sample, as a whole process with a warm cache, beside a process that imports NumPy."""

import gzip
import itertools
import json
import statistics
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Row, require

MODELS = Path(__file__).parents[1] / "models"
PEER = [sys.executable, "-c", "import numpy"]
RUNS = 21


def start_up(data, threads):
    with tempfile.TemporaryDirectory() as folder:
        for name, (training, sample) in write_samples(data, Path(folder)).items():
            model, trained = ebmdsl.compile(MODELS / f"{name}.ebm"), Path(folder, f"{name}.safetensors")
            model.fit(training, epochs=10)  # the file's size does not depend on the epochs
            model.save(trained)
            yield _compare(model, trained, sample, threads)


def write_samples(data, folder):
    """For each model, its training file and a file with the first test sample."""
    with np.load(data / "ocr-letters/test.npz") as words:
        letters = words["x"][: words["lengths"][0]]
    (folder / "word.jsonl").write_text(json.dumps({"x": letters.tolist()}))
    with gzip.open(data / "conll2000/test.txt.gz", "rt") as lines:
        (folder / "sentence.txt").write_text("".join(itertools.takewhile(str.strip, lines)))
    return {
        "ocr": (data / "ocr-letters/train.npz", folder / "word.jsonl"),
        "chunk": (data / "conll2000/train.txt.gz", folder / "sentence.txt"),
    }


def _compare(model, trained, sample, threads):
    script = Path(sysconfig.get_path("scripts"), "ebmdsl")
    command = [script, "predict", trained, "--data", sample, *(["--threads", str(threads)] if threads else [])]
    (expected,) = model.predict(sample)[0].values()
    _, printed = _run(command)  # which fills the cache
    labels = json.loads(printed)["y"] if sample.suffix == ".jsonl" else printed.split()[3::4]
    require(labels == list(expected), f"the command printed {labels}, and Model.predict gave {expected}")
    theirs, ours = zip(*((_run(PEER), _run(command)) for _ in range(RUNS)), strict=True)
    require(all(output == printed for _, output in ours), "a warm run printed another answer")
    peer_seconds, our_seconds = (statistics.median(seconds for seconds, _ in runs) for runs in (theirs, ours))
    return Row(
        f"`ebmdsl predict`, one sample, `{model.name}`",
        '`python -c "import numpy"`',
        peer_seconds,
        our_seconds,
        f"{our_seconds / peer_seconds:.2f} times its time; the {len(labels)} labels of `Model.predict`; "
        f"a file of {trained.stat().st_size / 1e6:.2g} MB",
    )


def _run(command):
    start = time.perf_counter()
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return time.perf_counter() - start, output
