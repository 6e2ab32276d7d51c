"""The C kernel of belief propagation on a `CountGraph`: the declarations of lanes.h and messages.h, and the call."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import DOUBLE, INT64, REAL, Function, In, Library, Out, Struct
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.counts.count_graph import CountGraph
from ebmdsl.inference.graph.counts.interface import Propagated, Settings, graph_fields

_GRAPH = Struct(
    "CountGraph",
    **dict.fromkeys(("variables", "factors", "layers", "size"), INT64),
    **dict.fromkeys(("value_starts", "slot_starts", "message_starts", "table_at", "workspace_starts"), In(np.int64)),
    layer_starts=In(np.int64),
    parities=In(np.int64, optional=True),
    **dict.fromkeys(("slot_variables", "increments", "spans", "order"), In(np.int32)),
)
_SETTINGS = Struct("Settings", **{field.name: DOUBLE for field in dataclasses.fields(Settings)})
_RESULTS = Struct(
    "Results", labels=Out(np.int32), beliefs=Out(REAL), messages=Out(REAL, optional=True), converged=Out(bool)
)
_CODE, _COUNTS = (
    Function(
        name, graph=_GRAPH, settings=_SETTINGS, samples=INT64, energies=In(REAL), units=In(np.float64), results=_RESULTS
    )
    for name in ("ebm_propagate_code", "ebm_propagate_counts")
)


@functools.cache
def source(dtype: np.dtype[Any]) -> str:
    """The C, for any graph."""
    return specialised(dtype, "inference/graph/counts/lanes.h")


class NativePropagation:
    """`Propagate` in C."""

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self._library = Library(functools.partial(source, dtype), dtype, build, [(_CODE,)])

    def __call__(
        self, graph: CountGraph, energies: Array, is_code: bool, settings: Settings, units: Array, keeps_messages: bool
    ) -> Propagated:
        library, result = self._library, Propagated.empty(graph, len(energies), energies.dtype, keeps_messages)
        packed = library.pack(_GRAPH, **graph_fields(graph, is_code)), library.pack(_SETTINGS, **vars(settings))
        results = library.pack(_RESULTS, **vars(result))
        library.call(_CODE if is_code else _COUNTS, *packed, len(energies), energies, units, results)
        return result
