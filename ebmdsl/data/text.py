"""Interned strings and the language's text functions. Text is an integer, so a function runs once for each string."""

import itertools
import operator
import threading
import unicodedata
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.distinct import first_places, numbered
from ebmdsl.errors import DataError

# Numbers that no string has: what a feature template reads past either end, and an input never met.
BEFORE_START, AFTER_END, UNSEEN = 0, 1, 2
MARKS = ("<start>", "<end>", "<unseen>")  # how those three numbers are shown
MAX_JOINED_CHARACTERS = 1 << 24


def _shape(text: str) -> str:
    """'McDonald's 42' -> "XxXx'x d"."""
    classes = {"Lu": "X", "Lt": "X", "Ll": "x", "Lm": "a", "Lo": "a", "Nd": "d", "Nl": "d", "No": "d"}
    categories = ((unicodedata.category(c), c) for c in text)
    marks = (classes.get(category, c) for category, c in categories if category[0] != "M")
    return "".join(mark for mark, _ in itertools.groupby(marks))


def _joined(first: str, second: str) -> str:
    if len(first) + len(second) > MAX_JOINED_CHARACTERS:
        raise DataError(f"the model joins a text of over {MAX_JOINED_CHARACTERS:,} characters")
    return first + second


class TextFunction(NamedTuple):
    """A function on strings and integers, with its types."""

    apply: Callable[..., Any]
    takes: tuple[str, ...]  # each "text" or "int"
    gives: str  # "text", "int" or "bool"


_ONE, _TWO = ("text",), ("text", "text")
TEXT_FUNCTIONS = {
    "lower": TextFunction(str.lower, _ONE, "text"),
    "upper": TextFunction(str.upper, _ONE, "text"),
    "shape": TextFunction(_shape, _ONE, "text"),
    "prefix": TextFunction(lambda text, n: text[: max(n, 0)], ("text", "int"), "text"),
    "suffix": TextFunction(lambda text, n: text[max(len(text) - n, 0) :], ("text", "int"), "text"),
    "len": TextFunction(len, _ONE, "int"),
    "isupper": TextFunction(str.isupper, _ONE, "bool"),
    "islower": TextFunction(str.islower, _ONE, "bool"),
    "istitle": TextFunction(str.istitle, _ONE, "bool"),
    "isdigit": TextFunction(str.isdigit, _ONE, "bool"),
    "isalpha": TextFunction(str.isalpha, _ONE, "bool"),
    "startswith": TextFunction(str.startswith, _TWO, "bool"),
    "endswith": TextFunction(str.endswith, _TWO, "bool"),
    "contains": TextFunction(operator.contains, _TWO, "bool"),
}
# What operators and feature templates become; the language has no names for these.
TEXT_OPERATIONS = TEXT_FUNCTIONS | {
    "slice": TextFunction(lambda text, start, stop: text[start:stop], ("text", "int", "int"), "text"),
    "character": TextFunction(lambda text, n: text[n : n + 1 or None], ("text", "int"), "text"),
    "join": TextFunction(_joined, _TWO, "text"),
    "precedes": TextFunction(operator.lt, _TWO, "bool"),
    "digits": TextFunction(str, ("int",), "text"),
}


class TextPool:
    """Interns strings: equal strings get equal numbers, and `strings[number]` is the text. It is thread-safe."""

    def __init__(self) -> None:
        self.strings = list(MARKS)
        self._numbers: dict[str, int] = {}
        self._lock = threading.Lock()

    def numbers(self, strings: Iterable[str]) -> Array:
        """Each string's number, adding those that are new."""
        strings, numbers = list(strings), self._numbers
        with self._lock:
            new = list(itertools.filterfalse(numbers.__contains__, dict.fromkeys(strings)))
            numbers.update(zip(new, itertools.count(len(self.strings))))
            self.strings += new
            return np.fromiter(map(numbers.__getitem__, strings), np.int64, len(strings))

    def apply(self, name: str, *arguments: Any) -> Array:
        """Applies one of `TEXT_OPERATIONS` to arrays that broadcast together, with text as its numbers.

        The function runs once for each distinct combination of arguments.
        """
        function = TEXT_OPERATIONS[name]
        columns = np.broadcast_arrays(*arguments)
        combination = np.zeros(columns[0].size, np.int64)
        first = np.arange(min(1, combination.size))  # the first element that has each distinct combination
        for column, argument in zip(columns, arguments, strict=True):
            if np.size(argument) > 1:
                distinct, codes = numbered(column.reshape(-1).astype(np.int64))
                met, combination = numbered(combination * len(distinct) + codes)
                first = first_places(combination, len(met))
        lists = [column.flat[first].tolist() for column in columns]
        values = [
            [self.strings[number] for number in items] if kind == "text" else items
            for kind, items in zip(function.takes, lists, strict=True)
        ]
        results = list(map(function.apply, *values))
        table = self.numbers(results) if function.gives == "text" else np.array(results, function.gives)
        return np.asarray(table[combination].reshape(columns[0].shape))
