"""A dataset as one model uses it, encoded and cut into blocks, and counts of its labels for messages.

To *encode* is to replace labels and features by their numbers in the model's vocabulary. A *block* is a run of samples
that are solved together. A label is *missing* if the data gives none, and *unknown* if the vocabulary lacks it.
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.batch import Batch
from ebmdsl.data.dataset import MISSING, UNKNOWN, Coded
from ebmdsl.errors import warn
from ebmdsl.program.schema import Field
from ebmdsl.runtime.block import Block
from ebmdsl.runtime.blocking import split_into_blocks

UNKNOWN_LABELS_COUNT = "such a label counts as wrong, and as missing in the loss"
_MOST_NAMES = 8  # that a hint lists

Key = TypeVar("Key")
Value = TypeVar("Value")


def added(first: Mapping[Key, Value], second: Mapping[Key, Value]) -> dict[Key, Value]:
    """The sum for each key that both have, and the value of any other."""
    both = {key: first[key] + second[key] for key in first.keys() & second.keys()}  # type: ignore[operator]
    return {**first, **second, **both}


@dataclass(frozen=True)
class Cases:
    """How often something is wrong in the data, with one example for the message. Counts add up with `+`."""

    count: int = 0
    example: str = ""

    def __add__(self, other: "Cases") -> "Cases":
        return Cases(self.count + other.count, self.example or other.example)


@dataclass(frozen=True)
class Census:
    """Counts of some samples and their labels, known before any inference. Those of shards add up with `+`."""

    samples: int = 0
    weight: float = 0.0
    given: Mapping[str, int] = field(default_factory=dict)  # each output's elements with a label; a sequence is one
    missing: Mapping[str, int] = field(default_factory=dict)  # and those without
    unknown: Cases = Cases()  # labels that the vocabulary lacks
    unread: tuple[str, ...] = ()  # names in the data that the model does not read
    has_sets: bool = False  # whether some label is a set of allowed values

    def __add__(self, other: "Census") -> "Census":
        return Census(
            self.samples + other.samples,
            self.weight + other.weight,
            added(self.given, other.given),
            added(self.missing, other.missing),
            self.unknown + other.unknown,
            self.unread or other.unread,
            self.has_sets or other.has_sets,
        )

    @property
    def lacks_labels(self) -> bool:
        """Whether there are no samples, or no output has any label."""
        return not self.samples or (bool(self.given) and not any(self.given.values()))

    @property
    def unlabelled(self) -> list[str]:
        """The outputs that no sample labels."""
        return [name for name, count in self.missing.items() if count and not self.given[name]]

    @property
    def unlabelled_outputs(self) -> str | None:
        """A message that names the `unlabelled` outputs; None if there are none."""
        names = [f"'{name}'" for name in self.unlabelled]
        return f"no sample labels the output{'s' if len(names) > 1 else ''} {' and '.join(names)}" if names else None

    @property
    def unread_hint(self) -> str:
        """A further sentence for a message about absent labels, if they may be in the data under another name."""
        names = ", ".join(map(repr, self.unread[:_MOST_NAMES])) + (", ..." if self.unread[_MOST_NAMES:] else "")
        return names and f". The data also has {names}; bind OUTPUT=NAME to read labels from another name"

    @property
    def misses_labels(self) -> bool:
        """Whether some label is missing, is a set, or is not in the vocabulary."""
        return any(self.missing.values()) or self.has_sets or bool(self.unknown.count)

    @property
    def unknown_labels(self) -> str | None:
        """A message that names a label which the vocabulary lacks; None if there is none."""
        count, example = self.unknown.count, self.unknown.example
        return f"{example}, which the first training never met ({count} like it in all)" if count else None


class OnceEach:
    """A function that issues a warning, but only the first for each topic."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, message: str, topic: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)


@dataclass
class Prepared:
    """A dataset encoded for one vocabulary and back end: whole as `batch`, and cut into `blocks`."""

    columns: dict[str, Any]  # the outputs as they were read, with the labels that the vocabulary lacks
    batch: Batch
    blocks: list[Block]
    warn_once: OnceEach = field(default_factory=OnceEach)
    has_taught: bool = False  # whether the batch's vocabulary was built from these samples
    _distinct: tuple[list[Block], Array] | None = None

    def distinct(self, threads: int) -> tuple[list[Block], Array] | None:
        """Blocks with one sample of each combination of sizes, and each sample's index among those.

        It is None if the energy reads inputs, or if that would leave over half of the samples.
        """
        if self._distinct is None and self.blocks and not self.blocks[0].program.energy.reads_data:
            firsts, rows = self.batch.data.equal_sizes()
            if 2 * len(firsts) <= len(rows):
                self._distinct = split_into_blocks(self.blocks[0].plan, self.batch[firsts], threads), rows
        return self._distinct

    @property
    def outputs(self) -> list[Field]:
        """The model's outputs."""
        return self.batch.vocabulary.schema.with_role("output")

    @property
    def lacks_labels(self) -> bool:
        """Whether there are no samples, or no output has any label."""
        return self.census.lacks_labels

    @functools.cached_property
    def unknown_labels(self) -> str | None:
        """As `Census.unknown_labels`, without the cost of a whole census."""
        has_names = Coded in map(type, self.columns.values())  # labels that are numbers were checked when packed
        return Census(unknown=self._unknown_labels()).unknown_labels if has_names else None

    @functools.cached_property
    def census(self) -> Census:
        """The counts of these samples and their labels."""
        data, given, missing = self.batch.data, {}, {}
        for output in self.outputs:
            gaps = self._is_missing(output)
            missing[output.name] = int(gaps.sum())
            given[output.name] = (len(data) if output.is_sequence else len(gaps)) - missing[output.name]
        weight, unknown = float(data.weight_of_each.sum()), self._unknown_labels()
        return Census(len(data), weight, given, missing, unknown, data.unread, bool(data.label_sets))

    def _is_missing(self, output: Field) -> Array:
        column = self.batch.column(output.name).reshape(-1)
        return to_host(np.isnan(column) if output.kind == "real" else column == MISSING)

    def _unknown_labels(self) -> Cases:
        cases = Cases()
        for output in (f for f in self.outputs if f.kind == "label"):
            if len(found := np.flatnonzero(self.batch.column(output.name) == UNKNOWN)):
                column = self.columns[output.name]
                label = column.values[column.codes.flat[found[0]]]
                cases += Cases(len(found), f"{self.batch.data.where_element(output, int(found[0]))} is {label!r}")
        return cases
