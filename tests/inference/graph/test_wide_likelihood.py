"""Sums over graphs too wide to solve: a loss takes bounds that only raise it, and no estimate leaves its bounds."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import ebmdsl
from ebmdsl import Inference
from tests.support.enumeration import assert_gradients, softmin
from tests.support.random_graphs import agrees_with_labels, all_energies, model_for, random_graph

pytestmark = pytest.mark.filterwarnings("ignore:.*is approximate:ebmdsl.EbmWarning", "ignore:.*are approximate")
SEEDS, HARD = st.integers(0, 2**32), st.sampled_from([0, 0.15])
NOTHING_FITS = 1e-6  # megabytes
DENOISING = """
const N = 12
input x[N, N] : real
output y[N, N] : 2
param trust
param tie
factor fit for i in N, j in N: trust * x[i, j] * y[i, j]
factor across for i in N, j in N: tie * (y[i, j] != y[i, j+1])
factor down for i in N, j in N: tie * (y[i, j] != y[i+1, j])
"""
SPINS = """
const N = 8
domain Spin = {-1, +1}
input J[N, N] : real[2]
output s[N, N] : Spin
factor across for i in N, j in N: -J[i, j, 0] * s[i, j] * s[i, (j + 1) % N]
factor down for i in N, j in N: -J[i, j, 1] * s[i, j] * s[(i + 1) % N, j]
"""


@settings(max_examples=25)
@given(SEEDS, HARD, st.sampled_from([0.3, 1, 8]), st.sampled_from([1, 2, 30]), st.sampled_from([None, 0.6]))
def test_the_reweighted_value_is_a_lower_bound_however_early_it_stops(backend, seed, hard, beta, iterations, damping):
    sample = random_graph(seed, hard=hard)
    assume((true := softmin(all_energies(sample), beta)) < np.inf)
    schedule = "parallel" if seed % 2 else "sequential"
    model = model_for(backend, inference=Inference("trw", iterations, damping, schedule=schedule))
    assert -np.inf < model.free_energy([sample], beta)[0] <= true + 1e-9


@settings(max_examples=15)
@given(SEEDS)
def test_reweighting_is_exact_on_trees(backend, seed):
    sample, model = random_graph(seed, shape="tree", most=6), model_for(backend, inference="trw")
    assert model.marginals([sample])[0].exact
    assert model.free_energy([sample])[0] == pytest.approx(softmin(all_energies(sample)))


def test_reweighted_messages_converge_on_a_dense_frustrated_graph():
    """Without damping they oscillate there."""
    source = "size N\ninput J[N, N] : real\noutput s[N] : 2\nfactor f for i in N, j in i: J[i, j] * (s[i] == s[j])"
    source += "\nfactor field for i in N: J[i, i] * s[i]"
    data = [{"J": np.random.default_rng(0).normal(size=(30, 30))}]
    found, undamped, limit = (
        ebmdsl.compile(source=source, inference=inference).free_energy(data)[0]
        for inference in ("trw", Inference("trw", damping=0), Inference("trw", 3000, damping=0.5))
    )
    assert undamped < limit - 1 and found == pytest.approx(limit, abs=0.1)


@settings(max_examples=25)
@given(SEEDS, HARD)
def test_each_sum_in_a_loss_is_bounded_on_the_side_that_raises_it(backend, seed, hard):
    sample = random_graph(seed, hard=hard)
    energies = all_energies(sample)
    truth, everything = softmin(np.where(agrees_with_labels(sample, energies), energies, np.inf)), softmin(energies)
    assume(truth < np.inf)
    model = model_for(backend, inference=Inference(memory=NOTHING_FITS, iterations=10))
    for loss, true in [
        ("nll()", truth - everything),
        ("softmin(E over all)", everything),
        ("-softmin(E over truth) / 2", -truth / 2),
    ]:
        assert model.loss_and_grad([sample], loss)[0] >= true - 1e-9


@pytest.mark.parametrize(
    ("loss", "side"),
    [
        ("nll(2)", "a lower"),
        ("mee()", "a lower"),
        ("softmax_margin() / (N * N)", "a lower"),
        ("softmin(E over all)", "an upper"),
        ("max(0, 3 - 2 * nll()) ** 2", "an upper"),
        ("log(1 + exp(-nll())) if x[0, 0] > 0 else softmin(E over all)", "an upper"),
        ("softmin(E over all) ** 2", "a lower"),
        ("x[0, 0] * softmin(E over all)", "a lower"),
    ],
)
def test_the_plan_names_the_bound_that_the_formula_calls_for(loss, side):
    plan = ebmdsl.compile(source=f"{DENOISING}loss {loss}", inference=Inference(memory=1e-3)).plan
    (line,) = (line for line in plan.splitlines() if "over all" in line and line.startswith("  softmin"))
    assert line.endswith(f"approximate, {side} bound")


def test_both_bounds_have_their_own_gradient():
    model = model_for(inference=Inference(tolerance=1e-11, iterations=1000, memory=NOTHING_FITS))
    samples = [random_graph(seed, most=4) for seed in (4, 9)]
    assert_gradients(model, [samples[0], samples[1] | {"y": [None] * len(samples[1]["y"])}], "nll(0.3)")


def test_a_constant_in_a_weighted_table_reaches_the_gradient_of_its_weight():
    source = DENOISING.replace("tie * (y[i, j] != y[i+1, j])", "tie * x[i, j] * (5 + (y[i, j] != y[i+1, j]))")
    model = ebmdsl.compile(source=source, consts={"N": 3}, dtype="float64", inference=Inference("trw", tolerance=1e-11))
    model.params["tie"] = 0.7
    assert_gradients(model, [{"x": np.random.default_rng(0).normal(size=(3, 3))}], "softmin(E over all)")


def test_likelihood_on_a_wide_grid_gains_from_its_edges():
    random, rows = np.random.default_rng(0), np.arange(12)
    centres = random.uniform(3, 8, (6, 2, 1, 1))
    y = ((rows[:, None] - centres[:, 0]) ** 2 + (rows - centres[:, 1]) ** 2 < 16).astype(int)
    data = {"x": 2 * y - 1 + random.normal(size=y.shape), "y": y}
    model = ebmdsl.compile(source=DENOISING, inference=Inference(memory=1e-3))
    history = model.fit(data, loss="nll()")
    exact = ebmdsl.compile(source=DENOISING)
    for name in ("trust", "tie"):
        exact.params[name] = model.params[name]
    assert history[-1]["objective"] > exact.loss_and_grad(data, "nll()")[0] > 0
    assert np.mean((data["x"] > 0) == y) < 0.87 and model.evaluate(data)["accuracy"] > 0.93


@pytest.mark.parametrize("method", ["auto", "loopy", "gibbs"])
@pytest.mark.parametrize("is_frustrated", [False, True])
def test_no_reported_value_leaves_the_bounds(method, is_frustrated):
    """Without a field, Bethe's estimate stays at even odds, far above the energy of an ordered configuration."""
    couplings = np.random.default_rng(0).choice([-1, 1] if is_frustrated else [1], (8, 8, 2))
    data = [{"J": couplings, "s": np.ones((8, 8), int)}]
    model = ebmdsl.compile(source=SPINS, inference=Inference(method, memory=0.05))
    ((lower, upper),), energy = model.free_energy_bounds(data, 3), model.energy(data)[0]
    assert lower <= ebmdsl.compile(source=SPINS).free_energy(data, 3)[0] <= upper + 1e-4
    for value in (
        model.free_energy(data, 3)[0],
        energy + model.probability(data, 3, log=True)[0] / 3,
        energy - model.evaluate(data, "nll(3)")["loss"],
    ):
        assert lower - 1e-4 <= value <= upper + 1e-4


def test_a_reported_loss_is_the_estimate_and_not_the_bound_that_trains():
    data = [{"J": np.random.default_rng(0).normal(0, 0.2, (8, 8, 2)), "s": np.ones((8, 8), int)}]
    model, exact = (ebmdsl.compile(source=SPINS, inference=Inference(memory=memory)) for memory in (0.05, 500))
    loss = exact.evaluate(data, "nll()")["loss"]
    assert model.evaluate(data, "nll()")["loss"] == pytest.approx(loss, abs=0.1)
    assert model.loss_and_grad(data, "nll()")[0] > loss + 0.5
