"""The built-in functions.

Each takes `Argument`s, which are checked expressions with their spans. A `Value` is an array, a `Generator` a
comprehension, and a `MixOver` an energy over a set, as in `E over all`, of which a reduction makes a *query*.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics import hints, linalg
from ebmdsl.compiler.semantics.arrays import align, concatenate, elementwise, matched, matrix_product, reduced
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.graph import Loop, loops_over
from ebmdsl.compiler.semantics.values import (
    Argument,
    DomainName,
    Function,
    Generator,
    Meaning,
    MixOver,
    Net,
    Value,
    label_name,
)
from ebmdsl.data.text import TEXT_FUNCTIONS
from ebmdsl.errors import Span, fault
from ebmdsl.program.program import ENERGY

BUILT_IN: dict[str, Meaning] = {"inf": Value(ex.INF)}


def bind_arguments(
    name: str,
    formals: Sequence[str],
    optional: Sequence[str],
    positional: Sequence[Argument],
    keywords: Mapping[str, Argument],
    span: Span,
) -> dict[str, Argument]:
    """Each given argument by its formal name, as Python binds them. Raises `ModelError` if they do not fit."""
    signature = f"{name}({', '.join(formals)})"
    if len(positional) > len(formals):
        raise fault(f"too many arguments for {signature}", positional[len(formals)].span)
    bound = dict(zip(formals, positional, strict=False))
    for key, argument in keywords.items():
        if key not in formals:
            raise fault(f"{signature} has no argument '{key}'", argument.span, hints.for_argument(key, formals))
        if key in bound:
            raise fault(f"the argument '{key}' is given twice", argument.span)
    for formal in formals:
        if formal not in bound and formal not in keywords and formal not in optional:
            hint = f"in a net, write it without brackets: dense(10) >> {name}" if len(formals) == 1 else None
            raise fault(f"{signature} needs its argument '{formal}'", span, hint)
    return bound | dict(keywords)


def define(name: str, formals: Sequence[str], body: Callable[..., Meaning], optional: Sequence[str] = ()) -> None:
    """Add a built-in function. `body` gets the call's span, and each argument in order, or None for one left out."""

    def call(positional: Sequence[Argument], keywords: Mapping[str, Argument], span: Span) -> Meaning:
        bound = bind_arguments(name, formals, optional, positional, keywords, span)
        return body(span, *(bound.get(formal) for formal in formals))

    BUILT_IN[name] = Function(call, signature=f"{name}({', '.join(formals)})")


def _define_variadic(name: str, body: Callable[[Span, Sequence[Argument]], Meaning]) -> None:
    def call(positional: Sequence[Argument], keywords: Mapping[str, Argument], span: Span) -> Meaning:
        if keywords or not positional:
            raise fault(f"{name} takes one or more arguments, without names", span)
        return body(span, positional)

    BUILT_IN[name] = Function(call, signature=f"{name}(a, b, ...)")


def _negative(x: Expr) -> Expr:
    return ex.apply(Op.NEGATIVE, x)


def _pointwise(op: Op, span: Span, x: Argument) -> Value:
    return elementwise(functools.partial(ex.apply, op), [x.number], span, typed=op == Op.ABS)


def _relu(span: Span, x: Argument) -> Value:
    op = (Op.RELU,) if x.number.body.kind == "real" else (Op.MAXIMUM, ex.ZERO)
    return elementwise(functools.partial(ex.apply, *op), [x.number], span)


def _norm(transform: Callable[[Expr], Expr], span: Span, x: Argument) -> Value:
    """The sum of `transform` over the elements. For a net, these are its weights, without the biases."""
    if not isinstance(x.meaning, Net):
        return _reduce(Op.SUM, x, transform)
    parts = [_reduce(Op.SUM, Argument(weight, span), transform).body for weight in x.meaning.weights(x.span)]
    return Value(ex.total(parts))


def _to_integer(span: Span, x: Argument) -> Value:
    return elementwise(lambda v: ex.cast(v, "int"), [x.number], span)


def _generator(x: Argument) -> Generator:
    """An array as a comprehension over all its elements."""
    if isinstance(x.meaning, Generator):
        return Generator(x.meaning.steps, Argument(x.meaning.element, x.span).number)
    axes, (body,) = align([x.number], x.span)
    return Generator(loops_over(axes), Value(body))


def _reduce(op: Op, x: Argument, transform: Callable[[Expr], Expr] = lambda body: body) -> Value:
    """SUM, MIN or LOGSUMEXP of `transform` of each item of an array or a comprehension."""
    generator = _generator(x)
    body = transform(generator.element.body)
    if op == Op.MIN and not all(
        isinstance(s, Loop) and s.extent.op == Op.CONST and s.extent.data for s in generator.steps
    ):
        body = ex.cast(body, "real")  # it may be empty, and then it is inf
    for step in reversed(generator.steps):
        if isinstance(step, Loop):
            body = ex.reduce(op, step.index, body, step.extent)
        else:
            body = ex.choose(step, body, {Op.SUM: ex.ZERO, Op.MIN: ex.INF, Op.LOGSUMEXP: _negative(ex.INF)}[op])
    return Value(body, generator.element.axes)


def _mean(span: Span, x: Argument, beta: Argument | None) -> Value:
    if isinstance(x.meaning, MixOver) and x.meaning.query.over in ("flips", "noisy"):
        raise fault(f"a mean is over all, truth, wrong or samples( ), and not over {x.meaning.query.over}", x.span)
    if isinstance(x.meaning, MixOver) and x.meaning.query.over != "samples":
        return _expectation(x.meaning, beta)
    if beta:
        raise fault("a mean takes a beta only over all, truth or wrong", beta.span)
    if isinstance(x.meaning, MixOver):
        return _query(x.meaning, 1.0)
    total, count = _reduce(Op.SUM, x), _reduce(Op.SUM, x, lambda _: ex.ONE)
    return Value(ex.apply(Op.DIVIDE, total.body, count.body), total.axes)


def _expectation(x: MixOver, beta: Argument | None) -> Value:
    """A mean under the energy's Gibbs distribution. It is linear, so each summand is a query of its own."""
    sharpness = float(beta.constant) if beta else 1.0
    if beta and not 1e-30 <= sharpness <= 1e30:
        raise fault(f"the beta of a mean must be positive, from 1e-30 to 1e30; it is {sharpness:g}", beta.span)
    total = ex.cast(ex.ZERO, "real")
    for name, multiple in x.mix.multiples.items():
        if multiple:
            query = ex.node(Op.QUERY, "real", data=dataclasses.replace(x.query, beta=sharpness, mean_of=name))
            total = ex.apply(Op.ADD, total, ex.apply(Op.MULTIPLY, ex.const(float(multiple)), query))
    return Value(total)


def _query(x: MixOver, beta: float) -> Value:
    summands = tuple((name, float(multiple)) for name, multiple in x.mix.multiples.items() if multiple)
    return Value(ex.node(Op.QUERY, "real", data=dataclasses.replace(x.query, beta=beta, summands=summands)))


def _reduced_over(x: MixOver, beta: float, span: Span) -> Value:
    if x.query.over == "samples":
        raise fault("only a mean can be over samples( )", span)
    if x.query.over == "noisy":
        raise fault("only score_error can be over noisy( )", span)
    return _query(x, beta)


def _score_error(span: Span, x: Argument) -> Value:
    if not isinstance(x.meaning, MixOver) or x.meaning.query.over != "noisy":
        raise x.wrong("the energy over noisy labels", "as in score_error(E over noisy(0.1))")
    if [name for name, multiple in x.meaning.mix.multiples.items() if multiple] != [ENERGY]:
        raise fault("score_error takes the energy E or a multiple of it, and no cost", x.span)
    return _query(x.meaning, 1.0)


def _extreme(op: Op, span: Span, arguments: Sequence[Argument]) -> Value:
    """`min` or `max`: elementwise for several arguments, and a reduction for one."""
    if len(arguments) > 1:
        pairwise = functools.partial(ex.apply, op)
        numbers = [argument.number for argument in arguments]
        return elementwise(lambda *items: functools.reduce(pairwise, items), numbers, span, typed=True)
    (x,) = arguments
    if op == Op.MINIMUM:
        return _reduced_over(x.meaning, math.inf, x.span) if isinstance(x.meaning, MixOver) else _reduce(Op.MIN, x)
    negated = _reduce(Op.MIN, x, _negative)
    return Value(_negative(negated.body), negated.axes)


def _softmin(span: Span, x: Argument, beta: Argument | None) -> Value:
    sharpness = beta.scalar if beta else ex.ONE
    if beta and sharpness.op == Op.CONST and not (1e-30 <= sharpness.data <= 1e30 or sharpness is ex.INF):
        raise fault(f"beta must be positive, from 1e-30 to 1e30, or inf; it is {sharpness.data}", beta.span)
    if isinstance(x.meaning, MixOver):
        return _reduced_over(x.meaning, float(beta.constant) if beta else 1.0, x.span)
    if sharpness is ex.INF:
        return _reduce(Op.MIN, x)
    total = _reduce(Op.LOGSUMEXP, x, lambda body: _negative(ex.apply(Op.MULTIPLY, sharpness, body)))
    return Value(ex.apply(Op.DIVIDE, _negative(total.body), sharpness), total.axes)


def _dot(span: Span, a: Argument, b: Argument) -> Value:
    if len(a.number.axes) != len(b.number.axes):
        return matrix_product(a, b, span)
    axes = [matched(*pair, span) for pair in zip(a.number.axes, b.number.axes, strict=True)]
    places = [ex.index(axis) for axis in axes]
    return Value(reduced(Op.SUM, ex.apply(Op.MULTIPLY, a.number.at(places), b.number.at(places)), axes))


def _concat(span: Span, arguments: Sequence[Argument]) -> Value:
    if arguments[0].value.body.kind != "text":
        return concatenate(arguments, span)
    join = functools.partial(ex.text, "join")
    return elementwise(lambda *items: functools.reduce(join, items), [a.text for a in arguments], span)


def _name(span: Span, label: Argument) -> Value:
    value = label.value
    if value.domain:
        return Value(label_name(value.body, value.domain), value.axes)
    if value.body.kind == "real":
        raise label.wrong("a label, text or a whole number", "compare it with a threshold, or round it with int( )")
    return Value(value.body if value.body.kind == "text" else ex.text("digits", ex.cast(value.body, "int")), value.axes)


def as_text(argument: Argument) -> Value:
    """A label, an integer or text, as text."""
    return _name(argument.span, argument)


def _text_function(name: str, span: Span, *arguments: Argument) -> Value:
    kinds = TEXT_FUNCTIONS[name].takes
    values = [a.text if kind == "text" else Value(a.integer) for a, kind in zip(arguments, kinds, strict=True)]
    return elementwise(functools.partial(ex.text, name), values, span)


def _length(span: Span, x: Argument) -> Value:
    if isinstance(x.meaning, DomainName):
        return Value(x.meaning.axis.extent)
    return Value(x.value.axes[0].extent) if x.value.axes else _text_function("len", span, x)


for _op in (Op.ABS, Op.EXP, Op.LOG, Op.SQRT, Op.TANH, Op.SIN, Op.COS, Op.SIGMOID, Op.SOFTPLUS):
    define(_op.value, ["x"], functools.partial(_pointwise, _op))
for _function_name, _function in TEXT_FUNCTIONS.items():
    _formals = ["text", *("n" if kind == "int" else "part" for kind in _function.takes[1:])]
    define(_function_name, _formals, functools.partial(_text_function, _function_name))
define("len", ["x"], _length)
define("relu", ["x"], _relu)
define("int", ["x"], _to_integer)
define("name", ["label"], _name)
define("dot", ["a", "b"], _dot)
define("transpose", ["x"], linalg.transpose)
define("solve", ["a", "b"], linalg.solve)
define("logdet", ["a"], linalg.logdet)
define("sum", ["x"], lambda span, x: _reduce(Op.SUM, x))
define("mean", ["x", "beta"], _mean, ["beta"])
define("sqnorm", ["x"], functools.partial(_norm, lambda v: ex.apply(Op.POWER, v, ex.const(2))))
define("l1norm", ["x"], functools.partial(_norm, lambda v: ex.apply(Op.ABS, v)))
define("logsumexp", ["x"], lambda span, x: _reduce(Op.LOGSUMEXP, x))
define("score_error", ["x"], _score_error)
define("softmin", ["x", "beta"], _softmin, optional=["beta"])
_define_variadic("min", functools.partial(_extreme, Op.MINIMUM))
_define_variadic("max", functools.partial(_extreme, Op.MAXIMUM))
_define_variadic("concat", _concat)
