"""The figures of an evaluation: spans in every scheme, against seqeval, and those of each output."""

import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from seqeval import scheme as schemes
from seqeval.metrics import f1_score

import ebmdsl
from ebmdsl.data.span_tags import Scheme
from tests.support.commands import run_ebmdsl

# Our marks, and the same in a scheme that seqeval has. Its lenient reader knows only the letters of BIOES.
SCHEMES = {
    "BI": ("BI", schemes.IOB2),
    "IE": ("IE", schemes.IOE2),
    "BIES": ("BIES", schemes.IOBES),
    "BILU": ("BILU", schemes.BILOU),
    "BMES": ("BIES", schemes.IOBES),
}
KINDS = ("PER", "LOC")


def spelled(tags, letters, is_suffix, stray="O"):
    """A tag is a mark's number and a kind, or "O", or "stray"."""

    def name(tag):
        if isinstance(tag, str):
            return stray if tag == "stray" else tag
        return f"{tag[1]}-{letters[tag[0]]}" if is_suffix else f"{letters[tag[0]]}-{tag[1]}"

    return [name(tag) for tag in tags]


def all_tags(marks):
    return [*((number, kind) for number in range(len(marks)) for kind in KINDS), "O", "stray"]


@functools.cache
def copier(labels):
    values = ", ".join(map(json.dumps, labels))
    body = "size T\ninput x[T] : Tag\noutput y[T] : Tag\nfactor f for t in T: y[t] != x[t]"
    return ebmdsl.compile(source=f"domain Tag = {{{values}}}\n{body}")


@pytest.mark.parametrize(("marks", "is_suffix"), [*((own, False) for own in SCHEMES), ("BI", True), ("BILU", True)])
@given(data=st.data())
def test_f1_is_that_of_seqeval(marks, is_suffix, data):
    tag = st.sampled_from(all_tags(marks))
    pairs = data.draw(st.lists(st.lists(st.tuples(tag, tag), min_size=1, max_size=6), min_size=1, max_size=3))
    one_token = (len(marks) - 1 if marks != "BI" else 0, "PER")  # so that some given span is well formed
    pairs += [[(one_token, one_token)]] * 2
    truths, guesses = ([[pair[side] for pair in own] for own in pairs] for side in (0, 1))
    ours = functools.partial(spelled, letters=marks, is_suffix=is_suffix, stray="<pad>")
    samples = [{"y": ours(truth), "x": ours(guess)} for truth, guess in zip(truths, guesses, strict=True)]
    figures = copier(tuple(ours(all_tags(marks)))).evaluate(samples)

    def theirs(letters, **options):
        sides = ([spelled(own, letters, is_suffix) for own in side] for side in (truths, guesses))
        return pytest.approx(f1_score(*sides, suffix=is_suffix, **options))

    letters, scheme = SCHEMES[marks]
    assert figures["f1"] == theirs(letters.replace("LU", "ES"))
    assert figures["strict_f1"] == theirs(letters, mode="strict", scheme=scheme)


@pytest.mark.parametrize(
    "labels",
    ["B M E S", "B I O <pad> <s> </s> [CLS]", "B I O X", "O B-P I-P X PAD", "P_B P_I O", "B-P M-P E-P W-P", "O U-P"],
)
def test_these_are_tags(labels):
    assert Scheme.of(labels.split())


@pytest.mark.parametrize(
    "labels",
    [" ".join("ABCDEFGHIJKLMNOPQRSTUVWXYZ"), "A B", "B M", "S M L", "H B E G I T S", "O", "I-beam nut bolt", "0 1"],
)
def test_these_are_ordinary_labels(labels):
    assert Scheme.of(labels.split()) is None


def test_there_is_no_strict_f1_where_spans_begin_with_i():
    figures = copier(("O", "B-P", "I-P")).evaluate([{"x": ["I-P", "O", "O"], "y": ["I-P", "O", "I-P"]}])
    assert (figures["f1"], figures["strict_f1"]) == (pytest.approx(2 / 3), None)


SEVERAL = """
size T
input x[T] : 2
output tag[T] : 2
output colour : 2
output height : real
factor copy for t in T: tag[t] != x[t]
factor f: colour + (height - 1) ** 2
"""
DATA = [{"x": [0, 1, 1], "tag": [0, 0, None], "colour": 0, "height": 3}, {"x": [1], "tag": [1]}]
EXPECTED = {
    "tag": {"labelled": 3, "skipped": 1, "accuracy": 2 / 3, "exact_match": 0.5},
    "colour": {"labelled": 1, "skipped": 1, "accuracy": 1, "exact_match": 1},
    "height": {"labelled": 1, "skipped": 1, "mae": pytest.approx(2), "rmse": pytest.approx(2)},
}


def test_each_output_has_its_figures(tmp_path):
    model = ebmdsl.compile(source=SEVERAL)
    for number, sample in enumerate(DATA):
        (tmp_path / f"{number}.jsonl").write_text(json.dumps(sample))
    for data in (DATA, model.stream(tmp_path)):
        figures = model.evaluate(data)
        assert (figures["outputs"], figures["skipped"], figures["accuracy"]) == (EXPECTED, 3, 0.75)
    (tmp_path / "m.ebm").write_text(SEVERAL)
    rows = [line.split() for line in run_ebmdsl("eval m.ebm --data *.jsonl", tmp_path).stdout.splitlines()]
    assert ["tag", "3", "1", "0.6667", "0.5000"] in rows and ["skipped", "3"] in rows


def test_an_output_with_no_label_is_named():
    with pytest.warns(ebmdsl.EbmWarning, match="no sample labels the outputs 'colour' and 'height'"):
        figures = ebmdsl.compile(source=SEVERAL).evaluate(DATA[1:])
    assert figures["outputs"]["colour"] == {"labelled": 0, "skipped": 1, "accuracy": None, "exact_match": None}
