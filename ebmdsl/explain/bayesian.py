"""Writing one sample's factors as a Bayesian network; conditionals.py has the method.

A variable is known by its *position* in the sample's layout. Here a factor's `energy` is the position that each axis of
its table reads, and that table.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ebmdsl import files
from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.formats import bif
from ebmdsl.data.formats.factors import FactorList
from ebmdsl.errors import UsageError
from ebmdsl.explain.conditionals import Factor, NotConditionalError, find_conditionals
from ebmdsl.inference.diagnostics import element_name
from ebmdsl.inference.layout import FactorTables

_TOLERANCE = 1e-4  # by which the logarithms of the rows' totals may differ, as after rounding to float32

_MOST_ENTRIES = 1 << 22  # of a product of tables, unless one of them is as large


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
    try:
        conditionals = find_conditionals(_factors(energy), functools.partial(_is_leaf, counts), int, lambda _: True)
    except NotConditionalError as error:
        raise UsageError(
            f"BIF holds only a Bayesian network, and {error.rules} is not the distribution of one variable given its "
            "parents; write a .uai file"
        ) from None
    order, names, states = [], [], []
    for field in layout.batch.vocabulary.schema.with_role("output", "latent"):
        for element, position in enumerate(layout.positions[field.name].tolist()):
            labels = layout.batch.vocabulary.labels(field.values) if field.kind == "label" else range(counts[position])
            order.append(position)
            names.append(element_name(layout, field.name, 0, element).replace("[", "_").replace(", ", "_").rstrip("]"))
            states.append(list(map(str, labels)))
    number = {position: n for n, position in enumerate(order)}
    scopes, tables = [], []
    for child in order:
        parents, factors = conditionals.get(child) or ([], [])
        table, totals = _summed(counts, factors, [*parents, child])
        scopes.append([number[position] for position in (*parents, child)])
        tables.append(table + totals[..., None])
    return FactorList([counts[p] for p in order], scopes, tables, names, states, range(len(order)))


def _factors(energy: FactorTables) -> Iterator[Factor]:
    layout = energy.layout
    for instances, table in zip(energy.terms, energy.tables, strict=True):
        term, values = instances.term, to_host(table.written_out()).astype(np.float64)
        if term.sums:
            raise UsageError(f"BIF has no table for the long sum in {term.rule}; write a .uai file")
        positions = [
            layout.positions[name][to_host(at)] for name, at in zip(term.variables, instances.elements, strict=True)
        ]
        for row, axes in enumerate(zip(*(column.tolist() for column in positions), strict=True)):
            padded = values if values.ndim == len(axes) else values[row]
            entries = padded[tuple(map(slice, layout.counts[list(axes)]))]
            yield Factor(term.rule, (term.rule, instances.count, row), tuple(dict.fromkeys(axes)), (axes, entries))


def _is_leaf(counts: Sequence[int], factors: Sequence[Factor], child: int, parents: Sequence[int]) -> bool:
    scope, largest = [*parents, child], max(factor.energy[1].size for factor in factors)
    if len(scope) > 40 or math.prod(counts[position] for position in scope) > max(largest, _MOST_ENTRIES):
        return False
    _, totals = _summed(counts, factors, scope)
    return bool(np.isfinite(totals).all() and np.ptp(totals) <= _TOLERANCE)


def _summed(counts: Sequence[int], factors: Sequence[Factor], scope: list[int]) -> tuple[Array, Array]:
    """The sum of the factors' tables, with the axes of `scope`; and the logarithm of each row's total weight."""
    total = np.zeros([counts[position] for position in scope])
    for positions, table in (factor.energy for factor in factors):
        axes = [scope.index(position) for position in positions]
        # einsum orders the axes, and takes the diagonal where a variable is read twice.
        ordered = np.einsum(table, axes, sorted(set(axes)))
        total += np.expand_dims(ordered, [axis for axis in range(len(scope)) if axis not in axes])
    return total, ops.logsumexp(-total, (total.ndim - 1,))
