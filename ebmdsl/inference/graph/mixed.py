"""Minimising over some variables with the others summed out: marginal MAP.

A `Task` is a batch of factor graphs, one for each sample, and `chosen` is a bool mask of the samples to work on.
`is_minimised` is a bool mask of the variables. The others are summed out at the inverse temperature `beta`.
"""

import math

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph import exact, queries
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.outcome import Outcome

_CANDIDATES = "comparing a few candidates"


def minimise_some(task: Task, is_minimised: Array, beta: float) -> Outcome:
    """The labels of the minimised variables with the least free energy, which is the outcome's value.

    The summed variables get the labels with the least energy given those.
    """
    if beta == math.inf:
        return queries.reduce(task, task.everyone, beta)
    outcome, left = task.new_outcome(), task.everyone
    if task.options.tries_exact:
        left = exact.eliminate(task, outcome, left, beta, minimised=is_minimised)
        exact.refuse_to_approximate(task, left, late=is_minimised)
    if left.any():
        _compare_candidates(task, outcome, left, is_minimised, beta)
    return _completed(task, outcome, is_minimised)


def minimise_some_wrong(task: Task, chosen: Array, is_minimised: Array, beta: float, avoided: Array) -> Outcome:
    """As `minimise_some`, where some minimised variable that is not clamped must differ from its `avoided` label."""
    labels = np.where(is_minimised & (task.fixed < 0), avoided, -1)
    avoided = task.structure.agreeing(labels)
    if beta == math.inf:
        return queries.reduce_wrong(task, chosen, beta, avoided)
    outcome = task.new_outcome()
    outcome.settle(chosen & ~task.structure.any_in_sample(labels >= 0))
    left = chosen & ~outcome.exact
    if task.options.tries_exact:
        left = exact.eliminate(task, outcome, left, beta, avoided=avoided, minimised=is_minimised)
        exact.refuse_to_approximate(task, left, layers=2, late=is_minimised)
    if left.any():
        joint = queries.reduce_wrong(task, left, math.inf, avoided)
        _score_candidate(task, outcome, left & (joint.values < np.inf), is_minimised, beta, joint.labels)
        outcome.settle(left & joint.exact & (joint.values == np.inf))
        outcome.credit(left, _CANDIDATES)
    return _completed(task, outcome, is_minimised)


def _completed(task: Task, outcome: Outcome, is_minimised: Array) -> Outcome:
    """Fills in the best labels of the summed variables, given those of the minimised ones."""
    held = task.holding(np.where(is_minimised, outcome.labels, -1))
    outcome.labels = queries.reduce(held, outcome.values < np.inf, math.inf).labels
    return outcome


def _score_candidate(
    task: Task, outcome: Outcome, chosen: Array, is_minimised: Array, beta: float, labels: Array
) -> None:
    """The outcome takes the labels where their free energy is lower than its value."""
    labels = task.with_fixed(labels)
    scored = queries.reduce(task.holding(np.where(is_minimised, labels, -1)), chosen, beta)
    is_better = chosen & (scored.values < outcome.values)
    task.adopt(outcome, is_better, scored.values, labels)
    np.copyto(outcome.converged, scored.converged, where=is_better)
    outcome.approximations |= scored.approximations


def _compare_candidates(task: Task, outcome: Outcome, chosen: Array, is_minimised: Array, beta: float) -> None:
    """Takes the best of three: the joint minimum, each variable's most probable label, and mini-buckets' choice."""
    joint, free, relaxed = queries.reduce(task, chosen, np.inf), queries.reduce(task, chosen, beta), task.new_outcome()
    exact.eliminate(task, relaxed, chosen, beta, minimised=is_minimised, may_split=True)
    likeliest = task.min_by_variable(-np.nan_to_num(queries.marginals(task, free)))[1]
    np.copyto(outcome.labels, joint.labels, where=chosen[task.structure.segment_ids])
    outcome.converged |= chosen & joint.converged
    for labels in (joint.labels, likeliest, relaxed.labels):
        _score_candidate(task, outcome, chosen, is_minimised, beta, labels)
    np.copyto(outcome.bounds, np.minimum(relaxed.bounds, outcome.values), where=chosen)
    outcome.settle(chosen & joint.exact & (joint.values == np.inf))
    outcome.credit(chosen, _CANDIDATES)
