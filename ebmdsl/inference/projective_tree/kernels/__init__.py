"""The kernels for projective trees, and the choice of NumPy or C. The CUDA back end uses its host's."""

import functools

from ebmdsl.inference.projective_tree.kernels.interface import EisnerKernels


@functools.cache
def eisner_kernels(backend: str) -> EisnerKernels:
    """The kernels of the back end "c" or "numpy"."""
    if backend == "c":
        from ebmdsl.inference.projective_tree.kernels.native import NativeEisnerKernels

        return NativeEisnerKernels()
    from ebmdsl.inference.projective_tree.kernels.reference import ReferenceEisnerKernels

    return ReferenceEisnerKernels()
