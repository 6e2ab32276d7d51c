"""Reading data, from files and from Python."""

import gzip
import json

import numpy as np
import pytest

import ebmdsl
from ebmdsl.data.formats.reading import Reading
from tests.support.file_pieces import pieces_of

TAGGER = """
domain Tag = {O, B}
size T
input word[T] : text
input n[T] : real
output tag[T] : Tag
factor f for t in T: (tag[t] == B) * (len(word[t]) + 10 * n[t]) + 100
"""
VECTORS = """
size T
input x[T] : real[2]
input k : int
output y[T] : 3
factor f for t in T: (y[t] + k) * (x[t, 0] + 2 * x[t, 1])
"""
COLUMNS = "-DOCSTART- -X- O\n\n# 1 B\n? 2.5 ?\n\n\nné\u00a0e -1 B\n"
SAMPLES = [{"x": [[1, 2], [3, 4]], "k": 1, "y": [0, 2]}, {"x": [[5, 6]], "k": 2, "y": [1]}]
ENERGIES = [38, 51]


@pytest.mark.parametrize(
    "content",
    [
        COLUMNS.encode(),
        COLUMNS.rstrip().replace(" ", " \t ").encode(),
        COLUMNS.replace("\n", "\r\n").encode("utf-8-sig"),
        COLUMNS.encode("utf-16"),
        COLUMNS.replace(" ", "\t").replace("\u00a0", " ").encode(),
        gzip.compress(COLUMNS.encode(), mtime=0),
    ],
    ids=["plain", "spaced", "windows", "utf-16", "tabs", "gzip"],
)
def test_column_files(tmp_path, content):
    (tmp_path / "d.conll").write_bytes(content)
    assert list(ebmdsl.compile(source=TAGGER).energy(tmp_path / "d.conll")) == [211, 94]


def test_columns_can_be_named_and_outputs_absent(tmp_path):
    model, path = ebmdsl.compile(source=TAGGER), tmp_path / "d.txt"
    path.write_text("B x 1 ab\n")
    assert list(model.energy(model.read(path, columns="tag,_,n,word"))) == [112]
    path.write_text("ab -1\n")
    assert model.predict(path) == [{"tag": ["B"]}]
    path.write_text("ab 1 B more\n")
    with pytest.warns(ebmdsl.EbmWarning, match="there are 4 columns, and the first 3 are read as word, n, tag"):
        assert list(model.energy(path)) == [112]
    path.write_text("\nWord N\nab 1\n")
    with pytest.warns(ebmdsl.EbmWarning, match="d.txt:2: .* if it is a header, give --format tsv"):
        next(pieces_of(model, path, Reading()))
    assert list(model.energy(model.read(path, format="tsv"))) == [100]
    path.write_text("")
    assert model.predict(path) == []


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1 B\n\nb 1 B\nc 1\n", "d.txt:4: this line has 2 columns, but line 1 has 3"),
        (b"a 1 B\n\nb 1 B\nc 1 b\n", r"d.txt:4: sample 1: output tag\[1\] is 'b': .* did you mean 'B'"),
        (b"a 1 B\nb 1,5 B\n", r"d.txt:2: sample 0: input n\[1\] is '1,5': it must be a number"),
        (b"a\n", "d.txt:1: none of the 1 columns is input 'n'"),
        (b"a 1 B\n\xe9 1 B\n", "d.txt:2: this is not UTF-8"),
        (gzip.compress(b"a 1 B\n" * 9, mtime=0)[:-9], "d.txt: the gzip data is damaged"),
    ],
)
def test_faults_in_column_files(tmp_path, content, message):
    (tmp_path / "d.txt").write_bytes(content)
    with pytest.raises(ebmdsl.EbmError, match=message):
        ebmdsl.compile(source=TAGGER).read(tmp_path / "d.txt")


def test_json_lines(tmp_path):
    model, path = ebmdsl.compile(source=VECTORS), tmp_path / "d.jsonl"
    path.write_text("\n\n".join(json.dumps(sample | {"other": 1}) for sample in SAMPLES))
    assert list(model.energy(path)) == ENERGIES
    path.write_text(path.read_text().replace('"k": 2', '"k": 2.5'))
    with pytest.raises(ebmdsl.DataError, match="d.jsonl:3: sample 1: input k is 2.5: it must be a whole number"):
        model.read(path)
    path.write_text('\n{"x": [1,\n')
    with pytest.raises(ebmdsl.DataError, match="d.jsonl:2: this line is not JSON"):
        model.read(path)


JOINED = {"x": [[1, 2], [3, 4], [5, 6]], "k": [1, 2], "y": [0, 2, 1]}
PADDED = {"x": [[[1, 2], [3, 4]], [[5, 6], [np.nan, 0]]], "k": [1, 2], "y": [[0, 2], [1, -100]]}


@pytest.mark.parametrize(
    "arrays",
    [
        JOINED | {"lengths": [2, 1], "ignored": np.array([{}])},
        JOINED | {"x_lengths": [2, 1], "y_lengths": [2, 1], "lengths": [3]},
        PADDED | {"lengths": [2, 1]},
    ],
)
def test_archives(tmp_path, arrays):
    np.savez(tmp_path / "d.npz", **arrays)
    model = ebmdsl.compile(source=VECTORS)
    assert list(model.energy(tmp_path / "d.npz")) == list(model.energy(arrays)) == ENERGIES


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({}, "'x' has shape .3, 2., but .* a 'lengths' array"),
        ({"lengths": [2, 2]}, "'lengths' adds up to 4, but 'x' has 3 rows"),
        ({"lengths": [4, -1]}, "must list a whole number, 0 or more"),
        ({"lengths": [3]}, "cannot tell how many samples there are: 'x' has 1, 'k' has 2"),
        ({"lengths": [2, 1], "y": np.array([0, None, 1])}, "'y' holds Python objects, which are never unpickled"),
    ],
)
def test_faults_in_archives(tmp_path, change, message):
    np.savez(tmp_path / "d.npz", **JOINED | change)
    with pytest.raises(ebmdsl.DataError, match=f"d.npz: .*{message}"):
        ebmdsl.compile(source=VECTORS).read(tmp_path / "d.npz")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": [[1, 2, 3]]}, r"input 'x' has shape \[1, 3\]; it is declared with shape \[T, 2\]"),
        ({"x": [5, 6]}, r"input 'x' has shape \[2\]"),
        ({"x": [[1, 2], [3]]}, "input 'x' has rows of different lengths"),
        ({"x": [[5, "6"]]}, r"input x\[0, 1\] is '6': it must be a number"),
        ({"x": [[5, None]]}, r"input x\[0, 1\] is None"),
        ({"k": None}, "input 'k' is null"),
        ({"k": [1]}, r"input k is \[1\]: it must be a single value"),
        ({"y": [1, 1]}, "T is 1 in input 'x', but 2 in output 'y'"),
        ({"y": [3]}, r"output y\[0\] is 3: it must be at least 0 and less than 3"),
        ({"y": [-1]}, r"output y\[0\] is -1"),
        ({"y": 1}, "output 'y' is a single value"),
    ],
)
def test_faults_in_samples(change, message):
    with pytest.raises(ebmdsl.DataError, match=f"^sample 1: {message}"):
        ebmdsl.compile(source=VECTORS).read([SAMPLES[0], SAMPLES[1] | change])


def test_binding_other_names():
    model = ebmdsl.compile(source=VECTORS)
    renamed = [{"xs" if name == "x" else name: value for name, value in sample.items()} for sample in SAMPLES]
    assert list(model.energy(model.read(renamed, bind={"x": "xs"}))) == ENERGIES
    with pytest.raises(ebmdsl.DataError, match="sample 0: no 'x' for input 'x'; did you mean 'xs'"):
        model.read(renamed)
    with pytest.raises(ebmdsl.DataError, match="no 'label' for output 'y'"):
        model.read(SAMPLES, bind={"y": "label"})
    with pytest.raises(ebmdsl.UsageError, match="cannot bind"):
        model.read(renamed, bind={"xs": "x"})


def test_a_dataset_is_a_copy_that_can_be_sliced_and_belongs_to_its_kind_of_model():
    model, arrays = ebmdsl.compile(source=VECTORS), {name: np.float32(value) for name, value in JOINED.items()}
    data = model.read(arrays | {"lengths": [2, 1]})
    arrays["x"][:] = 0
    assert list(model.energy(data[1:])) == [51] and list(model.energy(data[[1, 0, 1]])) == [51, 38, 51]
    assert list(ebmdsl.compile(source=VECTORS, dtype="float64").energy(data)) == ENERGIES
    with pytest.raises(ebmdsl.DataError, match="other inputs or outputs"):
        ebmdsl.compile(source=VECTORS.replace(": 3", ": 2")).predict(data)


def test_queries_read_arrays_in_place_and_a_dataset_keeps_its_own():
    model = ebmdsl.compile(source="size T\ninput x[T] : real\noutput y[T] : 2\nfactor f for t in T: x[t] * y[t]")
    x = np.float32([[1, -1, 1]])
    kept = model.read({"x": x})
    for given in (x, x.astype(">f4"), np.repeat(x, 2, 1)[:, ::2], np.frombuffer(b"\0" + x.tobytes(), "f", 3, 1)[None]):
        assert model.predict({"x": given})[0]["y"] == [0, 1, 0]
    x *= -1
    assert model.predict(kept)[0]["y"] == [0, 1, 0] and model.predict({"x": x})[0]["y"] == [1, 0, 1]


def test_a_query_checks_each_call_though_it_has_met_the_shapes_before():
    model = ebmdsl.compile(source="size T, N\ninput x[T] : real\noutput y[N] : 2\nfactor f for n in N: sum(x) * y[n]")
    for count in (1, 3, 1):
        assert model.predict([{"x": [-1, 0], "N": count}])[0]["y"] == [1] * count
        assert model.predict([{"x": [-1, 0], "y": [0] * count}], clamp=True)[0]["y"] == [0] * count
    with pytest.raises(ebmdsl.DataError, match=r"x\[1\] is NaN"):
        model.predict([{"x": [1, np.nan], "y": [0]}])
