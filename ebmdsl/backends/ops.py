"""The array operations that generated code uses beside NumPy's own.

A ragged array is stored as its segments joined end to end, with `counts` rows in each. Counts are on the host, and
values may be on a device.
"""

import functools
import math
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import as_array, is_on_device, module_of, segment_min_on_device, sent_to, to_device
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.errors import DataError, Diagnostic, PlanError

_SAFE_EXPONENT = 30  # within this of 0, sums of exponentials neither overflow nor vanish in float32
_MOST_TOTALS = 1 << 16  # the values that a sum of integer variables may take
_SHORT_AXIS = 12  # up to this length, a last axis is reduced a slice at a time


def starts(counts: Array) -> Array:
    """Where each of some joined segments starts, and where the last one ends."""
    bounds = np.zeros(len(counts) + 1, np.int64)
    np.add.accumulate(counts, dtype=np.int64, out=bounds[1:])
    return bounds


def firsts(counts: Array) -> Array:
    """The first row of each segment."""
    return starts(counts)[:-1]


def last(values: Array) -> int:
    """The last of some integers."""
    return int(values[-1])


def longest(counts: Array) -> int:
    """The largest count, or 0 if there are none."""
    return int(counts.max(initial=0))


def segment_ids(counts: Array) -> Array:
    """The segment of each row."""
    return np.arange(len(counts)).repeat(counts)


def ordinals(counts: Array) -> Array:
    """The place of each row in its segment."""
    if len(counts) == 1:
        return np.arange(int(counts[0]))
    bounds = starts(counts)
    return np.asarray(np.arange(bounds[-1]) - bounds[:-1].repeat(counts))


def zeros(like: Array, shape: Any, dtype: Any = None) -> Array:
    """Zeros on the device of `like`, with its dtype by default."""
    return as_array(module_of(like).zeros(shape, dtype or like.dtype))


def _flat_index(shape: tuple[int, ...], indices: tuple[Any, ...]) -> Array:
    flat = indices[0]
    for extent, index in zip(shape[1:], indices[1:], strict=False):
        flat = flat * extent + index
    return as_array(flat)


def gather(source: Array, *indices: Any) -> Array:
    """`source[indices]`. An index out of range reads some other entry, which the caller's range check discards."""
    if len(indices) == 1 and type(source) is np.ndarray is type(indices[0]) and source.size and indices[0].ndim:
        return source.take(indices[0], 0, None, "clip")
    flat, row_shape = _flat_index(source.shape, indices), source.shape[len(indices) :]
    if source.size == 0:
        return zeros(source, flat.shape + row_shape)
    rows = source.reshape(-1, *row_shape)
    if is_on_device(source):  # where `take` has no modes, and wraps
        return rows.take(sent_to(source, flat).clip(0, len(rows) - 1), axis=0)
    return np.asarray(rows.take(flat, axis=0, mode="clip"))


def scatter_add(values: Array, shape: tuple[int, ...], *indices: Any) -> Array:
    """The derivative of `gather`: zeros of `shape`, with `values` added at `indices`."""
    values = as_array(values)
    result = zeros(values, tuple(map(int, shape)))
    if result.size:
        width = math.prod(shape[len(indices) :])
        rows = sent_to(values, _flat_index(shape, indices)).clip(0, result.size // width - 1).reshape(-1, 1)
        # One dimension, because only there is `add.at` fast.
        add_at(result.reshape(-1), (rows * width + module_of(rows).arange(width)).reshape(-1), values.reshape(-1))
    return result


def add_at(target: Array, indices: Array, values: Array) -> None:
    """`target[indices] += values`, where an index that repeats adds each of its values."""
    module_of(target).add.at(target, indices, values)


def _reduce_segments(function: np.ufunc, empty: float, values: Array, counts: Array) -> Array:
    result = np.full((len(counts), *values.shape[1:]), empty, values.dtype)
    filled = counts > 0
    result[filled] = function.reduceat(values, firsts(counts)[filled], axis=0)
    return result


def _segment_ids_on_device(rows: Array, counts: Array) -> Array:
    cupy = module_of(rows)
    return as_array(cupy.searchsorted(cupy.cumsum(to_device(rows, counts)), cupy.arange(len(rows)), "right"))


def segment_sum(values: Array, counts: Array) -> Array:
    """The sum of each segment's rows: [segments, ...] from [rows, ...]."""
    if is_on_device(values):  # CuPy's `reduceat` subtracts running sums, which loses digits and turns inf into NaN
        totals = zeros(values, (len(counts), *values.shape[1:]), np.float64)
        add_at(totals, _segment_ids_on_device(values, counts), values.astype(np.float64))
        return totals.astype(values.dtype)
    return _reduce_segments(np.add, 0, values, counts)


def segment_min(values: Array, counts: Array) -> Array:
    """The minimum of each segment's rows. That of an empty segment is inf, or the largest integer."""
    if is_on_device(values):
        return segment_min_on_device(values, _segment_ids_on_device(values, counts), len(counts))
    return _reduce_segments(np.minimum, _largest(values), values, counts)


def segment_logsumexp(values: Array, counts: Array) -> Array:
    """The logsumexp of each segment's rows. That of an empty segment is -inf."""
    top = _finite_or_zero(-segment_min(-values, counts))
    tops = top[_segment_ids_on_device(values, counts)] if is_on_device(values) else np.repeat(top, counts, axis=0)
    return as_array(top + np.log(segment_sum(np.exp(values - tops), counts)))


def prefix_sum(values: Array, counts: Array) -> Array:
    """For each row, the sum of the earlier rows of its segment. Reals add up in float64, and nothing is subtracted."""
    sums = zeros(values, values.shape, np.float64 if values.dtype.kind == "f" else None)
    sums[1:] = values[:-1]
    if len(counts) == 1:
        return as_array(sums.cumsum(axis=0).astype(values.dtype))
    places, where = sent_to(values, ordinals(counts)).reshape(-1, *[1] * (values.ndim - 1)), module_of(values).where
    sums = where(places > 0, sums, 0)
    for shift in (1 << bit for bit in range(longest(counts).bit_length())):  # Hillis and Steele's scan
        sums[shift:] += where(places[shift:] > shift, sums[:-shift], 0)
    return as_array(sums.astype(values.dtype))


def suffix_sum(values: Array, counts: Array) -> Array:
    """For each row, the sum of the later rows of its segment."""
    return as_array(prefix_sum(values[::-1], counts[::-1])[::-1].copy())


def longest_by_segment(counts: Array, ids: Array, segments: int) -> Array:
    """The largest of the counts that have each segment's id, or 0 if there are none."""
    largest = np.zeros(segments, np.int64)
    np.maximum.at(largest, ids, counts)
    return largest


def reduce_sum(values: Array, axes: tuple[int, ...]) -> Array:
    """`values.sum(axes)`, by a matrix product where that is faster."""
    if is_on_device(values):
        return as_array(values.sum(axes))
    if axes == (0,) and values.ndim == 2 and values.dtype.kind == "f":
        return np.asarray(np.ones(len(values), values.dtype) @ values)  # several times faster than `sum`
    is_leading = 1 < len(axes) < values.ndim and axes == tuple(range(len(axes)))
    if is_leading and values.size and values.flags.c_contiguous:
        return reduce_sum(values.reshape(math.prod(values.shape[: len(axes)]), -1), (0,)).reshape(
            values.shape[len(axes) :]
        )
    if axes == (values.ndim - 1,) and values.dtype.kind == "f" and values.flags.c_contiguous and values.size > 4096:
        rows = values.reshape(-1, values.shape[-1])  # NumPy is slow along a short last axis
        return np.asarray(rows @ np.ones(values.shape[-1], values.dtype)).reshape(values.shape[:-1])
    return np.asarray(values.sum(axes))


def _extreme(function: np.ufunc, values: Array, axes: tuple[int, ...]) -> Array:
    is_short = axes == (values.ndim - 1,) and values.shape[-1] <= _SHORT_AXIS and values.size > 4096
    if is_short and not is_on_device(values):  # NumPy is slow along a short last axis
        return as_array(functools.reduce(function, np.moveaxis(values, -1, 0)))
    return as_array(values.min(axes) if function is np.minimum else values.max(axes))


def reduce_min(values: Array, axes: tuple[int, ...]) -> Array:
    """`values.min(axes)`. The minimum of no values is inf, or the largest integer."""
    if not values.size:
        shape = [length for axis, length in enumerate(values.shape) if axis not in axes]
        return zeros(values, shape) + _largest(values)
    return _extreme(np.minimum, values, axes)


def logsumexp(values: Array, axes: tuple[int, ...]) -> Array:
    """`log(exp(values).sum(axes))`, without overflow."""
    if not values.size:
        return -reduce_min(values, axes)
    if isinstance(values, np.ndarray) and values.min() > -_SAFE_EXPONENT and values.max() < _SAFE_EXPONENT:
        return as_array(np.log(reduce_sum(np.exp(values), axes)))  # each row's largest is slow to find, and not needed
    top = _finite_or_zero(_extreme(np.maximum, values, axes))
    return as_array(top + np.log(reduce_sum(np.exp(values - np.expand_dims(top, axes)), axes)))


def occurrences(items: Any, members: Array) -> Array:
    """How often each item occurs among the sorted members."""
    return np.asarray(np.searchsorted(members, items, "right") - np.searchsorted(members, items, "left"))


def sum_of_minima(segments: Array, table: Array, count: int) -> Array:
    """For each of `count` segments, the sum of its rows' minima.

    `table` holds integers, and `segments` the segment id of each of its rows. Raises `DataError` on overflow.
    """
    totals = np.zeros(count, np.int64)
    if table.size:
        minima = table.reshape(len(table), -1).min(1)
        if np.abs(np.bincount(segments, minima)).max() >= 2**62:
            raise DataError("a sum of whole numbers over variables passes 2^62")
        np.add.at(totals, segments, minima)
    return totals


def total_count(rule: str, counts: Array) -> int:
    """The length of a table's axis over the values of a sum of variables: the largest of `counts`.

    Raises PlanError, which names the model's `rule`, if that is too long.
    """
    if longest(counts) > _MOST_TOTALS:
        problem = f"{rule} reads a sum of variables that can have {longest(counts):,} totals"
        raise PlanError([Diagnostic(problem, None, f"the limit is {_MOST_TOTALS:,}; use smaller multiples")])
    return longest(counts)


def _largest(values: Array) -> float:
    return np.inf if values.dtype.kind == "f" else np.iinfo(np.int64).max


def _finite_or_zero(values: Array) -> Array:
    return np.where(np.isfinite(values), values, 0)


def to_integer(x: Any) -> Array:
    """Rounded towards 0, as int64."""
    return as_array(x).astype(np.int64)


def _are_device_reals(*operands: Any) -> bool:
    return any(is_on_device(x) and x.dtype.kind == "f" for x in operands)


def _device_divmod(a: Any, b: Any) -> tuple[Array, Array]:
    """NumPy's results. CuPy goes by floor(a / b), and so has 1 % 0.1 as 0, and 1 % inf as NaN."""
    rest = np.fmod(a, b)
    is_short = (rest != 0) & ((rest < 0) != (b < 0))  # fmod rounds towards 0
    nearly = (a - rest) / b - is_short
    floor = np.floor(nearly)
    return np.where(np.zeros_like(rest) == b, a / b, floor + (nearly - floor > 0.5)), np.where(is_short, rest + b, rest)


def floor_divide(a: Any, b: Any) -> Any:
    """`np.floor_divide`, with the same results on a device."""
    return _device_divmod(a, b)[0] if _are_device_reals(a, b) else np.floor_divide(a, b)


def mod(a: Any, b: Any) -> Any:
    """`np.mod`, with the same results on a device."""
    return _device_divmod(a, b)[1] if _are_device_reals(a, b) else np.mod(a, b)


def sigmoid(x: Any) -> Any:
    """`1 / (1 + exp(-x))`, without overflow."""
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def relu(x: Any) -> Any:
    """`max(x, 0)`."""
    return np.maximum(x, 0)


def softplus(x: Any) -> Any:
    """`log(1 + exp(x))`, without overflow."""
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def times(a: Any, b: Any) -> Any:
    """The chain rule's product. Zero wins over inf and NaN, so what is impossible or skipped has gradient 0."""
    product = np.multiply(a, b)
    if is_on_device(product) or np.isnan(product).any():  # asking a device would make the host wait for it
        return np.where((a == 0) | (b == 0), 0, product)
    return product


@functools.cache
def _contraction(spec: str) -> tuple[list[int], list[int], list[int], int, int, int]:
    """The transposes of both operands and of the product, and the numbers of stacked, row and summed axes."""
    left, right, result = spec.replace("->", ",").split(",")
    both = [axis for axis in result if axis in left and axis in right]
    summed = [axis for axis in left if axis not in result]
    rows = [axis for axis in result if axis not in right]
    columns = [axis for axis in result if axis not in left]
    return (
        [left.index(axis) for axis in both + rows + summed],
        [right.index(axis) for axis in both + summed + columns],
        [(both + rows + columns).index(axis) for axis in result],
        len(both),
        len(rows),
        len(summed),
    )


def contract(kernels: Kernels, spec: str, a: Array, b: Array) -> Array:
    """`np.einsum(spec, a, b)` as one matrix product. Every summed axis is in both operands."""
    order_a, order_b, order, both, rows, summed = _contraction(spec)
    a, b = np.transpose(a, order_a), np.transpose(b, order_b)
    stack, row_shape, column_shape = a.shape[:both], a.shape[both : both + rows], b.shape[both + summed :]
    depth = math.prod(a.shape[both + rows :])
    a, b = a.reshape(*stack, math.prod(row_shape), depth), b.reshape(*stack, depth, math.prod(column_shape))
    product = a * b if depth == 1 else kernels.matrix_product(a, b)  # BLAS is slow at an outer product
    return as_array(product.reshape(stack + row_shape + column_shape).transpose(order))


def contract_cotangent(kernels: Kernels, spec: str, cotangent: Array, other: Array) -> Array:
    """`contract` for the chain rule. Where `other` is not finite, the result was impossible or skipped."""
    result = contract(kernels, spec, cotangent, other)
    return contract(kernels, spec, cotangent, _finite_or_zero(other)) if np.isnan(result).any() else result
