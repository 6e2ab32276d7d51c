"""Packs the user's samples or arrays into a `Dataset`, checking their shapes and finding each sample's sizes.

A *field* is an input or output that the model declares, and a *size* a named length, such as T, that differs by sample.
A *sequence* is an output whose length is its own, and no input's. A *mark* is a value, such as "?", that stands for a
missing label. Each field's values are first `Joined` across the samples; `Packer.finish` then checks them.
"""

import dataclasses
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import as_array, is_on_device, sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.columns import make_column
from ebmdsl.data.dataset import Dataset, Origin
from ebmdsl.data.foreign import own_array
from ebmdsl.data.limits import require_variables
from ebmdsl.data.missing import Marks, decoded, is_absent, unmasked
from ebmdsl.errors import DataError, UsageError, did_you_mean, unknown_choice
from ebmdsl.program.schema import Field, Label, Schema

# These two stand in `Joined.shapes` for a length that the data does not show.
_ABSENT = -1  # an axis of an output that the sample does not give
_HIDDEN = -2  # an axis after one of length 0
_ROW_TYPES = (list, tuple, range, np.ndarray)


@dataclass(frozen=True)
class Joined:
    """One field's values from all samples, joined end to end and not yet checked."""

    values: Any  # a flat array or list
    # [samples, axes + 1]: each sample's shape, and then 1 if it gives the field at all, or else `_ABSENT`.
    shapes: Array


class _Arrays(Mapping[str, Any]):
    """The user's arrays as NumPy or CuPy arrays. Only reals may stay on a device; the rest is checked on the host."""

    def __init__(self, given: Mapping[str, Any], reals: Container[str]) -> None:
        self._given, self._reals = given, reals

    def __getitem__(self, key: str) -> Any:
        value = unmasked(own_array(self._given[key], f"'{key}'"))
        if hasattr(value, "iloc"):  # a pandas column, whose cells may hold arrays
            value = value.tolist() if value.ndim == 1 and value.dtype == object else value.to_numpy()
        return to_host(value) if is_on_device(value) and key not in self._reals else value

    def __contains__(self, key: object) -> bool:
        return key in self._given

    def __iter__(self) -> Iterator[str]:
        return iter(self._given)

    def __len__(self) -> int:
        return len(self._given)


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

    def __post_init__(self) -> None:
        if not isinstance(self.bind, Mapping):
            raise UsageError(f"bind maps the model's names to the data's; it cannot be {self.bind!r}")
        names = [field.name for field in self._fields] + list(self.schema.sizes)
        for name in self.bind:
            if name not in names:
                raise UsageError(f"cannot bind: {unknown_choice('input or output', name, names)}")

    @property
    def _fields(self) -> list[Field]:
        return self.schema.with_role("input") + self.schema.with_role("output")

    def at(self, origin: Origin) -> "Packer":
        """The same packer for samples from another origin."""
        return dataclasses.replace(self, origin=origin)

    def key(self, name: str) -> str:
        """The data's name for one of the model's fields or sizes."""
        return self.bind.get(name, name)

    def marks(self, field: Field, usual: Collection[Label] = ()) -> Marks:
        """What stands for a missing label of the field, in a format that has these `usual` marks."""
        return Marks.of(self.schema, field, usual, self.missing, self.learned, self.on_doubt)

    def _where(self, sample: int) -> str:
        return self.origin.of(self.origin.first + sample)

    def pack(self, data: Any) -> Dataset:
        """Packs a list of dicts, one for each sample; a dict of arrays; or a pandas DataFrame."""
        if isinstance(data, Mapping):
            return self.from_arrays(data)
        if hasattr(data, "iloc") and hasattr(data, "columns"):  # a pandas DataFrame
            return self.from_arrays(dict(data.items()))
        if isinstance(data, str | bytes) or not isinstance(data, Iterable):
            raise DataError(f"data is a list of dicts, one a sample, or a dict of arrays; not {_kind(data)}")
        return self.from_samples(list(data))

    def from_samples(self, samples: Sequence[Any]) -> Dataset:
        """Packs samples that each map names to values."""
        for number, sample in enumerate(samples):
            if not isinstance(sample, Mapping):
                raise DataError(f"{self._where(number)}: a sample maps names to values; this is {_kind(sample)}")
        joined = {}
        for field in self._fields:
            values = [sample.get(self.key(field.name)) for sample in samples]
            gaps = [number for number, value in enumerate(values) if value is None]
            if gaps and (field.role == "input" or (field.name in self.bind and len(gaps) == len(samples))):
                raise self._missing_field(f"{self._where(gaps[0])}: ", field, samples[gaps[0]])
            joined[field.name] = self.join_samples(field, values)
        dataset = self.finish(len(samples), joined, lambda size: [sample.get(self.key(size)) for sample in samples])
        dataset.unread = self._unread(samples[0] if samples else ())
        is_weighted = self.weights and any(self.weights in sample for sample in samples)
        return dataset.weighted([sample.get(self.weights) for sample in samples]) if is_weighted else dataset

    def from_arrays(self, given: Mapping[str, Any]) -> Dataset:
        """Packs a dict with an array for each field.

        An array is [samples, ...]. If a field's first axis varies, `NAME_lengths` or `lengths` gives each sample's
        length, and the array is either padded or has the samples' rows end to end.
        """
        reals = {self.key(field.name) for field in self._fields if field.kind == "real"}
        arrays = _Arrays(given, reals)
        joined = {}
        for field in self._fields:
            if self.key(field.name) in arrays:
                joined[field.name] = self._join_array(field, arrays)
            elif field.role == "input" or field.name in self.bind:
                raise self._missing_field(self.origin.prefix, field, arrays)
        sizes = {s: np.ravel(arrays[self.key(s)]).tolist() for s in self.schema.sizes if self.key(s) in arrays}
        counts = {name: len(part.shapes) for name, part in joined.items()} or {s: len(v) for s, v in sizes.items()}
        if len(set(counts.values())) != 1:
            found = ", ".join(f"'{name}' has {count}" for name, count in counts.items()) or "no array is the model's"
            raise DataError(f"{self.origin.prefix}cannot tell how many samples there are: {found}")
        count = next(iter(counts.values()))
        dataset = self.finish(count, joined, lambda size: sizes.get(size, []))
        dataset.unread = self._unread(name for name in arrays if not str(name).endswith("lengths"))
        return dataset.weighted(arrays[self.weights]) if self.weights in arrays and self.weights else dataset

    def _unread(self, names: Iterable[Any]) -> tuple[str, ...]:
        """Those of the data's names that the model does not read."""
        read = {self.weights, *map(self.key, [*(field.name for field in self._fields), *self.schema.sizes])}
        return tuple(str(name) for name in names if name not in read)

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
        fields = self._fields
        absent = {f.name: Joined([], np.full((count, len(f.shape) + 1), _ABSENT)) for f in fields}
        absent |= {f.name: Joined([None] * count, np.ones((count, 2), np.int64)) for f in fields if f.is_sequence}
        parts = absent | dict(joined)
        self._check_fixed_axes(parts)
        sizes = {size: self._read_size(size, count, parts, stated_sizes) for size in self.schema.sizes}
        sizes |= {str(f.shape[0]): parts[f.name].shapes[:, 0].astype(np.int64) for f in fields if f.is_sequence}
        numbers = self.origin.first + np.arange(count)
        dataset = Dataset(tuple(fields), {}, sizes, numbers, self.origin, declarations(self.schema))
        require_variables(self.schema, dataset)
        for field in fields:
            given = parts[field.name].shapes[:, -1] != _ABSENT
            values = parts[field.name].values
            dataset.columns[field.name] = make_column(self.schema, dataset, field, values, given, self.dtype, from_text)
        return dataset

    def _missing_field(self, where: str, field: Field, present: Mapping[Any, Any]) -> DataError:
        key, names = self.key(field.name), [str(name) for name in present]
        if key in names:
            return DataError(f"{where}{field} is null; only labels may be missing")
        hint = did_you_mean(key, names) or f"it has {', '.join(map(repr, names)) or 'nothing'}"
        return DataError(f"{where}no '{key}' for {field}; {hint} (bind {field.name}=NAME to use another name)")

    def join_samples(self, field: Field, values: Sequence[Any]) -> Joined:
        """Joins a field's values, one for each sample; None stands for a missing one."""
        rank, marks = len(field.shape), self.marks(field)
        shapes: list[tuple[int, ...]] = []
        parts: list[Any] = []
        for number, value in enumerate(values):
            if field.role == "output" and rank and type(value) is not list and (is_absent(value) or value in marks):
                value = None
            if field.is_sequence:
                value = [None] if value is None else list(text) if isinstance(text := decoded(value), str) else value
            if value is None:
                shapes.append((_ABSENT,) * (rank + 1))
                continue
            # A real input's rows are not searched entry by entry; there a masked one becomes NaN, which is refused.
            depth = rank - (field.role == "input") if field.kind == "real" else 0
            if depth > 0 or type(value) is not list:
                value = unmasked(own_array(value, f"{field}"), depth)
            try:
                shape, flat = _numbers(value, rank) if field.kind == "real" else _items(value, rank)
            except ValueError as error:
                raise DataError(f"{self._where(number)}: {field} {error}; it is {_declared(field)}") from None
            shapes.append((*shape, *(_HIDDEN,) * (rank - len(shape)), 1))
            parts.append(flat)
        table = np.array(shapes, np.int64).reshape(len(values), rank + 1)
        if field.kind == "real":
            if on_device := [part for part in parts if is_on_device(part)]:
                parts = [sent_to(on_device[0], part) for part in parts]
            return self._joined(field, parts[0] if len(parts) == 1 else np.concatenate(parts or [np.zeros(0)]), table)
        return self._joined(field, [item for part in parts for item in part], table)

    def _joined(self, field: Field, values: Any, shapes: Array) -> Joined:
        """The values with None for each missing label. A sequence must be given entirely or not at all."""
        values = self.marks(field).blanked(field, values)
        if field.is_sequence and isinstance(values, list):
            samples = np.repeat(np.arange(len(shapes)), np.maximum(shapes[:, 0], 0))
            for element, label in enumerate(values):
                if label is None and shapes[sample := int(samples[element]), 0] > 1:
                    raise DataError(
                        f"{self._where(sample)}: {field} has a missing label; give all of a sequence, or none"
                    )
        return Joined(values, shapes)

    def _join_array(self, field: Field, arrays: Mapping[str, Any]) -> Joined:
        """Joins a field's values from a dict of arrays; see `from_arrays` for their forms."""
        key, rank, where = self.key(field.name), len(field.shape), self.origin.prefix
        value = arrays[key]
        keys = [f"{key}_lengths"] if field.is_sequence else [f"{key}_lengths", "lengths"]
        lengths_key = next((name for name in keys if name in arrays), None)
        if field.is_sequence and lengths_key is None and isinstance(value, np.ndarray) and value.ndim == 1:
            value = value.tolist() if value.dtype.kind in "SUO" else value  # a text for each sample
        is_ragged = lengths_key is not None and rank > 0 and isinstance(field.shape[0], str)
        if isinstance(value, list | tuple) and not is_ragged:
            try:
                return self.join_samples(field, value)
            except DataError as error:
                raise DataError(f"{error}. A dict holds all samples' arrays; put a single sample in a list") from None
        try:
            array = as_array(unmasked(value, rank + (field.role == "output")))
        except (ValueError, TypeError):
            raise DataError(f"{where}'{key}' is not a rectangular array") from None
        if array.ndim == rank + 1 and not is_ragged:
            return self._joined(field, array.reshape(-1), np.tile([*array.shape[1:], 1], (len(array), 1)))
        if lengths_key is None or not is_ragged or array.ndim not in (rank, rank + 1):
            wanted = f"[{', '.join(map(str, ['samples', *field.shape]))}]"
            if rank and isinstance(field.shape[0], str):
                wanted += f", or [{', '.join(map(str, ['rows', *field.shape[1:]]))}] and a '{keys[-1]}' array"
            raise DataError(f"{where}'{key}' has shape {list(array.shape)}, but {field} needs {wanted}")
        lengths = np.asarray(arrays[lengths_key])
        if lengths.ndim != 1 or (lengths.size and (lengths.dtype.kind not in "iu" or lengths.min() < 0)):
            raise DataError(f"{where}'{lengths_key}' must list a whole number, 0 or more, for each sample")
        if array.ndim == rank + 1:
            if len(lengths) != len(array) or lengths.max(initial=0) > array.shape[1]:
                raise DataError(f"{where}'{lengths_key}' does not fit '{key}', of shape {list(array.shape)}")
            array = array[sent_to(array, np.arange(array.shape[1]) < lengths[:, None])]
        if sum(lengths.tolist()) != len(array):
            raise DataError(f"{where}'{lengths_key}' adds up to {lengths.sum()}, but '{key}' has {len(array)} rows")
        shapes = np.tile([*array.shape, 1], (len(lengths), 1))
        shapes[:, 0] = lengths
        return self._joined(field, array.reshape(-1), shapes)

    def _check_fixed_axes(self, parts: Mapping[str, Joined]) -> None:
        for field in self._fields:
            shapes = parts[field.name].shapes
            for axis, extent in enumerate(field.shape):
                if isinstance(extent, int):
                    differs = (shapes[:, axis] >= 0) & (shapes[:, axis] != extent)
                    if differs.any():
                        sample = int(differs.argmax())
                        found = [int(length) for length in shapes[sample, :-1] if length >= 0]
                        raise DataError(f"{self._where(sample)}: {field} has shape {found}; it is {_declared(field)}")

    def _read_size(
        self, size: str, count: int, parts: Mapping[str, Joined], stated_sizes: Callable[[str], Sequence[Any]]
    ) -> Array:
        """Each sample's value of a size: the length of the axes that it names, or else as the data states it."""
        lengths, shown_by = np.full(count, _ABSENT), np.zeros(count, np.int64)
        fields = self._fields
        for number, field in enumerate(fields):
            for axis in (axis for axis, extent in enumerate(field.shape) if extent == size):
                seen = parts[field.name].shapes[:, axis]
                differs = (lengths >= 0) & (seen >= 0) & (seen != lengths)
                if differs.any():
                    sample = int(differs.argmax())
                    raise DataError(
                        f"{self._where(sample)}: {size} is {lengths[sample]} in {fields[shown_by[sample]]}, "
                        f"but {seen[sample]} in {field}"
                    )
                is_new = (lengths < 0) & (seen != _ABSENT)
                lengths[is_new], shown_by[is_new] = seen[is_new], number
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
        return np.asarray(np.maximum(lengths, 0))


def declarations(schema: Schema) -> Any:
    """What two models must share for one to take the other's `Dataset`."""
    fields = schema.with_role("input", "output")
    domains = {field.values: schema.domain(field.values).values for field in fields if field.kind == "label"}
    return set(schema.sizes), set(fields), domains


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


def _items(value: Any, rank: int) -> tuple[tuple[int, ...], list[Any]]:
    """As `_numbers`, for a field that is not real. The shape stops after an axis of length 0."""
    items = [value.tolist() if hasattr(value, "tolist") else value]
    shape: list[int] = []
    while len(shape) < rank and items:
        if not all(isinstance(item, _ROW_TYPES) for item in items):
            single = "is a text, where a list is needed" if isinstance(value, str) else "is a single value"
            raise ValueError(f"has shape {shape}" if shape else single)
        if len({len(item) for item in items}) > 1:
            raise ValueError("has rows of different lengths")
        shape.append(len(items[0]))
        items = [inner for item in items for inner in item]
    return tuple(shape), items
