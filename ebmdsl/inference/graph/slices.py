"""Elimination of one large graph in *slices*: one for each setting of a few variables that most messages span.

This is cutset conditioning. A slice's messages are many times smaller than the whole graph's, and all slices use the
same memory in turn. That saves more on fresh pages than it adds in repeated work, and threads can share the slices.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import run_shares
from ebmdsl.inference.graph.kernels.interface import Elimination, ExactPass, GraphGradient, Question
from ebmdsl.inference.graph.task import Task

# The C library keeps less than this for its next use, so that it is seldom fresh.
_LEAST_SLICED_BYTES = 32 << 20
_SMALL_SLICE_BYTES = 4 << 20  # a slice that fits in the cache is not cut again
_SPARE_ENTRIES = 32  # for each bucket of a plan: recycled messages are padded to whole vectors


@dataclass(frozen=True)
class Slices:
    """The slices of a task that has a single sample."""

    task: Task
    plan: Elimination  # of each slice
    variables: Array  # the numbers of those that a slice clamps

    @staticmethod
    def of(task: Task, plan: Elimination) -> "Slices | None":
        """None if `plan` is as quick whole. It has buckets, of which none is split."""
        entry_bytes = task.graphs.energies.itemsize
        if task.structure.samples > 1 or plan.entries * entry_bytes < _LEAST_SLICED_BYTES:
            return None
        shape = task.planner.shape(0, task.fixed < 0, np.zeros(len(task.fixed), bool))
        sliced, is_clamped = task.kernels.sliced(shape, plan, _SMALL_SLICE_BYTES / entry_bytes)
        return Slices(task, sliced, np.flatnonzero(is_clamped)) if is_clamped.any() else None

    @property
    def fitting_at_once(self) -> int:
        """How many slices' messages the task's memory holds."""
        return int(self.task.options.megabytes * 2**20 / (self.plan.entries * self.task.graphs.energies.itemsize))

    def eliminate(self, beta: float) -> ExactPass:
        """As `GraphKernels.eliminate`. The backward pass eliminates each slice again."""
        task = self.task
        settings = list(itertools.product(*map(range, task.structure.counts[self.variables])))
        threads = max(min(task.threads, self.fitting_at_once), 1)

        def forward(share: Sequence[tuple[int, ...]]) -> list[tuple[float, Array]]:
            return [(each.values[0], each.labels) for each in map(self._solver(beta, keep=False), share)]

        results = list(itertools.chain.from_iterable(run_shares(forward, settings, threads)))
        values = np.array([value for value, _ in results])
        best = int(values.argmin())  # or the first NaN, if time ran out
        value, probabilities = values[best], np.zeros(len(values))
        if beta < math.inf and value < math.inf:
            probabilities = np.exp(beta * (value - values))
            value -= math.log(probabilities.sum()) / beta
            probabilities /= probabilities.sum()

        def backward(weights: Array, gradient: GraphGradient) -> bool:
            def summed(share: Sequence[int]) -> tuple[GraphGradient, bool]:
                solve, part = self._solver(beta, keep=True), GraphGradient.zeros(task.graphs, gradient.has_tables)
                passes = ((solve(settings[n]), weights * probabilities[n]) for n in share)
                return part, all(each.values[0] < math.inf and each.backward(weight, part) for each, weight in passes)

            parts = run_shares(summed, np.flatnonzero(weights * probabilities).tolist(), threads)
            for part, _ in parts:
                gradient.energies[:] += part.energies
                if gradient.weights is not None:
                    gradient.weights[:] += part.weights
            return all(had_time for _, had_time in parts)

        return ExactPass(np.array([value]), results[best][1], backward)

    def _solver(self, beta: float, keep: bool) -> Callable[[tuple[int, ...]], ExactPass]:
        """A function that eliminates a slice, given its labels. Each call overwrites the messages of the last."""
        task = self.task
        workspace = np.empty(self.plan.entries + _SPARE_ENTRIES * (len(task.fixed) + 1), task.graphs.energies.dtype)

        def solve(setting: tuple[int, ...]) -> ExactPass:
            fixed = task.fixed.copy()
            fixed[self.variables] = setting
            question = Question([self.plan], fixed, workspace=workspace)
            return task.kernels.eliminate(task.graphs, question, beta, task.seconds_left, keep)

        return solve
