"""Declaring a constant that is looked up by text, as in `const vector[text] : real[50]`."""

import math
from typing import Any

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics.evaluate import Scope, evaluate, evaluate_all
from ebmdsl.compiler.semantics.expr import Index, Kind, Lookup
from ebmdsl.compiler.semantics.values import Argument, TextTable, Value, axis_of
from ebmdsl.compiler.syntax import tree
from ebmdsl.data.lookups import Constant, LookupTable
from ebmdsl.errors import UsageError, fault

_FORM = "the form is: const NAME[text] : text, or : int, : real, or : real[WIDTH]"
_KINDS: dict[str, Kind] = {"text": "text", "int": "int", "real": "real"}


def text_table(node: tree.Const, scope: Scope, given: Constant | None) -> TextTable:
    """The meaning of the statement. A `given` table replaces the written one."""
    name = node.name.text
    kind, axes = _value_type(node, scope)
    if given is None:
        return TextTable(Lookup(name, _written(node, scope, kind, axes)), kind, axes, kind)
    declared = f"{kind}{[axis.extent.data for axis in axes] or ''}"
    wanted = f"the constant '{name}' maps text to {declared}"
    if not isinstance(given, LookupTable):
        raise UsageError(f"{wanted}, so give it a dict, or a file with a key and its value on each line")
    if given.value_type not in (declared, declared.replace("real", "int")):
        raise UsageError(f"{wanted}, but the given values are {given.value_type}")
    return TextTable(Lookup(name, name), kind, axes, kind if given.value_type == declared else "int")


def _value_type(node: tree.Const, scope: Scope) -> tuple[Kind, tuple[Index, ...]]:
    assert node.key is not None and node.type is not None
    if node.key.span.text != "text":
        raise fault(
            "a constant's brackets can hold only 'text'; an array takes its axes from its value", node.key.span, _FORM
        )
    if isinstance(node.type, tree.Name) and node.type.text in _KINDS:
        return _KINDS[node.type.text], ()
    if isinstance(node.type, tree.Subscript) and node.type.array.span.text == "real" and len(node.type.indices) == 1:
        axis = axis_of(evaluate(node.type.indices[0], scope))
        if axis.extent.op == Op.CONST and axis.extent.data > 0:
            return "real", (axis,)
    raise fault("a table holds text, whole numbers, real numbers or vectors of one width", node.type.span, _FORM)


def _written(
    node: tree.Const, scope: Scope, kind: Kind, axes: tuple[Index, ...]
) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The keys and the values of a table in braces."""
    assert node.value is not None
    if not isinstance(node.value, tree.Mapping):
        raise fault("a table is written as pairs in braces", node.value.span, 'as in {"cat": 1, "dog": 2}')
    entries: dict[str, Any] = {}
    for key, value in zip(evaluate_all(node.value.keys, scope), evaluate_all(node.value.values, scope), strict=True):
        if (text := Argument(key.text, key.span).constant) in entries:
            raise fault(f"{text!r} is listed twice", key.span)
        entries[text] = _entry(value, kind, axes)
    return tuple(entries), tuple(entries.values())


def _entry(value: Argument, kind: Kind, axes: tuple[Index, ...]) -> Any:
    if kind != "real":
        return Argument(value.text if kind == "text" else Value(value.integer), value.span).constant
    numbers = value.constant_array.astype(float)
    if numbers.shape != tuple(axis.extent.data for axis in axes) or not all(map(math.isfinite, numbers.flat)):
        raise value.wrong(f"{axes[0].extent.data} finite numbers" if axes else "a finite number")
    return tuple(numbers.tolist()) if axes else float(numbers)
