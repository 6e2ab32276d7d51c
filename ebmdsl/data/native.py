"""The C that numbers strings and looks up features: the declarations, and the calls.

strings.h and features/lookup.h document the structs. The library is the same for every model and dtype. Each caller has
a NumPy version too, which gives the same results.
"""

import functools
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import INT64, UINT64, Function, In, Library, Out, Packed, Struct
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.data.dataset import FeatureRows
from ebmdsl.errors import BackendError

_MOST_STRINGS = 2**31 - 2  # the hash tables hold 32-bit indices
_CACHED_SLOTS = 1 << 15  # a table of this size stays in cache
_SEED = hash("ebmdsl") % 2**64  # Python's own defence against data that is made to collide

_SPANS = Struct("Spans", count=INT64, content=In(np.uint8), begins=In(np.int64), ends=In(np.int64))
_STRING_TABLE = Struct("StringTable", strings=_SPANS, seed=UINT64, slot_count=INT64, slots=Out(np.uint64))
_INDEX_STRINGS = Function("ebm_index_strings", table=_STRING_TABLE)
_NUMBER_STRINGS = Function(
    "ebm_number_strings", spans=_SPANS, seed=UINT64, codes=Out(np.int64), firsts=Out(np.int64), distinct=Out(np.int64)
)
_NAME_LOOKUP = Struct(
    "NameLookup",
    vocabulary=_STRING_TABLE,
    names=_SPANS,
    rows=INT64,
    use_starts=In(np.int64),
    name_of_use=In(np.int64),
    value_bytes=INT64,
    values=In(np.uint8, optional=True),
    starts=Out(np.int64),
    ids=Out(np.int32),
    kept_values=Out(np.uint8, optional=True),
)
_LOOK_UP_NAMES = Function("ebm_look_up_names", lookup=_NAME_LOOKUP)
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
_TEMPLATE_LOOKUP = Struct(
    "TemplateLookup",
    vocabulary=_TEMPLATE_TABLE,
    rows=INT64,
    atoms=In(np.int32),
    part_of=In(np.int64),
    starts=Out(np.int64),
    ids=Out(np.int32),
)
_LOOK_UP_TEMPLATES = Function("ebm_look_up_templates", lookup=_TEMPLATE_LOOKUP)


@functools.cache
def lookup_source() -> str:
    """The C of this module."""
    return specialised(FLOAT64, "data/features/lookup.h")


_library = Library(lookup_source, FLOAT64, build)


def is_used(count: int, strings_for_c: float) -> bool:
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


def _slot_count(keys: int) -> int:
    """The least power of two that is over twice the number of keys."""
    return 1 << (2 * keys).bit_length()


def _slots_for_level(keys: Array) -> int:
    """The size of the table for a level of a trie, whose keys are sorted."""
    if len(keys) and keys[-1] < max(_CACHED_SLOTS, 16 * len(keys)):  # then each key is its own slot
        return 1 << int(keys[-1] + 1).bit_length()
    # An emptier table has fewer collisions, each of which is a mispredicted branch. A small one can afford that.
    return _slot_count(2 * len(keys) + min(4 * len(keys), _CACHED_SLOTS // 8))


def number_strings(strings: Strings) -> tuple[Array, Array]:
    """Each string's number among the distinct ones, which count in order of first occurrence; and where each does."""
    count, distinct = len(strings.begins), np.zeros(1, np.int64)
    codes, firsts = np.empty(count, np.int64), np.empty(count, np.int64)
    _library.call(_NUMBER_STRINGS, _packed(strings), _SEED, codes, firsts, distinct)
    return codes, firsts[: distinct[0]]


class NameTable:
    """A hash table from the names of a vocabulary's features to their numbers."""

    def __init__(self, names: Strings) -> None:
        slots = np.zeros(_slot_count(len(names.begins)), np.uint64)
        self._table = _library.pack(
            _STRING_TABLE, strings=_packed(names), seed=_SEED, slot_count=len(slots), slots=slots
        )
        _library.call(_INDEX_STRINGS, self._table)

    def look_up(self, rows: FeatureRows, names: Strings) -> FeatureRows:
        """The rows, whose ids index `names`, with the known features' numbers in their place and no others."""
        starts, ids = np.empty(len(rows.starts), np.int64), np.empty(len(rows.ids), np.int32)
        scales = None if rows.scales is None else np.empty(len(ids), rows.scales.dtype)
        lookup = _library.pack(
            _NAME_LOOKUP,
            vocabulary=self._table,
            names=_packed(names),
            rows=len(starts) - 1,
            use_starts=rows.starts,
            name_of_use=rows.ids,
            value_bytes=0 if scales is None else scales.itemsize,
            values=None if rows.scales is None else rows.scales.view(np.uint8),
            starts=starts,
            ids=ids,
            kept_values=None if scales is None else scales.view(np.uint8),
        )
        _library.call(_LOOK_UP_NAMES, lookup)
        kept = slice(int(starts[-1]))
        return FeatureRows(starts, ids[kept], None if scales is None else scales[kept])


class TemplateTable:
    """Hash tables over the tries of a `features` statement; features/templates.py defines the terms."""

    def __init__(self, tries: Sequence[Sequence[Array]], part_counts: Sequence[int]) -> None:
        levels = [level for trie in tries for level in trie]
        slot_starts = ops.starts(np.array(list(map(_slots_for_level, levels))))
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
        lookup = _library.pack(
            _TEMPLATE_LOOKUP, vocabulary=self._table, rows=rows, atoms=atoms, part_of=part_of, starts=starts, ids=ids
        )
        _library.call(_LOOK_UP_TEMPLATES, lookup)
        return FeatureRows(starts, ids[: starts[-1]], None)
