"""Shares the buckets of bucket elimination among CUDA threads, and their levels among launches.

A *level* is the buckets at one depth of the junction trees, which do not wait for each other. It is *wide* if it has
too much work for one block in some sample. A *chunk* is one thread's work on CHUNK values of a bucket's variable.

A *step* is some buckets of one level, which run side by side. A *track* is some steps, from the root down. A *stage*
is a launch: either one wide level of all samples, which is one step for many blocks; or a stretch of narrow levels,
with a track and a block for each sample, and a barrier after each step.
"""

from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.cuda.device import WARP
from ebmdsl.backends.interface import Array

CHUNK = 4  # the values of a variable that a thread holds at once
MOST_THREADS = 512  # in a block
# An estimate of the chunks that a block gets through in the time that a launch from Python takes.
_MOST_NARROW_CHUNKS = 32 * MOST_THREADS
_MOST_LEVELS_A_STAGE = 1024  # so that a time limit is noticed


@dataclass(frozen=True)
class Stage:
    """One launch, which runs `tracks` tracks from `first_track` on."""

    first_track: int
    tracks: int
    is_wide: bool  # it is one wide level, with a single track
    threads: int  # the threads that its steps have work for, on average
    buckets: int  # the buckets in its steps, on average


@dataclass(frozen=True)
class Levels:
    """The buckets of a batch, arranged in steps, tracks and stages."""

    order: Array  # [buckets]: their numbers, step by step
    first_threads: Array  # [buckets + 1]: the sum of the threads of all earlier buckets in that order
    steps: Array  # [steps + 1]: each one's first bucket
    tracks: Array  # [tracks + 1]: each one's first step
    stages: list[Stage]  # from the roots down


def next_power_of_two(numbers: Array | int) -> Array:
    """The smallest power of two that is at least each number."""
    return np.asarray(1 << np.frexp(np.maximum(numbers, 1) - 1)[1].astype(np.int64))


def lanes_for(values: Array | int) -> Array:
    """The lanes of a warp that it takes to hold all values of a variable at once."""
    return np.asarray(np.minimum(next_power_of_two(-(-values // CHUNK)), WARP))


def threads_for(sizes: Array, values: Array) -> tuple[Array, Array]:
    """For each bucket, the lanes that share one entry of its message, and its threads: whole warps, or a power of two.

    `sizes` [buckets] counts the entries of each message, and `values` those of each bucket's variable.
    A large message keeps a block busy without sharing, and then neighbouring lanes read neighbouring entries.
    """
    lanes = np.minimum(lanes_for(values), np.maximum(MOST_THREADS // next_power_of_two(sizes), 1))
    needed = sizes * lanes
    return lanes, np.where(needed < WARP, next_power_of_two(needed), -(-needed // WARP) * WARP)


def arrange(depths: Array, samples: Array, threads: Array, chunks: Array) -> Levels:
    """Arranges buckets for launching, given each one's depth, sample, threads, and work in `chunks`."""
    level_count = int(depths.max()) + 1
    sample_levels, members = np.unique(samples * level_count + depths, return_inverse=True)
    is_wide = np.zeros(level_count, bool)
    is_wide[sample_levels[np.bincount(members, chunks) > _MOST_NARROW_CHUNKS] % level_count] = True
    opens_stage = is_wide | np.roll(is_wide, 1) | (np.arange(level_count) % _MOST_LEVELS_A_STAGE == 0)
    stage_of, track_of = opens_stage.cumsum()[depths], np.where(is_wide[depths], 0, samples)
    # With the largest first, a bucket's threads fill whole warps or lie within one.
    order = np.lexsort((-threads, depths, track_of, stage_of))
    new_stage, new_sample, new_level = (np.diff(key[order], prepend=-1) != 0 for key in (stage_of, track_of, depths))
    new_track = new_stage | new_sample
    steps = _starts_of(new_track | new_level)
    tracks = _starts_of(new_track[steps[:-1]])
    first_tracks = _starts_of(new_stage[steps[tracks[:-1]]])
    first_threads = ops.starts(threads[order])

    step_counts, first_buckets = np.diff(tracks[first_tracks]), steps[tracks[first_tracks]]
    means = (-(-np.diff(totals) // step_counts) for totals in (first_threads[first_buckets], first_buckets))
    columns = (first_tracks[:-1], np.diff(first_tracks), is_wide[opens_stage], *means)
    stages = [Stage(*row) for row in zip(*(column.tolist() for column in columns), strict=True)]
    return Levels(order, first_threads, steps, tracks, stages)


def _starts_of(is_first: Array) -> Array:
    """The indices at which `is_first` is true, and then its length."""
    return np.append(np.flatnonzero(is_first), len(is_first)).astype(np.int64)
