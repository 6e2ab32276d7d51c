"""Rendering a nest as a CUDA kernel, in which each thread takes some turns of its loops.

The last loop varies fastest from thread to thread, so that neighbouring threads touch neighbouring entries.
"""

import contextlib

from ebmdsl.compiler.loops.blocks import Block, source_of
from ebmdsl.compiler.loops.nest import Nest
from ebmdsl.compiler.loops.scalars import ScalarRenderer
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Index


def cuda_kernel(nest: Nest, name: str) -> str:
    """The definition of the kernel `name(operands, result)`, which any grid may run."""
    return _Renderer(nest).source(name)


class _Renderer(ScalarRenderer):
    def source(self, name: str) -> str:
        nest, function = self.nest, self.function
        function.header = f"KERNEL {name}({', '.join(self.parameters())})"
        turn = Block(f"FOR_EACH(turn, {self.scalar(ex.product(list(nest.space)))})", function)
        turn.statements.append("i64 rest = turn;")
        walked = nest.loops[: nest.box.depth + 1] if nest.box else ()
        with contextlib.ExitStack() as bindings:

            def bind(index: Index, text: str) -> None:
                turn.statements.append(f"const i64 {(variable := self.new_name(index.name))} = {text};")
                bindings.enter_context(self.binding(index, variable, turn))

            for index in reversed(nest.loops[len(walked) :]):
                bind(index, f"take_index(rest, {self.scalar(index.extent)})")
            if nest.box:
                bind(walked[0], f"take_sample(rest, {self.names[nest.box.starts]}, {self.scalar(walked[0].extent)})")
            for index in reversed(walked[1:]):
                bind(index, f"take_index(rest, {self.scalar(index.extent)})")
            value, entry = self.scalar(nest.value), self.entry(nest.result, nest.target)
            store = f"atomicAdd(&{entry}, {value});" if nest.accumulates else f"{entry} = {value};"
            turn.statements.append(self.guarded(nest.target, store))
        function.statements.append(turn)
        return source_of(function)
