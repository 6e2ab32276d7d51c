"""The training loop: epochs, early stopping, checkpoints, and warnings of a run that diverged or stalled.

A *point* holds the parameters' values, and a `Record` is one epoch's entry in the history. For L-BFGS, an epoch is one
iteration.
"""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ebmdsl.backends.threads import run_each, single_threaded_blas
from ebmdsl.errors import NumericError, warn
from ebmdsl.learn.checkpoint import Checkpoint
from ebmdsl.learn.corpus import Corpus, mean_objective
from ebmdsl.learn.geometry import Geometry
from ebmdsl.learn.optimisers import Optimiser, Record
from ebmdsl.learn.settings import Settings, TrainingTask
from ebmdsl.learn.starts import Starts, trial_objective
from ebmdsl.learn.state import State, like, require
from ebmdsl.learn.watch import EarlyStopping, Flatness
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.trained_file import is_record

__all__ = ["Record", "Trainer"]

_MAX_ITERATIONS = 1000  # the most epochs of a run that goes on until it converges
# An objective that falls this many times below its start is taken to be unbounded below.
_DIVERGED = 1e4
# A run has stalled if it could still gain this fraction of its objective. Since that may tend to 0, the gain must also
# be that fraction of the decrease so far; or for a full-batch method, of a thousandth of the decrease.
_STALLED, _EXACT_SHARE = 0.1, 1e-3
# The check takes some passes over the data, so a stochastic run gets it only if it made many, or gained little.
_STOCHASTIC, _EPOCHS_WORTH_A_CHECK = ("sgd", "adagrad", "adam"), 80

_Listener = Callable[[ParameterValues, Sequence[Record]], object]


class Trainer:
    """One training run, from the model's present parameters or from the state in `checkpoint`.

    `optimizer` is the name of its method, and `planned_epochs` is None if it goes on until it converges.
    """

    def __init__(
        self,
        engine: Engine,
        task: TrainingTask,
        objective: Objective,
        data: Corpus,
        settings: Settings,
        checkpoint: Checkpoint | None = None,
    ) -> None:
        self._objective, self._data, self._settings, self._checkpoint = objective, data, settings, checkpoint
        # `_given` is the model's point before the run, `_start` is that rescaled and with its symmetries broken, and
        # `_point` is the latest. `_stored` is the checkpoint's state, if the run resumes.
        self._given = start = engine.parameter_values()
        self._stored, self._start, self._point = checkpoint.stored if checkpoint else None, start, start
        self._history: list[Record] = []
        self._trials: list[float] = []  # the objective that each start's trial has reached
        with self._restoring():
            if self._stored and "trials" in self._stored:  # the run was cut off before it began from its best start
                self._given = start = self._start = self._point = start.at(like(start.vector(), self._stored["given"]))
                self._trials, self._stored = like([], self._stored["trials"]), None
                engine.params.move_to(start)
            if stored := self._stored:
                self._start, self._point = (start.at(like(start.vector(), stored[key])) for key in ("start", "point"))
                self._history = list(stored["history"])
                require(all(is_record(record) and record["seconds"] >= 0 for record in self._history))
        # A checkpoint without this key holds its optimiser's state in the parameters' own coordinates, unscaled.
        self._standardises = bool(stored.get("standardises")) if stored else settings.epochs != 0
        with single_threaded_blas(), np.errstate(all="ignore"):
            geometry = Geometry(task, objective, data, start, engine.vocabulary, settings.frozen, self._standardises)
            self._starts, self._start_count = Starts(task, data, settings, geometry, engine.params, start), 1
            if self._standardises and not stored:
                self._start = self._point = self._starts.point(0)
                self._start_count = self._starts.count(self._start)
        first_name = self._history[0]["optimizer"] if self._history else None
        warms_up = settings.optimizer == "lbfgs" and first_name == "adam" if stored else self._starts.warms_up

        self._new_optimiser = functools.partial(
            Optimiser, engine.program, settings=settings, geometry=geometry, first_name=first_name, warms_up=warms_up
        )
        self._set_up()
        self.optimizer, self.planned_epochs = self._optimiser.name, self._optimiser.planned_epochs
        self._limit = _MAX_ITERATIONS if self.planned_epochs is None else self.planned_epochs

    def _set_up(self) -> None:
        """Makes the optimiser and the monitors, for a run from `_start`."""
        patience = self._settings.patience
        self._stopping = EarlyStopping(patience, self._start.vector()) if patience else None
        with np.errstate(all="ignore"):
            self._optimiser = self._new_optimiser(self._objective, self._data, self._start)
            self._flatness = Flatness(self._data, self._start)

    def _choose_start(self, report: Callable[[str], None]) -> None:
        """Runs the trials that are left, and sets the run up from the start whose trial ended lowest."""
        trials = self._run_trials(range(len(self._trials), self._start_count))
        while not self._starts.is_settled(self._trials) and (objective := next(trials, None)) is not None:
            self._trials.append(objective)
            report(f"start {len(self._trials)} of {self._start_count}  objective {objective:.6g} after a trial")
            if self._checkpoint and self._checkpoint.is_due:
                self._checkpoint.write({"trials": self._trials, "given": self._given.vector(), "history": []})
        if best := int(np.argmin(self._trials[: self._start_count])):
            self._start = self._point = self._starts.point(best)
            self._set_up()

    def _run_trials(self, numbers: range) -> Iterator[float]:
        """Yields the objective of each of these starts' trials, in order. Some may run side by side, in rounds."""
        runners: list[Optimiser] = []
        while numbers:
            # An earlier trial may have brought in generated code, so each round asks again.
            if (count := min(self._optimiser.runs_side_by_side, len(numbers))) != len(runners):
                runners = [self._optimiser] if count == 1 else [self._replica(count) for _ in range(count)]
            pairs = list(zip(runners, map(self._starts.point, numbers), strict=False))
            yield from run_each(lambda pair: trial_objective(*pair), pairs, count)
            numbers = numbers[count:]

    def _replica(self, count: int) -> Optimiser:
        """An optimiser with its own blocks, for one of `count` runs that share the threads."""
        objective = dataclasses.replace(self._objective, threads=self._objective.threads // count)
        return self._new_optimiser(objective, self._data.replica(objective.threads), self._start)

    def _restoring(self) -> contextlib.AbstractContextManager[None]:
        """A context in which a malformed stored state is reported as a damaged checkpoint."""
        return self._checkpoint.checking() if self._checkpoint and self._stored else contextlib.nullcontext()

    def run(
        self, started: float, set_parameters: _Listener, after_epoch: _Listener, report: Callable[[str], None]
    ) -> list[Record]:
        """Trains, and returns a record of each epoch.

        Args:
            started: The `time.perf_counter()` from which the records count their seconds.
            set_parameters: Is called with each point that the model should take, and the records so far.
            after_epoch: Is called likewise after each epoch. It adds any validation metrics to the last record, and
                returns true to pause the run.
            report: Is called with a line of text after the trial of each of several starts.

        Raises:
            NumericError: The objective or its gradient was not finite. The model keeps the last good parameters.
        """
        if self._stored:
            set_parameters(self._point, self._history)
        if not self._limit or (self._stored and self._stored.get("is_finished")):
            return self._history
        resumed = len(self._history)
        try:
            with single_threaded_blas(), np.errstate(all="ignore"):
                started -= self._history[-1]["seconds"] if resumed else 0
                if self._start_count > 1:
                    self._choose_start(report)
                is_paused = self._run_epochs(started, set_parameters, after_epoch)
        except BaseException as error:
            if self._checkpoint and len(self._history) > resumed:
                self._checkpoint.write_parameters(len(self._history))
            if not isinstance(error, NumericError):
                raise
            kept = f"epoch {len(self._history)}" if self._history else "the start"
            advice = "; try a lower learning rate" if self._settings.learning_rate else ""
            message = f"training stopped, and keeps the last good parameters, from {kept}: {error}{advice}"
            raise NumericError(message) from None
        if self._checkpoint and is_paused:
            self._checkpoint.write(self._state())
        if self._stopping and self._stopping.best_epoch:
            self._point = self._start.at(self._stopping.best)
            self._history[self._stopping.best_epoch - 1]["kept"] = True
            set_parameters(self._point, self._history)
        if self._checkpoint and not is_paused:
            self._checkpoint.write(self._progress() | {"is_finished": True})
        return self._history

    def _run_epochs(self, started: float, set_parameters: _Listener, after_epoch: _Listener) -> bool:
        """Returns whether the caller stopped a run that could have gone on."""
        history, stored = self._history, self._stored
        with self._restoring():
            epochs = self._optimiser.epochs(stored["optimiser"] if stored else None)
            if stored:
                self._flatness.restore(stored["flatness"])
            if stored and self._stopping:
                self._stopping.restore(stored["stopping"])
                require(0 <= self._stopping.best_epoch <= len(history))
        for vector, record in itertools.islice(epochs, max(self._limit - len(history), 0)):
            epoch, self._point = len(history) + 1, self._start.at(vector)
            history.append({"epoch": epoch, **record, "seconds": time.perf_counter() - started})
            set_parameters(self._point, history)
            is_paused = bool(after_epoch(self._point, history))
            is_out_of_patience = self._stopping is not None and self._stopping.should_stop(
                epoch, vector, history[-1]["valid"]
            )
            if record["objective"] > -_DIVERGED:
                self._flatness.check(epoch, self._point, is_last=is_paused or is_out_of_patience)
            if is_paused or is_out_of_patience:
                return not is_out_of_patience
            if self._checkpoint and self._checkpoint.is_due and epoch < self._limit:
                self._checkpoint.write(self._state())
        self._warn_at_the_end()
        return False

    def _progress(self) -> State:
        return {"start": self._start.vector(), "point": self._point.vector(), "history": self._history}

    def _state(self) -> State:
        watchers = {"flatness": self._flatness.state(), "stopping": self._stopping.state() if self._stopping else None}
        return self._progress() | watchers | {"optimiser": self._optimiser.state(), "standardises": self._standardises}

    def _warn_at_the_end(self) -> None:
        history = self._history
        if not history or not self._warn_of_divergence(history[-1]):
            self._flatness.check(len(history), self._point, is_last=True)
            self._warn_of_a_stall()
        if not history or np.array_equal(self._point.vector(), (self._start if self._stored else self._given).vector()):
            warn("training changed no parameter: from their present values, no step lowers the objective")
        if self.planned_epochs is None and len(history) == _MAX_ITERATIONS:
            gap = f", at a duality gap of {history[-1]['gap']:.3g}" if "gap" in history[-1] else ""
            warn(
                f"{self.optimizer} has not converged after {len(history)} epochs{gap}; ask for more, or regularize more"
            )

    @functools.cached_property
    def _first_objective(self) -> float:
        return mean_objective([self._data], self._objective, self._start)

    def _warn_of_a_stall(self) -> None:
        """Warns if the run has ended by itself, though the objective can still fall by much."""
        history = self._history
        if not history or len(history) == (self._settings.epochs or _MAX_ITERATIONS):
            return
        name, end = history[-1]["optimizer"], history[-1]["objective"]
        if name in _STOCHASTIC:
            fall, advice = self._first_objective - end, "Train for more epochs, or at another rate"
            if len(history) < _EPOCHS_WORTH_A_CHECK and fall > _STALLED * abs(end):
                return
        else:
            fall, advice = _EXACT_SHARE * (history[0]["objective"] - end), "Try adam, or another start"
        if (gain := self._optimiser.missed_gain(self._point, len(history))) > _STALLED * max(abs(end), fall):
            warn(f"{name} stalled at the objective {end:.4g}, which can still fall by {gain:.2g}. {advice}")

    def _warn_of_divergence(self, last: Record) -> bool:
        """Warns if the objective seems unbounded below, or has ended above its start. Returns whether it warned."""
        end = last["objective"]
        if end > -_DIVERGED and (last["optimizer"] not in _STOCHASTIC or self._objective.loss.takes_samples):
            return False
        start = self._first_objective
        if self._objective.loss.adds_noise:  # the record's figure had other noise
            end = mean_objective([self._data], self._objective, self._point)
        if end < -_DIVERGED * (1 + abs(start)):
            advice = "it seems to have no least value. Check the signs in the loss and the regularizer"
            warn(f"the objective fell from {start:.3g} to {end:.3g}: {advice}")
        elif end > start + 0.05 * abs(start):
            warn(f"training ended worse than it began: {end:.3g}, from {start:.3g}. Lower the learning rate")
        else:
            return False
        return True
