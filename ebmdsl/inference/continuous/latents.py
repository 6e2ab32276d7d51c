"""The best outputs when the latents are summed out, in a model with real variables.

A *closed form* is an energy that is quadratic in the real variables, or a sum of norms. A term `varies` if it reads
real variables, and a *surface* is the energy as a function of those alone.
"""

import math
from collections.abc import Callable

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous import methods
from ebmdsl.inference.continuous.choice import MOST_EXACT_CASES
from ebmdsl.inference.continuous.estimate import Estimate
from ebmdsl.inference.continuous.solution import WeightedPoints, by_solution, combined
from ebmdsl.inference.continuous.space import Streams
from ebmdsl.inference.continuous.surface import Surface
from ebmdsl.program.program import Program
from ebmdsl.program.schema import Field, Schema


def reals_go_first(schema: Schema, has_closed_form: bool) -> bool:
    """Whether the real variables can be eliminated first, for each configuration of the discrete ones.

    Outputs must be minimised after the latents are summed out, which is no obstacle if all real variables are latent.
    Nor is it for a closed form without bounds or discrete latents, which has the same best outputs whether its real
    latents are summed out or minimised.
    """
    if all(field.role == "latent" for field in schema.continuous):
        return True
    is_open = all(field.is_unbounded for field in schema.continuous)
    return has_closed_form and is_open and all(field.role == "output" for field in schema.discrete)


def sums_exactly(program: Program) -> bool:
    """Whether, on any data, the best outputs with the latents summed out need no search among real values."""
    schema = program.schema
    is_open = all(field.is_unbounded for field in schema.continuous)
    if not (program.energy.closed_form and is_open and reals_go_first(schema, True)):
        return False
    coupled = {name for term in program.energy.terms if term.varies for name in term.variables}
    return math.prod(_configurations(schema, schema.field(name)) for name in coupled) <= MOST_EXACT_CASES


def _configurations(schema: Schema, field: Field) -> float:
    """A discrete variable's number of configurations, counting at most 16 elements; inf if the data decides it."""
    values = len(schema.domain(field.values).values or ()) if field.kind == "label" else field.values
    extents = [extent for extent in field.shape if isinstance(extent, int)]
    if not isinstance(values, int) or not values or len(extents) < len(field.shape):
        return math.inf
    return float(values ** min(math.prod(extents), 16))


def best_outputs(surface: Surface, chosen: Array, streams: Callable[[], Streams]) -> list[WeightedPoints]:
    """The best points, each with the soft minimum over the real latents that goes with its outputs."""
    space, region = surface.space, surface.region
    minima = methods.minimise(surface, chosen)
    point = by_solution(minima, space.segment_ids, [minimum.best_point() for minimum in minima], region.origin)
    held = surface.within(region.holding(space.is_output, point))
    soft, hard = combined(held, methods.soft_minimise(held, chosen, streams), chosen), combined(surface, minima, chosen)
    exact, converged = soft.exact & hard.exact, soft.converged & hard.converged
    values, weights = soft.values - surface.offsets, np.ones((len(chosen), 1))
    method = " and ".join(sorted(soft.approximations | hard.approximations))
    return [
        WeightedPoints(surface, Estimate(some, values, point, weights, converged, name))
        for some, name in ((chosen & exact, None), (chosen & ~exact, method))
        if some.any()
    ]
