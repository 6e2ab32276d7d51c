"""The gradient of a weighted sum of one block's marginals, for the parameters and inputs.

A *block* is a run of samples that are solved together, and `point` is the parameters' values. A *tilt* is a set of
energies that is added to the model's own; see inference/tilts.py.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import UsageError
from ebmdsl.inference.differences import require_exact
from ebmdsl.inference.problem import Problem
from ebmdsl.inference.tilts import Direction, MarginalDerivative, unary_tilt
from ebmdsl.program.program import ENERGY, Tables
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.block_queries import backward_through_differences
from ebmdsl.runtime.parameters import Gradient, ParameterValues

_SUBJECT = "the gradient of marginals"
# In float32 a marginal below this may have come out as 0, so that its logarithm has an infinite cotangent.
_UNDERFLOW = 1e-30


def add_marginal_gradient(
    block: Block,
    energy: Tables,
    point: ParameterValues,
    over: Over,
    beta: float,
    cotangents: Mapping[str, Array],
    gradient: Gradient,
) -> None:
    """Adds the gradient of the sum of the marginals times `cotangents`, which are laid out as in `Solver.marginals`.

    `energy` is the model's, compiled with the gradients for any inputs. Raises a PlanError if inference is approximate,
    and a UsageError for marginals that have no gradient.
    """
    if beta == math.inf or not (cotangents := {name: rows for name, rows in cotangents.items() if rows.any()}):
        return  # the best configuration is piecewise constant
    block, point, tables = block.tabulate({ENERGY: energy}, point.in_float64(), [beta])
    layout, parts = block.layout, [(tables[ENERGY], 1.0)]
    problem = block.problem(parts)
    for name in cotangents:
        if name not in layout.fields and name not in problem.tiltable:
            raise UsageError(f"the marginals of '{name}' have no gradient, unlike those of discrete variables; detach")
    outcome = problem.require_possible(problem.solver.reduce(over, beta, differentiable=True), over)
    marginals = problem.solver.marginals(require_exact(block.batch, outcome, _SUBJECT))
    directions = [_direction(problem, name, rows, to_host(marginals[name])) for name, rows in cotangents.items()]
    weights = np.ones(block.batch.count)
    for values, probabilities, samples in directions:
        is_irregular = ~np.isfinite(values)
        weights[samples[(is_irregular & (probabilities > _UNDERFLOW)).any(1)]] = np.nan
        values[is_irregular] = 0

    def tilted(tilts: Sequence[Array]) -> Problem:
        energies = dict(zip(cotangents, tilts, strict=True))
        further = {name: energies.pop(name) for name in problem.tiltable if name in energies}
        found = block.problem([*parts, (unary_tilt(layout, block.cache, energies), 1.0)] if energies else parts)
        return found.tilted(further) if further else found

    derivative = MarginalDerivative(layout, tilted, outcome, over, beta, _SUBJECT)
    backward_through_differences(block, point, derivative.table_gradients(directions, weights), gradient)


def _direction(problem: Problem, name: str, cotangent: Array, marginals: Array) -> Direction:
    """A row for each element of a variable, or else for each state."""
    layout, values = problem.layout, cotangent.astype(np.float64)
    if name not in layout.fields:
        return Direction(values[:, None], marginals[:, None], ops.segment_ids(problem.further_shapes[name].prod(1)))
    width, counts = layout.widths[name], layout.batch.data.counts(layout.fields[name].shape)
    return Direction(values[:, :width], marginals[:, :width], ops.segment_ids(counts))
