"""Bounds on the work of checking a model, since a few lines can stand for an expression of any size.
docs/limits.md states them."""

import contextlib
import math
import threading
from collections.abc import Iterator

from ebmdsl.errors import Span, fault

# A step makes one expression or tensor. A statement gets MOST_STEPS, and some more for each character of the source.
MOST_STEPS, STEPS_FOR_A_CHARACTER = 200_000, 20
MOST_AXES = 48
MOST_LIST_ENTRIES = 1 << 24
MOST_LAYERS = 1000


class TooLargeError(Exception):
    """An expression has grown too large. `bounded_work` reports it at the statement that is being checked."""


class _Budget(threading.local):
    steps_left: float = math.inf


_budget = _Budget()


@contextlib.contextmanager
def bounded_work(span: Span) -> Iterator[None]:
    """Limits the steps spent on one statement, and on those that it is the first to use."""
    before, _budget.steps_left = _budget.steps_left, MOST_STEPS + STEPS_FOR_A_CHARACTER * len(span.source.text)
    try:
        yield
    except TooLargeError as error:
        hint = "functions and lets are written out where they are used; use a loop, such as sum( ), instead"
        raise fault(str(error), span, hint) from None
    finally:
        _budget.steps_left = before


def count_step() -> None:
    """Counts one new expression or tensor. Raises `TooLargeError` when the statement's steps are used up."""
    _budget.steps_left -= 1
    if _budget.steps_left < 0:
        raise TooLargeError(f"this is too large: writing it out takes over {MOST_STEPS:,} steps")


def require_axes(count: int, span: Span) -> None:
    """Raise `ModelError` if an array has too many axes."""
    if count > MOST_AXES:
        raise fault(f"an array has at most {MOST_AXES} axes", span)
