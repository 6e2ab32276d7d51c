"""Recognising a stencil: a term whose loops are a box, and whose variables are read at affine indices.

`s[i, j] != s[i + 1, j]` on a grid is one, in whatever order its loops come. Its instances follow from a few numbers,
so generated code need not list them; see inference/stencils.py.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics import overflow
from ebmdsl.compiler.semantics.affine import linear, range_conditions
from ebmdsl.compiler.semantics.boxes import Range, box_of
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Loop, Step, Term
from ebmdsl.compiler.semantics.terms import can_hold, element_key, written_out

# Limits on splitting a term: the turns of its loops over offsets, and its parts, each of which gets code of its own.
_MOST_TURNS, _MOST_PARTS = 125, 26


@dataclass(frozen=True)
class Stencil:
    """A term's instances, in expressions of sizes and constants."""

    extents: Sequence[Expr]  # of each loop; negative for one with no turn
    # For each read of a variable: that read in the first instance; then, for each loop, one whose indices are the steps
    # that they take in a turn of it.
    reads: Sequence[Sequence[Expr]]


def split_into_stencils(term: Term) -> list[Term]:
    """Parts of the term that are all stencils, if it has such parts; otherwise just the term.

    A term that runs over a neighbourhood in short loops, as `d` does in `for i in H, d in 3: s[i] != s[i + d + 1]`, has
    a part for each offset. One with an index that wraps round, such as `(i + 1) % H`, has parts that do and do not.
    """
    if term.totals or not term.is_structural:
        return [term]
    parts: list[Term] = []
    for part in (part for at_offset in _by_offset(term) for part in _by_wrap(at_offset)):
        if (
            len(parts) == _MOST_PARTS
            or len(set(map(element_key, part.scope))) < len(part.scope)
            or not stencil_of(part)
        ):
            return [term]
        parts.append(part)
    return parts or [term]


def _by_offset(term: Term) -> Iterator[Term]:
    loops = [step for step in term.steps if isinstance(step, Loop)]
    short = [loop for loop in loops if _runs_over_offsets(loop, loops, term)]
    if not short or math.prod(loop.extent.data for loop in short) > _MOST_TURNS:
        yield term
        return
    for steps, values in written_out(term.steps, short):
        scope = tuple(ex.substitute(read, values) for read in term.scope)
        yield Term(term.rule, tuple(steps), scope, ex.substitute(term.body, values))


def _by_wrap(term: Term) -> Iterator[Term]:
    """Replaces each remainder in the scope's indices whose quotient can only be -1, 0 or 1, with a part for each."""
    remainders = (part for read in term.scope for part in ex.parts(read) if part.op == Op.MOD and part.free)
    remainder = next(remainders, None)
    if remainder is None or len(term.scope) < 2 or not (cases := _cases_of(remainder, term.steps)):
        yield term
        return
    for conditions, value in cases:

        def replaced(expr: Expr, value: Expr = value) -> Expr:
            return ex.rewrite(expr, {remainder: value}.get)

        steps = (*(step if isinstance(step, Loop) else replaced(step) for step in term.steps), *conditions)
        yield from _by_wrap(Term(term.rule, steps, tuple(map(replaced, term.scope)), replaced(term.body)))


def _cases_of(remainder: Expr, steps: Sequence[Step]) -> list[tuple[list[Expr], Expr]]:
    """The conditions for each possible quotient, with the remainder's value there; none if it may be beyond -1 to 1."""
    position, length = remainder.args
    if remainder.kind != "int" or overflow.has_checks(position) or overflow.has_checks(length):
        return []
    raised, lowered = ex.apply(Op.ADD, position, length), ex.apply(Op.SUBTRACT, position, length)
    beyond = [ex.apply(Op.LESS, raised, ex.ZERO), ex.apply(Op.LESS_EQUAL, length, lowered)]
    if any(can_hold([*steps, condition]) for condition in beyond):
        return []
    cases = [(range_conditions(value, length), value) for value in (position, lowered, raised)]
    return [case for case in cases if can_hold([*steps, *case[0]])]


def _runs_over_offsets(loop: Loop, loops: Sequence[Loop], term: Term) -> bool:
    """Whether the loop has a constant length, and moves one read away from another along the axis of a longer loop."""

    def length(each: Loop) -> float:
        return each.extent.data if each.extent.op == Op.CONST else math.inf

    longer = {other.index for other in loops if length(other) > length(loop)}
    alike = (pair for pair in itertools.combinations(term.scope, 2) if len(pair[0].args) == len(pair[1].args))
    for first, second in (positions for a, b in alike for positions in zip(a.args, b.args, strict=True)):
        gap = linear(ex.apply(Op.SUBTRACT, first, second))
        if longer & first.free & second.free and any(loop.index in atom.free for atom in gap):
            return length(loop) > 0
    return False


def stencil_of(term: Term) -> Stencil | None:
    """The term's stencil. None if it has none, or if an error could lie in one of its indices."""
    box = box_of(term.steps)
    if (
        not box
        or not term.scope
        or term.totals
        or any(overflow.has_checks(part) for each in box for part in (each.start, each.stop))
    ):
        return None
    reads = [_affine_read(read, box) for read in term.scope]
    found = [read for read in reads if read is not None]
    return Stencil([each.extent for each in box], found) if len(found) == len(reads) else None


def _affine_read(read: Expr, box: Sequence[Range]) -> list[Expr] | None:
    starts, forms = {ex.index(each.index): each.start for each in box}, [linear(position) for position in read.args]
    others = [atom for form in forms for atom in form.keys() - starts.keys()]
    if any(map(overflow.has_checks, read.args)) or any(atom.free or not atom.is_structural for atom in others):
        return None
    steps = [ex.rebuild(read, tuple(ex.const(form.get(index, 0)) for form in forms)) for index in starts]
    return [ex.rewrite(read, starts.get), *steps]
