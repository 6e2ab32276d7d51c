"""The verifier, which checks that a function of the IR is well formed. A failure is a bug in the compiler.

For each tensor it checks the number of operands, the class of the attributes, the kinds, the axes and the stage. For
the function it checks that each argument is declared, and that each result is known at the stage that returns it.

A *kind* is the type of a tensor's elements. A *stage* says how often it is computed: for a batch, a set of parameters,
a set of points, or a backward pass.
"""

import math
from collections.abc import Callable, Collection, Sequence
from types import NoneType
from typing import NamedTuple

from ebmdsl.backends.convolution.arrays import Window
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.tensor import (
    Call,
    Constant,
    FeatureProduct,
    Name,
    Position,
    RaggedAxis,
    Scatter,
    SlicedFunction,
    Stage,
    Tensor,
    axes_of,
    earliest_stage,
    topological_order,
)
from ebmdsl.compiler.loops.nest import Nest
from ebmdsl.compiler.operations import (
    ELEMENTWISE_ARITY,
    PREDICATES,
    REAL_FUNCTIONS,
    REDUCTIONS,
    SCANS,
    SEGMENT_REDUCTIONS,
    Op,
)
from ebmdsl.compiler.semantics.expr import KIND_OF_TYPE, Kind

_ARGUMENTS = (Op.QUERY, Op.COTANGENT, Op.POINTS, Op.POINT_COUNT, Op.ARGUMENT)


class MalformedIRError(AssertionError):
    """The compiler has made a function that breaks a rule of the IR."""


def verify(function: ArrayFunction) -> None:
    """Raise `MalformedIRError`, naming the tensor and the rule, unless the function is well formed."""
    _verify_graph(function.roots, set(function.arguments))
    last_forward = Stage.POINTS if function.points else Stage.PARAMETERS
    for tensor in function.fixed:
        _require(tensor.stage == Stage.BATCH, tensor, "is a fixed result, but the batch alone does not decide it")
    for tensor in (*function.checks, *function.values):
        _require(tensor.stage <= last_forward, tensor, "is needed in the forward pass, but is known only later")
    for value, cotangent in zip(function.values, function.cotangents, strict=False):
        _require(cotangent.axes == value.axes, cotangent, f"lacks the axes of its value {value}")
    for leaf, gradient in function.leaf_gradients.items():
        _require(gradient.axes == leaf.axes, gradient, f"lacks the axes of {leaf}, whose gradient it is")


def _verify_graph(roots: Sequence[Tensor], arguments: Collection[Tensor]) -> None:
    for tensor in topological_order(roots):
        _verify_tensor(tensor)
        _require(tensor.op not in _ARGUMENTS or tensor in arguments, tensor, "is not among the function's arguments")


def _verify_tensor(tensor: Tensor) -> None:
    _require(isinstance(tensor.op, Op) and tensor.op in SIGNATURES, tensor, "is no operation on tensors")
    signature = SIGNATURES[tensor.op]
    if not signature.min_operands <= len(tensor.args) <= signature.max_operands:
        raise MalformedIRError(f"{tensor} cannot have {len(tensor.args)} operands")
    if type(tensor.attributes) is not signature.attributes:
        raise MalformedIRError(f"{tensor} needs attributes of the class {signature.attributes.__name__}")
    _require(tensor.kind in signature.kinds, tensor, f"cannot be of the kind {tensor.kind}")
    _require(len(set(tensor.axes)) == len(tensor.axes), tensor, "has an axis twice")
    _require(len(tensor.axes) - len(tensor.dense_axes) <= 1, tensor, "has more than one ragged axis")
    _require(tensor.stage == earliest_stage(tensor.op, tensor.args), tensor, "is not at the stage of its operands")
    for rule in signature.rules:
        rule(tensor)


def _require(holds: bool, tensor: Tensor, problem: str) -> None:
    if not holds:
        raise MalformedIRError(f"{tensor} {problem}")


def _require_kind(tensor: Tensor, operands: Sequence[Tensor], kind: Kind) -> None:
    # A constant is written as a Python number, which NumPy converts to the type of the other operands.
    is_uniform = all(operand.kind == kind or operand.op == Op.CONST for operand in operands)
    _require(is_uniform, tensor, f"needs operands of the kind {kind}")


def _require_lengths(tensor: Tensor, lengths: Sequence[Tensor]) -> None:
    are_lengths = len(lengths) == len(tensor.axes) and all(n.kind == "int" and not n.axes for n in lengths)
    _require(are_lengths, tensor, "needs an integer length for each of its axes")


def _scalar(tensor: Tensor) -> None:
    _require(not tensor.axes, tensor, "must be a scalar")


def _constant(tensor: Tensor) -> None:
    stored_as = "int" if tensor.kind == "text" else tensor.kind
    _require(KIND_OF_TYPE.get(type(tensor.value)) == stored_as, tensor, "has a value of another kind")


def _iota(tensor: Tensor) -> None:
    _require_lengths(tensor, tensor.args)


def _broadcasts(tensor: Tensor) -> None:
    _require(set(tensor.axes) == set(axes_of(tensor.args)), tensor, "must have exactly the axes of its operands")


def _keeps_axes(tensor: Tensor) -> None:
    _require(tensor.axes == tensor.args[0].axes, tensor, "must have the axes of its operand, in their order")


def _keeps_kind(tensor: Tensor) -> None:
    _require(tensor.kind == tensor.args[0].kind, tensor, "must have the kind of its operand")


def _operands_of_its_kind(tensor: Tensor) -> None:
    _require_kind(tensor, tensor.args, tensor.kind)


def _operands_of_one_kind(tensor: Tensor) -> None:
    _require_kind(tensor, tensor.args, next((arg.kind for arg in tensor.args if arg.op != Op.CONST), "bool"))


def _where(tensor: Tensor) -> None:
    _require(tensor.args[0].kind == "bool", tensor, "needs a boolean condition")
    _require_kind(tensor, tensor.args[1:], tensor.kind)


def _relabel(tensor: Tensor) -> None:
    _require(len(tensor.axes) == len(tensor.args[0].axes), tensor, "must have as many axes as its operand")


def _arrange(tensor: Tensor) -> None:
    source, *lengths = tensor.args
    _require(set(source.axes) <= set(tensor.axes), tensor, "drops an axis of its operand")
    if lengths or len(tensor.axes) > len(source.axes):
        _require_lengths(tensor, lengths)


def _gather(tensor: Tensor) -> None:
    _require_indexing(tensor, tensor.args[0], tensor.args[1:], tensor)


def _scatter(tensor: Tensor) -> None:
    first_length = 1 + tensor.get(Scatter).index_count
    _require_lengths(tensor, tensor.args[first_length:])
    _require_indexing(tensor, tensor, tensor.args[1:first_length], tensor.args[0])


def _require_indexing(tensor: Tensor, array: Tensor, indices: Sequence[Tensor], picked: Tensor) -> None:
    """That `picked` has the axes of `array[indices]`."""
    _require(len(indices) <= len(array.axes), tensor, "has more indices than axes to index")
    _require(all(index.kind == "int" for index in indices), tensor, "needs integer indices")
    expected = axes_of(indices) + array.axes[len(indices) :]
    _require(picked.axes == expected, tensor, "must pick the axes of its indices, and then those that are not indexed")


def _reduction(tensor: Tensor) -> None:
    source = tensor.args[0]
    kept = tuple(axis for axis in source.axes if axis in tensor.axes)
    _require(kept == tensor.axes != source.axes, tensor, "must drop some axes, and keep the others in their order")


def _segment_reduction(tensor: Tensor) -> None:
    rows, counts = tensor.args
    segmented = rows.axes[0] if rows.axes else None
    parent = segmented.parent if isinstance(segmented, RaggedAxis) else None
    _require(tensor.axes == (parent, *rows.axes[1:]), tensor, "must reduce a leading ragged axis to its parent")
    _require(counts.kind == "int" and counts.axes == (parent,), tensor, "needs an integer count for each segment")


def _contraction(tensor: Tensor) -> None:
    left, right = (set(arg.axes) for arg in tensor.args)
    _require(set(tensor.axes) <= left | right, tensor, "has an axis that neither operand has")
    _require(left ^ right <= set(tensor.axes), tensor, "sums an axis that only one operand has")


def _sliced(tensor: Tensor) -> None:
    arguments, sliced_count, result = tensor.get(SlicedFunction)
    passed = [(arg.axes, arg.kind) for arg in tensor.args[: len(arguments)]]
    _require(passed == [(arg.axes, arg.kind) for arg in arguments], tensor, "passes other arguments than it takes")
    _require((result.axes, result.kind) == (tensor.axes, tensor.kind), tensor, "differs from its function's result")
    is_aligned = all(argument.axes[:1] == tensor.axes[:1] for argument in arguments[:sliced_count])
    _require(is_aligned, tensor, "must slice its arguments along the first axis of its result")
    _verify_graph([result], set(arguments))


def _loops(tensor: Tensor) -> None:
    nest = tensor.get(Nest)
    passed = [(len(arg.axes), "int" if arg.kind == "text" else arg.kind) for arg in tensor.args]
    _require(passed == [(len(a.axes), a.kind) for a in nest.operands], tensor, "passes other operands than it takes")
    _require(len(nest.target) == len(tensor.axes), tensor, "needs an index for each of its axes")
    is_bound = all(expr.free <= set(nest.loops) for expr in (nest.value, *nest.target))
    _require(is_bound, tensor, "reads an index that none of its loops binds")


class Signature(NamedTuple):
    """What an operation may look like. Each of the `rules` raises `MalformedIRError` if a tensor breaks it."""

    min_operands: int
    max_operands: float
    kinds: tuple[Kind, ...]  # of its result
    attributes: type = NoneType
    rules: tuple[Callable[[Tensor], None], ...] = ()


_BOOL: tuple[Kind, ...] = ("bool",)
_INT: tuple[Kind, ...] = ("int",)
_REAL: tuple[Kind, ...] = ("real",)
_NUMBER = (*_INT, *_REAL)
_ANY: tuple[Kind, ...] = (*_BOOL, *_NUMBER, "text")


def _elementwise(op: Op, arity: int) -> Signature:
    if op in PREDICATES:
        return Signature(arity, arity, _BOOL, rules=(_broadcasts, _operands_of_one_kind))
    kinds = _REAL if op in REAL_FUNCTIONS else (*_BOOL, *_NUMBER)
    return Signature(arity, arity, kinds, rules=(_broadcasts, _operands_of_its_kind))


def _real_kernel(arity: int, attributes: type = NoneType) -> Signature:
    return Signature(arity, arity, _REAL, attributes, (_operands_of_its_kind,))


SIGNATURES: dict[Op, Signature] = {
    **{op: _elementwise(op, arity) for op, arity in ELEMENTWISE_ARITY.items()},
    Op.CONST: Signature(0, 0, _ANY, Constant, (_scalar, _constant)),
    Op.PARAM: Signature(0, 0, _REAL, Name),
    Op.INPUT: Signature(0, 0, _ANY, Name),
    Op.ENTRIES: Signature(0, 0, _REAL, Name),
    Op.ENTRY_COUNT: Signature(0, 0, _INT, Name, (_scalar,)),
    Op.POINTS: Signature(0, 0, _NUMBER, Name),
    Op.POINT_COUNT: Signature(0, 0, _INT, rules=(_scalar,)),
    Op.QUERY: Signature(0, 0, _REAL, Position),
    Op.COTANGENT: Signature(0, 0, _REAL, Position),
    Op.ARGUMENT: Signature(0, 0, _ANY),
    Op.CALL: Signature(0, math.inf, _ANY, Call),
    Op.MAP: Signature(1, math.inf, _ANY, Call, (_broadcasts,)),
    Op.MEMBER: Signature(0, 1, _INT, Name),
    Op.IOTA: Signature(1, 1, _INT, rules=(_iota,)),
    Op.WHERE: Signature(3, 3, _ANY, rules=(_broadcasts, _where)),
    Op.TO_REAL: Signature(1, 1, _REAL, rules=(_broadcasts,)),
    Op.TO_INT: Signature(1, 1, _INT, rules=(_broadcasts,)),
    Op.RELABEL: Signature(1, 1, _ANY, rules=(_keeps_kind, _relabel)),
    Op.ARRANGE: Signature(1, math.inf, _ANY, rules=(_keeps_kind, _arrange)),
    Op.GATHER: Signature(2, math.inf, _ANY, rules=(_keeps_kind, _gather)),
    Op.SCATTER: Signature(3, math.inf, _REAL, Scatter, (_keeps_kind, _scatter)),
    **dict.fromkeys(REDUCTIONS, Signature(1, 1, _NUMBER, rules=(_keeps_kind, _reduction))),
    **dict.fromkeys(SEGMENT_REDUCTIONS.values(), Signature(2, 2, _NUMBER, rules=(_keeps_kind, _segment_reduction))),
    **dict.fromkeys(SCANS, Signature(2, 2, _NUMBER, rules=(_keeps_kind, _keeps_axes))),
    Op.CONTRACT: Signature(2, 2, _REAL, rules=(_operands_of_its_kind, _contraction)),
    Op.CONTRACT_COTANGENT: Signature(2, 2, _REAL, rules=(_operands_of_its_kind, _contraction)),
    Op.FEATURE_PRODUCT: Signature(1, 1, _REAL, FeatureProduct),
    Op.CONVOLVE: _real_kernel(2, Window),
    Op.CONVOLVE_FOR_IMAGES: _real_kernel(3, Window),
    Op.CONVOLVE_FOR_WEIGHTS: _real_kernel(2, Window),
    Op.POOL: _real_kernel(1, Window),
    Op.POOL_FOR_IMAGES: _real_kernel(3, Window),
    Op.POOL_FOR_COTANGENT: _real_kernel(3, Window),
    Op.INVERSE: _real_kernel(1),
    Op.LOGDET: _real_kernel(1),
    **dict.fromkeys((Op.TO_DEVICE, Op.TO_HOST), Signature(1, 1, _ANY, rules=(_keeps_kind, _keeps_axes))),
    Op.LOOPS: Signature(0, math.inf, _ANY, Nest, (_loops,)),
    Op.SLICED: Signature(0, math.inf, _ANY, SlicedFunction, (_sliced,)),
}
