"""Every query on a tree or a matching, from its structure's `Algorithms`.

Each *item* takes a *column*, such as its head, and a *label*, which stands for the values of all other variables at
that item. The *joint* table has their energies, as [items of all samples, columns, labels]. Labels are summed out for
each arc first, and the algorithms then see a matrix for each sample. All of it runs on the host.
"""

from __future__ import annotations  # or they would import numpy.random

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.arc_factored.algorithms import Algorithms, Sums
from ebmdsl.inference.arc_factored.assembly import ArcAssembly
from ebmdsl.inference.arc_factored.labels import LabelSums, best_labels
from ebmdsl.inference.arc_factored.partition import Configuration, Partition, next_best
from ebmdsl.inference.discrete import GeneralSolver
from ebmdsl.inference.layout import Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import Side


class _Gradient:
    """The gradient for the joint table. It takes no memory until something is added."""

    def __init__(self, like: Array) -> None:
        self._like = like
        self._sum: Array | None = None

    @property
    def total(self) -> Array:
        if self._sum is None:
            self._sum = np.zeros(self._like.shape, self._like.dtype)
        return self._sum

    def add(self, fresh: Array) -> None:
        """Takes the array over."""
        self._sum = fresh if self._sum is None else np.add(self._sum, fresh, out=fresh)


class ArcSolver(GeneralSolver):
    """The solver for any structure of arcs. It also does what other plans leave to the solver for any graph."""

    def __init__(self, assembly: ArcAssembly, algorithms: Algorithms, tables: Sequence[Table]) -> None:
        self._assembly, self._algorithms, self._tables = assembly, algorithms, tables
        self._joint, self._offsets = assembly.assemble(tables)
        self._gradient, self._offset_gradient = _Gradient(self._joint), np.zeros(len(self._offsets))

    def _table(self, over: Over) -> Array:
        """The joint table for "all" or "truth"."""
        return self._joint if over == "all" else np.where(self._assembly.allowed(), self._joint, np.inf)

    def _of_sample(self, sample: int) -> tuple[slice, slice]:
        """A sample's part of the joint table."""
        return slice(*self._assembly.starts[sample : sample + 2]), slice(self._assembly.columns[sample])

    def reduce(self, over: Over, beta: float, differentiable: bool = False, side: Side | None = None) -> Outcome:
        if over == "truth" and (given := self._assembly.given_choices):
            return self._scored(*given, self._are_valid(given[0]))
        if beta == math.inf:
            return self._chosen(*(self._best_wrong() if over == "wrong" else self._minimum(self._table(over))))
        return self._sum_wrong(beta, differentiable) if over == "wrong" else self._sum(over, beta, differentiable)

    # Minima.

    def _are_valid(self, columns: Array) -> Array:
        """Whether these columns make a tree or a matching of the right kind, in each sample."""
        only_those = np.full(self._joint.shape[:2], np.inf)
        only_those[self._assembly.items, columns] = 0
        return np.asarray(self._algorithms.best(self._assembly.matrices(only_those))[0] == 0)

    def _minimum(self, table: Array) -> tuple[Array, Array, Array]:
        """The samples' least energies in a table like the joint one, and each item's column and label there."""
        values, columns = self._algorithms.best(self._assembly.matrices(LabelSums(table, math.inf).energies))
        return values, columns, best_labels(table, columns)

    def _best_wrong(self) -> tuple[Array, Array, Array]:
        (values, columns, labels), agrees = self._minimum(self._joint), self._assembly.allowed()
        differs = ~agrees[self._assembly.items, columns, labels]
        is_right = (ops.segment_sum(differs.astype(np.int64), self._assembly.counts) == 0) & (values < np.inf)
        for sample in np.flatnonzero(is_right).tolist():
            own, values[sample] = self._of_sample(sample), np.inf
            parts = Partition(self._algorithms, self._joint[own], agrees[own], math.inf).minima()
            if best := min((found for _, found in parts), key=lambda found: found.energy, default=None):
                values[sample], columns[own[0]], labels[own[0]] = best
        return values, columns, labels

    def _chosen(self, values: Array, columns: Array, labels: Array) -> Outcome:
        """The outcome of one configuration for each sample, whose arcs have these energies."""
        assembly = self._assembly

        def pullback(weights: Array, gradient: _Gradient) -> None:
            gradient.total[assembly.items, columns, labels] += weights.repeat(assembly.counts)

        outcome = Outcome.exactly(values + self._offsets, assembly.by_position(columns, labels))
        outcome.pullbacks.append(pullback)
        return outcome

    def _scored(self, columns: Array, labels: Array, are_valid: Array) -> Outcome:
        energies = self._joint[self._assembly.items, columns, labels].astype(np.float64)
        values = np.where(are_valid, ops.segment_sum(energies, self._assembly.counts), np.inf)
        return self._chosen(values, columns, labels)

    def score(self, labels: Array) -> Outcome:
        choices = self._assembly.choices_of(labels)
        return self._scored(*choices, self._are_valid(choices[0]))

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        assembly, joint = self._assembly, self._table(over)
        items, width, _ = joint.shape
        latent_labels = joint.shape[2] // assembly.output_labels
        by_outputs = joint.reshape(items, width * assembly.output_labels, latent_labels)
        table = LabelSums(by_outputs, latent_beta).energies.reshape(items, width, assembly.output_labels)
        ranks = [self._minimum(table)]
        for sample in np.flatnonzero(ranks[0][0] < np.inf).tolist() if count > 1 else ():
            own, (values, columns, labels) = self._of_sample(sample), ranks[0]
            first = Configuration(values[sample], columns[own[0]], labels[own[0]])
            others = next_best(self._algorithms, table[own], first)
            for rank, found in enumerate(itertools.islice(others, count - 1), 1):
                if rank == len(ranks):
                    ranks.append((np.full(len(values), np.inf), columns.copy(), labels.copy()))
                ranks[rank][0][sample], ranks[rank][1][own[0]], ranks[rank][2][own[0]] = found
        outcomes = []
        for values, columns, labels in ranks:
            latents = best_labels(by_outputs, columns * assembly.output_labels + labels)
            outcomes.append(self._chosen(values, columns, labels * latent_labels + latents))
            outcomes[-1].bounds = outcomes[0].bounds
        return outcomes

    # Soft minima.

    def _summed(self, sums: Sums) -> Outcome:
        values, bounds, no_labels = sums.values + self._offsets, sums.bounds + self._offsets, np.zeros(0, np.int64)
        outcome = Outcome(values, no_labels, bounds, sums.exact.copy(), sums.converged.copy())
        outcome.credit(~sums.exact, self._algorithms.approximate_sums)
        return outcome

    def _sum(self, over: Over, beta: float, differentiable: bool) -> Outcome:
        arcs, counts = LabelSums(self._table(over), beta), self._assembly.counts
        sums = self._algorithms.sums(self._assembly.matrices(arcs.energies), beta, differentiable)
        outcome = self._summed(sums)

        def pullback(weights: Array, gradient: _Gradient) -> None:
            gradient.add(arcs.spread(sums.marginals * weights.repeat(counts)[:, None]))

        outcome.pullbacks.append(pullback)
        return outcome

    def _sum_wrong(self, beta: float, differentiable: bool) -> Outcome:
        agrees, marginals, found = self._assembly.allowed(), np.zeros_like(self._joint), []
        for own in map(self._of_sample, range(len(self._offsets))):
            partition = Partition(self._algorithms, self._joint[own], agrees[own], beta)
            values, masses, *flags = partition.sums(differentiable)
            marginals[own] = 0 if masses is None else masses
            found.append((values, *flags))
        values, *flags = map(np.concatenate, zip(*found, strict=True))
        outcome = self._summed(Sums(values, None, *flags))

        def pullback(weights: Array, gradient: _Gradient) -> None:
            gradient.add(marginals * weights.astype(marginals.dtype).repeat(self._assembly.counts)[:, None, None])

        outcome.pullbacks.append(pullback)
        return outcome

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        outcome = self.reduce(over, beta)
        if not outcome.converged.all():
            outcome.values = np.where(outcome.converged, outcome.values, self.reduce(over, math.inf).values)
        return outcome

    def estimate_limits(self, over: Over, beta: float, chosen: Array) -> Outcome:
        # The algorithms keep their estimates within their bounds already.
        return Outcome.unknown(len(chosen), np.zeros(0, np.int64))

    # Draws.

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        assembly, table = self._assembly, self._table(over)
        matrices = assembly.matrices(LabelSums(table, beta).energies)
        is_possible = self._algorithms.best(matrices)[0] < np.inf
        drawn, exact = self._algorithms.draw(matrices, beta, count, streams)
        uniforms = np.hstack([stream.random((count, n)) for stream, n in zip(streams, assembly.counts, strict=True)])
        outcomes = []
        for columns, own_uniforms in zip(drawn, uniforms, strict=True):
            chances = LabelSums(table[assembly.items, columns, None].astype(np.float64), beta)
            totals = chances.spread(np.ones((len(columns), 1)))[:, 0].cumsum(1)
            labels = (totals > own_uniforms[:, None] * totals[:, -1:]).argmax(1)
            outcomes.append(outcome := self._scored(columns, labels, is_possible))
            outcome.bounds, outcome.exact, outcome.converged = np.full(len(exact), -np.inf), exact, exact
            outcome.credit(~exact, self._algorithms.approximate_draws)
        return outcomes

    def walk(self, labels: Array, steps: int, random: np.random.Generator) -> Array:
        """A fresh draw, which is where any number of sweeps would tend. Changing one element at a time could not move
        a matching at all."""
        return self.draw("all", 1, 1, [random] * len(self._offsets))[0].labels

    # Gradients.

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        assembly, gradient = self._assembly, _Gradient(self._joint)
        outcome.add_gradient(np.ones(len(outcome.values)), gradient)
        found = {name: assembly.summed_to([axis], gradient.total) for axis, name in enumerate(assembly.names)}
        return {name: np.minimum(rows, 1, out=rows) for name, rows in found.items()}

    def backward(self, outcome: Outcome, weights: Array) -> None:
        self._offset_gradient += np.where(outcome.values < np.inf, weights, 0)
        outcome.add_gradient(weights, self._gradient)

    def table_gradients(self) -> list[Table]:
        return self._assembly.table_gradients(self._tables, self._gradient.total, self._offset_gradient)
