"""Recognising a stencil: a term whose loops are a box, and whose variables are read at affine indices.

`s[i, j] != s[i + 1, j]` on a grid is one, in whatever order its loops come. Its instances follow from a few numbers,
so generated code need not list them; see inference/stencils.py.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics import overflow
from ebmdsl.compiler.semantics.affine import linear
from ebmdsl.compiler.semantics.boxes import Range, box_of
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Loop, Term
from ebmdsl.compiler.semantics.terms import element_key, one_turn

# Limits on splitting a term: the turns of its loops over offsets, and those that its conditions leave. Each of the
# latter gets code of its own.
_MOST_TURNS, _MOST_OFFSETS = 125, 26


@dataclass(frozen=True)
class Stencil:
    """A term's instances, in expressions of sizes and constants."""

    extents: Sequence[Expr]  # of each loop; negative for one with no turn
    # For each read of a variable: that read in the first instance; then, for each loop, one whose indices are the steps
    # that they take in a turn of it.
    reads: Sequence[Sequence[Expr]]


def split_by_offset(term: Term) -> list[Term]:
    """A stencil for each offset, if the term runs over a neighbourhood in short loops; otherwise just the term.

    In `for i in H, d in 3: s[i] != s[i + d + 1]`, the loop over `d` is such a one.
    """
    loops = [step for step in term.steps if isinstance(step, Loop)]
    short = {loop.index: loop.extent.data for loop in loops if _runs_over_offsets(loop, loops, term)}
    if not short or term.totals or not term.is_structural or not 0 < math.prod(short.values()) <= _MOST_TURNS:
        return [term]
    parts: list[Term] = []
    for turns in itertools.product(*map(range, short.values())):
        values = dict(zip(short, map(ex.const, turns), strict=True))
        steps = [step for loop in loops if loop.index in short for step in one_turn(loop, values[loop.index])]
        for step in term.steps:
            if not isinstance(step, Loop):
                steps.append(ex.substitute(step, values))
            elif step.index not in short:
                steps.append(Loop(step.index, ex.substitute(step.extent, values)))
        if ex.FALSE in steps:
            continue
        scope = tuple(ex.substitute(read, values) for read in term.scope)
        part = Term(term.rule, tuple(step for step in steps if step is not ex.TRUE), scope, term.body)
        if len(parts) == _MOST_OFFSETS or len(set(map(element_key, scope))) < len(scope) or not stencil_of(part):
            return [term]
        parts.append(dataclasses.replace(part, body=ex.substitute(term.body, values)))
    return parts or [term]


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
        or any(_may_fail(part) for each in box for part in (each.start, each.stop))
    ):
        return None
    reads = [_affine_read(read, box) for read in term.scope]
    found = [read for read in reads if read is not None]
    return Stencil([each.extent for each in box], found) if len(found) == len(reads) else None


def _affine_read(read: Expr, box: Sequence[Range]) -> list[Expr] | None:
    starts, forms = {ex.index(each.index): each.start for each in box}, [linear(position) for position in read.args]
    others = [atom for form in forms for atom in form.keys() - starts.keys()]
    if any(map(_may_fail, read.args)) or any(atom.free or not atom.is_structural for atom in others):
        return None
    steps = [ex.rebuild(read, tuple(ex.const(form.get(index, 0)) for form in forms)) for index in starts]
    return [ex.rewrite(read, starts.get), *steps]


def _may_fail(expr: Expr) -> bool:
    return expr.depends_on("check") or overflow.has_risk(expr)
