"""Many strings as spans of one buffer of bytes, so that no Python object need be made for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data import native
from ebmdsl.data.dataset import Coded
from ebmdsl.data.distinct import first_places, numbered

# A string of up to _SHORT bytes is packed into one int64, with its length in the lowest bits.
_SHORT, _LENGTH_BITS = 7, 3
_PADDING = "\n".ljust(native.PADDING_BYTES)
_MASKS = (1 << 8 * np.arange(_SHORT + 1)) - 1  # entry n keeps the lowest n bytes
_LINE_FEED = ord("\n")


@dataclass(slots=True, eq=False)
class Spans:
    """String n is `content[begins[n]:ends[n]]`. Indexing selects some strings, and a loop gives each as a `str`."""

    content: Array  # the bytes of UTF-8, and then at least as many more as _PADDING has
    begins: Array
    ends: Array

    @staticmethod
    def of(strings: Sequence[str]) -> "Spans":
        """The spans of these strings."""
        content = _encoded("\n", "\n".join(strings))
        separators = (content == _LINE_FEED).nonzero()[0]
        if len(separators) != len(strings) + 1:  # some strings hold a line feed, or there are none
            separators = np.cumsum([0, *(len(string.encode("utf-8", "surrogatepass")) + 1 for string in strings)])
        return Spans(content, separators[:-1] + 1, separators[1:])

    @staticmethod
    def between_blanks(text: str) -> tuple["Spans", Array]:
        """Splits a text at spaces, tabs and line feeds. Returns the cells, and how many each line has."""
        content = _encoded(" ", text)
        is_line_end = content == _LINE_FEED
        is_blank = is_line_end | (content == ord(" ")) | (content == ord("\t"))
        # These count from the byte after the first space.
        edges, begins_cell = np.flatnonzero(is_blank[1:] != is_blank[:-1]), is_blank[:-1] > is_blank[1:]
        line_ends = np.flatnonzero(is_line_end[1:].compress(is_line_end[1:] | begins_cell))  # among both kinds
        return Spans(content[1:], edges[::2], edges[1::2]), np.diff(line_ends, prepend=-1) - 1

    def __len__(self) -> int:
        return len(self.begins)

    def __getitem__(self, chosen: slice | Array) -> "Spans":
        return Spans(self.content, self.begins[chosen], self.ends[chosen])

    def __iter__(self) -> Iterator[str]:
        return iter(self.strings())

    def strings(self) -> list[str]:
        """The strings. It decodes them all at once, which is several times faster than one by one."""
        sizes = self.ends - self.begins + 1
        stops = np.cumsum(sizes)
        joined = self.content.take(np.repeat(self.ends + 1 - stops, sizes) + np.arange(sizes.sum()))
        joined[stops - 1] = _LINE_FEED
        strings = _decoded(joined).split("\n")[:-1]
        if len(strings) == len(self):
            return strings
        return [_decoded(self.content[begin:end]) for begin, end in zip(self.begins, self.ends, strict=True)]

    def coded(self, strings_for_c: float) -> Coded:
        """The same as `Coded.of(self.strings())`, with far fewer strings made. C numbers `strings_for_c` or more."""
        if native.is_used(len(self), strings_for_c):
            codes, firsts = native.number_strings(self)
            return Coded(codes, self[firsts].strings())
        # An overlapping view: entry n is the eight bytes from byte n on, as one integer.
        eight_from = np.ndarray(len(self.content) - _SHORT, "<i8", self.content, strides=1)
        lengths = self.ends - self.begins
        keys = (eight_from[self.begins] & _MASKS.take(lengths, mode="clip")) << _LENGTH_BITS | lengths
        long = np.flatnonzero(lengths > _SHORT)
        # A long string's key is its code with the length 0. The + 1 keeps it apart from the empty string's key, 0.
        keys[long] = (Coded.of(self[long].strings()).codes + 1) << _LENGTH_BITS
        table, codes = numbered(keys)
        # Renumber the codes in the order in which they first occur.
        firsts, ranks = numbered(first_places(codes, len(table)))
        return Coded(ranks.take(codes), self[firsts].strings())


def _encoded(start: str, text: str) -> Array:
    """The bytes of `start`, `text` and `_PADDING`. They are writable, since ctypes finds such an address sooner."""
    return np.frombuffer(bytearray(f"{start}{text}{_PADDING}", "utf-8", "surrogatepass"), np.uint8)


def _decoded(content: Array) -> str:
    return str(content.tobytes(), "utf-8", "surrogatepass")
