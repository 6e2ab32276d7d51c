"""The NumPy kernels for general factor graphs, which the tests compare C and CUDA with.

The classes implement `GraphKernels` and `Sweeper` of interface.py, which document each method and argument. Most
methods run a simple algorithm for one sample, from a `reference_*.py`, on each sample in turn.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import soft_argmin
from ebmdsl.inference.graph.kernels import reference_moves, reference_order
from ebmdsl.inference.graph.kernels.interface import (
    Elimination,
    ExactPass,
    Facts,
    GraphGradient,
    GraphKernels,
    Graphs,
    Question,
    Shape,
    Sweeper,
)
from ebmdsl.inference.graph.kernels.reference_exact import JunctionTree, add_masses
from ebmdsl.inference.graph.kernels.reference_messages import BeliefPropagation, MeanField, Trws
from ebmdsl.inference.graph.kernels.reference_sample import Sample


class ReferenceGraphKernels(GraphKernels):
    """`GraphKernels` in NumPy."""

    name = "numpy"

    def plan(self, shape: Shape, limit: float, cap: float, effort: float) -> Elimination:
        return reference_order.plan(shape, limit, cap)

    def cutset(self, shape: Shape, bits: float, seed: int) -> Array:
        return reference_order.cutset(shape, bits, seed)

    def eliminate(self, graphs: Graphs, question: Question, beta: float, seconds: float, keep: bool) -> ExactPass:
        deadline, kept = time.monotonic() + seconds, {}
        values, labels = np.zeros(graphs.structure.samples), np.maximum(question.fixed, 0)
        for sample, tree in _trees(graphs, question, beta, deadline):
            values[sample], kept[sample] = tree.value, tree if keep else None
            if tree.value < math.inf and (beta == math.inf or question.minimised is not None):
                labels[tree.variables] = tree.trace_back()

        def backward(weights: Array, gradient: GraphGradient) -> bool:
            for sample, tree in kept.items():
                if weights[sample]:
                    tree = tree or JunctionTree(graphs, question, sample, beta, math.inf)
                    tree.add_marginals(weights[sample], gradient)
            return True

        return ExactPass(values, labels, backward)

    def draw(self, graphs: Graphs, question: Question, beta: float, seeds: Array) -> Array:
        labels = np.zeros((len(seeds), len(question.fixed)), np.int32)
        for sample, tree in _trees(graphs, question, beta, math.inf):
            labels[:, tree.variables] = [tree.trace_back(seed) for seed in seeds[:, sample].tolist()]
        return labels

    def energies(self, graphs: Graphs, active: Array, labels: Array) -> Array:
        check_cancelled()
        structure = graphs.structure
        unary, entries, segment_ids = _entries_of(graphs, labels)
        shared = graphs.energies[entries].astype(np.float64) * (1 if graphs.weights is None else graphs.weights)
        totals = np.bincount(structure.segment_ids, graphs.energies[unary], structure.samples)
        return np.where(active, totals + np.bincount(segment_ids, shared, structure.samples), np.inf)

    def add_configuration(self, graphs: Graphs, labels: Array, weights: Array, gradient: GraphGradient) -> None:
        unary, entries, segment_ids = _entries_of(graphs, labels)
        gradient.energies[unary] += weights[graphs.structure.segment_ids]
        if gradient.has_tables:
            masses = weights[segment_ids]
            np.add.at(gradient.energies, entries, masses * (1 if graphs.weights is None else graphs.weights))
            if gradient.weights is not None:
                gradient.weights[:] += masses * np.where(masses != 0, graphs.energies[entries], 0)

    def expand(self, graphs: Graphs, fixed: Array, active: Array, alpha: int, only_exact: bool, labels: Array) -> Array:
        was_exact = np.zeros_like(active)
        for n in np.flatnonzero(active).tolist():
            was_exact[n] = reference_moves.expand(Sample(graphs, fixed, n), alpha, only_exact, labels)
        return was_exact

    def build_ahead(self, labels: int, threads: int, only_trws: bool = False) -> None:
        """NumPy has nothing to compile."""

    def sweeper(self, graphs: Graphs, fixed: Array, chosen: Array, threads: int = 1) -> Sweeper:
        return _ReferenceSweeper(graphs, fixed, chosen)


def _trees(graphs: Graphs, question: Question, beta: float, deadline: float) -> Iterator[tuple[int, JunctionTree]]:
    """Eliminates each sample that has a plan, and yields its number and its junction tree with the messages."""
    return ((n, JunctionTree(graphs, question, n, beta, deadline)) for n, plan in enumerate(question.plans) if plan)


def _entries_of(graphs: Graphs, labels: Array) -> tuple[Array, Array, Array]:
    """The entry that each variable and each factor reads, and each factor's sample."""
    structure = graphs.structure
    arities, entries = np.diff(structure.slot_starts), np.zeros_like(structure.table_at)
    for slot in range(arities.max(initial=0)):
        variables = structure.scopes[structure.slot_starts[:-1][arities > slot] + slot]
        entries[arities > slot] = entries[arities > slot] * structure.counts[variables] + labels[variables]
    segment_ids = np.repeat(np.arange(structure.samples), np.diff(structure.factor_starts))
    return structure.value_starts[:-1] + labels, structure.table_at + entries, segment_ids


class _ReferenceSweeper:
    """A `Sweeper` in NumPy. Throughout, `n` is the number of a sample."""

    def __init__(self, graphs: Graphs, fixed: Array, chosen: Array) -> None:
        self._graphs = graphs
        self._samples = {n: Sample(graphs, fixed, n) for n in np.flatnonzero(chosen).tolist()}
        self._states: dict[int, Any] = {}  # each sample's `BeliefPropagation`, `Trws` or `MeanField`
        facts = np.ones((len(chosen), 4))  # a column for each field of `Facts`
        facts[chosen] = np.reshape([sample.facts for sample in self._samples.values()], (-1, 4))
        self.facts = Facts(facts[:, 0] > 0, facts[:, 1] > 0, facts[:, 2], facts[:, 3])

    def _active(self, active: Array) -> list[tuple[int, Sample]]:
        check_cancelled()
        return [(n, sample) for n, sample in self._samples.items() if active[n]]

    def _results(self, active: Array, work: Callable[[int], Any], dtype: Any = np.float64) -> Array:
        """`work(n)` for each active sample, and 0 for the others."""
        results = np.zeros(len(active), dtype)
        for n, _ in self._active(active):
            results[n] = work(n)
        return results

    def _state(self, n: int, kind: type[Any]) -> Any:
        """The sample's state, which is made as a `kind` on first use."""
        if n not in self._states:
            self._states[n] = kind(self._samples[n])
        return self._states[n]

    def reweight(self) -> None:
        for n in self._samples:
            self._state(n, BeliefPropagation).reweight()

    def propagate(self, active: Array, beta: float, damping: float, is_parallel: bool, units: Array) -> Array:
        return self._results(
            active, lambda n: self._state(n, BeliefPropagation).propagate(beta, damping, is_parallel, units[n])
        )

    def collect(self, active: Array, beta: float) -> None:
        for n, _ in self._active(active):
            self._states[n].collect(beta)

    def bethe(self, active: Array, beta: float) -> Array:
        return self._results(active, lambda n: self._states[n].bethe(beta))

    def add_beliefs(self, active: Array, beta: float, weights: Array, gradient: GraphGradient) -> None:
        for n, sample in self._active(active):
            for v in sample.unary:
                gradient.energies[self._graphs.unary_entries(v)] += weights[n] * soft_argmin(
                    self._states[n].belief(v), beta, 0
                )
            for factor in sample.factors:
                check_cancelled()
                masses = weights[n] * self._states[n].factor_marginal(factor, beta)
                add_masses(self._graphs, gradient, factor.number, masses)

    def beliefs(self, active: Array) -> Array:
        energies = np.zeros(self._graphs.structure.value_starts[-1])
        for n, sample in self._active(active):
            for v in sample.unary:
                energies[self._graphs.unary_entries(v)] = self._states[n].belief(v)
        return energies

    def start_mean_field(self, active: Array, labels: Array | None) -> None:
        self._states |= {n: MeanField(sample, labels) for n, sample in self._active(active)}

    def mean_field(self, active: Array, beta: float, damping: float) -> Array:
        return self._results(active, lambda n: self._states[n].sweep(beta, damping))

    def mean_field_value(self, active: Array, beta: float) -> Array:
        return self._results(active, lambda n: self._states[n].value(beta))

    def add_mean_field(self, active: Array, weights: Array, gradient: GraphGradient) -> None:
        for n, sample in self._active(active):
            for v, probabilities in self._states[n].probabilities.items():
                gradient.energies[self._graphs.unary_entries(v)] += weights[n] * probabilities
            for factor in sample.factors:
                check_cancelled()
                add_masses(self._graphs, gradient, factor.number, weights[n] * self._states[n].joint(factor))

    def tighten(self, active: Array) -> tuple[Array, Array]:
        results = self._results(active, lambda n: self._state(n, Trws).tighten(), (np.float64, 2))
        return results[:, 0], results[:, 1]

    def bound_min_marginals(self, active: Array, iterations: int) -> Array:
        bounds = np.full(self._graphs.structure.value_starts[-1], -np.inf)
        for n, _ in self._active(active):
            for v, row in self._state(n, Trws).bound_min_marginals(iterations).items():
                bounds[self._graphs.unary_entries(v)] = row
        return bounds

    def decode(self, active: Array, labels: Array) -> None:
        for n, _ in self._active(active):
            self._states[n].decode(labels)

    def descend(self, active: Array, labels: Array) -> None:
        for _, sample in self._active(active):
            reference_moves.descend(sample, labels)

    def gibbs(
        self,
        active: Array,
        betas: Array,
        penalties: Array,
        seeds: Array,
        sweeps: range,
        labels: Array,
        changes: Array | None = None,
    ) -> None:
        betas = np.broadcast_to(betas, (len(sweeps), len(active)))
        for n, sample in self._active(active):
            for row, sweep in enumerate(sweeps):
                change = reference_moves.gibbs_sweep(sample, betas[row, n], penalties[n], int(seeds[n]), sweep, labels)
                if changes is not None:
                    changes[row, n] = change

    def satisfy(self, active: Array, effort: int, labels: Array) -> Array:
        return self._results(active, lambda n: reference_moves.satisfy(self._samples[n], effort, labels), np.int8)
