"""Laying a diagram out with whichever Graphviz there is."""

import shutil
from pathlib import Path

import graphviz

from ebmdsl import files
from ebmdsl.draw.plates import plate_diagram
from ebmdsl.errors import BackendError, UsageError, warn
from ebmdsl.semantics.graph import Graph

_FORMATS = ("svg", "png", "pdf", "dot")


def render(graph: Graph, path: files.PathLike) -> Path:
    """Returns the file written: with no Graphviz, a .dot file in place of the picture."""
    target = files.as_path(path)
    format = target.suffix.lower().removeprefix(".")
    if format not in _FORMATS:
        raise UsageError(f"{path}: a diagram's name ends in .{', .'.join(_FORMATS)}")
    files.require_writable(target)
    diagram = plate_diagram(graph)
    if format == "png":
        diagram.attr(dpi="144")
    content = None if format == "dot" else _picture(diagram, format)
    if content is None and format != "dot":
        target = target.with_suffix(".dot")
        warn(
            f"Graphviz was not found, so the diagram is in {target} and not drawn; install Graphviz, "
            "or ebmdsl's extra [draw] (pip install pygraphviz)"
        )
    files.write_atomically(target, diagram.source.encode() if content is None else content)
    return target


def _picture(diagram: graphviz.Graph, format: str) -> bytes | None:
    try:
        if shutil.which("dot"):
            return bytes(diagram.pipe(format=format, quiet=True))
        import pygraphviz

        return bytes(pygraphviz.AGraph(string=diagram.source).draw(format=format, prog="dot"))
    except ImportError:
        return None
    except (graphviz.CalledProcessError, OSError, ValueError) as error:
        raise BackendError(f"Graphviz could not draw the {format} file: {error}") from None
