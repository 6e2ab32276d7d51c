"""The compile-time half of a structure's contract: what its `recognise(graph)` returns.

`recognise` returns a `Match` if the structure covers the model's energy. Otherwise it returns the reason as text, for
`ebmdsl check` to print, or None if the reason goes without saying.

A *structure* is a kind of model with algorithms of its own, such as a chain. The energy is a sum of *terms*. Each
becomes a table with a row for each *instance*, a place where it applies, or one table that the instances share.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ebmdsl.compiler.semantics.graph import Term
from ebmdsl.program.program import VariableOrder


@dataclass(frozen=True)
class Match:
    """Says that a structure covers a model's energy, and how it wants the compiler to write the tables."""

    order: VariableOrder | None = None  # in which a batch lays out the discrete variables; None accepts any
    takes_weighted_tables: bool = True  # a shared table times a weight for each instance need not be multiplied out
    stores_instances: bool = True  # its memory grows with the terms' instances, and not only with the variables
    takes_stencils: bool = False  # it gains if the instances of a term on a regular grid are not listed
    takes_arrays: bool = False  # it wants a second form of the energy, whose terms are whole arrays where they can be
    is_exclusive: bool = False  # the later structures would give wrong answers, so they are not asked

    def fit(self, terms: Sequence[Term]) -> Sequence[Term] | None:
        """The terms of the energy or of a cost, in the form that the structure reads; None if it cannot take them."""
        return terms


@dataclass(frozen=True)
class FittedTerms:
    """Some terms in the form that the structures read. Each flag is as in `Match`, and holds for all that take them."""

    terms: Sequence[Term]
    unfit_for: tuple[str, ...]  # the structures that cannot take these terms
    takes_weighted_tables: bool
    stores_instances: bool
    takes_stencils: bool  # this one is that of the first structure, since the others can still have them listed


@dataclass(frozen=True)
class Recognition:
    """What all structures make of one checked graph. The compiler records it in the `Program`."""

    matches: Mapping[str, Match]  # by the structure's name, the most specific first
    obstacles: Mapping[str, str]  # why each of some other structures does not cover the energy
    order: VariableOrder

    @property
    def takes_arrays(self) -> bool:
        """Whether any structure that matched does; see `Match`."""
        return any(match.takes_arrays for match in self.matches.values())

    def fit(self, terms: Sequence[Term]) -> FittedTerms:
        """Offers the terms of the energy or of a cost to each structure that matched."""
        takers, unfit_for = [], list(self.obstacles)
        for name, match in self.matches.items():
            if (fitted := match.fit(terms)) is None:
                unfit_for.append(name)
            else:
                terms = fitted
                takers.append(match)
        return FittedTerms(
            terms,
            tuple(unfit_for),
            takes_weighted_tables=all(match.takes_weighted_tables for match in takers),
            stores_instances=all(match.stores_instances for match in takers),
            takes_stencils=any(match.takes_stencils for match in takers[:1]),
        )
