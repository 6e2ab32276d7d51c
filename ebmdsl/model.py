"""The public `Model`: a compiled model, with all that needs the compiler or a file.

Each method imports what it alone needs, so that a process which only predicts starts quickly.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from ebmdsl import files
from ebmdsl.backends.threads import run_each
from ebmdsl.compiler.codegen.compilation import Compilation
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.distributed import one_pass
from ebmdsl.distributed.reading_model import ReadingModel
from ebmdsl.distributed.shards import files_behind, for_training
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
from ebmdsl.inference.discrete import DiscreteProblem
from ebmdsl.inference.latents import LatentPlan
from ebmdsl.inference.options import Inference
from ebmdsl.program.program import Loss
from ebmdsl.runtime import trained_file
from ebmdsl.runtime.arguments import valid_beta, whole
from ebmdsl.runtime.device_memory import methods_report_full_memory, reports_full_memory
from ebmdsl.runtime.prepared import OnceEach
from ebmdsl.runtime.trained_file import TrainedFile

if TYPE_CHECKING:
    from ebmdsl.data.batch import Batch
    from ebmdsl.explain.entries import Report
    from ebmdsl.explain.factors import FactorMarginals
    from ebmdsl.inference.describe import Plan
    from ebmdsl.inference.survey import ProbeBatch
    from ebmdsl.learn.settings import Pairing
    from ebmdsl.learn.train import Record


@methods_report_full_memory
class Model(ReadingModel):
    """Made by `ebmdsl.compile` or `ebmdsl.load`."""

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
        """`is_kept` puts the program in the cache. It is for files, which another process is likely to open again."""
        self._compiled = Compilation(source, consts, Inference.of(inference).candidates, is_kept)
        self._losses: dict[tuple[str | None, tuple[str, ...]], Loss] = {}
        self._trained_loss: str | None = None
        self._training: dict[str, Any] = {}
        super().__init__(self._compiled.program, self._compiled.constants, backend, dtype, threads, inference)

    def __reduce__(self) -> tuple[Any, ...]:
        backend, threads = self._options["backend"], self._options["threads"]
        return _from_bytes, (self._to_bytes(), "<pickle>", backend, None, threads, None, self._inference)

    @property
    def plan(self) -> Plan:
        """What `ebmdsl check` prints."""
        return self.plan_for()

    def plan_for(self, data: Any = None, loss: str | None = None) -> Plan:
        """The plan, with the widths and costs of these very samples, and for this loss."""
        return self._plan_and_warnings(data, loss)[0]

    def _plan_and_warnings(self, data: Any, loss: str | None) -> tuple[Plan, list[Diagnostic]]:
        """The plan's text ends with the warnings."""
        from ebmdsl.inference.describe import Plan

        text, found = self._on_host()._plan_text(data, loss), self._warnings(loss)
        if self._program.has_latents:
            text += "\n\n" + self._describe_latents(loss)
        if self.backend == "cuda":
            from ebmdsl.inference.describe_device import describe_device

            text += "\n\n" + describe_device(self._program, self._inference)
        return Plan("\n\n".join([text, *map(str, found)])), found

    def _plan_for_latents(self) -> LatentPlan:
        if self._latent_plan is None and self._program.has_latents:
            plan, _ = self._reason_about_latents(self._trained_loss)
            if not self._vocabulary.is_learned:  # whose size may yet change it
                return plan
            self._latent_plan = plan
        return super()._plan_for_latents()

    def _reason_about_latents(self, text: str | None) -> tuple[LatentPlan, str]:
        if text is None and self._program.loss is None:
            return LatentPlan(), "no loss sums them out"
        from ebmdsl.inference.plan_latents import plan_latents

        host, program = self._on_host(), self._program

        def as_batch(dataset: Dataset, vocabulary: Vocabulary) -> Batch:
            return dataclasses.replace(host._batch(dataset, vocabulary), inference=Inference())

        return plan_latents(self._compiled.graph, program, self._loss(text), self._vocabulary, as_batch)

    def _describe_latents(self, loss: str | None) -> str:
        plan, reason = self._reason_about_latents(self._trained_loss if loss is None else loss)
        if self._chosen_latents:
            reason = f"the model's latents were set to '{self._chosen_latents}'"
        elif self._way_under(plan) != plan.automatic:
            reason = f"summing them out by '{self._inference.method}' would be approximate"
        way = f"summed out at beta = {plan.beta:g}" if self._way_under(plan) == "sum" else "minimised"
        return f"Latents: {way} by predict, nbest, rank, decide, detect and eval,\n  because {reason}."

    def _plan_text(self, data: Any, loss: str | None) -> str:
        from ebmdsl.inference.survey import ProbeBatch, synthetic_batches

        if data is None:
            return self._describe(
                functools.partial(synthetic_batches, self._program, self._vocabulary, self._batch), True, loss
            )
        dataset = self.read(data)
        if not len(dataset):
            raise DataError(f"{dataset.origin.prefix}there are no samples to plan for")
        vocabulary = self._vocabulary if self._vocabulary.is_learned else Vocabulary(self._program.schema)
        blocks = self._prepare(dataset, uses_labels=False, learning=vocabulary).blocks
        probe_batch = ProbeBatch(blocks, self._params.with_vocabulary(vocabulary).point(self._kernels))
        # A fault in the data is an error, unlike one in a made-up sample.
        run_each(lambda block: block.energy(probe_batch.point), blocks, self._threads)
        return self._describe(lambda: iter([probe_batch]), False, loss)

    def _describe(self, probe_batches: Callable[[], Iterator[ProbeBatch]], is_synthetic: bool, loss: str | None) -> str:
        from ebmdsl.inference.describe import describe

        graph, obstacle = self._compiled.graph, dict(self._compiled.program.obstacles).get("chain")
        program = self._program if loss is None else dataclasses.replace(self._program, loss=self._loss(loss))
        return describe(graph, program, obstacle, self._inference, probe_batches, is_synthetic)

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
        """Train from the present parameters, or those of `start`, and return a record for each epoch.

        The data's new labels and features join those that the model and `start` already have. A call that fails
        before its first epoch ends leaves the model as it was.

        `valid` is data, or the share of `data` to hold out; with `patience`, training stops after that many epochs
        with no gain on it, and keeps the best. `callback` gets each record, and ends training by returning True.
        The progress bar shows by default where standard error is a terminal. The file `checkpoint` is kept up to
        date as the run goes, and with `resume` the run goes on from it. `cluster` is a Dask client, or its
        scheduler's address, whose workers then hold the data.
        """
        from ebmdsl.distributed.sharded import open_corpus
        from ebmdsl.learn.fitting import Fitting
        from ebmdsl.learn.preparation import require_gradient

        started = time.perf_counter()
        if not self._program.schema.parameters:
            raise fault(f"the model {self.name} has no parameters, so there is nothing to train", None)
        loss = self._trained_loss if loss is None and self._program.loss is None else loss
        pairing = self._pairing(loss)
        tuning = {"learning_rate": learning_rate, "batch_size": batch_size, "rate_schedule": rate_schedule}
        settings = pairing.settings(
            optimizer, epochs, seed, freeze, patience, **tuning, average=average, tolerance=tolerance
        )
        if settings.epochs != 0:
            require_gradient(pairing, settings.frozen)
        if patience is not None and valid is None:
            raise UsageError("early stopping needs validation data; give valid too")
        if checkpoint is not None:
            files.require_writable(checkpoint, files_behind(data, valid), replaces_trained=True)
        elif resume:
            raise UsageError("to resume, name the checkpoint too: checkpoint=PATH")
        source = start if isinstance(start, Model | None) else load(start, str(self._options["backend"]))
        with contextlib.ExitStack() as stack:
            given = [for_training(self._source(data, cluster, weights))]
            given += [] if isinstance(valid, int | float | None) else [self._source(valid, cluster)]
            corpus, *held_out = (stack.enter_context(open_corpus(self, own, cluster)) for own in given)
            fitting = Fitting(self, pairing, settings, corpus, *held_out)
            if isinstance(valid, int | float):
                fitting.hold_out(valid)
            stack.enter_context(self._undoing_failure(lambda: fitting.has_trained))
            fitting.prepare(skip_impossible, source, checkpoint if resume else None)
            fitting.choose_precision(checkpoint if resume else None)
            for warning in self._advice(pairing, settings.frozen) if settings.epochs != 0 else ():
                warn(warning)
            self._trained_loss, self._latent_plan = loss, None
            journal = None if checkpoint is None else fitting.checkpoint(checkpoint, resume, self._to_bytes)
            return fitting.run(started, journal, progress, callback, functools.partial(setattr, self, "_training"))

    @contextlib.contextmanager
    def _undoing_failure(self, is_worth_keeping: Callable[[], bool]) -> Iterator[None]:
        """After an exception, puts back all that `fit` changes."""
        kept = self._vocabulary, self._trained_loss, self._training, self._latent_plan
        params = self._params.with_vocabulary(self._vocabulary)
        try:
            yield
        except BaseException:
            if not is_worth_keeping():
                self._vocabulary, self._trained_loss, self._training, self._latent_plan = kept
                self._params.become(params)
            raise

    @property
    def history(self) -> list[Record]:
        """The records of the last `fit`, without their times. A trained file keeps them."""
        return [
            {key: own for key, own in record.items() if key != "seconds"}
            for record in self._training.get("history", [])
        ]

    def factor_marginals(self, data: Any, beta: float = 1.0, clamp: bool = False) -> list[FactorMarginals]:
        """For each sample, {factor: {the elements that an instance reads: their joint probabilities}}."""
        from ebmdsl.explain.factors import factor_marginals

        work = functools.partial(factor_marginals, beta := valid_beta(beta))
        return self._each_sample(data, clamp, work, "the marginals are", beta=beta)

    def explain(self, data: Any, sample: int = 0, top: int = 10, latents: str | None = None) -> Report:
        """One sample's energy by factor, and by the `top` weights, for the prediction and the truth side by side.

        `latents` is as in `predict`.
        """
        from ebmdsl.explain.answer import explain

        with np.errstate(all="ignore"):
            one, top, latent_beta = self._one_of(data, sample), whole("top", top, 0), self._latent_beta(latents)
            return explain(self._on_host(), self._compiled.graph, one, top, latent_beta)

    def inspect(self, top: int = 10) -> Report:
        """The source, the settings of the last training, the sizes, and each parameter's `top` strongest weights."""
        from ebmdsl.explain.contents import inspect

        return inspect(self, self._compiled.graph, self._trained_loss, self._training, whole("top", top, 0))

    def _one_of(self, data: Any, sample: int) -> Dataset:
        dataset = self.read(data)
        if whole("the sample", sample, 0) >= len(dataset):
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
        from ebmdsl.learn.probe import Probe

        backend = str(self._options["backend"])
        twin = _from_bytes(self._to_bytes(), self.name, backend, "float64", 1, None, self._inference, is_kept=False)
        chosen = twin._loss(loss)

        def errors(probe: Probe) -> dict[str, float]:
            return gradient_errors(probe, twin._objective(chosen, probe.vocabulary))

        if data is not None:
            return errors(Probe(twin, self.read(data)[:]))
        try:
            return errors(Probe(twin))
        except (DataError, NumericError) as error:
            raise DataError(f"made-up samples do not suit this model, so give it some data ({error})") from None

    def _pairing(self, text: str | None) -> Pairing:
        from ebmdsl.learn.settings import Pairing

        loss, graph = self._loss(text), self._compiled.graph
        formula = graph.loss if text is None else graph.check_loss(text)
        assert formula is not None
        return Pairing(graph, formula, loss, self._inference.method == "gibbs" or loss.is_random)

    def _advice(self, pairing: Pairing, frozen: Sequence[str] = ()) -> list[Diagnostic]:
        from ebmdsl.learn.advice import advise

        return advise(self._on_host(), pairing, frozen) if len(self._params) else []

    def _warnings(self, loss: str | None) -> list[Diagnostic]:
        has_loss = loss is not None or self._program.loss is not None
        return [*self._compiled.warnings, *(self._advice(self._pairing(loss)) if has_loss else ())]

    def evaluate(
        self,
        data: Any,
        loss: str | None = None,
        latents: str | None = None,
        per_label: bool = False,
        *,
        cluster: Any = None,
    ) -> dict[str, Any]:
        """The figures of `ebmdsl eval`. The loss is by default the one last trained with.

        `latents` is as in `predict`. `outputs` holds the figures of each output, if there are several or with
        `per_label`, which also adds `labels` and `spans`.
        """
        from ebmdsl.learn.corpus import InMemory
        from ebmdsl.learn.metrics import ShardScorer, Tally

        latent_beta, source = self._latent_beta(latents), self._source(data, cluster)
        text = self._trained_loss if loss is None else loss
        objective = self._objective(self._loss(text)) if text is not None or self._program.loss else None
        self._vocabulary.require_learned()
        per_output = per_label or len(self._program.schema.with_role("output")) > 1
        judge = ShardScorer(objective, self._params.point(self._kernels), latent_beta, per_label, per_output)
        if isinstance(source, Dataset) and cluster is None:
            (corpus := InMemory(self, source)).prepare(self._vocabulary)
            return corpus.figures(judge)
        tallies = one_pass.each_piece(self, source, functools.partial(one_pass.judged, self, judge), cluster)
        return sum(tallies, Tally()).figures(source.origin.prefix, OnceEach())

    def save(self, path: files.PathLike) -> None:
        """Write one safetensors file, with the source, constants, vocabularies and parameters."""
        files.write_atomically(path, self._to_bytes())

    def write_package(self, folder: files.PathLike) -> None:
        """Write an importable package, as `ebmdsl compile` does."""
        from ebmdsl.compiler.codegen.package import write_package

        kernels = self._kernel_sources() if self._options["backend"] != "numpy" else {}
        options = {**self._options, "dtype": self._dtype.name, "inference": self._inference}
        # Messages in the program name the source, so it is compiled again under the name that is shipped.
        origin = trained_file.shipped(self._compiled.origin)
        compiled = Compilation(origin, self._constants, self._inference.candidates, is_kept=False)
        write_package(folder, compiled.source, self._to_bytes(), kernels, options)

    def export(self, data: Any, path: files.PathLike, sample: int = 0, clamp: bool = False) -> dict[str, Any]:
        """Write one sample's graph as a UAI file; with `clamp`, its labels go to PATH.evid.

        Returns the `shift`, from which the logarithm of a weight in the file is taken to give the energy, and the
        range of numbers of each of the `variables`.
        """
        from ebmdsl.data.formats.export import write_uai

        files.require_writable(path, files_behind(data))
        (block,) = self._prepare(self._one_of(data, sample), uses_labels=clamp).blocks
        with np.errstate(all="ignore"):
            problem = block.energy(self._params.point(self._kernels))
            if not isinstance(problem, DiscreteProblem):
                raise UsageError(f"a UAI file holds only a graph of discrete variables, which {self.name} is not")
            return write_uai(problem, path, clamp)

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
    ) -> os.PathLike[str]:
        """Draw the factor graph. Returns the file written, which is a .dot file if Graphviz is missing."""
        from ebmdsl.draw.render import Request, render

        request = Request(view, data, sample, sizes, clamp, answer, start, limit, theme, legend)
        return render(self._compiled.graph, path, request, self)

    def _repr_svg_(self) -> str | None:
        from ebmdsl.draw.render import plates_as_svg

        return plates_as_svg(self._compiled.graph)

    def plot(
        self, path: files.PathLike, data: Any = None, *, fit: Mapping[str, Any] | None = None, **view: Any
    ) -> dict[str, Any]:
        """Draw the energy surface. With `fit`, the options of `Model.fit`, it trains first; a .gif shows the training.

        `view` takes axes, ranges, scale, sample, resolution, relative, every and title. Returns the plot's figures.
        """
        from ebmdsl.draw import plot as plots

        return plots.plot(self, path, data, plots.View(**view), self.fit, fit)

    def _to_bytes(self, resume: Mapping[str, Any] | None = None) -> bytes:
        source, training = self._compiled.origin, self._training and self._training | {"history": self.history}
        latents = None
        if self._program.has_latents or self._chosen_latents:
            latents = dataclasses.asdict(self._plan_for_latents()) | {"chosen": self._chosen_latents}
        return trained_file.to_bytes(
            source,
            self._trained_loss,
            training,
            self._constants,
            self._dtype,
            self._vocabulary,
            self._params,
            resume,
            latents,
        )

    def _loss(self, text: str | None, inputs: tuple[str, ...] = ()) -> Loss:
        if text is None and not (inputs and self._program.loss):
            return super()._loss(None)
        if not isinstance(text, str | None):
            raise UsageError(f"a loss is the text of an expression, such as 'hinge(m=2)'; not {text!r}")
        reals = [field.name for field in self._program.schema.with_role("input") if field.kind == "real"]
        for name in inputs:
            if name not in reals:
                raise UsageError(unknown_choice("real input", name, reals))
        if (text, inputs) not in self._losses:
            self._losses[text, inputs] = self._compiled.other_loss(text, inputs)
        return self._losses[text, inputs]


def read_source(path: files.PathLike) -> Source:
    if files.looks_trained(files.read_bytes(path)):
        raise UsageError(f"{path} is a trained model; open it with ebmdsl.load")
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
    """Compile an `.ebm` file, or the text `source`. `consts` overrides the values of `const` statements."""
    if (path is None) == (source is None) or not isinstance(path or source or "", str | os.PathLike):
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
    for warning in model._compiled.warnings:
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
    """Open a trained file. The dtype is by default the one that it was saved in."""
    if str(path).endswith(".ebm"):
        raise UsageError(f"{path} is a model's source; open it with ebmdsl.compile")
    return _from_bytes(files.read_bytes(path), str(path), backend, dtype, threads, consts, inference)


def _from_bytes(
    content: bytes,
    name: str,
    backend: str,
    dtype: Any,
    threads: int | None,
    consts: Mapping[str, Any] | None,
    inference: Any,
    is_kept: bool = True,
) -> Model:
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
        model._restore(stored)
    except DamagedFileError:
        if consts:
            raise UsageError(f"{name}: with these constants, the trained parameters no longer fit the model") from None
        raise
    except ModelError as error:
        if consts:
            raise
        raise DamagedFileError(f"{name}: the source in this trained model is damaged:\n{error}") from None
    model._trained_loss, model._training = stored.loss, stored.training
    if consts:  # which may change the structure
        model._latent_plan = None
    return model
