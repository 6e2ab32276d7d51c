"""Every arc of a block's charts, as one hypergraph; and the checks that need them all.

A *block* is some samples that are solved together. A *rule* is a start, arc or end of the `lattice` statement. After
UNIT, the hypergraph has a *goal* for each sample, which its ends lead to, and then the states of all samples, row-major
over the single variables and the axes. The energies are in tables, whose entries are numbered end to end.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.limits import memory_bytes
from ebmdsl.errors import DataError, Diagnostic, PlanError
from ebmdsl.inference.chart.hypergraph import UNIT, Hypergraph, levels_of
from ebmdsl.inference.chart.space import ChartSpace, loop_turns
from ebmdsl.inference.measure import unravelled
from ebmdsl.program.lattice import END, FIRST_STATE, START

# A listing with more arcs than this for each sample is made again for each use, or memory would grow with the data.
_MOST_KEPT = 1 << 15
# Bounds on the memory that listing takes: from below for each turn of the loops, and from above for each arc.
_BYTES_PER_TURN, _BYTES_PER_ARC = 8, 300
_BITS_AT_ONCE = 1024  # the elements that one pass checks


def listing_of(space: ChartSpace) -> "Listing":
    """The block's listing, which its space keeps if it is small."""
    listing: Listing = space.cache.get(Listing) or Listing(space)
    if len(listing.rules) <= _MOST_KEPT * space.batch.count:
        space.cache[Listing] = listing
    return listing


class Listing:
    """The arcs, by rule. `graph` has those that are in some derivation, and its `origins` index the arrays here.

    Raises a DataError if the arcs form a cycle, or if a derivation sets an element twice or lacks one that it must set.
    """

    samples: Array  # [arcs], as are `rules` and `targets`
    rules: Array
    targets: Array
    sources: Array  # [arcs, the most that a rule has]
    reads: Array  # [arcs, the most that a rule reads]: the entries that add up to its energy and its target's
    sets: Array  # [arcs, the most that a rule sets, 2]: an element's place in its sample, and its value; or -1

    def __init__(self, space: ChartSpace) -> None:
        self._space, measure, count = space, space.measure, space.batch.count
        self.goals = 1 + np.arange(count)
        self.state_starts = 1 + count + ops.starts(measure.settings * measure.places)
        tables = zip(measure.sizes, space.lattice.tables, strict=True)
        # The last start is that of an entry 0, which fills the places of the reads that an arc lacks.
        self.table_starts = ops.starts(np.array([size[0] if t.shared else size.sum() for size, t in tables], np.int64))
        self._require_memory(loop_turns(space.lattice, space.batch), _BYTES_PER_TURN)
        self._list(iter(space.lattice.structure(space.batch)[0]))
        self._require_memory(np.bincount(self.samples, minlength=count), _BYTES_PER_ARC)
        levels = levels_of(int(self.state_starts[-1]), self.targets, self.sources)
        self._require_no_cycle(levels)
        graph = Hypergraph(levels, self.targets, self.sources, np.arange(len(self.targets)))
        self.graph = graph.only(graph.useful(self.goals, np.zeros(len(self.targets))))
        for number, name in enumerate(space.chart.assigned):
            self._require_set_once(name, np.where(space.setters[self.rules] == number, self.sets[..., 0], -1))

    def _require_memory(self, counts: Array, size: int) -> None:
        if size * counts.sum(dtype=float) > memory_bytes():
            space, sample = self._space, int(counts.argmax())
            problem = f"{space.batch.data.where(sample)}: {space.name} has up to {counts[sample]:,.0f} arcs"
            hint = "without a generated recurrence every arc is listed, and this machine's memory is too small for that"
            raise PlanError([Diagnostic(problem, None, hint)])

    def _list(self, columns: Iterator[Array]) -> None:
        """Fills the arrays from the columns of `Lattice.structure`."""
        space, lattice = self._space, self._space.lattice
        of_states = next(columns)
        state_reads = [self._entries(table, of_states, next(columns)) for table in lattice.state_tables]
        most_reads, parts = max(map(len, lattice.arc_tables)), []
        for number, (rule, tables) in enumerate(zip(space.chart.rules, lattice.arc_tables, strict=True)):
            samples, source, target, _, _ = itertools.islice(columns, 5)
            sources = np.full((len(samples), space.most_sources), UNIT)
            for place in range(rule.sources):
                sources[:, place] = self._state(samples, next(columns) if place else source)
            sets = np.full((len(samples), space.setters.shape[1], 2), -1)
            for place, part in np.ndindex(len(rule.sets), 2):
                sets[:, place, part] = next(columns)
            reads = np.full((len(samples), most_reads + len(state_reads)), self.table_starts[-1])
            for place, table in enumerate(tables):
                reads[:, place] = self._entries(table, samples, next(columns))
            targets, enters = self._state(samples, target), target != END
            for place, entries in enumerate(state_reads, most_reads):
                reads[enters, place] = entries[targets[enters] - self.state_starts[0]]
            parts.append((samples, np.full(len(samples), number), targets, sources, reads, sets))
        self.samples, self.rules, self.targets, self.sources, self.reads, self.sets = map(
            np.concatenate, zip(*parts, strict=True)
        )

    def _entries(self, table: int, samples: Array, places: Array) -> Array:
        return np.asarray(self.table_starts[table] + self._space.measure.firsts(table)[samples] + places)

    def _state(self, samples: Array, numbers: Array) -> Array:
        """The hypergraph's states for those that each sample numbers from START."""
        states = np.where(numbers == END, self.goals[samples], self.state_starts[samples] + numbers - FIRST_STATE)
        return np.where(numbers == START, UNIT, states)

    def coordinates(self, samples: Array, states: Array) -> Array:
        """[states, single variables + axes]; all -1 for UNIT and the goals."""
        measure, numbers = self._space.measure, states - self.state_starts[samples]
        places = unravelled(numbers, [length[samples] for length in (*measure.variables, *measure.axes)])
        return np.where(states[:, None] < self.state_starts[0], -1, np.column_stack(places))

    @functools.cached_property
    def choices(self) -> dict[str, tuple[Array, Array]]:
        """For each assigned variable: the arc of each assignment, and its flat entry of an array [rows, values]."""
        space, found = self._space, {}
        for number, name in enumerate(space.chart.assigned):
            arcs, places = np.nonzero(space.setters[self.rules] == number)
            elements, values = self.sets[arcs, places].T
            found[name] = arcs, (space.starts[name][self.samples[arcs]] + elements) * space.shape(name)[1] + values
        return found

    @functools.cached_property
    def ends(self) -> tuple[Array, Array]:
        """The arcs that are ends, and the setting of the single variables that each has, counted over all samples."""
        measure, arcs = self._space.measure, np.flatnonzero(self.targets < self.state_starts[0])
        samples = self.samples[arcs]
        numbers = self.sources[arcs, 0] - self.state_starts[samples] + FIRST_STATE
        return arcs, ops.firsts(measure.settings)[samples] + measure.setting_of(samples, numbers)

    @functools.cached_property
    def longest(self) -> Array:
        """For each sample, the most arcs in a derivation. If sources share states, that can be exponential."""
        negated = self.graph.inside(np.full(len(self.graph.targets), -1.0), math.inf)[0]
        return np.maximum(-negated[self.goals], 0)

    def _require_no_cycle(self, levels: Array) -> None:
        is_stuck = levels[self.sources] < 0
        if not is_stuck.any():
            return
        # Every state with no level has a source with none, so going back from one must come round.
        arcs, places = np.nonzero(is_stuck)
        earlier, seen = np.zeros_like(levels), set[int]()
        earlier[self.targets[arcs]] = self.sources[arcs, places]
        sample, state = self.samples[arcs].min(keepdims=True), int(self.targets[arcs].min())
        while state not in seen:
            seen.add(state)
            state = int(earlier[state])
        space = self._space
        place = self.coordinates(sample, np.array([state]))[0, len(space.lattice.variables) :]
        problem = f"the arcs of {space.name} form a cycle through the state ({', '.join(map(str, place))})"
        raise DataError(f"{space.batch.data.where(sample[0])}: {problem}, so a derivation could go on for ever")

    def _require_set_once(self, name: str, elements: Array) -> None:
        """Checks every derivation at once. `elements` [arcs, places] has those of `name` that each arc sets, or -1.

        Each state gets two bit sets: the elements that some derivation of it sets, and those that all do. An arc's
        sources are derived independently, so an element that two of them may set is set twice in some derivation.
        """
        space, graph, counts = self._space, self.graph, np.diff(self._space.starts[name])
        elements = elements[graph.origins]
        for first in range(0, int(counts.max()), _BITS_AT_ONCE):
            words = -(-min(_BITS_AT_ONCE, int(counts.max()) - first) // 64)
            may, must = np.zeros((2, len(graph.levels), words), np.uint64)
            for arcs, states, firsts, _ in graph.by_level():
                own = [_bit_sets(column - first, words) for column in elements[arcs].T]
                joined = np.zeros((arcs.stop - arcs.start, words), np.uint64)
                for bits in (*own, *may[graph.sources[arcs].T]):
                    if (twice := joined & bits).any():
                        arc, element = np.argwhere(_bits_of(twice))[0]
                        origin = graph.origins[arcs][arc]
                        rule = space.chart.rules[self.rules[origin]].name
                        raise space.set_twice(name, self.samples[origin], first + element, rule)
                    joined |= bits
                may[states] = np.bitwise_or.reduceat(joined, firsts)
                if name not in space.defaults:
                    always = functools.reduce(np.bitwise_or, (*own, *must[graph.sources[arcs].T]))
                    must[states] = np.bitwise_and.reduceat(always, firsts)
            is_due = first + np.arange(64 * words) < (counts * np.isin(self.goals, graph.targets))[:, None]
            if name not in space.defaults and (is_lacking := is_due & ~_bits_of(must[self.goals])).any():
                sample, element = np.argwhere(is_lacking)[0]
                raise space.never_set(name, sample, first + element)


def _bit_sets(members: Array, words: int) -> Array:
    """[members, words]: a set with each one alone; or an empty one, where it is out of range."""
    sets, rows = np.zeros((len(members), words), np.uint64), np.flatnonzero((members >= 0) & (members < 64 * words))
    sets[rows, members[rows] // 64] = np.uint64(1) << (members[rows] % 64).astype(np.uint64)
    return sets


def _bits_of(sets: Array) -> Array:
    """Bit sets [sets, words] as bool [sets, members]."""
    return np.unpackbits(sets.astype("<u8").view(np.uint8), axis=1, bitorder="little").astype(bool)
