"""A batch of factor graphs on the device, and the launches of kernels on it, for the methods that sweep.

A *sweep* visits every variable, as belief propagation, TRW-S and Gibbs sampling do, and is one launch. A *slot* is one
entry of a factor's scope. A row of labels is padded to `layout.width`, and held by `layout.team` threads.
`device.fixed` gives the cached copy of a host array that never changes.
"""

from typing import Any

import numpy as np

from ebmdsl.backends.cuda.device import WARP, block_size, the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.sweep_edges import edges_of
from ebmdsl.inference.graph.cuda.sweep_layout import layout_of
from ebmdsl.inference.graph.cuda.sweep_source import MOST_THREADS, TABLE_WORDS, setup_source, sweep_source
from ebmdsl.inference.graph.cuda.sweep_stages import Schedule
from ebmdsl.inference.graph.kernels.interface import Facts, Graphs

_MOST_TABLE_BLOCKS = 1 << 14
_TERMS_A_BLOCK, _MOST_SUMMING_BLOCKS = 2048, 256  # for a sum over one sample


class SweptGraphs:
    """A batch of graphs on the device, with variables renumbered by stage, and clamped where `fixed` has a label."""

    def __init__(self, graphs: Graphs, fixed: Array) -> None:
        self.device = device = the_device()
        self.structure, self.dtype, self._weights = graphs.structure, graphs.energies.dtype, graphs.weights
        self.layout = layout = layout_of(graphs.structure, self.dtype)
        self.edges = edges = edges_of(graphs.structure, self.dtype)
        self._source, self._per_sample = sweep_source(self.dtype, layout.width), dict[str, tuple[bytes, Array]]()
        self.variables, self.slots = len(layout.counts), len(edges.slot_rows)
        self._tables = self._describe_tables(graphs.energies)
        # A padded row for each variable, of its unary energies less their minimum; `floors` has those minima.
        self.unary = device.cupy.empty(self.variables * layout.width, self.dtype)
        self.floors = device.cupy.empty(self.variables, self.dtype)
        self._graph = (  # the arguments for GRAPH_PARAMETERS of sweep_graph.cuh, before `edges` and `appearances`
            np.int64(self.variables),
            np.int64(self.slots),
            device.fixed(layout.counts, np.int32),
            edges.starts,
            edges.lists.slot_starts,
            edges.slot_variables,
            edges.slot_rows,
            self._tables,
            graphs.energies,
            graphs.weights,
            self.unary,
        )
        self.appearances: Array | None = None  # [factors]: their weights in tree-reweighted belief propagation
        self._counters = device.cupy.zeros(1 + self.structure.samples, np.uint32)  # each launch leaves them at 0
        self.unary_at = device.fixed(layout.unary_at, np.int64)  # each variable's offset in the graphs' energies
        held = self.put_labels(fixed) if fixed.max(initial=-1) >= 0 else None
        self.launch_each("load_unary", self.variables * layout.team, self.unary_at, held, self.floors)

    def _describe_tables(self, energies: Array) -> Array:
        """A `Table` of sweep_tables.cuh for each distinct table: its range, and its form, such as Potts or parity."""
        factors, fixed = self.edges.table_factors, self.device.fixed
        tables: Array = self.device.cupy.empty((len(factors), TABLE_WORDS), np.int64)
        graphs = (*self.edges.lists, fixed(self.structure.counts, np.int32), energies)
        arguments = (np.int64(len(factors)), fixed(factors, np.int64), *graphs, tables)
        # A block takes a table, with a thread for every 8 entries of one of average size.
        threads = block_size(int(self.edges.table_sizes.sum()) // max(len(factors), 1) // 8, MOST_THREADS)
        blocks = min(len(factors), _MOST_TABLE_BLOCKS)
        self.device.launch(setup_source(self.dtype), "describe_tables", blocks, threads, *arguments)
        return tables

    def facts(self) -> Facts:
        """Each sample's `Facts`, by which a method is chosen and scaled, measured on the device."""
        with_inf, nonconstant, log_ranges, minima = self._by_sample(
            "measure_factors", self.structure.factor_starts, 4, self.edges.table_numbers, self._tables, self._weights
        ).T
        floors = minima + self.totals(self.floors.astype(np.float64).reshape(-1, 1))[:, 0]
        scales = np.exp(log_ranges / np.maximum(nonconstant, 1))
        return Facts(self.layout.is_forest, with_inf > 0, scales, floors)

    def totals(self, parts: Array) -> Array:
        """Each sample's sum of float64 [variables, columns] on the device, as [samples, columns] on the host."""
        return self._by_sample("add_up_samples", self.structure.starts, parts.shape[1], np.int32(parts.shape[1]), parts)

    def _by_sample(self, name: str, starts: Array, columns: int, *arguments: Any) -> Array:
        """Runs a kernel that sums over each sample's range in `starts`. Returns [samples, columns] on the host."""
        samples, longest = len(starts) - 1, int(np.diff(starts).max(initial=1))
        blocks = min(-(-longest // _TERMS_A_BLOCK), _MOST_SUMMING_BLOCKS)
        sums = self.device.cupy.empty((samples, blocks, columns), np.float64)
        arguments = (self.device.fixed(starts, np.int64), np.int32(blocks), *arguments, sums)
        self.device.launch(
            setup_source(self.dtype), name, samples * blocks, block_size(longest, MOST_THREADS), *arguments
        )
        return np.asarray(sums.get().sum(1))

    def sweep(self, name: str, schedule: Schedule, *arguments: Any, edges: Array | None = None) -> None:
        """Launches the kernel `name` on the graphs and these arguments. `edges` replaces `Edges.by_stage`."""
        lists = (
            self.device.fixed(array, np.int32) for array in (schedule.tasks, schedule.stage_starts, schedule.order)
        )
        arguments = (*self._graph_arguments(edges), *lists, self._counters if schedule.has_waits else None, *arguments)
        self.device.launch(self._source, name, len(schedule.tasks), schedule.threads, *arguments)

    def launch_each(self, name: str, count: int, *arguments: Any) -> None:
        """Launches a kernel on the graphs with no order among its `count` items."""
        threads = self.layout.team if self.layout.team > WARP else None
        self.device.launch_each(self._source, name, count, *self._graph_arguments(), *arguments, threads=threads)

    def _graph_arguments(self, edges: Array | None = None) -> tuple[Any, ...]:
        return *self._graph, self.edges.by_stage if edges is None else edges, self.appearances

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
