"""Finding and caching each sample's plan for variable elimination.

A *plan* (`Elimination`) is an elimination order with its junction tree. It depends only on the graph's `Shape`: the
domain sizes, the scopes, and which variables must come last. So samples of one shape share a plan.
"""

import collections
import hashlib
import math
import os
import threading
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph import regular
from ebmdsl.inference.graph.kernels.interface import Elimination, GraphKernels, Shape, Structure

# The most steps of the search for an order: a few tenths of a second. A small memory limit lowers it, and the search
# stops sooner where the elimination is cheap.
EFFORT = 5e7
_CACHED_BYTES = 64 << 20
_REMEMBERED_QUESTIONS = 8  # results of `Planner.plans` that a planner keeps


class _Cache:
    """The plans that were used last, for the whole process."""

    def __init__(self) -> None:
        self.clear()

    def clear(self) -> None:
        self._plans: collections.OrderedDict[object, tuple[Elimination, int]] = collections.OrderedDict()
        self._bytes, self._lock = 0, threading.Lock()

    def plan(self, kernels: GraphKernels, shape: Shape, limit: float, cap: float, effort: float) -> Elimination:
        """`limit` bounds the entries of all messages. A bucket that spans more than `cap` entries is split."""
        digest = hashlib.sha256()
        for part in (shape.counts, shape.arities, shape.scopes, shape.late):
            digest.update(part.data)
        effort = min(effort, limit)
        key = (kernels.name, limit, cap, effort, len(shape.counts), len(shape.arities), digest.digest())
        with self._lock:
            if key in self._plans:
                self._plans.move_to_end(key)
                return self._plans[key][0]
        plan = kernels.plan(shape, limit, cap, effort)
        # A rough count of the plan's bytes.
        size = 500 + (plan.buckets is not None) * 8 * (len(shape.counts) * (9 + plan.width) + len(shape.arities))
        with self._lock:
            self._bytes += 0 if key in self._plans else size
            self._plans[key] = plan, size
            while self._bytes > _CACHED_BYTES:
                self._bytes -= self._plans.popitem(last=False)[1][1]
        return plan


cache = _Cache()
if hasattr(os, "register_at_fork"):  # another thread may have held the lock
    os.register_at_fork(after_in_child=cache.clear)


class Planner:
    """Finds elimination orders for the samples of one batch of graphs, and remembers the last few."""

    def __init__(self, structure: Structure, kernels: GraphKernels, effort: float = EFFORT) -> None:
        """`effort` limits the search's steps. With 0, it tries only a few orders, and spares the cache."""
        self._structure, self._kernels, self._effort = structure, kernels, effort
        self._remembered: dict[object, Sequence[Elimination | None]] = {}
        self._may_fit: dict[object, Array] = {}

    def plans(
        self, is_free: Array, late: Array | None, chosen: Array, limit: float, may_split: bool = False
    ) -> Sequence[Elimination | None]:
        """The order and buckets of each chosen sample; None for the others.

        Only the `is_free` variables are eliminated, and the `late` ones last. `limit` bounds the entries of one
        sample's messages. With `may_split`, mini-buckets make every plan fit.
        """
        late = np.zeros_like(is_free) if late is None else late & is_free
        key = (*(np.packbits(mask).tobytes() for mask in (is_free, late, chosen)), limit, may_split)
        if (plans := self._remembered.get(key)) is None:
            make = self._split_plan if may_split else self._whole_plan
            plans = [make(self.shape(n, is_free, late), limit) if wanted else None for n, wanted in enumerate(chosen)]
            self._remembered = dict([*self._remembered.items(), (key, plans)][-_REMEMBERED_QUESTIONS:])
        return plans

    def may_fit(self, is_free: Array, chosen: Array, limit: float) -> Array:
        """The chosen samples, less those whose stencils prove, with no search, that no order keeps within `limit`."""
        if not self._structure.stencils:
            return chosen
        key = (*(np.packbits(mask).tobytes() for mask in (is_free, chosen)), limit)
        if (found := self._may_fit.get(key)) is None:
            found = chosen & ~regular.too_wide(self._structure, is_free, chosen, limit)
            self._may_fit = dict([*self._may_fit.items(), (key, found)][-_REMEMBERED_QUESTIONS:])
        return found

    def shape(self, sample: int, is_free: Array, late: Array) -> Shape:
        """One sample's graph without its tables. A clamped variable counts as having one value."""
        structure = self._structure
        first, last = structure.starts[sample : sample + 2].tolist()
        slots = structure.slot_starts[structure.factor_starts[sample] : structure.factor_starts[sample + 1] + 1]
        counts = np.where(is_free[first:last], structure.counts[first:last], 1)
        arities = (slots[1:] - slots[:-1]).astype(np.int32)
        return Shape(counts, arities, structure.scopes[slots[0] : slots[-1]] - first, late[first:last])

    def _whole_plan(self, shape: Shape, limit: float) -> Elimination:
        """A plan for exact elimination, in which no bucket is split."""
        if not self._effort:
            return self._kernels.plan(shape, limit, math.inf, 0)
        return cache.plan(self._kernels, shape, limit, math.inf, self._effort)

    def _split_plan(self, shape: Shape, limit: float) -> Elimination:
        """Mini-buckets, as large as fit."""
        cap = max(1.0, limit / max(1, len(shape.counts)))
        while (plan := cache.plan(self._kernels, shape, limit, cap, self._effort)).entries > limit and cap > 1:
            cap /= 8
        return plan
