"""Improving one graph's best configuration for as long as there is time, by exact moves of many variables at once.

A move clamps a random cutset, and elimination finds the best labels of all the rest. A trial starts from annealing, or
from TRW-S or a move on perturbed energies, and moves until that stops helping. It is then fused with the best so far,
by a move among the variables where the two differ. Trials are seeded, so threads change only how many fit in the time.

A `Task` here holds one graph, so its arrays by sample have one entry. `task.fixed` is each variable's clamped label, or
-1. An `Outcome` holds the best labels, their energy (`values`) and a lower bound. The bits of a message are log2 of its
entries.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import run_each
from ebmdsl.inference.graph import exact, minimum
from ebmdsl.inference.graph.elimination_plans import Planner
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import Inference

# Memory. A move of marginal MAP asks for at least 8 times the first, and the mini-bucket bound gets the second.
_MOVE_MEGABYTES, _BOUND_MEGABYTES = 0.25, 32
_PATIENCE = 30  # moves of the minimised variables without a gain
# The bits of a move's largest message are drawn from these. Below them, planning costs more than elimination.
_MOVE_BITS = range(12, 18)
_BITS_ABOVE_THE_MEAN = 2  # most messages are far smaller than the largest
# A move's messages hold about this many entries in all, or the second number for each variable if that is more.
_MOVE_ENTRIES, _LEAST_MEAN_ENTRIES = 1 << 21, 64
_IDLE_MOVES, _MOST_MOVES = 4, 30  # a trial ends after so many moves in a row with no gain, or so many in all
_TRIALS_A_ROUND, _ROUNDS_WITHOUT_A_LIMIT = 6, 2
_FEWEST_SWEEPS, _MOST_DOUBLINGS = 50, 6  # of annealing; each round allows one more doubling
_RELAXATION_ITERATIONS, _REPAIR_EFFORT = 30, 10**6  # of TRW-S; table entries that backtracking may read


def improve_minimum(task: Task, outcome: Outcome) -> None:
    """Improves the outcome of a single graph in place, until it is proven or the task's deadline passes."""
    if not outcome.exact[0] and task.seconds_left > 0:
        minimum.mini_buckets(minimum.MapSearch(task.using(Inference(memory=_BOUND_MEGABYTES)), outcome, task.everyone))
    seeds, alone = np.random.SeedSequence(task.options.seed), dataclasses.replace(task, threads=1)
    for number in itertools.count() if task.deadline < math.inf else range(_ROUNDS_WITHOUT_A_LIMIT):
        if outcome.exact[0] or task.seconds_left < 0:
            return
        streams = list(map(np.random.default_rng, seeds.spawn(_TRIALS_A_ROUND)))
        trial = functools.partial(_trial, alone, outcome, number)
        for found, random in zip(run_each(trial, list(enumerate(streams)), task.threads), streams, strict=True):
            _fuse(alone, outcome, found, random)
        outcome.settle(outcome.values <= outcome.bounds)
        outcome.approximations.add("a search from many starts")


def _trial(task: Task, best: Outcome, round_number: int, numbered: tuple[int, np.random.Generator]) -> Outcome:
    """One start, improved by moves. `numbered` is the trial's number in its round, and its generator.

    The number modulo 3 picks the start: annealing (2), TRW-S on perturbed energies (1), or a perturbed move from `best`
    (0). A start that breaks a hard constraint falls back on the next of those.
    """
    (number, random), trial = numbered, task.new_outcome()
    if number % 3 == 2 and task.seconds_left > 0:
        sweeps = _FEWEST_SWEEPS << int(random.integers(min(round_number, _MOST_DOUBLINGS) + 1))
        options = Inference(iterations=sweeps, seed=_seed(random))
        minimum.anneal(minimum.MapSearch(task.using(options), trial, task.everyone))
    if number % 3 and trial.values[0] == math.inf and task.seconds_left > 0:
        perturbed = _perturbed(task, random).using(Inference(iterations=_RELAXATION_ITERATIONS))
        minimum.trws(search := minimum.MapSearch(perturbed, trial, task.everyone))
        minimum.find_possible(search, _REPAIR_EFFORT)
    if trial.values[0] == math.inf:
        trial.labels[:] = best.labels
        if (number or round_number) and task.seconds_left > 0:
            _move(_perturbed(task, random), trial, task.fixed < 0, random)
    trial.values = task.kernels.energies(task.graphs, task.everyone, trial.labels)
    idle = 0
    for _ in range(_MOST_MOVES):
        if idle == _IDLE_MOVES or task.seconds_left < 0:
            break
        idle = 0 if _move(task, trial, task.fixed < 0, random) else idle + 1
    return trial


def _perturbed(task: Task, random: np.random.Generator) -> Task:
    """The task with Gumbel noise on the unary energies, from a little to a few times a table's typical range."""
    size = task.sweeper(task.everyone).facts.scale[0] * 2 ** random.uniform(-3, 1)
    return task.adding(size * random.gumbel(size=task.structure.value_starts[-1]))


def _fuse(task: Task, best: Outcome, other: Outcome, random: np.random.Generator) -> None:
    """A fusion move: leaves in `best` a configuration at least as good as either."""
    differs = best.labels != other.labels
    task.adopt(best, other.values < best.values, other.values, other.labels)
    if differs.any() and other.values[0] < math.inf and task.seconds_left > 0:
        _move(task, best, differs, random)


def _move(task: Task, best: Outcome, movable: Array, random: np.random.Generator) -> bool:
    """Clamps a random cutset and minimises exactly over the rest. Returns whether that gained more than rounding."""
    planner = Planner(task.structure, task.kernels, effort=0)
    bits = min(float(random.choice(_MOVE_BITS)), _most_bits(task, max(int(movable.sum()), 1)))
    held = ~movable | task.kernels.cutset(planner.shape(0, movable, np.zeros_like(movable)), bits, _seed(random))
    narrowed = dataclasses.replace(task, planner=planner).holding(np.where(held, best.labels, -1))
    moved = task.new_outcome()
    if exact.eliminate(narrowed, moved, task.everyone, math.inf)[0] or moved.values[0] == math.inf:
        return False
    values = task.kernels.energies(task.graphs, task.everyone, moved.labels)
    has_gained = bool(values[0] + 1e-9 * abs(values[0]) < best.values[0])
    task.adopt(best, values <= best.values, values, moved.labels)
    return has_gained


def _most_bits(task: Task, variables: int) -> float:
    """The limit on a move's largest message. A large graph gains more from many narrow moves than a few wide ones."""
    entries = min(task.most_entries, max(_MOVE_ENTRIES, _LEAST_MEAN_ENTRIES * variables))
    return math.log2(entries / variables) + _BITS_ABOVE_THE_MEAN


def _seed(random: np.random.Generator) -> int:
    return int(random.integers(2**63))


def improve_mixed(task: Task, outcome: Outcome, is_minimised: Array, beta: float, start: Array, entries: int) -> None:
    """Improves a marginal MAP outcome in place, by block coordinate descent on the variables that `is_minimised`.

    `start` holds further labels to try. With the minimised variables clamped, summing out the others takes messages of
    this many `entries`.
    """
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


def _move_blocks(task: Task, best: Outcome, minimised: Array, beta: float, random: np.random.Generator) -> None:
    """Frees as many variables as elimination can take, and holds the others, until that stops helping."""
    movable = (task.fixed < 0) & minimised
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
    """Marks `size` movable variables: those nearest to a random one, or, half the time, any at random."""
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
