"""Gaussian chains as banded systems: the kernels against dense algebra, and models against their dense Hessians."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import multivariate_normal

import ebmdsl
from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.inference.continuous import banded
from ebmdsl.inference.continuous.kernels import band_kernels
from ebmdsl.inference.continuous.kernels.interface import Systems
from tests.support.enumeration import assert_slope, randomise


@pytest.fixture
def parallel_backend(any_backend, monkeypatch):
    """CUDA takes even the smallest work."""
    if any_backend == "cuda":
        monkeypatch.setattr("ebmdsl.inference.continuous.cuda.band.FEWEST_THREADS", 0)
    return any_backend


def _as_band(matrix, width):
    return np.array(
        [[matrix[j + k, j] if j + k < len(matrix) else 0 for k in range(width)] for j in range(len(matrix))]
    )


@given(seed=st.integers(0, 1000), width=st.integers(1, 5), columns=st.integers(1, 3))
@settings(max_examples=12)
def test_the_kernels_agree_with_dense_algebra(parallel_backend, seed, width, columns):
    kernels, random = band_kernels(choose_kernels(parallel_backend, FLOAT64)), np.random.default_rng(seed)
    sizes = random.integers(8, size=6)
    roots = [np.triu(np.tril(random.normal(size=(n, n))), 1 - width) + 4 * np.eye(n) for n in sizes]
    matrices, is_bad = [root @ root.T for root in roots], (random.random(6) < 0.3) & (sizes > 0)
    for number in np.flatnonzero(is_bad):
        matrices[number][(random.integers(sizes[number]),) * 2] = random.choice([-1, np.nan, np.inf])
    band, starts = np.vstack([_as_band(matrix, width).reshape(-1, width) for matrix in matrices]), ops.starts(sizes)
    factor, has_failed = kernels.factorise(band, starts)
    assert has_failed.tolist() == is_bad.tolist()
    matrices = [np.eye(len(matrix)) if bad else matrix for matrix, bad in zip(matrices, is_bad, strict=True)]
    inverses = [_as_band(np.linalg.inv(matrix), width).reshape(-1, width) for matrix in matrices]
    assert_allclose(kernels.invert(factor, starts), np.vstack(inverses), atol=1e-12)
    orders, used = [random.permutation(8)[:n] for n in sizes], np.sort(random.integers(6, size=20))
    systems, vectors = Systems(used, 8 * np.arange(20), np.concatenate(orders)), random.normal(size=(160, columns))
    for is_half in (False, True):
        expected = np.zeros(vectors.shape)
        for first, number in zip(systems.firsts, used, strict=True):
            matrix, rows = matrices[number], first + orders[number]
            expected[rows] = np.linalg.solve(np.linalg.cholesky(matrix).T if is_half else matrix, vectors[rows])
        assert_allclose(kernels.solve(factor, starts, systems, vectors, is_half), expected, atol=1e-12)


KALMAN = """
size T
input  gap[T] : real
latent z[T] : real[2]
output x[T] : real[3]
param A[2, 2]
param C[3, 2]
param r[3]
factor start: sqnorm(z[0]) / 2
factor move for t in T: sqnorm(z[t] - A @ z[t-1] / 3) / (2 * {})
factor see for t in T: sqnorm((x[t] - C @ z[t]) * exp(-r)) / 2
loss nll()
"""


def _joint_covariance(params, variances):
    """Of all z and then all x, from the model's recursion."""
    steps = len(variances)
    whitening = np.eye(2 * steps) - np.kron(np.eye(steps, k=-1), params["A"] / 3)
    z = np.linalg.inv(whitening.T @ (whitening / np.repeat([1, *variances[1:]], 2)[:, None]))
    both = np.vstack([np.eye(2 * steps), np.kron(np.eye(steps), params["C"])])
    return both @ z @ both.T + np.diag([*[0] * 2 * steps, *np.tile(np.exp(2 * params["r"]), steps)])


def _series(random):
    """Some agree in their length, their gaps and what is missing, and some in only a part of that."""
    data = [{"x": random.normal(size=(n, 3)), "gap": np.full(n, 2.0)} for n in (30, 4, 30, 1, 4, 30, 30, 30, 4)]
    data[2]["gap"] = random.uniform(1, 2, 30)
    data[5]["x"][3:6] = data[6]["x"][3:6] = data[7]["x"][0, 1] = data[8]["x"][:] = np.nan
    return data


@pytest.mark.parametrize(("variance", "matrices"), [("1", 6), ("gap[t]", 7)])
def test_a_kalman_model_with_missing_observations(parallel_backend, monkeypatch, variance, matrices):
    model = ebmdsl.compile(source=KALMAN.format(variance), backend=parallel_backend, dtype="float64")
    params = {name: to_host(value) for name, value in randomise(model).items()}
    data, patterns, find = _series(np.random.default_rng(0)), [], banded._pattern
    monkeypatch.setattr(banded, "_pattern", lambda *arguments: patterns.append(find(*arguments)) or patterns[-1])
    marginals, covariances = model.marginals(data, clamp=True), model.covariance(data, clamp=True)
    assert len(patterns[0].sizes) == matrices and patterns[0].width <= 7
    losses = []
    for sample, found, covariance in zip(data, marginals, covariances, strict=True):
        joint = _joint_covariance(params, sample["gap"] ** (variance != "1"))
        values = np.append(np.full(2 * len(sample["x"]), np.nan), sample["x"])
        seen = ~np.isnan(values)
        gain = joint[:, seen] @ np.linalg.inv(joint[np.ix_(seen, seen)])
        moments = np.vstack([found["z"].reshape(-1, 2), found["x"].reshape(-1, 2)])
        assert found.exact
        assert_allclose(covariance, joint - gain @ joint[seen], atol=1e-9)
        assert_allclose(moments.T, [gain @ values[seen], np.diag(covariance)], atol=1e-9)
        losses.append(-multivariate_normal(cov=joint[np.ix_(seen, seen)]).logpdf(values[seen]) if seen.any() else 0)
    value, gradients = model.loss_and_grad(data)
    assert value == pytest.approx(np.mean(losses)) and "a banded factorisation" in model.plan
    if parallel_backend != "cuda":
        assert_slope(model, lambda: model.loss_and_grad(data)[0], gradients)
    else:
        reference = ebmdsl.compile(source=KALMAN.format(variance), backend="numpy", dtype="float64")
        randomise(reference)
        for name, expected in reference.loss_and_grad(data)[1].items():
            assert_allclose(to_host(gradients[name]), expected)


def test_draws_have_the_covariance_and_are_the_same_on_every_back_end(parallel_backend):
    data, found = [{"gap": [1, 2, 3]}] * 2, []
    for backend in (parallel_backend, "numpy"):
        model = ebmdsl.compile(source=KALMAN.format("gap[t]"), backend=backend, dtype="float64")
        params = randomise(model)
        found.append([np.append(draw["z"], draw["x"]) for draw in model.sample(data, 2000, beta=2)[1]])
    assert_allclose(*found, atol=1e-9)
    whitened = np.linalg.solve(np.linalg.cholesky(_joint_covariance(params, [1, 2, 3]) / 2), np.transpose(found[0]))
    assert_allclose(np.cov(whitened), np.eye(15), atol=0.12)


@pytest.mark.parametrize(
    ("variables", "level", "slope"),
    [
        ("output y[T] : real[2]", "y[{}][0]", "y[{}][1]"),
        ("output y[2, T] : real", "y[0, {}]", "y[1, {}]"),
        ("output a[T] : real\noutput b[T] : real", "a[{}]", "b[{}]"),
        ("output a[90] : real\noutput b[90] : real", "a[int({})]", "b[int({})]"),
    ],
)
def test_a_chain_is_a_band_however_its_variables_are_declared(variables, level, slope):
    source = f"""
    size T
    input x[T] : real
    factor seen for t in T: ({level.format("t")} - x[t]) ** 2 + {slope.format("t")} ** 2
    factor move for t in T where t > 0: ({level.format("t")} - {level.format("t-1")} - {slope.format("t-1")}) ** 2
    """
    model = ebmdsl.compile(source=source.replace("\n    ", "\n") + variables)
    data, steps = [{"x": np.zeros(90)}], np.diff(np.eye(90), axis=0)
    jacobian = np.vstack([np.eye(180), np.hstack([steps, -np.eye(89, 90)])])
    expected = np.linalg.slogdet(jacobian.T @ jacobian / math.pi)[1] / 2
    assert model.free_energy(data)[0] == pytest.approx(expected)
    assert "a banded factorisation" in model.plan_for(data)


def test_a_wide_hessian_takes_the_sparse_factorisation():
    source = "size T\ninput x[T] : real\noutput y[T] : real\nfactor f: sqnorm(y - x) + sqnorm(y - sum(y) / 70)"
    model, data = ebmdsl.compile(source=source), [{"x": np.arange(70.0)}]
    jacobian = np.vstack([np.eye(70), np.eye(70) - 1 / 70])
    assert_allclose(model.marginals(data)[0]["y"][:, 1], np.diag(np.linalg.inv(2 * jacobian.T @ jacobian)))
    assert "a sparse factorisation" in model.plan_for(data) and "banded up to a width of 64" in model.plan


def test_the_likelihood_of_unstable_dynamics_is_that_of_the_normalised_model(parallel_backend):
    source, random = KALMAN.format("gap[t]"), np.random.default_rng(0)
    scale = "factor scale for t in T: sum(r) + (log(gap[t]) if t else 0) + 2.5 * log(6.283185307179586)\n"
    data, found = [{"x": random.normal(size=(n, 3)), "gap": np.full(n, 2.0)} for n in (300, 3, 300, 200)], []
    for text, loss in ((source, "nll()"), (source + scale, "free_energy_loss()")):
        model = ebmdsl.compile(source=text, backend=parallel_backend, dtype="float64")
        randomise(model)
        model.params["A"] = [[4.5, 1], [-1, 2]]
        value, gradients = model.loss_and_grad(data, loss)
        found.append(np.hstack([value, *(to_host(gradient).ravel() for gradient in gradients.values())]))
    assert_allclose(*found, rtol=1e-8)
    variance, step = np.eye(2), np.array([[4.5, 1], [-1, 2]]) / 3
    for _ in range(299):
        variance = step @ variance @ step.T + 2 * np.eye(2)
    marginals = model.marginals(data)[2]
    assert marginals.exact and marginals["z"][-1, :, 1] == pytest.approx(np.diag(variance))


@pytest.mark.parametrize(("first", "steps"), [("z[0] ** 2 + (z[0] - 1) ** 2", 100), ("(z[0] - 0.3) ** 2", 400)])
def test_an_overflow_is_not_taken_for_an_answer(backend, first, steps):
    source = f"size T\noutput z[T] : real\nfactor f: {first}\nfactor g for t in T: (z[t] - 9.1 * z[t-1]) ** 2"
    model = ebmdsl.compile(source=source, backend=backend)
    with pytest.raises(ebmdsl.NumericError, match="unstable dynamics|stiff"):
        model.free_energy([{"T": steps}])
    if steps > 100:  # with fewer, the mean is huge but finite
        assert model.free_energy([{"T": 100}])[0] == pytest.approx(-50 * math.log(math.pi))


@pytest.mark.parametrize("shift", ["0", "c"])
def test_unstable_dynamics_with_a_full_covariance(backend, shift):
    source = f"""size T
output y[T] : real[2]
param A[2, 2] = [[1.5, 0.2], [-0.1, 1.3]]
param L[2, 2] = [[1, 2], [0.5, -1]]
param c[2] = [1, -2]
factor first: sqnorm(y[0]) / 2
factor move for t in T: sqnorm(solve(L, y[t] - A @ y[t-1] - {shift})) / 2"""
    model, random = ebmdsl.compile(source=source, backend=backend, dtype="float64"), np.random.default_rng(0)
    data = [{"y": random.normal(size=(n, 2))} for n in (200, 1, 200, 150)]
    lengths, (step, root, c) = np.array([len(sample["y"]) for sample in data]), model.params.values()
    assert_allclose(model.free_energy(data), -lengths * math.log(math.tau) - (lengths - 1) * math.log(2))
    assert max(model.check_gradients(data, "nll()").values()) < 1e-5
    mean, variance = np.zeros(2), np.eye(2)
    for _ in range(199):
        mean, variance = step @ mean + c * (shift == "c"), step @ variance @ step.T + root @ root.T
    found = model.marginals(data)[2]
    assert found.exact
    assert_allclose(found["y"][-1], np.column_stack([mean, np.diag(variance)]), rtol=1e-9)


def test_a_weight_that_overflows_fails_only_its_own_sample():
    source = "input a : real\noutput z[3] : real\nfactor f: sqnorm(z)\nfactor g for t in 3: (z[t] - a * z[t-1]) ** 2"
    with pytest.raises(ebmdsl.NumericError, match="sample 1"):
        ebmdsl.compile(source=source).free_energy([{"a": 1e3}, {"a": 1e200}])


def test_a_sample_that_diverges_is_named(any_backend):
    source = "size T\ninput w : real\ninput x[T] : real\noutput y[T] : real\nfactor f: w * sqnorm(y - x)"
    with pytest.raises(ebmdsl.NumericError, match="sample 2: the soft minimum diverges"):
        ebmdsl.compile(source=source, backend=any_backend).marginals([{"w": w, "x": [0, 1]} for w in (1, 1, -1, 1, -1)])


@pytest.mark.parametrize(
    "moves",
    [
        "factor first: (z[0] - c) ** 2 / 2\nfactor moves for t in T: (z[t] - a * z[t-1] - c) ** 2 / 2",
        "factor moves for t in T: (z[t] - (a * z[t-1] if t else 0) - c) ** 2 / 2",
    ],
)
@pytest.mark.parametrize("rest", ["", " + 2 * r"])
def test_unstable_dynamics_with_a_mean(parallel_backend, moves, rest):
    source = f"""size T
input push[T] : real
output x[T] : real
latent z[T] : real
param a = 1.5
param c = 3
param r = 0.3
{moves}
factor seen for t in T: exp(-2 * r) * (x[t] - z[t] - push[t]) ** 2 / 2{rest}"""
    model, random = ebmdsl.compile(source=source, backend=parallel_backend, dtype="float64"), np.random.default_rng(0)
    data = [{"x": random.normal(size=n), "push": random.normal(290, size=n)} for n in (300, 3, 300, 150)]

    def filtered(sample):
        """Minus the log likelihood, by Kalman's filter."""
        mean, variance, total = 3.0, 1.0, 0.0
        for seen in sample["x"] - sample["push"]:
            spread = variance + math.exp(0.6)
            total += ((seen - mean) ** 2 / spread + math.log(math.tau * spread)) / 2
            gain = variance / spread
            mean, variance = 1.5 * (mean + gain * (seen - mean)) + 3, 1.5**2 * variance * (1 - gain) + 1
        return total

    assert_allclose(model.loss_and_grad(data, "nll()")[0], np.mean(list(map(filtered, data))), rtol=1e-10)
    assert max(model.check_gradients(data, "nll()").values()) < 1e-5
    for sample, found in zip(data, model.marginals(data), strict=True):
        levels = 6 * (1.5 ** np.arange(1, len(sample["x"]) + 1) - 1)
        assert found.exact
        assert_allclose(to_host(found["x"])[:, 0], levels + sample["push"], rtol=1e-10)
