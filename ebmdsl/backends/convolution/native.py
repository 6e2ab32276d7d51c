"""Convolution and pooling on the C back end."""

import functools
import math
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import Build, call, record, specialised
from ebmdsl.backends.convolution.arrays import ArrayConvolutions, Window
from ebmdsl.backends.interface import Array

# Three counts and their three steps; see convolution.h.
_Grid = tuple[int, ...]
# Skipping a seed's zeros pays if at most this share of it is not 0, and the rows of a patch are this long.
_SPARSE_SHARE, _LEAST_SPARSE_RUN = 0.25, 24
_ENTRIES_COUNTED = 512


class NativeConvolutions(ArrayConvolutions):
    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._build = dtype, build

    def convolve(self, images: Array, weights: Array, window: Window) -> Array:
        whole, outputs = self._padded(images, window), len(weights)
        places, taps = _patch_grids(whole, window)
        out = (np.empty if weights.size else np.zeros)((len(images), *window.places, outputs), self._dtype)
        by_tap = self._plain(weights.reshape(outputs, -1).T)
        self._multiply(whole, places, taps, by_tap, out, _line(_length(places), outputs), adds=False)
        return out

    def convolve_for_weights(self, seed: Array, images: Array, window: Window) -> Array:
        whole, outputs = self._padded(images, window), seed.shape[3]
        if _is_sparse(seed := self._plain(seed), images, window):
            filters = np.zeros((outputs, *window.size, images.shape[3]), self._dtype)
            call(self._library.ebm_add_patches_to_filters, _sparse_seed(seed, whole, filters, window))
            return filters
        places, taps = _patch_grids(whole, window)
        by_tap = np.zeros((*window.size, images.shape[3], outputs), self._dtype)
        rows = seed.reshape(-1, outputs)
        self._multiply(whole, taps, places, rows, by_tap, _line(_length(taps), outputs), adds=True)
        return by_tap.transpose(3, 0, 1, 2)

    def convolve_for_images(self, seed: Array, images: Array, weights: Array, window: Window) -> Array:
        (whole, inside), outputs = window.padded_zeros(self._plain(images)), len(weights)
        places, seed, weights = _patch_grids(whole, window)[0], self._plain(seed), self._plain(weights)
        if _is_sparse(seed, images, window):
            call(self._library.ebm_add_filters_to_patches, _sparse_seed(seed, whole, weights, window))
            return inside
        rows, columns = _line(_length(places), outputs), _line(outputs, 1)
        for i in range(window.size[0]):  # one row of a patch is contiguous
            self._multiply(seed, rows, columns, weights[:, i].reshape(outputs, -1), whole[:, i:], places, adds=True)
        return inside

    def pool(self, images: Array, window: Window) -> Array:
        pooled = np.empty((len(images), *window.places, images.shape[3]), self._dtype)
        call(self._library.ebm_pool, _pooling(images, window), self._plain(images), pooled)
        return pooled

    def pool_for_images(self, seed: Array, images: Array, pooled: Array, window: Window) -> Array:
        gradient, arrays = np.empty(images.shape, self._dtype), map(self._plain, (images, pooled, seed))
        call(self._library.ebm_pool_for_images, _pooling(images, window), *arrays, gradient)
        return gradient

    @property
    def _library(self) -> Any:
        return self._build(convolution_source(self._dtype))

    def _plain(self, array: Array) -> Array:
        array = np.ascontiguousarray(array, self._dtype)
        return array if array.flags.aligned else array.copy()

    def _padded(self, images: Array, window: Window) -> Array:
        images = self._plain(images)
        if window.padded_lengths(images) == images.shape[1:3]:
            return images
        whole, inside = window.padded_zeros(images)
        inside[...] = images
        return whole

    def _multiply(
        self, left: Array, rows: _Grid, columns: _Grid, right: Array, out: Array, out_rows: _Grid, adds: bool
    ) -> None:
        numbers = [*rows, *columns, *out_rows, right.shape[1], right.strides[0] // right.itemsize, adds]
        call(self._library.ebm_grid_product, record(numbers, left, right, out))


def _patch_grids(whole: Array, window: Window) -> tuple[_Grid, _Grid]:
    """Where each patch of the padded images starts, and where its entries lie from there."""
    count, height, width, channels = whole.shape
    row, (down, across) = width * channels, window.stride
    places = (count, *window.places, height * row, down * row, across * channels)
    return places, (1, window.size[0], window.size[1] * channels, 0, row, 1)


def _is_sparse(seed: Array, images: Array, window: Window) -> bool:
    if window.size[1] * images.shape[3] < _LEAST_SPARSE_RUN:
        return False
    some = seed.reshape(-1)[:: seed.size // _ENTRIES_COUNTED | 1]  # an odd step meets every channel of 16, 32, ...
    return bool(np.count_nonzero(some) <= _SPARSE_SHARE * len(some))


def _sparse_seed(seed: Array, whole: Array, filters: Array, window: Window) -> Array:
    places, (_, rows, run, _, row_step, _) = _patch_grids(whole, window)
    return record([*places, len(filters), rows, run, row_step], seed, whole, filters)


def _line(count: int, step: int) -> _Grid:
    return 1, 1, count, 0, 0, step


def _length(grid: _Grid) -> int:
    return math.prod(grid[:3])


def _pooling(images: Array, window: Window) -> Array:
    assert window.padded_lengths(images) == images.shape[1:3]
    return record([*images.shape, *window.size, *window.stride, *window.places, window.pooling == "mean"])


@functools.cache
def convolution_source(dtype: np.dtype[Any]) -> str:
    return specialised(
        dtype,
        "backends/convolution/convolution.h",
        "backends/convolution/convolution_sparse.h",
        "backends/convolution/pooling.h",
    )
