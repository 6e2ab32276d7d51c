"""Launches the kernels of bucket elimination (elimination.cu) for a group of samples, and holds their messages.

A *group* is a range of samples whose messages fit in the device's memory together. A *level* is all buckets at one
depth of the junction trees, and a *stage* is the levels that one launch runs. In a stage, a *track* is the work of one
block, or of a few that share it: a sequence of *steps*, each some buckets of one level, with a barrier after each.

`device.put` copies a host array to the device, and `device.fixed` does so only once for an array that never changes.
The latter has nothing to do with the fixed (clamped) labels of a question.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.cuda.device import block_size, the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.elimination_configurations import gradient_arguments, graph_arguments
from ebmdsl.inference.graph.cuda.elimination_levels import MOST_THREADS, Stage
from ebmdsl.inference.graph.cuda.elimination_schedule import Schedule
from ebmdsl.inference.graph.kernels.interface import GraphGradient, Graphs, Question

# For a wide stage, which is one level that many blocks share: a block's threads, and the most blocks a multiprocessor.
_WIDE_THREADS, _BLOCKS_A_PROCESSOR = 256, 32


@dataclass(frozen=True)
class PlacedQuestion:
    """A query for elimination (`Question`) and its graphs, copied to the device. All groups of samples share it."""

    source: str  # the CUDA to run
    graphs: Graphs
    beta: float  # the inverse temperature; inf for a minimum
    layers: int  # the copies of each message: 1, or with `avoided` 2, for "agrees so far" and "has differed"
    fixed: Array  # int32 [variables]: each one's clamped label, or a negative number if it is free
    avoided: Array | None  # int8, like the unary energies: only configurations with an unmarked value count
    minimised: Array | None  # int8 [variables]: 1 for those that take a minimum whatever beta is
    factor_at: Array  # int64 [factors]: in `graphs.energies`, its first entry that agrees with the fixed labels

    @staticmethod
    def of(source: str, graphs: Graphs, question: Question, beta: float) -> "PlacedQuestion":
        """Copies the question to the device. `source` is the CUDA to run."""
        device, factors = the_device(), int(graphs.structure.factor_starts[-1])
        fixed, factor_at = device.put(question.fixed, np.int32), device.cupy.empty(factors, np.int64)
        avoided = None if question.avoided is None else device.put(question.avoided, np.int8)
        minimised = None if question.minimised is None else device.put(question.minimised, np.int8)
        arguments = (np.int64(factors), *graph_arguments(graphs), fixed, factor_at)
        device.launch_each(source, "ebm_place_factors", factors, *arguments)
        return PlacedQuestion(source, graphs, beta, question.layers, fixed, avoided, minimised, factor_at)


class Messages:
    """The junction trees' messages for a group of samples that fits in the device's memory."""

    def __init__(self, question: PlacedQuestion, schedule: Schedule, is_only_group: bool) -> None:
        device, levels, graphs = the_device(), schedule.levels, question.graphs
        self._device, self._question, self._schedule = device, question, schedule
        dtype, buckets = graphs.energies.dtype, len(schedule.buckets)
        # The schedules of groups that take turns would crowd each other out if they stayed on the device.
        self._send = device.fixed if is_only_group else device.put
        # The buckets, the tables that each adds up, how to index those, and the axes of each bucket's message.
        tables = (schedule.buckets, schedule.inputs, schedule.runs, schedule.axes)
        # The arguments that every kernel takes, in the order of the macro FOREST_PARAMETERS in elimination_tables.cuh.
        self._forest = (
            *(self._send(table, np.int64) for table in (*tables, levels.first_threads, levels.steps, levels.tracks)),
            *(graphs.energies, graphs.weights, question.factor_at, question.avoided, question.minimised),
            np.float64(question.beta),
            device.cupy.empty(schedule.entries * question.layers, dtype),  # the messages
            device.cupy.empty(buckets, dtype),  # the minimum of each bucket's unary energies
            device.cupy.empty(buckets, f"i{dtype.itemsize}"),  # the minimum of its message, as an integer for atomicMin
        )

    def pass_up(self, deadline: float) -> bool:
        """Computes the messages from the leaves to the roots. Returns whether it ended before the deadline."""
        buckets = len(self._schedule.buckets)
        self._device.launch_each(self._question.source, "ebm_open_buckets", buckets, np.int64(buckets), *self._forest)
        return self._pass("ebm_pass_up", reversed(self._schedule.levels.stages), deadline)

    def values(self) -> Array:
        """Each sample's soft minimum, less the terms that read only fixed variables; 0 outside the group."""
        # `spans` cuts each sample's list of buckets into ranges, and a warp adds up the buckets of one range.
        bucket_rows = self._send(self._schedule.places, np.int64)
        return self._schedule.spans.add_up(self._question.source, "ebm_values", *self._forest, bucket_rows)

    def pass_down(self, weights: Array, gradient: GraphGradient, deadline: float) -> bool:
        """Adds the marginals, times `weights` [samples], to the gradient. Returns whether it met the deadline."""
        # The marginal probability of each entry of each message.
        masses = self._device.cupy.zeros(self._schedule.entries * self._question.layers, np.float64)
        arguments = (masses, weights, *gradient_arguments(gradient))
        return self._pass("ebm_pass_down", self._schedule.levels.stages, deadline, *arguments)

    def trace_back(self, labels: Array, seeds: Array | None) -> None:
        """Fills in the free variables' `labels` [draws, variables]: the best, or with `seeds` [draws, samples] random.

        Both arrays are on the device.
        """
        (draws, variables), lanes = labels.shape, self._schedule.traceback_lanes
        has_avoided = self._question.layers == 2
        # For each bucket, whether the labels chosen in its subtree must differ from the avoided ones.
        has_differed = self._device.cupy.zeros(len(self._schedule.buckets), np.int8) if has_avoided else None
        structure = self._question.graphs.structure
        sizes, starts = (draws, variables, structure.samples), self._device.fixed(structure.starts, np.int64)
        arguments = (np.int32(lanes), *map(np.int64, sizes), starts, seeds, labels, has_differed)
        for stage in self._schedule.levels.stages:
            # Draws do not wait for each other, so even the blocks of one track can share them out.
            draws_a_block = min(draws, max(1, _WIDE_THREADS // (stage.buckets * lanes)))
            threads, copies = stage.buckets * lanes * draws_a_block, math.ceil(draws / draws_a_block)
            self._launch("ebm_trace_back", stage, threads, copies, np.int64(draws_a_block), *arguments)

    def _pass(self, name: str, stages: Iterable[Stage], deadline: float, *arguments: Any) -> bool:
        """Launches the kernel `name` for each stage in turn. Returns whether it ended before the deadline."""
        for stage in stages:
            if deadline < math.inf:
                self._device.cupy.cuda.Device().synchronize()  # or the clock would time only the launches
                if time.monotonic() > deadline:
                    return False
            self._launch(name, stage, stage.threads, 1, *arguments)  # one copy
        return True

    def _launch(self, name: str, stage: Stage, threads: int, copies: int, *arguments: Any) -> None:
        """Launches a stage with about `threads` threads a track, and all its blocks repeated `copies` times."""
        block = block_size(threads, _WIDE_THREADS if stage.is_wide else MOST_THREADS)
        most_parts = _BLOCKS_A_PROCESSOR * self._device.processors if stage.is_wide else 1
        parts = min(math.ceil(threads / block), most_parts)  # the blocks that share a track
        arguments = (*map(np.int64, (stage.first_track, stage.tracks, parts)), *self._forest, *arguments)
        self._device.launch(self._question.source, name, copies * stage.tracks * parts, block, *arguments)
