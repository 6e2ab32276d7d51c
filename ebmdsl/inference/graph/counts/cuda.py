"""The CUDA kernel of belief propagation on a `CountGraph`, which propagate.cu has."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import device_copy, to_host
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.cuda.device import block_size, the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.counts.count_graph import CountGraph
from ebmdsl.inference.graph.counts.interface import Propagated, Settings, graph_fields

_MOST_THREADS, _BLOCKS_A_PROCESSOR = 256, 8
_MOST_BYTES = 1 << 29  # of the workspace of all blocks, unless one needs more


@functools.cache
def source(dtype: np.dtype[Any]) -> str:
    """The CUDA, for any graph."""
    return specialised(dtype, "inference/graph/counts/propagate.cu")


def propagate(
    graph: CountGraph, energies: Array, is_code: bool, settings: Settings, units: Array, keeps_messages: bool
) -> Propagated:
    """As `Propagate` describes it."""
    device, dtype, samples = the_device(), energies.dtype, len(energies)
    fields = [np.int64(x) if isinstance(x, int) else device_copy(x) for x in graph_fields(graph, is_code).values()]
    # A code needs less: its state has half as many numbers, and a bias for each factor in place of its tables.
    stride = graph.size + 2 * graph.value_starts[-1] + len(graph.increments) + graph.workspace_starts[-1]
    stride += len(graph.table_at)
    blocks = min(samples, _BLOCKS_A_PROCESSOR * device.processors, max(_MOST_BYTES // (stride * dtype.itemsize), 1))
    placed = Propagated.empty(graph, samples, dtype, keeps_messages, device.cupy)
    device.launch(
        source(dtype),
        "propagate",
        int(blocks),
        block_size(max(map(len, graph.layers), default=1), _MOST_THREADS),
        *fields,
        np.int64(len(graph.outward_layers)),
        device.put(np.array(dataclasses.astuple(settings)), np.float64),
        np.int64(samples),
        device.put(energies, dtype),
        device.put(units, np.float64),
        device.cupy.empty(int(blocks * stride), dtype),
        np.int64(stride),
        *vars(placed).values(),
    )
    messages = None if placed.messages is None else to_host(placed.messages)
    return Propagated(to_host(placed.labels), to_host(placed.beliefs), messages, to_host(placed.converged))
