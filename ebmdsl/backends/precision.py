"""When float32 has too few digits, so that some samples or a model move to float64. docs/precision.md has the rules.

A *table* holds a factor's energies. Its entries *compete* if they are alternatives for the same variables, so that
their differences decide the answer. Among those, the *offset* is the distance of the least from 0, and the *spread* is
the greatest less the least.
"""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array

FLOAT64 = np.dtype(np.float64)
# A number may be this many times the differences that matter beside it; float32 then keeps four digits of those.
LARGEST_RATIO = 1024
# A recurrence's min-sum adds up in the dtype, so a lattice whose axes are together longer than this takes float64.
LONGEST_IN_FLOAT32 = 1024
# An offset that all values of a table share adds up along a path, so it has a lower limit.
_LARGEST_OFFSET_RATIO = 32
# The same for the sum of those offsets along a run of entries that a kernel adds up in float32.
_LARGEST_SUM_RATIO = 4096
# Spreads are estimated from about this many rows, evenly spaced.
_SAMPLED_ROWS = 32
_FEW_ENTRIES = 1 << 12
# One table for all of a factor's instances, one with a row for each, or a lattice's, where any two entries may compete.
TableForm = Literal["shared", "by instance", "lattice"]


def without_loss(values: Array, dtype: np.dtype[Any]) -> Array:
    """The numbers in `dtype` if it holds every one exactly, and otherwise in float64. It may return `values` itself."""
    if np.can_cast(values.dtype, dtype):
        return values.astype(dtype, copy=False)
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype)
        return narrow if ((narrow == values) | np.isnan(narrow)).all() else values.astype(FLOAT64, copy=False)


def finite_range(values: Array) -> tuple[float, float]:
    """The least and the greatest finite entry; (inf, -inf) if there is none."""
    if not values.size:
        return math.inf, -math.inf
    if type(values) is np.ndarray and values.size < _FEW_ENTRIES:  # `min` and `max` take longer to call
        low, high = float(values.item(values.argmin())), float(values.item(values.argmax()))
    else:
        low, high = float(values.min()), float(values.max())
    return (low, high) if -math.inf < low <= high < math.inf else finite_range(values[np.isfinite(values)])


def magnitude(low: float, high: float) -> float:
    """The largest absolute value in a range; 0 if it is empty."""
    return max(-low, high, 0)


def column_needs_float64(column: Array, bound: float = math.inf) -> bool:
    """Whether data [rows, ...] is large, or some element lies far from 0 for how little it varies over the rows.

    A model is likely to subtract something of the same size from such numbers. `bound` is an upper bound on
    their magnitude, which may save a pass over them.
    """
    if bound > LARGEST_RATIO and magnitude(*finite_range(column)) > LARGEST_RATIO:
        return True
    if len(column) < 2:
        return False
    rows = to_host(column[:: len(column) // _SAMPLED_ROWS + 1])
    if rows.ndim == 1:
        low, high = finite_range(rows)
        return low < high and abs(low) > LARGEST_RATIO * (high - low)
    spreads = np.fmax.reduce(rows) - (lows := np.fmin.reduce(rows))  # which skip missing labels
    is_far = np.abs(lows) > LARGEST_RATIO * spreads
    return bool(np.count_nonzero(is_far) and (is_far & (spreads > 0)).any())


class Extremes(NamedTuple):
    """The ends of the range of an array's entries. The range of no entries is from inf to -inf."""

    least: float  # both of these are NaN if any entry is
    greatest: float
    finite_least: float
    finite_greatest: float

    @staticmethod
    def of(values: Array, least: float | None = None) -> "Extremes":
        """Measures an array, whose `least` entry may be known."""
        if not values.size:
            return Extremes(math.inf, -math.inf, math.inf, -math.inf)
        least, greatest = float(values.min()) if least is None else least, float(values.max())
        finite = (least, greatest) if -math.inf < least and greatest < math.inf else finite_range(values)
        return Extremes(least, greatest, *finite)

    @property
    def is_finite(self) -> bool:
        """Whether no entry is inf or NaN."""
        return -math.inf < self.least and self.greatest < math.inf

    @property
    def magnitude(self) -> float:
        """The largest absolute value of a finite entry; 0 if there is none."""
        return magnitude(self.finite_least, self.finite_greatest)


class TableSummary:
    """The sizes of the numbers in one table of energies, and of the differences between them."""

    def __init__(self, values: Array, extremes: Extremes, form: TableForm, scale: float = 1) -> None:
        """`extremes` are those of the values, and `scale` multiplies all of them."""
        self._values, self.form, self._scale = values, form, scale
        self._low, self._high = extremes.finite_least, extremes.finite_greatest
        self.is_finite, self.magnitude = extremes.is_finite, scale * extremes.magnitude

    def offset_and_spread(self) -> tuple[float, float]:
        """Among entries that compete: how far the least typically is from 0, and the greatest from the least."""
        if not self.magnitude:
            return 0, 0
        if self.form == "shared":
            return self._scale * abs(self._low), self._scale * (self._high - self._low)
        if self.form == "by instance":
            rows = to_host(self._values[:: len(self._values) // _SAMPLED_ROWS + 1])
        else:
            entries = to_host(self._values.reshape(-1)[:: self._values.size // (2 * _SAMPLED_ROWS) | 1])
            rows = np.column_stack([entries, np.roll(entries, 1)])
        rows = rows.reshape(len(rows), -1)
        if not self.is_finite:
            rows = np.where(np.isfinite(rows), rows, np.nan)
        lows = np.fmin.reduce(rows, 1)
        return _typical(np.abs(lows)), _typical(np.fmax.reduce(rows, 1) - lows)


def _typical(sizes: Array) -> float:
    """The median of those above 0."""
    positive = sorted(size for size in sizes.tolist() if size > 0)
    return positive[len(positive) // 2] if positive else 0.0


def tables_need_float64(tables: Sequence[TableSummary], beta: float, run_length: int) -> bool:
    """Whether rounding these tables to float32 could show in a query at `beta`; inf stands for a minimum.

    A soft minimum resolves differences of 1 / beta. A minimum resolves any, so the tables' own spread sets its scale.
    The kernels add up to `run_length` entries before they move the sum to float64.
    """
    largest = max((table.magnitude for table in tables), default=0)
    if largest > LARGEST_RATIO or (beta < math.inf and largest * beta > LARGEST_RATIO):
        return True
    # `unit` is the size of the differences that matter: 1 / beta, or the largest spread if that is more.
    offset, unit, offset_ratio = 0.0, 1 / beta, min(_LARGEST_OFFSET_RATIO, _LARGEST_SUM_RATIO / max(run_length, 1))
    for table in sorted(tables, key=lambda table: table.form != "shared"):  # the quickest to judge first
        if largest <= offset_ratio * unit:
            return False
        table_offset, spread = table.offset_and_spread()
        offset, unit = max(offset, table_offset), max(unit, spread)
    return largest > LARGEST_RATIO * unit or offset > offset_ratio * unit
