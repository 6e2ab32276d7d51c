"""Lowering each part of a model (tables, loss, regularizer, features) to a function of the IR.

A *term* is the part of a rule that reads one tuple of variables, its *scope*. It has an *instance* for each turn of its
loops, and these are the rows of a ragged axis. An *element* is one scalar of a variable. A function's `fixed` results
are those that the batch alone decides, such as indices; its `values` have a derivative.
"""

import dataclasses
import itertools
from collections.abc import Sequence

from ebmdsl.compiler.ir import array_terms
from ebmdsl.compiler.ir import lattice as lattices
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.autodiff import gradients
from ebmdsl.compiler.ir.lower import Context, Lowering
from ebmdsl.compiler.ir.tensor import Axis, Name, Position, RaggedAxis, Tensor, topological_order
from ebmdsl.compiler.ir.weights import as_weighted
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.array_terms import ArrayTerm
from ebmdsl.compiler.semantics.closed_forms import Part
from ebmdsl.compiler.semantics.graph import FeatureSet, Formula, Loop, Term, Total, loops_over
from ebmdsl.compiler.semantics.lattice.checked import Lattice, Table
from ebmdsl.compiler.semantics.limits import bounded_work
from ebmdsl.compiler.semantics.range_checks import without_proven_checks
from ebmdsl.compiler.semantics.stencils import Stencil
from ebmdsl.errors import Span
from ebmdsl.program.program import Query


def tables(
    terms: Sequence[Term],
    inputs: Sequence[str] = (),
    finds_weights: bool = False,
    drawn: Sequence[str] = (),
    lattice: Lattice | None = None,
    bodies: Sequence[ex.Expr] = (),
    stencils: Sequence[Stencil | None] = (),
    repeated: Sequence[bool] = (),
    arrays: Sequence[ArrayTerm] = (),
    scans: bool = True,
) -> tuple[ArrayFunction, list[Sequence[Tensor]]]:
    """Tabulate each term over its variables' values. `inputs` get a gradient, as parameters do.

    Also returns each term's values: its table; or, with `finds_weights`, perhaps a shared table and a weight for each
    instance. The `drawn` variables take only sampled values. The function's values end with the `bodies`, one for each
    table of the lattice. `stencils` may give each term a stencil, to return in place of the list of its instances.
    The terms that `repeated` marks are alike in all samples, and their instances are listed only for the first.
    After the terms' values come those of the `arrays`. Without `scans`, running sums stay as they are written.
    """
    lowering = Lowering(drawn=drawn, scans=scans)
    b, fixed = lowering.builder, list[Tensor]()
    values: list[Sequence[Tensor]] = []
    for term, stencil, is_repeated in itertools.zip_longest(terms, stencils, repeated):
        root = b.filter(b.samples, b.apply(Op.EQUAL, b.iota(b.samples), b.const(0)), "first") if is_repeated else None
        listed, labels = _locate(lowering, term, b.samples, [] if stencil else fixed, root)
        context = listed
        if is_repeated:  # its table may still differ by sample
            context, labels = lowering.with_labels(_instances(lowering, term, None, True), term.scope)
        fixed += _stencil_numbers(lowering, stencil, Context(term.rule.span, b.samples)) if stencil else []
        ragged_axis, name = context.ragged_axis, term.rule.name
        assert ragged_axis is not None
        for total in term.totals:
            context, axis = _with_total(
                lowering, context, listed, root, total, f"{term.rule} ({term.rule.span})", fixed
            )
            labels.append(axis)
        table = _tabulated(lowering, term, context)
        if term.body.depends_on("continuous"):
            values.append([b.spread(table, [ragged_axis, b.points, *labels]).called(name)])
        elif finds_weights and len(labels) > 1 and (parts := as_weighted(b, table)):
            values.append(
                [b.spread(parts[0], labels).called(name), b.spread(parts[1], [ragged_axis]).called(f"{name}_weight")]
            )
        else:
            values.append([b.spread(table, [ragged_axis, *labels] if table.ragged_axis else labels).called(name)])
    names = [
        term.rule.name + suffix
        for term, term_values in zip(terms, values, strict=True)
        for suffix in ("", "_weight")[: len(term_values)]
    ]
    results = [value for term_values in values for value in term_values]
    results += [array_terms.tabulate(lowering, each) for each in arrays]
    names += [each.term.rule.name for each in arrays]
    if lattice:
        results += [lattices.tabulate(lowering, lattice, *pair) for pair in zip(lattice.tables, bodies, strict=True)]
        names += [table.name for table in lattice.tables]
    return _function(lowering, fixed, results, names, (), inputs), values


def slopes(terms: Sequence[Term], inputs: Sequence[str] = ()) -> ArrayFunction:
    """The gradient of the sum of the terms for each real variable that they read, at each of its points.

    The terms read no discrete variable. These values are a backward pass, which autodiff then differentiates again.
    """
    lowering = Lowering()
    b, energies = lowering.builder, []
    for term in terms:
        context = lowering.instances(term.steps, term.rule.name, term.rule.span)
        assert context.ragged_axis is not None
        energies.append(b.spread(_tabulated(lowering, term, context), [context.ragged_axis, b.points]))
    points = _function(lowering, [], energies).points
    found = gradients(b, [(energy, b.const(1.0)) for energy in energies], points[1:])
    values = [found.get(leaf) or b.arrange(b.const(0.0), leaf.axes) for leaf in points[1:]]
    names = [f"{leaf.get(Name).text}_slope" for leaf in points[1:]]
    function = _function(lowering, [], values, names, (), inputs)
    return dataclasses.replace(function, points=points, differentiates_points=False)


def array_indices(arrays: Sequence[ArrayTerm]) -> ArrayFunction:
    """Where the entries of some array terms belong; `ArrayTerms` in program.py lists the results."""
    lowering = Lowering()
    return _function(lowering, [tensor for each in arrays for tensor in array_terms.indices(lowering, each)])


def lattice_functions(lattice: Lattice) -> list[ArrayFunction]:
    """Two functions: the lengths of the lattice's axes and tables, and the lists of its states and arcs."""
    found = []
    for lower in (lattices.measure, lattices.structure):
        fixed = lower(lowering := Lowering(), lattice)
        found.append(_function(lowering, fixed))
    return found


def chart_numbers(lattice: Lattice) -> ArrayFunction:
    """The defaults of the variables that a chart's arcs set, and the lengths of its rules' loops."""
    fixed = lattices.chart_numbers(lowering := Lowering(), lattice)
    return _function(lowering, fixed)


def sample_numbers(numbers: Sequence[ex.Expr], span: Span) -> ArrayFunction:
    """The value of each expression in each sample."""
    return _function(lowering := Lowering(), _by_sample(lowering, numbers, span))


def fixed_tables(lattice: Lattice, fixed: Sequence[Table], numbers: Sequence[ex.Expr] = ()) -> ArrayFunction:
    """Each of the `numbers` by sample; then some tables over a lattice's indices, which the data alone decides."""
    found = _by_sample(lowering := Lowering(), numbers, lattice.span)
    return _function(lowering, found + [lattices.tabulate(lowering, lattice, table, table.body) for table in fixed])


def _by_sample(lowering: Lowering, numbers: Sequence[ex.Expr], span: Span) -> list[Tensor]:
    b = lowering.builder
    return [b.spread(lowering.lower(number, Context(span, b.samples)), [b.samples]) for number in numbers]


def monomials(parts: Sequence[Part], inputs: Sequence[str] = ()) -> ArrayFunction:
    """The coefficients of some monomials in the real variables.

    As for a term of `tables`, each part gives its samples, its real and discrete elements, and a table of numbers.
    """
    lowering = Lowering()
    b, fixed, values = lowering.builder, list[Tensor](), list[Tensor]()
    for part in parts:
        term, monomial = part.term, part.monomial
        outer = lowering.instances(term.steps, term.rule.name, term.rule.span)
        context, axes = lowering.along(monomial.loops, outer)
        assert outer.ragged_axis is not None and context.ragged_axis is not None
        rows = [b.iota(b.samples), *(lowering.element(read, context) for read in (*monomial.reads, *term.scope))]
        rows += [] if part.part_of is None else [b.iota(outer.ragged_axis)]
        fixed += [b.spread(row, [context.ragged_axis, *axes]) for row in rows]
        inner, labels = lowering.with_labels(context, term.scope)
        values.append(
            b.spread(lowering.lower(ex.cast(monomial.multiple, "real"), inner), [context.ragged_axis, *axes, *labels])
        )
    return _function(lowering, fixed, values, [part.term.rule.name for part in parts], (), inputs)


def _instances(lowering: Lowering, term: Term, root: RaggedAxis | None, skips_zeros: bool) -> Context:
    """The context of the term's instances in the samples of `root`, or else in all."""
    rule = term.rule
    return lowering.instances(
        term.steps, rule.name, rule.span, Context(rule.span, root or lowering.builder.samples), skips_zeros
    )


def _locate(
    lowering: Lowering, term: Term, outer: RaggedAxis, fixed: list[Tensor], root: RaggedAxis | None
) -> tuple[Context, list[Axis]]:
    """Appends to `fixed` each instance's row of `outer`, and its element of each variable. `root` picks some samples.

    Returns the context of the instances, and an axis over the values of each variable.
    """
    b, context = lowering.builder, _instances(lowering, term, root, skips_zeros=root is not None)
    assert context.ragged_axis is not None
    rows = [b.iota(outer), *(lowering.element(read, context) for read in term.scope)]
    fixed += [b.spread(row, [context.ragged_axis]) for row in rows]
    return lowering.with_labels(context, term.scope)


def _stencil_numbers(lowering: Lowering, stencil: Stencil, context: Context) -> list[Tensor]:
    """For each sample: the extents, and then each read's first element and its steps."""
    numbers = [lowering.lower(extent, context) for extent in stencil.extents]
    numbers += [lowering.element(read, context) for reads in stencil.reads for read in reads]
    return [lowering.builder.spread(number, [lowering.builder.samples]) for number in numbers]


def _tabulated(lowering: Lowering, term: Term, context: Context) -> Tensor:
    with bounded_work(term.rule.span):
        conditions = [step for step in term.steps if not isinstance(step, Loop)]
        b, table = lowering.builder, lowering.lower(without_proven_checks(term.body, conditions), context)
    if context.is_read is None:
        return table
    return b.where(context.is_read, table, b.cast(b.const(0), table.kind))  # for labels that this sample lacks


def _with_total(
    lowering: Lowering,
    context: Context,
    listed: Context,
    root: RaggedAxis | None,
    total: Total,
    rule: str,
    fixed: list[Tensor],
) -> tuple[Context, Axis]:
    """Appends a long integer sum's summands to `fixed`, and gives the term's table an axis over its total.

    The axis starts at the least total that the instance can reach. With a modulus, it runs over the remainders.
    `listed` has the instances whose summands are listed: those of `context`, or with a `root` the first sample's.
    """
    b, ragged_axis = lowering.builder, listed.ragged_axis
    assert ragged_axis is not None
    lowest = highest = b.spread(b.const(0), [ragged_axis])
    for summand in total.summands:
        inner, labels = _locate(lowering, summand, ragged_axis, fixed, root)
        assert inner.ragged_axis is not None
        segment_ids, table = b.spread(b.iota(ragged_axis), [inner.ragged_axis]), _tabulated(lowering, summand, inner)
        fixed.append(b.spread(table, [inner.ragged_axis, *labels]).called("summands"))
        low, high = (
            b.call("ops.sum_of_minima", segment_ids, entries, ragged_axis.length, axes=[ragged_axis])
            for entries in (fixed[-1], b.apply(Op.NEGATIVE, fixed[-1]))
        )
        lowest, highest = b.apply(Op.ADD, lowest, low), b.apply(Op.SUBTRACT, highest, high)
    if total.modulus:
        axis = b.axis(total.read, "remainder", b.const(total.modulus), is_label=True)
        return context.binding({total.read: b.iota(axis)}), axis
    counts = b.apply(Op.ADD, b.apply(Op.SUBTRACT, highest, lowest), b.const(1))
    axis = b.axis(total.read, "total", b.call("ops.total_count", rule, counts), is_label=True)
    if root:
        assert context.ragged_axis is not None
        original = b.apply(Op.MOD, b.iota(context.ragged_axis), ragged_axis.length)
        lowest, counts = (b.gather(numbers, [original]) for numbers in (lowest, counts))
    context = context.binding({total.read: b.apply(Op.ADD, lowest.called("min_total"), b.iota(axis))})
    return lowering.guarded(context, b.apply(Op.LESS, b.iota(axis), counts)), axis


def loss(formula: Formula, inputs: Sequence[str] = ()) -> ArrayFunction:
    """The loss of each sample, as a function of the values of its queries. `inputs` get a gradient."""
    lowering = Lowering(formula.queries)
    b = lowering.builder
    value = b.spread(lowering.lower(formula.body, Context(formula.span, b.samples)), [b.samples])
    return dataclasses.replace(_function(lowering, [], [value], ["loss"], formula.queries, inputs), is_formula=True)


def regularizer(formula: Formula) -> ArrayFunction:
    """The regularizer, as a function of the parameters alone."""
    lowering = Lowering()
    value = lowering.lower(formula.body, Context(formula.span, None))
    return _function(lowering, [], [value], ["penalty"])


def templates(features: FeatureSet) -> ArrayFunction:
    """The text of each part of each feature template, at every position."""
    lowering = Lowering()
    context = lowering.instances(loops_over(features.loops), features.name, features.span)
    assert context.ragged_axis is not None
    parts = [lowering.lower(part, context) for _, entry in features.entries for part in entry]
    fixed = [lowering.builder.spread(part, [context.ragged_axis]) for part in parts]
    return _function(lowering, fixed)


def _function(
    lowering: Lowering,
    fixed: Sequence[Tensor],
    values: Sequence[Tensor] = (),
    names: Sequence[str] = (),
    queries: Sequence[Query] = (),
    inputs: Sequence[str] = (),
) -> ArrayFunction:
    """The function with these results, the lowering's checks, and the arguments that they read."""
    b, checks = lowering.builder, list(lowering.checks)
    query_values = [
        b.make(Op.QUERY, (), [b.samples], "real", Position(number)).called(f"{query.reduction}_{query.over}")
        for number, query in enumerate(queries)
    ]
    points = [tensor for tensor in topological_order([*checks, *values]) if tensor.op == Op.POINTS]
    return ArrayFunction(
        b, fixed, checks, values, names, query_values, [b.points.length, *points] if points else [], inputs
    )
