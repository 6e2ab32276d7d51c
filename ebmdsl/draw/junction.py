"""A junction tree of one sample's graph: its cliques, the variables that they share, and where each factor goes."""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ebmdsl.draw.findings import finding
from ebmdsl.draw.ground import Element, Ground, element_name
from ebmdsl.draw.notation import NORMAL, SMALL
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import Node, Scene, extent_of, shown, wrapped
from ebmdsl.inference.graph.kernels import reference_order
from ebmdsl.inference.graph.kernels.interface import Shape

_IN_ROW, _IN_GRID, _MOST_CLIQUES, _MOST_NAMES = 200, 9, 12, 9
_MOST_VARIABLES = 400
_WIDTH, _GAP, _PADDING, _MOST_SIDEWAYS = 150, 14, 18 + 14j, 900


@dataclass(eq=False)
class Clique:
    variables: set[int]
    factors: list[int]
    neighbours: list["Clique"] = field(default_factory=list)


def cliques_of(counts: Sequence[int], scopes: Sequence[Sequence[int]]) -> list[Clique]:
    """The buckets of the best elimination order, each merged into a child that holds all its variables."""
    joined = np.array([variable for scope in scopes for variable in scope], np.int32)
    arities, late = np.array(list(map(len, scopes)), np.int32), np.zeros(len(counts), bool)
    buckets = reference_order.plan(Shape(np.array(counts, np.int32), arities, joined, late), math.inf, math.inf).buckets
    homes: list[Clique] = []
    for bucket in buckets[:-1]:
        variables, children = {bucket.variable, *bucket.separator}, [homes[child] for child in bucket.children]
        home = next((child for child in children if variables <= child.variables), None) or Clique(variables, [])
        home.factors += bucket.factors
        for child in children:
            if child is not home:
                home.neighbours.append(child)
                child.neighbours.append(home)
        homes.append(home)
    return list(dict.fromkeys(homes))


def junction_tree(sample: Sample) -> Scene:
    return _Tree(sample).scene


class _Tree:
    def __init__(self, sample: Sample) -> None:
        most, sample.limit = sample.limit or _MOST_CLIQUES, None  # here it counts cliques
        ground = Ground(sample, _IN_ROW, _IN_GRID)
        windows, self._factors = ground.windows, [own for own in ground.factors if not own.hidden or own.variables[1:]]
        free = [element for element in ground.variables if not self._is_held(sample, ground, element)]
        self._variables = free[:_MOST_VARIABLES]
        self.scene = Scene(shown(sample.graph.name, 60), notes=sample.notes(), cuts=ground.cuts)
        if len(free) > _MOST_VARIABLES:
            self.scene.cuts.append(f"the first {_MOST_VARIABLES} of {len(free)} variables are taken")
        if self.scene.cuts:
            self.scene.cuts.append("this is the tree of that part; the whole graph's may be wider")
        numbers = {element: number for number, element in enumerate(self._variables)}
        fields = [windows[name].field for name, _ in self._variables]
        self._counts = [0 if own.kind == "real" else len(sample.labels(own)) for own in fields]
        scopes = [[numbers[own] for own in factor.variables if own in numbers] for factor in self._factors]
        cliques = cliques_of([max(count, 2) for count in self._counts], scopes)
        widest = max((len(own.variables) for own in cliques), default=0)
        self.scene.notes.append(
            f"{len(cliques)} clique{'s' * (len(cliques) != 1)}; the largest has {widest} variable{'s' * (widest != 1)}."
        )
        self._children: dict[Clique, list[Clique]] = {}
        roots = self._grow(cliques, most)
        if len(self._children) < len(cliques):
            self.scene.cuts.append(f"{len(self._children)} of the cliques are drawn")
        self._draw(roots)

    @staticmethod
    def _is_held(sample: Sample, ground: Ground, element: Element) -> bool:
        return sample.over == "truth" and finding(sample, ground.windows[element[0]], element[1]).is_held

    def _grow(self, cliques: Sequence[Clique], most: int) -> list[Clique]:
        """Breadth first: a chain from its first end, and any other tree from its largest clique."""
        is_chain = all(len(own.neighbours) <= 2 for own in cliques)

        def rank(own: Clique) -> tuple[int, int, int]:
            if is_chain:
                return len(own.neighbours) > 1, min(own.variables), 0
            return -len(own.variables), -len(own.neighbours), min(own.variables)

        roots = []
        for root in sorted(cliques, key=rank):
            if root not in self._children and len(self._children) < most:
                roots.append(root)
                self._children[root], queue = [], [root]
                for own in queue:
                    for child in sorted(own.neighbours, key=lambda other: sorted(other.variables)):
                        if child not in self._children and len(self._children) < most:
                            self._children[own].append(child)
                            self._children[child] = []
                            queue.append(child)
        return roots

    def _names(self, variables: set[int], size: int) -> str:
        names = [element_name(self._variables[number]) for number in sorted(variables)]
        if len(names) > _MOST_NAMES:
            names[_MOST_NAMES - 1 :] = [f"and {len(names) - _MOST_NAMES + 1} more"]
        return wrapped(names, _WIDTH, size)

    def _details(self, clique: Clique) -> str:
        rules = collections.Counter(shown(self._factors[number].rule.name, 14) for number in sorted(clique.factors))
        lines = [wrapped([name + f" ×{count}" * (count > 1) for name, count in rules.most_common(_MOST_NAMES)], _WIDTH)]
        entries = math.prod(self._counts[number] for number in clique.variables)
        lines += (
            [f"{entries:,} entries" if entries < 10**7 else f"10^{math.log10(entries):.0f} entries"] if entries else []
        )
        return "\n".join(filter(None, lines))

    def _draw(self, roots: Sequence[Clique]) -> None:
        scene, nodes, between = self.scene, dict[Clique, Node](), dict[Clique, Node]()
        texts = {own: (self._names(own.variables, NORMAL), self._details(own)) for own in self._children}
        for own, children in self._children.items():
            names, details = extent_of(texts[own][0], NORMAL), extent_of(texts[own][1], SMALL)
            nodes[own] = scene.node(
                "clique", 0, complex(max(names.real, details.real), names.imag + details.imag) + _PADDING
            )
            for child in children:
                text = self._names(own.variables & child.variables, SMALL)
                between[child] = scene.node("separator", 0, extent_of(text, SMALL) + 10 + 7j, text, SMALL)
        depths = dict.fromkeys(roots, 0)
        for own, children in self._children.items():
            depths |= dict.fromkeys(children, depths[own] + 1)
        sizes = [[node.extent for node in group.values()] or [0j] for group in (nodes, between)]
        clique, separator = (complex(max(e.real for e in own), max(e.imag for e in own)) for own in sizes)
        pitch, leaves = clique + separator + 2 * _GAP * (1 + 1j), sum(not own for own in self._children.values())
        deepest = max(depths.values(), default=0)
        is_sideways = (deepest + 1) * pitch.real <= _MOST_SIDEWAYS and deepest > 0
        breadth = max(clique.imag, separator.imag) if is_sideways else max(clique.real, separator.real)
        along, across = (pitch.real, 1j * (breadth + _GAP)) if is_sideways else (1j * pitch.imag, breadth + _GAP)
        in_line = max(1, int(_MOST_SIDEWAYS // pitch.real))
        is_winding = leaves == 1 and not is_sideways  # a long chain, which runs to and fro
        slots = iter(range(leaves))

        def place(own: Clique) -> float:
            below = [place(child) for child in self._children[own]]
            slot = (below[0] + below[-1]) / 2 if below else next(slots)
            line, step = divmod(depths[own], in_line)
            winding = complex(pitch.real * (in_line - 1 - step if line % 2 else step), pitch.imag * line)
            nodes[own].at = winding if is_winding else depths[own] * along + slot * across
            return slot

        for root in roots:
            place(root)
        for own, children in self._children.items():
            node, (upper, lower) = nodes[own], texts[own]
            scene.write(upper, node.at - 0.5j * extent_of(lower, SMALL).imag)
            scene.write(lower, node.at + 0.5j * extent_of(upper, NORMAL).imag + 1j, SMALL, "muted")
            for child in children:
                between[child].at = (node.at + nodes[child].at) / 2 if is_winding else nodes[child].at - along / 2
                scene.edge(node, between[child])
                scene.edge(between[child], nodes[child])
            if any(other not in self._children for other in own.neighbours):
                end = node.at + node.extent / 2 + 14 + 10j
                scene.edge(node, scene.node("point", end, 1 + 1j), "cut")
