"""A junction tree of one sample's graph: its cliques, their separators, and where each factor goes.

Positions and extents are complex numbers x + iy, in points, with y pointing down.
"""

import collections
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ebmdsl.draw.annotation import annotate
from ebmdsl.draw.ground import Element, Ground
from ebmdsl.draw.notation import NORMAL, SMALL
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import Node, Scene, text_extent, wrapped
from ebmdsl.errors import counted
from ebmdsl.inference.graph.kernels import reference_order
from ebmdsl.inference.graph.kernels.interface import Shape

# The most elements to take along a 1-D array, and along each axis of a grid; the default number of cliques to draw; and
# the most names to list in one.
_IN_ROW, _IN_GRID, _MAX_CLIQUES, _MAX_NAMES = 200, 9, 12, 9
_MAX_VARIABLES = 400
# In points: the width at which a clique's text wraps, the gap between nodes, the padding around a clique's text, and
# the greatest width of a tree that grows from left to right.
_WIDTH, _GAP, _PADDING, _MAX_SIDEWAYS = 150, 14, 18 + 14j, 900


@dataclass(eq=False)
class Clique:
    """A node of a junction tree: its variables, the factors assigned to it, and its neighbours."""

    variables: set[int]
    factors: list[int]
    neighbours: list["Clique"] = field(default_factory=list)


def cliques_of(counts: Sequence[int], scopes: Sequence[Sequence[int]]) -> list[Clique]:
    """A junction tree for variables with these `counts` of values and factors with these `scopes`.

    It is the bucket tree of the best elimination order, with each bucket merged into a child that contains it.
    """
    joined = np.array([variable for scope in scopes for variable in scope], np.int32)
    # `late` marks the variables that must be eliminated last; here there are none.
    arities, late = np.array(list(map(len, scopes)), np.int32), np.zeros(len(counts), bool)
    buckets = reference_order.plan(Shape(np.array(counts, np.int32), arities, joined, late), math.inf, math.inf).buckets
    bucket_cliques: list[Clique] = []
    for bucket in buckets[:-1]:
        variables, children = {bucket.variable, *bucket.separator}, [bucket_cliques[child] for child in bucket.children]
        clique = next((child for child in children if variables <= child.variables), None) or Clique(variables, [])
        clique.factors += bucket.factors
        for child in children:
            if child is not clique:
                clique.neighbours.append(child)
                child.neighbours.append(clique)
        bucket_cliques.append(clique)
    return list(dict.fromkeys(bucket_cliques))


def junction_tree(sample: Sample) -> Scene:
    """Lay out the junction tree of a sample's graph, or of its first part if it is large."""
    return _Tree(sample).scene


class _Tree:
    """Builds the diagram, in `scene`. A variable's number is its position in `_variables`."""

    def __init__(self, sample: Sample) -> None:
        most, sample.limit = sample.limit or _MAX_CLIQUES, None  # here it counts cliques
        ground = Ground(sample, _IN_ROW, _IN_GRID)
        self._factors = [factor for factor in ground.factors if not factor.hidden or factor.variables[1:]]
        free = [element for element in ground.variables if not self._is_clamped(sample, ground, element)]
        self._variables = free[:_MAX_VARIABLES]
        self._naming = sample.names
        self.scene = Scene(notes=sample.notes(), omissions=ground.omissions)
        if len(free) > _MAX_VARIABLES:
            self.scene.omissions.append(f"the first {_MAX_VARIABLES} of {len(free)} variables are taken")
        if self.scene.omissions:
            self.scene.omissions.append("this is the tree of that part; the whole graph's may be wider")
        numbers = {element: number for number, element in enumerate(self._variables)}
        fields = [ground.windows[name].field for name, _ in self._variables]
        # Each variable's number of values; 0 for a real one.
        self._counts = [0 if field.kind == "real" else len(sample.labels(field)) for field in fields]
        scopes = [[numbers[element] for element in factor.variables if element in numbers] for factor in self._factors]
        cliques = cliques_of([max(count, 2) for count in self._counts], scopes)
        widest = max((len(clique.variables) for clique in cliques), default=0)
        self.scene.notes.append(f"{counted(len(cliques), 'clique')}; the largest has {counted(widest, 'variable')}.")
        self._children: dict[Clique, list[Clique]] = {}  # the cliques that are drawn, each with its drawn children
        roots = self._choose_subtree(cliques, most)
        if len(self._children) < len(cliques):
            self.scene.omissions.append(f"{len(self._children)} of the cliques are drawn")
        self._draw(roots)

    @staticmethod
    def _is_clamped(sample: Sample, ground: Ground, element: Element) -> bool:
        return sample.over == "truth" and annotate(sample, ground.windows[element[0]], element[1]).is_clamped

    def _choose_subtree(self, cliques: Sequence[Clique], most: int) -> list[Clique]:
        """Choose up to `most` cliques breadth first, from a chain's end or the largest clique; return the roots."""
        is_chain = all(len(clique.neighbours) <= 2 for clique in cliques)

        def rank(clique: Clique) -> tuple[int, int, int]:
            if is_chain:
                return len(clique.neighbours) > 1, min(clique.variables), 0
            return -len(clique.variables), -len(clique.neighbours), min(clique.variables)

        roots = []
        for root in sorted(cliques, key=rank):
            if root not in self._children and len(self._children) < most:
                roots.append(root)
                self._children[root], queue = [], [root]
                for clique in queue:
                    for child in sorted(clique.neighbours, key=lambda other: sorted(other.variables)):
                        if child not in self._children and len(self._children) < most:
                            self._children[clique].append(child)
                            self._children[child] = []
                            queue.append(child)
        return roots

    def _names(self, variables: set[int], size: int) -> str:
        names = [self._naming.element(self._variables[number]) for number in sorted(variables)]
        if len(names) > _MAX_NAMES:
            names[_MAX_NAMES - 1 :] = [f"and {len(names) - _MAX_NAMES + 1} more"]
        return wrapped(names, _WIDTH, size)

    def _details(self, clique: Clique) -> str:
        """A clique's small print: the names of its factors, and the size of its table."""
        rules = collections.Counter(
            self._naming.factor(self._factors[number].rule.name, 14) for number in sorted(clique.factors)
        )
        names = [f"{name} ×{count}" if count > 1 else name for name, count in rules.most_common(_MAX_NAMES) if name]
        lines = [wrapped(names, _WIDTH)]
        entries = math.prod(self._counts[number] for number in clique.variables)
        lines += (
            [f"{entries:,} entries" if entries < 10**7 else f"10^{math.log10(entries):.0f} entries"] if entries else []
        )
        return "\n".join(filter(None, lines))

    def _draw(self, roots: Sequence[Clique]) -> None:
        scene, nodes, separators = self.scene, dict[Clique, Node](), dict[Clique, Node]()
        texts = {parent: (self._names(parent.variables, NORMAL), self._details(parent)) for parent in self._children}
        for parent, children in self._children.items():
            names, details = text_extent(texts[parent][0], NORMAL), text_extent(texts[parent][1], SMALL)
            nodes[parent] = scene.node(
                "clique", 0, complex(max(names.real, details.real), names.imag + details.imag) + _PADDING
            )
            for child in children:
                text = self._names(parent.variables & child.variables, SMALL)
                separators[child] = scene.node("separator", 0, text_extent(text, SMALL) + 10 + 7j, text, SMALL)
        depths = dict.fromkeys(roots, 0)
        for parent, children in self._children.items():
            depths |= dict.fromkeys(children, depths[parent] + 1)
        sizes = [[node.extent for node in group.values()] or [0j] for group in (nodes, separators)]
        clique, separator = (complex(max(e.real for e in extents), max(e.imag for e in extents)) for extents in sizes)
        pitch = clique + separator + 2 * _GAP * (1 + 1j)
        leaves = sum(not children for children in self._children.values())
        deepest = max(depths.values(), default=0)
        is_sideways = (deepest + 1) * pitch.real <= _MAX_SIDEWAYS and deepest > 0
        breadth = max(clique.imag, separator.imag) if is_sideways else max(clique.real, separator.real)
        along, across = (pitch.real, 1j * (breadth + _GAP)) if is_sideways else (1j * pitch.imag, breadth + _GAP)
        in_line = max(1, int(_MAX_SIDEWAYS // pitch.real))
        is_serpentine = leaves == 1 and not is_sideways  # a long chain, drawn in rows of alternating direction
        slots = iter(range(leaves))

        def place(parent: Clique) -> float:
            """Position a subtree, and return its root's place across the tree, counted in leaves."""
            below = [place(child) for child in self._children[parent]]
            slot = (below[0] + below[-1]) / 2 if below else next(slots)
            line, step = divmod(depths[parent], in_line)
            winding = complex(pitch.real * (in_line - 1 - step if line % 2 else step), pitch.imag * line)
            nodes[parent].at = winding if is_serpentine else depths[parent] * along + slot * across
            return slot

        for root in roots:
            place(root)
        for parent, children in self._children.items():
            node, (upper, lower) = nodes[parent], texts[parent]
            scene.write(upper, node.at - 0.5j * text_extent(lower, SMALL).imag)
            scene.write(lower, node.at + 0.5j * text_extent(upper, NORMAL).imag + 1j, SMALL, "muted")
            for child in children:
                separators[child].at = (node.at + nodes[child].at) / 2 if is_serpentine else nodes[child].at - along / 2
                scene.edge(node, separators[child])
                scene.edge(separators[child], nodes[child])
            if any(other not in self._children for other in parent.neighbours):
                end = node.at + node.extent / 2 + 14 + 10j
                scene.edge(node, scene.node("point", end, 1 + 1j), "cut")
