"""One version of a file in the editor: its checked model, and positions in it.

The compiler's *offsets* count characters of the text after typography has been made plain. The editor's *positions* are
a line and a column of the text as it was typed, in the code units that the editor chose.
"""

import bisect
import itertools
import re

from lsprotocol import types
from pygls.workspace import PositionCodec

from ebmdsl.compiler.semantics.checker import analyse
from ebmdsl.compiler.syntax.parser import parse_model
from ebmdsl.compiler.syntax.typography import plain_source, typed_columns
from ebmdsl.errors import Source, Span
from ebmdsl.lsp.bindings import Bindings, Occurrence


class Document:
    """The text of a model, parsed and checked as far as its faults allow."""

    def __init__(self, name: str, typed: str, codec: PositionCodec) -> None:
        self.typed, self._lines, self._codec = typed, re.split(r"\r\n?|\n", typed), codec
        self.source = plain_source(Source(name, "\n".join(self._lines)))
        self._starts = [0, *(newline.end() for newline in re.finditer("\n", self.source.text))]
        parsed = parse_model(self.source)
        self.statements, self.analysis = parsed.statements, analyse(self.source, parsed)
        try:
            self.bindings = Bindings(self.statements)
        except RecursionError:  # the checker has reported it
            self.bindings = Bindings([])

    def _columns(self, line: int) -> list[int]:
        """The editor's column of each offset in a line, and of its end."""
        text = self._lines[line]
        units = list(itertools.accumulate(map(self._codec.client_num_units, text), initial=0))
        return [units[column] for column in typed_columns(text)]

    def position(self, offset: int) -> types.Position:
        """The editor's position of an offset."""
        offset = min(offset, len(self.source.text))
        line = bisect.bisect_right(self._starts, offset) - 1
        return types.Position(line, self._columns(line)[offset - self._starts[line]])

    def offset(self, position: types.Position) -> int:
        """The offset of one of the editor's positions."""
        if position.line >= len(self._lines):
            return len(self.source.text)
        columns = self._columns(position.line)
        return self._starts[position.line] + min(bisect.bisect_left(columns, position.character), len(columns) - 1)

    def range(self, span: Span) -> types.Range:
        """The editor's range of a span."""
        return types.Range(self.position(span.start), self.position(span.end))

    def name_at(self, position: types.Position) -> Occurrence | None:
        """The name that holds a position, or ends at it."""
        offset = self.offset(position)
        return next((o for o in self.bindings.occurrences if o.name.span.start <= offset <= o.name.span.end), None)

    def uses(self, occurrence: Occurrence) -> list[Span]:
        """Every place that names the same thing, its declaration included; none for a built-in."""
        binder = occurrence.binder
        found = [other.name.span for other in self.bindings.occurrences if binder and other.binder is binder]
        return sorted(found, key=lambda span: span.start)
