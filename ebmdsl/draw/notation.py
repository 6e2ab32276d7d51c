"""How each kind of node and edge of a diagram looks, and the colours of the two themes."""

from dataclasses import dataclass
from typing import Literal

# The hues are a blue and an orange, after Okabe and Ito. No meaning rests on hue alone: a shape, a dash or a weight
# always says the same.
THEMES = {
    "light": {
        "paper": "#FFFFFF",
        "ink": "#1B1F24",
        "muted": "#59636E",
        "faint": "#B9C0C8",
        "shade": "#D4D9DF",
        "factor": "#1B3A57",
        "weight": "#006AA6",
        "tint": "#DCEEF9",
        "alert": "#C25200",
    },
    "dark": {
        "paper": "#14181D",
        "ink": "#E9EDF1",
        "muted": "#A3ADB8",
        "faint": "#505A65",
        "shade": "#4B5561",
        "factor": "#C9DCEC",
        "weight": "#56B4E9",
        "tint": "#17364A",
        "alert": "#E69F00",
    },
}
# Sizes of type, in points. TeX's standard fonts come in all of them.
SMALL, NORMAL, LARGE = 8, 10, 12
SCRIPT_SCALE = 0.75  # of a subscript or superscript
# Between the two rings of a real variable.
RING_GAP = 2.5


@dataclass(frozen=True)
class NodeStyle:
    """How a kind of node is drawn. Colours are keys of a theme, and `weight` is the outline's width."""

    shape: Literal["circle", "box", "rounded"]
    fill: str | None = "paper"
    line: str | None = "ink"
    text: str = "ink"
    is_dashed: bool = False
    weight: float = 1.0


@dataclass(frozen=True)
class EdgeStyle:
    """How a kind of edge is drawn. `colour` is a key of a theme, and `weight` is the line's width."""

    colour: str
    weight: float = 1.0
    dashes: Literal["dotted", "dashed"] | None = None


# "forbid" is a hard constraint, "mistake" a prediction that differs from its label, and "bar" a bar of a chart.
# "terminal" is the start or end of a trellis or lattice. "state" and "value" are its nodes, round or wide, which on the
# best path become "best" and "chosen". A "point" is an invisible end for an edge. The kinds from "layer" to "energy"
# are the boxes of an architecture.
NODES = {
    "input": NodeStyle("circle", "shade"),
    "output": NodeStyle("circle"),
    "latent": NodeStyle("circle", is_dashed=True),
    "mistake": NodeStyle("circle", line="alert", weight=2.6),
    "features": NodeStyle("rounded", "shade"),
    "factor": NodeStyle("box", "factor", "factor"),
    "forbid": NodeStyle("box", "alert", "alert", "paper"),
    "lattice": NodeStyle("rounded", "factor", "factor", "paper"),
    "parameter": NodeStyle("box", None, None, "weight"),
    "net": NodeStyle("box", "tint", "weight", "weight", weight=0.8),
    "plate": NodeStyle("rounded", None, "muted", weight=0.7),
    "bar": NodeStyle("box", "weight", None),
    "terminal": NodeStyle("circle", "ink"),
    "state": NodeStyle("circle", line="muted", weight=0.7),
    "best": NodeStyle("circle", "tint", "weight", weight=2.2),
    "value": NodeStyle("rounded", line="muted", weight=0.7),
    "chosen": NodeStyle("rounded", "tint", "weight", weight=2.2),
    "clique": NodeStyle("rounded", "tint"),
    "separator": NodeStyle("box", line="muted", weight=0.7),
    "layer": NodeStyle("box", "tint", "weight", weight=0.8),
    "module": NodeStyle("box", line="muted", weight=0.8),
    "term": NodeStyle("box", "factor", "factor", "paper"),
    "constraint": NodeStyle("box", "alert", "alert", "paper"),
    "graph": NodeStyle("rounded", "factor", "factor", "paper"),
    "operation": NodeStyle("rounded"),
    "energy": NodeStyle("box", "paper", None),
    "point": NodeStyle("circle", None, None),
}
EDGES = {
    "reads": EdgeStyle("ink"),  # from a factor to a variable or an input; also the default
    "aside": EdgeStyle("muted", 0.6),  # from a factor among array elements to a scalar variable
    "pair": EdgeStyle("factor", 0.6),  # a factor of two variables, drawn without its square
    "uses": EdgeStyle("weight", dashes="dotted"),  # from a factor to its parameters
    "derives": EdgeStyle("muted", dashes="dotted"),  # from features to the input that they are computed from
    "cut": EdgeStyle("alert", 1.2, "dashed"),  # a stub, towards what was cropped
    "arc": EdgeStyle("muted", 0.6),  # of a trellis or lattice
    "faint": EdgeStyle("faint", 0.5),  # an arc among very many
    "path": EdgeStyle("weight", 2.4),  # an arc of the best path
}
