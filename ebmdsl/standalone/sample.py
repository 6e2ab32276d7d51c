"""The C that describes a sample to a standalone library: its sizes, inputs and variables, its features and its factors.

`library/description.h` has the records.
"""

from collections.abc import Sequence

import numpy as np

from ebmdsl.backends import ops
from ebmdsl.compiler.ir import functions
from ebmdsl.compiler.ir.array_function import ArrayFunction
from ebmdsl.compiler.semantics.graph import FeatureSet, Graph, Term
from ebmdsl.data.features.named import NamedFeatures
from ebmdsl.data.features.templates import TemplateFeatures
from ebmdsl.data.native import slots_for_level
from ebmdsl.data.text import MARKS
from ebmdsl.program.schema import Field
from ebmdsl.standalone.c_text import braced, c_array, c_definition, c_string
from ebmdsl.standalone.functions import write_function
from ebmdsl.standalone.interface import Interface
from ebmdsl.standalone.program import NotServedError, Program

_HOLDS = {"real": "REALS", "int": "INTEGERS", "index": "INDICES", "text": "TEXT", "features": "FEATURES"}


def describe_sample(program: Program, interface: Interface, graph: Graph) -> None:
    """Adds the tables of the sizes, the inputs and the variables, and the functions for features and factors."""
    schema, inputs = program.schema, program.schema.with_role("input")
    program.constants |= {
        "SIZE_COUNT": len(program.sizes),
        "FIELD_COUNT": len(schema.fields),
        "SOURCE_COUNT": len(inputs),
        "VARIABLE_COUNT": len(program.unknowns),
        "MOST_AXES": max([1, *(len(field.shape) for field in schema.fields)]),
    }
    program.add(
        c_array(
            "Size SIZES[]", (braced([c_string(f"the size {s}"), interface.offset("input", s)]) for s in program.sizes)
        ),
        c_array("Source SOURCES[]", (_source(program, interface, field) for field in inputs)),
        c_array("Unknown UNKNOWNS[]", (_unknown(program, interface, field) for field in program.unknowns)),
    )
    extraction = [_features(program, features, number) for number, features in enumerate(graph.features, 1)]
    program.add(c_definition("static void extract_features(Call *call)", extraction))
    _factors(program, graph.terms)


def _source(program: Program, interface: Interface, field: Field) -> str:
    parts: dict[str, object] = {"name": c_string(str(field)), "field": program.field_number(field.name)}
    parts |= {"holds": f"HOLDS_{_HOLDS.get(field.kind, 'INDICES')}", "offset": interface.offset("input", field.name)}
    parts["shape"] = program.shape(field)
    if field.kind == "features":
        features = program.engine.vocabulary.features[field.name]
        assert isinstance(features, NamedFeatures)
        parts["keys"] = program.weights.keys(features.names)
    elif program.label_names(field) is not None:
        parts["holds"], (parts["keys"], parts["unseen"]) = "HOLDS_LABELS", program.label_keys(str(field.values))
    elif field.kind in ("label", "index"):
        parts["bound"] = program.extent(program.value_count(field))
    return braced(f".{name} = {value}" for name, value in parts.items())


def _unknown(program: Program, interface: Interface, field: Field) -> str:
    is_spans = field.kind == "label" and program.schema.domain(field.values).tags_of
    form = "IS_SEQUENCE" if field.is_sequence else "IS_SPANS" if is_spans else "IS_ARRAY"
    offsets = [
        interface.offset("answer", field.name),
        interface.offset("answer", field.name, is_length=True) if field.is_sequence else 0,
        0 if field.is_sequence else interface.offset("probabilities", field.name),
    ]
    lengths = program.shape(field), program.extent(program.value_count(field))
    return braced([c_string(str(field)), form, int(field.role == "output"), *offsets, *lengths])


def _features(program: Program, statement: FeatureSet, number: int) -> str:
    """Adds the functions for a `features` statement, and returns the C statement that fills them in."""
    function, name = functions.templates(statement), f"features_{number}"
    parts = list(dict.fromkeys(function.fixed))
    distinct = ArrayFunction(function.builder, parts, function.checks)
    write_function(program, f"parts_of_{name}", "The text of each distinct part of the templates.", distinct)
    known, weights, slot = program.engine.vocabulary.features[statement.name], program.weights, program.new_kept()
    assert isinstance(known, TemplateFeatures)
    levels = [level for trie in known.tries for level in trie]

    def constant(wish: str, values: Sequence[int]) -> str:
        program.add(c_array(f"i64 {(array := f'{name}_{wish}'.upper())}[]", values))
        return array

    table = {
        "templates": len(known.tries),
        "levels": len(levels),
        "part_counts": constant("part_counts", [count for _, count in known.signatures]),
        "key_starts": constant("key_starts", (1 + ops.starts(np.array(list(map(len, levels))))).tolist()),
        "keys": weights.pointer(np.concatenate([np.zeros(1, np.int64), *levels]), "AS_INT64"),
        "slot_starts": constant("slot_starts", ops.starts(np.array(list(map(slots_for_level, levels)))).tolist()),
    }
    described = braced(f".{field} = {value}" for field, value in table.items())
    program.when_loading(f"model->kept[{slot}] = index_templates(call, (TemplateTable){described});")
    arguments = [
        f"call->features + {program.field_number(statement.name)}",
        f"call->model->kept[{slot}]",
        f"(Keys){weights.keys(known.atoms, first=len(MARKS))}",
        f"{name}, {len(parts)}",
        constant("part_of", list(map(parts.index, function.fixed))),
    ]
    return (
        f"Array {name}[{len(parts)}] = {{{{NULL, 0}}}};\nif (!call->status) parts_of_{name}(call, {name});\n"
        f"if (!call->status) apply_templates(call, {', '.join(arguments)});"
    )


def _factors(program: Program, terms: Sequence[Term]) -> None:
    for term in terms:
        if term.totals or not term.has_fixed_scope:
            raise NotServedError(f"{term.rule} reads a sum over many variables")
    function, values = functions.tables(terms, scans=False)
    records = []
    for term, (table,) in zip(terms, values, strict=True):
        variables = braced(program.variable_number(read.data.name) for read in term.scope)
        name = c_string(f"{term.rule} ({term.rule.span})")
        records.append(braced([name, len(term.scope), int(table.ragged_axis is None), variables]))
    program.constants |= {"TERM_COUNT": len(terms), "MOST_ARITY": max([1, *(len(term.scope) for term in terms)])}
    program.add(c_array("Term TERMS[]", records))
    write_function(program, "factor_tables", "Each term's instances, and then its table of energies.", function)
