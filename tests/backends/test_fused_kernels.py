"""Squared distances and normalising, in C and CUDA, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from ebmdsl.backends.build import choose_kernels
from ebmdsl.backends.cuda.kernels import CudaKernels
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


@pytest.mark.parametrize("is_scaled", [False, True])
def test_distances(is_scaled):
    random = np.random.default_rng(0)
    rows, columns, scales = (random.normal(size=(count, 11)) for count in (150, 30, 30))
    operands = rows, columns, scales if is_scaled else None, np.array([[0, 7, 0, 3], [7, 0, 3, 2], [7, 143, 5, 25]])
    expected = REFERENCE.distances(*operands)
    np.testing.assert_allclose(native().distances(*operands), expected)
    seed = random.normal(size=len(expected)) * (random.random(len(expected)) < 0.5)
    for operand in range(2 + is_scaled):
        found = [kernels.distances_backward(seed, *operands, operand) for kernels in (REFERENCE, native())]
        np.testing.assert_allclose(*found)


@pytest.mark.parametrize("is_scaled", [False, True])
def test_distances_on_the_device(cuda, is_scaled):
    random, kernels = np.random.default_rng(0), CudaKernels(np.dtype(np.float64), REFERENCE)
    arrays = [random.normal(size=(count, 3)) for count in (80, 75, 75)[: 2 + is_scaled]]
    blocks = np.array([[0, 0, 0, 1], [0, 7, 1, 70], [7, 0, 71, 2], [7, 73, 73, 2], [80, 0, 75, 0]])
    rest = [blocks] if is_scaled else [None, blocks]
    own, placed = arrays + rest, [cuda.put(array, np.float64) for array in arrays] + rest
    assert_allclose(kernels.distances(*placed).get(), expected := REFERENCE.distances(*own))
    seed = random.normal(size=len(expected)) * (random.random(len(expected)) < 0.5)
    for operand in range(len(arrays)):
        actual = kernels.distances_backward(cuda.put(seed, np.float64), *placed, operand)
        assert_allclose(actual.get(), REFERENCE.distances_backward(seed, *own, operand))
