"""From the model's linear forms and the data's columns to coordinates for all the parameters."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Formula, Graph
from ebmdsl.learn.corpus import Corpus
from ebmdsl.learn.penalty import Penalty
from ebmdsl.learn.scaling import columns, measure
from ebmdsl.learn.scaling.builder import Builder, Scaling, Target
from ebmdsl.learn.scaling.forms import Forms, LinearModel, Residual, Weight
from ebmdsl.learn.scaling.places import Places
from ebmdsl.runtime.parameters import ParameterValues

# Of each set of features, at most so many are centred like dense columns.
_MOST_DENSE_FEATURES = 32


class Standardiser:
    """Measures the data once, and gives scalings for it."""

    def __init__(
        self, graph: Graph, loss: Formula, data: Corpus, point: ParameterValues, places: Places, frozen: Collection[str]
    ) -> None:
        self._point, self._places = point, places
        self._is_soft = any(query.beta < math.inf for query in loss.queries)
        self._features = measure.feature_moments(graph.schema, data)
        dense = {name: ids for name, own in self._features.items() if len(ids := _dense_features(own))}
        self._forms = forms = Forms(graph, loss, frozen, dense)
        wanted = [*(part for model in forms.models for part in model.design), *(own.target for own in forms.residuals)]
        wanted += [own.columns for own in forms.gains]
        sampled = measure.sampled_columns(wanted, data, point.dtype, loss.span)
        self._columns = {key: columns.filled(own) for key, own in sampled.items()}
        self._awkward = {key for key, own in self._columns.items() if columns.Moments.of(own).is_awkward.any()}
        self._awkward |= {own.target for own in forms.residuals if own.is_sensitive and own.target in self._columns}
        for key in self._awkward:
            values = columns.without_padding(self._columns[key]) if key.is_padded else self._columns[key]
            self._columns[key] = columns.within_range(values, point.dtype)

    def scaling(self, penalty: Penalty, evens_curvature: bool = False, is_pinned: Array | None = None) -> Scaling:
        """A unit is how far a parameter may have to go. That suits starting values, and rules such as Adam's.

        With `evens_curvature`, the units of squared residuals make them curve alike instead, whatever their targets'
        sizes. An entry that `is_pinned` moves with its own coordinate alone.
        """
        if not (self._awkward or self._features):
            return Scaling()
        builder = Builder(self._point, self._places, penalty.ridge, is_pinned)
        for weight in self._forms.feature_weights:
            if weight.features in self._features:
                builder.scale_features(weight, self._features[weight.features])
        # Under a soft minimum, energies have a unit already.
        squares = [(own.stiffness, target.sizes.max()) for own, target in self._targets if own.stiffness]
        common = 1 if self._is_soft else max((size * math.sqrt(stiffness) for stiffness, size in squares), default=1)
        for residual, target in self._targets:
            if residual.compared_over:
                builder.compare_centres(residual, target)
            if evens_curvature and residual.stiffness:
                target = dataclasses.replace(target, sizes=np.full_like(target.sizes, common / residual.stiffness**0.5))
            builder.scale_target(residual, target)
        for model in self._forms.models:
            if not self._awkward.isdisjoint(model.design):
                builder.scale_weights(model, self._designs(model))
        for gain in self._forms.gains:
            if gain.columns in self._awkward:
                builder.scale_gain(gain, columns.Moments.of(self._columns[gain.columns]))
        return builder.result()

    @functools.cached_property
    def _targets(self) -> list[tuple[Residual, Target]]:
        """There are none unless one is awkward."""
        residuals = [own for own in self._forms.residuals if own.target in self._columns]
        if self._awkward.isdisjoint(own.target for own in residuals):
            return []
        return [(own, self._target(own)) for own in residuals]

    def _target(self, residual: Residual) -> Target:
        moments, (constant, misfit) = (
            columns.Moments.of(self._columns[residual.target]),
            self._constant(residual.models),
        )
        sizes = moments.size(np.hypot(moments.deviation, moments.mean * misfit))
        sizes = np.where(
            sizes > 30 * np.finfo(self._point.dtype).eps * np.abs(moments.mean), sizes, np.abs(moments.mean)
        )
        is_scaled = (moments.is_awkward | residual.is_sensitive) & (sizes > 0)
        sizes = np.where(is_scaled, sizes.clip(residual.least_size), 1)
        return Target(np.where(is_scaled, moments.mean, 0), sizes, constant)

    def _designs(self, model: LinearModel) -> Array:
        """[separate designs, rows, columns]"""
        count = math.prod(map(self._places.length, model.separate))
        parts = [self._columns[part] for part in model.design]
        return np.concatenate([own.reshape(len(own), count, -1) for own in parts], axis=2).swapaxes(0, 1)

    def _constant(self, models: Sequence[LinearModel]) -> tuple[dict[Weight, Array], float]:
        """The values of some weights at which the sum of these models is nearest to 1, and how far off it is."""
        best: dict[frozenset[Expr], tuple[float, dict[Weight, Array]]] = {}
        for model in models:
            if all(factor.kind == "bool" for factor in model.factors) and model.design[0] in self._columns:
                ends = np.cumsum([math.prod(map(self._places.length, own.columns)) for own in model.weights])
                values, misfit = columns.nearest_constant(self._designs(model)[:, :, : ends[-1]].reshape(-1, ends[-1]))
                if misfit < best.get(model.factors, (1 / columns.MOST_OFFSET,))[0]:
                    best[model.factors] = misfit, dict(zip(model.weights, np.split(values, ends[:-1]), strict=True))
        # Without one that always counts, each branch of a guard takes its turn.
        chosen = [best[frozenset()]] if frozenset() in best else list(best.values())
        weights = {weight: values for _, own in chosen for weight, values in own.items()}
        return weights, max((misfit for misfit, _ in chosen), default=1.0)


def _dense_features(moments: measure.FeatureMoments) -> Array:
    """Those that lie far from 0 in nearly all rows. Constant ones, which can centre the others, come first."""
    mean_squares, squared_means = moments.squares / moments.rows, (moments.sums / moments.rows) ** 2
    spreads = mean_squares / np.maximum(squared_means, 1e-300) - 1  # the variance, relative to the mean's square
    far = np.flatnonzero((moments.counts > 0) & (spreads < columns.MOST_OFFSET**-2))
    return far[np.argsort(spreads[far], kind="stable")][:_MOST_DENSE_FEATURES] if spreads[far].any() else far[:0]
