"""A block's predictions, in the form that the metrics compare with its labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.errors import ImpossibleError
from ebmdsl.inference.outcome import Exactness
from ebmdsl.program.schema import Field
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.parameters import ParameterValues
from ebmdsl.runtime.prepared import Cases

# What a sample guesses if its lattice has no path. It equals no label that is given.
NO_ANSWER = -1


@dataclass(frozen=True)
class Guesses:
    arrays: list[Array]  # for each output that is no sequence, joined across the samples
    spelled: list[Array]  # each sample's sequence, if the model has one
    exactness: Exactness
    pathless: Cases


def guesses_of(block: Block, point: ParameterValues, outputs: Sequence[Field], latent_beta: float) -> Guesses:
    problem = block.energy(point, latent_beta)
    try:
        outcome = problem.predict("all", latent_beta)
    except ImpossibleError:
        if not block.program.lattice or (has_path := problem.solver.reduce("all", math.inf).values < np.inf).all():
            raise
        return _around_the_pathless(block, has_path, point, outputs, latent_beta)
    found = outcome.reals | {name: outcome.labels.take(at) for name, at in block.layout.positions.items()}
    arrays = [found[field.name] for field in outputs if not field.is_sequence]
    spelled = [own[:, 0] for field in outputs if field.is_sequence for own in outcome.lists[field.name].split()]
    return Guesses(arrays, spelled, Exactness.of(outcome), Cases())


def _around_the_pathless(
    block: Block, has_path: Array, point: ParameterValues, outputs: Sequence[Field], latent_beta: float
) -> Guesses:
    data, kept, exactness = block.batch.data, np.flatnonzero(has_path), Exactness()
    masks = [np.repeat(has_path, data.counts(field.shape)) for field in outputs if not field.is_sequence]
    arrays = [np.full(len(mask), NO_ANSWER) for mask in masks]
    spelled = [np.array([NO_ANSWER])] * (len(data) * any(field.is_sequence for field in outputs))
    if len(kept):
        rest = guesses_of(Block(block.program, block.batch[kept]), point, outputs, latent_beta)
        exactness = rest.exactness
        for array, mask, own in zip(arrays, masks, rest.arrays, strict=True):
            array[mask] = own
        for sample, own in zip(kept, rest.spelled, strict=False):
            spelled[sample] = own
    return Guesses(arrays, spelled, exactness, Cases(len(data) - len(kept), data.where(int(has_path.argmin()))))
