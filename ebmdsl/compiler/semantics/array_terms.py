"""Writing a term as one whole array, with an axis for each loop, so that its instances need not be listed.

A *term* is the part of a rule that reads one tuple of variables, its *scope*; it has an *instance* for each turn of its
loops that meets its conditions. `for i in L, j in i: J[i, j] * s[i] * s[j]` becomes the matrix J under the mask j < i,
times a table over the two labels. An expression is *static* if loop indices and constants alone decide it.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import Loop, Term

_MOST_ENTRIES = 1 << 28  # of the loops together
_STATIC_OPERATIONS = {Op.CONST, Op.INDEX, Op.READ, Op.IF, Op.WITHIN, Op.TO_INT, Op.TO_REAL, *ex.ELEMENTWISE}


@dataclass(frozen=True)
class ArrayTerm:
    """A term of at most two variables. Where `mask` holds, its energy is `body`, times `label_factor` if it has one."""

    term: Term
    scope: tuple[Expr, ...]
    loops: Mapping[Index, int]  # those that pick the elements, with their lengths; `body` sums over any others
    mask: Sequence[Expr]  # static conditions, each of which guards the reads of the later ones
    body: Expr
    label_factor: Expr | None  # a function of the two labels alone; `body` then reads no variable
    is_masked_by_data: bool  # so fewer instances may exist than `mask` leaves

    @functools.cached_property
    def instances(self) -> int:
        """How many turns of the loops the mask leaves."""
        mask = _evaluated(ex.all_of(list(self.mask)), self.loops)
        return int(np.count_nonzero(mask)) * (math.prod(self.loops.values()) // mask.size)

    def elements_read(self, slot: int) -> int:
        """How many elements the read in this slot of the scope runs over, at most."""
        return math.prod(length for index, length in self.loops.items() if index in self.scope[slot].free)


def array_term(term: Term) -> ArrayTerm | None:
    """The term as an array; None unless constants decide which elements it reads, and it reads nothing sparse."""
    positions = [position for read in term.scope for position in read.args]
    if len(term.scope) > 2 or term.totals or not term.has_fixed_scope or not all(map(_is_static, positions)):
        return None
    if any(map(_is_sparse, ex.parts(term.body, into_lets=True))):
        return None
    picking = frozenset[Index]().union(*(position.free for position in positions))
    lengths: dict[Index, int] = {}
    extents: dict[Index, Expr] = {}  # of the loops that are summed
    conditions: list[Expr] = []
    for step in term.steps:
        if not isinstance(step, Loop):
            conditions.append(ex.cast(step, "bool"))
        elif _is_static(step.extent) and step.extent.free <= lengths.keys():
            lengths[step.index] = _length(step, lengths, term.scope)
            extents[step.index] = ex.const(lengths[step.index])
            conditions += [ex.apply(Op.LESS, ex.index(step.index), step.extent)] if step.extent.free else []
        elif step.index not in picking and step.extent.op == Op.SIZE:
            extents[step.index] = step.extent
        else:
            return None
    loops = {index: length for index, length in lengths.items() if index in picking}
    if not all(lengths.values()) or math.prod(loops.values()) > _MOST_ENTRIES:
        return None
    mask = [condition for condition in conditions if _is_static(condition) and condition.free <= picking]
    inner = [condition for condition in conditions if condition not in mask]
    body, label_factor = _without_label_factor(term.body) if len(term.scope) == 2 else (term.body, None)
    order = _storage_order(body, list(loops))
    body = ex.choose(ex.all_of(inner), body, ex.const(0.0))
    for index in reversed([index for index in extents if index not in picking]):
        body = ex.reduce(Op.SUM, index, body, extents[index])
    scope = tuple(sorted(term.scope, key=lambda read: min(map(order.index, read.free), default=-1)))
    return ArrayTerm(term, scope, {index: loops[index] for index in order}, mask, body, label_factor, bool(inner))


def _is_static(expr: Expr) -> bool:
    return expr.uses <= {"check"} and all(
        part.op in _STATIC_OPERATIONS and part.kind != "text" and (part.op != Op.READ or part.data.role != "let")
        for part in ex.parts(expr)
    )


def _is_sparse(part: Expr) -> bool:
    return part.op == Op.READ and (part.data.role in ("features", "presence") or part.data.is_sparse_parameter)


def _evaluated(expr: Expr, lengths: Mapping[Index, int]) -> Array:
    """A static expression at every turn of the loops, with an axis for each. A read out of range gives any entry."""
    grids = dict(zip(lengths, np.ix_(*map(np.arange, lengths.values())), strict=True))

    @functools.cache
    def value(part: Expr) -> Array:
        args = list(map(value, part.args))
        match part.op:
            case Op.CONST:
                return np.asarray(part.data)
            case Op.INDEX:
                return np.asarray(grids[part.data])
            case Op.READ:
                content = part.data.content
                return np.asarray(
                    content[tuple(np.clip(i, 0, n - 1) for i, n in zip(args, content.shape, strict=True))]
                )
            case Op.IF:
                return np.asarray(np.where(args[0], args[1], args[2]))
            case Op.WITHIN:
                return args[0]
            case Op.TO_INT | Op.TO_REAL:
                return args[0].astype(np.int64 if part.op == Op.TO_INT else np.float64)
        return np.asarray(ex.ELEMENTWISE[part.op](*args))

    with np.errstate(all="ignore"):
        return value(expr)


def _length(loop: Loop, outer: Mapping[Index, int], scope: Sequence[Expr]) -> int:
    """A constant length that covers the loop. One that varies gets that of a variable's axis, to save a gather."""
    longest = max(int(_evaluated(loop.extent, outer).max(initial=0)), 0)
    if not loop.extent.free:
        return longest
    pairs = (pair for read in scope for pair in zip(read.args, read.data.axes, strict=True))
    axes = [axis.extent for position, axis in pairs if position.free == {loop.index} and axis.extent.op == Op.CONST]
    return max([longest, *(extent.data for extent in axes)])


def _without_label_factor(body: Expr) -> tuple[Expr, Expr | None]:
    """The body as a weight that reads no variable, times a fixed function of the labels; or else the body and None."""
    weights, of_labels = [], []
    for factor in _factors(body):
        anonymous = ex.rewrite(factor, lambda part: ex.node(Op.QUERY, "int") if part.op == Op.VARIABLE else None)
        if not anonymous.free and anonymous.uses <= {"query", "vocabulary"}:
            of_labels.append(factor)
        elif factor.depends_on("variable"):
            return body, None
        else:
            weights.append(factor)
    return ex.cast(ex.product(weights), "real"), ex.cast(ex.product(of_labels), "real")


def _factors(expr: Expr) -> list[Expr]:
    """Real factors whose product is the expression, split only as far as they read variables."""
    args = expr.args
    if expr.op == Op.NEGATIVE:
        return [ex.const(-1.0), *_factors(args[0])]
    if expr.depends_on("variable"):
        if expr.op in (Op.MULTIPLY, Op.TO_REAL):
            return [factor for arg in args for factor in _factors(arg)]
        if expr.op == Op.DIVIDE and not args[1].depends_on("variable"):
            return [*_factors(args[0]), ex.apply(Op.DIVIDE, ex.ONE, args[1])]
        if expr.op == Op.IF and ex.is_const(args[2], 0) and args[1].op == Op.READ and not args[1].depends_on("check"):
            return [ex.cast(args[0], "real"), *_factors(args[1])] if args[1].data.role == "param" else [expr]
    return [ex.cast(expr, "real")]


def _storage_order(body: Expr, loops: list[Index]) -> list[Index]:
    """The loops in the order of the axes of an array that reads them all, so that it need not be transposed."""
    for read in (part for part in ex.parts(body) if part.op == Op.READ):
        found = [index for position in read.args if position.is_fixed for index in loops if index in position.free]
        if len(order := list(dict.fromkeys(found))) == len(loops):
            return order
    return loops
