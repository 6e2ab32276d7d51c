"""Ordered statistics decoding of order 0 (Fossorier and Lin 1995), for a word that belief propagation left broken.

It solves the parity checks by Gaussian elimination over GF(2), and so changes only the least reliable bits that it
must. A Python integer holds a set of checks or of bits.
"""

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.backends.interrupts import check_cancelled
from ebmdsl.inference.graph.counts.count_graph import CountGraph

MOST_CHECKS = 4096  # the time grows with their cube, and is then about a second


def _checks_of_bits(graph: CountGraph) -> list[int]:
    if __name__ not in graph.notes:
        columns = [0] * len(graph.counts)
        checks = np.arange(len(graph.table_at)).repeat(np.diff(graph.slot_starts))
        for bit, check in zip(graph.variables.tolist(), checks.tolist(), strict=True):
            columns[bit] |= 1 << check
        graph.notes[__name__] = columns
    return graph.notes[__name__]  # type: ignore[no-any-return]


def _as_integer(marks: Array) -> int:
    return int.from_bytes(np.packbits(marks, bitorder="little").tobytes(), "little")


def nearby_codeword(graph: CountGraph, must_be_odd: Array, labels: Array, reliabilities: Array) -> Array | None:
    """Labels under which every check holds, or None if there are none. A bit of infinite reliability stays as it is."""
    columns, bits = _checks_of_bits(graph), np.argsort(reliabilities, kind="stable")[: np.isfinite(reliabilities).sum()]
    broken = np.logical_xor.reduceat(labels[graph.variables] == 1, graph.slot_starts[:-1]) != must_be_odd
    # A row has the checks that some flips change, above the marks of those flips' pivots.
    shift, pivots = len(broken), list[int]()
    rows: dict[int, int] = {}  # by their bit length
    left = _as_integer(broken) << shift
    for bit in bits.tolist():
        check_cancelled()
        if not left >> shift:
            break
        row = columns[bit] << shift
        while (other := rows.get(row.bit_length())) is not None:
            row ^= other
        if row >> shift:
            rows[row.bit_length()] = row | 1 << len(pivots)
            pivots.append(bit)
            while (other := rows.get(left.bit_length())) is not None:
                left ^= other
    if left >> shift:
        return None
    labels = labels.copy()
    labels[[bit for place, bit in enumerate(pivots) if left >> place & 1]] ^= 1
    return labels
