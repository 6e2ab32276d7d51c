"""CSV, TSV and CRFsuite's format, and what `predict` writes for each format."""

import csv
import io
import json

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import ebmdsl
from ebmdsl.data.formats import cells
from ebmdsl.data.formats.reading import Reading
from tests.support.commands import run_ebmdsl
from tests.support.file_pieces import pieces_of

ROWS = """
domain Kind = {"né", "b c"}
input x : real[2]
input item_count : int
output kind : Kind
factor f: x[0] + 10 * x[1] + item_count * (kind == "né")
"""
TAGGER = """
domain Tag = {O, B}
size T
input word[T] : text
input bias : real
output tag[T] : Tag
factor f for t in T: (tag[t] == B) * (bias - len(word[t]))
"""
FEATURES = """
domain Label = auto
size T
input x[T] : features
output y[T] : Label
param W[x, Label]
factor f for t in T: dot(x[t], W[:, y[t]])
loss nll()
regularizer 0.01 * sqnorm(W)
"""
CLEAN = "id,x0,x1,item_count,kind\n007,1234.5,-2,3,né\n008,0.25,1e1,4,b c\n"


def compiled(source):
    return ebmdsl.compile(source=source, backend="numpy")


@pytest.fixture(scope="module")
def rows():
    return compiled(ROWS)


@pytest.fixture(scope="module")
def tagger():
    return compiled(TAGGER)


def read(model, path, content, **options):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return model.read(path, **options)


def predicted(model, path, **options):
    (piece,) = pieces_of(model, path, Reading(**options))
    return piece.with_answers(model.predict(piece.pack())).decode()


SAVED = {
    "clean": (CLEAN, {}),
    "windows": (CLEAN.replace("\n", "\r\n").encode("utf-8-sig"), {}),
    "doubled returns": (CLEAN.replace("\n", "\r\r\n"), {}),
    "unicode text": (CLEAN.replace(",", "\t").encode("utf-16"), {}),
    "semicolons": ("sep=;\n" + CLEAN.replace(",", ";").replace(".", ","), {}),
    "semicolons and points": (CLEAN.replace(",", ";").replace("1234.5", "1,234.5"), {}),
    "thousands": (CLEAN.replace(",", ";").replace(".", ",").replace("1234", "1.234"), {}),
    "title": ('Sizes x and kind, "2024\n,,\n\n' + CLEAN + ",,,,\n\n", {}),
    "header's case": (CLEAN.replace("x0,x1,item_count,kind", "X_1,X_2,Item Count, KIND "), {}),
    "typed": (CLEAN.replace(",", " , ").replace("-", "\u2212").rstrip(), {}),
    "empty columns": (CLEAN.replace("\n", ",,\n"), {}),
    "aligned": (CLEAN.replace("b c", '"b c"').replace(",", "   "), {}),
    "joined files": (CLEAN.replace("008", "\ufeff" + CLEAN[: CLEAN.index("007")] + "008"), {}),
    "lists": ('x,item_count,kind\n"[1234.5, -2]",3.0,né\n"[0.25, 10]",4,b c\n', {}),
    "accents apart": (CLEAN.replace("é", "e\u0301"), {}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "other names": (CLEAN.replace("x0,x1", "a,b"), {"bind": {"x": "a..b"}}),
    "no header": (
        CLEAN.partition("\n")[2].replace(",", ";"),
        {"columns": "_,b,a,item_count,kind", "bind": {"x": "b,a"}},
    ),
    "new names": ("a\n" + CLEAN.replace("kind", "k"), {"columns": "_,x1,x2,item_count,kind", "header": 2}),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it(rows, tmp_path, way):
    content, options = SAVED[way]
    assert list(rows.energy(read(rows, tmp_path / "d.csv", content, **options))) == [1217.5, 100.25]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("cp1252"), ":2: this is not UTF-8 text.*--encoding"),
        (CLEAN.replace("0.25", "0,25"), ":3: this row has 6 cells, but the header on line 1 has 5.*--delimiter"),
        (CLEAN + "Total,1234.75\n", ":4: this row has 2 cells"),
        (CLEAN.replace("b c", '"b c'), ":3: a quote is not closed"),
        (CLEAN.partition("\n")[2], ":1: no column is 'x'.*--bind x=FIRST..LAST.*--columns"),
        ("a,1\nkind,2\n", ":2: this may be the header, but line 1 looks like a row; give --header 2, or --columns"),
        ('x,item_count\n"[0x' + "f" * 4000 + ', 1]",1', ":2: sample 0: .* must be a list"),
        (CLEAN.replace("id", "kind"), ":1: columns 1 and 5 are both 'kind'"),
        (CLEAN.replace("id", "x2"), ":1: input 'x' has 3 columns, but it takes 2"),
        (CLEAN.replace("-2", ""), ":2: sample 0: input 'x', in column 'x1', is '': it must be a number"),
        (CLEAN.replace("-2", "nan"), ":2: sample 0: .* is 'nan': it must be a number"),
        (CLEAN.replace("-2", "1_0"), ":2: sample 0: .* is '1_0': it must be a number"),
        (CLEAN.replace("-2", '"1,234"'), ":2: sample 0: .* is '1,234': .* --decimal"),
        ("x0;x1;item_count\n1.234;2;3\n", ":2: sample 0: .* is '1.234': .* --decimal"),
        ("x0;x1;item_count\n1,5;2.5;3\n", ":2: sample 0: .* is '2.5': it has a point"),
        (CLEAN.replace("b c", "B C"), ":3: sample 1: output kind is 'B C'.*did you mean 'b c'"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_table_that_is_ambiguous_or_wrong(rows, tmp_path, content, message):
    with pytest.raises(ebmdsl.EbmError, match=f"d.csv{message}"):
        read(rows, tmp_path / "d.csv", content)


def test_a_row_of_totals_is_pointed_out(rows, tmp_path):
    with pytest.warns(ebmdsl.EbmWarning, match="d.csv:4: this looks like a row of totals"):
        read(rows, tmp_path / "d.csv", CLEAN + "Total,1234.75,8,7,\n")


def test_options_settle_and_none_is_ignored(rows, tmp_path):
    path, text = tmp_path / "d.dat", "x0:x1:item_count\n1.250:0:0\n"
    for mark, energy in ((".", 1.25), (",", 1250)):
        assert list(rows.energy(read(rows, path, text, format="csv", delimiter=":", decimal=mark))) == [energy]
    for options in ({"format": "jsonl", "decimal": ","}, {"format": "xlsx"}, {"encoding": "hex"}, {"delimiter": "ab"}):
        with pytest.raises(ebmdsl.UsageError):
            rows.read(path, **options)


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ('word\tbias\ttag\n"\t2\tB\nNew York\t2\t?\n\n?\t5\tB\n', {}),
        ('s\tword\tbias\ttag\n1\t""""\t2\tB\n\n\tNew York\t\t\n2\t?\t5\tB\n', {"group": "S"}),
        ("word\tbias\ttag\n['\"', 'New York']\t2\t['B', None]\n['?']\t5\t['B']\n", {}),
    ],
    ids=["blank rows", "groups", "lists"],
)
def test_sequences_in_a_table(tagger, tmp_path, content, options):
    assert list(tagger.energy(read(tagger, tmp_path / "d.tsv", content, **options))) == [-5, 4]
    again = read(tagger, tmp_path / "d.tsv", predicted(tagger, tmp_path / "d.tsv", **options), **options)
    assert list(tagger.energy(again)) == [-5, 4]
    assert list(tagger.energy(tagger.read(tmp_path / "d.tsv", bind={"tag": "predicted_tag"}, **options))) == [-6, 0]


def test_rows_that_may_be_several_samples(tagger, tmp_path):
    path, text = tmp_path / "d.csv", "s,word,bias\n1,a,0\n2,b,0\n1,c,0\n"
    with pytest.warns(ebmdsl.EbmWarning, match="all 3 rows are read as one sample.*--group 's'"):
        read(tagger, path, text)
    with pytest.raises(ebmdsl.DataError, match="d.csv:4: the rows of '1' began on line 2"):
        tagger.read(path, group="s")
    with pytest.raises(ebmdsl.DataError, match="d.csv:3: sample 0: input 'bias'.* changes to '1'.*--group"):
        read(tagger, path, "word,bias\na,0\nb,1\n")


def test_text_written_to_a_table_stays_text(tmp_path):
    texts = ["=1+1", "+A1", "-A1", "@x", "007", "1e5", "1-2", "MARCH1", "TRUE", "?", " a", "'=a"]
    plain = ["'s", "12", "a;=b", 'a,"\nb', "東京"]
    model = compiled(f"domain D = {{{json.dumps(texts + plain)[1:-1]}}}\ninput k : D\noutput y : D\nfactor f: y != k")
    with (tmp_path / "d.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([["note", "k"], *(["=A1", cells.guarded(text)] for text in texts + plain)])
    written = predicted(model, tmp_path / "d.csv")
    expected = [f"'{text}" for text in texts] + plain
    assert list(csv.reader(io.StringIO(written)))[1:] == [["'=A1", cell, cell] for cell in expected]
    again = read(model, tmp_path / "d.csv", written, bind={"y": "predicted_y"})
    assert [answer["y"] for answer in model.predict(again, clamp=True)] == texts + plain


@given(st.text("'=-0 1?a\t\n"))
@example("' ")
@example("''")
def test_a_guard_can_be_undone(text):
    assert cells.unguarded(cells.guarded(text)) == text


ITEMS = "A\tw=a\\:b\tlen:2.5\tback\\\\\nB\tw=x y\tlen:-1e0\n\n?\tw=a\\:b:2\t\n"
AS_DICTS = [
    {"x": [{"w=a:b": 1, "len": 2.5, "back\\": 1}, {"w=x y": 1, "len": -1}], "y": ["A", "B"]},
    {"x": [{"w=a:b": 2}], "y": [None]},
]


@pytest.mark.filterwarnings("ignore::ebmdsl.EbmWarning")
def test_crfsuite_format(tmp_path):
    model, twin, path = compiled(FEATURES), compiled(FEATURES), tmp_path / "d.txt"
    model.fit(read(model, path, ITEMS), epochs=5)
    twin.fit(AS_DICTS, epochs=5)
    assert model.vocabulary("x") == twin.vocabulary("x") == ["back\\", "len", "w=a:b", "w=x y"]
    np.testing.assert_array_equal(model.params["W"], twin.params["W"])
    assert predicted(model, path) == ITEMS.replace("?", "A").replace("\t\n", "\n")
    pieces = list(pieces_of(model, path, Reading(), size=1))
    assert [piece.as_columns(model.predict(piece.pack())) for piece in pieces] == [b"1 A A\n2 B B\n\n", b"4 ? A\n"]
    assert list(model.energy(read(model, path, "?  w=a\\:b:2 \r\n"))) == list(model.energy(AS_DICTS[1:]))
    with pytest.raises(ebmdsl.DataError, match=r"d.txt:4: sample 1: input 'x' holds 'w=a:b': .* as \\:"):
        read(model, path, ITEMS.replace("\\:b:2", ":b"))


def test_predict_keeps_the_data_beside_the_answers(tmp_path):
    (tmp_path / "m.ebm").write_text(ROWS, encoding="utf-8")
    (tmp_path / "d.csv").write_text("X0;X1;Item count\n1,5;2;-3\n")
    (tmp_path / "d.jsonl").write_text('{"id": "07", "x": [1, 2], "item_count": 1, "kind": "n\\u00e9"}\n')
    np.savez(tmp_path / "d.npz", x=[[1, 2]], item_count=[1], kind=["né"])

    def predict(options):
        return run_ebmdsl(f"predict m.ebm --backend numpy --data {options}", cwd=tmp_path).stdout

    assert predict("d.csv --decimal ,") == "X0;X1;Item count;predicted_kind\n1,5;2;-3;né\n"
    answer = {"kind": "b c", "energy": 21, "exact": True}
    assert json.loads(predict("d.jsonl")) == {"id": "07", "x": [1, 2], "item_count": 1, "given_kind": "né"} | answer
    assert json.loads(predict("d.jsonl --json")) == answer
    predict("d.npz -o out.npz")
    with np.load(tmp_path / "out.npz") as arrays:
        found = {name: array.tolist() for name, array in arrays.items()}
    assert found == {"x": [[1, 2]], "item_count": [1], "given_kind": ["né"], "kind": ["b c"]}
    predict("d.npz -o out.csv")
    assert (tmp_path / "out.csv").read_text() == "kind\nb c\n"
    predict("d.csv -o out.tsv")
    assert (tmp_path / "out.tsv").read_bytes().startswith(b"\xef\xbb\xbfX0\tX1")


def test_a_column_that_is_not_read_can_only_raise_a_doubt_about_the_decimal_mark(tmp_path):
    model = ebmdsl.compile(source="input price : real\noutput y : 1\nfactor f: price")
    (path := tmp_path / "d.tsv").write_text("price\tother\n1.234\t3,5\n999\t1.234,5\n")
    with pytest.warns(ebmdsl.EbmWarning, match="d.tsv:2: .* --decimal"):
        assert model.energy(path) == pytest.approx([1.234, 999])
    assert model.energy(model.read(path, decimal=",")).tolist() == [1234, 999]


def test_a_byte_order_mark_outranks_the_stated_encoding(tmp_path):
    model, path = ebmdsl.compile(source="input city : text\noutput y : 1\nfactor f: len(city)"), tmp_path / "d.csv"
    for encoding in ("cp1252", "utf-8-sig", "utf-16"):
        path.write_text("city\nKöln\n", encoding=encoding)
        assert model.energy(model.read(path, encoding="cp1252")).tolist() == [4]
    path.write_text("city\nKoln\n", encoding="utf-16-le")
    with pytest.raises(ebmdsl.FileError, match="d.csv:1: this is not UTF-8 text .*--encoding"):
        model.read(path)
    assert model.energy(model.read(path, encoding="utf-16-le")).tolist() == [4]


def test_the_commands_lose_nothing_in_silence(tmp_path):
    texts = {"m.ebm": FEATURES, "a.txt": "A\tf\nB\tg\n", "b.txt": "A\tf\n\nB\tg\n", "bare.txt": "f\tg\n"}
    texts |= {"t.ebm": TAGGER.replace("input bias : real", "const bias = 2"), "c.conll": "a O\n", "d.conll": "a\n"}
    for name, text in texts.items():
        (tmp_path / name).write_text(text)
    report = run_ebmdsl("train m.ebm --data a.txt --valid a.txt --valid b.txt --epochs 2 -o m --json", tmp_path)
    assert json.loads(report.stdout)["valid"]["samples"] == 3
    assert "would replace" in run_ebmdsl("train m.ebm --data a.txt -o b.txt", tmp_path, 2).stderr
    assert "start each line with a label" in run_ebmdsl("predict m --data bare.txt", tmp_path).stderr
    assert "cannot be written" in run_ebmdsl("predict m --data a.txt -o a.xlsx", tmp_path, 2).stderr
    assert "d.conll have 2 columns" in run_ebmdsl("predict t.ebm --data *.conll", tmp_path).stderr
