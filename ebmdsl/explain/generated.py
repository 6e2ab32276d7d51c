"""The part of `check` that says which code is generated for a model, and when it runs.

A *loop nest* is one generated C function or CUDA kernel. `batch` is any of the model's, and gives its labels.
"""

from ebmdsl.compiler.codegen.summary import Summary
from ebmdsl.compiler.compilation import Compilation
from ebmdsl.data.batch import Batch
from ebmdsl.program.program import Loss
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.native.model import is_one_call


def describe_generated(engine: Engine, compilation: Compilation, batch: Batch, loss: str | None) -> str:
    """The section's text, for the declared loss or for `loss`."""
    if engine.kernels.name == "numpy":
        return "Generated code: the NumPy program alone, since the back end is numpy."
    summaries = compilation.summaries()
    if loss is not None:  # its costs take the place of the declared loss's
        summaries = [each for each in summaries if not each.name.startswith("cost_")]
        summaries += compilation.summaries((loss, ()))
    opening = "CUDA." if batch.is_on_device else "C, once the work repays building it; until then, NumPy."
    lines = [f"Generated code: {opening}", *(f"  {each.name}: {_listed(each)}" for each in summaries)]
    chosen: Loss | None = engine.program.loss if loss is None else engine.loss(loss)
    calls = ["a prediction"] if is_one_call(engine.plan, batch, None) else []
    calls += ["the loss and its gradient"] if chosen and is_one_call(engine.plan, batch, chosen) else []
    return "\n".join([*lines, f"  One native call for each block gives {', or '.join(calls)}."] if calls else lines)


def _listed(summary: Summary) -> str:
    nests = {0: "nothing to fuse", 1: "1 loop nest"}.get(summary.forward, f"{summary.forward} loop nests")
    nests += f", and {summary.backward} for the gradient" if summary.backward else ""
    return f"{nests}; a library does the {', '.join(summary.library_work)}" if summary.library_work else nests
