"""Which arrays are (placed), in the sense of backends/interface.py, and the moves between them and the host.

Real data, parameters and all that is computed from them are placed. Indices, text and checks stay on the host. An
index that a placed array needs is moved as early as it is known, so it moves once for a batch.
"""

import dataclasses
import functools

from ebmdsl.compiler.ir.functions import ArrayFunction
from ebmdsl.compiler.ir.tensor import Tensor, in_order

_ALWAYS_PLACED = ("param", "entries", "product", "query", "seed", "points", "real", "distances", "normalised")
_ON_HOST = ("call", "map", "iota", "product")  # what their operands must be


def _array_operands(tensor: Tensor) -> int:
    """How many operands go where the result is. The rest are lengths and counts."""
    if tensor.op in _ON_HOST:
        return 0
    if tensor.op.startswith("distances"):
        return 3 if tensor.op == "distances" else 4
    if tensor.op == "scatter":
        return int(1 + tensor.data)
    return 1 if tensor.op == "arrange" or tensor.op.startswith("segment_") else len(tensor.args)


def with_moves(function: ArrayFunction) -> ArrayFunction:
    """The same function, with the operations `place` and `fetch` where they are needed."""
    copies: dict[Tensor, Tensor] = {}
    placed: set[Tensor] = set()

    @functools.cache
    def moved(tensor: Tensor, to_place: bool) -> Tensor:
        if (tensor in placed) == to_place:
            return copies[tensor]
        return Tensor("place" if to_place else "fetch", (copies[tensor],), None, tensor.axes, tensor.kind)

    for tensor in in_order(function.roots):
        count = _array_operands(tensor)
        is_real_input = tensor.op == "input" and tensor.kind == "real"
        if tensor.op in _ALWAYS_PLACED or is_real_input or not placed.isdisjoint(tensor.args[:count]):
            placed.add(tensor)
        args = [
            copies[arg] if arg.op == "const" or tensor.op == "real" else moved(arg, tensor in placed and slot < count)
            for slot, arg in enumerate(tensor.args)
        ]
        copies[tensor] = dataclasses.replace(tensor, args=tuple(args))
    return ArrayFunction(
        [copies[tensor] for tensor in function.checks],
        [moved(tensor, False) for tensor in function.fixed],
        [moved(tensor, True) for tensor in function.values],
        [copies[tensor] for tensor in function.queries],
        [copies[tensor] for tensor in function.seeds],
        {copies[leaf]: moved(gradient, True) for leaf, gradient in function.leaf_gradients.items()},
        [moved(tensor, True) for tensor in function.query_gradients],
        [copies[tensor] for tensor in function.points],
        [moved(tensor, True) for tensor in function.point_gradients],
    )
