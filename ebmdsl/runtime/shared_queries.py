"""Answering once the queries of a loss that no sample changes, such as the partition function of a model with no input.

Such a query has one value for all samples of equal sizes. So one *representative* of each combination of sizes is
solved, and its gradient is taken once, with the sum of those samples' weights. A *block* is a run of samples that are
solved together, and `point` is the parameters' values.
"""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.threads import run_shares
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.program import Loss, Query
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.block_queries import Answered, BlockQueries
from ebmdsl.runtime.blocking import table_bytes
from ebmdsl.runtime.parameters import Gradient, ParameterValues

# The most blocks of representatives, which all stay in memory until the backward pass.
_MOST_BLOCKS = 16
# On tables smaller than this, one native call solves every sample sooner than Python solves one.
_MOST_NATIVE_BYTES = 1 << 19
_Sizes = tuple[int, ...]


class _Kinds(NamedTuple):
    """A block's samples, grouped by their sizes."""

    sizes: list[_Sizes]  # of each group
    firsts: Array  # the first sample of each group
    groups: Array  # the group of each sample


def _kinds_in(block: Block) -> _Kinds:
    if _Kinds not in block.cache:
        data = block.batch.data
        firsts, groups = data.equal_sizes()
        sizes = [tuple(column.item(first) for column in data.sizes.values()) for first in firsts.tolist()]
        block.cache[_Kinds] = _Kinds(sizes, firsts, groups)
    kinds: _Kinds = block.cache[_Kinds]
    return kinds


def shared_queries(
    blocks: Sequence[Block], loss: Loss, point: ParameterValues, differentiable: bool, strict: bool = True
) -> "SharedQueries | None":
    """What answers the loss's `shared_queries` for all these blocks; None if that would save little or nothing."""
    if not loss.shared_queries or not blocks:
        return None
    if blocks[0].plan.options.method == "gibbs":  # each sample's chains add to the estimate
        return None
    first, *rest = blocks
    if not rest and first.native(loss, point) and table_bytes(first.plan, first.batch) < _MOST_NATIVE_BYTES:
        return None
    rows: dict[_Sizes, int] = {}
    representatives: list[Block] = []
    covered = 0
    for block in blocks:
        kinds = _kinds_in(block)
        if new := [number for number, sizes in enumerate(kinds.sizes) if sizes not in rows]:
            if len(representatives) == _MOST_BLOCKS:
                continue
            if (key := (SharedQueries, *new)) not in block.cache:
                block.cache[key] = Block(block.plan, block.batch[kinds.firsts[new]])
            representatives.append(block.cache[key])
            rows |= {kinds.sizes[number]: row for row, number in enumerate(new, len(rows))}
        covered += block.batch.count
    if covered < 2 * len(rows):
        return None
    return SharedQueries(representatives, rows, loss, point, differentiable, not strict and not differentiable)


class SharedQueries:
    """The answers for the representatives at one point. Any thread may ask for them, and the first solves them.

    `rows` numbers the representatives across their blocks, by their sizes. `clips` is as in `BlockQueries`.
    """

    def __init__(
        self,
        representatives: Sequence[Block],
        rows: dict[_Sizes, int],
        loss: Loss,
        point: ParameterValues,
        differentiable: bool,
        clips: bool,
    ) -> None:
        self._representatives, self._rows, self._loss = representatives, rows, loss
        self._settings, self._lock = (loss, point, differentiable, clips), threading.Lock()
        self._solved: list[tuple[BlockQueries, dict[Query, Answered]]] = []
        # By each thread's gradient and the query: for each representative, the sum of its samples' weights.
        self._weights: dict[tuple[Gradient | None, Query], Array] = {}

    def covers(self, block: Block) -> bool:
        """Whether each of the block's samples has a representative."""
        return all(sizes in self._rows for sizes in _kinds_in(block).sizes)

    def answer(self, block: Block, query: Query, gradient: Gradient | None) -> Answered:
        """The query's values for the samples of a block that it `covers`. `gradient` is the calling thread's."""
        with self._lock:
            for representatives in self._representatives[len(self._solved) :]:
                queries = BlockQueries(representatives, *self._settings)
                self._solved.append((queries, {each: queries.answer(each) for each in self._loss.shared_queries}))
        kinds, answers = _kinds_in(block), [answers[query] for _, answers in self._solved]
        rows = np.array([self._rows[sizes] for sizes in kinds.sizes], np.int64)[kinds.groups]

        def backward(weights: Array) -> None:
            sums = np.bincount(rows, weights, len(self._rows))
            self._weights[gradient, query] = self._weights.get((gradient, query), 0) + sums

        values = np.concatenate([answer.values for answer in answers])[rows]
        return Answered(values, Outcome.gathered([answer.outcome for answer in answers], rows), backward)

    def add_gradient(self, gradients: Sequence[Gradient]) -> None:
        """Adds to the first of the threads' gradients what all of them have left for the shared queries."""
        cuts = np.cumsum([block.batch.count for block in self._representatives])[:-1]

        def work(_: object) -> None:
            for query in self._loss.shared_queries:
                if sums := [self._weights[each, query] for each in gradients if (each, query) in self._weights]:
                    for (_, answers), weights in zip(self._solved, np.split(np.sum(sums, 0), cuts), strict=True):
                        answers[query].backward(weights)
            for queries, _ in self._solved:
                queries.add_gradient(gradients[0])

        run_shares(work, [self], 1)  # for its settings of BLAS and of NumPy's warnings
