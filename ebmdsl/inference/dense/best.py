"""The best few settings of a large dense model's outputs, by best-first search over changes to one element at a time.

It starts from an approximate minimum, so its list is approximate too, and stays near that. A setting's *value* is its
energy with the latents minimised or summed out. A *task* is an energy with the labels that a query holds fixed.
"""

import heapq
from collections.abc import Callable

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.dense.conditionals import Conditioned, has_conditionals
from ebmdsl.inference.dense.state import State
from ebmdsl.inference.dense.task import Task
from ebmdsl.inference.dense.wiring import Group
from ebmdsl.inference.outcome import Outcome

_MOST_FURTHER_ROUNDS = 100  # beyond one for each setting, while a change still improves on the list


class _Search:
    """One sample's search. `found` has each setting that it has valued, with all its labels."""

    def __init__(self, count: int, is_output: Array) -> None:
        self._count, self._is_output = count, is_output
        self.found: list[tuple[float, Array]] = []
        self._seen: set[bytes] = set()
        # A heap of changes: the value that each should give, what it changes in `found`, where, and to what.
        self._frontier: list[tuple[float, int, int, int]] = []

    def add(self, value: float, labels: Array, changes: Array) -> None:
        """Records a setting. `changes`, [elements, values], says how far each change would move its value."""
        self._seen.add(labels[self._is_output].tobytes())
        self.found.append((value, labels))
        flat = changes.reshape(-1)
        for place in np.argsort(flat, kind="stable")[: self._count + len(self.found)].tolist():
            if value + flat[place] < np.inf:
                position, label = divmod(place, changes.shape[1])
                heapq.heappush(self._frontier, (value + float(flat[place]), len(self.found) - 1, position, label))

    def next_labels(self) -> Array | None:
        """The most promising setting that is new; None if none should make the list."""
        worst = heapq.nsmallest(self._count, (value for value, _ in self.found))[-1]
        while self._frontier and (len(self.found) < self._count or self._frontier[0][0] < worst):
            _, parent, position, label = heapq.heappop(self._frontier)
            (labels := self.found[parent][1].copy())[position] = label
            if labels[self._is_output].tobytes() not in self._seen:
                return labels
        return None


def best_near(task: Task, start: Outcome, count: int, beta: float, reduce: Callable[[Task], Outcome]) -> list[Outcome]:
    """Up to `count` outcomes, as in `Problem.best`. `reduce` gives a task's soft minimum at `beta`."""
    samples, is_output = task.energy.samples, ~task.wiring.latents[0]
    labels, methods = start.labels.reshape(samples, -1).copy(), set(start.approximations)
    searches = [_Search(count, is_output) for _ in range(samples)]
    running = np.flatnonzero(start.values < np.inf).tolist()
    for _ in range(count + _MOST_FURTHER_ROUNDS):
        if not running:
            break
        check_cancelled()
        outcome = reduce(at := Task(task.energy, None, np.where(is_output, labels, -1)))
        methods |= outcome.approximations
        labels = outcome.labels.reshape(samples, -1).copy() if beta == np.inf else labels
        changes = _changes(task, at, labels, beta)
        for sample in running:
            searches[sample].add(outcome.values[sample], labels[sample].copy(), changes[sample])
        following = {sample: searches[sample].next_labels() for sample in running}
        running = [sample for sample, own in following.items() if own is not None]
        for sample in running:
            labels[sample] = following[sample]
    lists = [sorted(search.found, key=lambda pair: pair[0])[:count] for search in searches]
    outcomes = [task.new_outcome() for _ in range(max(1, *map(len, lists)))]
    for rank, outcome in enumerate(outcomes):
        outcome.exact, outcome.converged, outcome.approximations = start.exact.copy(), start.converged.copy(), methods
        for sample, found in enumerate(lists):
            if rank < len(found):
                outcome.values[sample], outcome.labels.reshape(samples, -1)[sample] = found[rank]
    return outcomes


def _changes(task: Task, at: Task, labels: Array, beta: float) -> Array:
    """How far each other value of each output's element would move the value at `labels`: [samples, elements, values].

    It is inf for what `task` rules out. Latents that depend on each other are taken to keep their labels.
    """
    variables, samples = task.wiring.variables, task.energy.samples
    found = np.full((samples, task.wiring.size, max(variable.width for variable in variables)), np.inf)
    conditioned, state = Conditioned(at, beta).energies if has_conditionals(at) else None, State.of(task.energy, labels)
    for number, unary in task.unary.items():
        if not (variable := variables[number]).is_output:
            continue
        if conditioned:
            local = to_host(conditioned[variable.name]).reshape(samples, variable.elements, -1)
        else:
            local = to_host(state.local(Group(number, None), unary))[:, 0].transpose(0, 2, 1)
        is_own = labels[:, variable.positions, None] == np.arange(variable.width)
        is_excluded = is_own | (to_host(unary)[:, 0].transpose(0, 2, 1) == np.inf)
        gaps = local - np.where(is_own, local, 0).sum(2, keepdims=True)
        found[:, variable.positions, : variable.width] = np.where(is_excluded, np.inf, gaps)
    return found
