"""A checksum that tells whether data is the same as before."""

import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.data.dataset import Coded, Dataset, FeatureRows

_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


def digest_of_samples(dataset: Dataset, places: Array, dtype: np.dtype[Any]) -> int:
    """A 64-bit checksum of the samples, given `places`, their indices in the complete data.

    The digests of the parts of some data add up to the digest of all of it, modulo 2**64. Real numbers count as `dtype`
    holds them, since parts of one column may be stored in different types.
    """
    hashes = _mixed(places.astype(np.uint64)) + _row_hashes(dataset.weight_of_each, FLOAT64)
    for name in sorted(dataset.sizes):
        hashes = _mixed(hashes) + dataset.sizes[name].astype(np.uint64)
    for field in dataset.fields:
        hashes = _mixed(hashes) + _segment_hashes(
            _row_hashes(dataset.columns[field.name], dtype), dataset.counts(field.outer)
        )
        if (sets := dataset.label_sets.get(field.name)) is not None:  # this adds 0 for a sample that has none
            of_sets = _segment_hashes(sets.ids.astype(np.uint64), sets.counts)[sets.counts > 0]
            samples = ops.segment_ids(dataset.counts(field.shape))[sets.counts > 0]
            hashes += _segment_hashes(of_sets, np.bincount(samples, minlength=len(dataset)))
    return int(_mixed(hashes).sum())


def _row_hashes(column: Any, dtype: np.dtype[Any]) -> Array:
    """A hash for each row of a column."""
    if isinstance(column, FeatureRows):
        names, values = Coded(column.ids, column.names), column.values.astype(dtype)
        return _segment_hashes(_row_hashes(names, dtype) + _row_hashes(values, FLOAT64), column.counts)
    if isinstance(column, Coded):
        column = np.array([zlib.crc32(ascii(value).encode()) for value in column.values], np.uint32)[column.codes]
    column = np.ascontiguousarray(to_host(column), dtype if column.dtype.kind == "f" else None)
    words = column.reshape(len(column), math.prod(column.shape[1:])).view(np.uint32)
    return np.asarray(np.einsum("ij,j->i", words, _mixed(np.arange(words.shape[1], dtype=np.uint64)), dtype=np.uint64))


def _segment_hashes(hashes: Array, counts: Array) -> Array:
    """A hash for each run of `counts` consecutive hashes, which depends on their order."""
    sums = np.cumsum(_mixed(_mixed(hashes) + ops.ordinals(counts).astype(np.uint64)))
    return np.diff(np.concatenate([np.zeros(1, np.uint64), sums])[ops.starts(counts)])


def _mixed(hashes: Array) -> Array:
    """A 64-bit mixing function: each bit of the result depends on many of the input's."""
    hashes = (hashes + 1) * _HASH_MULTIPLIER
    hashes = (hashes ^ (hashes >> 32)) * _HASH_MULTIPLIER
    return np.asarray(hashes ^ (hashes >> 29))


def digest(value: Any, so_far: int = 0) -> int:
    """A CRC-32 of text, an array, or a mapping of those. It continues from the checksum `so_far`."""
    if isinstance(value, Mapping):
        for name in sorted(value):
            so_far = digest(value[name], digest(name, so_far))
        return so_far
    if isinstance(value, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(value).data, digest(value.shape, so_far))
    return zlib.crc32(ascii(value).encode(), so_far)
