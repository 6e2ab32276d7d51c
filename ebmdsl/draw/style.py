"""What all plots have in common."""

import io
from typing import Any

from matplotlib.figure import Figure

# Okabe and Ito's colours, which stay distinct to colour-blind readers; curves differ in their dashes too.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
_DASHES = ("-", "--", "-.", ":")
_DPI = 100


def new_figure(width: float, height: float) -> Figure:
    """A figure of this size in inches. It bypasses pyplot, so it opens no window and touches no other figure."""
    return Figure((width, height), _DPI, layout="constrained")


def to_bytes(figure: Figure, format: str) -> bytes:
    """The figure as a file's content."""
    content = io.BytesIO()
    figure.savefig(content, format=format, dpi=_DPI)
    return content.getvalue()


def line_style(number: int) -> dict[str, Any]:
    """The colour and dashes of the curve with this number."""
    return {"color": COLOURS[number % len(COLOURS)], "linestyle": _DASHES[number % len(_DASHES)]}


def plain(text: str) -> str:
    """The text with its dollar signs escaped, since Matplotlib would read them as a formula."""
    return text.replace("$", r"\$")
