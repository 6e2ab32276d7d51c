"""Chains of order 2 and more: the kernels against enumeration, and whole models against the plan for any graph."""

import dataclasses
import itertools
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.backends.build import choose_kernels
from ebmdsl.inference.chain.kernels import chain_kernels
from ebmdsl.inference.chain.kernels.interface import NO_LINK, Windows
from ebmdsl.inference.chain.kernels.native import NativeChainKernels
from ebmdsl.inference.chain.plan import ChainPlan
from ebmdsl.inference.chain.solver import ChainSolver
from tests.support.enumeration import assert_gradients, randomise, softmin
from tests.support.native_models import only_in_c
from tests.support.random_chains import SETS, random_chains


def kernels_of(backend, dtype):
    return chain_kernels(choose_kernels(backend, np.dtype(dtype)))


def stacks_of(chains):
    return chains.unary, chains.links, chains.windows.tables


def entries_on(chains, positions, path):
    """For each entry that a path reads, the number of its stack and its index."""
    labels = (0,) * chains.order + path
    for t, at in enumerate(positions):
        yield 0, (at, path[t])
        if chains.link_at[at] != NO_LINK:
            yield 1, (chains.link_at[at], path[t - 1], path[t])
        if chains.windows.at[at] != NO_LINK:
            yield 2, (chains.windows.at[at], *labels[t : t + chains.order + 1])


def listed_paths(chains, positions, over):
    found = {}
    for path in itertools.product(range(chains.unary.shape[1]), repeat=len(positions)):
        agrees = all(chains.given[at] in (-1, label) for at, label in zip(positions, path, strict=True))
        energy = sum(float(stacks_of(chains)[n][index]) for n, index in entries_on(chains, positions, path))
        if energy < math.inf and (over == "all" or agrees == (over == "truth")):
            found[path] = energy
    return found


def forward_backward(kernels, chains, over, beta, weights):
    result, gradients = kernels.forward(chains, over, beta, True), [np.zeros_like(s) for s in stacks_of(chains)]
    result.backward(weights, *gradients)
    return result.values, *gradients


@pytest.mark.parametrize("over", SETS)
@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    lengths=st.lists(st.integers(0, 5), min_size=1, max_size=3),
    labels=st.integers(1, 3),
    order=st.integers(2, 4),
    beta=st.sampled_from([0.3, 4.0, math.inf]),
    scale=st.sampled_from([1.0, 20.0, 300.0]),
    forbidden=st.sampled_from([0.0, 0.2]),
    tables=st.integers(0, 3),
)
def test_against_enumeration(backend, dtype, over, seed, lengths, labels, order, beta, scale, forbidden, tables):
    kernels = kernels_of(backend, dtype)
    chains = random_chains(seed, lengths, labels, dtype, scale, forbidden, tables, order=order)
    weights = np.linspace(-1, 2, len(lengths))
    values, *gradients = forward_backward(kernels, chains, over, beta, weights)
    paths, energies = kernels.best(chains, over, 7)
    tolerance = {"atol": 200 * np.finfo(dtype).eps * scale, "rtol": 1e-6}
    expected = [np.zeros(gradient.shape) for gradient in gradients]
    for sample, weight in enumerate(weights):
        positions = range(*chains.starts[sample : sample + 2])
        listed = listed_paths(chains, positions, over)
        value = softmin(list(listed.values()), beta)
        assert_allclose(values[sample], value, **tolerance)
        for path, energy in listed.items():
            share = weight * (energy == value if beta == math.inf else math.exp(beta * (value - energy)))
            for n, index in entries_on(chains, positions, path):
                expected[n][index] += share
        best = sorted(listed.values())[:7]
        assert_allclose(energies[:, sample], best + [math.inf] * (7 - len(best)), **tolerance)
        found = {tuple(path[list(positions)]) for path in paths[: len(best)]}
        assert_allclose(sorted(listed[path] for path in found), best, **tolerance)
    for found, wanted in zip(gradients, expected, strict=True):
        assert_allclose(found, wanted, **tolerance)


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    shape=st.sampled_from([(1, 2), (2, 5), (3, 3), (4, 2), (4, 3)]),
    scale=st.sampled_from([1.0, 8.0, 300.0]),
    forbidden=st.sampled_from([0.0, 0.03, 0.3]),
    size=st.sampled_from([1e-20, 1.0, 1e25]),
    longest=st.sampled_from([3, 9, 40]),
)
def test_samples_in_lanes_get_what_numpy_gets(dtype, seed, shape, scale, forbidden, size, longest):
    """Some are empty, impossible, or too extreme to be rescaled, and a few lack a table that the others have."""
    (labels, order), random = shape, np.random.default_rng(seed)
    lengths = random.integers(0, longest, 30)
    chains = random_chains(seed, lengths, labels, dtype, scale, forbidden, tables=1, order=order)
    chains.unary[(chains.unary == np.inf) & (random.random(chains.unary.shape) < 0.9)] = 0
    chains.windows.at[random.random(len(chains.unary)) < 0.005] = NO_LINK
    weights = random.integers(-1, 3, len(lengths)) * size
    found = forward_backward(kernels_of("c", dtype), chains, "all", 0.7, weights)
    expected = forward_backward(kernels_of("numpy", dtype), chains, "all", 0.7, weights)
    for ours, theirs, unit in zip(found, expected, [1, size, size, size], strict=True):
        assert_allclose(ours / unit, theirs / unit, atol=500 * np.finfo(dtype).eps * scale, rtol=1e-5)


@pytest.mark.parametrize(("labels", "order", "dtype"), [(17, 2, "float32"), (9, 3, "float64"), (66, 2, "float32")])
def test_back_ends_agree_on_wide_chains(labels, order, dtype):
    tolerance = {"atol": 2000 * np.finfo(dtype).eps, "rtol": 100 * np.finfo(dtype).eps}
    back_ends, lengths = [kernels_of(name, dtype) for name in ("c", "numpy")], [4] * 7 + [0, 1]
    chains = random_chains(0, lengths, labels, dtype, 2.0, forbidden=0.002, tables=1, order=order)
    weights, uniforms = np.linspace(-1, 2, len(lengths)), np.random.default_rng(0).random((2, len(chains.unary)))
    for over, beta in [("all", 1.0), ("all", math.inf), ("wrong", 1.0)]:
        for found, expected in zip(*(forward_backward(k, chains, over, beta, weights) for k in back_ends), strict=True):
            assert_allclose(found, expected, **tolerance)
    assert_allclose(*(k.sample(chains, "all", 0.5, uniforms)[1] for k in back_ends), **tolerance)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_a_convolutional_code_is_decoded_as_by_enumeration(dtype):
    source = """
        const taps = [[1, 1, 0, 1, 1], [1, 0, 1, 0, 1]]
        size T
        input  received[T] : real[2]
        output bit[T] : 2
        fn sent(t, g) = sum(taps[g, d] * bit[t-d] for d in 5 if d <= t) % 2
        factor channel for t in T, g in 2: (received[t, g] - (1 - 2 * sent(t, g))) ** 2
        factor lean for t in T: 0.3 * bit[t] * (1 - bit[t-1])
        forbid run for t in T: bit[t] + bit[t-2] + bit[t-3] == 3
    """
    model, random = ebmdsl.compile(source=source, backend="c", dtype=dtype), np.random.default_rng(0)
    data = [{"received": random.normal(size=(length, 2))} for length in (9, 1, 3, 8, 5, 9)]
    for sample, answer in zip(data, model.predict(data), strict=True):
        length = len(sample["received"])
        words = np.array(list(np.ndindex(*[2] * length)))
        sent = [[np.convolve(w, taps)[:length] % 2 for taps in ([1, 1, 0, 1, 1], [1, 0, 1, 0, 1])] for w in words]
        energies = ((sample["received"].T - (1 - 2 * np.array(sent))) ** 2).sum((1, 2))
        energies += 0.3 * (np.diff(words) == 1).sum(1)
        energies[(words[:, 3:] * words[:, 1:-2] * words[:, :-3]).any(1)] = np.inf
        assert answer["bit"] == words[energies.argmin()].tolist() and np.isclose(answer.energy, energies.min())


@pytest.mark.parametrize("over", SETS)
def test_draws_follow_the_distribution_on_both_back_ends(over):
    chains = random_chains(3, [4], 2, "float64", forbidden=0.05, tables=1, missing=0.7, order=2)
    uniforms, listed = np.random.default_rng(0).random((1000, 4)), listed_paths(chains, range(4), over)
    paths, energies = kernels_of("c", "float64").sample(chains, over, 0.5, uniforms)
    assert (kernels_of("numpy", "float64").sample(chains, over, 0.5, uniforms[:50])[0] == paths[:50]).all()
    assert_allclose(energies[:, 0], [listed[tuple(path)] for path in paths.tolist()])
    free = softmin(list(listed.values()), 0.5)
    assert len(listed) > 1
    for path, energy in listed.items():
        assert abs((paths == path).all(1).mean() - math.exp(0.5 * (free - energy))) < 0.05


@pytest.mark.parametrize("lengths", [[100_000], [20_000] * 16], ids=["alone", "in lanes"])
def test_long_chains_keep_their_digits(lengths):
    narrow = random_chains(0, lengths, 3, "float32", scale=2, tables=1, order=2)
    unary, links, tables = (stack.astype(float) for stack in stacks_of(narrow))
    wide = dataclasses.replace(narrow, unary=unary, links=links, windows=Windows(tables, narrow.windows.at))
    weights = np.ones(len(lengths))
    results = [forward_backward(kernels_of("c", c.unary.dtype), c, "all", 1.0, weights) for c in (narrow, wide)]
    for found, expected in zip(*results, strict=True):
        assert np.abs(found - expected).max() < 5e-6 * np.abs(expected).max()


HEAD = """
size T
input x[T] : real
output y[T] : 3
param w[3]
param A[3, 3]
param B[3, 3, 3]
factor emit for t in T: w[y[t]] * x[t]
factor link for t in T: A[y[t-1], y[t]]
"""
# The order of the energy, and what is added to HEAD.
MODELS = {
    "triples": (2, "factor f for t in T: B[y[t-2], y[t-1], y[t]]"),
    "in any order": (
        2,
        "factor f for t in T: B[y[t], y[t+1], y[t-1]]\nfactor start: B[y[0], y[2], y[1]] if T > 2 else 0",
    ),
    "skips": (3, "factor f for t in T: A[y[t], y[t-2]]\nfactor g for t in T: B[y[t-3], y[t], y[t-1]]"),
    "a loop of distances": (3, "factor f for t in T, d in 3: B[d, y[t-d-1], y[t]]"),
    "some distances": (2, "factor f for t in T, d in 3 where d != 1: B[d, y[t], y[t+d]]"),
    "weighted": (
        2,
        "factor f for t in T: x[t] * B[y[t-2], y[t-1], y[t]]\nfactor g for t in T: (x[t] * w[0]) * A[y[t], y[t-1]]",
    ),
    "by position": (2, "factor f for t in T where x[t] > -0.5: tanh(x[t] + A[y[t-2], y[t]])"),
    "forbids": (2, "forbid f for t in T: y[t-2] == 2 and y[t] == 2\nforbid g for t in T: y[t-1] == 2 and y[t] == 1"),
    "latents": (2, "latent h[T, 2] : 2\nfactor f for t in T, j in 2: x[t] * B[h[t-2, j], h[t-1, j], h[t, j]]"),
    "only a cost": (1, ""),
}
COST = "\ncost echo for t in T: y[t-2] == y[t]\n"
SAMPLES = [
    {"x": np.random.default_rng(n).normal(size=len(y)), "y": y}
    for n, y in enumerate([[0, 1, 2, 0, 1, 1], [], [2], [1, 0], [0, None, 1, None], [1, 1, 0, 2, 0]])
]
LOSSES = ["nll()", "softmin(E - echo over all, beta = 2)", "min(E - hamming over all)", "exp(-softmin(E over wrong))"]


def results_of(model):
    found = [model.energy(SAMPLES), [a.energy for answers in model.nbest(SAMPLES, 3) for a in answers]]
    found += [rows for marginals in model.marginals(SAMPLES, clamp=True) for rows in marginals.values()]
    for loss in LOSSES:
        value, gradients = model.loss_and_grad(SAMPLES, loss)
        found += [value, *gradients.values()]
    return np.concatenate([np.ravel(part) for part in found])


@pytest.mark.parametrize("name", MODELS)
def test_models_get_what_elimination_gets(name):
    order, rules = MODELS[name]
    model = ebmdsl.compile(source=HEAD + rules + COST, backend="c", dtype="float64")
    randomise(model)
    assert (f"Plan: chain of order {order}, exact" if order > 1 else "Plan: chain, exact") in model.plan
    with mock.patch.object(ChainSolver, "__init__", autospec=True, side_effect=ChainSolver.__init__) as spy:
        model.loss_and_grad(SAMPLES, LOSSES[1])
    assert spy.called
    found = results_of(model)
    assert_gradients(model, SAMPLES, "nll()")
    with mock.patch.object(ChainPlan, "objection", return_value="a test"):
        assert_allclose(found, results_of(model), atol=1e-9)


def test_a_loop_of_distances_means_what_its_terms_mean():
    written_out = [f"factor f{d} for t in T: B[{d}, y[t-{d}], y[t]]" for d in range(3)]
    rules = ["factor f for d in 3, t in T: B[d, y[t-d], y[t]]", "\n".join(written_out)]
    models = [ebmdsl.compile(source=HEAD + rule + COST, backend="c", dtype="float64") for rule in rules]
    for model in models:
        randomise(model)
    assert_allclose(*map(results_of, models), atol=1e-9)
    assert "for each instance" not in models[0].plan.partition("factor 'f'")[2]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("output y[T] : 30\nfactor f for t in T: y[t-3] * y[t] * y[t-1]", "30 values make too many tuples"),
        ("output y[T] : 30\nfactor f for t in T: y[t-2] * y[t]", "falls apart into 2 interleaved chains"),
        ("output y[T] : 2\noutput z : 30\nfactor f for t in T: y[t-2] * y[t-1] * y[t]", "pad every variable to 30"),
        ("output y[T] : 2\nfactor f for t in T: y[t-40] * y[t]", "not always neighbours"),
        ("output y[6] : 2\nfactor f: y[0] * y[5]", "not always neighbours"),
    ],
)
def test_check_says_why_elimination_serves_instead(source, reason):
    text = ebmdsl.compile(source="size T\n" + source).plan
    assert reason in text and "Plan: elimination" in text


def test_a_sample_whose_messages_would_not_fit_goes_to_the_plan_for_any_graph():
    model = ebmdsl.compile(source=HEAD + MODELS["triples"][1], inference=ebmdsl.Inference(memory=0.001))
    assert "over 0.001 MB, elimination" in model.plan
    for length, is_chain in [(5, True), (50, False)]:
        with mock.patch.object(ChainSolver, "__init__", autospec=True, side_effect=ChainSolver.__init__) as spy:
            model.predict([{"x": np.zeros(length)}])
        assert spy.called == is_chain


def test_a_device_takes_elimination_and_says_so(cuda):
    source = HEAD + MODELS["forbids"][1]
    models = [ebmdsl.compile(source=source, backend=name) for name in ("cuda", "c")]
    for model in models:
        randomise(model)
    assert "On the GPU: tables and their gradients; in place of the passes over tuples, elimination" in models[0].plan
    assert_allclose(*(model.free_energy(SAMPLES) for model in models), atol=1e-5)


def test_only_a_higher_order_needs_the_kernels_over_tuples():
    for rules, is_needed in [("", False), (MODELS["triples"][1], True), (COST + "loss min(E - echo over all)", True)]:
        model, build = ebmdsl.compile(source=HEAD + rules, backend="c"), NativeChainKernels._higher_order_library
        with mock.patch.object(NativeChainKernels, "_higher_order_library", side_effect=build, autospec=True) as used:
            model.loss_and_grad(SAMPLES, None if "loss" in rules else "free_energy_loss()")
        assert used.called == is_needed


def test_windows_of_data_that_float32_would_round_stay_in_one_call(generated):
    source = HEAD + "factor f for t in T: (x[t] - x[t-2]) ** 2 * B[y[t-2], y[t-1], y[t]]\nloss nll()"
    source += "\nfactor twice for t in T, g in 2: (x[t] - g * y[t] - y[t-2]) ** 2"
    model, reference = (ebmdsl.compile(source=source, backend=backend) for backend in ("c", "numpy"))
    randomise(model)
    reference.params.update(model.params)
    with only_in_c():
        energies, (value, gradients) = model.energy(SAMPLES), model.loss_and_grad(SAMPLES)
    expected, slopes = reference.loss_and_grad(SAMPLES)
    assert_allclose([*energies, value], [*reference.energy(SAMPLES), expected], atol=1e-5)
    assert_allclose(gradients["B"], slopes["B"], atol=1e-5)
    for each in (model, reference):
        each.fit(SAMPLES, optimizer="sgd", learning_rate=0.1, batch_size=3, epochs=2)
    assert_allclose(model.params["B"], reference.params["B"], atol=1e-4)
