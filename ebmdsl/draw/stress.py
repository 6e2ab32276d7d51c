"""A layout of an undirected graph by stress majorisation (Gansner, Koren and North 2004).

Distances in the picture follow those in the graph, so a chain is straight and a grid is square. Vertices are numbered
from 0. Positions and extents are complex numbers x + iy, in points.
"""

from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array

_ITERATIONS, _EDGE_LENGTH, _GAP = 150, 30, 14  # the last two are in points, beyond the vertices' own extents


def lay_out(extents: Sequence[complex], edges: Sequence[tuple[int, int]]) -> list[complex]:
    """The centre of each vertex. None overlap, and the layout's longer side is horizontal."""
    if len(extents) < 2:
        return [0j] * len(extents)
    from scipy.sparse.csgraph import shortest_path  # slow to import

    adjacent = np.zeros((len(extents),) * 2)
    for pair in edges:
        adjacent[pair] = 1
    distances = shortest_path(adjacent, directed=False, unweighted=True)
    distances[np.isinf(distances)] = max(0.7 * distances[np.isfinite(distances)].max(), 1.5)  # between components
    points, sizes = _majorised(distances), np.array(extents)
    # Turn the layout to its principal axis, and then a little more if that brings most edges onto the axes.
    points *= np.exp(-0.5j * np.angle((points**2).sum()))
    squareness = np.mean([np.exp(4j * np.angle(points[a] - points[b])) for a, b in edges] or [0])
    points *= np.exp(-0.25j * np.angle(squareness)) if abs(squareness) > 0.6 else 1
    unit = complex(width := sizes.mean().real + _EDGE_LENGTH, max(sizes.mean().imag + _EDGE_LENGTH, 0.85 * width))
    return [complex(at) for at in _separated(points.real * unit.real + 1j * points.imag * unit.imag, sizes).round()]


def _majorised(distances: Array) -> Array:
    """Points, centred on 0, whose distances come near these. They start from classical scaling."""
    count = len(distances)
    centring = np.eye(count) - 1 / count
    values, vectors = np.linalg.eigh(-centring @ distances**2 @ centring / 2)
    noise = np.random.default_rng(0).normal(0, 0.01, (count, 2))  # separates vertices that have the same neighbours
    points = (vectors[:, -2:] * np.sqrt(abs(values[-2:])) + noise) @ [1j, 1]
    weights = (1 - np.eye(count)) / (distances + np.eye(count)) ** 2
    inverse = np.linalg.inv(np.diag(weights.sum(1)) - weights + 1 / count)
    for _ in range(_ITERATIONS):
        points = inverse @ (weights * distances * np.exp(1j * np.angle(points[:, None] - points))).sum(1)
    return np.asarray(points - points.mean())


def _separated(points: Array, sizes: Array) -> Array:
    """Push overlapping vertices apart. Where they are too crowded for that, the whole layout grows."""
    reach = (sizes[:, None] + sizes) / 2 + _GAP * (1 + 1j)
    while True:
        apart = points[:, None] - points
        nearness = np.maximum(abs(apart.real) / reach.real, abs(apart.imag) / reach.imag) + np.eye(len(points))
        if nearness.min() > 0.95:
            return points
        points = 1.004 * points + 0.4 * (apart * (1 / nearness.clip(0.3, 1) - 1)).sum(1)
