"""Describing a generated recurrence to assembly.h, which runs it within one native call."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ebmdsl.data.batch import Batch
from ebmdsl.inference.generated.interface import UnservedError, semiring_of
from ebmdsl.inference.generated.limits import limits_of
from ebmdsl.inference.generated.native import pass_address
from ebmdsl.inference.plan import NativeSolver
from ebmdsl.program.lattice import Lattice
from ebmdsl.program.program import Program, Tables
from ebmdsl.program.recurrence import SETS, Recurrence

# The samples that share vectors are picked from a whole group, so a large one leaves fewer lanes idle.
_GROUP_SCALE = 32
_FORMS, _WANTED = ("waves", "samples"), 1  # mirror assembly.h and native_solver.h
_NOTHING, _SEQUENCE, _SPANS = range(3)  # what a lattice spells; mirrors charts.h


class _Builds:
    """The addresses of a recurrence's passes. Which ones run depends on the data, so C asks for each when it needs it.

    It marks the address as wanted, and calls this object.
    """

    def __init__(self, recurrence: Recurrence, dtype: np.dtype[Any]) -> None:
        self._recurrence, self.dtype = recurrence, dtype
        self.addresses = np.zeros((len(SETS), len(_FORMS), 2, 2, 4), np.uint64)  # by set, form, sums, counts and pass

    def __call__(self) -> None:
        for over, form, sums, counts, number in np.argwhere(self.addresses == _WANTED).tolist():
            with contextlib.suppress(UnservedError):
                semiring = semiring_of(sums == 1, counts == 1, False)
                recurrence = self._recurrence.by_set[SETS[over]]
                address = pass_address(recurrence, _FORMS[form], semiring, self.dtype, number)
                self.addresses[over, form, sums, counts, number] = address


def native_solver(
    program: Program, dtype: np.dtype[Any], sources: Sequence[Tables], takes: Callable[[Batch], bool]
) -> NativeSolver | None:
    """The solver for sums of the tables of `sources`, of which the first is the energy's form `for_recurrence`."""
    lattice = program.lattice
    assert lattice is not None and lattice.recurrence is not None
    order = [name for name, _ in program.order]
    if sorted(order) != sorted([*lattice.variables, *lattice.recurrence.outputs]):
        return None
    if any(source.counts_tags or any(term.sums for term in source.terms) for source in sources):
        return None
    lists, sets = [(lattice.name, lattice.axes)], SETS[:2]
    if lattice.output and (field := program.schema.field(lattice.output)).is_sequence:
        sets = SETS[:2] if lattice.variables else SETS  # a path may also be wrong in its variables
        lists.append((field.name, (str(field.values) if field.kind == "label" else None,)))
    settings = functools.partial(_settings, lattice, order, sources[0], _Builds(lattice.recurrence, dtype))
    header = "inference/generated/assembly.h"
    return NativeSolver(header, settings, sets, takes, lattice.recurrence.measure, tuple(lists), _GROUP_SCALE)


def _settings(lattice: Lattice, order: Sequence[str], energy: Tables, builds: _Builds) -> list[int]:
    """The struct `Settings` and the arrays after it. They point to `builds`, which the caller keeps alive."""
    recurrence, rules = lattice.recurrence, lattice.chart.rules if lattice.chart else ()
    assert recurrence is not None and energy.differentiated is not None
    setters = np.zeros((len(rules), recurrence.most_sets), int)
    for row, rule in zip(setters, rules, strict=True):
        row[: len(rule.sets)] = list(map(recurrence.outputs.index, rule.sets))
    return [
        *(id(builds), builds.addresses.ctypes.data),
        *limits_of(recurrence, builds.dtype),
        *(recurrence.numbers, len(energy.differentiated), len(recurrence.shared)),
        *(len(lattice.variables), len(lattice.axes), len(recurrence.outputs), recurrence.most_sets),
        max((rule.sources for rule in rules), default=1),
        recurrence.has_sample_lanes,
        _NOTHING if lattice.output is None else _SPANS if recurrence.outputs else _SEQUENCE,
        *(len(lattice.axes) if axis is None else axis for axis in (recurrence.label_axis, recurrence.striped_axis)),
        *recurrence.shared,
        *energy.differentiated,
        *map(order.index, [*lattice.variables, *recurrence.outputs]),
        *setters.reshape(-1).tolist(),
    ]
