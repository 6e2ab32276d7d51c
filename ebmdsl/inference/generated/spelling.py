"""Queries on a lattice whose arcs *spell* an output, by its generated recurrence. This file also serves sequences.

inference/passes.py has the terms. The paths that spell a given sequence, and those that do not, are each the *product*
of the lattice with that sequence, and have a recurrence of their own. A *rank* is the nth answer of every sample.
"""

import abc
import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.chart import derivations, nbest
from ebmdsl.inference.chart.problem import ChartProblem
from ebmdsl.inference.chart.solver import ChartSolver
from ebmdsl.inference.generated.operands import Sizes
from ebmdsl.inference.generated.passes import GeneratedPasses
from ebmdsl.inference.outcome import Listed, Outcome
from ebmdsl.inference.passes import RESCORED, Derivations, Extras
from ebmdsl.inference.tables import Evaluated


class SpellingSolver(ChartSolver, abc.ABC):
    """What sequences and spans share. `energy` has the recurrence's operands, and `scale` is its multiple."""

    def __init__(self, sizes: Sizes, parts: Sequence[tuple[Evaluated, float]], energy: Evaluated, scale: float) -> None:
        self.sizes, self._passes_with = sizes, functools.partial(GeneratedPasses, energy=energy, scale=scale)
        self.output = sizes.space.batch.vocabulary.schema.field(str(sizes.space.lattice.output))
        super().__init__(sizes.space, parts, self._passes_with(sizes))

    @abc.abstractmethod
    def like(self, answer: Outcome) -> list[Extras]:
        """The paths that have an answer's outputs, in disjoint parts."""

    def passes_for(self, extras: Extras) -> GeneratedPasses:
        return self._passes_with(self.sizes)

    def best_paths(self, over: Over, count: int) -> list[Outcome]:
        """Up to `count` ranks. The nth has each sample's nth best path with distinct outputs."""
        found = [(self.passes_for(extras), extras) for extras in self.selections(over)]
        return self.joined([own.best(extras) if count == 1 else own.search(extras, count) for own, extras in found])


class SpellingProblem(ChartProblem):
    """The queries of a chart, with a search among paths for the best distinct outputs."""

    def __init__(self, solver: SpellingSolver) -> None:
        super().__init__(solver)
        self._spelling = solver

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        solver, wanted = self._spelling, count if latent_beta == math.inf else RESCORED + count - 1
        ranks = solver.best_paths(over, wanted)
        ranks = [rank for number, rank in enumerate(ranks) if not number or (rank.values < np.inf).any()]
        if latent_beta == math.inf:
            return ranks
        values = [solver.soft_minimum(solver.like(rank), latent_beta).values for rank in ranks]
        return nbest.rescored(self.space, ranks, values, len(ranks) == wanted, "paths")[:count]


class Sequences(NamedTuple):
    """A sequence for each sample. One that is not given is empty."""

    labels: Array  # end to end
    lengths: Array
    is_given: Array


@dataclasses.dataclass(frozen=True)
class _InProduct(Extras):
    """Keeps only the paths of the product that has these `sizes`."""

    sizes: Sizes = dataclasses.field(kw_only=True)


class SequenceSolver(SpellingSolver):
    """For a lattice that spells a sequence."""

    def _given(self) -> Sequences:
        batch = self.space.batch
        labels, lengths = batch.column(self.output.name), batch.data.counts(self.output.shape)
        is_given = np.diff(ops.starts(labels < 0)[ops.starts(lengths)]) == 0
        return Sequences(labels[is_given.repeat(lengths)], lengths * is_given, is_given)

    def selections(self, over: Over) -> list[Extras]:
        if over == "all" or not (given := self._given()).is_given.any():
            return super().selections(over)
        (agreeing,), cache = super().selections("truth"), self.space.cache
        if (key := (Sequences, over)) not in cache:
            cache[key] = self.sizes.of_product(over, given.labels, given.lengths)
        product = _InProduct(**vars(self._only(agreeing, given.is_given)), sizes=cache[key])
        if over == "wrong":
            return [*super().selections(over), product]
        return [product] if given.is_given.all() else [product, self._only(agreeing, ~given.is_given)]

    def _only(self, extras: Extras, is_kept: Array) -> Extras:
        """The same paths in some samples, and none in the others."""
        if is_kept.all():
            return extras
        prior = np.where(is_kept[self.space.settings[0]], 0 if extras.prior is None else to_host(extras.prior), np.inf)
        return dataclasses.replace(extras, prior=self.space.batch.real(prior))

    def like(self, answer: Outcome) -> list[Extras]:
        (agreeing,) = self.selector.selections(self.space.masks_of(answer.labels))
        spelled = answer.lists[self.output.name]
        return [_InProduct(**vars(agreeing), sizes=self.sizes.of_product("truth", spelled.items[:, 0], spelled.counts))]

    def passes_for(self, extras: Extras) -> GeneratedPasses:
        return self._passes_with(extras.sizes if isinstance(extras, _InProduct) else self.sizes)

    def outcomes(self, found: Derivations) -> list[Outcome]:
        ranks, stops = super().outcomes(found), found.lengths.cumsum().reshape(found.lengths.shape)
        domain = str(self.output.values) if self.output.kind == "label" else None
        for outcome, lengths, own_stops in zip(ranks, found.lengths.T, stops.T, strict=True):
            labels = found.sets[:, 0, 1][derivations.progressions(own_stops - 1, lengths, -1)]
            counts = np.bincount(ops.segment_ids(lengths)[labels >= 0], minlength=len(lengths))
            outcome.lists[self.output.name] = Listed(labels[labels >= 0, None], counts, (domain,))
        return ranks
