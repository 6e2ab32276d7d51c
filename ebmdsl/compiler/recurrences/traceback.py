"""Rendering what reads one sample's states after a pass: the way back from an end, and the states' marginals.

The way back keeps no pointers. At each state it computes the terms again, and `prefers` picks the best or draws one.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence

from ebmdsl.compiler.loops.blocks import source_of
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.inequalities import ranges
from ebmdsl.compiler.recurrences.layout import Layout, of_frame
from ebmdsl.compiler.recurrences.system import Entry, Equation, Term
from ebmdsl.compiler.recurrences.terms import Needs, TermRenderer
from ebmdsl.compiler.recurrences.vectors import Access
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.lattice.checked import row_major


def way_back(layout: Layout, needs: Needs) -> str:
    """The function that lists the arcs of one derivation and adds up its energy.

    It returns early at a state before the frame's stripe of rows, and goes on from there when it is called again.
    """
    return _Reader(layout, "FUNCTION void follow(Frame *f, int lane, Trace *trace)", needs).way_back()


def expansion(layout: Layout, needs: Needs) -> str:
    """The function that offers each arc into a state, or for no state each end, to `generated/search.h`."""
    header = "FUNCTION void expand(Frame *f, int lane, const i32 *state, Trace *trace)"
    return _Reader(layout, header, needs).expansion()


def state_marginals(layout: Layout, needs: Needs) -> str:
    """The function that adds the marginals that are not 0 to a row-major array."""
    return _Reader(layout, "FUNCTION void state_marginals(Frame *f, int lane, real *out)", needs).state_marginals()


class _Reader(TermRenderer):
    """It reads only the numbers of the sample in `lane`, so nothing varies, and all lanes of a value are equal."""

    def varies(self, expr: Expr) -> bool:
        return False

    def scalar(self, expr: Expr) -> str:
        if self.layout.form == "samples" and expr in self.recurrence.numbers:
            return self.field("i64 ", f"f->lane_numbers[{self.recurrence.numbers.index(expr)}][lane]", "own")
        return super().scalar(expr)

    def largest(self, extent: Expr) -> str:
        numbers = {number: of_frame(f"numbers[{n}]") for n, number in enumerate(self.recurrence.numbers)}
        return self.scalar(ex.rewrite(extent, numbers.get))

    def access(self, read: Expr, is_copy: bool = True) -> Access:
        way, offset = super().access(read, is_copy)
        is_interleaved = way == "lanes" and read.data not in self.layout.by_rows
        return Access("one", f"({offset}) * LANES + lane" if is_interleaved else offset)

    def row_text(self, read: Expr) -> str:
        return f"own_row(f, {self.recurrence.operands.index(read.data)}, {self.scalar(self.row_offset(read))}, lane)"

    def _has_table(self, energy: Expr) -> bool:
        """It reads too few entries to repay a table that the passes do not have."""
        return energy.op == Op.READ and energy.data in self.needs.weights and not energy.data.is_per_sample

    def state_marginals(self) -> str:
        rules = self.recurrence.rules
        self.emit("START_POLLING();")
        for item in (item for item in self.items if item.state):
            with self.scan(item.axes, item.domain):
                _, offset = self.place(Entry.own(item))
                text = f"{self.storage(item, 'marginals')}[({offset}) * ENTRY + lane]"
                marginal = self.variable("const real", "marginal", text)
                place = self.scalar(row_major((*rules.variables, *rules.axes), list(item.state)))
                self.emit(f"if ({marginal} != 0) out[{place}] += {marginal};")
        return source_of(self.function)

    def way_back(self) -> str:
        self.emit("START_POLLING();")
        with self.opened("if (trace->row < 0)"):
            choice = self.variable("Choice", "choice", "no_choice()")
            with self.opened("for (i64 row = trace->row = 0, rows = row_count(f); row < rows; row++)"):
                self.emit(f"if (prefers(trace, &{choice}, ends_of(f, row), lane)) trace->row = row;")
        with self.opened("if (trace->next == trace->first)"):
            row = self.variable("const i64", "row", "trace->row")
            if self.layout.has_stripes:
                self.emit(f"if (must_wait(f, trace, 1, &{row})) return;")
            with self._bound([self.layout.row], [row]), self.assuming(ranges([self.layout.row])):
                for term in self._choose([term for term, _ in self.layout.ends]):
                    self._follow(term, term.entries[0])
        with self.opened("for (const i32 *state; (state = pop_state(trace));)", is_branch=False):
            self.emit("POLL(1);")
            for equation in self._each_state(self.recurrence.system.equations):
                if self.layout.has_stripes:
                    places = list(map(self.scalar, self.layout.progress(Entry.own(equation.item))))
                    with self.opened(f"if (must_wait(f, trace, {len(places)}, (i64[]){{{', '.join(places)}}}))"):
                        self.emit("push_state(trace);")
                        self.emit("return;")
                self._pay(equation.energies)
                for term in self._choose(equation.terms):
                    self._follow(term, Entry.own(equation.item))
        return source_of(self.function)

    def expansion(self) -> str:
        self.emit("START_POLLING();")
        with self.opened("if (!state)"):
            with self.scan([self.layout.row], ranges([self.layout.row])):
                self.emit(f"if (!(in_lane(ends_of(f, {self.names[self.layout.row]}).cost, lane) < INF)) continue;")
                for term, _ in self.layout.ends:
                    self._offer(term, term.entries[0], ())
            self.emit("return;")
        for equation in self._each_state(self.recurrence.unfactored.equations):
            for term in equation.terms:
                self._offer(term, Entry.own(equation.item), equation.energies)
        return source_of(self.function)

    def _offer(self, term: Term, target: Entry, energies: Sequence[Expr]) -> None:
        with self.each_turn(term, skips=True) as value, self.opened(f"if (offers(trace, {value}, lane))"):
            self._pay(energies)
            self._follow(term, target)

    def _each_state(self, equations: Sequence[Equation]) -> Iterator[Equation]:
        """Yields each equation of states inside the branch in which `state` is one of those, with its axes bound."""
        kind = self.variable("const i32", "item", "state[0]")
        for equation in (each for each in equations if each.item.state):
            with self.opened(f"if ({kind} == {self.items.index(equation.item)})"):
                axes = equation.item.axes
                names = [self.variable("const i64", axis.name, f"state[{n}]") for n, axis in enumerate(axes, 1)]
                with self._bound(axes, names), self.assuming(equation.item.domain):
                    yield equation

    @contextlib.contextmanager
    def _bound(self, indices: Sequence[Index], names: Sequence[str]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for index, name in zip(indices, names, strict=True):
                stack.enter_context(self.binding(index, name, self.block))
            yield

    def _choose(self, terms: Sequence[Term]) -> Iterator[Term]:
        """Picks a term and a turn of its loops. Yields each term inside the branch for it, with its loops bound."""
        choice, chosen = self.variable("Choice", "choice", "no_choice()"), self.variable("i64", "term", "-1")
        turns = [self.variable("i64", "turn", "0") for _ in range(max((len(term.loops) for term in terms), default=0))]
        for number, term in enumerate(terms):
            with self.each_turn(term, skips=True) as value:
                is_taken = self.variable("const int", "is taken", f"prefers(trace, &{choice}, {value}, 0)")
                for name, text in zip([chosen, *turns], [number, *map(self.names.get, term.loops)], strict=False):
                    self.emit(f"{name} = pick({is_taken}, {text}, {name});")
        self.emit(f"if ({chosen} < 0) return;")
        for number, term in enumerate(terms):
            with self.opened(f"if ({chosen} == {number})"), self._bound(term.loops, turns[: len(term.loops)]):
                yield term

    def load(self, entry: Entry, is_own: bool = False) -> str:
        if not entry.item.is_local and self.layout.form == "samples":
            offset = f"({self.place(entry).offset}) * (LANES * PLANES) + lane"
            return f"values_one({self.storage(entry.item, 'states')}, LANES, {offset})"
        if not entry.item.is_local:
            return super().load(entry, is_own)
        (term,) = next(each.terms for each in self.recurrence.system.equations if each.item is entry.item)
        total = self.variable("value", "sum", "zero_value()")
        with self.each_turn(term) as value:
            self.emit(f"{total} = plus({total}, {value});")
        return total

    def _follow(self, term: Term, target: Entry) -> None:
        """Chooses the loops that factoring has moved elsewhere, writes the arc, and pushes its sources."""
        assert term.arc is not None
        arc = term.arc
        if arc.stages:
            for _ in self._choose(arc.stages[:1]):
                self._follow(dataclasses.replace(term, arc=dataclasses.replace(arc, stages=arc.stages[1:])), target)
            return
        fields = [ex.const(arc.rule), *(ex.substitute(place, target.places) for place in target.item.state)]
        fields += [part for assignment in arc.sets for part in assignment]
        fields += [ex.const(-1)] * 2 * (self.recurrence.most_sets - len(arc.sets))
        self.emit(f"if (!has_room(trace, {1 + len(arc.sources)})) return;")
        self._pay(arc.energies)
        self._write("add_arc", fields)
        for source in reversed(arc.sources):
            self._write("push_state", [ex.const(self.items.index(source.item)), *source.at])

    def _pay(self, energies: Sequence[Expr]) -> None:
        for energy in energies:
            self.emit(f"trace->energy += in_lane({self.reals(energy)}, 0);")

    def _write(self, function: str, fields: Sequence[Expr]) -> None:
        texts = list(map(self.scalar, fields))
        record = self.variable("i32 *const", "record", f"{function}(trace)")
        self.emit(", ".join(f"{record}[{n}] = {text}" for n, text in enumerate(texts)) + ";")
