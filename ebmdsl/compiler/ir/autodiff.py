"""Reverse-mode derivatives. To add an operation, give it a line in one of the two tables."""

from collections.abc import Callable, Mapping, Sequence

from ebmdsl.compiler.ir.tensor import BACKWARD, Builder, RaggedAxis, Tensor, in_order

# Takes the builder's `apply`, the result and the operands; gives a partial derivative for each operand.
_Partials = Callable[..., Sequence[Tensor | float]]
# Takes the builder, the result's gradient, the result and the operands; gives each operand's gradient.
_Pullback = Callable[..., Sequence[Tensor | None]]


def _lesser_share(f: Callable[..., Tensor], a: Tensor, b: Tensor) -> Tensor:
    """1 where a < b, 0 where a > b, and a half on a tie."""
    return f("multiply", 0.5, f("add", 1, f("sign", f("subtract", b, a))))


PARTIALS: dict[str, _Partials] = {
    "add": lambda f, y, a, b: (1, 1),
    "subtract": lambda f, y, a, b: (1, -1),
    "negative": lambda f, y, x: (-1,),
    "multiply": lambda f, y, a, b: (b, a),
    "divide": lambda f, y, a, b: (f("divide", 1, b), f("negative", f("divide", y, b))),
    "mod": lambda f, y, a, b: (1, f("negative", f("floor_divide", a, b))),
    "power": lambda f, y, a, b: (f("times", b, f("power", a, f("subtract", b, 1))), f("times", y, f("log", a))),
    "abs": lambda f, y, x: (f("sign", x),),
    "exp": lambda f, y, x: (y,),
    "log": lambda f, y, x: (f("divide", 1, x),),
    "sqrt": lambda f, y, x: (f("divide", 0.5, y),),
    "sin": lambda f, y, x: (f("cos", x),),
    "cos": lambda f, y, x: (f("negative", f("sin", x)),),
    "tanh": lambda f, y, x: (f("subtract", 1, f("multiply", y, y)),),
    "sigmoid": lambda f, y, x: (f("multiply", y, f("sigmoid", f("negative", x))),),
    "softplus": lambda f, y, x: (f("sigmoid", x),),
    "relu": lambda f, y, x: (f("sign", y),),
    "logaddexp": lambda f, y, a, b: (f("exp", f("subtract", a, y)), f("exp", f("subtract", b, y))),
    "minimum": lambda f, y, a, b: (_lesser_share(f, a, b), _lesser_share(f, b, a)),
    "maximum": lambda f, y, a, b: (_lesser_share(f, b, a), _lesser_share(f, a, b)),
}


def _to_rows(b: Builder, per_segment: Tensor, rows: Tensor) -> Tensor:
    return b.lift(per_segment, rows.frame)


def _least(b: Builder, g: Tensor, y: Tensor, x: Tensor, *counts: Tensor) -> Sequence[Tensor]:
    """Ties share the gradient."""
    is_least = b.cast(b.apply("equal", x, y), "real")
    if counts:
        assert isinstance(x.axes[0], RaggedAxis)
        ties = b.reduce_frame("segment_sum", is_least, x.axes[0])
    else:
        ties = b.reduce("total", is_least, [axis for axis in x.axes if axis not in y.axes])
    return (b.apply("times", b.apply("divide", g, b.apply("maximum", ties, 1)), is_least),)


def _logsumexp(b: Builder, g: Tensor, y: Tensor, x: Tensor, *counts: Tensor) -> Sequence[Tensor]:
    return (b.apply("times", g, b.apply("exp", b.apply("subtract", x, y))),)


def _contract(b: Builder, g: Tensor, y: Tensor, left: Tensor, right: Tensor) -> Sequence[Tensor]:
    seed = b.arrange(g, y.axes)
    return [b.make("contract_seed", [seed, other], own.axes, "real") for own, other in ((left, right), (right, left))]


def _convolve(b: Builder, g: Tensor, y: Tensor, images: Tensor, weights: Tensor) -> Sequence[Tensor]:
    seed = b.arrange(g, y.axes)
    return [
        b.make("convolve_for_images", [seed, images, weights], images.axes, "real", y.data),
        b.make("convolve_for_weights", [seed, images], weights.axes, "real", y.data),
    ]


def _distances(b: Builder, g: Tensor, y: Tensor, *operands: Tensor) -> Sequence[Tensor]:
    args = [b.arrange(g, y.axes), *operands]
    return [b.make("distances_backward", args, operands[slot].axes, "real", slot) for slot in range(3)]


PULLBACKS: dict[str, _Pullback] = {
    "where": lambda b, g, y, c, *_: (None, b.where(c, g, b.const(0.0)), b.where(c, b.const(0.0), g)),
    "relabel": lambda b, g, y, x: (b.relabel(b.arrange(g, y.axes), x.axes),),
    "arrange": lambda b, g, y, *_: (g,),
    "gather": lambda b, g, y, *_: (b.scatter(g, y),),
    "total": lambda b, g, y, x: (g,),
    "segment_sum": lambda b, g, y, x, counts: (_to_rows(b, g, x),),
    "least": _least,
    "segment_min": _least,
    "logsumexp": _logsumexp,
    "segment_logsumexp": _logsumexp,
    "contract": _contract,
    "convolve": _convolve,
    "distances": _distances,
    "normalised": lambda b, g, y, x: (b.make("normalised_backward", [b.arrange(g, y.axes), y], y.axes, "real"),),
    "pool": lambda b, g, y, x: (b.make("pool_for_images", [b.arrange(g, y.axes), x, y], x.axes, "real", y.data),),
}
# The result of these has axes that an operand lacks, and the operand's gradient is summed over them.
_BROADCASTING = {*PARTIALS, "where", "arrange"}


def gradients(
    builder: Builder, seeds: Sequence[tuple[Tensor, Tensor]], leaves: Sequence[Tensor]
) -> Mapping[Tensor, Tensor]:
    """The gradient for each leaf that has one, given a seed for each result.

    On the way, a gradient that lacks an axis of its tensor is the same all along it.
    """
    order = in_order(result for result, _ in seeds)
    active = set(leaves)
    for tensor in order:
        if tensor.kind == "real" and (tensor.op in PARTIALS or tensor.op in PULLBACKS) and active & {*tensor.args}:
            active.add(tensor)
    found: dict[Tensor, Tensor] = {}

    def add(tensor: Tensor, gradient: Tensor) -> None:
        found[tensor] = builder.apply("add", found[tensor], gradient) if tensor in found else gradient

    for result, seed in seeds:
        add(result, seed)
    for tensor in reversed(order):
        if tensor not in active or tensor not in found:
            continue
        if tensor.name and found[tensor].stage == BACKWARD:
            found[tensor].called(f"d_{tensor.name}")
        if tensor in leaves:
            continue
        for arg, gradient in zip(tensor.args, _pull_back(builder, found[tensor], tensor), strict=False):
            if arg in active and gradient is not None:
                extra = [axis for axis in tensor.axes if axis not in arg.axes and tensor.op in _BROADCASTING]
                add(arg, builder.reduce("total", gradient, extra))
    return {leaf: builder.arrange(found[leaf], leaf.axes) for leaf in leaves if leaf in found}


def _pull_back(builder: Builder, gradient: Tensor, tensor: Tensor) -> Sequence[Tensor | None]:
    if tensor.op in PULLBACKS:
        return PULLBACKS[tensor.op](builder, gradient, tensor, *tensor.args)
    partials = PARTIALS[tensor.op](builder.apply, tensor, *tensor.args)
    return [builder.apply("negative", gradient) if p == -1 else builder.apply("times", gradient, p) for p in partials]
