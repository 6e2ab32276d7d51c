"""Fusion: replacing runs of elementwise operations, gathers, scatters and reductions by loop nests.

A tensor is either *stored*, as a whole array, or *inlined*, so that each nest which reads it computes the entries that
it needs. Storing costs memory traffic, and inlining may repeat work. These are stored:

- the function's results, and the operands and results of what has no nest: matrix products, convolution, text;
- what a gather reads at computed indices, and what a scatter writes;
- real numbers that are the same for all rows of a ragged axis, where such rows read them;
- a reduction or a transcendental function that would otherwise be computed more than once. But a *wide* one, which has
  more axes than anything that it is made from, is computed again instead.

A nest has one precision, which is float64 if any operand's is. The backward pass of a minimum finds its ties by
computing the entries again, which must round as they did before. So these are stored too:

- a comparison or an integer that is made from real data, which may be in float64, where real arithmetic reads it;
- the operand of a minimum in a loss's formula, whose queries and cotangents are in float64.

A run that `pieces.py` computes a slice at a time stays on NumPy if nests would have to store one of its wide arrays.

A check becomes a nest that counts its failures. Where there is any, the NumPy program runs and reports the first.
"""

import collections
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Container

from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.pieces import sliced_runs
from ebmdsl.compiler.ir.scalarise import Scalariser, box_levels, is_lift, lists_rows, row_starts
from ebmdsl.compiler.ir.tensor import RaggedAxis, Stage, Tensor, axes_of, reads_samples, topological_order
from ebmdsl.compiler.loops.layout import with_layouts
from ebmdsl.compiler.loops.nest import identifier
from ebmdsl.compiler.loops.scalars import WITH_C_FORM
from ebmdsl.compiler.operations import CONTRACTIONS, REDUCTIONS, SEGMENT_REDUCTIONS, TRANSCENDENTAL, Op
from ebmdsl.compiler.semantics.expr import Stored

_ELEMENTWISE = {*WITH_C_FORM, Op.WHERE, Op.TO_REAL, Op.TO_INT}
_VIEWS = {Op.RELABEL, Op.ARRANGE}
_REDUCING = {*REDUCTIONS, *SEGMENT_REDUCTIONS.values(), *CONTRACTIONS}
# A matrix product with no more terms than this in each sum is too shallow for BLAS to gain on a nest.
_SHALLOW = 4
# A function with more tensors would take the C compiler too long. One with a longer path of them would overflow
# Python's stack, since nests are made by recursion.
_MOST_TENSORS, _LONGEST_PATH = 2000, 200


def can_fuse(function: ArrayFunction) -> bool:
    """Whether the function is small enough for `with_loops`."""
    depths: dict[Tensor, int] = {}
    for tensor in topological_order(function.roots):
        depths[tensor] = 1 + max((depths[arg] for arg in tensor.args), default=0)
    return len(depths) <= _MOST_TENSORS and max(depths.values(), default=0) <= _LONGEST_PATH


def with_loops(
    function: ArrayFunction, everything: bool = False, also: Container[Op] = (), given: Collection[Tensor] = ()
) -> ArrayFunction:
    """The same function, with a LOOPS operation for each stored tensor that a nest can compute.

    NumPy keeps what reads neither samples nor parameters, and arithmetic on single integers. Unless `everything` is
    asked for, it also keeps what it does as well: views, a number for each sample, and indices along a single loop.
    The operations in `also` get a nest unless they are constant, even those that NumPy or BLAS would keep. The caller
    computes the `given` tensors in its own way, so they stay as they are.
    """
    function = dataclasses.replace(function, checks=[_counted(function, check) for check in function.checks])
    return function.mapped(_Fusion(function, everything, also, given).stored)


def may_be_stored(function: ArrayFunction) -> list[Tensor]:
    """The tensors of a forward pass that its fused form may hold as whole arrays, with or without a backward pass."""
    fusion = _Fusion(function, everything=False)
    tensors = topological_order(function.values)
    return [t for t in tensors if fusion.is_stored(t) or (_is_costly(t) and not fusion.is_wide(t))]


def _counted(function: ArrayFunction, check: Tensor) -> Tensor:
    """The check, in a form that needs no array with an entry for each row."""
    b = function.builder
    b.span = check.span
    if check.calls("limits.require_rows"):
        axis = b.expansion(check.args[0])
        return row_starts(b, axis) if box_levels(axis) else check
    if check.stage > Stage.BATCH or not check.calls("batch.check", "batch.check_range"):
        return check
    *tested, is_read, _ = check.args
    holds = tested[0]
    if check.calls("batch.check_range"):
        holds = b.where(b.apply(Op.LESS_EQUAL, b.const(0), tested[0]), b.apply(Op.LESS, *tested), b.const(False))
    failures = b.cast(b.where(is_read, b.apply(Op.LOGICAL_NOT, holds), b.const(False)), "int")
    if check.ragged_axis is not None:  # a check counts only where there is a row to read it
        failures = b.spread(failures, [check.ragged_axis, *failures.dense_axes])
    return b.call("require_none", b.reduce(Op.SUM, failures, failures.axes).called("failures"))


def has_nest(tensor: Tensor) -> bool:
    """Whether the language of loops has this operation."""
    op, args = tensor.op, tensor.args
    if op == Op.TO_REAL:  # rounding stays apart, so that a nest has one precision
        return args[0].kind != "real" or args[0].op == Op.CONST
    if op == Op.POWER and tensor.kind == "int":
        return args[1].op == Op.CONST
    if op in CONTRACTIONS:
        left, right = (set(arg.axes) for arg in args)
        summed = [axis.length for axis in left if axis not in tensor.axes]
        is_shallow = len(summed) < 2 and all(n.op == Op.CONST and n.value <= _SHALLOW for n in summed)
        return left <= right or right <= left or is_shallow
    return op in (*_ELEMENTWISE, *_VIEWS, *_REDUCING, Op.CONST, Op.IOTA, Op.GATHER, Op.SCATTER) or lists_rows(tensor)


def _is_costly(tensor: Tensor) -> bool:
    if tensor.op == Op.POWER:
        return not tensor.args[1].is_const(2)
    return tensor.op in _REDUCING or tensor.op in TRANSCENDENTAL


def _is_view(tensor: Tensor) -> bool:
    """Whether it shows its operand's numbers with the same one running along the last axis."""
    return tensor.op == Op.RELABEL or (tensor.op == Op.ARRANGE and tensor.args[0].axes[-1:] in ((), tensor.axes[-1:]))


def _inlined_operands(tensor: Tensor) -> tuple[Tensor, ...]:
    """The operands whose entries its nest reads."""
    if lists_rows(tensor) or tensor.op == Op.IOTA:
        return ()
    if tensor.op == Op.ARRANGE or tensor.op in SEGMENT_REDUCTIONS.values():
        return tensor.args[:1]
    return tensor.args[: len(tensor.args) - len(tensor.axes)] if tensor.op == Op.SCATTER else tensor.args


def _decided_by_reals(function: ArrayFunction) -> set[Tensor]:
    """The booleans and integers of the data whose nests would read real numbers."""
    found: set[Tensor] = set()
    for tensor in topological_order(function.roots):
        is_candidate = tensor.stage == Stage.BATCH and tensor.kind != "real" and has_nest(tensor)
        if is_candidate and any(arg.kind == "real" or arg in found for arg in _inlined_operands(tensor)):
            found.add(tensor)
    return found


class _Fusion:
    """Chooses the stored tensors of one function, and rewrites them."""

    def __init__(
        self, function: ArrayFunction, everything: bool, also: Container[Op] = (), given: Collection[Tensor] = ()
    ) -> None:
        self._builder, self._everything, self._also = function.builder, everything, also
        self._given, self._copies = given, {tensor: tensor for tensor in given}
        self._numbers = itertools.count(1)
        self.is_wide = functools.cache(self._find_is_wide)
        self._is_constant = functools.cache(self._find_is_constant)
        self._transposed = functools.cache(self._find_transposed)
        self._chosen: set[Tensor] = set()
        self._decided_by_reals = _decided_by_reals(function)
        runs = [] if everything else sliced_runs(function).values()
        self._sliced = {tensor for run in runs if self._stores_wide_array(run) for tensor in run}
        self._choose(function)

    def _stores_wide_array(self, run: list[Tensor]) -> bool:
        """Whether nests could not compute the run without storing an array that has more axes than its result."""
        stored = [tensor for tensor in run if not has_nest(tensor)]
        stored += [arg for t in run if t.kind == "real" for arg in t.args if arg in self._decided_by_reals]
        return any(len(tensor.axes) > len(run[-1].axes) for tensor in stored)

    def _may_fuse(self, tensor: Tensor) -> bool:
        return has_nest(tensor) and tensor not in self._sliced and tensor not in self._given

    def _choose(self, function: ArrayFunction) -> None:
        """Fills `_chosen`, going from each tensor to its operands."""
        needed = {*function.roots}  # as whole arrays
        nests: dict[Tensor, set[Tensor]] = collections.defaultdict(set)  # the stored tensors that would inline each
        repeated: set[Tensor] = set()  # those of which a nest would compute some entry more than once
        for tensor in reversed(topological_order(function.roots)):
            if not self._may_fuse(tensor):
                needed.update(tensor.args)
                continue
            is_shared = tensor in repeated or len(nests[tensor]) > 1
            is_stored = tensor in needed or tensor.op == Op.SCATTER
            is_stored |= _is_costly(tensor) and is_shared and not self.is_wide(tensor)
            if is_stored and _is_view(tensor) and not self._everything:
                needed.add(tensor.args[0])
            # Reading these again would cost more than computing them.
            if is_stored and not (tensor.op in (Op.CONST, Op.IOTA) or _is_view(tensor) or self._is_index(tensor)):
                self._chosen.add(tensor)
            readers = {tensor} if tensor in self._chosen else nests[tensor] | ({tensor} if is_stored else set())
            for slot, arg in enumerate(_inlined_operands(tensor)):
                nests[arg] |= readers
                is_source = tensor.op == Op.GATHER and slot == 0
                has_fewer_axes = len(arg.axes) < len(axes_of([tensor, *tensor.args])) and tensor.op != Op.SCATTER
                is_earlier = arg.stage < min(tensor.stage, Stage.POINTS)
                if is_source or has_fewer_axes or is_earlier or (tensor in repeated and tensor not in self._chosen):
                    repeated.add(arg)
                is_invariant = tensor.ragged_axis is not None and arg.ragged_axis is None and arg.kind == "real"
                has_ties = tensor.op in (Op.MIN, Op.SEGMENT_MIN) and bool(function.queries)
                if is_invariant or has_ties or (is_source and not is_lift(tensor)):
                    needed.add(_under_views(arg))

    def _is_index(self, tensor: Tensor) -> bool:
        """Whether it is a row's own index or sample, which a nest that walks the rows has at hand."""
        return lists_rows(tensor) or (is_lift(tensor) and lists_rows(tensor.args[0]))

    def _find_is_wide(self, tensor: Tensor) -> bool:
        if tensor.op == Op.GATHER:
            source = tensor.args[0]
            return len(source.axes) < len(tensor.axes) or (not source.ragged_axis and tensor.ragged_axis is not None)
        narrow = (arg for arg in tensor.args if len(arg.axes) == len(tensor.axes) and not self.is_wide(arg))
        return tensor.op in _ELEMENTWISE and not any(narrow)

    def _find_is_constant(self, tensor: Tensor) -> bool:
        return tensor.stage == Stage.BATCH and not reads_samples(tensor) and all(map(self._is_constant, tensor.args))

    def is_stored(self, tensor: Tensor) -> bool:
        """Whether nests read the tensor from memory."""
        return tensor in self._chosen or not self._may_fuse(tensor)

    def _gains_from_nest(self, tensor: Tensor) -> bool:
        if tensor.op in self._also and not self._is_constant(tensor):
            return True
        if not self._may_fuse(tensor) or self._is_constant(tensor):
            return False
        axis = tensor.ragged_axis
        if axis is not None and lists_rows(tensor) and not box_levels(axis):
            return False
        axes = set(axes_of([tensor, *_inlined_operands(tensor)]))
        if self._everything:
            return tensor.op != Op.RELABEL and (bool(axes) or tensor.kind == "real")
        if axis is not None and tensor.kind != "real" and axes == {axis} and len(box_levels(axis) or ()) < 2:
            return False
        return not (_is_view(tensor) or tensor.op == Op.IOTA or axes <= {self._builder.samples})

    def stored(self, tensor: Tensor) -> Tensor:
        """What computes the whole of this tensor in the fused function."""
        if tensor not in self._copies:
            self._copies[tensor] = self._rewritten(tensor)
        return self._copies[tensor]

    def _rewritten(self, tensor: Tensor) -> Tensor:
        b = self._builder
        if tensor.calls("len") and (axis := _axis_of_length(tensor)) and box_levels(axis):
            return self.stored(b.call("ops.last", row_starts(b, axis)).called(f"{axis.name}_count"))
        if not self._gains_from_nest(tensor):
            return tensor.with_args(map(self.stored, tensor.args))
        if tensor.op == Op.LOGSUMEXP and tensor.ragged_axis is not None and not tensor.dense_axes:
            return self.stored(self._in_three_nests(tensor))
        apart = self._decided_by_reals if tensor.kind == "real" or tensor.stage > Stage.BATCH else ()
        name = identifier(tensor.name or tensor.op, next(self._numbers))
        nest = Scalariser(b, tensor, lambda other: self.is_stored(other) or other in apart).nest(name)
        nest = with_layouts(nest, self._transposed)
        operands = tuple(self.stored(operand.content) for operand in nest.operands)
        return Tensor(Op.LOOPS, operands, nest, tensor.axes, tensor.kind, tensor.name, tensor.span)

    def _in_three_nests(self, logsumexp: Tensor) -> Tensor:
        """The logsumexp of each row, from its stored maximum and sum.

        In one nest a short row would wait on each of the three steps in turn, and take its logarithm in a single lane.
        """
        b, (scores,), name = self._builder, logsumexp.args, logsumexp.name or "logsumexp"
        b.span = logsumexp.span
        top = b.apply(Op.NEGATIVE, b.reduce(Op.MIN, b.apply(Op.NEGATIVE, scores), scores.dense_axes))
        shift = b.where(b.apply(Op.LESS, b.apply(Op.ABS, top), b.const(math.inf)), top, b.const(0.0))
        total = b.reduce(Op.SUM, b.apply(Op.EXP, b.apply(Op.SUBTRACT, scores, shift)), scores.dense_axes)
        self._chosen |= {shift.called(f"{name}_max"), total.called(f"{name}_sum")}
        return b.apply(Op.ADD, shift, b.apply(Op.LOG, total)).called(name)

    def _find_transposed(self, operand: Stored, place: int) -> Stored | None:
        """The operand with one axis moved to the end; None if it has an axis whose length is not known."""
        tensor, order = operand.content, [*range(place), *range(place + 1, len(operand.axes)), place]
        if any(axis.length.is_const(-1) for axis in tensor.axes):
            return None
        copy = self._builder.arrange(tensor, [tensor.axes[n] for n in order]).called(f"{operand.name}_transposed")
        return Stored("operand", f"{operand.name}_t", tuple(operand.axes[n] for n in order), "real", content=copy)


def _under_views(tensor: Tensor) -> Tensor:
    return _under_views(tensor.args[0]) if _is_view(tensor) else tensor


def _axis_of_length(tensor: Tensor) -> RaggedAxis | None:
    """The ragged axis whose length this call of `len` is."""
    axis = tensor.args[0].ragged_axis
    return axis if axis is not None and axis.length is tensor else None
