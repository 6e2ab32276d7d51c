"""What each declaring statement means.

A *meaning* is what a name stands for while the model is checked. A *field* is the runtime's record of an array that
each sample has. An `auto` domain takes its values from the training data.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from ebmdsl.backends.interface import Array
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics import hints
from ebmdsl.compiler.semantics.affine import linear
from ebmdsl.compiler.semantics.arrays import constant_value
from ebmdsl.compiler.semantics.evaluate import Scope, evaluate, evaluate_all, members_of
from ebmdsl.compiler.semantics.expr import Expr, Index, IndexType, Stored
from ebmdsl.compiler.semantics.functions import as_text, bind_arguments
from ebmdsl.compiler.semantics.graph import FeatureSet
from ebmdsl.compiler.semantics.limits import require_axes
from ebmdsl.compiler.semantics.marks import with_marks
from ebmdsl.compiler.semantics.nets import MOST_PARAMETERS
from ebmdsl.compiler.semantics.sharing import stored
from ebmdsl.compiler.semantics.tables import text_table
from ebmdsl.compiler.semantics.values import (
    Argument,
    DomainName,
    Group,
    Meaning,
    TextTable,
    Value,
    axis_of,
    label_count,
)
from ebmdsl.compiler.syntax import tree
from ebmdsl.data.lookups import Constant, LookupTable
from ebmdsl.errors import Span, UsageError, did_you_mean, fault
from ebmdsl.program.schema import Domain, Extent, Field, Parameter, SizeFormula

MOST_LABELS = 1 << 24
_STARTS = {"normal": ["deviation"], "uniform": ["low", "high"], "glorot": []}  # random starts, with their arguments
# How an error names each thing that an expression can depend on.
_READS = {
    "variable": "an output or latent",
    "continuous": "an output or latent",
    "truth": "'truth'",
    "query": "a query",
    "param": "a parameter",
    "input": "an input",
    "size": "a size",
    "vocabulary": "labels",
}


def forbid_reading(expr: Expr, uses: Sequence[str], who: str, span: Span, hint: str | None = None) -> None:
    """Raise `ModelError` if the expression depends on any of `uses`. `who` names it in the message."""
    for use in uses:
        if expr.depends_on(use, "continuous" if use == "variable" else use):
            raise fault(f"{who} cannot read {_READS[use]}", span, hint)


def numbers_as_lines(table: Array) -> tuple[str, ...]:
    """Undoes the reading of a text file as numbers. A row ends in a space, which keeps its numbers apart."""
    if table.ndim == 1:
        return tuple(map(str, table.tolist()))
    rows = table.tolist()
    return tuple("".join(f"{int(c) if isinstance(c, float) and c.is_integer() else c} " for c in row) for row in rows)


RAGGED = "the rows of numbers given for it differ in length"


def is_ragged(given: Constant) -> bool:
    """Whether a given constant is lines of numbers that differ in length, and so was read as text."""
    if isinstance(given, LookupTable) or given.dtype.kind != "U" or given.ndim != 1:
        return False
    rows = [line.split() for line in given.tolist()]
    return len(set(map(len, rows))) > 1 and all(re.fullmatch(r"[-+.\deE]+", cell) for row in rows for cell in row)


def size(node: tree.Size) -> Value:
    """The meaning of a `size` statement."""
    type = IndexType("size", node.name.text)
    return Value(ex.node(Op.SIZE, "int", data=node.name.text), type=type, is_bound=True, names=type)


def constant(node: tree.Const, scope: Scope, given: Constant | None) -> Value | TextTable:
    """The meaning of a `const` statement. A `given` value replaces the written one."""
    name = node.name.text
    if node.value is None and given is None:
        hint = f"give it with --set {name}=VALUE or --set {name}=@FILE, or in Python with consts={{...}}"
        raise fault(f"the constant '{name}' has no value", node.name.span, hint)
    if node.type is not None:
        return text_table(node, scope, given)
    if isinstance(given, LookupTable):
        raise UsageError(f"the constant '{name}' is given a dict, so declare it as in 'const {name}[text] : real'")
    written = None if node.value is None else evaluate(node.value, scope)
    if given is not None:
        is_text = bool(written and written.value.body.kind == "text")
        role = "const"
        if is_text and written and len(written.value.axes) == 1 and given.dtype.kind != "U" and given.ndim in (1, 2):
            # The program must hold these texts itself, since the model keeps the constant as numbers.
            given, role = np.array(numbers_as_lines(np.asarray(given)), str), "literal"
        if written and is_text != (given.dtype.kind == "U"):
            problem = f"{RAGGED}, so it is text" if is_ragged(given) else f"cannot be {given.tolist()!r:.200}"
            raise UsageError(f"the constant '{name}' is {written.value.describe()}, and {problem}")
        value = constant_value(given, role, name)
    else:
        assert written is not None
        forbid_reading(written.value.body, list(_READS), "a constant", written.span, "use 'let' instead")
        value = written.value if written.value.axes else Value(ex.const(written.constant))
    is_integer = not value.axes and value.body.kind == "int"
    return dataclasses.replace(value, names=IndexType("const", name) if is_integer else None)


def domain(node: tree.Domain, scope: Scope, serves_input: bool) -> DomainName:
    """The meaning of a `domain` statement. An `auto` one that `serves_input` has a spare value for new labels."""
    name, written = node.name.text, node.values
    if isinstance(written, tree.Name) and written.text == "auto" and "auto" not in scope:
        declared = Domain(name, None, has_spare=serves_input)
    elif isinstance(written, tree.Collection):
        declared = Domain(name, _listed_labels(written, scope))
    else:
        count = evaluate(written, scope)
        if count.value.body.op != Op.CONST or count.value.body.kind != "int" or not 0 < count.constant <= MOST_LABELS:
            hint = "for a number of values that differs by sample, use a size as the variable's type"
            raise fault(f"a domain is a whole number from 1 to {MOST_LABELS}, {{values}} or auto", written.span, hint)
        declared = Domain(name, range(count.constant))
    extent = ex.node(Op.EXTENT, "int", data=name) if declared.values is None else label_count(declared)
    return DomainName(Index(name.lower(), extent, IndexType("domain", name, declared)))


def _listed_labels(written: tree.Collection, scope: Scope) -> Sequence[Any]:
    values: list[Any] = []
    for item in written.items:
        value = item.text if isinstance(item, tree.Name) else evaluate(item, scope).constant
        if value in values or (isinstance(value, float) and not math.isfinite(value)):
            raise fault(f"{value!r} is listed twice" if value in values else "a label must be finite", item.span)
        values.append(int(value) if isinstance(value, bool) else value)
    if not values:
        raise fault("a domain needs at least one value", written.span)
    is_range = values == list(range(len(values))) and all(isinstance(value, int) for value in values)
    return range(len(values)) if is_range else tuple(values)


def extent_of(axis: Index) -> Extent:
    """The axis's length as a schema states it: a number or a name."""
    extent: Extent = str(formula) if (formula := size_formula(axis.extent)) else axis.extent.data
    return extent


def size_formula(length: Expr) -> SizeFormula | None:
    """The length as a multiple of one size plus a constant; None if it is no such thing."""
    form = linear(length)
    offset = form.pop(ex.ONE, 0)
    if [atom.op for atom in form] != [Op.SIZE]:
        return None
    ((size, scale),) = form.items()
    return SizeFormula(size.data, scale, offset) if scale > 0 and max(scale, abs(offset)) <= MOST_LABELS else None


def _axes(nodes: Sequence[tree.Node], scope: Scope, allowed: Sequence[Op], problem: str) -> tuple[Index, ...]:
    """The axes in a declaration's brackets. Raises `problem` unless each length is constant or an `allowed` one."""
    axes = []
    for argument in evaluate_all(nodes, scope):
        axes.append(axis_of(argument))
        require_axes(len(axes), argument.span)
        if (Op.SIZE if size_formula(axes[-1].extent) else axes[-1].extent.op) not in (Op.CONST, *allowed):
            raise fault(problem, argument.span)
    return tuple(axes)


def sample_axes(nodes: Sequence[tree.Node], scope: Scope) -> tuple[Index, ...]:
    """The axes of a variable, each a constant, or a multiple of a size plus a constant."""
    problem = "this axis must be a size, a whole number or a domain with known values; or of the form 2 * T + 1"
    return _axes(nodes, scope, [Op.SIZE], problem)


def variable(node: tree.Variable, scope: Scope) -> tuple[Value, Field]:
    """The meaning and the field of an `input`, `output` or `latent` statement."""
    name, written = node.name.text, node.type
    role: Any = node.role
    axes = sample_axes(node.axes, scope)
    limits = None
    if isinstance(written, tree.Binary) and written.operator == "in":
        limits = written.right
        written = written.left
    base = written.array if isinstance(written, tree.Subscript) else written
    word: Any = base.text if isinstance(base, tree.Name) else None
    if limits and (role == "input" or word != "real"):
        raise fault("only a real output or latent has bounds", limits.span)
    if word in ("real", "int") or (word in ("text", "features") and not _names_type(base, scope)):
        if role != "input" and word != "real":
            raise fault(f"only an input can be '{word}'", written.span, "give it a domain, a whole number or a size")
        axes += sample_axes(written.indices, scope) if isinstance(written, tree.Subscript) else ()
        field = Field(name, role, word, tuple(map(extent_of, axes)))
        if role != "input":
            field = dataclasses.replace(field, bounds=_bounds(limits, scope)) if limits else field
            return Value.of(Stored("continuous", name, axes, "real")), field
        return (features_value(name, axes) if word == "features" else Value.of(Stored(role, name, axes, word))), field
    if word and word not in scope:
        types = [known for known in scope if isinstance(scope.declaration(known), tree.Domain | tree.Size | tree.Const)]
        raise fault(f"unknown name '{word}'", base.span, hints.for_type(word, types))
    if isinstance(written, tree.Subscript):
        raise fault("only 'real' and 'int' take axes", written.span, f"put the axes after the name: {name}[...]")
    if isinstance(written, tree.Collection):
        raise fault("a list of values is no type", written.span, f"declare it first: domain D = {written.span.text}")
    values = axis_of(evaluate(written, scope))
    shape = tuple(map(extent_of, axes))
    if values.type and values.type.domain:
        bound = values.extent if role == "input" else label_count(values.type.domain)
        default = evaluate(node.default, scope).constant if node.default and not values.type.domain.values else None
        field = Field(name, role, "label", shape, values.type.name, auto_default=default)
    elif size_formula(values.extent) or (values.extent.op == Op.CONST and 0 < values.extent.data <= MOST_LABELS):
        bound, field = values.extent, Field(name, role, "index", shape, extent_of(values))
    else:
        raise fault(f"the type must be a domain, a size, or a whole number from 1 to {MOST_LABELS}", written.span)
    return Value.of(Stored(role, name, axes, "int", bound), values.type), field


def _bounds(written: tree.Node, scope: Scope) -> tuple[float, float]:
    pair = evaluate(written, scope).constant_array
    if pair.shape != (2,) or not pair[0] < pair[1]:
        raise fault("bounds are two numbers, the lower one first", written.span, "as in [-1, 1] or [0, inf]")
    return float(pair[0]), float(pair[1])


def _names_type(name: tree.Node, scope: Scope) -> bool:
    """Whether the user has declared a domain or a size of this name, which then hides the built-in type."""
    assert isinstance(name, tree.Name)
    return isinstance(scope.declaration(name.text), tree.Domain | tree.Size)


def features_value(name: str, axes: tuple[Index, ...]) -> Value:
    """A sparse array of features, with these axes and then one over its vocabulary."""
    type = IndexType("features", name)
    vocabulary = Index(name, ex.node(Op.EXTENT, "int", data=name), type)
    return dataclasses.replace(Value.of(Stored("features", name, (*axes, vocabulary), "real")), names=type)


def parameter(node: tree.Param, scope: Scope) -> tuple[Value, Parameter]:
    """The meaning and the record of a `param` statement."""
    problem = "a parameter is the same for all samples: its axes are domains, features or whole numbers"
    axes = _axes(node.axes, scope, [Op.EXTENT], problem)
    shape = tuple(map(extent_of, axes))
    if node.sparse and not axes:
        raise fault("a sparse parameter needs axes", node.name.span)
    if math.prod(extent for extent in shape if isinstance(extent, int)) > MOST_PARAMETERS:
        raise fault(f"this parameter has more than {MOST_PARAMETERS} entries", node.span)
    declared = Parameter(node.name.text, shape, sparse=node.sparse)
    if node.start:
        start, arguments = _start(node.start, shape, scope)
        declared = dataclasses.replace(declared, start=start, arguments=arguments)
    return Value.of(Stored("param", node.name.text, axes, "real", content=node.sparse)), declared


def _start(node: tree.Node, shape: tuple[Extent, ...], scope: Scope) -> tuple[Any, tuple[Any, ...]]:
    """The name and the arguments of the distribution of a parameter's first values."""
    name = node.function.text if isinstance(node, tree.Call) and isinstance(node.function, tree.Name) else None
    if isinstance(node, tree.Call) and name is not None and name not in scope:
        if name not in _STARTS:
            hint = did_you_mean(name, _STARTS) or "start from normal(s), uniform(a, b), glorot() or a constant"
            raise fault(f"unknown name '{name}'", node.function.span, hint)
        keywords = {
            a.name.text: evaluate(a.value, scope) for a in node.arguments if isinstance(a, tree.Keyword) and a.value
        }
        positional = evaluate_all([a for a in node.arguments if not isinstance(a, tree.Keyword)], scope)
        bound = bind_arguments(name, _STARTS[name], [], positional, keywords, node.span)
        numbers = [float(Argument(bound[key].number, bound[key].span).constant) for key in _STARTS[name]]
        low, high = [0.0, 0.0, *numbers][-2:]
        if not (low <= high and math.isfinite(high - low)):
            raise fault("these numbers must be finite, and give a spread of 0 or more", node.span)
        return name, tuple(numbers)
    value = evaluate(node, scope).constant_array
    if np.isnan(value).any() or (value.ndim and value.shape != shape[len(shape) - value.ndim :]):
        raise fault(f"this is not a number, or an array that fits the shape {list(shape)}", node.span)
    return "constant", (value.tolist(),)


def named_value(node: tree.Let, scope: Scope) -> Meaning:
    """The meaning of a `let` statement."""
    inner, loops = scope.with_loops(node.loops)
    written = evaluate(node.body, inner)
    if not loops and not isinstance(written.meaning, Value):
        return written.meaning
    return stored(node.name.text, written.value.reshaped(written.value.body, (*loops, *written.value.axes)))


def feature_set(node: tree.Features, scope: Scope) -> tuple[Value, FeatureSet, Field]:
    """The meaning, the templates and the field of a `features` statement."""
    inner, loops = scope.with_loops(node.loops)
    sample_axes([loop.over for loop in node.loops], scope)
    if not isinstance(node.entries, tree.Collection) or not node.entries.items:
        raise fault("features are listed in braces", node.entries.span, "as in {word[t], (word[t-1], word[t])}")
    entries = []
    for source, entry in members_of(node.entries, inner):
        parts = entry.meaning.items if isinstance(entry.meaning, Group) and entry.meaning.items else (entry,)
        entries.append((source, tuple(with_marks(_template_part(part), loops) for part in parts)))
    if not entries:
        raise fault("these braces give no template", node.entries.span)
    name = node.name.text
    field = Field(name, "features", "features", tuple(map(extent_of, loops)))
    return features_value(name, loops), FeatureSet(name, node.span, loops, tuple(entries)), field


def _template_part(part: Argument) -> Expr:
    """One part of a feature template, as an expression of text."""
    if part.value.axes:
        raise part.wrong("a single value", "index it")
    body = ex.const(str(part.constant)) if part.value.body.op == Op.CONST else as_text(part).body
    forbid_reading(body, ["variable", "truth", "param", "query"], "a feature", part.span)
    if any(p.op == Op.READ and p.data.role == "features" for p in ex.parts(body, into_lets=True)):
        raise fault("a feature cannot read other features", part.span)
    return body
