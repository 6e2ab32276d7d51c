"""Which entries of a parameter exist, and how sparse features multiply it.

A feature with weights for many columns is *wide*: its weights are copied to a dense, padded row, which a kernel adds
with SIMD. The weights of any other feature are added one by one. An *entry* is an index into a parameter's stored
values. `FeatureRows` is the sparse matrix of the data's features, in CSR form.
"""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, is_on_device, to_device, to_host
from ebmdsl.backends.interface import Array, EntryProduct, Kernels, SparseProduct, aligned_empty, padded_width
from ebmdsl.data.dataset import FeatureRows
from ebmdsl.data.distinct import distinct
from ebmdsl.data.limits import MOST_ROWS
from ebmdsl.errors import Diagnostic, PlanError

# A feature's weights are added as a dense row once they fill this share of it, and one by one below that.
_WIDE_SHARE = 1 / 8


@dataclass(frozen=True, eq=False)
class Pattern:
    """A parameter's shape and, if it is sparse, which of its entries exist. Only those are stored."""

    shape: tuple[int, ...]
    keys: Array | None  # the sorted row-major indices of the entries that exist; None where all do

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The shape of the stored values: flat, for a sparse parameter."""
        return self.shape if self.keys is None else self.keys.shape

    def dense(self, values: Array) -> Array:
        """The full array for some stored values, with 0 for the entries that do not exist."""
        if self.keys is None:
            return values
        dense = ops.zeros(values, self.shape)
        dense.reshape(-1)[to_device(values, self.keys)] = values
        return dense

    def stored(self, dense: Array) -> Array:
        """The stored values for a full array."""
        return dense if self.keys is None else as_array(dense.reshape(-1)[to_device(dense, self.keys)])

    def matrix(self, axis: int) -> "FeatureMatrix":
        """The parameter as a matrix whose rows are along `axis`, the one that features index. It is cached."""
        if axis not in self._matrices:
            self._matrices[axis] = DenseMatrix(self.shape, axis) if self.keys is None else SparseMatrix(self, axis)
        return self._matrices[axis]

    @functools.cached_property
    def _matrices(self) -> dict[int, "FeatureMatrix"]:
        return {}


class FeatureMatrix:
    """A parameter seen as [feature, everything else], in the form that `SparseProduct` reads."""

    wide_count: int  # the number of wide features
    forms: Array | None = None  # by feature: its wide row, or ~n if it has n single entries; None if all are wide

    def __init__(self, shape: tuple[int, ...], axis: int) -> None:
        self.axis = axis
        self.row_shape = shape[:axis] + shape[axis + 1 :]
        self.columns = math.prod(self.row_shape)
        if max(self.columns, shape[axis]) > MOST_ROWS:
            problem = f"a parameter of shape {list(shape)} has over {MOST_ROWS:,} features, or entries for each"
            raise PlanError([Diagnostic(problem)])

    def zero_rows(self, values: Array) -> Array:
        """Zeros in the shape of `wide_rows`, with the dtype and device of `values`."""
        shape = (self.wide_count, padded_width(self.columns, values.dtype))
        if is_on_device(values):
            return ops.zeros(values, shape)
        wide = aligned_empty(shape, values.dtype)
        wide.view(np.uint8).fill(0)  # bytes are filled by memset, which is quicker
        return wide

    def wide_rows(self, values: Array) -> Array:
        """The wide features' weights, as [wide feature, padded column], from the stored values."""
        raise NotImplementedError

    def add_wide_rows(self, wide: Array, values: Array) -> None:
        """The transpose of `wide_rows`: add the rows to the stored `values`, in place."""
        raise NotImplementedError

    def refresh(self, wide: Array, values: Array, entries: Array) -> None:
        """Bring `wide_rows` up to date where some entries have changed."""
        raise NotImplementedError

    def wide_places(self, dtype: np.dtype[Any]) -> Array:
        """Where each entry lies in the flattened `wide_rows`, or -1. It is for a matrix that has `forms`."""
        raise NotImplementedError

    def entry_product(self, features: FeatureRows, dtype: np.dtype[Any]) -> EntryProduct:
        """The kernels' arguments for multiplying these features one entry at a time, with no wide rows."""
        scales = None if features.scales is None else np.ascontiguousarray(features.scales, dtype)
        return EntryProduct(features.starts, features.ids, scales, *self.entries_by_feature())

    def entries_by_feature(self) -> tuple[Array | None, Array, Array | None, int]:
        """The `firsts`, `entries`, `columns` and `step` of an `EntryProduct`, which locate each feature's weights."""
        raise NotImplementedError

    def product(self, name: str, features: FeatureRows, dtype: np.dtype[Any], kernels: Kernels) -> SparseProduct:
        """The kernels' arguments for multiplying these features, which cache them until the pattern changes."""
        matrix, product = features.products.get((name, self.axis, dtype), (None, None))
        if matrix is not self:
            product = self._product(self.entry_product(features, dtype), kernels)
            features.products[name, self.axis, dtype] = self, product
        assert isinstance(product, SparseProduct)
        return product

    def _product(self, entries: EntryProduct, kernels: Kernels) -> SparseProduct:
        raise NotImplementedError


class DenseMatrix(FeatureMatrix):
    """A parameter that has all its entries, so every feature is wide."""

    def __init__(self, shape: tuple[int, ...], axis: int) -> None:
        super().__init__(shape, axis)
        # `_inner` is the stride of the features' axis, and `_first_entries` has feature 0's entry in each column.
        self.wide_count, self._inner = shape[axis], math.prod(shape[axis + 1 :])
        first, last = np.divmod(np.arange(self.columns), max(self._inner, 1))
        self._first_entries = first * self.wide_count * self._inner + last

    def refresh(self, wide: Array, values: Array, entries: Array) -> None:
        outer, last = np.divmod(entries, self._inner)
        first, rows = np.divmod(outer, max(self.wide_count, 1))
        wide[rows, first * self._inner + last] = values.take(entries)

    def entries_by_feature(self) -> tuple[Array | None, Array, Array | None, int]:
        return None, self._first_entries, None, self._inner

    def wide_rows(self, values: Array) -> Array:
        wide = self.zero_rows(values)
        wide[:, : self.columns] = np.moveaxis(values, self.axis, 0).reshape(len(wide), self.columns)
        return wide

    def add_wide_rows(self, wide: Array, values: Array) -> None:
        np.moveaxis(values, self.axis, 0)[...] += wide[:, : self.columns].reshape(len(wide), *self.row_shape)

    def _product(self, entries: EntryProduct, kernels: Kernels) -> SparseProduct:
        none = np.zeros(0, np.int32)
        return SparseProduct(
            self.columns, entries.starts, entries.features, entries.scales, none.astype(np.int64), none, None
        )


class SparseMatrix(FeatureMatrix):
    """A sparse parameter, whose features are wide or not by their number of entries."""

    forms: Array

    def __init__(self, pattern: Pattern, axis: int) -> None:
        super().__init__(pattern.shape, axis)
        assert pattern.keys is not None
        inner = math.prod(pattern.shape[axis + 1 :])
        rows = pattern.keys // inner  # several times as fast as `np.divmod`
        # Each entry's column. `_by_feature` lists the entries sorted by feature, and `_firsts` delimits each feature's.
        self._entry_columns = (pattern.keys - rows * inner).astype(np.int32)
        if axis:
            first, rows = np.divmod(rows, max(pattern.shape[axis], 1))
            self._entry_columns += first * inner
            self._by_feature = np.argsort(rows, kind="stable")
            self._columns_by_feature = self._entry_columns.take(self._by_feature)
        else:  # the keys' own order
            self._by_feature, self._columns_by_feature = np.arange(len(rows)), self._entry_columns
        counts = np.bincount(rows, minlength=pattern.shape[axis])
        is_wide = counts > max(1, _WIDE_SHARE * self.columns)
        self.wide_count = int(np.count_nonzero(is_wide))
        self.forms = ~counts.astype(np.int32)
        self.forms[is_wide] = np.arange(self.wide_count)
        self._wide_entries = np.flatnonzero(is_wide.take(rows))  # the entries of the wide features
        self._wide_entry_rows = self.forms[rows[self._wide_entries]].astype(np.int64)
        self._firsts = ops.starts(counts)
        self._wide_indices_by_stride: dict[int, Array] = {}

    @functools.cached_property
    def _among_wide(self) -> Array:
        """Each entry's index among those of the wide features, or -1."""
        indices = np.full(len(self._entry_columns), -1, np.int32)
        indices[self._wide_entries] = np.arange(len(self._wide_entries))
        return indices

    def refresh(self, wide: Array, values: Array, entries: Array) -> None:
        numbers = to_device(wide, self._among_wide).take(entries)
        wide.reshape(-1)[self._wide_indices(wide).take(numbers[numbers >= 0])] = values.take(entries[numbers >= 0])

    def entries_by_feature(self) -> tuple[Array | None, Array, Array | None, int]:
        return self._firsts, self._by_feature, self._columns_by_feature, 0

    def wide_places(self, dtype: np.dtype[Any]) -> Array:
        places = np.full(len(self._entry_columns), -1, np.int64)
        places[self._wide_entries] = self._wide_indices(np.empty((0, padded_width(self.columns, dtype))))
        return places

    def _wide_indices(self, wide: Array) -> Array:
        """Where the wide features' entries lie in the flattened `wide`."""
        stride = wide.shape[1]
        if stride not in self._wide_indices_by_stride:
            self._wide_indices_by_stride[stride] = (
                self._wide_entry_rows * stride + self._entry_columns[self._wide_entries]
            )
        return as_array(to_device(wide, self._wide_indices_by_stride[stride]))

    def wide_rows(self, values: Array) -> Array:
        wide = self.zero_rows(values)
        wide.reshape(-1)[self._wide_indices(wide)] = values.take(to_device(values, self._wide_entries))
        return wide

    def add_wide_rows(self, wide: Array, values: Array) -> None:
        # Several times as fast as adding at indices, which reads and writes in separate passes.
        ops.add_at(values, to_device(values, self._wide_entries), wide.take(self._wide_indices(wide)))

    def _product(self, entries: EntryProduct, kernels: Kernels) -> SparseProduct:
        return kernels.split_product(entries, self.forms, self.columns)


class EntryCollector:
    """Takes the place of a `Gradient`, and notes in `keys` which entries of sparse parameters would get one."""

    def __init__(self, patterns: dict[str, Pattern]) -> None:
        self._patterns = patterns
        self.keys: dict[str, list[Array]] = {name: [] for name, p in patterns.items() if p.keys is not None}

    def add(self, name: str, dense: Array) -> None:
        """Note the entries whose gradient is not 0."""
        self.keys[name].append(to_host(np.flatnonzero(dense)))

    def add_entries(self, name: str, values: Array) -> None:
        """Note every entry."""
        self.keys[name].append(np.arange(math.prod(self._patterns[name].shape)))

    def add_product(self, name: str, axis: int, features: FeatureRows, cotangent: Array) -> None:
        """Note each pair of a row's feature and a column whose cotangent is not 0 in that row."""
        shape = self._patterns[name].shape
        inner, width = math.prod(shape[axis + 1 :]), math.prod(cotangent.shape[1:])
        rows, columns = np.divmod(to_host(np.flatnonzero(cotangent != 0)), max(width, 1))
        first, last = np.divmod(columns, inner)
        read = features if np.array_equal(rows, np.arange(len(cotangent))) else features[rows]
        kind = np.int32 if math.prod(shape) < 2**31 else np.int64  # the narrower sorts twice as fast
        offsets = np.repeat((first * shape[axis] * inner + last).astype(kind), read.counts)
        self.keys[name].append(distinct(offsets + read.ids.astype(kind, copy=False) * inner).astype(np.int64))
