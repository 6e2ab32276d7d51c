"""The losses of a padded batch, and their gradients.

The batch is cut into *blocks* of samples, which threads divide up. An *objective* is a compiled loss. A sample is
*impossible* if every configuration that agrees with its labels has infinite energy.
"""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.data.dataset import Dataset
from ebmdsl.errors import DataError, ImpossibleError, NumericError
from ebmdsl.inference.outcome import Exactness, Outcome
from ebmdsl.inference.problem import Problem, RandomState
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.block_loss import block_losses
from ebmdsl.runtime.device_memory import reports_full_memory
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.objective import Evaluation, Objective, sum_of
from ebmdsl.runtime.parameters import Gradient
from ebmdsl.torch.arrays import current_gpu
from ebmdsl.torch.padding import PaddedBatch


class Losses:
    """A batch prepared for any number of forward and backward passes. With a `seed`, all draw the same samples."""

    def __init__(
        self, engine: Engine, batch: PaddedBatch, loss: str | None, seed: int | None, zero_infinity: bool
    ) -> None:
        if not batch.count:
            raise DataError("the batch has no samples, so there is no loss")
        self.engine, self.batch, self.gpu = engine, batch, current_gpu(engine.kernels)
        self._loss, self._seed, self._zero_infinity = loss, seed, zero_infinity
        self._objectives: dict[tuple[str, ...], Objective] = {}
        self._values = engine.parameter_values()
        self._use(batch.dataset)

    def _use(self, dataset: Dataset) -> None:
        """Prepare these samples, which are the whole batch or its possible part, for the passes that follow."""
        self.samples = dataset.numbers  # those that count; the others are impossible
        self._blocks = self.engine.prepare(dataset, uses_labels=True).blocks
        self._seeded: set[Block] = set()

    def objective(self, inputs: tuple[str, ...]) -> Objective:
        """The loss, compiled to give gradients for these real inputs too."""
        if inputs not in self._objectives:
            self._objectives[inputs] = self.engine.objective(self.engine.loss(self._loss, inputs))
        return self._objectives[inputs]

    def evaluate(
        self, objective: Objective, weights: Array | None, inputs: Sequence[str]
    ) -> tuple[Array, dict[str, Array]]:
        """Each sample's loss. With `weights`, also the gradients of the weighted sum, for the parameters and `inputs`.

        An input's gradient has the rows of `samples`, joined end to end.
        """
        try:
            found, gradients = self._pass(objective, weights, inputs)
        except ImpossibleError as error:
            if not self._zero_infinity:
                raise ImpossibleError(f"{error}; zero_infinity=True gives such a sample the loss 0") from None
            self._use(self.batch.dataset[self._possible(objective)])
            found, gradients = self._pass(objective, weights, inputs)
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

    def _possible(self, objective: Objective) -> Array:
        """The indices of the samples that have a configuration of finite energy."""
        clamp = any(query.over == "truth" for query in objective.loss.queries)

        def work(problem: Problem, over: Over) -> tuple[list[bool], list[Outcome]]:
            outcome = problem.solver.reduce(over, math.inf)
            return (outcome.values < math.inf).tolist(), [outcome]

        return np.flatnonzero(self.engine.run_query(self.batch.dataset, clamp, work, "which samples are possible is"))

    @reports_full_memory
    def _pass(
        self, objective: Objective, weights: Array | None, inputs: Sequence[str]
    ) -> tuple[Array, dict[str, Array]]:
        """One pass over the blocks. It is as `evaluate`, but gives only the losses of `samples`."""
        values, blocks = self._values, self._blocks
        if weights is None:
            self._seed_blocks(blocks)
            return objective.losses(blocks, values, strict=True), {}
        if not blocks:
            return np.zeros(0), {}

        def work(share: Sequence[Block]) -> tuple[list[tuple[Array, Exactness]], Gradient]:
            self._seed_blocks(share)
            gradient = Gradient(values)
            found = [
                block_losses(block, objective.loss, values, gradient, weights[block.batch.data.numbers], True)
                for block in share
            ]
            gradient.vector()  # finishes the sum while still on this thread
            return found, gradient

        shares = objective.on_shares(work, blocks, values)
        losses, exactness = zip(*[pair for found, _ in shares for pair in found], strict=True)
        objective.report_exactness(exactness)
        parts = [gradient for _, gradient in shares]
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
