"""Sets up the optimiser of a run for its model and data, and presents any of them as an iterator over epochs.

The methods are in `lbfgs.py`, `stochastic.py` and `frank_wolfe.py`. This file chooses the defaults that depend on the
data: the batch size, the number of epochs, the learning rate and the coordinates.

"bcfw" is block-coordinate Frank-Wolfe, which solves the *dual* of a hinge loss. The *coordinates* are a linear change
of the parameters that standardises the data: a scale for each entry (its *unit*), and off-diagonal terms (*shears*).
The *free* entries are those of the parameters that are not frozen.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.errors import NumericError, UsageError
from ebmdsl.inference.plan import Plan
from ebmdsl.learn import fisher, frank_wolfe, lbfgs, stochastic, warm_up
from ebmdsl.learn.conditioning import ParameterStructure, Preconditioner
from ebmdsl.learn.corpus import USUAL_EPOCHS, Corpus, Samples, mean_objective
from ebmdsl.learn.geometry import Geometry
from ebmdsl.learn.minibatches import GradientOracle, Minibatches, free_indices, native_data_of
from ebmdsl.learn.settings import Settings
from ebmdsl.learn.state import Resumable, State, like, require
from ebmdsl.program.program import Program
from ebmdsl.runtime.blocking import step_work
from ebmdsl.runtime.objective import Objective, require_weight
from ebmdsl.runtime.parameters import ParameterValues

# By default a stochastic run has at least this many epochs and this many steps, up to a limit on the epochs.
_MIN_EPOCHS, _MIN_STEPS, _MAX_EPOCHS = 20, 2000, 500
# The learning rates for contrastive divergence, and for its persistent form, whose chains must keep up.
_RATE_FOR_SAMPLES, _RATE_FOR_PERSISTENT_SAMPLES = 0.03, 0.01
# Adam moves every entry by about the rate, so beyond this many entries those rates fall as one over their root.
_ENTRIES_AT_FULL_RATE = 5000
_STEP_BYTES_A_THREAD = 1 << 21  # of tables; with less, the serial work around a step outweighs a thread's part of it
# At a higher rate, score matching leaps from a narrow density to one so wide that its loss is flat.
_MOST_RATE_FOR_SCORES = 0.09
_SMALL_BATCH = 8  # the perceptron's batch size while it warms up
# Steps in C take several builds, so this many of them count as one call in the choice of `runtime/tiering.py`.
_STEPS_A_CALL = 10
# Where each step goes through Python, bcfw has at most this many blocks by default. It is itself the default only if a
# block then holds at most this many samples, since larger ones converge slowly.
_MAX_PYTHON_BLOCKS, _MAX_DEFAULT_BLOCK = 1000, 20
# Where bcfw was only a default, adam takes over if it is far from converged after this many epochs.
_DUAL_TRIAL_EPOCHS = 60
# With sparse features, the first steps of L-BFGS mostly fit the frequent ones, which a part of the data shows as well.
_SUBSET_DIVISOR, _MIN_SUBSET = 8, 500
_MIN_CHECKING_PASSES = 8  # the least budget of evaluations for `missed_gain`

Record = dict[str, Any]  # one epoch's entry in the history that `fit` returns
_Epochs = Iterator[tuple[Array, Record]]


class Optimiser:
    """The optimiser of one run from the point `start`. If it resumes, `first_name` is the method that it began with.

    Attributes:
        name: The method. It differs from `settings.optimizer` where the regularizer or the data calls for owlqn, lbfgs
            or bcfw.
        warm_up: The run of Adam that comes before lbfgs, if `warms_up`; otherwise None.
        planned_epochs: The number of epochs, or None for a run that goes on until it converges.
    """

    def __init__(
        self,
        program: Program,
        objective: Objective,
        data: Corpus,
        start: ParameterValues,
        settings: Settings,
        geometry: Geometry,
        first_name: str | None = None,
        warms_up: bool = False,
        earlier_warm_up: warm_up.WarmUp | None = None,
    ) -> None:
        self._earlier_warm_up = earlier_warm_up  # the one whose result is `start`
        self._program, self._objective, self._data, self.start = program, objective, data, start
        self._geometry, self._penalty = geometry, geometry.penalty
        self._settings, self._random = settings, np.random.default_rng(settings.seed)
        self._method: Resumable = Resumable()
        self._choices: State = {}  # defaults that depend on the back end, and must outlast a change of that
        self._successor: Optimiser | None = None  # the optimiser that has taken over from bcfw or from the warm-up
        self._unregularized = dataclasses.replace(objective, regularizer=None)
        self._has_features = any(field.kind == "features" for field in program.schema.fields)
        net_parameters = {parameter.name for parameter in program.schema.parameters if parameter.net}
        # The number of free weights in neural nets.
        self._net_weights = sum(len(start.spans[name]) for name in net_parameters - {*settings.frozen})
        self._scale, count = 1 / require_weight(data.census.weight, data.prefix), data.count
        self.name = settings.optimizer
        if self.name in ("lbfgs", "owlqn"):
            self.name = "lbfgs" if self._penalty.l1 is None else "owlqn"
        if settings.may_try_dual and (first_name == "bcfw" if first_name else self._suits_bcfw()):
            self.name = "bcfw"
        self.planned_epochs = settings.epochs
        if settings.epochs is None and self.name in stochastic.RULES:
            steps = stochastic.STEPS_FOR_NETS if self._net_weights else _MIN_STEPS
            steps_an_epoch = math.ceil(count / self._batch_size)
            self.planned_epochs = min(max(_MIN_EPOCHS, math.ceil(steps / steps_an_epoch)), _MAX_EPOCHS)
        if self.name in stochastic.RULES:
            self._expect_work(self.planned_epochs or 0, self._batch_size)
        else:
            epochs = USUAL_EPOCHS if settings.epochs is None else min(settings.epochs, USUAL_EPOCHS)
            self._expect_work(epochs, (settings.batch_size or 1) if self.name == "bcfw" else count)
        self.warm_up = self._new_warm_up() if warms_up else None

    def restarted(self, start: ParameterValues) -> "Optimiser":
        """A new optimiser like this one, from another point and with no warm-up."""
        return Optimiser(self._program, self._objective, self._data, start, self._settings, self._geometry)

    def _expect_work(self, epochs: int, batch_size: int) -> None:
        self._data.expect_work(epochs, epochs * math.ceil(self._data.count / batch_size) // _STEPS_A_CALL)

    def _suits_bcfw(self) -> bool:
        """Whether bcfw can run on this data, and is likely to be quick."""
        if self._why_bcfw_cannot_run() or self._penalty.l2 is None:
            return False
        # The dual allows no shear onto a regularized entry.
        needs_shears = to_host(self._penalty.l2)[self._geometry.scaling.coordinates.shear_targets()].any()
        if needs_shears:
            return False
        if self._data.count <= _MAX_DEFAULT_BLOCK * _MAX_PYTHON_BLOCKS:
            return True
        self._expect_work(USUAL_EPOCHS, 1)  # the size of a block depends on whether the steps run in C
        return self._default_block_size <= _MAX_DEFAULT_BLOCK

    @functools.cached_property
    def _plane_entries(self) -> float:
        free = free_indices(self.start, self._settings.frozen)
        return frank_wolfe.plane_entries(self._data, self._unregularized, self.start, free)

    @property
    def _default_block_size(self) -> int:
        """The batch size of bcfw: in C, 1 if the planes then fit in memory."""
        count, blocks = self._data.count, _MAX_PYTHON_BLOCKS
        if count > blocks and self._native_data:
            blocks = max(blocks, frank_wolfe.affordable_blocks(count, self._plane_entries, len(self.start.vector())))
        return math.ceil(count / blocks)

    @property
    def _native_data(self) -> tuple[Plan, Batch] | None:
        """The plan and all the samples, if the run is to take its steps in C; otherwise None."""
        return native_data_of(self._data.shard, self._objective.loss, self.start, self._batch_size)

    @property
    def runs_side_by_side(self) -> int:
        """How many such runs the threads should work on at once, each with its own replica of the data.

        It is 1 unless their work is in C, which releases the GIL, and does not depend on the runs before.
        """
        loss, count = self._objective.loss, self._data.count
        if loss.is_random or not (native_data := native_data_of(self._data.shard, loss, self.start)):
            return 1
        if self.warm_up:
            count = warm_up.batch_size(count, len(self.start.vector()))
        elif self.name in stochastic.RULES:
            count = self._batch_size
        busy_threads = max(step_work(*native_data, loss, count) // _STEP_BYTES_A_THREAD, 1)
        return max(self._objective.threads // busy_threads, 1)

    @property
    def _batch_size(self) -> int:
        """That of a stochastic gradient method."""
        count = self._data.count
        if self._settings.batch_size:
            return self._settings.batch_size
        if self.name == "perceptron":  # updates made together overshoot as far as they share features
            return min(math.ceil(count / 70), 128) if self._has_features else min(math.ceil(count / 500), _SMALL_BATCH)
        return min(max(count // (10 if self._net_weights else 16), 4), 64)

    def epochs(self, state: State | None = None) -> _Epochs:
        """Yields each epoch's parameter vector and record. Given a result of `state`, it resumes from there."""
        if state and "successor" in state:
            return self._hand_over(like(self.start.vector(), state["start"]), state["successor"])
        if self.warm_up:
            return self._warm_up_first(self.warm_up, state)
        if self.name in ("lbfgs", "owlqn"):
            return self._lbfgs(state)
        return self._frank_wolfe(state) if self.name == "bcfw" else self._stochastic(state)

    def state(self) -> State:
        """The state after the latest epoch, for a checkpoint."""
        if self._successor:
            return {"start": self._successor.start.vector(), "successor": self._successor.state()}
        return {"random": self._random.bit_generator.state, "method": self._method.state()} | self._choices

    def _set_method(self, method: Resumable, state: State | None) -> None:
        self._method = method
        if state:
            self._random.bit_generator.state = state["random"]
            method.restore(state["method"])

    def _new_warm_up(self) -> warm_up.WarmUp:
        count = self._data.count
        size = warm_up.batch_size(count, len(self.start.vector()))
        parts = Minibatches(self._data, size, self._random, self._objective.loss, warm_up.STEPS)
        descent = stochastic.Descent(
            rule=warm_up.ShortMemoryAdam,
            oracle=self._stochastic_oracle(size),
            start=self.start.vector(),
            minibatches=parts,
            scale=self._scale * math.ceil(count / size),
            schedule=warm_up.schedule,
            pull=warm_up.PULL,
        )
        descent, rate = self._standardised(descent), self._geometry.largest_step(self.start)
        # The gradient of an entry that few samples read must stay above Adam's epsilon.
        descent = dataclasses.replace(descent, gradient_scale=descent.gradient_scale * count)
        return warm_up.WarmUp(descent, rate, self._objective, self._data, self.start)

    def _warm_up_first(self, method: warm_up.WarmUp, state: State | None) -> _Epochs:
        self._set_method(method, state)

        def epochs() -> _Epochs:
            for vector, value in method:
                yield vector, {"optimizer": "adam", "objective": value}
            yield from self._hand_over(method.result, None)

        return epochs()

    def _lbfgs(self, state: State | None) -> _Epochs:
        minimiser, parameters = self._quasi_newton(self.start)
        self._set_method(minimiser, state)

        def epochs() -> _Epochs:
            has_stepped = bool(state)
            for u, value in minimiser:
                has_stepped = True
                yield parameters(u), {"optimizer": self.name, "objective": value}
            # The start was rescaled for the data, and may be the optimum itself.
            if not has_stepped and self._geometry.scaling.coordinates:
                yield self.start.vector(), {"optimizer": self.name, "objective": minimiser.value}

        return epochs()

    def _quasi_newton(self, start: ParameterValues) -> tuple[lbfgs.Minimiser, Callable[[Array], Array]]:
        """A minimiser over the coordinates of the free entries, and the map from those to all the parameters."""
        vector, free, l1 = start.vector(), free_indices(start, self._settings.frozen), self._penalty.l1
        all_coordinates = self._geometry.equal_curvature_coordinates(None if l1 is None else l1 > 0)
        coordinates = all_coordinates.restricted_to(free)
        first, origin, l1 = vector[free], None, None if l1 is None else l1[free]
        if coordinates:
            units = sent_to(vector, coordinates.units)
            # An entry with an L1 penalty is not shifted, so that its kink stays at u = 0.
            has_l1 = np.zeros_like(first, dtype=bool) if l1 is None else l1 > 0
            first, l1 = first * has_l1 / units, None if l1 is None else l1 * units
            origin = (vector[free] - coordinates.apply(first)) * ~has_l1

        def parameters(u: Array) -> Array:
            values = u if origin is None else origin + coordinates.apply(u)
            if isinstance(free, slice):
                return values
            result = vector.copy()
            result[free] = values
            return result

        def evaluate(u: Array, samples: Samples = self._data, share: float = 1) -> tuple[float, Array]:
            value, gradient = samples.evaluate(self._objective, start.at(parameters(u)), self._scale / share)
            return value, coordinates.apply_transpose(gradient[free])

        def from_samples(u: Array, free_curvatures: Array) -> Preconditioner | None:
            point, frozen, l2 = start.at(parameters(u)), self._settings.frozen, self._penalty.l2
            (rough := np.zeros_like(vector))[free] = free_curvatures
            return fisher.fisher_preconditioner(self._data, self._objective, point, frozen, all_coordinates, l2, rough)

        def on_subset(u: Array) -> tuple[float, Array]:
            return evaluate(u, self._subset)

        structure = ParameterStructure.of(self._program.schema, start, self._settings.frozen, bool(coordinates))
        if self._has_features and self._data.count >= fisher.MIN_SAMPLES and start.kernels.name == "c":
            structure = dataclasses.replace(structure, from_samples=from_samples)
        tolerance = self._settings.tolerance or lbfgs.TOLERANCE
        # The full Hessian takes a pass for each entry, which can be many times the work of a run after a warm-up.
        subset = self._earlier_warm_up.subset if self._earlier_warm_up and structure.is_small else None
        estimate = None if subset is None else lambda u: evaluate(u, *subset)
        cheaper = estimate, on_subset if structure.from_samples else None
        threads, has_plateaus = self._objective.threads, self._geometry.has_hidden_values
        return lbfgs.Minimiser(evaluate, first, l1, tolerance, structure, threads, *cheaper, has_plateaus), parameters

    @functools.cached_property
    def _subset(self) -> Samples:
        """The samples for the first steps of L-BFGS. They are the same for every seed, so its result is too."""
        count = self._data.count
        chosen = np.random.default_rng(0).permutation(count)[: max(count // _SUBSET_DIVISOR, _MIN_SUBSET)]
        return self._data.subsets([np.sort(chosen)])[0]

    def missed_gain(self, point: ParameterValues, epochs: int) -> float:
        """After a run of this many epochs: by how much a few steps of L-BFGS show that the objective can still fall.

        That takes a tenth as many passes over the data as the run, or a few. It is 0 where the check does not apply.
        """
        if self._successor:
            return self._successor.missed_gain(point, epochs)
        if isinstance(self._method, lbfgs.Minimiser):
            return self._method.missed_gain()
        if self.name in ("bcfw", "perceptron") or self._objective.loss.is_random:
            return 0
        minimiser, _ = self._quasi_newton(point)
        before = minimiser.value
        with contextlib.suppress(NumericError):
            minimiser.descend(evaluations=max(epochs // 10, _MIN_CHECKING_PASSES))
        return before - minimiser.value

    def _minibatches(self, size: int) -> Minibatches:
        return Minibatches(self._data, size, self._random, self._objective.loss)

    def _stochastic_oracle(self, batch_size: int) -> GradientOracle:
        is_regularized = self._objective.regularizer is not None and self.name != "perceptron"
        # A regularizer that ties entries together needs its generated code, and all entries, at every step.
        is_separable = not is_regularized or self._penalty.l2 is not None
        is_sparse = self._has_features and is_separable
        native = self._native_data if is_separable else None
        # Over the many weights of a net, too, plain decay is quicker than generated code.
        if is_regularized and not (is_separable and (is_sparse or native or self._net_weights)):
            return GradientOracle(self._objective, self.start, self._settings.frozen, is_sparse)
        penalty = self._penalty if is_regularized else None
        return GradientOracle(
            self._unregularized, self.start, self._settings.frozen, is_sparse, penalty, native, batch_size
        )

    def _stochastic(self, state: State | None) -> _Epochs:
        settings, count, is_perceptron = self._settings, self.planned_epochs or 0, self.name == "perceptron"
        parts = self._minibatches(self._batch_size)
        oracle = self._stochastic_oracle(self._batch_size)
        # At first the perceptron errs on most samples, and many updates made together would overshoot.
        warms_up = is_perceptron and settings.batch_size is None and self._batch_size > _SMALL_BATCH
        default_schedule = "constant" if is_perceptron or settings.average or self.name == "adagrad" else "linear"
        # Score matching squares a slope, so near a singular covariance its gradients are larger by many orders. Adam
        # would remember those, and hardly move for the rest of the run.
        matches_scores = any(query.over == "noisy" for query in self._objective.loss.queries)
        forgets = self.name == "adam" and matches_scores and not self._net_weights
        descent = stochastic.Descent(
            rule=warm_up.ShortMemoryAdam if forgets else stochastic.RULES[self.name],
            oracle=oracle,
            start=self.start.vector(),
            minibatches=parts,
            scale=self._scale * (self._data.count if is_perceptron else len(parts)),
            schedule=stochastic.SCHEDULES[settings.rate_schedule or default_schedule],
            first_minibatches=self._minibatches(_SMALL_BATCH) if warms_up else None,
        )
        # A user's rate for plain SGD is meant for the parameters as they are, without rescaling.
        if not (self.name == "sgd" and settings.learning_rate):
            descent = self._standardised(descent)
        averages = is_perceptron if settings.average is None else settings.average
        average_from = None if not averages else 0 if is_perceptron or settings.patience else count // 2
        rate = settings.learning_rate or (1 if state or is_perceptron else self._default_rate(descent, count))
        epochs = stochastic.Epochs(descent, count, float(rate), average_from, self._random)
        self._set_method(epochs, state)
        # A random loss is noisy anyway, so a second pass would measure it no better than the steps did.
        is_noisy = self._objective.loss.is_random

        def objective(epoch: int, vector: Array, total: float) -> float:
            if is_perceptron:
                return total / self._data.count
            # An extra pass over a net is slow.
            if is_noisy or (self._net_weights and not oracle.is_sparse and epoch < count):
                return total / len(parts)
            return mean_objective([self._data], self._objective, self.start.at(vector))

        return (
            (vector, {"optimizer": self.name, "objective": objective(epoch, vector, total)})
            for epoch, vector, total in epochs
        )

    def _standardised(self, descent: stochastic.Descent) -> stochastic.Descent:
        """The same method in coordinates that standardise the data."""
        scaling, is_plain, gradient_scale = self._geometry.scaling, descent.rule is stochastic.UpdateRule, 1.0
        coordinates = self._geometry.equal_curvature_coordinates() if is_plain else scaling.coordinates
        # With rescaled regression targets, gradients have the targets' units, which rates and epsilons do not expect.
        if scaling.target_ratio:
            gradient = descent.minibatches[0].evaluate(self._unregularized, self.start, descent.scale)[1]
            gradient_scale = 1 / (float(np.linalg.norm(coordinates.apply_transpose(gradient).astype(np.float64))) or 1)
            limit = float(np.finfo(gradient.dtype).max) ** 0.25
            # The gradients of the smallest target must stay above an adaptive rule's epsilon.
            gradient_scale *= 1 if is_plain else min(scaling.target_ratio**2, limit)
        return dataclasses.replace(descent, coordinates=coordinates, gradient_scale=gradient_scale)

    def _default_rate(self, descent: stochastic.Descent, epochs: int) -> float:
        first_state = functools.cache(descent.minibatches.state)

        def value(parts: Sequence[Samples], vector: Array) -> float:
            descent.minibatches.restore(first_state())  # so that a random loss scores each rate with the same draws
            return mean_objective(parts, self._objective, self.start.at(vector))

        steps = epochs * len(descent.minibatches)
        has_ceiling = self._net_weights and self.name == "adam"
        ceiling = stochastic.max_rate_for_nets(self._net_weights, steps) if has_ceiling else None
        # Contrastive divergence follows the gradient of no objective, so no trial can score a rate.
        if self._objective.loss.takes_samples:
            is_persistent = any(query.persistent for query in self._objective.loss.queries)
            rate = _RATE_FOR_PERSISTENT_SAMPLES if is_persistent else _RATE_FOR_SAMPLES
            if ceiling:
                return min(ceiling, rate)
            return rate * math.sqrt(_ENTRIES_AT_FULL_RATE / max(len(descent.start), _ENTRIES_AT_FULL_RATE))
        is_forgetful = descent.rule is warm_up.ShortMemoryAdam
        return descent.find_rate(value, _MOST_RATE_FOR_SCORES if is_forgetful else ceiling)

    def _why_bcfw_cannot_run(self) -> str | None:
        l2, free = self._penalty.l2, free_indices(self.start, self._settings.frozen)
        if l2 is None or self._penalty.l1 is not None or not l2[free].any():
            return "its dual needs a regularizer of sqnorm terms alone"
        return "with missing labels a hinge is not convex" if self._data.census.misses_labels else None

    def _frank_wolfe(self, state: State | None) -> _Epochs:
        l2 = self._penalty.l2
        if (reason := self._why_bcfw_cannot_run()) or l2 is None:
            raise UsageError(f"bcfw does not fit: {reason}; adam does")
        coordinates = self._geometry.equal_curvature_coordinates(l2 > 0)
        is_sparse = self._has_features and not coordinates.shears
        # An older checkpoint has no size, and took its steps in Python.
        size = int(state.get("block_size", -(-self._data.count // _MAX_PYTHON_BLOCKS))) if state else None
        require(size is None or size > 0)
        self._choices = {"block_size": self._settings.batch_size or size or self._default_block_size}
        blocks = self._minibatches(self._choices["block_size"])
        oracle = GradientOracle(
            self._unregularized, self.start, self._settings.frozen, is_sparse, None, self._native_data
        )

        def losses(vector: Array) -> Array:
            return self._scale * self._data.weighted_losses(self._objective, self.start.at(vector))

        tolerance = self._settings.tolerance or frank_wolfe.TOLERANCE
        dual = frank_wolfe.Minimiser(
            oracle,
            blocks,
            self._scale,
            l2,
            losses,
            tolerance,
            self._random,
            coordinates,
            self._plane_entries,
            self._geometry.is_never_negative,
        )
        self._set_method(dual, state)

        def is_too_slow() -> bool:
            is_on_trial = self._settings.may_try_dual and dual.epochs == _DUAL_TRIAL_EPOCHS
            return is_on_trial and dual.gap > 10 * tolerance * abs(dual.best_objective)

        def epochs() -> _Epochs:
            remaining = iter(dual)
            while not is_too_slow():
                if (found := next(remaining, None)) is None:
                    return
                vector, objective, gap = found
                yield vector, {"optimizer": self.name, "objective": objective, "gap": gap}
            yield from self._hand_over(dual.best, None)

        return epochs()

    def _hand_over(self, vector: Array, state: State | None) -> _Epochs:
        """Goes on from this vector with the optimiser that the settings name, after a warm-up or a slow bcfw."""
        settings = dataclasses.replace(self._settings, may_try_dual=False)
        self._successor = Optimiser(
            self._program,
            self._objective,
            self._data,
            self.start.at(vector),
            settings,
            self._geometry,
            earlier_warm_up=self.warm_up,
        )
        return self._successor.epochs(state)
