"""Which graphs run in one native call, by kernels/assembly.h: small ones, which elimination solves quickly.

That call plans each elimination anew. Around a larger graph Python costs little, and keeps the plans.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Kernels
from ebmdsl.data.batch import Batch
from ebmdsl.inference.graph.exact import QUICK_STEPS
from ebmdsl.inference.graph.kernels import graph_kernels
from ebmdsl.inference.graph.kernels.interface import Shape
from ebmdsl.inference.graph.kernels.native import NativeGraphKernels
from ebmdsl.inference.layout import Layout
from ebmdsl.inference.options import Inference
from ebmdsl.inference.plan import NativeSolver
from ebmdsl.inference.tables import instances_of
from ebmdsl.program.program import Program, Tables

_MOST_VARIABLES = 512  # of one sample


def native_solver(
    program: Program, options: Inference, backend: Kernels, sources: Sequence[Tables]
) -> NativeSolver | None:
    """None for grids, long sums and repeated checks, which have better ways than a list of their factors."""
    terms = [term for source in sources for term in source.terms]
    if any(term.sums or term.repeated or min(term.stencil_loops, len(term.variables)) > 1 for term in terms):
        return None
    kernels = graph_kernels(backend)
    assert isinstance(kernels, NativeGraphKernels)
    most_entries = int(min(QUICK_STEPS, options.megabytes * 2**20 / backend.dtype.itemsize))
    is_narrow: list[bool] = []  # the verdict on the first sample ever met, which stands for the model

    def takes(batch: Batch) -> bool:
        if np.max(sum(batch.data.counts(field.shape) for field in program.schema.discrete)) > _MOST_VARIABLES:
            return False
        if not is_narrow:
            plan = kernels.plan(_shape_of(program, batch[:1]), most_entries, math.inf, QUICK_STEPS)
            is_narrow.append(plan.buckets is not None and plan.steps < QUICK_STEPS)
        return is_narrow[0]

    def settings() -> list[int]:
        return [int(QUICK_STEPS), most_entries, *kernels.elimination_addresses()]

    return NativeSolver("inference/graph/kernels/assembly.h", settings, ("all", "truth"), takes)


def _shape_of(program: Program, sample: Batch) -> Shape:
    """The graph of one sample's energy."""
    layout = Layout(sample := dataclasses.replace(sample, is_fused=False), program.order)
    with np.errstate(all="ignore"):
        terms = instances_of(program.energy, program.energy.stage(sample)[0], 1)
    listed = (layout.scopes_of(each).indices.tolist() for each in terms if len(each.term.variables) > 1)
    scopes = list({tuple(sorted(set(scope))) for of_term in listed for scope in of_term})
    arities = np.array(list(map(len, scopes)), np.int32)
    joined = np.array([position for scope in scopes for position in scope], np.int32)
    return Shape(layout.counts.astype(np.int32), arities, joined, np.zeros(layout.size, bool))
