"""Compiling models that are small enough to enumerate as if they were dense, or as if they were not."""

import contextlib
import math
from unittest import mock

import ebmdsl
from ebmdsl.inference.dense import recognise, wiring

# Each model takes a build, so one has every kind of term. Its lengths leave parts of vectors, strips and tiles.
LAYERED = """size T
input x[T] : real
output v[19] : 2
output s[5] : 3
latent h[70] : 2
latent g[3] : 5
param W[70, 19] = normal(0.1)
param U[5, 3, 3, 5] = normal(0.1)
param J[19, 19]
param K[5, 5, 3, 3]
param a[19]
param b[3, 5]
factor bits for j in 70, i in 19: h[j] * W[j, i] * (2 * v[i] - 1) / 4
factor tables for i in 5, j in 3: U[i, j, s[i], g[j]] * x[0]
factor some for i in 5, j in 3: U[i, j, s[4 - i], 0] * h[j]
factor spins for i in 19, j in 19: J[i, j] * v[i] * v[j] / 8
factor ordered for i in 5, j in 5: J[i, j] * x[1] * (s[i] <= s[j]) / 2
factor potts for i in 5, j in 5: K[i, j, s[i], s[j]] / 4
factor own: dot(a, v) * x[0] + a[0] * x[1]
factor hidden for j in 3: b[j, g[j]]
factor listed for t in T: b[0, s[t]] * x[t]
forbid never: g[0] == 1"""
# Likewise one formula has a scale, a cost, a ceiling, and both kinds of Markov chain.
LOSS = (
    "contrastive_divergence(2) + mean(E over samples(truth, 1, 1))"
    " - softmin(2 * E - hamming over all, 0.7) - min(E over all)"
)


def layered_samples(count, random):
    return [
        {"x": random.normal(size=2 + n % 3), "v": (random.random(19) < 0.2) * 1, "s": random.integers(3, size=5)}
        for n in range(count)
    ]


def compile_as(structure, source, **options):
    """The model under the plan "dense" or "graph", whatever its size."""
    with counting_as_dense(structure == "dense"):
        model = ebmdsl.compile(source=source, **options)
    assert model.engine.plan.name == structure
    return model


@contextlib.contextmanager
def counting_as_dense(is_dense=True):
    """While it lasts, any product of two arrays is dense, or none is. A loss that is compiled later keeps to that."""
    fewest = 1 if is_dense else math.inf
    with mock.patch.multiple(recognise, FEWEST_PAIRS=fewest, FEWEST_NEIGHBOURS=fewest):
        yield


def counting_as_large():
    """While it lasts, new models take the approximate methods on matrices, in place of those on listed pairs."""
    return mock.patch.multiple(wiring, _MOST_LISTED=0, _MOST_LISTED_IN_LAYERS=0)
