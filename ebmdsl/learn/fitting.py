"""The steps of one call of `Model.fit`: the checks on the data, the vocabulary, the starting parameters and the run.

The `Engine` holds the model's state. Its *vocabulary* numbers the labels and features, and is *open* if data may add to
it. A *sparse* parameter stores only the entries that the training data reads. A `Corpus` is a data set, and a `Record`
is one epoch's entry in the history.
"""

import contextlib
import dataclasses
import functools
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.compiler.semantics.labels import absent_labels
from ebmdsl.data.digest import digest
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import ImpossibleError, warn
from ebmdsl.learn import preparation
from ebmdsl.learn.checkpoint import Checkpoint, stored_dtype, stored_model
from ebmdsl.learn.corpus import USUAL_EPOCHS, Corpus
from ebmdsl.learn.metrics import ShardScorer
from ebmdsl.learn.settings import Settings, TrainingTask
from ebmdsl.learn.train import Record, Trainer
from ebmdsl.learn.warm_start import Weights, copy_parameters, inherit_vocabulary
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.parameters import Parameters, ParameterValues
from ebmdsl.runtime.prepared import Prepared

# The fields of `Settings` that the trained file records.
_RECORDED_OPTIONS = (
    "seed",
    "starts",
    "patience",
    "frozen",
    "average",
    "tolerance",
    "learning_rate",
    "batch_size",
    "rate_schedule",
)


@dataclass
class Fitting:
    """Trains the model of `engine` on `data`, and validates on `held_out`. `Model.fit` calls each step in turn."""

    engine: Engine
    task: TrainingTask
    settings: Settings
    data: Corpus
    held_out: Corpus | None = None
    has_trained: bool = dataclasses.field(default=False, init=False)  # whether an epoch has been completed

    def hold_out(self, share: float) -> None:
        """Moves this fraction of the data, chosen at random, to `held_out`."""
        kept, held = preparation.split_indices(self.data.count, self.data.prefix, share, self.settings.seed)
        self.data, self.held_out = self.data.select(kept), self.data.select(held)

    def prepare(self, skip_impossible: bool, start: Engine | None, resumed: files.PathLike | None) -> None:
        """Checks the data, and gives the model the vocabulary, sparse entries and parameters that the run starts from.

        Those are the ones in the checkpoint `resumed`, if it holds a run; or else the model's own, with what the model
        `start` and the data add to them. With `skip_impossible`, samples whose labels have infinite energy are dropped;
        otherwise they raise an ImpossibleError.
        """
        engine, loss, settings = self.engine, self.task.loss, self.settings
        preparation.require_samples(self.data.count, self.data.prefix)
        is_first = not engine.vocabulary.is_learned
        if resumed and (stored := stored_model(resumed, self.task.graph.source, engine.program, engine.dtype)):
            vocabulary, params = stored
            params.place = engine.params.place
            self.data.prepare(vocabulary)
        else:
            vocabulary = self._learn_vocabulary(start)
            params = self._starting_parameters(vocabulary, start)
        if (indices := preparation.reachable_indices(self.data, engine.plan)) is not None:
            self.data = self.data.select(indices)
            self.data.prepare(vocabulary)
        if engine.program.sparse_reads:
            preparation.add_sparse_entries(params, self.data, engine.kernels, settings.seed, settings.frozen)
        if skip_impossible:
            if (indices := preparation.possible_indices(self.data, params.point(engine.kernels))) is not None:
                self.data = self.data.select(indices)
                self.data.prepare(vocabulary)
        # A loss that samples its queries avoids enumerating large domains, which this check would do.
        elif not loss.drawn:
            self.data.expect_work_early(USUAL_EPOCHS if settings.epochs is None else min(settings.epochs, USUAL_EPOCHS))
            if not self._first_pass_checks_labels:
                preparation.require_possible_labels(self.data, params.point(engine.kernels))
        objective = engine.objective(loss, vocabulary)
        preparation.require_labels(self.data, self.task, objective, params.point(engine.kernels), settings.frozen)
        if self.held_out is not None:
            self.held_out.prepare(vocabulary)
        graph = self.task.graph
        rules = [*graph.rules, *(term.rule for term in graph.cost_terms)] if is_first else []
        for warning in absent_labels(rules, vocabulary.learned_labels):
            if warning not in graph.warnings:
                warn(warning)
        engine.vocabulary = vocabulary
        engine.params.become(params)

    @property
    def _first_pass_checks_labels(self) -> bool:
        """Whether the optimiser's own pass over all the data meets any forbidden labels before the first epoch ends.

        That spares a pass, and the build of the queries' code.
        """
        is_full_batch = self.settings.optimizer in ("lbfgs", "owlqn") and self.settings.epochs != 0
        return is_full_batch and any(query.over == "truth" for query in self.task.loss.queries)

    def _learn_vocabulary(self, start: Engine | None) -> Vocabulary:
        """The model's labels and features, those of `start` and those of the data, which is then prepared for them."""
        vocabulary = self.engine.vocabulary
        if vocabulary.schema.is_open and (start is not None or not self.data.is_source_of(vocabulary)):
            vocabulary = vocabulary.reopened()
            if start is not None:
                inherit_vocabulary(Weights.of(start), self.engine.program, vocabulary)
        self.data.prepare(vocabulary)
        return vocabulary

    def _starting_parameters(self, vocabulary: Vocabulary, start: Engine | None) -> Parameters:
        """The model's parameters for the new vocabulary, overlaid with those of `start`.

        The entries of a new label or feature get the declared starting values.
        """
        engine, seed, frozen = self.engine, self.settings.seed, self.settings.frozen
        known = engine.vocabulary if engine.vocabulary.is_learned else vocabulary
        params = present = engine.params.with_vocabulary(known)
        present.reseed(seed, frozen)
        if vocabulary is not known:
            params = Parameters(vocabulary, present.dtype)
            params.place = present.place
            params.reseed(seed, frozen)
            copy_parameters(Weights(engine.program, known, present), Weights(engine.program, vocabulary, params))
        if start is not None:
            copy_parameters(Weights.of(start), Weights(engine.program, vocabulary, params))
        return params

    def choose_precision(self, resumed: files.PathLike | None) -> None:
        """Moves the model to float64 if its data needs that, unless the run resumes from a checkpoint in float32."""
        params, fields = self.engine.params, self.engine.program.numeric_fields
        if params.dtype == FLOAT64 or not fields:
            return
        is_needed = any(self.data.run_job(functools.partial(_needs_float64, fields)))
        if is_needed and (resumed is None or stored_dtype(resumed) != "float32"):
            params.move_to_float64()

    def checkpoint(
        self, path: files.PathLike, resume: bool, to_bytes: Callable[[Mapping[str, Any]], bytes]
    ) -> Checkpoint:
        """The checkpoint of this run at `path`; see `Checkpoint` for the arguments."""
        return Checkpoint(path, resume, self._describe, to_bytes)

    def _describe(self) -> dict[str, Any]:
        """All that determines the run, and so must be the same when it resumes."""
        engine, loss = self.engine, self.task.loss
        settings = dataclasses.asdict(self.settings)
        del settings["may_warm_up"]  # a resumed run follows its history in that
        return settings | {
            "source": digest(self.task.graph.source.text),
            "constants": digest(engine.constants),
            "loss": loss.text,
            "dtype": engine.dtype.name,
            "inference": repr(dataclasses.replace(engine.inference, seed=0)),
            "threads": engine.threads if loss.is_random else None,  # each has its own random numbers
            "data": self.data.digest(engine.dtype),
            "validation data": None if self.held_out is None else self.held_out.digest(engine.dtype),
        }

    def _recorded_options(self) -> dict[str, Any]:
        """What the trained file says of how it was trained."""
        given = {"freeze" if name == "frozen" else name: getattr(self.settings, name) for name in _RECORDED_OPTIONS}
        given["freeze"] = given["freeze"] or None
        given["unlabelled"] = self.data.census.unlabelled or None
        options = {name: np.asarray(value).tolist() for name, value in given.items() if value is not None}
        return {"samples": self.data.count} | options

    def run(
        self,
        started: float,
        checkpoint: Checkpoint | None,
        progress: bool | None,
        callback: Callable[[Record], bool | None] | None,
        record_run: Callable[[dict[str, Any]], None],
    ) -> list[Record]:
        """Trains, and returns a record of each epoch.

        `started` is the `time.perf_counter()` at which the call began; `progress` and `callback` are those of
        `Model.fit`. Whenever the parameters move, `record_run` gets the options and the history for the trained file.
        """
        engine, objective = self.engine, self.engine.objective(self.task.loss)
        latent_beta = math.inf if self.held_out is None else engine.latent_beta()
        trainer = Trainer(engine, self.task, objective, self.data, self.settings, checkpoint)
        options = self._recorded_options()
        is_shown = bool(progress or (progress is None and sys.stderr is not None and sys.stderr.isatty()))
        with _progress(is_shown, trainer.optimizer, trainer.planned_epochs) as show:

            def set_parameters(point: ParameterValues, history: Sequence[Record]) -> None:
                engine.params.move_to(point)
                record_run({"options": options, "history": history})

            def after_epoch(point: ParameterValues, history: Sequence[Record]) -> bool:
                if self.held_out is not None:
                    history[-1]["valid"] = self.held_out.metrics(ShardScorer(objective, point, latent_beta))
                self.has_trained = True
                show(history)
                return bool(callback and callback(history[-1]))

            def report(line: str) -> None:
                if is_shown:
                    print(f"{trainer.optimizer}  {line}", file=sys.stderr)

            try:
                return trainer.run(started, set_parameters, after_epoch, report)
            except ImpossibleError as error:
                impossible = error
            if not self.has_trained and self._first_pass_checks_labels:  # the check's message says what to do
                preparation.require_possible_labels(self.data, engine.parameter_values())
            raise impossible


def _needs_float64(fields: Sequence[str], shards: Iterable[Prepared], threads: int) -> bool:
    return any(shard.batch.needs_float64(fields) for shard in shards)


def _progress(is_shown: bool, optimizer: str, planned: int | None) -> Any:
    """A context that gives a function to show the history."""
    if not is_shown:
        return contextlib.nullcontext(lambda history: None)
    from ebmdsl.learn.progress import progress_bar  # rich is slow to import

    return progress_bar(optimizer, planned)
