"""BIF, UAI and OpenFst text in the forms that pgmpy, pyAgrum and fstprint write."""

import numpy as np
import pytest

import ebmdsl
from ebmdsl.inference.lattice import openfst
from tests.support.commands import run_ebmdsl

# P(risk = first) = 0.2 * (0.6 * 0.9 + 0.4 * 0.8) + 0.3 * (0.6 * 0.7 + 0.4 * 0.6) + 0.5 * (0.6 * 0.5 + 0.4 * 0.45)
RISK = [0.61, 0.39]
VARIABLES = """network my net {
}
variable age group {
    type discrete [ 3 ] { very young, (18, 65], old (65+) };
    property position = (1, {2}) ;
}
variable risk { type discrete [ 2 ] { False, True }; }
variable smoker { type discrete [ 2 ] { 1, 2 }; }
"""
TABLES = """probability ( age group ) { table 0.2, 0.3, 0.5 ; }
probability ( risk | age group, smoker ) {
    ( very young, 1 ) 0.9, 0.1;
    ( very young, 2 ) 0.8, 0.2;
    ( (18, 65], 1 ) 0.7, 0.3;
    ( (18, 65], 2 ) 0.6, 0.4;
    ( old (65+), 1 ) 0.5, 0.5;
    ( old (65+), 2 ) 0.45, 0.55;
}
probability ( smoker ) { table 0.6 0.4; }
"""
UAI = {
    "standard": "BAYES 3  3 2 2  3  1 0  3 0 2 1  1 2\n3 .2 .3 .5\n12 .9 .1 .8 .2 .7 .3 .6 .4 .5 .5 .45 .55\n2 .6 .4",
    "pgmpy": "BAYES 3  3 2 2  3  1 0  3 2 0 1  1 2\n3 .2 .3 .5\n12 .9 .8 .7 .6 .5 .45 .1 .2 .3 .4 .5 .55\n2 .6 .4",
    "pyagrum": "BAYES\n3\n3 2 2 \n3\n1 0   # age\n3 0 2 1   # risk\n1 2   # smoker\n"
    "3 .2 .3 .5\n12 .9 .1 .7 .3 .5 .5 .8 .2 .6 .4 .45 .55\n2 .6 .4",
}


def loaded(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text)
    return ebmdsl.load_network(tmp_path / name, "numpy", **options)


@pytest.mark.parametrize(
    "text",
    [
        VARIABLES + TABLES,
        TABLES + VARIABLES,
        (VARIABLES + TABLES).replace(", 0", "/* a; } */, 0").replace(";\n", ";// it's \"b\n"),
        VARIABLES + TABLES.replace("smoker", "SMOKER").replace("very young", '"very young"'),
    ],
    ids=["plain", "tables first", "comments", "case and quotes"],
)
def test_bif_with_free_text_for_names(tmp_path, text):
    network = loaded(tmp_path, "n.bif", text)
    assert network.variables["age group"] == ["very young", "(18, 65]", "old (65+)"]
    assert network.solve("MAR").marginals["risk"] == pytest.approx(RISK)


def test_bif_without_commas(tmp_path):
    text = 'variable "a" { type discrete[2] { "x y" z }; } variable b { type discrete[2] { u v }; }'
    text += 'probability ( "a" ) { table 0.5 0.5; } probability ( b "a" ) { table 0.9 0.3 0.1 0.7; }'
    assert loaded(tmp_path, "n.bif", text).solve("MAR", {"a": "x y"}).marginals["b"] == pytest.approx([0.9, 0.1])


def test_a_number_as_evidence_is_a_name_before_it_is_a_place(tmp_path):
    network = loaded(tmp_path, "n.bif", VARIABLES + TABLES)
    for smoker in (1, "1", 1.0, np.int64(1)):
        best = network.solve("MAP", {"smoker": smoker, "age group": 1, "risk": True}).assignment
        assert best == {"age group": "(18, 65]", "risk": "True", "smoker": "1"}
    for evidence in ({"smoker": 0}, {"age group": 3}, {"age group": True}):
        with pytest.raises(ebmdsl.UsageError, match="unknown state"):
            network.solve("MAP", evidence)


@pytest.mark.parametrize("order", UAI)
def test_a_stated_table_order(tmp_path, order):
    assert loaded(tmp_path, "n.uai", UAI[order], table_order=order).solve("MAR").marginals[1] == pytest.approx(RISK)


def test_table_orders_that_show(tmp_path):
    assert loaded(tmp_path, "n.uai", UAI["standard"]).solve("MAR").marginals[1] == pytest.approx(RISK)
    with pytest.warns(ebmdsl.EbmWarning, match="n.uai:3: .*table 1 .*--table-order pgmpy"):
        assert loaded(tmp_path, "n.uai", UAI["pgmpy"]).solve("MAR").marginals[1] == pytest.approx(RISK)
    with pytest.warns(ebmdsl.EbmWarning, match="n.uai:9: .*--table-order pyagrum"):
        assert loaded(tmp_path, "n.uai", UAI["pyagrum"]).solve("MAR").marginals[1] == pytest.approx(RISK)
    markov = "MARKOV\n2 # nbr Nodes\n2 3 \n1 # nbr Factors \n2 0 1 \n\n6 # {0, 1}\n  1 2 \n  3 4 \n  5 5 \n"
    with pytest.warns(ebmdsl.EbmWarning, match="n.uai:8: .*--table-order pyagrum"):
        assert loaded(tmp_path, "n.uai", markov).solve("MAR").marginals[0] == pytest.approx([0.45, 0.55])
    with_evidence = UAI["standard"].replace(".6 .4", ".6 0")
    assert loaded(tmp_path, "n.uai", with_evidence).solve("MAR").marginals[2] == pytest.approx([1, 0])


def test_the_command_takes_mpe_and_an_order(tmp_path):
    (tmp_path / "n.uai").write_text(UAI["pyagrum"])
    result = run_ebmdsl("solve n.uai --task MPE --table-order pyagrum --observe 1=1 --backend numpy", tmp_path)
    assert result.stdout == "MPE\n3 2 1 0\n" and not result.stderr


@pytest.mark.parametrize("order", UAI)
def test_an_exported_graph_means_the_same_in_every_order(tmp_path, order):
    source = "output a : 2\noutput b : 3\noutput c : 4\nfactor f: a * b * b - b * c + a * b * c / 3"
    model = ebmdsl.compile(source=source, backend="numpy", dtype="float64")
    model.export([{}], tmp_path / "m.uai")
    found = ebmdsl.load_network(tmp_path / "m.uai", "numpy", table_order=order).solve("MAR").marginals
    for number, expected in enumerate(model.marginals([{}])[0].values()):
        assert found[number] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("0\t1\t2\t2\n1\t2\t1\t1\n2", [("2",), 0, ("1",), 0]),
        ("0\t1\t2\t2\t0.5\n1\t2\t1\t1\n2", [("2",), 0.5, ("1",), 0]),
        ("0 1 a a\n1 2 <eps> <eps> 3\n2", [("a",), 0, ("<eps>",), 3]),
        ("0 1 2 2\n1 2 1\n2", [("2",), 2, ("1",), 0]),
        ("0 1 2 2\n1 2 1 3\n2", [("2",), 2, ("1",), 3]),
        ("0 1 2 2.0\n1 2 1 1\n2", [("2",), 2, ("1",), 1]),
    ],
)
def test_an_acceptor_with_each_label_once_or_twice(text, expected):
    *arcs, _ = openfst.parse(text.split("\n"), symbols=1)
    assert [part for arc in arcs for part in (arc.symbols, arc.weight)] == expected


def test_a_transducer_is_no_acceptor():
    with pytest.raises(ValueError, match="line 2 .* use transducer"):
        openfst.parse(["0 1 1 1 0.5", "1 2 1 2", "2"], symbols=1)
