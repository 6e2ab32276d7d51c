"""The loss's gradient on one minibatch after another, at parameters that move in between."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.errors import NumericError
from ebmdsl.learn.corpus import Corpus, Job, Result, Samples
from ebmdsl.learn.state import Resumable, State
from ebmdsl.program.program import Loss, Query
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.device_memory import retry_on_oom
from ebmdsl.runtime.moving import MutableParameterValues, Places, SparseGradient
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Prepared


@dataclass(frozen=True)
class Minibatch:
    samples: Array  # their places in the corpus
    data: Samples


def minibatches(corpus: Corpus, size: int, random: np.random.Generator, loss: Loss) -> list[Minibatch]:
    """Samples are shuffled into them once, so that each is prepared once."""
    groups = np.array_split(random.permutation(corpus.count), math.ceil(corpus.count / size))
    parts = (Drawing(part, loss.queries) if loss.is_random else part for part in corpus.dealt(groups))
    return list(map(Minibatch, groups, parts))


class Drawing(Samples, Resumable):
    """Samples under a loss that draws at random. Their blocks' random numbers and chains are kept here, and go
    along with each job, since a block may be put aside or lost in between."""

    def __init__(self, samples: Samples, queries: Sequence[Query]) -> None:
        self._samples, self._queries = samples, queries
        self._chances: State = {}

    def ask(self, job: Job[Result]) -> list[Result]:
        replies = self._samples.ask(functools.partial(_with_chances, job, self._queries, self._chances))
        self._chances = {key: own for _, chances in replies for key, own in chances.items()}
        return [result for result, _ in replies]

    def state(self) -> State:
        return self._chances

    def restore(self, state: State) -> None:
        self._chances = state
        if state:
            self.ask(_nothing)  # so that a state which does not fit is found now


def _with_chances(
    job: Job[Result], queries: Sequence[Query], chances: State, shards: Iterable[Prepared], threads: int
) -> tuple[Result, State]:
    def blocks() -> dict[str, Block]:
        return {f"{own.batch.data.numbers[0]}/{n}": own for shard in held for n, own in enumerate(shard.blocks)}

    held = list(shards)  # a minibatch is small
    for key, block in blocks().items():
        if key in chances:
            block.random_state.restore(queries, chances[key])
    result = job(held, threads)
    return result, {key: block.random_state.state(queries) for key, block in blocks().items()}


def _nothing(shards: Iterable[Prepared], threads: int) -> None:
    pass


def free_places(point: ParameterValues, frozen: Sequence[str]) -> Places:
    if not frozen:
        return slice(None)
    arange = point.kernels.arrays.arange
    return np.concatenate([arange(span.start, span.stop) for name, span in point.spans.items() if name not in frozen])


class Walker:
    """With `is_sparse`, a gradient lists only the entries of the features that are present.

    Otherwise `squares` may stand in for the regularizer: the coefficient of each entry's square.
    """

    def __init__(
        self,
        objective: Objective,
        start: ParameterValues,
        frozen: Sequence[str],
        is_sparse: bool,
        squares: Array | None = None,
    ) -> None:
        self.objective, self.point, self.free = objective, MutableParameterValues(start), free_places(start, frozen)
        self.is_sparse = is_sparse
        self._sparse = _SparseJob(objective, self.point, frozen) if is_sparse else None
        self._decay = None if squares is None else 2 * squares

    def gradient(self, minibatch: Minibatch, scale: float) -> tuple[float, Places, Array]:
        """`scale` times the weighted sum of its losses; and the places and values of the gradient of that."""
        if self._sparse is None:
            value, gradient = minibatch.data.evaluate(self.objective, self.point, scale)
            if self._decay is None:
                return value, self.free, gradient[self.free]
            decay = self._decay * self.point.flat
            penalty = float(decay @ self.point.flat) / 2
            decay += gradient
            return value + penalty, self.free, decay[self.free]
        parts = minibatch.data.ask(functools.partial(self._sparse, scale))
        value, places, values = parts[0] if len(parts) == 1 else _sum_of_sparse(parts)
        if not np.isfinite(values).all():
            raise NumericError("the gradient is NaN or inf")
        return value, self.point.kernels.place(places), self.point.kernels.place(values)


class _SparseJob:
    def __init__(self, objective: Objective, point: ParameterValues, frozen: Sequence[str]) -> None:
        self._objective, self._point, self._frozen = objective, point, frozen
        self._spare: SparseGradient | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_spare": None}

    def __call__(self, scale: float, shards: Iterable[Prepared], threads: int) -> tuple[float, Array, Array]:
        (blocks,) = [shard.blocks for shard in shards] or [[]]  # a holder has one shard of a minibatch, or none

        def attempt() -> tuple[float, Array, Array]:
            gradient, self._spare = self._spare or SparseGradient(self._point), None  # one that fails is half full
            value = self._objective.add_gradient(blocks, self._point, gradient, scale)
            places, values = gradient.take(self._frozen)
            self._spare = gradient
            return value, places, values

        return retry_on_oom(blocks, attempt)


def _sum_of_sparse(parts: Sequence[tuple[float, Array, Array]]) -> tuple[float, Array, Array]:
    values, places, slopes = zip(*parts, strict=True)
    union, at = np.unique(np.concatenate(list(map(to_host, places))), return_inverse=True)
    return sum(values), union, np.bincount(at, np.concatenate(list(map(to_host, slopes)))).astype(slopes[0].dtype)
