"""Naming the form of a factor's table of energies, such as "Potts", for the report of `ebmdsl check`.

Message passing is quicker on such tables. The kernels detect the forms for themselves, in sweep_tables.h.
"""

import numpy as np

from ebmdsl.backends.interface import Array


def form_of(table: Array) -> str | None:
    """Such as "Potts", "truncated linear" or "parity"; None for a table with no such form."""
    if table.ndim > 2:
        parities = np.indices(table.shape).sum(0) % 2 if set(table.shape) == {2} else None
        return "parity" if parities is not None and (table == table.flat[:2][parities]).all() else None
    if table.ndim < 2 or not 1 < len(table) == table.shape[1] or not table[0, 0] < np.inf:
        return None
    labels, by_distance = np.arange(len(table)), table[0]
    if (table != by_distance[abs(labels[:, None] - labels)]).any() or (by_distance[1:] < by_distance[:-1]).any():
        return None
    rise = by_distance - by_distance[0]
    if rise[1] == rise[-1]:
        return "Potts" if rise[1] else None
    for name, power in (("linear", 1), ("quadratic", 2)):
        if np.allclose(rise, np.minimum(rise[1] * labels**power, rise[-1]), rtol=1e-5):
            return name if np.isclose(rise[-1], rise[1] * labels[-1] ** power) else f"truncated {name}"
    return "by distance"
