"""Converts one sample's plan of elimination, from NumPy or C, into int64 words with a depth for each bucket.

A *plan* is a junction tree of buckets, children first and the root last. The device runs the buckets of one depth (a
*level*) in parallel. A variable's *pieces* are its mini-buckets, and a *separator* is the scope of a bucket's message.
"""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.kernels.interface import Elimination
from ebmdsl.inference.graph.kernels.reference_order import Bucket

# The layout of `Plan` in ../kernels/buckets.h. It begins with its numbers of buckets and of message entries, and then
# has the offset of each bucket.
PLAN_WORDS = 2
# The offsets of a bucket's fields: its variable, or -1 at the root; that variable's number of pieces; its message's
# offset, entries and axes; and its numbers of factors and children. From BUCKET_WORDS on, it lists its separator, its
# factors and its children.
VARIABLE, PIECES, _, SIZE, WIDTH, FACTOR_COUNT, CHILD_COUNT, BUCKET_WORDS = range(8)


@dataclass(frozen=True)
class LevelledPlan:
    """A plan with the level of each bucket."""

    words: Array  # int64, laid out as above
    depths: Array  # of each bucket: 0 at the root, more than its parent's, and the same for all pieces of a variable


def levelled(plan: Elimination, counts: Array) -> Elimination:
    """The plan with its buckets as a `LevelledPlan`. `counts` holds each variable's number of values."""
    if plan.buckets is None:
        return plan
    words = _as_words(plan.buckets, counts) if isinstance(plan.buckets, Sequence) else plan.buckets.words
    return dataclasses.replace(plan, buckets=LevelledPlan(words, _depths(words, len(counts))))


def _as_words(buckets: Sequence[Bucket], counts: Array) -> Array:
    """The NumPy back end's buckets, in the layout of the C one's."""
    words, entries = [len(buckets), 0, *[0] * len(buckets)], 0
    for number, bucket in enumerate(buckets):
        size = int(counts[list(bucket.separator)].prod(dtype=np.int64))
        lists = (bucket.separator, bucket.factors, bucket.children)
        words[PLAN_WORDS + number] = len(words)
        words += [-1 if bucket.variable is None else bucket.variable, bucket.pieces, entries, size, *map(len, lists)]
        words += [item for items in lists for item in items]
        entries += size
    words[1] = entries
    return np.array(words, np.int64)


def _depths(words: Array, variable_count: int) -> Array:
    """Each bucket's depth. Its parent is a bucket of its separator's first variable, or else the root (variable -1)."""
    starts = words[PLAN_WORDS : PLAN_WORDS + words[0]]
    variables, below_root = words[starts + VARIABLE], starts[:-1]
    parents = np.where(words[below_root + WIDTH] > 0, words[below_root + BUCKET_WORDS], -1)
    depths = [0] * (variable_count + 1)
    for variable, parent in zip(variables[-2::-1].tolist(), parents[::-1].tolist(), strict=True):
        if depths[variable] <= depths[parent]:
            depths[variable] = depths[parent] + 1
    return np.asarray(np.array(depths, np.int64)[variables])
