"""The factor nodes of an unrolled graph: their positions, edges and labels.

Positions and extents are complex numbers x + iy, in points, with y pointing down, so -1j is up. A *rule* is a `factor`
or `forbid` statement, and each `Factor` is one instance of it. An *element* is a field's name with an index. A *site*
is one position of a grid. An *arch* is a factor that joins distant elements of a row from above. An edge of the kind
"aside" leads to a scalar variable from a factor that sits among array elements.
"""

import collections
import functools
from collections.abc import Sequence

from ebmdsl.draw import marks
from ebmdsl.draw.ground import Element, Factor, Ground, element_name, in_arrays
from ebmdsl.draw.notation import SMALL
from ebmdsl.draw.occupancy import OccupancyGrid
from ebmdsl.draw.reads import weights_read
from ebmdsl.draw.scene import Edge, Node, Scene, Text, format_number, printable, square, text_extent
from ebmdsl.draw.variable_nodes import SITE_INPUT_DIAMETER, VariableNodes

_TRIED_INSTANCES = 10  # the most shifted copies of a factor on which each candidate position is scored
_SQUARE = square(marks.FACTOR_SIDE)
_DIAGONALS = (-1 - 1j, 1 + 1j, 1 - 1j, -1 + 1j)


def _anchors(factor: Factor) -> list[Element]:
    """The variables that decide a factor's position: its array elements, or all its variables if it has none."""
    return in_arrays(factor.variables) or factor.variables


def _checks_among(factors: Sequence[Factor]) -> list[Factor]:
    """The instances of the rules that read three or more scattered elements of the one row, as parity checks do."""
    variables = {variable for factor in factors for variable in factor.variables}
    if len({name for name, _ in variables}) != 1 or any(len(index) != 1 for _, index in variables):
        return []
    scopes = ((factor.rule, [index[0] for _, index in factor.variables]) for factor in factors)
    rules = {rule for rule, places in scopes if len(places) > 2 and max(places) - min(places) >= len(places)}
    return [factor for factor in factors if factor.rule in rules and len(factor.variables) > 1]


class FactorNodes:
    """Places a square for each factor near its variables, greedily, where it and its edges overlap least."""

    def __init__(self, scene: Scene, ground: Ground, circles: VariableNodes, occupancy: OccupancyGrid) -> None:
        self._scene, self._ground, self._circles, self._occupancy = scene, ground, circles, occupancy
        # `_step` is the distance between neighbouring elements of an array.
        self._step, self._nodes = circles.step, dict[Factor, Node]()

    def draw(self, factors: Sequence[Factor]) -> None:
        """Add the factors' squares and edges to the scene."""
        patterns: dict[object, list[Factor]] = collections.defaultdict(list)
        self._draw_row(checks := _checks_among(factors))
        for factor in sorted((factor for factor in factors if factor not in checks), key=self._placement_order):
            patterns[self._translation_class(factor)].append(factor)
        for translates in patterns.values():
            self._draw_translates(translates)
        for edge in (edge for edge in self._scene.edges if edge.kind == "aside"):
            self._occupancy.bend(edge)
            self._occupancy.add_edge(edge)
        if unjoined := [
            (factor.rule.name, e[0]) for factor in factors for e in factor.inputs if not self._is_joined(factor, e)
        ]:
            rules, inputs = (", ".join(map(printable, dict.fromkeys(names))) for names in zip(*unjoined, strict=True))
            self._scene.notes.append(f"Not all edges from {inputs} to {rules} are drawn.")

    def _places(self, elements: Sequence[Element]) -> list[complex]:
        return [self._circles.nodes[element].at for element in elements]

    def _centroid(self, factor: Factor) -> complex:
        """The centre of the nodes that the factor is placed among."""
        around = in_arrays(factor.variables) or in_arrays(factor.inputs) or factor.variables or factor.inputs
        return sum(self._places(around), 0j) / max(len(around), 1)

    def _placement_order(self, factor: Factor) -> tuple[bool, int]:
        """A sort key: factors between neighbours or rows come first, then unary factors, then long arches."""
        centroid, ends = self._centroid(factor), self._places(in_arrays(factor.variables))
        reach = max((abs(at - centroid) for at in ends), default=0)
        if self._ground.is_grid:
            return reach > 0.6 * self._step, round(reach)
        is_arch = reach > 0.6 * self._step and len({at.imag for at in ends}) == 1
        return len(factor.variables) < 2 or is_arch, round(reach)

    def _translation_class(self, factor: Factor) -> object:
        """Equal for instances of one rule that differ only by a shift."""
        centroid = self._centroid(factor)
        offsets = [at - centroid for at in self._places(in_arrays(factor.variables + factor.inputs))]
        shape = frozenset((round(z.real), round(z.imag)) for z in offsets)
        return (factor.rule, shape, frozenset(name for name, _ in factor.variables)) if offsets else factor

    def _is_joined(self, factor: Factor, element: Element) -> bool:
        """Whether to draw the edge to an input. In a grid, only a site's own factors get one, to limit clutter."""
        sites = {index for _, index in in_arrays(factor.variables)}
        return element[0] not in self._circles.site_inputs or sites <= {element[1]}

    def _edges(self, factor: Factor, node: Node) -> list[Edge]:
        """The edges from a factor's square at `node` to its variables and inputs."""
        near, circles = _anchors(factor), self._circles.nodes
        edges = [Edge(node, circles[element], "reads" if element in near else "aside") for element in factor.variables]
        ends = self._places(near)
        if len(ends) == 2 and 1 < abs(node.at - (middle := sum(ends) / 2)) < 0.7 * abs(ends[1] - ends[0]):
            for edge in edges:  # one parabola through the square
                edge.control = node.at + (edge.second.at - middle) / 2 if edge.kind == "reads" else None
        inputs = dict.fromkeys(circles[element] for element in factor.inputs if self._is_joined(factor, element))
        return edges + [Edge(node, end) for end in inputs]

    def _offsets(self, factor: Factor) -> Sequence[complex]:
        """The candidate positions of a factor, relative to its centroid."""
        ends, step, circles = self._places(_anchors(factor)), self._step, self._circles
        if len(ends) == 1 and len(_anchors(factor)[0][1]) > 1:
            # A factor of one site goes on a short diagonal stalk, towards the site's input if it reads that.
            radius = circles.nodes[_anchors(factor)[0]].extent.real / 2
            reach = (radius + (0.707 * step - SITE_INPUT_DIAMETER / 2 if circles.site_inputs else radius + 30)) / 2
            stalks = [side / abs(side) * reach for side in _DIAGONALS]
            is_observed = any(name in circles.site_inputs for name, _ in factor.inputs)
            return stalks[:1] if is_observed and not self._occupancy.is_solid(ends[0] + stalks[0], 2 + 2j) else stalks
        if len(ends) == 2:
            span = ends[1] - ends[0]
            if not (span.real and span.imag) and abs(span) > 1.5 * step and (self._ground.is_grid or span.real):
                # Wider arches are steeper, so that they nest.
                up, height = -1j if span.real else -1, abs(span) * min(0.2 + 0.015 * abs(span) / step, 0.36)
                higher = [] if self._ground.is_grid else [up * (height + 16), up * (height + 32)]
                return [up * height, *higher, -up * height]
            if self._ground.is_grid:
                gaps = (0, circles.widest / 2 + 12, 0.45 * step, 0.7 * step)
                aside = [1j * side * span / abs(span) * gap for gap in gaps for side in (-1, 1)][1:]
                return [span * fraction + sideways for sideways in aside for fraction in (0, 0.12, -0.12, 0.24, -0.24)]
            if span.imag:
                is_free = not self._occupancy.is_solid(ends[0] + span / 2, _SQUARE)
                return [span * fraction for fraction in ((0,) if is_free else (0.12, -0.12, 0.22, -0.22, 0.3, -0.3))]
        # Any other factor tries a range of heights near its centroid, and then a row above the whole diagram.
        reach = circles.widest / 2 + 32 if len(ends) == 1 else circles.pitch / 2
        is_wide = len(in_arrays(factor.variables)) > 2 and len({end.imag for end in ends}) == 1
        heights = [*(-reach - 18 * n for n in range(10)), *([] if is_wide else [0, reach])]
        above_all = -self._centroid(factor).imag - circles.pitch / 2
        found = [complex(step * across, height) for across in (0, 0.5, -0.5, 0.25, -0.25) for height in heights]
        return found + [complex(step * across, above_all) for across in range(-6, 7)]

    def _cost(self, factors: Sequence[Factor], offset: complex) -> float:
        """How badly these factors would lie at `offset` from their centroids: overlaps, and long edges."""
        cost = 0.0
        for factor in factors:
            node = Node("factor", self._centroid(factor) + offset, _SQUARE)
            edges = [edge for edge in self._edges(factor, node) if edge.kind != "aside"]
            cost += self._occupancy.box_cost(node.at, _SQUARE + 6 + 6j) + sum(map(self._occupancy.edge_cost, edges))
            cost += 6 * sum(abs(edge.second.at - node.at) ** 2 for edge in edges) / self._step**2 + abs(offset) / 12
            # Between the elements of a row, a variable's own factors would pass for links.
            cost += 20 * (len(edges) == 1 and not offset.imag and len(factors) > 1)
        return cost

    def _draw_translates(self, translates: Sequence[Factor]) -> None:
        """Draw instances that differ only by a shift, at one common offset wherever that is free."""
        tried, offsets = translates[:: -(-len(translates) // _TRIED_INSTANCES)], self._offsets(translates[0])
        usual = min(offsets, key=functools.partial(self._cost, tried))
        for factor in translates:
            offset, centroid = usual, self._centroid(factor)
            if self._occupancy.is_solid(centroid + usual, _SQUARE - 4 - 4j):
                offset = min(offsets, key=functools.partial(self._cost, [factor]))
            self._draw_at(factor, centroid + offset)

    def _draw_row(self, checks: Sequence[Factor]) -> None:
        """Spread the factors evenly in a row above their variables, with straight edges, as in a Tanner graph."""
        ends = self._places([variable for check in checks for variable in check.variables])
        for number, check in enumerate(checks):
            left, right = min(ends, key=lambda at: at.real), max(ends, key=lambda at: at.real)
            width = max(abs(right - left), 30 * len(checks))
            height = 1j * (self._circles.widest / 2 + max(50, width / 4))
            self._draw_at(check, (left + right) / 2 + width * ((number + 0.5) / len(checks) - 0.5) - height, False)

    def _draw_at(self, factor: Factor, at: complex, may_bend: bool = True) -> None:
        node = self._nodes[factor] = marks.factor(self._scene, factor.rule.kind, at)
        node.key = element_name((factor.rule.name, factor.index))
        self._scene.edges += (edges := self._edges(factor, node))
        for edge in (edge for edge in edges if edge.kind != "aside"):
            if not may_bend and edge.second.kind != "input":
                edge.control = None
            elif edge.control is None:
                self._occupancy.bend(edge)
            self._occupancy.add_edge(edge)
        self._occupancy.add_node(node)
        if factor.hidden:
            self._scene.stub(node, 1 - 0.5j)

    def label(self, factors: Sequence[Factor], names_all: bool) -> None:
        """Label each factor with its energy, and the first instance of each rule with its name and weights.

        The weights are the parameters that the rule reads. With `names_all`, every instance gets its rule's name.
        """
        names = self._ground.sample.names
        first_instances = {factor.rule: factor for factor in reversed(factors)}
        sides: dict[object, complex] = {}  # the side on which each class of shifted copies last had its label
        for factor in dict.fromkeys([*first_instances.values(), *factors]):
            node, pattern = self._nodes[factor], self._translation_class(factor)
            is_first = first_instances[factor.rule] is factor
            name = names.factor(factor.rule.name, 14) if is_first or names_all else ""
            weights = names.weights(weights_read([factor.rule.body], self._ground.sample.schema)) if is_first else []
            is_satisfied = factor.rule.kind == "forbid" and not factor.energy
            energy = "" if factor.energy is None or is_satisfied else format_number(factor.energy)
            above, below = (text_extent(text, SMALL) if text else 0j for text in (name, energy))
            middle = marks.weights_extent(weights, is_stacked=False) + 2j * bool(weights)
            if not (extent := complex(max(above.real, middle.real, below.real), (above + middle + below).imag)):
                continue
            usual = [1j if self._circles.has_charts else -1j, *((-1, 1) if weights else (1, -1))]
            at = self._occupancy.beside(node, extent, [sides[pattern]] if pattern in sides else usual)
            if not weights:
                sides[pattern] = complex(*((d > 1) - (d < -1) for d in ((at - node.at).real, (at - node.at).imag)))
            top = at - 0.5j * extent.imag
            if name:
                node.name = Text(name, top + 0.5j * above.imag, SMALL, "muted" if energy else "ink")
            with self._scene.attaching_to(node):
                marks.line_up_weights(self._scene, weights, top + 1j * (above.imag + middle.imag / 2))
                if energy:
                    self._scene.write(energy, top + 1j * (extent.imag - below.imag / 2), SMALL)
