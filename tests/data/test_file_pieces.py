"""A file that is read in pieces is the same as one that is read whole."""

import gzip
import pickle

import pytest

import ebmdsl
from ebmdsl import files
from ebmdsl.data.formats.reading import Reading
from tests.support.file_pieces import pieces_of

TAGGER = """
size T
input form[T] : text
output upos[T] : 3
factor f for t in T: (upos[t] - len(form[t])) ** 2
"""
WORD = "{}\t{}\t_\t{}\t_\t_\t0\t_\t_\t_\n"
# Three samples, with the number of the line that holds the last label.
FILES = {
    "d.jsonl": ('{"form": ["a", "né"], "upos": [0, 1]}\n\n{"form": ["b"]}\n{"form": ["cc"], "upos": [LAST]}', 4),
    "d.conll": ("-DOCSTART- O\n\na 0\nné 1\n \n\nb ?\n\ncc LAST", 9),
    "d.csv": ("A title\nform,upos\na,0\nné,1\n,\n\nb,\n\ncc,LAST", 9),
    "d.tsv": ('form\tupos\n["a", "né"]\t[0, 1]\n["b"]\t\n["cc"]\t[LAST]', 4),
    "d.conllu": (
        f"# one\n{WORD.format(1, 'a', 0)}{WORD.format(2, 'né', 1)}\n{WORD.format(1, 'b', '_')}\n"
        + WORD.format(1, "cc", "LAST"),
        7,
    ),
}


@pytest.fixture(scope="module")
def model():
    return ebmdsl.compile(source=TAGGER, backend="numpy")


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("size", [1, 30])
@pytest.mark.parametrize("chunk", [5, 1000])
def test_pieces_add_up_to_the_file(model, tmp_path, monkeypatch, name, size, chunk):
    monkeypatch.setattr(files, "_CHUNK_BYTES", chunk)
    path, (text, line) = tmp_path / f"{name}.gz", FILES[name]
    path.write_bytes(gzip.compress(text.replace("LAST", "0").replace("\n", "\r\n").encode("utf-16")))
    (whole,), pieces = pieces_of(model, path, Reading()), list(pieces_of(model, path, Reading(), size=size))
    parts = [pickle.loads(pickle.dumps(piece)).pack() for piece in pieces]
    assert [energy for part in parts for energy in model.energy(part)] == [2, 0, 4] == list(model.energy(path))
    assert [number for part in parts for number in part.numbers] == [0, 1, 2]
    assert size > 1 or max(map(len, parts)) == 1
    written = b"".join(piece.with_answers(model.predict(piece.pack())) for piece in pieces)
    assert written == whole.with_answers(model.predict(path))

    path.write_text(text.replace("LAST", "7"), encoding="utf-8")
    with pytest.raises(ebmdsl.DataError, match=rf"{name}.gz:{line}: sample 2: output upos\[0\] is 7"):
        [piece.pack() for piece in pieces_of(model, path, Reading(), size=size)]


def test_a_later_piece_must_have_the_columns_of_the_first(model, tmp_path):
    (tmp_path / "d.txt").write_text("a 0\n\nb\n")
    with pytest.raises(ebmdsl.DataError, match="d.txt:3: this line has 1 column, but line 1 has 2"):
        list(pieces_of(model, tmp_path / "d.txt", Reading(), size=1))
