"""Finding comparisons with a label that does not exist, which would silently never hold."""

from collections.abc import Iterator, Mapping, Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Rule
from ebmdsl.errors import Diagnostic, did_you_mean
from ebmdsl.program.schema import Label


def absent_labels(rules: Sequence[Rule], domains: Mapping[str, Sequence[Label]]) -> list[Diagnostic]:
    """A warning for each such comparison. `domains` holds the values of the domains that list theirs."""
    warnings = []
    for rule in rules:
        for label, value in _comparisons(rule):
            name, values = _values(label, domains)
            if values is not None and value not in values:
                hint = did_you_mean(value, map(str, values)) if isinstance(value, str) else None
                message = f"{rule} compares with {value!r}, which is not a value of {name}"
                warnings.append(Diagnostic(message, rule.span, hint, "warning"))
    return list(dict.fromkeys(warnings))


def _comparisons(rule: Rule) -> Iterator[tuple[Expr, Label]]:
    """Each expression that the rule compares with a constant by == or !=, and that constant."""
    for part in (*ex.parts(rule.condition, into_lets=True), *ex.parts(rule.body, into_lets=True)):
        if part.op in (Op.EQUAL, Op.NOT_EQUAL):
            for label, other in (part.args, part.args[::-1]):
                if other.op == Op.CONST:
                    yield label.args[0] if label.op == Op.TO_REAL else label, other.data


def _values(label: Expr, domains: Mapping[str, Sequence[Label]]) -> tuple[str, Sequence[Label] | None]:
    """The name of the label's domain, for the message, and its values; None for those if they are not known."""
    if label.op in (Op.LABEL_NAME, Op.LABEL_VALUE) and label.data in domains:
        values = domains[label.data]
        return label.data, [str(value) for value in values] if label.op == Op.LABEL_NAME else values
    if label.op == Op.VARIABLE and label.data.bound.op == Op.CONST:
        return f"'{label.data.name}'", range(label.data.bound.data)
    return "", None
