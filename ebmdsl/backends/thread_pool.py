"""The threads that work beside the caller's."""

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from ebmdsl.backends.threads import MOST_THREADS, SECONDS_BETWEEN_LOOKS, Item, Result

# It starts threads only as they are needed. A forked child inherits none, so it starts afresh.
_pool = functools.cache(lambda: ThreadPoolExecutor(MOST_THREADS, "ebmdsl"))
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)
_MOST_SECONDS_TO_LEAVE = 0.7


class _Dismissed(BaseException):
    """Ends the work of a thread whose caller was interrupted."""


class ThreadPool:
    """The pool's threads while they work for one call. Ctrl-C reaches only the main thread, so this passes it on.

    The caller waits on plain locks: an interrupt in `concurrent.futures.wait` can leave a future locked for good.
    """

    def __init__(self) -> None:
        self._unfinished: list[threading.Lock] = []
        self._lock = threading.Lock()
        self._at_work: set[int] = set()
        self._is_dismissed = False

    def start(self, work: Callable[[Item], Result], item: Item) -> Future[Result]:
        (unfinished := threading.Lock()).acquire()
        future = _pool().submit(self._serve, work, item)
        future.add_done_callback(lambda _: unfinished.release())
        self._unfinished.append(unfinished)
        return future

    def wait(self) -> None:
        while self._unfinished:
            if self._unfinished[-1].acquire(timeout=SECONDS_BETWEEN_LOOKS):
                self._unfinished.pop()

    def cancel(self) -> None:
        """A thread inside one long operation of NumPy is not waited for; it ends when that does."""
        self._send_away()
        deadline = time.monotonic() + _MOST_SECONDS_TO_LEAVE
        while self._at_work and time.monotonic() < deadline:
            time.sleep(0.002)
        self._send_away()  # a finaliser may have swallowed the first

    def _send_away(self) -> None:
        with self._lock:
            self._is_dismissed = True
            for thread in self._at_work:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Dismissed))

    def _serve(self, work: Callable[[Item], Result], item: Item) -> Result:
        thread = threading.get_ident()
        try:
            try:
                with self._lock:
                    self._at_work.add(thread)
                if self._is_dismissed:
                    raise _Dismissed
                return work(item)
            finally:
                self._sign_off(thread)
        except _Dismissed:
            self._sign_off(thread)  # the first try may be what it hit
            raise

    def _sign_off(self, thread: int) -> None:
        """Afterwards no exception is on its way to this thread, which goes back to the pool's own code."""
        with self._lock:
            self._at_work.discard(thread)
        _take_pending_exception()


def _take_pending_exception() -> None:
    """Python looks for one whenever a function starts."""
