"""Which methods a query on a general graph gets. The solver follows the answer, and `ebmdsl check` prints it.

`beta` is inf for a minimum. A query *over wrong* counts only the configurations that differ from the given labels.
"""

import math
from dataclasses import dataclass

from ebmdsl.backends.interface import Over
from ebmdsl.program.options import BOUNDING, EXACT_FIRST, Inference, Side


@dataclass(frozen=True)
class Choice:
    """The methods that a sample is offered to, in this order, until one serves it."""

    eliminates: bool  # elimination, if its messages fit
    cuts: bool  # one graph cut, if the energy is binary and submodular
    approximation: str | None  # a method's name among the options; None refuses the sample
    is_automatic: bool = False  # the user did not name the approximation, so others may help it


def for_reduction(
    options: Inference, beta: float, over: Over = "all", side: Side | None = None, has_counts: bool = False
) -> Choice:
    """For a minimum or a soft minimum. `side` asks for a bound in place of an estimate, unless a method is named.

    `has_counts` says that the factors are parity checks or functions of long sums, which counts/ serves.
    """
    method, is_minimum = options.method_for(beta), beta == math.inf
    eliminates, cuts = method in EXACT_FIRST, is_minimum and over != "wrong" and method in (*EXACT_FIRST, "cuts")
    if method == "exact" or (over == "wrong" and not is_minimum):
        return Choice(eliminates, cuts, None)
    if method != "auto":
        return Choice(eliminates, cuts, method)
    if is_minimum:
        return Choice(eliminates, cuts, "loopy" if has_counts else "trws", is_automatic=True)
    if options.method == "ais":
        return Choice(eliminates, cuts, "ais")
    return Choice(eliminates, cuts, BOUNDING[side] if side else "loopy", is_automatic=True)


def for_draws(options: Inference) -> Choice:
    """For random configurations."""
    is_named = options.method == "gibbs"
    return Choice(not is_named, False, None if options.method == "exact" else "gibbs", is_automatic=not is_named)


def is_estimate(options: Inference, beta: float) -> bool:
    """Whether an approximate free energy is neither a bound nor has a standard error, and so is kept within bounds."""
    return for_reduction(options, beta).approximation in ("loopy", "gibbs")
