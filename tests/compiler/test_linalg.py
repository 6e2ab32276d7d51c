"""`transpose`, `solve` and `logdet`, against NumPy and finite differences."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import ebmdsl
from ebmdsl.backends import linalg
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.errors import DataError, NumericError
from tests.support.enumeration import assert_gradients, randomise

GENERAL = """
size T
input  x[T] : real[3]
output y[T] : 2
param A[2, 3, 3]
param B[3, 2]
let I[i in 3, j in 3] = i == j
let M[k in 2] = A[k] + 4 * I
factor f for t in T: dot(x[t], solve(M[y[t]], x[t] + 1)) + logdet(M)[y[t]]
factor g for t in T: y[t] * sum(x[t] @ solve(transpose(M[1]) + x[t][0] * I / 9, B) @ transpose(B))
loss nll()
"""


def _general_energy(params, sample):
    matrices, b, total = params["A"] + 4 * np.eye(3), params["B"], 0
    for x, y in zip(sample["x"], sample["y"], strict=True):
        total += x @ np.linalg.solve(matrices[y], x + 1) + np.log(np.linalg.det(matrices[y]))
        total += y * np.sum(x @ np.linalg.solve(matrices[1].T + x[0] * np.eye(3) / 9, b) @ b.T)
    return total


def _check_general(backend):
    model, random = ebmdsl.compile(source=GENERAL, backend=backend, dtype="float64"), np.random.default_rng(0)
    params = {name: to_host(value) for name, value in randomise(model).items()}
    data = [{"x": random.normal(size=(n, 3)), "y": random.integers(2, size=n)} for n in (3, 0, 1)]
    assert_allclose(model.energy(data), [_general_energy(params, sample) for sample in data])
    assert_gradients(model, data)


def test_values_and_gradients(any_backend):
    _check_general(any_backend)


def test_matrices_stay_on_the_device(emulator):
    matrices = np.array([[[2.0, 1], [0, 3]], [[1, 2], [2, 4]], [[0, 1], [1, 0]], [[np.inf, 0], [0, 1]]])
    counters = emulator.state.counters
    placed, waits = the_device().put(matrices, matrices.dtype), counters.waits
    found = linalg.inverse(placed), linalg.logdet(placed)
    assert counters.waits == waits
    assert_allclose(to_host(found[0]), linalg.inverse(matrices))
    assert_allclose(to_host(found[1]), [np.log(6), -np.inf, np.nan, np.nan])


def test_generated_code_gives_the_same(generated):
    _check_general("c")


def test_a_matrix_may_have_a_size_for_its_length(any_backend):
    source = """
    size N
    input  x[N] : real
    output y[N] : real
    param scale
    param noise
    let K[i in N, j in N] = exp(-exp(scale) * (x[i] - x[j]) ** 2) + (i == j) * exp(noise)
    factor f: dot(y, solve(K, y)) / 2 + logdet(K) / 2 + N * 0.9189385332046727
    loss nll()
    """
    model, random = ebmdsl.compile(source=source, backend=any_backend, dtype="float64"), np.random.default_rng(0)
    data = [{"x": random.normal(size=n), "y": random.normal(size=n)} for n in (4, 1, 3)]
    kernels = [np.exp(-(np.subtract.outer(s["x"], s["x"]) ** 2)) + np.eye(len(s["x"])) for s in data]
    expected = [-multivariate_normal(cov=k).logpdf(s["y"]) for k, s in zip(kernels, data, strict=True)]
    assert_allclose(model.energy([*data, {"x": [], "y": []}]), [*expected, 0])
    assert_allclose(model.free_energy(data), 0, atol=1e-12)
    assert_allclose(model.covariance(data)[0], kernels[0])
    assert_gradients(model, data)


@pytest.mark.filterwarnings("ignore:.*may diverge")  # as it does where S is indefinite
def test_a_full_covariance_is_learned():
    source = """
    output y : real[2]
    param mu[2]
    param S[2, 2] = [[1, 0], [0, 1]]
    factor f: dot(y - mu, solve((S + transpose(S)) / 2, y - mu)) / 2
    loss nll()
    """
    points = np.random.default_rng(0).multivariate_normal([1, -2], [[0.2, 0.25], [0.25, 0.5]], 200)
    model = ebmdsl.compile(source=source)
    model.fit({"y": points}, tolerance=1e-9)
    assert model.marginals([{}])[0].exact
    assert_allclose(model.covariance([{}])[0], np.cov(points.T, bias=True), rtol=2e-3)


@pytest.mark.parametrize(
    ("call", "matrix", "problem"),
    [
        ("sum(solve(A, [1, 1]))", [[1, 2], [2, 4]], r"solve\( \) is singular"),
        ("sum(solve(A, [1, 1]))", [[0.1, 0.3], [0.7, 2.1]], r"solve\( \) is singular"),  # but for rounding
        ("logdet(A)", [[0, 0], [0, 0]], r"logdet\( \) is singular"),
        ("logdet(A)", [[0, 1], [1, 0]], "negative determinant"),
    ],
)
def test_a_bad_matrix_is_an_error_unless_it_is_skipped(any_backend, call, matrix, problem):
    source = f"input A : real[2, 2]\ninput on : int\noutput y : 2\nparam w = 1\nfactor f: w * y * ({call} if on else 0)"
    model, good = (
        ebmdsl.compile(source=source + "\nloss nll()", backend=any_backend),
        {"A": 2 * np.eye(2), "on": 1, "y": 1},
    )
    with pytest.raises(DataError, match=f"sample 1: .*5.*{problem}"):
        model.predict([good, {"A": matrix, "on": 1}])
    assert np.isfinite(model.loss_and_grad([good, {"A": matrix, "on": 0, "y": 1}])[1]["w"])
    source = f"output y : 2\nparam A[2, 2] = {matrix}\nfactor f: y * {call}"
    with pytest.raises(NumericError, match=problem):
        ebmdsl.compile(source=source, backend=any_backend, dtype="float64").predict([{}])


def test_units_do_not_make_a_matrix_singular():
    model = ebmdsl.compile(
        source="input A : real[2, 2]\noutput y : 2\nfactor f: y * (logdet(A) + solve(A, [1, 0])[0] / 1e18)"
    )
    assert_allclose(model.energy([{"A": [[2e-18, 1], [1, 1e18]], "y": 1}]), [1], rtol=1e-6)


def test_older_models_may_use_the_names():
    names = "param solve = 2\nlet logdet = 3\nfn transpose(a) = -a\n"
    model = ebmdsl.compile(source=names + "output y : 2\nfactor f: transpose(y * solve * logdet)")
    assert model.energy([{"y": 1}])[0] == -6
