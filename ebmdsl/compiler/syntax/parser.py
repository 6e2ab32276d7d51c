"""Parsing statements with `grammars/ebm.lark`, and explaining where that fails."""

import ast
import dataclasses
import functools
import io
import re
import sys
import unicodedata
import warnings
from typing import Any, NamedTuple

import lark

from ebmdsl import files
from ebmdsl.backends import cache
from ebmdsl.compiler.syntax import tree
from ebmdsl.compiler.syntax.statements import split_statements
from ebmdsl.compiler.syntax.typography import plain_source
from ebmdsl.errors import Diagnostic, ModelError, Source, Span, did_you_mean, fault

# The start of `OUTPUT = labels(...)`, which says what a lattice's labels spell. No keyword opens it.
_SPELLING = re.compile(r"([^\s=]+)\s*=\s*(?=labels\b)")
# For hints: the form of each line of a lattice, and below, of each statement, by its first word.
_DETAILS = "for k in K where CONDITION emits LABEL sets y[i] = VALUE: ENERGY"
CLAUSE_FORMS = {
    "node": "node: ENERGY",
    "arc": f"arc FROM -> TO {_DETAILS}, in which all after FROM is optional",
    "start": f"start STATE {_DETAILS}, in which all after STATE is optional",
    "end": f"end STATE {_DETAILS}, in which all after STATE is optional",
}
STATEMENT_FORMS = {
    "model": "model NAME",
    "size": "size T, N",
    "const": "const NAME = VALUE, or const NAME[text] : TYPE",
    "domain": "domain NAME = 26, or = {A, B}, or = auto",
    "input": "input NAME[AXES] : TYPE",
    "output": "output NAME[AXES] : DOMAIN",
    "latent": "latent NAME[AXES] : DOMAIN",
    "param": "param NAME[AXES] = START",
    "sparse": "sparse param NAME[AXES]",
    "let": "let NAME = EXPRESSION, or let NAME[t in T] = EXPRESSION",
    "net": "net NAME = dense(10) >> tanh >> dense(2)",
    "fn": "fn NAME(ARGUMENTS) = EXPRESSION",
    "features": "features NAME[t in T] = {ENTRIES}",
    "factor": "factor NAME for t in T where CONDITION: EXPRESSION",
    "forbid": "forbid NAME for t in T: CONDITION",
    "cost": "cost NAME for t in T: EXPRESSION",
    "lattice": "lattice NAME for t in T, s in S from STATE to STATE:, and then indented lines such as arc (t-1, s)",
    "loss": "loss EXPRESSION",
    "regularizer": "regularizer EXPRESSION",
}
# The words with which other languages start such statements.
_OTHER_WORDS = {
    **dict.fromkeys(("def", "function", "lambda"), "fn"),
    **dict.fromkeys(("parameter", "parameters", "weight", "weights"), "param"),
    **dict.fromkeys(("data", "observed"), "input"),
    **dict.fromkeys(("var", "variable", "label"), "output"),
    **dict.fromkeys(("energy", "potential", "score", "for"), "factor"),
    **dict.fromkeys(("constraint", "require", "assert"), "forbid"),
    **dict.fromkeys(("minimize", "minimise", "objective"), "loss"),
    "hidden": "latent",
    "enum": "domain",
    "penalty": "regularizer",
}


@functools.cache
def _parser() -> lark.Lark:
    grammar = files.bundled("grammars/ebm.lark").read_text(encoding="utf-8")
    options = {"parser": "lalr", "start": ["statement", "expression"], "propagate_positions": True}

    def tables() -> bytes:  # working them out takes a third of a short command's time
        lark.Lark(grammar, **options).save(buffer := io.BytesIO())
        return buffer.getvalue()

    entry = cache.entry(".lalr", grammar, lark.__version__, sys.version, repr(options))
    return lark.Lark.load(io.BytesIO(cache.kept(entry, tables)))


class Parsed(NamedTuple):
    """A model's statements, with a `tree.Broken` for each that has a syntax error, and those errors."""

    statements: list[tree.Node]
    diagnostics: list[Diagnostic]


def parse_model(source: Source) -> Parsed:
    """All statements, with `Broken` in place of each one that has a diagnostic."""
    statements: list[tree.Node] = []
    diagnostics: list[Diagnostic] = []
    for span, unclosed in split_statements(plain_source(source)):
        try:
            if unclosed:
                raise fault(f"this '{unclosed.text}' is never closed", unclosed)
            parsed = _spelling(span) or _parse(span, "statement")
            statements += parsed if isinstance(parsed, list) else [parsed]
        except ModelError as error:
            statements.append(tree.Broken(span))
            diagnostics += error.diagnostics
    strangers = [node for node in statements if _first_word(node.span.text) not in STATEMENT_FORMS]
    if len(diagnostics) > 2 and len(strangers) > 0.9 * len(statements):  # then no single fault is worth reporting
        hint = "a model's statements start with words such as input, output, param and factor; try: ebmdsl new NAME"
        diagnostics = [Diagnostic("this file is not an .ebm model", diagnostics[0].span, hint)]
    return Parsed(statements, diagnostics)


def _first_word(text: str) -> str:
    return re.split(r"\W", text, maxsplit=1)[0]


def _spelling(span: Span) -> tree.Node | None:
    """The statement, if it has the form `OUTPUT = labels(...)`; otherwise None."""
    if not (found := _SPELLING.match(span.text)):
        return None
    name = _Rules.name(Span(span.source, span.start, span.start + found.end(1)), found[1])
    return tree.Spelling(span, name, _parse(Span(span.source, span.start + found.end(), span.end), "expression"))


def parse_expression(source: Source) -> tree.Node:
    """The tree of a single expression, such as a loss. Raises `ModelError` on a syntax error."""
    source = plain_source(source)
    node: tree.Node = _parse(Span(source, 0, len(source.text)), "expression")
    return node


def _parse(span: Span, start: str) -> Any:
    text = span.source.text[span.start : span.end]
    try:
        return _Builder(span).transform(_parser().parse(text, start))
    except lark.exceptions.VisitError as error:
        raise error.orig_exc from None
    except lark.UnexpectedInput as error:
        raise _explain(error, span, text, start) from None


def _explain(error: lark.UnexpectedInput, span: Span, text: str, start: str) -> ModelError:
    """Lark's error as ours, with a hint. `start` is the grammar's rule: "statement" or "expression"."""

    def at(begin: int, length: int) -> Span:
        return Span(span.source, span.start + begin, span.start + begin + length)

    word = _first_word(text)
    if start == "statement" and word not in STATEMENT_FORMS:
        near = did_you_mean(word, STATEMENT_FORMS) or "to continue the line above, indent this one"
        advice = f"the form is: {STATEMENT_FORMS[_OTHER_WORDS[word]]}" if word in _OTHER_WORDS else near
        if word in CLAUSE_FORMS:
            advice = "the lines of a lattice are indented"
        elif re.match(r"target\s*\+=|\w+\s*(\[.*\])?\s*~", text):
            advice = "write minus the log-probability as a factor, as in 'factor fit: 0.5 * (y - mean) ** 2'"
        elif word in ("real", "int", "vector", "matrix", "array", "simplex"):
            advice = "a declaration starts with its role, as in 'input x : real[3]' or 'param w[3]'"
        elif re.match(r"\w+\s*=", text):
            advice = "name a value with 'let'; an output that a lattice spells is written text = labels(...)"
        return fault(f"no statement starts with '{word or text[0]}'", at(0, len(word)), advice)
    hint = f"the form is: {STATEMENT_FORMS[word]}" if start == "statement" else None
    if word == "lattice" and start == "statement":
        hint = _clause_hint(text, error.pos_in_stream or 0) or hint
    if isinstance(error, lark.UnexpectedToken) and error.token.type == "$END":
        return fault(f"the {start} ends too soon", at(error.token.end_pos or 0, 1), hint)
    place = error.pos_in_stream or 0
    found = str(error.token) if isinstance(error, lark.UnexpectedToken) else text[place]
    if found in "\"'":
        return fault("this text has no closing quote", at(place, 1))
    if not found.isascii() and (stray := _stray_character(found, at(place, len(found)))):
        return stray
    if found in STATEMENT_FORMS and text[:place].rstrip(" \t").endswith("\n"):
        hint = "an indented line continues the statement above; start a new one at the margin"
    elif text[place - 1 : place + 1] in ("&&", "||") or found == "!":
        hint = "write 'and', 'or' and 'not'"
    elif found == ":" and re.search(r"\bin\s+[01]\s*:\s*\w+\s*$", text[:place]):
        hint = "loop over a size itself, as in 'for t in T'; indices start at 0"
    elif found == "=" and word in ("factor", "forbid", "cost") and ":" in text[:place]:
        hint = "to compare, write '=='"
    return fault(f"unexpected '{found}'", at(place, len(found)), hint)


def _clause_hint(text: str, place: int) -> str | None:
    """For a fault at this place in a lattice, if that is past its first line."""
    lines = [line for line in re.finditer(r"\n[^\S\n]+(\w+)", text) if line.start(1) <= place]
    if lines and lines[-1].start(1) == place and lines[-1][1] not in CLAUSE_FORMS:
        return did_you_mean(lines[-1][1], CLAUSE_FORMS) or "a line of a lattice starts with node, arc, start or end"
    kinds = [line[1] for line in lines if line[1] in CLAUSE_FORMS and line.start(1) < place]
    return f"the form is: {CLAUSE_FORMS[kinds[-1]]}" if kinds else None


def _stray_character(text: str, span: Span) -> ModelError | None:
    """The error for the first character that cannot be part of a name, if there is one."""
    for offset, character in enumerate(text):
        if not (("_" if offset else "") + character).isidentifier():
            place = Span(span.source, span.start + offset, span.start + offset + 1)
            name = unicodedata.name(character, f"U+{ord(character):04X}").lower()
            hint = "write a power as x ** 2" if "superscript" in name else "write the operator or the name in ASCII"
            return fault(f"unexpected character ({name})", place, hint)
    return None


class _Member(NamedTuple):
    """What stands between two commas in braces: an expression, and any `for` and `if` clauses after it."""

    span: Span
    first: tree.Node
    clauses: tuple[tree.Node, ...]

    @property
    def loop(self) -> tree.Loop | None:
        """An expression `j in N` as a loop, as it is meant in `{x[i, j] for i in M, j in N}`."""
        first = self.first
        if isinstance(first, tree.Binary) and first.operator == "in" and isinstance(first.left, tree.Name):
            return tree.Loop(first.span, first.left, first.right)
        return None

    def as_node(self) -> tree.Node:
        if self.clauses and not isinstance(self.clauses[0], tree.Loop):
            raise fault("this 'if' has no 'else'", self.clauses[0].span)
        return tree.Comprehension(self.span, self.clauses, self.first) if self.clauses else self.first


class _Builder(lark.visitors.Transformer_NonRecursive[lark.Token, Any]):
    """Turns the tree that lark made into ours."""

    def __init__(self, statement: Span) -> None:
        super().__init__()
        self._statement = statement

    def __default__(self, data: str, children: list[Any], meta: Any) -> Any:
        offset = self._statement.start
        bounds = (0, 0) if meta.empty else (meta.start_pos, meta.end_pos)
        span = Span(self._statement.source, offset + bounds[0], offset + bounds[1])
        return getattr(_Rules, data)(span, *children)


class _Rules:
    """How each rule of the grammar becomes a node, given its span and its parts."""

    model, const, domain, loss, regularizer = (tree.ModelName, tree.Const, tree.Domain, tree.Loss, tree.Regularizer)
    conditional, attribute, keyword, formal = tree.Conditional, tree.Attribute, tree.Keyword, tree.Keyword
    loop, slice, net, assignment = tree.Loop, tree.Slice, tree.Net, tree.Assignment

    @staticmethod
    def axes(span: Span, *items: tree.Node) -> Any:
        return items

    formals = loops = assignments = pair = axes

    @staticmethod
    def sizes(span: Span, *names: tree.Name) -> Any:
        return [tree.Size(span, name) for name in names]

    @staticmethod
    def variable(span: Span, role: str, name: tree.Name, axes: Any, type: tree.Node, default: Any) -> tree.Node:
        return tree.Variable(span, name, str(role), axes or (), type, default)

    @staticmethod
    def param(span: Span, sparse: str | None, name: tree.Name, axes: Any, start: Any) -> tree.Node:
        return tree.Param(span, name, bool(sparse), axes or (), start)

    @staticmethod
    def let(span: Span, name: tree.Name, loops: Any, body: tree.Node) -> tree.Node:
        return tree.Let(span, name, loops or (), body)

    @staticmethod
    def function(span: Span, name: tree.Name, formals: Any, body: tree.Node) -> tree.Node:
        return tree.Function(span, name, formals or (), body)

    @staticmethod
    def features(span: Span, name: tree.Name, loops: Any, entries: tree.Node) -> tree.Node:
        return tree.Features(span, name, loops or (), entries)

    @staticmethod
    def rule(span: Span, kind: str, name: tree.Name, loops: Any, condition: Any, body: tree.Node) -> tree.Node:
        return tree.Rule(span, name, str(kind), loops or (), condition, body)

    @staticmethod
    def lattice(span: Span, name: tree.Name, loops: Any, condition: Any, start: Any, end: Any, *rest: Any) -> tree.Node:
        starts = [tree.Clause(start.span, "start", target=start)] if start else []
        ends = [tree.Clause(end.span, "end", source=end)] if end else []
        return tree.Lattice(span, name, loops, condition, (*starts, *rest, *ends))

    @staticmethod
    def node_clause(span: Span, condition: Any, energy: tree.Node) -> tree.Node:
        return tree.Clause(span, "node", condition=condition, energy=energy)

    @staticmethod
    def arc_clause(span: Span, source: tree.Node, target: Any, details: Any) -> tree.Node:
        return tree.Clause(span, "arc", source, target, *details)

    @staticmethod
    def terminal_clause(span: Span, kind: str, state: tree.Node, details: Any) -> tree.Node:
        source, target = (None, state) if kind == "start" else (state, None)
        return tree.Clause(span, str(kind), source, target, *details)

    @staticmethod
    def maybe(span: Span, *parts: Any) -> Any:
        return parts[-1]

    @staticmethod
    def details(span: Span, loops: Any, condition: Any, emission: Any, sets: Any, energy: Any) -> Any:
        return loops or (), condition, emission, sets or (), energy

    @staticmethod
    def emission(span: Span, label: tree.Node, condition: Any, otherwise: Any, start: Any, stop: Any) -> tree.Node:
        if otherwise is None:
            return tree.Emission(span, label, condition, start, stop)
        if condition is None:
            raise fault("this 'else' has no 'if'", otherwise.span)
        return tree.Emission(span, tree.Conditional(span, label, condition, otherwise), None, start, stop)

    @staticmethod
    def any_place(span: Span, colon: str) -> tree.Node:
        return tree.Slice(span, None, None)

    @staticmethod
    def binary(span: Span, left: tree.Node, operator: str, right: tree.Node) -> tree.Node:
        return tree.Binary(span, str(operator), left, right)

    @staticmethod
    def unary(span: Span, operator: str, operand: tree.Node) -> tree.Node:
        return tree.Unary(span, str(operator), operand)

    @staticmethod
    def comparator(span: Span, *words: str) -> str:
        return " ".join(words)

    @staticmethod
    def comparison(span: Span, *parts: Any) -> tree.Node:
        links = [tree.Binary(span, parts[n], parts[n - 1], parts[n + 1]) for n in range(1, len(parts), 2)]
        return functools.reduce(lambda left, right: tree.Binary(span, "and", left, right), links)

    @staticmethod
    def arguments(span: Span, *items: Any) -> Any:
        return items[0] if isinstance(items[0], tuple) else items

    @staticmethod
    def call(span: Span, function: tree.Node, arguments: Any) -> tree.Node:
        return tree.Call(span, function, arguments or ())

    @staticmethod
    def over(span: Span, energy: tree.Node, configurations: tree.Name, arguments: Any) -> tree.Node:
        return tree.Over(span, energy, configurations, arguments or ())

    @staticmethod
    def comprehension(span: Span, body: tree.Node, *rest: tree.Node) -> Any:
        """The comprehension, and the keyword arguments that follow it in a call."""
        keywords = [item for item in rest if isinstance(item, tree.Keyword)]
        return (tree.Comprehension(span, tuple(item for item in rest if item not in keywords), body), *keywords)

    @staticmethod
    def bracketed_comprehension(span: Span, parts: Any) -> tree.Comprehension:
        if len(parts) > 1:
            raise fault("a keyword argument belongs in a call", parts[1].span)
        return tree.Comprehension(span, parts[0].clauses, parts[0].body)

    @staticmethod
    def listed_comprehension(span: Span, parts: Any) -> tree.Node:
        return dataclasses.replace(_Rules.bracketed_comprehension(span, parts), is_list=True)

    @staticmethod
    def subscripted(span: Span, array: tree.Node, *indices: tree.Node) -> tree.Node:
        return tree.Subscript(span, array, indices)

    @staticmethod
    def list_of(span: Span, *items: tree.Node) -> tree.Node:
        return tree.Collection(span, "list", items)

    @staticmethod
    def tuple_of(span: Span, *items: tree.Node) -> tree.Node:
        return tree.Collection(span, "tuple", items)

    @staticmethod
    def member(span: Span, first: tree.Node, *clauses: tree.Node) -> _Member:
        return _Member(span, first, clauses)

    filtered_member = member

    @staticmethod
    def set_of(span: Span, *members: _Member) -> tree.Node:
        joined: list[_Member] = []
        for member in members:
            if joined and joined[-1].clauses and member.loop:
                last = joined.pop()
                whole = Span(span.source, last.span.start, member.span.end)
                member = _Member(whole, last.first, (*last.clauses, member.loop, *member.clauses))
            joined.append(member)
        return tree.Collection(span, "set", tuple(member.as_node() for member in joined))

    @staticmethod
    def mapping_of(span: Span, *pairs: Any) -> tree.Node:
        return tree.Mapping(span, *zip(*pairs, strict=True))

    @staticmethod
    def name(span: Span, text: str) -> tree.Name:
        if stray := _stray_character(text, span):
            raise stray
        if text == "not":
            raise fault("'not' cannot be a name", span)
        return tree.Name(span, unicodedata.normalize("NFC", str(text)))

    @staticmethod
    def number(span: Span, text: str) -> tree.Node:
        is_whole = text.replace("_", "").isdigit() and float(text) < 2**62
        return tree.Literal(span, int(text) if is_whole else float(text))

    @staticmethod
    def string(span: Span, text: str) -> tree.Node:
        try:
            with warnings.catch_warnings(action="ignore"):  # an unknown escape keeps its backslash
                return tree.Literal(span, ast.literal_eval(str(text)))
        except (SyntaxError, ValueError):
            raise fault("this text has a broken escape", span, "write a backslash as \\\\") from None
