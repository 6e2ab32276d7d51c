"""Each file in `models/` does its job, on made-up data."""

import re

import numpy as np
import pytest

import ebmdsl
from ebmdsl.cli.demo import make_words
from tests.support.paths import MODELS, TESTS

READERS = ["chunk", "letters", "ocr", "scores"]
PUZZLE = "800000000003600000070090200050007000000045700000100030001000068008500010090000400"


def bundled(name, **consts):
    return ebmdsl.compile(MODELS / f"{name}.ebm", consts=consts)


def test_every_model_has_a_test():
    text = "".join(path.read_text(encoding="utf-8") for path in TESTS.rglob("test_*.py"))
    others = [path.stem for path in MODELS.glob("*.ebm") if path.stem not in READERS]
    assert [name for name in others if not re.search(rf"def test\w*_{name}_", text)] == []


def words_for(name, count, seed):
    """Noisy words, in the form that one of the bundled models reads."""
    samples = []
    for word in make_words(count, np.random.default_rng(seed)):
        image, numbers = np.array(word["image"]), [ord(letter) - ord("a") for letter in word["letter"]]
        halves = [["".join(map(str, row)) for row in half] for half in (image[:, :8], image[:, 8:])]
        scores = np.eye(26)[numbers] * 3 + np.random.default_rng(len(samples)).normal(size=(len(numbers), 26))
        forms = {
            "letters": word,
            "ocr": {"x": np.pad(image, ((0, 0), (0, 113))), "y": numbers},
            "chunk": {"word": halves[0], "pos": halves[1], "tag": word["letter"]},
            "scores": {"score": scores, "y": numbers},
        }
        samples.append(forms[name])
    return samples


@pytest.mark.parametrize("name", READERS)
def test_readers_learn(name):
    model = bundled(name)
    model.fit(words_for(name, 400, seed=0), epochs=40)
    assert model.evaluate(words_for(name, 100, seed=1))["accuracy"] > 0.75


def test_multiclass_and_binary_are_logistic_regression_and_the_svm():
    random = np.random.default_rng(0)
    x = random.normal(size=(200, 3))
    labels = (x[:, 0] + 0.5 * random.normal(size=200) > 0.3).astype(int)
    logistic, svm = bundled("multiclass", classes=2, inputs=3), bundled("binary", inputs=3)
    logistic.fit({"x": x, "y": labels})
    chances = 1 / (1 + np.exp(-x @ np.diff(logistic.params["W"], axis=0)[0] - np.diff(logistic.params["b"])))
    assert np.mean(chances - labels) == pytest.approx(0, abs=1e-3)
    last = svm.fit({"x": x, "y": 2 * labels - 1})[-1]
    w, b = svm.params["w"], svm.params["b"]
    assert last["objective"] == pytest.approx(np.maximum(0, 1 - (2 * labels - 1) * (x @ w + b)).mean() + 1e-3 * w @ w)
    assert last["optimizer"] == "bcfw" and last["gap"] < 1e-3 * last["objective"]


def test_hmm_learns_the_counts_of_its_data():
    random = np.random.default_rng(0)
    data = [{"x": random.integers(4, size=30), "y": random.integers(3, size=30)} for _ in range(10)]
    model, counts = bundled("hmm"), np.zeros((3, 4))
    model.fit(data, tolerance=1e-9)
    for sample in data:
        np.add.at(counts, (sample["y"], sample["x"]), 1)
    odds = np.exp(-model.params["B"])
    assert odds / odds.sum(1, keepdims=True) == pytest.approx(counts / counts.sum(1, keepdims=True), abs=2e-3)
    assert model.check() == []


def test_label_bias_defeats_only_the_locally_normalised_chain():
    data = [{"x": list("rib"), "y": ["r1", "i1", "end"]}] * 6 + [{"x": list("rob"), "y": ["r2", "o2", "end"]}] * 4
    local, whole = bundled("label_bias", local=1), bundled("label_bias")
    for model in (local, whole):
        model.fit(data)
    assert local.evaluate(data)["exact_match"] == 0.6 and whole.evaluate(data)["exact_match"] == 1
    assert local.probability(data[-1:]) == pytest.approx(0.4, abs=0.01)


def test_figure19_takes_sixteen_evaluations():
    assert "16 factor evaluations, against 24 configurations" in bundled("figure19").plan


def test_stereo_finds_two_planes():
    right = np.random.default_rng(0).integers(256, size=(30, 50, 3))
    truth = np.where(np.arange(30) < 15, 2, 5)[:, None] + np.zeros(50, int)
    left = np.take_along_axis(right, np.maximum(np.arange(50) - truth, 0)[..., None], 1)
    (answer,) = bundled("stereo").predict([{"left": left, "right": right}])
    assert (np.array(answer["d"]) == truth)[:, 5:].all() and answer.bound > 0.999 * answer.energy


@pytest.mark.parametrize(("levels", "noise", "greys"), [(32, 20, (64, 192)), (2, 90, (0, 255))])
def test_denoise_restores_a_disc(levels, noise, greys):
    clean = np.where(((np.indices((40, 40)) - 20) ** 2).sum(0) < 150, *greys)
    noisy = clean + np.random.default_rng(0).normal(0, noise, clean.shape)
    (answer,) = bundled("denoise", levels=levels, noise=noise, lam=0.7).predict([{"noisy": noisy}])
    restored = np.array(answer["clean"]) * (255 if levels == 2 else 8)
    assert np.abs(restored - clean).mean() < 0.3 * np.abs(noisy - clean).mean() and (answer.exact or levels > 2)


def blobs(count, seed):
    random = np.random.default_rng(seed)
    centres = random.uniform(5, 19, (count, 2, 1, 1))
    figure = ((np.indices((24, 24)) - centres) ** 2).sum(1) < 60
    return {"x": np.where(figure[..., None], 150, 110) + random.normal(0, 45, (count, 24, 24, 3)), "y": figure * 1}


def test_horses_gains_from_its_edges():
    plain, linked = bundled("horses", edges=0, cells=2), bundled("horses", cells=2)
    for model in (plain, linked):
        model.fit(blobs(16, seed=0), epochs=8)
    without, with_edges = (model.evaluate(blobs(8, seed=1)) for model in (plain, linked))
    assert with_edges["accuracy"] > without["accuracy"] + 0.05 and "approximate" not in with_edges


def trees(count, seed):
    """A word has its head's tag, and only some words show theirs."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        order, tag = random.permutation(6), str(random.choice(["NOUN", "VERB"]))
        heads = np.zeros(6, int)
        heads[order[1:]] = [1 + order[random.integers(n)] for n in range(1, 6)]
        yield {"form": [tag if random.random() < 0.4 else "it" for _ in order], "head": heads, "upos": [tag] * 6}


def test_tree_tagger_gains_from_its_edges():
    plain, linked = bundled("tree_tagger", edges=0), bundled("tree_tagger")
    for model in (plain, linked):
        model.fit(list(trees(60, seed=0)), epochs=30)
    without, with_edges = (model.evaluate(list(trees(60, seed=1)))["accuracy"] for model in (plain, linked))
    assert without < 0.8 and with_edges > 0.9
    assert "for all 5 samples. The largest has width 1" in bundled("tree_tagger").plan_for(list(trees(5, seed=0)))


def test_vowels_tells_sequences_apart_by_their_order_alone():
    def utterances(seed):
        random, halves = np.random.default_rng(seed), np.repeat(np.eye(12)[:2], 4, 0)
        return [{"x": halves[:: 1 - 2 * (n % 2)] + random.normal(0, 0.2, (8, 12)), "y": n % 2} for n in range(40)]

    model = bundled("vowels")
    model.fit(utterances(0), epochs=60)
    assert model.evaluate(utterances(1), latents="sum")["accuracy"] > 0.9


def test_sudoku_solves_a_hard_puzzle_and_knows_an_impossible_one():
    model, clues = bundled("sudoku"), np.array([int(digit) or None for digit in PUZZLE]).reshape(9, 9)
    (answer,) = model.predict([{"cell": clues}], clamp=True)
    grid = np.array(answer["cell"])
    groups = [*grid, *grid.T, *grid.reshape(3, 3, 3, 3).swapaxes(1, 2).reshape(9, 9)]
    assert all(set(group) == set(range(1, 10)) for group in groups) and (grid == clues).sum() == 21
    assert answer.exact and answer.energy == 0
    clues[0, 1] = 2  # it clashes with no clue, but the only solution has a 1 there
    with pytest.raises(ebmdsl.ImpossibleError, match="its labels are forbidden by forbid 'row'"):
        model.predict([{"cell": clues}], clamp=True)


def test_parity_code_corrects_errors():
    word = np.array([1, 0, 0, 0, 1, 1, 0])
    answers = bundled("parity_code").predict({"evidence": 1 - 2 * (word ^ np.eye(7, dtype=int))})
    assert all(answer["bit"] == word.tolist() and answer.exact for answer in answers)

    random = np.random.default_rng(0)
    checks = np.vstack([random.permutation(np.repeat(np.eye(40, dtype=int), 6, 0)).T for _ in range(3)])
    received = 1 + random.normal(0, 0.7, (20, 240))
    answers = bundled("parity_code", checks=checks).predict({"evidence": 2 * received / 0.7**2})
    assert (received < 0).sum(1).min() > 5 and not any(any(answer["bit"]) for answer in answers)
