"""Arrays that are either NumPy's, on the host, or CuPy's, on a device.

CuPy answers to most of NumPy's functions, so one piece of code serves both. These are the things that it does not.
"""

import sys
import weakref
from typing import Any

import numpy as np

from ebmdsl.kernels.interface import Array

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


def beside(model: Array, fixed: Any) -> Any:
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


def forget_copies() -> None:
    """Frees their memory; they are made again when needed."""
    _copies.clear()
