"""How far from a minimum the probability reaches."""

import numpy as np

from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.continuous.estimate import ENDLESS, Divergence
from ebmdsl.runtime.continuous.surface import Surface

_DISTANCES = 4.0 ** np.arange(-10, 21)
NEGLIGIBLE = 18  # the logarithm of how much less likely it is than the rest


def reach(surface: Surface, chosen: Array, centre: Array, least: Array, direction: Array) -> tuple[Array, Array]:
    """Along a direction for each sample: the distance at which the energy has risen by 1 / beta, and the one beyond
    which nothing counts. A bound ends both."""
    region, space, beta = surface.region, surface.space, surface.beta
    near, far = np.full(len(chosen), np.inf), np.full(len(chosen), np.inf)
    for distances in np.array_split(_DISTANCES, 4):  # most have their answer long before numbers overflow
        if not (is_open := chosen & (least < np.inf) & (far == np.inf)).any():
            break
        wanted = centre + np.where(is_open[space.owners], direction, 0)[:, None] * distances
        points = region.clipped(wanted)
        rises = beta * (surface.values(points) - least[:, None])
        rises[region.excludes(points) & (region.side == "far")] = 0
        rises[~space.any((points == wanted) & (direction != 0)[:, None])] = np.inf
        near = np.minimum(near, np.where(rises >= 1, distances, np.inf).min(1))
        is_spent = rises > NEGLIGIBLE + np.log(np.maximum(distances / near[:, None], 1))
        far = np.where(is_open, np.where(is_spent, distances, np.inf).min(1), far)
    Divergence.check(space, chosen & (least < np.inf) & (far == np.inf), ENDLESS)
    return np.where(near < np.inf, near, 1), np.where(far < np.inf, far, 1)
