"""Making tensors, with constants folded, simple identities applied and common subexpressions shared.

A *dense* axis has one length for the whole batch. A *ragged* axis has a varying number of rows for each row of its
parent, joined with no padding. A tensor's *kind* is bool, int, real or text.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from ebmdsl.compiler.ir.tensor import (
    Attributes,
    Axis,
    Call,
    Constant,
    Name,
    RaggedAxis,
    Scatter,
    Tensor,
    axes_of,
    deepest,
    sorted_axes,
)
from ebmdsl.compiler.operations import SEGMENT_REDUCTIONS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Kind
from ebmdsl.compiler.semantics.limits import count_step
from ebmdsl.errors import Span


class Builder:
    """Makes the tensors and axes of one function. `samples` is the root of its ragged axes."""

    def __init__(self) -> None:
        self._tensors: dict[Any, Tensor] = {}
        self._axes: dict[Any, Any] = {}
        self._age = itertools.count(1)  # numbers the dense axes as they are made, which is how they sort
        self.span: Span | None = None  # what is being lowered
        # An axis's last argument is its `rank`, by which axes sort. `points` runs over the values at which the caller
        # has a real or a sampled variable read.
        self.samples = RaggedAxis("sample", self.member("batch.count"), (0, 0))
        self.points = Axis("point", self.make(Op.POINT_COUNT, (), (), "int").called("count"), (1, 0))

    def make(
        self, op: Op, args: Sequence[Tensor], axes: Sequence[Axis], kind: Kind, attributes: Attributes = None
    ) -> Tensor:
        """Exactly this operation. Asked for again, it is the same tensor."""
        key = (op, tuple(args), tuple(axes), kind, attributes)
        count_step()
        if key not in self._tensors:
            self._tensors[key] = Tensor(op, tuple(args), attributes, tuple(axes), kind, span=self.span)
        return self._tensors[key]

    def const(self, value: Any) -> Tensor:
        """A scalar, whose kind follows from its Python type."""
        return self.make(Op.CONST, (), (), ex.const(value).kind, Constant(value))

    def member(self, name: str, *owner: Tensor, axes: Sequence[Axis] = ()) -> Tensor:
        """A Python attribute of `owner`; or with no owner, a dotted name of the generated code."""
        return self.make(Op.MEMBER, owner, axes, "int", Name(name))

    def call(self, function: str, *args: Any, axes: Sequence[Axis] = (), kind: Kind = "int") -> Tensor:
        """A call that has no derivative. Leading arguments that are not tensors are written as literals."""
        literals, tensors = _split_arguments(args)
        return self.make(Op.CALL, tensors, axes, kind, Call(function, literals))

    def map(self, function: str, *args: Any, kind: Kind) -> Tensor:
        """As `call`, for a function that works element by element and broadcasts its operands."""
        literals, tensors = _split_arguments(args)
        tensors = self._lift_together(tensors)
        return self.make(Op.MAP, tensors, axes_of(tensors), kind, Call(function, literals))

    def axis(self, key: Any, name: str, length: Tensor, is_label: bool = False) -> Axis:
        """A dense axis, which `is_label` if it is over a variable's values. One key and length give one axis."""
        if (key, length) not in self._axes:
            self._axes[key, length] = Axis(name, length, (1 if is_label else 2, next(self._age)))
        axis: Axis = self._axes[key, length]
        return axis

    def iota(self, axis: Axis) -> Tensor:
        """The index of each position along the axis."""
        return self.make(Op.IOTA, [axis.length], [axis], "int")

    def expand(self, parent: RaggedAxis, counts: Tensor, name: str) -> tuple[RaggedAxis, Tensor]:
        """An axis with `counts` rows for each of the parent's, and each row's number among those."""
        spread = self.spread(counts, [parent])
        child = self._child(parent, "ops.segment_ids", spread, name)
        child.counts, child.extent = spread, child.extent or counts
        child.ordinals = self.call("ops.ordinals", spread, axes=[child]).called(name)
        return child, child.ordinals

    def expansion(self, counts: Tensor) -> RaggedAxis:
        """The axis that `expand` made, whose `counts` these are."""
        axis: RaggedAxis = self._axes["ops.segment_ids", counts]
        return axis

    def filter(self, parent: RaggedAxis, condition: Tensor, name: str) -> RaggedAxis:
        """An axis with those of the parent's rows at which the condition holds."""
        return self._child(parent, "np.flatnonzero", self.spread(condition, [parent]), name)

    def _child(self, parent: RaggedAxis, function: str, argument: Tensor, name: str) -> RaggedAxis:
        """A ragged axis under `parent`. `function(argument)` gives the parent's row for each of its rows."""
        if (function, argument) not in self._axes:
            child = self._axes[function, argument] = RaggedAxis(name, parent.length, (0, 0), parent)
            child.parent_rows = self.call(function, argument, axes=[child]).called(f"{parent.name}_of_{name}")
            child.length = self.call("len", child.parent_rows)
        found: RaggedAxis = self._axes[function, argument]
        return found

    def lift(self, tensor: Tensor, inner: RaggedAxis | None) -> Tensor:
        """A tensor over an outer ragged axis, repeated for the rows of an inner one."""
        outer = tensor.ragged_axis
        if outer is None or outer is inner:
            return tensor
        assert inner is not None and inner.parent is not None and inner.parent_rows is not None
        if inner.parent is outer:
            rows = inner.parent_rows
        else:
            rows = self.lift(self.lift(self.iota(outer), inner.parent), inner)
        return rows if tensor.op == Op.IOTA else self.gather(self.arrange(tensor, sorted_axes(tensor.axes)), [rows])

    def _lift_together(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        innermost = deepest(tensor.ragged_axis for tensor in tensors)
        return [self.lift(tensor, innermost) for tensor in tensors]

    def apply(self, op: Op, *operands: Tensor | float) -> Tensor:
        """An elementwise operation, on operands of one kind."""
        args = self._lift_together([a if isinstance(a, Tensor) else self.const(float(a)) for a in operands])
        if all(arg.op == Op.CONST for arg in args):
            return self.const(ex.fold(op, [arg.value for arg in args]))
        if op == Op.TIMES and any(arg.op == Op.CONST and 0 < abs(arg.value) < math.inf for arg in args):
            op = Op.MULTIPLY
        if op in (Op.MULTIPLY, Op.POWER) and args[1].is_const(1):
            return args[0]
        if (op == Op.MULTIPLY and args[0].is_const(1)) or (op == Op.ADD and args[0].is_const(0)):
            return args[1]
        if op == Op.NEGATIVE and args[0].op == Op.NEGATIVE:
            return args[0].args[0]
        if op == Op.ADD and args[0].kind == "real":
            for first, second in (args, args[::-1]):
                if second.op == Op.NEGATIVE:  # a - b takes one pass over the arrays, and a + -b takes two
                    return self.apply(Op.SUBTRACT, first, second.args[0])
        if op in (Op.ADD, Op.SUBTRACT) and (gathered := self._gathered_once(op, *args)):
            return gathered
        return self.make(op, args, axes_of(args), ex.result_kind(op, args[0].kind))

    def _gathered_once(self, op: Op, first: Tensor, second: Tensor) -> Tensor | None:
        """`A[i, j] + B[j, i]` as `(A + B.T)[i, j]`; None unless one of them has to be transposed whole anyway."""
        if first.op != Op.GATHER or second.op != Op.GATHER or first.kind != "real" or first.axes != second.axes:
            return None
        (source, *indices), (other, *other_indices) = first.args, second.args
        is_copied = any(s.op == Op.ARRANGE and s.axes[-1:] != s.args[0].axes[-1:] for s in (source, other))
        have_one_set = len(indices) == len(other_indices) == len({*indices} & {*other_indices})
        if not (is_copied and have_one_set) or source.ragged_axis or other.ragged_axis:
            return None
        axes = [*(source.axes[indices.index(index)] for index in other_indices), *source.axes[len(indices) :]]
        if any(axis.length is not old.length for axis, old in zip(axes, other.axes, strict=True)):
            return None
        total = self.arrange(self.apply(op, source, self.relabel(other, axes)), source.axes)
        return self.gather(total, indices)

    def where(self, condition: Tensor, then: Tensor, otherwise: Tensor) -> Tensor:
        """As `np.where`."""
        if otherwise.kind == "bool" and otherwise.is_const(False):
            return then if condition.is_const(True) else self.apply(Op.BITWISE_AND, condition, then)
        if then.kind == "bool" and then.is_const(True):
            return self.apply(Op.BITWISE_OR, condition, otherwise)
        if then.kind == "real" and then.op == otherwise.op == Op.CONST:
            then = self.make(Op.TO_REAL, [then], (), "real")  # or NumPy would choose float64
        args = self._lift_together([condition, then, otherwise])
        return self.make(Op.WHERE, args, axes_of(args), then.kind)

    def cast(self, tensor: Tensor, kind: Kind) -> Tensor:
        """The tensor as real numbers or as integers."""
        if tensor.kind == kind:
            return tensor
        if tensor.op == Op.CONST and kind == "real":
            return self.const(float(tensor.value))
        return self.make(ex.CASTS[kind], [tensor], tensor.axes, kind)

    def relabel(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        """The same array, with its axes replaced by others of the same lengths."""
        tensor = tensor.args[0] if tensor.op == Op.RELABEL else tensor
        return tensor if tensor.axes == tuple(axes) else self.make(Op.RELABEL, [tensor], axes, tensor.kind)

    def arrange(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        """The tensor, transposed and broadcast to exactly these axes."""
        if tensor.axes == tuple(axes):
            return tensor
        if tensor.op == Op.CONST and tensor.kind == "real":
            tensor = self.make(Op.TO_REAL, [tensor], (), "real")
        lengths = [axis.length for axis in axes] if len(axes) > len(tensor.axes) else []
        return self.make(Op.ARRANGE, [tensor, *lengths], axes, tensor.kind)

    def spread(self, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        """As `arrange`, for a tensor whose ragged axis may be an ancestor of the one in `axes`."""
        return self.arrange(self.lift(tensor, next((a for a in axes if isinstance(a, RaggedAxis)), None)), axes)

    def gather(self, source: Tensor, indices: Sequence[Tensor]) -> Tensor:
        """`source[indices]`, with an index for each of the source's first axes."""
        indices = self._lift_together(indices)
        return self.make(Op.GATHER, [source, *indices], axes_of(indices) + source.axes[len(indices) :], source.kind)

    def scatter(self, values: Tensor, gathered: Tensor) -> Tensor:
        """Add values back where a `gather` took them from."""
        source, *indices = gathered.args
        args = [self.arrange(values, gathered.axes), *indices, *(axis.length for axis in source.axes)]
        return self.make(Op.SCATTER, args, source.axes, "real", Scatter(len(indices)))

    def reduce(self, op: Op, tensor: Tensor, axes: Sequence[Axis]) -> Tensor:
        """SUM, MIN or LOGSUMEXP over some axes. The tensor counts as repeated along those that it lacks."""
        missing = [axis for axis in axes if axis not in tensor.axes]
        if op == Op.SUM:
            for axis in missing:
                tensor = self.apply(Op.MULTIPLY, tensor, self.cast(axis.length, tensor.kind))
        elif missing:
            tensor = self.arrange(tensor, (*tensor.axes, *missing))
        kept = [axis for axis in tensor.axes if axis not in axes]
        if len(kept) == len(tensor.axes):
            return tensor
        return self.make(op, tensor.args if tensor.op == op else [tensor], kept, tensor.kind)

    def reduce_segments(self, op: Op, tensor: Tensor, axis: RaggedAxis) -> Tensor:
        """SUM, MIN or LOGSUMEXP over the rows of `axis` that belong to each row of its parent."""
        assert axis.parent is not None and axis.counts is not None
        rows = self.spread(tensor, (axis, *tensor.dense_axes))
        return self.make(SEGMENT_REDUCTIONS[op], [rows, axis.counts], (axis.parent, *rows.dense_axes), tensor.kind)

    def inverse(self, matrices: Tensor) -> Tensor:
        """The inverse of the last two axes, along two new ones."""
        *stack, rows, columns = matrices.axes
        axes = [self.axis((Op.INVERSE, axis), axis.name, axis.length) for axis in (columns, rows)]
        return self.make(Op.INVERSE, [matrices], [*stack, *axes], "real")

    def contract(self, a: Tensor, b: Tensor, summed: Sequence[Axis]) -> Tensor:
        """The product of two tensors, summed over axes that both have."""
        a, b = self._lift_together([a, b])
        return self.make(Op.CONTRACT, [a, b], [axis for axis in axes_of([a, b]) if axis not in summed], "real")


def _split_arguments(args: Sequence[Any]) -> tuple[tuple[str, ...], list[Tensor]]:
    return tuple(ascii(a) for a in args if not isinstance(a, Tensor)), [a for a in args if isinstance(a, Tensor)]
