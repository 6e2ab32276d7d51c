"""Checks the compiler's gradients against central differences."""

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.errors import warn
from ebmdsl.learn.toy_problem import ToyProblem
from ebmdsl.runtime.objective import Objective

TOLERANCE = 1e-4  # the largest relative error that passes
_ENTRIES = 6  # of each parameter, this many of the steepest entries are checked, and as many at random
# A difference across a kink is wrong, and so is one lost in rounding; one of these steps avoids both.
_STEPS = (1e-5, 1e-7, 1e-3)


def gradient_errors(toy: ToyProblem, objective: Objective) -> dict[str, float]:
    """The largest relative error of each parameter's gradient, by name, on the samples of a small problem.

    The directions are a random one, the parameter's steepest entries, and some other entries.
    """
    point = toy.near(toy.start, 0.1)  # a start at 0 is full of ties, which are kinks
    vector, result = point.vector(), objective.evaluate([toy.block], point)
    errors = {}
    if len(vector) and not result.gradient.any():
        warn("every gradient is 0 on these samples, so the check shows little; give other data")
    for name, span in point.spans.items():
        gradient = to_host(result.gradient[span.start : span.stop])
        entries = {
            *np.argsort(-np.abs(gradient))[:_ENTRIES].tolist(),
            *toy.random.permutation(len(gradient))[:_ENTRIES].tolist(),
        }
        directions = [toy.random.normal(size=len(gradient)) / max(len(gradient), 1) ** 0.5]
        directions += [(np.arange(len(gradient)) == entry) * 1.0 for entry in sorted(entries)]
        error_scale, errors[name] = max(np.abs(gradient).max(initial=0), 1e-4 * (1 + abs(result.value))), 0.0
        for direction in directions:
            move, error = sent_to(vector, np.pad(direction, (span.start, len(vector) - span.stop))), np.inf
            for step in _STEPS:
                ahead, behind = (objective.value([toy.block], point.at(vector + s * move)) for s in (step, -step))
                if (
                    error := min(error, abs((ahead - behind) / (2 * step) - gradient @ direction) / error_scale)
                ) < TOLERANCE / 100:
                    break
            errors[name] = max(errors[name], float(error))
    return errors
