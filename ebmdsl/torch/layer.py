"""The module: its parameters and state, and what its calls take."""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

import numpy as np
import torch
from torch import nn

from ebmdsl.errors import DataError, UsageError, warn
from ebmdsl.kernels.interface import Array
from ebmdsl.model import Model, _from_bytes
from ebmdsl.runtime.parameters import Parameters
from ebmdsl.runtime.sparse import Pattern
from ebmdsl.torch import queries
from ebmdsl.torch.arguments import bind, bind_query, require_labels, valid_reduction
from ebmdsl.torch.arrays import array_of, tensor_of
from ebmdsl.torch.functions import EachLoss, Losses, Penalty, TotalLoss
from ebmdsl.torch.padding import PaddedBatch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def _untraced(method: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Keeps `torch.compile` from rewriting the runtime's NumPy. Its tracer is slow to import, so this waits for it."""
    disabled: list[Callable[Arguments, Result]] = []

    @functools.wraps(method)
    def call(*values: Arguments.args, **named: Arguments.kwargs) -> Result:
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(torch.compiler.disable(method))  # type: ignore[no-untyped-call]
        return (disabled[0] if disabled else method)(*values, **named)

    return call


class Layer(nn.Module):
    """A model's loss as a module. It starts from a copy of the model's parameters.

    Calls take the inputs and then the outputs, in the order declared or by name, with samples along the first axis.
    """

    def __init__(self, model: Model, loss: str | None = None, reduction: str = "mean") -> None:
        super().__init__()
        if not isinstance(model, Model):
            raise UsageError(f"a Layer takes a model from ebmdsl.compile or ebmdsl.load; not {model!r:.60}")
        model._vocabulary.require_learned()
        self.loss = model._trained_loss if loss is None and model._program.loss is None else loss
        self.reduction = valid_reduction(reduction)
        if self.loss is not None:
            model._loss(self.loss)  # so that a fault in it shows here
        self._model = model
        self._twins: dict[str, Model] = {}  # the same in the other dtype
        self._patterns: dict[str, Pattern] = {}
        self._paths: dict[str, tuple[str, ...]] = {}  # the attributes that lead to each parameter
        self._entries: dict[str, str] = {}  # the buffer that lists each sparse parameter's entries
        for name in model.params:
            self._adopt(name, *model.params.stored(name))

    def _adopt(self, name: str, pattern: Pattern, values: Array) -> None:
        def free(module: nn.Module, word: str) -> str:
            while hasattr(module, word) and word not in module._modules:  # such as `train` or `type`
                word += "_"
            return word

        module: nn.Module = self
        *parents, last = name.split(".")
        path = []
        for parent in parents:
            path.append(free(module, parent))
            if not hasattr(module, path[-1]):
                module.add_module(path[-1], nn.Module())
            module = getattr(module, path[-1])
        path.append(free(module, last))
        module.register_parameter(path[-1], nn.Parameter(torch.tensor(values)))
        self._patterns[name], self._paths[name] = pattern, tuple(path)
        if pattern.keys is not None:
            self._entries[name] = free(self, f"{name}_entries")
            self.register_buffer(self._entries[name], torch.tensor(pattern.keys))
            if not len(pattern.keys):
                warn(f"the sparse parameter '{name}' has no entries to learn; model.fit(data, epochs=0) finds them")

    @property
    def params(self) -> dict[str, torch.Tensor]:
        """The parameters, by the model's names. A sparse one lists the entries that exist."""
        return {name: functools.reduce(getattr, path, self) for name, path in self._paths.items()}  # type: ignore[misc]

    @_untraced
    def forward(
        self,
        /,
        *values: Any,
        mask: Any = None,
        lengths: Any = None,
        reduction: str | None = None,
        loss: str | None = None,
        **named: Any,
    ) -> torch.Tensor:
        """The loss, without the regularizer. `mask` or `lengths` says which steps count; a label of -100 is missing."""
        reduction = valid_reduction(self.reduction if reduction is None else reduction)
        given = bind(self._model._program.schema, values, named)
        model, params, device = self._now(given)
        batch = PaddedBatch(model, given, mask, lengths)
        inputs = {name: rows for name, rows in batch.reals.items() if rows.requires_grad and torch.is_grad_enabled()}
        objective = model._objective(model._loss(self.loss if loss is None else loss, tuple(inputs)))
        require_labels(model._program.schema, given, any(query.over != "all" for query in objective.loss.queries))
        if not batch.count:
            raise DataError("the batch has no samples, so there is no loss")
        blocks, point = model._prepare(batch.dataset, uses_labels=True).blocks, model.params.point(model._kernels)
        seed = int(torch.randint(1 << 62, ())) if objective.loss.is_random else None
        call = Losses(objective, blocks, point, list(inputs), seed, device, _torch_type(model))
        tensors = [*params, *inputs.values()]
        if reduction == "none":
            return EachLoss.apply(call, *tensors)  # type: ignore[no-any-return, no-untyped-call]
        scale = 1 / (1 if reduction == "sum" else batch.count if reduction == "mean" else max(batch.steps, 1))
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
            return TotalLoss.apply(call, batch.count, scale, *tensors)  # type: ignore[no-any-return, no-untyped-call]
        return torch.tensor(scale * call.values().sum(), dtype=call.dtype, device=device)

    @_untraced
    @torch.no_grad()
    def decode(
        self,
        /,
        *values: Any,
        mask: Any = None,
        lengths: Any = None,
        clamp: bool = False,
        latents: str = "min",
        beta: float = 1.0,
        **named: Any,
    ) -> dict[str, torch.Tensor]:
        """The best value of each output and latent, padded like the inputs: with -100, or NaN for reals."""
        given = bind_query(self._model._program.schema, values, named, clamp)
        model, _, device = self._now(given)
        found = queries.best_answers(model, PaddedBatch(model, given, mask, lengths), clamp, latents, beta)
        return {name: tensor_of(array, device) for name, array in found.items()}

    @_untraced
    @torch.no_grad()
    def marginals(
        self,
        /,
        *values: Any,
        mask: Any = None,
        lengths: Any = None,
        clamp: bool = False,
        beta: float = 1.0,
        **named: Any,
    ) -> dict[str, torch.Tensor]:
        """Each variable's probabilities along a last axis, padded with 0. They have no gradient."""
        given = bind_query(self._model._program.schema, values, named, clamp)
        model, _, device = self._now(given)
        found = queries.marginals(model, PaddedBatch(model, given, mask, lengths), clamp, beta)
        return {name: tensor_of(array, device) for name, array in found.items()}

    @_untraced
    def regularizer(self) -> torch.Tensor:
        """The model's `regularizer`, to add to a loss; 0 if it has none."""
        model, params, device = self._now({})
        if model._program.regularizer is None or not params:
            return torch.zeros((), dtype=_torch_type(model), device=device)
        objective = model._objective(model._loss("0"))
        return Penalty.apply(objective, model.params.point(model._kernels), *params)  # type: ignore[no-any-return, no-untyped-call]

    def to_model(self) -> Model:
        """A new model with the present parameters, to query, save or compile without PyTorch."""
        model = self._now({})[0]
        model._trained_loss = model._trained_loss if self.loss is None else self.loss
        return _copy(model, model._dtype.name)

    def extra_repr(self) -> str:
        declared = self._model._program.loss
        loss = declared.text if self.loss is None and declared else self.loss
        return f"{self._model.name}, loss={loss!r}, reduction={self.reduction!r}"

    def __getstate__(self) -> dict[str, Any]:
        patterns = {name: Pattern(own.shape, own.keys) for name, own in self._patterns.items()}  # without their caches
        return {**super().__getstate__(), "_twins": {}, "_patterns": patterns}  # type: ignore[no-untyped-call]

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        """A sparse parameter takes on the saved entries, however many they are."""
        for name, buffer in self._entries.items():
            if (saved := state_dict.get(prefix + buffer)) is None:
                continue
            keys, shape = saved.numpy(force=True).copy(), self._patterns[name].shape
            values, parameter = state_dict.get(prefix + self._paths[name][0]), self.params[name]
            is_listed = keys.dtype == np.int64 and keys.ndim == 1 and getattr(values, "shape", None) == keys.shape
            if not is_listed or (np.diff(keys, prepend=-1, append=np.prod(shape)) <= 0).any():  # kernels trust them
                raise UsageError(
                    f"the saved entries of the sparse parameter '{name}' do not fit its shape {list(shape)}"
                )
            self._patterns[name] = Pattern(shape, keys)
            if parameter.shape != keys.shape:
                parameter.data, parameter.grad = parameter.new_empty(keys.shape), None
                setattr(self, buffer, getattr(self, buffer).new_empty(keys.shape))
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)

    def _now(self, given: dict[str, Any]) -> tuple[Model, list[torch.Tensor], torch.device]:
        """A model that reads the parameters' own memory, those parameters, and the device for results.

        It is in float64 if a parameter or a real input is. The real tensors of `given` are cast to its dtype.
        """
        schema, params = self._model._program.schema, self.params
        tensors = {name: value for name, value in given.items() if isinstance(value, torch.Tensor)}
        reals = {name: tensor for name, tensor in tensors.items() if schema.field(name).kind == "real"}
        deciding = [*params.values(), *(own for name, own in reals.items() if schema.field(name).role == "input")]
        is_double = (
            any(own.dtype == torch.float64 for own in deciding) if deciding else self._model._dtype == np.float64
        )
        base = self._in_dtype("float64" if is_double else "float32")
        dtype, model = _torch_type(base), object.__new__(type(base))
        given.update({name: tensor.to(dtype) for name, tensor in reals.items()})
        params = {name: tensor.to(dtype) for name, tensor in params.items()}
        views = Parameters(base._vocabulary, base._dtype)
        views.place, views._patterns = base._kernels.place, dict(self._patterns)
        for name, tensor in params.items():
            if tensor.shape != (shape := self._patterns[name].stored_shape):
                raise UsageError(f"parameter '{name}' has shape {list(shape)}, not {list(tensor.shape)}")
            views._values[name] = array_of(tensor, base._kernels)
        vars(model).update(vars(base), _params=views)
        first = next(iter([*reals.values(), *params.values(), *tensors.values()]), None)
        return model, list(params.values()), torch.device("cpu") if first is None else first.device

    def _in_dtype(self, dtype: str) -> Model:
        if self._model._dtype == dtype:
            return self._model
        if dtype not in self._twins:
            self._twins[dtype] = _copy(self._model, dtype)
        return self._twins[dtype]


def _copy(model: Model, dtype: str) -> Model:
    options: Mapping[str, Any] = model._options
    return _from_bytes(
        model._to_bytes(), model.name, options["backend"], dtype, options["threads"], None, model.inference
    )


def _torch_type(model: Model) -> torch.dtype:
    return torch.float64 if model._dtype == np.float64 else torch.float32
