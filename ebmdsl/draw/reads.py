"""Which fields and parameters an expression reads, and their indices as source text.

A *field* is an input, a set of features, an output or a latent. A `let` is a named array expression of the model.
`names` gives the text to write for each loop index.
"""

from collections.abc import Iterator, Mapping, Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.draw.marks import Weight
from ebmdsl.program.schema import Schema

# Each operator's symbol and precedence.
_SYMBOLS = {
    Op.ADD: ("+", 1),
    Op.SUBTRACT: ("-", 1),
    Op.MULTIPLY: ("*", 2),
    Op.FLOOR_DIVIDE: ("//", 2),
    Op.MOD: ("%", 2),
}
# The roles of the arrays whose reads count as reads of a field.
_OF_FIELDS = ("input", "features", "presence", "output", "latent", "continuous")


def parts_through_lets(expr: Expr) -> Iterator[Expr]:
    """An expression and its distinct subexpressions, with the body of each `let` inlined where it is read."""
    seen, waiting = set(), [expr]
    while waiting:
        if (part := waiting.pop()) not in seen:
            seen.add(part)
            yield part
            is_let = part.op == Op.READ and part.data.role == "let"
            waiting += [ex.let_body(part)] if is_let else reversed(part.args)


def is_field(part: Expr) -> bool:
    """Whether an expression reads an input, features, an output or a latent."""
    return part.op in (Op.READ, Op.VARIABLE) and part.data.role in _OF_FIELDS


def fields_read(exprs: Sequence[Expr]) -> list[Expr]:
    """The distinct reads of fields in the expressions, in order."""
    return list(dict.fromkeys(part for expr in exprs for part in parts_through_lets(expr) if is_field(part)))


def weights_read(exprs: Sequence[Expr], schema: Schema) -> list[Weight]:
    """The parameters that the expressions read, in the order declared. A net stands for all its parameters."""
    parts = (part for expr in exprs for part in ex.parts(expr, into_lets=True))
    names = {part.data.name for part in parts if part.op == Op.READ and part.data.role == "param"}
    used = (parameter for parameter in schema.parameters if parameter.name in names)
    return list(
        dict.fromkeys(("net", parameter.net) if parameter.net else ("parameter", parameter.name) for parameter in used)
    )


def subscript(indices: Sequence[Expr], names: Mapping[Index, str]) -> str:
    """The indices as text, with a colon for each that depends on an index outside `names`."""
    return ", ".join(written(index, names) if index.free <= names.keys() else ":" for index in indices)


def written(expr: Expr, names: Mapping[Index, str], outer_precedence: int = 0) -> str:
    """An index expression as text, in brackets if its operator binds less tightly than `outer_precedence`."""
    if expr.op in (Op.WITHIN, Op.ENSURE, Op.TO_INT, Op.LABEL_VALUE):
        return written(expr.args[0], names, outer_precedence)
    if expr.op in _SYMBOLS:
        symbol, precedence = _SYMBOLS[expr.op]
        text = (
            written(expr.args[0], names, precedence)
            + symbol
            + written(expr.args[1], names, precedence + (expr.op != Op.ADD))
        )
        return f"({text})" if precedence < outer_precedence else text
    if expr.op in (Op.READ, Op.VARIABLE):
        inner = ", ".join(written(arg, names) for arg in expr.args)
        return str(expr.data.name) + (f"[{inner}]" if inner else "")
    if expr.op == Op.INDEX:
        return names.get(expr.data, str(expr.data.name))
    return str(expr.data) if expr.op in (Op.SIZE, Op.CONST, Op.EXTENT, Op.LABEL_COUNT) else "…"


def length_of(axis: Index, names: Mapping[Index, str]) -> str:
    """The name of an axis's domain, or else its extent as text."""
    return axis.type.name if axis.type and axis.extent.op not in _SYMBOLS else written(axis.extent, names)
