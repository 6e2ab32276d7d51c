"""The solver for any graph: the terms of a batch as factor graphs, and the queries on them.

A *term* is a factor of the model, and its *instances* are the places where it applies. Its `Table` has values for each
instance, or *shared* values, perhaps times a weight for each instance. A *position* numbers an element of the model's
variables, in the batch's `Layout`. The graphs' *variables* are those and the *running totals*: auxiliary variables for
the partial sums of a long sum. A sample's *offset* is the sum of its terms that read no variable. `over` says which
configurations count: "all", those that agree with the given labels ("truth"), or the others ("wrong").
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.backends.threads import unlocked_cached_property
from ebmdsl.data.dataset import ONE_OF
from ebmdsl.inference.discrete import GeneralSolver
from ebmdsl.inference.graph import queries, ranking, walks
from ebmdsl.inference.graph.elimination_plans import Planner
from ebmdsl.inference.graph.kernels import graph_kernels
from ebmdsl.inference.graph.kernels.interface import GraphGradient
from ebmdsl.inference.graph.running_totals import RunningTotals
from ebmdsl.inference.graph.task import Task
from ebmdsl.inference.graph.wiring import Group, Wiring
from ebmdsl.inference.layout import FactorTables, Instances, Layout, Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.stencils import Listing, Stencil, are_equal
from ebmdsl.program.options import Side


@dataclass
class _Merged:
    """Terms that apply to the very same variables, whose tables are added before anything else."""

    group: Group
    members: list[tuple[int, Array]]  # each term's number, and its axes in the order of the group's

    def table(self, tables: Sequence[Table]) -> Table:
        """The sum of the members' tables, from those of all terms."""
        parts = [
            _transposed(tables[n].values if self.group.weighted else tables[n].written_out(), axes)
            for n, axes in self.members
        ]
        return Table(
            functools.reduce(np.add, parts), tables[self.members[0][0]].weights if self.group.weighted else None
        )

    def gradient(self, table: Table, axes: Array, total: Table) -> Table:
        """The gradient for the member with this `table` and `axes`, from `total`, the gradient for the sum."""
        cotangent = _transposed(total.values, np.argsort(axes))
        if self.group.weighted:
            return Table(cotangent, total.weights)
        is_summed = table.weights is None and cotangent.ndim > table.values.ndim
        return table.pull_back(cotangent.sum(0) if is_summed else cotangent)


def _transposed(table: Array, axes: Array) -> Array:
    leading = table.ndim - len(axes)
    return table.transpose(*range(leading), *(leading + axes).tolist())


def _is_constant(instances: Instances) -> bool:
    return not instances.term.variables and not instances.sums


class GraphAssembly:
    """How the tables of some terms add up to `Graphs` and a constant for each sample.

    A sample's variables are its positions in the layout, and then its running totals.
    """

    def __init__(self, layout: Layout, terms: Sequence[Instances], tables: Sequence[Table]) -> None:
        self.layout, self._terms = layout, terms
        self._merged: list[_Merged] = []
        totals = RunningTotals(layout)
        for number, (instances, table) in enumerate(zip(terms, tables, strict=True)):
            if instances.count and not _is_constant(instances):
                self._merge(number, self._scopes(instances, table, totals), table)
        self._rules = [Table(table) for _, table in totals.groups]  # the running totals' tables, of 0 and inf
        groups = [*(merged.group for merged in self._merged), *(group for group, _ in totals.groups)]
        starts, counts = layout.starts, layout.counts
        self._numbers: Array | slice = slice(None)  # the variable at each position, as an index
        if totals.samples:
            samples = np.concatenate([ops.segment_ids(np.diff(starts)), *totals.samples])
            order = np.argsort(samples, kind="stable")
            numbers, starts = np.argsort(order), ops.starts(np.bincount(samples, minlength=layout.batch.count))
            groups = [dataclasses.replace(g, scopes=Listing(g.scopes.samples, numbers[g.variables])) for g in groups]
            self._numbers, counts = numbers[: layout.size], np.concatenate([counts, *totals.counts])[order]
        self._wiring = Wiring(starts, counts, groups, is_on_host=not layout.batch.is_on_device)
        self._planner = Planner(self._wiring.structure, graph_kernels(layout.batch.kernels))

    def _scopes(self, instances: Instances, table: Table, totals: RunningTotals) -> Listing | Stencil:
        """The variables that each instance reads. A stencil is kept only if its table fits the domains exactly."""
        layout, term = self.layout, instances.term
        if instances.sums:
            columns = [layout.positions_of(instances, slot) for slot in range(len(term.variables))]
            columns += [totals.totals(instances, n) for n in range(len(instances.sums))]
            return Listing(instances.samples, np.array(columns).T)
        scopes, widths = (
            layout.scopes_of(instances),
            zip(term.variables, table.values.shape[not term.shared :], strict=True),
        )
        if all(width and (layout.value_counts[name] == width).all() for name, width in widths):
            return scopes
        return Listing(scopes.samples, scopes.indices)

    def _merge(self, number: int, scopes: Listing | Stencil, table: Table) -> None:
        """Adds term `number` to the group with these scopes, or starts one."""
        instances, axes = self._terms[number], np.argsort(scopes.first_indices, kind="stable")
        shape = table.values.shape[not instances.term.shared :]
        keeps_weights = table.weights is not None and table.is_finite
        is_shared = instances.term.shared and (keeps_weights or table.weights is None)
        group = Group(scopes.with_slots(axes), tuple(shape[axis] for axis in axes), is_shared, keeps_weights)
        for merged in self._merged:
            if are_equal(merged.group.scopes, group.scopes):
                both_shared = merged.group.shared and is_shared and not merged.group.weighted and not keeps_weights
                merged.group = dataclasses.replace(group, shared=both_shared, weighted=False)
                merged.members.append((number, axes))
                return
        self._merged.append(_Merged(group, [(number, axes)]))

    def by_variable(self, by_position: Array, otherwise: int) -> Array:
        """A value for each variable of the graphs, from one for each position; running totals get `otherwise`."""
        spread = np.full(len(self._wiring.structure.counts), otherwise, by_position.dtype)
        spread[self._numbers] = by_position
        return spread

    def by_position(self, by_variable: Array) -> Array:
        """The inverse of `by_variable`. The result may be a view."""
        return by_variable[self._numbers]

    def merged_tables(self, tables: Sequence[Table]) -> list[Table]:
        """The sum of the tables of each group of terms with one scope, and then the running totals' tables."""
        return [*(merged.table(tables) for merged in self._merged), *self._rules]

    def task(self, merged_tables: Sequence[Table]) -> Task:
        """The graphs with these tables, and nothing clamped."""
        batch, structure = self.layout.batch, self._wiring.structure
        graphs = self._wiring.graphs(merged_tables, batch.dtype, batch.kernels)
        fixed, is_total = Task.nothing_fixed(structure), self.by_variable(np.zeros(self.layout.size, bool), True)
        parts = (
            graphs,
            graph_kernels(batch.kernels),
            self._planner,
            batch.inference,
            batch.data.where,
            fixed,
            is_total,
        )
        return Task(*parts, threads=batch.threads, is_widened=batch.is_widened)

    def offsets(self, tables: Sequence[Table]) -> Array:
        """For each sample, the sum of the terms that read no variable."""
        offsets = np.zeros(self.layout.batch.count)
        for instances, table in zip(self._terms, tables, strict=True):
            if _is_constant(instances):
                np.add.at(offsets, instances.samples, to_host(table.values))
        return offsets

    def table_gradients(
        self, tables: Sequence[Table], merged_tables: Sequence[Table], offsets: Array, gradient: GraphGradient
    ) -> list[Table]:
        """Each term's gradient, from those of the graphs' energies and of the offsets."""
        found: dict[int, Table] = {}
        for merged, total in zip(self._merged, self._wiring.gradients(merged_tables, gradient), strict=False):
            found |= {number: merged.gradient(tables[number], axes, total) for number, axes in merged.members}
        results, real = [], self.layout.batch.real
        for number, (instances, table) in enumerate(zip(self._terms, tables, strict=True)):
            if number not in found:  # it is a constant, or has no instance
                per_instance = offsets[instances.samples]
                has_instance_axis = len(per_instance) and not instances.term.shared
                values = per_instance if has_instance_axis else np.full(table.values.shape, per_instance.sum())
                found[number] = Table(values, None if table.weights is None else per_instance)
            weights = found[number].weights
            results.append(Table(real(found[number].values), None if weights is None else real(weights)))
        return results


class GraphSolver(GeneralSolver):
    """Answers the queries on a batch. Its arguments and outcomes have labels by position."""

    def __init__(self, factors: FactorTables, assemble: Callable[[], GraphAssembly]) -> None:
        """`assemble` gives the factors' assembly. It is called when a query first needs that."""
        self._assemble, self._layout, self._tables = assemble, factors.layout, factors.tables

    @unlocked_cached_property
    def _assembly(self) -> GraphAssembly:
        return self._assemble()

    @unlocked_cached_property
    def _merged_tables(self) -> list[Table]:
        return self._assembly.merged_tables(self._tables)

    @unlocked_cached_property
    def task(self) -> Task:
        """The graphs, with nothing clamped."""
        return self._assembly.task(self._merged_tables)

    @unlocked_cached_property
    def offsets(self) -> Array:
        """For each sample, the sum of the terms that read no variable."""
        return self._assembly.offsets(self._tables)

    @unlocked_cached_property
    def variables(self) -> Array:
        """The variable at each position."""
        return self._assembly.by_position(np.arange(len(self.task.fixed)))

    @unlocked_cached_property
    def given(self) -> Array:
        """Each variable's label in the data, which is negative where there is none."""
        return self._assembly.by_variable(self._layout.given, -1)

    @staticmethod
    def of(factors: FactorTables) -> "GraphSolver":
        """The factor graphs of any discrete problem, for drawing them or writing them to a file."""
        return GraphSolver(factors, lambda: GraphAssembly(*factors))

    def _task(self, over: Over) -> Task:
        if over != "truth":
            return self.task
        task = self.task.holding(self.given)
        return task.forbidding(np.flatnonzero(~self._agreeing)) if self._layout.has_sets else task

    @unlocked_cached_property
    def _agreeing(self) -> Array:
        """Marks the values that agree with the given labels; laid out like the unary energies."""
        layout, structure = self._layout, self.task.structure
        marks = structure.agreeing(self.given)
        if layout.has_sets:
            marks[np.repeat(self.given == ONE_OF, structure.counts)] = False
            members = layout.sets[positions := np.flatnonzero(layout.given == ONE_OF)]
            marks[structure.value_starts[self.variables[positions]].repeat(members.counts) + members.ids] = True
        return marks

    def _by_position(self, outcome: Outcome) -> Outcome:
        """The outcome with the offsets added, and its labels by position instead of by variable."""
        is_forbidden = self.offsets == np.inf
        bounds = np.where(is_forbidden, np.inf, outcome.bounds + self.offsets)
        changes = {"values": outcome.values + self.offsets, "bounds": bounds, "exact": outcome.exact | is_forbidden}
        return dataclasses.replace(outcome, labels=self._assembly.by_position(outcome.labels).copy(), **changes)

    def reduce(self, over: Over, beta: float, differentiable: bool = False, side: Side | None = None) -> Outcome:
        task = self._task(over)
        if over == "wrong":
            return self._by_position(queries.reduce_wrong(task, task.everyone, beta, self._agreeing, differentiable))
        return self._by_position(queries.reduce(task, task.everyone, beta, differentiable, side))

    def estimate(self, over: Over, beta: float) -> Outcome:
        task = self._task(over)
        task = task.using(dataclasses.replace(task.options, method="ais", memory=task.options.megabytes))
        return self._by_position(queries.reduce(task, task.everyone, beta))

    def estimate_limits(self, over: Over, beta: float, chosen: Array) -> Outcome:
        return self._by_position(queries.estimate_limits(self._task(over), chosen, beta))

    def score(self, labels: Array) -> Outcome:
        """The energy of one configuration a sample."""
        task = self.task.holding(self._assembly.by_variable(labels, -1))
        return self._by_position(queries.reduce(task, task.everyone, math.inf))

    def walk(self, labels: Array, steps: int, random: np.random.Generator) -> Array:
        start, is_output = (self._assembly.by_variable(row, 0) for row in (labels, self._layout.is_output))
        return self._assembly.by_position(walks.walk(self.task, start, is_output, steps, random))

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        flat = self._layout.batch.real(queries.placed_marginals(self.task, outcome))
        starts = self.task.structure.value_starts
        return {
            name: ops.gather(flat, starts[self.variables[positions], None] + np.arange(self._layout.widths[name]))
            for name, positions in self._layout.positions.items()
        }

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        is_output = self._assembly.by_variable(self._layout.is_output, False)
        return list(map(self._by_position, ranking.best_distinct(self._task(over), is_output, count, latent_beta)))

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        seeds = np.column_stack([stream.integers(2**64, size=count, dtype=np.uint64) for stream in streams])
        return list(map(self._by_position, queries.draw(self._task(over), beta, seeds)))

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        return self._by_position(queries.free_energy_bounds(self._task(over), beta))

    @unlocked_cached_property
    def _gradients(self) -> tuple[Array, GraphGradient]:
        """The sums that `backward` adds to: the gradients for the offsets and for the graphs."""
        return np.zeros_like(self.offsets), GraphGradient.zeros(self.task.graphs, has_tables=True)

    def backward(self, outcome: Outcome, weights: Array) -> None:
        offsets, gradient = self._gradients
        offsets += np.where(outcome.values < np.inf, weights, 0)
        outcome.add_gradient(weights, gradient)

    def table_gradients(self) -> list[Table]:
        return self._assembly.table_gradients(self._tables, self._merged_tables, *self._gradients)
