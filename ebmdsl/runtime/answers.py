"""From positions and label numbers back to the user's names and values."""

import itertools
from typing import Any

import numpy as np

from ebmdsl.errors import UsageError
from ebmdsl.kernels.interface import Array, Kernels, Over
from ebmdsl.runtime import ops
from ebmdsl.runtime.block import Problem
from ebmdsl.runtime.chain import ChainLayout

# Paths times positions in one block.
_MOST_PATH_STEPS = 1 << 28


class Answer(dict[str, Any]):
    """Maps each output and latent to its value."""

    __slots__ = ("bound", "converged", "energy", "exact")
    energy: float
    exact: bool
    converged: bool
    bound: float | None  # a lower bound on the best energy

    def __repr__(self) -> str:
        return f"Answer({dict(self)}, energy={self.energy:.6g}, exact={self.exact})"


def answers(layout: ChainLayout, path: Array, energies: Array, bounds: Array | None) -> list[Answer]:
    """An exact answer for each sample."""
    results = [Answer() for _ in range(layout.batch.count)]
    for field in layout.batch.vocabulary.schema.with_role("output", "latent"):
        values = path.take(layout.positions[field.name])
        labels = layout.batch.vocabulary.labels(field.values) if field.kind == "label" else range(0)
        if not isinstance(labels, range):
            values = ops.gather(np.array(labels, object), values)
        for result, value in zip(results, _per_sample(layout, field.name, values), strict=True):
            result[field.name] = value
    limits = [None] * len(results) if bounds is None else bounds.tolist()
    for result, energy, bound in zip(results, energies.tolist(), limits, strict=True):
        result.energy, result.bound, result.exact, result.converged = energy, bound, True, True
    return results


def _per_sample(layout: ChainLayout, name: str, values: Array) -> list[Any]:
    data, field = layout.batch.data, layout.fields[name]
    if not field.shape:
        return list(values.tolist())
    spans = itertools.pairwise(data.starts(field.shape).tolist())
    if len(field.shape) == 1:
        flat = values.tolist()
        return [flat[start:stop] for start, stop in spans]
    return [values[start:stop].reshape(data.shape_of(field, n)).tolist() for n, (start, stop) in enumerate(spans)]


def marginals_by_name(layout: ChainLayout, marginals: Array) -> list[dict[str, Array]]:
    data = layout.batch.data
    results: list[dict[str, Array]] = [{} for _ in range(layout.batch.count)]
    for field in layout.batch.vocabulary.schema.with_role("output", "latent"):
        rows, counts = marginals.take(layout.positions[field.name], axis=0), layout.value_counts[field.name]
        for sample, (start, stop) in enumerate(itertools.pairwise(data.starts(field.shape).tolist())):
            shape = (*data.shape_of(field, sample), counts[sample])
            results[sample][field.name] = rows[start:stop, : counts[sample]].reshape(shape)
    return results


def require_room(layout: ChainLayout, count: int) -> None:
    if count * max(layout.size, layout.batch.count) > _MOST_PATH_STEPS:
        raise UsageError(f"{count} answers a sample do not fit in memory; ask for fewer")


def best_distinct(layout: ChainLayout, problem: Problem, kernels: Kernels, over: Over, k: int) -> list[list[Answer]]:
    """Up to `k` answers a sample. Paths that differ only in their latents count once."""
    outputs = [name for name, field in layout.fields.items() if field.role == "output"]
    most = ops.segment_sum(np.log2(np.maximum(layout.labels_at(), 1)), np.diff(layout.starts)).max()
    configurations = round(2 ** min(most, 62))
    k = count = min(k, configurations) if outputs else 1
    while True:
        require_room(layout, count)
        paths, energies = kernels.chain_best(problem.chains, over, count)
        energies = energies + problem.offsets
        problem.require_possible(energies[0], over)
        ranks = [answers(layout, path, row, energies[0]) for path, row in zip(paths, energies, strict=True)]
        results = []
        for candidates in zip(*ranks, strict=True):
            distinct: dict[str, Answer] = {}
            for answer in sorted(candidates, key=lambda answer: answer.energy):
                if answer.energy < np.inf:
                    distinct.setdefault(repr([answer[name] for name in outputs]), answer)
            results.append(list(distinct.values())[:k])
        wants_more = [len(found) < k and last < np.inf for found, last in zip(results, energies[-1], strict=True)]
        if count >= configurations or not any(wants_more):
            return results
        count = min(4 * count, configurations)
        if count > 256 * k:
            raise UsageError("n-best lists have no plan yet where so many settings of the latents share an output")
