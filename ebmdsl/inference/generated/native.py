"""Running a generated recurrence in C; `RecurrenceKernels` documents the functions."""

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.c_calls import DOUBLE, INT64, POINTERS, REAL, Function, In, Library, Out, PointerTable, Struct
from ebmdsl.backends.c_source import specialised, with_headers
from ebmdsl.backends.interface import Array
from ebmdsl.backends.loops import build_generated
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.backends.threads import run_each
from ebmdsl.errors import UnbuiltError
from ebmdsl.inference.generated.interface import Job, Outside, Traced, UnservedError
from ebmdsl.inference.generated.operands import Sizes, useful_threads
from ebmdsl.program.recurrence import FILES, Recurrence

_JOB = Struct(
    "Job",
    samples=INT64,
    count=INT64,
    order=In(np.int64),
    numbers=In(np.int64),
    firsts=In(np.int64),
    operands=POINTERS,
    beta=DOUBLE,
    agreed=In(np.float64, optional=True),
    kept=Out(REAL, optional=True),
    kept_size=INT64,
    unerring=In(np.float64, optional=True),
    values=Out(np.float64, optional=True),
)
_SLOTS = Struct(
    "Slots",
    ranks=INT64,
    seeds=In(np.uint64),
    starts=In(np.int64),
    records=Out(np.int32),
    lengths=Out(np.int64),
    values=Out(np.float64),
    energies=Out(np.float64),
)
_INSIDE = Function("ebm_inside", job=_JOB, values=Out(np.float64))
_OUTSIDE = Function(
    "ebm_outside",
    job=_JOB,
    weights=In(np.float64),
    gradients=POINTERS,
    states=Out(REAL, optional=True),
    state_firsts=In(np.int64, optional=True),
)
_TRACE = Function("ebm_trace", job=_JOB, slots=_SLOTS)
_SEARCH = Function("ebm_search", job=_JOB, slots=_SLOTS)
_KEPT_SIZE = Function("ebm_kept_size", job=_JOB, size=Out(np.int64))
_GROUP_LANES = Function(
    "ebm_group_lanes",
    count=INT64,
    rank=INT64,
    row_axis=INT64,
    axes=In(np.int64),
    states=In(np.int64),
    order=Out(np.int64),
    together=Out(np.int64),
)


def recurrence_source(generated: str, semiring: str, dtype: np.dtype[Any]) -> str:
    """The whole C of one form of a recurrence, given its generated text."""
    return semiring + with_headers(dtype, f'{generated}\n#include "driver.h"\n', "inference/generated")


def _build(source: str) -> ctypes.CDLL:
    try:
        return build_generated(source)
    except UnbuiltError:
        raise UnservedError from None


@functools.lru_cache(256)
def _library(recurrence: Recurrence, form: str, semiring: str, dtype: np.dtype[Any]) -> Library:
    source = functools.cache(lambda: recurrence_source(recurrence.read(FILES[form]), semiring, dtype))
    return Library(source, dtype, _build, [[_TRACE], [_OUTSIDE], [_SEARCH]])


def pass_address(recurrence: Recurrence, form: str, semiring: str, dtype: np.dtype[Any], number: int) -> int:
    """The address of an entry point, by its number in assembly.h. Raises `UnservedError`."""
    return _library(recurrence, form, semiring, dtype).address((_INSIDE, _OUTSIDE, _TRACE, _KEPT_SIZE)[number])


@functools.cache
def _pointer_table(totals: tuple[bool, ...], dtype: np.dtype[Any]) -> PointerTable:
    """For some arrays of reals, of which the `totals` are in float64."""
    return PointerTable(
        "the operands", [In(np.float64 if is_total else REAL, optional=True) for is_total in totals], dtype
    )


_GROUPING = Library(lambda: specialised(FLOAT64, "inference/generated/lane_groups.h"), FLOAT64, _build)


def _grouping(sizes: Sizes, keeps_all_rows: bool) -> tuple[str, list[Array]]:
    """The form of the recurrence to run, and the *run* of samples that each thread takes."""
    space, key = sizes.space, (_grouping, keeps_all_rows)
    if key not in sizes.cache:
        count, order, together = space.batch.count, np.arange(space.batch.count), np.ones(1, np.int64)
        if sizes.may_share_lanes and count > 1:
            axes, states = np.array(sizes.held_axes, np.int64), sizes.held_states.astype(np.int64)
            striped = None if keeps_all_rows or sizes.sequences is not None else sizes.recurrence.striped_axis
            row_axis = len(axes) if striped is None else striped
            _GROUPING.call(_GROUP_LANES, count, len(axes), row_axis, axes, states, order, together)
        groups = np.arange(count) // together
        threads = useful_threads(sizes.recurrence, space.batch, int(groups[-1]) + 1)
        runs = [order[groups % threads == thread] for thread in range(threads)]
        sizes.cache[key] = "samples" if together[0] > 1 else "waves", runs
    return sizes.cache[key]  # type: ignore[no-any-return]


class _Call:
    """A job, packed for each thread's run of samples."""

    def __init__(self, job: Job, keeps_all_rows: bool) -> None:
        self._job, (self.form, self._orders) = job, _grouping(job.sizes, keeps_all_rows)
        self.library = _library(job.sizes.recurrence, self.form, job.semiring, job.dtype)
        self._operands = _pointer_table((False,) * len(job.operands), job.dtype).pack(job.operands)
        self.keep([0] * len(self._orders))

    def keep(self, kept_sizes: Sequence[int]) -> None:
        """Gives each run memory for so many numbers, in which its states outlast a pass."""
        job, sizes = self._job, self._job.sizes
        self.runs = [
            self.library.pack(
                _JOB,
                samples=len(sizes.numbers),
                count=len(order),
                order=order,
                numbers=sizes.numbers,
                firsts=sizes.firsts,
                operands=np.frombuffer(self._operands, np.uint8).ctypes.data,
                beta=job.beta,
                agreed=job.agreed,
                kept=np.empty(kept_size, job.dtype) if kept_size else None,
                kept_size=kept_size,
                unerring=job.unerring,
                values=None,
            )
            for order, kept_size in zip(self._orders, kept_sizes, strict=True)
        ]

    def run(self, function: Function, arguments: Sequence[Sequence[Any]]) -> None:
        """Calls the function for each run, with that run's further arguments."""
        calls = [(run, *own) for run, own in zip(self.runs, arguments, strict=True)]
        if len(calls) == 1:
            self.library.call(function, *calls[0])
        else:
            run_each(lambda own: self.library.call(function, *own), calls, len(calls))


def inside(job: Job, differentiable: bool) -> tuple[Array, Outside]:
    """The inside pass."""
    sizes, values, call = job.sizes, np.empty(len(job.sizes.numbers)), _Call(job, differentiable)
    if differentiable:
        call.library.address(_OUTSIDE)  # a failure to build it must come now, while the listed arcs can still take over
        kept_sizes = np.empty((len(call.runs), 1), np.int64)
        for run, size in zip(call.runs, kept_sizes, strict=True):
            call.library.call(_KEPT_SIZE, run, size)
        call.keep(kept_sizes[:, 0].tolist())
    call.run(_INSIDE, [[values]] * len(call.runs))

    def outside(weights: Array, wanted: Sequence[bool], wants_states: bool) -> tuple[list[Array | None], Array | None]:
        kinds = list(zip(wanted, sizes.is_shared, sizes.totals, strict=True))
        own = [
            np.empty(size, job.dtype) if is_wanted and not is_shared else None for is_wanted, is_shared, size in kinds
        ]
        # Each thread has its own sums for the operands that samples share.
        by_run = [
            [
                np.zeros(size) if is_wanted and is_shared else mine
                for (is_wanted, is_shared, size), mine in zip(kinds, own, strict=True)
            ]
            for _ in call.runs
        ]
        states = (np.zeros(sizes.states.sum(), job.dtype), ops.firsts(sizes.states)) if wants_states else (None, None)
        table = _pointer_table(sizes.is_shared, job.dtype)
        call.run(_OUTSIDE, [[weights, table.pack(gradients), *states] for gradients in by_run])
        found = [
            functools.reduce(np.add, parts) if is_wanted and is_shared else parts[0]
            for (is_wanted, is_shared, _), *parts in zip(kinds, *by_run, strict=True)
        ]
        return found, states[0]

    return values, outside


def trace(job: Job, seeds: Array, starts: Array) -> Traced:
    """The way back."""
    return _traced(_TRACE, job, seeds, starts)


def search(job: Job, seeds: Array, starts: Array) -> Traced:
    """The search of search.h."""
    return _traced(_SEARCH, job, seeds, starts)


def _traced(function: Function, job: Job, seeds: Array, starts: Array) -> Traced:
    call = _Call(job, keeps_all_rows=function is _SEARCH)
    records = np.empty((starts[-1], job.record_width), np.int32)
    found = Traced(np.empty(len(seeds)), np.full(seeds.shape, np.inf), np.zeros(seeds.shape, np.int64), records)
    slots = call.library.pack(_SLOTS, ranks=seeds.shape[1], seeds=seeds, starts=starts, **found._asdict())
    call.run(function, [[slots]] * len(call.runs))
    return found
