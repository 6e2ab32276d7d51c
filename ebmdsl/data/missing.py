"""Missing labels: the marks that stand for one in data, such as "?" or NA, and other libraries' null values.

A file format has its *usual* marks, which the user may replace by *stated* ones. A *field* is an input or output of the
model.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import is_on_device, to_host
from ebmdsl.data.characters import composed
from ebmdsl.data.columns import LabelIndex, parsed_number
from ebmdsl.errors import UsageError, warn
from ebmdsl.program.schema import Field, Label, Schema

_PLAIN_TYPES = {str, int, bool, type(None)}


def stated_marks(given: Any) -> tuple[Label, ...] | None:
    """The option `missing` as a tuple of marks, or None. Raises a UsageError unless each is text or a number."""
    if given is None:
        return None
    marks = given if isinstance(given, Iterable) and not isinstance(given, str | bytes) else [given]
    plain = tuple(mark.item() if isinstance(mark, np.generic) else mark for mark in marks)
    if not all(isinstance(mark, str | int | float) for mark in plain):
        raise UsageError(f"missing is a text or a number that marks a missing label, or a list of them; not {given!r}")
    return plain


@dataclass(frozen=True)
class Marks:
    """The values that stand for a missing label of one field."""

    values: frozenset[Label] = frozenset()  # a number is there both as itself and as text
    # Called with a warning when a mark is read. It is set only for usual marks that training could learn as labels.
    on_doubt: Callable[[str], None] | None = None
    # In a text format, the members of the set of labels that a cell spells; None if it spells none.
    members_in: Callable[[str], list[str] | None] = lambda cell: None

    @staticmethod
    def of(
        schema: Schema,
        field: Field,
        usual: Collection[Label],
        stated: Collection[Label] | None,
        learned: Mapping[str, Sequence[Label]],
        on_doubt: Callable[[str], None] | None = None,
    ) -> "Marks":
        """The marks for a field: the user's `stated` ones, or else the format's `usual` ones.

        An empty cell stays a mark wherever it is usual. A declared label is never a mark, and one that training has
        `learned` is not a usual mark. An input has no marks. A usual mark that might be a label causes a warning: at
        once before the first training, and through `on_doubt` after it.
        """
        marks = list(usual) if stated is None else [*(mark for mark in usual if mark == ""), *stated]
        if field.role != "output" or not marks:
            return Marks()
        marks = [form for mark in marks for form in (str(mark), parsed_number(mark))]
        if field.kind != "label":
            count = field.values if isinstance(field.values, int) else 0
            return Marks(frozenset(mark for mark in marks if not _is_index(parsed_number(mark), count)))
        domain = schema.domain(field.values)
        labels = LabelIndex(domain.values or (learned.get(domain.name, ()) if stated is None else ()))
        is_open = domain.values is None and not domain.tags_of and stated is None
        on_doubt = on_doubt if domain.name in learned else warn
        return Marks(frozenset(mark for mark in marks if labels.find(mark) is None), on_doubt if is_open else None)

    def __contains__(self, value: object) -> bool:
        return isinstance(value, str | int | float | np.number) and value in self.values

    def blanked(self, field: Field, values: Any) -> Any:
        """A flat array or list with None in place of each mark and null value; in an array of reals, NaN."""
        if field.kind == "features" or (field.kind == "real" and field.role == "input"):
            return values
        if is_on_device(values):
            if not self.values:
                return values
            values = to_host(values)
        if isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
            if not self.values and (values.dtype.kind != "f" or field.kind == "real"):
                return values
            is_missing = np.isin(values, [mark for mark in self.values if not isinstance(mark, str)])
            if field.kind == "real":
                return np.where(is_missing, np.nan, values) if is_missing.any() else values
            is_missing |= values != values
            return np.where(is_missing, np.array(None), values).tolist() if is_missing.any() else values
        items = values.tolist() if isinstance(values, np.ndarray) else values
        if set(map(type, items)) <= _PLAIN_TYPES and (not self.values or self.values.isdisjoint(items)):
            return items
        return [None if is_absent(item) or item in self else item for item in map(decoded, items)]


def with_rows_filled(value: Any, rank: int, marks: Marks, has_strings: bool) -> tuple[Any, list[int], bool]:
    """Nested lists of up to `rank` axes, in which each missing row has become a row of None as long as the others.

    Also returns the lengths of the axes that some row shows, and whether every entry is missing. With `has_strings`, a
    string may be a row of the last axis.
    """

    def is_missing(item: Any) -> bool:
        return is_absent(item) or decoded(item) in marks

    def row_of(item: Any, axis: int) -> Sequence[Any] | None:
        item = decoded(item.tolist() if hasattr(item, "tolist") else item)
        if has_strings and axis == rank - 1 and isinstance(item, str) and not is_missing(item):
            return composed(item)
        return item if isinstance(item, list | tuple | range) else None

    def filled(item: Any, axis: int) -> Any:
        if axis == len(shape):
            return item
        if is_missing(item):
            return [filled(None, axis + 1)] * shape[axis]
        row = row_of(item, axis)
        return item if row is None or isinstance(row, str) else [filled(inner, axis + 1) for inner in row]

    shape, items, is_regular = list[int](), [value], True
    while len(shape) < rank and (rows := [row for item in items if (row := row_of(item, len(shape))) is not None]):
        is_regular &= len(rows) + sum(map(is_missing, items)) == len(items) and len(set(map(len, rows))) == 1
        shape.append(len(rows[0]))
        items = [inner for row in rows for inner in row]
    return filled(value, 0), shape, is_regular and all(map(is_missing, items))


def _is_index(value: Any, count: int) -> bool:
    return not isinstance(value, str) and 0 <= value < count and value % 1 == 0


def decoded(value: Any) -> Any:
    """Decodes bytes, as h5py stores text, from UTF-8. Anything else is returned as it is, invalid bytes included."""
    try:
        return value.decode() if isinstance(value, bytes) else value
    except UnicodeDecodeError:
        return value


def is_absent(value: Any) -> bool:
    """Whether the value is None, NaN, a masked entry or `pandas.NA`. This imports neither library."""
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or value is _loaded("pandas", "NA") or value is _loaded("numpy.ma", "masked")


def _loaded(module: str, name: str) -> Any:
    return getattr(sys.modules.get(module), name, None)


def unmasked(value: Any, depth: int = 0) -> Any:
    """The value with None for each masked entry of a NumPy array, which may lie in lists up to `depth` deep."""
    if (masked_array := _loaded("numpy.ma", "MaskedArray")) is None:
        return value
    if isinstance(value, masked_array):
        return np.where(value.mask, np.array(None), value.data)[()] if value.mask.any() else value.data
    return [unmasked(item, depth - 1) for item in value] if depth > 0 and isinstance(value, list | tuple) else value
