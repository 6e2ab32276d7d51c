"""The weights file of a standalone library, which `library/weights.h` reads and describes.

It holds every array of the model: parameters, constants, strings and the tables over them. The C text has only their
lengths and ranges. A *section* is one array.
"""

import hashlib
import zlib
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.interface import Array
from ebmdsl.data.text import TextPool
from ebmdsl.standalone.c_text import braced, c_array, c_integer, utf8

MAGIC = b"ebmdslC1"
_STAMP_BYTES, _CHECKSUM_BYTES = 16, 4
Held = Literal["AS_BYTES", "AS_INT32", "AS_INT64", "AS_FLOAT", "AS_DOUBLE"]


class _Section(NamedTuple):
    description: str  # a `Section` of weights.h
    content: bytes


def _encoded(values: Any, held: Held, is_rising: bool) -> _Section:
    """An array in the fewest bytes an entry that lose nothing."""
    flat, low, high = np.asarray(values).reshape(-1), 0, 0
    if held in ("AS_FLOAT", "AS_DOUBLE"):
        with np.errstate(over="ignore"):
            narrow = flat.astype("<f4")
        stored = narrow if np.array_equal(narrow, flat, equal_nan=True) else flat.astype("<f8")
        width, content = stored.itemsize, stored.tobytes()
    else:
        low, high = (int(flat.min()), int(flat.max())) if flat.size else (0, 0)
        excess = flat.astype(np.int64).view(np.uint64) - np.uint64(low % 2**64)
        excess = np.diff(excess, prepend=np.uint64(0)) if is_rising else excess
        width = -(-int(excess.max(initial=0)).bit_length() // 8)
        content = excess.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :width].tobytes()
    return _Section(braced([held, width, int(is_rising), flat.size, c_integer(low), c_integer(high)]), content)


class Weights:
    """Collects the sections. `pool` numbers the model's strings, which `finish` stores in the first two."""

    def __init__(self, pool: TextPool) -> None:
        self.pool = pool
        self._sections = [_Section("", b"")] * 2
        self._numbers: dict[_Section, int] = {}

    def append(self, values: Any, held: Held, is_rising: bool = False) -> int:
        """Adds a section, and returns its number. If it `is_rising`, no integer is below the one before."""
        self._sections.append(_encoded(values, held, is_rising))
        return len(self._sections) - 1

    def pointer(self, values: Any, held: Held, is_rising: bool = False) -> str:
        """The C for the address of an array, which is stored only once."""
        if (section := _encoded(values, held, is_rising)) not in self._numbers:
            self._numbers[section] = len(self._sections)
            self._sections.append(section)
        return f"call->model->sections[{self._numbers[section]}]"

    def keys(self, strings: Sequence[str], values: Any = None, first: int = 0) -> str:
        """The initialiser of a `Keys` that gives each string its value, by default its place.

        The numbers below `first` come before the strings, as keys of their own.
        """
        numbers: Array = np.concatenate([np.arange(first), self.pool.numbers(strings)])
        low, stop = (int(numbers.min()), int(numbers.max()) + 1) if len(numbers) else (0, 0)
        table = np.full(stop - low, -1)
        table[numbers - low] = np.arange(len(numbers)) if values is None else values
        return braced([self.append(table, "AS_INT32"), low, len(table)])

    def finish(self) -> str:
        """Stores the strings, after which none may be added. Returns the C that describes the sections."""
        strings = list(map(utf8, self.pool.strings))
        self._sections[0] = _encoded(np.frombuffer(b"".join(strings), np.uint8), "AS_BYTES", False)
        self._sections[1] = _encoded(ops.starts(np.array(list(map(len, strings)))), "AS_INT64", True)
        return c_array("Section SECTIONS[]", (section.description for section in self._sections))

    @property
    def constants(self) -> dict[str, object]:
        """The numbers that weights.h needs, after `finish`."""
        size = _STAMP_BYTES + sum(len(section.content) for section in self._sections) + _CHECKSUM_BYTES
        return {"SECTION_COUNT": len(self._sections), "WEIGHTS_BYTES": f"{size}ull"}

    def file(self, stamp: bytes) -> bytes:
        """The file's content."""
        content = b"".join([stamp, *(section.content for section in self._sections)])
        return content + zlib.crc32(content).to_bytes(_CHECKSUM_BYTES, "little")


def stamp_of(program: str) -> bytes:
    """The first bytes of the weights for this C text, which tie the two together."""
    return (MAGIC + hashlib.sha256(program.encode()).digest())[:_STAMP_BYTES]
