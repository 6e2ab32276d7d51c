"""The plan in plain words."""

import itertools
import math
from collections.abc import Sequence

from ebmdsl.runtime.program import ENERGY, Query, Term
from ebmdsl.runtime.schema import Field
from ebmdsl.semantics.graph import Graph


class Plan(str):
    """What `ebmdsl check` prints. It shows as its text at a prompt, too."""

    def __repr__(self) -> str:
        return str(self)


def describe(graph: Graph, terms: Sequence[Term]) -> Plan:
    linked = {name for term in terms if len(term.variables) == 2 for name in term.variables}
    fields = graph.schema.with_role("output", "latent")
    lines = [f"model {graph.name}", "", "Variables"]
    lines += [f"  {field.role} {_declared(field)}, {_values(graph, field)}" for field in fields]
    lines += ["", "Energy"]
    for rule, own in itertools.groupby(terms, lambda term: term.rule):
        lines.append(f"  {rule}: {', plus '.join(dict.fromkeys(map(_table, own)))}")
    lines += [] if terms else ["  always 0"]
    if linked:
        lines += ["", "Plan: chain, exact. Every factor reads one variable or two neighbours."]
        best, soft, cost = "min-sum (Viterbi)", "forward-backward", "K^2"
    else:
        lines += ["", "Plan: single variables, exact. No factor reads more than one variable."]
        best, soft, cost = "the least entry of each variable's table", "a sum over each variable's table", "K"
    lines += [
        f"  predict, energy: {best}",
        f"  free_energy, marginals: {soft}",
        "  nbest, sample: one such pass, and a walk back for each answer",
        f"  A pass takes about {cost} steps a variable, for K values.",
    ]
    if graph.loss:
        lines += ["", f"Loss: {graph.loss.span.text}"]
        for query in graph.loss.queries:
            pairs = ", on pairs (agrees so far, has differed)" if query.over == "wrong" else ""
            clamps = ", with the labels held fixed" if query.over == "truth" else ""
            lines.append(f"  {_query(query)}: {best if query.beta == math.inf else soft}{pairs}{clamps}")
    return Plan("\n".join([*lines, *(f"\n{warning}" for warning in graph.warnings)]))


def _declared(field: Field) -> str:
    return field.name + (f"[{', '.join(map(str, field.shape))}]" if field.shape else "")


def _values(graph: Graph, field: Field) -> str:
    if field.kind != "label":
        return f"{field.values} values"
    values = graph.schema.domain(field.values).values
    return "with the values that training meets" if values is None else f"{len(values)} values"


def _table(term: Term) -> str:
    if not term.variables:
        return "a constant of the sample"
    scope = " and ".join(term.variables)
    if len(set(term.variables)) < len(term.variables):
        scope = f"neighbours in {term.variables[0]}"
    return f"one shared table over {scope}" if term.shared else f"a table over {scope} for each instance"


def _query(query: Query) -> str:
    text = ""
    for name, multiple in query.summands:
        scale = "" if abs(multiple) == 1 else f"{abs(multiple):g} * "
        text += f" {'-' if multiple < 0 else '+'} {scale}{name if name == ENERGY else name.removeprefix('cost ')}"
    inside = f"{text.removeprefix(' + ').strip() or 0} over {query.over}"
    return f"min({inside})" if query.beta == math.inf else f"softmin({inside}, beta = {query.beta:g})"
