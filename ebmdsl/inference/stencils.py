"""Two ways to say which entries of an array each instance of a term reads: a list of them, or a stencil.

An *instance* is one turn of a term's loops, and it reads one entry in each of its *slots*. Where the loops are a box
and the indices are affine in them, as on a grid, a few numbers for each sample describe all instances: a *stencil*.
Either way the instances are in the order of the samples and then of the loops, with the last loop running fastest.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array


@dataclass(frozen=True, eq=False)
class Listing:
    """Instances that are listed one by one."""

    samples: Array  # [instances]: the sample of each
    indices: Array  # [instances, slots]: what each reads

    @property
    def count(self) -> int:
        """The number of instances."""
        return len(self.samples)

    @property
    def first_indices(self) -> Array:
        """What the first instance reads."""
        return np.asarray(self.indices[0])

    def with_slots(self, order: Array) -> "Listing":
        """The same instances, with their slots in this order."""
        return Listing(self.samples, self.indices[:, order])


@dataclass(frozen=True, eq=False)
class Stencil:
    """In sample n, the instance at which the loops have made `turns` reads `firsts[n] + steps[n] @ turns`.

    It has the members of a `Listing` too, whose arrays it makes only on demand.
    """

    extents: Array  # [samples, loops]: the number of turns of each loop; all 0 in a sample with no instance
    firsts: Array  # [samples, slots]
    steps: Array  # [samples, slots, loops]; 0 for a loop with fewer than two turns

    @staticmethod
    def of(extents: Array, firsts: Array, steps: Array) -> "Stencil":
        """The stencil in normal form, in which what no instance depends on is 0. An extent may be negative."""
        has_instances = (extents > 0).all(1, keepdims=True)
        extents = extents * has_instances
        return Stencil(extents, firsts * has_instances, steps * (extents > 1)[:, None])

    @functools.cached_property
    def counts(self) -> Array:
        """The number of instances in each sample."""
        return np.asarray(self.extents.prod(1))

    @functools.cached_property
    def count(self) -> int:
        """The number of instances."""
        return int(self.counts.sum())

    @functools.cached_property
    def samples(self) -> Array:
        """The sample of each instance."""
        return ops.segment_ids(self.counts)

    @functools.cached_property
    def indices(self) -> Array:
        """What each instance reads: [instances, slots]."""
        return self.listed(range(self.firsts.shape[1]))

    @property
    def first_indices(self) -> Array:
        """What the first instance reads."""
        return np.asarray(self.firsts[(self.counts > 0).argmax()])

    def listed(self, slots: Sequence[int], dtype: DTypeLike = np.int64) -> Array:
        """A new array [instances, slots] of what each instance reads in these slots."""
        indices = np.empty((self.count, len(slots)), dtype)
        is_uniform = (self.extents == self.extents[:1]).all()
        for column, slot in zip(indices.T, slots if self.count else (), strict=False):
            column[:] = self._broadcast(slot, dtype) if is_uniform else self._repeated(slot)
        return indices

    def _broadcast(self, slot: int, dtype: DTypeLike) -> Array:
        indices = self.firsts[:, slot, None].astype(dtype)
        for extent, steps in zip(self.extents[0], self.steps[:, slot].T, strict=True):
            moves = (steps[:, None, None] * np.arange(extent)).astype(dtype)
            indices = (indices[:, :, None] + moves).reshape(len(indices), -1)
        return indices.reshape(-1)

    def _repeated(self, slot: int) -> Array:
        indices, rows = self.firsts[:, slot], np.ones(len(self.firsts), np.int64)
        for extents, steps in zip(self.extents.T, self.steps[:, slot].T, strict=True):
            turns, rows = extents.repeat(rows), rows * extents
            indices = indices.repeat(turns) + ops.ordinals(turns) * steps.repeat(rows)
        return indices

    def with_slots(self, order: Array) -> "Stencil":
        """The same instances, with their slots in this order."""
        return Stencil(self.extents, self.firsts[:, order], self.steps[:, order])

    def shifted(self, offsets: Array) -> "Stencil":
        """The stencil with `offsets` [samples, slots] added to all that it reads."""
        return Stencil.of(self.extents, self.firsts + offsets, self.steps)

    @property
    def lasts(self) -> Array:
        """What the last instance of each sample reads: [samples, slots]."""
        return np.asarray(self.firsts + (self.steps * (self.extents[:, None] - 1)).sum(2))

    @functools.cached_property
    def is_translation(self) -> bool:
        """Whether a sample's instances are all one pattern of distinct entries, each time moved to another place."""
        if (self.steps != self.steps[:, :1]).any():
            return False
        firsts = np.sort(self.firsts[self.counts > 0], 1)
        # No place occurs twice if each loop steps further than all loops with shorter steps reach together.
        order = np.argsort(self.steps[:, 0], 1)
        steps, extents = (np.take_along_axis(array, order, 1) for array in (self.steps[:, 0], self.extents))
        reaches = steps * (extents - 1)
        is_nested = (steps > reaches.cumsum(1) - reaches) | (extents < 2)
        return bool(is_nested.all() and (firsts[:, 1:] != firsts[:, :-1]).all())

    @property
    def is_consecutive(self) -> bool:
        """Whether the instances, over all samples, read consecutive entries in their first slot."""
        inner = np.cumprod(self.extents[:, ::-1], 1)[:, ::-1] // np.maximum(self.extents, 1)
        starts = (self.firsts[:, 0] - ops.firsts(self.counts))[self.counts > 0]
        return bool((self.steps[:, 0] == inner * (self.extents > 1)).all() and (starts == starts[:1]).all())

    def reads(self, sample: int, slot: int, entries: Array) -> Array:
        """For a translation: whether some instance of the sample reads each of the entries in this slot."""
        rest = entries - self.firsts[sample, slot]
        is_read = np.full(rest.shape, self.counts[sample] > 0) & (rest >= 0)
        loops = zip(self.steps[sample, slot].tolist(), self.extents[sample].tolist(), strict=True)
        for step, extent in sorted(loops, reverse=True):
            if step:
                turns, rest = np.divmod(rest, step)
                is_read &= turns < extent
        return np.asarray(is_read & (rest == 0))


def are_equal(first: Listing | Stencil, second: Listing | Stencil) -> bool:
    """Whether their instances, of which there must be some, read the same entries in the same order."""
    if first.count != second.count or not np.array_equal(first.first_indices, second.first_indices):
        return False
    if isinstance(first, Stencil) and isinstance(second, Stencil) and np.array_equal(first.extents, second.extents):
        return np.array_equal(first.firsts, second.firsts) and np.array_equal(first.steps, second.steps)
    return np.array_equal(first.indices, second.indices)
