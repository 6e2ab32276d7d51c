"""The values of constants that are given from outside the source."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.foreign import own_array
from ebmdsl.errors import UsageError


def given_constants(constants: Mapping[str, Any]) -> dict[str, Array]:
    """A copy of each value as an array of text, int64 or float64. Raises `UsageError` for any other."""
    if not isinstance(constants, Mapping):
        raise UsageError(f"consts maps names to values; it cannot be {constants!r}")
    return {name: _as_array(name, value) for name, value in constants.items()}


def _as_array(name: str, value: Any) -> Array:
    try:
        array = np.array(to_host(own_array(value, f"the constant '{name}'")))
    except (ValueError, TypeError):
        array = np.array(None)
    if array.dtype.kind not in "biufU" or (array.dtype.kind == "f" and np.isnan(array).any()):
        raise UsageError(f"the constant '{name}' takes a number, text, or a rectangular list of them, without NaN")
    if array.dtype.kind == "U":
        return array
    with np.errstate(over="ignore"):  # from a long double
        return array.astype(np.float64 if array.dtype.kind == "f" or array.max(initial=0) > 2**62 else np.int64)
