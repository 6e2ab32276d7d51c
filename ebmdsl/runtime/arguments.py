"""Checking the arguments of public calls. Each function returns a plain value, or raises UsageError."""

import math
import numbers
from typing import Any

import numpy as np

from ebmdsl.backends.cores import MOST_THREADS, available_cores
from ebmdsl.errors import UsageError, unknown_choice


def valid_integer(name: str, value: Any, least: int) -> int:
    """An integer that is at least `least`. Messages call it `name`."""
    if not isinstance(value, numbers.Integral) or value < least:
        raise UsageError(f"{name} is a whole number, {least} or more; not {value!r}")
    return int(value)


def thread_count(threads: Any) -> int:
    """The number of threads to use; for None, one for each available core."""
    return min(available_cores() if threads is None else valid_integer("threads", threads, 1), MOST_THREADS)


def at_least(name: str, value: Any, least: float) -> float:
    """A real number that is at least `least`. Messages call it `name`."""
    value = value.item() if getattr(value, "shape", None) == () else value
    if not isinstance(value, numbers.Real) or not float(value) >= least:
        raise UsageError(f"{name} is a number{', 0 or more' if least == 0 else ''}; not {value!r}")
    return float(value)


def valid_beta(beta: Any) -> float:
    """An inverse temperature: a positive number, or inf."""
    if not isinstance(beta, numbers.Real) or not (1e-30 <= float(beta) <= 1e30 or beta == math.inf):
        raise UsageError(f"beta is a positive number, from 1e-30 to 1e30, or inf; not {beta!r}")
    return float(beta)


def real_type(dtype: Any) -> np.dtype[Any]:
    """The dtype float32 or float64, from its name or its NumPy type."""
    for name in ("float32", "float64"):
        if dtype is not None and (dtype == name or dtype is getattr(np, name) or dtype is np.dtype(name)):
            return np.dtype(name)
    raise UsageError(unknown_choice("dtype", dtype, ("float32", "float64")))
