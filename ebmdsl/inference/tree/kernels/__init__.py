"""The kernels for trees whose arcs may cross, and the choice of NumPy or C. The CUDA back end uses its host's."""

import functools

from ebmdsl.inference.arc_factored.trees import TreeKernels


@functools.cache
def tree_kernels(backend: str) -> TreeKernels:
    """The kernels of the back end "c" or "numpy"."""
    if backend == "c":
        from ebmdsl.inference.tree.kernels.native import native_kernels

        return native_kernels()
    from ebmdsl.inference.tree.kernels.reference import ReferenceTreeKernels

    return ReferenceTreeKernels()
