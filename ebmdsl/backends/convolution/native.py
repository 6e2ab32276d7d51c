"""Convolution and pooling on the C back end.

Images are [count, height, width, channels], and weights [outputs, height, width, channels]. A *patch* is the pixels
under the window at one output position, or *place*. A *tap* is one element of the window. A `cotangent` is the gradient
for the forward result.
"""

import functools
import math
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import INT64, REAL, Build, Function, In, Int64s, Library, Out, Packed, Struct
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.convolution.arrays import ArrayConvolutions, Window
from ebmdsl.backends.interface import Array

# Three axes that act as one axis of a matrix: their three lengths, then their three strides in elements.
_Grid = tuple[int, ...]
# Skipping a cotangent's zeros pays if at most this share of it is not 0, and the rows of a patch are this long.
_SPARSE_SHARE, _LEAST_SPARSE_RUN = 0.25, 24
_ENTRIES_COUNTED = 512  # about so many entries of a cotangent are sampled to estimate that share


_GRID = Struct("Grid", counts=Int64s(3), steps=Int64s(3))
_GRID_PRODUCT = Struct(
    "GridProduct",
    left_rows=_GRID,
    left_columns=_GRID,
    out_rows=_GRID,
    columns=INT64,
    right_step=INT64,
    adds=INT64,
    left=In(REAL),
    right=In(REAL, strided=True),
    out=Out(REAL, strided=True),
)
_MULTIPLY = Function("ebm_grid_product", product=_GRID_PRODUCT)
# Each of the two functions adds to the array that its name ends with.
_SPARSE = Struct(
    "SparseCotangent",
    places=_GRID,
    outputs=INT64,
    rows=INT64,
    run=INT64,
    row_step=INT64,
    cotangent=In(REAL),
    images=In(REAL),
    filters=In(REAL),
)
_ADD_PATCHES_TO_FILTERS = Function("ebm_add_patches_to_filters", sparse=_SPARSE)
_ADD_FILTERS_TO_PATCHES = Function("ebm_add_filters_to_patches", sparse=_SPARSE)
_POOLING = Struct(
    "Pooling",
    count=INT64,
    lengths=Int64s(2),
    channels=INT64,
    size=Int64s(2),
    stride=Int64s(2),
    places=Int64s(2),
    is_mean=INT64,
)
_POOL = Function("ebm_pool", pooling=_POOLING, images=In(REAL), pooled=Out(REAL))
_POOL_BACKWARD = Function(
    "ebm_pool_for_images", pooling=_POOLING, images=In(REAL), pooled=In(REAL), cotangent=In(REAL), gradient=Out(REAL)
)


class NativeConvolutions(ArrayConvolutions):
    """Convolution as a matrix product that reads the patches in place, with no copy of them (implicit im2col)."""

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._library = dtype, Library(functools.partial(convolution_source, dtype), dtype, build)

    def convolve(self, images: Array, weights: Array, window: Window) -> Array:
        padded, outputs = self._padded(images, window), len(weights)
        places, taps = _patch_grids(padded, window)
        out = (np.empty if weights.size else np.zeros)((len(images), *window.places, outputs), self._dtype)
        by_tap = self._contiguous(weights.reshape(outputs, -1).T)
        self._multiply(padded, places, taps, by_tap, out, _line(_length(places), outputs), adds=False)
        return out

    def convolve_for_weights(self, cotangent: Array, images: Array, window: Window) -> Array:
        padded, outputs = self._padded(images, window), cotangent.shape[3]
        if _is_sparse(cotangent := self._contiguous(cotangent), images, window):
            filters = np.zeros((outputs, *window.size, images.shape[3]), self._dtype)
            self._library.call(_ADD_PATCHES_TO_FILTERS, self._pack_sparse(cotangent, padded, filters, window))
            return filters
        places, taps = _patch_grids(padded, window)
        by_tap = np.zeros((*window.size, images.shape[3], outputs), self._dtype)
        rows = cotangent.reshape(-1, outputs)
        self._multiply(padded, taps, places, rows, by_tap, _line(_length(taps), outputs), adds=True)
        return by_tap.transpose(3, 0, 1, 2)

    def convolve_for_images(self, cotangent: Array, images: Array, weights: Array, window: Window) -> Array:
        (padded, inside), outputs = window.padded_zeros(self._contiguous(images)), len(weights)
        places, cotangent, weights = (
            _patch_grids(padded, window)[0],
            self._contiguous(cotangent),
            self._contiguous(weights),
        )
        if _is_sparse(cotangent, images, window):
            self._library.call(_ADD_FILTERS_TO_PATCHES, self._pack_sparse(cotangent, padded, weights, window))
            return inside
        rows, columns = _line(_length(places), outputs), _line(outputs, 1)
        for i in range(window.size[0]):  # one row of a patch is contiguous
            self._multiply(
                cotangent, rows, columns, weights[:, i].reshape(outputs, -1), padded[:, i:], places, adds=True
            )
        return inside

    def pool(self, images: Array, window: Window) -> Array:
        pooled = np.empty((len(images), *window.places, images.shape[3]), self._dtype)
        self._library.call(_POOL, self._pack_pooling(images, window), self._contiguous(images), pooled)
        return pooled

    def pool_for_images(self, cotangent: Array, images: Array, pooled: Array, window: Window) -> Array:
        gradient, arrays = np.empty(images.shape, self._dtype), map(self._contiguous, (images, pooled, cotangent))
        self._library.call(_POOL_BACKWARD, self._pack_pooling(images, window), *arrays, gradient)
        return gradient

    def _contiguous(self, array: Array) -> Array:
        array = np.ascontiguousarray(array, self._dtype)
        return array if array.flags.aligned else array.copy()

    def _padded(self, images: Array, window: Window) -> Array:
        images = self._contiguous(images)
        if window.padded_lengths(images) == images.shape[1:3]:
            return images
        padded, inside = window.padded_zeros(images)
        inside[...] = images
        return padded

    def _multiply(
        self, left: Array, rows: _Grid, columns: _Grid, right: Array, out: Array, out_rows: _Grid, adds: bool
    ) -> None:
        """`out = left @ right`, or `+=` if `adds`. The grids locate `left`'s rows and columns, and `out`'s rows."""
        product = self._library.pack(
            _GRID_PRODUCT,
            left_rows=self._pack_grid(rows),
            left_columns=self._pack_grid(columns),
            out_rows=self._pack_grid(out_rows),
            columns=right.shape[1],
            right_step=right.strides[0] // right.itemsize,
            adds=adds,
            left=left,
            right=right,
            out=out,
        )
        self._library.call(_MULTIPLY, product)

    def _pack_grid(self, grid: _Grid) -> Packed:
        return self._library.pack(_GRID, counts=grid[:3], steps=grid[3:])

    def _pack_sparse(self, cotangent: Array, padded: Array, filters: Array, window: Window) -> Packed:
        places, (_, rows, run, _, row_step, _) = _patch_grids(padded, window)
        return self._library.pack(
            _SPARSE,
            places=self._pack_grid(places),
            outputs=len(filters),
            rows=rows,
            run=run,
            row_step=row_step,
            cotangent=cotangent,
            images=padded,
            filters=filters,
        )

    def _pack_pooling(self, images: Array, window: Window) -> Packed:
        assert window.padded_lengths(images) == images.shape[1:3]
        return self._library.pack(
            _POOLING,
            count=len(images),
            lengths=images.shape[1:3],
            channels=images.shape[3],
            size=window.size,
            stride=window.stride,
            places=window.places,
            is_mean=window.pooling == "mean",
        )


def _patch_grids(padded: Array, window: Window) -> tuple[_Grid, _Grid]:
    """Where each patch of the padded images starts, and where its entries lie from there."""
    count, height, width, channels = padded.shape
    row, (down, across) = width * channels, window.stride
    places = (count, *window.places, height * row, down * row, across * channels)
    return places, (1, window.size[0], window.size[1] * channels, 0, row, 1)


def _is_sparse(cotangent: Array, images: Array, window: Window) -> bool:
    if window.size[1] * images.shape[3] < _LEAST_SPARSE_RUN:
        return False
    # An odd step meets every channel, where their number is a power of two.
    some = cotangent.reshape(-1)[:: cotangent.size // _ENTRIES_COUNTED | 1]
    return bool(np.count_nonzero(some) <= _SPARSE_SHARE * len(some))


def _line(count: int, step: int) -> _Grid:
    """The grid of one ordinary axis."""
    return 1, 1, count, 0, 0, step


def _length(grid: _Grid) -> int:
    return math.prod(grid[:3])


@functools.cache
def convolution_source(dtype: np.dtype[Any]) -> str:
    """The C of convolution and pooling."""
    return specialised(
        dtype,
        "backends/convolution/convolution.h",
        "backends/convolution/convolution_sparse.h",
        "backends/convolution/pooling.h",
    )
