"""Elimination on graphs of any shape, against enumeration."""

import collections
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.inference.graph import elimination_plans as planning
from ebmdsl.inference.graph import exact
from ebmdsl.inference.graph.kernels.native import NativeGraphKernels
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


@given(SEEDS, st.sampled_from([0, 0.15]), st.sampled_from([2, 3]))
def test_queries_agree_with_enumeration(backend, dtype, seed, hard, labels):
    model, sample = model_for(backend, dtype, "exact", labels), random_graph(seed, labels, hard=hard)
    energies, count = all_energies(sample), len(sample["y"])
    agrees = agrees_with_labels(sample, energies)
    assert_allclose(model.energy([sample]), energies[agrees].min(), **close(dtype))
    for clamp, allowed in ((False, energies), (True, np.where(agrees, energies, np.inf))):
        if allowed.min() == np.inf:
            with pytest.raises(ebmdsl.ImpossibleError, match="sample 0: .* forbidden by"):
                model.predict([sample], clamp)
            continue
        (best,), (marginals,) = model.predict([sample], clamp), model.marginals([sample], 0.7, clamp)
        assert_allclose([best.energy, best.bound, energy_of(best, allowed)], allowed.min(), **close(dtype))
        assert best.exact and best.converged and marginals.exact
        assert_allclose(marginals["y"], marginals_of(allowed, count, 0.7), **close(dtype))
        assert_allclose(model.free_energy_bounds([sample], 0.7, clamp), softmin(allowed, 0.7), **close(dtype))

        by_output = allowed.reshape(labels**count, -1)
        (ranked,) = model.nbest([sample], 6, clamp)
        expected = [energy for energy in np.sort(by_output.min(1))[:6] if energy < np.inf]
        assert_allclose([energy_of(answer, allowed) for answer in ranked], expected, **close(dtype))
        assert len({tuple(answer["y"]) for answer in ranked}) == len(expected) and all(a.exact for a in ranked)

        (summed,) = model.predict([sample], clamp, latents="sum", beta=0.5)
        given_outputs = allowed[tuple(summed["y"])]
        least = min(softmin(row, 0.5) for row in by_output)
        assert_allclose([summed.energy, softmin(given_outputs, 0.5)], least, **close(dtype))
        assert summed.exact and energy_of(summed, allowed) == given_outputs.min()


@given(SEEDS, st.sampled_from([0, 0.15]), st.sampled_from([np.inf, 0.7]))
def test_wrong_is_exact_with_latents_and_missing_labels(backend, dtype, seed, hard, beta):
    model, sample = model_for(backend, dtype), random_graph(seed, hard=hard)
    energies = all_energies(sample)
    expected = min(softmin(energies[~agrees_with_labels(sample, energies)], beta), 1e6)
    assert_allclose(
        model.loss_and_grad([sample], f"min(softmin(E over wrong, {beta}), 1e6)")[0], expected, **close(dtype)
    )


@pytest.mark.parametrize("over", ["all", "truth", "wrong"])
@pytest.mark.parametrize("beta", [np.inf, 0.7])
def test_gradients_agree_with_differences(backend, over, beta):
    samples = [random_graph(seed, most=4) for seed in (3, 4, 5, 9)]
    assert_gradients(model_for(backend), samples, f"min(softmin(E - 0.3 * hamming over {over}, {beta}), 1e3) ** 2")


@given(st.lists(SEEDS, min_size=2, max_size=4), st.sampled_from(["all", "truth", "wrong"]))
def test_back_ends_give_one_gradient_alone_or_in_a_batch(seeds, over):
    samples, loss = [random_graph(seed) for seed in seeds], f"min(softmin(E over {over}), 1e3)"
    _, together = model_for("c").loss_and_grad(samples, loss)
    alone = [model_for("numpy").loss_and_grad([sample], loss)[1] for sample in samples]
    for name, gradient in together.items():
        assert_allclose(gradient, np.mean([own[name] for own in alone], 0), atol=1e-9)


def test_messages_that_are_not_kept_are_made_again(backend, monkeypatch):
    samples = [random_graph(seed) for seed in range(4)]
    kept = model_for(backend).loss_and_grad(samples, "nll()")[1]["B"]
    monkeypatch.setattr(exact, "_MOST_KEPT_BYTES", 0)
    assert_allclose(model_for(backend).loss_and_grad(samples, "nll()")[1]["B"], kept, atol=1e-12)


def test_draws_follow_the_distribution(backend):
    sample = next(s for s in map(random_graph, range(100)) if len(s["y"]) == 3 and len(s["triple"]))
    energies = all_energies(sample)
    (draws,) = model_for(backend).sample([sample], 3000, beta=0.5)
    assert all(draw.exact and draw.bound is None for draw in draws)
    assert_allclose([draw.energy for draw in draws], [energy_of(draw, energies) for draw in draws])
    expected = np.exp(0.5 * (softmin(energies, 0.5) - energies))
    counts = collections.Counter((*draw["y"], *draw["z"]) for draw in draws)
    assert max(abs(counts[place] / 3000 - expected[place]) for place in np.ndindex(energies.shape)) < 0.025


@pytest.mark.parametrize(("height", "width", "labels"), [(14, 15, 2), (5, 6, 7), (2, 3, 70)])
def test_messages_larger_than_a_tile_agree_with_the_reference(height, width, labels, dtype):
    sample = grid_sample(height, width, labels, pull=-0.5) | {"y": np.zeros((height, width), int)}
    native, reference = (
        ebmdsl.compile(source=GRID, backend=name, dtype=dtype, consts={"K": labels}) for name in ("c", "numpy")
    )
    assert_allclose(native.marginals([sample])[0]["y"], reference.marginals([sample])[0]["y"], **close(dtype))
    assert native.predict([sample]) == reference.predict([sample])
    found, expected = (m.loss_and_grad([sample], "hinge(100) + nll()", inputs=["pull"]) for m in (native, reference))
    assert_allclose([found[0], found[1]["pull"][0]], [expected[0], expected[1]["pull"][0]], **close(dtype))


def test_a_grid_is_swept_along_its_diagonal(backend):
    plan = ebmdsl.compile(source=GRID, backend=backend).plan_for([grid_sample(20, 20)])
    assert "exact: width 20," in plan


def test_a_graph_too_wide_is_approximate_or_refused_before_any_memory_is_taken():
    data = [grid_sample(3, 3, pull=-1), grid_sample(60, 60, pull=-1)]
    with pytest.raises(ebmdsl.PlanError, match=r"sample 1: exact inference needs 10\^2\d bytes \(width 6\d\), and may"):
        ebmdsl.compile(source=GRID, inference="exact").free_energy(data)
    model = ebmdsl.compile(source=GRID)
    with pytest.warns(ebmdsl.EbmWarning, match="marginals are approximate, by loopy sum-product, for 1 of 2 samples"):
        assert [own.exact for own in model.marginals(data)] == [True, False]


def test_a_cut_is_exact_enough_for_exact():
    (answer,) = ebmdsl.compile(source=GRID, inference="exact").predict([grid_sample(60, 60)])
    assert answer.exact and answer.bound == answer.energy
    with pytest.raises(ebmdsl.PlanError, match="exact inference needs"):
        ebmdsl.compile(source=GRID, inference="exact").predict([grid_sample(60, 60, pull=-1)])


def test_each_shape_of_graph_is_planned_once(monkeypatch):
    calls, plan = [], NativeGraphKernels.plan
    monkeypatch.setattr(NativeGraphKernels, "plan", lambda *arguments: calls.append(1) or plan(*arguments))
    planning.cache.clear()
    model = ebmdsl.compile(source=GRID, threads=1)
    for seed in range(2):
        model.predict([grid_sample(3, width, seed=seed) for width in (4, 5, 4, 4)])
    assert len(calls) == 2


def test_empty_graphs_pieces_and_single_values(backend):
    model = ebmdsl.compile(source=GRID, backend=backend, consts={"K": 1})
    data = [grid_sample(*shape, labels=1) for shape in ((0, 0), (3, 3), (1, 1))]
    assert_allclose(model.free_energy(data), [sample["x"].sum() for sample in data], atol=1e-6)
    assert [len(ranked) for ranked in model.nbest(data, 3)] == [1, 1, 1]
    assert model.predict(data[:1]) == [{"y": []}] and model.marginals(data)[1]["y"].tolist() == [[[1]] * 3] * 3


def test_a_long_ring_keeps_its_digits(dtype):
    source = "size T\noutput y[T] : 2\nfactor f for t in T: 10 + y[t] + 0 * y[t] * y[(t + 1) % T]"
    (marginals,) = ebmdsl.compile(source=source, dtype=dtype).marginals([{"T": 10_000}])
    assert_allclose(marginals["y"][:, 0], 1 / (1 + np.exp(-1)), atol=1e-6)


def test_ties_give_one_consistent_answer(backend):
    source = "output y[4] : 2\nfactor differ for t in 4: y[t] == y[(t + 1) % 4]"
    for inference in ("exact", "loopy", "trws"):
        model = ebmdsl.compile(source=source, backend=backend, inference=inference)
        assert model.predict([{}])[0].energy == 0 and pickle.loads(pickle.dumps(model)).inference.method == inference


def test_variables_whose_number_of_values_differs_by_sample(backend):
    source = """
        size N
        input x[N, N] : real
        output place[N] : N
        factor fit for n in N: x[n, place[n]]
        forbid clash for a in N, b in a: place[a] == place[b]
    """
    model = ebmdsl.compile(source=source, backend=backend)
    data = [{"x": -np.eye(count)[::-1]} for count in (2, 4, 1, 3)]
    assert [answer["place"] for answer in model.predict(data)] == [[1, 0], [3, 2, 1, 0], [0], [2, 1, 0]]
    assert_allclose(np.exp(-model.free_energy([{"x": 0 * own["x"]} for own in data])), [2, 24, 1, 6], rtol=1e-6)


def test_one_large_variable_does_not_pad_a_chain():
    source = "size T\noutput big : 30000\noutput y[T] : 2\nfactor f: abs(big - 7)\nfactor g for t in T: y[t-1] == y[t]"
    assert ebmdsl.compile(source=source).predict([{"T": 200}])[0]["big"] == 7
