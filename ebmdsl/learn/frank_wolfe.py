"""Block-coordinate Frank-Wolfe for structured SVMs (Lacoste-Julien et al.), with cached planes and pairwise steps.

A minibatch's hinge loss is a maximum of planes, which are affine functions of the parameters. Loss-augmented inference
finds the highest plane at a point. The dual variables are a convex combination, or mixture, of planes for each
minibatch, and the parameters minimise the L2 regularizer plus all the mixtures. Each step depends on the one before, so
the planes stay on the host.

This is the optimiser "bcfw". It works on rescaled parameters: the *unit* of an entry is how far that moves for a step
of 1.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.errors import UsageError
from ebmdsl.learn.minibatches import GradientOracle, Minibatch
from ebmdsl.learn.scaling.coordinates import Coordinates
from ebmdsl.learn.state import Resumable, State, require
from ebmdsl.runtime.sparse_updates import Indices

TOLERANCE = 1e-3  # the default duality gap to stop at, relative to the objective
# The cache holds about this many numbers in all, and at most this many planes for a minibatch.
_PLANE_NUMBERS, _MAX_PLANES = 1 << 25, 12
_CACHED_PASSES = 10  # passes over the cached planes after each pass with inference
# The least L2 coefficient of a rescaled entry, which a proximal term makes up. The dual converges slowly where a
# coefficient is much weaker than this on standardised data.
_MIN_L2 = 1e-3


class _PlaneMixture:
    """One minibatch's dual variables. Plane n is `offsets[n] + slopes[n] @ point[indices]`, and has `weights[n]`.

    It starts as the plane 0, since a hinge is never negative.
    """

    def __init__(self) -> None:
        self.indices: Indices = np.zeros(0, np.int64)
        self.slopes, self.offsets, self.weights = np.zeros((1, 0)), np.zeros(1), np.ones(1)

    def state(self) -> list[Array | None]:
        return [None if isinstance(self.indices, slice) else self.indices, self.slopes, self.offsets, self.weights]

    def restore(self, state: Sequence[Any], point: Array) -> None:
        self.indices = slice(None) if state[0] is None else state[0]
        self.slopes, self.offsets, self.weights = (np.array(array, np.float64) for array in state[1:])
        require(self.values(point).shape == self.offsets.shape == self.weights.shape == (len(self.slopes),))

    def values(self, point: Array) -> Array:
        """The value of each plane at the point."""
        return np.asarray(self.offsets + self.slopes @ point[self.indices])

    def add(self, indices: Indices, slope: Array, offset: float, max_numbers: int) -> None:
        """Adds a plane with the weight 0, and drops the others that have no weight."""
        used = np.flatnonzero(self.weights)
        used = used[np.argsort(-self.weights[used], kind="stable")]
        slopes, offsets, weights = self.slopes[used], self.offsets[used], self.weights[used]
        # If the cache is full, merge the two planes with the least weight into their weighted mean.
        if len(used) >= max(2, min(_MAX_PLANES, max_numbers // max(len(slope), 1))):
            fractions = weights[-2:] / weights[-2:].sum()
            slopes[-2], offsets[-2], weights[-2] = fractions @ slopes[-2:], fractions @ offsets[-2:], weights[-2:].sum()
            slopes, offsets, weights = slopes[:-1], offsets[:-1], weights[:-1]
        if isinstance(indices, slice):
            self.slopes = np.vstack([slopes if slopes.size else np.zeros((len(weights), len(slope))), slope])
            self.indices = indices
        else:
            assert not isinstance(self.indices, slice)
            union = np.union1d(self.indices, indices)
            self.slopes = np.zeros((len(weights) + 1, len(union)))
            self.slopes[:-1, np.searchsorted(union, self.indices)] = slopes
            self.slopes[-1, np.searchsorted(union, indices)], self.indices = slope, union
        self.offsets, self.weights = np.append(offsets, offset), np.append(weights, 0)

    def pairwise_step(self, point: Array, inverse_curvature: Array) -> float:
        """Moves weight from the lowest plane in use to the highest, and updates `point` to match.

        Returns the duality gap over the cached planes before the step.
        """
        values = self.values(point)
        best, worst = values.argmax(), np.where(self.weights > 0, values, np.inf).argmin()
        gap = float(values[best] - self.weights @ values)
        if values[best] > values[worst]:
            change = self.slopes[best] - self.slopes[worst]
            move = change * inverse_curvature[self.indices]
            amount = min(self.weights[worst], (values[best] - values[worst]) / max(float(change @ move), 1e-300))
            self.weights[best] += amount
            self.weights[worst] -= amount
            point[self.indices] -= amount * move
        return gap


def _on_host(indices: Indices) -> Indices:
    return indices if isinstance(indices, slice) else to_host(indices)


class Minimiser(Resumable):
    """Minimises a hinge loss plus an L2 regularizer through the dual. Iterating over it runs the epochs.

    The dual needs a positive L2 coefficient on every entry. So an entry with none, such as a bias, or with one that is
    weak for the scale of its data, also gets a proximal term that pulls it towards its value in the last epoch.

    Args:
        oracle: Gives the gradients of the loss without the regularizer.
        minibatches: The blocks of the dual.
        scale: Multiplies the weighted sum of the losses.
        l2: The regularizer's coefficient for each entry.
        losses: Maps the parameters to each sample's term of the objective.
        tolerance: The duality gap to stop at, relative to the objective.
        random: Orders the blocks.
        coordinates: The change of variables in which it works (see `scaling/coordinates.py`). Its off-diagonal parts,
            the shears, need dense gradients, and may move no entry that has an L2 coefficient.
    """

    KEPT = ("_point", "_centre", "_gaps", "best", "best_objective", "gap", "epochs")
    STORED_AS: ClassVar = {"best_objective": "least"}

    def __init__(
        self,
        oracle: GradientOracle,
        minibatches: Sequence[Minibatch],
        scale: float,
        l2: Array,
        losses: Callable[[Array], Array],
        tolerance: float,
        random: np.random.Generator,
        coordinates: Coordinates,
    ) -> None:
        self._oracle, self._minibatches, self._scale, self._losses = oracle, minibatches, scale, losses
        self._l2, self._tolerance, self._random = to_host(l2), tolerance, random
        is_free = np.zeros(len(l2), bool)
        is_free[_on_host(oracle.free)] = True
        self._coordinates, units = coordinates, np.ones(1) if coordinates.units is None else coordinates.units
        self._l2 = self._l2 * units**2
        total_l2 = np.maximum(self._l2, _MIN_L2 * (units != 1))
        total_l2[self._l2 == 0] = np.median(total_l2[is_free & (self._l2 > 0)])
        self._is_proximal = is_proximal = is_free & (self._l2 < total_l2)
        self._proximal_l2 = (total_l2 - self._l2)[is_proximal]
        self._inverse_curvature = np.where(is_free, 0.5 / total_l2, 0)
        self._point = np.where(is_free, 0.0, to_host(oracle.point.flat)).astype(np.float64)
        # The point that the proximal terms pull towards, and each minibatch's duality gap.
        self._centre, self._gaps = np.zeros(int(is_proximal.sum())), np.ones(len(minibatches))
        self._mixtures = [_PlaneMixture() for _ in minibatches]
        self.best, self.best_objective, self.gap, self.epochs = oracle.point.flat, np.inf, np.inf, 0

    def state(self) -> State:
        return super().state() | {"mixtures": [mixture.state() for mixture in self._mixtures]}

    def restore(self, state: State) -> None:
        super().restore(state)
        for mixture, stored in zip(self._mixtures, state["mixtures"], strict=True):
            mixture.restore(stored, self._point)

    def __iter__(self) -> Iterator[tuple[Array, float, float]]:
        """After each epoch: the best point so far, its objective, and the duality gap."""
        while not self.epochs or self.gap > self._tolerance * self.best_objective:
            if self.epochs:
                self._recentre()
            self._sync_oracle(slice(None))
            self._find_planes()
            self._use_cached_planes()
            self._sync_oracle(slice(None))
            self._update_gap()
            self.epochs += 1
            yield self.best, self.best_objective, self.gap

    def _recentre(self) -> None:
        """Moves the centre of the proximal terms to the present point, and the point to the new minimum."""
        is_proximal = self._is_proximal
        drift = self._point[is_proximal] - self._centre
        self._centre = self._point[is_proximal]
        self._point[is_proximal] += drift * (2 * self._proximal_l2 * self._inverse_curvature[is_proximal])

    def _sync_oracle(self, indices: Indices) -> None:
        """Copies these entries of the point to the oracle's parameters."""
        parameters, indices = self._oracle.point, slice(None) if self._coordinates.shears else indices
        device_indices = indices if isinstance(indices, slice) else sent_to(parameters.flat, indices)
        values = self._coordinates.restricted_to(indices).apply(self._point[indices])
        parameters.put(device_indices, sent_to(parameters.flat, values))

    def _find_planes(self) -> None:
        """One pass over the minibatches with a large gap, with inference where the cache does not suffice."""
        point, inverse_curvature, gaps = self._point, self._inverse_curvature, self._gaps
        for number in self._random.permutation(np.flatnonzero(gaps > 0.1 * gaps.mean())).tolist():
            mixture = self._mixtures[number]
            # Run inference only if the cached planes explain less than half of this minibatch's gap.
            if mixture.pairwise_step(point, inverse_curvature) < 0.5 * gaps[number]:
                self._sync_oracle(mixture.indices)
                value, indices, slope = self._oracle.gradient(self._minibatches[number], self._scale)
                offset = value - float(slope @ self._oracle.point.flat[indices].astype(np.float64))
                slope = self._coordinates.restricted_to(indices).apply_transpose(to_host(slope))
                mixture.add(_on_host(indices), slope, offset, _PLANE_NUMBERS // len(self._mixtures))
                mixture.pairwise_step(point, inverse_curvature)
            self._sync_oracle(mixture.indices)

    def _use_cached_planes(self) -> None:
        """Passes of pairwise steps with no inference, over the minibatches that have several planes."""
        point, inverse_curvature = self._point, self._inverse_curvature
        waiting = [mixture for mixture in self._mixtures if len(mixture.weights) > 1]
        for _ in range(_CACHED_PASSES):
            order = (waiting[number] for number in self._random.permutation(len(waiting)))
            waiting = [
                mixture
                for mixture in order
                if mixture.pairwise_step(point, inverse_curvature) > 0 or np.count_nonzero(mixture.weights) > 1
            ]

    def _update_gap(self) -> None:
        """Evaluates the primal objective on all the data, and updates the best point and the duality gaps."""
        point, flat, proximal = self._point, self._oracle.point.flat, self._point[self._is_proximal]
        losses = self._losses(flat)
        if losses.min() < -1e-3 * np.abs(losses).mean() - 1e-5 * self._scale:
            raise UsageError("bcfw needs a loss that is never negative, and this one is for some sample; use adam")
        lower = np.array([mixture.weights @ mixture.values(point) for mixture in self._mixtures])
        self._gaps = np.maximum([losses[minibatch.samples].sum() for minibatch in self._minibatches] - lower, 0)
        penalty = float(self._l2 @ point**2)
        if (objective := float(losses.sum()) + penalty) < self.best_objective:
            self.best, self.best_objective = flat.copy(), objective
        # The proximal terms are no part of the objective, so the gradient that they balance counts towards the gap.
        residual_gradient = 2 * self._proximal_l2 * (proximal - self._centre)
        proximal_gap = np.abs(residual_gradient) @ np.maximum(np.abs(proximal), 1)
        self.gap = float(max(self.best_objective - penalty - lower.sum(), 0) + proximal_gap)
