"""The public `Model`, with `compile` and `load`. It adds all that needs the compiler or a data file to the queries.

Each method imports what it alone needs, so that a process which only predicts starts quickly.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, overload

import numpy as np

from ebmdsl import files, pickles
from ebmdsl.compiler.compilation import Compilation
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.formats.by_suffix import FORMATS, NETWORK_SUFFIXES, suffix_of
from ebmdsl.data.formats.reading import Reading
from ebmdsl.distributed import one_pass
from ebmdsl.distributed.shards import Shards, expand, files_behind, for_training, names_files
from ebmdsl.errors import (
    DamagedFileError,
    DataError,
    Diagnostic,
    ModelError,
    NumericError,
    Source,
    UsageError,
    fault,
    unknown_choice,
    warn,
)
from ebmdsl.inference.answers import Answer
from ebmdsl.inference.latents import LatentPlan
from ebmdsl.inference.result_arrays import ResultArrays
from ebmdsl.program.options import Inference
from ebmdsl.runtime import trained_file
from ebmdsl.runtime.arguments import valid_beta, valid_integer
from ebmdsl.runtime.compiled import CompiledModel
from ebmdsl.runtime.device_memory import methods_report_full_memory, reports_full_memory
from ebmdsl.runtime.engine import CompilerHooks, Engine
from ebmdsl.runtime.prepared import OnceEach
from ebmdsl.runtime.trained_file import TrainedFile

if TYPE_CHECKING:
    from ebmdsl.explain.entries import Report
    from ebmdsl.explain.factors import FactorMarginals
    from ebmdsl.inference.describe import PlanText
    from ebmdsl.learn.settings import TrainingTask
    from ebmdsl.learn.train import Record


@methods_report_full_memory
class Model(CompiledModel):
    """An energy-based model, from `ebmdsl.compile` or `ebmdsl.load`. Train it with `fit`, and query it with `predict`.

    A method's `data` is a path or a list of paths, a list of dicts with one for each sample, a dict of arrays, or
    what `read` returns. `clamp` holds the labels in the data fixed, and `beta` is the inverse temperature.
    `engine` and `compilation` are for ebmdsl's own modules, and may change between releases.
    """

    def __init__(
        self,
        source: Source,
        consts: Mapping[str, Any],
        backend: str,
        dtype: Any,
        threads: int | None,
        inference: Any,
        is_kept: bool = False,
    ) -> None:
        """Use `ebmdsl.compile` or `ebmdsl.load`. `is_kept` puts the program in the cache, for later processes."""
        compilation = self.compilation = Compilation(source, consts, Inference.of(inference).candidates, is_kept)
        hooks = CompilerHooks(compilation.other_loss, functools.partial(_plan_latents, compilation))
        super().__init__(
            Engine(compilation.program, source, compilation.constants, backend, dtype, threads, inference, hooks)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return pickles.open_model, self.engine.pickled_arguments()

    def read(
        self,
        data: Any,
        *,
        bind: Mapping[str, str] | None = None,
        columns: str | Sequence[str] | None = None,
        weights: Any = None,
        format: str | None = None,
        encoding: str | None = None,
        delimiter: str | None = None,
        decimal: str | None = None,
        header: int | None = None,
        group: str | None = None,
        missing: Any = None,
        comments: bool | None = None,
        totals: str | None = None,
    ) -> Dataset:
        """Check and pack files, a list of dicts or a dict of arrays.

        `bind` maps the model's names to the data's, where they differ. `columns` names those of a column file.
        `weights` are the samples' weights in the loss, or their name in the data. The rest settle what a file leaves
        open: `header` is the number of a table's header line, and `group` the column whose runs of rows are samples.
        `missing` is the mark of a missing label, or a list of them, in place of the format's own. `comments` says
        whether lines that start with # above a sentence are comments, and `totals` is "drop" or "keep".
        """
        reading = Reading(bind, columns, format, encoding, delimiter, decimal, header, group, missing, comments, totals)
        if names_files(data):
            return self.stream(data, weights=weights, **vars(reading)).joined()
        reading.require_fit(None, None)
        if isinstance(data, Shards):
            return self.engine.read(data.weighted(weights).joined(), missing=missing)
        return self.engine.read(data, bind=bind, weights=weights, missing=missing)

    def _for_query(self, data: Any) -> Dataset:
        return self.read(data) if _is_in_files(data) else super()._for_query(data)

    def stream(
        self,
        paths: files.PathLike | Sequence[files.PathLike],
        *,
        weights: Any = None,
        keep: float | None = None,
        **options: Any,
    ) -> Shards:
        """Files, patterns or folders as data that is never in memory whole. The `options` are those of `read`.

        Training holds up to `keep` megabytes of it in memory, and the rest in a temporary file.
        """
        known = ["weights", "keep", *vars(Reading())]
        if unknown := [name for name in options if name not in known]:
            raise UsageError(unknown_choice("option", unknown[0], known))
        reading = Reading(**options)
        shards = Shards(expand(paths, reading.format), self.engine.packer(reading.bind), reading, keep=keep)
        return shards.weighted(weights)

    def _open_data(self, data: Any, cluster: Any, weights: Any = None) -> Shards | Dataset:
        """The data in memory; or still in its files, if those are large or are for a cluster's workers to read."""
        if isinstance(data, Shards):
            return data.for_packer(self.engine.packer()).weighted(weights)
        if not names_files(data):
            return self.read(data, weights=weights)
        shards = self.stream(data, weights=weights)
        return shards if cluster is not None else shards.joined_if_small()

    @overload
    def predict(
        self,
        data: Any,
        clamp: bool = ...,
        latents: str | None = ...,
        beta: float | None = ...,
        *,
        arrays: Literal[False] = ...,
        spans: bool = ...,
        cluster: Any = ...,
    ) -> list[Answer]: ...

    @overload
    def predict(
        self,
        data: Any,
        clamp: bool = ...,
        latents: str | None = ...,
        beta: float | None = ...,
        *,
        arrays: Literal[True],
        cluster: Any = ...,
    ) -> ResultArrays: ...

    def predict(
        self,
        data: Any,
        clamp: bool = False,
        latents: str | None = None,
        beta: float | None = None,
        *,
        arrays: bool = False,
        spans: bool = False,
        cluster: Any = None,
    ) -> list[Answer] | ResultArrays:
        """The best answer for each sample; with `arrays`, all as one `ResultArrays`.

        `clamp` holds the given labels fixed, and `cluster` is as in `fit`. With `spans`, an answer's `.spans` lists
        those of its tags, each with start, stop, kind and probability.

        `latents` is "min" or "sum"; by default, the model's `latents`. With "sum", the answer's outputs have the
        least free energy over the latents, at `beta`, which is by default that of the loss.
        """
        latent_beta = self.engine.latent_beta(latents, beta)
        if cluster is None and not _is_in_files(data):
            return self._predict(super()._for_query(data), clamp, latent_beta, arrays, spans)
        if isinstance(source := self._open_data(data, cluster), Dataset) and cluster is None:
            return self._predict(source, clamp, latent_beta, arrays, spans)
        options = {"clamp": clamp, "latents": latents, "beta": beta, "arrays": arrays, "spans": spans}
        work = functools.partial(one_pass.predict_chunk, self, options)
        parts: list[Any] = list(one_pass.map_chunks(self, source, work, cluster))
        return self._joined(parts, are_marginals=False) if arrays else [answer for part in parts for answer in part]

    @property
    def plan(self) -> PlanText:
        """What `ebmdsl check` prints."""
        return self.plan_for()

    def plan_for(self, data: Any = None, loss: str | None = None) -> PlanText:
        """The plan, with the widths and costs of these very samples, and for this loss."""
        return self.plan_and_warnings(data, loss)[0]

    def plan_and_warnings(self, data: Any, loss: str | None) -> tuple[PlanText, list[Diagnostic]]:
        """The result of `plan_for`, and apart from it the warnings with which its text ends."""
        from ebmdsl.explain.plan import describe_plan

        plan = describe_plan(self.engine, self.compilation, None if data is None else self.read(data), loss)
        found = self._warnings(loss)
        return plan.followed_by(map(str, found)), found

    def fit(
        self,
        data: Any,
        valid: Any = None,
        loss: str | None = None,
        optimizer: str | None = None,
        epochs: int | None = None,
        seed: int = 0,
        *,
        weights: Any = None,
        patience: int | None = None,
        start: Model | files.PathLike | None = None,
        starts: int | None = None,
        freeze: str | Sequence[str] = (),
        learning_rate: float | None = None,
        batch_size: int | None = None,
        rate_schedule: str | None = None,
        average: bool | None = None,
        tolerance: float | None = None,
        skip_impossible: bool = False,
        progress: bool | None = None,
        callback: Callable[[Record], bool | None] | None = None,
        checkpoint: files.PathLike | None = None,
        resume: bool = False,
        cluster: Any = None,
    ) -> list[Record]:
        """Train from the present parameters, or from those of `start`, and return a record for each epoch.

        A record is a dict with `epoch`, `optimizer`, `objective`, `seconds` and, with validation, `valid`. The
        data's new labels and features join those that the model and `start` already have. A call that fails before
        its first epoch ends leaves the model as it was.

        `loss` is the text of a loss, such as "hinge(m = 2)", in place of the declared one. `optimizer`, `epochs`,
        `learning_rate`, `batch_size`, `rate_schedule`, `average` and `tolerance` default to what suits the model and
        its loss; see docs/training.md. `weights` are the samples' weights, or their name in the data. `freeze` names
        parameters to hold fixed. `skip_impossible` leaves out the samples whose labels are forbidden. `starts` is
        the number of random starts, each of which gets a short trial; the run then begins from the best.

        `valid` is data, or the share of `data` to hold out; with `patience`, training stops after that many epochs
        with no gain on it, and keeps the best. `callback` gets each record, and ends training by returning True. The
        progress bar shows by default where standard error is a terminal. The file `checkpoint` is kept up to date as
        the run goes, and with `resume` the run goes on from it. `cluster` is a Dask client, or its scheduler's
        address, whose workers then hold the data.
        """
        from ebmdsl.distributed.sharded import open_corpus
        from ebmdsl.learn.fitting import Fitting
        from ebmdsl.learn.preparation import require_gradient

        started = time.perf_counter()
        if not self.engine.program.schema.parameters:
            raise fault(f"the model {self.name} has no parameters, so there is nothing to train", None)
        loss = self.engine.trained_loss if loss is None and self.engine.program.loss is None else loss
        task = self._training_task(loss)
        tuning = {"learning_rate": learning_rate, "batch_size": batch_size, "rate_schedule": rate_schedule}
        settings = task.settings(
            optimizer, epochs, seed, freeze, patience, starts, **tuning, average=average, tolerance=tolerance
        )
        if settings.epochs != 0:
            require_gradient(task, settings.frozen)
        if patience is not None and valid is None:
            raise UsageError("early stopping needs validation data; give valid too")
        if checkpoint is not None:
            files.require_writable(checkpoint, files_behind(data, valid), replaces_trained=True)
        elif resume:
            raise UsageError("to resume, name the checkpoint too: checkpoint=PATH")
        start = start if isinstance(start, Model | None) else load(start, self.engine.requested_backend)
        with contextlib.ExitStack() as stack:
            given = [for_training(self._open_data(data, cluster, weights))]
            given += [] if isinstance(valid, int | float | None) else [self._open_data(valid, cluster)]
            corpus, *held_out = (stack.enter_context(open_corpus(self, part, cluster)) for part in given)
            fitting = Fitting(self.engine, task, settings, corpus, *held_out)
            if isinstance(valid, int | float):
                fitting.hold_out(valid)
            stack.enter_context(self._rollback(lambda: fitting.has_trained))
            fitting.prepare(skip_impossible, None if start is None else start.engine, checkpoint if resume else None)
            fitting.choose_precision(checkpoint if resume else None)
            for warning in self._advice(task, settings.frozen, settings.seed) if settings.epochs != 0 else ():
                warn(warning)
            self.engine.trained_loss, self.engine.cached_latent_plan = loss, None
            checkpointer = None if checkpoint is None else fitting.checkpoint(checkpoint, resume, self.engine.to_bytes)
            return fitting.run(
                started, checkpointer, progress, callback, functools.partial(setattr, self.engine, "training")
            )

    @contextlib.contextmanager
    def _rollback(self, is_worth_keeping: Callable[[], bool]) -> Iterator[None]:
        """After an exception, put back all that `fit` changes, unless the run so far is worth keeping."""
        engine = self.engine
        before = engine.vocabulary, engine.trained_loss, engine.training, engine.cached_latent_plan
        params = engine.params.with_vocabulary(engine.vocabulary)
        try:
            yield
        except BaseException:
            if not is_worth_keeping():
                engine.vocabulary, engine.trained_loss, engine.training, engine.cached_latent_plan = before
                engine.params.become(params)
            raise

    @property
    def history(self) -> list[Record]:
        """The records of the last `fit`, without their times. A trained file keeps them."""
        return self.engine.history

    def factor_marginals(self, data: Any, beta: float = 1.0, clamp: bool = False) -> list[FactorMarginals]:
        """For each sample, the joint probabilities of each factor's variables.

        They come as {factor: {the elements that an instance reads: an array with an axis for each}}.
        """
        from ebmdsl.explain.factors import factor_marginals

        work = functools.partial(factor_marginals, beta := valid_beta(beta))
        return self.engine.run_query(self.read(data), clamp, work, "the marginals are", beta=beta)

    def explain(self, data: Any, sample: int = 0, top: int = 10, latents: str | None = None) -> Report:
        """One sample's energy by factor, and by the `top` weights, for the prediction and the truth side by side.

        `latents` is as in `predict`.
        """
        from ebmdsl.explain.answer import explain

        with np.errstate(all="ignore"):
            one, top, latent_beta = (
                self._one_sample(data, sample),
                valid_integer("top", top, 0),
                self.engine.latent_beta(latents),
            )
            return explain(self.engine.on_host(), self.compilation.graph, one, top, latent_beta)

    def inspect(self, top: int = 10) -> Report:
        """The source, the settings of the last training, the sizes, and each parameter's `top` strongest weights."""
        from ebmdsl.explain.contents import inspect

        return inspect(
            self.engine,
            self.compilation.graph,
            self.engine.trained_loss,
            self.engine.training,
            valid_integer("top", top, 0),
        )

    def _one_sample(self, data: Any, sample: int) -> Dataset:
        dataset = self.read(data)
        if valid_integer("the sample", sample, 0) >= len(dataset):
            raise UsageError(f"{dataset.origin.prefix}there is no sample {sample}, since there are {len(dataset)}")
        return dataset[[sample]]

    def check(self, loss: str | None = None) -> list[str]:
        """The warnings of `ebmdsl check`: about the source, and about this model under the loss."""
        return list(map(str, self._warnings(loss)))

    def check_gradients(self, data: Any = None, loss: str | None = None) -> dict[str, float]:
        """For each parameter, the relative error of its derived gradient against finite differences.

        This runs in float64, near the present parameters, on a few of the samples or on made-up ones.
        """
        from ebmdsl.learn.gradient_check import gradient_errors
        from ebmdsl.learn.toy_problem import ToyProblem

        backend = self.engine.requested_backend
        in_float64 = from_bytes(
            self.engine.to_bytes(), self.name, backend, "float64", 1, None, self.engine.inference, is_kept=False
        )
        chosen = in_float64.engine.loss(loss)

        def errors(toy: ToyProblem) -> dict[str, float]:
            return gradient_errors(toy, in_float64.engine.objective(chosen, toy.vocabulary))

        if data is not None:
            return errors(ToyProblem(in_float64.engine, self.read(data)[:]))
        try:
            return errors(ToyProblem(in_float64.engine))
        except (DataError, NumericError) as error:
            raise DataError(f"made-up samples do not suit this model, so give it some data ({error})") from None

    def _training_task(self, text: str | None) -> TrainingTask:
        from ebmdsl.learn.settings import TrainingTask

        loss, graph = self.engine.loss(text), self.compilation.graph
        formula = graph.loss if text is None else graph.check_loss(text)
        assert formula is not None
        return TrainingTask(
            graph, self.engine.plan, formula, loss, self.engine.inference.method == "gibbs" or loss.is_random
        )

    def _advice(self, task: TrainingTask, frozen: Sequence[str] = (), seed: int = 0) -> list[Diagnostic]:
        from ebmdsl.learn.advice import advise

        return (
            advise(self.engine.on_host(), task, frozen, seed, self.compilation.kept) if len(self.engine.params) else []
        )

    def _warnings(self, loss: str | None) -> list[Diagnostic]:
        has_loss = loss is not None or self.engine.program.loss is not None
        return [*self.compilation.warnings, *(self._advice(self._training_task(loss)) if has_loss else ())]

    def evaluate(
        self,
        data: Any,
        loss: str | None = None,
        latents: str | None = None,
        per_label: bool = False,
        *,
        cluster: Any = None,
    ) -> dict[str, Any]:
        """The metrics of `ebmdsl eval` by name, such as `accuracy` and `loss`, on labelled data.

        The loss is by default the one last trained with. `latents` is as in `predict`, and `cluster` as in `fit`.
        `outputs` holds the metrics of each output, if there are several or with `per_label`, which also adds
        `labels` and `spans`.
        """
        from ebmdsl.learn.corpus import InMemory
        from ebmdsl.learn.metrics import MetricSums, ShardScorer

        latent_beta, source = self.engine.latent_beta(latents), self._open_data(data, cluster)
        text = self.engine.trained_loss if loss is None else loss
        objective = (
            self.engine.objective(self.engine.loss(text)) if text is not None or self.engine.program.loss else None
        )
        self.engine.vocabulary.require_learned()
        per_output = per_label or len(self.engine.program.schema.with_role("output")) > 1
        scorer = ShardScorer(objective, self.engine.parameter_values(), latent_beta, per_label, per_output)
        if isinstance(source, Dataset) and cluster is None:
            (corpus := InMemory(self.engine, source)).prepare(self.engine.vocabulary)
            return corpus.metrics(scorer)
        parts = one_pass.map_chunks(self, source, functools.partial(one_pass.score_chunk, self, scorer), cluster)
        return sum(parts, MetricSums()).metrics(source.origin.prefix, OnceEach())

    def save(self, path: files.PathLike) -> None:
        """Write the trained file, which `ebmdsl.load` opens: the source, constants, vocabularies and parameters."""
        files.write_atomically(path, self.engine.to_bytes())

    def write_package(self, folder: files.PathLike) -> None:
        """Write an importable package, as `ebmdsl compile` does."""
        from ebmdsl.compiler.codegen.package import write_package

        options = {
            "backend": self.engine.requested_backend,
            "threads": self.engine.requested_threads,
            "dtype": self.engine.dtype.name,
            "inference": self.engine.inference,
        }
        # Messages in the program name the source, so it is compiled again under the name that is shipped.
        origin = trained_file.shipped(self.compilation.origin)
        compiled = Compilation(origin, self.engine.constants, self.engine.inference.candidates, is_kept=False)
        write_package(folder, compiled.all_sources(), self.engine.to_bytes(), options)

    def write_c(self, folder: files.PathLike) -> list[Path]:
        """Write the model as a C library that needs no Python, as `ebmdsl compile --target c` does.

        Returns the files' paths. Raises PlanError, with the reason, if the model has no such form.
        """
        from ebmdsl.standalone.export import write_library

        return write_library(self.engine, folder)

    def export(self, data: Any, path: files.PathLike, sample: int = 0, clamp: bool = False) -> dict[str, Any]:
        """Write one sample's graph as a UAI file, or as a .bif file if it is a Bayesian network.

        With `clamp`, its labels go to PATH.evid. For UAI it returns the range of numbers of each of the `variables`,
        and the `shift`, from which the logarithm of a weight in the file is taken to give the energy.
        """
        from ebmdsl.explain.bayesian import write_bif
        from ebmdsl.inference.graph.export import write_uai

        files.require_writable(path, files_behind(data))
        (block,) = self.engine.prepare(self._one_sample(data, sample), uses_labels=clamp).blocks
        with np.errstate(all="ignore"):
            factors = block.energy(self.engine.parameter_values()).factor_tables
            if factors is None:
                raise UsageError(f"a BIF or a UAI file holds only a graph of discrete variables; {self.name} is none")
            if suffix_of(path) == ".bif":
                return write_bif(factors, self.name, path, clamp)
            return write_uai(factors, path, clamp)

    def render(
        self,
        path: files.PathLike,
        view: str | None = None,
        *,
        data: Any = None,
        sample: int = 0,
        sizes: Mapping[str, int] | None = None,
        clamp: bool = False,
        answer: bool | None = None,
        start: Mapping[str, int] | None = None,
        limit: int | None = None,
        theme: str = "light",
        legend: bool = False,
        math: bool = False,
        labels: Mapping[str, str] | None = None,
        hide: str | Sequence[str] = (),
        pins: Mapping[str, tuple[float, float]] | None = None,
    ) -> os.PathLike[str]:
        """Draw a view of the model, in the format of the path's suffix; the options are those of `ebmdsl render`.

        Returns the file written, which is a .dot file if Graphviz is missing.
        """
        from ebmdsl.draw.render import Request, render

        request = Request(
            view, data, sample, sizes, clamp, answer, start, limit, theme, legend, math, labels, hide, pins
        )
        return render(self.compilation.graph, path, request, self)

    def _repr_svg_(self) -> str | None:
        from ebmdsl.draw.render import plates_as_svg

        return plates_as_svg(self.compilation.graph)

    def plot(
        self, path: files.PathLike, data: Any = None, *, fit: Mapping[str, Any] | None = None, **view: Any
    ) -> dict[str, Any]:
        """Draw the energy surface. With `fit`, the options of `Model.fit`, it trains first; a .gif shows the training.

        `view` takes axes, ranges, scale, sample, resolution, relative, every and title; or `filters`, the name of a
        parameter to draw as small images, and their `shape`. Returns the plot's figures.
        """
        from ebmdsl.draw import plot as plots

        return plots.plot(self, path, data, plots.View(**view), self.fit, fit)


def _is_in_files(data: Any) -> bool:
    is_plainly_samples = type(data) is dict or (type(data) is list and data and type(data[0]) is dict)
    return not is_plainly_samples and (isinstance(data, Shards) or names_files(data))


def _plan_latents(compilation: Compilation, engine: Engine) -> LatentPlan:
    """Whether answers sum the latents out under the loss last trained with."""
    if engine.trained_loss is None and engine.program.loss is None:
        return LatentPlan()  # without importing the compiler
    from ebmdsl.explain.plan import reason_about_latents

    return reason_about_latents(engine, compilation.graph, engine.trained_loss)[0]


def read_source(path: files.PathLike) -> Source:
    """The text of an `.ebm` file."""
    if files.looks_trained(files.read_bytes(path)):
        raise UsageError(f"{path} is a trained model; open it with ebmdsl.load")
    if (suffix := suffix_of(path)) in NETWORK_SUFFIXES:
        remedy = f"query it with ebmdsl solve, or make a model of it: ebmdsl import {path} -o NAME.ebm"
        raise UsageError(f"{path} is a network's file, not a model; {remedy}")
    if suffix in FORMATS and suffix != ".txt":
        raise UsageError(f"{path} is a data file, not a model; name the model first, and give the data with --data")
    return Source(str(path), files.read_text(path))


@reports_full_memory
def compile(
    path: files.PathLike | None = None,
    backend: str = "auto",
    dtype: Any = "float32",
    threads: int | None = None,
    consts: Mapping[str, Any] | None = None,
    *,
    source: str | None = None,
    inference: str | Inference = "auto",
) -> Model:
    """Compile an `.ebm` file, or the text `source`, to a `Model` with its declared starting parameters.

    `backend` is "auto", "c", "numpy" or "cuda", and `dtype` "float32" or "float64". `threads` is by default the
    number of available cores. `consts` overrides the values of `const` statements. `inference` is a method's name,
    or an `Inference` with its options. A fault in the source raises ModelError, which shows the line.
    """
    if (path is None) == (source is None) or not (isinstance(source, str) or isinstance(path, str | os.PathLike)):
        raise UsageError("give either the path of an .ebm file or source=TEXT")
    if isinstance(path, str) and "\n" in path:
        raise UsageError("this looks like a model's text, not a path; pass it as source=TEXT")
    text = files.plain_newlines(source or "").removeprefix("\ufeff")
    model = Model(
        Source("<source>", text) if path is None else read_source(path),
        consts or {},
        backend,
        dtype,
        threads,
        inference,
        is_kept=path is not None,
    )
    for warning in model.compilation.warnings:
        warn(warning)
    return model


@reports_full_memory
def load(
    path: files.PathLike,
    backend: str = "auto",
    dtype: Any = None,
    threads: int | None = None,
    consts: Mapping[str, Any] | None = None,
    *,
    inference: str | Inference = "auto",
) -> Model:
    """Open a trained file, which `Model.save` or `ebmdsl train` wrote, as a `Model`.

    The options are as in `compile`, but the dtype is by default the saved one. Raises DamagedFileError for a file
    that is damaged or is no trained model, and NewerFileError for one in a newer format.
    """
    if str(path).endswith(".ebm"):
        raise UsageError(f"{path} is a model's source; open it with ebmdsl.compile")
    return from_bytes(files.read_bytes(path), str(path), backend, dtype, threads, consts, inference)


def from_bytes(
    content: bytes,
    name: str,
    backend: str,
    dtype: Any,
    threads: int | None,
    consts: Mapping[str, Any] | None,
    inference: Any,
    is_kept: bool = True,
) -> Model:
    """The model in a trained file's `content`, which messages call `name`. The rest is as in `load`."""
    stored = TrainedFile.parse(content, name)
    try:
        model = Model(
            stored.source,
            {**stored.constants, **(consts or {})},
            backend,
            dtype or stored.dtype,
            threads,
            inference,
            is_kept,
        )
        model.engine.restore(stored)
    except DamagedFileError:
        if consts:
            raise UsageError(f"{name}: with these constants, the trained parameters no longer fit the model") from None
        raise
    except ModelError as error:
        if consts:
            raise
        raise DamagedFileError(f"{name}: the source in this trained model is damaged:\n{error}") from None
    if consts:  # which may change the structure
        model.engine.cached_latent_plan = None
    return model


_from_bytes = from_bytes  # as the pickles of 0.1.0 name it; see pickles.py
