"""The parameters' values, as generated code reads them, and the gradients that it adds to.

A sparse parameter stores only some entries, and its `Pattern` says which. A *point* is a `ParameterValues`: one setting
of all parameters. Where sparse features multiply a parameter, the *wide rows* are a dense, padded copy of the weights
of the features that have many.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, TypeVar

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, is_on_device, module_of, to_host
from ebmdsl.backends.interface import Array, Kernels
from ebmdsl.backends.precision import FLOAT64, column_needs_float64, without_loss
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import Dataset, FeatureRows
from ebmdsl.data.distinct import union
from ebmdsl.data.foreign import own_array
from ebmdsl.data.limits import require_parameter
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import UsageError, unknown_choice
from ebmdsl.program.schema import Parameter
from ebmdsl.runtime.sparse import Pattern

Derived = TypeVar("Derived")
# By a sparse parameter's name and an axis: its stored values, and their wide rows. Users get only copies of the values,
# so the rows stay valid for as long as the array is the same.
KeptRows = dict[tuple[str, int], tuple[Array, Array]]


class _UnknownParameter(UsageError, KeyError):
    """Also a KeyError, which `Mapping.get` and `in` rely on."""

    __str__ = Exception.__str__


class Parameters(MutableMapping[str, Array]):
    """`model.params`: the parameters as arrays by name; assign to a name to set one.

    A sparse parameter is read as a dense, read-only copy.
    """

    def __init__(self, vocabulary: Vocabulary, dtype: np.dtype[Any]) -> None:
        self._vocabulary, self._dtype = vocabulary, dtype
        self._declared = {parameter.name: parameter for parameter in vocabulary.schema.parameters}
        self._patterns: dict[str, Pattern] = {}
        self._values: dict[str, Array] = {}  # on the host, until something needs them on the device
        self.place: Callable[[Any], Array] = to_host  # moves an array to the back end's device
        self._kept_rows: KeptRows | None = {}
        self.revision = object()  # another object takes its place whenever an array is replaced
        for declared in self._declared.values():
            if declared.start == "constant":
                self._widen_if_needed(np.asarray(declared.arguments[0], FLOAT64))

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of every parameter. It moves from float32 to float64 when one needs the digits."""
        return self._dtype

    def move_to_float64(self) -> None:
        """From now on, hold every parameter in float64."""
        self._dtype, self.revision = FLOAT64, object()
        self._values = {name: values.astype(FLOAT64, copy=False) for name, values in self._values.items()}

    def _widen_if_needed(self, values: Array) -> None:
        is_at_risk = not np.can_cast(values.dtype, self._dtype) and column_needs_float64(values.reshape(-1))
        if is_at_risk and without_loss(values, self._dtype).dtype == FLOAT64:
            self.move_to_float64()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {
            "place": to_host,
            "_kept_rows": {},
            "_values": {name: to_host(array) for name, array in self._values.items()},
        }

    def __iter__(self) -> Iterator[str]:
        return iter(self._declared)

    def __len__(self) -> int:
        return len(self._declared)

    def __contains__(self, name: object) -> bool:
        return name in self._declared

    def __repr__(self) -> str:
        return f"<Parameters {', '.join(self)}>"

    def __getitem__(self, name: str) -> Array:
        pattern = self.pattern(name)
        require_parameter(name, pattern.shape, self._dtype)  # a sparse one may be too large to write out
        dense = pattern.dense(self._on_device(name, self.place))
        if not is_on_device(dense):
            dense = dense.view()  # so that a change to its shape or flags cannot reach generated code
            dense.flags.writeable = pattern.keys is None
        return dense

    def __setitem__(self, name: str, value: Any) -> None:
        pattern, value = self.pattern(name), own_array(value, f"the value for parameter '{name}'")
        try:
            with np.errstate(over="ignore"):
                dense = module_of(value).array(value, FLOAT64, order="C")
        except (TypeError, ValueError):
            raise UsageError(f"parameter '{name}' takes an array of numbers") from None
        if dense.shape != pattern.shape:
            raise UsageError(f"parameter '{name}' has shape {list(pattern.shape)}, not {list(dense.shape)}")
        if np.isnan(dense).any():
            raise UsageError(f"the value for parameter '{name}' holds NaN")
        if pattern.keys is not None:
            pattern = Pattern(pattern.shape, union([pattern.keys, to_host(np.flatnonzero(dense))]))
        self.store(name, pattern, pattern.stored(dense))

    def __delitem__(self, name: str) -> None:
        raise UsageError("a model's parameters cannot be removed")

    def stored(self, name: str) -> tuple[Pattern, Array]:
        """A parameter's pattern, and the values of the entries that exist, on the host."""
        return self.pattern(name), to_host(self._values[name])

    def _on_device(self, name: str, place: Callable[[Any], Array]) -> Array:
        values = self._values[name] = place(self._values[name])
        return values

    def pattern(self, name: str) -> Pattern:
        """A parameter's shape, and which entries exist. The first use gives it its starting values."""
        if name not in self._declared:
            raise _UnknownParameter(unknown_choice("parameter", name, self._declared))
        if name not in self._values:
            declared = self._declared[name]
            shape = tuple(self._vocabulary.extent(extent) for extent in declared.shape)
            pattern = Pattern(shape, np.zeros(0, np.int64) if declared.sparse else None)
            self.store(name, pattern, self._initial_values(declared, pattern, seed=0))
        return self._patterns[name]

    def store(self, name: str, pattern: Pattern, values: Array) -> None:
        """Set a parameter's pattern and stored values, unchecked. All move to float64 if these need the digits."""
        self._widen_if_needed(values := as_array(values))
        self._patterns[name], self._values[name] = pattern, values.astype(self._dtype, order="C")
        self.revision = object()

    def move_to(self, point: "ParameterValues") -> None:
        """Take the values of every parameter from `point`."""
        for name, values in point.values.items():
            self.store(name, point.patterns[name], values)

    def with_vocabulary(self, vocabulary: Vocabulary) -> "Parameters":
        """A copy that shares the arrays, and sizes by this vocabulary any parameter that has no values yet."""
        copy = Parameters(vocabulary, self._dtype)
        copy._patterns, copy._values = dict(self._patterns), dict(self._values)
        copy.place = self.place
        return copy

    def viewing(self, patterns: Mapping[str, Pattern], values: dict[str, Array]) -> "Parameters":
        """A copy that reads these very arrays, which must have its dtype and their patterns' stored shapes."""
        view = object.__new__(Parameters)
        vars(view).update(vars(self), _patterns=dict(patterns), _values=values, _kept_rows=None, revision=object())
        return view

    def reset(self, name: str, pattern: Pattern) -> None:
        """Give a parameter this pattern, with every value 0."""
        self.store(name, pattern, np.zeros(pattern.stored_shape, self._dtype))

    def become(self, other: "Parameters") -> None:
        """Take on all of the other's state. This is in place, because the user may hold `model.params`."""
        vars(self).update(vars(other))

    def reseed(self, seed: int, frozen: Sequence[str] = ()) -> None:
        """Draw the random starting values again, except where they have been set or trained."""
        for name, declared in self._declared.items():
            is_new, pattern = name not in self._values, self.pattern(name)
            if declared.start == "constant" or name in frozen:
                continue
            if seed != 0 if is_new else self.is_at_start(name, seed=0):  # a new one was just drawn for the seed 0
                self.store(name, pattern, self._initial_values(declared, pattern, seed))

    def redrawn(self, names: Sequence[str], seed: int) -> "Parameters":
        """A copy in which the named parameters have their declared starting values for this seed."""
        copy = self.with_vocabulary(self._vocabulary)
        for name in names:
            copy.store(name, self.pattern(name), self._initial_values(self._declared[name], self.pattern(name), seed))
        return copy

    def is_at_start(self, name: str, seed: int) -> bool:
        """Whether it has its declared starting values for this seed. They may have been drawn in float32."""
        pattern, values = self.stored(name)
        start = self._initial_values(self._declared[name], pattern, seed)
        with np.errstate(over="ignore"):
            return np.array_equal(values, start) or np.array_equal(values, start.astype(np.float32))

    def add_entries(self, name: str, keys: list[Array], seed: int) -> None:
        """Give a sparse parameter the entries at these row-major indices too, with their starting values for `seed`."""
        old, values = self.stored(name)
        assert old.keys is not None
        all_keys = union([old.keys, *keys])
        pattern = Pattern(old.shape, all_keys)
        grown = self._initial_values(self._declared[name], pattern, seed)
        grown[np.searchsorted(all_keys, old.keys)] = values
        self.store(name, pattern, grown)

    def _initial_values(self, declared: Parameter, pattern: Pattern, seed: int) -> Array:
        shape, arguments = pattern.stored_shape, declared.arguments
        require_parameter(declared.name, shape, self._dtype)
        if declared.start == "constant":
            value = np.asarray(arguments[0], self._dtype)
            full = np.broadcast_to(value, pattern.shape)
            return np.array(pattern.stored(full) if value.ndim else np.broadcast_to(value, shape))
        random = np.random.default_rng([seed, *declared.name.encode()])
        if declared.start == "normal":
            return np.asarray(random.normal(0, arguments[0], shape), self._dtype)
        if declared.start == "glorot":
            fans = sum(pattern.shape[:1]) + math.prod(pattern.shape[1:])
            arguments = (-math.sqrt(6 / fans), math.sqrt(6 / fans))
        return np.asarray(random.uniform(arguments[0], arguments[1], shape), self._dtype)

    def point(self, kernels: Kernels) -> "ParameterValues":
        """The present values, on the device of these kernels."""
        kernels = kernels.in_float64 if self._dtype == FLOAT64 else kernels
        patterns, values = {}, {}
        for name in self._declared:
            patterns[name] = self._patterns.get(name) or self.pattern(name)
            values[name] = self._values[name]
            if kernels.arrays is not np or type(values[name]) is not np.ndarray:
                values[name] = self._values[name] = kernels.place(values[name])
        return ParameterValues(patterns, values, self._dtype, kernels, self._kept_rows)


class ParameterValues:
    """One setting of all parameters, on the kernels' device. Generated code knows it as `params`.

    `values` holds the stored entries of each; indexing by name gives a dense array. `kept_rows` outlives this point.
    """

    def __init__(
        self,
        patterns: dict[str, Pattern],
        values: dict[str, Array],
        dtype: np.dtype[Any],
        kernels: Kernels,
        kept_rows: KeptRows | None = None,
    ) -> None:
        self._kept_rows = kept_rows
        self.patterns, self.values, self.dtype, self.kernels = patterns, values, dtype, kernels
        # Cached forms of the values. The key (name, axis) has a parameter's wide rows for features along that axis,
        # (name, None) its dense array, and ("", None) the float64 copy of all.
        self._derived: dict[tuple[str, int | None], Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_kept_rows": None, "_derived": {}}  # a pickle would not keep the rows aligned

    @property
    def holds_copies(self) -> bool:
        """Whether it has cached some form of the values, which would not follow a change to them in place."""
        return bool(self._derived)

    def in_float64(self) -> "ParameterValues":
        """The same values in float64; a copy is made at most once."""

        def copy() -> ParameterValues:
            values = {name: array.astype(FLOAT64) for name, array in self.values.items()}
            return ParameterValues(self.patterns, values, FLOAT64, self.kernels.in_float64)

        return self if self.dtype == FLOAT64 else self._cached(("", None), copy)

    def vector(self) -> Array:
        """A copy of all stored entries as one flat array, in the parameters' order."""
        empty = self.kernels.arrays.zeros(0, self.dtype)
        return np.concatenate([empty, *(value.reshape(-1) for value in self.values.values())])

    @functools.cached_property
    def spans(self) -> dict[str, range]:
        """Where each parameter lies in the vector."""
        ends = itertools.accumulate(value.size for value in self.values.values())
        return {
            name: range(end - value.size, end) for (name, value), end in zip(self.values.items(), ends, strict=True)
        }

    def split(self, vector: Array) -> dict[str, Array]:
        """Views of a flat array, laid out as `vector`, in each parameter's stored shape."""
        views, stop = {}, 0
        for name, values in self.values.items():
            views[name] = vector[stop : (stop := stop + values.size)].reshape(values.shape)
        return views

    def at(self, vector: Array) -> "ParameterValues":
        """The same parameters with the values in a flat array, which is not copied."""
        return ParameterValues(self.patterns, self.split(vector), self.dtype, self.kernels)

    def __getitem__(self, name: str) -> Array:
        return self._cached((name, None), lambda: self.patterns[name].dense(self.values[name]))

    def entries(self, name: str) -> Array:
        """A parameter's stored values: for a sparse one, only the entries that exist."""
        return self.values[name]

    def product(self, name: str, axis: int, features: FeatureRows) -> Array:
        """For each row of features, the sum of the parameter's slices along `axis` that they pick."""
        matrix = self.patterns[name].matrix(axis)
        if not self.values[name].size:  # as when training looks for a sparse parameter's first entries
            return ops.zeros(self.values[name], (len(features.starts) - 1, *matrix.row_shape))
        product = matrix.product(name, features, self.dtype, self.kernels)
        sums = self.kernels.sparse_product(product, self.wide_rows(name, axis), self.values[name])
        return sums.reshape(len(sums), *matrix.row_shape)

    def wide_rows(self, name: str, axis: int) -> Array:
        """A parameter's wide rows, for features along `axis`."""
        pattern, values = self.patterns[name], self.values[name]
        if self._kept_rows is None or pattern.keys is None:
            return self._cached((name, axis), lambda: pattern.matrix(axis).wide_rows(values))
        kept = self._kept_rows.get((name, axis))
        if kept is None or kept[0] is not values:
            kept = self._kept_rows[name, axis] = values, pattern.matrix(axis).wide_rows(values)
        return kept[1]

    def _cached(self, key: tuple[str, int | None], make: Callable[[], Derived]) -> Derived:
        if key not in self._derived:
            self._derived[key] = make()
        return self._derived[key]  # type: ignore[no-any-return]


class Gradient:
    """A running sum of gradients, which generated code adds to in its backward pass. Each thread has its own."""

    lists_entries = False  # whether it notes which entries it adds to, so that nothing may write to `sums` directly

    def __init__(self, point: ParameterValues) -> None:
        self._point = point
        # Laid out as `ParameterValues.vector`, but without what the wide rows still hold.
        self.sums: Array = point.kernels.arrays.zeros(sum([value.size for value in point.values.values()]), point.dtype)
        # Gradients for wide rows, by (name, axis), until `vector` adds them in.
        self._wide: dict[tuple[str, int], Array] = {}
        # Gradients for real inputs, by the block's data and the name.
        self.inputs: dict[tuple[Dataset, str], Array] = {}

    @functools.cached_property
    def _views(self) -> dict[str, Array]:
        """By parameter, its part of `sums`."""
        return self._point.split(self.sums)

    def add(self, name: str, dense: Array) -> None:
        """Add a dense gradient for a parameter. Entries that a sparse one lacks are dropped."""
        self._views[name] += self._point.patterns[name].stored(dense)

    def add_entries(self, name: str, values: Array) -> None:
        """Add a gradient for `ParameterValues.entries`."""
        self._views[name] += values

    def add_product(self, name: str, axis: int, features: FeatureRows, cotangent: Array) -> None:
        """Add the gradient of `ParameterValues.product`, from the cotangent of its result."""
        point = self._point
        matrix = point.patterns[name].matrix(axis)
        product = matrix.product(name, features, point.dtype, point.kernels)
        cotangent = cotangent.astype(point.dtype, order="C", copy=False)
        rows = cotangent.reshape(len(cotangent), matrix.columns)
        point.kernels.sparse_product_backward(product, rows, self.wide_rows(name, axis), self._views[name])

    def wide_rows(self, name: str, axis: int) -> Array:
        """The sum so far for a parameter's wide rows, to add to in place."""
        if (name, axis) not in self._wide:
            self._wide[name, axis] = self._point.patterns[name].matrix(axis).zero_rows(self.sums)
        return self._wide[name, axis]

    def input_sums(self, batch: Batch, name: str) -> Array:
        """The sum so far for a real input of this batch, to add to in place, in the batch's dtype."""
        known = self.inputs.get(key := (batch.data, name))
        sums = (
            np.zeros(batch.column(name).shape, batch.dtype)
            if known is None
            else np.array(known, batch.dtype, order="C")
        )
        self.inputs[key] = sums
        return sums

    def add_input(self, batch: Batch, name: str, values: Array) -> None:
        """Add a gradient for a real input of this batch."""
        key = (batch.data, name)
        self.inputs[key] = self.inputs[key] + values if key in self.inputs else values

    def add_all(self, other: "Gradient") -> None:
        """Add another gradient for the same parameters, which may be in float64."""
        other.vector()
        for name, values in self._point.split(other.sums).items():
            self.add_entries(name, values)
        for key, values in other.inputs.items():
            self.inputs[key] = self.inputs[key] + values if key in self.inputs else values

    def vector(self) -> Array:
        """The sum so far, laid out as `ParameterValues.vector`. It is the gradient's own array, not a copy."""
        while self._wide:
            (name, axis), wide = self._wide.popitem()
            with np.errstate(all="ignore"):
                self._point.patterns[name].matrix(axis).add_wide_rows(wide, self._views[name])
        return self.sums
