"""Reverse-mode automatic differentiation.

The cotangent of a tensor is the gradient, for that tensor, of whatever the caller computes from the function's values.
An elementwise operation has a line in `PARTIALS`, and any other differentiable one a line in `PULLBACKS`.

In both, `y` is the operation's result. `f` applies an elementwise operation. In a pullback, `b` is the builder and `g`
the result's cotangent. TIMES is a product in which 0 wins over inf and NaN, so what is skipped has gradient 0.
"""

import dataclasses
from collections.abc import Callable, Sequence

from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.builder import Builder
from ebmdsl.compiler.ir.tensor import Name, Position, RaggedAxis, Scatter, Stage, Tensor, topological_order
from ebmdsl.compiler.operations import Op

# Takes the builder's `apply`, the result and the operands; gives a partial derivative for each operand.
_Partials = Callable[..., Sequence[Tensor | float]]
# Takes the builder, the result's cotangent, the result and the operands; gives each operand's cotangent.
_Pullback = Callable[..., Sequence[Tensor | None]]


def _lesser_share(f: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    """1 where a < b, 0 where a > b, and a half on a tie."""
    return f(Op.MULTIPLY, 0.5, f(Op.ADD, 1, f(Op.SIGN, f(Op.SUBTRACT, b, a))))


PARTIALS: dict[Op, _Partials] = {
    Op.ADD: lambda f, y, a, b: (1, 1),
    Op.SUBTRACT: lambda f, y, a, b: (1, -1),
    Op.NEGATIVE: lambda f, y, x: (-1,),
    Op.MULTIPLY: lambda f, y, a, b: (b, a),
    Op.TIMES: lambda f, y, a, b: (b, a),
    Op.DIVIDE: lambda f, y, a, b: (f(Op.DIVIDE, 1, b), f(Op.NEGATIVE, f(Op.DIVIDE, y, b))),
    Op.MOD: lambda f, y, a, b: (1, f(Op.NEGATIVE, f(Op.FLOOR_DIVIDE, a, b))),
    Op.POWER: lambda f, y, a, b: (f(Op.TIMES, b, f(Op.POWER, a, f(Op.SUBTRACT, b, 1))), f(Op.TIMES, y, f(Op.LOG, a))),
    Op.ABS: lambda f, y, x: (f(Op.SIGN, x),),
    Op.EXP: lambda f, y, x: (y,),
    Op.LOG: lambda f, y, x: (f(Op.DIVIDE, 1, x),),
    Op.SQRT: lambda f, y, x: (f(Op.DIVIDE, 0.5, y),),
    Op.SIN: lambda f, y, x: (f(Op.COS, x),),
    Op.COS: lambda f, y, x: (f(Op.NEGATIVE, f(Op.SIN, x)),),
    Op.TANH: lambda f, y, x: (f(Op.SUBTRACT, 1, f(Op.MULTIPLY, y, y)),),
    Op.SIGMOID: lambda f, y, x: (f(Op.MULTIPLY, y, f(Op.SIGMOID, f(Op.NEGATIVE, x))),),
    Op.SOFTPLUS: lambda f, y, x: (f(Op.SIGMOID, x),),
    Op.RELU: lambda f, y, x: (f(Op.SIGN, y),),
    Op.LOGADDEXP: lambda f, y, a, b: (f(Op.EXP, f(Op.SUBTRACT, a, y)), f(Op.EXP, f(Op.SUBTRACT, b, y))),
    Op.MINIMUM: lambda f, y, a, b: (_lesser_share(f, a, b), _lesser_share(f, b, a)),
    Op.MAXIMUM: lambda f, y, a, b: (_lesser_share(f, b, a), _lesser_share(f, a, b)),
}


def _to_rows(b: Builder, per_segment: Tensor, rows: Tensor) -> Tensor:
    """Repeats each segment's value for the rows that belong to it."""
    return b.lift(per_segment, rows.ragged_axis)


def _min(b: Builder, g: Tensor, y: Tensor, x: Tensor, *counts: Tensor) -> Sequence[Tensor]:
    """The pullback of a minimum, in which ties share the gradient. Only SEGMENT_MIN has `counts`."""
    is_min = b.cast(b.apply(Op.EQUAL, x, y), "real")
    if counts:
        assert isinstance(x.axes[0], RaggedAxis)
        ties = b.reduce_segments(Op.SUM, is_min, x.axes[0])
    else:
        ties = b.reduce(Op.SUM, is_min, [axis for axis in x.axes if axis not in y.axes])
    return (b.apply(Op.TIMES, b.apply(Op.DIVIDE, g, b.apply(Op.MAXIMUM, ties, 1)), is_min),)


def _logsumexp(b: Builder, g: Tensor, y: Tensor, x: Tensor, *counts: Tensor) -> Sequence[Tensor]:
    return (b.apply(Op.TIMES, g, b.apply(Op.EXP, b.apply(Op.SUBTRACT, x, y))),)


def _scan(b: Builder, g: Tensor, y: Tensor, x: Tensor, counts: Tensor) -> Sequence[Tensor]:
    other = Op.SUFFIX_SUM if y.op == Op.PREFIX_SUM else Op.PREFIX_SUM
    return (b.make(other, [b.arrange(g, y.axes), counts], y.axes, "real"),)


def _contract(b: Builder, g: Tensor, y: Tensor, left: Tensor, right: Tensor) -> Sequence[Tensor]:
    cotangent = b.arrange(g, y.axes)
    return [
        b.make(Op.CONTRACT_COTANGENT, [cotangent, other], operand.axes, "real")
        for operand, other in ((left, right), (right, left))
    ]


def _convolve(b: Builder, g: Tensor, y: Tensor, images: Tensor, weights: Tensor) -> Sequence[Tensor]:
    cotangent = b.arrange(g, y.axes)
    return [
        b.make(Op.CONVOLVE_FOR_IMAGES, [cotangent, images, weights], images.axes, "real", y.attributes),
        b.make(Op.CONVOLVE_FOR_WEIGHTS, [cotangent, images], weights.axes, "real", y.attributes),
    ]


def _inverse(b: Builder, g: Tensor, y: Tensor, x: Tensor) -> Sequence[Tensor]:
    """-y' g y'. Its entry [k, l] is minus the sum, over i and j, of y[i, k] g[i, j] y[l, j]."""
    (*stack, i, j), (row, column) = y.axes, x.axes[-2:]
    left, right = b.relabel(y, [*stack, i, row]), b.relabel(y, [*stack, column, j])
    half = b.make(Op.CONTRACT_COTANGENT, [b.arrange(g, y.axes), left], [*stack, row, j], "real")
    return (b.apply(Op.NEGATIVE, b.make(Op.CONTRACT_COTANGENT, [half, right], x.axes, "real")),)


def _logdet(b: Builder, g: Tensor, y: Tensor, x: Tensor) -> Sequence[Tensor]:
    *stack, row, column = x.axes
    return (b.apply(Op.TIMES, g, b.relabel(b.inverse(x), [*stack, column, row])),)


def _convolve_for_images(
    b: Builder, g: Tensor, y: Tensor, cotangent: Tensor, images: Tensor, weights: Tensor
) -> Sequence[Tensor | None]:
    direction = b.arrange(g, y.axes)
    return [
        b.make(Op.CONVOLVE, [direction, weights], cotangent.axes, "real", y.attributes),
        None,  # the images give only their shape
        b.make(Op.CONVOLVE_FOR_WEIGHTS, [cotangent, direction], weights.axes, "real", y.attributes),
    ]


PULLBACKS: dict[Op, _Pullback] = {
    Op.WHERE: lambda b, g, y, c, *_: (None, b.where(c, g, b.const(0.0)), b.where(c, b.const(0.0), g)),
    Op.RELABEL: lambda b, g, y, x: (b.relabel(b.arrange(g, y.axes), x.axes),),
    Op.ARRANGE: lambda b, g, y, *_: (g,),
    Op.GATHER: lambda b, g, y, *_: (b.scatter(g, y),),
    Op.SUM: lambda b, g, y, x: (g,),
    Op.SEGMENT_SUM: lambda b, g, y, x, counts: (_to_rows(b, g, x),),
    Op.PREFIX_SUM: _scan,
    Op.SUFFIX_SUM: _scan,
    Op.MIN: _min,
    Op.SEGMENT_MIN: _min,
    Op.LOGSUMEXP: _logsumexp,
    Op.SEGMENT_LOGSUMEXP: _logsumexp,
    Op.CONTRACT: _contract,
    Op.CONVOLVE: _convolve,
    Op.INVERSE: _inverse,
    Op.LOGDET: _logdet,
    # Only backward passes have the next four. Score matching differentiates such a pass again.
    Op.SCATTER: lambda b, g, y, x, *rest: (b.gather(b.arrange(g, y.axes), rest[: y.get(Scatter).index_count]),),
    Op.CONTRACT_COTANGENT: _contract,
    Op.CONVOLVE_FOR_IMAGES: _convolve_for_images,
    Op.POOL_FOR_IMAGES: lambda b, g, y, cotangent, *rest: (
        b.make(Op.POOL_FOR_COTANGENT, [b.arrange(g, y.axes), *rest], cotangent.axes, "real", y.attributes),
    ),
    Op.POOL: lambda b, g, y, x: (
        b.make(Op.POOL_FOR_IMAGES, [b.arrange(g, y.axes), x, y], x.axes, "real", y.attributes),
    ),
}
# The result of these has axes that an operand lacks, and the operand's gradient is summed over them.
_BROADCASTING = {*PARTIALS, Op.WHERE, Op.ARRANGE}


def differentiate(function: ArrayFunction) -> ArrayFunction:
    """The function with its backward pass: from a cotangent for each value to the gradients of its parameters, its
    chosen inputs, its queries and its real points."""
    b = function.builder
    cotangents = [
        b.make(Op.COTANGENT, (), value.axes, "real", Position(number)).called(f"d_{name}")
        for number, (value, name) in enumerate(zip(function.values, function.value_names, strict=True))
    ]
    real_points = [tensor for tensor in function.points if tensor.kind == "real" and function.differentiates_points]
    leaves = [*_data_leaves(function), *function.queries, *real_points]
    found = gradients(b, list(zip(function.values, cotangents, strict=True)), leaves)
    query_gradients, point_gradients = (
        [found.pop(leaf, b.arrange(b.const(0.0), leaf.axes)) for leaf in arguments]
        for arguments in (function.queries, real_points)
    )
    return dataclasses.replace(
        function,
        cotangents=cotangents,
        leaf_gradients=found,
        query_gradients=query_gradients,
        point_gradients=point_gradients,
    )


def has_leaf_gradients(function: ArrayFunction) -> bool:
    """Whether `differentiate` will find a gradient for any parameter or input."""
    return not _active(topological_order(function.values), _data_leaves(function)).isdisjoint(function.values)


def _data_leaves(function: ArrayFunction) -> list[Tensor]:
    """The reads of parameters, and of the inputs that get a gradient."""
    return [
        tensor
        for tensor in topological_order(function.values)
        if tensor.op in (Op.PARAM, Op.ENTRIES, Op.FEATURE_PRODUCT)
        or (tensor.op == Op.INPUT and tensor.get(Name).text in function.inputs)
    ]


def _active(order: Sequence[Tensor], leaves: Sequence[Tensor]) -> set[Tensor]:
    """The tensors that depend on a leaf through differentiable operations."""
    active = set(leaves)
    for tensor in order:
        if tensor.kind == "real" and (tensor.op in PARTIALS or tensor.op in PULLBACKS) and active & {*tensor.args}:
            active.add(tensor)
    return active


def gradients(
    builder: Builder, cotangents: Sequence[tuple[Tensor, Tensor]], leaves: Sequence[Tensor]
) -> dict[Tensor, Tensor]:
    """The gradient for each leaf that has one, given each result with its cotangent.

    On the way, a cotangent that lacks an axis of its tensor is the same all along it.
    """
    order = topological_order(result for result, _ in cotangents)
    active = _active(order, leaves)
    found: dict[Tensor, Tensor] = {}

    def add(tensor: Tensor, gradient: Tensor) -> None:
        found[tensor] = builder.apply(Op.ADD, found[tensor], gradient) if tensor in found else gradient

    for result, cotangent in cotangents:
        add(result, cotangent)
    for tensor in reversed(order):
        if tensor not in active or tensor not in found:
            continue
        if tensor.name and found[tensor].stage == Stage.BACKWARD:
            found[tensor].called(f"d_{tensor.name}")
        if tensor in leaves:
            continue
        builder.span = tensor.span
        for arg, gradient in zip(tensor.args, _pull_back(builder, found[tensor], tensor), strict=False):
            if arg in active and gradient is not None:
                extra = [axis for axis in tensor.axes if axis not in arg.axes and tensor.op in _BROADCASTING]
                add(arg, builder.reduce(Op.SUM, gradient, extra))
    return {leaf: builder.arrange(found[leaf], leaf.axes) for leaf in leaves if leaf in found}


def _pull_back(builder: Builder, gradient: Tensor, tensor: Tensor) -> Sequence[Tensor | None]:
    if tensor.op in PULLBACKS:
        return PULLBACKS[tensor.op](builder, gradient, tensor, *tensor.args)
    partials = PARTIALS[tensor.op](builder.apply, tensor, *tensor.args)
    return [builder.apply(Op.NEGATIVE, gradient) if p == -1 else builder.apply(Op.TIMES, gradient, p) for p in partials]
