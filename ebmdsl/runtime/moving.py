"""Parameters that change in place, a few entries at a time, at a cost that grows with those entries alone."""

from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import FeatureRows
from ebmdsl.runtime.parameters import Gradient, ParameterValues

Places = Array | slice  # (placed) in `ParameterValues.vector`


class MutableParameterValues(ParameterValues):
    def __init__(self, start: ParameterValues) -> None:
        self.flat = start.vector()
        super().__init__(start.patterns, start.split(self.flat), start.dtype, start.kernels)

    def put(self, places: Places, values: Array) -> None:
        self.flat[places] = values
        for (name, axis), derived in list(self._derived.items()):
            if axis is None or isinstance(places, slice):
                del self._derived[name, axis]
            else:
                span = self.spans[name]
                entries = places[(places >= span.start) & (places < span.stop)] - span.start
                self.patterns[name].matrix(axis).refresh(derived, self.values[name], entries)


class SparseGradient(Gradient):
    """Lists the entries that features reach. It is used again and again: `take` leaves it empty."""

    def __init__(self, point: ParameterValues) -> None:
        super().__init__(point)
        self._spans, self._marks = point.spans, point.split(ops.zeros(self._vector, len(self._vector), bool))
        self._whole: set[str] = set()
        self._reached: list[tuple[str, Array]] = []

    def add(self, name: str, dense: Array) -> None:
        super().add(name, dense)
        self._whole.add(name)

    def add_entries(self, name: str, values: Array) -> None:
        super().add_entries(name, values)
        self._whole.add(name)

    def add_product(self, name: str, axis: int, features: FeatureRows, seed: Array) -> None:
        point = self._point
        matrix = point.patterns[name].matrix(axis)
        rows = seed.astype(point.dtype, order="C", copy=False).reshape(len(seed), matrix.columns)
        product = matrix.entry_product(features, point.dtype)
        self._reached.append((name, point.kernels.reach_entries(product, rows, self._views[name], self._marks[name])))

    def take(self, frozen: Sequence[str]) -> tuple[Array, Array]:
        """The places that have a gradient, and its values there."""
        arange = self._point.kernels.arrays.arange
        parts = [(name, arange(len(span))) for name, span in self._spans.items() if name in self._whole]
        for name, entries in self._reached:
            self._marks[name].reshape(-1)[entries] = False
            parts += [] if name in self._whole else [(name, entries)]
        places = np.concatenate([arange(0), *(own + self._spans[n].start for n, own in parts if n not in frozen)])
        values = self._vector.take(places)
        for name, entries in parts:
            self._views[name].reshape(-1)[entries] = 0
        self._whole, self._reached = set(), []
        return places, values
