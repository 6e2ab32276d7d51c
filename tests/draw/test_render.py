"""Diagrams: what each view holds. tests/draw/test_render_files.py has the formats and the command."""

import itertools
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import ebmdsl
from ebmdsl.draw import lattice
from ebmdsl.draw.junction import cliques_of
from ebmdsl.draw.notation import NODES, SMALL, THEMES
from tests.support.paths import ROOT
from tests.support.scenes import bundled, draw, nodes, overlaps, words

MODELS = sorted((ROOT / "models").glob("*.ebm"))
CHAIN = """
    domain Sky = {dry, wet, snow}
    size T
    input  x[T] : real[Sky]
    output y[T] : Sky
    factor look for t in T: x[t, y[t]]
    factor stay for t in T: 0.75 * (y[t-1] != y[t])
    forbid thaw for t in T: y[t-1] == snow and y[t] == dry
"""
DAYS = {"x": [[0, 2, 3], [1.5, 0.5, 2], [3, 1.25, 0]], "y": ["dry", "dry", None]}


@pytest.fixture(scope="module")
def chain():
    return ebmdsl.compile(source=CHAIN)


def name_of(node):
    return node.name.text if node.name else node.text


def links(scene):
    edges = (edge for edge in scene.edges if edge.kind == "reads")
    return {(name_of(edge.first), name_of(edge.second), edge.label.text if edge.label else "") for edge in edges}


def scopes(scene):
    found = [[e.second.text for e in scene.edges if e.first is own] for own in nodes(scene, "factor", "forbid")]
    return sorted(" ".join(sorted(own)) for own in found)


def value_of(text):
    return float(text.replace("−", "-"))


@pytest.mark.parametrize("path", MODELS, ids=lambda path: path.stem)
def test_nothing_overlaps_in_a_bundled_model(path):
    model = bundled(path.stem)
    scene = draw(model, legend=False)
    assert overlaps(scene) == [] and not scene.omissions
    for plate, node in itertools.product(nodes(scene, "plate"), nodes(scene, "input", "output", "latent", "factor")):
        corners = node.at + np.array([node.extent, -node.extent]) / 2
        assert plate.contains(corners).all() or not plate.contains(corners).any()
    if not model.compilation.graph.lattice:
        assert overlaps(draw(model, "unrolled")) == []
    assert overlaps(draw(model, "architecture")) == []


def test_plates_show_what_each_factor_reads():
    scene = draw(bundled("ocr"))
    assert links(scene) == {("y", "emit", ""), ("x", "emit", ""), ("y", "link", "t-1"), ("y", "link", "t")}
    assert "t in T" in words(scene)
    factors = nodes(scene, "factor")
    beside = {
        own.text: name_of(min(factors, key=lambda f: abs(f.at + 20 - own.at))) for own in nodes(scene, "parameter")
    }
    assert beside == {"W": "emit", "b": "emit", "A": "link"}


def test_computed_indices_are_on_edges_or_listed():
    assert ("y", "link", "(t+1)%T") in links(draw(bundled("ring")))
    sudoku = draw(bundled("sudoku"))
    assert links(sudoku) == {("cell", rule, "") for rule in ("row", "column", "box")}
    assert "cell[a, j]\ncell[b, j]" in words(sudoku)


def test_the_notation():
    assert [own.text for own in nodes(draw(bundled("ocr_net")), "net")] == ["G"]
    assert [own.text for own in nodes(draw(bundled("vowels")), "latent")] == ["z"]
    assert [own.text for own in draw(bundled("restoration")).nodes if own.has_ring] == ["clean"]
    assert [(e.first.kind, e.second.text) for e in draw(bundled("ctc")).edges if e.has_arrow] == [("lattice", "text")]


def test_the_legend_explains_only_what_is_drawn():
    added = {*words(draw(bundled("vowels"), legend=True))} - {*words(draw(bundled("vowels")))}
    assert added == {"observed", "output", "latent", "factor", "parameter", "repeated"}


@pytest.mark.parametrize("theme", THEMES.values(), ids=THEMES)
def test_text_has_contrast_without_its_hue(theme):
    def luminance(name):
        parts = np.array(list(bytes.fromhex(theme[name][1:]))) / 255
        return ((parts + 0.055) / 1.055) ** 2.4 @ [0.2126, 0.7152, 0.0722] + 0.05

    pairs = [(style.text, style.fill) for style in NODES.values() if style.fill in ("paper", "shade", "tint")]
    for ink, ground in [*pairs, ("muted", "paper"), ("alert", "paper"), ("weight", "paper"), ("paper", "factor")]:
        assert abs(np.log(luminance(ink) / luminance(ground))) > np.log(4.5), (ink, ground)


def test_a_chain_is_a_row():
    scene = draw(bundled("ocr"), sizes={"T": 3})
    assert scopes(scene) == ["x[0] y[0]", "x[1] y[1]", "x[2] y[2]", "y[0] y[1]", "y[1] y[2]"]
    steps = np.diff([own.at for own in nodes(scene, "output")])
    assert steps[0] == pytest.approx(steps[1]) and steps[0].real > 0 and not steps[0].imag


def test_a_grid_is_a_grid():
    scene = draw(bundled("denoise"), sizes={"H": 2, "W": 3})
    at = {own.text: own.at for own in nodes(scene, "output")}
    step = at["0,1"] - at["0,0"]
    assert at == pytest.approx({f"{i},{j}": at["0,0"] + step * complex(j, i) for i in range(2) for j in range(3)})
    assert len(nodes(scene, "factor")) == 6 + 4 + 3


def test_sums_and_data_decide_the_scopes():
    assert "bit[0] bit[1] bit[3] bit[4]" in scopes(draw(bundled("parity_code"), "unrolled"))
    scene = draw(bundled("tree_tagger"), data=[{"form": ["a", "big", "dog"], "head": [3, 3, 0]}])
    assert {"upos[0] upos[2]", "upos[1] upos[2]"} < {*scopes(scene)} and len(scopes(scene)) == 5
    assert "big" in words(scene) and "not trained" in scene.notes[0]


@pytest.mark.parametrize("view", ["unrolled", "trellis", "junction"])
@pytest.mark.parametrize("length", [0, 1])
def test_the_shortest_chains(chain, view, length):
    scene = draw(chain, view, data=[{"x": np.zeros((length, 3))}])
    assert any("y[0]" in text for text in words(scene)) == bool(length)


def test_the_answer_its_marginals_and_energies(chain):
    scene, (answer,), (marginals,) = draw(chain, data=[DAYS]), chain.predict([DAYS]), chain.marginals([DAYS])
    assert answer["y"] == ["dry", "wet", "snow"]
    for t, circle in enumerate(sorted(nodes(scene, "output", "mistake"), key=lambda own: own.at.real)):
        assert [own.text for own in scene.texts if circle.contains(np.array(own.at))] == [f"y[{t}]", answer["y"][t]]
        assert circle.kind == ("mistake" if t == 1 else "output")
    assert {f"{share:.2f}" for share in marginals["y"].max(1)} | {"label: dry"} < {*words(scene)}
    energies = [own.text for own in scene.texts if own.colour == "ink" and re.fullmatch(r"[\d.]+", own.text)]
    assert sorted(map(float, energies)) == [0, 0, 0.5, 0.75, 0.75] and "energy 2." in scene.notes[0]


def test_held_labels_are_shaded(chain):
    scene = draw(chain, data=[DAYS], clamp=True)
    assert len(nodes(scene, "input")) == 3 + 2 and len(nodes(scene, "output")) == 1
    assert [own.text for own in nodes(draw(chain, "junction", data=[DAYS], clamp=True), "separator")] == []


def test_real_variables_show_their_deviation():
    model, sample = bundled("restoration"), {"noisy": [[0.0, 3.0]]}
    deviation = np.sqrt(model.marginals([sample])[0]["clean"][0, 0, 1])
    assert {"1", "2", f"± {deviation:.2f}"} < {*words(draw(model, data=[sample]))}


def test_each_offset_of_a_neighbourhood_shows_its_own_energy():
    declarations = "size H\ninput x[H, 2] : real\noutput s[H, 2] : 2\nfactor own: sum(-9 * s)\n"
    rule = "factor f for i in H, j in 2, d in 2: (1 + d + 2 * j) * s[i, j] * s[i + d, j + 1 - d]"
    scene = draw(ebmdsl.compile(source=declarations + rule), data=[{"x": np.zeros((2, 2))}])
    energies = [text.text for text in scene.texts if text.colour == "ink" and re.fullmatch(r"[\d.]+", text.text)]
    assert sorted(map(float, energies)) == [1] * 4 + [1, 1, 2, 4]  # the labels, and the pairs' energies


def test_an_energy_with_no_marginals_still_has_its_answer():
    model = ebmdsl.compile(source="input x : real\noutput y : real\nfactor dip: -exp(-(y - x) ** 2)")
    scene = draw(model, data=[{"x": 0.5}])
    assert {"0.50", "−1"} < {*words(scene)} and "the free energy is not finite" in scene.notes[0]


def test_an_untrained_model_answers_only_if_asked():
    model, data = ebmdsl.compile(ROOT / "models/figure19.ebm"), [{"x": [1, 2]}]
    assert not nodes(draw(model, "trellis", data=data), "best")
    assert len(nodes(draw(model, "trellis", data=data, answer=True), "best")) == 4
    model.params["D"] = np.ones((2, 3))
    assert len(nodes(draw(model, "trellis", data=data), "best")) == 4


def test_the_trellis_of_figure_19():
    model, sample = bundled("figure19"), {"x": [1, -0.5]}
    scene, (answer,) = draw(model, "trellis", data=[sample], answer=True), model.predict([sample])
    assert [own.text for own in nodes(scene, "best")] == [str(answer[name]) for name in ("z1", "z2", "y1", "y2")]
    assert len(scene.edges) == 16 + 3  # an arc for each entry of a factor, and those to the end
    on_path = [own.text for own in scene.texts if own.size == SMALL and own.colour == "ink"]
    # The answer's own energy has the latents summed out.
    assert sum(map(value_of, on_path)) == pytest.approx(model.energy([sample | answer])[0], abs=0.02)


def test_a_trellis_lacks_what_is_forbidden(chain):
    arcs = [(edge.first.text, edge.second.text) for edge in draw(chain, "trellis", sizes={"T": 2}).edges]
    assert ("dry", "snow") in arcs and ("snow", "dry") not in arcs


@given(st.lists(st.sets(st.integers(0, 7), min_size=1, max_size=3).map(sorted), max_size=12))
def test_a_junction_tree_has_running_intersections(factors):
    cliques = cliques_of([2, 3] * 4, factors)
    assert sorted(number for own in cliques for number in own.factors) == list(range(len(factors)))
    assert all({*factors[number]} <= own.variables for own in cliques for number in own.factors)
    assert not any(a.variables <= b.variables for a, b in itertools.permutations(cliques, 2))
    for variable in range(8):
        holders = [own for own in cliques if variable in own.variables]
        assert sum(other in holders for own in holders for other in own.neighbours) == 2 * (len(holders) - 1)


def test_the_junction_tree_of_a_ring():
    scene = draw(bundled("ring"), "junction", sizes={"T": 5})
    assert "3 cliques; the largest has 3 variables." in scene.notes
    assert [own.text.count("y[") for own in nodes(scene, "separator")] == [2, 2]


def path_of(scene):
    return [(round(own.at.real / 62), round(own.at.imag / 48)) for own in nodes(scene, "best")]


def test_a_lattice_with_its_best_path(monkeypatch):
    model, sample = bundled("warp", dimensions=1), {"a": np.c_[[0, 1, 2, 5]], "b": np.c_[[0, 2.5, 5]]}
    scene, path = draw(model, data=[sample]), list(map(tuple, model.predict([sample])[0]["alignment"]))
    assert path_of(scene) == path and len(scene.edges) == 3 * 3 + 3 * 2 + 4 * 2 + 2 and not scene.omissions
    assert [value_of(own.text) for own in scene.texts if own.colour == "weight"] == [1, 0.25]
    monkeypatch.setattr(lattice, "_MAX_LISTED", 10)
    scene = draw(model, data=[sample])
    assert path_of(scene) == path and {edge.kind for edge in scene.edges} == {"path"}
    assert "only those of the best path" in scene.omissions[0]


def test_a_lattice_shows_what_it_spells():
    model, sample = bundled("ctc", symbols=3), {"logits": 9 * np.eye(3)[[1, 1, 0, 2]], "text": [2]}
    scene = draw(model, "lattice", data=[sample])
    assert "It spells text = 1 2" in scene.notes and {"1 / 0", "2 / 0"} < {*words(scene)}
    assert "It spells text = 2" in draw(model, "lattice", data=[sample], clamp=True).notes


@pytest.mark.parametrize("tags", [None, ["O", "O"], ["B-NP", "I-NP"]])
def test_an_untrained_lattice_of_spans(tags):
    data = tags and [{"word": ["a", "dog"], "pos": ["DT", "NN"], "chunk": tags}]
    scene = draw(bundled("semi_markov"), "lattice", data=data)
    assert ("Training decides the labels of Kind" in scene.notes[0]) == (tags != ["B-NP", "I-NP"])
    assert nodes(scene, "state") and not nodes(scene, "best")


@pytest.mark.parametrize(
    ("name", "view", "options", "cut"),
    [
        ("stereo", "unrolled", {"sizes": {"H": 288, "W": 384}}, "d[0:9, 0:9] of 288 × 384 is drawn"),
        ("stereo", "junction", {"sizes": {"H": 288, "W": 384}}, "the whole graph's may be wider"),
        ("ocr", "unrolled", {"sizes": {"T": 9999}, "start": {"T": 50}, "limit": 3}, "y[50:53] of 9999"),
        ("ocr", "trellis", {"sizes": {"T": 500}}, "8 of 26 values"),
        ("sudoku", "unrolled", {}, "of 810 factors between these variables, 20 that read cell[0,0]"),
        ("ctc", "lattice", {"sizes": {"T": 40}, "start": {"T": 5}, "limit": 4}, "t is drawn from 5 to 8, of 40"),
    ],
)
def test_large_graphs_are_cut_with_a_mark(name, view, options, cut):
    scene = draw(bundled(name), view, **options)
    assert any(text.startswith("Cut: ") and cut in text.replace("\n", " ") for text in words(scene))
    assert len(scene.nodes) < 500 and (name == "sudoku" or any(edge.kind == "cut" for edge in scene.edges))


def test_a_cut_graph_shows_the_answer_of_the_whole(chain):
    sample = {"x": np.random.default_rng(0).normal(size=(300, 3))}
    scene = draw(chain, "trellis", data=[sample], start={"T": 200})
    assert [own.text for own in nodes(scene, "chosen")] == chain.predict([sample])[0]["y"][200:210]


def test_too_many_statements_are_cut():
    lines = [f"output v{n} : 2\nfactor f{n}: v{n} * v{n // 2}\n" for n in range(40)]
    model = ebmdsl.compile(source="".join(lines))
    scene = draw(model, "plates")
    assert scene.omissions[0] == "16 of 40 factors are drawn" and overlaps(scene) == []
    whole = draw(model)  # by default such a network is drawn without its factors
    assert len(nodes(whole, "output")) == 40 and len(whole.edges) == 39 and not whole.omissions


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("ocr", {"view": "treliss"}, "did you mean 'trellis'"),
        ("ocr", {"theme": "blue"}, "choose from light, dark"),
        ("ocr", {"view": "plates", "sizes": {"T": 3}}, "take no sizes"),
        ("ocr", {"sizes": {"N": 3}}, "unknown size 'N'"),
        ("ocr", {"sizes": {"T": -1}}, "T in sizes"),
        ("ocr", {"sizes": 3}, "maps the names of sizes"),
        ("ocr", {"sizes": {"T": 10**9}}, "shows only a few"),
        ("ocr", {"sizes": {"T": 3}, "data": []}, "either data or sizes"),
        ("ocr", {"data": []}, "there is no sample 0"),
        ("ocr", {"start": {"T": 4}}, "cannot start at T = 4"),
        ("ocr", {"limit": 1000}, "at most 64"),
        ("ocr", {"clamp": True}, "clamp needs data"),
        ("ocr", {"answer": True}, "needs the inputs"),
        ("ocr", {"view": "lattice"}, "has no lattice"),
        ("ctc", {"view": "junction"}, "has no junction tree"),
        ("ring", {"view": "trellis"}, "form a ring"),
        ("vowels", {"view": "trellis"}, "more than two variables"),
        ("denoise", {"view": "trellis"}, "more than two neighbours"),
        ("restoration", {"view": "trellis"}, "is real"),
    ],
)
def test_wrong_requests(tmp_path, name, options, message):
    with pytest.raises(ebmdsl.UsageError, match=message):
        bundled(name).render(tmp_path / "m.svg", **options)
    assert not list(tmp_path.iterdir())


def test_a_lattice_says_what_its_machines_add_alone():
    source = """
    domain Letter = {a, " "}
    output text : sequence[Letter]
    lattice path for t in 2 from 0 to 1:
      arc t-1 for k in Letter emits k: 1
    text = labels(compose(path, transducer("0 1 a a\\n1 2 <eps> a 0.5\\n2 2")))
    """
    notes = draw(ebmdsl.compile(source=source), "lattice", data=[{}]).notes
    assert any(re.fullmatch(r"Moves of the transducer alone add 2.50? to the best path, and emit a.", n) for n in notes)
