"""The loss's gradient on one minibatch after another, at parameters that move in between."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.errors import NumericError
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.batch import Batch
from ebmdsl.runtime.block import Block, split_into_blocks
from ebmdsl.runtime.moving import MovingPoint, Places, SparseGradient
from ebmdsl.runtime.objective import Objective
from ebmdsl.runtime.parameters import Point
from ebmdsl.runtime.program import Program
from ebmdsl.runtime.room import with_room

# Each block makes passes over all of a net's weights, which cost more than a larger block's cache misses.
_NET_BLOCKS_JOINED = 4


@dataclass(frozen=True)
class Minibatch:
    samples: Array
    blocks: list[Block]


def minibatches(
    program: Program, batch: Batch, size: int, random: np.random.Generator, threads: int
) -> list[Minibatch]:
    """Samples are shuffled into them once, so that each is prepared once."""
    groups = np.array_split(random.permutation(batch.count), math.ceil(batch.count / size))
    return [Minibatch(group, _blocks(program, batch[group], threads)) for group in groups]


def _blocks(program: Program, batch: Batch, threads: int) -> list[Block]:
    blocks = split_into_blocks(program, batch, threads, True)
    count = threads * math.ceil(len(blocks) / (_NET_BLOCKS_JOINED * threads))
    if not program.schema.has_nets or batch.is_on_device or count >= len(blocks):
        return blocks
    starts = list(itertools.accumulate((block.batch.count for block in blocks), initial=0))
    cuts = [starts[len(blocks) * number // count] for number in range(count + 1)]
    return [Block(program, batch[slice(*pair)]) for pair in itertools.pairwise(cuts)]


def free_places(point: Point, frozen: Sequence[str]) -> Places:
    if not frozen:
        return slice(None)
    arange = point.kernels.arrays.arange
    return np.concatenate([arange(span.start, span.stop) for name, span in point.spans.items() if name not in frozen])


class Walker:
    """With `is_sparse`, a gradient lists only the entries of the features that are present.

    Otherwise `squares` may stand in for the regularizer: the coefficient of each entry's square.
    """

    def __init__(
        self, objective: Objective, start: Point, frozen: Sequence[str], is_sparse: bool, squares: Array | None = None
    ) -> None:
        self.objective, self.point, self.free = objective, MovingPoint(start), free_places(start, frozen)
        self._frozen, self._is_sparse = frozen, is_sparse
        self._decay = None if squares is None else 2 * squares
        self._spare: SparseGradient | None = None

    def gradient(self, minibatch: Minibatch, scale: float) -> tuple[float, Places, Array]:
        """`scale` times the weighted sum of its losses; and the places and values of the gradient of that."""
        if not self._is_sparse:
            result = self.objective.evaluate(minibatch.blocks, self.point, scale)
            if self._decay is None:
                return result.value, self.free, result.gradient[self.free]
            gradient = self._decay * self.point.flat
            penalty = float(gradient @ self.point.flat) / 2
            gradient += result.gradient
            return result.value + penalty, self.free, gradient[self.free]
        value, places, values = with_room(minibatch.blocks, lambda: self._sparse_gradient(minibatch, scale))
        if not np.isfinite(values).all():
            raise NumericError("the gradient is NaN or inf")
        return value, places, values

    def _sparse_gradient(self, minibatch: Minibatch, scale: float) -> tuple[float, Array, Array]:
        gradient, self._spare = self._spare or SparseGradient(self.point), None  # one that fails is half full
        value = self.objective.add_gradient(minibatch.blocks, self.point, gradient, scale)
        places, values = gradient.take(self._frozen)
        self._spare = gradient
        return value, places, values
