"""The rules by which autograd and `torch.func` pass through a call: first derivatives, and `vmap`.

A `Call` is one method of a `Layer` with its options, as a function of a flat list of tensors. A loss or regularizer
returns its value, and then the gradients for the tensors in `call.wanted`. Any other method is a *query*, such as
`decode`. Of those, only `marginals` has a derivative.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch._C import _autograd, _functorch
from torch.autograd import forward_ad
from torch.autograd.function import Function

from ebmdsl.errors import UsageError
from ebmdsl.torch.call import DIFFERENTIABLE, OBJECTIVES, Call
from ebmdsl.torch.padding import IGNORED

_NO_SECOND_DERIVATIVES = (
    "a Layer has no second derivatives, so its gradient cannot be differentiated. torch.compile prepares that for "
    "torch.func.grad or jvp whenever a tensor requires a gradient; call requires_grad_(False) on the parameters and "
    "detach the inputs, or leave the transform uncompiled"
)
# Whether the running backward pass retains its graph. PyTorch has no public name for it.
_keeps_graph = getattr(_autograd, "_get_current_graph_task_keep_graph", lambda: True)


def apply(call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The call's results, tied to the tensors for whatever differentiation or `vmap` is under way."""
    transforms = [interpreter.key() for interpreter in _functorch.get_interpreter_stack() or ()]
    if _functorch.TransformType.Functionalize in transforms:
        raise UsageError("torch.func.functionalize cannot pass through a Layer; torch.export can")
    is_transformed = bool(transforms) or _has_tangents(call, tensors)
    if call.method not in DIFFERENTIABLE:
        return _apply(_NoDerivative, call, tensors) if is_transformed else call(*tensors)
    needs_gradient = [tensor.requires_grad for tensor in tensors] if torch.is_grad_enabled() else []
    if not is_transformed and not any(needs_gradient):
        return call(*tensors)
    if call.wanted:
        return _apply(_NoDerivative, call, tensors)
    if is_transformed or call.is_per_sample or call.method not in OBJECTIVES:
        # Labels and masks are copied, so that the caller may change them before the backward pass.
        return _apply(
            _LazyGradient, call, [tensor if tensor.is_floating_point() else tensor.clone() for tensor in tensors]
        )
    return _apply(_EagerGradient, call.with_gradients(needs_gradient), tensors)[:1]


def _has_tangents(call: Call, tensors: Sequence[torch.Tensor]) -> bool:
    """Whether forward mode is under way for any of the tensors."""
    if not call.is_operator and getattr(forward_ad, "_current_level", 0) < 0:  # it is for none; this is only quicker
        return False
    return any(_dual(call, tensor).tangent is not None for tensor in tensors if tensor.is_floating_point())


def _dual(call: Call, tensor: torch.Tensor) -> Any:
    """The tensor's primal and tangent.

    A compiled graph enters forward mode without telling Python, so an operator must name its only level, 0.
    """
    return forward_ad.unpack_dual(tensor, level=0 if call.is_operator else None)  # type: ignore[no-untyped-call]


def _apply(function: type[Function], call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return list(function.apply(call, *tensors))  # type: ignore[no-untyped-call]


class _EagerGradient(Function):
    """A scalar in reverse mode. The forward pass takes the gradient too, while the factors' tables are in cache.

    The first gradient is an output too, so that an attempt to differentiate any of them comes back here.
    """

    @staticmethod
    def forward(ctx: Any, call: Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        value, *gradients = call(*tensors)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*gradients)
        return value, gradients[0]

    @staticmethod
    def backward(ctx: Any, cotangent: torch.Tensor | None, of_gradient: Any) -> tuple[torch.Tensor | None, ...]:
        if of_gradient is not None:
            raise UsageError(_NO_SECOND_DERIVATIVES)
        if cotangent is None:
            return (None,) * len(ctx.needs_input_grad)
        saved = ctx.saved_tensors
        if torch.is_grad_enabled():  # under `create_graph`, each must depend on that output
            zero = saved[0].flatten()[:0].sum()
            saved = [each + zero.to(each) for each in saved]
        elif _is_plain_one(cotangent) and not _keeps_graph():  # as in `loss.backward()`: nothing reads them again
            return _scatter([saved[0].detach(), *saved[1:]], ctx.needs_input_grad)
        gradients = [each * (cotangent if cotangent.is_cpu else cotangent.to(each.device)) for each in saved]
        return _scatter(gradients, ctx.needs_input_grad)


class _Vmappable(Function):
    """Under `vmap`, the call runs once for each index of the mapped axis."""

    @staticmethod
    def forward(call: Call, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(call(*tensors))

    @classmethod
    def vmap(cls, info: Any, axes: Sequence[int | None], call: Call, *tensors: torch.Tensor) -> Any:
        if not info.batch_size:
            raise UsageError("vmap cannot map a Layer over an axis of length 0")
        pairs, results = list(zip(tensors, axes[1:], strict=True)), []
        for index in range(info.batch_size):
            results.append(
                _apply(cls, call, [tensor if axis is None else tensor.select(axis, index) for tensor, axis in pairs])
            )
        stacked = tuple(map(_stacked, zip(*results, strict=True)))
        return stacked, (0,) * len(stacked)


class _LazyGradient(_Vmappable):
    """Marginals, a loss for each sample, or one under a transform: inference runs again when a derivative is asked for.

    Only then are the cotangents known.
    """

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.call, *tensors = inputs
        ctx.shapes = [result.shape for result in output]
        ctx.like = {"dtype": output[0].dtype, "device": output[0].device}
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)  # the call reads their memory, and this has autograd refuse it once changed
        ctx.save_for_forward(*tensors)

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if not (given := {number: each for number, each in enumerate(cotangents) if each is not None}):
            return (None,) * len(ctx.needs_input_grad)
        gradients = _gradients(ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:], given)
        return _scatter(gradients, ctx.needs_input_grad)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor | None) -> tuple[torch.Tensor, ...]:
        """The gradients times the tangents.

        An input's gradient takes a pass for each of a sample's results. All samples share a parameter, so its gradient
        takes a pass for each result of each sample.
        """
        call = ctx.call
        # An outer level of forward mode must see these passes, or it would take their tangents to be 0.
        with forward_ad._set_fwd_grad_enabled(True):  # noqa: SLF001 (PyTorch has no public name for it)
            tensors = [_dual(call, tensor).primal for tensor in ctx.saved_tensors]

            def share_of(of_parameters: bool, number: int, shape: torch.Size) -> torch.Tensor:
                """What the tangents of the parameters, or else of the inputs, add to that of one result."""
                pairs = zip(call.keys, tangents, strict=True)
                chosen = [tangent if key.startswith("param:") == of_parameters else None for key, tangent in pairs]
                given = [tangent for tangent in chosen if tangent is not None]
                if not given or not shape.numel():
                    return torch.zeros(shape, **ctx.like)
                together = () if of_parameters else tuple(shape[:1])  # the axis of the samples, if one pass serves all
                places, found = torch.arange(shape[len(together) :].numel(), device=ctx.like["device"]), []
                for place in range(len(places)):
                    unit = (places == place).to(**ctx.like).expand(*together, -1).reshape(shape)
                    gradients = _gradients(call, tensors, [each is not None for each in chosen], {number: unit})
                    products = (_product(*pair).to(**ctx.like) for pair in zip(gradients, given, strict=True))
                    found.append(torch.stack([each.reshape(*together, -1).sum(-1) for each in products]).sum(0))
                return torch.stack(found, -1).reshape(shape)

            return tuple(share_of(True, *result) + share_of(False, *result) for result in enumerate(ctx.shapes))


class _NoDerivative(_Vmappable):
    """A query or a gradient. Differentiating its real results is an error, where 0 would be a wrong answer."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.are_real = [result.is_floating_point() for result in output]
        ctx.mark_non_differentiable(*(result for result in output if not result.is_floating_point()))
        ctx.refusal = (
            f"the results of a Layer's {inputs[0].method} have no derivatives; detach the tensors that it takes"
        )
        if inputs[0].wanted:
            ctx.refusal = _NO_SECOND_DERIVATIVES

    @staticmethod
    def backward(ctx: Any, *_: Any) -> None:
        raise UsageError(ctx.refusal)

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> tuple[None, ...]:
        if any(ctx.are_real):
            raise UsageError(ctx.refusal)
        return (None,) * len(ctx.are_real)


def _is_plain_one(cotangent: torch.Tensor) -> bool:
    """Whether it is the number 1 on the host, and no transform or tracer is following it."""
    if type(cotangent) is not torch.Tensor or not cotangent.is_cpu or torch.compiler.is_compiling():
        return False
    is_wrapped = _functorch.is_legacy_batchedtensor(cotangent) or _functorch.is_functorch_wrapped_tensor(cotangent)
    return not is_wrapped and getattr(forward_ad, "_current_level", 0) < 0 and cotangent.item() == 1


def _gradients(
    call: Call, tensors: Sequence[torch.Tensor], is_wanted: Sequence[bool], cotangents: Mapping[int, torch.Tensor]
) -> list[torch.Tensor]:
    """The vector-Jacobian product for each tensor that is wanted. `cotangents` are by the position of their result."""
    if not any(is_wanted):
        return []
    if any(map(_functorch.is_legacy_batchedtensor, cotangents.values())):
        raise UsageError("a Layer's results cannot take is_grads_batched or vectorize; use torch.func.jacrev")
    call = call.with_gradients(is_wanted)
    for number in cotangents:
        call = call.with_key("cotangent" if call.method in OBJECTIVES else f"cotangent:{number}")
    return apply(call, [*tensors, *cotangents.values()])[-len(call.wanted) :]


def _scatter(gradients: Sequence[torch.Tensor], is_wanted: Sequence[bool]) -> tuple[torch.Tensor | None, ...]:
    """The gradients in the order of the function's inputs, with None for those that want none."""
    remaining = iter(gradients)
    return tuple([next(remaining) if flag else None for flag in is_wanted])


def _product(gradient: torch.Tensor, tangent: torch.Tensor) -> torch.Tensor:
    """A gradient times a tangent. Padding and masked scores have the gradient 0, so there even NaN counts as 0."""
    return gradient * torch.where((gradient == 0) & ~tangent.isfinite(), 0, tangent)


def _stacked(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Stack the results of `vmap`. Paths and sequences differ in length, so integers are padded to the longest."""
    shape = [max(lengths) for lengths in zip(*(tensor.shape for tensor in tensors), strict=True)]
    if all(list(tensor.shape) == shape for tensor in tensors):
        return torch.stack(list(tensors))
    if tensors[0].is_floating_point():
        raise UsageError("vmap needs results of one shape, but these depend on the lengths; put the samples in a batch")
    stacked = tensors[0].new_full((len(tensors), *shape), IGNORED)
    for row, tensor in zip(stacked, tensors, strict=True):
        row[tuple(map(slice, tensor.shape))] = tensor
    return stacked
