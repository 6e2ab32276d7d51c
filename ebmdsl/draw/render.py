"""From a request to a file: choosing the view, and writing it in the format that the file's name asks for.

A *view* is a kind of diagram. "plates" and "architecture" show the model from its checked `Graph` alone, and the others
show one sample. Each gives a `Scene`, which is a laid-out diagram in no particular format.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ebmdsl import files
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.compiler.syntax import tree
from ebmdsl.compiler.syntax.parser import parse_model
from ebmdsl.data.formats.factors import FactorList
from ebmdsl.data.formats.network_source import NetworkSource
from ebmdsl.draw import dot, networks, tikz
from ebmdsl.draw.architecture import architecture
from ebmdsl.draw.arcs import arcs, has_arcs
from ebmdsl.draw.conditionals import NotDirectedError
from ebmdsl.draw.derivation import derivation
from ebmdsl.draw.junction import junction_tree
from ebmdsl.draw.lattice import lattice
from ebmdsl.draw.marks import add_legend
from ebmdsl.draw.notation import THEMES
from ebmdsl.draw.pins import pin
from ebmdsl.draw.plates import MAX_FACTORS, plates
from ebmdsl.draw.sample import Request, Sample
from ebmdsl.draw.scene import Scene, printable
from ebmdsl.draw.trellis import trellis
from ebmdsl.draw.unrolled import unrolled
from ebmdsl.errors import DataError, UsageError, unknown_choice, warn
from ebmdsl.runtime.compiled import CompiledModel

__all__ = [
    "VIEWS",
    "Request",
    "needs_model",
    "plates_as_svg",
    "render",
    "render_network",
    "scene_of",
    "scene_of_network",
    "shows_network_alone",
]

_FORMATS = ("svg", "png", "pdf", "dot", "tex", "tikz")
_VIEWS_OF_GRAPHS = {"plates": plates, "architecture": architecture}
_VIEWS_OF_SAMPLES = {
    "unrolled": unrolled,
    "directed": networks.directed,
    "undirected": networks.undirected,
    "trellis": trellis,
    "junction": junction_tree,
    "lattice": lattice,
    "arcs": arcs,
}
VIEWS = (*_VIEWS_OF_GRAPHS, *_VIEWS_OF_SAMPLES)
_NETWORK_VIEWS = ("directed", "undirected")


def render(
    graph: Graph, path: files.PathLike, request: Request | None = None, model: CompiledModel | None = None
) -> Path:
    """Draw a diagram to `path`, and return the file written: a .dot file if Graphviz is missing.

    `model` is needed if `needs_model` says so.
    """
    request = request or Request()
    return _write(lambda: scene_of(graph, request, model), path, request)


def render_network(network: FactorList, name: str, path: files.PathLike, request: Request) -> Path:
    """Draw the directed or undirected graph of a BIF or UAI file, as `render` does that of a model."""
    return _write(lambda: scene_of_network(network, name, request), path, request)


def _write(lay_out: Callable[[], Scene], path: files.PathLike, request: Request) -> Path:
    target = files.as_path(path)
    format = target.suffix.lower().removeprefix(".")
    if format not in _FORMATS:
        raise UsageError(f"{path}: a diagram's name ends in .{', .'.join(_FORMATS)}")
    if not isinstance(request.theme, str) or request.theme not in THEMES:
        raise UsageError(unknown_choice("theme", request.theme, THEMES))
    files.require_writable(target)
    scene, colours = lay_out(), THEMES[request.theme]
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
    content = dot.picture(scene_of(graph, Request("plates")), THEMES["light"], "svg")
    return None if content is None else content[max(content.find(b"<svg"), 0) :].decode()


def needs_model(graph: Graph, request: Request) -> bool:
    """Whether the diagram shows a sample, and so needs the compiled model."""
    return _view_of(graph, request) not in _VIEWS_OF_GRAPHS


def shows_network_alone(request: Request) -> bool:
    """Whether `render_network` serves the request. Any other needs the model that a network is imported as."""
    return request.view in (None, *_NETWORK_VIEWS) and not _options_of_samples(request)


def _options_of_samples(request: Request) -> list[str]:
    """The options that the request gives, of those that only a view of a sample takes."""
    asked = {
        "data": request.data is not None,
        "sizes": bool(request.sizes),
        "answer": bool(request.answer),
        "start": bool(request.start),
        "limit": request.limit is not None,
    }
    if asked["data"] and asked["sizes"]:
        raise UsageError("a sample has sizes of its own; give either data or sizes")
    if not asked["data"] and (request.clamp or request.sample != 0):
        raise UsageError(f"{'clamp' if request.clamp else 'sample'} needs data too")
    return list(filter(asked.__getitem__, asked))


def _view_of(graph: Graph, request: Request) -> str:
    """The view that is asked for, or that the model and the other options imply."""
    asked, view = _options_of_samples(request), request.view
    if view is None:
        # A network of many single variables, such as an imported one, would be cut in the usual views.
        is_network = not graph.lattice and not any(field.shape for field in graph.schema.fields)
        view = "directed" if is_network and len(graph.rules) > MAX_FACTORS else "unrolled" if asked else "plates"
    if view not in VIEWS:
        raise UsageError(unknown_choice("view", view, VIEWS))
    if view in _VIEWS_OF_GRAPHS and asked:
        subject = "plates stand for all samples and take" if view == "plates" else "the architecture takes"
        raise UsageError(f"{subject} no {asked[0]}; try unrolled")
    return view


def scene_of(graph: Graph, request: Request, model: CompiledModel | None = None) -> Scene:
    """Lay out the requested view, with its caption and legend."""
    view = _view_of(graph, request)
    if request.labels:
        request.names.require_known(_names_in(graph))
    if view in _VIEWS_OF_GRAPHS:
        scene, has_answer = _VIEWS_OF_GRAPHS[view](graph, request.names), False
    else:
        assert model is not None
        scene, view, has_answer = _scene_of_sample(graph, request, model, view)
    if (output := graph.schema.constrained) and view != "arcs":
        scene.notes.append(f"{printable(output.name)} is a {output.constraint}.")
    return _finished(scene, graph.name, request, has_answer)


def scene_of_network(network: FactorList, name: str, request: Request) -> Scene:
    """Lay out the network of a file: by default as a directed graph, if it is a Bayesian network."""
    if not shows_network_alone(request):
        raise UsageError(f"a network's views are directed and undirected, not {request.view!r}; import it for others")
    variables = network.names or NetworkSource(network, name).variables
    request.names.require_known([name, *variables])
    is_directed = network.is_bayesian if request.view is None else request.view == "directed"
    return _finished(networks.of_file(network, variables, request.names, is_directed), name, request)


def _names_in(graph: Graph) -> list[str]:
    """The names that a label may be given for."""
    statements = parse_model(graph.source).statements
    declared = (node for node in statements if isinstance(node, tree.Declaration | tree.Lattice))
    names = [node.name.text for node in declared if not isinstance(node, tree.Size | tree.Const | tree.Domain)]
    return [graph.name, *names, *(machine.kind for machine in (graph.lattice.machines if graph.lattice else ())), "E"]


def _scene_of_sample(graph: Graph, request: Request, model: CompiledModel, view: str) -> tuple[Scene, str, bool]:
    """The scene, the view that it turned out to be, and whether it shows an answer."""
    if (output := graph.schema.constrained) and view not in ("arcs", "unrolled"):
        raise UsageError(
            f"{output} is a {output.constraint}, so the views are plates, unrolled and arcs, or architecture"
        )
    if not output and view == "arcs":
        raise UsageError(f"{graph.name} has no output that is a tree or a matching, which the view arcs draws")
    if graph.lattice and view in ("junction", *_NETWORK_VIEWS):
        lacking = "junction tree" if view == "junction" else f"{view} graph of variables"
        raise UsageError(f"{graph.name} is a lattice, and has no {lacking}; try the view lattice")
    if not graph.lattice and view == "lattice":
        raise UsageError(f"{graph.name} has no lattice; the view trellis draws a chain as one")
    view = "lattice" if graph.lattice else view  # which is its own trellis, and what it unrolls to
    request = dataclasses.replace(request, answer=False) if view == "junction" else request
    branches = graph.lattice and any(rule.further_sources for rule in graph.lattice.arcs)
    try:
        with np.errstate(all="ignore"):
            sample = Sample(graph, model, request, lists_arcs=view == "lattice" and not branches)
            view = "arcs" if request.view is None and has_arcs(sample) else view
            try:
                scene = (derivation if branches else _VIEWS_OF_SAMPLES[view])(sample)
            except NotDirectedError:
                if request.view is not None:
                    raise
                scene = networks.undirected(sample)
    except DataError as error:
        if request.data is not None or not graph.schema.with_role("input"):
            raise
        raise DataError(
            f"made-up inputs do not suit this model, so give it a sample or other sizes ({error})"
        ) from None
    return scene, view, sample.has_answer


def _finished(scene: Scene, name: str, request: Request, has_answer: bool = False) -> Scene:
    """The scene with its pins, legend, title and caption. An answer keeps its caption, which says if it is exact."""
    pin(scene, request.pins)
    if request.legend:
        add_legend(scene)
    if "caption" in request.names.hidden and not has_answer:
        scene.notes.clear()
    title = request.names.of(name) if request.names.has_label(name) else printable(name, 60)
    scene.add_caption("" if "title" in request.names.hidden else title)
    return scene
