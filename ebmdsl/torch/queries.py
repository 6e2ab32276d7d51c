"""Best answers and marginals of a padded batch, as padded arrays."""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array, Over
from ebmdsl.model import Model
from ebmdsl.runtime import ops
from ebmdsl.runtime.arguments import sums_latents, valid_beta
from ebmdsl.runtime.inference.outcome import Listed, Outcome
from ebmdsl.runtime.problem import Problem
from ebmdsl.runtime.schema import Field
from ebmdsl.torch.padding import IGNORED, PaddedBatch

# The values of one block's variables, and what is of a length of its own: a lattice's path, or a sequence.
_Best = tuple[dict[str, Array], dict[str, Listed]]
# One block's marginals, and each sample's shape for those of a lattice's states.
_Chances = tuple[dict[str, Array], dict[str, Array]]


def best_answers(model: Model, batch: PaddedBatch, clamp: bool, latents: str, beta: float) -> dict[str, Array]:
    program, beta = model._program, valid_beta(beta)
    sums = sums_latents(latents) and program.has_latents

    def work(problem: Problem, over: Over) -> tuple[list[_Best], list[Outcome]]:
        outcome = problem.predict(over, beta if sums else math.inf)
        labels = {name: outcome.labels.take(at) for name, at in problem.layout.positions.items()}
        return [(outcome.reals | labels, outcome.lists)], [outcome]

    parts, padded = model._each_sample(batch.dataset, clamp, work, "the best answers are"), {}
    for field in _variables(model):
        dtype, filler = (model._dtype, math.nan) if field.kind == "real" else (np.dtype(np.int64), IGNORED)
        values = np.concatenate([np.zeros(0, dtype), *(own[field.name] for own, _ in parts)], dtype=dtype)
        padded[field.name] = batch.pad(field, values, filler)
    for name in (field.name for field in program.schema.fields if field.is_sequence):
        padded[name] = _padded_lists([lists[name] for _, lists in parts], 1)[..., 0]
    if lattice := program.lattice:
        padded[lattice.name] = _padded_lists([lists[lattice.name] for _, lists in parts], len(lattice.axes))
    return padded


def marginals(model: Model, batch: PaddedBatch, clamp: bool, beta: float) -> dict[str, Array]:
    beta = valid_beta(beta)

    def work(problem: Problem, over: Over) -> tuple[list[_Chances], list[Outcome]]:
        outcome = problem.require_possible(problem.solver.reduce(over, beta, differentiable=True), over)
        rows = {name: to_host(own) for name, own in problem.solver.marginals(outcome).items()}
        return [(rows, problem.further_shapes)], [outcome]

    parts, padded = model._each_sample(batch.dataset, clamp, work, "the marginals are"), {}
    for field in _variables(model):
        width, start = batch.value_count(field), 0
        rows = np.zeros((int(batch.dataset.counts(field.shape).sum()), width), model._dtype)
        for own in (found[field.name][:, :width] for found, _ in parts):  # blocks differ in width
            rows[start : start + len(own), : own.shape[1]] = own
            start += len(own)
        padded[field.name] = batch.pad(field, rows, 0)
    if lattice := model._program.lattice:
        shapes = np.concatenate([np.zeros((0, len(lattice.axes)), int), *(own[lattice.name] for _, own in parts)])
        chances = np.concatenate([np.zeros(0), *(own[lattice.name] for own, _ in parts)])
        padded[lattice.name] = np.zeros((batch.count, *shapes.max(0, initial=0)), model._dtype)
        for own, shape, start in zip(padded[lattice.name], shapes, ops.firsts(shapes.prod(1)), strict=True):
            own[tuple(map(slice, shape))] = chances[start : start + shape.prod()].reshape(shape)
    return padded


def _variables(model: Model) -> list[Field]:
    return [field for field in model._program.schema.with_role("output", "latent") if not field.is_sequence]


def _padded_lists(blocks: Sequence[Listed], parts: int) -> Array:
    counts = np.concatenate([np.zeros(0, np.int64), *(own.counts for own in blocks)])
    padded = np.full((len(counts), counts.max(initial=0), parts), IGNORED, np.int64)
    items = np.concatenate([np.zeros((0, parts), np.int64), *(own.items for own in blocks)])
    padded[np.arange(padded.shape[1]) < counts[:, None]] = items
    return padded
