"""A dataset as one model uses it."""

import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ebmdsl.errors import warn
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
        return bool(self.outputs) and all((self.batch.column(f.name) == MISSING).all() for f in self.outputs)

    @property
    def misses_labels(self) -> bool:
        return any((self.batch.column(field.name) < 0).any() for field in self.outputs)

    @functools.cached_property
    def unknown_labels(self) -> str | None:
        """Names the first label that the vocabulary lacks."""
        for output in self.outputs:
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
