"""Queries on a block whose variables are all discrete, by whichever solver the plan picks for its sizes.

A *block* is a batch of samples, and a *structure* a kind of model with algorithms of its own, such as a chain. The
`parts` of a problem are the energy and any costs, each with its multiple. A part has a table for each *term*, with a
row for each *instance* of that term, and its `source` describes those tables. `over` names the configurations that
count: "all", "truth" (those that agree with the given labels) or "wrong". `beta` is the inverse temperature, inf for a
minimum.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any, Protocol, cast

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference import diagnostics
from ebmdsl.inference.answers import most_outputs, require_answers_fit
from ebmdsl.inference.layout import FactorTables, Instances, Layout, Table, Widths
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Cache, Conditionals, Problem, RandomState, Solver, without_error
from ebmdsl.inference.tables import Cotangents, Evaluated, unshared
from ebmdsl.program.options import Side
from ebmdsl.program.program import Query, Tables


class DiscreteSolver(Solver, Protocol):
    """What a discrete structure's solver does, beside being a `Solver`."""

    def reduce(self, over: Over, beta: float, differentiable: bool = False, side: Side | None = None) -> Outcome:
        """Where a soft minimum must be approximated, `side` asks for that bound in place of an estimate."""

    def score(self, labels: Array) -> Outcome:
        """The energy of one configuration for each sample, with its gradient."""

    def best(self, over: Over, count: int) -> list[Outcome]:
        """The `count` best configurations of each sample, in a model without latents."""

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        """An outcome whose `bounds` and `values` lie on the two sides of the true values."""

    def table_gradients(self) -> list[Table]:
        """For each table, the sum of what `backward` has added."""


class GeneralSolver(DiscreteSolver, Protocol):
    """What the solver for any graph also does, for all discrete structures."""

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        """The `count` best settings of the outputs, with the latents summed out at `latent_beta`."""

    def estimate(self, over: Over, beta: float) -> Outcome:
        """As `Problem.estimate`."""
        return without_error(self.reduce(over, beta))

    def estimate_limits(self, over: Over, beta: float, chosen: Array) -> Outcome:
        """The `free_energy_bounds` of those chosen samples whose values are mere estimates."""


class _Walker(Protocol):
    """A solver for any graph that has its factors listed."""

    def walk(self, labels: Array, steps: int, random: np.random.Generator) -> Array:
        """The configuration after some sweeps of Gibbs sampling from `labels`."""


class SolverChoice(Protocol):
    """The part of `DiscretePlan` that a problem needs."""

    def refined(self, widths: Widths, sources: Sequence[Tables] = ()) -> SolverChoice:
        """The plan that serves variables with these numbers of values, and these tables."""

    @property
    def general(self) -> SolverChoice:
        """The plan for any graph."""

    def solver(self, factors: FactorTables, sources: tuple[Tables, ...], cache: Cache) -> DiscreteSolver:
        """A solver for the factors. `cache` keeps what the block's layout alone decides."""


class DiscreteProblem(Problem):
    """A weighted sum of tables over the discrete variables of a block."""

    def __init__(
        self, plan: SolverChoice, layout: Layout, cache: Cache, parts: Sequence[tuple[Evaluated, float]]
    ) -> None:
        """`cache` keeps what the layout and the terms alone decide, from one problem to the next."""
        self.layout, self._plan, self._cache, self._parts = layout, plan, cache, parts
        terms = [instances for part, _ in parts for instances in part.terms]
        tables = [table.scaled(scale) for part, scale in parts for table in part.tables]
        self._factors = FactorTables(layout, terms, tables)
        self._sources = tuple(part.source for part, _ in parts)
        diagnostics.require_energies(layout, terms, tables)

    @property
    def factor_tables(self) -> FactorTables | None:
        return self._factors

    @functools.cached_property
    def solver(self) -> DiscreteSolver:
        return self._plan.refined(self.layout.widths, self._sources).solver(self._factors, self._sources, self._cache)

    @functools.cached_property
    def _general_solver(self) -> GeneralSolver:
        general = self._plan.general
        is_the_same = self._plan.refined(self.layout.widths, self._sources) is general
        solver = self.solver if is_the_same else general.solver(self._factors, self._sources, self._cache)
        return cast(GeneralSolver, solver)

    def ask(self, query: Query, differentiable: bool, random_state: RandomState) -> Outcome:
        if query.over != "samples":
            return self.solver.reduce(query.configurations, query.beta, differentiable, query.side)

        def walked(labels: Array | None) -> Array:
            goes_on = query.persistent and self._is_configuration(labels)
            return self._walked(query, labels if goes_on else None, random_state)

        return self.solver.score(random_state.draw(query, walked))

    def report(self, query: Query, random_state: RandomState) -> Outcome:
        if query.over == "samples":
            return super().report(query, random_state)
        # An estimate, since the bound that training takes may be far off.
        return self.clip(self.solver.reduce(query.configurations, query.beta), query.configurations, query.beta)

    def _walked(self, query: Query, labels: Array | None, random_state: RandomState) -> Array:
        """The query's Gibbs sweeps from the last evaluation's `labels`, or for None from the data's."""
        if labels is None:
            labels = self.require_possible(self._drawn_start(random_state), "truth").labels
        return cast(_Walker, self._general_solver).walk(labels, query.steps, random_state.random)

    def _drawn_start(self, random_state: RandomState) -> Outcome:
        return self.solver.draw("truth", 1, 1, [random_state.random] * self.layout.batch.count)[0]

    def _is_configuration(self, labels: Any) -> bool:
        """Whether `labels`, which may come from a checkpoint, has a valid label for each position."""
        counts = self.layout.counts
        fits = isinstance(labels, np.ndarray) and labels.shape == counts.shape and labels.dtype.kind == "i"
        return fits and bool(((labels >= 0) & (labels < counts)).all())

    def conditionals(self, beta: float) -> Conditionals | None:
        factors = self.factor_tables
        if factors is None or (self.layout.given < 0).any() or any(each.term.sums for each in factors.terms):
            return None
        from ebmdsl.inference.conditionals import TableRows

        if (key := (TableRows, self._sources)) not in self._cache:
            self._cache[key] = TableRows(factors)
        rows: TableRows = self._cache[key]
        return Conditionals(
            rows.energies(factors.terms, factors.tables),
            lambda cotangents: self._by_part(rows.table_gradients(factors.tables, cotangents)),
        )

    def table_gradients(self) -> Cotangents:
        return self._by_part(self.solver.table_gradients())

    def _by_part(self, of_tables: Iterable[Table]) -> Cotangents:
        """The cotangents of the energy and of each cost, from the gradients of the scaled tables."""
        gradients, results = iter(of_tables), []
        for part, scale in self._parts:
            scaled = [gradient.scaled(scale) for gradient in itertools.islice(gradients, len(part.tables))]
            results.append((part, [array for g in scaled for array in (g.values, g.weights) if array is not None]))
        return results

    def predict(self, over: Over, latent_beta: float) -> Outcome:
        if latent_beta < math.inf:
            outcome = self._general_solver.best(over, 1, latent_beta)[0]
        else:
            outcome = self.solver.reduce(over, math.inf)
        return self.require_possible(outcome, over, only_if_proven=True)

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        require_answers_fit(self.layout, count := min(count, most_outputs(self.layout)))
        if np.all(self.layout.is_output):
            return self.solver.best(over, count)
        # A list of the best configurations would hold some that differ only in their latents.
        return self._general_solver.best(over, count, latent_beta)

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        return self.solver.free_energy_bounds(over, beta)

    def estimate(self, over: Over, beta: float) -> Outcome:
        return self._general_solver.estimate(over, beta)

    def clip(self, outcome: Outcome, over: Over, beta: float) -> Outcome:
        if beta < math.inf and not outcome.exact.all() and outcome.errors is None:
            limits = self._general_solver.estimate_limits(over, beta, ~outcome.exact)
            outcome.values = np.where(
                outcome.exact, outcome.values, np.clip(outcome.values, limits.bounds, limits.values)
            )
        return outcome

    def factor_marginals(self, over: Over, beta: float) -> tuple[Outcome, list[tuple[Instances, Array]]]:
        # They are the free energy's gradient, once each instance has a table of its own.
        ((energy, _),) = self._parts
        terms, tables = unshared(energy)
        parts = [(dataclasses.replace(energy, terms=terms, tables=tables), 1.0)]
        problem = type(self)(self._plan, self.layout, {}, parts)
        outcome = problem.require_possible(problem.solver.reduce(over, beta, differentiable=True), over)
        problem.backward(outcome, np.ones(self.layout.batch.count))
        found = []
        for instances, masses in zip(terms, problem.table_gradients()[0][1], strict=True):
            if arity := len(instances.term.variables):
                axes_of_totals = tuple(range(1 + arity, masses.ndim))  # of the term's long sums, if it has any
                found.append((instances, np.minimum(to_host(masses).sum(axes_of_totals), 1)))
        return outcome, found

    def why_forbidden(self, sample: int, over: Over) -> str:
        return diagnostics.why_forbidden(*self._factors, sample, over)
