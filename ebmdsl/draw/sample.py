"""The one sample that a diagram shows, from the data or synthetic, and the results of inference on it.

A *field* is one of the model's inputs, outputs or latents, and a *size* is a named length such as T. The *answer* is
the model's prediction. An `auto` domain takes its labels from the training data, so before training a diagram may have
to assume some.
"""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.data.dataset import Dataset, replaced
from ebmdsl.data.encoding import encode
from ebmdsl.data.label_sets import flattened
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.draw.names import Names
from ebmdsl.draw.scene import format_number, printable
from ebmdsl.errors import NumericError, UsageError, unknown_choice
from ebmdsl.explain.breakdown import labelled_with
from ebmdsl.inference.outcome import Exactness, Outcome
from ebmdsl.inference.problem import Problem
from ebmdsl.inference.synthetic import synthetic_labels
from ebmdsl.program.schema import Field, Label, Schema, SizeFormula, length_of
from ebmdsl.runtime.arguments import valid_integer
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.compiled import CompiledModel
from ebmdsl.runtime.parameters import Parameters

# The value of a size that the request leaves out: as a rule, and for a model whose answers are paths in a lattice.
_DEFAULT_SIZE, _PATH_SIZE = 4, 6
# How many labels an unfilled `auto` domain gets, and the most elements in one field of a synthetic sample.
_ASSUMED_LABELS, _MAX_SYNTHETIC_ELEMENTS = 3, 1 << 22
_MAX_LIMIT = 64  # the largest `Request.limit`
# With more scalar variables than this, marginals are left out: they take far longer to compute than the answer.
_MAX_FOR_MARGINALS = 20_000


@dataclass(frozen=True)
class Request:
    """The options of `Model.render`."""

    view: str | None = None  # the kind of diagram; None lets the other options decide
    data: Any = None  # None for a synthetic sample
    sample: int = 0  # which sample of the data, counted from 0
    sizes: Mapping[str, int] | None = None  # of the synthetic sample
    clamp: bool = False  # whether to hold the sample's given labels fixed
    answer: bool | None = None  # whether to draw the answer; by default, if there is data and the model is trained
    start: Mapping[str, int] | None = None  # for each size, the first index to draw
    limit: int | None = None  # the most elements to draw along an axis, or the most cliques; each view has a default
    theme: str = "light"
    legend: bool = False
    math: bool = False  # whether names become mathematics
    labels: Mapping[str, str] | None = None  # the text to write for a name
    hide: str | Sequence[str] = ()  # some of `names.HIDEABLE`
    pins: Mapping[str, tuple[float, float]] | None = None  # where a node's centre lies

    @functools.cached_property
    def names(self) -> Names:
        """What to write for each name."""
        return Names(self.labels, self.math, self.hide)


class Sample:
    """A sample ready to draw. Inference runs on first use, and on the host.

    Attributes:
        is_given: Whether it comes from the user's data, and is not synthetic.
        over: The configurations that inference covers: "all", or "truth" for those that agree with the given labels.
        limit, starts: The request's `limit` and `start`, checked.
        sizes: The value of each size.
        batch, block: The encoded sample as a batch of one, and that batch joined to the model's inference plan.
    """

    def __init__(self, graph: Graph, model: CompiledModel, request: Request, lists_arcs: bool = False) -> None:
        """`lists_arcs` says that the view shows all of a lattice's arcs, which generated code never lists."""
        self.graph, self.model, self.engine, self.schema = graph, model, model.engine.on_host(), graph.schema
        self.is_given, self.over = request.data is not None, _over(request.clamp)
        self._wants_answer, self._number, self.names = request.answer, request.sample, request.names
        self.limit = None if request.limit is None else valid_integer("the limit", request.limit, 2)
        if self.limit and self.limit > _MAX_LIMIT:
            raise UsageError(f"the limit is at most {_MAX_LIMIT}, not {self.limit}; use start to draw another part")
        # `_assumed` names the domains whose labels were made up, for the caption.
        self.vocabulary, self._assumed = self.engine.vocabulary, list[str]()
        if not self.vocabulary.is_learned:
            self.vocabulary = Vocabulary(self.schema)
        dataset = (
            self._given(request) if self.is_given else self._synthetic(_by_size(self.schema, request.sizes, "sizes"))
        )
        batch = encode(self.engine.program, self.engine.batch(dataset, self.vocabulary))
        self.engine.work.add(0 if lists_arcs else self.engine.plan.inference_work(batch), calls=0)
        self.batch = replaced(batch, is_fused=self.engine.is_fused and not lists_arcs)
        self.sizes = {name: int(self.batch.size(name)[0]) for name in self.schema.sizes}
        self.starts = _by_size(self.schema, request.start, "start")
        for name, start in self.starts.items():
            if start >= max(self.sizes[name], 1):
                raise UsageError(f"the diagram cannot start at {name} = {start}, since {name} is {self.sizes[name]}")
        self.block = Block(self.engine.plan, self.batch)

    def _given(self, request: Request) -> Dataset:
        """The requested sample of the data, as a dataset of one."""
        dataset = self.model.read(request.data)
        if valid_integer("the sample", request.sample, 0) >= len(dataset):
            problem = f"there is no sample {request.sample}, since there are {len(dataset)}"
            raise UsageError(dataset.origin.prefix + problem)
        dataset = dataset[[request.sample]]
        labelled = set()  # the domains of which the sample gives some label
        for field in (field for field in dataset.fields if field.kind == "label"):
            # A domain of BIO tags, such as B-PER, is derived from a domain of kinds of spans, which `tags_of` names.
            # The tag "O" marks a position outside all spans, so it gives no kind.
            span_kinds = self.schema.domain(field.values).tags_of
            if {*_met(dataset, field)} - {None, "O" if span_kinds else None}:
                labelled.add(span_kinds or field.values)
        self._assume_labels(labelled)
        return dataset

    def _assume_labels(self, labelled: set[Any]) -> None:
        """Before training, make up labels for each `auto` domain that is not among the `labelled` ones."""
        if self.vocabulary.is_learned:
            return
        for name, labels in synthetic_labels(self.schema, _ASSUMED_LABELS).items():
            span_kinds = self.schema.domain(name).tags_of  # None unless this is a domain of BIO tags
            if (span_kinds or name) not in labelled:
                self.vocabulary.learned_labels[name] = labels
                self._assumed += [] if span_kinds else [printable(name)]

    def _synthetic(self, given: Mapping[str, int]) -> Dataset:
        """A dataset of one sample, with placeholder inputs and no labels, at the `given` sizes or the defaults."""
        usual = _PATH_SIZE if self.engine.plan.paths else _DEFAULT_SIZE
        sizes = {size: max(usual, self.schema.least_size(size) + 1) for size in self.schema.sizes} | dict(given)
        self._assume_labels(set())
        sample: dict[str, Any] = dict(sizes)
        for field in self.schema.with_role("input"):
            shape = [max(length_of(extent, sizes), 0) for extent in field.shape]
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
        has_inputs = self.is_given or not self.schema.with_role("input")
        if self._wants_answer and not has_inputs:
            raise UsageError("an answer needs the inputs; give data too")
        if self._wants_answer:
            self.engine.vocabulary.require_learned()
        return self.is_given and self.is_trained if self._wants_answer is None else self._wants_answer

    @functools.cached_property
    def params(self) -> Parameters:
        """The model's parameters, sized by the labels that the diagram assumes."""
        params = self.engine.params
        return params if self.vocabulary is self.engine.vocabulary else params.with_vocabulary(self.vocabulary)

    def problem(self, block: Block | None = None, beta: float = math.inf) -> Problem:
        """The inference problem of the sample, or of another `block`, at the current parameters."""
        return (block or self.block).energy(self.params.point(self.batch.kernels), beta).tabulated()

    @functools.cached_property
    def summed(self) -> Outcome | None:
        """The answer with the latent variables marginalised; None if the model minimises over them, or has none."""
        beta = self.engine.latent_beta()
        return self.problem(beta=beta).predict(self.over, beta) if beta < math.inf else None

    @functools.cached_property
    def solved(self) -> tuple[Problem, Outcome]:
        """A problem, and its minimum, which gives a value for every variable of the answer.

        Where latents are marginalised, the outputs are clamped to those of `summed`, and the latents are minimised.
        """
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
        return range(length_of(field.values or 0, self.sizes))

    def value(self, field: Field, stored: Any) -> str | None:
        """The text of an element that the batch holds as `stored`; None if it is missing.

        Strings and labels are cut to 14 characters, to fit in a node. A label's code is -1 if it is missing, and any
        other code outside the domain gives "?".
        """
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
        return next((row for field, row in self.rows() if field.kind == "text" and len(row) == length), [])

    def rows(self) -> Iterator[tuple[Field, list[str]]]:
        """The given inputs that are a row of words or labels, each with the texts of its elements."""
        for field in self.schema.with_role("input") if self.is_given else ():
            if field.kind in ("text", "label") and len(field.shape) == 1:
                yield field, [self.value(field, stored) or "" for stored in self.batch.column(field.name)]

    def window(self, extent: int | str, length: int, limit: int) -> range:
        """The indices to draw of an axis of this `length`, whose declared `extent` is a size's name or a number.

        `limit` is the view's default for how many, which the request's limit overrides.
        """
        start = self.starts.get(SizeFormula.of(extent).size, 0)
        return range(start, min(length, start + (self.limit or limit)))

    def notes(self, has_marginals: bool = True, counts_labels: bool = True) -> list[str]:
        """The caption: the sizes, the answer's energy, and what is approximate or assumed.

        `has_marginals` says that the view shows marginals, and `counts_labels` that it shows how many labels there are.
        """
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
    """The distinct values in a field's column; empty unless that column is dictionary-encoded."""
    column = dataset.columns[field.name]
    return list(flattened(column.met())) if hasattr(column, "met") else []


def _caveat(outcome: Outcome, subject: str) -> str:
    """`subject` followed by how the outcome is approximate; empty if it is exact."""
    exactness = Exactness.of(outcome)
    return f"{subject} {exactness}" if exactness.approximate else ""


def _by_size(schema: Schema, numbers: Any, what: str) -> dict[str, int]:
    """Check that the option named `what` maps names of sizes to integers from 0 up, and return it as a dict."""
    if not isinstance(numbers, Mapping | None):
        raise UsageError(f"{what} maps the names of sizes to numbers, as in {{'T': 5}}; not {numbers!r}")
    for name in numbers or ():
        if name not in schema.sizes:
            raise UsageError(unknown_choice("size", name, schema.sizes))
    return {name: valid_integer(f"{name} in {what}", value, 0) for name, value in (numbers or {}).items()}
