"""Some samples, made ready for native calls. `point` is the parameters' values, and model.py has the other terms."""

from typing import NamedTuple

from ebmdsl.backends.c_calls import Pointers
from ebmdsl.backends.interface import Array, Over
from ebmdsl.data.batch import Batch
from ebmdsl.inference.plan import Plan, Route
from ebmdsl.program.program import Loss
from ebmdsl.runtime.native.model import NativeModel, Solved, Wanted, native_model
from ebmdsl.runtime.parameters import Gradient, ParameterValues


class NativeBlock(NamedTuple):
    """A native model, with its tables for one batch. The batch may be in float64 though the parameters are not."""

    model: NativeModel
    batch: Batch
    data: Pointers
    splits: Pointers | None

    def query(self, point: ParameterValues, over: Over, beta: float, wanted: Wanted) -> Solved | None:
        """Each sample's soft minimum, with more if that is `wanted`; None if the samples need the Python path."""
        model, batch, data, splits = self
        if point.dtype == batch.dtype:
            return model.query(batch, data, splits, point, over, beta, wanted)
        solved = model.query(batch, data, splits, point.in_float64(), over, beta, wanted)
        if solved is None or solved.marginals is None or model.needs_float64:
            return solved
        further = {name: (shapes, flat.astype(point.dtype)) for name, (shapes, flat) in solved.further.items()}
        return solved._replace(marginals=solved.marginals.astype(point.dtype), further=further)

    def losses(
        self, point: ParameterValues, gradient: Gradient | None, weights: Array | None, route: Route | None
    ) -> Array:
        """Each sample's loss. The gradients of those that are not NaN, times the `weights`, are added to `gradient`.

        `route` is the result of the model's `route`.
        """
        model, batch, data, splits = self
        if point.dtype == batch.dtype:
            return model.losses(batch, data, splits, point, gradient, weights, route)
        wide = gradient and Gradient(point.in_float64())
        losses = model.losses(batch, data, splits, point.in_float64(), wide, weights, route)
        if gradient and wide:
            wide.inputs = {key: rows.astype(point.dtype) for key, rows in wide.inputs.items()}
            gradient.add_all(wide)
        return losses


def native_block(
    plan: Plan, model: NativeModel, batch: Batch, loss: Loss | None, point: ParameterValues, is_repeated: bool
) -> NativeBlock | None:
    """The batch for the `native_model` of this loss; None if it needs the Python path.

    `is_repeated` says that it is likely to be evaluated again.
    """
    if model.must_widen(batch):
        batch = batch.in_float64()
        model = native_model(plan, batch, loss, point) or model
    if (data := model.data(batch)) is None:
        return None
    return NativeBlock(model, batch, data, model.splits(batch) if is_repeated else None)
