"""The C kernels on a `CountGraph`: the declarations of this folder's headers, and the calls."""

import dataclasses
import functools
from typing import Any

import numpy as np

from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import DOUBLE, INT64, REAL, UINT64, Function, In, Library, Out, Packed, Struct
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.counts.count_graph import CountGraph
from ebmdsl.inference.graph.counts.diagrams import Diagrams, Layers
from ebmdsl.inference.graph.counts.interface import (
    SEARCH_EFFORT,
    Chain,
    Dual,
    Propagated,
    SequentialKernels,
    Settings,
    graph_fields,
)
from ebmdsl.inference.graph.kernels.interface import Search

_GRAPH = Struct(
    "CountGraph",
    **dict.fromkeys(("variables", "factors", "layers", "size"), INT64),
    **dict.fromkeys(("value_starts", "slot_starts", "message_starts", "table_at", "workspace_starts"), In(np.int64)),
    layer_starts=In(np.int64),
    parities=In(np.int64, optional=True),
    **dict.fromkeys(("slot_variables", "increments", "spans", "order"), In(np.int32)),
    **dict.fromkeys(("variable_places", "slot_origins"), In(np.int32, optional=True)),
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
_LAYERS = Struct("Layers", **{name: INT64 if name.endswith("_count") else In(np.int64) for name in Layers._fields})
_DIAGRAMS = Struct("Diagrams", sink=INT64, **dict.fromkeys(Diagrams._fields[1:-1], In(np.int64)), targets=In(np.int32))
_DUAL = Struct("Dual", **dict.fromkeys(Dual._fields, Out(np.float64)))
_CHAIN = Struct("Chain", beta=DOUBLE, longest=INT64, penalty=Out(np.float64), labels=Out(np.int32))
_ASCEND = Function("ebm_ascend", g=_LAYERS, d=_DIAGRAMS, s=_DUAL, temperature=DOUBLE, is_backward=INT64, matches=INT64)
_MEAN_FIELD = Function(
    "ebm_mean_field_of_counts",
    g=_LAYERS,
    d=_DIAGRAMS,
    energies=In(np.float64),
    beta=DOUBLE,
    probabilities=Out(np.float64),
    after=Out(np.float64),
)
_SEARCH = Function(
    "ebm_search_counts",
    g=_LAYERS,
    d=_DIAGRAMS,
    energies=In(np.float64),
    costs=In(np.float64),
    shares=In(np.float64, optional=True),
    after=In(np.float64, optional=True),
    effort=INT64,
    labels=Out(np.int32),
    result=Out(np.int32),
)
_METROPOLIS = Function(
    "ebm_metropolis", g=_LAYERS, energies=In(np.float64), chain=_CHAIN, seed=UINT64, steps=INT64, is_tuning=INT64
)
_FLOAT64 = np.dtype(np.float64)


@functools.cache
def source(dtype: np.dtype[Any]) -> str:
    """The C of belief propagation, for any graph."""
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


@functools.cache
def sequential_source() -> str:
    """The C of the `SequentialKernels`."""
    return specialised(_FLOAT64, *(f"inference/graph/counts/{name}.h" for name in ("bounds", "search", "metropolis")))


class NativeSequentialKernels(SequentialKernels):
    """`SequentialKernels` in C."""

    def __init__(self) -> None:
        self._library = Library(sequential_source, _FLOAT64, build)

    def _packed(self, layers: Layers, diagrams: Diagrams) -> tuple[Packed, Packed]:
        return self._library.pack(_LAYERS, **layers._asdict()), self._library.pack(_DIAGRAMS, **diagrams._asdict())

    def ascend(
        self, layers: Layers, diagrams: Diagrams, dual: Dual, temperature: float, is_backward: bool, matches: bool
    ) -> None:
        state = self._library.pack(_DUAL, **dual._asdict())
        self._library.call(_ASCEND, *self._packed(layers, diagrams), state, temperature, is_backward, matches)

    def mean_field(
        self, layers: Layers, diagrams: Diagrams, energies: Array, beta: float, probabilities: Array, after: Array
    ) -> None:
        self._library.call(_MEAN_FIELD, *self._packed(layers, diagrams), energies, beta, probabilities, after)

    def search(
        self, layers: Layers, diagrams: Diagrams, energies: Array, costs: Array, dual: Dual | None, labels: Array
    ) -> Search:
        guide, result = (dual.shares, dual.after) if dual else (None, None), np.zeros(1, np.int32)
        self._library.call(
            _SEARCH, *self._packed(layers, diagrams), energies, costs, *guide, SEARCH_EFFORT, labels, result
        )
        return Search(result[0])

    def metropolis(self, layers: Layers, energies: Array, chain: Chain, seed: int, steps: int, is_tuning: bool) -> None:
        packed, state = self._library.pack(_LAYERS, **layers._asdict()), self._library.pack(_CHAIN, **chain._asdict())
        self._library.call(_METROPOLIS, packed, energies, state, seed, steps, is_tuning)
