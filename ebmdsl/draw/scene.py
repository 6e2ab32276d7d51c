"""A laid-out diagram, independent of the output format.

Positions and extents are complex numbers, x + iy, in typographic points, with y pointing down.
"""

import contextlib
import itertools
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.draw.markup import Style, runs
from ebmdsl.draw.notation import LARGE, NODES, NORMAL, SCRIPT_SCALE, SMALL

_LINE_SPACING = 1.2  # as a multiple of the font size
_CAPTION_WIDTH = 330  # a caption wraps at the diagram's width, or at this if that is more


@dataclass(eq=False)
class Text:
    """A piece of text, perhaps of several lines, and perhaps with formulas; see `markup.py`."""

    text: str
    at: complex = 0j  # its centre
    size: int = NORMAL  # of the font
    colour: str = "ink"  # a key of a theme in `notation.py`
    is_flush_left: bool = False
    hides_lines: bool = False  # drawn on an opaque background

    @property
    def extent(self) -> complex:
        """Its estimated width and height."""
        return text_extent(self.text, self.size)


@dataclass(eq=False)
class Node:
    """A circle, ellipse or box centred on `at`, in the style that its kind has in `notation.py`."""

    kind: str  # a key of NODES
    at: complex
    extent: complex  # its width and height
    text: str = ""
    size: int = NORMAL
    has_ring: bool = False  # the second outline of a real variable
    name: Text | None = None  # a label beside the node
    key: str = ""  # the name by which the user can pin it
    parts: list["Node | Text"] = field(default_factory=list)  # those of the scene that move with it

    @property
    def is_ellipse(self) -> bool:
        """Whether it is a round node that is wider than it is high."""
        return NODES[self.kind].shape == "circle" and self.extent.real > self.extent.imag

    def move(self, shift: complex) -> None:
        """Move it, with its name and its parts."""
        for part in (self, *filter(None, [self.name]), *self.parts):
            part.at += shift

    def contains(self, points: Array, margin: float = 0.0) -> Array:
        """Whether each of the `points` is inside the node, or within `margin` of it."""
        offsets, half = points - self.at, self.extent / 2
        if NODES[self.kind].shape == "circle":
            return np.asarray(np.hypot(offsets.real / (half.real + margin), offsets.imag / (half.imag + margin)) <= 1)
        return np.asarray((abs(offsets.real) <= half.real + margin) & (abs(offsets.imag) <= half.imag + margin))


@dataclass(eq=False)
class Edge:
    """A line or curve between the centres of two nodes, drawn behind them."""

    first: Node
    second: Node
    kind: str = "reads"  # a key of EDGES
    control: complex | None = None  # the control point of a quadratic Bézier curve
    label: Text | None = None
    has_arrow: bool = False
    via: Sequence[complex] = ()  # for a longer curve, the control points of a quadratic B-spline

    @property
    def is_straight(self) -> bool:
        """Whether it has no control point."""
        return self.control is None and not self.via

    def _pieces(self) -> Array:
        """[pieces, 3]: the start, control point and end of each quadratic Bézier curve that it consists of."""
        start, end = self.first.at, self.second.at
        controls = self.via or [(start + end) / 2 if self.control is None else self.control]
        joints = [start, *((a + b) / 2 for a, b in itertools.pairwise(controls)), end]
        return np.array([joints[:-1], controls, joints[1:]], complex).T

    def points(self, fractions: Array | None = None) -> Array:
        """Points at these `fractions` of the curve, from 0 to 1. By default they are about 2 pt apart."""
        pieces = self._pieces()
        if fractions is None:
            fractions = np.linspace(0, 1, 2 + int(len(pieces) * abs(np.diff(pieces)).sum(1).max() / 2))
        numbers = np.minimum(fractions * len(pieces), len(pieces) - 1).astype(int)
        (start, control, end), t = pieces[numbers].T, fractions * len(pieces) - numbers
        return np.asarray((1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end)

    def fraction_outside(self, margin: float) -> float:
        """The fraction of the curve at which it comes within `margin` of its second node."""
        fractions = np.linspace(0, 1, 400 * max(len(self.via), 1))
        return float(fractions[self.second.contains(self.points(fractions), margin).argmax()])

    def cubic(self, until: float = 1.0) -> list[complex]:
        """The curve up to the fraction `until` as cubic Béziers: its start, and three more points for each."""
        pieces, points = self._pieces().tolist(), [self.first.at]
        for number, (start, control, end) in enumerate(pieces[: max(math.ceil(until * len(pieces)), 1)]):
            t = min(until * len(pieces) - number, 1)
            control, end = start + t * (control - start), (1 - t) ** 2 * start + 2 * t * (1 - t) * control + t**2 * end
            points += [(start + 2 * control) / 3, (end + 2 * control) / 3, end]
        return points


@dataclass
class Scene:
    """The nodes, edges and texts of one diagram, with its caption."""

    nodes: list[Node] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    texts: list[Text] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # the caption
    omissions: list[str] = field(default_factory=list)  # what the diagram leaves out, for the caption
    # The legend's text for a kind of node or edge, if not the usual.
    meanings: dict[str, str] = field(default_factory=dict)

    def node(self, kind: str, at: complex, extent: complex, text: str = "", size: int = NORMAL) -> Node:
        """Add a node, and return it."""
        self.nodes.append(Node(kind, at, extent, text, size))
        return self.nodes[-1]

    def edge(self, first: Node, second: Node, kind: str = "reads", control: complex | None = None) -> Edge:
        """Add an edge, and return it."""
        self.edges.append(Edge(first, second, kind, control))
        return self.edges[-1]

    def write(self, text: str, at: complex, size: int = NORMAL, colour: str = "ink") -> Text:
        """Add a text centred on `at`, and return it."""
        self.texts.append(Text(text, at, size, colour))
        return self.texts[-1]

    def write_from(self, text: str, left: complex, size: int = NORMAL, colour: str = "ink") -> Text:
        """Add a left-aligned text that starts at `left`, and return it."""
        written = self.write(text, left + text_extent(text, size).real / 2, size, colour)
        written.is_flush_left = True
        return written

    @contextlib.contextmanager
    def attaching_to(self, node: Node) -> Iterator[None]:
        """The nodes and texts that are added in this block become the node's `parts`."""
        nodes, texts = len(self.nodes), len(self.texts)
        yield
        node.parts += [*self.nodes[nodes:], *self.texts[texts:]]

    def stub(self, node: Node, direction: complex, length: float = 22) -> None:
        """Add a short dashed edge, to show that the graph continues beyond the diagram."""
        end = node.at + direction / abs(direction) * (node.extent.real / 2 + length)
        with self.attaching_to(node):
            self.edge(node, self.node("point", end, 1 + 1j), "cut")

    def bounds(self) -> tuple[complex, complex]:
        """The top left and bottom right corners of the bounding box."""
        labels = [*(node.name for node in self.nodes), *(edge.label for edge in self.edges)]
        boxes: list[Node | Text] = [*self.nodes, *self.texts, *filter(None, labels)]
        curves = [edge.points() for edge in self.edges if not edge.is_straight]
        return bounding_box(np.concatenate([corners_of(boxes) or [0j], *curves]))

    def add_caption(self, title: str) -> None:
        """Write the title above the diagram, and the notes and omissions below it."""
        low, high = self.bounds()
        middle, width, top = (low.real + high.real) / 2, max(high.real - low.real, _CAPTION_WIDTH), high.imag + 12
        if title:
            self.write(title, complex(middle, low.imag - 18), LARGE)
        lines = [(note, "muted") for note in self.notes] + [(f"Cut: {cut}.", "alert") for cut in self.omissions]
        for line, colour in lines:
            text = wrapped(line.split(" "), width, NORMAL, " ")
            height = text_extent(text, NORMAL).imag
            self.write(text, complex(middle, top + height / 2), NORMAL, colour)
            top += height + 2


def _width_in_ems(character: str) -> float:
    if unicodedata.combining(character):
        return 0
    if character in "mwMW%@…∞" or unicodedata.east_asian_width(character) in "WF":
        return 1
    if character in "<>&#+=~^×±−∈→":
        return 0.8
    return 0.36 if character in " !'(),./:;I[\\]fijlrt|-" else 0.72 if character.isupper() else 0.62


def _line_width_in_ems(line: str) -> float:
    scales = {Style.SUBSCRIPT: SCRIPT_SCALE, Style.SUPERSCRIPT: SCRIPT_SCALE}
    return sum(scales.get(style, 1) * sum(map(_width_in_ems, run)) for style, run in runs(line))


def corners_of(boxes: Sequence[Node | Text], padding: complex = 0j) -> list[complex]:
    """The top left and bottom right corners of each box, with so much padding around it."""
    return [box.at + side * (box.extent / 2 + padding) for box in boxes for side in (-1, 1)]


def bounding_box(points: Sequence[complex] | Array) -> tuple[complex, complex]:
    """The top left and bottom right corners of the least box that holds these points."""
    xs, ys = np.real(points), np.imag(points)
    return complex(xs.min(), ys.min()), complex(xs.max(), ys.max())


def text_extent(text: str, size: int) -> complex:
    """A text's width and height. It overestimates Helvetica, since the viewer or TeX chooses the font."""
    lines = text.split("\n")
    return size * complex(max(map(_line_width_in_ems, lines)), _LINE_SPACING * len(lines))


def wrapped(words: Sequence[str], width: float, size: int = SMALL, joint: str = ", ") -> str:
    """The `words` joined by `joint`, in lines of at most `width` points."""
    lines: list[str] = []
    for word in words:
        if lines and text_extent(lines[-1] + joint + word, size).real <= width:
            lines[-1] += joint + word
        else:
            lines.append(word)
    return (joint.rstrip() + "\n").join(lines)


def printable(value: object, most: int = 24) -> str:
    """A user's value as one line of at most `most` characters, with unprintable characters escaped."""
    text = "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in str(value)[: most + 1])
    text = f'"{text}"' if text.isspace() else text
    return text if len(text) <= most else text[: most - 1] + "…"


def format_number(value: float) -> str:
    """A number in few digits, with a typographic minus sign; NaN is a question mark."""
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
    """The extent of a square."""
    return complex(side, side)
