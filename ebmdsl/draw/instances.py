"""Every instance of a term in one sample, with the elements of the variables and inputs that it reads.

A *term* is a part of a `factor` or `forbid` statement (a *rule*) that has one scope, and an *instance* is one iteration
of its loops. A *field* is an input, a set of features, an output or a latent. A term's `totals` are its long sums of
integers, whose summands are terms too.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.codegen.module import load_function
from ebmdsl.compiler.driver import function_source
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.builder import Builder
from ebmdsl.compiler.ir.lower import Lowering
from ebmdsl.compiler.ir.tensor import RaggedAxis, Tensor
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import Loop, Term
from ebmdsl.data.batch import Batch
from ebmdsl.draw.reads import is_field

_MAX_WINDOW = 32  # the most places of a sliding window that are listed one by one


@dataclass(frozen=True)
class Read:
    """One read of a field in a term, with its indices in each instance."""

    name: str
    instances: Array  # the numbers of the instances that make this read
    # By axis, the index in each of `instances`; None for a whole axis or a variable index.
    indices: Sequence[Array | None]


@dataclass(frozen=True)
class Listing:
    """A term's instances, in the order of its table, and their reads."""

    term: Term
    loops: Array  # [instances, the rule's loops]: the value of each loop's index
    reads: Sequence[Read]
    indices: Mapping[Index, Array]  # the value in each instance of every loop of the term, which may have more


def _bound(term: Term) -> set[Index]:
    """The indices of the term's loops."""
    return {step.index for step in term.steps if isinstance(step, Loop)}


def _shifted(index: Expr, offsets: Mapping[Index, int]) -> Expr | None:
    """An index at these offsets, without its checks of range; None unless it only adds and multiplies them."""
    if index.free.isdisjoint(offsets):
        return index
    if index.op == Op.INDEX:
        return ex.const(offsets[index.data])
    if index.op == Op.WITHIN:
        return _shifted(index.args[0], offsets)
    if index.op not in (Op.ADD, Op.SUBTRACT, Op.MULTIPLY):
        return None
    left, right = (_shifted(arg, offsets) for arg in index.args)
    return None if left is None or right is None else ex.apply(index.op, left, right)


def _places(read: Expr, guard: Expr, bound: set[Index]) -> Iterator[tuple[Expr, list[Expr | None]]]:
    """A read's guard and indices, once for each place of a sliding window on an input, such as x[t + k] for k in 3."""
    sliding = [
        axis
        for axis, arg in enumerate(read.args)
        if read.data.role == "input" and arg.is_fixed and arg.free & bound and arg.free - bound
    ]
    taps = list({tap for axis in sliding for tap in read.args[axis].free - bound})
    size = math.prod(tap.extent.data if tap.extent.op == Op.CONST else math.inf for tap in taps)
    if len(sliding) > 1 or not size <= _MAX_WINDOW:  # a grid draws only each site's own input
        sliding, taps = [], []
    for offsets in itertools.product(*(range(tap.extent.data) for tap in taps)):
        indices, tests = [arg if arg.is_fixed and arg.free <= bound else None for arg in read.args], [guard]
        for axis in sliding:
            indices[axis] = index = _shifted(read.args[axis], dict(zip(taps, offsets, strict=True)))
            if index is not None:
                length = read.data.axes[axis].extent
                tests += [ex.apply(Op.LESS_EQUAL, ex.ZERO, index), ex.apply(Op.LESS, index, length)]
        yield ex.all_of(tests), indices


def guarded_reads(term: Term) -> Iterator[tuple[Expr, Expr, list[Expr | None]]]:
    """Each read of a field, with the condition that guards it and its indices; None for one that no instance fixes."""
    bound, seen, waiting = _bound(term), set(), [(term.body, ex.TRUE)]
    while waiting:
        if (item := waiting.pop()) in seen:
            continue
        seen.add(item)
        part, guard = item
        if is_field(part):
            yield from ((part, *place) for place in _places(part, guard, bound))
        if part.op == Op.READ and part.data.role == "let":
            waiting.append((ex.let_body(part), guard))
        elif part.op == Op.VARIABLE:  # an input that says which element is read shows in the edges themselves
            continue
        elif part.op == Op.IF and guard is ex.TRUE and part.args[0].is_fixed and part.args[0].free <= bound:
            test, then, otherwise = part.args
            waiting += [(otherwise, ex.apply(Op.LOGICAL_NOT, test)), (then, test), (test, guard)]
        else:
            waiting += [(arg, guard) for arg in reversed(part.args)]


def listing(term: Term, batch: Batch) -> Listing:
    """List a term's instances by generating and running index code, as inference does, so that both agree."""
    lowering, results = Lowering(), list[Tensor]()
    b, total_reads = lowering.builder, {total.read for total in term.totals}
    wanted: list[tuple[str, list[bool]]] = []  # for each read, the field's name and which indices each instance fixes
    indices_bound = list(dict.fromkeys([*term.rule.loops, *_bound(term)]))
    outer: RaggedAxis | None = None  # the axis of the term's own instances
    for part in (term, *(summand for total in term.totals for summand in total.summands)):
        context = lowering.instances(part.steps, part.rule.name, part.rule.span)
        assert context.ragged_axis is not None
        if outer is None:
            outer = context.ragged_axis
            columns = [b.iota(outer), *(lowering.lower(ex.index(axis), context) for axis in indices_bound)]
            results += [b.spread(column, [outer]) for column in columns]
        for read, guard, indices in guarded_reads(part):
            if read not in total_reads:
                exprs = [ex.cast(guard, "int"), *(index for index in indices if index is not None)]
                columns = [b.iota(outer), *(lowering.lower(expr, context) for expr in exprs)]
                results += [b.spread(column, [context.ragged_axis]) for column in columns]
                wanted.append((read.data.name, [index is not None for index in indices]))
    arrays = iter(evaluated(b, results, batch))
    values = np.column_stack([next(arrays) for _ in range(1 + len(indices_bound))])[:, 1:]
    reads = []
    for name, are_fixed in wanted:
        instances, is_made = next(arrays), next(arrays) != 0
        reads.append(
            Read(name, instances[is_made], [next(arrays)[is_made] if is_fixed else None for is_fixed in are_fixed])
        )
    return Listing(term, values[:, : len(term.rule.loops)], reads, dict(zip(indices_bound, values.T, strict=True)))


def evaluated(builder: Builder, tensors: Sequence[Tensor], batch: Batch) -> list[Array]:
    """The values of tensors that the batch alone decides, from code that is generated for them."""
    source = function_source("evaluated", "For a diagram.", ArrayFunction(builder, tensors))
    return list(map(np.asarray, load_function(source, "evaluated")(batch)[0]))
