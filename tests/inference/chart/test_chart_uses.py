"""Charts as users meet them: faults, the ways in from other tools, and the commands."""

import json
import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import ebmdsl
from tests.support.commands import run_ebmdsl
from tests.support.enumeration import randomise
from tests.support.paths import MODELS

SPANS = """
size T
input x[T] : real
output tag[T] : 3{default}
param w[3]
{more}
lattice tree for i in T + 1, j in T + 1 where i < j to (0, T):
  start (i, i+1) for v in 3 where v < 2 sets tag[i] = v: w[v] * x[i]
  arc (i, k) & (k, j) for k in T: w[2] * x[k] * (j - i)
  {line}
loss nll()
"""
SAMPLES = [{"x": [0.5, -1, 2], "tag": [0, 1, None]}, {"x": [1.5], "tag": [1]}]
FOLDS = [{"base": list("GGGAAAACCC"), "mate": [9, 8, 7, 3, 4, 5, 6, 2, 1, 0]}, {"base": list("AC"), "mate": [0, 1]}]


def spans(line="", more="", default="", **options):
    return ebmdsl.compile(source=SPANS.format(line=line, more=more, default=default), **options)


@pytest.mark.parametrize(
    ("line", "error", "message"),
    [
        ("arc (i+1, j) sets tag[j-1] = 0", ebmdsl.DataError, r"sample 0: .* sets tag\[1\] twice, .* arc on line 10"),
        ("arc (i+1, j)", ebmdsl.DataError, r"sample 0: .* never sets tag\[0\]; give 'tag' a default"),
        ("arc (i, j+1)", ebmdsl.DataError, r"sample 0: .* form a cycle through the state \(0, [123]\)"),
        ("arc (i+1, j) sets tag[j] = 0", ebmdsl.DataError, "sample 0: .*:10: the index of .tag. is 3, outside"),
        ("arc (i+1, j) sets tag[i] = j", ebmdsl.DataError, "sample 0: .*:10: the value of 'tag' is 3, outside"),
        ("arc (i+1, j) sets tag[i] = 0: log(x[i])", ebmdsl.NumericError, r"sample 0: the arc .*:10\) gives NaN"),
    ],
)
def test_faults_that_only_data_shows(line, error, message):
    with pytest.raises(error, match=message):
        spans(line).predict(SAMPLES)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"more": "factor link for t in T: tag[t-1] != tag[t]"}, "factor 'link' ties an element of 'tag'"),
        ({"more": "output y : 2\nfactor both for t in T: y * tag[t]"}, "factor 'both' ties an element of 'tag'"),
        ({"more": "forbid few: sum(tag[t] for t in T) > 1"}, "forbid 'few' ties an element of 'tag'"),
        ({"more": "output s : sequence[2]", "line": "start (0, T) emits 1"}, "'emits' cannot serve"),
        ({"more": "output z : real", "line": "start (0, T) sets z = 1"}, "sets only discrete values"),
        ({"more": "output other[T] : 2"}, "must be one discrete value"),
        ({"more": "output other[T] : 2", "line": "start (0, T) sets othr[0] = 1"}, "(?s)'othr' is none.*mean 'other'"),
        ({"more": "output other[T] : 2", "line": "start (0, T) sets x[0] = 1"}, "can be set, and 'x' is none"),
        ({"default": " = 3"}, "the default of 'tag' is 3, which is always out of range"),
        ({"default": " = int(x[0])"}, "a default cannot read an input"),
    ],
)
def test_faults_in_the_source(parts, message):
    with pytest.raises(ebmdsl.ModelError, match=message):
        spans(**parts)


def test_a_loss_in_generated_code_does_not_hide_an_element_that_is_set_twice(generated):
    with pytest.raises(ebmdsl.DataError, match=r"sample 0: .* sets tag\[1\] twice"):
        spans("arc (i+1, j) sets tag[j-1] = 0").loss_and_grad(SAMPLES)


@pytest.mark.parametrize(
    ("default", "arc", "message"),
    [
        (" = 0", "arc (t-1) sets y[place[t]] = 1", r"sets y\[0\] twice"),
        (" = 0", "arc (t-1) where x[t] > 0 sets y[0] = 1", r"sets y\[0\] twice"),
        (" = 0", "arc (t-1) sets y[t % 15] = 1", r"sets y\[1\] twice"),
        ("", "arc (t-1) where t > 15", r"never sets y\[16\]"),
    ],
)
def test_a_loss_in_generated_code_sees_faults_that_need_inputs_or_a_larger_size(generated, default, arc, message):
    model = ebmdsl.compile(
        source=f"""
        size T
        input x[T] : real
        input place[T] : T
        output y[T] : 2{default}
        param w
        lattice path for t in T to T-1:
          start 0 {"" if default else "sets y[0] = 0"}
          arc (t-1) {"" if default else "sets y[t] = 0"}: w * x[t]
          {arc}
        loss free_energy_loss()
        """
    )
    small, large = ({"x": [1] * n, "place": [0] * n} for n in (2, 20))
    model.loss_and_grad([small])
    for _ in range(2):
        with pytest.raises(ebmdsl.DataError, match=f"sample 1: .* {message}"):
            model.loss_and_grad([small, large])


def test_a_loss_in_generated_code_sees_a_fault_that_only_a_large_sample_has(generated):
    model = spans("arc (i+1, j) where j - i == 45 sets tag[j-1] = 0: 50", default=" = 0")
    assert "a check lists the arcs of one sample of each size" in model.plan
    model.loss_and_grad([{"x": [1] * 44, "tag": [0] * 44}])
    with pytest.raises(ebmdsl.DataError, match=r"sample 0: .* sets tag\[44\] twice"):
        model.loss_and_grad([{"x": [1] * 45, "tag": [0] * 45}])


def test_what_does_not_serve_a_chart():
    for inference, message in ((ebmdsl.Inference(beam=5), "a beam does not serve"), ("loopy", "'loopy' does not")):
        with pytest.raises(ebmdsl.UsageError, match=message):
            spans(inference=inference)
    model = spans(more="cost turns for t in T: tag[t-1] != tag[t]")
    for loss, message in (("contrastive_divergence()", "no chain"), ("structured_hinge(turns)", "cost 'turns' ties")):
        with pytest.raises(ebmdsl.ModelError, match=message):
            model.loss_and_grad(SAMPLES, loss)


def test_an_impossible_sample_is_explained():
    model = spans(more="forbid early for t in T: x[t] > 9 and tag[t] == 1")
    for sample, message in (
        ({"x": [1, 2, 3], "tag": [0, 2, 1]}, r"no derivation of lattice 'tree' .* has tag\[1\] = 2 and the labels"),
        ({"x": [1, 10], "tag": [0, 1]}, r"forbidden by forbid 'early' .*, at tag\[1\]"),
        ({"x": [], "tag": []}, "every configuration is forbidden, because lattice 'tree' .* has no derivation"),
    ):
        with pytest.raises(ebmdsl.ImpossibleError, match=f"sample 1: .*{message}"):
            model.loss_and_grad([SAMPLES[0], sample])
    randomise(model)
    with pytest.warns(ebmdsl.EbmWarning, match="skipping 1 of 3"):
        model.fit([*SAMPLES, {"x": [1], "tag": [2]}], epochs=1, skip_impossible=True)


def test_a_hypergraph_from_the_data():
    source = """
        size N, M
        input arc[M, 3] : N
        input weight[M] : real
        output used[M] : 2 = 0
        lattice proof for n in N from 0 to N-1:
          arc {sources} -> arc[m, 2] for m in M {sets}: weight[m]
    """
    data = [{"N": 4, "arc": [[0, 0, 1], [0, 0, 2], [1, 2, 3], [0, 1, 3]], "weight": [1, 2, 3, 6]}]
    model = ebmdsl.compile(source=source.format(sources="(arc[m, 0],) & (arc[m, 1],)", sets="sets used[m] = 1"))
    assert [(a["used"], a["proof"], a.energy) for a in model.nbest(data, 3)[0]] == [
        ([1, 1, 1, 0], [3, 1, 0, 0, 2, 0, 0], 6),
        ([1, 0, 0, 1], [3, 0, 1, 0, 0], 7),
    ]
    with pytest.warns(ebmdsl.EbmWarning, match="this '&' is a bitwise and"):
        ebmdsl.compile(source=source.format(sources="arc[m, 0] & arc[m, 1]", sets="sets used[m] = 1"))
    ebmdsl.compile(source=source.format(sources="(arc[m, 0] & arc[m, 1])", sets="sets used[m] = 1"))


def test_a_derivation_may_use_a_state_many_times():
    model = ebmdsl.compile(source="size N\nlattice twice for n in N from 0 to N-1:\n  arc (n-1,) & (n-1,): 1")
    assert model.marginals([{"N": 4}])[0]["twice"].tolist() == [8, 4, 2, 1]
    assert model.free_energy([{"N": 41}]) == 2**40 - 1
    with pytest.raises(ebmdsl.UsageError, match="do not fit in memory"):
        model.predict([{"N": 41}])


def test_sets_is_an_ordinary_name_elsewhere():
    source = "size T\ninput sets[T] : real\nlattice l for t in T from 0 to T-1:\n  arc t-1 where sets[t] > 0: sets[t]"
    assert ebmdsl.compile(source=source).predict([{"sets": [1, 2, 3]}])[0].energy == 5


def test_a_default_may_be_a_size_or_a_label_that_the_data_lacks():
    source = """
        domain Kind = auto
        size T
        input x[T] : real
        output link[T] : T + 1 = T
        output kind[T] : Kind = "none"
        sparse param w[Kind]
        lattice path for t in T + 1 from 0 to T:
          arc t-1
          arc t-1 for k in Kind where x[t-1] > 0 and k != "none" sets link[t-1] = t-1, kind[t-1] = k: w[k] - 1
        loss nll()
    """
    model = ebmdsl.compile(source=source)
    model.fit([{"x": [1, 1], "link": [0, 1], "kind": ["up", "up"]}], epochs=1)
    answers = model.predict([{"x": [1, -1, 1]}, {"x": []}, {"x": [-1]}])
    assert [(a["link"], a["kind"]) for a in answers] == [([0, 3, 2], ["up", "none", "up"]), ([], []), ([1], ["none"])]


@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")  # some of these losses can collapse
@pytest.mark.parametrize("loss", ["perceptron()", "hinge()", "log_loss()", "softmax_margin()", "mee()"])
def test_each_kind_of_loss_trains(loss):
    model = ebmdsl.compile(MODELS / "rna.ebm")
    model.params["pairing"] = np.full((4, 4), 0.5)
    model.fit(FOLDS, loss=loss, epochs=15)
    assert model.evaluate(FOLDS)["exact_match"] == 1


def test_f1_counts_the_labels_that_are_not_the_default():
    model = spans("start (i, i+1): 0.5", default=" = 2")
    model.params["w"] = [1, 2, 0]
    sample = {"x": [-1, -1, 1, 1, -1], "tag": [1, 0, 2, 1, None]}
    assert model.predict([sample])[0]["tag"] == [1, 1, 2, 2, 1]
    figures = model.evaluate([sample])
    assert (figures["accuracy"], figures["f1"]) == (0.5, 2 * 1 / (2 + 3))


def test_results_as_arrays_packages_and_pickles(tmp_path, monkeypatch):
    model = ebmdsl.compile(MODELS / "rna.ebm")
    answers, marginals = model.predict(FOLDS), model.marginals(FOLDS)
    arrays, probabilities = model.predict(FOLDS, arrays=True), model.marginals(FOLDS, arrays=True)
    assert arrays["mate"].tolist() == answers[0]["mate"] + answers[1]["mate"]
    assert arrays["fold"].tolist() == answers[0]["fold"] + answers[1]["fold"]
    assert_allclose(probabilities.padded("mate")[1, :2, :2], marginals[1]["mate"])
    assert_allclose(probabilities.padded("fold")[0], marginals[0]["fold"])
    assert pickle.loads(pickle.dumps(model)).predict(FOLDS) == answers
    model.write_package(tmp_path / "folder")
    monkeypatch.syspath_prepend(tmp_path)
    assert __import__("folder").model.predict(FOLDS) == answers
    assert "mate = 9 8 7" in str(model.explain(FOLDS))


def test_the_commands(tmp_path):
    (tmp_path / "folds.jsonl").write_text("".join(json.dumps(fold) + "\n" for fold in FOLDS))
    run_ebmdsl(f"train {MODELS / 'rna.ebm'} --data folds.jsonl --epochs 2 -o rna.safetensors", tmp_path)
    run_ebmdsl("predict rna.safetensors --data folds.jsonl -o out.jsonl", tmp_path)
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert [json.loads(line)["mate"] for line in lines] == [fold["mate"] for fold in FOLDS]


def test_each_back_end_in_float32_agrees_with_numpy_in_float64(any_backend):
    more = "output y : 2\nfactor f for t in T: w[tag[t]] + w[y]"
    narrow, wide = spans(more=more, backend=any_backend), spans(more=more, backend="numpy", dtype="float64")
    for model in (narrow, wide):
        randomise(model)
    loss = "softmax_margin() + log_loss()"
    (value, gradient), (expected, slopes) = (model.loss_and_grad(SAMPLES, loss) for model in (narrow, wide))
    assert math.isclose(value, expected, rel_tol=1e-5) and gradient["w"].dtype == np.float32
    assert_allclose(gradient["w"], slopes["w"], atol=1e-5)
    assert narrow.nbest(SAMPLES, 4, latents="sum") == wide.nbest(SAMPLES, 4, latents="sum")
    assert_allclose(*(model.marginals(SAMPLES)[0]["tag"] for model in (narrow, wide)), atol=1e-6)


def test_check_gives_the_cost():
    model = ebmdsl.compile(MODELS / "grammar.ebm", consts={"symbols": 3})
    assert "the arc on line 16 gives about 27 T^3 arcs, with 2 sources each" in model.plan
    assert "up to 48 states and 1,309 arcs" in model.plan_for([{"word": ["a", "b", "a"]}])
