"""Coordinates in which L-BFGS needs fewer iterations, from the shapes of the parameters and the gradients met."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.kernels.arrays import as_array, sent_to, to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.learn.state import State, like, require
from ebmdsl.runtime.parameters import Point
from ebmdsl.runtime.schema import Schema

# Curvature grows with the size of an input, which would call for stronger powers. But inputs come together, and steps
# so uneven stray into directions that only the regularizer corrects. These mild ones take the fewest iterations.
_FEATURE_POWER, _FEATURE_KNEE = -0.18, 3
_MIXING_POWER, _MIXING_FLOOR = -0.17, 0.005
# Mixing is learnt from at least and at most so many steps: those that give more rows than there are columns.
_LEAST_STEPS, _MOST_STEPS, _MOST_COLUMNS = 8, 10, 512


@dataclass(frozen=True)
class Metric:
    """A symmetric linear map. Each entry is scaled by its unit, or else the rows at `places` are times `mixing`."""

    units: Array | None = None
    places: Array | None = None
    mixing: Array | None = None

    def __call__(self, vector: Array) -> Array:
        if self.mixing is None:
            return vector if self.units is None else as_array(vector * self.units)
        result = vector.copy()
        result[self.places] = vector[self.places] @ self.mixing
        return result

    def state(self) -> State:
        return {"units": self.units, "mixing": self.mixing}


@dataclass(frozen=True)
class Shapes:
    """What is known of the entries of a vector."""

    sizes: Sequence[int] = ()  # of its parameters
    features: Array | None = None  # for each entry, a number that the weights of one feature share, or -1
    by_label: Array | None = None  # the places of dense weights, with a row for each label

    @staticmethod
    def of(schema: Schema, point: Point, frozen: Sequence[str]) -> "Shapes":
        names = {field.name for field in schema.fields if field.kind == "features"}
        domains = {domain.name: len(domain.values) for domain in schema.domains if domain.values is not None}
        labels = next((domains.get(str(field.values), field.values) for field in schema.discrete), None)
        sizes: list[int] = []
        features, tables, count = [], [], 0
        for parameter in (own for own in schema.parameters if own.name not in frozen):
            pattern, size = point.patterns[parameter.name], len(point.spans[parameter.name])
            axis = next((axis for axis, extent in enumerate(parameter.shape) if extent in names), None)
            if axis is None:
                features.append(np.full(size, -1))
                if size and pattern.keys is None and labels in parameter.shape:
                    places = np.moveaxis(np.arange(size).reshape(pattern.shape), parameter.shape.index(labels), 0)
                    tables.append(sum(sizes) + places.reshape(len(places), -1))
            else:
                keys = np.arange(size) if pattern.keys is None else pattern.keys
                features.append(count + keys // math.prod(pattern.shape[axis + 1 :]) % max(pattern.shape[axis], 1))
                count += pattern.shape[axis]
            sizes.append(size)
        if count:
            return Shapes(sizes, features=np.concatenate(features))
        by_label = np.hstack(tables) if tables else np.zeros((0, 0))
        rows, columns = by_label.shape
        return Shapes(sizes, by_label=by_label if 1 < columns <= min(_MOST_COLUMNS, rows * _MOST_STEPS) else None)

    def first_metric(self, gradient: Array) -> Metric:
        """The size of a feature's gradient stands in for its count."""
        if self.features is None:
            return Metric()
        sizes, is_feature = np.abs(to_host(gradient)), self.features >= 0
        sizes[is_feature] = np.bincount(self.features + 1, sizes)[self.features + 1][is_feature]
        if not len(usual := sizes[is_feature & (sizes > 0)]):
            return Metric()
        return Metric(sent_to(gradient, (1 + sizes / (_FEATURE_KNEE * _middle(usual))) ** _FEATURE_POWER))

    @property
    def steps_to_learn_from(self) -> int | None:
        if self.by_label is None:
            return None
        return max(_LEAST_STEPS, math.ceil(self.by_label.shape[1] / len(self.by_label)))

    def learnt_metric(self, steps: Array, changes: Array) -> Metric:
        """Inputs that vary together show in the changes of gradient, alike for every label. This parts them."""
        assert self.by_label is not None
        steps, rows = (to_host(own).astype(np.float64) for own in (steps, changes))
        rows /= np.sqrt((steps * rows).sum(1))[:, None]
        rows = rows[:, self.by_label].reshape(-1, self.by_label.shape[1])
        if not (np.isfinite(rows).all() and rows.any()):
            return Metric()
        values, vectors = np.linalg.eigh(rows.T @ rows)
        mixing = (vectors * (np.maximum(values, 0) / values.mean() + _MIXING_FLOOR) ** _MIXING_POWER) @ vectors.T
        mixing /= _middle(np.diag(mixing))
        return Metric(None, sent_to(changes, self.by_label), sent_to(changes, mixing.astype(changes.dtype)))

    def restored_metric(self, state: State, vector: Array) -> Metric:
        if state["mixing"] is None:
            return Metric(None if state["units"] is None else like(vector, state["units"]))
        require(self.by_label is not None)
        assert self.by_label is not None
        fresh = sent_to(vector, np.zeros((self.by_label.shape[1],) * 2, vector.dtype))
        return Metric(None, sent_to(vector, self.by_label), like(fresh, state["mixing"]))


def _middle(values: Array) -> float:
    """`np.median` would import `numpy.ma`, which takes as long as a few iterations."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])
