"""Finding that an energy is quadratic in its real variables, or a norm of their distance from something else."""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ebmdsl.semantics import expr as ex
from ebmdsl.semantics.affine import unchecked
from ebmdsl.semantics.expr import Expr
from ebmdsl.semantics.graph import Loop, Term

_MOST_MONOMIALS = 400


@dataclass(frozen=True)
class Monomial:
    """The sum, over the loops, of a multiple of the product of some real elements."""

    loops: tuple[Loop, ...]
    multiple: Expr
    reads: tuple[Expr, ...]

    def renamed(self) -> "Monomial":
        """With indices of its own, so that it can multiply itself."""
        fresh = {loop.index: loop.index.fresh() for loop in self.loops}
        change = functools.partial(ex.substitute, values={old: ex.index(new) for old, new in fresh.items()})
        loops = tuple(Loop(fresh[loop.index], change(loop.extent)) for loop in self.loops)
        return Monomial(loops, change(self.multiple), tuple(map(change, self.reads)))

    def times(self, multiple: Expr) -> "Monomial":
        return Monomial(self.loops, ex.apply("multiply", self.multiple, multiple), self.reads)


@dataclass(frozen=True)
class Form:
    """Of a quadratic energy, `parts` are the products of two elements. Of norms, each multiple is a centre."""

    parts: Sequence[tuple[Term, Monomial]]
    cones: tuple[tuple[float, int], ...] = ()  # for each norm, its slope and how many elements it joins


def closed_form(terms: Sequence[Term], variables: int) -> Form | None:
    """`variables` counts the real ones."""
    own = [term for term in terms if term.body.depends_on("continuous")]
    if not own or any(term.scope or term.totals for term in own):
        return None
    cones = [cone for term in own if (cone := _cone(term))]
    if len({part.reads[0].data for part, _ in cones}) == len(own) == variables:
        return Form([(term, part) for term, (part, _) in zip(own, cones, strict=True)], tuple(c for _, c in cones))
    expansions = [_expanded(unchecked(term.body)) for term in own]
    if any(found is None for found in expansions):
        return None
    pairs = zip(own, expansions, strict=True)
    parts = [(term, _summed_inside(part)) for term, found in pairs for part in found or () if len(part.reads) == 2]
    return Form(parts) if parts else None


@functools.lru_cache(maxsize=256)
def _expanded(expr: Expr) -> tuple[Monomial, ...] | None:
    """None unless it is a polynomial of degree 2 or less."""
    op, args = expr.op, expr.args
    if not expr.depends_on("continuous"):
        return () if ex.is_const(expr, 0) else (Monomial((), expr, ()),)
    steering = {"read": args, "divide": args[1:], "power": args[1:], "if": args[:1], "sum": args[:1]}.get(op, ())
    if not all(arg.is_fixed if op == "read" else not arg.depends_on("continuous") for arg in steering):
        return None
    if op == "read":
        return _expanded(ex.let_body(expr)) if expr.data.role == "let" else (Monomial((), ex.const(1.0), (expr,)),)
    if op == "power" and ex.is_const(args[1], 2):
        op, args, steering = "multiply", (args[0], args[0]), ()
    if op not in ("add", "subtract", "negative", "multiply", "divide", "if", "sum"):
        return None
    found = [
        own for arg in (args[:1] if op == "divide" else args[len(steering) :]) if (own := _expanded(arg)) is not None
    ]
    if len(found) + len(steering) < len(args):
        return None
    parts = _combined(expr, op, found[0], found[-1])
    return parts if len(parts) <= _MOST_MONOMIALS and all(len(part.reads) <= 2 for part in parts) else None


def _combined(expr: Expr, op: str, first: Sequence[Monomial], last: Sequence[Monomial]) -> tuple[Monomial, ...]:
    if op == "multiply":
        pairs = itertools.product(first, map(Monomial.renamed, last))
        return tuple(Monomial(a.loops + b.loops, a.times(b.multiple).multiple, a.reads + b.reads) for a, b in pairs)
    if op == "divide":
        return tuple(part.times(ex.apply("divide", ex.ONE, expr.args[1])) for part in first)
    if op == "sum":
        return tuple(Monomial((Loop(expr.data, expr.args[0]), *p.loops), p.multiple, p.reads).renamed() for p in first)
    if op == "if":
        guards = ((first, expr.args[0]), (last, ex.apply("logical_not", expr.args[0])))
        return tuple(
            Monomial(p.loops, ex.choose(test, p.multiple, ex.ZERO), p.reads) for own, test in guards for p in own
        )
    negated = tuple(part.times(ex.const(-1.0)) for part in last)
    return {"add": (*first, *last), "subtract": (*first, *negated), "negative": negated}[op]


def _summed_inside(part: Monomial) -> Monomial:
    """A loop that moves neither element is a sum within the multiple."""
    loops, multiple = list[Loop](), ex.cast(part.multiple, "real")
    for loop in reversed(part.loops):
        if any(loop.index in own.free for own in (*part.reads, *(later.extent for later in loops))):
            loops.insert(0, loop)
        else:
            multiple = ex.reduce("sum", loop.index, multiple, loop.extent)
    return Monomial(tuple(loops), multiple, part.reads)


def _cone(term: Term) -> tuple[Monomial, tuple[float, int]] | None:
    """The centre, slope and size, if the term is a positive multiple of a norm that covers a variable once."""
    body, slope, loops, joined = term.body, 1.0, list[Loop](), list[Loop]()
    while body.op in ("sum", "multiply", "divide"):
        if body.op == "sum":
            loops, body = [*loops, Loop(body.data, body.args[0])], body.args[1]
            continue
        other, number = body.args if body.args[1].op == "const" or body.op == "divide" else body.args[::-1]
        if number.op != "const" or not 0 < number.data < math.inf:
            return None
        body, slope = other, slope * number.data ** (1 if body.op == "multiply" else -1)
    if body.op == "sqrt":
        body = body.args[0]
        while body.op == "sum" and body.args[0].op == "const" and body.args[0].data:
            joined, body = [*joined, Loop(body.data, body.args[0])], body.args[1]
        if body.op != "power" or not ex.is_const(body.args[1], 2):
            return None
    elif body.op != "abs":
        return None
    if (gap := body.args[0]).op != "subtract" or not all(isinstance(step, Loop) for step in term.steps):
        return None
    read, centre = gap.args[::-1] if gap.args[1].depends_on("continuous") else gap.args
    if read.op != "read" or read.data.role != "continuous" or centre.depends_on("continuous"):
        return None
    every = [step for step in (*term.steps, *loops, *joined) if isinstance(step, Loop) and step.extent is not ex.ONE]
    axes = [
        (arg, axis.extent) for arg, axis in zip(read.args, read.data.axes, strict=True) if axis.extent is not ex.ONE
    ]
    if axes != [(ex.index(loop.index), loop.extent) for loop in every]:
        return None
    return Monomial((*loops, *joined), unchecked(centre), (read,)), (
        slope,
        math.prod(loop.extent.data for loop in joined),
    )
