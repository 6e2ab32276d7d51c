"""The generated part of a standalone library as it is being written, and the model's data in the forms it reads."""

import dataclasses
import functools
import unicodedata
from collections.abc import Sequence

import numpy as np

from ebmdsl.backends.arrays import to_host
from ebmdsl.backends.interface import Array
from ebmdsl.data.limits import require_parameter
from ebmdsl.data.lookups import TableSource
from ebmdsl.program.schema import Extent, Field, SizeFormula
from ebmdsl.runtime.engine import Engine
from ebmdsl.standalone.c_text import braced, c_definition
from ebmdsl.standalone.weights import Held, Weights

_HELD_AS: dict[str, Held] = {"i64": "AS_INT64", "float": "AS_FLOAT", "double": "AS_DOUBLE"}


class NotServedError(Exception):
    """The model has no standalone form. The message completes "because"."""


class Program:
    """Collects C definitions in order, the `constants` that the library's headers need, and the `weights`."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.schema = engine, engine.program.schema
        batch = engine.on_host().batch(engine.read([]), engine.vocabulary)
        self.batch = dataclasses.replace(batch.in_float64(), is_fused=False)  # computes the constants
        self.weights = Weights(self.batch.pool)
        self.unknowns = self.schema.with_role("output", "latent")
        own_lengths = {field.shape[0] for field in self.unknowns if field.is_sequence}
        self.sizes = [size for size in self.schema.sizes if size not in own_lengths]
        self.constants: dict[str, object] = {"KEPT_COUNT": 0}
        self.text_operations: set[str] = set()  # those that the definitions call
        self._definitions: list[str] = []
        self._loading: list[str] = []
        self._kept_count = 0
        self.label_keys = functools.cache(self._find_label_keys)
        self._table_keys = functools.cache(lambda source: self.weights.keys(engine.lookups[source].keys))

    def add(self, *definitions: str) -> None:
        """Appends some C."""
        self._definitions += definitions

    def when_loading(self, statement: str) -> None:
        """Has the loader run a statement, which may use `call` and `model`, unless there has been an error."""
        self._loading.append(f"if (!call->status) {statement}")

    def new_kept(self) -> int:
        """A free place among the arrays that the loader computes."""
        self.constants["KEPT_COUNT"] = self._kept_count = self._kept_count + 1
        return self._kept_count - 1

    def finish(self) -> str:
        """All the definitions. Nothing may be added afterwards."""
        self.add(
            c_definition("static void prepare_model(Call *call, Model *model)", self._loading), self.weights.finish()
        )
        self.constants |= self.weights.constants
        return "\n\n".join(self._definitions)

    # Declarations.

    def field_number(self, name: str) -> int:
        """The place of an input or of some features among the model's fields."""
        return [field.name for field in self.schema.fields].index(name)

    def variable_number(self, name: str) -> int:
        """The place of an output or a latent among the `unknowns`."""
        return [field.name for field in self.unknowns].index(name)

    def extent(self, extent: Extent) -> str:
        """The initialiser of an `Extent`, for a number or a formula in a size."""
        if isinstance(extent, int):
            return braced([0, 0, extent])
        formula = SizeFormula.of(extent)
        return braced([self.sizes.index(formula.size), formula.scale, formula.offset])

    def shape(self, field: Field) -> str:
        """The initialiser of a field's `Shape`. A sequence has no axes."""
        axes = () if field.is_sequence else field.shape
        return braced([len(axes), braced(map(self.extent, axes or (0,)))])

    def value_count(self, field: Field) -> Extent:
        """How many values a label or an index has."""
        assert field.values is not None
        return len(self.engine.vocabulary.labels(field.values)) if field.kind == "label" else field.values

    def label_names(self, field: Field) -> list[str] | None:
        """The text of a field's labels; None if its values are not labels, or are the numbers from 0."""
        labels = self.engine.vocabulary.labels(field.values) if field.kind == "label" else range(0)
        return None if isinstance(labels, range) else list(map(str, labels))

    def spare(self, domain: str) -> int:
        """The place of the labels that the domain lacks, or -1 if there is none."""
        return len(self.engine.vocabulary.labels(domain)) if self.schema.domain(domain).has_spare else -1

    def _find_label_keys(self, domain: str) -> tuple[str, int]:
        """The `Keys` from a domain's labels, as `LabelIndex` lets them be spelled, to their places; and the `spare`."""
        labels, places = self.engine.vocabulary.labels(domain), dict[str, int]()
        for place, label in enumerate(labels):
            if isinstance(label, str):
                places |= dict.fromkeys((unicodedata.normalize(form, label) for form in ("NFC", "NFD")), place)
            else:
                places |= dict.fromkeys([str(label), f"{label:+}"], place)
        places |= {label: place for place, label in enumerate(labels) if isinstance(label, str)}
        return self.weights.keys([*places], [*places.values()]), self.spare(domain)

    # Parameters and tables.

    def dense(self, name: str) -> Array:
        """A parameter with all its entries."""
        pattern, values = self.engine.params.stored(name)
        require_parameter(name, pattern.shape, np.dtype(np.float64))
        return pattern.dense(values)

    def matrix(self, name: str, axis: int) -> str:
        """The `Matrix` of arrays.h for a parameter, whose `axis` runs over features."""
        (pattern, values), pointer = self.engine.params.stored(name), self.weights.pointer
        matrix = pattern.matrix(axis)
        held: Held = "AS_FLOAT" if self.engine.dtype == np.float32 else "AS_DOUBLE"
        if pattern.keys is None:
            return f"(Matrix){braced([matrix.columns, 'NULL', 'NULL', pointer(np.moveaxis(values, axis, 0), held)])}"
        firsts, entries, columns, _ = matrix.entries_by_feature()
        arrays = pointer(firsts, "AS_INT32", True), pointer(columns, "AS_INT32"), pointer(values[entries], held)
        return f"(Matrix){braced([matrix.columns, *arrays])}"

    def looked_up(self, source: TableSource, args: Sequence[str]) -> str:
        """The C for a text's value in a look-up table. `args` are the text, and the places within its value."""
        table, weights = self.engine.lookups[source], self.weights
        assert table.values is not None
        values = weights.pool.numbers(table.values) if table.holds_text else to_host(table.values)
        missing = weights.pool.numbers([""]) if table.holds_text else np.zeros((1, *values.shape[1:]), values.dtype)
        values = np.concatenate([values, missing])
        row = f"key_or(call->model, (Keys){self._table_keys(source)}, {args[0]}, {table.unknown_row % len(values)})"
        is_real, places = values.dtype.kind == "f", zip(args[1:], values.shape[1:], strict=True)
        c_type = "i64" if not is_real else "float" if _fits_float(values) else "double"
        for place, length in places:  # a guard may skip the check of a place
            row = f"({row}) * {length} + int_maximum(int_minimum({place}, {length - 1}), 0)"
        entry = f"((const {c_type} *){weights.pointer(values, _HELD_AS[c_type])})[{row}]"
        return entry if values.size else "0"


def _fits_float(values: Array) -> bool:
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(np.float32), values)
