"""Multi-start search for the local minima of an energy of real variables: where descent starts, and starts again.

The *surface* is the energy as a function of the real elements, and its region's *origin* is the middle of the bounds,
or as near to 0 as they allow. Points are [elements, points], values [samples, points], and `chosen` is a mask of
samples. An element's *width* is how far it can move before the energy rises by 1 / beta.
"""

import contextlib
import dataclasses
import math

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.errors import NumericError
from ebmdsl.inference.continuous.descent import along_limits, descend
from ebmdsl.inference.continuous.extent import axis_widths, probe_signs
from ebmdsl.inference.continuous.joint import JointSurface, discrete_terms
from ebmdsl.inference.continuous.space import Region, Space, pick
from ebmdsl.inference.continuous.surface import Surface

STARTS = 12  # by default
# Up to so many discrete configurations each get a start. A sample with more gets so many random ones.
MOST_CONFIGURATIONS, _RANDOM_CONFIGURATIONS = 256, 12
_NEAR = 3  # the first starts surround the points this close to the origin
# The points on a ray, about how many times further the last lies than the first, and the smallest relative fall of the
# slope that suggests another basin.
_RAY_POINTS, _RAY_LENGTH, _LEAST_FALL = 40, 1e4, 0.05
_UNEVEN = 100  # a ratio of widths at which descent needs units of its own for each element
_RESCALINGS, _LEAST_GAIN = 4, 0.01  # the most descents in new units, and the gain in energy that earns another
_STEEP = 0.02  # a slope times a width which shows that descent has stalled, as at a kink

Minima = tuple[Array, Array, Array]  # points, their values, and whether each has converged


def search(surface: Surface, chosen: Array, guesses: Array, count: int = STARTS) -> Minima:
    """Descent from `count` scattered points and from the guesses. Some may end at the same minimum.

    A convex energy needs one start, unless that fails to converge.
    """
    if not surface.choice(is_soft=False).is_convex:
        return _from_many_starts(surface, chosen, guesses, count)
    found = _descend_at_any_scale(surface, chosen, surface.region.origin)
    if not (left := chosen & ~found[2][:, 0]).any():
        return found
    return side_by_side(found, _from_many_starts(surface, left, guesses, count))


def _from_many_starts(surface: Surface, chosen: Array, guesses: Array, count: int) -> Minima:
    region, space = surface.region, surface.space
    found = _descend_at_any_scale(surface, chosen, np.hstack([_scattered(region, count), guesses]))
    is_wide = region.is_free & ~_is_narrow(space)
    has_far_bound = np.maximum(np.nan_to_num(-space.low, posinf=0), np.nan_to_num(space.high, posinf=0)) > _NEAR
    if (bounded := chosen & space.any(is_wide & (space.is_bounded | has_far_bound))).any():
        # Wide bounds draw the scattered points away from 0, so the starts of a search without bounds are tried too.
        uniforms = _stratified(region, count)[:, 1:]
        near_zero = np.where(is_wide[:, None], np.log(uniforms / (1 - uniforms)), space.scattered(uniforms))
        found = side_by_side(found, _descend_at_any_scale(surface, bounded, near_zero))
    if (wide := chosen & space.any(is_wide) & (found[1].min(1) < np.inf)).any():
        with contextlib.suppress(NumericError):  # far from the answer, the factors need not have values
            starts, wanted = _further_starts(
                surface, wide, pick(found[0], found[1].argmin(1)[:, None], space.segment_ids)
            )
            if wanted.any():
                found = side_by_side(found, _descend_at_any_scale(surface, wanted, starts))
                found = side_by_side(found, _between(surface, wanted & (found[2] & (found[1] < np.inf)).any(1), found))
    return found


def _is_narrow(space: Space) -> Array:
    """For each element, whether its bounds are so close that the first starts cover all between them."""
    return np.asarray(space.high - space.low <= 2 * _NEAR)


def _between(surface: Surface, chosen: Array, found: Minima) -> Minima:
    """Descent from points scattered among the minima that were found, for the samples where those lie apart."""
    space, (points, values, _) = surface.space, found
    points = np.where(
        (values < np.inf)[space.segment_ids], points, pick(points, values.argmin(1)[:, None], space.segment_ids)
    )
    lows, spans = points.min(1, keepdims=True), np.ptp(points, axis=1, keepdims=True)
    if not (chosen := chosen & space.any(spans[:, 0] > 1)).any():
        return points[:, :0], values[:, :0], found[2][:, :0]
    return _descend_at_any_scale(surface, chosen, lows + spans * (2 * _stratified(surface.region, 2 * STARTS) - 0.5))


def _further_starts(surface: Surface, chosen: Array, best: Array) -> tuple[Array, Array]:
    """Starts at growing distances from the best point, and the samples that need them.

    Without narrow bounds the first starts cover only what is near 0. They miss what lies behind a remote minimum, and
    basins further out. Such a basin shows as a fall of the slope along a ray, which a convex energy never has.
    """
    region, space = surface.region, surface.space
    offsets = np.where(_is_narrow(space)[:, None], 0, best - region.clipped(np.zeros(best.shape)))
    distances = np.maximum(np.sqrt(space.dot(offsets, offsets) / np.maximum(region.dimensions, 1)[:, None]), 1)
    signs = np.tile(probe_signs(space)[:, :2], 2) * [1, 1, -1, -1] * ~_is_narrow(space)[:, None]
    steps = np.arange(_RAY_POINTS) + np.array([0, 0.5, 0, 0.5])[:, None]  # in one dimension the rays coincide
    radii = 0.25 * (_RAY_LENGTH * distances[..., None]) ** (steps / _RAY_POINTS)
    rays = (best[..., None] + signs[..., None] * radii[space.segment_ids]).reshape(len(best), steps.size)
    points = region.clipped(rays)
    slopes = np.diff(surface.values(points).reshape(radii.shape)) / np.diff(radii)
    falls = np.nan_to_num(-np.diff(slopes) / (np.abs(slopes[..., 1:]) + np.abs(slopes[..., :-1])), posinf=0)
    falls = np.pad(falls, [(0, 0), (0, 0), (2, 0)]).reshape(len(chosen), steps.size)
    falls[space.any((points != rays) & (space.is_bounded & region.is_free)[:, None])] = 0  # a bound flattens the ray
    behind = best + np.maximum(np.abs(offsets), 1) * signs * [4, 0.5, 4, 0.5]
    starts = np.hstack([pick(points, np.argsort(-falls, 1, kind="stable")[:, : STARTS - 4], space.segment_ids), behind])
    return starts, chosen & ((falls.max(1) > _LEAST_FALL) | space.any(np.abs(offsets[:, 0]) > _NEAR))


def side_by_side(first: Minima, second: Minima) -> Minima:
    """The points of both searches, with their values and flags."""
    return np.hstack([first[0], second[0]]), np.hstack([first[1], second[1]]), np.hstack([first[2], second[2]])


def _descend_at_any_scale(surface: Surface, chosen: Array, starts: Array, descended: Surface | None = None) -> Minima:
    """Descent from `starts`, continued in units of each element's width where the widths differ greatly.

    Plain descent stops before the elements with a large scale have moved. If `descended` is given, descent follows that
    surface, but the widths still come from `surface`.
    """
    region, space, descended = surface.region, surface.space, descended or surface
    points, values, converged = descend(descended, chosen, starts)
    chosen = chosen & (region.dimensions > 1) & (values.min(1) < np.inf)
    is_stalled = np.zeros_like(chosen)
    for _ in range(_RESCALINGS):
        if not chosen.any():
            break
        best = pick(points, values.argmin(1)[:, None], space.segment_ids)
        widths, slopes = axis_widths(surface, best, chosen[:, None]), surface.values_and_slopes(best)[1]
        is_stalled = np.where(
            chosen, space.any(np.abs(along_limits(region, best, slopes) * widths)[:, 0] > _STEEP), is_stalled
        )
        logarithms = np.log(widths[:, 0]) * region.is_free
        means = space.total(logarithms) / np.maximum(region.dimensions, 1)
        chosen = chosen & space.any(
            np.abs(logarithms - means[space.segment_ids]) * region.is_free > math.log(_UNEVEN) / 2
        )
        if chosen.any():
            ends, reached, flags = descend(descended, chosen, points, widths)
            has_gained = reached.min(1) < values.min(1) - _LEAST_GAIN
            points = np.where(chosen[space.segment_ids, None], ends, points)
            values, converged = np.where(chosen[:, None], reached, values), np.where(chosen[:, None], flags, converged)
            chosen = chosen & has_gained
    return points, values, converged & ~is_stalled[:, None]


def _stratified(region: Region, count: int) -> Array:
    """Numbers [elements, count] from 0 to 1, one in each of `count` slices along every axis. They are the same for
    every sample, so that its batch does not matter."""
    space = region.space
    slices = np.random.default_rng(space.batch.inference.seed).random((ops.longest(space.sizes), 2, count))
    return np.asarray(((slices[:, 0].argsort(1) + slices[:, 1]) / count)[ops.ordinals(space.sizes)])


def _scattered(region: Region, count: int) -> Array:
    """The origin and random points."""
    space, uniforms = region.space, _stratified(region, count)
    points = np.column_stack([space.scattered(uniforms[:, 1:]), region.origin])
    if region.side == "far":  # what offends most is often just beyond epsilon, on either side
        offsets = region.epsilon * (uniforms[:, : 1 + count // 8] - 0.5)
        close = space.given[:, None] + np.column_stack([offsets, -offsets])
        points = np.column_stack([np.where(np.isnan(close), region.origin, close), points])
    return points


def from_configurations(surface: Surface, chosen: Array) -> Array:
    """Starts for a surface that eliminates discrete variables: a minimum for each of some configurations of those.

    Descent on the surface itself follows only the configuration that is best where it starts.
    """
    if not isinstance(surface, JointSurface) or not surface.is_coupled:
        return np.zeros((len(surface.space.segment_ids), 0))
    labels = _configurations(surface, chosen)
    held = dataclasses.replace(surface, held=labels, only_real_terms=True, approximations=set())
    return _descend_at_any_scale(surface, chosen, np.repeat(surface.region.origin, labels.shape[1], 1), held)[0]


def _configurations(surface: JointSurface, chosen: Array) -> Array:
    """Labels [positions, configurations]. A sample with few configurations of the variables that share a factor with
    reals gets them all. Any other gets those in which all take the same value, some at random, and the best for the
    factors that read no reals."""
    layout, lengths = surface.layout, np.diff(surface.layout.starts)
    is_given, segment_ids = (layout.given >= 0) & (surface.over == "truth"), ops.segment_ids(lengths)
    counts = np.where(surface.coupled_positions & ~is_given, np.maximum(layout.counts, 1), 1)
    logarithms = np.append(0, np.cumsum(np.log(counts)))
    totals = np.diff(logarithms[layout.starts])
    is_few = totals < math.log(MOST_CONFIGURATIONS + 0.5)
    strides = np.round(
        np.exp(np.where(is_few[segment_ids], logarithms[:-1] - logarithms[layout.starts[segment_ids]], 0))
    )
    columns = max(round(math.exp(totals[is_few & chosen].max(initial=0))), counts[chosen[segment_ids]].max(initial=1))
    # Configuration n has the digits of n, in the mixed radix of `counts`.
    labels = np.arange(min(columns, 4 * MOST_CONFIGURATIONS)) // strides.astype(np.int64)[:, None] % counts[:, None]
    if (chosen & ~is_few).any():
        random = np.random.default_rng(layout.batch.inference.seed)
        uniforms = random.random((ops.longest(lengths), _RANDOM_CONFIGURATIONS))[ops.ordinals(lengths)]
        problem = surface.discrete_problem(layout, surface.kept, discrete_terms(surface))
        best = problem.solver.reduce("truth" if surface.over == "truth" else "all", math.inf).labels
        labels = np.column_stack([labels, uniforms * counts[:, None], np.maximum(best, 0) % counts])
    return np.where(is_given[:, None], layout.given[:, None], labels).astype(np.int32)
