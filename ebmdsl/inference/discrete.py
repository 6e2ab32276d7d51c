"""Queries on a block whose variables are all discrete, by the plan for chains or that for any graph."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference import diagnostics
from ebmdsl.inference.answers import most_outputs, require_answers_fit
from ebmdsl.inference.chain.solver import ChainAssembly, ChainSolver, is_worth_padding
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Problem, RandomState
from ebmdsl.inference.tables import Evaluated, Seeds
from ebmdsl.program.program import Query

if TYPE_CHECKING:
    from ebmdsl.inference.graph.solver import GraphSolver


class DiscreteProblem(Problem):
    def __init__(self, layout: Layout, assemblies: dict[Any, Any], parts: Sequence[tuple[Evaluated, float]]) -> None:
        """`assemblies` keeps what the layout and the terms alone decide, from one problem to the next."""
        self.layout, self._assemblies, self._parts = layout, assemblies, parts
        self.terms = [instances for part, _ in parts for instances in part.terms]
        self.tables = [table.scaled(scale) for part, scale in parts for table in part.tables]
        self._sources = tuple(part.source for part, _ in parts)
        diagnostics.require_energies(layout, self.terms, self.tables)

    @property
    def is_chain(self) -> bool:
        is_exact = self.layout.batch.inference.tries_exact
        return is_exact and all(source.on_chain for source in self._sources) and is_worth_padding(self.layout)

    @functools.cached_property
    def solver(self) -> ChainSolver | GraphSolver:
        if not self.is_chain:
            return self.graph
        if self._sources not in self._assemblies:
            self._assemblies[self._sources] = ChainAssembly(self.layout, self.terms)
        return ChainSolver(self._assemblies[self._sources], self.tables)

    @functools.cached_property
    def graph(self) -> GraphSolver:
        """The general plan, which serves chains too."""
        from ebmdsl.inference.graph.solver import GraphSolver

        key = (self._sources, tuple(table.is_finite for table in self.tables if table.weights is not None))
        if key not in self._assemblies:
            from ebmdsl.inference.graph.solver import GraphAssembly

            self._assemblies[key] = GraphAssembly(self.layout, self.terms, self.tables)
        return GraphSolver(self._assemblies[key], self.tables)

    def ask(self, query: Query, differentiable: bool, random_state: RandomState) -> Outcome:
        if query.over != "samples" and self.is_chain:
            return self.solver.reduce(query.over, query.beta, differentiable)
        if query.over != "samples":
            return self.graph.reduce(query.over, query.beta, differentiable, query.side)

        def walked(labels: Array | None) -> Array:
            if labels is None or not query.persistent or not self._is_configuration(labels):
                (start,) = self.solver.draw("truth", 1, 1, [random_state.random] * self.layout.batch.count)
                labels = self.require_possible(start, "truth").labels
            return self.graph.walk(labels, query.steps, random_state.random)

        return self.solver.score(random_state.draw(query, walked))

    def _is_configuration(self, labels: Any) -> bool:
        counts = self.layout.counts
        fits = isinstance(labels, np.ndarray) and labels.shape == counts.shape and labels.dtype.kind == "i"
        return fits and bool(((labels >= 0) & (labels < counts)).all())

    def table_gradients(self) -> Seeds:
        gradients, results = iter(self.solver.table_gradients()), []
        for part, scale in self._parts:
            own = [gradient.scaled(scale) for gradient in itertools.islice(gradients, len(part.tables))]
            results.append((part, [array for g in own for array in (g.values, g.weights) if array is not None]))
        return results

    def predict(self, over: Over, latent_beta: float) -> Outcome:
        sums = latent_beta < math.inf
        outcome = self.graph.best(over, 1, latent_beta)[0] if sums else self.solver.reduce(over, math.inf)
        return self.require_possible(outcome, over, only_if_proven=True)

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        require_answers_fit(self.layout, count := min(count, most_outputs(self.layout)))
        if np.all(self.layout.is_output):
            return self.solver.best(over, count)
        # A chain's own list would hold paths that differ only in their latents.
        return self.graph.best(over, count, latent_beta)

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        return self.solver.reduce(over, beta) if self.is_chain else self.graph.free_energy_bounds(over, beta)

    def clip(self, outcome: Outcome, over: Over, beta: float) -> Outcome:
        if beta < math.inf and not self.is_chain and not outcome.exact.all():
            limits = self.graph.estimate_limits(over, beta, ~outcome.exact)
            outcome.values = np.where(
                outcome.exact, outcome.values, np.clip(outcome.values, limits.bounds, limits.values)
            )
        return outcome

    def why_forbidden(self, sample: int, over: Over) -> str:
        return diagnostics.why_forbidden(self.layout, self.terms, self.tables, sample, over)
