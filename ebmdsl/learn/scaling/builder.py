"""The units, shears and origin of each entry of the parameters, put together."""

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
from ebmdsl.learn.scaling.forms import FeatureWeight, Gain, LinearModel, Residual, Weight, rows_of
from ebmdsl.learn.scaling.places import Places
from ebmdsl.runtime.parameters import ParameterValues


@dataclass(frozen=True)
class Scaling:
    """On standardised data, the parameters u would give the model that `origin + coordinates.step(u)` gives here."""

    coordinates: Coordinates = IDENTITY
    origin: Array | None = None
    target_ratio: float | None = None  # of the largest rescaled target to the smallest, if there are any
    keeps_start: Array | None = None  # true at the entries whose starting values hold on data of any scale


@dataclass(frozen=True)
class Target:
    """The mean and the size of each column of a residual's target."""

    means: Array
    sizes: Array
    constant: Mapping[Weight, Array]  # the values at which the residual's models come nearest to 1


class Builder:
    """An entry's unit is the size of its target over that of its column. Where it has several, the first decides."""

    def __init__(self, point: ParameterValues, places: Places, ridge: Array | float, is_pinned: Array | None) -> None:
        count = sum(map(len, point.spans.values()))
        self._point, self._places, self._eps = point, places, float(np.finfo(point.dtype).eps)
        self._ridge = np.zeros(count) + to_host(ridge)
        self._is_pinned = np.zeros(count, bool) if is_pinned is None else to_host(is_pinned)
        self._units, self._target_sizes, self._origin = np.ones(count), np.ones(count), np.zeros(count)
        self._has_column, self._has_target = np.zeros(count, bool), np.zeros(count, bool)
        self._is_relative = np.zeros(count, bool)
        self._shears: list[Shear] = []

    def result(self) -> Scaling:
        units, dtype = self._units * self._target_sizes, self._point.dtype
        if (units == 1).all() and not self._shears and not self._origin.any():
            return Scaling()
        sizes = self._target_sizes[self._has_target]
        ratio = float(sizes.max() / sizes.min()) if len(sizes) else None
        shears = [Shear(s.sources, s.targets, s.matrix.astype(dtype), s.gains.astype(dtype)) for s in self._shears]
        return Scaling(Coordinates(units.astype(dtype), shears), self._origin.astype(dtype), ratio, self._is_relative)

    def scale_features(self, weight: FeatureWeight, moments: measure.FeatureMoments) -> None:
        sizes = np.sqrt(moments.squares / np.maximum(moments.counts, 1))
        sizes = columns.trusted_sizes(sizes, moments.counts / moments.rows)
        sizes = sizes[self._places.along(weight.parameter, weight.axis)]
        entries = np.flatnonzero(columns.is_awkward_size(columns.within_range(sizes[None], self._point.dtype)[0]))
        places = self._point.spans[weight.parameter].start + entries
        self._units[places] = 1 / np.sqrt(sizes[entries] ** 2 + self._ridge[places])

    def scale_weights(self, model: LinearModel, designs: Array) -> None:
        rows = _led_by(model.separate, model.weights[0].rows)
        grids = [self._places.grid(own.read, [*rows, *own.columns]) for own in model.weights]
        if not all(grid.size for grid in grids):
            return
        shape = (len(designs), math.prod(grids[0].shape[len(model.separate) : len(rows)]), -1)
        weights, biases = np.concatenate([grid.reshape(shape) for grid in grids], axis=2), None
        if model.bias:
            further = [row for row in model.bias.rows if row not in model.weights[0].rows]
            biases = self._places.grid(model.bias.read, [*rows, *further]).reshape(shape)
        for number, design in enumerate(designs):
            self._scale_columns(design, weights[number], None if biases is None else biases[number])

    def _scale_columns(self, design: Array, weights: Array, biases: Array | None) -> None:
        """`weights` holds places [rows, columns]. `biases` is [rows, copies], for the design's last column."""
        own = np.sort(np.unique(weights[0], return_index=True)[1])
        own = own[(weights[:, own] >= 0).all(0) & ~self._has_column[weights[:, own]].any(0)]
        if not len(own):
            return
        sources = weights[:, own]
        targets = [sources[:, n, None] for n in range(len(own))]
        if biases is not None and (biases >= 0).all():
            targets, own = [*targets, biases], np.append(own, -1)
        is_bias = np.arange(len(targets)) == sources.shape[1]
        ridge = np.array([self._ridge[places].max() for places in targets])
        may_move = np.array([not self._is_pinned[places].any() for places in targets])
        if (found := columns.standardised(design[:, own], ridge, may_move, is_bias, self._eps)) is None:
            return
        self._units[sources], self._has_column[sources] = found.units[~is_bias], True
        for is_chosen in (is_bias[found.targets], ~is_bias[found.targets]):
            if is_chosen.any():
                moved = np.stack([targets[n] for n in found.targets[is_chosen]], axis=1)
                matrix = found.mixing[~is_bias][:, is_chosen]
                used = slice(np.flatnonzero(matrix.any(1))[-1] + 1)  # a bias, which comes last, moves nothing
                self._shears.append(Shear(sources[:, used], moved, matrix[used], self._target_sizes[sources[:, :1]]))

    def scale_target(self, residual: Residual, target: Target) -> None:
        axes, sizes = residual.target.axes, target.sizes
        for weight in (weight for model in residual.models for weight in model.weights):
            places, own_sizes, means = self._by_target(weight.read, weight.columns, axes, sizes, target.means)
            self._origin[places[places >= 0]] = (means * target.constant.get(weight, 0))[places >= 0]
            self._take_target(places, own_sizes)
        for multiplier in residual.multipliers:
            places, own_sizes = self._by_target(multiplier.read, (), axes, sizes)
            if multiplier.is_logarithm:
                self._origin[places[places >= 0]] = multiplier.power * np.log(own_sizes[places >= 0])
            else:
                self._take_target(places, own_sizes**multiplier.power)

    def scale_gain(self, gain: Gain, moments: columns.Moments) -> None:
        """The next weight is centred for its starting value, so it may move the offset only by about a deviation."""
        shares = np.where(moments.deviation > 0, 1 / np.hypot(1, moments.offset), 1)
        places, shares = self._by_target(gain.read, (), gain.columns.axes, shares)
        self._units[places[places >= 0]] = shares[places >= 0]
        self._is_relative[places[places >= 0]] = True

    def _take_target(self, places: Array, sizes: Array) -> None:
        is_new = (places >= 0) & ~self._has_target[places]
        self._target_sizes[places[is_new]], self._has_target[places[is_new]] = sizes[is_new], True

    def _by_target(self, read: Expr, own: Sequence[Loop], axes: Sequence[Loop], *values: Array) -> list[Array]:
        """The read's places [rows, its own columns], and at each the values that are given for the target's axes."""
        rows = rows_of(read, own)
        shared = [axis for axis in axes if ex.index(axis.index) in rows]
        places = self._places.grid(read, [*_led_by(shared, rows), *own])
        lengths, others = list(map(self._places.length, axes)), [n for n, a in enumerate(axes) if a not in shared]
        pooled = [value.reshape(lengths).mean(tuple(others)).reshape(-1, 1) for value in values]
        places = places.reshape(len(pooled[0]), places.size // len(pooled[0]))
        width = math.prod(map(self._places.length, own))
        return [part.reshape(-1, width) for part in np.broadcast_arrays(places, *pooled)]

    def compare_centres(self, residual: Residual, target: Target) -> None:
        """Across labels, (x - centre) ** 2 varies as x times the centres' differences. So those are like weights of x,
        and only the centres' mean is of the size of x."""
        assert residual.compared_over is not None
        weight, *others = (weight for model in residual.models for weight in model.weights)
        read, label, axes = weight.read, ex.index(residual.compared_over), residual.target.axes
        if others or not weight.is_bias or label not in read.args or label.data in {axis.index for axis in axes}:
            return
        places, sizes = self._by_target(read, (), axes, target.sizes)
        span = self._point.spans[read.data.name]
        if (places < 0).any() or self._is_pinned[places].any() or self._has_target[places].any():
            return
        order = np.argsort(
            self._places.along(read.data.name, read.args.index(label))[places[:, 0] - span.start], kind="stable"
        )
        count = self._point.patterns[read.data.name].shape[read.args.index(label)]
        places, sizes = (own[order].reshape(count, -1).T for own in (places, sizes))
        units = 1 / np.sqrt(sizes**2 + self._ridge[places].max())
        self._take_target(places, units)
        self._shears.append(Shear(places, places[:, None], np.full((count, 1), 1 / count), (sizes - units)[:, :1]))


def _led_by(loops: Sequence[Loop], rows: Sequence[Expr]) -> list[Loop | Expr]:
    """The rows, with those that these loops run along first."""
    return [*loops, *(row for row in rows if row not in [ex.index(loop.index) for loop in loops])]
