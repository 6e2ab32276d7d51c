"""Putting C source together from headers, and calling it through ctypes, which releases the GIL."""

import ctypes
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array, padded_width
from ebmdsl.backends.interrupts import pending

# Turns C source into a loaded library.
Build = Callable[[str], ctypes.CDLL]


def specialised(dtype: np.dtype[Any], *headers: str) -> str:
    """Some files, named by their paths in the package, and all that they include, as one file."""
    seen: set[Path] = set()

    def expand(path: Path) -> str:
        if (path := path.resolve()) in seen:
            return ""
        seen.add(path)
        return re.sub(r'#include "(.+)"\n', lambda match: expand(path.parent / match[1]), path.read_text("utf-8"))

    # A GPU has no signals, and NVRTC no C library.
    first = [] if headers[0].endswith((".cu", ".cuh")) else ["backends/interrupts.h"]
    text = "".join(expand(Path(__file__).parents[1] / name) for name in (*first, *headers))
    return f"#define EBM_DOUBLE {int(dtype == np.float64)}\n\n{text}"


def row_width(labels: int, dtype: np.dtype[Any]) -> int:
    """The row width that kernels are built for. Long rows come in steps of eight lines, which fill the
    registers evenly and keep the number of builds small."""
    width, step = padded_width(labels, dtype), 8 * padded_width(1, dtype)
    return width if width <= step else -(-width // step) * step


def checked(array: Array | None, dtype: Any) -> Array | None:
    assert array is None or (array.dtype == dtype and array.flags.c_contiguous)
    return array


def address(array: Array | None) -> int:
    if array is None:
        return 0
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data))  # several times quicker than `array.ctypes`
    except (TypeError, ValueError):  # it is read-only, strided or empty
        return int(array.ctypes.data)


def record(numbers: list[int], *arrays: Array | None) -> Array:
    """A C struct of 64-bit numbers followed by pointers. The caller keeps the arrays alive."""
    return np.array([*numbers, *map(address, arrays)], np.int64)


def call(function: Any, *arguments: Any) -> None:
    converted = [ctypes.c_void_p(address(a)) if isinstance(a, np.ndarray) else a for a in arguments]
    try:
        status = function(*converted)
    finally:  # a second Ctrl-C must not leave the first behind for a later call
        error, pending.error = pending.error, None
    if error is not None:
        raise error
    if status:
        raise MemoryError
