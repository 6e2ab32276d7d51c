"""A layered graph layout with nested frames, for plate diagrams.

Items have fixed rows. Local search orders them to reduce crossings, and constrained least squares then sets their
x-coordinates.

Positions are complex numbers x + iy, in points, with y pointing down. `page` is the outermost frame, which is not
drawn, and `links` are the graph's edges.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ebmdsl.backends.interface import Array

# The space between neighbours, inside a frame's border, and for a frame's caption.
_GAP, _PADDING, _CAPTION_HEIGHT = 22.0, 11.0, 13.0
_MIN_ROW_PITCH, _MIN_ROW_GAP = 74.0, 20.0  # between the centres of two rows, and between their contents
# The most orders that one local search tries, and the most items that are tried in their other row.
_MAX_ORDERS, _MAX_MOVES = 500, 4


@dataclass(eq=False)
class Item:
    """A node to place in a row. `lay_out` sets `at`, its centre."""

    row: int
    # How far it reaches from its centre: to the left and up, and to the right and down.
    before: complex
    after: complex
    other_row: int | None = None  # a row to move it to, if that saves a crossing
    at: complex = 0j

    @property
    def items(self) -> list["Item"]:
        """Itself, so that items and frames can be treated alike."""
        return [self]


@dataclass(eq=False)
class Frame:
    """A rectangle around items and other frames. `lay_out` sets its corners, `low` and `high`."""

    least_width: float = 0.0
    children: list["Item | Frame"] = field(default_factory=list)
    low: complex = 0j
    high: complex = 0j

    @property
    def items(self) -> list[Item]:
        """All the items inside it, at any depth."""
        return [item for child in self.children for item in child.items]

    @property
    def has_caption_on_top(self) -> bool:
        """Whether it holds only the top row. Its edges then all leave at the bottom, so its caption goes on top."""
        return all(item.row == 0 for item in self.items)

    def frames(self) -> Iterator["Frame"]:
        """Itself, and all within it."""
        yield self
        for child in self.children:
            if isinstance(child, Frame):
                yield from child.frames()


_Links = Sequence[tuple[Item, Item]]


def lay_out(page: Frame, links: _Links) -> None:
    """Sets each item's `at`, and the corners of each frame but the page."""
    _sort_by_neighbours(page, links)
    cost = _reduce_crossings(page, links)
    for item in [item for item in page.items if item.other_row is not None][::-1][:_MAX_MOVES]:
        if cost < 1 or item.other_row is None:
            break
        row, orders = item.row, [(frame, list(frame.children)) for frame in page.frames()]
        item.row = item.other_row
        if (moved := _reduce_crossings(page, links)) < cost - 0.5:
            cost = moved
        else:
            item.row = row
            for frame, children in orders:
                frame.children = children
    _set_rows(page)
    _set_columns(page, links)


def _crossing_cost(page: Frame, links: _Links) -> float:
    """The number of edge crossings, plus a small penalty for edges that run far sideways."""
    items, places = page.items, dict[Item, float]()
    for row in {item.row for item in items}:
        in_row = [item for item in items if item.row == row]
        places |= {item: place - (len(in_row) - 1) / 2 for place, item in enumerate(in_row)}
    pairs = ((a, b) if a.row < b.row else (b, a) for a, b in links)
    ends = np.array([(a.row, b.row, places[a], places[b]) for a, b in pairs]).reshape(-1, 4)
    steps = ends[:, None] - ends
    crossings = (steps[..., 0] == 0) & (steps[..., 1] == 0) & (steps[..., 2] * steps[..., 3] < 0)
    return float(crossings.sum() / 2 + 0.02 * ((ends[:, 2] - ends[:, 3]) ** 2).sum())


def _sort_by_neighbours(page: Frame, links: _Links) -> None:
    """A depth-first initial order, for graphs too large for the local search to try every move."""
    if all(len(frame.children) ** 2 <= _MAX_ORDERS / 3 for frame in page.frames()):
        return
    ranks: dict[Item, int] = {}
    waiting = page.items[::-1]
    while waiting:
        if (item := waiting.pop()) not in ranks:
            ranks[item] = len(ranks)
            waiting += [b if a is item else a for a, b in links if item in (a, b)]
    for frame in page.frames():
        frame.children.sort(key=lambda child: min(ranks[item] for item in child.items))


def _reduce_crossings(page: Frame, links: _Links) -> float:
    """Move one child of a frame at a time while the cost falls, and return it. Ties keep the declared order."""
    least, tries, has_improved = _crossing_cost(page, links), 0, True
    while has_improved:
        has_improved = False
        for frame in list(page.frames()):
            for source, target in itertools.permutations(range(len(frame.children)), 2):
                before = list(frame.children)
                frame.children.insert(target, frame.children.pop(source))
                if (cost := _crossing_cost(page, links)) < least - 1e-9:
                    least, has_improved = cost, True
                else:
                    frame.children = before
                if (tries := tries + 1) > _MAX_ORDERS:
                    return least
    return least


def _rows_of(part: Item | Frame) -> range:
    rows = [item.row for item in part.items]
    return range(min(rows), max(rows) + 1)


def _reach(part: Item | Frame, row: int, is_down: bool) -> float:
    """How far an item or frame extends below, or else above, the centre line of `row`, its last in that direction."""
    if isinstance(part, Item):
        return (part.after if is_down else part.before).imag if part.row == row else 0.0
    inner = max(_reach(child, row, is_down) for child in part.children)
    return inner + (_PADDING + _CAPTION_HEIGHT * (is_down != part.has_caption_on_top)) * (
        _rows_of(part)[-1 if is_down else 0] == row
    )


def _set_rows(page: Frame) -> None:
    """Set the y-coordinates of all items and frames."""
    rows = sorted({item.row for item in page.items})
    heights = {rows[0]: 0.0}
    for upper, lower in itertools.pairwise(rows):
        down, up = (max(_reach(child, *end) for child in page.children) for end in ((upper, True), (lower, False)))
        heights[lower] = heights[upper] + max(_MIN_ROW_PITCH, down + _MIN_ROW_GAP + up)
    for item in page.items:
        item.at = 1j * heights[item.row]
    for frame in list(page.frames())[1:]:
        first, last = _rows_of(frame)[0], _rows_of(frame)[-1]
        frame.low = 1j * (heights[first] - _reach(frame, first, False))
        frame.high = 1j * (heights[last] + _reach(frame, last, True))


def _set_columns(page: Frame, links: _Links) -> None:
    """Minimise the squared lengths of edges, with neighbours kept apart. Each side of a frame is an unknown."""
    items, frames = page.items, list(page.frames())[1:]
    # The x of each left and right side, as the number of an unknown and an offset from that.
    lefts: dict[Item | Frame, tuple[int, float]] = {item: (n, -item.before.real) for n, item in enumerate(items)}
    rights: dict[Item | Frame, tuple[int, float]] = {item: (n, item.after.real) for n, item in enumerate(items)}
    for n, frame in enumerate(frames):
        lefts[frame], rights[frame] = (len(items) + 2 * n, 0.0), (len(items) + 2 * n + 1, 0.0)
    # Each (a, b, gap) says that the side b lies at least `gap` to the right of the side a.
    separations = [(lefts[frame], rights[frame], frame.least_width) for frame in frames]
    for frame in frames:
        for child in frame.children:
            separations += [(lefts[frame], lefts[child], _PADDING), (rights[child], rights[frame], _PADDING)]
    for frame in page.frames():
        pairs = itertools.combinations(frame.children, 2)
        separations += [(rights[a], lefts[b], _GAP) for a, b in pairs if {*_rows_of(a)} & {*_rows_of(b)}]
    unit = np.eye(len(items) + 2 * len(frames))
    springs = [unit[lefts[a][0]] - unit[lefts[b][0]] for a, b in links]
    springs += [0.1 * (unit[lefts[frame][0]] - unit[rights[frame][0]]) for frame in frames]
    places = _least_squares(
        np.vstack([*springs, 0.03 * unit]),
        np.array([unit[right] - unit[left] for (left, _), (right, _), _ in separations]),
        np.array([gap + first - second for (_, first), (_, second), gap in separations]),
    ).round()
    for item in items:
        item.at += places[lefts[item][0]]
    for frame in frames:
        frame.low, frame.high = frame.low + places[lefts[frame][0]], frame.high + places[rights[frame][0]]


def _least_squares(matrix: Array, constraints: Array, bounds: Array) -> Array:
    """The x of least |matrix @ x| with constraints @ x >= bounds, by Lawson and Hanson's reduction."""
    if not len(bounds):
        return np.zeros(matrix.shape[1])
    from scipy.optimize import nnls  # slow to import

    inverse = np.linalg.inv(np.linalg.qr(matrix, mode="r"))
    scale = abs(bounds).sum()
    dual, goal = np.vstack([(constraints @ inverse).T, bounds / scale]), np.eye(len(inverse) + 1)[-1]
    residual = dual @ nnls(dual, goal, maxiter=100 * len(bounds))[0] - goal
    return np.asarray(scale * inverse @ (-residual[:-1] / residual[-1]))
