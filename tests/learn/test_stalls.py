"""A run that ends by itself far above the optimum says so."""

import numpy as np
import pytest

import ebmdsl

SOURCE = "input x : real[2]\noutput y : real\nparam w[2]\nparam b\nfactor f: {}\nloss energy_loss()"
SQUARE = SOURCE.format("(dot(w, x) + b - y) ** 2")
X = np.random.default_rng(0).normal(size=(16, 2))
DATA = {"x": X, "y": X @ [1, 2]}


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_steps_that_are_too_short(optimizer):
    with pytest.warns(ebmdsl.EbmWarning, match=f"{optimizer} stalled at the objective .* can still fall by"):
        ebmdsl.compile(source=SQUARE).fit(DATA, optimizer=optimizer, learning_rate=1e-4, batch_size=16)


@pytest.mark.parametrize(("name", "regularizer"), [("lbfgs", ""), ("owlqn", "\nregularizer 1e-3 * l1norm(w)")])
def test_a_line_search_that_the_gradient_misleads(name, regularizer):
    """`//` has no slope, so the energy rises in small steps wherever its gradient says that it falls."""
    source = SOURCE.format("(dot(w, x) + b - y) ** 2 + 1e-3 * (1e4 * abs(w[1]) // 1)")
    with pytest.warns(ebmdsl.EbmWarning, match=f"{name} stalled"):
        ebmdsl.compile(source=source + regularizer).fit(DATA)


@pytest.mark.parametrize(
    "ending", [{"epochs": 100}, {"callback": lambda record: record["epoch"] == 100}, {"valid": DATA, "patience": 1}]
)
def test_a_run_that_the_user_ends_is_no_stall(ending):
    data = DATA | {"y": -DATA["y"]} if "valid" in ending else DATA
    history = ebmdsl.compile(source=SQUARE).fit(data, optimizer="sgd", learning_rate=1e-4, batch_size=16, **ending)
    assert history[-1]["objective"] > 1


@pytest.mark.parametrize("energy", ["(dot(w, x) + b - y) ** 2", "abs(dot(w, x) + b - y - sin(9 * x[0]))"])
@pytest.mark.parametrize("options", [{}, {"optimizer": "adam", "batch_size": 16}], ids=str)
def test_nor_is_one_that_ends_at_0_or_at_a_kink(energy, options):
    assert ebmdsl.compile(source=SOURCE.format(energy)).fit(DATA, **options)[-1]["objective"] < 0.7


def test_lbfgs_goes_on_where_no_column_tells_a_parameters_scale():
    source = "input x : real\noutput y : real\nparam a = 1\nparam k\nfactor f: (a * exp(k * x) - y) ** 2\nloss right"
    model, x = ebmdsl.compile(source=source), np.linspace(0, 5e4, 30)
    model.fit({"x": x, "y": 7e3 * np.exp(-4e-5 * x)})
    assert (model.params["a"], model.params["k"]) == pytest.approx((7e3, -4e-5), rel=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_the_kinks_around_least_absolute_deviations_raise_no_alarm(seed):
    random = np.random.default_rng(seed)
    x = random.normal(size=(300, 2))
    data = {"x": x * [1e-5, 3e6] + [0, 1.7e9], "y": 3e6 + 1e5 * (x @ [1, -2] + 0.3 * random.normal(size=300))}
    assert ebmdsl.compile(source=SOURCE.format("abs(y - dot(w, x) - b)")).fit(data)[-1]["objective"] < 0.27e5
