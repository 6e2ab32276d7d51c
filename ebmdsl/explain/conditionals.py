"""Reading factors as conditional distributions, as in a Bayesian network.

The numbers decide, not the way in which the model is written. An *element* is one variable or input of a sample. It is
a *leaf* if the factors that read it have the same total weight, over its values, whatever values the other elements
have. Leaves are taken off, with their factors, until no factor reads a variable.
"""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

_MAX_CHOICES = 6  # of the factors that may normalise those of a leaf


@dataclass(frozen=True, eq=False)
class Factor:
    """One instance of a term."""

    rule: str
    instance: Hashable  # equal for the terms of one instance of a rule
    scope: tuple[Any, ...]  # the distinct elements that it reads
    energy: Any  # in whatever form the test for a leaf takes


class Conditional(NamedTuple):
    """An element's distribution: the product of the `factors`, up to a constant."""

    parents: list[Any]
    factors: list[Factor]


class NotConditionalError(Exception):
    """The factors of these `rules` give no distribution for the `element`."""

    def __init__(self, element: Any, rules: str) -> None:
        super().__init__(element, rules)
        self.element, self.rules = element, rules


# Whether the factors have one finite total weight over the values of a child, for all values of some other elements.
LeafTest = Callable[[Sequence[Factor], Any, Sequence[Any]], bool]


def find_conditionals(
    factors: Iterable[Factor], is_leaf: LeafTest, rank: Callable[[Any], Any], is_variable: Callable[[Any], bool]
) -> dict[Any, Conditional]:
    """The distribution of each element that has one. Raises NotConditionalError if a variable's factors are none.

    Elements of a higher `rank` are tried first, which settles the direction of a symmetric table.
    """
    return _Peeling(factors, is_leaf, is_variable).run(rank)


class _Peeling:
    """`_readers` has the factors that are left, by element."""

    def __init__(self, factors: Iterable[Factor], is_leaf: LeafTest, is_variable: Callable[[Any], bool]) -> None:
        self._is_leaf, self._is_variable = is_leaf, is_variable
        self._readers: dict[Any, list[Factor]] = collections.defaultdict(list)
        for factor in factors:
            for element in factor.scope:
                self._readers[element].append(factor)
        self._found: dict[Any, Conditional] = {}
        self._tried: set[tuple[object, ...]] = set()
        self._conditions: set[Any] = set()  # inputs on which a total depends, and which so have no distribution

    def run(self, rank: Callable[[Any], Any]) -> dict[Any, Conditional]:
        order = sorted(self._readers, key=rank, reverse=True)
        left = list(filter(self._is_variable, order))
        while left := [variable for variable in left if self._readers[variable]]:
            # A distribution that one statement gives is the likelier meaning, so a product of several comes last.
            if not [e for e in order if self._has_one_rule(e) and self._peel(e)] and not any(map(self._peel, left)):
                rules = dict.fromkeys(factor.rule for factor in self._readers[left[0]])
                raise NotConditionalError(left[0], " with ".join(rules))
        return self._found

    def _has_one_rule(self, element: Any) -> bool:
        return len({factor.instance for factor in self._readers[element]}) == 1

    def _peel(self, child: Any) -> bool:
        """Take the element off with its factors, if it is a leaf."""
        readers = list(self._readers[child])
        if (child, *readers) in self._tried or child in self._conditions:
            return False
        self._tried.add((child, *readers))
        parents = list(dict.fromkeys(e for factor in readers for e in factor.scope if e != child))
        variables = list(filter(self._is_variable, parents))
        # Given the inputs alone, the total of a variable's factors may depend on them.
        choices = [parents, variables] if self._is_variable(child) and variables != parents else [parents]
        for varied, extra in itertools.product(choices, self._log_normalisers(readers, parents)):
            if self._is_leaf(readers + extra, child, varied):
                for factor in readers + extra:
                    for element in factor.scope:
                        self._readers[element].remove(factor)
                self._found[child] = Conditional(parents, readers + extra)
                self._conditions |= {*parents} - {*varied}
                return True
        return False

    def _log_normalisers(self, readers: Sequence[Factor], parents: Sequence[Any]) -> list[list[Factor]]:
        """The factors of the parents alone that may normalise the readers: the same rule's, none, or another rule's."""
        instances, by_instance = {factor.instance for factor in readers}, collections.defaultdict(list)
        for factor in dict.fromkeys(factor for parent in parents for factor in self._readers[parent]):
            if {*factor.scope} <= {*parents}:
                by_instance[factor.instance].append(factor)
        same = [factor for key, factors in by_instance.items() if key in instances for factor in factors]
        others = [same + factors for key, factors in by_instance.items() if key not in instances]
        singles = [[factor] for factor in same] if 1 < len(same) < _MAX_CHOICES else []
        return [same, *([[]] if same else []), *singles, *others][:_MAX_CHOICES]
