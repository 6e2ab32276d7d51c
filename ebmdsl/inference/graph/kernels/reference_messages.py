"""Belief propagation, TRW-S and mean field on one sample, in NumPy and float64, with every table dense.

Messages are energies, and `beta` is the inverse temperature. `v` is a variable, and a *row* has a number for each of
its labels. A sweep visits the variables in breadth-first order, in which a variable's position is its *rank*. In
tree-reweighted belief propagation, a factor's *appearance* probability is the weight of its entropy.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.backends.semiring import soft_argmin, soft_minimum
from ebmdsl.inference.graph.kernels.reference_sample import PENALTY, Factor, Sample

_LARGEST_MESSAGE = 1e30  # around loops of hard constraints they grow without end


def _subtract(a: Array, b: Array | float) -> Array:
    """a - b, but inf where either is inf, since a value with an infinite message is truly impossible."""
    return np.where((a < np.inf) & (b < np.inf), a - np.where(b < np.inf, b, 0), np.inf)


def _joint(factor: Factor, rows: Callable[[int], Array], skipped: int | None = None) -> Array:
    """A factor's table plus `rows(v)` along the axis of each of its variables but `skipped`."""
    return sum((factor.along(v, rows(v)) for v in factor.scope if v != skipped), factor.table)


def _message(factor: Factor, v: int, rows: Callable[[int], Array], beta: float) -> tuple[Array, float]:
    """The message from a factor to `v`, shifted to a minimum of 0; and the shift."""
    message = soft_minimum(_joint(factor, rows, v), beta, factor.other_axes(v))
    return _subtract(message, message.min()), message.min()


class Messages:
    """The messages from factors to variables, which belief propagation and TRW-S both keep."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        self._messages = {(f, v): np.zeros_like(sample.unary[v]) for f in sample.factors for v in f.scope}

    def belief(self, v: int) -> Array:
        """A variable's unary energies, less their minimum, plus all messages to it."""
        unary = self._sample.unary[v]
        return sum((self._messages[factor, v] for factor in self._sample.factors_of[v]), _subtract(unary, unary.min()))

    def _to_factor(self, factor: Factor) -> Callable[[int], Array]:
        """A function that gives each variable's message to this factor."""
        return lambda v: _subtract(self.belief(v), self._messages[factor, v])

    def _floor(self) -> float:
        """The sum of the unary energies' minima, which the beliefs leave out."""
        return float(sum(unary.min() for unary in self._sample.unary.values()))

    def conditional_energies(self, v: int, labels: Array) -> Array:
        """A variable's energies, given the labels before it and the messages from after it."""
        sample = self._sample
        total = sample.unary[v]
        for factor in sample.factors_of[v]:

            def rows(other: int, factor: Factor = factor) -> Array:
                if sample.rank[other] > sample.rank[v]:
                    return self._to_factor(factor)(other)
                return np.where(np.arange(len(sample.unary[other])) == labels[other], 0, np.inf)

            is_first = not sample.has_earlier(factor, v)
            row = self._messages[factor, v] if is_first else _message(factor, v, rows, math.inf)[0]
            total = total + np.where(row < np.inf, row, PENALTY)
        return total

    def decode(self, labels: Array) -> None:
        """Each variable in turn takes the label of its least conditional energy."""
        for v in self._sample.unary:
            check_cancelled()
            labels[v] = self.conditional_energies(v, labels).argmin()


class BeliefPropagation(Messages):
    """Loopy belief propagation, plain or tree-reweighted. `Sweeper` describes the methods of the same names."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample)
        self._appearances = dict.fromkeys(sample.factors, 1.0)

    def _to_factor(self, factor: Factor) -> Callable[[int], Array]:
        return lambda v: _subtract(self._appearances[factor] * self.belief(v), self._messages[factor, v])

    def reweight(self) -> None:
        """Gives each factor its appearance probability, for the tree-reweighted form."""
        for v, factors in self._sample.factors_of.items():
            check_cancelled()
            inward = [factor for factor in factors if self._sample.has_earlier(factor, v)]
            for factor in inward:
                self._appearances[factor] = min(self._appearances[factor], 1 / len(inward))

    def propagate(self, beta: float, damping: float, is_parallel: bool, unit: float) -> float:
        """Updates all messages, at once or in a backward and a forward sweep.

        Returns the largest change of an entry, divided by that entry plus `unit`.
        """
        steps = [list(self._messages)] if is_parallel else [*self._pass(is_backward=True), *self._pass(False)]
        return self._update(steps, beta, damping, unit)

    def collect(self, beta: float) -> None:
        """One undamped sweep from the last variable to the first."""
        self._update(self._pass(is_backward=True), beta, 0, 1)  # no damping; the change is not used

    def _update(self, steps: Iterable[list[tuple[Factor, int]]], beta: float, damping: float, unit: float) -> float:
        """Replaces the messages of each step at once, and returns the largest change."""
        change = 0.0
        for edges in steps:
            check_cancelled()
            updates = [
                (f, v, _message(f, v, self._to_factor(f), beta / self._appearances[f])[0], self.belief(v) < np.inf)
                for f, v in edges
            ]
            for factor, v, new, is_possible in updates:
                old, is_finite = self._messages[factor, v], new < np.inf
                new = np.where(is_finite, np.minimum(new, _LARGEST_MESSAGE), np.inf)
                low, high = np.minimum(old, new)[is_possible], np.maximum(old, new)[is_possible]
                change = ((high - low) / (unit + low)).max(initial=change)
                if damping:
                    new[is_finite] += damping * (np.minimum(old, _LARGEST_MESSAGE) - new)[is_finite]
                self._messages[factor, v] = new
        return change

    def _pass(self, is_backward: bool) -> Iterator[list[tuple[Factor, int]]]:
        """For each variable in turn, its edges to the factors that have a variable visited before it."""
        sample = self._sample
        for v in sample.sweep(is_backward):
            check_cancelled()
            yield [(factor, v) for factor in sample.factors_of[v] if sample.has_earlier(factor, v, is_backward)]

    def bethe(self, beta: float) -> float:
        """The Bethe free energy, or its tree-reweighted form."""
        total = self._floor()
        for v, factors in self._sample.factors_of.items():
            check_cancelled()
            if (free_energy := float(soft_minimum(self.belief(v), beta, 0))) == np.inf:
                return math.inf
            total += (1 - sum(self._appearances[factor] for factor in factors)) * free_energy
        for factor, appearance in self._appearances.items():
            check_cancelled()
            total += float(soft_minimum(_joint(factor, self._to_factor(factor)).reshape(-1), beta / appearance, 0))
        return total

    def factor_marginal(self, factor: Factor, beta: float) -> Array:
        """The approximate probabilities of a factor's entries, flattened."""
        return soft_argmin(_joint(factor, self._to_factor(factor)).reshape(-1), beta / self._appearances[factor], 0)


class Trws(Messages):
    """TRW-S. It moves energy between variables and factors without changing any configuration's total."""

    def __init__(self, sample: Sample) -> None:
        super().__init__(sample)
        self._to_factors = dict(self._messages)  # what each variable last gave each factor

    def _to_factor(self, factor: Factor) -> Callable[[int], Array]:
        return lambda v: self._to_factors[factor, v]

    def tighten(self) -> tuple[float, float]:
        """A forward and a backward sweep. Returns the lower bound, and how far rounding may have moved it."""
        self._pass(is_backward=False)
        parts = self._pass(is_backward=True)
        bound = self._floor() + sum(parts)
        magnitude = sum(map(abs, parts)) + sum(np.ptp(factor.finite) for factor in self._sample.factors)
        return bound, 4 * np.finfo(np.float64).eps * magnitude if bound < np.inf else 0

    def bound_min_marginals(self, iterations: int) -> dict[int, Array]:
        """For each variable, a lower bound on the energy with each of its values, after so many iterations."""
        *_, (bound, rounding) = (self.tighten() for _ in range(iterations))
        regrets = {v: np.zeros_like(unary) for v, unary in self._sample.unary.items()}
        for is_backward in (False, True):
            self._pass(is_backward, regrets)
        return {v: bound - 2 * rounding + row for v, row in regrets.items()}

    def _pass(self, is_backward: bool, regrets: dict[int, Array] | None = None) -> list[float]:
        """One sweep. Returns the minima that add up to the bound, and raises `regrets` to those of the beliefs."""
        sample, parts = self._sample, []
        for v in sample.sweep(is_backward):
            check_cancelled()
            factors = sample.factors_of[v]
            onward = [factor for factor in factors if sample.has_earlier(factor, v, not is_backward)]
            for factor in factors:
                if sample.has_earlier(factor, v, is_backward):
                    self._messages[factor, v], shift = _message(factor, v, self._to_factor(factor), math.inf)
                    parts += [] if factor in onward else [shift]
            # The belief is shared equally among the chains through `v`. One goes on through each `onward` factor.
            belief, pieces = self.belief(v), max(len(onward), len(factors) - len(onward), 1)
            if regrets is not None:
                regrets[v] = np.maximum(regrets[v], _subtract(belief, belief.min()))
            if len(onward) < pieces:
                parts.append((1 - len(onward) / pieces) * belief.min())
            for factor in factors:
                given = belief / pieces if factor in onward else np.zeros_like(belief)
                self._to_factors[factor, v] = _subtract(given, self._messages[factor, v])
        return parts


class MeanField:
    """A fully factorised distribution, improved by coordinate descent. It starts at `labels`, or uniform."""

    def __init__(self, sample: Sample, labels: Array | None) -> None:
        self._sample = sample
        self.probabilities = {
            v: soft_argmin(
                np.where(unary < np.inf if labels is None else np.arange(len(unary)) == labels[v], 0, np.inf), 1, 0
            )
            for v, unary in sample.unary.items()
        }

    def joint(self, factor: Factor, skipped: int | None = None) -> Array:
        """The product of the probabilities of a factor's variables but `skipped`, in the shape of its table."""
        rows = (factor.along(v, self.probabilities[v]) for v in factor.scope if v != skipped)
        return np.asarray(math.prod(rows, start=np.ones_like(factor.table)))

    def sweep(self, beta: float, damping: float) -> float:
        """Updates each variable in turn. Returns the largest change of a probability before damping."""
        change = 0.0
        for v, row in self._sample.unary.items():
            check_cancelled()
            for factor in self._sample.factors_of[v]:
                row = row + _weighted(self.joint(factor, v), factor.table).sum(factor.other_axes(v))
            if row.min() < np.inf:
                new = soft_argmin(row, beta, 0)
                change = max(change, np.abs(self.probabilities[v] - new).max())
                self.probabilities[v] = new + damping * (self.probabilities[v] - new)
        return change

    def value(self, beta: float) -> float:
        """The expected energy less the entropy over beta: an upper bound on the free energy."""
        total = sum(_weighted(self.joint(factor), factor.table).sum() for factor in self._sample.factors)
        for v, unary in self._sample.unary.items():
            probabilities = self.probabilities[v]
            if unary.min() == np.inf:
                return math.inf
            total += _weighted(
                probabilities, unary + np.log(np.where(probabilities > 0, probabilities, 1)) / beta
            ).sum()
        return float(total)


def _weighted(probabilities: Array, energies: Array) -> Array:
    """What has probability 0 adds nothing, even if it is inf."""
    return np.asarray(probabilities * np.where(probabilities > 0, energies, 0))
