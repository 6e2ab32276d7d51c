"""What can be proved about a graph from its stencils alone, without listing its factors.

A *stencil* (inference/stencils.py) describes the factors of one term by a few numbers for each sample. Here it reads a
variable in each slot. It is a *translation* if all its factors are one pattern of variables, moved to different places.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.kernels.interface import Structure
from ebmdsl.inference.stencils import Stencil

_MOST_PAIRS_TRIED = 16  # of stencils, as the two axes of a grid
_PLACES_TRIED = (1 / 2, 1 / 4, 3 / 4)  # for a grid's centre, as shares of each loop


def have_distinct_scopes(stencils: Sequence[Stencil]) -> bool:
    """True only if no factor reads a variable twice, and no two factors read the same set of variables."""
    if not all(stencil.is_translation for stencil in stencils):
        return False
    ends = [(np.sort(stencil.firsts, 1), stencil.lasts.min(1), stencil.counts > 0) for stencil in stencils]
    for (first, last, exists), (other_first, other_last, other_exists) in itertools.combinations(ends, 2):
        if first.shape == other_first.shape:
            has_same_pattern = np.ptp(first - other_first, 1) == 0
            may_meet = exists & other_exists & (first[:, 0] <= other_last) & (other_first[:, 0] <= last)
            if (has_same_pattern & may_meet).any():
                return False
    return True


def too_wide(structure: Structure, is_free: Array, chosen: Array, limit: float) -> Array:
    """Marks chosen samples in which every elimination order must have a message of more than `limit` entries.

    The proof is a square grid of free variables, since a grid's treewidth is its side. An unmarked sample may be too
    wide as well.
    """
    found = np.zeros_like(chosen)
    stencils = [factors.scopes for factors in structure.stencils]
    if len(stencils) < 2:
        return found
    for sample in np.flatnonzero(chosen).tolist():
        axes = [stencil for stencil in stencils if stencil.counts[sample]]
        values = int(structure.counts[axes[0].firsts[sample, 0]]) if axes else 1
        side = math.floor(math.log(limit, values) + 1e-9) + 1 if values > 1 else math.inf
        pairs = itertools.combinations([stencil for stencil in axes if stencil.counts[sample] >= side * (side - 1)], 2)
        grids = (
            _grid(sample, down, across, int(side), share)
            for down, across in itertools.islice(pairs, _MOST_PAIRS_TRIED)
            for share in _PLACES_TRIED
        )
        found[sample] = any(
            grid is not None and is_free[grid].all() and structure.counts[grid].min() >= values for grid in grids
        )
    return found


def _grid(sample: int, down: Stencil, across: Stencil, side: int, share: float) -> Array | None:
    """The variables [side, side] of a grid whose edges the two stencils have, in their first two slots; or None."""
    turns = np.arange(side) - side // 2
    down_step, across_step = (np.diff(stencil.firsts[sample, :2]) for stencil in (down, across))
    centre = down.firsts[sample, 0] + down.steps[sample, 0] @ (down.extents[sample] * share).astype(np.int64)
    grid = np.asarray(centre + turns[:, None] * down_step + turns * across_step)
    has_edges = down.reads(sample, 0, grid[:-1]).all() and across.reads(sample, 0, grid[:, :-1]).all()
    return grid if side > 1 and has_edges and np.diff(np.sort(grid, None)).all() else None
