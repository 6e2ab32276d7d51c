"""Rendering a recurrence's expressions and loops, where some values differ from lane to lane.

Such a value is *varying*, and any other *uniform*. Uniform conditions become the bounds of loops and branches, and
varying ones become masks. With a sample in each lane, `scalar` of a size is its largest value in any lane.

An array is read in one of six ways, which end the names of the functions in `inference/generated/`: `one` entry for
all lanes, a `lone` one for the first lane, a `run` of consecutive ones, a run `back`wards, one for `each` lane, or the
`lanes` of interleaved samples.
A read may be hoisted out of the conditions that keep it in range, or be masked, so any doubtful index is clamped.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ebmdsl.compiler.loops.blocks import Block
from ebmdsl.compiler.loops.c import on_vectors
from ebmdsl.compiler.loops.scalars import ExpressionRenderer
from ebmdsl.compiler.loops.schedule import LANES, step_of
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.inequalities import (
    follows,
    is_linear,
    minus,
    multiple_of,
    necessary,
    normalised,
    plus,
    replaced,
    slack,
)
from ebmdsl.compiler.recurrences.layout import Layout, differs_by_sample, grows_with_sizes, padded
from ebmdsl.compiler.recurrences.operands import is_square
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import range_conditions
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.lattice.checked import row_major


class Access(NamedTuple):
    """How some entries are read, and the text of their offset."""

    way: str
    offset: str


class VectorRenderer(ExpressionRenderer):
    """Writes one function of a `Frame *f`. Statements go to `block`."""

    def __init__(self, layout: Layout, header: str) -> None:
        super().__init__({})
        self.layout, self.recurrence = layout, layout.recurrence
        self.function.header = header
        self.lane: Index | None = None  # the index that goes along the lanes; its variable holds the first lane's value
        self.masks: list[Expr] = []  # the varying conditions in force
        self.stops: dict[Index, str] = {}  # of the latest loop over each index
        self._facts: tuple[Expr, ...] = ()
        self._is_full = False  # whether the facts hold in every lane
        self._open, self._branches = [self.function], set[Block]()

    # Blocks.

    @property
    def block(self) -> Block:
        """The innermost one that is open."""
        return self._open[-1]

    def emit(self, statement: str) -> None:
        """Adds a statement."""
        self.block.statements.append(statement)

    def variable(self, c_type: str, wish: str, text: str) -> str:
        """Declares a variable just here, and returns its name."""
        self.emit(f"{c_type} {(name := self.new_name(wish))} = {text};")
        return name

    @contextlib.contextmanager
    def opened(self, header: str, is_branch: bool = True) -> Iterator[Block]:
        """A block, which joins its parent after all that is hoisted out of it."""
        self._open.append(block := Block(header, self.block))
        if is_branch:
            self._branches.add(block)
        yield block
        self._open.pop()
        self.emit(block)  # type: ignore[arg-type]

    def block_for(self, expr: Expr) -> Block:
        """The outermost that binds its indices; but nothing leaves a branch unless it also leaves a loop."""
        return self._home(expr, expr)

    def _home(self, expr: Expr, key: Any) -> Block:
        depth = self.level(expr)
        if not expr.free:
            return self.function
        while key not in self._open[depth].values and self._branches.intersection(self._open[depth + 1 : depth + 2]):
            depth += 1
        return self._open[depth]

    def level(self, expr: Expr) -> int:
        """The depth of the innermost block that binds one of its indices."""
        return super().block_for(expr).depth

    def is_repeated(self, expr: Expr) -> bool:
        """Whether some index that it does not read is bound further out than one that it does."""
        outer = (ex.index(index) for index in self.names if isinstance(index, Index) and index not in expr.free)
        return any(self.level(index) < self.level(expr) for index in outer)

    def once(self, expr: Expr, c_type: str, text: Any) -> str:
        """The variable of this type that stands for the expression. `text()` gives its value, if it is new."""
        block = self._home(expr, key := (expr, c_type))
        if key not in block.values:
            block.values[key] = self.define(block, c_type, text(), expr.data.name if expr.op == Op.READ else "v")
        return str(block.values[key])

    def field(self, c_type: str, text: str, wish: str) -> str:
        """A variable for something that the frame holds."""
        if text not in self.function.values:
            self.function.values[text] = name = self.new_name(wish)
            self.function.statements.append(f"{c_type}const {name} = {text};")
        return str(self.function.values[text])

    def pointer(self, operand: Stored, field: str = "operands", c_type: str = "const real") -> str:
        """A variable for one of the frame's arrays for an operand."""
        wish = operand.name if field == "operands" else f"{operand.name} {field}"
        return self.field(f"{c_type} *", f"f->{field}[{self.recurrence.operands.index(operand)}]", wish)

    def table(self, read: Expr) -> str:
        """A variable for the array that a READ takes its entries from: the operand, or the row of it that it picks."""
        if read.data not in self.layout.by_rows:
            return self.pointer(read.data)
        return self.once(ex.read(read.data, *read.args[:-1], ex.ZERO), "real *", lambda: self.row_text(read))

    def row_text(self, read: Expr) -> str:
        """The text that loads such a row; see generated/rows.h."""
        number, at = self.recurrence.operands.index(read.data), self.vector(self.row_offset(read))
        count = self.scalar(read.args[-1].data.extent)
        return f"load_row(f, {number}, operand_kinds[{number}].flags, {at}, {count}, {self.row_buffer(count)})"

    def row_offset(self, read: Expr) -> Expr:
        """Where the row starts in its sample's own array, or -1 if the sample lacks it."""
        (*outer, last), axes = read.args, read.data.axes
        exists = [ex.node(Op.WITHIN, "bool", at, axis.extent) for at, axis in zip(outer, axes, strict=False)]
        exists.append(ex.apply(Op.LESS_EQUAL, last.data.extent, axes[-1].extent))
        return ex.node(Op.IF, "int", ex.all_of(exists), row_major(axes, [*outer, ex.ZERO]), ex.const(-1))

    def lane_buffer(self, c_type: str, lane: Index) -> str:
        """A variable for a new array with an element for each vector along the lanes, at its first lane / LANES."""
        name, count = self.new_name("vectors"), self.scalar(padded(lane.extent))
        self.function.statements.append(f"{c_type} *const {name} = TAKE(f->scratch, {c_type}, {count} / LANES + 1);")
        return name

    def row_buffer(self, count: str) -> str:
        """A variable for a new array of so many vectors, which start as zeros."""
        name = self.new_name("row")
        self.function.statements.append(f"vec *const {name} = row_buffer(f, {count});")
        return name

    # Expressions.

    def varies(self, expr: Expr) -> bool:
        """Whether its value may differ from lane to lane."""
        return differs_by_sample(expr) if self.layout.form == "samples" else self.lane in expr.free

    def scalar(self, expr: Expr) -> str:
        if expr in self.recurrence.numbers:
            wish = expr.data if isinstance(expr.data, str) else "number"
            return self.field("i64 ", f"f->numbers[{self.recurrence.numbers.index(expr)}]", wish)
        if expr.op == Op.EXTENT:
            kind, what = expr.data
            text = f"f->{what}" if kind == "frame" else f"int_maximum({self.largest(what)}, 1)"
            return self.field("i64 ", text, what if kind == "frame" else "length")
        if expr.op == Op.READ:
            function = "real_at" if expr.kind == "real" else "integer_at"
            c_type = "real" if expr.kind == "real" else "i64"
            return self.once(expr, c_type, lambda: f"{function}({self.table(expr)}, {self.access(expr).offset})")
        return super().scalar(expr)

    def largest(self, extent: Expr) -> str:
        """The text of an extent's largest value in any lane."""
        return self.scalar(extent)

    def reduction(self, expr: Expr, block: Block) -> str:
        return self._sum(expr, "real", "0", self.scalar)

    def _sum(self, expr: Expr, c_type: str, zero: str, render: Any) -> str:
        """Adds the loop of a SUM to the block that it belongs in, and returns the variable that holds it."""
        depth = self._home(expr, expr).depth
        inner, self._open = self._open[depth + 1 :], self._open[: depth + 1]
        total = self.variable(c_type, "sum", zero)
        with self.short_loop(expr.data, expr.args[0].data):
            self.emit(f"{total} += {render(expr.args[1])};")
        self._open += inner
        return total

    @contextlib.contextmanager
    def short_loop(self, index: Index, count: int) -> Iterator[None]:
        """A loop of a constant length, which the C compiler unrolls."""
        name = self.new_name(index.name)
        header = f"UNROLL_TILE for (i64 {name} = 0; {name} < {count}; {name}++)"
        with self.opened(header, is_branch=False) as block, self.binding(index, name, block):
            yield

    def vector(self, expr: Expr) -> str:
        """A `vec` of reals, or a `mask` of booleans or of integers."""
        return self.once(expr, "vec" if expr.kind == "real" else "mask", lambda: self.vector_text(expr))

    def vector_text(self, expr: Expr) -> str:
        """The text that computes such a vector."""
        op, args = expr.op, expr.args
        if not self.varies(expr):
            return f"{ {'real': 'splat', 'bool': 'all_lanes', 'int': 'splat_integer'}[expr.kind] }({self.scalar(expr)})"
        if expr in self.recurrence.numbers:
            return f"f->lane_numbers[{self.recurrence.numbers.index(expr)}]"
        match op:
            case Op.INDEX:
                return f"lane_numbers() + splat_integer({self.scalar(expr)})"
            case Op.READ:
                way, offset = self.access(expr)
                return f"{'' if expr.kind == 'real' else '(mask)'}read_{way}({self.table(expr)}, {offset})"
            case Op.SUM:
                return self._sum(expr, "vec", "splat(0)", self.vector)
            case Op.WITHIN:
                return f"lanes_within({self.vector(args[0])}, {self.vector(args[1])})"
            case Op.TO_INT:
                return f"-{self.vector(args[0])}"
            case Op.TO_REAL if args[0].kind == "int":
                return f"to_reals({self.vector(args[0])})"
        return on_vectors(expr, *map(self.vector, args[:1] if is_square(expr) else args))

    def reals(self, energy: Expr) -> str:
        """`vector`, but 0 for a read of an operand that the query has left out."""
        if not (energy.op == Op.READ and energy.data in self.recurrence.optional):
            return self.vector(energy)
        table, (way, offset) = self.table(energy), self.access(energy)
        return self.once(energy, "vec", lambda: f"{table} ? read_{way}({table}, {offset}) : splat(0)")

    # Addresses.

    def access(self, read: Expr, is_copy: bool = True) -> Access:
        """How to reach the entries that a READ picks: in the copy of the operand that the frame has, or as given."""
        if read.data in self.layout.by_rows:
            return Access("lanes", self.scalar(read.args[-1]))
        axes, positions = list(read.data.axes), list(read.args)
        if (last := self.layout.last_axes.get(read.data)) is not None and is_copy:
            axes.append(axes.pop(last))
            positions.append(positions.pop(last))
        is_own = self.layout.form == "samples" and read.data.is_per_sample
        lengths = [padded(axis.extent) for axis in axes]
        found = self.locate(axes, lengths, positions, may_run=last is not None and is_copy)
        if is_own:
            return Access("lanes", found.offset) if found.way == "one" else Access("each", f"own_lanes({found.offset})")
        return found

    def locate(
        self,
        axes: Sequence[Index],
        lengths: Sequence[Expr],
        positions: Sequence[Expr],
        may_run: bool,
        row_mask: Expr | None = None,
    ) -> Access:
        """How to reach a position in a row-major array whose `axes` have these `lengths` in memory.

        Only the bits of the first position that are in `row_mask` count.
        """
        places = [self.clamped(position, axis) for position, axis in zip(positions, axes, strict=True)]
        if row_mask:
            places[0] = ex.apply(Op.BITWISE_AND, places[0], row_mask)
        step = step_of(positions[-1], self.lane) if self.lane and may_run else 0
        if step and not any(map(self.varies, positions[:-1])):
            if places[-1] is not positions[-1] and positions[-1] is not ex.index(axes[-1]):
                beyond = ex.apply(Op.ADD, padded(axes[-1].extent), ex.const(LANES - 1))
                places[-1] = ex.apply(Op.MAXIMUM, ex.const(-LANES), ex.apply(Op.MINIMUM, positions[-1], beyond))
            else:
                places[-1] = positions[-1]
            return Access("run" if step > 0 else "back", self.scalar(self.offset(places, lengths)))
        flat = self.offset(places, lengths)
        return Access("each", self.vector(flat)) if self.varies(flat) else Access("one", self.scalar(flat))

    def offset(self, places: Sequence[Expr], lengths: Sequence[Expr]) -> Expr:
        """The row-major position, added up from the outermost loop inwards so that most of it is hoisted."""
        parts = [ex.product([place, ex.product(list(lengths[n + 1 :]))]) for n, place in enumerate(places)]
        parts.sort(key=lambda part: (self.varies(part), self.level(part)))
        return ex.total(parts)

    def clamped(self, position: Expr, axis: Index) -> Expr:
        """The position, or 0 where it is outside the axis."""
        is_provable = self._is_full and self.varies(position) and is_linear(position)
        if is_provable and all(follows(self._facts, c) for c in normalised(range_conditions(position, axis.extent))):
            return position
        known = position.data.bound if position.op == Op.READ else None
        if position.op == Op.INDEX and position.data is not self.lane:
            known = position.data.extent
        elif position.op == Op.CONST and position.data >= 0:
            known = ex.const(position.data + 1)
        length = padded(axis.extent)
        if known is axis.extent or (known and known.op == length.op == Op.CONST and 0 < known.data <= length.data):
            return position
        return ex.node(Op.IF, "int", ex.node(Op.WITHIN, "bool", position, length), position, ex.ZERO)

    # Loops.

    @contextlib.contextmanager
    def scan(
        self,
        loops: Sequence[Index],
        conditions: Sequence[Expr],
        lane: Index | None = None,
        descending: Sequence[Index] = (),
        skips: bool = False,
        grid: tuple[str, str] | None = None,
    ) -> Iterator[list[Expr]]:
        """Opens the loops and branches that visit all values where the conditions hold. Gives the masks that it adds.

        With `skips`, a loop is skipped if every lane is masked; and the masks of the outer loops count too.
        With a `grid`, the lanes take only vectors that a loop from its first value to its stop would take.
        """
        saved, left = (self.lane, self.masks, self._facts), list(conditions)
        with contextlib.ExitStack() as stack:
            for depth, index in enumerate([None, *loops]):
                here = [condition for condition in left if condition.free.isdisjoint(loops[depth:])]
                left = [condition for condition in left if condition not in here]
                before = self.masks
                if index is not None:
                    self._loop(stack, index, here, index is lane, index in descending, grid if index is lane else None)
                tests = [self.scalar(c) for c in self._learn(here) if not self.varies(c) or self._is_sound(c, True)]
                if skips and len(self.masks) > len(before) and depth < len(loops):
                    tests.append(f"any_lane({self.vector(ex.all_of(self.masks))})")
                if tests:
                    stack.enter_context(self.opened(f"if ({' && '.join(tests)})"))
            yield self.masks[0 if skips else len(saved[1]) :]
        self.lane, self.masks, self._facts = saved

    @contextlib.contextmanager
    def full_vectors(self, index: Index, conditions: Sequence[Expr], next_turn: str, stop: str) -> Iterator[None]:
        """Opens a loop along the lanes that needs no masks, since it leaves the last few turns to its caller.

        The conditions must all be bounds. `next_turn` is a variable that holds the first turn not yet taken.
        """
        saved, header = (self.lane, self.masks), f"for (; {next_turn} + LANES <= {stop}; {next_turn} += LANES)"
        self.emit(f"POLL({stop} - {next_turn});")
        with self.opened(f"UNROLL_VECTORS {header}", is_branch=False) as block, self.binding(index, next_turn, block):
            self.lane, self.masks, self._is_full = index, [], True
            with self.assuming(conditions):
                yield
        (self.lane, self.masks), self._is_full = saved, False

    @contextlib.contextmanager
    def assuming(self, conditions: Sequence[Expr]) -> Iterator[None]:
        """Meanwhile, the conditions are known to hold."""
        before, self._facts = self._facts, (*self._facts, *filter(self._is_sound, conditions))
        yield
        self._facts = before

    def _is_sound(self, condition: Expr, as_branch: bool = False) -> bool:
        """Whether it may be relied on in every lane, though a loop runs on for the largest of the samples."""
        if self.layout.form != "samples" or not self.varies(condition):
            return not as_branch
        return (value := slack(condition)) is not None and grows_with_sizes(value)

    def _learn(self, conditions: Sequence[Expr]) -> list[Expr]:
        """Puts the conditions in force, and returns those that did not hold already."""
        new = necessary(conditions, self._facts, self._is_sound)
        self.masks = [*self.masks, *filter(self.varies, new)]
        self._facts += tuple(filter(self._is_sound, new))
        return new

    def _loop(
        self,
        stack: contextlib.ExitStack,
        index: Index,
        conditions: Sequence[Expr],
        is_lane: bool,
        descends: bool,
        grid: tuple[str, str] | None,
    ) -> None:
        """Opens a loop between the bounds that the conditions give."""
        lowers, uppers = (self._bounds(index, conditions, sign) for sign in (1, -1))
        first, stop = map(self.scalar, _limits(lowers, uppers))
        if grid:
            first = self.variable("const i64", "first", f"{grid[0]} + (int_maximum({first} - {grid[0]}, 0) & -LANES)")
            stop = self.variable("const i64", "stop", f"int_minimum({stop}, {grid[1]})")
        name, self.stops[index] = self.new_name(index.name), stop
        if is_lane:
            header = f"FOR_LANES({name}, {first}, {stop})"
        elif descends:
            header = f"for (i64 {name} = {stop} - 1; {name} >= {first}; {name}--)"
        else:
            header = f"for (i64 {name} = {first}; {name} < {stop}; {name}++)"
            header = f"UNROLL_ROW {header}" if any(index in term.loops for term in self.layout.along_rows) else header
        if index.extent.op != Op.CONST or not 0 <= index.extent.data <= LANES:
            self.emit(f"POLL(int_maximum({stop} - {first}, 1));")
        block = stack.enter_context(self.opened(header, is_branch=False))
        stack.enter_context(self.binding(index, name, block))
        if is_lane and self.layout.form == "waves":
            self.lane = index
        exact = [*lowers] if is_lane and not grid else []  # the first lane meets these, and so do the later ones
        self.masks = [*self.masks, *(c for c in (*lowers, *uppers) if self.varies(c) and c not in exact)]
        self._facts += (*lowers, *uppers)

    def limits(self, index: Index, conditions: Sequence[Expr]) -> tuple[Expr, Expr]:
        """The first value and the stop of a loop that would be opened here."""
        return _limits(*(self._bounds(index, conditions, sign) for sign in (1, -1)))

    def _bounds(self, index: Index, conditions: Sequence[Expr], sign: int) -> dict[Expr, Expr]:
        """The conditions that bound the index from below (1) or above (-1), each with its first value or its stop."""
        slacks = {condition: value for condition in conditions if (value := slack(condition)) is not None}
        usable = [c for c, v in slacks.items() if multiple_of(v, index) == sign and is_linear(v) and self._is_sound(c)]
        bounds = {}
        for condition in necessary(usable, self._facts, lambda _: True) or usable[:1]:
            value = replaced(slacks[condition], {index: ex.ZERO})
            if self.lane and (multiple_of(value, self.lane) or 0) > 0:  # the last lane then has the widest range
                value = replaced(value, {self.lane: plus(ex.index(self.lane), ex.const(LANES - 1))})
            bounds[condition] = plus(value, ex.ONE) if sign < 0 else minus(ex.ZERO, value)
        return bounds


def _limits(lowers: dict[Expr, Expr], uppers: dict[Expr, Expr]) -> tuple[Expr, Expr]:
    first = functools.reduce(functools.partial(ex.apply, Op.MAXIMUM), lowers.values())
    return first, functools.reduce(functools.partial(ex.apply, Op.MINIMUM), uppers.values())
