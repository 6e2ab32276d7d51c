"""Assembles the standardisations of design matrices and targets into one affine map for all the parameters.

The map is `parameters = origin + M u`, where M is a `Coordinates`: a diagonal of *units*, plus *shears* that move one
entry along with others. For `(w * x + b - y) ** 2`, with x near 1000 ± 10 and y near 290 ± 5:

    w = 0.5 * u                  its unit is the target's size over its column's, 5 / 10
    b = 290 + 5 * c - 500 * u    its origin is the target's mean, and the shear centres x

A *residual* is a sum of linear models less a *target* from the data, as inside that square. A column's *size* is the
root mean square of its nonzero entries. A weight's *outputs* are the subscripts that choose no column, such as the
label. `forms.py` finds all these in the model.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Loop
from ebmdsl.learn.scaling import columns, measure
from ebmdsl.learn.scaling.coordinates import IDENTITY, Coordinates, Shear
from ebmdsl.learn.scaling.forms import FeatureWeight, InputGain, LinearModel, Residual, Weight, outputs_of
from ebmdsl.learn.scaling.indexing import EntryIndexer
from ebmdsl.runtime.parameters import ParameterValues


@dataclass(frozen=True)
class Scaling:
    """An affine change of variables, which is the identity by default.

    The parameters `origin + coordinates.apply(u)` give, on the real data, the model that u gives on standardised data.
    """

    coordinates: Coordinates = IDENTITY
    origin: Array | None = None
    target_ratio: float | None = None  # the size of the largest rescaled target over the smallest, if any
    keeps_start: Array | None = None  # true at the entries whose starting values hold on data of any scale


@dataclass(frozen=True)
class TargetMoments:
    """The mean and the size of each column of a residual's target; 0 and 1 for a column that is left alone."""

    means: Array
    sizes: Array
    weights_for_one: Mapping[Weight, Array]  # the weights at which the residual's models are nearest to 1


class ScalingBuilder:
    """Collects a unit, an origin and shears for each entry of `point.vector()`, and gives them in `result`.

    An entry's unit is the size of its target over that of its column. If it has several of either, the first decides.
    Scale the targets before the weights, whose shears depend on them. `ridge` is each entry's `Penalty.ridge`, and an
    entry that `is_pinned` is the target of no shear.
    """

    def __init__(
        self, point: ParameterValues, indexer: EntryIndexer, ridge: Array | float, is_pinned: Array | None
    ) -> None:
        count = sum(map(len, point.spans.values()))
        self._point, self._indexer, self._eps = point, indexer, float(np.finfo(point.dtype).eps)
        self._ridge = np.zeros(count) + to_host(ridge)
        self._is_pinned = np.zeros(count, bool) if is_pinned is None else to_host(is_pinned)
        self._units, self._target_sizes, self._origin = np.ones(count), np.ones(count), np.zeros(count)
        # Whether a column, or a target, has scaled each entry yet.
        self._has_column, self._has_target = np.zeros(count, bool), np.zeros(count, bool)
        self._keeps_start = np.zeros(count, bool)
        self._shears: list[Shear] = []

    def result(self) -> Scaling:
        """The scaling so far, in the parameters' dtype."""
        units, dtype = self._units * self._target_sizes, self._point.dtype
        if (units == 1).all() and not self._shears and not self._origin.any():
            return Scaling()
        sizes = self._target_sizes[self._has_target]
        ratio = float(sizes.max() / sizes.min()) if len(sizes) else None
        shears = [Shear(s.sources, s.targets, s.matrix.astype(dtype), s.row_scales.astype(dtype)) for s in self._shears]
        return Scaling(Coordinates(units.astype(dtype), shears), self._origin.astype(dtype), ratio, self._keeps_start)

    def scale_features(self, weight: FeatureWeight, moments: measure.FeatureMoments) -> None:
        """Scales the weights of the sparse features whose values are far from 1 in size."""
        sizes = np.sqrt(moments.squares / np.maximum(moments.counts, 1))
        sizes = columns.floored_sizes(sizes, moments.counts / moments.rows)
        sizes = sizes[self._indexer.along(weight.parameter, weight.axis)]
        entries = np.flatnonzero(columns.is_ill_scaled_size(columns.within_range(sizes[None], self._point.dtype)[0]))
        indices = self._point.spans[weight.parameter].start + entries
        self._units[indices] = 1 / np.sqrt(sizes[entries] ** 2 + self._ridge[indices])

    def scale_weights(self, model: LinearModel, designs: Array) -> None:
        """Standardises a linear model's weights, given its design matrices [matrices, rows, columns]."""
        outputs = _loops_first(model.output_loops, model.weights[0].outputs)
        grids = [self._indexer.grid(weight.read, [*outputs, *weight.columns]) for weight in model.weights]
        if not all(grid.size for grid in grids):
            return
        shape = (len(designs), math.prod(grids[0].shape[len(model.output_loops) : len(outputs)]), -1)
        weights, biases = np.concatenate([grid.reshape(shape) for grid in grids], axis=2), None
        if model.bias:
            further = [output for output in model.bias.outputs if output not in model.weights[0].outputs]
            biases = self._indexer.grid(model.bias.read, [*outputs, *further]).reshape(shape)
        for number, design in enumerate(designs):
            self._scale_columns(design, weights[number], None if biases is None else biases[number])

    def _scale_columns(self, design: Array, weights: Array, biases: Array | None) -> None:
        """Standardises the weights of one design matrix.

        `weights` holds their indices in the vector, as [outputs, columns]. `biases` is [outputs, copies], and belongs
        to the design's last column.
        """
        # Take each weight once, and only if it exists and no other design has scaled it.
        chosen = np.sort(np.unique(weights[0], return_index=True)[1])
        chosen = chosen[(weights[:, chosen] >= 0).all(0) & ~self._has_column[weights[:, chosen]].any(0)]
        if not len(chosen):
            return
        sources = weights[:, chosen]
        targets = [sources[:, n, None] for n in range(len(chosen))]
        if biases is not None and (biases >= 0).all():
            targets, chosen = [*targets, biases], np.append(chosen, -1)
        is_bias = np.arange(len(targets)) == sources.shape[1]
        ridge = np.array([self._ridge[indices].max() for indices in targets])
        may_shear = np.array([not self._is_pinned[indices].any() for indices in targets])
        if (found := columns.standardised(design[:, chosen], ridge, may_shear, is_bias, self._eps)) is None:
            return
        self._units[sources], self._has_column[sources] = found.units[~is_bias], True
        # One shear moves the bias, and another the weights of collinear columns.
        for is_chosen in (is_bias[found.targets], ~is_bias[found.targets]):
            if is_chosen.any():
                moved = np.stack([targets[n] for n in found.targets[is_chosen]], axis=1)
                matrix = found.mixing[~is_bias][:, is_chosen]
                used = slice(np.flatnonzero(matrix.any(1))[-1] + 1)  # a bias, which comes last, moves nothing
                self._shears.append(Shear(sources[:, used], moved, matrix[used], self._target_sizes[sources[:, :1]]))

    def scale_target(self, residual: Residual, target: TargetMoments) -> None:
        """Gives a residual's weights and scale parameters the size of its target, and its bias the target's mean."""
        axes, sizes = residual.target.axes, target.sizes
        for weight in (weight for model in residual.models for weight in model.weights):
            indices, entry_sizes, means = self._align_with_target(
                weight.read, weight.columns, axes, sizes, target.means
            )
            self._origin[indices[indices >= 0]] = (means * target.weights_for_one.get(weight, 0))[indices >= 0]
            self._set_target_sizes(indices, entry_sizes)
        for scale in residual.scales:
            indices, entry_sizes = self._align_with_target(scale.read, (), axes, sizes)
            if scale.is_logarithm:
                self._origin[indices[indices >= 0]] = scale.power * np.log(entry_sizes[indices >= 0])
            else:
                self._set_target_sizes(indices, entry_sizes**scale.power)

    def scale_gain(self, gain: InputGain, moments: columns.Moments) -> None:
        """Shortens the steps of a gain on columns with a large offset.

        The weight after it is centred for the gain's starting value, so a step may move the column's mean only by about
        a deviation.
        """
        units = np.where(moments.deviation > 0, 1 / np.hypot(1, moments.offset), 1)
        indices, units = self._align_with_target(gain.read, (), gain.columns.axes, units)
        self._units[indices[indices >= 0]] = units[indices >= 0]
        self._keeps_start[indices[indices >= 0]] = True

    def _set_target_sizes(self, indices: Array, sizes: Array) -> None:
        is_new = (indices >= 0) & ~self._has_target[indices]
        self._target_sizes[indices[is_new]], self._has_target[indices[is_new]] = sizes[is_new], True

    def _align_with_target(
        self, read: Expr, column_loops: Sequence[Loop], axes: Sequence[Loop], *values: Array
    ) -> list[Array]:
        """The read's indices in the vector, as [outputs, columns], and then each of `values` in that shape.

        The values are given along the target's `axes`, and are averaged over those that the read lacks.
        """
        outputs = outputs_of(read, column_loops)
        shared = [axis for axis in axes if ex.index(axis.index) in outputs]
        indices = self._indexer.grid(read, [*_loops_first(shared, outputs), *column_loops])
        lengths, others = list(map(self._indexer.length, axes)), [n for n, a in enumerate(axes) if a not in shared]
        pooled = [value.reshape(lengths).mean(tuple(others)).reshape(-1, 1) for value in values]
        indices = indices.reshape(len(pooled[0]), indices.size // len(pooled[0]))
        width = math.prod(map(self._indexer.length, column_loops))
        return [part.reshape(-1, width) for part in np.broadcast_arrays(indices, *pooled)]

    def compare_centres(self, residual: Residual, target: TargetMoments) -> None:
        """Scales the centres in `(x - mu[y]) ** 2`, for a loss that compares that across the labels y.

        Between labels it differs by x times the difference of their centres. So those differences are scaled like
        weights of x, and only the mean of the centres like x itself.
        """
        assert residual.compared_over is not None
        weight, *others = (weight for model in residual.models for weight in model.weights)
        read, label, axes = weight.read, ex.index(residual.compared_over), residual.target.axes
        if others or not weight.is_bias or label not in read.args or label.data in {axis.index for axis in axes}:
            return
        indices, sizes = self._align_with_target(read, (), axes, target.sizes)
        span = self._point.spans[read.data.name]
        if (indices < 0).any() or self._is_pinned[indices].any() or self._has_target[indices].any():
            return
        order = np.argsort(
            self._indexer.along(read.data.name, read.args.index(label))[indices[:, 0] - span.start], kind="stable"
        )
        count = self._point.patterns[read.data.name].shape[read.args.index(label)]
        indices, sizes = (array[order].reshape(count, -1).T for array in (indices, sizes))
        units = 1 / np.sqrt(sizes**2 + self._ridge[indices].max())
        self._set_target_sizes(indices, units)
        self._shears.append(Shear(indices, indices[:, None], np.full((count, 1), 1 / count), (sizes - units)[:, :1]))


def _loops_first(loops: Sequence[Loop], outputs: Sequence[Expr]) -> list[Loop | Expr]:
    """The outputs, with those that these loops run along first."""
    return [*loops, *(output for output in outputs if output not in [ex.index(loop.index) for loop in loops])]
