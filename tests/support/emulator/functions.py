"""The functions that the stand-in offers. To add one, read CuPy's source, and add a line here and in CALLS.md."""

import functools
import inspect

import numpy as np

from tests.support.emulator import memory
from tests.support.emulator.array import DLPACK_CUDA, from_anywhere, ndarray, operand, result, uploaded, wrapped
from tests.support.emulator.state import counters, settings
from tests.support.emulator.ufuncs import computed, device_values

# NumPy does the work of these. A mark says what a parameter takes besides None:
#   @ a device array    ~ that or a scalar    + a sequence of device arrays    ? anything, copied if it is on the host
# One with no mark takes no device array. Those after * have another position in NumPy, or none.
SIGNATURES = {
    "all any max min": "@a axis * keepdims",
    "sum": "@a axis dtype * keepdims",
    "cumsum": "@a axis dtype",
    "flatnonzero nonzero ravel": "@a",
    "allclose": "~a ~b rtol atol",
    "arange": "start stop step dtype",
    "array_equal": "@a1 @a2",
    "broadcast_to": "@array shape",
    "clip": "@a ~a_min ~a_max @out",
    "concatenate stack": "+tup axis @out * dtype",
    "expand_dims": "@a axis",
    "lib.stride_tricks.as_strided": "@x shape strides",
    "linalg.inv linalg.slogdet": "@a",
    "linalg.norm": "@x",
    "matmul": "@x1 @x2 * @out",
    "moveaxis": "@a source destination",
    "searchsorted": "@a @v side",
    "take": "@a ?indices axis @out",
    "transpose": "@a axes",
    "where": "@condition ~x ~y",
}
# CuPy waits for the device in these, to learn the size of the result.
WAITING = {"flatnonzero", "nonzero"}
# CUB gives their results in Fortran order, if the operand is in it.
REDUCTIONS = {"all", "any", "max", "min", "sum"}


def _take(a, indices, axis=None, **options):
    return np.take(a, wrapped(np.asarray(indices), a.size if axis is None else a.shape[axis]), axis, **options)


def _host_only(value):
    if type(value) is ndarray:
        raise TypeError("a device array cannot stand for a number or a shape")
    return value


_CONVERSIONS = {
    "@": device_values,
    "~": operand,
    "?": from_anywhere,
    "+": lambda arrays: [device_values(array) for array in arrays],
}


def _offered(name, signature):
    function = _take if name == "take" else functools.reduce(getattr, name.split("."), np)
    conversions = {word.lstrip("@~?+"): _CONVERSIONS.get(word[0], _host_only) for word in signature.split()}
    conversions.pop("*", None)
    positional = list(conversions)[: len(signature.partition("*")[0].split())]

    def offered(*arguments, **options):
        if len(arguments) > len(positional) or options.keys() - conversions.keys():
            raise TypeError(f"cupy.{name} takes ({signature}), not {len(arguments)} arguments and {list(options)}")
        if "out" in positional[: len(arguments)]:
            at = positional.index("out")
            options |= dict(zip(positional[at:], arguments[at:], strict=False))
            arguments = arguments[:at]
        arguments = [x if x is None else conversions[key](x) for key, x in zip(positional, arguments, strict=False)]
        options = {key: x if x is None or key == "out" else conversions[key](x) for key, x in options.items()}
        if name in WAITING:
            counters.fetched(8)
        keeps_layout = name in REDUCTIONS and arguments[0].flags.f_contiguous
        return computed(function, *arguments, keep_layout=keeps_layout, **options)

    offered.__signature__ = inspect.Signature(
        inspect.Parameter(
            key, inspect.Parameter.POSITIONAL_OR_KEYWORD if key in positional else inspect.Parameter.KEYWORD_ONLY
        )
        for key in conversions
    )
    return offered


FUNCTIONS = {name: _offered(name, signature) for names, signature in SIGNATURES.items() for name in names.split()}


def _also(function):
    FUNCTIONS[function.__name__] = function
    return function


@_also
def empty(shape, dtype=float, order="C"):
    shape = np.broadcast_to(0, _host_only(shape)).shape
    if order == "F":
        return empty(shape[::-1], dtype).T
    return ndarray(memory.uninitialised(shape, np.dtype(dtype)))


@_also
def empty_like(prototype, dtype=None, order="K", *, shape=None):
    layout = np.empty_like(device_values(prototype), dtype, order, shape=shape)
    axes = np.argsort([-stride for stride in layout.strides], kind="stable")
    return empty(layout.transpose(axes).shape, layout.dtype).transpose(np.argsort(axes))


def _filled(array, value):
    counters.operations += 1
    with np.errstate(all="ignore"):
        np.copyto(array._values, operand(value), "unsafe")
    return array


@_also
def full(shape, fill_value, dtype=None, order="C"):
    return _filled(empty(shape, np.asarray(operand(fill_value)).dtype if dtype is None else dtype, order), fill_value)


@_also
def zeros(shape, dtype=float, order="C"):
    return _filled(empty(shape, dtype, order), 0)


@_also
def ones(shape, dtype=float, order="C"):
    return _filled(empty(shape, dtype, order), 1)


@_also
def full_like(a, fill_value, dtype=None, order="K", *, shape=None):
    return _filled(empty_like(a, dtype, order, shape=shape), fill_value)


@_also
def zeros_like(a, dtype=None, order="K", *, shape=None):
    return full_like(a, 0, dtype, order, shape=shape)


@_also
def ones_like(a, dtype=None, order="K", *, shape=None):
    return full_like(a, 1, dtype, order, shape=shape)


@_also
def asarray(a, dtype=None, order=None):
    if type(a) is not ndarray and hasattr(a, "__cuda_array_interface__"):
        a = ndarray(memory.described(a.__cuda_array_interface__, a))
    if isinstance(a, list | tuple) and a and all(type(item) is ndarray for item in a):
        a = FUNCTIONS["stack"](a)
    if type(a) is ndarray and settings.elsewhere is a:
        return _brought_over(a._values, order or "K").astype(dtype or a.dtype, copy=False)
    if type(a) is ndarray:
        return a.astype(a.dtype if dtype is None else dtype, order or "K", copy=False)
    values = np.asarray(a, dtype, order)
    return uploaded(values.astype(values.dtype.newbyteorder("="), copy=False))


def _brought_over(values, order):
    if order == "K" and not values.flags.forc:
        raise NotImplementedError("CuPy cannot copy non-contiguous array between devices.")
    return result(values.copy(order), keep_layout=True)


@_also
def array(obj, dtype=None, copy=True, order="K"):
    converted = asarray(obj, dtype, order)
    return converted.copy("K") if copy and hasattr(obj, "__cuda_array_interface__") else converted


@_also
def ascontiguousarray(a, dtype=None):
    device_values(a)
    return asarray(a if a.ndim else a.reshape(1), dtype, "C")


@_also
def from_dlpack(array):
    if array.__dlpack_device__()[0] != DLPACK_CUDA:
        raise TypeError("CPU arrays cannot be directly imported to CuPy")
    return ndarray(array.__dlpack__(stream=1).values)
