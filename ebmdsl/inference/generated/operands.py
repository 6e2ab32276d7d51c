"""What a block's data alone decides about its recurrence: the samples' sizes, and the whole numbers that it reads.

program/recurrence.py says what the *operands* are.
"""

import copy
import functools
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.inference.chart.space import ChartSpace
from ebmdsl.inference.generated.limits import limits_of
from ebmdsl.program.recurrence import Recurrence

_STEPS_A_THREAD = 1 << 23  # with fewer, leaving the one native call costs more than the thread saves


class Sizes:
    """The sizes of a block's recurrence, and its operands that are whole numbers."""

    def __init__(self, recurrence: Recurrence, space: ChartSpace) -> None:
        self.recurrence, self.space, batch = recurrence, space, space.batch
        longest, *found = recurrence.measure(batch)[0]
        widths = [space.layout.widths[name] for name in recurrence.outputs]
        # The values of each output's elements. Those of spans are segments, with a value for O and one for each kind.
        self.widths = widths = [(width + 1) // 2 for width in widths] if space.lattice.output else widths
        count, cut = recurrence.numbers, recurrence.numbers + len(recurrence.shared) + 1
        self.numbers = np.empty((batch.count, count + len(widths)), np.int64)
        for column, values in enumerate([*found[:count], *widths]):
            self.numbers[:, column] = values
        self.elements: list[Array] = found[cut : cut + len(widths)]  # of each output, by sample
        choices = [elements * width for elements, width in zip(self.elements, widths, strict=True)]
        sizes = np.array([*found[count:cut], *choices, *choices], np.int64)
        ends = sizes.cumsum(1)
        self.firsts = ends - sizes  # [operands, samples]: where each sample's part starts
        self.is_shared = (*recurrence.shared, *[False] * (len(sizes) - len(recurrence.shared)))
        # The entries of each operand.
        self.totals: list[int] = np.where(self.is_shared, sizes[:, 0], ends[:, -1]).tolist()
        self.has_empty_part: list[bool] = (sizes.min(1) == 0).tolist()
        self.states = space.measure.settings * space.measure.places
        self.held_axes, self.held_states = list(space.measure.axes), self.states  # roughly what a pass stores
        self.may_share_lanes = recurrence.has_sample_lanes
        self.sequences: Array | None = None  # the last operand of a product
        self.cache: dict[Any, Any] = {}  # for what a back end works out from these alone
        self.longest = int(longest.max())
        self._integers = [to_host(table).reshape(-1) for table in found[len(found) - recurrence.integers :]]
        self.integers = functools.cache(self._as_lanes)

    def of_product(self, over: str, labels: Array, lengths: Array) -> "Sizes":
        """Those of a product with some sequences, whose labels lie end to end; see program/recurrence.py."""
        other, axis, positions = copy.copy(self), self.recurrence.label_axis, lengths + 1
        vars(other).pop("largest_numbers", None)
        other.recurrence, other.sequences = self.recurrence.by_set[over], np.insert(labels, ops.firsts(lengths), 0)
        other.cache, other.numbers = {}, np.column_stack([self.numbers, lengths])
        other.firsts = np.vstack([self.firsts, ops.firsts(positions)])
        other.is_shared, other.totals = (*self.is_shared, False), [*self.totals, int(positions.sum())]
        other.has_empty_part, other.held_axes = [*self.has_empty_part, False], [*self.held_axes, positions]
        other.held_states = self.states * positions
        if axis is not None:
            other.held_states = other.held_states // np.maximum(other.held_axes.pop(axis), 1) * 2
        most = limits_of(self.recurrence, self.space.batch.dtype).product_lane_states
        other.may_share_lanes &= bool(other.held_states.max() <= most)
        return other

    @functools.cached_property
    def largest_numbers(self) -> tuple[int, int]:
        """The largest magnitude among the `numbers`, and in the operands of integers."""
        largest = max((max(-int(t.min()), int(t.max())) for t in self._integers if t.size), default=0)
        return int(np.abs(self.numbers).max(initial=0)), largest

    def _as_lanes(self, dtype: np.dtype[Any]) -> list[Array]:
        return [self.as_reals(table, dtype) for table in self._integers]

    def as_reals(self, integers: Array, dtype: np.dtype[Any]) -> Array:
        """Some whole numbers, placed, in the bits of reals of this type."""
        return self.space.batch.place(integers.astype(f"i{dtype.itemsize}").view(dtype))


def useful_threads(recurrence: Recurrence, batch: Batch, groups: int) -> int:
    """How many threads are to share a block, whose samples run in so many groups."""
    if (threads := min(batch.threads, groups)) < 2:
        return 1
    with np.errstate(all="ignore"):
        return int(max(1, min(threads, recurrence.arcs(batch)[0][1].sum() // _STEPS_A_THREAD)))
