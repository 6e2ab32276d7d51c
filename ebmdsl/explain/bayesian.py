"""Reading one sample's factors as a Bayesian network.

The tables decide, not the way in which they are written. A variable is a leaf if one factor reads it, and that factor's
total weight over its values is the same for all values of the others. Leaves are taken off until nothing is left.
"""

import collections
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.formats import bif
from ebmdsl.data.formats.factors import FactorList
from ebmdsl.errors import UsageError
from ebmdsl.inference.diagnostics import element_name
from ebmdsl.inference.layout import FactorTables

_TOLERANCE = 1e-4  # by which the logarithms of the rows' totals may differ, as after rounding to float32

Factor = tuple[list[int], Array]  # the positions of its variables, and its energies


def write_bif(energy: FactorTables, name: str, path: files.PathLike, clamp: bool) -> dict[str, Any]:
    """Writes the one sample's network, and returns the path as "output"."""
    if clamp:
        raise UsageError(f"{path}: BIF holds no evidence; write a .uai file, or leave clamp out")
    digits = 7 if energy.layout.batch.dtype == np.float32 else 14
    files.write_atomically(path, bif.write(bayesian_network(energy), name, digits).encode())
    return {"output": str(path)}


def bayesian_network(energy: FactorTables) -> FactorList:
    """The conditional distribution of each element of the one sample. Raises UsageError if the factors are none."""
    layout, counts = energy.layout, energy.layout.counts.tolist()
    factors = _factors(energy)
    readers = collections.defaultdict(set)
    for key, (scope, _) in factors.items():
        for position in scope:
            readers[position].add(key)
    conditionals: dict[int, Factor] = {}
    waiting = list(range(layout.size))  # later variables come off first, which settles a symmetric table's direction
    while waiting:
        if len(readers[child := waiting.pop()]) == 1:
            (key,) = readers[child]
            if conditional := _conditional(factors[key], child):
                conditionals[child] = conditional
                for position in factors.pop(key)[0]:
                    readers[position].remove(key)
                    waiting.append(position)
    if factors:
        rule, *_ = next(reversed(factors))
        raise UsageError(
            f"BIF holds only a Bayesian network, and {rule} is not the distribution of one variable given its parents; "
            "write a .uai file"
        )
    order, names, states = [], [], []
    for field in layout.batch.vocabulary.schema.with_role("output", "latent"):
        for element, position in enumerate(layout.positions[field.name].tolist()):
            labels = layout.batch.vocabulary.labels(field.values) if field.kind == "label" else range(counts[position])
            order.append(position)
            names.append(element_name(layout, field.name, 0, element).replace("[", "_").replace(", ", "_").rstrip("]"))
            states.append(list(map(str, labels)))
    number = {position: n for n, position in enumerate(order)}
    found = [conditionals.get(p) or ([p], np.full(counts[p], np.log(counts[p]))) for p in order]
    scopes, tables = [[number[p] for p in scope] for scope, _ in found], [table for _, table in found]
    return FactorList([counts[p] for p in order], scopes, tables, names, states, range(len(order)))


def _factors(energy: FactorTables) -> dict[tuple[str, int, int], Factor]:
    """The instances of the rules, each as the sum of its terms. A key starts with the rule."""
    layout, parts = energy.layout, collections.defaultdict(list)
    for instances, table in zip(energy.terms, energy.tables, strict=True):
        term, values = instances.term, to_host(table.written_out()).astype(np.float64)
        if term.sums:
            raise UsageError(f"BIF has no table for the long sum in {term.rule}; write a .uai file")
        positions = [
            layout.positions[name][to_host(at)] for name, at in zip(term.variables, instances.elements, strict=True)
        ]
        for row, scope in enumerate(zip(*(column.tolist() for column in positions), strict=True)):
            own = values if values.ndim == len(scope) else values[row]
            parts[term.rule, instances.count, row].append(
                (list(scope), own[tuple(map(slice, layout.counts[list(scope)]))])
            )
    return {key: _sum(terms) for key, terms in parts.items()}


def _sum(terms: Sequence[Factor]) -> Factor:
    widest_first = sorted(terms, key=lambda term: -len(term[0]))
    scope = list(dict.fromkeys(position for positions, _ in widest_first for position in positions))
    total = np.zeros([1] * len(scope))
    for positions, table in terms:
        axes = [scope.index(position) for position in positions]
        # einsum orders the axes, and takes the diagonal where a variable is read twice.
        ordered = np.einsum(table, axes, sorted(set(axes)))
        total = total + np.expand_dims(ordered, [axis for axis in range(len(scope)) if axis not in axes])
    return scope, total


def _conditional(factor: Factor, child: int) -> Factor | None:
    """The factor as a distribution of the child, which comes last; None if its rows' totals differ."""
    scope, table = factor
    table = np.moveaxis(table, scope.index(child), -1)
    totals = ops.logsumexp(-table, (table.ndim - 1,))
    if not (np.isfinite(totals).all() and np.ptp(totals) <= _TOLERANCE):
        return None
    return [*(position for position in scope if position != child), child], table + totals[..., None]
