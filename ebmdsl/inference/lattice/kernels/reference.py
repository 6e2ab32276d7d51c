"""The lattice kernels in NumPy and float64, a sample at a time.

A lattice is an automaton repeated for some steps, and a cell is a state at a step. Running states exist at every step,
and closing states only at the last. An arc's `back` is how many steps earlier its source lies. A *read* names an entry
of a table, and the energy of an arc or a state is the sum of its reads. A *level* is a run of states with no arc
between them within a step. A *flow* is the marginal probability of a cell or an arc, times the sample's weight.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import semiring
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.lattice.kernels import reference_structure
from ebmdsl.inference.lattice.kernels.interface import (
    PLACE_MASK,
    TABLE_SHIFT,
    LatticeKernels,
    LatticePass,
    Lattices,
    Paths,
)

# An energy, and each arc with the step that it leads into.
_Path = tuple[float, list[tuple[int, int]]]


class _Sample:
    """The forward pass on one sample, a level at a time."""

    def __init__(self, lattices: Lattices, number: int, beta: float) -> None:
        self._all, self._beta, automata = lattices, beta, lattices.automata
        automaton = lattices.automaton_of[number]
        self._first, stop = automata.state_starts[automaton : automaton + 2]
        self._firsts, self._widths = lattices.firsts[number], lattices.widths[number]
        self._steps, self._running = int(lattices.steps[number]), int(automata.running[automaton])
        self._arc_starts = automata.arc_starts[self._first : stop + 1]
        self._end = stop - self._first - 1
        cuts = np.flatnonzero(np.diff(automata.levels[self._first : stop])) + 1
        bounds = sorted({1, self._running, *cuts.tolist(), self._end + 1})
        self._levels = [np.arange(*pair) for pair in itertools.pairwise(bounds)]
        self._run(lattices.beam)
        if self.is_pruned and self.value == math.inf:
            self._run(math.inf)

    def _run(self, beam: float) -> None:
        """Fills `_values`, [steps, states], with the forward values, and `_limits` with each step's beam cut-off."""
        self._values = np.full((self._steps, self._end + 1), np.inf)
        self._limits = np.full(self._steps, np.inf)
        self._values[:1, 0] = 0
        for step in range(self._steps):
            for states in self._levels_at(step):
                check_cancelled()
                arriving = semiring.soft_minimum(self._candidates(step, states)[1], self._beta, 1)
                self._values[step, states] = arriving + self._read(self._state_reads(states), step)
            self._limits[step] = self._values[step, 1 : self._running].min(initial=np.inf) + beam
        dropped = self._values[:-1, 1:] > self._limits[:-1, None]
        self.is_pruned = bool((dropped & (self._values[:-1, 1:] < np.inf)).any())
        self.value = float(self._values[-1, -1]) if self._steps else math.inf

    def _levels_at(self, step: int) -> list[Array]:
        return [states for states in self._levels if states[0] < self._running or step == self._steps - 1]

    def _state_reads(self, states: Any) -> Array:
        return np.asarray(self._all.automata.state_reads[self._first + states])

    def _places(self, reads: Array, step: int) -> Array:
        """The index in `energies` of each read at this step; 0 where there is no read."""
        tables = np.maximum(reads, 0) >> TABLE_SHIFT
        return np.where(reads < 0, 0, self._firsts[tables] + step * self._widths[tables] + (reads & PLACE_MASK))

    def _read(self, reads: Array, step: int) -> Array:
        """The sum of the reads along their last axis."""
        found = self._all.energies[self._places(reads, step)]
        return np.asarray(np.where(reads < 0, 0, found).sum(-1, dtype=np.float64))

    def _candidates(self, step: int, states: Array) -> tuple[Array, Array]:
        """A row for each state: its arcs, padded with -1, and the energy of arriving by each."""
        automata, starts, stops = self._all.automata, self._arc_starts[states], self._arc_starts[states + 1]
        arcs = starts[:, None] + np.arange(max(1, (stops - starts).max()))
        arcs[arcs >= stops[:, None]] = -1
        arcs[arcs >= 0] = np.where(automata.backs[arcs[arcs >= 0]] <= step, arcs[arcs >= 0], -1)
        energies, valid = np.full(arcs.shape, np.inf), arcs[arcs >= 0]
        before = self._values[step - automata.backs[valid], automata.sources[valid]]
        before[(automata.backs[valid] > 0) & (before > self._limits[step - automata.backs[valid]])] = np.inf
        energies[arcs >= 0] = before + self._read(automata.arc_reads[valid], step)
        return arcs, energies

    def add_gradient(self, weight: float, gradient: Array) -> None:
        automata, flows = self._all.automata, np.zeros_like(self._values)
        flows[-1, -1] = weight
        for step in reversed(range(self._steps)):
            for states in reversed(self._levels_at(step)):
                check_cancelled()
                if flows[step, states].any():
                    arcs, energies = self._candidates(step, states)
                    arc_flows = (flows[step, states, None] * semiring.soft_argmin(energies, self._beta, 1))[arcs >= 0]
                    valid = arcs[arcs >= 0]
                    np.add.at(flows, (step - automata.backs[valid], automata.sources[valid]), arc_flows)
                    for reads, flow in (
                        (automata.arc_reads[valid], arc_flows),
                        (self._state_reads(states), flows[step, states]),
                    ):
                        np.add.at(gradient, self._places(reads, step), np.where(reads < 0, 0, flow[:, None]))

    def _arcs_into(self, step: int, state: int) -> Iterator[tuple[int, tuple[int, int], float, float]]:
        """Each arc, with the cell that it leaves, the energy of arriving by it, and what it and the state add."""
        automata = self._all.automata
        (arcs,), (energies,) = self._candidates(step, np.array([state]))
        for arc, energy in zip(arcs[energies < np.inf].tolist(), energies[energies < np.inf].tolist(), strict=True):
            added = self._read(automata.arc_reads[arc], step) + self._read(self._state_reads(state), step)
            yield arc, (step - int(automata.backs[arc]), int(automata.sources[arc])), energy, float(added)

    def trace_back(self, choose: Callable[[Array, int], int]) -> _Path:
        """A path, found back from the end.

        `choose` picks an arc into a cell, given the energies of arriving and how many arcs it has chosen before.
        """
        cell, energy, arcs = (self._steps - 1, self._end), 0.0, list[tuple[int, int]]()
        while cell[1]:
            check_cancelled()
            incoming = list(self._arcs_into(*cell))
            arc, before, _, added = incoming[choose(np.array([option[2] for option in incoming]), len(arcs))]
            arcs.append((arc, cell[0]))
            cell, energy = before, energy + added
        return energy, arcs[::-1]

    def best(self, count: int, marks: Array, groups: Array, marks_have_steps: bool) -> list[_Path]:
        """The best path of each of the `count` best answers, which each cell keeps for the paths that reach it.

        An answer is the group that one of the path's arcs may have, and the sequence of its arcs' marks, with their
        steps if `marks_have_steps`. `marks` and `groups` are [arcs], and negative for none.
        """
        if count == 1:
            return [self.trace_back(lambda energies, _: int(energies.argmin()))]
        kept: dict[tuple[int, int], dict[tuple[Any, ...], _Path]] = {(0, 0): {(-1,): (0.0, [])}}
        for step, state in np.argwhere(self._values < np.inf)[1:].tolist():
            check_cancelled()
            found: dict[tuple[Any, ...], _Path] = {}
            for arc, before, _, added in self._arcs_into(step, state):
                mark = ((int(marks[arc]), step * marks_have_steps),) if marks[arc] >= 0 else ()
                for (group, *sequence), (energy, arcs) in kept[before].items():
                    key = (max(group, int(groups[arc])), *sequence, *mark)
                    if energy + added < found.get(key, (math.inf,))[0]:
                        found[key] = energy + added, [*arcs, (arc, step)]
            kept[step, state] = dict(sorted(found.items(), key=lambda item: item[1][0])[:count])
        return list(kept[self._steps - 1, self._end].values())


def _samples(lattices: Lattices, beta: float) -> list[_Sample]:
    return [_Sample(lattices, number, beta) for number in range(len(lattices.steps))]


def _joined(samples: Sequence[_Sample], count: int, paths_of: Callable[[int], list[_Path]]) -> Paths:
    """The paths of all samples as one `Paths`. `paths_of` gives up to `count` for a sample's number."""
    energies, lengths = np.full((len(samples), count), np.inf), np.zeros((len(samples), count), np.int64)
    moves: list[tuple[int, int]] = []
    for number, sample in enumerate(samples):
        for rank, (energy, arcs) in enumerate(paths_of(number) if sample.value < math.inf else ()):
            energies[number, rank], lengths[number, rank] = energy, len(arcs)
            moves += arcs
    is_pruned = np.array([sample.is_pruned for sample in samples], bool)
    return Paths(energies, is_pruned, lengths, *np.array(moves, np.int64).reshape(-1, 2).T)


class ReferenceLatticeKernels(LatticeKernels):
    """`LatticeKernels` in NumPy."""

    compose = staticmethod(reference_structure.compose)
    order = staticmethod(reference_structure.order)

    def forward(self, lattices: Lattices, beta: float, differentiable: bool) -> LatticePass:
        samples = _samples(lattices, beta)

        def backward(weights: Array, gradient: Array) -> None:
            for sample, weight in zip(samples, weights.tolist(), strict=True):
                if weight and sample.value < math.inf:
                    sample.add_gradient(weight, gradient)

        return LatticePass(np.array([s.value for s in samples]), np.array([s.is_pruned for s in samples]), backward)

    def best(self, lattices: Lattices, count: int, marks: Array, groups: Array, marks_have_steps: bool) -> Paths:
        samples = _samples(lattices, math.inf)
        return _joined(samples, count, lambda number: samples[number].best(count, marks, groups, marks_have_steps))

    def sample(self, lattices: Lattices, beta: float, count: int, seeds: Array) -> Paths:
        samples = _samples(lattices, beta)

        def draw(sample: _Sample, seed: int) -> _Path:
            return sample.trace_back(
                lambda energies, n: semiring.random_label(energies, beta, semiring.uniform(seed, n))
            )

        return _joined(samples, count, lambda number: [draw(samples[number], seed) for seed in seeds[number].tolist()])
