"""Checking a chart's `sets` on the listed arcs, where the compiler could not prove them right.

Generated code does not see whether some derivation sets an element twice, or lacks one that it must set.
"""

import numpy as np

from ebmdsl.data.batch import Batch
from ebmdsl.inference.chart.listing import Listing
from ebmdsl.inference.chart.space import ChartSpace, loop_turns
from ebmdsl.inference.layout import Layout
from ebmdsl.program.program import Program

_TURNS_AT_ONCE = 1 << 20  # of the rules' loops, which bounds the memory of a listing of several samples


class SetsCheck:
    """Lists every sample; but where sizes alone decide the arcs, only the first of each size."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._passed: set[tuple[int, ...]] = set()

    def run(self, batch: Batch) -> None:
        """Raises a DataError if a derivation of a sample sets an element twice, or lacks one."""
        lattice, order = self._program.lattice, self._program.order
        assert lattice is not None and lattice.chart is not None
        samples, keys = np.arange(batch.count), dict[tuple[int, ...], int]()
        with np.errstate(all="ignore"):
            if lattice.sizes is not None:
                lengths = [*batch.data.sizes.values(), *lattice.measure(batch)[0], *lattice.chart.numbers(batch)[0]]
                for sample, key in enumerate(np.column_stack(lengths).tolist()):
                    keys.setdefault(tuple(key), sample)
                samples = np.array([sample for key, sample in keys.items() if key not in self._passed], np.int64)
            parts = np.cumsum(loop_turns(lattice, batch)[samples]) // _TURNS_AT_ONCE
            for part in np.unique(parts):
                Listing(ChartSpace(lattice, Layout(batch[samples[parts == part]], order)))
        self._passed.update(keys)
