"""Cuts a sweep over the variables of some factor graphs into CUDA launches.

A *stage* is a set of one sample's variables that may be visited at once, such as one colour of a graph colouring.
A sample's stages must run in order. A stage is *wide* if it is worth a launch of its own, with many blocks.
"""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.cuda.sweep_source import MOST_THREADS, threads_for

# A launch from Python takes about as long as a block needs for a stage of this many threads' work.
WIDEST_STAGE = 4 * MOST_THREADS
# For a wide stage: the threads in a block, and about the most blocks for each multiprocessor.
_SPREAD_THREADS, _MOST_BLOCKS_A_PROCESSOR = 128, 64


@dataclass(frozen=True)
class Launch:
    """One launch, which visits a run of stages."""

    blocks: int
    threads: int
    # The arguments for SCHEDULE_PARAMETERS of sweep_graph.cuh: each sample's first stage, each stage's first variable,
    # the first and the end of the stages to visit, and the blocks for each sample.
    schedule: tuple[Any, ...]


def stable_order(keys: Array) -> Array:
    """A stable argsort of non-negative integers. NumPy sorts narrow types by radix, several times as fast."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def starts_of(lengths: Array) -> Array:
    """Where each of some lists that lie end to end starts, and then where the last ends."""
    return np.concatenate([np.zeros(1, np.int64), np.cumsum(lengths, dtype=np.int64)])


class Stages:
    """The stages of a batch. `segment_ids` has each variable's sample, and `stages` its stage, from 0 in a sample."""

    def __init__(self, samples: int, segment_ids: Array, stages: Array) -> None:
        depths = np.zeros(samples, np.int64)
        np.maximum.at(depths, segment_ids, stages.astype(np.int64) + 1)
        self._first_stages = starts_of(depths)  # [samples + 1]
        self._numbers = self._first_stages[segment_ids] + stages  # each variable's stage, across the batch
        sizes = np.bincount(self._numbers)
        self._starts = starts_of(sizes).astype(np.int32)  # each stage's range of `order()`
        self.widths = np.zeros(depths.max(initial=0), np.int64)  # the most variables of any sample in each stage
        np.maximum.at(self.widths, np.arange(len(sizes)) - np.repeat(self._first_stages[:-1], depths), sizes)

    def order(self) -> Array:
        """The variables, sorted by sample and then by stage."""
        return stable_order(self._numbers)

    def launches(self, team: int) -> list[Launch]:
        """The launches of one sweep, in order, where `team` threads visit a variable.

        Consecutive narrow stages take one launch, in which a block has a sample and waits between stages. A wide stage
        is spread over the device, unless the samples fill that anyway.
        """
        device, samples, threads = the_device(), len(self._first_stages) - 1, self.widths * team
        arrays = (device.fixed(self._first_stages, np.int64), device.fixed(self._starts, np.int32))
        is_wide = (len(threads) == 1) | ((threads > WIDEST_STAGE) & (samples < device.processors))
        cuts = sorted({0, len(threads), *np.flatnonzero(is_wide).tolist(), *(np.flatnonzero(is_wide) + 1).tolist()})
        launches = []
        for first, end in itertools.pairwise(cuts):
            most = int(threads[first:end].max())
            block, blocks = threads_for(most), 1
            if is_wide[first]:
                block = threads_for(most, _SPREAD_THREADS)
                blocks = min(-(-most // block), -(-_MOST_BLOCKS_A_PROCESSOR * device.processors // samples))
            launches.append(Launch(samples * blocks, block, (*arrays, *map(np.int32, (first, end, blocks)))))
        return launches
