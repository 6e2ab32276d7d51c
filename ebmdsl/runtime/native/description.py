"""Describing a model and a loss to the driver, as the structs of model.h, which also defines the terms.

A *source* is the record of the energy's tables or of a cost's. A *function* is the generated C for one of those, for
the solver's `measure` or `form`, or for a loss's formula. A *product* is one of sparse features and a parameter, whose
`Pattern` says which entries exist.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.c_calls import Library, Packed, Struct
from ebmdsl.backends.interface import Array, padded_width
from ebmdsl.data.vocabulary import Vocabulary
from ebmdsl.inference.layout import known_widths
from ebmdsl.inference.plan import NativeSolver, Plan
from ebmdsl.program.native import CFunction, c_form
from ebmdsl.program.program import ENERGY, Loss, Program, Query, Tables
from ebmdsl.program.schema import Extent, Field
from ebmdsl.runtime.native import native
from ebmdsl.runtime.native.native import NO_SLOT, OVER
from ebmdsl.runtime.sparse import Pattern

# A group of samples has about this many bytes in its widest table. Smaller ones would leave more SIMD lanes idle.
_GROUP_BYTES = 1 << 18
_PATTERN_SLOTS = 5  # of each product
_Rows = Sequence[tuple[Any, ...]]  # the fields of some structs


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
        terms, term_variables, term_lags = list[tuple[int, ...]](), list[int](), list[int]()
        functions, first_product, first_layer = [], 0, 0
        first_prepared = first_shared + sum(len(function.shared_kinds) for function in self.functions)
        for number, function in enumerate(self.functions):
            its_terms = with_terms[number].terms if number in with_terms else ()
            extras = self._extra_tables() if number == 0 else []
            counts = len(its_terms) + len(extras), function.fixed_count
            prepared = first_prepared, len(function.prepared_kinds)
            functions.append(
                (*addresses[number], len(terms), *counts, first_shared, first_product, *prepared, first_layer)
            )
            first_layer += len(function.layers)
            first_shared += len(function.shared_kinds)
            first_product += len(function.products)
            first_prepared += 2 * len(function.prepared_kinds)
            for term in its_terms:
                arity, is_shared = len(term.variables), term.shared and not term.weighted
                terms.append(
                    (
                        native.TERM_TABLE,
                        arity,
                        is_shared,
                        term.may_overflow,
                        len(term_variables),
                        term.weighted,
                        term.stencil_loops,
                        term.varies,
                    )
                )
                term_variables += map(order.index, term.variables)
                term_lags += term.lags or reversed(range(arity))
            terms += extras
        asked = self._loss.queries if self._loss else (Query("all", math.inf),)
        problems = list(dict.fromkeys(query.summands for query in asked))
        parts = [(n, [*sources].index(name), scale) for n, summands in enumerate(problems) for name, scale in summands]
        queries = [(problems.index(query.summands), OVER[query.over], query.beta, query.sharpness) for query in asked]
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
            fields=_structs(native.FIELD, fields),
            variables=_structs(native.VARIABLE, variables),
            parameters=_structs(native.PARAMETER, self._parameters()),
            products=_structs(native.PRODUCT, self._products(dtype)),
            terms=_structs(native.TERM, terms),
            functions=_structs(native.FUNCTION, functions),
            parts=_structs(native.PART, parts),
            queries=_structs(native.QUERY, queries),
        )

    def _extra_tables(self) -> list[tuple[int, ...]]:
        """A `Term` for each of the energy's."""
        rounded = [(native.EXTRA_TABLE, 0, 0, may_overflow, 0, 0, 0, 0) for may_overflow in self._extra_may_overflow]
        return rounded + [(native.UNROUNDED_EXTRA_TABLE, 0, 0, 0, 0, 0, 0, 0)] * (self._extra_count - len(rounded))

    def _shape(self, shape: Sequence[Extent]) -> tuple[int, int]:
        """Adds a shape to the list of extents. Returns where it starts, and its rank."""
        self._extents += [~self.sizes.index(extent) if isinstance(extent, str) else extent for extent in shape]
        return len(self._extents) - len(shape), len(shape)

    def _fields(self, dtype: np.dtype[Any]) -> tuple[_Rows, int]:
        """A `Field` for each, and the first slot of the data's table after theirs."""
        rows, slot = [], len(self.sizes)
        for field in self._program.schema.fields:
            is_variable, width = field in self._program.schema.discrete, math.prod(field.inner)
            row_bytes = {"features": 0, "real": dtype.itemsize * width}.get(field.kind, 8 * (is_variable or width))
            gradient = 1 + len(self.products) + self.inputs.index(field) if field in self.inputs else NO_SLOT
            shape = self._shape(field.shape if is_variable else field.outer)
            rows.append(
                (
                    slot if field in self.columns else NO_SLOT,
                    row_bytes,
                    *shape,
                    width * (field.kind == "real"),
                    gradient,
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
            rows.append((schema.fields.index(field), width, *self._shape(field.shape), along))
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
            rows.append((start, size, max(run_length, 1), math.prod(pattern.shape), key_slot))
            start += size
        return rows

    def _products(self, dtype: np.dtype[Any]) -> _Rows:
        schema, rows = self._program.schema, []
        for number, (features, name, axis) in enumerate(self.products):
            matrix = self._patterns[name].matrix(axis)
            place = schema.fields.index(schema.field(features)), [*self._patterns].index(name)
            stride = padded_width(matrix.columns, dtype)
            step = matrix.entries_by_feature()[3]
            rows.append((*place, matrix.columns, step, stride, matrix.wide_count, _PATTERN_SLOTS * number))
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


def _structs(declaration: Struct, rows: _Rows) -> Array:
    return np.array(rows, declaration.dtype())
