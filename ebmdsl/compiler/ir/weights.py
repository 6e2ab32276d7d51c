"""Finding that a table is one shared table times a weight for each instance.

An *instance* is one turn of a factor's loops, and a row of the table's ragged axis. In `w[t] * A[y[t-1], y[t]]`, A is
the shared table and w holds the weights. Kept apart, they need no table for each instance.
"""

from ebmdsl.compiler.ir.builder import Builder
from ebmdsl.compiler.ir.tensor import Tensor
from ebmdsl.compiler.operations import Op


def as_weighted(builder: Builder, table: Tensor) -> tuple[Tensor, Tensor] | None:
    """The shared table and the weights, if the table is their product."""
    b, one = builder, builder.const(1.0)

    def split(tensor: Tensor) -> tuple[Tensor, Tensor] | None:
        """(shared, weights), where the first has no ragged axis and the second no dense one; or None."""
        if tensor.ragged_axis is None or not tensor.dense_axes:
            return (one, b.cast(tensor, "real")) if tensor.ragged_axis else (b.cast(tensor, "real"), one)
        op, args = tensor.op, tensor.args
        if op == Op.WHERE and (args[1].is_const(0) or args[2].is_const(0)):
            condition = b.apply(Op.LOGICAL_NOT, args[0]) if args[1].is_const(0) else args[0]
            parts = split(args[2] if args[1].is_const(0) else args[1])
            if parts is None or (condition.ragged_axis and condition.dense_axes):
                return None
            shared, weights = parts
            if condition.ragged_axis:
                return shared, b.where(condition, weights, b.const(0.0))
            return b.where(condition, shared, b.const(0.0)), weights
        found = [split(arg) for arg in args] if op in (Op.TO_REAL, Op.NEGATIVE, Op.MULTIPLY, Op.DIVIDE) else [None]
        if found[0] is None or found[-1] is None:
            return None
        (shared, weights), (other_shared, other_weights) = found[0], found[-1]
        if op in (Op.TO_REAL, Op.NEGATIVE):
            return (shared, weights) if op == Op.TO_REAL else (b.apply(op, shared), weights)
        return b.apply(op, shared, other_shared), b.apply(op, weights, other_weights)

    return split(table) if table.ragged_axis else None
