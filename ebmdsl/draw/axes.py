"""Which elements of a sample a plot varies, and over which values."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.columns import LabelIndex
from ebmdsl.data.dataset import Coded, Dataset
from ebmdsl.errors import DataError, UsageError, unknown_choice
from ebmdsl.program.schema import Field, Label, Schema
from ebmdsl.runtime.compiled import CompiledModel

# A name and perhaps indices, as in `x[2, 0]`.
_ELEMENT = re.compile(r"\s*([^\s\[\]]+)\s*(?:\[([0-9]{1,18}(?:\s*,\s*[0-9]{1,18})*)\])?\s*")
# The kinds of field that can be an axis: real, a label of a named domain, or an integer below a bound.
_KINDS = ("real", "label", "index")
_MARGIN = 0.1  # added to an output's range in the data, as a fraction of it, so that the energy rises beyond
_MAX_LABELS = 1000
_SAMPLES_FOR_RANGE = 200  # the most samples to predict, where the data gives no range

Range = tuple[float, float]


@dataclass(frozen=True)
class Element:
    """One scalar element of an input or output, such as `x[2]`."""

    field: Field
    index: tuple[int, ...]

    def __str__(self) -> str:
        is_alone = all(extent == 1 for extent in self.field.shape)
        return self.field.name if is_alone else f"{self.field.name}{list(self.index)}"

    def places(self, data: Dataset) -> tuple[Array, Array]:
        """For each sample, whether it has this element, and where that would be in the flattened column."""
        exists, offsets = np.ones(len(data), bool), np.zeros(len(data), np.int64)
        for at, extent in zip(self.index, self.field.shape, strict=True):
            lengths = data.counts([extent])
            exists, offsets = exists & (at < lengths), offsets * lengths + at
        return exists, data.starts(self.field.shape)[:-1] + offsets

    def of(self, answer: Mapping[str, Any]) -> Any:
        """This element's value in an answer."""
        value = answer[self.field.name]
        for at in self.index:
            value = value[at]
        return value


@dataclass(frozen=True, eq=False)
class Axis:
    """One axis of a plot: an element, and the values that it takes."""

    element: Element
    values: Array  # the real values; or 0, 1, ... for the labels
    labels: Sequence[Label] | None = None  # None for a real axis

    @property
    def is_input(self) -> bool:
        """Whether the element belongs to an input."""
        return self.element.field.role == "input"

    def seen_in(self, data: Dataset) -> Array:
        """Each sample's coordinate on this axis; NaN where it has none."""
        return _values_in(self.element, data, self.labels)

    def answered_in(self, answers: Sequence[Mapping[str, Any]]) -> Array:
        """Each answer's coordinate on this axis."""
        values = [self.element.of(answer) for answer in answers]
        return np.array(values if self.labels is None else list(map(LabelIndex(self.labels).find, values)), float)


def _values_in(element: Element, data: Dataset, labels: Sequence[Label] | None) -> Array:
    """The element's value in each sample, or its label's place; NaN where it has none."""
    column, (exists, places) = data.columns[element.field.name], element.places(data)
    values_seen = np.full(len(data), np.nan)
    if isinstance(column, Coded):
        index = LabelIndex(labels or ())
        known = np.array([None if value is None else index.find(value) for value in column.values], float)
        values_seen[exists] = known[column.codes.reshape(-1)[places[exists]]]
    else:
        values_seen[exists] = to_host(column).reshape(-1)[places[exists]]
    return values_seen if labels is None else np.where(values_seen < 0, np.nan, values_seen)


def choose_elements(schema: Schema, base: Dataset, names: str | Sequence[str] | None) -> list[Element]:
    """The one or two elements to vary, with an output last. `base` is the sample that supplies the sizes."""
    if names is None:
        return _default_elements(schema, base)
    names = re.split(r",(?![^\[]*\])", names) if isinstance(names, str) else names
    if not isinstance(names, list | tuple) or not 1 <= len(names) <= 2:
        raise UsageError(f"a plot has one axis or two, such as 'x[0], y'; not {names!r}")
    elements = [parse_element(schema, base, name) for name in names]
    if len(set(elements)) < len(elements):
        raise UsageError(f"both axes are {elements[0]}; name it once for a curve")
    if all(element.field.role == "input" for element in elements):
        outputs = ", ".join(field.name for field in schema.with_role("output"))
        raise UsageError(f"one axis must be an output: {outputs}")
    return sorted(elements, key=lambda element: element.field.role == "output")


def _default_elements(schema: Schema, base: Dataset) -> list[Element]:
    """The first input and the first output, or without inputs up to two outputs. Real fields come first."""

    def first_two(role: str) -> list[Element]:
        fields = [field for field in schema.with_role(role) if field.kind in _KINDS]
        return [
            Element(field, tuple(map(int, np.unravel_index(place, base.shape_of(field, 0)))))
            for field in sorted(fields, key=lambda field: field.kind != "real")
            for place in range(min(2, base.counts(field.shape)[0]))
        ][:2]

    inputs, outputs = first_two("input"), first_two("output")
    if not outputs:
        raise DataError(f"{base.where(0)} has no element of any output; choose another sample")
    return [inputs[0], outputs[0]] if inputs else outputs


def parse_element(schema: Schema, base: Dataset, text: Any) -> Element:
    """The element that text such as `x[2, 0]` names. A bare name means its first element."""
    if not (match := _ELEMENT.fullmatch(text) if isinstance(text, str) else None):
        raise UsageError(f"an axis is a name, perhaps with indices, such as y or x[2, 0]; not {text!r}")
    fields = {field.name: field for field in schema.with_role("input", "output")}
    if match[1] in (field.name for field in schema.with_role("latent")):
        raise UsageError(f"latent '{match[1]}' cannot be an axis, since a plot minimises over latents")
    if (field := fields.get(match[1])) is None:
        raise UsageError(unknown_choice("input or output", match[1], fields))
    if field.kind not in _KINDS:
        raise UsageError(f"{field} is of type {field.kind}; an axis is real, or has a domain")
    shape = base.shape_of(field, 0)
    index = tuple(map(int, match[2].split(","))) if match[2] else (0,) * len(shape)
    if len(index) != len(shape) or any(at >= length for at, length in zip(index, shape, strict=True)):
        found = f"has the shape {list(shape)}" if shape else "is a single value"
        raise UsageError(f"there is no {text.strip()}: {field} {found}")
    return Element(field, index)


def valid_range(name: object, span: Any) -> Range:
    """`span` as a rising pair of floats. Raises UsageError otherwise."""
    try:
        low, high = map(float, None if isinstance(span, str) else span)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        raise UsageError(f"the range of {name} is two numbers; not {span!r}") from None
    if not -1e30 <= low < high <= 1e30:
        raise UsageError(f"the range of {name} must rise, and lie within ±1e30; it is {low:g} to {high:g}")
    return low, high


def make_axis(model: CompiledModel, data: Dataset, base: Dataset, element: Element, span: Any, steps: int) -> Axis:
    """An axis with all of a discrete element's labels, or with `steps` even points over a real one's `span`."""
    field = element.field
    if field.kind != "real":
        if span is not None:
            raise UsageError(f"{element} is discrete, so it has no range to set")
        labels: Sequence[Label] = (
            model.vocabulary(str(field.values)) if field.kind == "label" else range(base.counts([field.values or 0])[0])
        )
        if len(labels) > _MAX_LABELS:
            raise UsageError(f"{element} has {len(labels)} values, and an axis has room for {_MAX_LABELS}")
        return Axis(element, np.arange(len(labels)), labels)
    low, high = _default_range(model, data, element) if span is None else valid_range(element, span)
    if low < field.bounds[0] or high > field.bounds[1]:
        raise UsageError(
            f"the range of {element} must lie within its bounds, [{field.bounds[0]:g}, {field.bounds[1]:g}]"
        )
    return Axis(element, np.linspace(low, high, steps))


def _default_range(model: CompiledModel, data: Dataset, element: Element) -> Range:
    """The element's bounds if it has both; else its range in the data; else its range in the predictions."""
    least, most = element.field.bounds
    if math.isfinite(least) and math.isfinite(most):
        return least, most
    values_seen = _values_in(element, data, None)
    if np.isnan(values_seen).all():
        with_element = np.flatnonzero(element.places(data)[0])[:_SAMPLES_FOR_RANGE]
        values_seen = np.array([element.of(answer) for answer in model.predict(data[with_element])])
    low, high = float(np.nanmin(values_seen)), float(np.nanmax(values_seen))
    margin = (high - low) * _MARGIN * (element.field.role == "output")
    if high - low <= 1e-4 * abs(high):
        margin = max(1.0, abs(high) * _MARGIN)
    return max(low - margin, least), min(high + margin, most)
