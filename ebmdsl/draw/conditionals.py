"""The parents of each element of a sample, for the directed view; explain/conditionals.py has the method.

An input can have a distribution too, as the observations of a hidden Markov model do; and a real element can, if its
factors are Gaussian or it is a scalar. An *element* is a field's name with an index.
"""

import collections
import math
from collections.abc import Iterator

from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.draw.ground import Element, Ground, element_name
from ebmdsl.draw.instances import listing
from ebmdsl.draw.normalisers import Normalisers
from ebmdsl.errors import UsageError
from ebmdsl.explain.conditionals import Factor, NotConditionalError, find_conditionals

_MAX_ELEMENTS = 2000  # each takes a few milliseconds
_ADVICE = "try the view undirected"


class NotDirectedError(UsageError):
    """The factors could not be read as conditional distributions."""


def parents_of(ground: Ground) -> dict[Element, list[Element]]:
    """The parents of each element that has a distribution. Raises NotDirectedError if some factor is part of none."""
    count = sum(math.prod(window.lengths) for window in ground.windows.values())
    if count > _MAX_ELEMENTS or len(ground.windows) < len(ground.sample.schema.with_role("output", "latent")):
        raise NotDirectedError(
            f"the directed view examines at most {_MAX_ELEMENTS} variables and inputs; give smaller sizes"
        )
    normalisers, numbers = Normalisers(ground), {name: number for number, name in enumerate(ground.windows)}
    try:
        found = find_conditionals(
            _factors(ground),
            lambda factors, child, varied: normalisers.is_constant([f.energy for f in factors], child, varied),
            lambda e: (ground.is_variable(e), e[1], numbers[e[0]]),  # variables before inputs, later ones first
            ground.is_variable,
        )
    except NotConditionalError as error:
        raise NotDirectedError(
            f"the directed view needs factors that are conditional distributions, and {error.rules} gives none for "
            f"{element_name(error.element)}: its total weight is not the same for all values of the other variables; "
            f"{_ADVICE}"
        ) from None
    return {child: conditional.parents for child, conditional in found.items()}


def _factors(ground: Ground) -> Iterator[Factor]:
    for term in ground.sample.graph.terms:
        if term.totals:
            raise NotDirectedError(
                f"the long sum in {term.rule} cannot be read as a conditional distribution; {_ADVICE}"
            )
        listed, scopes = listing(term, ground.sample.batch), collections.defaultdict[int, list[Element]](list)
        for read in listed.reads:
            for at, row in enumerate(read.instances.tolist()) if read.name in ground.windows else ():
                scopes[row] += ground.windows[read.name].whole.elements_read(read, at)
        for row, scope in scopes.items():
            energy = ex.substitute(term.body, {index: ex.const(at[row]) for index, at in listed.indices.items()})
            yield Factor(str(term.rule), (term.rule, *listed.loops[row].tolist()), tuple(dict.fromkeys(scope)), energy)
