"""Minimising over some variables with the others summed out: marginal MAP."""

import numpy as np

from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.inference import exact, queries
from ebmdsl.runtime.inference.outcome import Outcome
from ebmdsl.runtime.inference.task import Task

_CANDIDATES = "comparing a few candidates"


def minimise_some(task: Task, is_minimised: Array, beta: float) -> Outcome:
    """A value is the free energy given the minimised variables' labels. The other labels mean nothing."""
    outcome, left = task.new_outcome(), task.everyone
    if task.options.tries_exact:
        left = exact.eliminate(task, outcome, left, beta, minimised=is_minimised)
        exact.refuse_to_approximate(task, left, late=is_minimised)
    if left.any():
        _compare_candidates(task, outcome, left, is_minimised, beta)
    return outcome


def _compare_candidates(task: Task, outcome: Outcome, chosen: Array, is_minimised: Array, beta: float) -> None:
    """The joint minimum, the most probable label of each variable, and the choice of mini-buckets."""
    joint, free, relaxed = queries.reduce(task, chosen, np.inf), queries.reduce(task, chosen, beta), task.new_outcome()
    exact.eliminate(task, relaxed, chosen, beta, minimised=is_minimised, may_split=True)
    likeliest = task.least_own(-np.nan_to_num(queries.marginals(task, free)))[1]
    np.copyto(outcome.labels, joint.labels, where=chosen[task.structure.owners])
    outcome.converged |= chosen & joint.converged
    for labels in (joint.labels, likeliest, relaxed.labels):
        labels = task.with_fixed(labels)
        scored = queries.reduce(task.holding(np.where(is_minimised, labels, -1)), chosen, beta)
        is_better = chosen & (scored.values < outcome.values)
        task.adopt(outcome, is_better, scored.values, labels)
        np.copyto(outcome.converged, scored.converged, where=is_better)
        outcome.approximations |= scored.approximations
    np.copyto(outcome.bounds, np.minimum(relaxed.bounds, outcome.values), where=chosen)
    outcome.settle(chosen & joint.exact & (joint.values == np.inf))
    outcome.credit(chosen, _CANDIDATES)
