"""Inverses and log determinants of stacks of matrices, as generated code calls them.

LAPACK computes both on the host, in float64. A result has the dtype and the device of its operand. Nothing here raises
for a singular matrix, since a guard may skip it: generated code checks the results that it reads.
"""

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array

# A matrix counts as singular if the rounding of its entries leaves its inverse less than two digits.
_LARGEST_CONDITION = 0.01 / np.finfo(np.float64).eps


def inverse(matrices: Array) -> Array:
    """The inverse of each of the matrices [..., n, n]. It is all NaN where one is singular or not finite."""
    inverses, _ = _factorised(matrices)
    return sent_to(matrices, inverses.astype(matrices.dtype))


def logdet(matrices: Array) -> Array:
    """The log determinant of each of the matrices [..., n, n].

    It is -inf where one is singular, and NaN where the determinant is negative or an entry is not finite.
    """
    _, logarithms = _factorised(matrices)
    return sent_to(matrices, logarithms.astype(matrices.dtype))


def _factorised(placed: Array) -> tuple[Array, Array]:
    """The inverses and the log determinants."""
    matrices = to_host(placed).astype(np.float64)
    identity, is_finite = np.eye(matrices.shape[-1]), np.asarray(np.isfinite(matrices).all((-2, -1)))
    with np.errstate(all="ignore"):
        signs, logarithms = np.linalg.slogdet(np.where(is_finite[..., None, None], matrices, identity))
        is_regular = is_finite & (signs != 0)
        inverses = np.linalg.inv(np.where(is_regular[..., None, None], matrices, identity))
        # The diagonal of |inverse| |matrix| bounds Skeel's condition number from below. Scaling rows or columns does
        # not change it, so variables may have any units.
        conditions = np.abs(inverses * np.swapaxes(matrices, -2, -1)).sum(-1).max(-1, initial=0)
    is_regular &= conditions < _LARGEST_CONDITION
    logarithms = np.select([~is_finite, ~is_regular, signs < 0], [np.nan, -np.inf, np.nan], logarithms)
    return np.where(is_regular[..., None, None], inverses, np.nan), logarithms
