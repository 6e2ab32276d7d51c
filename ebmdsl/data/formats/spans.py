"""The cells of a text as spans of its bytes, so that a string is made for each distinct cell and no more."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Coded
from ebmdsl.data.distinct import first_places, numbered

# A cell of up to _SHORT bytes is packed into one int64, with its length in the lowest bits.
_SHORT, _LENGTH_BITS = 7, 3
_PADDING = b" " * (_SHORT + 1)
_MASKS = (1 << 8 * np.arange(_SHORT + 1)) - 1  # entry n keeps the lowest n bytes


@dataclass(frozen=True)
class Spans:
    """Cells of text: cell n is `content[begins[n]:ends[n]]`. Indexing selects some cells."""

    content: bytes  # UTF-8, and then _PADDING; no cell holds a line end
    begins: Array
    ends: Array

    @staticmethod
    def of(cells: Sequence[str]) -> "Spans":
        """The spans of these strings."""
        parts = [_encoded(cell) for cell in cells]
        lengths = np.fromiter(map(len, parts), np.int64, len(parts))
        return Spans(b"".join([*parts, _PADDING]), np.cumsum(lengths) - lengths, np.cumsum(lengths))

    @staticmethod
    def between_blanks(text: str) -> tuple["Spans", Array]:
        """Splits a text at spaces, tabs and line ends. Returns the cells, and how many each line has."""
        content = _encoded(f" {text}\n") + _PADDING
        codes = np.frombuffer(content, np.uint8)
        is_line_end = codes == ord("\n")
        is_blank = is_line_end | (codes == ord(" ")) | (codes == ord("\t"))
        edges = np.flatnonzero(is_blank[1:] != is_blank[:-1]) + 1
        begins_cell = is_blank[:-1] > is_blank[1:]
        line_ends = np.flatnonzero(is_line_end[1:].compress(is_line_end[1:] | begins_cell))  # among both kinds
        return Spans(content, edges[::2], edges[1::2]), np.diff(line_ends, prepend=-1) - 1

    def __getitem__(self, cells: slice | Array) -> "Spans":
        return Spans(self.content, self.begins[cells], self.ends[cells])

    def strings(self) -> list[str]:
        """The cells as strings. It decodes them all at once, which is several times faster than one by one."""
        sizes = self.ends - self.begins + 1
        stops = np.cumsum(sizes)
        places = np.repeat(self.ends + 1 - stops, sizes) + np.arange(sizes.sum())
        joined = np.frombuffer(self.content, np.uint8).take(places)
        joined[stops - 1] = ord("\n")
        return str(joined.tobytes(), "utf-8", "surrogatepass").split("\n")[:-1]

    def coded(self) -> Coded:
        """The same as `Coded.of(self.strings())`, but it makes a string only for long cells and distinct ones."""
        # An overlapping view: entry n is the eight bytes from byte n on, as one integer.
        eight_from = np.ndarray(len(self.content) - _SHORT, "<i8", self.content, strides=1)
        lengths = self.ends - self.begins
        keys = (eight_from[self.begins] & _MASKS.take(lengths, mode="clip")) << _LENGTH_BITS | lengths
        long = np.flatnonzero(lengths > _SHORT)
        # A long cell's key is its code with the length 0. The + 1 keeps it apart from the empty cell's key, 0.
        keys[long] = (Coded.of(self[long].strings()).codes + 1) << _LENGTH_BITS
        table, codes = numbered(keys)
        # Renumber the codes in the order in which they first occur.
        firsts, ranks = numbered(first_places(codes, len(table)))
        return Coded(ranks.take(codes), self[firsts].strings())


def _encoded(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")
