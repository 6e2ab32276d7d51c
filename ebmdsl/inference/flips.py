"""The query over `flips`, whose soft minimum is the log pseudo-likelihood (Besag 1975), on any structure.

For each labelled *element*, one entry of an output, it takes the soft minimum over `truth` with that element free,
less that with the element at its label. The value is the sum of these, which at beta = 1 is the sum of the log
probabilities of each label given all the others. The `parts` are the energy and any costs, each with its multiple.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import MISSING, ONE_OF, Dataset, FeatureRows, replaced
from ebmdsl.inference.derived import Derived, require_float64
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.problem import Cache, Conditionals, Problem
from ebmdsl.inference.tables import Evaluated, Parts
from ebmdsl.program.program import Query


def flips_of(plan: Plan, layout: Layout, cache: Cache, parts: Parts, query: Query) -> Derived:
    """Answers a query over `flips`. Raises NeedsFloat64 if that takes differences and the block is in float32."""
    problem = plan.problem(layout, cache, parts)
    if (conditionals := problem.conditionals(query.beta)) is not None:
        return _FromConditionals(problem, query, conditionals)
    require_float64(layout.batch)
    return _ByHidingLabels(plan, problem, parts, query)


class _FromConditionals(Derived):
    """A softmax over each element's conditional energies, where the structure has those."""

    def __init__(self, problem: Problem, query: Query, conditionals: Conditionals) -> None:
        self._problem, self.query, self._conditionals = problem, query, conditionals
        layout, batch = problem.layout, problem.layout.batch
        # For each output: the flat index of each element's label, and what the gradient needs of its row.
        self._rows: dict[str, tuple[Array, Array]] = {}
        losses = np.zeros(batch.count)
        for name, energies in conditionals.energies.items():
            counts, (elements, width) = batch.data.counts(layout.fields[name].shape), energies.shape
            if not elements:
                continue
            if (layout.value_counts[name] < width).any():
                is_value = np.arange(width) < layout.value_counts[name].repeat(counts)[:, None]
                energies = np.where(batch.place(is_value), energies, np.inf)
            firsts = np.arange(elements) * width
            labels = batch.place(firsts + layout.by_element(name, layout.given))
            if query.beta == math.inf:
                kept = batch.place(firsts) + energies.argmin(1)
                gaps = to_host(energies.reshape(-1)[labels] - energies.reshape(-1)[kept])
            else:
                energies = batch.kernels.arrays.ascontiguousarray(energies)  # the gradient is written by flat indices
                kept = query.beta * (energies - ops.reduce_min(energies, (1,))[:, None])
                kept += np.log(ops.reduce_sum(np.exp(-kept), (1,)))[:, None]  # minus the log probabilities
                gaps = to_host(kept.reshape(-1)[labels]) / query.beta
            self._rows[name] = labels, kept
            losses += ops.segment_sum(gaps.astype(np.float64), counts)
        is_possible = losses < np.inf  # and not NaN, which a row of inf gives
        self.outcome = Outcome.exactly(np.where(is_possible, 0, np.inf), layout.given)
        self.values = np.where(is_possible, -losses, 0)

    def table_gradients(self, weights: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        layout, batch = self._problem.layout, self._problem.layout.batch
        cotangents = {}
        for name, energies in self._conditionals.energies.items():
            if name in self._rows:
                labels, kept = self._rows[name]
                if self.query.beta == math.inf:
                    rows = ops.zeros(energies, energies.shape)
                    rows.reshape(-1)[kept] = 1
                else:
                    rows = np.exp(-kept)
                rows.reshape(-1)[labels] -= 1
                rows *= batch.real(weights.repeat(batch.data.counts(layout.fields[name].shape)))[:, None]
            cotangents[name] = rows if name in self._rows else energies
        yield from self._conditionals.backward(cotangents)


class _ByHidingLabels(Derived):
    """Solves `truth` again with the k-th label of every sample hidden, for each k. So it sums out whatever else is
    hidden, and serves real outputs and every structure.

    The gradient solves each problem once more, so that only one is in memory at a time.
    """

    cancels = True

    def __init__(self, plan: Plan, problem: Problem, parts: Parts, query: Query) -> None:
        self._problem, self.query, self._plan, self._parts = problem, query, plan, parts
        self._ranks, self._counts = _label_ranks(problem.layout.batch.data)
        self.outcome = truth = problem.solver.reduce("truth", query.beta, differentiable=True)
        self.values, is_exact = np.zeros(len(self._counts)), truth.exact.copy()
        for _, freed, has_label in self._with_each_hidden(differentiable=False):
            self.values += np.where(has_label, freed.values - truth.values, 0)
            is_exact &= freed.exact | ~has_label
            truth.converged = truth.converged & (freed.converged | ~has_label)
            truth.approximations = truth.approximations | freed.approximations
        truth.exact = is_exact | (truth.exact & (truth.values == np.inf))

    def _with_each_hidden(self, differentiable: bool) -> Iterator[tuple[Problem, Outcome, Array]]:
        """For each k: the problem, its soft minimum, and which samples have a k-th label and are possible."""
        layout = self._problem.layout
        for rank in range(ops.longest(self._counts)):
            data = _without_labels(layout.batch.data, {name: ranks == rank for name, ranks in self._ranks.items()})
            problem = self._plan.problem(layout.relabelled(data), {}, self._parts)
            has_label = (rank < self._counts) & (self.outcome.values < np.inf)
            yield problem, problem.solver.reduce("truth", self.query.beta, differentiable), has_label

    def table_gradients(self, weights: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        self._problem.backward(self.outcome, -weights * self._counts)
        yield from self._problem.table_gradients()
        for problem, freed, has_label in self._with_each_hidden(differentiable=True):
            problem.backward(freed, weights * has_label)
            yield from problem.table_gradients()


def _label_ranks(data: Dataset) -> tuple[dict[str, Array], Array]:
    """For each output, each element's number among its sample's labelled ones, or -1; and how many each sample has."""
    ranks, totals = {}, np.zeros(len(data), np.int64)
    for field in (field for field in data.fields if field.role == "output"):
        column = to_host(data.columns[field.name]).reshape(-1)
        is_labelled = ~np.isnan(column) if field.kind == "real" else (column >= 0) | (column == ONE_OF)
        counts = ops.segment_sum(is_labelled.astype(np.int64), data.counts(field.shape))
        ranks[field.name] = np.full(len(column), -1)
        ranks[field.name][is_labelled] = totals.repeat(counts) + ops.ordinals(counts)
        totals += counts
    return ranks, totals


def _without_labels(data: Dataset, is_hidden: Mapping[str, Array]) -> Dataset:
    """The same samples with the marked elements' labels missing."""
    columns, label_sets = dict(data.columns), dict(data.label_sets)
    for name, marks in is_hidden.items():
        column = to_host(columns[name])
        columns[name] = np.where(marks.reshape(column.shape), np.nan if column.dtype.kind == "f" else MISSING, column)
        if (sets := label_sets.pop(name, None)) is not None and len(ids := sets.ids[~marks.repeat(sets.counts)]):
            label_sets[name] = FeatureRows(ops.starts(sets.counts * ~marks), ids, None)
    return replaced(data, columns=columns, label_sets=label_sets, prepared=None)
