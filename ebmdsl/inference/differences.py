"""Central differences of soft minima in float64, from which means and the derivatives of marginals come.

If t X is added to the energy, the soft minimum's slope in t is the mean of X, and the slope of its gradient is the
derivative of the marginals along X (Domke 2010, "Implicit differentiation by perturbation"). Both are analytic in t
while |beta t| times the range of X is below pi, so that range gives a safe step. The standard deviation of X does not,
since it says little about rare and large values.
"""

from typing import NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.inference.outcome import Outcome

# The error of rounding, weighed against that of truncation, whose constant is about a hundredth.
_ROUNDING = 100 * np.finfo(np.float64).eps
_LONGEST_STEP = 0.125


class CentralDifference(NamedTuple):
    """The slope of f at 0 is the sum of `coefficient * f(offset * step) / step` over the `points`."""

    points: tuple[tuple[int, float], ...]  # pairs (offset, coefficient); their number is the order of the error
    accuracy: float  # roughly, relative to the range of X

    def steps(self, magnitudes: Array) -> Array:
        """The best value of beta * step * (the range of X), for soft minima whose beta * value is about this large."""
        noise = _ROUNDING * (1 + np.abs(np.where(np.isfinite(magnitudes), magnitudes, 0)))
        return np.asarray(np.minimum(noise ** (1 / (len(self.points) + 1)), _LONGEST_STEP))


_SECOND_ORDER = CentralDifference(((1, 1 / 2), (-1, -1 / 2)), 1e-9)
_FOURTH_ORDER = CentralDifference(((1, 2 / 3), (-1, -2 / 3), (2, -1 / 12), (-2, 1 / 12)), 1e-12)


def central_difference(batch: Batch) -> CentralDifference:
    """The cheapest that has the digits of the model's dtype. The batch itself must be in float64."""
    assert batch.dtype == np.float64
    return _SECOND_ORDER if batch.is_widened else _FOURTH_ORDER


def require_exact(batch: Batch, outcome: Outcome, subject: str) -> Outcome:
    """Returns the outcome, or raises a PlanError if it is approximate: a difference would magnify its error.

    `subject` opens the message, as in "a mean".
    """
    if outcome.exact.all():
        return outcome
    methods = " and ".join(sorted(outcome.approximations)) or "a search"
    where = batch.data.where(int(outcome.exact.argmin()))
    problem = f"{where}: {subject} needs exact inference, and here that is approximate, by {methods}"
    raise PlanError([Diagnostic(problem, None, "`ebmdsl check` says which queries are exact; nll() needs none to be")])
