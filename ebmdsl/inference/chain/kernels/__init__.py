"""The kernels for chains: their interface, and the choice of NumPy, C or CUDA.

Each back end's module is imported when it is first asked for, since a run needs only one.
"""

from typing import Any

from ebmdsl.backends.build import build
from ebmdsl.backends.interface import Kernels, per_backend
from ebmdsl.inference.chain.kernels.interface import ChainKernels
from ebmdsl.inference.plan import NativeSolver


@per_backend
def chain_kernels(backend: Kernels) -> ChainKernels:
    """The chain kernels of a back end, for its dtype."""
    if backend.name == "c":
        from ebmdsl.inference.chain.kernels.native import NativeChainKernels

        return NativeChainKernels(backend.dtype, build)
    if backend.name == "cuda":
        from ebmdsl.inference.chain.cuda.chains import CudaChainKernels

        return CudaChainKernels(backend.dtype, chain_kernels(backend.host))
    from ebmdsl.inference.chain.kernels.reference import ReferenceChainKernels

    return ReferenceChainKernels()


def native_solver(backend: Kernels, labels: int, orders: range, tuples: int, most_entries: int) -> NativeSolver:
    """The solver in C for chains of these `orders`, whose variables have at most `labels` values.

    At a higher order, a message has `tuples` numbers, and samples that would need over `most_entries` are declined.
    """
    kernels: Any = chain_kernels(backend)

    def settings() -> list[int]:
        first = kernels.addresses(labels) if 1 in orders else [0] * 4
        higher = kernels.higher_order_addresses(labels) if orders[-1] > 1 else [0] * 3
        return [labels, tuples, most_entries, *first, *higher]

    return NativeSolver("inference/chain/kernels/assembly.h", settings)
