"""What a block's data alone decides about its recurrence: the samples' sizes, and how they are grouped into lanes.

program/recurrence.py says what the *operands* are. A *run* is the samples that one thread takes.
"""

import functools
import math
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.inference.chart.space import ChartSpace
from ebmdsl.program.recurrence import Recurrence

_LANES = 8  # the usual number; any other only makes the grouping a little worse
# Samples share vectors unless the lanes would idle more than this share of the time, or a group would have more states.
_MOST_IDLE, _MOST_STATES = 0.7, 1 << 22
_ARCS_A_THREAD = 1 << 20  # with fewer, a thread takes longer to wake than to work
# Beyond this, arithmetic on a number could pass the 32 bits of a lane.
_LARGEST_NARROW_NUMBER, _LARGEST_NARROW_INTEGER = 1 << 21, (1 << 31) - 1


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
        self.totals: list[int] = np.where(
            self.is_shared, sizes[:, 0], ends[:, -1]
        ).tolist()  # the entries of each operand
        self.has_empty_part: list[bool] = (sizes.min(1) == 0).tolist()
        self.states = space.measure.settings * space.measure.places
        self.longest = int(longest.max())
        self._integers = [to_host(table).reshape(-1) for table in found[len(found) - recurrence.integers :]]
        self.integers = functools.cache(self._as_lanes)

    @functools.cached_property
    def needs_wide_lanes(self) -> bool:
        """Whether some whole number needs the 64 bits of a lane of float64."""
        largest = max((max(-int(t.min()), int(t.max())) for t in self._integers if t.size), default=0)
        return largest > _LARGEST_NARROW_INTEGER or np.abs(self.numbers).max(initial=0) > _LARGEST_NARROW_NUMBER

    def _as_lanes(self, dtype: np.dtype[Any]) -> list[Array]:
        """The integer operands, placed, in the bits of reals of this type."""
        return [self.space.batch.place(table.astype(f"i{dtype.itemsize}").view(dtype)) for table in self._integers]

    @functools.cached_property
    def grouping(self) -> tuple[str, list[Array]]:
        """The form of the recurrence to run on the CPU, and the samples of each run."""
        count, form, order, step = self.space.batch.count, "waves", np.arange(self.space.batch.count), 1
        if self.recurrence.has_sample_lanes and count > _LANES * (1 - _MOST_IDLE):
            axes = [lengths for lengths in self.space.measure.axes if lengths.min() != lengths.max()]
            alike, starts = _with_like_neighbours(axes, count), np.arange(0, count, _LANES)
            padded = self.states[alike[starts]].astype(float)
            for lengths in (np.maximum(lengths[alike], 1) for lengths in axes):
                padded *= np.maximum.reduceat(lengths, starts) / lengths[starts]
            if padded.max() <= _MOST_STATES and self.states.sum() >= (1 - _MOST_IDLE) * _LANES * padded.sum():
                form, order, step = "samples", alike, _LANES
        if (threads := useful_threads(self.recurrence, self.space.batch, math.ceil(count / step))) > 1:
            turns = np.arange(count) // step % threads
            return form, [order[turns == thread] for thread in range(threads)]
        return form, [order]


def useful_threads(recurrence: Recurrence, batch: Batch, groups: int) -> int:
    """How many threads are to share a block, whose samples run in so many groups."""
    if (threads := min(batch.threads, groups)) < 2:
        return 1
    with np.errstate(all="ignore"):
        return int(max(1, min(threads, recurrence.arcs(batch)[0][0].sum() // _ARCS_A_THREAD)))


def _with_like_neighbours(axes: list[Array], count: int) -> Array:
    """The samples in bands by the first of these lengths, and within a band by the others."""
    if not axes:
        return np.arange(count)
    order = np.argsort(axes[0], kind="stable")
    if len(axes) == 1:
        return order
    bands = np.arange(count) // (_LANES * math.isqrt(max(count // _LANES, 1)))
    return order[np.lexsort([*(lengths[order] for lengths in axes[:0:-1]), bands])]
