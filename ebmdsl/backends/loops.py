"""Running the loop nests that the compiler generates for a model, in C or on a device.

A *unit* is the source of one generated function's nests, and is built once for each dtype. A nest takes arrays and then
numbers, and fills one new array. It runs in float64 if any of its real arrays is.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import INT64, REAL, Function, In, Library, Out
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.backends.threads import run_each
from ebmdsl.errors import BackendError, UnbuiltError, warn

# Integers wrap, as in NumPy, and a product is rounded before it is added; loops.h says why.
_C_FLAGS = ("-fwrapv", "-ffp-contract=off")
_FLOAT64 = np.dtype(np.float64)
_DTYPES = {"bool": np.dtype(np.bool_), "int": np.dtype(np.int64), "real": REAL}
# With fewer turns than this, starting a thread takes longer than the nest.
_TURNS_A_THREAD = 1 << 17
# A nest does not look for Ctrl-C within an innermost loop, so a long one is cut into several calls.
_MOST_TURNS_A_CALL = 1 << 22
# A length: a constant, or the name of one of the nest's numbers.
Length = int | str


class Operand(NamedTuple):
    """An array that a nest reads or writes. Its kind is "bool", "int" or "real"."""

    kind: str
    shape: tuple[Length, ...]


_failures: dict[str, str] = {}  # by source, so that the compiler is not tried again


def build_generated(source: str) -> ctypes.CDLL:
    """The loaded library for a model's generated C. Raises UnbuiltError, after one warning, if it does not build."""
    if source not in _failures:
        try:
            return build(source, _C_FLAGS)
        except BackendError as error:
            _failures[source] = str(error)
            warn(f"going on more slowly without some of the model's generated code, because {error}")
    raise UnbuiltError(_failures[source])


def _resolved(lengths: Sequence[Length], numbers: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([n if isinstance(n, int) else numbers[n] for n in lengths])


class Unit:
    """The nests of one function. `read` gives their source for a language, "c" or "cu".

    `later` is the type of those that need more than the data: "real" for the model's dtype, "float64", or None if
    there are none.
    """

    def __init__(self, read: Callable[[str], str], later: str | None = None) -> None:
        self._read, self._later = read, later
        self.source = functools.cache(self._source)
        self.library = functools.cache(self._library)

    def _source(self, language: str, dtype: np.dtype[Any]) -> str:
        header = "backends/loops.h" if language == "c" else "backends/cuda/loops.cuh"
        return f"{specialised(dtype, header)}\n{self._read(language)}"

    def _library(self, dtype: np.dtype[Any]) -> Library:
        return Library(lambda: self.source("c", dtype), dtype, build_generated)

    def prepare(self, dtype: np.dtype[Any]) -> None:
        """Builds the C that will run once there are parameters, while the caller can still turn to NumPy instead."""
        if self._later:
            build_generated(self.source("c", dtype if self._later == "real" else _FLOAT64))


class Loops:
    """The declaration of one nest, which is called like a function of its operands.

    `space` has the lengths of its loops. If it `accumulates`, its result starts as zeros. Each of `reductions` has
    lengths whose product is the number of an inner loop's terms, over all turns. `outer_reduction` is "sum" or "min" if
    each entry of the result is just one such reduction.
    """

    def __init__(
        self,
        unit: Unit,
        name: str,
        arrays: Mapping[str, Operand],
        numbers: Sequence[str],
        result: Operand,
        space: tuple[Length, ...],
        accumulates: bool = False,
        reductions: Sequence[tuple[Length, ...]] = (),
        outer_reduction: str | None = None,
    ) -> None:
        self._unit, self._name, self._arrays, self._numbers = unit, name, arrays, numbers
        self._result, self._space, self._accumulates = result, space, accumulates
        self._reductions, self._combination = reductions, "scatter" if accumulates else outer_reduction
        self._function = Function(
            name,
            is_void=True,
            **{name: In(_DTYPES[array.kind]) for name, array in arrays.items()},
            **dict.fromkeys(numbers, INT64),
            result=Out(_DTYPES[result.kind]),
            part=INT64,
            parts=INT64,
        )

    def __call__(self, kernels: Kernels, threads: int, *operands: Any) -> Array:
        """The result, where `kernels` keep their arrays."""
        given, numbers = operands[: len(self._arrays)], [int(number) for number in operands[len(self._arrays) :]]
        lengths = dict(zip(self._numbers, numbers, strict=True))
        xp, dtype = kernels.arrays, kernels.dtype
        if any(getattr(array, "dtype", None) is not None and array.dtype == _FLOAT64 for array in given):
            dtype = _FLOAT64
        arrays = []
        for array, (name, (kind, shape)) in zip(given, self._arrays.items(), strict=True):
            arrays.append(xp.asarray(array, dtype if kind == "real" else _DTYPES[kind], order="C"))
            if arrays[-1].shape != _resolved(shape, lengths):  # the nest would read out of bounds
                raise TypeError(f"'{name}' of {self._name} has the shape {arrays[-1].shape}, not {shape} in {lengths}")
        result_shape, turns = _resolved(self._result.shape, lengths), math.prod(_resolved(self._space, lengths))
        result_dtype: Any = dtype if self._result.kind == "real" else _DTYPES[self._result.kind]
        if xp is not np:
            from ebmdsl.backends.cuda.loops import run_nest

            terms = max((math.prod(_resolved(space, lengths)) for space in self._reductions), default=0)
            source, arguments = self._unit.source("cu", dtype), [*arrays, *map(np.int64, numbers)]
            return run_nest(source, self._name, arguments, result_shape, result_dtype, turns, terms, self._combination)
        result: Array = (np.zeros if self._accumulates else np.empty)(result_shape, result_dtype)
        call = functools.partial(self._unit.library(dtype).call, self._function, *arrays, *numbers, result)
        threads = 1 if self._accumulates else max(1, min(threads, turns // _TURNS_A_THREAD))
        if (parts := threads * (1 + turns // (threads * _MOST_TURNS_A_CALL))) > 1:
            run_each(lambda part: call(part, parts), range(parts), threads)
        else:
            call(0, 1)
        return result
