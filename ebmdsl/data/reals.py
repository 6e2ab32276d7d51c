"""Checking an array of real data and choosing its dtype, in one pass over its memory."""

import math
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import FLOAT64, LARGEST_RATIO
from ebmdsl.backends.threads import run_each

_SLICE = 1 << 16  # entries that stay in a core's cache while several operations read them
_ENTRIES_A_THREAD = 1 << 21  # at least; checking them takes about half a millisecond
_ROW = 1 << 10  # so few ordinary numbers have a norm that is well below LARGEST_RATIO
_LARGEST_FLOAT32 = float(np.finfo(np.float32).max)
_LARGEST_EXACT_INTEGER = 1 << 24  # float32 holds every integer up to this


def narrowed(values: Array, dtype: np.dtype[Any], threads: int = 1) -> tuple[Array, float]:
    """A flat array of numbers in `dtype` if that holds each exactly, or else in float64; and a bound on their size.

    The bound is inf if any number is inf or NaN. Above LARGEST_RATIO it is their largest magnitude.
    The array is C-contiguous, and may be `values` itself.
    """
    # Only a type that is narrower than `dtype`, or is `dtype` itself, holds nothing that it would round.
    is_exact = values.itemsize < dtype.itemsize or values.dtype == dtype or dtype == FLOAT64
    narrow = None if values.dtype == dtype else np.empty(len(values), dtype)
    if (count := min(threads, len(values) // _ENTRIES_A_THREAD)) < 2:
        largest, fits = _scan(values, narrow, is_exact)
    else:
        parts = [slice(len(values) * n // count, len(values) * (n + 1) // count) for n in range(count)]
        found = run_each(lambda at: _scan(values[at], None if narrow is None else narrow[at], is_exact), parts, count)
        largest, fits = max(bound for bound, _ in found), all(part_fits for _, part_fits in found)
    if largest == math.inf:
        return values, largest
    if fits and narrow is not None:
        return narrow, largest
    column = np.ascontiguousarray(values, dtype if is_exact else FLOAT64)
    return column if column.flags.aligned else column.copy(), largest


def _scan(values: Array, narrow: Array | None, is_exact: bool) -> tuple[float, bool]:
    """A bound on the numbers, and whether `narrow` holds each exactly. It is filled for as long as it does."""
    if is_exact and narrow is not None:
        narrow[:] = values
    first, largest = _bounded_prefix(values) if is_exact and len(values) >= 64 * _ROW else (0, 0.0)
    fits = True
    for start in range(first, len(values), _SLICE):
        part = values[start : start + _SLICE]
        # As fast as `min` and `max`, and quicker to call. Both find a NaN.
        low, high = float(part.item(part.argmin())), float(part.item(part.argmax()))
        if not -math.inf < low <= high < math.inf:
            return math.inf, False
        largest = max(largest, -low, high)
        if narrow is not None and not is_exact and (fits := fits and largest <= _LARGEST_FLOAT32):
            narrow[start : start + _SLICE] = part
            is_small_integer = values.dtype.kind != "f" and largest <= _LARGEST_EXACT_INTEGER
            fits = is_small_integer or bool((narrow[start : start + _SLICE] == part).all())
    return largest, fits


def _bounded_prefix(values: Array) -> tuple[int, float]:
    """How many of the first numbers are finite and not large, going by the norms of rows of them; and a bound on those.

    BLAS finds the norms in half the time that a minimum and a maximum take.
    """
    if values.dtype.char not in "fd" or not values.flags.c_contiguous or not np.abs(values[:_ROW]).max() < _ROW**0.5:
        return 0, 0.0
    rows = values[: len(values) // _ROW * _ROW].reshape(-1, _ROW)
    with np.errstate(all="ignore"):
        bound = 1 + math.sqrt(np.vecdot(rows, rows).max())  # 1 makes up for any rounding
    return (rows.size, bound) if bound <= LARGEST_RATIO else (0, 0.0)
