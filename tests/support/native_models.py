"""Chains and single variables that between them take every path of the native call, and random samples for each."""

from unittest import mock

import numpy as np

from ebmdsl.runtime.block import Block

LINKED = """
size T
input x[T] : real[11]
output y[T] : 5
param W[5, 11]
param V[11, 5]
param b[5]
param A[5, 5]
param first[5]
param margin
factor emit for t in T: dot(W[y[t]], x[t]) + b[y[t]] - tanh(dot(x[t], V[:, y[t]]))
factor link for t in T: A[y[t-1], y[t]]
factor start: first[y[0]]
factor length: margin * T
cost shifted for t in T: b[y[t]] * x[t, 0]
fn gap() = min(E + 0.5 * shifted over truth) - softmin(E - hamming over all, beta = 2)
loss nll() + 0.5 * hinge(m = margin) + softplus(gap())
"""
FEATURES = """
size T
input w[T] : text
input g[T] : features
output y[T] : 13
features f[t in T] = {1, w[t], (w[t-1], w[t])}
param U[13, f]
param V[g, 13]
sparse param S[f, 13]
sparse param R[13, g]
sparse param A[13, 13]
param B[13, 13]
factor emit for t in T: dot(f[t], U[y[t]]) + dot(g[t], V[:, y[t]]) + dot(f[t], S[:, y[t]]) + dot(g[t], R[y[t]])
factor link for t in T: A[y[t-1], y[t]]
factor after for t in T where w[t] == "w1": B[y[t-1], y[t]]
loss nll()
"""
# Several variables of different widths, links along a first axis, a link for each position, and indices from the data.
MIXED = """
size T
const c = [[0.5, 1, 2], [3, -1, 0]]
input k[T] : int
input x[T] : real
output y[T, 2] : 3
output z : 4
latent h : 2
param A[3, 3]
param B[3, 6]
param C[4, 2]
factor link for t in T, j in 2: A[y[t-1, j], y[t, j]] * x[t]
factor emit for t in T, j in 2 where k[t] != 1: c[j, y[t, j]] - B[y[t, j], k[t]] + logsumexp(B[y[t, j]])
factor pair: C[z, h] * sum(x)
loss nll()
"""
CLASSES = """
input x : real[40]
output y : 7
param W[7, 40]
param b[7]
factor score: -dot(W[y], x) - b[y]
loss structured_hinge()
"""
# Windows that are shared, weighted and with a gap; operations on text; and features that multiply no parameter alone.
SECOND_ORDER = """
size T
const names = ["w1", "W2"]
input w[T] : text
input x[T] : real
input g[T] : features
output y[T] : 3
output z : 2
param A[3, 3]
param B[3, 3, 3]
param C[3, 3]
param U[3, 4]
param V[g]
factor link for t in T: x[t] * A[y[t-1], y[t]]
factor window for t in T: B[y[t-2], y[t-1], y[t]]
factor skip for t in T where istitle(w[t]): C[y[t-2], y[t]]
factor emit for t in T: dot(U[y[t]], [len(w[t]), w[t] in names, lower(w[t]) == "w2", x[t]])
factor bent for t in T: y[t] * dot(g[t], tanh(V))
factor alone: U[z, 0]
cost far for t in T: x[t] * (y[t-3] == y[t])
loss nll() + 0.1 * hinge() - 0.1 * softmin(E + far over all) + U[0, 0] * sum([isupper(w[t]) for t in T])
"""
# Padding, strides and both poolings. The second convolution's cotangent is mostly 0, and the others' are not.
IMAGES = """
input x : real[9, 7, 3]
output y : 3
net G = conv2d(9, 3) >> tanh >> conv2d(5, 3) >> relu >> pool(3, stride = 2) >> conv2d(3, 2, stride = 2) >> dense(3)
net M = conv2d(2, 2, padding = "valid") >> mean_pool(2) >> dense(3)
factor f: (G(x)[y] + M(x)[y]) / 50
loss nll()
"""
# A tree from the data, with a variable that all words see, a factor of three slots, and a stencil of two loops.
GRAPH = """
size T
input x[T] : real
input head[T] : int
output y[T] : 3
output marks[T, 2] : 2
output z : 4
latent h : 2
param A[3, 3]
param B[3, 4, 2]
param C[2, 3]
param margin
factor arc for t in T where head[t] >= 0: A[y[head[t]], y[t]] * x[t] + A[y[t], y[head[t]]]
factor topic for t in T: B[y[t], z, h] / 3
factor emit for t in T: C[0, y[t]] * x[t]
factor mark for t in T, j in 2: C[marks[T-1-t, j], j] * x[t]
factor length: margin * T
loss nll() + 0.5 * structured_hinge() + softmin(2 * E over truth, beta = 0.5)
"""
MODELS = {"linked": LINKED, "features": FEATURES, "mixed": MIXED, "classes": CLASSES, "second order": SECOND_ORDER}
MODELS |= {"images": IMAGES, "graph": GRAPH}
WITH_VOCABULARY = ("features", "second order")


def samples(name, count, random, longest=9):
    """Some labels are missing, some samples are empty, and most real inputs are 0."""

    def labels(values, *shape):
        return np.where(random.random(shape) < 0.1, None, random.integers(values, size=shape)).tolist()

    def reals(*shape):
        return (random.normal(size=shape) * (random.random(shape) < 0.25)).astype(np.float32)

    def sample(length):
        if name == "linked":
            return {"x": reals(length, 11), "y": labels(5, length)}
        if name == "features":
            words = [f"w{min(n, 30)}" for n in random.geometric(0.2, length)]
            valued = [{word: 0.5, f"g{random.integers(9)}": -1.25} for word in words]
            return {"w": words, "g": valued, "y": labels(13, length)}
        if name == "second order":
            words = [f"{'wW'[random.integers(2)]}{n}" for n in random.geometric(0.2, length)]
            valued = [{word: 0.5, "g": -1.25} for word in words]
            x = random.normal(size=length).astype(np.float32)
            return {"w": words, "x": x, "g": valued, "y": labels(3, length), "z": int(random.integers(2))}
        if name == "images":
            return {"x": reals(9, 7, 3), "y": int(random.integers(3))}
        if name == "graph":
            head = [int(random.integers(-1, max(t, 0))) if t else -1 for t in range(length)]
            x, outputs = random.normal(size=length).astype(np.float32), {"z": labels(4), "marks": labels(2, length, 2)}
            return {"x": x, "head": head, "y": labels(3, length)} | outputs
        if name == "mixed":
            k = random.integers(6, size=length)
            return {"k": k, "x": reals(length), "y": labels(3, length, 2), "z": int(random.integers(4))}
        return {"x": reals(40), "y": int(random.integers(7))}

    return [sample(int(length)) for length in random.integers(longest + 1, size=count)]


def randomise(model, name, seed=0):
    """Learns the vocabulary and the sparse entries, and gives each parameter random values."""
    random = np.random.default_rng(seed)
    if name in WITH_VOCABULARY:
        model.fit(samples(name, 40, random), epochs=0)
    for parameter in model.params:
        pattern = model.params.pattern(parameter)
        model.params.store(parameter, pattern, random.normal(size=pattern.stored_shape).astype(np.float32))
    return model


def only_in_c():
    """Meanwhile, no table may be computed by way of Python."""
    return mock.patch.object(Block, "tabulate", side_effect=AssertionError("the native call declined"))
