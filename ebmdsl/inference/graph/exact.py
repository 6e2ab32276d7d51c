"""Elimination: exact where a sample's plan fits in memory, and a lower bound by mini-buckets anywhere."""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.kernels.interface import Elimination, Question
from ebmdsl.inference.graph.task import MOST_SWEPT_VALUES, Task
from ebmdsl.inference.outcome import Outcome

# Beyond this, and beyond what one sample needs anyway, the backward pass makes the messages again.
_MOST_KEPT_BYTES = 64 << 20
_QUICK_STEPS = 1e6


def plans_for(
    task: Task, chosen: Array, layers: int = 1, late: Array | None = None, may_split: bool = False
) -> Sequence[Elimination | None]:
    return task.planner.plans(task.fixed < 0, late, chosen, max(task.most_entries / layers, 1), may_split)


def fitting_plans(
    task: Task, chosen: Array, layers: int = 1, late: Array | None = None, may_split: bool = False
) -> list[Elimination | None]:
    """None where the messages would not fit."""
    return [plan if plan and plan.buckets else None for plan in plans_for(task, chosen, layers, late, may_split)]


def slow_samples(task: Task, chosen: Array) -> Array:
    """Those whose plans fit, but take far longer than many sweeps would."""
    structure = task.structure
    widest = int(structure.counts.max(initial=1))
    if widest > MOST_SWEPT_VALUES:
        return np.zeros_like(chosen)
    steps = np.array([plan.steps if plan else 0 for plan in fitting_plans(task, chosen)])
    if steps.max(initial=0) < _QUICK_STEPS:
        return np.zeros_like(chosen)
    factors = np.diff(structure.factor_starts)
    return np.asarray(steps > _QUICK_STEPS + 1000 * widest**2 * factors)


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
    """Serves the chosen samples whose plans fit, and returns the others."""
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
    """Under `exact`, for the samples that no exact method has served."""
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
    power = bits * math.log10(2) + math.log10(entry_bytes)
    if power >= 15:
        return f"10^{power:.0f} bytes"
    size = 10**power
    unit = min(max(int(math.log(size, 1024)), 0), 4)
    return f"{float(f'{size / 1024**unit:.3g}'):g} {['bytes', 'kB', 'MB', 'GB', 'TB'][unit]}"
