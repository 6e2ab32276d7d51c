"""The vocabulary of a `features` input, whose features the data names.

A *row* is the features of one position, such as a token: a list of names, or names with values.
"""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.data import native
from ebmdsl.data.dataset import FeatureRows
from ebmdsl.data.distinct import distinct
from ebmdsl.data.spans import Spans


@dataclass(frozen=True)
class NamedFeatures:
    """The vocabulary of a `features` input. A feature's number is its index in the sorted `names`.

    `a | b` is the union of two.
    """

    names: Sequence[str]

    @staticmethod
    def learn(rows: FeatureRows) -> "NamedFeatures":
        """The features that occur in the rows."""
        names = list(rows.names)
        return NamedFeatures(sorted(set(map(names.__getitem__, distinct(rows.ids).tolist()))))

    def __or__(self, other: "NamedFeatures") -> "NamedFeatures":
        return NamedFeatures(list(dict.fromkeys(sorted([*self.names, *other.names]))))

    def __len__(self) -> int:
        return len(self.names)

    def __getstate__(self) -> dict[str, Any]:
        return {"names": self.names}  # without the table, which holds addresses

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {name: number for number, name in enumerate(self.names)}

    @functools.cached_property
    def _table(self) -> native.NameTable:
        return native.NameTable(Spans.of(self.names))

    def encode(self, rows: FeatureRows, strings_for_c: float) -> FeatureRows:
        """Rows as they were read, with each feature's number here, and without the features that have none.

        C looks them up if the rows and the vocabulary together have at least `strings_for_c`.
        """
        if native.is_used(len(rows.ids) + len(self.names), strings_for_c):
            return self._table.look_up(rows, rows.names if isinstance(rows.names, Spans) else Spans.of(rows.names))
        numbers = np.fromiter(map(self._numbers.get, rows.names, itertools.repeat(-1)), np.int32, len(rows.names))
        ids = numbers[rows.ids]
        if (is_known := ids >= 0).all():
            return FeatureRows(rows.starts, ids, rows.scales)
        scales = None if rows.scales is None else rows.scales[is_known]
        return FeatureRows(ops.starts(is_known)[rows.starts], ids[is_known], scales)
