"""The energy of one block at values of its real variables, with each evaluation one call of surface.h."""

import math
import weakref

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.runtime.native import native
from ebmdsl.runtime.native.block import NativeBlock
from ebmdsl.runtime.parameters import ParameterValues


class NativeSurface:
    """A `QuickEnergy` at these values of the parameters. It keeps the work that no real variable affects."""

    def __init__(self, block: NativeBlock, point: ParameterValues) -> None:
        model, address = block.model, np.zeros(1, np.uint64)
        self._library, self._samples = model.library, block.batch.count
        if model.packed is not None:
            parameters = model.parameters(list(point.values.values()), model.own_wide_rows(point.values))
            self._arguments = model.packed, model.patterns(will_refresh=False), block.data, parameters
            model.library.call(native.OPEN_SURFACE, *self._arguments, self._samples, address)
        self._address = int(address[0])
        if self._address:
            weakref.finalize(self, model.library.release, native.CLOSE_SURFACE, self._address).atexit = False

    def __call__(self, points: Array, slopes: Array | None) -> Array | None:
        if not self._address or not (count := points.shape[1]):
            return None
        energies, points = np.empty((self._samples, count)), np.ascontiguousarray(points, np.float64)
        self._library.call(native.READ_SURFACE, self._address, count, points, energies, slopes)
        return None if math.isnan(energies[0, 0]) else energies
