"""Smooth convex energies: which the compiler recognises, and their minima and integrals against SciPy's."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.special import logsumexp

import ebmdsl
from ebmdsl.inference.continuous import minima, quadrature

pytestmark = pytest.mark.filterwarnings("ignore:.* approximate, by:ebmdsl.EbmWarning")

ITEMS = """
input right[8] : 2
input a : real[8]
input centre : real
input scale : real
latent theta : real
let u = (theta - centre) / scale
factor prior: u ** 2 / 2
factor item for j in 8: softplus(a[j] * u) - right[j] * a[j] * u
"""
MODELS = {dtype: ebmdsl.compile(source=ITEMS, dtype=dtype) for dtype in ("float32", "float64")}


@pytest.mark.parametrize(
    ("factor", "is_convex"),
    [
        ("softplus(w * y[0] - x) + exp(y[1] ** 2) - x * y[0]", True),
        ("exp(w) * (y[0] - y[1]) ** 4 / (2 * x ** 2) + y[0] * y[0]", True),
        ("log(1 + exp(-y[0])) - log(sigmoid(y[1])) + logsumexp(y)", True),
        ("exp(y[0]) if x > 0 else sqnorm(y)", True),
        ("w * exp(y[0])", False),
        ("-softplus(y[0])", False),
        ("exp(-(y[0] ** 2))", False),
        ("(y[0] ** 2 - 1) ** 2", False),
        ("y[0] * y[1] + exp(y[0])", False),
        ("y[0] ** 3", False),
        ("1 / y[0]", False),
        ("exp(y[0]) if y[1] > 0 else 0", False),
        ("softplus(abs(y[0]))", False),
        ("log(exp(y[0]) - 1)", False),
        ("softmin(y)", False),
    ],
)
def test_what_is_known_to_be_smooth_and_convex(factor, is_convex):
    model = ebmdsl.compile(source=f"input x : real\noutput y : real[2]\nparam w\nfactor f: {factor} + w * x")
    assert model.engine.program.energy.is_convex == is_convex


@settings(max_examples=12)
@given(
    st.integers(0, 999),
    st.sampled_from([0.3, 2, 30]),
    st.sampled_from([(0, 1), (20, 0.05), (-300, 100), (1e9, 1)]),
    st.sampled_from([("float32", 2e-4), ("float64", 1e-6)]),
)
def test_a_latent_ability_is_integrated_out_at_any_scale(seed, steepness, units, precision):
    random, (centre, scale), (dtype, error) = np.random.default_rng(seed), units, precision
    rights, slopes = random.integers(2, size=(6, 8)), np.float32(steepness * random.normal(size=(6, 8)))
    data = [{"right": r, "a": a, "centre": centre, "scale": scale} for r, a in zip(rights, slopes, strict=True)]
    u, step = np.linspace(-9, 9, 18001, retstep=True)
    logits = slopes[..., None] * u
    heights = -(u**2) / 2 - (np.logaddexp(0, logits) - rights[..., None] * logits).sum(1)
    assert_allclose(MODELS[dtype].free_energy(data), -logsumexp(heights, 1) - np.log(step * scale), atol=error)
    means = [(each["theta"][0] - centre) / scale for each in MODELS[dtype].marginals(data)]
    assert_allclose(means, np.exp(heights - logsumexp(heights, 1, keepdims=True)) @ u, atol=1e-3)


@pytest.mark.parametrize("stiffness", [1, 400])
def test_a_slanted_ridge_needs_no_search(stiffness):
    source = f"output y : real[2]\nfactor f: {stiffness} * (y[0] - y[1]) ** 2 + y[0] ** 2 + softplus(y[0])"
    u, step = np.linspace(-9, 9, 2001, retstep=True)
    expected = -logsumexp(-(u**2) - np.logaddexp(0, u)) - np.log(step * np.sqrt(np.pi / stiffness))
    with mock.patch.object(quadrature, "integrate", side_effect=AssertionError):
        assert ebmdsl.compile(source=source).free_energy([{}])[0] == pytest.approx(expected, abs=1e-4)


def test_a_convex_minimum_needs_one_start():
    model = ebmdsl.compile(source="input x : real[5]\noutput y : real[5]\nfactor f: sqnorm(y - x) + 4 * logsumexp(y)")
    x = np.array([3.0, -40, 2, 0, 2.5])
    with mock.patch.object(minima, "_from_many_starts", side_effect=AssertionError):
        answer = model.predict([{"x": x}])[0]
    assert answer.converged
    assert_allclose(answer["y"], minimize(lambda y: ((y - x) ** 2).sum() + 4 * logsumexp(y), x).x, atol=1e-3)
