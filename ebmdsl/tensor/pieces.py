"""Finding the tables of the data that can be worked out a few rows at a time.

Blocks keep arrays in cache, but one large sample cannot be cut into blocks. Where a run of operations treats each row
alone and passes through arrays wider than its result, it becomes one operation, `in_pieces`, so those are never whole.
"""

import collections
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ebmdsl.semantics.expr import ELEMENTWISE
from ebmdsl.tensor.functions import ArrayFunction
from ebmdsl.tensor.ir import Tensor, in_order

_ROW_BY_ROW = {*ELEMENTWISE, "where", "real", "int", "place", "fetch", "gather", "total", "least", "logsumexp"}


@dataclass(frozen=True, eq=False)
class Piece:
    """A function of some rows of its first `cut` arguments, and of the whole of the others."""

    arguments: Sequence[Tensor]
    cut: int
    result: Tensor


def _is_cut(user: Tensor, slot: int) -> bool:
    return user.args[slot].frame is not None and (user.op != "gather" or slot > 0)


def _is_row_by_row(tensor: Tensor) -> bool:
    if tensor.stage or tensor.op not in _ROW_BY_ROW or not tensor.dense_axes or tensor.axes[0] is not tensor.frame:
        return False
    cut = [arg for slot, arg in enumerate(tensor.args) if _is_cut(tensor, slot)]
    return bool(cut) and all(arg.axes[0] is tensor.frame for arg in cut)


def _runs(order: Sequence[Tensor], roots: Sequence[Tensor]) -> dict[Tensor, list[Tensor]]:
    """For the last tensor of each run, its members. Nothing outside the run reads any of the others."""
    readers: dict[Tensor, set[Tensor | None]] = collections.defaultdict(set, {root: {None} for root in roots})
    runs: dict[Tensor, list[Tensor]] = collections.defaultdict(list)
    for tensor in reversed(order):
        last = None
        if _is_row_by_row(tensor):
            last = (next(iter(readers[tensor])) if len(readers[tensor]) == 1 else None) or tensor
            runs[last].append(tensor)
        for slot, arg in enumerate(tensor.args):
            readers[arg].add(last if _is_cut(tensor, slot) else None)
    return {last: run[::-1] for last, run in runs.items() if any(len(t.axes) > len(last.axes) for t in run)}


def _fused(run: Sequence[Tensor], copies: Mapping[Tensor, Tensor]) -> Tensor:
    inside: dict[Tensor, Tensor] = {}
    arguments: dict[tuple[Tensor, bool], Tensor] = {}

    def operand(arg: Tensor, is_cut: bool) -> Tensor:
        if arg in inside or arg.op == "const":
            return inside.get(arg, arg)
        argument = Tensor("argument", (), None, arg.axes, arg.kind, name=arg.name and f"{arg.name}_part")
        return arguments.setdefault((arg, is_cut), argument)

    for tensor in run:
        args = tuple(operand(arg, _is_cut(tensor, slot)) for slot, arg in enumerate(tensor.args))
        inside[tensor] = dataclasses.replace(tensor, args=args, name=None)
    keys = sorted(arguments, key=lambda key: not key[1])
    piece = Piece([arguments[key] for key in keys], sum(is_cut for _, is_cut in keys), inside[run[-1]])
    return dataclasses.replace(run[-1], op="in_pieces", args=tuple(copies[arg] for arg, _ in keys), data=piece)


def in_pieces(function: ArrayFunction) -> ArrayFunction:
    order = in_order(function.roots)
    runs = _runs(order, function.roots)
    copies: dict[Tensor, Tensor] = {}
    for tensor in order if runs else ():
        args = tuple(copies[arg] for arg in tensor.args)
        copies[tensor] = _fused(runs[tensor], copies) if tensor in runs else dataclasses.replace(tensor, args=args)
    return function.mapped(copies.__getitem__) if runs else function
