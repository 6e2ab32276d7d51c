"""Mathematics inside the text of a scene.

A text is a `str` in which a control character switches the style of what follows it. `scene.printable` escapes every
control character of a user's text, so such text can never become a formula.
"""

import re
from enum import StrEnum

from ebmdsl.errors import UsageError, did_you_mean

_GREEK_NAMES = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon varphi chi "
    "psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
# By the name of LaTeX's command for it: each Greek letter, each other symbol, and each combining accent.
GREEK = dict(zip(_GREEK_NAMES.split(), "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", strict=True))
SYMBOLS = {"times": "×", "pm": "±", "infty": "∞", "cdot": "·", "ell": "ℓ", "in": "∈", "to": "→", "Vert": "‖"}
ACCENTS = {"hat": "\u0302", "tilde": "\u0303", "bar": "\u0304"}
LETTERS = GREEK | {"epsilon": "ε", "phi": "φ"}
_COMMANDS = LETTERS | SYMBOLS | {"|": "‖", "sum": "Σ", "dots": "…"}
_TOKEN = re.compile(r"\\[A-Za-z]+|\\.|\S")


class Style(StrEnum):
    """How a run of characters is set. The value is the character that switches to it."""

    TEXT = "\x01"
    MATH = "\x02"
    SUBSCRIPT = "\x03"
    SUPERSCRIPT = "\x04"


Run = tuple[Style, str]


def runs(line: str) -> list[Run]:
    """A line as its runs of one style, none of them empty."""
    return [(Style(run[0]), run[1:]) for run in re.findall("[\x01-\x04][^\x01-\x04]+", Style.TEXT + line)]


def has_math(text: str) -> bool:
    """Whether some part of the text is a formula."""
    return any(style != Style.TEXT for style, _ in runs(text))


def formula(base: str, subscript: str = "") -> str:
    """A symbol and perhaps its subscript, as marked-up text."""
    script = Style.SUBSCRIPT + subscript if subscript else ""
    return (Style.MATH + base + script + Style.TEXT).replace("-", "−")


def subscripted(text: str, subscript: str) -> str:
    """Marked-up text with a subscript, which joins the one that it may end in."""
    parts = runs(text)
    joint = "," if parts and parts[-1][0] == Style.SUBSCRIPT else Style.SUBSCRIPT
    return text.removesuffix(Style.TEXT) + joint + subscript.replace("-", "−") + Style.TEXT


def from_tex(source: str) -> str:
    """A formula in a small part of TeX's notation, without its dollar signs, as marked-up text.

    It knows subscripts, superscripts, braces, Greek letters, and a few symbols and accents. Raises UsageError for the
    rest. The result is written anew for TikZ, so no command of the user's reaches TeX.
    """
    tokens = _TOKEN.findall(source)[::-1]

    def operand() -> str:
        if not tokens or (token := tokens.pop()) in ("_", "^", "}"):
            raise UsageError(f"the formula ${source}$ is incomplete, or has a script inside a script")
        if token == "{":
            inside = ""
            while tokens[-1:] != ["}"]:
                inside += operand()
            tokens.pop()
            return inside
        if not token.startswith("\\"):
            return "−" if token == "-" else token
        if (command := token[1:]) in ACCENTS:
            return operand() + ACCENTS[command]
        if command not in _COMMANDS:
            others = " ".join(f"\\{name}" for name in (*ACCENTS, *_COMMANDS) if name not in LETTERS)
            hint = did_you_mean(command, [*_COMMANDS, *ACCENTS]) or f"it knows Greek letters and {others}"
            if command in ("mathrm", "text", "textrm", "operatorname"):
                hint = "write upright text outside the dollar signs, and a subscript as in $S_{leak}$"
            raise UsageError(f"a label's formula has no command {token}; {hint}")
        return _COMMANDS[command]

    text, style = "", Style.TEXT
    while tokens:
        wanted = {"_": Style.SUBSCRIPT, "^": Style.SUPERSCRIPT}.get(tokens[-1], Style.MATH)
        if wanted != Style.MATH:
            tokens.pop()
        text += ("" if wanted == style else wanted) + operand()
        style = wanted
    return text + Style.TEXT
