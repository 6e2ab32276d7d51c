"""The loss of each sample in a block: its queries forward, its formula, and then the queries backward.

A *block* is a run of samples that are solved together, and `point` is the parameters' values. A loss is a formula over
*queries*. Each is a minimum or soft minimum of a weighted sum (`summands`) of the energy and some *costs*, such as
Hamming distance. It is `over` "all" configurations, those that agree with the labels ("truth"), the others ("wrong"),
or random draws ("samples"). A query may also be the mean of the energy or a cost over one of those.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.errors import NumericError
from ebmdsl.inference.outcome import Exactness, Outcome
from ebmdsl.inference.problem import Problem, RandomState
from ebmdsl.inference.tables import Evaluated, Pointwise
from ebmdsl.program.program import Loss, Query
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.parameters import Gradient, ParameterValues

if TYPE_CHECKING:
    from ebmdsl.inference.means import Mean


class _AnsweredQuery:
    """One query of a loss, with its value for each sample.

    A value over all answers is at most that over the given labels. Training would exploit an approximation that is
    not, and drive the loss below its true minimum. So the value over the labels is a ceiling on approximate values.
    """

    def __init__(self, problem: Problem, query: Query, outcome: Outcome, differentiable: bool) -> None:
        self.problem, self.query, self.outcome, self.values = problem, query, outcome, outcome.values
        self._ceiling: Outcome | None = None
        if query.over == "all" and outcome.approximations and problem.has_ceiling(query):
            self._ceiling = ceiling = problem.solver.reduce("truth", query.beta, differentiable)
            ceiling.values = np.where(ceiling.exact & ~outcome.exact, ceiling.values, np.inf)
            self.values = np.minimum(outcome.values, ceiling.values)

    def backward(self, weights: Array) -> None:
        """Adds the gradient, times a weight for each sample, through the query or its ceiling, whichever was lower."""
        if self._ceiling is not None:
            is_capped = self._ceiling.values < self.outcome.values
            self.problem.backward(self._ceiling, weights * is_capped)
            weights = weights * ~is_capped
        self.problem.backward(self.outcome, weights)

    def count_beaten(self) -> int:
        """How many samples' values were above the ceiling by more than rounding."""
        return 0 if self._ceiling is None else int((self.outcome.values > self.values + 1e-3).sum())


def block_losses(
    block: Block,
    loss: Loss,
    point: ParameterValues,
    gradient: Gradient | None,
    cotangents: Array | None,
    strict: bool,
) -> tuple[Array, Exactness]:
    """Each sample's loss, and how exact they are. Their gradients, times `cotangents`, are added to `gradient`.

    A sample whose labels are forbidden raises an ImpossibleError if `strict`, and otherwise has the loss NaN. So does
    one with no answer at all, where the plan `may_lack_answers`.
    """
    if not (gradient and gradient.lists_entries) and (native := block.native(loss, point)):
        losses = native.model.losses(block.batch, native.data, native.splits, point, gradient, cotangents)
        if not math.isnan(losses[-1]):
            return losses, Exactness(len(losses))
        if cotangents is not None:  # the call has added the gradients of the samples before the first that it declined
            cotangents = np.where(np.isnan(losses), cotangents, 0)
    random_state, differentiable = block.random_state, gradient is not None
    block, point, tables = block.tabulate(loss.tables, point.in_float64() if loss.takes_means else point, loss.betas)
    problems = _problems(block, loss, tables, random_state)
    answered: list[_AnsweredQuery | Mean] = []
    for query in loss.queries:
        if query.mean_of:
            from ebmdsl.inference.means import mean_of

            answered.append(mean_of(block.plan, block.layout, block.cache, tables, query, differentiable))
            continue
        outcome = problems[query.summands].ask(query, differentiable, random_state)
        if not strict and not differentiable and query.over != "samples":  # the figure that `evaluate` reports
            problems[query.summands].clip(outcome, query.over, query.beta)
        answered.append(_AnsweredQuery(problems[query.summands], query, outcome, differentiable))
    excused = _impossible_samples(block, answered, strict)
    (losses,), backward = block.stage(loss.stage)[1](point, *(each.values for each in answered))
    if (is_faulty := ~np.isfinite(losses) & ~excused).any():
        sample = int(is_faulty.argmax())
        value = "NaN" if np.isnan(losses[sample]) else losses[sample]
        raise NumericError(f"{block.batch.data.where(sample)}: the loss {loss.text} is {value}")
    if gradient is not None:
        found = []
        for each, weights in zip(answered, backward(gradient, cotangents), strict=True):
            if isinstance(each, _AnsweredQuery):
                each.backward(weights)
            else:
                found.append(each.table_gradients(weights))
        pairs = itertools.chain(*found, *(problem.table_gradients() for problem in problems.values()))
        if loss.takes_means:
            backward_through_differences(block, point, pairs, gradient)
        else:
            _backward_through_tables(pairs, gradient)
    beaten = sum(each.count_beaten() for each in answered if isinstance(each, _AnsweredQuery))
    exactness = dataclasses.replace(Exactness.of(*(each.outcome for each in answered)), beaten=beaten)
    return np.where(excused, np.nan, losses), exactness


def _problems(
    block: Block, loss: Loss, tables: Mapping[str, Pointwise], random_state: RandomState
) -> dict[tuple[tuple[str, float], ...], Problem]:
    """One for each weighted sum of the energy and costs that a query names."""
    candidates = None
    if loss.drawn:  # importance sampling keeps only a few drawn values of these variables
        from ebmdsl.inference.importance import draw_candidates

        candidates = random_state.draw(
            loss.drawn, lambda _: draw_candidates(block.layout, loss.drawn, random_state.random)
        )
    return {
        summands: block.problem([(tables[name], multiple) for name, multiple in summands], candidates)
        for summands in dict.fromkeys(query.summands for query in loss.queries if not query.mean_of)
    }


def _impossible_samples(block: Block, answered: Sequence[_AnsweredQuery | Mean], strict: bool) -> Array:
    """Marks the samples that go without a loss, and raises an ImpossibleError for any other that has none."""
    excused = np.zeros(block.batch.count, bool)
    for each in sorted(answered, key=lambda each: each.query.over):  # a fault over all explains one over truth
        over = each.query.over
        if not strict and (over == "truth" or (over == "all" and block.plan.may_lack_answers)):
            excused |= each.outcome.values == np.inf
        elif over == "all" or over == "truth":
            each.problem.require_possible(each.outcome, over)
    return excused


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
