"""Rendering a recurrence as C that lists the arcs into one state, for `library/hypergraph.h`.

`compiler/recurrences/system.py` defines *items*, *cells* and *terms*. A state here is an entry of an item. States are
numbered by cell, in the order in which cells are visited; then by item; and then along the item's inner axes. So
sources come first. The items of partial sums serve only the passes: derivations are traced through unfactored terms.

An energy that reads the prior or an output's choices stands for what the arc sets, and becomes a mark.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

from ebmdsl.compiler.loops.blocks import Block, c_comment, source_of
from ebmdsl.compiler.loops.scalars import ExpressionRenderer
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.inequalities import minus, multiple_of, plus, ranges, slack
from ebmdsl.compiler.recurrences.recurrence import Recurrence
from ebmdsl.compiler.recurrences.system import Entry, Equation, Term
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.lattice.checked import row_major
from ebmdsl.standalone.c_text import braced
from ebmdsl.standalone.program import Program

_OPERANDS = "const Operands *operands"


def write_arcs(program: Program, recurrence: Recurrence, spelled: str | None) -> None:
    """Adds the functions that `library/lattice.h` calls. `spelled` names the output that the arcs' labels spell."""
    terms = [*recurrence.terms, *(term for each in recurrence.unfactored.equations for term in each.terms)]
    choices = set(recurrence.choices.values())
    most_sets = max(sum(e.op == Op.READ and e.data in choices for e in term.energies) for term in terms) if terms else 0
    marks = max(len(recurrence.rules.variables) + max(most_sets, spelled is not None), 1)
    sources = max([1, *(len(term.entries) for term in terms)])
    program.constants |= {"MOST_SOURCES": sources, "MOST_MARKS": marks}
    writer = functools.partial(_Renderer, program, recurrence, sources, marks)
    program.add('#include "hypergraph.h"')
    program.add(writer().count_states(), writer().place_of_state(), writer().list_rule_arcs(), writer().list_ends())


def _length(axis: Index) -> Expr:
    return ex.apply(Op.MAXIMUM, axis.extent, ex.ZERO)


def _in_bounds(expr: Expr) -> Expr:
    """The expression with a range check on every read, since the renderer hoists reads above their conditions."""

    def checked(part: Expr) -> Expr | None:
        if part.op != Op.READ:
            return None
        places = [
            at
            if at.op == Op.INDEX and at.data.extent is axis.extent
            else ex.node(Op.WITHIN, "int", ex.rewrite(at, checked), _length(axis), data=("", ""))
            for at, axis in zip(part.args, part.data.axes, strict=True)
        ]
        return ex.node(Op.READ, part.kind, *places, data=part.data)

    return ex.rewrite(expr, checked)


class _Renderer(ExpressionRenderer):
    """Writes one function. An arc has room for so many `sources` and `marks`."""

    def __init__(self, program: Program, recurrence: Recurrence, sources: int, marks: int) -> None:
        super().__init__({})
        self._program, self._recurrence, self._system = program, recurrence, recurrence.system
        self._source_count, self._mark_count = sources, marks
        self._measured = {number: f"operands->numbers[{n}]" for n, number in enumerate(recurrence.measured)}
        for number, operand in enumerate(recurrence.tables):
            table = f"((const {'real' if operand.kind == 'real' else 'i64'} *)operands->tables[{number}].at)"
            self.names[operand] = table if operand.axes or operand.kind == "real" else f"{table}[0]"
        self._items = [equation.item for equation in self._system.equations]
        self._sizes = [ex.product(list(map(_length, self._system.inner_axes(item)))) for item in self._items]
        self._firsts = [ex.total(self._sizes[:n], ex.ZERO) for n in range(len(self._items) + 1)]  # within a cell
        self._outputs = {table: name for name, table in recurrence.choices.items()}

    def scalar(self, expr: Expr) -> str:
        return self._measured.get(expr) or super().scalar(expr)

    def _safe(self, expr: Expr) -> str:
        return self.scalar(_in_bounds(expr))

    def _source(self, header: str, purpose: str) -> str:
        self.function.header = f"static {header}"
        return f"{c_comment(purpose)}\n{source_of(self.function)}"

    # The four functions.

    def count_states(self) -> str:
        def size(axes: Sequence[Index]) -> Expr:
            return ex.product([ex.cast(_length(axis), "real") for axis in axes])

        cell = ex.total([size(self._system.inner_axes(item)) for item in self._items], ex.const(0.0))
        self.function.statements.append(f"return {self.scalar(ex.product([size(self._system.cell_axes), cell]))};")
        return self._source(f"double count_states({_OPERANDS})", "All but the root.")

    def place_of_state(self) -> str:
        rules = self._recurrence.rules
        for equation, block in self._each_item():
            if state := list(equation.item.state[len(rules.variables) :]):
                block.statements.append(f"return {self.scalar(row_major(rules.axes, state))};")
        self.function.statements.append("return NO_STATE;")
        return self._source(f"i64 place_of_state({_OPERANDS}, i64 state)", "Row-major along the lattice's axes.")

    def list_rule_arcs(self) -> str:
        unfactored = {equation.item: equation.terms for equation in self._recurrence.unfactored.equations}
        for equation, outer in self._each_item():
            item = equation.item
            for axis in (axis for axis in self._recurrence.rules.variables if axis in item.axes):
                number = self._program.variable_number(axis.name)
                outer.statements.append(f"if (is_ruled_out(graph->call, {number}, {self.names[axis]})) return;")
            with self._under(outer, [part for part in item.domain if part not in ranges(item.axes)]) as block:
                for plain, term in zip(unfactored.get(item, equation.terms), equation.terms, strict=True):
                    is_same = (plain.entries, plain.energies) == (term.entries, term.energies)
                    for test, each in [("", term)] if is_same else [("may_factor", term), ("!may_factor", plain)]:
                        with self._branch(block, test) as branch:
                            self._term(branch, each, (), (), equation.energies)
        header = f"void list_rule_arcs(Graph *graph, {_OPERANDS}, i64 state, int may_factor)"
        return self._source(header, f"The arcs into a state of '{self._recurrence.rules.name}'.")

    def list_ends(self) -> str:
        for term in self._system.ends:
            item = term.entries[0].item
            self._term(self.function, term, item.axes, item.domain, ())
        return self._source(f"void list_ends(Graph *graph, {_OPERANDS})", "The arcs into the root.")

    # States.

    def _state(self, entry: Entry) -> Expr:
        """The number of an entry."""
        places, inner = entry.places, self._system.inner_axes(entry.item)
        steps = [places[a] if sign > 0 else minus(minus(a.extent, ex.ONE), places[a]) for a, sign in self._system.cell]
        cell = ex.apply(Op.MULTIPLY, row_major(self._system.cell_axes, steps), self._firsts[-1])
        return ex.total(
            [self._firsts[self._items.index(entry.item)], row_major(inner, [places[a] for a in inner])], cell
        )

    def _each_item(self) -> Iterator[tuple[Equation, Block]]:
        """Each equation, with a branch for the states of its item in which the item's axes are bound."""
        if not self._items:
            return
        size, top = self.scalar(self._firsts[-1]), self.function
        within, cell = (self.define(top, "i64", f"state {sign} {size}", wish) for sign, wish in ("%n", "/c"))
        with self._decoded(top, cell, self._system.cell):
            for equation, first, stop in zip(self._system.equations, self._firsts, self._firsts[1:], strict=False):
                test = f"{self.scalar(first)} <= {within} && {within} < {self.scalar(stop)}"
                with self._branch(top, test) as block:
                    inner = [(axis, 1) for axis in self._system.inner_axes(equation.item)]
                    with self._decoded(block, f"({within} - {self.scalar(first)})", inner):
                        yield equation, block

    @contextlib.contextmanager
    def _decoded(self, block: Block, number: str, axes: Sequence[tuple[Index, int]]) -> Iterator[None]:
        """Binds some axes, each with its direction, to the places that a row-major number stands for."""
        with contextlib.ExitStack() as bindings:
            for depth, (axis, sign) in reversed(list(enumerate(axes))):
                length = self.scalar(axis.extent)
                step = f"{number} % {length}" if depth else number
                name = self.new_name(axis.name)
                block.statements.append(f"const i64 {name} = {step if sign > 0 else f'{length} - 1 - {step}'};")
                bindings.enter_context(self.binding(axis, name, block))
                number = f"{number} / {length}"
            yield

    # Terms.

    @contextlib.contextmanager
    def _branch(self, parent: Block, test: str) -> Iterator[Block]:
        block = Block(f"if ({test})", parent) if test else parent
        yield block
        parent.statements += [block] if test else []

    def _under(self, parent: Block, conditions: Sequence[Expr]) -> contextlib.AbstractContextManager[Block]:
        return self._branch(parent, " && ".join(map(self._safe, conditions)))

    def _term(
        self, block: Block, term: Term, axes: Sequence[Index], domain: Sequence[Expr], nodes: Sequence[Expr]
    ) -> None:
        """Adds an arc for each turn of the `axes` and of the term's loops. Each also pays for the `nodes`."""
        loops, conditions = [*axes, *term.loops], list(dict.fromkeys([*domain, *term.conditions]))

        def decided_at(depth: int) -> list[Expr]:
            """The conditions whose last loop is the one with this number, counted from 1."""
            return [
                c for c in conditions if depth == max((n for n, x in enumerate(loops, 1) if x in c.free), default=0)
            ]

        with contextlib.ExitStack() as nested:
            block = nested.enter_context(self._under(block, decided_at(0)))
            for depth, index in enumerate(loops, 1):
                first, stop, rest = _bounds(index, decided_at(depth))
                block = nested.enter_context(self.loop(block, index, self._safe(first), self._safe(stop)))
                block = nested.enter_context(self._under(block, rest))
            block.statements.append(f"add_arc(graph, (Arc){self._arc(term, nodes)});")

    def _arc(self, term: Term, nodes: Sequence[Expr]) -> str:
        prior, energies, singles, sets = self._recurrence.optional[0], list(nodes), list[str](), list[str]()
        for energy in term.energies:
            if energy.op == Op.READ and energy.data is prior:
                names = (axis.name for axis in prior.axes)
                singles += [self._mark(name, ex.ZERO, value) for name, value in zip(names, energy.args, strict=True)]
            elif energy.op == Op.READ and energy.data in self._outputs:
                sets.append(self._set(energy))
            else:
                energies.append(energy)
        sources = [self._safe(self._state(entry)) for entry in term.entries]
        sources += ["NO_STATE"] * (self._source_count - len(sources))
        marks = [*singles, *itertools.repeat("NO_MARK", self._mark_count - len(singles) - len(sets)), *sets]
        # Those that the inner loops do not change come first, so that their sum is hoisted.
        energy = ex.total(sorted(energies, key=lambda part: self.block_for(part).depth), ex.const(0.0))
        return braced([self._safe(energy), braced(sources), braced(marks), 0])

    def _set(self, read: Expr) -> str:
        """The mark for a read of an output's choices."""
        name, (*indices, value) = self._outputs[read.data], read.args
        field = self._program.schema.field(name)
        if field.kind == "label" and self._program.schema.domain(field.values).tags_of:
            return self._mark(name, indices[0], value, minus(indices[1], indices[0]))
        return self._mark(name, row_major(read.data.axes[:-1], indices), value)

    def _mark(self, name: str, element: Expr, value: Expr, length: Expr = ex.ONE) -> str:
        numbers = (f"(int32_t){self._safe(part)}" for part in (element, value, length))
        return braced([self._program.variable_number(name), *numbers])


def _bounds(index: Index, conditions: Sequence[Expr]) -> tuple[Expr, Expr, list[Expr]]:
    """A loop's first value and its stop, narrowed by the conditions; and those of them that are no bounds."""
    firsts, stops, rest = {ex.ZERO: None}, {index.extent: None}, []
    for condition in (condition for condition in conditions if condition not in ranges([index])):
        value = slack(condition)
        multiple = None if value is None else multiple_of(value, index)
        if value is not None and multiple == 1:
            firsts[minus(ex.index(index), value)] = None
        elif value is not None and multiple == -1:
            stops[plus(plus(value, ex.index(index)), ex.ONE)] = None
        else:
            rest.append(condition)
    first = functools.reduce(functools.partial(ex.apply, Op.MAXIMUM), firsts)
    return first, functools.reduce(functools.partial(ex.apply, Op.MINIMUM), stops), rest
