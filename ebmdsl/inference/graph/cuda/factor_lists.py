"""The arrays with an entry for each factor or slot of a batch of graphs, on the device.

Where the factors come as stencils, the device makes these arrays, and the host never holds them. A *slot* is one entry
of a factor's scope.
"""

import functools
from typing import NamedTuple

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import as_array, kept_on_device
from ebmdsl.backends.c_source import specialised
from ebmdsl.backends.cuda.device import the_device
from ebmdsl.backends.cuda.runs import stable_order
from ebmdsl.backends.interface import Array
from ebmdsl.inference.graph.kernels.interface import Structure


class FactorLists(NamedTuple):
    """The arrays of a `Structure` with these names."""

    slot_starts: Array
    scopes: Array
    table_at: Array


class Incidence(NamedTuple):
    """Each variable's factors, in rising order."""

    degrees: Array  # [variables], on the host: how many
    starts: Array  # int64 [variables + 1]
    factors: Array  # int32 [slots]


@functools.cache
def source() -> str:
    """The CUDA that lists stencils. It reads no energies."""
    return specialised(np.dtype(np.float32), "inference/graph/cuda/factor_lists.cu")


def factor_lists(structure: Structure) -> FactorLists:
    """The structure's factors, cached on the device."""
    if structure.stencils:
        return kept_on_device(structure, "factors", lambda: _list_stencils(structure))
    fixed, arrays = the_device().fixed, (structure.slot_starts, structure.scopes, structure.table_at)
    return FactorLists(*map(as_array, map(fixed, arrays, (np.int64, np.int32, np.int64))))


def _list_stencils(structure: Structure) -> FactorLists:
    device, factors, slots = the_device(), int(structure.factor_starts[-1]), int(structure.slot_counts.sum())
    cupy = device.cupy
    lists = FactorLists(cupy.zeros(factors + 1, np.int64), cupy.empty(slots, np.int32), cupy.empty(factors, np.int64))
    places = np.column_stack([structure.factor_starts[:-1], ops.firsts(structure.slot_counts)])
    for each in structure.stencils:
        stencil, (samples, arity, loops) = each.scopes, each.scopes.steps.shape
        arrays = (ops.starts(stencil.counts), stencil.extents, stencil.firsts, stencil.steps, places)
        arguments = (np.int64(samples), np.int32(loops), np.int32(arity), *(device.put(a, np.int64) for a in arrays))
        tables = np.int64(each.first_table), np.int64(each.table_step)
        device.launch_each(source(), "list_stencil", stencil.count, *arguments, *tables, *lists)
        places = places + stencil.counts[:, None] * [1, arity]
    return lists


def incidence(structure: Structure) -> Incidence:
    """The factors of each variable, cached on the device."""
    return kept_on_device(structure, "incidence", lambda: _find_incidence(structure))


def _find_incidence(structure: Structure) -> Incidence:
    device, variables, factors = the_device(), len(structure.counts), int(structure.factor_starts[-1])
    if not structure.stencils:  # a variable may have any number of factors, so a thread could not sort them
        degrees, arities = np.bincount(structure.scopes, minlength=variables), np.diff(structure.slot_starts)
        by_variable = np.repeat(np.arange(factors, dtype=np.int32), arities)[stable_order(structure.scopes)]
        return Incidence(degrees, device.put(ops.starts(degrees), np.int64), device.put(by_variable, np.int32))
    (slot_starts, scopes, _), counters = factor_lists(structure), device.cupy.zeros(variables, np.int32)
    device.launch_each(source(), "count_degrees", len(scopes), np.int64(len(scopes)), scopes, counters)
    degrees, listed = counters.get(), device.cupy.empty(len(scopes), np.int32)
    starts = device.put(ops.starts(degrees), np.int64)
    arguments = (np.int64(factors), slot_starts, scopes, starts, counters, listed)
    device.launch_each(source(), "enter_factors", factors, *arguments)
    device.launch_each(source(), "sort_factors", variables, np.int64(variables), starts, listed)
    return Incidence(degrees, starts, listed)
