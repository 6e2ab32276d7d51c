"""Elimination: exact where a sample's plan fits in memory, and a lower bound by mini-buckets anywhere.

A `Task` is a batch of factor graphs, one for each sample, and `chosen` is a bool mask of the samples to work on. A
*plan* is an elimination order with its junction tree; its `buckets` are None if the messages would not fit. A query
*over wrong* counts only the configurations that differ from some `avoided` labels. Each of its messages has two
*layers*: "agrees so far" and "has differed".
"""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.kernels.interface import Elimination, Question
from ebmdsl.inference.graph.slices import Slices
from ebmdsl.inference.graph.task import MOST_SWEPT_VALUES, Task
from ebmdsl.inference.outcome import Outcome

# Messages are kept for the backward pass up to this size, or that of the largest sample's. Otherwise it recomputes
# them.
_MOST_KEPT_BYTES = 64 << 20
QUICK_STEPS = 1e6  # an elimination of fewer steps is never counted as slow


def plans_for(
    task: Task, chosen: Array, layers: int = 1, late: Array | None = None, may_split: bool = False
) -> Sequence[Elimination | None]:
    """Each chosen sample's elimination order, whether or not its messages fit; None for the others.

    `layers` is 2 for a query over wrong, whose messages are pairs. The `late` variables are eliminated last.
    """
    return task.planner.plans(task.fixed < 0, late, chosen, _limit(task, layers), may_split)


def _limit(task: Task, layers: int) -> float:
    return max(task.most_entries / layers, 1)


def fitting_plans(
    task: Task, chosen: Array, layers: int = 1, late: Array | None = None, may_split: bool = False
) -> list[Elimination | None]:
    """As `plans_for`, but with None where the messages would not fit in memory."""
    if not may_split:
        chosen = task.planner.may_fit(task.fixed < 0, chosen, _limit(task, layers))
    return [plan if plan and plan.buckets else None for plan in plans_for(task, chosen, layers, late, may_split)]


def slowness(task: Task, chosen: Array) -> Array:
    """For each sample that elimination can solve, but more slowly than a graph cut: about how many times. Else 0."""
    structure, nothing = task.structure, np.zeros(len(chosen))
    widest = int(structure.counts.max(initial=1))
    if widest > MOST_SWEPT_VALUES or not chosen.any():
        return nothing
    steps = np.array([plan.steps if plan else 0 for plan in fitting_plans(task, chosen)])
    if steps.max(initial=0) < QUICK_STEPS:
        return nothing
    ratios = steps / (QUICK_STEPS + 1000 * widest**2 * np.diff(structure.factor_starts))
    return np.where(ratios > 1, ratios, 0)


def eliminate(
    task: Task,
    outcome: Outcome,
    chosen: Array,
    beta: float,
    *,
    differentiable: bool = False,
    avoided: Array | None = None,
    minimised: Array | None = None,
    may_split: bool = False,
) -> Array:
    """Solves the chosen samples whose messages fit, into `outcome`, and returns the marks of the others.

    A configuration must differ from `avoided` somewhere, if that is given. The `minimised` variables are minimised
    after the others are summed out. `may_split` allows mini-buckets, which give a lower bound.
    """
    if not chosen.any():
        return chosen
    layers = 1 if avoided is None else 2
    plans = fitting_plans(task, chosen, layers, minimised, may_split)
    entries = np.array([plan.entries if plan else 0 for plan in plans])
    if not entries.any():
        return chosen
    has_marginals = beta < math.inf and minimised is None
    is_small = entries.sum() <= max(entries.max(), _MOST_KEPT_BYTES / (layers * task.graphs.energies.itemsize))
    question = Question(plans, task.fixed, avoided, minimised)
    keep = differentiable and has_marginals and bool(is_small)
    is_plain = avoided is None and minimised is None and not may_split
    if is_plain and plans[0] and (slices := Slices.of(task, plans[0])):
        result = slices.eliminate(beta)
    else:
        result = task.kernels.eliminate(task.graphs, question, beta, task.seconds_left, keep)
    served = (entries > 0) & ~np.isnan(result.values)
    task.adopt(outcome, served, result.values, result.labels)
    np.copyto(outcome.bounds, result.values, where=served)
    outcome.converged |= served
    is_split = np.array([bool(plan and plan.is_split) for plan in plans]) if may_split else np.False_
    outcome.settle(served & (~is_split | (result.values == np.inf)))
    if has_marginals:
        outcome.pullbacks.append(lambda weights, gradient: result.backward(weights * served, gradient))
    return np.asarray(chosen & ~served)


def refuse_to_approximate(task: Task, left: Array, layers: int = 1, late: Array | None = None) -> None:
    """Raises a PlanError if the method is `exact` and any sample is `left` unsolved."""
    if task.options.method != "exact" or not left.any():
        return
    first = np.arange(len(left)) == left.argmax()
    plan = plans_for(task, first, layers, late)[int(left.argmax())]
    assert plan is not None
    need = describe_memory(plan.bits, layers * task.graphs.energies.itemsize)
    problem = f"exact inference needs {need} (width {plan.width}), and may take {task.options.megabytes:g} MB"
    if plan.buckets:
        problem = "exact inference did not end within the time limit"
    task.refuse(first, problem, "allow it more, or let inference be 'auto' for an approximate answer")


def describe_memory(bits: float, entry_bytes: int) -> str:
    """The size of 2**bits entries, such as "4.25 MB"."""
    power = bits * math.log10(2) + math.log10(entry_bytes)
    if power >= 15:
        return f"10^{power:.0f} bytes"
    size = 10**power
    unit = min(max(int(math.log(size, 1024)), 0), 4)
    return f"{float(f'{size / 1024**unit:.3g}'):g} {['bytes', 'kB', 'MB', 'GB', 'TB'][unit]}"
