"""Annealed importance sampling on graphs that are given too little memory for elimination."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.enumeration import randomise

GRID = """
size H
input x[H, 3] : real
output s[H, 3] : 3
param A[3, 3]
factor own for i in H, j in 3: x[i, j] * s[i, j] + 5
factor across for i in H, j in 3: A[s[i, j], s[i, j + 1]]
factor down for i in H, j in 3: A[s[i, j], s[i + 1, j]]
forbid corner: s[0, 0] == 1
"""
SAMPLES = [
    {"x": np.random.default_rng(0).normal(size=(3, 3)), "s": [[None, 1, None], [None, {0, 2}, None], [None] * 3]},
    {"x": np.random.default_rng(1).normal(size=(2, 3)), "s": [[None] * 3, [0, None, None]]},
]


def _model(source=GRID, backend="c", **options):
    model = ebmdsl.compile(source=source, backend=backend, dtype="float64", inference=ebmdsl.Inference(**options))
    randomise(model)
    return model


@pytest.mark.parametrize("clamp", [False, True])
def test_the_estimate_is_within_its_error(clamp):
    values, errors = _model(memory=1e-9, iterations=1100, draws=20).free_energy_estimate(SAMPLES, 0.7, clamp).T
    exact, no_errors = _model().free_energy_estimate(SAMPLES, 0.7, clamp).T
    assert_allclose(exact, _model().free_energy(SAMPLES, 0.7, clamp))
    assert not no_errors.any() and (errors > 0).all() and (errors < 0.05).all()
    assert (abs(values - exact) < 4 * errors).all()


def test_numpy_takes_the_same_steps_as_c():
    found, expected = (_model(backend=backend, memory=1e-9, iterations=3, draws=2) for backend in ("numpy", "c"))
    assert_allclose(found.free_energy_estimate(SAMPLES), expected.free_energy_estimate(SAMPLES))


def test_on_cuda(cuda):
    values, errors = _model(backend="cuda", memory=1e-9, iterations=60, draws=10).free_energy_estimate(SAMPLES).T
    assert (errors < 0.3).all() and (abs(values - _model().free_energy(SAMPLES)) < 4 * errors).all()


def test_it_serves_a_loss_and_says_so():
    model = _model(method="ais", memory=1e-9, iterations=50, draws=1000)
    with pytest.warns(ebmdsl.EbmWarning, match="annealed importance sampling with a standard error of up to 0.0"):
        value, gradients = model.loss_and_grad(SAMPLES, "softmin(E over all)")
    expected, expected_gradients = _model().loss_and_grad(SAMPLES, "softmin(E over all)")
    assert value == pytest.approx(expected, abs=0.1)
    assert_allclose(gradients["A"], expected_gradients["A"], atol=0.25)
    assert "annealed importance sampling (1000 chains of 50 sweeps)" in model.plan


def test_a_hard_constraint_on_a_pair_is_refused():
    model = _model(GRID + "forbid same: s[0, 1] == s[1, 2]", memory=1e-9)
    with pytest.raises(ebmdsl.PlanError, match="a hard constraint on several variables"):
        model.free_energy_estimate(SAMPLES)
