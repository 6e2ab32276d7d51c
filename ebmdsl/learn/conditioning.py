"""Coordinates in which L-BFGS needs fewer iterations, from the shapes of the parameters and the gradients met."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.arrays import as_array, sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.learn.state import State, like, require
from ebmdsl.program.schema import Schema
from ebmdsl.runtime.parameters import ParameterValues

# Curvature grows with the size of an input, which would call for stronger powers. But inputs come together, and steps
# so uneven stray into directions that only the regularizer corrects. These mild ones take the fewest iterations.
_FEATURE_POWER, _FEATURE_KNEE = -0.18, 3
_MIXING_POWER, _MIXING_FLOOR = -0.17, 0.005
# Mixing is learnt from at least and at most so many steps: those that give more rows than there are columns.
_LEAST_STEPS, _MOST_STEPS, _MOST_COLUMNS = 8, 10, 512
# A probe's length, as a share of its coordinate's; and the least curvature whose units float32 can hold.
_PROBE, _LEAST_BEND = 1e-3, 1e-20
# The whole Hessian takes an evaluation for each entry. It is worth that for so many, or where the data's scale is odd.
_FEW_ENTRIES, _MOST_SCALED_ENTRIES = 12, 256

# How a step from the present point changes the gradient. Both are on the host.
Change = Callable[[Array], Array]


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
    is_small: bool = False  # enough for its whole Hessian to be measured

    @staticmethod
    def of(schema: Schema, point: ParameterValues, frozen: Sequence[str], is_scaled: bool) -> "Shapes":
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
        is_small = sum(sizes) <= (_MOST_SCALED_ENTRIES if is_scaled else _FEW_ENTRIES)
        if count:
            return Shapes(sizes, np.concatenate(features), None, is_small)
        by_label = np.hstack(tables) if tables else np.zeros((0, 0))
        rows, columns = by_label.shape
        return Shapes(
            sizes, None, by_label if 1 < columns <= min(_MOST_COLUMNS, rows * _MOST_STEPS) else None, is_small
        )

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

    def measured_metric(self, change: Change, point: Array, gradient: Array, last: Metric) -> tuple[Metric, float]:
        """The metric in which the curvature that probes find is 1, and what a Newton step in it promises to gain.

        They go along each entry if there are few, and otherwise along each parameter's own gradient.
        """
        if self.is_small and gradient.any():
            return _newton_metric(change, point, to_host(gradient), last)
        units, promised = np.ones(len(point), point.dtype), 0.0
        for start, stop in itertools.pairwise([0, *itertools.accumulate(self.sizes)]):
            own, direction = slice(start, stop), np.zeros(len(point), point.dtype)
            if slope := float(np.linalg.norm(gradient[own].astype(np.float64))):
                direction[own] = to_host(gradient[own]) / -slope
                length = _PROBE * max(float(np.linalg.norm(point[own])), 1)
                if (bend := abs(float(change(length * direction)[own] @ direction[own])) / length) > _LEAST_BEND:
                    units[own], promised = bend**-0.5, promised + slope**2 / (2 * bend)
        return Metric(sent_to(point, units)), promised

    def restored_metric(self, state: State, vector: Array) -> Metric:
        if state["mixing"] is None:
            return Metric(None if state["units"] is None else like(vector, state["units"]))
        places = np.arange(len(vector))[None] if len(state["mixing"]) == len(vector) else self.by_label
        require(places is not None)
        assert places is not None
        fresh = sent_to(vector, np.zeros((places.shape[1],) * 2, vector.dtype))
        return Metric(None, sent_to(vector, places), like(fresh, state["mixing"]))


def _newton_metric(change: Change, point: Array, gradient: Array, last: Metric) -> tuple[Metric, float]:
    """The Hessian by differences, in the last such metric if there is one, so that each round resolves more of it."""
    count, eps = len(point), float(np.finfo(point.dtype).eps)
    if last.mixing is not None and len(last.mixing) == count:
        basis = to_host(last.mixing).astype(np.float64)
    else:
        basis = np.diag(np.maximum(np.abs(to_host(point)), 1)).astype(np.float64)
    hessian = np.array([basis @ change(_PROBE * direction) for direction in basis]) / _PROBE
    scales = np.sqrt(np.abs(np.diag(hessian)))
    if not (np.isfinite(hessian).all() and scales.any()):
        return last, 0
    scales = np.where(scales > 0, scales, scales.max())
    curvatures, directions = np.linalg.eigh((hessian + hessian.T) / (2 * np.outer(scales, scales)))
    curvatures = np.maximum(np.abs(curvatures), eps / _PROBE * np.abs(curvatures).max())  # or rounding would decide
    root = (basis / scales) @ directions / np.sqrt(curvatures)
    axes, lengths, _ = np.linalg.svd(root)
    mixing = ((axes * lengths) @ axes.T).astype(point.dtype)
    promised = float(np.sum((gradient @ root) ** 2)) / 2
    return Metric(None, sent_to(point, np.arange(count)[None]), sent_to(point, mixing)), promised


def _middle(values: Array) -> float:
    """`np.median` would import `numpy.ma`, which takes as long as a few iterations."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])
