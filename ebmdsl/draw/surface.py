"""The energy on a grid over one or two elements of a sample.

An *element* is one scalar of an input or output, such as `x[2]`. The energy at a point of the grid is that of a copy of
one *base* sample, with the axes' elements set and all other outputs left without a value.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import MISSING, Coded, Dataset, Origin
from ebmdsl.draw.axes import Axis, Element, choose_elements, make_axis, parse_element
from ebmdsl.errors import DataError, ImpossibleError, NumericError, UsageError, warn
from ebmdsl.program.schema import Field
from ebmdsl.runtime.arguments import valid_integer
from ebmdsl.runtime.compiled import CompiledModel

# Points along a real axis. There are fewer if other real variables must be minimised at each.
_STEPS, _STEPS_WITH_SEARCH, _MAX_STEPS = 101, 41, 1000
_MAX_NUMBERS_AT_ONCE = 1 << 22  # in the copies of the base sample that are evaluated together


@dataclass(frozen=True, eq=False)
class Surface:
    """The energies on a plot's grid, and the predicted minima."""

    energies: Array  # one dimension for each axis; inf where forbidden
    minima: Array  # a row of coordinates for each value of an input axis, or else just one

    @property
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest finite energy."""
        allowed = self.energies[np.isfinite(self.energies)]
        return float(allowed.min()), float(allowed.max())

    def _by_input(self) -> Array:
        """The energies with a row for each value of the input axis, or in one row if there is no such axis."""
        return self.energies.reshape(len(self.minima), -1)

    @property
    def rise(self) -> float:
        """The energy's range over the outputs in view, averaged over the inputs. A collapse takes it to 0."""
        rows = np.ma.masked_invalid(self._by_input())
        return float((rows.max(1) - rows.min(1)).mean())

    def relative_to_minimum(self) -> "Surface":
        """The surface with each input's least energy subtracted."""
        rows = self._by_input()
        minima = np.nan_to_num(rows.min(1, keepdims=True), posinf=0)
        return Surface((rows - minima).reshape(self.energies.shape), self.minima)


class EnergySlice:
    """A slice through the energy along one or two axes.

    Inputs that are on no axis are fixed, at their mean or as in one sample. Other outputs and latents are minimised.

    `axes` has any input first. `points` holds the coordinates of the data's samples, as [samples, axes].
    """

    def __init__(
        self,
        model: CompiledModel,
        data: Dataset,
        names: str | Sequence[str] | None = None,
        ranges: Mapping[str, Any] | None = None,
        sample: int | None = None,
        resolution: int | None = None,
    ) -> None:
        if not len(data):
            raise DataError(f"{data.origin.prefix}there are no samples to plot")
        if sample is not None and valid_integer("the sample", sample, 0) >= len(data):
            raise UsageError(f"{data.origin.prefix}there is no sample {sample}, since there are {len(data)}")
        if resolution is not None and valid_integer("the resolution", resolution, 2) > _MAX_STEPS:
            raise UsageError(f"the resolution is at most {_MAX_STEPS}; not {resolution}")
        self._model, self._sample, schema = model, sample, model.engine.program.schema
        base = data[[sample or 0]]
        self._elements = choose_elements(schema, base, names)
        self._base = base.with_columns(base.fields, {f.name: self._base_column(f, base, data) for f in base.fields})
        spans = {parse_element(schema, base, name): span for name, span in (ranges or {}).items()}
        if unused := spans.keys() - set(self._elements):
            element = unused.pop()
            raise UsageError(f"{element} has a range but is no axis; those are {', '.join(map(str, self._elements))}")
        steps = resolution or (_STEPS_WITH_SEARCH if self._others(schema.continuous) else _STEPS)
        self.axes = [make_axis(model, data, base, element, spans.get(element), steps) for element in self._elements]
        self.has_input = self.axes[0].is_input
        points = np.column_stack([axis.seen_in(data) for axis in self.axes])
        self.points: Array = points[~np.isnan(points).any(1)]

    def _takes_mean(self, field: Field) -> bool:
        """Whether an input is fixed at its mean: it is real, has one shape in all samples, and no sample was named."""
        return self._sample is None and field.kind == "real" and not field.outer

    def _base_column(self, field: Field, base: Dataset, data: Dataset) -> Any:
        """A field's column in the base sample: missing for an output, and the fixed value for an input."""
        column = base.columns[field.name]
        if field.role == "output" and isinstance(column, Coded):
            return Coded(np.zeros_like(column.codes), [None])
        if field.role == "output":
            return np.full(column.shape, np.nan if field.kind == "real" else MISSING, column.dtype)
        if self._takes_mean(field):
            return to_host(data.columns[field.name]).mean(0, np.float64, keepdims=True).astype(column.dtype)
        return to_host(column) if field.kind == "real" else column

    def _others(self, fields: Sequence[Field]) -> list[Field]:
        """The `fields` that have an element which is on no axis."""
        on_axes = [element.field for element in self._elements]
        others = [field for field in fields if self._base.counts(field.shape)[0] > on_axes.count(field)]
        return sorted(others, key=on_axes.count)

    @property
    def caption(self) -> str:
        """A line that says how the elements on no axis are treated."""
        schema, on_axes = self._model.engine.program.schema, [element.field for element in self._elements]
        inputs = self._others(schema.with_role("input"))
        treatments = {
            "at the mean": [field for field in inputs if self._takes_mean(field)],
            f"as in sample {self._sample or 0}": [field for field in inputs if not self._takes_mean(field)],
            "minimised": self._others(schema.with_role("output", "latent")),
        }

        def name(field: Field) -> str:
            return f"the rest of {field.name}" if field in on_axes else field.name

        return "; ".join(
            f"{', '.join(name(field) for field in fields)} {treatment}"
            for treatment, fields in treatments.items()
            if fields
        )

    def surface(self) -> Surface:
        """Evaluate the slice at the model's current parameters."""
        parts = [to_host(self._model.energy(part)) for part in self._grid(self.axes)]
        energies = np.concatenate(parts).astype(float).reshape([len(axis.values) for axis in self.axes])
        if not np.isfinite(energies).any():
            raise ImpossibleError("every point of the plot is forbidden; try other axes or ranges, or another sample")
        return Surface(energies, self._minima())

    def _minima(self) -> Array:
        """The predictions, as `Surface.minima`; NaN if there are none."""
        inputs, outputs = self.axes[: self.has_input], self.axes[self.has_input :]
        try:
            answers = [answer for part in self._grid(inputs) for answer in self._model.predict(part)]
        except (ImpossibleError, NumericError) as error:  # the surface is still worth seeing, and shows why
            warn(f"the plot has no predicted minimum: {error}")
            return np.full((len(inputs[0].values) if inputs else 1, len(self.axes)), np.nan)
        return np.column_stack([*(axis.values for axis in inputs), *(axis.answered_in(answers) for axis in outputs)])

    def _grid(self, axes: Sequence[Axis]) -> Iterator[Dataset]:
        """A sample for each combination of the axes' values, a few at a time."""
        base, coordinates = self._base, [mesh.ravel() for mesh in np.meshgrid(*(a.values for a in axes), indexing="ij")]
        count = math.prod(len(axis.values) for axis in axes)
        step = max(1, _MAX_NUMBERS_AT_ONCE // sum(int(base.counts(field.shape)[0]) for field in base.fields))
        for start in range(0, count, step):
            numbers = np.arange(start, min(start + step, count))
            part = base[np.zeros(len(numbers), np.int64)]
            for axis, values in zip(axes, coordinates, strict=True):
                _set(part, axis.element, values[numbers], axis.labels)
            yield dataclasses.replace(part, numbers=numbers, origin=Origin("the plot's grid"), weights=None)


def _set(data: Dataset, element: Element, values: Array, labels: Sequence[Any] | None) -> None:
    """Set the element in each sample to its entry of `values`, which for a discrete element index the `labels`."""
    name, places = element.field.name, element.places(data)[1]
    column = data.columns[name]
    if isinstance(column, Coded):
        column.codes.flat[places] = len(column.values) + values
        data.columns[name] = Coded(column.codes, [*column.values, *(labels or ())])
    else:
        column.flat[places] = values
