"""The joint probabilities of the variables that each instance of a factor reads.

An *instance* is one iteration of a factor's loops, and an *element* is one scalar variable, such as `y[3]`.
"""

from collections.abc import Sequence

from ebmdsl.backends.interface import Array, Over
from ebmdsl.inference.diagnostics import element_name
from ebmdsl.inference.layout import Instances, Layout
from ebmdsl.inference.outcome import Outcome
from ebmdsl.inference.problem import Problem


class FactorMarginals(dict[str, dict[tuple[str, ...], Array]]):
    """Maps each factor's name, and then the elements that an instance reads, to their probabilities."""

    __slots__ = ("converged", "exact")
    exact: bool
    converged: bool


def factor_marginals(beta: float, problem: Problem, over: Over) -> tuple[list[FactorMarginals], list[Outcome]]:
    """Each sample's factor marginals, and the outcome that says whether they are exact.

    `beta` is the inverse temperature. `over` is "all", or "truth" to clamp the given labels.
    """
    outcome, by_term = problem.factor_marginals(over, beta)
    results = [FactorMarginals() for _ in range(problem.layout.batch.count)]
    for instances, masses in by_term:
        _add(results, problem.layout, instances, masses)
    for result, exact, converged in zip(results, outcome.exact.tolist(), outcome.converged.tolist(), strict=True):
        result.exact, result.converged = exact, converged
    return results, [outcome]


def _add(results: Sequence[FactorMarginals], layout: Layout, instances: Instances, masses: Array) -> None:
    """Store one term's marginals in the results of their samples. `masses` has a padded table for each instance."""
    # A rule's description has its name in single quotes.
    names, factor = instances.term.variables, instances.term.rule.split("'")[1]
    for row, sample in enumerate(instances.samples.tolist()):
        scope = tuple(
            element_name(layout, name, sample, at[row]) for name, at in zip(names, instances.elements, strict=True)
        )
        probabilities = masses[row][tuple(slice(layout.value_counts[name][sample]) for name in names)]
        results[sample].setdefault(factor, {})[scope] = probabilities
