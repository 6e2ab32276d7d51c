"""The algorithms of trees and matchings on bare matrices: against listings, at any scale, and against each other."""

import collections
import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import linear_sum_assignment

import ebmdsl
from ebmdsl.backends import ops
from ebmdsl.inference.arc_factored.matrices import Matrices
from ebmdsl.inference.matching.algorithms import Matchings
from ebmdsl.inference.projective_tree.algorithms import ProjectiveTrees
from ebmdsl.inference.projective_tree.kernels import eisner_kernels
from ebmdsl.inference.tree.algorithms import SpanningTrees
from ebmdsl.inference.tree.kernels import tree_kernels
from ebmdsl.program.options import Inference
from tests.support.arc_listing import TREES, as_sample, is_tree, listed, scorer
from tests.support.enumeration import softmin


def algorithms(kind, backend="c", **options):
    if kind == "matching":
        return Matchings(Inference(**options))
    if "projective" in kind:
        return ProjectiveTrees(eisner_kernels(backend), "multiroot" in kind)
    return SpanningTrees(tree_kernels(backend), "multiroot" in kind)


def joined(each):
    """The padding holds numbers that would win if they were read."""
    width = max(matrix.shape[1] for matrix in each)
    rows = [np.pad(matrix, [(0, 0), (0, width - matrix.shape[1])], constant_values=-1e9) for matrix in each]
    items, columns = np.array([matrix.shape for matrix in each]).T
    return Matrices(np.concatenate(rows), ops.starts(items), columns)


def random_matrices(kind, lengths, scale, forbidden, random):
    shapes = [(n, max(n + (random.integers(-1, 3) if kind == "matching" else 1), 0)) for n in lengths]
    return [np.where(random.random(shape) < forbidden, np.inf, scale * random.normal(size=shape)) for shape in shapes]


def by_listing(kind, matrix, beta):
    """The configurations, their energies, the soft minimum and their probabilities."""
    configurations = listed(kind, *matrix.shape)
    energies = matrix[np.arange(len(matrix)), configurations].sum(1)
    chances = np.exp(beta * (energies.min() - energies)) if (energies < np.inf).any() else np.zeros(len(energies))
    return configurations, energies, softmin(energies, beta), chances / max(chances.sum(), 1)


@pytest.mark.parametrize(
    ("kind", "backend"), [*((kind, backend) for kind in TREES for backend in ("c", "numpy")), ("matching", "c")]
)
@given(
    lengths=st.lists(st.integers(0, 5), min_size=1, max_size=6),
    scale=st.sampled_from([0, 1, 30, 300, 1e4, 1e6]),
    forbidden=st.sampled_from([0, 0.2, 0.5]),
    beta=st.sampled_from([1e-20, 0.5, 1, 1e20]),
    seed=st.integers(0, 99),
)
def test_against_a_listing(kind, backend, lengths, scale, forbidden, beta, seed):
    each = random_matrices(kind, lengths, scale, forbidden, np.random.default_rng(seed))
    matrices, solver = joined(each), algorithms(kind, backend)
    (minima, columns), sums = solver.best(matrices), solver.sums(matrices, beta, True)
    assert_array_equal(solver.sums(matrices, beta, False).values, sums.values)
    for sample, matrix in enumerate(each):
        configurations, energies, value, chances = by_listing(kind, matrix, beta)
        slack = 1e-11 * (1 + scale)
        assert_allclose(minima[sample], energies.min(initial=np.inf), 0, slack)
        assert_allclose(sums.values[sample], value, 0, slack + 1e-13 / beta)
        if value < np.inf:
            (found,) = energies[(configurations == columns[matrices.rows(sample)]).all(1)]
            assert_allclose(found, minima[sample], 0, slack)
        expected = np.zeros((len(matrix), matrices.energies.shape[1]))
        np.add.at(expected, (np.arange(len(matrix)), configurations), chances[:, None])
        marginals = sums.marginals[matrices.rows(sample)]
        assert_allclose(marginals, expected, 0, min(1e-12 * (1 + scale * beta), 1e-2))
        assert not marginals[:, : matrix.shape[1]][matrix == np.inf].any()


@pytest.mark.parametrize("kind", TREES)
@pytest.mark.parametrize("scale", [1, 40, 1e4])
def test_c_agrees_with_numpy_on_longer_sentences(kind, scale):
    matrices = joined(random_matrices(kind, [17, 1, 33, 8, 7, 16], scale, 0.1, np.random.default_rng(0)))
    found = []
    for solver in (algorithms(kind, backend) for backend in ("c", "numpy")):
        (minima, heads), sums = solver.best(matrices), solver.sums(matrices, 1, True)
        drawn, _ = solver.draw(matrices, 1, 2, np.random.default_rng(0).spawn(6))
        found.append([minima, heads, sums.values, sums.marginals, drawn])
        assert is_tree(heads[18:51].tolist(), kind) and is_tree(drawn[1, 18:51].tolist(), kind)
        assert_allclose(sums.marginals.sum(1), 1, 1e-9)
    for ours, reference in zip(*found, strict=True):
        assert_allclose(ours, reference, 1e-11, 1e-9)


def test_a_very_long_projective_sentence_needs_no_log_space():
    """The sum over its trees is far below the least float64, once each word's probabilities add up to 1."""
    matrices = joined(random_matrices("tree", [5, 200], 1, 0, np.random.default_rng(0)))
    values, marginals = eisner_kernels("c").scaled_sums(matrices, False, 1, True)
    normalised, *_ = algorithms("projective_tree").normalised(matrices, np.ones(2, bool), 1)
    logarithms, expected = eisner_kernels("c").log_sums(normalised.matrices, False, True)
    assert_allclose(values, normalised.restored(logarithms), 1e-13)
    assert_allclose(marginals, expected, 0, 1e-11)


@pytest.mark.parametrize("kind", TREES[:2])
def test_a_nearly_singular_laplacian_keeps_its_digits(kind):
    """Pairs of words that all but surely head each other, on which a determinant by LU has no digit left."""
    for gap in (40, 700, 1e5):
        matrix = np.random.default_rng(0).normal(size=(4, 5))
        matrix[range(4), [2, 1, 4, 3]] -= gap
        configurations, _, value, chances = by_listing(kind, matrix, 1)
        sums = algorithms(kind).sums(joined([matrix]), 1, True)
        assert_allclose(sums.values, value, 1e-14)
        assert_allclose(sums.marginals[0], np.bincount(configurations[:, 0], chances), 0, 1e-10)


def assert_distribution(kind, matrix, drawn):
    configurations, _, _, chances = by_listing(kind, matrix, 1)
    counts = collections.Counter(map(tuple, drawn))
    expected = dict(zip(map(tuple, configurations), chances, strict=True))
    assert all(expected[key] > 0 for key in counts)
    for key, p in expected.items():
        assert abs(counts[key] - len(drawn) * p) <= 4.5 * math.sqrt(len(drawn) * p * (1 - p)) + 1


@pytest.mark.parametrize("kind", TREES[:2])
@pytest.mark.parametrize(("gap", "steps"), [(1, 1), (50, 5)])
def test_walks_that_are_given_up_favour_no_tree(kind, gap, steps):
    matrix = np.random.default_rng(1).normal(size=(3, 4)) / 2
    matrix[[0, 1], [2, 1]] -= gap
    with mock.patch("ebmdsl.inference.tree.algorithms._STEPS_FOR_EACH_WORD", steps):
        drawn, _ = algorithms(kind).draw(joined([matrix]), 1, 600, [np.random.default_rng(0)])
    assert_distribution(kind, matrix, drawn)


@pytest.mark.parametrize("columns", [3, 4])
def test_a_chain_of_swaps_draws_matchings(columns):
    matrix = np.random.default_rng(1).normal(size=(3, columns))
    matrix[0, 1] = np.inf
    solver = algorithms("matching", method="loopy", iterations=30)
    drawn, exact = solver.draw(joined([matrix]), 1, 500, [np.random.default_rng(0)])
    assert_distribution("matching", matrix, drawn)
    assert not exact[0]


@pytest.mark.parametrize(("shape", "scale", "forbidden"), [((8, 8), 1, 0), ((7, 10), 2, 0.3), ((9, 9), 5, 0.3)])
def test_the_bethe_permanent_is_close_and_bounded(shape, scale, forbidden):
    random = np.random.default_rng(0)
    matrices = joined([np.where(random.random(shape) < forbidden, np.inf, scale * random.normal(size=shape))])
    solver = algorithms("matching", method="loopy", tolerance=1e-10, iterations=5000)
    exact, bethe = algorithms("matching").sums(matrices, 1, True), solver.sums(matrices, 1, True)
    assert exact.exact[0] and bethe.converged[0] and not bethe.exact[0]
    assert bethe.bounds <= exact.values <= bethe.values <= exact.values + shape[0] * math.log(2) / 2
    assert_allclose(bethe.marginals, exact.marginals, 0, 0.3)
    step = 1e-4 * random.normal(size=shape)
    above, below = (solver.sums(matrices.with_energies(matrices.energies + d), 1, False).values for d in (step, -step))
    assert_allclose((above - below) / 2, (bethe.marginals * step).sum(), 1e-4)


def test_a_matching_of_1000_items_is_scipys():
    costs = np.random.default_rng(0).random((1000, 1000))
    source = "size N\ninput cost[N, N] : real\noutput mate[N] : matching[N]\nfactor f for n in N: cost[n, mate[n]]"
    (answer,) = ebmdsl.compile(source=source, dtype="float64").predict([{"cost": costs}])
    assert answer["mate"] == linear_sum_assignment(costs)[1].tolist() and answer.exact


def test_large_matchings_are_marked_approximate_unless_few_items_are_free():
    matrix = np.random.default_rng(0).normal(size=(20, 20))
    model, sample = ebmdsl.compile(source=scorer("matching[M]"), dtype="float64"), as_sample(matrix)
    with pytest.warns(ebmdsl.EbmWarning, match="approximate, by the Bethe permanent"):
        value, (marginals,) = model.free_energy([sample])[0], model.marginals([sample])
        assert model.loss_and_grad([sample | {"y": range(20)}])[0] == pytest.approx(matrix.trace() - value)
    (lower, upper), (draws,) = model.free_energy_bounds([sample])[0], model.sample([sample], 2)
    assert lower < value == upper and marginals.converged and not marginals.exact
    assert not draws[0].exact and sorted(draws[0]["y"]) == list(range(20))
    partly = [sample | {"y": [None] * 4 + list(range(4, 20))}]
    expected = matrix[4:, 4:].trace() + by_listing("matching", matrix[:4, :4], 1)[2]
    assert model.free_energy(partly, clamp=True) == pytest.approx([expected])
    assert model.sample(partly, 1, clamp=True)[0][0].exact
    with pytest.raises(ebmdsl.UsageError, match="20 items to 20 values need more than 1 MB"):
        ebmdsl.compile(source=scorer("matching[M]"), inference=Inference("exact", memory=1)).free_energy([sample])
