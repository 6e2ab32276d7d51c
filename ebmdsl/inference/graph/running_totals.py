"""A sum over many variables as a chain of small factors, through hidden variables that hold its running totals.

A *term* is a factor of the model, and an *instance* is one place where it applies. A *summand* is a table of integers
over a few variables. A *running total* is a new variable whose label is the sum of the summands so far: less their
minima, or modulo the sum's `modulus` if that is not 0. Each factor of the chain has the energy 0 where the total after
is the total before plus its summands, and inf elsewhere.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.inference.graph.wiring import Group, distinct_rows, rows_by_kind
from ebmdsl.inference.layout import Instances, Layout, Summands
from ebmdsl.inference.stencils import Listing

# One factor adds as many summands as keep its table this small; always at least one.
_SMALL_TABLE = 256
_MOST_ENTRIES = 1 << 27  # in all tables of one chain


class RunningTotals:
    """Collects the new variables and factors of a batch. The variables are numbered after those of `layout`."""

    def __init__(self, layout: Layout) -> None:
        self._layout, self._next = layout, layout.size
        self.samples: list[Array] = []  # for each set of new variables, the sample of each
        self.counts: list[Array] = []  # and the number of values of each
        self.groups: list[tuple[Group, Array]] = []  # factors that share a table, with that table of 0 and inf

    def totals(self, instances: Instances, number: int) -> Array:
        """Builds the chains for the term's sum `number`. Returns the variable that holds each instance's total."""
        modulus, count = instances.term.sums[number].modulus, instances.count
        tables, rows, start = self._summands(instances, instances.sums[number], modulus)
        rows = rows[np.argsort(rows[:, 0], kind="stable")]
        lengths = np.bincount(rows[:, 0], minlength=count)
        # A row for each instance: its first total, and its summands' tables. Equal rows share their chain's tables.
        patterns = np.zeros((count, 1 + ops.longest(lengths)), np.int64)
        patterns[:, 0], patterns[rows[:, 0], 1 + ops.ordinals(lengths)] = start, 1 + rows[:, 1]
        totals, firsts = np.zeros(count, np.int64), ops.firsts(lengths)
        for alike in rows_by_kind(distinct_rows(patterns)[1]):
            summands = [tables[kind - 1] for kind in patterns[alike[0], 1:] if kind]
            _require_small_tables(summands, modulus, instances.term.rule)
            before: list[Array] = []
            for places, table in _steps(summands, int(start[alike[0]]), modulus):
                scopes = [rows[firsts[alike] + place, 2 : 2 + summands[place].ndim] for place in places]
                after = self._new_variables(instances.samples[alike], table.shape[-1])
                table = table if before else table[0]
                factors = Listing(instances.samples[alike], np.column_stack([*before, *scopes, after]))
                self.groups.append((Group(factors, table.shape, True), table))
                before = [after]
            totals[alike] = before[0]
        return totals

    def _summands(
        self, instances: Instances, parts: Sequence[Summands], modulus: int
    ) -> tuple[list[Array], Array, Array]:
        """Three things about one sum of a term.

        They are the distinct tables, each less its least entry; a row (instance, table, variables) for each summand
        that can vary; and each instance's starting total, which is 0 unless there is a modulus.
        """
        tables: list[Array] = []
        width, start = 2 + max((len(part.variables) for part in parts), default=0), np.zeros_like(instances.samples)
        rows = [np.zeros((0, width), np.int64)]
        for part in (part for part in parts if part.table.size):
            flat = part.table.reshape(len(part.table), -1)
            flat = flat - flat.min(1, keepdims=True)
            if modulus:
                start, flat = (
                    (start + ops.sum_of_minima(part.instances, part.table, len(start))) % modulus,
                    flat % modulus,
                )
            varying = np.flatnonzero(flat.any(1))
            firsts, kinds = distinct_rows(flat[varying])
            segment_ids = part.instances[varying]
            columns = [segment_ids, len(tables) + kinds]
            for name, elements in zip(part.variables, part.elements, strict=True):
                columns.append(self._layout.locate(name, instances.samples[segment_ids], elements[varying]))
            rows.append(np.pad(np.column_stack(columns), ((0, 0), (0, width - len(columns)))))
            tables += [flat[varying[first]].reshape(part.table.shape[1:]) for first in firsts]
        return tables, np.concatenate(rows), start

    def _new_variables(self, samples: Array, count: int) -> Array:
        self.samples.append(samples)
        self.counts.append(np.full(len(samples), count))
        self._next += len(samples)
        return np.arange(self._next - len(samples), self._next)


def _require_small_tables(summands: Sequence[Array], modulus: int, rule: str) -> None:
    spans = [modulus] * len(summands) if modulus else (1 + np.cumsum([table.max() for table in summands])).tolist()
    entries = sum(
        before * table.size * after for before, table, after in zip([1, *spans], summands, spans, strict=False)
    )
    if entries > _MOST_ENTRIES:
        problem = f"{rule} reads a sum of {len(summands):,} terms with up to {spans[-1]:,} totals, which is too large"
        hint = f"its tables would need {entries:,} entries, of {_MOST_ENTRIES:,}; coarser units give fewer totals"
        raise PlanError([Diagnostic(problem, None, hint)])


def _steps(summands: Sequence[Array], start: int, modulus: int) -> Iterator[tuple[range, Array]]:
    """Each factor of a chain: its range of summands, and a table [total before, their variables, total after]."""
    totals, first = np.array([start]), 0
    for place in range(len(summands) + 1):
        span = modulus or int(totals.max()) + 1
        if place < len(summands):
            wider = modulus or span + int(summands[place].max())
            if place == first or math.prod([totals.size, summands[place].size, wider]) <= _SMALL_TABLE:
                totals = np.add.outer(totals, summands[place])
                continue
        yield (
            range(first, place),
            np.where(totals[..., None] % span == np.arange(span), np.float32(0), np.float32(np.inf)),
        )
        if place < len(summands):
            totals, first = np.add.outer(np.arange(span), summands[place]), place
