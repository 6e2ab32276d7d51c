"""Lowering a whole model: the functions that it needs, and the records of `ebmdsl.program` that describe them.

A *term* is the part of a rule that reads one tuple of variables; it has an *instance* for each turn of its loops, and
is lowered to a table of energies. A *structure* is a kind of model with algorithms of its own, such as a chain. An
*element* is one scalar of a variable. A generated function runs in stages (`Stage`: for a batch, for a set of
parameters, and so on), so the records' field for such a function is called `stage`. Here an argument `stage` is that
function's name.
"""

import ast
import dataclasses
import math
import operator
from collections.abc import Sequence
from typing import Any

from ebmdsl import program as records
from ebmdsl.compiler.codegen.limits import drawn_variables, require_tables
from ebmdsl.compiler.codegen.module import Function, Module, Record, Reference
from ebmdsl.compiler.codegen.recurrence import record_of, recurrence_of, with_gradients, with_operands
from ebmdsl.compiler.ir import functions
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.ir.autodiff import has_leaf_gradients
from ebmdsl.compiler.ir.fusion import may_be_stored
from ebmdsl.compiler.ir.tensor import Axis, Call, Name, Stage, Tensor, topological_order
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import lags_along_axis
from ebmdsl.compiler.semantics.array_terms import array_term
from ebmdsl.compiler.semantics.closed_forms import Part, closed_form, real_reads
from ebmdsl.compiler.semantics.convexity import is_smooth_and_convex
from ebmdsl.compiler.semantics.declarations import size_formula
from ebmdsl.compiler.semantics.gradient_flow import is_flat
from ebmdsl.compiler.semantics.graph import Formula, Graph, Loop, Term
from ebmdsl.compiler.semantics.label_queries import real_terms_at_labels, require_suitable
from ebmdsl.compiler.semantics.lattice.checked import Arcs, Lattice
from ebmdsl.compiler.semantics.monotonicity import signed_queries
from ebmdsl.compiler.semantics.piecewise import piecewise_form
from ebmdsl.compiler.semantics.precision import may_overflow, needs_float64, numeric_fields
from ebmdsl.compiler.semantics.sparse_reads import sparse_read_terms, sum_of_reads
from ebmdsl.compiler.semantics.stencils import Stencil, split_into_stencils, stencil_of
from ebmdsl.compiler.semantics.terms import with_instances_merged
from ebmdsl.errors import fault
from ebmdsl.inference.recognition import Recognition
from ebmdsl.program.lattice import END, START
from ebmdsl.program.program import ENERGY, HAMMING, SLOPES

# Operations whose derivative jumps somewhere.
_KINKED = (Op.MINIMUM, Op.MAXIMUM, Op.MIN, Op.ABS, Op.RELU, Op.IF)


def lower_loss(
    graph: Graph, recognition: Recognition, candidates: int, text: str | None, inputs: Sequence[str]
) -> Module:
    """A module that defines LOSS, and is given the program's ENERGY.

    `text` is the formula, or None for the model's own. `inputs` get a gradient. `candidates` is as in `lower_program`.
    """
    formula = graph.loss if text is None else graph.check_loss(text)
    assert formula is not None
    assembler = _Assembler(graph, recognition, candidates)
    assembler.define("LOSS", assembler.loss(formula, inputs))
    return Module(assembler.definitions, graph.schema)


def lower_program(graph: Graph, recognition: Recognition, candidates: int) -> Module:
    """A module that defines PROGRAM.

    Unless `candidates` is 0, the loss uses importance sampling: it draws that many values of each discrete variable
    that may have more values than that.
    """
    assembler = _Assembler(graph, recognition, candidates)
    energy = assembler.tables("ENERGY", "energy", "The energy, as a table for each term.", graph.terms)
    structures, obstacles = tuple(recognition.matches), tuple(recognition.obstacles.items())
    program = records.Program(graph.name, graph.schema, structures, obstacles, recognition.order, energy, ())
    program = dataclasses.replace(program, needs_float64=needs_float64(graph), numeric_fields=numeric_fields(graph))
    if any(parameter.sparse for parameter in graph.schema.parameters):
        purpose = "The sum of the sparse entries that each term reads; its gradient shows which exist."
        reads = assembler.tables(
            "SPARSE_READS", "sparse_reads", purpose, sparse_read_terms(graph.terms), is_solved=False
        )
        program = dataclasses.replace(program, sparse_reads=reads)
    if graph.lattice:
        program = dataclasses.replace(program, lattice=assembler.lattice(graph.lattice))
    if graph.regularizer:
        written = assembler.function("regularizer", "The regularizer.", functions.regularizer(graph.regularizer))
        program = dataclasses.replace(program, regularizer=written)
    if graph.loss:
        program = dataclasses.replace(program, loss=assembler.loss(graph.loss, ()))
    templates = []
    for number, features in enumerate(graph.features, 1):
        purpose = f"The parts of the features '{features.name}'."
        written = assembler.function(f"features_{number}", purpose, functions.templates(features))
        entries = tuple((text, len(parts)) for text, parts in features.entries)
        templates.append(records.Templates(features.name, entries, written))
    sizing: dict[str, Any] = {
        name: tuple(getattr(assembler, name))
        for name in ("widest", "widest_fused", "widest_before_points", "parameter_shapes", "loops")
    }
    program = dataclasses.replace(program, operations=assembler.operations)
    assembler.define("PROGRAM", dataclasses.replace(program, templates=tuple(templates), **sizing))
    return Module(assembler.definitions, graph.schema)


class _Assembler:
    """Collects definitions. Its methods return what is to be written for each: a name, or a record."""

    def __init__(self, graph: Graph, recognition: Recognition, candidates: int) -> None:
        self._graph, self._recognition, self._drawn = graph, recognition, drawn_variables(graph, candidates)
        self.definitions: list[Function | Record] = []
        self.operations, self._recurrence = 0, recurrence_of(graph)
        # Ordered sets, from which the runtime decides how many samples go in a block. A length is a number, or the
        # name of a size or a vocabulary. `widest` has the shape, for one instance, of each array that may be large.
        self.widest: dict[tuple[int | str, ...], None] = {}
        self.widest_fused: dict[tuple[int | str, ...], None] = {}  # those that generated loops still store
        self.widest_before_points: dict[tuple[int | str, ...], None] = {}
        self.parameter_shapes: dict[tuple[int | str, ...], None] = {}  # of those that are read whole
        self.loops: dict[tuple[int | str, ...], None] = {}  # for each term, the lengths of its nested loops

    def define(self, name: str, value: Any) -> Any:
        self.definitions.append(Record(name, value))
        return Reference(name)

    def function(self, name: str, purpose: str, function: ArrayFunction, role: Any = None) -> Any:
        self.definitions.append(Function(name, purpose, function, role))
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
        """Defines the energy or a cost as the record `name`, with a generated function whose name is `stage`.

        `is_solved` says that inference runs on the tables; it is False for those that only show which sparse entries
        are read. `inputs` get a gradient. `drawn` names the variables that take only sampled values. `cost` is the
        cost's name, or None for the energy.
        """
        require_tables(terms)
        lattice = None if cost else self._graph.lattice
        bodies = [
            table.body if is_solved else sum_of_reads(table.body) for table in (lattice.tables if lattice else ())
        ]
        # Each structure that covers the model rewrites the terms in the form that it reads, or is listed in
        # `unfit_for`.
        as_written, fitted = terms, self._recognition.fit(terms)
        # `finds_weights` lets a table be kept as one shared table times a weight for each instance.
        terms, finds_weights = fitted.terms, is_solved and fitted.takes_weighted_tables
        finds_stencils = is_solved and fitted.takes_stencils
        terms = [part for term in terms for part in split_into_stencils(term)] if finds_stencils else terms
        stencils = [stencil_of(term) if finds_stencils else None for term in terms]
        repeated = [
            finds_stencils and not stencil and _is_repeated(t) for t, stencil in zip(terms, stencils, strict=True)
        ]
        function, values = functions.tables(terms, inputs, finds_weights, drawn, lattice, bodies, stencils, repeated)
        if function.points and not is_solved:
            raise fault("a real output or latent cannot pick the entries of a sparse parameter", None)
        term_records = tuple(map(_record, terms, values, stencils, repeated))
        # The summands of a repeated parity take little memory for each sample, whatever the loops that find them.
        totals = [(total, once) for term, once in zip(terms, repeated, strict=True) for total in term.totals]
        summands = [summand for total, once in totals if not (once and total.modulus) for summand in total.summands]
        self.loops |= dict.fromkeys(map(_loop_lengths, [*terms, *summands] if fitted.stores_instances else []))
        if name == "ENERGY":
            self.operations = max(self.operations, len(topological_order(function.values)))
        of_operands = None
        if lattice and is_solved and not isinstance(recurrence := self._recurrence, str):
            operands = with_operands(lattice, recurrence)
            bodies, unrounded = (
                [t.body for t in operands.tables],
                map(recurrence.is_data_in_a_formula, recurrence.reals),
            )
            of_operands, _ = functions.tables(terms, inputs, finds_weights, drawn, operands, bodies, stencils, repeated)
            of_operands = dataclasses.replace(of_operands, unrounded=sum(unrounded))
        if is_solved:  # the shapes of other tables would shrink the blocks of all later work
            self._note_shapes(function, of_operands or function)
        form = self._closed_form(terms, inputs) if name == "ENERGY" else None
        # The variables whose values the caller supplies. The first of `function.points` is only the number of points.
        points = tuple(tensor.get(Name).text for tensor in function.points[1:])
        # For an output of spans, hamming counts the BIO tags that differ. No term does that, so the runtime must.
        counts_tags = cost == HAMMING and any(domain.tags_of for domain in self._graph.schema.domains)
        may_merge = is_solved and not (lattice or drawn or self._graph.schema.continuous)
        merged = list(map(with_instances_merged, as_written)) if may_merge else as_written
        is_merged = any(map(operator.is_not, merged, as_written))
        is_native = is_solved and not (of_operands or is_merged)
        written = self.function(stage, purpose, function, "tables" if is_native else None)
        reads = self._real_reads(stage, terms)
        is_convex = name == "ENERGY" and bool(points) and is_smooth_and_convex(terms)
        piecewise = self._piecewise(terms) if name == "ENERGY" and not form else None
        tables = records.Tables(
            term_records, written, fitted.unfit_for, points, form, counts_tags, reads, piecewise, is_convex
        )
        tables = dataclasses.replace(
            tables, is_hamming=cost == HAMMING, reads_data=cost == HAMMING or _reads_data(self._graph, terms)
        )
        if of_operands and not isinstance(self._recurrence, str):
            written = self.function(
                f"{stage}_operands", "The energy, with the operands of the recurrence.", of_operands, "tables"
            )
            other = dataclasses.replace(tables, stage=written, differentiated=with_gradients(self._recurrence, inputs))
            tables = dataclasses.replace(tables, for_recurrence=other)
        if name == "ENERGY" and self._recognition.takes_arrays:
            tables = dataclasses.replace(tables, with_arrays=self._with_arrays(stage, tables, inputs))
        if is_merged:
            purpose += " Instances that read the same variables are summed."
            other = self.tables(f"{name}_MERGED", f"{stage}_merged", purpose, merged, inputs, cost=cost)
            tables = dataclasses.replace(tables, merged=other)
        return self.define(name, tables)

    def _with_arrays(self, stage: str, tables: records.Tables, inputs: Sequence[str]) -> records.Tables:
        """The energy in the form in which each term that can be is one whole array."""
        forms = [(term, array_term(term)) for term in self._graph.terms]
        listed, arrays = [term for term, form in forms if form is None], [form for _, form in forms if form]
        function, values = functions.tables(listed, inputs, arrays=arrays)
        term_records = [
            records.ArrayTerm(
                f"{form.term.rule} ({form.term.rule.span})",
                tuple(read.data.name for read in form.scope),
                value.ragged_axis is not None,
                form.label_factor is not None,
                may_overflow(form.term.body),
            )
            for form, value in zip(arrays, function.values[len(listed) :], strict=True)
        ]
        per_row = [t for t in topological_order(function.values) if t.ragged_axis and t.stage > Stage.BATCH]
        shapes = dict.fromkeys([*(_shape(t.dense_axes) for t in per_row), *map(_loop_lengths, listed)])
        purpose = "The elements that the entries of each array term join."
        indices = self.function(f"{stage}_indices", purpose, functions.array_indices(arrays))
        return dataclasses.replace(
            tables,
            terms=tuple(_record(term, own, None, False) for term, own in zip(listed, values, strict=True)),
            stage=self.function(f"{stage}_arrays", "The energy, with whole arrays for its terms.", function, "tables"),
            arrays=records.ArrayTerms(tuple(term_records), indices, tuple(shapes)),
        )

    def _note_shapes(self, function: ArrayFunction, once_fused: ArrayFunction) -> None:
        """Records the shapes of the arrays that are computed again whenever the parameters change."""
        tensors = topological_order(function.values)
        forms = (
            (self.widest, tensors, function.values),
            (self.widest_fused, may_be_stored(once_fused), once_fused.values),
        )
        stage = Stage.POINTS if function.points else Stage.PARAMETERS
        earlier = [t for t in tensors if t.ragged_axis and Stage.BATCH < t.stage < stage]
        self.widest_before_points |= dict.fromkeys(_shape(t.dense_axes) for t in earlier)
        for shapes, arrays, tables in forms:
            per_row = [t for t in arrays if t.ragged_axis and t.stage >= stage]
            found = [t.dense_axes for t in (*per_row, *tables) if t.ragged_axis]
            found += [(axis,) for table in tables for axis in table.dense_axes]
            shapes.update(dict.fromkeys(map(_shape, found)))
        self.parameter_shapes |= dict.fromkeys(_shape(t.axes) for t in tensors if t.op == Op.PARAM)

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
            self._chart(lattice) if lattice.is_chart else None,
            None if isinstance(self._recurrence, str) else record_of(lattice, self._recurrence, self.function),
            self._recurrence if isinstance(self._recurrence, str) else None,
        )

    def _chart(self, lattice: Lattice) -> records.Chart:
        purpose = "The defaults of the variables that arcs set, and the lengths of each rule's loops."
        lines = [line for line in lattice.rules.lines if line.kind != "node"]
        rules = [
            records.ChartRule(
                f"the {line.kind} on line {line.span.line}",
                len(line.sources),
                tuple(each.output.name for each in line.sets),
                tuple(_rough_length(axis.extent) for axis in arcs.loops),
            )
            for line, arcs in zip(lines, lattice.arcs, strict=True)
        ]
        numbers = self.function("chart_numbers", purpose, functions.chart_numbers(lattice))
        return records.Chart(tuple(rules), tuple(each.variable.name for each in lattice.assigned), numbers)

    def _closed_form(self, terms: Sequence[Term], inputs: Sequence[str]) -> records.ClosedForm | None:
        """The record of an energy that is quadratic in its real variables, or a norm of each; otherwise None.

        A quadratic is given by the coefficient of each product x[i] * x[j]. Norms, which `cones` lists, are given by
        their centres: c in ||x - c||.
        """
        if (form := closed_form(terms, len(self._graph.schema.continuous))) is None:
            return None
        function, role = functions.monomials(form.parts, inputs), None if self._graph.schema.discrete else "tables"
        purpose = "The centre of each norm." if form.cones else "The multiple of each product of two real elements."
        tables, jacobian = self._parts_of("closed_form", purpose, form.parts, function, role), None
        if form.jacobian:
            purpose = "The entries of the Jacobian of what the energy squares."
            jacobian = self._parts_of("jacobian", purpose, form.jacobian, functions.monomials(form.jacobian, inputs))
        purpose = "The constants within each square."
        residuals = self._parts_of("residuals", purpose, form.residuals) if form.residuals else None
        tensors = topological_order(function.roots)
        read = tuple(dict.fromkeys(tensor.get(Name).text for tensor in tensors if tensor.op == Op.INPUT))
        is_shareable = set(read).isdisjoint(inputs) and not any(tensor.calls("batch.column") for tensor in tensors)
        has_gradient = has_leaf_gradients(function)
        return records.ClosedForm(tables, form.cones, has_gradient, jacobian, read if is_shareable else None, residuals)

    def _piecewise(self, terms: Sequence[Term]) -> records.Piecewise | None:
        """The record of an energy that is a quadratic with kinks or linear constraints; otherwise None."""
        if (form := piecewise_form(terms)) is None:
            return None

        def of_degree(degree: int, parts: Sequence[Part], stage: str, purpose: str) -> records.Tables:
            return self._parts_of(stage, purpose, [part for part in parts if len(part.monomial.reads) == degree])

        return records.Piecewise(
            of_degree(2, form.quadratic, "products", "The multiple of each product of two real elements."),
            of_degree(1, form.quadratic, "linear", "The multiple of each real element."),
            of_degree(1, form.kinks, "kink_slopes", "The slopes within each absolute value."),
            of_degree(0, form.kinks, "kink_constants", "The constants within each absolute value."),
            of_degree(1, form.constraints, "constraint_slopes", "The slopes of each constraint."),
            of_degree(0, form.constraints, "constraint_constants", "The constant of each constraint."),
        )

    def _real_reads(self, stage: str, terms: Sequence[Term]) -> records.Tables | None:
        """Tables that list the real elements which each instance reads, so that independent ones are solved apart."""
        fields = self._graph.schema.continuous
        # An array counts twice, so "< 2" means no real variable or a single scalar, which leaves nothing to separate.
        if len(fields) + sum(bool(field.shape) for field in fields) < 2 or not (parts := real_reads(terms)):
            return None
        purpose = "The real elements that each instance reads."
        return self._parts_of(f"{stage}_reads", purpose, parts)

    def _parts_of(
        self, stage: str, purpose: str, parts: Sequence[Part], function: ArrayFunction | None = None, role: Any = None
    ) -> records.Tables:
        """Tables with a term for each part, which is a monomial in real elements. They hold its coefficients."""
        term_records = []
        for part in parts:
            rule, names = part.term.rule, tuple(read.data.name for read in (*part.monomial.reads, *part.term.scope))
            term_records.append(records.Term(f"{rule} ({rule.span})", names, False, part_of=part.part_of))
        return records.Tables(
            tuple(term_records), self.function(stage, purpose, function or functions.monomials(parts), role)
        )

    def _slopes(self, inputs: Sequence[str]) -> records.Tables:
        """Tables with no terms, whose values are the energy's gradient for each of their `points`."""
        function = functions.slopes(real_terms_at_labels(self._graph.rules), inputs)
        written = self.function("slopes", "The energy's gradient for the real outputs.", function)
        return records.Tables((), written, points=tuple(tensor.get(Name).text for tensor in function.points[1:]))

    def loss(self, formula: Formula, inputs: Sequence[str]) -> records.Loss:
        tables: dict[str, Any] = {}
        require_suitable(self._graph, formula)
        takes_draws = all(query.over in ("all", "truth", "wrong") and not query.mean_of for query in formula.queries)
        drawn = self._drawn if takes_draws else ()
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
        if any(query.over == "noisy" for query in formula.queries) and not self._graph.schema.with_role("latent"):
            tables[SLOPES] = self._slopes(inputs)
        written = self.function(
            "loss", f"The loss of each sample: {formula.span.text}", functions.loss(formula, inputs), "formula"
        )
        queries, flat = signed_queries(formula), is_flat(self._graph, formula, inputs)
        return records.Loss(formula.span.text, queries, written, tables, _is_smooth(formula), drawn, flat)


def _is_repeated(term: Term) -> bool:
    """Whether to list its instances for one sample only, as is worth it for the checks of a code."""
    return (bool(term.totals) or len(term.scope) > 2) and term.is_alike_in_all_samples


def _record(term: Term, values: Sequence[Tensor], stencil: Stencil | None, is_repeated: bool) -> records.Term:
    """The runtime's record of a term. `values` holds its table, and then its weights if it has any."""

    def names(part: Term) -> tuple[str, ...]:
        return tuple(read.data.name for read in part.scope)

    sums = tuple(records.Sum(tuple(map(names, total.summands)), total.modulus) for total in term.totals)
    rule, varies = f"{term.rule} ({term.rule.span})", term.body.depends_on("continuous")
    shared, weighted, (_, lags) = not values[0].ragged_axis, len(values) > 1, lags_along_axis(term.scope) or (0, ())
    record = records.Term(rule, names(term), shared, weighted, sums, varies, may_overflow(term.body), lags=lags)
    return dataclasses.replace(record, stencil_loops=len(stencil.extents) if stencil else 0, repeated=is_repeated)


def _reads_data(graph: Graph, terms: Sequence[Term]) -> bool:
    """Whether anything but a sample's sizes may decide these terms, or the model's lattice."""
    if graph.lattice and graph.schema.with_role("input", "features"):
        return True
    return any(
        part.depends_on("input", "truth")
        for rule in {term.rule for term in terms}
        for part in (rule.body, rule.condition, *(loop.extent for loop in rule.loops))
    )


def _rough_length(extent: ex.Expr) -> int | str:
    """The number, or else the name of the first size, domain or input that the length reads."""
    parts = list(ex.parts(extent))
    names = [part.data for part in parts if part.op in (Op.SIZE, Op.EXTENT, Op.LABEL_COUNT)]
    names += [part.data.name for part in parts if part.op == Op.READ]
    return int(extent.data) if extent.op == Op.CONST else next(iter(names), 1)


def _stays_in_a_step(arcs: Arcs) -> bool:
    """Whether these arcs may join two states of the same step, which is one repetition of the lattice's automaton."""
    is_between_states = not ex.is_const(arcs.source, START) and not ex.is_const(arcs.target, END)
    return is_between_states and not (arcs.back.op == Op.CONST and arcs.back.data > 0)


def _loop_lengths(term: Term) -> tuple[int | str, ...]:
    """The lengths of the term's loops, leaving out any that is neither a number nor a name."""
    extents = (step.extent for step in term.steps if isinstance(step, Loop))
    lengths: list[int | str] = []
    for extent in extents:
        if formula := size_formula(extent):  # 2 * T + 1 is about 2 times T
            lengths += [formula.size] if formula.scale == 1 else [formula.scale, formula.size]
        elif extent.op in (Op.CONST, Op.EXTENT, Op.LABEL_COUNT):
            lengths.append(extent.data)
    return tuple(lengths)


def _is_smooth(formula: Formula) -> bool:
    """Whether the loss is differentiable in the energies, with no kink and no hard minimum.

    A minimum over `truth` is allowed: with every label given, it is just one configuration's energy.
    """
    has_kink = any(part.op in _KINKED and part.depends_on("query") for part in ex.parts(formula.body))
    return not has_kink and all(query.beta < math.inf or query.over == "truth" for query in formula.queries)


def _shape(axes: Sequence[Axis]) -> tuple[int | str, ...]:
    return tuple(_extent(axis.length) for axis in axes)


def _extent(length: Tensor) -> int | str:
    """A dense axis's length, roughly: a number, or the name of the size or vocabulary that it comes from."""
    if length.op == Op.CONST:
        return int(length.value)
    sizes = [t for t in topological_order([length]) if t.calls("batch.size", "batch.extent", "batch.label_count")]
    return str(ast.literal_eval(sizes[0].get(Call).literals[0])) if sizes else 1
