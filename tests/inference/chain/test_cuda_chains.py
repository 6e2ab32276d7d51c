"""The CUDA kernels for chains and products, against the NumPy reference and the C kernels."""

import dataclasses
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.cuda.kernels import CudaKernels
from ebmdsl.backends.cuda.runs import once_for_each, runs_by_target
from ebmdsl.backends.interface import EntryProduct, SparseProduct, aligned_empty, padded_width
from ebmdsl.backends.reference import ReferenceKernels
from ebmdsl.inference.chain.cuda.chain_passes import SoftPass
from ebmdsl.inference.chain.kernels import chain_kernels
from ebmdsl.inference.chain.kernels.interface import NO_LINK, Chains
from tests.support.random_chains import SETS, random_chains

pytestmark = pytest.mark.usefixtures("cuda")


def kernels_for(backend, dtype):
    """Beside the device run the NumPy kernels, which need no build for each number of labels."""
    if backend == "cuda":
        return CudaKernels(np.dtype(dtype), ReferenceKernels(np.dtype(dtype)))
    return choose_kernels(backend, np.dtype(dtype))


def placed(kernels, chains):
    return dataclasses.replace(chains, unary=kernels.place(chains.unary), links=kernels.place(chains.links))


def evaluate(backend, chains, over, beta, weights=None, wants_links=True):
    """The values, the gradients, which start at 1 to show that they are added to, and the path."""
    kernels = kernels_for(backend, chains.unary.dtype)
    result = chain_kernels(kernels).forward(placed(kernels, chains), over, beta, True)
    unary, links = (kernels.place(np.ones_like(table)) for table in (chains.unary, chains.links))
    result.backward(np.ones(len(result.values)) if weights is None else weights, unary, links if wants_links else None)
    return result.values, to_host(unary) - 1, to_host(links) - 1, result.path


def assert_agrees(chains, over, beta, scale=1.0, peer="numpy"):
    weights = np.resize([0.5, -1, 0, 2], len(chains.starts) - 1)
    (*found, path), (*expected, expected_path) = (evaluate(b, chains, over, beta, weights) for b in ("cuda", peer))
    eps = np.finfo(chains.unary.dtype).eps
    for ours, theirs in zip(found, expected, strict=True):
        assert not np.isnan(ours).any()
        assert_allclose(ours, theirs, atol=200 * eps * scale, rtol=100 * eps)
    if beta == math.inf:
        has_path = np.repeat(expected[0] < np.inf, np.diff(chains.starts))
        assert_array_equal(path[has_path], expected_path[has_path])


def stays_scaled(chains, over):
    """For each sample, whether rescaled probabilities held. A fault in them would otherwise hide behind the redo."""
    dtype = chains.unary.dtype
    return to_host(SoftPass(placed(kernels_for("cuda", dtype), chains), over, 1.0, dtype, False)._is_scaled).tolist()


def with_a_table_for_each_link(chains):
    linked = chains.link_at != NO_LINK
    link_at = np.where(linked, np.cumsum(linked) - 1, NO_LINK).astype(np.int32)
    return dataclasses.replace(chains, links=chains.links[chains.link_at[linked]], link_at=link_at)


def one_chain(unary, link=None):
    unary = np.array(unary, np.float32)
    links = np.zeros((0, *unary.shape[1:] * 2), np.float32) if link is None else np.array([link], np.float32)
    link_at = np.full(len(unary), NO_LINK if link is None else 0, np.int32)
    link_at[0] = NO_LINK
    return Chains(np.array([0, len(unary)]), unary, links, link_at, np.full(len(unary), -1, np.int32))


@pytest.mark.parametrize("over", SETS)
@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    lengths=st.lists(st.integers(0, 7), min_size=1, max_size=4),
    labels=st.integers(1, 5),
    beta=st.sampled_from([0.3, 1.0, 4.0, math.inf]),
    scale=st.sampled_from([1.0, 20.0, 300.0]),
    forbidden=st.sampled_from([0.0, 0.25]),
    tables=st.integers(0, 3),
    missing=st.sampled_from([0.0, 0.4]),
    shared=st.booleans(),
)
def test_small_chains(dtype, over, seed, lengths, labels, beta, scale, forbidden, tables, missing, shared):
    chains = random_chains(seed, lengths, labels, dtype, scale, forbidden, tables, missing)
    assert_agrees(chains if shared else with_a_table_for_each_link(chains), over, beta, scale)


@pytest.mark.parametrize("over", SETS)
@pytest.mark.parametrize(("labels", "dtype"), [(2, "float32"), (33, "float64"), (64, "float32"), (110, "float32")])
def test_one_warp_and_several(labels, dtype, over):
    for scale, tables in [(1.0, 1), (15.0, 2)]:
        chains = random_chains(labels, [9, 0, 1, 5], labels, dtype, scale, forbidden=0.01, tables=tables)
        for beta in (1.0, math.inf):
            assert_agrees(chains, over, beta, scale)
        if scale == 1 and over != "wrong":
            assert stays_scaled(chains, over) == [1, 0, 1, 1]


@pytest.mark.parametrize(("over", "beta"), [("all", 1.0), ("all", math.inf), ("wrong", 1.0)])
def test_a_thread_for_each_of_1024_labels(over, beta):
    chains = random_chains(0, [3], 1024, "float32", tables=1)
    assert_agrees(chains, over, beta)
    assert stays_scaled(chains, over) == [over == "all"]


@pytest.mark.parametrize(("over", "tables"), [("all", 1), ("wrong", 0), ("all", 0), ("truth", 0)])
def test_more_labels_than_threads(over, tables):
    chains = random_chains(0, [2, 1], 1030, "float32", tables=tables)
    for beta in (1.0, math.inf):
        assert_agrees(chains, over, beta)


@pytest.mark.parametrize("tables", [1, 2])
def test_long_chains_have_several_runs_of_pairs_and_several_warps_of_positions(tables):
    chains = random_chains(1, [250, 240], 3, "float32", tables=tables, missing=0)
    for over, beta in [("all", 1.0), ("truth", 1.0), ("all", math.inf)]:
        assert_agrees(chains, over, beta)


def test_samples_that_underflow_beside_samples_that_do_not():
    chains = random_chains(2, [6, 6, 6, 6], 3, "float32", tables=1)
    chains.links[0] = np.where(np.eye(3), 0, np.inf)
    chains.unary[6:12] *= 100
    assert_agrees(chains, "all", 1.0, 100)
    assert stays_scaled(chains, "all") == [1, 0, 1, 1]


def test_forbidden_links_and_missing_labels_are_not_taken_for_underflow():
    chains = random_chains(3, [8, 8], 4, "float32", tables=1, missing=0.5)
    chains.links[0, 0, 3] = chains.links[0, :, 2] = np.inf
    chains.given[chains.given > 0] = 0
    assert stays_scaled(chains, "truth") == [1, 1]


def test_a_second_evaluation_takes_few_launches_and_copies_a_number_a_sample(emulator):
    kernels = kernels_for("cuda", "float32")
    chains = placed(kernels, random_chains(0, [30] * 4, 5, "float32", tables=1, missing=0))
    gradients = [emulator.cupy.zeros_like(table) for table in (chains.unary, chains.links)]
    for _ in range(2):
        emulator.counters.reset()
        for over in ("all", "truth"):
            chain_kernels(kernels).forward(chains, over, 1.0, True).backward(np.ones(4), *gradients)
    assert emulator.counters.launches <= 6
    assert emulator.counters.bytes_to_host == emulator.counters.bytes_to_device == 2 * 4 * 8


@pytest.mark.parametrize("over", SETS)
@pytest.mark.parametrize("tables", [0, 2])
def test_ties_fall_as_in_c(over, tables):
    chains = random_chains(5, [8, 3, 0, 8], 40, "float32", tables=tables)
    chains = dataclasses.replace(chains, unary=chains.unary.round() / 10, links=chains.links.round() / 10)
    assert_agrees(chains, over, math.inf, peer="c")


@pytest.mark.parametrize("over", SETS)
def test_marginals_without_the_links_gradient_and_values_without_any(over):
    chains, kernels = random_chains(4, [5, 4], 3, "float32", tables=1), kernels_for("cuda", "float32")
    values, unary, *_ = evaluate("numpy", chains, over, 1.0)
    assert_allclose(evaluate("cuda", chains, over, 1.0, wants_links=False)[1], unary, atol=1e-5)
    assert_allclose(chain_kernels(kernels).forward(placed(kernels, chains), over, 1.0, False).values, values, atol=1e-5)


def test_a_pass_goes_backward_more_than_once():
    chains, kernels = random_chains(4, [5, 4], 3, "float32", tables=1), kernels_for("cuda", "float32")
    result = chain_kernels(kernels).forward(placed(kernels, chains), "all", 1.0, True)
    gradients = [kernels.place(np.zeros_like(table)) for table in (chains.unary, chains.links)]
    for weights in ([1.0, 0.0], [0.0, 1.0]):
        result.backward(np.array(weights), *gradients)
    for found, expected in zip(gradients, evaluate("numpy", chains, "all", 1.0)[1:3], strict=True):
        assert_allclose(to_host(found), expected, atol=1e-5)


@pytest.mark.parametrize("link", [None, np.zeros((2, 2))], ids=["unlinked", "linked"])
@pytest.mark.parametrize(("energies", "length"), [((-1000, -999), 3), ((10, 11), 10_000)])
def test_large_energies_and_long_chains_keep_their_digits(energies, length, link):
    values, unary, links, _ = evaluate("cuda", one_chain([energies] * length, link), "all", 1.0)
    shares = np.array([1, math.exp(-1)]) / (1 + math.exp(-1))
    assert_allclose(values, length * (energies[0] + math.log(shares[0])), rtol=1e-7)
    assert_allclose(unary, np.tile(shares, (length, 1)), atol=1e-5)
    assert_allclose(links, np.broadcast_to((length - 1) * np.outer(shares, shares), links.shape), rtol=1e-5)


def test_an_entry_that_underflows_and_later_wins():
    chains = one_chain([(0, 120)] + [(20, 0)] * 10, [[0, np.inf], [np.inf, 0]])
    values, unary, links, _ = evaluate("cuda", chains, "all", 1.0)
    assert_allclose(values, [120])
    assert_allclose(unary, [(0, 1)] * 11, atol=1e-6)
    assert_allclose(links, [[[0, 0], [0, 10]]], atol=1e-5)


def test_many_equal_terms_of_a_link_gradient_do_not_drift():
    chains = dataclasses.replace(one_chain([(0, 0)] * 20_001, np.zeros((2, 2))), given=np.zeros(20_001, np.int32))
    assert_allclose(evaluate("cuda", chains, "truth", 1.0, np.array([0.1]))[2][0, 0, 0], 2000, rtol=1e-7)


@pytest.mark.parametrize("beta", [1.0, math.inf])
@pytest.mark.parametrize("fault", [np.nan, -np.inf])
def test_a_broken_energy_neither_parts_a_block_nor_harms_other_samples(fault, beta):
    chains = random_chains(6, [4, 4], 40, "float32", tables=1)
    expected = evaluate("numpy", chains, "all", beta)
    chains.unary[1, 35] = fault
    values, unary, _, path = evaluate("cuda", chains, "all", beta)
    assert_allclose(values[1], expected[0][1], rtol=1e-6)
    assert_allclose(unary[4:], expected[1][4:], atol=1e-5)
    assert path.min() >= 0 and path.max() < 40


@pytest.mark.parametrize("over", SETS)
@pytest.mark.parametrize(("labels", "forbidden"), [(3, 0.3), (40, 0.1), (1030, 0.0)])
def test_random_and_next_best_paths(over, labels, forbidden):
    chains = random_chains(7, [4, 0, 1, 3][: 1 if labels > 1024 else 4], labels, "float64", 1.0, forbidden)
    uniforms = np.random.default_rng(0).random((4, len(chains.unary)))
    results = []
    for kernels in (kernels_for(backend, "float64") for backend in ("cuda", "numpy")):
        own = placed(kernels, chains)
        results.append(
            [
                chain_kernels(kernels).sample(own, over, 0.7, uniforms),
                *(chain_kernels(kernels).best(own, over, n) for n in (1, 3)),
            ]
        )
    for (paths, energies), (expected_paths, expected) in zip(*results, strict=True):
        assert_allclose(energies, expected, atol=1e-12)
        has_path = np.repeat(expected < np.inf, np.diff(chains.starts), axis=1)
        assert_array_equal(paths[has_path], expected_paths[has_path])


def random_starts(random, rows, most):
    return np.concatenate([[0], np.cumsum(random.integers(most + 1, size=rows))]).astype(np.int64)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 10**6),
    rows=st.sampled_from([0, 1, 7, 200]),
    columns=st.sampled_from([1, 3, 35]),
    scaled=st.booleans(),
)
def test_sparse_products(dtype, seed, rows, columns, scaled):
    random = np.random.default_rng(seed)
    starts, singles = random_starts(random, rows, 5), 2 * rows
    product = SparseProduct(
        columns,
        starts,
        random.integers(3, size=starts[-1], dtype=np.int32),
        random.normal(size=starts[-1]).astype(dtype) if scaled else None,
        random.integers(max(rows * columns, 1), size=singles),
        random.integers(2, size=singles, dtype=np.int32),
        random.normal(size=singles).astype(dtype) if scaled else None,
    )
    wide = aligned_empty((4, padded_width(columns, dtype)), dtype)
    wide[:] = random.normal(size=wide.shape)
    arrays = [wide, random.normal(size=3).astype(dtype), random.normal(size=(rows, columns)).astype(dtype)]
    results = []
    for kernels in (kernels_for(backend, dtype) for backend in ("cuda", "numpy")):
        *parameter, gradient = (kernels.place(array.copy()) for array in arrays)
        sums = kernels.sparse_product(product, *parameter)
        kernels.sparse_product_backward(product, gradient, *parameter)
        results.append([sums, *parameter, kernels.matrix_product(gradient.T, gradient)])
    for found, expected in zip(*results, strict=True):
        assert_allclose(to_host(found), expected, atol=2000 * np.finfo(dtype).eps, rtol=100 * np.finfo(dtype).eps)


@settings(max_examples=15)
@given(
    seed=st.integers(0, 10**6),
    rows=st.sampled_from([0, 1, 12]),
    width=st.sampled_from([2, 35]),
    is_sparse=st.booleans(),
    scaled=st.booleans(),
)
def test_reached_entries(dtype, seed, rows, width, is_sparse, scaled):
    random = np.random.default_rng(seed)
    starts, firsts = random_starts(random, rows, 40), random_starts(random, 50, 2)
    size = firsts[-1] if is_sparse else 50 * width
    features = random.integers(50, size=starts[-1], dtype=np.int32)
    scales = random.normal(size=starts[-1]).astype(dtype) if scaled else None
    by_feature = (firsts, random.permutation(size), random.integers(width, size=size, dtype=np.int32), 0)
    product = EntryProduct(
        starts, features, scales, *by_feature if is_sparse else (None, np.arange(width), None, width)
    )
    gradient = random.normal(size=(rows, width)) * (random.random((rows, width)) < 0.4)
    gradient[::3] = 0
    arrays = [gradient.astype(dtype), random.normal(size=size).astype(dtype), random.random(size) < 0.3]
    results = []
    for kernels in (kernels_for(backend, dtype) for backend in ("cuda", "numpy")):
        gradient, sums, marks = (kernels.place(array.copy()) for array in arrays)
        reached = kernels.reach_entries(product, gradient, sums, marks)
        assert isinstance(reached, kernels.arrays.ndarray) and reached.dtype == np.int64
        results.append([np.sort(to_host(reached)), to_host(sums), to_host(marks)])
    for found, expected in zip(*results, strict=True):
        assert_allclose(found, expected, atol=200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("large", [7, 70_000])
def test_runs_are_cut_at_each_target_and_at_their_longest(large):
    runs = runs_by_target(np.array([large, 2, large, large, 0]), 2)
    assert [list(part) for part in runs] == [[0, 1, 2, 4, 5], [0, 2, large, large], [4, 1, 0, 2, 3]]


def test_what_is_derived_from_structure_goes_with_it():
    calls = []
    total = once_for_each(lambda array: calls.append(1) or int(array.sum()))
    for count in range(1, 4):  # a new array often takes the address of the one before
        array = np.ones(count)
        assert (total(array), total(array), len(calls)) == (count, count, count)
        del array
