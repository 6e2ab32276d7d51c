"""What a back end does for a generated recurrence. program/recurrence.py says what the *operands* are."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.generated.operands import Sizes

# In place of a derivation's length; mirrors trace_status.h.
TRACE_IS_FULL, TRACE_IS_LOST = -1, -2


class UnservedError(Exception):
    """The recurrence leaves this query to the plan's other algorithms, which also report any fault of the data."""


def semiring_of(sums: bool, counts: bool, wrong: bool) -> str:
    """The definitions that pick a semiring in semirings.h."""
    flags = {"SUMS": sums, "COUNTS": counts, "WRONG": wrong}
    return "".join(f"#define EBM_{name} {int(is_set)}\n" for name, is_set in flags.items())


class Job(NamedTuple):
    """A pass over a block. A value of NaN marks a faulty energy, and -inf a sample that is too large for the dtype."""

    sizes: Sizes
    dtype: np.dtype[Any]
    operands: Sequence[Array | None]  # placed, flat and in the dtype; None for those that the query leaves out
    beta: float
    agreed: Array | None  # float64 [samples]: the mistakes of the derivations that count; None if none are counted
    unerring: Array | None  # likewise, for "wrong": the errors of the derivations that do not count

    @property
    def semiring(self) -> str:
        """The definitions that pick it in semirings.h."""
        return semiring_of(self.beta < np.inf, self.agreed is not None, self.unerring is not None)

    @property
    def record_width(self) -> int:
        """The integers of one arc on the way back; mirrors compiler/recurrences/source.py."""
        lattice = self.sizes.space.lattice
        return 2 + len(lattice.variables) + len(lattice.axes) + 2 * self.sizes.recurrence.most_sets


class Traced(NamedTuple):
    """Derivations, on the host. Each one's arcs are at the start of its slot among the `records`."""

    values: Array  # [samples]: the soft minima
    energies: Array  # [samples, ranks]
    lengths: Array  # [samples, ranks]
    records: Array  # int32 [all slots' arcs, record width]


# Takes the samples' weights, whether each operand's gradient is wanted, and whether the states' marginals are.
Outside = Callable[[Array, Sequence[bool], bool], tuple[list[Array | None], Array | None]]


class RecurrenceKernels(Protocol):
    """A module that runs the passes."""

    def inside(self, job: Job, differentiable: bool) -> tuple[Array, Outside]:
        """Each sample's soft minimum, and the pass that gives the flat gradients and marginals."""

    def trace(self, job: Job, seeds: Array, starts: Array) -> Traced:
        """A derivation for each of the `seeds` [samples, ranks], in the slots between these `starts`."""

    def search(self, job: Job, seeds: Array, starts: Array) -> Traced:
        """Likewise the best paths with distinct outputs. The `seeds` only give their number."""
