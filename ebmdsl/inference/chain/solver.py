"""The solver for chains: every variable of a sample in one row, and the tables added into place.

Variables that no factor joins are neighbours without a link, so the same kernels serve single variables, chains, and
graphs in several pieces.

A *position* is one element of a variable, and a *link* is a table of transition energies into a position from the one
before. Each term's table is added to one of three *stacks*, by its *arity*, the number of variables that it reads: the
constants [samples], the unary energies [positions, labels], or the links [links, labels, labels]. A term's table has a
row for each instance, unless it is `shared` by them all.
"""

from __future__ import annotations  # or they would import numpy.random

import dataclasses
import functools
import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import is_on_device, to_device, to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.chain.kernels import chain_kernels
from ebmdsl.inference.chain.kernels.interface import NO_LINK, Chains
from ebmdsl.inference.discrete import DiscreteSolver
from ebmdsl.inference.layout import Instances, Layout, Table
from ebmdsl.inference.options import Side
from ebmdsl.inference.outcome import Outcome

# Every position and link is padded to the most values that any variable has. That costs little below this many values,
# or where all variables have more than this fraction (one over the ratio) of the most.
PADDED_FREELY, PADDING_RATIO = 64, 4


class _Placement:
    """Adds one term's table to some `rows` of a stack, and takes its gradient back.

    `distinct` says that no row comes twice, and `covers_all` that the rows are all the stack's, in order.
    """

    def __init__(self, rows: Array, row_count: int, shared: bool) -> None:
        self.rows, self.shared = rows, shared
        is_increasing = _is_increasing(rows)
        self.distinct = is_increasing or np.bincount(rows).max() == 1
        self.covers_all = is_increasing and len(rows) == row_count

    def corner(self, stack: Array, table: Array) -> Array:
        """The view of the stack that the table's labels cover; its variables may have fewer values than others."""
        return stack[(slice(None), *(slice(width) for width in table.shape[not self.shared :]))]

    def add(self, stack: Array, table: Array) -> None:
        corner = self.corner(stack, table)
        if self.covers_all:
            corner += table
        elif self.distinct and not is_on_device(stack):  # there it would be three launches
            corner[self.rows] += table
        else:
            ops.add_at(corner, to_device(stack, self.rows), table)

    def gradient(self, stack: Array, table: Array) -> Array:
        corner = self.corner(stack, table)
        rows = corner if self.covers_all else corner.take(to_device(stack, self.rows), axis=0)
        return ops.reduce_sum(rows, (0,)) if self.shared else rows


class ChainAssembly:
    """How the tables of some terms add up to `Chains` and a constant for each sample."""

    def __init__(self, layout: Layout, terms: Sequence[Instances]) -> None:
        self.layout, self._labels = layout, max(1, *layout.widths.values())
        is_even = all((counts == self._labels).all() for counts in layout.value_counts.values())
        # [positions, labels]: the labels that a position lacks.
        self._padding = None if is_even else np.arange(self._labels) >= layout.counts[:, None]
        self._arities = [len(instances.elements) for instances in terms]
        rows = [layout.positions_of(i, -1) if i.elements else i.samples for i in terms]
        pairs = [n for n, arity in enumerate(self._arities) if arity == 2]
        all_shared = all(terms[n].term.shared for n in pairs)
        self._link_at, examples = _link_numbers(layout.size, [rows[n] for n in pairs], all_shared)
        for n in pairs:  # positions that share a link need it added up only once
            rows[n] = self._link_at.take(rows[n].compress(examples.take(rows[n])))
        self._row_counts = (layout.batch.count, layout.size, int(np.count_nonzero(examples)))
        self._placements = [
            _Placement(rows[n], self._row_counts[arity], terms[n].term.shared) for n, arity in enumerate(self._arities)
        ]

    def assemble(self, tables: Sequence[Array]) -> tuple[Chains, Array]:
        """The chains for the kernels, and each sample's constant."""
        layout = self.layout
        offsets, unary, links = (self._stack(arity, tables) for arity in range(3))
        if self._padding is not None:
            unary = np.where(to_device(unary, self._padding), np.inf, unary)
        return Chains(layout.starts, unary, links, self._link_at, layout.given), to_host(offsets)

    def table_gradients(self, tables: Sequence[Array], offsets: Array, unary: Array, links: Array) -> list[Array]:
        """Each table's gradient, from those of the constants, the unary energies and the links."""
        stacks = (self.layout.batch.real(offsets) if 0 in self._arities else offsets, unary, links)
        return [
            placement.gradient(stacks[arity], table)
            for arity, placement, table in zip(self._arities, self._placements, tables, strict=True)
        ]

    def _stack(self, arity: int, tables: Sequence[Array]) -> Array:
        """The sum of the tables of this arity. One that has the whole stack's shape serves as the start, in place of
        zeros."""
        shape = (self._row_counts[arity], *(self._labels,) * arity)
        dtype = self.layout.batch.dtype if arity else np.float64
        parts = [(self._placements[n], tables[n]) for n, term_arity in enumerate(self._arities) if term_arity == arity]
        whole = next((n for n, (place, table) in enumerate(parts) if place.covers_all and table.shape == shape), None)
        if whole is None:
            stack: Array = (self.layout.batch.kernels.arrays if arity or parts else np).zeros(shape, dtype)
        else:
            table = parts.pop(whole)[1]
            stack = table.astype(dtype, order="C", copy=bool(parts))
        for placement, table in parts:
            placement.add(stack, table)
        return stack


class ChainSolver(DiscreteSolver):
    """The `DiscreteSolver` for chains. All its answers are exact."""

    def __init__(self, assembly: ChainAssembly, tables: Sequence[Table]) -> None:
        self._assembly, self._tables = assembly, [table.values for table in tables]
        self._layout, self._kernels = assembly.layout, chain_kernels(assembly.layout.batch.kernels)
        self._chains, self._offsets = assembly.assemble(self._tables)

    def reduce(self, over: Over, beta: float, differentiable: bool = False, side: Side | None = None) -> Outcome:
        return self._reduced(self._chains, over, beta, differentiable)

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        return self.reduce(over, beta)

    def score(self, labels: Array) -> Outcome:
        """The energy of one configuration a sample."""
        return self._reduced(dataclasses.replace(self._chains, given=labels.astype(np.int32)), "truth", math.inf, True)

    def _reduced(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> Outcome:
        result = self._kernels.forward(chains, over, beta, differentiable)
        outcome = Outcome.exactly(result.values + self._offsets, result.path)
        outcome.pullbacks.append(lambda weights, gradient: result.backward(weights, *gradient))
        return outcome

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        rows = np.zeros_like(self._chains.unary)
        outcome.add_gradient(np.ones(len(outcome.values)), (rows, None))
        np.minimum(rows, 1, out=rows)
        return {name: rows.take(to_device(rows, at), axis=0) for name, at in self._layout.positions.items()}

    def best(self, over: Over, count: int) -> list[Outcome]:
        paths, energies = self._kernels.best(self._chains, over, count)
        return self._outcomes(paths, energies, energies[0] + self._offsets)

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        lengths = zip(streams, np.diff(self._layout.starts), strict=True)
        uniforms = np.hstack([stream.random((count, length)) for stream, length in lengths])
        paths, energies = self._kernels.sample(self._chains, over, beta, uniforms)
        return self._outcomes(paths, energies, np.full(len(streams), -math.inf))

    def _outcomes(self, paths: Array, energies: Array, bounds: Array) -> list[Outcome]:
        always = np.ones(len(bounds), bool)
        return [
            Outcome(row + self._offsets, path, bounds, always, always)
            for path, row in zip(paths, energies, strict=True)
        ]

    @functools.cached_property
    def _gradients(self) -> tuple[Array, Array, Array]:
        unary, links = self._chains.unary, self._chains.links
        return np.zeros(len(self._offsets)), ops.zeros(unary, unary.shape), ops.zeros(links, links.shape)

    def backward(self, outcome: Outcome, weights: Array) -> None:
        offsets, *rest = self._gradients
        offsets += np.where(outcome.values < np.inf, weights, 0)
        outcome.add_gradient(weights, rest)

    def table_gradients(self) -> list[Table]:
        return list(map(Table, self._assembly.table_gradients(self._tables, *self._gradients)))


def _is_increasing(numbers: Array) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all())


def _link_numbers(size: int, targets: Sequence[Array], all_shared: bool) -> tuple[Array, Array]:
    """The link table that leads into each position, and a mask that marks one position for each table.

    `targets` has, for each term of two variables, the positions that it leads into. If all those terms are shared,
    positions to which the same ones apply share a table. Otherwise each linked position has its own.
    """
    link_at, examples = np.full(size, NO_LINK, np.int32), np.zeros(size, bool)
    if len(targets) == 1 and _is_increasing(targets[0]):  # the usual case, without the sorting out below
        link_at[targets[0]] = 0 if all_shared else np.arange(len(targets[0]))
        examples[targets[0][:1] if all_shared else targets[0]] = True
        return link_at, examples
    kinds = np.zeros(size, np.int64)  # equal for positions to which the same terms apply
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
