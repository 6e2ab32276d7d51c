"""What the lanes of a vector hold, and from that the loops over cells and the place of each entry in memory.

- *samples*: a lane is a sample. The loops run to the largest sizes of the group, and each lane masks what its own
  sample lacks. The cells are visited in the system's order.
- *waves*: a lane is a place along an inner axis of one sample, and the cells are visited in waves.
  An item with no inner axis has a *lone* entry in each cell, and the lanes then go along its terms' last loops.
- *threads*: the same, with a GPU's threads in place of lanes.

With several cell axes, a *wave* is an antidiagonal of the last two, as in an alignment, or all spans of one width. Its
cells do not depend on each other, so one of the two becomes an inner axis. A *row* is a place along the outermost loop.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from ebmdsl.compiler.loops.schedule import LANES, step_of, usual_length
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences import order
from ebmdsl.compiler.recurrences.inequalities import (
    is_linear,
    minus,
    multiple_of,
    normalised,
    plus,
    ranges,
    replaced,
    slack,
)
from ebmdsl.compiler.recurrences.recurrence import Recurrence
from ebmdsl.compiler.recurrences.system import Entry, Equation, Item, Term
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import difference, linear
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored

Form = Literal["samples", "waves", "threads"]
PADDING = 16  # entries after each run of lanes, so that its last vector touches no other; mirrors frame.h
_LONGEST_WINDOW = 64


def padded(extent: Expr) -> Expr:
    """The length in memory of an axis: at least 1, and the largest of any lane."""
    return (
        ex.const(max(extent.data, 1)) if extent.op == Op.CONST else ex.node(Op.EXTENT, "int", data=("padded", extent))
    )


def of_frame(field: str) -> Expr:
    """An integer that the caller puts in the `Frame`."""
    return ex.node(Op.EXTENT, "int", data=("frame", field))


def differs_by_sample(expr: Expr) -> bool:
    """Whether it reads a size, or an operand that each sample has its own of."""
    return expr.depends_on("size", "input")


def grows_with_sizes(value: Expr) -> bool:
    """Whether an integer is largest for the largest of each number."""
    return is_linear(value) and all(n > 0 for atom, n in linear(value).items() if differs_by_sample(atom))


def forms(recurrence: Recurrence) -> list[Form]:
    """Those that it has. Samples can share their loops only if their sizes move no source, and shorten no axis."""
    places = [at for term in recurrence.terms for entry in term.entries for at in entry.at]
    share = not any(map(differs_by_sample, places)) and all(grows_with_sizes(i.extent) for i in recurrence.indices)
    return ["samples", "waves", "threads"] if share else ["waves", "threads"]


class Sweep(NamedTuple):
    """An equation within one cell, in the indices of the layout's loops. The last of its `loops` may be the `lane`."""

    own: Entry
    loops: tuple[Index, ...]
    lane: Index | None
    domain: tuple[Expr, ...]
    terms: tuple[Term, ...]
    energies: tuple[Expr, ...]


class Layout:
    """One form of a recurrence."""

    def __init__(self, recurrence: Recurrence, form: Form) -> None:
        self.recurrence, self.form, self._system = recurrence, form, recurrence.system
        self.cell, self._skew = self._system.cell, dict[Index, Expr]()
        if form != "samples" and self._has_waves():
            *outer, first, second = self.cell
            wave = Index("wave", minus(plus(first[0].extent, second[0].extent), ex.ONE))
            self.cell = (*outer, (wave, 1))
            self._skew = {second[0]: _turn(second, minus(ex.index(wave), _turn(first, ex.index(first[0]))))}
        self.row = self.cell[0][0]
        self.sweeps = [self._sweep(equation) for equation in self._system.equations]
        self.ends = [self._end(term) for term in self._system.ends]
        # For an operand that is read along the lanes, or through a profile, the axis that its copy has last.
        self.last_axes: dict[Stored, int] = {}
        self.profiled: list[Expr] = []  # the reads that take a query profile
        for sweep in self.sweeps if form != "threads" else ():
            for read in _reads(sweep, *sweep.terms):
                self._arrange(read, sweep.lane)
        # The terms whose last loop goes along the lanes.
        self.along_lanes = {t for s in self.sweeps if self.is_lone(s.own.item) for t in s.terms if self._runs(t)}
        # The terms whose loop goes outside the one along the lanes.
        self.interchanged = {t for s in self.sweeps for t in s.terms[-1:] if self._crosses_rows(s, t)}
        # The operands that are read a row at a time (see generated/rows.h), and the terms that sum along such rows.
        self.by_rows = self._read_by_rows() if form == "samples" else set()
        self.along_rows = {t: s for s in self.sweeps for t in s.terms if self.by_rows & {r.data for r in _reads(t)}}
        self.window = self._window()

    def _arrange(self, read: Expr, lane: Index | None) -> None:
        moving = [n for n, at in enumerate(read.args) if (lane or self.row) in at.free]
        if len(moving) != 1:
            return
        along, *others = (read.args[n] for n in sorted(range(len(read.args)), key=lambda n: n not in moving))
        if lane and step_of(along, lane):
            self.last_axes.setdefault(read.data, moving[0])
        elif not lane and len(self.cell) == 2 and read.kind == "real" and not read.data.is_per_sample:
            # Each sample's data picks a place along one axis by the row alone, and along the others by the column.
            is_split = along.free == {self.row} and {i for at in others for i in at.free} == {self.cell[1][0]}
            is_picked = differs_by_sample(along) and any(map(differs_by_sample, others))
            if is_split and is_picked and self.last_axes.setdefault(read.data, moving[0]) == moving[0]:
                self.profiled += [] if read in self.profiled else [read]

    def _read_by_rows(self) -> set[Stored]:
        """The samples' own reals that are only summed along their last axis, and that have a row for every state."""
        large, unfit = set[Stored](), {read.data for read in _reads(*self.sweeps, *(end for end, _ in self.ends))}
        for sweep in self.sweeps:
            for term in sweep.terms:
                for read in _reads(term):
                    if not _is_row_sum(term, read, sweep.own.item.axes):
                        unfit.add(read.data)
                    elif read.free >= {*sweep.own.item.axes}:
                        large.add(read.data)
        found, mistakes = large - unfit, self.recurrence.mistakes
        return found | {mistakes[operand] for operand in found & mistakes.keys()}

    def is_lone(self, item: Item) -> bool:
        """Whether the item has one entry in a cell, so that those of consecutive cells lie side by side."""
        return self.form == "waves" and self._inner(item) == (_ONE_LANE,)

    def _crosses_rows(self, sweep: Sweep, term: Term) -> bool:
        """Whether each turn of the term's long loop reads a run in another row, which would be far off in memory."""
        if self.form != "waves" or self.is_lone(sweep.own.item) or sweep.energies:
            return False
        if len(sweep.loops) != 1 or len(term.loops) != 1 or not differs_by_sample(term.loops[0].extent):
            return False
        (lane,), (loop,) = sweep.loops, term.loops
        places = (self.places(entry) for entry in term.entries if not self.is_lone(entry.item))
        crosses = any(_is_run(at, lane) and any(loop in outer.free for outer in at[:-1]) for at in places)
        return crosses and {*ranges([loop])} <= {*term.conditions}

    def _runs(self, term: Term) -> bool:
        """Whether only bounds limit the term's last loop, and all that it reads runs along that. Arranges the reads."""
        if not term.loops:
            return False
        loop = term.loops[-1]
        slacks = [slack(condition) for condition in term.conditions if loop in condition.free]
        entries = [entry for entry in term.entries if loop in entry.free]
        reads = [read for read in _reads(term) if loop in read.free]
        if not (
            all(x is not None and is_linear(x) and step_of(x, loop) for x in slacks)
            and all(self.is_lone(entry.item) and _is_run(self.places(entry), loop) for entry in entries)
            and all(_is_run(r.args, loop) and self.last_axes.get(r.data) in (None, len(r.args) - 1) for r in reads)
        ):
            return False
        self.last_axes |= {read.data: len(read.args) - 1 for read in reads}
        return True

    @functools.cached_property
    def has_plain_cells(self) -> bool:
        """Whether the lanes are samples, a cell has no loops, and the cells of a row are one run along one axis."""
        if self.form != "samples" or len(self.cell) != 2:
            return False
        slacks = [slack(condition) for condition in self.cell_domain]
        is_run = all(x is not None and is_linear(x) and multiple_of(x, self.cell[1][0]) in (-1, 0, 1) for x in slacks)
        return is_run and not any(s.loops or any(term.loops for term in s.terms) for s in self.sweeps)

    def lags(self, entry: Entry) -> list[int | None]:
        """How many turns of each of the system's loops an entry lies before the current cell, where that is fixed."""
        found = [(difference(ex.index(axis), entry.places[axis]), sign) for axis, sign in self._system.cell]
        return [lag and lag * sign for lag, sign in found]

    @property
    def cell_domain(self) -> tuple[Expr, ...]:
        """The conditions that every cell with a state meets."""
        axes = [axis for axis, _ in self.cell]
        first, *others = [sweep.domain for sweep in self.sweeps if sweep.own.item.state] or [()]
        shared = [c for c in first if c.free <= {*axes} and all(c in other for other in others)]
        return normalised([*ranges(axes), *shared])

    def _has_waves(self) -> bool:
        found = order.dependences(self.recurrence.unfactored.equations)
        for axis, _ in self.cell[:-2]:
            found = order.level_with(found, axis)
        return len(self.cell) > 1 and all(each.never_leads(*step) for each in found for step in self.cell[-2:])

    def _window(self) -> int:
        """A power of two of rows that is enough for a pass which need not go back; 0 if it needs all."""
        lags = [
            difference(self._cell_of(Entry.own(equation.item))[0], self._cell_of(entry)[0])
            for equation in self._system.equations
            for term in equation.terms
            for entry in term.entries
        ]
        longest = max((_LONGEST_WINDOW if lag is None else abs(lag) for lag in lags), default=0)
        return 1 << longest.bit_length() if longest < _LONGEST_WINDOW else 0

    @functools.cached_property
    def has_stripes(self) -> bool:
        """Whether the way back can do with a stripe of rows at a time, as it then never returns to a later one."""
        system = self._system
        is_path = all(term.arc is None or len(term.arc.sources) < 2 for each in system.equations for term in each.terms)
        keeps_states_only = all(each.item.state or each.item.is_local for each in system.equations)
        return self.form != "threads" and self.window > 0 and self.cell[0][1] > 0 and is_path and keeps_states_only

    def progress(self, entry: Entry) -> list[Expr]:
        """The entry's row, and then its turns of any other loops that no source is further along than its target."""
        found = order.dependences(self.recurrence.unfactored.equations)
        steps = [step for step in self._system.cell if all(each.never_leads(*step) for each in found)]
        turns = [_turn(step, entry.places[step[0]]) for step in steps if step[0] is not self.row]
        return [self._cell_of(entry)[0], *turns]

    def in_stripe(self, sweep: Sweep) -> tuple[Expr, ...]:
        """The conditions under which the inside pass solves an entry; see `generated/stripes.h`."""
        if not self.has_stripes:
            return ()
        places = [ex.index(self.row), *self.progress(sweep.own)[1:]]
        ends = (ex.apply(Op.LESS_EQUAL, place, of_frame(f"reach[{n}]")) for n, place in enumerate(places))
        return normalised([ex.apply(Op.LESS_EQUAL, of_frame("first_row"), places[0]), *ends])

    def _cell_of(self, entry: Entry) -> list[Expr]:
        """The place along each of the loops over cells."""
        places = [entry.places[axis] for axis in self._system.cell_axes]
        if not self._skew:
            return places
        return [*places[:-2], plus(*map(_turn, self._system.cell[-2:], places[-2:]))]

    def _inner(self, item: Item) -> tuple[Index, ...]:
        """The item's axes within a cell. Where lanes are places, theirs is last."""
        inner = self._system.inner_axes(item)
        if self._skew:
            return *inner, self._system.cell_axes[-2]
        if self.form == "samples":
            return inner
        lane = max(reversed(inner), key=usual_length, default=_ONE_LANE)
        return *(axis for axis in inner if axis is not lane), lane

    def axes(self, item: Item) -> tuple[Index, ...]:
        """The axes of the item's storage, outermost first."""
        return *(axis for axis, _ in self.cell if not item.is_local), *self._stored_inner(item)

    def _stored_inner(self, item: Item) -> tuple[Index, ...]:
        return () if self.is_lone(item) else self._inner(item)

    def places(self, entry: Entry, is_own: bool = False) -> list[Expr]:
        """The entry's place along each of those. It `is_own` if the lanes are those of its own equation."""
        places = {_ONE_LANE: ex.index(_ONE_LANE) if is_own else ex.ZERO} | entry.places
        return [
            *([] if entry.item.is_local else self._cell_of(entry)),
            *map(places.__getitem__, self._stored_inner(entry.item)),
        ]

    def lengths(self, item: Item) -> list[Expr]:
        """The length of each of those in memory."""
        lengths = [of_frame("rows") if axis is self.row else padded(axis.extent) for axis in self.axes(item)]
        if self._skew and len(self.cell) == 1:
            # A wave has no more cells than the shorter axis, and its first moves by at most one from wave to wave.
            lengths[-1] = ex.apply(Op.MINIMUM, *(padded(axis.extent) for axis in self._system.cell_axes))
        if self.form != "samples" and not self.is_lone(item):
            lengths[-1] = ex.apply(Op.ADD, lengths[-1], ex.const(PADDING + self.window))
        return lengths

    def size(self, item: Item) -> list[Expr]:
        """Lengths whose product is the item's number of entries, and then some more entries."""
        return [*self.lengths(item), padded(self.axes(item)[-1].extent) if self._skew else ex.ZERO]

    def _sweep(self, equation: Equation) -> Sweep:
        item, loops = equation.item, self._inner(equation.item)
        lane = None if self.form == "samples" else loops[-1]
        domain = normalised([*(replaced(condition, self._skew) for condition in item.domain), *ranges(loops)])
        terms = tuple(self._along(lane, term) for term in equation.terms)
        energies = tuple(replaced(energy, self._skew) for energy in equation.energies)
        return Sweep(Entry.own(item).substituted(self._skew), loops, lane, domain, terms, energies)

    def _end(self, term: Term) -> tuple[Term, Index | None]:
        """An end as a sum over all of a row, and the one of its loops that goes along the lanes."""
        inner, term = self._inner(term.entries[0].item), term.substituted(self._skew)
        loops = (*(axis for axis, _ in self.cell[1:]), *inner)
        conditions = normalised([*ranges(loops), *term.conditions])
        term = dataclasses.replace(term, loops=(*loops, *term.loops), conditions=conditions)
        return term, None if self.form == "samples" else inner[-1]

    def _along(self, lane: Index | None, term: Term) -> Term:
        """The term with its loops counted from the lane's place, where that puts all lanes' entries in one row.

        So the split of a span becomes the width of its left part.
        """
        term = term.substituted(self._skew)
        for loop in term.loops if lane and self.form == "waves" else ():
            assert lane is not None
            outer = [at for entry in term.entries for at in self.places(entry)[:-1] if {lane, loop} <= at.free]
            if shift := _shift(outer, loop, lane):
                moved = Index(loop.name, ex.const(-1))  # only the conditions bound it
                term = term.substituted({loop: plus(ex.index(moved), ex.apply(Op.MULTIPLY, shift, ex.index(lane)))})
                term = dataclasses.replace(term, loops=tuple(moved if k is loop else k for k in term.loops))
        return dataclasses.replace(term, conditions=normalised(term.conditions))


# Stands for the lanes in an equation that has no inner axis.
_ONE_LANE = Index("only", ex.ONE)


def _reads(*parts: Term | Sweep) -> list[Expr]:
    """Those in their energies."""
    return [read for part in parts for energy in part.energies for read in ex.parts(energy) if read.op == Op.READ]


def _is_row_sum(term: Term, read: Expr, axes: Sequence[Index]) -> bool:
    """Whether the term's only loop runs along a row of a sample's reals, alike in all lanes, and moves no source."""
    if len(term.loops) != 1 or read.kind != "real" or not read.data.is_per_sample or not read.args:
        return False
    (loop,), (*outer, last) = term.loops, read.args
    return (
        last is ex.index(loop)
        and usual_length(loop) >= LANES
        and not any(map(differs_by_sample, (loop.extent, read.data.axes[-1].extent)))
        and all(is_linear(at) and at.free <= {*axes} for at in outer)
        and not any(loop in entry.free for entry in term.entries)
        and not any(read in ex.parts(p) for energy in term.energies for p in ex.parts(energy) if p.op == Op.SUM)
        and {condition for condition in term.conditions if loop in condition.free} == {*ranges([loop])}
    )


def _is_run(places: Sequence[Expr], loop: Index) -> bool:
    """Whether a loop visits consecutive entries of an array, forwards or backwards."""
    return bool(step_of(places[-1], loop)) and not any(loop in place.free for place in places[:-1])


def _turn(step: tuple[Index, int], place: Expr) -> Expr:
    """How many turns the loop along an axis takes to reach a place; and likewise the other way round."""
    return place if step[1] > 0 else minus(minus(step[0].extent, ex.ONE), place)


def _shift(places: Sequence[Expr], loop: Index, lane: Index) -> Expr | None:
    """The multiple of the lane that, added to the loop's index, takes the lane out of the first of these places."""
    own, of_lane = (multiple_of(places[0], index) if places else None for index in (loop, lane))
    return ex.const(-own * of_lane) if own in (1, -1) and own and of_lane else None
