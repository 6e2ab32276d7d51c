"""Bucket elimination on the device: every method of `GraphKernels` but `sweeper`.

A *plan* is one sample's junction tree, and a *level* is its buckets at one depth. A *group* is a range of samples whose
messages fit in the device's memory together, and its *schedule* lays their plans out for the kernels. *Placed* means
copied to the device. Messages have one *layer*, or two if the question excludes some labels (the set `wrong`): one for
the configurations that agree with those labels so far, and one for those that have differed.
"""

import functools
import math
import time
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.elimination_configurations import add_labelled, labelled_energies
from ebmdsl.inference.graph.cuda.elimination_levels import CHUNK, MOST_THREADS
from ebmdsl.inference.graph.cuda.elimination_messages import Messages, PlacedQuestion
from ebmdsl.inference.graph.cuda.elimination_plans import levelled
from ebmdsl.inference.graph.cuda.elimination_schedule import schedule_for
from ebmdsl.inference.graph.kernels.interface import (
    Elimination,
    ExactPass,
    GraphGradient,
    GraphKernels,
    Graphs,
    Question,
    Shape,
)

_MASS_BYTES = 8  # a float64 marginal for each entry of a message, in the backward pass
_SCHEDULE_BYTES_A_WORD = 40  # a schedule's bytes for each int64 of its plans; most take under 30


@functools.cache
def _source(dtype: np.dtype[Any], layers: int) -> str:
    """The CUDA of elimination, for messages of 1 or 2 layers."""
    defines = f"#define LAYERS {layers}\n#define CHUNK {CHUNK}\n#define MOST_THREADS {MOST_THREADS}\n"
    return defines + specialised(dtype, "inference/graph/cuda/elimination.cu")


def sources(dtype: np.dtype[Any], labels: int) -> dict[str, str]:
    """By file name, the CUDA of elimination, with one layer and with two. It serves any number of labels."""
    return {"elimination.cu": _source(dtype, 1), "elimination_wrong.cu": _source(dtype, 2)}


class CudaElimination:
    """Variable elimination, with the buckets of one level of the junction trees running side by side."""

    dtype: np.dtype[Any]
    host: GraphKernels  # searches for orders of elimination, which is sequential

    def plan(self, shape: Shape, limit: float, cap: float, effort: float) -> Elimination:
        return levelled(self.host.plan(shape, limit, cap, effort), shape.counts)

    def cutset(self, shape: Shape, bits: float, seed: int) -> Array:
        return self.host.cutset(shape, bits, seed)

    def eliminate(self, graphs: Graphs, question: Question, beta: float, seconds: float, keep: bool) -> ExactPass:
        deadline, device = time.monotonic() + seconds, the_device()
        placed, has_labels = self._placed(graphs, question, beta), beta == math.inf or question.minimised is not None
        labels = np.maximum(question.fixed, 0)[None]
        values, labels, kept = self._solve(placed, question, deadline, labels, has_labels, None, keep)

        def backward(weights: Array, gradient: GraphGradient) -> bool:
            weights = np.where(_has_plan(question), weights, 0)
            if beta == math.inf:  # the marginals of a minimum mark one configuration
                self.add_configuration(graphs, labels[0], weights, gradient)
                return True
            placed_weights = device.put(weights, np.float64)
            add_labelled(placed.source, graphs, placed.fixed, placed_weights, gradient)
            if kept:
                return kept.pop().pass_down(placed_weights, gradient, deadline)
            groups = self._groups(question, has_masses=True)

            def pass_both_ways(group: slice) -> bool:
                messages = _messages(placed, question, group, len(groups) == 1)
                return messages.pass_up(deadline) and messages.pass_down(placed_weights, gradient, deadline)

            return all(pass_both_ways(group) for group in groups if weights[group].any())

        return ExactPass(values, labels[0], backward)

    def draw(self, graphs: Graphs, question: Question, beta: float, seeds: Array) -> Array:
        labels = np.tile(np.maximum(question.fixed, 0), (len(seeds), 1))
        if not labels.size:
            return labels
        placed, placed_seeds = self._placed(graphs, question, beta), the_device().put(seeds, np.uint64)
        # No deadline; it traces the labels back, and keeps no messages.
        return self._solve(placed, question, math.inf, labels, True, placed_seeds, False)[1]

    def energies(self, graphs: Graphs, active: Array, labels: Array) -> Array:
        energies = labelled_energies(_source(self.dtype, 1), graphs, active, the_device().put(labels, np.int32))
        return np.where(active, energies, np.inf)

    def add_configuration(self, graphs: Graphs, labels: Array, weights: Array, gradient: GraphGradient) -> None:
        put = the_device().put
        add_labelled(_source(self.dtype, 1), graphs, put(labels, np.int32), put(weights, np.float64), gradient)

    def _placed(self, graphs: Graphs, question: Question, beta: float) -> PlacedQuestion:
        assert graphs.energies.dtype == self.dtype and (graphs.weights is None or graphs.weights.dtype == self.dtype)
        return PlacedQuestion.of(_source(self.dtype, question.layers), graphs, question, beta)

    def _solve(
        self,
        placed: PlacedQuestion,
        question: Question,
        deadline: float,
        labels: Array,
        has_labels: bool,
        seeds: Array | None,
        keep: bool,
    ) -> tuple[Array, Array, list[Messages]]:
        """Eliminates group by group. Returns the soft minima [samples], the labels and the kept messages.

        With `has_labels`, it fills in `labels` [draws, variables] for the samples whose values are finite: the best
        ones, or with `seeds` random ones. With `keep`, the list holds the messages if there is only one group.
        """
        traced = the_device().put(labels, np.int32) if has_labels else None
        values, groups, kept = np.zeros(len(question.plans)), self._groups(question, keep), []
        for group in groups:
            messages = _messages(placed, question, group, len(groups) == 1)
            if not messages.pass_up(deadline):
                values[group.start :] = np.nan
                break
            if traced is not None:
                messages.trace_back(traced, seeds)
            values += messages.values()
            if keep and len(groups) == 1:
                kept.append(messages)
            del messages  # to free memory for the next group's
        has_plan = _has_plan(question)
        values = np.where(has_plan, values + labelled_energies(placed.source, placed.graphs, has_plan, placed.fixed), 0)
        if traced is not None:
            labels = np.where((values < np.inf)[placed.graphs.structure.segment_ids], to_host(traced), labels)
        return values, labels, kept

    def _groups(self, question: Question, has_masses: bool) -> list[slice]:
        """The groups. `has_masses` leaves room for marginals. A sample that does not fit alone is still tried."""
        entry_bytes = question.layers * (self.dtype.itemsize + has_masses * _MASS_BYTES)
        needs = [
            plan.entries * entry_bytes + len(plan.buckets.words) * _SCHEDULE_BYTES_A_WORD if plan else 0
            for plan in question.plans
        ]
        # A power of two seldom changes from call to call, so the groups' schedules can be used again.
        budget = 1 << max(int(0.9 * the_device().free_bytes), 1).bit_length() - 1
        totals, done, groups = np.cumsum([0, *needs]), 0, []
        while totals[done] < totals[-1]:
            first = int(np.searchsorted(totals, totals[done], "right")) - 1
            done = max(first + 1, int(np.searchsorted(totals, totals[first] + budget, "right")) - 1)
            groups.append(slice(first, done))
        return groups


def _has_plan(question: Question) -> Array:
    return np.array([plan is not None for plan in question.plans], bool)


def _messages(placed: PlacedQuestion, question: Question, group: slice, is_only_group: bool) -> Messages:
    schedule = schedule_for(placed.graphs.structure, question.plans[group], group.start, placed.layers)
    return Messages(placed, schedule, is_only_group)
