"""Arrays that are either NumPy's, on the host, or CuPy's, on a device.

CuPy answers to most of NumPy's functions, so one piece of code serves both. These are the things that it does not.
"""

import sys
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from ebmdsl.backends.interface import Array

_SIGN = np.uint64(1 << 63)
_KEY_OF_INF = np.float64(np.inf).view(np.uint64) ^ _SIGN  # inf, in the keys of `segment_min_on_device`
_Made = TypeVar("_Made")
# The device's copies, by the id of the host's array; and what was made there, by the id of its owner and its name.
_copies: dict[int | tuple[int, str], Any] = {}


def is_on_device(array: Any) -> bool:
    """Whether it is a CuPy array. This never imports CuPy."""
    return type(array) is not np.ndarray and isinstance(array, getattr(sys.modules.get("cupy"), "ndarray", ()))


def module_of(array: Any) -> Any:
    """The module that makes arrays of this one's kind: NumPy or CuPy."""
    return sys.modules["cupy"] if is_on_device(array) else np


def as_array(values: Any) -> Array:
    """The values as an array, without moving them. NumPy's operations give a scalar for an array with no axes."""
    return values if is_on_device(values) else np.asarray(values)


def to_host(values: Any) -> Array:
    """The values as a NumPy array, copied only if they are on a device."""
    return values.get() if is_on_device(values) else np.asarray(values)


def sent_to(like: Array, values: Any) -> Array:
    """The values as an array on the device of `like`, or on the host if `like` is there."""
    return module_of(like).asarray(values) if is_on_device(like) else to_host(values)


def to_device(like: Array, constant: Any) -> Any:
    """Like `sent_to`, for a host array that never changes. It is copied once, and the copy lives as long as it does.

    Anything that is not an array, such as a slice or None, is returned as it is.
    """
    return device_copy(constant) if type(like) is not np.ndarray and is_on_device(like) else constant


def device_copy(constant: Any) -> Any:
    """The cached copy on the device of a host array that never changes. Anything else is returned as it is."""
    if not isinstance(constant, np.ndarray):
        return constant
    if (copy := _copies.get(id(constant))) is None:
        # The caller has started CUDA, so CuPy is imported.
        copy = _copies[id(constant)] = sys.modules["cupy"].asarray(constant, order="C")
        weakref.finalize(constant, _copies.pop, id(constant), None)
    return copy


def kept_on_device(owner: object, name: str, make: Callable[[], _Made]) -> _Made:
    """What `make` builds on the device, cached like a `device_copy` of `owner`. It must not refer to the owner."""
    if (made := _copies.get(key := (id(owner), name))) is None:
        made = _copies[key] = make()
        weakref.finalize(owner, _copies.pop, key, None)
    return cast(_Made, made)


def segment_min_on_device(values: Array, segment_ids: Array, count: int) -> Array:
    """A segmented minimum on a device: for each of `count` segments, the minimum of the rows with its id.

    An empty segment gets inf, or the largest int64. CuPy's `minimum.at` rounds float64 to float32 and skips NaN, so
    this compares integers that are ordered as the values are.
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
    """Frees the copies that `device_copy` and `kept_on_device` have cached. They are made again when needed."""
    _copies.clear()
