"""A picture of a parameter's filters: for each unit, its weights on the pixels of an image."""

import math
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.draw.style import new_figure, plain, to_bytes
from ebmdsl.errors import UsageError

_MOST_FILTERS = 100
_INCHES = 6  # along the picture's longer side


def filters_in(name: str, values: Array, shape: Sequence[int] | None) -> Array:
    """The parameter as [filters, height, width]. The pixels are its first axes, or else its last.

    Without a `shape`, they are a square: two axes of one length, or a single axis; the largest such.
    """
    lengths = values.shape
    if shape is None:
        sizes = [*lengths[:1], *lengths[-1:], *(math.prod(p) for p in (lengths[:2], lengths[-2:]) if len(lengths) > 2)]
        sides = [math.isqrt(size) for size in sizes if size > 1 and math.isqrt(size) ** 2 == size]
        if not sides:
            raise UsageError(f"{name} is {list(lengths)}, with no square image in it; give the shape of a filter")
        shape = [max(sides)] * 2
    for count in range(1, len(lengths) + 1):
        if math.prod(lengths[:count]) == math.prod(shape):
            return values.reshape(*shape, -1).transpose(2, 0, 1)
        if math.prod(lengths[-count:]) == math.prod(shape):
            return values.reshape(-1, *shape)
    raise UsageError(f"{name} is {list(lengths)}, so its first or last axes are no image of {shape[0]} x {shape[1]}")


def paint_filters(filters: Array, title: str, format: str) -> bytes:
    """The filters with the largest norms, in rows. Each has its own scale, on which grey is 0 and white is positive."""
    filters = np.where(np.isfinite(filters), filters, 0).astype(np.float64)
    shown = filters[np.argsort(-np.square(filters).sum((1, 2)), kind="stable")[:_MOST_FILTERS]]
    count, height, width = shown.shape
    columns = math.ceil(math.sqrt(count))
    sheet = np.full((math.ceil(count / columns) * (height + 1) - 1, columns * (width + 1) - 1), np.nan)
    for number, weights in enumerate(shown):
        top, left = number // columns * (height + 1), number % columns * (width + 1)
        sheet[top : top + height, left : left + width] = weights / (np.abs(weights).max() or 1)
    scale = _INCHES / max(sheet.shape)
    figure = new_figure(max(scale * sheet.shape[1], 3), scale * sheet.shape[0] + 0.4)
    axes = figure.subplots()
    axes.imshow(sheet, cmap="gray", vmin=-1, vmax=1, interpolation="nearest")
    axes.set_axis_off()
    axes.set_title(plain(title))
    return to_bytes(figure, format)
