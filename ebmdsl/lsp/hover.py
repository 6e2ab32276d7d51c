"""What the editor shows for a name: its type and shape; and for a factor, its cost and the model's plan."""

import re

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics.checker import prelude
from ebmdsl.compiler.semantics.declarations import size_formula
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.functions import BUILT_IN
from ebmdsl.compiler.semantics.graph import Loop, Term
from ebmdsl.compiler.semantics.values import DomainName, Function, Meaning, Value
from ebmdsl.compiler.syntax import tree
from ebmdsl.errors import Span
from ebmdsl.lsp.bindings import Occurrence
from ebmdsl.lsp.document import Document
from ebmdsl.lsp.planner import Planned

_LONGEST_STATEMENT = 400  # characters that are shown


def describe(document: Document, occurrence: Occurrence, plan: Planned | None) -> str | None:
    """Markdown for a name, or None if nothing is known of it. `plan` is None until it is ready."""
    name, binder = occurrence
    if binder is None:
        return _code(signature) if (signature := built_in_signatures().get(name.text)) else None
    owner, meanings = document.bindings.owners[binder], document.analysis.meanings
    if isinstance(owner, tree.Rule | tree.Lattice | tree.ModelName):
        return "\n\n".join([_code(_statement(owner)), *_cost(document, owner), *_plan(document, owner, plan)])
    meaning = next((meanings[span] for span in (name.span, *document.uses(occurrence)) if span in meanings), None)
    parts = [_code(f"{name.text} : {kind}")] if meaning and (kind := type_of(meaning)) else []
    if isinstance(owner, tree.Collection):
        return _code(f"{name.text} : a label in {owner.span.text[:_LONGEST_STATEMENT]}")
    if isinstance(owner, tree.Net) and document.analysis.graph:
        weights = [each for each in document.analysis.graph.schema.parameters if each.name.startswith(f"{name.text}.")]
        parts.append(_code("\n".join(f"{each.name} : real[{', '.join(map(str, each.shape))}]" for each in weights)))
    return "\n\n".join([*parts, _code(_statement(owner))])


def built_in_signatures() -> dict[str, str]:
    """How each built-in function is called, and how each standard loss is defined."""
    functions = {name: each.signature for name, each in BUILT_IN.items() if isinstance(each, Function)}
    return functions | {node.name.text: _statement(node) for node in prelude() if isinstance(node, tree.Declaration)}


def type_of(meaning: Meaning) -> str | None:
    """The type and shape of a value, or the size of a domain."""
    if isinstance(meaning, DomainName):
        extent = meaning.axis.extent
        return f"a domain of {extent.data} values" if extent.op == Op.CONST else "the values that training meets"
    if not isinstance(meaning, Value):
        return None
    element: str = meaning.body.kind
    if meaning.domain:
        element = meaning.domain.name
    elif meaning.type and not meaning.is_bound:
        element = f"index into {meaning.type.name}"
    elif meaning.body.op == Op.VARIABLE:
        element = f"one of {_length(meaning.body.data.bound)} values"
    elif meaning.body.op == Op.CONST and not meaning.axes:
        return f"{element} = {meaning.body.data!r}"
    return f"{element}, with the shape [{', '.join(map(_axis, meaning.axes))}]" if meaning.axes else element


def _axis(axis: Index) -> str:
    return axis.type.name if axis.type and axis.type.kind != "size" else _length(axis.extent)


def _length(extent: Expr) -> str:
    """A length in the model's names. One that an index decides stands for its largest."""
    if extent.op == Op.INDEX:
        return _length(extent.data.extent)
    if extent.op in (Op.CONST, Op.EXTENT, Op.LABEL_COUNT):
        return str(extent.data)
    return str(size_formula(extent) or "a varying length")


def _product(extents: list[Expr]) -> str:
    lengths = [f"({length})" if " " in length else length for length in map(_length, extents)]
    return " × ".join(lengths) or "1"


def _cost(document: Document, rule: tree.Node) -> list[str]:
    """How many tables each of the rule's terms has in a sample, and how large they are."""
    graph = document.analysis.graph
    if graph is None or not isinstance(rule, tree.Rule):
        return []
    terms = [term for term in (*graph.terms, *graph.cost_terms) if term.rule.span == rule.name.span]
    return list(dict.fromkeys(map(_term_cost, terms)))


def _term_cost(term: Term) -> str:
    loops = [step for step in term.steps if isinstance(step, Loop)]
    is_bound = len(loops) < len(term.steps) or any(loop.extent.free for loop in loops)
    instances = f"{'at most ' if is_bound else ''}{_product([loop.extent for loop in loops])}"
    entries = _product([read.data.bound for read in term.scope])
    sums = ", and a sum over more variables" if term.totals else ""
    return f"Instances in a sample: {instances}. Entries in each one's table: {entries}{sums}."


def _plan(document: Document, owner: tree.Rule | tree.Lattice | tree.ModelName, plan: Planned | None) -> list[str]:
    """The parts of the plan that concern a rule; for the model's name, all of it."""
    if document.analysis.graph is None:
        return ["The plan follows once the model has no errors, and each constant has a value."]
    if plan is None or not plan.text:
        return ["The plan is being worked out."] if plan is None else []
    if isinstance(owner, tree.ModelName):
        return [_code(plan.text, "text")]
    kind = owner.kind if isinstance(owner, tree.Rule) else "lattice"
    tables = [line.strip() for line in plan.energy if f"{kind} '{owner.name.text}'" in line]
    return [_code("\n".join([*tables, *plan.methods]), "text")]


def _statement(node: tree.Node) -> str:
    """A statement's text, with the comment at the end of its last line."""
    span: Span = node.span
    text, rest = span.source.text[span.start : span.end], span.source.text[span.end :].partition("\n")[0]
    text += f"  {rest.strip()}" if rest.strip().startswith("#") and span.source.name != "losses.ebm" else ""
    return text if len(text) <= _LONGEST_STATEMENT else f"{text[:_LONGEST_STATEMENT]} ..."


def _code(text: str, language: str = "ebm") -> str:
    """A block of code, whose fence is longer than any run of backticks in the user's text."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"
