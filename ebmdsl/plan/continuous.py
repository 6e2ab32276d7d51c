"""The plan for real variables, in plain words."""

import math

from ebmdsl.runtime.continuous import descent, grid, langevin, methods
from ebmdsl.runtime.inference.options import FOR_REALS, Inference
from ebmdsl.runtime.program import ENERGY, Program, Query
from ebmdsl.runtime.schema import Field


def describe_plan(program: Program, inference: Inference) -> list[str]:
    fields, form = program.schema.continuous, program.energy.closed_form
    shape = "has no closed form" if form is None else "is a norm of each one's distance from a centre"
    lines = [
        f"Plan: real variables. The energy {'is quadratic in them' if form and not form.cones else shape}.",
        f"  predict: {_method(program, inference, fields, math.inf)}",
        f"  free_energy, marginals, covariance: {_method(program, inference, fields, 1)}",
        f"  nbest: as predict, {'which has one minimum' if form else 'with the minima between which the energy rises'}",
        "  sample: from a closed form, exact; or else from the points of free_energy, with Langevin steps after",
    ]
    if program.schema.discrete:
        plan = "as a chain" if program.energy.on_chain and inference.tries_exact else "by the plan for any graph"
        lines.append(f"  At each point that is tried, the discrete variables are minimised or summed out {plan}.")
    return lines


def describe_query(program: Program, inference: Inference, query: Query) -> str:
    schema = program.schema
    if query.over == "samples":
        start = "where its last ones ended" if query.persistent else "the labels"
        return f"{query.steps} Langevin step{'s' * (query.steps > 1)} from {start}; random"
    is_plain = [name for name, _ in query.summands] == [ENERGY] and query.over != "wrong"
    if query.over != "truth":
        beyond = f", further than {query.epsilon:g} from the labels" * (query.over == "wrong")
        return _method(program, inference, schema.continuous, query.beta, is_plain, beyond)
    if latents := [field for field in schema.continuous if field.role == "latent"]:
        return _method(program, inference, latents, query.beta, is_plain, ", over the latents")
    return "the energy at the labels, exact; where some are missing, as above, over those alone"


def _method(
    program: Program, inference: Inference, fields: list[Field], beta: float, is_plain: bool = True, over: str = ""
) -> str:
    form = program.energy.closed_form if is_plain and inference.method not in FOR_REALS else None
    is_open = all(field.bounds == (-math.inf, math.inf) for field in fields)
    search = "refused" if inference.method == "exact" else f"{_search(inference, fields, beta, over)}; approximate"
    if form is None or (beta < math.inf and not is_open):
        return search
    if form.cones:
        return f"the centre{'' if beta == math.inf else ', and the volume of its cone'}{over}; exact"
    if beta < math.inf:
        return f"the Gaussian integral{over}, by a sparse factorisation; exact"
    return f"a sparse linear solve{over}; exact" + f" within the bounds.\n      Elsewhere: {search}" * (not is_open)


def _search(inference: Inference, fields: list[Field], beta: float, over: str) -> str:
    is_boxed = all(math.isfinite(high - low) for low, high in (field.bounds for field in fields))
    if beta == math.inf:
        low, high = methods.GRID, f"gradient descent from {inference.draws or descent.STARTS} starts"
    else:
        chains, steps = inference.draws or langevin.CHAINS, inference.iterations or langevin.STEPS
        low, high = "quadrature with refinement", f"annealed Langevin sampling ({chains} chains, {steps} steps)"
    if inference.method == ("descent" if beta == math.inf else "langevin") or (beta == math.inf and not is_boxed):
        return high + over
    most = grid.MOST_DIMENSIONS if inference.method == "grid" else methods.USUAL_GRID_DIMENSIONS
    high = "refused" if inference.method == "grid" else high
    if any(isinstance(extent, str) for field in fields for extent in field.shape):
        return f"{low} for up to {most} numbers, or else {high}{over}"
    return (low if sum(math.prod(map(int, field.shape)) for field in fields) <= most else high) + over
