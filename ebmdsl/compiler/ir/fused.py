"""Finding the parts of a lattice's tables that one kernel computes, so that no arrays are made in between.

These are a squared distance between a row and a column, and scores less their logsumexp.

Neither changes a value. NORMALISED is the negative log-softmax along the last axis. DISTANCES is, for each row r and
column c, the sum over k of scales[c, k] * (rows[r, k] - columns[c, k]) ** 2.
"""

from collections.abc import Sequence

from ebmdsl.compiler.ir.lower import Context, Lowering, has_checks
from ebmdsl.compiler.ir.tensor import Axis, RaggedAxis, Tensor, sorted_axes
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import Loop


class FusedLowering(Lowering):
    """A lowering that gives NORMALISED and DISTANCES wherever an expression has their form."""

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

    def _reduction(self, expr: Expr, context: Context) -> Tensor:
        if expr.op == Op.SUM and expr.args[0].op == Op.CONST and (found := _as_square(expr.args[1])):
            difference, scale = found
            axis = self.builder.axis(expr.data, expr.data.name, self.lower(expr.args[0], context))
            for row, column in (difference.args, difference.args[::-1]):
                if (distances := self._distances(expr, axis, (row, column, scale), context)) is not None:
                    return distances
        return super()._reduction(expr, context)

    def _distances(self, expr: Expr, axis: Axis, parts: tuple[Expr, Expr, Expr], context: Context) -> Tensor | None:
        """The sum `expr` along `axis` as DISTANCES, or None if the axes do not fit. `parts` is (row, column, scale)."""
        b, along = self.builder, {expr.data: self.builder.iota(axis)}
        rows, columns, scales = (self.lower(part, context.binding(along)) for part in parts)
        if rows.ragged_axis is None or rows.dense_axes != (axis,):
            return None
        column_axes = sorted_axes(other for other in (*columns.axes, *scales.axes) if other is not axis)
        axes, counts = (rows.ragged_axis, *column_axes), list[Tensor]()
        if columns.ragged_axis or scales.ragged_axis:
            # The columns differ by sample, so the kernel takes them once for each sample, and not for each row.
            alone = (
                self._columns_by_sample(rows.ragged_axis, parts[1:], expr.data, context)
                if column_axes == (context.ragged_axis,)
                else None
            )
            if alone is None:
                return None
            assert alone.ragged_axis and alone.ragged_axis.counts and rows.ragged_axis.counts
            columns, scales = (self.lower(part, alone.binding(along)) for part in parts[1:])
            axes, column_axes, counts = (
                column_axes,
                (alone.ragged_axis,),
                [rows.ragged_axis.counts, alone.ragged_axis.counts],
            )
        if not column_axes:
            return None
        scales = scales if scales.is_const(1) else b.spread(scales, (*column_axes, axis))
        operands = [b.arrange(rows, (rows.ragged_axis, axis)), b.spread(columns, (*column_axes, axis)), scales, *counts]
        return b.make(Op.DISTANCES, operands, axes, "real")

    def _columns_by_sample(
        self, rows: RaggedAxis, parts: Sequence[Expr], summed: Index, context: Context
    ) -> Context | None:
        """Each sample's columns, if the context is a loop over them inside a loop over its rows."""
        b, indices = self.builder, {index for part in parts for index in part.free} - {summed}
        if len(indices) != 1 or rows.parent is not b.samples or any(map(has_checks, parts)):
            return None
        (index,) = indices
        if index.extent.free or rows.counts is None:
            return None
        if (context.ragged_axis, context.bound[index]) != b.expand(
            rows, self._count(index.extent, context), index.name
        ):
            return None
        return self.instances([Loop(index, index.extent)], index.name, context.span)


def _as_difference(expr: Expr) -> tuple[Expr, Expr] | None:
    """(a, b) if the expression is a - b, or a + -b."""
    if expr.op == Op.SUBTRACT:
        return expr.args[0], expr.args[1]
    if expr.op == Op.ADD:
        for first, second in (expr.args, expr.args[::-1]):
            if second.op == Op.NEGATIVE:
                return first, second.args[0]
    return None


def _as_square(expr: Expr) -> tuple[Expr, Expr] | None:
    """A difference and a scale, if the expression is the scale times the square of the difference."""
    if expr.op == Op.POWER and ex.is_const(expr.args[1], 2):
        found = _scaled(expr.args[0], Op.SUBTRACT)
        return found and (found[0], ex.apply(Op.MULTIPLY, found[1], found[1]))
    outer = _scaled(expr, Op.POWER)
    inner = _as_square(outer[0]) if outer and outer[0] is not expr else None
    return (inner[0], ex.apply(Op.MULTIPLY, outer[1], inner[1])) if outer and inner else None


def _scaled(expr: Expr, op: Op) -> tuple[Expr, Expr] | None:
    """A real factor that is this operation, and the product of the others."""
    if expr.op == op and expr.kind == "real":
        return expr, ex.const(1.0)
    for slot in {Op.MULTIPLY: (0, 1), Op.DIVIDE: (0,)}.get(expr.op, ()):
        if found := _scaled(expr.args[slot], op):
            return found[0], ex.apply(expr.op, found[1], expr.args[1 - slot])
    return None
