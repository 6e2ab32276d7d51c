"""Ctrl-C inside a C kernel.

Python runs signal handlers, and raises what another thread has sent, only between its own instructions. So a long
kernel calls a Python function now and then (interrupts.h). If anything is raised there, it is kept here and the kernel
gives up. A handler that raises nothing leaves the kernel running.

The kernel calls through Python's C API, since a ctypes callback would print the exception and drop it.
"""

import ctypes
import functools
import threading


class _Pending(threading.local):
    """What was raised during this thread's current kernel."""

    error: BaseException | None = None


pending = _Pending()


def _look_up() -> None:
    if (error := pending.error) is not None:
        raise error


_keep = functools.partial(setattr, pending, "error")  # runs no Python instruction, so a second Ctrl-C cannot break it
_API = "Py_IsInitialized PyGILState_Ensure PyGILState_Release PyObject_CallFunctionObjArgs Py_DecRef PyErr_Fetch"
_functions = [ctypes.pythonapi[name] for name in (*_API.split(), "PyErr_NormalizeException")]
_table = (ctypes.c_void_p * 9)(*(ctypes.cast(each, ctypes.c_void_p) for each in _functions), id(_look_up), id(_keep))
# Libraries are never unloaded, so what they point to must outlive a reload of this module.
ctypes.pythonapi.Py_IncRef(ctypes.py_object((_table, _look_up, _keep)))


def connect(library: ctypes.CDLL) -> ctypes.CDLL:
    if hasattr(library, "ebm_connect"):
        library.ebm_connect(_table)
    return library
