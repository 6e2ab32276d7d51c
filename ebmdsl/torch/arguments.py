"""Checking what a layer is called with.

A *field* is an input or output that the model declares.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from ebmdsl.data.label_sets import takes_sets
from ebmdsl.errors import DataError, UsageError, unknown_choice
from ebmdsl.program.schema import Field, Schema

REDUCTIONS = ("mean", "sum", "token_mean", "none")


class Binder:
    """Matches a call's values to a model's fields. A positional argument's key is its position, as text."""

    def __init__(self, schema: Schema) -> None:
        self._inputs, self._outputs = schema.with_role("input"), schema.with_role("output")
        self._fields = {field.name: field for field in self._inputs + self._outputs}
        self._positions = {str(position): name for position, name in enumerate(self._fields)}
        self._keys: dict[tuple[Any, ...], list[tuple[Field, str]]] = {}  # the results of `_match`
        self._value_counts = {
            field.name: len(schema.domain(field.values).values or ()) if field.kind == "label" else field.values
            for field in self._outputs
        }

    def field_name(self, key: str) -> str:
        """The name of the input or output that a value is for."""
        return self._positions.get(key, key)

    def bind(self, values: Mapping[str, Any], takes_labels: bool) -> dict[str, Any]:
        """Each value by its field's name, as a tensor or a list.

        Labels may be positional only with `takes_labels`, since users of pytorch-crf would pass a mask there.
        """
        if (call := (takes_labels, *values)) not in self._keys:
            self._keys[call] = self._match(list(values), takes_labels)
        return {field.name: _tensor_or_list(field, values[key]) for field, key in self._keys[call]}

    def _match(self, keys: Sequence[str], takes_labels: bool) -> list[tuple[Field, str]]:
        """The fields that are given, in their order, each with its key."""
        inputs, fields = self._inputs, self._fields
        count = max((int(key) + 1 for key in keys if key.isdecimal()), default=0)
        if count > len(inputs) and not takes_labels:
            names = ", ".join(field.name for field in inputs) or "no input"
            raise UsageError(
                f"this takes {names}, but got {count} values; name any mask=, and give labels with clamp=True"
            )
        if count > len(fields):
            raise UsageError(f"the layer takes {', '.join(fields)}, but got {count} values; name any mask=")
        given = {}
        for key in keys:
            if (name := self.field_name(key)) not in fields:
                raise UsageError(unknown_choice("input or output", name, fields))
            if name in given:
                raise UsageError(f"{fields[name]} is given twice")
            given[name] = key
        for field in inputs:
            if field.name not in given:
                raise UsageError(f"{field} is not given; the layer takes {', '.join(fields)}")
        return [(field, given[name]) for name, field in fields.items() if name in given]

    def require_labels(self, given: Mapping[str, Any], needs_labels: bool) -> None:
        """Raise UsageError if the loss needs labels and none is given, or if a mask seems to be given as labels."""
        counts = self._value_counts
        if needs_labels and counts and counts.keys().isdisjoint(given):
            raise UsageError(f"the loss needs labels, so give {' or '.join(counts)}; for the best answer, call decode")
        for name, count in counts.items():
            is_bool = getattr(given.get(name), "dtype", None) == torch.bool
            if is_bool and isinstance(count, int) and count > 2 and not self._allows_values(name, given[name], count):
                raise UsageError(f"{self._fields[name]} has {count} values, but got a tensor of bools; name any mask=")

    def _allows_values(self, name: str, tensor: torch.Tensor, count: int) -> bool:
        return is_mask_of_labels(self._fields[name], tensor) and tensor.shape[-1] == count


def is_mask_of_labels(field: Field, tensor: torch.Tensor) -> bool:
    """Whether the tensor gives an output's labels as sets: as bools, with one more axis for the values."""
    return tensor.dtype == torch.bool and tensor.ndim == len(field.shape) + 2 and takes_sets(field)


def valid_reduction(reduction: Any) -> str:
    """The name of a reduction, checked to be one of `REDUCTIONS`."""
    if reduction not in REDUCTIONS:
        raise UsageError(unknown_choice("reduction", reduction, REDUCTIONS))
    return str(reduction)


def _tensor_or_list(field: Field, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested or value.is_complex():
            raise DataError(f"{field} must be a plain, dense tensor of real or whole numbers")
        return value
    if isinstance(value, np.ndarray):
        kind = value.dtype.kind
        return torch.from_numpy(value.astype(value.dtype.newbyteorder("="), "C")) if kind in "biuf" else value.tolist()
    if type(value) not in (list, tuple):  # a PackedSequence is a kind of tuple
        raise DataError(
            f"{field} takes a padded tensor, or a list with each sample's values; not {type(value).__name__}"
        )
    first = value
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if isinstance(first, torch.Tensor):  # its gradient would be lost
        raise DataError(f"{field} is a list of tensors; stack them, or pad them with pad_sequence and give lengths")
    return value
