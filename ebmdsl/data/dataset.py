"""Samples packed into flat columns, with no padding.

A *field* is an input or output that the model declares. A *size* is a named length, such as T, that differs by sample.
A field's *column* has the rows of all samples end to end; `Field.outer`, the axes up to the last that is a size, counts
a sample's rows. *Packing* checks the user's data against the fields and builds the columns.
"""

import collections
import dataclasses
import itertools
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import is_on_device, to_host
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.errors import DataError
from ebmdsl.program.schema import Extent, Field

MISSING = -1  # the code of a label that is not given
UNKNOWN = -2  # and of one that training never met
ONE_OF = -3  # and of a set of allowed values, whose members are in `Dataset.label_sets`

Rows = slice | Array
Record = TypeVar("Record")


def replaced(record: Record, **changes: Any) -> Record:
    """`dataclasses.replace` at a fifth of its cost, for a class with no `__post_init__` and no cached properties."""
    copy = object.__new__(type(record))
    object.__setattr__(copy, "__dict__", record.__dict__ | changes)
    return copy


@dataclass(frozen=True)
class Coded:
    """Dictionary-encoded values, for a column with many repeats. It stands for `values[codes]`."""

    codes: Array
    values: Sequence[Any]

    @staticmethod
    def of(items: Sequence[Any]) -> "Coded":
        """Encodes hashable items, numbering them in the order in which they first occur."""
        numbers: dict[Any, int] = collections.defaultdict(itertools.count().__next__)
        return Coded(np.fromiter(map(numbers.__getitem__, items), np.int64, len(items)), list(numbers))

    def met(self) -> list[Any]:
        """The values that some code refers to."""
        counts = np.bincount(self.codes.reshape(-1), minlength=len(self.values))
        return [self.values[code] for code in np.flatnonzero(counts).tolist()]

    def __getitem__(self, rows: Rows) -> "Coded":
        return Coded(self.codes[rows], self.values)


@dataclass(frozen=True)
class FeatureRows:
    """A sparse matrix in CSR form: row r has the features `ids[starts[r]:starts[r + 1]]`, each a *use*."""

    starts: Array
    ids: Array
    scales: Array | None  # their values; None where all are 1
    # What the ids stand for, until a vocabulary renumbers them: a list of distinct strings; or in data that serves only
    # one query, `Spans` with a string for each use.
    names: Any = ()
    # A cache of the kernels' arguments for multiplying these rows by sparse weights; see runtime/sparse.py.
    products: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def counts(self) -> Array:
        """The number of features in each row."""
        return np.diff(self.starts)

    @property
    def values(self) -> Array:
        """The value of each entry of `ids`."""
        return np.ones(len(self.ids), np.float32) if self.scales is None else self.scales

    def __getitem__(self, rows: Rows) -> "FeatureRows":
        entries = rows_of(self.starts, rows)
        scales = None if self.scales is None else self.scales[entries]
        counts = self.starts[1:][rows] - self.starts[:-1][rows]
        return FeatureRows(ops.starts(counts), self.ids[entries], scales, self.names)


def rows_of(starts: Array, segments: Rows) -> Rows:
    """The rows of the chosen segments, where segment s has the rows from `starts[s]` up to `starts[s + 1]`."""
    if isinstance(segments, slice):
        return slice(starts[segments.start], starts[segments.stop])
    counts = starts[segments + 1] - (firsts := starts[segments])
    rows: Array = (firsts - ops.starts(counts)[:-1]).repeat(counts)
    rows += np.arange(len(rows))
    return rows


@dataclass(frozen=True)
class Origin:
    """Where samples came from, for messages."""

    file: str | None = None
    lines: Sequence[int] | None = None  # where each sample starts
    line_per_row: bool = False  # whether each row of a sample has a line of its own, as in CoNLL
    first: int = 0  # the number of the first sample here, if these are a later chunk of the file

    def of(self, sample: int, row: int = 0) -> str:
        """Names a sample, as in "a.txt:7: sample 1". `row` picks the line, in a format with a line for each row."""
        line = "" if self.lines is None else f":{self.lines[sample - self.first] + row * self.line_per_row}"
        return f"{self.file}{line}: sample {sample}" if self.file else f"sample {sample}"

    @property
    def prefix(self) -> str:
        """The file's name and a colon, to start a message; empty for data in memory."""
        return f"{self.file}: " if self.file else ""


@dataclass(eq=False, repr=False)
class Dataset:
    """Samples, checked against a model and packed into flat columns. `Model.read` makes one.

    `len` counts the samples, and indexing by a slice or a list of numbers gives a `Dataset` of those.
    """

    fields: tuple[Field, ...]
    columns: dict[str, Any]  # an array, Coded or FeatureRows for each input and output
    sizes: dict[str, Array]  # each size's value in each sample, [samples]
    numbers: Array  # each sample's number in its origin, [samples]
    origin: Origin
    packed_for: Any = None  # the declarations that it was checked against
    weights: Array | None = None  # of each sample in the loss
    prepared: Any = None  # a cache: these samples as the last model that used them encoded them
    unread: tuple[str, ...] = ()  # names in the data that the model does not read, for messages
    # Warnings of marks, such as "?", that were read as missing labels but that further training could learn.
    doubts: tuple[str, ...] = ()
    is_transient: bool = False  # whether it serves one query and is then dropped
    # For some real columns, the array and a bound on its entries' magnitude; see `magnitude`.
    magnitudes: dict[str, tuple[Array, float]] = field(default_factory=dict)
    # For each output whose column has ONE_OF, a row for each element: the indices of the members of its set, if it has
    # one. The sets of an `auto` domain are among its `Coded` values until they are encoded.
    label_sets: Mapping[str, FeatureRows] = field(default_factory=dict)
    _starts: dict[tuple[Extent, ...], Array] = field(default_factory=dict)  # the cache of `starts`

    def __len__(self) -> int:
        return len(self.numbers)

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} samples{f' from {self.origin.file}' if self.origin.file else ''}>"

    def __getitem__(self, samples: slice | Sequence[int] | Array) -> "Dataset":
        """The samples that a slice or a list of numbers picks."""
        chosen: Rows = np.atleast_1d(np.arange(len(self))[samples])
        if isinstance(samples, slice) and samples.step is None:
            start, stop, _ = samples.indices(len(self))
            chosen = slice(start, max(start, stop))
        columns = {f.name: self.columns[f.name][rows_of(self.starts(f.outer), chosen)] for f in self.fields}
        sizes = {name: size[chosen] for name, size in self.sizes.items()}
        weights = None if self.weights is None else self.weights[chosen]
        numbers = self.numbers[chosen]
        part = Dataset(self.fields, columns, sizes, numbers, self.origin, self.packed_for, weights, unread=self.unread)
        part.magnitudes = {name: (columns[name], self.magnitude(name)) for name in self.magnitudes if name in columns}
        for output in (f for f in self.fields if f.name in self.label_sets):
            if len((sets := self.label_sets[output.name][rows_of(self.starts(output.shape), chosen)]).ids):
                part.label_sets = {**part.label_sets, output.name: sets}
        return part

    def magnitude(self, name: str) -> float:
        """A bound on the absolute values in a real column, as packing found it; inf if none is known."""
        column, bound = self.magnitudes.get(name, (None, math.inf))
        return bound if column is self.columns[name] else math.inf  # it may have been replaced since

    def as_given(self, result: Array, kernels: Kernels) -> Array:
        """The result on the device if some of the data was given there, and otherwise on the host."""
        return kernels.place(result) if any(map(is_on_device, self.columns.values())) else to_host(result)

    @property
    def weight_of_each(self) -> Array:
        """Each sample's weight in the loss, [samples]; 1 by default."""
        return np.ones(len(self)) if self.weights is None else self.weights

    def weighted(self, weights: Any) -> "Dataset":
        """The same samples with these weights. Raises a DataError unless each has a finite one, 0 or more."""
        is_array = type(weights) is np.ndarray and weights.dtype.kind in "biuf" and weights.shape == (len(self),)
        if is_array and (((floats := weights.astype(np.float64)) >= 0) & (floats <= 1e300)).all():
            return dataclasses.replace(self, weights=floats, prepared=None)
        values = weights.tolist() if hasattr(weights, "tolist") else weights
        if not isinstance(values, list | tuple) or len(values) != len(self):
            found = f"there are {len(values)}" if isinstance(values, list | tuple) else f"this is {values!r:.40}"
            raise DataError(f"the weights must be a list of {len(self)} numbers, one a sample; {found}")
        for sample, value in enumerate(values):
            if not isinstance(value, numbers.Real) or not 0 <= value <= 1e300:  # type: ignore[operator]
                raise DataError(
                    f"{self.where(sample)}: its weight is {value!r:.40}; it must be a finite number, 0 or more"
                )
        return dataclasses.replace(self, weights=np.array(values, np.float64), prepared=None)

    def resized(
        self, columns: dict[str, Any], sizes: dict[str, Array], label_sets: Mapping[str, FeatureRows]
    ) -> "Dataset":
        """The same samples with other contents. The offsets that were cached for the old sizes are dropped."""
        return dataclasses.replace(self, columns=columns, sizes=sizes, label_sets=label_sets, _starts={})

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"prepared": None, "magnitudes": {}}

    def with_columns(self, fields: Sequence[Field], columns: dict[str, Any]) -> "Dataset":
        """The same samples with other fields and columns."""
        return replaced(self, fields=tuple(fields), columns=columns, prepared=None)

    def counts(self, shape: Sequence[Extent]) -> Array:
        """How many elements an array of this shape has in each sample."""
        if len(shape) == 1 and isinstance(shape[0], str):
            return self.sizes[shape[0]].copy()
        counts = np.ones(len(self), np.int64)
        for extent in shape:
            counts *= self.sizes[extent] if isinstance(extent, str) else extent
        return counts

    def starts(self, shape: tuple[Extent, ...]) -> Array:
        """Where each sample's elements start in a joined array of this shape, [samples + 1]."""
        if (starts := self._starts.get(shape)) is None:
            starts = self._starts[shape] = ops.starts(self.counts(shape))
        return starts

    def equal_sizes(self) -> tuple[Array, Array]:
        """Groups the samples by their sizes. Returns each group's first sample, rising, and each sample's group."""
        groups = np.zeros(len(self), np.int64)
        if not self.sizes:
            return groups[:1], groups
        for size in self.sizes.values():
            keys = groups * (ops.longest(size) + 1) + size
            _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)
        return np.sort(firsts), firsts.argsort().argsort()[groups]

    def shape_of(self, field: Field, sample: int) -> tuple[int, ...]:
        """The field's shape in one sample."""
        return tuple(int(self.sizes[e][sample]) if isinstance(e, str) else e for e in field.shape)

    def where(self, sample: int) -> str:
        """Names a sample for a message, with its file and line if it has them."""
        return self.origin.of(int(self.numbers[sample]))

    def where_element(self, field: Field, element: int) -> str:
        """Names an element of the joined column, such as "a.txt:7: sample 1: input x[3]"."""
        starts = self.starts(field.shape)
        sample = int(np.searchsorted(starts, element, "right")) - 1
        index = [int(i) for i in np.unravel_index(element - starts[sample], self.shape_of(field, sample))]
        place = self.origin.of(int(self.numbers[sample]), index[0] if index else 0)
        return f"{place}: {field.role} {field.name}{index or ''}"
