"""The energy or a cost at one setting of the parameters, from what generated code returns.

Each is a sum of *terms*. A term has a table of energies, with a row for each *instance*, a place where it applies. A
`source` describes the terms, and holds the generated function that fills their tables. *Cotangents* are gradients for
the tables. Real variables, and those whose values importance sampling draws, have no full axis in a table: it is
evaluated at chosen values of them, the *points*.
"""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ebmdsl.backends.arrays import as_array, module_of
from ebmdsl.backends.interface import Array
from ebmdsl.backends.precision import TableForm, TableSummary, tables_need_float64
from ebmdsl.backends.threads import unlocked_cached_property
from ebmdsl.data import limits
from ebmdsl.inference.layout import Instances, RepeatedInstances, StencilInstances, Summands, Table, measure_on_device
from ebmdsl.inference.stencils import Stencil
from ebmdsl.program.program import Backward, Tables, Term


def instances_of(source: Tables, fixed: Sequence[Array], samples: int) -> list[Instances]:
    """Where each term applies in so many samples, from the `fixed` results of the generated function.

    `Tables` gives their order.
    """
    arrays = iter(fixed)
    found = (StencilInstances(t, _stencil(t, arrays)) if t.stencil_loops else _listed(t, arrays) for t in source.terms)
    return [RepeatedInstances(each, samples) if each.term.repeated else each for each in found]


def _listed(term: Term, arrays: Iterator[Array]) -> Instances:
    return Instances(
        term,
        next(arrays),
        [next(arrays) for _ in range(len(term.variables) + (term.part_of is not None))],
        [
            [Summands(names, next(arrays), [next(arrays) for _ in names], next(arrays)) for names in total.summands]
            for total in term.sums
        ],
    )


def _stencil(term: Term, arrays: Iterator[Array]) -> Stencil:
    loops, slots = term.stencil_loops, len(term.variables)
    numbers = np.array(list(itertools.islice(arrays, loops + slots * (1 + loops))), np.int64).T
    extents, by_slot = numbers[:, :loops], numbers[:, loops:].reshape(-1, slots, 1 + loops)
    limits.require_rows(term.rule, np.maximum(extents, 0).prod(1, float))
    return Stencil.of(extents, by_slot[..., 0], by_slot[..., 1:])


@dataclass(frozen=True, eq=False)
class Evaluated:
    """The tables of the energy or a cost, and the function that carries their gradients to the parameters."""

    source: Tables
    terms: Sequence[Instances]
    tables: Sequence[Table]
    backward: Backward
    extra_tables: Sequence[Array] = ()  # those that a structure has after the terms', such as a lattice's

    @staticmethod
    def unpack(source: Tables, terms: Sequence[Instances], values: Sequence[Array], backward: Backward) -> "Evaluated":
        """Sorts the results of the generated function into tables."""
        results = map(as_array, values)
        tables = [Table(next(results), next(results) if term.weighted else None) for term in source.terms]
        if not source.points:  # each such table is checked for NaN, and for its digits
            measure_on_device(tables)
        return Evaluated(source, terms, tables, backward, list(results))


def unshared(part: Evaluated) -> tuple[list[Instances], list[Table]]:
    """The terms and their tables with a row for each instance, and any weights multiplied in."""
    terms, tables = [], []
    for instances, table in zip(part.terms, part.tables, strict=True):
        values = table.written_out()
        if instances.term.shared and table.weights is None:
            values = module_of(values).broadcast_to(values, (instances.count, *values.shape))
        terms.append(instances.with_term(dataclasses.replace(instances.term, shared=False, weighted=False)))
        tables.append(Table(values))
    return terms, tables


def no_stage(batch: Any) -> Any:
    """Stands in for the generated function of tables that are made at run time. It must never be called."""
    raise NotImplementedError


# Some tables, each with the cotangents that its `backward` takes.
Cotangents = list[tuple[Evaluated, list[Array]]]

# In a model whose variables are all real: the sum [samples, count] of the terms that read any, at points [elements,
# count]; or None if the tables must decide. It also fills the second array, unless that is None, with the gradient.
QuickEnergy = Callable[[Array, Array | None], Array | None]


class Pointwise:
    """The energy or a cost, ready to be evaluated at points. The work that needs no point is done once.

    `evaluate` runs the generated function with the parameters, and `other` makes the `Pointwise` of another source,
    for some samples or for all.
    """

    def __init__(
        self,
        source: Tables,
        terms: Sequence[Instances],
        evaluate: Callable[[], Any],
        other: Callable[..., "Pointwise"],
    ) -> None:
        self.stands_for: Tables | None = None  # the energy, if `source` is its form `for_recurrence` or `with_arrays`
        self.source, self._terms, self._evaluate, self._other = source, terms, evaluate, other
        self.make_quick: Callable[[], QuickEnergy | None] = lambda: None

    @unlocked_cached_property
    def quick(self) -> QuickEnergy | None:
        """A way to evaluate it in one native call, if the block has set `make_quick` and that finds one."""
        return self.make_quick()

    @unlocked_cached_property
    def _result(self) -> Any:
        result = self._evaluate()
        return result if self.source.points else Evaluated.unpack(self.source, self._terms, *result)

    def at(self, count: int = 0, points: Mapping[str, Array] | None = None) -> Evaluated:
        """The tables at `count` points, which `points` gives for each variable that is read at points."""
        if not self.source.points:
            return self._result  # type: ignore[no-any-return]
        arrays = [(points or {})[name] for name in self.source.points]
        return Evaluated.unpack(self.source, self._terms, *self._result(count, *arrays))

    def tabulated(self) -> "Pointwise":
        """The same energy or cost with all of its tables."""
        return self._tabulated if self.stands_for else self

    @unlocked_cached_property
    def _tabulated(self) -> "Pointwise":
        assert self.stands_for is not None
        return self._other(self.stands_for)

    def related(self, source: Tables, samples: Array | None = None) -> Evaluated:
        """Other tables, such as a closed form's, for the same parameters: for the whole block, or for some samples."""
        return self._other(source, samples).at()


# The energy and any costs, each with its multiple.
Parts = Sequence[tuple[Pointwise, float]]


def fit_float32(
    parts: Iterable[Pointwise],
    extra_may_overflow: Sequence[bool],
    betas: Iterable[float],
    run_length: Callable[[float], int],
) -> bool:
    """Whether these float32 tables have digits enough for queries at the `betas`; see `tables_need_float64`.

    `extra_may_overflow` says for each of the `extra_tables` whether float32 may lack the range for it. A kernel adds up
    to `run_length(beta)` entries in float32. Tables that are read at points are not made, and not judged.
    """
    judged: list[tuple[TableSummary, bool]] = []
    for part in (pointwise.at() for pointwise in parts if not pointwise.source.points):
        for term, table in zip(part.source.terms, part.tables, strict=True):
            scale = 1 if table.weights is None else table.weight_extremes.magnitude
            form: TableForm = "shared" if term.shared else "by instance"
            judged.append((TableSummary(table.values, table.extremes, form, scale), term.may_overflow))
        measure_on_device(extras := list(map(Table, part.extra_tables[: len(extra_may_overflow)])))
        for may_overflow, table in zip(extra_may_overflow, extras, strict=False):
            judged.append((TableSummary(table.values, table.extremes, "lattice"), may_overflow))
    if any(may_overflow and not table.is_finite for table, may_overflow in judged):
        return False
    return not any(tables_need_float64([table for table, _ in judged], beta, run_length(beta)) for beta in betas)
