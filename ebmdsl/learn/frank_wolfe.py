"""Block-coordinate Frank-Wolfe, after Lacoste-Julien et al., with cached planes and pairwise steps.

A minibatch's loss is a maximum of planes in the parameters, and inference finds the highest one at a point. The dual
holds a mixture of planes for each minibatch, and the parameters minimise the regularizer plus all the mixtures.
Each step needs the one before, so the planes stay on the host.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.errors import UsageError
from ebmdsl.learn.minibatches import Minibatch, Walker
from ebmdsl.learn.scaling.coordinates import Coordinates
from ebmdsl.learn.state import Resumable, State, require
from ebmdsl.runtime.moving import Places

TOLERANCE = 1e-3
_PLANE_NUMBERS, _MOST_PLANES = 1 << 25, 12
_CACHED_PASSES = 10
# Of a rescaled entry. The dual is slow where a coefficient is much weaker than this on standardised data.
_LEAST_STIFFNESS = 1e-3


class _Mixture:
    """It starts as the plane 0, since a hinge is never negative."""

    def __init__(self) -> None:
        self.places: Places = np.zeros(0, np.int64)
        self.slopes, self.heights, self.shares = np.zeros((1, 0)), np.zeros(1), np.ones(1)

    def state(self) -> list[Array | None]:
        return [None if isinstance(self.places, slice) else self.places, self.slopes, self.heights, self.shares]

    def restore(self, state: Sequence[Any], point: Array) -> None:
        self.places = slice(None) if state[0] is None else state[0]
        self.slopes, self.heights, self.shares = (np.array(own, np.float64) for own in state[1:])
        require(self.values(point).shape == self.heights.shape == self.shares.shape == (len(self.slopes),))

    def values(self, point: Array) -> Array:
        return np.asarray(self.heights + self.slopes @ point[self.places])

    def add(self, places: Places, slope: Array, height: float, most_numbers: int) -> None:
        used = np.flatnonzero(self.shares)
        used = used[np.argsort(-self.shares[used], kind="stable")]
        slopes, heights, shares = self.slopes[used], self.heights[used], self.shares[used]
        if len(used) >= max(2, min(_MOST_PLANES, most_numbers // max(len(slope), 1))):  # a mixture is a plane too
            weights = shares[-2:] / shares[-2:].sum()
            slopes[-2], heights[-2], shares[-2] = weights @ slopes[-2:], weights @ heights[-2:], shares[-2:].sum()
            slopes, heights, shares = slopes[:-1], heights[:-1], shares[:-1]
        if isinstance(places, slice):
            self.slopes = np.vstack([slopes if slopes.size else np.zeros((len(shares), len(slope))), slope])
            self.places = places
        else:
            assert not isinstance(self.places, slice)
            union = np.union1d(self.places, places)
            self.slopes = np.zeros((len(shares) + 1, len(union)))
            self.slopes[:-1, np.searchsorted(union, self.places)] = slopes
            self.slopes[-1, np.searchsorted(union, places)], self.places = slope, union
        self.heights, self.shares = np.append(heights, height), np.append(shares, 0)

    def improve(self, point: Array, softness: Array) -> float:
        """Moves weight from the lowest plane in use to the highest. Returns the gap that the planes showed."""
        values = self.values(point)
        best, worst = values.argmax(), np.where(self.shares > 0, values, np.inf).argmin()
        gap = float(values[best] - self.shares @ values)
        if values[best] > values[worst]:
            change = self.slopes[best] - self.slopes[worst]
            move = change * softness[self.places]
            amount = min(self.shares[worst], (values[best] - values[worst]) / max(float(change @ move), 1e-300))
            self.shares[best] += amount
            self.shares[worst] -= amount
            point[self.places] -= amount * move
        return gap


def _on_host(places: Places) -> Places:
    return places if isinstance(places, slice) else to_host(places)


class Minimiser(Resumable):
    """An entry with no coefficient, such as a bias, is pulled towards its last value: the proximal point method. So is
    one whose coefficient is weak for the size of its column. The planes and the point are in `coordinates`."""

    KEPT = ("_point", "_centre", "_gaps", "best", "least", "gap", "epochs")

    def __init__(
        self,
        walker: Walker,
        minibatches: Sequence[Minibatch],
        scale: float,
        squares: Array,
        losses: Callable[[Array], Array],
        tolerance: float,
        random: np.random.Generator,
        coordinates: Coordinates,
    ) -> None:
        """`squares` are the regularizer's coefficients, and `losses` gives each sample's share of the objective.

        No entry with a coefficient is the target of a shear, and there are shears only if gradients are dense.
        """
        self._walker, self._minibatches, self._scale, self._losses = walker, minibatches, scale, losses
        self._squares, self._tolerance, self._random = to_host(squares), tolerance, random
        is_free = np.zeros(len(squares), bool)
        is_free[_on_host(walker.free)] = True
        self._coordinates, units = coordinates, np.ones(1) if coordinates.units is None else coordinates.units
        self._squares = self._squares * units**2
        stiffness = np.maximum(self._squares, _LEAST_STIFFNESS * (units != 1))
        stiffness[self._squares == 0] = np.median(stiffness[is_free & (self._squares > 0)])
        self._is_loose = is_loose = is_free & (self._squares < stiffness)
        self._pull, self._softness = (stiffness - self._squares)[is_loose], np.where(is_free, 0.5 / stiffness, 0)
        self._point = np.where(is_free, 0.0, to_host(walker.point.flat)).astype(np.float64)
        self._centre, self._gaps = np.zeros(int(is_loose.sum())), np.ones(len(minibatches))
        self._mixtures = [_Mixture() for _ in minibatches]
        self.best, self.least, self.gap, self.epochs = walker.point.flat, np.inf, np.inf, 0

    def state(self) -> State:
        return super().state() | {"mixtures": [mixture.state() for mixture in self._mixtures]}

    def restore(self, state: State) -> None:
        super().restore(state)
        for mixture, own in zip(self._mixtures, state["mixtures"], strict=True):
            mixture.restore(own, self._point)

    def __iter__(self) -> Iterator[tuple[Array, float, float]]:
        """After each epoch: the best point so far, its objective, and the duality gap."""
        while not self.epochs or self.gap > self._tolerance * self.least:
            if self.epochs:
                drift = self._point[self._is_loose] - self._centre
                self._centre = self._point[self._is_loose]
                self._point[self._is_loose] += drift * (2 * self._pull * self._softness[self._is_loose])
            self._put(slice(None))
            self._find_planes()
            self._use_cached_planes()
            self._put(slice(None))
            self._measure()
            self.epochs += 1
            yield self.best, self.least, self.gap

    def _put(self, places: Places) -> None:
        moving, places = self._walker.point, slice(None) if self._coordinates.shears else places
        placed = places if isinstance(places, slice) else sent_to(moving.flat, places)
        moving.put(placed, sent_to(moving.flat, self._coordinates.at(places).step(self._point[places])))

    def _find_planes(self) -> None:
        point, softness, gaps = self._point, self._softness, self._gaps
        for number in self._random.permutation(np.flatnonzero(gaps > 0.1 * gaps.mean())).tolist():
            mixture = self._mixtures[number]
            if mixture.improve(point, softness) < 0.5 * gaps[number]:  # the cached planes explain too little
                self._put(mixture.places)
                value, places, slope = self._walker.gradient(self._minibatches[number], self._scale)
                height = value - float(slope @ self._walker.point.flat[places].astype(np.float64))
                slope = self._coordinates.at(places).slope(to_host(slope))
                mixture.add(_on_host(places), slope, height, _PLANE_NUMBERS // len(self._mixtures))
                mixture.improve(point, softness)
            self._put(mixture.places)

    def _use_cached_planes(self) -> None:
        point, softness = self._point, self._softness
        waiting = [mixture for mixture in self._mixtures if len(mixture.shares) > 1]
        for _ in range(_CACHED_PASSES):
            order = (waiting[number] for number in self._random.permutation(len(waiting)))
            waiting = [own for own in order if own.improve(point, softness) > 0 or np.count_nonzero(own.shares) > 1]

    def _measure(self) -> None:
        point, flat, loose = self._point, self._walker.point.flat, self._point[self._is_loose]
        losses = self._losses(flat)
        if losses.min() < -1e-3 * np.abs(losses).mean() - 1e-5 * self._scale:
            raise UsageError("bcfw needs a loss that is never negative, and this one is for some sample; use adam")
        lower = np.array([mixture.shares @ mixture.values(point) for mixture in self._mixtures])
        self._gaps = np.maximum([losses[minibatch.samples].sum() for minibatch in self._minibatches] - lower, 0)
        penalty = float(self._squares @ point**2)
        if (objective := float(losses.sum()) + penalty) < self.least:
            self.best, self.least = flat.copy(), objective
        pull = 2 * self._pull * (loose - self._centre)  # the slope left along the loose entries
        self.gap = float(max(self.least - penalty - lower.sum(), 0) + np.abs(pull) @ np.maximum(np.abs(loose), 1))
