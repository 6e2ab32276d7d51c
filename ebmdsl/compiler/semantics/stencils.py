"""Recognising a stencil: a term whose loops are a box, and whose variables are read at affine indices.

`s[i, j] != s[i + 1, j]` on a grid is one, in whatever order its loops come. Its instances follow from a few numbers,
so generated code need not list them; see inference/stencils.py.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics import overflow
from ebmdsl.compiler.semantics.affine import linear
from ebmdsl.compiler.semantics.boxes import Range, box_of
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Term


@dataclass(frozen=True)
class Stencil:
    """A term's instances, in expressions of sizes and constants."""

    extents: Sequence[Expr]  # of each loop; negative for one with no turn
    # For each read of a variable: that read in the first instance; then, for each loop, one whose indices are the steps
    # that they take in a turn of it.
    reads: Sequence[Sequence[Expr]]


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
