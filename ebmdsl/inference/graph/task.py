"""A batch of graphs to solve, with all that every method needs."""

import dataclasses
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.inference.graph.elimination_plans import Planner
from ebmdsl.inference.graph.kernels.interface import GraphKernels, Graphs, Structure, Sweeper
from ebmdsl.inference.options import Inference
from ebmdsl.inference.outcome import Outcome

# The sweeping kernels keep a few rows of this many numbers on the stack.
MOST_SWEPT_VALUES = 8192


@dataclass(frozen=True)
class Task:
    graphs: Graphs
    kernels: GraphKernels
    planner: Planner
    options: Inference
    where: Callable[[int], str]  # names a sample
    fixed: Array  # see `holding`
    is_running_total: Array  # marks the variables that only add others up
    deadline: float = math.inf  # on the clock of `time.monotonic`
    threads: int = 1  # that may work on one sample
    called_off: threading.Event | None = None  # another thread may end the time early
    is_widened: bool = False  # the energies of a float32 model are in float64, for their digits

    @staticmethod
    def nothing_fixed(structure: Structure) -> Array:
        return np.where(structure.counts == 1, np.int32(0), np.int32(-1))

    @property
    def structure(self) -> Structure:
        return self.graphs.structure

    @property
    def everyone(self) -> Array:
        return np.ones(self.structure.samples, bool)

    @property
    def seconds_left(self) -> float:
        return -1 if self.called_off and self.called_off.is_set() else self.deadline - time.monotonic()

    @property
    def most_entries(self) -> float:
        """Of one sample's messages. They count in the model's own type, so that widening changes no plan."""
        return self.options.megabytes * 2**20 / (4 if self.is_widened else self.graphs.energies.itemsize)

    @property
    def own_energies(self) -> Array:
        return to_host(self.graphs.energies[: int(self.structure.value_starts[-1])])

    def holding(self, labels: Array) -> "Task":
        """With the labels that are not negative held fixed as well."""
        return dataclasses.replace(self, fixed=np.where(labels >= 0, labels, self.fixed).astype(np.int32))

    def with_fixed(self, labels: Array) -> Array:
        """The labels, with the fixed ones in their places."""
        return np.where(self.fixed >= 0, self.fixed, labels)

    def forbidding(self, entries: Array) -> "Task":
        """With some of the variables' own energies made inf."""
        energies = self.graphs.energies.copy()
        energies[sent_to(energies, entries)] = np.inf
        return dataclasses.replace(self, graphs=dataclasses.replace(self.graphs, energies=energies))

    def adding(self, own_energies: Array) -> "Task":
        """With more energy for each variable's values."""
        energies = self.graphs.energies.copy()
        energies[: len(own_energies)] += sent_to(energies, own_energies.astype(energies.dtype))
        return dataclasses.replace(self, graphs=dataclasses.replace(self.graphs, energies=energies))

    def using(self, options: Inference) -> "Task":
        return dataclasses.replace(self, options=options)

    def new_outcome(self) -> Outcome:
        return Outcome.unknown(self.structure.samples, np.maximum(self.fixed, 0))

    def adopt(self, outcome: Outcome, chosen: Array, values: Array, labels: Array) -> None:
        np.copyto(outcome.values, values, where=chosen)
        np.copyto(outcome.labels, labels, where=chosen[self.structure.segment_ids])

    def sweeper(self, chosen: Array) -> Sweeper:
        too_many = self.structure.any_in_sample(self.structure.counts > MOST_SWEPT_VALUES)
        problem = f"approximate inference takes variables of at most {MOST_SWEPT_VALUES} values"
        self.refuse(too_many, problem, "use exact inference, with more memory if it needs that")
        return self.kernels.sweeper(self.graphs, self.fixed, chosen, self.threads)

    def require_single_moves(self, chosen: Array, method: str) -> None:
        blocked = chosen & self.structure.any_in_sample(self.is_running_total)
        problem = f"{method} changes one variable at a time, which a factor over a long sum of variables blocks"
        self.refuse(blocked, problem, "use exact inference, loopy or trws")

    def refuse(self, samples: Array, problem: str, hint: str) -> None:
        for sample in np.flatnonzero(samples)[:1]:
            raise PlanError([Diagnostic(f"{self.where(sample)}: {problem}", None, hint)])

    def least_own(self, energies: Array) -> tuple[Array, Array]:
        """For each variable, the least of some numbers laid out like its own energies, and the first label with it."""
        starts = self.structure.value_starts
        if len(starts) == 1:
            return np.zeros(0), np.zeros(0, np.int32)
        least = np.minimum.reduceat(energies[: starts[-1]], starts[:-1])
        places = np.flatnonzero(energies[: starts[-1]] == np.repeat(least, self.structure.counts))
        return least, (places[np.searchsorted(places, starts[:-1])] - starts[:-1]).astype(np.int32)
