"""A few sweeps of Gibbs sampling from given labels, as contrastive divergence takes them."""

import weakref

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph import exact
from ebmdsl.inference.graph.kernels.interface import Question, Structure
from ebmdsl.inference.graph.task import Task

# Caches `_first_side` for each batch of graphs.
_sides: weakref.WeakKeyDictionary[Structure, Array | None] = weakref.WeakKeyDictionary()


def walk(task: Task, labels: Array, is_output: Array, steps: int, random: np.random.Generator) -> Array:
    """The labels after `steps` sweeps at beta = 1. `labels` and `is_output` have an entry for each variable.

    On a bipartite graph a sweep draws one whole side and then the other; the outputs first, if they are a side. With
    one side clamped the other's variables are independent, so elimination draws them exactly.
    """
    structure = task.structure
    task.require_single_moves(task.everyone, "Gibbs sampling")
    if structure not in _sides:
        _sides[structure] = _first_side(structure, is_output)

    def seeds() -> Array:
        return random.integers(2**64, size=structure.samples, dtype=np.uint64)

    if (first := _sides[structure]) is not None:
        sides = [side for side in (first, ~first) if side.any()]
        plans = [exact.fitting_plans(task.holding(np.where(side, -1, 0)), task.everyone) for side in sides]
        if all(all(side_plans) for side_plans in plans):
            for side, side_plans in [*zip(sides, plans, strict=True)] * steps:
                held = task.holding(np.where(side, -1, labels))
                labels = held.with_fixed(
                    task.kernels.draw(task.graphs, Question(side_plans, held.fixed), 1, seeds()[None])[0]
                )
            return labels
    labels, betas = task.with_fixed(labels).astype(np.int32), np.ones(structure.samples)
    task.sweeper(task.everyone).gibbs(task.everyone, betas, betas * np.inf, seeds(), range(steps), labels)
    return labels


def _first_side(structure: Structure, is_output: Array) -> Array | None:
    """Marks the variables on one side of a bipartite graph of pairs; None if the graph is not one."""
    if (np.diff(structure.slot_starts) != 2).any():
        return None
    (first, second), count = structure.scopes.reshape(-1, 2).T, len(is_output)
    if (is_output[first] != is_output[second]).all():
        return is_output
    from scipy import sparse  # slow to import
    from scipy.sparse.csgraph import connected_components

    # Each variable has two copies, and each factor joins opposite ones. Only an odd loop connects a variable's two.
    ends = (np.concatenate([first, first + count]), np.concatenate([second + count, second]))
    pieces = connected_components(
        sparse.coo_array((np.ones(len(ends[0])), ends), shape=(2 * count,) * 2), directed=False
    )[1]
    return None if (pieces[:count] == pieces[count:]).any() else np.asarray(pieces[:count] < pieces[count:])
