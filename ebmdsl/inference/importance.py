"""Importance sampling for a loss whose variables have too many values to list, as in sampled softmax.

Each element of such a variable gets a few *candidates* in place of its domain: its label, or all the members of a label
that is a set, and some random values. A drawn value's weight is one over how often it is expected among the draws, so
the sum over them is right on average. A *penalty* is minus the logarithm of a weight.
"""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.discrete import DiscreteProblem, SolverChoice
from ebmdsl.inference.layout import Layout, Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Cache, Candidates, RandomState
from ebmdsl.inference.tables import Cotangents, Evaluated, Parts, no_stage
from ebmdsl.program.program import Query, Tables, Term

METHOD = "importance sampling"
_EVEN_SHARE = 0.5  # of the draws, which is uniform; the rest follow the frequencies of the labels in the data


def draw_candidates(
    layout: Layout, names: Sequence[str], random: np.random.Generator
) -> dict[str, tuple[Array, Array]]:
    """For each variable, two arrays [elements, candidates]: the values, with the labels first, and their penalties."""
    draws, found = layout.batch.inference.candidates, {}
    most_labels = max([1, *(ops.longest(sets.counts) for sets in layout.batch.data.label_sets.values())])
    for name in names:
        given, count = layout.given[layout.positions[name]], layout.widths[name]
        if count <= draws:
            values = np.broadcast_to(np.minimum(np.arange(draws), count - 1), (len(given), draws))
            penalties = np.where(np.arange(draws) < count, 0, np.inf)
        else:
            met = layout.batch.labels_met.get(name, np.zeros(0, np.int64))
            share, shape = _EVEN_SHARE if len(met) else 1, (len(given), draws)
            values = random.integers(count, size=shape)
            if len(met):
                values = np.where(random.random(shape) < share, values, met[random.integers(len(met), size=shape)])
            probabilities = share / count + (1 - share) * np.bincount(met, minlength=count) / max(len(met), 1)
            penalties = np.log(draws * probabilities)[values]
        labels = _labels_at(layout, layout.positions[name], most_labels)
        for column in labels.T:  # a label counts only once
            penalties = np.where(values == column[:, None], np.inf, penalties)
        of_labels = np.where(labels < 0, np.inf, 0)
        found[name] = np.column_stack([np.maximum(labels, 0), values]), np.column_stack([of_labels, penalties])
    return found


def _labels_at(layout: Layout, positions: Array, width: int) -> Array:
    """[positions, width]: each one's label, or the members of its set; and then negative numbers."""
    labels = np.full((len(positions), width), -1)
    labels[:, 0] = layout.given[positions]
    if layout.has_sets:
        sets = layout.sets[positions]
        labels[ops.segment_ids(sets.counts), ops.ordinals(sets.counts)] = sets.ids
    return labels


class SampledProblem(DiscreteProblem):
    """The problem over the candidates alone, with a term that adds their penalties. It serves only a loss.

    `whole` is the layout with the full domains. The penalties are divided by beta, so each beta has an inner problem.
    """

    def __init__(self, plan: SolverChoice, whole: Layout, cache: Cache, parts: Parts, candidates: Candidates) -> None:
        batch, count = whole.batch, int(next(iter(candidates.values()))[0].shape[1])
        if "candidates" not in cache:
            source = Tables(tuple(Term("the draws", (name,), False) for name in candidates), no_stage)
            terms = list(map(whole.at_each_element, source.terms))
            cache["candidates"] = whole.with_candidates(dict.fromkeys(candidates, count)), source, terms, {}
        layout, self._source, self._terms, inner_cache = cache["candidates"]
        points = {name: batch.place(values) for name, (values, _) in candidates.items()}
        super().__init__(plan, layout, inner_cache, [(part.at(count, points), scale) for part, scale in parts])
        self._whole, self._penalties = whole, {name: penalties for name, (_, penalties) in candidates.items()}
        self._by_beta: dict[float, DiscreteProblem] = {}
        self._solvers: dict[int, DiscreteProblem] = {}  # the inner problem that gave each outcome, by the outcome's id

    def ask(self, query: Query, differentiable: bool, random_state: RandomState) -> Outcome:
        if (beta := query.beta) not in self._by_beta:
            scaled = (np.where(penalty < np.inf, penalty / beta, np.inf) for penalty in self._penalties.values())
            weights = Evaluated(
                self._source, self._terms, [Table(self.layout.batch.real(table)) for table in scaled], lambda *_: []
            )
            self._by_beta[beta] = DiscreteProblem(self._plan, self.layout, self._cache, [*self._parts, (weights, 1.0)])
        outcome = self._by_beta[beta].ask(query, differentiable, random_state)
        self._solvers[id(outcome)] = self._by_beta[beta]
        is_drawn = np.zeros(self.layout.size, bool)
        for name in self._penalties:
            is_drawn[self.layout.positions[name]] = self._whole.widths[name] > self.layout.batch.inference.candidates
        is_drawn &= ~self.layout.is_labelled | (query.over != "truth")
        is_sampled = ops.segment_sum(is_drawn * 1, np.diff(self.layout.starts)) > 0
        outcome.exact, outcome.bounds = outcome.exact & ~is_sampled, np.where(is_sampled, -math.inf, outcome.bounds)
        outcome.credit(is_sampled, METHOD)
        return outcome

    def has_ceiling(self, query: Query) -> bool:
        return False  # the labels are among the candidates

    def report(self, query: Query, random_state: RandomState) -> Outcome:
        return self.ask(query, False, random_state)

    def clip(self, outcome: Outcome, over: Over, beta: float) -> Outcome:
        return outcome  # bounds on a sum over the candidates say nothing of the whole

    def backward(self, outcome: Outcome, weights: Array) -> None:
        self._solvers[id(outcome)].backward(outcome, weights)

    def table_gradients(self) -> Cotangents:
        return [pair for problem in self._by_beta.values() for pair in problem.table_gradients()[:-1]]
