"""The loss of each sample in a block: its queries forward, its formula, and then the queries backward.

A *block* is a run of samples that are solved together, and `point` is the parameters' values. A loss is a formula over
*queries*, such as the soft minimum of the energy `over` "all" configurations, or over those that agree with the labels
("truth").
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import NumericError
from ebmdsl.inference.derived import NeedsFloat64
from ebmdsl.inference.outcome import BEATEN_BY, Exactness
from ebmdsl.program.program import Loss, Query
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.block_queries import Answered, BlockQueries
from ebmdsl.runtime.parameters import Gradient, ParameterValues
from ebmdsl.runtime.shared_queries import SharedQueries


def block_losses(
    block: Block,
    loss: Loss,
    point: ParameterValues,
    gradient: Gradient | None,
    cotangents: Array | None,
    strict: bool,
    shared: SharedQueries | None = None,
) -> tuple[Array, Exactness]:
    """Each sample's loss, and how exact they are. Their gradients, times `cotangents`, are added to `gradient`.

    A sample whose labels are forbidden raises an ImpossibleError if `strict`, and otherwise has the loss NaN. So does
    one with no answer at all, where the plan `may_lack_answers`. `shared` answers the queries that no sample changes,
    and the caller adds their gradient after the last block.
    """
    shared = shared if shared and shared.covers(block) else None
    if not shared and not (gradient and gradient.lists_entries) and (native := block.native(loss, point)):
        # An approximate figure that is only reported gets clipped to its bounds, which takes the Python path.
        route = native.model.route(native.batch, "loss" if strict or gradient else "exact loss", block.random_state)
        losses = native.losses(point, gradient, cotangents, route)
        if not math.isnan(losses[-1]):
            return losses, route.exactness() if route else Exactness(len(losses))
        if cotangents is not None:  # the call has added the gradients of the samples before the first that it declined
            cotangents = np.where(np.isnan(losses), cotangents, 0)

    def forward(at: ParameterValues) -> tuple[BlockQueries, list[Answered]]:
        queries = BlockQueries(block, loss, at, gradient is not None, clips=not strict and gradient is None)
        answers = [
            shared.answer(block, query, gradient) if shared and query in loss.shared_queries else queries.answer(query)
            for query in loss.queries
        ]
        return queries, [_capped(queries, *pair) for pair in zip(loss.queries, answers, strict=True)]

    try:
        queries, answers = forward(point)
    except NeedsFloat64:
        queries, answers = forward(point.in_float64())
    excused = _impossible_samples(queries, list(zip(loss.queries, answers, strict=True)), strict)
    (losses,), backward = queries.block.stage(loss.stage)[1](queries.point, *(each.values for each in answers))
    if (is_faulty := ~np.isfinite(losses) & ~excused).any():
        sample = int(is_faulty.argmax())
        value = "NaN" if np.isnan(losses[sample]) else losses[sample]
        raise NumericError(f"{block.batch.data.where(sample)}: the loss {loss.text} is {value}")
    if gradient is not None:
        for each, weights in zip(answers, backward(gradient, cotangents), strict=True):
            each.backward(weights)
        queries.add_gradient(gradient)
    exactness = Exactness.of(*(each.outcome for each in answers))
    exactness = dataclasses.replace(exactness, beaten=sum(each.beaten for each in answers))
    return np.where(excused, np.nan, losses), exactness


def _capped(queries: BlockQueries, query: Query, answer: Answered) -> Answered:
    """The answer, with the value over the labels as a ceiling on any approximate value over all.

    The true value over all is at most that. Training would exploit an approximation that is not, and drive the loss
    below its true minimum. The gradient goes through whichever is lower.
    """
    if query.over != "all" or query.mean_of or not answer.outcome.approximations:
        return answer
    if not (problem := queries.problem(query.summands)).has_ceiling(query):
        return answer
    ceiling = problem.solver.reduce("truth", query.beta, queries.differentiable)
    ceiling.values = np.where(ceiling.exact & ~answer.outcome.exact, ceiling.values, np.inf)
    values, is_capped = np.minimum(answer.values, ceiling.values), ceiling.values < answer.values

    def backward(weights: Array) -> None:
        queries.answered(problem, ceiling).backward(weights * is_capped)
        answer.backward(weights * ~is_capped)

    return Answered(values, answer.outcome, backward, int((answer.values > values + BEATEN_BY).sum()))


def _impossible_samples(queries: BlockQueries, answers: Sequence[tuple[Query, Answered]], strict: bool) -> Array:
    """Marks the samples that go without a loss, and raises an ImpossibleError for any other that has none."""
    excused = np.zeros(queries.block.batch.count, bool)
    for query, answer in sorted(answers, key=lambda pair: pair[0].over):  # a fault over all explains one over truth
        if not (query.over == "all" or query.needs_possible_labels):
            continue
        over: Over = "all" if query.over == "all" else "truth"
        is_lost = answer.outcome.values == np.inf
        if not strict and (over == "truth" or queries.block.plan.may_lack_answers):
            excused |= is_lost
        elif is_lost.any():
            queries.problem(query.summands).require_possible(answer.outcome, over)
    return excused
