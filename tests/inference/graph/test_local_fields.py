"""Gibbs sweeps that keep local fields up to date draw what the reference draws, and track the energy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ebmdsl
from ebmdsl.inference.graph.solver import GraphSolver

PAIRS = """
const K = 2
size N, M
input own[N] : real[K]
input edge[M, 2] : N
input table[M] : real[K, K]
output y[N] : K
factor alone for n in N: own[n, y[n]]
factor pair for m in M: table[m, y[edge[m, 0]], y[edge[m, 1]]]
"""


def random_pairs(seed, labels, variables=30, edges=70):
    random = np.random.default_rng(seed)
    shapes = {"own": (variables, labels), "table": (edges, labels, labels)}
    return {"edge": random.integers(variables, size=(edges, 2))} | {k: random.normal(size=v) for k, v in shapes.items()}


def task_of(data, backend, dtype="float64"):
    engine = ebmdsl.compile(source=PAIRS, consts={"K": data[0]["own"].shape[1]}, backend=backend, dtype=dtype).engine
    (block,) = engine.prepare(engine.read(data), uses_labels=False).blocks
    return GraphSolver.of(block.energy(engine.parameter_values()).factor_tables).task


def cooled(task, sweeps=range(3, 43), threads=1):
    """The labels after a sweep at each of some betas, with every seventh variable clamped; and the energy's changes."""
    samples, places = task.structure.samples, np.arange(len(task.fixed))
    task = task.holding(np.where(places % 7 == 0, places % 2, -1))
    labels, changes = task.with_fixed(np.zeros_like(task.fixed)), np.zeros((len(sweeps), samples))
    before = task.kernels.energies(task.graphs, task.everyone, labels)
    betas = np.geomspace(0.1, 4, len(sweeps))[:, None] * np.arange(1, samples + 1)
    seeds = 2**63 + np.arange(samples, dtype=np.uint64)
    sweeper = task.kernels.sweeper(task.graphs, task.fixed, task.everyone, threads)
    sweeper.gibbs(task.everyone, betas, np.full(samples, np.inf), seeds, sweeps, labels, changes)
    return labels, changes, task.kernels.energies(task.graphs, task.everyone, labels) - before


@pytest.mark.parametrize("labels", [2, 3])
@pytest.mark.parametrize("barrier", [0, 1e6])
def test_c_draws_the_labels_of_the_reference(labels, barrier):
    data = [random_pairs(seed, labels, 30 + seed) for seed in range(3)]
    data[1]["table"][:20, 1, 1] += barrier
    data[1]["table"][20:30, 0, 0] += barrier
    (found, changes, total), (wanted, expected, _) = (cooled(task_of(data, name)) for name in ("c", "numpy"))
    assert_array_equal(found, wanted)
    assert_allclose(changes, expected, atol=1e-7)
    assert_allclose(changes.sum(0), total, atol=1e-7)


@pytest.mark.parametrize("labels", [2, 3])
def test_a_huge_energy_that_has_gone_leaves_no_error_in_the_fields(labels):
    sample = random_pairs(0, labels)
    sample["table"][:20, 0, 0] += 1e30  # the chain starts on these, and soon leaves them
    sample["edge"][:20] = np.flatnonzero(np.arange(30) % 7)[:20, None] * [1, 0] + [0, 29]
    assert_array_equal(*(cooled(task_of([sample], name))[0] for name in ("c", "numpy")))


@pytest.mark.parametrize("labels", [2, 3])
def test_no_draw_depends_on_the_number_of_threads(labels):
    task = task_of([random_pairs(0, labels, 12000, 4000)], "c")
    (alone, _, _), (shared, changes, total) = (cooled(task, range(3), threads) for threads in (1, 3))
    assert_array_equal(alone, shared)
    assert_allclose(changes.sum(0), total)


@pytest.mark.parametrize("labels", [2, 20])
def test_cuda_tracks_the_energy(cuda, labels):
    _, changes, total = cooled(task_of([random_pairs(seed, labels, 9, 12) for seed in range(2)], "cuda"), range(2, 6))
    assert_allclose(changes.sum(0), total)
    assert (changes != 0).sum() > 4


@pytest.mark.parametrize("barrier", [1e3, 1e30])
def test_cuda_draws_the_same_labels_with_and_without_fields(cuda, monkeypatch, barrier):
    sample = random_pairs(0, 3, 14, 30)
    sample["table"][:8, 1, 2] += barrier
    task = task_of([sample], "cuda")
    labels, changes, _ = cooled(task, range(12))
    monkeypatch.setattr("ebmdsl.inference.graph.cuda.sweeper._FEWEST_SWEEPS_WITH_FIELDS", 99)
    wanted, expected, _ = cooled(task, range(12))
    assert_array_equal(labels, wanted)
    assert_allclose(changes, expected, atol=1e-7)
