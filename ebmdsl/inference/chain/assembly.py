"""Adding the tables of a chain's terms up into the arrays that its kernels take, and the way back for gradients.

A *position* is one element of a variable. Each term's table is added to one of four *stacks*, by its *reach*, which is
how far before its last variable it reads:

- the constants [samples], for a term that reads no variable;
- the unary energies [positions, labels], for a reach of 0;
- the links [links, labels, labels], for a reach of 1;
- the windows [windows, labels, ..., labels], for any more. They have an axis for each position in the greatest reach.

A term's table has a row for each instance, unless it is `shared` by them all.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import is_on_device, to_device, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.inference.chain.kernels.interface import NO_LINK, Chains, Windows
from ebmdsl.inference.layout import Instances, Layout, Table
from ebmdsl.program.program import Term

_CONSTANTS, _UNARY, _LINKS, _WINDOWS = range(4)


def shares_a_table(term: Term) -> bool:
    """Whether all of the term's instances have the same energies."""
    return term.shared and not term.weighted


class _Placement:
    """Adds one term's table to some `rows` of a stack with this `shape`, and takes its gradient back.

    `distinct` says that no row comes twice, and `covers_all` that the rows are all the stack's, in order.
    """

    def __init__(self, term: Term, rows: Array, shape: tuple[int, ...]) -> None:
        self.rows, self.shared = rows, shares_a_table(term)
        is_increasing = _is_increasing(rows)
        self.distinct = is_increasing or np.bincount(rows).max() == 1
        self.covers_all = is_increasing and len(rows) == shape[0]
        self._row_shape = shape[1:]
        # The axes of a window that the term does not read, counted from the end.
        self._skipped = tuple(-1 - lag for lag in range(len(shape) - 1) if term.lags and lag not in term.lags)

    def _corner(self, stack: Array, shape: Sequence[int]) -> Array:
        """The view of the stack that a table's labels cover; its variables may have fewer values than others."""
        widths = iter(shape[not self.shared :])
        return stack[:, *(slice(None if n in self._skipped else next(widths)) for n in range(1 - stack.ndim, 0))]

    def is_whole(self, table: Array, shape: tuple[int, ...]) -> bool:
        """Whether the table has an entry for each of the stack's, in the same order."""
        return self.covers_all and table.shape == shape

    def add(self, stack: Array, table: Array) -> None:
        corner = self._corner(stack, table.shape)
        if self._skipped:
            table = np.expand_dims(table, self._skipped)
        fills_rows = stack.ndim > 2 and corner.shape == stack.shape
        if fills_rows and not self.shared and not is_on_device(stack) and self._repeats:
            self._add_flat(stack.reshape(len(stack), -1), table)
        elif self.covers_all:
            corner += table
        elif self.distinct and not is_on_device(stack):  # there it would be three launches
            corner[self.rows] += table
        else:
            ops.add_at(corner, to_device(stack, self.rows), table)

    @functools.cached_property
    def _repeats(self) -> int:
        """How many instances in a row lead into each position, as a short inner loop makes; 0 unless it is regular."""
        if self.distinct:
            return int(len(self.rows) > 0)
        count = int(np.argmax(self.rows != self.rows[0])) or len(self.rows)
        firsts = self.rows[::count]
        is_regular = count <= len(firsts) and np.array_equal(firsts.repeat(count), self.rows) and _is_increasing(firsts)
        return count if is_regular else 0

    def _add_flat(self, stack: Array, table: Array) -> None:
        """`add` with the labels' axes joined, since NumPy is slow along many short ones."""
        shape, rows, flat = table.shape[1:], self.rows[:: self._repeats], table.reshape(len(table), -1)
        if shape != self._row_shape:
            flat = flat.take(np.broadcast_to(np.arange(flat.shape[1]).reshape(shape), self._row_shape).ravel(), 1)
        is_run = rows[-1] - rows[0] + 1 == len(rows) and _is_increasing(rows)
        for turn in range(self._repeats):
            stack[slice(rows[0], rows[-1] + 1) if is_run else rows] += flat[turn :: self._repeats]

    def gradient(self, stack: Array, table: Table) -> Table:
        has_weights = table.weights is not None
        corner = self._corner(stack, (0, *table.values.shape) if has_weights else table.values.shape)
        if self._skipped:
            corner = corner.sum(self._skipped)
        rows = corner if self.covers_all else corner.take(to_device(stack, self.rows), axis=0)
        if table.weights is not None:
            of_weights = ops.times(rows, table.values).sum(tuple(range(1, rows.ndim)))
            return Table(ops.times(rows, table.weights.reshape(-1, *[1] * table.values.ndim)).sum(0), of_weights)
        return Table(ops.reduce_sum(rows, (0,)) if self.shared else rows)


class ChainAssembly:
    """How the tables of some terms add up to `Chains` and a constant for each sample."""

    def __init__(self, layout: Layout, terms: Sequence[Instances]) -> None:
        self.layout, labels = layout, max(1, *layout.widths.values())
        is_even = all((counts == labels).all() for counts in layout.value_counts.values())
        # [positions, labels]: the labels that a position lacks.
        self._padding = None if is_even else np.arange(labels) >= layout.counts[:, None]
        self._stack_of = [min(_UNARY + i.term.reach, _WINDOWS) if i.term.variables else _CONSTANTS for i in terms]
        rows = [layout.positions_of(i, -1) if i.term.variables else i.samples for i in terms]
        self._shapes: list[tuple[int, ...]] = [(layout.batch.count,), (layout.size, labels)]
        self._table_at: list[Array] = []  # for the links and any windows: the one that leads into each position
        order = max((instances.term.reach for instances in terms), default=1)
        for stack, reach in [(_LINKS, 1), (_WINDOWS, order)] if order > 1 else [(_LINKS, 1)]:
            members = [n for n, number in enumerate(self._stack_of) if number == stack]
            all_shared = all(shares_a_table(terms[n].term) for n in members)
            table_at, examples = _link_numbers(layout.size, [rows[n] for n in members], all_shared)
            for n in members:  # positions that share a table need it added up only once
                rows[n] = table_at.take(rows[n].compress(examples.take(rows[n])))
            self._table_at.append(table_at)
            self._shapes.append((int(np.count_nonzero(examples)), *[labels] * (reach + 1)))
        self._placements = [
            _Placement(terms[n].term, rows[n], self._shapes[stack]) for n, stack in enumerate(self._stack_of)
        ]

    @functools.cached_property
    def agreeing(self) -> Array:
        """[positions, labels]: those that agree with the given labels."""
        return self.layout.agreeing(np.arange(self.layout.size), self._shapes[_UNARY][1])

    def assemble(self, tables: Sequence[Table]) -> tuple[Chains, Array]:
        """The chains for the kernels, and each sample's constant."""
        layout = self.layout
        offsets, unary, links, *further = (self._stack(number, tables) for number in range(len(self._shapes)))
        if self._padding is not None:
            unary = np.where(to_device(unary, self._padding), np.inf, unary)
        windows = Windows(further[0], self._table_at[1]) if further else None
        return Chains(layout.starts, unary, links, self._table_at[0], layout.given, windows), to_host(offsets)

    def table_gradients(self, tables: Sequence[Table], stacks: Sequence[Array]) -> list[Table]:
        """Each table's gradient, from those of the constants, the unary energies, the links and any windows."""
        if _CONSTANTS in self._stack_of:
            stacks = [self.layout.batch.real(stacks[0]), *stacks[1:]]
        return [
            placement.gradient(stacks[number], table)
            for number, placement, table in zip(self._stack_of, self._placements, tables, strict=True)
        ]

    def _stack(self, number: int, tables: Sequence[Table]) -> Array:
        """The sum of one stack's tables. One that has the stack's shape serves as the start, in place of zeros."""
        shape, batch = self._shapes[number], self.layout.batch
        dtype = np.float64 if number == _CONSTANTS else batch.dtype
        parts = [(self._placements[n], tables[n].written_out()) for n, of in enumerate(self._stack_of) if of == number]
        whole = next((n for n, (place, table) in enumerate(parts) if place.is_whole(table, shape)), None)
        if whole is None:
            stack: Array = (batch.kernels.arrays if number != _CONSTANTS or parts else np).zeros(shape, dtype)
        else:
            table = parts.pop(whole)[1]
            stack = table.astype(dtype, order="C", copy=bool(parts))
        for placement, table in parts:
            placement.add(stack, table)
        return stack


def _is_increasing(numbers: Array) -> bool:
    return bool((numbers[1:] > numbers[:-1]).all())


def _link_numbers(size: int, targets: Sequence[Array], all_shared: bool) -> tuple[Array, Array]:
    """The link or window that leads into each position, and a mask that marks one position for each table.

    `targets` has, for each term of the stack, the positions that it leads into. If all those terms are shared,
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
