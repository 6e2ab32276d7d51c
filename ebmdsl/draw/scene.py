"""A diagram that is laid out and waits to be written. A point is a complex number, in points, with y downwards."""

import math
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.draw.notation import LARGE, NODES, NORMAL, SMALL

_LINE_SPACING = 1.2
_CAPTION_WIDTH = 330


@dataclass(eq=False)
class Text:
    text: str
    at: complex = 0j  # its centre
    size: int = NORMAL
    colour: str = "ink"
    is_flush_left: bool = False
    hides_lines: bool = False

    @property
    def extent(self) -> complex:
        return extent_of(self.text, self.size)


@dataclass(eq=False)
class Node:
    kind: str  # a key of NODES
    at: complex
    extent: complex  # its width and height
    text: str = ""
    size: int = NORMAL
    has_ring: bool = False
    name: Text | None = None  # stands beside it

    def holds(self, points: Array, margin: float = 0.0) -> Array:
        offsets, half = points - self.at, self.extent / 2
        if NODES[self.kind].shape == "circle":
            return np.asarray(abs(offsets) <= half.real + margin)
        return np.asarray((abs(offsets.real) <= half.real + margin) & (abs(offsets.imag) <= half.imag + margin))


@dataclass(eq=False)
class Edge:
    """From centre to centre, behind the nodes."""

    first: Node
    second: Node
    kind: str = "reads"  # a key of EDGES
    control: complex | None = None  # of a quadratic curve
    label: Text | None = None
    has_arrow: bool = False

    def points(self, shares: Array | None = None) -> Array:
        """At these shares of the way; by default, about every two points."""
        start, end = self.first.at, self.second.at
        control = (start + end) / 2 if self.control is None else self.control
        if shares is None:
            shares = np.linspace(0, 1, 2 + int((abs(control - start) + abs(end - control)) / 2))
        return np.asarray((1 - shares) ** 2 * start + 2 * shares * (1 - shares) * control + shares**2 * end)

    def share_outside(self, margin: float) -> float:
        """How much of the way lies further than that from the second node."""
        shares = np.linspace(0, 1, 400)
        return float(shares[self.second.holds(self.points(shares), margin).argmax()])

    def cubic(self, until: float = 1.0) -> list[complex]:
        """The four points of the same curve, as far as that share of it."""
        start, end = self.first.at, complex(self.points(np.array([until]))[0])
        control = start + until * (((start + self.second.at) / 2 if self.control is None else self.control) - start)
        return [start, (start + 2 * control) / 3, (end + 2 * control) / 3, end]


@dataclass
class Scene:
    title: str
    nodes: list[Node] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # the caption
    cuts: list[str] = field(default_factory=list)  # what was left out
    meanings: dict[str, str] = field(default_factory=dict)  # for the legend, where a view has its own use for a kind

    def node(self, kind: str, at: complex, extent: complex, text: str = "", size: int = NORMAL) -> Node:
        self.nodes.append(Node(kind, at, extent, text, size))
        return self.nodes[-1]

    def edge(self, first: Node, second: Node, kind: str = "reads", control: complex | None = None) -> Edge:
        self.edges.append(Edge(first, second, kind, control))
        return self.edges[-1]

    def write(self, text: str, at: complex, size: int = NORMAL, colour: str = "ink") -> Text:
        self.texts.append(Text(text, at, size, colour))
        return self.texts[-1]

    def write_from(self, text: str, left: complex, size: int = NORMAL, colour: str = "ink") -> Text:
        written = self.write(text, left + extent_of(text, size).real / 2, size, colour)
        written.is_flush_left = True
        return written

    def stub(self, node: Node, direction: complex, length: float = 22) -> None:
        """The mark of an edge that leads to what was cut."""
        end = node.at + direction / abs(direction) * (node.extent.real / 2 + length)
        self.edge(node, self.node("point", end, 1 + 1j), "cut")

    def bounds(self) -> tuple[complex, complex]:
        """The top left and the bottom right."""
        labels = [*(node.name for node in self.nodes), *(edge.label for edge in self.edges)]
        boxes: list[Node | Text] = [*self.nodes, *self.texts, *filter(None, labels)]
        corners = [box.at + side * box.extent / 2 for box in boxes for side in (-1, 1)]
        curves = [edge.points() for edge in self.edges if edge.control is not None]
        points = np.concatenate([corners or [0j], *curves])
        return complex(points.real.min(), points.imag.min()), complex(points.real.max(), points.imag.max())

    def add_caption(self) -> None:
        low, high = self.bounds()
        middle, width, top = (low.real + high.real) / 2, max(high.real - low.real, _CAPTION_WIDTH), high.imag + 12
        self.write(self.title, complex(middle, low.imag - 18), LARGE)
        lines = [(note, "muted") for note in self.notes] + [(f"Cut: {cut}.", "alert") for cut in self.cuts]
        for line, colour in lines:
            text = wrapped(line.split(" "), width, NORMAL, " ")
            height = extent_of(text, NORMAL).imag
            self.write(text, complex(middle, top + height / 2), NORMAL, colour)
            top += height + 2


def _share_of_an_em(character: str) -> float:
    if unicodedata.combining(character):
        return 0
    if character in "mwMW%@…∞" or unicodedata.east_asian_width(character) in "WF":
        return 1
    if character in "<>&#+=~^×±−":
        return 0.8
    return 0.36 if character in " !'(),./:;I[\\]fijlrt|-" else 0.72 if character.isupper() else 0.62


def extent_of(text: str, size: int) -> complex:
    """Generous for Helvetica, since the reader's machine or TeX chooses the font."""
    lines = text.split("\n")
    return size * complex(max(sum(map(_share_of_an_em, line)) for line in lines), _LINE_SPACING * len(lines))


def wrapped(words: Sequence[str], width: float, size: int = SMALL, joint: str = ", ") -> str:
    lines: list[str] = []
    for word in words:
        if lines and extent_of(lines[-1] + joint + word, size).real <= width:
            lines[-1] += joint + word
        else:
            lines.append(word)
    return (joint.rstrip() + "\n").join(lines)


def shown(value: object, most: int = 24) -> str:
    """The user's text on one line, with what cannot be printed written as an escape."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value)[: most + 1])
    text = f'"{text}"' if text.isspace() else text
    return text if len(text) <= most else text[: most - 1] + "…"


def number(value: float) -> str:
    if math.isnan(value):
        return "?"
    if math.isinf(value):
        text = "∞"
    elif abs(value) >= 1e7:
        text = f"{abs(value):.3g}"
    else:
        digits = 2 if abs(value) < 10 else 1 if abs(value) < 100 else 0
        text = f"{abs(value):.{digits}f}".removesuffix("." + "0" * digits)
    return "−" + text if value < 0 and text != "0" else text


def square(side: float) -> complex:
    return complex(side, side)
