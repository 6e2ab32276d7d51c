"""`Layer`, a model as a PyTorch module: its parameters, its state and its methods."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ebmdsl import pickles
from ebmdsl.backends.interface import Array
from ebmdsl.errors import UsageError, warn
from ebmdsl.model import Model
from ebmdsl.runtime.arguments import valid_beta, valid_integer
from ebmdsl.runtime.engine import Engine
from ebmdsl.runtime.sparse import Pattern
from ebmdsl.torch import functions, operators, queries
from ebmdsl.torch.arguments import valid_reduction
from ebmdsl.torch.call import Call, keyed
from ebmdsl.torch.evaluator import Evaluator, model_copy, untraced

Tensors = dict[str, torch.Tensor]
# The attributes that a pickle leaves out: `__setstate__` makes them from the state's entry "_ebmdsl".
_REBUILT = (
    *("_engine", "_paths", "_entries", "_evaluator", "_description"),
    *("_answer_names", "_marginal_names", "_losses_without_draws"),
)


class Layer(nn.Module):
    """A model's loss as a PyTorch module. It starts from a copy of the model's parameters.

    Calls take the inputs and then the outputs, in the order declared or by name, with samples along the first axis.
    `loss` is the text of a loss, by default the model's. `reduction` is "mean", "sum", "token_mean" or "none". With
    `zero_infinity`, a sample whose labels are impossible has the loss 0 and no gradient, and is no error.
    """

    def __init__(
        self, model: Model, loss: str | None = None, reduction: str = "mean", zero_infinity: bool = False
    ) -> None:
        super().__init__()
        if not isinstance(model, Model):
            raise UsageError(f"a Layer takes a model from ebmdsl.compile or ebmdsl.load; not {model!r:.60}")
        engine = model.engine
        engine.vocabulary.require_learned()
        self.loss = engine.trained_loss if loss is None and engine.program.loss is None else loss
        self.reduction, self.zero_infinity = valid_reduction(reduction), zero_infinity
        if self.loss is not None:
            engine.loss(self.loss)  # so that a fault in it shows here
        self._engine = engine.with_params(engine.params.with_vocabulary(engine.vocabulary))  # `fit` may change `model`
        self._paths: dict[str, tuple[str, ...]] = {}  # the attributes that lead to each parameter
        self._entries: dict[str, str] = {}  # the buffer that lists each sparse parameter's entries
        for name in engine.params:
            self._register(name, *engine.params.stored(name))
        self._precompute()

    def _precompute(self) -> None:
        """Works out beforehand what calls need of the model, since `torch.compile` cannot trace its code."""
        self._mark_trained_loss(self._engine)
        self._evaluator = Evaluator(self._engine)
        takes_lists = any(field.kind in ("text", "features") for field in self._evaluator.schema.with_role("input"))
        # The model as text for the operators; "" if it cannot be traced.
        self._description = "" if takes_lists else operators.describe(self._evaluator)
        self._answer_names = queries.result_names(self._engine, "decode")
        self._marginal_names = queries.result_names(self._engine, "marginals")
        has_loss = self.loss is not None or self._engine.program.loss is not None
        # The losses that are known to use no random numbers, and so need no seed.
        self._losses_without_draws = [self.loss] if has_loss and not self._engine.loss(self.loss).is_random else []

    def _mark_trained_loss(self, engine: Engine) -> None:
        """Marks the model as trained with the layer's loss, which decides how predictions treat latents."""
        if self.loss is not None:
            engine.trained_loss, engine.cached_latent_plan = self.loss, None

    def _register(self, name: str, pattern: Pattern, values: Array) -> None:
        """Register a parameter, in submodules if its name has dots, and a buffer for a sparse one's entries."""

        def unused_name(module: nn.Module, attribute: str) -> str:
            children = dict(module.named_children())
            while hasattr(module, attribute) and attribute not in children:  # such as `train` or `type`
                attribute += "_"
            return attribute

        module: nn.Module = self
        *parents, last = name.split(".")
        path = []
        for parent in parents:
            path.append(unused_name(module, parent))
            if not hasattr(module, path[-1]):
                module.add_module(path[-1], nn.Module())
            module = getattr(module, path[-1])
        path.append(unused_name(module, last))
        module.register_parameter(path[-1], nn.Parameter(torch.tensor(values)))
        self._paths[name] = tuple(path)
        if pattern.keys is not None:
            self._entries[name] = unused_name(self, f"{name}_entries")
            self.register_buffer(self._entries[name], torch.tensor(pattern.keys))
            if not len(pattern.keys):
                warn(f"the sparse parameter '{name}' has no entries to learn; model.fit(data, epochs=0) finds them")

    @property
    def params(self) -> dict[str, torch.Tensor]:
        """The parameters, by the model's names. A sparse one lists the entries that exist."""
        return {name: functools.reduce(getattr, path, self) for name, path in self._paths.items()}  # type: ignore[misc]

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
        loss = self.loss if loss is None else loss
        options = {
            "loss": loss,
            "reduction": valid_reduction(self.reduction if reduction is None else reduction),
            "zero_infinity": bool(self.zero_infinity),
        }
        draws = loss not in self._losses_without_draws and (
            torch.compiler.is_dynamo_compiling() or self._engine.loss(loss).is_random
        )
        return self._call("loss", keyed(values, named, mask, lengths) | (_seed() if draws else {}), options)[0]

    def decode(
        self,
        /,
        *values: Any,
        mask: Any = None,
        lengths: Any = None,
        clamp: bool = False,
        latents: str | None = None,
        beta: float | None = None,
        **named: Any,
    ) -> Tensors:
        """The best value of each output and latent, padded like the inputs: with -100, or NaN for reals.

        `latents` and `beta` are as in `Model.predict`, and by default follow the layer's loss.
        """
        options = {"clamp": bool(clamp), "latents": latents, "beta": None if beta is None else valid_beta(beta)}
        found = self._call("decode", keyed(values, named, mask, lengths), options)
        return dict(zip(self._answer_names, found, strict=True))

    def nbest(
        self,
        /,
        *values: Any,
        k: int,
        mask: Any = None,
        lengths: Any = None,
        clamp: bool = False,
        latents: str | None = None,
        **named: Any,
    ) -> tuple[Tensors, torch.Tensor]:
        """Each sample's `k` best answers with distinct outputs, best first, and their energies.

        The answers are as from `decode`, but [batch, k, ...], and the energies are [batch, k]. Where a sample has
        fewer answers, the rest are padding, with the energy inf.
        """
        options = {"clamp": bool(clamp), "count": valid_integer("k", k, 1), "latents": latents}
        *answers, energies = self._call("nbest", keyed(values, named, mask, lengths), options)
        return dict(zip(self._answer_names, answers, strict=True)), energies

    def sample(
        self,
        /,
        *values: Any,
        n: int = 1,
        mask: Any = None,
        lengths: Any = None,
        clamp: bool = False,
        beta: float = 1.0,
        **named: Any,
    ) -> tuple[Tensors, torch.Tensor]:
        """`n` draws for each sample, with probability proportional to exp(-beta E), and their energies.

        The draws are as from `decode`, but [batch, n, ...], and the energies are [batch, n]. The seed comes from
        PyTorch's generator.
        """
        if beta == math.inf:
            raise UsageError("sampling needs a finite beta; `decode` gives the best answer")
        options = {"clamp": bool(clamp), "count": valid_integer("n", n, 1), "beta": valid_beta(beta)}
        *draws, energies = self._call("sample", keyed(values, named, mask, lengths) | _seed(), options)
        return dict(zip(self._answer_names, draws, strict=True)), energies

    def marginals(
        self,
        /,
        *values: Any,
        mask: Any = None,
        lengths: Any = None,
        clamp: bool = False,
        beta: float = 1.0,
        **named: Any,
    ) -> Tensors:
        """Each variable's probabilities along a last axis, padded with 0.

        Where inference is exact, those of discrete variables have gradients for the parameters and the real inputs.
        """
        options = {"clamp": bool(clamp), "beta": valid_beta(beta)}
        found = self._call("marginals", keyed(values, named, mask, lengths), options)
        return dict(zip(self._marginal_names, found, strict=True))

    def regularizer(self) -> torch.Tensor:
        """The model's `regularizer`, to add to a loss; 0 if it has none."""
        return self._call("regularizer", {}, {})[0]

    def to_model(self) -> Model:
        """A new model with the present parameters, to query, save or compile without PyTorch."""
        roles = {"param": self.params, "entries": {}}
        engine = self._evaluator.engine_at(roles, self._evaluator.result_type(roles, {})["dtype"])
        self._mark_trained_loss(engine := engine.with_params(engine.params))  # a copy, since the evaluator keeps it
        return model_copy(engine, engine.dtype.name)

    def _call(self, method: str, given: Mapping[str, Any], options: Mapping[str, Any]) -> list[torch.Tensor]:
        """Through an operator while PyTorch records a graph, and otherwise directly, which is quicker."""
        arguments: dict[str, Any] = {}
        for name, path in self._paths.items():
            arguments[f"param:{name}"] = functools.reduce(getattr, path, self)
        for name, buffer in self._entries.items():
            arguments[f"entries:{name}"] = getattr(self, buffer)
        arguments.update(given)
        if operators.is_tracing():
            if self._description and all(isinstance(value, torch.Tensor) for value in given.values()):
                return operators.call_operator(method, self._description, arguments, (), options)
            if not torch.compiler.is_dynamo_compiling():  # which ends its graph here
                raise UsageError(
                    "a Layer can be traced or exported only if its values, mask and lengths are all tensors; "
                    "a model with text or features cannot be"
                )
        return self._call_directly(method, arguments, options)

    @untraced
    def _call_directly(
        self, method: str, arguments: Mapping[str, Any], options: Mapping[str, Any]
    ) -> list[torch.Tensor]:
        tensors: dict[str, Any] = {}
        others: dict[str, Any] = {}
        for key, value in arguments.items():
            (tensors if isinstance(value, torch.Tensor) else others)[key] = value
        call = Call(self._evaluator.run, method, options, tuple(tensors), others)
        return functions.apply(call, list(tensors.values()))

    def extra_repr(self) -> str:
        """The model's name, the loss and the reduction, for `repr`."""
        declared = self._engine.program.loss
        loss = declared.text if self.loss is None and declared else self.loss
        return f"{self._engine.name}, loss={loss!r}, reduction={self.reduction!r}"

    def __getstate__(self) -> dict[str, Any]:
        """PyTorch's state of the module and the layer's options, with the model as a trained file."""
        state = super().__getstate__()  # type: ignore[no-untyped-call]
        stored = {"model": self._engine.pickled_arguments(), "paths": self._paths, "entries": self._entries}
        return {name: value for name, value in state.items() if name not in _REBUILT} | {"_ebmdsl": stored}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_ebmdsl" not in state:
            state = pickles.upgrade_layer_state(state, dir(type(self)))
        stored = state.pop("_ebmdsl")
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._engine = pickles.open_model(*stored["model"]).engine
        self._paths, self._entries = stored["paths"], stored["entries"]
        self._precompute()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any, **options: Any) -> None:
        """A sparse parameter takes on the saved entries, however many they are."""
        for name, buffer in self._entries.items():
            if (saved := state_dict.get(prefix + buffer)) is None:
                continue
            keys, shape = saved.numpy(force=True).copy(), self._engine.params.pattern(name).shape
            values, parameter = state_dict.get(prefix + self._paths[name][0]), self.params[name]
            is_listed = keys.dtype == np.int64 and keys.ndim == 1 and getattr(values, "shape", None) == keys.shape
            if not is_listed or (np.diff(keys, prepend=-1, append=np.prod(shape)) <= 0).any():  # kernels trust them
                raise UsageError(
                    f"the saved entries of the sparse parameter '{name}' do not fit its shape {list(shape)}"
                )
            self._engine.params.reset(name, Pattern(shape, keys))
            if parameter.shape != keys.shape:
                parameter.data, parameter.grad = parameter.new_empty(keys.shape), None
                setattr(self, buffer, getattr(self, buffer).new_empty(keys.shape))
        if self._entries:
            self._precompute()
        super()._load_from_state_dict(state_dict, prefix, *rest, **options)


def _seed() -> Tensors:
    """A tensor from PyTorch's generator, so that a recorded graph draws a new one at each run."""
    return {"seed": torch.randint(1 << 62, (), device="cpu")}
