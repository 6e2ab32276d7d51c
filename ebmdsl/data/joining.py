"""Several datasets as one."""

import bisect
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Coded, Dataset, FeatureRows, Origin
from ebmdsl.program.schema import Field


@dataclass(frozen=True, eq=False)
class Origins(Origin):
    """The origin of samples from several sources, numbered consecutively. A message still names each one's file."""

    _firsts: list[int] = dataclasses.field(default_factory=list)  # the number of each source's first sample, ascending
    # Each source's own origin, and its samples' numbers there.
    _parts: list[tuple[Origin, Array]] = dataclasses.field(default_factory=list)

    def adopt(self, dataset: Dataset, first: int) -> Dataset:
        """Adds a source, and returns its samples numbered from `first`, which is above all numbers so far."""
        origin = dataset.origin
        self._firsts.append(first)
        lines: Any = None if origin.lines is None else np.asarray(origin.lines)  # a fifth of a list's memory
        self._parts.append((dataclasses.replace(origin, lines=lines), np.array(dataset.numbers)))
        return dataclasses.replace(dataset, numbers=first + np.arange(len(dataset)), origin=self, prepared=None)

    def of(self, sample: int, row: int = 0) -> str:
        """Names a sample as its source does."""
        part = bisect.bisect_right(self._firsts, sample) - 1
        origin, numbers = self._parts[part]
        return origin.of(int(numbers[sample - self._firsts[part]]), row)


def join(parts: Sequence[Dataset]) -> Dataset:
    """Concatenates datasets. They must share an origin, and be all unencoded or all encoded by one vocabulary."""
    first, *rest = [part for part in parts if len(part)] or parts[:1]
    if not rest:
        return first
    parts = [first, *rest]
    columns = {field.name: _column([part.columns[field.name] for part in parts]) for field in first.fields}
    sizes = {name: np.concatenate([part.sizes[name] for part in parts]) for name in first.sizes}
    is_weighted = any(part.weights is not None for part in parts)
    weights = np.concatenate([part.weight_of_each for part in parts]) if is_weighted else None
    numbers = np.concatenate([part.numbers for part in parts])
    data = Dataset(first.fields, columns, sizes, numbers, first.origin, first.packed_for, weights, unread=first.unread)
    data.label_sets = {
        field.name: _column([_label_sets(part, field) for part in parts])
        for field in first.fields
        if any(field.name in part.label_sets for part in parts)
    }
    return data


def _label_sets(part: Dataset, field: Field) -> FeatureRows:
    if field.name in part.label_sets:
        return part.label_sets[field.name]
    return FeatureRows(np.zeros(part.starts(field.shape)[-1] + 1, np.int64), np.zeros(0, np.int64), None)


def _column(parts: Sequence[Any]) -> Any:
    """Concatenates one field's columns: arrays, dictionary-encoded values (`Coded`) or sparse `FeatureRows`."""
    if isinstance(parts[0], Coded):
        return _coded(parts)
    if not isinstance(parts[0], FeatureRows):
        return np.concatenate(parts)
    starts = ops.starts(np.concatenate([part.counts for part in parts]))
    scales = None if all(part.scales is None for part in parts) else np.concatenate([part.values for part in parts])
    if not any(part.names for part in parts):
        return FeatureRows(starts, np.concatenate([part.ids for part in parts]), scales)
    names = _coded([Coded(part.ids, part.names) for part in parts])
    return FeatureRows(starts, names.codes, scales, names.values)


def _coded(parts: Sequence[Coded]) -> Coded:
    """Concatenates dictionary-encoded columns, and merges their dictionaries."""
    merged = Coded.of([value for part in parts for value in part.values])
    tables = np.split(merged.codes, np.cumsum([len(part.values) for part in parts])[:-1])
    return Coded(np.concatenate([table[part.codes] for table, part in zip(tables, parts, strict=True)]), merged.values)
