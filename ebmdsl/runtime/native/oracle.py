"""Opening the oracle of oracle.h: a loss and its gradient on prepared samples, for optimisers whose steps run in C."""

import weakref

import numpy as np

from ebmdsl.backends.c_calls import Pointers
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.problem import RandomState
from ebmdsl.program.program import Loss
from ebmdsl.runtime.native import native
from ebmdsl.runtime.native.model import NativeModel, is_one_call, native_model
from ebmdsl.runtime.parameters import ParameterValues


class NativeOracle:
    """Owns a C `Oracle`, which lies at `address` for as long as this object lives.

    If the solver has a `route`, that holds the samples' random state, and says how exact their answers were.
    """

    def __init__(self, model: NativeModel, batch: Batch, data: Pointers, values: dict[str, Array]) -> None:
        parameters = model.parameters(list(values.values()), model.own_wide_rows(values))
        self._model = model  # its solver owns memory that the C reads
        self._arguments = model.packed, model.patterns(will_refresh=True), data, model.splits(batch), parameters
        self.route = route = model.route(batch, "loss", RandomState(batch.inference.seed))
        address = np.zeros(1, np.uint64)
        model.library.call(native.OPEN_ORACLE, *self._arguments, batch.count, route and route.memory, address)
        self.address = int(address[0])
        weakref.finalize(self, model.library.release, native.CLOSE_ORACLE, self.address).atexit = False


class WidenedOracle(NativeOracle):
    """For parameters `flat` in float32, where the model computes in float64. It keeps a copy of them in that dtype."""

    def __init__(self, model: NativeModel, batch: Batch, data: Pointers, point: ParameterValues, flat: Array) -> None:
        self._flats = flat, flat.astype(np.float64)
        super().__init__(model, batch, data, point.split(self._flats[1]))
        address = np.zeros(1, np.uint64)
        native.WIDENED.call(native.OPEN_WIDENED, self.address, len(flat), *self._flats, address)
        self.address = int(address[0])
        weakref.finalize(self, native.WIDENED.release, native.CLOSE_WIDENED, self.address).atexit = False


def has_oracle(plan: Plan, batch: Batch, loss: Loss, step_size: int) -> bool:
    """Whether steps on so many samples are to run in C. `open_oracle` may still refuse the batch's numbers."""
    return is_one_call(plan, batch, loss, step_size)


def open_oracle(plan: Plan, batch: Batch, loss: Loss, point: ParameterValues, flat: Array) -> NativeOracle | None:
    """An oracle for the batch's samples, which reads the parameters from `flat`, laid out as `point.vector()`.

    Returns None if the loss has no native form, or if the batch needs more digits than the parameters have.
    """
    if point.dtype != batch.dtype or (batch.dtype != np.float64 and batch.needs_float64(plan.program.numeric_fields)):
        return None
    if is_widened := batch.dtype != np.float64 and plan.program.needs_float64:
        batch = batch.in_float64()
    model = native_model(plan, batch, loss, point)
    data = None if model is None else model.data(batch)
    if model is None or data is None or model.packed is None:
        return None
    if is_widened:
        return WidenedOracle(model, batch, data, point, flat)
    return NativeOracle(model, batch, data, point.split(flat))
