"""Putting local minima in order."""

from collections.abc import Sequence

import numpy as np

from ebmdsl.kernels.interface import Array
from ebmdsl.runtime import ops
from ebmdsl.runtime.continuous.space import Space, pick, precision
from ebmdsl.runtime.inference.outcome import Outcome
from ebmdsl.runtime.layout import Layout


def distinct_ranks(layout: Layout, space: Space, found: Sequence[Outcome], count: int) -> list[Outcome]:
    """For each sample, the lowest of these outcomes whose outputs differ by more than a search can tell."""
    values, labels, converged = (
        np.column_stack([getattr(o, name) for o in found]) for name in ("values", "labels", "converged")
    )
    points, lengths = np.hstack([space.joined(own.reals) for own in found]), np.diff(layout.starts)
    exact, bounds, ranks = found[0].exact, found[0].bounds, list[Outcome]()

    def of_best(rows: Array, owners: Array) -> Array:
        return pick(rows, values.argmin(1)[:, None], owners)

    while len(ranks) < count:
        point, own = of_best(points, space.owners), of_best(labels, ops.owners(lengths))
        reals = {name: point[at, 0].astype(space.batch.dtype) for name, at in space.positions.items()}
        flags = of_best(converged, np.arange(len(values)))[:, 0]
        ranks.append(Outcome(values.min(1), own[:, 0], bounds, exact, flags, found[0].approximations, reals=reals))
        has_moved = space.is_output[:, None] & (np.abs(points - point) > 1000 * precision(space) * (1 + np.abs(point)))
        changes = ops.segment_sum((layout.is_output[:, None] & (labels != own)) * 1, lengths)
        values = np.where(space.any(has_moved) | (changes > 0), values, np.inf)
    return ranks
