"""Limited-memory BFGS; and OWL-QN, Andrew and Gao's form of it for an objective with terms c |w|."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ebmdsl.errors import ImpossibleError, NumericError
from ebmdsl.kernels.arrays import as_array, module_of, sent_to, to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.learn.state import Resumable, State, like, require

Function = Callable[[Array], tuple[float, Array]]

# More steps remembered mean fewer iterations, so keep as many as fit in this many numbers.
_MEMORY_NUMBERS, _LEAST_MEMORY, _MOST_MEMORY = 1 << 22, 10, 200
_SUFFICIENT_DECREASE, _CURVATURE = 1e-4, 0.9
_MOST_TRIALS = 25
# Converged: the objective fell by less than this share of itself over so many iterations.
TOLERANCE, _PERIOD = 1e-5, 10
# A probe's length, as a share of its parameter's; and the least curvature whose units float32 can hold.
_PROBE, _LEAST_BEND = 1e-3, 1e-20


class _Curvature(Resumable):
    """The last steps s and changes of gradient y, in the compact form of Byrd, Nocedal and Schnabel.

    An iteration reads the long vectors just twice, each time in one matrix product. The small matrices are
    indexed by slot, and are 0 for a slot that is free. They stay on the host.
    """

    KEPT = ("_with_gradient", "_s_y", "_y_y", "_inverse", "_count", "_scale")

    def __init__(self, gradient: Array) -> None:
        size = min(max(_MEMORY_NUMBERS // max(len(gradient), 1), _LEAST_MEMORY), _MOST_MEMORY)
        self._vectors: Array = module_of(gradient).zeros((2 * size, len(gradient)), gradient.dtype)  # s, y, s, y, ...
        self._with_gradient = np.zeros(2 * size)
        self._s_y, self._y_y = np.zeros(size), np.zeros((size, size))
        self._inverse = np.zeros((size, size))  # of the triangle of each s times each y that is no older
        self._rows = self._count = 0
        self._scale = 0.0

    def __bool__(self) -> bool:
        return self._scale > 0

    def state(self) -> State:
        return super().state() | {"vectors": self._vectors[: self._rows]}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._rows = len(state["vectors"])
        require(self._count >= 0)
        self._vectors[: self._rows] = like(self._vectors[: self._rows], state["vectors"])

    def forget(self) -> None:
        self._inverse.fill(0)
        self._scale = 0.0

    def record(self, step: Array, old_gradient: Array, gradient: Array) -> None:
        slot = self._count % len(self._s_y)
        self._rows = rows = max(self._rows, 2 * slot + 2)
        self._vectors[2 * slot] = step
        change = np.subtract(gradient, old_gradient, out=self._vectors[2 * slot + 1])
        before = self._with_gradient.copy()
        self._with_gradient[:rows] = to_host(self._vectors[:rows] @ gradient)
        with_change = self._with_gradient - before
        self._y_y[slot] = self._y_y[:, slot] = with_change[1::2]
        self._s_y[slot], self._y_y[slot, slot] = s_y, y_y = float(step @ change), float(change @ change)
        self._inverse[slot] = self._inverse[:, slot] = 0
        if s_y > 0 and y_y > 0:
            self._inverse[:, slot] = self._inverse @ with_change[0::2] / -s_y
            self._inverse[slot, slot] = 1 / s_y
            self._scale, self._count = s_y / y_y, self._count + 1

    def direction(self, gradient: Array, is_recorded: bool = True) -> Array:
        """`is_recorded` says that this is the gradient that `record` saw last."""
        if not self:
            return as_array(gradient / -float(np.linalg.norm(gradient.astype(np.float64))))
        products, weights = self._with_gradient.copy(), np.empty_like(self._with_gradient)
        if not is_recorded:
            products[: self._rows] = to_host(self._vectors[: self._rows] @ gradient)
        alpha = self._inverse @ products[0::2]
        along_y = self._scale * (products[1::2] - self._y_y @ alpha)
        weights[0::2], weights[1::2] = (along_y - self._s_y * alpha) @ self._inverse, self._scale * alpha
        direction: Array = sent_to(gradient, weights[: self._rows].astype(gradient.dtype)) @ self._vectors[: self._rows]
        direction -= self._scale * gradient
        return direction


class Minimiser(Resumable):
    KEPT = ("point", "value", "_gradient", "_curvature", "_recent", "_floor", "_round_began_at")

    def __init__(
        self,
        function: Function,
        point: Array,
        kinks: Array | None = None,
        tolerance: float = TOLERANCE,
        sizes: Sequence[int] = (),
    ) -> None:
        """`kinks` holds each entry's c. The function includes those terms, with the slope 0 at 0.

        `sizes` parts the vector into parameters, whose scales may differ.
        """
        self._function, self._kinks, self._tolerance, self._sizes = function, kinks, tolerance, sizes
        self.point = point
        self.value, self._gradient = self._smooth_part(point)
        self._floor = TOLERANCE * abs(self.value)  # so that an objective which tends to 0 converges too
        self._begin_round(None)
        self._round_began_at = math.inf

    def _begin_round(self, units: Array | None) -> None:
        """Curvature is modelled in the `units` given."""
        self._units, self._curvature = units, _Curvature(self._gradient)
        self._recent, self._round_began_at = [self.value], self.value

    def state(self) -> State:
        return super().state() | {"units": self._units}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._units = None if state["units"] is None else like(self.point, state["units"])

    def _smooth_part(self, point: Array) -> tuple[float, Array]:
        value, gradient = self._function(point)
        return float(value), gradient if self._kinks is None else gradient - self._kinks * np.sign(point)

    @property
    def _least_gain(self) -> float:
        return self._tolerance * max(abs(self.value), self._floor)

    def __iter__(self) -> Iterator[tuple[Array, float]]:
        """Each iterate with its value, until convergence."""
        while True:
            while not self._has_converged() and self._step():
                yield self.point, self.value
            if self._kinks is not None or len(self._sizes) < 2 or self._round_began_at - self.value <= self._least_gain:
                return
            units = _units_if_stalled(self._function, self.point, self._gradient, self._sizes, self._least_gain)
            if units is None:
                return
            self._begin_round(units)

    def _has_converged(self) -> bool:
        return len(self._recent) > _PERIOD and self._recent[0] - self.value <= self._least_gain

    def _in_units(self, vector: Array) -> Array:
        return vector if self._units is None else as_array(vector * self._units)

    def _step(self) -> bool:
        """Fails when the point is as near as this precision allows."""
        kinks, gradient, curvature = self._kinks, self._gradient, self._curvature
        steepest = gradient if kinks is None else _pseudo_gradient(self.point, gradient, kinks)
        if not steepest.any():
            return False
        search = _line_search if kinks is None else functools.partial(_orthant_search, kinks=kinks)
        while True:
            direction = self._in_units(curvature.direction(self._in_units(steepest), kinks is None))
            if found := search(self._smooth_part, self.point, self.value, steepest, direction):
                break
            if not curvature:
                return False
            curvature.forget()
        step, self.point, self.value, self._gradient = found
        step = step if self._units is None else step / self._units
        curvature.record(step, self._in_units(gradient), self._in_units(self._gradient))
        self._recent = [*self._recent[-_PERIOD:], self.value]
        return True


def minimise(function: Function, point: Array) -> Iterator[tuple[Array, float]]:
    """The start and then each iterate, with its value."""
    minimiser = Minimiser(function, point)
    yield minimiser.point, minimiser.value
    yield from minimiser


def _units_if_stalled(
    function: Function, point: Array, gradient: Array, sizes: Sequence[int], least_gain: float
) -> Array | None:
    """A stiff parameter can hide the slope of a slack one. So measure the curvature along each one's own gradient, and
    if steps on them alone promise a gain, give the units in which those curvatures are all 1."""
    units, promised = np.ones_like(point), 0.0
    for start, stop in itertools.pairwise([0, *itertools.accumulate(sizes)]):
        own = slice(start, stop)
        if not (slope := float(np.linalg.norm(gradient[own].astype(np.float64)))):
            continue
        length, probed = _PROBE * max(float(np.linalg.norm(point[own])), 1), point.copy()
        direction = gradient[own] / -slope
        probed[own] += length * direction
        try:
            bend = abs(float((function(probed)[1][own] - gradient[own]) @ direction)) / length
        except (NumericError, ImpossibleError):
            continue
        if bend > _LEAST_BEND:
            units[own], promised = bend**-0.5, promised + slope**2 / (2 * bend)
    return units if promised > least_gain else None


def _pseudo_gradient(point: Array, gradient: Array, kinks: Array) -> Array:
    """At 0, an entry moves only if its slope is steeper than the kink."""
    return as_array(gradient + np.where(point == 0, -np.clip(gradient, -kinks, kinks), kinks * np.sign(point)))


def _orthant_search(
    function: Function, start: Array, value: float, steepest: Array, direction: Array, kinks: Array
) -> tuple[Array, Array, float, Array] | None:
    """Backtracks. An entry with a kink stops at 0 instead of crossing it, and leaves 0 only downhill."""
    orthant = np.where(start == 0, -np.sign(steepest), np.sign(start))
    for halvings in range(_MOST_TRIALS):
        point = start + direction * direction.dtype.type(0.5**halvings)
        point[(np.sign(point) != orthant) & (kinks > 0)] = 0
        step = point - start
        if (slope := float(steepest @ step)) >= 0:
            continue
        try:
            reached, gradient = function(point)
        except (NumericError, ImpossibleError):
            continue
        if reached < value + _SUFFICIENT_DECREASE * slope:
            return step, point, reached, gradient
    return None


def _line_search(
    function: Function, start: Array, value: float, gradient: Array, direction: Array
) -> tuple[Array, Array, float, Array] | None:
    """A step that meets Wolfe's conditions, or failing that one that lowers the value."""
    slope = float(gradient @ direction)
    length, has_overshot = 1.0, False
    best, fault = None, None
    for _ in range(_MOST_TRIALS if slope < 0 else 0):
        step = direction if length == 1 else direction * direction.dtype.type(length)
        point = start + step
        try:
            reached, new_gradient = function(point)
        except (NumericError, ImpossibleError) as error:  # a step too far overflows, or leaves a function's domain
            reached, new_gradient, fault = math.inf, gradient, error
        if reached < value + _SUFFICIENT_DECREASE * length * slope:
            best = step, point, reached, new_gradient
            if has_overshot or float(new_gradient @ direction) >= _CURVATURE * slope:
                break
            length *= 4
        elif best or -length * slope < np.finfo(start.dtype).eps * abs(value) / 16:
            break
        else:  # towards the least point of the parabola through what is known
            has_overshot = True
            guess = -slope * length**2 / (2 * (reached - value - slope * length))
            length = min(max(guess, 0.1 * length), 0.5 * length)
    if best is None and fault is not None:
        raise NumericError(str(fault))
    return best


def iterations_left(values: Sequence[float]) -> int | None:
    """An estimate from the latest values, if their gains keep shrinking as they have."""
    span = min((len(values) - 1) // 2, 2 * _PERIOD)
    if span < 2:
        return None
    earlier, later = values[-1 - 2 * span] - values[-1 - span], values[-1 - span] - values[-1]
    goal = TOLERANCE * abs(values[-1]) * span / _PERIOD
    if not earlier > later > 0 < goal:
        return None
    return max(1, math.ceil(span * math.log(goal / later) / math.log(later / earlier)))
