"""Arrays that are either NumPy's, on the host, or CuPy's, on a device.

CuPy answers to most of NumPy's functions, so one piece of code serves both. These are the things that it does not.
"""

import sys
import weakref
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array

_SIGN = np.uint64(1 << 63)
_KEY_OF_INF = np.float64(np.inf).view(np.uint64) ^ _SIGN
_copies: dict[int, Array] = {}


def is_on_device(array: Any) -> bool:
    return type(array) is not np.ndarray and isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def module_of(array: Any) -> Any:
    """NumPy or CuPy."""
    return sys.modules["cupy"] if is_on_device(array) else np


def as_array(values: Any) -> Array:
    """An array where the values are; NumPy's operations give a scalar in place of an array with no axes."""
    return values if is_on_device(values) else np.asarray(values)


def to_host(values: Any) -> Array:
    return values.get() if is_on_device(values) else np.asarray(values)


def sent_to(model: Array, values: Any) -> Array:
    """The values, where `model` is."""
    return module_of(model).asarray(values) if is_on_device(model) else to_host(values)


def to_device(model: Array, fixed: Any) -> Any:
    """`sent_to`, for a host array that never changes: it is copied once, and the copy lives as long as it does.

    Anything else, such as a slice or None, stays as it is.
    """
    return device_copy(fixed) if type(model) is not np.ndarray and is_on_device(model) else fixed


def device_copy(fixed: Any) -> Any:
    if not isinstance(fixed, np.ndarray):
        return fixed
    if (copy := _copies.get(id(fixed))) is None:
        copy = _copies[id(fixed)] = sys.modules["cupy"].asarray(fixed, order="C")  # whoever calls has started CUDA
        weakref.finalize(fixed, _copies.pop, id(fixed), None)
    return copy


def least_by_owner(values: Array, segment_ids: Array, count: int) -> Array:
    """On a device, the least of each owner's rows: inf, or the largest int64, where it has none.

    CuPy's `minimum.at` rounds float64 to float32 and skips NaN, so this compares integers that are ordered alike.
    """
    cupy, is_real = module_of(values), values.dtype.kind == "f"
    wide = values.astype(np.float64 if is_real else np.int64)
    bits = wide.view(np.uint64)
    keys = bits ^ _SIGN
    if is_real:
        keys = np.where(bits >= _SIGN, ~bits, keys) * ~np.isnan(wide)  # the key 0 stands for a NaN
    least = cupy.full((count, *values.shape[1:]), _KEY_OF_INF if is_real else ~np.uint64(0), np.uint64)
    cupy.minimum.at(least, segment_ids, keys)
    if is_real:
        return as_array(np.where(least >= _SIGN, least ^ _SIGN, ~least).view(np.float64).astype(values.dtype))
    return as_array((least ^ _SIGN).view(np.int64))


def forget_copies() -> None:
    """Frees their memory; they are made again when needed."""
    _copies.clear()
