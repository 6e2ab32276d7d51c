"""Describing a model and a loss to the driver, as the structs of model.h, which also defines the terms.

A *source* is the record of the energy's tables or of a cost's. A *function* is the generated C for one of those, for
the solver's `measure` or `form`, or for a loss's formula. A *product* is one of sparse features and a parameter, whose
`Pattern` says which entries exist.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import Library, Packed
from ebmdsl.backends.interface import padded_width
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.inference.layout import known_widths
from ebmdsl.inference.plan import NativeSolver, Plan
from ebmdsl.program.native import CFunction, c_form
from ebmdsl.program.program import ENERGY, Loss, Program, Query, Tables, Term
from ebmdsl.program.schema import Extent, Field
from ebmdsl.runtime.native import native
from ebmdsl.runtime.native.native import NO_SLOT, OVER
from ebmdsl.runtime.sparse import Pattern

# A group of samples has about this many bytes in its widest table. Smaller ones would leave more SIMD lanes idle.
_GROUP_BYTES = 1 << 18
_PATTERN_SLOTS = 5  # of each product
_Rows = list[dict[str, Any]]  # the fields of some structs, by name


def sources_of(program: Program, loss: Loss | None, with_arrays: bool = False) -> dict[str, Tables]:
    """By name, the tables that a loss reads, or those of a query for None. The energy comes first."""
    tables = {ENERGY: program.energy} if loss is None else loss.tables
    forms = {name: each.with_arrays if with_arrays else each.for_recurrence for name, each in tables.items()}
    return {name: forms[name] or tables[name].merged or tables[name] for name in sorted(tables, key=ENERGY.__ne__)}


def functions_of(program: Program, loss: Loss | None, solver: NativeSolver) -> list[CFunction] | None:
    """The C for each source, for the solver's own functions, and for the loss's formula; None if any has none."""
    stages = [*(source.stage for source in sources_of(program, loss, solver.reads_arrays).values()), solver.measure]
    stages += [solver.form.stage if solver.form else None, loss.stage if loss else None]
    forms = [c_form(stage) for stage in stages if stage]
    functions = [form for form in forms if isinstance(form, CFunction)]
    return functions if len(functions) == len(forms) else None


class Description:
    """Numbers all that some functions read. The attributes give the order of the arrays in the driver's tables."""

    def __init__(
        self,
        plan: Plan,
        solver: NativeSolver,
        loss: Loss | None,
        vocabulary: Vocabulary,
        patterns: Mapping[str, Pattern],
    ) -> None:
        program, self._solver = plan.program, solver
        self._sources = sources_of(program, loss, solver.reads_arrays)
        self._program, self._loss, self._vocabulary, self._patterns = program, loss, vocabulary, patterns
        self._widths = known_widths(vocabulary)
        self.labels = max(self._widths.values(), default=1)  # without the variables whose values a size counts
        self.functions = functions = functions_of(program, loss, solver) or []
        self.products = [product for function in functions for product in function.products]
        self.layers = [name for function in functions for name in function.layers]
        self._sequences = [field for field in program.schema.fields if field.is_sequence]
        self.sizes = (*program.schema.sizes, *program.schema.size_formulas, *(str(f.shape[0]) for f in self._sequences))
        read = {name for function in functions for name in function.columns}
        read |= {product.features for product in self.products}
        variables = (*program.schema.discrete, *program.schema.continuous, *self._sequences)
        read |= {field.name for field in variables if field.role == "output"}
        self.columns = [field for field in program.schema.fields if field.name in read]
        self.inputs = [field for field in self.columns if any(field.name in each.inputs for each in functions)]
        dense = {name for function in functions for name in function.parameters}
        self.keyed = [name for name, pattern in patterns.items() if pattern.keys is not None and name in dense]
        energy = self._sources[ENERGY]
        self._extra_count = len(energy.arrays.terms if energy.arrays else energy.differentiated or ())
        self._extra_may_overflow = plan.operands_may_overflow if self._extra_count else ()
        self.has_unrounded_tables = self._extra_count > len(self._extra_may_overflow)
        self._extents: list[int] = []

    def pack(
        self,
        library: Library,
        dtype: np.dtype[Any],
        settings: Sequence[int],
        layers: Sequence[int],
        addresses: Sequence[Sequence[int]],
    ) -> Packed:
        """The struct `Model`. `settings` are the solver's; `layers` and each function's passes are addresses."""
        self._extents = []
        fields, first_shared = self._fields(dtype)
        variables = self._variables()
        sources = self._sources
        schema, solver = self._program.schema, self._solver
        reals = schema.continuous if solver.chooses_points else []
        order = [name for name, _ in self._program.order] + [field.name for field in reals]
        form = len(sources) + bool(solver.measure) if solver.form else NO_SLOT
        with_terms = dict(enumerate(sources.values())) | ({form: solver.form} if solver.form else {})
        terms: _Rows = []
        term_variables, term_lags = list[int](), list[int]()
        functions, first_product, first_layer = [], 0, 0
        first_prepared = first_shared + sum(len(function.shared_kinds) for function in self.functions)
        for number, function in enumerate(self.functions):
            its_terms = with_terms[number].terms if number in with_terms else ()
            extras = self._extra_tables() if number == 0 else []
            functions.append(
                dict(
                    zip(native.PASSES, addresses[number], strict=True),
                    first_term=len(terms),
                    term_count=len(its_terms) + len(extras),
                    index_count=function.fixed_count,
                    first_shared=first_shared,
                    first_product=first_product,
                    first_prepared=first_prepared,
                    prepared_count=len(function.prepared_kinds),
                    first_layer=first_layer,
                )
            )
            first_layer += len(function.layers)
            first_shared += len(function.shared_kinds)
            first_product += len(function.products)
            first_prepared += 2 * len(function.prepared_kinds)
            for term in its_terms:
                terms.append(_described_term(term, len(term_variables)))
                term_variables += map(order.index, term.variables)
                term_lags += term.lags or reversed(range(len(term.variables)))
            terms += extras
        asked = self._loss.queries if self._loss else (Query("all", math.inf),)
        problems = list(dict.fromkeys(query.summands for query in asked))
        parts = [
            {"problem": number, "function": [*sources].index(name), "scale": scale}
            for number, summands in enumerate(problems)
            for name, scale in summands
        ]
        queries = [
            {"problem": problems.index(q.summands), "over": OVER[q.over], "beta": q.beta, "sharpness": q.sharpness}
            for q in asked
        ]
        return library.pack(
            native.MODEL,
            size_count=len(self.sizes),
            field_count=len(fields),
            variable_count=len(variables),
            parameter_count=len(self._patterns),
            product_count=len(self.products),
            function_count=len(functions),
            measure=len(sources) if self._solver.measure else NO_SLOT,
            form=form,
            real_count=len(reals),
            sequence=next(map(self._program.schema.fields.index, self._sequences), NO_SLOT),
            term_count=len(terms),
            part_count=len(parts),
            problem_count=len(problems),
            query_count=len(queries),
            group_rows=self._solver.group_rows or self._group_rows(dtype),
            labels=self.labels,
            settings=np.array(settings, np.uint64),
            layers=np.array(layers, np.uint64),
            extents=np.array(self._extents, np.int64),
            term_variables=np.array(term_variables, np.int64),
            term_lags=np.array(term_lags, np.int64),
            reals=np.array(list(map(schema.fields.index, reals)), np.int64),
            fields=native.FIELD.array(fields),
            variables=native.VARIABLE.array(variables),
            parameters=native.PARAMETER.array(self._parameters()),
            products=native.PRODUCT.array(self._products(dtype)),
            terms=native.TERM.array(terms),
            functions=native.FUNCTION.array(functions),
            parts=native.PART.array(parts),
            queries=native.QUERY.array(queries),
        )

    def _extra_tables(self) -> _Rows:
        """A `Term` for each of the energy's."""
        rounded: _Rows = [{"kind": native.EXTRA_TABLE, "may_overflow": each} for each in self._extra_may_overflow]
        return rounded + [{"kind": native.UNROUNDED_EXTRA_TABLE}] * (self._extra_count - len(rounded))

    def _shape(self, shape: Sequence[Extent]) -> dict[str, int]:
        """Adds a shape to the list of extents. Returns the fields that refer to it."""
        self._extents += [~self.sizes.index(extent) if isinstance(extent, str) else extent for extent in shape]
        return {"first_extent": len(self._extents) - len(shape), "rank": len(shape)}

    def _fields(self, dtype: np.dtype[Any]) -> tuple[_Rows, int]:
        """A `Field` for each, and the first slot of the data's table after theirs."""
        rows, slot = [], len(self.sizes)
        for field in self._program.schema.fields:
            is_variable, width = field in self._program.schema.discrete, math.prod(field.inner)
            row_bytes = {"features": 0, "real": dtype.itemsize * width}.get(field.kind, 8 * (is_variable or width))
            gradient = 1 + len(self.products) + self.inputs.index(field) if field in self.inputs else NO_SLOT
            rows.append(
                dict(
                    self._shape(field.shape if is_variable else field.outer),
                    slot=slot if field in self.columns else NO_SLOT,
                    row_bytes=row_bytes,
                    real_width=width * (field.kind == "real"),
                    gradient_slot=gradient,
                )
            )
            slot += slot_count(field) if field in self.columns else 0
        return rows, slot

    def _variables(self) -> _Rows:
        schema, rows = self._program.schema, []
        for name, axis in self._program.order:
            field = schema.field(name)
            along = max(len(field.shape) - 1, 0) if axis is None else axis
            width = self._widths[name] if name in self._widths else ~self.sizes.index(str(field.values))
            rows.append(dict(self._shape(field.shape), field=schema.fields.index(field), width=width, axis=along))
        return rows

    def _parameters(self) -> _Rows:
        rows, start = [], 0
        for name, pattern in self._patterns.items():
            size, axes = math.prod(pattern.stored_shape), {p.axis for p in self.products if p.parameter == name}
            if pattern.keys is not None or axes - {0}:
                run_length = 1
            else:
                run_length = math.prod(pattern.shape[1:] if axes or len(pattern.shape) > 1 else pattern.shape)
            key_slot = _PATTERN_SLOTS * len(self.products) + self.keyed.index(name) if name in self.keyed else NO_SLOT
            rows.append(
                {
                    "start": start,
                    "size": size,
                    "run_length": max(run_length, 1),
                    "dense_size": math.prod(pattern.shape),
                    "key_slot": key_slot,
                }
            )
            start += size
        return rows

    def _products(self, dtype: np.dtype[Any]) -> _Rows:
        schema, rows = self._program.schema, []
        for number, (features, name, axis) in enumerate(self.products):
            matrix = self._patterns[name].matrix(axis)
            rows.append(
                {
                    "field": schema.fields.index(schema.field(features)),
                    "parameter": [*self._patterns].index(name),
                    "width": matrix.columns,
                    "step": matrix.entries_by_feature()[3],
                    "stride": padded_width(matrix.columns, dtype),
                    "wide_count": matrix.wide_count,
                    "first_slot": _PATTERN_SLOTS * number,
                }
            )
        return rows

    def _group_rows(self, dtype: np.dtype[Any]) -> int:
        """Each group passes over the parameters that are read as dense arrays, so it is at least as large as those."""
        lengths = [
            [1 if extent in self.sizes else self._vocabulary.extent(extent) for extent in shape]
            for shape in self._program.widest_fused
        ]
        lengths += [[self.labels] * len(term.variables) for term in self._program.energy.terms if term.weighted]
        width = max([self.labels, *map(math.prod, lengths)])
        dense = sum(math.prod(self._patterns[name].shape) for each in self.functions for name in each.parameters)
        return max(1, max(_GROUP_BYTES * self._solver.group_scale // dtype.itemsize, dense) // width)


def slot_count(field: Field) -> int:
    """How many arrays a column is: sparse features have their starts, ids and scales."""
    return 3 if field.kind == "features" else 1


def _described_term(term: Term, first_variable: int) -> dict[str, Any]:
    return {
        "kind": native.TERM_TABLE,
        "arity": len(term.variables),
        "is_shared": term.shared and not term.weighted,
        "may_overflow": term.may_overflow,
        "first_variable": first_variable,
        "is_weighted": term.weighted,
        "stencil_loops": term.stencil_loops,
        "varies": term.varies,
    }
