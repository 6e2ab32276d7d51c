"""The arrays that the CUDA of belief propagation, TRW-S and Gibbs sampling needs for a batch's graphs, cached.

Those methods *sweep*: they visit the variables in breadth-first order, in which a variable's position is its *rank*.
Only the order of neighbours matters, so a variable's *level* is one above the highest of its earlier neighbours, and a
whole level is visited at once. Variables are renumbered by sample and level. A *stage* is any set of variables that
are visited at once: a level, one colour of a graph colouring, or all.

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
from ebmdsl.inference.graph.cuda.sweep_stages import Stages, stable_order, starts_of
from ebmdsl.inference.graph.kernels.interface import Structure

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
        ranks, levels, colours, components = _order(structure, dtype, degrees, slot_factors[slots_by_variable])

        by_rank = _inverse(ranks)
        self.by_level = Stages(samples, segment_ids, levels[by_rank])
        self.originals = by_rank[self.by_level.order()]  # [variables]: the old number of each new one
        self.places = _inverse(self.originals)  # [variables]: the new number of each old one
        self.at_once = Stages(samples, segment_ids, np.zeros_like(levels))  # one stage for all variables
        self._segment_ids, self._samples, self._colours = segment_ids, samples, colours[self.originals]
        # For each variable: its rank, its number of values, and where its unary energies start in the graphs' energies.
        self.ranks, self.counts = ranks[self.originals], structure.counts[self.originals]
        self.unary_at = structure.value_starts[self.originals]
        self.width = row_width(int(self.counts.max(initial=1)))  # the padded length of a row
        self.team = team_size(self.width)  # the threads that hold one row

        # For each sample: whether its graph has no cycle, and whether all its factors have two variables.
        factors, slots = np.diff(structure.factor_starts), np.diff(structure.slot_starts[structure.factor_starts])
        self.is_forest = slots == np.diff(structure.starts) + factors - components
        self.has_only_pairs = slots == 2 * factors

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
        firsts, variables = structure.slot_starts[:-1], self.slot_variables[slots]
        positions, is_pair = slots - firsts[factors], (np.diff(structure.slot_starts) == 2)[factors]
        others = np.where(is_pair, slots + 1 - 2 * positions, slots)  # the slot at a pair's other end
        columns = [
            self.slot_rows[slots],
            np.where(is_pair, self.slot_variables[others], -1),
            self.slot_rows[others],
            factors,
            self.table_numbers[factors],
            positions,  # in the factor's scope
            variables > np.minimum.reduceat(self.slot_variables, firsts)[factors],  # has_earlier in its scope
            variables < np.maximum.reduceat(self.slot_variables, firsts)[factors],  # has_later in its scope
        ]
        return np.stack(columns, axis=1, dtype=np.int32)

    @functools.cached_property
    def by_colour(self) -> Stages:
        """The stages of a graph colouring, for Gibbs sampling."""
        return Stages(self._samples, self._segment_ids, self._colours)

    @functools.cached_property
    def colour_order(self) -> Array:
        """The variables, sorted by sample and then by colour."""
        return self.by_colour.order().astype(np.int32)

    @functools.cached_property
    def appearances(self) -> Array:
        """Each factor's appearance probability, which weights its entropy in tree-reweighted belief propagation."""
        factors, has_earlier = self.edges[:, 3], self.edges[:, 6] > 0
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
    """Each variable's breadth-first rank, level and colour, and each sample's number of connected components."""
    device = the_device()
    # `factors` lists the factors of each variable in turn, and `degrees` counts them.
    found, scratch = (device.cupy.empty((rows, len(degrees)), np.int32) for rows in (3, 2))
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
