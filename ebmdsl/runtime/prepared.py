"""A dataset as one model uses it."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebmdsl.errors import warn
from ebmdsl.kernels.arrays import to_host
from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.batch import Batch
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.dataset import MISSING, UNKNOWN
from ebmdsl.runtime.schema import Field


@dataclass
class Prepared:
    columns: dict[str, Any]  # as they were read, with the labels that the vocabulary lacks
    batch: Batch
    blocks: list[Block]
    _warned: set[str] = field(default_factory=set)

    @property
    def outputs(self) -> list[Field]:
        return self.batch.vocabulary.schema.with_role("output")

    @property
    def lacks_labels(self) -> bool:
        if any(field.is_sequence and not self.batch.data.counts(field.shape).all() for field in self.outputs):
            return False  # an empty sequence is a label
        return bool(self.outputs) and all(self.is_missing(field).all() for field in self.outputs)

    @property
    def misses_labels(self) -> bool:
        return bool(self.unknown_labels) or any(self.is_missing(field).any() for field in self.outputs)

    def is_missing(self, output: Field) -> Array:
        column = self.batch.column(output.name).reshape(-1)
        return to_host(np.isnan(column) if output.kind == "real" else column == MISSING)

    @functools.cached_property
    def unknown_labels(self) -> str | None:
        """Names the first label that the vocabulary lacks."""
        for output in (own for own in self.outputs if own.kind == "label"):
            if len(found := np.flatnonzero(self.batch.column(output.name) == UNKNOWN)):
                column = self.columns[output.name]
                label = column.values[column.codes.flat[found[0]]]
                where = self.batch.data.where_element(output, int(found[0]))
                return f"{where} is {label!r}, which the first training never met ({len(found)} like it in all)"
        return None

    def warn_once(self, message: str, topic: str) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            warn(message)
