"""Training under expected costs and entropy, and what the rest of the product makes of such losses."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.commands import run_ebmdsl, run_python

TAGGER = """
domain Tag = auto
size T
input  word[T] : text
output y[T] : Tag
features f[t in T] = {word[t]}
sparse param W[f, Tag]
param A[Tag, Tag]
factor emit for t in T: dot(f[t], W[:, y[t]])
factor link for t in T: A[y[t-1], y[t]]
cost missed for t in T: 20 * (truth.y[t] == "V" and y[t] != "V") + (y[t] != truth.y[t])
loss expected_cost()
regularizer 1e-3 * (sqnorm(W) + sqnorm(A))
"""


def sentences(*texts):
    pairs = ([token.split("/") for token in text.split()] for text in texts)
    return [{"word": [word for word, _ in tokens], "y": [tag for _, tag in tokens]} for tokens in pairs]


# Only the word before tells which "fish" is which, and nothing does for "run".
CLEAR = sentences("the/D fish/N swim/V", "they/P fish/V", "they/P eat/V the/D fish/N", "the/D cats/N fish/V")
UNCLEAR = sentences("run/N", "run/N", "run/N", "run/V")


@pytest.mark.parametrize(("optimizer", "chosen"), [(None, "lbfgs"), ("adam", "adam")])
def test_a_tagger_trains_from_nothing(optimizer, chosen, tmp_path):
    model = ebmdsl.compile(source=TAGGER)
    assert model.fit(CLEAR, optimizer=optimizer, epochs=60)[-1]["optimizer"] == chosen
    model.save(tmp_path / "tagger.safetensors")
    figures = ebmdsl.load(tmp_path / "tagger.safetensors").evaluate(CLEAR)
    assert figures["accuracy"] == 1 and figures["loss"] < 0.2


@pytest.mark.parametrize(("cost", "tag"), [("hamming", "N"), ("missed", "V")])
def test_the_cost_decides_a_doubtful_word(cost, tag):
    model = ebmdsl.compile(source=TAGGER)
    model.fit(CLEAR + UNCLEAR, loss=f"expected_cost({cost})")
    assert model.predict(UNCLEAR[:1])[0]["y"] == [tag]


def test_entropy_needs_no_labels_and_an_expected_cost_does():
    model, unlabelled = ebmdsl.compile(source=TAGGER), [{"word": sample["word"]} for sample in CLEAR]
    model.fit(CLEAR, loss="nll()", epochs=2)
    before = model.loss_and_grad(unlabelled, "entropy()")[0]
    assert model.fit(unlabelled, loss="entropy()", epochs=5)[-1]["objective"] < before / 2
    with pytest.raises(ebmdsl.DataError, match="no labels to train on"):
        model.fit(unlabelled)
    with pytest.raises(ebmdsl.UsageError, match="bcfw does not fit"):
        model.fit(CLEAR, optimizer="bcfw")


def test_generated_code_and_a_package_take_a_mean(monkeypatch, tmp_path):
    model = ebmdsl.compile(source=TAGGER.replace("loss expected_cost()", "loss expected_cost(missed) + entropy()"))
    model.fit(CLEAR, epochs=2)
    model.save(tmp_path / "tagger.safetensors")
    value, gradients = model.loss_and_grad(CLEAR)
    monkeypatch.setenv("EBMDSL_GENERATE", "always")
    run_ebmdsl("compile tagger.safetensors -o tagger", cwd=tmp_path)
    code = f"import tagger; value, found = tagger.loss_and_grad({CLEAR!r}); print(value, *found['A'].ravel())"
    found = run_python("-c", code, cwd=tmp_path).stdout.split()
    assert_allclose(np.array(found, float), [value, *gradients["A"].ravel()], atol=1e-5)


def test_check_reads_a_mean():
    model = ebmdsl.compile(source="input x : real[2]\noutput y : 3\nparam W[3, 2]\nfactor f: dot(W[y], x)")
    assert model.check("expected_cost()") == [] == model.check("nll() + 0.1 * entropy()")
    assert "fails the margin condition" in model.check("-expected_cost()")[0]
    assert "unbounded below" in model.check("mean(E over all)")[0]
    assert "is always 0" in model.check("mean(hamming over truth)")[0]


def test_a_mean_sums_over_all_values_where_other_losses_draw_some():
    source = "output y : 40\nparam w[40] = normal(1)\nfactor f: w[y]\nloss entropy()"
    model = ebmdsl.compile(source=source, inference=ebmdsl.Inference("importance", draws=4))
    probabilities = np.exp(-model.params["w"]) / np.exp(-model.params["w"]).sum()
    assert_allclose(model.loss_and_grad([{}])[0], -probabilities @ np.log(probabilities), rtol=1e-6)
