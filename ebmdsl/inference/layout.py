"""The discrete variables of a batch in one row, and the tables of energies that apply to them.

An *element* is one entry of a variable's array, and its *position* is its index in the row. A *term* is a part of a
factor that reads a fixed list of variables, one in each *slot*, and an *instance* is one place where it applies.
"""

import copy
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, is_on_device
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import Extremes
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import MISSING, ONE_OF, Dataset, FeatureRows
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.inference.stencils import Listing, Stencil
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


class Instances:
    """The places where a term applies.

    `samples` has the sample of each of the `count` instances. `elements` has, for each of the term's variables, the
    element that each instance reads, row-major within the sample. `sums` has the kinds of summand of each long sum.
    """

    stencil: Stencil | None = None  # of the elements, if the term has one
    of_each_sample: "Instances | None" = None  # those of the first sample, if all others are known to have the same

    def __init__(
        self, term: Term, samples: Array, elements: Sequence[Array], sums: Sequence[Sequence[Summands]] = ()
    ) -> None:
        self.term, self.samples, self.elements, self.sums, self.count = term, samples, elements, sums, len(samples)

    def with_term(self, term: Term) -> "Instances":
        """The same places, for another term."""
        instances = copy.copy(self)
        instances.term = term
        return instances


class StencilInstances(Instances):
    """Instances that follow from a stencil. They are listed only if something asks for `samples` or `elements`."""

    stencil: Stencil

    def __init__(self, term: Term, stencil: Stencil) -> None:
        self.term, self.stencil, self.sums, self.count = term, stencil, (), stencil.count

    @functools.cached_property
    def samples(self) -> Array:  # type: ignore[override]
        return self.stencil.samples

    @functools.cached_property
    def elements(self) -> Sequence[Array]:  # type: ignore[override]
        return [self.stencil.listed([slot])[:, 0] for slot in range(len(self.term.variables))]


class RepeatedInstances(Instances):
    """Instances that are the same in each of some samples. They are listed for all only if something asks."""

    of_each_sample: Instances

    def __init__(self, first: Instances, samples: int) -> None:
        self.term, self.of_each_sample, self.count, self._copies = first.term, first, first.count * samples, samples

    @functools.cached_property
    def samples(self) -> Array:  # type: ignore[override]
        return np.arange(self._copies).repeat(self.of_each_sample.count)

    @functools.cached_property
    def elements(self) -> Sequence[Array]:  # type: ignore[override]
        return [np.tile(elements, self._copies) for elements in self.of_each_sample.elements]

    @functools.cached_property
    def sums(self) -> Sequence[Sequence[Summands]]:  # type: ignore[override]
        return [list(map(self._repeated, kinds)) for kinds in self.of_each_sample.sums]

    def _repeated(self, summands: Summands) -> Summands:
        instances = np.add.outer(np.arange(self._copies) * self.of_each_sample.count, summands.instances)
        elements = [np.tile(each, self._copies) for each in summands.elements]
        table = np.tile(summands.table, (self._copies, *[1] * len(summands.variables)))
        return Summands(summands.variables, instances.reshape(-1), elements, table)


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

    def pull_back(self, cotangent: Array) -> "Table":
        """The gradient for the values and any weights, from that for `written_out`."""
        if self.weights is None:
            return Table(cotangent)
        by_instance = ops.times(cotangent, self.values).sum(tuple(range(1, cotangent.ndim)))
        return Table(ops.times(cotangent.T, self.weights).T.sum(0), by_instance)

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

    Sample n has the positions from `starts[n]` to `starts[n + 1]`. `order` lists the variables, each with the axis
    whose elements are to be consecutive; None stands for the last. Each array is made when it is first asked for.
    """

    def __init__(self, batch: Batch, order: VariableOrder) -> None:
        self.batch, self._order = batch, order
        self.fields = {name: batch.vocabulary.schema.field(name) for name, _ in order}
        # With a single variable in row-major order, each element's position is its own index.
        self._is_one_row = len(order) == 1 and _runs_along_last(self.fields[order[0][0]], order[0][1])

    @functools.cached_property
    def starts(self) -> Array:
        """Each sample's first position, and then `size`."""
        lengths = np.zeros(self.batch.count, np.int64)
        for field in self.fields.values():
            lengths += self.batch.data.counts(field.shape)
        return ops.starts(lengths)

    @functools.cached_property
    def size(self) -> int:
        """The number of positions."""
        return int(self.starts[-1])

    @functools.cached_property
    def value_counts(self) -> dict[str, Array]:
        """Each variable's number of values in each sample."""
        return {name: self._value_counts(field) for name, field in self.fields.items()}

    @functools.cached_property
    def widths(self) -> dict[str, int]:
        """The largest of each variable's `value_counts`."""
        return {name: int(counts.max(initial=0)) for name, counts in self.value_counts.items()}

    @functools.cached_property
    def positions(self) -> dict[str, Array]:
        """The positions of each variable's elements."""
        positions, firsts = {}, self.starts[:-1]
        for name, axis in self._order:
            positions[name] = self._place(self.fields[name], axis, firsts)
            firsts = firsts + self.batch.data.counts(self.fields[name].shape)
        return positions

    @functools.cached_property
    def given(self) -> Array:
        """The label that the data gives each position, which is negative where there is none, and ONE_OF for a set."""
        given = np.full(self.size, MISSING, np.int32)
        for name, field in self.fields.items():
            if field.role == "output":
                given[slice(None) if self._is_one_row else self.positions[name]] = self.batch.column(name).reshape(-1)
        return given

    @property
    def has_sets(self) -> bool:
        """Whether some labels may be sets of allowed values."""
        return bool(self.batch.data.label_sets)

    @property
    def is_labelled(self) -> Array:
        """For each position, whether the data gives it a label or a set of them."""
        return np.asarray((self.given >= 0) | (self.given == ONE_OF))

    @functools.cached_property
    def sets(self) -> FeatureRows:
        """A row for each position, with the members of its set of labels if it has one."""
        positions, members = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)]
        for name, sets in self.batch.data.label_sets.items():
            positions.append(self.positions[name].repeat(sets.counts))
            members.append(sets.ids)
        joined = np.concatenate(positions)
        starts = ops.starts(np.bincount(joined, minlength=self.size))
        return FeatureRows(starts, np.concatenate(members)[np.argsort(joined, kind="stable")], None)

    def agreeing(self, positions: Array, width: int, labels: Array | None = None) -> Array:
        """[positions, width]: whether each value agrees with the label there. All agree with a missing one.

        `labels` may stand in for `given`, with ONE_OF only where that has it.
        """
        given = (self.given if labels is None else labels).take(positions)
        agrees = np.zeros((len(given), width), bool)
        known = np.flatnonzero((given >= 0) & (given < width))
        agrees[known, given[known]] = True
        agrees[(given < 0) & (given != ONE_OF)] = True
        if self.has_sets:
            rows = np.flatnonzero(given == ONE_OF)
            sets = self.sets[positions[rows]]
            agrees[rows.repeat(sets.counts)[sets.ids < width], sets.ids[sets.ids < width]] = True
        return agrees

    def repeated(self, count: int) -> "Layout":
        """The layout of `count` copies of the batch. Its own batch holds only their labels."""
        data, outputs = self.batch.data, [field for field in self.fields.values() if field.role == "output"]
        copies = data.with_columns(outputs, data.columns)[np.tile(np.arange(len(data)), count)]
        return Layout(dataclasses.replace(self.batch, data=copies), self._order)

    def relabelled(self, data: Dataset) -> "Layout":
        """The layout of the same samples with the labels of `data`."""
        return Layout(dataclasses.replace(self.batch, data=data), self._order)

    def with_candidates(self, counts: Mapping[str, int]) -> "Layout":
        """A layout in which the variables in `counts` have that many values, of which the first are the given ones."""
        layout = Layout(self.batch, self._order)
        if self.has_sets:
            is_drawn = self._by_position([name in counts for name in self.fields], bool).repeat(self.sets.counts)
            members = np.where(is_drawn, ops.ordinals(self.sets.counts), self.sets.ids)
            layout.sets = FeatureRows(self.sets.starts, members, None)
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
        return self._by_position([self.value_counts[name] for name in self.fields], np.int64)

    @functools.cached_property
    def is_output(self) -> Array:
        """For each position, whether it belongs to an output rather than a latent."""
        return self._by_position([field.role == "output" for field in self.fields.values()], bool)

    def _by_position(self, values: Sequence[Array | bool], dtype: DTypeLike) -> Array:
        """Spreads a value for each variable, which may differ by sample, over that variable's positions."""
        table, lengths = (np.empty((self.batch.count, len(values)), kind) for kind in (dtype, np.int64))
        for n, field in enumerate(self.fields.values()):
            table[:, n], lengths[:, n] = values[n], self.batch.data.counts(field.shape)
        return table.reshape(-1).repeat(lengths.reshape(-1))

    def by_element(self, name: str, rows: Array) -> Array:
        """A variable's rows, in the order of its elements, out of a host array with a row for each position."""
        return rows if self._is_one_row else rows.take(self.positions[name], axis=0)

    def locate(self, name: str, samples: Array, elements: Array) -> Array:
        """The positions of these elements of a variable, each counted row-major within its sample."""
        firsts = self.batch.data.starts(self.fields[name].shape)
        places = np.asarray(firsts.take(samples) + elements)
        return places if self._is_one_row else self.positions[name].take(places)

    def at_each_element(self, term: Term) -> Instances:
        """An instance of a term that reads one variable, at each element of that."""
        counts = self.batch.data.counts(self.fields[term.variables[0]].shape)
        return Instances(term, ops.segment_ids(counts), [ops.ordinals(counts)])

    def positions_of(self, instances: Instances, slot: int) -> Array:
        """For each instance, the position of the variable that the term reads in this slot."""
        return self.locate(instances.term.variables[slot], instances.samples, instances.elements[slot])

    def scopes_of(self, instances: Instances) -> Listing | Stencil:
        """The positions that each instance reads: as a stencil if it has one, and its variables lie row-major."""
        names, data = instances.term.variables, self.batch.data
        if instances.stencil is None or any(
            n in names and not _runs_along_last(self.fields[n], a) for n, a in self._order
        ):
            return Listing(instances.samples, np.array([self.positions_of(instances, n) for n in range(len(names))]).T)
        firsts = np.cumsum([self.starts[:-1], *(data.counts(field.shape) for field in self.fields.values())], 0)
        return instances.stencil.shifted(firsts[[list(self.fields).index(name) for name in names]].T)

    def allowed_by_labels(self, instances: Instances, shape: tuple[int, ...]) -> Array:
        """Which entries of each instance's table, of this shape, agree with the given labels."""
        allowed = np.ones((len(instances.samples), *shape), bool)
        for slot, width in enumerate(shape[: len(instances.elements)]):
            positions = self.positions_of(instances, slot)
            agrees = self.agreeing(positions, width)
            if len(missing := np.flatnonzero(self.given.take(positions) < 0)):
                agrees[missing] &= np.arange(width) < self.counts[positions[missing], None]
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
        has_set = (given == ONE_OF).any(0)
        patterns = np.where(given >= 0, given, -1 - self.counts.take(positions))[:, ~is_labelled & ~has_set]
        for pattern in set(map(tuple, patterns.T.tolist())):
            allowed[tuple(label if label >= 0 else slice(-1 - label) for label in pattern)] = True
        for scope in {tuple(map(self._agreeing_values, scope)) for scope in positions[:, has_set].T.tolist()}:
            allowed[np.ix_(*scope)] = True
        return allowed

    def _agreeing_values(self, position: int) -> Sequence[int]:
        if (label := self.given.item(position)) == ONE_OF:
            return tuple(self.sets.ids[self.sets.starts[position] : self.sets.starts[position + 1]].tolist())
        return (label,) if label >= 0 else range(self.counts[position])


class FactorTables(NamedTuple):
    """An energy as a sum of tables over a layout's variables: a table for each term."""

    layout: Layout
    terms: Sequence[Instances]
    tables: Sequence[Table]
