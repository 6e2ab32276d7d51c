"""Diagrams."""

import shutil
import sys
from pathlib import Path

import pygraphviz
import pytest

import ebmdsl
from ebmdsl.draw.render import render
from ebmdsl.model import read_source
from ebmdsl.semantics.checker import check_model

HERE = Path(__file__).parent
OCR = HERE.parent / "models/ocr.ebm"


def edges_of(path, tmp_path):
    graph = pygraphviz.AGraph(render(check_model(read_source(path), {}), tmp_path / "m.dot").read_text())
    return {(edge[0].attr["label"], edge[1].attr["label"], edge.attr["label"].strip()) for edge in graph.edges()}


def test_the_diagram_shows_what_each_factor_reads(tmp_path):
    reads = {("emit", "W", ""), ("emit", "b", ""), ("emit", "x", ""), ("link", "A", "")}
    assert edges_of(OCR, tmp_path) == reads | {("y", "emit", ""), ("y", "link", "t-1"), ("y", "link", "t")}


def test_an_edge_shows_a_computed_index(tmp_path):
    assert ("y", "link", "(t+1)%T") in edges_of(HERE / "cases/graph/ring.ebm", tmp_path)


@pytest.mark.parametrize(("suffix", "start"), [("svg", b"<?xml"), ("png", b"\x89PNG"), ("pdf", b"%PDF")])
def test_formats(tmp_path, suffix, start):
    assert ebmdsl.compile(OCR).render(tmp_path / f"m.{suffix}").read_bytes().startswith(start)


def test_the_program_dot_is_used_where_there_is_one(tmp_path, monkeypatch):
    model = ebmdsl.compile(OCR)
    (tmp_path / "dot").write_text('#!/bin/sh\nwhile read -r line; do :; done\necho "drawn with $*"\n')
    (tmp_path / "dot").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert model.render(tmp_path / "m.svg").read_text() == "drawn with -Kdot -Tsvg\n"


def test_without_graphviz_the_source_is_written(tmp_path, monkeypatch):
    model = ebmdsl.compile(OCR)
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setitem(sys.modules, "pygraphviz", None)
    with pytest.warns(ebmdsl.EbmWarning, match=r"install Graphviz, or ebmdsl's extra \[draw\]"):
        assert model.render(tmp_path / "m.svg") == tmp_path / "m.dot"
    assert [path.read_text()[:5] for path in tmp_path.iterdir()] == ["graph"]
