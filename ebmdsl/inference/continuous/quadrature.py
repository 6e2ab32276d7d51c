"""Soft minima in few dimensions, by adaptive Gauss-Legendre quadrature of exp(-beta energy).

A box is cut into *panels*, and those with the most error are halved along every axis. The *surface* is the energy as a
function of the real elements. `chosen` is a mask of samples, and `elements` [chosen samples, dimensions] has their free
elements. Points are [all elements, points].
"""

from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous import minima
from ebmdsl.inference.continuous.estimate import INTEGRAL_DIVERGES, Divergence, Estimate, normalised
from ebmdsl.inference.continuous.extent import NEGLIGIBLE, reach
from ebmdsl.inference.continuous.grid import grid_points, is_coarse
from ebmdsl.inference.continuous.space import pick, wants_float64
from ebmdsl.inference.continuous.surface import Surface

METHOD, ROUNDS = "quadrature", 40
# By the number of dimensions: the panels along an axis at first, and how many a round splits.
_FIRST_PANELS, _SPLITS = {1: 32, 2: 8, 3: 4}, {1: 8, 2: 8, 3: 4}
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(4)
_MOST_WIDENINGS = 8  # of the box, before the integral is taken to diverge

# Known local minima: their coordinates [chosen samples, peaks, dimensions], and the logarithm of the density there.
_Peaks = tuple[Array, Array]


@dataclass
class _Panels:
    """Each array is [chosen samples, panels, ...]. Masses and errors are logarithms."""

    centres: Array
    halves: Array  # half the panel's length along each axis
    nodes: Array  # [..., nodes, dimensions]
    masses: Array  # each node's part of the integral
    errors: Array
    is_rough: Array  # too uneven for its sum to say anything


def integrate(surface: Surface, chosen: Array) -> Estimate:
    """The soft minimum of the chosen samples, which must all have the same number of dimensions."""
    region, space = surface.region, surface.space
    elements = region.free_elements(chosen)
    points, values = _local_minima(surface, chosen)
    low, high = _box(surface, chosen, elements, points, values)
    peaks = points[elements].transpose(0, 2, 1), -surface.beta * values[chosen]
    for _ in range(_MOST_WIDENINGS):
        panels, converged = _refined(surface, chosen, elements, low, high, peaks)
        nodes = panels.nodes.reshape(len(elements), -1, elements.shape[1])
        totals, weights = normalised(panels.masses.reshape(len(elements), -1))
        # A slanted valley runs further than a walk along each axis shows.
        margin = (high - low)[:, None] / 50
        is_outer = ((nodes < low[:, None] + margin) & (low > space.low[elements])[:, None]).any(2)
        is_outer |= ((nodes > high[:, None] - margin) & (high < space.high[elements])[:, None]).any(2)
        if not (is_cut := (weights * is_outer).sum(1) > np.exp(-NEGLIGIBLE / 1.5)).any():
            break
        growth = (high - low) * is_cut[:, None]
        low, high = np.maximum(low - growth, space.low[elements]), np.minimum(high + growth, space.high[elements])
    else:
        Divergence.check(space, _for_all(chosen, is_cut), INTEGRAL_DIVERGES)
    return estimate_from(surface, chosen, elements, nodes, totals, weights, converged)


def estimate_from(
    surface: Surface, chosen: Array, elements: Array, nodes: Array, totals: Array, weights: Array, converged: Array
) -> Estimate:
    """From the logarithm of each chosen sample's integral, and its nodes' shares. It drops the negligible nodes."""
    region, space = surface.region, surface.space
    order = np.argsort(-weights, 1, kind="stable")
    weights = np.take_along_axis(weights, order, 1)
    count = max(1, int((weights[:, ::-1].cumsum(1) > 1e-2 * tolerance(surface)).sum(1).max(initial=0)))
    points = pick(region.with_coordinates(elements, nodes), _for_all(chosen, order[:, :count]), space.segment_ids)
    kept = weights[:, :count] / np.maximum(weights[:, :count].sum(1, keepdims=True), 1e-300)
    values = _for_all(chosen, -totals / surface.beta)
    return Estimate(chosen, values, points, _for_all(chosen, kept), _for_all(chosen, converged), METHOD)


def _for_all(chosen: Array, rows: Array) -> Array:
    """Spreads rows for the chosen samples to rows for all, with zeros for the others."""
    spread = np.zeros((len(chosen), *rows.shape[1:]), rows.dtype)
    spread[chosen] = rows
    return spread


def tolerance(surface: Surface) -> float:
    """The relative error that an integral may have."""
    return surface.space.batch.inference.tolerance or (1e-7 if wants_float64(surface.space) else 1e-4)


def _local_minima(surface: Surface, chosen: Array) -> tuple[Array, Array]:
    """Points and their values. Within narrow bounds, only those that discrete configurations point to."""
    points, wide = minima.from_configurations(surface, chosen), is_coarse(surface.region, chosen)
    values = surface.values(points) if points.size else np.zeros((len(chosen), 0))
    if wide.any():
        ends, reached, _ = minima.search(surface, wide, points)
        points, values = np.hstack([points, ends]), np.hstack([values, reached])
    return points, values


def _box(surface: Surface, chosen: Array, elements: Array, points: Array, values: Array) -> tuple[Array, Array]:
    """The bounds; or, for lack of one, as far as the probability reaches from the local minima."""
    region, space = surface.region, surface.space
    low, high, unboxed = space.low[elements], space.high[elements], chosen & ~region.is_boxed
    if not unboxed.any():
        return low, high
    least, best = values.min(1), pick(points, values.argmin(1)[:, None], space.segment_ids)
    modes = np.where((surface.beta * (values - least[:, None]) < NEGLIGIBLE)[space.segment_ids], points, best)[elements]
    for axis in range(elements.shape[1]):
        for sign, bounds, ends in ((-1, low, modes.min(2)), (1, high, modes.max(2))):
            direction, is_missing = np.zeros(len(space.segment_ids)), ~np.isfinite(bounds[:, axis])
            direction[elements[:, axis]] = sign
            far = reach(surface, _for_all(chosen, is_missing), best, least, direction)[1][chosen]
            bounds[is_missing, axis] = (ends[:, axis] + sign * far)[is_missing]
    return low, high


def _refined(
    surface: Surface, chosen: Array, elements: Array, low: Array, high: Array, peaks: _Peaks
) -> tuple[_Panels, Array]:
    """The panels of the box from `low` to `high` after refinement, and whether each sample has converged."""
    samples, dimensions = elements.shape
    side, rows = _FIRST_PANELS[dimensions], np.arange(samples)[:, None]
    centres = low[:, None] + (high - low)[:, None] * grid_points((np.arange(side) + 0.5) / side, dimensions)
    panels = _measured(
        surface, chosen, elements, centres, np.broadcast_to((high - low)[:, None] / (2 * side), centres.shape), peaks
    )
    corners = grid_points(np.array([-0.5, 0.5]), dimensions)
    for number in range(surface.space.batch.inference.iterations or ROUNDS):
        if (converged := _has_converged(surface, panels)).all():
            return panels, converged
        count = _SPLITS[dimensions] * (1 + number // 3 * (dimensions > 1))  # a thin ridge crosses ever more panels
        worst = np.argsort(-panels.errors, 1, kind="stable")[:, :count]
        halves = np.repeat(panels.halves[rows, worst], len(corners), 1)
        centres = np.repeat(panels.centres[rows, worst], len(corners), 1) + halves * np.tile(
            corners, (worst.shape[1], 1)
        )
        parts = _measured(surface, chosen, elements, centres, halves / 2, peaks)
        # A sample that is done keeps its panels, so that its batch does not matter.
        is_split = ~converged[:, None] & (panels.errors[rows, worst] > -np.inf)
        before = np.logaddexp.reduce(panels.masses[rows, worst], 2)
        after = np.logaddexp.reduce(parts.masses.reshape(*worst.shape, -1), 2)
        change = np.maximum(before, after) + np.log1p(-np.exp(-np.nan_to_num(np.abs(before - after))))
        parts.errors = np.where(parts.is_rough, parts.errors, np.repeat(change - np.log(len(corners)), len(corners), 1))
        is_unused = np.repeat(~is_split, len(corners), 1)
        parts.masses[is_unused] = parts.errors[is_unused] = -np.inf
        gone = (np.broadcast_to(rows, worst.shape)[is_split], worst[is_split])
        panels.masses[gone] = panels.errors[gone] = -np.inf
        panels = _Panels(
            *(np.concatenate(pair, 1) for pair in zip(vars(panels).values(), vars(parts).values(), strict=True))
        )
    return panels, _has_converged(surface, panels)


def _has_converged(surface: Surface, panels: _Panels) -> Array:
    total = normalised(panels.masses.reshape(len(panels.masses), -1))[0]
    return np.asarray(normalised(panels.errors)[0] <= total + np.log(tolerance(surface)))


def _measured(
    surface: Surface, chosen: Array, elements: Array, centres: Array, halves: Array, peaks: _Peaks
) -> _Panels:
    """Evaluates the panels with these centres and half lengths, and guesses each error from how uneven the panel is."""
    samples, dimensions = elements.shape
    nodes = centres[:, :, None] + halves[:, :, None] * grid_points(_NODES, dimensions)
    points = surface.region.with_coordinates(elements, nodes.reshape(samples, -1, dimensions))
    heights = -surface.beta * surface.values(points)[chosen].reshape(nodes.shape[:3])
    volumes, top = np.log(halves).sum(2), heights.max(2)
    masses = heights + volumes[..., None] + np.log(grid_points(_NODE_WEIGHTS, dimensions)).sum(1)
    drop = np.where(top > -np.inf, top - np.where(heights > -np.inf, heights, np.inf).min(2), 0)
    is_rough = (drop > 6) | (heights == -np.inf).any(2)
    # A peak may hide between the nodes, or between the outer ones and the rim.
    errors = volumes + top + np.where(is_rough, 0.3 * drop, np.log(0.02 * drop))
    for place, height in zip(peaks[0].transpose(1, 0, 2), peaks[1].T, strict=True):
        is_missed = (np.abs(place[:, None] - centres) <= 1.5 * halves).all(2) & (height[:, None] > top + 1)
        errors, is_rough = (
            np.where(is_missed, np.maximum(errors, volumes + height[:, None]), errors),
            is_rough | is_missed,
        )
    return _Panels(centres, halves, nodes, masses, errors, is_rough)
