"""Finding that a sum is a squared distance between a row and a column, so that no array of differences is made."""

from collections.abc import Sequence

from ebmdsl.semantics import expr as ex
from ebmdsl.semantics.expr import Expr, Index
from ebmdsl.semantics.graph import Loop
from ebmdsl.tensor.ir import Axis, Frame, Tensor, ordered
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
        own = ordered(other for other in (*columns.axes, *scales.axes) if other is not axis)
        axes, counts = (rows.frame, *own), list[Tensor]()
        if columns.frame or scales.frame:
            alone = self._own_columns(rows.frame, parts[1:], expr.data, context) if own == (context.frame,) else None
            if alone is None:
                return None
            assert alone.frame and alone.frame.counts and rows.frame.counts
            columns, scales = (self.lower(part, alone.binding(along)) for part in parts[1:])
            axes, own, counts = own, (alone.frame,), [rows.frame.counts, alone.frame.counts]
        if not own:
            return None
        scales = scales if scales.is_const(1) else b.spread(scales, (*own, axis))
        operands = [b.arrange(rows, (rows.frame, axis)), b.spread(columns, (*own, axis)), scales, *counts]
        return b.make("distances", operands, axes, "real")

    def _own_columns(self, rows: Frame, parts: Sequence[Expr], summed: Index, context: Context) -> Context | None:
        """Each sample's columns, if the context is a loop over them inside a loop over its rows."""
        b, indices = self.builder, {index for part in parts for index in part.free} - {summed}
        if len(indices) != 1 or rows.parent is not b.samples or any(part.depends_on("check") for part in parts):
            return None
        (index,) = indices
        if index.extent.free or rows.counts is None:
            return None
        if (context.frame, context.bound[index]) != b.expand(rows, self._count(index.extent, context), index.name):
            return None
        return self.instances([Loop(index, index.extent)], index.name, context.span)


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
