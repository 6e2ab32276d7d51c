"""Cutting a file into statements.

A statement starts at the margin, and goes on over indented lines and while a bracket is open.
"""

import itertools
import re
from dataclasses import dataclass

from ebmdsl.errors import Source, Span

# Captures a bracket. Strings and comments match too, so that the brackets in them are skipped.
_BRACKETS = re.compile(r""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|#.*|([()\[\]{}])""")


@dataclass(frozen=True)
class _Line:
    """A line that is neither blank nor a comment. Positions are offsets in the source; `start` is past the indent."""

    start: int
    end: int
    indent: int
    brackets: list[tuple[int, str]]


def split_statements(source: Source) -> list[tuple[Span, Span | None]]:
    """Each statement, with the bracket that it never closes, if any."""
    lines = [
        _Line(
            line.end(1),
            line.end(),
            len(line[1]),
            [(line.start() + found.start(), found[1]) for found in _BRACKETS.finditer(line[0]) if found[1]],
        )
        for line in re.finditer(r"^([^\S\n]*)[^\s#].*", source.text, re.MULTILINE)
    ]
    margin = min((line.indent for line in lines), default=0)  # source pasted into Python is indented as a whole
    statements = []
    first = 0
    while first < len(lines):
        end, unclosed = _end_of_statement(lines, first, margin)
        bracket = None if unclosed is None else Span(source, unclosed, unclosed + 1)
        statements.append((Span(source, lines[first].start, lines[end - 1].end), bracket))
        first = end
    return statements


def _end_of_statement(lines: list[_Line], first: int, margin: int) -> tuple[int, int | None]:
    """The number of the line after the statement, and the offset of a bracket that it never closes, if any."""
    opened: list[int] = []
    fallback = None
    for end, line in enumerate(itertools.islice(lines, first, None), first + 1):
        for place, bracket in line.brackets:
            if bracket in "([{":
                opened.append(place)
            elif opened:
                opened.pop()
        if end == len(lines) or lines[end].indent == margin:
            if not opened:
                return end, None
            fallback = fallback or (end, opened[-1])
    # The bracket never closes. Go on from the first line that could start a statement.
    assert fallback is not None
    return fallback
