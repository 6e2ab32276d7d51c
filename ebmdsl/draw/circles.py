"""The variables and inputs of an unrolled graph, with what is written in and around them."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

from ebmdsl.draw.clutter import Clutter
from ebmdsl.draw.findings import Finding, finding
from ebmdsl.draw.ground import Element, Factor, Ground, element_name, in_arrays
from ebmdsl.draw.notation import LARGE, NORMAL, RING_GAP, SMALL
from ebmdsl.draw.placing import places, site_of
from ebmdsl.draw.scene import Node, Scene, Text, extent_of, shown, square

_LEAST_DIAMETER, SATELLITE = 32, 15
_LINE, _BAR = 10, 30  # of a chart of marginals


class Circles:
    """The inputs that have a grid's shape are its satellites: one small circle at each site stands for them all."""

    def __init__(self, scene: Scene, ground: Ground, factors: Sequence[Factor]) -> None:
        self._scene, self._ground, self._windows = scene, ground, ground.windows
        inputs = (own for own in ground.windows.values() if not own.is_variable)
        self.satellites = {own.field.name for own in inputs if site_of(own, ground.windows)}
        charted = self._with_room_above(factors)
        self._findings: dict[Element, Finding] = {}
        for name, window in ground.windows.items():
            for element in window.elements:
                found = finding(ground.sample, window, element[1])
                self._findings[element] = found if name in charted else dataclasses.replace(found, odds=())
        self.has_charts = any(found.odds for found in self._findings.values())
        extents = collections.defaultdict[str, complex](complex)
        for element in self._findings:
            extents[element[0]] = max(extents[element[0]], self._extent(element), key=abs)
        widths = {name: extent.real for name, extent in extents.items()}
        self.widest = max(widths.values(), default=0)
        self.step, self.pitch = self._spacing(factors)
        self.nodes = self._draw(places(ground, widths, self.step, self.pitch), extents)

    def _with_room_above(self, factors: Sequence[Factor]) -> set[str]:
        """The variables that get a chart of their marginals: those of the top row, if no factor arches over it."""
        arrays = [own for own in self._windows.values() if own.is_variable]
        singles = {own.field.name for own in arrays if not own.ranges}
        top = singles or {own.field.name for own in sorted(arrays, key=lambda own: own.field.role != "output")[:1]}
        scopes = {tuple(index for name, index in own.variables if name in top) for own in factors}
        is_arched = any(len(own) > 2 or (len(own) == 2 and math.dist(*own) > 1) for own in scopes)
        return set() if is_arched or (self._ground.is_grid and not singles) else top

    def _is_in_grid(self, element: Element) -> bool:
        return self._ground.is_grid and len(element[1]) > 1

    def _lines(self, element: Element) -> list[Text]:
        """What its circle holds, with places from the centre."""
        found, name = self._findings[element], element_name(element)
        minor = "ink" if found.is_held or not self._windows[element[0]].is_variable else "muted"
        if element[0] in self.satellites:
            lines = [Text("")]
        elif found.value:
            lines = [] if self._is_in_grid(element) else [Text(name, 0, SMALL, minor)]
            lines.append(Text(found.value, 0, LARGE if len(found.value) < 3 else NORMAL))
            lines += [Text(found.confidence, 0, SMALL, minor)] if found.confidence and not found.odds else []
        elif self._is_in_grid(element):
            lines = [Text(",".join(map(str, element[1])), 0, SMALL)]
        else:
            lines = [Text(name.replace("[", "\n["), 0, SMALL) if len(name) > 7 else Text(name)]
        top = -sum(line.extent.imag for line in lines) / 2
        for line in lines:
            line.at, top = 1j * (top + line.extent.imag / 2), top + line.extent.imag
        return lines

    def _has_ring(self, element: Element) -> bool:
        return self._windows[element[0]].is_variable and self._windows[element[0]].field.kind == "real"

    def _extent(self, element: Element) -> complex:
        lines = self._lines(element)
        if element[0] in self.satellites:
            return square(SATELLITE)
        if self._windows[element[0]].field.kind == "features":
            return lines[0].extent.real + 18 + 26j
        # Glyphs fill less than the height of their lines.
        reach = max(abs(complex(own.extent.real / 2, abs(own.at) + own.extent.imag / 2 - 2)) for own in lines)
        return square(max(_LEAST_DIAMETER, 2 * (reach + 2 + RING_GAP * self._has_ring(element))))

    def _spacing(self, factors: Sequence[Factor]) -> tuple[float, float]:
        """Between two elements of an array, and between two arrays."""
        has_energies = any(own.energy for own in factors)
        step = self.widest + 44 + 16 * bool(self.satellites) + 14 * has_energies
        if self._ground.is_grid:
            step += 24 * bool(self.satellites and self._ground.sample.schema.parameters)
        else:
            names = (extent_of(shown(own.rule.name, 14), SMALL).real for own in factors)
            charts = (_chart_extent(found).real for found in self._findings.values())
            step = max(step, self.widest + max(names, default=0) + 16, max(charts, default=0) + 14)
        if any(own.variables != in_arrays(own.variables) != [] for own in factors):
            step += 24  # for the edges from a single variable to pass
        rows = [len(own.elements) for own in self._windows.values() if own.is_variable and len(own.ranges) == 1]
        return step, self.widest + 64 + (0.16 * step * max(rows) if rows[1:] else 0)

    def _draw(self, spots: Mapping[Element, complex], extents: Mapping[str, complex]) -> dict[Element, Node]:
        sites: dict[complex, Node] = {}
        for element, found in self._findings.items():
            if (at := spots[element]) not in sites:
                field, lines = self._windows[element[0]].field, self._lines(element)
                kind = "features" if field.kind == "features" else field.role
                kind = "input" if found.is_held or element[0] in self.satellites else kind
                node = sites[at] = self._scene.node("mistake" if found.truth else kind, at, extents[element[0]])
                node.has_ring = self._has_ring(element)
                if len(lines) == 1:
                    node.text, node.size = lines[0].text, lines[0].size
                else:
                    self._scene.texts += [dataclasses.replace(line, at=at + line.at) for line in lines]
        return {element: sites[spots[element]] for element in self._findings}

    def label(self, clutter: Clutter) -> None:
        for element, found in self._findings.items():
            node = self.nodes[element]
            if found.source and element[0] not in self.satellites:
                self._scene.write(found.source, clutter.beside(node, extent_of(found.source, NORMAL), [1j]))
            if (found.odds or found.truth) and not self._is_in_grid(element):
                self._draw_chart(found, clutter.beside(node, _chart_extent(found)))
        # A grid's circles have no room for names, so its last one has one beside it, as has its first satellite.
        for name, window in self._windows.items():
            if window.elements and self._is_in_grid(last := window.elements[-1]) and name not in self.satellites:
                self._name(clutter, element_name(last), last, 1j)
                own = [n for n, other in self._windows.items() if site_of(other, self._windows) is window]
                if inputs := [other for other in own if other in self.satellites]:
                    self._name(clutter, ", ".join(map(shown, inputs)), self._windows[inputs[0]].elements[0], -1j)

    def _name(self, clutter: Clutter, text: str, element: Element, side: complex) -> None:
        at = clutter.beside(self.nodes[element], extent_of(text, NORMAL), [side])
        self._scene.write(text, at, NORMAL, "muted")

    def _draw_chart(self, found: Finding, middle: complex) -> None:
        scene, extent = self._scene, _chart_extent(found)
        left = middle - extent / 2 + 0.5j * _LINE
        if found.truth:
            scene.write(f"label: {found.truth}", left + extent.real / 2, SMALL, "alert")
        for line, (label, share) in enumerate(found.odds, bool(found.truth)):
            at, length = left + _widest_label(found) + 1j * _LINE * line, max(_BAR * share, 1)
            scene.write(label, at - extent_of(label, SMALL).real / 2, SMALL)
            scene.node("bar", at + 3 + length / 2, complex(length, 6))
            scene.write_from(f"{share:.2f}", at + 6 + length, SMALL, "muted")


def _widest_label(found: Finding) -> float:
    return max((extent_of(label, SMALL).real for label, _ in found.odds), default=0)


def _chart_extent(found: Finding) -> complex:
    bars = _widest_label(found) + _BAR * found.odds[0][1] + 26 if found.odds else 0
    truth = extent_of(f"label: {found.truth}", SMALL).real if found.truth else 0
    return complex(max(bars, truth), _LINE * (len(found.odds) + bool(found.truth)))
