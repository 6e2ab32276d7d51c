"""SGD, AdaGrad, Adam and the perceptron: steps on minibatches, at a rate found by trial."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import cast

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, module_of
from ebmdsl.backends.interface import Array
from ebmdsl.errors import ImpossibleError, NumericError
from ebmdsl.learn.minibatches import Drawing, Minibatch, Walker
from ebmdsl.learn.penalty import Penalty
from ebmdsl.learn.scaling.coordinates import IDENTITY, Coordinates, SparseCoordinates
from ebmdsl.learn.state import Resumable, State, like
from ebmdsl.runtime.moving import Places

# A rate is tried for this many steps, and judged on the same minibatches.
_TRIAL_STEPS = 60
# Fewer steps show whether a rate that is likely to serve is too high.
_CHECKING_STEPS = 16
_TRIAL_FACTOR, _MOST_TRIALS = 3.0, 24
STEPS_FOR_NETS = 3000

# Each takes the epochs so far and those planned, and gives the share of the first rate.
SCHEDULES: dict[str, Callable[[float, int], float]] = {
    "linear": lambda done, planned: 1 - done / planned,
    "cosine": lambda done, planned: (1 + math.cos(math.pi * done / planned)) / 2,
    "inverse": lambda done, planned: 1 / (1 + done),
    "inverse_sqrt": lambda done, planned: 1 / math.sqrt(1 + done),
    "constant": lambda done, planned: 1,
}


def most_rate_for_nets(weights: int, steps: int) -> float:
    """For Adam. A short trial favours rates that saturate or kill units, which costs more later than it gains.

    Adam moves every weight by about the rate, so a larger net needs a lower one; a short run can risk a higher one.
    """
    usual = min(max(1 / math.sqrt(weights), 0.001), 0.005)
    return min(usual * math.sqrt(max(STEPS_FOR_NETS / steps, 1)), 0.03)


class Rule(Resumable):
    """Plain steps, which the other rules refine."""

    def __init__(self, vector: Array) -> None:
        pass

    def direction(self, places: Places, gradient: Array) -> Array:
        """Its state changes at those places alone."""
        return gradient


class AdaGrad(Rule):
    """Duchi, Hazan and Singer's rule, with a diagonal matrix."""

    KEPT = ("_squares",)

    def __init__(self, vector: Array) -> None:
        self._squares = np.zeros_like(vector)

    def direction(self, places: Places, gradient: Array) -> Array:
        self._squares[places] = squares = self._squares[places] + gradient * gradient
        return as_array(gradient / (np.sqrt(squares) + 1e-10))


class Adam(Rule):
    """Kingma and Ba's rule, with their constants."""

    KEPT = ("_mean", "_square", "_steps")

    def __init__(self, vector: Array) -> None:
        self._mean, self._square, self._steps = np.zeros_like(vector), np.zeros_like(vector), 0

    def direction(self, places: Places, gradient: Array) -> Array:
        self._steps += 1
        mean, square = self._mean[places], self._square[places]  # views, in a dense step
        mean *= 0.9
        mean += 0.1 * gradient
        square *= 0.999
        square += 0.001 * gradient * gradient
        if not isinstance(places, slice):
            self._mean[places], self._square[places] = mean, square
        root, step = math.sqrt(1 - 0.999**self._steps), np.sqrt(square)
        step += 1e-8 * root
        np.divide(mean, step, out=step)
        step *= root / (1 - 0.9**self._steps)
        return as_array(step)


RULES: dict[str, type[Rule]] = {"sgd": Rule, "adagrad": AdaGrad, "adam": Adam, "perceptron": Rule}


class _Run(Resumable):
    """Sparse steps leave the regularizer to `owed`: an entry pays for all the steps since it last moved."""

    KEPT = ("_rule", "_steps", "_paid_at", "_averaged")

    def __init__(self, descent: "Descent") -> None:
        self.walker, self._owed, self._gain = descent.new_walker(), descent.owed, descent.gain
        self._vector, coordinates = self.walker.point.flat, descent.coordinates
        self._sparse = SparseCoordinates(coordinates, self._vector) if coordinates and self.walker.is_sparse else None
        self._coordinates = coordinates.at(self.walker.free)
        self._rule, self._is_plain, self._steps = descent.rule(self._vector), descent.rule is Rule, 0
        self._paid_at = ops.zeros(self._vector, len(self._vector) if self._owed else 0, np.int32)
        # The sum, over the samples met while averaging, of how far the point has moved since each.
        self._lag: Array | None = None
        self._averaged = 0

    def state(self) -> State:
        return super().state() | {"vector": self._vector, "lag": self._lag}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.walker.point.put(slice(None), like(self._vector, state["vector"]))
        if state["lag"] is not None:
            self.start_averaging()
            self._lag = like(self._lag, state["lag"])

    def step(self, minibatch: Minibatch, scale: float, rate: float) -> float:
        value, places, gradient = self.walker.gradient(minibatch, scale)
        self._steps += 1
        self._move(places, gradient, rate)
        self._averaged += 0 if self._lag is None else len(minibatch.samples)
        return value

    def pay_up(self, rate: float) -> None:
        if self._owed and self._owed.square is not None:
            owes = (self._owed.square if self._owed.absolute is None else self._owed.square + self._owed.absolute) > 0
            places = module_of(self._vector).arange(len(self._vector))[self.walker.free]
            places = places[(owes & (self._paid_at < self._steps))[places]]
            self._move(places, ops.zeros(self._vector, len(places)), rate)

    def _move(self, places: Places, gradient: Array, rate: float) -> None:
        coordinates = self._coordinates
        if self._sparse:
            places, gradient, coordinates = self._sparse.completed(cast(Array, places), gradient)
        old, shrinkage = self._vector[places], None
        if self._owed and self._owed.square is not None:
            missed = (self._steps - self._paid_at[places]).astype(old.dtype)
            self._paid_at[places] = self._steps
            if self._owed.absolute is not None:
                gradient = gradient + missed * self._owed.absolute[places] * np.sign(old)
            decay = 2 * missed * self._owed.square[places]
            if self._is_plain:  # many steps at once would overshoot 0
                exponents = rate * self._gain * decay * (1 if coordinates.units is None else coordinates.units**2)
                sheared = len(self._sparse.sheared) if self._sparse else 0  # these miss no step, and move together
                exponents[:sheared], decay[sheared:] = 0, 0
                shrinkage = np.exp(-exponents)
            gradient = gradient + decay * old
        slope = coordinates.slope(gradient if self._gain == 1 else self._gain * gradient)
        step = coordinates.step(self._rule.direction(places, slope))
        new = (old if shrinkage is None else old * shrinkage) - rate * step
        if self._lag is not None:
            self._lag[places] += self._averaged * (new - old)
        self.walker.point.put(places, new)

    def start_averaging(self) -> None:
        self._lag = ops.zeros(self._vector, len(self._vector), np.float64)

    def result(self) -> Array:
        if self._lag is None:
            return self._vector.copy()
        return as_array((self._vector - self._lag / self._averaged).astype(self._vector.dtype))


@dataclass(frozen=True)
class Descent:
    rule: type[Rule]
    new_walker: Callable[[], Walker]
    owed: Penalty | None  # None if the walker's objective holds the regularizer, or there is none
    minibatches: Sequence[Minibatch]
    scale: float  # of the weighted sum of a minibatch's losses
    schedule: str
    first_minibatches: Sequence[Minibatch] = ()  # for the first epoch, if it has others
    coordinates: Coordinates = IDENTITY  # in which the rule works
    gain: float = 1  # multiplies each gradient

    def find_rate(self, value: Callable[[Sequence[Minibatch], Array], float], ceiling: float | None = None) -> float:
        """The rate that a short trial run likes best, of those up to the ceiling."""
        steps = _CHECKING_STEPS if ceiling else _TRIAL_STEPS
        used = self.minibatches[:steps]
        scores: dict[int, float] = {}

        def rate(power: int) -> float:
            return float((ceiling or 0.03) * _TRIAL_FACTOR**power)

        def score(power: int) -> float:
            if power not in scores:
                run = _Run(self)
                try:
                    for step in range(steps):
                        run.step(used[step % len(used)], self.scale, rate(power) * (1 - step / steps))
                    scores[power] = value(used, run.result())
                except (NumericError, ImpossibleError):
                    scores[power] = math.inf
            return scores[power]

        def is_better(power: int, other: int) -> bool:
            return score(power) < score(other) - 1e-3 * abs(score(power))

        best = 0
        while score(best) == math.inf and len(scores) < _MOST_TRIALS:
            best -= 1
        for way in (-1,) if ceiling else (1, -1):
            while abs(best) < _MOST_TRIALS and is_better(best + way, best):
                best += way
                if way > 0 and best >= 8:
                    break
        return rate(best)


class Epochs(Resumable):
    KEPT = ("_run", "_done", "rate")

    def __init__(self, descent: Descent, count: int, average_from: int | None, random: np.random.Generator) -> None:
        self._descent, self._count, self._average_from, self._random = descent, count, average_from, random
        self._run, self._done = _Run(descent), 0
        self.rate = 1.0

    @property
    def _drawing(self) -> list[Drawing]:
        return [part.data for part in self._descent.minibatches if isinstance(part.data, Drawing)]

    def state(self) -> State:
        return super().state() | {"chances": [part.state() for part in self._drawing]}

    def restore(self, state: State) -> None:
        super().restore(state)
        for part, own in zip(self._drawing, state["chances"], strict=True):
            part.restore(own)

    def __iter__(self) -> Iterator[tuple[int, Array, float]]:
        """After each pass: its number; the point, or the mean of those since `average_from`; and the values' sum."""
        descent, run, share = self._descent, self._run, SCHEDULES[self._descent.schedule]
        for epoch in range(self._done, self._count):
            if epoch == self._average_from:
                run.start_averaging()
            parts = descent.minibatches if epoch else descent.first_minibatches or descent.minibatches
            rates = [self.rate * share(epoch + step / len(parts), self._count) for step in range(len(parts))]
            order = zip(self._random.permutation(len(parts)).tolist(), rates, strict=True)
            total = sum(run.step(parts[number], descent.scale, own) for number, own in order)
            run.pay_up(rates[-1])
            self._done += 1
            yield self._done, run.result(), total
