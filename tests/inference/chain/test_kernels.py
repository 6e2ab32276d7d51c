"""The kernels against enumeration, and the back ends against each other."""

import collections
import dataclasses
import itertools
import math
import os

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.backends import build
from ebmdsl.backends.build import choose_kernels
from ebmdsl.inference.chain.kernels import chain_kernels
from ebmdsl.inference.chain.kernels.interface import NO_LINK, Chains
from tests.support.enumeration import softmin
from tests.support.random_chains import SETS, random_chains
from tests.support.random_graphs import GRID, grid_sample


def listed_paths(chains, sample, over):
    """Each possible path of the set, with its energy."""
    positions = range(*chains.starts[sample : sample + 2])
    found = {}
    for path in itertools.product(range(chains.unary.shape[1]), repeat=len(positions)):
        agrees = all(chains.given[at] in (-1, label) for at, label in zip(positions, path, strict=True))
        energy = sum(float(chains.unary[at, label]) for at, label in zip(positions, path, strict=True))
        energy += sum(float(chains.links[place]) for place in links_on(chains, positions, path))
        if energy < math.inf and (over == "all" or agrees == (over == "truth")):
            found[path] = energy
    return found


def links_on(chains, positions, path):
    return [
        (chains.link_at[at], path[t - 1], path[t]) for t, at in enumerate(positions) if chains.link_at[at] != NO_LINK
    ]


def forward_backward(kernels, chains, over, beta, weights):
    result = chain_kernels(kernels).forward(chains, over, beta, True)
    unary, links = np.zeros_like(chains.unary), np.zeros_like(chains.links)
    result.backward(weights, unary, links)
    return result.values, unary, links


@pytest.mark.parametrize("over", SETS)
@settings(max_examples=60)
@given(
    seed=st.integers(0, 10**6),
    lengths=st.lists(st.integers(0, 4), min_size=1, max_size=3),
    labels=st.integers(1, 3),
    beta=st.sampled_from([0.3, 1.0, 4.0, math.inf]),
    scale=st.sampled_from([1.0, 20.0, 300.0]),
    forbidden=st.sampled_from([0.0, 0.25]),
    tables=st.integers(0, 3),
)
def test_chains_against_enumeration(backend, dtype, over, seed, lengths, labels, beta, scale, forbidden, tables):
    kernels = choose_kernels(backend, np.dtype(dtype))
    chains = random_chains(seed, lengths, labels, dtype, scale, forbidden, tables)
    weights = np.linspace(-1, 2, len(lengths))
    values, unary, links = forward_backward(kernels, chains, over, beta, weights)
    paths, energies = chain_kernels(kernels).best(chains, over, 7)
    tolerance = {"atol": 100 * np.finfo(dtype).eps * scale, "rtol": 1e-6}
    expected_unary, expected_links = np.zeros(unary.shape), np.zeros(links.shape)
    for sample, weight in enumerate(weights):
        listed, positions = listed_paths(chains, sample, over), range(*chains.starts[sample : sample + 2])
        value = softmin(list(listed.values()), beta)
        assert_allclose(values[sample], value, **tolerance)
        for path, energy in listed.items():
            share = weight * (energy == value if beta == math.inf else math.exp(beta * (value - energy)))
            expected_unary[list(positions), list(path)] += share
            for place in links_on(chains, positions, path):
                expected_links[place] += share
        best = sorted(listed.values())[:7]
        assert_allclose(energies[:, sample], best + [math.inf] * (7 - len(best)), **tolerance)
        found = {tuple(path[list(positions)]) for path in paths[: len(best)]}
        assert_allclose(sorted(listed[path] for path in found), best, **tolerance)
    assert_allclose(unary, expected_unary, **tolerance)
    assert_allclose(links, expected_links, **tolerance)


@settings(max_examples=80)
@given(
    seed=st.integers(0, 10**6),
    labels=st.sampled_from([1, 2, 3, 7, 8]),
    beta=st.sampled_from([0.3, 1.0, math.inf]),
    scale=st.sampled_from([1.0, 12.0, 300.0]),
    forbidden=st.sampled_from([0.0, 0.05, 0.5]),
    tables=st.integers(0, 1),
    size=st.sampled_from([1e-20, 1.0, 1e25]),
)
def test_many_samples_get_what_each_gets_alone(dtype, seed, labels, beta, scale, forbidden, tables, size):
    """Many run abreast, beside some that are empty, impossible, or too extreme to be rescaled."""
    kernels, random = choose_kernels("c", np.dtype(dtype)), np.random.default_rng(seed)
    lengths = random.integers(0, 9, 70)
    chains = random_chains(seed, lengths, labels, dtype, scale, forbidden, tables)
    chains.link_at[random.random(len(chains.link_at)) < 0.1] = NO_LINK
    if seed % 2:  # for ties
        chains.unary[...], chains.links[...] = chains.unary.round(), chains.links.round()
    weights = random.integers(-1, 3, len(lengths)) * size
    alone = []
    for sample, at in enumerate(itertools.starmap(slice, itertools.pairwise(chains.starts))):
        own = Chains(
            np.array([0, lengths[sample]]), chains.unary[at], chains.links, chains.link_at[at], chains.given[at]
        )
        alone.append(forward_backward(kernels, own, "all", beta, weights[sample : sample + 1]))
    values, unary, links = forward_backward(kernels, chains, "all", beta, weights)
    expected, error = list(zip(*alone, strict=True)), 100 * np.finfo(dtype).eps * scale
    assert_allclose(values, np.concatenate(expected[0]), atol=error)
    assert_allclose(unary / size, np.concatenate(expected[1]) / size, atol=error)
    assert_allclose(links / size, sum(expected[2]) / size, atol=10 * error)
    assert (chain_kernels(kernels).forward(chains, "all", beta, False).values == values).all()


@settings(max_examples=40)
@given(
    seed=st.integers(0, 10**6),
    lengths=st.sampled_from([[4001], [0, 2500, 0, 3, 2500], [3000, 1000], [7, 5000]]),
    labels=st.sampled_from([1, 2, 4, 7]),
    scales=st.sampled_from([(1, 1), (1, 0.3), (100, 1), (0.01, 12), (8, 8)]),
    forbidden=st.sampled_from([0.0, 0.3]),
    unlinked=st.sampled_from([0.0, 0.02]),
)
def test_long_chains_in_segments_get_what_they_get_whole(dtype, seed, lengths, labels, scales, forbidden, unlinked):
    """Some forget their start too slowly to be cut. A second, unused table keeps the kernels from cutting any."""
    kernels, random = choose_kernels("c", np.dtype(dtype)), np.random.default_rng(seed)
    chains, weights = random_chains(seed, lengths, labels, dtype, tables=1), np.linspace(2, -1, len(lengths))
    chains.unary[...], chains.links[...] = chains.unary * scales[0], chains.links * scales[1]
    chains.links[random.random(chains.links.shape) < forbidden] = np.inf
    chains.link_at[random.random(len(chains.link_at)) < unlinked] = NO_LINK
    whole = dataclasses.replace(chains, links=np.concatenate([chains.links] * 2))
    (values, unary, links), expected = (forward_backward(kernels, c, "all", 0.8, weights) for c in (chains, whole))
    error = 100 * np.finfo(dtype).eps * max(scales)
    assert_allclose(values, expected[0], atol=50 * error)
    assert_allclose(unary, expected[1], atol=error)
    assert_allclose(links, expected[2][:1], atol=50 * error, rtol=error)
    assert (chain_kernels(kernels).forward(chains, "all", 0.8, False).values == values).all()


def test_long_chains_abreast_keep_their_digits():
    narrow = random_chains(0, [50_000] * 16, 5, "float32", scale=3, tables=1)
    wide = dataclasses.replace(narrow, unary=narrow.unary.astype(float), links=narrow.links.astype(float))
    results = [forward_backward(choose_kernels("c", c.unary.dtype), c, "all", 1.0, np.ones(16)) for c in (narrow, wide)]
    for found, expected in zip(*results, strict=True):
        assert np.abs(found - expected).max() < 3e-6 * np.abs(expected).max()


def test_a_long_list_of_best_paths_has_every_path_in_order(backend):
    chains = random_chains(0, [6], 3, "float64", tables=1)
    chains.unary[...], chains.links[...] = chains.unary.round(), chains.links.round()  # for ties
    listed = listed_paths(chains, 0, "all")
    for count in (100, 800):
        paths, energies = chain_kernels(choose_kernels(backend, np.dtype("float64"))).best(chains, "all", count)
        best = sorted(listed.values())[:count]
        assert energies[:, 0].tolist() == best + [math.inf] * (count - len(best))
        assert sorted(listed[path] for path in {tuple(path) for path in paths[: len(best)]}) == best


@pytest.mark.parametrize("over", SETS)
def test_samples_follow_the_distribution(backend, over):
    chains = random_chains(3, [3], 3, "float32", forbidden=0.1, tables=1, missing=0.6)
    uniforms = np.random.default_rng(0).random((4000, 3))
    paths, energies = chain_kernels(choose_kernels(backend, np.dtype("float32"))).sample(chains, over, 0.5, uniforms)
    listed, counts = listed_paths(chains, 0, over), collections.Counter(map(tuple, paths.tolist()))
    assert_allclose(energies[:, 0], [listed[tuple(path)] for path in paths.tolist()], atol=1e-6)
    free = softmin(list(listed.values()), 0.5)
    assert len(listed) > 2
    assert_allclose(
        [counts[path] / 4000 for path in listed], [math.exp(0.5 * (free - e)) for e in listed.values()], atol=0.025
    )


def assert_back_ends_agree(labels, dtype):
    native, reference = (choose_kernels(name, np.dtype(dtype)) for name in ("c", "numpy"))
    tolerance = {"atol": 2000 * np.finfo(dtype).eps, "rtol": 100 * np.finfo(dtype).eps}
    for over, beta, (scale, tables) in itertools.product(SETS, [1.0, math.inf], [(1.0, 1), (15.0, 3)]):
        chains = random_chains(labels, [70, 0, 1, 9], labels, dtype, scale, forbidden=0.002, tables=tables)
        results = [
            forward_backward(kernels, chains, over, beta, np.array([0.5, 1, -1, 2])) for kernels in (native, reference)
        ]
        for found, expected in zip(*results, strict=True):
            assert_allclose(found, expected, **tolerance)
        assert_allclose(
            chain_kernels(native).best(chains, over, 3)[1],
            chain_kernels(reference).best(chains, over, 3)[1],
            **tolerance,
        )
    many = random_chains(labels, [20, 17, 0, 1] * 16, labels, dtype, tables=1)
    for beta in (1.0, math.inf):
        results = [forward_backward(own, many, "all", beta, np.linspace(-1, 2, 64)) for own in (native, reference)]
        for found, expected in zip(*results, strict=True):
            assert_allclose(found, expected, **tolerance)
    random = np.random.default_rng(0)
    for rows, depth, columns in [(1001, 230, 22), (13, 3001, 50), (3000, 40, 64), (26, 300, 149)]:
        a, b = random.normal(size=(rows, depth)).astype(dtype), random.normal(size=(columns, depth)).astype(dtype).T
        for left, right in [(a, b), (np.asfortranarray(a), b.copy()), (a[::-1], b.copy())]:
            assert_allclose(native.matrix_product(left, right), left @ b, **tolerance)
        a *= random.random(a.shape) < 0.1
        seeds = random.normal(size=(rows, columns)).astype(dtype)
        for left, right in [(a, b), (a.T, seeds), (seeds.T, a)]:
            assert_allclose(native.matrix_product(left, right), left @ right, **tolerance)
        b[0, 0] = seeds[0, 0] = np.inf
        with np.errstate(invalid="ignore"):
            for left, right in [(a, b), (seeds.T, a)]:
                assert (np.isnan(native.matrix_product(left, right)) == np.isnan(left @ right)).all()


@pytest.mark.parametrize(("labels", "dtype"), [(16, "float32"), (26, "float32"), (40, "float64"), (130, "float32")])
def test_back_ends_agree_on_wide_and_long_chains(labels, dtype):
    assert_back_ends_agree(labels, dtype)


# A flag for what this processor lacks would only repeat the usual build.
NARROWER_VECTORS = [f"-mno-{name}" for name in ("avx512f", "avx") if name in build._processor().split()]


@pytest.mark.parametrize("flags", ["-O1 -Wall -Wextra -Werror", *NARROWER_VECTORS])
def test_other_builds_agree(flags, monkeypatch):
    monkeypatch.setitem(os.environ, "EBMDSL_CFLAGS", flags)
    monkeypatch.setattr(build, "_loaded", {})
    assert_back_ends_agree(19, "float32")
    data, consts = [grid_sample(3, 3, 19)], {"K": 19}
    source = GRID.replace("(y[i, j] != y[i+1, j])", "min(abs(y[i, j] - y[i+1, j]), 3)")
    for inference in ("exact", ebmdsl.Inference("loopy", iterations=2)):
        models = [ebmdsl.compile(source=source, backend=b, consts=consts, inference=inference) for b in ("c", "numpy")]
        assert models[0].predict(data) == models[1].predict(data)


@pytest.mark.parametrize("over", ["all", "truth"])
@settings(max_examples=30)
@given(
    seed=st.integers(0, 10**6),
    lengths=st.lists(st.sampled_from([0, 1, 1, 3]), min_size=16, max_size=40),
    labels=st.sampled_from([1, 2, 8, 11, 16]),
    beta=st.sampled_from([0.3, 4.0]),
    scale=st.sampled_from([1.0, 300.0]),
    forbidden=st.sampled_from([0.0, 0.5]),
    missing=st.sampled_from([0.0, 0.1, 1.0]),
)
def test_many_unlinked_positions_against_numpy(dtype, over, seed, lengths, labels, beta, scale, forbidden, missing):
    chains, found = random_chains(seed, lengths, labels, dtype, scale, forbidden, 0, missing), []
    for backend in ("c", "numpy"):
        result = chain_kernels(choose_kernels(backend, np.dtype(dtype))).forward(chains, over, beta, True)
        result.backward(np.linspace(-1, 2, len(lengths)), gradient := np.ones_like(chains.unary), None)
        found.append((result.values, gradient))
    for ours, expected in zip(*found, strict=True):
        assert_allclose(ours, expected, rtol=1e3 * np.finfo(dtype).eps, atol=100 * scale * np.finfo(dtype).eps)
