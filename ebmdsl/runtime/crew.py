"""The threads that work beside the caller's."""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from ebmdsl.runtime.threads import MOST_THREADS, SECONDS_BETWEEN_LOOKS, Item, Result

# It starts threads only as they are needed. A forked child inherits none, so it starts afresh.
_pool = functools.cache(lambda: ThreadPoolExecutor(MOST_THREADS, "ebmdsl"))
os.register_at_fork(after_in_child=_pool.cache_clear)


class _Dismissed(BaseException):
    """Ends the work of a thread whose caller was interrupted."""


class Crew:
    """The pool's threads while they work for one call. Ctrl-C reaches only the main thread, so this passes it on."""

    def __init__(self) -> None:
        self._futures: list[Future[Any]] = []
        self._lock = threading.Lock()
        self._at_work: set[int] = set()
        self._is_dismissed = False

    def start(self, work: Callable[[Item], Result], item: Item) -> Future[Result]:
        self._futures.append(future := _pool().submit(self._serve, work, item))
        return future

    def wait(self) -> None:
        while self._futures and wait(self._futures, SECONDS_BETWEEN_LOOKS).not_done:
            pass

    def dismiss(self) -> None:
        with self._lock:
            self._is_dismissed = True
            for thread in self._at_work:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(_Dismissed))
        self.wait()

    def _serve(self, work: Callable[[Item], Result], item: Item) -> Result:
        try:
            with self._lock:
                self._at_work.add(threading.get_ident())
            self._leave_if_dismissed()
            return work(item)
        finally:
            with self._lock:
                self._at_work.discard(threading.get_ident())
            self._leave_if_dismissed()  # any call also raises what is still on its way, before the pool's code runs

    def _leave_if_dismissed(self) -> None:
        if self._is_dismissed:
            raise _Dismissed
