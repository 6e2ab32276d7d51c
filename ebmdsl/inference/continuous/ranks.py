"""The n best answers with distinct outputs, in a model with real variables.

A *rank* is an `Outcome` with every sample's n-th best answer. The *surface* is the energy as a function of the real
variables, and its `coupled_positions` mark the discrete ones that share a factor with them. A `Conditioned` has the
best real values for each configuration of those.
"""

import copy
import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.conditioned import Conditioned
from ebmdsl.inference.continuous.extent import axis_widths
from ebmdsl.inference.continuous.joint import JointSurface
from ebmdsl.inference.continuous.space import pick, precision, rounding
from ebmdsl.inference.outcome import Outcome

_SPARE_CONFIGURATIONS = 32  # beyond the answers asked for, since some hold no local minimum


def by_configuration(conditioned: Conditioned, count: int) -> Iterator[Outcome]:
    """The best point of each of the best configurations; but not where other discrete latents do better at that
    point, for then it is no local minimum."""
    surface = conditioned.surface
    layout = copy.copy(surface.layout)
    has_rivals = (surface.coupled_positions & ~layout.is_output).any()
    layout.is_output = layout.is_output | surface.coupled_positions
    wanted = 2 * count + _SPARE_CONFIGURATIONS if has_rivals else count
    for rank in conditioned.problem(layout=layout).best(surface.over, wanted):
        outcome = conditioned.answer(rank)
        if has_rivals:
            held = np.where(surface.layout.is_output, outcome.labels, -1)[:, None]
            point = surface.variables.joined(outcome.reals)
            at_point = dataclasses.replace(surface, held=np.hstack([held, outcome.labels[:, None]]))
            rival, value = at_point.values(np.hstack([point, point])).T
            outcome.values[rival < value - 30 * rounding(surface.space) * (1 + np.abs(value))] = math.inf
        yield outcome


def distinct_ranks(surface: JointSurface, found: Sequence[Outcome], count: int) -> list[Outcome]:
    """For each sample, the lowest of these outcomes whose outputs differ by more than a search can tell. The first
    outcome has each sample's minimum."""
    layout, space = surface.layout, surface.variables
    values, labels, exact, converged = (
        np.column_stack([getattr(o, name) for o in found]) for name in ("values", "labels", "exact", "converged")
    )
    points, lengths = np.hstack([space.joined(outcome.reals) for outcome in found]), np.diff(layout.starts)
    widths = axis_widths(surface, points[:, :1], values[:, :1] < np.inf)
    methods, ranks = set[str]().union(*(outcome.approximations for outcome in found)), list[Outcome]()

    def of_best(rows: Array, segment_ids: Array) -> Array:
        return pick(rows, values.argmin(1)[:, None], segment_ids)

    while len(ranks) < count:
        point, best_labels = of_best(points, space.segment_ids), of_best(labels, ops.segment_ids(lengths))
        is_exact, has_converged = (of_best(flags, space.samples)[:, 0] for flags in (exact, converged))
        ranks.append(
            Outcome(values.min(1), best_labels[:, 0], found[0].bounds, is_exact & found[0].exact, has_converged)
        )
        ranks[-1].approximations, ranks[-1].reals = methods, space.by_name(point[:, 0])
        # A smaller move is within a search's error.
        blur = np.minimum(1000 * precision(space) * (1 + np.abs(point)), widths / 10)
        has_moved = space.is_output[:, None] & (np.abs(points - point) > blur)
        changes = ops.segment_sum((layout.is_output[:, None] & (labels != best_labels)) * 1, lengths)
        values = np.where(space.any(has_moved) | (changes > 0), values, np.inf)
    return ranks
