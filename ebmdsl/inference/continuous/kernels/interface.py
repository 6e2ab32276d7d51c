"""What every back end offers for symmetric banded matrices. All arrays are on the host.

Several matrices are stored end to end as one *band*: float64 [rows, width], whose entry [j, k] is the matrix's entry
[j + k, j]. That is LAPACK's lower band storage. Entries that lie beyond the end of their own matrix are 0. `starts` is
int64 [matrices + 1], and has each matrix's first row. A *factor* is a band that holds each Cholesky factor L.
"""

from typing import NamedTuple, Protocol

from ebmdsl.backends.interface import Array


class Systems(NamedTuple):
    """Linear systems, any number of which may share a matrix. Row j of system s is row `firsts[s] + order[j]` of the
    vectors, where j counts the rows of the band. No two are the same. The arrays are int64."""

    matrices: Array  # [systems]: each one's matrix
    firsts: Array  # [systems]
    order: Array  # [rows of the band]


class BandKernels(Protocol):
    """Cholesky factorisation, and what follows from it, in time linear in the number of rows."""

    def factorise(self, band: Array, starts: Array) -> tuple[Array, Array]:
        """The factor, for which `band` may be overwritten; and for each matrix, whether it is not finite or not
        positive definite. The factor of such a one is the identity."""

    def solve(self, factor: Array, starts: Array, systems: Systems, vectors: Array, is_half: bool = False) -> Array:
        """The inverse of L L' times the vectors [rows, columns]; or if it `is_half`, the inverse of L' times them.

        Rows that belong to no system are 0.
        """

    def invert(self, factor: Array, starts: Array) -> Array:
        """The entries of the inverse of L L' that lie within the band."""
