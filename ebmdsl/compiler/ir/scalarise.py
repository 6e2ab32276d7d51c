"""Turning a tensor, with those that it is made from, into one loop nest (`loops/nest.py`).

The nest computes each entry of the tensor as a scalar expression. It stops at the tensors that are *stored*, which
become its operands; `fusion.py` chooses those.

A ragged axis joins the rows of all samples. One whose loops have extents that the sample alone decides is a *box*, and
the nest walks those loops, so that a row's indices are loop variables. Any other is walked by row number, and a row's
indices are read from the arrays that list them.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ebmdsl.compiler.ir.builder import Builder
from ebmdsl.compiler.ir.tensor import Axis, RaggedAxis, Scatter, Tensor, axes_of
from ebmdsl.compiler.loops.nest import Box, Nest, inside
from ebmdsl.compiler.operations import CONTRACTIONS, REDUCTIONS, SEGMENT_REDUCTIONS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored

_OF_SEGMENTS = {segment: op for op, segment in SEGMENT_REDUCTIONS.items()}


@dataclass(frozen=True)
class _Position:
    """A place along an axis. For a row of a ragged axis, the row of the parent axis and the ordinal may be known."""

    index: Expr
    is_in_range: bool = True
    parent: "_Position | None" = None
    ordinal: Expr | None = None  # the row's number among those of its parent


_Coordinates = Mapping[Axis, _Position]


class _Loops(NamedTuple):
    """The loops over some axes, and some expressions inside them."""

    indices: list[Index]
    box: Box | None
    expressions: list[Expr]


def box_levels(axis: RaggedAxis) -> list[RaggedAxis] | None:
    """The axes from below the samples down to this one, if it is a box; otherwise None."""
    if axis.parent is None:
        return []
    if axis.extent is None or any(not isinstance(other, RaggedAxis) or other.parent for other in axis.extent.axes):
        return None
    outer = box_levels(axis.parent)
    return None if outer is None else [*outer, axis]


def row_starts(builder: Builder, axis: RaggedAxis) -> Tensor:
    """Each sample's first row on a box, and then the number of rows. The call refuses too many rows."""
    extents = [level.extent for level in box_levels(axis) or ()]
    assert axis.parent_rows is not None
    samples, where = builder.samples.length, str(axis.parent_rows.span)
    bounds = builder.axis("bounds", "bound", builder.apply(Op.ADD, samples, builder.const(1)))
    return builder.call("limits.row_starts", where, samples, *extents, axes=[bounds]).called(f"{axis.name}_starts")


def lists_rows(tensor: Tensor) -> bool:
    """Whether it is one of the two arrays that describe a ragged axis: each row's parent, or its ordinal."""
    axis = tensor.ragged_axis
    return axis is not None and (tensor is axis.parent_rows or tensor is axis.ordinals)


def is_lift(tensor: Tensor) -> bool:
    """Whether it only repeats the rows of a tensor along an inner ragged axis."""
    return tensor.op == Op.GATHER and len(tensor.args) == 2 and _ancestor(tensor.args[1]) is tensor.args[0].axes[0]


def _ancestor(rows: Tensor) -> RaggedAxis | None:
    """If the tensor gives each row's ancestor on some ragged axis, that axis."""
    axis = rows.ragged_axis
    if axis is not None and rows is axis.parent_rows:
        return axis.parent
    return _ancestor(rows.args[0]) if is_lift(rows) else None


class Scalariser:
    """Makes the nest for one tensor, `root`. Each of its operands has the tensor that it stands for as `content`."""

    def __init__(self, builder: Builder, root: Tensor, is_stored: Callable[[Tensor], bool]) -> None:
        self._builder, self._root, self._is_stored = builder, root, is_stored
        self._operands: dict[Tensor, Stored] = {}
        self._values: dict[tuple[object, ...], Expr] = {}
        self._reductions: dict[tuple[Expr, ...], None] = {}  # for each, the lengths of its terms' axes

    def nest(self, name: str) -> Nest:
        """The nest, which is called `name`."""
        root = self._root
        result = self._array(root, root.name or "result")
        axes = root.args[0].axes if root.op == Op.SCATTER else root.axes

        def assignment(at: _Coordinates) -> list[Expr]:
            if root.op != Op.SCATTER:
                return [ex.read(result, *(at[axis].index for axis in axes)), self._computed(root, at)]
            positions = self._picked(root.axes, root.args[1 : 1 + root.get(Scatter).index_count], axes, at)
            return [ex.read(result, *_indices(result, positions)), self._value(root.args[0], at)]

        loops, box, (entry, value) = _collapsed(self._loops(axes, {}, assignment))
        space = tuple(self._number(axis.length) for axis in axes)
        value = ex.cast(value, result.kind)
        accumulates, reductions = root.op == Op.SCATTER, tuple(self._reductions)
        return Nest(name, root.span, tuple(loops), result, entry.args, value, accumulates, box, space, reductions)

    # Operands.

    def _array(self, tensor: Tensor, name: str) -> Stored:
        # An axis that is only gathered from has no length of its own.
        lengths = [self._builder.call("len", tensor) if a.length.is_const(-1) else a.length for a in tensor.axes]
        axes = tuple(Index(axis.name, self._number(n, axis.name)) for axis, n in zip(tensor.axes, lengths, strict=True))
        return Stored("operand", name, axes, "int" if tensor.kind == "text" else tensor.kind, content=tensor)

    def _operand(self, tensor: Tensor, name: str = "operand") -> Stored:
        if tensor not in self._operands:
            self._operands[tensor] = self._array(tensor, tensor.name or name)
        return self._operands[tensor]

    def _number(self, tensor: Tensor, axis: str = "item") -> Expr:
        return ex.const(tensor.value) if tensor.op == Op.CONST else ex.read(self._operand(tensor, f"{axis}_count"))

    def _read(self, tensor: Tensor, positions: Sequence[_Position]) -> Expr:
        array = self._operand(tensor)
        return ex.read(array, *_indices(array, positions))

    # Loops.

    def _loops(self, axes: Sequence[Axis], at: _Coordinates, body: Callable[[_Coordinates], list[Expr]]) -> _Loops:
        """Loops over the axes, the ragged one first, around the expressions that `body` gives."""
        ragged = next((axis for axis in axes if isinstance(axis, RaggedAxis)), None)
        dense = {axis: Index(axis.name, self._number(axis.length, axis.name)) for axis in axes if axis is not ragged}
        at = {**at, **{axis: _Position(ex.index(index)) for axis, index in dense.items()}}
        if ragged is None:
            return _Loops([*dense.values()], None, body(at))
        row = Index(ragged.name, self._number(ragged.length, ragged.name))
        if not (levels := box_levels(ragged)):
            return _Loops([row, *dense.values()], None, body({**at, ragged: _Position(ex.index(row))}))
        walk = [Index("sample", self._number(self._builder.samples.length, "sample"))]
        position = _Position(ex.index(walk[0]))
        for level in levels:
            walk.append(Index(level.name, self._row_count(level, position)))
            position = self._child(level, position, ex.index(walk[-1]))
        expressions = body({**at, ragged: position})
        # Where only the row's number is used, one long loop serves better than several short ones.
        flat = [ex.rewrite(expression, {position.index: ex.index(row)}.get) for expression in expressions]
        if all(expression.free.isdisjoint(walk) for expression in flat):
            return _Loops([row, *dense.values()], None, flat)
        box = Box(len(levels), self._operand(row_starts(self._builder, ragged)))
        return _Loops([*walk, *dense.values()], box, expressions)

    def _row_count(self, axis: RaggedAxis, parent: _Position) -> Expr:
        """How many rows the axis has for a row of its parent."""
        assert axis.parent is not None and axis.counts is not None
        path = _path_to(parent)
        if axis.extent is not None and len(box_levels(axis) or ()) == len(path):
            return self._value(axis.extent, {self._builder.samples: path[0]})
        return self._value(axis.counts, {axis.parent: parent})

    def _child(self, axis: RaggedAxis, parent: _Position, ordinal: Expr) -> _Position:
        """The row of the axis that has this parent and ordinal."""
        assert axis.parent is not None and axis.counts is not None
        path, levels = _path_to(_Position(ordinal, True, parent, ordinal)), box_levels(axis)
        if levels is None or len(path) <= len(levels):
            firsts = self._builder.call("ops.firsts", axis.counts, axes=[axis.parent]).called(f"{axis.name}_starts")
            return _Position(ex.apply(Op.ADD, self._read(firsts, [parent]), ordinal), True, parent, ordinal)
        within_sample = ex.ZERO
        for level, above, row in zip(levels, path, path[1:], strict=False):
            assert row.ordinal is not None
            scaled = (
                ex.ZERO if level is levels[0] else ex.apply(Op.MULTIPLY, within_sample, self._row_count(level, above))
            )
            within_sample = ex.apply(Op.ADD, scaled, row.ordinal)
        first = self._read(row_starts(self._builder, axis), path[:1])
        return _Position(ex.apply(Op.ADD, first, within_sample), True, parent, ordinal)

    def _reduced(self, op: Op, axes: Sequence[Axis], at: _Coordinates, body: Callable[[_Coordinates], Expr]) -> Expr:
        loops = _collapsed(self._loops(axes, at, lambda inner: [body(inner)]))
        return _reduction(op, loops.indices, loops.expressions[0])

    # Values.

    def _value(self, tensor: Tensor, at: _Coordinates) -> Expr:
        """The tensor's entry at the coordinates."""
        positions = [at[axis] for axis in tensor.axes]
        if (key := (tensor, *positions)) not in self._values:
            is_read = tensor.op != Op.CONST and (self._is_stored(tensor) or not (tensor.axes or tensor.kind == "real"))
            self._values[key] = self._read(tensor, positions) if is_read else self._computed(tensor, at)
        return self._values[key]

    def _computed(self, tensor: Tensor, at: _Coordinates) -> Expr:
        op, args = tensor.op, tensor.args
        if lists_rows(tensor):
            row = at[tensor.axes[0]]
            if row.parent is None or row.ordinal is None:
                return self._read(tensor, [row])
            return row.ordinal if tensor.calls("ops.ordinals") else row.parent.index
        if op in (*REDUCTIONS, *_OF_SEGMENTS, *CONTRACTIONS):
            terms = axes_of(args[:1] if op in _OF_SEGMENTS else args)
            self._reductions[tuple(self._number(axis.length, axis.name) for axis in terms)] = None
        match op:
            case Op.CONST:
                return ex.const(tensor.value)
            case Op.IOTA:
                return at[tensor.axes[0]].index
            case Op.ARRANGE:
                return self._value(args[0], at)
            case Op.RELABEL:
                return self._value(args[0], dict(zip(args[0].axes, (at[axis] for axis in tensor.axes), strict=True)))
            case Op.GATHER:
                positions = self._picked(args[0].axes, args[1:], tensor.axes, at)
                return self._value(args[0], dict(zip(args[0].axes, positions, strict=True)))
            case Op.CONTRACT | Op.CONTRACT_COTANGENT:
                product = functools.partial(ex.apply, Op.MULTIPLY if op == Op.CONTRACT else Op.TIMES)
                summed = [axis for axis in axes_of(args) if axis not in tensor.axes]
                return self._reduced(Op.SUM, summed, at, lambda inner: product(*(self._value(a, inner) for a in args)))
        if op in REDUCTIONS:
            reduced = [axis for axis in args[0].axes if axis not in tensor.axes]
            return self._reduced(op, reduced, at, functools.partial(self._value, args[0]))
        if op in _OF_SEGMENTS:
            axis, parent = args[0].ragged_axis, at[tensor.axes[0]]
            assert axis is not None
            ordinal = Index(axis.name, self._row_count(axis, parent))
            rows = self._value(args[0], {**at, axis: self._child(axis, parent, ex.index(ordinal))})
            return _reduction(_OF_SEGMENTS[op], [ordinal], rows)
        return _elementwise(tensor, [self._value(arg, at) for arg in args])

    def _picked(
        self, source: Sequence[Axis], indices: Sequence[Tensor], picked: Sequence[Axis], at: _Coordinates
    ) -> list[_Position]:
        """The position along each axis of `source` that `source[indices]`, which has the axes `picked`, reads."""
        rest = picked[len(picked) - (len(source) - len(indices)) :]
        return [
            *(self._position(i, axis, at) for i, axis in zip(indices, source, strict=False)),
            *(at[a] for a in rest),
        ]

    def _position(self, index: Tensor, axis: Axis, at: _Coordinates) -> _Position:
        """The place along `axis` that a tensor of indices gives."""
        if index.op == Op.IOTA and index.axes[0] is axis:
            return at[axis]
        if _ancestor(index) is not axis:
            return _Position(self._value(index, at), False)
        if is_lift(index):
            outer = index.args[0].axes[0]
            return self._position(index.args[0], axis, {outer: self._position(index.args[1], outer, at)})
        row = at[index.axes[0]]
        return row.parent or _Position(self._value(index, at), row.is_in_range)


def _collapsed(loops: _Loops) -> _Loops:
    """Joins each two neighbouring loops that only ever step through adjacent axes together, as one longer loop."""
    indices, box, expressions = loops
    for place in reversed(range(box.depth + 1 if box else 0, len(indices) - 1)):
        outer, inner = indices[place : place + 2]
        pair = ex.index(outer), ex.index(inner)
        users = [part for root in expressions for part in ex.parts(root) if not {*part.args}.isdisjoint(pair)]
        if {*expressions}.isdisjoint(pair) and all(_reads_in_order(part, pair) for part in users):
            joined = Index(inner.name, ex.apply(Op.MULTIPLY, outer.extent, inner.extent))
            expressions = [ex.substitute(root, {outer: ex.ZERO, inner: ex.index(joined)}) for root in expressions]
            indices = [*indices[:place], joined, *indices[place + 2 :]]
    return _Loops(indices, box, expressions)


def _reads_in_order(part: Expr, pair: tuple[Expr, Expr]) -> bool:
    """Whether it is a read that has the two indices side by side, the second along the whole of its axis."""
    places = [place for place, arg in enumerate(part.args) if arg in pair]
    if part.op != Op.READ or len(places) != 2 or part.args[places[0] : places[0] + 2] != pair:
        return False
    return part.data.axes[places[1]].extent is pair[1].data.extent


def _path_to(row: _Position) -> list[_Position]:
    """A row's known ancestors, outermost first, and then itself."""
    return [row] if row.parent is None else [*_path_to(row.parent), row]


def _indices(array: Stored, positions: Sequence[_Position]) -> list[Expr]:
    pairs = zip(positions, array.axes, strict=True)
    return [place.index if place.is_in_range else inside(place.index, axis.extent) for place, axis in pairs]


def _reduction(op: Op, loops: Sequence[Index], body: Expr) -> Expr:
    """The SUM, MIN or LOGSUMEXP of the body over nested loops."""
    if op == Op.LOGSUMEXP:
        top = ex.apply(Op.NEGATIVE, _reduction(Op.MIN, loops, ex.apply(Op.NEGATIVE, body)))
        shift = ex.choose(ex.apply(Op.LESS, ex.apply(Op.ABS, top), ex.const(math.inf)), top, ex.const(0.0))
        total = _reduction(Op.SUM, loops, ex.apply(Op.EXP, ex.apply(Op.SUBTRACT, body, shift)))
        return ex.apply(Op.ADD, shift, ex.apply(Op.LOG, total))
    for index in reversed(loops):
        body = ex.reduce(op, index, body)
    return body


def _elementwise(tensor: Tensor, operands: Sequence[Expr]) -> Expr:
    op = tensor.op
    if op in (Op.TO_REAL, Op.TO_INT):
        return ex.cast(operands[0], tensor.kind)
    if op == Op.WHERE:
        return ex.choose(*operands)
    if tensor.kind == "bool" and op == Op.BITWISE_AND:
        return ex.choose(operands[0], operands[1], ex.FALSE)
    if tensor.kind == "bool" and op == Op.BITWISE_OR:
        return ex.choose(operands[0], ex.TRUE, operands[1])
    if op == Op.FLOOR_DIVIDE and tensor.kind == "real" and _is_power_of_two(operands[1]):
        # The quotient is exact, so no remainder is needed. The second term makes an infinite one NaN, as in NumPy.
        quotient = ex.apply(Op.DIVIDE, *operands)
        return ex.apply(Op.ADD, ex.apply(Op.FLOOR, quotient), ex.apply(Op.SUBTRACT, quotient, quotient))
    return ex.apply(op, *operands)


def _is_power_of_two(expr: Expr) -> bool:
    return expr.op == Op.CONST and 1 <= expr.data <= 1 << 16 and math.frexp(expr.data)[0] == 0.5
