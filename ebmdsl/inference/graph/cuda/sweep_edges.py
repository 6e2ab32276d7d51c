"""The arrays with an entry for each factor or slot that the CUDA of the sweeps reads. The device makes and keeps them.

A *slot* is one entry of a factor's scope, and an *edge* is a slot seen from its variable. A *row* holds a number for
each label, and each slot has one for its message. The variables have the numbers of a `Layout`.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, kept_on_device
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.cuda.runs import stable_order
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.factor_lists import factor_lists, incidence
from ebmdsl.inference.graph.cuda.sweep_layout import layout_of
from ebmdsl.inference.graph.cuda.sweep_source import setup_source
from ebmdsl.inference.graph.kernels.interface import Structure

_EDGE_WORDS = 8  # the fields of `Edge` in sweep_graph.cuh
_FACTORS_A_BUNDLE = 64


def edges_of(structure: Structure, dtype: np.dtype[Any]) -> "Edges":
    """The structure's cached edges. `dtype` only picks the compiled kernels that compute them."""
    return kept_on_device(structure, "edges", lambda: Edges(structure, dtype))


@dataclass(frozen=True)
class Bundles:
    """The factors, in short lists (bundles) that share a table. A thread's item is one entry of a bundle's table."""

    items: int
    starts: Array  # [bundles + 1]: each one's range of `factors`
    item_starts: Array  # [bundles + 1]: each one's range of items
    factors: Array  # [factors]: their numbers, sorted by table


class Edges:
    """Arrays on the device, unless a comment says otherwise. Factors and slots keep their numbers."""

    def __init__(self, structure: Structure, dtype: np.dtype[Any]) -> None:
        device, layout, runs = the_device(), layout_of(structure, dtype), structure.table_runs
        self._layout, self._source, self._runs = layout, setup_source(dtype), runs
        self.lists, (degrees, *by_variable) = factor_lists(structure), incidence(structure)
        originals, degrees = device.put(layout.originals, np.int32), degrees[layout.originals]
        self._graph = (np.int64(len(degrees)), originals, *by_variable, self.lists.slot_starts, self.lists.scopes)
        self.starts = device.put(ops.starts(degrees), np.int32)  # [variables + 1]: each one's edges

        # On the host, for each distinct table: a factor that has it, and its entries.
        _, firsts, self._run_tables = np.unique(runs.table_at, return_index=True, return_inverse=True)
        self.table_factors, self.table_sizes = runs.starts[firsts], runs.sizes[firsts]
        self.table_numbers = _repeated(self._run_tables.astype(np.int32), runs.starts)  # for each factor

        # All variables' first messages lie together, then their second ones, and so on, which coalesces the reads of
        # neighbouring threads. Variables of higher degree come first, so that no row is idle.
        row_places = np.empty(len(degrees), np.int32)
        row_places[stable_order(degrees.max(initial=0) - degrees)] = np.arange(len(degrees))
        row_starts = ops.starts(len(degrees) - np.bincount(degrees).cumsum())
        self.slot_variables, self.slot_rows = (device.cupy.empty(len(self.lists.scopes), np.int32) for _ in range(2))
        rows = (device.put(array, np.int32) for array in (row_starts, row_places))
        self._launch("number_slots", *self._graph, *rows, self.slot_variables, self.slot_rows)
        self.by_stage = self._filled(None)  # [slots, 8], for the order of the variables' numbers

    def _launch(self, name: str, *arguments: Any) -> None:
        the_device().launch_each(self._source, name, len(self._layout.counts), *arguments)

    def _filled(self, ranks: Array | None) -> Array:
        edges: Array = the_device().cupy.empty((len(self.slot_rows), _EDGE_WORDS), np.int32)
        slots = (self.starts, self.slot_variables, self.slot_rows)
        self._launch("fill_edges", *self._graph, *slots, self.table_numbers, ranks, edges)
        return edges

    @functools.cached_property
    def by_level(self) -> Array:
        """As `by_stage`, for the breadth-first order."""
        return self._filled(the_device().fixed(self._layout.ranks, np.int32))

    def appearances(self, dtype: np.dtype[Any]) -> Array:
        """Each factor's appearance probability, which weights its entropy in tree-reweighted belief propagation.

        They come from the breadth-first order, so that the bound is the same function as on the CPU.
        """
        most = the_device().cupy.ones(len(self.table_numbers), np.int32)
        self._launch("count_inward", np.int64(len(self._layout.counts)), self.starts, self.by_level, most)
        return as_array(1 / most.astype(dtype))

    @functools.cached_property
    def bundles(self) -> Bundles:
        """The factors grouped by table, for adding up the tables' gradients."""
        device, lengths, order = the_device(), np.diff(self._runs.starts), stable_order(self._run_tables)
        places = ops.starts(lengths[order])
        factors = _repeated(self._runs.starts[order] - places[:-1], places) + device.cupy.arange(int(places[-1]))
        uses = np.bincount(self._run_tables, lengths).astype(np.int64)
        counts = -(-uses // _FACTORS_A_BUNDLE)
        starts = np.append(ops.firsts(uses).repeat(counts) + _FACTORS_A_BUNDLE * ops.ordinals(counts), places[-1])
        item_starts = ops.starts(self.table_sizes.repeat(counts))
        return Bundles(int(item_starts[-1]), device.put(starts, np.int64), device.put(item_starts, np.int64), factors)


def _repeated(values: Array, starts: Array) -> Array:
    """On the device: each of the host's values, for the whole of its range in `starts`."""
    device = the_device()
    runs = device.cupy.searchsorted(device.put(starts[1:], np.int64), device.cupy.arange(int(starts[-1])), "right")
    return as_array(device.put(values, values.dtype).take(runs))
