"""The kernels for projective trees, and the choice of NumPy or C. The CUDA back end uses its host's."""

import functools
from typing import Any

import numpy as np

from ebmdsl.inference.projective_tree.kernels.interface import EisnerKernels


@functools.cache
def eisner_kernels(backend: str) -> EisnerKernels:
    """The kernels of the back end "c" or "numpy"."""
    if backend == "c":
        from ebmdsl.inference.projective_tree.kernels.native import NativeEisnerKernels

        return NativeEisnerKernels()
    from ebmdsl.inference.projective_tree.kernels.reference import ReferenceEisnerKernels

    return ReferenceEisnerKernels()


def kernel_sources(backend: str, dtype: np.dtype[Any], labels: int) -> dict[str, str]:
    """By file name, the C of the kernels, which is the same for any dtype and size. There is no CUDA."""
    from ebmdsl.inference.projective_tree.kernels.native import eisner_source

    return {} if backend == "cuda" else {"eisner.c": eisner_source()}
