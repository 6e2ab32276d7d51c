"""The distinct ones among many whole numbers, several times faster than `np.unique` finds them."""

import numpy as np

from ebmdsl.backends.interface import Array

# Marking each key in a table beats sorting until the table is this many times longer than the keys.
_SPARSEST_TABLE = 8


def distinct(keys: Array) -> Array:
    """In order."""
    keys = np.sort(keys)
    return np.asarray(keys[_run_starts(keys)])


def union(keys: list[Array]) -> Array:
    """The distinct keys of all the arrays, in order."""
    return distinct(np.concatenate(keys))


def numbered(keys: Array) -> tuple[Array, Array]:
    """The distinct keys in order, and each key's place among them. Keys are `int64`, in one row."""
    least, most = (int(keys.min()), int(keys.max())) if len(keys) else (0, 0)
    place_bits = len(keys).bit_length()
    if (most - least).bit_length() + place_bits > 63:
        table, places = np.unique(keys, return_inverse=True)
        return table, places
    keys = keys - least if least else keys
    if most - least <= _SPARSEST_TABLE * len(keys):
        marks, place_of = np.zeros(most - least + 1, bool), np.empty(most - least + 1, np.int64)
        marks[keys] = True
        table = np.flatnonzero(marks)
        place_of[table] = np.arange(len(table))
        return table + least, place_of.take(keys)
    tagged = np.sort(keys << place_bits | np.arange(len(keys)))  # quicker than `argsort`
    keys, places = tagged >> place_bits, np.empty(len(keys), np.int64)
    is_new = _run_starts(keys)
    places[tagged & (1 << place_bits) - 1] = np.cumsum(is_new) - 1
    return keys.compress(is_new) + least, places


def first_places(codes: Array, count: int) -> Array:
    """Where each of the codes from 0 up to `count` first occurs."""
    firsts = np.full(count, len(codes))
    np.minimum.at(firsts, codes, np.arange(len(codes)))
    return firsts


def _run_starts(keys: Array) -> Array:
    starts = np.ones(len(keys), bool)
    np.not_equal(keys[1:], keys[:-1], out=starts[1:])
    return starts
