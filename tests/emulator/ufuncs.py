"""CuPy's ufuncs, which have few of the methods and options of NumPy's."""

import numpy as np

from emulator.array import from_anywhere, host_index, ndarray, operand, result
from emulator.state import counters

NAMES = """
    abs absolute add arctan arctan2 bitwise_and bitwise_or bitwise_xor ceil copysign cos cosh divide divmod equal exp
    exp2 expm1 fabs floor floor_divide fmax fmin fmod greater greater_equal heaviside hypot invert isfinite isinf isnan
    left_shift less less_equal log log10 log1p log2 logaddexp logical_and logical_not logical_or logical_xor maximum
    minimum mod multiply negative nextafter not_equal positive power reciprocal remainder right_shift rint sign signbit
    sin sinh sqrt square subtract tan tanh true_divide trunc
"""
_ATOMIC = ("int32", "int64", "uint32", "uint64", "float32", "float64")
_AT_DTYPES = {"add": (*_ATOMIC, "float16"), "subtract": ("int32", "uint32"), "minimum": _ATOMIC, "maximum": _ATOMIC}
_SKIPPING_NAN = {"minimum": np.fmin, "maximum": np.fmax}  # CuPy's atomics.cuh uses fminf and fmaxf, even for float64


def device_values(array):
    if type(array) is not ndarray:
        raise TypeError(f"expected cupy.ndarray, got {type(array)}")
    return array._values


def computed(function, *arguments, out=None, **options):
    """A device gives no floating-point warnings."""
    with np.errstate(all="ignore"):
        if out is None:
            return result(function(*arguments, **options))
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
        return computed(self._numpy, *map(operand, inputs), out=out, dtype=dtype, casting=casting)

    def outer(self, A, B):
        return computed(self._numpy.outer, device_values(A), device_values(B))

    def reduce(self, array, axis=0, dtype=None, out=None, keepdims=False):
        self._require("reduce", "add", "multiply")
        return computed(self._numpy.reduce, device_values(array), axis, dtype, out=out, keepdims=keepdims)

    def accumulate(self, array, axis=0, dtype=None, out=None):
        self._require("accumulate", "add", "multiply")
        return computed(self._numpy.accumulate, device_values(array), axis, dtype, out=out)

    def reduceat(self, array, indices, axis=0, dtype=None):
        self._require("reduceat", "add")
        return computed(_differences_of_running_sum, device_values(array), from_anywhere(indices), axis, dtype)

    def at(self, a, indices, b=None):
        self._require("at", *_AT_DTYPES)
        values, allowed = device_values(a), _AT_DTYPES[self.__name__]
        if values.dtype.name not in allowed:
            raise TypeError(f"cupy.{self.__name__}.at only supports {', '.join(allowed)} as data type")
        counters.operations += 1
        with np.errstate(all="ignore"):
            function, new = self._numpy, np.asarray(from_anywhere(b)).astype(a.dtype)
            if a.dtype.kind == "f" and self.__name__ in _SKIPPING_NAN:
                function, new = _SKIPPING_NAN[self.__name__], new.astype(np.float32)
            function.at(values, host_index(a.shape, indices)[0], new)

    def _require(self, method, *names):
        if self.__name__ not in names:
            raise NotImplementedError(f"`cupy_{self.__name__}.{method}` is not supported yet")


def _differences_of_running_sum(values, starts, axis, dtype):
    """As CuPy does it, so that one inf spoils all later sums, and rounding errors build up."""
    values = np.moveaxis(values, axis, -1)
    totals = np.cumsum(values, -1, dtype)
    ends = np.append(starts[1:], values.shape[-1])
    sums = totals[..., ends - 1] - totals[..., starts] + values[..., starts]
    return np.moveaxis(np.where(starts < ends, sums, values[..., starts]), -1, axis)
