"""The joint probabilities of the variables that each instance of a factor reads."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.arrays import module_of, to_host
from ebmdsl.backends.interface import Array, Over
from ebmdsl.errors import UsageError
from ebmdsl.inference.diagnostics import element_name
from ebmdsl.inference.discrete import DiscreteProblem
from ebmdsl.inference.layout import Instances, Layout, Table
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Problem


class FactorMarginals(dict[str, dict[tuple[str, ...], Array]]):
    """Maps each factor's name, and then the elements that an instance reads, to their probabilities."""

    __slots__ = ("converged", "exact")
    exact: bool
    converged: bool


def factor_marginals(beta: float, given: Problem, over: Over) -> tuple[list[FactorMarginals], list[Outcome]]:
    """Each sample's factor marginals, and the outcome that says whether they are exact.

    They are the gradient of the free energy with respect to the tables, once every instance has its own table.
    """
    if not isinstance(given, DiscreteProblem):
        raise UsageError("factor marginals are for graphs of discrete variables; see marginals")
    layout, ((energy, _),) = given.layout, given._parts
    terms = [
        dataclasses.replace(i, term=dataclasses.replace(i.term, shared=False, weighted=False)) for i in energy.terms
    ]
    tables = [_for_each_instance(*pair) for pair in zip(energy.terms, energy.tables, strict=True)]
    problem = DiscreteProblem(layout, {}, [(dataclasses.replace(energy, terms=terms, tables=tables), 1.0)])
    outcome = problem.require_possible(problem.solver.reduce(over, beta, differentiable=True), over)
    problem.backward(outcome, np.ones(layout.batch.count))
    results = [FactorMarginals() for _ in range(layout.batch.count)]
    for instances, masses in zip(terms, problem.table_gradients()[0][1], strict=True):
        if names := instances.term.variables:
            masses = np.minimum(to_host(masses).sum(tuple(range(1 + len(names), masses.ndim))), 1)
            _add(results, layout, instances, masses)
    for result, exact, converged in zip(results, outcome.exact.tolist(), outcome.converged.tolist(), strict=True):
        result.exact, result.converged = exact, converged
    return results, [outcome]


def _for_each_instance(instances: Instances, table: Table) -> Table:
    values = table.written_out()
    if instances.term.shared and table.weights is None:
        values = module_of(values).broadcast_to(values, (len(instances.samples), *values.shape))
    return Table(values)


def _add(results: Sequence[FactorMarginals], layout: Layout, instances: Instances, masses: Array) -> None:
    names, factor = instances.term.variables, instances.term.rule.split("'")[1]
    for row, sample in enumerate(instances.samples.tolist()):
        scope = tuple(
            element_name(layout, name, sample, at[row]) for name, at in zip(names, instances.elements, strict=True)
        )
        probabilities = masses[row][tuple(slice(layout.value_counts[name][sample]) for name in names)]
        results[sample].setdefault(factor, {})[scope] = probabilities
