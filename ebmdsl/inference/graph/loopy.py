"""The iterations of loopy belief propagation: min-sum for beta = inf, and sum-product otherwise.

This file decides the damping and when to stop. The `Sweeper` holds the messages, and has the kernel for one iteration.
The C back end has whole runs by the same rules, in kernels/sweep_methods.h.
A `Task` is a batch of factor graphs, one for each sample, and `chosen` is a bool mask of the samples to work on.
"""

import math
from collections.abc import Iterator

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.kernels.interface import Sweeper
from ebmdsl.inference.graph.task import Task

ITERATIONS, REWEIGHTED_ITERATIONS, TOLERANCE = 200, 100, 1e-4
# Damping slows down what would converge anyway, so by default it waits to see whether that happens.
UNDAMPED_ITERATIONS, LATER_DAMPING = 30, 0.5
# Reweighted messages may creep for long, which damping makes worse. So they are damped only once their change has
# failed to fall to this share of itself in so many iterations.
_LEAST_FALL, _WATCHED_ITERATIONS, _REWEIGHTED_DAMPING = 0.9, 5, 0.25


def converge(
    task: Task, sweeper: Sweeper, chosen: Array, beta: float, is_reweighted: bool = False
) -> tuple[Array, Array]:
    """Iterates until each chosen sample has converged or reached the limit. Returns which converged, and which are
    exact."""
    if is_reweighted:
        sweeper.reweight()
    if task.kernels.runs:
        return task.kernels.runs.loopy(sweeper, chosen, beta, task.effort)
    propagation = Propagation(task, sweeper, chosen, beta, is_reweighted)
    for _ in propagation.iterations():
        pass
    return propagation.converged, propagation.exact


class Propagation:
    """A run of loopy belief propagation, plain or tree-reweighted, on the chosen samples, a step at a time.

    `running`, `converged` and `exact` mark the samples as it goes. The messages stay in the sweeper.
    """

    def __init__(self, task: Task, sweeper: Sweeper, chosen: Array, beta: float, is_reweighted: bool = False) -> None:
        self._task, self._sweeper, self._beta = task, sweeper, beta
        self._is_reweighted, self.running = is_reweighted, chosen.copy()
        self.converged, self.exact = np.zeros_like(chosen), np.zeros_like(chosen)

    def iterations(self) -> Iterator[tuple[int, Array]]:
        """Yields each iteration's number, and the samples for which it was the last."""
        task, facts, options = self._task, self._sweeper.facts, self._task.options
        # Changes of messages are measured in these: a table's typical range for minima, and otherwise the temperature.
        units = facts.scale if self._beta == math.inf else np.full(len(self.running), 1 / self._beta)
        is_parallel = options.schedule == "parallel"
        limit = options.iterations or (REWEIGHTED_ITERATIONS if self._is_reweighted else ITERATIONS)
        tolerance = TOLERANCE if options.tolerance is None else options.tolerance
        rounding = 64 * np.finfo(task.graphs.energies.dtype).eps
        dampings = np.full(len(self.running), options.damping or 0.0)
        changes, earlier_changes = np.zeros(len(dampings)), np.full(len(dampings), np.inf)
        for number in range(1, limit + 1):
            for damping in np.unique(dampings[self.running]).tolist():
                active = self.running & (dampings == damping)
                found = self._sweeper.propagate(active, self._beta, damping, is_parallel, units)
                np.copyto(changes, found, where=active)
            # On a tree, the messages' fixed point is the exact answer, and one plain sweep reaches it.
            is_plain = (dampings == 0) & (not is_parallel)
            self.exact |= self.running & facts.is_forest & ((changes <= rounding) | is_plain)
            is_last = number == limit or task.seconds_left < 0
            np.copyto(self.converged, (changes <= tolerance) | self.exact, where=self.running)
            ending = self.running & (self.exact | (self.converged & ~facts.is_forest) | is_last)
            self.running &= ~ending
            yield number, ending
            if not self.running.any():
                return
            if options.damping is None and not self._is_reweighted and number == UNDAMPED_ITERATIONS:
                dampings[:] = LATER_DAMPING
            if options.damping is None and self._is_reweighted and number % _WATCHED_ITERATIONS == 0:
                dampings[changes > _LEAST_FALL * earlier_changes] = _REWEIGHTED_DAMPING
                earlier_changes = changes.copy()
