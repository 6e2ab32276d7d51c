"""The CUDA back end's `Sweeper`.

A sweeper holds the state of an iterative method, such as its messages, and each call is one step of that method. It
serves the `chosen` samples, and a call works on those that are also `active`; both hold a bool for each sample.

Belief propagation, TRW-S and decoding give what the C back end gives, except on a large graph with cycles, whose
variables they visit in another order (sweep_layout.py). Gibbs sampling goes colour by colour, so it draws other
configurations from the same distribution.
"""

import functools
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.sweep_graph import SweptGraphs
from ebmdsl.inference.graph.cuda.sweep_source import sources
from ebmdsl.inference.graph.kernels.interface import Facts, GraphGradient, GraphKernels, Graphs, Sweeper

__all__ = ["ON_HOST", "CudaSweeper", "sources"]

# The inference methods that run on the host, since they are sequential by nature. So do the descent that improves any
# method's labels, and the search for labels of finite energy.
ON_HOST = ("cuts", "local", "mean_field")

# Both lines mirror sweep_loopy.cuh. A sample's state in a launch is 0 if it is idle, 1 if it is active, and `_CARRIED`
# if its messages are only to be copied to the spare arrays. The others are the orders of a sweep.
_CARRIED = 2
_FORWARD, _BACKWARD, _AT_ONCE = map(np.int32, range(3))
_FEWEST_SWEEPS_WITH_FIELDS = 3  # making the local fields costs as much as a sweep without them


class CudaSweeper(Sweeper):
    """`Sweeper` on the device. Mean field and the local moves run on a sweeper of `host`."""

    def __init__(self, graphs: Graphs, fixed: Array, chosen: Array, host: GraphKernels) -> None:
        self._graphs, self._fixed, self._chosen, self._host = graphs, fixed.copy(), chosen.copy(), host
        self._real = graphs.energies.dtype.type
        self._beliefs: Array | None = None  # a row for each variable: unary energies plus messages. TRW-S has none.
        # The parallel schedule writes to spare messages and beliefs, which then change places with the others.
        self._spares: tuple[Array, Array] | None = None
        self._has_stale_spares = self._chosen  # for each sample, whether its spares are out of date

    @functools.cached_property
    def _swept(self) -> SweptGraphs:
        """The graphs on the device, with their variables renumbered."""
        return SweptGraphs(self._graphs, self._fixed)

    @functools.cached_property
    def _on_host(self) -> Sweeper:
        return self._host.sweeper(self._graphs.on_host, self._fixed, self._chosen)

    @functools.cached_property
    def facts(self) -> Facts:
        return self._swept.facts()

    @functools.cached_property
    def _messages(self) -> Array:
        """A padded row of energies for each variable of each factor."""
        return self._zeros(self._swept.slots * self._swept.layout.width, self._real)

    def _zeros(self, shape: int | tuple[int, ...], dtype: Any = np.float64) -> Array:
        return self._swept.device.cupy.zeros(shape, dtype)  # type: ignore[no-any-return]

    def _states(self, active: Array) -> Array:
        """int8 [samples] on the device: 1 for those to work on."""
        return self._swept.per_sample("states", active & self._chosen, np.int8)

    def reweight(self) -> None:
        swept = self._swept
        swept.appearances = swept.edges.appearances(swept.dtype)

    def propagate(self, active: Array, beta: float, damping: float, is_parallel: bool, units: Array) -> Array:
        swept, active = self._swept, active & self._chosen
        if self._beliefs is None:
            self._beliefs = swept.unary.copy()
        rows, changes = (self._messages, self._beliefs), self._zeros(len(active), np.uint64)
        settings = (self._real(beta), self._real(damping), swept.per_sample("units", units, np.float64))
        if is_parallel:
            spares = self._spares or (swept.device.cupy.empty_like(rows[0]), swept.device.cupy.empty_like(rows[1]))
            states = swept.per_sample("states", np.where(active, 1, _CARRIED * self._has_stale_spares), np.int8)
            swept.sweep("propagate", swept.layout.at_once, states, _AT_ONCE, *settings, *rows, *spares, changes)
            (self._messages, self._beliefs), self._spares, self._has_stale_spares = spares, rows, active
        else:
            states = self._states(active)
            for direction in (_BACKWARD, _FORWARD):
                swept.sweep("propagate", swept.layout.by_stage, states, direction, *settings, *rows, *rows, changes)
            self._has_stale_spares = self._has_stale_spares | active
        return to_host(changes).view(np.float64)  # the kernel stores a double's bits, for atomicMax

    def collect(self, active: Array, beta: float) -> None:
        swept, rows = self._swept, (self._messages, self._beliefs)
        # A damping of 0. The changes are not used, so any units serve.
        settings = (self._real(beta), self._real(0), swept.per_sample("units", np.ones(len(active)), np.float64))
        changes = self._zeros(len(active), np.uint64)
        # The bound needs the order that the appearance probabilities come from.
        arguments = (self._states(active), _BACKWARD, *settings, *rows, *rows, changes)
        swept.sweep("propagate", swept.layout.by_level, *arguments, edges=swept.edges.by_level)
        self._has_stale_spares = self._has_stale_spares | (active & self._chosen)

    def bethe(self, active: Array, beta: float) -> Array:
        swept, parts = self._swept, self._zeros((self._swept.variables, 1))
        rows = (swept.floors, self._messages, self._beliefs)
        swept.sweep("bethe", swept.layout.at_once, self._states(active), self._real(beta), *rows, parts)
        return swept.totals(parts)[:, 0]

    def add_beliefs(self, active: Array, beta: float, weights: Array, gradient: GraphGradient) -> None:
        swept, device, layout = self._swept, self._swept.device, self._swept.layout
        sample_weights = device.put(np.where(active & self._chosen, weights, 0), np.float64)
        swept.sweep(
            "add_unary_marginals",
            swept.layout.at_once,
            sample_weights,
            self._real(beta),
            swept.unary_at,
            self._beliefs,
            gradient.energies,
        )
        if not gradient.has_tables:
            return
        factors, numbers = len(swept.edges.table_numbers), swept.edges.table_numbers
        # For each factor: the least energy in its belief, and the weighted marginal of an entry with that energy.
        minima, scales = device.cupy.empty(factors, self._real), device.cupy.empty(factors, np.float64)
        state = (self._real(beta), self._messages, self._beliefs, minima, scales)
        arguments = (np.int64(factors), numbers, device.fixed(swept.structure.segment_ids, np.int64), sample_weights)
        swept.launch_each("weigh_factors", factors * layout.team, *arguments, *state, gradient.weights)
        bundles = swept.edges.bundles
        lists = (np.int64(len(bundles.starts) - 1), bundles.starts, bundles.item_starts, bundles.factors)
        swept.launch_each("add_table_masses", bundles.items, *lists, numbers, *state, gradient.energies)

    def beliefs(self, active: Array) -> Array:
        swept, energies = self._swept, self._zeros(int(self._graphs.structure.value_starts[-1]))
        swept.sweep("read_beliefs", swept.layout.at_once, self._states(active), swept.unary_at, self._beliefs, energies)
        return to_host(energies)

    def tighten(self, active: Array) -> tuple[Array, Array]:
        swept, parts = self._swept, self._zeros((self._swept.variables, 2))
        states = self._states(active)
        for direction in (_FORWARD, _BACKWARD):
            swept.sweep("tighten", swept.layout.by_stage, states, direction, swept.floors, self._messages, parts)
        # A magnitude is the sum of the absolute values of a bound's terms, which limits its rounding error.
        bounds, magnitudes = swept.totals(parts).T
        return bounds, np.where(bounds < np.inf, 4 * float(np.finfo(self._real).eps) * magnitudes, 0)

    def decode(self, active: Array, labels: Array) -> None:
        if not active.any():
            return
        swept, placed = self._swept, self._swept.put_labels(labels)
        swept.sweep("decode", swept.layout.by_stage, self._states(active), self._messages, self._beliefs, placed)
        swept.get_labels(placed, labels)

    def gibbs(
        self,
        active: Array,
        betas: Array,
        penalties: Array,
        seeds: Array,
        sweeps: range,
        labels: Array,
        changes: Array | None = None,
    ) -> None:
        swept, placed = self._swept, self._swept.put_labels(labels)
        states, placed_penalties = self._states(active), swept.per_sample("penalties", penalties, np.float64)
        fields: tuple[Any, Any] = None, None  # the arrays of `Fields` in sweep_fields.cuh
        if len(sweeps) >= _FEWEST_SWEEPS_WITH_FIELDS:
            empty = swept.device.cupy.empty
            fields = empty(swept.variables * swept.layout.width, np.int64), empty(swept.variables, np.float64)
            largest = swept.per_sample("largest betas", np.atleast_2d(betas).max(0), np.float64)
            swept.sweep("start_fields", swept.layout.at_once, states, largest, placed_penalties, placed, *fields)
        arguments = (
            states,
            swept.device.fixed(swept.structure.starts, np.int64),
            swept.device.fixed(swept.layout.ranks, np.int32),
            swept.device.put(betas, np.float64),
            np.int64(len(active) * (betas.ndim - 1)),
            placed_penalties,
            swept.per_sample("seeds", seeds, np.uint64),
        )
        # A launch holds all sweeps, unless blocks have to wait for each other.
        schedule = swept.layout.by_colour
        step = 1 if schedule.has_waits else max(len(sweeps), 1)
        sums = None if changes is None else self._zeros(changes.shape)
        for first in sweeps[::step]:
            numbers = map(np.int64, (len(active), sweeps.start, first, step))
            swept.sweep("gibbs", schedule, *arguments, *numbers, placed, *fields, sums)
        swept.get_labels(placed, labels)
        if changes is not None:
            np.copyto(changes, to_host(sums), where=active & self._chosen)

    def start_mean_field(self, active: Array, labels: Array | None) -> None:
        self._on_host.start_mean_field(active, labels)

    def mean_field(self, active: Array, beta: float, damping: float) -> Array:
        return self._on_host.mean_field(active, beta, damping)

    def mean_field_value(self, active: Array, beta: float) -> Array:
        return self._on_host.mean_field_value(active, beta)

    def add_mean_field(self, active: Array, weights: Array, gradient: GraphGradient) -> None:
        found = GraphGradient.zeros(self._graphs.on_host, gradient.has_tables)
        self._on_host.add_mean_field(active, weights, found)
        for total, part in ((gradient.energies, found.energies), (gradient.weights, found.weights)):
            if total is not None and part is not None:
                total += the_device().put(part, np.float64)

    def bound_min_marginals(self, active: Array, iterations: int) -> Array:
        return self._on_host.bound_min_marginals(active, iterations)

    def descend(self, active: Array, labels: Array) -> None:
        self._on_host.descend(active, labels)

    def satisfy(self, active: Array, effort: int, labels: Array) -> Array:
        return self._on_host.satisfy(active, effort, labels)
