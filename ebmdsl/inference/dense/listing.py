"""Queries that the solver for any graph answers, on a list of the pairs that the matrices hold.

An element is *clamped* if the query holds its label fixed, and otherwise *free*. Only pairs of free elements are
listed: the clamped ones give the others a *field*, and each sample a constant. Listed pairs take far more memory than
matrices, so samples go a few at a time, in *chunks*. Values here lack the samples' constants.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.backends.arrays import sent_to
from ebmdsl.backends.interface import Array
from ebmdsl.inference.dense.energy import DenseGradient
from ebmdsl.inference.dense.task import Task
from ebmdsl.inference.dense.wiring import Group
from ebmdsl.inference.discrete import GeneralSolver
from ebmdsl.inference.layout import FactorTables, Instances, Layout, Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Cache
from ebmdsl.program.program import Term

_CHUNK_ENTRIES = 1 << 22  # in the tables of one chunk, unless it is a single sample

# Makes the solver for some tables. It may keep in the cache what their scopes decide.
SolverMaker = Callable[[FactorTables, Cache], GeneralSolver]
# Answers a query on a chunk, whose samples have these numbers in the block.
ChunkQuery = Callable[[GeneralSolver, Array], Sequence[Outcome]]


class Chunk:
    """The graphs of the samples `rows` of a task."""

    def __init__(self, task: Task, rows: Array, make_solver: SolverMaker, cache: Cache) -> None:
        self._task, self.rows, energy = task, rows, task.energy
        samples = np.arange(len(rows))
        listed = [(Instances(Term("the labels", (), False), samples, []), Table(energy.batch.real(self._constants)))]
        for number in task.unary:
            variable, local = (
                task.wiring.variables[number],
                task.clamped.local(Group(number, None), energy.unary[number]),
            )
            if (key := ("elements", number)) not in cache:
                places, elements = np.nonzero(task.is_free[rows, variable.positions])
                cache[key] = Instances(Term("a field", (variable.name,), False), places, [elements])
            places = rows[cache[key].samples] if len(local) > 1 else np.zeros_like(cache[key].samples)
            by_element = local[:, 0].transpose(0, 2, 1)
            listed.append(
                (cache[key], Table(by_element[sent_to(local, places), sent_to(local, cache[key].elements[0])]))
            )
        for coupling in energy.couplings:
            first, second = (task.wiring.variables[number] for number in coupling.variables)
            if coupling.placement not in cache:
                is_free = task.is_free[rows]
                marks = (
                    coupling.placement.pairs & is_free[:, first.positions, None] & is_free[:, None, second.positions]
                )
                cache[coupling.placement] = np.nonzero(marks)
            places, *elements = cache[coupling.placement]
            table = coupling.table(rows[places], *elements)
            is_weighted = table.weights is not None
            term = Term(coupling.placement.term.rule, (first.name, second.name), is_weighted, is_weighted)
            listed.append((Instances(term, places, elements), table))
        self._terms, tables = (list(each) for each in zip(*listed, strict=True))
        layout = Layout(energy.batch[rows], tuple((variable.name, None) for variable in task.wiring.variables))
        forms = tuple(instances.term.weighted for instances in self._terms)
        self.solver = make_solver(FactorTables(layout, self._terms, tables), cache.setdefault(forms, {}))

    @functools.cached_property
    def _constants(self) -> Array:
        """0 for each sample, or inf if its clamped elements are forbidden. Their energy keeps its digits outside."""
        return np.where(self._task.clamped_energies[self.rows] < np.inf, 0, np.inf)

    def add_gradient(self, outcome: Outcome, weights: Array, gradient: DenseGradient) -> None:
        """Adds the gradient of the solver's `outcome`, times `weights`, which has one for each sample of the block."""
        task, energy, rows = self._task, self._task.energy, self.rows
        self.solver.backward(outcome, weights[rows])
        (_, *listed), own = zip(self._terms, self.solver.table_gradients(), strict=True), np.zeros_like(weights)
        own[rows] = weights[rows]
        clamped = task.clamped.beliefs
        for number, (instances, table) in zip(task.unary, listed, strict=False):
            shape = energy.samples, task.wiring.variables[number].elements, table.values.shape[1]
            sums = ops.scatter_add(table.values, shape, rows[instances.samples], instances.elements[0])
            gradient.add_local(clamped, number, sums.transpose(0, 2, 1)[:, None])
        if any(beliefs is not None for beliefs in clamped):
            zeros = [energy.zeros((energy.samples, *unary.shape[1:])) for unary in energy.unary]
            gradient.add_beliefs([z if b is None else b for b, z in zip(clamped, zeros, strict=True)], own[:, None])
        if not gradient.has_couplings:
            return
        for coupling, (instances, table) in zip(energy.couplings, listed[len(task.unary) :], strict=True):
            if instances.count:
                first, second = instances.elements
                coupling.add_table_gradient(gradient.of_matrix(coupling), rows[instances.samples], first, second, table)


class Listing:
    """Runs queries on the chosen samples of a task. `cache` belongs to the block and to the task's set."""

    def __init__(self, task: Task, chosen: Array, make_solver: SolverMaker, cache: Cache) -> None:
        self._task, self._make_solver, rows = task, make_solver, np.flatnonzero(chosen)
        size = max(_CHUNK_ENTRIES // max(task.wiring.listed_entries, 1), 1)
        self._parts = [rows[start : start + size] for start in range(0, len(rows), size)]
        is_kept = len(self._parts) == 1 and not task.wiring.is_large
        self._cache = cache.setdefault((Listing, chosen.tobytes()), {}) if is_kept else None

    def _chunk(self, rows: Array) -> Chunk:
        return Chunk(self._task, rows, self._make_solver, {} if self._cache is None else self._cache)

    def fill(self, outcomes: list[Outcome], query: ChunkQuery) -> None:
        """Puts each of the query's results into one of the outcomes, and appends outcomes if there are too few."""
        for rows in self._parts:
            chunk = self._chunk(rows)
            results = query(chunk.solver, rows)
            outcomes += [self._task.new_outcome() for _ in results[len(outcomes) :]]
            for outcome, result in itertools.zip_longest(outcomes, results):
                if result is None:  # these samples have no more answers
                    outcome.settle(np.isin(np.arange(len(outcome.values)), rows))
                else:
                    self._adopt(outcome, result, rows)
            if len(results) == 1:
                # A chunk is kept only if it is the only one. Otherwise the gradient solves each again.
                kept = [(chunk, results[0])] if len(self._parts) == 1 else []
                outcomes[0].pullbacks.append(functools.partial(self._pull_back, outcomes[0], rows, query, kept))

    def _adopt(self, outcome: Outcome, result: Outcome, rows: Array) -> None:
        constants = self._task.clamped_energies[rows]
        outcome.values[rows] = result.values + constants
        outcome.bounds[rows] = np.where(constants < np.inf, result.bounds + constants, np.inf)
        outcome.labels.reshape(len(outcome.values), -1)[rows] = result.labels.reshape(len(rows), -1)
        outcome.exact[rows], outcome.converged[rows] = result.exact, result.converged
        outcome.approximations |= result.approximations
        if result.errors is not None:
            outcome.errors = np.zeros_like(outcome.values) if outcome.errors is None else outcome.errors
            outcome.errors[rows] = result.errors

    def _pull_back(
        self,
        outcome: Outcome,
        rows: Array,
        query: ChunkQuery,
        kept: list[tuple[Chunk, Outcome]],
        weights: Array,
        gradient: DenseGradient,
    ) -> None:
        if not weights[rows].any():
            return
        if kept:  # only once, since its solver keeps the sum of its gradients
            chunk, result = kept.pop()
        else:
            (result,) = query((chunk := self._chunk(rows)).solver, rows)
        chunk.add_gradient(result, weights, gradient)
        outcome.converged[rows] = result.converged  # which Gibbs sampling learns only now
