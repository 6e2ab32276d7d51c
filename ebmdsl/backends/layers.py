"""Convolution and pooling, as generated code calls them.

Each works on the last few axes, with any number before those. `kernels` is the back end, `window` is the fields of a
`Window` (size, stride, padding and so on), and a `cotangent` is the gradient for the forward result.
"""

import math
from typing import Any

from ebmdsl.backends.build import build
from ebmdsl.backends.convolution.arrays import ArrayConvolutions, Window
from ebmdsl.backends.interface import Array, Kernels, per_backend


@per_backend
def convolutions(kernels: Kernels) -> ArrayConvolutions:
    """A back end's convolution and pooling. NumPy and CuPy share one, written in array operations."""
    if kernels.name != "c":
        return ArrayConvolutions()
    from ebmdsl.backends.convolution.native import NativeConvolutions

    return NativeConvolutions(kernels.dtype, build)


def address_of(kernels: Any, name: str) -> int:
    """The address of the C back end's function behind one of those here, for generated C to call."""
    return int(convolutions(kernels).address(name))  # type: ignore[attr-defined]


def _images(values: Array) -> Array:
    return values.reshape(math.prod(values.shape[:-3]), *values.shape[-3:])


def _with_axes_of(like: Array, images: Array) -> Array:
    return images.reshape(*like.shape[:-3], *images.shape[1:])


def convolve(kernels: Kernels, window: Any, images: Array, weights: Array) -> Array:
    """The convolution of images [..., height, width, channels]. `window` holds the fields of a `Window`."""
    return _with_axes_of(images, convolutions(kernels).convolve(_images(images), weights, Window(*window)))


def convolve_for_images(kernels: Kernels, window: Any, cotangent: Array, images: Array, weights: Array) -> Array:
    """The gradient of `convolve` for the images."""
    return _with_axes_of(
        images, convolutions(kernels).convolve_for_images(_images(cotangent), _images(images), weights, Window(*window))
    )


def convolve_for_weights(kernels: Kernels, window: Any, cotangent: Array, images: Array) -> Array:
    """The gradient of `convolve` for the weights."""
    return convolutions(kernels).convolve_for_weights(_images(cotangent), _images(images), Window(*window))


def pool(kernels: Kernels, window: Any, images: Array) -> Array:
    """The maximum or the mean in each window of images [..., height, width, channels]."""
    return _with_axes_of(images, convolutions(kernels).pool(_images(images), Window(*window)))


def pool_for_images(kernels: Kernels, window: Any, cotangent: Array, images: Array, pooled: Array) -> Array:
    """The gradient of `pool`, whose result was `pooled`."""
    gradient = convolutions(kernels).pool_for_images(
        _images(cotangent), _images(images), _images(pooled), Window(*window)
    )
    return _with_axes_of(images, gradient)


def pool_for_cotangent(kernels: Kernels, window: Any, direction: Array, images: Array, pooled: Array) -> Array:
    """The gradient of `pool_for_images` for its cotangent."""
    arrays = _images(direction), _images(images), _images(pooled)
    return _with_axes_of(images, convolutions(kernels).pool_for_cotangent(*arrays, Window(*window)))
