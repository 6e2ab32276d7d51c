"""A chain's configurations as paths through a trellis, as in figure 19 of LeCun et al.'s tutorial.

The tutorial is "A Tutorial on Energy-Based Learning". A trellis has a column for each variable and a node for each of
its values. The *answer* is the model's prediction, which is the best path. Positions are complex numbers x + iy, in
points, with y pointing down.
"""

import collections
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.draw.ground import Element
from ebmdsl.draw.notation import NORMAL, SMALL
from ebmdsl.draw.occupancy import OccupancyGrid
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import Edge, Node, Scene, format_number, printable, square, text_extent
from ebmdsl.errors import UsageError
from ebmdsl.inference.graph.solver import GraphSolver
from ebmdsl.program.schema import Label

# The default numbers of variables and of values to draw. With at most this many arcs between two columns, the trellis
# counts as small, and every arc shows its energy.
_MAX_COLUMNS, _MAX_ROWS, _MAX_LABELLED_ARCS = 10, 8, 9


@dataclass
class _Column:
    """One variable of the chain. `rows` are the values that are drawn, and `best` is its value in the answer."""

    variable: int  # its number in the solver's graph
    element: Element  # its name and index
    labels: Sequence[Label]  # all its values, which `best`, `rows` and the keys of `nodes` index
    probabilities: Array | None  # its marginals, if they are drawn
    best: int | None
    rows: list[int]
    nodes: dict[int, Node]


def trellis(sample: Sample) -> Scene:
    """Lay out the trellis of a sample. Raises UsageError if its graph is not a chain of discrete variables."""
    return _Trellis(sample).scene


def _not_a_chain(sample: Sample, reason: str) -> UsageError:
    return UsageError(
        f"a trellis needs a chain, and in {sample.graph.name} {reason}; try the view junction or unrolled"
    )


class _Trellis:
    """Builds the diagram, in `scene`."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        if sample.engine.plan.searches_real_values:
            raise _not_a_chain(sample, f"{sample.schema.continuous[0]} is real")
        factors = sample.problem().factor_tables
        assert factors is not None
        self._layout, self._solver = factors.layout, GraphSolver.of(factors)
        # `_graphs` holds the factors' tables. `_links` maps a pair of variables to the number of their factor.
        self._graphs, self._links = self._solver.task.graphs, dict[tuple[int, int], int]()
        order = self._order(self._solver)
        self.scene = Scene(notes=sample.notes())
        first = min(next(iter(sample.starts.values()), 0), len(order))
        part = order[first : first + (sample.limit or _MAX_COLUMNS)]
        # The variable before the first one drawn, if any; and whether the chain's end is drawn.
        self._before, self._is_ended = order[first - 1] if first else None, first + len(part) == len(order)
        if len(part) < len(order):
            self.scene.omissions.append(f"{len(part)} of {len(order)} variables are drawn")
        self._columns = [self._column(variable) for variable in part]
        self._choose_rows()
        self._draw()

    def _order(self, solver: GraphSolver) -> list[int]:
        """The variables along the chain; or along several, one after the other."""
        structure = solver.task.structure
        if len(structure.counts) > self._layout.size or (np.diff(structure.slot_starts) != 2).any():
            raise _not_a_chain(self._sample, "a factor reads more than two variables")
        pairs = structure.scopes.reshape(-1, 2)
        if np.bincount(pairs.reshape(-1), minlength=1).max() > 2:
            raise _not_a_chain(self._sample, "a variable has more than two neighbours")
        neighbours = collections.defaultdict(list)
        for factor, (first, second) in enumerate(pairs.tolist()):
            self._links[first, second] = factor
            neighbours[first].append(second)
            neighbours[second].append(first)
        order: dict[int, None] = {}
        for end in range(len(structure.counts)):
            following = [end] if len(neighbours[end]) < 2 and end not in order else []
            while following:
                order[following[0]] = None
                following = [other for other in neighbours[following[0]] if other not in order]
        if len(order) < len(structure.counts):
            raise _not_a_chain(self._sample, "the factors form a ring")
        return list(order)

    def _column(self, variable: int) -> _Column:
        sample = self._sample
        name, flat = next(
            (n, at) for n, positions in self._layout.positions.items() for at in np.flatnonzero(positions == variable)
        )
        field = sample.schema.field(name)
        index = tuple(map(int, np.unravel_index(flat, sample.shape(field)))) if field.shape else ()
        probabilities = sample.marginals[0][name][flat] if sample.has_answer and sample.marginals else None
        best = int(sample.solved[1].labels[variable]) if sample.has_answer else None
        return _Column(variable, (name, index), sample.labels(field), probabilities, best, [], {})

    def _choose_rows(self) -> None:
        """The columns of one array show the same values: those on the best path, and then the likeliest."""
        by_name = collections.defaultdict(list)
        for column in self._columns:
            by_name[column.element[0]].append(column)
        for name, columns in by_name.items():
            count, on_path = len(columns[0].labels), {column.best for column in columns if column.best is not None}
            priority = sum(
                (column.probabilities[:count] for column in columns if column.probabilities is not None),
                np.zeros(count),
            )
            priority[list(on_path)] = np.inf
            rows = sorted(
                np.argsort(-priority, kind="stable")[: max(self._sample.limit or _MAX_ROWS, len(on_path))].tolist()
            )
            if len(rows) < count:
                which = "those on the best path, and the likeliest" if on_path else "the first"
                self.scene.omissions.append(f"{len(rows)} of {count} values of {printable(name)} are drawn: {which}")
            for column in columns:
                column.rows = rows

    def _energy(self, before: int | None, source: int, column: _Column, target: int) -> float:
        """An arc's energy: the pairwise factor between its variables, plus the unary factor of the second.

        It leads from the value `source` of the variable `before` to the value `target` of `column`. An arc from the
        start, where `before` is None, carries the energy's constant part instead of a pairwise factor.
        """
        graphs, variable = self._graphs, column.variable
        is_allowed = self._sample.over != "truth" or self._layout.agreeing(np.array([variable]), target + 1)[0, target]
        energy = float(graphs.energies[graphs.unary_entries(variable)][target]) if is_allowed else np.inf
        if before is None:
            return energy + float(self._solver.offsets[0])
        for pair, values in (((before, variable), (source, target)), ((variable, before), (target, source))):
            if pair in self._links:
                factor = self._links[pair]
                entry = graphs.energies[graphs.entries(factor)][
                    values[0] * graphs.structure.counts[pair[1]] + values[1]
                ]
                energy += float(entry) * (1 if graphs.weights is None else float(graphs.weights[factor]))
        return energy

    def _draw(self) -> None:
        scene, columns = self.scene, self._columns
        # Labels are cut to 14 characters, to fit in a node.
        texts = [printable(column.labels[row], 14) for column in columns for row in column.rows]
        width = max((text_extent(text, NORMAL).real + 12 for text in texts), default=0)
        is_round, tallest = width <= 28, max((len(column.rows) for column in columns), default=1)
        extent, is_small = square(24) if is_round else complex(width, 20), tallest**2 <= _MAX_LABELLED_ARCS
        captions = [self._caption(column.element) for column in columns]
        names = max((text_extent(caption, NORMAL).real for caption in captions), default=0)
        step, pitch = max(extent.real + (124 if is_small else 64), names + 12), 84 if is_small else 42
        path = [column.rows.index(column.best) for column in columns if column.best is not None]
        drop = max((abs(a - b) for a, b in itertools.pairwise(path)), default=0)
        step = max(step, min(0.6 * drop * extent.real, 150))  # so that the best path passes behind no node
        for place, column in enumerate(columns):
            for line, row in enumerate(column.rows):
                kind = [["value", "chosen"], ["state", "best"]][is_round][row == column.best]
                at = complex(place * step, (line - (len(column.rows) - 1) / 2) * pitch)
                column.nodes[row] = node = scene.node(kind, at, extent, printable(column.labels[row], 14))
                if column.probabilities is not None and column.probabilities[row] >= 0.005:
                    probabilities = scene.write(
                        f"{column.probabilities[row]:.2f}", node.at + 1j * (extent.imag / 2 + 7), SMALL, "muted"
                    )
                    probabilities.hides_lines = True
            top = complex(place * step, (tallest - 1) / 2 * pitch + 32)
            scene.write(captions[place], top + 0.5j * text_extent(captions[place], NORMAL).imag)
        if columns:
            self._label(self._draw_arcs(step), is_small)
        value = "value, over its marginal" if self._sample.has_answer else "value"
        scene.meanings |= {"state": value, "value": value, "path": "best path, with energies"}

    def _caption(self, element: Element) -> str:
        shape = self._sample.shape(self._sample.schema.field(element[0]))
        words = self._sample.words(shape[0]) if len(shape) == 1 else []
        return self._sample.names.element(element) + (f"\n{words[element[1][0]]}" if words else "")

    def _draw_arcs(self, step: float) -> dict[Edge, float]:
        """Draw the arcs of finite energy, and return those energies. The arcs to the end have none."""
        scene, columns, arcs = self.scene, self._columns, dict[Edge, float]()

        def join(first: Node, second: Node, energy: float | None, is_best: bool) -> None:
            if energy != np.inf:
                edge = scene.edge(first, second, "path" if is_best else "arc")
                arcs.update({} if energy is None else {edge: energy})

        first, last = columns[0], columns[-1]
        if self._before is None:
            start = scene.node("terminal", -step, square(8))
            scene.write("start", start.at - 20, NORMAL, "muted")
            for row, node in first.nodes.items():
                join(start, node, self._energy(None, 0, first, row), row == first.best)
        for left, right in itertools.pairwise(columns):
            for source, target in itertools.product(left.rows, right.rows):
                energy = self._energy(left.variable, source, right, target)
                join(left.nodes[source], right.nodes[target], energy, (source, target) == (left.best, right.best))
        if self._is_ended:
            end = scene.node("terminal", complex(step * len(columns)), square(8))
            scene.write("end", end.at + 18, NORMAL, "muted")
            for row, node in last.nodes.items():
                join(node, end, None, row == last.best)
        for column, direction in [(first, -1)] * (self._before is not None) + [(last, 1)] * (not self._is_ended):
            for node in column.nodes.values():
                scene.stub(node, direction)
        scene.edges.sort(key=lambda edge: edge.kind == "path")
        return arcs

    def _label(self, arcs: dict[Edge, float], is_small: bool) -> None:
        """Write energies on the arcs; in a large trellis, only on the best path. Crowded arcs are made faint."""
        if len(arcs) > 2.8 * len(self.scene.nodes):
            for edge in self.scene.edges:
                edge.kind = "faint" if edge.kind == "arc" else edge.kind
        if not self._sample.has_answer:
            return
        occupancy = OccupancyGrid(self.scene)
        for edge, energy in sorted(arcs.items(), key=lambda pair: pair[0].kind != "path"):
            if is_small or edge.kind == "path":
                text = self.scene.write(format_number(energy), 0, SMALL, "ink" if edge.kind == "path" else "muted")
                fractions = np.array(
                    [0.3, 0.7, 0.22, 0.78, 0.5] if is_small and edge.first.kind != "terminal" else [0.5]
                )
                span = edge.second.at - edge.first.at
                is_level = abs(span.imag) < 0.4 * span.real  # then the line would pass for a minus sign
                places = edge.points(fractions) - is_level * 8j * span / abs(span) * (
                    -1 if edge.second.at.imag > 1 else 1
                )
                text.at = occupancy.choose(places.tolist(), text.extent + 6)
                text.hides_lines = not (is_level and is_small)
