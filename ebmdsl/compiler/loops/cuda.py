"""Rendering a nest as a CUDA kernel, with the helpers of `backends/cuda/loops.cuh`.

A *team* of threads takes each turn of the nest's loops, and shares the outermost of the reductions inside it. The
launch sets the team's size, which is 1 where there are enough turns to fill the device. The last loop varies fastest
from team to team, so that neighbouring threads touch neighbouring entries.
"""

import contextlib

from ebmdsl.compiler.loops.blocks import Block, source_of
from ebmdsl.compiler.loops.nest import Nest, in_range, offset
from ebmdsl.compiler.loops.scalars import C_TYPES, ScalarRenderer, is_long_sum
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index


def cuda_kernel(nest: Nest, name: str) -> str:
    """The definition of the kernel `name(operands, result, team, parts, copies)`."""
    return _Renderer(nest).source(name)


class _Renderer(ScalarRenderer):
    def source(self, name: str) -> str:
        nest, function, result = self.nest, self.function, self.names[self.nest.result]
        function.header = f"NEST {name}({', '.join(self.parameters())}, LAUNCH_PARAMETERS)"
        self._turns = self.scalar(ex.product(list(nest.space)))
        if nest.accumulates:
            size = self.scalar(ex.product([axis.extent for axis in nest.result.axes]))
            types = "real, double" if nest.result.kind == "real" else "i64, i64"
            function.statements.append(f"Scatter<{types}> scatter({result}, {size}, copies);")
        turn = self._turn = Block(f"FOR_EACH_TURN(turn, {self._turns})", function)
        with contextlib.ExitStack() as bindings:
            self._take_indices(bindings)
            value, entry = self.scalar(nest.value), self.scalar(offset(nest.result, nest.target))
            if nest.outer_reduction:
                entry = f"{entry} + {self._turns} * part_of({self._turns}, team, parts)"
            condition = in_range(nest.target)
            stores = "turn.stores()" if condition is ex.TRUE else f"turn.stores() && {self.scalar(condition)}"
            store = f"scatter.add({entry}, {value});" if nest.accumulates else f"{result}[{entry}] = {value};"
            turn.statements.append(f"if ({stores}) {store}")
        function.statements += [turn, "scatter.finish();"] if nest.accumulates else [turn]
        return source_of(function)

    def _take_indices(self, bindings: contextlib.ExitStack) -> None:
        """Finds each loop's index from the number of the turn, innermost first."""
        nest, turn = self.nest, self._turn

        def bind(index: Index, text: str) -> None:
            turn.statements.append(f"const i64 {(variable := self.new_name(index.name))} = {text};")
            bindings.enter_context(self.binding(index, variable, turn))

        if nest.loops:
            turn.statements.append("i64 rest = turn.number();")
        walked = nest.loops[: nest.box.depth + 1] if nest.box else ()
        for index in reversed(nest.loops[len(walked) :]):
            bind(index, "rest" if index is nest.loops[0] else f"take_index(rest, {self.scalar(index.extent)})")
        if nest.box:
            bind(walked[0], f"take_sample(rest, {self.names[nest.box.starts]}, {self.scalar(walked[0].extent)})")
        for index in reversed(walked[1:]):
            bind(index, "rest" if index is walked[1] else f"take_index(rest, {self.scalar(index.extent)})")

    def reduction(self, expr: Expr, block: Block) -> str:
        if block not in (self.function, self._turn):  # within a shared loop, each thread is on its own
            return super().reduction(expr, block)
        is_outer = self.nest.outer_reduction and expr is self.nest.value
        sharers = f"teams_of({self._turns}, team, parts)" if is_outer else "team_of(team)"
        levels = _nested(expr)
        is_long = any(map(is_long_sum, levels)) or (len(levels) > 1 and expr.op == Op.SUM and expr.kind == "real")
        total, c_type = self.new_name(expr.op), C_TYPES[expr.kind]
        start = "0" if expr.op == Op.SUM else "INF" if expr.kind == "real" else "LARGEST_INTEGER"
        block.statements.append(f"{'double' if is_long else c_type} {total} = {start};")
        self._shared_loops(levels, block, sharers, total)
        # A statement of its own, since all threads must reach it: it may not be inlined into one branch of a choice.
        block.statements.append(f"const {c_type} {(name := self.new_name(expr.op))} = team_{expr.op}({total}, team);")
        return name

    def _shared_loops(self, levels: list[Expr], parent: Block, sharers: str, total: str) -> None:
        """Adds the loops of some nested reductions, in which this thread takes its share of the terms into `total`."""
        expr, *inner = levels
        stop, share = self.scalar(expr.args[0]), self.new_name("share")
        parent.statements.append(f"const auto {share} = {f'divide({sharers}, {stop})' if inner else sharers};")
        own = f"{share}.outer" if inner else share
        with self.loop(parent, expr.data, f"{own}.rank", stop, f"{own}.size") as loop:
            if inner:
                self._shared_loops(inner, loop, f"{share}.inner", total)
            else:
                term = self.scalar(expr.args[1])
                update = f"+= {term}" if expr.op == Op.SUM else f"= {expr.kind}_minimum({total}, {term})"
                loop.statements.append(f"{total} {update};")


def _nested(reduction: Expr) -> list[Expr]:
    """The reduction, and those of the same kind that are directly inside it."""
    body = reduction.args[1]
    return [reduction, *_nested(body)] if body.op == reduction.op else [reduction]
