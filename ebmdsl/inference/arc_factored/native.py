"""The C kernels of a kind of tree: the declarations that both kinds share, and the calls; see lanes.h."""

from collections.abc import Callable

import numpy as np

from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import DOUBLE, INT64, Function, In, Library, Out, Packed, Struct
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import FLOAT64
from ebmdsl.inference.arc_factored.matrices import Matrices
from ebmdsl.inference.arc_factored.trees import TreeKernels

SENTENCES = Struct(
    "Sentences", count=INT64, width=INT64, is_multiroot=INT64, starts=In(np.int64), energies=In(np.float64)
)


def declare_best(name: str) -> Function:
    """The entry point for the best trees."""
    return Function(name, sentences=SENTENCES, values=Out(np.float64), heads=Out(np.int64))


# The entry points of sums.h.
_SCALED_SUMS, _LOG_SUMS = (
    Function(
        name,
        is_void=False,
        sentences=SENTENCES,
        beta=DOUBLE,
        values=Out(np.float64),
        marginals=Out(np.float64, optional=True),
    )
    for name in ("ebm_tree_scaled_sums", "ebm_tree_log_sums")
)


class NativeTreeKernels(TreeKernels):
    """They compute in float64, whatever the model's dtype. Each function is built when it is first called."""

    def __init__(self, source: Callable[[], str], best: Function) -> None:
        self.library = Library(source, FLOAT64, build, [[best], [_SCALED_SUMS], [_LOG_SUMS]])
        self._best = best

    def assembly_settings(self, head: int, is_multiroot: bool) -> list[int]:
        """What assembly.h needs to call the kernels, where the tree is the variable number `head`. It builds them."""
        return [head, is_multiroot, *map(self.library.address, (self._best, _SCALED_SUMS))]

    def packed(self, matrices: Matrices, is_multiroot: bool) -> Packed:
        """The struct `Sentences`."""
        return self.library.pack(
            SENTENCES,
            count=matrices.samples,
            width=matrices.energies.shape[1],
            is_multiroot=is_multiroot,
            starts=matrices.starts,
            energies=np.ascontiguousarray(matrices.energies),
        )

    def best(self, matrices: Matrices, is_multiroot: bool) -> tuple[Array, Array]:
        values, heads = np.zeros(matrices.samples), np.zeros(len(matrices.energies), np.int64)
        self.library.call(self._best, self.packed(matrices, is_multiroot), values, heads)
        return values, heads

    def scaled_sums(
        self, matrices: Matrices, is_multiroot: bool, beta: float, wants_marginals: bool
    ) -> tuple[Array, Array | None]:
        return self._sums(_SCALED_SUMS, matrices, is_multiroot, beta, wants_marginals)

    def log_sums(self, matrices: Matrices, is_multiroot: bool, wants_marginals: bool) -> tuple[Array, Array | None]:
        return self._sums(_LOG_SUMS, matrices, is_multiroot, 1.0, wants_marginals)

    def _sums(
        self, function: Function, matrices: Matrices, is_multiroot: bool, beta: float, wants_marginals: bool
    ) -> tuple[Array, Array | None]:
        values, marginals = np.zeros(matrices.samples), np.zeros(matrices.energies.shape) if wants_marginals else None
        self.library.call(function, self.packed(matrices, is_multiroot), beta, values, marginals)
        return values, marginals
