"""Factors that tie many variables together, or pick one by another, against enumeration."""

import warnings

import numpy as np
import pytest

import ebmdsl
from tests.support.enumeration import assert_gradients, assert_inference, randomise

HEAD = """
domain Spin = {-1, +1}
const H = [[1, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0]]
size T
input x[T] : real
input k[T] : int
output y[T] : 3
output s[4] : Spin
output z : T
param w = 0.7
param A[9]
factor own for t in T: x[t] * y[t]
factor lean for n in 4: 0.1 * n * s[n]
"""
H = np.array([[1, 0, 1, 1], [0, 1, 1, 0], [0, 0, 0, 0]])
RULES = {
    "factor f: w * abs(sum(y) - 3)": lambda y, w, **_: w * abs(y.sum() - 3),
    "forbid f: sum(y[t] == 2 for t in T) != 1": lambda y, **_: np.inf if (y == 2).sum() != 1 else 0,
    "factor f: A[sum(y)] * s[0]": lambda y, s, A, **_: A[y.sum()] * s[0],
    "factor f: w * tanh(dot(k, y) - z)": lambda y, z, k, w, **_: w * np.tanh(k @ y - z),
    "factor f: w * ((sum(y) + 1) % 3)": lambda y, w, **_: w * ((y.sum() + 1) % 3),
    "factor f: w * (sum(y) % 2) * (sum(y) > 2)": lambda y, w, **_: w * (y.sum() % 2) * (y.sum() > 2),
    "factor f: w * (sum(y) == sum(s[n] for n in 4 if n != 1))": lambda y, s, w, **_: w * (y.sum() == s.sum() - s[1]),
    "factor f: exp(w * mean(y))": lambda y, w, **_: np.exp(w * y.mean()),
    "factor f: w * sqrt(sum(y[t] != y[t-1] for t in T if t))": lambda y, w, **_: w * np.sqrt((y[1:] != y[:-1]).sum()),
    "factor f for t in T: w * (sum(y[u] for u in t) > 1)": lambda y, w, **_: w * (y[:-1].cumsum() > 1).sum(),
    "factor f for m in 3: w * (sum(s[n] > 0 for n in 4 if H[m, n]) & 1)": lambda s, w, **_: w * (H @ (s > 0) % 2).sum(),
    "factor f for m in 3: tanh(sum(w * s[n] for n in 4 if H[m, n]))": lambda s, w, **_: np.tanh(w * H @ s).sum(),
    "factor f: (w * dot(x, y) - 1) ** 2": lambda y, x, w, **_: (w * x @ y - 1) ** 2,
    "factor f: min(abs(sum(y[t] == v for t in T) - w) for v in 3)": lambda y, w, **_: abs(
        np.bincount(y, None, 3) - w
    ).min(),
    "factor f for t in T: w * (sum(y[t-d] for d in 3 if d <= t) % 2)": lambda y, w, **_: (
        w * (np.convolve(y, [1, 1, 1])[: len(y)] % 2).sum()
    ),
    "forbid f: s[0] == s[1] or s[2] > y[0] or s[3] == s[0]": lambda y, s, **_: (
        np.inf if s[0] == s[1] or s[2] > y[0] or s[3] == s[0] else 0
    ),
    "forbid f: y[0] == 0 or H[y[0] - 1, int(s[1] > 0)] > s[2]": lambda y, s, **_: (
        np.inf if y[0] == 0 or H[y[0] - 1, int(s[1] > 0)] > s[2] else 0
    ),
    "factor f for i in 4, j in 4: A[2 * int(s[i] > 0) + int(s[j] > 0)]": lambda s, A, **_: A[
        2 * (s[:, None] > 0) + (s > 0)
    ].sum(),
    "factor f: A[y[z]]": lambda y, z, A, **_: A[y[z]],
    "factor f: w * y[z-1] * y[z] if z > 0 else 2": lambda y, z, w, **_: w * y[z - 1] * y[z] if z else 2,
    "factor f: w * y[min(int(y[z]), T-1)]": lambda y, z, w, **_: w * y[min(y[z], len(y) - 1)],
}


@pytest.mark.parametrize("rule", RULES)
def test_rule_agrees_with_enumeration(rule, backend):
    source = HEAD + rule
    model = ebmdsl.compile(source=source, backend=backend, dtype="float64")
    params = randomise(model)
    samples = [{"x": np.linspace(-1, 0.5, count), "k": np.array([2, -3, 0][:count])} for count in (3, 1)]
    for sample in samples[backend == "numpy" :]:

        def energy(configuration, sample=sample):
            values = {name: np.array(value) for name, value in configuration.items()}
            own = sample["x"] @ values["y"] + 0.1 * np.arange(4) @ values["s"]
            return own + RULES[rule](**values, **sample, **params)

        count = len(sample["x"])
        assert_inference(
            model, sample, {"y": ((count,), range(3)), "s": ((4,), (-1, 1)), "z": ((), range(count))}, energy
        )
    assert model.free_energy(samples) == pytest.approx([model.free_energy([sample])[0] for sample in samples])
    assert_gradients(model, samples, "softmin(E over all)")


def test_a_cost_may_be_a_function_of_a_sum():
    source = """
        size T
        input x[T] : real
        output y[T] : 2
        factor f for t in T: x[t] * y[t] + (y[t-1] != y[t] if t else 0)
        cost any: sum(y[t] != truth.y[t] for t in T) > 0
    """
    model, data = ebmdsl.compile(source=source, dtype="float64"), [{"x": [0.3, -1, 0.2, 2], "y": [1, 1, 0, 0]}]
    assert model.evaluate(data, "structured_hinge(any)")["loss"] == pytest.approx(
        model.evaluate(data, "hinge()")["loss"]
    )


def test_a_parity_check_may_be_long():
    source = "size N\ninput x[N] : real\noutput y[N] : 2\nfactor f: dot(x, y)\nforbid odd: sum(y) % 2"
    x = np.linspace(1, 2, 3000) * np.where(np.arange(3000) == 77, -2, 1)
    for inference in ("exact", "loopy"):
        (answer,) = ebmdsl.compile(source=source, inference=inference).predict([{"x": x}])
        assert np.flatnonzero(answer["y"]).tolist() == [0, 77] and answer.exact


@pytest.mark.parametrize(
    ("rule", "inference", "message"),
    [
        ("abs(sum(y) - 3)", "exact", "a sum of 2,000 terms with up to 2,001 totals, which is too large"),
        ("abs(sum(1000 * y) - 3)", "auto", "can have 2,000,001 totals"),
        ("sum(y) % 2", "anneal", "simulated annealing changes one variable at a time"),
    ],
)
def test_limits_name_their_cause(rule, inference, message):
    model = ebmdsl.compile(source=f"size T\noutput y[T] : 2\nfactor f: {rule}", inference=inference)
    with pytest.raises(ebmdsl.PlanError, match=message):
        model.predict([{"T": 2000}])


def test_a_refusal_of_single_moves_names_methods_that_serve_the_sum():
    source = "output y[40] : 2\nfactor f: abs(sum(y) - 3)"
    with pytest.raises(ebmdsl.PlanError, match=r"for minima and marginals, loopy$"):
        ebmdsl.compile(source=source, inference="gibbs").marginals([{}])
    assert ebmdsl.compile(source=source, inference="loopy").marginals([{}])[0].exact


@pytest.mark.parametrize(
    ("body", "warns"),
    [
        ("sum(w * (y[t] == y[t + d]) for d in 3 if t + d < T)", False),
        ("sum(w * (y[t] == y[t + d]) if t + d < T else 0 for d in 3)", False),
        ("sum(sum(w * (y[t] == y[t + d + e]) if t + d + e < T else 0 for d in 3) for e in 1)", False),
        ("sum(w * (y[t] == y[t + d]) for d in 3)", True),
    ],
)
def test_a_sum_warns_of_its_edges_unless_a_guard_keeps_it_in_range(body, warns):
    with warnings.catch_warnings(record=True, action="always") as caught:
        model = ebmdsl.compile(source=f"size T\noutput y[T] : 2\nparam w = 1\nfactor f for t in T: {body}")
    assert any("at the edges" in str(warning.message) for warning in caught) == warns
    assert model.energy([{"y": [0] * 4}])[0] == (6 if warns else 9)


def test_a_short_sum_that_is_clipped_at_the_start_lies_on_a_chain():
    rule = "factor f for t in T: x[t] * (sum(y[t-d] for d in 5 if d <= t) % 2)"
    model = ebmdsl.compile(source=f"size T\ninput x[T] : real\noutput y[T] : 2\n{rule}", backend="numpy")
    assert "chain of order 4" in model.plan
