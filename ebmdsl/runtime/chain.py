"""The chain plan at run time: every variable of a sample in one row, and the tables added into place.

Variables that no factor joins are neighbours without a link, so the same kernels serve single variables,
chains, and graphs in several pieces.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.kernels.interface import NO_LINK, Array, Chains
from ebmdsl.runtime import ops
from ebmdsl.runtime.batch import Batch
from ebmdsl.runtime.dataset import MISSING
from ebmdsl.runtime.program import Term
from ebmdsl.runtime.schema import Field


@dataclass(frozen=True)
class Instances:
    """Where a term applies."""

    term: Term
    samples: Array
    elements: Sequence[Array]  # for each of the term's variables, row-major within the sample


class ChainLayout:
    """The position of every element of every variable in a batch."""

    def __init__(self, batch: Batch, order: Sequence[tuple[str, int | None]]) -> None:
        self.batch = batch
        data, schema = batch.data, batch.vocabulary.schema
        self.fields = {name: schema.field(name) for name, _ in order}
        lengths = np.zeros(batch.count, np.int64)
        for field in self.fields.values():
            lengths += data.counts(field.shape)
        self.starts = ops.starts(lengths)
        self.size = int(self.starts[-1])
        self.value_counts = {name: self._value_counts(field) for name, field in self.fields.items()}
        self.labels = max([1, *(int(counts.max(initial=0)) for counts in self.value_counts.values())])
        self.given = np.full(self.size, MISSING, np.int32)
        self.positions: dict[str, Array] = {}
        firsts = self.starts[:-1]
        for name, axis in order:
            field = self.fields[name]
            self.positions[name] = self._place(field, axis, firsts, is_alone=len(order) == 1)
            firsts = firsts + data.counts(field.shape)
            if field.role == "output":
                self.given[self.positions[name]] = batch.column(name).reshape(-1)
        self.padding = self._padding()

    def _value_counts(self, field: Field) -> Array:
        assert field.values is not None
        count = self.batch.label_count(str(field.values)) if field.kind == "label" else field.values
        return self.batch.data.counts([count])

    def _place(self, field: Field, axis: int | None, firsts: Array, is_alone: bool) -> Array:
        data = self.batch.data
        in_order = axis is None or axis == len(field.shape) - 1
        if is_alone and in_order:
            return np.arange(self.size)
        counts = data.counts(field.shape)
        element, sample = ops.ordinals(counts), ops.owners(counts)
        if axis is not None and not in_order:  # the linked axis must run fastest
            length, inner = (data.counts([field.shape[axis]])[sample], data.counts(field.shape[axis + 1 :])[sample])
            outer, last = np.divmod(element, inner)
            first, step = np.divmod(outer, length)
            element = (first * inner + last) * length + step
        return np.asarray(firsts[sample] + element)

    def _padding(self) -> Array | None:
        """Marks the labels that a position lacks, where variables differ in their number of values."""
        if all((counts == self.labels).all() for counts in self.value_counts.values()):
            return None
        return np.asarray(np.arange(self.labels) >= self.labels_at()[:, None])

    def labels_at(self) -> Array:
        counts = np.zeros(self.size, np.int64)
        for name, field in self.fields.items():
            counts[self.positions[name]] = np.repeat(self.value_counts[name], self.batch.data.counts(field.shape))
        return counts

    def positions_of(self, instances: Instances, slot: int) -> Array:
        name = instances.term.variables[slot]
        firsts = self.batch.data.starts(self.fields[name].shape)
        return np.asarray(self.positions[name].take(firsts.take(instances.samples) + instances.elements[slot]))

    def allowed_by_labels(self, instances: Instances, shape: tuple[int, ...]) -> Array:
        """Which entries of each instance's table, of this shape, agree with the given labels."""
        allowed = np.ones((len(instances.samples), *shape), bool)
        for slot, width in enumerate(shape):
            positions = self.positions_of(instances, slot)
            given = self.given[positions, None]
            agrees = (given < 0) | (given == np.arange(width))
            if self.padding is not None:
                agrees &= ~self.padding[positions, :width]
            allowed &= np.expand_dims(agrees, tuple(1 + other for other in range(len(shape)) if other != slot))
        return allowed


class _Placement:
    """Adds one term's table to some rows of a stack of tables, and takes its gradient back."""

    def __init__(self, rows: Array, row_count: int, shared: bool) -> None:
        self.rows, self.shared = rows, shared
        is_increasing = _is_increasing(rows)
        self.distinct = is_increasing or np.bincount(rows).max() == 1
        self.covers_all = is_increasing and len(rows) == row_count

    def corner(self, stack: Array, table: Array) -> Array:
        """A table is narrower than the stack where its variables have fewer values than others."""
        return stack[(slice(None), *(slice(width) for width in table.shape[not self.shared :]))]

    def add(self, stack: Array, table: Array) -> None:
        corner = self.corner(stack, table)
        if self.covers_all:
            corner += table
        elif self.distinct:
            corner[self.rows] += table
        else:
            np.add.at(corner, self.rows, table)

    def gradient(self, stack: Array, table: Array) -> Array:
        corner = self.corner(stack, table)
        rows = corner if self.covers_all else corner.take(self.rows, axis=0)
        return ops.total(rows, (0,)) if self.shared else rows


class ChainAssembly:
    """How the tables of some terms add up to `Chains` and a constant for each sample."""

    def __init__(self, layout: ChainLayout, terms: Sequence[Instances]) -> None:
        self._layout = layout
        self._arities = [len(instances.elements) for instances in terms]
        rows = [layout.positions_of(i, -1) if i.elements else i.samples for i in terms]
        pairs = [n for n, arity in enumerate(self._arities) if arity == 2]
        all_shared = all(terms[n].term.shared for n in pairs)
        self._link_at, examples = _link_numbers(layout.size, [rows[n] for n in pairs], all_shared)
        for n in pairs:  # positions that share a link need it added up only once
            rows[n] = self._link_at.take(rows[n][examples.take(rows[n])])
        self._row_counts = (layout.batch.count, layout.size, int(np.count_nonzero(examples)))
        self._placements = [
            _Placement(rows[n], self._row_counts[arity], terms[n].term.shared) for n, arity in enumerate(self._arities)
        ]

    def assemble(self, tables: Sequence[Array]) -> tuple[Chains, Array]:
        layout = self._layout
        offsets, unary, links = (self._stack(arity, tables) for arity in range(3))
        if layout.padding is not None:
            unary = np.where(layout.padding, np.inf, unary)
        return Chains(layout.starts, unary, links, self._link_at, layout.given), offsets

    def table_gradients(self, tables: Sequence[Array], offsets: Array, unary: Array, links: Array) -> list[Array]:
        stacks = (offsets.astype(unary.dtype), unary, links)
        return [
            placement.gradient(stacks[arity], table)
            for arity, placement, table in zip(self._arities, self._placements, tables, strict=True)
        ]

    def _stack(self, arity: int, tables: Sequence[Array]) -> Array:
        shape = (self._row_counts[arity], *(self._layout.labels,) * arity)
        dtype = self._layout.batch.dtype if arity else np.float64
        parts = [(self._placements[n], tables[n]) for n, own in enumerate(self._arities) if own == arity]
        whole = next((n for n, (place, table) in enumerate(parts) if place.covers_all and table.shape == shape), None)
        if whole is None:
            stack = np.zeros(shape, dtype)
        else:
            table = parts.pop(whole)[1]
            stack = np.array(table, dtype, order="C", copy=True if parts else None)
        for placement, table in parts:
            placement.add(stack, table)
        return stack


def _is_increasing(numbers: Array) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all())


def _link_numbers(size: int, targets: Sequence[Array], all_shared: bool) -> tuple[Array, Array]:
    """The link table that leads into each position, and a mark on one position for each table.

    Positions share a table when the same shared terms apply to them.
    """
    link_at, examples = np.full(size, NO_LINK, np.int32), np.zeros(size, bool)
    if len(targets) == 1 and _is_increasing(targets[0]):  # the usual case, without the sorting out below
        link_at[targets[0]] = 0 if all_shared else np.arange(len(targets[0]))
        examples[targets[0][:1] if all_shared else targets[0]] = True
        return link_at, examples
    kinds = np.zeros(size, np.int64)
    for positions in targets:
        counts = np.bincount(positions, minlength=size)
        kinds = kinds * (counts.max(initial=0) + 1) + counts
        if kinds.max(initial=0) > 1:  # renumber without gaps, keeping 0 for no term at all
            kinds = (np.cumsum(np.bincount(kinds) > 0) - (kinds.min() == 0)).take(kinds)
    linked = np.flatnonzero(kinds)
    link_at[linked] = kinds.take(linked) - 1 if all_shared else np.arange(len(linked))
    chosen = np.zeros(link_at.max(initial=-1) + 1, np.int64)
    chosen[link_at.take(linked)] = linked
    examples[chosen] = True
    return link_at, examples
