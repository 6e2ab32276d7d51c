"""Elimination with large buckets, which the C does on scaled probabilities and recycled memory, against NumPy."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.inference.graph import exact, slices
from ebmdsl.inference.graph.kernels.interface import GraphGradient
from tests.support.networks import dense_task

GRID = """
size H, W
input x[H, W] : real
output y[H, W] : 2
factor own for i in H, j in W: x[i, j] * y[i, j]
factor across for i in H, j in W: y[i, j] != y[i, j+1]
factor down for i in H, j in W: y[i, j] != y[i+1, j]
"""


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@given(st.integers(0, 10**6), st.sampled_from([0.3, 3, 100]), st.sampled_from([0, 0.05]), st.booleans())
@settings(max_examples=20)
def test_wide_buckets_give_what_numpy_gives(dtype, seed, scale, hard, keep):
    """At the larger scales, probabilities would underflow in float32, and then in float64 too."""
    results = []
    for backend in ("c", "numpy"):
        task = dense_task(seed, backend, dtype, scale, hard)
        best, total, gradient = task.new_outcome(), task.new_outcome(), GraphGradient.zeros(task.graphs, True)
        assert not exact.eliminate(task, best, task.everyone, math.inf).any()
        assert not exact.eliminate(task, total, task.everyone, 0.7, differentiable=keep).any()
        total.add_gradient(np.array([1.0, -2.0]) * (total.values < np.inf), gradient)
        energies = task.kernels.energies(task.graphs, best.values < np.inf, best.labels)
        results.append((np.concatenate([best.values, energies, total.values]) / scale, gradient.energies))
    tolerance = 1e-4 if dtype == "float32" else 1e-11
    assert_allclose(results[0][0], results[1][0], atol=tolerance)
    assert_allclose(results[0][1], results[1][1], atol=tolerance * max(scale, 1))


@pytest.mark.parametrize(("threads", "scale", "hard"), [(1, 1, 0), (2, 1, 0.15), (3, 100, 0.05), (2, 1, 0.9)])
def test_slices_give_what_the_whole_plan_gives(monkeypatch, threads, scale, hard):
    """With hard constraints, some slices are impossible, or all."""
    task, results = dataclasses.replace(dense_task(4, "c", "float64", scale, hard, count=1), threads=threads), []
    for _ in range(2):
        best, total, gradient = task.new_outcome(), task.new_outcome(), GraphGradient.zeros(task.graphs, True)
        assert not exact.eliminate(task, best, task.everyone, math.inf).any()
        assert not exact.eliminate(task, total, task.everyone, 0.7, differentiable=True).any()
        assert total.add_gradient(-2.0 * (total.values < np.inf), gradient)
        energies = task.kernels.energies(task.graphs, best.values < np.inf, best.labels)
        results.append(np.concatenate([best.values, energies, total.values, gradient.energies]))
        monkeypatch.setattr(slices, "_LEAST_SLICED_BYTES", 0)
        monkeypatch.setattr(slices, "_SMALL_SLICE_BYTES", 0)
    assert slices.Slices.of(task, *exact.plans_for(task, task.everyone))
    assert_allclose(*results, atol=1e-9)


def test_marginals_from_checkpoints_are_ratios_of_partition_functions():
    """The messages of this grid take about 100 MB, of which the downward pass makes most again."""
    model = ebmdsl.compile(source=GRID, backend="c", threads=1)
    x = np.random.default_rng(0).normal(size=(16, 40))
    (marginals,), (total,) = model.marginals([{"x": x}]), model.free_energy([{"x": x}])
    assert marginals.exact
    for i, j in ((0, 0), (7, 13), (9, 27), (15, 39)):
        y = np.full(x.shape, None)
        y[i, j] = 1
        (part,) = model.free_energy([{"x": x, "y": y.tolist()}], clamp=True)
        assert_allclose(marginals["y"][i, j, 1], math.exp(total - part), atol=1e-4)
