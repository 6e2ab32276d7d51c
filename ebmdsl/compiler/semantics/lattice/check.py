"""Checking a `lattice` statement, together with the outputs and machines of its model.

A *clause* is a line of the lattice: node, arc, start or end. The labels that a path's arcs emit *spell* an output,
which is a sequence or spans. A *machine* is a lexicon, n-gram model, acceptor or transducer that those labels pass
through. An *alphabet* is an axis over labels.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import TypeVar

from ebmdsl.compiler.operations import Op
from ebmdsl.compiler.semantics import expr as ex
from ebmdsl.compiler.semantics.affine import difference
from ebmdsl.compiler.semantics.evaluate import Scope
from ebmdsl.compiler.semantics.expr import Expr, Index, Stored
from ebmdsl.compiler.semantics.graph import Rule
from ebmdsl.compiler.semantics.lattice.arrange import Arranger, is_chart, obstacle_to_steps
from ebmdsl.compiler.semantics.lattice.assigned import assigned_variable, names_set, stray_defaults, stray_targets
from ebmdsl.compiler.semantics.lattice.checked import Lattice
from ebmdsl.compiler.semantics.lattice.clauses import Clause, ClauseReader, place_on
from ebmdsl.compiler.semantics.lattice.composition import Composer, changes_labels, machine_calls
from ebmdsl.compiler.semantics.lattice.outputs import name_of, spelled_as
from ebmdsl.compiler.semantics.lattice.rules import Line, Rules
from ebmdsl.compiler.semantics.values import Spelled, Value, describe_axis, label_count
from ebmdsl.compiler.syntax import tree
from ebmdsl.errors import Diagnostic, ModelError, did_you_mean, fault
from ebmdsl.inference.lattice.kernels.interface import EMPTY

Item = TypeVar("Item")
Result = TypeVar("Result")


def _each(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`map`, which goes on after a fault so that all are reported."""
    results, errors = [], []
    for item in items:
        try:
            results.append(function(item))
        except ModelError as error:
            errors.append(error)
    if errors:
        raise ModelError([diagnostic for error in errors for diagnostic in error.diagnostics])
    return results


def stray_statements(statements: Sequence[tree.Node]) -> list[Diagnostic]:
    """Errors for statements that need a lattice and have none, or that a model may have only once."""
    found = stray_defaults(statements)
    lattices, spellings = ([s for s in statements if isinstance(s, kind)] for kind in (tree.Lattice, tree.Spelling))
    outputs = [s for s in statements if isinstance(s, tree.Variable) and s.role == "output" and spelled_as(s)]
    for nodes, what in (
        (lattices, "a lattice"),
        (spellings, "labels( )"),
        (outputs, "an output that a lattice spells"),
    ):
        found += [Diagnostic(f"the model already has {what}", node.name.span) for node in nodes[1:]]
    if not lattices and not any(isinstance(statement, tree.Broken) for statement in statements):
        hint = "add one whose arcs emit the labels"
        found += [Diagnostic("only a lattice can spell this", node.name.span, hint) for node in outputs or spellings]
    return found


def check_lattice(
    node: tree.Lattice, statements: Sequence[tree.Node], scope: Scope
) -> tuple[Lattice, list[Rule], list[Diagnostic]]:
    """The checked lattice; its lines as rules, for the analyses that ask what the energy reads; and any warnings."""
    name, declared = node.name.text, [s for s in statements if isinstance(s, tree.Variable) and s.role != "input"]
    if other := scope.declaration(name):
        raise fault(f"'{name}' is already declared, on line {other.span.line}", node.name.span)
    plain, are_set = [v for v in declared if not spelled_as(v)], names_set(node)
    assigned = _each(lambda v: assigned_variable(v, scope), [v for v in plain if v.name.text in are_set])
    try:
        variables = dict(_each(lambda v: _variable(v, scope), [v for v in plain if v.name.text not in are_set]))
    except ModelError:  # an array that nothing sets is likely to be misnamed after `sets`
        if strays := stray_targets(node, [v.name.text for v in plain]):
            raise ModelError(strays) from None
        raise
    reader = ClauseReader(node, scope, variables)
    clauses = _each(reader.read, node.clauses)
    for kind, form in (("start", "from"), ("end", "to")):
        if not any(clause.rule.kind == kind for clause in clauses):
            hint = f"add '{form} STATE' before the colon, or a line '{kind} STATE'"
            raise fault(f"lattice '{name}' has no {kind}", node.name.span, hint)
    if is_chart(clauses) and (labels := [clause.label for clause in clauses if clause.label]):
        problem = "'emits' cannot serve a lattice whose arcs have several sources or use 'sets'"
        raise fault(problem, labels[0].span, "let the arcs set the elements of an array, as in: sets tag[t] = k")
    output = next((variable for variable in declared if spelled_as(variable)), None)
    spelled = scope.find(output.name) if output else None
    assert spelled is None or isinstance(spelled, Spelled)
    calls = _machines(node, output, clauses, [s for s in statements if isinstance(s, tree.Spelling)], scope)
    _each(lambda clause: _require_cover(clause, spelled, reader.axes[0]), clauses)
    if changes_labels(calls) and spelled and spelled.tokens:
        raise fault("a transducer cannot rewrite spans", calls[0].span, "an acceptor can weigh or forbid their kinds")
    alphabet = _emitted_alphabet(clauses) if changes_labels(calls) else spelled.alphabet if spelled else None
    obstacle = obstacle_to_steps(reader.axes[0], clauses)
    arranger = Arranger(list(variables.values()), reader.axes, None if obstacle else reader.axes[0], reader.exists)
    state_tables = arranger.state_tables([clause for clause in clauses if clause.rule.kind == "node"], clauses[0])
    moves = [arranger.between_states(c) if is_chart(clauses) else c for c in clauses if c.rule.kind != "node"]
    arcs = _each(lambda clause: arranger.arcs(*_labelled(clause, alphabet)), moves)
    machines, known = [], len(arranger.tables)
    if spelled and alphabet:
        composer = Composer(scope, alphabet, spelled.alphabet, arranger.table)
        machines = _each(composer.machine, calls)
        if name_of(composer.alphabet) != name_of(spelled.alphabet):
            found, wanted = describe_axis(composer.alphabet), describe_axis(spelled.alphabet)
            raise fault(f"this ends in labels of {found}, but the output has those of {wanted}", calls[-1].span)
    weights = [Rule(t.name, name, t.span, t.indices, ex.TRUE, t.body) for t in arranger.tables[known:]]
    lattice = Lattice(
        name,
        node.name.span,
        tuple(variables.values()),
        reader.axes,
        obstacle,
        tuple(arranger.tables),
        tuple(state_tables),
        tuple(arcs),
        output.name.text if output else None,
        name_of(alphabet) if alphabet else None,
        tuple(machines),
        Rules(name, node.name.span, tuple(variables.values()), reader.axes, tuple(reader.exists), _lines(clauses)),
        tuple(assigned),
    )
    return lattice, [*(clause.rule for clause in clauses), *weights], reader.warnings


def _lines(clauses: Sequence[Clause]) -> tuple[Line, ...]:
    return tuple(
        Line(c.rule.kind, c.rule.span, c.loops, c.conditions, c.energy, c.sources, c.target, c.sets) for c in clauses
    )


def _variable(node: tree.Variable, scope: Scope) -> tuple[Stored, Index]:
    """The array of an output or latent, and the index that stands for it as a coordinate of the states."""
    value = scope.find(node.name)
    assert isinstance(value, Value)
    if value.axes or value.body.op != Op.VARIABLE:
        hint = "let arcs give its elements their values with 'sets', or spell it: sequence[D] or spans[Kind]"
        raise fault(f"beside a lattice, the {node.role} '{node.name.text}' must be one discrete value", node.span, hint)
    return value.body.data, Index(node.name.text, value.body.data.bound, value.type)


def _machines(
    node: tree.Lattice,
    output: tree.Variable | None,
    clauses: Sequence[Clause],
    spellings: Sequence[tree.Spelling],
    scope: Scope,
) -> list[tree.Call]:
    """The calls that make the machines, in order, after checking that the arcs' labels and the output go together."""
    labels = [clause.label for clause in clauses if clause.label]
    if labels and output is None:
        raise fault("no output takes this label", labels[0].span, "declare one, as in: output text : sequence[Letter]")
    if output and not labels:
        hint = f"add 'emits LABEL' to an arc of lattice '{node.name.text}'"
        raise fault(f"nothing spells '{output.name.text}'", output.name.span, hint)
    if spellings:
        spelling = spellings[0]
        if output is None or spelling.name.text != output.name.text:
            near = did_you_mean(spelling.name.text, [output.name.text] if output else [])
            raise fault(f"'{spelling.name.text}' is not an output of type sequence or spans", spelling.name.span, near)
        return machine_calls(spelling, node.name.text, scope)
    return []


def _labelled(clause: Clause, alphabet: Index | None) -> tuple[Clause, Expr]:
    """The clause, and its label's position in the alphabet. No arc emits the spare value of an `auto` domain."""
    if clause.label is None or alphabet is None:
        return clause, ex.const(EMPTY)
    try:
        label = ex.choose(clause.emits, place_on(alphabet, clause.label, "the labels"), ex.const(EMPTY))
    except ModelError as error:
        hint = "an arc emits a label of the output, unless a transducer in labels(compose(...)) rewrites it"
        raise fault(error.diagnostics[0].message, clause.label.span, hint) from None
    if alphabet.type and alphabet.type.domain and alphabet.type.domain.has_spare:
        clause = dataclasses.replace(clause, conditions=(*clause.conditions, ex.apply(Op.LESS, label, alphabet.extent)))
    return clause, label


def _emitted_alphabet(clauses: Sequence[Clause]) -> Index:
    """The labels that the arcs emit into a transducer, which may differ from the output's."""
    labels = [clause.label for clause in clauses if clause.label]
    for value in (label.value for label in labels):
        if value.type and value.type.domain:
            return Index("label", label_count(value.type.domain), value.type)
    raise labels[0].wrong("a label of a domain, so that the transducer knows what it reads")


def _require_cover(clause: Clause, spelled: Spelled | None, first: Index) -> None:
    """With spans, the first axis counts the boundaries between tokens, and an arc covers the tokens that it passes."""
    if spelled is None or spelled.tokens is None:
        if clause.cover:
            raise fault("only spans lie over tokens", clause.cover[0].span, "as in: output chunk[T] : spans[Kind]")
        return
    size, span = describe_axis(spelled.tokens), clause.rule.span
    hint = f"the first axis counts the boundaries between tokens: for {first.name} in {size} + 1, from 0 to {size}"
    counts_boundaries = difference(first.extent, spelled.tokens.extent) == 1
    if clause.rule.kind == "start" and not (counts_boundaries and difference(clause.target[0], ex.ZERO) == 0):
        raise fault("a lattice of spans starts before the first token, and has a state after the last", span, hint)
    if clause.rule.kind == "end" and difference(clause.source[0], spelled.tokens.extent) != 0:
        raise fault("a lattice of spans ends after the last token", span, hint)
    if clause.label and (clause.rule.kind != "arc" or difference(clause.source[0], clause.target[0]) == 0):
        raise fault(f"this {clause.rule.kind} passes no token, so it cannot emit a span", clause.label.span, hint)
    for end, state in zip(clause.cover, (clause.source, clause.target), strict=False):
        if difference(end.integer, state[0]) != 0:
            raise fault("a span lies between the first places of its arc's two states", end.span, hint)
