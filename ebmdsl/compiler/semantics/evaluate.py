"""From an expression's syntax to its meaning.

A `Meaning` is what an expression stands for while the model is checked. Most are a `Value`: an array, held as the
expression for one element. A `Mix` is the energy plus multiples of costs. An `Argument` is a meaning with its span.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

from ebmdsl.backends.interface import Over
from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics import hints, nets, operators
from ebmdsl.compiler.semantics.arrays import Selector, stack, subscript
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.functions import as_text, bind_arguments
from ebmdsl.compiler.semantics.graph import Loop, Step
from ebmdsl.compiler.semantics.values import (
    Argument,
    Function,
    Generator,
    Group,
    Meaning,
    Mix,
    MixOver,
    Net,
    TextTable,
    Truth,
    Value,
    axis_of,
)
from ebmdsl.compiler.syntax import tree
from ebmdsl.errors import ModelError, Span, did_you_mean, fault
from ebmdsl.program.program import ENERGY, Query

# The sets of configurations that can follow `over`, each with its arguments.
SETS = {
    "all": [],
    "truth": [],
    "wrong": ["epsilon"],
    "samples": ["start", "steps", "persistent"],
    "flips": [],
    "noisy": ["noise", "draws"],
}
_MOST_DRAWS = 1000  # of the noise, whose points are evaluated at once
MOST_TURNS = 1000  # of a loop that is written out
THE_ENERGY = Mix({ENERGY: 1.0})


class Scope:
    """Names, each with its meaning or a function that works it out."""

    def __init__(
        self,
        names: Mapping[str, Meaning | Callable[[Span], Meaning]],
        outer: "Scope | None",
        declarations: Mapping[str, tree.Declaration] | None = None,
        is_built_in: bool = False,
    ) -> None:
        self.names, self.outer, self._declarations, self.is_built_in = names, outer, declarations or {}, is_built_in
        # What each name in the source was found to mean, which all the scopes of a model share.
        self.resolved: dict[Span, Meaning] = outer.resolved if outer else {}

    def declaration(self, name: str) -> tree.Declaration | None:
        """The statement of this very scope that declares the name."""
        return self._declarations.get(name)

    def __iter__(self) -> Iterator[str]:
        yield from self.outer or ()
        yield from self.names

    def find(self, name: tree.Name, is_called: bool = False) -> Meaning:
        """The name's meaning in the innermost scope that has it. Raises `ModelError` if none has."""
        scope: Scope | None = self
        while scope and name.text not in scope.names:
            scope = scope.outer
        if scope is None:
            raise self.unknown(name, is_called)
        found = scope.names[name.text]
        meaning = self.resolved[name.span] = found(name.span) if callable(found) else found
        return meaning

    def unknown(self, name: tree.Name, is_called: bool = False) -> ModelError:
        """The error for a name that no scope has, with a hint. A name that `is_called` can only be a function's."""
        declared: list[str] = []
        built_in: list[str] = []
        scope: Scope | None = self
        while scope:
            names = [known for known in scope.names if not is_called or scope.is_function(known)]
            (built_in if scope.is_built_in else declared).extend(names)
            scope = scope.outer
        hint = hints.for_name(name.text, declared, built_in)
        if hint is None and name.text.isupper() and not is_called:
            hint = f"declare it, as in 'size {name.text}' or 'param {name.text}'; if it is a label, put it in quotes"
        return fault(f"unknown name '{name.text}'", name.span, hint)

    def is_function(self, name: str) -> bool:
        """Whether this very scope has a function or a net of that name."""
        return isinstance(self.names[name], Function) or isinstance(self.declaration(name), tree.Function | tree.Net)

    def with_loops(self, loops: Sequence[tree.Loop]) -> tuple["Scope", tuple[Index, ...]]:
        """The scope inside these loops, and their indices."""
        scope, axes = self, []
        for number, loop in enumerate(loops):
            if any(loop.name.text == earlier.name.text for earlier in loops[:number]):
                raise fault(f"the index '{loop.name.text}' is used twice", loop.name.span)
            axes.append(axis_of(evaluate(loop.over, scope)).fresh(loop.name.text))
            scope = Scope({loop.name.text: Value.along(axes[-1])}, scope)
        return scope, tuple(axes)


def evaluate(node: tree.Node, scope: Scope) -> Argument:
    """What an expression of the syntax tree means. Raises `ModelError` if it is faulty."""
    return Argument(_meaning(node, scope), node.span)


def evaluate_all(nodes: Sequence[tree.Node], scope: Scope) -> list[Argument]:
    """`evaluate` for each node. It goes on after a fault, so that all are reported."""
    return _all_or_faults([functools.partial(evaluate, node, scope) for node in nodes])


def _all_or_faults(evaluations: Sequence[Callable[[], Argument]]) -> list[Argument]:
    results, errors = [], []
    for evaluation in evaluations:
        try:
            results.append(evaluation())
        except ModelError as error:
            errors.append(error)
    if errors:
        raise ModelError([diagnostic for error in errors for diagnostic in error.diagnostics])
    return results


def condition_of(node: tree.Node, scope: Scope) -> Expr:
    """An expression as a single boolean."""
    argument = evaluate(node, scope)
    return Argument(operators.truth_value(argument), node.span).scalar


def _meaning(node: tree.Node, scope: Scope) -> Meaning:
    match node:
        case tree.Literal():
            return Value(ex.const(node.value))
        case tree.Name():
            return scope.find(node)
        case tree.Unary():
            return operators.unary(node.operator, evaluate(node.operand, scope), node.span)
        case tree.Binary():
            return _binary(node, scope)
        case tree.Conditional():
            test = operators.truth_value(evaluate(node.condition, scope))
            if test.body.op == Op.CONST and not test.axes:  # the other branch may be wrong for these constants
                return _meaning(node.then if test.body.data else node.otherwise, scope)
            then, otherwise = evaluate_all([node.then, node.otherwise], scope)
            return operators.conditional(test, then, otherwise, node.span)
        case tree.Call():
            return _call(node, scope)
        case tree.Subscript():
            return _subscript(node, scope)
        case tree.Attribute():
            return _attribute(node, scope)
        case tree.Collection(kind="set"):
            return Group(tuple(member for _, member in members_of(node, scope)))
        case tree.Mapping():
            raise fault(
                "pairs in braces can only be a table's value", node.span, "as in const NAME[text] : int = {...}"
            )
        case tree.Collection():
            items = evaluate_all(node.items, scope)
            return stack(items, node.span) if node.kind == "list" else Group(tuple(items))
        case tree.Comprehension():
            return _comprehension(node, scope)
        case tree.Over():
            return _over(node, scope)
    raise fault("this cannot stand here", node.span)


def _binary(node: tree.Binary, scope: Scope) -> Meaning:
    if node.operator in ("and", "or"):
        left = evaluate(node.left, scope)
        if operators.truth_value(left).body is ex.const(node.operator == "or"):
            return left.meaning
        return operators.binary(node.operator, left, evaluate(node.right, scope), node.span)
    second = node.right
    if node.operator in ("in", "not in") and isinstance(second, tree.Collection):
        second = dataclasses.replace(second, kind="set")  # so that each label in it is checked
    left, right = evaluate_all([node.left, second], scope)
    if node.operator == ">>" and any(isinstance(side.meaning, Function) for side in (left, right)):
        return nets.joined(left, right)
    return operators.binary(node.operator, left, right, node.span)


def _call(node: tree.Call, scope: Scope) -> Meaning:
    def callee() -> Argument:
        if isinstance(node.function, tree.Name):
            return Argument(scope.find(node.function, is_called=True), node.function.span)
        return evaluate(node.function, scope)

    values = [functools.partial(evaluate, _value_of(argument), scope) for argument in node.arguments]
    function, *arguments = _all_or_faults([callee, *values])
    if not isinstance(function.meaning, Function):
        raise function.wrong("a function", "index an array with [ ]; a declaration hides a built-in of its name")
    return function.meaning.call(*_split_keywords(node.arguments, arguments), node.span)


def _value_of(argument: tree.Node) -> tree.Node:
    return argument.value if isinstance(argument, tree.Keyword) and argument.value else argument


def _split_keywords(
    nodes: Sequence[tree.Node], arguments: Sequence[Argument]
) -> tuple[list[Argument], dict[str, Argument]]:
    positional: list[Argument] = []
    keywords: dict[str, Argument] = {}
    for written, argument in zip(nodes, arguments, strict=True):
        if isinstance(written, tree.Keyword):
            if written.name.text in keywords:
                raise fault(f"the argument '{written.name.text}' is given twice", written.span)
            keywords[written.name.text] = Argument(argument.meaning, written.span)
        elif keywords:
            raise fault("an argument without a name cannot follow one with a name", written.span)
        else:
            positional.append(argument)
    return positional, keywords


def define_function(node: tree.Function, scope: Scope) -> Function:
    """The meaning of an `fn` statement. Each call is inlined."""
    formals = [formal.name.text for formal in node.formals]
    for number, formal in enumerate(node.formals):
        if formal.name.text in formals[:number]:
            raise fault(f"the argument '{formal.name.text}' is listed twice", formal.span)
    defaults = {formal.name.text: formal.value for formal in node.formals if formal.value}
    calls_under_way: list[Span] = []

    def result(arguments: tuple[Meaning, ...]) -> Meaning:
        return _meaning(node.body, Scope(dict(zip(formals, arguments, strict=True)), scope))

    remembered = functools.cache(result)  # or functions that each call another twice take exponential time

    def call(positional: Sequence[Argument], keywords: Mapping[str, Argument], span: Span) -> Meaning:
        if calls_under_way:
            raise fault(f"'{node.name.text}' calls itself; functions cannot be recursive", span)
        bound = bind_arguments(node.name.text, formals, list(defaults), positional, keywords, span)
        calls_under_way.append(span)
        try:
            bound |= {name: evaluate(value, scope) for name, value in defaults.items() if name not in bound}
            arguments = tuple(bound[name].meaning for name in formals)
            return (remembered if all(isinstance(a, Value) for a in arguments) else result)(arguments)
        except ModelError as error:
            raise _seen_from(error, node, span) from None
        finally:
            calls_under_way.pop()

    return Function(call)


def _seen_from(error: ModelError, function: tree.Function, call: Span) -> ModelError:
    """A fault inside a function names the call. If the function is in another file, it points at the call."""
    diagnostics = []
    for diagnostic in error.diagnostics:
        if function.span.source != call.source:
            message = f"in {function.name.text}( ): {diagnostic.message}"
            diagnostic = dataclasses.replace(diagnostic, message=message, span=call)
        elif diagnostic.hint is None and not diagnostic.message.startswith("unknown name"):
            diagnostic = dataclasses.replace(diagnostic, hint=f"in the call {call.text} on line {call.line}")
        diagnostics.append(diagnostic)
    return ModelError(diagnostics)


def free_names(node: tree.Node, bound: frozenset[str]) -> Iterator[tree.Name]:
    """The names that an expression takes from its scope."""
    match node:
        case tree.Name():
            yield from [] if node.text in bound else [node]
        case tree.Keyword():
            yield from free_names(node.value, bound) if node.value else []
        case tree.Attribute():
            yield from free_names(node.owner, bound)
        case tree.Over():
            for part in (node.energy, *node.arguments):
                yield from free_names(part, bound | {"E"})
        case tree.Comprehension():
            for clause in node.clauses:
                yield from free_names(clause.over if isinstance(clause, tree.Loop) else clause, bound)
                bound |= {clause.name.text} if isinstance(clause, tree.Loop) else set()
            yield from free_names(node.body, bound)
        case _:
            for child in node.children():
                yield from free_names(child, bound)


def _subscript(node: tree.Subscript, scope: Scope) -> Meaning:
    written = [part for i in node.indices for part in (i.children() if isinstance(i, tree.Slice) else [i])]
    array, *parts = evaluate_all([node.array, *written], scope)
    take = functools.partial(next, iter(parts))
    selectors: list[Selector] = [
        (take() if i.start else None, take() if i.stop else None) if isinstance(i, tree.Slice) else take()
        for i in node.indices
    ]
    what = f"'{node.array.span.text}'"
    if isinstance(array.meaning, TextTable):
        key, *selectors = selectors
        if isinstance(key, tuple):
            raise fault(f"the first index of {what} is a text, so it cannot be a slice", node.span)
        found = array.meaning.at(as_text(key))
        return subscript(found, [*((None, None) for _ in key.value.axes), *selectors], what, node.span)
    value = array.value
    if value.body.kind == "text" and len(selectors) == len(value.axes) + 1:
        element = subscript(value, selectors[:-1], what, node.span)
        return Value(_substring(element.body, selectors[-1]), element.axes)
    return subscript(value, selectors, what, node.span)


def _substring(text: Expr, selector: Selector) -> Expr:
    """As in Python, but a character past the end is the empty text."""
    if isinstance(selector, tuple):
        start, stop = selector
        return ex.text("slice", text, start.integer if start else ex.ZERO, stop.integer if stop else ex.const(2**62))
    return ex.text("character", text, selector.integer)


def _attribute(node: tree.Attribute, scope: Scope) -> Meaning:
    owner = evaluate(node.owner, scope)
    if isinstance(owner.meaning, Net):
        return owner.meaning.part(node.name.text, node.name.span)
    if not isinstance(owner.meaning, Truth):
        hint = hints.for_attribute(node.name.text)
        raise fault("only 'truth' and nets have names after a dot, as in truth.y", node.span, hint)
    return owner.meaning.label_of(node.name.text, node.name.span)


def _comprehension(node: tree.Comprehension, scope: Scope) -> Meaning:
    steps: list[Step] = []
    for clause in node.clauses:
        if isinstance(clause, tree.Loop):
            scope, (axis,) = scope.with_loops([clause])
            steps.append(Loop(axis, axis.extent))
        else:
            steps.append(condition_of(clause, scope))
    element = evaluate(node.body, scope).value
    axes = [step.index for step in steps if isinstance(step, Loop)]
    if any(not axis.extent.free.isdisjoint(axes) for axis in element.axes):
        raise fault("the length of this array changes within the comprehension", node.body.span)
    if node.is_list and len(steps) == len(axes) == 1:
        return element.reshaped(element.body, (*axes, *element.axes))
    return Generator(tuple(steps), element)


def members_of(node: tree.Collection, scope: Scope) -> list[tuple[str, Argument]]:
    """Each member of a collection with its source text. A comprehension among them gives one for each turn."""
    turns = [turn for item in node.items for turn in _turns(item, scope, {})]
    members = _all_or_faults([functools.partial(evaluate, item, inner) for item, inner, _ in turns])
    return [(_with_values(item, values), member) for (item, _, values), member in zip(turns, members, strict=True)]


def _turns(item: tree.Node, scope: Scope, values: dict[str, str]) -> Iterator[tuple[tree.Node, Scope, dict[str, str]]]:
    """Writes a comprehension out: its body, with the scope and the indices' values in each turn."""
    if not isinstance(item, tree.Comprehension):
        yield item, scope, values
    elif not item.clauses:
        yield from _turns(item.body, scope, values)
    else:
        clause, rest = item.clauses[0], dataclasses.replace(item, clauses=item.clauses[1:])
        if not isinstance(clause, tree.Loop):
            if Argument(Value(condition_of(clause, scope)), clause.span).constant:
                yield from _turns(rest, scope, values)
            return
        axis = axis_of(evaluate(clause.over, scope))
        if axis.extent.op != Op.CONST or axis.extent.data > MOST_TURNS:
            raise fault(f"in braces, a comprehension runs over a constant of at most {MOST_TURNS:,}", clause.over.span)
        along, name = Value.along(axis), clause.name.text
        for place in range(axis.extent.data):
            shown = repr(along.domain.values[place]) if along.domain and along.domain.values else str(place)
            inner = Scope({name: along.reshaped(ex.const(place), ())}, scope)
            yield from _turns(rest, inner, values | {name: shown})


def _with_values(node: tree.Node, values: Mapping[str, str]) -> str:
    """The node's source text, with these names replaced."""
    text = node.span.source.text[node.span.start : node.span.end]
    for name in sorted(free_names(node, frozenset()) if values else (), key=lambda name: -name.span.start):
        start, end = name.span.start - node.span.start, name.span.end - node.span.start
        text = text[:start] + values.get(name.text, name.span.text) + text[end:]
    return " ".join(text.split())


def _over(node: tree.Over, scope: Scope) -> Meaning:
    """The meaning of `ENERGY over SET(...)`. The reduction around it fills in the query's beta later."""
    name = node.configurations
    if name.text not in SETS:
        hint = did_you_mean(name.text, SETS) or "the sets are all, truth, wrong, samples, flips and noisy"
        raise fault(f"unknown set '{name.text}'", name.span, hint)
    if len(node.arguments) > len(formals := SETS[name.text]):
        raise fault(f"too many arguments for '{name.text}'", node.arguments[-1].span)
    # The one argument of `wrong` may go by any name.
    written = [_value_of(item) for item in node.arguments] if name.text == "wrong" else node.arguments
    arguments = _split_keywords(written, evaluate_all([_value_of(item) for item in written], scope))
    given = bind_arguments(name.text, formals, formals, *arguments, node.span)
    if name.text == "noisy":
        query = _noisy_query(given, node.span)
    else:
        query = _samples_query(given) if name.text == "samples" else Query(cast(Over, name.text), 1.0)
    if epsilon := given.get("epsilon"):
        distance = float(epsilon.scalar.data) if epsilon.scalar.op == Op.CONST else None
        query = dataclasses.replace(query, epsilon=distance)
    energy = evaluate(node.energy, Scope({"E": THE_ENERGY}, scope))
    if not isinstance(energy.meaning, Mix):
        raise energy.wrong("E, plus or minus multiples of costs")
    return MixOver(energy.meaning, query)


def _noisy_query(given: Mapping[str, Argument], span: Span) -> Query:
    """The query for `noisy(noise, draws)`: the given real labels plus normal noise of that standard deviation."""
    if "noise" not in given:
        raise fault("'noisy' needs the standard deviation of the noise, as in noisy(0.1)", span)
    if not 1e-15 <= (noise := float(given["noise"].constant)) <= 1e15:
        raise fault(f"the noise must be positive, from 1e-15 to 1e15; it is {noise:g}", given["noise"].span)
    draws = Argument(Value(given["draws"].integer), given["draws"].span).constant if "draws" in given else 2
    if not 1 <= draws <= _MOST_DRAWS:
        raise fault(f"the noise takes from 1 to {_MOST_DRAWS} draws; not {draws}", given["draws"].span)
    return Query("noisy", 1.0, noise=noise, draws=draws)


def _samples_query(given: Mapping[str, Argument]) -> Query:
    """The query for `samples(start, steps, persistent)`, which runs a Markov chain from the given labels."""
    if "start" in given and not isinstance(given["start"].meaning, Truth):
        raise given["start"].wrong("'truth', where the samples start")
    steps, persistent = (
        Argument(Value(given[key].integer), given[key].span).constant if key in given else usual
        for key, usual in (("steps", 1), ("persistent", 0))
    )
    if steps < 1:
        raise fault("a walk takes 1 step or more", given["steps"].span)
    return Query("samples", 1.0, steps=steps, persistent=bool(persistent))
