"""Inverses and log determinants of stacks of matrices, as generated code calls them.

LAPACK computes both in float64, or on a GPU cuBLAS and cuSOLVER. A result has the dtype of its operand. Nothing raises
for a singular matrix, since a guard may skip it: generated code checks the results that it reads.
"""

import numpy as np

from ebmdsl.backends.arrays import as_array, module_of
from ebmdsl.backends.interface import Array

# A matrix counts as singular if the rounding of its entries leaves its inverse less than two digits.
_LARGEST_CONDITION = 0.01 / np.finfo(np.float64).eps


def inverse(matrices: Array) -> Array:
    """The inverse of each of the matrices [..., n, n]. It is all NaN where one is singular or not finite."""
    inverses, _ = _factorised(matrices)
    return inverses.astype(matrices.dtype)


def logdet(matrices: Array) -> Array:
    """The log determinant of each of the matrices [..., n, n].

    It is -inf where one is singular, and NaN where the determinant is negative or an entry is not finite.
    """
    _, logarithms = _factorised(matrices)
    return logarithms.astype(matrices.dtype)


def _factorised(operand: Array) -> tuple[Array, Array]:
    """The inverses and the log determinants. Nothing here waits for a device."""
    arrays, matrices = module_of(operand), operand.astype(np.float64)
    if not matrices.size:
        return matrices, arrays.zeros(matrices.shape[:-2])
    places = arrays.arange(matrices.shape[-1])
    identity, is_finite = places[:, None] == places, as_array(np.isfinite(matrices).all((-2, -1)))
    with np.errstate(all="ignore"):
        signs, logarithms = arrays.linalg.slogdet(np.where(is_finite[..., None, None], matrices, identity))
        is_regular = as_array(is_finite & (signs != 0))
        inverses = arrays.linalg.inv(np.where(is_regular[..., None, None], matrices, identity))
        # The diagonal of |inverse| |matrix| bounds Skeel's condition number from below. Scaling rows or columns does
        # not change it, so variables may have any units.
        conditions = np.abs(inverses * np.moveaxis(matrices, -2, -1)).sum(-1).max(-1)
    is_regular = as_array(is_regular & (conditions < _LARGEST_CONDITION))
    logarithms = np.where(is_regular, np.where(signs < 0, np.nan, logarithms), -np.inf)
    return np.where(is_regular[..., None, None], inverses, np.nan), np.where(is_finite, logarithms, np.nan)
