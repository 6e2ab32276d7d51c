"""The discrete variables of a batch in one row, and the tables of energies that apply to them.

An *element* is one entry of a variable's array, and its *position* is its index in the row. A *term* is a part of a
factor that reads a fixed list of variables, one in each *slot*, and an *instance* is one place where it applies.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, is_on_device
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import Extremes
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import MISSING
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.program.program import Term, VariableOrder
from ebmdsl.program.schema import Field

# For each discrete variable, the most values that it has in any of some samples.
Widths = Mapping[str, int]


def known_widths(vocabulary: Vocabulary) -> dict[str, int]:
    """The widths that need no data. It omits a variable whose number of values each sample gives, or whose `auto`
    domain has not yet been learned."""
    schema, widths = vocabulary.schema, {}
    for field in schema.discrete:
        if field.kind == "label" and (vocabulary.is_learned or schema.domain(field.values).values):
            widths[field.name] = len(vocabulary.labels(field.values))
        elif isinstance(field.values, int):
            widths[field.name] = field.values
    return widths


def widths_in(batch: Batch) -> dict[str, int]:
    """The `widths` that a layout of this batch would have."""
    widths = known_widths(batch.vocabulary)
    for field in batch.vocabulary.schema.discrete:
        if field.name not in widths:
            widths[field.name] = int(batch.size(str(field.values)).max(initial=0))
    return widths


@dataclass(frozen=True)
class Summands:
    """One kind of summand in a term's sum of integers, which reads too many variables for one table."""

    variables: tuple[str, ...]
    instances: Array  # [summands]: the instance whose sum each belongs to
    elements: Sequence[Array]  # for each of the variables, [summands]: the element that each reads
    table: Array  # [summand, a label for each variable]


@dataclass(frozen=True)
class Instances:
    """The places where a term applies. Each array is [instances]."""

    term: Term
    samples: Array
    elements: Sequence[Array]  # for each of the term's variables, row-major within the sample
    sums: Sequence[Sequence[Summands]] = ()  # for each of the term's long sums, its kinds of summand


@dataclass(frozen=True)
class Table:
    """A term's energies, or their gradient."""

    values: Array  # [instances, a label for each variable], without the first axis if the instances share it
    weights: Array | None = None  # each instance's multiple of shared values

    def scaled(self, scale: float) -> "Table":
        """This table times a number."""
        return self if scale == 1 else Table(scale * self.values, self.weights)

    def written_out(self) -> Array:
        """The values times the weights, if it has any, with an axis of instances in front."""
        if self.weights is None:
            return self.values
        return as_array(ops.times(self.weights.reshape(-1, *[1] * self.values.ndim), self.values))

    @functools.cached_property
    def least(self) -> float:
        """The minimum of the values; NaN if any is."""
        return float(self.values.min()) if self.values.size else np.inf

    @functools.cached_property
    def extremes(self) -> Extremes:
        """Those of the values."""
        return Extremes.of(self.values, self.least)

    @functools.cached_property
    def weight_extremes(self) -> Extremes:
        """Those of the weights, which are 1 if there are none."""
        return Extremes(1, 1, 1, 1) if self.weights is None else Extremes.of(self.weights)

    @property
    def is_finite(self) -> bool:
        """Whether no value or weight is inf or NaN."""
        return self.extremes.is_finite and self.weight_extremes.is_finite


def measure_on_device(tables: Sequence[Table]) -> None:
    """Fills in the cached extremes of the tables that are on a device, with one wait for all. Others stay lazy."""
    wanted = [
        (table, name, array)
        for table in tables
        for name, array in (("extremes", table.values), ("weight_extremes", table.weights))
        if array is not None and is_on_device(array) and array.dtype.kind == "f"
    ]
    if not wanted:
        return
    from ebmdsl.backends.cuda.extremes import extremes_on_device

    for (table, name, _), extremes in zip(wanted, extremes_on_device([array for *_, array in wanted]), strict=True):
        vars(table).update({name: extremes, "least": extremes.least} if name == "extremes" else {name: extremes})


def _runs_along_last(field: Field, axis: int | None) -> bool:
    return axis is None or axis == len(field.shape) - 1


class Layout:
    """The position of every element of every discrete variable in a batch.

    Sample n has the positions from `starts[n]` to `starts[n + 1]`. `positions[name]` has those of a variable's
    elements, and `given` the label at each position, which is negative where there is none.

    `order` lists the variables, each with the axis whose elements are to be consecutive; None stands for the last.
    `value_counts[name]` has a variable's number of values in each sample, and `widths[name]` the largest of those.
    """

    def __init__(self, batch: Batch, order: VariableOrder) -> None:
        self.batch, self._order = batch, order
        data, schema = batch.data, batch.vocabulary.schema
        self.fields = {name: schema.field(name) for name, _ in order}
        lengths = np.zeros(batch.count, np.int64)
        for field in self.fields.values():
            lengths += data.counts(field.shape)
        self.starts = ops.starts(lengths)
        self.size = int(self.starts[-1])
        self.value_counts = {name: self._value_counts(field) for name, field in self.fields.items()}
        self.widths = {name: int(counts.max(initial=0)) for name, counts in self.value_counts.items()}
        self.given = np.full(self.size, MISSING, np.int32)
        self.positions: dict[str, Array] = {}
        # With a single variable in row-major order, each element's position is its own index.
        self._is_one_row = len(order) == 1 and _runs_along_last(self.fields[order[0][0]], order[0][1])
        firsts = self.starts[:-1]
        for name, axis in order:
            field = self.fields[name]
            self.positions[name] = self._place(field, axis, firsts)
            firsts = firsts + data.counts(field.shape)
            if field.role == "output":
                self.given[slice(None) if self._is_one_row else self.positions[name]] = batch.column(name).reshape(-1)

    def repeated(self, count: int) -> "Layout":
        """The layout of `count` copies of the batch. Its own batch holds only their labels."""
        data, outputs = self.batch.data, [field for field in self.fields.values() if field.role == "output"]
        copies = data.with_columns(outputs, data.columns)[np.tile(np.arange(len(data)), count)]
        return Layout(dataclasses.replace(self.batch, data=copies), self._order)

    def with_candidates(self, counts: Mapping[str, int]) -> "Layout":
        """A layout in which the variables in `counts` have that many values, of which the first is the given one."""
        layout = Layout(self.batch, self._order)
        for name, count in counts.items():
            layout.value_counts[name], layout.widths[name] = np.full(self.batch.count, count), count
            layout.given[self.positions[name]] = np.minimum(self.given[self.positions[name]], 0)
        return layout

    def _value_counts(self, field: Field) -> Array:
        assert field.values is not None
        count = self.batch.label_count(str(field.values)) if field.kind == "label" else field.values
        return self.batch.data.counts([count])

    def _place(self, field: Field, axis: int | None, firsts: Array) -> Array:
        """The positions of a variable's elements, given its first position in each sample."""
        data = self.batch.data
        if self._is_one_row:
            return np.arange(self.size)
        counts = data.counts(field.shape)
        element, sample = ops.ordinals(counts), ops.segment_ids(counts)
        if axis is not None and not _runs_along_last(field, axis):  # the linked axis must run fastest
            length, inner = (data.counts([field.shape[axis]])[sample], data.counts(field.shape[axis + 1 :])[sample])
            outer, last = np.divmod(element, inner)
            first, step = np.divmod(outer, length)
            element = (first * inner + last) * length + step
        return np.asarray(firsts[sample] + element)

    @functools.cached_property
    def counts(self) -> Array:
        """The number of values at each position."""
        counts = np.zeros(self.size, np.int64)
        for name, field in self.fields.items():
            counts[self.positions[name]] = np.repeat(self.value_counts[name], self.batch.data.counts(field.shape))
        return counts

    @functools.cached_property
    def is_output(self) -> Array:
        """For each position, whether it belongs to an output rather than a latent."""
        marks = np.zeros(self.size, bool)
        for name, field in self.fields.items():
            marks[self.positions[name]] = field.role == "output"
        return marks

    def locate(self, name: str, samples: Array, elements: Array) -> Array:
        """The positions of these elements of a variable, each counted row-major within its sample."""
        firsts = self.batch.data.starts(self.fields[name].shape)
        places = np.asarray(firsts.take(samples) + elements)
        return places if self._is_one_row else self.positions[name].take(places)

    def positions_of(self, instances: Instances, slot: int) -> Array:
        """For each instance, the position of the variable that the term reads in this slot."""
        return self.locate(instances.term.variables[slot], instances.samples, instances.elements[slot])

    def allowed_by_labels(self, instances: Instances, shape: tuple[int, ...]) -> Array:
        """Which entries of each instance's table, of this shape, agree with the given labels."""
        allowed = np.ones((len(instances.samples), *shape), bool)
        for slot, width in enumerate(shape[: len(instances.elements)]):
            positions, labels = self.positions_of(instances, slot), np.arange(width)
            given = self.given.take(positions)
            known, missing = np.flatnonzero((given >= 0) & (given < width)), np.flatnonzero(given < 0)
            agrees = np.zeros((len(given), width), bool)
            agrees[known, given[known]] = True
            if len(missing):
                agrees[missing] = labels < self.counts[positions[missing], None]
            allowed &= np.expand_dims(agrees, tuple(1 + other for other in range(len(shape)) if other != slot))
        return allowed

    def allowed_anywhere(self, instances: Instances, shape: tuple[int, ...]) -> Array:
        """Which entries of a table that the instances share agree with the given labels in at least one of them."""
        allowed, slots = np.zeros(shape, bool), range(len(instances.elements))
        positions = np.array([self.positions_of(instances, slot) for slot in slots], np.int64)
        positions = positions.reshape(len(slots), len(instances.samples))
        given = self.given.take(positions)
        is_labelled = (given >= 0).all(0)
        if is_labelled.any():
            allowed[tuple(given[:, is_labelled])] = True
        # A missing label allows each of its variable's n values; it is written as -1 - n.
        patterns = np.where(given >= 0, given, -1 - self.counts.take(positions))[:, ~is_labelled]
        for pattern in set(map(tuple, patterns.T.tolist())):
            allowed[tuple(label if label >= 0 else slice(-1 - label) for label in pattern)] = True
        return allowed


class FactorTables(NamedTuple):
    """An energy as a sum of tables over a layout's variables: a table for each term."""

    layout: Layout
    terms: Sequence[Instances]
    tables: Sequence[Table]
