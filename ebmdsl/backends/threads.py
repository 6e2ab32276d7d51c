"""Running blocks of samples on threads. The kernels and NumPy release the GIL."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.errors import EbmError

Item = TypeVar("Item")
Result = TypeVar("Result")
_LARGEST_RECYCLED_BYTES = 31 << 20  # just under the limit of glibc's dynamic mmap threshold


class _Shared:
    """What all models of one process share. A forked child inherits no threads, so it starts afresh."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.blas_users = 0  # how many callers are inside `single_threaded_blas`
        self.blas_threads: list[tuple[Any, int]] = []  # each library that has been limited, with its own number
        # glibc returns freed memory to the system unless it has seen a larger piece freed. Without this, every
        # block's arrays would be paged in afresh.
        np.empty(_LARGEST_RECYCLED_BYTES, np.uint8)


_shared = functools.cache(_Shared)
_blas = functools.cache(lambda: ThreadpoolController().select(user_api="blas").lib_controllers)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.cache_clear)


def recycle_freed_memory() -> None:
    """Has the C library keep the memory that is freed, for the next block. Running on threads does so too."""
    _shared()


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """Limits BLAS to one thread meanwhile, since its threads would spin on the cores that ours need."""
    shared = _shared()
    with shared.lock:
        if not shared.blas_users:
            shared.blas_threads = [(library, count) for library in _blas() if (count := library.num_threads) != 1]
            for library, _ in shared.blas_threads:
                library.set_num_threads(1)
        shared.blas_users += 1
    try:
        yield
    finally:
        with shared.lock:
            shared.blas_users -= 1
            for library, count in () if shared.blas_users else shared.blas_threads:
                library.set_num_threads(count)


def unlocked_cached_property(method: Callable[[Any], Result]) -> functools.cached_property[Result]:
    """`functools.cached_property` as Python 3.12 has it, for objects that belong to one block.

    In 3.11 all instances share one lock, so threads would take turns at computing their own blocks' values.
    """
    found = functools.cached_property(method)
    vars(found)["lock"] = contextlib.nullcontext()
    return found


def run_shares(work: Callable[[Sequence[Item]], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """Splits the items into a contiguous share for each thread, and returns the result of `work` for each share.

    The split is fixed, so sums repeat exactly. The caller's thread takes the first share. If it is interrupted, the
    other threads are cancelled.
    """

    def quietly(share: Sequence[Item]) -> Result:
        with np.errstate(all="ignore"):  # inf is an ordinary energy, and NaN is reported by name
            return work(share)

    count = max(1, min(threads, len(items)))
    first, *rest = (items[len(items) * n // count : len(items) * (n + 1) // count] for n in range(count))
    with single_threaded_blas():
        if not rest:
            return [quietly(first)]
        from ebmdsl.backends.thread_pool import ThreadPool  # which a run on one thread does without

        pool = ThreadPool()
        try:
            futures = [pool.start(quietly, share) for share in rest]
            try:
                first_result = quietly(first)
            except EbmError:
                pool.wait()
                raise
            pool.wait()
        except BaseException:
            pool.cancel()
            raise
        return [first_result, *(future.result() for future in futures)]


def run_each(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`[work(item) for item in items]`, on up to `threads` threads."""

    def on_share(share: Sequence[Item]) -> list[Result]:
        results = []
        for item in share:
            check_cancelled()
            results.append(work(item))
        return results

    shares = run_shares(on_share, items, threads)
    return [result for share in shares for result in share]
