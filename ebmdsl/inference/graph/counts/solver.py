"""The solver for graphs with parity checks or counts. It decides which samples get messages from whole factors.

The others, and every query that belief propagation does not serve, go to `GraphSolver`. That turns each sum into a
chain of hidden variables, its *running totals*, and builds them only when it is first asked. A *group* is some samples
that share their graph. A *hard code* has only binary variables, and factors that each forbid one parity.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import LINE_BYTES, Array, Over
from ebmdsl.errors import PlanError
from ebmdsl.inference.graph import choice, exact, minimum, queries
from ebmdsl.inference.graph.counts.assembly import CountAssembly, Group
from ebmdsl.inference.graph.counts.kernels import propagation_kernel
from ebmdsl.inference.graph.counts.propagation import Samples, Solved
from ebmdsl.inference.graph.solver import GraphAssembly, GraphSolver
from ebmdsl.inference.layout import FactorTables, Table
from ebmdsl.inference.options import FOR_MINIMA, FOR_SOFT_MINIMA, Side
from ebmdsl.inference.outcome import Outcome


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
        self._used_totals = False

    @functools.cached_property
    def _groups(self) -> list[tuple[Group, Samples]]:
        """The groups whose messages fit in memory."""
        most = self._options.megabytes * 2**20 / LINE_BYTES
        groups = [g for g in self._counts.groups or () if np.diff(g.graph.workspace_starts).max(initial=0) <= most]
        found = [(group, Samples(group.graph, self._counts.energies(group, self._tables))) for group in groups]
        return [(group, samples) for group, samples in found if self._has_sums or samples.is_hard_code]

    def _positions(self, group: Group) -> Array:
        return np.add.outer(self._layout.starts[group.samples], np.arange(group.graph.declared))

    def _clamped(self, group: Group, samples: Samples) -> Samples:
        """The samples with inf for the values that their labels rule out."""
        counts, energies = group.graph.counts[: group.graph.declared], samples.energies.copy()
        labels = np.arange(counts.max(initial=1))
        agrees = self._layout.agreeing(self._positions(group).reshape(-1), len(labels))
        agrees = agrees.reshape(len(energies), len(counts), len(labels))[:, labels < counts[:, None]]
        energies[:, : agrees.shape[1]][~agrees] = np.inf
        return Samples(group.graph, energies)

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

    def _to_propagate(self, over: Over, chosen: Array, beta: float, side: Side | None) -> Array:
        """Marks the chosen samples that get belief propagation, if their graphs allow it."""
        method = self._options.method_for(beta)
        if method != "auto" or not chosen.any():
            return chosen & (method == "loopy")
        too_wide, marks = self._too_wide(over, chosen), np.zeros_like(chosen)
        for group, samples in self._groups if too_wide is None or too_wide.any() else ():
            # A loss wants a bound. For minima TRW-S gives one, but it fails on codes and needs running totals.
            methods = choice.for_reduction(self._options, beta, over, side, too_wide is None or samples.is_hard_code)
            marks[group.samples] = methods.approximation == "loopy" or group.graph.is_forest
        return marks & (chosen if too_wide is None else too_wide)

    def reduce(self, over: Over, beta: float, differentiable: bool = False, side: Side | None = None) -> Outcome:
        layout = self._layout
        if over == "wrong" or not self._counts.is_ordered:
            return super().reduce(over, beta, differentiable, side)
        is_labelled = np.zeros(layout.batch.count, bool)
        if over == "truth" and (self._options.method == "loopy" or len(self._counts.samples_by_graph) == 1):
            is_labelled = ops.segment_sum((layout.given < 0).astype(np.int64), np.diff(layout.starts)) == 0
        propagated = self._to_propagate(over, ~is_labelled, beta, side)
        if not (is_labelled | propagated).any():
            return super().reduce(over, beta, differentiable, side)
        outcome = _Joined(**vars(Outcome.unknown(len(propagated), np.zeros(layout.size, np.int32))))
        left = np.ones_like(propagated)
        for group, samples in self._groups:
            if (chosen := is_labelled[group.samples]).any():
                outcome.parts.append(
                    (group, chosen, samples[chosen].scored(layout.given[self._positions(group)[chosen]]))
                )
            if (chosen := propagated[group.samples]).any():
                outcome.parts.append((group, chosen, self._propagate(group, samples, chosen, over, beta)))
            left[group.samples] = ~(is_labelled | propagated)[group.samples]
        if left.any():
            rest = self._by_position(queries.reduce(self._task(over), left, beta, differentiable, side))
            rest.values = np.where(left, rest.values, np.inf)
            outcome.rest, outcome.approximations = rest, set(rest.approximations)
            _copy(rest, outcome, slice(None), slice(None))
        for group, chosen, solved in outcome.parts:
            is_whole = len(chosen) == len(left) and chosen.all()
            _copy(
                dataclasses.replace(solved.outcome, labels=solved.outcome.labels[:, : group.graph.declared]),
                outcome,
                group.samples[chosen],
                slice(None) if is_whole else self._positions(group)[chosen],
            )
        outcome.credit(~left, (FOR_MINIMA if beta == math.inf else FOR_SOFT_MINIMA)["loopy"])
        return outcome

    def _propagate(self, group: Group, samples: Samples, chosen: Array, over: Over, beta: float) -> Solved:
        samples = (self._clamped(group, samples) if over == "truth" else samples)[chosen]
        solved = samples.propagate(propagation_kernel(self._layout.batch.kernels), self._options, beta)
        outcome = solved.outcome
        if (is_lost := (outcome.values == np.inf) & ~outcome.exact).any() and not samples.is_hard_code:
            with contextlib.suppress(PlanError):  # the running totals are too large
                positions = self._positions(group)[chosen][is_lost]
                near = outcome.labels[is_lost, : group.graph.declared]
                found = self._search(over, group.samples[chosen][is_lost], positions, near)
                scored = samples[is_lost].scored(found.labels[positions]).outcome
                outcome.labels[is_lost], outcome.values[is_lost] = scored.labels, scored.values
                outcome.exact[is_lost] = found.exact[group.samples[chosen][is_lost]]
                outcome.settle(outcome.exact)
        return solved

    def _search(self, over: Over, samples: Array, positions: Array, labels: Array) -> Outcome:
        """Backtracking for some samples, near their labels, for a configuration that breaks no hard constraint."""
        task = self._task(over)
        found = task.new_outcome()
        found.labels[self.variables[positions]] = labels
        minimum.find_possible(minimum.MapSearch(task, found, np.isin(np.arange(len(found.values)), samples)))
        return self._by_position(found)

    def estimate_limits(self, over: Over, beta: float, chosen: Array) -> Outcome:
        try:
            _ = self.task
        except PlanError:  # the bounds need running totals
            return Outcome.unknown(len(chosen), np.zeros(0, np.int32))
        return super().estimate_limits(over, beta, chosen)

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


def _copy(source: Outcome, target: Outcome, samples: Array | slice, positions: Array | slice) -> None:
    for name in ("values", "bounds", "exact", "converged"):
        getattr(target, name)[samples] = getattr(source, name)
    target.labels[positions] = source.labels.reshape(-1) if isinstance(positions, slice) else source.labels
