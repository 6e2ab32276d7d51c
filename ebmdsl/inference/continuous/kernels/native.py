"""The C kernels for banded matrices: the entry points in band_entries.h, which interface.py documents."""

import functools

import numpy as np

from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import DOUBLE, INT64, Function, In, Library, Out, Struct
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.inference.continuous.kernels.interface import BandKernels, Systems

_FACTORISE = Function(
    "ebm_band_factorise",
    is_void=True,
    matrices=INT64,
    width=INT64,
    starts=In(np.int64),
    band=Out(np.float64),
    has_failed=Out(bool),
)
_SOLVE = Function(
    "ebm_band_solve",
    is_void=True,
    systems=INT64,
    width=INT64,
    columns=INT64,
    is_half=INT64,
    starts=In(np.int64),
    factor=In(np.float64),
    matrices=In(np.int64),
    firsts=In(np.int64),
    order=In(np.int64),
    vectors=In(np.float64),
    solved=Out(np.float64),
)
_INVERT = Function(
    "ebm_band_invert",
    is_void=True,
    matrices=INT64,
    width=INT64,
    starts=In(np.int64),
    factor=In(np.float64),
    inverse=Out(np.float64),
)

# assembly.h
REAL_VARIABLE = Struct("RealVariable", is_output=INT64, step=INT64, cone_size=INT64, slope=DOUBLE, log_volume=DOUBLE)
SETTINGS = Struct(
    "Settings",
    **dict.fromkeys(("has_form", "has_gradient", "reads_sizes_alone", "widest_band", "most_band_entries"), INT64),
    largest_condition=DOUBLE,
    variables=In(REAL_VARIABLE),
)


@functools.cache
def band_source() -> str:
    """The C of all the kernels."""
    return specialised(FLOAT64, "inference/continuous/kernels/band_entries.h")


@functools.cache
def library() -> Library:
    """The kernels, which are built at their first call."""
    return Library(band_source, FLOAT64, build)


class NativeBandKernels(BandKernels):
    """They are built when the first is called."""

    def __init__(self) -> None:
        self._library = library()

    def factorise(self, band: Array, starts: Array) -> tuple[Array, Array]:
        has_failed = np.zeros(len(starts) - 1, bool)
        self._library.call(_FACTORISE, len(has_failed), band.shape[1], starts, band, has_failed)
        return band, has_failed

    def solve(self, factor: Array, starts: Array, systems: Systems, vectors: Array, is_half: bool = False) -> Array:
        sizes, solved = (len(systems.firsts), factor.shape[1], vectors.shape[1]), np.zeros(vectors.shape)
        self._library.call(_SOLVE, *sizes, is_half, starts, factor, *systems, np.ascontiguousarray(vectors), solved)
        return solved

    def invert(self, factor: Array, starts: Array) -> Array:
        inverse = np.zeros(factor.shape)
        self._library.call(_INVERT, len(starts) - 1, factor.shape[1], starts, factor, inverse)
        return inverse
