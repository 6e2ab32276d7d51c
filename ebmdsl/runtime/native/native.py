"""The declarations of the driver's structs (model.h) and entry points (driver.h), and the builds that it runs with."""

import ctypes
import functools
from typing import Any

import numpy as np

from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import DOUBLE, INT64, POINTERS, REAL, UINT64, Function, In, Library, Out, Struct, handle
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.loops import build_generated
from ebmdsl.program.native import CFunction

NO_SLOT = -1
PASSES = ("forward", "at", "slopes", "backward")  # of a generated function, in the order of `Function`
TERM_TABLE, EXTRA_TABLE, UNROUNDED_EXTRA_TABLE = range(3)
LIST_WORDS = 3  # of a `List` of inference/native_solver.h, whose first is its length in bytes
OVER = {"all": 0, "truth": 1, "wrong": 2, "samples": 3, "flips": 4}  # as in inference/native_solver.h
_ROUTE = handle("const void")  # as bytes, or None


def _integers(name: str, fields: str) -> Struct:
    return Struct(name, **dict.fromkeys(fields.split(), INT64))


FIELD = _integers("Field", "slot row_bytes first_extent rank real_width gradient_slot")
VARIABLE = _integers("Variable", "field width first_extent rank axis")
PARAMETER = _integers("Parameter", "start size run_length dense_size key_slot")
PRODUCT = _integers("Product", "field parameter width step stride wide_count first_slot")
TERM = _integers("Term", "kind arity is_shared may_overflow first_variable is_weighted stencil_loops varies")
FUNCTION = Struct(
    "Function",
    forward=UINT64,
    at=UINT64,
    slopes=UINT64,
    backward=UINT64,
    first_term=INT64,
    term_count=INT64,
    index_count=INT64,
    first_shared=INT64,
    first_product=INT64,
    first_prepared=INT64,
    prepared_count=INT64,
    first_layer=INT64,
)
PART = Struct("Part", problem=INT64, function=INT64, scale=DOUBLE)
QUERY = Struct("Query", problem=INT64, over=INT64, beta=DOUBLE, sharpness=DOUBLE)
MODEL = Struct(
    "Model",
    size_count=INT64,
    field_count=INT64,
    variable_count=INT64,
    parameter_count=INT64,
    product_count=INT64,
    function_count=INT64,
    measure=INT64,
    form=INT64,
    real_count=INT64,
    sequence=INT64,
    term_count=INT64,
    part_count=INT64,
    problem_count=INT64,
    query_count=INT64,
    group_rows=INT64,
    labels=INT64,
    settings=In(np.uint64),
    layers=In(np.uint64),
    extents=In(np.int64),
    term_variables=In(np.int64),
    term_lags=In(np.int64),
    reals=In(np.int64),
    fields=In(FIELD),
    variables=In(VARIABLE),
    parameters=In(PARAMETER),
    products=In(PRODUCT),
    terms=In(TERM),
    functions=In(FUNCTION),
    parts=In(PART),
    queries=In(QUERY),
)

RUN_QUERY = Function(
    "ebm_query",
    model=MODEL,
    patterns=POINTERS,
    data=POINTERS,
    splits=POINTERS,
    parameters=POINTERS,
    count=INT64,
    over=INT64,
    beta=DOUBLE,
    values=Out(np.float64),
    labels=Out(np.int32),
    marginals=Out(REAL, optional=True),
    reals=Out(REAL, optional=True),
    route=_ROUTE,
    lists=Out(np.int64, optional=True),
)
TAKE_LISTS = Function(
    "ebm_take_lists", is_void=True, lists=Out(np.int64), count=INT64, out=Out(np.int64, optional=True)
)
RUN_LOSSES = Function(
    "ebm_losses",
    model=MODEL,
    patterns=POINTERS,
    data=POINTERS,
    splits=POINTERS,
    parameters=POINTERS,
    gradients=POINTERS,
    count=INT64,
    weights=In(np.float64, optional=True),
    losses=Out(np.float64),
    route=_ROUTE,
)
OPEN_ORACLE = Function(
    "ebm_open_oracle",
    model=MODEL,
    patterns=POINTERS,
    data=POINTERS,
    splits=POINTERS,
    parameters=POINTERS,
    count=INT64,
    route=_ROUTE,
    address=Out(np.uint64),
)
CLOSE_ORACLE = Function("ebm_close_oracle", is_void=True, oracle=handle("Oracle"))
OPEN_SURFACE = Function(
    "ebm_open_surface",
    model=MODEL,
    patterns=POINTERS,
    data=POINTERS,
    parameters=POINTERS,
    count=INT64,
    address=Out(np.uint64),
)
READ_SURFACE = Function(
    "ebm_read_surface",
    surface=handle("OpenSurface"),
    count=INT64,
    points=In(np.float64),
    energies=Out(np.float64),
    slopes=Out(np.float64, optional=True),
)
CLOSE_SURFACE = Function("ebm_close_surface", is_void=True, surface=handle("OpenSurface"))
OPEN_WIDENED = Function(
    "ebm_open_widened",
    inner=handle("Oracle"),
    size=INT64,
    narrow=In(REAL),
    wide=Out(np.float64),
    address=Out(np.uint64),
)
CLOSE_WIDENED = Function("ebm_close_widened", is_void=True, oracle=handle("Widened"))
OPEN_THREADED = Function(
    "ebm_open_threaded", shares=INT64, size=INT64, inners=In(np.uint64), sums=Out(REAL), address=Out(np.uint64)
)
CLOSE_THREADED = Function("ebm_close_threaded", is_void=True, oracle=handle("Threaded"))
_ENTRY_POINTS = (
    OPEN_SURFACE,
    READ_SURFACE,
    CLOSE_SURFACE,
    RUN_QUERY,
    TAKE_LISTS,
    RUN_LOSSES,
    OPEN_ORACLE,
    CLOSE_ORACLE,
)  # the products that it includes are not called from Python


def driver_source(dtype: np.dtype[Any], header: str, chooses_points: bool = False) -> str:
    """The C of the driver, with a structure's `header`; see `NativeSolver`."""
    return specialised(dtype, "runtime/native/surface.h" if chooses_points else "runtime/native/driver.h", header)


def widened_source() -> str:
    """The C of the oracle for parameters in float32 that computes in float64."""
    return specialised(np.dtype(np.float32), "runtime/native/widened.h")


WIDENED = Library(functools.cache(widened_source), np.dtype(np.float32), build)


def threaded_source(dtype: np.dtype[Any]) -> str:
    """The C of the oracle that splits each minibatch among threads."""
    return specialised(dtype, "runtime/native/threaded.h")


@functools.cache
def threaded_library(dtype: np.dtype[Any]) -> Library:
    """Its build."""
    return Library(lambda: threaded_source(dtype), dtype, build)


def unit_library(function: CFunction, real: np.dtype[Any], model: np.dtype[Any]) -> ctypes.CDLL:
    """The build of a generated function that computes in `real`, for a model of the dtype `model`."""
    start = specialised(real, "runtime/native/unit.h")
    return build_generated(f"#define EBM_MODEL_DOUBLE {int(model == np.float64)}\n{start}\n{function.source()}")


@functools.cache
def driver_library(dtype: np.dtype[Any], header: str, chooses_points: bool) -> Library:
    """The driver for one structure, which is built at its first call."""
    return Library(functools.cache(lambda: driver_source(dtype, header, chooses_points)), dtype, build, [_ENTRY_POINTS])
