"""Block-coordinate Frank-Wolfe for structured SVMs (Lacoste-Julien et al.), with cached planes and pairwise steps.

A *block* is a minibatch, usually of one sample. Its hinge loss is a maximum of *planes*, which are affine functions of
the parameters, and loss-augmented inference finds the highest plane at a point. The dual variables are weights on each
block's planes (`planes.py`), and the parameters minimise the L2 regularizer plus the weighted planes.

This is the optimiser "bcfw". An epoch runs inference on the blocks with a large duality gap, makes many passes over the
cached planes alone, and evaluates the objective. Each step depends on the one before, so the planes stay on the host.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.learn.corpus import Corpus
from ebmdsl.learn.kernels.native import NativePlanes
from ebmdsl.learn.minibatches import GradientOracle, Minibatches
from ebmdsl.learn.planes import MAX_PLANES, NO_FLOOR, Planes, ReferencePlanes, StoredPlanes
from ebmdsl.learn.scaling.coordinates import Coordinates
from ebmdsl.learn.state import Resumable, State, like, require
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.sparse_updates import Indices

TOLERANCE = 1e-3  # the default duality gap to stop at, relative to the objective
# The cached planes have about this many entries other than 0 in all, and a block holds at least this many planes.
_CACHE_ENTRIES, _MIN_PLANES = 1 << 27, 4
_IDLE_EPOCHS = 1  # a plane without weight stays in the cache for this many more epochs
# Inference skips a block whose gap is below this fraction of the mean, and ignores a plane that would add less to it.
_NEGLIGIBLE_GAP = 0.1
# The passes over the cached planes end when they have cut the gap to this fraction, or have visited each block this
# many times on average. Every so many passes, the blocks that had settled are visited again.
_GAP_REDUCTION, _MAX_VISITS, _PASSES_BETWEEN_REVIEWS = 0.3, 20, 20
# The least L2 coefficient of a rescaled entry, which a proximal term makes up. The dual converges slowly where a
# coefficient is much weaker than this on standardised data.
_MIN_L2 = 1e-3
# A proximal term also multiplies every coefficient by this, and the dual's steps grow as much. Far more is unstable,
# since the centre moves after each pass, long before the dual has followed.
_STIFFENING = 10
_MEASURED_SAMPLES = 8


def plane_entries(data: Corpus, objective: Objective, start: ParameterValues, free: Indices) -> float:
    """About how many entries of one sample's plane are not 0, from a few samples with the `free` entries at 0."""
    chosen = np.arange(0, data.count, math.ceil(data.count / _MEASURED_SAMPLES))
    origin = start.vector()
    origin[free] = 0
    slopes = (samples.evaluate(objective, start.at(origin), 1)[1] for samples in data.subsets(list(chosen[:, None])))
    return max(sum(int(np.count_nonzero(to_host(slope))) for slope in slopes) / len(chosen), 1)


def affordable_blocks(samples: int, entries: float, length: int) -> int:
    """The most blocks whose planes fit in the cache, if a sample's have so many `entries` out of `length`."""
    budget = _CACHE_ENTRIES // _MIN_PLANES
    return samples if samples * entries <= budget else budget // length


class Minimiser(Resumable):
    """Minimises a hinge loss plus an L2 regularizer through the dual. Iterating over it runs the epochs.

    The dual needs a positive L2 coefficient on every entry, and converges slowly where that is small. So each entry
    also gets a proximal term that pulls it towards a recent value, the *centre*. An entry is *weak* if it has no
    coefficient of its own, such as a bias, or one that is slight for the scale of its data. The *point* is scaled so
    that the two terms together have the curvature 1.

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
        entries: The result of `plane_entries`.
        is_never_negative: Whether the loss is sure to be at least 0. Only then is 0 one of each block's planes.
    """

    CHECKPOINTED = ("_centre", "_gaps", "best", "best_objective", "gap", "epochs")
    CHECKPOINT_KEYS: ClassVar = {"best_objective": "least"}

    def __init__(
        self,
        oracle: GradientOracle,
        minibatches: Minibatches,
        scale: float,
        l2: Array,
        losses: Callable[[Array], Array],
        tolerance: float,
        random: np.random.Generator,
        coordinates: Coordinates,
        entries: float,
        is_never_negative: bool,
    ) -> None:
        self._oracle, self._minibatches, self._scale, self._losses = oracle, minibatches, scale, losses
        self._tolerance, self._random, self._coordinates = tolerance, random, coordinates
        length, blocks, self._dtype = len(l2), len(minibatches), oracle.point.dtype
        self._is_free = is_free = np.zeros(length, bool)
        is_free[_on_host(oracle.free)] = True
        units = np.ones(1) if coordinates.units is None else coordinates.units
        l2 = to_host(l2).astype(np.float64) * units**2
        total_l2 = np.maximum(_STIFFENING * l2, _MIN_L2 * (units != 1))
        total_l2[l2 == 0] = np.median(total_l2[is_free & (l2 > 0)])
        self._factors = np.sqrt(0.5 / total_l2) * is_free  # from the point to the coordinates
        self._proximal_share = (1 - l2 / total_l2) * is_free  # the proximal term's part of each entry's curvature
        self._weak = np.flatnonzero(is_free & (_STIFFENING * l2 < total_l2))
        frozen = to_host(oracle.point.flat)[~is_free].astype(np.float64) / np.broadcast_to(units, length)[~is_free]
        self._frozen_penalty = float(l2[~is_free] @ frozen**2)
        affordable = _CACHE_ENTRIES / min(entries * len(minibatches.samples), blocks * length)
        kind = NativePlanes if oracle.point.kernels.host.name == "c" else ReferencePlanes
        self._planes: Planes = kind(blocks, length, int(np.clip(affordable, _MIN_PLANES, MAX_PLANES)), self._dtype)
        if not is_never_negative:
            self._planes.load(StoredPlanes.initial(blocks, self._dtype, NO_FLOOR))
        self._native_search = None
        if oracle.native and isinstance(self._planes, NativePlanes):
            self._native_search = self._planes.searcher(oracle, minibatches, scale, coordinates, self._factors)
        self._visits_to_recentre = int(length / entries)  # fewer would cost less than it does
        self._drift = np.empty(length)  # workspace
        self._centre, self._gaps = np.zeros(length), np.ones(blocks)
        self.best, self.best_objective, self.gap, self.epochs = oracle.point.flat, np.inf, np.inf, 0

    def state(self) -> State:
        return super().state() | {"point": self._planes.point, "planes": vars(self._planes.store())}

    def restore(self, state: State) -> None:
        point, is_older = self._planes.point, "mixtures" in state
        super().restore(state | {"_centre": self._centre} if is_older else state)
        if is_older:  # it has the point and the slopes without the factors, and other proximal terms
            stored = _planes_of_mixtures(state["mixtures"], self._factors, self._dtype)
            np.divide(like(point, state["_point"]), self._factors, out=point, where=self._is_free)
        else:
            stored, point[:] = StoredPlanes(**state["planes"]), like(point, state["point"])
        stored.check(len(self._minibatches), len(point), self._dtype)
        self._planes.load(stored)
        if is_older:
            weighted = stored.slopes * stored.weights.repeat(np.diff(stored.starts))
            pull = point + np.bincount(stored.entries, weighted, len(point))
            np.divide(pull, self._proximal_share, out=self._centre, where=self._is_free)

    def __iter__(self) -> Iterator[tuple[Array, float, float]]:
        """After each epoch: the best parameters so far, their objective, and the duality gap."""
        while not self.epochs or self.gap > self._tolerance * abs(self.best_objective):
            self._update_parameters(slice(None))
            self._find_planes()
            self._use_cached_planes()
            self._update_parameters(slice(None))
            self._update_gap()
            self.epochs += 1
            yield self.best, self.best_objective, self.gap

    def _update_parameters(self, entries: Indices) -> None:
        """Sets the oracle's parameters from the point, of which only these entries have moved."""
        parameters = self._oracle.point
        if isinstance(entries, slice) or self._coordinates.shears or not self._oracle.is_sparse:
            entries = _on_host(self._oracle.free)
        else:
            entries = entries[self._is_free[entries]]
        values = self._coordinates.restricted_to(entries).apply(self._factors[entries] * self._planes.point[entries])
        placed = entries if isinstance(entries, slice) else sent_to(parameters.flat, entries)
        parameters.put(placed, sent_to(parameters.flat, values))

    def _find_planes(self) -> None:
        """Runs inference on each block with a large gap, and steps towards the plane that it finds."""
        negligible = _NEGLIGIBLE_GAP * float(self._gaps.mean()) if self.epochs else 0
        blocks = self._random.permutation(np.flatnonzero(self._gaps > negligible))
        while len(blocks := blocks[self._native_search(blocks, negligible) :] if self._native_search else blocks):
            block, blocks = int(blocks[0]), blocks[1:]
            value, indices, gradient = self._oracle.gradient(self._minibatches[block], self._scale)
            indices = _on_host(indices)
            slope = self._coordinates.restricted_to(indices).apply_transpose(to_host(gradient)) * self._factors[indices]
            places = np.flatnonzero(slope)
            entries = places if isinstance(indices, slice) else indices[places]
            if len(moved := self._planes.offer(block, entries, slope[places], value, negligible)):
                self._update_parameters(moved)

    def _use_cached_planes(self) -> None:
        """Passes of pairwise steps with no inference. Most of them skip the blocks that have settled on one plane."""
        everything = blocks = np.arange(len(self._minibatches))
        goal = _GAP_REDUCTION * min(float(self._gaps.sum()), self.gap) if self.epochs else None
        visits = passes = next_recentring = 0
        while visits < _MAX_VISITS * len(everything):
            if visits >= next_recentring:
                self._recentre()
                next_recentring = visits + self._visits_to_recentre
            blocks = self._random.permutation(blocks)
            gaps = self._planes.improve(blocks)
            gap, visits, passes = float(gaps[gaps > 0].sum()), visits + len(blocks), passes + 1
            goal = _GAP_REDUCTION * gap if goal is None else goal
            is_reached = gap <= goal and gap + self._proximal_gap() <= goal
            if is_reached and len(blocks) == len(everything):
                return
            blocks = blocks[gaps >= 0]
            if is_reached or passes % _PASSES_BETWEEN_REVIEWS == 0 or not len(blocks):
                blocks = everything

    def _recentre(self) -> None:
        """Moves the centre of the proximal terms to the present point, and the point to the new minimum."""
        point = self._planes.point
        drift = np.subtract(point, self._centre, out=self._drift)
        self._centre[:] = point
        point += np.multiply(drift, self._proximal_share, out=drift)

    def _proximal_gap(self) -> float:
        """The proximal terms are no part of the objective, so the gradient that they balance counts towards the gap.

        The bound that the L2 coefficients give is of no use for the weak entries, which get an estimate.
        """
        point, weak = self._planes.point, self._weak
        gradient = np.subtract(point, self._centre, out=self._drift)
        gradient *= self._proximal_share
        estimate = np.abs(gradient[weak]) @ np.maximum(np.abs(point[weak]), 1 / self._factors[weak])
        gradient[weak] = 0
        return float(_STIFFENING / 2 * (gradient @ gradient) + estimate)

    def _update_gap(self) -> None:
        """Evaluates the primal objective on all the data, and updates the best parameters and the duality gaps."""
        point, flat, minibatches = self._planes.point, self._oracle.point.flat, self._minibatches
        losses = self._losses(flat)
        lower = self._planes.prune(_IDLE_EPOCHS)
        self._gaps = np.maximum(np.add.reduceat(losses[minibatches.samples], minibatches.starts[:-1]) - lower, 0)
        penalty = float(point @ point - self._proximal_share @ point**2) / 2 + self._frozen_penalty
        if (objective := float(losses.sum()) + penalty) < self.best_objective:
            self.best, self.best_objective = flat.copy(), objective
        self.gap = float(max(self.best_objective - penalty - lower.sum(), 0) + self._proximal_gap())


def _on_host(indices: Indices) -> Indices:
    return indices if isinstance(indices, slice) else to_host(indices)


def _planes_of_mixtures(mixtures: Sequence[Sequence[Any]], factors: Array, dtype: np.dtype[Any]) -> StoredPlanes:
    """The planes in an older checkpoint, which has each block's entries, slopes, offsets and weights."""
    counts, entries, slopes, offsets, weights = [], [], [], [], []
    for indices, rows, block_offsets, block_weights in mixtures:
        indices = np.arange(len(factors)) if indices is None else indices
        require(rows.shape == (len(block_offsets), len(indices)))
        counts.append(1 + len(rows))
        entries += [indices[:0], *([indices] * len(rows))]
        slopes += [np.zeros(0), *(rows * factors[indices])]
        offsets += [0.0, *block_offsets]
        weights += [0.0, *block_weights]
    starts, idle = ops.starts(np.array(list(map(len, entries)))), np.zeros(len(offsets), np.int64)
    flat = np.concatenate(entries), np.concatenate(slopes).astype(dtype)
    return StoredPlanes(np.array(counts, np.int64), starts, idle, np.array(offsets), np.array(weights), *flat)
