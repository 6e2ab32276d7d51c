"""The worker threads that run beside the caller's, and their cancellation."""

import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from ebmdsl.backends.cores import MOST_THREADS
from ebmdsl.backends.interrupts import POLL_SECONDS, CancelFlag, check_cancelled, worker

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

# It starts threads only as they are needed. A forked child inherits none, so it starts afresh.
_executor = functools.cache(lambda: ThreadPoolExecutor(MOST_THREADS, "ebmdsl"))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_executor.cache_clear)
_MOST_SECONDS_TO_STOP = 0.7


class ThreadPool:
    """The process's worker threads, while they work for one call. Ctrl-C misses them, so `cancel` passes it on.

    The caller waits on plain locks: an interrupt in `concurrent.futures.wait` can leave a future locked for good.
    """

    def __init__(self) -> None:
        self._unfinished: list[threading.Lock] = []  # one for each piece of work, held until that ends
        self._running: set[int] = set()  # the ids of the threads that are at work
        self._flag = CancelFlag()

    def start(self, work: Callable[[_Item], _Result], item: _Item) -> Future[_Result]:
        """Runs `work(item)` on a worker thread."""
        (unfinished := threading.Lock()).acquire()
        future = _executor().submit(self._run, work, item)
        future.add_done_callback(lambda _: unfinished.release())
        self._unfinished.append(unfinished)
        return future

    def wait(self) -> None:
        """Returns when all work has ended. Raises `Cancelled` if the waiting thread is itself a cancelled worker."""
        while self._unfinished:
            check_cancelled()
            if self._unfinished[-1].acquire(timeout=POLL_SECONDS):
                self._unfinished.pop()

    def cancel(self) -> None:
        """Tells the workers to stop, and waits briefly. One inside a long operation of NumPy stops after that."""
        self._flag.is_set = True
        deadline = time.monotonic() + _MOST_SECONDS_TO_STOP
        while self._running and time.monotonic() < deadline:
            time.sleep(0.002)

    def _run(self, work: Callable[[_Item], _Result], item: _Item) -> _Result:
        thread, idle_flag = threading.get_ident(), worker.flag
        self._running.add(thread)
        worker.flag = self._flag
        try:
            check_cancelled()
            return work(item)
        finally:
            worker.flag = idle_flag
            self._running.discard(thread)
