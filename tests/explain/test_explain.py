"""Explaining an answer, inspecting a model, and the marginals of factors."""

import json
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.commands import run_ebmdsl

TAGGER = """
model tagger
domain Tag = {N, V}
size T
const decay = 0.01
input word[T] : text
output tag[T] : Tag
features f[t in T] = {word[t]}
sparse param W[f, Tag]
param A[Tag, Tag]
factor emit for t in T: dot(f[t], W[:, tag[t]])
factor link for t in T: A[tag[t-1], tag[t]]
forbid opening: tag[0] == V
loss nll()
regularizer decay * (sqnorm(W) + sqnorm(A))
"""
TRAINING = [{"word": ["dogs", "bark"], "tag": ["N", "V"]}, {"word": ["cats", "eat", "fish"], "tag": ["N", "V", "N"]}]
ODD = [{"word": ["dogs", "bark"], "tag": ["N", "N"]}]


@pytest.fixture(scope="module")
def tagger():
    model = ebmdsl.compile(source=TAGGER, consts={"decay": 0.02})
    model.fit(TRAINING, valid=TRAINING, epochs=4, seed=3)
    return model


def test_explain_splits_both_energies_by_factor_and_by_weight(tagger, any_backend, tmp_path):
    tagger.save(tmp_path / "m.safetensors")
    report = ebmdsl.load(tmp_path / "m.safetensors", any_backend).explain([*TRAINING, *ODD], sample=2)
    links, bark = tagger.params["A"], tagger.params["W"][tagger.vocabulary("f").index("word[t]=bark")]
    assert (report["prediction"]["values"], report["truth"]["values"]) == ({"tag": ["N", "V"]}, {"tag": ["N", "N"]})
    for side in ("prediction", "truth"):
        assert sum(row[side] for row in report["factors"]) == pytest.approx(report[side]["energy"])
    (link,) = (row for row in report["factors"] if "'link'" in row["factor"])
    assert (link["prediction"], link["truth"]) == pytest.approx((links[0, 1], links[0, 0]))
    shares = {row["feature"]: (row["prediction"], row["truth"]) for row in report["features"]}
    assert shares == {"A[N, V]": (links[0, 1], 0), "A[N, N]": (0, links[0, 0]), "W[word[t]=bark, V]": (bark[1], 0)}
    assert "truth - prediction" in str(report) and "tag = N V" in str(report)


def test_explain_without_labels_or_with_forbidden_ones(tagger):
    unlabelled = tagger.explain([{"word": ["dogs", "bark"]}], top=2)
    assert "truth" not in unlabelled and {row["feature"] for row in unlabelled["features"]} == {
        "A[N, V]",
        "W[word[t]=bark, V]",
    }
    assert "forbidden by forbid 'opening'" in tagger.explain([{"word": ["bark"], "tag": ["V"]}])["notes"][0]
    with pytest.raises(ebmdsl.UsageError, match="there is no sample 1"):
        tagger.explain(ODD, 1)


@pytest.mark.parametrize(
    ("source", "sample"),
    [
        ("output y[4] : 3\nlatent z : 2\ninput x[4] : real\nparam A[3, 3] = normal(1)\nfactor ring for i in 4: x[i] * A[y[i], y[(i + 1) % 4]]\nfactor count: (sum(y) - 3 * z) ** 2", {"x": [1, -2, 3, 1], "y": [0, 1, None, 2]}),
        ("output y : real in [-2, 2]\nlatent k : 2\nnet G = dense(2) >> tanh >> dense(2)\nfactor f: G(y)[k]\nfactor g: y ** 2", {"y": 1}),
    ],
    ids=["graph", "real"],
)  # fmt: skip
def test_factors_add_up_under_any_plan(source, sample):
    report = ebmdsl.compile(source=source).explain([sample])
    for side in ("prediction", "truth"):
        assert sum(row[side] for row in report["factors"]) == pytest.approx(report[side]["energy"], abs=1e-5)
    assert not any("dense1" in row["feature"] for row in report["features"])


def test_inspect_and_history_survive_saving(tagger, tmp_path):
    tagger.save(tmp_path / "m.safetensors")
    assert ebmdsl.load(tmp_path / "m.safetensors").history == tagger.history
    assert [record["epoch"] for record in tagger.history] == [1, 2, 3, 4] and "valid" in tagger.history[0]
    report = json.loads(run_ebmdsl("inspect m.safetensors --top 1 --json", cwd=tmp_path).stdout)
    assert (report["source"], report["constants"], report["sizes"]) == (TAGGER, {"decay": 0.02}, {"Tag": 2, "f": 5})
    assert report["settings"].items() >= {"optimizer": "lbfgs", "epochs": 4, "seed": 3, "samples": 2}.items()
    assert report["parameters"]["W"]["entries"] == 5
    assert report["parameters"]["A"]["strongest"] == {"A[N, N]": pytest.approx(np.abs(tagger.params["A"]).max())}
    assert "A[N, V]" in str(tagger.inspect()) and "Parameter A[2, 2]" in str(ebmdsl.compile(source=TAGGER).inspect())
    (tmp_path / "odd.jsonl").write_text(json.dumps(ODD[0]))
    assert "W[word[t]=bark, V]" in run_ebmdsl("explain m.safetensors --data odd.jsonl", cwd=tmp_path).stdout


@pytest.mark.parametrize("ring", [0, 1])
def test_factor_marginals_against_enumeration(ring, any_backend):
    source = f"""
    size T
    input x[T] : real
    output y[T] : 3
    param A[3, 3] = normal(1)
    factor own for t in T: x[t] * y[t]
    factor link for t in T: A[y[t-1], y[t]]
    {"factor back: x[0] * A[y[T-1], y[0]]" * ring}
    """
    model = ebmdsl.compile(source=source, backend=any_backend, dtype="float64")
    links, x = ebmdsl.compile(source=source, dtype="float64").params["A"], np.array([0.5, -1, 0.2])
    joint = np.zeros((3, 3, 3))
    for y in np.ndindex(3, 3, 3):
        joint[y] = math.exp(-2 * (x @ y + links[y[:-1], y[1:]].sum() + ring * x[0] * links[y[2], y[0]]))
    joint /= joint.sum()
    found = model.factor_marginals([{"x": [1, 1]}, {"x": x}], beta=2)[1]
    assert found.exact and list(found["link"]) == [("y[0]", "y[1]"), ("y[1]", "y[2]")]
    assert_allclose(found["link"]["y[1]", "y[2]"], joint.sum(0), atol=1e-12)
    assert_allclose(found["own"]["y[1]",], joint.sum((0, 2)), atol=1e-12)
    if ring:
        assert_allclose(found["back"]["y[2]", "y[0]"], joint.sum(1).T, atol=1e-12)
    clamped = model.factor_marginals([{"x": x, "y": [None, 2, None]}], 2, clamp=True)[0]["link"]["y[0]", "y[1]"]
    assert_allclose(clamped[:, 2], joint[:, 2].sum(1) / joint[:, 2].sum())


def test_scores_for_each_label_and_kind_of_span(tmp_path):
    source = 'domain Tag = {O, "B-X", "I-X", "B-Y"}\nsize T\ninput guess[T] : Tag\noutput tag[T] : Tag\nfactor f for t in T: tag[t] != guess[t]'
    data = [{"guess": ["B-X", "I-X", "O", "B-Y", "B-X", "O"], "tag": ["B-X", "I-X", "B-X", "O", "B-X", None]}]
    figures = ebmdsl.compile(source=source).evaluate(data, per_label=True)
    assert figures["labels"]["tag"]["B-X"] == {"precision": 1, "recall": 2 / 3, "f1": 0.8, "support": 3}
    assert figures["labels"]["tag"]["O"] == {"precision": 0, "recall": 0, "f1": 0, "support": 1}
    assert figures["spans"]["tag"]["Y"] == {"precision": 0, "recall": None, "f1": 0, "support": 0}
    assert figures["spans"]["tag"]["X"]["f1"] == 0.8
    (tmp_path / "m.ebm").write_text(source)
    (tmp_path / "d.jsonl").write_text(json.dumps(data[0]))
    assert ["B-X", "1.0000", "0.6667", "0.8000", "3"] in map(
        str.split, run_ebmdsl("eval m.ebm --data d.jsonl", cwd=tmp_path).stdout.splitlines()
    )


def test_check_says_which_code_is_generated():
    source = "size T\ninput x[T] : real[8]\noutput y[T] : 9\nparam mu[9, 8]\nparam A[9, 9]\n"
    source += "factor near for t in T: sqnorm(x[t] - mu[y[t]])\nfactor link for t in T: A[y[t-1], y[t]]\nloss nll()\n"
    model = ebmdsl.compile(source=source, backend="c")
    loops = model.compilation.fused_sources("c")["energy.c"]
    assert (loops.count("\nvoid "), loops.count("Backward pass")) == (2, 1)
    assert "energy: 1 loop nest, and 1 for the gradient\n  One native call for each block" in model.plan
    assert "the NumPy program alone" in ebmdsl.compile(source=source, backend="numpy").plan
