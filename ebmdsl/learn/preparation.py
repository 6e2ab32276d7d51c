"""Checks and passes over the data before training: the validation split, the labels, and sparse parameters' entries.

A *sparse* parameter stores only the entries that the training data reads. `point` holds the parameters' values. The
data lies in *shards*, which are cut into *blocks* of samples; `run_job` calls a function on each process's shards. A
loss's queries are over "truth" (the given labels), "wrong" (the other answers) or "all".
"""

import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from ebmdsl.backends.arrays import sent_to
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.compiler.semantics.gradient_flow import has_gradient
from ebmdsl.data.distinct import union
from ebmdsl.errors import DataError, ImpossibleError, NumericError, UsageError, warn
from ebmdsl.inference.plan import Plan
from ebmdsl.learn.corpus import Corpus, Samples
from ebmdsl.learn.settings import TrainingTask
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.device_memory import each_block
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import Parameters, ParameterValues
from ebmdsl.runtime.prepared import Prepared
from ebmdsl.runtime.sparse import EntryCollector
from ebmdsl.runtime.sparse_reads import collect_sparse_reads

# A mean change in the loss that float32's rounding can explain, on samples of thousands of elements.
_ROUNDING = 1e-3


def require_samples(count: int, prefix: str) -> None:
    """Raises a DataError if there are no samples. `prefix` names the data in the message."""
    if not count:
        raise DataError(f"{prefix}there are no samples to train on")


def split_indices(count: int, prefix: str, share: float, seed: int) -> tuple[Array, Array]:
    """Splits `count` samples at random, and returns the sorted indices of those to train on and those to validate on.

    The latter are the fraction `share`. Raises a UsageError if that is not between 0 and 1, or there is only one
    sample.
    """
    require_samples(count, prefix)
    if not 0 < share < 1:
        raise UsageError(f"the share to hold out is between 0 and 1, such as 0.2; not {share}")
    if count < 2:
        raise UsageError("there is only one sample, so none can be held out")
    held = min(max(round(share * count), 1), count - 1)
    order = np.random.default_rng(seed).permutation(count)
    return np.sort(order[held:]), np.sort(order[:held])


def require_gradient(task: TrainingTask, frozen: Sequence[str]) -> None:
    """Raises a UsageError if the loss's formula gives all the parameters that are not frozen the gradient 0."""
    task.loss.require_gradient()
    if not has_gradient(task.graph, task.formula, _free_parameters(task, frozen)):
        why = f"no factor passes one to a parameter{' that is not frozen' if frozen else ''}"
        raise UsageError(f"the gradient of the loss {task.loss.text} is always 0, since {why}")


def _free_parameters(task: TrainingTask, frozen: Sequence[str]) -> list[str]:
    return [parameter.name for parameter in task.graph.schema.parameters if parameter.name not in frozen]


def require_labels(
    data: Corpus, task: TrainingTask, objective: Objective, point: ParameterValues, frozen: Sequence[str]
) -> None:
    """Raises a DataError if the data has no labels and the loss needs them. Warns of an output without any."""
    census, queries = data.census, task.loss.queries
    if all(query.over == "all" for query in queries) and not task.formula.costs:
        return
    if census.lacks_labels and (
        any(query.over == "wrong" for query in queries)
        or not has_gradient(task.graph, task.formula, _free_parameters(task, frozen), has_labels=False)
        or _loss_is_constant(data, objective, point)
    ):
        names = " or ".join(field.name for field in task.graph.schema.with_role("output"))
        problem = f"no sample gives {names}, and without labels the loss {task.loss.text} teaches nothing"
        raise DataError(f"{data.prefix}there are no labels to train on: {problem}{census.unread_hint}")
    # Data that has nothing but the inputs is plainly meant for training without labels.
    if census.unlabelled_outputs and (census.unread or not census.lacks_labels):
        warn(f"{data.prefix}{census.unlabelled_outputs}, which training therefore takes as latent{census.unread_hint}")


def _loss_is_constant(data: Corpus, objective: Objective, point: ParameterValues) -> bool:
    """Whether no sample's loss moves with the parameters, as in a model that is normalised over its outputs alone."""
    vector = point.vector()
    noise = sent_to(vector, np.random.default_rng(0).normal(0, 0.5, len(vector)).astype(vector.dtype))
    try:
        here, there = (data.weighted_losses(objective, values) for values in (point, point.at(vector + noise)))
    except NumericError:  # so the loss does depend on them
        return False
    return bool(np.abs(here - there).sum() <= _ROUNDING * data.census.weight)


def add_sparse_entries(
    params: Parameters, data: Samples, kernels: Kernels, seed: int, frozen: Sequence[str] = ()
) -> None:
    """Adds to each sparse parameter the entries that the data reads. A frozen one gets them only if it is empty."""
    parts = data.run_job(functools.partial(_entries_read, params.point(kernels)))
    for name in parts[0]:
        if name not in frozen or not params.stored(name)[1].size:
            params.add_entries(name, [keys for part in parts for keys in part[name]], seed)


def _entries_read(point: ParameterValues, shards: Iterable[Prepared], threads: int) -> dict[str, list[Array]]:
    collector = EntryCollector(point.patterns)
    for shard in shards:
        each_block(lambda block: collect_sparse_reads(block, point, collector), shard.blocks, threads)
        for keys in collector.keys.values():
            # Merge duplicates now and then, so that memory grows with the distinct entries and not with the data.
            if len(keys) > 1 and sum(map(len, keys[1:])) > len(keys[0]):
                keys[:] = [union(keys)]
    return collector.keys


def require_possible_labels(data: Samples, point: ParameterValues) -> None:
    """Raises an ImpossibleError that names a sample whose labels have infinite energy, if there is one."""
    data.run_job(functools.partial(_check_labels, point))


def _check_labels(point: ParameterValues, shards: Iterable[Prepared], threads: int) -> None:
    def check(block: Block) -> None:
        problem = block.quick_energy(point, beta=1)  # only inf matters, so near ties need no more digits
        if not problem.may_forbid:
            return
        try:
            problem.require_possible(problem.solver.reduce("truth", math.inf), "truth")
        except ImpossibleError as error:
            hint = ". To leave such samples out, give --skip-impossible, or skip_impossible=True"
            raise ImpossibleError(f"{error}{hint if block.plan.may_lack_answers else ''}") from None

    for shard in shards:
        each_block(check, shard.blocks, threads)


def possible_indices(data: Corpus, point: ParameterValues) -> Array | None:
    """The indices of the samples whose labels have finite energy, with a warning about the others.

    Returns None if that is all the samples, or none of them; training then reports the first.
    """
    is_forbidden = data.per_sample(functools.partial(_are_forbidden, point))
    if is_forbidden.all() or not is_forbidden.any():
        return None
    first = data.where(int(is_forbidden.argmax()))
    warn(f"skipping {is_forbidden.sum()} of {data.count} samples, whose labels are forbidden; the first is {first}")
    return np.flatnonzero(~is_forbidden)


def reachable_indices(data: Corpus, plan: Plan) -> Array | None:
    """The same for labels that are sound but beyond the structure, as crossing arcs are for a projective tree."""
    if plan.why_unreachable is None:
        return None
    is_unreachable = data.per_sample(_are_unreachable)
    if is_unreachable.all() or not is_unreachable.any():
        return None
    first = data.where(int(is_unreachable.argmax()))
    warn(f"skipping {is_unreachable.sum()} of {data.count} samples, {plan.why_unreachable}; the first is {first}")
    return np.flatnonzero(~is_unreachable)


def _are_unreachable(shard: Prepared, threads: int) -> Array:
    parts = [block.plan.has_unreachable_labels(block.batch) for block in shard.blocks]
    return np.concatenate([np.zeros(0, bool), *parts])


def _are_forbidden(point: ParameterValues, shard: Prepared, threads: int) -> Array:
    parts = each_block(
        lambda block: block.energy(point, beta=1).solver.reduce("truth", math.inf).values, shard.blocks, threads
    )
    return np.asarray(np.concatenate(parts) == np.inf)
