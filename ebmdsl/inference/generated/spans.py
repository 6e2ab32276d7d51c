"""Queries on a lattice of spans, by its generated recurrence; inference/segments.py has the terms.

Each arc that covers some tokens sets the element for that segment: to 0 if it is no span, and else to its kind plus 1.
A sample's elements are by first token, and then by length. Whether an arc agrees with the given tags is a matter of its
own element, so tables over those select the right paths or the wrong ones, and count wrong tags.
"""

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference import segments
from ebmdsl.inference.generated.operands import Sizes
from ebmdsl.inference.generated.spelling import SpellingSolver
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.passes import Derivations, Extras, Gradients
from ebmdsl.inference.tables import Evaluated


class SpanSolver(SpellingSolver):
    """For a lattice that spells spans."""

    def __init__(self, sizes: Sizes, parts: Sequence[tuple[Evaluated, float]], energy: Evaluated, scale: float) -> None:
        super().__init__(sizes, parts, energy, scale)
        self._name, self._mistake_cost = self.output.name, sum(n for part, n in parts if part.source.counts_tags)
        self._starts = self.space.starts[self._name]
        self._longest = sizes.elements[0] // np.maximum(np.diff(self._starts), 1)  # the lengths that each sample has

    def _covered(self, samples: Array, elements: Array) -> tuple[Array, Array]:
        """The first token of each element, among those of all samples, and its length."""
        firsts, lengths = np.divmod(elements, self._longest[samples])
        return self._starts[samples] + firsts, lengths + 1

    @functools.cached_property
    def _segments(self) -> tuple[Array, Array]:
        """`_covered` for all elements."""
        return self._covered(ops.segment_ids(self.sizes.elements[0]), ops.ordinals(self.sizes.elements[0]))

    def _mistakes(self, labels: Array) -> Array:
        """[elements, values]: how many of these labels' tags each differs from."""
        by_tag = segments.wrong_tags(self.space.layout, self._name, labels)
        counts = segments.sums_of_all_kinds(by_tag, *self._segments).clip(0)
        return np.asarray(counts.astype(np.min_scalar_type(ops.longest(counts.reshape(-1)))))

    @property
    def _given_mistakes(self) -> Array:
        if SpanSolver not in self.space.cache:
            self.space.cache[SpanSolver] = self._mistakes(self.space.layout.given)
        return np.asarray(self.space.cache[SpanSolver])

    def _with(self, extras: Extras, forbidden: Array | None = None) -> Extras:
        """The paths with the cost of their wrong tags, and without the elements' values that are not 0 here."""
        real = self.space.batch.dtype.type
        choices = real(self._mistake_cost) * self._given_mistakes.astype(real) if self._mistake_cost else None
        if forbidden is not None:
            choices = np.where(forbidden, real(np.inf), real(0) if choices is None else choices)
        placed = {} if choices is None else {self._name: self.space.batch.real(choices)}
        return dataclasses.replace(extras, choices=placed)

    def selections(self, over: Over) -> list[Extras]:
        found = super().selections(over)
        if over == "all" or self._name not in self.space.given:
            return list(map(self._with, found))
        if over == "truth":
            return [self._with(extras, self._given_mistakes) for extras in found]
        (agreeing,), none = super().selections("truth"), np.zeros(self.space.batch.count, np.int64)
        mistakes = {self._name: (self._given_mistakes > 0).astype(np.int32)}
        differing = dataclasses.replace(agreeing, over="wrong", mistakes=mistakes, agreed=none)
        return list(map(self._with, [*found, differing]))

    def like(self, answer: Outcome) -> list[Extras]:
        found = self.selector.selections(self.space.masks_of(answer.labels))
        return [self._with(extras, self._mistakes(answer.labels)) for extras in found]

    def outcomes(self, found: Derivations) -> list[Outcome]:
        ranks, (elements, values) = super().outcomes(found), found.sets[:, :1].reshape(-1, 2).T
        (arcs,) = np.nonzero(elements >= 0)
        samples, of_rank = np.divmod(ops.segment_ids(found.lengths.reshape(-1))[arcs], len(ranks))
        tokens, tags, owners = segments.tags_along(*self._covered(samples, elements[arcs]), values[arcs] - 1)
        positions, of_rank = self.space.layout.positions[self._name][tokens], of_rank[owners]
        for rank, outcome in enumerate(ranks):
            outcome.labels[positions[of_rank == rank]] = tags[of_rank == rank]
        return ranks

    def rows_of(self, found: Gradients, exists: Array) -> dict[str, Array]:
        probabilities, (firsts, lengths) = to_host(found.choices[self._name]), self._segments
        elements, values = np.nonzero(probabilities)
        spans = firsts[elements], lengths[elements], values - 1
        rows = segments.tag_marginals(probabilities[elements, values], *spans, self.space.shape(self._name))
        return super().rows_of(found, exists) | {self._name: rows}
