"""Which method serves each sample of a query on a surface."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.continuous import descent, grid, langevin, quadrature
from ebmdsl.runtime.continuous.estimate import ENDLESS, Divergence, Estimate
from ebmdsl.runtime.continuous.gaussian import Gaussian
from ebmdsl.runtime.continuous.norms import Cones
from ebmdsl.runtime.continuous.space import pick
from ebmdsl.runtime.continuous.surface import Surface
from ebmdsl.runtime.inference.options import FOR_REALS

GRID, DESCENT = "a grid with refinement", "gradient descent from several starts"
USUAL_GRID_DIMENSIONS = 2
_GRID_CANDIDATES = 3

Streams = Callable[[], Sequence[np.random.Generator]]
Minima = tuple[Array, Array, Array, Array, str]  # the samples served; points, values, converged; the method


def least(surface: Surface, chosen: Array) -> list[Estimate]:
    """Together they serve the chosen samples. The surface's beta applies to the discrete variables alone."""
    found, left, guess = _exactly(surface, chosen, is_soft=False)
    return found + [Estimate.best_of(surface.space, *own) for own in _local_minima(surface, left, 0, guess)]


def softly(surface: Surface, chosen: Array, streams: Streams, draws: int = 0) -> list[Estimate]:
    """`draws` is the least number of chains."""
    found, left, _ = _exactly(surface, chosen, is_soft=True)
    options = surface.space.batch.inference
    for some in _on_grids(surface, left, "langevin"):
        found.append(quadrature.integrate(surface, some))
        left = left & ~some
    if left.any():
        found.append(langevin.anneal(surface, left, streams(), max(draws, options.draws or langevin.CHAINS)))
    return found


def _exactly(surface: Surface, chosen: Array, is_soft: bool) -> tuple[list[Estimate], Array, Array | None]:
    """Also returns the samples that are left, and a closed form's best point, which is a good start for those."""
    region, space = surface.region, surface.space
    served, point, gain = chosen & (region.dimensions == 0), region.origin, np.zeros(len(chosen))
    spread: Cones | Gaussian | None = None
    form, left = surface.parts[0][0].source.closed_form if len(surface.parts) == 1 else None, chosen & ~served
    if form and left.any() and not (is_soft and region.side) and space.batch.inference.method not in FOR_REALS:
        tables, scale = surface.parts[0][0].closed_form(), surface.parts[0][1]
        if form.cones:
            spread = Cones(surface, form, tables, scale, left, is_soft)
        else:
            spread = Gaussian(surface, tables, scale, left & region.is_open if is_soft else left)
            Divergence.check(space, left & region.is_open & ~spread.served & is_soft, ENDLESS)
        point = spread.mean()
        is_inside = ~space.any(region.clipped(point) != point) & ~np.asarray(region.excludes(point))
        served, point = served | (spread.served & is_inside[:, 0]), region.clipped(point)
        gain = spread.free_energy_gain() if is_soft else gain
    _refuse_to_approximate(surface, chosen & ~served)
    if not served.any():
        return [], chosen, None if spread is None else point
    values, weights = surface.values(point)[:, 0] + gain, np.ones((len(chosen), 1))
    estimate = Estimate(served, values, point, weights, np.ones_like(chosen), None, spread if is_soft else None)
    return [estimate], chosen & ~served, None if spread is None else point


def _refuse_to_approximate(surface: Surface, left: Array) -> None:
    batch = surface.space.batch
    for sample in np.flatnonzero(left & (batch.inference.method == "exact"))[:1]:
        problem = f"{batch.data.where(sample)}: this query on real variables has no closed form"
        raise PlanError([Diagnostic(problem, None, "let inference be 'auto' for an approximate answer")])


def _on_grids(surface: Surface, chosen: Array, rival: str) -> Iterator[Array]:
    """The samples of each dimension that a grid serves, unless its `rival` was asked for."""
    batch, dimensions = surface.space.batch, surface.region.dimensions
    method = batch.inference.method
    for sample in np.flatnonzero(chosen & (dimensions > grid.MOST_DIMENSIONS) & (method == "grid"))[:1]:
        problem = f"a grid takes at most {grid.MOST_DIMENSIONS} real numbers, and this query has {dimensions[sample]}"
        raise PlanError([Diagnostic(f"{batch.data.where(sample)}: {problem}", None, "let inference be 'auto'")])
    most = {"grid": grid.MOST_DIMENSIONS, rival: 0}.get(method, USUAL_GRID_DIMENSIONS)
    return (some for count in range(1, most + 1) if (some := chosen & (dimensions == count)).any())


def _local_minima(surface: Surface, chosen: Array, wanted: int, guess: Array | None = None) -> Iterator[Minima]:
    """Candidates for the `wanted` lowest; some may be the same one."""
    region, options = surface.region, surface.space.batch.inference
    for some in _on_grids(surface, chosen & region.is_boxed, "descent"):
        yield some, *grid.local_minima(surface, some, wanted + _GRID_CANDIDATES), GRID
        chosen = chosen & ~some
    if chosen.any():
        points = descent.starting_points(region, options.draws or descent.STARTS * (1 + wanted))
        points[:, -1:] = points[:, -1:] if guess is None else guess
        yield chosen, *descent.descend(surface, chosen, points), DESCENT


def distinct_minima(surface: Surface, chosen: Array, count: int) -> list[list[Estimate]]:
    """For each rank, its estimates. Two minima are distinct if the energy rises between them."""
    found, left, guess = _exactly(surface, chosen, is_soft=False)
    ranks: list[list[Estimate]] = [found, *([] for _ in range(count - 1))]
    space = surface.space
    for some, points, values, converged, method in _local_minima(surface, left, count, guess):
        for rank in ranks:
            rank.append(Estimate.best_of(space, some, points, values, converged, method))
            best = pick(points, values.argmin(1)[:, None], space.owners)
            ridge = np.max([surface.values(best + share * (points - best)) for share in (0.1, 0.3, 0.5, 0.7, 0.9)], 0)
            is_apart = ridge > values + 30 * np.finfo(space.batch.dtype).eps * (1 + np.abs(values))
            values = np.where(is_apart, values, np.inf)
    return ranks
