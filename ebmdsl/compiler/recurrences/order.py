"""Finding an order of the states in which every source comes before its target.

It takes one axis at a time, ascending or descending, along which no arc goes backwards, and then needs to order only
the arcs that stay at one place on it. It is done when those lead from item to item without a cycle.

Where arcs go both ways along every axis, it *skews* one by a multiple of another (Lamport 1974). So the arcs from
(i+1, j-2) and from (i-1, j+1) both go up along i + j, or stay level.
"""

import dataclasses
import graphlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.inequalities import can_hold, follows, minus, normalised, plus, ranges, replaced
from ebmdsl.compiler.recurrences.system import Entry, Equation, Item, NotGeneratedError, System, Term
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index

_SKEWS = (1, -1, 2, -2, 3, -3)


class Dependence(NamedTuple):
    """Where the conditions hold, the entry of `target` at its own axes reads `source`."""

    target: Item
    source: Entry
    conditions: tuple[Expr, ...]

    def lag(self, axis: Index, sign: int) -> Expr:
        """How far the source lies before the target along an axis, in this direction."""
        places = ex.index(axis), self.source.places[axis]
        return minus(*places[::sign])

    def never_leads(self, axis: Index, sign: int) -> bool:
        """Whether the source is sure not to lie after the target."""
        return follows(self.conditions, ex.apply(Op.LESS_EQUAL, ex.ZERO, self.lag(axis, sign)))


def dependences(equations: Sequence[Equation]) -> list[Dependence]:
    """One for each entry that a term reads."""
    return [
        Dependence(equation.item, entry, (*equation.item.domain, *term.conditions))
        for equation in equations
        for term in equation.terms
        for entry in term.entries
    ]


def level_with(found: Sequence[Dependence], axis: Index) -> list[Dependence]:
    """What is left of the dependences where source and target have the same place along the axis."""
    narrowed = [
        each._replace(conditions=normalised([*each.conditions, ex.apply(Op.EQUAL, each.lag(axis, 1), ex.ZERO)]))
        for each in found
    ]
    return [each for each in narrowed if can_hold(each.conditions)]


def ordered(equations: Sequence[Equation], ends: Sequence[Term], axes: Sequence[Index]) -> System:
    """The system whose cell has as few of the `axes` as will do. Raises `NotGeneratedError` if it finds no order."""
    if system := _along_axes(equations, ends, axes):
        return system
    found = dependences(equations)
    for multiple, (axis, other) in itertools.product(_SKEWS, itertools.permutations(axes, 2)):
        skew = _Skew(axis, other, multiple)
        if any(
            all(follows(each.conditions, skew.is_not_after(each.source, sign)) for each in found) for sign in (1, -1)
        ):
            skewed = [skew.equation(equation) for equation in equations], list(map(skew.term, ends))
            if system := _along_axes(*skewed, [skew.wave, *(each for each in axes if each is not axis)]):
                return system
    raise NotGeneratedError("no order of the axes puts every source before its target")


class _Skew:
    """Replaces an axis by the `wave`, which is that axis plus a multiple of another, counted from 0."""

    def __init__(self, axis: Index, other: Index, multiple: int) -> None:
        reach = ex.apply(Op.MULTIPLY, ex.const(abs(multiple)), minus(other.extent, ex.ONE))
        name = (
            f"{axis.name} {'+' if multiple > 0 else '-'} {f'{abs(multiple)} ' if abs(multiple) > 1 else ''}{other.name}"
        )
        self.wave, self._axis, self._items = Index(name, plus(axis.extent, reach)), axis, dict[Item, Item]()
        shift = plus(ex.apply(Op.MULTIPLY, ex.const(multiple), ex.index(other)), ex.ZERO if multiple > 0 else reach)
        self._place, self._inverse = plus(ex.index(axis), shift), {axis: minus(ex.index(self.wave), shift)}

    def is_not_after(self, source: Entry, sign: int) -> Expr:
        """The condition that a source does not lie after its target, in this direction along the wave."""
        return ex.apply(Op.LESS_EQUAL, *(replaced(self._place, source.places), self._place)[::sign])

    def _all(self, exprs: Sequence[Expr]) -> tuple[Expr, ...]:
        return tuple(replaced(expr, self._inverse) for expr in exprs)

    def _item(self, item: Item) -> Item:
        if item not in self._items:
            axes = tuple(self.wave if axis is self._axis else axis for axis in item.axes)
            domain = normalised([*ranges([self.wave]), *self._all(item.domain)])
            self._items[item] = Item(item.name, axes, domain, self._all(item.state))
        return self._items[item]

    def _entry(self, entry: Entry) -> Entry:
        places = entry.places | {self._axis: replaced(self._place, entry.places)}
        return Entry(self._item(entry.item), tuple(places.values()))

    def term(self, term: Term) -> Term:
        """The term in the new axes."""
        assert term.arc is not None
        arc = dataclasses.replace(term.arc, sources=tuple(map(self._entry, term.arc.sources)))
        term = dataclasses.replace(term, entries=tuple(map(self._entry, term.entries)), arc=arc)
        term = term.substituted(self._inverse)
        return dataclasses.replace(term, conditions=normalised(term.conditions))

    def equation(self, equation: Equation) -> Equation:
        """The equation in the new axes."""
        return Equation(self._item(equation.item), tuple(map(self.term, equation.terms)), self._all(equation.energies))


def _along_axes(equations: Sequence[Equation], ends: Sequence[Term], axes: Sequence[Index]) -> System | None:
    cell: dict[Index, int] = {}
    left = dependences(equations)
    while (turns := _without_cycle(equations, left)) is None or not cell:
        steps = [(axis, sign) for axis in axes if axis not in cell for sign in (1, -1)]
        steps = [step for step in steps if all(each.never_leads(*step) for each in left)]
        moving = [(axis, sign) for axis, sign in steps if not all(each.never_leads(axis, -sign) for each in left)]
        if not (moving or (steps and turns is not None)):
            return None
        axis, cell[axis] = (moving or steps)[0]
        left = level_with(left, axis)
    return System(tuple(cell.items()), turns, tuple(ends))


def _without_cycle(equations: Sequence[Equation], left: Sequence[Dependence]) -> tuple[Equation, ...] | None:
    """The equations, each after those that it depends on; None if they form a cycle."""
    by_item = {equation.item: equation for equation in equations}
    sources = {item: [each.source.item for each in left if each.target is item] for item in by_item}
    try:
        return tuple(by_item[item] for item in graphlib.TopologicalSorter(sources).static_order())
    except graphlib.CycleError:
        return None
