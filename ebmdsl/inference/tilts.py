"""The derivative of the marginals along a direction, for any structure whose inference is exact.

A *tilt* is a set of energies that is added to a problem's own, and a *direction* has a number for each entry of a tilt.
The marginals are the gradient of the soft minimum, and its Hessian is symmetric. So the gradient of `sum(direction *
marginals)` for the tables is also the derivative of the tables' marginals along the direction, and a few passes with
small tilts give it. It is minus beta times a covariance.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.differences import central_difference, require_exact
from ebmdsl.inference.layout import Instances, Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Cache, Problem
from ebmdsl.inference.tables import Evaluated, Pointwise, no_stage
from ebmdsl.program.program import Tables, Term

# An entry is an outlier if it is this many times its sample's mean of |direction|, or of _LEAST_MEAN if that is more.
_OUTLIER_RATIO, _LEAST_MEAN = 1e3, 0.1


class Direction(NamedTuple):
    """Part of a direction, on the host. A configuration takes one entry of each row, or at most one if it has one."""

    values: Array  # [rows, entries]; finite wherever the marginal is above 0
    marginals: Array  # [rows, entries]
    samples: Array  # [rows]


class _Outlier(NamedTuple):
    """A large entry of a direction, whose marginal is small."""

    part: int  # the number of its `Direction`
    row: int
    column: int
    probability: float
    value: float


def tilt_of(source: Tables, terms: Sequence[Instances], tables: Sequence[Array]) -> Pointwise:
    """Given tables as a part of a problem. No parameter gets a gradient from them."""
    return Pointwise(source, terms, lambda: (tables, _no_gradient), no_stage)


def _no_gradient(*_: object) -> list[Array]:
    return []


def unary_tilt(layout: Layout, cache: Cache, energies: Mapping[str, Array]) -> Pointwise:
    """The part of a problem that adds these energies [elements, values] to discrete variables."""
    if (key := ("unary tilt", *energies)) not in cache:
        source = Tables(tuple(Term("a tilt", (name,), shared=False) for name in energies), no_stage)
        cache[key] = source, list(map(layout.at_each_element, source.terms))
    source, terms = cache[key]
    return tilt_of(source, terms, [layout.batch.real(rows) for rows in energies.values()])


class MarginalDerivative:
    """The gradient of `sum(direction * marginals)`, for each sample times its weight.

    `tilted` makes the problem with a tilt, which is an array for each `Direction`. `outcome` is the soft minimum
    without one, over the set `over` at `beta`. `subject` names the result in the error for approximate inference.
    """

    def __init__(
        self,
        layout: Layout,
        tilted: Callable[[Sequence[Array]], Problem],
        outcome: Outcome,
        over: Over,
        beta: float,
        subject: str,
    ) -> None:
        self._batch, self._tilted, self._over, self._beta, self._subject = layout.batch, tilted, over, beta, subject
        self._difference = central_difference(self._batch)
        self._steps = self._difference.steps(beta * outcome.values) / beta

    def table_gradients(self, parts: Sequence[Direction], weights: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        """As `Problem.table_gradients`, for all passes in turn. They nearly cancel, so add them up in float64."""
        values = [np.where(part.marginals > 0, part.values, 0) for part in parts]
        values = [_centred(rows, part.marginals) for rows, part in zip(values, parts, strict=True)]
        largest = [_largest(rows) for rows in values]
        if any(rows.max(initial=0) > _OUTLIER_RATIO * _LEAST_MEAN for rows in largest):
            yield from self._of_outliers(self._take_outliers(parts, values, weights), values, weights)
            largest = [_largest(rows) for rows in values]
        ranges = self._by_sample(parts, largest)
        if not (scales := weights * ranges / self._steps).any():
            return
        ranges = np.where(ranges > 0, ranges, 1)
        tilts = [
            rows / ranges[part.samples, None] * self._steps[part.samples, None]
            for rows, part in zip(values, parts, strict=True)
        ]
        for offset, coefficient in self._difference.points:
            yield from self._pass([offset * tilt for tilt in tilts], coefficient * scales)

    def _pass(self, tilts: Sequence[Array], weights: Array) -> Iterator[tuple[Evaluated, list[Array]]]:
        problem = self._tilted(tilts)
        outcome = problem.solver.reduce(self._over, self._beta, differentiable=True)
        problem.backward(require_exact(self._batch, outcome, self._subject), weights)
        return (pair for pair in problem.table_gradients() if pair[0].backward is not _no_gradient)

    def _by_sample(self, parts: Sequence[Direction], by_row: Sequence[Array]) -> Array:
        count = self._batch.count
        totals = (np.bincount(part.samples, rows, count) for part, rows in zip(parts, by_row, strict=True))
        return sum(totals, np.zeros(count))

    def _take_outliers(
        self, parts: Sequence[Direction], values: Sequence[Array], weights: Array
    ) -> dict[int, list[_Outlier]]:
        """Sets the outliers in `values` to 0, and returns by sample those that matter.

        The logarithm of a small marginal gives one. It would make the step so short that all else was lost to rounding.
        """
        means = self._by_sample(parts, [ops.times(part.marginals, np.abs(part.values)).sum(1) for part in parts])
        means, found = np.maximum(means, _LEAST_MEAN), dict[int, list[_Outlier]]()
        for number, (part, rows) in enumerate(zip(parts, values, strict=True)):
            limits = means[part.samples, None]
            is_outlier = np.abs(rows) > _OUTLIER_RATIO * limits
            matters = is_outlier & (np.abs(rows) * part.marginals > self._difference.accuracy * limits)
            for row, column in np.argwhere(matters & (weights[part.samples, None] != 0)).tolist():
                outlier = _Outlier(number, row, column, part.marginals[row, column], rows[row, column])
                found.setdefault(int(part.samples[row]), []).append(outlier)
            rows[is_outlier] = 0
        return found

    def _of_outliers(
        self, outliers: Mapping[int, Sequence[_Outlier]], like: Sequence[Array], weights: Array
    ) -> Iterator[tuple[Evaluated, list[Array]]]:
        """Each pass takes one outlier of every sample, with no error of truncation.

        The partition function is linear in one entry's potential. If its marginal is p, multiplying that potential by
        1 + 1/p moves all marginals halfway to those that are conditioned on the entry.
        """
        totals = np.zeros(len(weights))
        for rank in range(max(map(len, outliers.values()), default=0)):
            tilts, scales = [np.zeros(rows.shape) for rows in like], np.zeros(len(weights))
            for sample, listed in outliers.items():
                for part, row, column, probability, value in listed[rank : rank + 1]:
                    tilts[part][row, column] = (np.log(probability) - np.log1p(probability)) / self._beta
                    scales[sample] = -2 * self._beta * weights[sample] * (value * probability)
            totals += scales
            yield from self._pass(tilts, scales)
        if outliers:
            yield from self._pass([np.zeros(rows.shape) for rows in like], -totals)


def _centred(values: Array, marginals: Array) -> Array:
    """Each row less its likeliest entry. That changes no covariance, and an offset would shorten the step."""
    if values.shape[1] < 2:
        return values
    return np.where(marginals > 0, values - np.take_along_axis(values, marginals.argmax(1)[:, None], 1), 0)


def _largest(values: Array) -> Array:
    return np.asarray(np.abs(values).max(1, initial=0))
