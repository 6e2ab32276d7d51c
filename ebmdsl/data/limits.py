"""Refusing what cannot fit, before it is allocated. docs/limits.md states these limits."""

import contextlib
import functools
import math
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.errors import DataError, Diagnostic, PlanError

if TYPE_CHECKING:
    from ebmdsl.data.dataset import Dataset
    from ebmdsl.program.schema import Schema

# The kernels number variables, factors and the variables of each factor in 32 bits.
MOST_ROWS = 2**31 - 64
# A row (one step of a loop in the model), or an element of a variable, takes at least three 8-byte indices.
_ROW_BYTES = 24
# Whatever makes or reads an array needs as much again.
_COPIES = 2


class _Batch(Protocol):
    """What this file reads of a `Batch`, whose constants are checked here too."""

    @property
    def data(self) -> "Dataset": ...
    @property
    def dtype(self) -> np.dtype[np.generic]: ...
    @property
    def count(self) -> int: ...
    @property
    def is_on_device(self) -> bool: ...


@functools.cache
def memory_bytes() -> int:
    """The machine's memory, or less if a container or `ulimit -v` limits it."""
    if os.name != "posix":
        return sys.maxsize
    import resource

    found = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            found.append(int(Path("/sys/fs/cgroup", name).read_text(encoding="ascii")))
    return min(size for size in found if size > 0)


def max_rows() -> int:
    """The limit on the steps of a loop, and on the elements of a sample's variables."""
    return min(MOST_ROWS, memory_bytes() // _ROW_BYTES)


def max_entries(dtype: np.dtype[np.generic]) -> int:
    """The limit on the entries of one array."""
    return memory_bytes() // (_COPIES * dtype.itemsize)


def require_rows(where: str, counts: Array) -> None:
    """Raises a PlanError if a loop is too long. `counts` is its length for each row of the loop around it.

    Generated code calls this before the loop.
    """
    if (rows := counts.sum(dtype=float)) > max_rows():
        problem = f"{where}: its loops have {rows:,.0f} steps, and the limit is {max_rows():,}"
        raise PlanError([Diagnostic(problem, None, "all steps are listed before 'where' or 'if' drops any")])


def row_starts(where: str, samples: int, *extents: Array | int) -> Array:
    """The first row of each sample, and then the number of rows, for nested loops with these extents.

    An extent is a number, or has one for each sample. Raises a PlanError if the loops are too long.
    """
    counts = np.ones(samples)  # in floats, which cannot wrap
    for extent in extents:
        counts *= extent
        require_rows(where, counts)
    return ops.starts(counts.astype(np.int64))


def require_entries(where: str, batch: _Batch, *lengths: int) -> None:
    """Raises a PlanError if an array of this shape is too large. Generated code calls this before making one.

    On a device it does nothing, since device_memory.py handles that.
    """
    if not batch.is_on_device and math.prod(map(int, lengths)) > max_entries(batch.dtype):
        sample = f"{batch.data.where(0)}: " if batch.count == 1 else ""
        raise PlanError([Diagnostic(f"{sample}{where}: it needs {_too_large(lengths, batch.dtype)}")])


def require_parameter(name: str, shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> None:
    """Raises a PlanError if a parameter of this shape is too large."""
    if math.prod(shape) > max_entries(dtype):
        raise PlanError([Diagnostic(f"parameter '{name}' is {_too_large(shape, dtype)}")])


def require_written_out(shape: tuple[int, ...], dtype: np.dtype[np.generic]) -> None:
    """Raises a PlanError if a sparse constant of this shape is too large to be written out."""
    if math.prod(shape) > max_entries(dtype):
        problem = f"the model reads the zeros of a sparse constant too, which needs {_too_large(shape, dtype)}"
        raise PlanError([Diagnostic(problem, None, "loop over its entries, as in 'for n in N if H[m, n]'")])


def _too_large(lengths: tuple[int, ...], dtype: np.dtype[np.generic]) -> str:
    return (
        f"an array of {' x '.join(f'{length:,}' for length in lengths)} numbers; with "
        f"{memory_bytes() / 2**30:.1f} GiB of memory the limit is {max_entries(dtype):,} in {dtype}"
    )


def require_variables(schema: "Schema", dataset: "Dataset", longest: Mapping[str, int]) -> None:
    """Raises a DataError if a sample's outputs and latents have too many elements.

    They need no data to be large, and a product of sizes could wrap around. `longest` has each size's largest value.
    """
    fields = schema.with_role("output", "latent")
    elements = 0
    for field in fields:
        elements += math.prod([longest[extent] if isinstance(extent, str) else extent for extent in field.shape])
    if elements <= max_rows():
        return
    for sample in range(len(dataset)):
        counts = {field: math.prod(dataset.shape_of(field, sample)) for field in fields}
        if sum(counts.values()) > max_rows():
            largest = max(counts, key=counts.__getitem__)
            raise DataError(
                f"{dataset.where(sample)}: {largest} has {counts[largest]:,} elements, and the limit is "
                f"{max_rows():,} for all outputs and latents of a sample"
            )
