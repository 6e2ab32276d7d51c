"""What every back end's kernels take and give.

An array marked (placed) is where `Kernels.place` puts it, which may be a device. All others are on the host.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
Over = Literal["all", "truth", "wrong"]
_Chosen = TypeVar("_Chosen")

LINE_BYTES = 64


def padded_width(count: int, dtype: DTypeLike) -> int:
    """`count` numbers, rounded up to whole cache lines."""
    per_line = LINE_BYTES // np.dtype(dtype).itemsize
    return max(1, -(-count // per_line)) * per_line


def aligned_empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """An array that starts on a cache line."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + LINE_BYTES, np.uint8)
    skip = -memory.ctypes.data % LINE_BYTES
    return memory[skip : skip + size].view(dtype).reshape(shape)


@dataclass(frozen=True)
class SparseProduct:
    """For each row of the result, what to add up: whole rows of a matrix, and single entries of a vector.

    A frequent feature has weights for most labels and adds them as a row; a rare one has one or two.
    Scales are the features' values, or None where all are 1.
    """

    columns: int
    wide_starts: Array  # int64 [rows + 1]
    wide_rows: Array  # int32
    wide_scales: Array | None
    single_places: Array  # int64: row-major, in the result
    single_entries: Array  # int32
    single_scales: Array | None


@dataclass(frozen=True)
class EntryProduct:
    """Rows of features times a parameter, seen entry by entry.

    Feature f has the entries `entries[firsts[f]:firsts[f + 1]]`, each in one of the `columns`. Where `firsts` is
    None it has one in every column c, at `f * step + entries[c]`.
    """

    starts: Array  # int64 [rows + 1]
    features: Array  # int32
    scales: Array | None
    firsts: Array | None  # int64
    entries: Array  # int64
    columns: Array | None  # int32
    step: int


class Kernels(Protocol):
    """A back end for one dtype: where arrays live, and the array operations that generated code calls.

    The inference algorithms are not here. Each structure picks its own by `name` and `dtype`.
    """

    name: str  # "numpy", "c" or "cuda"
    dtype: np.dtype[Any]

    @property
    def host(self) -> "Kernels":
        """These kernels, or the CPU's beside a device."""

    @property
    def in_float64(self) -> "Kernels":
        """The same back end's kernels for float64."""

    @property
    def arrays(self) -> Any:
        """The module that makes placed arrays: NumPy or CuPy."""

    def place(self, array: Any) -> Array:
        """The array where these kernels want tables and parameters, with no copy if it is there."""

    def matrix_product(self, a: Array, b: Array) -> Array:
        """`a @ b`. The arrays of this and the following methods, outside a `product`, are all (placed)."""

    def split_product(self, whole: EntryProduct, form_of: Array, columns: int) -> SparseProduct:
        """Sorts the uses of features with `firsts` by their forms, on the host. A feature's form is an int32: its
        wide row, or ~n if its n entries are added singly."""

    def sparse_product(self, product: SparseProduct, wide: Array, entries: Array) -> Array:
        """The sums [rows, columns]. `wide` is aligned and padded."""

    def reach_entries(self, product: EntryProduct, seed: Array, sums: Array, marks: Array) -> Array:
        """Add the entries' gradient to `sums`. Marks and returns the unmarked ones that a non-zero seed reaches."""

    def sparse_product_backward(self, product: SparseProduct, seed: Array, wide: Array, entries: Array) -> None:
        """Add the gradients of `wide` and `entries` to those arrays."""

    def distances(self, rows: Array, columns: Array, scales: Array | None, blocks: Array) -> Array:
        """sum(scales[j] * (rows[i] - columns[j]) ** 2) for each pair of each block, row-major and joined.

        A row of `blocks` (int64) holds the first i, their number, the first j and their number. The rest are (placed).
        """

    def distances_backward(
        self, seed: Array, rows: Array, columns: Array, scales: Array | None, blocks: Array, operand: int
    ) -> Array:
        """The (placed) gradient for the rows (0), the columns (1) or the scales (2)."""

    def normalised(self, scores: Array) -> Array:
        """logsumexp(row) - row, for each row of a (placed) matrix."""

    def normalised_backward(self, seed: Array, energies: Array) -> Array:
        """The (placed) gradient for the scores, given what `normalised` made of them."""


def per_backend(choose: Callable[[Kernels], _Chosen]) -> Callable[[Kernels], _Chosen]:
    """Caches a function that picks some kernels for a back end. Each model makes a `Kernels`, so it keeps only some."""
    return cast("Callable[[Kernels], _Chosen]", functools.lru_cache(maxsize=64)(choose))
