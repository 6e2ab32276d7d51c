"""The compile-time check that trees and matchings share: every term reads one arc, with the labels that hang on it.

A *term* is the part of a rule that reads one tuple of elements, its *scope*. Each element of the scope is an expression
with its variable in `data` and its indices in `args`.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import difference
from ebmdsl.compiler.semantics.graph import Graph, Term
from ebmdsl.compiler.semantics.precision import may_overflow
from ebmdsl.errors import Diagnostic, PlanError
from ebmdsl.inference.recognition import Match
from ebmdsl.program.schema import Field


@dataclass(frozen=True)
class ArcMatch(Match):
    """No other structure knows which sets of arcs are valid, so none may take the model."""

    tree: str | None = None  # the name of the output, if it is a tree

    def fit(self, terms: Sequence[Term]) -> list[Term]:
        return list(map(self._without_own_head, terms))

    def _without_own_head(self, term: Term) -> Term:
        """No word is its own head, so it is no error if the energy is not a number there, as 1 / distance is not."""
        head = next((read for read in term.scope if read.data.name == self.tree), None)
        if head is None or not may_overflow(term.body):
            return term
        is_other = ex.apply(Op.NOT_EQUAL, head, ex.apply(Op.ADD, head.args[0], ex.ONE))
        return dataclasses.replace(term, body=ex.choose(is_other, term.body, ex.ZERO))


def recognise_arcs(graph: Graph, constraint: str) -> Match | None:
    """A match if an output has this constraint. Raises `PlanError` for each variable and rule that does not fit it."""
    output = graph.schema.constrained
    if output is None or output.constraint != constraint:
        return None
    if problems := [*_stray_variables(graph, output)] or [*_stray_rules(graph, output)]:
        raise PlanError(problems)
    tree = output.name if output.is_tree else None
    return ArcMatch(takes_weighted_tables=False, is_exclusive=True, tree=tree)


def _stray_variables(graph: Graph, output: Field) -> Iterator[Diagnostic]:
    beside, (size,) = f"the {output.constraint} '{output.name}'", output.shape
    if graph.lattice:
        yield Diagnostic(f"a lattice cannot be in one model with {beside}", graph.lattice.span)
    for field in graph.schema.with_role("output", "latent"):
        if field is not output and (field.constraint or field.kind == "real" or field.shape != output.shape):
            hint = f"any other output or latent is a label for each of its elements, as in: output label[{size}] : 5"
            yield Diagnostic(f"{field} cannot be in one model with {beside}", graph.declarations[field.name], hint)


def _stray_rules(graph: Graph, output: Field) -> Iterator[Diagnostic]:
    problems = {term.rule: problem for term in (*graph.terms, *graph.cost_terms) if (problem := _problem(term))}
    hint = (
        f"a factor or cost may read one element of it, such as {output.name}[i], with the other outputs and latents at "
        "the same i, and any inputs; or be a sum of such terms"
    )
    for rule, problem in problems.items():
        message = f"{rule} {problem}, which the {output.constraint} '{output.name}' does not allow"
        yield Diagnostic(message, rule.span, hint)


def _problem(term: Term) -> str | None:
    if term.totals or not term.has_fixed_scope:
        return "reads many elements at once"
    for read in term.scope[1:]:
        if difference(term.scope[0].args[0], read.args[0]) != 0:
            first, second = term.scope[0].data.name, read.data.name
            if first == second:
                return f"reads several elements of '{first}'"
            return f"reads '{first}' and '{second}' at different places"
    return None
