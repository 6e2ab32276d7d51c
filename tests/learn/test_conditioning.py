"""The coordinates of L-BFGS change how soon it arrives, and not where."""

import numpy as np
import pytest

import ebmdsl
from ebmdsl.learn import lbfgs
from ebmdsl.learn.checkpoint import Checkpoint
from ebmdsl.learn.conditioning import ParameterStructure
from tests.support.training import DENSE, TAGGER, assert_resumes, sentences

CLASSIFIER = """
domain Kind = {a, b, c, d}
input x : real[12]
output y : Kind
param W[12, Kind]
param b[Kind]
factor f: dot(W[:, y], x) + b[y]
loss nll()
regularizer 1e-3 * sqnorm(W)
"""
_RANDOM = np.random.default_rng(0)
_X = _RANDOM.normal(size=(300, 12))
_Y = (_X[:, :4] + _RANDOM.normal(size=(300, 4))).argmax(1)
ALIKE = {"x": _X + 5 * _RANDOM.normal(size=(300, 2)) @ _RANDOM.normal(size=(2, 12)) + 3, "y": np.array([*"abcd"])[_Y]}
SKEWED = [sample | {"f": [row | {"always": 8} for row in sample["f"]]} for sample in sentences()]


def objectives(source, data, backend="c", **options):
    model = ebmdsl.compile(source=source, dtype="float64", backend=backend)
    return [record["objective"] for record in model.fit(data, tolerance=1e-9, **options)]


@pytest.mark.parametrize(
    ("source", "data", "freeze"), [(CLASSIFIER, ALIKE, ()), (TAGGER, SKEWED, ()), (DENSE, SKEWED, "A")]
)
def test_it_reaches_the_same_optimum_sooner(source, data, freeze, monkeypatch):
    conditioned = objectives(source, data, freeze=freeze)
    monkeypatch.setattr(ParameterStructure, "of", lambda *_: ParameterStructure())
    plain = objectives(source, data, freeze=freeze)
    assert conditioned[-1] == pytest.approx(plain[-1], rel=1e-7) and len(conditioned) < len(plain)


@pytest.mark.parametrize(("source", "data"), [(CLASSIFIER, ALIKE), (TAGGER, SKEWED[:6])])
def test_a_device_takes_the_same_steps(source, data, cuda):
    data = {name: own[:20] for name, own in data.items()} if isinstance(data, dict) else data
    assert objectives(source, data, "cuda", epochs=10) == pytest.approx(objectives(source, data, epochs=10), rel=1e-6)


@pytest.mark.parametrize("epoch", [9, 11])
def test_a_run_resumes_at_and_after_the_change_of_coordinates(epoch, tmp_path, monkeypatch):
    monkeypatch.setattr(Checkpoint, "is_due", True)
    assert_resumes(CLASSIFIER, ALIKE, {"epochs": 14}, tmp_path / "run.safetensors", epoch)


def test_threads_change_no_step(monkeypatch):
    monkeypatch.setattr(lbfgs, "_CHUNK_LENGTH", 8)
    scales = np.geomspace(1, 100, 70)

    def values(threads):
        bowl = lbfgs.Minimiser(lambda p: (scales @ (p - 1) ** 2, 2 * scales * (p - 1)), np.zeros(70), threads=threads)
        return [value for _, value in bowl]

    assert values(1) == values(3) and values(3)[-1] < 1e-6
