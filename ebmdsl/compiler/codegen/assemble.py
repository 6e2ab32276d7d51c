"""Lowering a whole model: the functions that it needs, and the records of `ebmdsl.program` that describe them."""

import ast
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from ebmdsl import program as records
from ebmdsl.compiler.codegen.limits import drawn_variables, require_tables
from ebmdsl.compiler.codegen.module import Function, Module, Record, Reference
from ebmdsl.compiler.ir import functions
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.autodiff import has_leaf_gradients
from ebmdsl.compiler.ir.tensor import Call, Name, Stage, Tensor, topological_order
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.checker import HAMMING
from ebmdsl.compiler.semantics.closed_forms import Part, closed_form, kinked_form, real_reads
from ebmdsl.compiler.semantics.gradient_flow import is_flat
from ebmdsl.compiler.semantics.graph import Formula, Graph, Loop, Term
from ebmdsl.compiler.semantics.lattice.checked import Arcs, Lattice
from ebmdsl.compiler.semantics.monotonicity import signed_queries
from ebmdsl.compiler.semantics.precision import may_overflow, needs_float64, numeric_fields
from ebmdsl.compiler.semantics.sparse_reads import sparse_read_terms, sum_of_reads
from ebmdsl.errors import fault
from ebmdsl.inference.recognition import Recognition
from ebmdsl.program.lattice import END, START
from ebmdsl.program.program import ENERGY

_KINKED = (Op.MINIMUM, Op.MAXIMUM, Op.MIN, Op.ABS, Op.RELU, Op.IF)


def lower_loss(
    graph: Graph, recognition: Recognition, candidates: int, text: str | None, inputs: Sequence[str]
) -> Module:
    """A module that defines LOSS, and is given the program's ENERGY."""
    formula = graph.loss if text is None else graph.check_loss(text)
    assert formula is not None
    assembler = _Assembler(graph, recognition, candidates)
    assembler.define("LOSS", assembler.loss(formula, inputs))
    return Module(assembler.definitions)


def lower_program(graph: Graph, recognition: Recognition, candidates: int) -> Module:
    """A module that defines PROGRAM. With `candidates`, its loss draws that many values of each larger variable."""
    assembler = _Assembler(graph, recognition, candidates)
    energy = assembler.tables("ENERGY", "energy", "The energy, as a table for each term.", graph.terms)
    structures, obstacles = tuple(recognition.matches), tuple(recognition.obstacles.items())
    program = records.Program(graph.name, graph.schema, structures, obstacles, recognition.order, energy, ())
    program = dataclasses.replace(program, needs_float64=needs_float64(graph), numeric_fields=numeric_fields(graph))
    if any(parameter.sparse for parameter in graph.schema.parameters):
        purpose = "The sum of the sparse entries that each term reads; its gradient shows which exist."
        widest = dict(assembler.widest)
        reads = assembler.tables(
            "SPARSE_READS", "sparse_reads", purpose, sparse_read_terms(graph.terms), is_solved=False
        )
        program, assembler.widest = dataclasses.replace(program, sparse_reads=reads), widest
    if graph.lattice:
        program = dataclasses.replace(program, lattice=assembler.lattice(graph.lattice))
    if graph.regularizer:
        stage = assembler.function("regularizer", "The regularizer.", functions.regularizer(graph.regularizer))
        program = dataclasses.replace(program, regularizer=stage)
    if graph.loss:
        program = dataclasses.replace(program, loss=assembler.loss(graph.loss, ()))
    templates = []
    for number, features in enumerate(graph.features, 1):
        purpose = f"The parts of the features '{features.name}'."
        stage = assembler.function(f"features_{number}", purpose, functions.templates(features))
        entries = tuple((text, len(parts)) for text, parts in features.entries)
        templates.append(records.Templates(features.name, entries, stage))
    sizing: dict[str, Any] = {"widest": tuple(assembler.widest), "loops": tuple(assembler.loops)}
    assembler.define("PROGRAM", dataclasses.replace(program, templates=tuple(templates), **sizing))
    return Module(assembler.definitions)


class _Assembler:
    """Collects definitions. Its methods return what is to be written for each: a name, or a record."""

    def __init__(self, graph: Graph, recognition: Recognition, candidates: int) -> None:
        self._graph, self._recognition, self._drawn = graph, recognition, drawn_variables(graph, candidates)
        self.definitions: list[Function | Record] = []
        self.widest: dict[tuple[int | str, ...], None] = {}
        self.loops: dict[tuple[int | str, ...], None] = {}

    def define(self, name: str, value: Any) -> Any:
        self.definitions.append(Record(name, value))
        return Reference(name)

    def function(self, name: str, purpose: str, function: ArrayFunction) -> Any:
        self.definitions.append(Function(name, purpose, function))
        return Reference(name)

    def tables(
        self,
        name: str,
        stage: str,
        purpose: str,
        terms: Sequence[Term],
        inputs: Sequence[str] = (),
        is_solved: bool = True,
        drawn: Sequence[str] = (),
        cost: str | None = None,
    ) -> Any:
        """Defines the energy or a cost as the record `name`, whose function is called `stage`.

        Tables that only show which sparse entries are read are not `is_solved`.
        """
        require_tables(terms)
        lattice = None if cost else self._graph.lattice
        bodies = [
            table.body if is_solved else sum_of_reads(table.body) for table in (lattice.tables if lattice else ())
        ]
        fitted = self._recognition.fit(terms)
        terms, finds_weights = fitted.terms, is_solved and fitted.takes_weighted_tables
        function, values = functions.tables(terms, inputs, finds_weights, drawn, lattice, bodies)
        if function.points and not is_solved:
            raise fault("a real output or latent cannot pick the entries of a sparse parameter", None)
        term_records = tuple(map(_record, terms, values))
        summands = [summand for term in terms for total in term.totals for summand in total.summands]
        self.loops |= dict.fromkeys(map(_loop_lengths, [*terms, *summands] if fitted.stores_instances else []))
        per_row = [
            tensor for tensor in topological_order(function.values) if tensor.ragged_axis and tensor.stage > Stage.BATCH
        ]
        shapes = [
            tensor.dense_axes for tensor in (*per_row, *(table for table in function.values if table.ragged_axis))
        ]
        shapes += [(axis,) for table in function.values for axis in table.dense_axes]
        self.widest |= dict.fromkeys(tuple(_extent(axis.length) for axis in shape) for shape in shapes)
        form = self._closed_form(terms, inputs) if name == "ENERGY" else None
        points = tuple(tensor.get(Name).text for tensor in function.points[1:])
        counts_tags = cost == HAMMING and any(domain.tags_of for domain in self._graph.schema.domains)
        written = self.function(stage, purpose, function)
        reads, kinks = self._real_reads(stage, terms), self._kinks(terms) if name == "ENERGY" and not form else None
        tables = records.Tables(term_records, written, fitted.unfit_for, points, form, counts_tags, reads, kinks)
        return self.define(name, tables)

    def lattice(self, lattice: Lattice) -> records.Lattice:
        measure, structure = functions.lattice_functions(lattice)
        return records.Lattice(
            lattice.name,
            str(lattice.span),
            tuple(axis.name for axis in lattice.variables),
            tuple(axis.type.name if axis.type and axis.type.domain else None for axis in lattice.axes),
            lattice.step is not None,
            tuple(records.LatticeTable(t.rule, t.moves, t.is_shared, may_overflow(t.body)) for t in lattice.tables),
            lattice.state_tables,
            tuple(tuple(table for table, _ in lattice.reads(arcs)) for arcs in lattice.arcs),
            self.function("measure", "The lengths of the lattice's axes, and the widths of its tables.", measure),
            self.function("structure", "The lattice's states and arcs, and what each reads.", structure),
            lattice.deciding_sizes,
            lattice.output,
            lattice.emits,
            lattice.machines,
            lattice.step is not None and any(map(_stays_in_a_step, lattice.arcs)),
        )

    def _closed_form(self, terms: Sequence[Term], inputs: Sequence[str]) -> records.ClosedForm | None:
        if (form := closed_form(terms, len(self._graph.schema.continuous))) is None:
            return None
        function = functions.monomials(form.parts, inputs)
        purpose = "The centre of each norm." if form.cones else "The multiple of each product of two real elements."
        tables, jacobian = self._parts_of("closed_form", purpose, form.parts, function), None
        if form.jacobian:
            purpose = "The entries of the Jacobian of what the energy squares."
            jacobian = self._parts_of("jacobian", purpose, form.jacobian)
        return records.ClosedForm(tables, form.cones, has_leaf_gradients(function), jacobian)

    def _kinks(self, terms: Sequence[Term]) -> records.Kinks | None:
        if (form := kinked_form(terms)) is None:
            return None
        return records.Kinks(
            self._parts_of("products", "The multiple of each product of two real elements.", form.products),
            self._parts_of("kink_slopes", "The slopes within each absolute value.", form.slopes),
            self._parts_of("kink_constants", "The constants within each absolute value.", form.constants),
        )

    def _real_reads(self, stage: str, terms: Sequence[Term]) -> records.Tables | None:
        fields = self._graph.schema.continuous
        if len(fields) + sum(bool(field.shape) for field in fields) < 2 or not (parts := real_reads(terms)):
            return None
        purpose = "The real elements that each instance reads."
        return self._parts_of(f"{stage}_reads", purpose, parts)

    def _parts_of(
        self, stage: str, purpose: str, parts: Sequence[Part], function: ArrayFunction | None = None
    ) -> records.Tables:
        term_records = []
        for part in parts:
            rule, names = part.term.rule, tuple(read.data.name for read in (*part.monomial.reads, *part.term.scope))
            term_records.append(records.Term(f"{rule} ({rule.span})", names, False, part_of=part.part_of))
        return records.Tables(
            tuple(term_records), self.function(stage, purpose, function or functions.monomials(parts))
        )

    def loss(self, formula: Formula, inputs: Sequence[str]) -> records.Loss:
        tables: dict[str, Any] = {}
        drawn = () if any(query.over == "samples" for query in formula.queries) else self._drawn
        if any(name == ENERGY for query in formula.queries for name, _ in query.summands):
            terms, name = self._graph.terms, "ENERGY_OF_DRAWS" if drawn else "ENERGY"
            is_new = inputs or drawn
            tables[ENERGY] = (
                self.tables(name, name.lower(), "The energy.", terms, inputs, drawn=drawn)
                if is_new
                else Reference(name)
            )
        for number, (name, terms) in enumerate(formula.costs.items(), 1):
            tables[name] = self.tables(
                f"COST_{number}", f"cost_{number}", f"The {name} tables.", terms, inputs, drawn=drawn, cost=name
            )
        stage = self.function("loss", f"The loss of each sample: {formula.span.text}", functions.loss(formula, inputs))
        queries, flat = signed_queries(formula), is_flat(self._graph, formula, inputs)
        return records.Loss(formula.span.text, queries, stage, tables, _is_smooth(formula), drawn, flat)


def _record(term: Term, values: Sequence[Tensor]) -> records.Term:
    def names(part: Term) -> tuple[str, ...]:
        return tuple(read.data.name for read in part.scope)

    sums = tuple(records.Sum(tuple(map(names, total.summands)), total.modulus) for total in term.totals)
    rule, varies = f"{term.rule} ({term.rule.span})", term.body.depends_on("continuous")
    return records.Term(
        rule, names(term), not values[0].ragged_axis, len(values) > 1, sums, varies, may_overflow(term.body)
    )


def _stays_in_a_step(arcs: Arcs) -> bool:
    is_between_states = not ex.is_const(arcs.source, START) and not ex.is_const(arcs.target, END)
    return is_between_states and not (arcs.back.op == Op.CONST and arcs.back.data > 0)


def _loop_lengths(term: Term) -> tuple[int | str, ...]:
    """The lengths of the term's loops, leaving out any that is neither a number nor a name."""
    extents = (step.extent for step in term.steps if isinstance(step, Loop))
    return tuple(extent.data for extent in extents if extent.op in (Op.CONST, Op.SIZE, Op.EXTENT, Op.LABEL_COUNT))


def _is_smooth(formula: Formula) -> bool:
    """A minimum over `truth` passes: with every label given, it is just one configuration's energy."""
    has_kink = any(part.op in _KINKED and part.depends_on("query") for part in ex.parts(formula.body))
    return not has_kink and all(query.beta < math.inf or query.over == "truth" for query in formula.queries)


def _extent(length: Tensor) -> int | str:
    """A dense axis's length, roughly: a number, or the name of the size or vocabulary that it comes from."""
    if length.op == Op.CONST:
        return int(length.value)
    sizes = [t for t in topological_order([length]) if t.calls("batch.size", "batch.extent", "batch.label_count")]
    return str(ast.literal_eval(sizes[0].get(Call).literals[0])) if sizes else 1
