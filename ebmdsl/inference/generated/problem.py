"""Queries on a block by its generated recurrence, with the plan's other algorithms for what that does not serve.

Those list the arcs, so they answer `arcs`, and they report faulty energies.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import ImpossibleError
from ebmdsl.inference.arcs import Arcs, Step
from ebmdsl.inference.chart.problem import ChartProblem
from ebmdsl.inference.chart.solver import ChartSolver
from ebmdsl.inference.generated.interface import UnservedError
from ebmdsl.inference.generated.operands import Sizes
from ebmdsl.inference.generated.passes import GeneratedPasses
from ebmdsl.inference.generated.spans import SpanSolver
from ebmdsl.inference.generated.spelling import SequenceSolver, SpellingProblem
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Problem, RandomState
from ebmdsl.inference.tables import Evaluated
from ebmdsl.program.lattice import Lattice
from ebmdsl.program.program import Query

Result = TypeVar("Result")


def problem_of(sizes: Sizes, parts: Sequence[tuple[Evaluated, float]], energy: Evaluated, scale: float) -> Problem:
    """The problem that the recurrence alone answers. `energy` is among the `parts`, with the multiple `scale`."""
    space = sizes.space
    if space.lattice.output is None:
        return ChartProblem(ChartSolver(space, parts, GeneratedPasses(sizes, energy, scale)))
    solver = SpanSolver if space.lattice.output in space.layout.fields else SequenceSolver
    return SpellingProblem(solver(sizes, parts, energy, scale))


class GeneratedProblem(Problem):
    """Asks `generated` first, and makes the `listed` problem only if it is needed. It is its own `Solver`.

    Unless the lattice is a chart, it is the listed one that words why a sample has no answer.
    """

    def __init__(self, generated: Problem, listed: Callable[[], Problem], lattice: Lattice) -> None:
        self.layout, self._generated, self._is_path = generated.layout, generated, lattice.chart is None
        self._spans = [name for name in [lattice.output] if name in self.layout.fields]
        self._listed = functools.cache(listed)
        self._listed_outcomes: list[Outcome] = []

    def _answer(self, query: Callable[[Problem], Result]) -> Result:
        try:
            return query(self._generated)
        except UnservedError:
            pass
        except ImpossibleError:
            if not self._is_path:
                raise
        if isinstance(result := query(self._listed()), Outcome):
            self._listed_outcomes.append(result)
        return result

    def _source_of(self, outcome: Outcome) -> Problem:
        return self._listed() if any(outcome is known for known in self._listed_outcomes) else self._generated

    @property
    def solver(self) -> "GeneratedProblem":
        return self

    @property
    def further_shapes(self) -> dict[str, Array]:
        return self._generated.further_shapes

    @property
    def tiltable(self) -> Sequence[str]:
        return [*self.further_shapes, *map(str, self._spans)] if self._is_path else ()

    def tilted(self, energies: Mapping[str, Array]) -> Problem:
        return self._listed().tilted(energies)

    def reduce(self, over: Over, beta: float, differentiable: bool = False) -> Outcome:
        """The soft minimum of each sample's energy; the minimum for beta = inf."""
        return self._answer(lambda problem: problem.solver.reduce(over, beta, differentiable))

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        """Each variable's rows of probabilities; and under the lattice's name, each state's expected count."""
        return self._source_of(outcome).solver.marginals(outcome)

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        """`count` random derivations of each sample."""
        return self._answer(lambda problem: problem.solver.draw(over, beta, count, streams))

    def ask(self, query: Query, differentiable: bool, random_state: RandomState) -> Outcome:
        return self._answer(lambda problem: problem.ask(query, differentiable, random_state))

    def backward(self, outcome: Outcome, weights: Array) -> None:
        self._source_of(outcome).backward(outcome, weights)

    def table_gradients(self) -> Iterable[tuple[Evaluated, list[Array]]]:
        totals: dict[Evaluated, list[Array]] = {}
        for problem in [self._generated, self._listed()] if self._listed_outcomes else [self._generated]:
            for part, cotangents in problem.table_gradients():
                totals[part] = list(map(np.add, totals[part], cotangents)) if part in totals else cotangents
        return list(totals.items())

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        return self._answer(lambda problem: problem.best(over, count, latent_beta))

    def predict(self, over: Over, latent_beta: float) -> Outcome:
        return self.require_possible(self.best(over, 1, latent_beta)[0], over)

    def traced_minimum(self, over: Over) -> Outcome:
        """The best derivation. It lists its states, so no gradient is needed to find them."""
        return self.predict(over, math.inf)

    def arcs(self, over: Over, beta: float) -> tuple[Outcome, list[Arcs]]:
        return self._listed().arcs(over, beta)

    def steps(self, over: Over) -> list[Step]:
        return self._answer(lambda problem: problem.steps(over))

    def why_forbidden(self, sample: int, over: Over) -> str:
        if self._is_path:
            return self._listed().why_forbidden(sample, over)
        return self._answer(lambda problem: problem.why_forbidden(sample, over))
