"""The bundled models whose latent is an alignment or a segmentation, on real data."""

import time
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.report import Finding, in_fresh_process, peak_megabytes

MODELS = Path(__file__).parents[1] / "models"


def trained(name, data, threads, **options):
    model, start = ebmdsl.compile(MODELS / f"{name}.ebm", threads=threads), time.perf_counter()
    model.fit(data, **options)
    return model, time.perf_counter() - start


def recordings(data):
    """The training and the test set, both standardised by the training set's frames."""
    training, test = (dict(np.load(data / f"spoken-digits/{part}.npz")) for part in ("train", "test"))
    frames = training["x"].astype(np.float32)
    mean, deviation = frames.mean(0), frames.std(0)
    for part in (training, test):
        part["mfcc"] = np.split((part["x"] - mean) / deviation, np.cumsum(part["lengths"])[:-1])
    return training, test


def words(part):
    return [{"mfcc": mfcc, "word": int(word)} for mfcc, word in zip(part["mfcc"], part["y"], strict=True)]


def utterances(part, counts, random):
    """Every recording once, joined with others of its speaker. The number in an utterance is drawn from `counts`."""
    samples = []
    for speaker in np.unique(part["speaker"]):
        left = random.permutation(np.flatnonzero(part["speaker"] == speaker))
        while len(left):
            joined, left = np.split(left, [random.choice(counts)])
            mfcc = np.concatenate([part["mfcc"][number] for number in joined])
            samples.append({"mfcc": mfcc, "text": part["y"][joined].tolist()})
    return samples


def spoken_word(data, threads):
    """Each loss trains from random parameters. lvq2() warns that it has no margin, which is true."""
    training, test = map(words, recordings(data))
    for loss in ("lvq2()", "nll()"):
        model, seconds = trained("spoken_word", training, threads, loss=loss, epochs=25)
        result = f"accuracy {model.evaluate(test)['accuracy']:.4f}"
        yield Finding(f"Training `spoken_word` with `{loss}`", seconds, result)


def hybrid(data, threads):
    """Training is told each utterance's digits, but not where they lie. No test tells how many there are."""
    (training, test), random = recordings(data), np.random.default_rng(0)
    # Each recording is heard among four sets of neighbours, so that the joins cannot be learned by heart.
    joined = [sample for _ in range(4) for sample in utterances(training, range(1, 6), random)]
    model, seconds = trained("hybrid", joined, threads, epochs=5, batch_size=8)
    alone, in_a_row = (model.evaluate(utterances(test, [count], random)) for count in (1, 5))
    result = (
        f"accuracy {alone['exact_match']:.4f} on single digits; on five in a row, "
        f"word error rate {in_a_row['label_error_rate']:.4f} and {in_a_row['exact_match']:.4f} of utterances right"
    )
    yield Finding("Training `hybrid` on utterances of 1 to 5 digits", seconds, result)


def chunked(folder, threads):
    options = {"optimizer": "adagrad", "epochs": 5, "average": True}
    model, seconds = trained("semi_markov", folder / "train.txt.gz", threads, **options)
    return seconds, model.evaluate(folder / "test.txt.gz")["f1"], peak_megabytes()


def semi_markov(data, threads):
    seconds, f1, megabytes = in_fresh_process(chunked, data / "conll2000", threads)
    yield Finding("Training `semi_markov`", seconds, f"F1 {f1:.4f}; peak memory {megabytes:.0f} MB")
