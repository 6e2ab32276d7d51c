"""How near the kernels of chains and products come to one core's limits. Operations on padding do not count."""

import functools
import math

import numpy as np

from benchmarks.machine import least_cpu_seconds, near_limit, store_for
from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.interface import SparseProduct, aligned_empty, padded_width
from ebmdsl.inference.chain.kernels import chain_kernels
from ebmdsl.inference.chain.kernels.interface import NO_LINK, Chains

REAL = np.dtype(np.float32)


def random_chains(samples, length, labels, link_deviation):
    random = np.random.default_rng(0)
    unary = random.normal(size=(samples * length, labels)).astype(REAL)
    links = random.normal(0, link_deviation, (1, labels, labels)).astype(REAL)
    link_at = np.tile(np.int32([NO_LINK] + [0] * (length - 1)), samples)
    return Chains(np.arange(samples + 1) * length, unary, links, link_at, np.full(len(unary), -1, np.int32))


def chain_rows(kernels, samples, length, labels):
    shape, step_operations = f"{samples} x {length} x {labels}", 2 * samples * (length - 1) * labels**2
    chains = random_chains(samples, length, labels, 1)
    gradients = np.zeros_like(chains.unary), np.zeros_like(chains.links)
    seconds = least_cpu_seconds(
        lambda: chain_kernels(kernels).forward(chains, "all", 1.0, True).backward(np.ones(samples), *gradients)
    )
    # Three products a step: forward, backward, and the pairs' marginals.
    yield near_limit(f"Forward-backward, {shape}", seconds, 3 * step_operations, "multiply/add")
    # Viterbi passes over labels that cannot win. Links this uneven leave it none, so that all operations are done.
    uneven = random_chains(samples, length, labels, 100)
    seconds = least_cpu_seconds(lambda: chain_kernels(kernels).forward(uneven, "all", math.inf, False))
    yield near_limit(f"Viterbi with no label passed over, {shape}", seconds, step_operations, "add/min")


def sparse_rows(kernels, rows=16_000, per_row=14, features=24_000, labels=22):
    """As a block of `chunk`, with features as frequent as Zipf's law has them."""
    random = np.random.default_rng(0)
    ranks = (features ** random.random(rows * per_row)).astype(int) - 1
    ids, none = random.permutation(features).astype(np.int32)[ranks], np.zeros(0, np.int32)
    product = SparseProduct(labels, np.arange(rows + 1) * per_row, ids, None, none.astype(np.int64), none, None)
    weights, entries = aligned_empty((features, padded_width(labels, REAL)), REAL), np.zeros(0, REAL)
    weights.fill(1)
    seed, size = np.ones((rows, labels), REAL), len(ids) * labels * REAL.itemsize
    for work, run in [
        ("gather", lambda: kernels.sparse_product(product, weights, entries)),
        ("scatter", lambda: kernels.sparse_product_backward(product, seed, weights, entries)),
    ]:
        work = f"Sparse {work}, {len(ids):,} of {features:,} rows of {labels}"
        yield near_limit(work, least_cpu_seconds(run), size, store_for(weights.nbytes))


def thin_rows(kernels, rows=16_000, depth=128, labels=26):
    """As a block of `ocr`: inputs times weights, and the weights' gradient."""
    inputs, weights, seed = (np.ones(shape, REAL) for shape in [(rows, depth), (depth, labels), (rows, labels)])
    for a, b in [(inputs, weights), (seed.T, inputs)]:
        seconds = least_cpu_seconds(functools.partial(kernels.matrix_product, a, b))
        work = f"Thin product, {len(a):,} x {len(b):,} x {b.shape[1]}"
        yield near_limit(work, seconds, 2 * rows * depth * labels, "multiply/add")
    inputs *= np.random.default_rng(0).random(inputs.shape) < 0.2
    for a, b in [(inputs, weights), (seed.T, inputs)]:
        seconds = least_cpu_seconds(functools.partial(kernels.matrix_product, a, b))
        work = f"Thin product with 80% zeros, {len(a):,} x {len(b):,} x {b.shape[1]}"
        yield near_limit(work, seconds, 2 * np.count_nonzero(inputs) * labels, "multiply/add")


def limits(data, threads):
    """Always on one thread."""
    kernels = choose_kernels("c", REAL)
    for shape in [(256, 50, 26), (64, 200, 128)]:
        yield from chain_rows(kernels, *shape)
    yield from sparse_rows(kernels)
    yield from thin_rows(kernels)
