"""L-BFGS, and OWL-QN (Andrew and Gao), its variant for an objective with an L1 penalty.

L-BFGS runs in preconditioned coordinates u, in which a step u moves the point by P u. So each iteration uses P twice:
its transpose takes the gradient into those coordinates, and P takes the direction back out. `conditioning.py` chooses
P, and may refine it after the first few steps. The history is in the old coordinates then, so L-BFGS restarts.

The vectors may be on the host or on a device. `CHECKPOINTED` lists the attributes that a checkpoint stores, and
`CHECKPOINT_KEYS` the keys of those that the file names differently; see `state.py`.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import ClassVar

import numpy as np

from ebmdsl.backends.arrays import as_array, is_on_device, module_of, sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import run_each
from ebmdsl.errors import ImpossibleError, NumericError
from ebmdsl.learn.conditioning import GradientChange, ParameterStructure, Preconditioner
from ebmdsl.learn.state import Resumable, State, like, require

# Maps a point to the objective's value and gradient there.
Function = Callable[[Array], tuple[float, Array]]
# The result of a line search: the step length, and the point that it reached with its value and gradient.
_AcceptedStep = tuple[float, Array, float, Array]

# A longer history means fewer iterations, so it has as many pairs (s, y) as fit in this many floats. To reach
# `_USUAL_PAIRS` it may take four times as many floats, and to reach `_MIN_PAIRS` any number.
_HISTORY_FLOATS = 1 << 23
_MIN_PAIRS, _USUAL_PAIRS, _MAX_PAIRS = 10, 16, 200
# A preconditioner from single samples already covers the stiff directions, so these many pairs do as well as more.
_PAIRS_AFTER_SAMPLING = 8
_SUFFICIENT_DECREASE, _CURVATURE = 1e-4, 0.9  # c1 and c2 of the Wolfe conditions
# The most step lengths that a line search tries, and the number that `missed_gain` tries.
_MAX_TRIALS, _NEWTON_TRIALS = 25, 4
_MAX_FIRST_LENGTH = 16.0  # the longest first trial of a run
# The usual initial inverse Hessian, s.y / y.y times the identity, is too small once the history covers the stiff
# directions. So it is multiplied by up to this, until the minimum along each line lies near the step length 1.
_MAX_SCALE_BOOST = 8.0
_TRUST_RADIUS = 4.0  # where there are plateaus, no step moves an entry by more than this, or than the largest entry
# An entry is on a plateau if shrinking it by this share changes its slope by less than this factor. It is then shrunk
# by each of these shares.
_PLATEAU_PROBE, _PLATEAU_FACTOR, _PLATEAU_SHARES = 0.01, 4, (0.5, 0.75, 1)
# Threads work on chunks of about this length. The chunks do not depend on the number of threads, so no result does.
_CHUNK_LENGTH = 1 << 17
_ROWS_A_PRODUCT = 4  # of the history, which BLAS multiplies in one pass over the gradient
# The run has converged when the objective falls by less than this fraction of itself over this many iterations.
TOLERANCE, _CONVERGENCE_WINDOW = 1e-5, 10


class _InverseHessian(Resumable):
    """The L-BFGS approximation, in the compact form of Byrd, Nocedal and Schnabel. It is false while it is empty.

    The latest steps s and changes of gradient y lie in a ring buffer. An iteration reads that just twice, each time in
    one matrix product. The small matrices of their dot products are indexed by slot of the buffer, are 0 for an empty
    slot, and stay on the host.
    """

    CHECKPOINTED = ("_dot_gradient", "_s_y", "_y_y", "_inverse", "count", "_scale", "_scale_boost")
    CHECKPOINT_KEYS: ClassVar = {"_dot_gradient": "_with_gradient", "_scale_boost": "_boldness"}

    def __init__(self, gradient: Array, threads: int, buffer: Array | None = None) -> None:
        """`buffer` is the history of an approximation which is no longer used. Its pages cost less than new ones."""
        if buffer is None:
            affordable = _affordable_pairs(gradient)
            pairs = min(max(affordable, min(4 * affordable, _USUAL_PAIRS), _MIN_PAIRS), _MAX_PAIRS)
            buffer = module_of(gradient).zeros((2 * int(pairs), len(gradient)), gradient.dtype)
        self._history, size = buffer, len(buffer) // 2  # s, y, s, y, ...
        self._dot_gradient = np.zeros(2 * size)  # each row of the history times the latest gradient
        self._s_y, self._y_y = np.zeros(size), np.zeros((size, size))
        # The inverse of R, where R[i, j] is s[i] . y[j] if pair j is no older than pair i, and otherwise 0.
        self._inverse = np.zeros((size, size))
        # The rows of the history that are in use, and the number of pairs accepted so far.
        self._rows = self.count = 0
        # The initial inverse Hessian is the identity times `_scale`, which is s.y / y.y, times `_scale_boost`.
        self._scale, self._scale_boost, self._threads = 0.0, 1.0, threads
        count = 1 if is_on_device(gradient) else 2 * (len(gradient) // (2 * _CHUNK_LENGTH)) or 1
        self._chunks = [slice(len(gradient) * n // count, len(gradient) * (n + 1) // count) for n in range(count)]

    def __bool__(self) -> bool:
        return self._scale > 0

    def state(self) -> State:
        return super().state() | {"vectors": self._history[: self._rows]}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._rows = len(state["vectors"])
        require(self.count >= 0)
        self._history[: self._rows] = like(self._history[: self._rows], state["vectors"])

    def emptied(self, gradient: Array, most_pairs: int = _MAX_PAIRS) -> "_InverseHessian":
        """A new approximation, which takes over this one's buffer."""
        return _InverseHessian(gradient, self._threads, self._history[: 2 * most_pairs])

    def pairs(self) -> tuple[Array, Array]:
        """The stored steps s and changes of gradient y, each as an array [pairs, entries]."""
        rows = 2 * min(self.count, len(self._s_y))
        return self._history[0:rows:2], self._history[1:rows:2]

    def reset(self) -> None:
        """Discards the approximation, so that the next direction is that of steepest descent."""
        self._inverse.fill(0)
        self._scale, self._scale_boost = 0.0, 1.0

    def record(self, step: Array, old_gradient: Array, gradient: Array) -> tuple[float, float]:
        """Adds a pair (s, y), unless s . y is not positive. Returns s . y, and s times the new gradient."""
        slot = self.count % len(self._s_y)
        self._rows = rows = max(self._rows, 2 * slot + 2)

        def store(chunk: slice) -> tuple[float, float]:
            self._history[2 * slot, chunk] = step[chunk]
            change = np.subtract(gradient[chunk], old_gradient[chunk], out=self._history[2 * slot + 1, chunk])
            return float(_dot(step[chunk], change)), float(_dot(change, change))

        s_y, y_y = np.sum(run_each(store, self._chunks, self._threads), 0).tolist()
        # Threads take whole rows, since `np.dot` would copy a chunk of several.
        count = min(len(self._chunks), math.ceil(rows / _ROWS_A_PRODUCT))
        groups = [self._history[rows * n // count : rows * (n + 1) // count] for n in range(count)]
        products = run_each(lambda group: to_host(_dot(group, gradient)), groups, self._threads)
        dot_gradient: list[float] = np.concatenate(products).tolist()
        before = self._dot_gradient.copy()
        self._dot_gradient[:rows] = dot_gradient
        dot_change = self._dot_gradient - before
        self._y_y[slot] = self._y_y[:, slot] = dot_change[1::2]
        self._s_y[slot], self._y_y[slot, slot] = s_y, y_y
        self._inverse[slot] = self._inverse[:, slot] = 0
        if s_y > 0 and y_y > 0:
            self._inverse[:, slot] = self._inverse @ dot_change[0::2] / -s_y
            self._inverse[slot, slot] = 1 / s_y
            self._scale, self.count = s_y / y_y, self.count + 1
        return s_y, dot_gradient[2 * slot]

    def adapt_scale(self, best_length: float) -> None:
        """Adjusts the initial inverse Hessian, given the step length that would have been best on the last line."""
        self._scale_boost = min(max(self._scale_boost * min(max(best_length, 0.25), 2) ** 0.3, 1), _MAX_SCALE_BOOST)

    def direction(self, gradient: Array, is_recorded: bool) -> Array:
        """The quasi-Newton direction -H g. `is_recorded` says that `record` saw this gradient last."""
        if not self:
            return as_array(gradient / -float(np.linalg.norm(gradient.astype(np.float64))))
        products, weights = self._dot_gradient.copy(), np.empty_like(self._dot_gradient)
        vectors, scale = self._history[: self._rows], self._scale * self._scale_boost
        if not is_recorded:
            products[: self._rows] = to_host(vectors @ gradient)
        alpha = self._inverse @ products[0::2]
        along_y = scale * (products[1::2] - self._y_y @ alpha)
        weights[0::2], weights[1::2] = (along_y - self._s_y * alpha) @ self._inverse, scale * alpha
        coefficients, result = sent_to(gradient, weights[: self._rows].astype(gradient.dtype)), np.empty_like(gradient)

        def combine(chunk: slice) -> None:
            np.subtract(coefficients @ vectors[:, chunk], scale * gradient[chunk], out=result[chunk])

        run_each(combine, self._chunks, self._threads)
        return as_array(result)


def _dot(a: Array, b: Array) -> Array:
    """`a @ b`. NumPy's operator would keep the GIL, since the result is short."""
    return as_array(a @ b if is_on_device(a) else np.dot(a, b))


def _affordable_pairs(vector: Array) -> float:
    return _HISTORY_FLOATS / (2 * max(len(vector), 1))


class Minimiser(Resumable):
    """L-BFGS or OWL-QN from a starting point. Iterating over it gives each iterate with its value.

    Args:
        function: Gives the value and the gradient at a point, including any L1 penalty, whose slope at 0 is taken as 0.
        point: The starting vector.
        l1: For each entry w, the coefficient of |w| in the function. If it is given, the method is OWL-QN.
        tolerance: The relative decrease over ten iterations below which the run has converged.
        structure: How the vector's entries group into parameters, features and labels. It makes the preconditioners.
        threads: How many threads share the products with long vectors.
        estimate: A cheaper, smooth function with about the same curvature, on which to measure that.
        has_plateaus: Whether the function is flat far from the start, as a mixture's is once a component has lost all
            its samples. Steps are then kept short, and the run tries to leave a plateau before it ends.
        on_subset: The function without most of the samples. The steps before the preconditioner is refined are taken
            on it, and count as one iteration.
    """

    CHECKPOINT_KEYS: ClassVar = {
        "_inverse_hessian": "_curvature",
        "_recent_values": "_recent",
        "_value_floor": "_floor",
        "_value_at_restart": "_round_began_at",
        "_awaits_refining": "_is_learning",
    }
    CHECKPOINTED = ("point", "value", "_gradient", *CHECKPOINT_KEYS)

    def __init__(
        self,
        function: Function,
        point: Array,
        l1: Array | None = None,
        tolerance: float = TOLERANCE,
        structure: ParameterStructure | None = None,
        threads: int = 1,
        estimate: Function | None = None,
        on_subset: Function | None = None,
        has_plateaus: bool = False,
    ) -> None:
        self._has_plateaus = has_plateaus and l1 is None
        self._estimate, self._on_subset = estimate, on_subset if l1 is None else None
        self._function, self._l1, self._tolerance, self._threads = function, l1, tolerance, threads
        structure = structure or ParameterStructure()
        # OWL-QN's orthants lie along the original axes, so it takes no preconditioner.
        self.point, self._structure = point, structure if l1 is None else ParameterStructure(structure.sizes)
        self._evaluations = 0
        # Set at the end of the run, if a Newton step still predicted a decrease then.
        self._final_preconditioner: Preconditioner | None = None
        self.value, self._gradient = self._value_and_smooth_gradient(point)
        # The tolerance is relative to at least this, so that an objective which tends to 0 converges too.
        self._value_floor = TOLERANCE * abs(self.value)
        self._inverse_hessian = _InverseHessian(self._gradient, threads)
        self._restart(self._structure.initial_preconditioner(self._gradient))
        self._value_at_restart, self._awaits_refining = math.inf, True

    def _restart(self, preconditioner: Preconditioner, most_pairs: int = _MAX_PAIRS) -> None:
        """Starts with an empty history, in the coordinates of this preconditioner."""
        self._preconditioner = preconditioner
        self._inverse_hessian = self._inverse_hessian.emptied(self._gradient, most_pairs)
        self._preconditioned_gradient = preconditioner.gradient(self._gradient)
        self._recent_values, self._awaits_refining = [self.value], False

    def state(self) -> State:
        return super().state() | {"metric": self._preconditioner.state()}

    def restore(self, state: State) -> None:
        require(pairs := len(state["_curvature"]["_s_y"]))
        self._inverse_hessian = self._inverse_hessian.emptied(self._gradient, pairs)
        super().restore(state)
        self._on_subset = None
        self._preconditioner = self._structure.restored_preconditioner(state["metric"], self.point)
        self._preconditioned_gradient = self._preconditioner.gradient(self._gradient)

    def _value_and_smooth_gradient(self, point: Array) -> tuple[float, Array]:
        """The function's value, with the L1 penalty; and its gradient, without that penalty's."""
        self._evaluations += 1
        value, gradient = self._function(point)
        return float(value), gradient if self._l1 is None else gradient - self._l1 * np.sign(point)

    @property
    def _pseudo_gradient(self) -> Array:
        """The direction of steepest ascent: the gradient, or under an L1 penalty the subgradient of least norm."""
        return self._gradient if self._l1 is None else _least_subgradient(self.point, self._gradient, self._l1)

    def _gradient_change(self) -> GradientChange:
        """How a step from the present point changes the gradient; 0 if the function is undefined there."""
        function = self._estimate or self._value_and_smooth_gradient
        here = function(self.point)[1] if self._estimate else self._gradient

        def change(step: Array) -> Array:
            try:
                gradient = function(self.point + sent_to(self.point, step.astype(self.point.dtype)))[1]
            except (NumericError, ImpossibleError):
                return np.zeros(len(step))
            return to_host(gradient - here)

        return change

    @property
    def _min_decrease(self) -> float:
        return self._tolerance * max(abs(self.value), self._value_floor)

    def __iter__(self) -> Iterator[tuple[Array, float]]:
        """Each iterate with its value, until convergence."""
        if self._on_subset and self._start_on(self._on_subset):
            yield self.point, self.value
        while True:
            while not self._has_converged() and self._step():
                yield self.point, self.value
            # Ill conditioning can look like convergence. So measure the curvature, and restart with it as the
            # preconditioner if a Newton step predicts a decrease and the last restart gained something.
            preconditioner, predicted = self._structure.measured_preconditioner(
                self._gradient_change(), self.point, self._pseudo_gradient, self._preconditioner
            )
            if self._l1 is not None or min(predicted, self._value_at_restart - self.value) <= self._min_decrease:
                if self._has_plateaus and self._leave_plateau():
                    yield self.point, self.value
                    continue
                self._final_preconditioner = preconditioner if predicted > self._min_decrease else None
                return
            self._restart(preconditioner)
            self._value_at_restart = self.value

    def _leave_plateau(self) -> bool:
        """Shrinks the entries that are stuck on a plateau, and restarts there if that gains enough.

        A long step can leave an entry where a softmax or a sigmoid has saturated. Its slope may point back towards 0,
        but is too slight for any step to follow.
        """
        point, gradient = self.point, self._gradient
        inward = point * (point * gradient > 0)
        if not inward.any():
            return False
        best = self.value - self._min_decrease, point, gradient
        with contextlib.suppress(NumericError, ImpossibleError), np.errstate(all="ignore"):
            growth = self._function(point - _PLATEAU_PROBE * inward)[1] / gradient
            stuck = inward * ((growth > 1 / _PLATEAU_FACTOR) & (growth < _PLATEAU_FACTOR))
            for share in _PLATEAU_SHARES if stuck.any() else ():
                value, slopes = self._value_and_smooth_gradient(trial := point - share * stuck)
                best = (value, trial, slopes) if value < best[0] else best
        if best[1] is point:
            return False
        self.value, self.point, self._gradient = best
        self._restart(self._structure.initial_preconditioner(self._gradient))
        self._value_at_restart = math.inf
        return True

    def _start_on(self, on_subset: Function) -> bool:
        """Takes the first steps on a subset, and refines the preconditioner from them.

        If they do not lower the whole function, as from a good start, it undoes them and returns False.
        """
        function, first, start = self._function, self._preconditioner, (self.point, self.value, self._gradient)
        self._function, self._on_subset, has_gained = on_subset, None, False
        with contextlib.suppress(NumericError, ImpossibleError):
            self.value, self._gradient = on_subset(self.point)
            self._restart(self._structure.initial_preconditioner(self._gradient))
            for _ in range(self._structure.steps_before_refining or 0):
                if not self._step():
                    break
            self.value, self._gradient = function(self.point)
            has_gained = self.value < start[1]
        self._function, self._evaluations = function, 1  # as at the start of a run, the next step is Polyak's
        if not has_gained:
            self.point, self.value, self._gradient = start
        if not (has_gained and self._refine()):
            self._restart(first)
            self._awaits_refining = not has_gained
        return has_gained

    def _refine(self) -> bool:
        """Restarts with a preconditioner from the steps so far, if there is one."""
        self._awaits_refining = False
        steps, changes = self._inverse_hessian.pairs()
        if refined := self._structure.refined_preconditioner(self.point, steps, changes, self._preconditioner):
            enough = max(int(_affordable_pairs(self.point)), _PAIRS_AFTER_SAMPLING)
            self._restart(refined, enough if self._structure.from_samples else _MAX_PAIRS)
        return refined is not None

    def missed_gain(self) -> float:
        """After the last iterate: a lower bound on how much a Newton step would still lower a convex objective.

        It comes from the slopes along that step. The quadratic model alone can predict too much, as it does between the
        kinks of a piecewise linear function.
        """
        if self._final_preconditioner is None:
            return 0
        newton = self._final_preconditioner  # P P^T is the measured inverse Hessian
        direction, gain = -newton.step(newton.gradient(self._pseudo_gradient)), 0.0
        for length in (0.5 * 0.25**n for n in range(_NEWTON_TRIALS)):
            with contextlib.suppress(NumericError, ImpossibleError):
                gain = max(gain, -length * float(self._function(self.point + length * direction)[1] @ direction))
        return gain

    def descend(self, evaluations: int) -> None:
        """Takes steps until it converges, or has evaluated the function about this many times in all."""
        while self._evaluations < evaluations and not self._has_converged() and self._step():
            pass

    def _has_converged(self) -> bool:
        values = self._recent_values
        return len(values) > _CONVERGENCE_WINDOW and values[0] - self.value <= self._min_decrease

    def _first_length(self) -> float:
        """Polyak's step for an objective whose minimum is near 0, as it is with many sparse features; within limits."""
        slope = float(np.linalg.norm(self._preconditioned_gradient.astype(np.float64)))
        return min(max(self.value / slope, 1), _MAX_FIRST_LENGTH)

    def _step(self) -> bool:
        """One iteration. Returns False if no step lowers the value at this floating-point precision."""
        if self._awaits_refining and self._inverse_hessian.count == self._structure.steps_before_refining:
            self._refine()
        l1, inverse_hessian, preconditioner = self._l1, self._inverse_hessian, self._preconditioner
        uphill = self._pseudo_gradient
        if not uphill.any():
            return False
        radius = max(_TRUST_RADIUS, float(np.abs(self.point).max())) if self._has_plateaus else math.inf
        search = (
            functools.partial(_line_search, radius=radius) if l1 is None else functools.partial(_orthant_search, l1=l1)
        )
        while True:
            direction = inverse_hessian.direction(self._preconditioned_gradient if l1 is None else uphill, l1 is None)
            if not inverse_hessian and self._structure.features is not None and self._evaluations == 1:
                direction *= self._first_length()
            along = preconditioner.step(direction)
            if found := search(self._value_and_smooth_gradient, self.point, self.value, uphill, along):
                break
            if not inverse_hessian:
                return False
            inverse_hessian.reset()
        (length, point, self.value, self._gradient), had_curvature = found, bool(inverse_hessian)
        step = point - self.point if l1 is not None else direction if length == 1 else direction * length
        self.point, old_gradient = point, self._preconditioned_gradient
        self._preconditioned_gradient = preconditioner.gradient(self._gradient)
        s_y, end_slope = inverse_hessian.record(step, old_gradient, self._preconditioned_gradient)
        if l1 is None and had_curvature and s_y > 0:
            inverse_hessian.adapt_scale(length * (1 - end_slope / s_y))
        self._recent_values = [*self._recent_values[-_CONVERGENCE_WINDOW:], self.value]
        return True


def minimise(function: Function, point: Array) -> Iterator[tuple[Array, float]]:
    """Runs L-BFGS with default settings. Yields the start and then each iterate, with its value."""
    minimiser = Minimiser(function, point)
    yield minimiser.point, minimiser.value
    yield from minimiser


def _least_subgradient(point: Array, gradient: Array, l1: Array) -> Array:
    """The subgradient of least norm. An entry at 0 moves only if its slope exceeds its L1 coefficient."""
    return as_array(gradient + np.where(point == 0, -np.clip(gradient, -l1, l1), l1 * np.sign(point)))


def _orthant_search(
    function: Function, start: Array, value: float, uphill: Array, direction: Array, l1: Array
) -> _AcceptedStep | None:
    """OWL-QN's backtracking search. A penalised entry stops at 0 instead of crossing it, and leaves 0 only downhill."""
    orthant = np.where(start == 0, -np.sign(uphill), np.sign(start))
    for halvings in range(_MAX_TRIALS):
        point = start + direction * direction.dtype.type(0.5**halvings)
        point[(np.sign(point) != orthant) & (l1 > 0)] = 0
        step = point - start
        if (slope := float(uphill @ step)) >= 0:
            continue
        try:
            reached, gradient = function(point)
        except (NumericError, ImpossibleError):
            continue
        if reached < value + _SUFFICIENT_DECREASE * slope:
            return 0.5**halvings, point, reached, gradient
    return None


def _line_search(
    function: Function, start: Array, value: float, gradient: Array, direction: Array, radius: float
) -> _AcceptedStep | None:
    """A step that meets the Wolfe conditions, or failing that one with sufficient decrease; None if there is none.

    It moves no entry by more than `radius`.
    """
    slope = float(gradient @ direction)
    best, last_error = None, None
    if not slope < 0:  # uphill, or NaN
        return None
    longest = radius if radius == math.inf else radius / float(np.abs(direction).max())
    length, has_overshot = min(1.0, longest), False
    for _ in range(_MAX_TRIALS):
        step = direction if length == 1 else direction * direction.dtype.type(length)
        point = start + step
        try:
            reached, new_gradient = function(point)
        except (NumericError, ImpossibleError) as error:  # a step too far overflows, or leaves a function's domain
            reached, new_gradient, last_error = math.inf, gradient, error
        if reached < value + _SUFFICIENT_DECREASE * length * slope:
            best = length, point, reached, new_gradient
            if has_overshot or length == longest or float(new_gradient @ direction) >= _CURVATURE * slope:
                break
            length = min(4 * length, longest)
        elif best or -length * slope < np.finfo(start.dtype).eps * abs(value) / 16:
            break
        else:  # backtrack by quadratic interpolation
            has_overshot = True
            guess = -slope * length**2 / (2 * (reached - value - slope * length))
            length = min(max(guess, 0.1 * length), 0.5 * length)
    if best is None and last_error is not None:
        raise NumericError(str(last_error))
    return best


def iterations_left(values: Sequence[float]) -> int | None:
    """Estimates the iterations until convergence from the latest objective values, assuming a linear rate.

    Returns None if there are too few values, or their decreases do not shrink.
    """
    span = min((len(values) - 1) // 2, 2 * _CONVERGENCE_WINDOW)
    if span < 2:
        return None
    earlier, later = values[-1 - 2 * span] - values[-1 - span], values[-1 - span] - values[-1]
    goal = TOLERANCE * abs(values[-1]) * span / _CONVERGENCE_WINDOW
    if not earlier > later > 0 < goal:
        return None
    return max(1, math.ceil(span * math.log(goal / later) / math.log(later / earlier)))
