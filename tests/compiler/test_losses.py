"""Identities between the standard losses."""

import functools
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ebmdsl
from tests.support.enumeration import randomise

CHAIN = """
size T
input x[T] : real[2]
output y[T] : 3
param W[3, 2]
param A[3, 3]
param shift
factor emit for t in T: dot(W[y[t]], x[t])
factor link for t in T: A[y[t-1], y[t]]
factor constant: shift
"""
BINARY = "input x : real[2]\noutput y : 2\nparam W[2, 2]\nfactor f: dot(W[y], x)"
SEEDS = st.integers(0, 10**6)


@functools.cache
def compiled(source):
    return ebmdsl.compile(source=source, dtype="float64")


def random_case(source, seed):
    model, random = compiled(source), np.random.default_rng(seed)
    randomise(model, seed)
    shape = (4,) if source is CHAIN else ()
    return model, [{"x": random.normal(size=(*shape, 2)), "y": random.integers(2, size=shape)}]


def assert_same_loss(model, data, first, second, tolerance):
    (a, gradient_a), (b, gradient_b) = (model.loss_and_grad(data, loss) for loss in (first, second))
    assert a == pytest.approx(b, abs=tolerance)
    np.testing.assert_allclose(gradient_a["W"], gradient_b["W"], atol=tolerance)


@given(SEEDS)
def test_soft_losses_tend_to_hard_ones(seed):
    model, data = random_case(CHAIN, seed)
    assert_same_loss(model, data, "nll(1e7)", "perceptron()", 1e-5)
    assert_same_loss(model, data, "softmax_margin(1e7)", "structured_hinge()", 1e-5)
    assert_same_loss(model, data, "free_energy_loss(2)", "energy_loss()", 1e-12)


@given(SEEDS)
def test_losses_coincide_on_one_binary_output(seed):
    model, data = random_case(BINARY, seed)
    assert_same_loss(model, data, "nll()", "log_loss(epsilon = 0.1)", 1e-12)
    assert_same_loss(model, data, "structured_hinge()", "hinge(1)", 1e-12)


@given(SEEDS)
def test_the_structured_hinge_bounds_the_cost_of_the_prediction(seed):
    model, data = random_case(CHAIN, seed)
    mistakes = (model.predict(data)[0]["y"] != data[0]["y"]).sum()
    assert model.loss_and_grad(data, "structured_hinge()")[0] >= mistakes - 1e-12


@given(SEEDS, st.floats(-1000, 1000))
def test_a_constant_moves_no_marginal_and_no_difference(seed, shift):
    model, data = random_case(CHAIN, seed)

    def figures():
        losses = [model.loss_and_grad(data, f"{name}()")[0] for name in ("nll", "hinge", "mce", "mee", "perceptron")]
        return [*losses, *model.marginals(data)[0]["y"].flat]

    before = figures()
    model.params["shift"] = shift
    assert figures() == pytest.approx(before, abs=1e-9)


def test_with_no_energy_the_free_energy_counts_configurations(backend):
    model = ebmdsl.compile(source="size T\noutput y[T] : 3\nlatent z : 2", backend=backend)
    assert model.free_energy([{"T": 5}, {"T": 0}], beta=2) == pytest.approx([-math.log(486) / 2, -math.log(2) / 2])


def test_lvq2_is_zero_where_both_energies_are():
    model, data = random_case(BINARY, 0)
    model.params["W"] = np.zeros((2, 2))
    value, gradients = model.loss_and_grad(data, "lvq2()")
    assert value == 0 and not gradients["W"].any()
