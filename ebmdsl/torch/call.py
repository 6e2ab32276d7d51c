"""One call of a layer, as a function from a flat list of tensors to a list of tensors.

Autograd, `torch.func` and the tracers see only tensors in flat lists, so everything else about a call is kept here.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ebmdsl.data.dataset import replaced

# The methods that have one result. The others are queries, whose results come in the order of `result_names`.
OBJECTIVES = ("loss", "regularizer")
DIFFERENTIABLE = (*OBJECTIVES, "marginals")


@dataclass
class Call:
    """A method of the layer with its options, ready to be called on the tensors that `keys` name.

    A key is a role, and for most roles a name after a colon: "param:A", "value:score", "mask", "lengths:T". A
    positional argument has its position as its name.

    The roles are "param"; "entries", the indices at which a sparse parameter has values; "value", an input or labels;
    "mask" and "lengths", which tell steps from padding; "seed"; and "cotangent", the gradient for the result,
    whose name for marginals is the result's position.
    """

    run: Callable[["Call", Sequence[torch.Tensor]], list[torch.Tensor]]  # computes the results
    method: str  # its name, such as "loss" or "decode"
    options: Mapping[str, Any]
    keys: tuple[str, ...]  # of the tensors
    others: Mapping[str, Any] = field(default_factory=dict)  # the arguments that are not tensors, by their keys
    wanted: tuple[int, ...] = ()  # the indices of the tensors whose gradients follow the value in the results
    is_operator: bool = False  # whether it runs through `torch.ops.ebmdsl`
    memo: dict[str, Any] = field(default_factory=dict)  # what the forward pass leaves for the backward pass

    def __call__(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self.run(self, tensors)

    @property
    def is_per_sample(self) -> bool:
        """Whether the result is a loss for each sample, with no reduction."""
        return self.options.get("reduction") == "none"

    def with_key(self, key: str) -> "Call":
        """The same call with one more tensor, at the end."""
        return replaced(self, keys=(*self.keys, key))

    def with_gradients(self, is_wanted: Sequence[bool]) -> "Call":
        """The same call, which after its value also returns the gradient for each tensor that is wanted.

        The gradients are those of the value times the tensor "cotangent", if there is one. For marginals they
        are those of the sum of each result times its cotangent, and they come alone.
        """
        return replaced(self, wanted=tuple([index for index, flag in enumerate(is_wanted) if flag]))

    def by_role(self, tensors: Sequence[torch.Tensor]) -> dict[str, dict[str, Any]]:
        """All arguments, as {role: {name: value}}. A role with no name has the name ""."""
        roles: dict[str, dict[str, Any]] = {"param": {}, "entries": {}, "value": {}, "mask": {}, "lengths": {}}
        for key, value in (*zip(self.keys, tensors, strict=True), *self.others.items()):
            role, _, name = key.partition(":")
            roles.setdefault(role, {})[name] = value
        return roles


def keyed(values: Sequence[Any], named: Mapping[str, Any], mask: Any, lengths: Any) -> dict[str, Any]:
    """The user's arguments by their keys, without those that are None."""
    arguments = {f"value:{name}": value for name, value in [*enumerate(values), *named.items()] if value is not None}
    for role, given in (("mask", mask), ("lengths", lengths)):
        if given is None:
            continue
        if isinstance(given, torch.Tensor) or not isinstance(given, Mapping):  # the first test is the quicker
            arguments[role] = given
        else:
            arguments.update({f"{role}:{size}": value for size, value in given.items() if value is not None})
    return arguments
