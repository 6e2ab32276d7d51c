"""The approximate methods on matrices, against exact answers on models that are made to count as large and wide."""

import collections

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl import Inference
from ebmdsl.inference.dense import listing
from tests.support.dense import compile_as, counting_as_large
from tests.support.enumeration import assert_slope, randomise

pytestmark = pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")

COMMON = "input x : real\nparam a[4]\nfactor own: x * dot(a, v)\n"
MODELS = {
    "layers": COMMON
    + """output v[4] : 2
latent h[3] : 2
latent g[2] : 3
param W[4, 3]
param V[3, 2, 2, 3]
factor first: v @ W @ h
factor second for j in 3, k in 2: V[j, k, h[j], g[k]] / 2""",
    "all pairs": COMMON
    + """output v[4] : 5
param J[4, 4, 5, 5]
factor pairs for i in 4, j in i: J[i, j, v[i], v[j]] / 2
forbid never: v[0] == 2""",
}
SAMPLES = [{"x": 0.5, "v": [0, None, None, 1]}, {"x": -1, "v": [None, 1, {0, 1}, None]}]


@pytest.fixture(autouse=True)
def _large():
    with counting_as_large():
        yield


def _pair(name, method="auto", backend="numpy", **options):
    """The model with too little memory for elimination, and an exact one."""
    inference = Inference(method, memory=1e-9, **options)
    dense = compile_as("dense", MODELS[name], backend=backend, dtype="float64", inference=inference)
    exact = compile_as("graph", MODELS[name], dtype="float64")
    randomise(dense), randomise(exact)
    return dense, exact


each_model = pytest.mark.parametrize("name", MODELS)
clamped_or_not = pytest.mark.parametrize("clamp", [False, True])


@each_model
@clamped_or_not
def test_annealed_importance_sampling_is_within_its_error(name, clamp):
    dense, exact = _pair(name, iterations=30, draws=200)
    values, errors = dense.free_energy_estimate(SAMPLES, 0.7, clamp).T
    assert (errors > 0).all() and (errors < 0.03).all()
    assert (abs(values - exact.free_energy(SAMPLES, 0.7, clamp)) < 4 * errors).all()
    with pytest.warns(ebmdsl.EbmWarning, match="annealed importance sampling with a standard error of up to"):
        assert_allclose(dense.free_energy(SAMPLES, 0.7, clamp), values)


@each_model
@pytest.mark.parametrize("method", ["ais", "gibbs"])
def test_sampled_marginals_and_gradients(name, method):
    dense, exact = _pair(name, method, iterations={"ais": 10, "gibbs": 100}[method], draws=2000)
    for found, expected in zip(dense.marginals(SAMPLES, clamp=True), exact.marginals(SAMPLES, clamp=True), strict=True):
        assert not found.exact and found.converged
        assert_allclose(found["v"], expected["v"], atol=0.05)
    found, expected = (model.loss_and_grad(SAMPLES, "softmin(E over all)")[1] for model in (dense, exact))
    for key, gradient in expected.items():
        assert_allclose(found[key], gradient, atol=0.05)


@each_model
def test_mean_field_is_an_upper_bound_with_a_gradient(name):
    dense, exact = _pair(name, tolerance=1e-10)
    loss = "softmin(E over truth, 0.7)"
    (value, gradients), least = dense.loss_and_grad(SAMPLES, loss), exact.loss_and_grad(SAMPLES, loss)[0]
    assert least < value < least + 0.5
    assert_slope(dense, lambda: dense.loss_and_grad(SAMPLES, loss)[0], gradients)


@each_model
@clamped_or_not
def test_annealing_finds_the_minimum(name, clamp):
    dense, exact = _pair(name, draws=16)
    found, expected = (model.predict(SAMPLES, clamp, "min") for model in (dense, exact))
    assert [dict(answer) for answer in found] == [dict(answer) for answer in expected]
    assert_allclose([answer.energy for answer in found], [answer.energy for answer in expected])
    assert not found[0].exact
    loss = f"min(E over {'truth' if clamp else 'all'})"
    assert_allclose(dense.loss_and_grad(SAMPLES, loss)[1]["a"], exact.loss_and_grad(SAMPLES, loss)[1]["a"])


@each_model
@clamped_or_not
@pytest.mark.parametrize("latents", ["min", "sum"])
def test_the_best_few_come_from_a_search_around_the_minimum(name, clamp, latents):
    dense, exact = _pair(name, draws=16)
    found = dense.nbest(SAMPLES, 5, clamp, latents=latents)
    for own, everything in zip(found, exact.nbest(SAMPLES, 625, clamp, latents=latents), strict=True):
        values = {tuple(answer["v"]): answer.energy for answer in everything}
        assert len({tuple(answer["v"]) for answer in own}) == len(own) == min(5, len(values))
        assert own[0]["v"] == everything[0]["v"] and not own[0].exact
        energies, slack = [answer.energy for answer in own], 0.5 if (name, latents) == ("layers", "sum") else 1e-9
        assert energies == sorted(energies)
        assert_allclose(energies, [values[tuple(answer["v"])] for answer in own], atol=slack)


def test_the_best_few_with_independent_latents_summed_out():
    source = "output v[6] : 2\nlatent h[3] : 2\nparam W[6, 3]\nparam a[6]\nfactor f: v @ W @ h / 4 + dot(a, v)"
    dense = compile_as("dense", source, dtype="float64", inference=Inference(memory=1e-9))
    randomise(dense), randomise(exact := compile_as("graph", source, dtype="float64"))
    found, expected = (model.nbest([{}, {}], 9, latents="sum")[1] for model in (dense, exact))
    assert [answer["v"] for answer in found] == [answer["v"] for answer in expected]
    assert_allclose([answer.energy for answer in found], [answer.energy for answer in expected])


@each_model
def test_draws_follow_the_marginals_and_not_the_batch(name):
    dense, exact = _pair(name, iterations=100, draws=200)
    draws = dense.sample(SAMPLES, 1000, clamp=True)
    for own, expected in zip(draws, exact.marginals(SAMPLES, clamp=True), strict=True):
        assert own[0].converged and not own[0].exact
        for element, probabilities in enumerate(expected["v"]):
            counts = collections.Counter(draw["v"][element] for draw in own)
            assert_allclose([counts[value] / 1000 for value in range(len(probabilities))], probabilities, atol=0.07)
    assert dense.sample(SAMPLES[:1], 1000, clamp=True)[0] == draws[0]


@each_model
def test_long_chains_of_contrastive_divergence_give_the_gradient_of_the_likelihood(name):
    dense, exact = compile_as("dense", MODELS[name], dtype="float64"), _pair(name)[1]
    randomise(dense)
    data = {"x": np.full(3000, 0.5), "v": np.tile([0, 1, 1, 0], (3000, 1))}
    found = dense.loss_and_grad(data, "mean(E over samples(truth, 10, 0))")[1]
    for key, gradient in exact.loss_and_grad(SAMPLES[:1], "softmin(E over all)")[1].items():
        assert_allclose(found[key], gradient, atol=0.05)


def test_labels_that_leave_no_value_are_forbidden():
    dense, _ = _pair("all pairs")
    with pytest.raises(ebmdsl.ImpossibleError, match="its labels are forbidden by forbid 'never'"):
        dense.free_energy([SAMPLES[0], {"x": 0, "v": [2, None, None, None]}], clamp=True)


@each_model
def test_cuda_takes_the_same_steps(name, cuda):
    def results(backend):
        model = _pair(name, backend=backend, iterations=4, draws=3)[0]
        draws = [draw["v"] for own in model.sample(SAMPLES, 3) for draw in own]
        gradient = model.loss_and_grad(SAMPLES, "softmin(E over truth) - min(E over all)")[1]["a"]
        return [model.free_energy_estimate(SAMPLES), draws, gradient]

    for found, expected in zip(results("cuda"), results("numpy"), strict=True):
        assert_allclose(found, expected, rtol=1e-9)


def test_check_describes_the_plan():
    source = "output v[784] : 2\nlatent h[500] : 2\nparam W[784, 500]\nfactor pairs: v @ W @ h\nloss nll()"
    text = ebmdsl.compile(source=source).plan
    assert "a matrix of 784 x 500 between v and h, for 392,000 pairs" in text
    assert "softmin(E over truth, beta = 1): in closed form" in text
    assert "free_energy: annealed importance sampling (32 chains of 1,000 sweeps)" in text
    assert "softmin(E over all, beta = 1): annealed importance sampling" in text


@pytest.mark.parametrize(("own", "method"), [("", "annealed importance"), (COMMON, "mean field")])
def test_the_likelihood_of_a_large_model_lists_no_pairs(monkeypatch, own, method):
    source = own + "output v[4] : 2\nlatent h[3] : 2\nparam W[4, 3]\nfactor f: v @ W @ h / 4\nloss nll()"
    dense = compile_as("dense", source, dtype="float64", inference=Inference(memory=1e-9, iterations=20, draws=500))
    randomise(dense), randomise(exact := compile_as("graph", source, dtype="float64"))
    monkeypatch.setattr(listing, "Chunk", None)
    data = {"x": [0.5, -1], "v": [[0, 1, 1, 0], [1, 1, 0, 0]]}
    with pytest.warns(ebmdsl.EbmWarning, match=f"approximate, by {method}"):
        value, gradients = dense.loss_and_grad(data)
    assert_allclose(value, (expected := exact.loss_and_grad(data))[0], atol=0.05)
    assert_allclose(gradients["W"], expected[1]["W"], atol=0.03)
