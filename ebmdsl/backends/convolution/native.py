"""Convolution and pooling on the C back end. `ArrayConvolutions` documents the methods."""

import functools
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import INT64, REAL, Build, Function, In, Int64s, Library, Out, Struct
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.convolution.arrays import ArrayConvolutions, Window
from ebmdsl.backends.interface import Array

_PAIR = Int64s(2)
_WINDOW = Struct(
    "Window",
    count=INT64,
    lengths=_PAIR,
    channels=INT64,
    outputs=INT64,
    size=_PAIR,
    stride=_PAIR,
    before=_PAIR,
    places=_PAIR,
    is_mean=INT64,
)


def _layer(name: str, *operands: str) -> Function:
    return Function(f"ebm_{name}", is_void=False, window=_WINDOW, **dict.fromkeys(operands, In(REAL)), out=Out(REAL))


_CONVOLVE = _layer("convolve", "images", "weights")
_CONVOLVE_FOR_WEIGHTS = _layer("convolve_for_weights", "cotangent", "images")
_CONVOLVE_FOR_IMAGES = _layer("convolve_for_images", "cotangent", "images", "weights")
_POOL = _layer("pool", "images")
_POOL_FOR_IMAGES = _layer("pool_for_images", "cotangent", "images", "pooled")
_BY_NAME = {
    each.name: each for each in (_CONVOLVE, _CONVOLVE_FOR_WEIGHTS, _CONVOLVE_FOR_IMAGES, _POOL, _POOL_FOR_IMAGES)
}


class NativeConvolutions(ArrayConvolutions):
    """Convolution as a matrix product that reads the patches in place, with no copy of them (implicit im2col)."""

    def __init__(self, dtype: np.dtype[Any], build: Build) -> None:
        self._dtype, self._library = dtype, Library(functools.partial(convolution_source, dtype), dtype, build)

    def address(self, method: str) -> int:
        """The address of the C function behind a method, for generated C to call."""
        return self._library.address(_BY_NAME[f"ebm_{method}"])

    def convolve(self, images: Array, weights: Array, window: Window) -> Array:
        shape = (len(images), *window.places, len(weights))
        return self._run(_CONVOLVE, window, images, len(weights), shape, images, weights)

    def convolve_for_weights(self, cotangent: Array, images: Array, window: Window) -> Array:
        shape = (cotangent.shape[3], *window.size, images.shape[3])
        return self._run(_CONVOLVE_FOR_WEIGHTS, window, images, shape[0], shape, cotangent, images)

    def convolve_for_images(self, cotangent: Array, images: Array, weights: Array, window: Window) -> Array:
        return self._run(_CONVOLVE_FOR_IMAGES, window, images, len(weights), images.shape, cotangent, images, weights)

    def pool(self, images: Array, window: Window) -> Array:
        assert window.padded_lengths(images) == images.shape[1:3]
        return self._run(_POOL, window, images, 0, (len(images), *window.places, images.shape[3]), images)

    def pool_for_images(self, cotangent: Array, images: Array, pooled: Array, window: Window) -> Array:
        assert window.padded_lengths(images) == images.shape[1:3]
        return self._run(_POOL_FOR_IMAGES, window, images, 0, images.shape, cotangent, images, pooled)

    def _run(
        self, function: Function, window: Window, images: Array, outputs: int, shape: tuple[int, ...], *operands: Array
    ) -> Array:
        """Calls a function whose result has this shape."""
        packed = self._library.pack(
            _WINDOW,
            count=len(images),
            lengths=images.shape[1:3],
            channels=images.shape[3],
            outputs=outputs,
            size=window.size,
            stride=window.stride,
            before=window.before,
            places=window.places,
            is_mean=window.pooling == "mean",
        )
        self._library.call(function, packed, *map(self._contiguous, operands), out := np.empty(shape, self._dtype))
        return out

    def _contiguous(self, array: Array) -> Array:
        array = np.ascontiguousarray(array, self._dtype)
        return array if array.flags.aligned else array.copy()


@functools.cache
def convolution_source(dtype: np.dtype[Any]) -> str:
    """The C of convolution and pooling."""
    return specialised(dtype, "backends/convolution/layers.h", "backends/convolution/pooling.h")
