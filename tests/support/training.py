"""Small models and data sets to train, and a check that an interrupted run resumes exactly."""

import numpy as np
import pytest

import ebmdsl

CLASSIFIER = """
input x : real[2]
output y : 3
param W[3, 2] = normal(0.1)
param b[3]
factor f: dot(W[y], x) + b[y]
loss nll()
regularizer 1e-3 * sqnorm(W)
"""
RADIAL = CLASSIFIER.replace("dot(W[y], x) + b[y]", "sqnorm(x - W[y])")


def blobs(count=150, scale=1.0, seed=0):
    random = np.random.default_rng(seed)
    labels = random.integers(3, size=count)
    return {
        "x": scale * (np.array([[2, 0], [-2, 1], [0, -3]])[labels] + random.normal(0, 0.7, (count, 2))),
        "y": labels,
    }


TAGGER = """
size T
input f[T] : features
output y[T] : 3
sparse param W[f, 3]
param A[3, 3]
factor emit for t in T: dot(f[t], W[:, y[t]])
factor link for t in T: A[y[t-1], y[t]]
loss nll()
regularizer 0.01 * (sqnorm(W) + sqnorm(A))
"""
DENSE = TAGGER.replace("sparse param W[f, 3]", "param W[3, f]").replace("W[:, y[t]]", "W[y[t]]")


def sentences(count=40, seed=0):
    random = np.random.default_rng(seed)

    def word(label):
        return {f"hint{label if random.random() < 0.7 else random.integers(3)}": 1.5, f"rare{random.integers(30)}": 1}

    return [{"f": list(map(word, labels)), "y": labels} for labels in random.integers(3, size=(count, 4))]


def interrupting(epoch):
    def callback(record):
        if record["epoch"] == epoch:
            raise KeyboardInterrupt

    return callback


def assert_same(found, expected):
    assert found.history == expected.history
    for name in expected.params:
        assert found.params[name].tolist() == expected.params[name].tolist()


def assert_resumes(source, data, options, path, epoch=4, backend="c", **opening):
    unbroken, broken, resumed = (ebmdsl.compile(source=source, backend=backend, **opening) for _ in range(3))
    unbroken.fit(data, **options)
    with pytest.raises(KeyboardInterrupt), pytest.warns(ebmdsl.EbmWarning, match=f"goes on after epoch {epoch - 1}"):
        broken.fit(data, **options, checkpoint=path, callback=interrupting(epoch))
    assert_same(ebmdsl.load(path), broken)
    seen = []
    resumed.fit(data, **options, checkpoint=path, resume=True, callback=seen.append)
    assert seen[0]["epoch"] == epoch
    assert_same(resumed, unbroken)
    assert_same(ebmdsl.load(path), unbroken)
    broken.fit(data, **options, checkpoint=path, resume=True, callback=pytest.fail)  # nothing is left to do
    assert_same(broken, unbroken)
    return unbroken.history
