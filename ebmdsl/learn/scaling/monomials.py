"""Multiplies an expression out into a sum of products, as far as it is linear in the parameters.

For example, `2 * (sum(w[i] * x[i] for i in 3) + b) - tanh(v)` has three monomials:

    w[i] * x[i] * 2, summed over i
    b * 2
    tanh(v) * -1

What is nonlinear in the parameters, such as `tanh(v)`, stays one factor, and `forms.py` expands its operands in turn. A
part with no parameters is split into factors, but its sums stay whole. The condition of an `if` becomes a boolean
factor of each branch. A convolution becomes a sum over its taps.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import unchecked
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import Loop

# A longer sum is left as one factor, since expanding shared subexpressions can take exponential time.
_MAX_MONOMIALS = 1024
# A `let` with one of these at its root is inlined. Any other, such as a net's activation, stays one factor.
_INLINED_OPS = (
    *(Op.ADD, Op.SUBTRACT, Op.NEGATIVE, Op.MULTIPLY, Op.DIVIDE, Op.SUM, Op.MIN, Op.IF, Op.ELEMENT, Op.READ),
    *(Op.POWER, Op.ABS, Op.EXP),
)
_MINUS_ONE = ex.const(-1.0)


@dataclass(frozen=True)
class Monomial:
    """The product of `factors`, added up over the `summed` loops. A boolean factor is a guard: 0 where it is false."""

    factors: tuple[Expr, ...]
    summed: tuple[Loop, ...] = ()
    # The loops of enclosing minima. They can be looked through, since min(a + c, b + c) is min(a, b) + c.
    minimised: tuple[Loop, ...] = ()

    def times(self, *factors: Expr) -> "Monomial":
        """The monomial with these further factors."""
        return Monomial((*self.factors, *factors), self.summed, self.minimised)

    def replacing(self, factor: Expr, terms: Sequence["Monomial"]) -> list["Monomial"]:
        """The monomials that result from putting the sum of `terms` in place of one factor."""
        if factor not in self.factors:
            return [self]
        rest = [other for other in self.factors if other is not factor]
        return [Monomial((*t.factors, *rest), self.summed + t.summed, self.minimised + t.minimised) for t in terms]


def is_parameter(expr: Expr) -> bool:
    """Whether the expression reads an entry of a parameter, as `W[y, i]` does."""
    return expr.op == Op.READ and expr.data.role == "param"


def is_let(expr: Expr) -> bool:
    """Whether the expression reads a value that a `let` defines."""
    return expr.op == Op.READ and expr.data.role == "let"


class Expander:
    """Calling it gives the monomials of an expression. It caches them, since expressions share parts."""

    def __init__(self) -> None:
        self._cache: dict[Expr, list[Monomial]] = {}

    def __call__(self, expr: Expr) -> list[Monomial]:
        if expr not in self._cache:
            found = self._expand(expr)
            self._cache[expr] = found if len(found) <= _MAX_MONOMIALS else [Monomial((expr,))]
        return self._cache[expr]

    def _times(self, expr: Expr, *factors: Expr) -> list[Monomial]:
        return [monomial.times(*factors) for monomial in self(expr)]

    def _expand(self, expr: Expr) -> list[Monomial]:
        op, args = expr.op, expr.args
        if ex.is_const(expr, 0):
            return []
        if not expr.depends_on("param"):
            return [Monomial(tuple(_factors(expr)))]
        if op in (Op.ADD, Op.SUBTRACT):
            return self(args[0]) + (self(args[1]) if op == Op.ADD else self._times(args[1], _MINUS_ONE))
        if op in (Op.MULTIPLY, Op.DIVIDE, Op.NEGATIVE):
            factors = _factors(expr)
            learned = [factor for factor in factors if factor.depends_on("param")]
            if (branches := _hoist_choice(factors)) is not None:
                return self(branches)
            if len(learned) > 1:
                return [Monomial(tuple(factors))]
            return self._times(learned[0], *(factor for factor in factors if factor is not learned[0]))
        if op == Op.IF and not args[0].depends_on("param"):
            return self._times(args[1], args[0]) + self._times(args[2], ex.apply(Op.LOGICAL_NOT, args[0]))
        if op == Op.SUM and args[0] is ex.ONE:  # a single term, whose index is 0 however it is written
            return self(ex.substitute(args[1], {expr.data: ex.ZERO}))
        if op == Op.SUM:
            return [Monomial(m.factors, (Loop(expr.data, args[0]), *m.summed), m.minimised) for m in self(args[1])]
        if op == Op.MIN:
            return [Monomial(m.factors, m.summed, (Loop(expr.data, args[0]), *m.minimised)) for m in self(args[1])]
        if op == Op.ELEMENT and args[0].op != Op.INVERSE:
            return self(_element(args[0], args[1:]))
        if is_let(expr) and expr.data.content.op in _INLINED_OPS:
            return self(unchecked(ex.let_body(expr)))
        return [Monomial((expr,))]


def inline_lets(expr: Expr) -> Expr:
    """The definition of the `let` that the expression reads, repeatedly; any other expression stays as it is."""
    return inline_lets(unchecked(ex.let_body(expr))) if is_let(expr) else expr


def _hoist_choice(factors: list[Expr]) -> Expr | None:
    """Rewrites `w * (a if c else b)`, which `concat` produces, as `w * a if c else w * b`; None for other products."""
    unknown = [factor for factor in factors if factor.depends_on("param", "continuous") and not is_parameter(factor)]
    if len(unknown) != 1 or not any(map(is_parameter, factors)):
        return None
    choice = inline_lets(unknown[0])
    if choice.op != Op.IF or not choice.args[0].is_fixed:
        return None
    rest = [factor for factor in factors if factor is not unknown[0]]
    then, otherwise = (ex.ZERO if ex.is_const(branch, 0) else ex.product([branch, *rest]) for branch in choice.args[1:])
    return ex.choose(choice.args[0], then, otherwise)


def _factors(expr: Expr) -> list[Expr]:
    """The factors of a product, with a negation as the factor -1 and each divisor as a power of -1."""
    found = []
    for factor in ex.factors(expr):
        if factor.op == Op.NEGATIVE:
            found += [_MINUS_ONE, *_factors(factor.args[0])]
        elif factor.op == Op.DIVIDE:
            found += _factors(factor.args[0])
            found += [ex.apply(Op.POWER, divisor, _MINUS_ONE) for divisor in _factors(factor.args[1])]
        elif factor.op == Op.TO_REAL:
            found += _factors(factor.args[0])
        else:
            found.append(factor)
    return found


def _element(array: Expr, subscripts: tuple[Expr, ...]) -> Expr:
    """One element of an array, convolution or pool, as a scalar expression. A pool gives its window's first entry."""
    if array.op == Op.ARRAY:
        values = {}
        for subscript in subscripts:
            values[array.data], array = subscript, array.args[1]
        return ex.substitute(array, values)
    window, (*position, channel) = array.data, subscripts
    add = functools.partial(ex.apply, Op.ADD)
    corner = [
        add(ex.apply(Op.MULTIPLY, subscript, ex.const(stride)), ex.const(-before))
        for subscript, stride, before in zip(position, window.stride, window.before, strict=True)
    ]
    if array.op == Op.POOL:
        return _element(array.args[0], (*corner, channel))
    image, weights = array.args
    height, width, depth = image.args[0], image.args[1].args[0], image.args[1].args[1].args[0]
    summed = [*(Index("tap", ex.const(size)) for size in window.size), Index("channel", depth)]
    *taps, source = map(ex.index, summed)
    row, column = map(add, corner, taps)
    entry = _element(image, (row, column, source))
    if any(window.before) or any(size == 2 for size in window.size):  # it may have padding
        inside = [ex.apply(Op.LESS_EQUAL, ex.ZERO, row), ex.apply(Op.LESS, row, height)]
        inside += [ex.apply(Op.LESS_EQUAL, ex.ZERO, column), ex.apply(Op.LESS, column, width)]
        entry = ex.choose(ex.all_of(inside), entry, ex.const(0.0))
    body = ex.apply(Op.MULTIPLY, entry, _element(weights, (channel, *taps, source)))
    for axis in summed:
        body = ex.reduce(Op.SUM, axis, body)
    return body
