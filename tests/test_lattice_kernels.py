"""The C lattice kernels beside the reference, on random automata."""

import dataclasses
import math

import numpy as np
import pytest

from ebmdsl.kernels.lattice.interface import FINAL, NO_READ, TABLE_SHIFT, Automata, Lattices, Machines
from ebmdsl.kernels.lattice.native import NativeLatticeKernels
from ebmdsl.kernels.lattice.reference import ReferenceLatticeKernels
from ebmdsl.runtime.build import build

REFERENCE = ReferenceLatticeKernels()
WIDTH = 40


def native(dtype=np.float64):
    return NativeLatticeKernels(np.dtype(dtype), build)


def random_reads(random, count, terms):
    """Of a table that moves with the steps, or one that does not; often in a row, as real ones are."""
    places = np.where(random.random(terms) < 0.5, np.arange(count)[:, None], random.integers(99, size=(count, terms)))
    reads = random.integers(2, size=terms) << TABLE_SHIFT | places % WIDTH
    return np.where(random.random(reads.shape) < 0.1, NO_READ, reads)


def random_lattices(seed, dtype=np.float64, samples=4):
    random = np.random.default_rng(seed)
    counts, arcs, degrees, running = random.integers(3, 24, 2), [], [], []
    for count in counts:
        running.append(count - random.integers(1, 3))
        pattern = [(0, 1)] * (seed % 2) + [(1, 0), (1, 1)] * (seed % 3 > 0)
        degrees.append(0)
        for state in range(1, count):
            own = [
                (0, random.integers(state))
                for _ in range(random.integers(3) // (1 + seed % 2) + (state in (1, count - 1)))
            ]
            if state < running[-1]:
                own += [(back, state - gap) for back, gap in pattern if state > gap or not back]
                own += [(random.integers(1, 4), random.integers(1, running[-1])) for _ in range(random.integers(3))]
            arcs += sorted(own, key=lambda arc: arc[0])
            degrees.append(len(own))
    backs, sources = np.array(arcs, np.int32).T.copy()
    automata = Automata(
        np.cumsum([0, *counts]),
        np.array(running, np.int32),
        np.concatenate([np.arange(count, dtype=np.int32) for count in counts]),
        np.cumsum([0, *degrees]),
        sources,
        backs,
        random_reads(random, len(arcs), 2),
        random_reads(random, counts.sum(), 1),
    )
    steps = random.integers(0, 7, samples)
    energies = random.normal(size=WIDTH * (steps.sum() + 1)).astype(dtype)
    energies[random.random(len(energies)) < 0.03] = np.inf
    firsts = np.column_stack([WIDTH * (1 + np.cumsum(steps) - steps), np.zeros_like(steps)])
    return Lattices(
        automata, random.integers(2, size=samples), steps, energies, firsts, np.tile([WIDTH, 0], (samples, 1))
    )


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("beta", "beam"), [(math.inf, math.inf), (0.7, math.inf), (math.inf, 1.0), (1.0, 1.5)])
def test_values_and_gradients(dtype, beta, beam):
    pruned = possible = 0
    for seed in range(12):
        lattices, results = dataclasses.replace(random_lattices(seed, dtype), beam=beam), []
        for kernels in (REFERENCE, native(dtype)):
            found, gradient = kernels.forward(lattices, beta, True), np.zeros_like(lattices.energies)
            found.backward(np.array([1.0, -2.0, 0.5, 3.0]), gradient)
            results.append((found.values, found.is_pruned, gradient))
        for expected, actual in zip(*results, strict=True):
            np.testing.assert_allclose(actual, expected, atol=1e-4 if dtype == np.float32 else 1e-9)
        pruned, possible = pruned + found.is_pruned.sum(), possible + (found.values < np.inf).sum()
    assert possible > 20 and (pruned > 0) == (beam < math.inf)


@pytest.mark.parametrize("seed", range(6))
def test_best_and_random_paths(seed):
    lattices, random = random_lattices(seed), np.random.default_rng(seed)
    marks = random.integers(-2, 2, len(lattices.automata.sources)).astype(np.int32)
    groups = np.where(lattices.automata.sources == 0, np.arange(len(marks)) % 3 - 1, -1).astype(np.int32)
    for count, with_steps in ((1, False), (4, False), (3, True)):
        expected, actual = (
            kernels.best(lattices, count, marks, groups, with_steps) for kernels in (REFERENCE, native())
        )
        np.testing.assert_allclose(actual.energies, expected.energies)
        assert actual.lengths.sum() == len(actual.arcs)
    seeds = random.integers(2**63, size=(4, 3)).astype(np.uint64)
    expected, actual = (kernels.sample(lattices, 0.8, 3, seeds) for kernels in (REFERENCE, native()))
    for name in ("energies", "lengths", "arcs", "steps"):
        np.testing.assert_allclose(getattr(actual, name), getattr(expected, name))


@pytest.mark.parametrize("seed", range(8))
def test_composing_and_ordering(seed):
    automata, random = random_lattices(seed).automata, np.random.default_rng(seed)
    labels = random.integers(-1, 3, len(automata.sources)).astype(np.int32)
    inputs = np.sort(random.integers(FINAL, 3, (5, 4))).reshape(-1).astype(np.int32)
    machines = Machines(np.array([0, 2]), np.arange(0, 21, 4), inputs, random.integers(5, size=20))
    pairs = np.array([0, 1, 1]), np.array([1, 0, 1])
    expected, product = (kernels.compose(automata, labels, machines, *pairs) for kernels in (REFERENCE, native()))
    for name, array in vars(expected).items():
        np.testing.assert_array_equal(getattr(product, name), array)
    is_closing = np.isin(product.left_states, automata.state_starts[1:] - 1)
    backs = np.where(product.left_arcs < 0, seed % 2, automata.backs[product.left_arcs]).astype(np.int32)
    graph = product.state_starts, is_closing, product.sources, product.targets, backs
    expected, actual = (kernels.order(*graph) for kernels in (REFERENCE, native()))
    np.testing.assert_array_equal(actual.states, expected.states)
    np.testing.assert_array_equal(actual.arcs, expected.arcs)
    np.testing.assert_array_equal(actual.levels < 0, expected.levels < 0)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_distances(is_scaled):
    random = np.random.default_rng(0)
    rows, columns, scales = (random.normal(size=(count, 11)) for count in (150, 30, 30))
    operands = rows, columns, scales if is_scaled else None, np.array([[0, 7, 0, 3], [7, 0, 3, 2], [7, 143, 5, 25]])
    expected = REFERENCE.distances(*operands)
    np.testing.assert_allclose(native().distances(*operands), expected)
    seed = random.normal(size=len(expected)) * (random.random(len(expected)) < 0.5)
    for operand in range(2 + is_scaled):
        found = [kernels.distances_backward(seed, *operands, operand) for kernels in (REFERENCE, native())]
        np.testing.assert_allclose(*found)
