"""The NumPy back end's array operations, which are the reference for the other back ends.

interface.py documents the methods. In a sparse product of features and weights, a *use* is one feature in one row. A
*wide* feature has a dense row of weights, and a *narrow* one has a few single entries.
"""

import functools
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, EntryProduct, Kernels, SparseProduct


class ReferenceKernels(Kernels):
    """`Kernels` in NumPy, for machines with no C compiler."""

    name = "numpy"
    arrays: Any = np

    def __init__(self, dtype: np.dtype[Any]) -> None:
        self.dtype = dtype

    @property
    def host(self) -> Kernels:
        return self

    @functools.cached_property
    def in_float64(self) -> Kernels:
        return self if self.dtype == np.float64 else ReferenceKernels(np.dtype(np.float64))

    def place(self, array: Any) -> Array:
        return to_host(array)

    def matrix_product(self, a: Array, b: Array) -> Array:
        return np.asarray(a @ b)

    def split_product(self, whole: EntryProduct, form_of: Array, columns: int) -> SparseProduct:
        assert whole.firsts is not None and whole.columns is not None
        rows, scales = form_of.take(whole.features), whole.scales
        wide, narrow = np.flatnonzero(rows >= 0), np.flatnonzero(rows < 0)
        firsts = whole.firsts.take(whole.features[narrow])
        counts = ~rows[narrow]
        uses = np.repeat(narrow, counts)
        places = np.arange(len(uses)) + np.repeat(firsts - (np.cumsum(counts) - counts), counts)
        return SparseProduct(
            columns,
            np.searchsorted(wide, whole.starts),
            rows.take(wide),
            None if scales is None else scales.take(wide),
            _segment_ids(whole.starts).take(uses) * columns + whole.columns.take(places),
            whole.entries.take(places).astype(np.int32),
            None if scales is None else scales.take(uses),
        )

    def sparse_product(self, product: SparseProduct, wide: Array, entries: Array) -> Array:
        out = np.zeros((len(product.wide_starts) - 1, product.columns), wide.dtype)
        rows = wide[product.wide_rows, : product.columns]
        np.add.at(out, _segment_ids(product.wide_starts), _scaled(rows, product.wide_scales))
        singles = _scaled(entries.take(product.single_entries), product.single_scales)
        np.add.at(out.reshape(-1), product.single_places, singles)
        return out

    def sparse_product_backward(self, product: SparseProduct, cotangent: Array, wide: Array, entries: Array) -> None:
        rows = _scaled(cotangent[_segment_ids(product.wide_starts)], product.wide_scales)
        np.add.at(wide[:, : product.columns], product.wide_rows, rows)
        singles = cotangent.take(product.single_places)
        np.add.at(entries.reshape(-1), product.single_entries, _scaled(singles, product.single_scales))

    def reach_entries(self, product: EntryProduct, cotangent: Array, sums: Array, marks: Array) -> Array:
        features, width = product.features.astype(np.int64), cotangent.shape[1]
        counts = np.full(len(features), width) if product.firsts is None else np.diff(product.firsts)[features]
        uses = np.repeat(np.arange(len(features)), counts)
        places = np.arange(len(uses)) - (np.cumsum(counts) - counts)[uses]
        places += 0 if product.firsts is None else product.firsts[features[uses]]
        values = cotangent[
            _segment_ids(product.starts)[uses], places if product.columns is None else product.columns[places]
        ]
        entries = features[uses] * product.step + product.entries[places]
        np.add.at(sums.reshape(-1), entries, _scaled(values, None if product.scales is None else product.scales[uses]))
        reached = np.unique(entries[(values != 0) & ~marks.reshape(-1)[entries]])
        marks.reshape(-1)[reached] = True
        return np.asarray(reached)


def _segment_ids(starts: Array) -> Array:
    return np.repeat(np.arange(len(starts) - 1), np.diff(starts))


def _scaled(values: Array, scales: Array | None) -> Array:
    return values if scales is None else np.asarray((values.T * scales).T)
