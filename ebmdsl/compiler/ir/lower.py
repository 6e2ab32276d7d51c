"""Lowering: from scalar expressions to tensors over a whole batch.

A loop whose length varies becomes a ragged axis, and one of constant length a dense axis, as do the values of each
variable in a term's scope. A tensor has only the axes that its value depends on.

A ragged axis joins the rows of all samples with no padding. A term's *scope* is the variables that it reads, its
*steps* are its loops and filters, and an *instance* is a turn of the loops that passes the filters. A *guard* is a
condition that decides whether an expression counts as read. *Points* are values at which the caller has a real or a
sampled variable read.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ebmdsl.compiler.ir.builder import Builder
from ebmdsl.compiler.ir.tensor import (
    Axis,
    Constant,
    FeatureProduct,
    Name,
    Position,
    RaggedAxis,
    Stage,
    Tensor,
    deepest,
    sorted_axes,
)
from ebmdsl.compiler.operations import REDUCTIONS, Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics import overflow
from ebmdsl.compiler.semantics.boxes import Range, with_ranges
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.graph import Loop, Step, loops_over
from ebmdsl.compiler.semantics.nonzeros import deciding_read
from ebmdsl.compiler.semantics.running_sums import as_prefix
from ebmdsl.data.sparse_matrix import SparseMatrix
from ebmdsl.errors import Span, fault
from ebmdsl.program.program import Query

_MOST_TABULATED_TURNS = 16


@dataclass(frozen=True, eq=False)
class Context:
    """Where an expression is evaluated: inside which loops and guards, and with what its indices stand for."""

    span: Span
    ragged_axis: RaggedAxis | None  # None in code that reads no sample
    bound: Mapping[Any, Tensor] = field(default_factory=dict)  # indices, variables, and features being summed
    is_read: Tensor | None = None  # false where a guard skips the expression
    done: dict[Expr, Tensor] = field(default_factory=dict, init=False)  # what has been lowered in this context

    def binding(self, more: Mapping[Any, Tensor], ragged_axis: RaggedAxis | None = None) -> "Context":
        """A context in which more is bound, perhaps along an inner ragged axis."""
        return dataclasses.replace(self, ragged_axis=ragged_axis or self.ragged_axis, bound={**self.bound, **more})


class Lowering:
    """Lowers the expressions of one function.

    A guarded branch is computed everywhere and then selected. `checks` collects the calls that report a read out of
    range, or an overflow, wherever no guard skips it.
    """

    def __init__(self, queries: Sequence[Query] = (), drawn: Sequence[str] = (), scans: bool = False) -> None:
        """The `drawn` variables take only some of their values, which come as points [elements, values].

        With `scans`, a running sum becomes a PREFIX_SUM, which has no C form.
        """
        self.builder, self._drawn, self._scans = Builder(), drawn, scans
        self.checks: dict[Tensor, None] = {}
        self._queries = list(queries)
        self._sources: dict[Stored, Tensor] = {}  # the whole of each array that has been read

    def instances(
        self, steps: Sequence[Step], name: str, span: Span, outer: Context | None = None, skips_zeros: bool = False
    ) -> Context:
        """A context with a row for each instance that the steps leave.

        A loop visits only the nonzero entries of a sparse constant if it can; with `skips_zeros`, of a dense one too.
        """
        b = self.builder
        context, b.span = outer or Context(span, b.samples), span
        ragged_axis = context.ragged_axis or b.samples
        for place, step in enumerate(ranged := with_ranges(steps)):
            found = deciding_read(step, ranged[place + 1 :]) if isinstance(step, Range) else None
            is_wanted = found and (skips_zeros or isinstance(found[0].data.content, SparseMatrix))
            if found and is_wanted and not self.lower(found[0].args[1 - found[1]], context).dense_axes:
                ragged_axis, bound = self._along_nonzeros(*found, ragged_axis, context)
                context = context.binding(bound, ragged_axis)
            elif isinstance(step, Range):
                ragged_axis, number = b.expand(ragged_axis, self._count(step.extent, context), step.index.name)
                number = b.apply(Op.ADD, self.lower(step.start, context), number)
                context = context.binding({step.index: number}, ragged_axis)
            else:
                ragged_axis = b.filter(ragged_axis, self.lower(ex.cast(step, "bool"), context), name)
                context = context.binding(
                    {key: b.lift(t, ragged_axis) for key, t in context.bound.items()}, ragged_axis
                )
        return context

    def _along_nonzeros(
        self, read: Expr, axis: int, parent: RaggedAxis, context: Context
    ) -> tuple[RaggedAxis, dict[Any, Tensor]]:
        """A row for each nonzero entry of a matrix along an axis; and there, that axis's index and the read's value."""
        b, index, line = self.builder, read.args[axis].data, self.lower(read.args[1 - axis], context)
        entries = b.call("batch.nonzeros", read.data.name, axis).called(read.data.name)
        counts, starts, ids, values = (
            b.member(name, entries, axes=[self._anonymous(name)]) for name in ("counts", "starts", "ids", "scales")
        )
        ragged_axis, number = b.expand(parent, b.gather(counts, [line]), index.name)
        entry = b.apply(Op.ADD, b.gather(starts, [line]), number)
        values = b.call("batch.array", values, axes=values.axes, kind=read.kind)
        return ragged_axis, {index: b.gather(ids, [entry]), read: b.gather(values, [entry])}

    def along(self, loops: Sequence[Loop], context: Context) -> tuple[Context, list[Axis]]:
        """Further loops; those of a constant length get dense axes where they can."""
        b, axes = self.builder, []
        for place, loop in enumerate(loops):
            if loop.extent.op == Op.CONST and not any(loop.index in later.extent.free for later in loops[place:]):
                axes.append(b.axis(loop.index, loop.index.name, self.lower(loop.extent, context)))
                context = context.binding({loop.index: b.iota(axes[-1])})
            else:
                context = self.instances([loop], loop.index.name, context.span, context)
        return context, axes

    def with_labels(self, context: Context, scope: Sequence[Expr]) -> tuple[Context, list[Axis]]:
        """Give each variable of the scope an axis of its values."""
        b, axes = self.builder, []
        for slot, read in enumerate(scope):
            count = self.lower(read.data.bound, context)
            length = b.call("ops.longest", count) if count.axes else count
            name = read.data.name + "'" * sum(other.data is read.data for other in scope[slot + 1 :])
            is_drawn = read.data.name in self._drawn
            axes.append(b.axis(("label", slot, name), name, b.points.length if is_drawn else length, is_label=True))
            if is_drawn:
                context = context.binding({read: self._candidates(read, axes[-1], context)})
                continue
            context = context.binding({read: b.iota(axes[-1])})
            if count.axes:
                context = self.guarded(context, b.apply(Op.LESS, b.iota(axes[-1]), count))
        return context, axes

    def _candidates(self, read: Expr, labels: Axis, context: Context) -> Tensor:
        """The drawn values of the element that is read, along the axis `labels`."""
        b, array = self.builder, read.data
        points = b.make(Op.POINTS, (), [self._anonymous(array), b.points], "int", Name(array.name)).called(array.name)
        counts = b.spread(self.lower(ex.product([axis.extent for axis in array.axes]), context), [b.samples])
        element = b.apply(Op.ADD, b.call("ops.firsts", counts, axes=[b.samples]), self.element(read, context))
        return b.gather(b.relabel(points, [points.axes[0], labels]), [element])

    def element(self, read: Expr, context: Context) -> Tensor:
        """Which element of its variable a read means, row-major within the sample."""
        return self._row_major(read.data.axes, [self.lower(arg, context) for arg in read.args], context)

    def lower(self, expr: Expr, context: Context) -> Tensor:
        """The expression's value at every row of the context."""
        if expr not in context.done:
            self.builder.span = context.span
            context.done[expr] = context.bound.get(expr) or self._lower(expr, context)
        return context.done[expr]

    def _lower(self, expr: Expr, context: Context) -> Tensor:
        b = self.builder
        if (picked := self._by_short_loops(expr, context)) is not None:
            return picked
        if expr.op == Op.IF:
            test = self.lower(expr.args[0], context)
            tests = (test, b.apply(Op.LOGICAL_NOT, test))
            branches = [
                self.lower(branch, self.guarded(context, holds) if overflow.has_checks(branch) else context)
                for branch, holds in zip(expr.args[1:], tests, strict=True)
            ]
            return b.where(test, *branches)
        if (fits := overflow.condition(expr)) is not None:
            self._check("batch.check", (str(context.span), overflow.PROBLEM), [self.lower(fits, context)], context)
        if expr.op in REDUCTIONS:
            return self._reduction(expr, context)
        if expr.op == Op.ELEMENT:
            array, places = self._array(expr.args[0], context), [self.lower(arg, context) for arg in expr.args[1:]]
            return self._index(array, [*map(b.iota, array.axes[: -len(places)]), *places])
        if expr.op == Op.LOGDET:
            matrices = self._array(expr.args[0], context)
            return b.make(Op.LOGDET, [matrices], matrices.axes[:-2], "real")
        args = [self.lower(arg, context) for arg in expr.args]
        match expr.op:
            case Op.CONST:
                return b.call("batch.text", expr.data, kind="text") if expr.kind == "text" else b.const(expr.data)
            case Op.MARK:
                return b.make(Op.CONST, (), (), "text", Constant(expr.data))
            case Op.INDEX:
                return context.bound[expr.data]
            case Op.SIZE:
                return b.call("batch.size", expr.data, axes=[b.samples]).called(expr.data)
            case Op.EXTENT | Op.LABEL_COUNT:
                return b.call(f"batch.{expr.op}", expr.data)
            case Op.LABEL_VALUE | Op.LABEL_NAME:
                method = "batch.label_names" if expr.op == Op.LABEL_NAME else "batch.label_values"
                table = b.call(method, expr.data, axes=[self._anonymous(expr.data)], kind=expr.kind)
                return b.gather(table, args)
            case Op.LABEL_PLACE:
                return b.map("batch.label_places", expr.data, args[0].kind == "text", args[0], kind="int")
            case Op.TEXT:
                return b.map("batch.apply_text", expr.data, *args, kind=expr.kind)
            case Op.LISTED:
                return b.map("batch.is_listed", expr.data.source, *args, kind="bool")
            case Op.LOOKUP:
                return b.map("batch.look_up", expr.data.source, *args, kind=expr.kind).called(expr.data.name)
            case Op.WITHIN:
                self._check("batch.check_range", expr.data, args, context)
                return args[0]
            case Op.ENSURE:
                # Training steps back from parameters at which a real number has no value.
                is_numeric = expr.kind == "real" and expr.args[1].depends_on("param")
                self._check("batch.check_numeric" if is_numeric else "batch.check", expr.data, args[1:], context)
                return args[0]
            case Op.QUERY:
                return b.make(Op.QUERY, (), [b.samples], "real", Position(self._queries.index(expr.data)))
            case Op.TO_REAL | Op.TO_INT:
                return b.cast(args[0], expr.kind)
            case Op.READ:
                return self._read(expr.data, args, context)
        return b.apply(expr.op, *args)

    def _by_short_loops(self, expr: Expr, context: Context) -> Tensor | None:
        """A table of constants and variables that differs by row only with some short loops, computed once for each
        of their turns. So the parities of a code's few generators are not computed again at each position."""
        if expr.uses != {"variable"} or expr.kind != "real" or expr.op == Op.READ or overflow.has_checks(expr):
            return None
        b, reads = self.builder, [part for part in ex.parts(expr) if part.op == Op.VARIABLE]
        free = ex.rewrite(expr, dict.fromkeys(reads, ex.node(Op.QUERY, "int")).get).free
        bound = {key: t for key, t in context.bound.items() if key in free or key in reads}
        loops = [key for key, t in bound.items() if t.ragged_axis]
        if not loops or not all(isinstance(key, Index) and key.extent.op == Op.CONST for key in loops):
            return None
        if len(reads) < 2 or not 0 < math.prod(loop.extent.data for loop in loops) <= _MOST_TABULATED_TURNS:
            return None
        axes = [b.axis((Op.GATHER, loop), loop.name, self.lower(loop.extent, context)) for loop in loops]
        inner = Context(context.span, None, bound | dict(zip(loops, map(b.iota, axes), strict=True)))
        table = self.lower(expr, inner)
        table = b.arrange(table, [*axes, *sorted_axes(axis for axis in table.axes if axis not in axes)])
        return b.gather(table, [bound[loop] for loop in loops])

    def _array(self, array: Expr, context: Context) -> Tensor:
        """An array, with its own axes after those that it gets from the context."""
        b = self.builder
        if array.op == Op.ARRAY:
            axes = []
            while array.op == Op.ARRAY:
                count = self._count(array.args[0], context)
                axes.append(b.axis(array.data, array.data.name, b.call("ops.longest", count) if count.axes else count))
                context, array = context.binding({array.data: b.iota(axes[-1])}), array.args[1]
            body = self.lower(array, context)
            return b.arrange(body, [*sorted_axes(axis for axis in body.axes if axis not in axes), *axes])
        operands = [self._array(arg, context) for arg in array.args]
        if array.op == Op.INVERSE:
            return b.inverse(operands[0])
        lengths = [*map(b.const, array.data.places), operands[-1].axes[0 if operands[1:] else -1].length]
        image_axes = [b.axis((array, n), name, lengths[n]) for n, name in enumerate(("row", "column", "channel"))]
        return b.make(array.op, operands, [*operands[0].axes[:-3], *image_axes], "real", array.data)

    def _anonymous(self, key: Any) -> Axis:
        """The first axis of a table that is only ever gathered from, so that its length is never asked."""
        return self.builder.axis(key, "value", self.builder.const(-1))

    def guarded(self, context: Context, test: Tensor) -> Context:
        """A context whose checks apply only where the test holds."""
        is_read = test if context.is_read is None else self.builder.apply(Op.BITWISE_AND, context.is_read, test)
        return dataclasses.replace(context, is_read=is_read)

    def _check(self, function: str, literals: Sequence[str], tested: Sequence[Tensor], context: Context) -> None:
        """Adds a call that raises if `tested` is faulty where no guard skips it. It gets the sample's number, or -1."""
        b = self.builder
        sample = b.lift(b.iota(b.samples), context.ragged_axis) if context.ragged_axis else b.const(-1)
        self.checks[b.map(function, *literals, *tested, context.is_read or b.const(True), sample, kind="bool")] = None

    def _count(self, extent: Expr, context: Context) -> Tensor:
        """The number of turns of a loop, which is 0 where its extent is negative."""
        is_safe = extent.op in (Op.SIZE, Op.EXTENT, Op.LABEL_COUNT, Op.INDEX)
        is_safe |= extent.op == Op.MAXIMUM and any(arg.op == Op.CONST and arg.data >= 0 for arg in extent.args)
        return self.lower(extent if is_safe else ex.apply(Op.MAXIMUM, extent, ex.ZERO), context)

    def _row_major(self, axes: Sequence[Index], indices: Sequence[Tensor], context: Context) -> Tensor:
        b = self.builder
        flat = indices[0] if indices else b.const(0)
        for axis, index in zip(axes[1:], indices[1:], strict=True):
            flat = b.apply(Op.ADD, b.apply(Op.MULTIPLY, flat, self.lower(axis.extent, context)), index)
        return flat

    def _read(self, array: Stored, indices: Sequence[Tensor], context: Context) -> Tensor:
        if array.role in ("features", "presence"):
            hint = f"as in dot({array.name}[t], W[:, y[t]])"
            raise fault(
                f"the sparse features '{array.name}' can only multiply the terms of a sum over them", context.span, hint
            )
        if array not in self._sources:
            self._sources[array] = self._source(array, context).called(array.name)
        return self._pick(self._sources[array], array, _outer_axes(array), indices, context)

    def _source(self, array: Stored, context: Context) -> Tensor:
        """The whole array: its rows, if it differs by sample, and then its inner axes."""
        b, outer = self.builder, _outer_axes(array)
        rows = self._rows_of(array, context.span)
        inner = [b.axis(axis, axis.name, self.lower(axis.extent, rows)) for axis in array.axes[len(outer) :]]
        axes: list[Axis] = [rows.ragged_axis] if rows.ragged_axis else []
        axes += [b.points, *inner] if "continuous" in array.uses else inner
        match array.role:
            case "continuous":
                return b.make(Op.POINTS, (), axes, "real", Name(array.name))
            case "let":
                places = {index: b.iota(axis) for index, axis in zip(array.axes[len(outer) :], inner, strict=True)}
                return b.spread(self.lower(array.content, rows.binding(places)), axes)
            case "param":
                return b.make(Op.PARAM, (), axes, "real", Name(array.name))
            case "const":
                return b.call("batch.constant", array.name, axes=axes, kind=array.kind)
            case "literal":
                return b.call("batch.array", array.content.tolist(), axes=axes, kind=array.kind)
        return b.make(Op.INPUT, (), axes, array.kind, Name(array.name))

    def _rows_of(self, array: Stored, span: Span) -> Context:
        """A context with a row for each row of the array, across the batch."""
        if not array.is_per_sample:
            return Context(span, None)
        return self.instances(loops_over(_outer_axes(array)), array.name, span)

    def _pick(
        self, source: Tensor, array: Stored, outer: Sequence[Index], indices: Sequence[Tensor], context: Context
    ) -> Tensor:
        """Index `source`, whose rows are those of `array`."""
        if source.ragged_axis:
            points = [self.builder.iota(axis) for axis in source.axes if axis is self.builder.points]
            indices = [self._row(array, outer, indices[: len(outer)], context), *points, *indices[len(outer) :]]
        return self._index(source, indices)

    def _index(self, source: Tensor, indices: Sequence[Tensor]) -> Tensor:
        """`source[indices]`, with an index for each axis. One that runs along a whole axis needs no gather."""
        b = self.builder
        full_axes: dict[int, Axis] = {}
        for place, (axis, index) in enumerate(zip(source.axes, indices, strict=True)):
            others = [other for n, other in enumerate(indices) if n != place]
            if index.op == Op.IOTA and index.axes[0].length is axis.length:
                is_shared = any(
                    index.axes[0] in other.axes or (index.ragged_axis and other.ragged_axis) for other in others
                )
                if not is_shared:
                    full_axes[place] = index.axes[0]
        picked = [place for place in range(len(indices)) if place not in full_axes]
        names = [full_axes.get(n) or b.axis((source, n), axis.name, axis.length) for n, axis in enumerate(source.axes)]
        source = b.arrange(b.relabel(source, names), [names[n] for n in (*picked, *full_axes)])
        return b.gather(source, [indices[place] for place in picked]) if picked else source

    def _row(self, array: Stored, outer: Sequence[Index], indices: Sequence[Tensor], context: Context) -> Tensor:
        """The number, across the batch, of the array's row at these indices of its `outer` axes."""
        b, rows = self.builder, self._rows_of(array, context.span)
        assert rows.ragged_axis is not None
        if all(rows.bound[axis] is index for axis, index in zip(outer, indices, strict=True)):
            return b.iota(rows.ragged_axis)
        counts = b.spread(self.lower(ex.product([axis.extent for axis in outer]), rows), [b.samples])
        firsts = b.call("ops.firsts", counts, axes=[b.samples])
        return b.apply(Op.ADD, firsts, self._row_major(outer, indices, rows))

    def _reduction(self, expr: Expr, context: Context) -> Tensor:
        """A SUM, MIN or LOGSUMEXP: over sparse entries, a ragged axis, or a dense one that is padded if need be."""
        b, (extent, body) = self.builder, expr.args
        if features := ex.feature_factor(expr):
            return self._sum_over_features(expr, features, context)
        if (entries := self._sum_over_entries(expr, context)) is not None:
            return entries
        if self._scans and expr.op == Op.SUM and (running := self._running_sum(expr, context)) is not None:
            return running
        count = self._count(extent, context)
        if count.ragged_axis and not count.dense_axes:
            # Without checks, which belong to the instance, the outermost ragged axis that has its indices will do.
            needed = [context.bound[axis].ragged_axis for axis in expr.free] + [count.ragged_axis]
            needed += [t.ragged_axis for key, t in context.bound.items() if isinstance(key, Expr)]
            parent = context.ragged_axis if overflow.has_checks(body) else deepest(needed)
            assert parent is not None
            ragged_axis, number = b.expand(parent, count, expr.data.name)
            rows = self.lower(body, context.binding({expr.data: number}, ragged_axis))
            return b.reduce_segments(expr.op, rows, ragged_axis)
        axis = b.axis(expr.data, expr.data.name, b.call("ops.longest", count) if count.axes else count)
        if count.axes:
            identity = {Op.SUM: ex.ZERO, Op.MIN: ex.INF if body.kind == "real" else ex.const(2**62)}.get(expr.op)
            body = ex.choose(ex.apply(Op.LESS, ex.index(expr.data), extent), body, identity or ex.const(-float("inf")))
        inner = context.binding({expr.data: b.iota(axis)})
        if expr.op == Op.SUM and body.kind == "real":
            axes = [axis]
            while _is_plain_sum(body):  # nested sums make one matrix product
                axes.append(b.axis(body.data, body.data.name, self.lower(body.args[0], inner)))
                inner, body = inner.binding({body.data: b.iota(axes[-1])}), body.args[1]
            return self._sum_of_product([self.lower(factor, inner) for factor in ex.factors(body)], axes)
        if expr.op == Op.SUM and (matches := self._matches(body, axis, inner)) is not None:
            return matches
        return b.reduce(expr.op, self.lower(body, inner), [axis])

    def _running_sum(self, expr: Expr, context: Context) -> Tensor | None:
        """A sum that differs from row to row only in its number of summands, read from each sample's prefix sums."""
        if (prefix := as_prefix(expr)) is None or prefix.summand.depends_on("continuous"):
            return None
        b, parts = self.builder, {*ex.parts(prefix.summand)}
        read = {key: t for key, t in context.bound.items() if key in parts or key in prefix.summand.free}
        is_read = context.is_read if overflow.has_checks(prefix.summand) else None
        if any(t.ragged_axis for t in read.values()) or (is_read and is_read.stage > Stage.BATCH):
            return None
        count = self._count(prefix.length, context)
        count = b.where(is_read, count, b.const(0)) if is_read else count
        if count.ragged_axis in (None, b.samples) or count.dense_axes:
            return None
        samples = b.lift(b.iota(b.samples), count.ragged_axis)
        longest = b.call("ops.longest_by_segment", count, samples, b.samples.length, axes=[b.samples])
        # The last row is only for the sum of all. No row reads its summand, so no check applies there.
        axis, number = b.expand(b.samples, b.apply(Op.ADD, longest, b.const(1)), expr.data.name)
        assert axis.counts is not None
        is_summed = b.apply(Op.LESS, number, longest)
        summands = self.lower(prefix.summand, Context(context.span, axis, read | {expr.data: number}, is_summed))
        summands = b.spread(summands, (axis, *summands.dense_axes))
        sums = b.make(Op.PREFIX_SUM, [summands, axis.counts], summands.axes, summands.kind)
        return b.gather(sums, [b.apply(Op.ADD, b.call("ops.firsts", axis.counts, axes=[b.samples]), count)])

    def _matches(self, body: Expr, axis: Axis, context: Context) -> Tensor | None:
        """The sum of `item == members[k]` along the axis, as in `code in codes`, by a search of the sorted members."""
        if body.op != Op.TO_INT or body.args[0].op != Op.EQUAL or not body.is_fixed:
            return None
        b, sides = self.builder, [self.lower(arg, context) for arg in body.args[0].args]
        for item, members in (sides, sides[::-1]):
            if members.axes == (axis,) and axis not in item.axes:
                members = b.call("np.sort", members, axes=[axis], kind=members.kind)
                return b.call("ops.occurrences", item, members, axes=item.axes)
        return None

    def _sum_of_product(self, factors: Sequence[Tensor], axes: Sequence[Axis]) -> Tensor:
        """The product of the factors, summed over the axes, as a matrix product where two or more have those axes."""
        b = self.builder

        def product(items: Sequence[Tensor]) -> Tensor:
            return functools.reduce(functools.partial(b.apply, Op.MULTIPLY), items, b.const(1.0))

        along = sorted((f for f in factors if not set(axes).isdisjoint(f.axes)), key=lambda f: f.ragged_axis is None)
        if len(axes) > 1 and not all(set(axes) <= set(factor.axes) for factor in along):
            return self._sum_of_product([self._sum_of_product(factors, axes[-1:])], axes[:-1])
        per_row = sum(factor.ragged_axis is not None for factor in along)
        # One operand takes the factors that differ by row, and the other those that all rows share.
        cut = per_row if 0 < per_row < len(along) else len(along) - 1
        if len(along) > 1:
            summed = b.contract(product(along[:cut]), product(along[cut:]), axes)
        else:
            summed = b.reduce(Op.SUM, product(along), axes)
        return product([*(factor for factor in factors if factor not in along), summed])

    def _sum_over_features(self, expr: Expr, features: Expr, context: Context) -> Tensor:
        """A sum of multiples of sparse features. Where they multiply one parameter, it is a sparse matrix product."""
        b, array, feature = self.builder, features.data, ex.index(expr.data)
        outer, places = array.axes[:-1], [self.lower(arg, context) for arg in features.args[:-1]]
        rows = self._rows_of(array, context.span).ragged_axis
        assert rows is not None
        column = b.call("batch.column", array.name).called(array.name)
        rest = ex.factors(expr.args[1])
        rest.remove(features)
        varying = [factor for factor in rest if expr.data in factor.free]
        weight = varying[0] if len(varying) == 1 and varying[0].op == Op.READ else None
        if weight and weight.data.role == "param" and [a for a in weight.args if expr.data in a.free] == [feature]:
            place = weight.args.index(feature)
            others = [axis for n, axis in enumerate(weight.data.axes) if n != place]
            axes = [rows, *(b.axis(axis, axis.name, self.lower(axis.extent, context)) for axis in others)]
            sums = b.make(Op.FEATURE_PRODUCT, [column], axes, "real", FeatureProduct(weight.data.name, place))
            places += [self.lower(arg, context) for arg in weight.args if arg is not feature]
            picked = self._pick(sums.called(f"{array.name}_{weight.data.name}"), array, outer, places, context)
            scale = ex.cast(ex.product([factor for factor in rest if factor is not weight]), "real")
            return b.apply(Op.MULTIPLY, self.lower(scale, context), picked)
        # Any other sum has a row for each feature that is present.
        row = self._row(array, outer, places, context)
        if row.dense_axes or context.ragged_axis is None:
            hint = "multiply them by a parameter alone, as in dot(f[t], W[:, y[t]])"
            raise fault(f"this use of the sparse features '{array.name}' has no plan yet", context.span, hint)

        def part(name: str, at: Tensor) -> Tensor:
            return b.gather(b.member(name, column, axes=[self._anonymous(name)]), [at])

        ragged_axis, number = b.expand(context.ragged_axis, part("counts", row), array.name)
        entry = b.apply(Op.ADD, part("starts", row), number)
        values = b.call("batch.feature_values", column, axes=[self._anonymous("values")], kind="real")
        value = b.const(1.0) if array.role == "presence" else b.gather(values, [entry])
        inner = context.binding({expr.data: part("ids", entry), features: value}, ragged_axis)
        return b.reduce_segments(Op.SUM, self.lower(expr.args[1], inner), ragged_axis)

    def _sum_over_entries(self, expr: Expr, context: Context) -> Tensor | None:
        """A sum over a whole sparse parameter, of a function that is 0 at 0, visits only the entries that exist."""
        body, indices, extents = expr, [], []
        while body.op == Op.SUM:
            indices.append(ex.index(body.data))
            extents.append(body.args[0])
            body = body.args[1]
        for read in ex.parts(body):
            is_sparse_read = read.op == Op.READ and read.data.is_sparse_parameter and indices
            if is_sparse_read and list(read.args) == indices and [axis.extent for axis in read.data.axes] == extents:
                if not ex.is_const(ex.rewrite(body, {read: ex.const(0.0)}.get), 0):
                    return None
                # With a placeholder for the read, no index may be left: the stored entries come without theirs.
                if not ex.rewrite(body, {read: ex.node(Op.QUERY, "real")}.get).free.isdisjoint(i.data for i in indices):
                    return None
                b, name = self.builder, read.data.name
                axis = b.axis(("entries", name), "entry", b.make(Op.ENTRY_COUNT, (), (), "int", Name(name)))
                entries = b.make(Op.ENTRIES, (), [axis], "real", Name(name)).called(name)
                return b.reduce(Op.SUM, self.lower(body, context.binding({read: entries})), [axis])
        return None


def _is_plain_sum(expr: Expr) -> bool:
    """Whether it is a sum of products along an axis that is the same everywhere, with nothing sparse in it."""
    if expr.op != Op.SUM or expr.args[0].op not in (Op.CONST, Op.EXTENT) or ex.feature_factor(expr):
        return False
    return not any(part.op == Op.READ and part.data.is_sparse_parameter for part in ex.parts(expr))


def _outer_axes(array: Stored) -> Sequence[Index]:
    """The axes up to the last whose length differs by sample. Together they count the array's rows in a batch."""
    if array.role in ("features", "presence"):
        return array.axes[:-1]
    ragged = [number for number, axis in enumerate(array.axes) if axis.extent.depends_on("size")]
    return array.axes[: max(ragged, default=-1) + 1]
