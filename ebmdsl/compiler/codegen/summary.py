"""What is generated for each function of a model, for `check` to print."""

from typing import NamedTuple

from ebmdsl.compiler.codegen.fused import loops_of
from ebmdsl.compiler.codegen.module import Module
from ebmdsl.compiler.ir.fusion import can_fuse, with_loops
from ebmdsl.compiler.ir.tensor import Stage, Tensor, topological_order
from ebmdsl.compiler.operations import Op

# The operations that fused code leaves to a library's kernels.
_LIBRARY_WORK = {
    Op.CONTRACT: "matrix products",
    Op.FEATURE_PRODUCT: "sparse products",
    Op.CONVOLVE: "convolution",
    Op.POOL: "pooling",
    Op.INVERSE: "matrix inverses",
    Op.LOGDET: "determinants",
    Op.PREFIX_SUM: "running sums",
}


class Summary(NamedTuple):
    """A function's name, how many loop nests its forward and backward passes have, and its work for libraries."""

    name: str
    forward: int
    backward: int
    library_work: tuple[str, ...]


def summarise(module: Module) -> list[Summary]:
    """A summary of each function that has a fused form, for a module that has been through the pass `precision`."""
    found = []
    for function in (function for function in module.functions if function.has_fused_form):
        fused = with_loops(function.body) if can_fuse(function.body) else function.body
        stages = [tensor.stage for tensor in loops_of(fused)]
        work = dict.fromkeys(filter(None, map(_library_work, topological_order(fused.roots))))
        backward = stages.count(Stage.BACKWARD)
        found.append(Summary(function.name, len(stages) - backward, backward, tuple(work)))
    return found


def _library_work(tensor: Tensor) -> str | None:
    return "operations on text" if tensor.calls("batch.apply_text") else _LIBRARY_WORK.get(tensor.op)
