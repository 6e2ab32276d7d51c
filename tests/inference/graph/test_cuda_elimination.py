"""Elimination on the device, against the C and NumPy kernels."""

import functools
import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.cuda.device import Device, the_device
from ebmdsl.inference.graph.cuda import elimination_levels, elimination_messages, elimination_schedule
from ebmdsl.inference.graph.cuda.graphs import CudaGraphKernels
from ebmdsl.inference.graph.elimination_plans import Planner
from ebmdsl.inference.graph.kernels import graph_kernels
from ebmdsl.inference.graph.kernels.interface import GraphGradient, Graphs, Question, Structure
from tests.support.random_graphs import model_for, random_graph

pytestmark = pytest.mark.usefixtures("cuda")
SEEDS = st.integers(0, 10**6)
few = settings(max_examples=15)
both_hosts = pytest.mark.parametrize("host", ["c", "numpy"])


def starts_of(lengths):
    return np.cumsum([0, *lengths], dtype=np.int64)


def graphs_of(shapes, dtype, seed=0, hard=0.0, weighted=False, whole=False):
    """A shape is (counts, scopes). Tables of one size may be shared; `whole` energies make ties."""
    random, starts = np.random.default_rng(seed), starts_of(len(counts) for counts, _ in shapes)
    counts = np.array([count for own, _ in shapes for count in own], np.int32)
    scopes = [first + np.array(scope) for first, (_, own) in zip(starts, shapes, strict=False) for scope in own]
    length, table_at, sizes, latest = int(counts.sum()), [], [int(counts[scope].prod()) for scope in scopes], {}
    for size in sizes:
        if size not in latest or random.random() < 0.5:
            latest[size], length = length, length + size
        table_at.append(latest[size])
    energies = random.integers(3, size=length) if whole else random.normal(size=length)
    energies = np.where(random.random(length) < hard, np.inf, energies).astype(dtype)
    is_hard = [np.isinf(energies[at : at + size]).any() for at, size in zip(table_at, sizes, strict=True)]
    weights = np.where(is_hard, 1, random.integers(-2, 4, len(sizes)) / 2).astype(dtype) if weighted else None
    structure = Structure(
        *(starts, counts, starts_of(counts), starts_of(len(own) for _, own in shapes), starts_of(map(len, scopes))),
        *(np.array([v for scope in scopes for v in scope], np.int32), np.array(table_at, np.int64)),
    )
    return Graphs(structure, energies, weights)


def random_case(seed, dtype, whole=False):
    """Graphs with loops, lone variables and perhaps none, and some labels held fixed."""
    random, shapes = np.random.default_rng(seed), []
    for count in random.integers(8, size=random.integers(1, 4)):
        arities = random.integers(2, 4, random.integers(count + 3))
        scopes = [random.permutation(count)[:arity] for arity in arities if arity <= count]
        shapes.append((random.choice([1, 2, 2, 3, 3, 5, 9], count), scopes))
    graphs = graphs_of(shapes, dtype, seed, random.choice([0, 0.15]), random.random() < 0.5, whole)
    return graphs, some_labels(graphs, random, np.where(graphs.structure.counts == 1, 1, 0.15)), random


def some_labels(graphs, random, chance):
    counts = graphs.structure.counts
    return np.where(random.random(len(counts)) < chance, random.integers(counts), -1).astype(np.int32)


def placed(graphs):
    put = the_device().cupy.asarray
    return Graphs(graphs.structure, put(graphs.energies), None if graphs.weights is None else put(graphs.weights))


def sides(graphs, host="c"):
    """The kernels with their graphs, on the device and on the host. Both follow the host's plans."""
    kernels = graph_kernels(choose_kernels(host, graphs.energies.dtype))
    return (CudaGraphKernels(graphs.energies.dtype, kernels), placed(graphs)), (kernels, graphs)


def question_for(kernels, graphs, fixed=None, avoided=None, minimised=None, cap=math.inf, skipped=()):
    structure = graphs.structure
    fixed = np.full(len(structure.counts), -1, np.int32) if fixed is None else fixed
    late, planner = (fixed < 0) & (False if minimised is None else minimised), Planner(structure, kernels)
    shapes = [planner.shape(n, fixed < 0, late) for n in range(structure.samples)]
    plans = [None if n in skipped else kernels.plan(shape, 1e7, cap, 1e4) for n, shape in enumerate(shapes)]
    return Question(plans, fixed, None if avoided is None else structure.agreeing(avoided), minimised)


def assert_close(found, expected, dtype):
    tolerance = 1e-9 if dtype == "float64" else 2e-5
    assert_allclose(to_host(found), expected, tolerance, tolerance, equal_nan=False)


def assert_same_gradients(sides, add, has_tables=True):
    found, expected = (GraphGradient.zeros(graphs, has_tables) for _, graphs in sides)
    add(0, found), add(1, expected)
    assert_close(found.energies, expected.energies, sides[1][1].energies.dtype)
    if expected.weights is not None:
        assert_close(found.weights, expected.weights, sides[1][1].energies.dtype)


def assert_same_elimination(graphs, beta, host="c", keep=True, has_tables=True, **asked):
    both = sides(graphs, host)
    results = [k.eliminate(g, question_for(k, g, **asked), beta, math.inf, keep) for k, g in both]
    found, expected = results
    assert_close(found.values, expected.values, graphs.energies.dtype)
    assert_array_equal(found.labels[owned(graphs, asked)], expected.labels[owned(graphs, asked)])
    if beta < math.inf and asked.get("minimised") is None:
        weights = np.where(expected.values < np.inf, np.resize([1.5, -0.5, 0, 1], len(found.values)), 0)
        assert_same_gradients(both, lambda side, to: results[side].backward(weights, to), has_tables)


def owned(graphs, asked):
    return ~np.isin(graphs.structure.segment_ids, asked.get("skipped", ()))


def assert_same_draws(graphs, draws, beta=0.7, **asked):
    seeds = np.random.default_rng(0).integers(2**63, size=(draws, graphs.structure.samples), dtype=np.uint64)
    found, expected = (k.draw(g, question_for(k, g, **asked), beta, seeds) for k, g in sides(graphs))
    assert_array_equal(found[:, owned(graphs, asked)], expected[:, owned(graphs, asked)])


def grid(height, width, labels):
    places = np.arange(height * width).reshape(height, width)
    pairs = [*zip(places[:-1].flat, places[1:].flat, strict=True)]
    return [labels] * places.size, [*pairs, *zip(places[:, 1:].flat, places[:, :-1].flat, strict=True)]


def second_order_chain(length, labels):
    return [labels] * length, [(t, t + 1, t + 2) for t in range(length - 2)]


@pytest.fixture
def launches(monkeypatch):
    names, launch = [], Device.launch
    monkeypatch.setattr(Device, "launch", lambda *given, **named: names.append(given[2]) or launch(*given, **named))
    return names


@both_hosts
@few
@given(SEEDS, st.booleans(), st.booleans())
def test_values_and_marginals(host, dtype, seed, keep, has_tables):
    graphs, fixed, random = random_case(seed, dtype)
    assert_same_elimination(graphs, 0.7, host, keep, has_tables, fixed=fixed, skipped=[random.integers(6)])


@both_hosts
@few
@given(SEEDS)
def test_best_labels_break_ties_alike(host, dtype, seed):
    graphs, fixed, _ = random_case(seed, dtype, whole=True)
    assert_same_elimination(graphs, math.inf, host, fixed=fixed)


@pytest.mark.parametrize("beta", [0.7, math.inf])
@few
@given(SEEDS)
def test_wrong(dtype, beta, seed):
    graphs, fixed, random = random_case(seed, dtype, whole=beta == math.inf)
    avoided = np.where(fixed < 0, some_labels(graphs, random, 0.6), -1)
    assert_same_elimination(graphs, beta, fixed=fixed, avoided=avoided)


@few
@given(SEEDS)
def test_the_second_best_configuration(seed):
    graphs, fixed, _ = random_case(seed, "float32", whole=True)
    kernels = sides(graphs)[1][0]
    best = kernels.eliminate(graphs, question_for(kernels, graphs, fixed), math.inf, math.inf, False).labels
    assert_same_elimination(graphs, math.inf, fixed=fixed, avoided=np.where(fixed < 0, best, -1))


@few
@given(SEEDS, st.sampled_from([math.inf, 9]))
def test_marginal_map(seed, cap):
    graphs, fixed, random = random_case(seed, "float64")
    assert_same_elimination(graphs, 0.7, fixed=fixed, minimised=random.random(len(fixed)) < 0.5, cap=cap)


@pytest.mark.parametrize("beta", [0.7, math.inf])
@both_hosts
def test_mini_buckets(host, beta):
    complete = [3] * 6, list(itertools.combinations(range(6), 2))
    graphs = graphs_of([grid(4, 4, 3), complete], "float64", weighted=True)
    assert all(plan.is_split for plan in question_for(*sides(graphs, host)[0], cap=27).plans)
    assert_same_elimination(graphs, beta, host, cap=27)


@few
@given(SEEDS)
def test_draws_follow_the_same_random_numbers(seed):
    graphs, fixed, random = random_case(seed, "float64")
    assert_same_draws(graphs, 3, fixed=fixed, skipped=[random.integers(6)])


def test_more_draws_than_a_block_takes():
    assert_same_draws(graphs_of([grid(2, 2, 2), grid(1, 3, 2)], "float64"), 300)


@few
@given(SEEDS, st.booleans())
def test_energies_of_configurations_and_their_gradients(dtype, seed, has_tables):
    graphs, _, random = random_case(seed, dtype)
    both, labels, active = sides(graphs), some_labels(graphs, random, 1), random.random(graphs.structure.samples) < 0.8
    found, expected = (kernels.energies(own, active, labels) for kernels, own in both)
    assert_close(found, expected, "float64")
    weights = np.where(expected < np.inf, random.normal(size=len(active)), 0)
    assert_same_gradients(both, lambda n, to: both[n][0].add_configuration(both[n][1], labels, weights, to), has_tables)


def test_the_marginals_of_a_minimum_mark_the_best_configuration():
    both = sides(graphs_of([grid(2, 3, 3)], "float32", weighted=True), "numpy")
    results = [k.eliminate(g, question_for(k, g), math.inf, math.inf, True) for k, g in both]
    assert_same_gradients(both, lambda side, to: results[side].backward(np.array([2.0]), to))


@pytest.mark.parametrize("beta", [0.7, math.inf])
def test_warps_share_variables_with_many_values(beta):
    graphs = graphs_of([([150, 3, 20, 2], [(0, 1), (2, 1), (2, 3)]), ([7, 40], [(0, 1)])], "float32", 0, 0.1)
    assert_same_elimination(graphs, beta)
    assert_same_elimination(graphs, beta, avoided=np.array([4, 0, -1, 1, 2, 39], np.int32))
    assert_same_draws(graphs, 2)


@pytest.mark.parametrize("beta", [0.7, math.inf])
def test_wide_levels_between_narrow_stretches(beta, monkeypatch):
    monkeypatch.setattr(elimination_levels, "_MOST_NARROW_CHUNKS", 40)
    monkeypatch.setattr(elimination_levels, "_MOST_LEVELS_A_STAGE", 5)
    monkeypatch.setattr(elimination_messages, "_WIDE_THREADS", 32)
    star = [2] * 50, [(0, leaf) for leaf in range(1, 50)]
    graphs = graphs_of([grid(4, 4, 3), star, second_order_chain(20, 2)], "float32", weighted=True)
    plans = question_for(*sides(graphs)[0]).plans
    stages = elimination_schedule.schedule_for(graphs.structure, plans, 0, 1).levels.stages
    assert {stage.is_wide for stage in stages} == {True, False}
    assert_same_elimination(graphs, beta)
    assert_same_elimination(graphs, beta, avoided=some_labels(graphs, np.random.default_rng(0), 0.1))
    assert_same_draws(graphs, 2)


def test_a_long_ring_takes_few_launches_and_keeps_its_digits(launches):
    length = 1100
    graphs = graphs_of([([2] * length, [(t, (t + 1) % length) for t in range(length)])], "float32")
    graphs.energies[: 2 * length], graphs.energies[2 * length :] = np.tile([1000, 1001], length), 10
    kernels, graphs = sides(graphs)[0]
    result = kernels.eliminate(graphs, question_for(kernels, graphs), 1, math.inf, True)
    gradient = GraphGradient.zeros(graphs, has_tables=False)
    assert result.backward(np.ones(1), gradient) and launches.count("ebm_pass_up") == 2
    assert_allclose(result.values, length * (1010 - np.log1p(np.exp(-1))), rtol=1e-9)
    assert_allclose(to_host(gradient.energies)[::2], 1 / (1 + np.exp(-1)), atol=1e-6)


@pytest.mark.parametrize(("free_bytes", "groups"), [(0, 4), (10_000, 2)])
def test_samples_that_do_not_fit_together_take_turns(free_bytes, groups, monkeypatch, launches):
    monkeypatch.setattr(Device, "free_bytes", free_bytes)
    graphs = graphs_of([grid(2, 2, 2)] * 5, "float32")
    assert_same_elimination(graphs, math.inf, skipped=[2])
    assert launches.count("ebm_open_buckets") == groups
    assert_same_elimination(graphs, 0.7, skipped=[2])
    assert_same_draws(graphs, 2, skipped=[0])


def test_a_batch_larger_than_the_device_stays_within_it(emulator):
    graphs = graphs_of([([2] * 10, list(itertools.combinations(range(10), 2)))] * 12, "float64")
    emulator.settings.capacity = 150_000  # the messages and masses alone take 196,608 bytes
    assert_same_elimination(graphs, 0.7)


def test_time_runs_out_between_levels(monkeypatch):
    monkeypatch.setattr(elimination_levels, "_MOST_LEVELS_A_STAGE", 2)
    kernels, graphs = sides(graphs_of([second_order_chain(7, 2)], "float32"))[0]
    question = question_for(kernels, graphs)
    monkeypatch.setattr("time.monotonic", functools.partial(next, itertools.count()))
    assert np.isnan(kernels.eliminate(graphs, question, 1, 2.5, True).values).all()
    result = kernels.eliminate(graphs, question, 1, 5.5, True)
    assert np.isfinite(result.values).all() and not result.backward(np.ones(1), GraphGradient.zeros(graphs, True))


def test_a_batch_is_scheduled_once(monkeypatch):
    calls, arrange = [], elimination_schedule.arrange
    monkeypatch.setattr(elimination_schedule, "arrange", lambda *arguments: calls.append(1) or arrange(*arguments))
    kernels, graphs = sides(graphs_of([grid(2, 2, 2), grid(1, 3, 2)], "float32"))[0]
    question = question_for(kernels, graphs)
    for _ in range(2):
        kernels.eliminate(graphs, Question(list(question.plans), question.fixed.copy()), 1, math.inf, False)
    assert len(calls) == 1


def test_a_model_gives_the_answers_and_gradients_of_the_c_back_end():
    samples, loss = [random_graph(seed) for seed in (3, 4, 5)], "nll() + min(softmin(E over wrong), 1e3)"
    device, host = model_for("cuda"), model_for("c")
    for found, expected in zip(device.predict(samples), host.predict(samples), strict=True):
        assert found == expected and found.exact
    for found, expected in zip(device.marginals(samples), host.marginals(samples), strict=True):
        assert_allclose(found["y"], expected["y"], atol=1e-9)
    (found, found_gradient), (expected, gradient) = (model.loss_and_grad(samples, loss) for model in (device, host))
    assert_allclose(found, expected)
    for name in gradient:
        assert_allclose(found_gradient[name], gradient[name], atol=1e-9)
