"""OpenFst's text format for acceptors and transducers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

EMPTY_SYMBOLS = ("<eps>", "<epsilon>")


@dataclass(frozen=True)
class Line:
    """An arc, or with no target a final state. A weight is an energy, as in the tropical and log semirings."""

    source: int
    target: int | None
    symbols: tuple[str, ...]
    weight: float


def parse(lines: Sequence[str], symbols: int) -> list[Line]:
    """An arc has one symbol in an acceptor, and two in a transducer. States are renumbered; the start is 0.

    An acceptor may give each label twice, as `fstprint` does unless it gets --acceptor. Raises ValueError.
    """
    columns = 2 if symbols == 1 and _repeats_labels(lines) else symbols
    numbers: dict[int, int] = {}
    parsed = []
    for number, line in enumerate(lines, 1):
        cells = line.split()
        is_final = len(cells) <= 2
        states, rest = cells[: 2 - is_final], cells[1 if is_final else 2 + columns :]
        try:
            if not cells or not (is_final or 2 + columns <= len(cells) <= 3 + columns):
                labels = "INPUT OUTPUT" if symbols == 2 else " ".join(["LABEL"] * columns)
                form = f"FROM TO {labels} [WEIGHT], or STATE [WEIGHT]"
                raise ValueError(f"a line is {form}")
            if not all(state.isascii() and state.isdigit() for state in states):
                raise ValueError("a state is a whole number, 0 or more")
            if not is_final and columns > symbols and cells[2] != cells[3]:
                raise ValueError("an acceptor's two labels are the same; use transducer( ) if they may differ")
            source, *target = (numbers.setdefault(int(state), len(numbers)) for state in states)
            labels_read = () if is_final else tuple(cells[2 : 2 + symbols])
            parsed.append(Line(source, None if is_final else target[0], labels_read, _weight(rest[0]) if rest else 0.0))
        except ValueError as error:
            raise ValueError(f"{line_name(number)}, {line!r:.60}: {error}") from None
    finals = [line.source for line in parsed if line.target is None]
    if not finals or len(set(finals)) < len(finals):
        raise ValueError("a final state is listed twice" if finals else "no line names a final state")
    return parsed


def _repeats_labels(lines: Sequence[str]) -> bool:
    """Whether each of an acceptor's arcs has two columns of labels. Otherwise a fourth column is a weight."""
    arcs = [cells for cells in map(str.split, lines) if len(cells) > 2]
    if any(len(cells) == 3 for cells in arcs):
        return False
    return any(len(cells) > 4 for cells in arcs) or all(cells[2] == cells[3] for cells in arcs)


def line_name(number: int) -> str:
    """How a message names a line. Blank lines were dropped, so they do not count."""
    return f"line {number}" + (" of those with text" if number > 1 else "")


def _weight(text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not weight > -math.inf:
        raise ValueError(f"the weight {text!r} is neither a number nor Infinity")
    return weight
