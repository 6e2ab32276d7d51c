"""From a field's values to its column: each value is checked against the field's type.

A *field* is an input or output that the model declares, and its *column* holds its values in all samples, end to end.
`Coded` is a dictionary-encoded column, and `FeatureRows` a sparse matrix of features. A domain of labels is *open*
(`auto`) if training learns its labels from the data.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import is_on_device, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import without_loss
from ebmdsl.data import label_sets, native
from ebmdsl.data.dataset import MISSING, Coded, Dataset, FeatureRows
from ebmdsl.data.distinct import numbered
from ebmdsl.data.reals import narrowed
from ebmdsl.data.spans import Spans
from ebmdsl.errors import DataError, did_you_mean
from ebmdsl.program.schema import Field, Label, Schema

PLAIN = re.compile(r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?", re.ASCII)  # a number as a program writes it
_FEW_STRINGS = 256
_INTEGER_LIMIT = 2**62  # on the magnitude of an `int` input
# Makes the error for an element, from its index and what is wrong with it.
MakeError = Callable[[int, str], DataError]


class LabelIndex:
    """Finds a label's index in a domain. A number may be written as text, as in a column file."""

    def __init__(self, values: Sequence[Label]) -> None:
        self._places = {value: place for place, value in enumerate(values)}

    def find(self, label: Any) -> int | None:
        """The label's index, or None. It also tries other spellings: a number as text, and Unicode's normal forms."""
        if label in self._places:
            return self._places[label]
        if not isinstance(label, str):
            return self._places.get(str(label))
        for form in ("NFC", "NFD"):  # an accent is a character of its own in some editors
            if (spelling := unicodedata.normalize(form, label)) in self._places:
                return self._places[spelling]
        return self._places.get(parsed_number(label))


def parsed_number(value: Any) -> Any:
    """The number that some text spells, or else the value as it is."""
    if not isinstance(value, str) or not PLAIN.fullmatch(value):
        return value
    return int(value) if value.lstrip("+-").isdigit() and len(value) < 100 else float(value)


@dataclass(slots=True)
class ColumnReader:
    """Checks fields' values against their types, and adds their columns to a dataset that has its sizes."""

    schema: Schema
    dataset: Dataset
    dtype: np.dtype[Any]
    from_text: bool  # whether numbers may be strings
    strings_for_c: float  # the fewest strings that C handles; see `Packer`
    threads: int = 1

    def add_column(self, field: Field, values: Any, given: bool | Array) -> None:
        """Adds the field's column: an array, `Coded` or `FeatureRows`. Raises a DataError for the first bad element.

        `given` says whether the samples give the field: all, none, or for each. `values` holds the elements of those
        that do, flattened; the other samples' labels are missing.
        """
        dataset = self.dataset

        def make_error(element: int, problem: str) -> DataError:
            return DataError(f"{dataset.where_element(field, element)} {problem}")

        if field.kind == "features":
            dataset.columns[field.name] = self._features(values, make_error)
            return
        shape = (dataset.starts(field.outer).item(-1), *field.inner)
        if self.from_text and field.kind == "real":
            values = [parsed_number(value) for value in values]
        if field.kind == "real" and field.role == "input":
            numbers, magnitude = _reals(values, self.dtype, make_error, self.threads)
            if not dataset.is_transient and isinstance(values, np.ndarray) and np.may_share_memory(numbers, values):
                numbers = numbers.copy()
            column: Any = numbers.reshape(shape)
            dataset.magnitudes[field.name] = column, magnitude
        elif field.kind == "text" and dataset.is_transient and _are_a_few_strings(values):
            column = Coded(np.arange(len(values)).reshape(shape), values)  # finding the repeats would save nothing
        elif isinstance(values, label_sets.Masks):
            column = self._from_masks(field, values.allowed, make_error).reshape(shape)
        elif given is False and field.role == "output" and field.kind in ("label", "index"):
            column = self._unlabelled(field, shape)
        elif given is True and self._are_own_indices(field, values):
            column = values.astype(np.int64).reshape(shape)
        else:
            # A mask over all elements: those that `values` holds; None if it holds all.
            present = None
            if given is not True:
                present = np.repeat(np.broadcast_to(given, len(dataset)), dataset.counts(field.shape))
            if field.kind == "real":
                column = _real_labels(field, values, present, self.dtype, make_error).reshape(shape)
            else:
                column = self._discrete(field, _coded(field, values, present, make_error), shape, make_error)
        dataset.columns[field.name] = column

    def _features(self, rows: Any, make_error: MakeError) -> FeatureRows:
        """The column of a `features` input."""
        try:
            uses = sum(map(len, rows)) if type(rows) is list else math.inf
        except TypeError:
            uses = math.inf
        if not native.is_used(uses, self.strings_for_c) or not (
            copied := native.copy_rows(rows, int(uses), self.dtype)
        ):
            return _features_in_python(rows, self.dtype, make_error)
        starts, content, bounds, scales = copied
        names = Spans(content, bounds[:-1], bounds[1:])
        if self.dataset.is_transient:  # each is looked up once, so finding the distinct ones saves nothing
            return FeatureRows(starts, np.arange(len(bounds) - 1), scales, names)
        coded = names.coded(self.strings_for_c)
        # Copies, since views would keep the whole of the buffer that C filled.
        return FeatureRows(starts.copy(), coded.codes, None if scales is None else scales.copy(), coded.values)

    def _unlabelled(self, field: Field, shape: tuple[int, ...]) -> Any:
        """The column of a discrete output that no sample gives."""
        is_open = field.kind == "label" and self.schema.domain(field.values).values is None
        if is_open and not self.dataset.is_transient:  # training, or joining with other data, expects `Coded`
            return Coded(np.zeros(shape, np.int64), [None])
        return np.full(shape, MISSING)

    def _from_masks(self, field: Field, allowed: Array, make_error: MakeError) -> Array:
        """The flat column of an output, from bool [elements, values]. Columns beyond a sample's values are padding."""
        counts: Array | int = allowed.shape[1]
        if field.kind == "index" and isinstance(field.values, str):
            counts = np.repeat(self.dataset.sizes[field.values], self.dataset.counts(field.shape))
            if (is_short := counts > allowed.shape[1]).any():
                problem = f"has a mask of {allowed.shape[1]} values, but {field.values} is {counts[is_short.argmax()]}"
                raise make_error(int(is_short.argmax()), problem)
            allowed = allowed & (np.arange(allowed.shape[1]) < counts[:, None])
        if not (has_any := allowed.any(1)).all():
            raise make_error(int(has_any.argmin()), "has a mask that allows no value; for a missing label, allow all")
        return self._with_sets(field, *label_sets.from_masks(allowed, counts))

    def _with_sets(self, field: Field, column: Array, sets: FeatureRows | None) -> Array:
        """Adds the column's sets to the dataset, and returns the column."""
        if sets is not None:
            self.dataset.label_sets = {**self.dataset.label_sets, field.name: sets}
        return column

    def _are_own_indices(self, field: Field, values: Any) -> bool:
        """Whether the values are an array of integers that are all in range, and that a column stores as they are."""
        if type(values) is not np.ndarray or values.dtype.kind not in "iu" or not len(values):
            return False
        if field.kind == "int":
            allowed: Any = range(1 - _INTEGER_LIMIT, _INTEGER_LIMIT)
        elif field.kind == "index":
            assert field.values is not None
            allowed = range(self.dataset.counts([field.values]).min())
        else:
            allowed = self.schema.domain(field.values).values if field.kind == "label" else None
            if not isinstance(allowed, range) or allowed != range(len(allowed)):
                return False
        return values.item(values.argmin()) in allowed and values.item(values.argmax()) in allowed

    def _discrete(self, field: Field, coded: Coded, shape: tuple[int, ...], make_error: MakeError) -> Any:
        """The column of a field that is text, a label, an index or an integer."""
        schema, dataset, from_text = self.schema, self.dataset, self.from_text

        def convert(function: Callable[[Any], Any]) -> list[Any]:
            """`function` of each distinct value. Its ValueError becomes a DataError for the first such element."""
            results = []
            for code, value in enumerate(coded.values):
                try:
                    if value is None and field.role == "input":
                        raise ValueError("only labels may be missing")
                    results.append(label_sets.mapped(function, value))
                except ValueError as error:
                    raise make_error(int(np.argmax(coded.codes == code)), f"is {value!r}: {error}") from None
            return results

        if field.kind == "text":
            return Coded(
                coded.codes.reshape(shape), coded.values if set(map(type, coded.values)) == {str} else convert(_text)
            )
        if field.kind == "label":
            domain = schema.domain(field.values)
            if domain.values is None:
                codes = coded.codes.astype(np.int64, copy=False).reshape(shape)
                return Coded(codes, convert(_open_tag if domain.tags_of else _open_label))
            places = convert(_label_finder(domain.name, domain.values))
            return self._with_sets(field, *label_sets.split(places, coded.codes)).reshape(shape)
        integers = convert(lambda value: _integer(parsed_number(value) if from_text else value))
        numbers, sets = label_sets.split(integers, coded.codes)
        if field.kind == "index":
            assert field.values is not None
            bounds = np.repeat(dataset.counts([field.values]), dataset.counts(field.shape))
            is_given = np.array([value is not None for value in coded.values], bool)[coded.codes]
            lowest, highest = numbers, numbers
            if sets is not None:
                lowest, highest, has_set = numbers.copy(), numbers.copy(), sets.counts > 0
                lowest[has_set] = sets.ids[sets.starts[:-1][has_set]]
                highest[has_set] = sets.ids[sets.starts[1:][has_set] - 1]
            is_outside = is_given & ((lowest < 0) | (highest >= bounds))
            if is_outside.any():
                element = int(is_outside.argmax())
                value = integers[coded.codes[element]]
                limit = f"{field.values} = {bounds[element]}" if isinstance(field.values, str) else field.values
                raise make_error(element, f"is {value}: it must be at least 0 and less than {limit}")
        return self._with_sets(field, numbers, sets).reshape(shape)


def _are_a_few_strings(values: Any) -> bool:
    return type(values) is list and len(values) <= _FEW_STRINGS and set(map(type, values)) == {str}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating | np.bool_)


def _reals(values: Any, dtype: np.dtype[Any], make_error: MakeError, threads: int = 1) -> tuple[Array, float]:
    """Finite numbers in `dtype`, or in float64 if that would round them; and a bound on their magnitude.

    The array may be `values` itself.
    """
    if is_on_device(values):
        if values.dtype.kind in "biuf" and np.isfinite(converted := without_loss(values, dtype)).all():
            return converted, math.inf
        values = to_host(values)  # to find what is wrong
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        values = values.tolist() if isinstance(values, np.ndarray) else values
        types = set(map(type, values))
        if not types <= {float, int, bool} or (int in types and not max(map(abs, values)) < 1e300):
            for element, value in enumerate(values):
                if not _is_number(value) or (isinstance(value, int) and value.bit_length() > 1000):
                    raise make_error(element, f"is {value!r:.40}: it must be a number")
        values = np.array(values, np.float64)
    column, magnitude = narrowed(values, dtype, threads)
    if magnitude == math.inf:
        column = without_loss(values, dtype)
        element = int(np.argmin(np.isfinite(column)))
        raise make_error(element, f"is {'NaN' if math.isnan(column[element]) else column[element]}: it must be finite")
    return column, magnitude


def _real_labels(
    field: Field, values: Any, present: Array | None, dtype: np.dtype[Any], make_error: MakeError
) -> Array:
    """The column of a real output, with NaN for each missing label."""
    if not isinstance(values, list) and (values := to_host(values)).dtype.kind in "biuf":
        is_missing = np.isnan(values)
        values = np.where(is_missing, 0, values)
    else:
        is_missing = np.array([value is None or (_is_number(value) and value != value) for value in values], bool)
        values = [0 if gap else value for value, gap in zip(values, is_missing, strict=True)]
    places = np.arange(len(values)) if present is None else np.flatnonzero(present)
    numbers, _ = _reals(values, dtype, lambda at, problem: make_error(int(places[at]), problem))
    low, high = np.array(field.bounds, numbers.dtype)
    is_outside = ~is_missing & ((numbers < low) | (numbers > high))
    if is_outside.any():
        at = int(is_outside.argmax())
        raise make_error(int(places[at]), f"is {values[at]}: its bounds are [{low:g}, {high:g}]")
    column = np.full(len(values) if present is None else len(present), np.nan, numbers.dtype)
    column[places[~is_missing]] = numbers[~is_missing]
    return column


def _coded(field: Field, values: Any, present: Array | None, make_error: MakeError) -> Coded:
    """The values, dictionary-encoded, with None for each element that is not `present`."""
    if isinstance(values, Coded):
        coded = values
    elif isinstance(values, np.ndarray) and values.dtype.kind in "biuf":
        is_integer = values.dtype.kind == "i"
        distinct, codes = numbered(values.astype(np.int64)) if is_integer else np.unique(values, return_inverse=True)
        coded = Coded(codes, distinct.tolist())
    else:
        items = values.tolist() if isinstance(values, np.ndarray) else values
        try:
            coded = Coded.of(items)
            types = set(map(type, coded.values))
        except TypeError:
            types = {set}
        if not types.isdisjoint((set, frozenset)):
            places = range(len(items)) if present is None else np.flatnonzero(present).tolist()
            coded = Coded.of([_hashable(field, *pair, make_error) for pair in zip(items, places, strict=False)])
        if types != {str}:
            coded = Coded(coded.codes, [v.item() if isinstance(v, np.generic) else v for v in coded.values])
    if present is None:
        return coded
    codes = np.full(len(present), len(coded.values))
    codes[present] = coded.codes
    return Coded(codes, [*coded.values, None])


def _hashable(field: Field, item: Any, element: int, make_error: MakeError) -> Any:
    """A single value as it is, and a set of labels as an `AnyOf`. Raises a DataError for anything else."""
    if item is None or np.isscalar(item) or type(item) is label_sets.AnyOf:
        return item
    problem = "it must be a single value"
    if label_sets.is_set(item) and field.is_sequence:
        problem = "the labels of a sequence cannot be sets"
    elif label_sets.is_set(item) and label_sets.takes_sets(field):
        try:
            return label_sets.from_python(item)
        except ValueError as error:
            problem = str(error)
    elif label_sets.takes_sets(field):
        problem += ', or a set of labels such as {"any_of": [LABEL, ...]}'
    raise make_error(element, f"is {item!r:.40}: {problem}")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError("it must be text")
    return value


def _integer(value: Any) -> int:
    if value is None:
        return MISSING
    if not _is_number(value) or not abs(value) < _INTEGER_LIMIT or value != int(value):
        raise ValueError("it must be a whole number")
    return int(value)


def _open_label(value: Any) -> Label | None:
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() else value
    if value is None or isinstance(value, str | int):
        return value
    raise ValueError("a label is text or a finite number")


def _open_tag(value: Any) -> Any:
    if value is None or value == "O" or (isinstance(value, str) and value[:2] in ("B-", "I-") and value[2:]):
        return value
    raise ValueError("spans are written as the tags O, B-KIND and I-KIND")


def _label_finder(name: str, values: Sequence[Label]) -> Callable[[Any], int]:
    """A function from a label to its index in the domain `name`. It raises a ValueError for an unknown one."""
    index = LabelIndex(values)

    def find(label: Any) -> int:
        place = MISSING if label is None else index.find(label)
        if place is not None:
            return place
        if isinstance(values, range):
            raise ValueError(f"{name} has the values 0 to {len(values) - 1}")
        listed = ", ".join(map(repr, values[:12])) + (", ..." if len(values) > 12 else "")
        hint = did_you_mean(str(label), [value for value in values if isinstance(value, str)])
        raise ValueError(f"{name} has the values {listed}" + (f"; {hint}" if hint else ""))

    return find


def _features_in_python(rows: Sequence[Any], dtype: np.dtype[Any], make_error: MakeError) -> FeatureRows:
    """The column of a `features` input, from rows of any valid form. Raises a DataError for any other."""
    names: list[str] = []
    values, counts = [], [0] * len(rows)
    for element, row in enumerate(rows):
        if isinstance(row, str) or not isinstance(row, Iterable):
            raise make_error(element, f"is {row!r:.40}: it must be a list of names, or names with values")
        for item in row.items() if isinstance(row, Mapping) else row:
            name, value = item if isinstance(item, list | tuple) and len(item) == 2 else (item, 1)
            if not isinstance(name, str) or not _is_number(value):
                raise make_error(element, f"holds {item!r:.60}: a feature is a name, or a name with a number")
            names.append(str(name))
            values.append(value)
            counts[element] += 1
    starts, coded = ops.starts(np.array(counts, np.int64)), Coded.of(names)

    def make_value_error(use: int, problem: str) -> DataError:
        return make_error(int(np.searchsorted(starts, use, "right")) - 1, f"feature {names[use]!r} {problem}")

    scales = _reals(values, dtype, make_value_error)[0] if values.count(1) < len(values) else None
    return FeatureRows(starts, coded.codes, scales, coded.values)
