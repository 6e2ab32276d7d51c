"""A layer's calls as the custom operators `torch.ops.ebmdsl.*`, which tracers record instead of their results.

An operator takes the model as text, so a saved graph runs in any process that has imported `ebmdsl.torch`. Saved graphs
rely on these schemas, on that text's form and on the keys of `Call`: add to them, but do not change them.

A `Call` is a method of the layer with its options, and its *keys* name its tensors, as in "param:A". An `Evaluator`
runs calls on the model.
"""

import base64
import dataclasses
import functools
import json
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ebmdsl.model import from_bytes
from ebmdsl.program.options import Inference
from ebmdsl.torch import functions, queries
from ebmdsl.torch.arrays import torch_type
from ebmdsl.torch.call import OBJECTIVES, Call
from ebmdsl.torch.evaluator import Evaluator
from ebmdsl.torch.padding import PaddedShapes

# Each method's options, with their types in PyTorch's schema language.
_OPTIONS = {
    "loss": {"loss": "str?", "reduction": "str", "zero_infinity": "bool"},
    "regularizer": {},
    "decode": {"clamp": "bool", "latents": "str?", "beta": "float?"},
    "marginals": {"clamp": "bool", "beta": "float"},
    "nbest": {"clamp": "bool", "count": "int", "latents": "str?"},
    "sample": {"clamp": "bool", "count": "int", "beta": "float"},
}


def is_tracing() -> bool:
    """Whether PyTorch is recording a graph, in which results worked out by NumPy would become constants."""
    return (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        # PyTorch has no public test for `make_fx`.
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None  # noqa: SLF001
    )


def describe(evaluator: Evaluator) -> str:
    """The model as an operator's first argument: its options, and its trained file with all parameters at 0."""
    zeros = {name: torch.zeros(pattern.stored_shape, device="cpu") for name, pattern in evaluator.patterns.items()}
    engine = evaluator.engine_at({"param": zeros, "entries": {}}, torch_type(evaluator.engine.dtype))
    engine.training = {}
    file = base64.b64encode(zlib.compress(engine.to_bytes())).decode()
    options = {"backend": engine.requested_backend, "threads": engine.requested_threads}
    return json.dumps({**options, "inference": dataclasses.asdict(engine.inference), "file": file}, default=int)


@functools.lru_cache(maxsize=64)
def _evaluator(description: str) -> Evaluator:
    """The evaluator for a result of `describe`."""
    parts = json.loads(description)
    content, inference = zlib.decompress(base64.b64decode(parts["file"])), Inference(**parts["inference"])
    engine = from_bytes(content, "<traced layer>", parts["backend"], None, parts["threads"], None, inference).engine
    return Evaluator(engine)


def call_operator(
    method: str,
    description: str,
    arguments: Mapping[str, torch.Tensor],
    wanted: Sequence[int],
    options: Mapping[str, Any],
) -> list[torch.Tensor]:
    """Call `torch.ops.ebmdsl.METHOD`. `wanted` holds the indices of the arguments whose gradients follow the value."""
    operator = getattr(torch.ops.ebmdsl, method).default
    in_order = [options[name] for name in _OPTIONS[method]]
    return operator(description, " ".join(arguments), list(arguments.values()), list(wanted), *in_order)  # type: ignore[no-any-return]


def _kernel(
    step: Any,
    method: str,
    description: str,
    keys: str,
    tensors: Sequence[torch.Tensor],
    wanted: Sequence[int],
    *rest: Any,
) -> list[torch.Tensor]:
    """Turns an operator's arguments back into a `Call`, and does one of the steps below with it."""

    def below_autograd(call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        with torch._C._AutoDispatchBelowAutograd():  # noqa: SLF001 (PyTorch has no public name for it)
            arguments = dict(zip(call.keys, tensors, strict=True))
            return call_operator(method, description, arguments, call.wanted, call.options)

    options = dict(zip(_OPTIONS[method], rest, strict=True))
    call = Call(below_autograd, method, options, tuple(keys.split()), wanted=tuple(wanted), is_operator=True)
    return step(_evaluator(description), call, tensors)  # type: ignore[no-any-return]


def _differentiate(evaluator: Evaluator, call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The step for autograd and `torch.func`: applies the layer's rules for derivatives and `vmap`."""
    return functions.apply(call, tensors)


def _compute(evaluator: Evaluator, call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The step that computes the results. They are copied, since each must have aligned memory of its own."""
    results = evaluator.run(call, tensors)
    return [result.clone(memory_format=torch.contiguous_format) for result in results]


def _empty_results(evaluator: Evaluator, call: Call, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """The results' shapes and dtypes, for tracers whose tensors hold no values."""
    roles = call.by_role(tensors)
    given = evaluator.given(call, roles)
    like = evaluator.result_type(roles, given)
    gradients = [tensors[place].new_empty(tensors[place].shape) for place in call.wanted]
    if call.method not in OBJECTIVES and call.wanted:
        return gradients
    if call.method in OBJECTIVES and not call.is_per_sample:
        return [torch.empty((), **like), *gradients]
    unknown = torch.library.get_ctx().new_dynamic_size
    padded = PaddedShapes(evaluator.engine, given, roles["mask"], roles["lengths"])
    if call.is_per_sample:
        return [torch.empty(padded.count, **like), *gradients]
    shapes = queries.result_shapes(evaluator.engine, padded, call.method, call.options.get("count"), unknown)
    return [torch.empty(shape, **like if is_real else like | {"dtype": torch.int64}) for shape, is_real in shapes]


_library = torch.library.Library("ebmdsl", "DEF")  # type: ignore[no-untyped-call]


def _register(method: str) -> None:
    """Define the operator for one of the layer's methods."""
    options = "".join(f", {kind} {name}" for name, kind in _OPTIONS[method].items())
    schema = f"{method}(str model, str keys, Tensor[] tensors, int[] wanted{options}) -> Tensor[]"
    _library.define(schema, tags=[torch.Tag.cudagraph_unsafe])  # type: ignore[no-untyped-call]
    # `register_autograd` would drop tangents and refuse `torch.func`, so the layer's own rules serve both.
    steps = {
        "FuncTorchDynamicLayerFrontMode": _differentiate,
        "Autograd": _differentiate,
        "CompositeExplicitAutograd": _compute,
    }
    for dispatch_key, step in steps.items():
        _library.impl(method, functools.partial(_kernel, step, method), dispatch_key)  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"ebmdsl::{method}", functools.partial(_kernel, _empty_results, method), lib=_library)


for _method in _OPTIONS:
    _register(_method)
