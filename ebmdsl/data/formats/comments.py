"""Telling the comments above a sentence in a column file from tokens that start with #."""

import functools
import re
from collections.abc import Callable, Collection, Iterator

from ebmdsl.data.formats.chunk import Start
from ebmdsl.errors import warn

# A run of lines that start with #, and the line after it.
_RUN = re.compile(r"^(#.*(?:\n#.*)*)\n?(.*)", re.MULTILINE)
# `# sent_id = 1` as in CoNLL-U, `# id 1` as in MultiCoNER, `#begin document` as in CoNLL-2012, and the like.
_METADATA = re.compile(
    r"# *[a-z][\w.:-]*(?: [\w.-]+)? =(?:\s|$)|# ?[a-z][\w.-]*=|# (?:id|newdoc|newpar)\b|#(?:begin|end) document"
)
_HEADING = re.compile(r"#+(?:sent(?:ence)?|doc(?:ument)?|par(?:agraph)?|text|id|#)(?:_?id)?:?", re.IGNORECASE)
_CELL = re.compile(r"[^ \t]+")


def without_comments(start: Start, text: str, usual_width: int) -> str:
    """The text, with an empty line for each comment. `usual_width` is the tokens' number of columns, as far as known.

    A line that starts with # is a comment if it is above a sentence, and is metadata or does not fit the columns.

    `start` gives the user's options, and the text's place in its file. A *width* is a line's number of columns.
    """
    if start.reading.comments is False or "#" not in text:
        return text
    parts, done, last_cells = [], 0, functools.cache(lambda: _last_cells(text))
    widths_of = functools.partial(_widths, separator=start.reading.separator, usual_width=usual_width)
    for run in _runs_above_sentences(text):
        lines = run[1].split("\n")
        widths = widths_of(run[2]) if run[2].strip(" \t") else {usual_width}
        found = [
            n for n, line in enumerate(lines, 1) if start.reading.comments or _is_comment(line, widths_of(line), widths)
        ]
        count = max(found, default=0)  # a token cannot stand above a comment
        if count < len(lines) and _may_be_comment(lines[count], last_cells):
            where = start.at(text.count("\n", 0, run.start()) + count)
            warn(f"{where}: this line is read as a token, but may be a comment; give --comments or --no-comments")
        if count:
            parts += [text[done : run.start()], "\n" * (count - 1)]
            done = run.start() + len("\n".join(lines[:count]))
    return "".join([*parts, text[done:]])


def _runs_above_sentences(text: str) -> Iterator[re.Match[str]]:
    """The matches of `_RUN` that follow a blank line, or start the text."""
    position = 0
    while (position := text.find("#", position)) >= 0:  # which is much quicker than a pattern's search
        run, before = _RUN.match(text, position), max(position - 1, 0)
        if run and not text[text.rfind("\n", 0, before) + 1 : before].strip(" \t"):
            yield run
        position = run.end(1) if run else position + 1


def _widths(line: str, separator: str | None, usual_width: int) -> set[int]:
    """The numbers of columns that a line may have. With tabs, a word may hold a space, and last cells may be empty."""
    by_blanks = len(_CELL.findall(line))
    by_separator = line.strip(" \t").count(separator or "\t") + 1
    if separator in (None, "\t") and by_separator < usual_width <= line.count("\t") + 1:
        by_separator = usual_width
    if separator not in (None, " "):
        return {by_separator}
    return {by_blanks, by_separator} if separator is None and by_separator > 1 else {by_blanks}


def _is_comment(line: str, found: set[int], widths: Collection[int]) -> bool:
    """Whether the line is metadata, or none of its possible widths, `found`, is among the tokens' `widths`."""
    if _METADATA.match(line):
        return True
    is_hashtag = line[1:2].isalnum() and max(found) < min(widths)  # with a column left out, which is an error
    return found.isdisjoint(widths) and not is_hashtag


def _may_be_comment(line: str, last_cells: Callable[[], Collection[str]]) -> bool:
    """Whether a line that fits the columns ends in no label: neither a tag in capitals, nor what a token ends in."""
    cells = _CELL.findall(line)
    if len(cells) < 2 or cells[-1].isupper():
        return False
    if cells[0] == "#" or _HEADING.fullmatch(cells[0]):
        return cells[-1] not in last_cells()
    # A hashtag may well have a label of its own, but hardly the only one that is a number.
    return cells[-1][0].isdigit() and not any(cell[0].isdigit() for cell in last_cells())


def _last_cells(text: str) -> set[str]:
    """The last cells of the lines that do not start with #."""
    lines = (line for line in set(text.split("\n")) if not line.startswith("#"))
    return {cell for line in lines for cell in _CELL.findall(line)[-1:]}
