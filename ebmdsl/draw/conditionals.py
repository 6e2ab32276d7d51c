"""Reading a sample's factors as conditional distributions, which gives each element its parents.

The numbers decide, not the way in which the model is written. An element is a leaf if the factors that read it have the
same total weight, over its values, whatever values the other elements have. Leaves are taken off until no factor reads
a variable. An input can be a leaf too, as the observations of a hidden Markov model are; and a real element can, if
its factors are Gaussian or it is a scalar. An *element* is a field's name with an index.
"""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Rule
from ebmdsl.draw.ground import Element, Ground, element_name
from ebmdsl.draw.instances import listing
from ebmdsl.draw.normalisers import Normalisers
from ebmdsl.errors import UsageError

_MAX_ELEMENTS = 2000  # each takes a few milliseconds
_MAX_CHOICES = 6  # of the factors that may normalise those of a leaf
_ADVICE = "try the view undirected"


class NotDirectedError(UsageError):
    """The factors could not be read as conditional distributions."""


@dataclass(frozen=True, eq=False)
class _Factor:
    """One instance of a term."""

    rule: Rule
    index: tuple[int, ...]  # the values of the rule's loops
    energy: Expr  # with those values in place of the indices
    scope: tuple[Element, ...]  # its variables and inputs


def parents_of(ground: Ground) -> dict[Element, list[Element]]:
    """The parents of each element that has a distribution. Raises NotDirectedError if some factor is part of none."""
    count = sum(math.prod(window.lengths) for window in ground.windows.values())
    if count > _MAX_ELEMENTS or len(ground.windows) < len(ground.sample.schema.with_role("output", "latent")):
        raise NotDirectedError(
            f"the directed view examines at most {_MAX_ELEMENTS} variables and inputs; give smaller sizes"
        )
    return _Peeling(ground).run()


def _factors(ground: Ground) -> Iterator[_Factor]:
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
            yield _Factor(term.rule, tuple(listed.loops[row].tolist()), energy, tuple(dict.fromkeys(scope)))


class _Peeling:
    """`_readers` has the factors that are left, by element."""

    def __init__(self, ground: Ground) -> None:
        self._ground, self._normalisers = ground, Normalisers(ground)
        self._readers: dict[Element, list[_Factor]] = collections.defaultdict(list)
        for factor in _factors(ground):
            for element in factor.scope:
                self._readers[element].append(factor)
        self._parents: dict[Element, list[Element]] = {}
        self._tried: set[tuple[object, ...]] = set()
        self._conditions: set[Element] = set()  # inputs on which a total depends, and which so have no distribution

    def run(self) -> dict[Element, list[Element]]:
        # Later elements come off first, which settles the direction of a symmetric table. Variables go before inputs.
        numbers = {name: number for number, name in enumerate(self._ground.windows)}
        order = sorted(self._readers, key=lambda e: (self._ground.is_variable(e), e[1], numbers[e[0]]), reverse=True)
        variables = list(filter(self._ground.is_variable, order))
        while left := [variable for variable in variables if self._readers[variable]]:
            # A distribution that one statement gives is the likelier meaning, so a product of several comes last.
            if not [e for e in order if self._has_one_rule(e) and self._peel(e)] and not any(map(self._peel, left)):
                rules = " with ".join(dict.fromkeys(str(factor.rule) for factor in self._readers[left[0]]))
                raise NotDirectedError(
                    f"the directed view needs factors that are conditional distributions, and {rules} gives none for "
                    f"{element_name(left[0])}: its total weight is not the same for all values of the other variables; "
                    f"{_ADVICE}"
                )
        return self._parents

    def _has_one_rule(self, element: Element) -> bool:
        return len({(factor.rule, factor.index) for factor in self._readers[element]}) == 1

    def _peel(self, child: Element) -> bool:
        """Take the element off with its factors, if it is a leaf."""
        readers = list(self._readers[child])
        if (child, *readers) in self._tried or child in self._conditions:
            return False
        self._tried.add((child, *readers))
        parents = list(dict.fromkeys(e for factor in readers for e in factor.scope if e != child))
        variables = list(filter(self._ground.is_variable, parents))
        # Given the inputs alone, the total of a variable's factors may depend on them.
        choices = [parents, variables] if self._ground.is_variable(child) and variables != parents else [parents]
        for varied, extra in itertools.product(choices, self._log_normalisers(readers, parents)):
            if self._normalisers.is_constant([factor.energy for factor in readers + extra], child, varied):
                for factor in readers + extra:
                    for element in factor.scope:
                        self._readers[element].remove(factor)
                self._parents[child] = parents
                self._conditions |= {*parents} - {*varied}
                return True
        return False

    def _log_normalisers(self, readers: Sequence[_Factor], parents: Sequence[Element]) -> list[list[_Factor]]:
        """The factors of the parents alone that may normalise the readers: the same rule's, none, or another rule's."""
        instances, by_instance = {(factor.rule, factor.index) for factor in readers}, collections.defaultdict(list)
        for factor in dict.fromkeys(factor for parent in parents for factor in self._readers[parent]):
            if {*factor.scope} <= {*parents}:
                by_instance[factor.rule, factor.index].append(factor)
        same = [factor for key, factors in by_instance.items() if key in instances for factor in factors]
        others = [same + factors for key, factors in by_instance.items() if key not in instances]
        singles = [[factor] for factor in same] if 1 < len(same) < _MAX_CHOICES else []
        return [same, *([[]] if same else []), *singles, *others][:_MAX_CHOICES]
