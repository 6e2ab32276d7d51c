"""The graph transformer network on strings of touching MNIST digits, under three losses. No digit has a label."""

import time
from pathlib import Path

import numpy as np

import ebmdsl
from benchmarks.digit_strings import segmentation_graph, written
from benchmarks.report import Finding

MODEL = Path(__file__).parents[1] / "models/reader.ebm"
FORWARD, VITERBI, MARGIN = "nll()", "perceptron()", "hinge()"
LENGTH = 5


def strings(path, words, count, random):
    with np.load(path) as digits:
        pictures = written(words, digits["x"], digits["y"], count, random)
        return [segmentation_graph(picture) | {"text": word} for picture, word in pictures]


def fits_a_word(sample):
    """Whether some path has as many pieces as a word has digits. A very wide string can have none."""
    reached = [0]
    for _ in range(LENGTH):
        reached = sample["span"][np.isin(sample["span"][:, 0], reached), 1]
    return sample["C"] - 1 in reached


def reader(data, threads):
    random = np.random.default_rng(0)
    words = [f"{code:0{LENGTH}}" for code in random.choice(10**LENGTH, 1000, replace=False)]
    training = strings(data / "mnist/train5k.npz", words, 8000, random)
    test = strings(data / "mnist/t10k.npz", words, 1000, random)

    def compiled(use_lexicon):
        return ebmdsl.compile(MODEL, threads=threads, consts={"words": words, "use_lexicon": use_lexicon})

    def errors(trained, use_lexicon):
        model = compiled(use_lexicon)
        for name in trained.params:
            model.params[name] = trained.params[name]
        # A string that gets no answer counts as wholly wrong.
        answered = [sample for sample in test if not use_lexicon or fits_a_word(sample)]
        figures, share = model.evaluate(answered), len(answered) / len(test)
        characters, whole = (1 - share + share * figures[f"{unit}_error_rate"] for unit in ("label", "sequence"))
        return f"{characters:.2%} of characters and {whole:.2%} of words"

    def train(model, samples, loss, how, **options):
        start = time.perf_counter()
        model.fit(samples, loss=loss, skip_impossible=True, **options)
        seconds = time.perf_counter() - start
        result = f"wrong with the lexicon: {errors(model, 1)}; without: {errors(model, 0)}"
        return Finding(f"Training `reader` with `{loss}`, {how}", seconds, result)

    # Against every string of digits. Only this teaches the net to reject a part of a digit, which it needs for
    # reading without the lexicon. From random weights, the two Viterbi losses flatten the energy here.
    yield train(compiled(0), training, FORWARD, "4 epochs with the lexicon off", epochs=4, batch_size=16)
    begun = compiled(0)
    yield train(begun, training, FORWARD, "1 epoch with the lexicon off", epochs=1, batch_size=16)
    for loss, rate in ((VITERBI, 3e-4), (MARGIN, 1e-3)):
        options = {"start": begun, "epochs": 3, "batch_size": 16, "learning_rate": rate}
        yield train(compiled(0), training, loss, "3 epochs after 1 of `nll()`", **options)

    # Against the lexicon's words alone, every loss learns from random weights.
    for loss in (MARGIN, VITERBI, FORWARD):
        options = {"epochs": 1, "batch_size": 8, "learning_rate": 1e-3}
        yield train(compiled(1), training[:5000], loss, "1 epoch of 5,000 strings through the lexicon", **options)
