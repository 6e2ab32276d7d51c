"""A batch of graphs to solve, with all that every method needs.

Each sample of data has a factor graph, and the variables of all are numbered in one row. A *label* is the index of a
variable's value. `graphs.energies` is one flat array: all unary energies, and then the factors' tables. A *running
total* is an auxiliary variable that holds a partial sum of other variables, to which hard constraints tie it.
"""

import dataclasses
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.inference.graph.elimination_plans import Planner
from ebmdsl.inference.graph.kernels.interface import Effort, GraphKernels, Graphs, Structure, Sweeper
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import Inference

# The most values of a variable in the approximate methods, whose kernels keep a few such rows on the stack.
MOST_SWEPT_VALUES = 8192


@dataclass(frozen=True)
class Task:
    """Some samples' factor graphs, with the labels that are clamped, the options and the deadline.

    Methods take a task and a mask of the `chosen` samples. A task never changes; its methods return altered copies.
    """

    graphs: Graphs
    kernels: GraphKernels
    planner: Planner  # finds and caches elimination orders
    options: Inference
    where: Callable[[int], str]  # names a sample, from its index, in an error message
    fixed: Array  # each variable's clamped label, or -1
    is_running_total: Array  # marks the variables that only add others up
    deadline: float = math.inf  # on the clock of `time.monotonic`
    threads: int = 1  # that may work on one sample
    cancelled: Array | None = None  # bool [1], which another thread may set to end the time early
    is_widened: bool = False  # the energies of a float32 model are in float64, for their digits

    @staticmethod
    def nothing_fixed(structure: Structure) -> Array:
        """The value of `fixed` that clamps only the variables with a single value."""
        return np.where(structure.counts == 1, np.int32(0), np.int32(-1))

    @property
    def structure(self) -> Structure:
        """The graphs' variables and scopes, without their tables."""
        return self.graphs.structure

    @property
    def everyone(self) -> Array:
        """The mask that chooses every sample."""
        return np.ones(self.structure.samples, bool)

    @property
    def seconds_left(self) -> float:
        """Until the deadline; negative once it has passed, or the task is cancelled."""
        return -1 if self.cancelled is not None and self.cancelled[0] else self.deadline - time.monotonic()

    @property
    def effort(self) -> Effort:
        """The options and the time that is left, for a whole run of a method."""
        return Effort(self.options, self.seconds_left, self.cancelled)

    @property
    def most_entries(self) -> float:
        """The limit on one sample's messages. They count in the model's dtype, so that float64 changes no plan."""
        return self.options.megabytes * 2**20 / (4 if self.is_widened else self.graphs.energies.itemsize)

    @property
    def unary_energies(self) -> Array:
        """The energy of each value of each variable, in one row on the host."""
        return to_host(self.graphs.energies[: int(self.structure.value_starts[-1])])

    def holding(self, labels: Array) -> "Task":
        """A copy in which the labels that are not negative are clamped as well."""
        return dataclasses.replace(self, fixed=np.where(labels >= 0, labels, self.fixed).astype(np.int32))

    def with_fixed(self, labels: Array) -> Array:
        """The labels, with the fixed ones in their places."""
        return np.where(self.fixed >= 0, self.fixed, labels)

    def forbidding(self, entries: Array) -> "Task":
        """A copy in which these entries of the unary energies are inf."""
        energies = self.graphs.energies.copy()
        energies[sent_to(energies, entries)] = np.inf
        return dataclasses.replace(self, graphs=dataclasses.replace(self.graphs, energies=energies))

    def adding(self, unary_energies: Array) -> "Task":
        """A copy with these added to the unary energies."""
        energies = self.graphs.energies.copy()
        energies[: len(unary_energies)] += sent_to(energies, unary_energies.astype(energies.dtype))
        return dataclasses.replace(self, graphs=dataclasses.replace(self.graphs, energies=energies))

    def using(self, options: Inference) -> "Task":
        """A copy with other options."""
        return dataclasses.replace(self, options=options)

    def with_kernels_built(self, only_trws: bool = False) -> "Task":
        """Builds the kernels now if there is a deadline, which the copy has later by the time that this took."""
        if self.deadline == math.inf:
            return self
        before, labels = time.monotonic(), int(self.structure.counts.max(initial=1))
        may_sweep = 1 < labels <= MOST_SWEPT_VALUES
        self.kernels.build_ahead(labels if may_sweep else 0, self.threads, only_trws)
        # A device builds its kernels at their first launch.
        self.kernels.energies(self.graphs, ~self.everyone, np.zeros_like(self.fixed))
        if may_sweep:
            self.sweeper(~self.everyone)
        return dataclasses.replace(self, deadline=self.deadline + time.monotonic() - before)

    def new_outcome(self) -> Outcome:
        """An outcome in which no sample is solved yet."""
        return Outcome.unknown(self.structure.samples, np.maximum(self.fixed, 0))

    def adopt(self, outcome: Outcome, chosen: Array, values: Array, labels: Array) -> None:
        """Copies the chosen samples' values and labels into the outcome."""
        np.copyto(outcome.values, values, where=chosen)
        np.copyto(outcome.labels, labels, where=True if chosen.all() else chosen[self.structure.segment_ids])

    def sweeper(self, chosen: Array) -> Sweeper:
        """The kernels of the approximate methods, set up for the chosen samples."""
        too_many = self.structure.any_in_sample(self.structure.counts > MOST_SWEPT_VALUES)
        problem = f"approximate inference takes variables of at most {MOST_SWEPT_VALUES} values"
        self.refuse(too_many, problem, "use exact inference, with more memory if it needs that")
        return self.kernels.sweeper(self.graphs, self.fixed, chosen, self.threads)

    def require_single_moves(self, chosen: Array, method: str) -> None:
        """Raises a PlanError if running totals would block a method that changes one variable at a time."""
        blocked = chosen & self.structure.any_in_sample(self.is_running_total)
        problem = f"{method} changes one variable at a time, which a factor over a long sum of variables blocks"
        hint = "use exact inference, with more memory if it needs that; or, for minima and marginals, loopy"
        self.refuse(blocked, problem, hint)

    def refuse(self, samples: Array, problem: str, hint: str) -> None:
        """Raises a PlanError that names the first marked sample, if there is one."""
        if samples.any():
            raise PlanError([Diagnostic(f"{self.where(int(samples.argmax()))}: {problem}", None, hint)])

    def min_by_variable(self, energies: Array) -> tuple[Array, Array]:
        """For numbers laid out like the unary energies: each variable's minimum, and the first label that has it."""
        starts = self.structure.value_starts
        if len(starts) == 1:
            return np.zeros(0), np.zeros(0, np.int32)
        least = np.minimum.reduceat(energies[: starts[-1]], starts[:-1])
        places = np.flatnonzero(energies[: starts[-1]] == np.repeat(least, self.structure.counts))
        return least, (places[np.searchsorted(places, starts[:-1])] - starts[:-1]).astype(np.int32)
