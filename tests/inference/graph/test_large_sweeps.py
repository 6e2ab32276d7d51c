"""What only large or smooth graphs reach: waves on threads, the loops for smooth pairs, probes and cutsets."""

import functools
import math
import multiprocessing
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl import Inference
from ebmdsl.backends.build import choose_kernels
from ebmdsl.inference.graph import anytime, standard_tasks
from ebmdsl.inference.graph.kernels import graph_kernels
from ebmdsl.inference.graph.kernels.interface import Shape
from tests.support.networks import network, spin_glass
from tests.support.random_graphs import SEEDS, SOURCE, model_for, three_way_table

pytestmark = pytest.mark.filterwarnings("ignore:.*is approximate:ebmdsl.EbmWarning", "ignore:.*are approximate")
METHODS = {
    "trws": Inference("trws", iterations=2),
    "brief": Inference("trws", iterations=1, polish=False),
    "sequential": Inference("loopy", iterations=2, polish=False),
    "parallel": Inference("loopy", iterations=3, schedule="parallel", damping=0.4),
    "anneal": Inference("anneal", iterations=2),
}
SMOOTH = """
    const K = 3
    const cap = 2
    size N, R
    input own[N] : real[K]
    input near[R, 2] : N
    input strength[R] : real
    output y[N] : K
    factor alone for n in N: inf if own[n, y[n]] > 1.5 and y[n] > 0 else own[n, y[n]]
    factor smooth for r in R: WEIGHT * (0.3 + sqrt(min(abs(y[near[r, 0]] - y[near[r, 1]]), cap)))
"""


def wide_graph(is_smooth):
    """Random and sparse, so that it falls into a few long waves."""
    random, count = np.random.default_rng(0), 12000 if is_smooth else 4200
    near = np.unique(np.sort(random.integers(count, size=(3000, 2))), axis=0)
    near, others = near[near[:, 0] < near[:, 1]], 0 if is_smooth else 200
    return {
        "own": random.normal(size=(count, 3)),
        "hidden": random.normal(size=(others, 2)),
        "pair": random.integers(count, size=(others, 2)),
        "table": random.normal(size=(others, 3, 3)),
        "triple": random.integers(count, size=(others, 2)),
        "middle": np.arange(others),
        "near": near,
        "strength": random.random(len(near)),
    }


@functools.cache
def threaded_model(threads, method):
    model = ebmdsl.compile(source=SOURCE, backend="c", dtype="float64", inference=METHODS[method], threads=threads)
    model.params["B"] = three_way_table(3)
    return model


def on_threads(threads, method, is_smooth):
    (answer,) = threaded_model(threads, method).predict([wide_graph(is_smooth)])
    return list(answer["y"]), answer.energy, answer.bound


@pytest.mark.parametrize("is_smooth", [False, True])
@pytest.mark.parametrize("method", METHODS)
def test_no_digit_depends_on_the_number_of_threads(method, is_smooth):
    assert on_threads(1, method, is_smooth) == on_threads(3, method, is_smooth)


def test_waves_give_what_the_plain_order_gives():
    labels, energy, bound = on_threads(3, "brief", False)
    (expected,) = model_for("numpy", "float64", METHODS["brief"]).predict([wide_graph(False)])
    assert labels == list(expected["y"])
    assert_allclose([energy, bound], [expected.energy, expected.bound], atol=1e-8)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")
def test_threads_still_sweep_after_a_fork():
    expected = on_threads(3, "trws", True)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(on_threads, (3, "trws", True)).get(60) == expected


@pytest.mark.parametrize(
    ("method", "cap", "weight", "labels"),
    [
        *((method, cap, "0.7" if cap == 2 else "strength[r]", 4) for method in METHODS for cap in (1, 2, 3)),
        ("trws", 8, "strength[r]", 40),  # rows too long for registers
    ],
)
def test_smooth_pairs_agree_with_the_reference(method, cap, weight, labels):
    random, data = np.random.default_rng(cap), []
    for count in (1, 7, 12):
        near = np.argwhere(np.triu(random.random((count, count)) < 0.4, 1))
        strengths = np.maximum(random.normal(0.7, 0.5, len(near)), 0)
        data.append(
            {"own": random.normal(size=(count, labels)), "near": random.permuted(near, axis=1), "strength": strengths}
        )
    options = {"dtype": "float64", "inference": METHODS[method], "consts": {"K": labels, "cap": cap}}
    source = SMOOTH.replace("WEIGHT", weight)
    answers = (ebmdsl.compile(source=source, backend=name, **options).predict(data) for name in ("c", "numpy"))
    for ours, theirs in zip(*answers, strict=True):
        assert ours == theirs and ours.converged == theirs.converged
        assert (ours.bound or 0) == pytest.approx(theirs.bound or 0, abs=1e-9)


def pair_shape(counts, pairs):
    scopes = np.array(pairs, np.int32).reshape(-1)
    return Shape(np.array(counts, np.int32), np.full(len(pairs), 2, np.int32), scopes, np.zeros(len(counts), bool))


def grid_pairs(height, width):
    cells = np.arange(height * width).reshape(height, width)
    sides = [(cells[:, :-1], cells[:, 1:]), (cells[:-1], cells[1:])]
    return np.concatenate([np.stack(side, -1).reshape(-1, 2) for side in sides])


def test_a_probe_rules_out_a_wide_graph_but_not_one_that_only_a_sweep_finds_wide():
    kernels, children = graph_kernels(choose_kernels("c", np.dtype(np.float64))), np.arange(1, 20000)
    tree = kernels.plan(pair_shape([16] * 20000, np.c_[children, (children - 1) // 2]), 1e6, math.inf, 1e6)
    grid = kernels.plan(pair_shape([16] * 10000, grid_pairs(100, 100)), 1e6, math.inf, 1e6)
    assert tree.width == 1 and tree.buckets
    assert grid.width == 100 and not grid.buckets


@settings(max_examples=10)
@given(SEEDS, st.integers(0, 6))
def test_a_cutset_leaves_the_graph_narrow_and_most_of_it_free(backend, seed, bits):
    kernels, counts = graph_kernels(choose_kernels(backend, np.dtype(np.float64))), np.array([1, *[2] * 143])
    held = kernels.cutset(pair_shape(counts, grid_pairs(12, 12)), bits, seed)
    plan = kernels.plan(pair_shape(np.where(held, 1, counts), grid_pairs(12, 12)), 1e9, math.inf, 1e6)
    assert not held[0] and 0 < held.sum() <= 144 * (0.7 if bits < 2 else 0.35)
    assert plan.width <= bits + (bits > 2)


def test_the_search_finds_the_best_of_a_glass_on_any_number_of_threads(tmp_path):
    best = network(tmp_path, spin_glass(10)).solve("MAP")
    (path,) = tmp_path.iterdir()
    one, three = (
        ebmdsl.load_network(path, threads=threads).solve("MAP", inference=Inference(memory=0.03)) for threads in (1, 3)
    )
    assert best.exact and one == three and one.log10 == pytest.approx(best.log10)
    assert "a search from many starts" in one.method


@pytest.mark.parametrize("ends_in_time", [True, False])
def test_the_search_runs_beside_elimination_and_stops_with_it(tmp_path, monkeypatch, ends_in_time):
    best = network(tmp_path, spin_glass(8)).solve("MAP")
    (path,), has_searched = tmp_path.iterdir(), threading.Event()
    eliminate, fuse = standard_tasks._eliminate, anytime._fuse
    monkeypatch.setattr(standard_tasks, "_QUICK_MEGABYTES", 0.002)
    monkeypatch.setattr(anytime, "_BOUND_MEGABYTES", 0.002)
    monkeypatch.setattr(anytime, "_fuse", lambda *given: fuse(*given) or has_searched.set())
    monkeypatch.setattr(
        standard_tasks,
        "_eliminate",
        lambda *given: eliminate(*given) if has_searched.wait(60) and ends_in_time else None,
    )
    found = ebmdsl.load_network(path, threads=2).solve("MAP", time_limit=3600)
    assert has_searched.is_set() and found.exact == ends_in_time
    assert found.bounds[0] == found.log10 <= best.log10 + 1e-9 <= found.bounds[1] + 2e-9
