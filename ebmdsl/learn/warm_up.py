"""A short run of Adam before L-BFGS, for a new model with hidden values on large data.

From a random start, such a model's curvature changes by orders of magnitude as its hidden values take on their roles.
L-BFGS follows that slowly: a probability that became small stays small, since its logit then has almost no gradient.
Adam with a short memory moves each entry by about the same amount, however small its gradient. It also needs only as
many samples for a step as there are parameters, so a small model can afford a warm-up from each of several starts.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.errors import ImpossibleError, NumericError
from ebmdsl.learn import stochastic
from ebmdsl.learn.corpus import Corpus, Samples, mean_objective
from ebmdsl.learn.state import Resumable, State
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues

STEPS = 100
# The weight decay. It keeps every logit within reach, so that a hidden value can still change its role.
PULL = 0.06
_MIN_BATCH = 128
_STEPS_A_RECORD = 10  # at least; a record's objective costs a pass over the data
_SUBSET_SAMPLES = 4096


class Subset(NamedTuple):
    """Some samples, chosen at random, and their share of all."""

    samples: Samples
    share: float


class ShortMemoryAdam(stochastic.Adam):
    """Adam whose moments forget within a few steps."""

    DECAYS = 0.5, 0.7


def schedule(done: Array, planned: int) -> Array:
    """The share of the initial rate after so many epochs: it falls to 0 in the last quarter of the run."""
    return np.minimum(4 * (1 - done / planned), 1)


def batch_size(samples: int, entries: int) -> int:
    """That of a warm-up on so many samples, of so many entries of parameters. Minibatches are of about equal size."""
    return math.ceil(samples / max(samples // max(entries, _MIN_BATCH), 1))


class WarmUp(Resumable):
    """The warm-up from `start`, by this `descent` at this initial `rate`. Every start gets the same minibatches.

    Once it has been iterated over, `result` is the vector from which L-BFGS goes on.
    """

    def __init__(
        self, descent: stochastic.Descent, rate: float, objective: Objective, data: Corpus, start: ParameterValues
    ) -> None:
        self._descent, self._rate, self._objective, self._data, self._start = descent, rate, objective, data, start
        self._count = math.ceil(STEPS / len(descent.minibatches))
        self._random, self.result = np.random.default_rng(0), start.vector()

    def _epochs_from(self, start: ParameterValues, random: np.random.Generator) -> stochastic.Epochs:
        descent = dataclasses.replace(self._descent, start=start.vector())
        return stochastic.Epochs(descent, self._count, self._rate, None, random)

    @functools.cached_property
    def _epochs(self) -> stochastic.Epochs:
        return self._epochs_from(self._start, self._random)

    def state(self) -> State:
        return {"epochs": self._epochs.state(), "random": self._random.bit_generator.state}

    def restore(self, state: State) -> None:
        self._epochs.restore(state["epochs"])
        self._random.bit_generator.state, self.result = state["random"], self._epochs.result()

    def __iter__(self) -> Iterator[tuple[Array, float]]:
        """Some of the points, with their objectives. It ends early at one that is no better than the start."""
        every = math.ceil(_STEPS_A_RECORD / len(self._descent.minibatches))
        with contextlib.suppress(NumericError, ImpossibleError):
            first = mean_objective([self._data], self._objective, self._start)
            for epoch, vector, _ in self._epochs:
                if epoch % every and epoch < self._count:
                    continue
                if not (value := mean_objective([self._data], self._objective, self._start.at(vector))) < first:
                    return
                self.result = vector
                yield vector, value

    @functools.cached_property
    def subset(self) -> Subset:
        """A few thousand of the samples, which can stand in for all."""
        indices = np.sort(self._descent.minibatches.samples[:_SUBSET_SAMPLES])
        return Subset(self._data.subsets([indices])[0], len(indices) / self._data.count)

    def trial(self, start: ParameterValues) -> float:
        """The objective on some samples after a warm-up from another start; inf if that fails."""
        with contextlib.suppress(NumericError, ImpossibleError):
            epochs = self._epochs_from(start, np.random.default_rng(0))
            for _ in epochs:
                pass
            value = mean_objective([self.subset.samples], self._objective, start.at(epochs.result()))
            return value if math.isfinite(value) else math.inf
        return math.inf
