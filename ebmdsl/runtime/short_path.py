"""Queries and losses on one sample or a few, with as little Python as possible around one native call.

The usual path cuts the data into blocks for the threads, and gives each a `Problem` that serves any query. For a single
sentence that takes several times as long as the arithmetic. This path encodes the samples and calls the driver.
"""

import math
from typing import NamedTuple, NoReturn

import numpy as np

from ebmdsl.backends.interface import Array, Over
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import Coded, Dataset, replaced
from ebmdsl.data.encoding import encode
from ebmdsl.data.text import TextPool
from ebmdsl.errors import DeclinedError
from ebmdsl.inference.layout import Layout, known_widths
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.plan import Plan
from ebmdsl.program.program import Loss
from ebmdsl.runtime.blocking import is_surely_one_block
from ebmdsl.runtime.native.block import NativeBlock, native_block
from ebmdsl.runtime.native.model import NativeModel, native_model
from ebmdsl.runtime.native.problem import NativeProblem
from ebmdsl.runtime.objective import Objective, filled
from ebmdsl.runtime.parameters import Gradient, Parameters, ParameterValues

# With more entries than this in the unary tables, the usual path costs nothing to speak of, and may use threads.
_MOST_ENTRIES = 1 << 17
_PLAIN_ARRAYS = {np.ndarray}  # the types of columns that need no encoding


class _Known(NamedTuple):
    """What stays the same from call to call, for one revision of the parameters."""

    revision: object
    point: ParameterValues
    model: NativeModel | None


def _decline() -> NoReturn:
    raise DeclinedError


class ShortPath:
    """Serves one vocabulary and dtype, those of `template`: any batch of the model, once it is fused.

    Its `threads` are those that the usual path would have, so that a solver can leave heavy work to that.
    """

    def __init__(self, plan: Plan, template: Batch) -> None:
        self._plan, self.template = plan, template
        widths, fields = known_widths(template.vocabulary), plan.program.schema.with_role("output", "latent")
        entries = sum(math.prod(n for n in f.shape if isinstance(n, int)) * widths.get(f.name, 1) for f in fields)
        self._has_text = bool(plan.program.templates) or any(f.kind == "text" for f in plan.program.schema.fields)
        self._always_encodes = bool(plan.program.templates or template.inference.candidates)
        self._known: dict[Loss | None, _Known] = {}
        # The blocks of a lattice are small enough to list its arcs, which only costs time if no threads share them.
        self._takes_any_size = bool(plan.paths) and template.threads == 1
        self._most_rows = _MOST_ENTRIES // max(entries, 1)

    def best(self, dataset: Dataset, params: Parameters) -> tuple[Layout, Outcome] | None:
        """Each sample's least energy and its labels; None if the samples need the usual path."""
        if (call := self._call(dataset, params, None)) is None:
            return None
        block, batch, point = call
        solved = block.query(point, "all", math.inf, "answers")
        return solved and (Layout(batch, self._plan.program.order), solved.outcome)

    def problem(self, dataset: Dataset, params: Parameters, over: Over) -> NativeProblem | None:
        """The problem of the energy, for a sum or minimum over this set; None if the samples need the usual path.

        A query may still raise `DeclinedError`.
        """
        if over == "truth" and _has_names(dataset):
            return None
        if (call := self._call(dataset, params, None, over)) is None:
            return None
        block, batch, point = call
        return NativeProblem(Layout(batch, self._plan.program.order), block, point, _decline)

    def losses(
        self, dataset: Dataset, params: Parameters, loss: Loss, weights: Array | None
    ) -> tuple[Array, dict[str, Array]] | None:
        """Each sample's loss; None if the samples need the usual path.

        With `weights`, it also gives the gradients of the weighted sum, for the parameters' stored entries and for the
        inputs that the loss differentiates. They are not checked to be finite.
        """
        if _has_names(dataset) or (call := self._call(dataset, params, loss)) is None:
            return None
        block, batch, point = call
        gradient = None if weights is None else Gradient(point)
        losses = block.losses(point, gradient, weights, block.model.route(batch, "exact loss", None))
        if math.isnan(losses[-1]):
            return None
        gradients = {} if gradient is None else point.split(gradient.vector())
        for (_, name), rows in gradient.inputs.items() if gradient else ():
            gradients[name] = rows
        return losses, gradients

    def evaluate(
        self, dataset: Dataset, params: Parameters, objective: Objective
    ) -> tuple[float, Array, ParameterValues] | None:
        """The objective, its gradient, and the point that lays that out; None if the samples need the usual path."""
        if not dataset.is_transient or dataset.weights is not None or self._has_text or _has_names(dataset):
            return None
        loss = objective.loss
        if loss.is_random or loss.shared_queries or (call := self._call(dataset, params, loss)) is None:
            return None
        block, batch, point = call
        if not is_surely_one_block(self._plan, batch, batch.threads):
            return None
        gradient, weights = Gradient(point), filled(len(dataset), 1 / len(dataset))
        route = block.model.route(block.batch, "loss", None)
        with np.errstate(all="ignore"):
            if math.isnan(value := float((weights * block.losses(point, gradient, weights, route)).sum())):
                return None
            vector = gradient.vector()
        objective.report_exactness([route.exactness()] if route else [])
        return *objective.regularized([(value, vector)], point), point

    def _call(
        self, dataset: Dataset, params: Parameters, loss: Loss | None, over: Over = "all"
    ) -> tuple[NativeBlock, Batch, ParameterValues] | None:
        """What a native call takes, if the samples are few and have not been prepared already."""
        plan, template, rows = self._plan, self.template, len(dataset.numbers)
        for sizes in dataset.sizes.values() if rows else ():
            rows *= sizes.item(sizes.argmax())
        is_any_size = self._takes_any_size and dataset.is_transient
        if not (0 < rows <= self._most_rows or (rows and is_any_size)) or dataset.prepared is not None:
            return None
        known = self._known.get(loss)
        if known is None or known.revision is not params.revision or known.point.holds_copies:
            point = params.point(template.kernels)
            known = self._known[loss] = _Known(params.revision, point, native_model(plan, template, loss, point))
        _, point, model = known
        if model is None or (loss is None and over not in model.sets):
            return None
        batch = replaced(template, data=dataset, pool=TextPool() if self._has_text else template.pool, shared={})
        if self._always_encodes or set(map(type, dataset.columns.values())) != _PLAIN_ARRAYS:
            batch = encode(plan.program, batch)
        if plan.minimises_in_float64(batch) or plan.runs(batch):  # a sample so large gains nothing here
            return None
        block = native_block(plan, model, batch, loss, point, is_repeated=False)
        return block and (block, batch, point)


def _has_names(dataset: Dataset) -> bool:
    """Whether some labels come as names, which may call for a warning."""
    return Coded in map(type, dataset.columns.values()) and any(
        type(dataset.columns[field.name]) is Coded for field in dataset.fields if field.role == "output"
    )
