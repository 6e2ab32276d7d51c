"""The declarations of C's functions and structs against the C itself, and the checks on each call."""

import ctypes
import functools
import re
import struct
import subprocess

import numpy as np
import pytest

from ebmdsl.backends import c_compiler, interrupts
from ebmdsl.backends.build import build
from ebmdsl.backends.c_calls import DOUBLE, INT64, REAL, Function, In, Int64s, Library, Out, Scalar, Struct
from ebmdsl.inference.continuous.kernels import native as continuous
from ebmdsl.inference.dense.kernels import native as dense
from ebmdsl.inference.graph.kernels import native as graph
from tests.support.c_sources import modules, sources

FLOAT32 = np.dtype(np.float32)
PROTOTYPE = re.compile(r"^(\w+) (ebm_\w+)\(([^)]*)\) \{", re.MULTILINE)


@functools.cache
def declared():
    values = (value for module in modules("ebmdsl/**/native.py") for value in vars(module).values())
    return {value.name: value for value in values if isinstance(value, Function)}


def element_types(pointer):
    if pointer.c_type or isinstance(pointer.element, Struct):
        return [pointer.c_type or pointer.element.name]
    if pointer.element is REAL:
        return ["real"]
    name = np.dtype(pointer.element).name
    return {"bool": ["int8_t", "uint8_t"], "float64": ["double"]}.get(name, [f"{name}_t"])


def c_name(declaration):
    """A struct with no name of its own is declared as `Outer.field`."""
    outer, _, field = declaration.name.partition(".")
    return f"__typeof__((({outer} *)0)->{field})" if field else outer


def has_type(actual, kind, is_parameter):
    if isinstance(kind, Scalar):
        allowed = [kind.c_type]
    elif isinstance(kind, Int64s):
        allowed = [f"int64_t[{kind.count}]"]
    elif isinstance(kind, Struct):
        allowed = [f"const {c_name(kind)} *" if is_parameter else c_name(kind)]
    else:
        pointers = ["*"] if kind.is_written else ["*", "const *"]
        allowed = [f"{element} {pointer}" for element in element_types(kind) for pointer in pointers]
    return " || ".join(f"__builtin_types_compatible_p({actual}, {each})" for each in allowed)


def struct_claims(kind):
    """For the struct that a parameter or a field is or points to, if any, and for those inside it."""
    declaration = getattr(kind, "element", kind)
    if not isinstance(declaration, Struct):
        return
    name, codes = c_name(declaration), ""
    yield f"sizeof({name}) == {declaration.layout.size}", f"size of {declaration.name}"
    for field, inner in declaration.fields.items():
        codes += inner.code
        size, value, where = struct.calcsize(inner.code), f"(({name} *)0)->{field}", f"{declaration.name}.{field}"
        yield f"offsetof({name}, {field}) == {struct.calcsize(codes) - size}", f"offset of {where}"
        yield f"sizeof({value}) == {size}", f"size of {where}"
        yield has_type(f"__typeof__({value})", inner, is_parameter=False), f"type of {where}"
        yield from struct_claims(inner)


def claims(source, functions):
    """Conditions in C, each with what it is about."""
    for result, name, listed in PROTOTYPE.findall(source):
        if name == "ebm_connect":
            yield f"sizeof(Interpreter) == {ctypes.sizeof(interrupts._table)}", "size of Interpreter"
            continue
        function, types = functions[name], [re.sub(r"\w+$", "", each.strip()) for each in listed.split(",")]
        types = [] if types == [""] else types
        yield str(int(result == ("void" if function.is_void else "int"))), f"result of {name}"
        yield f"{len(types)} == {len(function.parameters)}", f"parameters of {name}"
        for actual, (parameter, kind) in zip(types, function.parameters.items(), strict=False):
            yield has_type(actual, kind, is_parameter=True), f"type of {parameter} of {name}"
            yield from struct_claims(kind)


def complaints(source, functions):
    """What the C compiler has against the declarations."""
    assertions = dict.fromkeys(f'_Static_assert({claim}, "{about}");' for claim, about in claims(source, functions))
    command = [*c_compiler.find(), "-fsyntax-only", "-w", "-x", "c", "-"]
    result = subprocess.run(command, input="\n".join([source, *assertions]), capture_output=True, text=True)
    return result.stderr if result.returncode else None


def test_every_declaration_matches_the_c():
    defined = {name for source in sources().values() for _, name, _ in PROTOTYPE.findall(source)}
    assert defined == {*declared(), "ebm_connect"}
    assert {name: found for name, source in sources().items() if (found := complaints(source, declared()))} == {}


@pytest.mark.parametrize(
    ("driver", "structs"),
    [("dense", [dense.ROUTE]), ("graph", [graph.SETTINGS, graph.ROUTE]), ("real", [continuous.SETTINGS])],
)
def test_the_solvers_settings_and_routes_match_the_c(driver, structs):
    """The driver takes them as bytes, so a stand-in gives them types."""
    parameters = {each.name.lower(): each for each in structs}
    listed = ", ".join(f"const {each.name} *{name}" for name, each in parameters.items())
    source = sources()[f"{driver}_driver.c"] + f"void ebm_told({listed}) {{}}"
    assert complaints(source, declared() | {"ebm_told": Function("ebm_told", is_void=True, **parameters)}) is None


TOY = """#include <stddef.h>
#include <stdint.h>
typedef float real;
typedef struct { int64_t count; const real *values; const int32_t *skipped; } Row;
int ebm_sum(const Row *row, double scale, double *total) {
  for (int64_t n = 0; n < row->count; n++) *total += row->skipped && row->skipped[n] ? 0 : scale * row->values[n];
  return scale < 0;
}
"""
FIELDS = {"count": INT64, "values": In(REAL), "skipped": In(np.int32, optional=True)}
ROW = Struct("Row", **FIELDS)
SUM = Function("ebm_sum", row=ROW, scale=DOUBLE, total=Out(np.float64))


@pytest.mark.parametrize(
    ("fields", "parameters", "about"),
    [
        (dict(reversed(FIELDS.items())), {}, "offset of Row.count"),
        ({"count": INT64, "values": In(REAL)}, {}, "size of Row"),
        (FIELDS | {"skipped": In(np.int64)}, {}, "type of Row.skipped"),
        (FIELDS | {"values": Out(REAL)}, {}, "type of Row.values"),
        (FIELDS, {"scale": INT64}, "type of scale of ebm_sum"),
        (FIELDS, {"more": INT64}, "parameters of ebm_sum"),
    ],
)
def test_a_wrong_declaration_is_caught(fields, parameters, about):
    wrong = Function("ebm_sum", **(SUM.parameters | {"row": Struct("Row", **fields)} | parameters))
    assert complaints(TOY, {"ebm_sum": SUM}) is None and about in complaints(TOY, {"ebm_sum": wrong})


@pytest.fixture
def library():
    return Library(lambda: TOY, FLOAT32, build)


def read_only(array):
    array.flags.writeable = False
    return array


def test_a_call_takes_read_only_empty_and_absent_arrays(library):
    total, values = np.zeros(1), read_only(np.float32([1, 2, 4]))
    for count, skipped in [(3, None), (3, np.int32([0, 1, 0])), (0, np.int32([]))]:
        library.call(SUM, library.pack(ROW, skipped=skipped, values=values, count=count), 2, total)
    assert total == 14 + 10
    with pytest.raises(MemoryError):
        library.call(SUM, library.pack(ROW, count=0, values=values, skipped=None), -1, total)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"values": np.ones(2)}, "'values' of Row must be an array of float32, not float64"),
        ({"values": None}, "must be an array of float32, not NoneType"),
        ({"values": np.ones(4, np.float32)[::2]}, "must be C-contiguous"),
        ({"values": np.ones((2, 3), np.float32).T}, "must be C-contiguous"),
        ({"value": None}, "Row has the fields"),
    ],
)
def test_a_struct_refuses_what_c_would_misread(library, fields, message):
    with pytest.raises(TypeError, match=message):
        library.pack(ROW, **({"count": 2, "values": np.ones(2, np.float32), "skipped": None} | fields))


def test_a_call_refuses_what_c_would_misread(library):
    row = library.pack(ROW, count=1, values=np.ones(1, np.float32), skipped=None)
    wider = Library(lambda: TOY, np.dtype(np.float64), build).pack(ROW, count=1, values=np.ones(1), skipped=None)
    for arguments, message in [
        ((row, 1.0), "takes 3 values, not 2"),
        ((row, 1.0, read_only(np.zeros(1))), "'total' of ebm_sum must be writable"),
        ((wider, 1.0, np.zeros(1)), "must be a Row, packed for float32"),
    ]:
        with pytest.raises(TypeError, match=message):
            library.call(SUM, *arguments)


def test_an_array_of_structs_is_filled_by_name():
    pair = Struct("Pair", count=INT64, scale=DOUBLE)
    assert pair.array([{"scale": 0.5, "count": 3}, {"scale": 2}]).tolist() == [(3, 0.5), (0, 2.0)]
    with pytest.raises(TypeError, match="Pair has no field 'size'"):
        pair.array([{"size": 1}])
