"""Reading spans from tags such as B-PER, in the schemes BIO, IOE, BIOES, BILOU and BMES."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Coded
from ebmdsl.program.schema import Label

# Each mark as its letter in BIOES: begin, inside, outside, end, single.
_AS_BIOES = {"B": "B", "I": "I", "M": "I", "O": "O", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_MARK = f"(?P<mark>[{''.join(_AS_BIOES)}])"
_AS_PREFIX = re.compile(rf"{_MARK}(?:[-_](?P<kind>.+))?", re.DOTALL)
_AS_SUFFIX = re.compile(rf"(?:(?P<kind>.+)[-_])?{_MARK}", re.DOTALL)
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|_.*_|\W*|_|-100", re.DOTALL)
_OTHER_SCHEMES = ("BILOU", "BMESO", "BMEWO")

# The places of its first and its last tag, and its kind.
Span = tuple[int, int, str]


@dataclass(frozen=True)
class Scheme:
    """How a set of labels marks spans."""

    pattern: re.Pattern[str]
    marks_beginnings: bool
    marks_ends: bool

    @staticmethod
    def of(labels: Sequence[Label]) -> "Scheme | None":
        """None unless the labels are the tags of spans, apart from a few stray ones such as <pad>."""
        names = [name for name in map(str, labels) if not _SPECIAL_TOKEN.fullmatch(name)]
        readings = [[tag for tag in map(pattern.fullmatch, names) if tag] for pattern in (_AS_PREFIX, _AS_SUFFIX)]
        tags = max(readings, key=len)
        marks, strays = {tag["mark"] for tag in tags}, len(names) - len(tags)
        if any(tag["kind"] for tag in tags):
            is_scheme = strays < len(tags) and bool(marks & set("BIO")) and marks != {"O"}
        else:
            is_scheme = _are_bare_marks(marks, strays)
        standard = {_AS_BIOES[mark] for mark in marks}
        return Scheme(tags[0].re, "B" in standard, "E" in standard) if is_scheme else None

    def spans(self, tags: Coded, is_given: Array, starts: Array) -> tuple[set[Span], set[Span]]:
        """All spans, and those that are well formed. `starts` are the places where samples begin, and the end.

        As in the CoNLL scorer, a tag that continues nothing starts a span. A well-formed span has the marks that the
        scheme has for a beginning and an end. A stray label is outside. Places whose label is not given are left
        out, so a span goes on across them, and places are counted without them.
        """
        matches, codes = [self.pattern.fullmatch(str(name)) for name in tags.values], tags.codes.reshape(-1)[is_given]
        marks = np.array([_AS_BIOES[match["mark"]] if match else "O" for match in matches], str)[codes]
        kinds = np.array([(match["kind"] or "") if match else "" for match in matches], str)[codes]
        continues = np.zeros(len(codes) + 1, bool)
        continues[1:-1] = np.isin(marks[:-1], ["B", "I"]) & np.isin(marks[1:], ["I", "E"]) & (kinds[:-1] == kinds[1:])
        continues[np.searchsorted(np.flatnonzero(is_given), starts)] = False
        firsts, lasts = (np.flatnonzero((marks != "O") & ~link) for link in (continues[:-1], continues[1:]))
        begins_well = np.isin(marks[firsts], ["B", "S"]) | (not self.marks_beginnings)
        ends_well = np.isin(marks[lasts], ["E", "S"]) | (not self.marks_ends)
        spans = list(zip(firsts.tolist(), lasts.tolist(), kinds[firsts].tolist(), strict=True))
        return set(spans), {span for span, is_sound in zip(spans, begins_well & ends_well, strict=True) if is_sound}


def _are_bare_marks(marks: set[str], strays: int) -> bool:
    """Single letters are often ordinary labels, such as grades or sizes, so they must fit one scheme closely."""
    if marks <= set("BIOES"):
        return bool(marks & {"B", "I"}) if not strays else strays == 1 and marks >= {"B", "I"}
    return strays <= 1 and "B" in marks and len(marks) >= 3 and any(marks <= set(own) for own in _OTHER_SCHEMES)
