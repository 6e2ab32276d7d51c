"""The functions that a model compiles to, each with its derivative."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ebmdsl.compiler.ir import lattice as lattices
from ebmdsl.compiler.ir.autodiff import gradients
from ebmdsl.compiler.ir.fused import FusedLowering
from ebmdsl.compiler.ir.lower import Context, Lowering
from ebmdsl.compiler.ir.sizes import size_checks
from ebmdsl.compiler.ir.tensor import Axis, RaggedAxis, Tensor, in_order
from ebmdsl.compiler.ir.weights import as_weighted
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.closed_forms import Part
from ebmdsl.compiler.semantics.graph import FeatureSet, Formula, Loop, Term, Total
from ebmdsl.compiler.semantics.lattice.checked import Lattice
from ebmdsl.compiler.semantics.limits import bounded_work
from ebmdsl.program.program import Query


@dataclass(frozen=True)
class ArrayFunction:
    """See `Stage` in `program/program.py`."""

    checks: Sequence[Tensor]
    fixed: Sequence[Tensor]
    values: Sequence[Tensor] = ()
    queries: Sequence[Tensor] = ()
    seeds: Sequence[Tensor] = ()
    leaf_gradients: dict[Tensor, Tensor] = field(default_factory=dict)  # of parameters and inputs
    query_gradients: Sequence[Tensor] = ()
    points: Sequence[Tensor] = ()  # their count, and then each variable's; or nothing
    point_gradients: Sequence[Tensor] = ()

    @property
    def roots(self) -> list[Tensor]:
        forward = [*self.queries, *self.points, *self.seeds, *self.checks, *self.fixed, *self.values]
        return [*forward, *self.leaf_gradients.values(), *self.query_gradients, *self.point_gradients]

    def mapped(self, copy: Callable[[Tensor], Tensor]) -> "ArrayFunction":
        """With `copy` applied to each of its tensors."""
        lists = {name: list(map(copy, tensors)) for name, tensors in vars(self).items() if name != "leaf_gradients"}
        return ArrayFunction(**lists, leaf_gradients={copy(leaf): copy(g) for leaf, g in self.leaf_gradients.items()})


def tables(
    terms: Sequence[Term],
    inputs: Sequence[str] = (),
    finds_weights: bool = False,
    drawn: Sequence[str] = (),
    lattice: Lattice | None = None,
    bodies: Sequence[ex.Expr] = (),
) -> tuple[ArrayFunction, list[Sequence[Tensor]]]:
    """Tabulate each term over its variables' values. `inputs` get a gradient, as parameters do.

    Also returns each term's values: its table; or, if it `finds_weights`, perhaps a shared one and its multiples.
    The function's values end with the `bodies`, one for each table of the lattice.
    """
    lowering = (FusedLowering if lattice else Lowering)(drawn=drawn)
    b, fixed = lowering.builder, list[Tensor]()
    values: list[Sequence[Tensor]] = []
    for term in terms:
        context, labels = _locate(lowering, term, b.samples, fixed)
        frame, name = context.frame, term.rule.name
        assert frame is not None
        for total in term.totals:
            context, axis = _with_total(lowering, context, total, f"{term.rule} ({term.rule.span})", fixed)
            labels.append(axis)
        table = _tabulated(lowering, term, context)
        if term.body.depends_on("continuous"):
            values.append([b.spread(table, [frame, b.points, *labels]).called(name)])
        elif finds_weights and len(labels) > 1 and (parts := as_weighted(b, table)):
            values.append(
                [b.spread(parts[0], labels).called(name), b.spread(parts[1], [frame]).called(f"{name}_weight")]
            )
        else:
            values.append([b.spread(table, [frame, *labels] if table.frame else labels).called(name)])
    names = [
        term.rule.name + suffix
        for term, own in zip(terms, values, strict=True)
        for suffix in ("", "_weight")[: len(own)]
    ]
    results = [value for own in values for value in own]
    if lattice:
        results += [lattices.tabulate(lowering, lattice, *pair) for pair in zip(lattice.tables, bodies, strict=True)]
        names += [table.name for table in lattice.tables]
    return _with_derivative(lowering, fixed, results, names, (), inputs), values


def lattice_functions(lattice: Lattice) -> list[ArrayFunction]:
    """Its measure and its structure."""
    found = []
    for lower in (lattices.measure, lattices.structure):
        fixed = lower(lowering := Lowering(), lattice)
        found.append(ArrayFunction(_checks(lowering, fixed), fixed))
    return found


def monomials(parts: Sequence[Part], inputs: Sequence[str] = ()) -> ArrayFunction:
    """For each, as for a term of `tables`: its samples, its real and discrete elements, and a table of numbers."""
    lowering = Lowering()
    b, fixed, values = lowering.builder, list[Tensor](), list[Tensor]()
    for part in parts:
        term, monomial = part.term, part.monomial
        outer = lowering.instances(term.steps, term.rule.name, term.rule.span)
        context, axes = lowering.along(monomial.loops, outer)
        assert outer.frame is not None and context.frame is not None
        rows = [b.iota(b.samples), *(lowering.element(read, context) for read in (*monomial.reads, *term.scope))]
        rows += [] if part.part_of is None else [b.iota(outer.frame)]
        fixed += [b.spread(row, [context.frame, *axes]) for row in rows]
        inner, labels = lowering.with_labels(context, term.scope)
        values.append(
            b.spread(lowering.lower(ex.cast(monomial.multiple, "real"), inner), [context.frame, *axes, *labels])
        )
    return _with_derivative(lowering, fixed, values, [part.term.rule.name for part in parts], (), inputs)


def _locate(lowering: Lowering, term: Term, outer: RaggedAxis, fixed: list[Tensor]) -> tuple[Context, list[Axis]]:
    """Lists each instance's row of the outer frame and its elements, and gives its variables axes."""
    b, context = lowering.builder, lowering.instances(term.steps, term.rule.name, term.rule.span)
    assert context.frame is not None
    rows = [b.iota(outer), *(lowering.element(read, context) for read in term.scope)]
    fixed += [b.spread(row, [context.frame]) for row in rows]
    return lowering.with_labels(context, term.scope)


def _tabulated(lowering: Lowering, term: Term, context: Context) -> Tensor:
    with bounded_work(term.rule.span):
        b, table = lowering.builder, lowering.lower(term.body, context)
    if context.is_read is None:
        return table
    return b.where(context.is_read, table, b.cast(b.const(0), table.kind))  # for labels that this sample lacks


def _with_total(
    lowering: Lowering, context: Context, total: Total, rule: str, fixed: list[Tensor]
) -> tuple[Context, Axis]:
    """Lists a sum's summands, and gives its total an axis; see `Sum` in program/program.py."""
    b, frame = lowering.builder, context.frame
    assert frame is not None
    least = most = b.spread(b.const(0), [frame])
    for summand in total.summands:
        inner, labels = _locate(lowering, summand, frame, fixed)
        assert inner.frame is not None
        segment_ids, table = b.spread(b.iota(frame), [inner.frame]), _tabulated(lowering, summand, inner)
        fixed.append(b.spread(table, [inner.frame, *labels]).called("summands"))
        low, high = (
            b.call("ops.least_totals", segment_ids, entries, frame.length, axes=[frame])
            for entries in (fixed[-1], b.apply("negative", fixed[-1]))
        )
        least, most = b.apply("add", least, low), b.apply("subtract", most, high)
    if total.modulus:
        axis = b.axis(total.read, "remainder", b.const(total.modulus), is_label=True)
        return context.binding({total.read: b.iota(axis)}), axis
    counts = b.apply("add", b.apply("subtract", most, least), b.const(1))
    axis = b.axis(total.read, "total", b.call("ops.total_count", rule, counts), is_label=True)
    context = context.binding({total.read: b.apply("add", least.called("least_total"), b.iota(axis))})
    return lowering.guarded(context, b.apply("less", b.iota(axis), counts)), axis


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
    return ArrayFunction(_checks(lowering, fixed), fixed)


def _checks(lowering: Lowering, results: Sequence[Tensor]) -> list[Tensor]:
    return [*size_checks(lowering.builder, [*lowering.checks, *results]), *lowering.checks]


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
        tensor.called(f"{query.reduction}_{query.over}")
    leaves = [
        tensor
        for tensor in in_order(values)
        if tensor.op in ("param", "entries", "product") or (tensor.op == "input" and tensor.data in inputs)
    ]
    points = [tensor for tensor in in_order([*lowering.checks, *values]) if tensor.op == "points"]
    reals = [tensor for tensor in points if tensor.kind == "real"]
    found = dict(gradients(b, list(zip(values, seeds, strict=True)), [*leaves, *asked, *reals]))
    weights = [found.pop(query, b.arrange(b.const(0.0), [b.samples])) for query in asked]
    slopes = [found.pop(tensor, b.arrange(b.const(0.0), tensor.axes)) for tensor in reals]
    arguments = [b.points.length, *points] if points else []
    checks = _checks(lowering, [*fixed, *values])
    return ArrayFunction(checks, fixed, values, asked, seeds, found, weights, arguments, slopes)
