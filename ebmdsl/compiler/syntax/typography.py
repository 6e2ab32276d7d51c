"""Turning the typographic operators and quotes of pasted source into ASCII."""

import re

from ebmdsl.errors import Source

_PLAIN = {
    **dict.fromkeys("\u2010\u2011\u2012\u2013\u2212\ufe63", "-"),
    **dict.fromkeys("\u00b7\u00d7\u2217\u2219\u22c5", "*"),
    **dict.fromkeys("\u00ad\u200b\u200e\u200f\u2060\ufeff", ""),  # which nobody can see
    **{chr(ord(mark) + 0xFEE0): mark for mark in "%&()*+,-./:<=>@[]^{|}~"},  # as East Asian keyboards type them
    **{"÷": "/", "\u2215": "/", "≤": "<=", "≥": ">=", "≠": "!=", "→": "->", "∈": " in ", "∞": "inf"},
}
# Each kind of quote, as any language opens and closes it. An editor may have curled only one of a pair.
_DOUBLE, _SINGLE = '"“”„«»', "'‘’‚"
# Matches what is `kept` (a string, a comment or a name), text in curled quotes, or a character of `_PLAIN`.
_PIECE = re.compile(
    r"""(?P<kept>"(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+'|#.*|[^\W\d][\w\u00b7]*+)"""
    rf"|[{_DOUBLE}](?P<double>(?:\\.|[^{_DOUBLE}\\\n])*+)[{_DOUBLE}]"
    rf"|[{_SINGLE}](?P<single>(?:\\.|[^{_SINGLE}\\\n])*+)[{_SINGLE}]"
    rf"|[{''.join(_PLAIN)}]"
)


def plain_text(text: str) -> str:
    """The text with typographic operators and quotes in ASCII. Strings, comments, names and line numbers stay."""
    return text if text.isascii() else _PIECE.sub(_plain, text)


def plain_source(source: Source) -> Source:
    """The source, with `plain_text` applied."""
    return source if (text := plain_text(source.text)) == source.text else Source(source.name, text)


def typed_columns(line: str) -> list[int]:
    """For each character of `plain_text(line)`, and for its end, the column in `line` that it comes from."""
    columns: list[int] = []
    end = 0
    for piece in _PIECE.finditer(line):
        length = len(_plain(piece))
        columns += range(end, piece.start())
        columns += range(*piece.span()) if length == len(piece[0]) else [piece.start()] * length
        end = piece.end()
    return [*columns, *range(end, len(line) + 1)]


def _plain(piece: re.Match[str]) -> str:
    if piece.lastgroup in ("double", "single"):
        quote = '"' if piece.lastgroup == "double" else "'"
        return f"{quote}{piece[piece.lastgroup]}{quote}"
    return piece["kept"] or _PLAIN[piece[0]]
