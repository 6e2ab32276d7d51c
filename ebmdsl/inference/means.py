"""The mean of the energy or of a cost under the Gibbs distribution on a set, for any structure with exact inference.

A cost is a sum of *terms*, each a table with a row for each *instance*, a place where it applies. Its mean is those
tables times their marginals. A structure may keep other energies in a form of its own, such as the tables that all
samples of a lattice share, and their mean is the slope of the soft minimum. All of it runs in float64.
"""

import abc
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference import diagnostics
from ebmdsl.inference.derived import Derived
from ebmdsl.inference.differences import central_difference, require_exact
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.problem import Cache, Problem
from ebmdsl.inference.tables import Evaluated, Parts, Pointwise, no_stage, unshared
from ebmdsl.inference.tilts import Direction, MarginalDerivative, tilt_of
from ebmdsl.program.program import ENERGY, Query

_SUBJECT = "a mean"


def mean_of(
    plan: Plan, layout: Layout, cache: Cache, tables: Mapping[str, Pointwise], query: Query, differentiable: bool
) -> "Mean":
    """Answers a query that has a `mean_of`, on a block in float64. Raises a PlanError if inference is approximate."""
    averaged = tables[query.mean_of]
    kind = _OfEnergy if query.mean_of == ENERGY else _OfTags if averaged.source.counts_tags else _OfTables
    return kind(plan, layout, cache, tables[ENERGY], averaged, query, differentiable)


class Mean(Derived):
    """One mean for each sample of a block, which is inf where the set has no configuration of finite energy."""

    cancels = True
    problem: Problem  # of the energy; `outcome` is its soft minimum over the set

    def __init__(
        self,
        plan: Plan,
        layout: Layout,
        cache: Cache,
        energy: Pointwise,
        averaged: Pointwise,
        query: Query,
        differentiable: bool,
    ) -> None:
        self.query, self._over, self._beta = query, query.configurations, query.beta
        self._plan, self._layout, self._cache, self._batch = plan, layout, cache, layout.batch
        self._energy, self._averaged, self._differentiable = energy, averaged, differentiable
        values = self._find()
        self.values = np.where(self.outcome.values < np.inf, values, np.inf)

    @abc.abstractmethod
    def _find(self) -> Array:
        """Sets `problem` and `outcome`, and returns the means."""

    def _problem(self, costs: Parts = ()) -> Problem:
        return self._plan.problem(self._layout, self._cache, [(self._energy, 1.0), *costs])

    def _reduced(self, problem: Problem, beta: float, differentiable: bool = False) -> Outcome:
        return require_exact(self._batch, problem.solver.reduce(self._over, beta, differentiable), _SUBJECT)


class _Slope(Mean):
    """A mean that is a central difference: a weighted sum of soft minima."""

    _summands: list[tuple[Problem, Outcome, float]]

    def _points(self, ranges: Array) -> list[tuple[float, float]]:
        """Pairs (t, coefficient) for the slope in t, if beta times the energy changes by at most t * `ranges`."""
        difference = central_difference(self._batch)
        steps = difference.steps(self._beta * self.outcome.values) / ranges
        step = float(steps.min(initial=1, where=self.outcome.values < np.inf))
        step = 2.0 ** math.floor(math.log2(min(step, 0.125)))  # so that 1 + t has no rounding error
        return [(offset * step, coefficient / step) for offset, coefficient in difference.points]

    def _changes(self) -> Array:
        """The weighted sum of the soft minima, each less that of the energy alone."""
        return np.asarray(sum(scale * (outcome.values - self.outcome.values) for _, outcome, scale in self._summands))

    def table_gradients(self, weights: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        for problem, outcome, scale in self._summands:
            problem.backward(outcome, scale * weights)
        for problem in dict.fromkeys(problem for problem, _, _ in self._summands):
            yield from problem.table_gradients()


class _OfEnergy(_Slope):
    """Adding t E to the energy multiplies beta and the soft minimum by 1 + t, so one problem serves all points."""

    def _find(self) -> Array:
        beta, self.problem = self._beta, self._problem()
        self.outcome = self._reduced(self.problem, beta)
        # Renyi's entropy of order 1/2, over beta. It bounds Shannon's, and the range of the energies that count.
        spread = self.outcome.values - self._reduced(self.problem, beta / 2).values
        self._summands = [
            (self.problem, self._reduced(self.problem, beta * (1 + t), self._differentiable), scale * (1 + t))
            for t, scale in self._points(1 + beta * np.abs(spread))
        ]
        excess = self._changes()  # the entropy over beta
        if not self.problem.has_density:
            excess = np.clip(excess, 0, np.maximum(spread, 0))
        return np.asarray(self.outcome.values + excess)


class _OfTags(_Slope):
    """The mean of `hamming` on spans, which the structure counts with no table."""

    def _find(self) -> Array:
        beta, self.problem, self._summands = self._beta, self._problem(), []
        self.outcome, most = self._reduced(self.problem, beta), np.diff(self._layout.starts)
        for t, scale in self._points(1.0 + most):
            problem = self._problem([(self._averaged, t / beta)])
            self._summands.append((problem, self._reduced(problem, beta, self._differentiable), scale * beta))
        return np.clip(self._changes(), 0, most)


class _OfTables(Mean):
    """A cost's marginals are the gradient for tables of zeros in its place, with a row for each instance."""

    def _find(self) -> Array:
        self._cost = cost = self._averaged.at()
        diagnostics.require_energies(self._layout, cost.terms, cost.tables)
        terms, tables = unshared(cost)
        self._shapes = [table.values.shape for table in tables]
        if (key := ("unshared", cost.source)) not in self._cache:
            source = dataclasses.replace(cost.source, terms=tuple(i.term for i in terms), stage=no_stage)
            self._cache[key] = source, terms
        self._source, self._terms = self._cache[key]
        self.problem = self._tilted([np.zeros(shape) for shape in self._shapes])
        self.outcome = self._reduced(self.problem, self._beta, differentiable=True)
        self.problem.backward(self.outcome, np.ones(self._batch.count))
        marginals = [np.zeros(shape) for shape in self._shapes]
        for part, gradients in self.problem.table_gradients():
            # A structure may hand the tables back in several parts, each with a record of its own.
            if part.source.stage is no_stage and part.source.terms == self._source.terms:
                marginals = [known + to_host(more) for known, more in zip(marginals, gradients, strict=True)]
        self._directions = [
            Direction(_rows(to_host(table.values)), _rows(np.maximum(probabilities, 0)), instances.samples)
            for instances, table, probabilities in zip(self._terms, tables, marginals, strict=True)
        ]
        values = np.zeros(self._batch.count)
        for costs, probabilities, samples in self._directions:
            values += np.bincount(samples, ops.times(costs, probabilities).sum(1), len(values))
        return values

    def _tilted(self, tilts: Sequence[Array]) -> Problem:
        tables = [self._batch.real(tilt.reshape(shape)) for tilt, shape in zip(tilts, self._shapes, strict=True)]
        return self._problem([(tilt_of(self._source, self._terms, tables), 1.0)])

    def table_gradients(self, weights: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        is_finite, directions = self.values < np.inf, self._directions
        if not is_finite.all():
            weights = np.where(is_finite, weights, 0)
            directions = [d._replace(values=np.where(is_finite[d.samples, None], d.values, 0)) for d in directions]
        derivative = MarginalDerivative(self._layout, self._tilted, self.outcome, self._over, self._beta, _SUBJECT)
        yield from derivative.table_gradients(directions, weights)
        yield self._cost, [self._batch.real(array) for array in self._cost_gradients(weights)]

    def _cost_gradients(self, weights: Array) -> Iterator[Array]:
        """The cotangents for the cost's own tables and weights, in the form that they had."""
        for instances, table, direction in zip(self._cost.terms, self._cost.tables, self._directions, strict=True):
            rows = direction.marginals * weights[direction.samples, None]
            if table.weights is None:
                yield (rows.sum(0) if instances.term.shared else rows).reshape(table.values.shape)
            else:
                yield ops.times(rows, to_host(table.weights)[:, None]).sum(0).reshape(table.values.shape)
                yield ops.times(rows, to_host(table.values).reshape(-1)).sum(1)


def _rows(table: Array) -> Array:
    return table.reshape(len(table), math.prod(table.shape[1:]))
