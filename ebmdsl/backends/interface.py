"""What every back end's kernels take and give.

An array marked (placed) is where `Kernels.place` puts it, which may be a device. All others are on the host.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

if TYPE_CHECKING:
    from ebmdsl.backends.convolution.arrays import ArrayConvolutions
    from ebmdsl.inference.graph.kernels.interface import GraphKernels
    from ebmdsl.inference.lattice.kernels.interface import LatticeKernels

Array = NDArray[Any]
Over = Literal["all", "truth", "wrong"]

NO_LINK = -1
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
class Chains:
    """One chain of positions a sample, joined end to end. Energies are finite or +inf."""

    starts: Array  # int64 [samples + 1]
    unary: Array  # (placed) [positions, labels]
    links: Array  # (placed) [tables, labels before, labels after]
    link_at: Array  # int32 [positions]: the table that leads into a position, or NO_LINK
    given: Array  # int32 [positions]: the label, or a negative number for none


@dataclass(frozen=True)
class ChainPass:
    """The result of a forward pass."""

    values: Array  # float64 [samples]
    path: Array  # int32 [positions]: the best labels, where beta is inf and the value finite
    # Given a weight a sample, adds to the (placed) gradients of `unary` and, unless it is None, of `links`.
    backward: Callable[[Array, Array, Array | None], None]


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
    name: str

    @property
    def graphs(self) -> "GraphKernels": ...

    @property
    def lattices(self) -> "LatticeKernels": ...

    @property
    def windows(self) -> "ArrayConvolutions": ...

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

    def chain_forward(self, chains: Chains, over: Over, beta: float, differentiable: bool) -> ChainPass:
        """The soft minimum of each sample's energy; the minimum for beta = inf."""

    def chain_best(self, chains: Chains, over: Over, count: int) -> tuple[Array, Array]:
        """Paths [count, positions] and their energies [count, samples], inf where there are no more."""

    def chain_sample(self, chains: Chains, over: Over, beta: float, uniforms: Array) -> tuple[Array, Array]:
        """Like `chain_best`, with a random path for each row of `uniforms` [count, positions]."""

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
