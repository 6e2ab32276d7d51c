"""The loss's gradient on one minibatch after another, at parameters that move in between."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.errors import NumericError
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.batch import Batch
from ebmdsl.runtime.block import Block, split_into_blocks
from ebmdsl.runtime.moving import MovingPoint, Places, SparseGradient, spans
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import Point
from ebmdsl.runtime.program import Program


@dataclass(frozen=True)
class Minibatch:
    samples: Array
    blocks: Sequence[Block]


def minibatches(
    program: Program, batch: Batch, size: int, random: np.random.Generator, threads: int
) -> list[Minibatch]:
    """Samples are shuffled into them once, so that each is prepared once."""
    groups = np.array_split(random.permutation(batch.count), math.ceil(batch.count / size))
    return [Minibatch(group, split_into_blocks(program, batch[group], threads)) for group in groups]


def free_places(point: Point, frozen: Sequence[str]) -> Places:
    if not frozen:
        return slice(None)
    return np.concatenate(
        [np.arange(span.start, span.stop) for name, span in spans(point).items() if name not in frozen]
    )


class Walker:
    """With `is_sparse`, a gradient lists only the entries of the features that are present."""

    def __init__(self, objective: Objective, start: Point, frozen: Sequence[str], is_sparse: bool) -> None:
        self.objective, self.point, self.free = objective, MovingPoint(start), free_places(start, frozen)
        self._frozen, self._sparse = frozen, SparseGradient(self.point) if is_sparse else None

    def gradient(self, minibatch: Minibatch, scale: float) -> tuple[float, Places, Array]:
        """`scale` times the weighted sum of its losses; and the places and values of the gradient of that."""
        if self._sparse is None:
            result = self.objective.evaluate(minibatch.blocks, self.point, scale)
            return result.value, self.free, result.gradient[self.free]
        value = self.objective.add_gradient(minibatch.blocks, self.point, self._sparse, scale)
        places, values = self._sparse.take(self._frozen)
        if not np.isfinite(values).all():
            raise NumericError("the gradient is NaN or inf")
        return value, places, values
