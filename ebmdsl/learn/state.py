"""What a run must remember in order to go on later: a tree of dicts, lists, numbers and arrays."""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array

State = dict[str, Any]
PREFIX = "resume/"


class Resumable:
    """Its state is the attributes that `KEPT` names. A new instance shows what kind and shape each must have."""

    KEPT: ClassVar[tuple[str, ...]] = ()

    def state(self) -> State:
        """It shares arrays with the run, so store it before the next step."""
        values = {name: getattr(self, name) for name in self.KEPT}
        return {name: own.state() if isinstance(own, Resumable) else own for name, own in values.items()}

    def restore(self, state: State) -> None:
        for name in self.KEPT:
            if isinstance(fresh := getattr(self, name), Resumable):
                fresh.restore(state[name])
            else:
                setattr(self, name, like(fresh, state[name]))


def like(fresh: Any, stored: Any) -> Any:
    """A stored number, list of numbers or array, checked against a fresh one and placed as that is."""
    if isinstance(fresh, list):
        return [float(number) for number in stored]
    if isinstance(fresh, int | float):
        return type(fresh)(stored)
    require(stored.shape == fresh.shape and stored.dtype == fresh.dtype)
    return sent_to(fresh, np.array(stored))


def require(condition: Any) -> None:
    if not condition:
        raise ValueError("the state does not fit the run")


def to_tensors(state: State) -> dict[str, Array]:
    tensors: dict[str, Array] = {}

    def set_aside(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        tensors[name := f"{PREFIX}{len(tensors)}"] = to_host(value)
        return {PREFIX: name}

    tree = json.dumps(state, default=set_aside)
    return tensors | {f"{PREFIX}tree": np.frombuffer(tree.encode(), np.uint8)}


def from_tensors(tensors: Mapping[str, Array]) -> State | None:
    if f"{PREFIX}tree" not in tensors:
        return None
    tree = tensors[f"{PREFIX}tree"].tobytes()
    return dict(json.loads(tree, object_hook=lambda node: tensors[node[PREFIX]] if PREFIX in node else node))
