"""The bundled parser and the learned matching do their jobs, on made-up data."""

import numpy as np

import ebmdsl
from tests.support.paths import MODELS


def sentence(random):
    """A subject, a verb and an object, where each noun may have a determiner and adjectives."""
    phrases = [["DET"] * random.integers(2) + ["ADJ"] * random.integers(3) + ["NOUN"] for _ in range(2)]
    upos, verb = [*phrases[0], "VERB", *phrases[1]], len(phrases[0]) + 1
    head = [verb - 1] * (verb - 2) + [verb, 0] + [len(upos)] * (len(phrases[1]) - 1) + [verb]
    deprel = [{"DET": "det", "ADJ": "amod", "VERB": "root"}.get(tag, "obj") for tag in upos]
    deprel[verb - 2] = "nsubj"
    return {"form": [f"{tag}{random.integers(5)}" for tag in upos], "upos": upos, "head": head, "deprel": deprel}


def test_parser_learns_a_small_grammar():
    model, random = ebmdsl.compile(MODELS / "parser.ebm"), np.random.default_rng(0)
    model.fit([sentence(random) for _ in range(30)], epochs=10)
    figures = model.evaluate([sentence(random) for _ in range(20)])
    assert figures["uas"] > 0.97 and figures["las"] > 0.97


def scene(random):
    """A detection keeps two of its track's measurements, and the other two are noise."""
    track, mate = random.normal(size=(6, 4)), random.permutation(6)[: random.integers(3, 7)]
    return {
        "track": track,
        "detection": track[mate] + random.normal(0, [0.05, 0.05, 3, 3], (len(mate), 4)),
        "mate": mate,
    }


def test_matching_learns_which_measurements_matter():
    model, random = ebmdsl.compile(MODELS / "matching.ebm"), np.random.default_rng(0)
    test = [scene(random) for _ in range(30)]
    assert model.evaluate(test)["accuracy"] < 0.6
    model.fit([scene(random) for _ in range(30)], epochs=25)
    assert model.evaluate(test)["accuracy"] > 0.95
