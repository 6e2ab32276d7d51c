"""The C kernels for convolution and pooling, against the array code."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from ebmdsl.backends.build import build
from ebmdsl.backends.convolution.arrays import ArrayConvolutions, Window
from ebmdsl.backends.convolution.native import NativeConvolutions

DTYPES = pytest.mark.parametrize("dtype", [np.dtype("float32"), np.dtype("float64")], ids=str)
# Along one axis: the window's size, its stride, and how much longer the image is.
SIDE = st.tuples(st.integers(1, 5), st.integers(1, 3), st.integers(0, 12))
CHANNELS = st.sampled_from([1, 2, 3, 7, 8, 9, 16, 17, 33, 70])


def images_and_window(random, dtype, count, sides, channels, pads, pooling=None):
    lengths = [extra + (1 if pads else size) for size, _, extra in sides]
    sizes, strides, _ = zip(*sides, strict=True)
    before = tuple((size - 1) // 2 if pads else 0 for size in sizes)
    places = tuple(extra // stride + 1 for _, stride, extra in sides)
    return random.normal(size=(count, *lengths, channels)).astype(dtype), Window(
        sizes, strides, before, places, pooling
    )


def assert_agree(dtype, method, *arguments):
    found, expected = (
        getattr(own, method)(*arguments) for own in (NativeConvolutions(dtype, build), ArrayConvolutions())
    )
    assert found.dtype == dtype and found.shape == expected.shape
    assert_allclose(found, expected, atol=100 * np.finfo(dtype).eps * np.abs(expected).max(initial=1))
    return expected


@DTYPES
@given(st.integers(0, 4), st.tuples(SIDE, SIDE), CHANNELS, CHANNELS, st.booleans(), st.sampled_from([1, 0.1, 0]))
@example(4, ((5, 1, 12), (5, 1, 12)), 33, 70, True, 1)
@example(4, ((5, 1, 12), (5, 1, 12)), 33, 70, False, 0.1)
@settings(max_examples=100)
def test_convolutions_and_their_gradients(dtype, count, sides, channels, outputs, pads, nonzero_share):
    random = np.random.default_rng(count)
    images, window = images_and_window(random, dtype, count, sides, channels, pads)
    weights = random.normal(size=(outputs, *window.size, channels)).astype(dtype, order="CF"[count % 2])
    shape = assert_agree(dtype, "convolve", images[::-1], weights, window).shape
    seed = (random.normal(size=shape) * (random.random(shape) < nonzero_share)).astype(dtype, order="CF"[count % 2])
    assert_agree(dtype, "convolve_for_weights", seed, images, window)
    assert_agree(dtype, "convolve_for_images", seed, images, weights, window)


@DTYPES
@given(st.integers(0, 3), st.tuples(SIDE, SIDE), CHANNELS, st.sampled_from(["max", "mean"]))
@example(2, ((2, 2, 5), (2, 2, 4)), 17, "max")
@settings(max_examples=60)
def test_pools_with_ties_and_their_gradients(dtype, count, sides, channels, pooling):
    random = np.random.default_rng(count)
    images, window = images_and_window(random, dtype, count, sides, channels, False, pooling)
    pooled = assert_agree(dtype, "pool", images := images.round(), window)
    assert_agree(dtype, "pool_for_images", random.normal(size=pooled.shape).astype(dtype), images, pooled, window)


@DTYPES
def test_a_max_pool_keeps_nan_and_inf(dtype):
    images = np.array([np.nan, 1, 1, np.nan, -np.inf, -np.inf, 2, np.inf], dtype).reshape(1, 1, 8, 1)
    pooled = NativeConvolutions(dtype, build).pool(images, Window((1, 2), (1, 2), (0, 0), (1, 4), "max"))
    assert_array_equal(pooled.ravel(), [np.nan, np.nan, -np.inf, np.inf])
