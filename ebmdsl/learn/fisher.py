"""A preconditioner for L-BFGS on sparse features, from the empirical Fisher matrix of the most curved entries.

A few weights, those of frequent features, curve far more than the rest, and are nearly collinear: a word's feature is
the sum of its bigrams'. No diagonal scaling mends that. The mean outer product of single samples' gradients, the
empirical Fisher matrix, estimates the Hessian on those entries, and its Cholesky factor decorrelates them.

Single samples' gradients are affordable only from generated C, so other models go without this. Samples are chosen by
their numbers, so that the result does not depend on how the data is cut into shards.
"""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import run_shares
from ebmdsl.data.batch import Batch
from ebmdsl.inference.plan import Plan
from ebmdsl.learn.conditioning import Preconditioner
from ebmdsl.learn.corpus import Corpus
from ebmdsl.learn.kernels.native import SampleGradients
from ebmdsl.learn.minibatches import GradientOracle, native_data_of
from ebmdsl.learn.scaling.coordinates import Coordinates
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Prepared

MIN_SAMPLES = 2000  # fewer would give too small a matrix to repay its cost
_CHOOSING_SAMPLES = 500  # about this many help to choose the entries
_SAMPLES_A_THREAD = 750  # each thread has a copy of the parameters and of the matrix, which fewer would not repay
# The matrix has at most this many rows, and is estimated from this many samples for each. Its cost grows as the cube
# of its size, which may be this many times the entries of all samples' gradients.
_MAX_SIZE, _SAMPLES_PER_ROW, _WORK_RATIO = 1500, 2, 100
# Directions that curve less than this many times the median chosen entry are left alone, like the entries not chosen.
_DAMPING = 2


@dataclass(frozen=True)
class _Sums:
    """Sums over some samples' gradients."""

    weight: float
    samples: int
    products: Array  # of each pair of the chosen entries; or before any are chosen, of each entry with itself
    nonzeros: int = 0  # the entries other than 0, which are counted before any are chosen

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def fisher_preconditioner(
    data: Corpus,
    objective: Objective,
    point: ParameterValues,
    frozen: Sequence[str],
    coordinates: Coordinates,
    l2: Array | None,
    rough: Array,
) -> Preconditioner | None:
    """The preconditioner at `point`, for vectors of the free entries in these coordinates. None if there is none.

    `l2` has the regularizer's coefficient for each entry, if that is known. `rough` estimates each entry's
    curvature from the steps so far, up to a factor, and is 0 for those that are frozen.
    """
    job = functools.partial(_add_up, dataclasses.replace(objective, regularizer=None), point, frozen, coordinates)

    def measure(samples: int, chosen: Array | None) -> _Sums | None:
        replies = data.run_job(functools.partial(job, min(samples / data.count, 1), chosen))
        sums = functools.reduce(_Sums.__add__, parts) if (parts := [part for part in replies if part]) else None
        return sums if sums and sums.weight and np.isfinite(sums.products).all() else None

    if not (first := measure(_CHOOSING_SAMPLES, None)):
        return None
    affordable = (_WORK_RATIO * data.count * first.nonzeros / first.samples) ** (1 / 3)
    seen = np.count_nonzero(first.products)
    size = int(min(affordable, _MAX_SIZE, data.count / _SAMPLES_PER_ROW, seen / 4))
    if size < 2 or not (sums := measure(_SAMPLES_PER_ROW * size, chosen := _largest(size, first.products, rough))):
        return None
    curvatures = sums.products / sums.weight
    units = np.ones(1) if coordinates.units is None else coordinates.units[chosen]
    decay = np.zeros(size) if l2 is None else 2 * l2[chosen] * units**2
    if not (floor := _DAMPING * float(np.sort(curvatures.diagonal())[size // 2])):
        return None
    curvatures[np.diag_indices(size)] += decay + floor
    try:
        matrix = _inverse_cholesky(curvatures / (floor + float(decay.min())))
    except np.linalg.LinAlgError:  # the rounding of the products outweighs the floor
        return None
    before = np.zeros(size, np.int64)  # how many frozen entries come before each
    for name in frozen:
        before += len(point.spans[name]) * (chosen >= point.spans[name].stop)
    return Preconditioner(None, (chosen - before)[None], matrix)


def _largest(count: int, *estimates: Array) -> Array:
    """The sorted indices of the entries that curve most, by several noisy estimates that each have their own scale."""
    scores = np.zeros_like(estimates[0])
    for estimate in estimates:
        roots = np.sqrt(estimate)
        if threshold := np.sort(roots)[-count]:  # `np.partition` is slower where most values are equal
            scores += roots / threshold
    candidates = np.flatnonzero(scores >= 1)  # among them are each estimate's own largest
    return np.sort(candidates[np.argsort(scores[candidates], kind="stable")[-count:]])


def _add_up(
    objective: Objective,
    point: ParameterValues,
    frozen: Sequence[str],
    coordinates: Coordinates,
    share: float,
    chosen: Array | None,
    shards: Iterable[Prepared],
    threads: int,
) -> _Sums | None:
    """A job that measures an evenly spaced `share` of the samples. None if it has none, or no generated C."""

    def measure(plan: Plan, whole: Batch, samples: Sequence[int]) -> _Sums | None:
        batch = whole[np.array(samples)]  # an oracle prepares its whole batch
        oracle = GradientOracle(objective, point, frozen, False, native_data=(plan, batch))
        if not oracle.native:
            return None
        weights = batch.data.weight_of_each.astype(np.float64)
        gradients = SampleGradients(oracle, coordinates, np.sqrt(weights))
        if chosen is None:
            return _Sums(float(weights.sum()), len(samples), *gradients.squares())
        rows = gradients.at(chosen)
        return _Sums(float(weights.sum()), len(samples), rows.T @ rows)

    total = None
    for shard in shards:
        numbers = shard.batch.data.numbers
        samples = np.flatnonzero(np.floor((numbers + 1) * share) > np.floor(numbers * share)).tolist()
        if samples and (found := native_data_of(shard, objective.loss, point)):
            shares = min(threads, math.ceil(len(samples) / _SAMPLES_A_THREAD))
            for sums in filter(None, run_shares(functools.partial(measure, *found), samples, shares)):
                total = total + sums if total else sums
    return total


def _inverse_cholesky(matrix: Array) -> Array:
    """The inverse of the lower Cholesky factor, by halves. NumPy's own routines take several times as long."""
    if (half := len(matrix) // 2) < 32:
        return np.tril(np.linalg.inv(np.linalg.cholesky(matrix)))
    inverse = np.zeros_like(matrix)
    inverse[:half, :half] = first = _inverse_cholesky(matrix[:half, :half])
    below = matrix[half:, :half] @ first.T
    inverse[half:, half:] = second = _inverse_cholesky(matrix[half:, half:] - below @ below.T)
    inverse[half:, :half] = -(second @ below @ first)
    return inverse
