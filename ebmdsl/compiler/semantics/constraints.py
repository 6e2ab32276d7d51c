"""Outputs whose elements constrain each other: `tree`, `projective_tree` and `matching[M]`.

Each is an array of indices or labels, and its field says which combinations of them exist.
"""

import dataclasses

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import declarations
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.evaluate import Scope, evaluate
from ebmdsl.compiler.semantics.expr import Index, Stored
from ebmdsl.compiler.semantics.functions import bind_arguments
from ebmdsl.compiler.semantics.values import Value
from ebmdsl.compiler.syntax import tree
from ebmdsl.errors import fault
from ebmdsl.program.schema import CONSTRAINTS, Constraint, Field

_MAY_GIVE_A_TYPE = tree.Domain | tree.Size | tree.Const | tree.Let | tree.Function


def constraint_of(node: tree.Variable, scope: Scope) -> Constraint | None:
    """The constraint that a variable's type names, if any. A declaration of that name hides it."""
    written = node.type
    base = written.function if isinstance(written, tree.Call) else getattr(written, "array", written)
    word = base.text if isinstance(base, tree.Name) else None
    is_hidden = isinstance(scope.declaration(word or ""), _MAY_GIVE_A_TYPE)
    return next((known for known in CONSTRAINTS if known == word and not is_hidden), None)


def constrained_output(node: tree.Variable, constraint: Constraint, scope: Scope) -> tuple[Value, Field]:
    """The output's meaning and field."""
    name, written = node.name.text, node.type
    if node.role != "output":
        hint = "declare it as an output and give no labels" if node.role == "latent" else "declare it as 'int'"
        raise fault(f"only an output can be a {constraint}", written.span, hint)
    if len(node.axes) != 1:
        raise fault(f"a {constraint} has one axis", node.name.span, f"as in: output {name}[T] : {written.span.text}")
    if constraint == "matching":
        if not isinstance(written, tree.Subscript) or len(written.indices) != 1:
            raise fault("a matching needs its number of values", written.span, f"as in: output {name}[N] : matching[M]")
        value, field = declarations.variable(dataclasses.replace(node, type=written.indices[0]), scope)
        if field.kind == "real":
            raise fault("a matching's values are a size, a domain or a whole number", written.indices[0].span)
        return value, dataclasses.replace(field, constraint=constraint)
    if isinstance(written, tree.Subscript):
        raise fault(f"a {constraint} takes no [ ]", written.span, "each head is a word, from 1, or the root, 0")
    (words,) = declarations.sample_axes(node.axes, scope)
    heads = Index("head", ex.apply(Op.ADD, words.extent, ex.ONE))
    shape, values = (declarations.extent_of(words),), declarations.extent_of(heads)
    is_multiroot = isinstance(written, tree.Call) and _is_multiroot(written, constraint, scope)
    field = Field(name, "output", "index", shape, values, constraint=constraint, is_multiroot=is_multiroot)
    type = words.type if words.type and words.type.kind == "size" else None
    return Value.of(Stored("output", name, (words,), "int", heads.extent), type), field


def _is_multiroot(written: tree.Call, constraint: str, scope: Scope) -> bool:
    """The value of the type's one option."""
    if any(not isinstance(argument, tree.Keyword) for argument in written.arguments):
        raise fault(f"the option of a {constraint} has a name", written.span, f"as in {constraint}(multiroot = 1)")
    named = (argument for argument in written.arguments if isinstance(argument, tree.Keyword))
    keywords = {argument.name.text: evaluate(argument.value, scope) for argument in named if argument.value}
    given = bind_arguments(constraint, ["multiroot"], ["multiroot"], [], keywords, written.span).get("multiroot")
    if given and given.constant not in (0, 1):
        raise fault("multiroot is 0 or 1", given.span)
    return bool(given and given.constant)
