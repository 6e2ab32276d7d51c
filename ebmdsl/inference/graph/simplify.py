"""Simplifying one graph before it is solved, so that elimination has less to do.

These steps leave the distribution as it is: taking in the evidence, leaving out values that cannot occur (arc
consistency), merging variables that determine each other, and narrowing factors that ignore a variable. Two more keep
only a minimum: leaving out values that another dominates, and those whose lower bound lies above a known configuration.
Each step may enable the others, so they take turns.

Marks and numbers *by value* are laid out like the unary energies.
"""

import dataclasses
import math

import numpy as np

from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.inference.graph import exact, minimum
from ebmdsl.inference.graph.kernels.interface import Elimination
from ebmdsl.inference.graph.restriction import Restriction
from ebmdsl.inference.graph.task import MOST_SWEPT_VALUES, Task

QUICK_STEPS = 1.6e7  # an elimination of so many steps takes about as long as simplifying a graph
_MOST_ROUNDS, _TIME_SHARE = 8, 0.25
_LEAST_SAVING = 0.3  # of the steps of elimination, for another round to follow
# TRW-S runs so many iterations at a time, up to a limit, until they raise its bound by less than this share of a
# table's typical range.
_ITERATIONS, _MOST_ITERATIONS, _LEAST_GAIN = 8, 256, 0.01
# TRW-S, and also each core, may take this share of the steps of elimination. An iteration counts as so many steps for
# each slot, and for each entry of a table.
_WORK_SHARE, _STEPS_A_SLOT, _STEPS_AN_ENTRY = 0.125, 100, 10
_CORE_GAPS = (0.25, 0.5, 1, 2, 4, 8)  # above the lowest bound, in units of a table's typical range
_TOLERANCE = 1e-9  # of a comparison of energies, relative to their size


def is_quick(plan: Elimination | None) -> bool:
    """Whether elimination by this plan would end sooner than simplifying."""
    return plan is not None and plan.buckets is not None and plan.steps <= QUICK_STEPS


def simplify(task: Task, backend: Kernels, is_minimum: bool, is_asked: Array | None) -> Restriction:
    """The graph of a task in float64 on the host, simplified for as long as that makes elimination much cheaper.

    With `is_minimum`, only some best configuration is sure to remain. The variables that `is_asked` are to be
    eliminated last, and are merged only with each other. It uses a share of the time to the task's deadline.
    """
    graph, reserve = Restriction.of(task, backend), (1 - _TIME_SHARE) * task.seconds_left
    if is_minimum:
        minimum.exact_cut(minimum.MapSearch(task, outcome := task.new_outcome(), task.everyone))
        if outcome.exact[0] and outcome.values[0] < np.inf:
            return graph.keeping(task.structure.agreeing(outcome.labels))
    if (task.fixed[task.structure.counts > 1] >= 0).any():
        graph = graph.keeping(task.structure.agreeing(task.fixed))
    best, steps = math.inf, math.inf  # the energy of a known configuration; the work before the last round
    for _ in range(_MOST_ROUNDS):
        (plan,) = exact.plans_for(graph.task, task.everyone, late=is_asked)
        if not plan or is_quick(plan) or plan.steps > (1 - _LEAST_SAVING) * steps:
            break
        if graph.offset == math.inf or graph.task.seconds_left < reserve:
            break
        graph, steps = dataclasses.replace(graph, task=graph.task.with_kernels_built(only_trws=True)), plan.steps
        if is_minimum and graph.task.structure.counts.max() <= MOST_SWEPT_VALUES:
            budget = _WORK_SHARE * steps if plan.buckets else math.inf
            graph, best = _without_poor_values(graph, best, budget, reserve)
        elif not (is_possible := _possible_values(graph.task, reserve)).all():
            graph = graph.keeping(is_possible)
        leaders = _leaders(graph, is_asked)
        if (leaders != np.arange(len(leaders))).any() or any(m.any() for m in graph.ignored if m.shape[1] > 1):
            graph = graph.merging(leaders)
    return graph


def _possible_values(task: Task, reserve: float) -> Array:
    """Marks the values that arc consistency leaves. It is the spread of inf in the messages of TRW-S."""
    is_possible = task.unary_energies < np.inf
    if task.structure.counts.max() <= MOST_SWEPT_VALUES and np.isinf(task.graphs.energies).any():
        sweeper = task.sweeper(task.everyone)
        for _ in range(_MOST_ITERATIONS // _ITERATIONS):
            before, is_possible = is_possible, sweeper.bound_min_marginals(task.everyone, 1) < np.inf
            if (before == is_possible).all() or task.seconds_left < reserve:
                break
    return np.asarray(is_possible)


def _without_poor_values(graph: Restriction, best: float, budget: float, reserve: float) -> tuple[Restriction, float]:
    """Leaves out values that a minimum can do without. Also returns the least energy that is known, after `best`.

    That comes from solving ever larger *cores*, of the values with the lowest bounds, while each takes at most `budget`
    steps. If no value outside a core can beat its best configuration, only that one is left.
    """
    task, structure = graph.task, graph.task.structure
    bounds, scale = _min_marginal_bounds(task, budget, reserve)
    bounds += graph.offset
    least, favourites = task.min_by_variable(bounds)
    is_favourite, size = structure.agreeing(favourites), 0
    best = min(best, energy := task.kernels.energies(task.graphs, task.everyone, favourites)[0] + graph.offset)
    if energy < math.inf and energy <= bounds[~is_favourite].min(initial=np.inf):
        return graph.keeping(is_favourite), best
    for gap in _CORE_GAPS if least.max() < np.inf else ():
        in_core = is_favourite | (bounds <= min(least.max() + gap * scale, best))
        if in_core.all() or task.seconds_left < reserve:
            break
        if size == (size := in_core.sum()):
            continue
        core = graph.keeping(in_core)
        outcome, (plan,) = core.task.new_outcome(), exact.fitting_plans(core.task, task.everyone)
        if not plan or plan.steps > min(budget, QUICK_STEPS):
            break
        exact.eliminate(core.task, outcome, task.everyone, math.inf)
        best = min(best, energy := float(outcome.values[0]) + core.offset)
        if energy < math.inf and energy <= bounds[~in_core].min():
            return core.keeping(core.task.structure.agreeing(outcome.labels)), best
    is_kept = (bounds < np.inf) & (bounds <= best + _TOLERANCE * (abs(best) + abs(graph.offset)))
    is_kept &= ~_dominated(graph, favourites)
    return graph if is_kept.all() else graph.keeping(is_kept), best


def _min_marginal_bounds(task: Task, budget: float, reserve: float) -> tuple[Array, float]:
    """By value, a lower bound on any configuration with it; and a table's typical range."""
    sweeper, lowest = task.sweeper(task.everyone), -math.inf
    steps = _STEPS_A_SLOT * task.structure.slot_counts[0] + _STEPS_AN_ENTRY * len(task.graphs.energies)
    for _ in range(max(round(min(budget / steps, _MOST_ITERATIONS) / _ITERATIONS), 1)):
        bounds, before = sweeper.bound_min_marginals(task.everyone, _ITERATIONS - 1), lowest
        if not (lowest := bounds.min()) - before > _LEAST_GAIN * sweeper.facts.scale[0] or task.seconds_left < reserve:
            break
    return bounds, sweeper.facts.scale[0]


def _dominated(graph: Restriction, favourites: Array) -> Array:
    """Marks the values that do no better than their variable's favourite, whatever the others are (Goldstein 1994)."""
    starts = graph.task.structure.value_starts
    margins = np.zeros(starts[-1])
    for block in graph.blocks:
        for axis, variables in enumerate(block.scopes.T):
            rows = block.along(axis)
            rises = np.where(rows < np.inf, rows - rows[np.arange(len(rows)), favourites[variables], None], np.inf)
            np.add.at(margins, starts[variables, None] + np.arange(rows.shape[1]), rises.min(2))
    return np.asarray((margins >= 0) & ~graph.task.structure.agreeing(favourites))


def _leaders(graph: Restriction, is_asked: Array | None) -> Array:
    """By value: the equivalent value of the first variable to which one-to-one constraints tie its own; or itself."""
    starts = graph.task.structure.value_starts
    leaders = np.arange(starts[-1])
    for block in graph.blocks:
        if block.tables.ndim != 3 or not 1 < (width := block.tables.shape[1]) == block.tables.shape[2]:
            continue
        is_swapped, allowed = block.scopes[:, 0] > block.scopes[:, 1], block.tables < np.inf
        first, second = np.sort(block.scopes, 1).T
        is_tie = (allowed.sum(1) == 1).all(1) & (allowed.sum(2) == 1).all(1)
        ties = np.flatnonzero(is_tie if is_asked is None else is_tie & (is_asked[first] == is_asked[second]))
        ties = ties[np.unique(second[ties], return_index=True)[1]]
        matches = np.where(is_swapped[ties, None], allowed[ties].argmax(2), allowed[ties].argmax(1))
        leaders[starts[second[ties], None] + np.arange(width)] = starts[first[ties], None] + matches
    while (leaders[leaders] != leaders).any():
        leaders = leaders[leaders]
    return leaders
