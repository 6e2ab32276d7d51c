"""Running a layer's calls on plain tensors, with the model's own runtime.

A `Call` is a method of the layer with its options. Its arguments are sorted by *role*, such as "param", "value" (an
input or labels) or "mask". An `Engine` holds a compiled model and its parameters, and runs inference.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch

from ebmdsl.backends.interface import Array
from ebmdsl.errors import UsageError
from ebmdsl.model import Model, from_bytes
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.objective import filled
from ebmdsl.runtime.parameters import Gradient
from ebmdsl.torch import queries
from ebmdsl.torch.arguments import Binder
from ebmdsl.torch.arrays import array_of, current_gpu, tensor_of, torch_type
from ebmdsl.torch.call import Call
from ebmdsl.torch.losses import Losses
from ebmdsl.torch.marginal_gradients import marginal_gradients
from ebmdsl.torch.padding import CheckedShapes, PaddedBatch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Roles = dict[str, dict[str, Any]]  # {role: {name: value}}; see `Call.by_role`
_NO_CONTEXT = contextlib.nullcontext()


def untraced(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """A decorator that keeps `torch.compile` from tracing the function's NumPy code.

    `torch.compiler.disable` imports Dynamo, which is slow, so it is applied only once something else has done so.
    """
    disabled: list[Callable[Arguments, Result]] = []

    @functools.wraps(function)
    def call(*values: Arguments.args, **named: Arguments.kwargs) -> Result:
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(torch.compiler.disable(function))  # type: ignore[no-untyped-call]
        return (disabled[0] if disabled else function)(*values, **named)

    return call


class Evaluator:
    """Runs calls on an engine, with the parameters' values that each call brings as tensors."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.schema = engine, engine.program.schema
        # Each parameter's shape, and which entries a sparse one has.
        self.patterns = {name: engine.params.pattern(name) for name in engine.params}
        # For each real array of the model, whether it is an "input", "output" or "latent".
        self._real_roles = {field.name: field.role for field in self.schema.fields if field.kind == "real"}
        self._other_dtype: dict[str, Engine] = {}  # the same model in the dtype that the engine lacks
        self._checked_shapes: CheckedShapes = {}
        self._wanted: dict[Any, tuple[list[str | None], tuple[str, ...]]] = {}  # the results of `_wanted_names`
        self._binder = Binder(self.schema)
        self._inputs = [field.name for field in self.schema.with_role("input")]
        self._last_view: tuple[Any, Engine | None] = None, None  # of `engine_at`, with the memory that it reads

    @untraced
    def run(self, call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """The call's results, with no autograd history."""
        with torch.no_grad() if torch.is_grad_enabled() else _NO_CONTEXT:
            roles = call.by_role(tensors)
            if call.method == "loss":
                return self._loss(call, tensors, roles)
            if call.method == "regularizer":
                return self._regularizer(call, tensors, roles)
            given = self.given(call, roles)
            like = self.result_type(roles, given)
            if call.wanted:
                with call.memo.get("gpu", _NO_CONTEXT):  # autograd calls from a thread of its own
                    return self._marginal_gradients(call, tensors, roles, given, like["dtype"])
            engine, batch = self._engine_and_batch(roles, given, like["dtype"])
            call.memo["gpu"] = current_gpu(engine.kernels)
            seed = {"seed": int(roles["seed"][""])} if "seed" in roles else {}
            found = getattr(queries, call.method)(engine, batch, **call.options, **seed)
            return [
                tensor_of(array, like["device"], like["dtype"] if array.dtype.kind == "f" else None) for array in found
            ]

    def given(self, call: Call, roles: Roles) -> dict[str, Any]:
        """The inputs and labels, by their fields' names."""
        if call.method == "regularizer":
            return {}
        return self._binder.bind(roles["value"], takes_labels=call.options.get("clamp", True))

    def result_type(self, roles: Roles, given: Mapping[str, Any]) -> dict[str, Any]:
        """The dtype of real results, float64 if a parameter or a real input has it, and the device of all."""
        params = list(roles["param"].values())
        reals: list[torch.Tensor] = []
        others: list[torch.Tensor] = []
        dtypes = [tensor.dtype for tensor in params]
        for name, value in given.items():
            if isinstance(value, torch.Tensor):
                (reals if name in self._real_roles else others).append(value)
                dtypes += [value.dtype] if self._real_roles.get(name) == "input" else []
        is_double = torch.float64 in dtypes if dtypes else self.engine.dtype == np.float64
        first = next(iter(reals or params or others), None)
        return {
            "dtype": torch.float64 if is_double else torch.float32,
            "device": torch.device("cpu") if first is None else first.device,
        }

    def engine_at(self, roles: Roles, dtype: torch.dtype) -> Engine:
        """An engine whose parameters are the tensors of the role "param", with no copy where that is possible.

        It has this dtype, or float64 if the model needs that.
        """
        for name, tensor in roles["entries"].items():
            if not np.array_equal(tensor.numpy(force=True), np.asarray(self.patterns[name].keys)):
                raise UsageError(
                    f"the sparse parameter '{name}' has other entries than the layer; only the layer's own "
                    "load_state_dict changes them, and a traced or exported layer keeps those that it had"
                )
        memory = [dtype, *[_place_of(tensor, dtype) for tensor in roles["param"].values()]]
        known, engine = self._last_view
        if engine is None or memory != known:
            engine = self._new_view(roles["param"], dtype)
            if None not in memory and torch_type(engine.dtype) == dtype and engine.kernels.host is engine.kernels:
                self._last_view = memory, engine  # which sees all changes in place, as an optimiser makes them
        return engine

    def _new_view(self, params: Mapping[str, torch.Tensor], dtype: torch.dtype) -> Engine:
        name = "float64" if dtype == torch.float64 else "float32"
        if self.engine.dtype != name and name not in self._other_dtype:
            self._other_dtype[name] = model_copy(self.engine, name).engine
        base = self._other_dtype.get(name, self.engine)
        base.latent_plan()  # worked out on `base`, which caches it for later calls
        views = {}
        for name, tensor in params.items():
            if tensor.shape != (shape := self.patterns[name].stored_shape):
                raise UsageError(f"parameter '{name}' has shape {list(shape)}, not {list(tensor.shape)}")
            views[name] = array_of(tensor.to(torch_type(base.dtype)), base.kernels)
        return base.with_params(base.params.viewing(self.patterns, views))

    def _engine_and_batch(
        self, roles: Roles, given: Mapping[str, Any], dtype: torch.dtype
    ) -> tuple[Engine, PaddedBatch]:
        engine = self.engine_at(roles, dtype)
        return engine, PaddedBatch(engine, given, roles["mask"], roles["lengths"], self._checked_shapes)

    def _loss(self, call: Call, tensors: Sequence[torch.Tensor], roles: Roles) -> list[torch.Tensor]:
        """The loss, and then the gradient for each tensor in `call.wanted`."""
        given, options = self.given(call, roles), call.options
        like = self.result_type(roles, given)
        # The backward pass of a loss for each sample finds the batch as the forward pass prepared it.
        identities = list(map(id, tensors[:-1] if "cotangent" in roles else tensors))
        if call.memo.get("identities") != identities:
            seed = int(roles["seed"][""]) if "seed" in roles else None
            engine, batch = self._engine_and_batch(roles, given, like["dtype"])
            losses = Losses(engine, batch, seed, options["zero_infinity"])
            call.memo.update(identities=identities, tensors=tensors, losses=losses)
        losses = call.memo["losses"]
        batch, (wanted, inputs) = losses.batch, self._wanted_names(call)
        # Work on the batch is cached for each compiled loss, so a forward pass takes its backward pass's.
        tracked = inputs
        if call.is_per_sample and not wanted:
            tracked = tuple(name for name in self._inputs if getattr(given[name], "requires_grad", False))
        loss = losses.engine.loss(options["loss"], tracked)
        self._binder.require_labels(given, loss.reads_labels)
        if wanted:
            loss.require_gradient()

        reduction = options["reduction"]
        scale = 1 / (batch.count if reduction == "mean" else max(batch.steps, 1) if reduction == "token_mean" else 1)
        weights = filled(batch.count, scale) if wanted else None
        if weights is not None and "cotangent" in roles:
            weights *= _cotangent(roles)
        with losses.gpu:  # autograd calls from a thread of its own, whose GPU may be another
            values, gradients = losses.evaluate(loss, weights, inputs)
            value = values if call.is_per_sample else scale * float(sum(values.tolist()))
            return [_real_tensor(value, **like), *self._as_tensors(call, tensors, batch, gradients, losses.samples)]

    def _marginal_gradients(
        self, call: Call, tensors: Sequence[torch.Tensor], roles: Roles, given: Mapping[str, Any], dtype: torch.dtype
    ) -> list[torch.Tensor]:
        """The gradient for each tensor in `call.wanted`."""
        engine, batch = self._engine_and_batch(roles, given, dtype)
        names, (_, inputs) = queries.result_names(engine, call.method), self._wanted_names(call)
        cotangents = {names[int(n)]: each.cpu().double().numpy(force=True) for n, each in roles["cotangent"].items()}
        gradients = marginal_gradients(engine, batch, cotangents, inputs, **call.options)
        return self._as_tensors(call, tensors, batch, gradients, batch.dataset.numbers)

    def _as_tensors(
        self,
        call: Call,
        tensors: Sequence[torch.Tensor],
        batch: PaddedBatch,
        gradients: dict[str, Array],
        samples: Array,
    ) -> list[torch.Tensor]:
        """The gradients in `call.wanted`, each like its tensor. Those of inputs have the rows of these `samples`."""
        results, (wanted, inputs) = [], self._wanted_names(call)
        for place, name in zip(call.wanted, wanted, strict=True):
            tensor = tensors[place]
            if name not in gradients:
                results.append(tensor.new_zeros(tensor.shape))
                continue
            gradient = gradients[name]
            if name in inputs:
                gradient = batch.pad_input(self.schema.field(name), gradient, samples)
            results.append(tensor_of(gradient, tensor.device, tensor.dtype))
        return results

    def _wanted_names(self, call: Call) -> tuple[list[str | None], tuple[str, ...]]:
        """The parameter or input of each gradient that is wanted, or None for a mask; and the inputs among those."""
        if known := self._wanted.get((call.keys, call.wanted)):
            return known
        names: list[str | None] = []
        for place in call.wanted:
            role, _, name = call.keys[place].partition(":")
            if role == "value" and (name := self._binder.field_name(name)) not in self._inputs:
                raise UsageError(f"{self.schema.field(name)} requires a gradient, but labels get none; detach it")
            names.append(name if role in ("param", "value") else None)
        self._wanted[call.keys, call.wanted] = found = names, tuple(name for name in self._inputs if name in names)
        return found

    def _regularizer(self, call: Call, tensors: Sequence[torch.Tensor], roles: Roles) -> list[torch.Tensor]:
        """The regularizer's value, and then the gradient for each tensor in `call.wanted`."""
        like = self.result_type(roles, {})
        engine = self.engine_at(roles, like["dtype"])
        point = engine.parameter_values()
        with np.errstate(all="ignore"):
            value = engine.objective(engine.loss("0")).add_penalty(point, gradient := Gradient(point))
            gradients = point.split(gradient.vector() * float(_cotangent(roles)))
        wanted = zip(self._wanted_names(call)[0], (tensors[place] for place in call.wanted), strict=True)
        return [
            torch.tensor(value, **like),
            *(
                tensor_of(gradients[str(name)], tensor.device, tensor.dtype).reshape(tensor.shape)
                for name, tensor in wanted
            ),
        ]


def _place_of(tensor: torch.Tensor, dtype: torch.dtype) -> tuple[int, torch.Size] | None:
    """The address and shape of a tensor that NumPy can read in place as this dtype; otherwise None."""
    is_plain = tensor.is_cpu and tensor.dtype == dtype and tensor.is_contiguous() and not tensor.is_neg()
    return (tensor.data_ptr(), tensor.shape) if is_plain else None


def _real_tensor(value: Array | float, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    if isinstance(value, float) and abs(value) < 1e38:  # this is quicker, but would refuse an overflow
        return torch.scalar_tensor(value, dtype=dtype, device=device)
    return torch.tensor(value, dtype=dtype, device=device)


def _cotangent(roles: Roles) -> Array:
    """The gradient that autograd has passed for the call's value; 1 if it has passed none."""
    return roles["cotangent"][""].cpu().double().numpy(force=True) if "cotangent" in roles else np.ones(())


def model_copy(engine: Engine, dtype: str) -> Model:
    """A model in `dtype` that shares nothing with the engine."""
    backend, threads = engine.requested_backend, engine.requested_threads
    return from_bytes(engine.to_bytes(), engine.name, backend, dtype, threads, None, engine.inference)
