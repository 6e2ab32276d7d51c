"""The variable and input nodes of an unrolled graph, with their values and bar charts of marginals.

An *element* is a field's name with an index, and a *window* is the part of a field that is drawn. A *site* is one
position of a grid. Positions and extents are complex numbers x + iy, in points, with y pointing down.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

from ebmdsl.draw.annotation import Annotation, annotate
from ebmdsl.draw.ground import Element, Factor, Ground, element_name, in_arrays
from ebmdsl.draw.markup import has_math
from ebmdsl.draw.notation import LARGE, NORMAL, RING_GAP, SMALL
from ebmdsl.draw.occupancy import OccupancyGrid
from ebmdsl.draw.positions import grid_of, places
from ebmdsl.draw.scene import Node, Scene, Text, square, text_extent
from ebmdsl.draw.thinning import bipartite_links

_MIN_DIAMETER, SITE_INPUT_DIAMETER = 32, 15
_ROW_HEIGHT, _BAR_LENGTH = 10, 30  # of a chart of marginals


class VariableNodes:
    """Sizes, positions and draws a circle for each element of a variable or input.

    Inputs with the shape of a grid of variables are its `site_inputs`: one small circle at each site stands for them
    all. `step` is the spacing along an array, and `pitch` that between arrays.

    `nodes` maps each element to its node, `widest` is the greatest width of those, and `has_charts` says whether any
    has a chart of marginals.
    """

    def __init__(
        self,
        scene: Scene,
        ground: Ground,
        factors: Sequence[Factor],
        has_squares: bool = True,
        arcs: Sequence[tuple[Element, Element]] = (),
    ) -> None:
        """`has_squares` says that factors will stand between the circles. The tails of `arcs` go above their heads."""
        self._scene, self._ground, self._windows = scene, ground, ground.windows
        self._names = ground.sample.names
        inputs = (window for window in ground.windows.values() if not window.is_variable)
        self.site_inputs = {window.field.name for window in inputs if grid_of(window, ground.windows)}
        charted = self._charted_variables(factors)
        self._annotations: dict[Element, Annotation] = {}
        for name, window in ground.windows.items():
            for element in window.elements:
                annotation = annotate(ground.sample, window, element[1])
                self._annotations[element] = (
                    annotation if name in charted else dataclasses.replace(annotation, probabilities=())
                )
        self.has_charts = any(annotation.probabilities for annotation in self._annotations.values())
        extents = collections.defaultdict[str, complex](complex)
        for element in self._annotations:
            extents[element[0]] = max(extents[element[0]], self._extent(element), key=abs)
        widths = {name: extent.real for name, extent in extents.items()}
        self.widest = max(widths.values(), default=0)
        self.step, self.pitch = self._spacing(factors, has_squares)
        between = [(tail, head) for (tail, _), (head, _) in arcs if tail != head]  # the names of two fields
        upper = {tail for tail, _ in between} - {head for tail, head in between if ground.windows[tail].is_variable}
        self.nodes = self._draw(places(ground, widths, self.step, self.pitch, upper), extents)

    def _charted_variables(self, factors: Sequence[Factor]) -> set[str]:
        """The variables that get a chart of their marginals: those of the top row, if no factor arches over it."""
        arrays = [window for window in self._windows.values() if window.is_variable]
        singles = {window.field.name for window in arrays if not window.ranges}
        top = singles or {
            window.field.name for window in sorted(arrays, key=lambda window: window.field.role != "output")[:1]
        }
        scopes = {tuple(index for name, index in factor.variables if name in top) for factor in factors}
        is_arched = any(len(scope) > 2 or (len(scope) == 2 and math.dist(*scope) > 1) for scope in scopes)
        return set() if is_arched or (self._ground.is_grid and not singles) else top

    def _is_in_grid(self, element: Element) -> bool:
        return self._ground.is_grid and len(element[1]) > 1

    def _lines(self, element: Element) -> list[Text]:
        """The lines of text inside an element's circle, positioned relative to its centre."""
        annotation, name = self._annotations[element], self._names.element(element)
        minor = "ink" if annotation.is_clamped or not self._windows[element[0]].is_variable else "muted"
        if element[0] in self.site_inputs:
            lines = [Text("")]
        elif annotation.value:
            lines = [] if self._is_in_grid(element) else [Text(name, 0, SMALL, minor)]
            lines.append(Text(annotation.value, 0, LARGE if len(annotation.value) < 3 else NORMAL))
            lines += (
                [Text(annotation.confidence, 0, SMALL, minor)]
                if annotation.confidence and not annotation.probabilities
                else []
            )
        elif has_math(name) or self._names.has_label(element_name(element)):
            lines = [Text(name, 0, LARGE if text_extent(name, LARGE).real < _MIN_DIAMETER - 6 else NORMAL)]
        elif self._is_in_grid(element):
            lines = [Text(",".join(map(str, element[1])), 0, SMALL)]
        else:
            lines = [Text(name.replace("[", "\n["), 0, SMALL) if len(name) > 7 else Text(name)]
        top = -sum(line.extent.imag for line in lines) / 2
        for line in lines:
            line.at, top = 1j * (top + line.extent.imag / 2), top + line.extent.imag
        return lines

    def _has_ring(self, element: Element) -> bool:
        """Whether it is a real-valued variable, which gets a second outline."""
        return self._windows[element[0]].is_variable and self._windows[element[0]].field.kind == "real"

    def _extent(self, element: Element) -> complex:
        lines = self._lines(element)
        if element[0] in self.site_inputs:
            return square(SITE_INPUT_DIAMETER)
        if self._windows[element[0]].field.kind == "features":
            return lines[0].extent.real + 18 + 26j
        # Glyphs fill less than the height of their lines.
        reach = max(abs(complex(line.extent.real / 2, abs(line.at) + line.extent.imag / 2 - 2)) for line in lines)
        return square(max(_MIN_DIAMETER, 2 * (reach + 2 + RING_GAP * self._has_ring(element))))

    def _spacing(self, factors: Sequence[Factor], has_squares: bool) -> tuple[float, float]:
        """The distance between two elements of an array, and that between two arrays."""
        has_energies = any(factor.energy for factor in factors)
        step = self.widest + (44 if has_squares else 28) + 16 * bool(self.site_inputs) + 14 * has_energies
        if self._ground.is_grid:
            step += 24 * bool(self.site_inputs and self._ground.sample.schema.parameters)
        else:
            names = (
                text_extent(self._names.factor(factor.rule.name, 14), SMALL).real for factor in factors if has_squares
            )
            charts = (_chart_extent(annotation).real for annotation in self._annotations.values())
            step = max(step, self.widest + max(names, default=0) + 16, max(charts, default=0) + 14)
        if any(factor.variables != in_arrays(factor.variables) != [] for factor in factors):
            step += 24  # for the edges from a single variable to pass
        rows = [
            len(window.elements) for window in self._windows.values() if window.is_variable and len(window.ranges) == 1
        ]
        fans_out = len(rows) > 1 and (has_squares or bipartite_links(factors))
        return step, self.widest + (64 if has_squares else 34) + (0.16 * step * max(rows) if fans_out else 0)

    def _draw(self, spots: Mapping[Element, complex], extents: Mapping[str, complex]) -> dict[Element, Node]:
        """Add a node at each distinct position in `spots`, and return each element's node."""
        sites: dict[complex, Node] = {}
        for element, annotation in self._annotations.items():
            if (at := spots[element]) not in sites:
                field, lines = self._windows[element[0]].field, self._lines(element)
                kind = "features" if field.kind == "features" else field.role
                kind = "input" if annotation.is_clamped or element[0] in self.site_inputs else kind
                node = sites[at] = self._scene.node("mistake" if annotation.truth else kind, at, extents[element[0]])
                node.has_ring, node.key = self._has_ring(element), element_name(element)
                if len(lines) == 1:
                    node.text, node.size = lines[0].text, lines[0].size
                else:
                    with self._scene.attaching_to(node):
                        self._scene.texts += [dataclasses.replace(line, at=at + line.at) for line in lines]
        return {element: sites[spots[element]] for element in self._annotations}

    def label(self, occupancy: OccupancyGrid) -> None:
        """Add the charts and names that stand beside the circles. Call it once the factors are drawn."""
        for element, annotation in self._annotations.items():
            node = self.nodes[element]
            with self._scene.attaching_to(node):
                if annotation.source and element[0] not in self.site_inputs:
                    extent = text_extent(annotation.source, NORMAL)
                    self._scene.write(annotation.source, occupancy.beside(node, extent, [1j]))
                if (annotation.probabilities or annotation.truth) and not self._is_in_grid(element):
                    self._draw_chart(annotation, occupancy.beside(node, _chart_extent(annotation)))
        # A grid's circles are too small for names, so only its last variable and its first input are named.
        for name, window in self._windows.items():
            if window.elements and self._is_in_grid(last := window.elements[-1]) and name not in self.site_inputs:
                if not has_math(self.nodes[last].text) and len(last[1]) == 2:  # a volume's slices have names
                    self._name(occupancy, self._names.element(last), last, 1j)
                same_shape = [n for n, other in self._windows.items() if grid_of(other, self._windows) is window]
                if inputs := [other for other in same_shape if other in self.site_inputs]:
                    self._name(
                        occupancy, ", ".join(map(self._names.of, inputs)), self._windows[inputs[0]].elements[0], -1j
                    )

    def _name(self, occupancy: OccupancyGrid, text: str, element: Element, side: complex) -> None:
        at = occupancy.beside(self.nodes[element], text_extent(text, NORMAL), [side])
        self.nodes[element].parts.append(self._scene.write(text, at, NORMAL, "muted"))

    def _draw_chart(self, annotation: Annotation, middle: complex) -> None:
        scene, extent = self._scene, _chart_extent(annotation)
        left = middle - extent / 2 + 0.5j * _ROW_HEIGHT
        if annotation.truth:
            scene.write(f"label: {annotation.truth}", left + extent.real / 2, SMALL, "alert")
        for line, (label, share) in enumerate(annotation.probabilities, bool(annotation.truth)):
            at, length = left + _widest_label(annotation) + 1j * _ROW_HEIGHT * line, max(_BAR_LENGTH * share, 1)
            scene.write(label, at - text_extent(label, SMALL).real / 2, SMALL)
            scene.node("bar", at + 3 + length / 2, complex(length, 6))
            scene.write_from(f"{share:.2f}", at + 6 + length, SMALL, "muted")


def _widest_label(annotation: Annotation) -> float:
    return max((text_extent(label, SMALL).real for label, _ in annotation.probabilities), default=0)


def _chart_extent(annotation: Annotation) -> complex:
    bars = (
        _widest_label(annotation) + _BAR_LENGTH * annotation.probabilities[0][1] + 26 if annotation.probabilities else 0
    )
    truth = text_extent(f"label: {annotation.truth}", SMALL).real if annotation.truth else 0
    return complex(max(bars, truth), _ROW_HEIGHT * (len(annotation.probabilities) + bool(annotation.truth)))
