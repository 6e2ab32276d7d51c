"""What `check` and training say of a model and its loss."""

import json

import numpy as np
import pytest

import ebmdsl
from ebmdsl.compiler.ir import autodiff
from ebmdsl.compiler.operations import Op
from tests.support.commands import run_ebmdsl
from tests.support.paths import ROOT
from tests.support.training import blobs

HEAD = "input x : real[2]\noutput y : 3\nparam W[3, 2] = normal(1)\nparam V[2, 2] = normal(1)\nparam b[3]\nfactor f: "
LINEAR, RADIAL, IMPLICIT = "dot(W[y], x)", "sqnorm(x - W[y])", "l1norm(V @ x - W[y])"
NORMALISED = "dot(W[y], x) - softmin(W @ x)"


@pytest.mark.parametrize(
    ("energy", "loss", "warning"),
    [
        (LINEAR, "energy_loss()", "unbounded below in 'W'"),
        (LINEAR, "free_energy_loss()", "unbounded below in 'W'"),
        (f"{RADIAL} + b[y]", "energy_loss()", "unbounded below in 'b'"),
        (f"{LINEAR} + logsumexp(W @ x)", "energy_loss()", "energy is unbounded below"),
        (LINEAR, "right - offending", "right - offending is unbounded below in 'W'"),
        (LINEAR, "nll() + 0.1 * right", "is unbounded below"),
        (IMPLICIT, "energy_loss()", "lets this model collapse"),
        ("sqnorm(tanh(V @ x) - W[y])", "energy_loss()", "lets this model collapse"),
        (f"sigmoid({LINEAR} + b[y])", "energy_loss()", "lets this model collapse"),
        (f"softplus({LINEAR} + b[y])", "right", "lets this model collapse"),
        (IMPLICIT, "perceptron()", "lets this model collapse"),
        (IMPLICIT, "lvq2()", "lets this model collapse"),
        (LINEAR, "square_square()", "needs energies that are never negative"),
        (f"{RADIAL} - 0.01", "square_exp()", "needs energies that are never negative"),
        (LINEAR, "lvq2()", "needs energies that are never negative"),
        (LINEAR, "right ** 2 + exp(-offending)", "needs energies that are never negative"),
        (LINEAR, "max(0, right - offending)", "has no margin"),
        (IMPLICIT, "right ** 2 + offending ** 2", "has no margin"),
        (RADIAL, "softplus(offending - right)", "fails the margin condition"),
        ("(dot(W[0], x) + b[0] - y) ** 2", "energy_loss()", None),
        ("abs(dot(W[0], x) - y)", "energy_loss()", None),
        (RADIAL, "energy_loss()", None),
        (NORMALISED, "energy_loss()", None),
        (NORMALISED, "square_square()", None),
        (f"{RADIAL} * exp(-2 * b[y]) / 2 + 2 * b[y]", "free_energy_loss()", None),
        (LINEAR, "perceptron()", None),
        (IMPLICIT, "square_square()", None),
        (IMPLICIT, "max(0, 0.5 + right - offending) ** 2", None),
        *(
            (energy, f"{name}()", None)
            for energy in (LINEAR, IMPLICIT)
            for name in ("nll", "hinge", "log_loss", "mce", "mee", "exponential", "structured_hinge", "softmax_margin")
        ),
    ],
)
def test_unsafe_pairs_get_a_warning_with_its_remedy_and_safe_ones_none(energy, loss, warning):
    found = ebmdsl.compile(source=f"{HEAD}{energy}\nloss {loss}").check()
    if warning is None:
        assert found == []
    else:
        assert warning in found[0] and found[0].startswith("<source>:7:") and "hint: " in found[0]


@pytest.mark.filterwarnings("ignore:the loss .* is approximate")
@pytest.mark.parametrize("path", sorted(ROOT.glob("models/*.ebm")), ids=lambda path: path.stem)
def test_bundled_models_are_safe_and_their_gradients_right(path):
    model = ebmdsl.compile(path)
    assert model.check() == []
    if path.stem == "reader":  # its arcs come from the data; test_reader_models.py gives it some
        with pytest.raises(ebmdsl.EbmError, match="give it some data"):
            model.check_gradients()
    elif model.params:
        assert max(model.check_gradients().values()) < 1e-5


@pytest.mark.parametrize("name", ["ocr", "chunk", "vowels", "horses"])
def test_real_models_are_unbounded_under_the_energy_loss(name):
    assert "unbounded below" in ebmdsl.compile(ROOT / f"models/{name}.ebm").check("energy_loss()")[0]


def test_training_warns_beforehand_and_notices_the_collapse():
    model = ebmdsl.compile(source=f"{HEAD}sqnorm(V @ x - W[y])")
    with pytest.warns(ebmdsl.EbmWarning) as caught:
        model.fit(blobs(), loss="energy_loss()")
    assert ["collapse" in str(w.message) for w in caught] == [True, False] and "is flat at epoch" in str(
        caught[1].message
    )


@pytest.mark.parametrize("stopping", [{"valid": 0.2, "patience": 1}, {"callback": lambda record: True}])
def test_a_run_that_stops_early_notices_a_flat_surface_too(stopping):
    # From zeros, no gradient ever separates the labels.
    model = ebmdsl.compile(source="input x : real[2]\noutput y : 3\nparam U[3]\nparam v[2]\nfactor f: U[y] * dot(v, x)")
    with pytest.warns(ebmdsl.EbmWarning, match="surface is flat"):
        history = model.fit(blobs(), loss="nll()", optimizer="adam", **stopping)
    assert len(history) < 4


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ("regularizer -sqnorm(W)", {}, "it seems to have no least value"),
        ("", {"optimizer": "sgd", "learning_rate": 1e6, "epochs": 2}, "ended worse than it began"),
    ],
)
def test_a_run_that_goes_astray_says_so(extra, options, message):
    data = blobs() | {"y": np.arange(150) % 3}
    with pytest.warns(ebmdsl.EbmWarning, match=message):
        ebmdsl.compile(source=f"{HEAD}{LINEAR}\nloss nll()\n{extra}").fit(data, **options)


def test_a_wrong_derivative_is_caught(monkeypatch):
    model = ebmdsl.compile(source=f"{HEAD}tanh({LINEAR}) + b[y]\nloss hinge()")
    before = model.params["W"].copy()
    assert max(model.check_gradients(blobs()).values()) < 1e-6 and (model.params["W"] == before).all()
    monkeypatch.setitem(autodiff.PARTIALS, Op.TANH, lambda f, y, x: (0.9,))
    errors = model.check_gradients(loss="nll()")
    assert errors["W"] > 0.01 and errors["b"] < 1e-6 and errors["V"] == 0


def test_the_command_reports_both(tmp_path):
    (tmp_path / "m.ebm").write_text(f"{HEAD}{LINEAR}\nloss nll()")
    result = json.loads(run_ebmdsl("check m.ebm --gradients --loss energy_loss() --json", cwd=tmp_path).stdout)
    assert result["ok"] and result["gradients"]["W"] < 1e-6 and "unbounded" in result["warnings"][0]["message"]
    assert "Loss: energy_loss()" in result["plan"] and "unbounded" in result["plan"]


QUESTIONS = (
    "size T\ninput x[T] : real\noutput y[T] : 2\nlatent z : 2\nfactor f for t in T: x[t] * y[t]\nfactor g: z * y[0]"
)


def test_candidates_are_ranked_by_their_energy():
    model, data = ebmdsl.compile(source=QUESTIONS + "\nforbid both: y[0] + y[1] == 2"), [{"x": [1, -2]}, {"x": [0, 0]}]
    ranked = model.rank(data, [[[1, 0], {"y": [1, 1]}, [None, 1], [0, 0]], []])
    assert ranked == [[(2, -2), (3, 0), (0, 1), (1, np.inf)], []]
    assert model.rank(data[:1], [[[1, 0]]], latents="sum")[0][0][1] == pytest.approx(1 - np.log(1 + np.exp(-1)))
    for candidate, message in (
        ([0], "T is 1, but 2 in the sample"),
        ([0, 5], "is 5"),
        ({"w": 1}, "unknown output 'w'"),
    ):
        with pytest.raises(ebmdsl.DataError, match=f"sample 1, candidate 1: .*{message}"):
            model.rank(data, [[], [[0, 0], candidate]])


def test_detection_rejection_and_probabilities():
    model = ebmdsl.compile(source=QUESTIONS)
    data = [{"x": [x], "y": [1]} for x in (-3, 0.1, 3)]
    assert model.detect(data, 0) == [True, False, False] and model.detect(data, 0, reject=0.5) == [True, None, False]
    assert [answer and answer["y"] for answer in model.decide(data, margin=1)] == [[1], None, [0]]
    assert [answer and answer["y"] for answer in model.decide(data, threshold=-1)] == [[1], None, None]
    assert model.probability(data) == pytest.approx([own["y"][0, 1] for own in model.marginals(data)], rel=1e-5)
    assert model.probability([{"x": [900], "y": [1]}], log=True) == pytest.approx(np.log((1 + np.exp(-1)) / 2) - 900)


def test_a_label_that_training_never_met_is_impossible():
    model = ebmdsl.compile(source="domain D = auto\noutput y : D\nparam b[D]\nfactor f: b[y]\nloss nll()")
    model.fit([{"y": "a"}, {"y": "a"}, {"y": "b"}])
    assert model.probability([{"y": "a"}, {"y": "c"}]) == pytest.approx([2 / 3, 0], abs=1e-3)
    assert [place for place, _ in model.rank([{}], [["c", "b", "a"]])[0]] == [2, 1, 0]
