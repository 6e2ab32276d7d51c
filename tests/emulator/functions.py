"""The functions that the stand-in offers. To add one, read CuPy's source for what it accepts, and add a line here."""

import functools
import inspect

import numpy as np

from emulator import memory
from emulator.array import DLPACK_CUDA, from_anywhere, ndarray, operand, result, uploaded, wrapped
from emulator.state import counters
from emulator.ufuncs import computed, device_values

# NumPy does the work of these. A mark says what a parameter takes besides None:
#   @ a device array    ~ that or a scalar    + a sequence of device arrays    ? anything, copied if it is on the host
# One with no mark takes no device array. Those after * have another position in NumPy, or none.
SIGNATURES = {
    "all any amax amin max min nanmax nanmin": "@a axis @out keepdims",
    "argmax argmin": "@a axis * @out keepdims",
    "mean nansum prod sum": "@a axis dtype @out keepdims",
    "std var": "@a axis dtype @out ddof keepdims",
    "cumprod cumsum": "@a axis dtype @out",
    "argsort sort": "@a axis kind",
    "argwhere flatnonzero nonzero ravel linalg.cholesky linalg.inv linalg.eigh linalg.eigvalsh": "@a",
    "count_nonzero expand_dims flip squeeze": "@a axis",
    "allclose isclose": "~a ~b rtol atol equal_nan",
    "append": "?arr ?values axis",
    "arange": "start stop step dtype",
    "array_equal": "@a1 @a2 equal_nan",
    "atleast_1d atleast_2d": "@arys",
    "bincount": "@x @weights minlength",
    "broadcast_to": "@array shape",
    "clip": "@a ~a_min ~a_max @out",
    "column_stack": "+tup",
    "concatenate stack": "+tup axis @out * dtype",
    "hstack vstack": "+tup * dtype",
    "diag": "@v k",
    "diagonal trace": "@a offset axis1 axis2",
    "diff": "@a n axis ~prepend ~append",
    "dot outer": "@a @b @out",
    "eye": "N M k dtype",
    "identity": "n dtype",
    "indices": "dimensions dtype",
    "isin": "@element @test_elements",
    "isneginf isposinf": "@x @out",
    "lexsort": "@keys",
    "lib.stride_tricks.as_strided": "@x shape strides",
    "lib.stride_tricks.sliding_window_view": "@x window_shape axis",
    "linalg.norm": "@x ord axis keepdims",
    "linalg.solve vdot": "@a @b",
    "linspace": "start stop num endpoint * dtype",
    "matmul": "@x1 @x2 * @out",
    "moveaxis": "@a source destination",
    "nan_to_num": "@x * nan posinf neginf",
    "pad": "@array pad_width mode * constant_values",
    "ravel_multi_index": "+multi_index dims",
    "repeat": "@a repeats axis",
    "reshape": "@a shape",
    "roll": "@a shift axis",
    "round": "@a decimals @out",
    "searchsorted": "@a @v side",
    "split": "@ary indices_or_sections axis",
    "swapaxes": "@a axis1 axis2",
    "take": "@a ?indices axis @out",
    "take_along_axis": "@a @indices axis",
    "tensordot": "@a @b axes",
    "tile": "@A reps",
    "transpose": "@a axes",
    "tril triu": "@m k",
    "unique": "@ar return_index return_inverse return_counts",
    "unravel_index": "@indices dims",
    "where": "@condition ~x ~y",
}
# These change their first argument.
IN_PLACE = {
    "copyto": "@dst ~src casting @where",
    "fill_diagonal": "@a ~val",
    "put_along_axis": "@arr @indices ~values axis",
    "putmask": "@a @mask ~values",
}
# These answer on the host, from shapes and addresses alone.
QUESTIONS = {"ndim shape": "~a", "size": "@a axis", "may_share_memory shares_memory": "@a @b"}
# CuPy waits for the device in these, mostly to learn the size of the result.
WAITING = {"argwhere", "bincount", "flatnonzero", "nonzero", "unique"}


def _take(a, indices, axis=None, **options):
    return np.take(a, wrapped(np.asarray(indices), a.size if axis is None else a.shape[axis]), axis, **options)


def _repeat(a, repeats, axis=None):
    if isinstance(repeats, np.ndarray):
        raise TypeError("'repeats' does not accept numpy.ndarray")
    return np.repeat(a, repeats, axis)


def _bincount(x, weights=None, minlength=None):
    return np.bincount(x, weights, minlength or 0)


def _sorting(function):
    def stably(a, axis=-1, kind=None):
        if kind not in (None, "stable"):
            raise ValueError("kind can only be None or 'stable'")
        return function(a, axis, kind="stable")

    return stably


def _nan_on_failure(function):
    """cuSOLVER's failures raise nothing by default."""

    def attempt(*arrays):
        try:
            return function(*arrays)
        except np.linalg.LinAlgError:
            return np.full_like(arrays[-1], np.nan)

    return attempt


_UNLIKE_NUMPY = {
    "take": _take,
    "repeat": _repeat,
    "bincount": _bincount,
    "take_along_axis": lambda a, indices, axis: np.take_along_axis(a, wrapped(indices, a.shape[axis]), axis),
    **{name: _sorting(getattr(np, name)) for name in ("sort", "argsort")},
    **{f"linalg.{name}": _nan_on_failure(getattr(np.linalg, name)) for name in ("cholesky", "inv", "solve")},
}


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


def _offered(name, signature, run):
    function = _UNLIKE_NUMPY.get(name) or functools.reduce(getattr, name.split("."), np)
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
        return run(function, *arguments, **options)

    offered.__signature__ = inspect.Signature(
        inspect.Parameter(
            key, inspect.Parameter.POSITIONAL_OR_KEYWORD if key in positional else inspect.Parameter.KEYWORD_ONLY
        )
        for key in conversions
    )
    return offered


def _answered(function, *arguments, **options):
    return function(*arguments, **options)


def _changed(function, *arguments, **options):
    counters.operations += 1
    with np.errstate(all="ignore"):
        function(*arguments, **options)


FUNCTIONS = {
    name: _offered(name, signature, run)
    for table, run in ((SIGNATURES, computed), (IN_PLACE, _changed), (QUESTIONS, _answered))
    for names, signature in table.items()
    for name in names.split()
}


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
    FUNCTIONS["copyto"](array, value, "unsafe")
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
    if type(a) is ndarray:
        return a.astype(a.dtype if dtype is None else dtype, order or "K", copy=False)
    values = np.asarray(a, dtype, order)
    return uploaded(values.astype(values.dtype.newbyteorder("="), copy=False))


@_also
def array(obj, dtype=None, copy=True, order="K"):
    converted = asarray(obj, dtype, order)
    return converted.copy("K") if copy and hasattr(obj, "__cuda_array_interface__") else converted


@_also
def ascontiguousarray(a, dtype=None):
    device_values(a)
    return asarray(a if a.ndim else a.reshape(1), dtype, "C")


@_also
def asnumpy(a):
    return asarray(a).get() if hasattr(type(a), "__cuda_array_interface__") else np.asarray(a)


@_also
def copy(a, order="K"):
    return ndarray(device_values(a)).copy(order)


@_also
def from_dlpack(array):
    if array.__dlpack_device__()[0] != DLPACK_CUDA:
        raise TypeError("CPU arrays cannot be directly imported to CuPy")
    return ndarray(array.__dlpack__(stream=1).values)


@_also
def broadcast_arrays(*args):
    shape = np.broadcast_shapes(*(device_values(array).shape for array in args))
    return tuple(array if array.shape == shape else result(np.broadcast_to(array._values, shape)) for array in args)


@_also
def einsum(*operands):
    return computed(np.einsum, operands[0], *map(operand, operands[1:]))


@_also
def result_type(*arrays_and_dtypes):
    return np.result_type(*(x.dtype if type(x) is ndarray else x for x in arrays_and_dtypes))
