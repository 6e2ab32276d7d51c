"""A compiled model: everything that needs no compiler."""

import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from ebmdsl import files
from ebmdsl.errors import DataError, Diagnostic, NewerFileError, PlanError, UsageError, fault, unknown_choice
from ebmdsl.kernels.interface import Array, Over
from ebmdsl.kernels.native import chain_source, chain_width, products_source
from ebmdsl.runtime.answers import Answer, answers, best_distinct, marginals_by_name, require_room
from ebmdsl.runtime.batch import Batch, encode
from ebmdsl.runtime.block import Block, Problem, split_into_blocks
from ebmdsl.runtime.build import choose_kernels
from ebmdsl.runtime.dataset import Dataset, Origin
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.packing import Packer, declarations
from ebmdsl.runtime.parameters import Parameters
from ebmdsl.runtime.prepared import Prepared
from ebmdsl.runtime.program import INTERFACE_VERSION, Loss, Program
from ebmdsl.runtime.schema import Label
from ebmdsl.runtime.text import TextPool
from ebmdsl.runtime.threads import MOST_THREADS, available_cores, run_each
from ebmdsl.runtime.trained_file import TrainedFile
from ebmdsl.runtime.vocabulary import NamedFeatures, Vocabulary

Result = TypeVar("Result")


class CompiledModel:
    def __init__(
        self, program: Program, constants: Mapping[str, Array], backend: str, dtype: Any, threads: int | None
    ) -> None:
        self._program, self._constants, self._dtype = program, constants, real_type(dtype)
        self._options = {"backend": backend, "threads": threads}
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

    def read(self, data: Any, *, bind: Mapping[str, str] | None = None) -> Dataset:
        """Check and pack a list of dicts, or a dict of arrays."""
        if not isinstance(data, Dataset):
            return Packer(self._program.schema, self._dtype, Origin(), bind or {}).pack(data)
        if data.packed_for != declarations(self._program.schema):
            raise DataError("this data was read by a model with other inputs or outputs; read it with this one")
        return data

    def predict(self, data: Any, clamp: bool = False, latents: str = "min") -> list[Answer]:
        """The best answer for each sample. `clamp` holds the given labels fixed."""
        if latents not in ("min", "sum"):
            raise UsageError(unknown_choice("way to treat latents", latents, ("min", "sum")))
        if latents == "sum" and self._program.schema.with_role("latent"):
            raise PlanError([Diagnostic("there is no plan yet for predicting with latents summed out")])

        def work(block: Block, problem: Problem, over: Over) -> list[Answer]:
            energies, result = problem.forward(over, math.inf)
            problem.require_possible(energies, over)
            return answers(block.layout, result.path, energies, energies)

        return self._each_sample(data, clamp, work)

    def nbest(self, data: Any, k: int, clamp: bool = False) -> list[list[Answer]]:
        """For each sample, up to `k` answers with distinct outputs, best first."""
        k = whole("k", k, 1)
        return self._each_sample(
            data, clamp, lambda block, problem, over: best_distinct(block.layout, problem, self._kernels, over, k)
        )

    def energy(self, data: Any) -> Array:
        """For each sample, the least energy that agrees with its labels; inf where they are forbidden."""
        return np.array(self._each_sample(data, True, lambda _, p, over: p.forward(over, math.inf)[0].tolist()))

    def free_energy(self, data: Any, beta: float = 1.0, clamp: bool = False) -> Array:
        """For each sample, -log(sum(exp(-beta E))) / beta."""
        beta = self._beta(beta)

        def work(block: Block, problem: Problem, over: Over) -> list[float]:
            values, _ = problem.forward(over, beta)
            problem.require_possible(values, over)
            return list(values.tolist())

        return np.array(self._each_sample(data, clamp, work))

    def marginals(self, data: Any, beta: float = 1.0, clamp: bool = False) -> list[dict[str, Array]]:
        """For each sample, each variable's probabilities, with its values along the last axis."""
        beta = self._beta(beta)

        def work(block: Block, problem: Problem, over: Over) -> list[dict[str, Array]]:
            values, result = problem.forward(over, beta, differentiable=True)
            problem.require_possible(values, over)
            marginals = np.zeros_like(problem.chains.unary)
            result.backward(np.ones(len(values)), marginals, None)
            return marginals_by_name(block.layout, np.minimum(marginals, 1))

        return self._each_sample(data, clamp, work)

    def sample(self, data: Any, n: int, beta: float = 1.0, seed: int = 0, clamp: bool = False) -> list[list[Answer]]:
        """For each sample, `n` independent draws with probability proportional to exp(-beta E)."""
        n, beta, seed = whole("n", n, 1), self._beta(beta), whole("seed", seed, 0)
        if beta == math.inf:
            raise UsageError("sampling needs a finite beta; `predict` gives the best answer")

        def work(block: Block, problem: Problem, over: Over) -> list[list[Answer]]:
            require_room(block.layout, n)
            # A stream for each sample, so that the draws depend on neither blocks nor threads.
            lengths = zip(block.batch.data.numbers.tolist(), np.diff(block.layout.starts), strict=True)
            uniforms = [np.random.default_rng([seed, number]).random((n, length)) for number, length in lengths]
            paths, energies = self._kernels.chain_sample(problem.chains, over, beta, np.hstack(uniforms))
            energies = energies + problem.offsets
            problem.require_possible(energies[0], over)
            draws = [answers(block.layout, path, row, None) for path, row in zip(paths, energies, strict=True)]
            return [list(own) for own in zip(*draws, strict=True)]

        return self._each_sample(data, clamp, work)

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
        stage, nothing = self._program.regularizer, Dataset((), {}, {}, np.arange(0), Origin())
        with np.errstate(all="ignore"):
            batch = self._batch(nothing, self._vocabulary)
            return Objective(loss, stage(batch)[1] if stage else None, self._threads)

    def _batch(self, dataset: Dataset, vocabulary: Vocabulary) -> Batch:
        return Batch(dataset, vocabulary, self._constants, self._dtype, self._kernels, TextPool())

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
        self, data: Any, clamp: bool, work: Callable[[Block, Problem, Over], list[Result]]
    ) -> list[Result]:
        over: Over = "truth" if clamp else "all"
        blocks, point = (self._prepare(self.read(data), uses_labels=clamp).blocks, self._params.point(self._kernels))
        parts = run_each(lambda block: work(block, block.energy(point), over), blocks, self._threads)
        return [result for part in parts for result in part]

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
        width = chain_width(max(counts), self._dtype)
        return {"products.c": products_source(self._dtype), "chain.c": chain_source(self._dtype, width)}

    def _restore(self, stored: TrainedFile) -> None:
        self._vocabulary, self._params = stored.restore(self._program, self._dtype)


def open_package(
    program: Program, folder: str, interface: int, backend: str, dtype: Any = None, threads: int | None = None
) -> CompiledModel:
    """The model of the compiled package in `folder`."""
    if interface > INTERFACE_VERSION:
        raise NewerFileError(f"{folder}: a newer ebmdsl compiled this package; upgrade ebmdsl")
    path = Path(folder, "model.safetensors")
    stored = TrainedFile.parse(files.read_bytes(path), str(path))
    model = CompiledModel(program, stored.constants, backend, dtype or stored.dtype, threads)
    model._restore(stored)
    return model


def real_type(dtype: Any) -> np.dtype[Any]:
    for name in ("float32", "float64"):
        if dtype is not None and (dtype == name or dtype is getattr(np, name) or dtype is np.dtype(name)):
            return np.dtype(name)
    raise UsageError(unknown_choice("dtype", dtype, ("float32", "float64")))


def whole(name: str, value: Any, least: int) -> int:
    if not isinstance(value, numbers.Integral) or value < least:
        raise UsageError(f"{name} is a whole number, {least} or more; not {value!r}")
    return int(value)
