"""Score matching: its value in closed form, its second derivatives, and the energy with latents summed out."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.errors import ModelError, PlanError
from tests.support.enumeration import randomise

LOSS = "\nloss score_matching(0.3)"
NET = """
size T
input  x[T] : real
output y[T] : real[2]
output z : 2
param pull[2]
net F = dense(5) >> softplus >> dense(3) >> tanh >> dense(1)
factor deep for t in T: F(y[t])[0] * x[t]
factor smooth for t in T: pull[z] * sqrt(1 + sqnorm(y[t] - y[t-1]))
factor spread: logsumexp([pull[0] * y[t][1] for t in T]) + min([y[t][0] ** 2 * pull[1] for t in T])
"""
NET_SAMPLES = [
    {"x": [1, -0.5, 2], "y": [[0.1, 0.2], [1, -1], [0.5, 0]], "z": 1},
    {"x": [0.7], "y": [[2, -0.3]], "z": 0},
]
ENERGIES = {
    "a net, neighbours and reductions": (NET, NET_SAMPLES),
    "convolution and pooling": (
        "output y : real[6, 6]\nnet F = conv2d(2, 2) >> tanh >> pool(2, 1) >> conv2d(2, 2) >> softplus >> mean_pool(2)"
        "\nfactor f: sqnorm(F(y))",
        None,
    ),
    "matrices that read the output": (
        "output y : real[2]\nparam A[2, 2]\nlet S = [[y[i] * y[j] + (i == j) for j in 2] for i in 2] + A @ transpose(A)"
        "\nfactor f: logdet(S) + dot(y, solve(S, A[0]))",
        None,
    ),
    "an output that nothing reads": ("output y : real\noutput u : real\nparam a\nfactor f: a * y ** 4", None),
    "a missing label": (
        "output y[3] : real\nparam a\nfactor f for i in 3: y[i] ** 2\nfactor g for i in 3: tanh(a) * y[i-1] * y[i]",
        [{"y": [0.5, None, 1]}, {"y": [None] * 3}, {"y": [0, 1, 2]}],
    ),
}
# One density, with a latent and with that summed out by hand.
WITH_AND_WITHOUT_LATENT = {
    "discrete": (
        "output y : real[2]\nparam c[3, 2]\nlatent k : 3\nfactor f: sqnorm(y - c[k])",
        "output y : real[2]\nparam c[3, 2]\nfactor f: softmin([sqnorm(y - c[k]) for k in 3])",
    ),
    "real": (
        "output y : real[2]\nparam c[2]\nlatent z : real\nfactor f: sqnorm(y - c * z) + z ** 2",
        "output y : real[2]\nparam c[2]\nfactor f: sqnorm(y) - dot(c, y) ** 2 / (1 + sqnorm(c))",
    ),
}


def assert_same_results(models, samples, tolerance):
    for name, values in randomise(models[1]).items():
        models[0].params[name] = values
    (expected, slopes), (value, gradients) = (model.loss_and_grad(samples) for model in models)
    assert_allclose(value, expected, rtol=tolerance)
    for name, gradient in gradients.items():
        assert_allclose(gradient, slopes[name], atol=tolerance * (1 + np.abs(slopes[name]).max()), err_msg=name)


def test_the_value_for_a_gaussian_is_its_expectation():
    model = ebmdsl.compile(source="output y : real[2]\nparam a = 3\nfactor f: a * sqnorm(y) / 2", dtype="float64")
    value, gradients = model.loss_and_grad([{"y": [1, -2]}] * 50, "score_matching(0.5, draws = 1000)")
    assert_allclose(value, 9 * 5 + 2 * (3 * 0.5 - 1 / 0.5) ** 2, rtol=1e-3)
    assert_allclose(gradients["a"], 2 * 3 * 5 + 2 * (3 * 0.5 - 1 / 0.5), rtol=1e-3)


@pytest.mark.parametrize("case", ENERGIES)
def test_second_derivatives_agree_with_finite_differences(case):
    source, samples = ENERGIES[case]
    randomise(model := ebmdsl.compile(source=source + LOSS, backend="numpy"))
    assert max(model.check_gradients(samples).values()) < 1e-6


def test_back_ends_agree(any_backend, request):
    request.getfixturevalue("generated" if any_backend == "c" else "monkeypatch")
    options = ({"backend": "numpy", "dtype": "float64"}, {"backend": any_backend})
    assert_same_results([ebmdsl.compile(source=NET + LOSS, **chosen) for chosen in options], NET_SAMPLES, 1e-4)


@pytest.mark.parametrize("case", WITH_AND_WITHOUT_LATENT)
def test_latents_are_summed_out(case, any_backend):
    models = [ebmdsl.compile(source=source + LOSS, backend=any_backend) for source in WITH_AND_WITHOUT_LATENT[case]]
    assert_same_results(models, [{"y": [0.5, -1]}, {"y": [2, 0.1]}], 1e-4)


def test_noise_keeps_within_the_bounds():
    model = ebmdsl.compile(source="output y : real in [0, 1]\nparam a = 1\nfactor f: a * sqrt(y) * sqrt(1 - y)")
    assert np.isfinite(model.loss_and_grad([{"y": 0.0}, {"y": 0.99}], "score_matching(0.5, 100)")[0])


def test_each_evaluation_draws_new_noise():
    model = ebmdsl.compile(source="output y : real\nparam a = 1\nfactor f: a * y ** 2" + LOSS)
    assert model.loss_and_grad([{"y": 1}])[0] != model.loss_and_grad([{"y": 1}])[0]


def test_what_it_cannot_serve_is_refused():
    with pytest.raises(ModelError, match="score matching adds noise to real outputs, and this model has none"):
        ebmdsl.compile(source="output y : 2\nparam w\nfactor f: w * y" + LOSS)
    model = ebmdsl.compile(source="output y : real\nlatent z : real\nparam a = 1\nfactor f: a * (y - z) ** 4" + LOSS)
    with pytest.raises(PlanError, match="sample 0: score matching with latents or missing labels needs exact"):
        model.loss_and_grad([{"y": 1}])


def test_training_recovers_a_full_covariance_plus_that_of_the_noise():
    covariance, noise = np.array([[2, 0.9, -0.5], [0.9, 1, 0.2], [-0.5, 0.2, 1.5]]), 0.5
    y = np.random.default_rng(0).multivariate_normal([1, -2, 0], covariance, 2000)
    source = "output y : real[3]\nparam mu[3]\nparam R[3, 3] = normal(0.5)\nfactor f: sqnorm(R @ (y - mu)) / 2"
    model = ebmdsl.compile(source=source)
    model.fit({"y": y}, loss=f"score_matching({noise})")
    expected = np.cov(y.T) + noise**2 * np.eye(3)
    assert np.linalg.norm(model.covariance([{}])[0] - expected) < 0.05 * np.linalg.norm(expected)


def test_training_through_solve_leaves_a_nearly_singular_start():
    source = "output y : real[2]\nparam mu[2]\nparam L[2, 2] = [[0.3, 0.1], [0.3, 0.13]]\n"
    model = ebmdsl.compile(source=source + "factor f: dot(y - mu, solve(L @ transpose(L), y - mu)) / 2" + LOSS)
    points = np.random.default_rng(0).multivariate_normal([1, -2], [[1, 0.6], [0.6, 0.8]], 1000)
    model.fit({"y": points}, epochs=30)
    assert_allclose(model.covariance([{}])[0], np.cov(points.T) + 0.09 * np.eye(2), rtol=0.15)


def test_the_noise_does_not_mislead_the_choice_of_a_learning_rate():
    random = np.random.default_rng(0)
    x = random.normal(size=200)
    source = "input x : real\noutput y : real\nparam w\nparam b\nparam a\nfactor f: exp(a) * (y - w * x - b) ** 2 / 2"
    model = ebmdsl.compile(source=source)
    model.fit({"x": x, "y": 1000 * (x + random.normal(0, 0.4, 200))}, loss="score_matching(300)")
    assert_allclose([model.params["w"], np.exp(-model.params["a"] / 2)], [1000, 500], rtol=0.15)
