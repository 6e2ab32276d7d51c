"""Lattices whose output is spans; inference/segments.py says how those are stored as BIO tags.

An arc covers the tokens between the first coordinates of its two states, and its label is their kind, or EMPTY for O.
Whether it agrees with the given tags is then a matter of that arc alone. So tables that the arcs read can select the
right paths or the wrong ones, and can count wrong tags.

A *step* is one repetition of the lattice's automaton, and so a position on its first axis; a lattice that does not
repeat has one. A *read* packs a table's number and an index into it.
"""

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Dataset
from ebmdsl.errors import DataError
from ebmdsl.inference import segments
from ebmdsl.inference.lattice.kernels.interface import EMPTY, FINAL, NO_READ, OTHER
from ebmdsl.inference.lattice.machines import SAME, Transducers, read_of
from ebmdsl.inference.lattice.structure import Structure
from ebmdsl.inference.measure import Measure


def covers(measure: Measure, structure: Structure, samples: Array, arcs: Array, steps: Array) -> tuple[Array, Array]:
    """The first token of each arc, and how many it has. `samples` and `steps` say where each arc is taken."""
    sources, targets = structure.joins[arcs].T
    first = measure.coordinates(samples, sources, steps - structure.automata.backs[arcs])[:, 0]
    stop = measure.coordinates(samples, targets, steps)[:, 0]
    # States 0 and 1 are the start and the end, whose arcs cover nothing.
    return first, np.where((sources < 2) | (targets < 2), 0, stop - first)


class Segments:
    """The distinct segments that arcs cover, as (first token less the step, length, kind).

    A table over them has a row for each step of each sample.
    """

    def __init__(self, measure: Measure, structure: Structure, data: Dataset, lengths: Array) -> None:
        self._steps, self._starts = measure.steps, ops.starts(lengths)  # by sample: its steps, and its first token
        automata, samples = np.unique(structure.automaton_of, return_index=True)
        counts, bounds = structure.arc_counts[automata], structure.automata.state_starts[automata]
        arcs = np.repeat(structure.automata.arc_starts[bounds], counts) + ops.ordinals(counts)
        first, length = covers(measure, structure, np.repeat(samples, counts), arcs, np.zeros_like(arcs))
        if (length < 0).any():
            arc = (length < 0).argmax()
            raise DataError(
                f"{data.where(np.repeat(samples, counts)[arc])}: an arc of a lattice of spans goes backwards"
            )
        found = np.column_stack([first, length, structure.labels[arcs]])[length > 0]
        self._segments, numbers = np.unique(found, axis=0, return_inverse=True)
        self.of_arcs = np.full(len(structure.labels), EMPTY)  # [arcs]: the number of each one's segment
        self.of_arcs[arcs[length > 0]] = numbers.reshape(-1)
        self.count = len(self._segments)

    def reads(self, table: int) -> Array:
        """For each arc, the read of its segment's entry in this table."""
        return np.where(self.of_arcs == EMPTY, NO_READ, read_of(table, self.of_arcs))

    def _rows(self) -> Array:
        """The token at each step of each sample."""
        return np.asarray(np.repeat(self._starts[:-1], self._steps) + ops.ordinals(self._steps))

    def sums(self, by_tag: Array) -> Array:
        """[rows, segments]: the sum over each one's tokens of its tag's entry in `by_tag`, [tokens, tags]."""
        runs, numbers = np.unique(self._segments[:, :2], axis=0, return_inverse=True)
        sums = segments.sums_of_all_kinds(by_tag, self._rows()[:, None] + runs[:, 0], runs[:, 1])
        return np.asarray(sums[:, numbers.reshape(-1), self._segments[:, 2] + 1])

    def tag_marginals(self, probabilities: Array, tags: int) -> Array:
        """[tokens, tags], from the probability of each segment at each step."""
        rows, numbers = np.nonzero(probabilities := probabilities.reshape(self._steps.sum(), self.count))
        offsets, lengths, kinds = self._segments[numbers].T
        firsts, shape = self._rows()[rows] + offsets, (self._starts[-1], tags)
        return segments.tag_marginals(probabilities[rows, numbers], firsts, lengths, kinds, shape)

    def pairs(self, agrees: int, differs: int) -> Transducers:
        """An acceptor of the sequences of segments that differ from the given tags.

        State 0 is "agrees so far", and state 1 "has differed". `agrees` and `differs` are the numbers of tables that
        are inf for the segments that differ, and for those that agree.
        """
        each = np.arange(self.count)
        return Transducers.single(
            (0, 0, each, SAME, read_of(agrees, each)),
            (0, 1, each, SAME, read_of(differs, each)),
            (1, 1, [OTHER, FINAL], SAME, NO_READ),
        )
