"""The functions that a model compiles to, each with its derivative."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ebmdsl.runtime.program import Query
from ebmdsl.semantics.graph import FeatureSet, Formula, Loop, Term
from ebmdsl.tensor.derive import gradients
from ebmdsl.tensor.ir import Tensor, in_order
from ebmdsl.tensor.lower import Context, Lowering


@dataclass(frozen=True)
class ArrayFunction:
    """See `Stage` in `runtime/program.py`."""

    checks: Sequence[Tensor]
    fixed: Sequence[Tensor]
    values: Sequence[Tensor] = ()
    queries: Sequence[Tensor] = ()
    seeds: Sequence[Tensor] = ()
    leaf_gradients: dict[Tensor, Tensor] = field(default_factory=dict)  # of parameters and inputs
    query_gradients: Sequence[Tensor] = ()


def tables(terms: Sequence[Term], inputs: Sequence[str] = ()) -> ArrayFunction:
    """Tabulate each term over its variables' values. `inputs` get a gradient, as parameters do."""
    lowering = Lowering()
    b, fixed, values = lowering.builder, [], []
    for term in terms:
        context = lowering.instances(term.steps, term.rule.name, term.rule.span)
        assert context.frame is not None
        rows = [b.iota(b.samples), *(lowering.element(read, context) for read in term.scope)]
        fixed += [b.spread(row, [context.frame]) for row in rows]
        context, labels = lowering.with_labels(context, term.scope)
        table = lowering.lower(term.body, context)
        if context.is_read is not None:  # labels that this sample lacks
            table = b.where(context.is_read, table, b.const(0.0))
        assert context.frame is not None
        values.append(b.spread(table, [context.frame, *labels] if table.frame else labels).called(term.rule.name))
    return _with_derivative(lowering, fixed, values, [term.rule.name for term in terms], (), inputs)


def loss(formula: Formula, inputs: Sequence[str] = ()) -> ArrayFunction:
    lowering = Lowering(formula.queries)
    b = lowering.builder
    value = b.spread(lowering.lower(formula.body, Context(formula.span, b.samples)), [b.samples])
    return _with_derivative(lowering, [], [value], ["loss"], formula.queries, inputs)


def regularizer(formula: Formula) -> ArrayFunction:
    lowering = Lowering()
    value = lowering.lower(formula.body, Context(formula.span, None))
    return _with_derivative(lowering, [], [value], ["penalty"], (), ())


def templates(features: FeatureSet) -> ArrayFunction:
    lowering = Lowering()
    context = lowering.instances([Loop(axis, axis.extent) for axis in features.loops], features.name, features.span)
    assert context.frame is not None
    parts = [lowering.lower(part, context) for _, entry in features.entries for part in entry]
    fixed = [lowering.builder.spread(part, [context.frame]) for part in parts]
    return ArrayFunction(list(lowering.checks), fixed)


def _with_derivative(
    lowering: Lowering,
    fixed: Sequence[Tensor],
    values: Sequence[Tensor],
    names: Sequence[str],
    queries: Sequence[Query],
    inputs: Sequence[str],
) -> ArrayFunction:
    b = lowering.builder
    seeds = [b.make("seed", (), v.axes, "real", n).called(f"d_{names[n]}") for n, v in enumerate(values)]
    asked = [b.make("query", (), [b.samples], "real", number) for number in range(len(queries))]
    for tensor, query in zip(asked, queries, strict=True):
        tensor.called(f"{'min' if query.beta == float('inf') else 'softmin'}_{query.over}")
    leaves = [
        tensor
        for tensor in in_order(values)
        if tensor.op in ("param", "entries", "product") or (tensor.op == "input" and tensor.data in inputs)
    ]
    found = dict(gradients(b, list(zip(values, seeds, strict=True)), [*leaves, *asked]))
    weights = [found.pop(query, b.arrange(b.const(0.0), [b.samples])) for query in asked]
    return ArrayFunction(list(lowering.checks), fixed, values, asked, seeds, found, weights)
