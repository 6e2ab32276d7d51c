"""Dense models whose variables are shaped by sizes, such as a field over all pairs of N pixels.

A matrix has one shape, so each combination of sizes gets a `DensePlan` of its own. Only large samples repay that. The
others stay with the plan for any graph, which takes samples of different sizes together.
"""

import itertools
import math
import weakref
from collections.abc import Callable, Mapping

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.inference.layout import known_widths
from ebmdsl.inference.plan import Plan

# A sample is large if a table for every pair of the elements that its products join would have so many entries.
FEWEST_ENTRIES = 1 << 18


class PlansBySizes:
    """Finds the plan for each sample. `make` gives the dense plan for some sizes."""

    def __init__(self, general: Plan, make: Callable[[Mapping[str, int]], Plan]) -> None:
        self._general, self._make = general, make
        self._plans = weakref.WeakValueDictionary[tuple[int, ...], Plan]()
        self._latest = general  # kept alive, since the next call often has the same sizes

    @property
    def summary(self) -> str:
        """A line for `check`."""
        return (
            "  A sample gets the dense plan instead, which keeps products of arrays as matrices, if a table for each "
            f"of their pairs would take {FEWEST_ENTRIES:,} entries in all."
        )

    def runs(self, batch: Batch) -> list[tuple[Plan, slice]]:
        """The samples in runs that one plan serves."""
        is_large = self._are_large(batch)
        if not is_large.any():
            return [(self._general, slice(0, batch.count))]
        sizes = np.stack(list(batch.data.sizes.values()), 1) * is_large[:, None]
        cuts = [0, *(np.flatnonzero((sizes[1:] != sizes[:-1]).any(1)) + 1).tolist(), batch.count]
        return [
            (self._plan_for(batch, sizes[start].tolist()) if is_large[start] else self._general, slice(start, stop))
            for start, stop in itertools.pairwise(cuts)
        ]

    def _are_large(self, batch: Batch) -> Array:
        program, widths = self._general.program, known_widths(batch.vocabulary)
        assert program.energy.with_arrays and program.energy.with_arrays.arrays
        counts = {f.name: batch.data.counts(f.shape) * float(widths.get(f.name, 0)) for f in program.schema.discrete}
        pairs = {term.variables for term in program.energy.with_arrays.arrays.terms if len(term.variables) > 1}
        entries = sum(math.prod(counts[name] for name in names) for names in pairs)
        return np.asarray((entries >= FEWEST_ENTRIES) & np.all(list(counts.values()), 0))

    def _plan_for(self, batch: Batch, sizes: list[int]) -> Plan:
        if (plan := self._plans.get(tuple(sizes))) is None:
            plan = self._plans[tuple(sizes)] = self._make(dict(zip(batch.data.sizes, sizes, strict=True)))
            plan.by_sizes = self
        self._latest = plan
        return plan
