"""The choice of NumPy, C or CUDA for belief propagation on a `CountGraph`. Each is imported when it is first needed."""

from typing import Any

import numpy as np

from ebmdsl.backends.interface import Kernels, per_backend
from ebmdsl.inference.graph.counts.interface import Propagate


@per_backend
def propagation_kernel(backend: Kernels) -> Propagate:
    """The kernel of a back end, for its dtype."""
    if backend.name == "c":
        from ebmdsl.inference.graph.counts.native import NativePropagation

        return NativePropagation(backend.dtype)
    if backend.name == "cuda":
        from ebmdsl.inference.graph.counts import cuda

        return cuda.propagate
    from ebmdsl.inference.graph.counts import reference

    return reference.propagate


def kernel_sources(backend: str, dtype: np.dtype[Any]) -> dict[str, str]:
    """By file name, the CUDA (for "cuda") or else the C."""
    from ebmdsl.inference.graph.counts import cuda, native

    return {"counts.cu": cuda.source(dtype)} if backend == "cuda" else {"counts.c": native.source(dtype)}
