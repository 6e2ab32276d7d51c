"""`cupy.ndarray`: a NumPy array in the arena, behind only as much of an interface as CuPy has."""

import functools
import sys
from types import SimpleNamespace

import numpy as np

from tests.support.emulator import memory
from tests.support.emulator.state import counters

SCALARS = (int, float, complex, np.number, np.bool_)
DLPACK_CUDA = 2
COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


def _cupy():
    return sys.modules["tests.support.emulator.stand_in"].cupy


class ndarray:
    __slots__ = ("__weakref__", "_values")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, values, /):
        self._values = values

    def __array__(self, dtype=None, copy=None):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        if "out" in options:
            (options["out"],) = options["out"]
        if ufunc.__name__ in COMPARISONS:  # NumPy's scalars arrive here as arrays, and CuPy allows for that
            inputs = [x[()] if isinstance(x, np.ndarray) and not x.ndim else x for x in inputs]
        return getattr(_counterpart(ufunc.__name__), method)(*inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        return _counterpart(*function.__module__.split(".")[1:], function.__name__)(*arguments, **options)

    def __getitem__(self, index):
        index, is_advanced = host_index(self.shape, index)
        return result(self._values[index]) if is_advanced else ndarray(self._values[index])

    def __setitem__(self, index, value):
        index, is_advanced = host_index(self.shape, index)
        if not (is_advanced or isinstance(value, (ndarray, *SCALARS))):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        counters.operations += 1
        with np.errstate(all="ignore"):
            if is_advanced:
                _scatter(self._values, index, from_anywhere(value))
            else:
                self._values[index] = operand(value)

    def __rmatmul__(self, other):
        return _cupy().matmul(other, self)

    def __len__(self):
        return len(self._values)

    def __iter__(self):
        return (self[position] for position in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __repr__(self):
        return f"device {self._values!r}"

    def __copy__(self):
        return self.copy()

    def __deepcopy__(self, memo):
        return self.copy()

    def __reduce__(self):
        return uploaded, (self.get(),)

    def __dlpack_device__(self):
        return DLPACK_CUDA, 0

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        """Not a real capsule: only the stand-in's `from_dlpack` can open it."""
        return SimpleNamespace(values=self._values)

    @property
    def __cuda_array_interface__(self):
        strides = None if self._values.flags.c_contiguous else self.strides
        layout = {"shape": self.shape, "typestr": self.dtype.str, "descr": self.dtype.descr, "strides": strides}
        return layout | {"data": (self.data.ptr if self.size else 0, False), "version": 3, "stream": 1}

    @property
    def data(self):
        memory.allocation_of(self._values).expose()
        return SimpleNamespace(ptr=memory.device_address(self._values))

    @property
    def flags(self):
        flags = self._values.flags
        return SimpleNamespace(c_contiguous=flags.c_contiguous, f_contiguous=flags.f_contiguous)

    @property
    def T(self):
        return ndarray(self._values.T)

    def get(self):
        counters.fetched(self.nbytes)
        return self._values.copy()

    def item(self):
        return self.get().item()

    def tolist(self):
        return self.get().tolist()

    def fill(self, value):
        if isinstance(value, ndarray) and value.ndim:
            raise ValueError("non-scalar cupy.ndarray cannot be used for fill")
        self[...] = value

    def astype(self, dtype, order="K", *, copy=True):
        with np.errstate(all="ignore"):
            converted = self._values.astype(dtype, order, copy=copy)
        return self if converted is self._values else result(converted, keep_layout=True)

    def copy(self, order="C"):
        return result(self._values.copy(order), keep_layout=True)

    def reshape(self, *shape):
        return result(self._values.reshape(*shape))

    def transpose(self, *axes):
        return ndarray(self._values.transpose(*axes))

    def view(self, dtype=None):
        return ndarray(self._values.view(self.dtype if dtype is None else dtype))

    def clip(self, min=None, max=None, out=None):
        return _cupy().clip(self, min, max, out)


def _counterpart(*path):
    try:
        return functools.reduce(getattr, path, _cupy())
    except AttributeError as error:
        raise TypeError(str(error)) from None


def _scatter(values, index, new):
    """Where an index repeats, NumPy keeps the last value and a GPU any of them. This keeps the first."""
    if not np.ndim(new):
        values[index] = new
        return
    places = np.arange(values.size).reshape(values.shape)[index]
    values.flat[places.ravel()[::-1]] = np.broadcast_to(new, places.shape).astype(values.dtype).ravel()[::-1]


def result(values, keep_layout=False):
    """What NumPy gave, on the device: a view stays a view, and a scalar becomes an array."""
    if isinstance(values, tuple | list):
        return (tuple if isinstance(values, tuple) else list)(map(result, values))
    if memory.allocation_of(values) is None or isinstance(values, np.generic):
        counters.operations += 1
        values = memory.stored(np.asarray(values), keep_layout)
    return ndarray(values)


def uploaded(values):
    counters.sent(values.nbytes)
    return ndarray(memory.stored(values, keep_layout=True))


def operand(value):
    """For NumPy to compute with."""
    if type(value) is ndarray:
        return value._values
    if isinstance(value, SCALARS):
        return value
    raise TypeError(f"Unsupported type {type(value)}")


def from_anywhere(value):
    """The same, where CuPy silently copies what is on the host."""
    if isinstance(value, np.ndarray | list | tuple | range):
        counters.sent((value := np.asarray(value)).nbytes)
        return value
    return operand(value)


def wrapped(indices, length):
    """CuPy does not check the entries of an index array."""
    if indices.size and not length:
        raise IndexError("cannot do a non-empty take from an empty axes.")
    return indices.astype(np.int64, copy=False) % (length or 1)


def host_index(shape, index):
    """The index for NumPy, and whether it has arrays. It always selects an array, never a scalar."""
    parts = list(index) if isinstance(index, tuple) else [index]
    arrays = [at for at, part in enumerate(parts) if isinstance(part, ndarray | np.ndarray | list | tuple | range)]
    if not any(part is ... for part in parts):
        parts.append(...)
    for at in arrays:
        is_empty_list = isinstance(parts[at], list | tuple) and not parts[at]
        parts[at] = np.zeros(0, int) if is_empty_list else from_anywhere(parts[at])
        if parts[at].dtype.kind not in "biu":
            raise IndexError("arrays used as indices must be of integer or boolean type")
    for at in arrays:
        if parts[at].dtype == bool:
            counters.fetched(8)  # the number of true entries
            continue
        if any(part is ... for part in parts[:at]):
            axis = len(shape) - sum(map(_axes_taken, parts[at:]))
        else:
            axis = sum(map(_axes_taken, parts[:at]))
        if not 0 <= axis < len(shape):
            raise IndexError("too many indices for array")
        parts[at] = np.asarray(wrapped(parts[at], shape[axis]))
    return tuple(parts), bool(arrays)


def _axes_taken(part):
    if part is None or part is ...:
        return 0
    return np.ndim(part) if isinstance(part, bool) or getattr(part, "dtype", None) == np.bool_ else 1


def _forward(method, function, call=lambda function, *arguments, **options: function(*arguments, **options)):
    setattr(ndarray, method, lambda *arguments, **options: call(getattr(_cupy(), function), *arguments, **options))


_ARITHMETIC = {
    **{"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide"},
    **{"mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"},
    **{"lshift": "left_shift", "rshift": "right_shift"},
}
_OTHER_OPERATORS = {
    **dict(zip(("eq", "ne", "lt", "le", "gt", "ge"), COMPARISONS, strict=True)),
    **{"neg": "negative", "abs": "absolute", "invert": "invert", "divmod": "divmod"},
    "matmul": "matmul",
}
FUNCTION_METHODS = ("all", "any", "cumsum", "max", "min", "nonzero", "ravel", "sum", "take")

for _name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides"):
    setattr(ndarray, _name, property(lambda self, name=_name: getattr(self._values, name)))
for _name in FUNCTION_METHODS:
    _forward(_name, _name)
for _name, _function in (_ARITHMETIC | _OTHER_OPERATORS).items():
    _forward(f"__{_name}__", _function)
for _name, _function in _ARITHMETIC.items():
    _forward(f"__r{_name}__", _function, lambda function, self, other: function(other, self))
    _forward(f"__i{_name}__", _function, lambda function, self, other: function(self, other, out=self))
