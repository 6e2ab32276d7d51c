"""Finding that a sum is a squared distance between a row and a column, so that no array of differences is made."""

from ebmdsl.semantics import expr as ex
from ebmdsl.semantics.expr import Expr
from ebmdsl.semantics.graph import Loop
from ebmdsl.tensor.ir import Axis, Tensor, ordered
from ebmdsl.tensor.lower import Context, Lowering


class DistanceLowering(Lowering):
    def _reduction(self, expr: Expr, context: Context) -> Tensor:
        if expr.op == "sum" and expr.args[0].op == "const" and (found := _as_square(expr.args[1])):
            difference, scale = found
            axis = self.builder.axis(expr.data, expr.data.name, self.lower(expr.args[0], context))
            for row, column in (difference.args, difference.args[::-1]):
                if (distances := self._distances(expr, axis, (row, column, scale), context)) is not None:
                    return distances
        return super()._reduction(expr, context)

    def _distances(self, expr: Expr, axis: Axis, parts: tuple[Expr, Expr, Expr], context: Context) -> Tensor | None:
        b, along = self.builder, {expr.data: self.builder.iota(axis)}
        rows, columns, scales = (self.lower(part, context.binding(along)) for part in parts)
        if rows.frame is None or rows.dense_axes != (axis,):
            return None
        counts, own = [], ordered(a for a in (*columns.axes, *scales.axes) if a is not axis)
        axes = (rows.frame, *own)
        if columns.frame or scales.frame:  # each sample has its own columns, if they run along a loop inside the rows'
            frame, (index, *others) = context.frame, [*(parts[1].free | parts[2].free) - {expr.data}] or [None]
            if own != (frame,) or frame is None or frame.parent is not rows.frame or rows.frame.parent is not b.samples:
                return None
            if index is None or others or index.extent.free or any(part.depends_on("check") for part in parts[1:]):
                return None
            if (frame, context.bound[index]) != b.expand(rows.frame, self._count(index.extent, context), index.name):
                return None
            alone = self.instances([Loop(index, index.extent)], index.name, context.span)
            if alone.frame is None or alone.frame.counts is None or rows.frame.counts is None:
                return None
            columns, scales = (self.lower(part, alone.binding(along)) for part in parts[1:])
            counts, own, axes = [rows.frame.counts, alone.frame.counts], (alone.frame,), (frame,)
        if not own:
            return None
        scales = scales if scales.is_const(1) else b.spread(scales, (*own, axis))
        operands = [b.arrange(rows, (rows.frame, axis)), b.spread(columns, (*own, axis)), scales, *counts]
        return b.make("distances", operands, axes, "real")


def _as_square(expr: Expr) -> tuple[Expr, Expr] | None:
    """A difference and a scale, if the expression is the scale times the square of the difference."""
    if expr.op == "power" and ex.is_const(expr.args[1], 2):
        found = _scaled(expr.args[0], "subtract")
        return found and (found[0], ex.apply("multiply", found[1], found[1]))
    outer = _scaled(expr, "power")
    inner = _as_square(outer[0]) if outer and outer[0] is not expr else None
    return (inner[0], ex.apply("multiply", outer[1], inner[1])) if outer and inner else None


def _scaled(expr: Expr, op: str) -> tuple[Expr, Expr] | None:
    """A real factor that is this operation, and the product of the others."""
    if expr.op == op and expr.kind == "real":
        return expr, ex.const(1.0)
    for slot in {"multiply": (0, 1), "divide": (0,)}.get(expr.op, ()):
        if found := _scaled(expr.args[slot], op):
            return found[0], ex.apply(expr.op, found[1], expr.args[1 - slot])
    return None
