"""Finding an order of the states in which every source comes before its target.

It takes one axis at a time, ascending or descending, along which no arc goes backwards, and then needs to order only
the arcs that stay at one place on it. It is done when those lead from item to item without a cycle.
"""

import graphlib
from collections.abc import Sequence
from typing import NamedTuple

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.inequalities import can_hold, follows, minus, normalised
from ebmdsl.compiler.recurrences.system import Entry, Equation, Item, NotGeneratedError, System, Term
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index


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
    cell: dict[Index, int] = {}
    left = dependences(equations)
    while (turns := _without_cycle(equations, left)) is None or not cell:
        steps = [(axis, sign) for axis in axes if axis not in cell for sign in (1, -1)]
        steps = [step for step in steps if all(each.never_leads(*step) for each in left)]
        moving = [(axis, sign) for axis, sign in steps if not all(each.never_leads(axis, -sign) for each in left)]
        if not (moving or (steps and turns is not None)):
            raise NotGeneratedError("no order of the axes puts every source before its target")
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
