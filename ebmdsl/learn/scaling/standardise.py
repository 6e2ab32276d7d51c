"""Computes the change of variables that standardises a model's data; the package's docstring explains the idea.

It finds the linear models (`forms.py`), measures their columns and targets (`measure.py`), and hands the ill-scaled
ones to `builder.py`. For `(w * x + b - y) ** 2`, with x near 1000 ± 10 and y near 290 ± 5, a step of 1 then moves w by
5 / 10, with a matching move of b, and b starts at 290. If the data is well scaled already, the result is the identity.
"""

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
from ebmdsl.learn.scaling.builder import Scaling, ScalingBuilder, TargetMoments
from ebmdsl.learn.scaling.forms import LinearForms, LinearModel, Residual, Weight
from ebmdsl.learn.scaling.indexing import EntryIndexer
from ebmdsl.runtime.parameters import ParameterValues

# Of each set of sparse features, at most this many are centred like dense columns.
_MAX_DENSE_FEATURES = 32


class Standardiser:
    """Measures the data once, on construction. `scaling` then gives changes of variables for it."""

    def __init__(
        self,
        graph: Graph,
        loss: Formula,
        data: Corpus,
        point: ParameterValues,
        indexer: EntryIndexer,
        frozen: Collection[str],
    ) -> None:
        self._point, self._indexer = point, indexer
        self._is_soft = any(query.beta < math.inf for query in loss.queries)  # whether the loss has a soft minimum
        self._features = measure.feature_moments(graph.schema, data)
        dense = {name: ids for name, moments in self._features.items() if len(ids := _dense_features(moments))}
        self._forms = forms = LinearForms(graph, loss, frozen, dense)
        wanted = [
            *(part for model in forms.models for part in model.design),
            *(residual.target for residual in forms.residuals),
        ]
        wanted += [gain.columns for gain in forms.gains]
        sampled = measure.sampled_columns(wanted, data, point.dtype, loss.span)
        # Each matrix's values, [rows, columns].
        self._columns = {key: columns.imputed(values) for key, values in sampled.items()}
        # The matrices to standardise: those with a column whose size is far from 1, or whose mean is far from 0.
        self._ill_scaled = {
            key for key, values in self._columns.items() if columns.Moments.of(values).is_ill_scaled.any()
        }
        self._ill_scaled |= {
            residual.target
            for residual in forms.residuals
            if residual.depends_on_start and residual.target in self._columns
        }
        for key in self._ill_scaled:
            values = columns.without_padding(self._columns[key]) if key.is_padded else self._columns[key]
            self._columns[key] = columns.within_range(values, point.dtype)

    def scaling(self, penalty: Penalty, equalises_curvature: bool = False, is_pinned: Array | None = None) -> Scaling:
        """The change of variables for the parameters, under this regularizer.

        By default each coordinate's unit is about how far its parameter may have to move. That suits starting values,
        and adaptive rules such as Adam. With `equalises_curvature`, all squared residuals get the same curvature
        instead, whatever the sizes of their targets. An entry that `is_pinned` depends on its own coordinate alone.
        """
        if not (self._ill_scaled or self._features):
            return Scaling()
        builder = ScalingBuilder(self._point, self._indexer, penalty.ridge, is_pinned)
        for weight in self._forms.feature_weights:
            if weight.features in self._features:
                builder.scale_features(weight, self._features[weight.features])
        # The size that all weighted residuals are brought to. Under a soft minimum, energies have a unit already.
        squares = [
            (residual.square_coefficient, target.sizes.max())
            for residual, target in self._targets
            if residual.square_coefficient
        ]
        common = (
            1 if self._is_soft else max((size * math.sqrt(coefficient) for coefficient, size in squares), default=1)
        )
        for residual, target in self._targets:
            if residual.compared_over:
                builder.compare_centres(residual, target)
            if equalises_curvature and residual.square_coefficient:
                target = dataclasses.replace(
                    target, sizes=np.full_like(target.sizes, common / residual.square_coefficient**0.5)
                )
            builder.scale_target(residual, target)
        for model in self._forms.models:
            if not self._ill_scaled.isdisjoint(model.design):
                builder.scale_weights(model, self._designs(model))
        for gain in self._forms.gains:
            if gain.columns in self._ill_scaled:
                builder.scale_gain(gain, columns.Moments.of(self._columns[gain.columns]))
        return builder.result()

    @functools.cached_property
    def _targets(self) -> list[tuple[Residual, TargetMoments]]:
        """Each residual with the moments of its target; empty if no target is ill scaled."""
        residuals = [residual for residual in self._forms.residuals if residual.target in self._columns]
        if self._ill_scaled.isdisjoint(residual.target for residual in residuals):
            return []
        return [(residual, self._target(residual)) for residual in residuals]

    def _target(self, residual: Residual) -> TargetMoments:
        moments = columns.Moments.of(self._columns[residual.target])
        weights_for_one, error = self._weights_for_one(residual.models)
        # The part of the mean that the models cannot absorb adds to the target's spread.
        sizes = moments.size(np.hypot(moments.deviation, moments.mean * error))
        sizes = np.where(
            sizes > 30 * np.finfo(self._point.dtype).eps * np.abs(moments.mean), sizes, np.abs(moments.mean)
        )
        is_scaled = (moments.is_ill_scaled | residual.depends_on_start) & (sizes > 0)
        sizes = np.where(is_scaled, sizes.clip(residual.min_size), 1)
        return TargetMoments(np.where(is_scaled, moments.mean, 0), sizes, weights_for_one)

    def _designs(self, model: LinearModel) -> Array:
        """The model's design matrices, as an array [matrices, rows, columns]."""
        count = math.prod(map(self._indexer.length, model.output_loops))
        parts = [self._columns[part] for part in model.design]
        return np.concatenate([part.reshape(len(part), count, -1) for part in parts], axis=2).swapaxes(0, 1)

    def _weights_for_one(self, models: Sequence[LinearModel]) -> tuple[dict[Weight, Array], float]:
        """The values of some weights at which the sum of these models is nearest to 1, and the root mean square error.

        Usually that is a bias of 1. A multiple of these values then absorbs the target's mean.
        """
        best: dict[frozenset[Expr], tuple[float, dict[Weight, Array]]] = {}
        for model in models:
            if all(factor.kind == "bool" for factor in model.factors) and model.design[0] in self._columns:
                ends = np.cumsum([math.prod(map(self._indexer.length, weight.columns)) for weight in model.weights])
                values, error = columns.nearest_constant(self._designs(model)[:, :, : ends[-1]].reshape(-1, ends[-1]))
                if error < best.get(model.factors, (1 / columns.MAX_OFFSET,))[0]:
                    best[model.factors] = error, dict(zip(model.weights, np.split(values, ends[:-1]), strict=True))
        # Prefer a model without guards. Failing that, use the best model of each branch.
        chosen = [best[frozenset()]] if frozenset() in best else list(best.values())
        weights = {weight: values for _, found in chosen for weight, values in found.items()}
        return weights, max((error for error, _ in chosen), default=1.0)


def _dense_features(moments: measure.FeatureMoments) -> Array:
    """The ids of the features that lie far from 0 in nearly all rows, and so need centring.

    Constant ones, which can centre the others, come first.
    """
    mean_squares, squared_means = moments.squares / moments.rows, (moments.sums / moments.rows) ** 2
    spreads = mean_squares / np.maximum(squared_means, 1e-300) - 1  # the variance, relative to the mean's square
    far = np.flatnonzero((moments.counts > 0) & (spreads < columns.MAX_OFFSET**-2))
    return far[np.argsort(spreads[far], kind="stable")][:_MAX_DENSE_FEATURES] if spreads[far].any() else far[:0]
