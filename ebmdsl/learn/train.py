"""The training loop, around any of the optimisers."""

import dataclasses
import itertools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ebmdsl.errors import NumericError, UsageError, warn
from ebmdsl.kernels.interface import Array
from ebmdsl.learn import frank_wolfe, lbfgs, stochastic
from ebmdsl.learn.minibatches import Minibatch, Walker, free_places, minibatches
from ebmdsl.learn.penalty import Penalty
from ebmdsl.learn.settings import Settings
from ebmdsl.learn.watch import Flatness
from ebmdsl.runtime.objective import Objective, total_weight
from ebmdsl.runtime.parameters import Point
from ebmdsl.runtime.prepared import Prepared
from ebmdsl.runtime.program import Program
from ebmdsl.runtime.threads import single_threaded_blas

_MOST_ITERATIONS = 1000
# An objective that falls this many times below its start has no floor.
_RUNAWAY = 1e4
# A stochastic run makes at least this many epochs, and more where that gives too few steps.
_EPOCHS, _STEPS, _MOST_EPOCHS = 20, 2000, 500
_RATE_FOR_SAMPLES, _RATE_FOR_PERSISTENT_SAMPLES = 0.03, 0.01
_MOST_DUAL_BLOCKS, _SMALL_BATCH = 1000, 8
# Where bcfw was only a default, adam takes over if it needs more epochs than this.
_DUAL_TRIAL_EPOCHS = 60

Record = dict[str, Any]
_Epochs = Iterator[tuple[Array, Record]]


class Trainer:
    def __init__(
        self, program: Program, objective: Objective, data: Prepared, start: Point, settings: Settings
    ) -> None:
        self._program, self._objective, self._data, self._start = program, objective, data, start
        self._settings, self._random = settings, np.random.default_rng(settings.seed)
        self._unregularized = dataclasses.replace(objective, regularizer=None)
        self._has_features = any(field.kind == "features" for field in program.schema.fields)
        of_nets = {parameter.name for parameter in program.schema.parameters if parameter.net}
        self._net_weights = sum(len(start.spans[name]) for name in of_nets - {*settings.frozen})
        self._scale, count = 1 / total_weight(data.blocks), data.batch.count
        with np.errstate(all="ignore"):
            self._penalty = Penalty.of(objective, start)
        self.optimizer = settings.optimizer
        if self.optimizer in ("lbfgs", "owlqn"):
            self.optimizer = "lbfgs" if self._penalty.absolute is None else "owlqn"
        if settings.may_try_dual and count <= 20 * _MOST_DUAL_BLOCKS and not self._dual_misfit():
            self.optimizer = "bcfw"
        self._batch_size = settings.batch_size or self._usual_batch_size(count)
        self.planned_epochs = settings.epochs  # None for "until it converges"
        if settings.epochs is None and self.optimizer in stochastic.RULES:
            steps = stochastic.STEPS_FOR_NETS if self._net_weights else _STEPS
            steps_an_epoch = math.ceil(count / self._batch_size)
            self.planned_epochs = min(max(_EPOCHS, math.ceil(steps / steps_an_epoch)), _MOST_EPOCHS)

    def _usual_batch_size(self, count: int) -> int:
        if self.optimizer == "bcfw":
            return math.ceil(count / _MOST_DUAL_BLOCKS)
        if self.optimizer == "perceptron":  # updates made together overshoot as far as they share features
            return min(math.ceil(count / 70), 128) if self._has_features else min(math.ceil(count / 500), _SMALL_BATCH)
        return min(max(count // (10 if self._net_weights else 16), 4), 64)

    def run(self, started: float, after_epoch: Callable[[Point, Sequence[Record]], bool]) -> list[Record]:
        """`after_epoch` gets each good point and the records so far, and returns whether to go on."""
        history: list[Record] = []
        limit, point = _MOST_ITERATIONS if self.planned_epochs is None else self.planned_epochs, self._start
        if not limit:
            return history
        method = {"lbfgs": self._lbfgs, "owlqn": self._lbfgs, "bcfw": self._frank_wolfe}.get(
            self.optimizer, self._steps
        )
        with single_threaded_blas(), np.errstate(all="ignore"):
            flatness = Flatness(self._program, self._data.batch, point)
            try:
                for epoch, (vector, record) in enumerate(itertools.islice(method(), limit), 1):
                    seconds, point = time.perf_counter() - started, self._start.at(vector)
                    history.append({"epoch": epoch, "optimizer": self.optimizer, **record, "seconds": seconds})
                    goes_on = after_epoch(point, history)
                    if record["objective"] > -_RUNAWAY:
                        flatness.check(epoch, point, is_last=not goes_on)
                    if not goes_on:
                        return history
            except NumericError as error:
                kept = f"epoch {len(history)}" if history else "the start"
                advice = "; try a lower learning rate" if self._settings.learning_rate else ""
                message = f"training stopped, and keeps the last good parameters, from {kept}: {error}{advice}"
                raise NumericError(message) from None
            if not history or not self._has_gone_astray(history[-1]):
                flatness.check(len(history), point, is_last=True)
        if np.array_equal(point.vector(), self._start.vector()):
            warn("training changed no parameter: from their present values, no step lowers the objective")
        if self.planned_epochs is None and len(history) == _MOST_ITERATIONS:
            gap = f", at a duality gap of {history[-1]['gap']:.3g}" if "gap" in history[-1] else ""
            warn(f"{self.optimizer} has not converged after {limit} epochs{gap}; ask for more, or regularize more")
        return history

    def _has_gone_astray(self, last: Record) -> bool:
        """Warns if so."""
        end = last["objective"]
        if end > -_RUNAWAY and (
            last["optimizer"] not in ("sgd", "adagrad", "adam") or self._objective.loss.takes_samples
        ):
            return False
        start = self._objective.value(self._data.blocks, self._start)
        if end < -_RUNAWAY * (1 + abs(start)):
            advice = "it seems to have no least value. Check the signs in the loss and the regularizer"
            warn(f"the objective fell from {start:.3g} to {end:.3g}: {advice}")
        elif end > start + 0.05 * abs(start):
            warn(
                f"training ended worse than it began: {end:.3g}, from {start:.3g}. "
                "Lower the learning rate, or scale the inputs"
            )
        else:
            return False
        return True

    def _lbfgs(self) -> _Epochs:
        whole, free = self._start.vector(), free_places(self._start, self._settings.frozen)

        def filled(vector: Array) -> Array:
            if isinstance(free, slice):
                return vector
            result = whole.copy()
            result[free] = vector
            return result

        def evaluate(vector: Array) -> tuple[float, Array]:
            result = self._objective.evaluate(self._data.blocks, self._start.at(filled(vector)))
            return result.value, result.gradient[free]

        kinks = None if self._penalty.absolute is None else self._penalty.absolute[free]
        sizes = [
            span.stop - span.start for name, span in self._start.spans.items() if name not in self._settings.frozen
        ]
        iterates = lbfgs.minimise(evaluate, whole[free], kinks, self._settings.tolerance or lbfgs.TOLERANCE, sizes)
        return ((filled(vector), {"objective": value}) for vector, value in itertools.islice(iterates, 1, None))

    def _minibatches(self, size: int | None = None) -> list[Minibatch]:
        is_light = self._program.energy.on_chain and not self._program.schema.has_nets
        threads = 1 if is_light else self._objective.threads
        return minibatches(self._program, self._data.batch, size or self._batch_size, self._random, threads)

    def _steps(self) -> _Epochs:
        settings, parts, is_perceptron = self._settings, self._minibatches(), self.optimizer == "perceptron"
        # A regularizer that ties entries together needs them all at every step. The perceptron has none.
        is_sparse = self._has_features and (is_perceptron or self._penalty.square is not None)
        # Over the many weights of a net, plain decay is quicker in one pass than through generated code.
        decays = self._net_weights and self._objective.regularizer and not (is_sparse or is_perceptron)
        squares = self._penalty.square if decays and self._penalty.absolute is None else None
        stepped = self._unregularized if is_sparse or is_perceptron or squares is not None else self._objective
        # At first most samples bring an update, and many made together would overshoot.
        warms_up = is_perceptron and settings.batch_size is None and self._batch_size > _SMALL_BATCH
        descent = stochastic.Descent(
            stochastic.RULES[self.optimizer],
            lambda: Walker(stepped, self._start, settings.frozen, is_sparse, squares),
            self._penalty if is_sparse and not is_perceptron and self._objective.regularizer else None,
            parts,
            self._scale * (self._data.batch.count if is_perceptron else len(parts)),
            settings.rate_schedule
            or ("constant" if is_perceptron or settings.average or self.optimizer == "adagrad" else "linear"),
            self._minibatches(_SMALL_BATCH) if warms_up else (),
        )
        count = self.planned_epochs or 0
        rate = settings.learning_rate or (1.0 if is_perceptron else self._usual_rate(descent, count * len(parts)))
        averages = is_perceptron if settings.average is None else settings.average
        average_from = None if not averages else 0 if is_perceptron or settings.patience else count // 2
        is_noisy = self._objective.loss.is_random  # as a second pass would be
        for epoch, (vector, total) in enumerate(descent.epochs(rate, count, average_from, self._random), 1):
            if is_perceptron:
                yield vector, {"objective": total / self._data.batch.count}
            elif is_noisy or (self._net_weights and not is_sparse and epoch < count):  # a net's pass is dear
                yield vector, {"objective": total / len(parts)}
            else:
                yield vector, {"objective": self._objective.value(self._data.blocks, self._start.at(vector))}

    def _usual_rate(self, descent: stochastic.Descent, steps: int) -> float:
        def value(some: Sequence[Minibatch], vector: Array) -> float:
            return self._objective.value([block for part in some for block in part.blocks], self._start.at(vector))

        has_ceiling = self._net_weights and self.optimizer == "adam"
        ceiling = stochastic.most_rate_for_nets(self._net_weights, steps) if has_ceiling else None
        if self._objective.loss.takes_samples:  # it is the gradient of nothing, so no trial can judge a rate
            lags = any(query.persistent for query in self._objective.loss.queries)  # its chains must keep up
            return min(ceiling or math.inf, _RATE_FOR_PERSISTENT_SAMPLES if lags else _RATE_FOR_SAMPLES)
        return descent.find_rate(value, ceiling)

    def _dual_misfit(self) -> str | None:
        squares, free = self._penalty.square, free_places(self._start, self._settings.frozen)
        if squares is None or self._penalty.absolute is not None or not squares[free].any():
            return "its dual needs a regularizer of sqnorm terms alone"
        return "with missing labels a hinge is not convex" if self._data.misses_labels else None

    def _frank_wolfe(self) -> _Epochs:
        walker = Walker(self._unregularized, self._start, self._settings.frozen, self._has_features)
        squares, weights = self._penalty.square, self._data.batch.data.weight_of_each
        if (misfit := self._dual_misfit()) or squares is None:
            raise UsageError(f"bcfw does not fit: {misfit}; adam does")

        def losses(vector: Array) -> Array:
            own = self._objective.losses(self._data.blocks, self._start.at(vector), strict=True)
            return np.asarray(self._scale * own * weights)

        tolerance = self._settings.tolerance or frank_wolfe.TOLERANCE
        epochs = frank_wolfe.minimise(
            walker, self._minibatches(), self._scale, squares, losses, tolerance, self._random
        )
        for number, (vector, value, gap) in enumerate(epochs, 1):
            yield vector, {"objective": value, "gap": gap}
            if self._settings.may_try_dual and number == _DUAL_TRIAL_EPOCHS and gap > 10 * tolerance * value:
                settings = dataclasses.replace(self._settings, may_try_dual=False)
                rest = Trainer(self._program, self._objective, self._data, self._start.at(vector), settings)
                yield from ((later, record | {"optimizer": rest.optimizer}) for later, record in rest._steps())
                return
