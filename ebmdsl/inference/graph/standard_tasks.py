"""PR, MAR, MAP and MMAP on one graph: exact if memory and time allow, and otherwise the best answer by the deadline.

These are the tasks of the UAI competitions: the partition function (here as a free energy), the marginals, the best
configuration, and marginal MAP. `name` is one of them. A `Task` is the graph with its options and deadline; its arrays
by sample have one entry. `is_asked` marks the variables that MMAP minimises, and is None for the other three.
"""

import dataclasses
import math

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import run_each
from ebmdsl.inference.graph import anytime, exact, mixed, queries
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import Inference

TASKS = ("PR", "MAR", "MAP", "MMAP")
# Within a time limit, approximate methods eliminate only what takes no time to speak of.
_QUICK_MEGABYTES = 16
_STEPS_A_SECOND = 5e9  # more than elimination manages

Result = tuple[Outcome, float, Array | None]  # the outcome, an upper bound on its true value, and MAR's marginals


def solve(name: str, task: Task, is_asked: Array | None) -> Result:
    """Solves one task. With the method "auto" and a deadline, a quick answer comes first, and is then improved."""
    if task.options.method != "auto":
        return _attempt(name, task, is_asked)
    (plan,) = exact.fitting_plans(task, task.everyone, late=is_asked)
    fits = plan is not None and plan.steps < _STEPS_A_SECOND * task.seconds_left
    if task.deadline == math.inf:
        return _improve(name, task, is_asked, _attempt(name, task, is_asked))
    quick = task.using(dataclasses.replace(task.options, memory=min(_QUICK_MEGABYTES, task.options.megabytes)))
    result = _attempt(name, quick, is_asked)  # an answer to fall back on
    if not fits or result[0].exact[0]:
        return _improve(name, quick, is_asked, result)
    if name == "MAP" and task.threads > 1:
        return _eliminate_while_searching(task, quick, result)
    # The search for a better configuration is left a share of the time.
    proven = _eliminate(name, _within(task, 0.8 if name.endswith("MAP") else 1), is_asked)
    return proven or _improve(name, quick, is_asked, result)


def _eliminate_while_searching(task: Task, quick: Task, result: Result) -> Result:
    """MAP by elimination on one thread, while the others search in case that does not end in time."""
    has_ended = np.zeros(1, bool)
    search = dataclasses.replace(quick, threads=task.threads - 1, cancelled=has_ended)

    def work(is_search: bool) -> Result | None:
        if is_search:
            return _improve("MAP", search, None, result)
        try:
            return _eliminate("MAP", dataclasses.replace(task, threads=1), None)
        finally:
            has_ended[0] = True

    proven, found = run_each(work, [False, True], 2)
    return proven or found or result


def _attempt(name: str, task: Task, is_asked: Array | None) -> Result:
    """One run of the ordinary query, with the task's options."""
    if is_asked is not None:
        outcome = mixed.minimise_some(task, is_asked, 1)
        return outcome, outcome.values[0] if outcome.exact[0] else math.inf, None
    outcome = queries.reduce(task, task.everyone, math.inf if name == "MAP" else 1, differentiable=name == "MAR")
    marginals = queries.marginals(task, outcome) if name == "MAR" else None
    if marginals is not None and np.isnan(marginals).any():
        exact.refuse_to_approximate(task, task.everyone)
        return _attempt(name, task.using(Inference("loopy")), None)
    is_above = outcome.exact[0] or name == "MAP" or task.options.method == "mean_field"
    return outcome, outcome.values[0] if is_above else math.inf, marginals


def _eliminate(name: str, task: Task, is_asked: Array | None) -> Result | None:
    """The exact result; None if time or memory runs out."""
    outcome, beta = task.new_outcome(), math.inf if name == "MAP" else 1
    if exact.eliminate(task, outcome, task.everyone, beta, differentiable=name == "MAR", minimised=is_asked)[0]:
        return None
    marginals = queries.marginals(task, outcome) if name == "MAR" else None
    return None if marginals is not None and np.isnan(marginals).any() else (outcome, outcome.values[0], marginals)


def _within(task: Task, share: float) -> Task:
    """The task with only this share of its remaining time."""
    if task.deadline == math.inf:
        return task
    return dataclasses.replace(task, deadline=task.deadline - (1 - share) * task.seconds_left)


def _improve(name: str, task: Task, is_asked: Array | None, result: Result) -> Result:
    """Refines an approximate result: by bounds for PR and MAR, and by search for MAP and MMAP."""
    outcome, _, marginals = result
    if outcome.exact[0] or task.seconds_left < 0:
        return result
    if name in ("PR", "MAR"):
        bounds = queries.free_energy_bounds(
            task.using(dataclasses.replace(task.options, memory=task.options.megabytes)), 1
        )
        outcome.bounds, outcome.values = bounds.bounds, np.clip(outcome.values, bounds.bounds, bounds.values)
        outcome.settle(bounds.exact & (bounds.values == math.inf))
        return outcome, bounds.values[0], marginals
    if is_asked is None:
        anytime.improve_minimum(task, outcome)
        return outcome, outcome.values[0], None
    (plan,) = exact.fitting_plans(task.holding(np.where(is_asked, 0, -1)), task.everyone)
    joint_task = _within(task, 0.3 if plan else 0.9)
    joint = queries.reduce(joint_task, task.everyone, math.inf)
    anytime.improve_minimum(joint_task, joint)
    if plan:
        anytime.improve_mixed(task, outcome, is_asked, 1, joint.labels, plan.entries)
        return outcome, outcome.values[0], None
    # No estimate of the sum is sure enough to choose by, so the best joint configuration decides.
    estimate = queries.reduce(task.holding(np.where(is_asked, joint.labels, -1)), task.everyone, 1)
    outcome.labels, outcome.values = joint.labels, np.clip(estimate.values, outcome.bounds, joint.values)
    outcome.approximations = joint.approximations | estimate.approximations
    outcome.converged = estimate.converged
    return outcome, joint.values[0], None
