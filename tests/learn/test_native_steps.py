"""Steps in C against the same steps in Python, and the dual's planes against their reference."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import ebmdsl
from ebmdsl.learn import checkpoint, fisher, optimisers
from ebmdsl.learn.kernels.native import NativePlanes
from ebmdsl.learn.minibatches import GradientOracle
from ebmdsl.learn.planes import ReferencePlanes
from ebmdsl.runtime.native import oracle
from tests.support.training import CLASSIFIER, TAGGER, assert_resumes, blobs, sentences

# One loss for each model, since each takes a build. The input `k` keeps the hinge free of ties.
HINGE = "input k : real[3]\ncost off: k[y] * (y != truth.y)\n" + CLASSIFIER.replace("nll()", "structured_hinge(off)")
SMOOTH = TAGGER.replace("3]\n", "3] = normal(0.1)\n") + "regularizer 0.002 * l1norm(W)"
PERCEPTRON = TAGGER.replace("nll()", "perceptron()").replace("[3, 3]", "[3, 3] = normal(1)")
POINTS = blobs(40) | {"k": np.random.default_rng(1).uniform(2, 9, (40, 3))}
FAR_POINTS = POINTS | {"x": 1000 + 50 * POINTS["x"]}
WORDS = sentences(24)
# A constant feature can centre one that lies far from 0, which gives shears among sparse entries.
FAR_WORDS = [
    sample | {"f": [word | {"one": 1, "year": 1990 + (7 * n + t) % 11} for t, word in enumerate(sample["f"])]}
    for n, sample in enumerate(WORDS)
]
RATE = {"learning_rate": 0.05, "epochs": 3, "batch_size": 5}
RUNS = {
    "dense sgd": (HINGE, POINTS, RATE | {"optimizer": "sgd", "average": True}),
    "dense adam, sheared": (HINGE, FAR_POINTS, RATE | {"optimizer": "adam", "weights": np.arange(40)}),
    "dense adagrad, frozen": (HINGE, POINTS, RATE | {"optimizer": "adagrad", "freeze": "b"}),
    "sparse sgd, found rate": (SMOOTH, FAR_WORDS, {"optimizer": "sgd", "epochs": 2}),
    "sparse adam": (SMOOTH, WORDS, RATE | {"optimizer": "adam", "average": True}),
    "sparse adagrad, frozen": (SMOOTH, FAR_WORDS, RATE | {"optimizer": "adagrad", "freeze": "A"}),
    "perceptron": (PERCEPTRON, FAR_WORDS, {"epochs": 3}),
    "bcfw": (HINGE, POINTS, {"optimizer": "bcfw", "epochs": 3, "weights": np.arange(40)}),
    "bcfw, sheared": (HINGE, FAR_POINTS, {"optimizer": "bcfw", "epochs": 3, "batch_size": 3}),
    "bcfw, frozen": (HINGE, POINTS, {"optimizer": "bcfw", "epochs": 3, "freeze": "b"}),
}


@pytest.fixture
def python_steps(monkeypatch):
    """Turns generated code on, and lists the gradients that go through Python all the same."""
    calls, gradient = [], GradientOracle.gradient
    monkeypatch.setattr(GradientOracle, "gradient", lambda *given: calls.append(given) or gradient(*given))
    monkeypatch.setenv("EBMDSL_GENERATE", "always")
    return calls


def trained(source, data, backend="c", **options):
    model = ebmdsl.compile(source=source, dtype="float64", backend=backend)
    return model, model.fit(data, **options)


@pytest.mark.parametrize("name", RUNS)
def test_steps_in_c_are_those_in_python(name, python_steps):
    source, data, options = RUNS[name]
    found, history = trained(source, data, **options)
    assert not python_steps
    expected, reference = trained(source, data, "numpy", **options)
    assert_allclose([record["objective"] for record in history], [record["objective"] for record in reference], 1e-6)
    for parameter, values in expected.params.items():
        assert_allclose(found.params[parameter], values, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize("name", ["sparse adam", "bcfw, sheared"])
def test_a_run_in_c_resumes_exactly(name, python_steps, monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", True)
    source, data, options = RUNS[name]
    assert_resumes(source, data, options | {"epochs": 5}, tmp_path / "run.safetensors")


def test_a_step_that_overflows_in_c_gives_the_usual_error(python_steps):
    with pytest.raises(ebmdsl.NumericError, match="keeps the last good parameters"):
        trained(HINGE, POINTS, optimizer="sgd", learning_rate=1e100, epochs=3)
    assert python_steps


def test_the_dual_keeps_its_blocks_on_another_back_end(python_steps, monkeypatch, tmp_path):
    monkeypatch.setattr("ebmdsl.learn.optimisers._MAX_PYTHON_BLOCKS", 10)
    path, (_, unbroken) = tmp_path / "run.safetensors", trained(HINGE, POINTS)
    trained(HINGE, POINTS, checkpoint=path, callback=lambda record: record["epoch"] == 2)
    _, resumed = trained(HINGE, POINTS, "numpy", checkpoint=path, resume=True)
    assert [record["objective"] for record in resumed] == pytest.approx([record["objective"] for record in unbroken])


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(0, 2**32), st.integers(6, 23), st.integers(3, 6))
def test_planes_in_c_are_those_of_the_reference(seed, length, capacity):
    random, dtype = np.random.default_rng(seed), np.dtype(np.float64)
    both = found, expected = [kind(3, length, capacity, dtype) for kind in (NativePlanes, ReferencePlanes)]
    for step in range(30):
        entries = random.permutation(length)[: random.integers(3, length + 1)]
        slope, block, order = random.normal(size=len(entries)), int(random.integers(3)), random.permutation(3)
        value, before = random.uniform(0.1, 0.3) + slope @ expected.point[entries], found.point.copy()
        moved, _ = (planes.offer(block, entries, slope, value, 0.01) for planes in both)
        assert set(np.flatnonzero(found.point != before)) <= set(moved)
        if step % 7 == 6:
            assert_allclose(*(planes.improve(order).clip(0) for planes in both), atol=1e-9)
            assert_allclose(*(planes.prune(1) for planes in both), atol=1e-9)
            found.load(found.store())
        assert_allclose(found.point, expected.point, atol=1e-9)
    stored, slopes = found.store(), np.zeros(length)
    np.add.at(slopes, stored.entries, stored.slopes * np.repeat(stored.weights, np.diff(stored.starts)))
    assert_allclose(found.point, -slopes, atol=1e-9)
    assert_array_equal(stored.counts, expected.store().counts)


@pytest.mark.parametrize(("frozen", "pause"), [((), 1), ("W", 9)])
def test_the_fisher_preconditioner_keeps_the_optimum_and_resumes(frozen, pause, python_steps, monkeypatch, tmp_path):
    source, data = TAGGER.replace("0.01", "1e-4") + "param first[3]\nfactor start: first[y[0]]", sentences(60)
    _, plain = trained(source, data, freeze=frozen)
    made, make = [], fisher.fisher_preconditioner
    monkeypatch.setattr(fisher, "fisher_preconditioner", lambda *given: made.append(make(*given)) or made[-1])
    monkeypatch.setattr(fisher, "MIN_SAMPLES", 1)
    monkeypatch.setattr(fisher, "_SAMPLES_A_THREAD", 10)
    monkeypatch.setattr(optimisers, "_MIN_SUBSET", 30)
    model, history = trained(source, data, freeze=frozen)
    # Without W, the steps on the subset gain nothing for the other samples, and are undone.
    assert (history[0]["objective"] == plain[0]["objective"]) == bool(frozen)
    further = model.fit(data, freeze=frozen, epochs=1)  # here those steps would do harm
    assert all(record["objective"] <= history[-1]["objective"] * (1 + 1e-9) for record in further)
    assert made[0] and history[-1]["objective"] == pytest.approx(plain[-1]["objective"], rel=1e-4)
    path = tmp_path / "run.safetensors"
    trained(source, data, freeze=frozen, checkpoint=path, callback=lambda record: record["epoch"] == pause)
    _, resumed = trained(source, data, freeze=frozen, checkpoint=path, resume=True)
    assert [record["objective"] for record in resumed] == [record["objective"] for record in history]


def test_threads_that_share_the_steps_in_c_change_only_the_rounding(python_steps, monkeypatch):
    source, data, options = RUNS["dense adam, sheared"]
    expected, _ = trained(source, data, **options)
    monkeypatch.setattr(oracle, "_WORK_OF_A_THREAD", 1)
    models = [ebmdsl.compile(source=source, dtype="float64", threads=3) for _ in range(2)]
    with mock.patch.object(oracle, "NativeOracle", side_effect=oracle.NativeOracle) as opened:
        for model in models:
            model.fit(data, **options)
    assert opened.call_args.args[-1] == 3
    assert not python_steps
    for name, values in expected.params.items():
        assert_allclose(models[0].params[name], values, rtol=1e-6, atol=1e-8)
        assert_array_equal(models[0].params[name], models[1].params[name])
    with pytest.raises(ebmdsl.NumericError, match="keeps the last good parameters"):
        models[0].fit(data, optimizer="sgd", learning_rate=1e100, epochs=3)
