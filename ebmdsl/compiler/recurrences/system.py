"""A system of recurrence equations, which is what a lattice's rules become.

An *item* is an array of values in a semiring. Its *equation* sums some *terms*, and a term is a sum, over its loops, of
a product of other items' entries and of energies. The items of the lattice's states come first in time; factoring the
terms adds items of partial sums.

The *cell* axes, which every item has, are those along which entries depend on each other. Cells are visited in
lexicographic order, and in each the equations are solved in turn. An item's other axes are *inner*, and are parallel.

Expressions are those of `semantics/expr.py`, cut down by `operands.py` to what generated code computes itself.
"""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from ebmdsl.compiler.recurrences.inequalities import replaced
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.errors import Span

Substitution = Mapping[Index, Expr]


class NotGeneratedError(Exception):
    """The rules keep the fixed kernels. The message completes "because"."""


@dataclass(frozen=True, eq=False)
class Item:
    """An array along `axes`, with entries where the conditions of its `domain` hold. Those include the axes' ranges."""

    name: str
    axes: tuple[Index, ...]
    domain: tuple[Expr, ...]
    state: tuple[Expr, ...] = ()  # an entry's coordinates in the lattice; empty for partial sums
    is_local: bool = False  # only the current cell's entries are stored


@dataclass(frozen=True)
class Entry:
    """An item at a place along each of its axes."""

    item: Item
    at: tuple[Expr, ...]

    @staticmethod
    def own(item: Item) -> "Entry":
        """The entry that the item's equation defines."""
        return Entry(item, tuple(map(ex.index, item.axes)))

    @property
    def places(self) -> dict[Index, Expr]:
        """The place along each axis."""
        return dict(zip(self.item.axes, self.at, strict=True))

    @property
    def free(self) -> frozenset[Index]:
        """The indices that it reads."""
        return frozenset().union(*(place.free for place in self.at))

    def substituted(self, values: Substitution) -> "Entry":
        """The entry with some indices replaced."""
        return Entry(self.item, tuple(replaced(place, values) for place in self.at))


@dataclass(frozen=True)
class Arc:
    """The arc that a term stands for, as the way back reports it.

    Factoring moves some of the term's loops into other items. `stages` are the terms that choose their values, each of
    which may read the indices of those before it.
    """

    rule: int
    span: Span
    sources: tuple[Entry, ...]
    energies: tuple[Expr, ...]
    sets: tuple[tuple[Expr, Expr], ...] = ()  # an element, and its value; or 0, and the label that it emits
    stages: tuple["Term", ...] = ()


@dataclass(frozen=True)
class Term:
    """The sum over `loops`, where the `conditions` hold, of a product. The conditions include the loops' ranges."""

    loops: tuple[Index, ...]
    conditions: tuple[Expr, ...]
    entries: tuple[Entry, ...]
    energies: tuple[Expr, ...]
    arc: Arc | None = None  # None in an item of partial sums

    def substituted(self, values: Substitution) -> "Term":
        """The term with some indices replaced, though not in `loops`."""
        arc = self.arc and dataclasses.replace(
            self.arc,
            sources=tuple(entry.substituted(values) for entry in self.arc.sources),
            energies=tuple(replaced(energy, values) for energy in self.arc.energies),
            sets=tuple((replaced(element, values), replaced(value, values)) for element, value in self.arc.sets),
            stages=tuple(stage.substituted(values) for stage in self.arc.stages),
        )
        return Term(
            self.loops,
            tuple(replaced(condition, values) for condition in self.conditions),
            tuple(entry.substituted(values) for entry in self.entries),
            tuple(replaced(energy, values) for energy in self.energies),
            arc,
        )


@dataclass(frozen=True)
class Equation:
    """An item's entry is the sum of the terms, times the `energies` of its nodes."""

    item: Item
    terms: tuple[Term, ...]
    energies: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class System:
    """The equations, in the order in which a cell solves them."""

    cell: tuple[tuple[Index, int], ...]  # outermost first, each with 1 if it ascends and -1 if it descends
    equations: tuple[Equation, ...]
    ends: tuple[Term, ...]  # each reads one item's own entry, and is also summed over that item's axes

    @property
    def cell_axes(self) -> tuple[Index, ...]:
        """Outermost first."""
        return tuple(axis for axis, _ in self.cell)

    def inner_axes(self, item: Item) -> tuple[Index, ...]:
        """Those along which the item's entries in one cell do not depend on each other."""
        return tuple(axis for axis in item.axes if axis not in self.cell_axes)
