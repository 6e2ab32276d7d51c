"""The directed and undirected views, and graphs in two rows or in slices."""

import itertools
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ebmdsl
from ebmdsl.data.formats import bif
from ebmdsl.data.formats.factors import FactorList
from ebmdsl.data.formats.network_source import NetworkSource
from ebmdsl.draw.render import Request, plates_as_svg, scene_of_network
from tests.support.commands import run_ebmdsl
from tests.support.scenes import bundled, draw, nodes, overlaps, words

CHAIN = {("y[0]", "y[1]"), ("y[1]", "y[2]")}
EMISSIONS = {(f"y[{t}]", f"x[{t}]") for t in range(3)}


def arrows(scene):
    return {(edge.first.key, edge.second.key) for edge in scene.edges if edge.has_arrow}


def lines(scene):
    return {frozenset((edge.first.key, edge.second.key)) for edge in scene.edges if edge.kind != "cut"}


def random_network(count, seed):
    """A Bayesian network whose variables are not listed in their causal order, and its arcs."""
    random = np.random.default_rng(seed)
    order, names = random.permutation(count).tolist(), [f"v{n}" for n in range(count)]
    scopes = [[*random.permutation(order[:n])[: random.integers(4)].tolist(), child] for n, child in enumerate(order)]
    tables = [-np.log(random.dirichlet([1, 1], [2] * (len(scope) - 1))) for scope in scopes]
    arcs = {(names[parent], names[scope[-1]]) for scope in scopes for parent in scope[:-1]}
    return FactorList([2] * count, scopes, tables, names, [["no", "yes"]] * count, order), arcs


@settings(max_examples=6)
@given(st.integers(1, 30), st.integers(0, 99))
def test_a_file_gives_its_arcs_and_its_moral_graph(count, seed):
    network, arcs = random_network(count, seed)
    directed, undirected = (scene_of_network(network, "n", Request(view)) for view in (None, "undirected"))
    assert arrows(directed) == arcs and not arrows(undirected)
    married = {
        frozenset(f"v{v}" for v in pair) for scope in network.scopes for pair in itertools.combinations(scope, 2)
    }
    assert lines(undirected) == married
    assert overlaps(directed) == overlaps(undirected) == []


def test_an_imported_network_gives_the_arcs_of_its_file():
    network, arcs = random_network(18, seed=1)
    model = ebmdsl.compile(source=str(NetworkSource(network, "n")), backend="numpy")
    assert arrows(draw(model)) == arcs and plates_as_svg(model.compilation.graph).startswith("<svg")


def test_a_large_network_is_cut():
    scene = scene_of_network(random_network(300, seed=0)[0], "n", Request("undirected"))
    assert scene.omissions == ["120 of 300 variables are drawn"] and any(edge.kind == "cut" for edge in scene.edges)


@pytest.mark.parametrize(
    ("name", "consts", "expected"),
    [
        ("hmm", {}, CHAIN | EMISSIONS),
        ("gaussian_hmm", {"inputs": 2}, CHAIN | EMISSIONS),
        ("kalman", {}, {tuple(end.replace("y", "z") for end in arc) for arc in CHAIN | EMISSIONS}),
        ("label_bias", {"local": 1}, CHAIN | {arc[::-1] for arc in EMISSIONS}),
    ],
)
def test_locally_normalised_models_are_directed(name, consts, expected):
    assert arrows(draw(bundled(name, **consts), "directed", sizes={"T": 3})) == expected


@pytest.mark.parametrize(
    ("energy", "is_conditional"),
    [
        ("abs(b - a)", True),
        ("(b - a) ** 2 * exp(-2 * a) / 2 + a", True),
        ("(b - a) ** 2 * exp(-2 * a) / 2 + abs(b) / 9", False),
        ("b ** 4 + a * b", False),
    ],
)
def test_a_real_variable_is_integrated(energy, is_conditional):
    source = f"output a : real in [-1, 1]\noutput b : real\nfactor first: a ** 4\nfactor second: {energy}"
    model = ebmdsl.compile(source=source, backend="numpy")
    if is_conditional:
        assert arrows(draw(model, "directed")) == {("a", "b")}
    else:
        with pytest.raises(ebmdsl.UsageError, match="factor 'second' gives none for b"):
            draw(model, "directed")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ocr", "factor 'emit' with factor 'link' gives none for y"),  # though its parameters start at 0
        ("label_bias", "factor 'move' gives none"),
        ("denoise", "try the view undirected"),
        ("faces", "gives none"),  # whose threshold outweighs the net's energy at any parameters that are tried
        ("face_pose", "factor 'distance' gives none"),
        ("ctc", "is a lattice"),
    ],
)
def test_other_models_are_not_directed(name, message):
    with pytest.raises(ebmdsl.UsageError, match=message):
        draw(bundled(name), "directed")


def test_the_undirected_view_has_no_squares():
    scene = draw(bundled("hmm"), "undirected", sizes={"T": 3})
    assert lines(scene) == set(map(frozenset, CHAIN | EMISSIONS)) and not nodes(scene, "factor") and not arrows(scene)


def test_a_network_shows_its_answer():
    source = "output a : 2\noutput b : 2\nfactor p: -log([0.2, 0.8][a])\nfactor q: -log(0.9 if a == b else 0.1)"
    scene = draw(ebmdsl.compile(source=source, backend="numpy"), "directed", data=[{"b": 0}], clamp=True)
    assert {"a\n0 (0.69)", "b\n0"} < {*words(scene)} and arrows(scene) == {("a", "b")}


@pytest.mark.parametrize(
    ("name", "rows", "count"), [("boltzmann", "output latent", 100), ("parity_code", "forbid output", 12)]
)
def test_a_bipartite_graph_has_two_rows_and_clear_labels(name, rows, count):
    scene = draw(bundled(name), "unrolled")
    upper, lower = (nodes(scene, kind) for kind in rows.split())
    assert len({node.at.imag for node in upper}) == len({node.at.imag for node in lower}) == 1
    assert sum(edge.first in upper + lower and edge.second in upper + lower for edge in scene.edges) == count
    points = np.concatenate([edge.points() for edge in scene.edges])
    for label in [*scene.texts, *nodes(scene, "parameter"), *filter(None, (node.name for node in scene.nodes))]:
        near, half = points - label.at, label.extent / 2
        assert label.text == "×" or not ((abs(near.real) < half.real) & (abs(near.imag) < half.imag)).any()


def test_a_volume_is_drawn_as_slices():
    source = """
        output s[2, 2, 3] : 2
        factor deep for i in 2, j in 2, k in 3: s[i, j, k] * s[i+1, j, k]
        factor wide for i in 2, j in 2, k in 3: s[i, j, k] * s[i, j, k+1]
    """
    scene = draw(ebmdsl.compile(source=source, backend="numpy"), "unrolled")
    for depth, frame in enumerate(nodes(scene, "plate")):
        inside = [node.key for node in nodes(scene, "output") if frame.contains(np.array(node.at))]
        assert inside == [f"s[{depth},{j},{k}]" for j in range(2) for k in range(3)]
    assert {"s[0, :, :]", "s[1, :, :]"} < {*words(scene)} and len(nodes(scene, "factor")) == 2 * 4 + 1
    assert scene.omissions == ["the factors between slices (deep) are drawn at one site only"]


def test_the_command_takes_network_files(tmp_path):
    (tmp_path / "n.bif").write_text(bif.write(random_network(4, seed=3)[0], "n", 7))
    (tmp_path / "m.uai").write_text("MARKOV 2 2 2 1 2 0 1 4 1 2 3 4")
    assert json.loads(run_ebmdsl("render n.bif --json", cwd=tmp_path).stdout) == {"output": "n.svg"}
    assert (tmp_path / "n.svg").read_bytes() == ebmdsl.load_network(tmp_path / "n.bif").render(
        tmp_path / "p.svg"
    ).read_bytes()
    run_ebmdsl("render m.uai --view junction -o m.dot --backend numpy --label x0=rain", cwd=tmp_path)
    assert "rain, x1" in (tmp_path / "m.dot").read_text()
    assert "not conditional" in run_ebmdsl("render m.uai --view directed", cwd=tmp_path, status=2).stderr


@pytest.mark.parametrize(
    ("energy", "offsets"),
    [
        ("net G = conv1d(4, 3) >> relu >> dense(2)\nfactor f for t in T: G(x)[t, y[t]]", {-1, 0, 1}),
        ("net G = conv1d(4, 3) >> relu >> conv1d(2, 2)\nfactor f for t in T: G(x)[t, y[t]]", {-1, 0, 1, 2}),
        ("factor f for t in T: y[t] * sum(x[t - 2 * k, 0] for k in 2 if t >= 2 * k)", {-2, 0}),
        ("factor f for t in T: y[t] * sum(x[(t + k) % T, 0] for k in T)", range(-5, 6)),
    ],
)
def test_a_window_is_joined_only_to_the_inputs_under_it(energy, offsets):
    model = ebmdsl.compile(source=f"size T\ninput x[T] : real[3]\noutput y[T] : 2\n{energy}", backend="numpy")
    expected = {frozenset((f"y[{t}]", f"x[{s}]")) for t in range(6) for s in range(6) if s - t in offsets}
    assert lines(draw(model, "undirected", sizes={"T": 6})) == expected
