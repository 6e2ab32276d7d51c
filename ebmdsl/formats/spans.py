"""The cells of a text as spans of its bytes, so that a string is made for each distinct cell and no more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.kernels.interface import Array
from ebmdsl.runtime.dataset import Coded
from ebmdsl.runtime.distinct import first_places, numbered

# A cell of up to this many bytes is one number, with its length in the lowest bits.
_SHORT, _LENGTH_BITS = 7, 3
_MASKS = (1 << 8 * np.arange(_SHORT + 1)) - 1


@dataclass(frozen=True)
class Spans:
    content: bytes  # UTF-8
    begins: Array
    ends: Array

    @staticmethod
    def of(cells: Sequence[str]) -> "Spans":
        parts = [_encoded(cell) for cell in cells]
        lengths = np.fromiter(map(len, parts), np.int64, len(parts))
        return Spans(b"".join(parts), np.cumsum(lengths) - lengths, np.cumsum(lengths))

    @staticmethod
    def between_blanks(text: str) -> tuple["Spans", Array]:
        """What spaces, tabs and line ends part; and how many cells each line has."""
        content = _encoded(f" {text}\n")
        codes = np.frombuffer(content, np.uint8)
        is_line_end = codes == ord("\n")
        is_blank = is_line_end | (codes == ord(" ")) | (codes == ord("\t"))
        edges = np.flatnonzero(is_blank[1:] != is_blank[:-1]) + 1
        line_ends = np.searchsorted(edges[::2], np.flatnonzero(is_line_end))
        return Spans(content, edges[::2], edges[1::2]), np.diff(line_ends, prepend=0)

    def __getitem__(self, cells: slice | Array) -> "Spans":
        return Spans(self.content, self.begins[cells], self.ends[cells])

    def strings(self) -> list[str]:
        content, spans = self.content, zip(self.begins.tolist(), self.ends.tolist(), strict=True)
        return [content[begin:end].decode("utf-8", "surrogatepass") for begin, end in spans]

    def coded(self) -> Coded:
        """As `Coded.of(self.strings())`."""
        eight_from = np.ndarray(len(self.content) + 1, "<i8", self.content + bytes(8), strides=1)
        lengths = self.ends - self.begins
        keys = (eight_from[self.begins] & _MASKS.take(lengths, mode="clip")) << _LENGTH_BITS | lengths
        long = np.flatnonzero(lengths > _SHORT)
        keys[long] = (Coded.of(self[long].strings()).codes + 1) << _LENGTH_BITS  # only the empty cell has this length
        table, codes = numbered(keys)
        firsts, ranks = numbered(first_places(codes, len(table)))
        return Coded(ranks.take(codes), self[firsts].strings())


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
