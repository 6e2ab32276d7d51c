"""Rendering a nest as a C function, with the SIMD vectors of `backends/loops.h`.

`schedule.py` chooses the order of the loops and the index that goes along the lanes. Inside a vectorised loop, that
index's variable holds the value for the first lane. The function's last two arguments let threads share the work: each
takes the `part`, out of so many `parts`, of one loop. The parts of a nest that accumulates must run one after another.
"""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass

from ebmdsl.compiler.loops import schedule
from ebmdsl.compiler.loops.blocks import Block, source_of
from ebmdsl.compiler.loops.nest import Nest, in_range, offset
from ebmdsl.compiler.loops.scalars import INFIX, ScalarRenderer, is_long_sum
from ebmdsl.compiler.operations import COMPARISONS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored

_PART_ENDS = ("part", "(part + 1)")
_SHORT_LOOP = 64
_VECTOR_TYPES = {"bool": "mask", "real": "vec"}
# The lanes in which `consecutive OP uniform` holds, given `uniform - consecutive` for the first lane.
_LANE_TESTS = {
    Op.LESS: "lanes_below({})",
    Op.LESS_EQUAL: "lanes_below({} + 1)",
    Op.EQUAL: "lane_at({})",
    Op.NOT_EQUAL: "~lane_at({})",
}


@dataclass(frozen=True)
class _Lanes:
    """A vectorised loop. A turn takes `copies` vectors, and `count` names the number of values that are left."""

    index: Index
    count: str
    copies: int

    def shifted(self, text: str, sign: str = "+") -> list[str]:
        """For each vector of a turn, a number that changes by a vector's length from one to the next."""
        return [text if n == 0 else f"{text} {sign} {'' if n == 1 else f'{n} * '}LANES" for n in range(self.copies)]

    @property
    def counts(self) -> list[str]:
        """The number of values that are left at the start of each vector."""
        return self.shifted(self.count, "-")


def c_function(nest: Nest, name: str) -> str:
    """The definition of `void name(operands, result, part, parts)`."""
    return _Renderer(nest).source(name)


class _Renderer(ScalarRenderer):
    def source(self, name: str) -> str:
        nest, order = self.nest, schedule.loop_order(self.nest)
        along, lanes, block = schedule.vector_index(nest), None, self.function
        shared = nest.loops[nest.box is not None] if order else None  # the samples of a block are too few to share
        block.header = f"void {name}({', '.join([*self.parameters(), 'i64 part', 'i64 parts'])})"
        block.statements.append("START_POLLING();")
        with contextlib.ExitStack() as loops:
            for index in order:
                first, stop = "0", self.scalar(index.extent)
                if index is shared:
                    first, stop = (self.define(block, "i64", f"{stop} * {n} / parts", "bound") for n in _PART_ENDS)
                if index is along:
                    copies = schedule.copies(index, nest.value)
                    block, lanes = loops.enter_context(self._vector_loop(block, index, first, stop, copies))
                else:
                    block = loops.enter_context(self.loop(block, index, first, stop))
            if lanes is None:
                self._store_scalar(block, nest.target, self.scalar(nest.value))
            else:
                self._store(block, lanes)
        return source_of(self.function)

    def before_loop(self, parent: Block, index: Index, loop: Block, stop: str) -> None:
        """Counts the loop's turns towards the next look for Ctrl-C, unless it is a short innermost one."""
        is_innermost = not any(isinstance(statement, Block) for statement in loop.statements)
        if not (is_innermost and index.extent.op == Op.CONST and index.extent.data <= _SHORT_LOOP):
            parent.statements.append(f"POLL({stop});")

    @contextlib.contextmanager
    def _vector_loop(
        self, parent: Block, index: Index, first: str, stop: str, copies: int
    ) -> Iterator[tuple[Block, _Lanes]]:
        with self.loop(parent, index, first, stop, "LANES" if copies == 1 else f"{copies} * LANES") as block:
            count = self.define(block, "i64", f"{stop} - {self.names[index]}", "left")
            yield block, _Lanes(index, count, copies)

    @contextlib.contextmanager
    def _each_lane(self, parent: Block, lanes: _Lanes) -> Iterator[tuple[Block, str, dict[Index, Expr]]]:
        """A loop over the lanes in use. Gives its variable, and a substitution that adds it to the index."""
        lane = Index("lane", ex.const(lanes.copies * schedule.LANES))
        most = "LANES" if lanes.copies == 1 else f"{lanes.copies} * LANES"
        with self.loop(parent, lane, "0", f"int_minimum({lanes.count}, {most})") as block:
            yield block, self.names[lane], {lanes.index: ex.apply(Op.ADD, ex.index(lanes.index), ex.index(lane))}

    # Writing the result.

    def _store_scalar(self, block: Block, target: tuple[Expr, ...], value: str) -> None:
        entry = self.entry(self.nest.result, target)
        block.statements.append(self.guarded(target, f"{entry} {'+=' if self.nest.accumulates else '='} {value};"))

    def _store(self, block: Block, lanes: _Lanes) -> None:
        nest, values = self.nest, self._vector(self.nest.value, lanes)
        if schedule.is_contiguous(nest.target, lanes.index) and nest.target[-1].op != Op.WITHIN:
            function = "add_to_first" if nest.accumulates else "write_first"
            places = lanes.shifted(self._address(nest.result, nest.target))
            for place, value, count in zip(places, values, lanes.counts, strict=True):
                block.statements.append(self.guarded(nest.target, f"{function}({place}, {value}, {count});"))
            return
        spilled = self.new_name("lanes")
        block.statements.append(f"const vec {spilled}[] = {{{', '.join(values)}}};")
        with self._each_lane(block, lanes) as (inner, lane, moved):
            target = tuple(ex.substitute(index, moved) for index in nest.target)
            self._store_scalar(inner, target, f"lane_of({spilled}, {lane})")

    def _address(self, array: Stored, indices: tuple[Expr, ...]) -> str:
        return f"{self.names[array]} + {self.scalar(offset(array, indices))}"

    # Vectors.

    def _vector(self, expr: Expr, lanes: _Lanes) -> list[str]:
        """A variable for each of the turn's vectors of a real or boolean expression."""
        block, c_type = self.block_for(expr), _VECTOR_TYPES[expr.kind]
        if lanes.index not in expr.free:
            if (expr, None) not in block.values:
                text = f"{'splat' if expr.kind == 'real' else 'all_lanes'}({self.scalar(expr)})"
                block.values[expr, None] = self.define(block, c_type, text)
            return [block.values[expr, None]] * lanes.copies
        if (expr, lanes.index) not in block.values:
            if not schedule.has_vector_form(expr, lanes.index):
                texts = self._by_lanes(expr, lanes, block)
            elif expr.op in (Op.SUM, Op.MIN):
                texts = self._vector_reduction(expr, lanes, block)
            else:
                texts = self._vector_operation(expr, lanes)
            wish = expr.data.name if expr.op == Op.READ else "v"
            block.values[expr, lanes.index] = [self.define(block, c_type, text, wish) for text in texts]
        return list(block.values[expr, lanes.index])

    def _by_lanes(self, expr: Expr, lanes: _Lanes, block: Block) -> list[str]:
        name = self.new_name("lanes")
        block.statements.append(f"real {name}[{lanes.copies} * LANES] = {{0}};")
        with self._each_lane(block, lanes) as (inner, lane, moved):
            inner.statements.append(f"{name}[{lane}] = {self.scalar(ex.substitute(expr, moved))};")
        loads = [f"load_unaligned({place})" for place in lanes.shifted(name)]
        return loads if expr.kind == "real" else [f"(mask)({load} != 0)" for load in loads]

    def _vector_operation(self, expr: Expr, lanes: _Lanes) -> list[str]:
        op, args = expr.op, expr.args
        if op == Op.READ:
            return self._load(expr, lanes)
        if op in COMPARISONS and args[0].kind == "int":
            return self._lane_tests(expr, lanes)
        if op == Op.IF and lanes.index not in args[0].free:
            condition, branches = self.scalar(args[0]), (self._vector(arg, lanes) for arg in args[1:])
            return [f"{_VECTOR_TYPES[expr.kind]}_if({condition}, {a}, {b})" for a, b in zip(*branches, strict=True)]
        operands = [self._vector(arg, lanes) for arg in (args[:1] if schedule.is_square(expr) else args)]
        return [on_vectors(expr, *vectors) for vectors in zip(*operands, strict=True)]

    def _load(self, read: Expr, lanes: _Lanes) -> list[str]:
        *outer, last = read.args
        if last.op == Op.WITHIN:
            row, (first, length) = self._address(read.data, (*outer, ex.ZERO)), map(self.scalar, last.args)
            function, sign = (
                ("load_within", "+") if schedule.step_of(last, lanes.index) > 0 else ("load_backwards", "-")
            )
            loads = [f"{function}({row}, {place}, {length})" for place in lanes.shifted(first, sign)]
        else:
            places = lanes.shifted(self._address(read.data, read.args))
            loads = [f"load_first({place}, {count})" for place, count in zip(places, lanes.counts, strict=True)]
        condition = in_range(tuple(outer))
        return loads if condition is ex.TRUE else [f"{self.scalar(condition)} ? {load} : splat(0)" for load in loads]

    def _lane_tests(self, comparison: Expr, lanes: _Lanes) -> list[str]:
        """A comparison of consecutive integers with one that is the same in all lanes."""
        op, (left, right), negation = comparison.op, comparison.args, ""
        if lanes.index in right.free:
            left, right = right, left
            op, negation = {Op.LESS: (Op.LESS_EQUAL, "~"), Op.LESS_EQUAL: (Op.LESS, "~")}.get(op, (op, ""))
        gap = self.define(
            self.block_for(comparison), "i64", f"lane_gap({self.scalar(left)}, {self.scalar(right)})", "n"
        )
        return [negation + _LANE_TESTS[op].format(shifted) for shifted in lanes.shifted(gap, "-")]

    # Reductions.

    def _vector_reduction(self, expr: Expr, lanes: _Lanes, block: Block) -> list[str]:
        """A reduction in each lane, along another index."""
        stop, totals = self.scalar(expr.args[0]), self._accumulators(expr, lanes.copies, block)
        with self.loop(block, expr.data, "0", stop) as loop:
            for total, term in zip(totals, self._vector(expr.args[1], lanes), strict=True):
                loop.statements.append(_accumulate(expr, total, term))
        return [f"rounded_total({total})" for total in totals] if is_long_sum(expr) else totals

    def reduction(self, expr: Expr, block: Block) -> str:
        if not schedule.vectorises(expr):
            return super().reduction(expr, block)
        copies = schedule.copies(expr.data, expr.args[1], is_reduction=True)
        stop, totals = self.scalar(expr.args[0]), self._accumulators(expr, copies, block)
        with self._vector_loop(block, expr.data, "0", stop, copies) as (loop, lanes):
            identity = "0" if expr.op == Op.SUM else "INF"
            for total, term, count in zip(totals, self._vector(expr.args[1], lanes), lanes.counts, strict=True):
                loop.statements.append(_accumulate(expr, total, f"first_or({term}, {count}, {identity})"))
        if expr.op == Op.MIN:
            least = functools.reduce("vec_minimum({}, {})".format, totals)
            text = f"minimum_of_lanes({least})"
        elif is_long_sum(expr):
            text = f"(real)({' + '.join(f'total_of_lanes({total})' for total in totals)})"
        else:
            text = f"sum_lanes({' + '.join(totals)})"
        return self.define(block, "real", text, expr.op)

    def _accumulators(self, reduction: Expr, count: int, block: Block) -> list[str]:
        names = [self.new_name(reduction.op) for _ in range(count)]
        c_type, start = ("vec", "splat(0)" if reduction.op == Op.SUM else "splat(INF)")
        c_type, start = ("vec_total", "zero_total()") if is_long_sum(reduction) else (c_type, start)
        block.statements.append(f"{c_type} {', '.join(f'{name} = {start}' for name in names)};")
        return names


def _accumulate(reduction: Expr, total: str, term: str) -> str:
    if is_long_sum(reduction):
        return f"{total} = add_to_total({total}, {term});"
    return f"{total} += {term};" if reduction.op == Op.SUM else f"{total} = vec_minimum({total}, {term});"


def on_vectors(expr: Expr, *args: str) -> str:
    """The text of an elementwise operation, given that of its operands as vectors."""
    op = expr.op
    if op in INFIX:
        text = f"{args[0]} {INFIX[op]} {args[1]}"
        return f"(mask)({text})" if op in COMPARISONS else text
    match op:
        case Op.POWER:
            return f"{args[0]} * {args[0]}"
        case Op.NEGATIVE | Op.LOGICAL_NOT:
            return f"{'-' if op == Op.NEGATIVE else '~'}{args[0]}"
        case Op.LOG:
            return f"vec_log_any({args[0]})"
        case Op.TO_REAL:
            return f"blend({args[0]}, splat(1), splat(0))"
        case Op.IF:
            return f"{'blend' if expr.kind == 'real' else 'blend_masks'}({', '.join(args)})"
    return f"vec_{op}({', '.join(args)})"
