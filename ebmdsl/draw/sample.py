"""The one sample that a diagram shows, from the data or synthetic, and the results of inference on it."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.data.dataset import Dataset
from ebmdsl.data.encoding import encode
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.draw.scene import format_number, printable
from ebmdsl.errors import NumericError, UsageError, unknown_choice
from ebmdsl.explain.breakdown import labelled_with
from ebmdsl.inference.outcome import Exactness, Outcome
from ebmdsl.inference.problem import Problem
from ebmdsl.inference.synthetic import synthetic_labels
from ebmdsl.program.schema import Field, Label, Schema
from ebmdsl.runtime.arguments import valid_integer
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.compiled import CompiledModel
from ebmdsl.runtime.parameters import Parameters

_DEFAULT_SIZE, _PATH_SIZE = 4, 6
_ASSUMED_LABELS, _MAX_SYNTHETIC_ELEMENTS = 3, 1 << 22
_MAX_LIMIT = 64
# Marginals take many more sweeps than an answer does.
_MAX_FOR_MARGINALS = 20_000


@dataclass(frozen=True)
class Request:
    """The options of `Model.render`."""

    view: str | None = None
    data: Any = None
    sample: int = 0
    sizes: Mapping[str, int] | None = None
    clamp: bool = False
    answer: bool | None = None
    start: Mapping[str, int] | None = None
    limit: int | None = None
    theme: str = "light"
    legend: bool = False


class Sample:
    """A sample ready to draw. Inference runs on first use, and on the host."""

    def __init__(self, graph: Graph, model: CompiledModel, request: Request) -> None:
        self.graph, self.model, self.engine, self.schema = graph, model, model.engine.on_host(), graph.schema
        self.is_given, self.over = request.data is not None, _over(request.clamp)
        self._wants_answer, self._number = request.answer, request.sample
        self.limit = None if request.limit is None else valid_integer("the limit", request.limit, 2)
        if self.limit and self.limit > _MAX_LIMIT:
            raise UsageError(f"the limit is at most {_MAX_LIMIT}, not {self.limit}; use start to draw another part")
        self.vocabulary, self._assumed = self.engine.vocabulary, list[str]()
        if not self.vocabulary.is_learned:
            self.vocabulary = Vocabulary(self.schema)
        dataset = (
            self._given(request) if self.is_given else self._synthetic(_by_size(self.schema, request.sizes, "sizes"))
        )
        self.batch = encode(self.engine.program, self.engine.batch(dataset, self.vocabulary))
        self.sizes = {name: int(self.batch.size(name)[0]) for name in self.schema.sizes}
        self.starts = _by_size(self.schema, request.start, "start")
        for name, start in self.starts.items():
            if start >= max(self.sizes[name], 1):
                raise UsageError(f"the diagram cannot start at {name} = {start}, since {name} is {self.sizes[name]}")
        self.block = Block(self.engine.plan, self.batch)

    def _given(self, request: Request) -> Dataset:
        dataset = self.model.read(request.data)
        if valid_integer("the sample", request.sample, 0) >= len(dataset):
            problem = f"there is no sample {request.sample}, since there are {len(dataset)}"
            raise UsageError(dataset.origin.prefix + problem)
        dataset = dataset[[request.sample]]
        labelled = set()
        for field in (field for field in dataset.fields if field.kind == "label"):
            kinds = self.schema.domain(field.values).tags_of
            if {*_met(dataset, field)} - {None, "O" if kinds else None}:
                labelled.add(kinds or field.values)
        self._assume_labels(labelled)
        return dataset

    def _assume_labels(self, labelled: set[Any]) -> None:
        """The `auto` domains that the sample does not fill get numbers for labels."""
        if self.vocabulary.is_learned:
            return
        for name, labels in synthetic_labels(self.schema, _ASSUMED_LABELS).items():
            kinds = self.schema.domain(name).tags_of
            if (kinds or name) not in labelled:
                self.vocabulary.learned_labels[name] = labels
                self._assumed += [] if kinds else [printable(name)]

    def _synthetic(self, given: Mapping[str, int]) -> Dataset:
        sizes = dict.fromkeys(self.schema.sizes, _PATH_SIZE if self.engine.plan.paths else _DEFAULT_SIZE) | dict(given)
        self._assume_labels(set())
        sample: dict[str, Any] = dict(sizes)
        for field in self.schema.with_role("input"):
            shape = [sizes[extent] if isinstance(extent, str) else extent for extent in field.shape]
            if math.prod(shape) > _MAX_SYNTHETIC_ELEMENTS:
                raise UsageError(f"at these sizes {field} has {math.prod(shape)} elements; a diagram shows only a few")
            if field.kind == "real":
                sample[field.name] = np.ones(shape)
            else:
                placeholder: Any = {"text": "a", "features": ["a"]}.get(field.kind, 0)
                placeholder = self.vocabulary.labels(field.values)[0] if field.kind == "label" else placeholder
                sample[field.name] = functools.reduce(lambda inner, length: [inner] * length, shape[::-1], placeholder)
        for field in self.schema.with_role("output", "latent"):
            if (
                math.prod(sizes.get(str(n), 1) if isinstance(n, str) else n for n in field.shape)
                > _MAX_SYNTHETIC_ELEMENTS
            ):
                raise UsageError(f"at these sizes {field} has too many elements; a diagram shows only a few")
        return self.model.read([sample])

    @functools.cached_property
    def is_trained(self) -> bool:
        """Whether the parameters differ from their initial values, or the model has none."""
        params = self.engine.params
        if not self.engine.vocabulary.is_learned:
            return False
        fresh = Parameters(self.vocabulary, self.batch.dtype)
        return not len(params) or any(not np.array_equal(params.stored(n)[1], fresh.stored(n)[1]) for n in params)

    @functools.cached_property
    def has_answer(self) -> bool:
        """Whether to draw the answer: as requested, or by default for a trained model with data."""
        is_real = self.is_given or not self.schema.with_role("input")
        if self._wants_answer and not is_real:
            raise UsageError("an answer needs the inputs; give data too")
        if self._wants_answer:
            self.engine.vocabulary.require_learned()
        return self.is_given and self.is_trained if self._wants_answer is None else self._wants_answer

    def problem(self, block: Block | None = None, beta: float = math.inf) -> Problem:
        """The inference problem of the sample, or of another `block`, at the current parameters."""
        params = self.engine.params
        params = params if self.vocabulary is self.engine.vocabulary else params.with_vocabulary(self.vocabulary)
        return (block or self.block).energy(params.point(self.batch.kernels), beta)

    @functools.cached_property
    def summed(self) -> Outcome | None:
        """The answer, if the model sums its latents out."""
        beta = self.engine.latent_beta()
        return self.problem(beta=beta).predict(self.over, beta) if beta < math.inf else None

    @functools.cached_property
    def solved(self) -> tuple[Problem, Outcome]:
        """The answer as a minimum. Where latents are summed out, the problem has the answer's outputs as labels."""
        problem = self.problem(labelled_with(self.block, self.summed) if self.summed else None)
        over: Over = "truth" if self.summed else self.over
        return problem, problem.traced_minimum(over)

    @functools.cached_property
    def marginals(self) -> tuple[dict[str, Array], Outcome] | None:
        """Each variable's marginals, a row for each element, and their outcome; None if too costly or undefined."""
        if self._is_large:
            return None
        problem = self.problem()
        try:
            outcome = problem.solver.reduce(self.over, 1.0, differentiable=True)
        except NumericError:  # an energy can have a minimum though its integral diverges
            return None
        return (problem.solver.marginals(outcome), outcome) if np.isfinite(outcome.values[0]) else None

    @property
    def _is_large(self) -> bool:
        return sum(math.prod(self.shape(f)) for f in self.schema.with_role("output", "latent")) > _MAX_FOR_MARGINALS

    def shape(self, field: Field) -> tuple[int, ...]:
        """The field's shape in this sample."""
        return self.batch.data.shape_of(field, 0)

    def labels(self, field: Field) -> Sequence[Label]:
        """The values that a discrete field can take."""
        if field.kind == "label":
            return self.vocabulary.labels(field.values)
        return range(self.sizes[field.values] if isinstance(field.values, str) else field.values or 0)

    def value(self, field: Field, stored: Any) -> str | None:
        """One element as the data writes it; None for a label that is missing."""
        if field.kind == "real":
            return None if np.isnan(stored) else format_number(float(stored))
        if field.kind == "text":
            return printable(self.batch.pool.strings[stored], 14)
        if field.kind == "int":
            return str(stored)
        labels = self.labels(field)
        return printable(labels[stored], 14) if 0 <= stored < len(labels) else None if stored == -1 else "?"

    def words(self, length: int) -> list[str]:
        """The words of the first text input of shape `(length,)`; empty if there is none."""
        for field in self.schema.with_role("input") if self.is_given else ():
            if field.kind == "text" and self.shape(field) == (length,):
                return [self.value(field, stored) or "" for stored in self.batch.column(field.name)]
        return []

    def window(self, extent: int | str, length: int, limit: int) -> range:
        """The part of an axis that is drawn."""
        start = self.starts.get(str(extent), 0)
        return range(start, min(length, start + (self.limit or limit)))

    def notes(self, has_marginals: bool = True, counts_labels: bool = True) -> list[str]:
        """The caption: the sizes, the answer's energy, and what is approximate or assumed."""
        sizes = ", ".join(f"{name} = {size}" for name, size in self.sizes.items())
        if self.is_given:
            notes = [f"Sample {self._number}, with {sizes}." if sizes else f"Sample {self._number}."]
        else:
            notes = [f"{sizes}." if sizes else ""]
        for name in self._assumed if counts_labels else ():
            notes.append(f"Training decides the labels of {name}; here it has {_ASSUMED_LABELS}.")
        if not self.is_given and not all(term.is_structural for term in self.graph.terms):
            notes.append("The inputs decide which factors there are, so a sample may have others.")
        if not self.has_answer:
            if self.is_given and self._wants_answer is None:
                notes.append("The model is not trained, so no answer is drawn.")
            return [" ".join(notes).strip()] if any(notes) else []
        best, summing = self.summed or self.solved[1], " with its latents summed out" if self.summed else ""
        notes.append(
            f"The answer has the energy {format_number(best.values[0])}{summing}" + _caveat(best, ", and is") + "."
        )
        if not self.is_trained:
            notes.append("The model is not trained.")
        if has_marginals and self.marginals and not self.marginals[1].exact[0]:
            notes.append(_caveat(self.marginals[1], "The marginals are") + ".")
        elif has_marginals and not self.marginals:
            reason = "the graph is large" if self._is_large else "the free energy is not finite"
            notes.append(f"The marginals are left out, since {reason}.")
        return [" ".join(notes).strip()]


def _over(clamp: bool) -> Over:
    return "truth" if clamp else "all"


def _met(dataset: Dataset, field: Field) -> list[Any]:
    column = dataset.columns[field.name]
    return list(column.met()) if hasattr(column, "met") else []


def _caveat(outcome: Outcome, subject: str) -> str:
    exactness = Exactness.of(outcome)
    return f"{subject} {exactness}" if exactness.approximate else ""


def _by_size(schema: Schema, numbers: Any, what: str) -> dict[str, int]:
    if not isinstance(numbers, Mapping | None):
        raise UsageError(f"{what} maps the names of sizes to numbers, as in {{'T': 5}}; not {numbers!r}")
    for name in numbers or ():
        if name not in schema.sizes:
            raise UsageError(unknown_choice("size", name, schema.sizes))
    return {name: valid_integer(f"{name} in {what}", value, 0) for name, value in (numbers or {}).items()}
