"""Convolution and pooling of images [count, height, width, channels], in array operations that NumPy and CuPy share."""

import itertools
import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from ebmdsl.backends.arrays import as_array, module_of
from ebmdsl.backends.interface import Array

Pair = tuple[int, int]


class Window(NamedTuple):
    """The geometry of a convolution or a pooling. Each pair is for the height and the width."""

    size: Pair
    stride: Pair
    before: Pair  # zeros in front of the image
    places: Pair  # the number of output positions
    pooling: Literal["max", "mean"] | None = None

    def taps(self) -> Iterator[tuple[int, int, tuple[slice, slice, slice]]]:
        """Each offset (i, j) in the window, with the slice of the padded images that it meets over all positions."""
        for i, j in itertools.product(*map(range, self.size)):
            rows, columns = (
                slice(first, first + step * (count - 1) + 1, step)
                for first, step, count in zip((i, j), self.stride, self.places, strict=True)
            )
            yield i, j, (slice(None), rows, columns)

    def padded_lengths(self, images: Array) -> tuple[int, ...]:
        """The height and width of the images with their zero padding."""
        sides = zip(images.shape[1:3], self.before, self.size, self.stride, self.places, strict=True)
        return tuple(max(before + length, size + step * (count - 1)) for length, before, size, step, count in sides)

    def padded_zeros(self, images: Array) -> tuple[Array, Array]:
        """Zeros of the padded images' shape, and the view of them that leaves out the padding."""
        padded = module_of(images).zeros((len(images), *self.padded_lengths(images), images.shape[3]), images.dtype)
        (top, left), (height, width) = self.before, images.shape[1:3]
        return padded, padded[:, top : top + height, left : left + width]


class ArrayConvolutions:
    """Convolution (by im2col) and pooling, with their gradients.

    Weights are [outputs, height, width, channels]. A `cotangent` is the gradient for the forward result.
    """

    def convolve(self, images: Array, weights: Array, window: Window) -> Array:
        """The cross-correlation of the images with the weights, as [count, *window.places, outputs]."""
        product = _patches(images, window) @ weights.reshape(len(weights), -1).T
        return as_array(product.reshape(len(images), *window.places, len(weights)))

    def convolve_for_weights(self, cotangent: Array, images: Array, window: Window) -> Array:
        """The gradient of `convolve` for the weights.

        A pixel that is not finite adds nothing, since its result was forbidden or skipped.
        """
        by_output = cotangent.reshape(-1, cotangent.shape[3]).T
        if np.isnan(product := by_output @ _patches(images, window)).any():
            product = by_output @ _patches(np.where(np.isfinite(images), images, 0), window)
        return as_array(product.reshape(cotangent.shape[3], *window.size, images.shape[3]))

    def convolve_for_images(self, cotangent: Array, images: Array, weights: Array, window: Window) -> Array:
        """The gradient of `convolve` for the images."""
        padded, inside = window.padded_zeros(images)
        rows = cotangent.reshape(-1, len(weights))
        for i, j, met in window.taps():
            padded[met] += (rows @ weights[:, i, j]).reshape(*cotangent.shape[:3], images.shape[3])
        return inside

    def pool(self, images: Array, window: Window) -> Array:
        """The maximum or the mean in each window, as [count, *window.places, channels]."""
        first, *rest = (images[met] for _, _, met in window.taps())
        pooled = first.copy()
        for part in rest:
            (np.maximum if window.pooling == "max" else np.add)(pooled, part, out=pooled)
        return pooled if window.pooling == "max" else pooled / math.prod(window.size)

    def pool_for_images(self, cotangent: Array, images: Array, pooled: Array, window: Window) -> Array:
        """The gradient of `pool`, whose result was `pooled`. Of tied maxima, the first takes the gradient."""
        gradient = np.zeros_like(images)
        left = cotangent.copy() if window.pooling == "max" else cotangent / math.prod(window.size)
        for _, _, met in window.taps():
            if window.pooling == "max":
                gradient[met] += (share := left * (images[met] == pooled))
                left -= share
            else:
                gradient[met] += left
        return gradient

    def pool_for_cotangent(self, direction: Array, images: Array, pooled: Array, window: Window) -> Array:
        """The gradient of `pool_for_images` for its cotangent, which is the derivative of `pool` along `direction`."""
        if window.pooling == "mean":
            return self.pool(direction, window)
        picked = np.zeros_like(pooled)
        for _, _, met in reversed(list(window.taps())):  # so that the first of tied maxima wins
            picked = np.where(images[met] == pooled, direction[met], picked)
        return picked


def _patches(images: Array, window: Window) -> Array:
    """The im2col matrix: a row for each image and output position, with the pixels under the window there."""
    padded, inside = window.padded_zeros(images)
    inside[...] = images
    sample, row, column, channel = padded.strides
    shape = (len(images), *window.places, *window.size, images.shape[3])
    strides = (sample, row * window.stride[0], column * window.stride[1], row, column, channel)
    view = module_of(images).lib.stride_tricks.as_strided(padded, shape, strides)
    return as_array(view.reshape(math.prod(shape[:3]), math.prod(shape[3:])))
