"""An expression multiplied out, as far as it is linear in the parameters."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import unchecked
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.graph import Loop

# A longer sum stays whole: sums of shared sums double in length.
_MOST_MONOMIALS = 1024
# A `let` of one of these is written out. Any other, such as a net's activation, is a factor of its own.
_WRITTEN_OUT = (
    *("add", "subtract", "negative", "multiply", "divide", "sum", "min", "if", "element", "read"),
    *("power", "abs", "exp"),
)
_MINUS_ONE = ex.const(-1.0)


@dataclass(frozen=True)
class Monomial:
    """The product of `factors`, added up over the `summed` loops. A boolean factor is a guard."""

    factors: tuple[Expr, ...]
    summed: tuple[Loop, ...] = ()
    minimised: tuple[Loop, ...] = ()  # a minimum moves with whatever is added to all its operands

    def times(self, *factors: Expr) -> "Monomial":
        return Monomial((*self.factors, *factors), self.summed, self.minimised)

    def replacing(self, factor: Expr, terms: Sequence["Monomial"]) -> list["Monomial"]:
        """Multiplied out, with the sum of `terms` in place of the factor."""
        if factor not in self.factors:
            return [self]
        rest = [own for own in self.factors if own is not factor]
        return [Monomial((*t.factors, *rest), self.summed + t.summed, self.minimised + t.minimised) for t in terms]


def is_parameter(expr: Expr) -> bool:
    return expr.op == "read" and expr.data.role == "param"


def is_let(expr: Expr) -> bool:
    return expr.op == "read" and expr.data.role == "let"


class Expander:
    """Calling it gives the monomials of an expression. It remembers them, since expressions share parts."""

    def __init__(self) -> None:
        self._found: dict[Expr, list[Monomial]] = {}

    def __call__(self, expr: Expr) -> list[Monomial]:
        if expr not in self._found:
            found = self._expand(expr)
            self._found[expr] = found if len(found) <= _MOST_MONOMIALS else [Monomial((expr,))]
        return self._found[expr]

    def _times(self, expr: Expr, *factors: Expr) -> list[Monomial]:
        return [own.times(*factors) for own in self(expr)]

    def _expand(self, expr: Expr) -> list[Monomial]:
        op, args = expr.op, expr.args
        if ex.is_const(expr, 0):
            return []
        if not expr.depends_on("param"):
            return [Monomial(tuple(_factors(expr)))]
        if op in ("add", "subtract"):
            return self(args[0]) + (self(args[1]) if op == "add" else self._times(args[1], _MINUS_ONE))
        if op in ("multiply", "divide", "negative"):
            factors = _factors(expr)
            learned = [factor for factor in factors if factor.depends_on("param")]
            if (branches := _by_branch(factors)) is not None:
                return self(branches)
            if len(learned) > 1:
                return [Monomial(tuple(factors))]
            return self._times(learned[0], *(factor for factor in factors if factor is not learned[0]))
        if op == "if" and not args[0].depends_on("param"):
            return self._times(args[1], args[0]) + self._times(args[2], ex.apply("logical_not", args[0]))
        if op == "sum" and args[0] is ex.ONE:  # an array may be read at such an index, or at 0
            return self(ex.substitute(args[1], {expr.data: ex.ZERO}))
        if op == "sum":
            return [Monomial(m.factors, (Loop(expr.data, args[0]), *m.summed), m.minimised) for m in self(args[1])]
        if op == "min":
            return [Monomial(m.factors, m.summed, (Loop(expr.data, args[0]), *m.minimised)) for m in self(args[1])]
        if op == "element":
            return self(_element(args[0], args[1:]))
        if is_let(expr) and expr.data.content.op in _WRITTEN_OUT:
            return self(unchecked(ex.let_body(expr)))
        return [Monomial((expr,))]


def written_out(expr: Expr) -> Expr:
    """What a read of a `let` stands for; anything else stays."""
    return written_out(unchecked(ex.let_body(expr))) if is_let(expr) else expr


def _by_branch(factors: list[Expr]) -> Expr | None:
    """A weight times a choice between data and other values, as `concat` makes, with the choice outermost."""
    unknown = [factor for factor in factors if factor.depends_on("param", "continuous") and not is_parameter(factor)]
    if len(unknown) != 1 or not any(map(is_parameter, factors)):
        return None
    choice = written_out(unknown[0])
    if choice.op != "if" or not choice.args[0].is_fixed:
        return None
    rest = [factor for factor in factors if factor is not unknown[0]]
    then, otherwise = (ex.ZERO if ex.is_const(own, 0) else ex.product([own, *rest]) for own in choice.args[1:])
    return ex.choose(choice.args[0], then, otherwise)


def _factors(expr: Expr) -> list[Expr]:
    found = []
    for factor in ex.factors(expr):
        if factor.op == "negative":
            found += [_MINUS_ONE, *_factors(factor.args[0])]
        elif factor.op == "divide":
            found += _factors(factor.args[0])
            found += [ex.apply("power", own, _MINUS_ONE) for own in _factors(factor.args[1])]
        elif factor.op == "real":
            found += _factors(factor.args[0])
        else:
            found.append(factor)
    return found


def _element(array: Expr, places: tuple[Expr, ...]) -> Expr:
    """One element as a scalar expression. The first entry of a pool's window stands for the pool."""
    if array.op == "array":
        values = {}
        for place in places:
            values[array.data], array = place, array.args[1]
        return ex.substitute(array, values)
    window, (*position, channel) = array.data, places
    add = functools.partial(ex.apply, "add")
    corner = [
        add(ex.apply("multiply", place, ex.const(stride)), ex.const(-before))
        for place, stride, before in zip(position, window.stride, window.before, strict=True)
    ]
    if array.op == "pool":
        return _element(array.args[0], (*corner, channel))
    image, weights = array.args
    height, width, depth = image.args[0], image.args[1].args[0], image.args[1].args[1].args[0]
    summed = [*(Index("tap", ex.const(size)) for size in window.size), Index("channel", depth)]
    *taps, source = map(ex.index, summed)
    row, column = map(add, corner, taps)
    entry = _element(image, (row, column, source))
    if any(window.before) or any(size == 2 for size in window.size):  # it may have padding
        inside = [ex.apply("less_equal", ex.ZERO, row), ex.apply("less", row, height)]
        inside += [ex.apply("less_equal", ex.ZERO, column), ex.apply("less", column, width)]
        entry = ex.choose(ex.all_of(inside), entry, ex.const(0.0))
    body = ex.apply("multiply", entry, _element(weights, (channel, *taps, source)))
    for axis in summed:
        body = ex.reduce("sum", axis, body)
    return body
