"""Cuts a sweep over the variables of some factor graphs into the tasks of one CUDA launch.

A *stage* is a set of one sample's variables that may be visited at once, such as one colour of a graph colouring.
A sample's stages must run in order. A *task* is the work of one block: a part of a wide stage, or a run of narrow ones.
The parts of a stage, or one such run, make a *phase*. sweep_schedule.cuh has a task wait for the phases before it.
"""

import functools
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.cuda.device import WARP, block_size, the_device
from ebmdsl.backends.cuda.runs import stable_order
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.sweep_source import MOST_THREADS

# Up to this many threads' work in a stage, one block with barriers is as quick as several that wait for each other.
WIDEST_STAGE = 2 * MOST_THREADS
# Otherwise blocks are small, so that a stage of a few thousand threads still reaches most multiprocessors.
_MOST_TASK_THREADS = 128
_MOST_TASKS_A_PROCESSOR = 64  # in one stage of all samples


@dataclass(frozen=True)
class Schedule:
    """One launch, with a block for each task. The arrays are int32, on the host."""

    threads: int  # in a block
    tasks: Array  # [tasks, 7], as `Task` of sweep_schedule.cuh, sorted by phase
    stage_starts: Array  # [stages + 1]: each one's range of `order`
    order: Array | None  # the variables, by sample and stage; None if that is how they are numbered
    has_waits: bool  # whether any sample has more than one phase


class Stages:
    """The stages of a batch. `segment_ids` has each variable's sample, and `stages` its stage, from 0 in a sample."""

    def __init__(self, samples: int, segment_ids: Array, stages: Array) -> None:
        self.depths = np.zeros(samples, np.int64)  # each sample's number of stages
        np.maximum.at(self.depths, segment_ids, stages.astype(np.int64) + 1)
        self._numbers = ops.starts(self.depths)[segment_ids] + stages  # each variable's stage, across the batch

    @functools.cached_property
    def order(self) -> Array:
        """int32 [variables]: their numbers, sorted by sample and then by stage."""
        return stable_order(self._numbers).astype(np.int32)

    def schedule(self, team: int, is_renumbered: bool = False) -> Schedule:
        """The tasks of one sweep, where `team` threads visit a variable.

        `is_renumbered` says that the kernels know each variable by its position in `order`.
        """
        sizes, samples = np.bincount(self._numbers), len(self.depths)
        processors, work = the_device().processors, sizes * team
        widest, depth = int(work.max(initial=0)), int(self.depths.max(initial=1))
        if widest <= WIDEST_STAGE or (samples >= processors and depth > 1):  # a block for each sample
            threads, most_parts = block_size(widest, MOST_THREADS), 1
        else:
            threads = block_size(int(work.sum()) // (depth * processors), _MOST_TASK_THREADS)
            most_parts = -(-_MOST_TASKS_A_PROCESSOR * processors // samples)
        threads = team if team > WARP else threads
        parts = np.clip(-(-work // threads), 1, most_parts)
        tasks = _tasks(np.repeat(np.arange(samples), self.depths), parts)
        order = None if is_renumbered else self.order
        return Schedule(threads, tasks, ops.starts(sizes).astype(np.int32), order, bool(tasks[:, 5].any()))


def _tasks(stage_samples: Array, stage_parts: Array) -> Array:
    """The rows of `Schedule.tasks`, given each stage's sample and the number of blocks that share it."""
    is_narrow = stage_parts == 1
    starts_phase = np.ones(len(stage_parts), bool)
    starts_phase[1:] = ~(is_narrow[1:] & is_narrow[:-1] & (stage_samples[1:] == stage_samples[:-1]))
    firsts = np.flatnonzero(starts_phase)
    samples, parts = stage_samples[firsts], stage_parts[firsts]
    task_starts = ops.starts(parts)
    first_phases, end_phases = (np.searchsorted(samples, samples, side) for side in ("left", "right"))
    phases = np.repeat(np.arange(len(firsts)), parts)  # of each task
    columns = [
        samples[phases],
        firsts[phases],
        np.append(firsts[1:], len(stage_parts))[phases],
        np.arange(len(phases)) - task_starts[phases],
        parts[phases],
        (task_starts[:-1] - task_starts[first_phases])[phases],
        (task_starts[end_phases] - task_starts[1:])[phases],
    ]
    # The samples advance side by side, so that blocks seldom wait while there is work to do.
    return np.stack(columns, axis=1, dtype=np.int32)[stable_order(phases - first_phases[phases])]
