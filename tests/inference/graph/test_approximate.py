"""The methods for graphs that are too wide: exact where theory says so, and never on the wrong side of a bound."""

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl import Inference
from tests.support.enumeration import assert_gradients, softmin
from tests.support.random_graphs import (
    GRID,
    SEEDS,
    agrees_with_labels,
    all_energies,
    close,
    energy_of,
    grid_sample,
    marginals_of,
    model_for,
    random_graph,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*is approximate:ebmdsl.EbmWarning", "ignore:.*are approximate")
HARD = st.sampled_from([0, 0.15])
TINY = 2e-4  # megabytes, which leaves most of the random graphs too wide
SPINS = """
domain Spin = {-1, +1}
output s[4] : Spin
factor pair for i in 4, j in i: 2 * s[i] * s[j]
factor field for i in 4: -0.1 * s[i]
"""


def possible_graph(seed, **options):
    sample = random_graph(seed, **options)
    energies = all_energies(sample)
    assume(energies.min() < np.inf)
    return sample, energies


@pytest.mark.parametrize(
    "inference",
    [Inference("loopy"), Inference("loopy", schedule="parallel"), Inference("loopy", damping=0.3, schedule="parallel")],
    ids=["sequential", "parallel", "damped"],
)
@settings(max_examples=20)
@given(SEEDS, HARD)
def test_loopy_is_exact_on_trees(backend, dtype, inference, seed, hard):
    sample, energies = possible_graph(seed, hard=hard, shape="tree", most=6)
    model = model_for(backend, dtype, inference)
    (best,), (marginals,) = model.predict([sample]), model.marginals([sample], 0.7)
    assert best.exact and marginals.exact and marginals.converged
    assert_allclose([best.energy, energy_of(best, energies)], energies.min(), **close(dtype))
    assert_allclose(model.free_energy([sample], 0.7), softmin(energies, 0.7), **close(dtype))
    assert_allclose(marginals["y"], marginals_of(energies, len(sample["y"]), 0.7), **close(dtype))
    wrong = min(energies[~agrees_with_labels(sample, energies)].min(initial=np.inf), 1e6)
    assert_allclose(model.loss_and_grad([sample], "min(offending, 1e6)")[0], wrong, **close(dtype))


@pytest.mark.parametrize("method", ["auto", "loopy", "trws", "cuts", "anneal", "local", "mini_buckets"])
@settings(max_examples=25)
@given(SEEDS, HARD, st.sampled_from([2, 3]), st.booleans())
def test_minima_are_real_and_bounds_and_proofs_hold(backend, dtype, method, seed, hard, labels, clamp):
    sample = random_graph(seed, labels, hard=hard, shape="pairs" if method == "cuts" else "any")
    energies = all_energies(sample)
    energies = np.where(agrees_with_labels(sample, energies) | (not clamp), energies, np.inf)
    model = model_for(backend, dtype, Inference(method, iterations=12, memory=TINY), labels)
    if energies.min() == np.inf:
        with pytest.raises(ebmdsl.ImpossibleError, match="forbidden"):
            model.predict([sample], clamp)
        return
    (best,), slack = model.predict([sample], clamp), close(dtype)["atol"]
    assert best.energy < np.inf and best.energy == pytest.approx(energy_of(best, energies), abs=slack)
    assert best.bound is None or best.bound <= min(energies.min() + slack * best.exact + slack / 50, best.energy)
    assert not best.exact or best.energy == pytest.approx(energies.min(), abs=slack)


@given(SEEDS, HARD, st.sampled_from([0.3, 1, 5]))
def test_the_free_energy_lies_between_its_bounds(backend, seed, hard, beta):
    sample, energies = possible_graph(seed, hard=hard)
    ((lower, upper),) = model_for(backend, inference=Inference(memory=TINY)).free_energy_bounds([sample], beta)
    below, above = (
        model_for(backend, inference=Inference(name, memory=TINY)).free_energy([sample], beta)[0]
        for name in ("mini_buckets", "mean_field")
    )
    assert -np.inf < max(lower, below) - 1e-9 <= softmin(energies, beta) <= min(upper, above) + 1e-9 < np.inf


@pytest.mark.parametrize("method", ["loopy", "trw", "mean_field", "mini_buckets"])
def test_an_approximate_free_energy_has_its_own_gradient(backend, method):
    model = model_for(backend, inference=Inference(method, tolerance=1e-11, memory=TINY))
    assert_gradients(model, [random_graph(seed, most=4) for seed in (4, 9)], "nll(0.3)")


@pytest.mark.parametrize(
    "inference",
    [
        Inference("loopy", iterations=4, polish=False),
        Inference("loopy", iterations=4, schedule="parallel", damping=0.4),
        Inference("trw", iterations=3),
        Inference("trws", iterations=3, polish=False),
        Inference("mean_field", iterations=3, damping=0.2),
        Inference("gibbs", iterations=20),
        Inference("anneal", iterations=10),
        Inference("local"),
        Inference("cuts"),
    ],
    ids=lambda inference: inference.method,
)
@settings(max_examples=15)
@given(st.lists(SEEDS, min_size=1, max_size=3), st.sampled_from([2, 3]))
def test_back_ends_agree_step_for_step(inference, seeds, labels):
    data = [
        random_graph(seed, labels, most=7, shape="pairs" if inference.method == "cuts" else "any") for seed in seeds
    ]
    native, reference = (model_for(name, "float64", inference, labels) for name in ("c", "numpy"))
    for ours, theirs in zip(native.predict(data), reference.predict(data), strict=True):
        assert ours == theirs and (ours.bound or 0) == pytest.approx(theirs.bound or 0, abs=1e-9)
    (value, gradients), (wanted, expected) = (m.loss_and_grad(data, "softmin(E over all)") for m in (native, reference))
    assert_allclose(value, wanted, atol=1e-7)
    for name, gradient in gradients.items():
        assert_allclose(gradient, expected[name], atol=1e-7)


@pytest.mark.parametrize(
    ("labels", "table", "form"),
    [
        (5, "2 * (a != b)", "Potts"),
        (16, "min(abs(a - b), 3)", "truncated linear"),
        (40, "0.1 * min(abs(a - b), 30)", "truncated linear"),
        (40, "0.1 * abs(a - b)", "linear"),
        (40, "0.01 * min((a - b) ** 2, 800)", "truncated quadratic"),
        (16, "inf if abs(a - b) > 2 else sqrt(abs(a - b))", "by distance"),
    ],
)
@pytest.mark.parametrize("weight", ["1", "pull", "(i - 0.5) * pull"])
def test_structured_tables_give_the_messages_of_dense_ones(labels, table, form, weight):
    assume_finite = weight == "1" or "inf" not in table
    source = GRID.replace("pull * (y[i, j] != ", f"{weight if assume_finite else 1} * g(y[i, j], ")
    data, options = [grid_sample(3, 3, labels, pull=0.7)], Inference("loopy", iterations=3, polish=False)
    native, reference = (
        ebmdsl.compile(source=f"{source}fn g(a, b) = {table}", backend=name, consts={"K": labels}, inference=options)
        for name in ("c", "numpy")
    )
    assert f"2 elements of y ({form})" in native.plan
    assert ("times a weight" in native.plan) == (weight != "1" and assume_finite)
    assert native.predict(data) == reference.predict(data)
    assert_allclose(native.marginals(data)[0]["y"], reference.marginals(data)[0]["y"], atol=1e-5)
    assert_allclose(native.free_energy(data), reference.free_energy(data), atol=1e-4)


def test_parity_gives_the_messages_of_a_dense_table():
    source = """
        input x[6] : real
        output y[6] : 2
        factor hear for n in 6: x[n] * y[n]
        forbid check for m in 3: sum(y[(2 * m + k) % 6] for k in 4) % 2 == 1
    """
    data = [{"x": np.random.default_rng(seed).normal(size=6)} for seed in range(5)]
    native, reference = (
        ebmdsl.compile(source=source, backend=name, inference=Inference("loopy", iterations=3))
        for name in ("c", "numpy")
    )
    assert "(parity)" in native.plan and native.predict(data) == reference.predict(data)
    assert_allclose(native.free_energy(data), reference.free_energy(data), atol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_a_cut_is_exact_on_binary_submodular_grids(backend, seed):
    data = [grid_sample(9, 9, pull=0.8, seed=seed)]
    (cut,), (best,) = (
        ebmdsl.compile(source=GRID, backend=backend, inference=n).predict(data) for n in ("cuts", "exact")
    )
    assert cut == best and cut.exact


@pytest.mark.parametrize("method", ["trws", "cuts", "anneal", "loopy"])
def test_each_method_comes_near_the_best_on_a_metric(method):
    data = [grid_sample(7, 7, labels=4, pull=0.8, seed=seed) for seed in range(5)]
    found, best, start = (
        np.mean([a.energy for a in ebmdsl.compile(source=GRID, consts={"K": 4}, inference=name).predict(data)])
        for name in (method, "exact", "local")
    )
    assert best - 1e-4 <= found < best + 0.3 * (start - best)


def test_a_closed_gap_marks_the_answer_exact_and_an_open_one_does_not(backend):
    (closed,) = ebmdsl.compile(source=GRID, backend=backend, inference="trws").predict([grid_sample(5, 5)])
    (frustrated,) = ebmdsl.compile(source=SPINS, backend=backend, inference="trws").predict([{}])
    assert closed.exact and not frustrated.exact and frustrated.bound < frustrated.energy == pytest.approx(-4)


@pytest.mark.parametrize("damping", [0, 0.999])
def test_oscillating_messages_have_not_converged_however_damped(backend, damping):
    model = ebmdsl.compile(
        source=SPINS, backend=backend, inference=Inference("loopy", 60, damping, schedule="parallel")
    )
    with pytest.warns(ebmdsl.EbmWarning, match="not known to have converged"):
        (marginals,) = model.marginals([{}])
    (answer,) = model.predict([{}])
    assert not (marginals.converged or marginals.exact or answer.converged or answer.exact)


def test_gibbs_sampling_finds_the_marginals():
    sample = grid_sample(3, 3, pull=0.5)
    model = ebmdsl.compile(source=GRID, inference=Inference("gibbs", iterations=5000))
    expected = ebmdsl.compile(source=GRID).marginals([sample])[0]["y"]
    assert_allclose(model.marginals([sample])[0]["y"], expected, atol=0.04)
    (draws,) = model.sample([sample], 1000)
    assert_allclose(np.mean([draw["y"] for draw in draws], 0), expected[..., 1], atol=0.06)
    assert not any(draw.exact for draw in draws) and draws[:5] != model.sample([sample], 5, seed=1)[0]


@given(SEEDS)
def test_approximate_wrong_nbest_and_summed_latents_are_real_configurations(backend, seed):
    sample, energies = possible_graph(seed, hard=0.05)
    model = model_for(backend, inference=Inference(memory=TINY, iterations=10))
    (ranked,) = model.nbest([sample], 3)
    assert_allclose([a.energy for a in ranked], sorted(energy_of(a, energies) for a in ranked))
    assert len({tuple(answer["y"]) for answer in ranked}) == len(ranked)
    labelled = sample | {"y": ranked[0]["y"]}
    offending = model.loss_and_grad([labelled], "min(offending, 1e6)")[0]
    assert np.isclose([*energies[~agrees_with_labels(labelled, energies)], 1e6], offending).any()
    (summed,) = model.predict([sample], latents="sum")
    least = min(map(softmin, energies.reshape(3 ** len(sample["y"]), -1)))
    assert summed.bound <= least + 1e-9 and (not summed.exact or summed.energy == pytest.approx(least))


def test_an_approximate_loss_says_so_once():
    model = ebmdsl.compile(source=GRID + "param w = 1\nfactor bias: w * sum(y)\nloss nll()", inference="loopy")
    data = [grid_sample(4, 4) | {"y": np.eye(4, dtype=int)}]
    with pytest.warns(ebmdsl.EbmWarning, match=r"the loss nll\(\) is approximate, by loopy sum-product") as caught:
        model.fit(data, epochs=3)
        assert model.evaluate(data)["approximate"] == 1
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("inference", "loss", "message"),
    [
        ("loopy", "softmin(E over wrong)", "softmin over wrong needs exact inference, and 'loopy' was asked for"),
        (Inference(memory=1e-5), "softmin(E over wrong)", "this graph is too wide for that"),
        ("cuts", "perceptron()", "sample 0: graph cuts need every factor to read at most two variables"),
    ],
)
def test_what_a_method_cannot_do_is_refused(inference, loss, message):
    model = ebmdsl.compile(source="output y[3] : 2\nfactor f: y[0] * y[1] * y[2]", inference=inference)
    with pytest.raises(ebmdsl.PlanError, match=message):
        model.loss_and_grad([{"y": [0, 0, 1]}], loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "lopy"}, "did you mean 'loopy'"),
        ({"iterations": 0}, "iterations is a whole number, 1 or more"),
        ({"damping": 1}, "damping is a number from 0 to just below 1"),
        ({"tolerance": np.nan}, "tolerance is a number"),
        ({"schedule": "random"}, "unknown schedule"),
        ({"memory": "2G"}, "megabytes"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ebmdsl.UsageError, match=message):
        Inference(**options)


@given(SEEDS, st.sampled_from([1e5, 1e7, 1e9, 1e20]))
def test_huge_entries_fake_no_proof(dtype, seed, huge):
    sample = random_graph(seed, most=6, shape="pairs")
    sample["strength"][::3] = huge
    least, (answer,) = all_energies(sample).min(), model_for("c", dtype, "trws").predict([sample])
    assert answer.bound <= least + 1e-4 and (not answer.exact or answer.energy == pytest.approx(least, abs=1e-3))


def test_an_approximate_loss_never_falls_below_its_true_least():
    model = ebmdsl.compile(source=GRID, inference="mean_field")
    sample = grid_sample(4, 4, pull=9) | {"x": np.tile([0, 0.3], (4, 4, 1)), "y": np.zeros((4, 4), int)}
    sample["x"][0, :2] = 1, 0  # mean field starts here, and never leaves the label 1
    with pytest.warns(ebmdsl.EbmWarning) as caught:
        assert model.loss_and_grad([sample], "nll()")[0] == 0
    assert "the given labels alone beat the approximation" in str(caught[-1].message)


def test_the_automatic_choice_does_well_on_a_spin_glass():
    source = "size N\ninput J[N, N] : real\noutput s[N] : 2\nfactor f for i in N, j in i: J[i, j] * (s[i] == s[j])"
    data = [{"J": np.random.default_rng(0).normal(size=(80, 80))}]
    found, annealed, relaxed = (
        ebmdsl.compile(source=source, inference=name).predict(data)[0].energy for name in ("auto", "anneal", "trws")
    )
    assert found < annealed + 0.3 * (relaxed - annealed) < relaxed


@pytest.mark.parametrize("power", [1, 2])
@pytest.mark.parametrize("method", ["loopy", "trws"])
def test_a_table_that_jumps_after_a_smooth_rise_is_not_taken_for_a_truncated_one(power, method):
    source = f"""
    output a : 40
    output b : 40
    factor ends: 100 * (a != 0) + 100 * (b != 39)
    factor jump: 0.01 * abs(a - b) ** {power} if abs(a - b) < 30 else 50
    """
    model = ebmdsl.compile(source=source, inference=method)
    assert model.free_energy([{}], np.inf)[0] == 50
    assert model.predict([{}])[0].bound == pytest.approx(50, abs=1e-2)
