"""The factor graph in plate notation."""

from collections.abc import Mapping, Sequence

import graphviz

from ebmdsl.runtime.schema import Field
from ebmdsl.semantics import expr as ex
from ebmdsl.semantics.expr import Expr, Index
from ebmdsl.semantics.graph import Graph
from ebmdsl.semantics.values import describe_axis

_FONT = "Helvetica"
_STYLES = {
    "input": {"shape": "circle", "style": "filled", "fillcolor": "#d4d9df"},
    "output": {"shape": "circle", "style": "filled", "fillcolor": "white"},
    "latent": {"shape": "circle", "style": "filled,dashed", "fillcolor": "white"},
    "features": {"shape": "box", "style": "filled,rounded", "fillcolor": "#d4d9df"},
    "factor": {"shape": "square", "style": "filled", "fillcolor": "#24435f", "fontcolor": "white", "fontsize": "11"},
    "forbid": {"shape": "square", "style": "filled", "fillcolor": "#a8480f", "fontcolor": "white", "fontsize": "11"},
    "param": {"shape": "plaintext", "fontcolor": "#24435f", "width": "0.3", "height": "0.3"},
}
_SYMBOLS = {"add": "+", "subtract": "-", "multiply": "*", "floor_divide": "//", "mod": "%"}


def plate_diagram(graph: Graph) -> graphviz.Graph:
    """Variables are on top, factors below them, and inputs and parameters at the bottom.

    An edge says which element a factor reads, unless it is the one at the factor's own indices.
    """
    diagram = _Diagram()
    for field in graph.schema.fields:
        diagram.node(field.name, field.role, _plate_of(field))
    for features in graph.features:
        parts = [part for _, entry in features.entries for part in entry]
        for name in dict.fromkeys(read.data.name for read in _reads(parts)):
            diagram.dot.edge(diagram.ids[features.name], diagram.ids[name], style="dotted")
    for rule in graph.rules:
        if ex.is_const(rule.body, 0):  # a constant has switched it off
            continue
        plate = tuple(map(describe_axis, rule.loops))
        factor = diagram.node(rule.name, rule.kind, plate)
        reads = _reads([rule.condition, rule.body])
        elements = dict.fromkeys((r.data.name, _subscript(r, rule.loops)) for r in reads if _is_variable(r))
        for name, subscript in elements:
            is_plain = subscript == _names(rule.loops) and sum(name == other for other, _ in elements) == 1
            diagram.dot.edge(
                diagram.ids[name], factor, label=_text("" if is_plain or not subscript else f" {subscript} ")
            )
        for name, role in {
            read.data.name.split(".")[0]: read.data.role for read in reads if not _is_variable(read)
        }.items():
            if name not in diagram.ids:  # a parameter stands beside the first factor that uses it
                diagram.node(name, "param", plate)
            diagram.dot.edge(factor, diagram.ids[name], style="dotted" if role == "param" else "solid")
    return diagram.finish(graph.name)


class _Diagram:
    def __init__(self) -> None:
        self.dot = graphviz.Graph(
            graph_attr={"fontname": _FONT, "nodesep": "0.45", "ranksep": "0.35", "pad": "0.15", "newrank": "true"},
            node_attr={"fontname": _FONT, "fontsize": "13", "margin": "0.03", "width": "0.6"},
            edge_attr={"fontname": _FONT, "fontsize": "10"},
        )
        self.ids: dict[str, str] = {}  # of all but factors, whose names are a world of their own
        self._plates: dict[tuple[str, ...], list[tuple[str, Mapping[str, str]]]] = {}

    def node(self, name: str, style: str, plate: tuple[str, ...]) -> str:
        node = f"n{sum(map(len, self._plates.values()))}"
        self._plates.setdefault(plate, []).append((node, {"label": _text(name), **_STYLES[style]}))
        if style not in ("factor", "forbid"):
            self.ids[name] = node
        return node

    def finish(self, title: str) -> graphviz.Graph:
        self.dot.attr(label=_text(title), labelloc="t")
        for number, (plate, nodes) in enumerate(self._plates.items()):
            with self.dot.subgraph(name=f"cluster_{number}" if plate else "outside") as group:
                if plate:
                    group.attr(
                        label=_text(" × ".join(plate)), labelloc="b", labeljust="r", style="rounded", color="#7c8793"
                    )
                for node, attributes in nodes:
                    group.node(node, **attributes)
        return self.dot


def _text(text: str) -> str:
    escaped: str = graphviz.escape(text.replace("&", "&amp;"))
    return escaped


def _plate_of(field: Field) -> tuple[str, ...]:
    return tuple(map(str, field.outer if field.role == "input" or field.kind == "real" else field.shape))


def _reads(exprs: Sequence[Expr]) -> list[Expr]:
    parts = (part for expr in exprs for part in ex.parts(expr, into_lets=True))
    return [p for p in parts if p.op in ("read", "variable") and p.data.role not in ("let", "const", "literal")]


def _is_variable(read: Expr) -> bool:
    return bool(read.op == "variable" or read.data.role == "continuous")


def _names(loops: Sequence[Index]) -> str:
    return ", ".join(axis.name for axis in loops)


def _subscript(read: Expr, loops: Sequence[Index]) -> str:
    return ", ".join(_index(arg) if arg.free <= {*loops} else ":" for arg in read.args)


def _index(expr: Expr, is_operand: bool = False) -> str:
    if expr.op in ("within", "ensure", "int"):
        return _index(expr.args[0], is_operand)
    if expr.op in _SYMBOLS:
        text = _SYMBOLS[expr.op].join(_index(arg, is_operand=True) for arg in expr.args)
        return f"({text})" if is_operand else text
    if expr.op in ("read", "variable"):
        return str(expr.data.name) + (f"[{', '.join(map(_index, expr.args))}]" if expr.args else "")
    return str(getattr(expr.data, "name", expr.data)) if expr.op in ("index", "size", "const") else "…"
