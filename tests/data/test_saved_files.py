"""Models, constants and networks as people save or paste them; and archives that grow without bound."""

import gzip
import zipfile

import numpy as np
import pytest

import ebmdsl
from ebmdsl import files
from ebmdsl.data.formats import npz
from ebmdsl.data.formats.by_suffix import read_constant

CLEAN = """domain Tag = {"B-NP", "a – “b”", 'O'}  # it’s “kept”
size T
input col·la[T] : real
output y[T] : Tag
factor f for t in T: -2e-1 * col·la[t] * (name(y[t]) != "B-NP")
  + (col·la[t] <= 1) / 4
loss nll() - 1
"""
PASTED = """domain Tag = {“B-NP”，"a – “b”", ‘O’}  # it’s “kept”
size\u00a0T\u200b
input col·la[T] ： real
output y[T] : Tag
factor f for t ∈ T: −2e–1 × col·la[t] · (name(y[t]) ≠ „B-NP“)
\u00a0\u00a0+ (col·la[t] ≤ 1) ÷ 4
loss nll() − 1"""


@pytest.mark.parametrize(
    "content",
    [PASTED.encode(), PASTED.replace("\n", "\r\n").encode("utf-16"), CLEAN.replace("\n", "\r").encode("utf-8-sig")],
)
def test_a_model_that_is_pasted_or_saved_on_windows(tmp_path, content):
    (tmp_path / "m.ebm").write_bytes(content)
    model, data = ebmdsl.compile(tmp_path / "m.ebm", backend="numpy"), [{"col·la": [1, 5], "y": ["O", "B-NP"]}]
    assert list(model.vocabulary("Tag")) == ["B-NP", "a – “b”", "O"]
    assert model.energy(data) == pytest.approx([0.05])
    assert model.loss_and_grad(data, "2 × right − 1")[0] == pytest.approx(-0.9)


def test_a_fault_after_typography_has_its_true_line(tmp_path):
    with pytest.raises(ebmdsl.ModelError, match="<source>:7:.*unknown name 'nil'"):
        ebmdsl.compile(source=PASTED.replace("nll", "nil"))
    (tmp_path / "m.ebm").write_bytes("size T\r\n# é\r\n".encode("cp1252"))
    with pytest.raises(ebmdsl.FileError, match="m.ebm:2: this is not UTF-8"):
        ebmdsl.compile(tmp_path / "m.ebm")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("c.txt", "\ufeff1.5\t  −2\r\n\r\n3 inf"),
        ("c.csv", "1.5,-2\n3,inf\n"),
        ("c.csv", "The weights\n\nleft;right;\n1,5;-2;\n3;inf;\n;;\n"),
        ("c.tsv", "a\tb\n1,5\t-2\n3\tinf\n"),
    ],
)
def test_a_table_of_constants(tmp_path, name, text):
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert read_constant(tmp_path / name).tolist() == [[1.5, -2], [3, np.inf]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1,2\n3,4,5\n", "2: this row has 3 cells"),
        ("1,x\n3,4\n", "1: 'x' is not"),
        ("1.250;2", "1: '1.250'"),
        ("1,2\n3,4\nA note\n", "3: this row has 1"),
    ],
)
def test_a_wrong_table_of_constants(tmp_path, text, message):
    (tmp_path / "c.csv").write_text(text)
    with pytest.raises(ebmdsl.DataError, match=f"c.csv:{message}"):
        read_constant(tmp_path / "c.csv")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_networks_and_evidence_from_windows(tmp_path, encoding):
    texts = {
        "n.uai": "bayes\n1\n2\n1\n1\t 0\n\n2\n.25 7.5E-1",
        "n.bif": "variable A { type discrete [2] {né, b}; }\n\nprobability (A) {\ttable .25, 0.75; }",
        "n.evid": "1 0 1 \n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.replace("\n", "\r\n").encode(encoding))
    for name in ("n.uai", "n.bif"):
        solution = ebmdsl.load_network(tmp_path / name, "numpy").solve("PR", tmp_path / "n.evid")
        assert 10**solution.log10 == pytest.approx(0.75)


def test_a_scope_whose_table_no_file_could_hold(tmp_path):
    (tmp_path / "n.uai").write_text(f"MARKOV 1 16777216 1 999 {'0 ' * 999}\n1 1")
    with pytest.raises(ebmdsl.DataError, match="n.uai:2: by its scope, table 0 has more entries"):
        ebmdsl.load_network(tmp_path / "n.uai", "numpy")


def test_archives_that_grow_past_the_limit_are_refused(tmp_path, monkeypatch):
    model = ebmdsl.compile(source="input x : real\noutput y : 2\nfactor f: x * y", backend="numpy")
    (tmp_path / "d.jsonl").write_bytes(gzip.compress(b" " * 2**22 + b'{"x": 1}'))
    np.savez_compressed(tmp_path / "d.npz", x=[1], unread=np.zeros(2**19))
    assert len(model.read(tmp_path / "d.jsonl")) == len(model.read(tmp_path / "d.npz")) == 1
    monkeypatch.setattr(files, "GZIP_ALLOWANCE", 1 << 20)
    monkeypatch.setattr(npz, "ALLOWANCE", 1 << 20)
    for name in ("d.jsonl", "d.npz"):
        with pytest.raises(ebmdsl.EbmError, match=f"{name}: this unpacks to over .* 200 times its size"):
            model.read(tmp_path / name)
    with zipfile.ZipFile(tmp_path / "d.npz", "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("x.npy", "")
    with pytest.raises(ebmdsl.DataError, match="not packed as NumPy packs it"):
        model.read(tmp_path / "d.npz")
