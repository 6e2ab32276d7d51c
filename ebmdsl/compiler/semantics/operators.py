"""The operators, on numbers, labels, text and energies.

A label is held as its *place*, which is its position in its domain. A `Mix` is the energy plus multiples of costs. With
`typed`, a result keeps its operand's index type, so that `t - 1` still indexes the axis of t.
"""

import dataclasses
import functools
import math

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.arrays import elementwise, matrix_product, reduced
from ebmdsl.compiler.semantics.expr import Expr
from ebmdsl.compiler.semantics.functions import as_text
from ebmdsl.compiler.semantics.values import (
    Argument,
    Group,
    Meaning,
    Mix,
    TextTable,
    Value,
    constant_place,
    is_symbolic,
    label_name,
)
from ebmdsl.errors import Span, fault

_ARITHMETIC = {"+": Op.ADD, "-": Op.SUBTRACT, "*": Op.MULTIPLY, "/": Op.DIVIDE, "//": Op.FLOOR_DIVIDE, "%": Op.MOD}
_BITWISE = {"&": Op.BITWISE_AND, "|": Op.BITWISE_OR, "^": Op.BITWISE_XOR, "<<": Op.LEFT_SHIFT, ">>": Op.RIGHT_SHIFT}
_COMPARISONS = {"<": Op.LESS, "<=": Op.LESS_EQUAL, "==": Op.EQUAL, "!=": Op.NOT_EQUAL}
_MIRRORED = {">": "<", ">=": "<="}


def unary(operator: str, operand: Argument, span: Span) -> Meaning:
    """The meaning of a prefix operator. Raises `ModelError` if it cannot take the operand."""
    if operator == "not":
        return elementwise(functools.partial(ex.apply, Op.LOGICAL_NOT), [truth_value(operand)], span)
    if operator == "~":
        return binary("^", Argument(Value(ex.const(-1)), span), operand, span)
    if isinstance(operand.meaning, Mix):
        return binary("*", operand, Argument(Value(ex.const(-1 if operator == "-" else 1)), span), span)
    negate = functools.partial(ex.apply, Op.NEGATIVE) if operator == "-" else lambda x: x
    return elementwise(negate, [operand.number], span, typed=True)


def truth_value(condition: Argument) -> Value:
    """The value as booleans: 0 and the empty text are false."""
    value = condition.value if condition.value.body.kind == "text" else condition.number
    return Value(ex.cast(value.body, "bool"), value.axes)


def binary(operator: str, left: Argument, right: Argument, span: Span) -> Meaning:
    """The meaning of an infix operator. Raises `ModelError` if it cannot take the operands."""
    if isinstance(left.meaning, Mix) or isinstance(right.meaning, Mix):
        return _mix(operator, left, right, span)
    if operator in ("and", "or"):
        return _logical(operator, left, right, span)
    if operator in ("in", "not in"):
        found = _membership(left, right, span)
        return found if operator == "in" else unary("not", Argument(found, span), span)
    if operator in _MIRRORED:
        return _compare(_MIRRORED[operator], right, left, span)
    if operator in _COMPARISONS:
        return _compare(operator, left, right, span)
    if operator == "@":
        return matrix_product(left, right, span)
    if operator == "+" and left.value.body.kind == "text":
        return elementwise(functools.partial(ex.text, "join"), [left.text, right.text], span)
    operands = [left.number, right.number]
    if operator in _BITWISE:
        if any(operand.body.kind == "real" for operand in operands):
            hint = "a power is written '**'" if operator == "^" else None
            raise fault(f"'{operator}' takes whole numbers", span, hint)
        return elementwise(functools.partial(ex.apply, _BITWISE[operator]), operands, span, typed=True)

    def compute(a: Expr, b: Expr) -> Expr:
        if operator in ("//", "%") and ex.common_kind(a, b) != "real":
            b = ex.ensure(b, ex.apply(Op.NOT_EQUAL, b, ex.ZERO), str(span), f"'{operator}' divides by zero")
        return ex.apply(_ARITHMETIC.get(operator, Op.POWER), a, b)

    return elementwise(compute, operands, span, typed=True)


def conditional(condition: Value, then: Argument, otherwise: Argument, span: Span) -> Value:
    """`then if test else otherwise`, element by element."""
    test, first, second = Value(condition.body, condition.axes), then.value, otherwise.value
    label = first if first.is_label else second
    places = [_as_label_of(label, branch) for branch in (then, otherwise)]
    if places[0] and places[1]:
        result = elementwise(ex.choose, [test, places[0], places[1]], span)
        return dataclasses.replace(result, type=label.type, is_label=True)
    branches = [then.text, otherwise.text] if first.body.kind == "text" else [then.number, otherwise.number]
    return elementwise(ex.choose, [test, *branches], span, typed=True)


def _as_label_of(label: Value, other: Argument) -> Value | None:
    """`other` as a place in the label's domain, if it is such a label or names one."""
    value, domain = other.value, label.domain
    if domain is None or value.domain == domain:
        return value if domain else None
    has_numbers = not all(isinstance(each, str) for each in domain.values or ())
    is_name = value.body.kind == "text" or (is_symbolic(domain) and has_numbers)
    if is_name and value.body.op == Op.CONST and domain.values is not None:
        return Value(constant_place(value.body.data, domain, other.span), value.axes)
    return None


def _logical(operator: str, left: Argument, right: Argument, span: Span) -> Value:
    """As in Python, the result is the operand that decides."""
    test = truth_value(left)
    if test.body.kind == left.value.body.kind:  # then its value is known on each side of the test
        left = Argument(Value(ex.const(operator == "or")), left.span)
    return conditional(test, *((right, left) if operator == "and" else (left, right)), span)


def _membership(item: Argument, container: Argument, span: Span) -> Value:
    if isinstance(container.meaning, Group):
        found = Value(ex.FALSE)
        for member in reversed(container.meaning.items):
            same = _compare("==", item, member, span)
            found = elementwise(lambda a, b: ex.apply(Op.BITWISE_OR, a, b), [same, found], span)
        return Value(ex.cast(found.body, "bool"), found.axes)
    if isinstance(container.meaning, TextTable):
        return _listed(as_text(item), container.meaning.lookup)
    members = container.value
    if item.value.body.kind == "text" and (lookup := _constant_set(members)):
        return _listed(item.value, lookup)
    is_given_list = members.axes and members.body.op == Op.READ and members.body.data.role == "const"
    if item.value.body.kind == "text" and is_given_list and members.body.kind != "text":
        hint = 'a constant that is declared with texts, as in const names = [""], reads a file of numbers as text'
        raise container.wrong("a list of texts", hint)
    if not members.axes:
        return elementwise(functools.partial(ex.text, "contains"), [container.text, item.text], span)
    axes = [axis.fresh() for axis in members.axes]
    element = members.reshaped(members.at([ex.index(axis) for axis in axes]), ())
    same = _compare("==", item, Argument(element, container.span), span)
    return Value(ex.cast(reduced(Op.SUM, same.body, axes), "bool"), same.axes)


def _listed(text: Value, lookup: ex.Lookup) -> Value:
    return Value(ex.node(Op.LISTED, "bool", text.body, data=lookup), text.axes)


def _constant_set(members: Value) -> ex.Lookup | None:
    """The members as a hashed set, if they are the whole of a constant list of text."""
    body = members.body
    if body.op != Op.READ or body.kind != "text" or body.data.role not in ("const", "literal"):
        return None
    if len(members.axes) != 1 or body.args != (ex.index(members.axes[0]),):
        return None
    if members.axes[0].extent is not body.data.axes[0].extent:
        return None
    name = body.data.name
    return ex.Lookup(name, name if body.data.role == "const" else (tuple(body.data.content.tolist()), None))


def _compare(operator: str, left: Argument, right: Argument, span: Span) -> Value:
    compare = functools.partial(ex.apply, _COMPARISONS[operator])
    if operator in ("==", "!="):
        for label, other in ((left.value, right), (right.value, left)):
            if (pair := _comparable_to_label(label, other)) is not None:
                return elementwise(compare, pair, span)
    if left.value.body.kind != "text":
        return elementwise(compare, [left.number, right.number], span)
    if operator == "<":
        compare = functools.partial(ex.text, "precedes")
    elif operator == "<=":
        return elementwise(
            lambda a, b: ex.apply(Op.LOGICAL_NOT, ex.text("precedes", b, a)), [left.text, right.text], span
        )
    return elementwise(compare, [left.text, right.text], span)


def _comparable_to_label(label: Value, other: Argument) -> list[Value] | None:
    """The two as places, or as text; None if they are to be compared as numbers."""
    if label.domain is None:
        return None
    if place := _as_label_of(label, other):
        return [label, place]
    value, name = other.value, Value(label_name(label.body, label.domain), label.axes)
    if value.body.kind == "text":
        return [name, value]
    if value.domain and any(d.values is None or is_symbolic(d) for d in (label.domain, value.domain)):
        return [name, Value(label_name(value.body, value.domain), value.axes)]
    if label.domain.values is None and value.body.kind == "int" and not value.is_label:
        return [name, Value(ex.text("digits", value.body), value.axes)]
    return None


def _mix(operator: str, left: Argument, right: Argument, span: Span) -> Mix:
    """The sum or difference of two mixes, or one scaled by a constant."""
    a, b = left.meaning, right.meaning
    if operator in ("+", "-") and isinstance(a, Mix) and isinstance(b, Mix):
        sign = 1 if operator == "+" else -1
        names = dict.fromkeys([*a.multiples, *b.multiples])
        return Mix({name: a.multiples.get(name, 0.0) + sign * b.multiples.get(name, 0.0) for name in names})
    mix, scale = (a, right) if isinstance(a, Mix) else (b, left)
    if (
        isinstance(mix, Mix)
        and isinstance(scale.meaning, Value)
        and (operator == "*" or (operator == "/" and mix is a))
    ):
        number = Argument(scale.number, scale.span).constant
        multiple = ex.fold(Op.DIVIDE, [1.0, number]) if operator == "/" else number
        if not math.isfinite(multiple):
            raise fault("this multiple is not finite", scale.span)
        return Mix({name: weight * multiple for name, weight in mix.multiples.items()})
    hint = "E and costs may be added, subtracted and scaled by constants, inside a query such as min(E over all)"
    raise fault(f"'{operator}' does not apply to an energy or cost here", span, hint)
