"""Minibatches, and the gradient of the loss on each at parameters that the optimiser changes in place.

A `Corpus` lies in *shards*, perhaps in several processes, and each shard is cut into *blocks* of samples. A *job* is a
function that each process runs on its shards. A *point* holds the parameters' values.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.errors import NumericError
from ebmdsl.inference.plan import Plan
from ebmdsl.learn.corpus import Corpus, Job, Result, Samples
from ebmdsl.learn.penalty import Penalty
from ebmdsl.learn.state import Resumable, State, require
from ebmdsl.program.program import Loss, Query
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.device_memory import retry_on_oom
from ebmdsl.runtime.native.oracle import has_oracle, open_oracle
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Prepared
from ebmdsl.runtime.sparse_updates import Indices, MutableParameterValues, SparseGradient


class Minibatches:
    """The corpus shuffled into minibatches of at most `size` samples. Indexing gives one, ready for a gradient step.

    They are the same in every epoch, so that each is prepared only once. Steps in C need only the samples' numbers, so
    a minibatch in memory is not prepared until it is asked for. With `most`, only so many minibatches are kept.

    Attributes:
        samples: The indices in the corpus of all samples, in the order of the minibatches.
        starts: Where each minibatch starts in `samples`, and where the last one ends.
    """

    def __init__(
        self, corpus: Corpus, size: int, random: np.random.Generator, loss: Loss, most: int | None = None
    ) -> None:
        count = math.ceil(corpus.count / size)
        self.starts = ops.starts((corpus.count // count + (np.arange(count) < corpus.count % count))[:most])
        self._corpus, self.samples = corpus, random.permutation(corpus.count)[: self.starts[-1]]
        self._loss, self._prepared = loss, dict[int, Samples]()
        if corpus.shard is None:  # shards are shuffled into all the minibatches in one pass
            self._prepared = dict(enumerate(self._subsets(np.split(self.samples, self.starts[1:-1]))))

    def _subsets(self, groups: Sequence[Array]) -> Sequence[Samples]:
        parts = self._corpus.subsets(groups)
        return [SamplesWithRandomState(part, self._loss.queries) for part in parts] if self._loss.is_random else parts

    def state(self) -> list[State]:
        """The random state of each minibatch, if the loss draws at random."""
        parts = map(self._prepared.get, range(len(self) if self._loss.is_random else 0))
        return [part.state() if isinstance(part, SamplesWithRandomState) else {} for part in parts]

    def restore(self, states: Sequence[State]) -> None:
        """Takes back the result of `state`."""
        require(len(states) == (len(self) if self._loss.is_random else 0))
        for number, state in enumerate(states):
            if state and isinstance(part := self[number], SamplesWithRandomState):
                part.restore(state)

    def copy_chains_to(self, arrays: Sequence[Array]) -> None:
        """Fills `GradientOracle.chains` with those that the minibatches have."""
        for part, samples in self._with_random_state():
            for array, own in zip(arrays, part.chains(), strict=True):
                if own is not None:
                    array.reshape(self._corpus.count, -1)[samples] = own.reshape(len(samples), -1)

    def take_chains(self, arrays: Sequence[Array]) -> None:
        """The reverse of `copy_chains_to`."""
        for part, samples in self._with_random_state():
            part.set_chains([array.reshape(self._corpus.count, -1)[samples].reshape(-1) for array in arrays])

    def _with_random_state(self) -> Iterator[tuple["SamplesWithRandomState", Array]]:
        for number, samples in enumerate(np.split(self.samples, self.starts[1:-1])):
            if isinstance(part := self[number], SamplesWithRandomState):
                yield part, samples

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, number: int) -> Samples:
        if number not in self._prepared:
            (self._prepared[number],) = self._subsets([self.samples[slice(*self.starts[number : number + 2])]])
        return self._prepared[number]

    def weights(self) -> Array:
        """The weight of each of `samples`. The corpus must be in memory."""
        assert self._corpus.shard is not None
        return self._corpus.shard.batch.data.weight_of_each[self.samples].astype(np.float64)


class SamplesWithRandomState(Samples, Resumable):
    """Samples for a loss that draws at random, such as contrastive divergence.

    Each block of samples has a random generator and perhaps persistent Markov chains. A block may be written to disk or
    lost with its worker between two jobs, so those are kept here and sent along with each job.
    """

    def __init__(self, samples: Samples, queries: Sequence[Query]) -> None:
        self._samples, self._queries = samples, queries
        self._random_states: State = {}

    def run_job(self, job: Job[Result]) -> list[Result]:
        replies = self._samples.run_job(functools.partial(_with_random_states, job, self._queries, self._random_states))
        self._random_states = {key: state for _, random_states in replies for key, state in random_states.items()}
        return [result for result, _ in replies]

    def state(self) -> State:
        return self._random_states

    def restore(self, state: State) -> None:
        self._random_states = state
        if state:
            # The blocks may now be cut elsewhere. The job also loads the states, so a damaged one is reported now.
            self.set_chains(self.chains())

    def chains(self) -> list[Array | None]:
        """All samples' `RandomState.keys`, and then the labels of each persistent query's chains, end to end.

        An entry is None unless every block has it as one array.
        """
        by_block = [
            [state.get("keys"), *(state["carried"][n] for n in _persistent(self._queries))]
            for state in self._random_states.values()
        ]
        return [
            np.concatenate(parts) if all(getattr(part, "ndim", 0) == 1 for part in parts) else None
            for parts in zip(*by_block, strict=True)
        ] or [None] * (1 + len(_persistent(self._queries)))

    def set_chains(self, chains: Sequence[Array | None]) -> None:
        """Takes back the result of `chains`."""
        self.run_job(functools.partial(_cut_chains, self._queries, chains))


def _persistent(queries: Sequence[Query]) -> list[int]:
    return [number for number, query in enumerate(queries) if query.persistent]


def _with_random_states(
    job: Job[Result], queries: Sequence[Query], random_states: State, shards: Iterable[Prepared], threads: int
) -> tuple[Result, State]:
    """Runs the job from the given random state of each block. Returns its result and the new states."""

    def blocks() -> dict[str, Block]:
        return {f"{block.batch.data.numbers[0]}/{n}": block for shard in loaded for n, block in enumerate(shard.blocks)}

    loaded = list(shards)  # a minibatch is small
    for key, block in blocks().items():
        if key in random_states:
            block.random_state.restore(queries, random_states[key])
    result = job(loaded, threads)
    return result, {key: block.random_state.state(queries) for key, block in blocks().items()}


def _cut_chains(
    queries: Sequence[Query], chains: Sequence[Array | None], shards: Iterable[Prepared], threads: int
) -> None:
    """A job that gives each block its part of each of the `chains`, unless other processes hold some of the samples."""
    blocks, (keys, *labels) = [block for shard in shards for block in shard.blocks], chains
    states = [block.random_state.state(queries) for block in blocks]

    def parts(array: Array | None, size_of: Callable[[Block], int]) -> Iterator[tuple[State, Array]]:
        if array is not None and (starts := ops.starts(np.array(list(map(size_of, blocks)), int)))[-1] == len(array):
            yield from zip(states, np.split(array, starts[1:-1]), strict=True)

    for state, part in parts(keys, lambda block: block.batch.count):
        state["keys"] = part
    for number, array in zip(_persistent(queries), labels, strict=True):
        for state, part in parts(array, lambda block: block.layout.size):
            state["carried"][number] = part
    for block, state in zip(blocks, states, strict=True):
        block.random_state.restore(queries, state)


def free_indices(point: ParameterValues, frozen: Sequence[str]) -> Indices:
    """The indices in `point.vector()` of the parameters that are not frozen; a slice if that is all of them."""
    if not frozen:
        return slice(None)
    arange = point.kernels.arrays.arange
    return np.concatenate([arange(span.start, span.stop) for name, span in point.spans.items() if name not in frozen])


def native_data_of(
    shard: Prepared | None, loss: Loss, point: ParameterValues, step_size: int = 1
) -> tuple[Plan, Batch] | None:
    """The shard's plan and samples, if generated C is to give this loss's gradient on `step_size` of them at a time.

    Asking builds nothing.
    """
    if shard is None or point.kernels.name != "c" or not shard.batch.is_fused:
        return None
    plan = shard.blocks[0].plan
    return (
        (plan, shard.batch) if not plan.runs(shard.batch) and has_oracle(plan, shard.batch, loss, step_size) else None
    )


class GradientOracle:
    """Gives a minibatch's loss and gradient at `point`, a copy of `start` that the optimiser changes in place.

    Args:
        objective: The loss, with the regularizer unless that is in `penalty`.
        start: The first values of the parameters.
        frozen: The parameters that get no gradient. The entries of the others are `free`.
        is_sparse: Whether a gradient lists only the entries at which it is not 0, or else all that are free.
        penalty: A regularizer of L1 and L2 terms. A dense gradient includes it; a sparse one leaves it to the caller.
        native_data: The plan and all the samples, if the steps are to run in C. They use `native`, which reads `point`.
        step_size: The samples in a minibatch, if the objective's threads may share those steps.
    """

    def __init__(
        self,
        objective: Objective,
        start: ParameterValues,
        frozen: Sequence[str],
        is_sparse: bool,
        penalty: Penalty | None = None,
        native_data: tuple[Plan, Batch] | None = None,
        step_size: int = 0,
    ) -> None:
        self.objective, self.point, self.free = objective, MutableParameterValues(start), free_indices(start, frozen)
        self.is_sparse, self.penalty = is_sparse, penalty
        self._sparse = _SparseGradientJob(objective, self.point, frozen) if is_sparse else None
        self._decay = None if is_sparse or penalty is None or penalty.l2 is None else 2 * penalty.l2
        flat, threads = self.point.flat, objective.threads if step_size and not is_sparse else 1
        self.native = native_data and open_oracle(*native_data, objective.loss, start, flat, step_size, threads)

    @property
    def chains(self) -> list[Array]:
        """Views of the random state of the steps in C, if they have any: `SamplesWithRandomState.chains` of all."""
        carried = self.native.route.carried if self.native and self.native.route else ()
        return [array.view(f"i{array.itemsize}") for array in carried]

    def after_native_steps(self) -> None:
        """Must follow each run of steps in C, which have changed `point` and may have been approximate."""
        self.point.forget_derived()
        if self.native and self.native.route:
            self.objective.report_exactness([self.native.route.exactness()])

    def gradient(self, minibatch: Samples, scale: float) -> tuple[float, Indices, Array]:
        """Returns `scale` times the minibatch's weighted loss, and its gradient as indices and values.

        A dense gradient and its value include the regularizer. Raises a NumericError if either is not finite.
        """
        if self._sparse is None:
            value, gradient = minibatch.evaluate(self.objective, self.point, scale)
            flat = self.point.flat
            if self._decay is not None:
                gradient += (decay := self._decay * flat)
                value += float(decay @ flat) / 2
            if self.penalty and self.penalty.l1 is not None:
                gradient += (slopes := self.penalty.l1 * np.sign(flat))
                value += float(slopes @ flat)
            return value, self.free, gradient[self.free]
        parts = minibatch.run_job(functools.partial(self._sparse, scale))
        value, indices, values = parts[0] if len(parts) == 1 else _sum_of_sparse(parts)
        if not np.isfinite(values).all():
            raise NumericError("the gradient is NaN or inf")
        place, is_listed = self.point.kernels.place, values != 0
        return value, place(indices[is_listed]), place(values[is_listed])


class _SparseGradientJob:
    """The job behind a sparse gradient. It reuses one buffer, which is left out when the job is pickled."""

    def __init__(self, objective: Objective, point: ParameterValues, frozen: Sequence[str]) -> None:
        self._objective, self._point, self._frozen = objective, point, frozen
        self._buffer: SparseGradient | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_buffer": None}

    def __call__(self, scale: float, shards: Iterable[Prepared], threads: int) -> tuple[float, Array, Array]:
        # A process has one shard of a minibatch, or none.
        (blocks,) = [shard.blocks for shard in shards] or [[]]

        def attempt() -> tuple[float, Array, Array]:
            # The buffer is given back only on success, since a failed attempt leaves it partly filled.
            gradient, self._buffer = self._buffer or SparseGradient(self._point), None
            value = self._objective.add_gradient(blocks, self._point, gradient, scale)
            indices, values = gradient.take(self._frozen)
            self._buffer = gradient
            return value, indices, values

        return retry_on_oom(blocks, attempt)


def _sum_of_sparse(parts: Sequence[tuple[float, Array, Array]]) -> tuple[float, Array, Array]:
    """Adds up the results of several processes, each a value, indices, and the gradient at those."""
    values, indices, gradients = zip(*parts, strict=True)
    union, inverse = np.unique(np.concatenate(list(map(to_host, indices))), return_inverse=True)
    return (
        sum(values),
        union,
        np.bincount(inverse, np.concatenate(list(map(to_host, gradients)))).astype(gradients[0].dtype),
    )
