"""Local minima in any number of dimensions: descent from several starts at once, scaled as in L-BFGS.

The *surface* is the energy as a function of the real elements, and its *region* the points that count. Points and
*slopes* (gradients) are [elements, starts], and values [samples, starts]. `segment_ids` has each element's sample,
`dot` sums over each sample's elements, and `chosen` is a mask of samples.
"""

import math
from collections import deque

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.estimate import UNBOUNDED_BELOW, Divergence
from ebmdsl.inference.continuous.space import Region, farthest, precision, rounding
from ebmdsl.inference.continuous.surface import Surface

ITERATIONS, _MEMORY = 300, 8  # the default limit, and the steps that L-BFGS remembers
_RUN_OFF = 1e13  # so far from 0, a start may have stopped only because rounding hides the slope
_FIRST_STEP = 0.1  # a long one would leave the basin that it starts in


def descend(surface: Surface, chosen: Array, points: Array, units: Array | float = 1.0) -> tuple[Array, Array, Array]:
    """The points where each start ends, their values, and whether each has converged. `units` is each element's scale.

    A start has converged once its steps are small both beside the point and in what they gain. Neither test looks at
    the size of the energy, which any constant would change. A start that ends against a region of infinite energy has
    not converged, since it cannot slide along that; in one dimension there is no need to.
    """
    region, space, options = surface.region, surface.space, surface.space.batch.inference
    segment_ids, dot = space.segment_ids, space.dot
    tolerance, noise, metric = options.tolerance or precision(space), 2 * rounding(space), units**2
    points = region.nearest(points)
    values, slopes = surface.values_and_slopes(points)
    slopes = along_limits(region, points, slopes)
    running = chosen[:, None] & (values < np.inf) & (dot(slopes, slopes) > 0)
    first = _FIRST_STEP + 100 * noise * np.sqrt(dot(points, points / metric))
    scale = first / np.sqrt(np.maximum(dot(slopes, metric * slopes), 1e-300))
    direction, length = -scale[segment_ids] * metric * slopes, np.ones(values.shape)
    # Each entry has a step, its change in the slopes, and 1 / their dot product, or 0 to ignore it.
    memory: deque[tuple[Array, Array, Array]] = deque(maxlen=_MEMORY)
    forbidden = np.full(points.shape, np.inf)  # the last trial of each start that had an infinite energy
    for _ in range(options.iterations or ITERATIONS):
        if not running.any():
            break
        trial = np.where(running[segment_ids], region.nearest(points + length[segment_ids] * direction), points)
        reached, new_slopes = surface.values_and_slopes(trial)
        if (is_forbidden := running & (reached == np.inf)).any():
            forbidden = np.where(is_forbidden[segment_ids], trial, forbidden)
        step, new_slopes = trial - points, along_limits(region, trial, new_slopes)
        fall, change = np.minimum(dot(slopes, step), 0), new_slopes - slopes
        # Where rounding hides the gain, a slope that has flattened still shows it.
        is_flatter = (reached <= values + noise * np.abs(values)) & (np.abs(dot(new_slopes, step)) < -0.9 * fall)
        moves = running & ((reached < values + 1e-4 * fall) | is_flatter)  # Armijo's condition
        curvature = dot(step, change)
        is_curved = moves & (curvature > -1e-8 * fall)
        memory.append((step, change, np.where(is_curved, 1 / curvature, 0)))
        scale = np.where(
            is_curved, curvature / dot(change, metric * change), np.where(moves, 3 * length * scale, scale)
        )
        points, slopes = (
            np.where(moves[segment_ids], new, old) for new, old in ((trial, points), (new_slopes, slopes))
        )
        values = np.where(moves, reached, values)
        size = np.sqrt(dot(points, points))
        Divergence.check(space, (moves & (size > farthest(space))).any(1) & ~region.is_boxed, UNBOUNDED_BELOW)
        is_small = (np.sqrt(dot(step, step)) <= tolerance * (size + 1e-2)) & (-fall <= tolerance)
        is_steep = moves & (curvature < -0.1 * fall)  # the step was far too short to tell
        running &= (is_steep | ~is_small) & space.any(np.abs(step) > noise * np.abs(points)) & space.any(slopes != 0)
        restarts = ~moves & (length < 0.02)  # what it remembers has misled it, as at a kink
        for _, _, inverse in memory:
            inverse[restarts] = 0
        steepest = np.sqrt(dot(step, step / metric) / np.maximum(dot(slopes, metric * slopes), 1e-300))
        scale, length = np.where(restarts, steepest / 2, scale), np.where(moves | restarts, 1, length / 4)
        fresh = along_limits(region, points, _scaled(surface, memory, scale[segment_ids] * metric, slopes))
        direction = np.where((moves | restarts)[segment_ids], -fresh, direction)
    gaps, size = forbidden - points, np.sqrt(dot(points, points))
    is_blocked = (np.sqrt(dot(gaps, gaps)) <= math.sqrt(tolerance) * (size + 1e-2)) & (region.dimensions > 1)[:, None]
    has_run_off = (size > _RUN_OFF * np.sqrt(region.dimensions)[:, None]) & ~region.is_boxed[:, None]
    return points, np.where(chosen[:, None], values, np.inf), ~(running | is_blocked | has_run_off) & (values < np.inf)


def _scaled(surface: Surface, memory: deque[tuple[Array, Array, Array]], diagonal: Array, slopes: Array) -> Array:
    """The slopes times the inverse Hessian that the last steps suggest, by the two-loop recursion."""
    segment_ids, dot, shares = surface.space.segment_ids, surface.space.dot, []
    for step, change, inverse in reversed(memory):
        shares.append(inverse * dot(step, slopes))
        slopes = slopes - shares[-1][segment_ids] * change
    slopes = slopes * diagonal
    for step, change, inverse in memory:
        slopes = slopes + (shares.pop() - inverse * dot(change, slopes))[segment_ids] * step
    return slopes


def along_limits(region: Region, points: Array, slopes: Array) -> Array:
    """The slopes without the components that would lead descent across a bound, or nearer to the labels than the
    `epsilon` of a "far" region."""
    space = region.space
    is_held = ((points <= space.low[:, None]) & (slopes > 0)) | ((points >= space.high[:, None]) & (slopes < 0))
    slopes = np.where(is_held, 0, slopes)
    if region.side != "far" or not region.epsilon:
        return slopes
    offsets, lengths = region.offsets(points)
    inward = np.where(lengths <= region.epsilon * (1 + 1e-9), np.maximum(space.dot(slopes, offsets), 0), 0)
    return np.asarray(slopes - offsets * (inward / region.epsilon**2)[space.segment_ids])
