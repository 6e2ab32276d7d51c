"""Predictions, in the form that the metrics compare with the labels.

A *block* is a batch of samples that are solved together, and `point` holds the parameters' values. A *sequence* is an
output of unknown length, which a path through a lattice spells.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import rows_of
from ebmdsl.errors import ImpossibleError
from ebmdsl.program.schema import Field
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.device_memory import each_block
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Cases, Prepared

# The prediction for a sample whose lattice has no path. It equals no true label.
NO_ANSWER = -1


@dataclass(frozen=True)
class Predictions:
    """The predicted label ids or real values of some samples."""

    arrays: list[Array]  # for each output that is no sequence, joined across the samples
    sequences: list[Array]  # each sample's sequence, if the model has one
    is_approximate: Array  # bool [samples]
    pathless: Cases  # the samples whose lattice has no path


def predict_shard(shard: Prepared, point: ParameterValues, latent_beta: float, threads: int) -> Predictions:
    """The best answer to each sample, of which there must be some. One whose lattice has no path gets `NO_ANSWER`.

    Latent variables are summed out at the inverse temperature `latent_beta`, or minimised if that is inf.
    """

    def predicted(blocks: list[Block]) -> Predictions:
        parts = each_block(lambda block: _predict_block(block, point, shard.outputs, latent_beta), blocks, threads)
        return Predictions(
            list(map(np.concatenate, zip(*(part.arrays for part in parts), strict=True))),
            [sequence for part in parts for sequence in part.sequences],
            np.concatenate([part.is_approximate for part in parts]),
            sum((part.pathless for part in parts), Cases()),
        )

    if (distinct := shard.distinct(threads)) is None or (found := predicted(distinct[0])).pathless.count:
        return predicted(shard.blocks)
    blocks, rows = distinct
    fields, arrays = [field for field in shard.outputs if not field.is_sequence], []
    for field, array in zip(fields, found.arrays, strict=True):
        counts = np.concatenate([block.batch.data.counts(field.shape) for block in blocks])
        arrays.append(array[rows_of(ops.starts(counts), rows)])
    sequences = [found.sequences[row] for row in rows] if found.sequences else []
    return Predictions(arrays, sequences, found.is_approximate[rows], Cases())


def _predict_block(block: Block, point: ParameterValues, outputs: Sequence[Field], latent_beta: float) -> Predictions:
    problem = block.quick_energy(point, latent_beta)
    try:
        outcome = problem.predict("all", latent_beta)
    except ImpossibleError:
        if (
            not block.plan.may_lack_answers
            or (has_path := problem.solver.reduce("all", math.inf).values < np.inf).all()
        ):
            raise
        return _predict_where_possible(block, has_path, point, outputs, latent_beta)
    found = outcome.reals | {name: outcome.labels.take(at) for name, at in block.layout.positions.items()}
    arrays = [found[field.name] for field in outputs if not field.is_sequence]
    sequences = [
        sequence[:, 0] for field in outputs if field.is_sequence for sequence in outcome.lists[field.name].split()
    ]
    return Predictions(arrays, sequences, ~outcome.exact, Cases())


def _predict_where_possible(
    block: Block, has_path: Array, point: ParameterValues, outputs: Sequence[Field], latent_beta: float
) -> Predictions:
    """Predicts the samples that have a path, and fills in `NO_ANSWER` for the others."""
    data, kept, is_approximate = block.batch.data, np.flatnonzero(has_path), np.zeros_like(has_path)
    masks = [np.repeat(has_path, data.counts(field.shape)) for field in outputs if not field.is_sequence]
    arrays = [np.full(len(mask), NO_ANSWER) for mask in masks]
    sequences = [np.array([NO_ANSWER])] * len(data) if any(field.is_sequence for field in outputs) else []
    if len(kept):
        rest = _predict_block(Block(block.plan, block.batch[kept]), point, outputs, latent_beta)
        is_approximate[kept] = rest.is_approximate
        for array, mask, predicted in zip(arrays, masks, rest.arrays, strict=True):
            array[mask] = predicted
        for sample, sequence in zip(kept, rest.sequences, strict=False):
            sequences[sample] = sequence
    pathless = Cases(len(data) - len(kept), data.where(int(has_path.argmin())))
    return Predictions(arrays, sequences, is_approximate, pathless)
