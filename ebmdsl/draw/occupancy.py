"""An occupancy grid of a scene, used to place factors, curves and labels where they overlap least.

Positions and extents are complex numbers x + iy, in points, with y pointing down. A box is given by its centre, `at`,
and its extent.
"""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.draw.scene import Edge, Node, Scene, Text

_CELL, _MARGIN = 2.0, 260 + 260j  # the side of one cell of the raster, and how far the raster reaches beyond the scene
# The cost of drawing over one cell of a node or text, and over one cell of a line.
_SOLID_COST, _LINE_COST = 12.0, 1.0
# Edges must meet at a node that they share, so lines within this distance of an edge's ends cost nothing.
_SHARED_END_RADIUS = 24
# The sideways shifts to try for a curve's control point, as fractions of the distance between its ends.
_BENDS = (0.0, 0.12, -0.12, 0.24, -0.24, 0.4, -0.4, 0.6, -0.6)


class OccupancyGrid:
    """A raster of the cost of drawing at each position. It starts with all that the scene holds so far."""

    def __init__(self, scene: Scene) -> None:
        low, high = scene.bounds()
        self._origin, extent = low - _MARGIN, (high - low + 2 * _MARGIN) / _CELL
        # [rows, columns]: each cell's cost
        self._ink = np.zeros((int(extent.imag) + 1, int(extent.real) + 1), np.float32)
        for node in scene.nodes:
            self.add_node(node)
        for text in scene.texts:
            self.add_box(text.at, text.extent)
        for edge in scene.edges:
            self.add_edge(edge)

    def _cells(self, points: Array) -> tuple[Array, Array]:
        """The rows and columns of the cells that contain the `points`."""
        places, (rows, columns) = (points - self._origin) / _CELL, self._ink.shape
        return places.imag.astype(int).clip(0, rows - 1), places.real.astype(int).clip(0, columns - 1)

    def _box(self, at: complex, extent: complex) -> Array:
        """A writable view of the cells under a box."""
        low, high = ((at + side * extent / 2 - self._origin) / _CELL for side in (-1, 1))
        rows = slice(max(int(low.imag), 0), max(math.ceil(high.imag), 0))
        return self._ink[rows, max(int(low.real), 0) : max(math.ceil(high.real), 0)]

    def add_box(self, at: complex, extent: complex) -> None:
        """Mark a box, such as a text's, as occupied."""
        self._box(at, extent)[:] += _SOLID_COST

    def add_node(self, node: Node) -> None:
        """Mark a node as occupied; for a plate, only its outline."""
        if node.kind == "plate":
            inside = self._box(node.at, node.extent + 3 + 3j)
            inside += _LINE_COST
            inside[2:-2, 2:-2] -= _LINE_COST
        elif node.kind != "point":
            box = self._box(node.at, node.extent + 6 + 6j)
            rows, columns = (_CELL * (np.arange(length) - (length - 1) / 2) for length in box.shape)
            box += _SOLID_COST * node.contains(node.at + columns + 1j * rows[:, None], 3)

    def add_edge(self, edge: Edge) -> None:
        """Mark an edge as occupied, three cells wide so that no line can cross it between two sampled points."""
        points = edge.points()[:, None] + _CELL * np.array([0, 1, -1, 1j, -1j])
        cells = self._cells(points)
        self._ink[cells] = np.maximum(self._ink[cells], _LINE_COST / 4 if edge.kind == "faint" else _LINE_COST)

    def box_cost(self, at: complex, extent: complex) -> float:
        """The cost of drawing a box centred on `at`."""
        return float(self._box(at, extent).sum())

    def is_solid(self, at: complex, extent: complex) -> bool:
        """Whether a box would overlap a node or a text."""
        return bool((self._box(at, extent) >= _SOLID_COST).any())

    def edge_cost(self, edge: Edge, counts_lines: bool = True) -> float:
        """The cost of drawing an edge. Without `counts_lines`, crossing other edges is free."""
        points = edge.points()
        ink = self._ink[self._cells(points)]
        beyond = [
            ~edge.first.contains(points, gap) & ~edge.second.contains(points, gap) for gap in (7, _SHARED_END_RADIUS)
        ]
        return float(ink[np.where(ink >= _SOLID_COST, beyond[0], beyond[1] & counts_lines)].sum())

    def runs_through_node(self, edge: Edge) -> bool:
        """Whether the edge runs through a node or a text, apart from its own ends."""
        return self.edge_cost(edge, counts_lines=False) >= 3 * _SOLID_COST

    def bend(self, edge: Edge) -> None:
        """If the edge runs through a node or a text, replace it by the cheapest of several curves."""
        if not self.runs_through_node(edge):
            return
        span = edge.second.at - edge.first.at
        base = edge.first.at + span / 2 if edge.control is None else edge.control
        controls, costs = [edge.control, *(base + 1j * bend * span for bend in _BENDS[1:])], []
        for bend, control in zip(_BENDS, controls, strict=True):
            costs.append(self.edge_cost(Edge(edge.first, edge.second, control=control)) + 60 * abs(bend))
        edge.control = controls[int(np.argmin(costs))]

    def choose(self, places: Sequence[complex], extent: complex) -> complex:
        """The cheapest of the `places` for a box, which is marked as occupied. Earlier places are preferred."""
        costs = [self.box_cost(place, extent - 4 - 4j) + 1.5 * rank for rank, place in enumerate(places)]
        self.add_box(best := places[int(np.argmin(costs))], extent)
        return best

    def beside(self, node: Node, extent: complex, sides: Sequence[complex] = ()) -> complex:
        """Choose a place for a box next to `node`. `sides` are directions such as 1 or -1j, to be tried first."""
        order = dict.fromkeys([*sides, -1j, 1, -1, 1j, 1 - 1j, -1 - 1j, 1 + 1j, -1 + 1j])
        places = []
        for gap in (4, 12, 22):
            for side in order:
                reach = (node.extent + extent) / 2 + (gap if abs(side) == 1 else gap - 2) * (1 + 1j)
                places.append(node.at + complex(side.real * reach.real, side.imag * reach.imag))
        return self.choose(places, extent)

    def label(
        self, edge: Edge, text: Text, fractions: Sequence[float] = (0.5, 0.4, 0.6, 0.3, 0.7), away: complex = 0j
    ) -> None:
        """Place `text` beside the edge, as its label. A nonzero `away` keeps it on the side that `away` points to."""
        span, extent = edge.second.at - edge.first.at, text.extent
        normal = -1j * span / abs(span)
        is_outside, away = bool(away), away or (0j if edge.control is None else edge.control - edge.first.at)
        if (away / normal).real < 0:
            normal = -normal
        reach = normal * (abs(normal.real) * extent.real / 2 + abs(normal.imag) * extent.imag / 2 + 3)
        sides = (1,) if is_outside else (1, -1)
        text.at = self.choose([at + side * reach for at in edge.points(np.array(fractions)) for side in sides], extent)
        edge.label = text
