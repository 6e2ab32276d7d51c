"""Turns an `Outcome` back into the user's names and values.

An outcome has a label number at each *position*: the index, in a `Layout`, of one element of a discrete variable. A
*lattice* is a hidden path of states, which an outcome lists apart from the variables.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Dataset
from ebmdsl.errors import UsageError
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.schema import Field

# The most answers a sample, times the positions, for one block of samples.
_MOST_PATH_STEPS = 1 << 28


class Answer(dict[str, Any]):
    """Maps each output and latent to its value, and a lattice to the states of its path."""

    __slots__ = ("bound", "converged", "energy", "exact")
    energy: float
    exact: bool
    converged: bool
    bound: float | None  # a lower bound on the best energy

    def __repr__(self) -> str:
        return f"Answer({dict(self)}, energy={self.energy:.6g}, exact={self.exact})"


class Marginals(dict[str, Array]):
    """Maps each output and latent to its probabilities; a real one, to its means and variances."""

    __slots__ = ("converged", "exact")
    exact: bool
    converged: bool


def _variables(layout: Layout) -> list[Field]:
    return [field for field in layout.batch.vocabulary.schema.with_role("output", "latent") if not field.is_sequence]


def answers(layout: Layout, outcome: Outcome) -> list[Answer]:
    """Each sample's configuration in the outcome, with its labels as the user wrote them."""
    results = [Answer() for _ in range(layout.batch.count)]
    for field in _variables(layout):
        values = (
            outcome.reals[field.name] if field.kind == "real" else outcome.labels.take(layout.positions[field.name])
        )
        labels = layout.batch.vocabulary.labels(field.values) if field.kind == "label" else range(0)
        if not isinstance(labels, range):
            values = ops.gather(np.array(labels, object), values)
        for result, value in zip(results, _per_sample(layout.batch.data, field, values), strict=True):
            result[field.name] = value
    for name, listed in outcome.lists.items():
        items = listed.items.astype(object)
        for part, domain in enumerate(listed.domains):
            if domain and not isinstance(labels := layout.batch.vocabulary.labels(domain), range):
                items[:, part] = np.array([*labels, None], object)[listed.items[:, part]]  # None for an unseen value
        flat = (items[:, 0] if len(listed.domains) == 1 else items).tolist()
        for result, (start, stop) in zip(results, itertools.pairwise(ops.starts(listed.counts).tolist()), strict=True):
            result[name] = flat[start:stop]
    columns = (outcome.values, outcome.bounds, outcome.exact, outcome.converged)
    for result, energy, bound, exact, converged in zip(results, *(c.tolist() for c in columns), strict=True):
        result.energy, result.exact, result.converged = energy, exact, converged
        result.bound = None if bound == -np.inf else bound
    return results


def _per_sample(data: Dataset, field: Field, values: Array) -> list[Any]:
    if not field.shape:
        return list(values.tolist())
    if len(data) and all(isinstance(n, int) or not np.ptp(data.sizes[n]) for n in field.shape):
        return list(values.reshape(len(data), *data.shape_of(field, 0)).tolist())
    spans = itertools.pairwise(data.starts(field.shape).tolist())
    if len(field.shape) == 1:
        flat = values.tolist()
        return [flat[start:stop] for start, stop in spans]
    return [values[start:stop].reshape(data.shape_of(field, n)).tolist() for n, (start, stop) in enumerate(spans)]


def marginals_by_name(
    layout: Layout, outcome: Outcome, rows: Mapping[str, Array], further_shapes: Mapping[str, Array]
) -> list[Marginals]:
    """Cuts the `rows` of `Solver.marginals` into an array for each sample and variable.

    `further_shapes` has the shapes [samples, axes] of any marginals that are no variable's, such as a lattice's.
    """
    data, results = layout.batch.data, [Marginals() for _ in range(layout.batch.count)]
    for field in _variables(layout):
        counts = data.counts([2]) if field.kind == "real" else layout.value_counts[field.name]
        for sample, (start, stop) in enumerate(itertools.pairwise(data.starts(field.shape).tolist())):
            shape = (*data.shape_of(field, sample), counts[sample])
            results[sample][field.name] = rows[field.name][start:stop, : counts[sample]].reshape(shape)
    for name, shapes in further_shapes.items():
        for result, shape, start in zip(results, shapes, ops.firsts(shapes.prod(1)), strict=True):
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
