"""A string as a row of labels."""

import numpy as np
import pytest

import ebmdsl

SOURCE = """
domain Base = {A, C, G, U}
size N
input x[N] : Base
output y[N] : Base
factor f for n in N: (n + 1) * (x[n] == y[n]) + 10 * (x[n] == C) + 100 * (y[n] == U)
"""
LISTS = [{"x": list("ACCA"), "y": list("AUCG")}, {"x": list("GU"), "y": list("GG")}]
STRINGS = {"x": ["ACCA", "GU"], "y": ["AUCG", "GG"]}
ENERGIES = [124, 1]


@pytest.fixture(scope="module")
def model():
    return ebmdsl.compile(source=SOURCE)


@pytest.mark.parametrize(
    "data",
    [
        LISTS,
        [{"x": "ACCA", "y": "AUCG"}, {"x": "GU", "y": "GG"}],
        [{"x": "ACCA", "y": list("AUCG")}, {"x": list("GU"), "y": b"GG"}],
        STRINGS,
        {name: np.array(texts, kind) for (name, texts), kind in zip(STRINGS.items(), "US", strict=True)},
    ],
)
def test_strings_mean_what_lists_do(model, data):
    assert model.energy(data).tolist() == ENERGIES


def test_files(model, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"x": "ACCA", "y": "AUCG"}\n{"x": "GU", "y": "GG"}\n')
    (tmp_path / "a.csv").write_text("x,y\nACCA,AUCG\nGU,GG\n")
    (tmp_path / "rows.csv").write_text("x,y\nA,A\nC,U\nC,C\nA,G\n\nG,G\nU,G\n")
    np.savez(tmp_path / "a.npz", **STRINGS)
    for path in tmp_path.iterdir():
        assert model.energy(path).tolist() == ENERGIES
    (tmp_path / "gap.csv").write_text("x,y\nAC,U?\n")
    assert model.predict(tmp_path / "gap.csv", clamp=True)[0]["y"] == ["U", "A"]


def test_rows_of_digits_and_learned_characters():
    grid = ebmdsl.compile(source="size H, W\noutput y[H, W] : 3\nfactor f for h in H, w in W: y[h, w] * (h + 1)")
    assert grid.energy([{"y": ["012", "100"]}]).tolist() == [5]
    letters = ebmdsl.compile(
        source="domain L = auto\nsize N\noutput y[N] : L\nparam w[L]\nfactor f for n in N: w[y[n]]\nloss nll()"
    )
    letters.fit([{"y": "be\u0301\u00e9"}], epochs=3)
    assert letters.predict([{"N": 2}])[0]["y"] == ["\u00e9"] * 2


@pytest.mark.parametrize(
    ("source", "data", "message"),
    [
        (SOURCE, [{"x": "AC"}, {"x": "ACT"}], r"sample 1: input x\[2\] is 'T': Base has the values"),
        (SOURCE.replace("G, U", "U, gap"), [{"x": "AC"}], "a list is needed, since the label 'gap' of Base is not one"),
        ("size N\noutput y[N] : 12\nfactor f: sum(y)", [{"y": "11"}], "values up to 11 have several digits"),
        (SOURCE, {"x": ["A", "C"]}, "put a single sample in a list"),
    ],
)
def test_what_is_refused(source, data, message):
    with pytest.raises(ebmdsl.DataError, match=message):
        ebmdsl.compile(source=source).predict(data)
