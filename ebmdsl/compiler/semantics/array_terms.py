"""Writing a term as one whole array, with an axis for each loop, so that its instances need not be listed.

A *term* is the part of a rule that reads one tuple of variables, its *scope*; it has an *instance* for each turn of its
loops that meets its conditions. `for i in L, j in i: J[i, j] * s[i] * s[j]` becomes the matrix J under the mask j < i,
times a table over the two labels. An expression is *static* if loop indices and constants alone decide it.

A term is *sized* if a size shapes one of its variables. Sizes then count as static too, so the array is a matrix only
among samples of equal sizes.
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
_STATIC_OPERATIONS = {Op.CONST, Op.SIZE, Op.INDEX, Op.READ, Op.IF, Op.WITHIN, Op.TO_INT, Op.TO_REAL, *ex.ELEMENTWISE}


@dataclass(frozen=True)
class ArrayTerm:
    """A term of at most two variables. Where `mask` holds, its energy is `body`, times `label_factor` if it has one."""

    term: Term
    scope: tuple[Expr, ...]
    loops: Mapping[Index, Expr]  # those that pick the elements, with their extents; `body` sums over any others
    mask: Sequence[Expr]  # static conditions, each of which guards the reads of the later ones
    body: Expr
    label_factor: Expr | None  # a function of the two labels alone; `body` then reads no variable
    is_masked_by_data: bool  # so fewer instances may exist than `mask` leaves

    @property
    def is_sized(self) -> bool:
        """Whether a size shapes one of its variables."""
        return _is_sized(self.scope)

    def lengths(self, size: int) -> dict[Index, int]:
        """Those of the loops, where every size has this value."""
        return {index: max(int(_evaluated(extent, {}, size)), 1) for index, extent in self.loops.items()}

    def instances(self, size: int) -> int:
        """How many turns of the loops the mask leaves, where every size has this value."""
        mask = _evaluated(ex.all_of(list(self.mask)), lengths := self.lengths(size), size)
        return int(np.count_nonzero(mask)) * (math.prod(lengths.values()) // mask.size)

    def elements_read(self, slot: int, size: int) -> int:
        """How many elements the read in this slot of the scope runs over, at most."""
        return math.prod(length for index, length in self.lengths(size).items() if index in self.scope[slot].free)


def array_term(term: Term) -> ArrayTerm | None:
    """The term as an array; None unless static expressions decide which elements it reads, and it reads nothing sparse.

    A sized term must join two variables, since a list of its instances is otherwise no longer than its array.
    """
    positions, is_sized = [position for read in term.scope for position in read.args], _is_sized(term.scope)
    is_static = functools.partial(_is_static, with_sizes=is_sized)
    if len(term.scope) > 2 or term.totals or not term.has_fixed_scope or not all(map(is_static, positions)):
        return None
    if is_sized and len(term.scope) < 2:
        return None
    if any(map(_is_sparse, ex.parts(term.body, into_lets=True))):
        return None
    picking = frozenset[Index]().union(*(position.free for position in positions))
    lengths: dict[Index, int] = {}
    extents: dict[Index, Expr] = {}  # for each loop, one that covers it and that no other loop changes
    conditions: list[Expr] = []
    for step in term.steps:
        if not isinstance(step, Loop):
            conditions.append(ex.cast(step, "bool"))
        elif _is_static(step.extent) and step.extent.free <= lengths.keys():
            lengths[step.index] = _length(step, lengths, term.scope)
            extents[step.index] = ex.const(lengths[step.index])
            conditions += [ex.apply(Op.LESS, ex.index(step.index), step.extent)] if step.extent.free else []
        elif is_static(step.extent) and (covering := _covering(step.extent, extents)):
            extents[step.index] = covering
            conditions += [ex.apply(Op.LESS, ex.index(step.index), step.extent)] if step.extent.free else []
        elif step.index not in picking and step.extent.op == Op.SIZE:
            extents[step.index] = step.extent
        else:
            return None
    loops = {index: extent for index, extent in extents.items() if index in picking}
    if not all(lengths.values()) or math.prod(lengths.get(index, 1) for index in loops) > _MOST_ENTRIES:
        return None
    mask = [condition for condition in conditions if is_static(condition) and condition.free <= picking]
    inner = [condition for condition in conditions if condition not in mask]
    body, label_factor = _without_label_factor(term.body) if len(term.scope) == 2 else (term.body, None)
    order = _storage_order(body, list(loops))
    body = ex.choose(ex.all_of(inner), body, ex.const(0.0))
    for index in reversed([index for index in extents if index not in picking]):
        body = ex.reduce(Op.SUM, index, body, extents[index])
    scope = tuple(sorted(term.scope, key=lambda read: min(map(order.index, read.free), default=-1)))
    return ArrayTerm(term, scope, {index: loops[index] for index in order}, mask, body, label_factor, bool(inner))


def _is_sized(scope: Sequence[Expr]) -> bool:
    return any(axis.extent.op != Op.CONST for read in scope for axis in read.data.axes)


def _covering(extent: Expr, outer: Mapping[Index, Expr]) -> Expr | None:
    """An extent that is at least this one and reads no loop, if this one reads none or is as in `j in i + 1`."""
    if not extent.free:
        return extent
    for index in extent.free & outer.keys():
        if extent in (ex.index(index), ex.apply(Op.ADD, ex.index(index), ex.const(1))):
            return outer[index]
    return None


def _is_static(expr: Expr, with_sizes: bool = False) -> bool:
    return expr.uses <= ({"check", "size"} if with_sizes else {"check"}) and all(
        part.op in _STATIC_OPERATIONS and part.kind != "text" and (part.op != Op.READ or part.data.role != "let")
        for part in ex.parts(expr)
    )


def _is_sparse(part: Expr) -> bool:
    return part.op == Op.READ and (part.data.role in ("features", "presence") or part.data.is_sparse_parameter)


def _evaluated(expr: Expr, lengths: Mapping[Index, int], size: int = 0) -> Array:
    """A static expression at every turn of the loops, with an axis for each, where every size is `size`.

    A read out of range gives any entry.
    """
    grids = dict(zip(lengths, np.ix_(*map(np.arange, lengths.values())), strict=True))

    @functools.cache
    def value(part: Expr) -> Array:
        args = list(map(value, part.args))
        match part.op:
            case Op.CONST:
                return np.asarray(part.data)
            case Op.SIZE:
                return np.asarray(size)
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
