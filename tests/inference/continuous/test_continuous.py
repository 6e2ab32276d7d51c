"""Real outputs and latents, against closed forms, dense linear algebra and fine grids."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl

pytestmark = pytest.mark.filterwarnings("ignore:.* approximate, by:ebmdsl.EbmWarning")


def compiled(source, backend="c", **inference):
    return ebmdsl.compile(source=source, backend=backend, dtype="float64", inference=ebmdsl.Inference(**inference))


def assert_gradients(model, data, loss, tolerance=1e-5):
    errors = model.check_gradients(data, loss)
    assert max(errors.values()) < tolerance, errors


def dense_quadratic(energy, size):
    """The Hessian, the minimum and the least value of a quadratic function."""
    basis, zero = np.eye(size), energy(np.zeros(size))
    hessian = np.array([[energy(a + b) - energy(a) - energy(b) + zero for a in basis] for b in basis]).reshape(
        size, size
    )
    mean = np.linalg.solve(hessian, [(energy(-a) - energy(a)) / 2 for a in basis])
    return hessian, mean, energy(mean)


KALMAN = """
size T
input x[T] : real[2]
output y[T] : real[2]
latent drift : real
param A[2, 2] = [[0.9, 0.2], [-0.1, 0.7]]
param noise = 0.3
let gap[t in T] = y[t] - x[t]
factor seen for t in T: exp(noise) * sqnorm(gap[t]) / (1 + x[t, 0] ** 2)
factor moves for t in T: sqnorm(y[t] - A @ y[t-1] - drift) if t > 0 else 0.5 * y[t, 0] * y[t, 1]
factor prior: (drift - 1) ** 2
loss nll()
"""


def kalman_energy(x, flat):
    y, drift, matrix = flat[:-1].reshape(-1, 2), flat[-1], np.array([[0.9, 0.2], [-0.1, 0.7]])
    seen = np.exp(0.3) * (((y - x) ** 2).sum(1) / (1 + x[:, 0] ** 2)).sum()
    return seen + ((y[1:] - y[:-1] @ matrix.T - drift) ** 2).sum() + 0.5 * y[:1].prod(1).sum() + (drift - 1) ** 2


def test_a_quadratic_chain_is_its_gaussian(any_backend):
    model, random = compiled(KALMAN, any_backend), np.random.default_rng(0)
    data = [{"x": random.normal(size=(n, 2)) / 2, "y": random.normal(size=(n, 2))} for n in (3, 1, 0, 40)]
    found = zip(
        data,
        model.predict(data, latents="min"),
        model.free_energy(data, 2),
        model.marginals(data, 2),
        model.covariance(data, 2),
        strict=True,
    )
    for sample, answer, free_energy, marginals, covariance in found:
        size = sample["x"].size + 1
        hessian, mean, least = dense_quadratic(lambda flat, x=sample["x"]: kalman_energy(x, flat), size)
        assert answer.exact and marginals.exact and answer.energy == pytest.approx(least)
        assert_allclose(np.append(answer["y"], answer["drift"]), mean, atol=1e-8)
        assert free_energy == pytest.approx(least + np.linalg.slogdet(hessian / math.pi)[1] / 4)
        assert_allclose(covariance, np.linalg.inv(2 * hessian), atol=1e-9)
        moments = np.vstack([marginals["y"].reshape(-1, 2), marginals["drift"]])
        assert_allclose(moments, np.column_stack([mean, np.diag(covariance)]), atol=1e-8)
    data[0]["y"] = [[0.5, None], [None, None], [1, 2]]
    for loss in ("nll(2)", "perceptron()"):
        assert_gradients(model, data, loss)
    assert "quadratic" in model.plan and "approximate" not in model.plan


def test_a_gaussian_is_sampled_and_clamped():
    model, x = compiled(KALMAN), np.array([[0.3, -0.2], [0.1, 0.4]])
    draws = [np.append(draw["y"], draw["drift"]) for draw in model.sample([{"x": x}], 20000, beta=2)[0]]
    hessian, mean, _ = dense_quadratic(lambda flat: kalman_energy(x, flat), 5)
    assert_allclose(np.mean(draws, 0), mean, atol=0.02)
    assert_allclose(np.cov(np.transpose(draws)), np.linalg.inv(2 * hessian), atol=0.01)
    answer = model.predict([{"x": x, "y": [[1, None], [None, -1]]}], clamp=True, latents="min")[0]
    _, free, least = dense_quadratic(lambda v: kalman_energy(x, np.array([1, v[0], v[1], -1, v[2]])), 3)
    assert_allclose(np.append(answer["y"], answer["drift"]), [1, free[0], free[1], -1, free[2]])
    assert answer.energy == pytest.approx(least) == model.energy([{"x": x, "y": [[1, None], [None, -1]]}])[0]


def test_a_quadratic_on_a_graph_from_the_data_has_input_gradients():
    source = """
    size N, M
    input w[M] : real
    input edge[M, 2] : N
    output y[N] : real
    factor own: sqnorm(y - 1)
    factor pair for m in M: w[m] ** 2 * (y[edge[m, 0]] - y[edge[m, 1]]) ** 2
    loss nll()
    """
    model, random = compiled(source), np.random.default_rng(0)
    sample = {"w": random.normal(size=200), "edge": random.integers(150, size=(200, 2)), "y": random.normal(size=150)}
    gradient, move = model.loss_and_grad([sample], inputs="w")[1]["w"], 1e-6 * random.normal(size=200)
    ahead, behind = (model.loss_and_grad([sample | {"w": sample["w"] + sign * move}])[0] for sign in (1, -1))
    assert gradient @ move == pytest.approx((ahead - behind) / 2, rel=1e-5)


@pytest.mark.parametrize(
    ("factor", "volume", "variance"),
    [("3 * l1norm(W @ x - y)", (2 / 6) ** 3, 2 / 36), ("sqrt(sqnorm(y - W @ x)) / 2", 8 * math.pi, 4)],
)
def test_a_norm_has_its_centre_and_volume(factor, volume, variance, any_backend):
    source = f"input x : real[2]\noutput y : real[3]\nparam W[3, 2] = [[1, 2], [0, 1], [3, 0]]\nfactor f: {factor}\nfactor g: W[0, 0]"
    model, data = compiled(source, any_backend), [{"x": [1, -1], "y": [0, 0, 0]}]
    (answer,) = model.predict(data)
    assert (answer["y"], answer.energy, answer.exact) == ([-1, -1, 3], 1, True)
    assert model.free_energy(data, 2)[0] == pytest.approx(1 - math.log(volume) / 2)
    assert_allclose(model.marginals(data, 2)[0]["y"], [[-1, variance], [-1, variance], [3, variance]])
    assert_allclose(np.var([draw["y"] for draw in model.sample(data, 20000, 2)[0]], 0), variance, rtol=0.06)
    assert_gradients(model, data, "nll()")
    bounded = compiled(source.replace("real[3]", "real[3] in [0, 2]")).predict(data)[0]
    assert (bounded["y"], bounded.exact) == ([0, 0, 2], True)


WELLS = """
input x : real
output y : real BOUNDS
param a = 1
param b = 0.3
factor wells: 4 * a * (y ** 2 - x) ** 2 + b * abs(y - 0.2)
"""
LINE = np.linspace(-3, 3, 600001)


def wells(x, y=LINE):
    return 4 * (y**2 - x) ** 2 + 0.3 * np.abs(y - 0.2)


@pytest.mark.parametrize("bounds", ["in [-3, 3]", "", "in [-3, inf]"])
def test_one_dimension_against_a_fine_grid(bounds, any_backend):
    model, data = compiled(WELLS.replace("BOUNDS", bounds), any_backend), [{"x": x, "y": 0.9} for x in (1, 0.5, -0.2)]
    energies = np.array([wells(sample["x"]) for sample in data])
    answers = model.predict(data)
    assert not any(answer.exact for answer in answers) and all(answer.converged for answer in answers)
    assert_allclose([answer["y"] for answer in answers], LINE[energies.argmin(1)], atol=2e-5)
    for beta in (1, 300):
        odds = np.exp(-beta * (energies - energies.min(1, keepdims=True)))
        assert_allclose(model.free_energy(data, beta), energies.min(1) - np.log(odds.sum(1) * 1e-5) / beta, atol=1e-6)
        assert_allclose([own["y"][0] for own in model.marginals(data, beta)], odds @ LINE / odds.sum(1), atol=1e-5)
    lists = model.nbest(data, 3)
    assert [len(own) for own in lists] == [2, 2, 1]
    assert lists[0][1]["y"] == pytest.approx(LINE[LINE < 0][energies[0, LINE < 0].argmin()], abs=1e-4)
    is_far = np.abs(LINE - 0.9) >= 0.25 - 1e-12
    assert model.loss_and_grad(data, "min(E over wrong(0.25))")[0] == pytest.approx(
        energies[:, is_far].min(1).mean(), abs=1e-6
    )
    soft = -np.log(np.exp(-energies[:, is_far]).sum(1) * 1e-5).mean()
    assert model.loss_and_grad(data, "softmin(E over wrong(0.25))")[0] == pytest.approx(soft, abs=1e-4)
    if any_backend == "c":
        for loss in ("nll()", "square_square(3, 0.25)"):
            assert_gradients(model, data, loss, 1e-4)


@given(st.integers(0, 1000), st.sampled_from(["in [-5, 5]", ""]))
@settings(max_examples=10)
def test_grids_and_descent_find_what_a_closed_form_does(seed, bounds):
    source = f"input c : real[2]\ninput M : real[2, 2]\noutput y : real[2] {bounds}\nfactor f: sqnorm(M @ (y - c)) + sqnorm(y)"
    random = np.random.default_rng(seed)
    data = [{"c": random.uniform(-1, 1, 2), "M": random.normal(0, 2, (2, 2))}]
    exact = compiled(source.replace(bounds, ""))
    for method in ("grid", "descent"):
        assert_allclose(compiled(source, method=method).predict(data)[0]["y"], exact.predict(data)[0]["y"], atol=1e-5)
    assert_allclose(compiled(source, method="grid").free_energy(data), exact.free_energy(data), atol=1e-5)
    assert_allclose(compiled(source, method="grid").covariance(data), exact.covariance(data), atol=1e-5)


def test_descent_and_langevin_in_many_dimensions():
    source = "size N\ninput x[N] : real\noutput y[N] : real\nparam a = 1\nfactor f for n in N: a * (y[n] - x[n]) ** 4 + (y[n] - x[n]) ** 2"
    model, data = compiled(source), [{"x": np.linspace(-2, 2, n), "y": np.zeros(n)} for n in (6, 1, 4)]
    for sample, answer in zip(data, model.predict(data), strict=True):
        assert_allclose(answer["y"], sample["x"], atol=1e-6)
    odds = np.exp(-(LINE**4) - LINE**2)
    assert_allclose(model.free_energy(data), -np.log(odds.sum() * 1e-5) * np.array([6, 1, 4]), atol=0.12)
    assert model.free_energy(data[:1]) == pytest.approx(model.free_energy(data)[0])
    draws = np.array([draw["y"] for draw in model.sample(data[:1], 1000)[0]])
    assert_allclose(draws.mean(0), data[0]["x"], atol=0.07)
    assert draws.var(0).mean() == pytest.approx(odds @ LINE**2 / odds.sum(), rel=0.07)
    data[0]["y"] = data[0]["x"]
    rim = model.loss_and_grad(data[:1], "min(E over wrong(0.5))")[0]
    assert rim == pytest.approx(0.5**2 + 0.5**4 / 6, rel=1e-4)


def test_a_bounded_quadratic_is_exact_only_within_its_bounds():
    model = compiled("input x : real[3]\noutput y : real[3] in [0, 1]\nfactor f: sqnorm(y - x) + (y[0] - y[1]) ** 2")
    inside, outside = model.predict([{"x": [0.2, 0.5, 0.9]}, {"x": [-2, 0.5, 3]}])
    assert inside.exact and inside["y"] == pytest.approx([0.3, 0.4, 0.9])
    assert not outside.exact and outside["y"] == pytest.approx([0, 0.25, 1], abs=1e-6)


MIXED = """
size T
input x[T] : real
output tag[T] : 2
output level : real in [-2, 2]
latent k : 2
param A[2, 2] = [[0, 1], [0.5, 0]]
param mean[2] = [-1, 0.7]
factor emit for t in T: (x[t] - level * tag[t]) ** 2
factor link for t in T: A[tag[t-1], tag[t]]
factor prior: 2 * (level - mean[k]) ** 2 + 0.1 * k
"""


@pytest.mark.parametrize("extra", ["", "forbid few: sum(tag) > 2\nfactor ring: x[0] * 0.3 * (tag[0] != k)"])
def test_real_and_discrete_variables_together(extra):
    model, levels = compiled(MIXED + extra), np.linspace(-2, 2, 40001)
    data = [{"x": [1.1, 0.1, 0.9], "tag": [1, 0, 1], "level": 0.8}, {"x": [-1.0], "tag": [1], "level": -1}]
    for sample in data:
        x, energies = np.array(sample["x"]), {}
        for *tags, k in np.ndindex(*[2] * (len(x) + 1)):
            own = ((x - np.outer(levels, tags)) ** 2).sum(1) + np.array([[0, 1], [0.5, 0]])[tags[:-1], tags[1:]].sum()
            own += 2 * (levels - [-1, 0.7][k]) ** 2 + 0.1 * k
            energies[*tags, k] = own + (bool(extra) and (np.inf if sum(tags) > 2 else x[0] * 0.3 * (tags[0] != k)))
        best = min(energies, key=lambda key: energies[key].min())
        answer = model.predict([sample])[0]
        assert (*answer["tag"], answer["k"]) == best
        assert answer["level"] == pytest.approx(levels[energies[best].argmin()], abs=1e-4)
        masses = {key: np.trapezoid(np.exp(-own), levels) for key, own in energies.items()}
        assert model.free_energy([sample])[0] == pytest.approx(-math.log(sum(masses.values())), abs=1e-6)
        chance = sum(mass for key, mass in masses.items() if key[0]) / sum(masses.values())
        assert model.marginals([sample])[0]["tag"][0, 1] == pytest.approx(chance, abs=1e-6)
        is_far = np.abs(levels - sample["level"]) >= 0.3 - 1e-12
        wrong = [own[is_far] if list(key[:-1]) == sample["tag"] else own for key, own in energies.items()]
        assert model.loss_and_grad([sample], "min(E over wrong(0.3))")[0] == pytest.approx(
            min(map(np.min, wrong)), abs=1e-6
        )
        soft = -math.log(sum(np.exp(-own).sum() for own in wrong) * 1e-4)
        assert model.loss_and_grad([sample], "softmin(E over wrong(0.3))")[0] == pytest.approx(soft, abs=1e-3)
    for loss in ("nll()", "hinge(2, 0.3)"):
        assert_gradients(model, data, loss, 1e-4)
    draws = model.sample(data[1:], 3000)[0]
    assert np.mean([draw["tag"][0] for draw in draws]) == pytest.approx(chance, abs=0.03)


def test_back_ends_agree_on_real_and_discrete_variables_together(any_backend):
    data, loss = [{"x": [1.1, 0.1], "tag": [1, 0], "level": 0.8}], "nll() + hinge(2, 0.3)"
    (expected, wanted), (value, found) = (
        compiled(MIXED, own, tolerance=1e-3).loss_and_grad(data, loss) for own in ("c", any_backend)
    )
    assert value == pytest.approx(expected)
    for name in wanted:
        assert_allclose(found[name], wanted[name], atol=1e-9)


def test_a_mixture_with_no_input_learns_a_density():
    source = """
    output y : real
    latent k : 2
    param mean[2] = [-0.1, 0.1]
    param sharp[2]
    factor f: exp(sharp[k]) * (y - mean[k]) ** 2 / 2 - sharp[k] / 2
    loss nll()
    """
    random = np.random.default_rng(0)
    y = np.concatenate([random.normal(-2, 0.5, 20), random.normal(2, 1, 20)])
    model = ebmdsl.compile(source=source)
    model.fit({"y": y}, epochs=25)
    assert_allclose(model.params["mean"], [y[:20].mean(), y[20:].mean()], atol=0.1)
    assert np.trapezoid(model.probability({"y": (line := np.linspace(-8, 8, 200))}), line) == pytest.approx(1, abs=1e-3)
    assert model.predict([{}], latents="sum")[0]["y"] == pytest.approx(model.params["mean"][0], abs=1e-2)


def test_a_cost_on_real_labels_and_a_net_of_the_output():
    source = """
    input x : real[1]
    output y : real[2] in [-1, 1]
    net Gx = dense(3) >> tanh
    net Gy = dense(3) >> tanh
    factor match: sqnorm(Gx(x) - Gy(y))
    cost gap: sqnorm(y - truth.y)
    """
    data = [{"x": [0.3], "y": [0.5, None]}, {"x": [-1], "y": [0, 0.2]}]
    model = compiled(source)
    assert model.evaluate(data, "min(-gap over all)")["loss"] == pytest.approx(-(1.5**2 + 1 + 1.2**2) / 2)
    for loss in ("structured_hinge(gap)", "softmax_margin(cost = gap)"):
        assert_gradients(model, data, loss, 1e-4)
    with pytest.raises(ebmdsl.ModelError, match="hamming counts labels that differ, and 'y' is real"):
        model.loss_and_grad(data, "structured_hinge()")
    assert "epsilon is 0" in model.check("hinge()")[0]
    assert "collapse" in model.check("energy_loss()")[0]
    assert model.check("nll()") == model.check("square_square(1, 0.3)") == []


def test_a_package_and_a_trained_file_hold_real_variables(tmp_path, monkeypatch):
    model, data = compiled(KALMAN), [{"x": [[0, 1], [1, 0]], "y": [[0, 1], [0.5, None]]}]
    model.fit(data, epochs=2)
    model.save(tmp_path / "m.safetensors")
    model.write_package(tmp_path / "smoother")
    monkeypatch.syspath_prepend(tmp_path)
    assert (
        __import__("smoother").predict(data)
        == ebmdsl.load(tmp_path / "m.safetensors").predict(data)
        == model.predict(data)
    )
    gaps = (np.array(model.predict(data)[0]["y"]) - [[0, 1], [0.5, 0]]).ravel()[:3]
    figures = model.evaluate(data)
    assert (figures["mae"], figures["rmse"]) == pytest.approx((np.abs(gaps).mean(), np.sqrt((gaps**2).mean())))


@pytest.mark.parametrize("factor", ["tanh(a * y) ** 2", "a * y ** 2", "a * log(1 + y ** 2) / 3"])
def test_check_warns_where_a_soft_minimum_may_diverge(factor):
    source = f"output y : real\nparam a = 1\nfactor f: {factor}\nloss nll()"
    assert "softmin over 'y' may diverge" in compiled(source).check()[0]
    assert compiled(source.replace("real", "real in [-1, 1]")).check() == []


@pytest.mark.parametrize(
    ("source", "call", "message"),
    [
        ("output y : real\nfactor f: tanh(y)", "free_energy", "sample 0: the soft minimum diverges.*'y'"),
        ("output y : real[4]\nfactor f: sum(tanh(y) ** 2)", "free_energy", "diverges"),
        ("output y : real[2]\nfactor f: (y[0] - y[1]) ** 2", "free_energy", "diverges"),
        ("output y : real\nfactor f: y - y ** 2", "predict", "has no minimum"),
        ("output y : real in [-1, 1]\nfactor f: log(y)", "predict", "factor 'f'.* gives NaN"),
        ("output y : real in [0, 1]\nforbid f: y >= 0", "free_energy", "no configuration that is allowed"),
    ],
)
def test_an_energy_without_an_answer_is_an_error(source, call, message):
    with pytest.raises(ebmdsl.EbmError, match=message):
        getattr(compiled(source), call)([{}])


def test_a_factor_may_have_no_value_on_a_bound():
    model = compiled("output y : real in [0, 1]\nfactor entropy: y * log(y) + (1 - y) * log(1 - y)")
    assert model.predict([{}])[0]["y"] == pytest.approx(0.5, abs=1e-6)


def test_approximations_say_so_and_labels_are_checked():
    model = compiled(WELLS.replace("BOUNDS", "in [-3, 3]"))
    with pytest.warns(ebmdsl.EbmWarning, match="the free energy is approximate, by quadrature"):
        model.free_energy([{"x": 1}])
    with pytest.raises(ebmdsl.PlanError, match="no closed form"):
        compiled(WELLS.replace("BOUNDS", ""), method="exact").predict([{"x": 1}])
    for label, message in (
        (4, r"sample 1: output y is 4(.0)?: its bounds are \[-3, 3\]"),
        ("a", "sample 1.*must be a number"),
    ):
        with pytest.raises(ebmdsl.DataError, match=message):
            model.read([{"x": 1}, {"x": 1, "y": label}])
    assert model.predict([]) == []


def test_nbest_lists_discrete_outputs_that_no_local_minimum_of_a_latent_has():
    model = compiled("output c : 3\nlatent z : real in [-3, 3]\nfactor f: (1.2 - z - c) ** 2 + z ** 2")
    (ranked,) = model.nbest([{}], 5)
    assert [answer["c"] for answer in ranked] == [1, 2, 0]
    assert [answer.energy for answer in ranked] == pytest.approx([0.02, 0.32, 0.72])


def test_quadrature_follows_a_thin_curved_valley():
    model = compiled("output y : real[2]\nfactor f: (1 - y[0]) ** 2 + 100 * (y[1] - y[0] ** 2) ** 2")
    assert model.free_energy([{}])[0] == pytest.approx(-math.log(math.pi / 10), abs=1e-3)
