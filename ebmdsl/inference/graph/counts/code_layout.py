"""The order in which the kernels keep a code's checks and bits in memory.

A long code does not fit in the processor's nearer caches. So the checks lie in the order in which an iteration visits
them, and the bits in the order in which it first reads them. Within a layer, whose checks share no bit and so may come
in any order, checks that read neighbouring bits are neighbours. No result depends on this layout.
"""

from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.counts.count_graph import CountGraph


class CodeLayout(NamedTuple):
    """Fields of the struct `CountGraph` of messages.h, with the checks and the bits renumbered."""

    slot_starts: Array
    workspace_starts: Array
    parities: Array
    slot_variables: Array
    order: Array
    variable_places: Array  # int32: the new number of each of the graph's variables
    slot_origins: Array  # int32: the graph's number for each new slot


def code_layout(graph: CountGraph) -> CodeLayout:
    """That of a graph with `parities`, which keeps it."""
    if CodeLayout not in graph.notes:
        graph.notes[CodeLayout] = _lay_out(graph)
    return graph.notes[CodeLayout]  # type: ignore[no-any-return]


def _lay_out(graph: CountGraph) -> CodeLayout:
    assert graph.parities is not None
    arities, unread = np.diff(graph.slot_starts), len(graph.counts)

    def slots_of(checks: Array) -> Array:
        return np.asarray(graph.slot_starts[checks].repeat(arities[checks]) + ops.ordinals(arities[checks]))

    places, placed, layers = np.full(unread, unread, np.int32), 0, []
    for checks in graph.outward_layers:
        least = np.minimum.reduceat(places[graph.variables[slots_of(checks)]], ops.firsts(arities[checks]))
        layers.append(checks[np.argsort(least, kind="stable")])
        bits = graph.variables[slots_of(layers[-1])]
        new = bits[places[bits] == unread]
        places[new], placed = placed + np.arange(len(new)), placed + len(new)
    places[places == unread] = np.arange(placed, unread)
    checks = np.concatenate(layers)
    starts, slots = ops.starts(arities[checks]), slots_of(checks).astype(np.int32)
    # A forest visits its layers inward first.
    order = np.argsort(checks)[np.concatenate((layers[::-1] if graph.is_forest else []) + layers)].astype(np.int32)
    return CodeLayout(
        starts, 2 * starts, graph.parities.entries[checks], places[graph.variables[slots]], order, places, slots
    )
