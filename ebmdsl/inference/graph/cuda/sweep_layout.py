"""The order in which the CUDA of belief propagation, TRW-S and Gibbs sampling visits a batch's variables, cached.

Those methods *sweep*: they visit the variables in order. A *stage* is a set of variables that share no factor, and are
visited at once. The CPU's order is breadth first, and a variable's position in it is its *rank*. Only the order of
neighbours matters, so a variable's *level* is one above the highest of its earlier neighbours, and levels are stages.

A large graph has too many levels, each too narrow for a GPU. So they are *folded*: with FOLD = 3, the levels
0 1 2 3 4 5 6 7 become the stages 0 1 2 3 2 1 0 1, and a variable moves up to the first stage that no earlier neighbour
has. That is a graph colouring, and so a valid order for any graph. Unlike one with few colours, it keeps long monotonic
chains, on which the speed of TRW-S depends. Variables are renumbered by sample and stage.
"""

import functools
import weakref
from typing import Any

import numpy as np

from ebmdsl.backends.cuda.device import block_size, the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.factor_lists import factor_lists, incidence
from ebmdsl.inference.graph.cuda.sweep_source import MOST_THREADS, row_width, setup_source, team_size
from ebmdsl.inference.graph.cuda.sweep_stages import Schedule, Stages
from ebmdsl.inference.graph.kernels.interface import Structure

# After 100 iterations of TRW-S on Tsukuba, the energy is 0.04% above the bound without folding, 0.08% with this, 0.24%
# with 16, and 1.8% with 1, which is a checkerboard.
FOLD = 32
FEWEST_FOLDED = 1024  # the variables of a graph whose folded stages fill a warp

_layouts: "weakref.WeakKeyDictionary[Structure, Layout]" = weakref.WeakKeyDictionary()


def layout_of(structure: Structure, dtype: np.dtype[Any]) -> "Layout":
    """The structure's cached layout. `dtype` only picks the compiled kernel that computes it."""
    if structure not in _layouts:
        _layouts[structure] = Layout(structure, dtype)
    return _layouts[structure]


class Layout:
    """Host arrays with an entry for each variable, in their new numbering."""

    def __init__(self, structure: Structure, dtype: np.dtype[Any]) -> None:
        samples, segment_ids = structure.samples, structure.segment_ids
        ranks, levels, colours, folded, components = _order(structure, dtype)
        nodes = np.diff(structure.starts) + np.diff(structure.factor_starts)
        self.is_forest = structure.slot_counts == nodes - components  # for each sample

        # A forest keeps its levels, in which one iteration is exact.
        is_folded = ~self.is_forest & (np.diff(structure.starts) >= FEWEST_FOLDED)
        by_rank = _inverse(ranks)
        self._stages = Stages(samples, segment_ids, np.where(is_folded[segment_ids], folded, levels)[by_rank])
        self.originals = by_rank[self._stages.order]  # [variables]: the old number of each new one
        self.places = _inverse(self.originals)  # [variables]: the new number of each old one
        self._segment_ids, self._samples = segment_ids, samples
        self._levels, self._colours = levels[self.originals], colours[self.originals]
        # For each variable: its rank, its number of values, and where its unary energies start in the graphs' energies.
        self.ranks, self.counts = ranks[self.originals], structure.counts[self.originals]
        self.unary_at = structure.value_starts[self.originals]
        self.width = row_width(int(self.counts.max(initial=1)))  # the padded length of a row
        self.team = team_size(self.width)  # the threads that hold one row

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
        """The breadth-first sweep, which goes with `Edges.by_level`."""
        return Stages(self._samples, self._segment_ids, self._levels).schedule(self.team)

    @functools.cached_property
    def by_colour(self) -> Schedule:
        """A sweep with a stage for each colour of a greedy colouring, for Gibbs sampling."""
        return Stages(self._samples, self._segment_ids, self._colours).schedule(self.team)


def _inverse(permutation: Array) -> Array:
    inverse = np.empty(len(permutation), np.int32)
    inverse[permutation] = np.arange(len(permutation), dtype=np.int32)
    return inverse


def _order(structure: Structure, dtype: np.dtype[Any]) -> tuple[Array, ...]:
    """Each variable's rank, level, colour and folded level, and each sample's number of connected components."""
    device = the_device()
    found, scratch = (device.cupy.empty((rows, len(structure.counts)), np.int32) for rows in (4, 2))
    components = device.cupy.empty(structure.samples, np.int32)
    device.launch(
        setup_source(dtype),
        "order_variables",
        structure.samples,
        block_size(int(np.diff(structure.starts).max(initial=0)), MOST_THREADS),
        device.fixed(structure.starts, np.int64),
        *incidence(structure)[1:],
        *factor_lists(structure)[:2],
        np.int32(FOLD),
        found,
        components,
        scratch,
    )
    return *found.get(), components.get()
