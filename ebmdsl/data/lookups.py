"""Constants that are looked up by text: sets of words, maps from words, and tables of word vectors."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.sparse_matrix import SparseMatrix
from ebmdsl.data.text import TextFunction, TextPool

UNKNOWN_KEY = "<unk>"  # a table's row for it serves every text that the table lacks


@dataclass(frozen=True, eq=False)
class LookupTable:
    """Strings, each with a row of `values`. Values that are text are an array of objects, and a set has none."""

    keys: Sequence[str]
    values: Array | None = None

    @staticmethod
    def of(keys: Sequence[str], values: Sequence[Any]) -> "LookupTable":
        """The table of these values, which are all strings, or all numbers or arrays of one shape."""
        return LookupTable(keys, np.array(values, object if isinstance(values[0], str) else None))

    def __getstate__(self) -> dict[str, Any]:
        return {"keys": self.keys, "values": self.values}  # the index is quick to build again

    @functools.cached_property
    def _rows(self) -> dict[str, int]:
        return {key: row for row, key in enumerate(self.keys)}

    @property
    def holds_text(self) -> bool:
        """Whether the values are strings."""
        return self.values is not None and self.values.dtype == object

    @property
    def unknown_row(self) -> int:
        """The row for a text that is no key. -1 stands for zeros, or the empty text."""
        return self._rows.get(UNKNOWN_KEY, -1)

    @property
    def value_type(self) -> str:
        """The type of one value, as the language writes it."""
        assert self.values is not None
        kind = {"O": "text", "i": "int", "f": "real"}[self.values.dtype.kind]
        return f"{kind}{list(self.values.shape[1:]) or ''}"

    def contains(self, pool: TextPool, texts: Any) -> Array:
        """Whether each text, given as its number in the pool, is a key."""
        return pool.apply(TextFunction(self._rows.__contains__, ("text",), "bool"), texts)

    def look_up(self, pool: TextPool, texts: Any, *places: Any) -> Array:
        """Each text's value, or the element at `places` of it. The arguments broadcast, with text as its numbers."""
        values, unknown = self.values, self.unknown_row
        assert values is not None

        def row_of(text: str) -> int:
            return self._rows.get(text, unknown)

        def text_of(text: str) -> str:
            return "" if (row := row_of(text)) < 0 else values[row]

        if self.holds_text:
            return pool.apply(TextFunction(text_of, ("text",), "text"), texts)
        rows = pool.apply(TextFunction(row_of, ("text",), "int"), texts)
        return np.where(rows < 0, 0, ops.gather(values, rows, *places))


# The value of a `const` statement that is given from outside the source.
Constant = Array | SparseMatrix | LookupTable
# How generated code names a table: by its constant's name if that is given, and otherwise as the source writes it,
# which is its keys and their values. A set has None for those.
TableSource = str | tuple[tuple[str, ...], tuple[Any, ...] | None]


class Lookups(dict[TableSource, LookupTable]):
    """A model's tables, each made at its first use and then kept."""

    def __init__(self, constants: Mapping[str, Constant]) -> None:
        self._constants = constants

    def __missing__(self, source: TableSource) -> LookupTable:
        if isinstance(source, str):
            given = self._constants[source]
            table = given if isinstance(given, LookupTable) else LookupTable(given.tolist())
        else:
            keys, values = source
            table = LookupTable(keys) if values is None else LookupTable.of(keys, values)
        return self.setdefault(source, table)
