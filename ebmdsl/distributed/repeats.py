"""Warnings that shard after shard would repeat."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

from ebmdsl.errors import collecting_warnings, warn

Item = TypeVar("Item")


class Repeats:
    """Shows the first warning of each kind, and counts the others."""

    def __init__(self) -> None:
        self._firsts: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def show(self, messages: Iterable[str]) -> None:
        for message in messages:
            kind = re.sub(r"[0-9]+| \(.*?\)", "", message.rpartition(": ")[2])
            if kind in self._firsts:
                self._counts[kind] += 1
            else:
                self._firsts[kind] = message
                warn(message)

    def sum_up(self) -> None:
        for kind, count in self._counts.items():
            warn(f"{count} more warning{'s' * (count > 1)} like this one: {self._firsts[kind]}")
        self._counts.clear()

    def through(self, items: Iterable[Item]) -> Iterator[Item]:
        """The items, with the warnings of making them sifted."""
        remaining = iter(items)
        while True:
            with collecting_warnings() as found:
                taken = [item for _, item in zip(range(1), remaining, strict=False)]
            self.show(found)
            if not taken:
                return self.sum_up()
            yield taken.pop()
