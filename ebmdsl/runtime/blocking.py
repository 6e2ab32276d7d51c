"""Cutting a batch into blocks that fit in a core's cache, and that share the work evenly among the threads.

A *block* is a run of consecutive samples that are solved together. Its size is an estimate of the bytes of its largest
table of energies. The inference *plan* adjusts the cut by a `BlockPolicy`. `most_values` caps a variable's number of
values, where importance sampling draws only so many; otherwise it is inf.
"""

import dataclasses
import itertools
import math

import numpy as np

from ebmdsl.backends.interface import Array, padded_width
from ebmdsl.data.batch import Batch
from ebmdsl.inference.layout import widths_in
from ebmdsl.inference.plan import BlockPolicy, Plan
from ebmdsl.program.program import Program
from ebmdsl.runtime import residency
from ebmdsl.runtime.block import Block

# A plan's `BlockPolicy` scales these two sizes.
# Large enough that Python's share of the time is small, and small enough for a core's cache.
_BLOCK_BYTES = 1 << 21
# A block makes passes over the parameters and their gradients, so it may be as large as they are, up to this.
_LARGEST_BLOCK_BYTES = 1 << 26
# With less work than this, a thread loses more in waiting for the GIL than it gains.
_THREAD_BYTES = 1 << 19
# A minibatch of a neural net joins up to this many blocks into one. Each block makes passes over all the weights, which
# cost more than a larger block's cache misses.
_NET_BLOCKS_JOINED = 4


def split_into_blocks(plan: Plan, batch: Batch, threads: int) -> list[Block]:
    """Blocks that serve any query. Each thread that has enough to do gets about the same number."""
    return _split(plan, batch, threads, _policy(plan, batch, math.inf), math.inf) if batch.count else []


def step_blocks(plan: Plan, batch: Batch, threads: int) -> list[Block]:
    """The blocks of one step of stochastic training, which serve only a loss."""
    if not batch.count:
        return []
    most_values = plan.options.candidates + 1 if plan.options.candidates else math.inf
    policy = _policy(plan, batch, most_values)
    threads = threads if policy.threads_share_a_minibatch else 1
    blocks = _split(plan, batch, threads, policy, most_values)
    count = threads * math.ceil(len(blocks) / (_NET_BLOCKS_JOINED * threads))
    if count >= len(blocks) or not plan.program.schema.has_nets or batch.is_on_device:
        return blocks
    starts = list(itertools.accumulate((block.batch.count for block in blocks), initial=0))
    cuts = [starts[len(blocks) * number // count] for number in range(count + 1)]
    return [Block(plan, batch[slice(*pair)]) for pair in itertools.pairwise(cuts)]


def table_bytes(program: Program, batch: Batch) -> int:
    """An estimate of the size of a batch's largest table, which stands for the work of evaluating it."""
    return int(_table_bytes(program, batch, math.inf).sum()) if batch.count else 0


def _policy(plan: Plan, batch: Batch, most_values: float) -> BlockPolicy:
    widths = {name: int(min(width, most_values)) for name, width in widths_in(batch).items()}
    return plan.refined(widths).block_policy(widths)


def _split(plan: Plan, batch: Batch, threads: int, policy: BlockPolicy, most_values: float) -> list[Block]:
    # Cumulative bytes by sample. A plan for real variables holds its tables at `policy.points` values at once.
    ends = np.cumsum(_table_bytes(plan.program, batch, most_values)) * policy.points
    if (workspace := plan.workspace_bytes(batch)) is not None:
        ends = ends + np.cumsum(workspace)
    shares = int(min(threads, max(1, ends[-1] // (_THREAD_BYTES * policy.thread_scale))))  # threads worth using
    block_bytes = residency.device_block_bytes() if batch.is_on_device else _BLOCK_BYTES * policy.block_scale
    block_bytes = max(block_bytes, min(_parameter_bytes(plan.program, batch), _LARGEST_BLOCK_BYTES))
    count = shares * math.ceil(ends[-1] / (block_bytes * shares))
    if count == 1:
        return [Block(plan, dataclasses.replace(batch, threads=threads) if policy.threads_share_a_block else batch)]
    cuts = np.searchsorted(ends, np.linspace(0, ends[-1], min(count, batch.count) + 1)[1:-1], "right")
    bounds = sorted({0, *cuts.tolist(), batch.count})
    batch = dataclasses.replace(batch, threads=max(1, threads // (len(bounds) - 1)))
    return [Block(plan, batch[slice(start, stop)]) for start, stop in itertools.pairwise(bounds)]


def _parameter_bytes(program: Program, batch: Batch) -> int:
    return (
        sum(math.prod(map(batch.vocabulary.extent, shape)) for shape in program.parameter_shapes) * batch.dtype.itemsize
    )


def _table_bytes(program: Program, batch: Batch, most_values: float) -> Array:
    """For each sample, an estimate of its largest array: the most rows that it has, times the bytes of the widest.

    `program.loops` has the extents of the loops that make rows, and `program.widest` the shapes that a row may have.
    """
    data = batch.data

    def extent(name: int | str) -> int:
        return int(data.sizes[str(name)].max()) if name in data.sizes else batch.vocabulary.extent(name)

    shapes = program.widest_fused if batch.is_fused else program.widest
    widths = (math.prod(int(min(extent(name), most_values)) for name in shape) for shape in shapes)
    width = padded_width(max(widths, default=1), batch.dtype)
    rows = np.ones(batch.count, np.int64)
    for field in program.schema.fields:
        rows = np.maximum(rows, data.counts(field.shape if field.role in ("output", "latent") else field.outer))
    for loops in program.loops:
        rows = np.maximum(rows, data.counts([name if name in data.sizes else extent(name) for name in loops]))
    return rows * (width * batch.dtype.itemsize)
