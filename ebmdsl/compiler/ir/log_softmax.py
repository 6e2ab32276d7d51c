"""Finding scores less their logsumexp in a lattice's tables, which one kernel computes with no arrays in between.

NORMALISED is the negative log-softmax along the last axis. In float32 it keeps more digits than the subtraction.
"""

from ebmdsl.compiler.ir.lower import Context, Lowering
from ebmdsl.compiler.ir.tensor import Tensor
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.overflow import has_checks


class LogSoftmaxLowering(Lowering):
    """A lowering that gives NORMALISED wherever an expression has its form."""

    def _lower(self, expr: Expr, context: Context) -> Tensor:
        if sides := _as_difference(expr):
            if (energies := self._normalised(*sides, context)) is not None:
                return energies
            if (energies := self._normalised(sides[1], sides[0], context)) is not None:
                return self.builder.apply(Op.NEGATIVE, energies)
        return super()._lower(expr, context)

    def _normalised(self, normaliser: Expr, score: Expr, context: Context) -> Tensor | None:
        """`normaliser - score`, if the first is the logsumexp of the second along one of its axes."""
        if normaliser.op != Op.LOGSUMEXP or normaliser.args[0].free or has_checks(normaliser):
            return None
        b, (extent, body), scores = self.builder, normaliser.args, self.lower(score, context)
        length, outer = self.lower(extent, context), self.lower(normaliser, context).axes
        for axis in scores.dense_axes if scores.kind == "real" else ():
            spans_axis = axis.length is length and axis not in outer
            if spans_axis and self.lower(body, context.binding({normaliser.data: b.iota(axis)})) is scores:
                axes = (*(other for other in scores.axes if other is not axis), axis)
                return b.make(Op.NORMALISED, [b.arrange(scores, axes)], axes, "real")
        return None


def _as_difference(expr: Expr) -> tuple[Expr, Expr] | None:
    """(a, b) if the expression is a - b, or a + -b."""
    if expr.op == Op.SUBTRACT:
        return expr.args[0], expr.args[1]
    if expr.op == Op.ADD:
        for first, second in (expr.args, expr.args[::-1]):
            if second.op == Op.NEGATIVE:
                return first, second.args[0]
    return None
