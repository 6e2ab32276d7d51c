"""Queries on a block of a dense model, whose energy comes as whole arrays beside a few listed terms.

The `parts` of a problem are the energy and any costs, each with its multiple. A *listed* term has a row for each
*instance*, a place where it applies.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import cast

from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.dense.conditionals import Conditioned, has_conditionals
from ebmdsl.inference.dense.energy import DenseEnergy, DenseGradient
from ebmdsl.inference.dense.solver import DenseSolver
from ebmdsl.inference.dense.wiring import Wiring
from ebmdsl.inference.discrete import DiscreteProblem, GeneralSolver, SolverChoice
from ebmdsl.inference.layout import FactorTables, Instances, Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Cache, Conditionals, Problem, RandomState
from ebmdsl.inference.tables import Cotangents, Parts
from ebmdsl.program.program import Query


class DenseProblem(DiscreteProblem):
    """One part is the energy in its form `with_arrays`, and no listed term joins two variables.

    `tabulate` makes the same problem with all its terms listed, for whatever must see each instance.
    """

    def __init__(
        self,
        plan: SolverChoice,
        wiring: Wiring,
        layout: Layout,
        cache: Cache,
        parts: Parts,
        tabulate: Callable[[], Problem],
    ) -> None:
        super().__init__(plan, layout, cache, [(part.at(), scale) for part, scale in parts])
        self._tabulate = functools.cache(tabulate)
        ((self._energy, self._scale),) = [(part, scale) for part, scale in self._parts if part.source.arrays]
        arrays = [array if self._scale == 1 else self._scale * array for array in self._energy.extra_tables]
        self._arrays = DenseEnergy(wiring, self._factors, arrays)

    @property
    def may_forbid(self) -> bool:
        return not self._arrays.is_finite

    def tabulated(self) -> Problem:
        return self._tabulate()

    @property
    def factor_tables(self) -> FactorTables | None:
        return self.tabulated().factor_tables

    @functools.cached_property
    def solver(self) -> DenseSolver:
        general = self._plan.general

        def make_solver(factors: FactorTables, cache: Cache) -> GeneralSolver:
            return cast(GeneralSolver, general.solver(factors, (), cache))

        return DenseSolver(self._arrays, self.layout, make_solver, self._cache.setdefault(DenseSolver, {}))

    @functools.cached_property
    def _general_solver(self) -> GeneralSolver:
        return self.solver

    def _walked(self, query: Query, labels: Array | None, random_state: RandomState) -> Array:
        keys = (counters := random_state.keys(self.layout.batch.data.numbers)).copy()
        counters += 1
        if labels is None:
            start = self.solver.chain_start(keys) or self._drawn_start(random_state)
            labels = self.require_possible(start, "truth").labels
        return self.solver.run_chains(labels, query.steps, keys)

    def conditionals(self, beta: float) -> Conditionals | None:
        if not has_conditionals(task := self.solver.task("truth")):
            return None
        conditioned = Conditioned(task, beta)

        def backward(cotangents: Mapping[str, Array]) -> Cotangents:
            conditioned.add_gradient(cotangents, gradient := DenseGradient(self._arrays))
            return self._cotangents(gradient)

        return Conditionals(conditioned.energies, backward)

    def table_gradients(self) -> Cotangents:
        return self._cotangents(self.solver.gradient)

    def _cotangents(self, gradient: DenseGradient) -> Cotangents:
        arrays = [array if self._scale == 1 else self._scale * array for array in gradient.array_cotangents()]
        listed = self._by_part(gradient.listed_gradients())
        return [(part, found + arrays if part is self._energy else found) for part, found in listed]

    def factor_marginals(self, over: Over, beta: float) -> tuple[Outcome, list[tuple[Instances, Array]]]:
        return self.tabulated().factor_marginals(over, beta)

    def why_forbidden(self, sample: int, over: Over) -> str:
        return self.tabulated().why_forbidden(sample, over)
