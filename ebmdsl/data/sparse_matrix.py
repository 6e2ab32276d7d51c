"""A constant matrix that stores only its nonzero entries, such as the parity checks of a long code."""

import functools
import math
import sys
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data import limits
from ebmdsl.data.dataset import FeatureRows

_of_dense: dict[int, "SparseMatrix"] = {}  # by the id of an array, for as long as that lives


@dataclass(frozen=True, eq=False)
class SparseMatrix:
    """It can be indexed like an array of its shape. `np.asarray` writes it out, if memory allows."""

    shape: tuple[int, ...]  # rows and columns
    places: Array  # int64, rising: the row-major index of each entry
    values: Array  # int64 or float64

    def __post_init__(self) -> None:
        """Raises ValueError if the fields do not fit together, as those of a damaged file may not."""
        places, is_sized = self.places, len(self.shape) == 2 and min(self.shape) >= 0 and self.size < 2**62
        is_typed = places.dtype == np.int64 and self.values.dtype in (np.int64, np.float64)
        if not (is_sized and is_typed and places.shape == self.values.shape == (places.size,)):
            raise ValueError
        if (np.diff(places, prepend=-1, append=self.size) <= 0).any() or (places < 0).any():
            raise ValueError

    @staticmethod
    def of(matrix: "Array | SparseMatrix") -> "SparseMatrix":
        """The sparse form of a matrix that never changes. It is found once."""
        if isinstance(matrix, SparseMatrix):
            return matrix
        if (found := _of_dense.get(id(matrix))) is None:
            places = np.flatnonzero(matrix)
            found = _of_dense[id(matrix)] = SparseMatrix(matrix.shape, places, matrix.take(places))
            weakref.finalize(matrix, _of_dense.pop, id(matrix), None)
        return found

    @property
    def dtype(self) -> np.dtype[Any]:
        """That of the values."""
        return self.values.dtype

    @property
    def ndim(self) -> int:
        """The number of axes, which is 2."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of entries, zeros included."""
        return math.prod(self.shape)

    def __getitem__(self, indices: tuple[Any, ...]) -> Any:
        wanted = indices[0] * self.shape[1] + indices[1]
        at = np.searchsorted(self.places, wanted)
        return np.append(self.values, 0)[at] * (np.append(self.places, -1)[at] == wanted)

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        limits.require_written_out(self.shape, self.dtype)
        dense = np.zeros(self.size, dtype or self.dtype)
        dense[self.places] = self.values
        return dense.reshape(self.shape)

    def tolist(self) -> Any:
        """As nested lists."""
        return np.asarray(self).tolist()

    def tobytes(self) -> bytes:
        """Equal for equal matrices of one shape and dtype."""
        return b"sparse" + self.places.tobytes() + self.values.tobytes()

    @functools.cached_property
    def rows(self) -> FeatureRows:
        """The entries of each row, with their columns as ids."""
        rows, columns = np.divmod(self.places, max(self.shape[1], 1))
        return FeatureRows(ops.starts(np.bincount(rows, minlength=self.shape[0])), columns, self.values)

    @functools.cached_property
    def columns(self) -> FeatureRows:
        """The entries of each column, with their rows as ids."""
        rows, columns = np.divmod(self.places, max(self.shape[1], 1))
        order = np.argsort(columns, kind="stable")
        return FeatureRows(ops.starts(np.bincount(columns, minlength=self.shape[1])), rows[order], self.values[order])


def is_scipy_sparse(value: Any) -> bool:
    """Whether it is one of SciPy's sparse arrays or matrices. That module is slow to import, and is not imported."""
    module = sys.modules.get("scipy.sparse")
    return module is not None and bool(module.issparse(value))


def stored_entries(constant: "Array | SparseMatrix") -> Array:
    """The entries of a constant, less any zeros that are not stored."""
    return constant.values if isinstance(constant, SparseMatrix) else constant
