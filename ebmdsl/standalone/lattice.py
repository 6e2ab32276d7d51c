"""What `library/lattice.h` and `machines.h` need of a lattice or a chart: its recurrence, operands and machines."""

import dataclasses
import graphlib
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.ir import functions
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.recurrence import Recurrence
from ebmdsl.compiler.recurrences.set_once import sets_once
from ebmdsl.compiler.recurrences.spelling import with_labels
from ebmdsl.compiler.recurrences.system import NotGeneratedError
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Stored
from ebmdsl.compiler.semantics.graph import Graph
from ebmdsl.compiler.semantics.lattice.checked import Lattice
from ebmdsl.compiler.semantics.lattice.rules import Assignment, Rules
from ebmdsl.inference.lattice import machines
from ebmdsl.inference.lattice.kernels.interface import EMPTY, NO_READ, PLACE_MASK, TABLE_SHIFT
from ebmdsl.inference.lattice.structure import labels_of
from ebmdsl.program.lattice import Machine
from ebmdsl.runtime.entities import Tagging
from ebmdsl.standalone.arcs import write_arcs
from ebmdsl.standalone.c_text import braced, c_array, c_definition
from ebmdsl.standalone.functions import write_function
from ebmdsl.standalone.program import NotServedError, Program
from ebmdsl.standalone.solver import Headers


@dataclasses.dataclass(frozen=True)
class LatticeSolver:
    """The `Solver` for a lattice or a chart."""

    lattice: Lattice

    @staticmethod
    def of(graph: Graph) -> "LatticeSolver | None":
        """None if the model has no lattice."""
        return LatticeSolver(graph.lattice) if graph.lattice else None

    @property
    def path(self) -> str:
        return self.lattice.name

    @property
    def searched_outputs(self) -> list[str]:
        assigned = [each.variable.name for each in self.lattice.assigned if each.variable.role == "output"]
        return [self.lattice.output] if self.lattice.output else assigned

    def weighs_spans(self, tagging: Tagging) -> bool:
        return tagging.field.name == self.lattice.output

    def describe(self, program: Program) -> Headers:
        _describe(program, self.lattice)
        return Headers("machines.h" if self.lattice.machines else "lattice.h", "segments.h")


def _describe(program: Program, lattice: Lattice) -> None:
    try:
        recurrence = Recurrence(_with_labels_as_sets(program, lattice))
    except NotGeneratedError as reason:
        raise NotServedError(str(reason)) from None
    defaults = {each.variable.name: each.default for each in lattice.assigned}
    measures = [ex.apply(Op.MAXIMUM, axis.extent, ex.ZERO) for axis in lattice.axes]
    measures += [defaults.get(field.name) or ex.const(-1) for field in program.unknowns]
    purpose = "The length of each axis, and each variable's default."
    write_function(program, "measure_lattice", purpose, functions.sample_numbers(measures, lattice.span))
    _write_operands(program, lattice, recurrence)
    most_sources = max(len(line.sources) for line in lattice.rules.lines)
    program.constants |= {
        "PATH_AXES": len(lattice.axes),
        "IS_PATH": int(most_sources <= 1),
        "SINGLE_COUNT": len(lattice.variables),
        "MACHINE_COUNT": len(lattice.machines),
        "MAY_SET_WRONGLY": int(not all(sets_once(recurrence, each) for each in lattice.assigned)),
    }
    program.add(c_array("int SINGLES[]", (program.variable_number(axis.name) for axis in lattice.variables)))
    write_arcs(program, recurrence, lattice.output)
    if lattice.machines:
        _write_machines(program, lattice)


def _with_labels_as_sets(program: Program, lattice: Lattice) -> Rules:
    """The rules, in which an arc that emits a label sets it instead. A span is set at its first token and its stop."""
    if lattice.output is None:
        return lattice.rules
    is_sequence, lines = program.schema.field(lattice.output).is_sequence, []
    ends = () if is_sequence else (lattice.axes[0].fresh(), lattice.axes[0].fresh())
    spelled = Stored("output", lattice.output, ends, "int")
    for line in with_labels(lattice, program.schema).lines:
        if line.label:
            cover = () if is_sequence else (line.sources[0][0], line.target[0])
            line = dataclasses.replace(line, label=None, sets=(Assignment(spelled, cover, line.label),))
        lines.append(line)
    return dataclasses.replace(lattice.rules, lines=tuple(lines))


def _write_operands(program: Program, lattice: Lattice, recurrence: Recurrence) -> None:
    """Adds the struct `Operands`, with the recurrence's numbers and tables, and the function that fills it."""
    tables, count = [*recurrence.tables.values()], len(recurrence.measured)
    numbers = functions.sample_numbers(recurrence.measured, lattice.span)
    write_function(program, "recurrence_numbers", "The sizes and other numbers that the arcs read.", numbers)
    write_function(
        program, "recurrence_tables", "The arrays that the arcs read.", functions.fixed_tables(lattice, tables)
    )
    lines = [
        f"Array numbers[{count + 1}] = {{{{NULL, 0}}}};",
        "recurrence_numbers(call, numbers);",
        f"for (int n = 0; n < {count} && !call->status; n++) operands->numbers[n] = *(const i64 *)numbers[n].at;",
        "if (!call->status) recurrence_tables(call, operands->tables);",
    ]
    program.add(
        f"typedef struct {{\n  i64 numbers[{count + 1}];\n  Array tables[{len(tables) + 1}];\n}} Operands;",
        c_definition("static void find_operands(Call *call, Operands *operands)", lines),
    )


def _write_machines(program: Program, lattice: Lattice) -> None:
    numbers = list(dict.fromkeys(n for machine in lattice.machines for n in machine.tables if n is not None))
    tables = functions.fixed_tables(lattice, [lattice.tables[number] for number in numbers])
    write_function(program, "machine_tables", "The weights of the machines' arcs.", tables)
    program.constants |= {"MACHINE_TABLE_COUNT": len(numbers), "SPELLED": program.variable_number(str(lattice.output))}
    program.add(c_array("Machine MACHINES[]", [_machine(program, machine, numbers) for machine in lattice.machines]))


def _machine(program: Program, machine: Machine, tables: Sequence[int]) -> str:
    """Stores a machine's sections, and returns its record. `tables` lists those of the lattice that machines read."""
    reads, writes = (labels_of(program.engine.vocabulary, values) for values in (machine.reads, machine.writes))
    built, weights = machines.build(machine, reads, writes, is_strict=False), program.weights
    arcs, has_weight = built.machines, built.reads != NO_READ
    numbers = np.full(len(has_weight), -1)
    for place, table in enumerate(tables):
        numbers[has_weight & (built.reads >> TABLE_SHIFT == table)] = place
    levels = _levels(arcs.arc_starts, arcs.inputs, arcs.targets)
    first = weights.append(arcs.arc_starts, "AS_INT32", is_rising=True)
    for array in (arcs.inputs, built.outputs, arcs.targets, numbers, has_weight * (built.reads & PLACE_MASK), levels):
        weights.append(array, "AS_INT32")
    return braced([first, len(levels), levels.max()])


def _levels(arc_starts: Array, inputs: Array, targets: Array) -> Array:
    """For each state, the most arcs in a row that read nothing and lead to it."""
    sources, before = np.repeat(np.arange(len(arc_starts) - 1), np.diff(arc_starts)), dict[int, list[int]]()
    for source, target in zip(sources[inputs == EMPTY].tolist(), targets[inputs == EMPTY].tolist(), strict=True):
        before.setdefault(target, []).append(source)
    levels = np.zeros(len(arc_starts) - 1, np.int64)
    try:
        for state in graphlib.TopologicalSorter(before).static_order():
            levels[state] = max((levels[source] + 1 for source in before.get(state, ())), default=0)
    except graphlib.CycleError:
        raise NotServedError("a machine has a cycle of arcs that read nothing") from None
    return levels
