"""The loss and the regularizer, as operations that autograd can pass through."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ebmdsl.errors import UsageError
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.inference.outcome import Exactness
from ebmdsl.runtime.objective import Evaluation, Objective
from ebmdsl.runtime.parameters import Gradient, Point
from ebmdsl.runtime.problem import Chance
from ebmdsl.runtime.room import Blocks, explaining_full_device, with_room
from ebmdsl.runtime.threads import run_shares
from ebmdsl.torch.arrays import current_gpu, tensor_of


@dataclass
class Losses:
    """One call of a layer. Its gradients come for the parameters, in their order, and then for `inputs`."""

    objective: Objective
    blocks: Blocks
    point: Point
    inputs: Sequence[str]
    seed: int | None  # of the draws, for a loss that makes any
    device: torch.device
    dtype: torch.dtype
    _seeded: set[Block] = field(default_factory=set)

    def values(self) -> Array:
        self._seed_blocks()
        return self.objective.losses(self.blocks, self.point, strict=True)

    def with_gradients(self, weights: Array) -> tuple[Array, list[Array]]:
        """Each sample's loss, and the gradients of their weighted sum."""
        objective, point = self.objective, self.point

        def work(share: Sequence[Block]) -> tuple[list[tuple[Array, Exactness]], Gradient]:
            gradient = Gradient(point)
            found = [
                own.losses(objective.loss, point, gradient, weights[own.batch.data.numbers], True) for own in share
            ]
            gradient.vector()
            return found, gradient

        def attempt() -> list[tuple[list[tuple[Array, Exactness]], Gradient]]:
            self._seed_blocks()
            return run_shares(work, self.blocks, objective.threads)

        with explaining_full_device():
            shares = with_room(self.blocks, attempt)
        losses, exactness = zip(*(pair for found, _ in shares for pair in found), strict=True)
        objective._report(exactness)
        parts = [gradient for _, gradient in shares]
        with np.errstate(all="ignore"):
            total = Evaluation(0, sum((part.vector() for part in parts[1:]), parts[0].vector()), parts)
        of_inputs = [total.input_gradient(self.blocks, name) for name in self.inputs]
        return np.concatenate(losses), [*point.split(total.gradient).values(), *of_inputs]

    def _seed_blocks(self) -> None:
        """A block's own draws would be the same for every batch. These stand until the backward pass is over."""
        if self.seed is not None:
            for block in set(self.blocks) - self._seeded:
                block.chance = Chance(self.seed, int(block.batch.data.numbers[0]))
                block.chance.repeats = True
                self._seeded.add(block)


class TotalLoss(torch.autograd.Function):
    """All samples count alike, so each block's gradient is taken at once, while its tables are in cache."""

    @staticmethod
    def forward(ctx: Any, call: Losses, count: int, scale: float, *tensors: torch.Tensor) -> torch.Tensor:
        losses, gradients = call.with_gradients(np.full(count, scale))
        ctx.save_for_backward(*_like(gradients, tensors, ctx.needs_input_grad[3:]))
        return torch.tensor(scale * losses.sum(), dtype=call.dtype, device=call.device)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _refuse_second_derivatives()
        return None, None, None, *_times(ctx.saved_tensors, upstream)


class EachLoss(torch.autograd.Function):
    """The samples' weights are known only on the way back, so the queries run again then."""

    @staticmethod
    def forward(ctx: Any, call: Losses, *tensors: torch.Tensor) -> torch.Tensor:
        ctx.call, ctx.gpu = call, current_gpu(call.point.kernels)
        ctx.save_for_backward(*tensors)  # `call` reads their memory, and this has autograd refuse it once changed
        return tensor_of(call.values(), call.device, call.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _refuse_second_derivatives()
        tensors = ctx.saved_tensors
        with ctx.gpu:  # autograd calls from a thread of its own, whose GPU may be another
            _, gradients = ctx.call.with_gradients(upstream.cpu().double().numpy())
            return None, *_like(gradients, tensors, ctx.needs_input_grad[1:])


class Penalty(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, objective: Objective, point: Point, *tensors: torch.Tensor) -> torch.Tensor:
        with np.errstate(all="ignore"):
            value = objective._penalty(point, gradient := Gradient(point))
        ctx.save_for_backward(*_like(list(point.split(gradient.vector()).values()), tensors, ctx.needs_input_grad[2:]))
        return tensors[0].new_tensor(value)

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        _refuse_second_derivatives()
        return None, None, *_times(ctx.saved_tensors, upstream)


def _refuse_second_derivatives() -> None:
    """Under `once_differentiable`, a penalty on the gradient would silently have no effect."""
    if torch.is_grad_enabled():
        raise UsageError("a Layer has no second derivatives, so its backward pass cannot take create_graph=True")


def _like(
    gradients: Sequence[Array], tensors: Sequence[torch.Tensor], needed: Sequence[bool]
) -> list[torch.Tensor | None]:
    return [
        tensor_of(gradient, tensor.device, tensor.dtype).reshape(tensor.shape) if is_needed else None
        for gradient, tensor, is_needed in zip(gradients, tensors, needed, strict=True)
    ]


def _times(gradients: Sequence[torch.Tensor | None], upstream: torch.Tensor) -> list[torch.Tensor | None]:
    return [None if gradient is None else gradient * upstream.to(gradient.device) for gradient in gradients]
