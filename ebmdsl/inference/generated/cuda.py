"""Running a generated recurrence on a GPU; `RecurrenceKernels` documents the functions."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.c_source import with_headers
from ebmdsl.backends.cuda.device import WARP, the_device
from ebmdsl.backends.cuda.loops import NVRTC_OPTIONS
from ebmdsl.backends.interface import Array
from ebmdsl.inference.generated.interface import Job, Outside, Traced, UnservedError
from ebmdsl.program.recurrence import FILES, Recurrence

_MOST_THREADS = 256  # in a block; mirrors loops.cuh
_MOST_ENTRIES = 2.0**44


@functools.lru_cache(256)
def recurrence_source(recurrence: Recurrence, semiring: str, dtype: np.dtype[Any]) -> str:
    """The whole CUDA of a recurrence."""
    text = f'{recurrence.read(FILES["threads"])}\n#include "driver.cuh"\n'
    return semiring + with_headers(dtype, text, "inference/generated")


class _Solved:
    """A job after its inside pass, whose states stay on the device."""

    def __init__(self, job: Job, has_all_rows: bool) -> None:
        sizes, device = job.sizes, the_device()
        if any(is_empty and x is not None for is_empty, x in zip(sizes.has_empty_part, job.operands, strict=True)):
            raise UnservedError  # a read that is hoisted out of an empty loop would have no entry to take
        self._job, self._source = job, recurrence_source(sizes.recurrence, job.semiring, job.dtype)
        self.count, widest = len(sizes.numbers), max(int(lengths.max()) for lengths in sizes.space.measure.axes)
        # A power of two, for the reduction over a block.
        self._threads = min(max(1 << (max(widest, 1) - 1).bit_length(), WARP), _MOST_THREADS)
        given = np.int64(self.count), device.put(sizes.numbers, np.int64)
        lengths = device.cupy.empty(self.count, np.float64)
        self._launch("measure", -(-self.count // self._threads), *given, np.int64(has_all_rows), lengths)
        if (lengths := to_host(lengths)).sum() > _MOST_ENTRIES:
            raise MemoryError
        bounds = ops.starts(lengths.astype(np.int64))
        self.workspace = device.cupy.empty(int(bounds[-1]), job.dtype)
        self._arguments = [
            *job.operands,
            *given,
            device.put(sizes.firsts, np.int64),
            np.float64(job.beta),
            *(None if counts is None else device.put(counts, np.float64) for counts in (job.agreed, job.unerring)),
            np.int64(has_all_rows),
            self.workspace,
            device.put(bounds, np.int64),
        ]
        self.values = device.cupy.empty(self.count, np.float64)
        self.run("inside", self.values)

    def _launch(self, kernel: str, blocks: int, *arguments: Any) -> None:
        the_device().launch(
            self._source, f"recurrence_{kernel}", blocks, self._threads, *arguments, options=NVRTC_OPTIONS
        )

    def run(self, kernel: str, *arguments: Any) -> None:
        """Launches a kernel with a block for each sample."""
        self._launch(kernel, self.count, *self._arguments, *arguments)


def inside(job: Job, differentiable: bool) -> tuple[Array, Outside]:
    """The inside pass."""
    solved, sizes, device = _Solved(job, differentiable), job.sizes, the_device()

    def outside(weights: Array, wanted: Sequence[bool], wants_states: bool) -> tuple[list[Array | None], Array | None]:
        zeros, kinds = device.cupy.zeros, zip(wanted, sizes.is_shared, sizes.totals, strict=True)
        found = [
            zeros(size, np.float64 if shared else job.dtype) if is_wanted else None for is_wanted, shared, size in kinds
        ]
        states = zeros(int(sizes.states.sum()), job.dtype) if wants_states else None
        marginals, firsts = zeros(solved.workspace.size, job.dtype), device.put(ops.firsts(sizes.states), np.int64)
        pairs = [
            (None, array) if shared else (array, None) for array, shared in zip(found, sizes.is_shared, strict=True)
        ]
        solved.run("outside", device.put(weights, np.float64), marginals, *itertools.chain(*pairs), states, firsts)
        return found, states

    return to_host(solved.values), outside


def trace(job: Job, seeds: Array, starts: Array) -> Traced:
    """The way back."""
    solved, device = _Solved(job, True), the_device()
    records = device.cupy.empty((int(starts[-1]), job.record_width), np.int32)
    lengths, energies = (device.cupy.empty(seeds.shape, dtype) for dtype in (np.int64, np.float64))
    slots = np.int64(seeds.shape[1]), device.put(seeds, np.uint64), device.put(starts, np.int64)
    solved.run("trace", solved.values, *slots, records, lengths, energies)
    return Traced(*map(to_host, (solved.values, energies, lengths, records)))


def search(job: Job, seeds: Array, starts: Array) -> Traced:
    """The search is serial, so the host runs it on the listed arcs."""
    raise UnservedError
