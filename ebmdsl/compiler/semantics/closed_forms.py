"""How an energy depends on its real variables: which elements each term reads, and whether it is quadratic in them, or
a norm of their distance from something else. Coefficients may read discrete variables.

An *element* is one scalar of a real variable, and a *multiple* is a coefficient. A *cone* is slope * ||x - centre||. A
*term* is a part of a rule, with an *instance* for each turn of its loops. The name "continuous" in `depends_on` stands
for the real variables.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ebmdsl.compiler.operations import SIGNS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import unchecked
from ebmdsl.compiler.semantics.expr import Expr, Stored
from ebmdsl.compiler.semantics.graph import Loop, Term

_MOST_MONOMIALS = 400


@dataclass(frozen=True)
class Monomial:
    """The sum, over the loops, of a multiple of the product of some real elements."""

    loops: tuple[Loop, ...]
    multiple: Expr
    reads: tuple[Expr, ...]  # the elements: none, one or two

    def renamed(self) -> "Monomial":
        """A copy with fresh indices, so that it can multiply itself."""
        fresh = {loop.index: loop.index.fresh() for loop in self.loops}
        change = functools.partial(ex.substitute, values={old: ex.index(new) for old, new in fresh.items()})
        loops = tuple(Loop(fresh[loop.index], change(loop.extent)) for loop in self.loops)
        return Monomial(loops, change(self.multiple), tuple(map(change, self.reads)))

    def times(self, multiple: Expr) -> "Monomial":
        """The monomial, scaled."""
        return Monomial(self.loops, ex.apply(Op.MULTIPLY, self.multiple, multiple), self.reads)


@dataclass(frozen=True)
class Part:
    """A monomial for each instance of a term, and for each value of the discrete variables in that term's scope."""

    term: Term
    monomial: Monomial
    part_of: int | None = None  # the number of the `Summand` or, in `real_reads`, of the term that it comes from


@dataclass(frozen=True)
class Form:
    """Of a quadratic energy, `parts` are the products of two elements. Of norms, each multiple is a centre."""

    parts: Sequence[Part]
    cones: tuple[tuple[float, int], ...] = ()  # for each norm, its slope and how many elements it joins
    jacobian: Sequence[Part] = ()  # the entries of a matrix J whose J'J is the Hessian, if that comes from squares
    residuals: Sequence[Part] = ()  # what each square holds at 0, if the terms are squares and nothing else


@dataclass(frozen=True)
class Summand:
    """The sum, over the loops, of a weight times some function of an affine one, such as its square."""

    loops: tuple[Loop, ...]
    weight: Expr
    affine: Expr


def closed_form(terms: Sequence[Term], variables: int) -> Form | None:
    """The energy as a quadratic or as norms, if it is one for every configuration of the discrete variables.

    `variables` is the number of real variables.
    """
    varying = [
        dataclasses.replace(term, scope=tuple(map(unchecked, term.scope)))
        for term in terms
        if term.body.depends_on("continuous")
    ]
    if not varying or any(term.totals for term in varying):
        return None
    cones = [cone for term in varying if (cone := _cone(term))]
    if len({centre.reads[0].data for centre, _ in cones}) == len(varying) == variables:
        parts = [Part(term, centre) for term, (centre, _) in zip(varying, cones, strict=True)]
        form = Form(parts, tuple(shape for _, shape in cones))
    else:
        expansions = [expanded(unchecked(term.body)) for term in varying]
        if any(found is None for found in expansions):
            return None
        pairs = zip(varying, expansions, strict=True)
        parts = [Part(term, summed_inside(m)) for term, found in pairs for m in found or () if len(m.reads) == 2]
        entries = _squared(varying)
        jacobian, residuals = ([part for part in entries if len(part.monomial.reads) == degree] for degree in (1, 0))
        is_pure = all(_squares(unchecked(term.body), allows_affine=False) is not None for term in varying)
        form = Form(parts, (), jacobian, residuals if is_pure else ())
    loops = [loop for part in parts for loop in part.monomial.loops]
    return form if parts and all(loop.extent.is_fixed for loop in loops) else None


def real_reads(terms: Sequence[Term]) -> list[Part]:
    """The real elements that each instance of each term may read. An index that the instance does not decide stands
    for its whole axis."""
    parts = []
    for number, term in enumerate(terms):
        bound = {step.index for step in term.steps if isinstance(step, Loop)}
        patterns: dict[tuple[Stored, tuple[Expr | None, ...]], None] = {}
        seen, waiting = set(), [term.body]
        while waiting:
            for read in ex.parts(waiting.pop()):
                if read.op != Op.READ or "continuous" not in read.data.uses:
                    continue
                indices = tuple(unchecked(i) if i.is_fixed and i.free <= bound else None for i in read.args)
                if read.data.role == "continuous":
                    patterns[read.data, indices] = None
                elif (read.data, indices) not in seen:
                    seen.add((read.data, indices))
                    waiting.append(ex.let_body(read))
        for array, indices in patterns:
            axes = [axis.fresh() for axis in array.axes]
            loops = tuple(Loop(axis, axis.extent) for axis, index in zip(axes, indices, strict=True) if index is None)
            read = ex.read(array, *(index or ex.index(axis) for axis, index in zip(axes, indices, strict=True)))
            parts.append(Part(dataclasses.replace(term, scope=()), Monomial(loops, ex.ONE, (read,)), number))
    return parts


def _squared(terms: Sequence[Term]) -> list[Part]:
    """The monomials inside each square. There are none unless the terms are sums of squares and of affine functions."""
    found = [_squares(unchecked(term.body)) for term in terms]
    if any(squares is None for squares in found):
        return []
    parts = []
    pairs = [(term, square) for term, squares in zip(terms, found, strict=True) for square in squares or ()]
    for number, (term, square) in enumerate(pairs):
        root = ex.apply(Op.SQRT, ex.apply(Op.MULTIPLY, ex.const(2.0), square.weight))
        parts += row_of(term, square, root, number)
    return parts


def row_of(term: Term, summand: Summand, multiple: Expr, number: int) -> list[Part]:
    """The monomials of a multiple of the summand's affine function, for each turn of its loops."""
    rows = dataclasses.replace(term, steps=(*term.steps, *summand.loops))
    monomials = map(summed_inside, expanded(summand.affine) or ())
    return [Part(rows, Monomial(m.loops, ex.apply(Op.TIMES, multiple, m.multiple), m.reads), number) for m in monomials]


def _squares(expr: Expr, allows_affine: bool = True) -> list[Summand] | None:
    """The squares in a quadratic expression; None if it has any other product of real elements, or an affine summand
    that is not allowed."""
    if all(len(part.reads) < 2 for part in expanded(expr) or ()):
        return [] if allows_affine or ex.is_const(expr, 0) else None
    if expr.op == Op.READ:
        return _squares(ex.let_body(expr), allows_affine)
    if expr.op == Op.POWER:
        return [Summand((), ex.ONE, expr.args[0])]
    varying, weight = _factors(expr)
    if len(varying) == 2 and varying[0] is varying[1]:
        return [Summand((), weight, varying[0])]
    return summands_in(expr, functools.partial(_squares, allows_affine=allows_affine))


def _factors(expr: Expr) -> tuple[list[Expr], Expr]:
    """The factors that read real variables, and the product of the others."""
    varying = [factor for factor in ex.factors(expr) if factor.depends_on("continuous")]
    return varying, ex.product([factor for factor in ex.factors(expr) if not factor.depends_on("continuous")])


def summands_in(expr: Expr, find: Callable[[Expr], list[Summand] | None]) -> list[Summand] | None:
    """What `find` finds in the operands of a linear operation, with their weights in it; None for any other."""
    op, args = expr.op, expr.args
    if op == Op.MULTIPLY and len((split := _factors(expr))[0]) == 1:
        operands = [(split[0][0], split[1])]
    elif op == Op.DIVIDE and not args[1].depends_on("continuous"):
        operands = [(args[0], ex.apply(Op.DIVIDE, ex.ONE, args[1]))]
    elif op == Op.IF and not args[0].depends_on("continuous"):
        operands = [(args[1], args[0]), (args[2], ex.apply(Op.LOGICAL_NOT, args[0]))]
    elif op == Op.SUM and args[0].is_fixed and not ex.feature_factor(expr):
        operands = [(args[1], ex.ONE)]
    elif signs := SIGNS.get(op):
        operands = [(arg, ex.const(sign)) for arg, sign in zip(args, signs, strict=True)]
    else:
        return None
    loops, found = (Loop(expr.data, args[0]),) if op == Op.SUM else (), []
    for operand, weight in operands:
        if (inner := find(operand)) is None:
            return None
        found += [Summand(loops + s.loops, ex.apply(Op.TIMES, weight, s.weight), s.affine) for s in inner]
    return found


@functools.lru_cache(maxsize=256)
def expanded(expr: Expr) -> tuple[Monomial, ...] | None:
    """The monomials of a polynomial of degree 2 or less in the real variables; None for any other expression."""
    op, args = expr.op, expr.args
    if not expr.depends_on("continuous"):
        return () if ex.is_const(expr, 0) else (Monomial((), expr, ()),)
    # The operands that must not vary with the real variables: indices, divisors, exponents, conditions, lengths.
    controls = {Op.READ: args, Op.DIVIDE: args[1:], Op.POWER: args[1:], Op.IF: args[:1], Op.SUM: args[:1]}.get(op, ())
    if not all(arg.is_fixed if op == Op.READ else not arg.depends_on("continuous") for arg in controls):
        return None
    if op == Op.READ:
        return expanded(ex.let_body(expr)) if expr.data.role == "let" else (Monomial((), ex.const(1.0), (expr,)),)
    if op == Op.POWER and ex.is_const(args[1], 2):
        op, args, controls = Op.MULTIPLY, (args[0], args[0]), ()
    if op not in (Op.ADD, Op.SUBTRACT, Op.NEGATIVE, Op.MULTIPLY, Op.DIVIDE, Op.IF, Op.SUM):
        return None
    operands = args[:1] if op == Op.DIVIDE else args[len(controls) :]
    found = [monomials for arg in operands if (monomials := expanded(arg)) is not None]
    if len(found) + len(controls) < len(args):
        return None
    parts = _combined(expr, op, found[0], found[-1])
    return parts if len(parts) <= _MOST_MONOMIALS and all(len(part.reads) <= 2 for part in parts) else None


def _combined(expr: Expr, op: Op, first: Sequence[Monomial], last: Sequence[Monomial]) -> tuple[Monomial, ...]:
    """The monomials of `op`, given those of its first and its last operand."""
    if op == Op.MULTIPLY:
        pairs = itertools.product(first, map(Monomial.renamed, last))
        return tuple(Monomial(a.loops + b.loops, a.times(b.multiple).multiple, a.reads + b.reads) for a, b in pairs)
    if op == Op.DIVIDE:
        return tuple(part.times(ex.apply(Op.DIVIDE, ex.ONE, expr.args[1])) for part in first)
    if op == Op.SUM:
        return tuple(Monomial((Loop(expr.data, expr.args[0]), *p.loops), p.multiple, p.reads).renamed() for p in first)
    if op == Op.IF:
        guards = ((first, expr.args[0]), (last, ex.apply(Op.LOGICAL_NOT, expr.args[0])))
        return tuple(
            Monomial(p.loops, ex.choose(test, p.multiple, ex.ZERO), p.reads) for branch, test in guards for p in branch
        )
    negated = tuple(part.times(ex.const(-1.0)) for part in last)
    return {Op.ADD: (*first, *last), Op.SUBTRACT: (*first, *negated), Op.NEGATIVE: negated}[op]


def summed_inside(part: Monomial) -> Monomial:
    """The same monomial, in which a loop that indexes none of its elements has become a sum in the coefficient."""
    loops, multiple = list[Loop](), ex.cast(part.multiple, "real")
    for loop in reversed(part.loops):
        if any(loop.index in expr.free for expr in (*part.reads, *(later.extent for later in loops))):
            loops.insert(0, loop)
        else:
            multiple = ex.reduce(Op.SUM, loop.index, multiple, loop.extent)
    return Monomial(tuple(loops), multiple, part.reads)


def _cone(term: Term) -> tuple[Monomial, tuple[float, int]] | None:
    """The centre, slope and size, if the term is a positive multiple of a norm that covers a variable once."""
    # `loops` are the sums outside the norm, and `joined` those under its square root.
    body, slope, loops, joined = term.body, 1.0, list[Loop](), list[Loop]()
    while body.op in (Op.SUM, Op.MULTIPLY, Op.DIVIDE):
        if body.op == Op.SUM:
            loops, body = [*loops, Loop(body.data, body.args[0])], body.args[1]
            continue
        other, number = body.args if body.args[1].op == Op.CONST or body.op == Op.DIVIDE else body.args[::-1]
        if number.op != Op.CONST or not 0 < number.data < math.inf:
            return None
        body, slope = other, slope * number.data ** (1 if body.op == Op.MULTIPLY else -1)
    if body.op == Op.SQRT:
        body = body.args[0]
        while body.op == Op.SUM and body.args[0].op == Op.CONST and body.args[0].data:
            joined, body = [*joined, Loop(body.data, body.args[0])], body.args[1]
        if body.op != Op.POWER or not ex.is_const(body.args[1], 2):
            return None
    elif body.op != Op.ABS:
        return None
    if (gap := body.args[0]).op != Op.SUBTRACT or not all(isinstance(step, Loop) for step in term.steps):
        return None
    read, centre = gap.args[::-1] if gap.args[1].depends_on("continuous") else gap.args
    if read.op != Op.READ or read.data.role != "continuous" or centre.depends_on("continuous"):
        return None
    every = [step for step in (*term.steps, *loops, *joined) if isinstance(step, Loop) and step.extent is not ex.ONE]
    axes = [
        (arg, axis.extent) for arg, axis in zip(read.args, read.data.axes, strict=True) if axis.extent is not ex.ONE
    ]
    if axes != [(ex.index(loop.index), loop.extent) for loop in every]:
        return None
    size = math.prod(loop.extent.data for loop in joined)
    return Monomial((*loops, *joined), unchecked(centre), (read,)), (slope, size)
