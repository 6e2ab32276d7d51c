"""What comes before the first step: holding data out, checking the labels, and finding sparse entries."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ebmdsl.errors import DataError, ImpossibleError, UsageError, warn
from ebmdsl.kernels.interface import Kernels
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.dataset import Dataset
from ebmdsl.runtime.parameters import Parameters, Point
from ebmdsl.runtime.prepared import Prepared
from ebmdsl.runtime.program import Loss
from ebmdsl.runtime.room import Blocks, each_block
from ebmdsl.runtime.sparse import EntryCollector


def split(dataset: Dataset, valid: Any, read: Callable[[Any], Dataset], seed: int) -> tuple[Dataset, Dataset | None]:
    """The samples to train on, and those to validate on. `valid` is data, a share to hold out, or None."""
    if not len(dataset):
        raise DataError(f"{dataset.origin.prefix}there are no samples to train on")
    if not isinstance(valid, int | float):
        return dataset, None if valid is None else read(valid)
    share = valid
    if not 0 < share < 1:
        raise UsageError(f"the share to hold out is between 0 and 1, such as 0.2; not {share}")
    if len(dataset) < 2:
        raise UsageError("there is only one sample, so none can be held out")
    count = min(max(round(share * len(dataset)), 1), len(dataset) - 1)
    order = np.random.default_rng(seed).permutation(len(dataset))
    return dataset[np.sort(order[count:])], dataset[np.sort(order[:count])]


def require_labels(prepared: Prepared, loss: Loss) -> None:
    if prepared.unknown_labels:
        raise DataError(f"{prepared.unknown_labels}; compile a new model to learn it")
    if prepared.lacks_labels and any(query.over != "all" for query in loss.queries):
        names = " or ".join(field.name for field in prepared.outputs)
        raise DataError(f"{prepared.batch.data.origin.prefix}there are no labels to train on: no sample gives {names}")


def add_sparse_entries(
    params: Parameters, blocks: Blocks, kernels: Kernels, threads: int, seed: int, frozen: Sequence[str] = ()
) -> None:
    point = params.point(kernels)
    collector = EntryCollector(point.patterns)
    each_block(lambda block: block.note_sparse_reads(point, collector), blocks, threads)
    for name, keys in collector.keys.items():
        if name not in frozen or not params.stored(name)[1].size:
            params.add_entries(name, keys, seed)


def require_possible_labels(blocks: Blocks, point: Point, threads: int) -> None:
    def check(block: Block) -> None:
        problem = block.energy(point)
        try:
            problem.require_possible(problem.solver.reduce("truth", math.inf), "truth")
        except ImpossibleError as error:
            hint = ". To leave such samples out, give --skip-impossible, or skip_impossible=True"
            raise ImpossibleError(f"{error}{hint * bool(block.program.lattice)}") from None

    each_block(check, blocks, threads)


def possible_part(dataset: Dataset, blocks: Blocks, point: Point, threads: int) -> Dataset:
    """Without the samples whose labels are forbidden, of which it warns. If all are, the check will name one."""
    parts = each_block(lambda block: block.energy(point).solver.reduce("truth", math.inf).values, blocks, threads)
    is_lost = np.concatenate(parts) == np.inf
    if is_lost.all() or not is_lost.any():
        return dataset
    first = dataset.where(int(is_lost.argmax()))
    warn(f"skipping {is_lost.sum()} of {len(dataset)} samples, whose labels are forbidden; the first is {first}")
    return dataset[np.flatnonzero(~is_lost)]
