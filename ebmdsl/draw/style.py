"""What all plots have in common."""

import io
from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay distinct to colour-blind readers; curves differ in their dashes too.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_DASHES = ("-", "--", "-.", ":")
_DOTS_AN_INCH = 100


def new_figure(width: float, height: float) -> Figure:
    """In inches. It is unknown to pyplot, so it opens no window and leaves the user's figures alone."""
    return Figure((width, height), _DOTS_AN_INCH, layout="constrained")


def to_bytes(figure: Figure, format: str) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format=format, dpi=_DOTS_AN_INCH)
    return content.getvalue()


def line_style(number: int) -> dict[str, Any]:
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}


def plain(text: str) -> str:
    """matplotlib reads what stands between dollar signs as a formula."""
    return text.replace("$", r"\$")
