"""Adding the terms' tables up into one table over the arcs and their labels, and carrying its gradient back.

The constrained output, a tree or a matching, gives each *item* a *column*. Every other variable has a label for each
item. The *joint* table is [items of all samples, columns, labels], where the last axis runs row-major over the values
of all those variables, the outputs first. A *term* has a table with a row for each *instance*, or one that they share.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data import limits
from ebmdsl.inference.arc_factored.matrices import Matrices
from ebmdsl.inference.layout import Instances, Layout, Table
from ebmdsl.program.schema import Field


class _Placement(NamedTuple):
    """Where a term's table goes."""

    instances: Instances
    axes: list[int]  # for each of its variables, the index in `ArcAssembly.names`
    items: Array | slice | None  # of each instance: a slice if those are all items in order, and None for a constant


class ArcAssembly:
    """What a block's layout and terms alone decide."""

    def __init__(self, layout: Layout, terms: Sequence[Instances], output: Field) -> None:
        self.layout, self.output = layout, output
        others = [field for field in layout.fields.values() if field is not output]
        others.sort(key=lambda field: field.role != "output")
        self.names = [field.name for field in (output, *others)]
        self.starts, self.columns = layout.batch.data.starts(output.shape), layout.value_counts[output.name]
        self.counts = self.starts[1:] - self.starts[:-1]  # of each sample's items
        self.items = np.arange(self.starts[-1])
        self._widths = [max(layout.widths[name], 1) for name in self.names]
        self.shape = (len(self.items), self._widths[0], math.prod(self._widths[1:]))
        # How many settings the labels that are outputs have.
        self.output_labels = math.prod(w for w, f in zip(self._widths[1:], others, strict=True) if f.role == "output")
        self._placements = list(map(self._placement, terms))

    def _placement(self, instances: Instances) -> _Placement:
        axes = list(map(self.names.index, instances.term.variables))
        if not axes:
            return _Placement(instances, axes, None)
        items = self.starts.take(instances.samples) + instances.elements[0]
        return _Placement(instances, axes, slice(None) if np.array_equal(items, self.items) else items)

    def _along(self, axes: Sequence[int], rows: Array) -> Array:
        """An array [rows, a value for each of these variables], with an axis for every variable."""
        ordered = rows.transpose(0, *(1 + axes.index(axis) for axis in sorted(axes)))
        return ordered.reshape(len(rows), *(width if n in axes else 1 for n, width in enumerate(self._widths)))

    def assemble(self, tables: Sequence[Table]) -> tuple[Array, Array]:
        """The joint table, which may be a view of a term's; and the energy that each sample has in any case."""
        shape, dtype = (len(self.items), *self._widths), self.layout.batch.dtype
        limits.require_entries(f"the table of {' and '.join(self.names)}", self.layout.batch, *shape)
        offsets, parts = np.zeros(len(self.counts)), []
        for (instances, axes, items), table in zip(self._placements, tables, strict=True):
            values = to_host(table.values)
            values = values[None] if instances.term.shared else values
            if items is None:
                np.add.at(offsets, instances.samples, values)
            elif values.size:
                parts.append((self._along(axes, values), items))
        for axis, name in enumerate(self.names[1:], 1):
            if (counts := self.layout.value_counts[name]).min() < self._widths[axis]:
                is_padding = np.arange(self._widths[axis]) >= counts.repeat(self.counts)[:, None]
                parts.append((self._along([axis], np.where(is_padding, np.inf, 0).astype(dtype)), slice(None)))
        # The smallest first, so that the fewest sums have the joint table's size.
        whole = sorted((values for values, items in parts if isinstance(items, slice)), key=np.size)
        joint = functools.reduce(np.add, whole or [np.zeros((), dtype)])
        if joint.shape != shape or len(whole) < len(parts):
            joint = np.broadcast_to(joint, shape).copy()
        for values, items in parts:
            if not isinstance(items, slice):
                np.add.at(joint, items, values)
        return joint.reshape(self.shape), offsets

    def summed_to(self, axes: Sequence[int], joint: Array) -> Array:
        """An array shaped like the joint table, summed to [items, a value for each of these variables]."""
        summed = joint.reshape(len(joint), *self._widths)
        if len(axes) < len(self._widths):  # einsum is several times quicker than `sum` along short axes
            return np.asarray(np.einsum(summed, range(summed.ndim), [0, *(1 + axis for axis in axes)]))
        return summed.transpose(0, *(1 + axis for axis in axes))

    def table_gradients(self, tables: Sequence[Table], joint: Array, offsets: Array) -> list[Table]:
        """Each term's gradient, given those of the results of `assemble`."""
        found: list[Array] = []
        for (instances, axes, items), table in zip(self._placements, tables, strict=True):
            rows = offsets[instances.samples] if items is None else self.summed_to(axes, joint)[items]
            rows = rows.sum(0) if instances.term.shared else rows
            gradient = np.asarray(rows, order="C") if table.values.size else np.zeros(table.values.shape)
            is_taken = any(np.may_share_memory(gradient, other) for other in found)  # the caller may add to each
            found.append(gradient.copy() if is_taken else gradient)
        return [Table(self.layout.batch.real(gradient)) for gradient in found]

    def matrices(self, energies: Array) -> Matrices:
        """The samples' matrices, from an energy for each item and column."""
        return Matrices(energies.astype(np.float64, copy=False), self.starts, self.columns)

    def given(self, name: str) -> Array:
        """A variable's label for each item, which is negative where the data gives none."""
        return self.layout.by_element(name, self.layout.given)

    @functools.cached_property
    def given_choices(self) -> tuple[Array, Array] | None:
        """Each item's column and label in the joint table, if the data gives them all."""
        if (self.layout.given < 0).any():
            return None
        labels = np.zeros(len(self.items), np.int64)
        for name, width in zip(self.names[1:], self._widths[1:], strict=True):
            labels = labels * width + self.given(name)
        return self.given(self.output.name).astype(np.int64), labels

    def allowed(self) -> Array:
        """Whether each entry of the joint table agrees with the given labels."""
        masks = []
        for axis, (name, width) in enumerate(zip(self.names, self._widths, strict=True)):
            masks.append(self._along([axis], self.layout.agreeing(self.layout.positions[name], width)))
        return np.asarray(functools.reduce(np.logical_and, masks)).reshape(self.shape)

    def by_position(self, columns: Array, labels: Array) -> Array:
        """A configuration as an `Outcome` has it, from each item's column and label in the joint table."""
        if len(self.names) == 1:
            return columns
        found = np.empty(self.layout.size, np.int64)
        for name, values in zip(self.names, (columns, *np.unravel_index(labels, self._widths[1:])), strict=True):
            found[self.layout.positions[name]] = values
        return found

    def choices_of(self, configuration: Array) -> tuple[Array, Array]:
        """The inverse of `by_position`."""
        columns, *others = (self.layout.by_element(name, configuration) for name in self.names)
        return columns, np.ravel_multi_index(others, self._widths[1:]) if others else np.zeros_like(columns)
