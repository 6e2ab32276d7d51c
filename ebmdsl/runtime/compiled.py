"""A compiled model: everything that needs no compiler."""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ebmdsl import files
from ebmdsl.errors import DataError, NewerFileError, UsageError, fault, unknown_choice, warn
from ebmdsl.kernels.c_calls import row_width
from ebmdsl.kernels.interface import Array, Over
from ebmdsl.kernels.native import chain_source, products_source
from ebmdsl.kernels.native_graphs import elimination_source, sweeps_source
from ebmdsl.runtime import ops
from ebmdsl.runtime.answers import Answer, Marginals, answers, marginals_by_name, most_outputs, ranked, require_room
from ebmdsl.runtime.batch import Batch, encode
from ebmdsl.runtime.block import Block, split_into_blocks
from ebmdsl.runtime.build import choose_kernels
from ebmdsl.runtime.candidates import with_candidates
from ebmdsl.runtime.dataset import UNKNOWN, Dataset, Origin
from ebmdsl.runtime.inference.options import Inference
from ebmdsl.runtime.inference.outcome import Exactness, Outcome
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.packing import Packer, declarations
from ebmdsl.runtime.parameters import Parameters
from ebmdsl.runtime.prepared import Prepared
from ebmdsl.runtime.problem import Problem
from ebmdsl.runtime.program import INTERFACE_VERSION, Loss, Program
from ebmdsl.runtime.schema import Label
from ebmdsl.runtime.text import TextPool
from ebmdsl.runtime.threads import MOST_THREADS, available_cores, run_each
from ebmdsl.runtime.trained_file import TrainedFile
from ebmdsl.runtime.vocabulary import NamedFeatures, Vocabulary

Result = TypeVar("Result")


class CompiledModel:
    def __init__(
        self,
        program: Program,
        constants: Mapping[str, Array],
        backend: str,
        dtype: Any,
        threads: int | None,
        inference: Any,
    ) -> None:
        self._program, self._constants, self._dtype = program, constants, real_type(dtype)
        self._options, self._inference = {"backend": backend, "threads": threads}, Inference.of(inference)
        self._approximate_losses: set[tuple[str, bool]] = set()  # what has been said of each
        self._threads = min(available_cores() if threads is None else whole("threads", threads, 1), MOST_THREADS)
        self._vocabulary = Vocabulary(program.schema, is_learned=not program.schema.is_open)
        self._params = Parameters(self._vocabulary, self._dtype)
        self._kernels = choose_kernels(backend, self._dtype)

    @property
    def name(self) -> str:
        return self._program.name

    @property
    def backend(self) -> str:
        """The back end in use: "c" or "numpy"."""
        return self._kernels.name

    @property
    def inference(self) -> Inference:
        return self._inference

    @property
    def params(self) -> Parameters:
        """Arrays by name; assign to set one."""
        return self._params

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}, {self.backend}, {self._dtype}>"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_kernels"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._kernels = choose_kernels(str(self._options["backend"]), self._dtype)

    def vocabulary(self, name: str) -> list[Label]:
        """A domain's values, or the names of some features, in the order of the axes that they index."""
        schema = self._program.schema
        known = [d.name for d in schema.domains] + [f.name for f in schema.fields if f.kind == "features"]
        if name not in known:
            raise UsageError(unknown_choice("domain or set of features", name, known))
        self._vocabulary.extent(name)  # refuses while it is unknown
        features = self._vocabulary.features.get(name)
        if features is None:
            return list(self._vocabulary.labels(name))
        if isinstance(features, NamedFeatures):
            return list(features.names)
        return list(features.describe(next(t.entries for t in self._program.templates if t.name == name)))

    def read(self, data: Any, *, bind: Mapping[str, str] | None = None, weights: Any = None) -> Dataset:
        """Check and pack a list of dicts, or a dict of arrays. `weights` are numbers, or their name in the data."""
        if not isinstance(data, Dataset):
            data = self._packer(bind, weights).pack(data)
        elif data.packed_for != declarations(self._program.schema):
            raise DataError("this data was read by a model with other inputs or outputs; read it with this one")
        if isinstance(weights, str) and data.weights is None and len(data):
            raise DataError(
                f"{data.origin.prefix}there is no '{weights}' for the weights; give them as a list of numbers"
            )
        return data if isinstance(weights, str | None) else data.weighted(weights)  # type: ignore[no-any-return]

    def _packer(self, bind: Mapping[str, str] | None, weights: Any) -> Packer:
        return Packer(
            self._program.schema, self._dtype, Origin(), bind or {}, weights if isinstance(weights, str) else None
        )

    def predict(self, data: Any, clamp: bool = False, latents: str = "min", beta: float = 1.0) -> list[Answer]:
        """The best answer for each sample. `clamp` holds the given labels fixed.

        With latents="sum", its outputs have the least free energy over the latents, at `beta`.
        """
        beta = self._beta(beta)
        sums = sums_latents(latents) and beta < math.inf and bool(self._program.schema.with_role("latent"))

        def work(problem: Problem, over: Over) -> tuple[list[Answer], list[Outcome]]:
            outcome = problem.graph.best_outputs(over, beta) if sums else problem.solver.reduce(over, math.inf)
            problem.require_possible(outcome, over, only_if_proven=True)
            return answers(problem.layout, outcome), []

        dataset = self.read(data)
        found = self._each_sample(dataset, clamp, work)
        if lost := [number for number, answer in enumerate(found) if answer.energy == math.inf]:
            problem = "approximate inference found no configuration that is allowed, so the answer has the energy inf"
            warn(f"{dataset.where(lost[0])}: {problem}" + f" ({len(lost)} samples in all)" * (len(lost) > 1))
        return found

    def nbest(self, data: Any, k: int, clamp: bool = False) -> list[list[Answer]]:
        """For each sample, up to `k` answers with distinct outputs, best first."""
        k = whole("k", k, 1)

        def work(problem: Problem, over: Over) -> tuple[list[list[Answer]], list[Outcome]]:
            count = min(k, most_outputs(problem.layout))
            require_room(problem.layout, count)
            # A chain's own list would hold paths that differ only in their latents.
            ranks = (problem.solver if problem.layout.is_output.all() else problem.graph).best(over, count)
            problem.require_possible(ranks[0], over)
            return ranked(problem.layout, ranks), []

        return self._each_sample(data, clamp, work)

    def energy(self, data: Any) -> Array:
        """For each sample, the least energy that agrees with its labels; inf where they are forbidden."""
        return np.array(self._each_sample(data, True, functools.partial(_values_of, math.inf), "the energy is"))

    def free_energy(self, data: Any, beta: float = 1.0, clamp: bool = False) -> Array:
        """For each sample, -log(sum(exp(-beta E))) / beta."""
        beta = self._beta(beta)

        def work(problem: Problem, over: Over) -> tuple[list[float], list[Outcome]]:
            outcome = problem.require_possible(problem.solver.reduce(over, beta), over)
            return outcome.values.tolist(), [outcome]

        return np.array(self._each_sample(data, clamp, work, "the free energy is"))

    def free_energy_bounds(self, data: Any, beta: float = 1.0, clamp: bool = False) -> Array:
        """For each sample, a lower and an upper bound on the free energy. They are equal where it is exact."""
        beta = self._beta(beta)

        def work(problem: Problem, over: Over) -> tuple[list[Array], list[Outcome]]:
            is_chain = problem.is_chain
            outcome = problem.solver.reduce(over, beta) if is_chain else problem.graph.free_energy_bounds(over, beta)
            problem.require_possible(outcome, over, only_if_proven=True)
            return list(np.column_stack([outcome.bounds, outcome.values])), []

        return np.array(self._each_sample(data, clamp, work)).reshape(-1, 2)

    def marginals(self, data: Any, beta: float = 1.0, clamp: bool = False) -> list[Marginals]:
        """For each sample, each variable's probabilities, with its values along the last axis."""
        beta = self._beta(beta)

        def work(problem: Problem, over: Over) -> tuple[list[Marginals], list[Outcome]]:
            outcome = problem.require_possible(problem.solver.reduce(over, beta, differentiable=True), over)
            return marginals_by_name(problem.layout, outcome, problem.solver.marginals(outcome)), [outcome]

        return self._each_sample(data, clamp, work, "the marginals are")

    def sample(self, data: Any, n: int, beta: float = 1.0, seed: int = 0, clamp: bool = False) -> list[list[Answer]]:
        """For each sample, `n` draws with probability proportional to exp(-beta E); independent if they are exact."""
        n, beta, seed = whole("n", n, 1), self._beta(beta), whole("seed", seed, 0)
        if beta == math.inf:
            raise UsageError("sampling needs a finite beta; `predict` gives the best answer")

        def work(problem: Problem, over: Over) -> tuple[list[list[Answer]], list[Outcome]]:
            require_room(problem.layout, n)
            streams = [np.random.default_rng([seed, number]) for number in problem.layout.batch.data.numbers.tolist()]
            draws = problem.solver.draw(over, beta, n, streams)
            problem.require_possible(draws[0], over)
            return [list(own) for own in zip(*(answers(problem.layout, draw) for draw in draws), strict=True)], []

        return self._each_sample(data, clamp, work)

    def decide(self, data: Any, margin: float = 0.0, threshold: float = math.inf) -> list[Answer | None]:
        """The best answer; or None, to reject the sample, where the next best is less than `margin` above it, or
        its energy is above `threshold`."""
        margin, threshold = _number("margin", margin, 0), _number("threshold", threshold, -math.inf)
        return [
            None if best.energy > threshold or any(own.energy - best.energy < margin for own in rest) else best
            for best, *rest in self.nbest(data, 2 if margin else 1)
        ]

    def rank(self, data: Any, candidates: Any, latents: str = "min") -> list[list[tuple[int, float]]]:
        """For each sample, its candidates' places in their list and their energies, best first."""
        dataset, counts = with_candidates(self._program.schema, self.read(data), candidates)
        energies = iter(self._of_labels(dataset, 1 if sums_latents(latents) else math.inf).tolist())
        return [sorted(enumerate(itertools.islice(energies, count)), key=lambda pair: pair[1]) for count in counts]

    def detect(self, data: Any, threshold: float, reject: float = 0.0, latents: str = "min") -> list[bool | None]:
        """Whether the energy of each sample's labels is at most `threshold`; None where it is within `reject` of it."""
        threshold, reject = _number("threshold", threshold, -math.inf), _number("reject", reject, 0)
        energies = self._of_labels(self.read(data), 1 if sums_latents(latents) else math.inf).tolist()
        return [None if abs(e - threshold) < reject else e <= threshold and e < math.inf for e in energies]

    def probability(self, data: Any, beta: float = 1.0, log: bool = False) -> Array:
        """For each sample, that of its labels given its inputs, with latents and missing labels summed out."""
        dataset, beta = self.read(data), self._beta(beta)
        if beta == math.inf:
            raise UsageError("probabilities need a finite beta")
        logarithms = np.minimum(beta * (self.free_energy(dataset, beta) - self._of_labels(dataset, beta)), 0)
        return np.asarray(logarithms if log else np.exp(logarithms))

    def _of_labels(self, dataset: Dataset, beta: float) -> Array:
        """The soft minimum over truth. A label that the model lacks is impossible."""
        outcome_of = functools.partial(_values_of, beta)
        values = np.array(
            self._each_sample(dataset, True, outcome_of, "the energy of the labels is", counts_unknown=False)
        )
        batch = self._prepare(dataset, uses_labels=False).batch
        for field in self._program.schema.with_role("output"):
            unknown = batch.column(field.name).reshape(-1) == UNKNOWN
            values[ops.owners(batch.data.counts(field.shape))[unknown]] = np.inf
        return values

    def loss_and_grad(
        self, data: Any, loss: str | None = None, *, inputs: Sequence[str] = ()
    ) -> tuple[float, dict[str, Array]]:
        """The mean loss plus the regularizer, and its gradient for each parameter.

        The real `inputs` that are named get a gradient too, with the samples' rows joined end to end.
        """
        inputs = (inputs,) if isinstance(inputs, str) else tuple(inputs)
        objective = self._objective(self._loss(loss, inputs))
        dataset = self.read(data)
        if not len(dataset):
            raise DataError(f"{dataset.origin.prefix}there are no samples, so there is no mean loss")
        blocks, point = self._prepare(dataset, uses_labels=True).blocks, self._params.point(self._kernels)
        result = objective.evaluate(blocks, point)
        gradients = {name: point.patterns[name].dense(part) for name, part in point.split(result.gradient).items()}
        for name in inputs:
            field, rows = self._program.schema.field(name), result.input_gradient(blocks, name)
            gradients[name] = rows.reshape(len(rows), *field.inner)
        return result.value, gradients

    def _loss(self, text: str | None, inputs: tuple[str, ...] = ()) -> Loss:
        declared = self._program.loss
        if inputs or (text is not None and (declared is None or text != declared.text)):
            raise UsageError("a compiled package holds only its declared loss; any other needs ebmdsl.compile")
        if declared is None:
            raise fault(f"the model {self.name} declares no loss", None, "add a line such as 'loss nll()', or pass one")
        return declared

    def _objective(self, loss: Loss) -> Objective:
        def say_once(exactness: Exactness) -> None:
            if (loss.text, False) not in self._approximate_losses:
                self._approximate_losses.add((loss.text, False))
                warn(f"the loss {loss.text} is {exactness}")
            if exactness.beaten and (loss.text, True) not in self._approximate_losses:
                self._approximate_losses.add((loss.text, True))
                warn(
                    f"in the loss {loss.text}, the given labels alone beat the approximation over all answers, so "
                    "they took its place. Where that is common training learns little; try another inference or loss"
                )

        stage, nothing = self._program.regularizer, Dataset((), {}, {}, np.arange(0), Origin())
        with np.errstate(all="ignore"):
            batch = self._batch(nothing, self._vocabulary)
            return Objective(loss, stage(batch)[1] if stage else None, self._threads, say_once)

    def _batch(self, dataset: Dataset, vocabulary: Vocabulary) -> Batch:
        return Batch(dataset, vocabulary, self._constants, self._dtype, self._kernels, self._inference, TextPool())

    def _prepare(self, dataset: Dataset, uses_labels: bool, learning: Vocabulary | None = None) -> Prepared:
        """`learning` is a vocabulary for the data to fill, in place of the model's own."""
        vocabulary = learning or self._vocabulary
        if learning is None:
            vocabulary.require_learned()
        prepared: Prepared | None = dataset.prepared
        if prepared is None or prepared.batch.vocabulary is not vocabulary:
            batch = encode(self._program, self._batch(dataset, vocabulary))
            blocks = split_into_blocks(self._program, batch, self._threads)
            prepared = dataset.prepared = Prepared(dataset.columns, batch, blocks)
        if uses_labels and prepared.unknown_labels:
            consequence = "such a label counts as wrong, and as missing in the loss"
            prepared.warn_once(f"{prepared.unknown_labels}; {consequence}", "unknown")
        return prepared

    def _each_sample(
        self,
        data: Any,
        clamp: bool,
        work: Callable[[Problem, Over], tuple[list[Result], list[Outcome]]],
        subject: str = "",
        counts_unknown: bool = True,
    ) -> list[Result]:
        """`work` also returns the outcomes to warn of if they are approximate; an `Answer` says so itself."""
        over: Over = "truth" if clamp else "all"
        blocks, point = (
            self._prepare(self.read(data), uses_labels=clamp and counts_unknown).blocks,
            self._params.point(self._kernels),
        )

        def solve(block: Block) -> tuple[list[Result], Exactness]:
            results, outcomes = work(block.energy(point), over)
            return results, Exactness.of(*outcomes)

        parts = run_each(solve, blocks, self._threads)
        if (exactness := sum((own for _, own in parts), Exactness())).approximate:
            warn(f"{subject} {exactness}")
        return [result for results, _ in parts for result in results]

    def _beta(self, beta: Any) -> float:
        if not isinstance(beta, numbers.Real) or not (1e-30 <= float(beta) <= 1e30 or beta == math.inf):
            raise UsageError(f"beta is a positive number, from 1e-30 to 1e30, or inf; not {beta!r}")
        return float(beta)

    def _kernel_sources(self) -> dict[str, str]:
        """The C that this model runs on, as far as its number of labels is known."""
        schema, vocabulary = self._program.schema, self._vocabulary
        counts = [1]
        for field in schema.with_role("output", "latent"):
            if field.kind == "label" and (vocabulary.is_learned or schema.domain(field.values).values):
                counts.append(len(vocabulary.labels(field.values)))
            elif isinstance(field.values, int):
                counts.append(field.values)
        dtype, labels = self._dtype, max(counts)
        if self._program.energy.on_chain and self._inference.method in ("auto", "exact"):
            return {"products.c": products_source(dtype), "chain.c": chain_source(dtype, row_width(labels, dtype))}
        graphs = {"elimination.c": elimination_source(dtype), "sweeps.c": sweeps_source(dtype, labels)}
        return {"products.c": products_source(dtype), **graphs}

    def _restore(self, stored: TrainedFile) -> None:
        self._vocabulary, self._params = stored.restore(self._program, self._dtype)


def open_package(
    program: Program,
    folder: str,
    interface: int,
    backend: str,
    dtype: Any = None,
    threads: int | None = None,
    inference: Any = None,
) -> CompiledModel:
    """The model of the compiled package in `folder`."""
    if interface > INTERFACE_VERSION:
        raise NewerFileError(f"{folder}: a newer ebmdsl compiled this package; upgrade ebmdsl")
    path = Path(folder, "model.safetensors")
    stored = TrainedFile.parse(files.read_bytes(path), str(path))
    model = CompiledModel(program, stored.constants, backend, dtype or stored.dtype, threads, inference)
    model._restore(stored)
    return model


def _values_of(beta: float, problem: Problem, over: Over) -> tuple[list[float], list[Outcome]]:
    outcome = problem.solver.reduce(over, beta)
    return outcome.values.tolist(), [outcome]


def _number(name: str, value: Any, least: float) -> float:
    if not isinstance(value, numbers.Real) or not float(value) >= least:
        raise UsageError(f"{name} is a number{', 0 or more' * (least == 0)}; not {value!r}")
    return float(value)


def sums_latents(latents: Any) -> bool:
    if latents not in ("min", "sum"):
        raise UsageError(unknown_choice("way to treat latents", latents, ("min", "sum")))
    return bool(latents == "sum")


def real_type(dtype: Any) -> np.dtype[Any]:
    for name in ("float32", "float64"):
        if dtype is not None and (dtype == name or dtype is getattr(np, name) or dtype is np.dtype(name)):
            return np.dtype(name)
    raise UsageError(unknown_choice("dtype", dtype, ("float32", "float64")))


def whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or value < least:
        raise UsageError(f"{name} is a whole number, {least} or more; not {value!r}")
    return int(value)
