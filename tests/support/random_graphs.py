"""Small random factor graphs, as samples of one model, with every configuration's energy beside them."""

import functools
import itertools

import numpy as np
from hypothesis import strategies as st

import ebmdsl

SOURCE = """
const K = 3
size N, Z, P, Q, R
input own[N] : real[K]
input pair[P, 2] : N
input table[P] : real[K, K]
input triple[Q, 2] : N
input middle[Q] : Z
input near[R, 2] : N
input strength[R] : real
input hidden[Z] : real[2]
output y[N] : K
latent z[Z] : 2
param scale = 1
param B[K, 2, K]
param tie = 1

fn hard(x) = inf if x > 90 else scale * x
factor alone for n in N: hard(own[n, y[n]])
factor prior for n in Z: hidden[n, z[n]]
factor two for p in P: hard(table[p, y[pair[p, 0]], y[pair[p, 1]]])
factor three for q in Q: B[y[triple[q, 0]], z[middle[q]], y[triple[q, 1]]]
factor smooth for r in R: tie * strength[r] * min(abs(y[near[r, 0]] - y[near[r, 1]]), 2)
"""
FORBIDDEN = 99


def three_way_table(labels):
    return np.random.default_rng(labels).normal(size=(labels, 2, labels))


@functools.cache
def model_for(backend="c", dtype="float64", inference="auto", labels=3):
    model = ebmdsl.compile(source=SOURCE, backend=backend, dtype=dtype, inference=inference, consts={"K": labels})
    model.params["B"] = three_way_table(labels)
    return model


def random_graph(seed, labels=3, most=5, hard=0.0, shape="any", latents=True):
    """Any shape has loops, repeated scopes and one variable twice in a factor. `pairs` has no triple."""
    random = np.random.default_rng(seed)
    count = int(random.integers(1, most + 1))
    hidden = int(random.integers(3)) * (latents and shape != "pairs")
    pairs, near = (random.integers(count, size=(random.integers(2 * count), 2)) for _ in range(2))
    triples, middle = random.integers(count, size=(2 * hidden, 2)), random.integers(max(hidden, 1), size=2 * hidden)
    if shape == "tree":
        edges = np.array([(n, random.integers(n)) for n in range(1, count)], int).reshape(-1, 2)
        edges = random.permuted(random.permutation(count)[edges], axis=1)
        triples, pairs, near = np.split(edges, [hidden, hidden + random.integers(count)])
        middle = np.arange(len(triples))

    def energies(*size):
        return np.where(random.random(size) < hard, FORBIDDEN, random.normal(size=size))

    return {
        "own": energies(count, labels),
        "hidden": random.normal(size=(hidden, 2)),
        "pair": pairs,
        "table": energies(len(pairs), labels, labels),
        "triple": triples,
        "middle": middle,
        "near": near,
        "strength": random.normal(0.5, 0.7, len(near)),
        "y": [None if random.random() < 0.3 else int(random.integers(labels)) for _ in range(count)],
    }


def all_energies(sample):
    """An axis for each element of y, and then of z."""
    count, labels = sample["own"].shape
    shape = (labels,) * count + (2,) * len(sample["hidden"])
    grid = np.indices(shape)
    y, z = grid[:count], grid[count:]
    own, tables = (np.where(sample[name] > 90, np.inf, sample[name]) for name in ("own", "table"))
    parts = itertools.chain(
        (row[value] for row, value in zip([*own, *sample["hidden"]], grid, strict=True)),
        (table[y[a], y[b]] for table, (a, b) in zip(tables, sample["pair"], strict=True)),
        (
            three_way_table(labels)[y[a], z[m], y[b]]
            for (a, b), m in zip(sample["triple"], sample["middle"], strict=True)
        ),
        (w * np.minimum(abs(y[a] - y[b]), 2) for w, (a, b) in zip(sample["strength"], sample["near"], strict=True)),
    )
    return sum(parts, np.zeros(shape))


def agrees_with_labels(sample, energies):
    grid = np.indices(energies.shape)
    given = [grid[n] == label for n, label in enumerate(sample["y"]) if label is not None]
    return np.logical_and.reduce([np.ones(energies.shape, bool), *given])


def energy_of(answer, energies):
    return energies[(*answer["y"], *answer["z"])]


def marginals_of(energies, count, beta=1.0):
    odds = np.exp(-beta * (energies - energies.min()))
    axes = range(energies.ndim)
    return np.array([odds.sum(tuple(other for other in axes if other != n)) / odds.sum() for n in range(count)])


SEEDS = st.integers(0, 10**6)
GRID = """
const K = 2
size H, W
input x[H, W] : real[K]
input pull : real
output y[H, W] : K
factor fit for i in H, j in W: x[i, j, y[i, j]]
factor across for i in H, j in W: pull * (y[i, j] != y[i, j+1])
factor down for i in H, j in W: pull * (y[i, j] != y[i+1, j])
"""


def close(dtype):
    return dict.fromkeys(("rtol", "atol"), 1e-9 if dtype == "float64" else 1e-4)


def grid_sample(height, width, labels=2, pull=1.0, seed=0):
    return {"x": np.random.default_rng(seed).normal(size=(height, width, labels)), "pull": pull}
