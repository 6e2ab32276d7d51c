"""Opening the oracle of oracle.h: a loss and its gradient on prepared samples, for optimisers whose steps run in C."""

import weakref
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import Function, Library, Pointers
from ebmdsl.backends.cores import MOST_THREADS_IN_C
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.inference.plan import Plan
from ebmdsl.inference.problem import RandomState
from ebmdsl.program.program import Loss
from ebmdsl.runtime.blocking import step_work
from ebmdsl.runtime.native import native
from ebmdsl.runtime.native.model import NativeModel, is_one_call, native_model
from ebmdsl.runtime.parameters import ParameterValues

# These count `step_work`. So much of it repays starting a thread.
_WORK_OF_A_THREAD = 1 << 18
# A longer step is left to Python's threads, which Ctrl-C can stop within the step; and a shorter one too, if threads
# cannot share it in C.
_MOST_THREADED_WORK, _MOST_UNTHREADED_WORK = 1 << 26, 1 << 22


class NativeOracle:
    """Owns a C `Oracle`, which lies at `address` for as long as this object lives.

    If the solver has a `route`, that holds the samples' random state, and says how exact their answers were.
    """

    def __init__(
        self, model: NativeModel, batch: Batch, data: Pointers, values: dict[str, Array], threads: int = 1
    ) -> None:
        parameters = model.parameters(list(values.values()), model.own_wide_rows(values))
        self._model = model  # its solver owns memory that the C reads
        self._arguments = model.packed, model.patterns(will_refresh=True), data, model.splits(batch), parameters
        self.route = route = model.route(batch, "loss", RandomState(batch.inference.seed))
        given = *self._arguments, batch.count, route and route.memory
        inners = [self._open(model.library, native.OPEN_ORACLE, native.CLOSE_ORACLE, *given) for _ in range(threads)]
        self.address = inners[0]
        if threads > 1:
            size, library = sum(value.size for value in values.values()), native.threaded_library(batch.dtype)
            self._shares = np.array(inners, np.uint64), np.zeros((threads - 1, size), batch.dtype)
            self.address = self._open(
                library, native.OPEN_THREADED, native.CLOSE_THREADED, threads, size, *self._shares
            )

    def _open(self, library: Library, opening: Function, closing: Function, *arguments: Any) -> int:
        """The address of a new C oracle, which is closed when this object goes."""
        library.call(opening, *arguments, address := np.zeros(1, np.uint64))
        weakref.finalize(self, library.release, closing, address.item()).atexit = False
        return int(address[0])


class WidenedOracle(NativeOracle):
    """For parameters `flat` in float32, where the model computes in float64. It keeps a copy of them in that dtype."""

    def __init__(self, model: NativeModel, batch: Batch, data: Pointers, point: ParameterValues, flat: Array) -> None:
        self._flats = flat, flat.astype(np.float64)
        super().__init__(model, batch, data, point.split(self._flats[1]))
        given = self.address, len(flat), *self._flats
        self.address = self._open(native.WIDENED, native.OPEN_WIDENED, native.CLOSE_WIDENED, *given)


def has_oracle(plan: Plan, batch: Batch, loss: Loss, step_size: int) -> bool:
    """Whether steps on so many samples are to run in C. `open_oracle` may still refuse the batch's numbers."""
    return is_one_call(plan, batch, loss, step_size)


def open_oracle(
    plan: Plan, batch: Batch, loss: Loss, point: ParameterValues, flat: Array, step_size: int = 0, threads: int = 1
) -> NativeOracle | None:
    """An oracle for the batch's samples, which reads the parameters from `flat`, laid out as `point.vector()`.

    Up to `threads` share each dense gradient on `step_size` samples. Returns None if the loss has no native form, if
    the batch needs more digits than the parameters have, or if Python's threads are to share such steps.
    """
    if point.dtype != batch.dtype or (batch.dtype != np.float64 and batch.needs_float64(plan.program.numeric_fields)):
        return None
    if is_widened := batch.dtype != np.float64 and plan.program.needs_float64:
        batch = batch.in_float64()
    model = native_model(plan, batch, loss, point)
    if model is None:
        return None
    work = step_work(plan, batch, loss, step_size) if threads > 1 else 0
    can_share = model.shares_routes and not is_widened
    if work > (_MOST_THREADED_WORK if can_share else _MOST_UNTHREADED_WORK):
        return None
    if (data := model.data(batch)) is None or model.packed is None:
        return None
    if is_widened:
        return WidenedOracle(model, batch, data, point, flat)
    threads = min(threads, step_size, work // _WORK_OF_A_THREAD, MOST_THREADS_IN_C) if can_share else 1
    return NativeOracle(model, batch, data, point.split(flat), max(threads, 1))
