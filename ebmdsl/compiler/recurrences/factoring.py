"""Factoring a term by the distributive law, so that no loop repeats a sum that does not depend on it.

Each step moves some loops and factors into a new item of partial sums. This is the fold transformation of Eisner and
Blatz (2007), and there are two kinds:

- What only one source decides is computed once, in that source's cell. So the split loop of RNA folding reads no base.
- Variable elimination within the target's cell. So a grammar costs T^3 K^2 + T^2 K^3, and not T^3 K^3.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ebmdsl.compiler.loops.schedule import usual_length
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.inequalities import normalised, ranges, replaced, solve
from ebmdsl.compiler.recurrences.system import Entry, Equation, Item, System, Term
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index

# Eliminating a loop must leave at most this share of the work, since the partial sums have to be stored.
_WORTHWHILE = 0.6


class _Step(NamedTuple):
    """A new equation, its sum as a term in the old term's own indices, and what is left of the old term."""

    equation: Equation
    stage: Term
    rest: Term


def factored(system: System) -> System:
    """The same states, with items of partial sums wherever those save work."""
    before: dict[Item, list[Equation]] = {equation.item: [] for equation in system.equations}
    after: dict[Item, list[Equation]] = {equation.item: [] for equation in system.equations}

    def factor(item: Item, term: Term) -> Term:
        steps: list[_Step] = []
        for slot, source in enumerate(term.entries):
            if step := _folded_into_source(system, item, term, slot):
                after[source.item].append(step.equation)
                term, steps = step.rest, [*steps, step]
        while step := _eliminated(system, item, term):
            before[item].append(step.equation)
            term, steps = step.rest, [*steps, step]
        assert term.arc is not None
        stages = tuple(step.stage for step in reversed(steps) if step.stage.loops)
        return dataclasses.replace(term, arc=dataclasses.replace(term.arc, stages=stages))

    states = [dataclasses.replace(e, terms=tuple(factor(e.item, term) for term in e.terms)) for e in system.equations]
    equations = [equation for own in states for equation in (*before[own.item], own, *after[own.item])]
    return dataclasses.replace(system, equations=tuple(equations))


def _free(parts: Iterable[Expr | Entry]) -> frozenset[Index]:
    return frozenset().union(*(part.free for part in parts))


def _turns(indices: Iterable[Index]) -> int:
    return math.prod(map(usual_length, indices))


def _folded_into_source(system: System, item: Item, term: Term, slot: int) -> _Step | None:
    """Joins one source to the loops and the energies that nothing else in the term shares."""
    source, others = term.entries[slot], term.entries[:slot] + term.entries[slot + 1 :]
    summed = {at.data: axis for axis, at in source.places.items() if at.op == Op.INDEX and axis not in system.cell_axes}
    private = [index for index in term.loops if index in summed and index not in _free(others)]
    private = [index for index in private if sum(index in at.free for at in source.at) == 1]
    # The term's own indices may be the source's axes too, so they are renamed before those are solved for.
    fresh = {index: index.fresh() for index in (*item.axes, *term.loops)}
    while True:
        renaming = {index: ex.index(other) for index, other in fresh.items() if index not in private}
        kept = {axis: at for axis, at in source.places.items() if at.free.isdisjoint(private)}
        if (solution := solve({axis: replaced(at, renaming) for axis, at in kept.items()}, [*fresh.values()])) is None:
            return None
        values = {index: replaced(other, solution[0]) for index, other in renaming.items()}
        parts = (*term.energies, *term.conditions, *item.domain)
        movable = [part for part in parts if replaced(part, values).free <= {*kept, *private}]
        blocked = _free(part for part in parts if part not in movable)
        if blocked.isdisjoint(private):
            break
        private = [index for index in private if index not in blocked]
    energies = tuple(energy for energy in term.energies if energy in movable and energy.free)
    is_repeated = len(item.axes) + len(term.loops) > len(source.at) - len(solution[1])
    is_costly = any(energy.depends_on("input") and not energy.free.isdisjoint(term.loops) for energy in energies)
    if not (is_repeated and (private or is_costly)):
        return None
    conditions = [condition for condition in (*item.domain, *term.conditions) if condition in movable]
    inner = tuple(condition for condition in conditions if not condition.free.isdisjoint(private))
    outer = [replaced(condition, values) for condition in conditions if condition not in inner]
    exists = [condition for condition in source.item.domain if condition.free <= {*kept}]
    partial = Item("sums of a source", tuple(kept), normalised([*exists, *outer, *solution[1]]))
    stage = Term(tuple(private), inner, (source,), energies)
    own = Entry(source.item, tuple(ex.index(axis) if axis in kept else at for axis, at in source.places.items()))
    moved = stage.substituted(values)
    moved = dataclasses.replace(moved, conditions=normalised(moved.conditions), entries=(own,))
    entries = (*others[:slot], Entry(partial, tuple(kept.values())), *others[slot:])
    return _Step(Equation(partial, (moved,)), stage, _less(term, stage, entries))


def _eliminated(system: System, item: Item, term: Term) -> _Step | None:
    """Sums out the loop that saves most work, along with any others that only its factors read."""
    variables, best = (*system.inner_axes(item), *term.loops), None
    factors: list[Expr | Entry] = [*term.entries, *term.energies]
    least = _WORTHWHILE * _turns(variables)
    for loop in term.loops:
        entries = tuple(entry for entry in term.entries if loop in entry.free)
        energies = tuple(energy for energy in term.energies if loop in energy.free)
        outside = _free(part for part in factors if loop not in part.free)
        inside = _free([*entries, *energies, ex.index(loop)])
        loops = tuple(index for index in term.loops if index in inside - outside)
        conditions = tuple(condition for condition in term.conditions if not condition.free.isdisjoint(loops))
        read = inside | _free(conditions)
        kept = tuple(index for index in variables if index in read and index not in loops)
        cost = _turns(itertools.chain(kept, loops)) + _turns(index for index in variables if index not in loops)
        if cost < least:
            least, best = cost, (kept, Term(loops, conditions, entries, energies))
    if best is None:
        return None
    kept, stage = best
    axes = (*system.cell_axes, *kept)
    known = [condition for condition in (*item.domain, *term.conditions) if condition.free <= {*axes}]
    partial = Item("partial sums", axes, normalised([*ranges(axes), *known]), is_local=bool(kept))
    entries = (*(entry for entry in term.entries if entry not in stage.entries), Entry.own(partial))
    return _Step(Equation(partial, (stage,)), stage, _less(term, stage, entries))


def _less(term: Term, stage: Term, entries: Sequence[Entry]) -> Term:
    """The term without the stage's loops, conditions and energies, and with these entries."""
    return Term(
        tuple(index for index in term.loops if index not in stage.loops),
        tuple(condition for condition in term.conditions if condition not in stage.conditions),
        tuple(entries),
        tuple(energy for energy in term.energies if energy not in stage.energies),
        term.arc,
    )
