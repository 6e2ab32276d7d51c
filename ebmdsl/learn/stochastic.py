"""Stochastic gradient descent and Adam, with a step size found by trial."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, Protocol, TypeVar

import numpy as np

from ebmdsl.errors import ImpossibleError, NumericError
from ebmdsl.kernels.interface import Array

Minibatch = TypeVar("Minibatch")

# A step size is tried for this many steps, and judged on the same minibatches.
_TRIAL_STEPS = 60
_TRIAL_FACTOR, _MOST_TRIALS = 3.0, 24


class Rule(Protocol):
    def __init__(self, point: Array) -> None: ...

    def direction(self, gradient: Array) -> Array:
        """May overwrite the gradient."""


class Plain:
    def __init__(self, point: Array) -> None:
        pass

    def direction(self, gradient: Array) -> Array:
        return gradient


class Adam:
    """Kingma and Ba's rule, with their constants."""

    def __init__(self, point: Array) -> None:
        self._mean, self._square, self._steps = np.zeros_like(point), np.zeros_like(point), 0

    def direction(self, gradient: Array) -> Array:
        self._steps += 1
        self._mean *= 0.9
        self._mean += 0.1 * gradient
        self._square *= 0.999
        self._square += 0.001 * np.square(gradient, out=gradient)
        root = math.sqrt(1 - 0.999**self._steps)
        np.sqrt(self._square, out=gradient)
        gradient += 1e-8 * root
        np.divide(self._mean, gradient, out=gradient)
        gradient *= root / (1 - 0.9**self._steps)
        return gradient


class Descent(Generic[Minibatch]):
    """The step size falls in a straight line to 0 over the run."""

    def __init__(
        self,
        rule: type[Rule],
        function: Callable[[Minibatch, Array], tuple[float, Array]],
        value: Callable[[Sequence[Minibatch], Array], float],
        minibatches: Sequence[Minibatch],
    ) -> None:
        self._rule, self._function, self._value, self._minibatches = rule, function, value, minibatches

    def epochs(self, point: Array, rate: float, count: int, random: np.random.Generator) -> Iterator[Array]:
        """The point after each pass over the minibatches."""
        rule, size = self._rule(point), len(self._minibatches)
        for epoch in range(count):
            rates = rate * (1 - (epoch + np.arange(size) / size) / count)
            point = self._run(rule, point, [self._minibatches[n] for n in random.permutation(size)], rates)
            yield point

    def find_rate(self, point: Array) -> float:
        """The step size that a short trial run likes best."""
        used = self._minibatches[:_TRIAL_STEPS]
        trial = [used[n % len(used)] for n in range(_TRIAL_STEPS)]
        scores: dict[int, float] = {}

        def rate(power: int) -> float:
            return float(0.03 * _TRIAL_FACTOR**power)

        def score(power: int) -> float:
            if power not in scores:
                try:
                    rates = rate(power) * (1 - np.arange(len(trial)) / len(trial))
                    scores[power] = self._value(used, self._run(self._rule(point), point, trial, rates))
                except (NumericError, ImpossibleError):
                    scores[power] = math.inf
            return scores[power]

        def is_better(power: int, other: int) -> bool:
            return score(power) < score(other) - 1e-3 * abs(score(power))

        best = 0
        while score(best) == math.inf and len(scores) < _MOST_TRIALS:
            best -= 1
        for way in (1, -1):
            for _ in range(8):
                if not is_better(best + way, best):
                    break
                best += way
        return rate(best)

    def _run(self, rule: Rule, point: Array, minibatches: Sequence[Minibatch], rates: Array) -> Array:
        point = point.copy()
        for minibatch, rate in zip(minibatches, rates.tolist(), strict=True):
            direction = rule.direction(self._function(minibatch, point)[1])
            direction *= rate
            point -= direction
        return point
