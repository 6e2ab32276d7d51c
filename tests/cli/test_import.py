"""Networks as models: `import`, training with gaps, `export` as BIF, and `solve` by name."""

import itertools
import json
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ebmdsl
from ebmdsl.data.formats import bif
from ebmdsl.data.formats.by_suffix import read_network
from ebmdsl.data.formats.factors import FactorList
from ebmdsl.data.formats.network_source import NetworkSource
from tests.support.commands import run_ebmdsl

PLAIN_NAMES = ["a", "b", "c", "d", "e"]
AWKWARD_NAMES = ["log", "my var", "my_var", "2x", "not", "a", "a_table", "a_states", "E", "é"]
STATES = ["yes", "no", "<5", "(0, 5]", "very young", "None", "#", "a'b", "\\"]


def random_network(seed, names=PLAIN_NAMES, states=("s0", "s1", "s2")):
    """A network with some zeros, and its joint distribution."""
    random = np.random.default_rng(seed)
    counts, order = random.integers(2 if names is PLAIN_NAMES else 1, 4, 5).tolist(), random.permutation(5).tolist()
    scopes = [[*random.permutation(order[:n])[: random.integers(4)].tolist(), child] for n, child in enumerate(order)]
    tables, joint = [], np.ones(counts)
    for scope in scopes:
        weights = random.uniform(0.1, 1, [counts[v] for v in scope])
        weights[..., 1:] *= random.random(weights[..., 1:].shape) > 0.15
        weights /= weights.sum(-1, keepdims=True)
        joint = np.einsum(joint, range(5), weights, scope, range(5))
        with np.errstate(divide="ignore"):
            tables.append(-np.log(weights))
    labels = [random.permutation(states)[:count].tolist() for count in counts]
    return FactorList(counts, scopes, tables, random.permutation(names)[:5].tolist(), labels, order), joint


def saved(network, path):
    path.write_text(bif.write(network, "net", 17), encoding="utf-8")
    return path


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.integers(0, 1000))
def test_a_network_survives_import_and_export(tmp_path_factory, seed):
    network, joint = random_network(seed, AWKWARD_NAMES, STATES)
    folder = tmp_path_factory.mktemp("net")
    source = NetworkSource(read_network(saved(network, folder / "in.bif")), "not")
    model = ebmdsl.compile(source=str(source), backend="numpy", dtype="float64")
    samples = [dict(zip(source.variables, values, strict=True)) for values in itertools.product(*network.states)]
    assert np.exp(-model.energy(samples)) == pytest.approx(joint.reshape(-1), abs=1e-10)
    model.export([{}], folder / "out.bif")
    again = read_network(folder / "out.bif")
    assert again.names == source.variables and again.states == network.states
    for factor, child in enumerate(network.children):
        (parents, table), (found_parents, found) = network.conditional(factor), again.conditional(child)
        assert found_parents == parents and np.exp(-found) == pytest.approx(np.exp(-table), abs=1e-10)


def test_pyagrum_reads_the_same_tables(tmp_path):
    with warnings.catch_warnings(action="ignore"):  # of its bindings
        import pyagrum
    network, _ = random_network(3)
    saved(network, tmp_path / "in.bif")
    run_ebmdsl("import in.bif -o net.ebm", tmp_path)
    assert "not trained" in run_ebmdsl("export net.ebm -o out.bif", tmp_path).stderr
    theirs = pyagrum.loadBN(str(tmp_path / "out.bif"))
    for scope, table in zip(network.scopes, network.tables, strict=True):
        for place in np.ndindex(table.shape):
            setting = {network.names[v]: network.states[v][at] for v, at in zip(scope, place, strict=True)}
            assert theirs.cpt(network.names[scope[-1]])[setting] == pytest.approx(np.exp(-table[place]), abs=1e-6)
    assert "is there already" in run_ebmdsl("import in.bif -o net.ebm", tmp_path, 1).stderr


def test_training_with_gaps_ends_where_em_does(tmp_path):
    uniform = [np.full(2, np.log(2)), np.full((2, 2), np.log(2))]
    saved(FactorList([2, 2], [[0], [0, 1]], uniform, ["a", "b"], [["u", "v"]] * 2, [0, 1]), tmp_path / "n.bif")
    rows = ["u,u"] * 5 + ["u,v"] * 2 + ["v,u", "v,v", "v,v", ",u", ",u", ",v", "v,"]
    (tmp_path / "d.csv").write_text("\n".join(["a,b", *rows]))
    for line in ("import n.bif", "train n.ebm --data d.csv -o n.safetensors", "export n.safetensors -o out.bif"):
        run_ebmdsl(line, tmp_path)
    fits = np.array([np.outer(*([cell in ("", state) for state in "uv"] for cell in row.split(","))) for row in rows])
    joint = np.full((2, 2), 0.25)
    for _ in range(200):
        joint = (fits * joint / (fits * joint).sum((1, 2), keepdims=True)).mean(0)
    found = ebmdsl.load_network(tmp_path / "out.bif").solve("MAR", query=["a", "b"], joint=True).joint
    assert found == pytest.approx(joint, abs=2e-3)


@pytest.mark.parametrize(
    ("text", "is_bayesian"),
    [
        ("BAYES 3 2 1 2 3 1 0 2 0 1 3 0 1 2  2 .3 .7  2 1 1  4 .1 .9 .6 .4", True),
        ("BAYES 2 2 2 2 1 0 2 0 1  2 .3 .7  4 .1 0 .6 0", False),
        ("MARKOV 3 2 3 1 3 0 2 1 0 1 2  1 5  6 1 2 0 4 1e-400 6  1 3", False),
    ],
)
def test_a_uai_file_keeps_its_total_weight(tmp_path, text, is_bayesian):
    (tmp_path / "n.uai").write_text(text)
    source = NetworkSource(read_network(tmp_path / "n.uai"), "n")
    model = ebmdsl.compile(source=str(source), backend="numpy", dtype="float64")
    total = ebmdsl.load_network(tmp_path / "n.uai", "numpy").solve("PR", {0: 1}).log10
    assert source.is_bayesian == is_bayesian
    assert model.free_energy([{"x0": 1}], clamp=True)[0] == pytest.approx(-total * np.log(10))


def test_a_chain_of_conditionals_is_a_network_however_it_is_written(tmp_path):
    chain = "output y[3] : 2\nconst P = [[0.9, 0.1], [0.1, 0.9]]\nfactor step for t in 3: -log(P[y[t-1], y[t]])\n"
    ebmdsl.compile(source=f"{chain}factor first: y[0]").export([{}], tmp_path / "c.bif")
    network = read_network(tmp_path / "c.bif")
    assert network.names == ["y_0", "y_1", "y_2"] and network.scopes == [[0], [1, 0], [2, 1]]
    assert np.exp(-network.tables[0][1]) == pytest.approx(1 / (1 + np.e))
    with pytest.raises(ebmdsl.UsageError, match="is not the distribution of one variable"):
        ebmdsl.compile(source=f"{chain}factor ring: y[0] * y[2]").export([{}], tmp_path / "d.bif")


def test_a_conditional_may_be_a_product_of_factors_with_its_normaliser_apart(tmp_path):
    source = """output a : 2
output b : 3
const S = [[0.5, 2, 1], [3, 0, 1]]
factor prior: a
factor score: S[a, b]
factor bias: 0.3 * b
factor normaliser: logsumexp(-S[a, k] - 0.3 * k for k in 3)"""
    model = ebmdsl.compile(source=source, backend="numpy", dtype="float64")
    model.export([{}], tmp_path / "n.bif")
    found = ebmdsl.load_network(tmp_path / "n.bif", "numpy").solve("MAR", query=["a", "b"], joint=True)
    energies = np.array([[0.5, 2, 1], [3, 0, 1]]) + 0.3 * np.arange(3)
    rows = np.exp(-energies) / np.exp(-energies).sum(1, keepdims=True)
    assert found.joint == pytest.approx(rows * np.array([[np.e], [1]]) / (1 + np.e))


def test_a_joint_posterior_solves_once_for_each_setting_even_an_impossible_one(tmp_path, monkeypatch):
    (tmp_path / "n.uai").write_text("MARKOV 2 3 2 1 2 0 1 6 1 3 0 0 2 2")
    network, calls, solve = ebmdsl.load_network(tmp_path / "n.uai", "numpy"), [], ebmdsl.Network._solve
    monkeypatch.setattr(ebmdsl.Network, "_solve", lambda *given: calls.append(1) or solve(*given))
    found = network.solve("MAR", query=[0, 1], joint=True)
    assert found.exact and found.joint == pytest.approx(np.array([[1, 3], [0, 0], [2, 2]]) / 8) and len(calls) == 4
    with pytest.raises(ebmdsl.ImpossibleError, match="the evidence is impossible"):
        network.solve("MAR", {0: 1}, [0, 1], joint=True)


@pytest.mark.parametrize("seed", range(6))
def test_joint_posteriors_with_soft_evidence(tmp_path, seed):
    network, joint = random_network(seed)
    names, states = network.names, network.states
    likelihoods = np.random.default_rng(seed).uniform(0, 3, network.counts[1])
    soft = dict(zip(states[1], likelihoods, strict=True)) if seed % 2 else likelihoods
    seen = joint.sum((1, 2, 3, 4)).argmax()
    evidence, opened = (
        {names[0]: states[0][seen], names[1]: soft},
        ebmdsl.load_network(saved(network, tmp_path / "n.bif")),
    )
    found = opened.solve("MAR", evidence, [names[3], names[0], names[1]], joint=True)
    weights = np.einsum("abcde,a,b->dab", joint, np.arange(network.counts[0]) == seen, likelihoods)
    assert found.exact and found.joint == pytest.approx(weights / weights.sum())
    assert list(found.marginals) == [names[3], names[0], names[1]]
    assert found.marginals[names[1]] == pytest.approx(found.joint.sum((0, 1)))
    assert opened.solve("PR", evidence).log10 == pytest.approx(np.log10(weights.sum()))
    for wrong in ([1] * 4, [0] * network.counts[1], [-1] * network.counts[1], {states[1][0]: 1}, ["x"]):
        with pytest.raises(ebmdsl.UsageError, match="soft evidence"):
            opened.solve("MAR", {names[1]: wrong})


def test_a_joint_posterior_needs_some_variables_and_not_too_many(tmp_path):
    (tmp_path / "n.uai").write_text(f"MARKOV 40 {'2 ' * 40} 1 1 0 2 1 3")
    (tmp_path / "none.query").write_text("0")
    network = ebmdsl.load_network(tmp_path / "n.uai", "numpy")
    assert network.solve("MAR", query=np.arange(2), joint=True).joint[1] == pytest.approx([0.375] * 2)
    with pytest.raises(ebmdsl.UsageError, match="lists its variables"):
        network.solve("MAR", query=tmp_path / "none.query", joint=True)
    with pytest.raises(ebmdsl.UsageError, match="too large"):
        network.solve("MAR", dict.fromkeys(range(39), 0), range(40), joint=True)


def test_bif_is_not_written_with_one_name_for_two_variables(tmp_path):
    model = ebmdsl.compile(source="output y[1] : 2\noutput y_0 : 2\nfactor f: y[0]\nfactor g: y_0", backend="numpy")
    with pytest.raises(ebmdsl.UsageError, match="two would be written as y_0"):
        model.export([{}], tmp_path / "n.bif")


def test_solve_prints_names(tmp_path):
    tables = [-np.log([0.2, 0.8]), -np.log([[0.9, 0.1], [0.3, 0.7]])]
    rain = FactorList([2, 2], [[0], [0, 1]], tables, ["rain", "grass"], [["yes", "no"], ["wet", "dry"]], [0, 1])
    saved(rain, tmp_path / "n.bif")

    def lines(options):
        return [line.split() for line in run_ebmdsl(f"solve n.bif {options}", tmp_path).stdout.splitlines()]

    assert lines("--ask rain --observe grass=wet") == [["rain", "yes", "0.428571"], ["rain", "no", "0.571429"]]
    assert lines("--task MMAP --ask rain --likelihood rain=9,1") == [["rain", "yes"]]
    assert lines("--ask grass --ask rain --joint")[:2] == [["grass", "rain", "probability"], ["wet", "yes", "0.18"]]
    record = json.loads(run_ebmdsl("solve n.bif --ask rain --ask grass --joint --json", tmp_path).stdout)
    assert np.array(record["joint"]) == pytest.approx(np.array([[0.18, 0.02], [0.24, 0.56]]))
