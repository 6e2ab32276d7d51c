"""Rows of features whose look-up in C has not run yet, so that it can be part of the call that solves their samples."""

from collections.abc import Callable
from typing import Any

from ebmdsl.data.dataset import FeatureRows, Rows
from ebmdsl.data.native import Lookup

LookUp = Callable[[slice], Lookup]  # prepares the work for any slice of some data


class PendingRows(FeatureRows):
    """Features that are looked up when their arrays are first read. Only one thread may use them.

    A slice is pending too, so each block of samples looks its own up. Instead of reading them, a caller may have C run
    `lookup.request`, and read the arrays of `lookup` there. Any values there are in the model's dtype.
    """

    _rows: slice
    _look_ups: tuple[LookUp, ...]

    def __init__(self, rows: slice, *look_ups: LookUp) -> None:
        """They are these `rows` of some data. If the first look-up rounds the values, a second has them exactly."""
        vars(self).update(products={}, _rows=rows, _look_ups=look_ups)

    @property
    def is_pending(self) -> bool:
        """Whether the arrays of `lookup` are still to be filled."""
        return "ids" not in vars(self) or len(self._look_ups) > 1

    @property
    def lookup(self) -> Lookup:
        """The work that gives these rows."""
        if (lookup := vars(self).get("_lookup")) is None:
            lookup = vars(self)["_lookup"] = self._look_ups[0](self._rows)
        return lookup

    @property
    def most_uses(self) -> int:
        return len(self.lookup.ids)

    def __getattr__(self, name: str) -> Any:
        if name not in ("starts", "ids", "scales"):
            raise AttributeError(name)
        if name == "scales" and self.lookup.scales is None:
            return None
        found = (self._look_ups[1](self._rows) if len(self._look_ups) > 1 else self.lookup).run()
        vars(self).update(starts=found.starts, ids=found.ids, scales=found.scales)
        return vars(self)[name]

    def __getitem__(self, rows: Rows) -> FeatureRows:
        if not (isinstance(rows, slice) and "ids" not in vars(self)):
            return super().__getitem__(rows)
        first = self._rows.start
        return PendingRows(slice(first + int(rows.start), first + int(rows.stop)), *self._look_ups)


def looked_up(count: int, look_up: LookUp, may_wait: bool) -> FeatureRows:
    """All `count` rows of a look-up: pending if they `may_wait`, and otherwise at once."""
    return PendingRows(slice(0, count), look_up) if may_wait else look_up(slice(0, count)).run()
