"""`Estimate`: what one numerical method finds for a minimum or soft minimum over real variables; and its errors.

An *element* is one number of a real variable, and a `Space` lists those of all samples. *Cotangents* are gradients for
the energy's tables.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.continuous.proposal import Proposal
from ebmdsl.inference.continuous.space import Space, Streams, pick
from ebmdsl.inference.problem import DivergenceError
from ebmdsl.inference.tables import Cotangents


class Divergence(DivergenceError):
    """An energy that does not rise, or that falls, as a variable without bounds grows."""

    @staticmethod
    def check(space: Space, samples: Array, problem: str) -> None:
        """Raises for the first marked sample, if there is one. `problem` has a place for the variables' names."""
        if samples.any():
            fields = space.batch.vocabulary.schema.continuous
            names = [f"'{field.name}'" for field in fields if not np.isfinite(field.bounds).all()]
            hint = (
                "give bounds, as in 'real in [-1, 1]', or add a factor that grows, such as a multiple of sqnorm. "
                "A parameter that weighs such a factor starts at 0, and must stay above it: write exp(a) for a"
            )
            where = space.where(int(samples.argmax()))
            raise Divergence(f"{where}: {problem.format(' or '.join(names) or 'a variable')}; {hint}")


INTEGRAL_DIVERGES = "the soft minimum diverges, since the energy does not keep rising as {} grows"
UNBOUNDED_BELOW = "the energy has no minimum, since it keeps falling as {} grows"


class Spread(Protocol):
    """A distribution in closed form, around its mean. Elements that it does not cover get 0."""

    def variances(self) -> Array:
        """The variance of each element."""

    def covariance(self, sample: int) -> Array:
        """The matrix over one sample's elements."""

    def offsets(self, streams: Streams, count: int) -> Array:
        """Random draws less the mean, [elements, count]."""

    def cotangents(self, weights: Array) -> Cotangents:
        """For the gradient of what the free energy adds to the energy at the mean."""


@dataclass(frozen=True)
class Estimate:
    """Weighted points. The gradient of a value is their weighted sum of the energy's gradients."""

    chosen: Array  # bool [samples]: those that the method served
    values: Array  # [samples], without the constant that no point affects (`Surface.offsets`)
    points: Array  # [elements, points]
    weights: Array  # [samples, points]; a sample's add up to 1, unless its value is inf
    converged: Array  # bool [samples]
    method: str | None = None  # None where it is exact
    spread: Spread | None = None  # the distribution around the single point, if it has a closed form
    proposal: Proposal | None = None  # that Markov chains started from, if they gave the points
    is_root: bool = False  # the terms that read real variables are 0 at the point, for all parameters

    @staticmethod
    def best_of(
        space: Space, chosen: Array, points: Array, values: Array, converged: Array, method: str | None
    ) -> "Estimate":
        """The estimate of a minimum: each sample's point with the lowest value."""
        best = values.argmin(1)[:, None]
        flags = np.take_along_axis(np.broadcast_to(converged, values.shape), best, 1)[:, 0]
        return Estimate(
            chosen, values.min(1), pick(points, best, space.segment_ids), np.ones(best.shape), flags, method
        )


def normalised(log_weights: Array) -> tuple[Array, Array]:
    """The logarithm of each row's sum, and the shares of it."""
    top = log_weights.max(1, keepdims=True)
    weights = np.exp(log_weights - np.where(top > -np.inf, top, 0))
    totals = weights.sum(1, keepdims=True)
    return (top + np.log(totals))[:, 0], weights / np.maximum(totals, 1e-300)
