"""Writing a scene as DOT with fixed positions, and rendering that with the `dot` program or pygraphviz.

A scene (`scene.py`) is a laid-out diagram. Its positions are complex numbers x + iy, in points (72 to the inch), with y
pointing down; in Graphviz, y points up.
"""

import html
import re
import shutil
from collections.abc import Mapping

import graphviz

from ebmdsl.draw.markup import Style, has_math, runs
from ebmdsl.draw.notation import EDGES, NODES, RING_GAP, SCRIPT_SCALE
from ebmdsl.draw.scene import Edge, Node, Scene, Text
from ebmdsl.errors import BackendError

_FONT, _MATH_FONT = "Helvetica", "Times"
_ARROW_SIZE, _ARROW_POINTS = 0.55, 10  # an arrowhead's scale, and its length in points at the scale 1
_DPI, _MAX_PIXELS = 144, 8000  # a PNG's resolution, which is lowered to keep its diagonal within this many pixels
# Graphviz's comments, and its titles, which a browser would show as tips though they are only ids.
_NOISE = re.compile(rb"<!--.*?-->\n?|<title>.*?</title>\n?", re.DOTALL)
_Colours = Mapping[str, str]  # a theme of `notation.py`: from a name such as "ink" to a colour


def as_dot(scene: Scene, colours: _Colours) -> graphviz.Graph:
    """The scene as a Graphviz graph. The layout engine nop2 moves nothing, so `dot -Tsvg` draws it as it is."""
    dot = graphviz.Graph(
        graph_attr={"layout": "nop2", "outputorder": "edgesfirst", "pad": "0.15", "bgcolor": colours["paper"]},
        node_attr={"fontname": _FONT, "margin": "0", "shape": "plaintext"},
        edge_attr={"fontname": _FONT},
    )
    ids = {node: f"n{number}" for number, node in enumerate(scene.nodes)}
    for node, name in ids.items():
        dot.node(name, **_node(node, colours))
        if node.has_ring:
            ring = Node(node.kind, node.at, node.extent - 2 * RING_GAP * (1 + 1j))
            dot.node(f"{name}_ring", **_node(ring, colours) | {"fillcolor": "none", "penwidth": "0.7"})
    for edge in scene.edges:
        tail = ids[edge.first]
        if edge.kind == "path":  # Graphviz paints edges in the order of their tails, and this must lie on top
            dot.node(tail := f"{tail}_path", **_box(edge.first.at, 1 + 1j), label="")
        dot.edge(tail, ids[edge.second], **_edge(edge, colours))
    for number, text in enumerate(scene.texts):
        dot.node(f"t{number}", **_text(text, colours))
    return dot


def picture(scene: Scene, colours: _Colours, format: str) -> bytes | None:
    """The scene as an svg, png or pdf file's content; None if Graphviz is not installed."""
    dot = as_dot(scene, colours)
    if format == "png":
        low, high = scene.bounds()
        dot.attr(dpi=str(min(_DPI, int(72 * _MAX_PIXELS / abs(high - low + 1)))))
    content = _run_graphviz(dot, format)
    return _NOISE.sub(b"", content) if content and format == "svg" else content


def _run_graphviz(dot: graphviz.Graph, format: str) -> bytes | None:
    try:
        if shutil.which("dot"):
            return bytes(dot.pipe(format=format, quiet=True))
        import pygraphviz

        return bytes(pygraphviz.AGraph(string=dot.source).draw(format=format, prog="nop2"))
    except ImportError:
        return None
    except (graphviz.CalledProcessError, OSError, ValueError) as error:
        raise BackendError(f"Graphviz could not draw the {format} file: {error}") from None


def _label(text: str, size: int, is_flush_left: bool = False) -> str:
    """The text as a DOT label, in which no character of it has a special meaning."""
    if has_math(text):
        align = "LEFT" if is_flush_left else "CENTER"
        rows = (f'<TR><TD ALIGN="{align}">{_formula(line, size)}</TD></TR>' for line in text.split("\n"))
        return f"<{_table(''.join(rows))}>"
    line_end = r"\l" if is_flush_left else ""
    text = "".join(run for _, run in runs(text))
    lines = [graphviz.escape(line.replace("&", "&amp;")) for line in text.split("\n")]
    escaped: str = graphviz.nohtml((line_end or r"\n").join(lines) + line_end)
    return escaped


def _table(rows: str) -> str:
    return f'<TABLE BORDER="0" CELLSPACING="0" CELLPADDING="0">{rows}</TABLE>'


def _formula(line: str, size: int) -> str:
    """A line as a table with a cell for each run.

    Graphviz's own SUB and SUP become SVG's baseline-shift, which not every viewer knows. So a script is smaller text
    at the bottom or top of its cell.
    """
    cells = []
    for style, run in runs(line) or [(Style.TEXT, " ")]:
        place = {Style.SUBSCRIPT: "BOTTOM", Style.SUPERSCRIPT: "TOP"}.get(style, "MIDDLE")
        points = size if place == "MIDDLE" else round(size * SCRIPT_SCALE)
        parts = [run] if style == Style.TEXT else re.findall(r"(?:[^\W\d_][\u0300-\u036f]*)+|[\W\d_]+", run)
        for part in parts:
            text = graphviz.escape(html.escape(part)).replace("]", "&#93;")
            text = f"<I>{text}</I>" if style != Style.TEXT and part[0].isalpha() else text
            font = f'FACE="{_FONT if style == Style.TEXT else _MATH_FONT}" POINT-SIZE="{points}"'
            cells.append(f'<TD VALIGN="{place}" HEIGHT="{round(1.6 * size)}"><FONT {font}>{text}</FONT></TD>')
    return _table(f"<TR>{''.join(cells)}</TR>")


def _point(at: complex) -> str:
    """A position in Graphviz's coordinates. Adding 0 turns -0 into 0."""
    return f"{round(at.real, 1) + 0:g},{round(-at.imag, 1) + 0:g}"


def _box(at: complex, extent: complex) -> dict[str, str]:
    return {"pos": _point(at), "width": f"{extent.real / 72:.3f}", "height": f"{extent.imag / 72:.3f}"}


def _node(node: Node, colours: _Colours) -> dict[str, str]:
    style = NODES[node.kind]
    parts = ["filled"]
    if style.shape == "rounded":
        parts.append("rounded")
    if style.is_dashed:
        parts.append("dashed")
    attributes = _box(node.at, node.extent) | {
        "label": _label(node.text, node.size),
        "shape": "ellipse" if node.is_ellipse else "circle" if style.shape == "circle" else "box",
        "fixedsize": "shape",
        "style": ",".join(parts),
        "fillcolor": colours[style.fill] if style.fill else "none",
        "color": colours[style.line] if style.line else "none",
        "penwidth": f"{style.weight:g}",
        "fontcolor": colours[style.text],
        "fontsize": str(node.size),
    }
    if name := node.name:  # Graphviz has one font for label and xlabel, and the name takes it
        attributes |= {"xlabel": _label(name.text, name.size), "xlp": _point(name.at)}
        attributes |= {"fontcolor": colours[name.colour], "fontsize": str(name.size)}
    return attributes


def _edge(edge: Edge, colours: _Colours) -> dict[str, str]:
    style, tip = EDGES[edge.kind], []
    attributes = {"color": colours[style.colour], "penwidth": f"{style.weight:g}"}
    attributes |= {"style": style.dashes} if style.dashes else {}
    until = 1.0
    if edge.has_arrow:
        tip = [f"e,{_point(edge.cubic(edge.fraction_outside(1))[-1])}"]
        until = edge.fraction_outside(1 + _ARROW_SIZE * _ARROW_POINTS)
        attributes |= {"dir": "forward", "arrowsize": str(_ARROW_SIZE)}
    attributes["pos"] = " ".join([*tip, *map(_point, edge.cubic(until))])
    if label := edge.label:
        attributes |= {"label": _label(label.text, label.size), "lp": _point(label.at)}
        attributes |= {"fontcolor": colours[label.colour], "fontsize": str(label.size)}
    return attributes


def _text(text: Text, colours: _Colours) -> dict[str, str]:
    attributes = _box(text.at, text.extent) | {"fontcolor": colours[text.colour], "fontsize": str(text.size)}
    attributes |= {"style": "filled", "fillcolor": colours["paper"]} if text.hides_lines else {}
    return attributes | {"label": _label(text.text, text.size, text.is_flush_left)}
