"""Building the generated units: the C files of the functions that the driver calls."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.build import build
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.loops import C_FLAGS
from ebmdsl.program.native import CFunction


def unit_source(function: CFunction, real: np.dtype[Any], model: np.dtype[Any]) -> str:
    """All the C of a function that computes in `real`, for a model of the dtype `model`."""
    start = specialised(real, "runtime/native/unit.h")
    return f"#define EBM_MODEL_DOUBLE {int(model == np.float64)}\n{start}\n{function.source()}"


def load_units(
    functions: Sequence[CFunction], reals: Sequence[np.dtype[Any]], model: np.dtype[Any]
) -> list[ctypes.CDLL]:
    """The library of each function."""
    return [build(unit_source(function, real, model), C_FLAGS) for function, real in zip(functions, reals, strict=True)]
