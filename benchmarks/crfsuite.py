"""Training `chunk` and `ocr` to the same objective as CRFsuite.

Each clock stops at the first iteration that reaches the target. Ours starts before the file is read, and so
includes packing and feature extraction. CRFsuite's covers `Trainer.train` alone.
"""

import gzip
import statistics
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import pycrfsuite

import ebmdsl
from benchmarks.report import Row, in_fresh_process, peak_megabytes, require

MODELS = Path(__file__).parents[1] / "models"
DECAY = 1e-4  # of both models' regularizers
CHUNK_TARGET = 1.352
# The column and offsets of each feature template in chunk.ebm.
TEMPLATES = [
    *((0, offsets) for offsets in [(-2,), (-1,), (0,), (1,), (2,), (-1, 0), (0, 1)]),
    *((1, tuple(range(first, first + n))) for n in (1, 2, 3) for first in range(-2, 4 - n)),
]
# `chunk` written another way: the data lists each token's features, and the weights are scores, by tag.
LISTED_FEATURES = """
domain Tag = auto
size T
input f[T] : features
output y[T] : Tag
sparse param W[Tag, f]
param A[Tag, Tag]
factor score for t in T: -dot(W[y[t]], f[t])
factor next for t in T: -A[y[t], y[t+1]]
"""


class TimedTrainer(pycrfsuite.Trainer):
    """Notes the time and the objective, as a mean over samples, of each iteration."""

    def run(self, sequences, path, settings):
        for features, labels in sequences:
            self.append(features, labels)
        self.samples, self.history = len(sequences), []
        self.set_params({"c1": 0, "c2": DECAY * self.samples, "feature.possible_transitions": True} | settings)
        self.started = time.perf_counter()
        self.train(path)

    def message(self, message):
        if message.startswith("Loss:"):
            objective = float(message.split()[1]) / self.samples
            self.history.append({"objective": objective, "seconds": time.perf_counter() - self.started})


def train_peer(training, test, **settings):
    """The history, and the labels predicted for the test sequences."""
    trainer, tagger = TimedTrainer(), pycrfsuite.Tagger()
    with tempfile.TemporaryDirectory() as folder:
        trainer.run(training, f"{folder}/model", settings)
        with tagger.open(f"{folder}/model"):
            return trainer.history, [tagger.tag(features) for features, _ in test]


def _train_ours(source, training, test, threads):
    with warnings.catch_warnings(action="ignore", category=ebmdsl.EbmWarning):  # a test label that training lacks
        model = ebmdsl.compile(source=source, backend="c", threads=threads)
        history = model.fit(training)
        figures = model.evaluate(test)
    return history, figures, peak_megabytes()


def train_ours(source, training, test, threads, runs=3):
    """Each run has a process of its own, which gives its peak memory. The median hides the first one's build."""
    results = [in_fresh_process(_train_ours, source, training, test, threads) for _ in range(runs)]
    histories, figures, megabytes = zip(*results, strict=True)
    return histories, figures[0], max(megabytes)


def seconds_to(target, history):
    reached = [record["seconds"] for record in history if record["objective"] <= target]
    require(reached, f"one ended at {history[-1]['objective']}, above {target}")
    return reached[0]


def read_chunks(path):
    with gzip.open(path, "rt") as file:
        sentences = [[line.split() for line in block.splitlines()] for block in file.read().strip().split("\n\n")]
    sequences = []
    for tokens in sentences:
        padded = [["<start>"] * 2] * 2 + tokens + [["<end>"] * 2] * 2
        features = [
            [
                f"{n}={' '.join(padded[t + 2 + k][column] for k in offsets)}"
                for n, (column, offsets) in enumerate(TEMPLATES)
            ]
            for t in range(len(tokens))
        ]
        sequences.append((features, [token[2] for token in tokens]))
    return sequences


def span_f1(predicted, given):
    def spans(sentences):
        found = set()
        for number, tags in enumerate(sentences):
            start = None
            for t, tag in enumerate([*tags, "O"]):
                if start is not None and tag != f"I-{tags[start][2:]}":
                    found.add((number, start, t, tags[start][2:]))
                    start = None
                if start is None and tag != "O":
                    start = t
        return found

    guessed, true = spans(predicted), spans(given)
    return 2 * len(guessed & true) / (len(guessed) + len(true))


def chunk(data, threads):
    training, test = data / "conll2000/train.txt.gz", data / "conll2000/test.txt.gz"
    sequences = read_chunks(test)
    theirs, predicted = train_peer(read_chunks(training), sequences)
    f1 = span_f1(predicted, [labels for _, labels in sequences])
    histories, figures, megabytes = train_ours((MODELS / "chunk.ebm").read_text(), training, test, threads)
    ends = theirs[-1]["objective"], histories[0][-1]["objective"]
    found = f"final objective {ends[0]:.4f}, {ends[1]:.4f}; F1 {f1:.4f}, {figures['f1']:.4f}"
    require(abs(ends[0] - ends[1]) < 1e-3 and abs(f1 - figures["f1"]) < 2e-3, found)
    yield Row(
        f"`chunk`, to an objective of {CHUNK_TARGET}",
        "CRFsuite",
        seconds_to(CHUNK_TARGET, theirs),
        statistics.median(seconds_to(CHUNK_TARGET, history) for history in histories),
        f"{found}; our peak memory {megabytes:.0f} MB",
    )


def perceptron(data, threads, rounds=3, epochs=20):
    """Collins's algorithm, one sentence a step. Both sides' clocks cover all of training, and they take turns."""
    training, test = data / "conll2000/train.txt.gz", data / "conll2000/test.txt.gz"
    sequences, held_out = read_chunks(training), read_chunks(test)
    as_lists = [[{"f": features, "y": labels} for features, labels in each] for each in (sequences, held_out)]
    ways = {
        "`chunk`, 20 epochs of the averaged perceptron": (MODELS / "chunk.ebm").read_text(),
        "`chunk` with the features as lists of strings, 20 epochs of the averaged perceptron": LISTED_FEATURES,
    }
    seconds, f1 = {name: [] for name in ("peer", *ways)}, {}
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore", category=ebmdsl.EbmWarning):
        for _ in range(rounds):
            started, peer = time.perf_counter(), pycrfsuite.Trainer("ap", verbose=False)
            for features, labels in sequences:
                peer.append(features, labels)
            peer.set_params({"max_iterations": epochs, "feature.possible_transitions": True})
            peer.train(f"{folder}/model")
            seconds["peer"].append(time.perf_counter() - started)
            for (name, source), (samples, unseen) in zip(ways.items(), [(training, test), as_lists], strict=True):
                model, started = ebmdsl.compile(source=source, backend="c", threads=threads), time.perf_counter()
                model.fit(samples, loss="perceptron()", batch_size=1, epochs=epochs)
                seconds[name].append(time.perf_counter() - started)
                f1[name] = model.evaluate(unseen)["f1"]
        with (tagger := pycrfsuite.Tagger()).open(f"{folder}/model"):
            theirs = span_f1([tagger.tag(features) for features, _ in held_out], [labels for _, labels in held_out])
    for name in ways:
        require(abs(theirs - f1[name]) < 5e-3, found := f"F1 {theirs:.4f}, {f1[name]:.4f}")
        yield Row(name, "CRFsuite", statistics.median(seconds["peer"]), statistics.median(seconds[name]), found)


def read_letters(path):
    with np.load(path) as arrays:
        cuts = np.cumsum(arrays["lengths"])[:-1]
        words = zip(np.split(arrays["x"], cuts), np.split(arrays["y"], cuts), strict=True)
    return [([["bias", *map(str, np.flatnonzero(image))] for image in x], list(map(str, y))) for x, y in words]


def ocr(data, threads):
    """CRFsuite regularizes every weight, and `ocr` spares its bias. A second row gives both one objective."""
    training, test = data / "ocr-letters/train.npz", data / "ocr-letters/test.npz"
    sequences = read_letters(test)
    theirs, predicted = train_peer(read_letters(training), sequences, **{"feature.possible_states": True})
    accuracy = np.mean(np.concatenate(predicted) == np.concatenate([labels for _, labels in sequences]))
    source = (MODELS / "ocr.ebm").read_text()
    for work, extra in [
        ("`ocr`, to within 0.1% of the final objective", ""),
        ("`ocr` with its bias regularized, to within 0.1% of the final objective", f"regularizer {DECAY} * sqnorm(b)"),
    ]:
        histories, figures, _ = train_ours(source + extra, training, test, threads)
        ends = theirs[-1]["objective"], histories[0][-1]["objective"]
        found = f"final objective {ends[0]:.4f}, {ends[1]:.4f}; accuracy {accuracy:.4f}, {figures['accuracy']:.4f}"
        require(abs(ends[0] - ends[1]) < 1e-3 if extra else ends[1] < ends[0], found)
        require(abs(accuracy - figures["accuracy"]) < 5e-3, found)
        seconds = statistics.median(seconds_to(1.001 * history[-1]["objective"], history) for history in histories)
        yield Row(work, "CRFsuite", seconds_to(1.001 * ends[0], theirs), seconds, found)
