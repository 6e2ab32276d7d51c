"""Training refuses a loss that can teach nothing, and takes data without labels where the loss can learn from it."""

import numpy as np
import pytest

import ebmdsl
from tests.support.enumeration import randomise
from tests.support.paths import MODELS

CHAIN = """
size T
input x[T] : real
output y[T] : 2
param w[2]
param A[2, 2]
param k
factor emit for t in T: w[y[t]] * x[t]
factor link for t in T: A[y[t-1], y[t]]
cost gap for t in T: abs(y[t] - truth.y[t])
cost scaled for t in T: k * y[t]
loss nll()
regularizer 0.1 * sqnorm(w)
"""
LABELLED, UNLABELLED = [{"x": [1, -2, 0.5], "y": [0, 1, 1]}], [{"x": [1, -2, 0.5]}]


@pytest.fixture(scope="module")
def chain():
    model = ebmdsl.compile(source=CHAIN)
    randomise(model)
    return model


@pytest.mark.parametrize(
    "loss",
    [
        "mean(hamming over samples(truth, steps = 2))",
        "min(hamming over all)",
        "softmin(gap over all)",
        "1",
        "T * x[0]",
        "right > offending",
        "1 if right > min(E over all) else 0",
        "int(nll())",
        "0 * nll()",
        "exp(nll()) - exp(nll())",
        "2 * right - (right + min(E + hamming over truth))",
    ],
)
def test_a_loss_with_no_gradient_is_refused_but_reported(chain, loss):
    for train in (chain.loss_and_grad, chain.fit):
        with pytest.raises(ebmdsl.UsageError, match="is always 0"):
            train(LABELLED, loss=loss)
    assert "is always 0" in chain.check(loss)[-1]
    assert np.isfinite(chain.evaluate(LABELLED, loss)["loss"])


@pytest.mark.parametrize(
    "loss", ["mean(E + hamming over samples(truth))", "softmin(scaled over all)", "k ** 2", "(right < 99) * nll()"]
)
def test_a_loss_with_some_gradient_is_taken(chain, loss):
    gradients = chain.loss_and_grad(LABELLED, loss)[1]
    assert gradients["A"].any() or gradients["k"].any()


def test_a_gradient_for_an_input_counts(chain):
    assert chain.loss_and_grad(LABELLED, "T * x[0]", inputs=["x"])[1]["x"].tolist() == [3, 0, 0]


def test_frozen_parameters_do_not_count(chain):
    with pytest.raises(
        ebmdsl.UsageError, match="always 0, since no factor passes one to a parameter that is not frozen"
    ):
        chain.fit(LABELLED, freeze=["w", "A"])


@pytest.mark.parametrize(
    "loss",
    [
        "nll()",
        "mee()",
        "perceptron()",
        "hinge()",
        "softmax_margin(cost = gap)",
        "structured_hinge()",
        "square_square()",
        "contrastive_divergence()",
    ],
)
def test_a_loss_that_needs_labels_says_so(chain, loss):
    with pytest.raises(ebmdsl.DataError, match="no labels to train on: no sample gives y"):
        chain.fit(UNLABELLED, loss=loss)


def test_a_model_that_is_normalised_given_its_inputs_needs_labels():
    source = CHAIN.replace("w[y[t]] * x[t]", "w[y[t]] * x[t] - softmin(w * x[t])").replace("A[y[t-1], y[t]]", "0")
    with pytest.raises(ebmdsl.DataError, match="without labels the loss free_energy_loss.. teaches nothing"):
        ebmdsl.compile(source=source).fit(UNLABELLED, loss="free_energy_loss()")


@pytest.mark.parametrize("loss", [None, "nll() + 0.5 * free_energy_loss()"])
def test_a_normalised_model_trains_with_no_labels(loss):
    model, data = ebmdsl.compile(MODELS / "hmm.ebm", consts={"symbols": 2, "states": 2}), [{"x": [0, 1] * 10}]
    model.fit(data, loss=loss, epochs=30)
    assert model.free_energy(data)[0] < 1  # chance gives 13.9
    assert "unlabelled" in str(model.inspect())


def test_labels_under_another_name_are_pointed_out():
    model = ebmdsl.compile(MODELS / "hmm.ebm")
    with pytest.warns(ebmdsl.EbmWarning, match="no sample labels the output 'y'.* has 'state'"):
        model.fit([{"x": [0, 1], "state": [0, 1]}], epochs=0)


@pytest.mark.parametrize("name", ["d.csv", "d.jsonl"])
def test_an_output_that_no_sample_labels_is_named(tmp_path, name):
    source = (
        "input x : real\noutput big : 2\noutput colour : 2\nparam w[2]\nfactor f: w[big] * x + w[colour]\nloss nll()"
    )
    (tmp_path / name).write_text("x,big,color\n1,0,0\n" if name == "d.csv" else '{"x": 1, "big": 0, "color": 0}')
    model = ebmdsl.compile(source=source)
    for data in (tmp_path / name, model.stream(tmp_path / name)):
        with pytest.warns(ebmdsl.EbmWarning, match=f"{name}: no sample labels the output 'colour'.* has 'color'"):
            model.fit(data, epochs=0)
