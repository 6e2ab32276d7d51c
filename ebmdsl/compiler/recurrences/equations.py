"""From a lattice's lines to an equation for each kind of state.

A short axis on which arcs pick particular values is *unrolled*: each of its values gets an item of its own, so that
conditions on it fold away. An arc is written from its source to its target, and an equation the other way round, so
the arc's loops are solved for the target's coordinates.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences import inequalities
from ebmdsl.compiler.recurrences.inequalities import can_hold, is_linear, normalised, ranges, replaced
from ebmdsl.compiler.recurrences.operands import Operands, Place, array
from ebmdsl.compiler.recurrences.system import Arc, Entry, Equation, Item, NotGeneratedError, Term
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.lattice.checked import row_major
from ebmdsl.compiler.semantics.lattice.rules import Bigram, Line, Rules, State
from ebmdsl.compiler.semantics.precision import may_overflow

_LONGEST_UNROLLED_AXIS, _MOST_ITEMS, _MOST_TERMS, _MOST_MOVES = 8, 16, 96, 4


def width_of(output: str) -> Expr:
    """The length of a row of the tables that a query gives for an output, which only the runtime knows."""
    return ex.node(Op.EXTENT, "int", data=("width", output))


class Equations:
    """The `equations` and `ends` of some rules, in no order yet, and the `operands` that they read.

    They also read what a query may add: a `prior` over the variables, and `choices` for each output that arcs set.
    """

    def __init__(self, rules: Rules) -> None:
        self._rules, self.operands = rules, Operands()
        self._unrolled = _unrolled_axes(rules)
        self.axes = (*rules.variables, *(axis for axis in rules.axes if axis not in self._unrolled))
        if len(self.axes) == len(rules.variables):
            self.axes += (Index("cell", ex.ONE),)
        self.prior = array("prior", rules.variables, "real", is_shared=False)
        self.choices: dict[str, Stored] = {}
        self._items: dict[tuple[int, ...], Item] = {}
        nodes: dict[Item, tuple[Expr, ...]] = {}
        for values in itertools.product(*(range(axis.extent.data) for axis in self._unrolled)):
            if found := self._item(values):
                self._items[values], nodes[found[0]] = found
        terms: dict[Item | None, list[Term]] = {item: [] for item in (*nodes, None)}
        for number, line in enumerate(line for line in rules.lines if line.kind != "node"):
            for case in self._cases(line):
                for item, term in self._term(number, case):
                    terms[item].append(term)
        self.equations = [Equation(item, tuple(terms[item]), energies) for item, energies in nodes.items()]
        self.ends = terms[None]
        self.bigram = rules.bigram and self._cut_bigram(rules.bigram)

    def _cut_bigram(self, bigram: Bigram) -> Bigram:
        def cut(energies: Sequence[Expr], loops: Sequence[Index]) -> tuple[Expr, ...]:
            place = Place(f"the ngram ({bigram.span})", bigram.span, tuple(loops), ())
            return tuple(part for energy in energies for part in self.operands.energies(energy, place))

        first, last = (cut(energies, bigram.labels[1:]) for energies in (bigram.first, bigram.last))
        return dataclasses.replace(bigram, pairs=cut(bigram.pairs, bigram.labels), first=first, last=last)

    def _place(self, line: Line | None, loops: Sequence[Index]) -> Place:
        span, kind = (line.span, line.kind) if line else (self._rules.span, "condition")
        return Place(f"the {kind} of lattice '{self._rules.name}' ({span})", span, tuple(loops), ())

    def _split(self, conditions: Sequence[Expr], place: Place) -> tuple[list[Expr], list[Expr], Place]:
        """The conditions on indices alone; energies that are inf where the others fail; and the place within all."""
        on_indices, energies = list[Expr](), list[Expr]()
        for condition in conditions:
            parts = normalised([condition])
            is_plain = not condition.depends_on("check", "input", "param") and all(map(is_linear, parts))
            if is_plain and all(self.operands.inline(part, place) is part for part in parts):
                on_indices += parts
            else:
                energies += self.operands.energies(ex.choose(condition, ex.const(0.0), ex.INF), place)
            place = place.under(condition)
        return on_indices, energies, place

    def _energies(self, energy: Expr, place: Place) -> list[Expr]:
        masks = [guard for guard in place.guards if not all(map(is_linear, normalised([guard])))]
        if masks and may_overflow(energy):  # it may be NaN where they fail
            energy = ex.choose(ex.all_of(masks), energy, ex.ZERO)
        return self.operands.energies(energy, place)

    def _item(self, values: tuple[int, ...]) -> tuple[Item, tuple[Expr, ...]] | None:
        """The item of the states with these values on the unrolled axes, and their energies; None if none exists."""
        rules, pinned = self._rules, dict(zip(self._unrolled, map(ex.const, values), strict=True))
        exists = [replaced(condition, pinned) for condition in rules.exists]
        if not can_hold([*ranges(self.axes), *exists]):
            return None
        domain, energies, within = self._split(exists, self._place(None, self.axes))
        for node in (line for line in rules.lines if line.kind == "node"):
            energy = replaced(ex.choose(ex.all_of(list(node.conditions)), node.energy, ex.ZERO), pinned)
            energies += self._energies(energy, self._place(node, self.axes).under(*within.guards))
        state = tuple(pinned.get(axis) or ex.index(axis) for axis in (*rules.variables, *rules.axes))
        name = " ".join(["states", *(f"{axis.name}={value}" for axis, value in zip(pinned, values, strict=True))])
        return Item(name, self.axes, normalised([*ranges(self.axes), *domain]), state), tuple(energies)

    def _cases(self, line: Line) -> Iterator[Line]:
        """The line for each value of the loops that are unrolled. The other loops get new indices."""
        unrolled = _deciding_loops(line, [self._rules.axes.index(axis) for axis in self._unrolled])
        unrolled += [index for index in _short_moves(line, self._rules) if index not in unrolled]
        for values in itertools.product(*(range(index.extent.data) for index in unrolled)):
            fresh = {index: index.fresh() for index in line.loops if index not in unrolled}
            known = {index: ex.index(other) for index, other in fresh.items()}
            known |= dict(zip(unrolled, map(ex.const, values), strict=True))

            def each(exprs: Sequence[Expr], known: dict[Index, Expr] = known) -> tuple[Expr, ...]:
                return tuple(replaced(expr, known) for expr in exprs)

            sets = [dataclasses.replace(s, indices=each(s.indices), value=replaced(s.value, known)) for s in line.sets]
            parts = each(line.conditions), replaced(line.energy, known), tuple(map(each, line.sources))
            label = line.label and replaced(line.label, known)
            yield Line(line.kind, line.span, tuple(fresh.values()), *parts, each(line.target), tuple(sets), label)

    def _entry(self, state: State, line: Line) -> Entry | None:
        """The entry of a state in one of the line's cases; None if it has no item."""
        places = dict(zip(self._rules.axes, state, strict=True))
        item = self._items.get(tuple(places[axis].data for axis in self._unrolled))
        places |= zip(self._rules.variables, map(ex.index, line.loops), strict=False)
        return Entry(item, tuple(places.get(axis, ex.ZERO) for axis in item.axes)) if item else None

    def _term(self, number: int, line: Line) -> Iterator[tuple[Item | None, Term]]:
        """The term of one case of a line, unless it can never exist; with the item that it adds to, or None."""
        found = [self._entry(state, line) for state in (*line.sources, *([line.target] if line.target else []))]
        entries = [entry for entry in found if entry]
        exists = [replaced(condition, entry.places) for entry in entries for condition in entry.item.domain]
        if len(entries) < len(found) or not can_hold([*ranges(line.loops), *line.conditions, *exists]):
            return
        if any(place.depends_on("input") and place.free for entry in entries for place in entry.at):
            raise NotGeneratedError(f"the data decides the states of the {line.kind} on line {line.span.line}")
        proven = [condition for condition in normalised(exists) if is_linear(condition)]
        proven = [condition for condition in proven if not condition.depends_on("check", "input")]
        conditions, energies, place = self._split(line.conditions, self._place(line, line.loops).under(*proven))
        entries = [Entry(e.item, tuple(self.operands.inline(at, place) for at in e.at)) for e in entries]
        conditions += [replaced(condition, entry.places) for entry in entries for condition in entry.item.domain]
        energies += self._energies(line.energy, place)
        sets = []
        for assignment in line.sets:
            *indices, value = (self.operands.inline(x, place) for x in (*assignment.indices, assignment.value))
            energies.append(ex.read(self._choices_of(assignment.output), *indices, value))
            sets.append((row_major(assignment.output.axes, indices), value))
        if line.label:
            sets.append((ex.ZERO, self._label(line.label, place)))
        if line.kind == "end":
            energies.append(ex.read(self.prior, *map(ex.index, line.loops[: len(self._rules.variables)])))
        sources, defined = tuple(entries[: len(line.sources)]), entries[-1]
        arc = Arc(number, line.span, sources, tuple(energies), tuple(sets))
        term = Term(line.loops, (*ranges(line.loops), *conditions), sources, tuple(energies), arc)
        if (solution := inequalities.solve(defined.places, line.loops)) is None:
            raise NotGeneratedError(f"the loops of the {line.kind} on line {line.span.line} do not follow from a state")
        values, equalities = solution
        term = term.substituted(values)
        loops = tuple(index for index in line.loops if index not in values)
        term = dataclasses.replace(term, loops=loops, conditions=normalised([*term.conditions, *equalities]))
        if line.kind == "end":
            own = (Entry.own(defined.item),)
            yield None, dataclasses.replace(term, entries=own)
        else:
            yield defined.item, term

    def _label(self, label: Expr, place: Place) -> Expr:
        """The label, cut down. It stays apart from any condition for emitting it, so that product.py can read both."""
        if label.op != Op.IF or not ex.is_const(label.args[2], -1):
            return self.operands.inline(label, place)
        emits, value, none = label.args
        if not is_linear(emits) or emits.depends_on("check", "input"):  # a table has it, so that no data is rounded
            emits = ex.node(Op.IF, "int", emits, ex.ONE, ex.ZERO)
        emits = ex.cast(self.operands.inline(emits, place), "bool")
        return ex.choose(emits, self.operands.inline(value, place.under(label.args[0])), none)

    def _choices_of(self, output: Stored) -> Stored:
        axes = [*output.axes, Index("value", width_of(output.name))]
        return self.choices.setdefault(output.name, array(f"{output.name} choices", axes, "real", is_shared=False))


def _is_short(index: Index) -> bool:
    return index.extent.op == Op.CONST and index.extent.data <= _LONGEST_UNROLLED_AXIS


def _states(line: Line) -> list[State]:
    return [*line.sources, line.target] if line.target else list(line.sources)


def _deciding_loops(line: Line, slots: Sequence[int]) -> list[Index]:
    """The loops that the line's states read along these axes."""
    read = [state[slot].free for state in _states(line) for slot in slots]
    return [index for index in line.loops if any(index in free for free in read)]


def _short_moves(line: Line, rules: Rules) -> list[Index]:
    """The loops that shift a state by a few places, as in (s-u, t-v). Unrolled, they leave constant distances."""
    shifted = [place.free for state in _states(line) for place in state if len(place.free) > 1 and is_linear(place)]
    moves = [index for index in line.loops if index not in (*rules.axes, *rules.variables) and _is_short(index)]
    moves = [index for index in moves if any(index in free for free in shifted)]
    return moves if math.prod(index.extent.data for index in moves) <= _MOST_MOVES else []


def _unrolled_axes(rules: Rules) -> list[Index]:
    slots: list[int] = []
    for slot, axis in enumerate(rules.axes):
        places = [(line, state[slot]) for line in rules.lines for state in _states(line)]
        is_picked = any(line.kind == "arc" and place.op == Op.CONST for line, place in places)
        folds = all(not place.uses - {"check"} and place.free.isdisjoint(rules.variables) for _, place in places)
        loops = [_deciding_loops(line, [*slots, slot]) for line in rules.lines]
        if _is_short(axis) and is_picked and folds and all(map(_is_short, itertools.chain(*loops))):
            items = math.prod(rules.axes[n].extent.data for n in (*slots, slot))
            terms = sum(math.prod(index.extent.data for index in own) for own in loops)
            is_checked = any(place.depends_on("check") for _, place in places)
            slots += [slot] if items <= _MOST_ITEMS and terms <= _MOST_TERMS and not is_checked else []
    return [rules.axes[slot] for slot in slots]
