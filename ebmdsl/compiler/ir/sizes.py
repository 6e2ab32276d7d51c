"""The checks with which generated code refuses loops and arrays that cannot fit; see data/limits.py."""

import dataclasses
import math

from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.tensor import Axis, Stage, Tensor, topological_order
from ebmdsl.compiler.operations import Op

# These name an array that exists already, whatever its axes say.
_GIVEN = (Op.CONST, Op.CALL, Op.MEMBER, Op.PARAM, Op.INPUT, Op.ENTRIES, Op.QUERY, Op.POINTS, Op.RELABEL)
# Smaller arrays go unchecked, which keeps the code of most models free of checks.
_SMALL_ROW, _SMALL_ARRAY = 1 << 6, 1 << 24  # entries in a row of a ragged array, and in any other array


def with_size_checks(function: ArrayFunction) -> ArrayFunction:
    """The function with a check for each loop and array that may be large.

    These run before its other checks and in order, since the lengths of a later array may need an earlier one.
    """
    b, tensors = function.builder, topological_order([*function.checks, *function.fixed, *function.values])
    shapes = {frozenset(tensor.axes) for tensor in tensors if tensor.op not in _GIVEN and _may_be_large(tensor)}
    # An array whose axes are all among those of a larger one needs no check of its own.
    widest = {shape for shape in shapes if not any(shape < other for other in shapes)}
    checks: dict[object, Tensor] = {}
    for tensor in tensors:
        if _starts_long_loop(tensor):
            checks.setdefault(tensor.ragged_axis, b.call("limits.require_rows", str(tensor.span), *tensor.args))
        elif tensor.op not in _GIVEN and (shape := frozenset(tensor.axes)) in widest:
            lengths = [axis.length for axis in tensor.axes if _is_known_early(axis)]
            batch = b.member("batch")
            checks.setdefault(shape, b.call("limits.require_entries", str(tensor.span), batch, *lengths))
    return dataclasses.replace(function, checks=[*checks.values(), *function.checks])


def _is_known_early(axis: Axis) -> bool:
    return axis.length.stage == Stage.BATCH


def _may_be_large(tensor: Tensor) -> bool:
    lengths = [axis.length for axis in tensor.dense_axes if _is_known_early(axis)]
    if any(length.op != Op.CONST for length in lengths):
        return True
    return bool(math.prod(length.value for length in lengths) > (_SMALL_ROW if tensor.ragged_axis else _SMALL_ARRAY))


def _starts_long_loop(tensor: Tensor) -> bool:
    """Whether it lists the rows of a loop that needs a check. A loop over one size is no longer than the data."""
    return tensor.calls("ops.segment_ids", "ops.ordinals") and not tensor.args[0].calls("batch.size")
