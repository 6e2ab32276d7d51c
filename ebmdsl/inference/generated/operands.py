"""What a block's data alone decides about its recurrence: the samples' sizes, and the whole numbers that it reads.

program/recurrence.py says what the *operands* are.
"""

import functools
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.inference.chart.space import ChartSpace
from ebmdsl.program.recurrence import Recurrence

_STEPS_A_THREAD = 1 << 23  # with fewer, leaving the one native call costs more than the thread saves


class Sizes:
    """The sizes of a block's recurrence, and its operands that are whole numbers."""

    def __init__(self, recurrence: Recurrence, space: ChartSpace) -> None:
        self.recurrence, self.space, batch = recurrence, space, space.batch
        longest, *found = recurrence.measure(batch)[0]
        widths = [space.layout.widths[name] for name in recurrence.outputs]
        count, cut = recurrence.numbers, recurrence.numbers + len(recurrence.shared) + 1
        self.numbers = np.empty((batch.count, count + len(widths)), np.int64)
        for column, values in enumerate([*found[:count], *widths]):
            self.numbers[:, column] = values
        choices = [elements * width for elements, width in zip(found[cut:], widths, strict=False)]
        sizes = np.array([*found[count:cut], *choices, *choices], np.int64)
        ends = sizes.cumsum(1)
        self.firsts = ends - sizes  # [operands, samples]: where each sample's part starts
        self.is_shared = (*recurrence.shared, *[False] * (len(sizes) - len(recurrence.shared)))
        # The entries of each operand.
        self.totals: list[int] = np.where(self.is_shared, sizes[:, 0], ends[:, -1]).tolist()
        self.has_empty_part: list[bool] = (sizes.min(1) == 0).tolist()
        self.states = space.measure.settings * space.measure.places
        self.longest = int(longest.max())
        self._integers = [to_host(table).reshape(-1) for table in found[len(found) - recurrence.integers :]]
        self.integers = functools.cache(self._as_lanes)

    @functools.cached_property
    def largest_numbers(self) -> tuple[int, int]:
        """The largest magnitude among the `numbers`, and in the operands of integers."""
        largest = max((max(-int(t.min()), int(t.max())) for t in self._integers if t.size), default=0)
        return int(np.abs(self.numbers).max(initial=0)), largest

    def _as_lanes(self, dtype: np.dtype[Any]) -> list[Array]:
        """The integer operands, placed, in the bits of reals of this type."""
        return [self.space.batch.place(table.astype(f"i{dtype.itemsize}").view(dtype)) for table in self._integers]


def useful_threads(recurrence: Recurrence, batch: Batch, groups: int) -> int:
    """How many threads are to share a block, whose samples run in so many groups."""
    if (threads := min(batch.threads, groups)) < 2:
        return 1
    with np.errstate(all="ignore"):
        return int(max(1, min(threads, recurrence.arcs(batch)[0][1].sum() // _STEPS_A_THREAD)))
