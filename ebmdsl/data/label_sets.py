"""Labels that are sets of allowed values, as in learning from partial labels.

A *field* is an input or output that the model declares, and its *column* holds its values in all samples. A column has
the code ONE_OF for an element whose label is a set. The *sets* are then a sparse matrix, `FeatureRows`, with a row for
each element: the indices of the members, in order, or nothing for any other label.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import MISSING, ONE_OF, FeatureRows
from ebmdsl.program.schema import Field

_KEY = "any_of"  # of a set in JSON
_SEPARATOR = re.compile(r"(?<!\\)\|")


@dataclass(frozen=True)
class AnyOf:
    """A set of labels, which unlike a frozenset prints alike in every process."""

    members: tuple[Any, ...]

    @staticmethod
    def of(members: Iterable[Any]) -> Any:
        """The set of these; or if there is just one, that member itself."""
        distinct = sorted(set(members), key=lambda member: (isinstance(member, str), member))
        return distinct[0] if len(distinct) == 1 else AnyOf(tuple(distinct))

    def __repr__(self) -> str:
        return f"{{{', '.join(map(repr, self.members))}}}"


@dataclass(frozen=True)
class Masks:
    """A field's labels as bool [elements, values]: which values each element may take."""

    allowed: Array


def takes_sets(field: Field) -> bool:
    """Whether the field's elements may be labelled by sets."""
    return field.role == "output" and field.kind in ("label", "index") and not field.is_sequence


def is_set(value: Any) -> bool:
    """Whether the value is a Python set, or the mapping that stands for one in JSON."""
    return isinstance(value, Set) or (isinstance(value, Mapping) and _KEY in value)


def from_python(value: Any) -> Any:
    """The `AnyOf` for a value that `is_set`. Raises a ValueError if it is malformed."""
    if isinstance(value, Mapping):
        if len(value) > 1 or not isinstance(value[_KEY], list | tuple | Set | np.ndarray):
            raise ValueError(f'a set of labels is written as {{"{_KEY}": [LABEL, ...]}}')
        value = np.ravel(listed).tolist() if isinstance(listed := value[_KEY], np.ndarray) else listed
    members = [member.item() if isinstance(member, np.generic) else member for member in value]
    if not members:
        raise ValueError("a set of labels cannot be empty")
    if not all(isinstance(member, str | int | float) and member == member for member in members):
        raise ValueError("each member of a set must be a label")
    return AnyOf.of(members)


def members_in_text(cell: str) -> list[str] | None:
    """The members of a set that is written as {A|B}; None for any other cell. A backslash escapes a bar."""
    if not (cell.startswith("{") and cell.endswith("}") and "|" in cell):
        return None
    members = [member.strip(" ").replace("\\|", "|") for member in _SEPARATOR.split(cell[1:-1])]
    return members if all(members) else None


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """The function of a label, or the set of its results for each member."""
    return AnyOf.of(map(function, value.members)) if type(value) is AnyOf else function(value)


def flattened(values: Iterable[Any]) -> Iterator[Any]:
    """The values, with each set's members in its place."""
    for value in values:
        yield from value.members if type(value) is AnyOf else (value,)


def split(values: Sequence[int | AnyOf], codes: Array) -> tuple[Array, FeatureRows | None]:
    """The column for `values[codes]`, which are indices or sets of them; and its sets, if it has any."""
    if AnyOf not in map(type, values):
        return np.array(values, np.int64)[codes], None
    column = np.array([ONE_OF if isinstance(value, AnyOf) else value for value in values], np.int64)[codes]
    rows = [value.members if isinstance(value, AnyOf) else () for value in values]
    starts = ops.starts(np.array(list(map(len, rows)), np.int64))
    sets = FeatureRows(starts, np.array([member for row in rows for member in row], np.int64), None)[codes.reshape(-1)]
    return column, sets if len(sets.ids) else None


def from_masks(allowed: Array, counts: Array | int) -> tuple[Array, FeatureRows | None]:
    """As `split`, for masks that each allow some value. One that allows all its `counts` values is a missing label."""
    sizes = np.count_nonzero(allowed, axis=1)
    column = np.where(sizes == 1, allowed.argmax(1) if allowed.size else 0, np.where(sizes == counts, MISSING, ONE_OF))
    if not (is_one_of := column == ONE_OF).any():
        return column, None
    return column, FeatureRows(ops.starts(sizes * is_one_of), allowed[is_one_of].nonzero()[1], None)


def resolved(column: Array, sets: FeatureRows | None, predictions: Array) -> Array:
    """The flat column with a label in place of each set: the prediction if that is a member, and else the first."""
    if sets is None:
        return column.reshape(-1)
    labels, elements = column.flatten(), ops.segment_ids(sets.counts)
    labels[elements] = sets.ids[sets.starts[elements]]
    right = elements[sets.ids == np.take(predictions, elements)]
    labels[right] = np.take(predictions, right)
    return labels
