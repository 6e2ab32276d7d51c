"""The training data behind a map-reduce interface, whether it is in memory, on disk or on a cluster.

Data lies in *shards*, each of which is some samples prepared for the model. Training never reads a sample itself. It
sends a *job* to every process that holds shards, and combines the results. A job must be picklable, so it is a module's
function or a `functools.partial` of one.

Data in memory is one shard. The other kinds of `Corpus` are in `distributed/`.

An `Objective` is a loss with its regularizer, and `point` holds the parameters' values. A shard is cut into *blocks*,
which are batches of samples that are solved together.
"""

import contextlib
import copy
import dataclasses
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.digest import digest_of_samples
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.learn.metrics import MetricSums, ShardScorer, require_labelled
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.blocking import split_into_blocks, step_blocks, table_bytes
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Census, OnceEach, Prepared

USUAL_EPOCHS = 20  # how long a run is expected to last, where that is not known

Result = TypeVar("Result")
# A job takes one process's shards, which it may iterate over only once, and that process's number of threads.
Job = Callable[[Iterable[Prepared], int], Result]


class Samples(ABC):
    """Samples that jobs can run on, all encoded with one vocabulary."""

    @abstractmethod
    def run_job(self, job: Job[Result]) -> list[Result]:
        """Runs the job in each process that holds shards, and returns the results, always in the same order."""

    def evaluate(self, objective: Objective, point: ParameterValues, scale: float) -> tuple[float, Array]:
        """`scale` times the weighted sum of the losses, plus the regularizer; and the gradient of that."""
        return objective.regularized(self.run_job(functools.partial(_add_up, objective, point, scale)), point)

    def per_sample(self, measure: Callable[[Prepared, int], Array]) -> Array:
        """A value for each sample, in order, from a function `measure(shard, threads)` that gives those of a shard."""
        parts = [part for reply in self.run_job(functools.partial(_measure_shards, measure)) for part in reply]
        numbers, values = map(np.concatenate, zip(*parts, strict=True))
        return values if len(parts) == 1 else values[np.argsort(numbers)]

    def weighted_losses(self, objective: Objective, point: ParameterValues) -> Array:
        """Each sample's loss times its weight, in order."""
        return self.per_sample(functools.partial(_weighted_losses, objective, point))


def mean_objective(parts: Sequence[Samples], objective: Objective, point: ParameterValues) -> float:
    """The weighted mean loss over all these samples, plus the regularizer.

    A loss that adds noise gets the same noise at every call, or that would hide the differences between points.
    """
    sums = [reply for part in parts for reply in part.run_job(functools.partial(_loss_and_weight, objective, point))]
    loss, weight = np.sum(sums, axis=0)
    with np.errstate(all="ignore"):
        return float(loss / weight) + objective.penalty(point)


class Corpus(Samples):
    """A whole data set of `count` samples, indexed from 0. Call `prepare` before running any job."""

    count: int
    prefix: str  # the start of a message about this data, such as its file's name
    census: Census  # counts of its samples, weights and labels
    warn_once: OnceEach  # gives each kind of warning about this data only once

    @property
    def shard(self) -> Prepared | None:
        """All the samples, if they are one shard in this process's memory."""
        return None

    def expect_work(self, passes: int, calls: int) -> None:
        """Says what work is to come, so that enough of it runs on generated code from the start; see `tiering.py`."""

    def expect_work_early(self, passes: int) -> None:
        """As `expect_work`, for work that the optimiser will announce again. It counts only if it repays a build."""

    def replica(self, threads: int) -> "Corpus":
        """The same samples in blocks of their own, for a run on so many threads beside others. It needs a `shard`."""
        raise NotImplementedError

    @abstractmethod
    def select(self, indices: Array) -> "Corpus":
        """A new corpus of the samples at these indices, which must ascend."""

    @abstractmethod
    def prepare(self, vocabulary: Vocabulary) -> None:
        """Encodes the samples with the vocabulary, which first gets their labels and features if it is not learned."""

    def is_source_of(self, vocabulary: Vocabulary) -> bool:
        """Whether the vocabulary is known to have been learned from these very samples, so that they add nothing."""
        return False

    @abstractmethod
    def subsets(self, groups: Sequence[Array]) -> list[Samples]:
        """For each group of indices, its samples, ready for training steps. The groups must not overlap."""

    @abstractmethod
    def where(self, index: int) -> str:
        """How a message names this sample, such as by its file and line."""

    @abstractmethod
    def digest(self, dtype: np.dtype[Any]) -> int:
        """A hash of the samples, which does not depend on how they are sharded."""

    def metrics(self, scorer: ShardScorer) -> dict[str, Any]:
        """The metrics of `Model.evaluate` on this data. Raises a DataError if it has no labels."""
        require_labelled(self.census, self.prefix)
        return sum(self.run_job(functools.partial(_score_shards, scorer)), MetricSums()).metrics(
            self.prefix, self.warn_once
        )


class OneShard(Samples):
    """A single prepared shard in this process."""

    def __init__(self, shard: Prepared, threads: int) -> None:
        self._shard, self._threads = shard, threads

    def run_job(self, job: Job[Result]) -> list[Result]:
        return [job([self._shard], self._threads)]

    def evaluate(self, objective: Objective, point: ParameterValues, scale: float) -> tuple[float, Array]:
        result = objective.evaluate(self._shard.blocks, point, scale)  # this includes the regularizer
        return result.value, result.gradient


class InMemory(OneShard, Corpus):
    """The corpus of a `Dataset`, as a single shard."""

    def __init__(self, engine: Engine, dataset: Dataset) -> None:
        self._engine, self._dataset, self._threads = engine, dataset, engine.threads
        self.count, self.prefix = len(dataset), dataset.origin.prefix

    @property
    def shard(self) -> Prepared:
        return self._shard

    def expect_work(self, passes: int, calls: int) -> None:
        engine, old = self._engine, self._shard
        engine.work.add(passes * table_bytes(engine.plan, old.batch), calls)
        if engine.is_fused != old.batch.is_fused:
            self._shard = engine.prepare(self._dataset, uses_labels=False, learning=old.batch.vocabulary)
            self._shard.has_taught, self._shard.warn_once = old.has_taught, old.warn_once

    def expect_work_early(self, passes: int) -> None:
        engine, batch = self._engine, self._shard.batch
        if batch.dtype == np.float32 and batch.needs_float64(engine.program.numeric_fields):
            return  # the model is about to change its dtype
        if not batch.is_fused and engine.work.repays_a_build(passes * table_bytes(engine.plan, batch)):
            self.expect_work(passes, 0)

    def replica(self, threads: int) -> Corpus:
        replica, blocks = copy.copy(self), split_into_blocks(self._engine.plan, self._shard.batch, threads)
        vars(replica).update(_threads=threads, _shard=dataclasses.replace(self._shard, blocks=blocks))
        return replica

    def select(self, indices: Array) -> Corpus:
        return InMemory(self._engine, self._dataset[indices])

    def prepare(self, vocabulary: Vocabulary) -> None:
        is_building = not vocabulary.is_learned
        self._shard = self._engine.prepare(self._dataset, uses_labels=False, learning=vocabulary)
        self._shard.has_taught |= is_building  # whether this shard built the vocabulary
        self.census, self.warn_once = self._shard.census, self._shard.warn_once

    def is_source_of(self, vocabulary: Vocabulary) -> bool:
        prepared: Prepared | None = self._dataset.prepared
        return prepared is not None and prepared.has_taught and prepared.batch.vocabulary is vocabulary

    def subsets(self, groups: Sequence[Array]) -> list[Samples]:
        batches, threads = (self._shard.batch[group] for group in groups), self._threads
        return [
            OneShard(Prepared({}, batch, step_blocks(self._engine.plan, batch, threads)), threads) for batch in batches
        ]

    def where(self, index: int) -> str:
        return self._dataset.where(index)

    def digest(self, dtype: np.dtype[Any]) -> int:
        return digest_of_samples(self._dataset, np.arange(self.count), dtype)


def _add_up(
    objective: Objective, point: ParameterValues, scale: float, shards: Iterable[Prepared], threads: int
) -> tuple[float, Array]:
    return objective.add_up((shard.blocks for shard in shards), point, scale)


def _measure_shards(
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
        with _first_draws(shard.blocks if objective.loss.adds_noise else ()):
            loss += float(_weighted_losses(objective, point, shard, threads).sum())
        weight += float(shard.batch.data.weight_of_each.sum())
    return loss, weight


@contextlib.contextmanager
def _first_draws(blocks: Sequence[Block]) -> Iterator[None]:
    """Meanwhile the blocks draw from the start of their random numbers. Afterwards they go on from where they were."""
    states = [(block, block.random_state) for block in blocks]
    for block in blocks:
        del block.random_state
    try:
        yield
    finally:
        for block, state in states:
            block.random_state = state


def _score_shards(scorer: ShardScorer, shards: Iterable[Prepared], threads: int) -> MetricSums:
    return sum((scorer(shard, threads) for shard in shards), MetricSums())
