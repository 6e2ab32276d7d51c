"""The losses of a padded batch, and their gradients.

The batch is cut into *blocks* of samples, which threads divide up. A sample is *impossible* if
every configuration that agrees with its labels has infinite energy.
"""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import DataError, ImpossibleError, NumericError
from ebmdsl.inference.outcome import Exactness, Outcome
from ebmdsl.inference.problem import Problem, RandomState
from ebmdsl.program.program import Loss
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.block_loss import block_losses
from ebmdsl.runtime.device_memory import reports_full_memory
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.objective import Evaluation, sum_of
from ebmdsl.runtime.parameters import Gradient
from ebmdsl.runtime.shared_queries import shared_queries
from ebmdsl.torch.arrays import current_gpu
from ebmdsl.torch.padding import PaddedBatch


class Losses:
    """A batch prepared for any number of forward and backward passes. With a `seed`, all draw the same samples."""

    def __init__(self, engine: Engine, batch: PaddedBatch, seed: int | None, zero_infinity: bool) -> None:
        if not batch.count:
            raise DataError("the batch has no samples, so there is no loss")
        self.engine, self.batch, self.gpu = engine, batch, current_gpu(engine.kernels)
        self._seed, self._zero_infinity = seed, zero_infinity
        self._seeded: set[Block] = set()
        self._dataset = batch.dataset  # or its possible part

    @property
    def samples(self) -> Array:
        """The numbers of the samples that count; the others are impossible."""
        return self._dataset.numbers

    def evaluate(self, loss: Loss, weights: Array | None, inputs: Sequence[str]) -> tuple[Array, dict[str, Array]]:
        """Each sample's loss. With `weights`, also the gradients of the weighted sum, for the parameters and `inputs`.

        An input's gradient has the rows of `samples`, joined end to end.
        """
        try:
            found, gradients = self._pass(loss, weights, inputs)
        except ImpossibleError as error:
            if not self._zero_infinity:
                raise ImpossibleError(f"{error}; zero_infinity=True gives such a sample the loss 0") from None
            self._dataset = self.batch.dataset[self._possible(loss)]
            found, gradients = self._pass(loss, weights, inputs)
        if self.batch.has_infinities:
            for name, gradient in gradients.items():
                if not np.isfinite(gradient).all():
                    reason = "an infinite input can only mask a label"
                    raise NumericError(f"the gradient for '{name}' is NaN or inf; {reason}")
        if len(found) == self.batch.count:
            return found, gradients
        losses = np.zeros(self.batch.count)
        losses[self.samples] = found
        return losses, gradients

    def _possible(self, loss: Loss) -> Array:
        """The indices of the samples that have a configuration of finite energy."""
        clamp = any(query.needs_possible_labels for query in loss.queries)

        def work(problem: Problem, over: Over) -> tuple[list[bool], list[Outcome]]:
            outcome = problem.solver.reduce(over, math.inf)
            return (outcome.values < math.inf).tolist(), [outcome]

        return np.flatnonzero(self.engine.run_query(self.batch.dataset, clamp, work, "which samples are possible is"))

    @reports_full_memory
    def _pass(self, loss: Loss, weights: Array | None, inputs: Sequence[str]) -> tuple[Array, dict[str, Array]]:
        """One pass over the blocks. It is as `evaluate`, but gives only the losses of `samples`."""
        engine, dataset = self.engine, self._dataset
        path = engine.short_path() if dataset is self.batch.dataset else None
        if path and (results := path.losses(dataset, engine.params, loss, weights)):
            return results
        objective, values = engine.objective(loss), engine.parameter_values()
        blocks = engine.prepare(dataset, uses_labels=True).blocks
        if weights is None:
            self._seed_blocks(blocks)
            return objective.losses(blocks, values, strict=True), {}
        if not blocks:
            return np.zeros(0), {}
        shared = shared_queries(blocks, loss, values, differentiable=True)

        def work(share: Sequence[Block]) -> tuple[list[tuple[Array, Exactness]], Gradient]:
            self._seed_blocks(share)
            gradient = Gradient(values)
            found = [
                block_losses(block, loss, values, gradient, weights[block.batch.data.numbers], True, shared)
                for block in share
            ]
            gradient.vector()  # finishes the sum while still on this thread
            return found, gradient

        shares = objective.on_shares(work, blocks, values)
        losses, exactness = zip(*[pair for found, _ in shares for pair in found], strict=True)
        objective.report_exactness(exactness)
        parts = [gradient for _, gradient in shares]
        if shared:
            shared.add_gradient(parts)
        total = Evaluation(0, sum_of(parts), parts)
        gradients = values.split(total.gradient)
        for name in inputs:
            gradients[name] = total.input_gradient(blocks, name)
        return np.concatenate(losses) if losses[1:] else losses[0], gradients

    def _seed_blocks(self, blocks: Sequence[Block]) -> None:
        """Seed each block once for this batch. Its default seed would give every batch the same draws."""
        if self._seed is not None:
            for block in set(blocks) - self._seeded:
                block.random_state = RandomState(self._seed, int(block.batch.data.numbers[0]))
                block.random_state.repeats = True
                self._seeded.add(block)
