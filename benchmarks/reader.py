"""The graph transformer network on strings of touching MNIST digits, under three losses. No digit has a label."""

import time
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.digit_strings import segmentation_graph, written
from benchmarks.report import Finding

MODEL = Path(__file__).parents[1] / "models/reader.ebm"
FORWARD, VITERBI, MARGIN = "nll()", "perceptron()", "hinge()"


def strings(path, words, count, random):
    with np.load(path) as digits:
        pictures = written(words, digits["x"], digits["y"], count, random)
        return [segmentation_graph(picture) | {"text": word} for picture, word in pictures]


def reader(data, threads):
    random = np.random.default_rng(0)
    words = [f"{code:05}" for code in random.choice(10**5, 1000, replace=False)]
    training = strings(data / "mnist/train5k.npz", words, 8000, random)
    test = strings(data / "mnist/t10k.npz", words, 2000, random)

    def compiled(use_lexicon):
        return ebmdsl.compile(MODEL, threads=threads, consts={"words": words, "use_lexicon": use_lexicon})

    def errors(trained, use_lexicon):
        model = compiled(use_lexicon)
        for name in trained.params:
            model.params[name] = trained.params[name]
        figures = model.evaluate(test)
        return f"{figures['label_error_rate']:.2%} of characters and {figures['sequence_error_rate']:.2%} of words"

    def train(model, samples, loss, how, **options):
        start = time.perf_counter()
        model.fit(samples, loss=loss, skip_impossible=True, **options)
        seconds = time.perf_counter() - start
        result = f"wrong with the lexicon: {errors(model, 1)}; without: {errors(model, 0)}"
        return Finding(f"Training `reader` with `{loss}`, {how}", seconds, result)

    # Against every string of digits. Only this teaches the net to reject a part of a digit, which it needs for
    # reading without the lexicon. From random weights, the two Viterbi losses flatten the energy here.
    yield train(compiled(0), training, FORWARD, "4 epochs", epochs=4, batch_size=16)
    begun = compiled(0)
    yield train(begun, training, FORWARD, "1 epoch", epochs=1, batch_size=16)
    for loss, rate in ((VITERBI, 3e-4), (MARGIN, 1e-3)):
        options = {"start": begun, "epochs": 3, "batch_size": 16, "learning_rate": rate}
        yield train(compiled(0), training, loss, "3 epochs after that one", **options)

    # Against the lexicon's words alone, every loss learns from random weights.
    for loss in (MARGIN, VITERBI, FORWARD):
        options = {"epochs": 1, "batch_size": 8, "learning_rate": 1e-3}
        yield train(compiled(1), training[:5000], loss, "1 epoch of 5,000 strings through the lexicon", **options)
