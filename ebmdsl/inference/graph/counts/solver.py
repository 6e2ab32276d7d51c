"""The solver for graphs with parity checks or counts. It decides which samples are served by their whole factors.

The others go to `GraphSolver`: those that elimination can take, and those for which the user named a method of its own.
That turns each sum into a chain of hidden variables, its *running totals*, and builds them only when it is first asked.
A *group* is some samples that share their graph. A *hard code* has only binary variables, and factors that each forbid
one parity.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import PlanError
from ebmdsl.inference.graph import choice, exact, queries
from ebmdsl.inference.graph.counts import sampling
from ebmdsl.inference.graph.counts.assembly import CountAssembly, Group
from ebmdsl.inference.graph.counts.propagation import Samples, Solved
from ebmdsl.inference.graph.counts.queries import Queries, copy_outcome
from ebmdsl.inference.graph.solver import GraphAssembly, GraphSolver
from ebmdsl.inference.layout import FactorTables, Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.program.options import FOR_SOFT_MINIMA, Side

# Takes a group, the marks of some of its samples, and those samples. Gives outcomes with a row for each of them.
_SolveGroup = Callable[[Group, Array, Samples], list[Outcome]]


@dataclass
class _Joined(Outcome):
    """An outcome from `parts`: each a group, the marks of some of its samples, and their results; and from `rest`."""

    parts: list[tuple[Group, Array, Solved]] = field(default_factory=list)
    rest: Outcome | None = None  # of `GraphSolver`


def suits(factors: FactorTables) -> bool:
    """Whether the terms have long sums, or else look like the checks of a code."""
    if any(instances.term.sums for instances in factors.terms):
        return True
    if set(factors.layout.widths.values()) != {2} or factors.layout.batch.inference.candidates:
        return False
    pairs = zip(factors.terms, factors.tables, strict=True)
    joint = [(len(each.term.variables), table) for each, table in pairs if len(each.term.variables) > 1 and each.count]
    # A short sum is a table, which may also be written with `!=`, or as a product of spins.
    return bool(joint) and all(_forbids_a_parity(to_host(table.values.reshape(-1, 2**n)[0])) for n, table in joint)


def describe_counts(factors: FactorTables) -> str | None:
    """ "code" if each sample is a hard code, or else "sums" if its sums can have their own messages; otherwise None."""
    assembly = CountAssembly(factors, None, {})
    if not (suits(factors) and assembly.is_ordered and assembly.groups):
        return None
    if all(Samples(group.graph, assembly.energies(group, factors.tables)).is_hard_code for group in assembly.groups):
        return "code"
    return "sums" if any(instances.term.sums for instances in factors.terms) else None


def _forbids_a_parity(table: Array) -> bool:
    parities = np.zeros(1, np.int64)
    while len(parities) < len(table):
        parities = np.concatenate([parities, 1 - parities])
    return bool(np.isinf(table[:2]).sum() == 1 and (table == table[parities]).all())


class CountSolver(GraphSolver):
    """A `GraphSolver` for factors that `suits` accepts."""

    def __init__(self, factors: FactorTables, assemble: Callable[[], GraphAssembly], counts: CountAssembly) -> None:
        super().__init__(factors, assemble)
        self._counts, self._options = counts, factors.layout.batch.inference
        self._has_sums = any(instances.term.sums for instances in factors.terms)
        self._queries, self._used_totals = Queries(self._options, factors.layout.batch.kernels), False

    @functools.cached_property
    def _groups(self) -> list[tuple[Group, Samples]]:
        """The groups whose messages fit in memory."""
        most = self._queries.most_entries
        groups = [g for g in self._counts.groups or () if np.diff(g.graph.workspace_starts).max(initial=0) <= most]
        found = [(group, Samples(group.graph, self._counts.energies(group, self._tables))) for group in groups]
        return [(group, samples) for group, samples in found if self._has_sums or samples.is_hard_code]

    def _positions(self, group: Group) -> Array:
        return np.add.outer(self._layout.starts[group.samples], np.arange(group.graph.declared))

    def _agreeing_values(self, group: Group) -> Array:
        """[samples, declared values]: marks those that the samples' labels allow."""
        counts = group.graph.counts[: group.graph.declared]
        labels = np.arange(counts.max(initial=1))
        agrees = self._layout.agreeing(self._positions(group).reshape(-1), len(labels))
        return np.asarray(agrees.reshape(len(group.samples), len(counts), len(labels))[:, labels < counts[:, None]])

    def _marked(self, over: Over, marks: Array) -> Iterator[tuple[Group, Array, Samples]]:
        """Each group that has marked samples, with its part of the marks and those samples, clamped for "truth"."""
        for group, samples in self._groups if marks.any() else ():
            if (chosen := marks[group.samples]).any():
                yield (
                    group,
                    chosen,
                    (samples.keeping(self._agreeing_values(group)) if over == "truth" else samples)[chosen],
                )

    def _too_wide(self, over: Over, chosen: Array) -> Array | None:
        """Marks the chosen samples that elimination cannot take. None if even their running totals are too large."""
        if len(self._counts.samples_by_graph) > 1 or (over == "truth" and self._layout.is_labelled.any()):
            return _without_plans(self, over, chosen)
        if not self._groups:
            return np.zeros_like(chosen)
        notes, key = (
            self._groups[0][0].graph.notes,
            (CountSolver, self._layout.batch.dtype, self._layout.batch.is_widened),
        )
        if key not in notes:  # one sample stands for all
            first = GraphSolver.of(self._counts.factors_of(0, self._tables))
            notes[key] = _without_plans(first, "all", np.ones(1, bool))
        return None if notes[key] is None else chosen & notes[key]

    def _in_groups(self, chosen: Array, only_forests: bool = False) -> Array:
        """Marks the chosen samples that have a group."""
        marks = np.zeros_like(chosen)
        for group, _ in self._groups if chosen.any() and self._counts.is_ordered else ():
            marks[group.samples] = not only_forests or group.graph.is_forest
        return np.asarray(marks & chosen)

    def _not_eliminated(self, over: Over, chosen: Array) -> Array:
        """Marks the chosen samples with a group that are too wide; or that messages solve, if the user named those."""
        forests = self._in_groups(chosen & (self._options.method == "loopy"), only_forests=True)
        if not (self._counts.is_ordered and (chosen := chosen & ~forests).any()):
            return forests
        too_wide = self._too_wide(over, chosen)
        return np.asarray(forests | self._in_groups(chosen if too_wide is None else too_wide))

    def _to_propagate(self, over: Over, chosen: Array, beta: float, side: Side | None = None) -> Array:
        """Marks the chosen samples that get belief propagation."""
        method = self._options.method_for(beta)
        if method != "auto" or not chosen.any() or not self._counts.is_ordered:
            return self._in_groups(chosen & (method == "loopy"))
        too_wide = self._too_wide(over, chosen)
        if too_wide is None:
            return self._in_groups(chosen)
        # A loss may want a bound with its gradient, which needs running totals.
        is_loopy = choice.for_reduction(self._options, beta, over, side, has_counts=True).approximation == "loopy"
        return self._in_groups(too_wide, only_forests=not is_loopy)

    def _new_outcome(self) -> Outcome:
        return Outcome.unknown(self._layout.batch.count, np.zeros(self._layout.size, np.int32))

    def reduce(self, over: Over, beta: float, differentiable: bool = False, side: Side | None = None) -> Outcome:
        layout, is_labelled = self._layout, np.zeros(self._layout.batch.count, bool)
        if over == "wrong" and beta < math.inf:
            return super().reduce(over, beta, differentiable, side)
        if over == "truth" and (self._options.method == "loopy" or len(self._counts.samples_by_graph) == 1):
            is_labelled = ops.segment_sum((layout.given < 0).astype(np.int64), np.diff(layout.starts)) == 0
            is_labelled = self._in_groups(is_labelled)
        propagated = self._to_propagate(over, ~is_labelled, beta, side)
        if (left := ~(is_labelled | propagated)).all():
            return super().reduce(over, beta, differentiable, side)
        outcome = _Joined(**vars(self._new_outcome()))
        for group, chosen, samples in self._marked("all", is_labelled):
            outcome.parts.append((group, chosen, samples.scored(layout.given[self._positions(group)[chosen]])))
        for group, chosen, samples in self._marked(over, propagated):
            if over == "wrong":
                solved = self._queries.wrong(samples, self._agreeing_values(group)[chosen])
            else:
                solved = self._queries.minimum(samples) if beta == math.inf else self._queries.propagate(samples, beta)
            outcome.parts.append((group, chosen, solved))
        if left.any():
            task = self._task(over)
            if over == "wrong":
                rest = self._by_position(queries.reduce_wrong(task, left, beta, self._agreeing, differentiable))
            else:
                rest = self._by_position(queries.reduce(task, left, beta, differentiable, side))
            rest.values, outcome.rest = np.where(left, rest.values, np.inf), rest
            copy_outcome(rest, outcome, slice(None), slice(None))
        for group, chosen, solved in outcome.parts:
            self._place(solved.outcome, group, chosen, outcome)
        outcome.credit(~left & (beta < math.inf), FOR_SOFT_MINIMA["loopy"])
        return outcome

    def _place(self, part: Outcome, group: Group, chosen: Array, outcome: Outcome) -> None:
        """Copies the outcome of a group's chosen samples into that of the batch."""
        samples = group.samples[chosen]
        positions = slice(None) if len(samples) == len(outcome.values) else self._positions(group)[chosen]
        labels = part.labels.reshape(len(samples), -1)[:, : group.graph.declared]
        copy_outcome(dataclasses.replace(part, labels=labels), outcome, samples, positions)

    def _gathered(
        self, over: Over, marks: Array, solve: _SolveGroup, solve_other: Callable[[GraphSolver, int], list[Outcome]]
    ) -> list[Outcome]:
        """Outcomes with no gradient: by `solve` for the marked samples, and by `solve_other` for each of the rest."""
        outcomes: list[Outcome] = []

        def padded(parts: list[Outcome]) -> Iterator[tuple[Outcome, Outcome]]:
            outcomes.extend(self._new_outcome() for _ in range(len(parts) - len(outcomes)))
            return zip(parts, outcomes, strict=False)

        for group, chosen, samples in self._marked(over, marks):
            for part, outcome in padded(solve(group, chosen, samples)):
                self._place(part, group, chosen, outcome)
        for sample in np.flatnonzero(~marks).tolist():
            alone, positions = self._counts.factors_of(sample, self._tables), self._layout.starts[sample : sample + 2]
            for part, outcome in padded(solve_other(GraphSolver.of(alone), sample)):
                copy_outcome(part, outcome, slice(sample, sample + 1), slice(*positions))
        return outcomes

    def best(self, over: Over, count: int, latent_beta: float = math.inf) -> list[Outcome]:
        marks = self._to_propagate(over, np.ones(self._layout.batch.count, bool), math.inf)
        if not marks.any():
            return super().best(over, count, latent_beta)

        def solve(group: Group, chosen: Array, samples: Samples) -> list[Outcome]:
            return self._queries.best(samples, self._layout.is_output[self._positions(group)[0]], count, latent_beta)

        return self._gathered(over, marks, solve, lambda solver, _: solver.best(over, count, latent_beta))

    def draw(self, over: Over, beta: float, count: int, streams: Sequence[np.random.Generator]) -> list[Outcome]:
        methods, everyone = choice.for_draws(self._options), np.ones(self._layout.batch.count, bool)
        if methods.eliminates:
            marks = self._not_eliminated(over, everyone & (methods.approximation is not None))
        else:
            marks = self._in_groups(everyone & self._has_sums)
        if not marks.any():
            return super().draw(over, beta, count, streams)

        def solve(group: Group, chosen: Array, samples: Samples) -> list[Outcome]:
            drawn = [
                sampling.draw(self._queries, Samples(group.graph, energies[None]), beta, count, streams[sample])
                for sample, energies in zip(group.samples[chosen], samples.energies, strict=True)
            ]
            names = "values", "labels", "bounds", "exact", "converged"
            columns = (np.stack([getattr(each, name) for each in drawn], 1) for name in names)
            outcomes = list(itertools.starmap(Outcome, zip(*columns, strict=True)))
            for outcome in outcomes:
                outcome.credit(~outcome.exact, sampling.NAME)
            return outcomes

        return self._gathered(over, marks, solve, lambda solver, n: solver.draw(over, beta, count, streams[n : n + 1]))

    def free_energy_bounds(self, over: Over, beta: float) -> Outcome:
        marks = self._not_eliminated(over, np.full(self._layout.batch.count, self._has_sums))
        if not marks.any():
            return super().free_energy_bounds(over, beta)

        def solve(group: Group, chosen: Array, samples: Samples) -> list[Outcome]:
            return [self._queries.bounds(samples, beta)]

        return self._gathered(over, marks, solve, lambda solver, _: [solver.free_energy_bounds(over, beta)])[0]

    def estimate_limits(self, over: Over, beta: float, chosen: Array) -> Outcome:
        if not self._has_sums:
            return super().estimate_limits(over, beta, chosen)
        outcome, chosen = self._new_outcome(), chosen & choice.is_estimate(self._options, beta)
        if not (self._in_groups(chosen) == chosen).all():
            return super().estimate_limits(over, beta, chosen)
        for group, marks, samples in self._marked(over, self._not_eliminated(over, chosen)):
            self._place(self._queries.bounds(samples, beta), group, marks, outcome)
        return outcome

    def marginals(self, outcome: Outcome) -> dict[str, Array]:
        if not isinstance(outcome, _Joined):
            return super().marginals(outcome)
        layout = self._layout
        rows = np.zeros((layout.size, max(layout.widths.values())))
        if outcome.rest:
            for name, marginals in super().marginals(outcome.rest).items():
                rows[layout.positions[name], : layout.widths[name]] = to_host(marginals)
        for group, chosen, solved in outcome.parts:
            counts, masses = group.graph.counts[: group.graph.declared], solved.masses(False)
            positions = self._positions(group)[chosen].repeat(counts, 1)
            rows[positions, ops.ordinals(counts)] = masses[:, : positions.shape[1]]
        return {
            name: layout.batch.real(layout.by_element(name, rows)[:, :width]) for name, width in layout.widths.items()
        }

    @functools.cached_property
    def _sums(self) -> list[Array]:
        """What `backward` adds to: the gradient for each term's table, with any weights multiplied in."""
        return [np.zeros(table.written_out().shape) for table in self._tables]

    def backward(self, outcome: Outcome, weights: Array) -> None:
        if general := outcome.rest if isinstance(outcome, _Joined) else outcome:
            self._used_totals = True
            super().backward(general, weights)
        for group, chosen, solved in outcome.parts if isinstance(outcome, _Joined) else ():
            masses, samples = np.zeros((len(chosen), group.graph.size)), group.samples[chosen]
            masses[chosen] = solved.masses(True) * np.where(outcome.values < np.inf, weights, 0)[samples, None]
            self._counts.add_gradient(group, masses, self._sums)

    def table_gradients(self) -> list[Table]:
        found: Sequence[Table] = super().table_gradients() if self._used_totals else ()
        if found and "_sums" not in vars(self):
            return list(found)
        real = self._layout.batch.real
        added = [table.pull_back(real(total)) for table, total in zip(self._tables, self._sums, strict=True)]
        return [
            Table(a.values + b.values, None if a.weights is None or b.weights is None else a.weights + b.weights)
            for a, b in zip(found, added, strict=False)
        ] or added


def _without_plans(solver: GraphSolver, over: Over, chosen: Array) -> Array | None:
    try:
        task = solver.task.holding(solver.given) if over == "truth" else solver.task
    except PlanError:
        return None
    return np.asarray(chosen & np.array([plan is None for plan in exact.fitting_plans(task, chosen)], bool))
