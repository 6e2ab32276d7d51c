"""The product of a lattice's equations with a given sequence: the paths that spell it, or those that do not.

A state of the product also has a *position*, which counts the labels that its paths have emitted. Those paths *agree*
with the sequence so far. An arc that emits nothing keeps the position, and one that emits the next label advances it.
For the paths that do not spell the sequence, any other label leads into a copy of the lattice's own states.

Often an axis only remembers the last label, as the symbol does in CTC. The position then leaves it just a few *values*,
each of which gets an item of its own. That gives the textbook recurrence over 2 U + 1 states (Graves et al. 2006).
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.inequalities import (
    can_hold,
    follows,
    is_linear,
    minus,
    multiple_of,
    normalised,
    plus,
    ranges,
    replaced,
)
from ebmdsl.compiler.recurrences.system import Entry, Equation, Item, System, Term
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import lower_bound, range_conditions
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored

_MOST_BRANCHES, _MOST_VALUES = 8, 4
# Values of an axis, besides the constants: the last label that was emitted, and that of the arc's source.
_LAST, _SAME = -1, -2


class _Case(NamedTuple):
    """A term, with conditions that settle whether it emits. Its `item` is None for an end."""

    item: Item | None
    term: Term
    label: Expr | None


def label_axis(system: System, candidates: Sequence[Index]) -> Index | None:
    """The first of these axes that only ever holds the last label, or a few constants."""
    cases = _cases(system)
    return next((axis for axis in candidates if axis not in system.cell_axes and _values(cases, axis)), None)


def product(system: System, axis: Index | None, given: Stored, agrees: bool) -> System:
    """The system of the paths that spell the sequence if `agrees`, and otherwise of all others.

    `given[u]` is the label that leads to position u. `axis` is the system's `label_axis`.
    """
    return _Product(system, axis, given).system(agrees)


def _cases(system: System) -> list[_Case]:
    terms: list[tuple[Item | None, Term]] = [(each.item, term) for each in system.equations for term in each.terms]
    found = []
    for item, term in (*terms, *((None, end) for end in system.ends)):
        assert term.arc is not None
        label = term.arc.sets[0][1] if term.arc.sets else ex.const(-1)
        is_silent = label.op == Op.CONST and label.data < 0
        emits, label = label.args[:2] if label.op == Op.IF else (ex.const(not is_silent), label)
        for literals, holds in _branches(emits):
            conditions = normalised([*term.conditions, *literals])
            if can_hold([*(item.domain if item else ()), *conditions]):
                found.append(_Case(item, dataclasses.replace(term, conditions=conditions), label if holds else None))
    return found


def _branches(condition: Expr) -> list[tuple[tuple[Expr, ...], bool]]:
    """Conjunctions of which exactly one is true, each with the condition's value there."""
    if condition.op == Op.CONST:
        return [((), condition.data)]
    if condition.op == Op.IF:
        found = [
            ((*literals, *more), holds)
            for literals, picks_first in _branches(condition.args[0])
            for more, holds in _branches(condition.args[1 if picks_first else 2])
        ]
        if len(found) <= _MOST_BRANCHES:
            return found
    is_unequal = condition.op == Op.NOT_EQUAL
    negation = ex.apply(Op.EQUAL, *condition.args) if is_unequal else ex.apply(Op.LOGICAL_NOT, condition)
    return [((condition,), True), ((negation,), False)]


def _value_in(case: _Case, axis: Index) -> int | None:
    """What an arc or a start leaves on the axis: a constant, _LAST or _SAME; None for anything else."""
    assert case.item is not None
    facts, place = (*case.item.domain, *case.term.conditions), ex.index(axis)
    if (least := lower_bound(facts, place)) == -lower_bound(facts, minus(ex.ZERO, place)):
        return int(least)
    known = {_LAST: case.label, _SAME: case.term.entries[0].places[axis] if case.term.entries else None}
    return next((value for value, x in known.items() if x and follows(facts, ex.apply(Op.EQUAL, place, x))), None)


def _values(cases: Sequence[_Case], axis: Index) -> dict[Item, set[int]] | None:
    """The values that each item can have on the axis; None unless they are few, and the last label is among them."""
    moves = [(case.item, case, _value_in(case, axis)) for case in cases if case.item]
    values: dict[Item, set[int]] = {item: set() for item, _, _ in moves}
    for _, (item, case, value) in itertools.product(range(len(values) + 1), moves):
        if value is None:
            return None
        inherited = values.get(case.term.entries[0].item, set()) if value == _SAME else None
        if inherited and _LAST in inherited and case.label:  # it would be the label before the last
            return None
        values[item] |= {value} if inherited is None else inherited
    every = set().union(*values.values())
    return values if _LAST in every and len(every) <= _MOST_VALUES else None


class _Product:
    def __init__(self, system: System, axis: Index | None, given: Stored) -> None:
        self._base, self._axis, self._given, self._cases = system, axis, given, _cases(system)
        (self._position,) = given.axes
        self._length = minus(self._position.extent, ex.ONE)
        values = _values(self._cases, axis) if axis else None
        # For each of the lattice's items, the agreeing ones by their value. Without a label axis there is just one.
        self._items = {
            each.item: {v: self._item(each.item, v) for v in (sorted(values.get(each.item, ())) if values else [0])}
            for each in system.equations
        }

    def system(self, agrees: bool) -> System:
        equations = []
        for equation in self._base.equations:
            cases = [case for case in self._cases if case.item is equation.item]
            cases.sort(key=lambda case: not case.term.entries)  # the first term needs no addition, and starts are rare
            for value, item in self._items[equation.item].items():
                terms = [term for case in cases for term in self._agreeing(case, value)]
                energies = tuple(replaced(energy, self._pinned(value)) for energy in equation.energies)
                equations.append(_with_shared_energies(Equation(item, tuple(terms), energies)))
            if not agrees:
                terms = [term for term in equation.terms if term.entries]
                terms += [term for case in cases for term in self._first_to_differ(case)]
                equations.append(dataclasses.replace(equation, terms=tuple(terms)))
        ends = [term for case in self._cases if case.item is None for term in self._ends(case, agrees)]
        return System(self._base.cell, tuple(equations), (*ends, *(() if agrees else self._base.ends)))

    def _label(self, position: Expr) -> Expr:
        return ex.read(self._given, position)

    def _place(self, value: int, position: Expr) -> Expr:
        """The place on the label axis that a value stands for."""
        return self._label(position) if value == _LAST else ex.const(value)

    def _pinned(self, value: int) -> dict[Index, Expr]:
        return {self._axis: self._place(value, ex.index(self._position))} if self._axis else {}

    def _item(self, item: Item, value: int) -> Item:
        pinned, position = self._pinned(value), self._position
        domain = [*(replaced(condition, pinned) for condition in item.domain), *ranges([position])]
        domain += [ex.apply(Op.LESS, ex.ZERO, ex.index(position))] if value == _LAST else []
        which = f" {self._axis.name}={'last label' if value == _LAST else value}" if self._axis else ""
        return Item(
            f"agreeing {item.name}{which}",
            (*(axis for axis in item.axes if axis is not self._axis), position),
            tuple(filter(is_linear, normalised(domain))),  # its terms test the rest
            tuple(replaced(place, pinned) for place in item.state),
        )

    def _agreeing(self, case: _Case, value: int) -> Iterator[Term]:
        """The terms by which a case enters the agreeing item with this value."""
        assert case.item is not None
        position, left = ex.index(self._position), _value_in(case, self._axis) if self._axis else value
        if left not in (value, _SAME):
            return
        term = dataclasses.replace(case.term, conditions=(*case.item.domain, *case.term.conditions))
        matches = [(case.label, self._label(position))] if case.label else []
        before = minus(position, ex.ONE) if case.label else position
        facts = self._items[case.item][value].domain
        yield from self._leaving(term, before, facts, matches, self._pinned(value), value if left == _SAME else None)

    def _first_to_differ(self, case: _Case) -> Iterator[Term]:
        """The terms by which a case leaves the agreeing states, with a label other than the next."""
        if case.item is None or case.label is None:
            return
        loops = (self._position.fresh(),) if case.term.entries else ()
        before = ex.index(loops[0]) if loops else ex.ZERO
        is_other = ex.apply(Op.NOT_EQUAL, case.label, self._label(plus(before, ex.ONE)))
        differs = ex.choose(ex.apply(Op.LESS, before, self._length), is_other, ex.TRUE)
        conditions = (*case.term.conditions, *ranges(loops), differs)
        term = dataclasses.replace(case.term, loops=(*case.term.loops, *loops), conditions=conditions)
        yield from self._leaving(term, before, case.item.domain, [], {}, None)

    def _ends(self, case: _Case, agrees: bool) -> Iterator[Term]:
        """The terms by which a case ends in an agreeing state, having spelled the whole sequence just if `agrees`."""
        position = ex.index(self._position)
        after = plus(position, ex.ONE) if case.label else position
        is_whole = [ex.apply(Op.EQUAL, after, self._length)]
        is_whole += [ex.apply(Op.EQUAL, case.label, self._label(after))] if case.label else []
        conditions = is_whole if agrees else [ex.apply(Op.LOGICAL_NOT, ex.all_of(is_whole))]
        term = dataclasses.replace(case.term, conditions=(*case.term.conditions, *conditions))
        for value in self._items[term.entries[0].item]:
            yield from self._leaving(term, position, (), [], self._pinned(value), value)

    def _leaving(
        self,
        term: Term,
        before: Expr,
        facts: Sequence[Expr],
        equalities: Sequence[tuple[Expr, Expr]],
        pinned: dict[Index, Expr],
        only: int | None,
    ) -> Iterator[Term]:
        """The term with its source at the position `before`: once for each of the source's values, or for `only` one.

        The two sides of each of the `equalities` must be equal, and some indices are `pinned`. `facts` hold anyway.
        """
        assert term.arc is not None
        options: list[tuple[tuple[Entry, ...], list[tuple[Expr, Expr]]]] = []
        if not term.entries:
            options.append(((), [(before, ex.ZERO)]))
        for source in term.entries:
            at = (*(place for axis, place in source.places.items() if axis is not self._axis), before)
            for value, item in self._items[source.item].items():
                has_value = [(source.places[self._axis], self._place(value, before))] if self._axis else []
                options += [((Entry(item, at),), has_value)] if only in (None, value) else []
        for entries, more in options:
            exists = [replaced(condition, entry.places) for entry in entries for condition in entry.item.domain]
            arc = dataclasses.replace(term.arc, sources=entries)
            found = Term(term.loops, (*term.conditions, *exists), entries, term.energies, arc)
            found = _solved(found, [minus(*sides) for sides in (*equalities, *more)], pinned)
            if can_hold([*facts, *(conditions := self._without_certain(found.conditions))]):
                yield dataclasses.replace(found, conditions=conditions)

    def _without_certain(self, conditions: Sequence[Expr]) -> tuple[Expr, ...]:
        """The conditions, less those that hold for any label."""

        def is_certain(condition: Expr) -> bool:
            labels = [part for part in ex.parts(condition) if part.op == Op.READ and part.data is self._given]
            bound = self._given.bound
            facts = [fact for x in labels for fact in range_conditions(x, bound or ex.ZERO)[: 2 if bound else 1]]
            return bool(labels) and follows(tuple(facts), condition)

        return tuple(itertools.filterfalse(is_certain, normalised(conditions)))


def _solved(term: Term, zeros: Sequence[Expr], values: dict[Index, Expr]) -> Term:
    """The term with these values, where all of the `zeros` are 0. Each takes the place of a loop if it can.

    A loop that moves a source stays, so that the labels never decide which entry is read.
    """
    term, pending = term.substituted(values), [replaced(zero, values) for zero in zeros]
    while pending:
        zero, moving = pending.pop(), frozenset().union(*(entry.free for entry in term.entries))
        loop = next((k for k in term.loops if k not in moving and multiple_of(zero, k) in (1, -1)), None)
        if loop is None:
            term = dataclasses.replace(term, conditions=(*term.conditions, ex.apply(Op.EQUAL, zero, ex.ZERO)))
            continue
        value = {loop: (minus if multiple_of(zero, loop) == 1 else plus)(ex.index(loop), zero)}
        term = dataclasses.replace(term.substituted(value), loops=tuple(k for k in term.loops if k is not loop))
        pending = [replaced(other, value) for other in pending]
    return term


def _with_shared_energies(equation: Equation) -> Equation:
    """The equation with the entries of tables that all its terms add as energies of the state, to be read once."""
    shared = [
        energy
        for term in equation.terms[:1]
        for energy in term.energies
        if (energy.args[0] if energy.op == Op.NEGATIVE else energy).op == Op.READ
        and all(each.energies.count(energy) == 1 and energy.free.isdisjoint(each.loops) for each in equation.terms)
    ]

    def without(term: Term) -> Term:
        assert term.arc is not None
        rest = tuple(energy for energy in term.energies if energy not in shared)
        return dataclasses.replace(term, energies=rest, arc=dataclasses.replace(term.arc, energies=rest))

    return Equation(equation.item, tuple(map(without, equation.terms)), (*equation.energies, *shared))
