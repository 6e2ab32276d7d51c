"""Runs the methods that choice.py picks for a query on real variables: closed forms, grids, descent and sampling.

A *surface* is the energy as a function of the real elements, and its *region* the points that count. Points are
[elements, points]. `chosen`, `left` and `some` are masks of samples, and a sample's *dimensions* are its free elements.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.inference.continuous import annealing, grid, minima, quadrature, trapezoid
from ebmdsl.inference.continuous.choice import Choice
from ebmdsl.inference.continuous.descent import descend
from ebmdsl.inference.continuous.estimate import INTEGRAL_DIVERGES, Divergence, Estimate, Spread
from ebmdsl.inference.continuous.gaussian import ILL_CONDITIONED, gaussians, refuse_stiff
from ebmdsl.inference.continuous.norms import Cones
from ebmdsl.inference.continuous.solution import WeightedPoints
from ebmdsl.inference.continuous.space import Streams, pick, rounding
from ebmdsl.inference.continuous.surface import Surface

GRID, DESCENT = "a grid with refinement", "gradient descent from several starts"
INTERIOR_POINT = "an interior-point method"
_GRID_CANDIDATES = 3  # how many of a grid's dips are refined, beyond those asked for
# From this many elements on, a variance can grow along a chain until the Hessian looks singular.
_FEWEST_UNSTABLE = 16
_OR_IS_UNSTABLE = (
    " (if it only rises too slowly to measure, as on a long chain with unstable dynamics, "
    "write it as squares, such as sqnorm(solve(L, gap)), or normalise it and train with free_energy_loss())"
)


def minimise(surface: Surface, chosen: Array, guess: Array | None = None) -> list[WeightedPoints]:
    """Each chosen sample's minimum over its real variables. The surface's beta applies only to the discrete ones."""
    found, left, guesses = _direct(surface, chosen, is_soft=False)
    for some, (points, values, converged), method in _local_minima(surface, left, 0, guesses, guess):
        found.append(Estimate.best_of(surface.space, some, points, values, converged, method))
    return [WeightedPoints(surface, estimate) for estimate in found]


def soft_minimise(
    surface: Surface, chosen: Array, streams: Callable[[], Streams], draws: int = 0
) -> list[WeightedPoints]:
    """The soft minimum of each chosen sample: in closed form, by quadrature, or by annealed importance sampling.

    `draws` is the smallest number of Markov chains to run.
    """
    found, left, _ = _direct(surface, chosen, is_soft=True)
    for some in _on_grids(surface, left, is_soft=True):
        left = left & ~some
        if (is_easy := some & surface.choice(is_soft=True).tries_trapezoid).any():
            estimate = trapezoid.integrate(surface, is_easy)
            found += [estimate] if estimate.chosen.any() else []
            some &= ~estimate.chosen
        if some.any():
            found.append(quadrature.integrate(surface, some))
    if left.any():
        found.append(annealing.anneal(surface, left, streams(), draws))
    return [WeightedPoints(surface, estimate) for estimate in found]


def _direct(surface: Surface, chosen: Array, is_soft: bool) -> tuple[list[Estimate], Array, Array]:
    """Solves what needs no search: samples with nothing free, closed forms, and convex quadratic programs.

    Returns the estimates, the mask of the samples that are left, and good starting points for those.
    """
    region, space, choice = surface.region, surface.space, surface.choice(is_soft)
    found, guesses, left = list[Estimate](), [np.zeros((len(space.segment_ids), 0))], chosen & (region.dimensions > 0)

    def serve(
        some: Array,
        point: Array,
        spread: Spread | None = None,
        values: Array | None = None,
        method: str | None = None,
        is_root: bool = False,
    ) -> None:
        """Records that `point` solves some samples. Without a `method`, it does so exactly."""
        if some.any():
            values = surface.values(point)[:, 0] if values is None else values
            weights = np.ones((len(some), 1))
            found.append(Estimate(some, values, point, weights, np.ones_like(some), method, spread, is_root=is_root))

    def is_inside(point: Array) -> Array:
        """For each sample, whether the point is in the region. Also keeps it, clipped, as a start for a search."""
        guesses.append(region.clipped(point))
        return np.asarray(~space.any(guesses[-1] != point) & ~np.asarray(region.excludes(point)))[:, 0]

    if (is_fixed := chosen & ~left).any():  # a single reading does not repay a native surface
        serve(is_fixed, region.origin, values=surface.read(region.origin).values[:, 0])
    form, wanted = choice.form, left & choice.tries_closed_form
    if form and form.cones and wanted.any():
        cones = Cones(surface, form, wanted, is_soft)
        served = cones.served & is_inside(point := cones.mean())
        values: Array | None = surface.values(point)[:, 0] + (cones.free_energy_gain() if is_soft else 0)
        serve(served, point, cones if is_soft else None, values)
        left = left & ~served
    elif form and wanted.any():
        for gaussian in gaussians(surface, form, wanted, is_soft):
            if (served := gaussian.served & is_inside(gaussian.mean)).any():
                _refuse_to_approximate(surface, choice, served & ~gaussian.is_exact)
                values = gaussian.free_energies() if is_soft else gaussian.least
                for some, method in ((gaussian.is_exact, None), (~gaussian.is_exact, ILL_CONDITIONED)):
                    serve(served & some, guesses[-1], gaussian if is_soft else None, values, method, gaussian.is_root)
                left = left & ~served
        if is_soft and (wanted & left).any():
            is_unsolved = wanted & left & (surface.values(region.origin)[:, 0] < np.inf)
            refuse_stiff(surface, form, is_unsolved)
            Divergence.check(space, is_unsolved & (region.dimensions < _FEWEST_UNSTABLE), INTEGRAL_DIVERGES)
            Divergence.check(space, is_unsolved, INTEGRAL_DIVERGES + _OR_IS_UNSTABLE)
            serve(wanted & left, region.origin)  # they are forbidden at every point
            left = left & ~wanted
    _refuse_to_approximate(surface, choice, left)
    if choice.products and (wanted := left & choice.tries_interior_point).any():
        from ebmdsl.inference.continuous.interior_point import QuadraticProgram

        point, served = QuadraticProgram(surface, choice.products, choice.piecewise, wanted).solve()
        serve(served, point, method=INTERIOR_POINT)
        left = left & ~served
    return found, left, np.hstack(guesses)


def _refuse_to_approximate(surface: Surface, choice: Choice, left: Array) -> None:
    """Raises a PlanError if any sample is left and the user asked for exact inference."""
    if left.any() and not choice.may_approximate:
        problem = f"{surface.space.where(int(left.argmax()))}: this query on real variables has no closed form"
        raise PlanError([Diagnostic(problem, None, "let inference be 'auto' for an approximate answer")])


def _on_grids(surface: Surface, chosen: Array, is_soft: bool) -> Iterator[Array]:
    """A mask of the samples that a grid serves, for each number of dimensions."""
    choice = surface.choice(is_soft)
    dimensions, most = choice.dimensions, choice.grid_dimensions
    if (is_large := chosen & choice.is_too_large_for_grid).any():
        sample = int(is_large.argmax())
        problem = f"a grid takes at most {most} real numbers, and this query has {dimensions[sample]}"
        raise PlanError([Diagnostic(f"{surface.space.where(sample)}: {problem}", None, "let inference be 'auto'")])
    chosen = chosen & choice.takes_grid
    return (some for count in range(1, most + 1) if (some := chosen & (dimensions == count)).any())


def _local_minima(
    surface: Surface, chosen: Array, wanted: int, guesses: Array, guess: Array | None
) -> Iterator[tuple[Array, minima.Minima, str]]:
    """Candidates for the `wanted` lowest, with the samples that they serve and the method. Some may be the same."""
    if not chosen.any():
        return
    region, options = surface.region, surface.space.batch.inference
    starts = np.hstack([minima.from_configurations(surface, chosen), *([] if guess is None else [guess])])
    for some in _on_grids(surface, chosen, is_soft=False):
        found = grid.local_minima(surface, some, wanted + _GRID_CANDIDATES)
        if starts.size:
            found = minima.side_by_side(found, descend(surface, some, starts))
        if (is_coarse := grid.is_coarse(region, some)).any():
            found = minima.side_by_side(found, minima.search(surface, is_coarse, guesses))
        yield some, found, GRID
        chosen = chosen & ~some
    if chosen.any():
        count = options.draws or minima.STARTS * (1 + wanted)
        yield chosen, minima.search(surface, chosen, np.hstack([starts, guesses]), count), DESCENT


def distinct_minima(surface: Surface, chosen: Array, count: int, guess: Array) -> list[list[WeightedPoints]]:
    """For each rank, its solutions. Two minima are distinct if the energy rises between them."""
    found, left, guesses = _direct(surface, chosen, is_soft=False)
    ranks: list[list[Estimate]] = [found, *([] for _ in range(count - 1))]
    space = surface.space
    for some, (points, values, converged), method in _local_minima(surface, left, count, guesses, guess):
        for rank in ranks:
            rank.append(Estimate.best_of(space, some, points, values, converged, method))
            best = pick(points, values.argmin(1)[:, None], space.segment_ids)
            # Keep a candidate only if the energy on the line to the best one rises above it, by more than rounding.
            shares = (0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
            ridge = np.max([surface.values(best + share * (points - best)) for share in shares], 0)
            values = np.where(ridge > values + 30 * rounding(space) * (1 + np.abs(values)), values, np.inf)
    return [[WeightedPoints(surface, estimate) for estimate in rank] for rank in ranks]
