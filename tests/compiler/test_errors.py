"""Faults in source. In `bad_models/`, a comment `#! a | b` lists what the message for its line must say."""

import pickle

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ebmdsl
from tests.support.paths import ROOT, TESTS


@pytest.mark.parametrize("path", sorted(TESTS.glob("bad_models/*.ebm")), ids=lambda path: path.stem)
def test_one_run_reports_every_fault_and_no_other(path):
    lines = enumerate(path.read_text(encoding="utf-8").splitlines(), 1)
    expected = {number: line.split("#! ")[1].split(" | ") for number, line in lines if "#! " in line}
    with pytest.raises(ebmdsl.ModelError) as caught:
        ebmdsl.compile(path)
    found = {d.span.line: f"{d.message} {d.hint}" for d in caught.value.diagnostics}
    assert list(found) == list(expected)
    for number, phrases in expected.items():
        for phrase in phrases:
            assert phrase in found[number]


def test_an_error_shows_file_line_caret_and_hint(tmp_path):
    (tmp_path / "m.ebm").write_text("output 東 : 2\nparam weight[2]\nfactor f:\t東 * wieght[東]\n", encoding="utf-8")
    with pytest.raises(ebmdsl.ModelError) as caught:
        ebmdsl.compile(tmp_path / "m.ebm")
    assert str(pickle.loads(pickle.dumps(caught.value))).splitlines() == [
        f"{tmp_path / 'm.ebm'}:3:15: error: unknown name 'wieght'",
        "  3 | factor f: 東 * wieght[東]",
        "    |                ^^^^^^",
        "  hint: did you mean 'weight'?",
    ]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "declares no output"),
        ("output y : 2\nfactor f: " + "-(" * 3000 + "y" + ")" * 3000, "nested too deeply"),
        ("input f : features\noutput y : 2\nfactor g: sqnorm(f) * y", "can only multiply the terms of a sum"),
    ],
    ids=["empty", "deep", "features"],
)
def test_other_faults(source, message):
    with pytest.raises(ebmdsl.ModelError, match=message):
        ebmdsl.compile(source=source)


@pytest.mark.parametrize(
    ("values", "condition"),
    [("26", "y == 26"), ("{-1, +1}", "0 != y"), ("{O, B}", "name(y) == 'b'"), ("auto", "y == 'o'")],
)
def test_a_comparison_with_a_label_that_does_not_exist_is_warned_of(values, condition):
    with pytest.warns(ebmdsl.EbmWarning, match="factor 'f' compares with .*, which is not a value of") as caught:
        model = ebmdsl.compile(source=f"domain D = {values}\noutput y : D\nparam w\nfactor f: w * ({condition})")
        model.fit([{"y": 1 if "1" in values or values == "26" else "O"}], loss="nll()", epochs=0)
    assert len(caught) == 1


def test_a_bad_loss_leaves_the_model_usable():
    model = ebmdsl.compile(TESTS / "cases/chain/two_class.ebm")
    data = [{"x": [1, 2, 3], "y": 1}]
    for text, message in (("hinge(", "<loss>:1:7: error: the expression ends too soon"), ("y", "a loss cannot read")):
        with pytest.raises(ebmdsl.ModelError, match=message):
            model.loss_and_grad(data, text)
    assert model.loss_and_grad(data, "hinge(m=2)")[0] == 2


SOURCES = [path.read_text() for path in sorted([*TESTS.glob("cases/*/*.ebm"), *ROOT.glob("models/*.ebm")])]
PIECES = [*'()[]{}:,=-*/@."\n ', "", "T", "y", "t", "0", "inf", "1.5", " if ", " in ", " for ", "sum", "truth", "E"]


@settings(max_examples=200)
@given(st.sampled_from(SOURCES), st.randoms(use_true_random=False))
@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")
def test_damaged_source_compiles_or_gets_a_message(source, random):
    place = random.randrange(len(source))
    damaged = source[:place] + random.choice(PIECES) + source[place + random.randrange(3) :]
    try:
        assert "Plan: " in ebmdsl.compile(source=damaged, backend="numpy").plan
    except ebmdsl.ModelError as error:
        assert "error: " in str(error)


def test_only_a_function_is_suggested_for_a_call():
    with pytest.raises(ebmdsl.ModelError) as caught:
        ebmdsl.compile(source="output y : 2\nparam weight\nfactor f: weigh(y) + sun")
    assert [diagnostic.hint for diagnostic in caught.value.diagnostics] == [None, None]


@pytest.mark.parametrize(
    ("name", "message"),
    [("net.bif", "ebmdsl import"), ("train.csv.gz", "with --data"), ("net.ebm", "this file is not an .ebm model")],
)
def test_a_file_of_another_kind_gets_one_message(tmp_path, name, message):
    (tmp_path / name).write_text("network n {\n}\n" + "variable a {\n  type discrete [ 2 ] { x, y };\n}\n" * 4)
    with pytest.raises(ebmdsl.EbmError, match=message) as caught:
        ebmdsl.compile(tmp_path / name)
    assert str(caught.value).count("error:") <= 1


def test_a_path_is_no_source_text(tmp_path):
    with pytest.raises(ebmdsl.UsageError, match="source=TEXT"):
        ebmdsl.compile(source=tmp_path / "m.ebm")
