"""SGD, AdaGrad, Adam and the perceptron: steps on minibatches, at a learning rate that short trial runs choose.

`Descent` describes a method, and `Epochs` runs it. With sparse features a step costs time only for the entries that its
minibatch reaches, since the regularizer and the averaging of iterates are applied lazily. Where generated C gives the
gradients, a whole epoch's steps are one call of `kernels/descent.h`, which follows `_Stepper` step for step.

An *oracle* gives a minibatch's gradient. Steps are taken in *coordinates* that standardise the data: a scale for each
entry (its *unit*), and off-diagonal terms (*shears*) by which some entries move together.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, module_of
from ebmdsl.backends.interface import Array
from ebmdsl.errors import ImpossibleError, NumericError
from ebmdsl.learn.corpus import Samples
from ebmdsl.learn.kernels.native import NativeDescent, NativeUpdate
from ebmdsl.learn.minibatches import GradientOracle, Minibatches
from ebmdsl.learn.scaling.coordinates import IDENTITY, Coordinates, SparseCoordinates
from ebmdsl.learn.state import Resumable, State, like
from ebmdsl.runtime.sparse_updates import Indices

# Each candidate rate is tried for this many steps, and scored on the same minibatches.
_TRIAL_STEPS = 60
# With a ceiling, the only question is whether that rate is too high, which takes fewer steps.
_CEILING_TRIAL_STEPS = 16
_TRIAL_FACTOR, _MAX_TRIALS = 3.0, 24  # the ratio between candidate rates, and how many such factors the search may go
LEAST_ENTRIES_FOR_C = 1 << 17  # with fewer, the passes of NumPy stay in the cache, and do not repay a build
STEPS_FOR_NETS = 3000  # the default length of a run for a model with a net

# Each maps the epochs done, for each of some steps, and the epochs planned to fractions of the initial learning rate.
SCHEDULES: dict[str, Callable[[Array, int], Array]] = {
    "linear": lambda done, planned: 1 - done / planned,
    "cosine": lambda done, planned: (1 + np.cos(np.pi * done / planned)) / 2,
    "inverse": lambda done, planned: 1 / (1 + done),
    "inverse_sqrt": lambda done, planned: 1 / np.sqrt(1 + done),
    "constant": lambda done, planned: np.ones_like(done),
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

    NAME = "plain"
    DECAYS = 0.9, 0.999  # of Adam's two moments
    # Running moments of each entry's gradient, for a rule that keeps them, and the steps that Adam's have seen.
    mean: Array | None = None
    square: Array | None = None
    steps = 0

    def __init__(self, vector: Array) -> None:
        pass

    def direction(self, indices: Indices, gradient: Array) -> Array:
        """The direction to subtract, given the gradient at these indices. The rule's state changes only at those."""
        return gradient


class AdaGrad(UpdateRule):
    """Diagonal AdaGrad (Duchi, Hazan and Singer)."""

    NAME, CHECKPOINTED = "adagrad", ("square",)
    CHECKPOINT_KEYS: ClassVar = {"square": "_squares"}
    square: Array

    def __init__(self, vector: Array) -> None:
        self.square = np.zeros_like(vector)

    def direction(self, indices: Indices, gradient: Array) -> Array:
        self.square[indices] = squares = self.square[indices] + gradient * gradient
        return as_array(gradient / (np.sqrt(squares) + 1e-10))


class Adam(UpdateRule):
    """Adam (Kingma and Ba), with the paper's constants. A sparse step updates only its own entries' moments."""

    NAME, CHECKPOINTED = "adam", ("mean", "square", "steps")
    CHECKPOINT_KEYS: ClassVar = {"mean": "_mean", "square": "_square", "steps": "_steps"}
    mean: Array
    square: Array

    def __init__(self, vector: Array) -> None:
        self.mean, self.square, self.steps = np.zeros_like(vector), np.zeros_like(vector), 0

    def direction(self, indices: Indices, gradient: Array) -> Array:
        self.steps += 1
        mean, square = self.mean[indices], self.square[indices]  # views, in a dense step
        mean_decay, square_decay = self.DECAYS
        mean *= mean_decay
        mean += (1 - mean_decay) * gradient
        square *= square_decay
        square += (1 - square_decay) * gradient * gradient
        if not isinstance(indices, slice):
            self.mean[indices], self.square[indices] = mean, square
        root, step = math.sqrt(1 - square_decay**self.steps), np.sqrt(square)
        step += 1e-8 * root
        np.divide(mean, step, out=step)
        step *= root / (1 - mean_decay**self.steps)
        return as_array(step)


RULES: dict[str, type[UpdateRule]] = {"sgd": UpdateRule, "adagrad": AdaGrad, "adam": Adam, "perceptron": UpdateRule}


class _Stepper(Resumable):
    """One trajectory of a `Descent`. It sets the oracle's point back to the start, so only the newest may be used.

    Regularization is lazy in sparse steps: when an entry is next updated, it gets the penalty of all the steps since
    its last update.
    """

    CHECKPOINTED = ("_rule", "_steps", "_last_updated", "_averaged")
    CHECKPOINT_KEYS: ClassVar = {"_last_updated": "_paid_at"}

    def __init__(self, descent: "Descent") -> None:
        self.oracle, self._native, self._scale = descent.oracle, descent.native, descent.scale
        self.oracle.point.put(slice(None), descent.start)
        self._lazy_penalty = self.oracle.penalty if self.oracle.is_sparse else None
        self._gradient_scale, self._update = descent.gradient_scale, descent.native_update
        self._anchor, self._pull = descent.start if descent.pull else None, descent.pull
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

    def run(self, minibatches: Minibatches, order: Array, rates: Array) -> float:
        """Takes a step on each of the minibatches `order`, at these rates. Returns the sum of the steps' losses."""
        total, done = 0.0, 0
        while done < len(order):
            if self._native:
                values = self._native_steps(self._native, minibatches, order[done:], rates[done:])
                total, done = total + float(values.sum()), done + len(values)
            if done < len(order):  # C leaves to Python any step with an error to report, or a need for float64
                total, done = total + self._step(minibatches, int(order[done]), float(rates[done])), done + 1
        return total

    def _native_steps(self, native: NativeDescent, minibatches: Minibatches, order: Array, rates: Array) -> Array:
        with self._state_for_c() as state:
            return native.steps(minibatches, self._scale, order, rates, **state)

    @contextlib.contextmanager
    def _state_for_c(self) -> Iterator[dict[str, Any]]:
        """The state, whose arrays C updates in place. Its counters are read back afterwards."""
        counters = np.array([self._steps, self._rule.steps, self._averaged], np.int64)
        last_updated = self._last_updated if self._lazy_penalty else None
        moments = {"mean": self._rule.mean, "square": self._rule.square}
        decay = {"anchor": self._anchor, "pull": self._pull}
        yield moments | decay | {"lag": self._lag, "last_updated": last_updated, "counters": counters}
        self._steps, self._rule.steps, self._averaged = counters.tolist()

    def _step(self, minibatches: Minibatches, number: int, rate: float) -> float:
        value, indices, gradient = self.oracle.gradient(minibatches[number], self._scale)
        self._steps += 1
        if self._update:
            with self._state_for_c() as state:
                self._update.move(gradient, rate, **state)
            self.oracle.point.forget_derived()
        else:
            self._move(indices, gradient, rate)
        self._averaged += 0 if self._lag is None else int(minibatches.starts[number + 1] - minibatches.starts[number])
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
        if self._anchor is not None:
            step = step + self._pull * (old - self._anchor[indices])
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
    oracle: GradientOracle
    start: Array  # the parameters before the first step
    minibatches: Minibatches
    scale: float  # multiplies the weighted sum of a minibatch's losses
    schedule: Callable[[Array, int], Array]  # such as one of SCHEDULES
    first_minibatches: Minibatches | None = None  # used in place of `minibatches` in the first epoch, if any
    coordinates: Coordinates = IDENTITY
    gradient_scale: float = 1  # multiplies each gradient
    # Decoupled weight decay (Loshchilov and Hutter), towards `start`: a step gets this multiple of the way from there.
    pull: float = 0

    @functools.cached_property
    def native(self) -> NativeDescent | None:
        """The steps in C, if the oracle is there too."""
        if not self.oracle.native:
            return None
        return NativeDescent(self.oracle, self.coordinates, self.rule.NAME, self.rule.DECAYS, self.gradient_scale)

    @functools.cached_property
    def native_update(self) -> NativeUpdate | None:
        """The update of a step in C, if every step moves all entries and they are many."""
        oracle = self.oracle
        is_whole = not oracle.is_sparse and isinstance(oracle.free, slice)
        if not is_whole or oracle.point.kernels.name != "c" or len(self.start) < LEAST_ENTRIES_FOR_C:
            return None
        return NativeUpdate(oracle.point.flat, self.coordinates, self.rule.NAME, self.rule.DECAYS, self.gradient_scale)

    def find_rate(self, value: Callable[[Sequence[Samples], Array], float], ceiling: float | None = None) -> float:
        """The learning rate, up to `ceiling`, whose short trial run ends at the lowest objective.

        The candidates are a factor of 3 apart. `value(minibatches, vector)` gives the objective on some minibatches.
        """
        steps = _CEILING_TRIAL_STEPS if ceiling else _TRIAL_STEPS
        used = [self.minibatches[number] for number in range(min(steps, len(self.minibatches)))]
        scores: dict[int, float] = {}

        def rate(power: int) -> float:
            return float((ceiling or 0.03) * _TRIAL_FACTOR**power)

        def score(power: int) -> float:
            if power not in scores:
                stepper = _Stepper(self)
                try:
                    numbers = np.arange(steps)
                    stepper.run(self.minibatches, numbers % len(used), rate(power) * (1 - numbers / steps))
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
    """A run of `count` epochs of a `Descent`. `rate` is the initial learning rate.

    From the epoch `average_from`, counted from 0, the iterates are averaged. `random` orders the minibatches.
    """

    CHECKPOINTED = ("_stepper", "_done", "rate")
    CHECKPOINT_KEYS: ClassVar = {"_stepper": "_run"}

    def __init__(
        self, descent: Descent, count: int, rate: float, average_from: int | None, random: np.random.Generator
    ) -> None:
        self._descent, self._count, self._average_from, self._random = descent, count, average_from, random
        self._stepper, self._done = _Stepper(descent), 0
        self.rate = rate

    def state(self) -> State:
        return super().state() | {"chances": self._descent.minibatches.state(), "chains": self._descent.oracle.chains}

    def restore(self, state: State) -> None:
        super().restore(state)
        minibatches, in_c, stored = self._descent.minibatches, self._descent.oracle.chains, state.get("chains")
        minibatches.restore(state["chances"])
        # The run may have taken its steps in Python and now take them in C, or the reverse.
        if in_c and stored:
            for array, values in zip(in_c, stored, strict=True):
                array[:] = like(array, values)
        elif in_c:
            minibatches.copy_chains_to(in_c)
        elif stored:
            minibatches.take_chains(stored)

    def result(self) -> Array:
        """The point, or averaged point, after the epochs so far."""
        return self._stepper.result()

    def __iter__(self) -> Iterator[tuple[int, Array, float]]:
        """Yields each epoch's number, its point or averaged point, and the sum of its steps' objectives."""
        descent, stepper, schedule = self._descent, self._stepper, self._descent.schedule
        for epoch in range(self._done, self._count):
            if epoch == self._average_from:
                stepper.start_averaging()
            parts = descent.minibatches if epoch else descent.first_minibatches or descent.minibatches
            rates = self.rate * schedule(epoch + np.arange(len(parts)) / len(parts), self._count)
            total = stepper.run(parts, self._random.permutation(len(parts)), rates)
            stepper.flush_penalty(float(rates[-1]))
            self._done += 1
            yield self._done, stepper.result(), total
