"""Labels as mathematics, the user's own labels, and hidden and pinned parts."""

from xml.etree import ElementTree

import numpy as np
import pytest

import ebmdsl
from tests.support.commands import run_ebmdsl
from tests.support.paths import ROOT
from tests.support.scenes import bundled, draw, nodes, words

SOURCE = """
    domain Word = {"$x_1$", theta}
    size T
    output z1[T] : Word
    param theta_out[Word, Word]
    factor psi for t in T: theta_out[z1[t-1], z1[t]]
"""


@pytest.fixture(scope="module")
def model():
    return ebmdsl.compile(source=SOURCE, backend="numpy")


def svg_texts(path):
    return list(ElementTree.parse(path).iter("{http://www.w3.org/2000/svg}text"))


def test_mathematics_in_tikz(model, tmp_path):
    plates = model.render(tmp_path / "m.tikz", math=True).read_text()
    assert all(part in plates for part in ("{$z_{1}$}", r"{$\theta _{\mathit{out}}$}", r"{$\psi $}", "{$t-1$}"))
    trellis = model.render(tmp_path / "m.tikz", "trellis", math=True).read_text()
    assert "{$z_{1,3}$}" in trellis and "{theta}" in trellis and r"{{\char36}x\_1{\char36}}" in trellis


def test_a_subscript_in_svg_is_smaller_and_lower(model, tmp_path):
    texts = {text.text: text for text in svg_texts(model.render(tmp_path / "m.svg", math=True))}
    base, script = texts["θ"], texts["out"]
    assert base.get("font-style") == "italic" and float(script.get("font-size")) < float(base.get("font-size"))
    assert float(script.get("y")) > float(base.get("y")) and float(script.get("x")) > float(base.get("x"))


@pytest.mark.parametrize(
    ("label", "tex"),
    [
        (r"$\hat{y}^2_{ab}$ 5%", r"$\hat{y}^{2}_{\mathit{ab}}$\ 5\%"),
        (r"$a_1^2_3%$", r"$a_{1}^{2}{}_{3}\mbox{\%}$"),
        (r"\$1 or \$2", r"{\char36}1\ or\ {\char36}2"),
        ("$5", r"{\char36}5"),
        ("\x02a", r"{\ttfamily\char92}x02a"),
    ],
)
def test_a_label_is_text_outside_its_formulas(model, tmp_path, label, tex):
    assert f"{{{tex}}}" in model.render(tmp_path / "m.tikz", labels={"psi": label}).read_text()


@pytest.mark.parametrize("text", ["<B>&amp;</B>", r"\N\n]", '"a" >'])
def test_text_beside_a_formula_stays_text_in_svg(model, tmp_path, text):
    assert text in [found.text for found in svg_texts(model.render(tmp_path / "m.svg", labels={"psi": f"$a${text}"}))]


def test_labels_of_arrays_and_elements(model):
    found = words(draw(model, sizes={"T": 2}, labels={"z1": "tag", "z1[1]": "last", model.name: "Figure"}))
    assert {"tag[0]", "last", "Figure"} < {*found}


@pytest.mark.parametrize(
    ("part", "gone"),
    [
        ("title", {"hmm"}),
        ("caption", {"T = 2."}),
        ("names", {"start", "move", "emit"}),
        ("parameters", {"first", "A", "B"}),
    ],
)
def test_hiding(part, gone):
    shown, hidden = ({*words(draw(bundled("hmm"), sizes={"T": 2}, hide=hide))} for hide in ((), part))
    assert shown - hidden == gone


def test_an_answer_keeps_its_caption():
    assert "The answer has" in draw(bundled("hmm"), data=[{"x": [0]}], answer=True, hide="caption").notes[0]


@pytest.mark.parametrize(
    ("view", "key"), [("plates", "link"), ("unrolled", "emit[1]"), ("undirected", "y[0]"), ("architecture", "x")]
)
def test_a_pinned_node_takes_its_parts_and_edges_along(view, key):
    before, after = (draw(bundled("ocr"), view, hide=["title", "caption"], pins=p) for p in (None, {key: (-90, 400)}))
    old, new = (next(node for node in scene.nodes if node.key == key) for scene in (before, after))
    assert new.at == pytest.approx(before.bounds()[0] + complex(-90, 400))
    assert [part.at - new.at for part in new.parts] == pytest.approx([part.at - old.at for part in old.parts])
    assert all(plate.contains(np.array(new.at)) for plate in nodes(after, "plate"))


def test_a_pin_on_another_node_warns(model):
    with pytest.warns(ebmdsl.EbmWarning, match="pinned on top of"):
        draw(model, pins={"psi": (0, 0), "z1": (0, 0)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": {"pis": "a"}}, "did you mean 'psi'"),
        ({"labels": {"psi": r"$\input{x}$"}}, r"no command \\input"),
        ({"labels": {"psi": r"$\mathbf{x}$"}}, r"Greek letters and \\hat \\tilde"),
        ({"labels": {"psi": r"$S_\mathrm{leak}$"}}, "upright text outside the dollar signs"),
        ({"labels": {"psi": "$a_{b$"}}, "incomplete"),
        ({"labels": {"psi": 1}}, "maps names to texts"),
        ({"hide": ["titel"]}, "did you mean 'title'"),
        ({"pins": {"z": (0, 0)}}, "unknown node 'z'"),
        ({"pins": {"psi": (0, float("nan"))}}, "two numbers"),
        ({"pins": {"psi": (0, 0)}, "view": "trellis"}, "no nodes that can be pinned"),
        ({"view": "architecture", "limit": 3}, "takes no limit"),
    ],
)
def test_wrong_options(model, tmp_path, options, message):
    with pytest.raises(ebmdsl.UsageError, match=message):
        model.render(tmp_path / "m.svg", **options)


def test_the_command(tmp_path):
    (tmp_path / "m.ebm").write_text((ROOT / "models/ocr.ebm").read_text())
    run_ebmdsl("render m.ebm -o m.tikz --math --label x=pixels --hide title --hide names --pin y=0,-40", cwd=tmp_path)
    options = {"math": True, "labels": {"x": "pixels"}, "hide": ["title", "names"], "pins": {"y": (0, -40)}}
    assert (tmp_path / "m.tikz").read_text() == bundled("ocr").render(tmp_path / "p.tikz", **options).read_text()
    assert "two numbers" in run_ebmdsl("render m.ebm --pin y=1", cwd=tmp_path, status=2).stderr
