"""SGD, AdaGrad, Adam and the perceptron: steps on minibatches, at a learning rate that short trial runs choose.

`Descent` describes a method, and `Epochs` runs it. With sparse features a step costs time only for the entries that its
minibatch reaches, since the regularizer and the averaging of iterates are applied lazily.

An *oracle* gives a minibatch's gradient. Steps are taken in *coordinates* that standardise the data: a scale for each
entry (its *unit*), and off-diagonal terms (*shears*) by which some entries move together.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, module_of
from ebmdsl.backends.interface import Array
from ebmdsl.errors import ImpossibleError, NumericError
from ebmdsl.learn.minibatches import GradientOracle, Minibatch, SamplesWithRandomState
from ebmdsl.learn.penalty import Penalty
from ebmdsl.learn.scaling.coordinates import IDENTITY, Coordinates, SparseCoordinates
from ebmdsl.learn.state import Resumable, State, like
from ebmdsl.runtime.sparse_updates import Indices

# Each candidate rate is tried for this many steps, and scored on the same minibatches.
_TRIAL_STEPS = 60
# With a ceiling, the only question is whether that rate is too high, which takes fewer steps.
_CEILING_TRIAL_STEPS = 16
_TRIAL_FACTOR, _MAX_TRIALS = 3.0, 24  # the ratio between candidate rates, and how many such factors the search may go
STEPS_FOR_NETS = 3000  # the default length of a run for a model with a net

# Each maps the epochs done and the epochs planned to a fraction of the initial learning rate.
SCHEDULES: dict[str, Callable[[float, int], float]] = {
    "linear": lambda done, planned: 1 - done / planned,
    "cosine": lambda done, planned: (1 + math.cos(math.pi * done / planned)) / 2,
    "inverse": lambda done, planned: 1 / (1 + done),
    "inverse_sqrt": lambda done, planned: 1 / math.sqrt(1 + done),
    "constant": lambda done, planned: 1,
}


def max_rate_for_nets(weights: int, steps: int) -> float:
    """The highest learning rate for Adam on a net with this many weights, in a run of this many steps.

    A short trial favours rates that saturate or kill units, which costs more later than it gains. Adam moves every
    weight by about the rate, so a larger net needs a lower one; a short run can risk a higher one.
    """
    usual = min(max(1 / math.sqrt(weights), 0.001), 0.005)
    return min(usual * math.sqrt(max(STEPS_FOR_NETS / steps, 1)), 0.03)


class UpdateRule(Resumable):
    """Turns gradients into update directions for parameters like `vector`. This base class is plain SGD."""

    def __init__(self, vector: Array) -> None:
        pass

    def direction(self, indices: Indices, gradient: Array) -> Array:
        """The direction to subtract, given the gradient at these indices. The rule's state changes only at those."""
        return gradient


class AdaGrad(UpdateRule):
    """Diagonal AdaGrad (Duchi, Hazan and Singer)."""

    KEPT = ("_squares",)

    def __init__(self, vector: Array) -> None:
        self._squares = np.zeros_like(vector)

    def direction(self, indices: Indices, gradient: Array) -> Array:
        self._squares[indices] = squares = self._squares[indices] + gradient * gradient
        return as_array(gradient / (np.sqrt(squares) + 1e-10))


class Adam(UpdateRule):
    """Adam (Kingma and Ba), with the paper's constants. A sparse step updates only its own entries' moments."""

    KEPT = ("_mean", "_square", "_steps")

    def __init__(self, vector: Array) -> None:
        self._mean, self._square, self._steps = np.zeros_like(vector), np.zeros_like(vector), 0

    def direction(self, indices: Indices, gradient: Array) -> Array:
        self._steps += 1
        mean, square = self._mean[indices], self._square[indices]  # views, in a dense step
        mean *= 0.9
        mean += 0.1 * gradient
        square *= 0.999
        square += 0.001 * gradient * gradient
        if not isinstance(indices, slice):
            self._mean[indices], self._square[indices] = mean, square
        root, step = math.sqrt(1 - 0.999**self._steps), np.sqrt(square)
        step += 1e-8 * root
        np.divide(mean, step, out=step)
        step *= root / (1 - 0.9**self._steps)
        return as_array(step)


RULES: dict[str, type[UpdateRule]] = {"sgd": UpdateRule, "adagrad": AdaGrad, "adam": Adam, "perceptron": UpdateRule}


class _Stepper(Resumable):
    """One trajectory of a `Descent` from the starting point.

    Regularization is lazy in sparse steps: when an entry is next updated, it gets the penalty of all the steps since
    its last update.
    """

    KEPT = ("_rule", "_steps", "_last_updated", "_averaged")
    STORED_AS: ClassVar = {"_last_updated": "_paid_at"}

    def __init__(self, descent: "Descent") -> None:
        self.oracle = descent.new_oracle()
        self._lazy_penalty, self._gradient_scale = descent.lazy_penalty, descent.gradient_scale
        self._vector, coordinates = self.oracle.point.flat, descent.coordinates
        self._sparse = SparseCoordinates(coordinates, self._vector) if coordinates and self.oracle.is_sparse else None
        self._coordinates = coordinates.restricted_to(self.oracle.free)
        self._rule, self._is_plain, self._steps = descent.rule(self._vector), descent.rule is UpdateRule, 0
        self._last_updated = ops.zeros(self._vector, len(self._vector) if self._lazy_penalty else 0, np.int32)
        # For lazy averaging: the sum, over the samples seen since averaging began, of how far the point has moved since
        # each. `_averaged` counts those samples, so the mean is the point less `_lag / _averaged`.
        self._lag: Array | None = None
        self._averaged = 0

    def state(self) -> State:
        return super().state() | {"vector": self._vector, "lag": self._lag}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.oracle.point.put(slice(None), like(self._vector, state["vector"]))
        if state["lag"] is not None:
            self.start_averaging()
            self._lag = like(self._lag, state["lag"])

    def step(self, minibatch: Minibatch, scale: float, rate: float) -> float:
        """Takes one step, and returns the minibatch's objective before it."""
        value, indices, gradient = self.oracle.gradient(minibatch, scale)
        self._steps += 1
        self._move(indices, gradient, rate)
        self._averaged += 0 if self._lag is None else len(minibatch.samples)
        return value

    def flush_penalty(self, rate: float) -> None:
        """Applies the lazy penalty to every entry that is behind."""
        penalty = self._lazy_penalty
        if penalty and penalty.l2 is not None:
            is_penalised = (penalty.l2 if penalty.l1 is None else penalty.l2 + penalty.l1) > 0
            indices = module_of(self._vector).arange(len(self._vector))[self.oracle.free]
            indices = indices[(is_penalised & (self._last_updated < self._steps))[indices]]
            self._move(indices, ops.zeros(self._vector, len(indices)), rate)

    def _move(self, indices: Indices, gradient: Array, rate: float) -> None:
        """Updates the entries at these indices, given the loss's gradient there, and adds their lazy penalty."""
        coordinates, penalty, scale = self._coordinates, self._lazy_penalty, self._gradient_scale
        if self._sparse:
            indices, gradient, coordinates = self._sparse.with_sheared_entries(cast(Array, indices), gradient)
        old, shrinkage = self._vector[indices], None
        if penalty and penalty.l2 is not None:
            steps_behind = (self._steps - self._last_updated[indices]).astype(old.dtype)
            self._last_updated[indices] = self._steps
            if penalty.l1 is not None:
                gradient = gradient + steps_behind * penalty.l1[indices] * np.sign(old)
            decay = 2 * steps_behind * penalty.l2[indices]
            if self._is_plain:  # a linear decay for many steps at once would overshoot 0
                exponents = rate * scale * decay * (1 if coordinates.units is None else coordinates.units**2)
                # Entries in a shear are updated at every step and move together, so they keep the linear decay.
                sheared = len(self._sparse.sheared) if self._sparse else 0
                exponents[:sheared], decay[sheared:] = 0, 0
                shrinkage = np.exp(-exponents)
            gradient = gradient + decay * old
        rescaled = coordinates.apply_transpose(gradient if scale == 1 else scale * gradient)
        step = coordinates.apply(self._rule.direction(indices, rescaled))
        new = (old if shrinkage is None else old * shrinkage) - rate * step
        if self._lag is not None:
            self._lag[indices] += self._averaged * (new - old)
        self.oracle.point.put(indices, new)

    def start_averaging(self) -> None:
        self._lag = ops.zeros(self._vector, len(self._vector), np.float64)

    def result(self) -> Array:
        """A copy of the point, or the mean of the points since `start_averaging`."""
        if self._lag is None:
            return self._vector.copy()
        return as_array((self._vector - self._lag / self._averaged).astype(self._vector.dtype))


@dataclass(frozen=True)
class Descent:
    """All that defines a stochastic gradient method but its learning rate and its number of epochs.

    The update rule works in `coordinates`, a linear change of variables that standardises the data; see
    `scaling/coordinates.py` for its units and shears.
    """

    rule: type[UpdateRule]
    new_oracle: Callable[[], GradientOracle]
    lazy_penalty: Penalty | None  # None if the oracle's gradient includes the regularizer, or there is none
    minibatches: Sequence[Minibatch]
    scale: float  # multiplies the weighted sum of a minibatch's losses
    schedule: str  # a key of SCHEDULES
    first_minibatches: Sequence[Minibatch] = ()  # used in place of `minibatches` in the first epoch, if any
    coordinates: Coordinates = IDENTITY
    gradient_scale: float = 1  # multiplies each gradient

    def find_rate(self, value: Callable[[Sequence[Minibatch], Array], float], ceiling: float | None = None) -> float:
        """The learning rate, up to `ceiling`, whose short trial run ends at the lowest objective.

        The candidates are a factor of 3 apart. `value(minibatches, vector)` gives the objective on some minibatches.
        """
        steps = _CEILING_TRIAL_STEPS if ceiling else _TRIAL_STEPS
        used = self.minibatches[:steps]
        scores: dict[int, float] = {}

        def rate(power: int) -> float:
            return float((ceiling or 0.03) * _TRIAL_FACTOR**power)

        def score(power: int) -> float:
            if power not in scores:
                stepper = _Stepper(self)
                try:
                    for step in range(steps):
                        stepper.step(used[step % len(used)], self.scale, rate(power) * (1 - step / steps))
                    scores[power] = value(used, stepper.result())
                except (NumericError, ImpossibleError):
                    scores[power] = math.inf
            return scores[power]

        def is_better(power: int, other: int) -> bool:
            return score(power) < score(other) - 1e-3 * abs(score(power))

        best = 0
        while score(best) == math.inf and len(scores) < _MAX_TRIALS:
            best -= 1
        for direction in (-1,) if ceiling else (1, -1):
            while abs(best) < _MAX_TRIALS and is_better(best + direction, best):
                best += direction
                if direction > 0 and best >= 8:
                    break
        return rate(best)


class Epochs(Resumable):
    """A run of `count` epochs of a `Descent`. Set `rate`, the initial learning rate, and then iterate.

    From the epoch `average_from`, counted from 0, the iterates are averaged. `random` orders the minibatches.
    """

    KEPT = ("_stepper", "_done", "rate")
    STORED_AS: ClassVar = {"_stepper": "_run"}

    def __init__(self, descent: Descent, count: int, average_from: int | None, random: np.random.Generator) -> None:
        self._descent, self._count, self._average_from, self._random = descent, count, average_from, random
        self._stepper, self._done = _Stepper(descent), 0
        self.rate = 1.0

    @property
    def _random_samples(self) -> list[SamplesWithRandomState]:
        return [part.data for part in self._descent.minibatches if isinstance(part.data, SamplesWithRandomState)]

    def state(self) -> State:
        return super().state() | {"chances": [part.state() for part in self._random_samples]}

    def restore(self, state: State) -> None:
        super().restore(state)
        for part, random_state in zip(self._random_samples, state["chances"], strict=True):
            part.restore(random_state)

    def __iter__(self) -> Iterator[tuple[int, Array, float]]:
        """Yields each epoch's number, its point or averaged point, and the sum of its steps' objectives."""
        descent, stepper, schedule = self._descent, self._stepper, SCHEDULES[self._descent.schedule]
        for epoch in range(self._done, self._count):
            if epoch == self._average_from:
                stepper.start_averaging()
            parts = descent.minibatches if epoch else descent.first_minibatches or descent.minibatches
            rates = [self.rate * schedule(epoch + step / len(parts), self._count) for step in range(len(parts))]
            order = zip(self._random.permutation(len(parts)).tolist(), rates, strict=True)
            total = sum(stepper.step(parts[number], descent.scale, rate) for number, rate in order)
            stepper.flush_penalty(rates[-1])
            self._done += 1
            yield self._done, stepper.result(), total
