"""Graphs that are too wide to eliminate, in one native call, against the NumPy back end's loops."""

import functools
import warnings
from unittest import mock

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.learn import minibatches
from ebmdsl.runtime.block import Block
from tests.support.native_models import only_in_c

TOLERANCE = {"rtol": 1e-3, "atol": 1e-3}
# `down` and `again` read the same pairs in opposite orders. `across` keeps its weights, and lies wholly above 0.
GRID = """
const K = 3
size H, W
input x[H, W] : real
output y[H, W] : K
param w[K]
param tie[2]
param pair[K, K]
factor own for i in H, j in W: x[i, j] * w[y[i, j]]
factor across for i in H, j in W: (tie[0] + tie[1] * x[i, j]) * (2 + (y[i, j] != y[i, j+1]))
factor down for i in H, j in W: tie[0] * (y[i, j] != y[i+1, j])
factor again for i in H, j in W: pair[y[i+1, j], y[i, j]]
factor level: tie[1]
loss nll() + perceptron()
"""
LISTED = """
size N, M
input x[N] : real
input at[M, 3] : N
output y[N] : 3
output only : 1
param w[3]
param triple[3, 3, 3]
factor own for i in N: x[i] * w[y[i]] + w[only]
factor three for m in M: triple[y[at[m, 0]], y[at[m, 1]], y[at[m, 2]]]
forbid same for m in M: y[at[m, 0]] == y[at[m, 1]]
"""


def both(source, options, **consts):
    with mock.patch.dict("os.environ", EBMDSL_GENERATE="always"):
        compiled = functools.partial(ebmdsl.compile, source=source, inference=options, threads=1, consts=consts)
        models = [compiled(backend=backend) for backend in ("c", "numpy")]
    for model in models:
        random = np.random.default_rng(1)
        for name in model.params:
            model.params[name] = random.normal(size=model.params[name].shape)
    return models


def grids(labels=3, shapes=((4, 4), (1, 9), (2, 2), (0, 3), (3, 5))):
    random = np.random.default_rng(2)
    return [{"x": np.float32(random.normal(size=shape)), "y": random.integers(labels, size=shape)} for shape in shapes]


def with_warnings(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        return work(), [str(each.message) for each in caught]


def assert_same_answers(native, reference, data):
    with only_in_c():
        ours = native.predict(data)
    for found, expected in zip(ours, reference.predict(data), strict=True):
        assert found == expected
        assert (found.exact, found.converged) == (expected.exact, expected.converged)
        assert_allclose(*(np.array([each.energy, each.bound], float) for each in (found, expected)), **TOLERANCE)
    return ours


@pytest.mark.parametrize("method", ["auto", "trws", "loopy", "cuts", "anneal", "trw", "mean_field"])
def test_one_call_gives_the_answers_gradients_and_warnings_of_numpy(method):
    (native, reference), data = both(GRID, ebmdsl.Inference(method, iterations=12, memory=2e-4)), grids()
    assert_same_answers(native, reference, data)
    data[-1]["y"] = [data[-1]["y"][0].tolist(), *[[None] * 5] * 2]  # so that `truth` is too wide as well

    def results(model):
        loss, gradients = model.loss_and_grad(data)
        return [loss, *gradients.values(), *(sample["y"] for sample in model.marginals(data, beta=0.5))]

    with only_in_c():
        ours, our_warnings = with_warnings(lambda: results(native))
    expected, expected_warnings = with_warnings(lambda: results(reference))
    assert our_warnings == expected_warnings != []
    for found, wanted in zip(ours, expected, strict=True):
        assert_allclose(found, wanted, **TOLERANCE)


def test_one_cut_solves_a_submodular_grid_and_annealing_a_frustrated_one():
    native, reference = both(GRID, ebmdsl.Inference(memory=3e-5), K=2)
    for tie, is_exact in (([1, 0], True), ([0, 3], False)):
        for model in (native, reference):
            model.params["tie"], model.params["pair"] = tie, np.zeros((2, 2)) if is_exact else np.eye(2)
        assert assert_same_answers(native, reference, grids(2, [(5, 5)]))[0].exact == is_exact


def test_listed_factors_with_hard_constraints():
    (native, reference), random = both(LISTED, ebmdsl.Inference(iterations=12, memory=2e-4)), np.random.default_rng(3)
    at = np.array([[i, (i + 1) % 9, (i + 3) % 9] for i in range(9)])
    data = [{"x": np.float32(random.normal(size=9)), "at": at[:count]} for count in (9, 1, 8, 9)]
    assert_same_answers(native, reference, data)
    data[0]["at"] = np.vstack([at, at[:1, ::-1]])  # Python must add up the factors that have one scope
    with mock.patch.object(Block, "tabulate", autospec=True, side_effect=Block.tabulate) as tabulate:
        answers = native.predict(data)
    assert tabulate.called and answers == reference.predict(data)


def test_steps_in_c_warn_of_an_approximation():
    native, _ = both(GRID, ebmdsl.Inference(iterations=3, memory=2e-4))
    with pytest.warns(ebmdsl.EbmWarning) as caught:
        native.fit(grids(), optimizer="sgd", learning_rate=0.01, epochs=2, batch_size=1)
    assert any("is approximate, by" in str(each.message) for each in caught)
    assert not any(" of 5 samples" in str(each.message) for each in caught)  # one step has not seen them all


@pytest.mark.parametrize(("batch_size", "stays_in_c"), [(1, True), (4, False)])
def test_long_steps_are_left_to_the_threads(batch_size, stays_in_c):
    native, _ = both(GRID, ebmdsl.Inference(iterations=1))
    data = native.read(grids(shapes=[(70, 70)] * 4))
    with mock.patch.object(minibatches, "open_oracle", side_effect=minibatches.open_oracle) as opened:
        with_warnings(lambda: native.fit(data, optimizer="sgd", learning_rate=1e-4, epochs=1, batch_size=batch_size))
    assert opened.called == stays_in_c
