"""Real variables beside discrete ones, against sums over every configuration."""

import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.special import logsumexp, softmax

import ebmdsl

pytestmark = pytest.mark.filterwarnings("ignore:.* approximate, by:ebmdsl.EbmWarning")


def compiled(source, backend="c", dtype="float32", **inference):
    return ebmdsl.compile(source=source, backend=backend, dtype=dtype, inference=ebmdsl.Inference(**inference))


class Listed:
    """A mixture of Gaussians, from an energy that is quadratic in `size` reals for each configuration."""

    def __init__(self, energy, configurations, size):
        self.configurations, basis, found = np.array(list(configurations)), np.eye(size), []
        for z in self.configurations:
            zero, ones = energy(np.zeros(size), z), [energy(a, z) for a in basis]
            hessian = np.array([[energy(a + b, z) for a in basis] for b in basis]) - np.add.outer(ones, ones) + zero
            mean = np.linalg.solve(hessian, [(energy(-a, z) - energy(a, z)) / 2 for a in basis])
            found.append((mean, np.linalg.inv(hessian), energy(mean, z), np.linalg.slogdet(hessian / math.tau)[1] / 2))
        self.means, covariances, self.least, gains = map(np.array, zip(*found, strict=True))
        self.free_energies = self.least + gains
        self.free_energy, self.shares = -logsumexp(-self.free_energies), softmax(-self.free_energies)
        self.mean = self.shares @ self.means
        gaps = self.means - self.mean
        self.covariance = np.tensordot(self.shares, covariances, 1) + (gaps.T * self.shares) @ gaps


MIXTURE = """
size K, D
input mu[K, D] : real
input sd[K, D] : real
input b[K] : real
output y[D] : real
latent z : K
factor f: sum(((y[d] - mu[z, d]) / sd[z, d]) ** 2 / 2 for d in D) + b[z]
"""


@pytest.fixture(scope="module")
def mixture():
    return compiled(MIXTURE)


@given(st.integers(0, 10**6), st.sampled_from([0, 300, 1.7e9]), st.sampled_from([1e-3, 1, 1e6]))
@settings(max_examples=15)
def test_a_mixture_of_gaussians_is_exact_wherever_it_lies(mixture, seed, offset, scale):
    random, data = np.random.default_rng(seed), []
    for count, size in random.integers(1, 7, (3, 2)):
        mu, sd = offset + scale * random.normal(0, 50, (count, size)), scale * random.uniform(0.5, 2, (count, size))
        data.append({"mu": mu, "sd": sd, "b": random.normal(size=count)})
    found = mixture.predict(data), mixture.free_energy(data), mixture.marginals(data), mixture.covariance(data)
    for sample, answer, free_energy, marginals, covariance in zip(data, *found, strict=True):
        mu, sd, b = sample.values()
        log_masses = np.log(math.sqrt(math.tau) * sd).sum(1) - b
        shares, gaps = softmax(log_masses), mu - mu[0] - softmax(log_masses) @ (mu - mu[0])
        assert answer.exact and marginals.exact and answer["z"] == b.argmin()
        assert_allclose(answer["y"], mu[b.argmin()], rtol=1e-14, atol=1e-6 * scale)
        assert free_energy == pytest.approx(-logsumexp(log_masses), abs=1e-5)
        assert_allclose(marginals["z"], shares, atol=1e-5)
        expected = np.diag(shares @ sd**2) + (gaps.T * shares) @ gaps
        assert_allclose(covariance, expected, atol=1e-4 * expected.max())
        assert_allclose(marginals["y"][:, 1], np.diag(expected), rtol=1e-4)


def test_nbest_and_draws_have_every_component(mixture):
    sample = {"mu": [[18, 0, 5], [52, 0, 5], [52.5, 0, 5], [-400, 9, 9]], "sd": np.ones((4, 3)), "b": [1, 0, 2, 1.5]}
    (ranked,) = mixture.nbest([sample], 5)
    assert [(answer["z"], answer.exact) for answer in ranked] == [(1, True), (0, True), (3, True)]  # 2 lies under 1
    assert_allclose([answer["y"] for answer in ranked], np.array(sample["mu"])[[1, 0, 3]], atol=1e-9)
    (draws,) = mixture.sample([sample], 2000)
    assert all(draw.exact and draw.converged for draw in draws)
    z, y = (np.array([draw[name] for draw in draws]) for name in "zy")
    assert_allclose(np.bincount(z) / 2000, softmax(-np.array(sample["b"])), atol=0.04)
    assert_allclose((y - np.array(sample["mu"])[z]).std(0), 1, atol=0.06)
    (mode,) = mixture.predict([sample | {"b": [0, 0.3, 0.3, 1]}], latents="sum")
    assert mode["y"] == pytest.approx([52.25, 0, 5], abs=1e-4) and not mode.exact


SWITCHING = """
size T
input x[T] : real
output y[T] : real
latent z[T] : 2
param A[2, 2] = [[0, 1], [0.7, 0.2]]
param mu[2] = [-20, 30]
param sharp[2] = [0.3, -0.2]
param pull = 0.5
factor switch for t in T: A[z[t-1], z[t]]
factor lean for t in T: 0.2 * x[t] * z[t]
factor emit for t in T: exp(sharp[z[t]]) * (y[t] - mu[z[t]] - x[t] - PAST) ** 2
loss nll()
"""


@pytest.mark.parametrize("pull", [0, 0.5])
def test_a_switching_model_is_exact(pull, any_backend):
    source = SWITCHING.replace("PAST", "(pull * y[t-1] if t > 0 else 0)" if pull else "0")
    model, random = compiled(source, any_backend, "float64"), np.random.default_rng(0)
    data = [{"x": random.normal(size=n), "y": random.normal(size=n)} for n in (3, 1, 4)]
    found = model.predict(data), model.free_energy(data), model.marginals(data), model.covariance(data)
    for sample, answer, free_energy, marginals, covariance in zip(data, *found, strict=True):

        def energy(y, z, x=sample["x"]):
            gaps = y - np.array([-20, 30])[z] - x - pull * np.append(0, y[:-1])
            switches = np.array([[0, 1], [0.7, 0.2]])[z[:-1], z[1:]].sum() + 0.2 * x @ z
            return np.exp(np.array([0.3, -0.2])[z]) @ gaps**2 + switches

        listed = Listed(energy, np.ndindex(*[2] * len(sample["x"])), len(sample["x"]))
        assert answer.exact and marginals.exact and answer.energy == pytest.approx(listed.least.min(), abs=1e-9)
        assert energy(np.array(answer["y"]), np.array(answer["z"])) == pytest.approx(answer.energy, abs=1e-9)
        assert free_energy == pytest.approx(listed.free_energy)
        assert_allclose(marginals["z"][:, 1], listed.shares @ listed.configurations, atol=1e-8)
        assert_allclose(marginals["y"], np.column_stack([listed.mean, np.diag(listed.covariance)]), rtol=1e-7)
        assert_allclose(covariance, listed.covariance, rtol=1e-7, atol=1e-7)
    if any_backend == "c":
        data[0]["y"] = [0.5, None, 1]
        for loss in ("nll()", "perceptron()"):
            assert max(model.check_gradients(data, loss).values()) < 1e-5


def test_a_long_hidden_markov_model_with_real_outputs_is_exact():
    model, x = compiled(SWITCHING.replace("PAST", "0")), np.random.default_rng(0).normal(0, 5, 300)
    discrete = compiled("""
    size T
    input x[T] : real
    output z[T] : 2
    param A[2, 2] = [[0, 1], [0.7, 0.2]]
    param gain[2]
    factor switch for t in T: A[z[t-1], z[t]]
    factor integral for t in T: gain[z[t]] + 0.2 * x[t] * z[t]
    """)
    (answer,), (path,) = model.predict([{"x": x}]), discrete.predict([{"x": x}])
    assert answer.exact and answer["z"] == path["z"]
    assert_allclose(answer["y"], np.array([-20, 30])[path["z"]] + x, atol=1e-5)
    discrete.params["gain"] = (np.array([0.3, -0.2]) - math.log(math.pi)) / 2
    assert model.free_energy([{"x": x}]) == pytest.approx(discrete.free_energy([{"x": x}]), abs=1e-3)


def test_a_long_switching_model_is_exact_once_its_regimes_are_given():
    source = SWITCHING.replace("PAST", "(pull * y[t-1] if t > 0 else 0)").replace("latent z", "output z")
    model, z = compiled(source), np.arange(40) // 7 % 2
    (held,), (free,) = (model.predict([{"x": np.zeros(40), "z": z}], clamp=clamp) for clamp in (True, False))
    assert held.exact and held["y"] == pytest.approx(list(itertools.accumulate(50 * z - 20, lambda a, b: a / 2 + b)))
    assert not free.exact and free["z"] == [0] * 40 and free.energy == pytest.approx(0, abs=1e-6)


def test_a_mixture_learns_its_means_scales_and_weights():
    model = compiled("""
    output y : real[2]
    latent z : 2
    param mu[2, 2] = [[18, 300], [52, 290]]
    param L[2, 2, 2] = [[[1, 0], [0, 1]], [[1, 0], [0, 1]]]
    param b[2]
    factor f: sqnorm(L[z] @ (y - mu[z])) / 2 + b[z]
    loss nll()
    """)
    random = np.random.default_rng(0)
    clusters = (
        [20, 301] + random.normal(size=(30, 2)) @ [[1, 0.5], [0, 0.3]],
        random.normal(0, 2, (10, 2)) + np.array([50, 288]),
    )
    history = model.fit({"y": np.vstack(clusters)})
    entropies = [np.linalg.slogdet(math.tau * math.e * np.cov(y.T, ddof=0))[1] / 2 for y in clusters]
    assert history[-1]["objective"] == pytest.approx(np.dot([0.75, 0.25], entropies - np.log([0.75, 0.25])), abs=2e-3)


@pytest.mark.parametrize(
    ("count", "size", "bounds", "error"),
    [(3, 1, "in [-5000, 5000]", 1e-3), (2, 2, "", 1e-3), (3, 3, "", 0.15), (20, 1, "", 1e-3),
     (20, 1, "in [-5000, 5000]", 1e-3), (17, 3, "", 0.25)],
)  # fmt: skip
def test_components_with_no_closed_form_all_count(count, size, bounds, error):
    source = f"""
    input mu : real[{count}, {size}]
    input s : real[{count}]
    input b : real[{count}]
    output y : real[{size}] {bounds}
    latent z : {count}
    let u[k in {count}, d in {size}] = (y[d] - mu[k, d]) / s[k]
    factor logistic: sum(softplus(u[z]) + softplus(-u[z])) + b[z]
    """
    model, random = compiled(source, iterations=100), np.random.default_rng(count)
    mu, s = random.uniform(-2000, 2000, (count, size)), np.exp(random.uniform(-3, 0, count))
    costs = random.normal(size=count)
    data, shares = [{"mu": mu, "s": s, "b": costs + size * np.log(s)}], softmax(-costs)
    ranked, order = model.nbest(data, 2)[0], np.argsort(data[0]["b"])[:2]
    assert [answer["z"] for answer in ranked] == list(order) and not ranked[0].exact
    assert_allclose([answer["y"] for answer in ranked], mu[order], atol=0.01)
    assert model.free_energy(data)[0] == pytest.approx(-logsumexp(-costs), abs=error)
    assert_allclose(model.marginals(data)[0]["z"], shares, atol=error / 2)
    if size == 1:
        assert_allclose(np.bincount([d["z"] for d in model.sample(data, 500)[0]], None, count) / 500, shares, atol=0.07)


def test_a_mixture_of_norms_is_exact():
    model = compiled("""
    output y : real[3]
    latent z : 2
    param mu[2, 3] = [[18, 0, 1], [52, 3, 1]]
    param b[2] = [1, 0]
    factor f: 2 * sqrt(sqnorm(y - mu[z]))
    factor g: b[z]
    loss nll()
    """)
    (answer,), (marginals,) = model.predict([{}]), model.marginals([{}])
    assert answer.exact and marginals.exact and answer["y"] == [52, 3, 1]
    assert model.free_energy([{}])[0] == pytest.approx(-math.log(math.pi * (1 + 1 / math.e)))
    assert_allclose(marginals["y"][2], [1, 1], rtol=1e-6)
    assert np.var([draw["y"][2] for draw in model.sample([{}], 3000)[0]]) == pytest.approx(1, abs=0.1)
    assert max(model.check_gradients([{"y": [20, 1, 0]}]).values()) < 1e-5


def test_a_component_without_an_integral_matters_only_if_it_is_allowed():
    source = "output y : real\nlatent z : 3\nfactor f: (2 - z) * (y - 100 * z) ** 2\n"
    with pytest.raises(ebmdsl.EbmError, match="diverges"):
        compiled(source).free_energy([{}])
    expected = -math.log(math.sqrt(math.pi / 2) + math.sqrt(math.pi))
    assert compiled(source + "forbid flat: z == 2").free_energy([{}])[0] == pytest.approx(expected)


def test_a_real_that_many_labels_share_is_searched_from_their_configurations():
    source = """
    size N
    input cost[N] : real
    output on[N] : 2
    output level : real
    factor own for n in N: cost[n] * on[n]
    factor pull for n in N: (level - 500 * on[n]) ** 2
    """
    model, data = compiled(source), [{"cost": np.full(30, -0.02)}]
    (answer,) = model.predict(data)
    assert answer["on"] == [1] * 30 and answer["level"] == pytest.approx(500) and not answer.exact
    assert_allclose(model.marginals(data)[0]["on"][:, 1], 1 / (1 + math.exp(-0.6)), atol=1e-3)


def test_independent_elements_are_searched_one_by_one():
    model = compiled(
        "size N\ninput x[N] : real\noutput y[N] : real\nfactor f for n in N: 9 * (y[n] ** 2 - 1) ** 2 + x[n] * y[n]"
    )
    x, line = np.random.default_rng(0).normal(size=25), np.linspace(-3, 3, 6001)
    assert (np.sign(model.predict([{"x": x}])[0]["y"]) == -np.sign(x)).all()
    integrals = np.trapezoid(np.exp(-9 * (line**2 - 1) ** 2 - np.outer(x, line)), line)
    assert model.free_energy([{"x": x}])[0] == pytest.approx(-np.log(integrals).sum(), abs=1e-2)


def test_real_latents_are_summed_out_before_discrete_outputs_are_chosen():
    source = """
    output c : 3
    latent h : real[2]
    param sharp[3] = [1, 100, 0.5]
    param b[3] = [0.5, 0, 3]
    factor f: sharp[c] * sqnorm(h - 40 * c) + b[c]
    loss nll()
    """
    model, expected = compiled(source), np.array([0.5, 0, 3]) + np.log(np.array([1, 100, 0.5]) / math.pi)
    (least,), (summed,) = model.predict([{}], latents="min"), model.predict([{}])
    assert (least["c"], summed["c"], summed["h"], summed.exact) == (1, 0, [0, 0], True)
    assert [answer.energy for answer in model.nbest([{}], 5)[0]] == pytest.approx(sorted(expected))


def test_summing_a_gaussian_latent_out_changes_only_the_energy():
    model = compiled("input x : real\noutput y : real\nlatent h : real\nfactor f: (h - x) ** 2 + 3 * (y - 2 * h) ** 2")
    (answer,) = model.predict([{"x": 4}], latents="sum")
    assert answer.exact and [answer["y"], answer["h"]] == pytest.approx([8, 4])
    assert answer.energy == pytest.approx(model.free_energy([{"x": 4, "y": 8}], clamp=True)[0])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (
            "output y : real\nlatent z : 3\nfactor f: (y - z) ** 2",
            "for each of 3 configurations, a linear solve (banded",
        ),
        ("output y : real\nlatent z : 3\nfactor f: (y - z) ** 4", "for each of 3 configurations, gradient descent"),
        (
            "output y : real\nlatent z : 30\nfactor f: (y - z) ** 4",
            "with the discrete variables eliminated at each point",
        ),
        (SWITCHING.replace("PAST", "0"), "for each of 2 configurations, a linear solve (banded"),
        (SWITCHING.replace("PAST", "y[0] / 2"), "for each configuration, if there are at most 1024, a linear"),
    ],
    ids=["gaussians", "few", "many", "hidden Markov", "switching"],
)
def test_the_plan_says_how_the_configurations_are_solved(source, expected):
    assert f"predict: {expected}" in compiled(source).plan


def test_a_loss_bounds_the_sum_over_a_wide_graph_as_it_does_without_reals():
    grid = """output s[4, 4] : 2\nparam w = 1
factor across for i in 4, j in 4: w * (s[i, j] != s[i, j+1])
factor down for i in 4, j in 4: w * (s[i, j] != s[i+1, j])
loss nll()
"""
    reals = "latent h[4, 4] : real\nfactor near for i in 4, j in 4: (h[i, j] - 50 * s[i, j]) ** 2"
    data = [{"s": np.eye(4, dtype=int)}]
    (plain, wanted), (mixed, found) = (compiled(own, memory=1e-6).loss_and_grad(data) for own in (grid, grid + reals))
    assert mixed == pytest.approx(plain, abs=1e-3) and mixed > compiled(grid).loss_and_grad(data)[0] + 0.01
    assert found["w"] == pytest.approx(wanted["w"], abs=1e-2)


@pytest.mark.parametrize(
    "factor",
    [
        "sum(f[k] * sqnorm(y - W[k, z]) for k in f)",
        "sqnorm(y - sum(f[k] * W[k, z] for k in f))",
        "sum(f[k] * l1norm(y - W[k, 0]) for k in f) + sqnorm(y) + z",
    ],
)
def test_sparse_features_may_weigh_squares_and_kinks(factor):
    model = compiled(f"""
    input word : text
    output y : real[2]
    latent z : 2
    features f = {{word}}
    param W[f, 2] = 0.25
    factor fit: {factor}
    loss perceptron()
    """)
    model.fit([{"word": "a", "y": [0, 0]}], epochs=0)
    assert model.predict([{"word": "a"}])[0]["y"] == pytest.approx([0.25, 0.25], abs=1e-4)
