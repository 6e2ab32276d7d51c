"""From the terms of a batch to a `CountGraph` for each group of samples that have the same factors.

A *term* is a part of a rule, and an *instance* one place where it applies. A term may read *sums* of integers, each
with several kinds of *summand*. A sample's row of energies has its variables' unary energies, and then each other
term's tables: one that its instances share, or one for each. The tables that define auxiliary variables come last.
count_graph.py explains slots, increments and spans.
"""

import collections
import functools
import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.counts.auxiliary import Rewriter, SumFactors, TooLargeError
from ebmdsl.inference.graph.counts.count_graph import CountGraph, Defining
from ebmdsl.inference.graph.wiring import distinct_rows
from ebmdsl.inference.layout import FactorTables, Instances, StencilInstances, Summands, Table
from ebmdsl.inference.stencils import Stencil

_KEPT_GRAPHS = 64


class _Place(NamedTuple):
    """Where one term's entries lie in a row of energies."""

    entries: Array | slice  # for a unary term, an array may repeat an entry, and has -1 for a label that does not exist
    instances: int  # of one sample
    is_unary: bool


class _Wired(NamedTuple):
    graph: CountGraph
    places: list[_Place]


@dataclass(frozen=True, eq=False)
class Group:
    """Samples whose graphs differ only in their energies."""

    samples: Array
    graph: CountGraph
    places: list[_Place]  # for each term


class CountAssembly:
    """Groups the samples of a batch. No parameter affects that.

    `known` keeps the graphs of earlier batches of the model, whose tables came from the same `sources`.
    """

    def __init__(self, factors: FactorTables, sources: Any, known: dict[Any, Any]) -> None:
        self._layout, self._terms, self._sources, self._known = factors.layout, factors.terms, sources, known
        pairs = list(zip(factors.terms, factors.tables, strict=True))
        self._shapes = [table.values.shape[not instances.term.shared :] for instances, table in pairs]
        self._are_shared = [instances.term.shared and table.weights is None for instances, table in pairs]

    @functools.cached_property
    def _starts(self) -> list[Array]:
        """For each term, each sample's instances."""
        count, found = self._layout.batch.count, []
        for instances in self._terms:
            if instances.of_each_sample:
                found.append(np.arange(count + 1) * instances.of_each_sample.count)
            elif instances.stencil:
                found.append(ops.starts(instances.stencil.counts))
            else:
                found.append(np.searchsorted(instances.samples, np.arange(count + 1)))
        return found

    @functools.cached_property
    def _listed(self) -> list[int]:
        """The numbers of the terms whose instances are listed sample by sample."""
        return [n for n, instances in enumerate(self._terms) if not (instances.of_each_sample or instances.stencil)]

    @functools.cached_property
    def is_ordered(self) -> bool:
        """Whether the instances are in the order of their samples, and the summands in that of their instances."""
        terms = [self._terms[number] for number in self._listed]
        owners = [t.samples for t in terms] + [kind.instances for t in terms for kinds in t.sums for kind in kinds]
        return all((array[1:] >= array[:-1]).all() for array in owners)

    def instances_of(self, sample: int, number: int) -> Instances:
        """The instances of a term in one sample, as those of a batch that has no other."""
        instances, (first, end) = self._terms[number], self._starts[number][sample : sample + 2]
        if instances.of_each_sample:
            return instances.of_each_sample.with_term(instances.term)
        if stencil := instances.stencil:
            row = slice(sample, sample + 1)
            return StencilInstances(
                instances.term, Stencil(stencil.extents[row], stencil.firsts[row], stencil.steps[row])
            )

        def part(summands: Summands) -> Summands:
            rows = slice(*np.searchsorted(summands.instances, [first, end]))
            elements = [each[rows] for each in summands.elements]
            return Summands(summands.variables, summands.instances[rows] - first, elements, summands.table[rows])

        elements, sums = [each[first:end] for each in instances.elements], [[*map(part, s)] for s in instances.sums]
        return Instances(instances.term, np.zeros(end - first, np.int64), elements, sums)

    def factors_of(self, sample: int, tables: Sequence[Table]) -> FactorTables:
        """One sample's variables, instances and tables, as a batch of its own."""
        terms, parts = [self.instances_of(sample, number) for number in range(len(self._terms))], []
        for instances, starts, table in zip(terms, self._starts, tables, strict=True):
            rows = slice(*starts[sample : sample + 2])
            values = table.values if instances.term.shared else table.values[rows]
            parts.append(Table(values, None if table.weights is None else table.weights[rows]))
        return FactorTables(self._layout.relabelled(self._layout.batch.data[sample : sample + 1]), terms, parts)

    @functools.cached_property
    def samples_by_graph(self) -> dict[tuple[bytes, ...], list[int]]:
        """The samples, by all the numbers that decide a graph and may differ among them."""
        layout, found = self._layout, collections.defaultdict(list)
        columns = [layout.batch.data.counts([extent]) for field in layout.fields.values() for extent in field.shape]
        columns += layout.value_counts.values()
        for stencil in (instances.stencil for instances in self._terms if instances.stencil):
            columns += [part.reshape(len(part), -1) for part in (stencil.extents, stencil.firsts, stencil.steps)]
        for sample, numbers in enumerate(np.column_stack(columns)):
            listed = (part for number in self._listed for part in _as_bytes(self.instances_of(sample, number)))
            found[numbers.tobytes(), *listed].append(sample)
        return found

    @functools.cached_property
    def groups(self) -> list[Group] | None:
        """None if some variable has no value, or some auxiliary variable has too many."""
        repeated = [part for t in self._terms if t.of_each_sample for part in _as_bytes(t.of_each_sample)]
        groups = []
        for parts, samples in self.samples_by_graph.items():
            digest = hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in (*parts, *repeated))).digest()
            key = self._sources, tuple(self._shapes), tuple(self._are_shared), digest
            if (wired := self._known.get(key) or self._wire(samples[0])) is None:
                return None
            if len(self._known) >= _KEPT_GRAPHS and key not in self._known:
                self._known.clear()
            self._known[key] = wired
            groups.append(Group(np.array(samples), *wired))
        return groups

    def _wire(self, sample: int) -> _Wired | None:
        layout = self._layout.relabelled(self._layout.batch.data[sample : sample + 1])
        if not layout.counts.all():
            return None
        rewriter, terms = Rewriter(layout), [self.instances_of(sample, n) for n in range(len(self._terms))]
        try:
            rewritten = list(map(rewriter.factors, terms, self._shapes))
        except TooLargeError:
            return None
        counts, value_starts = rewriter.counts, ops.starts(rewriter.counts)
        size, places, parts = int(value_starts[-1]), [], []
        for instances, factors, is_shared in zip(terms, rewritten, self._are_shared, strict=True):
            if len(instances.term.variables) == 1 and not instances.term.sums:
                variables, labels = factors.variables[0][:, None], np.arange(factors.shape[0])
                entries = np.where(labels < counts[variables], value_starts[variables] + labels, -1).reshape(-1)
                is_run = len(entries) and entries[0] >= 0 and (np.diff(entries) == 1).all()
                places.append(_Place(slice(entries[0], entries[-1] + 1) if is_run else entries, instances.count, True))
                continue
            table_at = size + np.arange(instances.count) * (0 if is_shared else math.prod(factors.shape))
            end = size + math.prod(factors.shape) * (is_shared or instances.count)
            places.append(_Place(slice(size, end), instances.count, False))
            parts.append(_factors(counts, factors, table_at))
            size = end
        definitions = []
        for each in rewriter.definitions:
            first = sum(np.count_nonzero(part.arities) for part in parts)
            parts.append(_factors(counts, each.factors, size + each.table_at))
            defined = each.defined[parts[-1].arities > 0]
            definitions.append(Defining(first + np.arange(len(defined)), defined, size, each.tables, each.labels))
            size += len(each.tables)
        arities, variables, increments, spans, table_at = (
            np.concatenate([np.zeros(0, np.int64), *(part[field] for part in parts)]) for field in range(5)
        )
        variables, increments, spans = (array.astype(np.int32) for array in (variables, increments, spans))
        slot_starts, tables, constants = ops.starts(arities[arities > 0]), table_at[arities > 0], table_at[arities == 0]
        graph = CountGraph(
            counts, slot_starts, variables, increments, spans, tables, constants, size, layout.size, definitions
        )
        return _Wired(graph, places)

    def _rows(self, group: Group, number: int) -> Array | slice:
        """The instances of a term in the group's samples."""
        if len(group.samples) == self._layout.batch.count:
            return slice(None)
        return np.add.outer(self._starts[number][group.samples], np.arange(group.places[number].instances)).reshape(-1)

    def energies(self, group: Group, tables: Sequence[Table]) -> Array:
        """A row of energies for each sample of the group, on the host."""
        samples = len(group.samples)
        energies = np.zeros((samples, group.graph.size), self._layout.batch.dtype)
        for each in group.graph.definitions:
            energies[:, each.start : each.start + len(each.tables)] = each.tables
        for number, (place, table) in enumerate(zip(group.places, tables, strict=True)):
            if not self._are_shared[number]:
                values = to_host(table.written_out())[self._rows(group, number)]
                values = values.reshape(samples, values.size // samples)
            else:
                values = np.tile(to_host(table.values).reshape(-1), (1, place.instances if place.is_unary else 1))
            if isinstance(place.entries, slice):
                energies[:, place.entries] += values
            else:
                np.add.at(energies.T, place.entries[place.entries >= 0], values.T[place.entries >= 0])
        return energies

    def add_gradient(self, group: Group, masses: Array, sums: Sequence[Array]) -> None:
        """Adds the gradient for the group's rows of energies to `sums`: those for each term's written-out table."""
        for number, (place, total) in enumerate(zip(group.places, sums, strict=True)):
            part = masses[:, place.entries]
            part = part if isinstance(place.entries, slice) else part * (place.entries >= 0)
            if self._are_shared[number] and total.size:
                total += part.reshape(-1, *total.shape).sum(0)
            elif total.size:
                total[self._rows(group, number)] += part.reshape(-1, *total.shape[1:])


def _as_bytes(instances: Instances) -> list[bytes]:
    summands = [summands for kinds in instances.sums for summands in kinds]
    arrays = [instances.samples, *instances.elements]
    arrays += [array for each in summands for array in (each.instances, *each.elements, each.table)]
    return [array.tobytes() for array in arrays]


class _Factors(NamedTuple):
    """The factors of one term, as in `CountGraph`. Some may have no slot."""

    arities: Array
    variables: Array
    increments: Array
    spans: Array
    table_at: Array


def _factors(counts: Array, given: SumFactors, table_at: Array) -> _Factors:
    """The slots of factors whose tables start at `table_at`. `counts` has each variable's number of values."""
    count, modulus, start = len(table_at), given.modulus, np.zeros(len(table_at), np.int64)
    widths = [*given.shape[: len(given.variables)], *(addends.table.shape[1] for addends in given.addends)]
    labels = np.arange(max(widths, default=1))
    # A row for each read: its factor, whether it is outside any remainder, and its variable. Then its increments.
    reads, increments = [np.zeros((0, 3), np.int64)], [np.zeros((0, len(labels)), np.int64)]
    for owners, variables, table in given.addends:
        start += ops.sum_of_minima(owners, table, count) % modulus if modulus else 0
        if variables is not None:
            reads.append(np.column_stack([owners, np.full(len(variables), not modulus), variables]))
            rises = table - table.min(1, keepdims=True)
            increments.append((rises % modulus if modulus else rises).take(labels, 1, mode="clip"))
    for axis, variables in enumerate(given.variables):
        reads.append(np.column_stack([np.arange(count), np.ones(count, np.int64), variables]))
        increments.append(np.broadcast_to(labels * math.prod(given.shape[axis + 1 :]), (count, len(labels))))

    # A variable that a factor reads again gets one slot, with the sum of the increments.
    firsts, kinds = distinct_rows(rows := np.concatenate(reads))
    (factors, is_plain, variables), merged = rows[firsts].T, np.zeros((len(firsts), len(labels)), np.int64)
    np.add.at(merged, kinds, np.concatenate(increments))
    merged[is_plain == 0] %= modulus or 1
    exists = labels < counts[variables, None]
    largest = (merged * exists).max(1)
    order = np.lexsort((largest, is_plain, factors))  # so the spans grow as late as they can
    factors, is_plain, variables, merged, exists, largest = (
        array[order[largest[order] > 0]] for array in (factors, is_plain == 1, variables, merged, exists, largest)
    )

    arities, wraps = np.bincount(factors, minlength=count), np.bincount(factors[~is_plain], minlength=count) > 0
    leading, start = ops.firsts(arities), start % (modulus or 1)
    merged[leading[wraps]] = (merged[leading[wraps]] + start[wraps, None]) % (modulus or 1)
    reached = ops.starts(largest * is_plain)
    spans = np.where(wraps, modulus, 1)[factors] + reached[1:] - reached[leading[factors]]
    return _Factors(arities, variables, merged[exists], spans, table_at + start * ~wraps)
