"""Marks for a missing label, in every format and in memory."""

import json

import numpy as np
import pandas as pd
import pytest

import ebmdsl
from ebmdsl.data.dataset import MISSING, Coded
from tests.support.commands import run_ebmdsl

WORD = "{0}\tw\t_\t{1}\t_\t{1}\t0\t_\t_\t_\n"
FORMATS = ["conll", "conllu", "csv", "tsv", "crfsuite"]


def tagger(values, format="conll", output="upos"):
    """`values` is what follows `domain Tag =`, or else real."""
    kind = "features" if format == "crfsuite" else "text"
    domain = "" if values == "real" else f"domain Tag = {values}\n"
    fields = f"size T\ninput form[T] : {kind}\noutput {output}[T] : {'Tag' if domain else 'real'}\n"
    rule = f"param b[Tag]\nfactor f for t in T: b[{output}[t]]\nloss nll()\nregularizer sqnorm(b)"
    return ebmdsl.compile(source=domain + fields + (rule if domain else "factor f: sum(upos ** 2)"), backend="numpy")


def saved(folder, format, labels):
    """One sentence, whose last label is on the line that is also returned."""
    lines = {
        "conll": [f"w {label}\n" for label in labels],
        "conllu": [WORD.format(number, label) for number, label in enumerate(labels, 1)],
        "csv": ["form,upos\n", *(f"w,{label}\n" for label in labels)],
        "tsv": ["form\tupos\n", *(f"w\t{label}\n" for label in labels)],
        "crfsuite": [f"{label}\tw\n" for label in labels],
        "jsonl": [json.dumps({"form": ["w"] * len(labels), "upos": labels})],
    }[format]
    (path := folder / f"d.{format}").write_text("".join(lines))
    return path, len(lines)


def labels_read(model, data, output="upos", **options):
    column = model.read(data, **options).columns[output]
    if isinstance(column, Coded):
        return [column.values[code] for code in column.codes]
    if column.dtype.kind == "f":
        return [None if np.isnan(value) else value for value in column]
    return [None if code == MISSING else model.vocabulary("Tag")[code] for code in column]


@pytest.mark.parametrize("format", FORMATS)
def test_a_declared_label_wins_over_any_mark(tmp_path, format):
    path, _ = saved(tmp_path, format, ["?", "_", "NA"])
    for options in ({}, {"missing": ["?", "NA"]}):
        assert labels_read(tagger('{"?", "_", NA}', format), path, **options) == ["?", "_", "NA"]
    assert labels_read(tagger('{"_", NA}', format), path) == [None, "_", "NA"]


@pytest.mark.parametrize("format", FORMATS)
def test_a_mark_that_may_be_a_label_is_pointed_out_until_it_is_settled(tmp_path, format):
    model, (path, line) = tagger("auto", format), saved(tmp_path, format, ["a", "b", "?"])
    with pytest.warns(ebmdsl.EbmWarning, match=rf"d.{format}:{line}: each '\?' .*--missing"):
        assert labels_read(model, path) == ["a", "b", None]
    assert labels_read(model, path, missing="?") == ["a", "b", None]
    model.fit(model.stream(path, missing=[]), epochs=0)
    assert labels_read(model, path) == ["a", "b", "?"] and labels_read(model, path, missing="?") == ["a", "b", None]


@pytest.mark.parametrize("format", [*FORMATS, "jsonl"])
def test_stated_marks_replace_the_usual_ones(tmp_path, format):
    path, _ = saved(tmp_path, format, ["a", "-", "?", "-100"])
    assert labels_read(tagger("auto", format), path, missing=["-", -100]) == ["a", None, "?", None]


@pytest.mark.parametrize("format", ["conll", "conllu", "csv"])
def test_marks_among_numbers(tmp_path, format):
    assert labels_read(tagger("real"), saved(tmp_path, format, [1, "NA", "?", "none"])[0]) == [1, None, None, None]
    assert labels_read(tagger("real"), saved(tmp_path, format, [1, -9])[0], missing="-9") == [1, None]
    assert labels_read(tagger("3"), saved(tmp_path, format, [1, "nan", 2])[0]) == [1, None, 2]


def test_na_is_a_mark_only_in_a_table(tmp_path):
    assert labels_read(tagger("{a, b}"), saved(tmp_path, "csv", ["a", "NA", ""])[0]) == ["a", None, None]
    assert labels_read(tagger("auto"), saved(tmp_path, "conll", ["a", "NA"])[0]) == ["a", "NA"]
    with pytest.warns(ebmdsl.EbmWarning, match="each 'NA'"):
        assert labels_read(tagger("auto"), saved(tmp_path, "csv", ["none", "NA", "'?"])[0]) == ["none", None, "?"]


def test_an_underscore_is_a_value_of_feats_and_not_of_upos(tmp_path):
    path, _ = saved(tmp_path, "conllu", ["A=b", "_"])
    assert labels_read(tagger("auto"), path) == ["A=b", None]
    assert labels_read(tagger("auto", output="feats"), path, "feats") == ["A=b", "_"]
    assert labels_read(tagger("auto", output="feats"), path, "feats", missing="_") == ["A=b", None]


@pytest.mark.parametrize("values", ["real", "3", "auto"])
@pytest.mark.parametrize(
    "labels",
    [
        np.ma.array([2, 1], mask=[0, 1]),
        [2, np.ma.masked],
        [2, pd.NA],
        [2, np.nan],
        np.array([2, np.nan]),
        pd.Series([2, None], dtype="Int64"),
        pd.Series([2, None], dtype="category"),
        pd.array([2, None], dtype="Float64"),
    ],
    ids=lambda labels: type(labels).__name__,
)
def test_other_libraries_missing_values(values, labels):
    model, words = tagger(values), ["w", "w"]
    assert labels_read(model, [{"form": words, "upos": labels}]) == [2, None]
    assert labels_read(model, {"form": [words], "upos": [labels]}) == [2, None]
    assert labels_read(model, {"form": words, "upos": labels, "lengths": [1, 1]}) == [2, None]


def test_a_data_frame():
    frame = pd.DataFrame({"form": [["w"], ["w", "w"]], "upos": [["a"], np.nan]})
    for data in (frame, dict(frame), frame.to_dict("records")):
        assert labels_read(tagger("{a, b}"), data) == ["a", None, None]


def test_a_masked_input_is_refused():
    model = ebmdsl.compile(source="input x[2] : real[1]\noutput y : 2\nfactor f: y * sum(x)", backend="numpy")
    masked = np.ma.array([[1.0], [2.0]], mask=[[0], [1]])
    for x in (masked, list(masked)):
        with pytest.raises(ebmdsl.DataError, match=r"input x\[1, 0\] is None"):
            model.read([{"x": x}])


def test_arrays_with_a_mark_or_with_bytes(tmp_path):
    np.savez(tmp_path / "n.npz", form=[["w", "w"]], upos=[[1, -100]])
    assert labels_read(tagger("3"), tmp_path / "n.npz", missing=[-100, 1]) == [1, None]
    arrays = {"form": np.array([[b"w", b"w"]]), "upos": np.array([["né".encode(), b"b"]])}
    np.savez(tmp_path / "s.npz", **arrays)
    for data in (arrays, tmp_path / "s.npz"):
        assert labels_read(tagger("auto"), data) == labels_read(tagger('{"né", b}'), data) == ["né", "b"]


def test_the_option_of_the_commands(tmp_path):
    (tmp_path / "m.ebm").write_text("input x : real\noutput y : 3\nfactor f: (y - x) ** 2")
    (tmp_path / "d.csv").write_text("x,y\n2,0\n2,-1\n2,.\n1,\n")
    result = run_ebmdsl("predict m.ebm --data d.csv --missing -1 --missing . --clamp --json --backend numpy", tmp_path)
    assert [json.loads(line)["y"] for line in result.stdout.splitlines()] == [0, 2, 2, 1]
    (tmp_path / "m.ebm").write_text("domain L = {a, b}\ninput x : real\noutput y : L\nfactor f: x * (y == a)")
    (tmp_path / "d.csv").write_text("x,y\n2,-\n")
    result = run_ebmdsl("predict m.ebm --data d.csv --missing - --backend numpy", tmp_path)
    assert result.stdout == "x,y,predicted_y\n2,-,b\n"


@pytest.mark.parametrize(
    ("given", "guessed", "f1"), [("B-P ? I-P O B-P", "B-P I-P I-P O O", 2 / 3), ("B-P ? I-P", "B-P I-P O", 0)]
)
def test_a_span_goes_on_across_a_missing_label(given, guessed, f1):
    source = 'domain D = {O, "B-P", "I-P"}\nsize T\ninput p[T] : D\noutput y[T] : D\nfactor f for t in T: y[t] != p[t]'
    samples = [{"p": guessed.split(), "y": given.split()}] * 2
    model = ebmdsl.compile(source=source, backend="numpy")
    assert model.evaluate(model.read(samples, missing="?"))["f1"] == pytest.approx(f1)


@pytest.mark.parametrize("options", [{}, {"delimiter": "tab"}])
def test_an_empty_last_cell_between_tabs(tmp_path, options):
    (path := tmp_path / "d.conll").write_text("#\t\nb c\tN\n\n#\tV\nd\t\n")
    assert labels_read(tagger("auto"), path, **options) == [None, "N", "V", None]


def test_answers_stand_after_an_empty_last_cell(tmp_path):
    (tmp_path / "m.ebm").write_text("size T\ninput w[T] : text\noutput y[T] : 2\nfactor f for t in T: y[t]")
    (tmp_path / "d.conll").write_text("a\t\nb\t1\n")
    assert run_ebmdsl("predict m.ebm --data d.conll --backend numpy", tmp_path).stdout == "a\t\t0\nb\t1\t0\n"


def test_a_heading_that_fits_the_columns_is_pointed_out(tmp_path):
    (path := tmp_path / "d.conll").write_text("#Sentence 1\na N\n\n#Satz 2\nb V\n\n#fun tag\n\n# I-NP\n")
    with pytest.warns(ebmdsl.EbmWarning) as seen:
        assert labels_read(tagger("auto"), path) == ["1", "N", "2", "V", "tag", "I-NP"]
    first, more = (str(own.message) for own in seen)
    assert ":1: this line is read as a token" in first and more.startswith("1 more warning like this one")


def test_an_empty_string_is_a_label_unless_it_is_the_stated_mark(tmp_path):
    path, _ = saved(tmp_path, "jsonl", ["a", ""])
    np.savez(tmp_path / "d.npz", form=[["w", "w"]], upos=[[b"a", b""]])
    for data in (path, tmp_path / "d.npz"):
        assert labels_read(tagger("auto"), data) == ["a", ""]
        assert labels_read(tagger("auto"), data, missing="") == ["a", None]


def test_further_training_points_out_a_mark_that_may_be_a_new_label(tmp_path):
    model = tagger("auto")
    model.fit(saved(tmp_path, "conll", ["a", "b"])[0], epochs=0)
    path, _ = saved(tmp_path, "conll", ["a", "b", "?"])
    assert model.evaluate(path)["skipped"] == 1
    for data in (path, model.read(path), model.stream(path)):
        with pytest.warns(ebmdsl.EbmWarning, match=r":3: each '\?'"):
            model.fit(data, epochs=0, weights=[2])


ROWS = {
    "x[T] : real[2]": ([0.5, 2], [None, None]),
    "x[T, N] : real": (np.array([0.5, 2]), [None, None]),
    "x[T, N] : 3": ([2, 0], [None, None]),
    "x[T, 2] : Tag": ("ba", [None, None]),
    "x[T, N, 2] : Tag": ([["a", "b"], None], [[None, None]] * 2),
}


def model_of_rows(output):
    head = "domain Tag = {a, b}\nsize T, N\ninput u[T] : real\ninput v[N] : real\n"
    return ebmdsl.compile(source=f"{head}output {output}\nfactor f: sum(u)", backend="numpy")


@pytest.mark.parametrize("output", ROWS)
def test_none_stands_for_a_whole_row(output, tmp_path):
    model, (row, blank) = model_of_rows(output), ROWS[output]

    def samples(gap):
        return [{"u": [1, 2], "v": [3, 4], "x": x} for x in ([gap, row], [gap, gap], [row, gap])]

    (path := tmp_path / "d.jsonl").write_text("\n".join(json.dumps(s, default=list) for s in samples(None)))
    expected = model.read(samples(blank)).columns["x"]
    assert len(expected) == 6 * np.size(blank) // np.prod(expected.shape[1:], dtype=int)
    for data in (samples(None), samples(np.nan), path, pd.DataFrame(samples(None))):
        np.testing.assert_array_equal(model.read(data).columns["x"], expected)
    np.testing.assert_array_equal(*(model.read(samples(gap)[1:2]).columns["x"] for gap in (None, blank)))


def test_none_stands_for_one_of_the_rows_that_are_end_to_end():
    data = {"u": [1, 2, 3], "v": [[3, 4]] * 2, "v_lengths": [2, 2], "x": [[1, 2], None, [3, 4]], "lengths": [2, 1]}
    found = model_of_rows("x[T] : real[2]").read(data).columns["x"]
    np.testing.assert_array_equal(found.reshape(-1), [1, 2, np.nan, np.nan, 3, 4])


@pytest.mark.parametrize(
    ("output", "x", "message"),
    [
        ("x[T] : real[2]", [None] * 3, "T is 2 in input 'u', but 3"),
        ("x[T] : real[2]", [None, [1, 2, 3]], r"has shape \[2, 3\]"),
        ("x[T, N] : 3", [None, 1], r"has shape \[2\]"),
        ("x[T, N, 2] : Tag", [[None], [None, None]], "rows of different lengths"),
    ],
)
def test_missing_rows_do_not_hide_a_wrong_shape(output, x, message):
    with pytest.raises(ebmdsl.DataError, match=message):
        model_of_rows(output).read([{"u": [1, 2], "v": [3, 4], "x": x}])
