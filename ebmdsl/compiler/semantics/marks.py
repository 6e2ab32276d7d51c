"""Boundary marks: in a feature template, a read before the start or past the end gives a special text, and no error.

WITHIN is an index with a check of its range. Here such checks become choices between the text and a mark.
"""

import functools
from collections.abc import Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.data.text import AFTER_END, BEFORE_START


def with_marks(text: Expr, loops: Sequence[Index]) -> Expr:
    """The text, or the mark of the first read that falls outside its axis. `loops` are the template's indices.

    A read whose index comes from a comprehension keeps its check, since a sum that is partly out of range has no one
    mark.
    """
    template_indices = frozenset(loops)
    before, after = (ex.node(Op.MARK, "text", data=mark) for mark in (BEFORE_START, AFTER_END))

    def unchecked(part: Expr) -> Expr | None:
        return ex.rewrite(part.args[0], unchecked) if part.op == Op.WITHIN and part.free <= template_indices else None

    @functools.cache
    def marked(part: Expr, result: Expr) -> Expr:
        """`result`, or a mark where a read within `part` is out of range."""
        if not part.depends_on("check"):
            return result
        args = [ex.rewrite(arg, unchecked) for arg in part.args]
        if part.op == Op.IF and args[0].free <= template_indices:
            condition, then, otherwise = part.args
            return marked(condition, ex.choose(args[0], marked(then, result), marked(otherwise, result)))
        if part.op == Op.WITHIN and part.free <= template_indices:
            is_inside = ex.all_of([ex.apply(Op.LESS_EQUAL, ex.ZERO, args[0]), ex.apply(Op.LESS, *args)])
            result = ex.choose(is_inside, result, ex.choose(ex.apply(Op.LESS, args[0], ex.ZERO), before, after))
        for arg in reversed(part.args):
            result = marked(arg, result)
        return result

    return marked(text, ex.rewrite(text, unchecked))
