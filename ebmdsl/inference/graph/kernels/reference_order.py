"""Orders of variable elimination and their buckets, in plain Python.

The cost of an order is the number of entries in its messages, and *bits* are log2 of such a number. `limit` bounds the
entries of all messages, and `cap` those of one bucket's table, beyond which it is split into mini-buckets (*pieces*).
A variable with only one value is left out, and one that is *late* is eliminated after all others.
"""

import heapq
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.graph.kernels.interface import Elimination, Shape

_Neighbours = dict[int, set[int]]
# A message with more than 2^this entries is out of the question, so nothing finer is worked out for it.
_MOST_BITS = 48


@dataclass(frozen=True)
class Bucket:
    """A node of the junction tree: it joins some factors and its children's messages, and eliminates `variable`."""

    variable: int | None  # None at the root
    pieces: int  # the buckets that this variable is split into
    separator: tuple[int, ...]  # the variables of its message, in the order of elimination
    factors: Sequence[int]
    children: Sequence[int]  # indices in the list of buckets, where children come first


def plan(shape: Shape, limit: float, cap: float) -> Elimination:
    """`GraphKernels.plan`: the cheapest of a breadth-first, a min-size and a min-fill order."""
    planner = _Planner(shape)
    orders = [planner.sweep(), *(planner.greedy(score, limit) for score in (planner.size, planner.fill))]
    (bits, steps, width), order = min((planner.cost(order), order) for order in orders if order is not None)
    if bits > math.log2(limit) and cap == math.inf:
        return Elimination(bits, steps, width)
    buckets = planner.buckets(order, cap)
    entries = sum(planner.entries(bucket.separator) for bucket in buckets)
    return Elimination(bits, steps, width, buckets, entries, len(buckets) > len(order) + 1)


def cutset(shape: Shape, bits: float, seed: int) -> Array:
    """A bool for each variable: once these are clamped, some order has no message over 2^bits entries."""
    held = np.zeros(len(shape.counts), bool)
    held[_Planner(shape).cutset(bits, np.random.default_rng(seed).random((2, len(held))))] = True
    return held


class _Planner:
    """Finds orders for one graph. A `graph` argument has the neighbours of each variable that is still left."""

    def __init__(self, shape: Shape) -> None:
        self._counts, self._late = shape.counts.tolist(), shape.late.tolist()
        scopes = np.split(shape.scopes, np.cumsum(shape.arities))[:-1]
        self._scopes = [{v for v in scope.tolist() if self._counts[v] > 1} for scope in scopes]

    def entries(self, variables: Iterable[int]) -> int:
        return math.prod(self._counts[v] for v in variables)

    def _neighbours(self) -> _Neighbours:
        graph: _Neighbours = {v: set() for v, count in enumerate(self._counts) if count > 1}
        for scope in self._scopes:
            for v in scope:
                graph[v] |= scope - {v}
        return graph

    def size(self, graph: _Neighbours, v: int) -> float:
        """The min-size score: the bits of the message that eliminating `v` would make."""
        return math.log2(self.entries(graph[v]))

    def fill(self, graph: _Neighbours, v: int) -> float:
        """The min-fill score: the edges that eliminating `v` would add, with ties broken by size."""
        if len(graph[v]) > _MOST_BITS:
            return math.inf
        missing = sum(b not in graph[a] for a, b in itertools.combinations(graph[v], 2))
        return missing + self.size(graph, v) / (_MOST_BITS + 1)

    def sweep(self) -> list[int]:
        """An order that goes breadth first through each connected component, from a far end."""
        graph = self._neighbours()

        def breadth_first(start: int) -> list[int]:
            found, seen = [start], {start}
            for v in found:
                found += sorted(graph[v] - seen)
                seen |= graph[v]
            return found

        order: dict[int, None] = {}
        for v in graph:
            if v not in order:
                order |= dict.fromkeys(breadth_first(breadth_first(v)[-1]))
        return sorted(order, key=self._late.__getitem__)

    def greedy(self, score: Callable[[_Neighbours, int], float], limit: float) -> list[int] | None:
        """The order that always takes the variable of least score; None once a message is far past the limit."""
        graph, order = self._neighbours(), []
        scores = {v: (self._late[v], score(graph, v), v) for v in graph}
        heap = sorted(scores.values())
        while graph:
            check_cancelled()
            *_, v = best = heapq.heappop(heap)
            if v not in graph or scores[v] != best:
                continue
            if self.entries(graph[v]) > 1024 * limit:
                return None
            order.append(v)
            for other in _eliminate(graph, v):
                scores[other] = self._late[other], score(graph, other), other
                heapq.heappush(heap, scores[other])
        return order

    def cutset(self, bits: float, noise: Array) -> list[int]:
        """Eliminates by least size. Wherever the next message would pass `bits`, one of its variables is held.

        Returns the held variables. `noise` [2, variables] perturbs the choices of which to eliminate and which to hold.
        """
        graph, held = self._neighbours(), []
        scores = {v: self.size(graph, v) + noise[0, v] for v in graph}
        while graph:
            check_cancelled()
            if self.size(graph, v := min(graph, key=scores.__getitem__)) <= bits:
                changed = _eliminate(graph, v)
            else:
                held.append(max(graph[v], key=lambda other: self.size(graph, other) * (1 + 2 * noise[1, other])))
                changed = graph.pop(held[-1])
                for other in changed:
                    graph[other].remove(held[-1])
            scores |= {other: self.size(graph, other) + noise[0, other] for other in changed}
        return held

    def cost(self, order: Sequence[int]) -> tuple[float, float, int]:
        """The bits of all messages, the entries of all buckets' tables, and the most variables in one message."""
        buckets = self.buckets(order, math.inf)
        sizes = [self.entries(bucket.separator) for bucket in buckets]
        steps = sum(size * self._counts[v] for size, v in zip(sizes, order, strict=False))
        return math.log2(sum(sizes)), float(min(steps, 10**300)), max(len(bucket.separator) for bucket in buckets)

    def buckets(self, order: Sequence[int], cap: float) -> list[Bucket]:
        """The junction tree of an order, with children first and the root last."""
        rank = {v: place for place, v in enumerate(order)}
        # Each factor and message, as (scope, whether it is a message, number), waits for its first variable.
        waiting: list[list[tuple[set[int], bool, int]]] = [[] for _ in range(len(order) + 1)]

        def queue(scope: set[int], is_message: bool, number: int) -> None:
            waiting[min(map(rank.__getitem__, scope), default=len(order))].append((scope, is_message, number))

        for number, scope in enumerate(self._scopes):
            queue(scope, False, number)
        buckets: list[Bucket] = []
        for variable, items in zip([*order, None], waiting, strict=True):
            check_cancelled()
            pieces: list[tuple[set[int], list[int], list[int]]] = [(set(), [], [])]  # scope, factors, children
            for scope, is_message, number in items:
                fits = (p for p in pieces if cap == math.inf or not p[0] or self.entries(p[0] | scope) <= cap)
                if (piece := next(fits, None)) is None:
                    pieces.append(piece := (set(), [], []))
                piece[0].update(scope)
                (piece[2] if is_message else piece[1]).append(number)
            for span, factors, children in pieces:
                separator = tuple(sorted(span - {variable}, key=rank.__getitem__))
                if variable is not None:
                    queue(set(separator), True, len(buckets))
                buckets.append(Bucket(variable, len(pieces), separator, factors, children))
        return buckets


def _eliminate(graph: _Neighbours, v: int) -> set[int]:
    """Joins its neighbours to each other, and returns them."""
    others = graph.pop(v)
    for other in others:
        graph[other] |= others
        graph[other] -= {v, other}
    return others
