"""The queries of a loss on one block: forward to their values, and backward to the parameters.

A *block* is a run of samples that are solved together, and `point` is the parameters' values. Most queries are a
minimum or soft minimum of a weighted sum (`summands`) of the energy and some *costs*, such as Hamming distance, `over`
a set of configurations. A `Problem` answers those. The others, such as means, are `Derived` from its answers.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple

from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import unlocked_cached_property
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Candidates, Problem
from ebmdsl.inference.tables import Evaluated, Parts
from ebmdsl.program.program import Loss, Query
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.parameters import Gradient, ParameterValues

if TYPE_CHECKING:
    from ebmdsl.inference.derived import Derived

_Summands = tuple[tuple[str, float], ...]


class Answered(NamedTuple):
    """One query's value for each sample."""

    values: Array
    outcome: Outcome  # says how exact they are; its own values are inf for a sample with no allowed configuration
    backward: Callable[[Array], None]  # takes a weight for each sample, and keeps the gradient for later
    beaten: int = 0  # how many approximate values were above their ceiling by more than rounding


class BlockQueries:
    """Answers queries on a block's tables, and collects their gradients.

    `block` and `point` are in the dtype that the tables needed. With `clips`, approximate values are moved within their
    bounds, as for a figure that is reported.
    """

    def __init__(self, block: Block, loss: Loss, point: ParameterValues, differentiable: bool, clips: bool) -> None:
        self._loss, self._random_state = loss, block.random_state
        self.differentiable, self._clips = differentiable, clips
        self.block, self.point, self._tables = block.tabulate(
            loss.tables, point.in_float64() if loss.takes_means else point, loss.betas
        )
        self._problems: dict[_Summands, Problem] = {}
        self._with_gradients: dict[Problem, None] = {}
        self._derived: list[tuple[Derived, Array]] = []  # each with its weights

    def problem(self, summands: _Summands) -> Problem:
        """That of a weighted sum of the energy and costs."""
        if summands not in self._problems:
            self._problems[summands] = self.block.problem(self._parts(summands), self._candidates)
        return self._problems[summands]

    def _parts(self, summands: _Summands) -> Parts:
        return [(self._tables[name], multiple) for name, multiple in summands]

    @unlocked_cached_property
    def _candidates(self) -> Candidates | None:
        """The few values that importance sampling keeps of each variable that it draws."""
        if not (drawn := self._loss.drawn):
            return None
        from ebmdsl.inference.importance import draw_candidates

        state = self._random_state
        return state.draw(drawn, lambda _: draw_candidates(self.block.layout, drawn, state.random))

    def answer(self, query: Query) -> Answered:
        """Raises NeedsFloat64 if the query must take differences and the tables are in float32."""
        if (derived := self._derive(query)) is not None:
            return Answered(derived.values, derived.outcome, lambda weights: self._derived.append((derived, weights)))
        problem = self.problem(query.summands)
        if self._clips:
            return self.answered(problem, problem.report(query, self._random_state))
        return self.answered(problem, problem.ask(query, self.differentiable, self._random_state))

    def answered(self, problem: Problem, outcome: Outcome) -> Answered:
        """The answer that is this outcome of one of the problems here."""

        def backward(weights: Array) -> None:
            problem.backward(outcome, weights)
            self._with_gradients[problem] = None

        return Answered(outcome.values, outcome, backward)

    def _derive(self, query: Query) -> Derived | None:
        plan, layout, cache = self.block.plan, self.block.layout, self.block.cache
        if query.mean_of:
            from ebmdsl.inference.means import mean_of

            return mean_of(plan, layout, cache, self._tables, query, self.differentiable)
        if query.over == "flips":
            from ebmdsl.inference.flips import flips_of

            return flips_of(plan, layout, cache, self._parts(query.summands), query)
        if query.over == "noisy":
            return plan.score_error(layout, cache, self._tables, query, self._random_state)
        return None

    def add_gradient(self, gradient: Gradient) -> None:
        """Adds all that the answers' `backward` have been given."""
        pairs = itertools.chain(
            *(derived.table_gradients(weights) for derived, weights in self._derived),
            *(problem.table_gradients() for problem in self._with_gradients),
        )
        if any(derived.cancels for derived, _ in self._derived):
            backward_through_differences(self.block, self.point, pairs, gradient)
        else:
            _backward_through_tables(pairs, gradient)


def _backward_through_tables(pairs: Iterable[tuple[Evaluated, list[Array]]], gradient: Gradient) -> None:
    """Carries the tables' gradients on to the parameters, once for the energy and once for each cost."""
    totals: dict[Evaluated, list[Array]] = {}
    for part, cotangents in pairs:
        if part.source.points:  # tables at values of real variables: large, and never shared between problems
            part.backward(gradient, *cotangents)
        elif part in totals:
            totals[part] = [a + b for a, b in zip(totals[part], cotangents, strict=True)]
        else:
            totals[part] = cotangents
    for part, cotangents in totals.items():
        part.backward(gradient, *cotangents)


def backward_through_differences(
    block: Block, point: ParameterValues, pairs: Iterable[tuple[Evaluated, list[Array]]], gradient: Gradient
) -> None:
    """Carries tables' gradients that nearly cancel on to the parameters. The block and the `point` are in float64."""
    if not block.program.energy.points:
        _backward_through_tables(pairs, gradient)
        return
    # Tables at points cannot be added up, so the parameters' gradients must be, and float32 would lose what is left.
    _backward_through_tables(pairs, precise := Gradient(point))
    gradient.add_all(precise)
