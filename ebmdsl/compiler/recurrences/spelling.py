"""The rules of a lattice whose arcs *spell* an output, which is a sequence or spans, as its recurrence takes them."""

import dataclasses
import math

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.recurrences.inequalities import can_hold, follows, is_linear, minus, plus, ranges
from ebmdsl.compiler.recurrences.operands import array
from ebmdsl.compiler.recurrences.system import NotGeneratedError
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import lower_bound
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.lattice.checked import Lattice
from ebmdsl.compiler.semantics.lattice.rules import Assignment, Bigram, Line, Rules
from ebmdsl.compiler.semantics.values import label_count
from ebmdsl.program.schema import Schema


def spelling_rules(lattice: Lattice, schema: Schema) -> Rules:
    """The rules of a lattice that has such an output. Raises `NotGeneratedError`."""
    field, rules = schema.field(str(lattice.output)), with_labels(lattice, schema)
    outputs = tuple(axis for axis in rules.variables if schema.field(axis.name).role == "output")
    rules = dataclasses.replace(rules, outputs=outputs)
    for machine in lattice.machines:
        if not (field.is_sequence and machine.order in (1, 2) and any(each.order == 2 for each in lattice.machines)):
            raise NotGeneratedError(f"it is composed with the {machine.kind}")
    if not field.is_sequence:
        return _with_segments(rules, field.name)
    labels = schema.domain(field.values).values if isinstance(field.values, str) else range(field.values or 0)
    position = Index("position", plus(ex.node(Op.SIZE, "int", data=field.shape[0]), ex.ONE))
    given = array(field.name, [position], "int", False, ex.const(len(labels)) if labels else None)
    return dataclasses.replace(rules, given=given, bigram=_bigram(lattice) if lattice.machines else None)


def _bigram(lattice: Lattice) -> Bigram:
    """The sum of the lattice's machines, which are models of single labels and of pairs."""
    weights = lattice.tables[lattice.machines[0].tables[0] or 0]
    count = weights.indices[0].extent
    labels = Index("before", count), Index("label", count)

    def energies(slot: int, *orders: int) -> tuple[Expr, ...]:
        numbers = [machine.tables[slot] for machine in lattice.machines if machine.order in orders]
        tables = [lattice.tables[number] for number in numbers if number is not None]
        places = [ex.index(label) for label in labels]
        return tuple(ex.substitute(t.body, dict(zip(t.indices[::-1], places[::-1], strict=False))) for t in tables)

    before, first = Index("last label", plus(count, ex.ONE)), (*energies(0, 1), *energies(1, 2))
    return Bigram(weights.span, labels, before, energies(0, 1, 2), first, energies(2, 2))


def with_labels(lattice: Lattice, schema: Schema) -> Rules:
    """The rules, with the label that each line emits. None emits the spare value of an `auto` domain."""
    domain = schema.domain(lattice.emits) if isinstance(lattice.emits, str) else None
    labels, lines = (arcs.label for arcs in lattice.arcs), []
    for line in lattice.rules.lines:
        if line.kind != "node" and ((label := next(labels)).op != Op.CONST or label.data >= 0):
            is_known = [ex.apply(Op.LESS, label, label_count(domain))] if domain and domain.has_spare else []
            line = dataclasses.replace(line, conditions=(*line.conditions, *is_known), label=label)
        lines.append(line)
    return dataclasses.replace(lattice.rules, lines=tuple(lines))


def _with_segments(rules: Rules, name: str) -> Rules:
    """The rules, in which an arc sets the element for the tokens that it covers: to 0 for no span, or its kind plus 1.

    The elements are by first token, and by length less 1.
    """
    tokens = minus(rules.axes[0].extent, ex.ONE)
    longest = max((-lower_bound(_facts(line), minus(ex.ZERO, _length(line))) for line in rules.lines), default=0)
    lengths = tokens if longest == math.inf else ex.const(int(max(longest, 1)))
    segments, lines = Stored("output", name, (Index("first", tokens), Index("length", lengths)), "int"), []
    for line in rules.lines:
        length, silent = _length(line), dataclasses.replace(line, label=None)
        if not is_linear(length) or not follows(_facts(line), ex.apply(Op.LESS_EQUAL, ex.ZERO, length)):
            raise NotGeneratedError(f"it is not plain which tokens the arc on line {line.span.line} covers")
        covers = ex.apply(Op.LESS, ex.ZERO, length)
        if not can_hold([*_facts(line), covers]):
            lines.append(silent)
            continue
        if not follows(_facts(line), covers):
            lines.append(dataclasses.replace(silent, conditions=(*line.conditions, ex.apply(Op.LOGICAL_NOT, covers))))
        value = ex.apply(Op.ADD, line.label, ex.ONE) if line.label else ex.ZERO
        sets = (Assignment(segments, (line.sources[0][0], minus(length, ex.ONE)), value),)
        lines.append(dataclasses.replace(silent, conditions=(*line.conditions, covers), sets=sets))
    return dataclasses.replace(rules, lines=tuple(lines))


def _length(line: Line) -> Expr:
    """How many tokens it covers."""
    return minus(line.target[0], line.sources[0][0]) if line.kind == "arc" else ex.ZERO


def _facts(line: Line) -> tuple[Expr, ...]:
    return *ranges(line.loops), *line.conditions
