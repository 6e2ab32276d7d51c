"""Real variables under large constants, far from 0, at any scale, and with stiff factors; and their Markov chains."""

import functools
import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import lsq_linear

import ebmdsl

pytestmark = pytest.mark.filterwarnings("ignore:.* approximate, by:ebmdsl.EbmWarning")


@functools.cache
def compiled(source, **inference):
    return ebmdsl.compile(source=source, inference=ebmdsl.Inference(**inference))


# By the method that each one takes.
ENERGIES = {
    "gaussian": "output y : real[2]\nfactor f: sqnorm(y - a * x) + (y[0] - y[1]) ** 2",
    "cone": "output y : real[2]\nfactor f: l1norm(y - a * x)",
    "grid": "output y : real[2] in [-3, 3]\nfactor f: sum(softplus(y - a * x) + softplus(x - y))",
    "quadrature": "output y : real[1]\nfactor f: sum((y ** 2 - 1) ** 2 + a * x * y)",
    "annealing": "output y : real[3]\nfactor f: sum((y - a * x) ** 4) + sqnorm(y)",
    "cases": "output y : real[2]\nlatent z : 2\nfactor f: sqnorm(y - a * x * z)\nfactor g: c + 0.25 * z",
    "joint": "output y : real[1]\nlatent z : 20\nfactor f: sum((y - a * x * z) ** 4)\nfactor g: c + 0.25 * z",
}


@pytest.mark.parametrize("method", ENERGIES)
@given(x=st.floats(0.5, 2), constant=st.sampled_from([1e6, -1e9, 2.0**40]))
@settings(max_examples=2)
def test_a_constant_that_every_configuration_pays_changes_nothing(method, x, constant):
    source = f"input x : real\ninput c : real\nparam a = 1\n{ENERGIES[method]} + c\nloss nll()"
    model, found = compiled(source, iterations=15), []
    for c in (0, constant):
        data = [{"x": x, "c": c}]
        (answer,), paid = model.predict(data), c * (2 if "latent" in source else 1)
        gradient = model.loss_and_grad([data[0] | {"y": np.zeros(len(answer["y"]))}])[1]["a"]
        draws = [draw["y"] for draw in model.sample(data, 3)[0]]
        found.append(np.hstack([answer["y"], model.marginals(data)[0]["y"].ravel(), np.ravel(draws), gradient]))
        found.append([answer.energy - paid, model.free_energy(data)[0] - paid])
    assert_allclose(found[2], found[0], atol=1e-6, rtol=1e-6)
    assert_allclose(found[3], found[1], atol=1e-6 + 1e-15 * abs(constant))


# Each with its integral over u.
SHAPES = {
    "softplus(u[d]) + softplus(-u[d])": 1,
    "2 * log(1 + u[d] ** 2)": math.pi / 2,
    "u[d] ** 4": 2 * math.gamma(1.25),
}


@pytest.mark.parametrize(
    ("shape", "size"), [*zip(SHAPES, (1, 1, 1), strict=True), *zip(SHAPES, (3, 2, 2), strict=True)]
)
def test_searches_find_answers_at_any_place_and_scale(shape, size):
    source = f"""
    input mu : real[{size}]
    input s : real[{size}]
    output y : real[{size}]
    let u[d in {size}] = (y[d] - mu[d]) / s[d]
    factor f: sum({shape} for d in {size})
    """
    places = [([300] * 3, [1] * 3), ([1.7e12] * 3, [60] * 3), ([0, 2e-5, 1], [1e-6] * 3), ([5] * 3, [1e8] * 3)]
    places.append(([1.7e9, 1e-4, 300], [1e6, 1e-6, 1]))
    model, data = compiled(source), [{"mu": mu[:size], "s": s[:size]} for mu, s in places]
    for sample, answer, free_energy in zip(data, model.predict(data), model.free_energy(data), strict=True):
        assert_allclose((answer["y"] - np.array(sample["mu"])) / sample["s"], 0, atol=0.1 if "** 4" in shape else 1e-3)
        expected = -np.log(SHAPES[shape] * np.array(sample["s"])).sum()
        assert free_energy == pytest.approx(expected, abs=0.3 if size > 2 else 2e-3)


@pytest.mark.parametrize("size", [1, 2])
def test_a_narrow_dip_is_found_within_wide_bounds(size):
    source = f"output y : real[{size}] in [0, 2e9]\nfactor f: sum(softplus(y - 1.7e9) + softplus(1.7e9 - y))"
    assert_allclose(compiled(source).predict([{}])[0]["y"], 1.7e9, atol=0.02, rtol=0)
    assert compiled(source).free_energy([{}])[0] == pytest.approx(0, abs=2e-3)


def test_a_minimum_behind_another_is_found_far_from_zero():
    model = compiled("output y : real\nfactor f: 9 * ((y - 300) ** 2 - 1) ** 2 - 0.1 * y")
    assert [answer["y"] for answer in model.nbest([{}], 3)[0]] == pytest.approx([301, 299], abs=0.01)


TREND = """
size T
input x[T] : real
input weight : real
output y[T] : real
factor seen for t in T: (y[t] - x[t]) ** 2
factor bend for t in T: weight * (y[t+1] - 2 * y[t] + y[t-1]) ** 2
"""


def exact_trend(x, weight):
    """The minimum, the logarithm of the determinant of half the Hessian, and the last variance; in fractions."""
    rows = [{n: Fraction(1)} for n in range(len(x))]
    for t in range(len(x) - 2):
        for i, j in np.ndindex(3, 3):
            rows[t + i][t + j] = rows[t + i].get(t + j, 0) + int(weight) * (1, -2, 1)[i] * (1, -2, 1)[j]
    y = list(map(Fraction, x))
    for t, row in enumerate(rows):
        for below in range(t + 1, min(t + 3, len(x))):
            times = rows[below].pop(t) / row[t]
            rows[below] |= {n: rows[below].get(n, 0) - times * value for n, value in row.items() if n > t}
            y[below] -= times * y[t]
    for t in reversed(range(len(x))):
        y[t] = (y[t] - sum(value * y[n] for n, value in rows[t].items() if n > t)) / rows[t][t]
    pivots = np.array([row[t] for t, row in enumerate(rows)], float)
    return np.array(y, float), np.log(pivots).sum(), 0.5 / pivots[-1]


def test_stiff_quadratics_are_exact():
    x = np.round(100 + np.cumsum(np.random.default_rng(1).normal(size=150)))
    model, data = compiled(TREND), [{"x": x, "weight": weight} for weight in (1, 1e8, 1e12, 1e16, 1e20)]
    found = zip(data, model.predict(data), model.free_energy(data), model.marginals(data), strict=True)
    for sample, answer, free_energy, marginals in found:
        trend, logarithm, variance = exact_trend(**sample)
        assert answer.exact and marginals.exact
        assert_allclose([answer["y"], marginals["y"][:, 0]], [trend, trend], atol=1e-5, rtol=0)
        assert free_energy == pytest.approx(x @ (x - trend) + (logarithm - len(x) * math.log(math.pi)) / 2, abs=1e-3)
        assert marginals["y"][-1, 1] == pytest.approx(variance, rel=1e-4)
    assert np.var([draw["y"][-1] for draw in model.sample(data[-1:], 2000)[0]]) == pytest.approx(variance, rel=0.1)


def test_a_quadratic_beyond_the_digits_of_float64_is_not_called_exact():
    assert not compiled(TREND).predict([{"x": np.arange(20.0) ** 2, "weight": 1e40}])[0].exact
    # This is no sum of squares, so only its Hessian can be factorised.
    model = compiled("output y : real[2]\nfactor f: 1e12 * (y[0] - y[1]) ** 2 + y[0] * y[1]")
    (marginals,) = model.marginals([{}])
    assert not marginals.exact and marginals["y"][:, 1] == pytest.approx([0.5, 0.5], rel=0.01)


@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_the_energy_of_an_exact_minimum_is_the_true_minimum(offset):
    x, weights = np.round(np.random.default_rng(0).normal(0, 5, 30)), 10.0 ** np.array([0, 12, 15, 18, 20, 21, 22])
    answers = compiled(TREND).predict([{"x": offset + x, "weight": weight} for weight in weights])
    for weight, answer in zip(weights, answers, strict=True):
        assert answer.exact or (offset and weight > 1e18)
        assert answer.energy == pytest.approx(x @ (x - exact_trend(x, weight)[0]), rel=1e-6 if answer.exact else 1e-3)


def test_a_quadratic_that_is_too_stiff_is_not_said_to_diverge():
    for weight in (1e24, 1e36):
        with pytest.raises(ebmdsl.EbmError, match="sample 1: this quadratic energy is too stiff"):
            compiled(TREND).free_energy([{"x": np.cos(np.arange(30)), "weight": w} for w in (1, weight)])
    with pytest.raises(ebmdsl.EbmError, match="diverges"):
        compiled("output y : real[3]\nfactor f: 1e24 * (y[0] - y[1]) ** 2 + y[2] ** 2").free_energy([{}])


@pytest.mark.parametrize(
    ("size", "bounds"), [(1, "-1e5, 3e5"), (2, "-1e4, 3e4"), (3, "-50, 50"), (3, "-100, 1e4"), (3, "-500, inf")]
)
def test_wide_bounds_hide_no_mode_that_is_found_without_them(size, bounds):
    broad, narrow = f"sqnorm(y) / 200 + {size} * log(10) - log(0.01)", "sqnorm(y - 20) / 2 - log(0.99)"
    model = compiled(f"output y : real[{size}] in [{bounds}]\nfactor f: softmin([{broad}, {narrow}])")
    assert_allclose(model.predict([{}])[0]["y"], 20, atol=1e-3)
    assert model.free_energy([{}])[0] == pytest.approx(-size * math.log(math.tau) / 2, abs=0.01)


def test_a_stiff_quadratic_is_solved_within_bounds(any_backend):
    x, bends = np.sin(np.arange(80) / 9), np.diff(np.eye(80), 2, axis=0)
    model = ebmdsl.compile(source=TREND.replace("y[T] : real", "y[T] : real in [0, 0.5]"), backend=any_backend)
    for weight, answer in zip((1, 1e3), model.predict([{"x": x, "weight": w} for w in (1, 1e3)]), strict=True):
        expected = lsq_linear(
            np.vstack([np.eye(80), weight**0.5 * bends]), np.append(x, np.zeros(78)), (0, 0.5), "bvls"
        )
        assert answer.converged and not answer.exact
        assert_allclose(answer["y"], expected.x, atol=1e-5)


@pytest.mark.parametrize("kink", ["abs(y[t] - y[t-1])", "relu(y[t] - y[t-1]) - min(0, y[t] - y[t-1])"])
@given(st.integers(0, 1000), st.sampled_from([0, 300, 1.7e9]), st.sampled_from([1e-3, 1, 1e4]))
@settings(max_examples=6)
def test_total_variation_equals_the_solution_of_its_dual(kink, seed, offset, scale):
    source = TREND.replace("(y[t+1] - 2 * y[t] + y[t-1]) ** 2", f"({kink})")
    random, steps = np.random.default_rng(seed), np.diff(np.eye(40), axis=0)
    x, weights = np.repeat(random.normal(0, 3, 4), 10) + random.normal(size=40), (0.5, 20)
    answers = compiled(source).predict([{"x": offset + scale * x, "weight": scale * weight} for weight in weights])
    for weight, answer in zip(weights, answers, strict=True):
        expected = x - steps.T @ lsq_linear(steps.T, x, (-weight / 2, weight / 2), "bvls").x
        assert answer.converged
        assert_allclose((np.array(answer["y"]) - offset) / scale, expected, atol=2e-3)


def test_kinks_with_given_labels_and_with_a_negative_weight():
    model = compiled(TREND.replace("(y[t+1] - 2 * y[t] + y[t-1]) ** 2", "abs(y[t] - y[t-1])"))
    data = [{"x": [0, 0, 0], "y": [5, None, None], "weight": 4}, {"x": [0, 0.1], "y": [None, None], "weight": -2}]
    held, concave = model.predict(data, clamp=True)
    assert held["y"] == pytest.approx([5, 1, 1], abs=1e-6) and concave["y"] == pytest.approx([-1, 1.1], abs=1e-4)


def test_descent_that_stalls_at_a_kink_has_not_converged():
    source = TREND.replace("(y[t+1] - 2 * y[t] + y[t-1]) ** 2", "abs(y[t] - y[t-1])")
    assert not compiled(source, method="descent").predict([{"x": np.cos(np.arange(10)), "weight": 2}])[0].converged


def test_a_mixture_written_as_a_soft_minimum_keeps_its_components():
    model = compiled("input mu : real[3]\noutput y : real\nfactor f: softmin((y - mu[k]) ** 2 / 2 - k for k in 3)")
    data = [{"mu": [18, 52, 300]}, {"mu": [0, 40, -90]}]
    assert [answer["y"] for answer in model.predict(data)] == pytest.approx([300, -90], abs=1e-4)
    assert_allclose(model.free_energy(data), -math.log(math.sqrt(math.tau) * np.exp([0, 1, 2]).sum()), atol=1e-3)


WELLS = """
input depth : real
output y : real[3]
factor f: depth * (y[0] ** 2 - 1) ** 2 + sqnorm(y - y[0]) + 0.2 * y[0]
"""


def test_draws_come_from_every_well_and_say_whether_their_chains_agree():
    shallow, deep = compiled(WELLS).sample([{"depth": 0.3}, {"depth": 50}], 300)
    assert all(draw.converged and not draw.exact for draw in shallow) and not any(draw.converged for draw in deep)
    assert np.mean([draw["y"][0] > 0 for draw in deep]) == pytest.approx(1 / (1 + math.exp(0.4)), abs=0.1)


def test_chains_that_start_on_the_bounds_move_and_reach_the_right_distribution():
    source = "output y : real[40] in [0, 1]\nparam a = 3\nfactor f: a * sum(y)"
    data = {"y": np.random.default_rng(0).integers(2, size=(30, 40))}
    mean = compiled(source).loss_and_grad(data, "mean(E over samples(truth, steps = 150))")[1]["a"] / 40
    assert mean == pytest.approx(1 / 3 - 1 / math.expm1(3), abs=0.025)


def test_a_sampled_free_energy_is_no_less_than_the_bounds_allow():
    model = compiled("output y : real[6] in [0, 2]\nfactor f: 1e-9 * sum(y) ** 4")
    assert -6 * math.log(2) <= model.free_energy([{}])[0] < -6 * math.log(2) + 0.1
