"""Rendering sweeps over all cells, and the backward pass, which gives marginals and gradients; see also forward.py.

The backward pass hands each entry's marginal on to its terms, in proportion to their values; in the min-sum semiring,
all of it to the first that attains the minimum. A term's *share* is the gradient for each of its energies.
The statements in IF_WRONG also hand on the part of it that is *loose*; see `inference/generated/wrong.h`.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from ebmdsl.compiler.ir.autodiff import PARTIALS
from ebmdsl.compiler.loops.blocks import c_comment, source_of
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.layout import Layout, Sweep
from ebmdsl.compiler.recurrences.operands import is_square
from ebmdsl.compiler.recurrences.system import Term
from ebmdsl.compiler.recurrences.terms import Needs, TermRenderer, product_of
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored


def backward(layout: Layout, needs: Needs) -> str:
    """The function that adds to the marginals, which start as zeros, and to the operands' gradients."""
    return _Backward(layout, "FUNCTION void backward(Frame *f)", needs).write()


class SweepRenderer(TermRenderer):
    """What both passes share: the loops over cells, and solving an equation in one."""

    @contextlib.contextmanager
    def cells(self, loops: slice, direction: int, limits: Sequence[Expr] = ()) -> Iterator[None]:
        """Opens some of the loops over cells, in the system's order (1) or against it (-1), within any `limits`."""
        steps, later = (
            self.layout.cell[loops],
            [axis for axis, _ in self.layout.cell[loops.stop or len(self.layout.cell) :]],
        )
        conditions = [c for c in (*self.layout.cell_domain, *limits) if c.free.isdisjoint(later)]
        descending = [axis for axis, sign in steps if sign != direction]
        with self.scan([axis for axis, _ in steps], conditions, descending=descending):
            yield

    def barrier(self) -> None:
        """Has a GPU's threads wait for each other."""
        if self.layout.form == "threads":
            self.emit("__syncthreads();")

    def name_arc(self, term: Term) -> None:
        """Adds a comment with the place of the term's line."""
        if term.arc:
            self.emit(c_comment(str(term.arc.span)))

    @contextlib.contextmanager
    def outer_loops(self, term: Term) -> Iterator[tuple[list[Expr], Term]]:
        """Opens all of a term's loops but the last. Gives their masks, and the term with just that loop.

        The last loop gets sums of its own. They stay in registers, unlike those that outlive a poll for Ctrl-C.
        """
        last = term.loops[-1:]
        inner = tuple(condition for condition in term.conditions if not condition.free.isdisjoint(last))
        with self.scan(term.loops[:-1], [c for c in term.conditions if c not in inner]) as masks:
            yield masks, Term(last, inner, term.entries, term.energies)

    def solve(self, sweep: Sweep, variable: str | None = None) -> None:
        """Computes and stores an item's entries in the current cell. If there is just one, a `variable` may keep it."""
        self.emit(c_comment(f"The {sweep.own.item.name}."))
        others = [term for term in sweep.terms if term not in self.layout.interchanged]
        parts = self._sum_interchanged(sweep) if len(others) < len(sweep.terms) else None
        with self.scan(sweep.loops, sweep.domain, sweep.lane):
            total = self.variable("value", "sum", self.element_of(parts, sweep) if parts else "zero_value()")
            for number, terms in enumerate(_alike(others), bool(parts)):
                self.name_arc(terms[0])
                with self.outer_loops(terms[0]) as (masks, inner):
                    if inner.loops:
                        text = self.variable("value", "part", "zero_value()")
                        if self.takes_lanes(terms):
                            text = self._sum_along_lanes(text, inner)
                        elif terms[0] in self.layout.along_rows:
                            self._sum_along_row(text, self.row_weights(terms[0]), inner, masks)
                        else:
                            self._sum_in_turn(text, terms, inner, masks)
                    else:
                        text = self.only_where(masks, self._sum_of(terms))
                    is_first = len(terms[0].loops) < 2 and not number
                    self.emit(f"{total} = {text if is_first else f'plus({total}, {text})'};")
            self.check(sweep.energies)
            result, (way, offset) = product_of([total, *self.node(sweep)]), self.place(sweep.own, is_own=True)
            kept = f"{variable} = " if variable else ""
            self.emit(f"{kept}store_{way}({self.storage(sweep.own.item, 'states')}, {self.plane}, {offset}, {result});")
        self.barrier()

    def element_of(self, buffer: str, sweep: Sweep) -> str:
        """The text of the current vector's element of a `lane_buffer`."""
        return f"{buffer}[(u64){self.names[sweep.loops[0]]} / LANES]"

    def _sum_interchanged(self, sweep: Sweep) -> str:
        """Sums the last term with its loop outside the lanes'. Returns the `lane_buffer` of the sums."""
        term, (lane,) = sweep.terms[-1], sweep.loops
        parts = self.lane_buffer("value", lane)
        self.name_arc(term)
        with self.scan((), [condition for condition in sweep.domain if lane not in condition.free]):
            first, stop = map(self.scalar, self.limits(lane, sweep.domain))
            with self.scan([lane], sweep.domain, lane):
                self.emit(f"{self.element_of(parts, sweep)} = zero_value();")
            with self.scan([*term.loops, lane], [*sweep.domain, *term.conditions], lane, grid=(first, stop)) as masks:
                part, masks = self.element_of(parts, sweep), [mask for mask in masks if mask not in sweep.domain]
                self.emit(f"{part} = plus({part}, {self.only_where(masks, self._sum_of([term]))});")
        return parts

    def _sum_in_turn(self, total: str, terms: Sequence[Term], inner: Term, masks: list[Expr]) -> None:
        with self.scan(inner.loops, inner.conditions) as more:
            self.emit(f"{total} = plus({total}, {self.only_where(masks + more, self._sum_of(terms))});")

    def _sum_along_row(self, total: str, row: str, inner: Term, masks: list[Expr]) -> None:
        """Fills in the `row` of weights, and sets `total` to their sum times what the loop does not change."""
        (loop,), (moving, steady) = inner.loops, _split(inner, inner.loops)
        least = self.variable("vec", "least", "splat(INF)")
        with self.scan(inner.loops, inner.conditions):
            self.check(moving.energies)
            energy = self.variable("const vec", "energy", " + ".join(map(self.reals, moving.energies)))
            self.emit(f"{row}->entries[{self.names[loop]}] = {energy}, {least} = vec_min({least}, {energy});")
        self.emit(f"weigh_row({row}, {self.scalar(loop.extent)}, {least}, {self.beta});")
        with self.opened("if (ROWS_HAVE_TOTALS)"):
            self.emit(f"{total} = {self.only_where(masks, f'times({self._sum_of([steady])}, total_of({row}))')};")
        with self.opened("if (!ROWS_HAVE_TOTALS)"):
            self._sum_in_turn(total, [inner], inner, masks)

    def takes_lanes(self, terms: Sequence[Term]) -> bool:
        """Whether the forward pass has the lanes along the last loop of these terms, which share their loops."""
        return len(terms) == 1 and terms[0] in self.layout.along_lanes

    def _sum_along_lanes(self, total: str, inner: Term) -> str:
        """The text of a sum over one loop. It adds to `total` a vector at a time, and then the turns left over.

        What the loop does not change is multiplied in afterwards, so a minimum rounds as each of its terms would.
        """
        (loop,), (moving, steady) = inner.loops, _split(inner, inner.loops)
        first, stop = map(self.scalar, self.limits(loop, inner.conditions))
        turn = self.variable("i64", loop.name, first)
        with self.opened(f"if ({turn} + 2 * LANES <= {stop})"):
            with self.full_vectors(loop, inner.conditions, turn, stop):
                self.emit(f"{total} = plus({total}, {self._sum_of([moving])});")
            self.emit(f"{total} = sum_of_lanes({total});")
        rest = self.opened(f"for (; {turn} < {stop}; {turn}++)", is_branch=False)
        with rest as block, self.binding(loop, turn, block), self.assuming(inner.conditions):
            self.emit(f"{total} = plus({total}, {self._sum_of([moving])});")
        product = self.variable("value", "product", "zero_value()")
        with self.opened(f"if ({first} < {stop})"):  # the other entries exist only if some turn did
            self.emit(f"{product} = times({total}, {self._sum_of([steady])});")
        return product

    def _sum_of(self, terms: Sequence[Term]) -> str:
        """The text of the sum of some terms, with equal energies factored out. A minimum rounds as each term would."""
        sums = []
        for energies in dict.fromkeys(term.energies for term in terms):
            self.check(energies)
            products = [product_of(list(map(self.load, term.entries))) for term in terms if term.energies == energies]
            sources = [functools.reduce("plus({}, {})".format, products)] if products != [product_of([])] else []
            sums.append(product_of([*sources, *self.weights(energies)]))
        return functools.reduce("plus({}, {})".format, sums)

    def node(self, sweep: Sweep) -> list[str]:
        """The value of the state's own energies, if it has any."""
        return [product_of(self.weights(sweep.energies))] if sweep.energies else []


class _Backward(SweepRenderer):
    def __init__(self, layout: Layout, header: str, needs: Needs) -> None:
        super().__init__(layout, header, needs)
        self._row_gradients: list[tuple[Expr, str]] = []  # reads of rows in the current loop, each with its buffer

    def write(self) -> str:
        self.emit("START_POLLING();")
        total = self.variable("Flow", "total", "flow_into(f->total, f->sample_weights)")
        self.emit(f"IF_WRONG(set_loose(&{total}, f->sample_weights);)")
        with self.cells(slice(1), -1):
            ends = self.variable("const value", "ends", f"ends_of(f, {self.names[self.layout.row]})")
            marginal = self.variable("const vec", "marginal", f"take(&{total}, {ends})")
            is_serial = self.layout.form == "threads"  # so that a tie between ends goes to the first
            with self.opened(f"if ({'threadIdx.x == 0 && ' * is_serial}has_any({marginal}))"):
                flow = self.variable("Flow", "flow", f"flow_into({ends}, {marginal})")
                self.emit(f"IF_WRONG(set_loose(&{flow}, {total}.taken);)")
                for term, lane in self.layout.ends:
                    with self.each_turn(term, None if is_serial else lane, skips=True) as value:
                        self._hand_on(term, self._take(term, flow, value, "take_once" if self.lane else "take"))
            self.barrier()
            with self.cells(slice(1, None), -1):
                for sweep in (sweep for sweep in self.layout.sweeps if sweep.own.item.is_local):
                    self.solve(sweep)
                for sweep in reversed(self.layout.sweeps):
                    self._share_out(sweep)
        return source_of(self.function)

    def _share_out(self, sweep: Sweep) -> None:
        self.emit(c_comment(f"The {sweep.own.item.name}."))
        others = [term for term in sweep.terms if term not in self.layout.interchanged]
        if flows := self.lane_buffer("Flow", sweep.loops[0]) if len(others) < len(sweep.terms) else "":
            first, stop = self.variable("i64", "first", "0"), self.variable("i64", "stop", "0")  # of those that flow
        with self.scan(sweep.loops, sweep.domain, sweep.lane):
            if flows:
                self.emit(f"{self.element_of(flows, sweep)} = flow_into(zero_value(), splat(0));")
            marginals, (way, offset) = self.storage(sweep.own.item, "marginals"), self.place(sweep.own, is_own=True)
            marginal = self.variable("const vec", "marginal", f"read_{way}({marginals}, {offset})")
            with self.opened(f"if (has_any({marginal}))"):
                flow = self.variable("Flow", "flow", f"flow_into({self.load(sweep.own, is_own=True)}, {marginal})")
                loose = f"loose_of(f, {marginals}), {offset}"
                self.emit(f"IF_WRONG(set_loose(&{flow}, read_{way}({loose}));)")
                if sweep.own.item.is_local:  # the next cell uses the same memory
                    self.emit(f"add_{way}({marginals}, {offset}, -{marginal});")
                    self.emit(f"IF_WRONG(add_{way}({loose}, -read_{way}({loose}));)")
                self._add_gradients(sweep.energies, marginal)
                node = self.node(sweep)
                for terms in _alike(others):
                    self.name_arc(terms[0])
                    self._share_among(terms, flow, node)
                if flows:
                    at = self.names[sweep.loops[0]]
                    self.emit(f"{self.element_of(flows, sweep)} = {flow};")
                    self.emit(f"{first} = {stop} ? {first} : {at}, {stop} = {at} + LANES;")
        if flows:
            with self.opened(f"if ({stop})"):
                self._share_interchanged(sweep, flows, (first, stop))
        self.barrier()

    def _share_interchanged(self, sweep: Sweep, flows: str, grid: tuple[str, str]) -> None:
        """Hands the last term its shares of the `flows`, with its loop outside the lanes'."""
        term, (lane,) = sweep.terms[-1], sweep.loops
        conditions, (moving, steady) = [*sweep.domain, *term.conditions], _split(term, [lane])
        self.name_arc(term)
        with self.scan(term.loops, [condition for condition in conditions if lane not in condition.free]):
            total = self.variable("vec", "shares", "splat(0)")
            with self.scan([lane], [c for c in conditions if lane in c.free], lane, grid=grid) as masks:
                value = self.product(term, [mask for mask in masks if mask not in sweep.domain])
                share = self._take(term, self.element_of(flows, sweep), value)
                self.emit(f"{total} += {share};")
                self._hand_on(moving, share)
            with self.opened(f"if (has_any({total}))"):  # its entries exist only if some turn did
                self._hand_on(steady, total)

    def _share_among(self, terms: Sequence[Term], flow: str, node: Sequence[str]) -> None:
        """What the last loop does not change gets the sum of its shares, once that loop is done."""
        with self.outer_loops(terms[0]) as (masks, inner):
            if terms[0] in self.layout.along_rows:
                self.row_weights(terms[0])
            parts = [_split(term, inner.loops) for term in terms]
            sums = [self.variable("vec", "shares", "splat(0)") if x.entries or x.energies else "" for _, x in parts]
            with self.scan(inner.loops, inner.conditions) as more:
                for term, (moving, steady), total in zip(terms, parts, sums, strict=True):
                    factors = (moving, steady) if self.takes_lanes(terms) else (term,)
                    value = product_of([*(self.product(each, masks + more) for each in factors), *node])
                    share = self._take(term, flow, value)
                    if total:
                        self.emit(f"{total} += {share};")
                    self._hand_on(moving, share)
            while self._row_gradients:
                read, row = self._row_gradients.pop()
                number, at = self.recurrence.operands.index(read.data), self.vector(self.row_offset(read))
                count = self.scalar(inner.loops[0].extent)
                self.emit(f"if ({self._gradient(read.data)}) add_row(f, {number}, {at}, {count}, {row});")
            for (_, steady), total in zip(parts, sums, strict=True):
                if total:
                    with self.opened(f"if (has_any({total}))"):  # its entries exist only if some turn did
                        self._hand_on(steady, total)

    def _take(self, term: Term, flow: str, value: str, take: str = "take") -> str:
        """Returns the variable with the term's share, and hands on the loose part of that."""
        share = self.variable("const vec", "share", f"{take}(&{flow}, {value})")
        for number, entry in enumerate(term.entries, 1):
            marginals, (way, offset) = self.storage(entry.item, "marginals"), self.place(entry)
            loose = f"{flow}.taken"
            if later := list(map(self.load, term.entries[number:])):
                loose = f"split_loose(&{flow}, {self.load(entry)}, {product_of(later)})"
            self.emit(f"IF_WRONG(add_{way}(loose_of(f, {marginals}), {offset}, {loose});)")
        return share

    def _hand_on(self, term: Term, share: str) -> None:
        for entry in term.entries:
            way, offset = self.place(entry)
            self.emit(f"add_{way}({self.storage(entry.item, 'marginals')}, {offset}, {share});")
        self._add_gradients(term.energies, share)

    def _add_gradients(self, energies: Sequence[Expr], share: str) -> None:
        for energy in energies:
            if energy.op == Op.READ or (energy.op == Op.NEGATIVE and energy.args[0].op == Op.READ):
                self._pull(energy, share)
            elif operands := _real_operands(energy):
                with self.opened(f"if ({' || '.join(map(self._gradient, operands))})"):
                    self._pull(energy, share)

    def _gradient(self, operand: Stored) -> str:
        """A variable that is null unless the operand's gradient is wanted."""
        if operand.is_per_sample:
            return self.pointer(operand, "gradients", "real")
        return self.pointer(operand, "totals", "double")

    def _pull(self, expr: Expr, cotangent: str) -> None:
        """Carries the gradient for an expression on to its operands."""
        if not _real_operands(expr):
            return
        if expr.op == Op.READ:
            self.emit(f"if ({self._gradient(expr.data)}) {self._addition(expr, cotangent)};")
        elif expr.op == Op.SUM:
            with self.short_loop(expr.data, expr.args[0].data):
                self._pull(expr.args[1], cotangent)
        elif expr.op == Op.IF:
            for branch, choice in zip(expr.args[1:], (f"{cotangent}, splat(0)", f"splat(0), {cotangent}"), strict=True):
                self._pull(branch, f"blend({self.vector(expr.args[0])}, {choice})")
        else:
            for arg, partial in zip(expr.args, _partials(expr), strict=False):
                if _real_operands(arg) and partial.op == Op.CONST and abs(partial.data) == 1:
                    self._pull(arg, cotangent if partial.data == 1 else f"(-{cotangent})")
                elif _real_operands(arg):
                    self._pull(
                        arg, self.variable("const vec", "slope", f"vec_times({cotangent}, {self.vector(partial)})")
                    )

    def _addition(self, read: Expr, cotangent: str) -> str:
        operand, (way, offset) = read.data, self.access(read)
        if operand in self.layout.by_rows:
            self._row_gradients.append((read, row := self.row_buffer(self.scalar(read.args[-1].data.extent))))
            return f"{row}[{offset}] = {cotangent}"
        if not operand.is_per_sample:
            way = "lanes" if self.layout.form == "samples" and way == "one" else way
            if way in ("one", "each"):
                way, offset = self.access(read, is_copy=False)
                return f"total_{way}({self._gradient(operand)}, {offset}, {cotangent})"
            self.needs.lane_sums.add(operand)
        return f"add_{way}({self.pointer(operand, 'gradients', 'real')}, {offset}, {cotangent})"


def _alike(terms: Sequence[Term]) -> list[list[Term]]:
    """The terms, with neighbours together that have the same loops and conditions."""
    return [list(group) for _, group in itertools.groupby(terms, lambda term: (term.loops, {*term.conditions}))]


def _split(term: Term, loops: Sequence[Index]) -> tuple[Term, Term]:
    """The factors of the term that these loops change, and the rest. With no loops, all are among the first."""
    moving, steady = (
        Term(
            (),
            (),
            tuple(entry for entry in term.entries if is_steady == (bool(loops) and entry.free.isdisjoint(loops))),
            tuple(energy for energy in term.energies if is_steady == (bool(loops) and energy.free.isdisjoint(loops))),
        )
        for is_steady in (False, True)
    )
    return moving, steady


def _real_operands(expr: Expr) -> list[Stored]:
    """Those for which the expression has a derivative."""
    if expr.kind != "real":
        return []
    found = [expr.data] if expr.op == Op.READ else [each for arg in expr.args for each in _real_operands(arg)]
    return list(dict.fromkeys(found))


def _partials(expr: Expr) -> list[Expr]:
    """The partial derivative of an elementwise operation for each of its operands."""

    def real(value: Any) -> Expr:
        return value if isinstance(value, Expr) else ex.const(float(value))

    def apply(op: Op, *args: Any) -> Expr:
        return ex.apply(op, *map(real, args))

    if is_square(expr):
        return [apply(Op.MULTIPLY, 2, expr.args[0])]
    return list(map(real, PARTIALS[expr.op](apply, expr, *expr.args)))
