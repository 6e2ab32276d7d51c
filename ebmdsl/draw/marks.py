"""The symbols that all views share: factors, the names of their weights, and the legend.

A factor's *weights* are the parameters and neural nets that it reads. A *kind* is a key of `NODES` or `EDGES` in
`notation.py`. Positions and extents are complex numbers x + iy, in points, with y pointing down.
"""

from collections.abc import Sequence

from ebmdsl.draw.notation import EDGES, NODES, NORMAL, RING_GAP
from ebmdsl.draw.scene import Node, Scene, square, text_extent

FACTOR_SIDE = 13
_MAX_WEIGHTS, _WEIGHT_HEIGHT = 7, 15  # the most names to list for a factor, and the height of each
# A parameter or a net: its kind of node, and its name or the text for that.
Weight = tuple[str, str]

# The legend's text for each kind, in the legend's order.
_MEANINGS = {
    "input": "observed",
    "output": "output",
    "latent": "latent",
    "real": "real-valued",
    "mistake": "differs from the label",
    "features": "features",
    "factor": "factor",
    "forbid": "hard constraint",
    "lattice": "lattice",
    "parameter": "parameter",
    "net": "net",
    "plate": "repeated",
    "bar": "marginal",
    "state": "state",
    "best": "on the best path",
    "value": "value",
    "chosen": "on the best path",
    "clique": "clique",
    "separator": "separator",
    "layer": "layer, with its result's shape",
    "module": "function",
    "term": "factor",
    "constraint": "hard constraint",
    "graph": "lattice or machine",
    "operation": "operation",
    "pair": "factor of two variables",
    "derives": "computed from",
    "path": "best path",
    "cut": "leads to what was cut",
}
# The text inside a legend's symbol, and the symbol's extent, where those are not the defaults.
_LEGEND_TEXTS = {"parameter": "W", "net": "G"}
_LEGEND_EXTENTS = {"bar": 20 + 6j, "net": 20 + 15j}


def diameter_for(text: str, size: int, is_real: bool = False) -> float:
    """The diameter of a circle that fits `text`, with space for a real variable's second outline."""
    return abs(text_extent(text, size)) + 6 + 2 * RING_GAP * is_real


def factor(scene: Scene, kind: str, at: complex) -> Node:
    """Add a factor's square; a hard constraint gets a cross."""
    node = scene.node(kind, at, square(FACTOR_SIDE))
    if kind == "forbid":
        node.parts.append(scene.write("×", at, NORMAL, "paper"))
    return node


def _listed(weights: Sequence[Weight]) -> list[tuple[str, str, complex]]:
    """The kind, text and extent of each weight to draw. A long list ends in a count of the rest."""
    if len(weights) > _MAX_WEIGHTS:
        weights = [*weights[: _MAX_WEIGHTS - 1], ("parameter", f"{len(weights) - _MAX_WEIGHTS + 1} more")]
    widths = (text_extent(name, NORMAL).real + (12 if kind == "net" else 4) for kind, name in weights)
    return [(kind, name, complex(w, _WEIGHT_HEIGHT)) for (kind, name), w in zip(weights, widths, strict=True)]


def weights_extent(weights: Sequence[Weight], is_stacked: bool) -> complex:
    """The extent of a factor's weights, drawn as a column or as a row."""
    widths = [extent.real for *_, extent in _listed(weights)]
    if is_stacked:
        return complex(max(widths, default=0), len(widths) * (_WEIGHT_HEIGHT + 1))
    return complex(sum(widths) + 2 * len(widths), _WEIGHT_HEIGHT * bool(widths))


def stack_weights(scene: Scene, weights: Sequence[Weight], left: complex) -> None:
    """Draw the weights as a column whose left side is centred on `left`."""
    top = left - 0.5j * (weights_extent(weights, True).imag - _WEIGHT_HEIGHT - 1)
    for place, (kind, name, extent) in enumerate(_listed(weights)):
        scene.node(kind, top + extent.real / 2 + 1j * place * (_WEIGHT_HEIGHT + 1), extent, name)


def line_up_weights(scene: Scene, weights: Sequence[Weight], middle: complex) -> None:
    """Draw the weights as a row centred on `middle`."""
    left = middle - weights_extent(weights, False).real / 2 + 1
    for kind, name, extent in _listed(weights):
        scene.node(kind, left + extent.real / 2, extent, name)
        left += extent.real + 2


def add_legend(scene: Scene) -> None:
    """Add a legend on the right, with only the symbols that the scene uses."""
    present = {node.kind for node in scene.nodes} | {edge.kind for edge in scene.edges}
    present |= {"real" for node in scene.nodes if node.has_ring}
    entries = [(kind, meaning) for kind, meaning in (_MEANINGS | scene.meanings).items() if kind in present]
    low, high = scene.bounds()
    at = complex(high.real + 44, max(low.imag + 10, (low.imag + high.imag) / 2 - 11 * (len(entries) - 1)))
    for kind, meaning in entries:
        if kind in EDGES:
            scene.edge(scene.node("point", at - 11, 1 + 1j), scene.node("point", at + 11, 1 + 1j), kind)
        elif kind in ("factor", "forbid"):
            factor(scene, kind, at)
        else:
            node_kind = "output" if kind == "real" else kind
            extent = _LEGEND_EXTENTS.get(kind, square(16) if NODES[node_kind].shape == "circle" else 22 + 15j)
            scene.node(node_kind, at, extent, _LEGEND_TEXTS.get(kind, "")).has_ring = kind == "real"
        scene.write_from(meaning, at + 20, NORMAL, "muted")
        at += 22j
