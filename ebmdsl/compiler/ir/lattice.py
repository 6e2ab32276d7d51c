"""Lowering a lattice to arrays: its lengths, the lists of its states and arcs, and its tables of energies.

A lattice is an automaton that is repeated for some *steps*. A table that `moves` has entries for each step, and a
`place` is a flat position among one step's entries. An arc comes from `back` steps before the one that it enters.
"""

from collections.abc import Sequence

from ebmdsl.compiler.ir.lower import Context, Lowering
from ebmdsl.compiler.ir.tensor import Tensor
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import loops_over
from ebmdsl.compiler.semantics.lattice.checked import Lattice, Table, differs_by_sample
from ebmdsl.errors import Span


def _length(axis: Index) -> Expr:
    """The axis's length, which is 0 where its formula is negative."""
    is_count = axis.extent.op in (Op.SIZE, Op.EXTENT, Op.LABEL_COUNT)
    return axis.extent if is_count else ex.apply(Op.MAXIMUM, axis.extent, ex.ZERO)


def measure(lowering: Lowering, lattice: Lattice) -> list[Tensor]:
    """For each sample: the length of each of the lattice's variables and axes, then each table's width."""
    b, lengths = lowering.builder, [_length(axis) for axis in (*lattice.variables, *lattice.axes)]
    lengths += [ex.product([_length(axis) for axis in table.indices]) for table in lattice.tables]
    return [b.spread(lowering.lower(length, Context(lattice.span, b.samples)), [b.samples]) for length in lengths]


def chart_numbers(lowering: Lowering, lattice: Lattice) -> list[Tensor]:
    """For each sample: the default of each variable that arcs set, or -1; then the lengths of each rule's loops."""
    b, numbers = lowering.builder, [each.default or ex.const(-1) for each in lattice.assigned]
    numbers += [_length(axis) for arcs in lattice.arcs for axis in arcs.loops]
    return [b.spread(lowering.lower(number, Context(lattice.span, b.samples)), [b.samples]) for number in numbers]


def structure(lowering: Lowering, lattice: Lattice) -> list[Tensor]:
    """Integer columns that list the states, and then each family of arcs, with the table entries that they read."""
    b = lowering.builder

    def columns(loops: Sequence[Index], conditions: Sequence[Expr], exprs: list[Expr], span: Span) -> list[Tensor]:
        context = lowering.instances([*loops_over(loops), *conditions], "arc", span)
        assert context.ragged_axis is not None
        found = [b.iota(b.samples), *(lowering.lower(ex.cast(expr, "int"), context) for expr in exprs)]
        return [b.spread(tensor, [context.ragged_axis]) for tensor in found]

    fixed = columns(lattice.state_axes, (), [lattice.tables[n].place for n in lattice.state_tables], lattice.span)
    for arcs in lattice.arcs:
        exprs = [*arcs.columns, *(place for _, place in lattice.reads(arcs))]
        fixed += columns(arcs.loops, arcs.conditions, exprs, arcs.span)
    return fixed


def tabulate(lowering: Lowering, lattice: Lattice, table: Table, body: Expr) -> Tensor:
    """The values of `body`, with the axes that the lattice's table has."""
    b, ragged = lowering.builder, [axis for axis in table.indices if differs_by_sample(axis)]
    outer = [lattice.axes[0], *ragged] if table.moves else ragged
    context, axes = lowering.instances(loops_over(outer), table.name, table.span), []
    for index in table.indices[len(ragged) :]:
        axes.append(b.axis(index, index.name, lowering.lower(_length(index), context), is_label=True))
        context = context.binding({index: b.iota(axes[-1])})
    assert context.ragged_axis is not None
    return b.spread(lowering.lower(body, context), axes if table.is_shared else [context.ragged_axis, *axes]).called(
        table.name
    )
