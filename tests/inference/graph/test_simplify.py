"""Simplifying a network changes no answer, and shrinks the networks that it should."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.inference.graph import exact, simplify
from tests.support.networks import dense_task, network, uai_text


def random_network(seed):
    """Its counts, its factors, and the weight of every configuration. Some tables are one to one, or ignore an axis."""
    random = np.random.default_rng(seed)
    counts, factors = random.choice([1, 2, 3, 3], 8), []
    weights = np.ones(counts)
    for arity in random.integers(1, 4, 12):
        scope = random.choice(len(counts), arity, replace=False)
        shape, kind = counts[scope], random.random()
        table = random.integers(1, 5, shape) * (random.random(shape) > 0.1) * 1.0
        if kind < 0.6 and arity == 2 and shape[0] == shape[1]:
            table = random.uniform(1, 2, shape) * random.permutation(np.eye(shape[0]))
        elif kind < 0.3:
            table[:] = table[:1]
        factors.append((scope, table))
        weights = weights * np.expand_dims(table.transpose(scope.argsort()), tuple(np.setdiff1d(range(8), scope)))
    return counts, factors, weights


@given(st.integers(0, 10**6), st.sampled_from(["c", "numpy"]), st.booleans(), st.booleans())
@settings(max_examples=40)
def test_a_simplified_network_has_the_same_answers(tmp_path, monkeypatch, seed, backend, is_observed, has_cores):
    monkeypatch.setattr(simplify, "is_quick", lambda plan: False)
    monkeypatch.setattr("ebmdsl.network.is_quick", lambda plan: False)
    monkeypatch.setattr(simplify, "_WORK_SHARE", 100 if has_cores else 1e-9)
    counts, factors, weights = random_network(seed)
    loaded, evidence = network(tmp_path, uai_text(counts, factors), backend=backend), {0: 0} if is_observed else {}
    weights[1:] *= not is_observed
    assert 10 ** loaded.solve("PR", evidence).log10 == pytest.approx(weights.sum())
    if not weights.any():
        for task in ("MAP", "MAR"):
            with pytest.raises(ebmdsl.ImpossibleError, match=r"impossible|every configuration"):
                loaded.solve(task, evidence)
        return
    best, mixed = loaded.solve("MAP", evidence), loaded.solve("MMAP", evidence, range(4))
    summed = weights.sum((4, 5, 6, 7))
    assert best.exact and mixed.exact
    assert_allclose([10**best.log10, weights[tuple(best.assignment.values())]], weights.max())
    assert_allclose([10**mixed.log10, summed[tuple(mixed.assignment.values())]], summed.max())
    for v, found in loaded.solve("MAR", evidence).marginals.items():
        assert_allclose(found, np.moveaxis(weights, v, 0).reshape(counts[v], -1).sum(1) / weights.sum(), atol=1e-12)


@pytest.mark.parametrize("seed", range(3))
def test_bounds_on_min_marginals_hold_and_match_numpy(seed):
    tasks = [dense_task(seed, backend, "float64", hard=0.1) for backend in ("c", "numpy")]
    found, expected = (task.sweeper(task.everyone).bound_min_marginals(task.everyone, 3) for task in tasks)
    assert_allclose(found, expected)
    task = tasks[0]
    for v, label in [(v, label) for v in np.flatnonzero(task.fixed < 0) for label in range(2)]:
        held = task.holding(np.where(np.arange(len(task.fixed)) == v, label, -1))
        assert not exact.eliminate(held, outcome := task.new_outcome(), task.everyone, math.inf).any()
        assert found[task.structure.value_starts[v] + label] <= outcome.values[task.structure.segment_ids[v]]


@pytest.mark.parametrize(("backend", "dtype"), [("c", None), ("c", "float32"), ("cuda", None)])
def test_copies_of_a_variable_leave_a_narrow_graph(tmp_path, cuda, backend, dtype):
    """All pairs of 60 variables share a factor, but each variable is the opposite of the one three before it."""
    random = np.random.default_rng(0)
    factors = [((a, b), random.uniform(1, 2, (2, 2))) for b in range(60) for a in range(b)]
    factors += [((v, v - 3), 1 - np.eye(2)) for v in range(3, 60)]
    solution = network(tmp_path, uai_text([2] * 60, factors), backend=backend, dtype=dtype).solve(
        "MAR", inference="exact"
    )
    configurations = [[first[v % 3] ^ (v // 3 % 2) for v in range(60)] for first in np.ndindex(2, 2, 2)]
    total = sum(math.prod(table[x[a], x[b]] for (a, b), table in factors) for x in configurations)
    assert solution.log10 == pytest.approx(math.log10(total))
    assert_allclose(solution.marginals[58], solution.marginals[1][::-1], atol=1e-6)


def test_unlikely_values_leave_a_narrow_graph(tmp_path):
    """In a complete graph of 50 variables, only the first 6 can gain by leaving the value 0."""
    random = np.random.default_rng(0)
    pairs = [((a, b), np.exp(random.normal(size=(3, 3)) / (1 if b < 6 else 20))) for b in range(50) for a in range(b)]
    unary = [((v,), np.array([1, 1e-4, 1e-5])) for v in range(6, 50)]
    loaded = network(tmp_path, uai_text([3] * 50, pairs + unary))
    found, expected = loaded.solve("MAP"), loaded.solve("MAP", dict.fromkeys(range(6, 50), 0))
    assert found.exact and found.assignment == expected.assignment and found.log10 == pytest.approx(expected.log10)
