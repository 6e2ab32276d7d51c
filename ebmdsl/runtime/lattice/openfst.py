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

    Raises ValueError.
    """
    numbers: dict[int, int] = {}
    parsed = []
    for number, line in enumerate(lines, 1):
        cells = line.split()
        is_final = len(cells) <= 2
        states, rest = cells[: 2 - is_final], cells[1 if is_final else 2 + symbols :]
        try:
            if not cells or not (is_final or 2 + symbols <= len(cells) <= 3 + symbols):
                form = f"FROM TO {'LABEL' if symbols == 1 else 'INPUT OUTPUT'} [WEIGHT], or STATE [WEIGHT]"
                raise ValueError(f"a line is {form}")
            if not all(state.isascii() and state.isdigit() for state in states):
                raise ValueError("a state is a whole number, 0 or more")
            source, *target = (numbers.setdefault(int(state), len(numbers)) for state in states)
            own = () if is_final else tuple(cells[2 : 2 + symbols])
            parsed.append(Line(source, None if is_final else target[0], own, _weight(rest[0]) if rest else 0.0))
        except ValueError as error:
            raise ValueError(f"{line_name(number)}, {line!r:.60}: {error}") from None
    finals = [line.source for line in parsed if line.target is None]
    if not finals or len(set(finals)) < len(finals):
        raise ValueError("a final state is listed twice" if finals else "no line names a final state")
    return parsed


def line_name(number: int) -> str:
    return f"line {number}" + " of those with text" * (number > 1)


def _weight(text: str) -> float:
    try:
        weight = float(text)
    except ValueError:
        weight = math.nan
    if not weight > -math.inf:
        raise ValueError(f"the weight {text!r} is neither a number nor Infinity")
    return weight
