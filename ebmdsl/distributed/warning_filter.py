"""Filtering the warnings that every chunk of some data would repeat."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeVar

from ebmdsl.errors import collecting_warnings, counted, warn

Item = TypeVar("Item")


class WarningFilter:
    """Shows the first warning of each kind, and counts the others."""

    def __init__(self) -> None:
        self._firsts: dict[str, str] = {}  # each kind's first message
        self._counts: Counter[str] = Counter()  # how many of each kind were held back

    def show(self, messages: Iterable[str]) -> None:
        """Issue each warning whose kind is new.

        Two are of one kind if their text after the last ": " is the same, but for numbers and what is in parentheses.
        """
        for message in messages:
            kind = re.sub(r"[0-9]+| \(.*?\)", "", message.rpartition(": ")[2])
            if kind in self._firsts:
                self._counts[kind] += 1
            else:
                self._firsts[kind] = message
                warn(message)

    def summarise(self) -> None:
        """Say how many warnings of each kind were held back."""
        for kind, count in self._counts.items():
            warn(f"{counted(count, 'more warning')} like this one: {self._firsts[kind]}")
        self._counts.clear()

    def filter_while(self, items: Iterable[Item]) -> Iterator[Item]:
        """Yield the items, filtering the warnings that arise while each is made; summarise at the end."""
        remaining = iter(items)
        while True:
            with collecting_warnings() as found:
                taken = list(itertools.islice(remaining, 1))
            self.show(found)
            if not taken:
                return self.summarise()
            yield taken.pop()
