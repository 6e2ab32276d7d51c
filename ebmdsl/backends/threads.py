"""Running blocks of samples on threads. The kernels and NumPy release the GIL."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

from ebmdsl.errors import EbmError

Item = TypeVar("Item")
Result = TypeVar("Result")
MOST_THREADS = 1024
# A thread that waits sees no interrupt, so it waits in turns this long.
SECONDS_BETWEEN_LOOKS = 0.05
_LARGEST_RECYCLED_BYTES = 31 << 20


class _Shared:
    """What all models of one process share. A forked child inherits no threads, so it starts afresh."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.blas_users = 0
        self.blas_limit: Any = None
        # glibc returns freed memory to the system unless it has seen a larger piece freed. Without this, every
        # block's arrays would be paged in afresh.
        np.empty(_LARGEST_RECYCLED_BYTES, np.uint8)


_shared = functools.cache(_Shared)
_blas = functools.cache(lambda: ThreadpoolController().select(user_api="blas"))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_shared.cache_clear)


@contextlib.contextmanager
def single_threaded_blas() -> Iterator[None]:
    """BLAS's own threads would spin on the cores that ours need."""
    shared = _shared()
    with shared.lock:
        if not shared.blas_users:
            shared.blas_limit = _blas().limit(limits=1)
        shared.blas_users += 1
    try:
        yield
    finally:
        with shared.lock:
            shared.blas_users -= 1
            if not shared.blas_users:
                shared.blas_limit.restore_original_limits()


def run_shares(work: Callable[[Sequence[Item]], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`work` on one run of the items a thread. The split is fixed, so sums repeat exactly."""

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
                own = quietly(first)
            except EbmError:
                pool.wait()
                raise
            pool.wait()
        except BaseException:
            pool.cancel()
            raise
        return [own, *(future.result() for future in futures)]


def run_each(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    shares = run_shares(lambda share: [work(item) for item in share], items, threads)
    return [result for share in shares for result in share]
