"""Folds lattices whose arcs come from the data, so that all samples share one composition with the transducers.

The kernels take an automaton that is repeated for some *steps*, where an arc's `back` is how many steps earlier its
source lies. Folding makes each of a sample's states a step, in topological order. The automaton then has a single state
besides its start and end, with an arc for every `back` and label. All that differs by sample is in one table, with a
row for each step and a column for each of those arcs, which is inf where the sample has no such arc.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.inference.lattice.kernels.interface import EMPTY, NO_READ, PLACE_MASK, TABLE_SHIFT, Automata, Paths
from ebmdsl.inference.lattice.machines import read_of
from ebmdsl.inference.lattice.structure import NO_STATE, Structure, labels_of, remembered, with_machines, written
from ebmdsl.inference.measure import Measure
from ebmdsl.program.lattice import FOLDED, Lattice

# With more entries than this for each arc, the table is mostly inf, and a product for each sample is quicker.
_MOST_WASTE = 32


@dataclass(frozen=True)
class Folding:
    """The automaton that all samples share, and what maps its table back to each sample's arcs."""

    structure: Structure  # composed with the transducers. Its `joins` are columns of the table.
    steps: Array  # [samples]: the rows of each in the table
    width: int  # the table's columns
    original: Structure  # the lattice alone, as written
    arcs: Array  # for each entry of the table, the original's arc, or -1
    # For each of the lattice's own tables, (targets, places): its entry places[i] adds to entry targets[i] of this one.
    reads: list[tuple[Array, Array]]

    def unfolded(self, structure: Structure, paths: Paths) -> tuple[Structure, Paths]:
        """A structure with an arc between the original states for each arc taken, and the paths through it."""
        columns, samples = structure.joins[paths.arcs, 0], ops.segment_ids(paths.lengths.sum(1))
        arcs = ops.gather(self.arcs, (ops.firsts(self.steps)[samples] + paths.steps) * self.width + columns)
        joins = np.where(columns[:, None] == NO_STATE, NO_STATE, ops.gather(self.original.joins, arcs))
        moves = Structure(structure.automata, structure.automaton_of, structure.labels[paths.arcs], joins)
        return moves, Paths(paths.energies, paths.is_pruned, paths.lengths, np.arange(len(arcs)), paths.steps)


def folded(lattice: Lattice, batch: Batch, measure: Measure) -> Folding | None:
    """Folds the batch's arc lists; None if the table would be mostly inf."""
    original = written(lattice, batch)
    automata, count = original.automata, len(labels_of(batch.vocabulary, lattice.emits))
    states, steps = ops.segment_ids(np.diff(automata.arc_starts)), np.diff(automata.state_starts)
    backs, is_empty = ops.ordinals(steps)[states] - automata.sources, original.labels == EMPTY
    # Arcs with labels come first in a row, and parallel arcs take further copies of it.
    shape = ops.longest(backs[~is_empty]), ops.longest(backs[is_empty])
    narrow = shape[0] * count + shape[1]
    columns = np.where(is_empty, shape[0] * count + backs - 1, (backs - 1) * count + original.labels)
    order = np.argsort(states * narrow + columns, kind="stable")
    repeats = np.unique((states * narrow + columns)[order], return_counts=True)[1]
    columns[order] += narrow * ops.ordinals(repeats)
    width = narrow * ops.longest(repeats)
    if not 0 < width * len(automata.levels) <= _MOST_WASTE * len(backs):
        return None
    entries, arcs = states * width + columns, np.full(len(automata.levels) * width, -1)
    arcs[entries] = np.arange(len(entries))
    reads, samples, by_table = (
        np.column_stack([automata.arc_reads, automata.state_reads[states]]),
        ops.segment_ids(steps)[states],
        [],
    )
    for table in range(len(lattice.tables)):
        readers, terms = np.nonzero(reads >> TABLE_SHIFT == table)
        by_table.append(
            (entries[readers], measure.firsts(table)[samples[readers]] + (reads[readers, terms] & PLACE_MASK))
        )
    key = (count, *shape, ops.longest(repeats))
    shared = remembered(batch.vocabulary, key, functools.partial(_product, lattice, batch[0:1], *key))
    return Folding(shared.picked(np.zeros_like(steps)), steps, width, original, arcs, by_table)


def _product(lattice: Lattice, batch: Batch, count: int, labelled: int, empty: int, copies: int) -> Structure:
    """The shared automaton over `count` labels, composed with the transducers.

    `labelled` and `empty` are the longest `back` of an arc with a label and without. `copies` is the most parallel
    arcs.
    """
    backs = np.tile(np.concatenate([np.repeat(np.arange(labelled), count), np.arange(empty)]) + 1, copies)
    labels = np.tile(np.concatenate([np.tile(np.arange(count), labelled), np.full(empty, EMPTY)]), copies)
    columns = np.argsort(backs, kind="stable")

    def framed(middle: Array, outer: int, dtype: type = np.int32) -> Array:
        """With the arc from the start, and that to the end."""
        return np.concatenate([[outer], middle, [outer]]).astype(dtype)

    # Three states: the start, the one that all steps repeat, and the end.
    automata = Automata(
        np.array([0, 3]),
        np.array([2], np.int32),
        np.arange(3, dtype=np.int32),
        np.array([0, 0, len(columns) + 1, len(columns) + 2]),
        np.array([0] + [1] * (len(columns) + 1), np.int32),
        framed(backs[columns], 0),
        framed(read_of(len(lattice.tables) + FOLDED, columns), NO_READ, np.int64)[:, None],
        np.zeros((3, 0), np.int64),
    )
    joins = np.repeat(framed(columns, NO_STATE)[:, None], 2, 1)
    return with_machines(
        lattice, batch, Structure(automata, np.zeros(1, np.int64), framed(labels[columns], EMPTY), joins)
    )
