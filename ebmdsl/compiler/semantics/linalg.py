"""The built-in functions on matrices: `transpose`, `solve` and `logdet`.

A `Value` is an array, held as the expression for one element. `solve` is a product with an element of INVERSE. So it is
linear in its right-hand side, as the search for quadratic energies needs, and all rows of the data share one inverse.
"""

import math

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import difference
from ebmdsl.compiler.semantics.arrays import matrix_product
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.values import Argument, Value
from ebmdsl.errors import Span

_HINT = "if it is a parameter, start it at the identity, or write it as L @ transpose(L) plus a positive diagonal"


def transpose(span: Span, x: Argument) -> Value:
    """The array with its last two axes swapped."""
    value = x.value
    if len(value.axes) < 2:
        raise x.wrong("a matrix", "a vector needs no transpose: dot(a, b) is the inner product" if value.axes else None)
    *stack, rows, columns = value.axes
    return value.reshaped(value.body, (*stack, columns, rows))


def solve(span: Span, a: Argument, b: Argument) -> Value:
    """The vector or matrix x for which `a @ x` is `b`."""
    if len(a.number.axes) > 2:
        raise a.wrong("one square matrix", "index it to pick one")
    inverse = ex.node(Op.INVERSE, "real", _square_array(a))
    columns, rows = (axis.fresh() for axis in a.number.axes)
    corner = ex.node(Op.ELEMENT, "real", inverse, ex.ZERO, ex.ZERO)  # NaN, like all entries, if there is no inverse
    entry = ex.ensure(
        ex.node(Op.ELEMENT, "real", inverse, ex.index(rows), ex.index(columns)),
        ex.choose(ex.apply(Op.LESS, ex.ZERO, rows.extent), ex.apply(Op.EQUAL, corner, corner), ex.TRUE),
        str(span),
        f"the matrix in solve( ) is singular, or has an entry that is not finite; {_HINT}",
    )
    return matrix_product(Argument(Value(entry, (rows, columns)), a.span), b, span)


def logdet(span: Span, a: Argument) -> Value:
    """The logarithm of the determinant of the last two axes."""
    result = ex.node(Op.LOGDET, "real", _square_array(a))
    problems = {
        f"is singular; {_HINT}": ex.apply(Op.NOT_EQUAL, result, ex.const(-math.inf)),
        "has a negative determinant, or an entry that is not finite": ex.apply(Op.EQUAL, result, result),
    }
    for problem, holds in problems.items():
        result = ex.ensure(result, holds, str(span), f"the matrix in logdet( ) {problem}")
    return Value(result, a.number.axes[:-2])


def _square_array(argument: Argument) -> Expr:
    """The last two axes as an ARRAY. Where their length varies, lowering pads them, and the identity fills that."""
    value = argument.number
    if len(value.axes) < 2 or difference(value.axes[-2].extent, value.axes[-1].extent) != 0:
        raise argument.wrong("a square matrix")
    if any(axis.type and axis.type.kind == "features" for axis in value.axes[-2:]):
        raise argument.wrong("a dense matrix")
    row, column = (axis.fresh() for axis in value.axes[-2:])
    i, j, length = ex.index(row), ex.index(column), row.extent
    body = ex.cast(value.at([*map(ex.index, value.axes[:-2]), i, j]), "real")
    if length.free or not length.uses <= {"vocabulary"}:
        is_inside = ex.all_of([ex.apply(Op.LESS, i, length), ex.apply(Op.LESS, j, length)])
        body = ex.choose(is_inside, body, ex.apply(Op.EQUAL, i, j))
    return ex.reduce(Op.ARRAY, row, ex.reduce(Op.ARRAY, column, body, length), length)
