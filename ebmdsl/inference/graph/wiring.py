"""Laying tables of energies out in the one flat array that the kernels read, and carrying its gradient back.

An *instance* is one application of a table to some variables. A *group* is a set of instances with tables of one shape:
a table each, or one that is *shared*, perhaps times a weight for each instance.

The kernels want each factor's variables distinct, its table exactly as large as their domains, and, for the sake of
loopy methods, no two factors on one scope. Most instances are like that: they are *plain*, and their tables are used as
they are. The others are *irregular*, and are added up entry by entry into new tables, of which equal sums of shared
tables need only one. Where *stencils* describe the groups, and prove that every factor is plain, no instance is listed.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, to_device
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.data.limits import MOST_ROWS
from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.inference.graph import regular
from ebmdsl.inference.graph.kernels.interface import (
    FactorStencil,
    GraphGradient,
    Graphs,
    StencilStructure,
    Structure,
    order_by_sample,
)
from ebmdsl.inference.layout import Table
from ebmdsl.inference.stencils import Listing, Stencil

_LEAST_VIEWED = 32  # instances in an average sample


@dataclass(frozen=True)
class Group:
    """Instances whose tables have one shape."""

    scopes: Listing | Stencil  # the variables that each reads, at least one; a stencil's domains must match `shape`
    shape: tuple[int, ...]  # of one instance's table
    shared: bool  # one table serves all instances
    weighted: bool = False  # that table comes with weights

    @property
    def variables(self) -> Array:
        """The variables of each instance: [instances, arity]."""
        return self.scopes.indices


@dataclass(frozen=True)
class _Irregular:
    """A *piece*: irregular instances of one group that read the same entries of their tables."""

    group: int  # the group's index
    instances: Array  # indices within the group
    scopes: Array  # [instances, distinct variables], sorted
    entries: Array  # for each configuration of the sorted scope, its flat index in an instance's table


@dataclass(frozen=True)
class _Factors:
    """Some factors of the finished graphs, all of one arity."""

    scopes: Listing | Stencil
    table_at: Array | None  # [factors]: where each table starts in the flat array; None for a stencil
    group: int | None = None  # the group whose weights they take; None for tables made from pieces
    instances: Array | slice | None = None  # which instances of that group they are


def distinct_rows(rows: Array) -> tuple[Array, Array]:
    """For rows of nonnegative integers: the index where each distinct row first occurs, and each row's *kind*.

    A kind is the number of a distinct row, from 0 up.
    """
    _, firsts, kinds = np.unique(_row_keys(rows), return_index=True, return_inverse=True)
    return firsts, kinds


def rows_by_kind(kinds: Array) -> list[Array]:
    """For each kind from 0 up, the numbers of the rows that have it."""
    return np.split(np.argsort(kinds, kind="stable"), np.cumsum(np.bincount(kinds)))[:-1]


def _row_keys(rows: Array) -> Array:
    """An int64 for each row, equal only for equal rows."""
    keys, span = np.zeros(len(rows), np.int64), 1
    for column in rows.T:
        if (width := int(column.max(initial=0)) + 1) * span >= 2**62:
            keys, span = np.unique(keys, return_inverse=True)[1], len(rows)
        if width * span >= 2**62:
            column, width = np.unique(column, return_inverse=True)[1], len(rows)
        keys, span = keys * width + column, span * width
    return keys


def _joined(parts: Iterator[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.int64), *parts])


def _repays_views(stencil: Stencil) -> bool:
    """Whether it reads no variable twice, and its samples are large enough for a step of Python each."""
    return stencil.count >= _LEAST_VIEWED * len(stencil.counts) and stencil.is_translation


def _require_numbers_fit(variables: int, slots: int) -> None:
    if max(variables, slots) > MOST_ROWS:
        problem = f"this graph has {variables:,} variables, which its factors read {slots:,} times"
        raise PlanError([Diagnostic(problem, None, f"the limit on each is {MOST_ROWS:,}")])


class Wiring:
    """Where each group's tables go in the one array of energies that the kernels read. No parameter affects it."""

    def __init__(self, starts: Array, counts: Array, groups: Sequence[Group], is_on_host: bool = False) -> None:
        """`starts` [samples + 1] delimits each sample's variables, and `counts` has each variable's number of values.

        A variable with no value gets one, with the energy inf. `is_on_host` promises that the array will be NumPy's.
        """
        self._groups, self._counts = groups, counts
        self._value_starts = ops.starts(np.maximum(counts, 1))
        self._impossible = self._value_starts[np.flatnonzero(counts == 0)]
        self._size = int(self._value_starts[-1])  # of the flat array so far; the unary energies come first
        self._runs: dict[int, slice] = {}  # by group, the slice of the array that takes its whole table
        # Each piece, with its entries' flat indices in its group's table and in the array.
        self._maps: list[tuple[_Irregular, Array, Array]] = []
        self._factors: list[_Factors] = []
        self._stencils: list[FactorStencil] = []
        self._strided: dict[int, Stencil] = {}  # by group, unary tables that are added through strided views
        pieces: list[_Irregular] = []
        listed = self._place_stencils(is_on_host)
        for number, is_plain in self._plain_instances(listed).items():
            pieces += self._pieces(number, np.flatnonzero(~self._place_whole(number, is_plain)))
        for arity in sorted({piece.scopes.shape[1] for piece in pieces}):
            self._place_pieces([piece for piece in pieces if piece.scopes.shape[1] == arity])
        self.structure = self._stencil_structure(starts) if self._stencils else self._listed_structure(starts)

    def _place_stencils(self, is_on_host: bool) -> list[int]:
        """Places the tables of the groups that need not be listed, and returns the numbers of the others."""
        joint = [group.scopes for group in self._groups if len(group.shape) > 1]
        stencils = [scopes for scopes in joint if isinstance(scopes, Stencil)]
        is_regular, listed = len(stencils) == len(joint) and regular.have_distinct_scopes(stencils), []
        for number, group in enumerate(self._groups):
            scopes, size = group.scopes, math.prod(group.shape)
            if isinstance(scopes, Stencil) and len(group.shape) > 1 and is_regular:
                self._stencils.append(FactorStencil(scopes, self._size, 0 if group.shared else size))
                self._factors.append(_Factors(scopes, None, number, slice(None)))
                self._runs[number] = slice(self._size, self._size + size * (1 if group.shared else scopes.count))
                self._size = self._runs[number].stop
            elif isinstance(scopes, Stencil) and len(group.shape) == 1 and scopes.is_consecutive:
                first = int(self._value_starts[scopes.first_indices[0]])
                self._runs[number] = slice(first, first + size * scopes.count)
            elif isinstance(scopes, Stencil) and len(group.shape) == 1 and is_on_host and _repays_views(scopes):
                self._strided[number] = scopes
            else:
                listed.append(number)
        return listed

    def _views(self, energies: Array, number: int) -> Iterator[tuple[slice, Array]]:
        """For each sample of a strided group: its instances, and their unary energies with an axis for each loop."""
        stencil, (size,) = self._strided[number], self._groups[number].shape
        starts, item = ops.starts(stencil.counts), energies.itemsize
        for n in np.flatnonzero(stencil.counts):
            first = energies[self._value_starts[stencil.firsts[n, 0]] :]
            view = as_strided(first, (*stencil.extents[n], size), (*stencil.steps[n, 0] * size * item, item))
            yield slice(starts[n], starts[n + 1]), view

    def _plain_instances(self, listed: Sequence[int]) -> dict[int, Array]:
        """For each of these groups, by its number, a mask of its plain instances."""
        scopes, plain = {n: np.sort(self._groups[n].variables, axis=1) for n in listed}, {}
        for n, scope in scopes.items():
            group = self._groups[n]
            tests = [
                self._counts.take(column) == width for column, width in zip(group.variables.T, group.shape, strict=True)
            ]
            plain[n] = np.logical_and.reduce([*tests, *(scope.T[1:] != scope.T[:-1])]) & all(group.shape)
        for arity in {scope.shape[1] for scope in scopes.values()} - {1}:
            numbers = [n for n, scope in scopes.items() if scope.shape[1] == arity]
            keys = _row_keys(np.concatenate([scopes[n] for n in numbers]))
            ordered = np.sort(keys)
            if len(repeated := ordered[1:][ordered[1:] == ordered[:-1]]):
                ends = np.cumsum([len(scopes[n]) for n in numbers])
                for number, is_repeated in zip(numbers, np.split(np.isin(keys, repeated), ends), strict=False):
                    plain[number] &= ~is_repeated
        return plain

    def _place_whole(self, number: int, is_plain: Array) -> Array:
        """Uses the group's table as it is, and returns the instances that this serves."""
        group, size = self._groups[number], math.prod(self._groups[number].shape)
        if not is_plain.any():
            return is_plain
        if len(group.shape) == 1:
            variables = group.variables[:, 0]
            if not is_plain.all() or (np.diff(variables) != 1).any():
                return np.zeros_like(is_plain)
            self._runs[number] = slice(*self._value_starts[[variables[0], variables[-1] + 1]].tolist())
            return is_plain
        run = self._runs[number] = slice(self._size, self._size + size * (1 if group.shared else len(is_plain)))
        self._size = run.stop
        rows = slice(None) if is_plain.all() else np.flatnonzero(is_plain)
        table_at = run.start + np.arange(len(is_plain))[rows] * (0 if group.shared else size)
        self._factors.append(
            _Factors(Listing(group.scopes.samples[rows], group.variables[rows]), table_at, number, rows)
        )
        return is_plain

    def _pieces(self, number: int, instances: Array) -> Iterator[_Irregular]:
        """Sorts these instances of a group into pieces, by their variables' order, repeats and numbers of values."""
        group = self._groups[number]
        instances = instances[(self._counts[group.variables[instances]] > 0).all(1)]
        variables = group.variables[instances]
        strides = [math.prod(group.shape[slot + 1 :]) for slot in range(len(group.shape))]
        ranks = (variables[:, :, None] > variables[:, None, :]).sum(2)
        for rows in rows_by_kind(distinct_rows(np.hstack([ranks, self._counts[variables]]))[1]):
            scope, slots = np.unique(variables[rows[0]], return_index=True)
            entries = np.zeros(1, np.int64)
            for variable in scope:
                stride = np.dot(strides, variables[rows[0]] == variable)
                entries = (entries[:, None] + stride * np.arange(int(self._counts[variable]))).reshape(-1)
            yield _Irregular(number, instances[rows], variables[rows][:, slots], entries)

    def _place_pieces(self, pieces: Sequence[_Irregular]) -> None:
        """Gives each distinct scope a table in the array. All pieces have the same number of distinct variables."""
        scopes, cuts = (
            np.concatenate([p.scopes for p in pieces]),
            np.cumsum([len(p.scopes) for p in pieces[:-1]], dtype=int),
        )
        if scopes.shape[1] == 1:
            table_at, is_added = self._value_starts[scopes[:, 0]], np.ones(len(scopes), bool)
        else:
            firsts, kinds = distinct_rows(scopes)
            examples, tables = distinct_rows(self._sums_of_pieces(pieces, np.split(kinds, cuts), len(firsts))[:, None])
            places = self._size + ops.starts(self._counts[scopes[firsts[examples]]].prod(1))
            samples = np.concatenate([self._groups[piece.group].scopes.samples[piece.instances] for piece in pieces])
            self._factors.append(_Factors(Listing(samples[firsts], scopes[firsts]), places[tables]))
            self._size, table_at, is_added = int(places[-1]), places[tables[kinds]], examples[tables[kinds]] == kinds
        for whole, at, added in zip(pieces, np.split(table_at, cuts), np.split(is_added, cuts), strict=True):
            piece, group = replace(whole, instances=whole.instances[added]), self._groups[whole.group]
            rows = piece.instances[:, None] * (0 if group.shared else math.prod(group.shape))
            self._maps.append((piece, rows + piece.entries, at[added, None] + np.arange(len(piece.entries))))

    def _sums_of_pieces(self, pieces: Sequence[_Irregular], scopes: Sequence[Array], count: int) -> Array:
        """A number for each of `count` scopes, equal only where the pieces add up to equal tables.

        `scopes` has, for each piece, the number of each instance's scope.
        """
        sums, unused = np.zeros(count, np.int64), 1
        for piece, numbers in zip(pieces, scopes, strict=True):
            reached, repeats = np.unique(numbers, return_counts=True)
            is_alike = self._groups[piece.group].shared and not self._groups[piece.group].weighted
            kinds = distinct_rows(np.column_stack([sums[reached], repeats]))[1] if is_alike else np.arange(len(reached))
            sums[reached], unused = unused + kinds, unused + len(reached)
        return sums

    def _stencil_structure(self, starts: Array) -> Structure:
        structure = StencilStructure(starts, self._kernel_counts(), self._value_starts, self._stencils)
        _require_numbers_fit(int(starts[-1]), int(structure.slot_counts.sum()))
        return structure

    @functools.cached_property
    def _order(self) -> Array | None:
        """The permutation that sorts the factors by sample; None if they are sorted already."""
        if self._stencils:
            return order_by_sample(np.column_stack([factors.scopes.counts for factors in self._stencils]))
        samples = _joined(factors.scopes.samples for factors in self._factors)
        return np.argsort(samples, kind="stable") if (samples[1:] < samples[:-1]).any() else None

    def _kernel_counts(self) -> Array:
        return np.asarray(np.maximum(self._counts, 1, dtype=np.int32, casting="unsafe"))

    def _listed_structure(self, starts: Array) -> Structure:
        samples = _joined(factors.scopes.samples for factors in self._factors)
        arities = _joined(np.full(*factors.scopes.indices.shape) for factors in self._factors)
        _require_numbers_fit(int(starts[-1]), int(arities.sum()))
        scopes = _joined(factors.scopes.indices.reshape(-1) for factors in self._factors).astype(np.int32)
        table_at = _joined(as_array(factors.table_at) for factors in self._factors)
        if self._order is not None:
            firsts, arities, table_at = ops.firsts(arities)[self._order], arities[self._order], table_at[self._order]
            scopes = scopes[np.repeat(firsts, arities) + ops.ordinals(arities)]
        factor_starts = ops.starts(np.bincount(samples, minlength=len(starts) - 1))
        counts = self._kernel_counts()
        return Structure(starts, counts, self._value_starts, factor_starts, ops.starts(arities), scopes, table_at)

    def graphs(self, tables: Sequence[Table], dtype: np.dtype[np.floating], kernels: Kernels) -> Graphs:
        """Fills that array from a table for each group. A table on the host is copied to a device only once."""
        energies = kernels.arrays.zeros(self._size, dtype)
        placed = functools.partial(to_device, energies)
        if len(self._impossible):
            energies[placed(self._impossible)] = np.inf
        for number, run in self._runs.items():
            energies[run].reshape(-1, *self._groups[number].shape)[...] += placed(tables[number].values)
        for number in self._strided:
            for rows, view in self._views(energies, number):
                values = tables[number].values
                view += values if self._groups[number].shared else values[rows].reshape(view.shape)
        for piece, sources, targets in self._maps:
            entries, weights = placed(tables[piece.group].values).take(placed(sources)), tables[piece.group].weights
            entries = entries if weights is None else entries * weights[placed(piece.instances)][:, None]
            ops.add_at(energies, placed(targets).reshape(-1), entries.reshape(-1).astype(dtype, copy=False))
        if all(table.weights is None for table in tables):
            return Graphs(self.structure, energies)
        multiples = kernels.arrays.ones(int(self.structure.factor_starts[-1]), dtype)
        for factors, run in self._weighted_factors(tables):
            multiples[run] = as_array(tables[factors.group or 0].weights)[placed(factors.instances)]
        return Graphs(self.structure, energies, multiples if self._order is None else multiples[placed(self._order)])

    def _weighted_factors(self, tables: Sequence[Table]) -> Iterator[tuple[_Factors, slice]]:
        """Yields the factors that have weights, with their slice of all factors before those are sorted by sample."""
        start = 0
        for factors in self._factors:
            if factors.group is not None and tables[factors.group].weights is not None:
                yield factors, slice(start, start + factors.scopes.count)
            start += factors.scopes.count

    def gradients(self, tables: Sequence[Table], gradient: GraphGradient) -> list[Table]:
        """Each group's gradient, from that of the array."""
        zeros, placed = (functools.partial(function, gradient.energies) for function in (ops.zeros, to_device))
        values = [zeros(table.values.shape) for table in tables]
        weights = [zeros(0 if table.weights is None else len(table.weights)) for table in tables]
        for number, run in self._runs.items():
            rows = gradient.energies[run].reshape(-1, *self._groups[number].shape)
            values[number] += rows.sum(0) if self._groups[number].shared else rows
        for number in self._strided:
            for run, view in self._views(gradient.energies, number):
                rows = view.reshape(-1, view.shape[-1])
                if self._groups[number].shared:
                    values[number] += rows.sum(0)
                else:
                    values[number][run] = rows
        for piece, sources, targets in self._maps:
            masses, table = gradient.energies.take(placed(targets)), tables[piece.group]
            if table.weights is not None:
                instances = placed(piece.instances)
                weights[piece.group][instances] += (masses * table.values.take(placed(sources))).sum(1)
                masses *= table.weights[instances][:, None]
            ops.add_at(values[piece.group].reshape(-1), placed(sources).reshape(-1), masses.reshape(-1))
        if gradient.weights is not None:
            unsorted = np.empty_like(gradient.weights)
            unsorted[slice(None) if self._order is None else placed(self._order)] = gradient.weights
            for factors, run in self._weighted_factors(tables):
                weights[factors.group or 0][placed(factors.instances)] += unsorted[run]
        return [Table(v, None if t.weights is None else w) for t, v, w in zip(tables, values, weights, strict=True)]
