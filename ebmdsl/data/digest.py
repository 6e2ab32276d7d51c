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

_ODD = np.uint64(0x9E3779B97F4A7C15)  # 2**64 over the golden ratio


def digest_of_samples(dataset: Dataset, places: Array, dtype: np.dtype[Any]) -> int:
    """`places` are the samples' own in all the data. The digests of its parts add up to the whole's, modulo 2**64.

    Real numbers count as `dtype` holds them, since parts of one column may be stored in different types.
    """
    marks = _mixed(places.astype(np.uint64)) + _rows(dataset.weight_of_each, FLOAT64)
    for name in sorted(dataset.sizes):
        marks = _mixed(marks) + dataset.sizes[name].astype(np.uint64)
    for field in dataset.fields:
        marks = _mixed(marks) + _runs(_rows(dataset.columns[field.name], dtype), dataset.counts(field.outer))
    return int(_mixed(marks).sum())


def _rows(column: Any, dtype: np.dtype[Any]) -> Array:
    """A mark for each row."""
    if isinstance(column, FeatureRows):
        names, values = Coded(column.ids, column.names), column.values.astype(dtype)
        return _runs(_rows(names, dtype) + _rows(values, FLOAT64), column.counts)
    if isinstance(column, Coded):
        column = np.array([zlib.crc32(ascii(value).encode()) for value in column.values], np.uint32)[column.codes]
    column = np.ascontiguousarray(to_host(column), dtype if column.dtype.kind == "f" else None)
    words = column.reshape(len(column), math.prod(column.shape[1:])).view(np.uint32)
    return np.asarray(np.einsum("ij,j->i", words, _mixed(np.arange(words.shape[1], dtype=np.uint64)), dtype=np.uint64))


def _runs(marks: Array, counts: Array) -> Array:
    sums = np.cumsum(_mixed(_mixed(marks) + ops.ordinals(counts).astype(np.uint64)))
    return np.diff(np.concatenate([np.zeros(1, np.uint64), sums])[ops.starts(counts)])


def _mixed(marks: Array) -> Array:
    """Each bit of the result depends on many of the mark's."""
    marks = (marks + 1) * _ODD
    marks = (marks ^ (marks >> 32)) * _ODD
    return np.asarray(marks ^ (marks >> 29))


def digest(value: Any, so_far: int = 0) -> int:
    """Of text, arrays, and mappings of those."""
    if isinstance(value, Mapping):
        for name in sorted(value):
            so_far = digest(value[name], digest(name, so_far))
        return so_far
    if isinstance(value, np.ndarray):
        return zlib.crc32(np.ascontiguousarray(value).data, digest(value.shape, so_far))
    return zlib.crc32(ascii(value).encode(), so_far)
