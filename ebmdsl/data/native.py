"""The C that copies and numbers strings, and looks features up: the declarations, and the calls.

strings.h and the headers in features/ document the structs. The library is the same for every model and dtype. Each
caller also has a version in Python or NumPy, which gives the same results.
"""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import INT64, UINT64, Function, In, Library, Out, Packed, Struct, handle
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array, aligned_empty
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.data.dataset import FeatureRows
from ebmdsl.errors import BackendError

_MOST_STRINGS = 2**29 - 1  # the hash tables have 32-bit indices
_CACHED_SLOTS = 1 << 15  # a table of this size stays in cache
PADDING_BYTES = 20  # that C may read from the begin of any string, as PREFIX_BYTES in strings.h
_SLOT_WORDS = 4  # the size of a `StringSlot`, in uint64
_USUAL_NAME_BYTES = 32  # the first guess at the room for a feature's name
_SEED = hash("ebmdsl") % 2**64  # Python's own defence against data that is made to collide

_SPANS = Struct("Spans", count=INT64, content=In(np.uint8), begins=In(np.int64), ends=In(np.int64))
_STRING_TABLE = Struct("StringTable", strings=_SPANS, seed=UINT64, slot_count=INT64, slots=Out(np.uint64))
_INDEX_STRINGS = Function("ebm_index_strings", table=_STRING_TABLE)
_NUMBER_STRINGS = Function(
    "ebm_number_strings", spans=_SPANS, seed=UINT64, codes=Out(np.int64), firsts=Out(np.int64), distinct=Out(np.int64)
)
_COPY_ROWS = Function(
    "ebm_copy_rows",
    api=handle("const PythonApi"),
    rows=UINT64,
    count=INT64,
    uses=INT64,
    room=INT64,
    numbers=Out(np.int64),
    content=Out(np.uint8),
)
_LOOK_UP_NAMES = Function(
    "ebm_look_up_names",
    vocabulary=_STRING_TABLE,
    content=In(np.uint8),
    begins=In(np.int64),
    ends=In(np.int64),
    rows=INT64,
    use_starts=In(np.int64),
    name_of_use=In(np.int64),
    value_bytes=INT64,
    values=In(np.uint8, optional=True),
    starts=Out(np.int64),
    ids=Out(np.int32),
    kept_values=Out(np.uint8, optional=True),
)
_TEMPLATE_TABLE = Struct(
    "TemplateTable",
    templates=INT64,
    levels=INT64,
    part_counts=In(np.int64),
    key_starts=In(np.int64),
    keys=In(np.int64),
    slot_starts=In(np.int64),
    slots=Out(np.int32),
    seed=UINT64,
)
_INDEX_TEMPLATES = Function("ebm_index_templates", table=_TEMPLATE_TABLE)
_LOOK_UP_TEMPLATES = Function(
    "ebm_look_up_templates",
    table=_TEMPLATE_TABLE,
    rows=INT64,
    atoms=In(np.int32),
    part_of=In(np.int64),
    starts=Out(np.int64),
    ids=Out(np.int32),
)


@functools.cache
def lookup_source() -> str:
    """The C of this module."""
    return specialised(FLOAT64, "data/features/lookup.h", "data/features/python_rows.h")


_library = Library(lookup_source, FLOAT64, build)


def is_used(count: float, strings_for_c: float) -> bool:
    """Whether C is to handle `count` strings or features, where `strings_for_c` is the fewest that repay its build."""
    return strings_for_c <= count <= _MOST_STRINGS and _builds()


@functools.cache
def _builds() -> bool:
    try:
        build(lookup_source())
    except BackendError:  # as on a cluster's worker that has no compiler, though the client has
        return False
    return True


class Strings(Protocol):
    """String n is the UTF-8 in `content[begins[n]:ends[n]]`."""

    content: Array
    begins: Array
    ends: Array


def _packed(strings: Strings) -> Packed:
    begins, ends = np.ascontiguousarray(strings.begins), np.ascontiguousarray(strings.ends)
    return _library.pack(_SPANS, count=len(begins), content=strings.content, begins=begins, ends=ends)


def slots_for_level(keys: Array) -> int:
    """The size of the table for a level of a trie, whose keys are sorted."""
    if len(keys) and keys[-1] < max(_CACHED_SLOTS, 16 * len(keys)):  # then each key is its own slot
        return 1 << int(keys[-1] + 1).bit_length()
    # An emptier table has fewer collisions, each of which is a mispredicted branch. A small one can afford that.
    return 1 << (4 * len(keys) + min(8 * len(keys), _CACHED_SLOTS // 4)).bit_length()


def number_strings(strings: Strings) -> tuple[Array, Array]:
    """Each string's number among the distinct ones, which count in order of first occurrence; and where each does."""
    count, distinct = len(strings.begins), np.zeros(1, np.int64)
    codes, firsts = np.empty(count, np.int64), np.empty(count, np.int64)
    _library.call(_NUMBER_STRINGS, _packed(strings), _SEED, codes, firsts, distinct)
    return codes, firsts[: distinct[0]]


@functools.cache
def _python_api() -> bytes:
    """The struct `PythonApi` of python_rows.h."""
    names = "PyList_GetItem PyTuple_GetItem PyObject_Size PyDict_Next PyUnicode_AsUTF8AndSize PyFloat_AsDouble"
    functions = [_address(ctypes.pythonapi[name]) for name in (*names.split(), "PyErr_Occurred", "PyErr_Clear")]
    type_offset = object.__basicsize__ - ctypes.sizeof(ctypes.c_void_p)  # the type is the last field of `PyObject`
    return np.array(
        [*functions, *map(id, (list, tuple, dict, str, float, int, bool)), type_offset], np.uint64
    ).tobytes()


def _address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def copy_rows(rows: list[Any], uses: int, dtype: np.dtype[Any]) -> tuple[Array, Array, Array, Array | None] | None:
    """Reads rows of features that hold `uses` in all. None unless they are plain lists or dicts, with finite values.

    Returns where each row starts, the names' UTF-8 with some padding, their bounds in that, and their values unless all
    are 1. Those are in `dtype` if it holds each exactly, and otherwise in float64.
    """
    first_bound = len(rows) + 1
    first_value = first_bound + uses + 2
    numbers, room = np.empty(first_value + uses, np.int64), _USUAL_NAME_BYTES * uses
    while True:
        content = np.empty(room + PADDING_BYTES, np.uint8)
        _library.call(_COPY_ROWS, _python_api(), id(rows), len(rows), uses, room, numbers, content)
        if (status := numbers.item(first_value - 1)) < 0:
            return None
        if (needed := numbers.item(first_value - 2)) <= room:
            values = numbers[first_value:].view(np.float64) if status else None
            values = values.astype(dtype) if values is not None and status == 1 else values
            return numbers[:first_bound], content, numbers[first_bound : first_value - 1], values
        room = needed


class NameTable:
    """A hash table from the names of a vocabulary's features to their numbers."""

    def __init__(self, names: Strings) -> None:
        slots = aligned_empty((2 * len(names.begins) + 1, _SLOT_WORDS), np.uint64)
        slots.fill(0)
        self._table = _library.pack(
            _STRING_TABLE, strings=_packed(names), seed=_SEED, slot_count=len(slots), slots=slots
        )
        _library.call(_INDEX_STRINGS, self._table)

    def look_up(self, rows: FeatureRows, names: Strings) -> FeatureRows:
        """The known features of rows whose ids index `names`."""
        starts, ids = np.empty(len(rows.starts), np.int64), np.empty(len(rows.ids), np.int32)
        uses = names.content, names.begins, names.ends, len(starts) - 1, rows.starts, rows.ids
        if rows.scales is None:
            _library.call(_LOOK_UP_NAMES, self._table, *uses, 0, None, starts, ids, None)
            return FeatureRows(starts, ids[: starts.item(-1)], None)
        scales = np.empty_like(rows.scales)
        values, kept_values = rows.scales.view(np.uint8), scales.view(np.uint8)
        _library.call(_LOOK_UP_NAMES, self._table, *uses, scales.itemsize, values, starts, ids, kept_values)
        return FeatureRows(starts, ids[: starts.item(-1)], scales[: starts.item(-1)])


class TemplateTable:
    """Hash tables over the tries of a `features` statement; features/templates.py defines the terms."""

    def __init__(self, tries: Sequence[Sequence[Array]], part_counts: Sequence[int]) -> None:
        levels = [level for trie in tries for level in trie]
        slot_starts = ops.starts(np.array(list(map(slots_for_level, levels))))
        self._templates = len(tries)
        self._table = _library.pack(
            _TEMPLATE_TABLE,
            templates=len(tries),
            levels=len(levels),
            part_counts=np.array(part_counts, np.int64),
            key_starts=1 + ops.starts(np.array([len(level) for level in levels])),
            keys=np.concatenate([np.zeros(1, np.int64), *levels]),
            slot_starts=slot_starts,
            slots=np.zeros(slot_starts[-1], np.int32),
            seed=_SEED,
        )
        _library.call(_INDEX_TEMPLATES, self._table)

    def look_up(self, atoms: Array, part_of: Array) -> FeatureRows:
        """Each row's known features. `atoms` is int32 [distinct parts, rows], and `part_of` picks one for each part."""
        rows = atoms.shape[1]
        starts, ids = np.empty(rows + 1, np.int64), np.empty(rows * self._templates, np.int32)
        _library.call(_LOOK_UP_TEMPLATES, self._table, rows, atoms, part_of, starts, ids)
        return FeatureRows(starts, ids[: starts.item(-1)], None)
