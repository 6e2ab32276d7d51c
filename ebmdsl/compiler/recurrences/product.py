"""The products of a lattice's equations with a given sequence, and with a bigram model.

Both are deterministic automata that read the labels, so a state of a product also has a *position* in one. An arc that
emits nothing keeps its position.

- In a sequence, the position counts the labels so far, and the paths that reach it *agree* with those. For the paths
  that do not spell the sequence, any other label leads into a copy of the lattice's own states.
- In a bigram model, the position is the last label, and its highest value stands for none.

Often an axis of the lattice only remembers the last label, as the symbol does in CTC. A position then leaves it just a
few *values*, each of which gets an item. That gives the textbook recurrence over 2 U + 1 states (Graves et al. 2006).
"""

import abc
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
from ebmdsl.compiler.semantics.lattice.rules import Bigram

_MOST_BRANCHES, _MOST_VALUES = 8, 4
# Values of an axis, besides the constants: the last label that was emitted, the highest, and that of the arc's source.
_LAST, _HIGHEST, _SAME = -1, -2, -3


class _Case(NamedTuple):
    """A term, with conditions that settle whether it emits. Its `item` is None for an end."""

    item: Item | None
    term: Term
    label: Expr | None


def label_axis(system: System, candidates: Sequence[Index]) -> Index | None:
    """The first of these axes that only ever holds the last label, or a few constants."""
    cases, inner = _cases(system), [axis for each in system.equations[:1] for axis in system.inner_axes(each.item)]
    return next((axis for axis in candidates if axis in inner and _values(cases, axis)), None)


def with_sequence(system: System, axis: Index | None, given: Stored, agrees: bool) -> System:
    """The system of the paths that spell the sequence if `agrees`, and otherwise of all others.

    `given[u]` is the label that leads to position u. `axis` is the system's `label_axis`.
    """
    return _WithSequence(system, axis, given, agrees).system()


def with_bigram(system: System, axis: Index | None, bigram: Bigram) -> System:
    """The system whose paths also pay for their labels. `bigram.before` takes the place of its `label_axis`."""
    return _WithBigram(system, axis, bigram).system()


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
                arc = dataclasses.replace(term.arc, sets=((ex.ZERO, label),) if holds else ())
                settled = dataclasses.replace(term, conditions=conditions, arc=arc)
                found.append(_Case(item, settled, label if holds else None))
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
    """What an arc or a start leaves on the axis: a constant, or one of the other values; None for anything else."""
    assert case.item is not None
    facts, place = (*case.item.domain, *case.term.conditions), ex.index(axis)
    if (least := lower_bound(facts, place)) == -lower_bound(facts, minus(ex.ZERO, place)):
        return int(least)
    source = case.term.entries[0].places[axis] if case.term.entries else None
    known = {_LAST: case.label, _HIGHEST: minus(axis.extent, ex.ONE), _SAME: source}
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


class _Product(abc.ABC):
    """`axis` is the system's `label_axis`, and `start` the automaton's first position."""

    def __init__(self, system: System, axis: Index | None, position: Index, start: Expr) -> None:
        self._base, self._axis, self._position, self._start = system, axis, position, start
        self._cases = _cases(system)
        self._cases.sort(key=lambda case: not case.term.entries)  # a first term needs no addition, and starts are rare
        values = _values(self._cases, axis) if axis else None
        # For each of the lattice's items, the product's by their value. Without a label axis there is just one.
        self._items = {
            each.item: {v: self._item(each.item, v) for v in (sorted(values.get(each.item, ())) if values else [0])}
            for each in system.equations
        }

    @abc.abstractmethod
    def _label(self, position: Expr) -> Expr:
        """The label that leads to a position other than the start."""

    @abc.abstractmethod
    def _is_past_start(self, position: Expr) -> Expr:
        """The condition for that."""

    @abc.abstractmethod
    def _advancing(self, term: Term) -> Iterator[tuple[Term, Expr]]:
        """The ways for a term's label to lead to the current position, each with the position before."""

    @abc.abstractmethod
    def _ending(self, case: _Case) -> Iterator[Term]:
        """The ways for an end to leave the current position."""

    def _further_equations(self, equation: Equation) -> list[Equation]:
        return []

    def _without_certain(self, conditions: Sequence[Expr]) -> tuple[Expr, ...]:
        return normalised(conditions)

    def system(self) -> System:
        equations = []
        for equation in self._base.equations:
            cases = [case for case in self._cases if case.item is equation.item]
            for value, item in self._items[equation.item].items():
                terms = [term for case in cases for term in self._entering(case, value)]
                energies = tuple(replaced(energy, self._pinned(value)) for energy in equation.energies)
                equations.append(_with_shared_energies(Equation(item, tuple(terms), energies)))
            equations += self._further_equations(equation)
        ends = [
            term
            for case in self._cases
            for end in (() if case.item else self._ending(case))
            for value in self._items[end.entries[0].item]
            for term in self._leaving(end, ex.index(self._position), (), [], self._pinned(value), value)
        ]
        return System(self._base.cell, tuple(equations), tuple(ends))

    def _place(self, value: int, position: Expr) -> Expr:
        """The place on the label axis that a value stands for."""
        assert self._axis is not None
        places = {_LAST: self._label(position), _HIGHEST: minus(self._axis.extent, ex.ONE)}
        return places.get(value, ex.const(value))

    def _pinned(self, value: int) -> dict[Index, Expr]:
        return {self._axis: self._place(value, ex.index(self._position))} if self._axis else {}

    def _item(self, item: Item, value: int) -> Item:
        pinned, position = self._pinned(value), self._position
        domain = [*(replaced(condition, pinned) for condition in item.domain), *ranges([position])]
        domain += [self._is_past_start(ex.index(position))] if value == _LAST else []
        name = {_LAST: "last label", _HIGHEST: "highest"}.get(value, value)
        return Item(
            f"{item.name}{f' {self._axis.name}={name}' if self._axis else ''} by {position.name}",
            (*(axis for axis in item.axes if axis is not self._axis), position),
            tuple(filter(is_linear, normalised(domain))),  # its terms test the rest
            tuple(replaced(place, pinned) for place in item.state),
        )

    def _entering(self, case: _Case, value: int) -> Iterator[Term]:
        """The terms by which a case enters the product's item with this value."""
        assert case.item is not None
        position, left = ex.index(self._position), _value_in(case, self._axis) if self._axis else value
        if left not in (value, _SAME):
            return
        term = dataclasses.replace(case.term, conditions=(*case.item.domain, *case.term.conditions))
        matches = [(case.label, self._label(position))] if case.label else []
        facts, only = self._items[case.item][value].domain, value if left == _SAME else None
        for way, before in self._advancing(term) if case.label else [(term, position)]:
            yield from self._leaving(way, before, facts, matches, self._pinned(value), only)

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
            options.append(((), [(before, self._start)]))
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


class _WithSequence(_Product):
    def __init__(self, system: System, axis: Index | None, given: Stored, agrees: bool) -> None:
        self._given, self._agrees, self._length = given, agrees, minus(given.axes[0].extent, ex.ONE)
        super().__init__(system, axis, given.axes[0], ex.ZERO)

    def system(self) -> System:
        found = super().system()
        return found if self._agrees else dataclasses.replace(found, ends=(*found.ends, *self._base.ends))

    def _label(self, position: Expr) -> Expr:
        return ex.read(self._given, position)

    def _is_past_start(self, position: Expr) -> Expr:
        return ex.apply(Op.LESS, ex.ZERO, position)

    def _advancing(self, term: Term) -> Iterator[tuple[Term, Expr]]:
        yield term, minus(ex.index(self._position), ex.ONE)

    def _ending(self, case: _Case) -> Iterator[Term]:
        after = plus(ex.index(self._position), ex.ONE if case.label else ex.ZERO)
        is_whole = [ex.apply(Op.EQUAL, after, self._length)]
        is_whole += [ex.apply(Op.EQUAL, case.label, self._label(after))] if case.label else []
        conditions = is_whole if self._agrees else [ex.apply(Op.LOGICAL_NOT, ex.all_of(is_whole))]
        yield dataclasses.replace(case.term, conditions=(*case.term.conditions, *conditions))

    def _further_equations(self, equation: Equation) -> list[Equation]:
        """That of the paths which have differed."""
        if self._agrees:
            return []
        terms = [term for term in equation.terms if term.entries]
        terms += [term for case in self._cases if case.item is equation.item for term in self._first_to_differ(case)]
        return [dataclasses.replace(equation, terms=tuple(terms))]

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

    def _without_certain(self, conditions: Sequence[Expr]) -> tuple[Expr, ...]:
        """The conditions, less those that hold for any label."""

        def is_certain(condition: Expr) -> bool:
            labels = [part for part in ex.parts(condition) if part.op == Op.READ and part.data is self._given]
            bound = self._given.bound
            facts = [fact for x in labels for fact in range_conditions(x, bound or ex.ZERO)[: 2 if bound else 1]]
            return bool(labels) and follows(tuple(facts), condition)

        return tuple(itertools.filterfalse(is_certain, normalised(conditions)))


class _WithBigram(_Product):
    def __init__(self, system: System, axis: Index | None, bigram: Bigram) -> None:
        self._bigram = bigram
        super().__init__(system, axis, bigram.before, minus(bigram.before.extent, ex.ONE))

    def _label(self, position: Expr) -> Expr:
        return position

    def _is_past_start(self, position: Expr) -> Expr:
        return ex.apply(Op.LESS, position, self._start)

    def _paying(self, term: Term, condition: Expr, energies: Sequence[Expr], pair: Sequence[Expr]) -> Term:
        """The term where the condition holds, with the energies for a pair of labels."""
        assert term.arc is not None
        values = dict(zip(self._bigram.labels, pair, strict=True))
        paid = (*term.energies, *(replaced(energy, values) for energy in energies))
        arc = dataclasses.replace(term.arc, energies=paid)
        return Term(term.loops, (*term.conditions, condition), term.entries, paid, arc)

    def _advancing(self, term: Term) -> Iterator[tuple[Term, Expr]]:
        label, before = ex.index(self._position), self._bigram.labels[0].fresh()
        if term.entries:
            looped = dataclasses.replace(
                term, loops=(*term.loops, before), conditions=(*term.conditions, *ranges([before]))
            )
            pair = ex.index(before), label
            yield self._paying(looped, self._is_past_start(label), self._bigram.pairs, pair), pair[0]
        yield self._paying(term, self._is_past_start(label), self._bigram.first, (label, label)), self._start

    def _ending(self, case: _Case) -> Iterator[Term]:
        bigram, before = self._bigram, ex.index(self._position)
        later, first = (
            ((*bigram.pairs, *bigram.last), (*bigram.first, *bigram.last)) if case.label else (bigram.last, ())
        )
        pair = before, case.label or before
        yield self._paying(case.term, self._is_past_start(before), later, pair)
        yield self._paying(case.term, ex.apply(Op.LOGICAL_NOT, self._is_past_start(before)), first, pair)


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
