"""Dense models in one native call, against the solver in NumPy, which the other tests check by enumeration."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl import Inference
from ebmdsl.inference.dense.problem import DenseProblem
from ebmdsl.learn import checkpoint
from ebmdsl.learn.minibatches import GradientOracle
from ebmdsl.runtime import blocking
from tests.support.dense import LAYERED, LOSS, compile_as, counting_as_large, layered_samples
from tests.support.enumeration import randomise
from tests.support.training import assert_resumes

pytestmark = pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")

RBM = """output v[40] : 2
latent h[70] : 2
param W[40, 70] = normal(0.1)
param a[40]
factor pairs: -(v @ W @ h) - dot(a, v)
loss contrastive_divergence(2, 1)"""
RANDOM = np.random.default_rng(0)
SAMPLES = layered_samples(35, RANDOM)
PARTLY_LABELLED = [sample | {"v": [None, None, *sample["v"][2:]], "s": [None] * 5} for sample in SAMPLES]
BITS = {"v": (RANDOM.random((50, 40)) < 0.2).astype(int)}


@pytest.fixture(autouse=True)
def _fused_and_large(generated):
    with counting_as_large():
        yield


def _in_c_and_numpy(monkeypatch, measure, source=LAYERED, method="mean_field", **options):
    """The results of `measure` in one native call, which must then make no problem in Python; and in NumPy."""
    found = []
    for backend in ("numpy", "c"):
        inference = Inference(method, memory=1e-9, iterations=6, **options)
        randomise(model := compile_as("dense", source, backend=backend, dtype="float64", inference=inference))
        with monkeypatch.context() as patch:
            if backend == "c":
                patch.setattr(DenseProblem, "__init__", None)
            found.append(measure(model))
    return found


@pytest.mark.parametrize(
    ("loss", "samples"),
    [(LOSS, SAMPLES), (LOSS, PARTLY_LABELLED), (LOSS, SAMPLES[:1]), ("pseudo_likelihood(0.7)", SAMPLES)],
)
def test_losses_and_gradients(monkeypatch, loss, samples):
    def measure(model):
        data = model.read(samples)
        return [model.loss_and_grad(data, loss) for _ in range(2)]  # in the second, the chains go on

    for (expected, gradients), (value, found) in zip(*_in_c_and_numpy(monkeypatch, measure, damping=0.1), strict=True):
        assert_allclose(value, expected, rtol=1e-9)
        for name, gradient in gradients.items():
            assert_allclose(found[name], gradient, rtol=1e-7, atol=1e-10, err_msg=name)


def test_an_estimate_anneals_and_does_not_take_the_mean_field():
    found = []
    for backend in ("numpy", "c"):
        inference = Inference("mean_field", memory=1e-9, iterations=6, draws=4)
        randomise(model := compile_as("dense", LAYERED, backend=backend, dtype="float64", inference=inference))
        found.append(model.free_energy_estimate(SAMPLES[:2]))
    assert (found[0][:, 1] > 0).all()
    assert_allclose(*found, rtol=1e-6)


@pytest.mark.parametrize(("samples", "clamp"), [(SAMPLES, True), (PARTLY_LABELLED, True), (SAMPLES[:3], False)])
@pytest.mark.parametrize("method", ["auto", "local"])
def test_queries(monkeypatch, samples, clamp, method):
    def measure(model):
        return model.predict(samples, clamp, "min"), model.marginals(samples, 0.7, clamp)

    (answers, marginals), (found, found_marginals) = _in_c_and_numpy(monkeypatch, measure, method=method)
    assert [(dict(each), each.exact) for each in found] == [(dict(each), each.exact) for each in answers]
    assert_allclose([each.energy for each in found], [each.energy for each in answers])
    for own, expected in zip(found_marginals, marginals, strict=True):
        assert (own.exact, own.converged) == (expected.exact, expected.converged)
        for name in expected:
            assert_allclose(own[name], expected[name], atol=1e-10)


def test_an_approximate_loss_says_so():
    model = compile_as("dense", LAYERED, dtype="float64", inference=Inference("mean_field", memory=1e-9, iterations=1))
    randomise(model)
    with pytest.warns(ebmdsl.EbmWarning, match="by mean field and .*annealing.*least 35 of its samples .35 not known"):
        model.loss_and_grad(SAMPLES, LOSS)


def test_steps_in_c_are_those_in_numpy(monkeypatch):
    def trained(**options):
        model = compile_as("dense", RBM, dtype="float64", **options)
        model.fit(BITS, epochs=3, batch_size=17)
        return model.params["W"]

    expected = trained(backend="numpy", threads=1)
    monkeypatch.setattr(GradientOracle, "gradient", None)
    assert_allclose(trained(threads=2), expected, rtol=1e-6)


def test_persistent_chains_in_c_resume_exactly(monkeypatch, tmp_path):
    monkeypatch.setattr(checkpoint.Checkpoint, "is_due", True)
    monkeypatch.setattr(GradientOracle, "gradient", None)
    assert_resumes(RBM, BITS, {"epochs": 5, "batch_size": 17}, tmp_path / "run.safetensors", dtype="float64")


@pytest.mark.parametrize(("before", "after"), [("numpy", "c"), ("c", "numpy"), ("numpy", "numpy")])
def test_chains_go_on_under_another_back_end_or_other_blocks(monkeypatch, tmp_path, before, after):
    def trained(backend, **options):
        model = compile_as("dense", RBM, dtype="float64", backend=backend, threads=1)
        model.fit(BITS, epochs=4, batch_size=17, **options)
        return model.params["W"]

    path = tmp_path / "run.safetensors"
    with monkeypatch.context() as patch:
        patch.setattr(blocking, "_BLOCK_BYTES", 1)
        patch.setattr(blocking, "_LARGEST_BLOCK_BYTES", 1)
        stopped = trained(before, checkpoint=path, callback=lambda record: record["epoch"] == 2)
    expected = trained("numpy")
    assert not np.allclose(stopped, expected)
    assert_allclose(trained(after, checkpoint=path, resume=True), expected, rtol=1e-6)


def test_faults_get_the_usual_errors():
    model = compile_as("dense", RBM, dtype="float64")
    model.params["W"] = np.full((40, 70), np.inf)
    with pytest.raises(ebmdsl.NumericError, match=r"sample 0.*factor 'pairs'.* gives NaN"):
        model.loss_and_grad(BITS)
