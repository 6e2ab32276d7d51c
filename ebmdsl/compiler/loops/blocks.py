"""The text of one generated function, as nested blocks of statements.

A renderer gives every value a name. When the text is joined, a value that only one later statement of its own block
uses is written in that statement instead.
"""

import collections
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_NAME = re.compile(r"\b[a-z]\w*_\d+\b")
_IS_ATOM = re.compile(r"[\w.]+(\([^()]*\)|\[[^][]*\])?")
_LONGEST_INLINE = 60
_WITHIN_A_DELIMITER = re.compile(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)")  # of a comment, or of a trigraph


class Definition(NamedTuple):
    """A constant local variable."""

    c_type: str
    name: str
    text: str


class Block:
    """The body of a function or a loop. `header` is the text before its brace."""

    def __init__(self, header: str, parent: "Block | None" = None) -> None:
        self.header = header
        self.depth: int = parent.depth + 1 if parent else 0
        self.statements: list[str | Definition | Block] = []
        self.values: dict[Any, Any] = {}  # the names of what has been computed here


def c_comment(*lines: str) -> str:
    """The user's text in a C comment, which it can neither end nor continue by a backslash or a trigraph."""
    plain = ["".join(c if " " <= c <= "~" else f"<U+{ord(c):04X}>" for c in line) for line in lines]
    safe = [_WITHIN_A_DELIMITER.sub(" ", line).rstrip("\\ /") for line in plain]
    return "/* " + "\n * ".join(safe) + " */"


def source_of(function: Block) -> str:
    """The text of a block and of all within it."""
    uses = collections.Counter(name for text in _texts(function) for name in _NAME.findall(text))
    return "\n".join(_lines(function, uses))


def _texts(block: Block) -> Iterator[str]:
    yield block.header
    for statement in block.statements:
        yield from _texts(statement) if isinstance(statement, Block) else [_code(statement)]


def _lines(block: Block, uses: collections.Counter[str]) -> Iterator[str]:
    used_here = {name for s in block.statements if not isinstance(s, Block) for name in _NAME.findall(_code(s))}
    inlined: dict[str, str] = {}

    def expand(match: re.Match[str]) -> str:
        if (text := inlined.get(match[0])) is None:
            return match[0]
        before, after = match.string[: match.start()].rstrip()[-1:], match.string[match.end() :][:1]
        is_delimited = before in ("", "(", "[", ",") and after in ("", ")", "]", ",")
        return text if is_delimited or _IS_ATOM.fullmatch(text) else f"({text})"

    yield f"{block.header} {{"
    for statement in block.statements:
        if isinstance(statement, Block):
            yield from (f"  {line}" for line in _lines(statement, uses))
            continue
        text = _NAME.sub(expand, _code(statement))
        if not isinstance(statement, Definition):
            yield f"  {text}"
        elif uses[statement.name] == 1 and statement.name in used_here and len(text) <= _LONGEST_INLINE:
            inlined[statement.name] = text
        else:
            yield f"  const {statement.c_type} {statement.name} = {text};"
    yield "}"


def _code(statement: str | Definition) -> str:
    return statement.text if isinstance(statement, Definition) else statement
