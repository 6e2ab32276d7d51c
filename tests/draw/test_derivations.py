"""Pictures of charts: a derivation as a tree, and a path whose arcs set elements."""

import itertools

import ebmdsl
from ebmdsl.draw.render import Request, scene_of
from tests.support.paths import MODELS


def draw(name, **options):
    model = ebmdsl.compile(MODELS / f"{name}.ebm")
    return scene_of(model.compilation.graph, Request(None, **options), model)


def test_a_derivation_is_a_tree_of_states_with_what_they_set():
    scene = draw("rna", data=[{"base": list("GGAAACC")}], answer=True)
    below = {node.text: [edge.second.text for edge in scene.edges if edge.first is node] for node in scene.nodes}
    assert below["(0, 7)\nmate[0] = 6\nmate[6] = 0"] == ["(1, 6)\nmate[1] = 5\nmate[5] = 1", "(7, 7)"]
    assert all(edge.first.at.imag < edge.second.at.imag for edge in scene.edges)
    for first, second in itertools.combinations(scene.nodes, 2):
        gap, reach = first.at - second.at, (first.extent + second.extent) / 2
        assert abs(gap.real) > reach.real or abs(gap.imag) > reach.imag
    assert "base = G G A A A C C" in scene.notes


def test_a_large_derivation_is_cut_and_needs_no_data():
    scene = draw("cky", sizes={"T": 6}, limit=7)
    assert sum(node.kind == "value" for node in scene.nodes) <= 7 and "of 22 states" in scene.omissions[0]


def test_a_path_that_sets_elements_is_drawn_as_a_lattice():
    scene = draw("global_alignment", data=[{"a": list("HEA"), "b": list("HA")}], answer=True)
    assert "It sets partner = 1 0 2" in scene.notes and "2 / −5" in [text.text for text in scene.texts]


def test_pictures_once_generated_code_runs(generated):
    assert draw("rna", data=[{"base": "GAAAC"}], answer=True).nodes[0].text == "(0, 5)\nmate[0] = 4\nmate[4] = 0"
    assert draw("warp", sizes={"T": 3, "S": 2}).edges and draw("local_alignment", sizes={"N": 2, "L": 2}).edges
