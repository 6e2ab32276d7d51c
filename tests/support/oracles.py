"""Calling the functions of a C `Oracle` (runtime/native/oracle.h) from Python."""

import ctypes

import numpy as np

from ebmdsl.runtime.native.oracle import open_oracle

_ADDRESS, _COUNT = ctypes.c_void_p, ctypes.c_int64


class _Oracle(ctypes.Structure):
    _fields_ = (
        ("evaluate", ctypes.CFUNCTYPE(ctypes.c_int, _ADDRESS, _COUNT, *[_ADDRESS] * 4)),
        ("refresh", ctypes.CFUNCTYPE(None, _ADDRESS, _ADDRESS, _COUNT)),
    )


class GradientSum:
    def __init__(self, like):
        self.sums, self.marks = np.zeros_like(like), np.zeros(len(like), np.int8)
        self._runs = np.zeros((len(like), 2), np.int64)
        self._struct = np.array([self.sums.ctypes.data, self.marks.ctypes.data, self._runs.ctypes.data, 0, 0, 0])
        self.address = self._struct.ctypes.data

    @property
    def runs(self):
        return self._runs[: self._struct[3]]


class Oracle:
    """The oracle for a model's declared loss on some data. `flat` holds the parameters that it reads."""

    def __init__(self, model, data):
        engine = model.engine
        point, batch = engine.parameter_values(), engine.prepare(model.read(data), uses_labels=False).batch
        self.flat = point.vector()
        self._owner = open_oracle(engine.plan, batch, engine.loss(None), point, self.flat)
        self._c, self._address = _Oracle.from_address(self._owner.address), self._owner.address

    def evaluate(self, samples, weights):
        """The status, the losses and the gradient."""
        samples, losses, gradient = np.array(samples, np.int64), np.zeros(len(samples)), GradientSum(self.flat)
        arrays = (array.ctypes.data for array in (samples, weights, losses))
        return self._c.evaluate(self._address, len(samples), *arrays, gradient.address), losses, gradient

    def refresh(self, runs=None):
        self._c.refresh(self._address, None if runs is None else runs.ctypes.data, 0 if runs is None else len(runs))
