"""Declared, checked calls into C, through ctypes, which releases the GIL.

A module declares each C struct that it fills as a `Struct`, and each function that it calls as a `Function`, with the
fields or parameters in C's order. A `Library` then refuses an array of the wrong dtype or layout before C can misread
it. tests/backends/test_c_calls.py has the C compiler check every declaration.
"""

import ctypes
import operator
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ebmdsl.backends.c_source import with_entry_points
from ebmdsl.backends.interrupts import check_cancelled, pending

# Turns C source into a loaded library.
Build = Callable[[str], ctypes.CDLL]
# In place of a dtype: C's `real`, which is the dtype that the library was built for.
REAL = None

_NDARRAY = np.ndarray
_address_of = ctypes.addressof
_first_byte: Callable[[Any], ctypes.c_char] = ctypes.c_char.from_buffer


class Scalar:
    """A number, or an address that only C looks behind, passed by value. `code` is as in the module `struct`."""

    def __init__(self, c_type: str, code: str, ctype: Any) -> None:
        self.c_type, self.code, self.ctype = c_type, code, ctype


INT64 = Scalar("int64_t", "q", ctypes.c_int64)
UINT64 = Scalar("uint64_t", "Q", ctypes.c_uint64)
DOUBLE = Scalar("double", "d", ctypes.c_double)


# A table of pointers, as `PointerTable.pack` gives it; or None, for NULL.
POINTERS = Scalar("void *const *", "P", ctypes.c_void_p)


def handle(c_type: str) -> Scalar:
    """The address, as an int, of a `c_type` that C has allocated."""
    return Scalar(f"{c_type} *", "P", ctypes.c_void_p)


class Int64s:
    """A struct's field `int64_t name[count]`, given as a sequence."""

    def __init__(self, count: int) -> None:
        self.count, self.code, self.pack = count, f"{8 * count}s", struct.Struct(f"{count}q").pack


class In:
    """A pointer to the entries of a NumPy array, which must have the dtype and be C-contiguous.

    `element` is a dtype, REAL, or a `Struct` for an array of its `dtype`. An `optional` array may be None, for NULL.
    A `strided` one need not be contiguous, since C is told its steps. `c_type` names C's type for an element, where
    that is not the dtype's.
    """

    code, ctype, is_written = "P", ctypes.c_void_p, False

    def __init__(
        self, element: "DTypeLike | Struct | None", optional: bool = False, strided: bool = False, c_type: str = ""
    ) -> None:
        self.element, self.optional, self.strided, self.c_type = element, optional, strided, c_type

    def dtype(self, real: np.dtype[Any]) -> np.dtype[Any]:
        """The dtype that an array must have in a library built for `real`."""
        if isinstance(self.element, Struct):
            return self.element.dtype()
        return real if self.element is None else np.dtype(self.element)

    def address(self, array: Any, dtype: np.dtype[Any], name: str) -> int:
        """Raises TypeError, which names the argument or field, for anything that C would misread."""
        if not isinstance(array, np.ndarray) or array.dtype != dtype:
            raise TypeError(f"{name} must be an array of {dtype}, not {getattr(array, 'dtype', type(array).__name__)}")
        if not (self.strided or array.flags.c_contiguous):
            raise TypeError(f"{name} must be C-contiguous")
        if self.is_written and not array.flags.writeable:
            raise TypeError(f"{name} must be writable")
        return int(array.ctypes.data)


class Out(In):
    """The same for an array that C writes or adds to, which must also be writable."""

    is_written = True


class Struct:
    """The declaration of a C struct. As a parameter it stands for a const pointer, and as a field for the value."""

    ctype = ctypes.c_void_p

    def __init__(self, name: str, /, **fields: "Scalar | Int64s | In | Struct") -> None:
        self.name, self.fields = name, fields
        self.layout = struct.Struct("".join(field.code for field in fields.values()))
        self.code: str = f"{self.layout.size}s"

    def dtype(self) -> np.dtype[Any]:
        """The structured dtype for an array of these structs, whose fields must all be scalars."""
        return np.dtype([(name, field.code) for name, field in self.fields.items()])

    def array(self, rows: Sequence[Mapping[str, Any]]) -> np.ndarray[Any, Any]:
        """An array of these structs, filled by the names of the fields. A field that a row leaves out is 0."""
        if unknown := {name for row in rows for name in row} - self.fields.keys():
            raise TypeError(f"{self.name} has no field {min(unknown)!r}")
        return np.array([tuple(row.get(name, 0) for name in self.fields) for row in rows], self.dtype())


class Function:
    """The declaration of a C function. Unless it `is_void`, it returns an int that is not 0 if memory ran out."""

    def __init__(self, name: str, /, *, is_void: bool = False, **parameters: Scalar | In | Struct) -> None:
        self.name, self.is_void, self.parameters = name, is_void, parameters


class Packed:
    """A filled struct. It keeps the arrays that it points to alive."""

    __slots__ = ("declaration", "fields", "memory", "real")

    def __init__(self, declaration: Struct, real: np.dtype[Any], fields: dict[str, Any], memory: bytes) -> None:
        self.declaration, self.real, self.fields, self.memory = declaration, real, fields, memory

    def words(self) -> tuple[int, ...]:
        """Its memory as unsigned 64-bit numbers."""
        return struct.unpack(f"{len(self.memory) // 8}Q", self.memory)


class _Converter:
    """Checks the values of one declaration, and turns them into numbers, addresses and bytes."""

    def __init__(self, owner: str, members: dict[str, Any], real: np.dtype[Any]) -> None:
        """`owner` names a struct or function, and `members` declares its fields or parameters."""
        self._owner, self._count, self._real = owner, len(members), real
        listed = [(place, kind, f"'{name}' of {owner}") for place, (name, kind) in enumerate(members.items())]
        self._arrays = [(place, kind, kind.dtype(real), name) for place, kind, name in listed if isinstance(kind, In)]
        self._composites = [member for member in listed if isinstance(member[1], Struct | Int64s)]

    def convert(self, given: tuple[Any, ...]) -> list[Any]:
        if len(given) != self._count:
            raise TypeError(f"{self._owner} takes {self._count} values, not {len(given)}")
        values = list(given)
        for place, pointer, dtype, name in self._arrays:
            array = values[place]
            if type(array) is _NDARRAY and array.dtype is dtype:
                try:  # several times quicker than `array.ctypes`
                    values[place] = _address_of(_first_byte(array))
                    continue
                except (TypeError, ValueError):  # it is read-only, strided or empty
                    pass
            values[place] = 0 if array is None and pointer.optional else pointer.address(array, dtype, name)
        for place, kind, name in self._composites:
            value = values[place]
            if type(kind) is Int64s:
                values[place] = kind.pack(*value)
            elif type(value) is Packed and value.declaration is kind and value.real == self._real:
                values[place] = value.memory
            else:
                raise TypeError(f"{name} must be a {kind.name}, packed for {self._real}")
        return values


class Pointers(bytes):
    """A filled table of pointers. It keeps the arrays that it points to alive."""

    arrays: tuple[Any, ...]


class PointerTable:
    """The declaration of a C array of pointers, whose number and types depend on the model."""

    def __init__(self, name: str, kinds: Sequence[In], real: np.dtype[Any]) -> None:
        self._converter = _Converter(name, {str(slot): kind for slot, kind in enumerate(kinds)}, real)
        self._layout = struct.Struct(f"{len(kinds)}P")

    def pack(self, arrays: Sequence[Any]) -> Pointers:
        """The table of these arrays' addresses. Raises TypeError for any that C would misread."""
        table = Pointers(self._layout.pack(*self._converter.convert(kept := tuple(arrays))))
        table.arrays = kept
        return table


class Library:
    """The functions of one C source, for one dtype. `source()` is read, built and loaded at the first call.

    Each of the `units` is a group of functions that is built apart, when one of them is first called, so that a job
    compiles only what it runs. The functions in no unit are built together. Units share no static variables.
    """

    def __init__(
        self, source: Callable[[], str], real: np.dtype[Any], build: Build, units: Sequence[Sequence[Function]] = ()
    ) -> None:
        self._source, self._real, self._build, self._units = source, real, build, units
        self._structs: dict[Struct, tuple[Callable[[dict[str, Any]], Any], _Converter]] = {}
        self._functions: dict[Function, tuple[Callable[..., int], _Converter]] = {}

    def pack(self, declaration: Struct, /, **fields: Any) -> Packed:
        """The struct with these fields, which must be all of them."""
        if declaration not in self._structs:
            converter = _Converter(declaration.name, declaration.fields, self._real)
            self._structs[declaration] = operator.itemgetter(*declaration.fields), converter
        if fields.keys() != declaration.fields.keys():
            raise TypeError(f"{declaration.name} has the fields {list(declaration.fields)}, not {list(fields)}")
        in_order, converter = self._structs[declaration]
        return Packed(declaration, self._real, fields, declaration.layout.pack(*converter.convert(in_order(fields))))

    def call(self, function: Function, *arguments: Any) -> None:
        """Raises what a signal handler raised meanwhile, `Cancelled` on a cancelled thread, or MemoryError."""
        check_cancelled()
        entry_point, converter = self._functions.get(function) or self._bind(function)
        converted = converter.convert(arguments)
        try:
            status = entry_point(*converted)
        finally:  # a second Ctrl-C must not leave the first behind for a later call
            error, pending.error = pending.error, None
        if error is not None:
            raise error
        if status:
            raise MemoryError

    def release(self, function: Function, *arguments: Any) -> None:
        """Calls a function that frees memory, which must happen on a cancelled thread too."""
        entry_point, converter = self._functions.get(function) or self._bind(function)
        entry_point(*converter.convert(arguments))

    def has_loaded(self, function: Function) -> bool:
        """Whether a call of the function needs no build."""
        return function in self._functions

    def load(self, function: Function) -> None:
        """Builds and loads the function's unit now, instead of at the first call."""
        self._bind(function)

    def address(self, function: Function) -> int:
        """The function's address, for other C to call it by."""
        entry_point, _ = self._functions.get(function) or self._bind(function)
        return ctypes.cast(entry_point, ctypes.c_void_p).value or 0  # type: ignore[arg-type]

    def _source_of(self, function: Function) -> str:
        """The source of the unit that has this function."""
        unit = next((unit for unit in self._units if function in unit), None)
        if unit is None:
            skipped = {other.name for unit in self._units for other in unit}
            return with_entry_points(self._source(), lambda name: name not in skipped)
        return with_entry_points(self._source(), {other.name for other in unit}.__contains__)

    def _bind(self, function: Function) -> tuple[Callable[..., int], _Converter]:
        result = None if function.is_void else ctypes.c_int
        prototype = ctypes.CFUNCTYPE(result, *(kind.ctype for kind in function.parameters.values()))
        entry_point = ctypes.cast(getattr(self._build(self._source_of(function)), function.name), prototype)
        bound = self._functions[function] = entry_point, _Converter(function.name, function.parameters, self._real)
        return bound
