"""A batch of encoded samples, with the methods through which a model's generated code reads them.

*Generated code* is the Python module that the compiler writes for a model. A *column* holds one input or output of all
samples, end to end. A *domain* is a set of labels; one may have a *spare* index after its labels, for inputs that
training never met. The *pool* gives each distinct string a number.
"""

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
from ebmdsl.data.dataset import Dataset, FeatureRows, Rows, replaced
from ebmdsl.data.lookups import Constant, Lookups, TableSource
from ebmdsl.data.sparse_matrix import SparseMatrix
from ebmdsl.data.text import TEXT_OPERATIONS, UNSEEN, TextPool
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import DataError, NumericError
from ebmdsl.program.options import Inference

# The most entries of an array in one slice of `in_pieces`: on the host it fits in cache, on a GPU it is worth a launch.
_PIECE_ENTRIES, _DEVICE_PIECE_ENTRIES = 1 << 17, 1 << 26
# The cache of `once_for_sizes`, its most results, and the most entries in one.
_by_sizes: dict[tuple[Any, ...], list[Any]] = {}
_MOST_CACHED_SIZES, _MOST_CACHED_ENTRIES = 256, 1 << 12


@dataclass(frozen=True, eq=False)
class Batch:
    """Samples whose text, labels and features have become integers, with all else that generated code needs.

    Indexing gives the batch of some of the samples.
    """

    data: Dataset  # text is numbered by the pool, labels and features by the vocabulary
    vocabulary: Vocabulary
    constants: Mapping[str, Constant]
    lookups: Lookups
    dtype: np.dtype[Any]
    kernels: Kernels  # the back end: NumPy, C or CUDA
    inference: Inference  # the user's options for inference
    pool: TextPool
    # Each output's given labels in all the data, for importance sampling.
    labels_met: Mapping[str, Array] = dataclasses.field(default_factory=dict)
    threads: int = 1  # how many may work on this batch together
    is_widened: bool = False  # `dtype` is float64 though the model's is float32
    strings_for_c: float = math.inf  # the fewest features that C looks up, since it must first be built
    is_fused: bool = False  # generated loops compute its tables, in place of NumPy
    shared: dict[Any, list[Any]] = dataclasses.field(default_factory=dict)  # the results of `once`

    def __getitem__(self, samples: Rows) -> "Batch":
        return replaced(self, data=self.data[samples])

    @property
    def count(self) -> int:
        """The number of samples."""
        return len(self.data)

    def size(self, name: str) -> Array:
        """The value of a size such as T in each sample, [samples]."""
        return self.data.sizes[name]

    def column(self, name: str) -> Any:
        """An input or output of all samples, joined end to end: an array, or `FeatureRows`."""
        return self.data.columns[name]

    def reals(self, name: str) -> Array:
        """A real column, on the back end's device. It is in float64 if `dtype` would round it."""
        column = self.column(name)
        return self._promoted(as_array(device_copy(column) if self.kernels.arrays is not np else column))

    def _promoted(self, values: Array) -> Array:
        return values.astype(np.promote_types(values.dtype, self.dtype), copy=False)

    def feature_values(self, features: FeatureRows) -> Array:
        """The value of each feature in the rows, in `dtype` or wider."""
        return self._promoted(features.values)

    def in_float64(self) -> "Batch":
        """The same samples, for computing in float64."""
        return dataclasses.replace(self, dtype=FLOAT64, kernels=self.kernels.in_float64, is_widened=True)

    def needs_float64(self, fields: Sequence[str]) -> bool:
        """Whether float32 is likely to lose what matters in one of these columns of numbers or of valued features."""
        for name in fields:
            numbers = column.scales if isinstance(column := self.column(name), FeatureRows) else column
            if numbers is not None and column_needs_float64(numbers, self.data.magnitude(name)):
                return True
        return False

    @property
    def is_on_device(self) -> bool:
        """Whether the back end computes on a GPU."""
        return self.kernels.host is not self.kernels

    def place(self, values: Any) -> Array:
        """The array, copied to the back end's device if it is not there."""
        return self.kernels.place(values)

    def fetch(self, values: Any) -> Array:
        """The array on the host."""
        return to_host(values)

    def constant(self, name: str) -> Array:
        """One of the model's constants, converted as by `array`."""
        return self.array(self.constants[name])

    def nonzeros(self, name: str, axis: int) -> FeatureRows:
        """The nonzero entries of a constant matrix along this axis, for each index of the other."""
        constant = self.constants[name]
        assert isinstance(constant, np.ndarray | SparseMatrix)
        return SparseMatrix.of(constant).rows if axis else SparseMatrix.of(constant).columns

    def array(self, values: Any) -> Array:
        """A host array for generated code: text becomes its numbers in the pool, and integers become int64.

        Reals are in `dtype`, unless that would round them.
        """
        array = np.asarray(values)
        if array.dtype.kind == "U":
            return self.pool.numbers(array.reshape(-1).tolist()).reshape(array.shape)
        return without_loss(array, self.dtype) if array.dtype.kind == "f" else array.astype(np.int64)

    def real(self, values: Any) -> Array:
        """The values in `dtype`, on the back end's device."""
        return self.place(as_array(values).astype(self.dtype, copy=False))

    def text(self, string: str) -> Any:
        """The string's number in the pool."""
        return self.pool.numbers([string])[0]

    def apply_text(self, function: str, *arguments: Any) -> Array:
        """Applies one of `TEXT_OPERATIONS` element by element; see `TextPool.apply`."""
        return self.pool.apply(TEXT_OPERATIONS[function], *arguments)

    def is_listed(self, table: TableSource, texts: Any) -> Array:
        """Whether each text is a key of the look-up table."""
        return self.lookups[table].contains(self.pool, texts)

    def look_up(self, table: TableSource, texts: Any, *places: Any) -> Array:
        """Each text's value in the look-up table, or the element at `places` of it. Reals are as from `array`."""
        return self.array(self.lookups[table].look_up(self.pool, texts, *places))

    def extent(self, name: str) -> int:
        """The length of an axis that a domain or a set of features indexes."""
        return self.vocabulary.extent(name)

    def label_count(self, domain: str) -> int:
        """The number of the domain's labels, without the spare index for unseen ones."""
        return len(self.vocabulary.labels(domain))

    def label_names(self, domain: str) -> Array:
        """The pool's number for the text of each of the domain's labels, and then `UNSEEN`."""
        return np.append(self.pool.numbers(map(str, self.vocabulary.labels(domain))), UNSEEN)

    def label_values(self, domain: str) -> Array:
        """The domain's labels as numbers. Raises a DataError if they are learned and not all integers."""
        labels = self.vocabulary.labels(domain)
        is_auto = self.vocabulary.schema.domain(domain).values is None
        if is_auto and not all(isinstance(label, int) for label in labels):
            raise DataError(
                f"the model computes with the values of {domain}, but the data's labels are not all whole "
                f"numbers (they begin {list(labels[:3])}); declare the domain's values"
            )
        return self.array(labels)

    def label_places(self, domain: str, are_text: bool, values: Any) -> Array:
        """Each value's index in the domain. One that it lacks gets the spare index, or -1 if there is none.

        With `are_text`, the values are strings' numbers in the pool.
        """
        labels = self.vocabulary.labels(domain)
        index = LabelIndex(labels if are_text else _rounded_like(values, labels))
        nowhere = len(labels) if self.vocabulary.schema.domain(domain).has_spare else -1
        distinct, codes = np.unique(values, return_inverse=True)
        places = [index.find(self.pool.strings[v] if are_text else v) for v in distinct.tolist()]
        return np.array([nowhere if p is None else p for p in places], np.int64)[codes].reshape(np.shape(values))

    def once(self, function: Callable[[], list[Any]]) -> list[Any]:
        """The results of a generated function that reads no sample. They are cached for all parts of this batch."""
        key = (function.__code__, self.dtype, self.vocabulary)
        return self.shared[key] if key in self.shared else self.shared.setdefault(key, function())

    def once_for_sizes(self, function: Callable[[], list[Any]]) -> list[Any]:
        """The results of a generated function that reads only the sizes. For one short sample they are cached."""
        if len(self.data.numbers) != 1:
            return function()
        key = function.__code__, *self.data.sizes, *map(np.ndarray.item, self.data.sizes.values())
        if (results := _by_sizes.get(key)) is None:
            results = function()
            if sum(map(np.size, results)) <= _MOST_CACHED_ENTRIES:
                if len(_by_sizes) >= _MOST_CACHED_SIZES:
                    _by_sizes.clear()
                _by_sizes[key] = results
        return results

    def in_pieces(
        self, function: Callable[..., Array], cut: Sequence[Array], whole: Sequence[Any], *lengths: int
    ) -> Array:
        """`function(*cut, *whole)`, computed a slice of rows at a time to keep its intermediate arrays small.

        A row of the result may need only that row of each array in `cut`, and anything in `whole`. `lengths` is the
        shape of a row of the widest array that the function makes.
        """
        max_entries = _DEVICE_PIECE_ENTRIES if self.is_on_device else _PIECE_ENTRIES
        count, step = len(cut[0]), max(1, max_entries // max(math.prod(map(int, lengths)), 1))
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
        """Raises a DataError, which names the sample, if `index` is outside `extent` anywhere that `is_read`.

        `where` names the place in the model, and `what` the index. The other arguments broadcast together.
        """
        wrong = ((index < 0) | (index >= extent)) & is_read
        if np.any(wrong) and (found := self._first(wrong, sample, index, extent)):
            place, bad, length = found
            raise DataError(
                f"{place}{where}: {what} is {bad}, outside an axis of length {length}; it never wraps, "
                "so rule that case out with 'if' or 'where'"
            )

    def check(self, where: str, problem: str, holds: Any, is_read: Any, sample: Any) -> None:
        """Raises a DataError that states `problem` if `holds` is false anywhere that `is_read`."""
        wrong = np.logical_not(holds) & is_read
        if np.any(wrong) and (found := self._first(wrong, sample)):
            raise DataError(f"{found[0]}{where}: {problem}")

    def check_numeric(self, where: str, problem: str, holds: Any, is_read: Any, sample: Any) -> None:
        """As `check`, for a condition on the parameters. It raises a NumericError."""
        try:
            self.check(where, problem, holds, is_read, sample)
        except DataError as error:
            raise NumericError(str(error)) from None

    def _first(self, wrong: Any, sample: Any, *details: Any) -> tuple[Any, ...] | None:
        """A prefix that names the first sample where `wrong` holds, and the `details` there; or None.

        `sample` is -1 in code that reads no sample.
        """
        wrong, sample, *arrays = np.broadcast_arrays(wrong, sample, *details)
        if not wrong.any():  # broadcasting to an empty axis leaves nothing to read
            return None
        at = int(wrong.argmax())
        place = f"{self.data.where(sample.flat[at])}: " if sample.flat[at] >= 0 else ""
        return place, *(array.flat[at] for array in arrays)


def _rounded_like(values: Any, labels: Sequence[Any]) -> list[Any]:
    """The labels, with each float rounded to the precision of `values`, so that the two compare equal."""
    dtype = np.result_type(values, 1.0)
    return [float(dtype.type(label)) if isinstance(label, float) else label for label in labels]
