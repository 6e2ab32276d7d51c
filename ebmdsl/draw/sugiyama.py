"""A layered layout of a directed acyclic graph (Sugiyama, Tagawa and Toda 1981).

A linear program assigns the layers, barycentres and swaps order each layer, and isotonic regression sets the positions
along it. An arc that skips a layer has a *dummy* vertex there, which keeps a lane free for it.

Vertices are numbered from 0. Positions and extents are complex numbers x + iy, in points, and arcs run towards +y.
"""

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array

_SWEEPS, _STARTS, _RELAXATIONS = 8, 6, 40
_LANE = 2.0  # the width of a dummy vertex
Arc = tuple[int, int]


class Layout(NamedTuple):
    """The centre of each vertex, and for each arc the control points of its curve."""

    centres: list[complex]
    routes: list[list[complex]]


def lay_out(extents: Sequence[complex], arcs: Sequence[Arc], gap: complex, first: Collection[int] = ()) -> Layout:
    """`gap` is the least space between neighbours, and between layers. The vertices `first` go in the first layer."""
    layers = _assign_layers(len(extents), arcs, first)
    sizes, chains = list(extents), []
    for tail, head in arcs:
        skipped = range(layers[tail] + 1, layers[head])
        chains.append([tail, *range(len(sizes), len(sizes) + len(skipped)), head])
        layers += skipped
        sizes += [complex(_LANE)] * len(skipped)
    above, below = ([list[int]() for _ in sizes] for _ in range(2))
    for upper, lower in (pair for chain in chains for pair in itertools.pairwise(chain)):
        below[upper].append(lower)
        above[lower].append(upper)
    rows = _order([[v for v, at in enumerate(layers) if at == n] for n in sorted({*layers})], above, below)
    xs = _positions(rows, [size.real for size in sizes], above, below, gap.real, len(extents))
    ys, halves, top = np.zeros(len(sizes)), np.zeros(len(sizes)), 0.0
    for row in rows:
        height = max(sizes[v].imag for v in row)
        ys[row], halves[row] = top + height / 2, height / 2
        # Arcs that run far sideways need more height, or they would graze the vertices that they pass.
        reach = max((abs(xs[v] - xs[w]) for v in row for w in below[v]), default=0)
        top += height + min(max(gap.imag, reach / 7), 3 * gap.imag)
    centres, routes = (xs + 1j * ys).tolist(), []
    for tail, *dummies, head in chains:
        route = []
        for v in dummies:  # two more points hold the curve to its lane in a tall layer
            reaches = (halves[v] + gap.imag / 4, halves[v] - gap.imag)[: 1 + int(halves[v] > 1.5 * gap.imag)]
            route += [centres[v] + 1j * reach for reach in sorted([*reaches, *(-reach for reach in reaches)])]
        # Beside a taller vertex, an arc first runs straight out of its layer.
        leaving, entering = (
            [centres[v] + side * 1j * (halves[v] + gap.imag / 5)] if halves[v] > sizes[v].imag / 2 + 12 else []
            for v, side in ((tail, 1), (head, -1))
        )
        routes.append([*leaving, *route, *entering])
    return Layout(centres[: len(extents)], routes)


def _assign_layers(count: int, arcs: Sequence[Arc], first: Collection[int]) -> list[int]:
    """The layers that make the arcs shortest in all. The constraints are totally unimodular, so they are integers."""
    if not arcs:
        return [0] * count
    from scipy.optimize import linprog  # slow to import

    rises = np.zeros((len(arcs), count))
    for number, (tail, head) in enumerate(arcs):
        rises[number, [tail, head]] = -1, 1
    bounds = [(0, 0 if vertex in first else None) for vertex in range(count)]
    # The arcs from the first layer may be long, so that what they feed lies next to where it leads.
    weights = np.array([0.01 if tail in first else 1 for tail, _ in arcs])
    result = linprog(weights @ rises + 1e-3 / count, -rises, -np.ones(len(arcs)), bounds=bounds)
    return [round(layer) for layer in result.x]


def _order(rows: list[list[int]], above: Sequence[list[int]], below: Sequence[list[int]]) -> list[list[int]]:
    """The order of each layer with the fewest crossings found, from the given order and from a few random ones."""
    random, place = np.random.default_rng(0), [0] * len(above)

    def number(row: list[int]) -> None:
        for at, vertex in enumerate(row):
            place[vertex] = at

    def crossings(left: int, right: int, sides: Sequence[Sequence[list[int]]] = (above, below)) -> int:
        return sum(place[a] > place[b] for side in sides for a in side[left] for b in side[right])

    best, fewest = rows, np.inf
    for start in range(_STARTS if len(above) < 300 else 1):
        rows = [random.permutation(row).tolist() if start else list(row) for row in rows]
        for row in rows:
            number(row)
        for sweep in range(_SWEEPS):
            total = sum(crossings(*pair, [below]) for row in rows for pair in itertools.combinations(row, 2))
            if total < fewest:
                best, fewest = [list(row) for row in rows], total
            if not total:
                return best
            side = below if sweep % 2 else above
            for row in rows[:: -1 if sweep % 2 else 1]:
                row.sort(key={v: sum(place[w] for w in side[v] or [v]) / len(side[v] or [v]) for v in row}.__getitem__)
                number(row)
            for row in rows * 3:
                for at in range(len(row) - 1):
                    if crossings(row[at + 1], row[at]) < crossings(row[at], row[at + 1]):
                        row[at : at + 2] = row[at + 1], row[at]
                        number(row)
    return best


def _positions(
    rows: Sequence[list[int]],
    widths: Sequence[float],
    above: Sequence[list[int]],
    below: Sequence[list[int]],
    gap: float,
    first_dummy: int,
) -> Array:
    """Each vertex's x. Layer by layer, it minimises the squared slants of the arcs, with neighbours kept apart."""
    from scipy.optimize import isotonic_regression

    xs, packed = np.zeros(len(widths)), []
    for row in rows:
        packed.append(np.cumsum([0, *((widths[a] + widths[b]) / 2 + gap for a, b in itertools.pairwise(row))]))
        xs[row] = packed[-1] - packed[-1][-1] / 2
    # A long arc is stiffer, so that it runs straight. The small pull of a vertex's own place holds one with no arcs.
    pulls = [
        {v: 0.01} | {w: 4.0 if min(v, w) >= first_dummy else 1.0 for w in above[v] + below[v]} for v in range(len(xs))
    ]
    for sweep in range(_RELAXATIONS):
        for row, offsets in list(zip(rows, packed, strict=True))[:: -1 if sweep % 2 else 1]:
            weights = np.array([sum(pulls[v].values()) for v in row])
            wanted = np.array([sum(xs[w] * pull for w, pull in pulls[v].items()) for v in row]) / weights
            xs[row] = isotonic_regression(wanted - offsets, weights=weights).x + offsets
    return xs.round()
