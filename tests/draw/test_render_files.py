"""Diagrams as files: the formats, the user's text in each, and the command."""

import json
import re
import shutil
import sys
from xml.etree import ElementTree

import pygraphviz
import pytest

import ebmdsl
from ebmdsl.draw.notation import THEMES
from ebmdsl.draw.render import plates_as_svg
from ebmdsl.draw.tikz import escaped
from tests.support.commands import run_ebmdsl
from tests.support.paths import ROOT

OCR = ROOT / "models/ocr.ebm"
ODD = ['"a" {b', "<b>&amp;", "a_b%#$", "\\N\\l\\", "<!--", "-->", "<i>"]


@pytest.fixture(scope="module")
def model():
    return ebmdsl.compile(OCR)


@pytest.fixture(scope="module")
def odd():
    labels = ", ".join(map(json.dumps, [*ODD, "x\ny"]))
    return ebmdsl.compile(source=f"model a_b\ndomain D = {{{labels}}}\noutput y_1 : D\nfactor f_1: name(y_1) == '<i>'")


def texts_of(svg):
    return {element.text for element in ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}text")}


@pytest.mark.parametrize(
    ("suffix", "start"),
    [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF"), ("dot", b"graph"), ("tex", b"\\documentclass")],
)
def test_formats(model, tmp_path, suffix, start):
    assert model.render(tmp_path / f"m.{suffix}").read_bytes().startswith(start)


def test_the_dot_file_draws_the_same_picture(model, tmp_path):
    graph = pygraphviz.AGraph(model.render(tmp_path / "m.dot").read_text())
    names = {node: node.attr["label"] or node.attr["xlabel"] for node in graph.nodes()}
    assert ("y", "link", "t-1") in {(names[edge[0]], names[edge[1]], edge.attr["label"]) for edge in graph.edges()}
    places = re.compile(r"<text [^>]*>[^<]*")
    own = places.findall(model.render(tmp_path / "m.svg").read_text())
    assert places.findall(graph.draw(format="svg", prog="dot").decode()) == own


@pytest.mark.parametrize("suffix", ["svg", "tikz"])
def test_the_dark_theme_has_its_own_ground(model, tmp_path, suffix):
    text = model.render(tmp_path / f"m.{suffix}", theme="dark").read_text().upper()
    assert THEMES["dark"]["paper"][1:] in text and THEMES["light"]["ink"][1:] not in text


def test_text_stays_text_in_graphviz(odd, tmp_path):
    assert {*ODD, "x\\ny", "y_1", "a_b"} <= texts_of(odd.render(tmp_path / "m.svg", "trellis").read_bytes())


def test_text_stays_text_in_tikz(odd, tmp_path):
    source = odd.render(tmp_path / "m.tikz", "trellis", legend=True).read_text()
    assert source.count(r"\begin{tikzpicture}") == source.count(r"\end{tikzpicture}") == 1
    picture = source[source.index(r"\fill") : source.index(r"\end{tikzpicture}")]
    assert all(f"{{{escaped(label)}}}" in picture for label in ODD)
    for line in picture.splitlines():
        bare = re.sub(r"\\[#%&_]|\$[<>|]\$|^\\draw\[[^]]*\]", "", line)
        assert line.endswith(";") and bare.count("{") == bare.count("}") and not re.search('[#%&_$<>"^~]', bare), line
    assert all(f"{style}/.style" in source for style in re.findall(r"\[(ebm \w+)", picture))
    assert all(f"\\definecolor{{{colour}}}" in source for colour in re.findall(r"ebm-\w+", source))
    assert all(f"\\coordinate ({name})" in picture for name in re.findall(r"\((n\d+)\)", picture))


@pytest.mark.parametrize(
    ("text", "tex"),
    [
        ("a_b 5%", r"a\_b\ 5\%"),
        ("\\end{x}", r"{\ttfamily\char92}end{\ttfamily\char123}x{\ttfamily\char125}"),
        ("<--", r"$<$-\kern0pt{}-\kern0pt{}"),
        ("ïß", r"\"{\i}\ss{}"),
        ("β中", r"$\beta$\ebmchar{中}{4E2D}"),
    ],
)
def test_tex_escapes(text, tex):
    assert escaped(text) == tex


def test_the_program_dot_is_used_where_there_is_one(model, tmp_path, monkeypatch):
    (tmp_path / "dot").write_text('#!/bin/sh\nwhile read -r line; do :; done\necho "drawn with $*"\n')
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert model.render(tmp_path / "m.svg").read_text() == "drawn with -Kdot -Tsvg\n"


def test_without_graphviz_the_source_is_written(model, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.warns(ebmdsl.EbmWarning, match=r"install Graphviz, or ebmdsl's extra \[draw\]"):
        assert model.render(tmp_path / "m.svg") == tmp_path / "m.dot"
    assert [path.read_text()[:5] for path in tmp_path.iterdir()] == ["graph"]
    assert model.render(tmp_path / "m.tex") == tmp_path / "m.tex" and plates_as_svg(model.compilation.graph) is None


def test_a_notebook_gets_the_svg_element(model):
    svg = plates_as_svg(model.compilation.graph)
    assert svg.startswith("<svg") and {"emit", "link"} < texts_of(svg)


def test_the_command(tmp_path):
    (tmp_path / "m.ebm").write_text("size T\ninput x[T] : real\noutput y[T] : 2\nfactor f for t in T: x[t] * y[t]")
    (tmp_path / "d.jsonl").write_text('{"x": [1]}\n{"x": [-7, 2, -3]}\n')
    line = "render m.ebm --data d.jsonl --sample 1 --view trellis --start T=1 --theme dark --legend --json"
    assert json.loads(run_ebmdsl(line, cwd=tmp_path).stdout) == {"output": "m.svg"}
    texts = texts_of((tmp_path / "m.svg").read_bytes())
    assert {"y[1]", "y[2]", "−3", "on the best path"} < texts and "y[0]" not in texts
    assert "a whole number" in run_ebmdsl("render m.ebm --size T=many", cwd=tmp_path, status=2).stderr
