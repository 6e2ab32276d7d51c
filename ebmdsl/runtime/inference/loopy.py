"""The iterations of loopy belief propagation, for minima and soft minima alike."""

import math
from collections.abc import Iterator

import numpy as np

from ebmdsl.kernels.graph.interface import Sweeper
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.inference.task import Task

ITERATIONS, TOLERANCE = 200, 1e-4
# Damping slows down what would converge anyway, so by default it waits to see whether that happens.
_UNDAMPED_ITERATIONS, _LATER_DAMPING = 30, 0.5


class Propagation:
    def __init__(self, task: Task, sweeper: Sweeper, chosen: Array, beta: float) -> None:
        self._task, self._sweeper, self._beta = task, sweeper, beta
        self.running = chosen.copy()
        self.converged, self.exact = np.zeros_like(chosen), np.zeros_like(chosen)

    def iterations(self) -> Iterator[tuple[int, Array]]:
        """Yields each iteration's number, and the samples for which it was the last."""
        task, facts, options = self._task, self._sweeper.facts, self._task.options
        units = facts.scale if self._beta == math.inf else np.full(len(self.running), 1 / self._beta)
        is_parallel, limit = options.schedule == "parallel", options.iterations or ITERATIONS
        tolerance = TOLERANCE if options.tolerance is None else options.tolerance
        rounding = 64 * np.finfo(task.graphs.energies.dtype).eps
        for number in range(1, limit + 1):
            damping = options.damping
            if damping is None:
                damping = _LATER_DAMPING if number > _UNDAMPED_ITERATIONS else 0.0
            changes = self._sweeper.propagate(self.running, self._beta, damping, is_parallel, units)
            # On a tree, the messages' fixed point is the exact answer, and one plain sweep reaches it.
            self.exact |= self.running & facts.is_forest & ((changes <= rounding) | (not is_parallel and not damping))
            is_last = number == limit or task.seconds_left < 0
            np.copyto(self.converged, (changes <= tolerance) | self.exact, where=self.running)
            ending = self.running & (self.exact | (self.converged & ~facts.is_forest) | is_last)
            self.running &= ~ending
            yield number, ending
            if not self.running.any():
                return

    def run(self) -> "Propagation":
        for _ in self.iterations():
            pass
        return self
