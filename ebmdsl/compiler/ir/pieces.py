"""Finding the runs of operations that can be worked out a slice at a time, so that their wide arrays are never whole.

Blocks of samples keep most arrays small, but not these two kinds, each of which becomes one operation, SLICED:

- A table of the data that passes through wider arrays, for one large sample or a long constant.
- A reduction that reads no sample, over an array that is wider than any of its operands, as in the distances between
  all pairs of rows of a parameter. Each such reduction, in the derivative too, computes its slices of that array again.

A *run* is a list of connected operations, in order, that ends with the one whose result is kept.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.tensor import Axis, SlicedFunction, Stage, Tensor, axes_of, topological_order
from ebmdsl.compiler.operations import CONTRACTIONS, ELEMENTWISE_ARITY, REDUCTIONS, Op

_ELEMENT_BY_ELEMENT = {*ELEMENTWISE_ARITY, Op.WHERE, Op.TO_REAL, Op.TO_INT, Op.TO_DEVICE, Op.TO_HOST}
# An array of constant size below this is left whole.
_SMALL_ARRAY = 1 << 20


def _is_cut(user: Tensor, slot: int, axis: Axis | None) -> bool:
    """Whether this operand is sliced when its user is sliced along the axis. A gather's source never is."""
    return axis in user.args[slot].axes and (user.op != Op.GATHER or slot > 0)


def _is_row_by_row(tensor: Tensor) -> bool:
    """Whether the data alone decides the tensor, and each row needs only the same row of its ragged operands."""
    ragged_axis = tensor.ragged_axis
    is_text = tensor.calls("batch.apply_text")
    if tensor.stage > Stage.BATCH or not (is_text or tensor.op in (*_ELEMENT_BY_ELEMENT, *REDUCTIONS, Op.GATHER)):
        return False
    if ragged_axis is None or tensor.axes[0] is not ragged_axis or not (tensor.dense_axes or tensor.op in REDUCTIONS):
        return False
    cut = [arg for slot, arg in enumerate(tensor.args) if _is_cut(tensor, slot, ragged_axis)]
    return bool(cut) and all(arg.axes[0] is ragged_axis for arg in cut)


def _runs_over_rows(order: Sequence[Tensor], roots: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For the last tensor of each run, its members. Nothing outside the run reads any of the others."""
    # For each tensor, the runs that read it, each known by its last tensor. None stands for any other reader.
    readers: dict[Tensor, set[Tensor | None]] = collections.defaultdict(set, {root: {None} for root in roots})
    runs: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
    for tensor in reversed(order):
        last = None
        if _is_row_by_row(tensor):
            last = (next(iter(readers[tensor])) if len(readers[tensor]) == 1 else None) or tensor
            runs[last].append(tensor)
        for slot, arg in enumerate(tensor.args):
            readers[arg].add(last if _is_cut(tensor, slot, tensor.ragged_axis) else None)
    return {last: run[::-1] for last, run in runs.items() if any(len(t.axes) > len(last.axes) for t in run)}


def _outer_reduction(last: Tensor) -> list[Tensor] | None:
    """The wide arrays that a reduction reads, and then itself; None unless all are made from narrower ones."""
    axes = set(axes_of(last.args))
    if last.op not in (*REDUCTIONS, *CONTRACTIONS) or not last.axes or len(axes) < 3 or axes == set(last.axes):
        return None
    lengths = [axis.length.value if axis.length.op == Op.CONST else math.inf for axis in axes]
    if any(arg.ragged_axis for arg in last.args) or math.prod(lengths) < _SMALL_ARRAY:
        return None
    wide, stack = set[Tensor](), [last]
    while stack:
        unseen = {arg for arg in stack.pop().args if set(arg.axes) >= axes} - wide
        if any(arg.op not in (*_ELEMENT_BY_ELEMENT, *CONTRACTIONS) or set(arg.axes) != axes for arg in unseen):
            return None
        wide |= unseen
        stack += unseen
    return [tensor for tensor in topological_order([last]) if tensor in wide or tensor is last] if wide else None


def _sliced(run: Sequence[Tensor], copies: Mapping[Tensor, Tensor]) -> Tensor:
    """One operation for the run, which is cut along the first axis of its result."""
    axis, inside = run[-1].axes[0], dict[Tensor, Tensor]()  # `inside` has the run's copies within the sliced function
    arguments: dict[tuple[Tensor, bool], Tensor] = {}  # by the operand, and whether it is sliced

    def operand(arg: Tensor, is_cut: bool) -> Tensor:
        if arg in inside or arg.op == Op.CONST:
            return inside.get(arg, arg)
        axes = tuple(sorted(arg.axes, key=lambda other: is_cut and other is not axis))
        argument = Tensor(Op.ARGUMENT, (), None, axes, arg.kind, name=arg.name and f"{arg.name}_part")
        return arguments.setdefault((arg, is_cut), argument)

    def passed(arg: Tensor, argument: Tensor) -> Tensor:
        is_transposed = argument.axes != arg.axes
        return Tensor(Op.ARRANGE, (copies[arg],), None, argument.axes, arg.kind) if is_transposed else copies[arg]

    for tensor in run:
        args = tuple(operand(arg, _is_cut(tensor, slot, axis)) for slot, arg in enumerate(tensor.args))
        inside[tensor] = dataclasses.replace(tensor, args=args, name=None)
    keys = sorted(arguments, key=lambda key: not key[1])
    sliced = SlicedFunction(tuple(arguments[key] for key in keys), sum(is_cut for _, is_cut in keys), inside[run[-1]])
    widest = max((tensor.axes for tensor in run), key=len)
    args = (*(passed(key[0], arguments[key]) for key in keys), *(other.length for other in widest if other is not axis))
    return dataclasses.replace(run[-1], op=Op.SLICED, args=args, attributes=sliced)


def sliced_runs(function: ArrayFunction) -> dict[Tensor, list[Tensor]]:
    """Each run that gains from slicing, by its last tensor."""
    order = topological_order(function.roots)
    return _runs_over_rows(order, function.roots) | {t: run for t in order if (run := _outer_reduction(t))}


def with_slicing(function: ArrayFunction) -> ArrayFunction:
    """The same function, with a SLICED operation for each run that gains from it."""
    if not (runs := sliced_runs(function)):
        return function
    copies: dict[Tensor, Tensor] = {}
    for tensor in topological_order(function.roots):
        args = tuple(copies[arg] for arg in tensor.args)
        copies[tensor] = _sliced(runs[tensor], copies) if tensor in runs else tensor.with_args(args)
    return function.mapped(copies.__getitem__)
