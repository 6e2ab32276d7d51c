"""Each discrete element's energies given the labels of all the others, read from the tables that hold it.

The energy is a sum of *terms*. A term has a table with an axis for each of its *slots*, the variables that it reads,
and an *instance* for each place where it applies. *Cotangents* are gradients for the tables.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.layout import FactorTables, Instances, Layout, Table


class _Rows(NamedTuple):
    """The rows of one term's table along one slot, with the other slots at their labels."""

    name: str  # of the variable in that slot
    instances: Array  # [rows]
    entries: Array  # [rows, values]: indices into the flat table
    targets: Array  # [rows, values]: and into the variable's flat array of conditional energies


class TableRows:
    """Where the conditional energies lie in some terms' tables. Every element must have a single label."""

    def __init__(self, factors: FactorTables) -> None:
        self._layout = layout = factors.layout
        self._rows = [_rows_of(layout, *pair) for pair in zip(factors.terms, factors.tables, strict=True)]

    def energies(self, terms: Sequence[Instances], tables: Sequence[Table]) -> dict[str, Array]:
        """For each variable, [elements, values]: the sum of the entries that read the element at each value."""
        layout, batch = self._layout, self._layout.batch
        found = {
            name: batch.kernels.arrays.zeros((len(positions), layout.widths[name]), batch.dtype)
            for name, positions in layout.positions.items()
        }
        for instances, table, slots in zip(terms, tables, self._rows, strict=True):
            for rows in slots:
                entries = _picked(table.values.reshape(-1), rows.entries)
                if table.weights is not None:
                    entries = ops.times(entries, _picked(table.weights, rows.instances)[:, None])
                _add_at(found[rows.name], rows.targets, entries)
            if not slots and not table.is_finite:  # a term that reads no variable can still forbid a sample
                self._forbid(found, instances, table)
        return found

    def _forbid(self, energies: Mapping[str, Array], instances: Instances, table: Table) -> None:
        batch = self._layout.batch
        is_inf = np.broadcast_to(batch.fetch(table.written_out()) == np.inf, instances.samples.shape)
        offsets = np.where(np.bincount(instances.samples, is_inf, batch.count) > 0, np.inf, 0)
        for name, rows in energies.items():
            rows += batch.real(offsets.repeat(batch.data.counts(self._layout.fields[name].shape)))[:, None]

    def table_gradients(self, tables: Sequence[Table], cotangents: Mapping[str, Array]) -> list[Table]:
        """The gradient for each table, given that for the result of `energies`."""
        gradients = []
        for table, slots in zip(tables, self._rows, strict=True):
            of_values = ops.zeros(table.values, table.values.shape)
            of_weights = None if table.weights is None else ops.zeros(table.weights, table.weights.shape)
            for rows in slots:
                shares = _picked(cotangents[rows.name].reshape(-1), rows.targets)
                if table.weights is not None and of_weights is not None:
                    entries = _picked(table.values.reshape(-1), rows.entries)
                    _add_at(of_weights, rows.instances, ops.times(shares, entries).sum(1))
                    shares = ops.times(shares, _picked(table.weights, rows.instances)[:, None])
                _add_at(of_values, rows.entries, shares)
            gradients.append(Table(of_values, of_weights))
        return gradients


def _rows_of(layout: Layout, instances: Instances, table: Table) -> list[_Rows]:
    """The rows for each slot. An element that an instance reads in several slots has one row, along their diagonal."""
    names, numbers = instances.term.variables, np.arange(instances.count)
    shape = table.values.shape[table.values.ndim - len(names) :]
    strides = [math.prod(shape[slot + 1 :]) for slot in range(len(names))]
    positions = [layout.positions_of(instances, slot) for slot in range(len(names))]
    labels = [layout.given.take(at).astype(np.int64) for at in positions]
    at_labels = numbers * (0 if instances.term.shared else math.prod(shape))
    at_labels = at_labels + sum(label * stride for label, stride in zip(labels, strides, strict=True))
    found = []
    for slot, name in enumerate(names):
        is_same = np.array([at == positions[slot] for at in positions])
        kept = numbers[~is_same[:slot].any(0)]
        values, steps = np.arange(layout.widths[name]), (np.array(strides) @ is_same)[kept, None]
        entries = at_labels[kept, None] + (values - labels[slot][kept, None]) * steps
        elements = layout.batch.data.starts(layout.fields[name].shape)[instances.samples] + instances.elements[slot]
        found.append(_Rows(name, kept, entries, elements[kept, None] * len(values) + values))
    return found


def _picked(flat: Array, indices: Array) -> Array:
    return ops.gather(flat, to_device(flat, indices))


def _add_at(target: Array, indices: Array, values: Array) -> None:
    ops.add_at(target.reshape(-1), to_device(target, indices).reshape(-1), values.reshape(-1))
