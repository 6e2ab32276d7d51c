"""One sample's lattice with its best path: the first axis runs across, and the others down.

A lattice is a weighted automaton whose states have a coordinate on each of its named axes. A *column* is a value of the
first coordinate, and a *row* is a combination of the others. A path *spells* an output with the labels on its arcs.
*Machines* are further automata, such as a lexicon, that the lattice is composed with. A *setting* gives a value to each
output and latent that the model has beside the lattice.

Positions are complex numbers x + iy, in points, with y pointing down.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.draw.notation import NORMAL, SMALL
from ebmdsl.draw.occupancy import OccupancyGrid
from ebmdsl.draw.sample import Sample
from ebmdsl.draw.scene import Edge, Node, Scene, Text, format_number, printable, square, text_extent
from ebmdsl.errors import UsageError
from ebmdsl.inference.answers import answers
from ebmdsl.inference.arcs import Arcs
from ebmdsl.inference.chart.problem import ChartProblem
from ebmdsl.inference.chart.space import loop_turns
from ebmdsl.inference.lattice.marginals import of_arcs
from ebmdsl.inference.lattice.problem import LatticeProblem
from ebmdsl.inference.problem import Problem

# The default numbers of columns and rows; the most arcs to draw between two states, and in all; and the most arcs at
# which a lattice of one axis still has them all labelled.
_MAX_COLUMNS, _MAX_ROWS, _MAX_PARALLEL, _MAX_ARCS, _MAX_LABELLED = 12, 8, 2, 3000, 48
_MAX_LISTED = 2_000_000  # with more arcs than this, only the best path is drawn
_State = tuple[int, ...]  # a coordinate on each axis; -1 throughout for the start and the end


@dataclass
class _Arc:
    """An arc to draw. `probability` is its marginal, and `is_best` says that it lies on the best path."""

    source: _State
    target: _State
    label: object
    energy: float
    probability: float
    is_best: bool


def lattice(sample: Sample) -> Scene:
    """Lay out a sample's lattice, cropped to a few columns and the likeliest rows."""
    return _Lattice(sample).scene


def _arc_count(problem: Problem, over: Over) -> int:
    """How many arcs the sample's lattice has; at most, if they set elements."""
    if isinstance(problem, ChartProblem):
        return int(loop_turns(problem.space.lattice, problem.space.batch)[0])
    assert isinstance(problem, LatticeProblem)
    structure = problem.selections(over)[0].structure
    return int(structure.arc_counts[structure.automaton_of[0]]) * int(problem.assembly.measure.steps[0])


class _Lattice:
    """Builds the diagram, in `scene`. `_all` holds the sample's arcs, and any `chosen` holds indices into those."""

    def __init__(self, sample: Sample) -> None:
        problem, checked = sample.problem(), sample.graph.lattice
        assert checked is not None and sample.engine.program.lattice is not None
        self._sample, self._axes, self._domains = sample, checked.axes, sample.engine.program.lattice.axes
        self.scene = Scene(notes=sample.notes(has_marginals=False))
        count = _arc_count(problem, sample.over)
        self._all = self._best_path(count) if count > _MAX_LISTED else self._listed(problem)
        self._lengths = problem.further_shapes[checked.name][0].tolist()
        size = next((part.data for part in ex.parts(checked.axes[0].extent) if part.op == Op.SIZE), "")
        self._columns = sample.window(size, self._lengths[0], _MAX_COLUMNS)
        if len(self._columns) < self._lengths[0]:
            part = f"{self._columns.start} to {self._columns.stop - 1}"
            self.scene.omissions.append(
                f"{printable(self._axes[0].name)} is drawn from {part}, of {self._lengths[0]} places"
            )
        self._describe()
        chosen = self._arcs_of_one_setting()
        self._marginals = self._state_marginals(chosen)
        self._rows = self._choose_rows(chosen)
        self._draw(self._arcs(chosen))

    def _listed(self, problem: Problem) -> Arcs:
        """All the arcs, with their marginals and the best path marked.

        Where the answer sums over paths, the marked path is the best one for that answer. If such an answer is spelled
        by the paths, only the arcs that spell it are listed.
        """
        sample = self._sample
        if not sample.has_answer or sample.summed is None:
            return problem.arcs(sample.over, 1.0)[1][0]
        answered = sample.solved[0]
        if isinstance(problem, LatticeProblem) and not problem.assembly.output:
            assert isinstance(answered, LatticeProblem)
            return of_arcs(problem, sample.over, 1.0, answered)[1][0]
        self.scene.omissions.append("only the paths that spell the answer are drawn")
        return answered.arcs("truth", 1.0)[1][0]

    def _best_path(self, count: int) -> Arcs:
        """The arcs of the best path alone, for a lattice whose `count` arcs would take too long to list."""
        sample, checked = self._sample, self._sample.graph.lattice
        assert checked is not None
        if not sample.has_answer:
            raise UsageError(f"lattice '{checked.name}' has {count:,} arcs here; draw it at smaller sizes")
        self.scene.omissions.append(f"of {count:,} arcs, only those of the best path are drawn")
        (states,) = sample.solved[1].lists[checked.name].split()
        outside, zeros = np.full((1, states.shape[1]), -1), np.zeros(len(states) + 1)
        ends = np.vstack([outside, states]), np.vstack([states, outside])
        return Arcs(*ends, {}, [None] * len(zeros), zeros, zeros, zeros == 0)

    def _describe(self) -> None:
        """Add to the caption what the best path spells, and what the machines contribute."""
        sample, checked = self._sample, self._sample.graph.lattice
        assert checked is not None
        if sample.has_answer and checked.output:
            spelled = answers(sample.solved[0].layout, sample.solved[1])[0][checked.output]
            self.scene.notes.append(
                f"It spells {printable(checked.output)} = {printable(' '.join(map(printable, spelled)), 90)}"
            )
        for name in (each.variable.name for each in checked.assigned if sample.has_answer):
            values = np.array(answers(sample.solved[0].layout, sample.solved[1])[0][name], object).reshape(-1)
            self.scene.notes.append(f"It sets {printable(name)} = {printable(' '.join(map(printable, values)), 90)}")
        if checked.machines:
            kinds = " and ".join(dict.fromkeys(machine.kind for machine in checked.machines))
            self.scene.notes.append(f"The arcs are those of its composition with the {kinds}.")
            arcs = self._all
            alone = np.flatnonzero(arcs.is_best & (arcs.sources[:, 0] < 0) & (arcs.targets[:, 0] < 0))
            labels = " ".join(printable(arcs.labels[at]) for at in alone if arcs.labels[at] is not None)
            if sample.has_answer and (labels or arcs.energies[alone].any()):
                added = f"{format_number(float(arcs.energies[alone].sum()))} to the best path"
                added += f", and emit {labels}" if labels else ""
                self.scene.notes.append(f"Moves of the {kinds} alone add {added}.")

    def _arcs_of_one_setting(self) -> Array:
        """The arcs on which the outputs and latents have the values of the best path."""
        arcs = self._all
        chosen: Array = (arcs.sources[:, 0] >= 0) | (arcs.targets[:, 0] >= 0)
        example, settings = int((chosen & (arcs.is_best | (not self._sample.has_answer))).argmax()), []
        for name, values in arcs.variables.items():
            chosen = chosen & (np.array(values, object) == values[example])
            settings.append(f"{printable(name)} = {printable(values[example])}")
        self._setting_probability = float(arcs.probabilities[chosen & (arcs.sources[:, 0] < 0)].sum()) or 1.0
        if settings:
            remark = f" (probability {self._setting_probability:.2f})" if self._sample.has_answer else ""
            self.scene.notes.append(f"This is the lattice for {', '.join(settings)}{remark}.")
        return np.flatnonzero(chosen)

    def _state_marginals(self, chosen: Array) -> dict[_State, float]:
        """The probability that a path visits each state of the visible columns, given the variables' setting."""
        targets = self._all.targets[chosen]
        inside = (targets[:, 0] >= self._columns.start) & (targets[:, 0] < self._columns.stop)
        states, owners = np.unique(targets[inside], axis=0, return_inverse=True)
        totals = np.bincount(owners.reshape(-1), self._all.probabilities[chosen][inside], len(states))
        return dict(zip(map(tuple, states.tolist()), (totals / self._setting_probability).tolist(), strict=True))

    def _choose_rows(self, chosen: Array) -> list[_State]:
        """The rows to draw: those on the best path, and then the likeliest."""
        priority: dict[_State, float] = collections.defaultdict(float)
        for state, marginal in self._marginals.items():
            priority[state[1:]] += marginal * self._sample.has_answer
        best = self._all.targets[chosen][self._all.is_best[chosen]].tolist() if self._sample.has_answer else []
        self._path = {tuple(state) for state in best} & self._marginals.keys()  # the best path's visible states
        on_path, limit = {state[1:] for state in self._path}, self._sample.limit or _MAX_ROWS
        count = min(max(limit, len(on_path)), 4 * limit)
        rows = sorted(
            sorted(priority, key=lambda row: (row not in on_path, -priority[row] * (row not in on_path), row))[:count]
        )
        if len(rows) < len(priority):
            which = "those on the best path, and the likeliest" if on_path else "the first"
            self.scene.omissions.append(f"{len(rows)} of {math.prod(self._lengths[1:])} rows are drawn: {which}")
        return rows

    def _arcs(self, chosen: Array) -> list[_Arc]:
        """The arcs that touch a visible state. Copies of one arc that composition made are merged."""
        every, found = self._all, dict[object, _Arc]()
        rows = np.array(self._rows, np.int64).reshape(len(self._rows), len(self._axes) - 1)

        def is_drawn(states: Array) -> Array:
            flat = np.cumprod([1, *self._lengths[:1:-1]])[::-1][: rows.shape[1]]
            in_columns = (states[:, 0] >= self._columns.start) & (states[:, 0] < self._columns.stop)
            return np.asarray(in_columns & np.isin(states[:, 1:] @ flat, rows @ flat))

        for at in chosen[is_drawn(every.sources[chosen]) | is_drawn(every.targets[chosen])].tolist():
            ends = tuple(every.sources[at].tolist()), tuple(every.targets[at].tolist())
            label = every.labels[at]
            label = ", ".join(map(str, label.values())) if isinstance(label, dict) else label  # the values that it sets
            arc = found.setdefault((ends, label), _Arc(*ends, label, np.inf, 0.0, False))
            arc.probability += float(every.probabilities[at]) * self._sample.has_answer
            if every.is_best[at] and self._sample.has_answer:
                arc.is_best, arc.energy = True, float(every.energies[at])
            elif not arc.is_best:
                arc.energy = min(arc.energy, float(every.energies[at]))
        return sorted(found.values(), key=lambda arc: (not arc.is_best, -arc.probability))

    def _row_name(self, row: _State) -> str:
        vocabulary = self._sample.vocabulary
        places = zip(row, self._domains[1:], strict=True)
        return ", ".join(
            printable(vocabulary.labels(domain)[place] if domain else place, 14) for place, domain in places
        )

    def _draw(self, arcs: Sequence[_Arc]) -> None:
        scene, has_answer, is_line = self.scene, self._sample.has_answer, len(self._axes) == 1
        words = self._words()
        texts = [*words.values(), *(self._text(arc) for arc in arcs if arc.is_best)]
        widest = max((text_extent(text, SMALL).real for text in texts), default=0)
        ends = [(arc.source[1:], arc.target[1:]) for arc in arcs if arc.is_best]
        drops = [abs(self._rows.index(a) - self._rows.index(b)) for a, b in ends if a in self._rows and b in self._rows]
        # The distance between columns, and that between rows.
        self._step, self._pitch = max(84 if is_line else 62, widest + 36, min(14 * max(drops, default=0), 150)), 48
        nodes: dict[_State, Node] = {}
        for state, marginal in self._marginals.items():
            if state[1:] in self._rows:
                at = complex(self._step * (state[0] - self._columns.start), self._pitch * self._rows.index(state[1:]))
                marginal_text = "1" if marginal >= 0.995 else f"{marginal:.2f}"[1:] if marginal >= 0.005 else ""
                text, size = (str(state[0]), NORMAL) if is_line else (marginal_text if has_answer else "", SMALL)
                nodes[state] = scene.node("best" if state in self._path else "state", at, square(24), text, size)
        edges = self._draw_arcs(arcs, nodes)
        occupancy = OccupancyGrid(scene)
        for edge, arc in edges.items():
            if (text := self._text(arc)) and (arc.is_best or (is_line and len(edges) <= _MAX_LABELLED)):
                label = Text(
                    text, complex(edge.points(np.array([0.5]))[0]), SMALL, "weight" if arc.is_best else "muted"
                )
                if is_line or edge.first.at.real == edge.second.at.real or len(edges) <= _MAX_LABELLED * 8:
                    occupancy.label(edge, label)
                label.hides_lines, edge.label = True, None
                scene.texts.append(label)
        scene.edges.sort(key=lambda edge: edge.kind == "path")
        self._draw_axes(words)
        scene.meanings |= {"path": "best path: label / energy"}
        scene.meanings |= {"state": "state, with its marginal"} if has_answer and not is_line else {}

    def _text(self, arc: _Arc) -> str:
        """An arc's caption, as "label / energy"."""
        label = "" if arc.label is None else printable(arc.label, 14)
        energy = format_number(arc.energy) if self._sample.has_answer and (arc.energy or label) else ""
        return " / ".join(filter(None, (label, energy)))

    def _draw_arcs(self, arcs: Sequence[_Arc], nodes: dict[_State, Node]) -> dict[Edge, _Arc]:
        """Draw the arcs between these nodes, and a dashed stub where one leaves the visible columns."""
        scene, edges, parallel = self.scene, dict[Edge, _Arc](), collections.Counter[tuple[_State, _State]]()
        starts = [nodes[arc.target] for arc in arcs if arc.source[0] < 0 and arc.target in nodes]
        ends = [nodes[arc.source] for arc in arcs if arc.target[0] < 0 and arc.source in nodes]
        terminals = [
            self._terminal(neighbours, name, side)
            for neighbours, name, side in ((starts, "start", -1), (ends, "end", 1))
        ]
        stubs: set[tuple[_State, int]] = set()
        left_out = 0
        for arc in arcs:
            first, second = (
                nodes.get(s, t if s[0] < 0 else None) for s, t in zip((arc.source, arc.target), terminals, strict=True)
            )
            if first is None or second is None:
                inner, outer = (arc.source, arc.target) if second is None else (arc.target, arc.source)
                stubs |= {(inner, 1 if outer[0] > inner[0] else -1)} if outer[0] not in self._columns else set()
            elif parallel[arc.source, arc.target] >= _MAX_PARALLEL or len(edges) >= _MAX_ARCS:
                left_out += 1
            else:
                edge = scene.edge(first, second, "path" if arc.is_best else "arc")
                self._curve(edge, parallel[arc.source, arc.target])
                parallel[arc.source, arc.target] += 1
                edges[edge] = arc
        is_curved = any(edge.control is not None for edge in edges)
        is_dense = len(self._axes) > 1 and len(edges) > (2 if is_curved else 3) * len(nodes)
        for edge in edges:
            edge.kind, edge.has_arrow = ("faint", False) if is_dense and edge.kind == "arc" else (edge.kind, True)
        for state, side in sorted(stubs):
            if state[0] + side not in self._columns:
                scene.stub(nodes[state], side)
        if left_out:
            which = "less likely" if self._sample.has_answer else "further"
            scene.omissions.append(f"{left_out} {which} arcs between these states are left out")
        return edges

    def _terminal(self, neighbours: Sequence[Node], name: str, side: int) -> Node | None:
        """Add the dot for the start (`side` is -1) or the end (1), beyond the states that it is joined to."""
        if not neighbours:
            return None
        across = side * (max(side * node.at.real for node in neighbours) + 0.9 * self._step)
        node = self.scene.node(
            "terminal", complex(across, sum(n.at.imag for n in neighbours) / len(neighbours)), square(8)
        )
        self.scene.write(name, node.at + 12 * side - 13j, NORMAL, "muted")
        return node

    def _curve(self, edge: Edge, earlier: int) -> None:
        """Bend an arc around the states in its way, and away from the `earlier` arcs between the same two states."""
        span = edge.second.at - edge.first.at
        across, down = round(span.real / self._step), round(span.imag / self._pitch)
        passed = np.gcd(across, down) - 1 if "terminal" not in (edge.first.kind, edge.second.kind) else 0
        clearance = 28 + 24 * passed if len(self._axes) == 1 else 18 + 3 * passed
        height = clearance * (-1) ** earlier if passed > 0 else -22 * earlier
        if height:
            edge.control = edge.first.at + span / 2 - 2j * height * span / abs(span)

    def _words(self) -> dict[float, str]:
        """The words of a text input that aligns with the columns, or with the gaps between them, by x-position."""
        length, columns = self._lengths[0], self._columns
        words = self._sample.words(length) or self._sample.words(length - 1)
        part = words[columns.start : columns.stop - (len(words) < length)]
        return {place + (length - len(words)) / 2: word for place, word in enumerate(part)}

    def _draw_axes(self, words: Mapping[float, str]) -> None:
        scene, (low, high) = self.scene, self.scene.bounds()
        bottom = high.imag + 14
        if len(self._axes) > 1:
            for place, column in enumerate(self._columns):
                text = f"{self._sample.names.of(self._axes[0].name)} = {column}" if not place else str(column)
                scene.write(text, complex(self._step * place, bottom), NORMAL, "muted")
            for line, row in enumerate(self._rows):
                text = self._row_name(row)
                if not line:
                    text = f"{', '.join(self._sample.names.of(axis.name) for axis in self._axes[1:])} = {text}"
                scene.write(
                    text,
                    complex(low.real - 8 - text_extent(text, NORMAL).real / 2, self._pitch * line),
                    NORMAL,
                    "muted",
                )
            bottom += 16
        for across, word in words.items():
            scene.write(word, complex(self._step * across, bottom))
