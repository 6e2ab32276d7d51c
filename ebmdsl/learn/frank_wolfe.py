"""Block-coordinate Frank-Wolfe, after Lacoste-Julien et al., with cached planes and pairwise steps.

A minibatch's loss is a maximum of planes in the parameters, and inference finds the highest one at a point. The dual
holds a mixture of planes for each minibatch, and the parameters minimise the regularizer plus all the mixtures.
Each step needs the one before, so the planes stay on the host.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ebmdsl.errors import UsageError
from ebmdsl.kernels.arrays import sent_to, to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.learn.minibatches import Minibatch, Walker
from ebmdsl.runtime.moving import Places

TOLERANCE = 1e-3
_PLANE_NUMBERS, _MOST_PLANES = 1 << 25, 12
_CACHED_PASSES = 10


class _Mixture:
    """It starts as the plane 0, since a hinge is never negative."""

    def __init__(self) -> None:
        self.places: Places = np.zeros(0, np.int64)
        self.slopes, self.heights, self.shares = np.zeros((1, 0)), np.zeros(1), np.ones(1)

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


def minimise(
    walker: Walker,
    minibatches: Sequence[Minibatch],
    scale: float,
    squares: Array,
    losses: Callable[[Array], Array],
    tolerance: float,
    random: np.random.Generator,
) -> Iterator[tuple[Array, float, float]]:
    """After each epoch: the best point so far, its objective, and the duality gap.

    `squares` are the regularizer's coefficients, and `losses` gives each sample's share of the objective. An entry
    without a coefficient, such as a bias, is pulled towards its last value instead: the proximal point method.
    """
    flat, squares = walker.point.flat, to_host(squares)

    def put(places: Places) -> None:
        walker.point.put(places if isinstance(places, slice) else sent_to(flat, places), sent_to(flat, point[places]))

    is_free = np.zeros(len(squares), bool)
    is_free[_on_host(walker.free)] = True
    is_loose = is_free & (squares == 0)
    stiffness = np.where(is_loose, np.median(squares[is_free & ~is_loose]), squares).astype(np.float64)
    softness = np.where(is_free, 0.5 / stiffness, 0)
    point, centre = np.where(is_free, 0.0, to_host(flat)).astype(np.float64), np.zeros(int(is_loose.sum()))
    mixtures, most_numbers = [_Mixture() for _ in minibatches], _PLANE_NUMBERS // len(minibatches)
    gaps, best, least = np.ones(len(mixtures)), flat, np.inf
    put(slice(None))
    while True:
        enough = 0.1 * gaps.mean()
        for number in random.permutation(np.flatnonzero(gaps > enough)).tolist():
            mixture = mixtures[number]
            if mixture.improve(point, softness) < 0.5 * gaps[number]:  # the cached planes explain too little
                put(mixture.places)
                value, places, slope = walker.gradient(minibatches[number], scale)
                height = value - float(slope @ flat[places].astype(np.float64))
                mixture.add(_on_host(places), to_host(slope), height, most_numbers)
                mixture.improve(point, softness)
            put(mixture.places)
        waiting = [mixture for mixture in mixtures if len(mixture.shares) > 1]
        for _ in range(_CACHED_PASSES):
            order = (waiting[number] for number in random.permutation(len(waiting)))
            waiting = [own for own in order if own.improve(point, softness) > 0 or np.count_nonzero(own.shares) > 1]
        put(slice(None))
        own_losses = losses(flat)
        if own_losses.min() < -1e-3 * np.abs(own_losses).mean() - 1e-5 * scale:
            raise UsageError("bcfw needs a loss that is never negative, and this one is for some sample; use adam")
        lower = np.array([mixture.shares @ mixture.values(point) for mixture in mixtures])
        gaps = np.maximum([own_losses[minibatch.samples].sum() for minibatch in minibatches] - lower, 0)
        penalty, drift = float(squares @ point**2), point[is_loose] - centre
        if (objective := float(own_losses.sum()) + penalty) < least:
            best, least = flat.copy(), objective
        pull = 2 * stiffness[is_loose] * drift  # the slope that is left along the loose entries
        gap = max(least - penalty - lower.sum(), 0) + float(np.abs(pull) @ np.maximum(np.abs(point[is_loose]), 1))
        yield best, least, gap
        if gap <= tolerance * least:
            return
        centre = point[is_loose].copy()
        point[is_loose] += drift
        put(np.flatnonzero(is_loose))
