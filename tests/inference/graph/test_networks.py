"""UAI and BIF files: reading them, solving them, and writing a model as one."""

import gzip
import itertools
import json
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import ebmdsl
from ebmdsl import Inference
from ebmdsl.inference.graph import standard_tasks
from ebmdsl.program.options import METHODS
from tests.support.commands import run_ebmdsl
from tests.support.enumeration import softmin
from tests.support.networks import network, spin_glass
from tests.support.random_graphs import agrees_with_labels, all_energies, marginals_of, model_for, random_graph

PAIR = "MARKOV\n3\n2 1 2\n3\n2 2 0\n1 1\n0\n\n4\n0 2 3 2\n1 5e-1\n1 2"
GARDEN = """
// Why is the grass wet?
network "a garden" { property author = nobody ; }
variable rain { type discrete [ 2 ] { yes, no }; property position = (1, 2) ; }
variable hose { type discrete [3] { <5, 5-12, >=12+ }; }
variable grass { type discrete [ 2 ] { Wet/Damp, "bone dry" }; }
probability ( rain ) { table 0.2, 0.8; }
/* The variable itself changes slowest. */
probability ( hose | rain ) { table 0.9 0.5  0.1 0.3  0.0 0.2; }
probability ( grass | rain, hose ) {
  (no, 5-12) 0.5, 0.5;
  default 0.9, 0.1;
  (no, <5) 0.0, 1.0;
}
"""


def test_the_best_configuration_is_not_the_likeliest_values(tmp_path, backend):
    pair = network(tmp_path, PAIR, backend=backend)
    assert pair.solve("PR").log10 == pytest.approx(math.log10(7))
    assert pair.solve("map").assignment == {0: 0, 1: 0, 2: 1} and pair.solve("MAP").log10 == pytest.approx(
        math.log10(3)
    )
    assert_allclose(np.concatenate(list(pair.solve("MAR").marginals.values())), np.array([3, 4, 7, 2, 5]) / 7)
    assert pair.solve("MMAP", query=[0]).assignment == {0: 1}


@pytest.mark.parametrize(
    "saved",
    [
        PAIR.replace("\n", "\r\n"),
        PAIR.replace(" ", "\t").lower(),
        "\ufeff# made up\n" + PAIR,
        gzip.compress(PAIR.encode(), mtime=0),
    ],
)
def test_a_model_reads_however_it_was_saved(tmp_path, saved):
    assert network(tmp_path, saved).solve("PR").log10 == pytest.approx(math.log10(7))


@pytest.mark.parametrize(
    ("text", "total"), [("1 2 1", 5), ("1\n1 2 1\n", 5), ("0", 7), ("1 0", 7), ("", 7), ("2 0 0\n2 0", 0)]
)
def test_evidence_in_both_dialects(tmp_path, text, total):
    (tmp_path / "e").write_text(text)
    assert 10 ** network(tmp_path, PAIR).solve("PR", tmp_path / "e").log10 == pytest.approx(total)


def test_a_network_that_has_been_solved_can_be_pickled(tmp_path):
    pair = network(tmp_path, PAIR)
    assert pair.solve("PR") == pickle.loads(pickle.dumps(pair)).solve("PR")


def test_weights_beyond_the_range_of_a_float(tmp_path):
    solution = network(tmp_path, "BAYES 1 2 2 1 0 1 0 2 1e-400 3e-400 2 1E+999 1e999").solve("MAR")
    assert solution.log10 == pytest.approx(599 + math.log10(4)) and solution.marginals[0] == pytest.approx([0.25, 0.75])


def test_a_bayesian_network_by_name(tmp_path):
    garden = network(tmp_path, GARDEN, "garden.bif")
    assert garden.variables["hose"] == ["<5", "5-12", ">=12+"] and garden.solve("PR").log10 == pytest.approx(0)
    wet = garden.solve("MAR", {"grass": "Wet/Damp"})
    assert 10**wet.log10 == pytest.approx(0.18 + 0.12 + 0.144) and wet.marginals["rain"][0] == pytest.approx(
        0.18 / 0.444
    )
    assert garden.solve("MAP").assignment == {"rain": "no", "hose": "<5", "grass": "bone dry"}
    with pytest.raises(ebmdsl.UsageError, match="unknown state of rain 'ye'; did you mean 'yes'"):
        garden.solve("MAR", {"rain": "ye"})
    with pytest.raises(ebmdsl.ImpossibleError, match="garden.bif: the evidence is impossible"):
        garden.solve("MAR", {"rain": "yes", "hose": ">=12+"})


@pytest.mark.parametrize(
    ("name", "old", "new", "message"),
    [
        ("m.uai", "MARKOV", "MRF", "m.uai:1: a UAI model starts with MARKOV or BAYES"),
        ("m.uai", "2 2 0", "2 3 0", "m.uai:5: a variable of factor 0 must be from 0 to 2, not '3'"),
        ("m.uai", "\n4\n", "\n3\n", "m.uai:9: the number of entries of table 0, by its scope, must be 4"),
        ("m.uai", "2 3 2", "2 -3 2", "m.uai:10: a table holds weights, which are numbers from 0 up; not '-3'"),
        ("m.uai", "2 3 2", "2 nan 2", "not 'nan'"),
        ("m.uai", "\n1 2", "\n1", "m.uai:12: the file ends too soon, at table 2"),
        ("m.uai", "\n1 2", "\n1 2 7", "m.uai:12: '7' follows the last table"),
        ("m.bif", "default 0.9, 0.1;", "", r"m.bif:14: the table of 'grass' has no row for \(yes, <5\)"),
        ("m.bif", "(no, 5-12)", "(no, 5-13)", "m.bif:11: unknown state of hose '5-13'; did you mean '5-12'"),
        ("m.bif", "(no, 5-12)", "(no, <5)", "m.bif:13: these states of the parents already have a row"),
        ("m.bif", "0.2, 0.8;", "0.2;", "m.bif:7: expected 2 probabilities, not 1"),
        ("m.bif", "[3]", "[2]", "m.bif:5: 'hose' should have 2 different states"),
        ("m.bif", "probability ( rain ) { table 0.2, 0.8; }", "", "'rain' has no probability block"),
    ],
)
def test_faults_name_their_line(tmp_path, name, old, new, message):
    with pytest.raises(ebmdsl.DataError, match=message):
        network(tmp_path, (PAIR if name == "m.uai" else GARDEN).replace(old, new), name)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 2", "e:1: the value of variable 2 must be from 0 to 1"),
        ("2 1 0 0 1 0 1", "the evidence of one sample|twice"),
    ],
)
def test_faults_in_evidence(tmp_path, text, message):
    (tmp_path / "e").write_text(text)
    with pytest.raises(ebmdsl.DataError, match=message):
        network(tmp_path, PAIR).solve("PR", tmp_path / "e")


@settings(max_examples=300)
@given(st.sampled_from([("m.uai", PAIR), ("m.bif", GARDEN)]), st.randoms(use_true_random=False))
def test_a_damaged_file_is_solved_or_gets_a_message(tmp_path, file, random):
    name, text = file
    place, piece = random.randrange(len(text)), random.choice([*'{}();,|" \n019-e', "", "rain", "99999999999"])
    try:
        assert network(tmp_path, text[:place] + piece + text[place + random.randrange(3) :], name).solve("PR").exact
    except ebmdsl.DataError as error:
        assert name in str(error)


@given(st.integers(0, 10**6))
def test_an_exported_sample_has_the_same_answers(tmp_path, seed):
    sample = random_graph(seed, hard=0.1)
    energies, count = all_energies(sample), len(sample["y"])
    written = model_for().export([random_graph(0), sample], tmp_path / "m.uai", sample=1, clamp=True)
    assert written["variables"] == {"y": [0, count], "z": [count, energies.ndim]}
    loaded, clamped = (
        ebmdsl.load_network(tmp_path / "m.uai"),
        np.where(agrees_with_labels(sample, energies), energies, np.inf),
    )

    def energy(*arguments):
        return written["shift"] - math.log(10) * loaded.solve(*arguments).log10

    assert_allclose([energy("PR"), energy("PR", written["evidence"])], [softmin(energies), softmin(clamped)])
    if energies.min() < np.inf:
        summed = min(map(softmin, energies.reshape(3**count, -1)))
        assert_allclose([energy("MAP"), energy("MMAP", None, range(count))], [energies.min(), summed])
        assert_allclose(list(loaded.solve("MAR").marginals.values())[:count], marginals_of(energies, count), atol=1e-9)


def test_large_energies_are_shifted_and_never_written_as_zero(tmp_path):
    model = ebmdsl.compile(source="output y : 3\nfactor f: [800, 801, 1800][y]")
    with pytest.warns(ebmdsl.EbmWarning, match="other tools may take them for 0"):
        assert model.export([{}], tmp_path / "m.uai")["shift"] == 800
    solution = ebmdsl.load_network(tmp_path / "m.uai").solve("PR", {0: 2})
    assert solution.log10 == pytest.approx(-1000 / math.log(10))


@pytest.mark.parametrize(
    ("task", "query"), [("PR", None), ("MAR", None), ("MAP", None), ("MMAP", range(16)), ("MMAP", [0])]
)
def test_an_approximate_answer_is_marked_and_lies_within_its_bounds(tmp_path, task, query):
    glass = network(tmp_path, spin_glass(8))
    found, true = (glass.solve(task, None, query, None, Inference(memory=memory)) for memory in (0.01, 100))
    assert true.exact and not found.exact and found.bounds[0] - 1e-9 <= true.log10 <= found.bounds[1] + 1e-9
    if task.endswith("MAP"):
        assert glass.solve("PR", found.assignment).log10 == pytest.approx(true.log10, abs=0.3)


@pytest.mark.parametrize("task", standard_tasks.TASKS)
@pytest.mark.parametrize("ticks", [3, 30, 300])
def test_whenever_time_runs_out_there_is_an_answer(tmp_path, monkeypatch, task, ticks):
    glass, query = network(tmp_path, spin_glass(40)), range(0, 1600, 2) if task == "MMAP" else None
    monkeypatch.setattr("time.monotonic", itertools.count().__next__)
    solution = glass.solve(task, query=query, time_limit=ticks)
    assert not solution.exact and solution.bounds[0] <= solution.log10 <= solution.bounds[1]
    assert_allclose([row.sum() for row in solution.marginals.values()], 1)
    if task == "MAP":
        assert glass.solve("PR", solution.assignment).log10 == pytest.approx(solution.log10)


def test_the_command_prints_the_uai_result_format(tmp_path):
    for name, text in {
        "m.uai": PAIR,
        "g.bif": GARDEN,
        "no.evid": "2 0 0 2 0",
        "q": "2 2 0",
        "wide.uai": spin_glass(30),
    }.items():
        (tmp_path / name).write_text(text)

    def run(line, status=0):
        return run_ebmdsl(f"solve {line}", cwd=tmp_path, status=status)

    assert run("m.uai --task PR --evidence no.evid").stdout == "PR\n-inf\n"
    assert run("m.uai --task MAR --observe 2=1").stdout == "MAR\n3 2 0.6 0.4 1 1 2 0 1\n"
    assert run("m.uai --task MAP --time-limit 5").stdout == "MAP\n3 0 0 1\n"
    assert run("m.uai --task MMAP --query q").stdout == "MMAP\n2 2 1 0 0\n"
    assert json.loads(run("g.bif --task MMAP --ask rain --json").stdout)["assignment"] == {"rain": "no"}
    assert "the evidence is impossible" in run("m.uai --task MAP --evidence no.evid", 1).stderr
    assert "MMAP needs a query" in run("m.uai --task MMAP", 2).stderr
    assert "this answer is approximate, by TRW-S" in run("wide.uai --task MAP --time-limit 0.2").stderr
    assert "exact inference needs" in run("wide.uai --task PR --inference exact", 1).stderr


@pytest.mark.parametrize("task", standard_tasks.TASKS)
@pytest.mark.parametrize("method", METHODS)
def test_every_method_answers_every_task(tmp_path, task, method):
    glass, query = network(tmp_path, spin_glass(3)), [0, 4] if task == "MMAP" else None
    found, true = (glass.solve(task, {1: 0}, query, inference=name) for name in (method, "exact"))
    assert found.bounds[0] - 1e-9 <= true.log10 <= found.bounds[1] + 1e-9
