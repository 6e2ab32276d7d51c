"""Sorting a scatter's terms by where they go, once, so that kernels can gather them instead."""

import functools
import weakref
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array

_Structure = TypeVar("_Structure")
_Derived = TypeVar("_Derived")


def once_for_each(derive: Callable[[_Structure], _Derived]) -> Callable[[_Structure], _Derived]:
    """Memoises a function by the identity of its argument, while that lives. The result must not refer to it."""
    results: dict[int, _Derived] = {}

    @functools.wraps(derive)
    def cached(structure: _Structure) -> _Derived:
        if id(structure) not in results:
            results[id(structure)] = derive(structure)
            weakref.finalize(structure, results.pop, id(structure), None)
        return results[id(structure)]

    return cached


class Runs(NamedTuple):
    """Run r is the terms `terms[starts[r]:starts[r + 1]]`, which all go to `targets[r]`. All are int64."""

    starts: Array
    targets: Array
    terms: Array


def stable_order(keys: Array) -> Array:
    """A stable argsort of non-negative integers. NumPy sorts narrow types by radix, several times as fast."""
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def runs_by_target(targets: Array, longest: int) -> Runs:
    """A target with more than `longest` terms gets several runs, so that no thread has much more to do than another."""
    terms = stable_order(targets).astype(np.int64, copy=False)
    in_order = targets.take(terms)
    firsts = np.flatnonzero(np.append(len(terms) > 0, in_order[1:] != in_order[:-1]))
    pieces = -(-np.diff(firsts, append=len(terms)) // longest)
    starts = firsts.repeat(pieces) + longest * ops.ordinals(pieces)
    return Runs(np.append(starts, len(terms)).astype(np.int64), in_order.take(starts).astype(np.int64), terms)


def segment_ids(starts: Array) -> Array:
    """For each item of some ranges that lie end to end, the number of its range."""
    return np.repeat(np.arange(len(starts) - 1, dtype=np.int32), np.diff(starts))
