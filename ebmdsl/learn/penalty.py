"""What the regularizer does to each entry on its own, found by probing its gradient."""

from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.arrays import sent_to
from ebmdsl.backends.interface import Array
from ebmdsl.errors import NumericError
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues

_NEAR_ZERO = 1e-15
# Of a loss along the weight of a standardised column.
_USUAL_SLOPE, _USUAL_CURVATURE = 0.1, 0.5


@dataclass(frozen=True)
class Penalty:
    """Each array holds a coefficient for each entry of the parameters."""

    absolute: Array | None  # of |w|; None where the regularizer has no such kinks at 0
    square: Array | None  # of w^2; None unless the regularizer is only those two
    rough_square: Array | None = None  # of any other regularizer, as its slopes suggest

    @property
    def ridge(self) -> Array | float:
        """The square of the column whose loss curves as much as the regularizer does. A weight gains little from a
        smaller column, so its steps should be no longer than that one's."""
        square = self.rough_square if self.square is None else self.square
        kinks = 0.0 if self.absolute is None else (self.absolute / _USUAL_SLOPE) ** 2
        return kinks + (0.0 if square is None else 2 * square / _USUAL_CURVATURE)

    @staticmethod
    def of(objective: Objective, point: ParameterValues) -> "Penalty":
        ones = np.ones_like(point.vector())
        if objective.regularizer is None:
            return Penalty(None, 0 * ones)

        def slope(vector: Array) -> Array:
            return objective.penalty_gradient(point.at(vector.astype(ones.dtype)))

        mixed = sent_to(ones, np.resize([0.7, -1.9, 1.3, 0.4, -0.6, -1.1, 1.6], len(ones)))
        try:
            at_ones, at_mixed = slope(ones), slope(mixed)
            jump = (slope(_NEAR_ZERO * ones) - slope(-_NEAR_ZERO * ones)) / 2
            jump[np.abs(jump) < 1e5 * _NEAR_ZERO * np.maximum(np.abs(at_ones), 1)] = 0
            mixed_jump = (slope(_NEAR_ZERO * mixed) - slope(-_NEAR_ZERO * mixed)) / 2 if jump.any() else jump
            if (jump < 0).any() or not np.allclose(mixed_jump, jump * np.sign(mixed), rtol=1e-4, atol=1e-10):
                return Penalty(None, None, np.abs(at_mixed / mixed) / 2)
            square = (at_ones - jump) / 2
            square[np.abs(square) < 1e-6 * jump] = 0
            is_plain = np.allclose(at_mixed, 2 * square * mixed + jump * np.sign(mixed), rtol=1e-4, atol=0)
        except NumericError:
            return Penalty(None, None)
        absolute = jump if jump.any() else None
        if is_plain and (square >= 0).all():
            return Penalty(absolute, square)
        return Penalty(absolute, None, np.abs(at_mixed / mixed) / 2)
