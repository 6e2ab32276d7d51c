"""Local minima in one or two bounded dimensions: those of a grid, each then refined on finer and finer ones.

The *surface* is the energy as a function of the real elements, and its *region* the points that count. A sample's
*dimensions* are its free elements, `chosen` is a mask of samples, and a *dip* is a grid point with no lower neighbour.
"""

import itertools

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.space import Region, precision, rounding
from ebmdsl.inference.continuous.surface import Surface

# By the number of dimensions: the points along an axis of the first grid, and of each finer one.
FIRST_POINTS = {1: 129, 2: 33, 3: 13}
_LATER_POINTS = {1: 17, 2: 7, 3: 5}
_MOST_ROUNDS = 60
_WIDEST_STEP = 0.5  # a first grid with a larger spacing is coarse
_LEVEL = 1000  # times the tolerance: a difference in energy across a grid that ends its refinement


def grid_points(along: Array, dimensions: int) -> Array:
    """[points, dimensions]: every point whose coordinates are among `along`."""
    return np.array(list(itertools.product(along, repeat=dimensions)))


def is_coarse(region: Region, chosen: Array) -> Array:
    """Of the chosen samples, all of equal dimension: whether their bounds are missing, or so wide that the first grid
    could step over a dip that a search without bounds would find."""
    space, steps = region.space, FIRST_POINTS[int(region.dimensions[chosen.argmax()])] - 1
    return np.asarray(chosen & space.any(region.is_free & (space.high - space.low > steps * _WIDEST_STEP)))


def local_minima(surface: Surface, chosen: Array, count: int) -> tuple[Array, Array, Array]:
    """The `count` lowest dips, refined: their points [elements, count], their values [samples, count], and whether each
    has converged. The chosen samples must all have the same number of dimensions."""
    region, space = surface.region, surface.space
    elements = region.free_elements(chosen)
    samples, dimensions = elements.shape
    low, width, side = (
        space.low[elements][:, None],
        (space.high - space.low)[elements][:, None],
        FIRST_POINTS[dimensions],
    )

    def tried(coordinates: Array) -> tuple[Array, Array]:
        """The coordinates [chosen samples, ..., dimensions] moved into the region, and the energies there."""
        points = region.nearest(region.with_coordinates(elements, coordinates.reshape(samples, -1, dimensions)))
        moved = points[elements].transpose(0, 2, 1).reshape(coordinates.shape)
        return moved, surface.values(points)[chosen].reshape(coordinates.shape[:-1])

    coordinates, values = tried(low + width * grid_points(np.linspace(0, 1, side), dimensions))
    is_dip = _dips(values.reshape(samples, *[side] * dimensions)).reshape(samples, -1)
    best = np.argsort(np.where(is_dip, values, np.inf), 1, kind="stable")[:, :count]
    centres = np.take_along_axis(coordinates, best[..., None], 1)
    least = np.take_along_axis(np.where(is_dip, values, np.inf), best, 1)
    # `reach` is half the side of each dip's next grid, as a share of the bounds' width.
    reach, is_real = np.full(least.shape, 1 / (side - 1)), least < np.inf
    steps = grid_points(np.linspace(-1, 1, _LATER_POINTS[dimensions]), dimensions)
    is_rim, tolerance = (np.abs(steps) == 1).any(1), space.batch.inference.tolerance or precision(space)
    running = is_real & (reach > tolerance)
    for _ in range(space.batch.inference.iterations or _MOST_ROUNDS):
        if not running.any():
            break
        coordinates, values = tried(centres[:, :, None] + (reach[..., None] * width)[:, :, None] * steps)
        winner = values.argmin(2)
        is_better = running & (values.min(2) < least)
        moved = np.take_along_axis(coordinates, winner[..., None, None], 2)[:, :, 0]
        centres, least = np.where(is_better[..., None], moved, centres), np.where(is_better, values.min(2), least)
        # A best point on the rim may lie in a valley that goes on beyond it.
        reach = np.where(is_better & is_rim[winner], reach, reach * 2 / (_LATER_POINTS[dimensions] - 1))
        # Bounds far wider than a dip say nothing of its size, so the energy must have levelled out too.
        is_uneven = np.where(values < np.inf, values, -np.inf).max(2) - least > _LEVEL * tolerance
        is_resolved = (reach[..., None] * width > rounding(space) * (np.abs(centres) + 1e-9 * width)).any(2)
        running &= (reach > tolerance) | (is_uneven & is_resolved)
    all_values, converged = np.full((len(chosen), least.shape[1]), np.inf), np.ones((len(chosen), least.shape[1]), bool)
    all_values[chosen], converged[chosen] = least, ~running
    return region.with_coordinates(elements, centres), all_values, converged


def _dips(values: Array) -> Array:
    """Where no neighbour is lower. Of a level stretch, only the first counts."""
    padded = np.pad(values, [(0, 0)] + [(1, 1)] * (values.ndim - 1), constant_values=np.inf)
    is_dip = np.ones(values.shape, bool)
    for step in itertools.product(range(3), repeat=values.ndim - 1):
        other = padded[(slice(None), *(slice(n, n + values.shape[1]) for n in step))]
        is_dip &= values < other if step < (1,) * len(step) else values <= other
    return is_dip
