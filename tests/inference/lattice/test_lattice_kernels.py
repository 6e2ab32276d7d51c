"""The C lattice kernels beside the reference, on random automata."""

import dataclasses
import math

import numpy as np
import pytest

from ebmdsl.inference.lattice.kernels.interface import FINAL, NO_READ, TABLE_SHIFT, Automata, Lattices, Machines
from tests.support.random_lattices import REFERENCE, WIDTH, native, random_lattices, random_reads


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


def regular_lattices(seed, dtype, diagonals, is_markov, spread=1.0, samples=5, is_left_to_right=False):
    """Arcs along (back, offset) diagonals, with gaps. If `is_markov`, strays too, and a state's arcs move alike."""
    random = np.random.default_rng(seed)
    running, arcs, degrees = int(random.integers(2, 45)), [], [0]
    for state in range(1, running):
        own = [(0, 0)] * (state < 3 or (not is_left_to_right and random.random() < 0.3)) * (1 + is_markov * (seed % 2))
        own += [(back, state - gap) for back, gap in diagonals if 0 < state - gap < running and random.random() < 0.9]
        own += [(1, random.integers(1, running)) for _ in range(random.integers(3) * is_markov * (seed % 3 > 0))]
        arcs += sorted(own, key=lambda arc: arc[0])
        degrees.append(len(own))
    ends = random.integers(max(running - 3, 1) if is_left_to_right else 1, running, 4)
    backs, sources = np.array([*arcs, *((0, end) for end in ends)], np.int32).T.copy()
    arc_reads, states = random_reads(random, len(backs), 2), np.arange(running + 1, dtype=np.int32)
    if is_markov:
        arc_reads[backs > 0] |= 1 << TABLE_SHIFT if seed % 4 else NO_READ
        if seed >= 4:
            arc_reads[backs > 0, 0] = np.repeat(random.integers(-1, WIDTH // 4, running), degrees)[backs[:-4] > 0]
    starts, reads = np.cumsum([0, *degrees, len(ends)]), random_reads(random, running + 1, 1 + seed % 3)
    levels = np.r_[0, [1] * (running - 1), 2].astype(np.int32) if is_markov else states
    automata = Automata(np.array([0, running + 1]), states[-1:], levels, starts, sources, backs, arc_reads, reads)
    steps = random.integers(2, 40 if is_left_to_right else 20 if is_markov else 8, samples)
    energies = (spread * random.normal(size=WIDTH * (steps.sum() + 2))).astype(dtype)
    energies[random.random(len(energies)) < 0.03] = np.inf
    firsts = np.column_stack([WIDTH * (2 + np.cumsum(steps) - steps), WIDTH * (np.arange(samples) > 2)])
    return Lattices(automata, np.zeros(samples, int), steps, energies, firsts, np.tile([WIDTH, 0], (samples, 1)))


def assert_agreement(lattices, beta, spread=1.0):
    """Returns how many samples have a path."""
    dtype, results = lattices.energies.dtype, []
    for kernels in (REFERENCE, native(dtype)):
        found, gradient = kernels.forward(lattices, beta, True), np.zeros_like(lattices.energies)
        found.backward(np.linspace(-1, 2, len(found.values)), gradient)
        results.append((found.values, gradient))
    for expected, actual in zip(*results, strict=True):
        np.testing.assert_allclose(actual, expected, atol=spread * (3e-5 if dtype == np.float32 else 1e-11))
    return (found.values < np.inf).sum()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("diagonals", [[(1, 0), (1, 1), (0, 1)], [(1, 0), (2, 1), (1, 2), (1, 2), (0, 17)]])
def test_minima_along_diagonals(dtype, diagonals):
    assert sum(assert_agreement(regular_lattices(seed, dtype, diagonals, False), math.inf) for seed in range(6)) > 15


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("spread", [1.0, 30.0, 300.0])
def test_rescaled_probabilities(dtype, spread):
    """The wider spreads underflow: harmlessly in some samples, and not in others."""
    cases = (regular_lattices(seed, dtype, [(1, 0), (1, 1), (1, 2)], True, spread) for seed in range(8))
    assert sum(assert_agreement(lattices, 0.9, spread) for lattices in cases) > 20


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("diagonals", [[(1, 0), (1, 1), (1, 2)], [(1, 3), (1, 1), (1, 0), (1, -1)]])
def test_states_that_no_path_reaches_in_time_are_skipped(dtype, diagonals):
    cases = (regular_lattices(seed, dtype, diagonals, True, is_left_to_right=True) for seed in range(0, 18, 3))
    assert sum(assert_agreement(lattices, 0.9) for lattices in cases) > 10


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("steps", "gap"), [(2, 100.0), (2, 1000.0), (60, 20.0)])
def test_a_path_that_falls_far_behind_can_still_win(dtype, steps, gap):
    """Two states that only loop. Each is worse by `gap` in one half of the steps, so they tie."""
    automata = Automata(
        *(np.array([0, 4]), np.array([3], np.int32), np.array([0, 1, 1, 2], np.int32), np.array([0, 0, 2, 4, 6])),
        *np.array([[0, 1, 0, 2, 1, 2], [0, 1, 0, 1, 0, 0]], np.int32),
        *(np.full((6, 1), NO_READ), np.array([[NO_READ], [0], [1], [NO_READ]])),
    )
    energies = np.repeat(gap * np.eye(2, dtype=dtype), steps, 0).reshape(-1)
    lattices = Lattices(automata, np.array([0]), np.array([2 * steps]), energies, np.array([[0]]), np.array([[2]]))
    found, gradient = native(dtype).forward(lattices, 1.0, True), np.zeros_like(energies)
    found.backward(np.ones(1), gradient)
    np.testing.assert_allclose(found.values, steps * gap - math.log(2), atol=1e-4)
    np.testing.assert_allclose(gradient, 0.5, atol=1e-4)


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
    backs = np.where(product.left_arcs < 0, seed % 2, product.backs)
    is_closing = np.isin(np.arange(len(product.entered)), product.state_starts + 1)
    graph = product.state_starts, is_closing, product.sources, product.targets, backs
    expected, actual = (kernels.order(*graph) for kernels in (REFERENCE, native()))
    for name in vars(expected).keys() - {"levels"}:
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    np.testing.assert_array_equal(actual.levels < 0, expected.levels < 0)
