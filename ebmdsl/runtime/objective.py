"""The mean loss plus the regularizer, with its gradient, over blocks on threads.

A *block* is a run of samples that are solved together, a *share* is the blocks of one thread, and a *shard* is those of
one part of a dataset that is streamed or distributed. `point` is the parameters' values. The *penalty* is the
regularizer's value.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from ebmdsl.backends.arrays import is_on_device
from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import run_each, run_shares
from ebmdsl.errors import DataError, NumericError
from ebmdsl.inference.outcome import Exactness
from ebmdsl.program.program import Evaluate, Loss
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.block_loss import block_losses
from ebmdsl.runtime.device_memory import Blocks, each_block, retry_on_oom
from ebmdsl.runtime.parameters import Gradient, ParameterValues
from ebmdsl.runtime.shared_queries import SharedQueries, shared_queries

Result = TypeVar("Result")


def filled(count: int, value: float) -> Array:
    """`np.full` for float64, at a quarter of its cost."""
    array = np.empty(count)
    array.fill(value)
    return array


def total_weight(blocks: Sequence[Block]) -> float:
    """The sum of the samples' weights. Raises DataError if it is 0."""
    datasets = [block.batch.data for block in blocks]
    total = sum([float(len(data) if data.weights is None else data.weights.sum()) for data in datasets])
    return require_weight(total, blocks[0].batch.data.origin.prefix)


def require_weight(total: float, prefix: str) -> float:
    """The total weight, checked not to be 0. `prefix` names the data in the message."""
    if not total:
        raise DataError(f"{prefix}every sample has the weight 0, so there is no mean loss")
    return total


def sum_of(gradients: Sequence[Gradient]) -> Array:
    """The sum of the threads' gradients, in the first one's vector."""
    vector = gradients[0].vector()
    for other in gradients[1:]:
        with np.errstate(all="ignore"):
            vector += other.vector()
    return vector


def _is_finite(array: Array) -> bool:
    """Whether no entry is inf or NaN."""
    finite = np.isfinite(array)
    return bool(finite.all() if is_on_device(array) else np.count_nonzero(finite) == finite.size)  # the quicker to call


def _require_finite(gradient: Array, point: ParameterValues) -> None:
    if not _is_finite(gradient):
        name = next(name for name, part in point.split(gradient).items() if not np.isfinite(part).all())
        raise NumericError(f"the gradient for parameter '{name}' is NaN or inf")


@dataclass(frozen=True)
class Evaluation:
    """An objective's value and gradient. `parts` are the threads' gradients, which also hold those of inputs."""

    value: float
    gradient: Array  # in the order of `ParameterValues.vector`
    parts: Sequence[Gradient]

    def input_gradient(self, blocks: Sequence[Block], name: str) -> Array:
        """The gradient for a real input, with the rows of all blocks joined end to end."""
        found = {key: value for part in self.parts for key, value in part.inputs.items()}
        pieces = [found.get((block.batch.data, name)) for block in blocks]
        pairs, dtype = zip(blocks, pieces, strict=True), self.gradient.dtype
        rows = [np.zeros_like(block.batch.reals(name)) if piece is None else piece for block, piece in pairs]
        if len(rows) == 1 and (is_on_device(rows[0]) or rows[0].flags.owndata):
            return rows[0].astype(dtype, order="C", copy=False)
        return np.concatenate(rows, dtype=dtype)


@dataclass(frozen=True)
class Objective:
    """A loss with the model's regularizer. `on_approximation` is called when some inference was not exact."""

    loss: Loss
    regularizer: Evaluate | None  # generated code: from the parameters, its value and its backward pass
    threads: int
    on_approximation: Callable[[Exactness], None]

    def evaluate(self, blocks: Blocks, point: ParameterValues, scale: float | None = None) -> Evaluation:
        """The value and the gradient at `point`. Raises NumericError if the gradient is not finite.

        `scale` multiplies the weighted sum of the losses; by default it makes that their mean.
        """
        scale = 1 / total_weight(blocks) if scale is None else scale
        shared = shared_queries(blocks, self.loss, point, differentiable=True)

        def work(share: Sequence[Block]) -> tuple[float, Gradient, Exactness]:
            gradient = Gradient(point)
            value, exactness = self._add(share, point, gradient, scale, shared)
            value += self.add_penalty(point, gradient) if share[0] is blocks[0] else 0
            gradient.vector()  # finishes this thread's sum now, in parallel with the others
            return value, gradient, exactness

        values, gradients, exactness = zip(*self.on_shares(work, blocks, point), strict=True)
        if shared:
            shared.add_gradient(gradients)
        self.report_exactness(exactness)
        _require_finite(vector := sum_of(gradients), point)
        return Evaluation(sum(values), vector, gradients)

    def on_shares(
        self, work: Callable[[Sequence[Block]], Result], blocks: Blocks, point: ParameterValues
    ) -> list[Result]:
        """The result of `work`, which evaluates the loss at `point`, for each thread's share of the blocks."""
        if len(blocks) == 1 and blocks[0].native(self.loss, point):  # it needs no threads, nor BLAS
            with np.errstate(all="ignore"):
                return [work(blocks)]
        return retry_on_oom(blocks, lambda: run_shares(work, blocks, self.threads))

    def add_up(self, shards: Iterable[Blocks], point: ParameterValues, scale: float) -> tuple[float, Array]:
        """`scale` times the weighted sum of the losses over several shards, and its gradient, with no regularizer.

        Each thread keeps one gradient for all shards, since a gradient may be larger than a shard.
        """
        value, exactness, gradients = 0.0, Exactness(), [Gradient(point)]

        def on_threads(blocks: Blocks) -> list[tuple[float, Exactness]]:
            count = min(self.threads, len(blocks))
            gradients.extend(Gradient(point) for _ in range(count - len(gradients)))
            shares = [blocks[len(blocks) * n // count : len(blocks) * (n + 1) // count] for n in range(count)]
            shared = shared_queries(blocks, self.loss, point, differentiable=True)
            results = run_each(lambda n: self._add(shares[n], point, gradients[n], scale, shared), range(count), count)
            if shared:
                shared.add_gradient(gradients)
            return results

        def on_device(blocks: Blocks) -> list[tuple[float, Exactness]]:
            gradient = Gradient(point)  # a new one, since an attempt that runs out of memory leaves it half summed
            result = self._add_alone(blocks, point, gradient, scale)
            gradients[0].vector()[:] += gradient.vector()
            return [result]

        with np.errstate(all="ignore"):
            for blocks in shards:
                attempt = functools.partial(on_threads if point.kernels.host is point.kernels else on_device, blocks)
                for part, part_exactness in retry_on_oom(blocks, attempt):
                    value, exactness = value + part, exactness + part_exactness
            vector, *others = run_each(Gradient.vector, gradients, len(gradients))
            for other in others:
                vector += other
        self.report_exactness([exactness])
        return value, vector

    def regularized(self, parts: Sequence[tuple[float, Array]], point: ParameterValues) -> tuple[float, Array]:
        """The objective and its gradient, from some results of `add_up`. It may be in the first one's array."""
        if (
            self.regularizer is None
            and len(parts) == 1
            and point.kernels.host is point.kernels
            and parts[0][1].flags.carray
        ):
            _require_finite(vector := parts[0][1], point)
            return parts[0][0], vector
        with np.errstate(all="ignore"):
            value, vector = self.add_penalty(point, gradient := Gradient(point)), gradient.vector()
            for part_value, part_vector in parts:
                value += part_value
                vector += point.kernels.place(part_vector)
        _require_finite(vector, point)
        return value, vector

    def penalty(self, point: ParameterValues) -> float:
        """The regularizer's value."""
        with np.errstate(all="ignore"):
            return self.add_penalty(point, None)

    def add_gradient(self, blocks: Sequence[Block], point: ParameterValues, gradient: Gradient, scale: float) -> float:
        """`scale` times the weighted sum of the losses, whose gradient is added to `gradient` on this thread."""
        value, exactness = self._add_alone(blocks, point, gradient, scale)
        self.report_exactness([exactness])
        return value

    def _add_alone(
        self, blocks: Sequence[Block], point: ParameterValues, gradient: Gradient, scale: float
    ) -> tuple[float, Exactness]:
        """As `add_gradient`, but it returns the exactness too, instead of reporting it."""
        shared = shared_queries(blocks, self.loss, point, differentiable=True)
        result = self._add(blocks, point, gradient, scale, shared)
        if shared:
            shared.add_gradient([gradient])
        return result

    def _add(
        self,
        blocks: Sequence[Block],
        point: ParameterValues,
        gradient: Gradient,
        scale: float,
        shared: SharedQueries | None,
    ) -> tuple[float, Exactness]:
        """The same for one thread's share of the blocks. It leaves the gradient of the shared queries to the caller."""
        value, exactness = 0.0, Exactness()
        for block in blocks:
            data = block.batch.data
            cotangents = filled(len(data), scale) if data.weights is None else scale * data.weights
            losses, block_exactness = block_losses(block, self.loss, point, gradient, cotangents, True, shared)
            # Not `@`, for which BLAS may wake threads that then spin.
            value, exactness = value + float((cotangents * losses).sum()), exactness + block_exactness
        return value, exactness

    def penalty_gradient(self, point: ParameterValues) -> Array:
        """The regularizer's gradient, laid out as `ParameterValues.vector`."""
        self.add_penalty(point, gradient := Gradient(point))
        return gradient.vector()

    def losses(self, blocks: Blocks, point: ParameterValues, strict: bool) -> Array:
        """Each sample's loss, with no gradient. Impossible labels are an error if `strict`, and otherwise give NaN."""
        shared = shared_queries(blocks, self.loss, point, differentiable=False, strict=strict)
        parts = each_block(
            lambda block: block_losses(block, self.loss, point, None, None, strict, shared), blocks, self.threads
        )
        self.report_exactness([exactness for _, exactness in parts])
        return np.concatenate([np.zeros(0), *(losses for losses, _ in parts)])

    def report_exactness(self, parts: Sequence[Exactness]) -> None:
        """Call `on_approximation` if any of these blocks' results was approximate."""
        if any(part.approximate for part in parts):
            self.on_approximation(sum(parts, Exactness()))

    def value(self, blocks: Blocks, point: ParameterValues) -> float:
        """The mean loss plus the regularizer, with no gradient."""
        with np.errstate(all="ignore"):
            weights = np.concatenate([block.batch.data.weight_of_each for block in blocks])
            mean = float(weights @ self.losses(blocks, point, strict=True) / weights.sum())
            return mean + self.add_penalty(point, None)

    def add_penalty(self, point: ParameterValues, gradient: Gradient | None) -> float:
        """The regularizer's value. Its gradient is added to `gradient`, if one is given."""
        if self.regularizer is None:
            return 0.0
        (penalty,), backward = self.regularizer(point)
        if not np.isfinite(value := float(penalty)):
            raise NumericError(f"the regularizer is {'NaN' if np.isnan(value) else value}")
        if gradient is not None:
            backward(gradient, point.kernels.arrays.ones((), point.dtype))
        return value
