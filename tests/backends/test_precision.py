"""A default model gives float64's answers, and a constant that every configuration pays changes none."""

import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from pytest import approx

import ebmdsl

HEAD = "size T\ninput e[T] : real[3]\nparam w = 1\nparam A[3, 3] = [[0, 1, 0.5], [0.25, 0, 1], [1, 0.75, 0]]\n"
UNARY = "output y[T] : 3\nfactor unary for t in T: e[t, y[t]] + w * (y[t] == 1)\n"
LINK = "factor link for t in T: A[y[t-1], y[t]]\n"
# Every configuration reads one entry of each row of `e`, and so pays whatever is added to the row.
STRUCTURES = {
    "independent": UNARY,
    "chain": UNARY + LINK,
    "second order": UNARY + LINK + "factor skip for t in T: A[y[t-2], y[t]]",
    "ring": UNARY + "factor link for t in T: A[y[t], y[(t + 1) % T]]",
    "latent chain": "output y : 3\nlatent z[T] : 3\nfactor unary for t in T: e[t, z[t]] + w * A[y, z[t]]\n"
    "factor link for t in T: A[z[t-1], z[t]]",
    "count": UNARY + "factor count: w * abs(sum(y[t] == 1 for t in T) - 2)",
    "lattice": "output y : 3\nlattice path for t in T, s in 3 from (0, :) to (T-1, :):\n"
    "  node: e[t, s] + w * A[y, s]\n  arc (t-1, s)\n  arc (t-1, s-1): w",
    "real beside discrete": UNARY + LINK + "output r : real\nfactor pull: (r - w) ** 2",
}
CONSTANTS = st.sampled_from([37.0, 900.0, -4096.0, 1e6, 1.7e9, -1e10])


def answers(model, e):
    sample = {"e": e, "y": [1] * len(e) if "y[T]" in model.compilation.origin.text else 1, "r": 0.5}
    (best,), (marginals,) = model.predict([sample], latents="min"), model.marginals([sample])
    loss, gradient = model.loss_and_grad([sample], "nll()")
    return best, marginals["y"], loss, float(gradient["w"])


def assert_unchanged(model, seed, constant, scale=1):
    random = np.random.default_rng(seed)
    e, paid = scale * random.normal(size=(7, 3)), scale * constant * random.uniform(0.9, 1, (7, 1))
    (best, *rest), (raised, *raised_rest) = answers(model, e), answers(model, e + paid)
    assert raised["y"] == best["y"] and raised.get("path") == best.get("path") and raised.exact
    assert raised.energy == approx(best.energy + paid.sum(), rel=1e-6)
    for plain, other in zip(rest, raised_rest, strict=True):
        assert_allclose(other, plain, atol=1e-4)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_constant_that_all_configurations_pay_changes_nothing(structure):
    model = ebmdsl.compile(source=HEAD + STRUCTURES[structure])

    @settings(max_examples=8)
    @given(st.integers(0, 1000), CONSTANTS)
    def check(seed, constant):
        assert_unchanged(model, seed, constant)

    check()


@pytest.mark.parametrize("structure", ["chain", "ring", "lattice"])
def test_each_back_end_takes_more_digits(structure, any_backend):
    assert_unchanged(ebmdsl.compile(source=HEAD + STRUCTURES[structure], backend=any_backend), 0, 1.7e9)


@given(st.integers(0, 1000), st.sampled_from([1e-12, 1e-6, 1e-3]), st.sampled_from([1e3, 1e6, 1e9]))
def test_the_unit_of_energy_does_not_matter_to_a_minimum(seed, unit, constant):
    model = ebmdsl.compile(source="size T\ninput e[T] : real[3]\noutput y[T] : 3\nfactor f for t in T: e[t, y[t]]")
    e = np.random.default_rng(seed).normal(size=(5, 3))
    assert model.predict([{"e": unit * (e + constant)}])[0]["y"] == e.argmin(1).tolist()


@pytest.mark.parametrize(
    "factors",
    [
        "factor f: 1e9 * late[y] + price[y]",
        "factor f: 1e9 * late[y]\nfactor g: price[y]",
        "param p = 1e9\nfactor f: p * late[y] + price[y]",
        "factor f: abs(price[y] + late[y] * 1e9) - 1e9",
        "factor f: 100 * late[y] + 1e-7 * price[y]",
    ],
)
def test_a_large_penalty_hides_no_small_term(factors):
    model = ebmdsl.compile(source=f"input price : real[3]\ninput late : real[3]\noutput y : 3\n{factors}")
    assert model.predict([{"price": [30, 20, 10], "late": [1, 1, 1]}])[0]["y"] == 2


@pytest.mark.parametrize("unit", [1, 1e-4])
def test_an_outlier_does_not_spoil_the_rest_of_a_path(unit):
    t = np.linspace(0, 1, 60)
    a, b = unit * np.sin(6 * t)[:, None], unit * np.sin(6 * t**2)[:, None]
    a[0] = -9999 * unit
    plain, wide = (
        ebmdsl.compile("models/warp.ebm", consts={"dimensions": 1}, dtype=dtype) for dtype in ("float32", "float64")
    )
    assert plain.predict([{"a": a, "b": b}]) == wide.predict([{"a": a, "b": b}])


@pytest.mark.parametrize(
    ("kind", "start", "unit"),
    [("real", 1.7e9, 1), ("int", 1_700_000_000, 1), ("real", 51.5, 1e-7), ("real", 1e300, 1e290)],
)
@pytest.mark.parametrize(
    "gap", ["(x[t] - x[t-1]) / unit", "x[t] / unit - x[t-1] / unit", "w * x[t] / unit - w * x[t-1] / unit"]
)
def test_inputs_keep_their_digits(kind, start, unit, gap):
    model = ebmdsl.compile(
        consts={"unit": unit},
        source=f"const unit\nsize T\ninput x[T] : {kind}\noutput y[T] : 2\nparam w = 1\n"
        f"factor f for t in T where t > 0: y[t] * tanh(30 - ({gap}))",
    )
    assert model.predict([{"x": start + unit * np.array([0, 5, 50, 60, 70])}])[0]["y"] == [0, 0, 1, 0, 0]


def test_an_offset_does_not_add_up_along_a_wide_lattice():
    model = ebmdsl.compile(
        source="size T, S\ninput c[T, S] : real\nlattice walk for t in T, s in S from (0, 0) to (T-1, S-1):\n"
        "  node: c[t, s]\n  arc (t-1, s)\n  arc (t, s-1)"
    )
    costs = np.random.default_rng(0).normal(size=(30, 2000))
    plain, raised = (model.marginals([{"c": costs + offset}])[0]["walk"] for offset in (0, 25))
    assert_allclose(raised, plain, atol=5e-4)


def test_data_is_rounded_only_where_it_meets_a_parameter(any_backend):
    model = ebmdsl.compile(
        backend=any_backend,
        source="input a : real\ninput b : real\noutput y : 2\nparam w = 2\nfactor f: y * w * (a - b)",
    )
    assert model.energy([{"a": 0.3 + 1e-9, "b": 0.3, "y": 1}])[0] == approx(2e-9, rel=1e-6)


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("-log(1 - sigmoid(w * x))", 20, 20),
        ("-log(sigmoid(w * x))", -200, 200),
        ("log(exp(w * x) + 1)", 200, 200),
        ("exp(w * x)", 100, math.exp(100)),
    ],
)
def test_what_leaves_the_range_of_float32_is_still_right(expression, x, expected, any_backend):
    source = f"input x : real\noutput y : 2\nparam w = 1\nfactor f: {expression} if y else 0"
    assert ebmdsl.compile(source=source, backend=any_backend).energy([{"x": x, "y": 1}])[0] == approx(
        expected, rel=1e-6
    )


def test_parameters_that_need_digits_get_them(tmp_path):
    source = "input x : real\noutput y : 2\nparam mu[2] = START\nparam w = 1\nfactor f: w * abs(x - mu[y])"
    times = [1_700_000_001, 1_700_000_011]
    declared, assigned = (ebmdsl.compile(source=source.replace("START", start)) for start in (str(times), "0"))
    assert assigned.params["w"].dtype == np.float32
    assigned.params["mu"] = times
    assigned.save(tmp_path / "m.safetensors")
    for model in (declared, assigned, ebmdsl.load(tmp_path / "m.safetensors"), pickle.loads(pickle.dumps(assigned))):
        assert model.params["mu"].tolist() == times and model.params["w"].dtype == np.float64
        assert [answer["y"] for answer in model.predict({"x": np.array([1_700_000_005, 1_700_000_007])})] == [0, 1]


LINE = "input x : real\noutput y : 2\nparam w\nparam b\nfactor f: y * (w * x + b)\nloss nll()"


@pytest.mark.parametrize(
    ("start", "unit", "dtype"), [(0, 1, "float32"), (1.7e9, 60, "float64"), (51.5, 1e-5, "float64")]
)
def test_training_moves_to_float64_only_where_the_data_needs_it(start, unit, dtype):
    z, model = np.random.default_rng(0).normal(size=50), ebmdsl.compile(source=LINE)
    model.fit({"x": start + unit * z, "y": (z > 0).astype(int)}, epochs=0)
    assert model.params["w"].dtype == dtype


def test_a_run_that_moved_to_float64_resumes(tmp_path):
    z = np.random.default_rng(0).normal(size=50)
    data, path = {"x": 2000 + z, "y": (z > np.sin(9 * z)).astype(int)}, tmp_path / "run.safetensors"
    whole = ebmdsl.compile(source=LINE).fit(data, epochs=4)
    ebmdsl.compile(source=LINE).fit(data, epochs=4, checkpoint=path, callback=lambda record: record["epoch"] == 2)
    resumed = ebmdsl.compile(source=LINE).fit(data, epochs=4, checkpoint=path, resume=True)
    assert [record["objective"] for record in resumed] == [record["objective"] for record in whole]


def test_ordinary_data_stays_in_float32():
    model, random = ebmdsl.compile("models/ocr.ebm"), np.random.default_rng(0)
    for name in model.params:
        model.params[name] = random.normal(size=model.params[name].shape)
    (marginals,) = model.marginals([{"x": random.random((9, 128))}])
    assert marginals["y"].dtype == np.float32


def test_an_input_has_its_gradient_when_its_block_is_in_float64():
    model = ebmdsl.compile(source=HEAD + UNARY + LINK)
    e = np.random.default_rng(0).normal(size=(4, 3))
    plain, raised = (
        model.loss_and_grad([{"e": own, "y": [0, 1, 2, 0]}], "nll()", inputs="e")[1]["e"] for own in (e, e + 1e7)
    )
    assert raised.dtype == np.float32 and plain.any()
    assert_allclose(raised, plain, atol=1e-5)
