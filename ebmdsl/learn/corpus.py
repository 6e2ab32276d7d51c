"""Data as training sees it, wherever it is held: in memory here, or in shards (see `scale/`).

Training never touches a sample. It hands a *job* to each holder of shards, and combines what comes back. A job must
be picklable, and so is a function of a module or a `functools.partial` of one.
"""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.digest import digest_of_samples
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.learn.metrics import ShardScorer, Tally, require_labelled
from ebmdsl.program.program import Program
from ebmdsl.runtime.block import Block, split_into_blocks
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Census, OnceEach, Prepared

Result = TypeVar("Result")
# Takes one holder's shards, which it may go through once, and that holder's number of threads.
Job = Callable[[Iterable[Prepared], int], Result]

# Each block makes passes over all of a net's weights, which cost more than a larger block's cache misses.
_NET_BLOCKS_JOINED = 4


class Samples(ABC):
    """Prepared for one vocabulary."""

    @abstractmethod
    def ask(self, job: Job[Result]) -> list[Result]:
        """A result from each holder, always in the same order."""

    def evaluate(self, objective: Objective, point: ParameterValues, scale: float) -> tuple[float, Array]:
        """`scale` times the weighted sum of the losses, plus the regularizer; and the gradient of that."""
        return objective.regularized(self.ask(functools.partial(_add_up, objective, point, scale)), point)

    def each(self, measure: Callable[[Prepared, int], Array]) -> Array:
        """For a function that gives a value for each sample of a shard: those of all samples, in order."""
        parts = [part for own in self.ask(functools.partial(_measured, measure)) for part in own]
        numbers, values = map(np.concatenate, zip(*parts, strict=True))
        return values if len(parts) == 1 else values[np.argsort(numbers)]

    def weighted_losses(self, objective: Objective, point: ParameterValues) -> Array:
        return self.each(functools.partial(_weighted_losses, objective, point))


def mean_objective(parts: Sequence[Samples], objective: Objective, point: ParameterValues) -> float:
    sums = [own for part in parts for own in part.ask(functools.partial(_loss_and_weight, objective, point))]
    loss, weight = np.sum(sums, axis=0)
    with np.errstate(all="ignore"):
        return float(loss / weight) + objective.penalty(point)


class Corpus(Samples):
    """All the data of a run. `prepare` comes before any job. A *place* counts its samples from 0."""

    count: int
    prefix: str  # names it in messages
    census: Census
    warn_once: OnceEach

    @abstractmethod
    def select(self, places: Array) -> "Corpus":
        """The samples at these places, which rise."""

    @abstractmethod
    def prepare(self, vocabulary: Vocabulary) -> None:
        """A vocabulary that is not yet learned adds the labels and features of all the samples."""

    def has_taught(self, vocabulary: Vocabulary) -> bool:
        """Whether the vocabulary is known to have learned from these very samples, and so has nothing to add."""
        return False

    @abstractmethod
    def dealt(self, groups: Sequence[Array]) -> list[Samples]:
        """The samples at each group of places, ready for steps of training. No place is in two."""

    @abstractmethod
    def where(self, place: int) -> str: ...

    @abstractmethod
    def digest(self, dtype: np.dtype[Any]) -> int:
        """The same for the same samples, however they are held."""

    def figures(self, judge: ShardScorer) -> dict[str, Any]:
        require_labelled(self.census, self.prefix)
        return sum(self.ask(functools.partial(_tally, judge)), Tally()).figures(self.prefix, self.warn_once)


class OneShard(Samples):
    def __init__(self, shard: Prepared, threads: int) -> None:
        self._shard, self._threads = shard, threads

    def ask(self, job: Job[Result]) -> list[Result]:
        return [job([self._shard], self._threads)]

    def evaluate(self, objective: Objective, point: ParameterValues, scale: float) -> tuple[float, Array]:
        result = objective.evaluate(self._shard.blocks, point, scale)  # which finds the regularizer alongside
        return result.value, result.gradient


class InMemory(OneShard, Corpus):
    def __init__(self, engine: Engine, dataset: Dataset) -> None:
        self._engine, self._dataset, self._threads = engine, dataset, engine.threads
        self.count, self.prefix = len(dataset), dataset.origin.prefix

    def select(self, places: Array) -> Corpus:
        return InMemory(self._engine, self._dataset[places])

    def prepare(self, vocabulary: Vocabulary) -> None:
        is_teaching = not vocabulary.is_learned
        self._shard = self._engine.prepare(self._dataset, uses_labels=False, learning=vocabulary)
        self._shard.has_taught |= is_teaching
        self.census, self.warn_once = self._shard.census, self._shard.warn_once

    def has_taught(self, vocabulary: Vocabulary) -> bool:
        prepared: Prepared | None = self._dataset.prepared
        return prepared is not None and prepared.has_taught and prepared.batch.vocabulary is vocabulary

    def dealt(self, groups: Sequence[Array]) -> list[Samples]:
        batches, program, threads = (self._shard.batch[group] for group in groups), self._engine.program, self._threads
        return [OneShard(Prepared({}, own, step_blocks(program, own, threads)), threads) for own in batches]

    def where(self, place: int) -> str:
        return self._dataset.where(place)

    def digest(self, dtype: np.dtype[Any]) -> int:
        return digest_of_samples(self._dataset, np.arange(self.count), dtype)


def step_blocks(program: Program, batch: Batch, threads: int) -> list[Block]:
    """The blocks of a minibatch."""
    threads = 1 if program.energy.on_chain and not program.schema.has_nets else threads
    blocks = split_into_blocks(program, batch, threads, True)
    count = threads * math.ceil(len(blocks) / (_NET_BLOCKS_JOINED * threads))
    if not program.schema.has_nets or batch.is_on_device or count >= len(blocks):
        return blocks
    starts = list(itertools.accumulate((block.batch.count for block in blocks), initial=0))
    cuts = [starts[len(blocks) * number // count] for number in range(count + 1)]
    return [Block(program, batch[slice(*pair)]) for pair in itertools.pairwise(cuts)]


def _add_up(
    objective: Objective, point: ParameterValues, scale: float, shards: Iterable[Prepared], threads: int
) -> tuple[float, Array]:
    return objective.add_up((shard.blocks for shard in shards), point, scale)


def _measured(
    measure: Callable[[Prepared, int], Array], shards: Iterable[Prepared], threads: int
) -> list[tuple[Array, Array]]:
    return [(shard.batch.data.numbers.copy(), measure(shard, threads)) for shard in shards]


def _weighted_losses(objective: Objective, point: ParameterValues, shard: Prepared, threads: int) -> Array:
    return np.asarray(objective.losses(shard.blocks, point, strict=True) * shard.batch.data.weight_of_each)


def _loss_and_weight(
    objective: Objective, point: ParameterValues, shards: Iterable[Prepared], threads: int
) -> tuple[float, float]:
    loss = weight = 0.0
    for shard in shards:
        loss += float(_weighted_losses(objective, point, shard, threads).sum())
        weight += float(shard.batch.data.weight_of_each.sum())
    return loss, weight


def _tally(judge: ShardScorer, shards: Iterable[Prepared], threads: int) -> Tally:
    return sum((judge(shard, threads) for shard in shards), Tally())
