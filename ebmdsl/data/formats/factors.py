"""What a UAI or BIF file holds, and reading the numbers in one."""

import decimal
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.errors import DataError

_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d{1,15})?", re.ASCII)
_SMALLEST_NORMAL = float(np.finfo(np.float64).tiny)


@dataclass(frozen=True)
class FactorList:
    """A factor graph, in which a configuration's unnormalised probability is the product of exp(-table).

    `counts` has each variable's number of values, and `scopes` each factor's variables.
    """

    counts: Sequence[int]
    scopes: Sequence[Sequence[int]]
    tables: Sequence[Array]  # energies, with an axis for each variable of the scope
    names: Sequence[str] = ()  # of the variables, where the format has them
    states: Sequence[Sequence[str]] = ()  # likewise, the names of each variable's values


def energies_of(words: Sequence[str], where: Callable[[int], str]) -> Array:
    """The negative logarithms of weights written as text, even of those beyond the range of a float.

    `where(index)` names a word's line, for the DataError that a bad one raises.
    """
    try:
        weights = np.array(words, np.float64)
    except ValueError:
        weights = np.full(len(words), np.nan)
    is_plain = (weights >= _SMALLEST_NORMAL) & (weights < np.inf)
    energies, known = -np.log(np.where(is_plain, weights, 1)), dict[str, float]()
    for place in np.flatnonzero(~is_plain).tolist():
        if (word := words[place]) not in known:
            if not _NUMBER.fullmatch(word) or decimal.Decimal(word) < 0:
                raise DataError(f"{where(place)}: a table holds weights, which are numbers from 0 up; not {word!r:.40}")
            mantissa, _, exponent = word.lower().partition("e")
            known[word] = -float(decimal.Decimal(mantissa).ln()) - int(exponent or 0) * math.log(10)
        energies[place] = known[word]
    return np.asarray(energies)
