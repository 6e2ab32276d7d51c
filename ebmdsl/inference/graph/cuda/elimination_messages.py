"""The messages of a group of samples on the device, and the passes over their levels."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.cuda.device import WARP, the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.elimination_configurations import gradient_arguments, graph_arguments
from ebmdsl.inference.graph.cuda.elimination_levels import MOST_THREADS, Stage
from ebmdsl.inference.graph.cuda.elimination_schedule import Schedule
from ebmdsl.inference.graph.kernels.interface import GraphGradient, Graphs, Question

_WIDE_THREADS, _BLOCKS_A_PROCESSOR = 256, 32


@dataclass(frozen=True)
class PlacedQuestion:
    """A `Question` and its graphs on the device. All groups of samples share it."""

    source: str
    graphs: Graphs
    beta: float
    layers: int
    fixed: Array
    avoided: Array | None
    minimised: Array | None
    factor_at: Array  # each factor's first entry that agrees with the fixed labels

    @staticmethod
    def of(source: str, graphs: Graphs, question: Question, beta: float) -> "PlacedQuestion":
        """Copies the question to the device. `source` is the CUDA to run."""
        device, factors = the_device(), len(graphs.structure.table_at)
        fixed, factor_at = device.put(question.fixed, np.int32), device.cupy.empty(factors, np.int64)
        avoided = None if question.avoided is None else device.put(question.avoided, np.int32)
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
        tables = (schedule.buckets, schedule.inputs, schedule.runs, schedule.axes)
        self._forest = (  # FOREST_PARAMETERS
            *(self._send(table, np.int64) for table in (*tables, levels.first_threads, levels.steps, levels.tracks)),
            *(graphs.energies, graphs.weights, question.factor_at, question.avoided, question.minimised),
            np.float64(question.beta),
            device.cupy.empty(schedule.entries * question.layers, dtype),
            device.cupy.empty(buckets, dtype),
            device.cupy.empty(buckets, f"i{dtype.itemsize}"),
        )

    def pass_up(self, deadline: float) -> bool:
        """Computes the messages from the leaves to the roots. Returns whether it ended before the deadline."""
        buckets = len(self._schedule.buckets)
        self._device.launch_each(self._question.source, "ebm_open_buckets", buckets, np.int64(buckets), *self._forest)
        return self._pass("ebm_pass_up", reversed(self._schedule.levels.stages), deadline)

    def values(self) -> Array:
        """Each sample's soft minimum, less the terms that read only fixed variables; 0 outside the group."""
        places = self._send(self._schedule.places, np.int64)
        return self._schedule.spans.add_up(self._question.source, "ebm_values", *self._forest, places)

    def pass_down(self, weights: Array, gradient: GraphGradient, deadline: float) -> bool:
        """Adds the weighted marginals to the gradient. Returns whether it ended before the deadline."""
        masses = self._device.cupy.zeros(self._schedule.entries * self._question.layers, np.float64)
        arguments = (masses, weights, *gradient_arguments(gradient))
        return self._pass("ebm_pass_down", self._schedule.levels.stages, deadline, *arguments)

    def trace_back(self, labels: Array, seeds: Array | None) -> None:
        """Fills in the free variables' labels [draws, variables]: the best, or random ones."""
        (draws, variables), lanes = labels.shape, self._schedule.traceback_lanes
        is_wrong = self._question.layers == 2
        has_differed = self._device.cupy.zeros(len(self._schedule.buckets), np.int8) if is_wrong else None
        structure = self._question.graphs.structure
        sizes, starts = (draws, variables, structure.samples), self._device.fixed(structure.starts, np.int64)
        arguments = (np.int32(lanes), *map(np.int64, sizes), starts, seeds, labels, has_differed)
        for stage in self._schedule.levels.stages:
            # Draws do not wait for each other, so even the blocks of one track can share them out.
            draws_a_block = min(draws, max(1, _WIDE_THREADS // (stage.buckets * lanes)))
            threads, copies = stage.buckets * lanes * draws_a_block, math.ceil(draws / draws_a_block)
            self._launch("ebm_trace_back", stage, threads, copies, np.int64(draws_a_block), *arguments)

    def _pass(self, name: str, stages: Iterable[Stage], deadline: float, *arguments: Any) -> bool:
        for stage in stages:
            if deadline < math.inf:
                self._device.cupy.cuda.Device().synchronize()  # or the clock would time only the launches
                if time.monotonic() > deadline:
                    return False
            self._launch(name, stage, stage.threads, 1, *arguments)
        return True

    def _launch(self, name: str, stage: Stage, threads: int, copies: int, *arguments: Any) -> None:
        block = min(math.ceil(threads / WARP) * WARP, _WIDE_THREADS if stage.is_wide else MOST_THREADS)
        most_parts = _BLOCKS_A_PROCESSOR * self._device.processors if stage.is_wide else 1
        parts = min(math.ceil(threads / block), most_parts)
        arguments = (*map(np.int64, (stage.first_track, stage.tracks, parts)), *self._forest, *arguments)
        self._device.launch(self._question.source, name, copies * stage.tracks * parts, block, *arguments)
