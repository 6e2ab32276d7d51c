"""Where real data is rounded to the dtype in which its block of samples is computed.

A column or constant that float32 cannot hold exactly arrives in float64, and so does whatever the data alone makes of
it. It is rounded only where it meets a parameter, enters a kernel, or becomes a table.
"""

import dataclasses
import functools

from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.tensor import Stage, Tensor, topological_order
from ebmdsl.compiler.operations import Op

# These are built for one dtype.
_KERNELS = (Op.CONVOLVE, Op.POOL)
# These only move numbers, so their first operand can be rounded instead. It is smaller, and often shared.
_MOVES = (Op.RELABEL, Op.ARRANGE, Op.GATHER)


def with_rounding(function: ArrayFunction) -> ArrayFunction:
    """The same function, with a TO_REAL wherever data may have to be rounded."""
    copies: dict[Tensor, Tensor] = {}
    unrounded: set[Tensor] = set()  # the tensors that may still be in float64

    @functools.cache
    def rounded(tensor: Tensor) -> Tensor:
        copy = copies[tensor]
        if tensor not in unrounded:
            return copy
        if tensor.op in _MOVES:
            return copy.with_args([rounded(tensor.args[0]), *copy.args[1:]])
        return Tensor(Op.TO_REAL, (copy,), None, tensor.axes, "real", name=tensor.name)

    for tensor in topological_order(function.roots):
        rounds = tensor.stage > Stage.BATCH or tensor.op in _KERNELS
        may_be_float64 = tensor.op in (Op.INPUT, Op.CALL, Op.MAP) or not unrounded.isdisjoint(tensor.args)
        if tensor.kind == "real" and may_be_float64 and not rounds:
            unrounded.add(tensor)
        copies[tensor] = tensor.with_args(rounded(a) if rounds else copies[a] for a in tensor.args)
    cut = len(function.values) - function.unrounded
    values = [*map(rounded, function.values[:cut]), *map(copies.__getitem__, function.values[cut:])]
    return dataclasses.replace(function.mapped(copies.__getitem__), values=values)
