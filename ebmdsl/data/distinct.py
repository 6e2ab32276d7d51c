"""The distinct values among many integers, several times faster than `np.unique` finds them."""

import numpy as np

from ebmdsl.backends.interface import Array

# Marking each key in a table beats sorting until the table is this many times longer than the keys.
_SPARSEST_TABLE = 8


def distinct(keys: Array) -> Array:
    """The distinct keys, sorted."""
    keys = np.sort(keys)
    return np.asarray(keys[_run_starts(keys)])


def union(keys: list[Array]) -> Array:
    """The distinct keys of all the arrays, in order."""
    (joined := np.concatenate(keys)).sort(kind="stable")  # which merges the arrays if they are sorted already
    return np.asarray(joined[_run_starts(joined)])


def numbered(keys: Array) -> tuple[Array, Array]:
    """The distinct keys, sorted, and each key's index among them. `keys` is a flat array of int64."""
    low, high = (int(keys.min()), int(keys.max())) if len(keys) else (0, 0)
    index_bits = len(keys).bit_length()
    if (high - low).bit_length() + index_bits > 63:
        table, indices = np.unique(keys, return_inverse=True)
        return table, indices
    keys = keys - low if low else keys
    if high - low <= _SPARSEST_TABLE * len(keys):
        marks, index_of = np.zeros(high - low + 1, bool), np.empty(high - low + 1, np.int64)
        marks[keys] = True
        table = np.flatnonzero(marks)
        index_of[table] = np.arange(len(table))
        return table + low, index_of.take(keys)
    # Each key carries its own index in its low bits.
    tagged = np.sort(keys << index_bits | np.arange(len(keys)))  # quicker than `argsort`
    keys, indices = tagged >> index_bits, np.empty(len(keys), np.int64)
    is_new = _run_starts(keys)
    indices[tagged & (1 << index_bits) - 1] = np.cumsum(is_new) - 1
    return keys.compress(is_new) + low, indices


def first_places(codes: Array, count: int) -> Array:
    """The index at which each code below `count` first occurs, or `len(codes)` if it does not."""
    firsts = np.full(count, len(codes))
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    return firsts


def _run_starts(keys: Array) -> Array:
    """A mask of the keys that differ from the one before; the first always does."""
    starts = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=starts[1:])
    return starts
