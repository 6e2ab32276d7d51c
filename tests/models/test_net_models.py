"""The bundled models that hold nets learn from made-up data. Their full runs are in benchmarks/nets.py."""

import numpy as np
import pytest

import ebmdsl
from tests.support.paths import MODELS


def compiled(name, **consts):
    return ebmdsl.compile(MODELS / f"{name}.ebm", consts=consts, threads=1)


def pictures(random, count, height, width):
    """Blocks of 4x4 black or white pixels."""
    return np.kron(255 * random.integers(2, size=(count, 14, 14)), np.ones((4, 4)))[:, :height, :width]


def test_digits_are_drawn_to_their_fixed_centres():
    random, model = np.random.default_rng(0), compiled("digits")
    shapes, y = pictures(random, 10, 28, 28), np.arange(100) % 10
    training, test = ({"x": shapes[y] + random.normal(0, 30, (100, 28, 28)), "y": y} for _ in range(2))
    model.fit(training, epochs=10, learning_rate=0.003)
    assert model.evaluate(test)["accuracy"] == 1
    assert model.energy(test).mean() < 0.5  # one wrong pixel of the centre would cost 2


def test_siamese_ignores_the_lighting_of_people_it_never_saw():
    random, model = np.random.default_rng(0), compiled("siamese")

    def pairs(count):
        same, (first, other) = np.arange(count) % 2, (pictures(random, count, 56, 46) / 4 for _ in range(2))
        a, b = (
            own + random.uniform(0, 190, (count, 1, 1)) for own in (first, np.where(same[:, None, None], first, other))
        )
        return {"a": a, "b": b, "same": same}

    model.fit(pairs(400), epochs=6, batch_size=20)
    test = pairs(100)
    pixels = ((test["a"] - test["b"]) ** 2).sum((1, 2))
    assert ((pixels < np.median(pixels)) == test["same"]).mean() < 0.8
    assert model.evaluate(test)["accuracy"] > 0.9
    assert np.allclose(model.energy(test), model.energy(test | {"a": test["b"], "b": test["a"]}))


def test_faces_are_placed_though_training_is_never_told_where():
    random, model = np.random.default_rng(0), compiled("faces", side=23)
    face = pictures(random, 1, 19, 19)[0]

    def scenes(count):
        x, corners = pictures(random, count, 23, 23), random.integers(3, size=(count, 2))
        for scene, (top, left) in zip(x[1::2], 2 * corners[1::2], strict=True):
            scene[top : top + 19, left : left + 19] = face
        return {"x": x, "face": np.arange(count) % 2}, corners

    model.fit(scenes(200)[0], epochs=12, learning_rate=0.005)
    test, corners = scenes(100)
    assert model.evaluate(test)["accuracy"] > 0.9
    found = np.array([[answer["row"], answer["column"]] for answer in model.predict({"x": test["x"]})])
    assert (found == corners)[1::2].all(1).mean() > 0.6  # a guess is right once in nine


def test_ocr_net_reads_letters_that_no_linear_emission_can():
    random = np.random.default_rng(0)
    shapes = random.choice([-1, 1], (4, 128))

    def words(count):
        """A letter's image is as often its negative."""
        letters = random.integers(4, size=(count, 5))
        return {"x": shapes[letters] * random.choice([-1, 1], (count, 5, 1)), "y": letters}

    training, test, net, linear = words(60), words(40), compiled("ocr_net"), compiled("ocr")
    net.fit(training, epochs=5)
    linear.fit(training, epochs=20)
    assert net.evaluate(test)["accuracy"] > 0.99 and linear.evaluate(test)["accuracy"] < 0.7


def test_next_word_gives_each_word_that_may_follow_its_share():
    random = np.random.default_rng(0)
    before = random.integers(4, size=(400, 2))
    word = before[:, 0] + 4 * random.integers(2, size=400)
    model = compiled("next_word", words=8, context=2, width=6)
    model.fit({"before": before, "word": word}, epochs=20, learning_rate=0.03)
    (found,) = model.marginals([{"before": [1, 3]}])
    assert found["word"] == pytest.approx([0, 0.5, 0, 0, 0, 0.5, 0, 0], abs=0.2)
