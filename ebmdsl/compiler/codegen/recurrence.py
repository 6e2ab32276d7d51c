"""The generated functions and the record through which the runtime runs a lattice's recurrence."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from ebmdsl import program as records
from ebmdsl.compiler.codegen.module import Reference
from ebmdsl.compiler.ir import functions
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.describe import summary
from ebmdsl.compiler.recurrences.layout import Layout, forms
from ebmdsl.compiler.recurrences.recurrence import Recurrence
from ebmdsl.compiler.recurrences.set_once import sets_once
from ebmdsl.compiler.recurrences.source import write_recurrence
from ebmdsl.compiler.recurrences.spelling import spelling_rules
from ebmdsl.compiler.recurrences.system import NotGeneratedError, System
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.compiler.semantics.lattice.checked import Lattice
from ebmdsl.compiler.semantics.precision import may_overflow
from ebmdsl.compiler.semantics.segment_sums import with_differences
from ebmdsl.program.recurrence import FILES, SETS, file_of


def recurrence_of(graph: Graph) -> Recurrence | str:
    """The recurrence of the model's lattice; or why it has none, which completes "because"."""
    if graph.lattice is None:
        return "it has no lattice"
    try:
        rules = spelling_rules(graph.lattice, graph.schema) if graph.lattice.output else graph.lattice.rules
        return Recurrence(with_differences(rules))
    except NotGeneratedError as reason:
        return str(reason)


def recurrence_sources(graph: Graph, file: str | None = None) -> dict[str, str]:
    """By file name, each form of the model's recurrence and of any products with a sequence; or just that in `file`."""
    if isinstance(recurrence := recurrence_of(graph), str):
        return {}
    sources: dict[str, str] = {}
    for over in SETS if recurrence.rules.given else SETS[:1]:
        if wanted := [form for form in forms(recurrence) if file in (None, file_of(FILES[form], over))]:
            own = recurrence if over == "all" else recurrence.product(agrees=over == "truth")
            sources |= {file_of(FILES[form], over): write_recurrence(own, form) for form in wanted}
    return sources


def with_operands(lattice: Lattice, recurrence: Recurrence) -> Lattice:
    """The lattice with the recurrence's real operands in place of its tables."""
    return dataclasses.replace(lattice, tables=tuple(recurrence.tables[operand] for operand in recurrence.reals))


def with_gradients(recurrence: Recurrence, inputs: Sequence[str]) -> tuple[bool, ...]:
    """For each real operand, whether it reads a parameter or one of the `inputs`."""
    reads = [ex.parts(recurrence.tables[operand].body, into_lets=True) for operand in recurrence.reals]
    arrays = [[part.data for part in parts if part.op == Op.READ] for parts in reads]
    return tuple(any(array.role == "param" or array.name in inputs for array in own) for own in arrays)


def record_of(lattice: Lattice, recurrence: Recurrence, define: Callable[..., Any]) -> records.Recurrence:
    """`define` takes the fields of a `Function`, and returns what stands for it in a record."""
    given, choices = (*recurrence.reals, *recurrence.integers), tuple(recurrence.mistakes)
    shapes = [*(operand.axes for operand in (*given, recurrence.optional[0])), *(table.axes[:-1] for table in choices)]
    steps = _turns(recurrence.system)
    if recurrence.rules.given:  # the product has about a term for each state, and may have more of those
        kept = [axis for axis in (*lattice.variables, *lattice.axes) if axis is not recurrence.label_axis]
        steps = ex.apply(Op.MAXIMUM, steps, _size([*kept, *recurrence.rules.given.axes], "real"))
    work = functions.sample_numbers([_turns(recurrence.unfactored), steps], lattice.span)
    lengths = [_size([axis]) for axis in (*lattice.variables, *lattice.axes)]
    longest = ex.total(lengths[len(lattice.variables) :])
    defaults = {each.variable.name: each.default for each in lattice.assigned if each.default}
    numbers = [longest, *recurrence.measured, *map(_size, shapes)]
    numbers += [defaults.get(name, ex.const(-1)) for name in recurrence.outputs]
    integers = [recurrence.tables[operand] for operand in recurrence.integers]
    measure = functions.fixed_tables(lattice, integers, numbers + lengths)
    rounded = [operand for operand in recurrence.reals if not recurrence.is_data_in_a_formula(operand)]
    available = forms(recurrence)
    layout = Layout(recurrence, available[0])
    return records.Recurrence(
        define("recurrence_sizes", "The recurrence's sizes, and its operands of whole numbers.", measure, "tables"),
        define("recurrence_arcs", "Bounds on the arcs, and on the steps of a pass.", work),
        Reference("FUSED.source"),  # type: ignore[arg-type]
        len(recurrence.measured),
        len(integers),
        tuple(not operand.is_per_sample for operand in given),
        tuple(may_overflow(recurrence.tables[operand].body) for operand in rounded),
        recurrence.outputs,
        recurrence.most_sets,
        all(sets_once(recurrence, assigned) for assigned in lattice.assigned),
        "samples" in available,
        recurrence.step_energies,
        any(0 in signs for signs in recurrence.signs.values()),
        summary(layout),
        lattice.axes.index(recurrence.label_axis) if recurrence.label_axis else None,
        lattice.axes.index(layout.row) if layout.has_stripes and layout.row in lattice.axes else None,
    )


def _turns(system: System) -> Expr:
    """Those of all terms' loops before any condition, as a real number."""
    sizes = (_size((*each.item.axes, *term.loops), "real") for each in system.equations for term in each.terms)
    return ex.total(sizes, ex.const(0.0))


def _size(axes: Sequence[Index], kind: ex.Kind = "int") -> Expr:
    lengths = [a.extent if a.extent.op == Op.SIZE else ex.apply(Op.MAXIMUM, a.extent, ex.ZERO) for a in axes]
    return ex.product([ex.cast(length, kind) for length in lengths])
