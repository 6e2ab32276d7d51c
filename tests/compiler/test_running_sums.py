"""Sums that differ only in their number of summands, which become prefix sums."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl.compiler.codegen.recurrence import recurrence_of
from tests.support.native_models import only_in_c

HEAD = "size T\ninput x[T] : real\ninput n[T] : int\noutput y[T] : 2\nparam w[2] = normal(1)\n"
SUMS = {
    "sum(x[u] for u in t)": lambda t, x, **_: x[:t].sum(),
    "sum(x[:t+1])": lambda t, x, **_: x[: t + 1].sum(),
    "sum(n[u] for u in t - 1)": lambda t, n, **_: n[: max(t - 1, 0)].sum(),
    "sum(x[u] for u in T if u > t)": lambda t, x, **_: x[t + 1 :].sum(),
    "sum(x[u] - x[u-1] for u in T if u > 0 and u <= t and n[u] > 0)": lambda t, x, n, **_: (np.diff(x) * (n[1:] > 0))[
        :t
    ].sum(),
    "sum(tanh(w[0] * x[u]) for u in n[t] if u < T)": lambda t, x, n, w: np.tanh(w[0] * x[: n[t]]).sum(),
    "sum(sum(exp(w[k] * x[u]) for u in t) ** 2 for k in 2)": lambda t, x, w, **_: (
        np.exp(np.outer(w, x[:t])).sum(1) ** 2
    ).sum(),
    "(sum(x[u] for u in t + 2) if t + 1 < T else 0)": lambda t, x, **_: x[: t + 2].sum() * (t + 1 < len(x)),
}


def compiled(total, **options):
    return ebmdsl.compile(source=f"{HEAD}factor f for t in T: y[t] * w[1] * {total}\nloss nll()", **options)


def samples(lengths):
    random = np.random.default_rng(0)
    return [{"x": random.normal(size=n), "n": random.integers(4, size=n), "y": [1] * n} for n in lengths]


def assert_right(total, model):
    w = model.params["w"] = np.array([0.4, -1.5])
    for data in (samples([5, 0, 1, 9]), samples([6])):
        sums = [sum(SUMS[total](t, x=s["x"], n=s["n"], w=w) for t in range(len(s["x"]))) for s in data]
        assert_allclose(model.energy(data), w[1] * np.array(sums), atol=1e-9)


@pytest.mark.parametrize("total", SUMS)
def test_values_and_gradients(total):
    model = compiled(total, backend="numpy", dtype="float64")
    assert_right(total, model)
    assert model.check_gradients(samples([5, 1, 3]))["w"] < 1e-6


@pytest.mark.parametrize("total", [list(SUMS)[2], list(SUMS)[6]])
def test_one_native_call_agrees(generated, total):
    model = compiled(total, backend="c", dtype="float64")
    with only_in_c():
        assert_right(total, model)
        assert model.check_gradients(samples([5, 1, 3]))["w"] < 1e-6


def test_the_device_agrees(generated_cuda):
    total = list(SUMS)[5]
    assert_right(total, model := compiled(total, backend="cuda", dtype="float64"))
    assert model.check_gradients(samples([5, 1, 3]))["w"] < 1e-6


def test_a_long_sample_takes_no_table_of_pairs():
    model, count = compiled("sum(x[u] for u in t)", backend="numpy", dtype="float64"), 100_000
    sample = {"x": np.ones(count), "n": np.zeros(count, int), "y": np.ones(count, int)}
    assert_allclose(model.energy([sample]), model.params["w"][1] * count * (count - 1) / 2)


def test_a_read_past_the_end_is_still_an_error():
    with pytest.raises(ebmdsl.DataError, match="sample 1"):
        compiled("sum(x[u] for u in n[t])", backend="numpy").energy(
            [{"x": [1, 2], "n": [2, 0], "y": [1, 1]}, {"x": [1, 2], "n": [0, 3], "y": [1, 1]}]
        )


SEGMENTS = """
size T
input x[T] : real
input kind[T] : 3
const rate = [0.5, 1.5, 2.5]
param w = 0.3
lattice pieces for t in T + 1 from 0 to T:
  arc s for s in T where s < t: 1 + w * ({}) / (t - s)
loss free_energy_loss()
"""


@pytest.mark.parametrize(
    ("total", "is_subtracted"),
    [
        ("sum(x[u] for u in T if s <= u < t)", True),
        ("sum(x[s + u] * rate[kind[s + u]] for u in t - s)", True),
        ("sum(x[s:t])", True),
        ("sum(x[u] * x[s] for u in T if s <= u < t)", False),
        ("sum(w * x[u] for u in T if s <= u < t)", False),
        ("sum(x[u] for u in T if s + 3 <= u < t)", False),
        ("sum(x[u] for u in T if s <= u < t and u < s + 5)", False),
    ],
)
def test_which_sums_over_segments_become_differences(total, is_subtracted):
    assert ebmdsl.compile(source=SEGMENTS.format(total)).engine.program.needs_float64 == is_subtracted


def test_differences_agree_with_the_sums_as_written(generated):
    total = """sum(x[s + u] * rate[kind[s + u]] for u in t - s) ** 2 + sum(x[u] - x[u-1] for u in T if s < u < t)
        + sum((x[u+1] if u + 1 < T else 5) for u in T if s <= u and u < t and x[u] > 0)
        + min(sum(-log(abs(x[u])) for u in T if s <= u < t), 50)"""
    model, reference = (ebmdsl.compile(source=SEGMENTS.format(total), backend=each) for each in ("c", "numpy"))
    random, listed = np.random.default_rng(0), model.engine.plan.listed_problem
    data = [{"x": random.normal(size=n), "kind": random.integers(3, size=n)} for n in (1, 40)]
    assert all(len(operand.axes) < 2 for operand in recurrence_of(model.compilation.graph).tables)
    model.engine.plan.listed_problem = None
    (value, gradient), (expected, slopes) = (each.loss_and_grad(data) for each in (model, reference))
    assert_allclose([value, gradient["w"]], [expected, slopes["w"]], rtol=1e-6)
    model.engine.plan.listed_problem, data[1]["x"][7] = listed, 0  # the difference is then inf - inf
    assert_allclose(model.free_energy(data), reference.free_energy(data))


@pytest.mark.parametrize(("first", "outliers"), [(3, [1e30]), (38, [1e15]), (0, 10.0 ** np.arange(30, 0, -1))])
def test_a_vast_summand_does_not_swamp_later_segments(generated, first, outliers):
    source = SEGMENTS.format("sum(x[s:t])").replace("  arc", "  arc t-1\n  arc")  # so a path can avoid any summand
    x = np.random.default_rng(0).normal(size=40)
    x[first : first + len(outliers)] = outliers
    data = [{"x": x, "kind": np.zeros(40, int)}]
    assert_allclose(*(ebmdsl.compile(source=source, backend=each).free_energy(data) for each in ("c", "numpy")))
