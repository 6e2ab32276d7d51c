"""Samples in a model's own numbering, as generated code reads them."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import as_array, device_copy, module_of, to_host
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.backends.precision import FLOAT64, column_needs_float64, without_loss
from ebmdsl.backends.threads import run_each
from ebmdsl.data.columns import LabelIndex
from ebmdsl.data.dataset import Dataset, FeatureRows, Rows
from ebmdsl.data.text import UNSEEN, TextPool
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import DataError
from ebmdsl.inference.options import Inference

# The size of a piece's widest array: on the host it stays in cache, and on a device it is worth a launch.
_PIECE_ENTRIES, _DEVICE_PIECE_ENTRIES = 1 << 17, 1 << 26


@dataclass(frozen=True, eq=False)
class Batch:
    data: Dataset  # text is numbered by the pool, labels and features by the vocabulary
    vocabulary: Vocabulary
    constants: Mapping[str, Array]
    dtype: np.dtype[Any]
    kernels: Kernels
    inference: Inference
    pool: TextPool
    labels_met: Mapping[str, Array] = dataclasses.field(
        default_factory=dict
    )  # in all the data, for importance sampling
    threads: int = 1  # that may work on this block together
    is_widened: bool = False  # `dtype` is float64 though the model's is float32
    shared: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)  # the results of `once`

    def __getitem__(self, samples: Rows) -> "Batch":
        return dataclasses.replace(self, data=self.data[samples])

    @property
    def count(self) -> int:
        return len(self.data)

    def size(self, name: str) -> Array:
        return self.data.sizes[name]

    def column(self, name: str) -> Any:
        return self.data.columns[name]

    def reals(self, name: str) -> Array:
        """A real column, placed. It is in float64 if `dtype` would round it."""
        column = self.column(name)
        return self._with_digits(as_array(device_copy(column) if self.kernels.arrays is not np else column))

    def _with_digits(self, values: Array) -> Array:
        return values.astype(np.promote_types(values.dtype, self.dtype), copy=False)

    def feature_values(self, features: FeatureRows) -> Array:
        return self._with_digits(features.values)

    def in_float64(self) -> "Batch":
        return dataclasses.replace(self, dtype=FLOAT64, kernels=self.kernels.in_float64, is_widened=True)

    def needs_float64(self, fields: Sequence[str]) -> bool:
        """Whether float32 is likely to lose what matters in one of these columns of numbers or of valued features."""
        columns = map(self.column, fields)
        numbers = (column.scales if isinstance(column, FeatureRows) else column for column in columns)
        return any(column is not None and column_needs_float64(column) for column in numbers)

    @property
    def is_on_device(self) -> bool:
        return self.kernels.host is not self.kernels

    def place(self, values: Any) -> Array:
        return self.kernels.place(values)

    def fetch(self, values: Any) -> Array:
        return to_host(values)

    def constant(self, name: str) -> Array:
        return self.array(self.constants[name])

    def array(self, values: Any) -> Array:
        array = np.asarray(values)
        if array.dtype.kind == "U":
            return self.pool.numbers(array.reshape(-1).tolist()).reshape(array.shape)
        return without_loss(array, self.dtype) if array.dtype.kind == "f" else array.astype(np.int64)

    def real(self, values: Any) -> Array:
        return self.place(as_array(values).astype(self.dtype, copy=False))

    def text(self, string: str) -> Any:
        return self.pool.numbers([string])[0]

    def apply_text(self, function: str, *arguments: Any) -> Array:
        return self.pool.apply(function, *arguments)

    def extent(self, name: str) -> int:
        return self.vocabulary.extent(name)

    def label_count(self, domain: str) -> int:
        return len(self.vocabulary.labels(domain))

    def label_names(self, domain: str) -> Array:
        return np.append(self.pool.numbers(map(str, self.vocabulary.labels(domain))), UNSEEN)

    def label_values(self, domain: str) -> Array:
        labels = self.vocabulary.labels(domain)
        is_auto = self.vocabulary.schema.domain(domain).values is None
        if is_auto and not all(isinstance(label, int) for label in labels):
            raise DataError(
                f"the model computes with the values of {domain}, but the data's labels are not all whole "
                f"numbers (they begin {list(labels[:3])}); declare the domain's values"
            )
        return self.array(labels)

    def label_places(self, domain: str, are_text: bool, values: Any) -> Array:
        """Where each value stands in the domain. One that it lacks gets the spare place, or -1."""
        labels = self.vocabulary.labels(domain)
        index = LabelIndex(labels if are_text else _rounded_like(values, labels))
        nowhere = len(labels) if self.vocabulary.schema.domain(domain).has_spare else -1
        distinct, codes = np.unique(values, return_inverse=True)
        places = [index.find(self.pool.strings[v] if are_text else v) for v in distinct.tolist()]
        return np.array([nowhere if p is None else p for p in places], np.int64)[codes].reshape(np.shape(values))

    def once(self, function: Callable[[], list[Any]]) -> list[Any]:
        """The results of a generated function that reads no sample, which all parts of this batch share."""
        key = (function.__code__, self.dtype, self.vocabulary)
        return self.shared[key] if key in self.shared else self.shared.setdefault(key, function())

    def in_pieces(
        self, function: Callable[..., Array], cut: Sequence[Array], whole: Sequence[Any], *lengths: int
    ) -> Array:
        """`function(*cut, *whole)`, where a row of the result needs only that row of each array in `cut`.

        `lengths` is the shape of a row of the widest array that the function makes.
        """
        most = _DEVICE_PIECE_ENTRIES if self.is_on_device else _PIECE_ENTRIES
        count, step = len(cut[0]), max(1, most // max(math.prod(map(int, lengths)), 1))
        if count <= step:
            return function(*cut, *whole)
        first = function(*(array[:step] for array in cut), *whole)
        result: Array = module_of(first).empty((count, *first.shape[1:]), first.dtype)
        result[:step] = first

        def fill(start: int) -> None:
            result[start : start + step] = function(*(array[start : start + step] for array in cut), *whole)

        run_each(fill, range(step, count, step), self.threads)
        return result

    def check_range(self, where: str, what: str, index: Any, extent: Any, is_read: Any, sample: Any) -> None:
        wrong = ((index < 0) | (index >= extent)) & is_read
        if np.any(wrong):
            for place, bad, length in self._first(wrong, sample, index, extent):
                raise DataError(
                    f"{place}{where}: {what} is {bad}, outside an axis of length {length}; indices never wrap, "
                    "so guard the read with 'if' or 'where'"
                )

    def check(self, where: str, problem: str, holds: Any, is_read: Any, sample: Any) -> None:
        wrong = np.logical_not(holds) & is_read
        if np.any(wrong):
            for (place,) in self._first(wrong, sample):
                raise DataError(f"{place}{where}: {problem}")

    def _first(self, wrong: Any, sample: Any, *details: Any) -> list[tuple[Any, ...]]:
        """The first place where `wrong` holds, if any. `sample` is -1 in code that reads no sample."""
        wrong, sample, *arrays = np.broadcast_arrays(wrong, sample, *details)
        return [
            (f"{self.data.where(sample.flat[at])}: " if sample.flat[at] >= 0 else "", *(a.flat[at] for a in arrays))
            for at in np.flatnonzero(wrong)[:1]
        ]


def _rounded_like(values: Any, labels: Sequence[Any]) -> list[Any]:
    dtype = np.result_type(values, 1.0)
    return [float(dtype.type(label)) if isinstance(label, float) else label for label in labels]
