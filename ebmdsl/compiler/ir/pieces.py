"""Finding the runs of operations that can be worked out a slice at a time, so that their wide arrays are never whole.

Blocks of samples keep most arrays small, but not these two kinds, each of which becomes one operation, `in_pieces`:

- A table of the data that passes through wider arrays, for one large sample or a long constant.
- A reduction that reads no sample, over an array that is wider than any of its operands, as in the distances between
  all pairs of rows of a parameter. Each such reduction, in the derivative too, computes its slices of that array again.
"""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ebmdsl.compiler.ir.functions import ArrayFunction
from ebmdsl.compiler.ir.tensor import Axis, Tensor, axes_of, in_order
from ebmdsl.compiler.semantics.expr import ELEMENTWISE

_ELEMENT_BY_ELEMENT = {*ELEMENTWISE, "where", "real", "int", "place", "fetch"}
_REDUCTIONS = {"total", "least", "logsumexp"}
_PRODUCTS = {"contract", "contract_seed"}
# An array of constant size below this is left whole.
_SMALL_ARRAY = 1 << 20


@dataclass(frozen=True, eq=False)
class SlicedFunction:
    """A function of a slice of its first `cut` arguments, along their first axis, and of the whole of the others.

    Its operation takes those arguments, and then the lengths of the other axes of its widest array.
    """

    arguments: Sequence[Tensor]
    cut: int
    result: Tensor


def _is_cut(user: Tensor, slot: int, axis: Axis | None) -> bool:
    return axis in user.args[slot].axes and (user.op != "gather" or slot > 0)


def _is_row_by_row(tensor: Tensor) -> bool:
    frame = tensor.frame
    is_text = tensor.op == "map" and tensor.data[0] == "batch.apply_text"
    if tensor.stage or not (is_text or tensor.op in (*_ELEMENT_BY_ELEMENT, *_REDUCTIONS, "gather")):
        return False
    if frame is None or tensor.axes[0] is not frame or not (tensor.dense_axes or tensor.op in _REDUCTIONS):
        return False
    cut = [arg for slot, arg in enumerate(tensor.args) if _is_cut(tensor, slot, frame)]
    return bool(cut) and all(arg.axes[0] is frame for arg in cut)


def _runs_over_rows(order: Sequence[Tensor], roots: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For the last tensor of each run, its members. Nothing outside the run reads any of the others."""
    readers: dict[Tensor, set[Tensor | None]] = collections.defaultdict(set, {root: {None} for root in roots})
    runs: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
    for tensor in reversed(order):
        last = None
        if _is_row_by_row(tensor):
            last = (next(iter(readers[tensor])) if len(readers[tensor]) == 1 else None) or tensor
            runs[last].append(tensor)
        for slot, arg in enumerate(tensor.args):
            readers[arg].add(last if _is_cut(tensor, slot, tensor.frame) else None)
    return {last: run[::-1] for last, run in runs.items() if any(len(t.axes) > len(last.axes) for t in run)}


def _outer_reduction(last: Tensor) -> list[Tensor] | None:
    """The wide arrays that a reduction reads, and then itself; None unless all are made from narrower ones."""
    axes = set(axes_of(last.args))
    if last.op not in (*_REDUCTIONS, *_PRODUCTS) or not last.axes or len(axes) < 3 or axes == set(last.axes):
        return None
    lengths = [axis.length.data if axis.length.op == "const" else math.inf for axis in axes]
    if any(arg.frame for arg in last.args) or math.prod(lengths) < _SMALL_ARRAY:
        return None
    wide, stack = set[Tensor](), [last]
    while stack:
        news = {arg for arg in stack.pop().args if set(arg.axes) >= axes} - wide
        if any(arg.op not in (*_ELEMENT_BY_ELEMENT, *_PRODUCTS) or set(arg.axes) != axes for arg in news):
            return None
        wide |= news
        stack += news
    return [tensor for tensor in in_order([last]) if tensor in wide or tensor is last] if wide else None


def _fused(run: Sequence[Tensor], copies: Mapping[Tensor, Tensor]) -> Tensor:
    """One operation for the run, which is cut along the first axis of its result."""
    axis, inside = run[-1].axes[0], dict[Tensor, Tensor]()
    arguments: dict[tuple[Tensor, bool], Tensor] = {}

    def operand(arg: Tensor, is_cut: bool) -> Tensor:
        if arg in inside or arg.op == "const":
            return inside.get(arg, arg)
        axes = tuple(sorted(arg.axes, key=lambda other: is_cut and other is not axis))
        argument = Tensor("argument", (), None, axes, arg.kind, name=arg.name and f"{arg.name}_part")
        return arguments.setdefault((arg, is_cut), argument)

    def passed(arg: Tensor, argument: Tensor) -> Tensor:
        is_turned = argument.axes != arg.axes
        return Tensor("arrange", (copies[arg],), None, argument.axes, arg.kind) if is_turned else copies[arg]

    for tensor in run:
        args = tuple(operand(arg, _is_cut(tensor, slot, axis)) for slot, arg in enumerate(tensor.args))
        inside[tensor] = dataclasses.replace(tensor, args=args, name=None)
    keys = sorted(arguments, key=lambda key: not key[1])
    piece = SlicedFunction([arguments[key] for key in keys], sum(is_cut for _, is_cut in keys), inside[run[-1]])
    widest = max((tensor.axes for tensor in run), key=len)
    args = (*(passed(key[0], arguments[key]) for key in keys), *(own.length for own in widest if own is not axis))
    return dataclasses.replace(run[-1], op="in_pieces", args=args, data=piece)


def in_pieces(function: ArrayFunction) -> ArrayFunction:
    """The same function, with an operation `in_pieces` for each run that gains from it."""
    order = in_order(function.roots)
    runs = _runs_over_rows(order, function.roots)
    runs |= {tensor: run for tensor in order if (run := _outer_reduction(tensor))}
    copies: dict[Tensor, Tensor] = {}
    for tensor in order if runs else ():
        args = tuple(copies[arg] for arg in tensor.args)
        copies[tensor] = _fused(runs[tensor], copies) if tensor in runs else dataclasses.replace(tensor, args=args)
    return function.mapped(copies.__getitem__) if runs else function
