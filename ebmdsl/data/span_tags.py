"""Reading spans from tags such as B-PER, in the schemes BIO, IOE, BIOES, BILOU and BMES.

A tag is a *mark*, such as B, and perhaps a *kind*, such as PER, in either order. A *stray* is a label that is no tag.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.dataset import Coded
from ebmdsl.program.schema import Label

# Each mark as its letter in BIOES: begin, inside, outside, end, single.
_AS_BIOES = {"B": "B", "I": "I", "M": "I", "O": "O", "E": "E", "L": "E", "S": "S", "U": "S", "W": "S"}
_MARK = f"(?P<mark>[{''.join(_AS_BIOES)}])"
_AS_PREFIX = re.compile(rf"{_MARK}(?:[-_](?P<kind>.+))?", re.DOTALL)
_AS_SUFFIX = re.compile(rf"(?:(?P<kind>.+)[-_])?{_MARK}", re.DOTALL)
# Labels such as <pad>, [CLS] and -100, which say nothing about the scheme.
_SPECIAL_TOKEN = re.compile(r"<.*>|\[.*\]|_.*_|\W*|_|-100", re.DOTALL)
_OTHER_SCHEMES = ("BILOU", "BMESO", "BMEWO")

# The positions of a span's first and last tags, and its kind, such as PER.
Span = tuple[int, int, str]


class Tags(NamedTuple):
    """What each of some labels is as a tag."""

    marks: Array  # as in BIOES
    kinds: Array

    @property
    def is_inside(self) -> Array:
        """Whether it belongs to a span."""
        return np.asarray(self.marks != "O")

    @property
    def may_go_on(self) -> Array:
        """Whether its span may go on after it."""
        return np.isin(self.marks, ["B", "I"])

    @property
    def may_join(self) -> Array:
        """Whether it may continue a span."""
        return np.isin(self.marks, ["I", "E"])

    @property
    def continues(self) -> Array:
        """[labels, labels]: whether the second continues the span of the first."""
        return np.asarray(self.may_go_on[:, None] & self.may_join & (self.kinds[:, None] == self.kinds))


@dataclass(frozen=True)
class Scheme:
    """A tagging scheme: the pattern that splits a tag into mark and kind, and whether there are marks B and E."""

    pattern: re.Pattern[str]
    marks_beginnings: bool
    marks_ends: bool

    @staticmethod
    def of(labels: Sequence[Label]) -> "Scheme | None":
        """Detects the scheme of a set of labels; None unless they are span tags, but for a few such as <pad>."""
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

    def tags(self, labels: Sequence[Any]) -> Tags:
        """The labels as tags. One that is no tag counts as O."""
        matches = [self.pattern.fullmatch(str(label)) for label in labels]
        marks = [_AS_BIOES[match["mark"]] if match else "O" for match in matches]
        return Tags(np.array(marks, str), np.array([(match["kind"] or "") if match else "" for match in matches], str))

    def spans(self, tags: Coded, is_given: Array, starts: Array) -> tuple[set[Span], set[Span]]:
        """All the spans in the tags of some samples laid end to end, and those of them that are well formed.

        `starts` holds the position where each sample begins, and then the end. Positions that are not `is_given` are
        dropped first, so a span goes on across them, and the spans' positions do not count them.

        As in the CoNLL scorer, a tag that continues nothing starts a span. A well-formed span has the scheme's marks
        for a beginning and an end.
        """
        known, codes = self.tags(tags.values), tags.codes.reshape(-1)[is_given]
        marks, kinds = known.marks[codes], known.kinds[codes]
        continues = np.zeros(len(codes) + 1, bool)
        continues[1:-1] = known.continues[codes[:-1], codes[1:]]
        continues[np.searchsorted(np.flatnonzero(is_given), starts)] = False
        firsts, lasts = (np.flatnonzero((marks != "O") & ~is_joined) for is_joined in (continues[:-1], continues[1:]))
        begins_well = np.isin(marks[firsts], ["B", "S"]) | (not self.marks_beginnings)
        ends_well = np.isin(marks[lasts], ["E", "S"]) | (not self.marks_ends)
        spans = list(zip(firsts.tolist(), lasts.tolist(), kinds[firsts].tolist(), strict=True))
        return set(spans), {
            span for span, is_well_formed in zip(spans, begins_well & ends_well, strict=True) if is_well_formed
        }


def _are_bare_marks(marks: set[str], strays: int) -> bool:
    """Whether labels with no kinds are tags. Single letters may be grades, say, so they must fit a scheme closely."""
    if marks <= set("BIOES"):
        return bool(marks & {"B", "I"}) if not strays else strays == 1 and marks >= {"B", "I"}
    return strays <= 1 and "B" in marks and len(marks) >= 3 and any(marks <= set(scheme) for scheme in _OTHER_SCHEMES)
