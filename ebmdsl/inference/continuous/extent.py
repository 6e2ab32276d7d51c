"""How far from a minimum the probability exp(-beta energy) reaches, along a direction or along each axis.

The *surface* is the energy as a function of the real elements. Points are [elements, points], and `chosen` is a mask of
samples.
"""

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.estimate import INTEGRAL_DIVERGES, Divergence
from ebmdsl.inference.continuous.space import Space, farthest, rounding
from ebmdsl.inference.continuous.surface import Surface

_DISTANCES = np.split(4.0 ** np.arange(-22, 35), [25, 33, 41, 49])  # those that `reach` tries, a run at a time
# For `axis_widths`: the first guess, the largest factor by which a round changes it, and the most rounds.
_FIRST_WIDTH, _MOST_GROWTH, _WIDTH_ROUNDS = 1e-9, 1e3, 20
_HADAMARD = np.array([[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]])
NEGLIGIBLE = 18  # a probability below exp(-this) times the largest is ignored


def reach(surface: Surface, chosen: Array, centre: Array, least: Array, direction: Array) -> tuple[Array, Array]:
    """For each sample, two distances along `direction` from `centre`, whose energy is `least`: where the energy has
    risen by 1 / beta, and where the probability becomes negligible. A bound ends both."""
    region, space, beta = surface.region, surface.space, surface.beta
    near, far = np.full(len(chosen), np.inf), np.full(len(chosen), np.inf)
    for distances in _DISTANCES:  # most have their answer long before numbers overflow
        if not (is_open := chosen & (least < np.inf) & (far == np.inf)).any() or distances[0] > farthest(space):
            break
        wanted = centre + np.where(is_open[space.segment_ids], direction, 0)[:, None] * distances
        points = region.clipped(wanted)
        rises = beta * (surface.values(points) - least[:, None])
        rises[region.excludes(points) & (region.side == "far")] = 0
        rises[~space.any((points == wanted) & (direction != 0)[:, None])] = np.inf
        near = np.minimum(near, np.where(rises >= 1, distances, np.inf).min(1))
        is_spent = rises > NEGLIGIBLE + np.log(np.maximum(distances / near[:, None], 1))
        far = np.where(is_open, np.where(is_spent, distances, np.inf).min(1), far)
    Divergence.check(space, chosen & (least < np.inf) & (far == np.inf), INTEGRAL_DIVERGES)
    return np.where(near < np.inf, near, 1), np.where(far < np.inf, far, 1)


def probe_signs(space: Space) -> Array:
    """Four directions [elements, 4] of 1 and -1, in which neighbouring elements are uncorrelated."""
    longest = ops.longest(space.sizes)
    flips = np.random.default_rng(0).choice([-1.0, 1.0], (longest // 4 + 1, 1, 4))
    return np.asarray((flips * _HADAMARD).reshape(-1, 4)[ops.ordinals(space.sizes)])


def axis_widths(surface: Surface, points: Array, wanted: Array) -> Array:
    """For each element of the `wanted` points, about how far it can move before the energy has risen by 1 / beta;
    `farthest` where it never does. For a Gaussian with independent elements, that is their standard deviation.

    All elements move at once, and each width is corrected until that times the slope there is 1. This is matrix-free
    equilibration, so the cost does not grow with the dimension.
    """
    region, space, beta = surface.region, surface.space, surface.beta if surface.beta < np.inf else 1.0
    signs = np.hstack([probe_signs(space), -probe_signs(space)])[:, None]
    widest = np.minimum((space.high - space.low) / 2, farthest(space))[:, None]
    widths = np.minimum(np.maximum(_FIRST_WIDTH, 100 * rounding(space) * np.abs(points)), widest)
    limits, last, running = np.full(points.shape, np.log(_MOST_GROWTH)), np.zeros(points.shape), wanted
    for _ in range(_WIDTH_ROUNDS):
        if not running.any():
            break
        is_moving = running[space.segment_ids] & region.is_free[:, None]
        probes = points[..., None] + (widths * is_moving)[..., None] * signs
        probes = region.clipped(probes.reshape(len(points), points.shape[1] * 8))
        values, slopes = surface.values_and_slopes(probes)
        rises = np.abs(beta * slopes * (probes - np.repeat(points, 8, 1)))
        rises[((values == np.inf) & ~np.asarray(region.excludes(probes)))[space.segment_ids]] = 16
        rises = np.sqrt((rises.reshape(*points.shape, 2, 4).max(2) ** 2).mean(2))
        steps = -np.log(rises) / 2
        limits = np.where(steps * last < 0, limits / 2, limits)  # it has overshot
        last = np.clip(steps, -limits, limits) * is_moving
        widths, before = np.minimum(widths * np.exp(last), widest), widths
        running = running & space.any(np.abs(np.log(widths / before)) > 0.2)
    return np.asarray(np.where(wanted[space.segment_ids], widths, np.minimum(1, widest)))
