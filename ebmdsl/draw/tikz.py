"""A scene as TikZ, which needs only LaTeX's base and the package tikz.

A scene (`scene.py`) is a laid-out diagram. Its positions are complex numbers x + iy, in points (TeX's bp), with y
pointing down. `colours` is a theme of `notation.py`.
"""

import itertools
import re
import unicodedata
from collections.abc import Mapping

from ebmdsl.draw.markup import ACCENTS, GREEK, SYMBOLS, Run, Style, runs
from ebmdsl.draw.notation import EDGES, NODES, RING_GAP
from ebmdsl.draw.scene import Edge, Node, Scene, Text

_PAGE_MARGIN = 10
# The LaTeX for each character that has a command of its own in a formula.
_IN_MATH = {c: f"\\{name}" for name, c in (GREEK | SYMBOLS).items()} | {"−": "-"}
# The LaTeX for each character that cannot be written as it is. The default font encoding has other glyphs in the places
# of some, and joins others into ligatures.
_SPECIAL = {
    **{c: f"\\{c}" for c in "#%&_"},
    **{c: f"{{\\ttfamily\\char{ord(c)}}}" for c in "\"\\{}~^'`"},
    **{c: f"${c}$" for c in "<>|"},
    "$": r"{\char36}",
    "-": r"-\kern0pt{}",
    " ": r"\ ",
    "…": r"\dots{}",
    **{c: f"${command}$" for c, command in _IN_MATH.items()},
    "ß": r"\ss{}",
    **{c: f"\\{name}{{}}" for c, name in zip("æÆœŒøØłŁ", ("ae", "AE", "oe", "OE", "o", "O", "l", "L"), strict=True)},
}
# From each combining accent to the name of LaTeX's command for it.
_ACCENTS = dict(
    zip("\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327", "`'^~=u.\"rHvc", strict=True)
)
# pdfTeX stops at a character that it has no glyph for, so it gets the character's number instead.
_OTHER_CHARACTERS = r"\providecommand{\ebmchar}[2]{\ifdefined\Umathcode#1\else{\tiny U+#2}\fi}%"


def as_picture(scene: Scene, colours: Mapping[str, str]) -> str:
    """The scene as a `tikzpicture` to include in a document. Its colours and styles are local to it."""
    low, high = scene.bounds()
    margin = _PAGE_MARGIN * (1 + 1j)
    ids = {node: f"n{number}" for number, node in enumerate(scene.nodes)}
    styles = [
        *(f"ebm {kind}/.style={{{_node_style(kind)}}}" for kind in dict.fromkeys(node.kind for node in scene.nodes)),
        *(f"ebm {kind}/.style={{{_edge_style(kind)}}}" for kind in dict.fromkeys(edge.kind for edge in scene.edges)),
    ]
    labels = [*(node.name for node in scene.nodes), *(edge.label for edge in scene.edges)]
    page = f"{_point(low - margin)} rectangle {_point(high + margin)}"
    lines = [
        r"% Needs \usepackage{tikz}.",
        r"\begingroup",
        _OTHER_CHARACTERS,
        *(rf"\definecolor{{ebm-{name}}}{{HTML}}{{{value[1:]}}}%" for name, value in colours.items()),
        r"\begin{tikzpicture}[x=1bp, y=-1bp, >=latex, every node/.style={inner sep=0, align=center},",
        ",\n".join(f"  {style}" for style in styles) + "]",
        rf"\fill[ebm-paper, use as bounding box] {page};",
        *(rf"\coordinate ({name}) at {_point(node.at)};" for node, name in ids.items()),
        *(_edge(edge, ids) for edge in scene.edges),
        *(_node(node, name) for node, name in ids.items()),
        *map(_text, [*filter(None, labels), *scene.texts]),
        r"\end{tikzpicture}%",
        r"\endgroup",
    ]
    return "\n".join(lines) + "\n"


def as_document(scene: Scene, colours: Mapping[str, str]) -> str:
    """The scene as a LaTeX document of one page, of the picture's size."""
    low, high = scene.bounds()
    page = high - low + 2 * _PAGE_MARGIN * (1 + 1j)
    return (
        "\\documentclass{article}\n"
        f"\\usepackage[papersize={{{page.real + 0.1:.1f}bp,{page.imag + 0.1:.1f}bp}}, margin=0pt]{{geometry}}\n"
        "\\usepackage{tikz}\n\\pagestyle{empty}\n\\begin{document}\n\\noindent\n"
        f"{as_picture(scene, colours)}\\end{{document}}\n"
    )


def escaped(text: str) -> str:
    """The text as LaTeX source that typesets it literally."""
    return "".join(map(_character, unicodedata.normalize("NFC", text)))


def _character(character: str) -> str:
    if character in _SPECIAL or character.isascii():
        return _SPECIAL.get(character, character)
    letter, accent = (parts := unicodedata.normalize("NFD", character))[0], parts[1:]
    if letter.isascii() and letter.isalpha() and accent in _ACCENTS:
        dotless = f"\\{letter}" if letter in "ij" else letter
        return f"\\{_ACCENTS[accent]}{{{dotless}}}"
    return f"\\ebmchar{{{character}}}{{{ord(character):04X}}}"


def _line(line: str) -> str:
    """One line of marked-up text; see `markup.py`."""
    groups = itertools.groupby(runs(line), lambda run: run[0] == Style.TEXT)
    return "".join(
        escaped("".join(r for _, r in group)) if is_text else _formula(list(group)) for is_text, group in groups
    )


def _formula(parts: list[Run]) -> str:
    source, scripts = "", set[Style]()
    for style, run in parts:
        body = "".join(map(_math_symbol, re.findall(r"[A-Za-z]{2,}(?![\u0300-\u036f])|.[\u0300-\u036f]*", run)))
        if style == Style.MATH:
            source, scripts = source + body, set()
        else:  # TeX refuses two subscripts in a row
            source += ("{}" if style in scripts else "") + ("_" if style == Style.SUBSCRIPT else "^") + f"{{{body}}}"
            scripts.add(style)
    return f"${source}$"


def _math_symbol(symbol: str) -> str:
    """A word, or one character with its accents, inside a formula."""
    if accent := next((name for name, mark in ACCENTS.items() if symbol[1:].endswith(mark)), None):
        return f"\\{accent}{{{_math_symbol(symbol[:-1])}}}"
    if symbol in _IN_MATH:
        return "-" if symbol == "−" else f"{_IN_MATH[symbol]} "
    if re.fullmatch("[A-Za-z]{2,}", symbol):
        return f"\\mathit{{{symbol}}}"
    return symbol if re.fullmatch(r"[][A-Za-z0-9 ()+*/,.:;=<>|!']", symbol) else f"\\mbox{{{escaped(symbol)}}}"


def _point(at: complex) -> str:
    return f"({round(at.real, 1) + 0:g},{round(at.imag, 1) + 0:g})"


def _node_style(kind: str) -> str:
    style = NODES[kind]
    parts = [{"circle": "circle", "box": "rectangle", "rounded": "rounded corners=6bp"}[style.shape]]
    parts += [f"fill=ebm-{style.fill}"] if style.fill else []
    parts += [f"draw=ebm-{style.line}", f"line width={style.weight:g}bp"] if style.line else []
    parts += ["dashed"] if style.is_dashed else []
    return ", ".join([*parts, f"text=ebm-{style.text}"])


def _edge_style(kind: str) -> str:
    style = EDGES[kind]
    return ", ".join([f"draw=ebm-{style.colour}", f"line width={style.weight:g}bp", *filter(None, [style.dashes])])


def _content(text: str, size: int) -> tuple[str, str]:
    """The font, and the lines. After a line's end, `\\\\` must not take a bracket for its option."""
    font = rf"font=\sffamily\fontsize{{{size}}}{{{1.2 * size:g}}}\selectfont"
    return font, r"\\{}".join(map(_line, text.split("\n")))


def _node(node: Node, name: str) -> str:
    font, lines = _content(node.text, node.size)
    options = f"ebm {node.kind}, minimum width={node.extent.real:.1f}bp, minimum height={node.extent.imag:.1f}bp"
    drawn = ""
    # A node of TikZ would grow with its text, and has no ellipse.
    if NODES[node.kind].shape == "circle" and (lines or node.is_ellipse):
        drawn = rf"\path[ebm {node.kind}] {_ellipse(name, node.extent / 2)}; "
        options = f"text=ebm-{NODES[node.kind].text}"
    drawn += rf"\node[{options}{f', {font}' if lines else ''}] at ({name}) {{{lines}}};"
    ring = _ellipse(name, node.extent / 2 - RING_GAP * (1 + 1j))
    return rf"{drawn} \draw[ebm {node.kind}, fill=none, line width=0.7bp] {ring};" if node.has_ring else drawn


def _ellipse(centre: str, radii: complex) -> str:
    return f"({centre}) ellipse ({radii.real:.1f}bp and {radii.imag:.1f}bp)"


def _edge(edge: Edge, ids: Mapping[Node, str]) -> str:
    points = list(map(_point, edge.cubic(edge.fraction_outside(1) if edge.has_arrow else 1)))
    if not edge.has_arrow:
        points[-1] = f"({ids[edge.second]})"
    pieces = zip(points[1::3], points[2::3], points[3::3], strict=True)
    curve = " ".join(f".. controls {near} and {far} .. {end}" for near, far, end in pieces)
    way, arrow = f"-- {points[-1]}" if edge.is_straight else curve, ", ->" if edge.has_arrow else ""
    return rf"\draw[ebm {edge.kind}{arrow}] ({ids[edge.first]}) {way};"


def _text(text: Text) -> str:
    font, lines = _content(text.text, text.size)
    options = [f"text=ebm-{text.colour}", font]
    if text.hides_lines:
        options.append("fill=ebm-paper, inner sep=1bp")
    if text.is_flush_left:
        options.append("anchor=west, align=left")
    return rf"\node[{', '.join(options)}] at {_point(text.at - text.is_flush_left * text.extent.real / 2)} {{{lines}}};"
