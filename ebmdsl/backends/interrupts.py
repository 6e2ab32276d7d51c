"""Stopping work early: Ctrl-C inside a C kernel, and the cancellation of worker threads.

Python runs signal handlers only on the main thread, and only between its own instructions. So a long kernel calls a
Python function now and then (interrupts.h). If anything is raised there, it is kept here and the kernel gives up. A
handler that raises nothing leaves the kernel running. The kernel calls through Python's C API, since a ctypes callback
would print the exception and drop it.

A worker thread sees no signal. Its caller sets a `CancelFlag`, which is read in that same function, before each call
into C, and by `check_cancelled` in Python's own long loops.
"""

import ctypes
import functools
import threading

POLL_SECONDS = 0.05  # a blocked thread sees neither a signal nor a flag, so it waits in turns this long


class Cancelled(BaseException):
    """Ends the work of a thread whose caller was interrupted."""


class CancelFlag:
    """Set once, by the caller of some worker threads. It takes no lock, which a second Ctrl-C could leave held."""

    is_set = False


class _Worker(threading.local):
    flag = CancelFlag()  # on a thread that works for no other, this one, which is never set


class _Pending(threading.local):
    """What was raised during this thread's current kernel."""

    error: BaseException | None = None


worker, pending = _Worker(), _Pending()


def check_cancelled() -> None:
    """Raises `Cancelled` if this thread's caller has given up. A Python loop that may run long calls it each round."""
    if worker.flag.is_set:
        raise Cancelled


def _poll() -> None:
    """What a kernel calls now and then. Pending signal handlers run on entry, and any exception stops the kernel."""
    if (error := pending.error) is not None:
        raise error
    if worker.flag.is_set:
        raise Cancelled


# C calls this with the exception. It runs no Python instruction, so a second Ctrl-C cannot break it.
_keep_error = functools.partial(setattr, pending, "error")
_API = "Py_IsInitialized PyGILState_Ensure PyGILState_Release PyObject_CallFunctionObjArgs Py_DecRef PyErr_Fetch"
_functions = [ctypes.pythonapi[name] for name in (*_API.split(), "PyErr_NormalizeException")]
# The struct `Interpreter` of interrupts.h: seven functions of the C API, and the two objects to call.
_table = (ctypes.c_void_p * 9)(*(ctypes.cast(each, ctypes.c_void_p) for each in _functions), id(_poll), id(_keep_error))
# Libraries are never unloaded, so what they point to must outlive a reload of this module.
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_table, _poll, _keep_error)))


def connect(library: ctypes.CDLL) -> ctypes.CDLL:
    """Gives a newly loaded library its way to call back into Python, and returns it."""
    if hasattr(library, "ebm_connect"):
        library.ebm_connect(_table)
    return library
