"""Device placement: which arrays live on the back end's device, and the moves between it and the host.

Real data, parameters and all that is computed from them are on the device. Indices, text and checks stay on the host.
An index that a device array needs is moved as early as it is known, so it moves once for a batch. On the CPU back ends
the device is the host, and a move costs nothing.

A loss's formula takes and gives a number for each sample on the host, where the solvers have them. So it does not touch
the device unless it reads parameters or real data.
"""

import dataclasses
import functools

from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.tensor import Scatter, Tensor, topological_order
from ebmdsl.compiler.loops.nest import Nest
from ebmdsl.compiler.operations import SCANS, SEGMENT_REDUCTIONS, Op

_ALWAYS_ON_DEVICE = (
    *(Op.PARAM, Op.ENTRIES, Op.FEATURE_PRODUCT, Op.POINTS),
    *(Op.TO_REAL, Op.LOOPS),
)
# These take all of their operands on the host, wherever their result is.
_OPERANDS_ON_HOST = (Op.CALL, Op.MAP, Op.MEMBER, Op.IOTA, Op.FEATURE_PRODUCT)


def _array_operands(tensor: Tensor) -> int:
    """How many leading operands must be where the result is. The rest, such as lengths, stay on the host."""
    if tensor.op in _OPERANDS_ON_HOST:
        return 0
    if tensor.op == Op.LOOPS:
        return tensor.get(Nest).array_count
    if tensor.op == Op.SCATTER:
        return 1 + tensor.get(Scatter).index_count
    return 1 if tensor.op in (Op.ARRANGE, *SCANS, *SEGMENT_REDUCTIONS.values()) else len(tensor.args)


def with_moves(function: ArrayFunction) -> ArrayFunction:
    """The same function, with a TO_DEVICE or a TO_HOST wherever one is needed."""
    copies: dict[Tensor, Tensor] = {}
    order = topological_order(function.roots)
    has_tables = not function.is_formula
    on_device = {tensor for tensor in order if tensor.op == Op.COTANGENT and has_tables}

    @functools.cache
    def moved(tensor: Tensor, to_device: bool) -> Tensor:
        if (tensor in on_device) == to_device:
            return copies[tensor]
        return Tensor(Op.TO_DEVICE if to_device else Op.TO_HOST, (copies[tensor],), None, tensor.axes, tensor.kind)

    for tensor in order:
        count = _array_operands(tensor)
        is_real_input = tensor.op == Op.INPUT and tensor.kind == "real"
        if tensor.op in _ALWAYS_ON_DEVICE or is_real_input or not on_device.isdisjoint(tensor.args[:count]):
            on_device.add(tensor)
        args = [
            copies[arg]
            if arg.op == Op.CONST or tensor.op == Op.TO_REAL
            else moved(arg, tensor in on_device and slot < count)
            for slot, arg in enumerate(tensor.args)
        ]
        copies[tensor] = tensor.with_args(args)
    return dataclasses.replace(
        function.mapped(copies.__getitem__),
        fixed=[moved(tensor, False) for tensor in function.fixed],
        values=[moved(tensor, has_tables) for tensor in function.values],
        leaf_gradients={copies[leaf]: moved(gradient, True) for leaf, gradient in function.leaf_gradients.items()},
        query_gradients=[moved(tensor, False) for tensor in function.query_gradients],
        point_gradients=[moved(tensor, True) for tensor in function.point_gradients],
    )
