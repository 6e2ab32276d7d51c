"""Optimisers, the training loop and the figures of an evaluation."""

import numpy as np
import pytest

import ebmdsl
from ebmdsl.learn import lbfgs
from tests.support.training import CLASSIFIER, RADIAL, blobs

STANDARD_LOSSES = [
    *("nll", "softmax_margin", "mee", "energy_loss", "free_energy_loss", "perceptron", "structured_hinge"),
    *("hinge", "log_loss", "exponential", "mce", "lvq2", "square_square", "square_exp", "expected_cost"),
]


def test_lbfgs_crosses_rosenbrocks_valley():
    def rosenbrock(point):
        x, y = point
        return (1 - x) ** 2 + 100 * (y - x * x) ** 2, np.array([2 * (x - 1) - 400 * x * (y - x * x), 200 * (y - x * x)])

    iterates = list(lbfgs.minimise(rosenbrock, np.array([-1.2, 1.0])))
    assert iterates[-1][0] == pytest.approx([1, 1], abs=1e-5) and len(iterates) < 70


def test_lbfgs_with_a_full_memory_solves_a_quadratic(monkeypatch):
    monkeypatch.setattr(lbfgs, "_HISTORY_FLOATS", 0)
    scales = np.geomspace(1, 1000, 60)
    *iterates, (point, _) = lbfgs.minimise(lambda p: (scales @ (p - 1) ** 2, 2 * scales * (p - 1)), np.zeros(60))
    assert point == pytest.approx(np.ones(60), abs=1e-3) and 20 < len(iterates) < 400


def test_a_stiff_parameter_does_not_hide_a_slack_one(dtype):
    source = "output y : real[2]\nparam mu[2]\nparam L[2, 2] = [[1, 0], [0, 1]]\nfactor f: 0.5 * sqnorm(L @ (y - mu))"
    y = np.random.default_rng(0).multivariate_normal([100, -3], [[4, 1], [1, 0.5]], 200)
    model = ebmdsl.compile(source=source, dtype=dtype)
    objective = model.fit({"y": y}, loss="nll()")[-1]["objective"]
    assert objective == pytest.approx(np.linalg.slogdet(2 * np.pi * np.e * np.cov(y.T, bias=True))[1] / 2, abs=1e-3)


def test_training_ends_where_the_gradient_is_zero(backend, dtype):
    model = ebmdsl.compile(source=CLASSIFIER, backend=backend, dtype=dtype)
    history = model.fit(blobs())
    value, gradients = model.loss_and_grad(blobs())
    assert value == pytest.approx(history[-1]["objective"]) and abs(gradients["W"]).max() < 1e-4
    assert [record["epoch"] for record in history] == list(range(1, len(history) + 1))


@pytest.mark.parametrize("scale", [0.1, 30])
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_stochastic_optimisers_need_no_tuning(optimizer, scale):
    data = blobs(scale=scale)
    start = ebmdsl.compile(source=CLASSIFIER).loss_and_grad(data)[0]
    best, found = (
        ebmdsl.compile(source=CLASSIFIER).fit(data, optimizer=name, epochs=40) for name in ("lbfgs", optimizer)
    )
    assert found[-1]["objective"] - best[-1]["objective"] < 0.03 * start


@pytest.mark.parametrize("loss", STANDARD_LOSSES)
@pytest.mark.filterwarnings("ignore:.*has no margin")
def test_every_loss_trains_with_its_default(loss):
    model = ebmdsl.compile(source=RADIAL)
    model.fit(blobs(), loss=f"{loss}()", epochs=15)
    assert model.evaluate(blobs(seed=1))["accuracy"] > 0.95


def test_a_seed_repeats_a_run_and_sets_only_untouched_parameters():
    def run(seed, epochs):
        model = ebmdsl.compile(source=CLASSIFIER)
        model.fit(blobs(), valid=0.2, loss="hinge()", epochs=epochs, seed=seed)
        return model.params["W"].tolist()

    assert run(1, 2) == run(1, 2) != run(2, 2) and run(1, 0) != run(2, 0)
    model = ebmdsl.compile(source=CLASSIFIER)
    model.params["W"][0] = 7
    model.fit(blobs(), epochs=0, seed=5)
    assert model.params["W"][0, 0] == 7


def test_validation_figures_the_callback_and_the_progress_line(capsys):
    model = ebmdsl.compile(source=CLASSIFIER)
    history = model.fit(blobs(), valid=0.2, progress=True, callback=lambda record: record["epoch"] == 3)
    assert len(history) == 3 and history[-1]["valid"]["samples"] == 30
    assert capsys.readouterr().err.startswith(
        f"lbfgs  epoch 3  objective {history[-1]['objective']:.6g}  valid accuracy"
    )


def test_the_progress_bar_shows_the_time_left(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    ebmdsl.compile(source=CLASSIFIER).fit(blobs(), optimizer="adam", epochs=3, progress=True)
    assert "0:00 left" in capsys.readouterr().err
    assert lbfgs.iterations_left([1 + 0.5**n for n in range(9)]) == pytest.approx(12, abs=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adma"}, "did you mean 'adam'"),
        ({"epochs": -1}, "epochs is a whole number"),
        ({"valid": 1.5}, "between 0 and 1"),
        ({"optimizer": "lbfgs", "batch_size": 4}, "lbfgs takes no batch size; that is for sgd, "),
        ({"learning_rate": 0}, "positive"),
    ],
)
def test_wrong_options(options, message):
    with pytest.raises(ebmdsl.UsageError, match=message):
        ebmdsl.compile(source=CLASSIFIER).fit(blobs(), **options)


def test_training_that_gets_nowhere_says_so():
    model = ebmdsl.compile(source=CLASSIFIER.replace("= normal(0.1)", ""))
    with pytest.warns(ebmdsl.EbmWarning) as caught:
        model.fit(blobs(), loss="lvq2()", epochs=2)
    assert "surface is flat" in str(caught[-2].message) and "changed no parameter" in str(caught[-1].message)


def test_data_without_labels_is_not_trained_on():
    with pytest.raises(ebmdsl.DataError, match="no labels to train on: no sample gives y"):
        ebmdsl.compile(source=CLASSIFIER).fit({"x": blobs()["x"], "label": blobs()["y"]})


def test_a_hidden_markov_model_learns_without_labels():
    model = ebmdsl.compile(source="""
        size T
        input x[T] : real
        latent z[T] : 2
        param centre[2] = [-0.1, 0.1]
        param A[2, 2]
        factor emit for t in T: (x[t] - centre[z[t]]) ** 2 / 2
        factor move for t in T: A[z[t-1], z[t]] - softmin(A[z[t-1]])
        loss free_energy_loss()
    """)  # fmt: skip
    states = np.repeat([0, 1] * 10, 10)
    data = [{"x": 6 * states - 3 + np.random.default_rng(0).normal(size=200)}]
    model.fit(data)
    assert model.params["centre"] == pytest.approx([-3, 3], abs=0.2) and model.predict(data)[0]["z"] == list(states)
    assert len(model.nbest(data, 3)[0]) == 1
    assert model.predict(data, latents="sum")[0].energy == pytest.approx(model.free_energy(data)[0])


def test_figures_of_an_evaluation():
    tags = '{O, "B-X", "I-X", "B-Y", "I-Y"}'
    source = f"domain D = {tags}\nsize T\ninput guess[T] : D\noutput y[T] : D\nfactor f for t in T: y[t] != guess[t]"
    data = [
        {"y": ["B-X", "I-X", "O", "B-Y"], "guess": ["B-X", "I-X", "O", "I-Y"]},  # both spans are found
        {"y": ["I-Y", "B-X", "B-X"], "guess": ["I-Y", "B-X", "I-X"]},  # one of three, and a false one
        {"y": ["O", None], "guess": ["O", "B-X"]},
        {"guess": ["O"]},
    ]
    expected = {"samples": 4, "accuracy": 6 / 8, "exact_match": 1 / 3, "f1": 2 * 3 / (4 + 5), "loss": None}
    expected |= {"strict_f1": 2 * 1 / (2 + 4), "skipped": 2}
    assert ebmdsl.compile(source=source).evaluate(data) == expected


def test_a_loss_that_overflows_leaves_the_other_figures():
    model = ebmdsl.compile(source="input x : real\noutput y : 2\nfactor f: x * y\nloss exponential()")
    with pytest.warns(ebmdsl.EbmWarning, match="sample 1: the loss exponential.. is inf, so there is no mean loss"):
        figures = model.evaluate([{"x": 1, "y": 0}, {"x": 1000, "y": 1}])
    assert (figures["accuracy"], figures["loss"]) == (0.5, None)
