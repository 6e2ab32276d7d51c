"""Rows of features whose look-up in C has not run yet, so that it can be part of the call that solves their samples."""

from collections.abc import Callable
from typing import Any

from ebmdsl.data.dataset import FeatureRows, Rows
from ebmdsl.data.native import Lookup


class PendingRows(FeatureRows):
    """Features without values, which are looked up when `starts` or `ids` is first read. Only one thread may use them.

    A slice is pending too, so each block of samples looks its own up. Instead of reading them, a caller may have C run
    `lookup.request`, and read the arrays of `lookup` there.
    """

    _rows: slice
    _look_up: Callable[[slice], Lookup]

    def __init__(self, rows: slice, look_up: Callable[[slice], Lookup]) -> None:
        """They are these `rows` of some data. `look_up` prepares the work for any slice of that data."""
        vars(self).update(scales=None, products={}, _rows=rows, _look_up=look_up)

    @property
    def is_pending(self) -> bool:
        """Whether nothing has read the rows yet."""
        return "ids" not in vars(self)

    @property
    def lookup(self) -> Lookup:
        """The work that gives these rows."""
        if (lookup := vars(self).get("_lookup")) is None:
            lookup = vars(self)["_lookup"] = self._look_up(self._rows)
        return lookup

    @property
    def most_uses(self) -> int:
        return len(self.lookup.ids)

    def __getattr__(self, name: str) -> Any:
        if name not in ("starts", "ids"):
            raise AttributeError(name)
        found = self.lookup.run()
        vars(self).update(starts=found.starts, ids=found.ids)
        return vars(self)[name]

    def __getitem__(self, rows: Rows) -> FeatureRows:
        if not (isinstance(rows, slice) and self.is_pending):
            return super().__getitem__(rows)
        return PendingRows(slice(self._rows.start + int(rows.start), self._rows.start + int(rows.stop)), self._look_up)


def looked_up(count: int, look_up: Callable[[slice], Lookup], may_wait: bool) -> FeatureRows:
    """All `count` rows of a look-up: pending if they `may_wait`, and otherwise at once."""
    return PendingRows(slice(0, count), look_up) if may_wait else look_up(slice(0, count)).run()
