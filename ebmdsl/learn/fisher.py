"""A preconditioner for L-BFGS on sparse features, from the empirical Fisher matrix of the most curved entries.

A few weights, those of frequent features, curve far more than the rest, and are nearly collinear: a word's feature is
the sum of its bigrams'. No diagonal scaling mends that. The mean outer product of single samples' gradients, the
empirical Fisher matrix, estimates the Hessian on those entries, and its Cholesky factor decorrelates them.

Single samples' gradients are affordable only from generated C, so other models go without this. Samples are chosen by
their numbers, so that the result does not depend on how the data is cut into shards.
"""

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.learn.conditioning import Preconditioner
from ebmdsl.learn.corpus import Corpus
from ebmdsl.learn.kernels.native import sample_gradients
from ebmdsl.learn.minibatches import GradientOracle, has_native_oracle
from ebmdsl.learn.scaling.coordinates import Coordinates
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Prepared

MIN_SAMPLES = 2000  # fewer would give too small a matrix to repay its cost
_CHOOSING_SAMPLES = 1000  # about this many choose the entries
# The matrix has at most this many rows, and is estimated from this many samples for each. It takes about twice the cube
# of its size in multiplications, which may be this many for each term in a gradient on all the data.
_MAX_SIZE, _SAMPLES_PER_ROW, _WORK_RATIO = 1500, 3, 60
# Directions that curve less than this many times the last chosen entry are left alone, like the entries not chosen.
_DAMPING = 3


@dataclass(frozen=True)
class _Sums:
    """Over some samples' gradients: their weight, their number, their entries other than 0, and two moments."""

    weight: float
    samples: int
    nonzeros: int
    squares: Array  # for every entry
    products: Array  # for each pair of the chosen entries

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))


def fisher_preconditioner(
    data: Corpus,
    objective: Objective,
    point: ParameterValues,
    frozen: Sequence[str],
    coordinates: Coordinates,
    l2: Array | None,
) -> Preconditioner | None:
    """The preconditioner at `point`, for vectors of the free entries in these coordinates. None if there is none.

    `l2` has the regularizer's coefficient for each entry, if that is known.
    """
    job = functools.partial(_add_up, dataclasses.replace(objective, regularizer=None), point, frozen, coordinates)

    def measure(samples: int, chosen: Array) -> _Sums | None:
        replies = data.run_job(functools.partial(job, min(samples / data.count, 1), chosen))
        sums = functools.reduce(_Sums.__add__, parts) if (parts := [part for part in replies if part]) else None
        return sums if sums and sums.weight and np.isfinite(sums.products).all() else None

    if not (first := measure(_CHOOSING_SAMPLES, np.zeros(0, np.int64))):
        return None
    affordable = (_WORK_RATIO / 2 * data.count * first.nonzeros / first.samples) ** (1 / 3)
    size = int(min(affordable, _MAX_SIZE, data.count / _SAMPLES_PER_ROW, np.count_nonzero(first.squares) / 4))
    chosen = np.sort(np.argpartition(first.squares, -size)[-size:])
    if size < 2 or not (sums := measure(_SAMPLES_PER_ROW * size, chosen)):
        return None
    curvatures = sums.products.astype(np.float64) / sums.weight
    units = np.ones(1) if coordinates.units is None else coordinates.units[chosen]
    decay = np.zeros(size) if l2 is None else 2 * l2[chosen] * units**2
    floor = _DAMPING * float(first.squares[chosen].min()) / first.weight
    curvatures[np.diag_indices(size)] += decay + floor
    try:
        root = np.linalg.cholesky(curvatures / (floor + decay.min()))
    except np.linalg.LinAlgError:  # the rounding of the products outweighs the floor
        return None
    before = np.zeros(size, np.int64)  # how many frozen entries come before each
    for name in frozen:
        before += len(point.spans[name]) * (chosen >= point.spans[name].stop)
    return Preconditioner(None, (chosen - before)[None], _inverse_of_lower(root.astype(point.dtype)))


def _add_up(
    objective: Objective,
    point: ParameterValues,
    frozen: Sequence[str],
    coordinates: Coordinates,
    share: float,
    chosen: Array,
    shards: Iterable[Prepared],
    threads: int,
) -> _Sums | None:
    """A job that measures an evenly spaced `share` of the samples. None if it has none, or no generated C."""
    total = None
    for shard in shards:
        numbers = shard.batch.data.numbers
        samples = np.flatnonzero(np.floor((numbers + 1) * share) > np.floor(numbers * share))
        if not (len(samples) and has_native_oracle(shard, objective.loss, point)):
            continue
        oracle = GradientOracle(objective, point, frozen, is_sparse=False, shard=shard)
        if oracle.native:
            weights = shard.batch.data.weight_of_each[samples].astype(np.float64)
            nonzeros, squares, rows = sample_gradients(oracle, coordinates, samples, np.sqrt(weights), chosen)
            sums = _Sums(float(weights.sum()), len(samples), nonzeros, squares, rows.T @ rows)
            total = total + sums if total else sums
    return total


def _inverse_of_lower(matrix: Array) -> Array:
    """The inverse of a lower triangular matrix, by halves. NumPy's general inverse takes several times as long."""
    if (half := len(matrix) // 2) < 32:
        return np.tril(np.linalg.inv(matrix))
    inverse = np.zeros_like(matrix)
    inverse[:half, :half] = _inverse_of_lower(matrix[:half, :half])
    inverse[half:, half:] = _inverse_of_lower(matrix[half:, half:])
    inverse[half:, :half] = -(inverse[half:, half:] @ matrix[half:, :half] @ inverse[:half, :half])
    return inverse
