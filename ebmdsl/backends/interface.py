"""What every back end offers: the `Kernels` protocol, the arguments of its sparse products, and aligned arrays.

An array marked (placed) is where `Kernels.place` puts it, which may be a device. All others are on the host.

A sparse product is a sparse matrix of features times a parameter, seen as [features, columns]. An *entry* is an index
into the parameter's stored values. A *wide* feature has its weights copied to a dense row; those of the others are
added as *single* entries. A `cotangent` is the gradient for an operation's result.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

Array = NDArray[Any]
# The configurations that a query counts: all, those that agree with the given labels, or those that do not.
Over = Literal["all", "truth", "wrong"]
_Chosen = TypeVar("_Chosen")

LINE_BYTES = 64  # of a cache line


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

    columns: int  # of the result
    wide_starts: Array  # int64 [rows + 1]: each result row's part of `wide_rows`
    wide_rows: Array  # int32: the rows of the matrix to add
    wide_scales: Array | None
    single_places: Array  # int64 [singles]: the flat index in the result that each adds to
    single_entries: Array  # int32 [singles]: the index in the vector that each reads
    single_scales: Array | None


@dataclass(frozen=True)
class EntryProduct:
    """Rows of features times a parameter, seen entry by entry.

    Feature f has the entries `entries[firsts[f]:firsts[f + 1]]`, each in one of the `columns`. Where `firsts` is
    None it has one in every column c, at `f * step + entries[c]`.
    """

    starts: Array  # int64 [rows + 1]: each row's part of `features` and `scales`
    features: Array  # int32
    scales: Array | None  # the features' values; None where all are 1
    firsts: Array | None  # int64 [features + 1]
    entries: Array  # int64
    columns: Array | None  # int32: the column of each of `entries`; None if `firsts` is
    step: int  # the stride from one feature's entries to the next's; 0 with `firsts`


class Kernels(Protocol):
    """A back end for one dtype: where arrays live, and the array operations that generated code calls.

    The inference algorithms are not here. Each structure picks its own by `name` and `dtype`.
    """

    name: str  # "numpy", "c" or "cuda"
    dtype: np.dtype[Any]

    @property
    def host(self) -> "Kernels":
        """The kernels for work on the CPU: these, unless they are a device's."""

    @property
    def in_float64(self) -> "Kernels":
        """The same back end's kernels for float64."""

    @property
    def arrays(self) -> Any:
        """The module that makes placed arrays: NumPy or CuPy."""

    def place(self, array: Any) -> Array:
        """The array where these kernels want tables and parameters, with no copy if it is there."""

    def matrix_product(self, a: Array, b: Array) -> Array:
        """`a @ b`. Here and below, arrays are (placed), except those inside a `SparseProduct` or `EntryProduct`."""

    def split_product(self, whole: EntryProduct, form_of: Array, columns: int) -> SparseProduct:
        """The `SparseProduct` that computes `whole`, which must have `firsts`. All its arrays are on the host.

        `form_of` is int32 [features]: each feature's row in the wide matrix, or ~n if its n entries are added singly.
        """

    def sparse_product(self, product: SparseProduct, wide: Array, entries: Array) -> Array:
        """The sums [rows, columns], of rows of `wide`, which is aligned and padded, and of single `entries`."""

    def reach_entries(self, product: EntryProduct, cotangent: Array, sums: Array, marks: Array) -> Array:
        """Adds the gradient of the product's entries to `sums`, given the `cotangent` [rows, columns].

        Returns the entries that a nonzero cotangent reaches and the bool array `marks` lacks, and marks them.
        """

    def sparse_product_backward(self, product: SparseProduct, cotangent: Array, wide: Array, entries: Array) -> None:
        """Adds the gradients of `sparse_product` to `wide` and `entries`, given the `cotangent` [rows, columns]."""


def per_backend(choose: Callable[[Kernels], _Chosen]) -> Callable[[Kernels], _Chosen]:
    """Caches a function that picks some kernels for a back end. The cache is bounded, as each model has a `Kernels`."""
    return cast("Callable[[Kernels], _Chosen]", functools.lru_cache(maxsize=64)(choose))
