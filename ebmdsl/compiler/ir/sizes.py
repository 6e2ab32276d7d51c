"""The checks with which generated code refuses loops and arrays that cannot fit; see runtime/limits.py."""

import math
from collections.abc import Sequence

from ebmdsl.compiler.ir.tensor import Axis, Builder, Tensor, in_order

# These name an array that exists already, whatever its axes say.
_GIVEN = ("const", "call", "param", "input", "entries", "query", "points", "relabel")
# Smaller arrays go unchecked, which keeps the code of most models free of checks.
_SMALL_ROW, _SMALL_ARRAY = 1 << 6, 1 << 24


def size_checks(b: Builder, roots: Sequence[Tensor]) -> list[Tensor]:
    """To be run in this order, before anything else: the lengths of a later array may need an earlier one."""
    tensors = in_order(roots)
    shapes = {frozenset(tensor.axes) for tensor in tensors if tensor.op not in _GIVEN and _may_be_large(tensor)}
    widest = {shape for shape in shapes if not any(shape < other for other in shapes)}
    checks: dict[object, Tensor] = {}
    for tensor in tensors:
        if _starts_long_loop(tensor):
            checks.setdefault(tensor.frame, b.call("limits.require_rows", str(tensor.span), *tensor.args))
        elif tensor.op not in _GIVEN and (shape := frozenset(tensor.axes)) in widest:
            lengths = [axis.length for axis in tensor.axes if _is_known_early(axis)]
            batch = b.call(None, attribute="batch")
            checks.setdefault(shape, b.call("limits.require_entries", str(tensor.span), batch, *lengths))
    return list(checks.values())


def _is_known_early(axis: Axis) -> bool:
    return axis.length.stage == 0


def _may_be_large(tensor: Tensor) -> bool:
    lengths = [axis.length for axis in tensor.dense_axes if _is_known_early(axis)]
    if any(length.op != "const" for length in lengths):
        return True
    return bool(math.prod(length.data for length in lengths) > (_SMALL_ROW if tensor.frame else _SMALL_ARRAY))


def _starts_long_loop(tensor: Tensor) -> bool:
    """A loop over one size is no longer than the data."""
    if tensor.op != "call" or tensor.data[0] not in ("ops.segment_ids", "ops.ordinals"):
        return False
    return not (tensor.args[0].op == "call" and tensor.args[0].data[0] == "batch.size")
