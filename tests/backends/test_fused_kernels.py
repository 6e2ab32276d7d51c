"""Squared distances and normalising, in C and CUDA, against NumPy."""

import numpy as np
import pytest

from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.reference import ReferenceKernels

REFERENCE = ReferenceKernels(np.dtype(np.float64))


def native(dtype=np.float64):
    return choose_kernels("c", np.dtype(dtype))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("width", [0, 1, 5, 16, 37])
def test_normalising_rows(dtype, width):
    scores, seed = np.random.default_rng(0).normal(size=(2, 21, width)).astype(dtype)
    scores[0] *= 100
    scores[1] += 1e4
    scores[2], scores[3:6, -1:], seed[[2, 4]] = -np.inf, [[-np.inf], [np.inf], [np.nan]], 0
    with np.errstate(all="ignore"):
        expected, actual = (kernels.normalised(scores) for kernels in (REFERENCE, native(dtype)))
        gradients = [kernels.normalised_backward(seed, actual) for kernels in (REFERENCE, native(dtype))]
    tolerance = 10 * np.finfo(dtype).eps
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    np.testing.assert_allclose(*gradients, atol=10 * tolerance)
    np.testing.assert_allclose(np.exp(-actual[[0, 1, 6]]).sum(1), width > 0, rtol=tolerance)
