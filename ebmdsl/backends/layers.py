"""Layers as generated code calls them: on the last few axes, with any number before those."""

import math
from typing import Any

import numpy as np

from ebmdsl.backends.convolution.arrays import Window
from ebmdsl.backends.interface import Array, Kernels


def _images(values: Array) -> Array:
    return values.reshape(math.prod(values.shape[:-3]), *values.shape[-3:])


def _like(model: Array, images: Array) -> Array:
    return images.reshape(*model.shape[:-3], *images.shape[1:])


def convolve(kernels: Kernels, window: Any, images: Array, weights: Array) -> Array:
    return _like(images, kernels.windows.convolve(_images(images), weights, Window(*window)))


def convolve_for_images(kernels: Kernels, window: Any, seed: Array, images: Array, weights: Array) -> Array:
    return _like(images, kernels.windows.convolve_for_images(_images(seed), _images(images), weights, Window(*window)))


def convolve_for_weights(kernels: Kernels, window: Any, seed: Array, images: Array) -> Array:
    """An image that is not finite was impossible or skipped, and so has no gradient."""
    gradient = kernels.windows.convolve_for_weights(_images(seed), _images(images), Window(*window))
    if not np.isnan(gradient).any():
        return gradient
    finite = np.where(np.isfinite(images), images, 0)
    return kernels.windows.convolve_for_weights(_images(seed), _images(finite), Window(*window))


def pool(kernels: Kernels, window: Any, images: Array) -> Array:
    return _like(images, kernels.windows.pool(_images(images), Window(*window)))


def pool_for_images(kernels: Kernels, window: Any, seed: Array, images: Array, pooled: Array) -> Array:
    gradient = kernels.windows.pool_for_images(_images(seed), _images(images), _images(pooled), Window(*window))
    return _like(images, gradient)


def _rows(kernels: Kernels, values: Array) -> Array:
    rows: Array = kernels.arrays.ascontiguousarray(values)
    return rows.reshape(math.prod(values.shape[:-1]), values.shape[-1])


def normalised(kernels: Kernels, scores: Array) -> Array:
    """logsumexp(scores) - scores, along the last axis."""
    return kernels.lattices.normalised(_rows(kernels, scores)).reshape(scores.shape)


def normalised_backward(kernels: Kernels, seed: Array, energies: Array) -> Array:
    return kernels.lattices.normalised_backward(_rows(kernels, seed), _rows(kernels, energies)).reshape(seed.shape)
