"""The bundled model that stands in for CRFsuite."""

import itertools

import numpy as np
import pytest

import ebmdsl
from tests.support.paths import ROOT

PATH = ROOT / "models/crfsuite.ebm"
DATA = [
    {"x": [{"a": 1, "c": 0.5}, {"b": 1}, {"a": 1}], "y": ["N", "V", "N"]},
    {"x": [{"b": 1, "c": 2}, {"a": 1, "d": 0.01}], "y": ["V", "N"]},
    {"x": [{"a": 1, "b": 1}], "y": ["N"]},
]


def test_the_crfsuite_model_minimises_crfsuites_objective_over_the_number_of_sequences():
    c1, c2 = 0.1, 0.2
    model = ebmdsl.compile(PATH, dtype="float64", consts={"c1": c1 / len(DATA), "c2": c2 / len(DATA)})
    last = model.fit(DATA)[-1]
    names, labels, state, transition = model.vocabulary("x"), model.vocabulary("Label"), *model.params.values()

    def score(items, path):
        pairs = zip(items, path, strict=True)
        states = sum(value * state[names.index(name), y] for item, y in pairs for name, value in item.items())
        return -states - sum(transition[pair] for pair in itertools.pairwise(path))

    total = sum(c1 * np.abs(own).sum() + c2 * np.square(own).sum() for own in (state, transition))
    for sample in DATA:
        paths = itertools.product(range(len(labels)), repeat=len(sample["x"]))
        total += np.logaddexp.reduce([score(sample["x"], path) for path in paths])
        total -= score(sample["x"], [labels.index(label) for label in sample["y"]])
    assert last["optimizer"] == "owlqn" and last["objective"] * len(DATA) == pytest.approx(total)
    assert not state[names.index("d")].any() and model.evaluate(DATA)["accuracy"] == 1
