"""The training loop."""

import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.errors import NumericError, UsageError, unknown_choice, warn
from ebmdsl.kernels.interface import Array
from ebmdsl.learn import lbfgs, stochastic
from ebmdsl.runtime.batch import Batch
from ebmdsl.runtime.block import Block, split_into_blocks
from ebmdsl.runtime.compiled import whole
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import Point
from ebmdsl.runtime.program import Loss, Program
from ebmdsl.runtime.threads import single_threaded_blas

_RULES: dict[str, type[stochastic.Rule]] = {"sgd": stochastic.Plain, "adam": stochastic.Adam}
_MOST_ITERATIONS = 1000
# A stochastic run makes at least this many epochs, and more where that gives too few steps.
_EPOCHS, _STEPS, _MOST_EPOCHS = 20, 2000, 500

Record = dict[str, Any]


@dataclass(frozen=True)
class Settings:
    optimizer: str
    epochs: int | None
    seed: int
    learning_rate: float | None
    batch_size: int | None

    @staticmethod
    def choose(
        loss: Loss, optimizer: Any, epochs: int | None, seed: int, learning_rate: Any, batch_size: int | None
    ) -> "Settings":
        wants_steps = learning_rate is not None or batch_size is not None
        name = str(optimizer).lower().replace("-", "")
        if optimizer is None:
            name = "lbfgs" if loss.smooth and not wants_steps else "adam"
        if name != "lbfgs" and name not in _RULES:
            raise UsageError(unknown_choice("optimizer", optimizer, ["lbfgs", *_RULES]))
        if name == "lbfgs" and wants_steps:
            raise UsageError(
                "lbfgs uses all samples and finds its own steps; a learning rate or batch size is for sgd and adam"
            )
        if name == "lbfgs" and not loss.smooth:
            warn(f"the loss {loss.text} has kinks, at which lbfgs may stop early or never start; adam suits it")
        if learning_rate is not None and not (isinstance(learning_rate, int | float) and 0 < learning_rate < math.inf):
            raise UsageError(f"the learning rate is a positive number; not {learning_rate!r}")
        return Settings(
            name,
            None if epochs is None else whole("epochs", epochs, 0),
            whole("seed", seed, 0),
            learning_rate,
            None if batch_size is None else whole("the batch size", batch_size, 1),
        )


class Trainer:
    def __init__(
        self, program: Program, objective: Objective, batch: Batch, blocks: Sequence[Block], settings: Settings
    ) -> None:
        self._program, self._objective, self._batch, self._blocks = program, objective, batch, blocks
        self._settings = settings
        self._batch_size = settings.batch_size or min(max(batch.count // 16, 4), 64)
        self.planned_epochs = settings.epochs  # None for "until it converges"
        if settings.epochs is None and settings.optimizer != "lbfgs":
            steps_an_epoch = math.ceil(batch.count / self._batch_size)
            self.planned_epochs = min(max(_EPOCHS, math.ceil(_STEPS / steps_an_epoch)), _MOST_EPOCHS)

    def run(self, start: Point, started: float, after_epoch: Callable[[Point, Sequence[Record]], bool]) -> list[Record]:
        """`after_epoch` gets each good point and the records so far, and returns whether to go on."""
        history: list[Record] = []
        steps = self._lbfgs(start) if self._settings.optimizer == "lbfgs" else self._stochastic(start)
        limit, vector = _MOST_ITERATIONS if self.planned_epochs is None else self.planned_epochs, start.vector()
        with single_threaded_blas(), np.errstate(all="ignore"):
            try:
                for epoch, (vector, value) in enumerate(itertools.islice(steps, limit), 1):
                    history.append({"epoch": epoch, "objective": value, "seconds": time.perf_counter() - started})
                    if not after_epoch(start.at(vector), history):
                        return history
            except NumericError as error:
                kept = f"epoch {len(history)}" if history else "the start"
                advice = "; try a lower learning rate" if self._settings.learning_rate else ""
                message = f"training stopped, and keeps the last good parameters, from {kept}: {error}{advice}"
                raise NumericError(message) from None
        if limit and np.array_equal(vector, start.vector()):
            warn("training changed no parameter: from their present values, no step lowers the objective")
        if self.planned_epochs is None and len(history) == _MOST_ITERATIONS:
            warn(f"lbfgs has not converged after {_MOST_ITERATIONS} iterations; ask for more, or add a regularizer")
        return history

    def _evaluate(self, start: Point, blocks: Sequence[Block], vector: Array) -> tuple[float, Array]:
        result = self._objective.evaluate(blocks, start.at(vector))
        return result.value, result.gradient

    def _lbfgs(self, start: Point) -> Iterator[tuple[Array, float]]:
        iterates = lbfgs.minimise(lambda vector: self._evaluate(start, self._blocks, vector), start.vector())
        return itertools.islice(iterates, 1, None)

    def _stochastic(self, start: Point) -> Iterator[tuple[Array, float]]:
        random = np.random.default_rng(self._settings.seed)
        # Samples are shuffled into minibatches once, so that each is prepared once; their order changes.
        groups = np.array_split(random.permutation(self._batch.count), math.ceil(self._batch.count / self._batch_size))
        minibatches = [split_into_blocks(self._program, self._batch[group], 1) for group in groups]
        descent = stochastic.Descent(
            _RULES[self._settings.optimizer],
            lambda blocks, vector: self._evaluate(start, blocks, vector),
            lambda some, vector: self._objective.value([b for blocks in some for b in blocks], start.at(vector)),
            minibatches,
        )
        rate = self._settings.learning_rate or descent.find_rate(start.vector())
        for vector in descent.epochs(start.vector(), rate, self.planned_epochs or 0, random):
            yield vector, self._objective.value(self._blocks, start.at(vector))
