"""Packs the user's samples or arrays into a `Dataset`, checking their shapes and finding each sample's sizes.

A *field* is an input or output that the model declares, and a *size* a named length, such as T, that differs by sample.
A *sequence* is an output whose length is its own, and no input's. A *mark* is a value, such as "?", that stands for a
missing label. Each field's values are first `Joined` across the samples; `Packer.finish` then checks them.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import as_array, is_on_device, sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.characters import coded_characters, composed, labels_in_string, why_no_strings
from ebmdsl.data.columns import ColumnReader
from ebmdsl.data.dataset import Dataset, Origin, replaced
from ebmdsl.data.foreign import own_array
from ebmdsl.data.label_sets import Masks, takes_sets
from ebmdsl.data.limits import require_variables
from ebmdsl.data.missing import Marks, decoded, is_absent, unmasked, with_rows_filled
from ebmdsl.errors import DataError, UsageError, did_you_mean, unknown_choice
from ebmdsl.program.schema import Field, Label, Schema, SizeFormula

# The length of an axis: one number for all samples, or an int64 array with each sample's.
Lengths = int | Array
# These two stand for a length that the data does not show.
_ABSENT = -1  # an axis of an output that the sample does not give
_HIDDEN = -2  # an axis after one of length 0
_ROW_TYPES = (list, tuple, range, np.ndarray)
# A packer for queries keeps up to this many unfilled datasets, each with up to this many elements in any array.
_MOST_UNFILLED, _MOST_UNFILLED_ELEMENTS = 256, 1 << 14


@dataclass(slots=True)
class Joined:
    """One field's values from all samples, joined end to end and not yet checked."""

    values: Any  # a flat array or list, `Coded` or `Masks`
    count: int  # of samples
    shape: tuple[Lengths, ...]  # for each of the field's axes
    given: bool | Array = True  # whether the samples give the field at all; an array if only some do


class _Arrays(Mapping[str, Any]):
    """The user's arrays as NumPy or CuPy arrays. Only reals may stay on a device; the rest is checked on the host."""

    def __init__(self, given: Mapping[str, Any], reals: Container[str]) -> None:
        self._given, self._reals = given, reals

    def __getitem__(self, key: str) -> Any:
        if type(value := self._given[key]) is np.ndarray:
            return value
        value = unmasked(own_array(value, f"'{key}'"))
        if hasattr(value, "iloc"):  # a pandas column, whose cells may hold arrays
            value = value.tolist() if value.ndim == 1 and value.dtype == object else value.to_numpy()
        return to_host(value) if is_on_device(value) and key not in self._reals else value

    def __contains__(self, key: object) -> bool:
        return key in self._given

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)


class _RaggedAxis:
    """The samples' lengths along the first axis of some fields, as an array such as `lengths` gives them."""

    def __init__(self, given: Array, where: str) -> None:
        """Raises a DataError, which starts with `where`, unless the array lists whole numbers, 0 or more."""
        # As Python's integers, whose sum cannot wrap around.
        listed = given.tolist() if given.ndim == 1 and (given.dtype.kind in "iu" or not given.size) else None
        if listed is None or (shortest := min(listed or [0])) < 0:
            raise DataError(f"{where} must list a whole number, 0 or more, for each sample")
        self.count, self.total, self.longest = len(listed), sum(listed), max(listed or [0])
        self.lengths: Lengths = self.longest if shortest == self.longest else given.astype(np.int64, copy=False)
        self._given = given
        self._kept_rows: dict[int, Array] = {}  # by the padded length

    def without_padding(self, padded: Array) -> Array:
        """The samples' rows end to end, from [samples, padded length, ...]."""
        count, length = padded.shape[:2]
        rows = padded.reshape(count * length, *padded.shape[2:])
        if self.total == len(rows):
            return rows
        if length not in self._kept_rows:
            self._kept_rows[length] = (np.arange(length) < self._given[:, None]).ravel().nonzero()[0]
        return rows.take(sent_to(rows, self._kept_rows[length]), axis=0)


@dataclass(frozen=True)
class Packer:
    """Makes a `Dataset` for a model's schema. Every method raises a DataError, naming the sample, for bad data."""

    schema: Schema
    dtype: np.dtype[Any]
    origin: Origin
    bind: Mapping[str, str]  # the data's name for a field, where it differs
    weights: str | None = None  # the data's name for the samples' weights
    missing: tuple[Label, ...] | None = None  # the marks of a missing label, if the user has stated them
    learned: Mapping[str, Sequence[Label]] = dataclasses.field(default_factory=dict)  # the labels of `auto` domains
    # Takes the warnings of marks that further training could learn as labels.
    on_doubt: Callable[[str], None] | None = None
    strings_for_c: float = math.inf  # the fewest strings for which C is used, since it must first be built
    # Whether the dataset serves one query and is then dropped, so that it may share memory with the user's arrays.
    is_transient: bool = False
    threads: int = 1  # that share the check of a large real input

    def __post_init__(self) -> None:
        if not isinstance(self.bind, Mapping):
            raise UsageError(f"bind maps the model's names to the data's; it cannot be {self.bind!r}")
        names = [field.name for field in self._fields] + list(self.schema.sizes)
        for name in self.bind:
            if name not in names:
                raise UsageError(f"cannot bind: {unknown_choice('input or output', name, names)}")

    @functools.cached_property
    def _fields(self) -> tuple[Field, ...]:
        return *self.schema.with_role("input"), *self.schema.with_role("output")

    @functools.cached_property
    def _marks(self) -> dict[str, Marks]:
        """Each field's marks, for data that is in no format."""
        return {field.name: self.marks(field) for field in self._fields}

    @functools.cached_property
    def _string_objections(self) -> dict[str, str | None]:
        return {field.name: why_no_strings(self.schema, field, self.learned) for field in self._fields}

    @functools.cached_property
    def _real_keys(self) -> set[str]:
        return {self.key(field.name) for field in self._fields if field.kind == "real"}

    @functools.cached_property
    def _read_keys(self) -> set[str | None]:
        """The data's names for all that the model reads."""
        return {self.weights, *map(self.key, [*(field.name for field in self._fields), *self.schema.sizes])}

    @functools.cached_property
    def _axes(self) -> dict[str, list[tuple[Field, int]]]:
        """For each size, the fields and axes whose length it gives."""
        axes = [(f, axis, SizeFormula.of(extent).size) for f in self._fields for axis, extent in enumerate(f.shape)]
        return {size: [(field, axis) for field, axis, name in axes if name == size] for size in self.schema.sizes}

    @functools.cached_property
    def _known_unfilled(self) -> dict[Any, Dataset]:
        return {}

    @functools.cached_property
    def declarations(self) -> Any:
        """What two models must share for one to take the other's `Dataset`."""
        domains = {f.values: self.schema.domain(f.values).values for f in self._fields if f.kind == "label"}
        return set(self.schema.sizes), set(self._fields), domains

    def at(self, origin: Origin) -> "Packer":
        """The same packer for samples from another origin."""
        return dataclasses.replace(self, origin=origin)

    def key(self, name: str) -> str:
        """The data's name for one of the model's fields or sizes."""
        return self.bind.get(name, name)

    def marks(self, field: Field, usual: Collection[Label] = ()) -> Marks:
        """What stands for a missing label of the field, in a format that has these `usual` marks."""
        return Marks.of(self.schema, field, usual, self.missing, self.learned, self.on_doubt)

    def takes_strings(self, field: Field) -> bool:
        """Whether a string may stand for a row of the field, with a label in each character."""
        return bool(field.shape) and self._string_objections[field.name] is None

    def _where(self, sample: int) -> str:
        return self.origin.of(self.origin.first + sample)

    def pack(self, data: Any) -> Dataset:
        """Packs a list of dicts, one for each sample; a dict of arrays; or a pandas DataFrame."""
        if type(data) is list:
            return self.from_samples(data)
        if type(data) is dict or isinstance(data, Mapping):
            return self.from_arrays(data)
        if hasattr(data, "iloc") and hasattr(data, "columns"):  # a pandas DataFrame
            return self.from_arrays(dict(data.items()))
        if isinstance(data, str | bytes) or not isinstance(data, Iterable):
            raise DataError(f"data is a list of dicts, one a sample, or a dict of arrays; not {_kind(data)}")
        return self.from_samples(list(data))

    def from_samples(self, samples: Sequence[Any]) -> Dataset:
        """Packs samples that each map names to values."""
        are_plain = set(map(type, samples)) == {dict}
        for number, sample in enumerate(() if are_plain else samples):
            if not isinstance(sample, Mapping):
                raise DataError(f"{self._where(number)}: a sample maps names to values; this is {_kind(sample)}")
        joined = {}
        for field in self._fields:
            key = self.key(field.name)
            values = list(map(dict.get, samples, itertools.repeat(key))) if are_plain else [s.get(key) for s in samples]
            if values and type(values[0]) is str and (strings := self._join_strings(field, values)):
                joined[field.name] = strings
                continue
            gaps = [n for n, value in enumerate(values) if value is None] if type(None) in map(type, values) else []
            if gaps and (field.role == "input" or (field.name in self.bind and len(gaps) == len(samples))):
                raise self._missing_field(f"{self._where(gaps[0])}: ", field, samples[gaps[0]])
            if not gaps or len(gaps) < len(samples):
                joined[field.name] = self.join_samples(field, values)
        dataset = self.finish(len(samples), joined, lambda size: [sample.get(self.key(size)) for sample in samples])
        if samples and not self._read_keys.issuperset(samples[0]):
            dataset.unread = self._unread(samples[0])
        is_weighted = self.weights and any(self.weights in sample for sample in samples)
        return dataset.weighted([sample.get(self.weights) for sample in samples]) if is_weighted else dataset

    def from_arrays(self, given: Mapping[str, Any]) -> Dataset:
        """Packs a dict with an array for each field.

        An array is [samples, ...]. If a field's first axis varies, `NAME_lengths` or `lengths` gives each sample's
        length, and the array is either padded or has the samples' rows end to end.
        """
        are_plain = type(given) is dict and set(map(type, given.values())) == {np.ndarray}
        arrays = given if are_plain else _Arrays(given, self._real_keys)
        known_lengths: dict[str, _RaggedAxis] = {}
        joined = {}
        for field in self._fields:
            if self.key(field.name) in arrays:
                joined[field.name] = self._join_array(field, arrays, known_lengths)
            elif field.role == "input" or field.name in self.bind:
                raise self._missing_field(self.origin.prefix, field, arrays)
        sizes = {s: np.ravel(arrays[self.key(s)]).tolist() for s in self.schema.sizes if self.key(s) in arrays}
        counts = {name: part.count for name, part in joined.items()} or {s: len(v) for s, v in sizes.items()}
        if len(set(counts.values())) != 1:
            found = ", ".join(f"'{name}' has {count}" for name, count in counts.items()) or "no array is the model's"
            raise DataError(f"{self.origin.prefix}cannot tell how many samples there are: {found}")
        count = next(iter(counts.values()))
        dataset = self.finish(count, joined, lambda size: sizes.get(size, []))
        if unread := self._unread(arrays):
            dataset.unread = tuple(name for name in unread if not name.endswith("lengths"))
        return dataset.weighted(arrays[self.weights]) if self.weights in arrays and self.weights else dataset

    def _unread(self, names: Iterable[Any]) -> tuple[str, ...]:
        """Those of the data's names that the model does not read."""
        return tuple(map(str, itertools.filterfalse(self._read_keys.__contains__, names)))

    def finish(
        self,
        count: int,
        joined: Mapping[str, Joined],
        stated_sizes: Callable[[str], Sequence[Any]] = lambda size: [],
        from_text: bool = False,
    ) -> Dataset:
        """Checks the joined fields of `count` samples against the model, and makes the dataset.

        Outputs that `joined` lacks are missing labels. `stated_sizes(name)` gives each sample's value of a size that no
        array shows. With `from_text`, numbers may be strings.
        """
        dataset = self._unfilled(count, joined, stated_sizes)
        reader = ColumnReader(self.schema, dataset, self.dtype, from_text, self.strings_for_c, self.threads)
        for field in self._fields:
            if (part := joined.get(field.name)) is not None:
                reader.add_column(field, part.values, part.given)
        return dataset

    def _unfilled(
        self, count: int, joined: Mapping[str, Joined], stated_sizes: Callable[[str], Sequence[Any]]
    ) -> Dataset:
        """The dataset with all that follows from the shapes: its sizes, and the columns of the outputs not given.

        Small queries meet the same shapes again and again, so they share these arrays, which nothing changes.
        """
        key: Any = (count, *[(name, part.shape) for name, part in joined.items()]) if self.is_transient else None
        try:
            known = self._known_unfilled.get(key)
        except TypeError:  # some lengths are arrays
            key = known = None
        if known is None:
            known, are_sizes_shown = self._new_unfilled(count, joined, stated_sizes)
            if key and are_sizes_shown and _is_small(known):
                if len(self._known_unfilled) >= _MOST_UNFILLED:
                    self._known_unfilled.clear()
                self._known_unfilled[key] = known
        return replaced(known, columns=known.columns.copy(), sizes=known.sizes.copy(), magnitudes={})

    def _new_unfilled(
        self, count: int, joined: Mapping[str, Joined], stated_sizes: Callable[[str], Sequence[Any]]
    ) -> tuple[Dataset, bool]:
        """Checks the shapes. Also returns whether they show each size, as one number for all samples."""
        fields = self._fields
        parts = {field.name: joined.get(field.name) or _absent(field, count) for field in fields}
        self._check_fixed_axes(count, parts)
        lengths = {size: self._read_size(size, count, parts, stated_sizes) for size in self.schema.sizes}
        for extent, formula in self.schema.size_formulas.items():
            lengths[extent] = self._lengths_by(formula, lengths[formula.size], count)
        lengths |= {str(field.shape[0]): parts[field.name].shape[0] for field in fields if field.is_sequence}
        sizes = {size: _for_each(found, count) for size, found in lengths.items()}
        numbers = np.arange(self.origin.first, self.origin.first + count)
        dataset = Dataset(fields, {}, sizes, numbers, self.origin, self.declarations, is_transient=self.is_transient)
        require_variables(self.schema, dataset, {size: _longest(found) for size, found in lengths.items()})
        reader = ColumnReader(self.schema, dataset, self.dtype, False, self.strings_for_c)
        for field in fields:
            if field.name not in joined:
                reader.add_column(field, parts[field.name].values, parts[field.name].given)
        return dataset, all(isinstance(found, int) for found in lengths.values())

    def _missing_field(self, where: str, field: Field, present: Mapping[Any, Any]) -> DataError:
        key, names = self.key(field.name), [str(name) for name in present]
        if key in names:
            return DataError(f"{where}{field} is null; only labels may be missing")
        hint = did_you_mean(key, names) or f"it has {', '.join(map(repr, names)) or 'nothing'}"
        return DataError(f"{where}no '{key}' for {field}; {hint} (bind {field.name}=NAME to use another name)")

    def join_samples(self, field: Field, values: Sequence[Any]) -> Joined:
        """Joins a field's values, one for each sample; None stands for a missing one."""
        rank, marks = len(field.shape), self._marks[field.name]
        if values and type(values[0]) is str and (joined := self._join_strings(field, values)):
            return joined
        if field.role == "input" and field.kind in ("int", "index") and (joined := _join_integers(values, rank)):
            return joined
        shapes: list[tuple[int, ...]] = []  # each sample's, and then whether it gives the field
        parts: list[Any] = []
        for number, value in enumerate(values):
            if field.role == "output" and rank and type(value) is not list and (is_absent(value) or value in marks):
                value = None
            if field.is_sequence:
                value = [None] if value is None else list(text) if isinstance(text := decoded(value), str) else value
            if value is None:
                shapes.append((*(_ABSENT,) * rank, False))
                continue
            # A real input's rows are not searched entry by entry; there a masked one becomes NaN, which is refused.
            depth = rank - (field.role == "input") if field.kind == "real" else 0
            if depth > 0 or type(value) is not list:
                value = unmasked(own_array(value, f"{field}"), depth)
            try:
                shape, flat = self._shape_and_values(field, value)
            except ValueError as error:
                raise DataError(f"{self._where(number)}: {field} {error}; it is {_declared(field)}") from None
            is_given = flat is not None
            shapes.append((*shape, *(_HIDDEN if is_given else _ABSENT,) * (rank - len(shape)), is_given))
            if is_given:
                parts.append(flat)
        if field.kind != "real":
            flat = parts[0] if len(parts) == 1 else list(itertools.chain.from_iterable(parts))
        else:
            if on_device := [part for part in parts if is_on_device(part)]:
                parts = [sent_to(on_device[0], part) for part in parts]
            flat = parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0)])
        if len(set(shapes)) == 1:
            return self._blanked(field, Joined(flat, len(values), shapes[0][:-1], bool(shapes[0][-1])))
        *axes, given = np.array(shapes, np.int64).reshape(len(values), rank + 1).T
        return self._blanked(field, Joined(flat, len(values), tuple(axes), bool(given.all()) or given > 0))

    def _shape_and_values(self, field: Field, value: Any) -> tuple[tuple[int, ...], Any]:
        """One sample's shape and flat values. Raises a ValueError for a bad shape.

        If every row of an output is missing, the values are None, and the shape stops where the rows do.
        """
        rank, is_real = len(field.shape), field.kind == "real"
        try:
            return _numbers(value, rank) if is_real else self._items(field, value)
        except ValueError:
            if field.role != "output" or rank < 2:
                raise
        value, shape, is_blank = with_rows_filled(value, rank, self._marks[field.name], self.takes_strings(field))
        if is_blank:
            return tuple(shape), None
        return _numbers(value, rank) if is_real else self._items(field, value)

    def _join_strings(self, field: Field, values: Sequence[Any]) -> Joined | None:
        """Joins a field of one axis quickly, if each sample gives it as a string of labels."""
        has_marks = bool(self._marks[field.name].values)
        if len(field.shape) != 1 or field.is_sequence or has_marks or not self.takes_strings(field):
            return None
        try:
            texts = values if (text := "".join(values)).isascii() else list(map(composed, values))
        except TypeError:  # some value is no string
            return None
        lengths = np.fromiter(map(len, texts), np.int64, len(texts))
        shape = (len(texts[0]) if _shortest(lengths) == _longest(lengths) else lengths,)
        return Joined(coded_characters(field, text if texts is values else "".join(texts)), len(texts), shape)

    def _items(self, field: Field, value: Any) -> tuple[tuple[int, ...], list[Any]]:
        """As `_numbers`, for a field that is not real. The shape stops after an axis of length 0."""
        rank = len(field.shape)
        if rank == 1 and type(value) is list:
            return (len(value),), value
        items = [value.tolist() if hasattr(value, "tolist") else value]
        shape: list[int] = []
        while len(shape) < rank and items:
            if len(shape) == rank - 1 and any(isinstance(item, str | bytes) for item in items):
                if (objection := self._string_objections[field.name]) is not None:
                    raise ValueError(f"{'holds' if shape else 'is'} a text, where a list is needed{objection}")
                items = [labels_in_string(field, row) if isinstance(row, str) else row for row in map(decoded, items)]
            if not all(isinstance(item, _ROW_TYPES) for item in items):
                single = "is a text, where a list is needed" if isinstance(value, str) else "is a single value"
                raise ValueError(f"has shape {shape}" if shape else single)
            if len({len(item) for item in items}) > 1:
                raise ValueError("has rows of different lengths")
            shape.append(len(items[0]))
            items = [inner for item in items for inner in item]
        return tuple(shape), items

    def _blanked(self, field: Field, joined: Joined) -> Joined:
        """Puts None in place of each missing label. A sequence must be given entirely or not at all."""
        joined.values = self._marks[field.name].blanked(field, joined.values)
        if field.is_sequence and isinstance(joined.values, list):
            lengths = _for_each(joined.shape[0], joined.count)
            samples = np.repeat(np.arange(joined.count), np.maximum(lengths, 0))
            for element, label in enumerate(joined.values):
                if label is None and lengths[sample := int(samples[element])] > 1:
                    raise DataError(
                        f"{self._where(sample)}: {field} has a missing label; give all of a sequence, or none"
                    )
        return joined

    def _join_array(self, field: Field, arrays: Mapping[str, Any], known_lengths: dict[str, _RaggedAxis]) -> Joined:
        """Joins a field's values from a dict of arrays; see `from_arrays` for their forms.

        `known_lengths` caches the arrays of lengths by name, since fields share them.
        """
        key, rank, where = self.key(field.name), len(field.shape), self.origin.prefix
        value = arrays[key]
        keys = [f"{key}_lengths"] if field.is_sequence else [f"{key}_lengths", "lengths"]
        lengths_key = next(filter(arrays.__contains__, keys), None)
        is_ragged = lengths_key is not None and rank > 0 and isinstance(field.shape[0], str)
        may_be_strings = rank and not is_ragged and isinstance(value, np.ndarray) and value.dtype.kind in "SUO"
        if may_be_strings and value.ndim == rank and (field.is_sequence or self.takes_strings(field)):
            value = value.tolist()
        if isinstance(value, (list, tuple)) and not is_ragged:
            try:
                if rank and not field.is_sequence and _are_single_characters(value, rank):  # likely one sample's labels
                    raise DataError(f"{where}'{key}' has a single character in place of each row of {field}")
                return self.join_samples(field, value)
            except DataError as error:
                raise DataError(f"{error}. A dict holds all samples' arrays; put a single sample in a list") from None
        try:
            array = value if type(value) is np.ndarray else self._rectangular(field, value)
        except (ValueError, TypeError):
            raise DataError(f"{where}'{key}' is not a rectangular array") from None
        ndim = array.ndim - (array.ndim == rank + 2 and self._are_masks(field, array))
        if ndim == rank + 1 and not is_ragged:
            return self._flattened(field, array, ndim < array.ndim, len(array), array.shape[1:ndim])
        if lengths_key is None or not is_ragged or ndim not in (rank, rank + 1):
            wanted = f"[{', '.join(map(str, ['samples', *field.shape]))}]"
            if rank and isinstance(field.shape[0], str):
                wanted += f", or [{', '.join(map(str, ['rows', *field.shape[1:]]))}] and a '{keys[-1]}' array"
            raise DataError(f"{where}'{key}' has shape {list(array.shape)}, but {field} needs {wanted}")
        if (ragged := known_lengths.get(lengths_key)) is None:
            ragged = known_lengths[lengths_key] = _RaggedAxis(
                np.asarray(arrays[lengths_key]), f"{where}'{lengths_key}'"
            )
        if lengths_key == "lengths" and (formula := self.schema.size_formulas.get(str(field.shape[0]))):
            rows = self._lengths_by(formula, ragged.lengths, ragged.count)  # since `lengths` gives the size itself
            ragged = _RaggedAxis(_for_each(rows, ragged.count), f"{where}'{lengths_key}'")
            where += f"with {formula} rows for each sample, "
        are_masks = ndim < array.ndim
        if ndim == rank + 1:
            if ragged.count != len(array) or ragged.longest > array.shape[1]:
                raise DataError(f"{where}'{lengths_key}' does not fit '{key}', of shape {list(array.shape)}")
            array = ragged.without_padding(array)
        if ragged.total != len(array):
            raise DataError(f"{where}'{lengths_key}' adds up to {ragged.total}, but '{key}' has {len(array)} rows")
        return self._flattened(field, array, are_masks, ragged.count, (ragged.lengths, *array.shape[1:rank]))

    def _rectangular(self, field: Field, value: Any) -> Array:
        """All samples' values as one array. Raises a ValueError or a TypeError if they make none."""
        depth = len(field.shape) + (field.role == "output")
        try:
            return as_array(unmasked(value, depth))
        except ValueError:
            if field.role != "output":
                raise
        return np.asarray(with_rows_filled(value, depth, self._marks[field.name], False)[0])

    def _are_masks(self, field: Field, array: Array) -> bool:
        """Whether an array with one axis too many marks the values that each label allows, along its last."""
        if array.dtype != np.bool_ or not takes_sets(field):
            return False
        values = self.schema.domain(field.values).values if field.kind == "label" else field.values
        where = f"{self.origin.prefix}'{self.key(field.name)}'"
        if values is None:
            raise DataError(f"{where} is a mask, but the order of the labels of {field.values} is not declared")
        count = values if isinstance(values, int | str) else len(values)
        if isinstance(count, int) and count != array.shape[-1]:
            raise DataError(f"{where} is a mask of {array.shape[-1]} values, but {field} has {count}")
        return True

    def _flattened(self, field: Field, array: Array, are_masks: bool, count: int, shape: tuple[Lengths, ...]) -> Joined:
        if are_masks:
            return Joined(Masks(array.reshape(math.prod(array.shape[:-1]), array.shape[-1])), count, shape)
        return self._blanked(field, Joined(array.reshape(-1), count, shape))

    def _check_fixed_axes(self, count: int, parts: Mapping[str, Joined]) -> None:
        for field in self._fields:
            shape = parts[field.name].shape
            for extent, seen in zip(field.shape, shape, strict=True):
                if isinstance(extent, int) and (sample := _first_conflict(extent, seen, count)) is not None:
                    found = [length for axis in shape if (length := _of_sample(axis, sample)) >= 0]
                    raise DataError(f"{self._where(sample)}: {field} has shape {found}; it is {_declared(field)}")

    def _size_shown(self, field: Field, axis: int, seen: Lengths, count: int) -> Lengths:
        """The values of a size, from the lengths that an axis is `seen` to have."""
        if (formula := self.schema.size_formulas.get(str(field.shape[axis]))) is None:
            return seen
        sizes = formula.size_for(seen)
        if (is_odd := _for_each((seen >= 0) & ((sizes < 0) | (formula.length(sizes) != seen)), count)).any():
            sample = int(is_odd.argmax())
            raise DataError(
                f"{self._where(sample)}: axis {axis + 1} of {field} has the length {_of_sample(seen, sample)}, "
                f"which is not {formula} for any {formula.size}"
            )
        return np.where(seen >= 0, sizes, seen) if isinstance(seen, np.ndarray) else sizes if seen >= 0 else seen

    def _lengths_by(self, formula: SizeFormula, sizes: Lengths, count: int) -> Lengths:
        """The lengths of an axis such as T - 1, given the size."""
        lengths: Lengths = formula.length(sizes)
        if count and _shortest(lengths) < 0:
            sample = int(_for_each(lengths, count).argmin())
            problem = f"{formula.size} is {_of_sample(sizes, sample)}, but the length {formula} cannot be negative"
            raise DataError(f"{self._where(sample)}: {problem}")
        return lengths

    def _read_size(
        self, size: str, count: int, parts: Mapping[str, Joined], stated_sizes: Callable[[str], Sequence[Any]]
    ) -> Lengths:
        """The samples' values of a size: the length of the axes that it names, or else as the data states it."""
        lengths: Lengths = _ABSENT
        for field, axis in self._axes[size]:
            seen = self._size_shown(field, axis, parts[field.name].shape[axis], count)
            if (sample := _first_conflict(lengths, seen, count)) is not None:
                first = next((f, n) for f, n in self._axes[size] if _of_sample(parts[f.name].shape[n], sample) >= 0)
                raise DataError(
                    f"{self._where(sample)}: {size} is {_of_sample(lengths, sample)} in {_axis_name(*first, size)}, "
                    f"but {_of_sample(seen, sample)} in {_axis_name(field, axis, size)}"
                )
            lengths = _merged(lengths, seen)
        if _shortest(lengths) >= 0:
            return lengths
        lengths = _for_each(lengths, count)
        unknown = np.flatnonzero(lengths == _ABSENT).tolist()
        stated = stated_sizes(size) if unknown else []
        for sample in unknown:
            value = stated[sample] if len(stated) == count else None
            if not isinstance(value, int | np.integer) or not 0 <= value < 2**31:
                raise DataError(
                    f"{self._where(sample)}: no array shows the size {size}; "
                    f'state it as a whole number, as in "{self.key(size)}": 5'
                )
            lengths[sample] = value
        return np.where(lengths < 0, self.schema.least_size(size), lengths)


def _join_integers(values: Sequence[Any], rank: int) -> Joined | None:
    """Joins the samples' values quickly, if each is an array of integers with this rank, such as a list of edges."""
    are_arrays = (type(v) is np.ndarray and v.dtype.kind == "i" and v.ndim == rank and v.size for v in values)
    if not (rank and values and all(are_arrays)):
        return None
    shapes = [value.shape for value in values]
    shape = shapes[0] if len(set(shapes)) == 1 else tuple(np.array(shapes, np.int64).T)
    return Joined(np.concatenate(values, None, dtype=np.int64), len(values), shape)


def _absent(field: Field, count: int) -> Joined:
    """A field that no sample gives. A sequence is then a single missing label."""
    if field.is_sequence:
        return Joined([None] * count, count, (1,))
    return Joined([], count, (_ABSENT,) * len(field.shape), given=not count)


def _is_small(unfilled: Dataset) -> bool:
    elements = [unfilled.starts(field.shape)[-1] for field in unfilled.fields if field.name in unfilled.columns]
    return bool(len(unfilled) + sum(elements) <= _MOST_UNFILLED_ELEMENTS)


def _for_each(lengths: Lengths, count: int) -> Array:
    """A new array with the length in each of `count` samples."""
    each = np.empty(count, np.int64)
    each[:] = lengths
    return each


def _of_sample(lengths: Lengths, sample: int) -> int:
    return lengths if isinstance(lengths, int) else int(lengths[sample])


def _longest(lengths: Lengths) -> int:
    return lengths if isinstance(lengths, int) else int(lengths[lengths.argmax()]) if len(lengths) else 0


def _shortest(lengths: Lengths) -> int:
    return lengths if isinstance(lengths, int) else int(lengths[lengths.argmin()]) if len(lengths) else 0


def _first_conflict(first: Lengths, second: Lengths, count: int) -> int | None:
    """The first sample in which both lengths are known, and differ; or None."""
    if isinstance(first, int) and isinstance(second, int):
        return 0 if count and first != second and first >= 0 and second >= 0 else None
    if first is second or (isinstance(first, int) and first < 0) or (isinstance(second, int) and second < 0):
        return None
    differs = np.asarray((first >= 0) & (second >= 0) & (first != second))
    return int(differs.argmax()) if differs.any() else None


def _merged(known: Lengths, seen: Lengths) -> Lengths:
    """The `known` lengths, with those that are not yet known taken from `seen` where that gives the field."""
    if known is seen or (isinstance(seen, int) and seen == _ABSENT):
        return known
    if isinstance(known, int) and (known >= 0 or known == _ABSENT or isinstance(seen, int)):
        return known if known >= 0 else seen
    return np.where((known < 0) & (seen != _ABSENT), seen, known)


def _axis_name(field: Field, axis: int, size: str) -> str:
    return f"{field}" if field.shape[axis] == size else f"{field}, whose axis {axis + 1} is {field.shape[axis]} long"


def _declared(field: Field) -> str:
    if field.is_sequence:
        return "a sequence: a list of labels, or a text with one in each character"
    return f"declared with shape [{', '.join(map(str, field.shape))}]" if field.shape else "a single value"


def _kind(value: Any) -> str:
    return f"a value of type {type(value).__name__}"


def _numbers(value: Any, rank: int) -> tuple[tuple[int, ...], Array]:
    """The shape and the flat values of one sample's real field of `rank` axes. Raises a ValueError for a bad shape."""
    try:
        has_device_rows = isinstance(value, list | tuple) and value and is_on_device(value[0])
        array = np.stack([sent_to(value[0], row) for row in value]) if has_device_rows else as_array(value)
    except (ValueError, TypeError):
        raise ValueError("has rows of different lengths") from None
    if array.ndim != rank and not (array.ndim < rank and array.size == 0):
        raise ValueError(f"has shape {list(array.shape)}")
    # Kept as objects, so that the message can point at the one that is no number.
    return array.shape, (array if array.dtype.kind in "biuf" else np.array(value, object)).reshape(-1)


def _are_single_characters(value: Any, depth: int) -> bool:
    """Whether lists that nest so deep hold strings of one character, and nothing else."""
    if not depth:
        return isinstance(value, str | bytes) and len(value) == 1
    is_list = isinstance(value, list | tuple) and len(value) > 0
    return is_list and all(_are_single_characters(item, depth - 1) for item in value)
