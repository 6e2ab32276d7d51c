"""CuPy's ufuncs, which have few of the methods and options of NumPy's."""

import numpy as np

from tests.support.emulator.array import from_anywhere, host_index, ndarray, operand, result
from tests.support.emulator.state import counters

NAMES = """
    absolute add bitwise_and bitwise_or bitwise_xor cos divide divmod equal exp floor floor_divide fmod greater
    greater_equal invert isfinite isinf isnan left_shift less less_equal log log1p logaddexp logical_not maximum minimum
    multiply negative not_equal power remainder right_shift sign sin sqrt subtract tanh
"""
_ATOMIC = ("int32", "uint32", "uint64", "float32", "float64")  # CuPy 14.0 has no int64 here
_AT_DTYPES = {"add": _ATOMIC, "minimum": _ATOMIC, "maximum": _ATOMIC}
_OF_REALS = {
    "floor_divide": lambda a, b: np.floor(a / b),
    "remainder": lambda a, b: a - np.floor(a / b) * b,
    "divmod": lambda a, b: (np.floor(a / b), a - np.floor(a / b) * b),
}
_SKIPPING_NAN = {"minimum": np.fmin, "maximum": np.fmax}  # CuPy's atomics.cuh uses fminf and fmaxf, even for float64


def device_values(array):
    if type(array) is not ndarray:
        raise TypeError(f"expected cupy.ndarray, got {type(array)}")
    return array._values


def computed(function, *arguments, out=None, keep_layout=False, **options):
    """A device gives no floating-point warnings."""
    with np.errstate(all="ignore"):
        if out is None:
            return result(function(*arguments, **options), keep_layout)
        counters.operations += 1
        function(*arguments, out=device_values(out), **options)
        return out


class ufunc:
    def __init__(self, name):
        self._numpy = getattr(np, name)
        self.__name__, self.nin = self._numpy.__name__, self._numpy.nin

    def __call__(self, *inputs, out=None, dtype=None, casting="same_kind"):
        if len(inputs) == self.nin + 1 and out is None:
            *inputs, out = inputs
        inputs = [operand(value) for value in inputs]
        if self.__name__ in _OF_REALS and np.result_type(*inputs).kind == "f":
            assert out is None and dtype is None
            return computed(_OF_REALS[self.__name__], *inputs)
        return computed(self._numpy, *inputs, out=out, dtype=dtype, casting=casting)

    def at(self, a, indices, b=None):
        if self.__name__ not in _AT_DTYPES:
            raise NotImplementedError(f"`cupy_{self.__name__}.at` is not in the stand-in")
        values, allowed = device_values(a), _AT_DTYPES[self.__name__]
        if values.dtype.name not in allowed:
            raise TypeError(f"cupy.{self.__name__}.at only supports {', '.join(allowed)} as data type")
        counters.operations += 1
        with np.errstate(all="ignore"):
            function, new = self._numpy, np.asarray(from_anywhere(b)).astype(a.dtype)
            if a.dtype.kind == "f" and self.__name__ in _SKIPPING_NAN:
                function, new = _SKIPPING_NAN[self.__name__], new.astype(np.float32)
            function.at(values, host_index(a.shape, indices)[0], new)
