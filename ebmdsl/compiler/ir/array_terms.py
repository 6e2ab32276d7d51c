"""Lowering a term to one whole array, with an axis for each loop that picks its variables' elements.

A *term* is the part of a rule that reads one tuple of variables, its *scope*; see semantics/array_terms.py. Loops
over sizes share one ragged axis, which runs on from sample to sample.
"""

from ebmdsl.compiler.ir.lower import Context, Lowering
from ebmdsl.compiler.ir.tensor import Axis, RaggedAxis, Tensor
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.array_terms import ArrayTerm
from ebmdsl.compiler.semantics.graph import Loop
from ebmdsl.compiler.semantics.limits import bounded_work
from ebmdsl.compiler.semantics.range_checks import without_proven_checks


def tabulate(lowering: Lowering, array: ArrayTerm) -> Tensor:
    """The term's energies or weights, which are 0 where it has no instance. They have an axis of samples if need be."""
    b, rule = lowering.builder, array.term.rule
    context, axes = _along_loops(lowering, array, b.samples)
    if array.label_factor is None:
        context, labels = lowering.with_labels(context, array.scope)
        axes += labels
    with bounded_work(rule.span):
        body = ex.choose(ex.all_of(list(array.mask)), array.body, ex.const(0.0))
        values = lowering.lower(without_proven_checks(body), context)
    rows = context.ragged_axis
    assert rows is not None
    return b.spread(values, [rows, *axes] if values.ragged_axis or array.is_sized else axes).called(rule.name)


def indices(lowering: Lowering, array: ArrayTerm) -> list[Tensor]:
    """Over the loops, whether an instance exists and each element that it reads; then any table over the labels."""
    b = lowering.builder
    context, axes = _along_loops(lowering, array, b.samples if array.is_sized else None)
    axes = [context.ragged_axis, *axes] if context.ragged_axis else axes
    mask = lowering.lower(ex.all_of(list(array.mask)), context)
    context = lowering.guarded(context, mask)
    found = [b.spread(tensor, axes) for tensor in (mask, *(lowering.element(read, context) for read in array.scope))]
    if array.label_factor is not None:
        context, labels = lowering.with_labels(context, array.scope)
        found.append(b.spread(lowering.lower(array.label_factor, context), labels))
    return found


def _along_loops(lowering: Lowering, array: ArrayTerm, rows: RaggedAxis | None) -> tuple[Context, list[Axis]]:
    lowering.builder.span = span = array.term.rule.span
    return lowering.along([Loop(*loop) for loop in array.loops.items()], Context(span, rows))
