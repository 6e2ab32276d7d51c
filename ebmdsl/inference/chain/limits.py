"""Which sizes suit the chain's kernels, and why others are left to elimination.

`widths` has each variable's number of values. A chain's *order* is how far back its terms read, and its kernels keep a
number for each *tuple* of that many labels. A *window* is a term that reads further back than one element.
"""

import math
from collections.abc import Iterable, Sequence

from ebmdsl.inference.chain.assembly import shares_a_table
from ebmdsl.inference.layout import Widths
from ebmdsl.program.program import Tables

# Every position and link is padded to the most values that any variable has. That costs little below this many values,
# or where all variables have more than this fraction (one over the ratio) of the most.
PADDED_FREELY, PADDING_RATIO = 64, 4
# The most tuples at a position, counting the newest label as having at least a SIMD vector's worth of values.
_MOST_TUPLES, _VECTOR_LABELS = 1 << 14, 8
# A step with up to this many entries is quicker than elimination, even where that would need far fewer.
_CHEAP_STEP = 1 << 13


def order_of(sources: Iterable[Tables]) -> int:
    """The order of the chain that the tables of `sources` make together."""
    return max([1, *(term.reach for source in sources for term in source.terms)])


def objection_to_padding(widths: Widths) -> str | None:
    """Why the variables differ too much in size for one row of positions; None if they do not."""
    most = max(widths.values(), default=0)
    if most < PADDED_FREELY or PADDING_RATIO * min(widths.values()) > most:
        return None
    return f"its kernels would pad a variable of {min(widths.values())} values to {most}"


def padded_tuples(labels: int, order: int) -> int:
    """About how many numbers a message has."""
    return int(labels ** (order - 1) * max(labels, _VECTOR_LABELS))


def window_entries(sources: Sequence[Tables], labels: int) -> int:
    """How many entries each position needs for a sum of windows of its own; 0 if positions share those."""
    is_shared = all(shares_a_table(t) for source in sources for t in source.terms if t.reach > 1)
    return 0 if is_shared else int(labels ** (order_of(sources) + 1))


def objection_to_tuples(sources: Sequence[Tables], widths: Widths) -> str | None:
    """Why elimination suits the sum of these tables better than passes over tuples do; None if it does not."""
    if (order := order_of(sources)) == 1:
        return None
    terms, labels = [term for source in sources for term in source.terms], max(widths.values(), default=0)
    if padded_tuples(labels, order) > _MOST_TUPLES:
        return f"of order {order}, and {labels} values make too many tuples for its kernels"
    if labels ** (order + 1) <= _CHEAP_STEP:
        return None
    if (stride := math.gcd(*(lag for term in terms for lag in term.lags))) > 1:
        return f"one that falls apart into {stride} interleaved chains of a lower order"
    needed = max(widths.get(term.variables[0], labels) ** (term.reach + 1) for term in terms if term.reach)
    if PADDING_RATIO * needed < labels ** (order + 1):
        return f"its kernels would pad every variable to {labels} values, in tuples of {order}"
    return None
