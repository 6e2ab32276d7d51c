"""A weighted sum of the energy and costs on a block, and the plan that answers queries on it."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ebmdsl.errors import ImpossibleError
from ebmdsl.kernels.arrays import as_array
from ebmdsl.kernels.interface import Array, Over
from ebmdsl.runtime import blame
from ebmdsl.runtime.chain import ChainAssembly, ChainSolver, is_worth_padding
from ebmdsl.runtime.graph import GraphAssembly, GraphSolver
from ebmdsl.runtime.inference.outcome import Outcome
from ebmdsl.runtime.layout import Instances, Layout, Summands, Table
from ebmdsl.runtime.program import Backward, Tables


class Solver(Protocol):
    """What every plan offers. An outcome's labels are by position in the layout."""

    def reduce(self, over: Over, beta: float, differentiable: bool = False) -> Outcome:
        """The soft minimum of each sample's energy; the minimum for beta = inf."""

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        """For each variable, a row for each element; from a differentiable outcome."""

    def best(self, over: Over, count: int) -> list[Outcome]:
        """An outcome for each rank, with the value inf where a sample has no more."""

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        """With a stream for each sample, so that the draws depend on neither blocks nor threads."""

    def backward(self, outcome: Outcome, weights: Array) -> None:
        """Adds to what `table_gradients` returns."""

    def table_gradients(self) -> list[Table]: ...


@dataclass(frozen=True)
class Evaluated:
    """The energy or a cost, at one point."""

    source: Tables
    terms: Sequence[Instances]
    tables: Sequence[Table]
    backward: Backward

    @staticmethod
    def unpack(source: Tables, fixed: Sequence[Array], values: Sequence[Array], backward: Backward) -> "Evaluated":
        """From what generated code returns; see `Tables`."""
        arrays, results = iter(fixed), map(as_array, values)
        terms = [
            Instances(
                term,
                next(arrays),
                [next(arrays) for _ in term.variables],
                [
                    [Summands(names, next(arrays), [next(arrays) for _ in names], next(arrays)) for names in s.summands]
                    for s in term.sums
                ],
            )
            for term in source.terms
        ]
        tables = [Table(next(results), next(results) if term.weighted else None) for term in source.terms]
        return Evaluated(source, terms, tables, backward)


class Problem:
    def __init__(self, layout: Layout, assemblies: dict[Any, Any], parts: Sequence[tuple[Evaluated, float]]) -> None:
        """`assemblies` keeps what the layout and the terms alone decide, from one problem to the next."""
        self.layout, self._assemblies, self._parts = layout, assemblies, parts
        self.terms = [instances for part, _ in parts for instances in part.terms]
        self.tables = [table.scaled(scale) for part, scale in parts for table in part.tables]
        self._sources = tuple(part.source for part, _ in parts)
        blame.require_energies(layout, self.terms, self.tables)

    @property
    def is_chain(self) -> bool:
        is_exact = self.layout.batch.inference.tries_exact
        return is_exact and all(source.on_chain for source in self._sources) and is_worth_padding(self.layout)

    @functools.cached_property
    def solver(self) -> Solver:
        if not self.is_chain:
            return self.graph
        if self._sources not in self._assemblies:
            self._assemblies[self._sources] = ChainAssembly(self.layout, self.terms)
        return ChainSolver(self._assemblies[self._sources], self.tables)

    @functools.cached_property
    def graph(self) -> GraphSolver:
        """The general plan, which serves chains too."""
        key = (self._sources, tuple(table.is_finite for table in self.tables if table.weights is not None))
        if key not in self._assemblies:
            self._assemblies[key] = GraphAssembly(self.layout, self.terms, self.tables)
        return GraphSolver(self._assemblies[key], self.tables)

    def table_gradients(self) -> list[tuple[Evaluated, list[Array]]]:
        """For each part, the seeds that its `backward` takes."""
        gradients, results = iter(self.solver.table_gradients()), []
        for part, scale in self._parts:
            own = [gradient.scaled(scale) for gradient in itertools.islice(gradients, len(part.tables))]
            results.append((part, [array for g in own for array in (g.values, g.weights) if array is not None]))
        return results

    def predict(self, over: Over, latent_beta: float) -> Outcome:
        """The best labels, with the latents summed out at this beta; for inf, minimised along with the outputs."""
        sums = latent_beta < math.inf
        outcome = self.graph.best_outputs(over, latent_beta) if sums else self.solver.reduce(over, math.inf)
        return self.require_possible(outcome, over, only_if_proven=True)

    def require_possible(self, outcome: Outcome, over: Over, only_if_proven: bool = False) -> Outcome:
        is_lost = outcome.values == np.inf
        for sample in np.flatnonzero(is_lost & outcome.exact if only_if_proven else is_lost)[:1]:
            problem = "its labels are forbidden" if over == "truth" else "every configuration is forbidden"
            problem += blame.why_forbidden(self.layout, self.terms, self.tables, sample, over)
            if not outcome.exact[sample]:
                problem = "approximate inference found no configuration that is allowed, though there may be one"
            raise ImpossibleError(f"{self.layout.batch.data.where(sample)}: {problem}")
        return outcome
