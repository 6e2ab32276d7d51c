"""The arrays that the CUDA of belief propagation, TRW-S and Gibbs sampling needs for a batch's graphs, cached.

Those methods *sweep*: they visit the variables in order. A *stage* is a set of variables that share no factor, and are
visited at once. The CPU's order is breadth first, and a variable's position in it is its *rank*. Only the order of
neighbours matters, so a variable's *level* is one above the highest of its earlier neighbours, and levels are stages.

A large graph has too many levels, each too narrow for a GPU. So they are *folded*: with FOLD = 3, the levels
0 1 2 3 4 5 6 7 become the stages 0 1 2 3 2 1 0 1, and a variable moves up to the first stage that no earlier neighbour
has. That is a graph colouring, and so a valid order for any graph. Unlike one with few colours, it keeps long monotonic
chains, on which the speed of TRW-S depends. Variables are renumbered by sample and stage.

A *slot* is one entry of a factor's scope, and an *edge* is a slot seen from its variable. A *row* holds a number for
each label, and each slot has one for its message.
"""

import functools
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.sweep_source import row_width, setup_source, team_size, threads_for
from ebmdsl.inference.graph.cuda.sweep_stages import Schedule, Stages, stable_order, starts_of
from ebmdsl.inference.graph.kernels.interface import Structure

# After 100 iterations of TRW-S on Tsukuba, the energy is 0.04% above the bound without folding, 0.08% with this, 0.24%
# with 16, and 1.8% with 1, which is a checkerboard.
FOLD = 32
FEWEST_FOLDED = 1024  # the variables of a graph whose folded stages fill a warp
_FACTORS_A_BUNDLE = 64

_layouts: "weakref.WeakKeyDictionary[Structure, Layout]" = weakref.WeakKeyDictionary()


def layout_of(structure: Structure, dtype: np.dtype[Any]) -> "Layout":
    """The structure's cached layout. `dtype` only picks the compiled kernel that computes it."""
    if structure not in _layouts:
        _layouts[structure] = Layout(structure, dtype)
    return _layouts[structure]


@dataclass(frozen=True)
class Bundles:
    """The factors, in short lists (bundles) that share a table. A thread's item is one entry of a bundle's table."""

    starts: Array  # [bundles + 1]: each one's range of `factors`
    item_starts: Array  # [bundles + 1]: each one's range of items
    factors: Array  # [factors]: their numbers, sorted by table


class Layout:
    """Host arrays, in the new numbering of the variables. Factors and slots keep their numbers."""

    def __init__(self, structure: Structure, dtype: np.dtype[Any]) -> None:
        samples, segment_ids, arities = structure.samples, structure.segment_ids, np.diff(structure.slot_starts)
        slot_factors = np.repeat(np.arange(len(arities), dtype=np.int32), arities)
        degrees = np.bincount(structure.scopes, minlength=len(segment_ids))
        slots_by_variable = stable_order(structure.scopes)
        ranks, levels, colours, folded, components = _order(structure, dtype, degrees, slot_factors[slots_by_variable])

        # For each sample: whether its graph has no cycle, and whether all its factors have two variables.
        factors, slots = np.diff(structure.factor_starts), np.diff(structure.slot_starts[structure.factor_starts])
        self.is_forest = slots == np.diff(structure.starts) + factors - components

        # A forest keeps its levels, in which one iteration is exact.
        is_folded = ~self.is_forest & (np.diff(structure.starts) >= FEWEST_FOLDED)
        by_rank = _inverse(ranks)
        self._stages = Stages(samples, segment_ids, np.where(is_folded[segment_ids], folded, levels)[by_rank])
        self.originals = by_rank[self._stages.order]  # [variables]: the old number of each new one
        self.places = _inverse(self.originals)  # [variables]: the new number of each old one
        self._segment_ids, self._samples, self._slot_starts = segment_ids, samples, structure.slot_starts
        self._levels, self._colours = levels[self.originals], colours[self.originals]
        # For each variable: its rank, its number of values, and where its unary energies start in the graphs' energies.
        self.ranks, self.counts = ranks[self.originals], structure.counts[self.originals]
        self.unary_at = structure.value_starts[self.originals]
        self.width = row_width(int(self.counts.max(initial=1)))  # the padded length of a row
        self.team = team_size(self.width)  # the threads that hold one row

        # The number of each factor's table among the distinct ones, and the shape of each of those.
        _, firsts, numbers = np.unique(structure.table_at, return_index=True, return_inverse=True)
        self.table_numbers, self.table_shapes = numbers.astype(np.int32), _table_shapes(structure, firsts)

        self.edge_starts = starts_of(degrees[self.originals]).astype(np.int32)  # [variables + 1]: each one's edges
        edge_variables = np.repeat(np.arange(len(segment_ids), dtype=np.int32), degrees[self.originals])
        ordinals = np.arange(len(edge_variables)) - self.edge_starts[edge_variables]  # among its variable's edges
        edge_slots = slots_by_variable[starts_of(degrees)[self.originals][edge_variables] + ordinals]
        # The row of each slot's message. All variables' first messages lie together, then their second ones, and so
        # on, which coalesces the reads of neighbouring threads.
        self.slot_rows = _inverse(edge_slots[stable_order(ordinals)])
        self.slot_variables = self.places[structure.scopes]
        self.edges = self._edges(structure, edge_slots, slot_factors[edge_slots])

    def _edges(self, structure: Structure, slots: Array, factors: Array) -> Array:
        """int32 [edges, 8], given each edge's slot and factor: the fields of `Edge` in sweep_graph.cuh."""
        firsts = structure.slot_starts[:-1]
        positions, is_pair = slots - firsts[factors], (np.diff(structure.slot_starts) == 2)[factors]
        others = np.where(is_pair, slots + 1 - 2 * positions, slots)  # the slot at a pair's other end
        columns = [
            self.slot_rows[slots],
            np.where(is_pair, self.slot_variables[others], -1),
            self.slot_rows[others],
            factors,
            self.table_numbers[factors],
            positions,  # in the factor's scope
            *self._sides(np.arange(len(self.counts), dtype=np.int32), factors),
        ]
        return np.stack(columns, axis=1, dtype=np.int32)

    def _sides(self, positions: Array, factors: Array) -> tuple[Array, Array]:
        """For each edge, whether its factor has an earlier variable, and a later one, in the order of `positions`."""
        own, in_slots = np.repeat(positions, np.diff(self.edge_starts)), positions[self.slot_variables]
        first, last = (extreme.reduceat(in_slots, self._slot_starts[:-1]) for extreme in (np.minimum, np.maximum))
        return own > first[factors], own < last[factors]

    @functools.cached_property
    def edges_by_level(self) -> Array:
        """`edges` for the breadth-first order."""
        edges = self.edges.copy()
        edges[:, 6], edges[:, 7] = self._sides(self.ranks, edges[:, 3])
        return edges

    @functools.cached_property
    def by_stage(self) -> Schedule:
        """The sweep of belief propagation and TRW-S, in the order of the variables' numbers."""
        return self._stages.schedule(self.team, is_renumbered=True)

    @functools.cached_property
    def at_once(self) -> Schedule:
        """Visits all variables in parallel."""
        return Stages(self._samples, self._segment_ids, np.zeros_like(self._levels)).schedule(self.team, True)

    @functools.cached_property
    def by_level(self) -> Schedule:
        """The breadth-first sweep, which goes with `edges_by_level`."""
        return Stages(self._samples, self._segment_ids, self._levels).schedule(self.team)

    @functools.cached_property
    def by_colour(self) -> Schedule:
        """A sweep with a stage for each colour of a greedy colouring, for Gibbs sampling."""
        return Stages(self._samples, self._segment_ids, self._colours).schedule(self.team)

    @functools.cached_property
    def appearances(self) -> Array:
        """Each factor's appearance probability, which weights its entropy in tree-reweighted belief propagation.

        They come from the breadth-first order, so that the bound is the same function as on the CPU.
        """
        factors, has_earlier = self.edges[:, 3], self.edges_by_level[:, 6] > 0
        variables = np.repeat(np.arange(len(self.counts)), np.diff(self.edge_starts))[has_earlier]
        appearances = np.ones(len(self.table_numbers))
        np.minimum.at(appearances, factors[has_earlier], 1 / np.bincount(variables)[variables])
        return appearances

    @functools.cached_property
    def bundles(self) -> Bundles:
        """The factors grouped by table, for adding up the tables' gradients."""
        factors = stable_order(self.table_numbers)
        tables = self.table_numbers[factors]
        ordinals = np.arange(len(factors)) - starts_of(np.bincount(tables))[tables]
        firsts = np.flatnonzero(ordinals % _FACTORS_A_BUNDLE == 0)
        return Bundles(np.append(firsts, len(factors)), starts_of(self.table_shapes[tables[firsts], 1]), factors)


def _inverse(permutation: Array) -> Array:
    inverse = np.empty(len(permutation), np.int32)
    inverse[permutation] = np.arange(len(permutation), dtype=np.int32)
    return inverse


def _order(structure: Structure, dtype: np.dtype[Any], degrees: Array, factors: Array) -> tuple[Array, ...]:
    """Each variable's rank, level, colour and folded level, and each sample's number of connected components."""
    device = the_device()
    # `factors` lists the factors of each variable in turn, and `degrees` counts them.
    found, scratch = (device.cupy.empty((rows, len(degrees)), np.int32) for rows in (4, 2))
    components = device.cupy.empty(structure.samples, np.int32)
    device.launch(
        setup_source(dtype),
        "order_variables",
        structure.samples,
        threads_for(int(np.diff(structure.starts).max(initial=0))),
        device.fixed(structure.starts, np.int64),
        device.put(starts_of(degrees), np.int64),
        device.put(factors, np.int32),
        device.fixed(structure.slot_starts, np.int64),
        device.fixed(structure.scopes, np.int32),
        np.int32(FOLD),
        found,
        components,
        scratch,
    )
    return *found.get(), components.get()


def _table_shapes(structure: Structure, factors: Array) -> Array:
    """int64 [factors, 5], as `TableShape` in sweep_setup.cu, for the tables of these factors.

    The columns are the offset, the entries, the arity, the length of the last axis, and whether all axes have length 2.
    """
    counts, firsts = structure.counts[structure.scopes], structure.slot_starts[:-1]
    columns = [
        structure.table_at,
        np.multiply.reduceat(counts, firsts, dtype=np.int64),
        np.diff(structure.slot_starts),
        counts[structure.slot_starts[1:] - 1],
        np.logical_and.reduceat(counts == 2, firsts),
    ]
    return np.stack([column[factors] for column in columns], axis=1, dtype=np.int64)
