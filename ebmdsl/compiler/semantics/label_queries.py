"""The queries that stay near the given labels: over `flips`, and over `noisy`. Which models they suit, and the terms
whose derivative score matching needs."""

import dataclasses
import functools
from collections.abc import Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Stored
from ebmdsl.compiler.semantics.graph import Formula, Graph, Rule, Term
from ebmdsl.compiler.semantics.terms import split_rule
from ebmdsl.errors import fault


def require_suitable(graph: Graph, loss: Formula) -> None:
    """Raises a ModelError if the loss has a query over `flips` or `noisy` that means nothing for this model."""
    sets, outputs = {query.over for query in loss.queries}, graph.schema.with_role("output")
    if "noisy" in sets and not any(field.kind == "real" for field in outputs):
        hint = "for discrete outputs, use pseudo_likelihood()" if outputs else None
        raise fault("score matching adds noise to real outputs, and this model has none", loss.span, hint)
    if "flips" in sets and (reason := _why_no_flips(graph)):
        problem = f"pseudo-likelihood changes one element of an output at a time, and {reason}"
        raise fault(problem, loss.span, "use nll()" if outputs else None)


def _why_no_flips(graph: Graph) -> str | None:
    outputs = graph.schema.with_role("output")
    set_by_arcs = {each.variable.name for each in graph.lattice.assigned} if graph.lattice else set()
    tags = {domain.name for domain in graph.schema.domains if domain.tags_of}
    for field in outputs:
        if field.is_sequence or field.values in tags or field.name in set_by_arcs:
            return f"the elements of '{field.name}' change together, along the lattice's paths"
        if field.constraint == "matching":
            return f"the elements of the matching '{field.name}' change in pairs"
    return None if outputs else "this model has no output"


def real_terms_at_labels(rules: Sequence[Rule]) -> list[Term]:
    """The terms that read a real variable, with each discrete output at its given label. There must be no latents."""

    @functools.cache
    def truth_of(variable: Stored) -> Stored:
        return dataclasses.replace(variable, role="truth")

    def labelled(part: Expr) -> Expr | None:
        if part.op != Op.VARIABLE:
            return None
        return ex.node(Op.READ, part.kind, *map(at_labels, part.args), data=truth_of(part.data))

    def at_labels(expr: Expr) -> Expr:
        return ex.rewrite(expr, labelled)

    real_rules = [rule for rule in rules if rule.body.depends_on("continuous")]
    changed = [dataclasses.replace(r, condition=at_labels(r.condition), body=at_labels(r.body)) for r in real_rules]
    return [term for rule in changed for term in split_rule(rule)[0] if term.body.depends_on("continuous")]
