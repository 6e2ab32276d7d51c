"""Images of labels, whose pixels are either the labels' numbers, or greys that are spread out to be seen.

Those are the two *encodings*. A *level* is a distinct pixel value. A *mark* is a level that stands for a missing label,
and a *stray* is one that is neither a label nor a mark.
"""

import functools
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.formats.reading import MASK_ENCODINGS
from ebmdsl.errors import DataError, warn
from ebmdsl.program.schema import Field, Label

USUAL_MARKS = (255, 65535)  # of a pixel with no label, in 8 bits and in 16


def step(encoding: str, count: int) -> int:
    """The difference between the pixel values of consecutive labels, of which there are `count`."""
    if encoding == "numbers":
        return 1
    return 255 if count == 2 else max(256 // count, 1)


@dataclass(frozen=True)
class Mask:
    """An image of labels, with what is needed to decide its encoding: label indices or evenly spaced greys."""

    path: str
    field: Field
    labels: Sequence[Label]
    pixels: Array
    marks: Collection[float]  # the pixels that have no label, unless they are a label's own
    declared: str | None = None  # the encoding that the file itself gives
    is_coloured: bool = False  # so that `pixels` holds only the colours' brightness
    is_hidden: bool = False  # it is black on a transparent ground, so all `pixels` are 0

    @functools.cached_property
    def _levels(self) -> Array:
        levels = np.unique(self.pixels)
        if not (levels[0] >= 0 and levels[-1] < np.inf):
            raise DataError(f"{self.path}: a pixel is negative or not finite, so it is no label of {self.field}")
        return levels.astype(np.float64)

    def _is_label(self, encoding: str) -> Array:
        places = self._levels / step(encoding, len(self.labels))
        return np.asarray((places % 1 == 0) & (places < len(self.labels)))

    def _is_mark(self, encoding: str) -> Array:
        return np.asarray(np.isin(self._levels, list(self.marks)) & ~self._is_label(encoding))

    def strays(self, encoding: str) -> list[float]:
        """The values of pixels that are neither a label nor a mark."""
        return list(self._levels[~self._is_label(encoding) & ~self._is_mark(encoding)].tolist())

    @functools.cached_property
    def fitting(self) -> list[str]:
        """The encodings that leave no strays. Of two labels, white is the second rather than a mark."""
        found = [] if self.is_coloured else [encoding for encoding in MASK_ENCODINGS if not self.strays(encoding)]
        return ["greys"] if len(self.labels) == 2 and "greys" in found and self._levels[-1] == 255 else found

    def _places(self, encoding: str) -> Array:
        """The index of each grey level's nearest label; one past the last for the mark of a missing label."""
        count = len(self.labels)
        nearest = np.minimum(np.round(self._levels / step(encoding, count)), count - 1)
        return np.where(self._is_mark(encoding), count, nearest).astype(np.int64)

    def read(self, stated: str | None, others: Sequence["Mask"]) -> Array:
        """A label or None for each pixel. The `others` are read along with this one, and may settle its encoding."""
        if self.is_hidden:
            warn(
                f"{self.path}: it is black on a transparent ground, and both are the first label of {self.field}; "
                "draw the other labels in white or in greys"
            )
        encoding = self.declared or stated or self._guess(others)
        if encoding == "numbers" and (strays := self.strays(encoding)):
            is_output = self.field.role == "output"
            remedy = f"; if it marks a missing label, give --missing {strays[0]:g}" if is_output else ""
            raise DataError(f"{self._holds(strays[0])}, but {self.field} has {len(self.labels)} values{remedy}")
        values = np.array([*self.labels, None], object)[self._places(encoding)]
        return np.asarray(values[np.searchsorted(self._levels, self.pixels)])

    def _holds(self, level: float) -> str:
        """The start of a message, which names the first pixel of this level."""
        row, column = np.argwhere(self.pixels == level)[0][:2]
        return f"{self.path}: the pixel in row {row}, column {column} is {level:g}"

    def _guess(self, others: Sequence["Mask"]) -> str:
        """The encoding, as the pixels or the other masks show it. Raises a DataError if it stays ambiguous."""
        count = len(self.labels)
        if not self.fitting:
            self._warn_of_rounding()
            return "greys"
        if self.fitting == ["numbers"] and count == 2 and self.marks is USUAL_MARKS and self._levels[-1] == 255:
            warn(
                f"{self._holds(255)}, which is read as a missing label, since others are 1; but in a mask with no 1 "
                "it would be the second label, so give --masks numbers to read all your masks alike"
            )
        differs = self._places("numbers") != self._places("greys")
        if len(self.fitting) == 1 or not differs.any():
            return self.fitting[0]
        alike = [other for other in others if other.labels == self.labels and not other.declared]
        if len(shown := {other.fitting[0] for other in alike if len(other.fitting) == 1}) == 1:
            return shown.pop()
        level = self._levels[differs.argmax()]
        raise DataError(
            f"{self._holds(level)}, which may be a label's number, or the grey of number "
            f"{level / step('greys', count):g} of the {count}; give --masks numbers or --masks greys"
        )

    def _warn_of_rounding(self) -> None:
        """Splitting greys into dark and light needs no warning, unless it wipes the picture out."""
        remedy = "give --masks greys if that is right, or else save the labels' numbers and give --masks numbers"
        is_wiped_out = len(self._levels) > 1 and not np.ptp(self._places("greys"))
        if self.is_coloured:
            warn(f"{self.path}: its colours are read as the labels of {self.field} by their brightness; {remedy}")
        elif len(self.labels) != 2 or is_wiped_out:
            warn(
                f"{self._holds(self.strays('greys')[-1])}, and the pixels are neither all numbers nor all greys of the "
                f"{len(self.labels)} labels, so each is read as the nearest grey; {remedy}"
            )
