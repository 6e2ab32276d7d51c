"""Which entries of a parameter exist, and how features multiply it."""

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

# A feature's weights are added as a whole row once they fill this share of it, and one by one below that.
_WIDE_SHARE = 1 / 8


@dataclass(frozen=True, eq=False)
class Pattern:
    shape: tuple[int, ...]
    keys: Array | None  # the sorted row-major places of the entries that exist; None where all do

    @property
    def stored_shape(self) -> tuple[int, ...]:
        return self.shape if self.keys is None else self.keys.shape

    def dense(self, values: Array) -> Array:
        if self.keys is None:
            return values
        dense = ops.zeros(values, self.shape)
        dense.reshape(-1)[to_device(values, self.keys)] = values
        return dense

    def stored(self, dense: Array) -> Array:
        return dense if self.keys is None else as_array(dense.reshape(-1)[to_device(dense, self.keys)])

    def matrix(self, axis: int) -> "FeatureMatrix":
        if axis not in self._matrices:
            self._matrices[axis] = DenseMatrix(self.shape, axis) if self.keys is None else SparseMatrix(self, axis)
        return self._matrices[axis]

    @functools.cached_property
    def _matrices(self) -> dict[int, "FeatureMatrix"]:
        return {}


class FeatureMatrix:
    """A parameter seen as [feature, everything else], in the form that `SparseProduct` reads."""

    wide_count: int

    def __init__(self, shape: tuple[int, ...], axis: int) -> None:
        self.axis = axis
        self.row_shape = shape[:axis] + shape[axis + 1 :]
        self.columns = math.prod(self.row_shape)
        if max(self.columns, shape[axis]) > MOST_ROWS:
            problem = f"a parameter of shape {list(shape)} has over {MOST_ROWS:,} features, or entries for each"
            raise PlanError([Diagnostic(problem)])

    def zero_rows(self, values: Array) -> Array:
        shape = (self.wide_count, padded_width(self.columns, values.dtype))
        if is_on_device(values):
            return ops.zeros(values, shape)
        wide = aligned_empty(shape, values.dtype)
        wide.fill(0)
        return wide

    def wide_rows(self, values: Array) -> Array:
        raise NotImplementedError

    def add_wide_rows(self, wide: Array, values: Array) -> None:
        raise NotImplementedError

    def refresh(self, wide: Array, values: Array, entries: Array) -> None:
        """Bring `wide_rows` up to date where some entries have changed."""
        raise NotImplementedError

    def entry_product(self, features: FeatureRows, dtype: np.dtype[Any]) -> EntryProduct:
        scales = None if features.scales is None else np.ascontiguousarray(features.scales, dtype)
        return EntryProduct(features.starts, features.ids, scales, *self._entries_by_feature())

    def _entries_by_feature(self) -> tuple[Array | None, Array, Array | None, int]:
        raise NotImplementedError

    def product(self, name: str, features: FeatureRows, dtype: np.dtype[Any], kernels: Kernels) -> SparseProduct:
        """What multiplying these features takes. They keep it for as long as the pattern stands."""
        matrix, product = features.products.get((name, self.axis, dtype), (None, None))
        if matrix is not self:
            product = self._product(self.entry_product(features, dtype), kernels)
            features.products[name, self.axis, dtype] = self, product
        assert isinstance(product, SparseProduct)
        return product

    def _product(self, whole: EntryProduct, kernels: Kernels) -> SparseProduct:
        raise NotImplementedError


class DenseMatrix(FeatureMatrix):
    def __init__(self, shape: tuple[int, ...], axis: int) -> None:
        super().__init__(shape, axis)
        self.wide_count, self._inner = shape[axis], math.prod(shape[axis + 1 :])
        first, last = np.divmod(np.arange(self.columns), max(self._inner, 1))
        self._first_entries = first * self.wide_count * self._inner + last

    def refresh(self, wide: Array, values: Array, entries: Array) -> None:
        outer, last = np.divmod(entries, self._inner)
        first, rows = np.divmod(outer, max(self.wide_count, 1))
        wide[rows, first * self._inner + last] = values.take(entries)

    def _entries_by_feature(self) -> tuple[Array | None, Array, Array | None, int]:
        return None, self._first_entries, None, self._inner

    def wide_rows(self, values: Array) -> Array:
        wide = self.zero_rows(values)
        wide[:, : self.columns] = np.moveaxis(values, self.axis, 0).reshape(len(wide), self.columns)
        return wide

    def add_wide_rows(self, wide: Array, values: Array) -> None:
        np.moveaxis(values, self.axis, 0)[...] += wide[:, : self.columns].reshape(len(wide), *self.row_shape)

    def _product(self, whole: EntryProduct, kernels: Kernels) -> SparseProduct:
        none = np.zeros(0, np.int32)
        return SparseProduct(
            self.columns, whole.starts, whole.features, whole.scales, none.astype(np.int64), none, None
        )


class SparseMatrix(FeatureMatrix):
    def __init__(self, pattern: Pattern, axis: int) -> None:
        super().__init__(pattern.shape, axis)
        assert pattern.keys is not None
        inner = math.prod(pattern.shape[axis + 1 :])
        rows = pattern.keys // inner  # several times as fast as `np.divmod`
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
        self._form_of = ~counts.astype(np.int32)  # see `Kernels.split_product`
        self._form_of[is_wide] = np.arange(self.wide_count)
        self._wide_entries = np.flatnonzero(is_wide.take(rows))
        self._wide_entry_rows = self._form_of[rows[self._wide_entries]].astype(np.int64)
        self._firsts = ops.starts(counts)
        self._wide_places: dict[int, Array] = {}

    @functools.cached_property
    def _among_wide(self) -> Array:
        """Each entry's place among the wide ones, or -1."""
        places = np.full(len(self._entry_columns), -1, np.int32)
        places[self._wide_entries] = np.arange(len(self._wide_entries))
        return places

    def refresh(self, wide: Array, values: Array, entries: Array) -> None:
        numbers = to_device(wide, self._among_wide).take(entries)
        wide.reshape(-1)[self._places(wide).take(numbers[numbers >= 0])] = values.take(entries[numbers >= 0])

    def _entries_by_feature(self) -> tuple[Array | None, Array, Array | None, int]:
        return self._firsts, self._by_feature, self._columns_by_feature, 0

    def _places(self, wide: Array) -> Array:
        stride = wide.shape[1]
        if stride not in self._wide_places:
            self._wide_places[stride] = self._wide_entry_rows * stride + self._entry_columns[self._wide_entries]
        return as_array(to_device(wide, self._wide_places[stride]))

    def wide_rows(self, values: Array) -> Array:
        wide = self.zero_rows(values)
        wide.reshape(-1)[self._places(wide)] = values.take(to_device(values, self._wide_entries))
        return wide

    def add_wide_rows(self, wide: Array, values: Array) -> None:
        values[to_device(values, self._wide_entries)] += wide.take(self._places(wide))

    def _product(self, whole: EntryProduct, kernels: Kernels) -> SparseProduct:
        return kernels.split_product(whole, self._form_of, self.columns)


class EntryCollector:
    """Stands in for a `Gradient`, and notes which entries would get one."""

    def __init__(self, patterns: dict[str, Pattern]) -> None:
        self._patterns = patterns
        self.keys: dict[str, list[Array]] = {name: [] for name, p in patterns.items() if p.keys is not None}

    def add(self, name: str, dense: Array) -> None:
        self.keys[name].append(to_host(np.flatnonzero(dense)))

    def add_entries(self, name: str, values: Array) -> None:
        self.keys[name].append(np.arange(math.prod(self._patterns[name].shape)))

    def add_product(self, name: str, axis: int, features: FeatureRows, seed: Array) -> None:
        shape = self._patterns[name].shape
        inner, width = math.prod(shape[axis + 1 :]), math.prod(seed.shape[1:])
        rows, columns = np.divmod(to_host(np.flatnonzero(seed != 0)), max(width, 1))
        first, last = np.divmod(columns, inner)
        read = features if np.array_equal(rows, np.arange(len(seed))) else features[rows]
        kind = np.int32 if math.prod(shape) < 2**31 else np.int64  # the narrower sorts twice as fast
        offsets = np.repeat((first * shape[axis] * inner + last).astype(kind), read.counts)
        self.keys[name].append(distinct(offsets + read.ids.astype(kind, copy=False) * inner).astype(np.int64))
