"""Improving one graph's best configuration for as long as there is time: annealing, and exact moves of many
variables at once."""

import dataclasses
import itertools
import math

import numpy as np

from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.inference import exact, minimum
from ebmdsl.runtime.inference.options import Inference
from ebmdsl.runtime.inference.outcome import Outcome
from ebmdsl.runtime.inference.task import Task

_MOVE_MEGABYTES, _BOUND_MEGABYTES = 0.25, 32
_PATIENCE = 30  # moves without a gain
_ROUNDS_WITHOUT_A_LIMIT = 4


def improve_minimum(task: Task, outcome: Outcome) -> None:
    random = np.random.default_rng(task.options.seed)
    if not outcome.exact[0] and task.seconds_left > 0:
        minimum.mini_buckets(minimum.Hunt(task.using(Inference(memory=_BOUND_MEGABYTES)), outcome, task.everyone))
    for number in itertools.count() if task.deadline < math.inf else range(_ROUNDS_WITHOUT_A_LIMIT):
        if outcome.exact[0] or task.seconds_left < 0:
            return
        trial = task.new_outcome()
        if number:
            options = Inference(iterations=250 << min(number, 6), seed=int(random.integers(2**63)))
            minimum.anneal(minimum.Hunt(task.using(options), trial, task.everyone))
        else:
            task.adopt(trial, task.everyone, outcome.values, outcome.labels)
        _move_blocks(task.using(Inference(memory=_MOVE_MEGABYTES)), trial, None, math.inf, random)
        task.adopt(outcome, trial.values < outcome.values, trial.values, trial.labels)
        outcome.settle(outcome.values <= outcome.bounds)
        outcome.approximations.add("a search from many starts")


def improve_mixed(task: Task, outcome: Outcome, is_minimised: Array, beta: float, start: Array, entries: int) -> None:
    """`start` holds further labels to try. With the minimised variables fixed, the sum takes this many `entries`."""
    needed = entries * task.graphs.energies.itemsize / 2**20
    options = Inference(memory=min(max(8 * _MOVE_MEGABYTES, 4 * needed), task.options.megabytes))
    task, random = task.using(options), np.random.default_rng(task.options.seed)
    for number in itertools.count() if task.deadline < math.inf else range(2):
        if task.seconds_left < 0:
            return
        trial = dataclasses.replace(task.new_outcome(), labels=(outcome.labels if number else start).copy())
        _move_blocks(task, trial, is_minimised, beta, random)
        task.adopt(outcome, trial.values < outcome.values, trial.values, trial.labels)
        outcome.approximations.add("local search")


def _move_blocks(task: Task, best: Outcome, minimised: Array | None, beta: float, random: np.random.Generator) -> None:
    """Frees as many variables as elimination can take, and holds the others, until that stops helping."""
    movable = (task.fixed < 0) & (True if minimised is None else minimised)
    size, idle = min(16.0, movable.sum() / 2), 0
    while idle < _PATIENCE and task.seconds_left > 0 and movable.any():
        held, trial = movable & ~_neighbourhood(task, movable, round(size), random), task.new_outcome()
        narrowed = task.holding(np.where(held, best.labels, -1))
        is_too_wide = exact.eliminate(narrowed, trial, task.everyone, beta, minimised=minimised)[0]
        size = 0.85 * size if is_too_wide else min(1.2 * size + 1, movable.sum())
        idle = 0 if trial.values[0] + 1e-9 * abs(trial.values[0]) < best.values[0] else idle + 1
        task.adopt(
            best, trial.exact & (trial.values <= best.values) & (trial.values < np.inf), trial.values, trial.labels
        )


def _neighbourhood(task: Task, movable: Array, size: int, random: np.random.Generator) -> Array:
    """Variables near a random one; or, half the time, from anywhere."""
    structure, distances = task.structure, random.random(len(movable))
    if random.random() < 0.5 and len(structure.scopes):
        reached, arities = (
            np.arange(len(movable)) == random.choice(np.flatnonzero(movable)),
            np.diff(structure.slot_starts),
        )
        while (before := reached.sum()) and (reached & movable).sum() < size:
            distances += ~reached
            is_touched = np.logical_or.reduceat(reached[structure.scopes], structure.slot_starts[:-1])
            reached[structure.scopes[np.repeat(is_touched, arities)]] = True
            if reached.sum() == before:
                break
        distances += ~reached
    chosen = np.zeros_like(movable)
    chosen[np.argsort(np.where(movable, distances, np.inf))[:size]] = True
    return chosen
