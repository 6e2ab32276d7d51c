"""Turns an `Outcome` back into the user's names and values.

An outcome has a label number at each *position*: the index, in a `Layout`, of one element of a discrete variable. A
*lattice* is a hidden path of states, which an outcome lists apart from the variables.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Dataset
from ebmdsl.errors import UsageError
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.schema import Field, Schema

# The most answers a sample, times the positions, for one block of samples.
_MOST_PATH_STEPS = 1 << 28


class Entity(NamedTuple):
    """The span `start:stop` of some tags, and the probability of exactly that span with that kind."""

    start: int
    stop: int
    kind: str
    probability: float


class Answer(dict[str, Any]):
    """Maps each output and latent to its value, and a lattice to the states of its path."""

    __slots__ = ("bound", "converged", "energy", "exact", "spans")
    energy: float
    exact: bool
    converged: bool
    bound: float | None  # a lower bound on the best energy
    spans: list[Entity]  # only from `predict(spans=True)`

    def __repr__(self) -> str:
        return f"Answer({dict(self)}, energy={self.energy:.6g}, exact={self.exact})"


class Marginals(dict[str, Array]):
    """Maps each output and latent to its probabilities; a real one, to its means and variances."""

    __slots__ = ("converged", "exact")
    exact: bool
    converged: bool


def variables_of(schema: Schema) -> list[Field]:
    """The outputs and latents, but for sequences, which an outcome lists apart."""
    return [field for field in schema.fields if field.role in ("output", "latent") and not field.is_sequence]


def elements_of(layout: Layout, outcome: Outcome, field: Field) -> Array:
    """A variable's numbers, or the indices of its labels, in all samples: flat, and row-major in each sample."""
    if field.kind == "real":
        return outcome.reals[field.name]
    return layout.by_element(field.name, outcome.labels)


def answers(layout: Layout, outcome: Outcome) -> list[Answer]:
    """Each sample's configuration in the outcome, with its labels as the user wrote them."""
    data, vocabulary, results = layout.batch.data, layout.batch.vocabulary, []
    columns = outcome.values.tolist(), outcome.bounds.tolist(), outcome.exact.tolist(), outcome.converged.tolist()
    for energy, bound, exact, converged in zip(*columns, strict=True):
        results.append(result := Answer())
        result.energy, result.exact, result.converged = energy, exact, converged
        result.bound = None if bound == -math.inf else bound
    for field in variables_of(vocabulary.schema):
        name, values = field.name, elements_of(layout, outcome, field)
        if field.kind == "label" and (objects := vocabulary.label_objects(field.values)) is not None:
            values = objects.take(values, mode="clip")
        for result, value in zip(results, _per_sample(data, field, values), strict=True):
            result[name] = value
    for name, listed in outcome.lists.items():
        items = listed.items.astype(object) if any(listed.domains) else listed.items
        for part, domain in enumerate(listed.domains):
            if domain and not isinstance(labels := layout.batch.vocabulary.labels(domain), range):
                items[:, part] = np.array([*labels, None], object)[listed.items[:, part]]  # None for an unseen value
        flat = (items[:, 0] if len(listed.domains) == 1 else items).tolist()
        for result, (start, stop) in zip(results, itertools.pairwise(ops.starts(listed.counts).tolist()), strict=True):
            result[name] = flat[start:stop]
    return results


def _per_sample(data: Dataset, field: Field, values: Array) -> list[Any]:
    """A variable's flat values as nested lists for each sample."""
    if not field.shape:
        return list(values.tolist())
    if len(field.shape) == 1:
        if (count := len(data.numbers)) == 1:
            return [values.tolist()]
        starts = data.starts(field.shape).tolist()
        if len(values) and starts[1] and starts == list(range(0, len(values) + 1, starts[1])):
            return values.reshape(count, -1).tolist()
        flat = values.tolist()
        return [flat[start:stop] for start, stop in itertools.pairwise(starts)]
    if len(data) and all(isinstance(n, int) or not np.ptp(data.sizes[n]) for n in field.shape):
        return list(values.reshape(len(data), *data.shape_of(field, 0)).tolist())
    spans = itertools.pairwise(data.starts(field.shape).tolist())
    return [values[start:stop].reshape(data.shape_of(field, n)).tolist() for n, (start, stop) in enumerate(spans)]


def marginals_by_name(
    layout: Layout, outcome: Outcome, rows: Mapping[str, Array], further_shapes: Mapping[str, Array]
) -> list[Marginals]:
    """Cuts the `rows` of `Solver.marginals` into an array for each sample and variable.

    `further_shapes` has the shapes [samples, axes] of any marginals that are no variable's, such as a lattice's.
    """
    data, results = layout.batch.data, [Marginals() for _ in range(layout.batch.count)]
    for field in variables_of(layout.batch.vocabulary.schema):
        counts = data.counts([2]) if field.kind == "real" else layout.value_counts[field.name]
        shapes = zip(*(data.counts([extent]).tolist() for extent in field.shape), counts.tolist(), strict=True)
        spans = itertools.pairwise(data.starts(field.shape).tolist())
        for result, lengths, (start, stop) in zip(results, shapes, spans, strict=True):
            result[field.name] = rows[field.name][start:stop, : lengths[-1]].reshape(lengths)
    for name, further in further_shapes.items():
        for result, shape, start in zip(results, further, ops.firsts(further.prod(1)), strict=True):
            result[name] = rows[name][start : start + shape.prod()].reshape(shape.tolist())
    for result, exact, converged in zip(results, outcome.exact.tolist(), outcome.converged.tolist(), strict=True):
        result.exact, result.converged = exact, converged
    return results


def require_answers_fit(layout: Layout, count: int) -> None:
    """Raises a UsageError if `count` answers for each sample would take too much memory."""
    if count * max(layout.size, layout.batch.count) > _MOST_PATH_STEPS:
        raise UsageError(f"{count} answers a sample do not fit in memory; ask for fewer")


def most_outputs(layout: Layout) -> int:
    """The most settings of the outputs that any one sample has, up to 2**62."""
    bits = np.log2(np.maximum(layout.counts, 1)) * layout.is_output
    return round(2 ** min(float(ops.segment_sum(bits, np.diff(layout.starts)).max()), 62))


def ranked(layout: Layout, ranks: Sequence[Outcome]) -> list[list[Answer]]:
    """For each sample, its answers with finite energy, best first. Each of `ranks` has one answer for every sample."""
    lists = zip(*(answers(layout, rank) for rank in ranks), strict=True)
    return [sorted((a for a in found if a.energy < np.inf), key=lambda answer: answer.energy) for found in lists]
