"""The bundled models that align or segment learn from made-up data. Their full runs are in benchmarks/speech.py."""

import numpy as np
import pytest

import ebmdsl
from tests.support.paths import MODELS

SOUNDS = np.random.default_rng(0).normal(size=(3, 13))
SPELLINGS = [[0, 1, 2], [2, 1, 0], [1, 0, 2]]  # only the order of their sounds tells the words apart


def compiled(name, **consts):
    return ebmdsl.compile(MODELS / f"{name}.ebm", consts=consts, threads=1)


def spoken(word, random):
    """Each sound is held for 2 to 5 frames."""
    frames = np.repeat(SOUNDS[SPELLINGS[word]], random.integers(2, 6, 3), axis=0)
    return frames + random.normal(0, 0.2, frames.shape)


@pytest.mark.filterwarnings("ignore:.*lvq2.. has no margin")
@pytest.mark.parametrize("loss", ["nll()", "lvq2()"])
def test_spoken_word_is_known_at_any_pace(loss):
    random, model = np.random.default_rng(0), compiled("spoken_word", S=3)
    training, test = ([{"mfcc": spoken(word, random), "word": word} for word in [0, 1, 2] * 20] for _ in range(2))
    model.fit(training, loss=loss, epochs=8, batch_size=10, learning_rate=0.01)
    assert model.evaluate(test)["accuracy"] > 0.9
    (answer,) = model.predict(test[:1])
    assert answer["warp"][0] == [0, 0] and answer["warp"][-1] == [len(test[0]["mfcc"]) - 1, 2]
    assert {tuple(step) for step in np.diff(answer["warp"], axis=0)} <= {(1, 0), (1, 1), (0, 1)}


def test_hybrid_reads_more_words_in_a_row_than_it_was_trained_on():
    random, model = np.random.default_rng(0), compiled("hybrid", S=3)

    def utterance(count):
        text = random.integers(3, size=count).tolist()
        return {"mfcc": np.concatenate([spoken(word, random) for word in text]), "text": text}

    model.fit([utterance(count) for count in [1, 2, 3] * 150], epochs=4, batch_size=8, learning_rate=0.003)
    assert model.evaluate([utterance(6) for _ in range(20)])["label_error_rate"] < 0.05


def test_semi_markov_sees_both_ends_of_a_chunk_at_once():
    """A chunk's kind says whether its ends agree. They lie too far apart for any token's features to hold both."""
    random, model = np.random.default_rng(0), compiled("semi_markov", L=8)

    def sentence():
        (first, last), inside, before = random.choice(["a", "b"], 2).tolist(), random.integers(5, 7), random.integers(3)
        kind = "SAME" if first == last else "OTHER"
        pos = ["."] * before + [first, *["x"] * inside, last, "."]
        return {"word": pos, "pos": pos, "chunk": ["O"] * before + [f"B-{kind}", *[f"I-{kind}"] * (inside + 1), "O"]}

    training, test = ([sentence() for _ in range(40)] for _ in range(2))
    model.fit(training, epochs=30)
    assert model.evaluate(test)["f1"] == 1
