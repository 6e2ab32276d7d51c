"""All that a block's data alone decides about its lattices: which paths exist, and which agree with the labels.

- `over` names a set of paths: "all", "truth" (those that agree with the given labels) or "wrong" (the rest).
- A *setting* gives a value to each of the model's variables, which keep it all along a path.
- The labels along a path *spell* an output: a sequence, or spans, which are stored as a BIO tag for each token.
- A *segment* is the run of tokens that an arc of a lattice of spans covers, with its label.
- *Machines* are the transducers that a lattice is composed with. To *fold* a lattice is to make each state a step of
  one small automaton that all samples share.
"""

import copy
import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array
from ebmdsl.backends.interface import Array, Over
from ebmdsl.data.dataset import ONE_OF
from ebmdsl.inference.lattice import spans
from ebmdsl.inference.lattice.folding import Folding, folded
from ebmdsl.inference.lattice.machines import selectors
from ebmdsl.inference.lattice.structure import Structure, composed, structure_of
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.measure import Measure
from ebmdsl.inference.segments import wrong_tags
from ebmdsl.program.lattice import AGREES, DIFFERS, MISTAKES, Lattice

# A composition with more arcs than this for each sample is made again when needed, rather than kept for all the data.
_MOST_KEPT_ARCS = 4096

Kept = TypeVar("Kept")


@dataclass(frozen=True)
class Labels:
    """The given outputs of all samples."""

    positions: Array  # [layout.size]: the value of each variable, and each tag of spans; negative if not given
    sequences: Sequence[Array | None]  # by sample, None if not given; empty if the lattice spells no sequence


class Assembly:
    """A block's automata, and their restrictions to the given labels. Each is made on first use."""

    def __init__(self, lattice: Lattice, layout: Layout) -> None:
        self.lattice, self.layout, self.batch = lattice, layout, layout.batch
        self.measure, self.cache = Measure(lattice, self.batch), dict[Any, Any]()
        self.output = self.batch.vocabulary.schema.field(lattice.output) if lattice.output else None
        self.has_spans = self.output is not None and not self.output.is_sequence
        sequences: list[Array | None] = []
        if self.output and self.output.is_sequence:
            column, starts = self.batch.column(self.output.name), self.batch.data.starts(self.output.shape)
            gaps, bounds = np.diff(ops.starts(column < 0)[starts]).tolist(), itertools.pairwise(starts.tolist())
            sequences = [None if gap else column[start:stop] for gap, (start, stop) in zip(gaps, bounds, strict=True)]
        self.given = Labels(layout.given, sequences)

    def with_given(self, labels: Labels) -> "Assembly":
        """A copy for other labels, which shares the automata of all paths."""
        other = copy.copy(self)
        other.given, other.cache = labels, {key: kept for key, kept in self.cache.items() if key == "all"}
        return other

    def keep(self, key: Any, make: Callable[[], Kept]) -> Kept:
        """The result of `make`, which is cached under `key` unless it is a large composition."""
        found: Kept | None = self.cache.get(key)
        if found is None:
            found = make()
            is_shared = key == "all" and self.lattice.sizes is not None
            if is_shared or not isinstance(found, Structure) or len(found.labels) <= _MOST_KEPT_ARCS * self.batch.count:
                self.cache[key] = found
        return found

    @property
    def all(self) -> Structure:
        """The automata of all paths, composed with the machines."""
        return self.keep("all", lambda: structure_of(self.lattice, self.batch))

    @functools.cached_property
    def folding(self) -> Folding | None:
        """The arc lists folded into steps; None where that would not pay."""
        may_fold = self.lattice.may_fold(self.batch.vocabulary.schema)
        return folded(self.lattice, self.batch, self.measure) if may_fold else None

    def extra(self, table: int) -> int:
        """The number among all tables of one that the runtime adds after the lattice's own, such as AGREES."""
        return len(self.lattice.tables) + table

    @functools.cached_property
    def settings(self) -> tuple[Array, list[Array]]:
        """For each setting of the variables in each sample: that sample, and each variable's value."""
        samples = ops.segment_ids(self.measure.settings)
        return samples, self.measure.values_of(samples, ops.ordinals(self.measure.settings))

    def outputs_of(self, samples: Array, settings: Array) -> Array:
        """For each setting, a number that only those of its sample with the same outputs share."""
        numbers, values = np.zeros(len(samples), np.int64), self.measure.values_of(samples, settings)
        for name, value, length in zip(self.lattice.variables, values, self.measure.variables, strict=True):
            if self.layout.fields[name].role == "output":
                numbers = numbers * length[samples] + value
        return numbers

    def agreeing_settings(self) -> Array:
        """For each setting of the variables, whether it agrees with its sample's labels."""

        def find() -> Array:
            samples, values = self.settings
            agrees = np.ones(len(samples), bool)
            for name, value in zip(self.lattice.variables, values, strict=True):
                agrees &= self._agreeing(name, self.given.positions)[samples, value]
            return agrees

        return self.keep("settings", find)

    def _agreeing(self, name: str, labels: Array) -> Array:
        return self.layout.agreeing(self.layout.positions[name], self.layout.widths[name], labels)

    @functools.cached_property
    def segments(self) -> spans.Segments:
        """The runs of tokens that the arcs of a lattice of spans cover."""
        assert self.output is not None
        return spans.Segments(self.measure, self.all, self.batch.data, self.batch.data.counts(self.output.shape))

    @property
    def _tags(self) -> Array:
        return np.asarray(self.given.positions[self.layout.positions[str(self.lattice.output)]])

    @property
    def has_spelling(self) -> bool:
        """Whether any sample gives some of the output that the lattice spells."""
        if self.has_spans:
            return bool(((self._tags >= 0) | (self._tags == ONE_OF)).any())
        return any(sequence is not None for sequence in self.given.sequences)

    def span_table(self, table: int) -> Array:
        """A table over the segments at each step, on the device. Only the counts behind all three kinds are cached.

        MISTAKES counts the given tags that a segment differs from. AGREES is 0 where there are none, and DIFFERS where
        there are some; both are inf elsewhere.
        """

        def count() -> Array:
            by_tag = wrong_tags(self.layout, str(self.lattice.output), self.given.positions)
            mistakes = self.segments.sums(by_tag).reshape(-1).clip(0)
            return self.batch.place(mistakes.astype(np.min_scalar_type(ops.longest(mistakes))))

        mistakes, real = self.keep("spans", count), self.batch.dtype.type
        if table == MISTAKES:
            return as_array(mistakes.astype(real))
        return as_array(np.where(mistakes > 0 if table == AGREES else mistakes == 0, real(np.inf), real(0)))

    def selected(
        self, over: Over, counts_mistakes: bool, everything: Callable[[], Structure], is_folded: bool
    ) -> Structure:
        """The automata of the paths in `over`, judged by what they spell and not by the variables.

        With `counts_mistakes` the arcs also read MISTAKES. `everything` gives the automata of all paths, and
        `is_folded` says whether those are folded, which keeps the two kinds apart in the cache.
        """

        def make() -> Structure:
            structure = everything()
            if not self.has_spans:
                machines = selectors(self.given.sequences, agrees=over == "truth")
                return composed(self.batch, structure, machines, np.arange(self.batch.count))
            if counts_mistakes:
                structure = structure.with_reads(self.segments.reads(self.extra(MISTAKES)))
            if over == "wrong":
                pairs = self.segments.pairs(self.extra(AGREES), self.extra(DIFFERS))
                return composed(self.batch, structure, pairs, on=self.segments.of_arcs)
            return structure.with_reads(self.segments.reads(self.extra(AGREES))) if over == "truth" else structure

        if over == "all" and not counts_mistakes:
            return everything()
        return self.keep((over, counts_mistakes, is_folded), make)
