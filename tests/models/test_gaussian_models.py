"""The bundled Kalman model and Gaussian HMM. Their full runs are in benchmarks/gaussians.py."""

import itertools

import numpy as np
from numpy.testing import assert_allclose
from scipy.special import softmax
from scipy.stats import norm

import ebmdsl
from tests.support.paths import MODELS


def test_kalman_learns_a_rotation_and_fills_in_missing_observations():
    random, turn = np.random.default_rng(0), 0.95 * np.exp(0.3j)
    states = random.normal(size=(10, 60, 2)) @ [1, 1j]
    for t in range(1, 60):
        states[:, t] += turn * states[:, t - 1]
    clean = 100 + np.stack([states.real, states.imag, states.real - states.imag], -1)
    seen = np.where(is_missing := random.random(clean.shape) < 0.2, np.nan, random.normal(clean, 0.5))
    model = ebmdsl.compile(MODELS / "kalman.ebm", threads=1)
    model.fit({"x": seen}, starts=1)
    assert_allclose(np.sort_complex(np.linalg.eigvals(model.params["A"])), [turn.conjugate(), turn], atol=0.04)
    assert_allclose(np.exp(model.params["log_noise"]), 0.5, atol=0.15)
    filled = np.array([answer["x"] for answer in model.predict({"x": seen}, clamp=True)])
    assert abs(filled - clean)[is_missing].mean() < 0.6 < 2 < abs(100 - clean).mean()


def test_gaussian_hmm_finds_its_states_and_gives_their_likelihood():
    random, means = np.random.default_rng(0), np.array([[0.9, -0.5], [1.1, -0.5], [1.0, -0.7]])
    states = np.cumsum(random.random((20, 15)) < 0.3, 1) % 3
    data = {"x": random.normal(means[states], 0.04)}
    model = ebmdsl.compile(MODELS / "gaussian_hmm.ebm", consts={"states": 3, "inputs": 2}, threads=1)
    model.fit(data)
    first, steps, found, logs = (model.params[name] for name in ("first", "A", "mu", "log_deviation"))
    assert_allclose(found[np.argsort(found[:, 0])], means[[0, 2, 1]], atol=0.02)
    x, likelihood = data["x"][0, :4], 0
    for path in map(list, itertools.product(range(3), repeat=4)):
        prior = softmax(-first)[path[0]] * softmax(-steps, 1)[path[:-1], path[1:]].prod()
        likelihood += prior * norm(found[path], np.exp(logs[path])).pdf(x).prod()
    assert_allclose(model.free_energy([{"x": x}]), -np.log(likelihood), rtol=1e-4)
