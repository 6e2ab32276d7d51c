"""The state that a training run needs in order to resume, and its conversion to and from tensors.

A state is a tree of dicts, lists, numbers and arrays. `checkpoint.py` stores it in a safetensors file.
"""

import json
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from ebmdsl.backends.arrays import sent_to, to_host
from ebmdsl.backends.interface import Array

State = dict[str, Any]
PREFIX = "resume/"  # starts the name of each tensor that holds state


class Resumable:
    """An object whose state can be saved in a checkpoint, and restored into a new instance.

    `CHECKPOINTED` names the attributes that make up the state. Each is stored under its name, or under the key that
    `CHECKPOINT_KEYS` gives it. The keys are part of the checkpoint format, so they must never change.
    """

    CHECKPOINTED: ClassVar[tuple[str, ...]] = ()
    CHECKPOINT_KEYS: ClassVar[Mapping[str, str]] = {}

    def state(self) -> State:
        """The present state. It shares arrays with the object, so store it before the next step."""
        values = {self.CHECKPOINT_KEYS.get(name, name): getattr(self, name) for name in self.CHECKPOINTED}
        return {key: value.state() if isinstance(value, Resumable) else value for key, value in values.items()}

    def restore(self, state: State) -> None:
        """Loads a result of `state`. Raises a ValueError, LookupError or the like if it does not fit this object."""
        for name in self.CHECKPOINTED:
            stored = state[self.CHECKPOINT_KEYS.get(name, name)]
            if isinstance(fresh := getattr(self, name), Resumable):
                fresh.restore(stored)
            else:
                setattr(self, name, like(fresh, stored))


def like(fresh: Any, stored: Any) -> Any:
    """A stored number, list of numbers or array, with the type and on the device of the value `fresh`.

    Raises a ValueError if an array's shape or dtype differs from that of `fresh`.
    """
    if isinstance(fresh, list):
        return [float(number) for number in stored]
    if isinstance(fresh, int | float):
        return type(fresh)(stored)
    require(stored.shape == fresh.shape and stored.dtype == fresh.dtype)
    return sent_to(fresh, np.array(stored))


def require(condition: Any) -> None:
    """Raises a ValueError unless a condition on a stored state holds. `Checkpoint` reports that as a damaged file."""
    if not condition:
        raise ValueError("the state does not fit the run")


def to_tensors(state: State) -> dict[str, Array]:
    """The state as named tensors: one for each of its arrays, and one that holds the rest of the tree as JSON."""
    tensors: dict[str, Array] = {}

    def extract_array(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        tensors[name := f"{PREFIX}{len(tensors)}"] = to_host(value)
        return {PREFIX: name}

    tree = json.dumps(state, default=extract_array)
    return tensors | {f"{PREFIX}tree": np.frombuffer(tree.encode(), np.uint8)}


def from_tensors(tensors: Mapping[str, Array]) -> State | None:
    """The inverse of `to_tensors`; None if the tensors hold no state."""
    if f"{PREFIX}tree" not in tensors:
        return None
    tree = tensors[f"{PREFIX}tree"].tobytes()
    return dict(json.loads(tree, object_hook=lambda node: tensors[node[PREFIX]] if PREFIX in node else node))
