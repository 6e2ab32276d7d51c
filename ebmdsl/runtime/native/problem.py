"""The energy of one block as a `Problem` whose minima, sums and marginals each take one call into C.

Any other query, and any that the call declines, goes to the plan's own problem, which is made only then.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Problem, RandomState, Solver

if TYPE_CHECKING:
    import numpy as np

    from ebmdsl.backends.interface import Array, Over
    from ebmdsl.inference.arcs import Arcs, Step
    from ebmdsl.inference.layout import FactorTables, Instances, Layout
    from ebmdsl.inference.tables import Evaluated
    from ebmdsl.program.program import Query
    from ebmdsl.runtime.native.block import NativeBlock
    from ebmdsl.runtime.native.model import Solved, Wanted
    from ebmdsl.runtime.parameters import ParameterValues


class NativeProblem(Problem, Solver):
    """It is its own solver. `general` makes the plan's problem for the same energy."""

    def __init__(
        self, layout: Layout, block: NativeBlock, point: ParameterValues, general: Callable[[], Problem]
    ) -> None:
        self.layout, self._block, self._point, self._make_general = layout, block, point, general
        self._differentiable: list[tuple[Solved, Over, float]] = []  # each with its query

    @functools.cached_property
    def _general(self) -> Problem:
        return self._make_general()

    @property
    def solver(self) -> Solver:
        return self

    def _natively(self, over: Over, beta: float, wanted: Wanted) -> Outcome | None:
        if over not in self._block.model.sets or not (solved := self._block.query(self._point, over, beta, wanted)):
            return None
        if wanted == "marginals":
            self._differentiable.append((solved, over, beta))
        return solved.outcome

    def predict(self, over: Over, latent_beta: float) -> Outcome:
        outcome = self._natively(over, math.inf, "answers") if latent_beta == math.inf else None
        return outcome or self._general.predict(over, latent_beta)

    def reduce(self, over: Over, beta: float, differentiable: bool = False) -> Outcome:
        outcome = self._natively(over, beta, "marginals" if differentiable else "values")
        return outcome or self._general.solver.reduce(over, beta, differentiable)

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        for (known, rows, further, moments), _, _ in self._differentiable:
            if known is outcome and rows is not None:
                found = {name: self.layout.by_element(name, rows) for name in self.layout.fields}
                return found | moments | {name: flat for name, (_, flat) in further.items()}
        return self._general.solver.marginals(outcome)

    @property
    def further_shapes(self) -> dict[str, Array]:
        if self._differentiable:
            return {name: shapes for name, (shapes, _) in self._differentiable[0][0].further.items()}
        return self._general.further_shapes if self._block.model.paths else {}

    def backward(self, outcome: Outcome, weights: Array) -> None:
        for solved, over, beta in self._differentiable:
            if solved.outcome is outcome:  # the call kept nothing for a backward pass
                outcome = self._general.solver.reduce(over, beta, True)
        self._general.backward(outcome, weights)

    def clip(self, outcome: Outcome, over: Over, beta: float) -> Outcome:
        return self._general.clip(outcome, over, beta) if outcome.approximations else outcome

    @property
    def factor_tables(self) -> FactorTables | None:
        return self._general.factor_tables

    def ask(self, query: Query, differentiable: bool, random_state: RandomState) -> Outcome:
        return self._general.ask(query, differentiable, random_state)

    def table_gradients(self) -> Iterable[tuple[Evaluated, list[Array]]]:
        return self._general.table_gradients()

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        return self._general.solver.draw(over, beta, count, streams)

    def factor_marginals(self, over: Over, beta: float) -> tuple[Outcome, list[tuple[Instances, Array]]]:
        return self._general.factor_marginals(over, beta)

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        return self._general.best(over, count, latent_beta)

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        return self._general.free_energy_bounds(over, beta)

    def estimate(self, over: Over, beta: float) -> Outcome:
        return self._general.estimate(over, beta)

    def arcs(self, over: Over, beta: float) -> tuple[Outcome, list[Arcs]]:
        return self._general.arcs(over, beta)

    def covariances(self, over: Over, beta: float) -> tuple[Outcome, list[Array]]:
        return self._general.covariances(over, beta)

    def scatter(self, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        return self._general.scatter(count, streams)

    def steps(self, over: Over) -> list[Step]:
        return self._general.steps(over)

    def traced_minimum(self, over: Over) -> Outcome:
        return self._general.traced_minimum(over)

    @property
    def tiltable(self) -> Sequence[str]:
        return self._general.tiltable if self._block.model.paths else ()

    def tilted(self, energies: Mapping[str, Array]) -> Problem:
        return self._general.tilted(energies)

    def why_forbidden(self, sample: int, over: Over) -> str:
        return self._general.why_forbidden(sample, over)
