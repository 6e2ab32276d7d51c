"""The part of the text of `ebmdsl check` that each structure writes, and the wording that they share.

A *structure* is a kind of model with algorithms of its own, and a *plan* is its choice among them. A *rule* is a factor
in the model's text. It gives *terms*, each a table of energies with a row for each *instance*, a place where it
applies. A term `varies` if it reads real variables, and its table then has an entry for each *point*, a value of those.
"""

import abc
import itertools
from collections.abc import Sequence

from ebmdsl.program.program import Loss, Program, Query, Term


class Report(abc.ABC):
    """One plan in plain words. Each method gives lines of text, which describe.py puts together."""

    def __init__(self, program: Program) -> None:
        self.program = program

    def variables(self) -> list[str]:
        """Anything that inference chooses beside the declared outputs and latents."""
        return []

    def energy(self) -> list[str]:
        """The tables that the energy is made of."""
        return describe_terms(self.program)

    @abc.abstractmethod
    def methods(self, objection: str | None) -> list[str]:
        """The line that starts with "Plan:", and the algorithm of each query of `Model`.

        `objection` says why a more specific plan left the model to this one.
        """

    @abc.abstractmethod
    def query(self, query: Query, loss: Loss) -> str:
        """The algorithm of one query of a loss."""

    @property
    def has_conditionals(self) -> bool:
        """If the plan `has_factor_tables`: whether `Problem.conditionals` serves samples that have every label."""
        return not (self.program.has_latents or any(term.sums for term in self.program.energy.terms))

    @property
    def is_sum_out_of_reach(self) -> bool:
        """Whether the partition function is known to be a rough estimate, for large samples at least."""
        return False


def describe_terms(program: Program, forms: Sequence[str | None] | None = None) -> list[str]:
    """A line for each rule of the energy. `forms` may name the form of each term's table, such as "Potts"."""
    terms, linked = program.energy.terms, {name for name, axis in program.order if axis is not None}
    tables = [(term.rule, _table(term, forms[n] if forms else None, linked)) for n, term in enumerate(terms)]
    by_rule = itertools.groupby(tables, lambda pair: pair[0])
    lines = [f"  {rule}: {', plus '.join(dict.fromkeys(text for _, text in group))}" for rule, group in by_rule]
    return lines or ["  always 0"]


def _table(term: Term, form: str | None, linked: set[str]) -> str:
    """One term's table in words. Factors join only neighbouring elements of the `linked` variables."""
    if not term.variables and not term.sums:
        return "a function of the real variables" if term.varies else "a constant of the sample"
    parts = []
    for name in dict.fromkeys(term.variables):
        if (count := term.variables.count(name)) == 1:
            parts.append(name)
        else:
            parts.append(
                f"neighbours in {name}" if name in linked and term.reach < count else f"{count} elements of {name}"
            )
    for total in term.sums:
        kind = {0: "sum", 2: "parity"}.get(total.modulus, f"remainder by {total.modulus}")
        read = dict.fromkeys(name for names in total.summands for name in names)
        parts.append(f"the {kind} of terms in {' and '.join(read)}")
    scope = " and ".join(parts) + (f" ({form})" if form else "")
    if term.shared:
        return f"one shared table over {scope}" + (", times a weight for each instance" if term.weighted else "")
    return f"a table over {scope} for each instance" + (" and point" if term.varies else "")
