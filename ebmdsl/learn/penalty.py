"""The regularizer's L1 and L2 coefficients, recovered from its gradient so that any way of writing them counts."""

from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.arrays import sent_to
from ebmdsl.backends.interface import Array
from ebmdsl.errors import NumericError
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues

_NEAR_ZERO = 1e-15  # the gradient is read this far to each side of 0
# The typical slope and curvature of a loss along the weight of a standardised column.
_USUAL_SLOPE, _USUAL_CURVATURE = 0.1, 0.5


@dataclass(frozen=True)
class Penalty:
    """The regularizer as a sum of terms `l1 * |w| + l2 * w ** 2`, with a coefficient for each entry w."""

    l1: Array | None  # of |w|; None if the regularizer has no L1 term
    l2: Array | None  # of w^2; None unless the regularizer has L1 and L2 terms alone
    approximate_l2: Array | None = None  # for any other regularizer, the L2 coefficient with a similar gradient

    @property
    def ridge(self) -> Array | float:
        """For each weight, the mean square of a data column on which the loss would curve as much as the regularizer.

        A weight gains little from a smaller column, so its steps should be no longer than they would be for that one.
        """
        l2 = self.approximate_l2 if self.l2 is None else self.l2
        from_l1 = 0.0 if self.l1 is None else (self.l1 / _USUAL_SLOPE) ** 2
        return from_l1 + (0.0 if l2 is None else 2 * l2 / _USUAL_CURVATURE)

    @staticmethod
    def of(objective: Objective, point: ParameterValues) -> "Penalty":
        """The coefficients of the objective's regularizer, for parameters with the shapes and dtype of `point`."""
        ones = np.ones_like(point.vector())
        if objective.regularizer is None:
            return Penalty(None, 0 * ones)

        def gradient(vector: Array) -> Array:
            return objective.penalty_gradient(point.at(vector.astype(ones.dtype)))

        # The gradient of an elastic net is 2 * l2 * w + l1 * sign(w). Its jump across 0 gives l1, and its value at 1
        # then gives l2. A vector of mixed sizes and signs checks that the regularizer has that form.
        mixed = sent_to(ones, np.tile([0.7, -1.9, 1.3, 0.4, -0.6, -1.1, 1.6], len(ones) // 7 + 1)[: len(ones)])
        try:
            at_ones, at_mixed = gradient(ones), gradient(mixed)
            l1 = (gradient(_NEAR_ZERO * ones) - gradient(-_NEAR_ZERO * ones)) / 2
            l1[np.abs(l1) < 1e5 * _NEAR_ZERO * np.maximum(np.abs(at_ones), 1)] = 0
            mixed_l1 = (gradient(_NEAR_ZERO * mixed) - gradient(-_NEAR_ZERO * mixed)) / 2 if l1.any() else l1
            if (l1 < 0).any() or not np.allclose(mixed_l1, l1 * np.sign(mixed), rtol=1e-4, atol=1e-10):
                return Penalty(None, None, np.abs(at_mixed / mixed) / 2)
            l2 = (at_ones - l1) / 2
            l2[np.abs(l2) < 1e-6 * l1] = 0
            is_elastic_net = np.allclose(at_mixed, 2 * l2 * mixed + l1 * np.sign(mixed), rtol=1e-4, atol=0)
        except NumericError:
            return Penalty(None, None)
        nonzero_l1 = l1 if l1.any() else None
        if is_elastic_net and (l2 >= 0).all():
            return Penalty(nonzero_l1, l2)
        return Penalty(nonzero_l1, None, np.abs(at_mixed / mixed) / 2)
