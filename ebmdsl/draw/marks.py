"""The marks that views share: a variable, a factor, what stands beside a factor, and the legend."""

from collections.abc import Sequence

from ebmdsl.draw.notation import EDGES, NODES, NORMAL, RING_GAP
from ebmdsl.draw.scene import Node, Scene, extent_of, shown, square

FACTOR_SIDE = 13
_MOST_WEIGHTS, _WEIGHT_HEIGHT = 7, 15
# A parameter or a net: its kind of node, and its name.
Weight = tuple[str, str]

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
    "derives": "computed from",
    "path": "best path",
    "cut": "leads to what was cut",
}
_SAMPLES = {"parameter": "W", "net": "G"}
_SAMPLE_EXTENTS = {"bar": 20 + 6j, "net": 20 + 15j}


def diameter_for(text: str, size: int, is_real: bool = False) -> float:
    return abs(extent_of(text, size)) + 6 + 2 * RING_GAP * is_real


def factor(scene: Scene, kind: str, at: complex) -> Node:
    if kind == "forbid":
        scene.write("×", at, NORMAL, "paper")
    return scene.node(kind, at, square(FACTOR_SIDE))


def _listed(weights: Sequence[Weight]) -> list[tuple[str, str, complex]]:
    if len(weights) > _MOST_WEIGHTS:
        weights = [*weights[: _MOST_WEIGHTS - 1], ("parameter", f"{len(weights) - _MOST_WEIGHTS + 1} more")]
    widths = (extent_of(shown(name), NORMAL).real + (12 if kind == "net" else 4) for kind, name in weights)
    return [(kind, shown(name), complex(w, _WEIGHT_HEIGHT)) for (kind, name), w in zip(weights, widths, strict=True)]


def weights_extent(weights: Sequence[Weight], is_stacked: bool) -> complex:
    widths = [extent.real for *_, extent in _listed(weights)]
    if is_stacked:
        return complex(max(widths, default=0), len(widths) * (_WEIGHT_HEIGHT + 1))
    return complex(sum(widths) + 2 * len(widths), _WEIGHT_HEIGHT * bool(widths))


def stack_weights(scene: Scene, weights: Sequence[Weight], left: complex) -> None:
    top = left - 0.5j * (weights_extent(weights, True).imag - _WEIGHT_HEIGHT - 1)
    for place, (kind, name, extent) in enumerate(_listed(weights)):
        scene.node(kind, top + extent.real / 2 + 1j * place * (_WEIGHT_HEIGHT + 1), extent, name)


def line_up_weights(scene: Scene, weights: Sequence[Weight], middle: complex) -> None:
    left = middle - weights_extent(weights, False).real / 2 + 1
    for kind, name, extent in _listed(weights):
        scene.node(kind, left + extent.real / 2, extent, name)
        left += extent.real + 2


def add_legend(scene: Scene) -> None:
    """To the right, with only what the scene holds."""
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
            own = "output" if kind == "real" else kind
            extent = _SAMPLE_EXTENTS.get(kind, square(16) if NODES[own].shape == "circle" else 22 + 15j)
            scene.node(own, at, extent, _SAMPLES.get(kind, "")).has_ring = kind == "real"
        scene.write_from(meaning, at + 20, NORMAL, "muted")
        at += 22j
