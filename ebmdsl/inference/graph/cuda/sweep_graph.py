"""A batch of factor graphs on the device, and the launches of kernels on it, for the methods that sweep.

A *sweep* visits every variable, as belief propagation, TRW-S and Gibbs sampling do. A variable's *level* is one above
the highest of its neighbours that come earlier in breadth-first order, so a level can be visited in parallel. A *slot*
is one entry of a factor's scope. A row of labels is padded to `layout.width`, and held by `layout.team` threads.
`device.fixed` gives the cached copy of a host array that never changes.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.sweep_layout import layout_of
from ebmdsl.inference.graph.cuda.sweep_source import TABLE_WORDS, setup_source, sweep_source, threads_for
from ebmdsl.inference.graph.cuda.sweep_stages import Launch
from ebmdsl.inference.graph.kernels.interface import Facts, Graphs

_MOST_TABLE_BLOCKS = 1 << 14


class SweptGraphs:
    """A batch of graphs on the device, with variables renumbered by level, and clamped where `fixed` has a label."""

    def __init__(self, graphs: Graphs, fixed: Array) -> None:
        self.device = device = the_device()
        self.structure, self.dtype, self._weights = graphs.structure, graphs.energies.dtype, graphs.weights
        self.layout = layout = layout_of(graphs.structure, self.dtype)
        self._source, self._per_sample = sweep_source(self.dtype, layout.width), dict[str, tuple[bytes, Array]]()
        self.variables, self.slots = len(layout.counts), len(layout.edges)
        self._tables = self._describe_tables(graphs.energies)
        # A padded row for each variable, of its unary energies less their minimum; `floors` has those minima.
        self.unary = device.cupy.empty(self.variables * layout.width, self.dtype)
        self.floors = device.cupy.empty(self.variables, self.dtype)
        self._graph = (  # the arguments for GRAPH_PARAMETERS of sweep_graph.cuh, but for the last, `appearances`
            np.int64(self.variables),
            np.int64(self.slots),
            *(device.fixed(array, np.int32) for array in (layout.counts, layout.edge_starts, layout.edges)),
            device.fixed(self.structure.slot_starts, np.int64),
            *(device.fixed(array, np.int32) for array in (layout.slot_variables, layout.slot_rows)),
            self._tables,
            graphs.energies,
            graphs.weights,
            self.unary,
        )
        self.appearances: Array | None = None  # [factors]: their weights in tree-reweighted belief propagation
        self.unary_at = device.fixed(layout.unary_at, np.int64)  # each variable's offset in the graphs' energies
        held = self.put_labels(fixed) if fixed.max(initial=-1) >= 0 else None
        self.launch_each("load_unary", self.variables * layout.team, self.unary_at, held, self.floors)

    def _describe_tables(self, energies: Array) -> Array:
        """A `Table` of sweep_tables.cuh for each distinct table: its range, and its form, such as Potts or parity."""
        shapes = self.layout.table_shapes
        tables: Array = self.device.cupy.empty((len(shapes), TABLE_WORDS), np.int64)
        arguments = (np.int64(len(shapes)), self.device.fixed(shapes, np.int64), energies, tables)
        # A block takes a table, with a thread for every 8 entries of one of average size.
        threads = threads_for(int(shapes[:, 1].sum()) // max(len(shapes), 1) // 8)
        blocks = min(len(shapes), _MOST_TABLE_BLOCKS)
        self.device.launch(setup_source(self.dtype), "describe_tables", blocks, threads, *arguments)
        return tables

    def facts(self) -> Facts:
        """Each sample's `Facts`, by which a method is chosen and scaled, measured on the device."""
        numbers = self.device.fixed(self.layout.table_numbers, np.int32)
        # Its 3 columns: whether a table has inf, the tables' typical range, and the sum of their minima.
        found = self._by_sample(
            "measure_factors", self.structure.factor_starts, 3, numbers, self._tables, self._weights
        )
        floors = found[:, 2] + self.totals(self.floors.astype(np.float64).reshape(-1, 1))[:, 0]
        return Facts(self.layout.is_forest, self.layout.has_only_pairs, found[:, 0] > 0, found[:, 1].copy(), floors)

    def totals(self, parts: Array) -> Array:
        """Each sample's sum of float64 [variables, columns] on the device, as [samples, columns] on the host."""
        return self._by_sample("add_up_samples", self.structure.starts, parts.shape[1], np.int32(parts.shape[1]), parts)

    def _by_sample(self, name: str, starts: Array, columns: int, *arguments: Any) -> Array:
        """Runs a kernel with a block for each sample's range in `starts`. Returns [samples, columns] on the host."""
        results = self.device.cupy.empty((len(starts) - 1, columns), np.float64)
        threads = threads_for(int(np.diff(starts).max(initial=0)))
        arguments = (self.device.fixed(starts, np.int64), *arguments, results)
        self.device.launch(setup_source(self.dtype), name, len(results), threads, *arguments)
        return np.asarray(results.get())

    @functools.cached_property
    def at_once(self) -> list[Launch]:
        """The launches that visit all variables in parallel."""
        return self.layout.at_once.launches(self.layout.team)

    @functools.cached_property
    def by_level(self) -> list[Launch]:
        """The launches that visit the variables level by level, which equals a breadth-first sweep."""
        return self.layout.by_level.launches(self.layout.team)

    @functools.cached_property
    def by_colour(self) -> list[Launch]:
        """The launches that visit the variables colour by colour. No two of one colour share a factor."""
        return self.layout.by_colour.launches(self.layout.team)

    def sweep(self, name: str, launches: Iterable[Launch], *arguments: Any) -> None:
        """Runs the kernel `name` once for each launch, in order, on the graphs and these arguments."""
        for launch in launches:
            graph = (*self._graph, self.appearances)
            self.device.launch(self._source, name, launch.blocks, launch.threads, *graph, *launch.schedule, *arguments)

    def launch_each(self, name: str, threads: int, *arguments: Any) -> None:
        """Launches a kernel on the graphs with no order among its `threads` items."""
        self.device.launch_each(self._source, name, threads, *self._graph, self.appearances, *arguments)

    def per_sample(self, role: str, values: Array, dtype: Any) -> Array:
        """`values` [samples] on the device. They are copied only if they differ from the last under the name `role`."""
        content = np.asarray(values, dtype).tobytes()
        if role not in self._per_sample or self._per_sample[role][0] != content:
            self._per_sample[role] = content, self.device.put(values, dtype)
        return self._per_sample[role][1]

    def put_labels(self, labels: Array) -> Array:
        """The labels on the device, in the layout's numbering."""
        return self.device.put(labels.take(self.layout.originals), np.int32)

    def get_labels(self, placed: Any, labels: Array) -> None:
        """The reverse of `put_labels`: copies the device's labels into `labels`."""
        labels[:] = placed.get().take(self.layout.places)
