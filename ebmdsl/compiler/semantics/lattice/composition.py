"""The statement `text = labels(compose(reading, lexicon(words), ...))`.

Each argument after the lattice is a *machine*: a weighted automaton that the lattice's labels pass through. An
*alphabet* is an axis over labels. A machine's weights become further tables of the lattice.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.arrays import constant_value, subscript
from ebmdsl.compiler.semantics.declarations import forbid_reading, numbers_as_lines
from ebmdsl.compiler.semantics.evaluate import Scope, condition_of, evaluate
from ebmdsl.compiler.semantics.expr import Expr, Index
from ebmdsl.compiler.semantics.functions import bind_arguments
from ebmdsl.compiler.semantics.lattice.outputs import alphabet_of, name_of
from ebmdsl.compiler.semantics.values import Argument, Value, describe_axis
from ebmdsl.compiler.syntax import tree
from ebmdsl.errors import ModelError, Span, did_you_mean, fault
from ebmdsl.inference.lattice import machines, openfst
from ebmdsl.program.lattice import Machine

# Each machine's arguments. Only the first is required.
_FORMALS = {
    "lexicon": ["words", "weights", "separator"],
    "ngram": ["weights", "first", "last"],
    "acceptor": ["text", "weights", "scale", "numbered"],
    "transducer": ["text", "into", "weights", "scale", "numbered"],
}
_MOST_GRAMS = 1 << 24
# Takes a name, a description, a span, the loops and the body, and gives the table's number.
AddTable = Callable[[str, str, Span, Sequence[Index], Expr], int]


def _called(node: tree.Node) -> str | None:
    return node.function.text if isinstance(node, tree.Call) and isinstance(node.function, tree.Name) else None


def machine_calls(node: tree.Spelling, lattice: str, scope: Scope) -> list[tree.Call]:
    """In the order in which the labels pass through them. A constant may choose between two parts."""

    def flattened(part: tree.Node) -> list[tree.Node]:
        if isinstance(part, tree.Conditional):
            holds = Argument(Value(condition_of(part.condition, scope)), part.condition.span).constant
            return flattened(part.then if holds else part.otherwise)
        if isinstance(part, tree.Call) and _called(part) == "compose" and part.arguments:
            return [item for argument in part.arguments for item in flattened(argument)]
        return [part]

    form = f"as in {node.name.text} = labels(compose({lattice}, lexicon(words)))"
    if not isinstance(node.body, tree.Call) or _called(node.body) != "labels" or len(node.body.arguments) != 1:
        raise fault("labels( ) takes the lattice, or a composition that starts with it", node.body.span, form)
    first, *rest = flattened(node.body.arguments[0])
    if not isinstance(first, tree.Name) or first.text != lattice:
        raise fault(f"expected the lattice '{lattice}'", first.span, form)
    for part in rest:
        if _called(part) not in _FORMALS:
            hint = did_you_mean(_called(part) or "", _FORMALS)
            raise fault("expected lexicon( ), ngram( ), acceptor( ) or transducer( )", part.span, hint)
    return [part for part in rest if isinstance(part, tree.Call)]


def changes_labels(calls: Sequence[tree.Call]) -> bool:
    """Whether any of these machines is a transducer."""
    return any(_called(call) == "transducer" for call in calls)


class Composer:
    """Checks the machines of a composition in order. `alphabet` holds the labels that the last one writes."""

    def __init__(self, scope: Scope, emits: Index, spells: Index, add_table: AddTable) -> None:
        """`emits` is the alphabet of the lattice's arcs, and `spells` that of the output."""
        self._scope, self.alphabet, self._spells, self._add_table = scope, emits, spells, add_table

    def machine(self, call: tree.Call) -> Machine:
        """The next in the composition."""
        kind = str(_called(call))
        keywords = {a.name.text: a.value for a in call.arguments if isinstance(a, tree.Keyword) and a.value}
        given = bind_arguments(
            kind,
            _FORMALS[kind],
            _FORMALS[kind][1:],
            [evaluate(a, self._scope) for a in call.arguments if not isinstance(a, tree.Keyword)],
            {name: evaluate(value, self._scope) for name, value in keywords.items()},
            call.span,
        )
        reads = self.alphabet
        if kind == "transducer":
            self.alphabet = alphabet_of(given["into"]) if "into" in given else self._spells
        # `blank` has what all kinds share. The method for its kind fills in the rest.
        blank = Machine(kind, str(call.span), name_of(reads), name_of(self.alphabet), ())  # type: ignore[arg-type]
        if kind == "ngram":
            return self._ngram(blank, given)
        source = given[_FORMALS[kind][0]]
        try:
            machine = (self._lexicon if kind == "lexicon" else self._from_text)(blank, given)
            if (known := _labels(reads)) and (written := _labels(self.alphabet)):
                machines.build(machine, known, written, is_strict=True)
        except ValueError as error:
            is_one = not source.value.axes and len(str(source.value.body.data).split()) == 1
            hint = "to read a file, give a constant as --set NAME=@FILE" if is_one else None
            raise fault(f"the {kind} '{source.span.text}' is faulty: {error}", source.span, hint) from None
        return machine

    def _table(self, machine: Machine, span: Span, loops: Sequence[Index], body: Expr) -> int:
        forbid_reading(body, ["variable", "truth", "query"], f"the weights of a {machine.kind}", span)
        return self._add_table(machine.kind, f"the {machine.kind} ({machine.where})", span, loops, body)

    def _ngram(self, blank: Machine, given: dict[str, Argument]) -> Machine:
        order, tables = len(given["weights"].value.axes), list[int | None]()
        if not order:
            raise given["weights"].wrong("an array with an axis for each label of an n-gram, such as A[Letter, Letter]")
        if self.alphabet.extent.op == Op.CONST and self.alphabet.extent.data**order > _MOST_GRAMS:
            raise fault(
                f"this has more than {_MOST_GRAMS:,} n-grams", given["weights"].span, "list them in an acceptor"
            )
        for name in _FORMALS["ngram"]:
            if (argument := given.get(name)) is None:
                tables.append(None)
                continue
            if order == 1 and name != "weights":
                raise fault(f"'{name}' goes with n-grams of two labels or more", argument.span)
            loops = [self.alphabet.fresh() for _ in range(order if name == "weights" else 1)]
            tables.append(self._table(blank, argument.span, loops, _element(argument, loops, "label")))
        return dataclasses.replace(blank, tables=tuple(tables), order=order)

    def _lexicon(self, blank: Machine, given: dict[str, Argument]) -> Machine:
        words, table = _lines(given["words"], "a list of words, as from --set words=@words.txt"), None
        if weights := given.get("weights"):
            word = Index("word", ex.const(len(words)))
            table = self._table(blank, weights.span, [word], _element(weights, [word], "word"))
        if not all(map(machines.pieces, words)):
            raise ValueError("a word is empty")
        separator = str(given["separator"].constant) if "separator" in given else None
        if separator is not None and any(separator in machines.pieces(word) for word in words):
            raise ValueError(f"a word holds the separator {separator!r}")
        return dataclasses.replace(blank, tables=(table,), lines=words, separator=separator)

    def _from_text(self, blank: Machine, given: dict[str, Argument]) -> Machine:
        """An acceptor or a transducer from OpenFst's text format, with a weight for each line."""
        lines = _lines(given["text"], "lines of OpenFst's text, as from --set grammar=@grammar.fst")
        lines = tuple(line for text in lines for line in text.split("\n") if line.strip())
        energies = np.array([line.weight for line in openfst.parse(lines, 1 + (blank.kind == "transducer"))])
        line = Index("line", ex.const(len(lines)))
        body = constant_value(np.where(energies < math.inf, energies, 0), "literal", "weights").at([ex.index(line)])
        if "scale" in given:
            body = ex.apply(Op.MULTIPLY, given["scale"].scalar, body)
        if "weights" in given:
            body = ex.apply(Op.ADD, body, _element(given["weights"], [line], "line"))
        is_needed = energies.any() or "weights" in given
        table = self._table(blank, given["text"].span, [line], body) if is_needed else None
        numbered = "numbered" in given and bool(given["numbered"].constant)
        return dataclasses.replace(blank, tables=(table,), lines=lines, numbered=numbered)


def _labels(alphabet: Index) -> Sequence[int | str | float] | None:
    return alphabet.type.domain.values if alphabet.type and alphabet.type.domain else range(alphabet.extent.data)


def _element(weights: Argument, loops: Sequence[Index], each: str) -> Expr:
    """The weight at the loops' indices; a single number serves for all. `each` names an item in errors."""
    value = weights.number
    if value.axes and len(value.axes) != len(loops):
        raise weights.wrong(f"a number for each {each}")
    for axis, loop in zip(value.axes, loops, strict=False):
        if axis.extent.op == loop.extent.op == Op.CONST and axis.extent is not loop.extent:
            problem = f"this has an axis of length {axis.extent.data}, but needs a place for each {each}"
            raise fault(f"{problem}, and there are {loop.extent.data}", weights.span)
    indices = [Argument(Value.along(loop), weights.span) for loop in loops[: len(value.axes)]]
    try:
        return subscript(value, indices, f"'{weights.span.text}'", weights.span).body
    except ModelError:
        raise weights.wrong(f"an array whose every axis runs over {describe_axis(loops[0])}") from None


def _lines(argument: Argument, wanted: str) -> tuple[str, ...]:
    """A constant as lines of text. Integers count as their digits, since that is how a file of them is read."""
    value = argument.value
    if not value.axes and value.body.op == Op.CONST:
        return (str(value.body.data),)
    content = value.body.data.content if value.body.op == Op.READ else None
    is_whole = isinstance(content, np.ndarray) and value.body.args == tuple(map(ex.index, value.axes))
    if not is_whole or len(value.axes) > 2 or (value.body.kind == "real" and len(value.axes) == 1):
        raise argument.wrong(wanted)
    assert isinstance(content, np.ndarray)
    return numbers_as_lines(content)
