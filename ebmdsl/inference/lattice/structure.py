"""Builds the automata of some samples: as the rules write them, and composed with *machines*, which are transducers.

A lattice is an automaton repeated for some steps, such as the frames of a recording. An arc's `back` is how many steps
earlier its source lies, and a *closing* state exists only at the last step. A *read* names an entry of a table; the
energy of an arc or a state is the sum of its reads.
"""

import dataclasses
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import DataError
from ebmdsl.inference.lattice import machines
from ebmdsl.inference.lattice.kernels import lattice_kernels
from ebmdsl.inference.lattice.kernels.interface import EMPTY, NO_READ, Automata, Ordering
from ebmdsl.inference.lattice.machines import SAME, Transducers
from ebmdsl.program.lattice import END, FIRST_STATE, Lattice, Machine
from ebmdsl.program.schema import Extent, Label

NO_STATE = -1
# Past this many arcs, the automata that samples of equal sizes share are forgotten when new sizes come.
_MOST_SHARED_ARCS = 1 << 20


@dataclass(frozen=True, eq=False)
class Structure:
    """The distinct automata of some samples, with each arc's label and the lattice's states that it joins."""

    automata: Automata
    automaton_of: Array  # [samples]: the number of each one's automaton
    labels: Array  # int32 [arcs]
    # int32 [arcs, 2]: the lattice's own states that each arc joins, or NO_STATE where only a machine moves
    joins: Array

    def picked(self, automaton_of: Array) -> "Structure":
        """The same automata for other samples."""
        return dataclasses.replace(self, automaton_of=automaton_of)

    def with_reads(self, reads: Array) -> "Structure":
        """A copy in which each arc's energy has one more term. `reads` is [arcs]."""
        terms = np.column_stack([self.automata.arc_reads, reads])
        return dataclasses.replace(self, automata=dataclasses.replace(self.automata, arc_reads=terms))

    def arcs_of(self, automaton: int) -> slice:
        """The numbers of one automaton's arcs."""
        return slice(*self.automata.arc_starts[self.automata.state_starts[automaton : automaton + 2]])

    @property
    def arc_counts(self) -> Array:
        """For each automaton, its number of arcs."""
        return np.diff(self.automata.arc_starts[self.automata.state_starts])


def _ordered(batch: Batch, graphs: Sequence[Array], samples: Array, cycle: str) -> Ordering:
    """Sorts the states topologically, or raises a DataError that ends in `cycle`.

    `graphs` is what the kernels' `order` takes, and `samples` names a sample that has each.
    """
    found = lattice_kernels(batch.kernels).order(*graphs)
    if (found.levels < 0).any():
        state = (found.levels < 0).argmax()
        graph = np.searchsorted(found.state_starts, state, "right") - 1
        raise DataError(f"{batch.data.where(samples[graph])}: {cycle}")
    return found


def _automata(ordering: Ordering, arc_reads: Array, state_reads: Array) -> Automata:
    """The ordered graphs as `Automata`. The reads must be in the same order already."""
    shape = (
        ordering.state_starts,
        ordering.running,
        ordering.levels,
        ordering.arc_starts,
        ordering.sources,
        ordering.backs,
    )
    return Automata(*shape, arc_reads, state_reads)


def written(lattice: Lattice, batch: Batch) -> Structure:
    """An automaton for each sample, as the lattice's rules give it, before any composition."""
    # The generated code's arrays, in order: each state's sample, and its place in each table of states; then for each
    # rule its arcs' samples, sources, targets, backs and labels, and their places in each of the rule's tables.
    fixed = iter(lattice.structure(batch)[0])

    def reads(count: int, tables: Sequence[int], terms: int) -> Array:
        """[count, terms]: the reads of these tables, at the places in the next arrays, padded with NO_READ."""
        found = np.full((count, terms), NO_READ)
        for term, table in enumerate(tables):
            found[:, term] = machines.read_of(table, next(fixed))
        return found

    segment_ids = next(fixed)
    starts = ops.starts(np.bincount(segment_ids, minlength=batch.count) + FIRST_STATE)
    state_reads = np.full((starts[-1], len(lattice.state_tables)), NO_READ)
    own_states = np.arange(len(segment_ids)) + FIRST_STATE * (segment_ids + 1)
    state_reads[own_states] = reads(len(segment_ids), lattice.state_tables, len(lattice.state_tables))
    rules, terms = [], max(map(len, lattice.arc_tables))
    for tables in lattice.arc_tables:
        columns = [next(fixed) for _ in range(5)]
        rules.append([*columns, reads(len(columns[0]), tables, terms)])
    samples, sources, targets, backs, labels, arc_reads = (
        np.concatenate(column) for column in zip(*rules, strict=True)
    )
    is_closing = np.zeros(starts[-1], bool)
    is_closing[starts[:-1] + END] = True
    backs = np.minimum(backs, 2**31 - 1, dtype=np.int64)
    graphs = starts, is_closing, starts[samples] + sources, starts[samples] + targets, backs
    cycle = f"the arcs of lattice '{lattice.name}' ({lattice.where}) form a cycle, so a path could go on for ever"
    found = _ordered(batch, graphs, np.arange(batch.count), cycle)
    automata = _automata(found, arc_reads.take(found.arcs, 0), state_reads.take(found.states, 0))
    joins = np.column_stack([sources, targets]).astype(np.int32).take(found.arcs, 0)
    return Structure(automata, np.arange(batch.count), labels[found.arcs].astype(np.int32), joins)


def composed(
    batch: Batch,
    left: Structure,
    right: Transducers,
    rights: Array | None = None,
    on: Array | None = None,
    name: str = "",
) -> Structure:
    """Composes each sample's automaton with a machine of `right`.

    `rights` has the number of each sample's machine; without it, all take the first. The machines read `on`, [arcs], in
    place of the arcs' labels, if it is given. `name` is what an error calls the machine.
    """
    if rights is None:
        lefts, samples, pair_of = np.unique(left.automaton_of, return_index=True, return_inverse=True)
        rights = np.zeros_like(lefts)
    else:
        lefts, samples, pair_of = left.automaton_of, np.arange(batch.count), np.arange(batch.count)
    left_automata, labels = left.automata, left.labels if on is None else on.astype(np.int32)
    product = lattice_kernels(batch.kernels).compose(left_automata, labels, right.machines, lefts, rights)
    graphs = product.state_starts, product.is_closing, product.sources, product.targets, product.backs
    cycle = f"{name} has a cycle of arcs that read no label, so a path could go on for ever"
    found = _ordered(batch, graphs, samples, cycle)
    left_arcs, right_arcs = product.left_arcs.take(found.arcs), product.right_arcs.take(found.arcs)
    arc_reads = _taken(left_automata.arc_reads, left_arcs, NO_READ)
    if (right.reads != NO_READ).any():
        arc_reads = np.column_stack([arc_reads, _taken(right.reads, right_arcs, NO_READ)])
    automata = _automata(
        found, arc_reads, _taken(left_automata.state_reads, product.entered.take(found.states), NO_READ)
    )
    outputs = _taken(right.outputs, right_arcs, SAME)
    labels = np.where(outputs == SAME, _taken(left.labels, left_arcs, EMPTY), outputs)
    return Structure(automata, pair_of, labels, _taken(left.joins, left_arcs, NO_STATE))


def _taken(array: Array, rows: Array, otherwise: int) -> Array:
    """These rows of the array, with `otherwise` for the row -1."""
    return np.concatenate([array, np.full((1, *array.shape[1:]), otherwise, array.dtype)]).take(rows, 0)


def _joined(first: Structure, second: Structure) -> Structure:
    """The automata of both, end to end, with the `automaton_of` of the first."""

    def join(name: str) -> Array:
        a, b = getattr(first.automata, name), getattr(second.automata, name)
        return np.concatenate([a, a[-1] + b[1:] if name.endswith("_starts") else b])

    automata = Automata(*(join(member.name) for member in dataclasses.fields(Automata)))
    labels, joins = np.concatenate([first.labels, second.labels]), np.concatenate([first.joins, second.joins])
    return Structure(automata, first.automaton_of, labels, joins)


def labels_of(vocabulary: Vocabulary, alphabet: Extent | None) -> Sequence[Label]:
    """The labels of a domain, or the numbers below a count."""
    return range(alphabet) if isinstance(alphabet, int) else vocabulary.labels(alphabet)


@dataclass
class _Known:
    """What a model keeps from one batch to the next."""

    machines: dict[Machine, Transducers] = field(default_factory=dict)
    shared: Structure | None = None  # the automata so far, if a sample's sizes alone decide its automaton
    numbers: dict[Any, int] = field(default_factory=dict)  # of the shared automata, by their sizes
    folded: dict[Any, Structure] = field(default_factory=dict)  # the results of `remembered`, by key
    lock: Any = field(default_factory=threading.RLock)


# A model's vocabulary is its own, and with the source it decides all of this.
_known: weakref.WeakKeyDictionary[Vocabulary, _Known] = weakref.WeakKeyDictionary()


def transducers(lattice: Lattice, vocabulary: Vocabulary) -> list[Transducers]:
    """The transducer of each of the lattice's machines. They are built once for each vocabulary."""
    known = _known.setdefault(vocabulary, _Known())
    with known.lock:
        for machine in lattice.machines:
            if machine not in known.machines:
                alphabets = labels_of(vocabulary, machine.reads), labels_of(vocabulary, machine.writes)
                known.machines[machine] = machines.build(machine, *alphabets, is_strict=False)
        return [known.machines[machine] for machine in lattice.machines]


def remembered(vocabulary: Vocabulary, key: Any, make: Callable[[], Structure]) -> Structure:
    """The result of `make`, which is cached under `key` for as long as the vocabulary lives."""
    known = _known.setdefault(vocabulary, _Known())
    with known.lock:
        if key not in known.folded:
            is_full = sum(len(cached.labels) for cached in known.folded.values()) > _MOST_SHARED_ARCS
            known.folded = {**({} if is_full else known.folded), key: make()}
        return known.folded[key]


def with_machines(lattice: Lattice, batch: Batch, structure: Structure) -> Structure:
    """The structure composed with each of the lattice's machines in turn."""
    for machine, transducer in zip(lattice.machines, transducers(lattice, batch.vocabulary), strict=True):
        structure = composed(batch, structure, transducer, name=f"the {machine.kind} ({machine.where})")
    return structure


def structure_of(lattice: Lattice, batch: Batch) -> Structure:
    """The lattice, composed with all its machines. Where sizes alone decide an automaton, samples share it."""
    if lattice.sizes is None:
        return with_machines(lattice, batch, written(lattice, batch))
    # `codes` numbers the distinct tuples of sizes, `firsts` has the first sample with each, and `keys` the tuples.
    sizes, codes = [batch.size(size) for size in lattice.sizes], np.zeros(batch.count, np.int64)
    firsts = np.arange(min(batch.count, 1))
    for size_column in sizes:
        _, firsts, codes = np.unique(
            codes * (ops.longest(size_column) + 1) + size_column, return_index=True, return_inverse=True
        )
    keys = list(zip(*(size_column[firsts].tolist() for size_column in sizes), strict=True)) or [()] * len(firsts)
    known = _known.setdefault(batch.vocabulary, _Known())
    with known.lock:
        if known.shared and len(known.shared.labels) > _MOST_SHARED_ARCS and not known.numbers.keys() >= set(keys):
            known.shared, known.numbers = None, {}
        if news := {key: sample for sample, key in zip(firsts, keys, strict=True) if key not in known.numbers}:
            examples = batch[np.array(list(news.values()))]
            more = with_machines(lattice, examples, written(lattice, examples))
            known.shared = _joined(known.shared, more) if known.shared else more
            known.numbers |= {key: number for number, key in enumerate(news, len(known.numbers))}
        assert known.shared is not None
        return known.shared.picked(np.array([known.numbers[key] for key in keys], np.int64)[codes])
