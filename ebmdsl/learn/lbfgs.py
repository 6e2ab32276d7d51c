"""Limited-memory BFGS; and OWL-QN, Andrew and Gao's form of it for an objective with terms c |w|."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ebmdsl.backends.arrays import as_array, is_on_device, module_of, sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import run_each
from ebmdsl.errors import ImpossibleError, NumericError
from ebmdsl.learn.conditioning import Metric, Shapes
from ebmdsl.learn.state import Resumable, State, like, require

Function = Callable[[Array], tuple[float, Array]]
# The share of the direction that was taken, and the point that it reached with its value and gradient.
_Found = tuple[float, Array, float, Array]

# More steps remembered mean fewer iterations, so keep as many as fit in this many numbers. Up to the usual
# count, they are worth four times that room.
_MEMORY_NUMBERS, _LEAST_MEMORY, _USUAL_MEMORY, _MOST_MEMORY = 1 << 22, 10, 16, 200
_SUFFICIENT_DECREASE, _CURVATURE = 1e-4, 0.9
_MOST_TRIALS, _CHECKED_LENGTHS = 25, 4
# The usual guess at the curvature of unseen directions is too high once the stiff ones are remembered. So it is
# lowered until the least point of a line lies at about the first trial.
_MOST_BOLDNESS = 8.0
# Long vectors are cut into pieces of this length for threads, whose number then changes no result.
_PIECE = 1 << 17
# Converged: the objective fell by less than this share of itself over so many iterations.
TOLERANCE, _PERIOD = 1e-5, 10


class _Curvature(Resumable):
    """The last steps s and changes of gradient y, in the compact form of Byrd, Nocedal and Schnabel.

    An iteration reads the long vectors just twice, each time in one matrix product. The small matrices are
    indexed by slot, and are 0 for a slot that is free. They stay on the host.
    """

    KEPT = ("_with_gradient", "_s_y", "_y_y", "_inverse", "count", "_scale", "_boldness")

    def __init__(self, gradient: Array, threads: int) -> None:
        fitting = _MEMORY_NUMBERS / max(len(gradient), 1)
        size = int(min(max(fitting, min(4 * fitting, _USUAL_MEMORY), _LEAST_MEMORY), _MOST_MEMORY))
        self._vectors: Array = module_of(gradient).zeros((2 * size, len(gradient)), gradient.dtype)  # s, y, s, y, ...
        self._with_gradient = np.zeros(2 * size)
        self._s_y, self._y_y = np.zeros(size), np.zeros((size, size))
        self._inverse = np.zeros((size, size))  # of the triangle of each s times each y that is no older
        self._rows = self.count = 0
        self._scale, self._boldness, self._threads = 0.0, 1.0, threads
        count = 1 if is_on_device(gradient) else 2 * (len(gradient) // (2 * _PIECE)) or 1
        self._pieces = [slice(len(gradient) * n // count, len(gradient) * (n + 1) // count) for n in range(count)]

    def __bool__(self) -> bool:
        return self._scale > 0

    def state(self) -> State:
        return super().state() | {"vectors": self._vectors[: self._rows]}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._rows = len(state["vectors"])
        require(self.count >= 0)
        self._vectors[: self._rows] = like(self._vectors[: self._rows], state["vectors"])

    def pairs(self) -> tuple[Array, Array]:
        """The steps and the changes, a row for each."""
        rows = 2 * min(self.count, len(self._s_y))
        return self._vectors[0:rows:2], self._vectors[1:rows:2]

    def forget(self) -> None:
        self._inverse.fill(0)
        self._scale, self._boldness = 0.0, 1.0

    def record(self, step: Array, old_gradient: Array, gradient: Array) -> tuple[float, float]:
        """Returns the step's products with the change of gradient, and with the new gradient."""
        slot = self.count % len(self._s_y)
        self._rows = rows = max(self._rows, 2 * slot + 2)

        def products(piece: slice) -> Array:
            vectors, new = self._vectors[:rows, piece], gradient[piece]
            vectors[2 * slot] = step[piece]
            change = np.subtract(new, old_gradient[piece], out=vectors[2 * slot + 1])
            return np.append(to_host(vectors @ new), [float(vectors[2 * slot] @ change), float(change @ change)])

        *with_gradient, s_y, y_y = np.sum(run_each(products, self._pieces, self._threads), 0).tolist()
        before = self._with_gradient.copy()
        self._with_gradient[:rows] = with_gradient
        with_change = self._with_gradient - before
        self._y_y[slot] = self._y_y[:, slot] = with_change[1::2]
        self._s_y[slot], self._y_y[slot, slot] = s_y, y_y
        self._inverse[slot] = self._inverse[:, slot] = 0
        if s_y > 0 and y_y > 0:
            self._inverse[:, slot] = self._inverse @ with_change[0::2] / -s_y
            self._inverse[slot, slot] = 1 / s_y
            self._scale, self.count = s_y / y_y, self.count + 1
        return s_y, with_gradient[2 * slot]

    def adapt(self, best_length: float) -> None:
        """Told where the least point along the last direction lay."""
        self._boldness = min(max(self._boldness * min(max(best_length, 0.25), 2) ** 0.3, 1), _MOST_BOLDNESS)

    def direction(self, gradient: Array, is_recorded: bool) -> Array:
        """`is_recorded` says that this is the gradient that `record` saw last."""
        if not self:
            return as_array(gradient / -float(np.linalg.norm(gradient.astype(np.float64))))
        products, weights = self._with_gradient.copy(), np.empty_like(self._with_gradient)
        vectors, scale = self._vectors[: self._rows], self._scale * self._boldness
        if not is_recorded:
            products[: self._rows] = to_host(vectors @ gradient)
        alpha = self._inverse @ products[0::2]
        along_y = scale * (products[1::2] - self._y_y @ alpha)
        weights[0::2], weights[1::2] = (along_y - self._s_y * alpha) @ self._inverse, scale * alpha
        placed, result = sent_to(gradient, weights[: self._rows].astype(gradient.dtype)), np.empty_like(gradient)

        def combine(piece: slice) -> None:
            np.subtract(placed @ vectors[:, piece], scale * gradient[piece], out=result[piece])

        run_each(combine, self._pieces, self._threads)
        return as_array(result)


class Minimiser(Resumable):
    KEPT = ("point", "value", "_gradient", "_curvature", "_recent", "_floor", "_round_began_at", "_is_learning")

    def __init__(
        self,
        function: Function,
        point: Array,
        kinks: Array | None = None,
        tolerance: float = TOLERANCE,
        shapes: Shapes | None = None,
        threads: int = 1,
    ) -> None:
        """`kinks` holds each entry's c. The function includes those terms, with the slope 0 at 0."""
        self._function, self._kinks, self._tolerance, self._threads = function, kinks, tolerance, threads
        shapes = shapes or Shapes()
        self.point, self._shapes = point, shapes if kinks is None else Shapes(shapes.sizes)  # kinks allow no metric
        self._evaluations = 0
        self._last_metric: Metric | None = None  # in which a Newton step still promised a gain at the end
        self.value, self._gradient = self._smooth_part(point)
        self._floor = TOLERANCE * abs(self.value)  # so that an objective which tends to 0 converges too
        self._begin_round(self._shapes.first_metric(self._gradient))
        self._round_began_at, self._is_learning = math.inf, True

    def _begin_round(self, metric: Metric) -> None:
        """Curvature is modelled in the coordinates that the metric maps to the entries."""
        self._metric, self._curvature = metric, _Curvature(self._gradient, self._threads)
        self._slope, self._recent, self._is_learning = metric(self._gradient), [self.value], False

    def state(self) -> State:
        return super().state() | {"metric": self._metric.state()}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._metric = self._shapes.restored_metric(state["metric"], self.point)
        self._slope = self._metric(self._gradient)

    def _smooth_part(self, point: Array) -> tuple[float, Array]:
        self._evaluations += 1
        value, gradient = self._function(point)
        return float(value), gradient if self._kinks is None else gradient - self._kinks * np.sign(point)

    @property
    def _steepest(self) -> Array:
        return self._gradient if self._kinks is None else _pseudo_gradient(self.point, self._gradient, self._kinks)

    def _change(self, step: Array) -> Array:
        try:
            gradient = self._smooth_part(self.point + sent_to(self.point, step.astype(self.point.dtype)))[1]
        except (NumericError, ImpossibleError):
            return np.zeros(len(step))
        return to_host(gradient - self._gradient)

    @property
    def _least_gain(self) -> float:
        return self._tolerance * max(abs(self.value), self._floor)

    def __iter__(self) -> Iterator[tuple[Array, float]]:
        """Each iterate with its value, until convergence."""
        while True:
            while not self._has_converged() and self._step():
                yield self.point, self.value
            # A stiff direction can hide the slope of a slack one.
            metric, promised = self._shapes.measured_metric(self._change, self.point, self._steepest, self._metric)
            if self._kinks is not None or min(promised, self._round_began_at - self.value) <= self._least_gain:
                self._last_metric = metric if promised > self._least_gain else None
                return
            self._begin_round(metric)
            self._round_began_at = self.value

    def missed_gain(self) -> float:
        """After the last iterate: the fall that the slopes show along a Newton step, if the objective is convex there.

        The curvature alone can promise too much, as it does between the kinks around an optimum.
        """
        if self._last_metric is None:
            return 0
        direction, gain = -self._last_metric(self._last_metric(self._steepest)), 0.0
        for length in (0.5 * 0.25**n for n in range(_CHECKED_LENGTHS)):
            with contextlib.suppress(NumericError, ImpossibleError):
                gain = max(gain, -length * float(self._function(self.point + length * direction)[1] @ direction))
        return gain

    def descend(self, evaluations: int) -> None:
        """Takes steps until it has made about so many evaluations in all, or converges."""
        while self._evaluations < evaluations and not self._has_converged() and self._step():
            pass

    def _has_converged(self) -> bool:
        return len(self._recent) > _PERIOD and self._recent[0] - self.value <= self._least_gain

    def _step(self) -> bool:
        """Fails when the point is as near as this precision allows."""
        if self._is_learning and self._curvature.count == self._shapes.steps_to_learn_from:
            self._begin_round(self._shapes.learnt_metric(*self._curvature.pairs()))
        kinks, curvature, metric = self._kinks, self._curvature, self._metric
        steepest = self._steepest
        if not steepest.any():
            return False
        search = _line_search if kinks is None else functools.partial(_orthant_search, kinks=kinks)
        while True:
            direction = curvature.direction(self._slope if kinks is None else steepest, kinks is None)
            if found := search(self._smooth_part, self.point, self.value, steepest, metric(direction)):
                break
            if not curvature:
                return False
            curvature.forget()
        (length, point, self.value, self._gradient), was_guided = found, bool(curvature)
        step = point - self.point if kinks is not None else direction if length == 1 else direction * length
        self.point, before, self._slope = point, self._slope, metric(self._gradient)
        bend, slope = curvature.record(step, before, self._slope)
        if kinks is None and was_guided and bend > 0:
            curvature.adapt(length * (1 - slope / bend))
        self._recent = [*self._recent[-_PERIOD:], self.value]
        return True


def minimise(function: Function, point: Array) -> Iterator[tuple[Array, float]]:
    """The start and then each iterate, with its value."""
    minimiser = Minimiser(function, point)
    yield minimiser.point, minimiser.value
    yield from minimiser


def _pseudo_gradient(point: Array, gradient: Array, kinks: Array) -> Array:
    """At 0, an entry moves only if its slope is steeper than the kink."""
    return as_array(gradient + np.where(point == 0, -np.clip(gradient, -kinks, kinks), kinks * np.sign(point)))


def _orthant_search(
    function: Function, start: Array, value: float, steepest: Array, direction: Array, kinks: Array
) -> _Found | None:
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
            return 0.5**halvings, point, reached, gradient
    return None


def _line_search(function: Function, start: Array, value: float, gradient: Array, direction: Array) -> _Found | None:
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
            best = length, point, reached, new_gradient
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
