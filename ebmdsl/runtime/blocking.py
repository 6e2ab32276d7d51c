"""Cutting a batch into blocks that fit in a core's cache, and that share the work evenly among the threads.

A *block* is a run of consecutive samples that are solved together. Its size is an estimate of the bytes of its largest
table of energies. The inference *plan* adjusts the cut by a `BlockPolicy`. `most_values` caps a variable's number of
values, where importance sampling draws only so many; otherwise it is inf.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array, padded_width
from ebmdsl.data.batch import Batch
from ebmdsl.inference.layout import widths_in
from ebmdsl.inference.plan import BlockPolicy, Plan
from ebmdsl.program.program import Loss, Program
from ebmdsl.program.schema import Extent
from ebmdsl.runtime import residency
from ebmdsl.runtime.block import Block

# A plan's `BlockPolicy` scales these two sizes.
# Large enough that Python's share of the time is small, and small enough for a core's cache.
_BLOCK_BYTES = 1 << 21
# A block makes passes over the parameters and their gradients, so it may be as large as they are, up to this. The
# same bounds a block that is enlarged to fill the SIMD lanes.
_LARGEST_BLOCK_BYTES = 1 << 26
# With less work than this, a thread loses more in waiting for the GIL than it gains.
_THREAD_BYTES = 1 << 19
# The NumPy program reads inputs as fast as generated code, but holds the GIL longer, so they count this much less.
_NUMPY_INPUT_DISCOUNT = 8
# A minibatch of a neural net joins up to this many blocks into one. Each block makes passes over all the weights, which
# cost more than a larger block's cache misses.
_NET_BLOCKS_JOINED = 4
# A sample's pass over so many weights of a net takes about as long as one entry of a table does.
_WEIGHTS_AN_ENTRY = 64


def split_into_blocks(plan: Plan, batch: Batch, threads: int, is_for_loss: bool = False) -> list[Block]:
    """Blocks that serve any query. Each thread that has enough to do gets about the same number."""
    if not batch.count:
        return []
    if runs := plan.runs(batch):
        return _blocks_of_runs(split_into_blocks, runs, batch, threads)
    if is_surely_one_block(plan, batch, threads, is_for_loss):
        return [Block(plan, batch)]
    policy = _policy(plan, batch, math.inf)
    if is_for_loss:
        policy = policy._replace(thread_scale=policy.thread_scale * policy.loss_thread_scale)
    return _split(plan, batch, threads, policy, math.inf)


def step_blocks(plan: Plan, batch: Batch, threads: int) -> list[Block]:
    """The blocks of one step of stochastic training, which serve only a loss."""
    if not batch.count:
        return []
    if runs := plan.runs(batch):
        return _blocks_of_runs(step_blocks, runs, batch, threads)
    most_values = plan.options.candidates + 1 if plan.options.candidates else math.inf
    blocks = _split(plan, batch, threads, _policy(plan, batch, most_values), most_values)
    count = threads * math.ceil(len(blocks) / (_NET_BLOCKS_JOINED * threads))
    if count >= len(blocks) or not plan.program.schema.has_nets or batch.is_on_device:
        return blocks
    starts = list(itertools.accumulate((block.batch.count for block in blocks), initial=0))
    cuts = [starts[len(blocks) * number // count] for number in range(count + 1)]
    return [Block(plan, batch[slice(*pair)]) for pair in itertools.pairwise(cuts)]


def step_work(plan: Plan, batch: Batch, loss: Loss, size: int) -> int:
    """An estimate of the work of a gradient on so many of the batch's samples, as bytes of tables."""
    work = _table_bytes(plan, batch, math.inf).sum() + _input_bytes(plan.program, batch)
    if (workspace := plan.workspace_bytes(batch)) is not None:
        work += workspace.sum()
    if plan.program.schema.has_nets:
        work += batch.count * _parameter_bytes(plan.program, batch) // _WEIGHTS_AN_ENTRY
    sweeps = max([1, *(query.steps for query in loss.queries)])
    return int(work * min(size / batch.count, 1) * sweeps)


def _blocks_of_runs(
    split: Callable[[Plan, Batch, int], list[Block]], runs: Sequence[tuple[Plan, slice]], batch: Batch, threads: int
) -> list[Block]:
    """The blocks of runs of samples that different plans serve."""
    return [block for plan, rows in runs for block in split(plan, batch[rows], max(threads // len(runs), 1))]


def table_bytes(plan: Plan, batch: Batch) -> int:
    """An estimate of the size of a batch's largest table, which stands for the work of evaluating it."""
    if batch.count and (runs := plan.runs(batch)):
        return sum(table_bytes(own, batch[rows]) for own, rows in runs)
    if batch.count and (evaluated := plan.evaluated_bytes(batch)) is not None:
        return evaluated
    return int(_table_bytes(plan, batch, math.inf).sum()) if batch.count else 0


class _Sizing(NamedTuple):
    """What decides the size of a block, where that is the same for all data but for its number of rows."""

    policy: BlockPolicy
    row_bytes: int
    shapes: list[tuple[Extent, ...]]  # each counts the rows of some array


def is_surely_one_block(plan: Plan, batch: Batch, threads: int, is_for_loss: bool = True) -> bool:
    """Whether `_split` would leave the batch whole, by a bound that takes a fraction of its time."""
    key = batch.vocabulary, batch.kernels, batch.is_fused
    known_key, sizing = plan.cache.get(_Sizing, (None, None))
    if key != known_key:
        plan.cache[_Sizing] = _, sizing = key, _sizing(plan, batch)
    if sizing is None:
        return False
    longest, rows = {name: sizes.item(sizes.argmax()) for name, sizes in batch.data.sizes.items()}, 1
    for shape in sizing.shapes:
        rows = max(rows, math.prod([longest.get(extent, extent) for extent in shape]))
    size, policy = batch.count * rows * sizing.row_bytes, sizing.policy
    thread_bytes = _THREAD_BYTES * policy.thread_scale * (policy.loss_thread_scale if is_for_loss else 1)
    is_for_one_thread = threads == 1 or size + _input_bytes(plan.program, batch) < 2 * thread_bytes
    return bool(is_for_one_thread and size <= _BLOCK_BYTES * policy.block_scale)


def _sizing(plan: Plan, batch: Batch) -> _Sizing | None:
    program, sizes, policy = plan.program, batch.data.sizes, _policy(plan, batch, math.inf)
    extents = [
        extent for shape in program.widest_fused + program.widest + program.widest_before_points for extent in shape
    ]
    if any(extent in sizes for extent in (*extents, *(field.values for field in program.schema.discrete))):
        return None
    if plan.table_bytes(batch) is not None:
        return None
    if batch.is_on_device or policy.threads_share_a_block or plan.workspace_bytes(batch) is not None:
        return None
    return _Sizing(policy, _row_bytes(program, batch, math.inf, policy.points), _row_shapes(program, batch))


def _policy(plan: Plan, batch: Batch, most_values: float) -> BlockPolicy:
    widths = {name: int(min(width, most_values)) for name, width in widths_in(batch).items()}
    return plan.refined(widths).block_policy(widths)


def _split(plan: Plan, batch: Batch, threads: int, policy: BlockPolicy, most_values: float) -> list[Block]:
    # Cumulative bytes by sample. A plan for real variables holds its tables at `policy.points` values at once.
    ends = np.cumsum(_table_bytes(plan, batch, most_values, policy.points))
    if (workspace := plan.workspace_bytes(batch)) is not None:
        ends = ends + np.cumsum(workspace)
    work = ends[-1] + _input_bytes(plan.program, batch)
    shares = int(min(threads, max(1, work // (_THREAD_BYTES * policy.thread_scale))))  # threads worth using
    if policy.threads_share_a_block and batch.is_fused:  # half the lanes take as long as all
        shares = min(shares, math.ceil(batch.count / policy.lanes))
    block_bytes = residency.device_block_bytes() if batch.is_on_device else _BLOCK_BYTES * policy.block_scale
    full_lanes = policy.lanes * ends[-1] // batch.count
    block_bytes = max(block_bytes, min(max(_parameter_bytes(plan.program, batch), full_lanes), _LARGEST_BLOCK_BYTES))
    count = shares * math.ceil(ends[-1] / (block_bytes * shares))
    if count == 1:
        return [Block(plan, dataclasses.replace(batch, threads=threads) if policy.threads_share_a_block else batch)]
    cuts = np.searchsorted(ends, np.linspace(0, ends[-1], min(count, batch.count) + 1)[1:-1], "right")
    bounds = sorted({0, *cuts.tolist(), batch.count})
    batch = dataclasses.replace(batch, threads=max(1, threads // (len(bounds) - 1)))
    return [Block(plan, batch[slice(start, stop)]) for start, stop in itertools.pairwise(bounds)]


def _input_bytes(program: Program, batch: Batch) -> int:
    """The size of the real inputs, which are most of the work where wide rows make narrow tables, as in a classifier.

    It is 0 for data that serves one query, where making a further block costs about as much as it would save.
    """
    if batch.data.is_transient:
        return 0
    columns = (batch.data.columns[field.name] for field in program.schema.with_role("input") if field.kind == "real")
    discount = 1 if batch.is_fused else _NUMPY_INPUT_DISCOUNT
    return sum(column.size for column in columns) * batch.dtype.itemsize // discount


def _parameter_bytes(program: Program, batch: Batch) -> int:
    return (
        sum(math.prod(map(batch.vocabulary.extent, shape)) for shape in program.parameter_shapes) * batch.dtype.itemsize
    )


def _table_bytes(plan: Plan, batch: Batch, most_values: float, points: int = 1) -> Array:
    """For each sample, an estimate of its largest array: the most rows that it has, times the bytes of the widest."""
    if (planned := plan.table_bytes(batch)) is not None:
        return planned * points
    program = plan.program
    sizes, widest = batch.data.sizes, _row_bytes(program, batch, most_values, points)
    pairwise, found = _pairwise_inputs(program, batch), np.full(batch.count, widest)
    for shape in _row_shapes(program, batch):
        row_bytes = _row_bytes(program, batch, most_values, points, sizes) if shape in pairwise else widest
        found = np.maximum(found, batch.data.counts(shape) * row_bytes)
    return found


def _pairwise_inputs(program: Program, batch: Batch) -> set[tuple[Extent, ...]]:
    """The rows of inputs such as `score[T, T]`, over whose sizes no variable or factor runs together.

    Where a table has an axis as long as a size, as it has for `score[t, y[t]]`, these rows have counted that already.
    """
    inputs = program.schema.with_role("input", "features")
    found = {field.outer for field in inputs if sum(extent in batch.data.sizes for extent in field.outer) > 1}
    return found and found - {*program.loops, *(field.shape for field in program.schema.with_role("output", "latent"))}


def _row_shapes(program: Program, batch: Batch) -> list[tuple[Extent, ...]]:
    """The shapes that count the rows of the fields and of the loops, as numbers and the names of sizes."""
    sizes, fields = batch.data.sizes, program.schema.fields
    shapes = [field.shape if field.role in ("output", "latent") else field.outer for field in fields]
    shapes += [
        tuple(name if name in sizes else batch.vocabulary.extent(name) for name in each) for each in program.loops
    ]
    return list(dict.fromkeys(shapes))


def _row_bytes(program: Program, batch: Batch, most_values: float, points: int, counted: Container[Extent] = ()) -> int:
    """The size of the widest row at so many points, less its `counted` axes. `program.widest` has a row's shapes."""
    sizes = batch.data.sizes

    def extent(name: int | str) -> int:
        if name not in sizes:
            return batch.vocabulary.extent(name)
        return 1 if name in counted else sizes[str(name)].item(sizes[str(name)].argmax())

    def widest(shapes: Iterable[tuple[Extent, ...]]) -> int:
        widths = (math.prod(int(min(extent(name), most_values)) for name in shape) for shape in shapes)
        return padded_width(max(widths, default=1), batch.dtype) * batch.dtype.itemsize

    at_a_point = widest(program.widest_fused if batch.is_fused else program.widest)
    return max(points * at_a_point, widest(program.widest_before_points))
