"""Putting the source of one C or CUDA build together from the package's files."""

import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ebmdsl.backends.interface import padded_width

_ENTRY_POINT = re.compile(r"^(?:int|void) (?!ebm_connect)(ebm_\w+)\(", re.MULTILINE)  # every build needs ebm_connect
# A line that includes a local file. It starts with a literal, for which a search is many times quicker than for ^.
_INCLUDE = re.compile(r'#(?<![^\n]#)include "(.+)"\n')
_INTERRUPTS = "backends/interrupts.h"
_SKIPPED = "static __attribute__((unused)) "


def specialised(dtype: np.dtype[Any], *headers: str) -> str:
    """The files `headers` as one source, with their local includes inlined and the C type `real` set to `dtype`.

    Their paths are relative to the package's folder.
    """
    return with_headers(dtype, "".join(f'#include "{name}"\n' for name in headers))


def with_headers(dtype: np.dtype[Any], text: str, folder: str = ".") -> str:
    """The same for some text, which includes files of a folder of the package."""
    # A GPU has no signals, and NVRTC no C library.
    is_cuda = re.search(r'#include ".+\.cuh?"\n', text)
    opening = "" if is_cuda else with_includes(f'#include "{_INTERRUPTS}"\n', ".")
    return f"#define EBM_DOUBLE {int(dtype == np.float64)}\n\n{opening}{with_includes(text, folder, [_INTERRUPTS])}"


def with_includes(text: str, folder: str, left_out: Sequence[str] = ()) -> str:
    """The text with each file that it includes from a folder of the package written in its place, once."""
    root = Path(__file__).parents[1]
    seen = {os.path.normpath(root / name) for name in left_out}

    def expanded(source: str, parent: Path) -> str:
        return _INCLUDE.sub(lambda match: included(parent / match[1]), source)

    def included(path: Path) -> str:
        if (name := os.path.normpath(path)) in seen:
            return ""
        seen.add(name)
        return expanded(path.read_text("utf-8"), path.parent)

    return expanded(text, root / folder)


def with_entry_points(source: str, is_wanted: Callable[[str], bool]) -> str:
    """The source with its unwanted `ebm_` functions made static, so that the compiler skips them and their callees."""
    return _ENTRY_POINT.sub(lambda match: match[0] if is_wanted(match[1]) else _SKIPPED + match[0], source)


def row_width(labels: int, dtype: np.dtype[Any]) -> int:
    """The padded length of a row of `labels` numbers, which C kernels are built for.

    Long rows come in steps of eight cache lines, which fill the registers evenly and keep the number of builds small.
    """
    width, step = padded_width(labels, dtype), 8 * padded_width(1, dtype)
    return width if width <= step else -(-width // step) * step
