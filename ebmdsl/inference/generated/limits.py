"""What a generated recurrence can do in a dtype. Python reads these limits, and hands them to assembly.h."""

from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends.precision import FLOAT64, LARGEST_RATIO, LONGEST_IN_FLOAT32
from ebmdsl.program.recurrence import Recurrence

_ANY = 2**63 - 1


class Limits(NamedTuple):
    """Past one of the first five, a pass runs in float64, or from there on the listed arcs. Mirrors charts.h."""

    number: int  # the magnitude of a size, beyond which arithmetic on it could overflow a lane
    integer: int  # that of an operand's entry
    minimum_length: int  # the most that the axes add up to, for a minimum
    # A sum's exponent is a whole number in the dtype. It is exact for a free energy, times beta, up to this.
    free_energy: int
    free_energy_a_step: int  # no table shows how large a formula's energies are, so the result has to
    # The way back gives a derivation room for its usual length and some `spare_arcs`, which grows until it fits.
    spare_arcs: int = 8
    growth: int = 4
    traced_arcs: int = 1 << 26  # of all derivations together
    # A product with more states in one sample has enough positions to fill the lanes, and is better kept in the cache.
    product_lane_states: int = 1 << 17

    def largest_free_energy(self, length: int) -> int:
        """The limit for a lattice whose axes add up to this length."""
        return min(self.free_energy, self.free_energy_a_step * max(length, 1))


def limits_of(recurrence: Recurrence, dtype: np.dtype[Any]) -> Limits:
    """Those of a recurrence that is built for this dtype."""
    if dtype == FLOAT64:
        return Limits(_ANY, _ANY, _ANY, 2**44, 2**44)
    return Limits(2**21, 2**31 - 1, LONGEST_IN_FLOAT32, 2**19, LARGEST_RATIO if recurrence.has_formulas else 2**19)
