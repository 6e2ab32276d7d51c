"""Preconditioners for L-BFGS, from the structure of the parameters and the gradients of the run.

A run uses up to three in turn. At first, weights of sparse features are scaled by their first gradient, so that
frequent features take shorter steps. After a few steps that is *refined*: dense weights are partly *whitened*, which is
to say decorrelated, and so are the weights of frequent features (`fisher.py`). And when the run seems to have
converged, the curvature is measured by finite differences.
"""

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

# Each preconditioner is a power of an estimate of the curvature. Exact whitening would take the power -0.5. But inputs
# are correlated, and steps so uneven stray into directions that only the regularizer corrects. These mild powers take
# the fewest iterations. The knee is the multiple of the median gradient at which a feature's steps start to shorten.
# The floor is added to the eigenvalues, after they are divided by their mean.
_FEATURE_POWER, _FEATURE_KNEE = -0.18, 3
_WHITENING_POWER, _WHITENING_FLOOR = -0.17, 0.005
# Whitening waits for enough steps to give more rows than there are columns, within these bounds.
_MIN_STEPS, _MAX_STEPS, _MAX_COLUMNS = 8, 10, 512
_STEPS_BEFORE_SAMPLING = 8  # single samples' gradients say little of the curvature until the model fits them roughly
# The length of a finite difference, relative to the point; and the least curvature that float32 can precondition.
_DIFFERENCE_STEP, _MIN_CURVATURE = 1e-3, 1e-20
# The full Hessian costs an evaluation for each entry. It is measured for up to this many entries: the first number as a
# rule, and the second where the data needed rescaling.
_FEW_ENTRIES, _MAX_SCALED_ENTRIES = 12, 256

# Maps a step from the present point to the change in the gradient. Both are on the host.
GradientChange = Callable[[Array], Array]


@dataclass(frozen=True)
class Preconditioner:
    """A change of variables: a step u of L-BFGS moves the point by P u, so its first inverse Hessian is P P^T.

    P multiplies each entry by `diagonal`; or else multiplies the entries at `indices` [rows, n] by `matrix` [n, n] and
    leaves the rest. With neither it is the identity.
    """

    diagonal: Array | None = None
    indices: Array | None = None
    matrix: Array | None = None

    def step(self, u: Array) -> Array:
        """P u: the change in the point for the step u."""
        return self._apply(u, self.matrix)

    def gradient(self, gradient: Array) -> Array:
        """P^T g: the gradient with respect to u, by the chain rule."""
        return self._apply(gradient, None if self.matrix is None else self.matrix.T)

    def _apply(self, vector: Array, matrix: Array | None) -> Array:
        if matrix is None:
            return vector if self.diagonal is None else as_array(vector * self.diagonal)
        result = vector.copy()
        result[self.indices] = vector[self.indices] @ matrix
        return result

    def state(self) -> State:
        """What `ParameterStructure.restored_preconditioner` rebuilds it from."""
        return {"units": self.diagonal, "mixing": self.matrix, "indices": self.indices}


@dataclass(frozen=True)
class ParameterStructure:
    """How the entries of the optimiser's vector are grouped: by parameter, by feature and by label."""

    sizes: Sequence[int] = ()  # the number of entries of each parameter
    features: Array | None = None  # for each entry, the id of the feature that it weighs, or -1
    by_label: Array | None = None  # [labels, columns]: the indices of the dense weights
    is_small: bool = False  # whether the full Hessian is cheap enough to measure
    # Measures single samples at a point, given a rough estimate of each entry's curvature.
    from_samples: Callable[[Array, Array], Preconditioner | None] | None = None

    @staticmethod
    def of(schema: Schema, point: ParameterValues, frozen: Sequence[str], is_scaled: bool) -> "ParameterStructure":
        """The structure of the parameters that are not frozen. `is_scaled` says that the data needed rescaling."""
        names = {field.name for field in schema.fields if field.kind == "features"}
        domains = {domain.name: len(domain.values) for domain in schema.domains if domain.values is not None}
        labels = next((domains.get(str(field.values), field.values) for field in schema.discrete), None)
        # Below, `tables` collects the blocks of `by_label`, and `count` is the number of feature ids given out so far.
        sizes: list[int] = []
        features, tables, count = [], [], 0
        for parameter in schema.parameters:
            if parameter.name in frozen:
                continue
            pattern, size = point.patterns[parameter.name], len(point.spans[parameter.name])
            axis = next((axis for axis, extent in enumerate(parameter.shape) if extent in names), None)
            if axis is None:
                features.append(np.full(size, -1))
                if size and pattern.keys is None and labels in parameter.shape:
                    indices = np.moveaxis(np.arange(size).reshape(pattern.shape), parameter.shape.index(labels), 0)
                    tables.append(sum(sizes) + indices.reshape(len(indices), -1))
            else:
                keys = np.arange(size) if pattern.keys is None else pattern.keys
                features.append(count + keys // math.prod(pattern.shape[axis + 1 :]) % max(pattern.shape[axis], 1))
                count += pattern.shape[axis]
            sizes.append(size)
        is_small = sum(sizes) <= (_MAX_SCALED_ENTRIES if is_scaled else _FEW_ENTRIES)
        if count:
            return ParameterStructure(sizes, np.concatenate(features), None, is_small)
        by_label = np.hstack(tables) if tables else np.zeros((0, 0))
        rows, columns = by_label.shape
        return ParameterStructure(
            sizes, None, by_label if 1 < columns <= min(_MAX_COLUMNS, rows * _MAX_STEPS) else None, is_small
        )

    def initial_preconditioner(self, gradient: Array) -> Preconditioner:
        """A diagonal that shortens the steps of frequent features. A feature's gradient stands in for its count."""
        if self.features is None:
            return Preconditioner()
        magnitudes, is_feature = np.abs(to_host(gradient)), self.features >= 0
        magnitudes[is_feature] = np.bincount(self.features + 1, magnitudes)[self.features + 1][is_feature]
        if not len(nonzero := magnitudes[is_feature & (magnitudes > 0)]):
            return Preconditioner()
        return Preconditioner(
            sent_to(gradient, (1 + magnitudes / (_FEATURE_KNEE * _median(nonzero))) ** _FEATURE_POWER)
        )

    @property
    def steps_before_refining(self) -> int | None:
        """How many steps `refined_preconditioner` waits for; None if it has nothing to offer."""
        if self.from_samples or self.by_label is None:
            return _STEPS_BEFORE_SAMPLING if self.from_samples else None
        return max(_MIN_STEPS, math.ceil(self.by_label.shape[1] / len(self.by_label)))

    def refined_preconditioner(
        self, point: Array, steps: Array, changes: Array, first: Preconditioner
    ) -> Preconditioner | None:
        """A better one than the `first`, if any, given the steps in its coordinates and their changes of gradient."""
        if not self.from_samples:
            return self._whitening_preconditioner(steps, changes)
        # The diagonal of the sum of y y^T / s.y, which is the Hessian's part along the steps if they are conjugate.
        curvatures = np.zeros_like(point)
        with np.errstate(all="ignore"):
            for step, change in zip(steps, changes, strict=True):
                curvatures += np.square(change) / (step @ change)
            curvatures /= 1 if first.diagonal is None else np.square(first.diagonal)
        return self.from_samples(point, curvatures) if np.isfinite(curvatures).all() else None

    def _whitening_preconditioner(self, steps: Array, changes: Array) -> Preconditioner:
        """Partly decorrelates the dense weights, given some steps and their changes of gradient, each [pairs, entries].

        Correlated inputs make the changes of gradient correlated, in the same way for every label. So the rows of all
        labels are pooled to estimate one covariance matrix.
        """
        assert self.by_label is not None
        steps, rows = (to_host(array).astype(np.float64) for array in (steps, changes))
        rows /= np.sqrt((steps * rows).sum(1))[:, None]
        rows = rows[:, self.by_label].reshape(-1, self.by_label.shape[1])
        if not (np.isfinite(rows).all() and rows.any()):
            return Preconditioner()
        values, vectors = np.linalg.eigh(rows.T @ rows)
        matrix = (vectors * (np.maximum(values, 0) / values.mean() + _WHITENING_FLOOR) ** _WHITENING_POWER) @ vectors.T
        matrix /= _median(np.diag(matrix))
        return Preconditioner(None, sent_to(changes, self.by_label), sent_to(changes, matrix.astype(changes.dtype)))

    def measured_preconditioner(
        self, change: GradientChange, point: Array, gradient: Array, last: Preconditioner
    ) -> tuple[Preconditioner, float]:
        """A preconditioner that makes the measured curvature 1, and the decrease that a Newton step predicts.

        With few entries it measures the full Hessian. Otherwise it measures one curvature for each parameter, along
        that parameter's part of the gradient. `last` is the preconditioner in use.
        """
        if self.is_small and gradient.any():
            return _newton_preconditioner(change, point, to_host(gradient), last)
        diagonal, predicted = np.ones(len(point), point.dtype), 0.0
        for start, stop in itertools.pairwise([0, *itertools.accumulate(self.sizes)]):
            block, direction = slice(start, stop), np.zeros(len(point), point.dtype)
            if norm := float(np.linalg.norm(gradient[block].astype(np.float64))):
                direction[block] = to_host(gradient[block]) / -norm
                length = _DIFFERENCE_STEP * max(float(np.linalg.norm(point[block])), 1)
                if (
                    curvature := abs(float(change(length * direction)[block] @ direction[block])) / length
                ) > _MIN_CURVATURE:
                    diagonal[block], predicted = curvature**-0.5, predicted + norm**2 / (2 * curvature)
        return Preconditioner(sent_to(point, diagonal)), predicted

    def restored_preconditioner(self, state: State, vector: Array) -> Preconditioner:
        """The inverse of `Preconditioner.state`, for vectors with the length, dtype and device of `vector`."""
        if state["mixing"] is None:
            return Preconditioner(None if state["units"] is None else like(vector, state["units"]))
        implied = np.arange(len(vector))[None] if len(state["mixing"]) == len(vector) else self.by_label
        indices = np.array(state.get("indices", implied))  # an older checkpoint lacks them
        require(indices.dtype == np.int64 and indices.ndim == 2 and ((indices >= 0) & (indices < len(vector))).all())
        fresh = sent_to(vector, np.zeros((indices.shape[1],) * 2, vector.dtype))
        return Preconditioner(None, sent_to(vector, indices), like(fresh, state["mixing"]))


def _newton_preconditioner(
    change: GradientChange, point: Array, gradient: Array, last: Preconditioner
) -> tuple[Preconditioner, float]:
    """The inverse square root of the Hessian, by finite differences; and the decrease that a Newton step predicts.

    The differences follow the axes of the last such preconditioner, if any, so that each restart resolves more of an
    ill-conditioned Hessian.
    """
    count, eps = len(point), float(np.finfo(point.dtype).eps)
    if last.matrix is not None and len(last.matrix) == count:
        basis = to_host(last.matrix).astype(np.float64)
    else:
        basis = np.diag(np.maximum(np.abs(to_host(point)), 1)).astype(np.float64)
    hessian = np.array([basis @ change(_DIFFERENCE_STEP * direction) for direction in basis]) / _DIFFERENCE_STEP
    scales = np.sqrt(np.abs(np.diag(hessian)))
    if not (np.isfinite(hessian).all() and scales.any()):
        return last, 0
    scales = np.where(scales > 0, scales, scales.max())
    curvatures, directions = np.linalg.eigh((hessian + hessian.T) / (2 * np.outer(scales, scales)))
    # Smaller curvatures are rounding error.
    curvatures = np.maximum(np.abs(curvatures), eps / _DIFFERENCE_STEP * np.abs(curvatures).max())
    root = (basis / scales) @ directions / np.sqrt(curvatures)
    axes, lengths, _ = np.linalg.svd(root)
    matrix = ((axes * lengths) @ axes.T).astype(point.dtype)
    predicted = float(np.sum((gradient @ root) ** 2)) / 2
    return Preconditioner(None, sent_to(point, np.arange(count)[None]), sent_to(point, matrix)), predicted


def _median(values: Array) -> float:
    """The upper median. `np.median` would import `numpy.ma`, which takes as long as a few iterations."""
    return float(np.partition(values, len(values) // 2)[len(values) // 2])
