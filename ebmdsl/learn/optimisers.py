"""The optimiser of a run, set up for its model and data, as a source of epochs."""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.errors import NumericError, UsageError
from ebmdsl.learn import frank_wolfe, lbfgs, stochastic
from ebmdsl.learn.conditioning import Shapes
from ebmdsl.learn.corpus import Corpus, mean_objective
from ebmdsl.learn.geometry import Geometry
from ebmdsl.learn.minibatches import Minibatch, Walker, free_places, minibatches
from ebmdsl.learn.settings import Settings
from ebmdsl.learn.state import Resumable, State, like
from ebmdsl.program.program import Program
from ebmdsl.runtime.objective import Objective, require_weight
from ebmdsl.runtime.parameters import ParameterValues

# A stochastic run makes at least this many epochs, and more where that gives too few steps.
_EPOCHS, _STEPS, _MOST_EPOCHS = 20, 2000, 500
_RATE_FOR_SAMPLES, _RATE_FOR_PERSISTENT_SAMPLES = 0.03, 0.01
_MOST_DUAL_BLOCKS, _SMALL_BATCH = 1000, 8
# Where bcfw was only a default, adam takes over if it needs more epochs than this.
_DUAL_TRIAL_EPOCHS = 60
_LEAST_CHECKING_PASSES = 8

Record = dict[str, Any]
_Epochs = Iterator[tuple[Array, Record]]


class Optimiser:
    def __init__(
        self,
        program: Program,
        objective: Objective,
        data: Corpus,
        start: ParameterValues,
        settings: Settings,
        geometry: Geometry,
    ) -> None:
        self._program, self._objective, self._data, self._start = program, objective, data, start
        self._geometry, self._penalty = geometry, geometry.penalty
        self._settings, self._random = settings, np.random.default_rng(settings.seed)
        self._method: Resumable = Resumable()
        self._successor: Optimiser | None = None
        self._unregularized = dataclasses.replace(objective, regularizer=None)
        self._has_features = any(field.kind == "features" for field in program.schema.fields)
        of_nets = {parameter.name for parameter in program.schema.parameters if parameter.net}
        self._net_weights = sum(len(start.spans[name]) for name in of_nets - {*settings.frozen})
        self._scale, count = 1 / require_weight(data.census.weight, data.prefix), data.count
        self.name = settings.optimizer
        if self.name in ("lbfgs", "owlqn"):
            self.name = "lbfgs" if self._penalty.absolute is None else "owlqn"
        if settings.may_try_dual and count <= 20 * _MOST_DUAL_BLOCKS and not self._dual_misfit():
            assert self._penalty.square is not None
            needs_shears = to_host(self._penalty.square)[geometry.scaling.coordinates.shear_targets()].any()
            self.name = self.name if needs_shears else "bcfw"  # whose dual takes none on regularized entries
        self._batch_size = settings.batch_size or self._usual_batch_size(count)
        self.planned_epochs = settings.epochs  # None for "until it converges"
        if settings.epochs is None and self.name in stochastic.RULES:
            steps = stochastic.STEPS_FOR_NETS if self._net_weights else _STEPS
            steps_an_epoch = math.ceil(count / self._batch_size)
            self.planned_epochs = min(max(_EPOCHS, math.ceil(steps / steps_an_epoch)), _MOST_EPOCHS)

    def _usual_batch_size(self, count: int) -> int:
        if self.name == "bcfw":
            return math.ceil(count / _MOST_DUAL_BLOCKS)
        if self.name == "perceptron":  # updates made together overshoot as far as they share features
            return min(math.ceil(count / 70), 128) if self._has_features else min(math.ceil(count / 500), _SMALL_BATCH)
        return min(max(count // (10 if self._net_weights else 16), 4), 64)

    def epochs(self, state: State | None = None) -> _Epochs:
        """Each epoch's point and record; those after `state`, if there is one."""
        if state and "successor" in state:
            return self._hand_over(like(self._start.vector(), state["start"]), state["successor"])
        method = {"lbfgs": self._lbfgs, "owlqn": self._lbfgs, "bcfw": self._frank_wolfe}.get(self.name, self._steps)
        return method(state)

    def state(self) -> State:
        if self._successor:
            return {"start": self._successor._start.vector(), "successor": self._successor.state()}
        return {"random": self._random.bit_generator.state, "method": self._method.state()}

    def _use(self, method: Resumable, state: State | None) -> None:
        self._method = method
        if state:
            self._random.bit_generator.state = state["random"]
            method.restore(state["method"])

    def _lbfgs(self, state: State | None) -> _Epochs:
        minimiser, parameters = self._quasi_newton(self._start)
        self._use(minimiser, state)

        def epochs() -> _Epochs:
            has_stepped = bool(state)
            for u, value in minimiser:
                has_stepped = True
                yield parameters(u), {"optimizer": self.name, "objective": value}
            if not has_stepped and self._geometry.scaling.coordinates:  # the converted start may be the optimum itself
                yield self._start.vector(), {"optimizer": self.name, "objective": minimiser.value}

        return epochs()

    def _quasi_newton(self, start: ParameterValues) -> tuple[lbfgs.Minimiser, Callable[[Array], Array]]:
        """A minimiser over the coordinates of the free entries, and the map from those to all the parameters."""
        whole, free, kinks = start.vector(), free_places(start, self._settings.frozen), self._penalty.absolute
        coordinates = self._geometry.evened(None if kinks is None else kinks > 0).at(free)
        first, origin, kinks = whole[free], None, None if kinks is None else kinks[free]
        if coordinates:
            units = sent_to(whole, coordinates.units)
            has_kink = np.zeros_like(first, dtype=bool) if kinks is None else kinks > 0  # which must stay at 0
            first, kinks = first * has_kink / units, None if kinks is None else kinks * units
            origin = (whole[free] - coordinates.step(first)) * ~has_kink

        def parameters(u: Array) -> Array:
            values = u if origin is None else origin + coordinates.step(u)
            if isinstance(free, slice):
                return values
            result = whole.copy()
            result[free] = values
            return result

        def evaluate(u: Array) -> tuple[float, Array]:
            value, gradient = self._data.evaluate(self._objective, start.at(parameters(u)), self._scale)
            return value, coordinates.slope(gradient[free])

        shapes = Shapes.of(self._program.schema, start, self._settings.frozen, bool(coordinates))
        tolerance = self._settings.tolerance or lbfgs.TOLERANCE
        return lbfgs.Minimiser(evaluate, first, kinks, tolerance, shapes, self._objective.threads), parameters

    def missed_gain(self, point: ParameterValues, epochs: int) -> float:
        """After the last epoch: by how much the objective could still fall from this point, as far as a brief look
        shows. That takes a tenth as many passes over the data as the run, or a few."""
        if self._successor:
            return self._successor.missed_gain(point, epochs)
        if isinstance(self._method, lbfgs.Minimiser):
            return self._method.missed_gain()
        if self.name in ("bcfw", "perceptron") or self._objective.loss.is_random:
            return 0
        minimiser, _ = self._quasi_newton(point)
        before = minimiser.value
        with contextlib.suppress(NumericError):
            minimiser.descend(evaluations=max(epochs // 10, _LEAST_CHECKING_PASSES))
        return before - minimiser.value

    def _minibatches(self, size: int | None = None) -> list[Minibatch]:
        return minibatches(self._data, size or self._batch_size, self._random, self._objective.loss)

    def _steps(self, state: State | None) -> _Epochs:
        settings, parts, is_perceptron = self._settings, self._minibatches(), self.name == "perceptron"
        # A regularizer that ties entries together needs them all at every step. The perceptron has none.
        is_sparse = self._has_features and (is_perceptron or self._penalty.square is not None)
        # Over the many weights of a net, plain decay is quicker in one pass than through generated code.
        decays = self._net_weights and self._objective.regularizer and not (is_sparse or is_perceptron)
        squares = self._penalty.square if decays and self._penalty.absolute is None else None
        stepped = self._unregularized if is_sparse or is_perceptron or squares is not None else self._objective
        # At first most samples bring an update, and many made together would overshoot.
        warms_up = is_perceptron and settings.batch_size is None and self._batch_size > _SMALL_BATCH
        descent = stochastic.Descent(
            stochastic.RULES[self.name],
            lambda: Walker(stepped, self._start, settings.frozen, is_sparse, squares),
            self._penalty if is_sparse and not is_perceptron and self._objective.regularizer else None,
            parts,
            self._scale * (self._data.count if is_perceptron else len(parts)),
            settings.rate_schedule
            or ("constant" if is_perceptron or settings.average or self.name == "adagrad" else "linear"),
            self._minibatches(_SMALL_BATCH) if warms_up else (),
        )
        if not (self.name == "sgd" and settings.learning_rate):  # such a rate is in the parameters' own units
            descent = self._standardised(descent)
        count = self.planned_epochs or 0
        averages = is_perceptron if settings.average is None else settings.average
        average_from = None if not averages else 0 if is_perceptron or settings.patience else count // 2
        epochs = stochastic.Epochs(descent, count, average_from, self._random)
        self._use(epochs, state)
        if not state and (settings.learning_rate or not is_perceptron):
            epochs.rate = float(settings.learning_rate or self._usual_rate(descent, count * len(parts)))
        is_noisy = self._objective.loss.is_random  # as a second pass would be

        def objective(epoch: int, vector: Array, total: float) -> float:
            if is_perceptron:
                return total / self._data.count
            if is_noisy or (self._net_weights and not is_sparse and epoch < count):  # a net's pass is dear
                return total / len(parts)
            return mean_objective([self._data], self._objective, self._start.at(vector))

        return (
            (vector, {"optimizer": self.name, "objective": objective(epoch, vector, total)})
            for epoch, vector, total in epochs
        )

    def _standardised(self, descent: stochastic.Descent) -> stochastic.Descent:
        scaling, is_plain, gain = self._geometry.scaling, descent.rule is stochastic.Rule, 1.0
        coordinates = self._geometry.evened() if is_plain else scaling.coordinates
        if scaling.target_ratio:  # gradients then have the targets' units, which the rates and epsilons do not expect
            gradient = descent.minibatches[0].data.evaluate(self._unregularized, self._start, descent.scale)[1]
            gain = 1 / (float(np.linalg.norm(coordinates.slope(gradient).astype(np.float64))) or 1)
            most = float(np.finfo(gradient.dtype).max) ** 0.25
            gain *= 1 if is_plain else min(scaling.target_ratio**2, most)  # for the smallest target's sake
        return dataclasses.replace(descent, coordinates=coordinates, gain=gain)

    def _usual_rate(self, descent: stochastic.Descent, steps: int) -> float:
        def value(some: Sequence[Minibatch], vector: Array) -> float:
            return mean_objective([part.data for part in some], self._objective, self._start.at(vector))

        has_ceiling = self._net_weights and self.name == "adam"
        ceiling = stochastic.most_rate_for_nets(self._net_weights, steps) if has_ceiling else None
        if self._objective.loss.takes_samples:  # it is the gradient of nothing, so no trial can judge a rate
            lags = any(query.persistent for query in self._objective.loss.queries)  # its chains must keep up
            return min(ceiling or math.inf, _RATE_FOR_PERSISTENT_SAMPLES if lags else _RATE_FOR_SAMPLES)
        return descent.find_rate(value, ceiling)

    def _dual_misfit(self) -> str | None:
        squares, free = self._penalty.square, free_places(self._start, self._settings.frozen)
        if squares is None or self._penalty.absolute is not None or not squares[free].any():
            return "its dual needs a regularizer of sqnorm terms alone"
        return "with missing labels a hinge is not convex" if self._data.census.misses_labels else None

    def _frank_wolfe(self, state: State | None) -> _Epochs:
        squares = self._penalty.square
        if (misfit := self._dual_misfit()) or squares is None:
            raise UsageError(f"bcfw does not fit: {misfit}; adam does")
        coordinates = self._geometry.evened(squares > 0)
        is_sparse = self._has_features and not coordinates.shears
        walker = Walker(self._unregularized, self._start, self._settings.frozen, is_sparse)

        def losses(vector: Array) -> Array:
            return self._scale * self._data.weighted_losses(self._objective, self._start.at(vector))

        tolerance = self._settings.tolerance or frank_wolfe.TOLERANCE
        dual = frank_wolfe.Minimiser(
            walker, self._minibatches(), self._scale, squares, losses, tolerance, self._random, coordinates
        )
        self._use(dual, state)

        def is_too_slow() -> bool:
            is_on_trial = self._settings.may_try_dual and dual.epochs == _DUAL_TRIAL_EPOCHS
            return is_on_trial and dual.gap > 10 * tolerance * dual.least

        def epochs() -> _Epochs:
            remaining = iter(dual)
            while not is_too_slow():
                if (found := next(remaining, None)) is None:
                    return
                yield found[0], {"optimizer": self.name, "objective": found[1], "gap": found[2]}
            yield from self._hand_over(dual.best, None)

        return epochs()

    def _hand_over(self, vector: Array, state: State | None) -> _Epochs:
        settings = dataclasses.replace(self._settings, may_try_dual=False)
        self._successor = Optimiser(
            self._program, self._objective, self._data, self._start.at(vector), settings, self._geometry
        )
        return self._successor.epochs(state)
