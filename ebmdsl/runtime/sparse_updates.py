"""Parameters and gradients for stochastic steps, whose cost grows only with the entries that a step touches.

The *vector* is the stored entries of all parameters in one flat array, and a *span* is one parameter's range in it.
Sparse features *reach* the entries that they multiply, if the cotangent there is not 0.
"""

from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import FeatureRows
from ebmdsl.runtime.parameters import Gradient, ParameterValues

Indices = Array | slice  # indices in `ParameterValues.vector`, on the kernels' device


class MutableParameterValues(ParameterValues):
    """A copy of `start` that changes in place. `flat` is its vector."""

    def __init__(self, start: ParameterValues) -> None:
        self.flat = start.vector()
        super().__init__(start.patterns, start.split(self.flat), start.dtype, start.kernels)

    def forget_derived(self) -> None:
        """Drop the cached forms of the values, after something has written to `flat`."""
        self._derived.clear()

    def put(self, indices: Indices, values: Array) -> None:
        """Set these entries of the vector, and update or drop the cached forms of the values."""
        self.flat[indices] = values
        for (name, axis), derived in list(self._derived.items()):
            if axis is None or isinstance(indices, slice):
                del self._derived[name, axis]
            else:
                span = self.spans[name]
                entries = indices[(indices >= span.start) & (indices < span.stop)] - span.start
                self.patterns[name].matrix(axis).refresh(derived, self.values[name], entries)


class SparseGradient(Gradient):
    """A gradient that lists the entries which features reach. It is reused from step to step: `take` empties it."""

    lists_entries = True

    def __init__(self, point: ParameterValues) -> None:
        super().__init__(point)
        # `_marks` has a bool for each entry, by parameter: whether `_reached` lists it.
        self._spans, self._marks = point.spans, point.split(ops.zeros(self.sums, len(self.sums), bool))
        self._dense: set[str] = set()  # the parameters that have a gradient for every entry
        self._reached: list[tuple[str, Array]] = []  # a parameter's name, with entries newly reached

    def add(self, name: str, dense: Array) -> None:
        super().add(name, dense)
        self._dense.add(name)

    def add_entries(self, name: str, values: Array) -> None:
        super().add_entries(name, values)
        self._dense.add(name)

    def add_product(self, name: str, axis: int, features: FeatureRows, cotangent: Array) -> None:
        point = self._point
        matrix = point.patterns[name].matrix(axis)
        rows = cotangent.astype(point.dtype, order="C", copy=False).reshape(len(cotangent), matrix.columns)
        product = matrix.entry_product(features, point.dtype)
        self._reached.append((name, point.kernels.reach_entries(product, rows, self._views[name], self._marks[name])))

    def take(self, frozen: Sequence[str]) -> tuple[Array, Array]:
        """The indices in the vector that have a gradient, outside the `frozen` parameters, and its values there."""
        arange = self._point.kernels.arrays.arange
        parts = [(name, arange(len(span))) for name, span in self._spans.items() if name in self._dense]
        for name, entries in self._reached:
            self._marks[name].reshape(-1)[entries] = False
            parts += [] if name in self._dense else [(name, entries)]
        indices = np.concatenate(
            [arange(0), *(entries + self._spans[n].start for n, entries in parts if n not in frozen)]
        )
        values = self.sums.take(indices)
        for name, entries in parts:
            self._views[name].reshape(-1)[entries] = 0
        self._dense, self._reached = set(), []
        return indices, values
