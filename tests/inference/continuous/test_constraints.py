"""Minima of real variables under `forbid`, against SciPy's solvers and known answers."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import isotonic_regression, linprog

import ebmdsl
from ebmdsl.inference.continuous import interior_point

NEAREST = "size T\ninput x[T] : real\noutput y[T] : real\nfactor fit for t in T: (y[t] - x[t]) ** 2\n"
RISING = ebmdsl.compile(source=NEAREST + "forbid falls for t in T: y[t] < y[t-1]")


def nearest(rule, x=(1, 3, 2, 4, 5)):
    return ebmdsl.compile(source=NEAREST + rule).predict([{"x": x}])[0]


@settings(max_examples=8)
@given(st.integers(0, 999), st.sampled_from([(0, 1), (0, 1e-6), (0, 1e6), (1e9, 1)]))
def test_isotonic_regression_at_any_scale(seed, units):
    (offset, scale), random = units, np.random.default_rng(seed)
    series = [np.linspace(0, 2, length) + random.normal(size=length) for length in (2, 9, 150)]
    for x, answer in zip(series, RISING.predict([{"x": offset + scale * x} for x in series]), strict=True):
        assert answer.converged and answer.energy < np.inf
        assert_allclose((np.array(answer["y"]) - offset) / scale, isotonic_regression(x).x, atol=1e-3)


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("factor f for t in T: 1e6 * relu(y[t-1] - y[t])", [1, 2.5, 2.5, 4, 5]),
        ("factor f for t in T: 1e10 * relu(y[t-1] - y[t])", [1, 2.5, 2.5, 4, 5]),
        ("factor f for t in T: 1e4 * abs(y[t])", [0, 0, 0, 0, 0]),
        ("forbid f for t in T: y[t] <= 1.5 or abs(y[t] - 1) > 2", [1.5, 3, 2, 3, 3]),
        ("forbid f for t in T: y[t] > 2 and x[t] > 3", [1, 3, 2, 2, 2]),
        ("forbid f for t in T: x[t] > 3 and y[t] > 2", [1, 3, 2, 2, 2]),
        ("forbid f for t in T: not (2 <= y[t] <= 3.1)", [2, 3, 2, 3.1, 3.1]),
        ("factor f for t in T: inf if y[t] < 1 else y[t]", [1, 2.5, 1.5, 3.5, 4.5]),
        ("forbid f: max(y) > 3.3 or min(y) < 2.2", [2.2, 3, 2.2, 3.3, 3.3]),
        ("forbid f: abs(sum(y) - 3) > 1e-5\nforbid g for t in T: y[t] < 0", [0, 0, 0, 1, 2]),
    ],
)
def test_the_minimum_under_constraints_and_heavy_penalties(rule, expected):
    answer = nearest(rule)
    assert answer.converged and answer.energy < np.inf
    assert_allclose(answer["y"], expected, atol=1e-4)


def test_a_linear_program():
    model = ebmdsl.compile(
        source="""
        input A[6, 4] : real
        input c[4] : real
        output y[4] : real in [0, inf]
        factor gain: -dot(c, y)
        forbid over for k in 6: dot(A[k], y) > 1
        """
    )
    random = np.random.default_rng(0)
    data = [{"A": random.random((6, 4)), "c": random.random(4)} for _ in range(10)]
    for sample, answer in zip(data, model.predict(data), strict=True):
        assert answer.converged
        assert answer.energy == pytest.approx(linprog(-sample["c"], sample["A"], np.ones(6)).fun, rel=1e-5)


@pytest.mark.parametrize(("rule", "length"), [("forbid f: sqnorm(y) > 1", 5), ("forbid f: sum(y) > 1", 40)])
def test_descent_that_ends_against_a_forbidden_region_has_not_converged(rule, length, monkeypatch):
    monkeypatch.setattr(interior_point, "_MOST_FILL", 1000)
    answer = nearest(rule, 1 + np.arange(length) % 3)
    assert answer.energy < np.inf and not answer.converged


def test_constraints_that_nothing_meets_give_a_warning():
    with pytest.warns(ebmdsl.EbmWarning, match="no configuration that is allowed"):
        answer = nearest("forbid f: sum(y) > 1 or sum(y) < 2")
    assert answer.energy == np.inf and not answer.converged


def test_labels_that_leave_no_room_decide_the_elements_between_them():
    answer = RISING.predict([{"x": [1, 5, 0, 4], "y": [2.1, None, None, 2.1]}], clamp=True)[0]
    assert answer.converged and answer["y"] == pytest.approx([2.1] * 4)


@pytest.mark.parametrize(
    "factors",
    [
        "factor f: y[0]\nforbid g: 2 * y[1] > 3 * y[0] or y[0] > 1 or sum(y) > 1",
        "factor f: logsumexp(y) - 0.5 * y[0] - 0.501 * y[1]",
    ],
)
def test_an_energy_that_falls_without_limit_is_an_error(factors):
    with pytest.raises(ebmdsl.EbmError, match="has no minimum"):
        ebmdsl.compile(source="output y[2] : real\n" + factors).predict([{}])


@pytest.mark.filterwarnings("ignore:.* approximate, by:ebmdsl.EbmWarning")
@pytest.mark.parametrize("rule", ["forbid f for t in T: y[t] < y[t-1]", "forbid f: min(y) < 0"])
@pytest.mark.parametrize("x", [(1, 3, 2, 4), (0, 0, 0)])
def test_soft_minima_under_constraints_equal_those_of_rejection_sampling(rule, x):
    model = ebmdsl.compile(source=NEAREST + rule, inference=ebmdsl.Inference(draws=600, iterations=40))
    draws = np.random.default_rng(0).normal(x, np.sqrt(0.5), (50_000, len(x)))
    kept = draws[(draws if "min" in rule else np.diff(draws)).min(1) >= 0]
    expected = -np.log(len(kept) / len(draws) * np.pi ** (len(x) / 2))
    assert model.free_energy([{"x": x}])[0] == pytest.approx(expected, abs=0.25)
    assert_allclose(model.marginals([{"x": x}])[0]["y"], np.column_stack([kept.mean(0), kept.var(0)]), atol=0.12)


def test_a_parameter_that_moves_a_constraint_must_be_frozen():
    source = "output y : real\nparam edge = 0.1\nparam b\nfactor f: (y - b) ** 2\nforbid low: y < edge\n"
    model = ebmdsl.compile(source=source + "loss energy_loss()")
    with pytest.raises(ebmdsl.EbmError, match=r"'edge' cannot be trained.*forbid 'low'"):
        model.fit({"y": [1.0, 2.0]})
    model.fit({"y": [1.0, 2.0]}, freeze=["edge"])
    assert model.params["b"] == pytest.approx(1.5, abs=1e-3)
