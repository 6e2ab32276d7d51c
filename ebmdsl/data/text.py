"""Interned strings and the language's text functions. Text is an integer, so a function runs once for each string."""

import collections
import itertools
import operator
import threading
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.data.distinct import first_places, numbered
from ebmdsl.errors import DataError

# Numbers that no string has: what a feature template reads past either end, and an input never met.
BEFORE_START, AFTER_END, UNSEEN = 0, 1, 2
MARKS = ("<start>", "<end>", "<unseen>")  # how those three numbers are shown
MAX_JOINED_CHARACTERS = 1 << 24
_FEW_ELEMENTS = 64  # for so few, finding the distinct ones takes longer than applying a function to all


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
        self._numbers: dict[str, int] = collections.defaultdict(itertools.count(len(MARKS)).__next__)
        self._lock = threading.Lock()

    def numbers(self, strings: Iterable[str]) -> Array:
        """Each string's number, adding those that are new."""
        with self._lock:
            found = np.fromiter(map(self._numbers.__getitem__, strings), np.int64)
            if new := len(MARKS) + len(self._numbers) - len(self.strings):
                self.strings += list(itertools.islice(reversed(self._numbers), new))[::-1]
            return found

    def apply(self, function: TextFunction, *arguments: Any) -> Array:
        """Applies the function to arrays that broadcast together, with text as its numbers.

        Unless the arrays are short, the function runs once for each distinct combination of arguments.
        """
        broadcast = np.broadcast(*arguments)
        if broadcast.size <= _FEW_ELEMENTS:
            lists, combination = [_flat_list(argument, broadcast.shape) for argument in arguments], None
        else:
            lists, combination = _distinct_combinations(arguments)
        values = [
            map(self.strings.__getitem__, items) if kind == "text" else items
            for kind, items in zip(function.takes, lists, strict=True)
        ]
        results = list(map(function.apply, *values))
        table = self.numbers(results) if function.gives == "text" else np.array(results, function.gives)
        return np.asarray(table if combination is None else table[combination]).reshape(broadcast.shape)


def _flat_list(argument: Any, shape: tuple[int, ...]) -> list[Any]:
    """The argument's elements, broadcast to this shape."""
    spread = np.empty(shape, np.asarray(argument).dtype)
    spread[...] = argument
    return spread.ravel().tolist()


def _distinct_combinations(arguments: Sequence[Any]) -> tuple[list[list[Any]], Array]:
    """For arrays that broadcast together: each one's value in each distinct combination, and each element's index."""
    columns = np.broadcast_arrays(*arguments)
    combination = np.zeros(columns[0].size, np.int64)
    first = np.zeros(1, np.int64)  # the first element that has each distinct combination
    for column, argument in zip(columns, arguments, strict=True):
        if np.size(argument) > 1:
            distinct, codes = numbered(column.reshape(-1).astype(np.int64))
            met, combination = numbered(combination * len(distinct) + codes)
            first = first_places(combination, len(met))
    return [column.flat[first].tolist() for column in columns], combination
