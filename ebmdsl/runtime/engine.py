"""The engine inside a model: all of its state, and the steps that queries and training share.

The *program* is the compiler's output, and the *plan* picks its inference algorithms. The *vocabulary* numbers the
labels and features. A `Dataset` is packed data, a `Batch` adds what generated code needs to read it, and a *block* is a
run of samples that one thread solves together. `Kernels` are a back end's array operations.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.interface import Array, Kernels, Over
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import Dataset, Origin
from ebmdsl.data.encoding import encode, names_on
from ebmdsl.data.lookups import Constant, Lookups
from ebmdsl.data.missing import stated_marks
from ebmdsl.data.packing import Packer
from ebmdsl.data.text import TextPool
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.errors import DataError, DeclinedError, Source, UsageError, fault, unknown_choice, warn
from ebmdsl.inference.latents import LatentPlan, valid_way
from ebmdsl.inference.outcome import Exactness, Outcome
from ebmdsl.inference.problem import Problem
from ebmdsl.inference.structures import choose_plan
from ebmdsl.program.options import EXACT_FIRST, Inference
from ebmdsl.program.program import Loss, Program
from ebmdsl.program.schema import Label
from ebmdsl.runtime import trained_file
from ebmdsl.runtime.arguments import real_type, thread_count, valid_beta
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.blocking import split_into_blocks, table_bytes
from ebmdsl.runtime.device_memory import each_block, reports_full_memory
from ebmdsl.runtime.parameters import Parameters, ParameterValues
from ebmdsl.runtime.prepared import UNKNOWN_LABELS_COUNT, Prepared
from ebmdsl.runtime.tiering import WorkMeter
from ebmdsl.runtime.trained_file import TrainedFile

if TYPE_CHECKING:
    from ebmdsl.runtime.objective import Objective
    from ebmdsl.runtime.short_path import ShortPath

Result = TypeVar("Result")
# Solves one block, over "all" configurations or those that agree with the labels ("truth"). Returns a result for each
# sample, and the outcomes to warn of if they are approximate.
BlockQuery = Callable[[Problem, Over], tuple[list[Result], list[Outcome]]]


@dataclasses.dataclass(frozen=True)
class CompilerHooks:
    """What an engine asks of the compiler, which the runtime may not import. A compiled package has none."""

    compile_loss: Callable[[str | None, tuple[str, ...]], Loss]  # from its text, and the inputs to differentiate
    plan_latents: Callable[[Engine], LatentPlan]  # whether answers sum the latents out by default, and at which beta


def _no_samples() -> Dataset:
    return Dataset((), {}, {}, np.arange(0), Origin())


class Engine:
    """A compiled program with its parameters, vocabulary and back end.

    `Model` is the user's view of an engine. Training, the commands and the bridges to other libraries work on the
    engine itself, whose members are public within ebmdsl but may change between releases.
    """

    def __init__(
        self,
        program: Program,
        source: Source,
        constants: Mapping[str, Constant],
        backend: str,
        dtype: Any,
        threads: int | None,
        inference: Any,
        compiler: CompilerHooks | None = None,
    ) -> None:
        dtype = real_type(dtype)
        self.program, self.source = program, source
        self.constants = constants  # those given from outside the source
        self.lookups = Lookups(constants)
        self.requested_backend, self.requested_threads = backend, threads  # as the user gave them, such as "auto"
        self.inference = Inference.of(inference)
        self.plan = choose_plan(program, self.inference)
        self.threads = thread_count(threads)
        self.vocabulary = Vocabulary(program.schema, is_learned=not program.schema.is_open)
        self.params = Parameters(self.vocabulary, dtype)
        self.trained_loss: str | None = None  # the loss last trained with, if not the source's
        self.training: dict[str, Any] = {}  # the "options" and "history" of the last run
        self.chosen_latents: str | None = None  # "min" or "sum", if the user set `Model.latents`
        self.cached_latent_plan: LatentPlan | None = None  # None has `latent_plan` work it out again
        self.random_calls = 0  # evaluations of a loss that draws samples; it seeds the next one
        self.work = WorkMeter(program.operations)
        self._compiler = compiler
        self._query_packer: Packer | None = None
        self._short_path: ShortPath | None = None
        self._losses: dict[tuple[str | None, tuple[str, ...]], Loss] = {}
        self._objectives: dict[Loss, tuple[Any, Objective]] = {}  # the last of each loss, with what it was made for
        self._warned_losses: set[tuple[str, str]] = set()  # each loss's text, with the topic of a warning
        self.use_kernels(choose_kernels(backend, self.dtype))

    @property
    def name(self) -> str:
        """The name in the source's `model` statement."""
        return self.program.name

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the parameters and tables. It moves from float32 to float64 if a parameter needs the digits."""
        return self.params.dtype

    @property
    def kernels(self) -> Kernels:
        """The back end's kernels for the present dtype."""
        return self._kernels.in_float64 if self.params.dtype.itemsize == 8 else self._kernels

    @property
    def is_fused(self) -> bool:
        """Whether generated loops compute the tables. Once they do, they go on doing so; see tiering.py."""
        return self.work.is_fused(self._kernels.name)

    @property
    def history(self) -> list[dict[str, Any]]:
        """The last run's record of each epoch, without its time."""
        records = self.training.get("history", [])
        return [{key: value for key, value in record.items() if key != "seconds"} for record in records]

    def use_kernels(self, kernels: Kernels) -> None:
        """Run on these kernels from now on, and keep the parameters on their device."""
        self._kernels, self.params.place, self._short_path = kernels, kernels.place, None
        if kernels.host is not kernels:
            self.threads = 1  # a device takes one block at a time

    def with_params(self, params: Parameters) -> Engine:
        """A shallow copy with other parameters, which shares the compiled code."""
        copy = object.__new__(Engine)
        vars(copy).update(vars(self), params=params)
        return copy

    def on_host(self) -> Engine:
        """This engine, or a copy on the CPU if it runs on a GPU; for planning and for small experiments."""
        if self.kernels.host is self.kernels:
            return self
        copy = self.with_params(self.params.with_vocabulary(self.vocabulary))
        copy.use_kernels(self.kernels.host)
        return copy

    def parameter_values(self) -> ParameterValues:
        """The present parameters as generated code reads them, on the back end's device."""
        return self.params.point(self.kernels)

    def axis_labels(self, name: str) -> list[Label]:
        """A domain's values, or the names of some features, in the order of the axes that they index."""
        schema = self.program.schema
        known = [d.name for d in schema.domains] + [f.name for f in schema.fields if f.kind == "features"]
        if name not in known:
            raise UsageError(unknown_choice("domain or set of features", name, known))
        return list(names_on(self.vocabulary, name))

    # Data: from the user's values to a `Dataset`, and from that to blocks.

    def packer(self, bind: Mapping[str, str] | None = None, weights: Any = None, missing: Any = None) -> Packer:
        """What checks and packs samples for this model. The arguments are those of `Model.read`."""
        weights_name, learned = weights if isinstance(weights, str) else None, self.vocabulary.learned_labels
        marks = stated_marks(missing)
        given = self.program.schema, self.dtype, Origin(), bind or {}, weights_name, marks, learned
        return Packer(*given, strings_for_c=self._strings_for_c, threads=self.threads)

    @property
    def _strings_for_c(self) -> float:
        return self.work.strings_for_c(self._kernels.host.name)

    @property
    def query_packer(self) -> Packer:
        """The packer for data that serves one query and has no options. It is kept, with all that it has worked out."""
        packer = self._query_packer
        # Once C takes any number of strings, it goes on doing so.
        if packer is None or packer.dtype != self.params.dtype or 0 != packer.strings_for_c != self._strings_for_c:
            packer = self._query_packer = dataclasses.replace(self.packer(), learned={}, is_transient=True)
        return packer

    def read(
        self, data: Any, bind: Mapping[str, str] | None = None, weights: Any = None, missing: Any = None
    ) -> Dataset:
        """Check and pack data in memory. A `Dataset` is only checked to be for this model's inputs and outputs."""
        if not isinstance(data, Dataset):
            data = self.packer(bind, weights, missing).pack(data)
        elif missing is not None:
            raise UsageError("this data is read already; give missing when you first read it")
        elif data.packed_for != self.query_packer.declarations:
            raise DataError("this data was read by a model with other inputs or outputs; read it with this one")
        if isinstance(weights, str) and data.weights is None and len(data):
            raise DataError(
                f"{data.origin.prefix}there is no '{weights}' for the weights; give a list, or --weights @FILE"
            )
        return data if isinstance(weights, str | None) else data.weighted(weights)  # type: ignore[no-any-return]

    def batch(self, dataset: Dataset, vocabulary: Vocabulary) -> Batch:
        """The dataset with all that generated code reads beside it. Its labels and features are not encoded yet."""
        given = dataset, vocabulary, self.constants, self.lookups, self.dtype, self.kernels, self.inference, TextPool()
        return Batch(*given, strings_for_c=self._strings_for_c, is_fused=self.is_fused)

    def prepare(self, dataset: Dataset, uses_labels: bool, learning: Vocabulary | None = None) -> Prepared:
        """The dataset encoded and cut into blocks. The dataset keeps the result for the next call.

        With `uses_labels`, a label that the vocabulary lacks gives a warning. `learning` is a vocabulary for the data
        to fill, in place of the model's own.
        """
        vocabulary = learning or self.vocabulary
        if learning is None:
            vocabulary.require_learned()
        prepared: Prepared | None = dataset.prepared
        if (
            prepared is None
            or prepared.batch.vocabulary is not vocabulary
            or prepared.batch.kernels is not self.kernels
        ):
            prepared, batch = None, encode(self.program, self.batch(dataset, vocabulary))
        else:
            batch = prepared.batch
        if not self.is_fused:
            self.work.add(table_bytes(self.plan, batch) + self.plan.inference_work(batch))
        if prepared is None or batch.is_fused != self.is_fused:
            batch = batch if batch.is_fused == self.is_fused else dataclasses.replace(batch, is_fused=self.is_fused)
            blocks = split_into_blocks(self.plan, batch, self.threads, is_for_loss=uses_labels)
            prepared = dataset.prepared = Prepared(dataset.columns, batch, blocks)
        if uses_labels and prepared.unknown_labels:
            prepared.warn_once(f"{prepared.unknown_labels}; {UNKNOWN_LABELS_COUNT}", "unknown")
        return prepared

    # Queries and losses.

    @reports_full_memory
    def run_query(
        self,
        dataset: Dataset,
        clamp: bool,
        query: BlockQuery[Result],
        subject: str = "",
        warns_of_unknown: bool = True,
        beta: float = math.inf,
        copies: Callable[[list[Result], Array], list[Result]] | None = None,
        only_reduces: bool = False,
    ) -> list[Result]:
        """Run `query` on each block of the dataset, on the engine's threads, and join the samples' results.

        `clamp` holds the given labels fixed. `subject`, such as "the marginals are", opens the warning that the
        results are approximate. `beta` is the query's inverse temperature, which decides the tables' precision.

        A query that depends on the energy alone may give `copies`. If no input is read, it then runs on one sample of
        each combination of sizes, and `copies` takes those results and each sample's index among them.
        One that `only_reduces`, by `Solver.reduce`, may take the short path.
        """

        def on_this_thread(problem: Problem) -> list[Result]:
            with np.errstate(all="ignore"):
                results, outcomes = query(problem, over)
            if outcomes and (exactness := Exactness.of(*outcomes)).approximate:
                warn(f"{subject} {exactness}")
            return results

        over: Over = "truth" if clamp else "all"
        path = self.short_path() if only_reduces and (clamp or self.program.energy.reads_data) else None
        if path and (short := path.problem(dataset, self.params, over)):
            with contextlib.suppress(DeclinedError):
                return on_this_thread(short)
        prepared = self.prepare(dataset, uses_labels=clamp and warns_of_unknown)
        blocks, values = prepared.blocks, self.parameter_values()
        if copies and not clamp and (distinct := prepared.distinct(self.threads)):
            return self._run_once_for_each(
                *distinct, lambda block: query(block.quick_energy(values, beta), over), subject, copies
            )

        if len(blocks) == 1 and (problem := blocks[0].native_problem(values, beta)):  # it needs no threads, nor BLAS
            return on_this_thread(problem)

        def solve(block: Block) -> tuple[list[Result], Exactness]:
            results, outcomes = query(block.quick_energy(values, beta), over)
            return results, Exactness.of(*outcomes)

        parts = each_block(solve, blocks, self.threads)
        exactness = sum((block_exactness for _, block_exactness in parts), Exactness())
        if exactness.approximate:
            warn(f"{subject} {exactness}")
        return [result for results, _ in parts for result in results]

    def _run_once_for_each(
        self,
        blocks: list[Block],
        rows: Array,
        solve: Callable[[Block], tuple[list[Result], list[Outcome]]],
        subject: str,
        copies: Callable[[list[Result], Array], list[Result]],
    ) -> list[Result]:
        """`run_query` on blocks of distinct samples. `rows` has the one that stands for each of the user's."""
        results, outcomes = zip(*each_block(solve, blocks, self.threads), strict=True)
        exactness = Exactness.of(*(Outcome.gathered(each, rows) for each in zip(*outcomes, strict=True)))
        if exactness.approximate:
            warn(f"{subject} {exactness}")
        return copies([result for of_block in results for result in of_block], rows)

    def short_path(self) -> ShortPath | None:
        """What may serve a few new samples more quickly than `prepare` and blocks; None until the model is fused."""
        path = self._short_path
        if path is None or path.template.vocabulary is not self.vocabulary or path.template.dtype != self.params.dtype:
            if not (self.is_fused and self.vocabulary.is_learned and self._kernels.name == "c"):
                return None
            from ebmdsl.runtime.short_path import ShortPath

            template = dataclasses.replace(self.batch(_no_samples(), self.vocabulary), threads=self.threads)
            path = self._short_path = ShortPath(self.plan, template)
        return path

    def loss(self, text: str | None, inputs: tuple[str, ...] = ()) -> Loss:
        """The compiled loss for `text`, or the declared one for None. It also differentiates the real `inputs`."""
        declared = self.program.loss
        if isinstance(text, str | None) and (known := self._losses.get((text, inputs))):
            return known
        if self._compiler is None and (inputs or (text is not None and (declared is None or text != declared.text))):
            raise UsageError("a compiled package holds only its declared loss; any other needs ebmdsl.compile")
        if self._compiler is None or (text is None and not (inputs and declared)):
            if declared is None:
                hint = "add a line such as 'loss nll()', or pass one"
                raise fault(f"the model {self.name} declares no loss", None, hint)
            return declared
        if not isinstance(text, str | None):
            raise UsageError(f"a loss is the text of an expression, such as 'hinge(m=2)'; not {text!r}")
        reals = [field.name for field in self.program.schema.with_role("input") if field.kind == "real"]
        for name in inputs:
            if name not in reals:
                raise UsageError(unknown_choice("real input", name, reals))
        return self._losses.setdefault((text, inputs), self._compiler.compile_loss(text, inputs))

    def objective(self, loss: Loss, vocabulary: Vocabulary | None = None) -> Objective:
        """The mean of `loss` plus the regularizer. It warns, once for each loss, if its inference is approximate."""
        key = vocabulary or self.vocabulary, self.kernels, self.threads, self.is_fused
        known_key, objective = self._objectives.get(loss, (None, None))
        if objective is None or key != known_key:
            self._objectives[loss] = _, objective = key, self._new_objective(loss, vocabulary or self.vocabulary)
        return objective

    def _new_objective(self, loss: Loss, vocabulary: Vocabulary) -> Objective:
        from ebmdsl.runtime.objective import Objective

        def warn_once(exactness: Exactness) -> None:
            if (loss.text, "approximate") not in self._warned_losses:
                self._warned_losses.add((loss.text, "approximate"))
                warn(f"the loss {loss.text} is {exactness.so_far()}")
            if exactness.beaten and (loss.text, "beaten") not in self._warned_losses:
                self._warned_losses.add((loss.text, "beaten"))
                warn(
                    f"in the loss {loss.text}, the given labels alone beat the approximation over all answers, so "
                    "they took its place. Where that is common training learns little; try another inference or loss"
                )

        regularizer = self.program.regularizer
        with np.errstate(all="ignore"):
            batch = self.batch(_no_samples(), vocabulary)
            return Objective(loss, regularizer(batch)[1] if regularizer else None, self.threads, warn_once)

    # Latent variables: whether answers minimise them or sum them out.

    def latent_plan(self) -> LatentPlan:
        """How the loss last trained with treats the latents."""
        if self.cached_latent_plan is None and self.program.has_latents and self._compiler:
            plan = self._compiler.plan_latents(self)
            if not self.vocabulary.is_learned:  # the number of labels may yet change the plan
                return plan
            self.cached_latent_plan = plan
        return self.cached_latent_plan or LatentPlan()

    def latents_under(self, plan: LatentPlan) -> str:
        """Either "min" or "sum": the user's choice, or else the plan's if this inference sums exactly."""
        is_exact = self.inference.method in (*EXACT_FIRST, "importance", "ais")
        return self.chosen_latents or (plan.automatic if is_exact else "min")

    @property
    def latents(self) -> str:
        """Either "min" or "sum": what a query does with the latents unless it says otherwise."""
        return self.chosen_latents or self.latents_under(self.latent_plan())

    def label_beta(self, latents: str | None = None, beta: float | None = None) -> float:
        """The beta at which latents and missing labels are summed out of the labels' energy; inf minimises them."""
        beta = None if beta is None else valid_beta(beta)
        return (beta or self.latent_plan().beta) if (valid_way(latents) or self.latents) == "sum" else math.inf

    def latent_beta(self, latents: str | None = None, beta: float | None = None) -> float:
        """The beta at which a query with these `latents` and `beta` sums latents out; inf minimises them."""
        if latents is None and beta is None and not self.program.has_latents:
            return math.inf
        beta = self.label_beta(latents, beta)
        return beta if self.program.has_latents else math.inf

    # The trained file, and the kernels' source.

    def to_bytes(self, resume: Mapping[str, Array] | None = None) -> bytes:
        """The trained file's content. `resume` holds the further tensors of a checkpoint."""
        training = self.training | {"history": self.history} if self.training else {}
        latents = None
        if self.program.has_latents or self.chosen_latents:
            latents = dataclasses.asdict(self.latent_plan()) | {"chosen": self.chosen_latents}
        return trained_file.to_bytes(
            self.source,
            self.trained_loss,
            training,
            self.constants,
            self.dtype,
            self.vocabulary,
            self.params,
            resume,
            latents,
        )

    def pickled_arguments(self) -> tuple[bytes, str, int | None, Inference]:
        """All that a pickle holds of a model: the arguments of `pickles.open_model`."""
        return self.to_bytes(), self.requested_backend, self.requested_threads, self.inference

    def restore(self, stored: TrainedFile) -> None:
        """Take the vocabulary, parameters and settings of a trained file. Raises DamagedFileError if they misfit."""
        self.vocabulary, self.params = stored.restore(self.program, self.dtype)
        self.use_kernels(self._kernels)
        self.trained_loss, self.training = stored.loss, stored.training
        if stored.latents:
            self.cached_latent_plan = LatentPlan(stored.latents["automatic"], stored.latents["beta"])
            self.chosen_latents = stored.latents["chosen"]
