"""From a request to a file: choosing the view, and writing it in the format that the file's name asks for.

A *view* is a kind of diagram. "plates" shows the model in plate notation, from its checked `Graph` alone. The others
show one sample. Each gives a `Scene`, which is a laid-out diagram in no particular format.
"""

import dataclasses
from pathlib import Path

import numpy as np

from ebmdsl import files
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.draw import dot, tikz
from ebmdsl.draw.arcs import arcs, has_arcs
from ebmdsl.draw.derivation import derivation
from ebmdsl.draw.junction import junction_tree
from ebmdsl.draw.lattice import lattice
from ebmdsl.draw.marks import add_legend
from ebmdsl.draw.notation import THEMES
from ebmdsl.draw.plates import plates
from ebmdsl.draw.sample import Request, Sample
from ebmdsl.draw.scene import Scene, printable
from ebmdsl.draw.trellis import trellis
from ebmdsl.draw.unrolled import unrolled
from ebmdsl.errors import DataError, UsageError, unknown_choice, warn
from ebmdsl.runtime.compiled import CompiledModel

__all__ = ["VIEWS", "Request", "plates_as_svg", "render", "scene_of", "view_of"]

_FORMATS = ("svg", "png", "pdf", "dot", "tex", "tikz")
_VIEWS_OF_SAMPLES = {
    "unrolled": unrolled,
    "trellis": trellis,
    "junction": junction_tree,
    "lattice": lattice,
    "arcs": arcs,
}
VIEWS = ("plates", *_VIEWS_OF_SAMPLES)


def render(
    graph: Graph, path: files.PathLike, request: Request | None = None, model: CompiledModel | None = None
) -> Path:
    """Draw a diagram to `path`, and return the file written: a .dot file if Graphviz is missing.

    `model` is needed for every view but plates.
    """
    target, request = files.as_path(path), request or Request()
    format = target.suffix.lower().removeprefix(".")
    if format not in _FORMATS:
        raise UsageError(f"{path}: a diagram's name ends in .{', .'.join(_FORMATS)}")
    if not isinstance(request.theme, str) or request.theme not in THEMES:
        raise UsageError(unknown_choice("theme", request.theme, THEMES))
    files.require_writable(target)
    scene, colours = scene_of(graph, request, model), THEMES[request.theme]
    content: bytes | None = None
    if format in ("tex", "tikz"):
        content = (tikz.as_document if format == "tex" else tikz.as_picture)(scene, colours).encode()
    elif format != "dot" and (content := dot.picture(scene, colours, format)) is None:
        target = target.with_suffix(".dot")
        warn(
            f"Graphviz was not found, so the diagram is in {target} and not drawn; install Graphviz, "
            "or ebmdsl's extra [draw] (pip install pygraphviz)"
        )
    files.write_atomically(target, dot.as_dot(scene, colours).source.encode() if content is None else content)
    return target


def plates_as_svg(graph: Graph) -> str | None:
    """The `svg` element alone, for a notebook; None if there is no Graphviz."""
    content = dot.picture(scene_of(graph, Request()), THEMES["light"], "svg")
    return None if content is None else content[max(content.find(b"<svg"), 0) :].decode()


def view_of(request: Request) -> str:
    """The view that is asked for, or that the other options imply."""
    asked = {
        "data": request.data is not None,
        "sizes": bool(request.sizes),
        "answer": bool(request.answer),
        "start": bool(request.start),
        "limit": request.limit is not None,
    }
    view = ("unrolled" if any(asked.values()) else "plates") if request.view is None else request.view
    if view not in VIEWS:
        raise UsageError(unknown_choice("view", view, VIEWS))
    if view == "plates" and any(asked.values()):
        raise UsageError(f"plates stand for all samples and take no {next(filter(asked.get, asked))}; try unrolled")
    if asked["data"] and asked["sizes"]:
        raise UsageError("a sample has sizes of its own; give either data or sizes")
    if not asked["data"] and (request.clamp or request.sample != 0):
        raise UsageError(f"{'clamp' if request.clamp else 'sample'} needs data too")
    return view


def scene_of(graph: Graph, request: Request, model: CompiledModel | None = None) -> Scene:
    """Lay out the requested view, with its caption and legend."""
    if (view := view_of(request)) == "plates":
        scene = plates(graph)
    else:
        assert model is not None
        if (output := graph.schema.constrained) and view not in ("arcs", "unrolled"):
            raise UsageError(f"{output} is a {output.constraint}, so the views are plates, unrolled and arcs")
        if not output and view == "arcs":
            raise UsageError(f"{graph.name} has no output that is a tree or a matching, which the view arcs draws")
        if graph.lattice and view == "junction":
            raise UsageError(f"{graph.name} is a lattice, and has no junction tree; try the view lattice")
        if not graph.lattice and view == "lattice":
            raise UsageError(f"{graph.name} has no lattice; the view trellis draws a chain as one")
        # For a lattice, the views trellis and unrolled both mean the lattice itself.
        view = "lattice" if graph.lattice else view  # which is its own trellis, and what it unrolls to
        request = dataclasses.replace(request, answer=False) if view == "junction" else request
        branches = graph.lattice and any(rule.further_sources for rule in graph.lattice.arcs)
        try:
            with np.errstate(all="ignore"):
                sample = Sample(graph, model, request, lists_arcs=view == "lattice" and not branches)
                view = "arcs" if request.view is None and has_arcs(sample) else view
                scene = (derivation if branches else _VIEWS_OF_SAMPLES[view])(sample)
        except DataError as error:
            if request.data is not None or not graph.schema.with_role("input"):
                raise
            raise DataError(
                f"made-up inputs do not suit this model, so give it a sample or other sizes ({error})"
            ) from None
    if (output := graph.schema.constrained) and view != "arcs":
        scene.notes.append(f"{printable(output.name)} is a {output.constraint}.")
    if request.legend:
        add_legend(scene)
    scene.add_caption()
    return scene
